"""What does a 2-gram model bring to 3-grams, and what holds it back?

    python examples/what_transfers.py --seed 0

"Mechanistic Interpretability of In-Context Learning Generalization through Structured Task
Curriculum" finds that a model learns 3-gram Markov chains sooner if it has learned 2-grams first.
We use its task and its model, whose first layer has two heads.

A 2-gram needs only one of them, the parent head, which looks at the token before. A 3-gram needs
the other, the spare head, to look two tokens back. But the 2-gram's training may have used that
head too. So we make one head at a time forget where it looks, and see how soon 3-grams are learned.
"""

import contextlib
import io
import math
from typing import Any

import matplotlib.pyplot as plt
import numpy as np
import torch

import train
import transfer
from nanoicl.cli import run_example
from tasks import Markov

CONTEXT = 41  # tokens before the query, 10 or more
EASY_STEPS = 3500  # updates on 2-grams
STEPS = 6500  # and at most on 3-grams
SOURCE_OFFSET = 100  # The 2-gram's seed is this much higher than that of the 3-grams.
EVALUATION: dict = dict(eval_every=100, eval_size=500)


def quietly(task: Markov, name: str, seed: int, **settings: Any) -> train.Run:
    """Train with the task's default recipe. The log is in the run's folder, and is not printed."""
    folder = f"runs/what-transfers-{name}-seed{seed}"
    with contextlib.redirect_stdout(io.StringIO()):
        return train.fit(task, out=folder, overwrite=True, seed=seed, **EVALUATION | settings)


def parent_and_spare(source: train.Run) -> tuple[int, int]:
    """Of the first layer's two heads, the parent head gives the parent more attention."""
    on_the_parent = [shares[0] for shares in source.rows[-1]["parent_attention"]]
    spare, parent = np.argsort(on_the_parent).tolist()
    return parent, spare


@torch.no_grad()
def redrawn(source: train.Run, layer: int, heads: list[int], seed: int) -> train.Run:
    """A copy of the source, in which these heads have the Q and K that scratch starts with.

    They forget where to look. V and O stay, so later layers can still read what they write.
    """
    start = transfer.transplant(source, "*", seed)
    scratch = transfer.transplant(source, "", seed)
    ours = start.model.blocks[layer].attn
    random = scratch.model.blocks[layer].attn
    ours.Q[heads] = random.Q[heads]
    ours.K[heads] = random.K[heads]
    return start


def starts_from(source: train.Run, seed: int) -> dict[str, train.Run]:
    """Four models to train on 3-grams, by what they keep of the source."""
    parent, spare = parent_and_spare(source)
    return {
        "nothing": transfer.transplant(source, "", seed),
        "everything": source,
        "all but where the parent head looks": redrawn(source, 0, [parent], seed),
        "all but where the spare head looks": redrawn(source, 0, [spare], seed),
    }


def levels_of(task: Markov) -> dict[str, float]:
    """This counter of 2-grams is told if the query's pair occurred, and still misses the goal."""
    found = train.references(task, train.held_out(task, EVALUATION["eval_size"]))
    return {
        "counting 2-grams": found["simpler_loss"],
        "the goal": found["ability"]["level"],
        "the ideal": found["ideal_loss"],
    }


def learn_3_grams(source: train.Run, task: Markov, goal: float, seed: int) -> dict[str, train.Run]:
    """Every start has the same recipe and the same data, and stops soon after it meets the goal."""
    recipe = dict(steps=STEPS, train_goal=f"loss={goal}", stop_at_goal=True)
    print(f"\n  {'kept of the 2-gram':38}updates to a loss of {goal:.3f}")
    starts = starts_from(source, seed)
    runs = {}
    for number, (name, start) in enumerate(starts.items()):
        run = quietly(task, f"start{number}", seed, init=start, **recipe)
        updates = transfer.updates_to(run.rows, loss=goal)
        count = f"over {run.step}" if updates == math.inf else f"{updates:.0f}"
        print(f"  {name:38}{count}", flush=True)
        runs[name] = run
    return runs


def draw(runs: dict[str, train.Run], levels: dict[str, float], path: str) -> None:
    figure, ax = plt.subplots(figsize=(8.5, 4.8), layout="constrained")
    for name, run in runs.items():
        steps = [row["step"] for row in run.rows]
        losses = [row["loss"] for row in run.rows]
        ax.plot(steps, losses, linewidth=2.5, label=f"keeping {name}")
    for (name, level), dashes in zip(levels.items(), [":", "-.", "--"], strict=True):
        ax.axhline(level, color="black", linewidth=1, linestyle=dashes, label=name)

    # A fine-tune's first few losses are far above chance, and would squash the rest of the figure.
    chance = runs["nothing"].rows[-1]["chance_loss"]
    ax.set_ylim(levels["the ideal"] - 0.02, chance + 0.05)
    ax.set(xlabel="updates on 3-grams", ylabel="loss")
    figure.legend(loc="outside lower center", ncols=2)
    figure.suptitle("How soon does each start leave the 3-gram's plateau?", weight="bold")
    figure.savefig(path)
    print(f"\nThe figure is in {path}.")


def main(seed: int) -> None:
    # The 2-gram has another seed. With the same one, a redrawn head would get back the very
    # weights from which it grew, and might just grow the same way again.
    print(f"Learning 2-grams for {EASY_STEPS} updates, which the table leaves out.", flush=True)
    source = quietly(Markov(n=2, context=CONTEXT), "2-gram", seed + SOURCE_OFFSET, steps=EASY_STEPS)
    task = Markov(n=3, context=CONTEXT)
    levels = levels_of(task)
    runs = learn_3_grams(source, task, levels["the goal"], seed)
    draw(runs, levels, f"what_transfers-seed{seed}.png")


if __name__ == "__main__":
    run_example(main)
