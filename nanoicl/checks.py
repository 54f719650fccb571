"""Refuse a task, a batch or a model that could give a wrong number in silence."""

import copy
import fnmatch
import sys
from collections.abc import Collection
from dataclasses import asdict, replace
from typing import Any

import numpy as np
import torch
from torch import Tensor

from model import Config, Transformer
from nanoicl import machine
from nanoicl.cli import UserError, option

MAX_PARAMETERS = 200_000_000
MAX_NUMBERS = 500_000_000  # in a batch, the evaluation set, or the activations of an analysis
RANGES = dict(layers=(1, 128), heads=(1, 128), width=(0, 4096), mlp=(0, 64), init_scale=(1e-6, 100))
RANGES |= dict(qk_norm=(0, 100))


def check_numbers(count: int, flags: str) -> None:
    if count > MAX_NUMBERS:
        raise UserError(f"the limit is {MAX_NUMBERS:,} numbers, not {count:,}: lower {flags}")


def index(what: str, number: int, count: int) -> int:
    """The number of a head or a shot, where -1 is the last as in Python."""
    if not -count <= number < count:
        raise UserError(f"there is no {what} {number}: choose from 0 to {count - 1}")
    return number % count


def matching(patterns: str, names: Collection[str]) -> list[str]:
    """The names of the weights that fit any of some patterns, such as "blocks.1.*,unembed"."""
    found = []
    for pattern in patterns.replace(",", " ").split():
        if not (fitting := fnmatch.filter(names, pattern)):
            raise UserError(f"{pattern} matches none of the weights: {' '.join(names)}")
        found += fitting
    return found


# Tasks and their batches -------------------------------------------------------------------------


def in_random_order(sample: Any) -> Any:
    """Mark a `sample` method whose rows are drawn independently, and so need no shuffling."""
    sample.in_random_order = True
    return sample


def as_tensor(values: Any) -> Tensor:
    """Floats as float32, and whole numbers as int64, from a tensor, an array or a list."""
    tensor = values if isinstance(values, Tensor) else torch.tensor(np.array(values))
    return tensor.float() if tensor.is_floating_point() else tensor.long()


def checked_sample(task: Any, rng: np.random.Generator, size: int, split: str) -> Any:
    """task.sample(...), checked, with its rows in random order and every latent as (B, A)."""
    name, (d_in, d_out, positions) = type(task).__name__, task.shape
    if split not in (*task.splits, "train"):
        raise UserError(f"{task} has no split {split!r}: choose from {', '.join(task.splits)}")
    check_numbers(size * positions * max(d_in, d_out), "--eval-size, --batch-size or --size")
    mixed = hasattr(task.sample, "in_random_order")
    B = size if mixed else max(size, 60)  # enough for a sampler that goes class by class
    batch = task.sample(rng, B, split)
    if not mixed and np.size(batch.at) == B:  # then a latent of B values would be ambiguous
        batch = task.sample(rng, B := 2 * B, split)

    def require(holds: Any, field: str, value: Any, wanted: str) -> None:
        if not holds:
            raise UserError(f"{name}.sample: {field}, of shape {tuple(value.shape)}, must {wanted}")

    def below(values: Tensor, limit: int) -> bool:
        return not values.is_floating_point() and bool(0 <= values.min() <= values.max() < limit)

    x, y, at, weights = (as_tensor(getattr(batch, key)) for key in ("x", "y", "at", "weights"))
    inputs = x.shape[2:] == (d_in,) if x.is_floating_point() else x.ndim == 2 and below(x, d_in)
    require(inputs, "x", x, f"be (B, T) tokens from 0 to {d_in - 1}, or (B, T, {d_in}) floats")
    require(len(x) == B and x.shape[1] <= positions, "x", x, f"be {B} rows of up to {positions}")
    require(at.ndim == 1 and below(at, x.shape[1]), "at", at, f"be (A,), below {x.shape[1]}")
    A = len(at)
    require(y.shape[:2] == (B, A), "y", y, f"begin ({B}, {A}), with an answer for each of `at`")
    if type(task).loss.__qualname__ == "Task.loss":  # cross-entropy also takes a distribution
        shares = y.shape[2:] == (d_out,) and d_out > 1 and (y.sum(-1) - 1).abs().max() < 1e-3
        wanted = f"hold classes from 0 to {d_out - 1}, or the task needs a `loss` of its own"
        require(shares or (y.ndim == 2 and below(y, d_out)), "y", y, wanted)
    shares = weights.shape == (A,) and weights.min() >= 0 and abs(weights.sum() - 1) < 1e-4
    require(shares, "weights", weights, "be a share for each of `at`, and sum to 1")

    latents = {}
    for key, value in batch.latents.items():
        value = np.asarray(value)
        value = value[:, None] if value.shape == (B,) else value  # one value for each sequence
        pairs = zip(value.shape[::-1], (A, B), strict=False)
        fits = value.ndim <= 2 and all(ours in (1, full) for ours, full in pairs)
        require(fits, f"the latent {key}", value, f"broadcast to ({B}, {A})")
        latents[key] = np.broadcast_to(value, (B, A))
    soft_y = None if batch.soft_y is None else as_tensor(batch.soft_y)
    batch = replace(batch, x=x, y=y, at=at, weights=weights.float(), latents=latents, soft_y=soft_y)
    return batch if mixed else batch.take(rng.permutation(B)[:size])


def check_task(task: Any, taken: Collection[str] = ()) -> None:
    """Try each of a task's methods on a first batch. Its fields may not have `taken` names."""
    name = type(task).__name__
    if not isinstance(getattr(task, "shape", None), tuple | list):
        raise UserError(f"{task!r} needs a @property `shape` of (inputs, outputs, positions)")
    for key, value in asdict(task).items():
        if key in (*taken, "name"):
            raise UserError(f"{option(key)} is taken: rename that field of {name}")
        if not is_plain(value):
            raise UserError(f"a checkpoint cannot hold {name}.{key}: use numbers, text and lists")
    split = "test" if "test" in task.splits else "train"
    batch, again = (checked_sample(task, np.random.default_rng(0), 60, split) for _ in range(2))
    if not (batch.x.isfinite().all() and batch.y.isfinite().all()):
        raise UserError(f"{name}.sample gives NaN or infinity")
    if not (torch.equal(batch.x, again.x) and torch.equal(batch.y, again.y)):
        raise UserError(f"{name}.sample ignores its seed, so no run could resume: draw from `rng`")

    def require(method: str, value: Any, shape: tuple) -> None:
        if (found := tuple(np.shape(value))) != shape:
            raise UserError(f"{name}'s {method} has shape {found}, and must have {shape}")

    (B, A), zeros = batch.y.shape[:2], torch.zeros(*batch.y.shape[:2], task.shape[1])
    require("loss", task.loss(zeros, batch.target), (B, A))
    for key, value in task.metrics(zeros, batch).items():
        require(f"metric {key}", value, (B, A))
    if (graph := task.graph()) is not None:
        require("graph", graph, (len(graph), batch.x.shape[1]))
    if (ideal := task.ideal(batch)) is not None:
        require("ideal", ideal, tuple(zeros.shape))
    read = batch.x[:, batch.at].reshape(B, A, -1)[..., 0]
    if batch.soft_y is None and (read == batch.y.reshape(B, A, -1)[..., 0]).all(0).any():
        remark = "an answer is the input at its own position. Is `at` one too far?"
        print(f"warning: in {name}, {remark}", file=sys.stderr)


def check_ideal(task: Any, batch: Any) -> None:
    """An ideal that is worse than chance belongs to another task, such as a parent class."""
    if (ideal := task.ideal(batch)) is not None:
        best, chance = (
            task.loss(v, batch.target).mean(0) for v in (ideal, torch.zeros_like(ideal))
        )
        if not (best.mean() <= 1.2 * chance.mean() and (best <= 3 * chance).all()):  # beyond luck
            cure = "give the task an `ideal` of its own, which may return None"
            raise UserError(f"{type(task).__name__}.ideal does worse than chance: {cure}")


def is_plain(value: Any) -> bool:
    if type(value) in (list, tuple, dict):
        return all(map(is_plain, value.items() if isinstance(value, dict) else value))
    return type(value) in (int, float, str, bool, type(None))


# Models, and edits of model.py -------------------------------------------------------------------


def check_size(c: Config) -> None:
    """Refuse a model that cannot be built, or is past the limits, before allocating it."""
    for name, (low, high) in RANGES.items():
        if not low <= getattr(c, name) <= high:
            raise UserError(f"{option(name)} must be from {low:g} to {high:,}")
    if c.standard and (c.d_model < 2 or c.d_model % c.heads):
        raise UserError(f"--width {c.width} must be a multiple of --heads {c.heads}, and 2 or more")
    if c.layers * c.d_model * (4 * c.heads * c.d_head + 2 * c.mlp * c.d_model) > MAX_PARAMETERS:
        raise UserError(f"the limit is {MAX_PARAMETERS:,} parameters: choose a smaller model")
    T = c.positions  # Training keeps a pattern, its scores and their gradients.
    kept = c.layers * T * (4 * c.heads * (T + c.d_head) + T + 2 * c.mlp * c.d_model)
    check_numbers(kept, "--heads, --layers or the length of a sequence")


def outputs(model: Transformer, x: Tensor, at: Any, noise: float = 0) -> Tensor:
    """On the CPU and in full precision, so that machines agree. `noise` moves every weight."""
    model = copy.deepcopy(model).cpu().eval()
    with torch.no_grad(), machine.seeded(0), machine.matmul_precision("highest"):
        for weight in model.parameters() if noise else []:
            weight.add_(noise * torch.randn_like(weight))
        with torch.autocast("cpu", enabled=False):
            return model(x, at)


def differ(a: Tensor, b: Tensor, share: float) -> bool:
    a, b = a.double(), b.double()
    return a.shape != b.shape or bool((a - b).norm() > share * a.norm() + 1e-6)


def check_answers(model: Transformer, x: Tensor, at: Tensor) -> None:
    """model(x, at) must be model(x)[:, at], and no answer may depend on a token after it."""
    x, noise = x[:4], 0.05  # a weight of zero would hide a fault until the first update
    anyway = "or add --anyway if you mean it"
    answers = outputs(model, x, at, noise)
    if differ(answers, outputs(model, x, slice(None), noise)[:, at], 1e-3):
        cause = "in Attention.forward, the rows of q are those of the positions `at`"
        raise UserError(f"model(x, at) is not model(x)[:, at]: {cause}. Mend that, {anyway}")
    other = 1 - x if x.is_floating_point() else (x + 1) % model.config.d_in
    for t in {int(at.min()), int(at.median()), int(at.max())}:
        changed = outputs(model, torch.cat([x[:, : t + 1], other[:, t + 1 :]], 1), at, noise)
        if differ(answers[:, at <= t], changed[:, at <= t], 1e-5):
            raise UserError(f"an answer depends on a later token: check the mask, {anyway}")


def witness(model: Transformer, x: Tensor, at: Tensor) -> dict[str, Tensor]:
    """For a checkpoint to carry: a few inputs, and what the model makes of them."""
    x, at = x[:4, :256].clone(), at.clamp(max=255).unique()
    return dict(x=x, at=at, outputs=outputs(model, x, at))


def agrees(model: Transformer, witness: dict[str, Tensor]) -> bool:
    """Do these weights still give their witness's outputs, but for another machine's rounding?"""
    x, at, then = witness["x"], witness["at"], witness["outputs"]
    if not (now := outputs(model, x, at)).isfinite().all():
        return False
    if not differ(then, now, 1e-3):
        return True
    # Rounding moves a touchy model's outputs further, so see how far a nudge of its weights does.
    nudge = 1e-6 * max(float(weight.detach().abs().mean()) for weight in model.parameters())
    rounding = 10 * (outputs(model, x, at, nudge) - now).double().norm() / now.double().norm()
    return not differ(then, now, 1e-3 + float(rounding))
