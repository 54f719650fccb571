"""Make the later seeds of Transfer with the code of ac19a78, which made the first five.

    mkdir /tmp/release && git archive ac19a78 | tar -x -C /tmp/release
    OMP_NUM_THREADS=1 python experiments/planned.py /tmp/release 26 27 28

The seeds and the rules were fixed before any of these runs began. Seeds 26 to 40 alone decide
whether 2-grams speed up 3-grams, by the unchanged rules of right-parent-helps, wrong-parent-helps
and diag-twice. They count only once all fifteen are made. All twenty seeds are reported, and no
more are made, whatever the answer. This script can go once it has made them.
"""

import json
import sys
from importlib import import_module
from pathlib import Path
from typing import Any

RESULTS = Path(__file__).resolve().parent / "results"
KINDS = ["own-diag", "own-free", "own-three", "own-three-from-diag", "own-three-from-free"]


def main(release: str, *seeds: str) -> None:
    sys.path.insert(0, release)
    rounded = import_module("experiments.study").rounded
    runs: Any = import_module("experiments.transfer_paper.runs")
    runs.OWN_SEEDS += range(26, 41)
    for source in KINDS[:2]:
        runs.ARMS[source].whole = len(runs.OWN_SEEDS)  # each takes all its 131,072 updates
        runs.ARMS[source].settings |= dict(compile=True)  # which is a tenth quicker
    for seed in map(int, seeds):
        for kind in KINDS:
            if not (path := RESULTS / f"{kind}-seed{seed}.json").exists():
                runs.RUNS[path.stem] = kind, seed
                found = runs.make(path.stem, Path(release, "runs"))
                found = dict(torch=runs.torch.__version__) | found
                path.write_text(json.dumps(found, default=rounded, separators=(",", ":")))


if __name__ == "__main__":
    main(*sys.argv[1:])
