"""What carries over from one run to the next: speed-ups, circuits, drift and grafts.

    python transfer.py compare --task markov --source n=2 --target n=3
    python transfer.py circuits runs/markov-n2 --out forming.gif

These are the experiments of Secs. 3 and 4 of Transfer, for any task. train.py does the training.
Each is a function that returns runs or numbers. The commands, in the last section, print and draw.
"""

from __future__ import annotations

import contextlib
import copy
import functools
import math
import re
import statistics
from collections.abc import Iterator, Sequence
from dataclasses import asdict, dataclass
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
from nanoicl import checks, cli, files, logs, machine, store
from nanoicl.cli import Settings, UserError, flag, say, user_path
from nanoicl.logs import Log
from plots import Panel
from tasks import Array, Batch, Task, task_from, varied
from train import Recipe, Run


def compare(
    sources: Task | Sequence[Task] | dict[str, Task],
    target: Task,
    seeds: Sequence[int] = (0, 1, 2),
    runs: str | Path = "runs",
    resume: bool = False,
    overwrite: bool = False,
    anyway: bool = False,
    **settings: Any,
) -> dict[str, list[Run]]:
    """Does an easy task help with a hard one? The settings are train.fit's, for all the runs."""
    if taken := settings.keys() & {"seed", "init", "out", "save"}:
        raise UserError(f"compare sets --{min(taken)} itself: drop it, or use --seeds")
    typed, seeds = train.typed_settings(settings), [*{Recipe(seed=seed).seed: 0 for seed in seeds}]
    if not isinstance(sources, dict):
        listed = [sources] if isinstance(sources, Task) else sources
        sources = {train.folder_name(task, typed): task for task in listed}
    model = shared_model([*sources.values()], target, typed, anyway)

    hard, arms = train.folder_name(target, typed), {}
    names = {label: train.folder_name(task, typed) for label, task in sources.items()}
    for label, task in sources.items():  # 1. Learn each easy task.
        arms[label] = Arm(task, names[label])
    own_model = model == train.start(target, anyway=anyway, **typed).model.config
    like = "" if own_model else f"-like-{next(iter(names.values()))}"
    arms["scratch"] = Arm(target, hard + like)  # 2. Learn the hard task from random weights.
    for label in sources:  # 3. Learn it from each easy task's weights, with the same budget.
        arms[f"from {label}"] = Arm(target, f"{hard}-from-{names[label]}", label)

    clear_folders(arms, model, seeds, user_path(runs), typed, resume, overwrite, anyway)
    done: dict[str, list[Run]] = {}
    for label, arm in arms.items():
        inits: list = done[arm.source] if arm.source else [model] * len(seeds)
        how: dict = dict(resume=True, anyway=anyway) | settings  # whatever is left is to go on
        done[label] = [
            train.fit(arm.task, init=init, out=user_path(runs) / arm.folder(seed), seed=seed, **how)
            for seed, init in zip(seeds, inits, strict=True)
        ]
    return done


@dataclass
class Arm:
    """One kind of run in a comparison."""

    task: Task
    name: str
    source: str = ""  # the arm that it is fine-tuned from

    def folder(self, seed: int) -> str:
        return f"{store.shortened(self.name, 250 - len(str(seed)))}-seed{seed}"


def shared_model(sources: list[Task], target: Task, typed: dict, anyway: bool) -> Config:
    """A fair comparison has one model, and one test split."""
    alike = [target] if type(target) is type(sources[0]) else []  # another class borrows the model
    first, *others = (train.start(task, anyway=anyway, **typed).model for task in sources + alike)
    for other in others:
        with cli.advice("the sources and the target must share one model", UserError):
            train.require_same(asdict(first.config), asdict(other.config))
    if train.fitted(first, target) is not first:
        raise UserError("the sources and the target must share one model, but the target is longer")
    if any(train.inherit(source, target) != target for source in sources):
        raise UserError("the sources and the target must hold out the same pairs")
    return first.config


def clear_folders(
    arms: dict[str, Arm], model: Config, seeds: list[int], runs: Path, typed: dict,
    resume: bool, overwrite: bool, anyway: bool,
) -> None:  # fmt: skip
    """Check every folder, and then set every old run aside. So old and new are never mixed."""
    if len({arm.name for arm in arms.values()}) < len(arms):
        raise UserError("the sources and the target must all differ")
    places = [(arm, seed, runs / arm.folder(seed)) for arm in arms.values() for seed in seeds]
    occupied = [place for place in places if store.holds_a_run(place[2])]
    try:
        for arm, seed, out in occupied if resume or not overwrite else []:
            asked: dict = typed | {"seed": seed}
            if not resume:
                new = train.start(arm.task, init=model, anyway=anyway, **asked)
                train.require_finished_twin(out, new.flat())
                continue
            source = runs / arms[arm.source].folder(seed) if arm.source else None
            if source and not store.holds_a_run(source):
                raise UserError(f"{out} came from {source}, which has gone. {train.START_AGAIN}")
            train.choose_run(out, arm.task, source or model, asked, True, False, anyway)
        if resume:
            return
    except UserError:
        if not overwrite:
            raise
    machine.wait_for_all()
    with contextlib.ExitStack() as locks:
        for *_, out in occupied:
            locks.enter_context(files.locked(out))
        for *_, out in reversed(occupied):
            store.set_aside(out)
    machine.wait_for_all()


def updates_to(log: Log, share: float | None = None, loss: float | None = None) -> float:
    """When the line between two evaluations first reaches a goal, or infinity if it never does."""
    return crossing(log, goal_of(log, share) if loss is None else loss)[1]


def goal_of(log: Log, share: float | None = None) -> float:
    """A share of the way from chance to the ideal loss, or to 0 if the ideal is unknown.

    By default it is halfway from the best simpler algorithm, if the task has any.
    """
    levels = logs.levels(log)
    start = levels["chance"]
    if share is None:
        share, start = 0.5, min(start, levels.get("simpler", start))
    return start - share * (start - levels.get("ideal", 0))


def crossing(log: Log, goal: float) -> tuple[float, float, float]:
    """The last evaluation before the loss reaches a goal, our estimate, and the first one there."""
    i = next((i for i, row in enumerate(log) if row["loss"] <= goal), None)
    if i is None:
        return log[-1]["step"], math.inf, math.inf
    before, after = log[max(i - 1, 0)], log[i]
    between = np.interp(goal, [after["loss"], before["loss"]], [after["step"], before["step"]])
    return before["step"], float(between), after["step"]


def similarity(source: Task, target: Task) -> float:
    """The share of the smaller parent graph's edges that the other graph has too."""
    ours, theirs = (
        {(t, parent) for (_, t), parent in np.ndenumerate(graph_of(task)) if parent >= 0}
        for task in (source, target)
    )
    return len(ours & theirs) / max(1, min(len(ours), len(theirs)))


# Circuits, their drift, and grafts ---------------------------------------------------------------


def graph_of(task: Task) -> Array:
    if (graph := task.graph()) is None:
        raise UserError(f"{task} has no true parent graph: give its class a graph()")
    return graph


def parent_attention(model: Transformer, task: Task) -> Tensor:
    """(H, K): the share of each first-layer head's attention that lands on each true parent."""
    parents = train.causal_matrices(graph_of(task))
    pattern = train.mean_attention(model, train.held_out(task, 256).x)[0]
    return torch.einsum("hts,kts->hk", pattern, parents) / parents.sum((1, 2))


@torch.no_grad()
def position_block(model: Transformer, length: int) -> Tensor:
    """(H, T, S): the first layer's QK circuit between positions, whatever stands at them."""
    position = model.embed.position[:length]
    return (position @ model.blocks[0].attn.W_QK @ position.T).cpu()


@torch.no_grad()
def copying(model: Transformer) -> Tensor:
    """(d_in, d_out): what the last layer's heads add to the output, for each input attended to."""
    return (model.embed.table @ model.blocks[-1].attn.W_OV.sum(0) @ model.unembed).cpu()


@torch.no_grad()
def circuits_of(model: Transformer) -> dict[str, Tensor]:
    parts: dict[str, Tensor] = {}
    for i, block in enumerate(model.blocks):
        parts |= {f"layer {i} QK": block.attn.W_QK, f"layer {i} OV": block.attn.W_OV}
        if block.mlp is not None:
            parts[f"layer {i} FFN"] = torch.cat([block.mlp.W1, block.mlp.W2.T])
    return {name: part.flatten().cpu() for name, part in parts.items()}


def snapshots(run: Run | str | Path, anyway: bool = False) -> Iterator[Run]:
    """The models that a run has kept along its way."""
    path = user_path(run.path or "" if isinstance(run, Run) else run)
    if not (paths := store.snapshots(path)):
        raise UserError(f"{path} has no snapshots: name a run folder that train.py made")
    return (train.read(each, anyway) for each in paths)


def has_induction(task: Task, batch: Batch) -> bool:
    return task.graph() is not None and not batch.x.is_floating_point()


def drift(run: Run | str | Path, device: str | torch.device = "cpu", anyway: bool = False) -> Log:
    """For each snapshot, how far each circuit has turned, and the FFN norms of Eq. C.3.

    Most entries of a raw matrix act on nothing. So where there is an induction circuit, follow it
    as well: its composed match matrix has only the entries that decide where attention goes.
    """
    log: Log = []
    for each in snapshots(run, anyway):
        model = each.model.to(device)
        now, row = circuits_of(model), {}
        test = train.held_out(each.task, 256)
        if has_induction(each.task, test):
            for k, match in enumerate(probe.induction(model, each.task, test)["match"].mean(1)):
                match = match - match.mean(1, keepdim=True)  # the softmax ignores a row's level
                now[f"match on parent {k + 1}"] = match.flatten()
                lead = float(match.trace()) / (len(match) - 1)  # the diagonal's, over the rest
                row[f"match on parent {k + 1}, score over a mismatch"] = lead
        if not log:
            start, random = now, circuits_of(train.untrained(model.config, each.recipe.seed))
        for name in now:
            if start[name].any():  # under --zero-init, an OV circuit starts with no direction
                cosine = F.cosine_similarity(start[name], now[name], 0)
                row[f"{name}, cosine to step 0"] = float(cosine)
            if "FFN" in name:
                norm = now[name].square().sum() / random[name].square().sum()  # Eq. C.3
                row[f"{name} norm over random"] = float(norm)
        log.append({"step": each.step} | row)
    return log


def graft(run: Run, task: Task | None = None, strength: float = 10.0, reset: str = "") -> Run:
    """The paper's "probing model": a copy whose first layer's QK holds a task's true parents."""
    task, config = task or run.task, run.model.config
    model = copy.deepcopy(train.fitted(run.model, task, run.task))
    matrices = train.causal_matrices(graph_of(task))
    if config.standard or len(matrices) > config.heads:
        raise UserError(f"a graft needs a onehot model with {len(matrices)} heads or more")

    # The first parent goes to the head that learned the old one, which depends on the seed.
    heads = parent_attention(model, run.task)[:, 0].argsort(descending=True).tolist()
    weights = model.state_dict()  # views of the model's weights, not copies
    fresh = train.untrained(config, run.recipe.seed + 1).state_dict()
    for name in checks.matching(reset, weights):
        weights[name].copy_(fresh[name])
    positions = slice(config.d_in, config.d_in + matrices.shape[1])
    Q, K = weights["blocks.0.attn.Q"], weights["blocks.0.attn.K"]
    for head, matrix in zip(heads, matrices, strict=False):  # so that Q K^T = strength * matrix
        Q[head], K[head] = 0, math.sqrt(strength) * torch.eye(config.d_model)
        Q[head, positions, positions] = math.sqrt(strength) * matrix
    origin = train.lineage(run) | dict(graft=strength, reset=reset)
    return Run(model, task, run.recipe, store.weights_hash(run.model.state_dict()), origin)


# The commands ------------------------------------------------------------------------------------


def spread(values: list[float], style: str = ".0f") -> str:
    """The median, then every seed. A run that never got there counts as infinitely slow."""
    median, *each = (
        format(v, style) if v < math.inf else "never" for v in [statistics.median(values), *values]
    )
    return f"{median} ({', '.join(each)})"


def show(name: str, lines: dict[str, str]) -> None:
    say("\n".join([f"== {name}", *(f"  {key:34} {text}" for key, text in lines.items())]))


def finals(seeds: list[Log]) -> dict[str, str]:
    """Every metric's last value, over the seeds."""
    columns = [logs.metrics(log) for log in seeds]
    return {key: spread([c[key][-1] for c in columns if key in c], ".3f") for key in columns[0]}


def timings(seeds: list[Log], share: float | None) -> list[tuple[float, float, float]]:
    """Each seed's crossing. One that has lost the goal again by its end does not count."""
    goals = [goal_of(log, share) for log in seeds]
    kept = [log if log[-1]["loss"] <= g else log[-1:] for log, g in zip(seeds, goals, strict=True)]
    return list(map(crossing, kept, goals))


def speed_up(slow: list[tuple], fast: list[tuple]) -> str:
    """Of the median seeds, with the bounds that the evaluations put on it."""
    (slow_low, slow_at, slow_high), (low, at, high) = np.median(slow, 0), np.median(fast, 0)
    if at in (0, math.inf):
        return "not measured: " + ("it never gets there" if at else "it starts at the goal")
    if slow_at == math.inf:
        return f"over {slow_low / high:.2f}x, since scratch never gets there"
    most = f"{slow_high / low:.2f}x" if low else "any"
    return f"{slow_at / at:.2f}x (the evaluations allow {slow_low / high:.2f}x to {most})"


@dataclass
class Command(Settings):
    device = torch.device("cpu")  # where it runs models
    anyway = False  # whether it uses weights after an edit of model.py


@dataclass
class Report(Command):
    """Final metrics of any runs, drawn against the setting that differs. --out x.csv: a table."""

    share: float | None = flag(
        None, "the goal, from chance (0) to the ideal (1) [halfway from simpler algorithms]", 0, 1
    )

    def __call__(self, folders: list[Path]) -> list[list[Panel]]:
        lines = logs.group(folders)
        for line in lines:
            if line.finished:
                self.summarise(line.name, line.logs)
            else:
                show(line.name, {"no final values": "--resume goes on, or writes its log again"})
        if varying := logs.swept(finished := [line for line in lines if line.finished]):
            setting, *others = varying
            label = setting + f" (and with it {', '.join(others)})" * bool(others)
            runs = {line.settings.get(setting, 0): line.logs for line in finished}
            return plots.story(plots.sweep(label, runs))
        return plots.training(*folders)

    def summarise(self, name: str, seeds: list[Log]) -> None:
        levels = logs.levels(seeds[0])
        known = ", ".join(f"{key} {level:.3f}" for key, level in levels.items())
        known += "" if "ideal" in levels else "; the ideal is unknown, and 0 stands in for it"
        lines = {"goal": f"a loss of {goal_of(seeds[0], self.share):.3f} ({known})"}
        lines["updates to the goal"] = spread([at for _, at, _ in timings(seeds, self.share)])
        if "ideal" in levels:
            gaps = [log[-1]["loss"] - log[-1]["ideal_loss"] for log in seeds]
            lines["gap to the ideal loss"] = spread(gaps, ".3f")
        show(f"{name}: the median (each seed)", lines | finals(seeds))


@dataclass
class Compare(Report):
    """Figs. 2 and 4: train a target from scratch and from each source. Takes train.py's flags."""

    target: str = flag("", "the hard task, as in n=3 or task=mine,letters=3", many=True)
    seeds: str = flag("0,1,2", "every run is repeated with these seeds", many=True)
    runs: str = flag("runs", "where the run folders go")

    def run(self, task: Task, sources: list[str], **settings: Any) -> list[list[Panel]]:
        seeds: list = self.seeds.replace(",", " ").split()
        if not (sources and self.target and seeds):
            raise UserError("compare needs two settings and a seed: --source n=2 --target n=3")
        easy, hard = {text: varied(task, text) for text in sources}, varied(task, self.target)
        done = compare(easy, hard, seeds, self.runs, **settings)
        results = {name: [run.rows for run in runs] for name, runs in done.items()}
        for name, seeds in results.items():
            self.summarise(name, seeds)

        slow = timings(results["scratch"], self.share)
        baseline = min(statistics.median(at for _, at, _ in slow), done["scratch"][0].step)
        points = []  # of each source: its similarity, and the speed-up in every seed
        for label, source in easy.items():
            fast = timings(results[f"from {label}"], self.share)
            lines = {"speed-up": speed_up(slow, fast)}
            totals = [run.step + at for run, (_, at, _) in zip(done[label], fast, strict=True)]
            lines["updates, with the source's"] = spread(totals)
            if source.graph() is not None and hard.graph() is not None:
                lines["share of parent edges in common"] = (
                    f"{(shared := similarity(source, hard)):.2f}"
                )
                if all(at for _, at, _ in fast):
                    points.append((shared, [baseline / at for _, at, _ in fast]))
            show(f"from {label}, against scratch", lines)
        targets = {name: seeds for name, seeds in results.items() if name not in easy}
        never = statistics.median(at for _, at, _ in slow) == math.inf
        ylabel = "least speed-up: scratch never gets there" if never else "speed-up"
        row, *rest = plots.story(plots.curves(targets))
        return [plots.titled(self.target, row + by_similarity(points, ylabel)), *rest]


def by_similarity(points: list[tuple[float, list[float]]], ylabel: str) -> list[Panel]:
    if len({shared for shared, _ in points}) < 2:
        return []
    shares, speed_ups = zip(*sorted(points), strict=True)
    series = {"fine-tuned": [(shares, seed) for seed in zip(*speed_ups, strict=True)]}
    labels = dict(xlabel="share of parent edges in common", ylabel=ylabel)
    says = "Does a more similar source help more?"
    return [dict(kind="lines", series=series, levels={"scratch": 1}, says=says, **labels)]


@dataclass
class Circuits(Command):
    """Figs. 1 to 3: the first layer's QK circuits and the last OV. --out x.gif follows a run."""

    def __call__(self, paths: list[Path]) -> list[list[Panel]]:
        return [self.row(name, path) for path, name in logs.names(paths).items()]

    def row(self, name: str, path: Path) -> list[Panel]:
        model, task = train.load(path, self.anyway)
        graph, test = graph_of(task), train.held_out(task, 1000)
        scores = parent_attention(model.to(self.device), task)
        shares = [", ".join(f"{share:.2f}" for share in head) for head in scores]
        lines = {f"head {head} on each parent": text for head, text in enumerate(shares)}
        null = train.evaluate(model, task, test.take(slice(2)))["uniform_on_parents"]
        lines["uniform attention"] = uniform = ", ".join(f"{share:.2f}" for share in null)
        true = _triangle("true parents", train.causal_matrices(graph).sum(0), "The true parents")
        row = [true | {"unit": "1 for a parent"}, *_heads(model, test.x), _votes(model)]
        for head, text in enumerate(shares, 1):
            row[head]["title"] += f"; on parents: {text}"
            row[head]["says"] += f"\n(on the parents: {text}; uniform: {uniform})"
        if metrics := task.metrics(train.predict(model, test.x, test.at), test):
            key, values = metrics.popitem()  # the last one: for Markov, the cosine to Eq. 3.1
            values = values.float().flatten()
            lines[key] = f"mean {values.mean():.3f}, median {values.median():.3f}"
            labels = dict(xlabel=key, ylabel="answers", says=f"The {key} of each answer")
            row += plots.details([dict(kind="histogram", series={key: values}, **labels)])
        show(name, lines)
        return plots.titled(name, row)

    def frames(self, path: Path) -> Iterator[list[list[Panel]]]:
        """A figure for each snapshot: the loss, with a marker, and the circuits at that step."""
        runs = list(snapshots(path, self.anyway))
        task, test = runs[0].task, train.held_out(runs[0].task, 500)
        log, levels = [], train.baselines(task, test)
        for run in runs:
            row = train.evaluate(run.model.to(self.device), task, test)
            log.append(dict(step=run.step, loss=row["loss"]) | levels)
        [loss] = plots.curves({path.name: [log]})
        for run in runs:
            now = dict(now=run.step, says=f"The loss, after {run.step} updates", span=2)
            panels = _heads(run.model, test.x)
            if has_induction(task, test):
                panels += plots.matches(probe.induction(run.model, task, test))
            yield [[loss | now, panels[0]], *plots.grid([*panels[1:], _votes(run.model)])]


def _triangle(title: str, values: Tensor, says: str) -> Panel:
    future = torch.ones(values.shape).triu(1).bool()
    shown = values.masked_fill(future, math.nan)
    return plots.matrix(title, shown, says, unit="attention score")


def _heads(model: Transformer, x: Tensor) -> list[Panel]:
    caveat = probe.qk_caveat(model, x)
    return [
        _triangle(f"head {head} QK", QK, f"Layer 0, head {head}: QK between positions{caveat}")
        for head, QK in enumerate(position_block(model, x.shape[1]))
    ]


def _votes(model: Transformer) -> Panel:
    labels = "Last layer's OV: what an input votes for", "output", "input attended to", "vote"
    return plots.matrix("last OV, all heads", copying(model), *labels)


@dataclass
class Drift(Command):
    """How far each circuit turns during a run, and the FFN norms of Eq. C.3 (Fig. 4)."""

    def __call__(self, folders: list[Path]) -> list[list[Panel]]:
        runs = {
            line.name: [drift(path, self.device, self.anyway) for path in line.seeds.values()]
            for line in logs.group(folders)
        }
        for name, seeds in runs.items():
            show(name, finals(seeds))
        panels = plots.curves(runs)
        for panel in panels:
            part, turns, _ = panel["ylabel"].partition(", cosine to step 0")
            panel["says"] = f"Does the {part} keep its direction?" if turns else panel["says"]
        # The composed match says more than the raw matrices, most of whose entries act on nothing.
        panels.sort(key=lambda panel: not re.search("match.*cosine|QK|norm", panel["ylabel"]))
        return plots.story(panels)


@dataclass
class Graft(Command):
    """The paper's "probing model": write the true causal matrices into the first layer's QK."""

    target: str = flag("", "whose graph to graft, as in n=3; else its own", many=True)
    strength: float = flag(10.0, "the attention score of a true parent", 0, 1000)
    reset: str = flag("", "weights to draw afresh first, as in blocks.1.*,unembed", many=True)

    def __call__(self, path: Path) -> Run:
        run = train.read(path, self.anyway)
        run.model.to(self.device)
        return graft(run, probe.shifted(run, self.target)[1], self.strength, self.reset)


@cli.script
def main(argv: list[str]) -> None:
    text = "What carries over from an easy task to a hard one?"
    parser = cli.Parser(text, argv, "COMMAND [MODEL...] [flags]")
    command = parser.command([Compare, Report, Circuits, Drift, Graft])
    parser.add_argument("--anyway", action="store_true", help="skip the checks for edits")
    command.anyway = parser.peek().anyway
    if not isinstance(command, Compare):  # which has all of train.py's flags
        parser.add_argument("--device", default="auto", type=machine.device_named, help="[auto]")
        command.device = parser.peek().device
    if isinstance(command, Graft):  # the one command that makes a model, and not a figure
        parser.add_argument("model", type=user_path, help="a checkpoint or a run folder")
        parser.add_argument("--save", type=user_path, required=True, help="the new checkpoint")
        args = parser.parse_args(argv)
        store.check_export(args.save)
        return store.export(args.save, train.contents(command(args.model)))

    kinds = ".png .pdf .svg" + {Circuits: " .gif", Report: " .csv"}.get(type(command), "")
    figure = functools.partial(plots.figure_path, suffixes=kinds)
    parser.add_argument("--out", type=figure, default=argv[0], help=f"{kinds} [COMMAND.png]")
    if isinstance(command, Compare):
        text = "an easy task's settings, as in n=2,parents=free; repeat it for more"
        parser.add_argument("--source", action="append", default=[], help=text)
        train.add_flags(parser, task := task_from(parser))
        parser.add_flags(machine.Machine)
        args = parser.parse_args(argv)
        return plots.save(command.run(task, args.source, **train.keywords(args)), args.out)
    parser.add_argument("paths", nargs="+", type=user_path, help="run folders or checkpoints")
    args = parser.parse_args(argv)
    paths, kind = cli.expanded(args.paths), args.out.suffix.lower()
    if kind == ".csv":
        files.replace(args.out, logs.table(logs.group(paths)))
        say(f"Wrote {args.out}, with a row for each run.")
    elif kind != ".gif":
        plots.save(command(paths), args.out)
    elif len(paths) == 1:
        plots.animate(list(command.frames(paths[0])), args.out)
    else:
        raise UserError("an animation follows one run: name one folder")


if __name__ == "__main__":
    main()
