"""What the two studies share: a command that fills results/, and a way to read it."""

import fnmatch
import json
from collections.abc import Callable, Collection
from functools import cache
from pathlib import Path
from typing import Any

import numpy as np
import torch

from nanoicl.flags import Parser, UserError, user_path

ROOT = Path(__file__).parent.parent
RESULTS = ROOT / "experiments/results"
Result = dict[str, Any]  # the numbers that are kept of one run


@cache
def result(name: str) -> Result:
    return json.loads((RESULTS / f"{name}.json").read_text())


def rounded(value: Any) -> Any:
    array = np.asarray(value)
    return (array.astype(float).round(4) if array.dtype.kind == "f" else array).tolist()


def fill(argv: list[str], names: Collection[str], make: Callable[[str, Path], Result]) -> None:
    """Keep make(name, folder for runs) for each run that is asked for and has no results yet."""
    parser = Parser("Train and measure the runs that have no results yet.", "[RUN...] [flags]")
    parser.add_argument("only", nargs="*", default=["*"], help="runs, as in '*-seed1' [all]")
    parser.add_argument("--runs", type=user_path, default="runs", help="for the run folders")
    args = parser.parse_args(argv)
    if odd := [pattern for pattern in args.only if not fnmatch.filter(names, pattern)]:
        raise UserError(f"{odd[0]} fits none of the runs, such as {next(iter(names))}")
    RESULTS.mkdir(exist_ok=True)
    for name in [name for pattern in args.only for name in fnmatch.filter(names, pattern)]:
        if not (path := RESULTS / f"{name}.json").exists():
            found = dict(torch=torch.__version__) | make(name, args.runs)
            path.write_text(json.dumps(found, default=rounded, separators=(",", ":")) + "\n")
            print(f"Wrote {path}")
