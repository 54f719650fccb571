"""The runs that are planned and not yet all made. They use the code of ac19a78, as the others did.

    mkdir /tmp/release && git archive ac19a78 | tar -x -C /tmp/release
    OMP_NUM_THREADS=1 python experiments/planned.py /tmp/release "own-*"

The seeds and the rules were fixed before any of these runs began.

- Transfer on the paper's settings, with seeds 26 to 40: both sources, scratch and both fine-tunes.
  Those fifteen seeds alone decide whether 2-grams speed up 3-grams, by the unchanged rules of
  right-parent-helps, wrong-parent-helps and diag-twice. They count only once all fifteen are made.
  All twenty seeds are reported, and no more are made, whatever the answer.
- Seeds 4 and 5 of the eight-layer 4-4-16. They were added after the first three had been seen.
- The default modexp command on each curriculum, with seed 0. If one does not learn, the next seed
  that does is shipped in its place.

Their results collect in results/planned, and enter no verdict yet.
"""

import sys
from importlib import import_module
from pathlib import Path
from typing import Any

RESULTS = Path(__file__).resolve().parent / "results/planned"
KINDS = ["diag", "free", "three", "three-from-diag", "three-from-free"]


def main(release: str, *patterns: str) -> None:
    sys.path.insert(0, release)
    study: Any = import_module("experiments.study")
    transfer: Any = import_module("experiments.transfer_paper.runs")
    curricula: Any = import_module("experiments.curricula_paper.runs")
    study.RESULTS = RESULTS

    transfer.OWN_SEEDS += range(26, 41)
    for source in ("own-diag", "own-free"):  # every source takes all its 131,072 updates
        transfer.ARMS[source].whole = len(transfer.OWN_SEEDS)
    ours = {f"own-{k}-seed{seed}": (f"own-{k}", seed) for seed in range(26, 41) for k in KINDS}
    transfer.RUNS |= ours

    theirs = {}
    for name in ["10-10-4", "0-0-24", "4-4-16", "6-6-12", "8-8-8", "11-11-2"]:
        theirs[f"default-{name}"] = dict(curriculum=name), dict(seed=0)
    for seed in (4, 5):
        how = curricula.DEEP | dict(seed=seed, stop_at_goal=True)
        theirs[f"deep-4-4-16-seed{seed}"] = dict(curriculum="4-4-16"), how
    curricula.RUNS |= theirs

    def make(name: str, runs: Path) -> dict:
        if name.startswith("default"):  # the model is kept too, since it is to be shipped
            task = curricula.Modexp(**theirs[name][0])
            curricula.train.fit(task, out=runs / f"modexp-{name}", save=RESULTS / f"{name}.pt")
        return (transfer if name in ours else curricula).make(name, runs)

    study.fill([*patterns, "--runs", f"{release}/runs"], ours | theirs, make)


if __name__ == "__main__":
    main(*sys.argv[1:])
