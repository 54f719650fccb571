"""Saved numbers to figures. No result is computed here, and torch is not needed.

    python plots.py runs/markov-n3 runs/markov-n3-from-ckpt     # training curves, side by side
    python plots.py decode.json --out decode.pdf                # what probe.py or transfer.py saved
    python plots.py compare.json --only loss,kl --out slide.pdf # some of its panels

A figure is a list of rows of panels. A panel is a dict with a "kind", a "title", an "xlabel", a
"ylabel", perhaps "limits" on its values and "borders" between blocks, and the data that the
function of that kind reads.
"""

import argparse
import fnmatch
import json
import math
import os
import re
import sys
from collections import defaultdict
from collections.abc import Callable
from pathlib import Path
from typing import Any, NoReturn

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure  # not pyplot, which would look for a display
from matplotlib.ticker import MaxNLocator

Panel = dict[str, Any]
Log = list[dict[str, Any]]  # a row for each evaluation
Styles = dict[str, dict[str, Any]]  # by name, so that a series looks the same in every panel
# Okabe and Ito's palette, which colour-blind readers can tell apart.
COLOURS = ["#0072B2", "#D55E00", "#009E73", "#CC79A7", "#E69F00", "#56B4E9", "#000000"]
NOT_METRICS = ("step", "sequences", "seconds", "chance_loss", "ideal_loss")


def lines(ax: Axes, panel: Panel, styles: Styles) -> None:
    """Each of the "series" has an (x, y) per seed: their median is drawn, their range shaded."""
    for name, seeds in panel["series"].items():
        x = np.unique(np.concatenate([xs for xs, _ in seeds]))
        y = np.ma.masked_invalid([np.interp(x, xs, ys, np.nan, np.nan) for xs, ys in seeds])
        label = f"{name} ({len(seeds)} seeds)" if len(seeds) > 1 else name
        ax.plot(x, np.ma.median(y, 0), marker="o" * (len(x) < 10), label=label, **styles[name])
        ax.fill_between(x, y.min(0), y.max(0), color=styles[name]["color"], alpha=0.2, lw=0)
    levels = []
    for i, (name, level) in enumerate(panel.get("levels", {}).items()):
        dash = ":" if name.startswith("chance") else "--"
        levels.append(ax.axhline(level, color=str(0.2 * (i % 4)), ls=dash, lw=1))
    if levels:
        ax.legend(levels, panel["levels"], fontsize="small", framealpha=0.5)
    for border in panel.get("borders", []):
        ax.axvline(border, color="0.7", lw=1, zorder=0)
    if "limits" in panel:
        ax.set_ylim(panel["limits"])


def histogram(ax: Axes, panel: Panel, styles: Styles) -> None:
    """Each of the "series" is a list of values."""
    bins = np.histogram_bin_edges(np.concatenate(list(panel["series"].values())), 50).tolist()
    for name, values in panel["series"].items():
        label = name if len(panel["series"]) > 1 else None
        ax.hist(values, bins, histtype="step", log=True, lw=1.5, label=label, **styles[name])


def heatmap(ax: Axes, panel: Panel, styles: Styles) -> None:
    """A matrix of "values", perhaps spread over an "extent". A small one has them written in."""
    values, extent = np.asarray(panel["values"]), panel.get("extent")
    low, high = panel.get("limits", (None, None))
    image = ax.imshow(values, cmap="cividis", aspect="auto", vmin=low, vmax=high, extent=extent)
    ax.figure.colorbar(image, ax=ax)
    small = values.size <= 64 and not extent
    for (i, j), value in np.ndenumerate(values if small else []):
        ink = "black" if value > np.mean(image.get_clim()) else "white"
        ax.text(j, i, f"{value:.2f}", ha="center", va="center", color=ink)
    for border in panel.get("borders", []):
        ax.axvline(border, color="white", lw=0.6)
        ax.axhline(border, color="white", lw=0.6)
    for axis in (ax.xaxis, ax.yaxis):
        axis.set_major_locator(MaxNLocator(5, integer=True, min_n_ticks=1))


KINDS = {"lines": lines, "histogram": histogram, "heatmap": heatmap}


def draw(rows: list[list[Panel]], path: Path) -> None:
    names = dict.fromkeys(name for row in rows for panel in row for name in panel.get("series", []))
    styles: Styles = {
        name: dict(color=COLOURS[i % 7], ls=["-", "-.", ":"][i // 7 % 3])
        for i, name in enumerate(names)
    }
    width = max(map(len, rows))
    figure = Figure(figsize=(4.4 * width, 3.5 * len(rows)), layout="constrained")
    scales: dict[str, Axes] = {}  # curves of one quantity share a scale, so that they compare
    for i, row in enumerate(rows):
        for j, panel in enumerate(row):
            ax = figure.add_subplot(len(rows), width, i * width + j + 1)
            scale = f"{panel['ylabel']} {panel.get('levels')} {panel.get('limits')}"
            if panel["kind"] == "lines" and scales.setdefault(scale, ax) is not ax:
                ax.sharey(scales[scale])
            ax.locator_params(axis="x", nbins=6)
            KINDS[panel["kind"]](ax, panel, styles)
            ax.set(**{key: panel.get(key, "") for key in ("title", "xlabel", "ylabel")})
    key = {
        label: line
        for ax in figure.axes
        for line, label in zip(*ax.get_legend_handles_labels(), strict=True)
    }
    if key:
        columns = max(1, 45 * width // (8 + max(map(len, key))))
        figure.legend(key.values(), key, loc="outside lower center", ncols=columns, frameon=False)
        figure.set_figheight(figure.get_figheight() + 0.25 * math.ceil(len(key) / columns))
    done = "Redrew" if path.exists() else "Drew"
    path.parent.mkdir(parents=True, exist_ok=True)
    figure.savefig(path, dpi=100)
    print(done, str(path).encode("ascii", "backslashreplace").decode())


def figure_path(text: str) -> Path:
    """Check an --out before any work: a known format, with no stranger's .json beside it."""
    path = Path(os.path.expanduser(text))
    path = path if path.suffix else Path(f"{path}.png")
    if path.suffix.lower() not in (".png", ".pdf", ".svg"):
        raise argparse.ArgumentTypeError(f"{path} must end in .png, .pdf or .svg")
    if path.with_suffix(".json").exists():
        read_panels(path.with_suffix(".json"))
    return path


def save(rows: list[list[Panel]], path: Path) -> None:
    """Draw a figure, and keep its numbers beside it."""
    draw(rows, path)
    text = json.dumps({"format": 1, "panels": rows}, default=lambda array: array.tolist())
    path.with_suffix(".json").write_text(text)


def grid(panels: list[Panel], columns: int = 3) -> list[list[Panel]]:
    return [panels[i : i + columns] for i in range(0, len(panels), columns)]


def titled(name: str, panels: list[Panel]) -> list[Panel]:
    return [panel | {"title": f"{name}\n{panel.get('title', '')}".strip()} for panel in panels]


def line_names(paths: list[Path]) -> list[str]:
    """What tells these runs apart. Those that differ only in "seed3" and so on share a name."""
    parent = os.path.commonpath([path.resolve().parent for path in paths])
    names = [os.path.relpath(path.resolve(), parent).removesuffix(".pt") for path in paths]
    return [re.sub(r"[-_/\\]?seed\d+", "", name) or "run" for name in names]


def by_name(paths: list[Path], read: Callable[[Path], Any]) -> dict[str, list]:
    """Read each path, and put the seeds of one run together."""
    groups = defaultdict(list)
    for name, path in zip(line_names(paths), paths, strict=True):
        groups[name].append(read(path))
    return groups


def read_log(folder: Path) -> Log:
    """The rows of a run's log, less a last one that is only half written."""
    try:
        texts = (folder / "log.jsonl").read_text("utf-8-sig").strip().split("\n")
        if not texts[-1].endswith("}"):
            texts.pop()
        rows = [json.loads(text) for text in texts]
        if rows and all({"step", "loss"} <= set(row) == set(rows[0]) for row in rows):
            return rows
    except (OSError, ValueError, TypeError):
        pass
    raise OSError(f"{folder} has no readable log.jsonl: name a run folder that train.py made")


def metrics(log: Log) -> dict[str, np.ndarray]:
    """A log's columns of single numbers. Of the heads, the best on each parent stands for all."""
    columns = {key: np.array([row[key] for row in log]) for key in log[0] if key not in NOT_METRICS}
    if "parent_attention" in columns:
        best = columns["parent_attention"].max(1).T
        columns |= {f"top head on parent {k + 1}": share for k, share in enumerate(best)}
    return {key.replace("_", " "): column for key, column in columns.items() if column.ndim == 1}


def curves(runs: dict[str, list[Log]]) -> list[Panel]:
    """A panel for every metric in the logs, with a line for each run and its seeds."""
    panels: dict[tuple[str, str], Panel] = {}

    def panel(ylabel: str, xlabel: str = "updates") -> Panel:
        new = dict(kind="lines", xlabel=xlabel, ylabel=ylabel, series=defaultdict(list), levels={})
        return panels.setdefault((ylabel, xlabel), new)

    for name, seeds in runs.items():
        for log in seeds:
            for key, values in metrics(log).items():
                panel(key)["series"][name].append(([row["step"] for row in log], values))
            for key, last in log[-1].items():
                if key.endswith("_by_shot"):
                    shots = panel(key.removesuffix("_by_shot"), "shot, at the last evaluation")
                    shots["series"][name].append((list(range(len(last))), last))
                elif key in ("chance_loss", "ideal_loss"):
                    panel("loss")["levels"][f"{key.removesuffix('_loss')} {last:.3f}"] = last
    logs = {name: seeds[0] for name, seeds in runs.items() if "loss_by_shot" in seeds[0][0]}
    return [*map(zoom, panels.values()), *map(order_of_learning, logs, logs.values())]


def zoom(panel: Panel) -> Panel:
    """Keep a fine-tune's wild first evaluation from setting the scale."""
    runs = [[y for _, y in seeds] for seeds in panel["series"].values()]
    starts = [y[0] for seeds in runs for y in seeds]
    peaks = [np.median([max(y[1:], default=y[0]) for y in seeds]) for seeds in runs]
    levels = panel["levels"].values()
    low = min([*levels, *(min(y) for seeds in runs for y in seeds)])
    high = max(min(starts), *peaks, *levels)
    bottom, top = low - 0.05 * (high - low), high + 0.25 * (high - low)
    return panel | {"limits": (bottom, top)} if max(starts) > top > bottom else panel


def order_of_learning(name: str, log: Log) -> Panel:
    """The loss of every shot along one run, as in Figs. 7 and 8 of Curricula."""
    values = np.array([row["loss_by_shot"] for row in log]).T
    extent = [0, max(log[-1]["step"], 1), len(values) - 0.5, -0.5]
    labels = dict(title=f"{name}\nloss by shot", xlabel="updates", ylabel="shot")
    return dict(kind="heatmap", values=values, limits=(0, None), extent=extent, **labels)


def read_panels(path: Path) -> list[list[Panel]]:
    try:
        rows = json.loads(path.read_text("utf-8-sig"))["panels"]
        if any(rows) and all(panel["kind"] in KINDS for row in rows for panel in row):
            return rows
    except (ValueError, KeyError, TypeError):
        pass
    raise argparse.ArgumentTypeError(f"{path} is not from probe.py or transfer.py")


def pick(panels: list[Panel], patterns: str) -> list[Panel]:
    """The panels whose y label or title fits any of some patterns, such as "loss,*QK*"."""
    picked = []
    for pattern in re.split(r"\s*,\s*", patterns.strip("' ")):
        found = [p for p in panels if fnmatch.filter([p["ylabel"], p.get("title", "")], pattern)]
        if not found:
            labels = ", ".join(dict.fromkeys(panel["ylabel"] for panel in panels))
            raise ValueError(f"--only {pattern} fits no panel's title, and none of: {labels}")
        picked += found
    return picked


def overlay(panels: list[Panel], line: str) -> list[Panel]:
    """Take one line from each model's panel, and draw the models together."""
    merged: dict[tuple[str, str], Panel] = {}
    for panel in panels:
        if line in panel.get("series", {}):
            model, _, title = panel.get("title", "").partition("\n")
            new = panel | dict(title=f"{title}: {line}", series=defaultdict(list))
            shared = merged.setdefault((title, panel["ylabel"]), new)
            shared["series"][model] += panel["series"][line]
            if shared.get("borders") != panel.get("borders"):
                shared["borders"] = []
    if not merged:
        lines = ", ".join(dict.fromkeys(name for p in panels for name in p.get("series", [])))
        raise ValueError(f"--line {line} is none of: {lines}")
    return list(merged.values())


class Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        sys.exit(f"error: {message}")


def main(argv: list[str] | None = None) -> None:
    parser = Parser(description="Draw training curves, or saved results.", allow_abbrev=False)
    parser.add_argument("paths", nargs="+", metavar="RUN", help="run folders, or .json results")
    parser.add_argument("--out", type=figure_path, help="[beside one input, else curves.png]")
    parser.add_argument("--only", help="y labels or titles of panels to keep, as in 'loss,*QK*'")
    parser.add_argument("--line", help="draw this line of every model together, as in 'layer 2'")
    parser.add_argument("--columns", type=int, choices=range(1, 9), help="panels in a row")
    args = parser.parse_args(argv)
    paths = [Path(os.path.expanduser(path)) for path in args.paths]
    results = [path for path in paths if path.suffix == ".json"]
    folders = [path for path in paths if path not in results]
    beside = paths[0].with_suffix(".png") if results else paths[0] / "curves.png"
    try:
        rows = grid(curves(by_name(folders, read_log))) if folders else []
        rows += [row for path in results for row in read_panels(path)]
        if args.only or args.line or args.columns:
            panels = [panel for row in rows for panel in row]
            panels = pick(panels, args.only) if args.only else panels
            rows = grid(overlay(panels, args.line) if args.line else panels, args.columns or 3)
        draw(rows, args.out or (beside if len(paths) == 1 else Path("curves.png")))
    except (ValueError, OSError, argparse.ArgumentTypeError) as error:
        parser.error(str(error))


if __name__ == "__main__":
    main()
