"""The runs of Curricula: how each is trained, what is measured, and how to read the results.

python experiments/curricula.py                   # make every run that has no results yet
python experiments/curricula.py "deep-*-seed1"    # or some, so that cores can share them
"""

import sys
from pathlib import Path
from typing import Any

sys.path.insert(0, str(Path(__file__).parent.parent))

import numpy as np

import probe
import train
import transfer
from experiments import study
from experiments.study import Result
from model import Transformer
from nanoicl import machine
from nanoicl.cli import script
from probe import at_shots
from tasks import Array, Batch, Modexp

CURRICULA = ["11-11-2", "10-10-4", "8-8-8", "6-6-12", "4-4-16"]
VANILLA = "0-0-24"
SHORT = CURRICULA[:3]  # by the length of the last block
LONG = CURRICULA[3:]
SIZE = 2000  # sequences that score a measure
FIT = 8000  # and that fit a probe

# Each run's task, and its changes to the default recipe, which was tuned on other seeds.
RUNS: dict[str, tuple[dict[str, Any], dict[str, Any]]] = {}
THREE = dict(layers=3, squared_relu=True)
for c in [*CURRICULA, VANILLA]:
    for seed in range(1, 6 if c in ("10-10-4", "4-4-16", VANILLA) else 4):  # the paper's depth
        deep = dict(layers=8, steps=16_000, stop_at_goal=c != VANILLA, seed=seed)
        RUNS[f"deep-{c}-seed{seed}"] = dict(curriculum=c), deep
    # Cheaper models, which enter no verdict. Those with four layers and seed 0 are in pretrained/.
    for seed in range(4 if c == "10-10-4" else 1):
        RUNS[f"four-{c}-seed{seed}"] = dict(curriculum=c), dict(seed=seed)
    for seed in (1, 2, 3):
        RUNS[f"shallow-{c}-seed{seed}"] = dict(curriculum=c), THREE | dict(seed=seed)
for c in ("10-10-4", "4-4-16"):  # Fresh seeds for `trace`, which enter no other verdict.
    for seed in range(6, 11):
        deep = dict(layers=8, steps=16_000, stop_at_goal=True, seed=seed)
        RUNS[f"traced-{c}-seed{seed}"] = dict(curriculum=c), deep
for c in ("10-10-4", "4-4-16", VANILLA):  # The paper's model and optimiser, on a GPU. No verdict.
    paper = dict(preset="paper", mixed_precision=True, steps=13_000, eval_every=1000, seed=1)
    RUNS[f"paper-{c}-seed1"] = dict(curriculum=c), paper
for seed in range(111, 116):  # on which the default model was chosen
    RUNS[f"tuning-10-10-4-seed{seed}"] = dict(curriculum="10-10-4"), dict(seed=seed)
for c in ("10-10-4", VANILLA):  # Appendix B, with three layers and one seed
    RUNS[f"pairs16-{c}"] = dict(curriculum=c, hard_pairs=16), THREE | dict(seed=1)
    for p in (37, 41, 83):
        sooner = dict(steps=8000) if c == VANILLA and p < 59 else {}
        RUNS[f"p{p}-{c}"] = dict(curriculum=c, p=p), THREE | dict(seed=1) | sooner


# What is measured --------------------------------------------------------------------------------


def answers(model: Transformer, task: Modexp, split: str) -> dict[str, Array]:
    """By shot: the accuracy, that when a is not 30, and the share that follow the subtasks."""
    batch = train.held_out(task, SIZE, split)
    output = train.predict(model, batch.x, batch.at)
    right, follows = (probe.hits(output, batch.latents[name]) for name in ("y", "composed"))
    other_a = probe.share(right, batch.latents["a"] != 30)
    return dict(model=right.mean(0), other_a=other_a, follows=follows.mean(0))


def hard_cases(model: Transformer, task: Modexp) -> dict[str, Array]:
    """The hard answers and the errors on them, counted for each (a, b) and shot."""
    many = train.held_out(task, 20 * SIZE)
    if task.p in (37, 41):
        batch = many.take(slice(4 * SIZE))
        where = "x=0-1"
    else:
        where = f"a={(task.p + 1) // 2}"
        batch = many.take(probe.meets(many, where)[:, 0])
    hard = probe.meets(batch, where)
    pair = (batch.latents["a"] * task.p + batch.latents["b"])[:, 0]
    wrong = ~probe.hits(train.predict(model, batch.x, batch.at), batch.latents["y"])
    ideal = ~probe.hits(task.ideal(batch), batch.latents["y"])
    counted = dict(answers=hard, errors=hard & wrong, ideal_errors=hard & ideal)
    by_pair = {}
    for name, each in counted.items():
        by_pair[name] = np.stack([each[pair == one].sum(0) for one in np.unique(pair)])
    return by_pair


def probes(model: Transformer, task: Modexp, fit: Batch, test: Batch) -> Result:
    """Probes and their nulls, at the zero-shot answer and the last. Vanilla is read at them all."""
    shots = [2 * task.m, 23] if task.m else [8, 12, 16, 20, 22, 23]
    both = at_shots(fit, shots), at_shots(test, shots)
    found = probe.decode(model, *both, ["inner", "b"], task.ingredients)
    means = {}
    for name, scores in found.items():
        means[name] = {kind: each.mean(0) for kind, each in scores.items()}
    return means | dict(shots=shots, x_and_a=means["inner"].pop("ingredients")[0])


def best_probe(layers: Array, labels: Array) -> float:
    return max(probe.linear_probe(features, labels, SIZE).mean() for features in layers)


def probes_along(run: train.Run, fit: Batch, test: Batch, shots: list[int]) -> list[Result]:
    """Fig. 7b: the best layer's probe in each snapshot, on fewer sequences. Step 0 is the null."""
    both = [at_shots(fit.take(slice(SIZE)), shots), at_shots(test, shots)]
    rows = []
    for each in transfer.snapshots(run):
        if 0 < each.step < min(800, run.step):
            continue
        model = each.model.to(machine.device_of(run.model))
        stream = np.concatenate([probe.residuals(model, part) for part in both], 1)
        row: Result = dict(step=each.step)
        for name in ("y", "inner"):
            labels = np.concatenate([part.latents[name] for part in both])
            row[name] = [best_probe(stream[:, :, i], labels[:, i]) for i in range(len(shots))]
        rows.append(row)
    return rows


def make(name: str, runs: Path) -> Result:
    task = Modexp(**RUNS[name][0])
    settings = RUNS[name][1]
    run = study.fit(task, runs / f"modexp-{name}", **settings)
    model = run.model.to(machine.device_named("auto"))
    shot = 2 * task.m or 20
    found: Result = dict(settings=run.settings(), step=run.step, hard=hard_cases(model, task))
    if task.p != 59 or task.hard_pairs:
        return found
    test = train.held_out(task, SIZE)
    fit = probe.fitting_set(task, FIT, test)
    swap = probe.learn_swap(model, task, fit, "inner", shot=shot)
    follows = probe.try_swap(model, task, test, swap)
    found["swap"] = {kind: each.mean() for kind, each in follows.items()} | dict(layer=swap.layer)
    found |= dict(test=answers(model, task, "test"), probes=probes(model, task, fit, test))
    if name.startswith("traced"):
        of_a, of_b, _ = probe.trace(model, test.take(slice(128)))
        # A block that does not move the answer has not arrived.
        found["arrival"] = dict(a=of_a.streams.nan_to_num(0), b=of_b.streams.nan_to_num(0))
    if name.startswith(("deep", "paper")):
        regular = [row for row in run.rows if row["step"] % run.recipe.eval_every == 0]
        found["log"] = study.columns(regular, "step", "accuracy_by_shot")
    if not name.startswith("deep"):
        return found
    patterns = train.mean_attention(model, test.x)
    found["attention"] = {  # by every curriculum's blocks, so that vanilla is the null of each
        other: probe.attention_by_block(patterns, train.held_out(Modexp(curriculum=other), 1))
        for other in CURRICULA
    }
    if task.m:
        found["mismatch"] = answers(model, task, "mismatch")
    if task.curriculum in ("10-10-4", "4-4-16"):
        found["along"] = probes_along(run, fit, test, [shot, 23])
    return found


# Reading the results -----------------------------------------------------------------------------


def seeds(*curricula: str, arm: str = "deep") -> list[Result]:
    """The runs of these curricula, or of all five."""
    names = []
    for each in curricula or CURRICULA:
        names += [name for name in RUNS if name.startswith(f"{arm}-{each}-seed")]
    return list(map(study.result, names))


def curriculum(run: Result) -> str:
    return run["settings"]["task"]["curriculum"]


def first(run: Result) -> int:
    """The shot of the first b^(a^x), which in vanilla is the very first."""
    return 2 * int(curriculum(run).split("-")[0])


def zero(run: Result) -> int:
    """The shot at which a model is probed: its zero-shot answer, or in vanilla 10-10-4's."""
    return first(run) or 20


def by_layer(run: Result, latent: str = "inner", shot: int = 0) -> list[float]:
    """Each layer's probe, at the zero-shot answer unless another shot is given."""
    found = run["probes"][latent]
    column = run["probes"]["shots"].index(shot or zero(run))
    return [scores[column] for name, scores in found.items() if name.startswith("layer")]


def decoded(run: Result, latent: str = "inner", shot: int = 0) -> float:
    return max(by_layer(run, latent, shot))


def hard(run: Result, start: int, stop: int = 24, of: str = "errors") -> Array:
    """For each (a, b), the share of the hard answers at these shots that are wrong."""
    wrong, asked = (np.array(run["hard"][key])[:, start:stop].sum(1) for key in (of, "answers"))
    return wrong / asked


def learned(run: Result, *shots: int) -> int:
    """The first evaluation at which these shots, or both subtasks, are half right. Or the last."""
    shots = shots or (zero(run) // 2 - 1, zero(run) - 1)
    met = np.array(run["log"]["accuracy_by_shot"])[:, shots].min(1) >= 0.5
    return run["log"]["step"][met.argmax() if met.any() else -1]


@script
def main(argv: list[str]) -> None:
    study.fill(argv, RUNS, make)


if __name__ == "__main__":
    main()
