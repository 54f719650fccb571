"""Numbers to figures. No result is computed here, and torch is not needed.

    python plots.py runs/markov-n3 runs/markov-n3-from-ckpt
    python plots.py runs/markov-n3 --all
    python plots.py compare.json --only loss,kl --out slide.pdf

The first draws a few training curves side by side, and the second draws every metric. The third
draws a command's saved numbers again. A figure is a list of rows, and a row is a list of panels.
"""

import builtins
import fnmatch
import io
import json
import re
import tempfile
import textwrap
from collections.abc import Collection, Mapping, Sequence
from itertools import chain, cycle, product
from pathlib import Path
from typing import Any, TypedDict

import numpy as np
from matplotlib import colormaps, rc_context
from matplotlib.animation import PillowWriter
from matplotlib.axes import Axes
from matplotlib.colors import to_hex
from matplotlib.figure import Figure  # not pyplot, which would look for a display
from matplotlib.ticker import MaxNLocator

from nanoicl import cli, files, logs, older
from nanoicl.cli import UserError, say
from nanoicl.logs import Log
from nanoicl.waiting import progress

Style = dict[str, Any]  # matplotlib's keywords for a line
Styles = dict[str, Style]  # by name, so that a series looks the same in every panel


class Panel(TypedDict, total=False):
    """One plot, as a plain dict that JSON can hold. It needs a kind, a ylabel and its data."""

    kind: str  # the function that draws it: lines, dots, histogram, bars or heatmap
    series: dict[str, Any]  # the data of all kinds but heatmap, by name; each kind says its form
    values: Any  # the data of a heatmap, (rows, columns)
    says: str  # its heading: in words, what it shows
    run: str  # the model or run that it is about, which goes above the heading
    title: str  # a short name, for --only
    xlabel: str
    ylabel: str
    unit: str  # the label of a heatmap's colours. Heatmaps with one unit share one scale.
    xticks: Sequence[Any]  # a label for each column, bar or group of dots
    yticks: Sequence[Any]  # a label for each row of a heatmap
    extent: Sequence[float]  # a heatmap's left, right, bottom and top, if not its indices
    limits: tuple[Any, Any]  # the lowest and highest value on the y axis or the colour scale
    levels: dict[str, float]  # horizontal lines, by name
    references: list[str]  # the series that are there for comparison, and are drawn in grey
    styles: Styles  # for series that choose their own look
    intervals: dict[str, Any]  # a series' low and high ends, (2, points)
    borders: list[float]  # where vertical lines divide the blocks of a sequence
    blocks: Sequence[str]  # the names of those blocks
    early: bool  # whether to spread out the start of the x axis, where most happens
    log: bool  # whether the y axis is logarithmic
    now: int  # in a frame of an animation, the update to mark
    span: int  # how many panels wide it is
    detail: bool  # whether it is only saved, and drawn only under --all or --only


def figure(rows: list[list[Panel]], onto: Figure | None = None) -> Figure:
    """The panels, drawn."""
    panels = list(chain(*rows))
    if len(panels) > 200:
        raise UserError(f"the limit is 200 panels in a figure, not {len(panels)}: ask for fewer")
    width = max(_width(row) for row in rows)
    sheet = onto or Figure((4.1 * width, sum(map(_height, rows))), layout="constrained")
    cells = sheet.add_gridspec(len(rows), width, wspace=0.06)
    styles = _styles(panels)
    scales: dict[str, Axes] = {}
    for i, row in enumerate(rows):
        for j, panel in enumerate(row):
            ax = sheet.add_subplot(cells[i, _width(row[:j]) : _width(row[: j + 1])])
            _share_y_axis(ax, panel, scales)
            KINDS[panel["kind"]](ax, _with_shared_colours(panel, panels), styles)
            _label(ax, panel)
            if _needs_a_key(panel, panels):
                _key(ax, panel)
    return sheet


# You can skip the rest of this file. First come the kinds of panel. ------------------------------

# Okabe and Ito's palette, which colour-blind readers can tell apart.
COLOURS = ["#0072B2", "#D55E00", "#009E73", "#CC79A7", "#E69F00", "#56B4E9", "#000000"]
GREY = "0.45"
DPI = 160
KEY_WIDTH = 40  # letters in a line of a legend
NULLS = {  # A series whose name begins with one of these words is grey, with these dashes.
    "ideal": "--",
    "chance": ":",
    "majority": ":",
    "shuffled": "-.",
    "untrained": "--",
    "random": ":",
    "wrong": "--",
    "ingredients": "-",  # This is the one to beat, and is drawn thick.
}
HATCHES = {"wrong": "//"}  # Grey bars have no dashes to tell them apart.


def lines(ax: Axes, panel: Panel, styles: Styles) -> None:
    """Each of the "series" has an (x, y) per seed: a thin line each, and a thick median."""
    all_zero = bool(panel["series"])
    for name, seeds in panel["series"].items():
        _seeds_and_median(ax, panel, name, styles[name])
        if any(np.any(y) for _, y in seeds):
            all_zero = False
    if all_zero:  # A count that is 0 everywhere still gets an axis up to 1.
        ax.update_datalim([(ax.dataLim.x0, 1)])
    _guides(ax, panel)


def _seeds_and_median(ax: Axes, panel: Panel, name: str, style: Style) -> None:
    seeds = panel["series"][name]
    x = np.unique(np.concatenate([xs for xs, _ in seeds]))
    # A seed that has stopped keeps its last value, or the median would follow only the slower ones.
    y = np.ma.masked_invalid([np.interp(x, xs, ys, left=np.nan) for xs, ys in seeds])
    median = np.ma.median(y, 0)
    has_few_points = len(x) == 1 or (len(x) < 10 and style["color"] != GREY)
    label = f"{name} ({len(seeds)} seeds)" if len(seeds) > 1 else name
    ax.plot(x, median, marker="o" if has_few_points else "", label=label, **style)
    low, high = _interval(panel, name, median)
    if len(seeds) > 1:
        faint: Style = _thin(style, 0.6) | {"alpha": 0.5 if len(seeds) <= 10 else 0.25}
        for xs, ys in seeds:
            ax.plot(xs, ys, marker="." if len(xs) == 1 else "", **faint)
    ax.fill_between(x, low, high, color=style["color"], alpha=0.2, lw=0)
    if (x % 1 == 0).all():
        ax.xaxis.set_major_locator(MaxNLocator(5, integer=True, min_n_ticks=1))


def _guides(ax: Axes, panel: Panel) -> None:
    """The levels, borders, scales and limits of a panel of lines or dots."""
    for name, level in panel.get("levels", {}).items():
        ax.axhline(level, color="0.4", ls="--" if name.startswith("ideal") else ":", lw=1)
    for border in panel.get("borders", []):
        ax.axvline(border, color="0.7", lw=1, zorder=0)
    if panel.get("early") or "now" in panel:
        ax.set_xscale("symlog", linthresh=1, linscale=0.3)
        ax.xaxis.set_major_formatter("{x:,.0f}")
        ax.set_xlim(left=0)
    if panel.get("log"):
        ax.set_yscale("log")
        ax.yaxis.set_major_formatter("{x:,.0f}")
    if "now" in panel:
        ax.axvline(panel["now"], color=COLOURS[1], lw=2)
    ax.margins(y=0.1)
    if "limits" in panel:
        low, high = panel["limits"]
        if low is None:  # The usual margin would be a tenth of all the data, shown or not.
            low = ax.dataLim.y0 - (high - ax.dataLim.y0) / 10
        ax.set_ylim(low, high)
    _name_levels(ax, panel.get("levels", {}))


def _name_levels(ax: Axes, levels: dict[str, float]) -> None:
    """A name stands above its line, or below it if a higher level would be in the way."""
    low, high = ax.get_ylim()
    text_height = 0.07 * (high - low)
    across = ax.get_yaxis_transform()  # x from 0 to 1, and y in the data's units
    for name, level in levels.items():
        is_crowded = any(0 < other - level < text_height for other in levels.values())
        side = "top" if is_crowded or name.startswith(("ideal", "uniform")) else "bottom"
        ax.text(0.99, level, _literal(name), transform=across, size=9, ha="right", va=side)


def dots(ax: Axes, panel: Panel, styles: Styles) -> None:
    """Each of the "series" has a list of values, one for a seed, at each of the "xticks"."""
    ticks = panel["xticks"]
    # A line joins the numbers, but not 0, which often means "off".
    joined = [i for i, tick in enumerate(ticks) if type(tick) in (int, float) and tick != 0]
    middle = (len(panel["series"]) - 1) / 2
    for i, (name, groups) in enumerate(panel["series"].items()):
        x = np.arange(len(ticks)) + 0.06 * (i - middle)  # The series stand side by side.
        medians = np.array([np.median(values) if len(values) else np.nan for values in groups])
        if name in panel.get("references", []):
            ax.plot(x, medians, marker="_", label=name, **_thin(styles[name], 1))
            continue
        ax.plot(x[joined], medians[joined], **_thin(styles[name], 1))
        x_of_each = np.repeat(x, [len(values) for values in groups])
        colour = styles[name]["color"]
        ax.plot(x_of_each, np.concatenate(groups), "o", color=colour, alpha=0.7, label=name)
    _guides(ax, panel)
    ax.set_xticks(range(len(ticks)), map(_literal, ticks))
    ax.set_xlim(-0.5, len(ticks) - 0.5)


def histogram(ax: Axes, panel: Panel, styles: Styles) -> None:
    """Each of the "series" is a list of values."""
    everything = np.concatenate(list(panel["series"].values()))
    bins = np.histogram_bin_edges(everything, 50).tolist()
    for name, values in panel["series"].items():
        label = name if len(panel["series"]) > 1 else None
        ax.hist(values, bins, histtype="step", log=True, label=label, **styles[name])


def bars(ax: Axes, panel: Panel, styles: Styles) -> None:
    """Each of the "series" has a height for each class."""
    width = 0.8 / len(panel["series"])
    for i, (name, heights) in enumerate(panel["series"].items()):
        classes = len(heights)
        x = np.arange(classes) - 0.4 + (i + 0.5) * width
        ends = _interval(panel, name, np.asarray(heights))
        errors = abs(np.subtract(ends, heights))
        whiskers = errors if errors.any() else None
        look = dict(fc=styles[name]["color"], hatch=HATCHES.get(name.partition(" ")[0]))
        drawn = ax.bar(x, heights, width, yerr=whiskers, label=name, **look)
        if classes <= 5:
            ax.bar_label(drawn, fmt="%.2f")
    if "xticks" in panel:
        ax.set_xticks(range(classes), map(_literal, panel["xticks"]))
    elif classes == 1:
        ax.set_xticks([])
    else:
        ax.set_xticks(range(0, classes, 1 + classes // 11))  # about ten at most
    ax.margins(y=0.1)
    ax.set_ylim(panel.get("limits"))


def heatmap(ax: Axes, panel: Panel, styles: Styles) -> None:
    """A matrix of "values". A small one has its numbers written in."""
    values = np.asarray(panel["values"], dtype=float)
    rows, columns = values.shape
    extent: Any = panel.get("extent")
    low, high = panel.get("limits") or _range(values)
    colours = "RdBu_r" if low is not None and low < 0 else "cividis"
    image = ax.imshow(values, colours, aspect="auto", vmin=low, vmax=high, extent=extent)
    ax.figure.colorbar(image, ax=ax, label=_literal(panel.get("unit", "")), aspect=30)
    if values.size <= 64 and not extent:
        for (i, j), value in np.ndenumerate(values):
            brightness = np.mean(image.to_rgba(np.array(value))[:3])
            text = "" if np.isnan(value) else two_digits(value)
            ax.text(j, i, text, ha="center", va="center", c="k" if brightness > 0.55 else "w")
    for border in panel.get("borders", []):
        ax.axvline(border, color="white", lw=0.6)
        if rows == columns:  # Then the rows are positions too.
            ax.axhline(border, color="white", lw=0.6)
    _ticks(ax.yaxis, panel.get("yticks", []), rows)
    _ticks(ax.xaxis, panel.get("xticks", []), columns)


def two_digits(value: float) -> str:
    return f"{value:.2f}".replace("-0.00", "0.00")


def _ticks(axis: Any, labels: Sequence[Any], count: int) -> None:
    axis.set_major_locator(MaxNLocator(5, integer=True, min_n_ticks=1))
    if len(labels) == count:
        axis.set_ticks(range(count), map(_literal, labels), size=min(10, 430 / count))
        is_crowded = sum(len(str(label)) for label in labels) > 60
        axis.set_tick_params(rotation=90 if is_crowded else 0)


KINDS = {"lines": lines, "dots": dots, "histogram": histogram, "bars": bars, "heatmap": heatmap}


def _thin(style: Style, width: float) -> Style:
    return style | {"lw": width}


def _interval(panel: Panel, name: str, middle: Any) -> Any:
    """A series' low and high ends, which are its middle if it has no interval."""
    return panel.get("intervals", {}).get(name, (middle, middle))


def _range(*matrices: Any) -> tuple[Any, Any]:
    """The limits of a colour scale. If the values have signs, 0 is in the middle."""
    values = np.concatenate([np.ravel(matrix) for matrix in matrices]).astype(float)
    finite = values[np.isfinite(values)]
    if len(finite) == 0:
        return None, None
    top = abs(finite).max()
    return (-top, top) if finite.min() < 0 else (finite.min(), top)


def _literal(text: Any) -> str:
    return str(text).replace("$", r"\$")  # Otherwise matplotlib would read a$b$ as mathematics.


# Layout, scales and labels -----------------------------------------------------------------------


def _width(row: list[Panel]) -> int:
    return sum(panel.get("span", 1) for panel in row)


def _height(row: list[Panel]) -> float:
    """In inches, with room for the longest key."""
    lines_of_text = [0]
    for panel in row:
        labels = _short_labels(list(panel.get("series", {})))
        lines_of_text.append(sum(len(_wrapped(label)) for label in labels))
    return 3.3 + 0.1 * max(lines_of_text)


def _styles(panels: list[Panel]) -> Styles:
    """Nulls are grey, and the other series take the colours in turn."""
    styles: Styles = {}
    references = []
    names: list[str] = []
    for panel in panels:
        styles |= panel.get("styles", {})
        references += panel.get("references", [])
        names += panel.get("series", {})
    turns = cycle(product(["-", "--", ":", "-."], COLOURS))
    other_dashes = cycle(["-.", (0, (6, 2, 1, 2, 1, 2)), (0, (1, 4)), (0, (12, 3))])
    for name in dict.fromkeys(names):
        first_word = name.partition(" ")[0]
        if first_word in NULLS or name in references:
            dash = NULLS.get(first_word) or next(other_dashes)
            styles[name] = dict(color=GREY, ls=dash, zorder=3, lw=3 if dash == "-" else 1.3)
        elif name not in styles:
            dash, colour = next(turns)
            styles[name] = dict(ls=dash, color=colour)
    return styles


def _share_y_axis(ax: Axes, panel: Panel, scales: dict[str, Axes]) -> None:
    """Curves of one quantity share a scale, so that they can be compared."""
    if panel["kind"] != "lines":
        return
    quantity = f"{panel['ylabel']} {panel.get('levels')} {panel.get('limits')}"
    if quantity in scales:
        ax.sharey(scales[quantity])
    else:
        scales[quantity] = ax


def _with_shared_colours(panel: Panel, panels: list[Panel]) -> Panel:
    """So do matrices of one unit."""
    if not panel.get("unit") or "limits" in panel:
        return panel
    alike = [other["values"] for other in panels if other.get("unit") == panel["unit"]]
    return panel | Panel(limits=_range(*alike))


def _label(ax: Axes, panel: Panel) -> None:
    run = panel.get("run", "")
    title = panel.get("title", "").removeprefix(run)  # `titled` has put the run before the title.
    heading = []
    for part in (run, *panel.get("says", title).split("\n")):
        heading += textwrap.wrap(_literal(part), 42 * panel.get("span", 1))
    ax.set_title("\n".join(heading), size=11)
    ax.set_xlabel(_literal(panel.get("xlabel", "")))
    ax.set_ylabel(_literal(panel["ylabel"]))

    blocks = panel.get("blocks", [])
    borders = panel.get("borders", [])
    if len(blocks) == len(borders) + 1:  # Name each block, above its middle.
        left, right = ax.get_xlim()
        edges = np.array([left, *borders, right])
        top = ax.secondary_xaxis("top")
        top.set_xticks((edges[1:] + edges[:-1]) / 2, list(map(_literal, blocks)))
        top.tick_params(length=0)


def _needs_a_key(panel: Panel, panels: list[Panel]) -> bool:
    """One line of one seed needs none, unless another panel has a different line by itself."""
    series = panel.get("series", {})
    if len(series) > 1:
        return True
    if panel["kind"] == "lines" and any(len(seeds) > 1 for seeds in series.values()):
        return True
    lone = [other["series"] for other in panels if len(other.get("series", {})) == 1]
    return any(other.keys() != series.keys() for other in lone)


def _key(ax: Axes, panel: Panel) -> None:
    """The legend, below the panel."""
    drawn: list[Any] = [*ax.containers, *ax.lines, *ax.patches]
    names = list(panel.get("series", {}))
    short = dict(zip(names, _short_labels(names), strict=True))
    handles = []
    labels = []
    for artist in drawn:
        label = str(artist.get_label())
        name = re.sub(r" \(\d+ seeds\)$", "", label)
        if name in short:
            handles.append(artist)
            labels.append("\n".join(_wrapped(short[name] + label.removeprefix(name))))
    if not labels:
        return
    column_width = 7 + max(map(len, labels))  # in letters
    # A legend drops a name that starts with _, so the names are set afterwards.
    placeholders = ["-"] * len(labels)
    key = ax.legend(
        handles,
        placeholders,
        loc="upper center",
        bbox_to_anchor=(0.5, 0),
        borderaxespad=3.6,
        ncols=max(1, 48 * panel.get("span", 1) // column_width),
        frameon=False,
        fontsize=9,
        columnspacing=1,
        handlelength=3,
    )
    for text, label in zip(key.texts, labels, strict=True):
        text.set_text(label)


def _wrapped(label: str) -> list[str]:
    return textwrap.wrap(_literal(label), KEY_WIDTH)


def _short_labels(names: list[str]) -> list[str]:
    """If any is too long for a key, runs lose the flags that all of them have in their names."""
    if all(len(name) <= KEY_WIDTH for name in names):
        return names
    words = {name: re.split(r"-(?=[A-Za-z])", name) for name in names}  # markov, n3, lr1e-05
    flags = [set(each[1:]) for each in words.values() if len(each) > 1]
    shared = set.intersection(*flags) if len(flags) > 1 else set()
    labels = []
    for first, *others in words.values():
        labels.append("-".join([first, *(word for word in others if word not in shared)]))
    return labels if len(set(labels)) == len(names) else names


# Showing and saving ------------------------------------------------------------------------------


def show(rows: list[list[Panel]], sheet: Figure | None = None) -> None:
    """In a notebook, draw the panels below the cell. Elsewhere, use `save`."""
    display = getattr(builtins, "display", None)  # A notebook puts it there.
    if display:
        sheet = sheet or figure(_main(rows))
        png = io.BytesIO()
        sheet.savefig(png, dpi=80)
        display({"image/png": png.getvalue()}, raw=True)


def save(rows: list[list[Panel]], path: str | Path, numbers: bool = True) -> None:
    """Draw a figure, and keep its numbers beside it. What they would replace is set aside."""
    path = figure_path(path)
    contents = {path: draw(_main(rows), path.suffix)}
    if numbers:
        text = json.dumps({"format": 1, "panels": rows}, default=lambda array: array.tolist())
        contents[path.with_suffix(".json")] = text.encode()
    files.replace_together(contents)
    say(f"Drew {path}")


def draw(rows: list[list[Panel]], suffix: str = ".png") -> bytes:
    """A figure as the contents of a file, at most 8,000 pixels long. A notebook shows it too."""
    sheet = figure(rows)
    contents = io.BytesIO()
    dpi = min(DPI, 8000 / max(sheet.get_size_inches()))
    # With no date and no random names in it, the same figure always gives the same file.
    undated = {".pdf": {"CreationDate": None}, ".svg": {"Date": None}}.get(suffix.lower())
    with rc_context({"svg.hashsalt": "nanoicl"}):
        sheet.savefig(contents, format=suffix[1:], dpi=dpi, metadata=undated)
    show(rows, sheet)
    return contents.getvalue()


def animate(frames: list[list[list[Panel]]], path: Path) -> None:
    """A GIF of some figures, which rests on the last. All use the last one's colour scales."""
    last = frames[-1]
    for rows in frames:
        for panel, final in zip(chain(*rows), chain(*last), strict=True):
            if "values" in final:
                panel["limits"] = _range(final["values"])
    sheet = figure(last)
    sheet.draw_without_rendering()
    places = [ax.get_position() for ax in sheet.axes]  # Every frame uses these, so nothing jumps.
    writer = PillowWriter(fps=3)
    with tempfile.TemporaryDirectory() as folder:
        gif = Path(folder, "frames.gif")
        with writer.saving(sheet, gif, dpi=100):
            for rows in progress(frames + [last] * 5, "frames"):
                sheet.clear()
                sheet.set_layout_engine("none")
                for ax, place in zip(figure(rows, sheet).axes, places, strict=True):
                    ax.set_position(place)
                writer.grab_frame()
        files.replace(path, gif.read_bytes())
    say(f"Drew {path}")


def figure_path(text: str | Path, suffixes: str = ".png .pdf .svg") -> Path:
    """Check an --out before any work: a known format, with no stranger's .json beside it."""
    path = cli.user_path(text)
    if not path.suffix:
        path = Path(f"{path}.png")
    suffix = path.suffix.lower()
    if suffix not in suffixes.split():
        raise UserError(f"{path} must end in one of {suffixes}")
    beside = path.with_suffix(".json")
    if beside.exists() and suffix not in (".csv", ".gif"):  # Those two save no numbers.
        with cli.advice(f"choose another name than {path}", UserError):
            read_panels(beside)
    return path


def read_panels(path: Path) -> list[list[Panel]]:
    try:
        rows = json.loads(path.read_text("utf-8-sig"))["panels"]
        if any(rows) and all(panel["kind"] in KINDS for panel in chain(*rows)):
            return [[older.panel(panel) for panel in row] for row in rows]
    except (ValueError, KeyError, TypeError):
        pass
    raise UserError(f"{path} does not hold a figure's numbers")


# From logs to panels -----------------------------------------------------------------------------


def training(*runs: Any) -> list[list[Panel]]:
    """The curves of some runs or run folders, with the seeds of one run on one line."""
    found = logs.group(runs)
    return with_caveat(found, story(curves({line.name: line.logs for line in found})))


def with_caveat(found: list[logs.Line], rows: list[list[Panel]]) -> list[list[Panel]]:
    """A lone run has no key to name it. So if it is unfinished, its name goes in the headings."""
    if len(found) == 1 and found[0].seeds[0].caveat:
        for panel in chain(*rows):
            if "run" not in panel:
                panel.update(titled(found[0].name, [panel])[0])
    return rows


def curves(runs: dict[str, list[Log]]) -> list[Panel]:
    """A panel for every metric in the logs, with a line for each run and its seeds."""
    panels: dict[tuple[str, str], Panel] = {}  # by their y and x labels
    of_one_run = []
    for name, seeds in runs.items():
        for log in seeds:
            _add_curves(panels, name, log)
        first = seeds[0]
        own = while_training(first) if _references(first) else order_of_learning(first)
        of_one_run += titled(name, own)
    every_log = list(chain(*runs.values()))
    _add_levels(panels, every_log)
    if all("chance_loss" in log[-1] for log in every_log):
        _end_above_chance(panels, every_log)
    return [*in_context(runs), *panels.values(), *of_one_run]


def _panel_for(panels: dict[tuple[str, str], Panel], ylabel: str, xlabel: str = "updates") -> Panel:
    """The panel with these labels, which is added if it is new."""
    if (ylabel, xlabel) not in panels:
        when = "during training" if xlabel == "updates" else "at each shot, in the end"
        panel = Panel(kind="lines", xlabel=xlabel, ylabel=ylabel, series={}, levels={})
        panel["says"] = f"{named(ylabel)} {when}"
        if ylabel.startswith("top head on "):
            panel["says"] = f"Does a head find {ylabel.removeprefix('top head on ')}?"
            panel["limits"] = (-0.05, 1.05)  # Otherwise a small rise would look like a find.
        panels[ylabel, xlabel] = panel
    return panels[ylabel, xlabel]


def _add_curves(panels: dict[tuple[str, str], Panel], name: str, log: Log) -> None:
    steps = [row["step"] for row in log]
    by_examples = bool(_references(log))  # Then `in_context` draws its shots.
    for metric, values in logs.metrics(log).items():
        panel = _panel_for(panels, metric)
        panel["series"].setdefault(name, []).append((steps, values))
        panel["early"] = by_examples  # Many answers in a sequence teach a model quickly.
    for key, values in log[-1].items():
        if key.endswith("_by_shot") and not by_examples:
            panel = _panel_for(panels, key.removesuffix("_by_shot"), "shot")
            panel["series"].setdefault(name, []).append(_by_shot(values))


def _add_levels(panels: dict[tuple[str, str], Panel], every_log: list[Log]) -> None:
    """A level does not say whose it is, so only those that all the runs share are drawn."""
    first, *others = map(_levels, every_log)
    for (metric, label), level in first.items():
        if all((metric, label) in other for other in others):
            _panel_for(panels, metric)["levels"][label] = level


def _end_above_chance(panels: dict[tuple[str, str], Panel], every_log: list[Log]) -> None:
    """A fine-tune can start far above chance, which would squash the rest of the loss's curves."""
    loss = max(log[-1]["chance_loss"] for log in every_log)
    for metric, chance in {"loss": loss, "train loss": loss, "relative loss": 1}.items():
        panel = panels.get((metric, "updates"))
        if panel:
            ends = [y[-1] for _, y in chain(*panel["series"].values())]
            high = max(chance, *ends)  # A run that ends above chance stays in view.
            panel["limits"] = (None, high + abs(high) / 10)


def _levels(log: Log) -> dict[tuple[str, str], float]:
    """By the metric in whose panel each belongs, and its label."""
    levels = {}
    for name, level in logs.named_levels(log).items():
        levels["loss", f"{name} {level:.3f}"] = level
    for metric, level in logs.uniform_heads(log[-1]).items():
        levels[metric, f"uniform attention {level:.2f}"] = level
    return levels


def named(metric: str) -> str:
    """A metric in plain words, to begin a title."""
    return "The" + logs.in_words(metric).removeprefix("the")


def _by_shot(values: list[float]) -> tuple[list[int], list[float]]:
    return list(range(len(values))), values


def _references(log: Log) -> dict[str, list]:
    """The logged curves of the ideal predictor and of simpler algorithms, as series."""
    series = {}
    for key, values in log[-1].items():
        if key.startswith("loss_by_shot_of_"):
            series[key.removeprefix("loss_by_shot_of_")] = [_by_shot(values)]
    return series


def by_examples(panel: Panel, early: Collection[str] = ()) -> Panel:
    """A panel of losses by shot. The `early` ones, which can be wild, do not set its scale."""
    peaks = []
    for name, seeds in panel["series"].items():
        if name not in early:
            peaks += [np.nanmax(y) for _, y in seeds]
    top = 1.25 * max(peaks)
    return panel | Panel(
        kind="lines",
        xlabel="examples in the context",
        ylabel="loss",
        limits=(-0.03 * top, top),
        says="Does the loss fall as the context grows?",
    )


def in_context(runs: dict[str, list[Log]]) -> list[Panel]:
    """In-context learning itself: the loss after each number of examples. One panel for a task."""
    panels: dict[str, Panel] = {}
    for name, seeds in runs.items():
        references = _references(seeds[0])
        if not references:
            continue
        task = str(references)  # Runs with the same references have the same task.
        if task not in panels:
            panels[task] = Panel(title="in context", series=references, references=list(references))
        panels[task]["series"][name] = [_by_shot(log[-1]["loss_by_shot"]) for log in seeds]
    return [by_examples(panel) for panel in panels.values()]


def while_training(log: Log) -> list[Panel]:
    """That curve at up to six evaluations, most of them early, from light to dark."""
    picked = np.unique(np.geomspace(1, len(log), 6).round().astype(int)) - 1
    shades = colormaps["YlGnBu"](np.linspace(1, 0.3, len(picked))[::-1])
    series = {}
    styles: Styles = {}
    for i, shade in zip(picked, shades, strict=True):
        name = f"{log[i]['step']:,} updates"
        series[name] = [_by_shot(log[i]["loss_by_shot"])]
        styles[name] = {"color": to_hex(shade)}
    references = _references(log)
    panel = Panel(title="in training", series=series | references, references=list(references))
    panel = by_examples(panel, early=list(series)[:-1])
    return [panel | Panel(styles=styles, says="How the loss by examples changes in training")]


def order_of_learning(log: Log) -> list[Panel]:
    """The loss of every shot along one run, as in Figs. 7 and 8 of Curricula."""
    if "loss_by_shot" not in log[0]:
        return []
    steps = [row["step"] for row in log]
    losses = np.transpose([row["loss_by_shot"] for row in log])  # (shots, evaluations)
    even_steps = np.linspace(0, steps[-1], 100)  # The evaluations crowd the start.
    values = np.array([np.interp(even_steps, steps, each) for each in losses])
    panel = matrix("loss by shot", values, "When is each shot learned?", "updates", "shot", "loss")
    return [panel | Panel(limits=(0, None), extent=[0, max(steps[-1], 1), len(values) - 0.5, -0.5])]


def sweep(setting: str, runs: dict[Any, list[Log]]) -> list[Panel]:
    """Each metric's last value against one setting, on both splits, with a dot for each seed."""
    values = sorted(runs, key=lambda value: logs.by_size(setting, value))
    ticks = ["0 (no limit)" if logs.is_endless(setting, value) else value for value in values]
    finals = []  # for each tick, the last row of each seed
    for value in values:
        finals.append([_last_row(log) for log in runs[value]])
    metrics: dict[str, Any] = {}
    for log in chain(*runs.values()):
        metrics |= logs.metrics(log)

    panels = []
    for metric in metrics:
        if not metric.startswith("train "):
            panel = Panel(kind="dots", series=_final_values(metric, finals), xticks=ticks)
            panel |= Panel(xlabel=setting, ylabel=metric, says=f"{named(metric)} in the end")
            references = [name for name in panel["series"] if name not in ("test", "train")]
            panels.append(panel | Panel(references=references))
    return panels


def _last_row(log: Log) -> dict[str, Any]:
    """With the metrics under their plain names too."""
    return log[-1] | {name: float(column[-1]) for name, column in logs.metrics(log).items()}


def _final_values(metric: str, finals: list[Log]) -> dict[str, list]:
    """The series of a sweep: the metric on both splits, and those of its nulls that are logged."""
    key = metric.replace(" ", "_")
    keys = dict(test=metric, train=f"train_{key}", ideal=f"ideal_{key}", chance=f"chance_{key}")
    series = {}
    for name, key in keys.items():
        groups = []
        for rows in finals:
            groups.append([row[key] for row in rows if key in row])
        if any(groups):
            series[name] = groups
    if "ideal" in series and series.get("train", series["test"]) != series["test"]:
        series["ideal on the test split"] = series.pop("ideal")  # Memorising can beat it.
    uniform = [logs.uniform_heads(rows[0]).get(metric) for rows in finals]
    if None not in uniform:
        series["uniform"] = [[level] for level in uniform]
    return series


# From an analysis's arrays to panels -------------------------------------------------------------


def matrix(
    title: str,
    values: Any,
    says: str,
    xlabel: str = "position attended to",
    ylabel: str = "position attending",
    unit: str = "",
) -> Panel:
    panel = Panel(kind="heatmap", values=np.asarray(values), title=title, says=says)
    return panel | Panel(xlabel=xlabel, ylabel=ylabel, unit=unit)


def chart(title: str, series: dict[str, Any], says: str, xlabel: str, ylabel: str) -> Panel:
    return Panel(kind="bars", title=title, series=series, says=says, xlabel=xlabel, ylabel=ylabel)


def by_depth(title: str, means: dict, intervals: dict, says: str, ylabel: str) -> Panel:
    """One shot's probes: a line through the layers, and a flat one for each null."""
    scores = {name: float(mean[0]) for name, mean in means.items()}
    layers = [name for name in scores if name.startswith("layer ")]
    series = {"probe": [_by_shot([scores[name] for name in layers])]}
    for name, score in scores.items():
        if name not in layers:
            series[name] = [_by_shot([score] * len(layers))]
    band = np.hstack([intervals[name] for name in layers])  # (2, layers)
    panel = Panel(kind="lines", series=series, intervals={"probe": band})
    return panel | Panel(title=title, says=says, xlabel="after layer", ylabel=ylabel)


def induction(patterns: Any, circuit: Mapping[str, Any]) -> list[list[Panel]]:
    """probe.induction's circuit, from left to right: a row for each parent, and the votes once.

    `patterns` is every head's mean attention, (layers, H, T, S).
    """
    circuit = {key: np.asarray(value) for key, value in circuit.items()}
    found = circuit["found"]
    says = "2. Match:" if circuit["has_match"] else "2. No match:"
    says += f" head {circuit['match_layer']}.{found.argmax()} gives {found.max():.0%} to"
    says += f" positions whose parents are the query (uniform: {circuit['uniform']:.0%})"
    rows = []
    for k, match in enumerate(matches(circuit)):
        rows.append([_copy_panel(np.asarray(patterns), circuit, k), match | Panel(says=says)])
    rows[0].append(_vote_panel(circuit))
    return rows


def _copy_panel(patterns: Any, circuit: Mapping[str, Any], k: int) -> Panel:
    layer = circuit["copy_layers"][k]
    head = circuit["copiers"][k]
    says = "1. Copy:" if circuit["has_copy"][k] else "1. No copying head: at best,"
    if circuit["embedded"][k]:
        says = "1. Copy: the embedding does it (--smear), and"
    says += f" head {layer}.{head} gives {circuit['on_parents'][k]:.0%} of its attention to a"
    says += f" position's {_parent(circuit, k)}\n(uniform: {circuit['uniform_on_parents'][k]:.0%})"
    corner = patterns[layer, head, :12, :12]
    xlabel = "position attended to (the first 12)"
    return matrix(f"parent {k + 1}", corner, says, xlabel, unit="mean attention")


def matches(circuit: Mapping[str, Any]) -> list[Panel]:
    """probe.induction's match matrices, one for each parent."""
    matchers = np.asarray(circuit["matchers"])
    panels = []
    for k, heads in enumerate(np.asarray(circuit["match"])):
        parent = _parent(circuit, k)
        panel = matrix(
            f"match {k + 1}",
            heads[matchers].mean(0),
            says=f"How layer {circuit['match_layer']} scores a position by its {parent}",
            xlabel=f"the token of a position's {parent}",
            ylabel=f"the token {k} before the last" if k else "the last token, which asks",
            unit="mean score of the heads",
        )
        panels.append(panel)
    return panels


def _vote_panel(circuit: Mapping[str, Any]) -> Panel:
    says = "3. Vote: each" if circuit["has_vote"] else "3. No vote: not every"
    voter = "token" if len(circuit["voters"]) == circuit["votes"].shape[1] else "answer"
    says += f" {voter} that layer {circuit['match_layer']} attends to raises its own logit most"
    if len(circuit["voters"]) < 2:
        says = "3. The vote is not judged: the answers are not the tokens at the matches"
    votes = circuit["votes"][circuit["matchers"]].sum(0)
    unit = "added to the logit"
    return matrix("votes", votes, says, "the token predicted", "the token attended to", unit)


def _parent(circuit: Mapping[str, Any], k: int) -> str:
    return f"parent {k + 1}" if len(circuit["copiers"]) > 1 else "parent"


def look(x: Any, patterns: Any, answers: dict[str, Any], unit: str) -> list[Panel]:
    """One sequence (T, ...), each head's attention (layers, H, T) from its end, and the answers."""
    heads = [f"{layer}.{head}" for layer, head in np.ndindex(patterns.shape[:2])]
    tokens = x.tolist() if x.ndim == 1 and len(x) <= 100 else []
    left = matrix(
        "attention",
        np.concatenate(patterns),
        says="Where does each head look from the last position?",
        xlabel="the sequence's tokens" if tokens else "position",
        ylabel="layer.head",
        unit="attention",
    )
    right = chart("prediction", answers, "What is predicted there?", "answer", unit)
    return [left | Panel(xticks=tokens, yticks=heads, span=2), right]


def whole_patterns(x: Any, patterns: Any) -> list[Panel]:
    """One sequence of tokens (T,), and a panel for each head's attention (layers, H, T, S)."""
    tokens = x.tolist() if len(x) <= 100 else []
    panels = []
    for layer, head in np.ndindex(patterns.shape[:2]):
        name = f"head {layer}.{head}"
        says = f"Where {name} looks from each token"
        panel = matrix(name, patterns[layer, head], says, "token attended to", "token attending")
        panels.append(panel | Panel(unit="attention", xticks=tokens, yticks=tokens))
    return panels


def name_of_positions(part: Any) -> str:
    return f"position {part[0]}" if len(part) == 1 else f"positions {part[0]}-{part[-1]}"


def patch(by_part: Mapping[str, Any], shot: int) -> list[Panel]:
    """probe.patch's effects (layers, parts), by the name of the part that a twin changes."""
    names = [textwrap.fill(name, 10) for name in by_part]
    panels = []
    for name, effects in by_part.items():
        says = f"If a twin changes {name},\nwhere does that act on shot {shot}?"
        if np.isnan(effects).all():
            says = f"Changing {name}\ndoes not move the answer"
        panel = matrix(name, effects, says, "the stream is patched at", "after layer", "effect")
        panels.append(panel | Panel(xticks=names, yticks=list(range(len(effects))), limits=(-1, 1)))
    return panels


def trace(parts: Mapping[str, Any], shot: int) -> list[Panel]:
    """probe.trace's parts, by name: when each decides, and then a panel for what carries each."""
    moving = {name: part for name, part in parts.items() if part.moves_the_answer}
    says = f"After which layer does each part decide the answer (shot {shot})?"
    still = [name for name in parts if name not in moving]
    if still:
        says += f"\nChanging {' or '.join(still)} does not move the answer."
    series = {name: [_by_shot(part.streams.tolist())] for name, part in moving.items()}
    unit = "effect of the stream at the answer"
    arrival = Panel(kind="lines", title="arrival", says=says, xlabel="after layer", ylabel=unit)
    looks = zip(moving, cycle(COLOURS), cycle(["-", "--", ":"]))  # Two curves often coincide.
    styles = {name: dict(color=colour, ls=dash) for name, colour, dash in looks}
    panels = [arrival | Panel(series=series, styles=styles)]
    for name, part in moving.items():
        says = f"What carries {name}?\n(patched at all positions)"
        panel = matrix(name, part.writers, says, "", "layer", "effect")
        layers = list(range(len(part.streams)))
        panel |= Panel(xticks=part.writer_names, yticks=layers, limits=(-1, 1))
        # The last token stands at the answer's position already, so nothing has to bring it.
        panels.append(panel | Panel(detail=name == "the last token"))
    return panels


# Arranging panels --------------------------------------------------------------------------------


def story(panels: list[Panel]) -> list[list[Panel]]:
    """One row of the three or four panels that say most. The others follow as details."""
    parents = sorted(p["ylabel"] for p in panels if p["ylabel"].startswith("top head on parent"))
    favourites = ["loss", *parents[-1:], "top head on the matches", "zero shot", "relative loss"]

    def rank(panel: Panel) -> int:
        """The favourites have the ranks below 5."""
        if "run" in panel:  # It shows only one of the runs.
            return 8
        if panel["xlabel"] == "shot":
            return 5 if panel["ylabel"] == "accuracy" else 7
        return favourites.index(panel["ylabel"]) if panel["ylabel"] in favourites else 6

    ranked = sorted(panels, key=rank)
    has_four_favourites = sum(rank(panel) < 5 for panel in panels) >= 4
    count = 4 if has_four_favourites else 3
    return [ranked[:count], *grid(details(ranked[count:]))]


def grid(panels: list[Panel], columns: int = 3) -> list[list[Panel]]:
    return [panels[i : i + columns] for i in range(0, len(panels), columns)]


def details(panels: list[Panel]) -> list[Panel]:
    return [panel | Panel(detail=True) for panel in panels]


def _main(rows: list[list[Panel]]) -> list[list[Panel]]:
    """What is drawn. Rows of one panel join up, and none is left too long to read on a slide."""
    kept = []
    for row in rows:
        kept.append([panel for panel in row if not panel.get("detail")])
    kept = [row for row in kept if row]
    if all(_width(row) == 1 for row in kept):
        kept = [list(chain(*kept))]
    short_rows = []
    for row in kept:
        short_rows += grid(row) if len(row) > 4 else [row]
    return short_rows


def titled(name: str, panels: list[Panel]) -> list[Panel]:
    """The panels, marked as those of one model."""
    marked = []
    for panel in panels:
        title = f"{name}\n{panel.get('title', '')}".strip()
        marked.append(panel | Panel(run=name, title=title))
    return marked


def pick(panels: list[Panel], patterns: str) -> list[Panel]:
    """The panels whose y label or title fits any of some patterns, such as "loss,*QK*"."""
    picked = []
    for pattern in re.split(r"\s*,\s*", patterns.strip("' ")):
        found = [p for p in panels if fnmatch.filter([p["ylabel"], p.get("title", "")], pattern)]
        if not found:
            labels = ", ".join(dict.fromkeys(panel["ylabel"] for panel in panels))
            raise UserError(f"--only {pattern} fits no panel's title, and none of: {labels}")
        picked += [panel | Panel(detail=False) for panel in found]
    return picked


@cli.script
def main(argv: list[str]) -> None:
    parser = cli.Parser("Draw training curves, or saved results.", argv, "RUN... [flags]")
    parser.add_argument("paths", nargs="+", type=cli.user_path, help="run folders or .json results")
    parser.add_argument("--out", type=figure_path, help="[beside one input, else curves.png]")
    parser.add_argument("--all", action="store_true", help="draw every panel, and not only a few")
    parser.add_argument("--only", action="append", help="y labels or titles, as in loss,*QK*")
    args = parser.parse_args(argv)
    paths = cli.expanded(args.paths)
    results = [path for path in paths if path.suffix.lower() == ".json"]
    folders = [path for path in paths if path not in results]

    rows = training(*folders) if folders else []
    for path in results:
        rows += read_panels(path)
    if args.only or args.all:
        patterns = ",".join(args.only or ["*"])
        rows = grid(pick(list(chain(*rows)), patterns))

    out = Path("curves.png")
    if args.out:
        out = args.out
    elif len(paths) == 1:
        out = results[0].with_suffix(".png") if results else folders[0] / "curves.png"
    # Some of a file's panels must not take the place of all its numbers.
    beside_an_input = out.with_suffix(".json").resolve() in [path.resolve() for path in results]
    save(rows, out, numbers=not beside_an_input)


if __name__ == "__main__":
    main()
