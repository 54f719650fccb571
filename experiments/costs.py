"""Time whole commands from the shell's point of view, with their imports. speed.py prints this."""

import shlex
import shutil
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import NamedTuple

from experiments.study import ROOT

# Each is run in a new folder, in which runs/first is a finished run.
COMMANDS = [
    "train.py --task markov --answers all",
    "train.py --task markov --n 2",
    "train.py --task markov --n 3 --init pretrained/markov-n2.pt",
    "train.py --task regression",
    "train.py --task compose",
    "train.py --task modexp --steps 250",  # A whole run's length depends on rounding.
    "plots.py runs/first",
    "probe.py induction pretrained/markov-n2.pt",
    "probe.py trace pretrained/compose.pt",
    "probe.py trace pretrained/modexp-10-10-4-deep.pt",
    "probe.py decode pretrained/compose.pt --latents inner --shot 8",
    "probe.py decode pretrained/modexp-10-10-4.pt",
    "probe.py ablate pretrained/modexp-10-10-4-deep.pt",
    "probe.py patch pretrained/compose.pt",
    "probe.py patch pretrained/modexp-10-10-4-deep.pt",
    "probe.py interchange pretrained/compose.pt",
    "transfer.py drift runs/first",
    "transfer.py circuits runs/first --out forming.gif",
    *(f"examples/{path.name}" for path in sorted(ROOT.glob("examples/*.py"))),
]
PAIRS = [  # These are also run two at once.
    "train.py --task markov --n 3 --steps 1000",
    "train.py --task regression --steps 1000",
    "train.py --task compose --steps 300",
    "train.py --task modexp --steps 40",
    "probe.py ablate pretrained/modexp-10-10-4.pt",
    "examples/gradient_descent.py",
]

# Linux charges a process for the memory of the one that started it, so a small one goes between.
METER = """
import resource, subprocess, sys
subprocess.run(sys.argv[1:], check=True)
print(resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss)
"""


class Cost(NamedTuple):
    seconds: float
    megabytes: float  # at the peak
    silence: float  # the longest wait for a line of output, in seconds


def cost(command: str) -> Cost:
    with tempfile.TemporaryDirectory() as folder:
        shutil.copytree(ROOT / "pretrained", Path(folder, "pretrained"))
        if "runs/first" in command:
            cost_in(folder, "train.py --task markov --answers all --steps 100 --out runs/first")
        return cost_in(folder, command)


def cost_in(folder: str, command: str) -> Cost:
    script, *flags = shlex.split(command)
    words = [sys.executable, "-c", METER, sys.executable, "-u", str(ROOT / script), *flags]
    began = heard = time.perf_counter()
    silence = 0.0
    lines = []
    with subprocess.Popen(
        words, cwd=folder, stdout=subprocess.PIPE, stderr=subprocess.STDOUT
    ) as job:
        for line in job.stdout or []:
            silence = max(silence, time.perf_counter() - heard)
            heard = time.perf_counter()
            lines.append(line.decode())
    if job.returncode:
        raise RuntimeError(f"{command} has failed:\n{''.join(lines)}")
    per_megabyte = 2**20 if sys.platform == "darwin" else 2**10
    return Cost(heard - began, int(lines[-1]) / per_megabyte, silence)


def seconds_for_two(command: str) -> float:
    """Until the later of two that start together has ended."""
    with ThreadPoolExecutor(2) as pool:
        return max(each.seconds for each in pool.map(cost, [command, command]))
