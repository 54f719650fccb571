"""Read logs, and put the seeds of a run together. No torch, for the sake of plots.py."""

import csv
import io
import json
import math
import os
import re
from collections.abc import Sequence
from dataclasses import dataclass, field
from datetime import timedelta
from pathlib import Path
from typing import Any

import numpy as np

from nanoicl.cli import NOT_FLAGS, UserError

Log = list[dict[str, Any]]  # a row for each evaluation
LEVELS = ("chance_loss", "simpler_loss", "ideal_loss")
CLOCK = ("step", "sequences", "seconds")


def read_log(folder: Path) -> Log:
    """The rows of a run's log, less a last one that is only half written."""
    try:
        lines = Path(folder, "log.jsonl").read_text("utf-8-sig").strip().splitlines()
        lines = lines if lines[-1].endswith("}") else lines[:-1]
        rows = [json.loads(line) for line in lines if line.strip()]
        if rows and all("step" in row and "loss" in row for row in rows):
            return rows
    except (OSError, ValueError, TypeError, IndexError):
        pass
    raise UserError(f"{folder} has no readable log.jsonl. If it is a run, --resume writes it again")


def progress(row: dict[str, Any], steps: int) -> str:
    """A row of the log, as a line to print."""
    left = timedelta(seconds=round(row["seconds"] * (steps - row["step"]) / max(row["step"], 1)))
    known = ", ".join(f"{name} {loss:.3f}" for name, loss in levels([row]).items())
    shown = {name: column[0] for name, column in metrics([row]).items()}
    words = [f"step {row['step']:>5}/{steps}", f"ETA {left if row['step'] else '-:--:--'}"]
    words.append(f"loss {shown.pop('loss'):.3f} ({known})")
    return "  ".join(words + [f"{k.replace('top head ', '')} {v:.3f}" for k, v in shown.items()])


def levels(log: Log) -> dict[str, float]:
    """The losses of chance, of the best simpler algorithm and of the ideal, if they are known."""
    row = log[-1]
    curves = [v for k, v in row.items() if re.match("loss_by_shot_of_(?!ideal)", k)]
    row = {"simpler_loss": min(map(np.mean, curves))} | row if curves else row
    return {key.removesuffix("_loss"): float(row[key]) for key in LEVELS if key in row}


def best_heads(row: dict[str, Any], key: str = "on_{}") -> dict[str, float]:
    """The most attention that any head gives to each parent, and to the matches."""
    first_layer = [row.get("parent_attention", [])] if key == "on_{}" else []
    parents = np.array(row.get(key.format("parents"), first_layer))  # (..., K)
    found = {f"parent {k + 1}": s.max() for k, s in enumerate(parents.T) if parents.size}
    matches = row.get(key.format("matches"))
    found |= {} if matches is None else {"the matches": np.max(matches)}
    return {f"top head on {name}": float(share) for name, share in found.items()}


def metrics(log: Log) -> dict[str, np.ndarray]:
    """A log's columns of single numbers. Of the heads, the best stands for all."""
    rows = [row | best_heads(row) for row in log]
    single = [key for key, value in rows[-1].items() if np.ndim(value) == 0]
    keys = [key for key in single if key not in (*CLOCK, *LEVELS, "uniform_on_matches")]
    columns = {key: np.array([row.get(key, math.nan) for row in rows]) for key in keys}
    if all(row.get("train_loss", row.get("loss")) == row.get("loss") for row in log):
        columns.pop("train_loss", None)  # a task that holds nothing out has only one loss
    return {key.replace("_", " "): column for key, column in columns.items()}


@dataclass
class Line:
    """The seeds of one run: a line of a figure, or an entry of a table."""

    name: str
    task: dict[str, Any]
    settings: dict[str, Any]  # the task's too, but not the seed
    finished: bool
    seeds: dict[int, Path] = field(default_factory=dict)

    @property
    def logs(self) -> list[Log]:
        return [read_log(path) for path in self.seeds.values()]


def names(paths: Sequence[Path]) -> dict[Path, str]:
    """Each distinct path, less the folder that all share."""
    distinct = {path.resolve(): path for path in paths}.values()
    shared = os.path.commonpath([os.path.dirname(os.path.abspath(path)) for path in distinct])
    return {path: os.path.relpath(path, shared).removesuffix(".pt") for path in distinct}


def unseeded(name: str) -> str:
    return re.sub(r"[-_/\\]?seed[-_]?\d+", "", name) or "run"


def group(paths: Sequence[Path]) -> list[Line]:
    """Runs are seeds of one another if their names and their settings differ only in the seed."""
    lines: list[Line] = []
    for path, name in names(paths).items():
        step = read_log(path)[-1]["step"]
        try:
            card = json.loads((path / "config.json").read_text("utf-8-sig"))
            task, settings = card["task"], card["task"] | card["model"] | card["recipe"]
        except (OSError, ValueError, KeyError, TypeError):
            raise UserError(f"{path}/config.json is damaged: --resume writes it again") from None
        settings |= {f"from {key}": value for key, value in card.get("origin", {}).items()}
        seed = settings.pop("seed")
        # The log must reach the run's end. That of a run that stopped at its goal has a snapshot.
        ends = [int(p.stem[5:]) for p in path.glob("snapshots/step-" + "[0-9]" * 7 + ".pt")]
        at_goal = card.get("finished") and step == card.get("step", max(ends, default=step))
        finished = bool(at_goal or step == settings["steps"])
        name = unseeded(name) + ("" if finished else f", whose log stops at step {step}")
        for line in lines:
            alike = line.name == name and in_use(line.settings) == in_use(settings)
            if alike and seed not in line.seeds:
                line.seeds[seed] = path
                break
        else:
            name += f" [{path}]" * any(line.name == name for line in lines)
            lines.append(Line(name, task, settings, finished, {seed: path}))
    return lines


def in_use(settings: dict[str, Any]) -> dict[str, Any]:
    """A setting that is off is as good as absent, as it is from a run that is older than it."""
    return {key: value for key, value in settings.items() if value}


def swept(lines: list[Line]) -> list[str]:
    """If one setting tells these lines apart, it and then any that differ along with it.

    That may be so for one of the task's settings, since its preset may follow it.
    """
    if len(lines) < 2 or len({line.task["name"] for line in lines}) > 1:
        return []
    keys = dict.fromkeys(key for line in lines for key in line.settings)
    values = {key: {str(line.settings.get(key) or 0) for line in lines} for key in keys}
    given = [key for key in keys if key.split()[-1] not in (*NOT_FLAGS, "test_pairs")]
    varying = [key for key in given if len(values[key]) > 1]
    leading = [key for key in varying if key in lines[0].task] or varying
    return varying if len(leading) == 1 and len(values[leading[0]]) == len(lines) else []


def table(lines: list[Line]) -> bytes:
    """A spreadsheet: each run's settings, and its metrics if it has finished."""
    rows = []
    for line in lines:
        for (seed, path), log in zip(line.seeds.items(), line.logs, strict=True):
            row = dict(
                run=path.as_posix(), finished=line.finished, seed=seed, task=line.task["name"]
            )
            row |= {k: v for k, v in line.settings.items() if np.ndim(v) == 0 and k != "name"}
            last = log[-1] | best_heads(log[-1]) if line.finished else {"step": log[-1]["step"]}
            single = {key: value for key, value in last.items() if np.ndim(value) == 0}
            rows.append(row | {f"final {k}" if k in row else k: v for k, v in single.items()})

    def cell(value: Any) -> Any:
        """A spreadsheet would run =1+1, and take 10-10-4 for a date, but for a leading quote."""
        return f"'{value}" if isinstance(value, str) and re.match(r"[\W\d]", value) else value

    columns = list(dict.fromkeys(key for row in rows for key in row))
    cells: list[list] = [columns, *([row.get(key) for key in columns] for row in rows)]
    csv.writer(text := io.StringIO()).writerows(map(cell, row) for row in cells)
    return text.getvalue().encode("utf-8-sig")
