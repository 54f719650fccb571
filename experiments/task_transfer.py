"""The runs of Transfer: how each is trained, what is measured, and how to read the results.

python experiments/task_transfer.py                   # make every run that has no results yet
python experiments/task_transfer.py "own-*-seed21"    # or some, so that cores can share them
"""

import copy
import math
import sys
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import cache
from pathlib import Path
from statistics import geometric_mean
from typing import Any

sys.path.insert(0, str(Path(__file__).parent.parent))

import numpy as np
import torch
import torch.nn.functional as F
from numpy.random import Generator
from torch import Tensor

import probe
import train
import transfer
from examples import what_transfers
from experiments import study
from experiments.study import Result
from model import Transformer
from nanoicl.checks import in_random_order
from nanoicl.cli import flag, script
from tasks import Array, Batch, Markov, Regression, Task
from train import Run

DIAG = Markov(n=2)
FREE = Markov(n=2, parents="free")
THREE = Markov(n=3)
LIN, QUAD, CUBE = (Regression(link) for link in ("lin", "quad", "cube"))
SHARES = (0.4, 0.5, 0.7)  # of the way from chance to the ideal loss, at which a run is timed
SIZE = 10_000  # sequences that score a measure. A regression's loss takes several such sets.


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
        x = hard.x.clone()
        y = hard.target * (at == hard.at)[:, None]
        rows = torch.tensor(rng.random(batch_size) < 0.5)
        x[rows, : easy.x.shape[1]] = easy.x[rows]
        y[rows] = easy.target[rows] * (at == easy.at)[:, None]
        return Batch(x, y, at, torch.ones(len(at)) / len(at))


# The runs ----------------------------------------------------------------------------------------


@dataclass
class Kind:
    task: Task
    seeds: Sequence[int]  # those whose results are kept. A source is trained when it is needed.
    settings: dict[str, Any]
    source: str = ""  # the kind of run that it is fine-tuned from
    stop_from: float = math.inf  # the seeds from this one on stop after their last timing
    reset: str | None = None  # graft the task's parents into the source, and redraw these weights
    keep: str | None = None  # transplant only these weights of the source
    shuffled: bool = False  # and then shuffle the entries of the first layer's head
    forget: str = ""  # the heads whose Q and K are redrawn: "parent", "spare" or "match"
    source_seed: Callable[[int], int] = lambda seed: seed


def offset(seed: int) -> int:
    """As in the example, a redrawn head must not get back the weights that it grew from."""
    return seed + what_transfers.SOURCE_OFFSET


def last_two_digits(seed: int) -> int:
    return seed % 100


FIRST = range(21, 26)  # No tuning used the seeds of these five ranges.
LATER = range(26, 41)
QUICK = range(11, 21)
BY_LAYER = range(41, 51)
BY_HEAD = range(51, 81)
SLOWEST = (23, 26, 37, 39)  # of the fine-tunes from (2, diag) on the paper's settings
NEW_DATA = (223, 226, 237, 239, 323, 326, 337, 339)  # two more seeds for each, in that order
HEAD = "blocks.0.attn.*"  # A regression model has one head in a layer, so this is its copying head.
TWENTY = [*FIRST, *LATER]
SECOND = "blocks.1.*,unembed"
PAPER: dict[str, Any] = dict(preset="paper", eval_every=512)
FINE = PAPER | dict(eval_every=32)
LONG: dict[str, Any] = dict(steps=12_000, lr=3e-3, schedule="cosine")  # the long quick recipe
SHORT = PAPER | dict(steps=6400)  # 50 of the paper's steps
ONLY_OV = SHORT | dict(freeze=f"blocks.0.attn.[QK],{SECOND}")
AGAIN = Kind(THREE, NEW_DATA, PAPER, "again-diag", stop_from=0, source_seed=last_two_digits)
TUNED = Kind(THREE, BY_HEAD, {}, "heads-diag", source_seed=offset)
KINDS = {
    # On the paper's own settings. A 3-gram's 262,144 updates cost too much, so it stops early.
    "own-diag": Kind(DIAG, TWENTY, PAPER),
    "own-free": Kind(FREE, TWENTY, PAPER),
    "own-three": Kind(THREE, TWENTY, PAPER, stop_from=0),
    "own-three-from-diag": Kind(THREE, TWENTY, PAPER, "own-diag", stop_from=0),
    "own-three-from-free": Kind(THREE, TWENTY, PAPER, "own-free", stop_from=0),
    "own-graft": Kind(THREE, FIRST, FINE, "own-free", stop_from=0, reset=""),
    "own-graft-random": Kind(THREE, FIRST, FINE, "own-free", stop_from=0, reset=SECOND),
    "own-frozen": Kind(THREE, FIRST, ONLY_OV, "own-free", reset=""),
    "own-frozen-random": Kind(THREE, FIRST, ONLY_OV, "own-free", reset=SECOND),
    "own-unfrozen": Kind(THREE, FIRST, SHORT, "own-free", reset=""),
    "own-lin": Kind(LIN, FIRST[:3], PAPER),
    "own-quad": Kind(QUAD, FIRST[:3], PAPER),
    "own-cube": Kind(CUBE, FIRST[:3], PAPER),
    "own-quad-from-lin": Kind(QUAD, FIRST[:3], PAPER, "own-lin"),
    "own-cube-from-lin": Kind(CUBE, FIRST[:3], PAPER, "own-lin"),
    "own-quad-from-qk": Kind(QUAD, FIRST[:3], PAPER, "own-lin", keep="blocks.0.attn.[QK]"),
    "own-quad-from-head": Kind(QUAD, FIRST[:3], PAPER, "own-lin", keep=HEAD),
    "own-quad-from-rest": Kind(QUAD, FIRST[:3], PAPER, "own-lin", keep=f"all but {HEAD}"),
    "own-quad-from-shuffled": Kind(QUAD, FIRST[:3], PAPER, "own-lin", keep=HEAD, shuffled=True),
    # Are the slowest fine-tunes slow because their spare head has taken the first parent too?
    "again-diag": Kind(DIAG, SLOWEST, PAPER),
    "again-plain": AGAIN,
    "again-spare": replace(AGAIN, forget="spare"),
    # With the default recipe: which head of a 2-gram helps, and which is in the way?
    "heads-diag": Kind(DIAG, list(map(offset, BY_HEAD)), {}),
    "heads-scratch": Kind(THREE, BY_HEAD, {}),
    "heads-plain": TUNED,
    "heads-parent": replace(TUNED, forget="parent", stop_from=0),
    "heads-spare": replace(TUNED, forget="spare", stop_from=0),
    "heads-match": replace(TUNED, forget="match", stop_from=0),
    # With the long quick recipe, for the findings that those leave untested.
    "diag": Kind(DIAG, [], LONG),
    "free": Kind(FREE, [], LONG),
    "half": Kind(Markov(n=2, parents="free", keep=0.5), [], LONG),
    "three": Kind(THREE, QUICK, LONG, stop_from=16),
    "three-from-diag": Kind(THREE, QUICK, LONG, "diag", stop_from=16),
    "three-from-free": Kind(THREE, QUICK, LONG, "free", stop_from=16),
    "three-from-half": Kind(THREE, QUICK[:3], LONG, "half"),
    "mixed-markov": Kind(Mixed("markov"), QUICK[:3], LONG | dict(steps=24_000)),
    "lin": Kind(LIN, [], {}),
    "quad-from-lin": Kind(QUAD, QUICK[:3], {}, "lin"),
    "mixed-regression": Kind(Mixed("regression"), QUICK[:3], dict(steps=24_000)),
    # Which layer of a 2-gram carries the gain? The unembedding goes with the second.
    "layers-none": Kind(THREE, BY_LAYER, LONG, "diag", stop_from=0, keep=""),
    "layers-both": Kind(THREE, BY_LAYER, LONG, "diag", stop_from=0),
    "layers-first": Kind(THREE, BY_LAYER, LONG, "diag", stop_from=0, keep="blocks.0.*"),
    "layers-second": Kind(THREE, BY_LAYER, LONG, "diag", stop_from=0, keep=SECOND),
}
RUNS: dict[str, tuple[str, int]] = {}
for name, kind in KINDS.items():
    RUNS |= {f"{name}-seed{seed}": (name, seed) for seed in kind.seeds}
DRAWN = [f"own-{name}-seed21" for name in ("free", "lin", "quad", "quad-from-lin")]  # their QK


def tested_on(task: Task) -> Task:
    return task.pair[1] if hasattr(task, "pair") else task


def has_tokens(task: Task) -> bool:
    return not train.held_out(task, 1).x.is_floating_point()


@cache
def goal_of_3_grams() -> float:
    """The loss that the task asks for, on the 500 sequences of these runs' logs."""
    test = train.held_out(THREE, 500)
    return train.references(THREE, test)["ability"]["level"]


def source(name: str, seed: int, runs: Path) -> Run:
    """Once it is finished it is only read, so that several processes can start from it."""
    path = runs / f"{name}-seed{seed}" / "ckpt.pt"
    if path.exists():
        run = train.read(path)
        if run.finished:
            return run
    return trained(name, seed, runs)


@torch.no_grad()
def shuffle_entries(head: torch.nn.Module, seed: int) -> None:
    """The null of a transplant: each matrix keeps the size of its numbers, but not its job."""
    generator = torch.Generator().manual_seed(seed)
    for weight in head.parameters():
        order = torch.randperm(weight.numel(), generator=generator)
        weight.copy_(weight.flatten()[order].view_as(weight))


def forgetting(run: Run, which: str, seed: int) -> Run:
    """The example's starts, and one more, in which the second layer forgets how to match."""
    parent, spare = what_transfers.parent_and_spare(run)
    choices = dict(parent=(0, [parent]), spare=(0, [spare]), match=(1, [0, 1]))
    layer, heads = choices[which]
    return what_transfers.redrawn(run, layer, heads, seed)


def trained(name: str, seed: int, runs: Path) -> Run:
    kind = KINDS[name]
    out = runs / f"{name}-seed{seed}"
    task = tested_on(kind.task)
    init = source(kind.source, kind.source_seed(seed), runs) if kind.source else None
    if init and kind.forget:
        init = forgetting(init, kind.forget, seed)
    if init and kind.reset is not None:
        init = transfer.graft(init, task, reset=kind.reset)
    if init and kind.keep is not None:
        init = transfer.transplant(init, kind.keep, seed + 100)  # not the source's own start
    if init and kind.shuffled:
        shuffle_entries(init.model.blocks[0].attn, seed)
    size, every = (500, 100) if has_tokens(task) else (2000, 200)
    settings: dict[str, Any] = dict(eval_size=size, eval_every=every) | kind.settings
    if seed >= kind.stop_from:  # the learning rate still follows the whole run's schedule
        chance, ideal = train.baselines(task, train.held_out(task, size)).values()
        level = chance - max(SHARES) * (chance - ideal)
        if name.startswith(("again", "heads")):  # These are timed to the task's goal too.
            level = min(level, goal_of_3_grams())
        settings |= dict(train_goal=f"loss={level - 0.001:.3f}", stop_at_goal=True)
    return study.fit(kind.task, out, init=init, seed=seed, **settings)


# What is measured --------------------------------------------------------------------------------


def first_layer(run: Run, test: Batch) -> Result:
    """Is the other head idle? And is the output Eq. 3.1, with the true parents or wrong ones?"""
    task = run.task
    found = {}
    spare = int(transfer.parent_attention(run.model, task).argmin())
    intact = train.evaluate(run.model, task, test)["loss"]
    for name, mean in dict(silenced=False, averaged=True).items():
        hook = probe.without_head(0, spare, mean)
        found[name] = train.evaluate(run.model, task, test, hook)["loss"] - intact
    for name, graph in dict(true=task, wrong=DIAG).items():
        output = train.predict(transfer.graft(run, graph).model, test.x, test.at)
        found[f"{name}_graft"] = dict(median=task.metrics(output, test)["cosine"].median())
    return found


def second_layer(run: Run, test: Batch) -> Result:
    """What the run changed in the composed circuit, and the loss if its second layer is undone."""

    def match(model: Transformer, task: Task) -> Tensor:
        scores = probe.induction(model, task, train.held_out(task, 256))["match"][0].mean(0)
        return (scores - scores.mean(1, keepdim=True)).flatten()

    start = next(transfer.snapshots(run)).model
    undone = copy.deepcopy(run.model)
    undone.blocks[1] = start.blocks[1]
    undone.unembed = start.unembed
    without, intact = (train.evaluate(m, THREE, test)["loss"] for m in (undone, run.model))
    before = match(start, FREE if run.origin.get("parents") == "free" else DIAG)
    cosine = F.cosine_similarity(before, match(run.model, THREE), 0)
    return dict(match_cosine=cosine, undone=without - intact)


def explained(features: Tensor, y: Tensor) -> Tensor:
    """The best linear function of (B, F) features, fitted on the first half of the rows."""
    half = len(y) // 2
    features = features.double()
    weights = torch.linalg.lstsq(features[:half], y[:half, None].double(), driver="gelsd").solution
    return (features @ weights)[:, 0].float()


def formula(batch: Batch) -> Tensor:
    """(B,): c mean(y) |x|^2 with the best c. It never pairs an example's x with its y."""
    value = batch.x[:, 1::2, 0].mean(1) * batch.x[:, -1].square().sum(1)
    return explained(value[:, None], batch.y.flatten())


def regression(run: Run, task: Task) -> Result:
    model = run.model
    rng = np.random.default_rng(1)
    errors = []
    sizes = []
    for _ in range(20 if task == CUBE else 4):  # a few huge y's rule the cube's mean
        test = task.sample(rng, SIZE)
        output = train.predict(model, test.x, test.at).flatten()
        y = test.y.flatten()
        errors.append((output - y).square().mean())
        sizes.append(y.square().mean())

    def apart(a: Tensor, b: Tensor) -> Tensor:
        """The squared distance over E[y^2], on the rows that nothing was fitted to."""
        return (a - b)[len(y) // 2 :].square().mean() / y[len(y) // 2 :].square().mean()

    seen = probe.activations(model, test.x, ["pattern", "z", "resid"], test.at)
    read = dict(gathered=seen[1, "z"][:, 0, 0], before=seen[0, "resid"][:, 0])
    scores = seen[1, "pattern"][:, 0, 0, 1::2].clamp(1e-30).log()  # of the y's
    alike = torch.einsum("bnd,bd->bn", test.x[:, :-1:2], test.x[:, -1])
    centred = [(v - v.mean(1, keepdim=True)).flatten() for v in (scores, alike, test.x[:, 1::2, 0])]
    drift = transfer.drift(run)
    steps = [row["step"] for row in drift]
    return dict(
        errors=errors,
        sizes=sizes,
        median_error=(output - y).square().median(),
        formula=dict(loss=apart(formula(test), y), apart=apart(formula(test), output)),
        scores_follow=torch.corrcoef(torch.stack(centred))[0, 1:],  # x_i . x, and then y_i
        read={name: apart(explained(value, y), y) for name, value in read.items()},
        copying_entry=transfer.position_block(model, 41)[0].diagonal(-1)[::2].mean(),
        norm=[steps, [row["layer 1 FFN norm over random"] for row in drift]],
    )


def make(name: str, runs: Path) -> Result:
    run = trained(*RUNS[name], runs)
    task = tested_on(run.task)
    test = train.held_out(task, SIZE if has_tokens(task) else 256)
    found: Result = dict(settings=run.settings(), step=run.step)
    found["log"] = study.columns(run.rows, "step", "loss")
    found["levels"] = train.baselines(task, train.held_out(task, run.recipe.eval_size))
    with torch.no_grad():
        found["final"] = train.evaluate(run.model, task, test) | train.baselines(task, test)
        if name.startswith("heads"):  # How would the default command's log end?
            usual = train.held_out(task, task.preset("quick")["eval_size"])
            loss = train.evaluate(run.model, task, usual)["loss"]
            found["as_logged"] = dict(loss=loss) | train.references(task, usual)
        if name in DRAWN:
            found["QK"] = transfer.position_block(run.model, test.x.shape[1])
        if not has_tokens(task):
            found |= regression(run, task)
        elif task == FREE:
            found |= first_layer(run, test.take(slice(SIZE // 5)))
        elif name.startswith("own-three"):
            found |= second_layer(run, test.take(slice(SIZE // 5)))
    return found


# Reading the results -----------------------------------------------------------------------------


def seeds(*kinds: str, among: Sequence[int] = ()) -> list[Result]:
    found = []
    for kind in kinds:
        found += [study.result(f"{kind}-seed{seed}") for seed in among or KINDS[kind].seeds]
    return found


def updates_to(run: Result, goal: float) -> float:
    """If it never reaches this loss, it counts as getting there at its end."""
    steps = run["log"]["step"]
    losses = run["log"]["loss"]
    log = [dict(step=step, loss=loss) for step, loss in zip(steps, losses, strict=True)]
    return min(max(transfer.updates_to(log, loss=goal), 1), steps[-1])


def updates(kind: str, among: Sequence[int] = ()) -> Array:
    """For each seed, the geometric mean of the updates to each of the SHARES."""
    runs = seeds(kind, among=among)
    chance, ideal = runs[0]["levels"].values()
    goals = [chance - share * (chance - ideal) for share in SHARES]
    by_seed = []
    for run in runs:
        by_seed.append(geometric_mean(updates_to(run, goal) for goal in goals))
    return np.array(by_seed)


def updates_to_goal(kind: str) -> Array:
    """For each seed, the updates to the task's own goal."""
    return np.array([updates_to(run, goal_of_3_grams()) for run in seeds(kind)])


def of_each_source(values: Array) -> Array:
    """The values of the runs on NEW_DATA, with a row for each of the SLOWEST sources."""
    return values.reshape(-1, len(SLOWEST)).T


def by_source(updates: Array) -> Array:
    """The geometric mean of each of those rows."""
    return np.array([geometric_mean(row) for row in of_each_source(updates)])


def spare_on_parent(run: Result) -> float:
    """The share of a 2-gram's spare head's attention that lands on the parent."""
    return min(head[0] for head in run["final"]["parent_attention"])


def gap(run: Result) -> float:
    return run["final"]["loss"] - run["final"]["ideal_loss"]


def logged_gap(run: Result) -> float:
    return run["as_logged"]["loss"] - run["as_logged"]["ideal_loss"]


def ends_at_the_goal(run: Result) -> bool:
    return run["as_logged"]["loss"] <= run["as_logged"]["ability"]["level"]


def on_parent(run: Result, k: int = 0) -> float:
    """The share of the first layer's attention that a parent gets, from its best head."""
    return max(head[k] for head in run["final"]["parent_attention"])


def relative_loss(run: Result) -> float:
    return sum(run["errors"]) / sum(run["sizes"])


@script
def main(argv: list[str]) -> None:
    study.fill(argv, RUNS, make)


if __name__ == "__main__":
    main()
