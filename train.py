"""The training loop, and what it needs: batches, optimisers, evaluation and checkpoints.

    python train.py --task markov --n 2 --save ckpt.pt
    python train.py --task markov --n 3 --init ckpt.pt

From Python, `fit` trains and `load` opens a trained model. `--preset paper` is Appendix A of
Transfer, or Sec. 2.2 of Curricula. The shape letters are explained in model.py.
"""

from __future__ import annotations

import contextlib
import copy
import json
import math
import os
import shlex
import time
from collections.abc import Iterator
from dataclasses import asdict, dataclass, field, fields, replace
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor, einsum, nn

from model import EVERYWHERE, Config, HookAt, Hooks, Misfit, Positions, Transformer, no_hook
from nanoicl import checks, cli, files, logs, machine, store
from nanoicl.cli import Settings, UserError, flag, say, user_path
from nanoicl.machine import Machine
from nanoicl.muon import Muon
from tasks import Array, Batch, Task, chosen, task_class, task_from


def train(run: Run, out: Path, compile: bool = False) -> None:
    """Train run.model on run.task until run.finished, saving to the folder `out`."""
    task, recipe, device = run.task, run.recipe, machine.device_of(run.model)
    # The updates move `model`. run.model, which is evaluated and saved, follows it.
    model = copy.deepcopy(run.model)
    model.train()  # torch's switch for dropout
    optimizers = make_optimizers(model, recipe)
    restore_moments(model, optimizers, run.moments)  # where they stood, if the run is resumed
    forward = machine.compiled(model, recipe.batch_size) if compile else model  # torch.compile
    in_bfloat16 = recipe.mixed_precision and machine.has_bfloat16(device)  # a CPU may have it too
    exam = Exam(task, recipe.eval_size)  # fixed sequences, on which the log is taken
    if not run.started:
        exam.take(run)
        save_run(run, out)
    began = time.monotonic() - run.seconds  # so that a resumed run's clock goes on
    seconds_at_last_save = run.seconds

    # Inside this block, Ctrl-C only leaves a note, which asked_to_stop() reads then or later.
    with machine.stop_requests() as asked_to_stop:
        for x, y, at, shares in batches(run):
            for part in machine.slices(model, x):  # one slice, unless the activations are large
                with torch.autocast(device.type, torch.bfloat16, enabled=in_bfloat16):
                    output = forward(x[part], at)  # (B, A, d_out): a prediction for each answer
                losses = task.loss(output.float(), y[part])  # (B, A)
                loss = (losses @ shares).sum() / len(x)  # the answers' shares (A,) sum to 1
                loss.backward()  # the slices' gradients add up to that of the batch's mean loss
            machine.average_gradients(model)  # if torchrun has split the batch among processes
            if recipe.clip:
                nn.utils.clip_grad_norm_(model.parameters(), recipe.clip)
            for optimizer in optimizers:
                for group in optimizer.param_groups:
                    group["lr"] = recipe.rate(run.step)
                optimizer.step()
                optimizer.zero_grad()
            run.step += 1
            run.seconds = round(time.monotonic() - began, 2)
            # Without --weight-average the share is 1, so run.model is a copy of `model`. With it,
            # the average is a plain mean at first, so that the random start is soon forgotten.
            follow(run.model, model, share=max(1 - recipe.weight_average, 1 / run.step))

            if run.step % recipe.eval_every == 0 or run.snapshot_due:
                exam.take(run)
            stopping = asked_to_stop()
            if stopping or run.snapshot_due or run.seconds > seconds_at_last_save + 60:
                run.moments = moments_of(model, optimizers, recipe)
                save_run(run, out)  # under torchrun, only the first process writes
                seconds_at_last_save = run.seconds
            if stopping:
                break
    if asked_to_stop():  # even if that was during the last save
        raise UserError(f"stopped and saved at step {run.step}: add --resume to go on")


def batches(run: Run) -> Iterator[tuple[Tensor, Tensor, Tensor, Tensor]]:
    """New sequences for each update. They depend on the seed and step alone, so runs resume."""
    recipe, size, device = run.recipe, run.recipe.batch_size, machine.device_of(run.model)
    rank, processes = machine.world()  # 0 and 1, unless torchrun has started several
    # One large draw is much faster than many small ones. So we draw a chunk of 4,096 sequences at
    # a time, or fewer if they would come to over 16 million numbers, and serve it batch by batch.
    one = checks.checked_sample(run.task, np.random.default_rng(0), 1, "train")
    sequences = min(4096, 2**24 // (one.x.numel() + one.target.numel()))
    batches_in_a_chunk, first = max(1, sequences // size), run.step
    for step in range(first, recipe.steps):
        if run.finished:  # early, at its goal
            break
        chunk, offset = divmod(step, batches_in_a_chunk)
        if offset == 0 or step == first:
            rng = np.random.default_rng([recipe.seed, chunk, 1])  # the 1 keeps it from the exam's
            # This is task.sample, with its shapes checked and its rows in random order.
            many = checks.checked_sample(run.task, rng, batches_in_a_chunk * size, "train")
            labels = many.target if recipe.labels == "soft" else many.y
            x, y, at, shares = (t.to(device) for t in (many.x, labels, many.at, many.weights))
        # For any dropout that you add. The hash of integers is the same in every process.
        machine.seed_torch(hash((recipe.seed, step, rank)) % 2**32)
        batch = slice(offset * size, (offset + 1) * size)
        mine = slice(rank, None, processes)  # all of the batch, unless processes share it
        yield x[batch][mine], y[batch][mine], at, shares


def make_optimizers(model: Transformer, recipe: Recipe) -> list[torch.optim.Optimizer]:
    """Muon for the blocks' matrices if the recipe asks for it, and AdamW for all the rest."""
    weights = dict(model.named_parameters())
    for name in checks.matching(recipe.freeze, weights):
        weights[name].requires_grad_(False)
    trained = [weight for weight in weights.values() if weight.requires_grad]
    matrices = {weight for weight in model.blocks.parameters() if weight.ndim > 1}
    in_muon = matrices if recipe.optimizer in ("muon", "normuon") else set()
    for_muon = [weight for weight in trained if weight in in_muon]
    for_adamw = [weight for weight in trained if weight not in in_muon]
    # Muon orthogonalises each matrix's Nesterov momentum, head by head. That leaves small entries,
    # so its learning rate, for the decay too, is four times --lr. NorMuon also makes the updates
    # of a matrix's neurons even in size.
    normuon = recipe.optimizer == "normuon"
    return [
        Muon(for_muon, recipe.weight_decay, even=normuon, lr_factor=4, momentum=0.92),
        torch.optim.AdamW([{"params": for_adamw}], weight_decay=recipe.weight_decay, fused=True),
    ]


@torch.no_grad()
def follow(average: Transformer, model: Transformer, share: float) -> None:
    """average = (1 - share) * average + share * model, for all the weights in one call."""
    torch._foreach_lerp_(list(average.parameters()), list(model.parameters()), share)
    torch._foreach_copy_(list(average.buffers()), list(model.buffers()))  # a fork's may change


# Evaluation --------------------------------------------------------------------------------------


class Exam:
    """What a run's log is measured on. A training loss below the test loss means memorising."""

    def __init__(self, task: Task, size: int):
        self.test, self.seen = held_out(task, size, "test"), held_out(task, size, "train")
        self.same = torch.equal(self.seen.x, self.test.x) and torch.equal(self.seen.y, self.test.y)
        self.references = references(task, self.test)

    def take(self, run: Run) -> None:
        """Add a row to the run's log, and print it."""
        recipe, scores = run.recipe, evaluate(run.model, run.task, self.test)
        if not math.isfinite(scores["loss"]):
            raise UserError(f"diverged by step {run.step}: lower --lr, or check `loss`")
        seen = scores if self.same else evaluate(run.model, run.task, self.seen)
        scores |= {f"train_{key}": seen[key] for key in ("loss", *recipe.goal)}
        clock = dict(step=run.step, sequences=run.step * recipe.batch_size, seconds=run.seconds)
        run.rows.append(clock | scores | self.references)
        if run.step % recipe.eval_every == 0 or run.finished:  # and not for a snapshot alone
            run.reached += bool(recipe.goal) and not recipe.missed(scores)
            say(logs.progress(run.rows[-1], recipe.steps))


def held_out(task: Task, size: int, split: str = "test") -> Batch:
    """The evaluation set: the same sequences for every run and every step."""
    return checks.checked_sample(task, np.random.default_rng(0), size, split)


def predict(model: Transformer, x: Tensor, at: Positions, hook: Hooks = no_hook) -> Tensor:
    """model(x, at) without gradients, on the CPU. A hook sees every sequence and position, once."""
    x = checks.as_tensor(x)
    with machine.evaluating(model), cli.advice("", Misfit):
        if hook is no_hook:
            return torch.cat([model(x[rows], at).cpu() for rows in machine.slices(model, x)])
        checks.check_numbers(len(x) * machine.largest(model, x), "the number of sequences")
        return model(x, EVERYWHERE, hook).cpu()[:, at]


def evaluate(model: Transformer, task: Task, test: Batch, hook: Hooks = no_hook) -> dict[str, Any]:
    """The loss, the task's metrics and, if it has a graph, every head's scores."""
    graph, patterns = task.graph(), list[Tensor]()
    few = max(1, min(256, 2**26 // (model.config.layers * machine.largest(model, test.x))))

    def keep(layer: int, site: str, value: Tensor) -> None:
        if site == "pattern" and graph is not None:
            patterns.append(value[:few].to("cpu", copy=True))

    if hook is no_hook:  # then the outputs can be computed in slices, and the patterns apart
        output = predict(model, test.x, test.at)
        if graph is not None:
            predict(model, test.x[:few], test.at, keep)
    else:
        output = predict(model, test.x, test.at, [*(hook if type(hook) is list else [hook]), keep])
    metrics = {"loss": task.loss(output, test.target), **task.metrics(output, test)}
    metrics = {name: value.float() for name, value in metrics.items()}
    row = {name: value.mean(0) @ test.weights for name, value in metrics.items()}
    row |= task.summary(metrics)
    if len(test.at) > 1:
        row |= {f"{name}_by_shot": value.mean(0) for name, value in metrics.items()}
    if graph is not None and len(patterns) == model.config.layers:
        row |= head_scores(torch.stack(patterns), test.take(slice(few)), graph)
        row["parent_attention"] = row["on_parents"][0]
    return {name: value.double().round(decimals=6).tolist() for name, value in row.items()}


def head_scores(patterns: Tensor, batch: Batch, graph: Array) -> dict[str, Tensor]:
    """How much of each head's attention (layers, B, H, T, S) lands where a circuit needs it.

    on_parents  (layers, H, K)  on each position's k-th parent
    on_matches  (layers, H)     from the last answer, on the positions whose parents are its query
    """
    T, last = batch.x.shape[1], int(batch.at[-1])
    uniform = uniform_attention(T)  # the null of both
    parents = causal_matrices(graph)
    parents /= parents.sum((1, 2), keepdim=True)
    scores = {
        "on_parents": einsum("lhts,kts->lhk", patterns.mean(1), parents),
        "uniform_on_parents": einsum("ts,kts->k", uniform, parents),
    }
    if not batch.x.is_floating_point():
        x = batch.x.numpy()
        query = x[
            :, last - np.arange(len(graph)), None
        ]  # (B, K, 1): the last tokens, nearest first
        matches = ((x[:, graph] == query) & (graph >= 0)).all(1) & (np.arange(T) <= last)  # (B, S)
        matches = torch.tensor(matches / max(1, matches.any(1).sum())).float()  # if there are any
        scores["on_matches"] = einsum("lbhs,bs->lh", patterns[..., last, :], matches)
        scores["uniform_on_matches"] = einsum("s,bs->", uniform[last], matches)
    return scores


def uniform_attention(T: int) -> Tensor:
    """(T, S): a head that looks equally at its own position and at every earlier one."""
    return torch.ones(T, T).tril() / torch.arange(1, T + 1)[:, None]


def causal_matrices(graph: Array) -> Tensor:
    """(K, T, S): the paper's name for M^k, which is 1 where s is the k-th parent of t."""
    return torch.tensor(graph[..., None] == np.arange(graph.shape[1])).float()


def mean_attention(model: Transformer, x: Tensor) -> Tensor:
    """(layers, H, T, S): every head's attention pattern, averaged over the sequences."""
    x, layers, total = checks.as_tensor(x), range(model.config.layers), torch.zeros(())
    for rows in machine.slices(model, x):
        seen: list[Tensor] = []
        predict(model, x[rows], EVERYWHERE, [HookAt(i, "pattern", seen.append) for i in layers])
        total = total + torch.stack([pattern.sum(0) for pattern in seen]).cpu()
    return total / len(x)


def baselines(task: Task, test: Batch) -> dict[str, float]:
    """The loss of a model that outputs zeros, and of the ideal one if it is known."""
    return {k: v for k, v in references(task, test).items() if k in ("chance_loss", "ideal_loss")}


def references(task: Task, test: Batch) -> dict[str, Any]:
    """Those two, and the best simpler algorithm's. With many answers, also their curves."""
    zeros, simpler = torch.zeros(*test.y.shape[:2], task.shape[1]), task.simpler(test)
    outputs = {"chance": zeros, "ideal": task.ideal(test)} | simpler
    curves = {k: task.loss(v, test.target).mean(0) for k, v in outputs.items() if v is not None}
    means = {name: curve @ test.weights for name, curve in curves.items()}
    found = {f"{name}_loss": means[name] for name in means if name not in simpler}
    if simpler:
        found["simpler_loss"] = min(means[name] for name in simpler)
    if len(test.at) > 1 and not task.block_names:
        found |= {f"loss_by_shot_of_{k}": curve for k, curve in curves.items() if k != "chance"}
    return {name: value.double().round(decimals=6).tolist() for name, value in found.items()}


# A run, and how it is trained --------------------------------------------------------------------


@dataclass
class Recipe(Settings):
    """How it is trained."""

    steps: int = flag(2000, "optimiser updates")
    batch_size: int = flag(64, "sequences in an update", 1, 65_536)
    optimizer: str = flag("adamw", "the Muons train only the blocks", choices="adamw muon normuon")
    lr: float = flag(1e-3, "peak learning rate", 1e-12, 1e30)
    schedule: str = flag("cosine", "hold: warm up, hold, decay", choices="cosine hold constant")
    weight_decay: float = flag(0.0, "decoupled, as in AdamW")
    clip: float = flag(0.0, "largest gradient norm; 0 for no clipping")
    labels: str = flag("soft", "soft: the true distribution, if known", choices="soft sampled")
    freeze: str = flag("", "weights not to train, as in blocks.1.*,unembed", many=True)
    seed: int = flag(0, "of the initial weights and the training data", 0, 2**32 - 1)
    eval_every: int = flag(250, "updates between evaluations; there are more early on", 1)
    eval_size: int = flag(2000, "sequences in the fixed evaluation set", 1, 1_000_000)
    zero_init: bool = flag(False, "a new model's blocks start by adding nothing to the stream")
    weight_average: float = flag(0.0, "the model is a running average with this decay", 0, 0.9999)
    mixed_precision: bool = flag(False, "train in bfloat16, where the hardware has it")
    train_goal: str = flag("", "a metric to reach on the training split, as in accuracy=0.9")
    stop_at_goal: bool = flag(False, "stop when it has been met 3 times; off with --steps")

    def __post_init__(self) -> None:
        super().__post_init__()
        self.goal = cli.goal(self.train_goal)
        if self.stop_at_goal and not self.goal:
            raise UserError("--stop-at-goal needs a goal, as in --train-goal accuracy=0.9")

    def missed(self, row: dict[str, Any]) -> list[str]:
        """Where an evaluation falls short of the goal. A loss must be low, and all else high."""

        def met(name: str, wanted: float) -> bool:
            value = row[f"train_{name}"]
            return value <= wanted if "loss" in name or name == "kl" else value >= wanted

        return [name for name, wanted in self.goal.items() if not met(name, wanted)]

    def rate(self, step: int) -> float:
        """The learning rate of an update, counting from 0."""
        done = step / self.steps
        if self.schedule == "cosine":
            return self.lr * (1 + math.cos(math.pi * done)) / 2
        if self.schedule == "hold":  # up over 50 updates, and down over the last fifth
            return self.lr * min((step + 1) / 50, 1, (1 - done) / 0.2)
        return self.lr


@dataclass
class Run:
    """A model, how it is trained and how far it has come: the contents of a checkpoint."""

    model: Transformer
    task: Task
    recipe: Recipe
    source: str = ""  # a hash of the weights that it was fine-tuned from
    origin: dict[str, Any] = field(default_factory=dict, repr=False)  # and their settings
    preset: str = ""
    step: int = 0
    seconds: float = 0.0
    reached: int = 0  # how many evaluations have met the recipe's goal
    rows: list[dict[str, Any]] = field(default_factory=list, repr=False)  # one per evaluation
    moments: list[dict] = field(default_factory=list, repr=False)  # see moments_of
    path: Path | None = None  # its folder or file, once it has one

    def settings(self) -> dict[str, Any]:
        """All that decides the result, given the code."""
        task = {"name": type(self.task).__name__.lower(), **asdict(self.task)}
        model, recipe = asdict(self.model.config), asdict(self.recipe)
        return dict(task=task, model=model, recipe=recipe, source=self.source)

    def flat(self) -> dict[str, Any]:
        """The same in one dict, by the names of the flags."""
        return self.task.flat() | asdict(self.model.config) | asdict(self.recipe)

    @property
    def started(self) -> bool:
        return bool(self.rows)

    @property
    def finished(self) -> bool:
        """At the last step, or when three evaluations have met the goal on the training split.

        Waiting for three lets the test split catch up, since it lags. Its scores have no say.
        """
        return self.step == self.recipe.steps or (self.recipe.stop_at_goal and self.reached >= 3)

    @property
    def snapshot_due(self) -> bool:
        """At the end, after each tenth, and 24 more times early on, when the circuits form."""
        steps = self.recipe.steps
        early = (round(0.2 * steps * 0.8**i) for i in range(24))
        return self.finished or self.step % math.ceil(steps / 10) == 0 or self.step in early


# Starting a run, or going on with one ------------------------------------------------------------

Init = Run | Transformer | Config | str | os.PathLike | None  # what a run may start from


def fit(
    task: Task,
    *,
    init: Init = None,
    out: str | os.PathLike | None = None,
    save: str | os.PathLike | None = None,
    resume: bool = False,
    overwrite: bool = False,
    anyway: bool = False,
    **settings: Any,
) -> Run:
    """Train a model, or fine-tune `init`, and return the run. Each flag of train.py is a keyword.

    source = fit(Markov(n=2), steps=2000)
    tuned = fit(Markov(n=3), init=source, lr=1e-3)

    The same call twice trains twice, and keeps the first run. Only `resume` brings a run back.
    """
    typed = typed_settings(settings)  # what the user gave of the model's and the recipe's flags
    where = Machine(**cli.pick(settings, Machine))  # and of --device, --threads and --compile
    out = user_path(out) if out is not None else Path("runs", folder_name(task, typed, init))
    with where.in_use() as device:  # torch's threads and precision are put back afterwards
        # First come all the refusals, so that a refused command changes nothing.
        run = choose_run(out, task, init, typed, resume, overwrite, anyway)
        if save:
            store.check_export(user_path(save), out)  # can that file be written?
        machine.wait_for_all()  # under torchrun, every process has now read the folder

        with files.locked(out):  # refused if another command is training there
            if run.started:  # it is resumed from ckpt.pt, so bring the log back to that step
                write_copies(run, out, contents(run))
            else:
                store.set_aside(out)  # any earlier run moves to out/.previous/
            announce(run, out, device)
            run.model.to(device)
            # `batches` seeds torch, and the caller gets its own random state back.
            with machine.seeded(run.recipe.seed), torch.enable_grad():
                train(run, out, where.compile)
    run.model, run.path = run.model.cpu().eval(), out
    if save:  # the model and its log, without the optimisers' state
        store.export(user_path(save), contents(run) | {"log": log_text(run)})
    if run.recipe.missed(run.rows[-1]):
        how = f"repeat the command with --init {out}, a new --seed and no --out"
        say(f"The run ends short of {run.recipe.train_goal}. To go on, {how}.")
    return run


def choose_run(
    out: Path, task: Task, init: Init, typed: dict, resume: bool, overwrite: bool, anyway: bool
) -> Run:
    """The run in `out` or a new one, by the table of docs/runs.md. This changes no file."""
    occupied = store.holds_a_run(out)
    if occupied and resume:
        try:
            return resumed(out, task, init, typed, anyway)
        except UserError as error:
            if not overwrite:
                raise UserError(f"cannot resume {out}: {error}. {START_AGAIN}") from error
    run = start(task, init=init, anyway=anyway, **typed)
    if occupied and not overwrite:
        require_finished_twin(out, run.flat() | {"init": run.source})
    return run


START_AGAIN = "Add --overwrite to set it aside and start again, or choose another --out"


def resumed(out: Path, task: Task, init: Init, typed: dict, anyway: bool) -> Run:
    """The run in `out`. Its checkpoint has every setting, and the command may not deny one."""
    run = read(out, anyway)
    if not run.started or (run.step and not run.moments):
        raise UserError("its ckpt.pt holds only a model, which --init can start from")
    task_flags = (inherit(run.task, task) if run.source else task).flat()
    asked = {key: task_flags[key] for key in (task_flags if task.typed is None else task.typed)}
    if isinstance(init, Config):
        asked |= asdict(init) | {"init": ""}
    elif isinstance(init, str | os.PathLike) and not user_path(init).exists():
        asked["init"] = run.source or str(init)  # the source is no longer needed, if it had one
    elif init is not None:
        asked["init"] = store.weights_hash(source_of(init, anyway)[0].state_dict())
    stored = run.flat() | dict(init=run.source, preset=run.preset or typed.get("preset"))
    require_same(stored, asked | typed)
    return run


def require_finished_twin(out: Path, settings: dict[str, Any]) -> None:
    """With neither flag, only a finished run with these very settings may be set aside."""
    try:
        old = described(store.load(out))
        require_same(old.flat() | {"init": old.source}, settings)
    except UserError as error:
        raise UserError(f"{out} holds another run: {error}. {START_AGAIN}") from error
    if not old.started or not old.finished:
        how = "add --resume to go on with it, or --overwrite to set it aside and start again"
        raise UserError(f"{out} holds this run up to step {old.step}: {how}")


def require_same(stored: dict[str, Any], asked: dict[str, Any]) -> None:
    for key, value in asked.items():
        if (there := stored.get(key)) != value:
            if key == "init":
                raise UserError("it began from other weights than --init gives")
            raise UserError(f"{cli.option(key)} is {there!r:.60} there, and {value!r:.60} here")


def start(
    task: Task, preset: str = "quick", init: Init = None, anyway: bool = False, **typed: Any
) -> Run:
    """A run at step 0. What is typed beats the task's preset, which beats the defaults."""
    checks.check_task(task, [f.name for cls in (Config, Recipe, Machine) for f in fields(cls)])
    all_steps = {"stop_at_goal": False} if "steps" in typed else {}  # whoever asks wants them all
    settings = cli.pick_all(defaults(task, preset) | all_steps | typed, Config, Recipe)
    recipe = Recipe(**cli.pick(settings, Recipe))

    if init is None or isinstance(init, Config):  # random weights
        model = untrained(init or new_config(task, settings), recipe.seed)
        for name, weight in model.named_parameters():
            if recipe.zero_init and {"O", "W2"} & set(name.split(".")):  # what a block writes with
                nn.init.zeros_(weight)
        run = Run(fitted(model, task), task, recipe, preset=preset)
    else:  # fine-tuning: the source's weights, with a new task and recipe and a fresh optimiser
        model, old = source_of(init, anyway)
        source = store.weights_hash(model.state_dict())
        run = Run(
            fitted(model, task, old.task if old else None), task, recipe, source, preset=preset
        )
        if old:
            run.task, run.origin = inherit(old.task, task), lineage(old)
    check_start(run, typed, anyway)
    return run


def source_of(init: Any, anyway: bool) -> tuple[Transformer, Run | None]:
    """A copy of the model to fine-tune, and its run if it has one."""
    old = read(init, anyway) if isinstance(init, str | os.PathLike) else init
    model, run = (old.model, old) if isinstance(old, Run) else (old, None)
    return copy.deepcopy(model).cpu(), run


def check_start(run: Run, typed: dict[str, Any], anyway: bool) -> None:
    """Refuse a run that would ignore a flag, or give numbers that mean nothing."""
    task, recipe, config = run.task, run.recipe, run.model.config
    with cli.advice("--init fixes the model, so drop that flag", UserError):
        require_same(asdict(config), cli.pick(typed, Config))
    if not config.standard and (odd := typed.keys() & {"width", "smear", "qk_norm"}):
        raise UserError(f"a onehot model has no {cli.option(min(odd))}: add --arch standard")
    weights = dict(run.model.named_parameters())
    frozen = checks.matching(recipe.freeze, weights)
    if all(name in frozen or not weight.requires_grad for name, weight in weights.items()):
        raise UserError("--freeze leaves nothing to train")
    if recipe.batch_size % machine.world()[1]:
        raise UserError(f"--batch-size must be a multiple of the {machine.world()[1]} processes")
    sequences = max(recipe.batch_size, recipe.eval_size)
    checks.check_numbers(sequences * task.shape[2] * max(task.shape[:2]), "--eval-size")
    checks.check_ideal(task, held_out(task, max(recipe.eval_size, 100)))
    if not anyway:
        few = held_out(task, 4, "train")
        checks.check_answers(run.model, few.x, few.at)
    if recipe.goal:
        scores = evaluate(untrained(config), task, held_out(task, recipe.eval_size, "train"))
        known = [name for name, value in scores.items() if isinstance(value, float)]
        if unknown := recipe.goal.keys() - known:
            raise UserError(f"--train-goal {min(unknown)} is none of {', '.join(known)}")
        for name in recipe.goal.keys() - recipe.missed({f"train_{k}": scores[k] for k in known}):
            rule = 'kl, and a metric with "loss" in its name, must fall, and any other must rise'
            raise UserError(f"a new model's {name}, {scores[name]:.2f}, meets the goal: {rule}")


def defaults(task: Task, preset: str) -> dict[str, Any]:
    if preset not in ("quick", "paper"):
        raise UserError(f"--preset must be quick or paper, not {preset!r}")
    return dict(width=64, mlp=4) | task.preset(preset)


def new_config(task: Task, settings: dict[str, Any]) -> Config:
    d_in, d_out, positions = map(int, task.shape)
    sizes = cli.pick(settings, Config)
    with cli.advice("", Misfit):
        return Config(d_in=d_in, d_out=d_out, positions=positions, **sizes)


def untrained(config: Config, seed: int = 0) -> Transformer:
    checks.check_size(config)
    with machine.seeded(seed):
        return Transformer(config)


def fitted(model: Transformer, task: Task, learned: Task | None = None) -> Transformer:
    """The model, if it can read this task. Sinusoids go on for ever, so they can be lengthened."""
    c, (d_in, d_out, positions) = model.config, task.shape
    if (c.d_in, c.d_out) == (d_in, d_out) and c.positions >= positions:
        return model
    if (c.d_in, c.d_out) == (d_in, d_out) and c.standard:
        longer = untrained(replace(c, positions=positions))
        longer.load_state_dict(model.state_dict())
        return longer.to(machine.device_of(model)).train(model.training)
    cure = "train a model on this task"
    if learned and type(learned) is type(task):  # which of its own flags would change the shape?
        for key, value in cli.pick(asdict(learned), type(task)).items():
            with contextlib.suppress(UserError):
                if type(task)(**chosen(task) | {key: value}).shape != task.shape:
                    cure = f"use its {cli.option(key)} {value}, or {cure}"
    has = f"the model has {c.d_in, c.d_out, c.positions}"
    raise UserError(f"{task} needs (inputs, outputs, positions) {task.shape}, but {has}: {cure}")


def inherit(source: Task, task: Task) -> Task:
    """The new task, but with the source's held-out pairs, so that none of them is ever seen."""
    same_kind = source.flat()["task"] == task.flat()["task"] and source.shape[:2] == task.shape[:2]
    kept = {name: getattr(source, name) for name in task.inherited if same_kind}
    return replace(task, **kept) if kept else task


def lineage(source: Run) -> dict[str, Any]:
    """The `origin` of a run that starts from this one: the same for all its seeds."""
    found = source.flat() | {f"from {key}": value for key, value in source.origin.items()}
    del found["seed"]
    return json.loads(json.dumps(found | ({} if source.finished else {"step": source.step})))


def announce(run: Run, out: Path, device: torch.device) -> None:
    size = sum(weight.numel() for weight in run.model.parameters())
    say(f"{run.task} on {device}: {size:,} parameters, run folder {out}")
    now, then = run.task.flat(), run.origin
    keys = ["task"] if then.get("task") != now["task"] else now.keys() - run.task.inherited
    if changes := [
        f"{k} from {then[k]} to {now[k]}"
        for k in now
        if k in keys and then.get(k, now[k]) != now[k]
    ]:
        say(f"This fine-tune changes {', and '.join(changes)}.")
    if run.started and run.finished:
        say("It has already finished.")
    else:
        say(f"Starting at step {run.step}. A long plateau before the loss drops is normal.")


# Checkpoints: docs/runs.md gives their format ----------------------------------------------------


def save_run(run: Run, out: Path) -> None:
    """ckpt.pt is the run. The other files are copies of its parts, and can be made again."""
    resume = dict(seconds=run.seconds, log=log_text(run), moments=run.moments)
    store.save(out / "ckpt.pt", (data := contents(run)) | {"resume": resume})
    write_copies(run, out, data)


def write_copies(run: Run, out: Path, data: dict[str, Any]) -> None:
    progress = dict(origin=run.origin, step=run.step, finished=run.finished)
    card = {"format": store.FORMAT} | run.settings() | progress
    files.write(out / "config.json", json.dumps(card).encode())
    files.write(out / "log.jsonl", log_text(run).encode())
    if run.snapshot_due and not (path := out / f"snapshots/step-{run.step:07}.pt").exists():
        store.save(path, data)


def contents(run: Run) -> dict[str, Any]:
    few = held_out(run.task, 4, "train")
    witness = checks.witness(run.model, few.x, few.at)  # by which `read` notices an edited model.py
    if not all(each.isfinite().all() for each in (witness["outputs"], *run.model.parameters())):
        raise UserError(f"diverged by step {run.step}: lower --lr. The last good save is kept")
    progress = dict(step=run.step, origin=run.origin, reached=run.reached, preset=run.preset)
    return dict(model=run.model.state_dict(), config=run.settings(), witness=witness) | progress


def log_text(run: Run) -> str:
    return "".join(json.dumps(row) + "\n" for row in run.rows)


def moments_of(model: Transformer, optimizers: list, recipe: Recipe) -> list[dict]:
    """The optimisers' state, and the weights that they move if run.model is only their average."""
    moved = {i: {"weight": weight.detach()} for i, weight in enumerate(model.parameters())}
    states = [optimizer.state_dict()["state"] for optimizer in optimizers]
    return [*states, moved] if recipe.weight_average else states


def restore_moments(model: Transformer, optimizers: list, moments: list[dict]) -> None:
    for optimizer, state in zip(optimizers, moments, strict=False):
        optimizer.load_state_dict(optimizer.state_dict() | {"state": state})
    for moved in moments[len(optimizers) :]:
        for weight, state in zip(model.parameters(), moved.values(), strict=True):
            weight.detach().copy_(state["weight"])


def load(path: str | os.PathLike, anyway: bool = False) -> tuple[Transformer, Task]:
    """The model in a checkpoint file or a run folder, and the task it learned."""
    run = read(path, anyway)
    return run.model, run.task


def read(path: str | os.PathLike, anyway: bool = False) -> Run:
    """The whole run in a checkpoint file or a run folder, on the CPU."""
    data = store.load(path)
    with cli.advice(f"cannot use {path}", UserError):
        run = described(data)
    with cli.advice(f"the weights in {path} do not fit: model.py has changed, or it is damaged"):
        run.model.load_state_dict(data["model"])
    if not all(weight.isfinite().all() for weight in run.model.parameters()):
        raise UserError(f"{path} is damaged: its weights are not finite")
    if "witness" in data and not anyway and not checks.agrees(run.model, data["witness"]):
        cure = "undo your edit of model.py, or add --anyway"
        raise UserError(f"the weights in {path} no longer give the outputs that they did: {cure}")
    run.path = user_path(path)
    return run


def described(data: dict[str, Any]) -> Run:
    """A checkpoint's run, but for its weights. A field that is newer than it takes its default."""
    with cli.advice("it is damaged, or one of its fields has gone", (KeyError, TypeError, Misfit)):
        stored, resume = data["config"], data.get("resume", data)
        task = task_class(stored["task"]["name"])(
            **{k: v for k, v in stored["task"].items() if k != "name"}
        )
        sizes, origin = dict(stored["model"]), dict(data.get("origin", {}))
        if nearby := sizes.pop("nearby", 0):  # an older file's setting, of the initial weights only
            origin["nearby"] = nearby
        config, recipe = Config(**sizes), Recipe(**stored["recipe"])
        run = Run(untrained(config).eval(), task, recipe, stored["source"], origin)
    run.preset = data.get("preset") or data.get("defaults", {}).get("preset", "")
    run.step, run.reached = data["step"], data.get("reached", 0)
    run.seconds, run.moments = resume.get("seconds", 0.0), resume.get("moments", [])
    run.rows = [json.loads(line) for line in resume.get("log", "").splitlines()]
    return run


# The command line --------------------------------------------------------------------------------


def typed_settings(settings: dict[str, Any]) -> dict[str, Any]:
    """Those of fit's keywords that shape a run, checked."""
    others = {key: value for key, value in settings.items() if key != "preset"}
    typed = cli.pick(cli.pick_all(others, Config, Recipe, Machine), Config, Recipe)
    typed |= {key: str(settings[key]).lower() for key in ("arch", "preset") if key in settings}
    return typed


def folder_name(task: Task, typed: dict[str, Any], init: Init = None) -> str:
    shaping = chosen(task) | {k: v for k, v in typed.items() if (k, v) != ("preset", "quick")}
    return store.folder_name(task.flat()["task"], shaping, getattr(init, "path", init))


def add_flags(parser: cli.Parser, task: Task) -> None:
    """Those that `transfer.py compare` takes too."""
    parser.add_argument("--preset", type=str.lower, help="our quick recipe, or paper [quick]")
    parser.add_argument("--resume", action="store_true", help="go on with the folder's run, if any")
    parser.add_argument("--overwrite", action="store_true", help="set it aside, and start again")
    for cls in (Config, Recipe):
        parser.add_flags(cls, defaults(task, parser.peek().preset or "quick"))


def keywords(args: Any) -> dict[str, Any]:
    """What was typed of those flags, as keywords of fit."""
    given = cli.pick(vars(args), Config, Recipe, Machine)
    given |= {"preset": args.preset} if args.preset else {}
    return given | dict(resume=args.resume, overwrite=args.overwrite, anyway=args.anyway)


@cli.script
def main(argv: list[str]) -> None:
    parser = cli.Parser("Train a transformer to learn in context. Defaults are in [].", argv)
    parser.add_argument("--init", type=user_path, help="fine-tune this checkpoint or run folder")
    parser.add_argument("--out", type=user_path, help="the run folder [runs/, named by the flags]")
    parser.add_argument("--save", type=user_path, help="also write the final model to this file")
    parser.add_argument("--anyway", action="store_true", help="skip the checks for edits")
    add_flags(parser, task := task_from(parser))
    parser.add_flags(Machine)
    args = parser.parse_args(argv)
    run = fit(task, init=args.init, out=args.out, save=args.save, **keywords(args))
    say(f"Next, draw the curves: python plots.py {shlex.quote(str(run.path))}")


if __name__ == "__main__":
    main()
