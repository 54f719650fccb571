"""Read logs, and tell which runs are seeds of one another. No torch, for the sake of plots.py."""

import csv
import io
import itertools
import json
import math
import os
import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np

Log = list[dict[str, Any]]  # a row for each evaluation
NOT_METRICS = ("step", "sequences", "seconds", "chance_loss", "ideal_loss")


def read_log(folder: Path) -> Log:
    """The rows of a run's log, less a last one that is only half written."""
    path, rows = Path(folder, "log.jsonl"), Log()
    texts = path.read_text("utf-8-sig", "replace").rstrip().split("\n") if path.is_file() else []
    for number, text in enumerate(texts, 1):
        if not text.strip() or (number == len(texts) and not text.endswith("}")):
            continue
        try:
            row = json.loads(text)
            first = rows[0] if rows else row
            for key in {"step", "loss", *first, *row}:  # a later row may have more, but no less
                value = np.array(row[key])
                if value.dtype.kind not in "if" or value.shape != np.shape(first.get(key, value)):
                    raise ValueError
        except (ValueError, TypeError, KeyError):
            cure = "mend it, or repeat the training command to write it again"
            raise OSError(f"row {number} of {path} is not a row of numbers: {cure}") from None
        rows.append(row)
    if not Path(folder).exists():
        raise OSError(f"there is no folder {folder}: train.py names its run folder as it starts")
    if not rows:
        raise OSError(f"{folder} has no readable log.jsonl: name a run folder that train.py made")
    return rows


def metrics(log: Log) -> dict[str, np.ndarray]:
    """A log's columns of single numbers. Of the heads, the best on each parent stands for all."""
    keys = [key for key, value in log[-1].items() if key not in NOT_METRICS and np.ndim(value) == 0]
    columns = {key: np.array([row.get(key, math.nan) for row in log]) for key in keys}
    if all(row.get("train_loss", row.get("loss")) == row.get("loss") for row in log):
        columns.pop("train_loss", None)  # a task that holds nothing out has only one loss
    if "parent_attention" in log[0]:
        best = np.array([row["parent_attention"] for row in log]).max(1).T
        columns |= {f"top head on parent {k + 1}": share for k, share in enumerate(best)}
    return {key.replace("_", " "): column for key, column in columns.items()}


@dataclass
class Line:
    """Runs that differ only in their seed: one line of a figure, or one entry of a table."""

    name: str
    colour: str  # what the line's colour is made from, so that it is the same in every figure
    finished: bool
    paths: list[Path]
    settings: dict[str, Any] = field(default_factory=dict)
    defaults: dict[str, Any] = field(default_factory=dict)  # the settings that were not given


def read_card(folder: Path) -> dict[str, Any]:
    """What `group` needs to know of a run folder: its config.json, its step and its losses."""
    log, path = read_log(folder), Path(folder, "config.json")
    try:
        card = dict(json.loads(path.read_text("utf-8-sig"))) if path.exists() else {}
        settings_of(card)
    except (ValueError, TypeError, AttributeError):
        raise OSError(f"{path} is damaged: repeat the training command to write it again") from None
    return card | dict(step=log[-1]["step"], result=[row["loss"] for row in log])


def settings_of(card: dict[str, Any], name: str = "") -> dict[str, Any]:
    """A run's settings in one dict, without the seed, and with those of its source as "from n"."""
    task = dict(card.get("task", {}))
    own = {"task": task.pop("name", None)} | task | card.get("model", {}) | card.get("recipe", {})
    own |= {f"from {key}": value for key, value in card.get("origin", {}).items()}
    if not card.get("task") or (card.get("source") and not card.get("origin")):
        own["folder"] = name or card.get("source")  # the files do not say, so go by the name
    return json.loads(json.dumps({key: value for key, value in own.items() if key != "seed"}))


def colour_of(settings: dict[str, Any]) -> str:
    return json.dumps(settings, sort_keys=True)


def alike(a: Sequence[float], b: Sequence[float]) -> bool:
    """Do two signatures of the code's behaviour agree? One that is missing agrees with any."""
    return not (a and b) or (len(a) == len(b) and np.allclose(a, b, rtol=0, atol=1e-4))


def group(paths: Sequence[Path], read: Callable[[Path], dict] = read_card) -> list[Line]:
    """Put seeds together, count each run once, and name each line by what sets it apart."""
    groups: list[list[dict[str, Any]]] = []
    cards, absent = list(map(read, paths)), dict[str, dict]()
    for card in cards:  # a newer run knows what the settings that an older one lacks count as
        absent.setdefault(card.get("task", {}).get("name"), {}).update(card.get("absent", {}))
    for path, name, card in zip(paths, line_names(paths), cards, strict=True):
        recipe, code = card.get("recipe", {}), card.get("signature", {})
        run = dict(path=path, name=name, result=card["result"], defaults=card.get("defaults", {}))
        run["settings"] = settings = settings_of(card, name)
        for prefix in ("", "from "):
            table = absent.get(settings.get(f"{prefix}task") or "", {})
            settings |= {prefix + k: v for k, v in table.items() if prefix + k not in settings}
            settings.pop(f"{prefix}seed", None)
        run["seed"] = recipe.get("seed", path.resolve())
        run["code"] = [*code.get("task", []), *code.get("model", [])]
        finished = card.get("finished") or card["step"] >= recipe.get("steps", 0)
        run["stopped"] = None if finished else card["step"]
        fitting = [
            seeds
            for seeds in groups
            if all(seeds[0][key] == run[key] for key in ("settings", "stopped"))
            and all(alike(other["code"], run["code"]) for other in seeds)
        ]
        twins = [other for seeds in fitting for other in seeds if other["seed"] == run["seed"]]
        if any(twin["result"] == run["result"] for twin in twins):
            continue
        if free := [seeds for seeds in fitting if all(other not in twins for other in seeds)]:
            max(free, key=lambda seeds: seeds[0]["name"] == name).append(run)
        else:
            groups.append([run])

    lines: list[Line] = []
    everything = [seeds[0]["settings"] for seeds in groups]
    apart = [set_apart(settings, everything) for settings in everything]
    for seeds, words in zip(groups, apart, strict=True):
        first, name = seeds[0], ", ".join(dict.fromkeys(run["name"] for run in seeds))
        if words and not name.startswith(words):  # a name made from the flags adds nothing
            enough = apart.count(words) == 1 and "folder" not in first["settings"]
            automatic = f"{name}-".startswith(f"{first['settings']['task']}-")
            name = words if enough and automatic else f"{name} ({words})"
        if first["stopped"] is not None and first["path"].is_dir():
            name += f", unfinished at step {first['stopped']}"
        if name in [line.name for line in lines]:
            name += f" [{first['path']}]"
        colour, finished = colour_of(first["settings"]), first["stopped"] is None
        members = [run["path"] for run in seeds]
        lines.append(Line(name, colour, finished, members, first["settings"], first["defaults"]))
    return lines


def labels(paths: Sequence[Path], read: Callable[[Path], dict]) -> dict[Path, dict[str, str]]:
    """For each distinct model, the arguments of plots.titled that say whose a panel is."""
    lines = {path: line for line in group(paths, read) for path in line.paths}
    return {
        path: dict(name=name, run=lines[path].name, colour=lines[path].colour)
        for path, name in zip(paths, line_names(paths), strict=True)
        if path in lines
    }


def derived(key: str) -> bool:
    """Does this setting follow from others?"""
    return bool(re.fullmatch("(from )*(d_in|d_out|positions|folder|test_.*)", key))


def swept(lines: list[Line]) -> str:
    """The one setting that tells these lines apart, if there is one. Defaults may follow it."""
    keys = dict.fromkeys(key for line in lines for key in line.settings if not derived(key))
    values = {key: {str(line.settings.get(key)) for line in lines} for key in keys}
    varying = [key for key in keys if len(values[key]) > 1]
    chosen = [key for key in varying if not all(key in line.defaults for line in lines)] or varying
    return chosen[0] if len(chosen) == 1 and len(values[chosen[0]]) == len(lines) else ""


def table(lines: list[Line], path: Path) -> bytes:
    """A spreadsheet, to be saved at `path`: each run's settings, and its metrics if it finished."""
    if path.exists() and not path.read_text("utf-8-sig", "replace").startswith("run,finished,"):
        raise OSError(f"{path} is not a table of runs: name a new file")
    rows = []
    for line in lines:
        for folder in line.paths:
            log, seed = read_log(folder), read_card(folder).get("recipe", {}).get("seed")
            row = dict(run=folder.as_posix(), finished=line.finished, seed=seed)
            row |= {key: value for key, value in line.settings.items() if not derived(key)}
            last = {key: value for key, value in log[-1].items() if np.ndim(value) == 0}
            last |= {key: column[-1] for key, column in metrics(log).items() if "parent" in key}
            ended = last.items() if line.finished else [("step", last["step"])]
            rows.append(row | {f"final {k}" if k in row else k: value for k, value in ended})

    def cell(value: Any) -> Any:
        """A spreadsheet would run =1+1, and take 10-10-4 for a date, but for a leading quote."""
        return f"'{value}" if isinstance(value, str) and re.match(r"[\W\d]", value) else value

    columns = list(dict.fromkeys(key for row in rows for key in row))
    cells: list[list] = [columns, *([row.get(key) for key in columns] for row in rows)]
    csv.writer(text := io.StringIO()).writerows(map(cell, row) for row in cells)
    return text.getvalue().encode("utf-8-sig")


def set_apart(settings: dict[str, Any], everything: list[dict[str, Any]]) -> str:
    """In words, the settings in which a run differs from others of its task: "n=3, lr=0.01"."""
    kin = [other for other in everything if other["task"] == settings["task"]]
    words = [settings["task"]] if len(kin) < len(everything) and settings["task"] else []
    own, source, akin = [], [], settings.get("from task") == settings["task"]
    for key, value in settings.items():
        plain = key.rpartition("from ")[2]
        if derived(key):
            continue
        varies = any(other.get(key, value) != value for other in kin)
        if key == plain and varies:
            own.append(f"{key}={value}")
        elif key == "from task" and value != settings["task"]:
            source.append(value)
        elif key != plain and (varies or (akin and settings.get(key[5:], value) != value)):
            source.append(f"{key[5:]}={value}")
    if len(everything) > 1 and "from task" in settings:
        own.append(f"from {' '.join(source)}" if source else "fine-tuned")
    return ", ".join(words + own)


def line_names(paths: Sequence[Path]) -> list[str]:
    """The paths, less the folder that they share and any "seed3"."""
    parts = [path.resolve().parts for path in paths]
    levels = zip(*(each[:-1] for each in parts), strict=False)
    shared = len(list(itertools.takewhile(lambda level: len(set(level)) == 1, levels)))
    names = [os.path.join(*each[shared:]).removesuffix(".pt") for each in parts]
    return [re.sub(r"[-_/\\]?seed\d+", "", name) or "run" for name in names]
