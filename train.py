"""The training loop, and what it needs: batches, optimisers, a schedule and evaluation.

    python train.py --task markov --n 2 --save ckpt.pt
    python train.py --task markov --n 3 --init ckpt.pt

From Python, `fit` trains and `load` opens a trained model. `--preset paper` is Appendix A of
Transfer, or Sec. 2.2 of Curricula. The shape letters are explained in model.py.

A Run holds a model, its task, its Recipe and how far it has come. The Recipe, in
nanoicl/recipe.py, is the table of flags such as --lr and --steps. `machine` deals with the
hardware: on one CPU, with a small model, you can read past every line that names it.
"""

import copy
import math
import os
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor, einsum, nn

from model import EVERYWHERE, Config, HookAt, Hooks, Misfit, Positions, Transformer, no_hook
from nanoicl import checkpoint, checks, cli, folders, logs, machine, starting
from nanoicl.building import untrained
from nanoicl.checkpoint import load, read, save_run  # noqa: F401  (so that train.load works)
from nanoicl.cli import UserError, say, user_path
from nanoicl.goals import reaches
from nanoicl.machine import Machine
from nanoicl.muon import Muon
from nanoicl.recipe import Recipe
from nanoicl.run import Run, held_out
from nanoicl.scores import answer_scores, as_numbers, baselines, references  # noqa: F401
from nanoicl.waiting import progress
from tasks import Array, Batch, Task, task_from


def train(run: Run, out: Path, compile: bool = False) -> None:
    """Train run.model on run.task until run.finished, saving to the folder `out`."""
    task = run.task
    recipe = run.recipe
    device = machine.device_of(run.model)
    # The updates move `model`, but run.model is the one that is evaluated and saved. There are two
    # so that, under --weight-average, run.model can be a smoother running average of the first.
    model = copy.deepcopy(run.model)
    model.train()  # This matters only if you add a layer such as dropout.
    optimizers = make_optimizers(model, recipe)
    checkpoint.restore_moments(model, optimizers, run.moments)  # if the run is being resumed
    in_bfloat16 = recipe.mixed_precision and machine.has_bfloat16(device)  # a CPU may have it too

    def backward(x: Tensor, y: Tensor, at: Tensor, shares: Tensor) -> None:
        """Leave the gradient of the batch's mean loss in every weight's .grad."""
        for part in machine.slices(model, x):  # one slice, unless the activations are large
            with torch.autocast(device.type, torch.bfloat16, enabled=in_bfloat16):
                output = model(x[part], at)  # (B, A, d_out): a prediction for each answer
            losses = task.loss(output.float(), y[part])  # (B, A)
            by_sequence = losses @ shares  # (B,): the answers' shares (A,) sum to 1
            loss = by_sequence.sum() / len(x)  # this slice's part of the whole batch's mean
            loss.backward()  # The slices' gradients add up.

    if compile:  # This changes only the speed.
        backward = machine.compiled(backward, model)
    exam = Exam(task, recipe.eval_size)  # fixed sequences, on which the log is taken
    if not run.started:
        exam.take(run)
        save_run(run, out)
    began = time.monotonic() - run.seconds  # so that a resumed run's clock goes on
    seconds_at_last_save = run.seconds

    # Inside this block, Ctrl-C only leaves a note, which asked_to_stop() reads then or later.
    with machine.stop_requests() as asked_to_stop:
        for x, y, at, shares in batches(run):  # a Batch's x, y, at and weights, until run.finished
            backward(x, y, at, shares)
            machine.average_gradients(model)  # if torchrun has split the batch among processes
            if recipe.clip:
                nn.utils.clip_grad_norm_(model.parameters(), recipe.clip)
            for optimizer in optimizers:
                for group in optimizer.param_groups:
                    group["lr"] = learning_rate(recipe, run.step)
                optimizer.step()
                optimizer.zero_grad()
            run.step += 1
            run.seconds = round(time.monotonic() - began, 2)
            follow(run.model, model, recipe.weight_average, run.step)  # By default, it just copies.

            if run.step % recipe.eval_every == 0 or run.snapshot_due:
                exam.take(run)
            stopping = asked_to_stop()
            if stopping or run.snapshot_due or run.seconds > seconds_at_last_save + 60:
                run.moments = checkpoint.moments_of(model, optimizers, recipe)
                save_run(run, out)  # under torchrun, only the first process writes
                seconds_at_last_save = run.seconds
            if stopping:
                break
    signal_number = asked_to_stop()  # even if it came during the last save
    if signal_number:
        advice = "train.py and compare go on with --resume"
        machine.stop(signal_number, f"stopped and saved at step {run.step}: {advice}")


# A first reading can stop here. Next come the batches, the optimisers and the schedule. ----------


def batches(run: Run) -> Iterator[tuple[Tensor, Tensor, Tensor, Tensor]]:
    """New sequences for each update. They depend on the seed and step alone, so runs resume.

    One large draw is much faster than many small ones. So we draw a chunk of many batches at a
    time, and serve it batch by batch.
    """
    recipe = run.recipe
    per_chunk = batches_per_chunk(run.task, recipe.batch_size)
    rank, processes = machine.world()  # 0 and 1, unless torchrun has started several processes
    first_step = run.step  # A resumed run may start in the middle of a chunk.
    for step in progress(range(first_step, recipe.steps), "updates"):
        if run.finished:  # It has reached its goal early.
            break
        chunk_number, place = divmod(step, per_chunk)
        if place == 0 or step == first_step:
            x, y, at, shares = draw_chunk(run, chunk_number, per_chunk * recipe.batch_size)
        machine.seed_torch(hash((recipe.seed, step, rank)) % 2**32)  # for any dropout that you add
        start = place * recipe.batch_size
        rows = slice(start + rank, start + recipe.batch_size, processes)  # this process's share
        yield x[rows], y[rows], at, shares


def batches_per_chunk(task: Task, batch_size: int) -> int:
    """A chunk has 4,096 sequences, or fewer if they would come to over 16 million numbers."""
    one = held_out(task, 1, "train")
    numbers_per_sequence = one.x.numel() + one.target.numel()
    sequences = min(4096, 2**24 // numbers_per_sequence)
    return max(1, sequences // batch_size)


def draw_chunk(run: Run, number: int, size: int) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """Inputs, labels, the positions that answer and their shares of the loss, on the device."""
    # A list of numbers is a seed too. The 1 makes it differ from the evaluation set's seed of 0.
    rng = np.random.default_rng([run.recipe.seed, number, 1])
    chunk = checks.checked_sample(run.task, rng, size, "train")  # task.sample, with shapes checked
    labels = chunk.target if run.recipe.labels == "soft" else chunk.y
    device = machine.device_of(run.model)
    return chunk.x.to(device), labels.to(device), chunk.at.to(device), chunk.weights.to(device)


def make_optimizers(model: Transformer, recipe: Recipe) -> list[torch.optim.Optimizer]:
    """Muon for the layers' matrices if the recipe asks for it, and AdamW for all the rest."""
    weights = dict(model.named_parameters())
    for name in checks.matching(recipe.freeze, weights):
        weights[name].requires_grad_(False)

    for_muon = []
    for_adamw = []
    for name, weight in weights.items():
        if not weight.requires_grad:
            continue
        is_layer_matrix = name.startswith("blocks.") and weight.ndim > 1
        if is_layer_matrix and recipe.optimizer in ("muon", "normuon"):
            for_muon.append(weight)
        else:
            for_adamw.append(weight)

    # Muon sets all the singular values of a matrix's update to about 1, so that weak patterns in
    # the gradient are learned as fast as strong ones. Its entries are then smaller than AdamW's,
    # so it gets four times --lr. NorMuon also gives each of a matrix's neurons an equal step.
    normuon = recipe.optimizer == "normuon"
    return [
        Muon(for_muon, recipe.weight_decay, even=normuon, lr_factor=4, momentum=0.92),
        torch.optim.AdamW([{"params": for_adamw}], weight_decay=recipe.weight_decay, fused=True),
    ]


@torch.no_grad()
def follow(average: nn.Module, model: nn.Module, decay: float, step: int) -> None:
    """Keep a running average of the model's weights. With a decay of 0, it is a plain copy."""
    pull = 1 - decay
    pull = max(pull, 1 / step)  # Early on, this is the plain mean, which forgets the random start.
    # For all the weights in one call, this sets average = (1 - pull) * average + pull * model.
    torch._foreach_lerp_(list(average.parameters()), list(model.parameters()), pull)
    # Buffers are tensors that no optimiser moves. Ours are constant, but a BatchNorm's are not.
    torch._foreach_copy_(list(average.buffers()), list(model.buffers()))


def learning_rate(recipe: Recipe, step: int) -> float:
    """The schedule: the learning rate of an update, counting from 0."""
    done = step / recipe.steps
    if recipe.schedule == "cosine":
        return recipe.lr * (1 + math.cos(math.pi * done)) / 2
    if recipe.schedule == "hold":
        warm_up = (step + 1) / 50  # This reaches 1 after 50 updates.
        decay = (1 - done) / 0.2  # This falls below 1 in the last fifth.
        return recipe.lr * min(warm_up, 1, decay)
    return recipe.lr


# Evaluation: the answers -------------------------------------------------------------------------


class Exam:
    """What a run's log is measured on. A training loss below the test loss means memorising."""

    def __init__(self, task: Task, size: int):
        self.test = held_out(task, size, "test")
        self.training = held_out(task, size, "train")
        same_inputs = torch.equal(self.training.x, self.test.x)
        self.one_split = same_inputs and torch.equal(self.training.y, self.test.y)
        self.references = references(task, self.test)

    def take(self, run: Run) -> None:
        """Add a row to the run's log, and print it."""
        recipe = run.recipe
        scores = evaluate(run.model, run.task, self.test)
        if not math.isfinite(scores["loss"]):
            raise UserError(f"diverged by step {run.step}: lower --lr, or check `loss`")
        on_training = scores if self.one_split else evaluate(run.model, run.task, self.training)
        for name in ("loss", *recipe.goal):
            scores[f"train_{name}"] = on_training[name]
        clock = dict(step=run.step, sequences=run.step * recipe.batch_size, seconds=run.seconds)
        run.rows.append(clock | scores | self.references)

        is_regular = run.step % recipe.eval_every == 0 or run.finished  # not just for a snapshot
        if is_regular:
            if recipe.goal and meets_goal(recipe, run.rows[-1]):
                run.reached += 1
            say(logs.progress(run.rows[-1], recipe.steps))


def predict(model: Transformer, x: Tensor, at: Positions, hook: Hooks = no_hook) -> Tensor:
    """model(x, at) without gradients, on the CPU. A hook sees every sequence and position, once."""
    x = checks.as_tensor(x)
    with machine.evaluating(model), cli.advice("", Misfit):  # A Misfit becomes a one-line error.
        if hook is no_hook:
            slices = progress(machine.slices(model, x), "parts of the sequences")
            return torch.cat([model(x[rows], at).cpu() for rows in slices])
        checks.check_numbers(len(x) * machine.largest(model, x), "the number of sequences (--size)")
        return model(x, EVERYWHERE, hook).cpu()[:, at]


def evaluate(model: Transformer, task: Task, test: Batch, hook: Hooks = no_hook) -> dict[str, Any]:
    """A row of the log: the loss, the task's metrics and, if it has a graph, the heads' scores."""
    graph = task.graph()
    if graph is None:
        output = predict(model, test.x, test.at, hook)
        return as_numbers(answer_scores(task, output, test))

    output, patterns = outputs_and_patterns(model, test, hook)
    row = answer_scores(task, output, test)
    if len(patterns) == model.config.layers:  # An edited model may not show its patterns.
        watched = test.take(slice(len(patterns[0])))
        row |= head_scores(torch.stack(patterns), watched, graph)
    return as_numbers(row)


def meets_goal(recipe: Recipe, row: dict[str, Any]) -> bool:
    """Does a row of the log meet the whole of the --train-goal?"""
    return all(reaches(name, row[f"train_{name}"], level) for name, level in recipe.goal.items())


def check_goal(run: Run) -> None:
    """Refuse a --train-goal that names no metric, or that random weights already meet."""
    if not run.recipe.goal:
        return
    sequences = held_out(run.task, run.recipe.eval_size, "train")
    scores = evaluate(untrained(run.model.config), run.task, sequences)
    known = [name for name, value in scores.items() if isinstance(value, float)]
    for name, level in run.recipe.goal.items():
        if name not in known:
            raise UserError(f"--train-goal {name} is none of {', '.join(known)}")
        if reaches(name, scores[name], level):
            rule = 'kl, and a metric with "loss" in its name, must fall, and any other must rise'
            raise UserError(f"a new model's {name}, {scores[name]:.2f}, meets the goal: {rule}")


# Evaluation: the heads ---------------------------------------------------------------------------


def outputs_and_patterns(
    model: Transformer, test: Batch, hook: Hooks
) -> tuple[Tensor, list[Tensor]]:
    """The outputs, and each layer's attention (B, H, T, S) in the first few sequences."""
    few = sequences_to_watch(model, test.x)
    patterns = []

    def keep(layer: int, site: str, value: Tensor) -> None:
        if site == "pattern":
            patterns.append(value[:few].to("cpu", copy=True))

    if hook is no_hook and few < len(test.x):  # A hook slows the model, so the rest go without.
        watched = predict(model, test.x[:few], test.at, keep)
        output = torch.cat([watched, predict(model, test.x[few:], test.at)])
    else:  # The caller's hook must be called only once, so ours joins it.
        hooks = hook if isinstance(hook, list) else [hook]
        output = predict(model, test.x, test.at, [*hooks, keep])
    return output, patterns


def sequences_to_watch(model: Transformer, x: Tensor) -> int:
    """The heads are scored on 256 sequences, or on fewer if their patterns are very large."""
    numbers_per_sequence = model.config.layers * machine.largest(model, x)
    return max(1, min(256, 2**26 // numbers_per_sequence))


def head_scores(patterns: Tensor, batch: Batch, graph: Array) -> dict[str, Tensor]:
    """How much of each head's attention (layers, B, H, T, S) lands where a circuit needs it.

    Each score has a null beside it, which is what uniform attention would get.
    """
    by_head = patterns.transpose(1, 2)  # (layers, H, B, T, S)
    uniform = uniform_attention(batch.x.shape[1])  # (T, S)
    scores = {
        "on_parents": on_parents(patterns.mean(1), graph),  # (layers, H, K)
        "uniform_on_parents": on_parents(uniform, graph),  # (K,)
    }
    if not batch.x.is_floating_point():  # Only tokens can match exactly.
        scores["on_matches"] = on_matches(by_head, batch, graph)  # (layers, H)
        scores["uniform_on_matches"] = on_matches(uniform[None], batch, graph)
    scores["parent_attention"] = scores["on_parents"][0]  # the first layer's alone
    return scores


def on_parents(patterns: Tensor, graph: Array) -> Tensor:
    """(..., K): the attention (..., T, S) on the k-th parent, averaged over those that have one."""
    is_parent = causal_matrices(graph)  # (K, T, S)
    children = is_parent.sum((1, 2), keepdim=True)
    return einsum("...ts,kts->...k", patterns, is_parent / children)


def on_matches(patterns: Tensor, batch: Batch, graph: Array) -> Tensor:
    """(...): the last answer's attention (..., B, T, S) on its matches, where it has any."""
    last = int(batch.at[-1])
    matches = find_matches(batch.x, graph, last)  # (B, S)
    by_sequence = (patterns[..., last, :] * matches).sum(-1)  # (..., B)
    sequences_with_a_match = int(matches.any(1).sum())
    return by_sequence.sum(-1) / max(1, sequences_with_a_match)


def find_matches(x: Tensor, graph: Array, last: int) -> Tensor:
    """(B, S): the positions whose parents hold the query, which is the K tokens up to `last`."""
    matches = torch.ones(x.shape, dtype=torch.bool)
    matches[:, last + 1 :] = False
    for k, parents in enumerate(torch.tensor(graph.tolist())):  # parents is (S,), and -1 for none
        query_token = x[:, [last - k]]  # (B, 1)
        matches &= (parents >= 0) & (x[:, parents] == query_token)
    return matches


def uniform_attention(T: int) -> Tensor:
    """(T, S): a head that looks equally at its own position and at every earlier one."""
    visible = torch.ones(T, T).tril()
    return visible / visible.sum(1, keepdim=True)


def causal_matrices(graph: Array) -> Tensor:
    """(K, T, S): the paper's name for M^k, which is 1 where s is the k-th parent of t."""
    positions = np.arange(graph.shape[1])
    return torch.tensor(graph[:, :, None] == positions).float()


def mean_attention(model: Transformer, x: Tensor) -> Tensor:
    """(layers, H, T, S): every head's attention pattern, averaged over the sequences."""
    x = checks.as_tensor(x)
    total = torch.zeros(())
    for rows in progress(machine.slices(model, x), "parts of the sequences"):
        patterns: list[Tensor] = []  # The hooks add a (B, H, T, S) for each layer.
        hooks: Hooks = [HookAt(i, "pattern", patterns.append) for i in range(model.config.layers)]
        predict(model, x[rows], EVERYWHERE, hooks)
        total = total + torch.stack([pattern.sum(0) for pattern in patterns]).cpu()
    return total / len(x)


# From settings to a trained run, and the flags. You can skip this. -------------------------------


def fit(
    task: Task,
    *,
    init: starting.Init = None,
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
    request = starting.Request(task, starting.typed_settings(settings), init, anyway)
    hardware = Machine(**cli.pick(settings, Machine))  # --device, --threads and --compile
    folder = Path("runs", request.folder_name()) if out is None else user_path(out)
    return carry_out(request, hardware, folder, save, resume, overwrite)


def carry_out(
    request: starting.Request,
    hardware: Machine,
    folder: Path,
    save: str | os.PathLike | None,
    resume: bool,
    overwrite: bool,
) -> Run:
    """Find the run that is asked for, and train it in its folder."""
    with hardware.in_use() as device:  # It puts torch's threads and precision back afterwards.
        run = folders.choose_run(folder, request, resume, overwrite)  # a new one, or the folder's
        if not run.started:
            check_goal(run)
        with folders.opened(folder, run, save):  # No file changes until all the checks have passed.
            folders.announce(run, folder, device)
            run.model.to(device)
            # `batches` seeds torch, and the caller gets its own random state back.
            with machine.seeded(run.recipe.seed), torch.enable_grad():
                train(run, folder, hardware.compile)
        run.model.cpu().eval()
        run.path = folder
        if save:
            checkpoint.export(run, user_path(save))
    if not meets_goal(run.recipe, run.rows[-1]):
        how = f"repeat the command with --init {cli.quoted(folder)}, a new --seed and no --out"
        say(f"The run ends short of {run.recipe.train_goal}. To go on, {how}.")
    return run


def add_folder_flags(parser: cli.Parser) -> None:
    """These and the next function's flags are those that `transfer.py compare` takes too."""
    parser.add_argument("--resume", action="store_true", help="go on with the folder's run, if any")
    parser.add_argument("--overwrite", action="store_true", help="set it aside, and start again")


def add_flags(parser: cli.Parser, task: Task) -> None:
    """The flags of the model and the recipe."""
    parser.add_argument("--preset", type=str.lower, help="our quick recipe, or paper [quick]")
    defaults = starting.defaults(task, parser.peek().preset or "quick")  # for --help to show
    parser.add_flags(Config, defaults)
    parser.add_flags(Recipe, defaults)


def keywords(args: Any) -> dict[str, Any]:
    """What was typed of those flags, as keywords of fit."""
    given = cli.pick(vars(args), Config, Recipe, Machine)
    if args.preset:
        given["preset"] = args.preset
    return given


def source_task(parser: cli.Parser) -> Task | None:
    """The task that --init has learned, if there is one."""
    args = parser.peek()
    if args.init is None:
        return None
    if args.init.exists() or not args.resume:
        return read(args.init, anyway=True).task
    if args.out and args.out.exists():  # A fine-tune can outlive its source.
        return read(args.out, anyway=True).task
    if args.out is None and not any(word.startswith("--task") for word in parser.argv):
        cure = "name the run's folder, as in --out DIR --resume"
        raise UserError(f"{args.init} has gone, and only it says which task is meant: {cure}")
    return None


@cli.script
def main(argv: list[str]) -> None:
    parser = cli.Parser("Train a transformer to learn in context. Defaults are in [].", argv)
    parser.add_argument("--init", type=user_path, help="fine-tune this checkpoint or run folder")
    parser.add_argument("--out", type=user_path, help="the run folder [runs/, named by the flags]")
    parser.add_argument("--save", type=user_path, help="also write the final model to this file")
    parser.add_argument("--anyway", action="store_true", help="skip the checks for edits")
    add_folder_flags(parser)
    task, task_flags = task_from(parser, source_task(parser))
    add_flags(parser, task)
    parser.add_flags(Machine)
    args = parser.parse_args(argv)

    typed = starting.typed_settings(keywords(args))
    request = starting.Request(task, typed, args.init, args.anyway, task_flags)
    out = args.out
    if out is None:  # Two tasks can give one name, so this folder's run must have the whole task.
        out = Path("runs", request.folder_name())
        request.task_flags = None
    hardware = Machine(**cli.pick(vars(args), Machine))
    run = carry_out(request, hardware, out, args.save, args.resume, args.overwrite)
    say(f"Next, draw the curves: python plots.py {cli.quoted(str(run.path))}")


if __name__ == "__main__":
    main()
