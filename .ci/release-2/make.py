"""Write this folder's fixtures with the code of release b92877f. test_all.py opens them.

    mkdir /tmp/release && git archive b92877f | tar -x -C /tmp/release
    cd .ci/release-2 && PYTHONPATH=/tmp/release python make.py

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

TINY = "--steps 4 --eval-every 2 --eval-size 32 --batch-size 8 --device cpu --threads 1"
MODEXP = "--task modexp --p 11 --mixed-precision false"
TASKS = {  # an easy task, and the hard one that it is fine-tuned on
    "markov": ("--n 2 --context 5", "--n 3 --context 5"),
    "regression": ("--task regression --examples 4", "--task regression --examples 4 --link quad"),
    "modexp": (f"{MODEXP} --curriculum 3-3-2 --width 8 --layers 2", f"{MODEXP} --curriculum 2-2-4"),
}
FINISHED = {k: f"{easy} {TINY} --out {k} --save {k}.pt" for k, (easy, _) in TASKS.items()}
TUNED = {k: f"{hard} {TINY} --init {k}.pt" for k, (_, hard) in TASKS.items()}
FINISHED |= {f"{k}-tuned": f"{words} --out {k}-tuned" for k, words in TUNED.items()}
UNFINISHED = {k: f"{easy} {TINY} --out {k}-cut" for k, (easy, _) in TASKS.items()}
UNFINISHED["modexp-tuned"] = f"{TUNED['modexp']} --out modexp-tuned-cut"
FIGURES = {
    "shots": ("probe", "shots modexp.pt --size 50 --where a=2"),
    "decode": ("probe", "decode modexp.pt --size 50 --fit 100 --latents b"),
    "attention": ("probe", "attention markov.pt --size 50"),
    "ablate": ("probe", "ablate modexp.pt --size 50"),
    "patch": ("probe", "patch modexp.pt --size 50"),
    "interchange": ("probe", "interchange modexp.pt --size 99 --fit 99 --rank 2 --steps 3"),
    "induction": ("probe", "induction markov-tuned --size 50"),
    "look": ("probe", "look markov.pt"),
    "circuits": ("transfer", "circuits regression.pt"),
    "drift": ("transfer", "drift markov-tuned"),
    "report": ("transfer", "report modexp"),
}


def parameters(function):
    listed = inspect.signature(function).parameters.values()
    return [[p.name, p.default is not p.empty] for p in listed if p.name != "self"]


def surface(module):
    """Each of the project's names in a module, with its parameters and which have defaults."""
    ours = {"model", "tasks", "train", "probe", "transfer", "plots", "nanoicl"}
    found = {}
    for name in module.__all__:
        if inspect.ismodule(value := getattr(module, name)):
            continue
        if not (inspect.isclass(value) or inspect.isfunction(value)):
            if name not in ("Any", "ClassVar", "annotations", "einsum"):
                found[name] = None
        elif value.__module__.split(".")[0] in ours:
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


def stop_at_3(run, batches=train.batches):
    for batch in batches(run):
        if run.step == 2:
            signal.raise_signal(signal.SIGTERM)
        yield batch


for words in FINISHED.values():
    train.main(words)
train.batches = stop_at_3
for words in UNFINISHED.values():
    with contextlib.suppress(SystemExit):
        train.main(words)
for script, words in FIGURES.values():
    {"probe": probe, "transfer": transfer}[script].main(words)
for leftover in [*Path().rglob("*.png"), *Path().rglob(".lock")]:
    leftover.unlink()
shutil.rmtree("__pycache__", ignore_errors=True)

helps = [(m, f"--task {task}") for m in (tasks, train) for task in tasks.TASKS] + [(plots, "")]
helps += [(probe, cls.__name__.lower()) for cls in probe.Analysis.__subclasses__()]
helps += [(transfer, word) for word in "compare report circuits drift graft".split()]
modules = (model, tasks, train, probe, transfer, plots)
release = dict(
    finished=FINISHED,
    unfinished=UNFINISHED,
    figures=FIGURES,
    names={module.__name__: surface(module) for module in modules},
    defaults={module.__name__: defaults(module) for module in modules},
    flags=[[module.__name__, words, flags(module, words)] for module, words in helps],
)
Path("release.json").write_text(json.dumps(release) + "\n")
