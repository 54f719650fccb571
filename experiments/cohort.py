"""Train many runs of one shape and recipe at once, since one alone leaves a GPU nearly idle.

Each run is an ordinary call of train.fit in a process of its own, which samples, evaluates and
saves as usual. Only its updates are made here, on a stack of all the runs' weights. No run's
numbers depend on another's. A run that is stopped starts again, since it keeps no optimiser.
"""

import multiprocessing
import shutil
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import asdict, replace
from functools import partial
from multiprocessing.connection import Connection
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import torch
from torch import Tensor

import train
from nanoicl import checks, keeper, machine, muon
from nanoicl.flags import UserError, script
from train import Run


def together(calls: list[Callable], where: machine.Machine) -> None:
    """Make these calls at once. Each may train one run."""
    spawn, pipes, members = multiprocessing.get_context("spawn"), [], []
    for call in calls:
        ours, theirs = spawn.Pipe()
        members.append(spawn.Process(target=member, args=(call, theirs), daemon=True))
        members[-1].start()
        theirs.close()
        pipes.append(ours)
    with machine.using(where) as device:
        if runs := receive(pipes):
            cohort, first = Cohort(list(runs.values()), device, where.compile), list(runs)
            live = first
            while chunks := receive(live):
                live = list(chunks)
                found = cohort.train({first.index(pipe): chunks[pipe] for pipe in live})
                for pipe in live:
                    with suppress(OSError):  # it has met its goal meanwhile
                        pipe.send(found[first.index(pipe)].numpy())
    for process in members:
        process.join()
    if any(process.exitcode for process in members):
        raise UserError("some runs failed, for the reasons above")


def receive(pipes: list) -> dict:
    """A message from each process that is still training."""
    found = {}
    for pipe in pipes:
        with suppress(EOFError, OSError):
            found[pipe] = pipe.recv()
    return found


# In each run's process ---------------------------------------------------------------------------


def member(call: Callable, pipe: Connection) -> None:
    torch.set_num_threads(1)
    train.train = partial(train_elsewhere, pipe)
    script(lambda argv: call())([])


def train_elsewhere(pipe: Connection, run: Run, out: Path, compile: bool = False) -> None:
    if run.finished:
        return
    if run.step or pipe.closed:
        raise UserError(f"{out} is half trained, or its source was not trained: make it alone")
    ahead = replace(run, model=machine.copy_of(run.model).cpu())
    pipe.send(ahead)
    exam, coming = train.Exam(run.task, run.recipe.eval_size, run.recipe.goal), chunks(ahead)
    with pipe, TemporaryDirectory() as folder:
        with keeper.keeping(run, Path(folder), muon.Together([]), exam) as evaluate_and_save:
            pipe.send(next(coming))
            while not run.finished:  # sample and evaluate while the GPU works
                run.step, chunk = ahead.step, next(coming, None)
                weights = torch.tensor(pipe.recv(), device=machine.device_of(run.model))
                if chunk:
                    pipe.send(chunk)
                torch.nn.utils.vector_to_parameters(weights, run.model.parameters())
                evaluate_and_save()
        shutil.copytree(folder, out, dirs_exist_ok=True)


def chunks(run: Run) -> Iterator[list[Tensor]]:
    """x, y and the loss's weights, for all the updates until the next evaluation or snapshot."""
    held = []
    for batch in train.batches(run):
        held.append((batch.x, batch.y, batch.weights))
        run.step += 1
        if run.evaluation_due or run.snapshot_due:
            yield [torch.stack(each) for each in zip(*held, strict=True)]
            held = []


# In the process that trains them all -------------------------------------------------------------


def shared(run: Run) -> dict[str, Any]:
    """What the runs of a cohort must have in common."""
    recipe = replace(run.recipe, seed=0, train_goal="", stop_at_goal=False, clip=0)
    answers = train.held_out(run.task, 1).at.tolist()
    return dict(asdict(run.model.config), **asdict(recipe), task=type(run.task), answers=answers)


class Cohort:
    """One run whose every weight has a further, first dimension, with a row for each member."""

    def __init__(self, runs: list[Run], device: torch.device, compile: bool):
        for run in runs:
            if odd := checks.difference(shared(runs[0]), shared(run) | dict(clip=run.recipe.clip)):
                raise UserError(f"runs trained together need one recipe, and no clipping: {odd}")
        run = self.run = replace(runs[0], model=machine.copy_of(runs[0].model).to(device))
        network = machine.Network(run.model, mixed_precision=run.recipe.mixed_precision)
        network.check_route()
        for name, weight in run.model.named_parameters():
            weight.data = torch.stack([r.model.get_parameter(name).data for r in runs]).to(device)
        self.optimizer = muon.Together(train.make_optimizers(run), run)
        self.trained = [weight for weight in run.model.parameters() if weight.requires_grad]
        self.gradients = [torch.zeros_like(weight) for weight in self.trained]
        for weight, gradient in zip(self.trained, self.gradients, strict=True):
            weight.grad = gradient
        # AdamW treats each number alone. Muon treats a matrix as a whole, so it gets each member's.
        (group,), rows = self.optimizer.optimizers[0].param_groups, []
        for weight in group["params"]:
            for row, gradient in zip(weight.data, weight.grad, strict=True):
                row.grad = gradient
                rows.append(row)
        group["params"] = rows

        first, *later = shared(run)["answers"]  # evenly spaced, and a slice is far faster
        at = slice(first, None, later[0] - first if later else run.model.config.positions)

        def loss(weights: dict, x: Tensor, y: Tensor, shares: Tensor) -> Tensor:
            output = torch.func.functional_call(network.route, weights, (x, at))
            return (run.task.loss(output, y) @ shares).mean()

        self.losses = torch.compile(torch.vmap(loss), dynamic=False, disable=not compile)
        self.weights = dict(network.route.named_parameters())
        self.batch: list[Tensor] = []
        self.device, self.size = device, len(runs)

    def differentiate(self) -> None:
        total = self.losses(self.weights, *self.batch).sum()
        torch._foreach_copy_(self.gradients, torch.autograd.grad(total, self.trained))

    def recorded(self) -> Callable:
        """differentiate, as a CUDA graph, which launches its hundreds of kernels in one call."""
        if self.device.type != "cuda":
            return self.differentiate
        graph, stream = torch.cuda.CUDAGraph(), torch.cuda.Stream()
        torch.cuda.synchronize()
        with torch.cuda.stream(stream):  # whatever is set up on first use cannot be recorded
            self.differentiate()
            self.differentiate()
        with torch.cuda.graph(graph, stream=stream):
            self.differentiate()
        return graph.replay

    def train(self, chunks: dict[int, list[Tensor]]) -> Tensor:
        """The loop of train.train, on each member's batches. Returns a row of weights for each."""
        run, moved = self.run, {i: [t.to(self.device) for t in c] for i, c in chunks.items()}
        spare = next(iter(moved.values()))  # for the members that have finished
        rows = zip(*(moved.get(i, spare) for i in range(self.size)), strict=True)
        for batch in zip(*(torch.stack(row, 1) for row in rows), strict=True):
            if not self.batch:  # a graph always reads the same memory
                self.batch = [part.clone() for part in batch]
                self.replay = self.recorded()
            for kept, part in zip(self.batch, batch, strict=True):
                kept.copy_(part)
            self.replay()
            self.optimizer.step(lr=run.recipe.rate(run.step))
            run.step += 1
            if run.recipe.weight_average:
                self.optimizer.average_weights(max(1 - run.recipe.weight_average, 1 / run.step))
        with self.optimizer.swapped():
            return torch.cat([w.data.flatten(1) for w in run.model.parameters()], 1).cpu()
