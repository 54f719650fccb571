"""Notice an edited task or model by what it does. A comment, a rename or rounding is no change."""

import math
from typing import Any

import numpy as np
import torch
from torch import Tensor

from nanoicl import checks, machine
from nanoicl.logs import alike


def digest(values: Tensor) -> list[float]:
    """Two random projections. Rounding moves them by 1e-6, and a changed token by far more."""
    flat = values.detach().flatten()[:100_000].double().nan_to_num(0, 0, 0)
    return (checks.noise((2, len(flat))) @ flat / (flat.norm() + 1e-30)).tolist()


def signature(run: Any) -> dict[str, list[float]]:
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


def outputs(model: Any, x: Tensor, at: Tensor) -> Tensor:
    precision = torch.get_float32_matmul_precision()
    torch.set_float32_matmul_precision("highest")  # so that a GPU and a CPU agree
    try:
        with machine.in_mode(model, training=False):
            return model(x.to(model.unembed.device), at).cpu()
    finally:
        torch.set_float32_matmul_precision(precision)


def witness(run: Any, signed: dict[str, list[float]]) -> dict[str, Any]:
    """For a checkpoint to carry: a few inputs, the model's outputs on them, and the task's ways."""
    batch = checks.checked_sample(run.task, np.random.default_rng(0), 60, "train")
    x = batch.x[:4].clone()
    return dict(x=x, at=batch.at, outputs=outputs(run.model, x, batch.at), task=signed["task"])


def what_changed(run: Any, data: dict[str, Any]) -> str:
    """Which code behaves otherwise than when `data`, whose weights `run` has, was saved."""
    if not (then := data.get("witness")):
        return ""
    now, old = outputs(run.model, then["x"], then["at"]), then["outputs"]
    if now.shape != old.shape or not (now - old).norm() <= 1e-3 * old.norm() + 1e-6:
        return "model.py"
    return (
        "" if alike(then["task"], signature(run)["task"]) else f"the task {type(run.task).__name__}"
    )


def same_row(old: dict[str, Any], new: dict[str, Any], size: int) -> bool:
    """Are two evaluations of `size` sequences the same, but for another machine's rounding?"""
    numbers = {key: value for key, value in new.items() if isinstance(value, float)}
    loose = dict(rel_tol=0.02, abs_tol=0.01 + 2 / size)  # rounding can flip a few answers
    tight = dict(rel_tol=0.005, abs_tol=0.001)
    return all(
        key in old and math.isclose(old[key], value, **(tight if key == "loss" else loose))
        for key, value in numbers.items()
        if math.isfinite(value)
    )
