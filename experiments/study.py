"""What the two papers' scripts share: results/ has a small file of numbers for each run."""

import fnmatch
import json
from collections.abc import Callable, Collection
from functools import cache
from pathlib import Path
from typing import Any

import numpy as np
import torch

from nanoicl import files
from nanoicl.cli import Parser, UserError, advice, user_path

ROOT = Path(__file__).parent.parent
RESULTS = ROOT / "experiments/results"
Result = dict[str, Any]  # the numbers that are kept of one run


@cache
def result(name: str) -> Result:
    def refuse(constant: str) -> None:
        raise ValueError(f"it holds a {constant}")

    path = RESULTS / f"{name}.json"
    with advice(f"restore {path}, or delete it and make the run again", (OSError, ValueError)):
        return json.loads(path.read_text(), parse_constant=refuse)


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
            text = json.dumps(found, default=rounded, separators=(",", ":"))
            files.write(path, text.encode())
            print(f"Wrote {path}")
