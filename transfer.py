"""What carries over from one run to the next: speed-ups, circuits, drift and grafts.

    python transfer.py compare --task markov --source n=2 --target n=3
    python transfer.py circuits runs/markov-n2 --out forming.gif

These are the experiments of Secs. 3 and 4 of Transfer, for any task. train.py does the training.
Each is a function that returns runs or numbers. The commands, in the last section, print and draw.
"""

from __future__ import annotations

import functools
import json
import math
import re
import statistics
from collections.abc import Collection, Iterator, Sequence
from dataclasses import asdict, dataclass, field, replace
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
from nanoicl import checks, flags, folder, keep_released_names, keeper, logs, machine
from nanoicl.flags import Settings, UserError, assignments, flag, list_flag, user_path
from nanoicl.logs import Log
from plots import Panel
from tasks import Array, Task
from train import Recipe, Run


def compare(
    sources: Task | Stage | Sequence[Task | Stage],
    target: Task | Stage,
    seeds: Sequence[int] = (0, 1, 2),
    runs: str | Path = "runs",
    **settings: Any,
) -> dict[str, list[Run]]:
    """Does an easy task help with a hard one? The settings are train.fit's, for all the runs."""
    easy, hard, seeds = _stages(sources, target, seeds, settings)
    architecture = _shared_model(easy, hard)
    fit = functools.partial(_fit, user_path(runs))  # train.fit, which reuses a finished run
    done = {}
    for source in easy:  # 1. Learn each easy task.
        done[source.name] = [fit(source, seed, None) for seed in seeds]
    # 2. Learn the hard task from random weights. This is the baseline.
    done["scratch"] = [fit(hard, seed, architecture, easy[0]) for seed in seeds]
    for source in easy:  # 3. Learn it from the easy task's weights, with the same budget.
        pairs = zip(seeds, done[source.name], strict=True)
        done[f"from {source.label}"] = [fit(hard, seed, run, source) for seed, run in pairs]
    return done


def updates_to(log: Log, share: float) -> float:
    """The first evaluation that is this share of the way from chance to the ideal loss.

    A run whose last evaluation has lost that goal again never gets there.
    """
    chance, ideal = log[0]["chance_loss"], log[0].get("ideal_loss", 0)
    goal = chance - share * (chance - ideal)
    met = [row["step"] for row in log if row["loss"] <= goal]
    return met[0] if log[-1]["loss"] <= goal else math.inf


def similarity(source: Task, target: Task) -> float:
    """The share of the smaller parent graph's edges that the other graph has too."""
    ours, theirs = (
        {(t, parent) for (_, t), parent in np.ndenumerate(graph_of(task)) if parent >= 0}
        for task in (source, target)
    )
    return len(ours & theirs) / max(1, min(len(ours), len(theirs)))


# The bookkeeping of a comparison -----------------------------------------------------------------


@dataclass
class Stage:
    """A source or a target that has settings of its own: Stage(Markov(n=2), dict(steps=500))."""

    task: Task
    settings: dict[str, Any] = field(default_factory=dict)
    label: str = ""  # for tables and figures
    name: str = ""  # for its folders


def _fit(runs: Path, stage: Stage, seed: int, init: Any, source: Stage | None = None) -> Run:
    name = stage.name
    if source and init != _start(stage).model.config:
        name += f"-{'from' if isinstance(init, Run) else 'like'}-{source.name}"
    out = runs / f"{folder.shortened(name, 250 - len(str(seed)))}-seed{seed}"
    return train.fit(stage.task, init=init, seed=seed, out=out, **stage.settings)


def _stages(sources: Any, target: Any, seeds: Any, shared: dict) -> tuple[list[Stage], Stage, list]:
    listed = list(sources) if isinstance(sources, list | tuple) else [sources]
    *easy, hard = (_stage(each, shared) for each in [*listed, target])
    if isinstance(seeds, int):
        raise UserError(f"seeds is a list: write [{seeds}] for one seed, or range({seeds})")
    seeds = list(dict.fromkeys(Recipe(seed=seed).seed for seed in seeds))
    if not (easy and seeds):
        raise UserError("compare needs two settings and a seed: --source n=2 --target n=3")
    return easy, hard, seeds


def _stage(given: Task | Stage, shared: dict[str, Any]) -> Stage:
    stage = given if isinstance(given, Stage) else Stage(given)
    settings = shared | stage.settings
    checks.shape_of(stage.task)
    if taken := settings.keys() & {"seed", "init", "out", "save"}:
        raise UserError(f"compare sets --{min(taken)} itself: drop it, or use --seeds")
    shaping = flags.changed(stage.task) | flags.chosen(settings, Config, Recipe)
    preset = settings.get("preset", "quick")
    name = stage.name or folder.default_name(stage.task, shaping, preset).name
    return Stage(stage.task, settings, stage.label or name, name)


def _start(stage: Stage) -> Run:
    shaping = flags.chosen(stage.settings, Config, Recipe)
    return train.start(stage.task, stage.settings.get("preset", "quick"), **shaping)


def _shared_model(sources: list[Stage], target: Stage) -> Config:
    """The one model of a fair comparison. A target of another class borrows the source's."""
    alike = type(sources[0].task) is type(target.task)
    model = _start(target if alike else sources[0]).model.config
    for source in sources:
        if change := checks.difference(asdict(_start(source).model.config), asdict(model)):
            raise UserError(f"the source and the target must share one model, but {change}")
        if train.inherit(source.task, target.task) != target.task:
            raise UserError("the source and the target must hold out the same pairs")
    checks.check_fit(model, target.task)
    return model


# Circuits, their drift, and grafts ---------------------------------------------------------------


def graph_of(task: Task) -> Array:
    if (graph := task.graph()) is None:
        raise UserError(f"{task} has no true parent graph: give its class a graph()")
    return graph


@checks.reading_weights()
def position_block(model: Transformer, length: int) -> Tensor:
    """(H, T, S): the first layer's QK circuit between positions, whatever stands at them."""
    position = model.embed.position[:length]
    return (position @ model.blocks[0].attn.W_QK @ position.T).cpu()


@checks.reading_weights()
def copying(model: Transformer) -> Tensor:
    """(d_in, d_out): what the last layer's heads add to the output, for each input attended to."""
    return (model.embed.table @ model.blocks[-1].attn.W_OV.sum(0) @ model.unembed).cpu()


@torch.no_grad()
@checks.reading_weights()
def circuits_of(model: Transformer) -> dict[str, Tensor]:
    parts: dict[str, Tensor] = {}
    for i, block in enumerate(model.blocks):
        parts |= {f"layer {i} QK": block.attn.W_QK, f"layer {i} OV": block.attn.W_OV}
        if block.mlp is not None:
            parts[f"layer {i} FFN"] = torch.cat([block.mlp.W1, block.mlp.W2.T])
    return {name: part.flatten().cpu() for name, part in parts.items()}


def snapshots(run: Run | str | Path) -> Iterator[Run]:
    """The models that a run has kept along its way."""
    path = user_path(run.path or "" if isinstance(run, Run) else run)
    if not (files := sorted(path.glob("snapshots/[!.]*.pt"))):
        raise UserError(f"{path} has no snapshots: name a run folder that train.py made")
    return map(train.read, files)


def drift(run: Run | str | Path, device: str | torch.device = "cpu") -> Log:
    """For each snapshot, how far each circuit has turned, and the FFN norms of Eq. C.3.

    Most entries of a raw matrix act on nothing. So where there is an induction circuit, follow it
    as well: its composed match matrix has only the entries that decide where attention goes.
    """
    log: Log = []
    for each in snapshots(run):
        model = each.model.to(device)
        now, row = circuits_of(model), {}
        test = train.held_out(each.task, 256)
        if probe.has_induction(model, each.task, test):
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


@checks.reading_weights()
def graft(run: Run, task: Task | None = None, strength: float = 10.0, reset: str = "") -> Run:
    """The paper's "probing model": a copy whose first layer's QK holds a task's true parents."""
    model, task, config = machine.copy_of(run.model), task or run.task, run.model.config
    checks.check_fit(config, task)
    matrices = train.causal_matrices(graph_of(task))
    if config.standard or len(matrices) > config.heads:
        raise UserError(f"a graft needs a onehot model with {len(matrices)} heads or more")

    # The first parent goes to the head that learned the old one, which depends on the seed.
    scores = train.parent_attention(model, train.held_out(run.task, 256).x, graph_of(run.task))
    heads = scores[:, 0].argsort(descending=True).tolist()
    weights = model.state_dict()  # views of the model's weights, not copies
    fresh = train.untrained(config, run.recipe.seed + 1).state_dict()
    for name in checks.matching(reset, weights):
        weights[name].copy_(fresh[name])
    positions = slice(config.d_in, config.d_in + matrices.shape[1])
    Q, K = weights["blocks.0.attn.Q"], weights["blocks.0.attn.K"]
    for head, matrix in zip(heads, matrices, strict=False):  # so that Q K^T = strength * matrix
        Q[head], K[head] = 0, math.sqrt(strength) * torch.eye(config.d_model)
        Q[head, positions, positions] = math.sqrt(strength) * matrix
    origin = folder.lineage(run) | dict(graft=strength, reset=reset)
    return Run(model, task, run.recipe, folder.fingerprint(run.model), origin=origin)


# The commands ------------------------------------------------------------------------------------


def spread(values: list[float], style: str = ".0f") -> str:
    """The median, then every seed. A run that never got there counts as infinitely slow."""
    median, *each = (
        format(v, style) if v < math.inf else "never" for v in [statistics.median(values), *values]
    )
    return f"{median} ({', '.join(each)})"


def show(name: str, lines: dict[str, str]) -> None:
    machine.say("\n".join([f"== {name}", *(f"  {key:34} {text}" for key, text in lines.items())]))


def finals(seeds: list[Log]) -> dict[str, str]:
    """Every metric's last value, over the seeds."""
    columns = [logs.metrics(log) for log in seeds]
    return {key: spread([c[key][-1] for c in columns if key in c], ".3f") for key in columns[0]}


def speed_up(slow: float, fast: float, budget: int) -> str:
    if fast == 0 or fast == math.inf:
        return "not measured: " + ("it never gets there" if fast else "it starts at the goal")
    return f"{slow / fast:.2f}x" if slow < math.inf else f"over {budget / fast:.2f}x"


def _card(path: Path) -> dict[str, Any]:
    """A run's settings, with today's defaults for those that it is too old to have."""
    card = logs.read_card(path)
    known = [flags.TASKS[name]] if (name := card.get("task", {}).get("name")) in flags.TASKS else []
    return card | {"absent": card.get("absent", {}) | flags.defaults_of(*known, Config, Recipe)}


@dataclass
class _Command(Settings):
    device = torch.device("cpu")  # where it runs models


@dataclass
class Report(_Command):
    """Final metrics of any runs, drawn against the setting that differs. --out x.csv: a table."""

    share: float = flag(0.5, "the goal, as a share of the way from chance to the ideal loss", 0, 1)

    def __call__(self, folders: list[Path]) -> list[list[Panel]]:
        lines = logs.group(folders, _card)
        runs = {line.name: list(map(logs.read_log, line.paths)) for line in lines}
        self.summarise(runs, [line.name for line in lines if not line.finished])
        finished = [line for line in lines if line.finished]
        if setting := logs.swept(finished):
            values = {line.settings[setting]: runs[line.name] for line in finished}
            return plots.grid(plots.sweep(setting, values))
        return plots.training(*folders)

    def summarise(self, runs: dict[str, list[Log]], unfinished: Collection[str] = ()) -> None:
        print(f"== median (each seed); the goal is {self.share:.0%} of the way to the ideal loss")
        for name, seeds in runs.items():
            gaps = [log[-1]["loss"] - log[-1].get("ideal_loss", 0) for log in seeds]
            lines = {"updates to the goal": spread(self.reached(seeds))}
            lines |= {"gap to the ideal loss": spread(gaps, ".3f")} | finals(seeds)
            show(name, {"no final values": "--resume it"} if name in unfinished else lines)

    def reached(self, seeds: list[Log]) -> list[float]:
        return [updates_to(log, self.share) for log in seeds]


@dataclass
class Compare(Report):
    """Figs. 2 and 4: train a target from scratch and from each source. Takes train.py's flags."""

    target: str = list_flag("", "the hard task's settings, as in n=3 or task=mine,letters=3")
    seeds: str = list_flag("0,1,2", "every run is repeated with these seeds")
    runs: str = flag("runs", "where the run folders go")

    def run(self, sources: list[str], flags: list[str]) -> list[Panel]:
        if not self.target:
            raise UserError("compare needs two settings and a seed: --source n=2 --target n=3")
        *easy, hard = (_read_stage(text, flags) for text in [*dict.fromkeys(sources), self.target])
        done = compare(easy, hard, re.findall(r"[^\s,]+", self.seeds), self.runs)
        results = {name: [run.rows for run in runs] for name, runs in done.items()}
        self.summarise(results)

        slow = statistics.median(self.reached(results["scratch"]))
        budget = min(run.step for run in done["scratch"])
        points = []  # of each source: its similarity, and the speed-up in every seed
        for source in easy:
            fast = self.reached(results[f"from {source.label}"])
            lines = {"speed-up": speed_up(slow, statistics.median(fast), budget)}
            totals = [run.step + n for run, n in zip(done[source.name], fast, strict=True)]
            lines["updates, with the source's"] = spread(totals)
            if source.task.graph() is not None and hard.task.graph() is not None and min(fast) > 0:
                shared = similarity(source.task, hard.task)
                lines["share of parent edges in common"] = f"{shared:.2f}"
                points.append((shared, [min(slow, budget) / n for n in fast]))
            show(f"from {source.label}, against scratch", lines)
        targets = {name: results[name] for name in ["scratch", *(f"from {s.label}" for s in easy)]}
        colours = {name: logs.colour_of(folder.lineage(done[name][0])) for name in targets}
        ylabel = "speed-up" if slow < math.inf else "least speed-up: scratch never gets there"
        panels = plots.curves(targets, colours) + by_similarity(points, ylabel)
        return plots.titled(self.target, panels)


def _read_stage(text: str, words: list[str]) -> Stage:
    """A --source or --target such as "n=2,steps=500", on top of the flags that all runs share."""
    given = flags.loose(words, Recipe) | assignments(text)
    kind, preset = flags.task_class(given.pop("task", "markov")), given.pop("preset", "quick")
    others = {"init", "out", "save", "resume", "overwrite"} & given.keys()
    how: dict[str, Any] = {name: given.pop(name).lower() != "false" for name in others}
    if how.get("overwrite") and how.get("resume"):
        how["overwrite"] = keeper.UNLESS_STOPPED
    own, sizes, recipe, where = flags.keywords(given, kind, Config, Recipe, machine.Machine)
    name = folder.default_name(task := kind(**own), own | sizes | recipe, preset.lower()).name
    return Stage(task, sizes | recipe | where | how | {"preset": preset}, text, name)


def by_similarity(points: list[tuple[float, list[float]]], ylabel: str) -> list[Panel]:
    if len({shared for shared, _ in points}) < 2:
        return []
    shares, speed_ups = zip(*sorted(points), strict=True)
    series = {"fine-tuned": [(shares, seed) for seed in zip(*speed_ups, strict=True)]}
    labels = dict(xlabel="share of parent edges in common", ylabel=ylabel)
    says = "Does a more similar source help more?"
    return [dict(kind="lines", series=series, levels={"scratch": 1}, says=says, **labels)]


@dataclass
class Circuits(_Command):
    """Figs. 1 to 3: the first layer's QK circuits and the last OV. --out x.gif follows a run."""

    def __call__(self, paths: list[Path]) -> list[list[Panel]]:
        labels = logs.labels(paths, lambda path: folder.card(train.read(path)))
        return [self.row(path=path, **label) for path, label in labels.items()]

    def row(self, name: str, path: Path, **label: str) -> list[Panel]:
        model, task = train.load(path)
        graph, test = graph_of(task), train.held_out(task, 1000)
        scores = train.parent_attention(model.to(self.device), test.x, graph)
        shares = [", ".join(f"{share:.2f}" for share in head) for head in scores]
        lines = {f"head {head} on each parent": text for head, text in enumerate(shares)}
        true = _triangle("true parents", train.causal_matrices(graph).sum(0), "The true parents")
        row = [true | {"unit": "1 for a parent"}, *_heads(model, test.x), _votes(model)]
        for head, text in enumerate(shares, 1):
            row[head]["title"] += f"; on parents: {text}"
            row[head]["says"] += f"\n(attention on the parents: {text})"
        if metrics := task.metrics(train.predict(model, test.x, test.at), test):
            key, values = metrics.popitem()  # the last one: for Markov, the cosine to Eq. 3.1
            values = values.float().flatten()
            lines[key] = f"mean {values.mean():.3f}, median {values.median():.3f}"
            labels = dict(xlabel=key, ylabel="answers", says=f"The {key} of each answer")
            row.append(dict(kind="histogram", series={key: values}, **labels))
        show(name, lines)
        return plots.titled(name, row, **label)

    def frames(self, path: Path) -> Iterator[list[list[Panel]]]:
        """A figure for each snapshot: the loss, with a marker, and the circuits at that step."""
        runs = list(snapshots(path))
        task, test = runs[0].task, train.held_out(runs[0].task, 500)
        log, levels = [], train.baselines(task, test)
        for run in runs:
            row = train.evaluate(run.model.to(self.device), task, test)
            log.append(dict(step=run.step, loss=row["loss"]) | levels)
        [loss] = plots.curves({logs.line_names([path])[0]: [log]})
        for run in runs:
            now = dict(now=run.step, says=f"The loss, after {run.step} updates", span=2)
            panels = _heads(run.model, test.x)
            if probe.has_induction(run.model, task, test):
                panels += plots.matches(probe.induction(run.model, task, test)["match"])
            yield [[loss | now, panels[0]], *plots.grid([*panels[1:], _votes(run.model)])]


def _triangle(title: str, values: Tensor, says: str) -> Panel:
    future = torch.ones(values.shape).triu(1).bool()
    shown = values.detach().masked_fill(future, math.nan)
    return plots.matrix(title, shown, says, unit="attention score")


def _heads(model: Transformer, x: Tensor) -> list[Panel]:
    caveat = probe._caveat(model, x)
    return [
        _triangle(f"head {head} QK", QK, f"Layer 0, head {head}: QK between positions{caveat}")
        for head, QK in enumerate(position_block(model, x.shape[1]))
    ]


def _votes(model: Transformer) -> Panel:
    labels = "Last layer's OV: what an input votes for", "output", "input attended to", "vote"
    return plots.matrix("last OV, all heads", copying(model).detach(), *labels)


@dataclass
class Drift(_Command):
    """How far each circuit turns during a run, and the FFN norms of Eq. C.3 (Fig. 4)."""

    def __call__(self, folders: list[Path]) -> list[list[Panel]]:
        measured = {path: self.measure(path) for path in folders}
        lines = logs.group(folders)
        runs = {line.name: [measured[path] for path in line.paths] for line in lines}
        for name, seeds in runs.items():
            show(name, finals(seeds))
        return plots.grid(plots.curves(runs, {line.name: line.colour for line in lines}))

    def measure(self, folder: Path) -> Log:
        return drift(folder, self.device)


@dataclass
class Graft(_Command):
    """The paper's "probing model": write the true causal matrices into the first layer's QK."""

    target: str = list_flag("", "whose graph to graft, as in n=3,parents=diag; else its own")
    strength: float = flag(10.0, "the attention score of a true parent", 0, 1000)
    reset: str = list_flag("", "weights to draw afresh first, as in blocks.1.*,unembed")

    def __call__(self, path: Path) -> Run:
        run = train.read(path)
        run.model.to(self.device)
        grafted = graft(run, probe._shifted(run, self.target), self.strength, self.reset)
        return replace(grafted, source=f"{grafted.source} {json.dumps(asdict(self))}")


@flags.script
def main(argv: list[str]) -> None:
    text = "What carries over from an easy task to a hard one?"
    parser = flags.Parser(text, "COMMAND [MODEL...] [flags]")
    command = parser.read_command(argv, [Compare, Report, Circuits, Drift, Graft])
    machine.add_device_flag(parser)
    command.device = parser.peek(argv).device
    if isinstance(command, Graft):  # the one command that makes a model, and not a figure
        parser.add_argument("model", type=user_path, help="a checkpoint or a run folder")
        parser.add_argument("--save", type=user_path, required=True, help="the new checkpoint")
        args = parser.parse_args(argv)
        folder.check_save(grafted := command(args.model), args.save)
        folder.save(grafted, args.save)
        machine.say(f"Saved {args.save}, for train.py --init or any analysis.")
        return

    kinds = ".png .pdf .svg" + {Circuits: " .gif", Report: " .csv"}.get(type(command), "")
    figure = functools.partial(plots.figure_path, suffixes=kinds)
    parser.add_argument("--out", type=figure, default=argv[0], help=f"{kinds} [COMMAND.png]")
    if isinstance(command, Compare):
        text = "an easy task's settings, as in n=2,parents=free; repeat it for more"
        parser.add_argument("--source", action="append", default=[], help=text)
        args, shared = parser.parse_known_args(argv)
        panels = command.run(args.source, [*shared, f"--device={command.device}"])
        return plots.save(plots.grid(panels), args.out)
    parser.add_argument("paths", nargs="+", type=user_path, help="run folders or checkpoints")
    args = parser.parse_args(argv)
    paths, kind = flags.expanded(args.paths), args.out.suffix.lower()
    if kind == ".csv":
        folder.write(args.out, logs.table(logs.group(paths, _card), args.out))
        machine.say(f"Wrote {args.out}, with a row for each run.")
    elif kind != ".gif":
        plots.save(command(paths), args.out)
    elif len(paths) == 1:
        plots.animate(list(command.frames(paths[0])), args.out)
    else:
        raise UserError("an animation follows one run: name one folder")


keep_released_names(globals(), "transfer")  # so that older programs go on working
if __name__ == "__main__":
    main()
