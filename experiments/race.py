"""The time to a result: our default recipe against a plain GPT with AdamW. speed.py prints it.

Each contender gets one thread, and is timed by the processor time that it uses. So several races
can run at once. Both are charged for their evaluations, and ours for its saves and checks too.
"""

import contextlib
import copy
import io
import math
import sys
import tempfile
import time
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any, NamedTuple
from unittest import mock

import torch

import train
from experiments import baselines
from model import Config
from nanoicl import cli, machine, starting, waiting
from nanoicl.machine import Machine
from nanoicl.recipe import Recipe
from tasks import Compose, Markov, Modexp, Task

# These are the flags of train.py that every plain GPT gets. init_scale is its embeddings' size.
GPT = "arch=standard,mlp=4,init_scale=0.2,weight_decay=0.1,clip=1,schedule=hold,steps=1000000"


class Finish(NamedTuple):
    """Where a contender stopped."""

    seconds: float
    updates: int
    shortfall: float  # how far it still was from the result
    loss: float

    @property
    def arrived(self) -> bool:
        return self.shortfall <= 0

    def __str__(self) -> str:
        text = f"{self.seconds:,.1f} s, {self.updates:,} updates"
        if self.arrived:
            return text
        return f"{text}, {self.shortfall:.2f} short at a loss of {self.loss:.2f}"


def ratio(gpt: Finish, we: Finish) -> str:
    if not we.arrived:
        return "we never get there"
    times = f"{gpt.seconds / we.seconds:.1f}"
    return times if gpt.arrived else f"over {times}"


@dataclass
class Race:
    task: Task
    gpt: str  # its other flags, which were the quickest on the tuning seeds
    eval_every: int  # for both contenders
    gpt_runs_once: bool = False  # on the first seed only, since it takes so long

    def finish(self, began: float, updates: int, row: dict[str, Any]) -> Finish:
        if "zero_shot" in row:
            shortfall = 0.95 - row["zero_shot"]
        else:
            shortfall = row["loss"] - row["ideal_loss"] - 0.03
        return Finish(time.process_time() - began, updates, shortfall, row["loss"])


RACES = {
    "markov": Race(Markov(answers="all"), "layers=2,width=32,lr=3e-2", 30),
    "compose": Race(Compose(), "layers=6,width=32,lr=1e-2,init_scale=1", 50),
    "modexp": Race(Modexp(), "layers=4,width=64,heads=4,lr=3e-3", 250, gpt_runs_once=True),
}


class Arrival(Exception):
    """This ends our training from inside its evaluation."""


def warm_up() -> None:
    """torch imports much more for its first optimiser, which neither contender should pay for."""
    torch.optim.AdamW([torch.zeros(1)])


def ours(race: Race, seed: int, flags: str = "") -> Finish:
    """train.fit as a user calls it, until its log shows the result."""
    finishes = []

    class Exam(train.Exam):
        def take(self, run: train.Run) -> None:
            super().take(run)
            finishes.append(race.finish(began, run.step, run.rows[-1]))
            if finishes[-1].arrived:
                raise Arrival

    settings: Any = dict(eval_every=race.eval_every) | cli.assignments(flags)
    with (
        tempfile.TemporaryDirectory() as out,
        mock.patch.object(train, "Exam", Exam),
        contextlib.redirect_stdout(io.StringIO()),
        contextlib.suppress(Arrival),
    ):
        began = time.process_time()
        train.fit(race.task, out=out, seed=seed, device="cpu", threads=1, **settings)
    return finishes[-1]


def gpt(race: Race, seed: int, flags: str = "", limit: float = math.inf) -> Finish:
    """The same batches, loss, precision, average and test set, for at most `limit` seconds."""
    settings = cli.assignments(GPT) | cli.assignments(race.gpt) | cli.assignments(flags)
    settings = cli.pick_all(settings, Config, Recipe)
    run = starting.start(race.task, seed=seed)
    config = replace(run.model.config, **cli.pick(settings, Config))
    run.recipe = replace(run.recipe, **cli.pick(settings, Recipe))
    test = train.held_out(race.task, run.recipe.eval_size)
    references = train.baselines(race.task, test)

    def watching_the_clock(steps: range, what: str) -> Iterator[int]:
        """The time left is that to the limit, and not to the last of a million updates."""
        for step in steps:
            if time.monotonic() - cli.last_said > waiting.PATIENCE:
                left = max(0, limit - (time.process_time() - began))
                cli.say(f"  ... {step:,} {what} of the GPT, {left:,.0f} s at most", file=sys.stderr)
            yield step

    with (
        Machine(device="cpu", threads=1).in_use(),
        machine.seeded(seed),
        mock.patch.object(train, "progress", watching_the_clock),
    ):
        began = time.process_time()
        model = baselines.Stock(config)
        average = copy.deepcopy(model)
        for step in baselines.updates(model, run, train.batches):
            train.follow(average, model, run.recipe.weight_average, step)
            if step % race.eval_every == 0 or step == run.recipe.steps:
                with machine.evaluating(average):
                    output = average(test.x)[:, test.at]
                row = train.as_numbers(train.answer_scores(race.task, output, test)) | references
                finish = race.finish(began, step, row)
                if finish.arrived or finish.seconds > limit:
                    break
    return finish
