"""What carries over from one run to the next: speed-ups, transplants, drift and grafts.

    python transfer.py compare --task markov --source n=2 --target n=3
    python transfer.py transplant pretrained/markov-n2-all.pt --weights "blocks.0.*" --save first.pt
    python transfer.py circuits runs/markov-n2 --out forming.gif

These are the experiments of Secs. 3 and 4 of Transfer, for any task. train.py does the training.
Each is a function that returns runs or numbers. The commands, in the last section, print and draw.
The shape letters are explained in model.py.
"""

import functools
import itertools
import math
import re
import statistics
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

import plots
import probe
import train
from model import Config, Transformer
from nanoicl import checkpoint, checks, cli, comparison, files, logs, machine, starting, store
from nanoicl.building import fitted, untrained
from nanoicl.cli import Settings, UserError, flag, say, user_path
from nanoicl.goals import Goal, goal_of
from nanoicl.logs import Log
from nanoicl.scores import for_its_goal, with_todays_rivals
from nanoicl.waiting import progress
from plots import Panel
from tasks import Array, Batch, Task, task_from, varied
from train import Run

# Does an easy task help with a hard one? ---------------------------------------------------------


def compare(
    sources: comparison.Sources,
    target: Task,
    seeds: Sequence[int] = (0, 1, 2),
    resume: bool = False,
    overwrite: bool = False,
    anyway: bool = False,
    flags: Mapping[str, list[str]] = {},
    **settings: Any,
) -> dict[str, list[Run]]:
    """Learn a hard task, the target, from random weights and from each easy task's weights.

    Every run has the same model, and takes the same settings, which are those of train.fit.
    Only the command line needs `flags`, by which it names the folders after what was typed.
    """
    plan = comparison.Plan(sources, target, settings, anyway, flags)  # It names the run folders.
    seeds = comparison.distinct_seeds(seeds)
    plan.clear_folders(seeds, resume, overwrite)  # Without `resume`, old runs move out of the way.

    numbers = itertools.count(1)
    total = len(seeds) * (1 + 2 * len(plan.sources))

    def learn(label: str, init: Config | Run, seed: int) -> Run:
        say(f"Run {next(numbers)} of {total}: {label}, with seed {seed}")
        task = plan.tasks[label]
        out = plan.folder(label, seed)
        # Any run still in its folder is one to resume. In an empty folder, fit starts a new one.
        return train.fit(
            task, init=init, seed=seed, out=out, resume=True, anyway=anyway, **settings
        )

    done = {}
    for label in plan.sources:
        done[label] = [learn(label, plan.config, seed) for seed in seeds]
    done["scratch"] = [learn("scratch", plan.config, seed) for seed in seeds]
    for label in plan.sources:
        tuned = f"from {label}"
        done[tuned] = [learn(tuned, source, source.recipe.seed) for source in done[label]]
    return done


def updates_to(log: Log, share: float | None = None, loss: float | None = None) -> float:
    """The updates that a run took to reach its task's goal, or inf if it did not.

    The goal can also be a `loss`, or a `share` of the way from chance to the ideal loss.
    """
    goal = goal_of(log, share) if loss is None else Goal("loss", loss)
    if goal.level is None:
        raise UserError(f"{goal.obstacle}: give a loss, or a share as in --share")
    if goal.is_met_by(log[0]):
        return log[0]["step"]
    for before, row in itertools.pairwise(log):
        if goal.is_met_by(row):  # Find where a straight line between the two rows meets the goal.
            change = row[goal.metric] - before[goal.metric]
            share_needed = (goal.level - before[goal.metric]) / change
            return before["step"] + share_needed * (row["step"] - before["step"])
    return math.inf


def updates_to_keep(log: Log, share: float | None) -> float:
    """The same, but a run that has lost its goal again by its end has not got there."""
    return updates_to(log, share) if goal_of(log, share).is_met_by(log[-1]) else math.inf


def speed_up(scratch: Log, tuned: Log, share: float | None) -> tuple[float, float]:
    """One seed's ratio of updates, at the least and at the most. They differ if a run fell short.

    Of such a run we know only that it needs more updates than it had.
    """
    slow = updates_to_keep(scratch, share)
    fast = updates_to_keep(tuned, share)
    if fast == 0:
        return math.inf, math.inf
    return min(slow, scratch[-1]["step"]) / fast, slow / min(fast, tuned[-1]["step"])


def similarity(source: Task, target: Task) -> float:
    """The share of the smaller parent graph's edges that the other graph has too."""
    ours = edges(source)
    theirs = edges(target)
    smaller = min(len(ours), len(theirs))
    return len(ours & theirs) / max(1, smaller)


def edges(task: Task) -> set[tuple[int, int]]:
    """Every (position, its parent's position)."""
    found = set()
    for parents in graph_of(task):
        found |= {(t, parent) for t, parent in enumerate(parents) if parent >= 0}
    return found


def graph_of(task: Task) -> Array:
    graph = task.graph()
    if graph is None:
        raise UserError(f"{task} has no true parent graph: give its class a graph()")
    return graph


# Which weights carry the gain? -------------------------------------------------------------------


def transplant(run: Run, weights: str | list[str], seed: int | None = None) -> Run:
    """A new model that keeps only some of a run's weights. Fine-tune it like any other.

    `weights` has patterns of their names, as in "blocks.0.*" or "all but blocks.0.*". The others
    are those that a run from scratch would start with, under this `seed`. So keeping "*" gives the
    plain fine-tune, and keeping "" gives that run from scratch.
    """
    weights = cli.as_text(weights)
    recipe = replace(run.recipe, seed=unused_seed(run) if seed is None else seed)
    new = starting.from_scratch(run.model.config, run.task, recipe)
    learned = run.model.state_dict()
    kept = {name: learned[name] for name in checks.matching(weights, learned)}
    if not kept:  # Then it has no source, and owes nothing to the run's updates.
        return replace(new, origin={"transplant": "nothing"})
    new.model.load_state_dict(kept, strict=False)  # This leaves the other weights as they are.
    return starting.made_from(run, new.model, run.task, transplant=weights)


def unused_seed(run: Run) -> int:
    """The kept weights learned to work with their random start, so we must not bring that back."""
    if run.source:  # A fine-tune does not know the seed of that start, so it takes a hash.
        return int(store.weights_hash(run.model.state_dict()), 16) % 2**32
    return (run.recipe.seed + 1) % 2**32


# What do the circuits hold, and do they stay put? ------------------------------------------------


def parent_attention(model: Transformer, task: Task) -> Tensor:
    """(H, K): the share of each first-layer head's attention that lands on each true parent."""
    graph = graph_of(task)
    patterns = train.mean_attention(model, train.held_out(task, 256).x)  # (layers, H, T, S)
    return train.on_parents(patterns[0], graph)


@torch.no_grad()
def position_block(model: Transformer, length: int) -> Tensor:
    """(H, T, S): the first layer's QK circuit between positions, whatever stands at them."""
    position = model.embed.position[:length]  # (T, D)
    return (position @ model.blocks[0].attn.W_QK @ position.T).cpu()


@torch.no_grad()
def copying(model: Transformer) -> Tensor:
    """(d_in, d_out): what the last layer's heads add to the output, for each input attended to."""
    return probe.vote_scores(model, layer=-1).sum(0)


def snapshots(run: Run | str | Path, anyway: bool = False) -> Iterator[Run]:
    """The models that a run has kept along its way, each as a Run with its .model and .step."""
    folder = user_path((run.path or "") if isinstance(run, Run) else run)
    paths = store.snapshots(folder)
    if not paths:
        raise UserError(f"{folder} has no snapshots: name a run folder that train.py made")
    if isinstance(run, Run):
        logged_there = checkpoint.log_text(train.read(folder, anyway=True))
        if not logged_there.startswith(checkpoint.log_text(run)):
            raise UserError(f"{folder} now holds another run: name this one's, under .previous")
    return (train.read(path, anyway) for path in progress(paths, "snapshots"))


def drift(run: Run | str | Path, device: str | torch.device = "cpu", anyway: bool = False) -> Log:
    """For each snapshot, how far each circuit has turned, and the FFN norms of Eq. C.3.

    Most entries of a raw matrix act on nothing. So where there is an induction circuit, follow it
    as well: its match matrix has only the entries that decide where attention goes.
    """
    log: Log = []
    for snapshot in snapshots(run, anyway):
        model = snapshot.model.to(device)
        matches = match_matrices(model, snapshot.task)
        circuits = circuits_of(model) | matches
        if not log:  # The first snapshot is that of step 0.
            at_the_start = circuits
            at_random = circuits_of(untrained(model.config, snapshot.recipe.seed))

        row: dict[str, float] = {"step": snapshot.step}
        for name, match in matches.items():
            # Each row sums to 0, so this is the mean of the diagonal less the mean of the rest.
            row[f"{name}, score over a mismatch"] = float(match.trace()) / (len(match) - 1)
        for name, circuit in circuits.items():
            if at_the_start[name].any():  # Under --zero-init, an OV circuit has no direction yet.
                cosine = F.cosine_similarity(at_the_start[name].flatten(), circuit.flatten(), 0)
                row[f"{name}, cosine to step 0"] = float(cosine)
            if "FFN" in name:
                growth = circuit.square().sum() / at_random[name].square().sum()  # Eq. C.3
                row[f"{name} norm over random"] = float(growth)
        log.append(row)
    return log


@torch.no_grad()
def circuits_of(model: Transformer) -> dict[str, Tensor]:
    """Each layer's QK and OV circuits, and the weights of its MLP, which the paper calls FFN."""
    circuits = {}
    for i, block in enumerate(model.blocks):
        circuits[f"layer {i} QK"] = block.attn.W_QK.cpu()
        circuits[f"layer {i} OV"] = block.attn.W_OV.cpu()
        if block.mlp is not None:
            circuits[f"layer {i} FFN"] = torch.cat([block.mlp.W1, block.mlp.W2.T]).cpu()
    return circuits


def match_matrices(model: Transformer, task: Task) -> dict[str, Tensor]:
    """For each parent, the induction circuit's scores (V, V) of a query's token and a parent's."""
    test = train.held_out(task, 256)
    if not has_induction(task, test):
        return {}
    by_parent = probe.induction(model, task, test)["match"].mean(1)  # (K, V, V), over the heads
    centred = by_parent - by_parent.mean(2, keepdim=True)  # The softmax ignores a row's level.
    return {f"match on parent {k + 1}": match for k, match in enumerate(centred)}


def has_induction(task: Task, batch: Batch) -> bool:
    return task.graph() is not None and not batch.x.is_floating_point()


def graft(run: Run, task: Task | None = None, reset: str | list[str] = "") -> Run:
    """The paper's "probing model": a copy whose first layer's QK holds a task's true parents."""
    task = task or run.task
    config = fitted(run.model, task, run.task).config
    matrices = train.causal_matrices(graph_of(task))  # (K, T, S): 1 at each position's parent
    if config.standard or len(matrices) > config.heads:
        raise UserError(f"a graft needs a onehot model with {len(matrices)} heads or more")
    # The first parent goes to the head that learned the old one, which depends on the seed.
    on_the_old_parent = parent_attention(run.model, run.task)[:, 0]  # (H,)
    heads = on_the_old_parent.argsort(descending=True).tolist()

    reset = cli.as_text(reset)
    start = transplant(run, f"all but {reset}")
    weights = start.model.state_dict()  # These are views of the model's weights, and not copies.

    # Write Q and K so that Q K^T is strength * matrix between positions, and 0 everywhere else.
    strength = 10.0  # the attention score of a true parent
    Q = weights["blocks.0.attn.Q"]  # (H, D, D)
    K = weights["blocks.0.attn.K"]
    positions = slice(config.d_in, config.d_in + matrices.shape[1])  # their part of the stream
    for head, matrix in zip(heads, matrices, strict=False):  # Any further heads stay as they are.
        K[head] = math.sqrt(strength) * torch.eye(config.d_model)
        Q[head] = 0
        Q[head, positions, positions] = math.sqrt(strength) * matrix

    source = run if start.source else start  # It may have kept none of the run's weights.
    return starting.made_from(source, start.model, task, graft=strength, reset=reset)


# The commands. You can skip these: each prints its numbers, and returns its panels. --------------


@dataclass
class Command(Settings):
    """A subclass becomes a command, and its fields become the command's flags."""

    suffixes = ".png .pdf .svg"  # what its --out may end in
    device = torch.device("cpu")  # where it runs models
    anyway = False  # whether it uses weights after an edit of model.py

    def __call__(self, paths: list[Path]) -> list[list[Panel]]:
        raise NotImplementedError

    def main(self, parser: cli.Parser) -> None:
        """Read the rest of the command line. Most commands take some runs, and draw a figure."""
        self.add_out(parser)
        parser.add_argument("paths", nargs="+", type=user_path, help="run folders or checkpoints")
        args = self.parse(parser)
        self.write(cli.expanded(args.paths), args.out)

    def write(self, paths: list[Path], out: Path) -> None:
        plots.save(self(paths), out)

    def add_out(self, parser: cli.Parser) -> None:
        checked = functools.partial(plots.figure_path, suffixes=self.suffixes)
        text = f"{self.suffixes} [COMMAND.png]"
        parser.add_argument("--out", type=checked, default=parser.argv[0], help=text)

    def parse(self, parser: cli.Parser) -> Any:
        parser.add_argument("--device", default="auto", type=machine.device_named, help="[auto]")
        args = parser.parse_args(parser.argv)
        self.device = args.device
        return args

    def remake(self, parser: cli.Parser, make: Callable[[Run], Run]) -> None:
        """The `main` of a command that makes one model from another."""
        parser.add_argument("model", type=user_path, help="a checkpoint or a run folder")
        parser.add_argument("--save", type=user_path, required=True, help="the new checkpoint")
        args = self.parse(parser)
        store.check_export(args.save)
        run = train.read(args.model, self.anyway)
        if run.caveat:
            say(f"== {args.model}{run.caveat}")
        run.model.to(self.device)
        store.export(args.save, checkpoint.contents(make(run)))


def share_flag() -> Any:
    text = "the goal, from chance (0) to the ideal loss, or to 0 if unknown (1) [the task's own]"
    return flag(None, text, 0, 1)


@dataclass
class Report(Command):
    """Final metrics of any runs, drawn against the setting that differs. --out x.csv: a table."""

    share: float | None = share_flag()

    suffixes = Command.suffixes + " .csv"

    def __call__(self, paths: list[Path]) -> list[list[Panel]]:
        runs = [for_its_goal(path, self.anyway, self.share) for path in paths]
        lines = logs.group(runs)
        finished = [line for line in lines if line.finished]
        varying = logs.swept(finished)
        if varying:
            setting, *others = varying
            finished.sort(key=lambda line: logs.by_size(setting, line.settings.get(setting)))
        self.print_by_goal(finished)
        for line in lines:
            if not line.finished:
                show(line.name, {"no final values": "--resume goes on, or writes its log again"})

        if not varying:
            return with_goal(plots.training(*runs), [line.logs[0] for line in finished], self.share)
        label = f"{setting} (and with it {', '.join(others)})" if others else setting
        by_value = {line.settings.get(setting, 0): line.logs for line in finished}
        return plots.story(plots.sweep(label, by_value))

    def print_by_goal(self, lines: list[logs.Line]) -> None:
        by_goal = defaultdict(list)
        for line in lines:
            by_goal[goal_of(line.logs[0], self.share)].append(line)
        for number, alike in enumerate(by_goal.values(), start=1):
            if len(by_goal) > 1:
                say(f"\nGoal {number} of {len(by_goal)}. Compare updates only under the same goal.")
            for line in alike:
                earlier = [seed.earlier_updates for seed in line.seeds]
                summarise(line.name, line.logs, earlier, self.share)

    def write(self, paths: list[Path], out: Path) -> None:
        if out.suffix.lower() != ".csv":
            return super().write(paths, out)
        if self.share is not None:
            raise UserError("a .csv has no goal, and only final metrics: drop --share")
        runs = [train.read(path, self.anyway) if path.is_file() else path for path in paths]
        files.replace(out, logs.table(logs.group(runs)))
        say(f"Wrote {out}, with a row for each run.")


def summarise(name: str, seeds: list[Log], earlier: list[float], share: float | None) -> None:
    """Print a run's goal, its time and its final metrics. `earlier` has its sources' updates."""
    goal = goal_of(seeds[0], share)
    updates = [updates_to_keep(log, share) for log in seeds]
    missed = "never" if goal.ideal_is_known else "not reached"  # Perhaps no model could reach it.
    lines = {"goal": str(goal), "updates to the goal": spread(updates, missed=missed)}
    if goal.obstacle:
        lines["updates to the goal"] = f"not measured, since {goal.obstacle}; try --share"
    elif np.isnan(earlier).any():
        lines["with its sources' updates"] = "not known, since this run does not record them"
    elif any(earlier):
        lines["with its sources' updates"] = spread(np.add(updates, earlier), missed=missed)
    if "ideal_loss" in seeds[0][-1]:
        gaps = [log[-1]["loss"] - log[-1]["ideal_loss"] for log in seeds]
        lines["gap to the ideal loss"] = spread(gaps, ".3f")
    show(f"{name}: the median (each seed)", lines | finals(seeds))


def with_goal(rows: list[list[Panel]], runs: list[Log], share: float | None) -> list[list[Panel]]:
    """Draw the runs' goal across the curves of its metric, if they all have the same one."""
    goals = {goal_of(log, share) for log in runs}
    goal = goals.pop() if len(goals) == 1 else None
    if goal and goal.level is not None:
        for panel in curves_of(goal.metric, rows):
            panel["levels"][f"goal {goal.level:.3f}"] = goal.level
    return rows


def curves_of(metric: str, rows: list[list[Panel]]) -> list[Panel]:
    labels = ("updates", metric.replace("_", " "))
    return [each for each in itertools.chain(*rows) if (each["xlabel"], each["ylabel"]) == labels]


def spread(values: Any, style: str = ".0f", missed: str = "never") -> str:
    """The median, then every seed. A run that never got there counts as infinitely slow."""

    def text(value: float) -> str:
        return format(value, style) if value < math.inf else missed

    return f"{text(statistics.median(values))} ({', '.join(map(text, values))})"


def speed_ups(from_scratch: list[Log], fine_tuned: list[Log], share: float | None) -> str:
    """The median of the seeds' ratios, then every seed's."""
    obstacle = goal_of(from_scratch[0], share).obstacle
    if obstacle:
        return f"not measured, since {obstacle}; try --share"
    seeds = [speed_up(*pair, share) for pair in zip(from_scratch, fine_tuned, strict=True)]
    each = ", ".join(times(*seed) for seed in seeds)
    return f"{times(*np.median(seeds, axis=0))} ({each})"


def times(least: float, most: float) -> str:
    if least == most:
        return f"{least:.2f}x" if least < math.inf else "it starts at the goal"
    bounds = [f"over {least:.2f}x"] if least > 0 else []
    if most < math.inf:
        bounds.append(f"under {most:.2f}x")
    return " and ".join(bounds) or "unknown"


def show(name: str, lines: dict[str, str]) -> None:
    say(f"== {name}")
    for key, text in lines.items():
        say(f"  {key:34} {text}")


def finals(seeds: list[Log]) -> dict[str, str]:
    """Every metric's last value, over the seeds."""
    by_seed = [logs.metrics(log) for log in seeds]
    lines = {}
    for name in by_seed[0]:
        last_values = [metrics[name][-1] for metrics in by_seed if name in metrics]
        lines[name] = spread(last_values, ".3f")
    return lines


@dataclass
class Compare(Command):
    """Figs. 2 and 4: train a target from scratch and from each source. Takes train.py's flags."""

    target: str = flag("", "the hard task, as in n=3 or task=mine,letters=3", many=True)
    seeds: str = flag("0,1,2", "every run is repeated with these seeds", many=True)
    share: float | None = share_flag()

    def main(self, parser: cli.Parser) -> None:
        self.add_out(parser)
        text = "an easy task's settings, as in n=2,parents=free; repeat it for more"
        parser.add_argument("--source", action="append", default=[], help=text)
        train.add_folder_flags(parser)
        task, shared_flags = task_from(parser)
        train.add_flags(parser, task)
        parser.add_flags(machine.Machine)
        args = parser.parse_args(parser.argv)
        seeds = comparison.distinct_seeds(cli.items(self.seeds))
        if not (args.source and self.target and seeds):
            raise UserError("compare needs two settings and a seed: --source n=2 --target n=3")

        easy = {text: varied(task, text) for text in args.source}
        hard = varied(task, self.target)
        flags = comparison.typed_flags(task, shared_flags, easy | {self.target: hard})
        flags["scratch"] = flags[self.target]
        how = dict(resume=args.resume, overwrite=args.overwrite, anyway=self.anyway, flags=flags)
        done = compare(easy, hard, seeds, **how, **train.keywords(args))
        plots.save(self.results(list(easy), done), args.out)

    def results(self, sources: list[str], done: dict[str, list[Run]]) -> list[list[Panel]]:
        on_the_target = {}
        for label, runs in done.items():
            seeds = [with_todays_rivals(run).rows for run in runs]
            summarise(label, seeds, [run.updates - run.step for run in runs], self.share)
            if label not in sources:
                on_the_target[label] = seeds
        for label in sources:
            fine_tuned = on_the_target[f"from {label}"]
            lines = {"speed-up": speed_ups(on_the_target["scratch"], fine_tuned, self.share)}
            easy = done[label][0].task
            hard = done["scratch"][0].task
            if easy.graph() is not None and hard.graph() is not None:
                lines["share of parent edges in common"] = f"{similarity(easy, hard):.2f}"
            show(f"from {label}, against scratch: the median (each seed)", lines)

        rows = plots.story(plots.curves(on_the_target))
        first_row, *details = with_goal(rows, on_the_target["scratch"], self.share)
        return [plots.titled(self.target, first_row), *details]


@dataclass
class Transplant(Command):
    """A new model that keeps only some of a source's weights. Fine-tune it with train.py --init."""

    weights: str | None = flag(None, 'to keep: "blocks.0.*" or "all but blocks.0.*"', many=True)
    seed: int | None = flag(None, "of the other weights [one that no source has had]", 0, 2**32 - 1)

    def main(self, parser: cli.Parser) -> None:
        self.remake(parser, self.make)

    def make(self, run: Run) -> Run:
        names = list(run.model.state_dict())
        if self.weights is None:
            raise UserError(f"say which to keep with --weights, from {' '.join(names)}")
        kept = " ".join(checks.matching(self.weights, names)) or "nothing"
        seed = unused_seed(run) if self.seed is None else self.seed
        say(f"Keeping {kept}, and drawing any other weights with seed {seed}")
        return transplant(run, self.weights, seed)


@dataclass
class Circuits(Command):
    """Figs. 1 to 3: the first layer's QK circuits and the last OV. --out x.gif follows a run."""

    suffixes = Command.suffixes + " .gif"

    def __call__(self, paths: list[Path]) -> list[list[Panel]]:
        return [self.row(name, path) for path, name in logs.names(paths).items()]

    def write(self, paths: list[Path], out: Path) -> None:
        if out.suffix.lower() != ".gif":
            return super().write(paths, out)
        if len(paths) > 1:
            raise UserError("an animation follows one run: name one folder")
        plots.animate(list(self.frames(paths[0])), out)

    def row(self, name: str, path: Path) -> list[Panel]:
        run = train.read(path, self.anyway)
        name += run.caveat
        model = run.model.to(self.device)
        graph = graph_of(run.task)
        test = train.held_out(run.task, 1000)
        uniform = listed(train.on_parents(train.uniform_attention(test.x.shape[1]), graph))

        true = triangle("true parents", train.causal_matrices(graph).sum(0), "The true parents")
        true["unit"] = "1 for a parent"
        heads = head_panels(model, test.x)
        lines = {}
        for head, shares in enumerate(parent_attention(model, run.task)):
            lines[f"head {head} on each parent"] = listed(shares)
            heads[head]["title"] += f"; on parents: {listed(shares)}"
            heads[head]["says"] += f"\n(on the parents: {listed(shares)}; uniform: {uniform})"
        lines["uniform attention"] = uniform
        row = [true, *heads, votes_panel(model)]

        metrics = run.task.metrics(train.predict(model, test.x, test.at), test)
        if metrics:
            metric = list(metrics)[-1]  # For Markov, that is the cosine to Eq. 3.1.
            values = metrics[metric].float().flatten()
            lines[metric] = f"mean {values.mean():.3f}, median {values.median():.3f}"
            panel = Panel(kind="histogram", series={metric: values}, detail=True)
            panel |= Panel(xlabel=metric, ylabel="answers", says=f"The {metric} of each answer")
            row.append(panel)
        show(name, lines)
        return plots.titled(name, row)

    def frames(self, path: Path) -> Iterator[list[list[Panel]]]:
        """A figure for each snapshot: the loss, with a marker, and the circuits at that step."""
        runs = list(snapshots(path, self.anyway))
        task = runs[0].task
        test = train.held_out(task, 500)
        [curve] = curves_of("loss", plots.training(path))
        for run in progress(runs, "snapshots"):
            run.model.to(self.device)
            loss = curve | Panel(now=run.step, says=f"The loss, after {run.step} updates", span=2)
            first, *others = head_panels(run.model, test.x)
            if has_induction(task, test):
                others += plots.matches(probe.induction(run.model, task, test))
            yield [[loss, first], *plots.grid([*others, votes_panel(run.model)])]


def listed(shares: Tensor) -> str:
    return ", ".join(f"{share:.2f}" for share in shares)


def triangle(title: str, values: Tensor, says: str) -> Panel:
    """A matrix (T, S), with the future left blank."""
    future = torch.ones(values.shape).triu(1).bool()
    return plots.matrix(title, values.masked_fill(future, math.nan), says, unit="attention score")


def head_panels(model: Transformer, x: Tensor) -> list[Panel]:
    caveat = probe.qk_caveat(model, x)
    panels = []
    for head, scores in enumerate(position_block(model, x.shape[1])):
        says = f"Layer 0, head {head}: QK between positions{caveat}"
        panels.append(triangle(f"head {head} QK", scores, says))
    return panels


def votes_panel(model: Transformer) -> Panel:
    return plots.matrix(
        "last OV, all heads",
        copying(model),
        says="Last layer's OV: what an input votes for",
        xlabel="output",
        ylabel="input attended to",
        unit="vote",
    )


@dataclass
class Drift(Command):
    """How far each circuit turns during a run, and the FFN norms of Eq. C.3 (Fig. 4)."""

    def __call__(self, paths: list[Path]) -> list[list[Panel]]:
        runs = {}
        lines = logs.group(paths)
        for line in lines:
            runs[line.name] = [drift(path, self.device, self.anyway) for path in line.paths]
            show(line.name, finals(runs[line.name]))
        telling = []
        others = []
        for panel in plots.curves(runs):
            circuit = panel["ylabel"].removesuffix(", cosine to step 0")
            if circuit != panel["ylabel"]:
                panel["says"] = f"Does the {circuit} keep its direction?"
            if re.search("match.*cosine|QK|norm", panel["ylabel"]):  # These go first.
                telling.append(panel)
            else:
                others.append(panel)
        return plots.with_caveat(lines, plots.story(telling + others))


@dataclass
class Graft(Command):
    """The paper's "probing model": write the true causal matrices into the first layer's QK."""

    target: str = flag("", "whose graph to graft, as in n=3; else its own", many=True)
    reset: str = flag("", "weights to draw afresh first, as in blocks.1.*,unembed", many=True)

    def main(self, parser: cli.Parser) -> None:
        self.remake(parser, self.make)

    def make(self, run: Run) -> Run:
        _, task = probe.shifted(run, self.target)
        return graft(run, task, self.reset)


@cli.script
def main(argv: list[str]) -> None:
    text = "What carries over from an easy task to a hard one?"
    parser = cli.Parser(text, argv, "COMMAND [MODEL...] [flags]")
    command = parser.command(Command.__subclasses__())
    parser.add_argument("--anyway", action="store_true", help="skip the checks for edits")
    command.anyway = parser.peek().anyway
    command.main(parser)


if __name__ == "__main__":
    main()
