"""From a task's outputs to the numbers of a log, and to those that they are compared with."""

import math
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from nanoicl import checkpoint, logs, older
from nanoicl.run import Run, held_out
from tasks import Batch, Task


def answer_scores(task: Task, output: Tensor, test: Batch) -> dict[str, Tensor]:
    """The mean of the loss and of each metric and, with several answers, its mean at each shot."""
    metrics = {"loss": task.loss(output, test.target)} | task.metrics(output, test)
    metrics = {name: values.float() for name, values in metrics.items()}  # (B, A) each
    by_shot = {name: values.mean(0) for name, values in metrics.items()}  # (A,) each
    scores = {name: curve @ test.weights for name, curve in by_shot.items()}
    scores |= task.summary(metrics)
    if len(test.at) > 1:
        for name, curve in by_shot.items():
            scores[f"{name}_by_shot"] = curve
    return scores


def as_numbers(scores: dict[str, Tensor]) -> dict[str, Any]:
    """Tensors as the floats and lists that a log holds."""
    return {name: value.double().round(decimals=6).tolist() for name, value in scores.items()}


def references(task: Task, test: Batch) -> dict[str, Any]:
    """What to compare a model with: outputs of zero, the simpler algorithms, and the ideal."""
    B, A = test.y.shape[:2]
    ideal = task.ideal(test)
    simpler = task.simpler(test)
    outputs = {"chance": torch.zeros(B, A, task.shape[1])}
    if ideal is not None:
        outputs["ideal"] = ideal
    outputs |= simpler
    curves = {name: task.loss(output, test.target).mean(0) for name, output in outputs.items()}
    losses = as_numbers({name: curve @ test.weights for name, curve in curves.items()})

    found = {f"{name}_loss": losses[name] for name in ("chance", "ideal") if name in losses}
    if simpler:
        found["simpler_loss"] = min(losses[name] for name in simpler)
    if A > 1 and not task.block_names:  # Then shot k has k examples, and is drawn against them.
        del curves["chance"]
        found |= as_numbers({f"loss_by_shot_of_{name}": curve for name, curve in curves.items()})

    best_rival = min(losses[name] for name in ("chance", *simpler))
    metric, level = task.ability(best_rival, losses.get("ideal", math.nan))
    scores = losses
    if metric != "loss":
        measured = {name: answer_scores(task, each, test)[metric] for name, each in outputs.items()}
        scores = as_numbers(measured)
    stored_level = None if math.isnan(level) else float(level)  # JSON has no NaN.
    return found | {"ability": dict(metric=metric, level=stored_level, scores=scores, version=2)}


def baselines(task: Task, test: Batch) -> dict[str, float]:
    """Of those, the loss of a model that outputs zeros, and of the ideal one if it is known."""
    found = references(task, test)
    return {name: found[name] for name in ("chance_loss", "ideal_loss") if name in found}


def with_todays_rivals(run: Run) -> Run:
    """Score the simpler algorithms for a run whose log is older than they are. No file changes."""
    if run.rows and older.lacks_rivals(run.rows[-1]):
        run.rows[-1] |= references(run.task, held_out(run.task, run.recipe.eval_size))
    return run


def for_its_goal(path: Path, anyway: bool, share: float | None) -> Run | Path:
    """A folder's log is enough, unless it lacks those scores. Otherwise the run is opened."""
    if path.is_file() or (share is None and older.lacks_rivals(logs.read_log(path)[-1])):
        return with_todays_rivals(checkpoint.read(path, anyway))
    return path
