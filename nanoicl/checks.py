"""Is a user's task, batch, hook or size sound? Each refusal says what was expected."""

from __future__ import annotations

import contextlib
import fnmatch
import functools
import math
from collections.abc import Callable, Collection, Iterator
from contextvars import ContextVar
from dataclasses import asdict, replace
from typing import TYPE_CHECKING, Any

import numpy as np
import torch
from torch import Tensor

from nanoicl import machine
from nanoicl.flags import UserError, assignments, chosen, flags_of, option, warn

if TYPE_CHECKING:
    from model import Config, Transformer
    from tasks import Batch, Task
    from train import Run

MAX_PARAMETERS = 200_000_000
MAX_NUMBERS = 500_000_000  # in a batch, the evaluation set, or the activations of an analysis


# Batches -----------------------------------------------------------------------------------------


def in_random_order(sample: Any) -> Any:
    """Mark a `sample` method whose rows are drawn independently, and so need no shuffling."""
    sample.in_random_order = True
    return sample


def checked_sample(task: Task, rng: np.random.Generator, size: int, split: str) -> Batch:
    """task.sample(...), with its fields converted and checked, and its rows in random order."""
    name, (d_in, d_out, positions) = type(task).__name__, shape_of(task)
    if split not in (*task.splits, "train"):
        raise UserError(f"{task} has no split {split!r}: choose from {', '.join(task.splits)}")
    check_numbers(size * positions * max(d_in, d_out), "--eval-size, --batch-size or --size")
    mixed = hasattr(task.sample, "in_random_order")
    asked = size if mixed else max(size, 60)  # enough for a sampler that goes class by class
    batch = task.sample(rng, asked, split)

    def require(holds: Any, field: str, found: Any, wanted: str) -> None:
        if not holds:
            found = f"has shape {tuple(found.shape)}" if isinstance(found, Tensor) else found
            raise UserError(f"{name}.sample: {field} {found}, but should {wanted}")

    def within(field: str, values: Tensor, limit: int, why: str) -> None:
        low, high = int(values.min()), int(values.max())
        wanted = f"lie in 0 to {limit - 1}, {why}"
        require(0 <= low <= high < limit, field, f"runs from {low} to {high}", wanted)

    require(hasattr(batch, "take"), "its result", f"is a {type(batch).__name__}", "be a Batch")
    x, y, at = as_tensor(batch.x), as_tensor(batch.y), as_tensor(batch.at)
    at, weights = torch.atleast_1d(at), torch.atleast_1d(as_tensor(batch.weights).float())
    wanted = f"be (B, T) integer tokens or (B, T, {d_in}) floats"
    require(x.shape[2:] == (d_in,) if x.is_floating_point() else x.ndim == 2, "x", x, wanted)
    B, T, A = len(x), x.shape[1], len(at)
    require(asked < 2 * B, "x", x, f"have batch_size = {asked} rows")
    require(positions >= T, "x", x, f"have at most the {positions} positions of `shape`")
    if not x.is_floating_point():
        within("x", x, d_in, f"since `shape` has {d_in} inputs")
    require(at.ndim == 1 and A and at.dtype == torch.int64, "at", at, "be (A,) integer positions")
    at = torch.where(at < 0, at + T, at)
    within("at", at, T, f"since x has {T} positions")
    if y.shape == (B,) and A == 1:
        y = y.view(B, 1, 1) if y.is_floating_point() else y.view(B, 1)
    require(y.shape[:2] == (B, A), "y", y, f"begin ({B}, {A}): an answer for each of `at`")
    for field, values in dict(x=x, y=y).items():
        require(values.isfinite().all(), field, "holds NaN or infinity", "be finite")
    if type(task).loss.__qualname__ == "Task.loss":
        cure = "hold integer classes for the default cross-entropy: give the task its own `loss`"
        if y.is_floating_point():  # cross-entropy also takes a distribution over the classes
            shares = y.shape[2:] == (d_out,) and d_out > 1 and (y.sum(-1) - 1).abs().max() < 1e-3
            require(shares and y.min() >= 0, "y", "holds real numbers", cure)
        else:
            require(y.ndim == 2, "y", y, f"be ({B}, {A}) classes")
            within("y", y, d_out, f"since `shape` has {d_out} outputs. Only `at` leaves one out")
    require(weights.shape == (A,), "weights", weights, f"be ({A},): a share for each of `at`")
    require(weights.min() >= 0 < weights.sum(), "weights", f"is {weights.tolist()}", "be shares")
    if abs(weights.sum() - 1) > 1e-5:
        weights = weights / weights.sum()
    soft_y = None if batch.soft_y is None else as_tensor(batch.soft_y)
    require(soft_y is None or soft_y.shape == (B, A, d_out), "soft_y", soft_y, f"be {B, A, d_out}")

    latents = {}
    for key, value in batch.latents.items():  # one value for a sequence holds at all its answers
        value = np.asarray(value)
        once = value.shape in [(B,), (B, 1)]
        latents[key] = np.broadcast_to(value.reshape(B, 1), (B, A)) if once else value
    batch = replace(batch, x=x, y=y, at=at, weights=weights, latents=latents, soft_y=soft_y)
    return batch if mixed else batch.take(np.resize(rng.permutation(B), size))


def as_tensor(values: Any) -> Tensor:
    """Floats as float32, and whole numbers as int64, from a tensor, an array or a list."""
    tensor = values if isinstance(values, Tensor) else torch.tensor(np.array(values))
    return tensor.float() if tensor.is_floating_point() else tensor.long()


def batches_at_once(task: Task, size: int, steps: int = 4096) -> int:
    """How many batches to sample in one call: 4,096 sequences, or fewer if they are large."""
    few = checked_sample(task, np.random.default_rng(0), 1, "train")
    numbers = few.x[0].numel() + few.target[0].numel()
    ahead = min(4096, 2**24 // numbers) // size
    return max(1, min(ahead, steps) if getattr(task, "_slow_to_sample", False) else ahead)


# Tasks -------------------------------------------------------------------------------------------


def shape_of(task: Task) -> tuple[int, int, int]:
    if isinstance(task, type) or not hasattr(task, "sample"):
        raise UserError(f"{task!r} is no task: give one such as tasks.Markov(n=2)")
    missing = type(task).sample.__qualname__ == "Task.sample"
    try:
        d_in, d_out, positions = map(int, task.shape)
    except (NotImplementedError, TypeError, ValueError):
        missing = True
    if missing:
        needs = "a method `sample`, and a @property `shape` of (inputs, outputs, positions)"
        raise UserError(f"{type(task).__name__} needs {needs}")
    return d_in, d_out, positions


def check_task(task: Task, *others: type) -> None:
    """Try each of a task's methods on a first batch. Its fields may not be those of `others`."""
    shape_of(task)
    name, taken = type(task).__name__, [f.name for cls in others for f in flags_of(cls)]
    for key, value in asdict(task).items():
        if key in (*taken, "name"):
            raise UserError(f"{option(key)} is taken: rename that field of {name}")
        if not is_plain(value):
            wanted = "use numbers, text, tuples and lists, and build the rest in __post_init__"
            raise UserError(f"{name}.{key} cannot be stored in a checkpoint: {wanted}")
    batch = checked_sample(task, np.random.default_rng(0), 60, "train")
    (B, A), T = batch.y.shape[:2], batch.x.shape[1]
    output = noise((B, A, task.shape[1])).float().requires_grad_()

    def require(method: str, value: Any, shape: tuple[int, ...]) -> None:
        if not isinstance(value, Tensor) or value.shape != shape:
            found = f"{type(value).__name__} of shape {tuple(getattr(value, 'shape', ()))}"
            wanted = f"a tensor of shape {shape}, when y has shape {tuple(batch.y.shape)}"
            raise UserError(f"{name}.{method} gives a {found}, but should give {wanted}")

    with torch.enable_grad():
        require("loss", loss := task.loss(output, batch.target), (B, A))
    if not loss.requires_grad:
        raise UserError(f"{name}.loss has no gradient: compute it from `output`, smoothly")
    for key, value in task.metrics(output.detach(), batch).items():
        require(f"metrics[{key!r}]", value, (B, A))
    if (ideal := task.ideal(batch)) is not None:
        require("ideal", ideal, tuple(output.shape))
    if (graph := task.graph()) is not None and (np.ndim(graph) != 2 or len(graph[0]) != T):
        raise UserError(f"{name}.graph has shape {np.shape(graph)}, but should be (parents, {T})")

    read = batch.x[:, batch.at].reshape(B, A, -1)[..., 0]
    copied = (read == batch.y.reshape(B, A, -1)[..., 0]).all(0)
    if copied.any() and batch.soft_y is None:  # a sticky chain may well repeat its token
        where = batch.at[copied].tolist()
        warn(f"{name}: the answer at {where} is the input there. Is `at` one position too far?")
    if not repeatable(task):
        warn(f"{name}.sample ignores its seed, so runs cannot be repeated: draw all from `rng`")


def is_plain(value: Any) -> bool:
    if type(value) in (list, tuple, dict):
        return all(map(is_plain, value.items() if isinstance(value, dict) else value))
    return type(value) in (int, float, str, bool, type(None))


def repeatable(task: Task) -> bool:
    a, b = (checked_sample(task, np.random.default_rng(0), 8, "train") for _ in range(2))
    return torch.equal(a.x, b.x) and torch.equal(a.y, b.y)


def noise(shape: Any) -> Tensor:
    """Random numbers that are the same on every machine, and in every version of numpy."""
    return torch.tensor(np.random.RandomState(0).standard_normal(shape))


# Models ------------------------------------------------------------------------------------------


def check_model(config: Config) -> None:
    """Refuse a model that cannot be built, or is past the limits, before allocating it."""
    c, T = config, config.positions
    chosen(vars(c), type(c))  # the flags' ranges hold for files too
    if c.standard and (c.d_model < 2 or c.d_model % c.heads):
        raise UserError(f"--width {c.width} must be a multiple of --heads {c.heads}, and 2 or more")
    if c.layers * c.d_model * (4 * c.heads * c.d_head + 2 * c.mlp * c.d_model) > MAX_PARAMETERS:
        raise UserError(f"the limit is {MAX_PARAMETERS:,} parameters: choose a smaller model")
    # Training keeps a pattern, its scores and their gradients, for one sequence at the least.
    kept = c.layers * T * (4 * c.heads * (T + c.d_head) + T + 2 * c.mlp * c.d_model)
    check_numbers(kept, "--heads, --layers or the length of a sequence")


def check_run(run: Run, sizes: dict[str, Any]) -> None:
    """Can this run start? `sizes` is what the user asked of its model."""
    config, recipe = asdict(run.model.config), run.recipe
    check_fit(run.model.config, run.task, run.origin.get("task", ""))
    if change := difference(config, config | sizes):
        raise UserError(f"--init fixes the model ({change}): drop that flag")
    d_in, d_out, positions = shape_of(run.task)
    sequences = max(recipe.batch_size, recipe.eval_size)
    check_numbers(sequences * positions * max(d_in, d_out), "--eval-size or --batch-size")
    if recipe.goal:
        few = checked_sample(run.task, np.random.default_rng(0), 8, "train")
        output = noise((*few.y.shape[:2], d_out)).float()
        metrics = {"loss": run.task.loss(output, few.target)} | run.task.metrics(output, few)
        known = metrics | run.task.summary({name: each.float() for name, each in metrics.items()})
        if unknown := recipe.goal.keys() - known:
            raise UserError(f"--train-goal {min(unknown)} is none of {', '.join(known)}")
    elif recipe.stop_at_goal:
        raise UserError("--stop-at-goal needs a goal, as in --train-goal accuracy=0.9")
    names = [name for name, weight in run.model.named_parameters() if weight.requires_grad]
    if set(matching(recipe.freeze, dict(run.model.named_parameters()))) >= set(names):
        raise UserError("--freeze, or requires_grad_(False), leaves nothing to train")


def goal(text: str) -> dict[str, float]:
    """A --train-goal, such as "accuracy=0.9"."""
    with contextlib.suppress(ValueError):
        wanted = {name: float(value) for name, value in assignments(text).items()}
        if all(map(math.isfinite, wanted.values())):
            return wanted
    raise UserError(f"cannot read --train-goal {text}: write it as in accuracy=0.9")


def difference(old: Any, new: Any, *, name: str = "") -> str:
    """The first setting that differs between two runs, in words, or "" if none does."""
    if isinstance(old, dict) and isinstance(new, dict):
        return next(
            filter(None, (difference(old.get(k), new.get(k), name=k) for k in old | new)), ""
        )
    return "" if old == new else f"{name} is {old!r:.90} there and {new!r:.90} here"


def check_numbers(count: int, flags: str) -> None:
    if count > MAX_NUMBERS:
        raise UserError(f"the limit is {MAX_NUMBERS:,} numbers, not {count:,}: lower {flags}")


def check_fit(config: Config, task: Task, source: str = "") -> None:
    sizes, needed = (config.d_in, config.d_out, config.positions), shape_of(task)
    if sizes[:2] != needed[:2] or sizes[2] < needed[2]:
        has = f"but the {source.title()} model has" if source else "not"
        raise UserError(f"{task} needs (inputs, outputs, positions) {needed}, {has} {sizes}")


def sequences(x: Any, d_in: int) -> Tensor:
    """What a user passed to the model, as a tensor of the right shape."""
    x = x if isinstance(x, Tensor) else as_tensor(x)
    vectors = x.is_floating_point()
    if x.ndim != 2 + vectors or (vectors and x.shape[2] != d_in):
        wanted = f"(B, T) integer tokens or (B, T, {d_in}) floats; for one sequence, x[None]"
        raise UserError(f"x has shape {tuple(x.shape)}, but the model reads {wanted}")
    return x


def model_input(x: Any, table: Tensor, positions: int) -> Tensor:
    """The same, on the device and of the type of an embedding table."""
    x = sequences(x, len(table))
    if x.shape[1] > positions:
        raise UserError(f"the model has {positions} positions, not {x.shape[1]}")
    return x.to(table.device, table.dtype if x.is_floating_point() else torch.int64)


def output_weights(model: Transformer) -> list[Tensor]:
    """The weights through which the blocks' attention and MLPs write to the residual stream."""
    found = []
    for name, part in model.named_modules():
        if name.endswith((".attn", ".mlp")):
            own = [w for key, w in part.named_parameters() if {"O", "W2"} & set(key.split("."))]
            if not own:
                cure = "give its last matrix that name, or add --zero-init false"
                raise UserError(f"--zero-init finds no O or W2 in {name}: {cure}")
            found += own
    return found


def warn_if_not_causal(model: Transformer, x: Tensor) -> None:
    """Change the end of two sequences, and see whether any earlier output changes."""
    model, x = machine.copy_of(model), x[:2, :256].to(machine.device_of(model))
    other = 1 - x if x.is_floating_point() else (x + 1) % model.config.d_in
    with machine.in_mode(model, training=False):
        for weight in model.parameters():
            if not weight.any():  # a zero would hide a leak until the first update
                weight.copy_(0.1 * noise(weight.shape))
        for cut in {1, x.shape[1] // 2, x.shape[1] - 1} - {0}:
            outputs = []
            for end in (x, other):
                with machine.seeded(0):
                    outputs.append(model(torch.cat([x[:, :cut], end[:, cut:]], 1))[:, :cut])
            if (outputs[0] - outputs[1]).norm() > 1e-5 * outputs[0].norm():
                return warn(
                    "the model sees later tokens, so it may read its answers: check the mask"
                )


@contextlib.contextmanager
def reading_weights() -> Iterator[None]:
    """Around an analysis that reads weights by the names that model.py gives them."""
    try:
        yield
    except (AttributeError, KeyError, TypeError) as error:
        raise UserError(f"this analysis needs model.py's own weight matrices: {error}") from error


# Hooks -------------------------------------------------------------------------------------------

depth = ContextVar("depth", default=128)  # of the model that is calling a hook


class SilentHook(UserError):
    """The model never shows an analysis what it needs."""


def forgiving(hook: Callable, layers: int) -> Callable:
    """The same hook, but that returning nothing leaves the value as it is."""

    def call(layer: int, site: str, value: Tensor) -> Tensor:
        outer = depth.set(layers)
        try:
            result = hook(layer, site, value)
        finally:
            depth.reset(outer)
        return value if result is None else result

    return call


def needs(*sites: str) -> Callable:
    """Mark a hook, so that `require_sites` refuses a model that would never call it there."""

    def mark(hook: Any) -> Any:
        hook.sites = sites
        return hook

    return mark


def require_sites(model: Transformer, x: Tensor, hook: Callable) -> None:
    if not (sites := getattr(hook, "sites", ())):
        return
    calls = []
    with machine.in_mode(model, training=False):
        model(x[:1].to(machine.device_of(model)), hook=lambda *call: calls.append(call[:2]))
    known = ", ".join(dict.fromkeys(site for _, site in calls))
    for site in sites:
        if [layer for layer, here in calls if here == site] != list(range(model.config.layers)):
            raise SilentHook(
                f'the model does not call the hook "{site}" once a layer: it has {known}'
            )


@contextlib.contextmanager
def if_hooked() -> Iterator[None]:
    """Around a measure that training can do without."""
    try:
        yield
    except SilentHook as error:
        warn_once(f"attention is not logged, since {error}")


warn_once = functools.cache(warn)


def index(what: str, number: int, count: int) -> int:
    """A layer's or a head's number, where -1 is the last as in Python."""
    if not -count <= number < count:
        raise UserError(f"there is no {what} {number}: choose from 0 to {count - 1}")
    return number % count


def matching(patterns: str, names: Collection[str]) -> list[str]:
    """The names of the weights that fit any of some patterns, such as "blocks.1.*,unembed"."""
    found = []
    for pattern in patterns.replace(",", " ").split():
        if not (fitting := fnmatch.filter(names, pattern.strip("'"))):
            raise UserError(f"{pattern} matches none of the weights: {' '.join(names)}")
        found += fitting
    return found
