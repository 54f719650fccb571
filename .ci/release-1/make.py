"""Write this folder's fixtures with the code of release 0f7871e. test_all.py opens them.

    mkdir /tmp/release && git archive 0f7871e | tar -x -C /tmp/release
    cd .ci/release-1 && PYTHONPATH=/tmp/release python make.py

The fixtures stand for users' files, so they are never written again with later code.
"""

import contextlib
import dataclasses
import inspect
import io
import json
import re
import shutil
import signal
from pathlib import Path

import model
import plots
import probe
import tasks
import train
import transfer

TINY = "--steps 8 --eval-every 2 --eval-size 32 --batch-size 8 --device cpu --threads 1"
FINISHED = f"--n 2 --context 5 {TINY} --save finished.pt"
UNFINISHED = {
    "adamw": f"--task regression --examples 4 {TINY}",
    "muon": f"--task modexp --p 11 --curriculum 3-3-2 --width 8 --layers 2 {TINY}",
    "fine-tune": f"--n 3 --context 5 --init finished.pt {TINY}",
}
GRAFT = "graft finished.pt --target n=3 --reset unembed --save graft.pt"
COMPARE = f"compare --source n=2 --target n=3 --context 5 --seeds 0,1 {TINY} --steps 1"
FIGURES = {
    "shots": ("probe", "shots muon.pt --size 50 --where a=2"),
    "decode": ("probe", "decode muon.pt --size 50 --latents b"),
    "attention": ("probe", "attention finished.pt --size 50"),
    "ablate": ("probe", "ablate muon.pt --size 50"),
    "patch": ("probe", "patch muon.pt --size 50"),
    "circuits": ("transfer", "circuits graft.pt"),
    "drift": ("transfer", "drift runs/markov-n2-context5-*"),
    "compare": ("transfer", f"{COMPARE} --runs compared"),
}


def parameters(function):
    listed = inspect.signature(function).parameters.values()
    return [[p.name, p.default is not p.empty] for p in listed if p.name != "self"]


def surface(module):
    """Each of the project's names in a module, with its parameters and which have defaults."""
    ours = {"model", "tasks", "train", "probe", "transfer", "plots"}
    found = {}
    for name, value in vars(module).items():
        if name.startswith("_") or inspect.ismodule(value):
            continue
        if not (inspect.isclass(value) or inspect.isfunction(value)):
            if name not in ("Any", "ClassVar", "NoReturn", "MISSING"):
                found[name] = None
        elif value.__module__ in ours:
            found[name] = None if name == "UserError" else parameters(value)
            for key, member in vars(value).items() if inspect.isclass(value) else []:
                if key == "__call__" or not key.startswith("_"):
                    method = inspect.isfunction(member)
                    found[f"{name}.{key}"] = parameters(member) if method else None
    return found


def defaults(module):
    classes = {k: v for k, v in vars(module).items() if dataclasses.is_dataclass(v)}
    return {
        name: {
            f.name: f.default
            for f in dataclasses.fields(cls)
            if type(f.default) in (int, float, str, bool)
        }
        for name, cls in classes.items()
    }


def flags(module, words):
    with contextlib.redirect_stdout(io.StringIO()) as text, contextlib.suppress(SystemExit):
        module.main([*words.split(), "--help"])
    return sorted(set(re.findall(r"^  (--[\w-]+)", text.getvalue(), re.M)))


def stop_at_5(run, *arguments, update=train.update):
    update(run, *arguments)
    if run.step == 4:
        signal.raise_signal(signal.SIGINT)


train.main(FINISHED.split())
for name, words in UNFINISHED.items():
    train.main([*words.split(), "--out", "whole", "--save", f"{name}.pt"])  # where it must end
    shutil.move("whole/log.jsonl", f"{name}.jsonl")
    shutil.rmtree("whole")
update, train.update = train.update, stop_at_5
for words in UNFINISHED.values():
    with contextlib.suppress(SystemExit):
        train.main(words.split())
train.update = update
transfer.main(GRAFT.split())
for script, words in FIGURES.values():
    paths = [str(p) for w in words.split() for p in (Path().glob(w) if "*" in w else [w])]
    {"probe": probe, "transfer": transfer}[script].main(paths)
for leftover in [*Path().rglob("*.png"), *Path().rglob(".lock")]:
    leftover.unlink()

helps = [(m, f"--task {task}") for m in (tasks, train) for task in tasks.TASKS] + [(plots, "")]
helps += [(probe, word) for word in "shots decode attention ablate patch look".split()]
helps += [(transfer, word) for word in "compare report circuits drift graft".split()]
modules = (model, tasks, train, probe, transfer, plots)
release = dict(
    finished=FINISHED,
    unfinished=UNFINISHED,
    graft=GRAFT,
    figures=FIGURES,
    names={module.__name__: surface(module) for module in modules},
    defaults={module.__name__: defaults(module) for module in modules},
    flags=[[module.__name__, words, flags(module, words)] for module, words in helps],
)
Path("release.json").write_text(json.dumps(release) + "\n")
