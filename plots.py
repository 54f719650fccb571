"""Saved numbers to figures. No result is computed here, and torch is not needed.

    python plots.py runs/markov-n3 runs/markov-n3-from-ckpt     # training curves, side by side
    python plots.py decode.json --out decode.pdf                # what probe.py or transfer.py saved

A figure is a list of rows of panels. A panel is a dict with a "kind", a "title", an "xlabel", a
"ylabel", and the data that the function of that kind reads.
"""

import argparse
import json
import os
import re
import sys
import textwrap
from collections import defaultdict
from pathlib import Path
from typing import Any, NoReturn

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure  # not pyplot, which would look for a display
from matplotlib.ticker import MaxNLocator

Panel = dict[str, Any]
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
        label = textwrap.fill(label, 45)
        ax.plot(x, np.ma.median(y, 0), marker="o" * (len(x) < 10), label=label, **styles[name])
        ax.fill_between(x, y.min(0), y.max(0), color=styles[name]["color"], alpha=0.2, lw=0)
    for i, (name, level) in enumerate(panel.get("levels", {}).items()):
        dash = ":" if name.startswith("chance") else "--"
        ax.axhline(level, color=str(0.2 * (i % 4)), ls=dash, lw=1, label=name)
    for border in panel.get("borders", []):
        ax.axvline(border, color="0.7", lw=1, zorder=0)
    ax.legend(fontsize="small", framealpha=0.5)


def histogram(ax: Axes, panel: Panel, styles: Styles) -> None:
    """Each of the "series" is a list of values."""
    bins = np.histogram_bin_edges(np.concatenate(list(panel["series"].values())), 50).tolist()
    for name, values in panel["series"].items():
        ax.hist(values, bins, histtype="step", log=True, lw=1.5, label=name, **styles[name])
    ax.legend(fontsize="small")


def heatmap(ax: Axes, panel: Panel, styles: Styles) -> None:
    """A matrix of "values". A small one has them written in."""
    values = np.asarray(panel["values"])
    image = ax.imshow(values, cmap="cividis", aspect="auto", **panel.get("range", {}))
    ax.figure.colorbar(image, ax=ax)
    for (i, j), value in np.ndenumerate(values if values.size <= 64 else []):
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
            if panel["kind"] == "lines" and scales.setdefault(panel["ylabel"], ax) is not ax:
                ax.sharey(scales[panel["ylabel"]])
            ax.locator_params(axis="x", nbins=6)
            KINDS[panel["kind"]](ax, panel, styles)
            ax.set(**{key: panel.get(key, "") for key in ("title", "xlabel", "ylabel")})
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


def line_names(paths: list[Path]) -> list[str]:
    """What tells these runs apart. Those that differ only in "seed3" and so on share a name."""
    parent = os.path.commonpath([path.resolve().parent for path in paths])
    names = [os.path.relpath(path.resolve(), parent).removesuffix(".pt") for path in paths]
    return [re.sub(r"[-_/\\]?seed\d+", "", name) or "run" for name in names]


def read_log(folder: Path) -> list[dict[str, Any]]:
    """The rows of a run's log, less a last one that is only half written."""
    try:
        *whole, last = (folder / "log.jsonl").read_text("utf-8-sig").strip().split("\n")
        rows = [json.loads(line) for line in whole + [last] * last.endswith("}")]
        if rows and all({"step", "loss"} <= set(row) == set(rows[0]) for row in rows):
            return rows
    except (OSError, ValueError, TypeError):
        pass
    raise OSError(f"{folder} has no readable log.jsonl: name a run folder that train.py made")


def logs_by_name(folders: list[Path]) -> dict[str, list]:
    logs = defaultdict(list)
    for name, folder in zip(line_names(folders), folders, strict=True):
        logs[name].append(read_log(folder))
    return logs


def curves(folders: list[Path]) -> list[list[Panel]]:
    """A panel for every metric in the runs' logs."""
    panels: dict[str, Panel] = {}

    def add(key: str, name: str, x: Any, y: Any, xlabel: str = "updates") -> None:
        ylabel = key.removesuffix("_by_shot").replace("_", " ")
        new = dict(kind="lines", xlabel=xlabel, ylabel=ylabel, series=defaultdict(list), levels={})
        panels.setdefault(key, new)["series"][name].append((x, y))

    for name, folder in zip(line_names(folders), folders, strict=True):
        log = read_log(folder)
        steps = [row["step"] for row in log]
        for key, last in log[-1].items():
            values = np.array([row[key] for row in log])
            if key.endswith("_by_shot"):
                add(key, name, range(len(last)), last, "shot, at the last evaluation")
            elif key == "parent_attention":
                for k, best_head in enumerate(values.max(1).T):
                    add(f"top head's attention on parent {k + 1}", name, steps, best_head)
            elif key not in NOT_METRICS:
                add(key, name, steps, values)
        for bound in ("chance", "ideal"):
            if (level := log[-1].get(f"{bound}_loss")) is not None:
                panels["loss"]["levels"][f"{bound} {level:.3f}"] = level
    ordered = list(panels.values())
    return [ordered[i : i + 3] for i in range(0, len(ordered), 3)]


def read_panels(path: Path) -> list[list[Panel]]:
    try:
        rows = json.loads(path.read_text("utf-8-sig"))["panels"]
        if any(rows) and all(panel["kind"] in KINDS for row in rows for panel in row):
            return rows
    except (ValueError, KeyError, TypeError):
        pass
    raise argparse.ArgumentTypeError(f"{path} is not from probe.py or transfer.py")


class Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        sys.exit(f"error: {message}")


def main(argv: list[str] | None = None) -> None:
    parser = Parser(description="Draw training curves, or saved results.", allow_abbrev=False)
    parser.add_argument("paths", nargs="+", metavar="RUN", help="run folders, or .json results")
    parser.add_argument("--out", type=figure_path, help="[beside one input, else curves.png]")
    args = parser.parse_args(argv)
    paths = [Path(os.path.expanduser(path)) for path in args.paths]
    results = [path for path in paths if path.suffix == ".json"]
    folders = [path for path in paths if path not in results]
    beside = paths[0].with_suffix(".png") if results else paths[0] / "curves.png"
    try:
        rows = curves(folders) if folders else []
        rows += [row for path in results for row in read_panels(path)]
        draw(rows, args.out or (beside if len(paths) == 1 else Path("curves.png")))
    except (ValueError, OSError, argparse.ArgumentTypeError) as error:
        parser.error(str(error))


if __name__ == "__main__":
    main()
