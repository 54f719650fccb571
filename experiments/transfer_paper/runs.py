"""The runs of Transfer, and what is measured in each. experiments/task_transfer.py makes them."""

import copy
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from numpy.random import Generator
from torch import Tensor

import probe
import train
import transfer
from experiments import study
from experiments.study import Result
from model import Transformer
from nanoicl.checks import in_random_order
from nanoicl.cli import flag, script
from tasks import Batch, Markov, Regression, Task
from train import Run

DIAG, FREE, THREE = Markov(n=2), Markov(n=2, parents="free"), Markov(n=3)
LIN, QUAD, CUBE = (Regression(link) for link in ("lin", "quad", "cube"))
SEEDS = list(range(11, 21))  # the recipes were tuned on other seeds
SHARES = (0.4, 0.5, 0.7)  # of the way from chance to the ideal loss, at which a run is timed
SIZE = 10_000  # sequences that score a measure. A regression's loss takes several such sets.
SECOND = "blocks.1.*,unembed"


@dataclass
class Mixed(Task):
    """Trains on the easy task and the hard one together, half and half. Tests on the hard one."""

    family: str = flag(
        "markov", "2-grams and 3-grams, or lin and quad", choices="markov regression"
    )

    @property
    def pair(self) -> tuple[Task, Task]:
        return (DIAG, THREE) if self.family == "markov" else (LIN, QUAD)

    @property
    def shape(self) -> tuple[int, int, int]:
        return self.pair[1].shape

    def preset(self, name: str) -> dict[str, Any]:
        return self.pair[1].preset(name)

    def loss(self, output: Tensor, target: Tensor) -> Tensor:
        return self.pair[1].loss(output, target)

    @in_random_order
    def sample(self, rng: Generator, batch_size: int, split: str = "train") -> Batch:
        if split != "train":
            return self.pair[1].sample(rng, batch_size)
        easy, hard = (task.sample(rng, batch_size) for task in self.pair)
        # A 2-gram asks one position sooner. Pad it, and give the other's answer a target of
        # zeros, which costs no loss. So each task looks just as it does alone.
        at = torch.cat([easy.at, hard.at]).unique()
        x, y = hard.x.clone(), hard.target * (at == hard.at)[:, None]
        rows = torch.tensor(rng.random(batch_size) < 0.5)
        x[rows, : easy.x.shape[1]] = easy.x[rows]
        y[rows] = easy.target[rows] * (at == easy.at)[:, None]
        return Batch(x, y, at, torch.ones(len(at)) / len(at))


@dataclass
class Arm:
    """One kind of run. Only its first `whole` seeds go on after the last timing."""

    task: Task
    seeds: int
    source: str = ""
    settings: dict[str, Any] = field(default_factory=dict)
    whole: int = len(SEEDS)
    reset: str | None = None  # graft the task's parents into the source, and redraw these weights


FINE, SHORT = dict(eval_every=10), dict(steps=400)
ONLY_OV = SHORT | dict(freeze=f"blocks.0.attn.[QK],{SECOND}")
TWICE, PAPER = dict(steps=24_000), dict(preset="paper", eval_every=512)
ARMS = {
    "diag": Arm(DIAG, 10),
    "free": Arm(FREE, 10),
    "three": Arm(THREE, 10, whole=5),
    "three-from-diag": Arm(THREE, 10, "diag", whole=5),
    "three-from-free": Arm(THREE, 10, "free", whole=5),
    "graft": Arm(THREE, 10, "free", FINE, whole=0, reset=""),
    "graft-random": Arm(THREE, 10, "free", FINE, whole=0, reset=SECOND),
    "frozen": Arm(THREE, 10, "free", ONLY_OV, reset=""),
    "frozen-random": Arm(THREE, 10, "free", ONLY_OV, reset=SECOND),
    "unfrozen": Arm(THREE, 10, "free", SHORT, reset=""),
    "half": Arm(Markov(n=2, parents="free", keep=0.5), 3),
    "three-from-half": Arm(THREE, 3, "half"),
    "mixed-markov": Arm(Mixed("markov"), 3, settings=TWICE),
    "lin": Arm(LIN, 5),
    "quad": Arm(QUAD, 5),
    "cube": Arm(CUBE, 5),
    "quad-from-lin": Arm(QUAD, 5, "lin"),
    "cube-from-lin": Arm(CUBE, 5, "lin"),
    "mixed-regression": Arm(Mixed("regression"), 3, settings=TWICE),
    "paper-free": Arm(FREE, 1, settings=PAPER),
    "paper-diag": Arm(DIAG, 1, settings=PAPER),
    "paper-three": Arm(THREE, 1, settings=PAPER, whole=0),
    "paper-three-from-free": Arm(THREE, 1, "paper-free", PAPER, whole=0),
    "paper-three-from-diag": Arm(THREE, 1, "paper-diag", PAPER, whole=0),
    "paper-graft": Arm(THREE, 1, "paper-free", PAPER | dict(eval_every=32), whole=0, reset=""),
    "paper-lin": Arm(LIN, 1, settings=PAPER),
}
SCALES = {0.25: 5, 1.0: 3}  # other sizes of the initial weights than 2, and their seeds
for scale, count in SCALES.items():
    small, easy = dict(init_scale=scale), f"scale{scale:g}-diag"
    ARMS[easy] = Arm(DIAG, count, settings=small)
    ARMS[f"scale{scale:g}-three"] = Arm(THREE, count, settings=small, whole=0)
    ARMS[f"scale{scale:g}-three-from-diag"] = Arm(THREE, count, easy, whole=0)
RUNS = {
    f"{name}-seed{seed}": (name, seed) for name, arm in ARMS.items() for seed in SEEDS[: arm.seeds]
}
# The arms that decide: the paper's own settings, on seeds that nothing else has used.
OWN_SEEDS, FIFTY = [21, 22, 23, 24, 25], dict(steps=6400)  # 50 of the paper's steps
for name in [*list(ARMS)[:10], "lin", "quad", "cube", "quad-from-lin", "cube-from-lin"]:
    arm = ARMS[name]
    settings = arm.settings | PAPER | (FIFTY if "steps" in arm.settings else {})
    settings |= dict(eval_every=32) if name.startswith("graft") else {}
    count, source = 5 if isinstance(arm.task, Markov) else 3, arm.source and f"own-{arm.source}"
    whole = 0 if name.startswith("three") else arm.whole  # all 262,144 updates cost too much
    ARMS[f"own-{name}"] = Arm(arm.task, count, source, settings, whole, arm.reset)
    RUNS |= {f"own-{name}-seed{seed}": (f"own-{name}", seed) for seed in OWN_SEEDS[:count]}
# The runs whose QK circuits are kept. Seed 11's (2, free) is the odd one, and 13's is typical.
DRAWN = {f"{name}-seed13" for name in ("free", "three", "three-from-diag", "three-from-free")}
for name in ("free", "lin", "quad", "cube", "quad-from-lin", "cube-from-lin"):
    DRAWN |= {f"{name}-seed11", f"own-{name}-seed21"}


def tested_on(task: Task) -> Task:
    return task.pair[1] if isinstance(task, Mixed) else task


def pretrained(name: str, seed: int, runs: Path) -> Run:
    """Once it is finished it is only read, so that several processes can start from it."""
    path = runs / f"{name}-seed{seed}" / "ckpt.pt"
    if path.exists() and (run := train.read(path)).finished:
        return run
    return trained(name, seed, runs)


def trained(name: str, seed: int, runs: Path) -> Run:
    arm = ARMS[name]
    task, init = tested_on(arm.task), pretrained(arm.source, seed, runs) if arm.source else None
    if init and arm.reset is not None:
        init = transfer.graft(init, task, reset=arm.reset)
    size, every = (500, 100) if isinstance(task, Markov) else (2000, 200)
    settings: dict[str, Any] = dict(eval_size=size, eval_every=every) | arm.settings
    if seed not in SEEDS[: arm.whole] + OWN_SEEDS[: arm.whole]:
        # It stops after its last timing. The learning rate follows the whole run's schedule.
        chance, ideal = train.baselines(task, train.held_out(task, size)).values()
        goal = f"loss={chance - max(SHARES) * (chance - ideal) - 0.001:.3f}"
        settings |= dict(train_goal=goal, stop_at_goal=True)
    out = runs / f"{name}-seed{seed}"
    return train.fit(arm.task, init=init, seed=seed, out=out, resume=True, **settings)


# Markov chains -----------------------------------------------------------------------------------


def first_layer(run: Run, test: Batch) -> Result:
    """Is the other head idle? And is the output Eq. 3.1, with the true parents or wrong ones?"""
    task, found = run.task, {}
    spare, few = (
        int(transfer.parent_attention(run.model, task).argmin()),
        test.take(slice(SIZE // 5)),
    )
    intact = train.evaluate(run.model, task, few)["loss"]
    for name, mean in dict(silenced=False, averaged=True).items():
        hook = probe.without_head(0, spare, mean)
        found[name] = train.evaluate(run.model, task, few, hook)["loss"] - intact
    for name, graph in dict(true=task, wrong=DIAG).items():
        output = train.predict(transfer.graft(run, graph).model, few.x, few.at)
        cosine = task.metrics(output, few)["cosine"]
        found[f"{name}_graft"] = dict(mean=cosine.mean(), median=cosine.median())
        found[f"{name}_graft"] |= dict(some=cosine[:500, 0])
    return found


def second_layer(run: Run, test: Batch) -> Result:
    """What the run changed in the composed circuit, and the loss if its second layer is undone."""
    start, few = next(transfer.snapshots(run)).model, test.take(slice(SIZE // 5))

    def match(model: Transformer, task: Task) -> Tensor:
        scores = probe.induction(model, task, train.held_out(task, 256))["match"][0].mean(0)
        return (scores - scores.mean(1, keepdim=True)).flatten()

    before = match(start, FREE if run.origin.get("parents") == "free" else DIAG)
    undone = copy.deepcopy(run.model)
    undone.blocks[1], undone.unembed = start.blocks[1], start.unembed
    without, intact = (train.evaluate(m, THREE, few)["loss"] for m in (undone, run.model))
    cosine = F.cosine_similarity(before, match(run.model, THREE), 0)
    return dict(match_cosine=cosine, undone=without - intact)


# Regression --------------------------------------------------------------------------------------


def explained(features: Tensor, y: Tensor) -> Tensor:
    """The best linear function of (B, F) features, fitted on half of the rows."""
    half, features = len(y) // 2, features.double()
    weights = torch.linalg.lstsq(features[:half], y[:half, None].double(), driver="gelsd").solution
    return (features @ weights)[:, 0].float()


def formulas(batch: Batch) -> dict[str, Tensor]:
    """(B,) each: answers that need no network. Each has one factor, which is fitted."""
    x, y, query = batch.x[:, :-1:2], batch.x[:, 1::2, 0], batch.x[:, -1]
    found = {
        "mean(y) |x|^2": y.mean(1) * query.square().sum(1),
        "one gradient step": torch.einsum("bn,bnd,bd->b", y, x, query),
        "least squares": (query[:, None] @ torch.linalg.lstsq(x, y[..., None]).solution).flatten(),
    }
    return {name: explained(value[:, None], batch.y.flatten()) for name, value in found.items()}


def regression(run: Run, task: Task) -> Result:
    model, rng, errors, sizes = run.model, np.random.default_rng(1), [], []
    for _ in range(20 if task == CUBE else 4):  # a few huge y's rule the cube's mean
        test = task.sample(rng, SIZE)
        output, y = train.predict(model, test.x, test.at).flatten(), test.y.flatten()
        errors.append((output - y).square().mean())
        sizes.append(y.square().mean())

    def apart(a: Tensor, b: Tensor) -> Tensor:
        return (a - b)[len(y) // 2 :].square().mean() / y[len(y) // 2 :].square().mean()

    seen = probe.activations(model, test.x, ["pattern", "z", "resid"], test.at)
    pattern, x, ys = seen[1, "pattern"][:, 0, 0], test.x[:, :-1:2], test.x[:, 1::2, 0]
    alike, scores = (
        torch.einsum("bnd,bd->bn", x, test.x[:, -1]),
        pattern[:, 1::2].clamp(1e-30).log(),
    )
    follows = {"x_i . x": alike, "y_i": ys, "y_i x_i . x": ys * alike}
    centred = [(v - v.mean(1, keepdim=True)).flatten() for v in (scores, *follows.values())]
    read = dict(gathered=seen[1, "z"][:, 0, 0], before=seen[0, "resid"][:, 0])
    drift, logged = transfer.drift(run), train.held_out(task, run.recipe.eval_size)
    plateau = task.loss(formulas(logged)["mean(y) |x|^2"].view(-1, 1, 1), logged.y)
    return dict(
        plateau=plateau.mean() / logged.y.square().mean(),  # on the log's own sequences
        errors=errors,
        sizes=sizes,
        median_error=(output - y).square().median(),
        formulas={
            k: dict(loss=apart(v, y), apart=apart(v, output)) for k, v in formulas(test).items()
        },
        on_the_ys=pattern[:, 1::2].sum(1).mean(),
        scores_follow=dict(zip(follows, torch.corrcoef(torch.stack(centred))[0, 1:], strict=True)),
        read={name: apart(explained(value, y), y) for name, value in read.items()},
        copying_entry=transfer.position_block(model, 41)[0].diagonal(-1)[::2].mean(),
        norm=[[row[key] for row in drift] for key in ("step", "layer 1 FFN norm over random")],
    )


def make(name: str, runs: Path) -> Result:
    arm, seed = RUNS[name]
    run = trained(arm, seed, runs)
    task, rows = tested_on(run.task), run.rows
    test = train.held_out(task, SIZE if isinstance(task, Markov) else 256)
    found: Result = dict(settings=run.settings(), step=run.step)
    kept = [key for key in ("step", "loss", "accuracy", "kl") if key in rows[0]]
    found["log"] = {key: np.array([row[key] for row in rows]) for key in kept}
    found["levels"] = train.baselines(task, train.held_out(task, run.recipe.eval_size))
    with torch.no_grad():
        found["final"] = train.evaluate(run.model, task, test) | train.baselines(task, test)
        if name in DRAWN:
            found["QK"] = transfer.position_block(run.model, test.x.shape[1])
        if isinstance(task, Regression):
            return found | regression(run, task)
        if task == FREE:
            found |= first_layer(run, test)
        if arm.removeprefix("own-").startswith("three"):
            found |= second_layer(run, test)
    return found


@script
def main(argv: list[str]) -> None:
    study.fill(argv, RUNS, make)
