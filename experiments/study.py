"""What the two studies share: a command that fills results/, and a careful way to read it."""

import fnmatch
import json
from collections.abc import Callable, Collection, Iterable
from contextlib import suppress
from functools import cache
from itertools import groupby
from pathlib import Path
from typing import Any

import numpy as np
import torch

from nanoicl import files
from nanoicl.cli import Parser, UserError, user_path

ROOT = Path(__file__).parent.parent
RESULTS = ROOT / "experiments/results"
Result = dict[str, Any]  # the numbers that are kept of one run


class NoRuns(Exception):
    """Too few of these runs have been made."""


def finished() -> list[str]:
    """The list tells a run that is still to be made from one whose results have gone missing."""
    return (RESULTS / "finished.txt").read_text().split()


def finite(value: Any) -> bool:
    if isinstance(value, dict):  # a patch leaves some cells blank, as NaN
        return all(finite(each) for key, each in value.items() if key != "patch")
    if isinstance(value, list):
        return all(map(finite, value))
    return not isinstance(value, float) or np.isfinite(value)


@cache
def result(name: str) -> Result:
    path = RESULTS / f"{name}.json"
    again = "restore it, or delete it and make the run again"
    try:
        found = json.loads(path.read_text())
    except (OSError, ValueError):
        raise UserError(f"{path} is missing or cut short: {again}") from None
    if not finite(found):
        raise UserError(f"{path} holds a number that is not finite: {again}")
    return found


def results(names: Iterable[str], least: int = 3) -> list[Result]:
    """Those that have been made. A kind of run counts with `least` seeds, or all it plans."""
    done, found = finished(), list[Result]()
    for _, kind in groupby(names, lambda name: name.partition("-seed")[0]):
        planned = list(kind)
        made = [result(name) for name in planned if name in done]
        found += made if len(made) >= min(least, len(planned)) else []
    if not found:
        raise NoRuns
    return found


def available(kinds: dict[Any, str], read: Callable[[str], Any]) -> dict:
    """read(kind) under each label, but for the kinds that have too few runs."""
    found = {}
    for label, kind in kinds.items():
        with suppress(NoRuns):
            found[label] = read(kind)
    if not found:
        raise NoRuns
    return found


def rounded(value: Any) -> Any:
    array = np.asarray(value)
    return (array.astype(float).round(4) if array.dtype.kind == "f" else array).tolist()


def fill(argv: list[str], names: Collection[str], make: Callable[[str, Path], Result]) -> None:
    """Keep make(name, folder for runs) for each run that is asked for and has no results yet."""
    parser = Parser("Train and measure the runs that have no results yet.", argv, "[RUN...]")
    parser.add_argument("only", nargs="*", default=["*"], help="runs, as in '*-seed1' [all]")
    parser.add_argument("--runs", type=user_path, default="runs", help="for the run folders")
    args = parser.parse_args(argv)
    if odd := [pattern for pattern in args.only if not fnmatch.filter(names, pattern)]:
        raise UserError(f"{odd[0]} fits none of the runs, such as {next(iter(names))}")
    for name in [name for pattern in args.only for name in fnmatch.filter(names, pattern)]:
        if not (path := RESULTS / f"{name}.json").exists():
            found = dict(torch=torch.__version__) | make(name, args.runs)
            files.write(path, json.dumps(found, default=rounded, separators=(",", ":")).encode())
            print(f"Wrote {path}")
        with open(RESULTS / "finished.txt", "a") as file:
            file.write("" if name in finished() else f"{name}\n")
