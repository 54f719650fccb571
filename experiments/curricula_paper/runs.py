"""The runs of Curricula, and what is measured in each. experiments/curricula.py makes them."""

from pathlib import Path
from typing import Any

import numpy as np
import torch

import probe
import train
import transfer
from experiments import study
from model import Transformer
from nanoicl import machine
from nanoicl.cli import script
from probe import at_shots
from tasks import Array, Batch, Modexp

CURRICULA, VANILLA = ["11-11-2", "10-10-4", "8-8-8", "6-6-12", "4-4-16"], "0-0-24"
SEEDS = [1, 2, 3]  # the model and the optimiser were tuned on other seeds
SIZE, FIT = 2000, 8000  # sequences that score a measure, and that fit a probe

# Each run's task, and its changes to the default recipe. The quick arm has three layers.
THREE = dict(layers=3, squared_relu=True)
RUNS: dict[str, tuple[dict[str, Any], dict[str, Any]]] = {
    f"{name}-seed{seed}": (dict(curriculum=name), THREE | dict(seed=seed))
    for seed in SEEDS
    for name in [*CURRICULA, VANILLA]
}
for name in ("10-10-4", VANILLA):  # with one seed: a control for length, and Appendix B
    one = THREE | dict(seed=1)
    RUNS[f"equal-{name}"] = dict(curriculum=name), one | dict(steps=10_000)
    RUNS |= {f"p{p}-{name}": (dict(curriculum=name, p=p), dict(one)) for p in (37, 41, 83)}
    RUNS[f"pairs16-{name}"] = dict(curriculum=name, hard_pairs=16), one
for p in (37, 41):  # a small prime is learned sooner
    RUNS[f"p{p}-{VANILLA}"][1]["steps"] = 8000
# A control for depth, which needs no training: the four-layer models of pretrained/.
RUNS |= {f"pretrained-{name}": (dict(curriculum=name), {}) for name in [*CURRICULA, VANILLA]}
# The arm that decides: the paper's depth and a plain ReLU, in the order in which it is trained.
DEEP = dict(layers=8, squared_relu=False, steps=16_000)
ORDER = [(c, seed) for seed in SEEDS for c in ("10-10-4", VANILLA)] + [("4-4-16", s) for s in SEEDS]
ORDER += [(c, seed) for seed in (4, 5) for c in ("10-10-4", VANILLA)]
ORDER += [(c, seed) for c in ("6-6-12", "8-8-8", "11-11-2") for seed in SEEDS]
for name, seed in ORDER:
    how = DEEP | dict(seed=seed, stop_at_goal=name != VANILLA)
    RUNS[f"deep-{name}-seed{seed}"] = dict(curriculum=name), how
# The default model. It had to show a probe of 0.8 and a swap of 0.3 in four of the tuning seeds.
FOUR, TUNING = dict(layers=4, squared_relu=False), list(range(111, 116))
for seed in TUNING + SEEDS:
    RUNS[f"four-10-10-4-seed{seed}"] = dict(curriculum="10-10-4"), FOUR | dict(seed=seed)


def accuracy(output: torch.Tensor, batch: Batch, against: str = "y") -> Array:
    return probe.hits(output, batch.latents[against]).mean(0)


def answers(model: Transformer, task: Modexp, split: str) -> dict[str, Array]:
    """By shot: the accuracy, the ideal one, and how often the answer follows the subtasks."""
    batch = train.held_out(task, SIZE, split)
    output = train.predict(model, batch.x, batch.at)
    found = dict(model=accuracy(output, batch), ideal=accuracy(task.ideal(batch), batch))
    easy = 2 * batch.latents["a"] != task.p + 1
    found["other_a"] = probe.share(probe.hits(output, batch.latents["y"]), easy)
    return found | dict(follows=accuracy(output, batch, "composed"))


def hard_cases(model: Transformer, task: Modexp) -> dict[str, Array]:
    """Errors and hard answers, (pairs, A) each. The pairs are what an interval has to cover."""
    many = train.held_out(task, 20 * SIZE)
    if task.p in (37, 41):
        batch, where = many.take(slice(4 * SIZE)), "x=0-1"
    else:
        where = f"a={(task.p + 1) // 2}"
        batch = many.take(probe.meets(many, where)[:, 0])
    hard, pair = probe.meets(batch, where), (batch.latents["a"] * task.p + batch.latents["b"])[:, 0]
    wrong = ~probe.hits(train.predict(model, batch.x, batch.at), batch.latents["y"])
    ideal = ~probe.hits(task.ideal(batch), batch.latents["y"])
    counted = dict(answers=hard, errors=hard & wrong, ideal_errors=hard & ideal)
    return {
        name: np.stack([each[pair == one].sum(0) for one in np.unique(pair)])
        for name, each in counted.items()
    }


def probes(model: Transformer, task: Modexp, fit: Batch, test: Batch, whole: bool) -> dict:
    """Probes with their nulls, at every shot or at some of the last block's."""
    first = 2 * task.m
    shots = list(range(24)) if whole else sorted({*range(first, 24, 4), 22, 23})
    parts = at_shots(fit, shots), at_shots(test, shots)
    found = probe.decode(model, *parts, ["inner", "b"], task.ingredients)
    means = {name: {k: v.mean(0) for k, v in each.items()} for name, each in found.items()}
    return means | dict(shots=shots, x_and_a=means["inner"].pop("ingredients")[shots.index(first)])


def probes_along(run: train.Run, fit: Batch, test: Batch, shots: list[int]) -> list[dict]:
    """Figs. 7b, 20 and 21: the best layer's probe in each snapshot. Step 0 is the null."""
    both, rows = [at_shots(fit.take(slice(SIZE)), shots), at_shots(test, shots)], []
    for each in transfer.snapshots(run):
        if 0 < each.step < min(800, run.step):
            continue
        model = each.model.to(machine.device_of(run.model))
        stream = np.concatenate([probe.residuals(model, part) for part in both], 1)
        rows.append(row := dict[str, Any](step=each.step))
        for name in ("y", "inner", "b"):
            labels = np.concatenate([part.latents[name] for part in both])
            row[name] = [
                max(probe.linear_probe(h[:, i], labels[:, i], SIZE).mean() for h in stream)
                for i in range(len(shots))
            ]
    return rows


def swap(model: Transformer, task: Modexp, fit: Batch, test: Batch, shot: int) -> dict[str, Any]:
    """Training pairs choose the layer and the directions, and held-out pairs score them."""
    learned = probe.learn_swap(model, task, fit, "inner", shot=shot)
    follows = probe.try_swap(model, task, test, learned)
    return {kind: each.mean() for kind, each in follows.items()} | dict(layer=learned.layer)


def measure(run: train.Run, task: Modexp, seed: int | None) -> dict[str, Any]:
    """A control has no `seed`, and needs fewer measures. The first seed has the most."""
    model, name, first_seed = run.model, task.curriculum, seed == SEEDS[0]
    found: dict[str, Any] = dict(test=answers(model, task, "test"), hard=hard_cases(model, task))
    if task.p != 59 or task.hard_pairs:
        return found
    test = train.held_out(task, SIZE)
    fit, shot = probe.fitting_set(task, FIT, test), 2 * task.m or 20
    found["probes"] = probes(model, task, fit, test, first_seed and name in ("10-10-4", VANILLA))
    found["interchange"] = swap(model, task, fit, test, shot)
    patterns = train.mean_attention(model, test.x)
    found["attention"] = {  # by every curriculum's blocks, so that vanilla is the null of each
        other: probe.attention_by_block(patterns, train.held_out(Modexp(curriculum=other), 1))
        for other in CURRICULA
    }
    if first_seed:
        found["patterns"] = patterns
    if task.m:
        found["mismatch"], found["patch"] = answers(model, task, "mismatch"), {}
        for value in "ab":
            ours, donor = (
                train.held_out(task, SIZE // 4, s) for s in ("test", f"mismatch-{value}")
            )
            follows = probe.patch(model, ours, donor.x, donor.latents["composed"])
            found["patch"][value] = follows[..., shot]
    if seed and name in ("10-10-4", "4-4-16"):
        found["along"] = probes_along(run, fit, test, [shot, 23])
    return found


def make(name: str, runs: Path) -> study.Result:
    fields, settings = RUNS[name]
    task, seed = Modexp(**fields), settings["seed"] if "-seed" in name else None
    seed = None if name.startswith("four") else seed
    if name.startswith("pretrained"):
        run = train.read(study.ROOT / "pretrained" / f"modexp-{task.curriculum}.pt")
    else:
        save = study.RESULTS / f"{name}.pt" if name == f"{task.curriculum}-seed1" else None
        run = train.fit(task, out=runs / f"modexp-{name}", save=save, resume=True, **settings)
    regular = [row for row in run.rows if row["step"] % run.recipe.eval_every == 0]
    return dict(settings=run.settings(), log=regular) | measure(run, task, seed)


@script
def main(argv: list[str]) -> None:
    study.fill(argv, RUNS, make)
