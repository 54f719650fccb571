"""Refuse a task, a batch or a model that could give a wrong number in silence."""

import copy
import fnmatch
import sys
from collections.abc import Collection, Sequence
from dataclasses import asdict, fields, replace
from typing import Any, NoReturn

import numpy as np
import torch
from torch import Tensor

from model import Config, Transformer
from nanoicl import machine
from nanoicl.cli import UserError, items, option

MAX_PARAMETERS = 200_000_000
MAX_NUMBERS = 500_000_000  # in a batch, the evaluation set, or the activations of an analysis
RANGES = dict(
    layers=(1, 128),
    heads=(1, 128),
    width=(0, 4096),
    mlp=(0, 64),
    init_scale=(1e-6, 100),
    qk_norm=(0, 100),
)


def check_numbers(count: int, flags: str) -> None:
    if count > MAX_NUMBERS:
        raise UserError(f"the limit is {MAX_NUMBERS:,} numbers, not {count:,}: lower {flags}")


def index(what: str, number: int, count: int) -> int:
    """The number of a head or a shot, where -1 is the last as in Python."""
    if not -count <= number < count:
        raise UserError(f"there is no {what} {number}: choose from 0 to {count - 1}")
    return number % count


def cuts(typed: Sequence, length: int) -> list[int]:
    """The positions before which a prompt is cut, from numbers or from words."""
    words = [str(cut) for cut in np.asarray(typed).tolist()]
    positions = [int(word) for word in words if word.isdecimal() and 0 < int(word) < length]
    if len(positions) < len(words) or positions != sorted(set(positions)):
        wanted = f"rising positions from 1 to {length - 1}, which is where this answer stands"
        raise UserError(f"--cuts {','.join(words)}: give {wanted}")
    return positions


def matching(patterns: str, names: Collection[str]) -> list[str]:
    """The weights' names that fit patterns such as "blocks.1.*,unembed" or "all but unembed"."""
    words = items(patterns)
    all_but = [word.lower() for word in words[:2]] == ["all", "but"]
    found = []
    for pattern in words[2:] if all_but else words:
        fitting = fnmatch.filter(names, pattern)
        if not fitting:
            raise UserError(f"{pattern} matches none of the weights: {' '.join(names)}")
        found += fitting
    if all_but:
        return [name for name in names if name not in found]
    return found


# Tasks and their batches -------------------------------------------------------------------------


def in_random_order(sample: Any) -> Any:
    """Mark a `sample` method whose rows are drawn independently, and so need no shuffling."""
    sample.in_random_order = True
    return sample


def for_classes(loss: Any) -> Any:
    """Mark a `loss` method whose answers must be classes, or distributions over them."""
    loss.for_classes = True
    return loss


def as_tensor(values: Any) -> Tensor:
    """Floats as float32, and whole numbers as int64, from a tensor, an array or a list."""
    tensor = values if isinstance(values, Tensor) else torch.tensor(np.array(values))
    return tensor.float() if tensor.is_floating_point() else tensor.long()


def checked_sample(task: Any, rng: np.random.Generator, size: int, split: str) -> Any:
    """task.sample(...), checked, with its rows in random order and every latent as (B, A)."""
    d_in, d_out, positions = task.shape
    if split not in (*task.splits, "train"):
        raise UserError(f"{task} has no split {split!r}: choose from {', '.join(task.splits)}")
    check_numbers(size * positions * max(d_in, d_out), "--size or --fit")
    if hasattr(task.sample, "in_random_order"):
        return checked_batch(task, task.sample(rng, size, split), size)

    B = max(size, 60)  # This is enough for a sampler that goes class by class.
    batch = task.sample(rng, B, split)
    if np.size(batch.at) == B:  # A latent of B values could then be by sequence or by answer.
        B *= 2
        batch = task.sample(rng, B, split)
    batch = checked_batch(task, batch, B)
    return batch.take(rng.permutation(B)[:size])


def checked_batch(task: Any, batch: Any, B: int) -> Any:
    """The batch with tensors for its fields, if they have the right shapes and ranges."""
    d_in, d_out, positions = task.shape
    x = as_tensor(batch.x)
    y = as_tensor(batch.y)
    at = as_tensor(batch.at)
    weights = as_tensor(batch.weights).float()
    soft_y = None if batch.soft_y is None else as_tensor(batch.soft_y)

    def refuse(field: str, value: Any, wanted: str) -> NoReturn:
        where = f"{type(task).__name__}.sample"
        raise UserError(f"{where}: {field}, of shape {tuple(value.shape)}, must {wanted}")

    are_vectors = x.is_floating_point() and x.shape[2:] == (d_in,)
    if not (are_vectors or are_indices(x, 2, d_in)):
        refuse("x", x, f"be (B, T) tokens from 0 to {d_in - 1}, or (B, T, {d_in}) floats")
    T = x.shape[1]
    if len(x) != B or positions < T:
        refuse("x", x, f"be {B} rows of up to {positions}")
    if not are_indices(at, 1, T):
        refuse("at", at, f"be (A,), below {T}")
    A = len(at)
    if y.shape[:2] != (B, A):
        refuse("y", y, f"begin ({B}, {A}), with an answer for each of `at`")
    are_classes = are_indices(y, 2, d_out) or are_distributions(y, d_out)
    if hasattr(task.loss, "for_classes") and not are_classes:
        refuse("y", y, f"hold classes from 0 to {d_out - 1}, or the task needs a `loss` of its own")
    if not (weights.shape == (A,) and weights.min() >= 0 and abs(weights.sum() - 1) < 1e-4):
        refuse("weights", weights, "be a share for each of `at`, and sum to 1")

    latents = {}
    for name, values in batch.latents.items():
        values = np.asarray(values)
        if values.shape == (B,):  # one value for each sequence
            values = values[:, None]
        try:
            latents[name] = np.broadcast_to(values, (B, A))
        except ValueError:
            refuse(f"the latent {name}", values, f"broadcast to ({B}, {A})")
    return replace(batch, x=x, y=y, at=at, weights=weights, latents=latents, soft_y=soft_y)


def are_indices(values: Tensor, dimensions: int, limit: int) -> bool:
    if values.is_floating_point() or values.ndim != dimensions:
        return False
    return bool(values.min() >= 0 and values.max() < limit)


def are_distributions(y: Tensor, classes: int) -> bool:
    if y.shape[2:] != (classes,) or classes == 1:
        return False
    return bool((y.sum(-1) - 1).abs().max() < 1e-3)


def check_task(task: Any, taken: Collection[str] = ()) -> None:
    """Try a task on a first batch. Its fields may not have `taken` names."""
    name = type(task).__name__
    if not isinstance(getattr(task, "shape", None), tuple | list):
        raise UserError(f"{task!r} needs a @property `shape` of (inputs, outputs, positions)")
    for key in asdict(task):
        if key in (*taken, "name"):
            raise UserError(f"{option(key)} is taken: rename that field of {name}")
    check_storable(name, {field.name: getattr(task, field.name) for field in fields(task)})

    split = "test" if "test" in task.splits else "train"
    batch = checked_sample(task, np.random.default_rng(0), 60, split)
    again = checked_sample(task, np.random.default_rng(0), 60, split)
    if not (batch.x.isfinite().all() and batch.y.isfinite().all()):
        raise UserError(f"{name}.sample gives NaN or infinity")
    if not (torch.equal(batch.x, again.x) and torch.equal(batch.y, again.y)):
        raise UserError(f"{name}.sample ignores its seed, so no run could resume: draw from `rng`")
    check_layouts(task)
    check_methods(task, batch)
    if batch.soft_y is None and an_answer_is_its_input(batch):
        remark = "an answer is the input at its own position. Is `at` one too far?"
        print(f"warning: in {name}, {remark}", file=sys.stderr)


def check_layouts(task: Any) -> None:
    """One call makes the batches of many updates, or the whole log. So all calls must be alike."""
    rng = np.random.default_rng(0)
    for split in ("train", "test") if "test" in task.splits else ("train",):
        draws = [checked_sample(task, rng, 1, split) for _ in range(16)]
        layouts = {(each.x.shape, *each.at.tolist(), *each.weights.tolist()) for each in draws}
        if len(layouts) > 1:
            cause = f"{type(task).__name__}.sample draws its length, `at` or `weights`"
            raise UserError(f"{cause}: keep them fixed, and pad short sequences at the front")


def check_methods(task: Any, batch: Any) -> None:
    """Each of the task's methods must return the right shape."""

    def require(method: str, value: Any, wanted: tuple) -> None:
        found = tuple(np.shape(value))
        if found != wanted:
            whose = type(task).__name__
            raise UserError(f"{whose}'s {method} has shape {found}, and must have {wanted}")

    B, A = batch.y.shape[:2]
    zeros = torch.zeros(B, A, task.shape[1])
    require("loss", task.loss(zeros, batch.target), (B, A))
    for name, values in task.metrics(zeros, batch).items():
        require(f"metric {name}", values, (B, A))
    graph = task.graph()
    if graph is not None:
        require("graph", graph, (len(graph), batch.x.shape[1]))
    ideal = task.ideal(batch)
    if ideal is not None:
        require("ideal", ideal, tuple(zeros.shape))


def an_answer_is_its_input(batch: Any) -> bool:
    """In every sequence. Of vectors, the first coordinates are compared."""
    B, A = batch.y.shape[:2]
    inputs = batch.x[:, batch.at].reshape(B, A, -1)[..., 0]
    answers = batch.y.reshape(B, A, -1)[..., 0]
    return bool((inputs == answers).all(0).any())


def check_ideal(task: Any, batch: Any) -> None:
    """An ideal that is worse than chance belongs to another task, such as a parent class."""
    ideal = task.ideal(batch)
    if ideal is None:
        return
    best = task.loss(ideal, batch.target).mean(0)  # (A,)
    chance = task.loss(torch.zeros_like(ideal), batch.target).mean(0)
    within_luck = best.mean() <= 1.2 * chance.mean() and (best <= 3 * chance).all()
    if not within_luck:
        cure = "give the task an `ideal` of its own, which may return None"
        raise UserError(f"{type(task).__name__}.ideal does worse than chance: {cure}")


def check_labels(labels: np.ndarray, cut: int, what: str) -> None:
    """A probe is fitted to the labels (B,) before `cut`, and must have a chance on the others."""
    fitted, scored = labels[:cut], labels[cut:]
    if labels.dtype.kind == "f":
        if any(np.ptp(part) <= 1e-6 * abs(part).max() for part in (fitted, scored)):
            raise UserError(f"{what} does not vary, so it has no R^2: probe another latent or shot")
        return
    classes, counts = np.unique(fitted, return_counts=True)
    unseen = 1 - np.isin(scored, classes).mean()
    # A small sample misses about as large a share as it has drawn just once, give or take luck.
    by_luck = (counts == 1).sum() / cut + 3 / min(cut, len(scored)) ** 0.5
    if unseen == 1 or unseen > by_luck:
        cause = f"in {unseen:.0%} of the test sequences, {what} has a class that training lacks"
        raise UserError(f"{cause}, so no probe could name it: try --protocol paper")


def plain(settings: dict[str, Any]) -> dict[str, Any]:
    """With Python's numbers in place of numpy's and torch's, which a checkpoint cannot hold."""
    converted = dict(settings)
    for key, value in settings.items():
        if isinstance(value, np.generic | np.ndarray | Tensor) and value.ndim == 0:
            converted[key] = value.item()
    return converted


def check_storable(owner: str, settings: dict[str, Any]) -> None:
    for key, value in settings.items():
        if not is_plain(value):
            raise UserError(f"a checkpoint cannot hold {owner}.{key}: use numbers, text and lists")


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
    attention_width = c.heads * c.d_head
    mlp_width = c.mlp * c.d_model
    if c.layers * c.d_model * (4 * attention_width + 2 * mlp_width) > MAX_PARAMETERS:
        raise UserError(f"the limit is {MAX_PARAMETERS:,} parameters: choose a smaller model")
    T = c.positions
    patterns = (4 * c.heads + 1) * T * T  # with their scores, their gradients and the mask
    vectors = T * (4 * attention_width + 2 * mlp_width)
    check_numbers(c.layers * (patterns + vectors), "--heads, --layers or the length of a sequence")


def outputs(model: Transformer, x: Tensor, at: Any, noise: float = 0) -> Tensor:
    """On the CPU and in full precision, so that machines agree. `noise` moves every weight."""
    model = copy.deepcopy(model).cpu().eval()
    with torch.no_grad(), machine.seeded(0), machine.matmul_precision("highest"):
        if noise:
            for weight in model.parameters():
                weight.add_(noise * torch.randn_like(weight))
        with torch.autocast("cpu", enabled=False):
            return model(x, at)


def differ(a: Tensor, b: Tensor, share: float) -> bool:
    """By more than this share of a's size?"""
    if a.shape != b.shape:
        return True
    distance = (a.double() - b.double()).norm()
    return bool(distance > share * a.double().norm() + 1e-6)


def check_answers(model: Transformer, x: Tensor, at: Tensor) -> None:
    """model(x, at) must be model(x)[:, at], and no answer may depend on a token after it."""
    x = x[:4]
    noise = 0.05  # A weight of zero would hide a fault until the first update.
    anyway = "or add --anyway if you mean it"
    answers = outputs(model, x, at, noise)
    if differ(answers, outputs(model, x, slice(None), noise)[:, at], 1e-3):
        cause = "in Attention.forward, the rows of q are those of the positions `at`"
        raise UserError(f"model(x, at) is not model(x)[:, at]: {cause}. Mend that, {anyway}")
    other = 1 - x if x.is_floating_point() else (x + 1) % model.config.d_in
    for t in {int(at.min()), int(at.median()), int(at.max())}:
        other_future = torch.cat([x[:, : t + 1], other[:, t + 1 :]], 1)
        changed = outputs(model, other_future, at, noise)
        if differ(answers[:, at <= t], changed[:, at <= t], 1e-5):
            raise UserError(f"an answer depends on a later token: check the mask, {anyway}")


def witness(model: Transformer, x: Tensor, at: Tensor) -> dict[str, Tensor]:
    """For a checkpoint to carry: a few inputs, and what the model makes of them."""
    x = x[:4, :256].clone()
    at = at.clamp(max=255).unique()
    return dict(x=x, at=at, outputs=outputs(model, x, at))


def agrees(model: Transformer, witness: dict[str, Tensor]) -> bool:
    """Do these weights still give their witness's outputs, but for another machine's rounding?"""
    then = witness["outputs"]
    now = outputs(model, witness["x"], witness["at"])
    if not now.isfinite().all():
        return False
    if not differ(then, now, 1e-3):
        return True
    # Rounding moves a touchy model's outputs further, so see how far a nudge of its weights does.
    nudge = 1e-6 * max(float(weight.detach().abs().mean()) for weight in model.parameters())
    nudged = outputs(model, witness["x"], witness["at"], nudge)
    rounding = 10 * (nudged - now).double().norm() / now.double().norm()
    return not differ(then, now, 1e-3 + float(rounding))
