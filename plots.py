"""Numbers to figures. No result is computed here, and torch is not needed.

    python plots.py runs/markov-n3 runs/markov-n3-from-ckpt     # training curves, side by side
    python plots.py runs/markov-n3 --all                        # every metric, and not only a few
    python plots.py compare.json --only loss,kl --out slide.pdf # from a command's saved numbers

A figure is a list of rows of panels. A panel is a dict with a "kind", the data that the function
of that kind reads, an "xlabel" and a "ylabel". It "says" in words what it shows, of which "run";
its short "title" is for --only. It may have "limits" on its values, and "borders" between "blocks".
A "detail" is saved with the others, and drawn only under --all or --only.
"""

import builtins
import fnmatch
import io
import json
import re
import tempfile
import textwrap
from collections import defaultdict
from collections.abc import Collection
from itertools import chain, cycle
from pathlib import Path
from typing import Any

import numpy as np
from matplotlib import colormaps
from matplotlib.animation import PillowWriter
from matplotlib.axes import Axes
from matplotlib.colors import to_hex
from matplotlib.figure import Figure  # not pyplot, which would look for a display
from matplotlib.ticker import MaxNLocator

from nanoicl import cli, files, logs
from nanoicl.cli import UserError, say
from nanoicl.logs import Log, metrics

Panel = dict[str, Any]
Styles = dict[str, dict[str, Any]]  # by name, so that a series looks the same in every panel
# Okabe and Ito's palette, which colour-blind readers can tell apart.
COLOURS = ["#0072B2", "#D55E00", "#009E73", "#CC79A7", "#E69F00", "#56B4E9", "#000000"]
NULLS = dict(ideal="--", chance=":", majority=":", shuffled="-.", untrained="--", random=":")
NULLS |= dict(ingredients="-")  # the one to beat, which is drawn thick
GREY, DPI = "0.45", 160


# The kinds of panel ------------------------------------------------------------------------------


def lines(ax: Axes, panel: Panel, styles: Styles) -> None:
    """Each of the "series" has an (x, y) per seed: a thin line each, and a thick median."""
    for name, seeds in panel["series"].items():
        x = np.unique(np.concatenate([xs for xs, _ in seeds]))
        y = np.ma.masked_invalid([np.interp(x, xs, ys, np.nan, np.nan) for xs, ys in seeds])
        label = f"{name} ({len(seeds)} seeds)" if len(seeds) > 1 else name
        marker = "o" * (len(x) == 1 or (len(x) < 10 and styles[name]["color"] != GREY))
        ax.plot(x, np.ma.median(y, 0), marker=marker, label=label, **styles[name])
        low, high = _interval(panel, name, np.ma.median(y, 0))
        low, high = (y.min(0), y.max(0)) if len(seeds) > 10 else (low, high)  # too many to draw
        ax.fill_between(x, low, high, color=styles[name]["color"], alpha=0.2, lw=0)
        for xs, ys in seeds if 1 < len(seeds) <= 10 else []:
            ax.plot(xs, ys, marker="." * (len(xs) == 1), alpha=0.5, **_thin(styles[name], 0.6))
        if (x % 1 == 0).all():
            ax.xaxis.set_major_locator(MaxNLocator(5, integer=True, min_n_ticks=1))
    for name, level in panel.get("levels", {}).items():
        ax.axhline(level, color="0.4", ls="--" if name.startswith("ideal") else ":", lw=1)
        side: Any = dict(ha="right", va="top" if name.startswith(("ideal", "uni")) else "bottom")
        ax.text(0.99, level, _literal(name), transform=ax.get_yaxis_transform(), size=9, **side)
    for border in panel.get("borders", []):
        ax.axvline(border, color="0.7", lw=1, zorder=0)
    if panel.get("early") or "now" in panel:  # most happens early, so spread that out
        ax.set_xscale("symlog", linthresh=1, linscale=0.3)
        ax.xaxis.set_major_formatter("{x:,.0f}")
        ax.set_xlim(left=0)
    if panel.get("log"):
        ax.set_yscale("log")
        ax.yaxis.set_major_formatter("{x:,.0f}")
    if "now" in panel:  # a frame of an animation
        ax.axvline(panel["now"], color=COLOURS[1], lw=2)
    ax.margins(y=0.1)
    if panel["series"] and not any(
        np.any(y) for seeds in panel["series"].values() for _, y in seeds
    ):
        ax.update_datalim([(ax.dataLim.x0, 1)])  # a count that is 0 everywhere
    if "limits" in panel:
        ax.set_ylim(panel["limits"])


def dots(ax: Axes, panel: Panel, styles: Styles) -> None:
    """Each of the "series" has a list of values, one for a seed, at each of the "xticks"."""
    ticks = panel["xticks"]
    # A line joins the numbers, but not 0, which often means "off".
    joined = [i for i, tick in enumerate(ticks) if type(tick) in (int, float) and tick]
    for shift, (name, groups) in enumerate(panel["series"].items()):
        x = np.arange(len(ticks)) + 0.06 * (shift - (len(panel["series"]) - 1) / 2)
        medians = np.array([np.median(values) if len(values) else np.nan for values in groups])
        each = np.repeat(x, list(map(len, groups))), np.concatenate(groups)
        if name in panel.get("references", []):
            ax.plot(x, medians, marker="_", label=name, **_thin(styles[name], 1))
        else:
            ax.plot(x[joined], medians[joined], **_thin(styles[name], 1))
            ax.plot(*each, "o", color=styles[name]["color"], alpha=0.7, label=name)
    lines(ax, panel | {"series": {}}, styles)  # the levels and the limits
    ax.set_xticks(range(len(ticks)), map(_literal, ticks))
    ax.set_xlim(-0.5, len(ticks) - 0.5)


def histogram(ax: Axes, panel: Panel, styles: Styles) -> None:
    """Each of the "series" is a list of values."""
    bins = np.histogram_bin_edges(np.concatenate(list(panel["series"].values())), 50).tolist()
    for name, values in panel["series"].items():
        label = name if len(panel["series"]) > 1 else None
        ax.hist(values, bins, histtype="step", log=True, label=label, **styles[name])


def bars(ax: Axes, panel: Panel, styles: Styles) -> None:
    """Each of the "series" has a height for each class."""
    width = 0.8 / len(panel["series"])
    for i, (name, heights) in enumerate(panel["series"].items()):
        x = np.arange(len(heights)) - 0.4 + (i + 0.5) * width
        error = abs(np.subtract(_interval(panel, name, np.asarray(heights)), heights))
        colour = styles[name]["color"]
        drawn = ax.bar(
            x, heights, width, yerr=error if error.any() else None, label=name, fc=colour
        )
        if len(heights) <= 5:
            ax.bar_label(drawn, fmt="%.2f")
    ax.set_xticks(range(0, len(heights), 1 + len(heights) // 11) if len(heights) > 1 else [])
    if "xticks" in panel:
        ax.set_xticks(range(len(heights)), map(_literal, panel["xticks"]))
    ax.margins(y=0.1)
    ax.set_ylim(panel.get("limits"))


def heatmap(ax: Axes, panel: Panel, styles: Styles) -> None:
    """A matrix of "values" in some "unit", perhaps with an "extent", "xticks" and "yticks"."""
    values, extent = np.asarray(panel["values"], dtype=float), panel.get("extent")
    low, high = panel.get("limits") or _range(values)
    colours = "RdBu_r" if low is not None and low < 0 else "cividis"
    image = ax.imshow(values, colours, aspect="auto", vmin=low, vmax=high, extent=extent)
    ax.figure.colorbar(image, ax=ax, label=_literal(panel.get("unit", "")), aspect=30)
    for (i, j), value in np.ndenumerate(values if values.size <= 64 and not extent else []):
        ink = "black" if np.mean(image.to_rgba(np.array(value))[:3]) > 0.55 else "white"
        ax.text(j, i, "" if np.isnan(value) else f"{value:.2f}", ha="center", va="center", c=ink)
    for border in panel.get("borders", []):
        ax.axvline(border, color="white", lw=0.6)
        if values.shape[0] == values.shape[1]:  # then the rows are positions too
            ax.axhline(border, color="white", lw=0.6)
    for key, axis, count in zip("yx", (ax.yaxis, ax.xaxis), values.shape, strict=True):
        axis.set_major_locator(MaxNLocator(5, integer=True, min_n_ticks=1))
        if len(ticks := panel.get(f"{key}ticks", [])) == count:
            axis.set_ticks(range(count), map(_literal, ticks), size=min(10, 430 / count))
            axis.set_tick_params(rotation=90 * (sum(len(str(tick)) for tick in ticks) > 60))


KINDS = {"lines": lines, "dots": dots, "histogram": histogram, "bars": bars, "heatmap": heatmap}


def _thin(style: dict[str, Any], width: float) -> dict[str, Any]:
    return style | {"lw": width}


def _interval(panel: Panel, name: str, middle: Any) -> Any:
    """A series' low and high ends: from its "intervals", or from even "margins" on both sides."""
    margin = np.array(panel.get("margins", {}).get(name, 0))
    return panel.get("intervals", {}).get(name, (middle - margin, middle + margin))


def _range(*matrices: Any) -> tuple[Any, Any]:
    """The limits of a colour scale. If the values have signs, 0 is in the middle."""
    values = np.concatenate([np.ravel(matrix) for matrix in matrices]).astype(float)
    if not len(finite := values[np.isfinite(values)]):
        return None, None
    top = abs(finite).max()
    return (-top, top) if finite.min() < 0 else (finite.min(), top)


def _literal(text: Any) -> str:
    return str(text).replace("$", r"\$")  # or matplotlib would read a$b$ as mathematics


# Drawing -----------------------------------------------------------------------------------------


def _styles(panels: list[Panel]) -> Styles:
    """Nulls are grey, and the other series take the colours in turn."""
    references = {name for panel in panels for name in panel.get("references", [])}
    styles: Styles = {k: v for panel in panels for k, v in panel.get("styles", {}).items()}
    turns = ((ls, colour) for ls in cycle(["-", "--", ":", "-."]) for colour in COLOURS)
    for name in dict.fromkeys(name for panel in panels for name in panel.get("series", [])):
        if dash := NULLS.get(name.partition(" ")[0], "-." * (name in references)):
            styles[name] = dict(color=GREY, ls=dash, zorder=3, lw=3 if dash == "-" else 1.3)
        elif name not in styles:
            styles[name] = dict(zip(("ls", "color"), next(turns), strict=True))
    return styles


def figure(rows: list[list[Panel]], onto: Figure | None = None) -> Figure:
    """The panels, drawn. A panel with a "span" is that many times as wide."""
    panels = [panel for row in rows for panel in row]
    styles, width = _styles(panels), max(sum(p.get("span", 1) for p in row) for row in rows)
    if len(panels) > 200:
        raise UserError(f"the limit is 200 panels in a figure, not {len(panels)}: ask for fewer")
    alone = {name for p in panels if len(p.get("series", [])) == 1 for name in p["series"]}
    keys = sum(0.2 * max(len(panel.get("series", [])) for panel in row) for row in rows if row)
    sheet = onto or Figure((4.1 * width, 3.3 * len(rows) + keys / 2), layout="constrained")
    cells, scales = sheet.add_gridspec(len(rows), width, wspace=0.06), dict[str, Axes]()
    for i, row in enumerate(rows):
        start = 0
        for panel in row:
            span = panel.get("span", 1)
            ax, start = sheet.add_subplot(cells[i, start : start + span]), start + span
            scale = f"{panel['ylabel']} {panel.get('levels')} {panel.get('limits')}"
            if panel["kind"] == "lines" and scales.setdefault(scale, ax) is not ax:
                ax.sharey(scales[scale])  # curves of one quantity share a scale, to be compared
            if unit := panel.get("unit"):  # and so do matrices
                alike = [other["values"] for other in panels if other.get("unit") == unit]
                panel = {"limits": _range(*alike)} | panel
            KINDS[panel["kind"]](ax, panel, styles)
            series = panel.get("series", {})  # one line needs no key, unless others are named
            _label(ax, panel, len(series) > 1 or len(alone - {*series}) > 0 or _has_seeds(panel))
    return sheet


def _has_seeds(panel: Panel) -> bool:
    return panel["kind"] == "lines" and any(len(seeds) > 1 for seeds in panel["series"].values())


def _label(ax: Axes, panel: Panel, keyed: bool) -> None:
    run, title = _whose(panel)
    heading = [part for part in (run, *panel.get("says", title).split("\n")) if part]
    wrapped = [textwrap.fill(_literal(part), 42 * panel.get("span", 1)) for part in heading]
    ax.set_title("\n".join(wrapped), size=11)
    ax.set(xlabel=_literal(panel.get("xlabel", "")), ylabel=_literal(panel["ylabel"]))
    if len(names := panel.get("blocks", [])) == len(panel.get("borders", [])) + 1:
        edges = np.array([ax.get_xlim()[0], *panel.get("borders", []), ax.get_xlim()[1]])
        top = ax.secondary_xaxis("top")
        top.set_xticks((edges[1:] + edges[:-1]) / 2, list(map(_literal, names)))
        top.tick_params(length=0)
    drawn: list[Any] = [*ax.containers, *ax.lines, *ax.patches]
    names = panel.get("series", [])
    labelled = [d for d in drawn if re.sub(r" \(\d+ seeds\)$", "", str(d.get_label())) in names]
    labels = [textwrap.fill(_literal(d.get_label()), 48) for d in labelled]
    if labels and keyed:
        columns = max(1, 48 * panel.get("span", 1) // (7 + max(map(len, labels))))
        place: Any = dict(loc="upper center", bbox_to_anchor=(0.5, 0), borderaxespad=3.6)
        place |= dict(ncols=columns, frameon=False, fontsize=9, columnspacing=1, handlelength=3)
        key = ax.legend(labelled, ["-"] * len(labels), **place)
        for text, label in zip(key.texts, labels, strict=True):
            text.set_text(label)  # afterwards, since a legend drops a name that starts with _


def show(rows: list[list[Panel]], sheet: Figure | None = None) -> None:
    """In a notebook, draw the panels below the cell. Elsewhere, use `save`."""
    if display := getattr(builtins, "display", None):
        (sheet or figure(_main(rows))).savefig(png := io.BytesIO(), dpi=80)
        display({"image/png": png.getvalue()}, raw=True)


def save(rows: list[list[Panel]], path: str | Path, numbers: bool = True) -> None:
    """Draw a figure, and keep its numbers beside it. That also marks the figure as ours."""
    beside = (path := figure_path(path)).with_suffix(".json")
    draw(_main(rows), path, ours=beside.exists())
    if numbers:
        text = json.dumps({"format": 1, "panels": rows}, default=lambda array: array.tolist())
        files.write(beside, text.encode())


def draw(rows: list[list[Panel]], path: Path, ours: bool = True) -> None:
    """A file of that name is replaced if it is `ours`, and else set aside."""
    sheet, image = figure(rows), io.BytesIO()
    sheet.savefig(image, format=path.suffix[1:], dpi=min(DPI, 8000 / max(sheet.get_size_inches())))
    (files.write if ours else files.replace)(path, image.getvalue())
    show(rows, sheet)
    say(f"Drew {path}")


def animate(frames: list[list[list[Panel]]], path: Path) -> None:
    """A GIF of some figures, which rests on the last. All use the last one's colour scales."""
    sheet, writer = figure(frames[-1]), PillowWriter(fps=3)
    sheet.draw_without_rendering()
    places = [ax.get_position() for ax in sheet.axes]
    with tempfile.TemporaryDirectory() as folder:
        with writer.saving(sheet, gif := Path(folder, "frames.gif"), dpi=100):
            for rows in frames + frames[-1:] * 5:
                for panel, end in zip(chain(*rows), chain(*frames[-1]), strict=True):
                    if "values" in end:
                        panel["limits"] = _range(end["values"])
                sheet.clear()
                sheet.set_layout_engine("none")  # so that nothing jumps between frames
                for ax, place in zip(figure(rows, sheet).axes, places, strict=True):
                    ax.set_position(place)
                writer.grab_frame()
        files.replace(path, gif.read_bytes())
    say(f"Drew {path}")


def figure_path(text: str | Path, suffixes: str = ".png .pdf .svg .jpg .jpeg .eps") -> Path:
    """Check an --out before any work: a known format, with no stranger's .json beside it."""
    path = cli.user_path(text)
    path = path if path.suffix else Path(f"{path}.png")
    if path.suffix.lower() not in suffixes.split():
        raise UserError(f"{path} must end in one of {suffixes}")
    if path.with_suffix(".json").exists() and path.suffix.lower() not in (".csv", ".gif"):
        with cli.advice(f"choose another name than {path}", UserError):
            read_panels(path.with_suffix(".json"))
    return path


def read_panels(path: Path) -> list[list[Panel]]:
    try:
        rows = json.loads(path.read_text("utf-8-sig"))["panels"]
        if any(rows) and all(panel["kind"] in KINDS for row in rows for panel in row):
            return rows
    except (ValueError, KeyError, TypeError):
        pass
    raise UserError(f"{path} does not hold a figure's numbers")


# Numbers to panels -------------------------------------------------------------------------------


def matrix(
    title: str,
    values: Any,
    says: str,
    xlabel: str = "position attended to",
    ylabel: str = "position attending",
    unit: str = "",
) -> Panel:
    labels = dict(title=title, says=says, xlabel=xlabel, ylabel=ylabel, unit=unit)
    return dict(kind="heatmap", values=np.asarray(values), **labels)


def chart(title: str, series: dict[str, Any], says: str, xlabel: str, ylabel: str) -> Panel:
    return dict(kind="bars", title=title, series=series, says=says, xlabel=xlabel, ylabel=ylabel)


def curves(runs: dict[str, list[Log]]) -> list[Panel]:
    """A panel for every metric in the logs, with a line for each run and its seeds."""
    panels: dict[tuple[str, str], Panel] = {}

    def panel(ylabel: str, xlabel: str = "updates", when: str = "during training") -> Panel:
        head = ylabel.partition("top head on ")[2]
        says = f"Does a head find {head}?" if head else f"{named(ylabel)} {when}"
        new: Panel = dict(kind="lines", xlabel=xlabel, ylabel=ylabel, series=defaultdict(list))
        new |= dict(limits=(-0.05, 1.05)) if head else {}  # or a small rise would look like a find
        return panels.setdefault((ylabel, xlabel), new | dict(says=says, levels={}))

    for name, log in [(name, log) for name, seeds in runs.items() for log in seeds]:
        for key, values in metrics(log).items():
            panel(key)["series"][name].append(([row["step"] for row in log], values))
            panel(key)["early"] = bool(_references(log))  # many answers teach a model quickly
        for key, last in log[-1].items():
            if key.endswith("_by_shot") and not _references(log):
                shots = panel(key.removesuffix("_by_shot"), "shot", "at each shot, in the end")
                shots["series"][name].append(_by_shot(last))
        simpler = [*_references(log)][1:] if "ideal" in _references(log) else []
        for key, level in logs.levels(log).items():
            key = simpler[0] if key == "simpler" and len(simpler) == 1 else key
            panel("loss")["levels"][f"{key} {level:.3f}"] = level
        for key, level in logs.best_heads(log[-1], "uniform_on_{}").items():
            panel(key)["levels"][f"uniform attention {level:.2f}"] = level
    each = [
        titled(name, while_training(log) if _references(log) else order_of_learning(log))
        for name, (log, *_) in runs.items()
    ]
    return [*in_context(runs), *panels.values(), *chain(*each)]


def named(metric: str) -> str:
    """A metric in plain words, to begin a title."""
    plain = {"kl": "distance from the ideal (KL)", "cosine": "likeness to the ideal (cosine)"}
    plain |= {"zero shot": "zero-shot accuracy", "last shot": "accuracy of the last answer"}
    return f"The {plain.get(metric, metric).replace('train ', 'training split: ')}"


def story(panels: list[Panel]) -> list[list[Panel]]:
    """One row of the three or four panels that say most. The others follow as details."""
    parents = sorted(p["ylabel"] for p in panels if p["ylabel"].startswith("top head on parent"))
    first = ["loss", *parents[-1:], "top head on the matches", "zero shot", "relative loss"]

    def rank(panel: Panel) -> int:
        if "run" in panel:  # of one run alone
            return 9
        if panel["xlabel"] == "shot":
            return 5 if panel["ylabel"] == "accuracy" else 8
        return first.index(panel["ylabel"]) if panel["ylabel"] in first else 6

    ranked = sorted(panels, key=rank)
    count = 4 if sum(rank(panel) < 5 for panel in panels) >= 4 else 3
    return [ranked[:count], *grid(details(ranked[count:]))]


def _by_shot(values: list[float]) -> tuple[list[int], list[float]]:
    return list(range(len(values))), values


def _references(log: Log) -> dict[str, list]:
    """The logged curves of the ideal predictor and of simpler algorithms, as series."""
    named = {key.partition("loss_by_shot_of_")[2]: value for key, value in log[-1].items()}
    return {name: [_by_shot(values)] for name, values in named.items() if name}


def by_examples(panel: Panel, early: Collection[str] = ()) -> Panel:
    """A panel of losses by shot. The `early` ones, which can be wild, do not set its scale."""
    settled = [seeds for name, seeds in panel["series"].items() if name not in early]
    top = 1.25 * max(np.nanmax(y) for seeds in settled for _, y in seeds)
    labels = dict(xlabel="examples in the context", says="Does the loss fall as the context grows?")
    return panel | dict(kind="lines", ylabel="loss", limits=(-0.03 * top, top), **labels)


def in_context(runs: dict[str, list[Log]]) -> list[Panel]:
    """In-context learning itself: the loss after each number of examples. One panel for a task."""
    panels: dict[str, Panel] = {}
    for name, seeds in runs.items():
        if references := _references(seeds[0]):
            new = dict(title="in context", series=dict(references))
            new |= dict(references=list(references))
            panel = panels.setdefault(str(references), new)
            panel["series"][name] = [_by_shot(log[-1]["loss_by_shot"]) for log in seeds]
    return list(map(by_examples, panels.values()))


def while_training(log: Log) -> list[Panel]:
    """That curve at up to six evaluations, most of them early, from light to dark."""
    references = _references(log)
    rows = [log[i - 1] for i in np.unique(np.geomspace(1, len(log), 6).round().astype(int))]
    series = {f"{row['step']:,} updates": [_by_shot(row["loss_by_shot"])] for row in rows}
    shades = colormaps["YlGnBu"](np.linspace(1, 0.3, len(series))[::-1])
    styles = {name: {"color": to_hex(shade)} for name, shade in zip(series, shades, strict=True)}
    panel: Panel = dict(
        title="in training", series=series | references, references=list(references)
    )
    panel = by_examples(panel, early=list(series)[:-1])
    return [panel | dict(styles=styles, says="How the loss by examples changes in training")]


def sweep(setting: str, runs: dict[Any, list[Log]]) -> list[Panel]:
    """Each metric's last value against one setting, on both splits, with a dot for each seed."""
    ticks = sorted(
        runs, key=lambda value: (1, value) if isinstance(value, str) else (0, value or 0)
    )
    finals = [[log[-1] | _last(metrics(log)) for log in runs[tick]] for tick in ticks]
    names = dict.fromkeys(name for seeds in runs.values() for log in seeds for name in metrics(log))
    panels = []
    for name in [name for name in names if not name.startswith("train ")]:
        key = name.replace(" ", "_")
        sources = dict(
            test=name, train=f"train_{key}", ideal=f"ideal_{key}", chance=f"chance_{key}"
        )
        series = {
            label: [[row[source] for row in seeds if source in row] for seeds in finals]
            for label, source in sources.items()
            if any(source in row for seeds in finals for row in seeds)
        }
        labels = dict(xlabel=setting, ylabel=name, says=f"{named(name)} in the end")
        panel = dict(
            kind="dots", series=series, xticks=ticks, references=["ideal", "chance", "uniform"]
        )
        uniform = [logs.best_heads(seeds[0], "uniform_on_{}").get(name) for seeds in finals]
        if None not in uniform:
            series["uniform"] = [[level] for level in uniform]
        panels.append(panel | labels)
    return panels


def _last(columns: dict[str, Any]) -> dict[str, float]:
    return {name: float(column[-1]) for name, column in columns.items()}


def by_depth(title: str, means: dict, intervals: dict, says: str, ylabel: str) -> Panel:
    """One shot's probes: a line through the layers, and a flat one for each null."""
    layers = [name for name in means if name.startswith("layer ")]
    series = {"probe": [_by_shot([float(means[name][0]) for name in layers])]}
    for name in list(means)[len(layers) :]:
        series[name] = [_by_shot([float(means[name][0])] * len(layers))]
    band = {"probe": np.hstack([intervals[name] for name in layers])}
    labels = dict(title=title, says=says, xlabel="after layer", ylabel=ylabel)
    return dict(kind="lines", series=series, intervals=band, **labels)


def training(*runs: Any) -> list[list[Panel]]:
    """The curves of some runs or run folders, with the seeds of one run on one line."""
    found = logs.group([Path(getattr(run, "path", run)) for run in runs])
    return story(curves({line.name: line.logs for line in found}))


def order_of_learning(log: Log) -> list[Panel]:
    """The loss of every shot along one run, as in Figs. 7 and 8 of Curricula."""
    if "loss_by_shot" not in log[0]:
        return []
    steps, losses = [row["step"] for row in log], np.array([row["loss_by_shot"] for row in log]).T
    evenly = np.linspace(0, steps[-1], 100)  # as the evaluations are not
    values = np.array([np.interp(evenly, steps, each) for each in losses])
    panel = matrix("loss by shot", values, "When is each shot learned?", "updates", "shot", "loss")
    return [panel | dict(limits=(0, None), extent=[0, max(steps[-1], 1), len(values) - 0.5, -0.5])]


def matches(circuit: dict[str, Any]) -> list[Panel]:
    """probe.induction's composed matrices, one for each parent."""
    panels, match = [], np.asarray(circuit["match"])[:, np.asarray(circuit["matchers"])]
    for k, heads in enumerate(match):
        parent = f"parent {k + 1}" if len(match) > 1 else "parent"
        query = f"the token {k} before the last" if k else "the last token, which asks"
        says = f"How layer {circuit['match_layer']} scores a position by its {parent}"
        axes = f"the token of a position's {parent}", query, "mean score of the heads"
        panels.append(matrix(f"match {k + 1}", heads.mean(0), says, *axes))
    return panels


def induction(patterns: Any, circuit: dict[str, Any]) -> list[list[Panel]]:
    """probe.induction's circuit, from left to right: a row for each parent, and the votes once.

    `patterns` is the mean attention of every layer, or of the first if the copies are there.
    """
    c, patterns = {key: np.asarray(v) for key, v in circuit.items()}, np.asarray(patterns)
    if patterns.ndim == 3 and c["copy_layers"].any():
        raise UserError("the copying head is not in layer 0: give the patterns of every layer")
    rows, patterns = [], patterns.reshape(-1, *patterns.shape[-3:])
    for k, match in enumerate(matches(c)):
        parent = f"parent {k + 1}" if len(c["copiers"]) > 1 else "parent"
        layer, head = c["copy_layers"][k], c["copiers"][k]
        says = "1. Copy:" if c["has_copy"][k] else "1. No copying head: at best,"
        says += f" head {layer}.{head} gives {c['on_parents'][k]:.0%} of its attention to a"
        says += f" position's {parent}\n(uniform: {c['uniform_on_parents'][k]:.0%})"
        axes = "position attended to (the first 12)", "position attending", "mean attention"
        first = matrix(f"parent {k + 1}", patterns[layer, head, :12, :12], says, *axes)
        says = "2. Match:" if c["has_match"] else "2. No match:"
        says += f" head {c['match_layer']}.{c['found'].argmax()} gives {c['found'].max():.0%} to"
        says += f" positions whose parents are the query (uniform: {c['uniform']:.0%})"
        rows.append([first, match | dict(says=says)])
    says = "3. Vote: each" if c["has_vote"] else "3. No vote: not every"
    says += f" token that layer {c['match_layer']} attends to raises its own logit most"
    axes = "the token predicted", "the token attended to", "added to the logit"
    rows[0].append(matrix("votes", c["votes"][c["matchers"]].sum(0), says, *axes))
    return rows


def look(x: Any, patterns: Any, answers: dict[str, Any], unit: str) -> list[Panel]:
    """One sequence (T, ...), each head's attention (layers, H, T) from its end, and the answers."""
    heads = [f"{layer}.{head}" for layer, head in np.ndindex(patterns.shape[:2])]
    tokens = x.tolist() if x.ndim == 1 and len(x) <= 100 else []
    axes = "the sequence's tokens" if tokens else "position", "layer.head", "attention"
    says = "Where does each head look from the last position?"
    left = matrix("attention", np.concatenate(np.asarray(patterns)), says, *axes)
    right = chart("prediction", answers, "What is predicted there?", "answer", unit)
    return [left | dict(xticks=tokens, yticks=heads, span=2), right]


# Arranging panels --------------------------------------------------------------------------------


def grid(panels: list[Panel], columns: int = 3) -> list[list[Panel]]:
    return [panels[i : i + columns] for i in range(0, len(panels), columns)]


def details(panels: list[Panel]) -> list[Panel]:
    return [panel | {"detail": True} for panel in panels]


def _main(rows: list[list[Panel]]) -> list[list[Panel]]:
    """What is drawn. Rows of one panel join up, and none is left too long to read on a slide."""
    rows = [kept for row in rows if (kept := [panel for panel in row if not panel.get("detail")])]
    if all(len(row) == 1 and row[0].get("span", 1) == 1 for row in rows):
        rows = [list(chain(*rows))]
    return [part for row in rows for part in (grid(row) if len(row) > 4 else [row])]


def titled(name: str, panels: list[Panel]) -> list[Panel]:
    """The panels, marked as those of one model."""
    return [p | {"run": name, "title": f"{name}\n{p.get('title', '')}".strip()} for p in panels]


def _whose(panel: Panel) -> tuple[str, str]:
    """A panel's run and its own title. The oldest saved figures have the run only in the title."""
    name, both, title = panel.get("title", "").partition("\n")
    return (panel.get("run", name), title) if both or "run" in panel else ("", name)


def pick(panels: list[Panel], patterns: str) -> list[Panel]:
    """The panels whose y label or title fits any of some patterns, such as "loss,*QK*"."""
    picked = []
    for pattern in re.split(r"\s*,\s*", patterns.strip("' ")):
        found = [p for p in panels if fnmatch.filter([p["ylabel"], p.get("title", "")], pattern)]
        if not found:
            labels = ", ".join(dict.fromkeys(panel["ylabel"] for panel in panels))
            raise UserError(f"--only {pattern} fits no panel's title, and none of: {labels}")
        picked += [panel | {"detail": False} for panel in found]
    return picked


@cli.script
def main(argv: list[str]) -> None:
    parser = cli.Parser("Draw training curves, or saved results.", argv, "RUN... [flags]")
    parser.add_argument("paths", nargs="+", type=cli.user_path, help="run folders or .json results")
    parser.add_argument("--out", type=figure_path, help="[beside one input, else curves.png]")
    parser.add_argument("--all", action="store_true", help="draw every panel, and not only a few")
    parser.add_argument("--only", action="append", help="y labels or titles, as in loss,*QK*")
    parser.add_argument("--columns", type=int, choices=range(1, 5), help="panels in a row")
    args = parser.parse_args(argv)
    paths = cli.expanded(args.paths)
    results = [path for path in paths if path.suffix.lower() == ".json"]
    folders = [path for path in paths if path not in results]
    rows = training(*folders) if folders else []
    rows += [row for path in results for row in read_panels(path)]
    if args.only or args.all or args.columns:
        panels = list(chain(*(rows if args.only or args.all else _main(rows))))
        rows = grid(pick(panels, ",".join(args.only or ["*"])), args.columns or 3)
    beside = results[0].with_suffix(".png") if results else folders[0] / "curves.png"
    out = args.out or (beside if len(paths) == 1 else Path("curves.png"))
    # Some of a file's panels must not take the place of all its numbers.
    save(rows, out, numbers=out.with_suffix(".json").resolve() not in map(Path.resolve, results))


if __name__ == "__main__":
    main()
