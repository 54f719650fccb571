"""Notice an edited task or model by what it does. A comment, a rename or rounding is no change."""

from __future__ import annotations

import math
from typing import TYPE_CHECKING, Any

import numpy as np
import torch
from torch import Tensor

from nanoicl import checks, machine
from nanoicl.logs import alike

if TYPE_CHECKING:
    from model import Transformer
    from train import Run


def digest(values: Tensor) -> list[float]:
    """Two random projections. Rounding moves them by 1e-6, and a changed token by far more."""
    flat = values.detach().flatten()[:100_000].double().nan_to_num(0, 0, 0)
    return (checks.noise((2, len(flat))) @ flat / (flat.norm() + 1e-30)).tolist()


def signature(run: Run) -> dict[str, list[float]]:
    """What the code does, whatever the seed: the task's samples and loss, and a fresh model."""
    task, numbers = run.task, []
    for split in ("test", "train") if "test" in task.splits else ("train",):
        batch = checks.checked_sample(task, np.random.default_rng(0), 60, split)
        output = checks.noise((*batch.y.shape[:2], task.shape[1])).float()
        for values in (batch.x, batch.y, batch.at, batch.weights, task.loss(output, batch.target)):
            numbers += digest(values)
    if not checks.repeatable(task):
        return dict(task=[], model=[])
    with machine.seeded(0):
        fresh = type(run.model)(run.model.config)
    return dict(task=numbers, model=digest(outputs(fresh, batch.x[:2], batch.at)))


def outputs(model: Transformer, x: Tensor, at: Tensor) -> Tensor:
    """Without TF32, so that a GPU and a CPU agree."""
    with machine.full_precision(), machine.in_mode(model, training=False), machine.seeded(0):
        return model(x.to(machine.device_of(model)), at).cpu()


def witness(run: Run, signed: dict[str, list[float]]) -> dict[str, Any]:
    """For a checkpoint to carry: a few inputs, the model's outputs on them, and the task's ways."""
    batch = checks.checked_sample(run.task, np.random.default_rng(0), 4, "train")
    x, at = batch.x[:, :256].clone(), batch.at.clamp(max=255).unique()
    return dict(x=x, at=at, outputs=outputs(run.model, x, at), task=signed["task"])


def what_changed(run: Run, data: dict[str, Any]) -> str:
    """Which code behaves otherwise than when `data`, whose weights `run` has, was saved."""
    if not (then := data.get("witness")):
        return ""
    now, old = outputs(run.model, then["x"], then["at"]), then["outputs"]
    if now.shape != old.shape or not (now - old).norm() <= 1e-3 * old.norm() + 1e-6:
        return "model.py"
    return (
        "" if alike(then["task"], signature(run)["task"]) else f"the task {type(run.task).__name__}"
    )


def same_loss(run: Run) -> bool:
    """For the oldest checkpoints, which have no witness: is the last logged loss found again?"""
    if not run.log or run.rows[-1]["step"] != run.step or not checks.repeatable(run.task):
        return True
    test = checks.checked_sample(run.task, np.random.default_rng(0), run.recipe.eval_size, "test")
    parts = test.x.split(machine.slice_size(run.model, test.x))
    output = torch.cat([outputs(run.model, part, test.at) for part in parts])
    loss = run.task.loss(output, test.target).mean(0) @ test.weights
    return math.isclose(loss, run.rows[-1]["loss"], rel_tol=0.005, abs_tol=0.001)


def edited(run: Run, data: dict[str, Any]) -> list[str]:
    """The parts whose source differs from what made the checkpoint `data`, if both are known."""
    return [part for part, then in data.get("code", {}).items() if run.code.get(part, then) != then]
