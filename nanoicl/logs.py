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

from nanoicl import older
from nanoicl.cli import NOT_FLAGS, UserError, quoted, user_path

Row = dict[str, Any]  # one evaluation
Log = list[Row]
LEVELS = ("chance_loss", "simpler_loss", "ideal_loss")
CLOCK = ("step", "sequences", "seconds")
EARLIER = "earlier updates"  # in a fine-tune's origin: those of its source, and of all before that
ENDLESS = ("pool", "clip")  # the settings for which 0 means no limit


# One log -----------------------------------------------------------------------------------------


def read_log(folder: Path) -> Log:
    """The rows of a run's log, less a last one that is only half written."""
    try:
        lines = Path(folder, "log.jsonl").read_text("utf-8-sig").strip().splitlines()
        if not lines[-1].endswith("}"):
            lines.pop()
        rows = [json.loads(line) for line in lines if line.strip()]
        if rows and all("step" in row and "loss" in row for row in rows):
            return rows
    except (OSError, ValueError, TypeError, IndexError):
        pass
    raise UserError(f"{folder} has no readable log.jsonl. If it is a run, --resume writes it again")


def progress(row: Row, steps: int) -> str:
    """A row of the log, as a line to print."""
    time_left = "-:--:--"
    if row["step"]:
        seconds_left = row["seconds"] * (steps - row["step"]) / row["step"]
        time_left = str(timedelta(seconds=round(seconds_left)))
    known = ", ".join(f"{name} {loss:.3f}" for name, loss in levels([row]).items())
    words = [f"step {row['step']:>5}/{steps}", f"ETA {time_left}"]
    words.append(f"loss {row['loss']:.3f} ({known})")
    for name, [value] in metrics([row]).items():
        if name != "loss":
            words.append(f"{name.removeprefix('top head ')} {value:.3f}")
    return "  ".join(words)


def levels(log: Log) -> dict[str, float]:
    """The losses of chance, of the best simpler algorithm and of the ideal, if they are known."""
    row = log[-1]
    names = dict(chance_loss="chance", simpler_loss=best_simpler(row), ideal_loss="ideal")
    return {name: float(row[key]) for key, name in names.items() if key in row}


def best_simpler(row: Row) -> str:
    """The name of the algorithm that has the row's simpler_loss, where the row tells."""
    scores = row.get("ability", {}).get("scores", {})
    names = [name for name in scores if name not in ("chance", "ideal")]
    if len(names) > 1:  # Their scores are losses, unless the goal has another metric.
        names = [name for name in names if scores[name] == row["simpler_loss"]]
    return names[0] if names else "simpler"


def named_levels(log: Log) -> dict[str, float]:
    """The same, but with every simpler algorithm under its own name, if the log has those."""
    ability = log[-1].get("ability", {})
    return ability["scores"] if ability.get("metric") == "loss" else levels(log)


def in_words(metric: str) -> str:
    """A metric's name, as it would stand in a sentence."""
    plain = {
        "kl": "distance from the ideal (KL)",
        "cosine": "likeness to the ideal (cosine)",
        "zero shot": "zero-shot accuracy",
        "last shot": "accuracy of the last answer",
    }
    metric = metric.replace("_", " ")
    return "the " + plain.get(metric, metric).replace("train ", "training split: ")


def best_heads(row: Row) -> dict[str, float]:
    """The most attention that any head gives to each parent, and to the matches."""
    return _named_shares(row.get("on_parents"), row.get("on_matches"))


def uniform_heads(row: Row) -> dict[str, float]:
    """The nulls of those, under the same names."""
    return _named_shares(row.get("uniform_on_parents"), row.get("uniform_on_matches"))


def _named_shares(on_parents: Any, on_matches: Any) -> dict[str, float]:
    shares = {}
    if on_parents:  # (..., K)
        for k, of_every_head in enumerate(np.transpose(on_parents)):
            shares[f"top head on parent {k + 1}"] = float(np.max(of_every_head))
    if on_matches is not None:
        shares["top head on the matches"] = float(np.max(on_matches))
    return shares


def single_numbers(row: Row) -> Row:
    """A row without its lists. Of the heads, the best stands for all."""
    return {key: value for key, value in (row | best_heads(row)).items() if np.isscalar(value)}


def metrics(log: Log) -> dict[str, np.ndarray]:
    """A log's columns of single numbers that measure the model, by their names in plain words."""
    rows = [row | best_heads(row) for row in log]
    left_out = [*CLOCK, *LEVELS, "uniform_on_matches"]
    if all(row.get("train_loss", row.get("loss")) == row.get("loss") for row in log):
        left_out.append("train_loss")  # A task that holds nothing out has only one loss.
    columns = {}
    for key in single_numbers(log[-1]):
        if key not in left_out:
            columns[key.replace("_", " ")] = np.array([row.get(key, math.nan) for row in rows])
    return columns


# Several runs ------------------------------------------------------------------------------------


@dataclass
class Record:
    """What can be known of a run without opening its weights."""

    path: Path
    task: dict[str, Any]
    settings: dict[str, Any]  # the task's too, and its source's, but not the seed
    seed: int
    finished: bool
    caveat: str
    log: Log
    earlier_updates: float  # those of its sources, or NaN if they are not known


def record_of(run: Any) -> Record:
    """Of a run folder, or of a Run. A Run speaks for itself: its folder may now hold another."""
    if isinstance(run, str | os.PathLike):
        return read_record(user_path(run))
    if not run.rows:
        name = run.path or "this run"
        cure = "probe.py can still look inside it, but for curves you must train it"
        raise UserError(f"{name} holds a model with no log: {cure}")
    return record(run.path or Path("run"), json.loads(json.dumps(run.card())), run.rows)


def read_record(folder: Path) -> Record:
    if folder.is_file():
        cure = f"for a checkpoint's log, use python transfer.py report {quoted(folder)}"
        raise UserError(f"{folder} is not a run folder: {cure}")
    log = read_log(folder)
    try:
        card = json.loads((folder / "config.json").read_text("utf-8-sig"))
        return record(folder, older.card(card, folder, log[-1]["step"]), log)
    except (OSError, ValueError, KeyError, TypeError):
        raise UserError(f"{folder}/config.json is damaged: --resume writes it again") from None


def record(path: Path, card: dict[str, Any], log: Log) -> Record:
    settings = card["task"] | card["model"] | card["recipe"]
    seed = settings.pop("seed")
    for key, value in card["origin"].items():
        if key != EARLIER:  # Seeds may differ in that, if their sources stopped at a goal.
            settings[f"from {key}"] = value

    logged = log[-1]["step"]  # The log must reach the run's end.
    finished = logged == settings["steps"] or (card["finished"] and logged == card["step"])
    warning = caveat(card | dict(finished=finished, step=logged))
    rows = [older.row(row) for row in log]
    earlier = earlier_updates(card["source"], card["origin"])
    return Record(path, card["task"], settings, seed, finished, warning, rows, earlier)


def earlier_updates(source: str, origin: dict[str, Any]) -> float:
    """Those of a run's source and of all before it, or NaN if they are not known."""
    count = origin.get(EARLIER) if source else 0
    return math.nan if count is None else count


def caveat(card: dict[str, Any]) -> str:
    """For a title, if a run or its source had not finished: how far it had come."""
    if card["finished"] or (card["step"] == 0 and was_put_together(card["origin"])):
        return source_caveat(card)
    budget = card["recipe"]["steps"]
    return f" (unfinished, at step {card['step']} of {budget}){source_caveat(card)}"


def was_put_together(origin: dict[str, Any]) -> bool:
    """Is this the origin of a graft or a transplant? Those have no training to finish."""
    return "graft" in origin or "transplant" in origin


def source_caveat(card: dict[str, Any]) -> str:
    origin = card["origin"]
    while was_put_together(origin_before(origin)) and origin.get("step") == 0:
        origin = origin_before(origin)
    if "step" not in origin or "step" in card["task"]:  # A task may have a flag of that name.
        return ""
    return f" (from an unfinished source, at step {origin['step']} of {origin['steps']})"


def origin_before(origin: dict[str, Any]) -> dict[str, Any]:
    """The origin of the source, from that of a run."""
    inherited = [key for key in origin if key.startswith("from ")]
    return {key.removeprefix("from "): origin[key] for key in inherited}


@dataclass
class Line:
    """The seeds of one run: a line of a figure, or an entry of a table."""

    stem: str  # its runs' name, less the seed
    name: str  # the same, and a path as well if another line has that stem
    task: dict[str, Any]
    settings: dict[str, Any]
    finished: bool
    seeds: list[Record] = field(default_factory=list)

    @property
    def logs(self) -> list[Log]:
        return [each.log for each in self.seeds]

    @property
    def paths(self) -> list[Path]:
        return [each.path for each in self.seeds]

    def takes(self, stem: str, run: Record) -> bool:
        """Runs are seeds of one another if their names and settings differ only in the seed."""
        is_new = all(each.seed != run.seed for each in self.seeds)
        return is_new and stem == self.stem and in_use(run.settings) == in_use(self.settings)


def group(runs: Sequence[Any]) -> list[Line]:
    """Run folders or Runs, with the seeds of each on one line. One given twice counts once."""
    distinct = {}
    for run in map(record_of, runs):
        distinct[run.path.resolve(), json.dumps([run.settings, run.seed, run.log])] = run
    records = list(distinct.values())
    lines: list[Line] = []
    for run, name in zip(records, short_names([run.path for run in records]), strict=True):
        stem = name = unseeded(name) + run.caveat
        line = next((line for line in lines if line.takes(stem, run)), None)
        if line is None:
            while any(other.name == name for other in lines):
                name += f" [{run.path}]"
            line = Line(stem, name, run.task, run.settings, run.finished)
            lines.append(line)
        line.seeds.append(run)
    return lines


def names(paths: Sequence[Path]) -> dict[Path, str]:
    """Each distinct path, and its short name."""
    distinct = list({path.resolve(): path for path in paths}.values())
    return dict(zip(distinct, short_names(distinct), strict=True))


def short_names(paths: Sequence[Path]) -> list[str]:
    """Each path less the folders that all share, of which there are none across two drives."""
    parts = [Path(os.path.abspath(path)).parts for path in paths]
    while parts and all(len(each) > 1 and each[0] == parts[0][0] for each in parts):
        parts = [each[1:] for each in parts]
    return [str(Path(*each)).removesuffix(".pt") for each in parts]


def unseeded(name: str) -> str:
    return re.sub(r"[-_/\\]?seed[-_]?\d+", "", name) or "run"


def in_use(settings: dict[str, Any]) -> dict[str, Any]:
    """A setting that is off is as good as absent, as it is from a run that is older than it."""
    return {key: value for key, value in settings.items() if value}


def swept(lines: list[Line]) -> list[str]:
    """If one setting tells these lines apart: it, and then any that differ along with it.

    Others can follow one of the task's settings, because the task's preset may depend on it.
    """
    if len(lines) < 2 or len({line.task["name"] for line in lines}) > 1:
        return []
    keys: dict[str, Any] = {}
    for line in lines:
        keys |= line.settings
    counts = {}  # how many values each varying setting takes
    for key in keys:
        values = {str(line.settings.get(key) or 0) for line in lines}
        is_derived = key.split()[-1] in (*NOT_FLAGS, "test_pairs")
        if len(values) > 1 and not is_derived:
            counts[key] = len(values)
    leading = [key for key in counts if key in lines[0].task] or list(counts)
    if len(leading) == 1 and counts[leading[0]] == len(lines):
        return list(counts)
    return []


def by_size(setting: str, value: Any) -> tuple:
    """To sort a setting's values: numbers by their size, and then text by the numbers in it."""
    if isinstance(value, str):
        parts = re.split(r"(\d+)", value)  # Text and digits alternate, beginning with text.
        return 1, [int(part) if i % 2 else part for i, part in enumerate(parts)]
    if is_endless(setting, value):
        return 0, math.inf
    return 0, value or 0


def is_endless(setting: str, value: Any) -> bool:
    """`setting` may be a source's, as in "from pool", and have other words after it."""
    name = setting.replace("from ", "").split()[0]
    return name in ENDLESS and value == 0


def table(lines: list[Line]) -> bytes:
    """A spreadsheet, with a row for each run."""
    rows = []
    columns: dict[str, Any] = {}
    for line in lines:
        for run in line.seeds:
            rows.append(table_row(run))
            columns |= rows[-1]
    text = io.StringIO()
    writer = csv.writer(text)
    writer.writerow(map(as_cell, columns))
    for row in rows:
        writer.writerow(as_cell(row.get(key)) for key in columns)
    return text.getvalue().encode("utf-8-sig")


def table_row(run: Record) -> Row:
    """A run's settings, and its metrics if it has finished."""
    row = dict(run=run.path.as_posix(), finished=run.finished, seed=run.seed, task=run.task["name"])
    for key, value in run.settings.items():
        if np.ndim(value) == 0 and key != "name":
            row[key] = value
    last = single_numbers(run.log[-1]) if run.finished else {"step": run.log[-1]["step"]}
    for key, value in last.items():
        row[f"final {key}" if key in row else key] = value
    return row


def as_cell(value: Any) -> Any:
    """A spreadsheet would run =1+1, and take 10-10-4 for a date, but for a leading quote."""
    if isinstance(value, str) and re.match(r"[\W\d]", value):
        return f"'{value}"
    return value
