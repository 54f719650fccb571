"""Write the files that a release stores. test_all.py opens them with today's code.

    mkdir /tmp/release && git archive 6e9e955 | tar -x -C /tmp/release
    cd .ci/releases/6e9e955 && PYTHONPATH=/tmp/release python ../make.py

They stand for users' files, so they are never written again with later code. Each NAME-cut is a
run that was stopped, and NAME.pt is where it ends. Each older folder was made by the
version of this script that came with it.
"""

import contextlib
import signal
from pathlib import Path

import probe
import train
import transfer

TINY = "--steps 4 --eval-every 2 --eval-size 32 --batch-size 8 --device cpu --threads 1"
MODEXP = "--task modexp --p 11 --mixed-precision false"
RUNS = {
    "markov": "--answers all --context 5",
    "regression": "--task regression --examples 4 --pool 3",
    "modexp": f"{MODEXP} --curriculum 3-3-2 --width 8 --layers 2",
    "compose": "--task compose --symbols 3 --width 8 --layers 2",
    "markov-tuned": "--n 3 --context 5 --init markov.pt",
    "modexp-tuned": f"{MODEXP} --curriculum 0-0-8 --init modexp.pt",
}
FIGURES = [
    (probe, "shots modexp.pt --size 50 --where a=2"),
    (probe, "decode modexp.pt --size 50 --fit 100 --latents b"),
    (probe, "attention markov.pt --size 50"),
    (probe, "ablate modexp.pt --size 50"),
    (probe, "patch modexp.pt --size 50"),
    (probe, "trace modexp.pt --size 50"),
    (probe, "interchange modexp.pt --size 99 --fit 99 --rank 2 --steps 3"),
    (probe, "induction markov-tuned --size 50"),
    (probe, "look markov.pt"),
    (transfer, "circuits regression.pt"),
    (transfer, "drift markov-tuned"),
    (transfer, "report modexp"),
]


def stop_at_3(run, batches=train.batches):
    for batch in batches(run):
        if run.step == 2:
            signal.raise_signal(signal.SIGTERM)
        yield batch


for name, words in RUNS.items():
    train.main(f"{words} {TINY} --out {name} --save {name}.pt".split())
for script, words in FIGURES:
    script.main(words.split())
transfer.main("graft markov.pt --target n=3 --save graft.pt".split())
train.batches = stop_at_3
for name, words in RUNS.items():
    with contextlib.suppress(SystemExit):
        train.main(f"{words} {TINY} --out {name}-cut".split())
for leftover in [*Path().glob("*.png"), *Path().glob("*/snapshots/step-000000[123].pt")]:
    leftover.unlink()
