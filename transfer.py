"""What carries over from one run to the next: speed-ups, circuits, drift and grafts.

    python transfer.py compare --task markov --source n=2 --target n=3
    python transfer.py circuits ckpt.pt

These are the experiments of Secs. 3 and 4 of Transfer, for any task. train.py does the training.
"""

import json
import math
import re
import statistics
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

import plots
import train
from model import Transformer
from plots import Log, Panel
from tasks import Parser, Settings, Task, UserError, flag, option, script, user_path

# Speed-ups ---------------------------------------------------------------------------------------


def assignments(text: str) -> dict[str, str]:
    """Flags for train.py, written without their dashes: "n=3,parents=free"."""
    words = re.split(r"[\s,]+(?=[\w-]+=)", text) if text else []
    if not all("=" in word for word in words):
        raise UserError(f"cannot read {text!r}: write settings as in n=3,parents=free")
    pairs = (word.split("=", 1) for word in words)
    return {name.strip("-").replace("-", "_").lower(): value for name, value in pairs}


def updates_to(log: Log, share: float) -> float:
    """The first evaluation that is this share of the way from chance to the ideal loss."""
    chance, ideal = log[0]["chance_loss"], log[0].get("ideal_loss", 0)
    goal = chance - share * (chance - ideal)
    return next((row["step"] for row in log if row["loss"] <= goal), math.inf)


def spread(values: list[float], style: str = ".0f") -> str:
    """The median, then every seed. A run that never got there counts as infinitely slow."""
    median, *each = (
        format(v, style) if v < math.inf else "never" for v in [statistics.median(values), *values]
    )
    return f"{median} ({', '.join(each)})"


def show(name: str, lines: dict[str, str]) -> None:
    train.say("\n".join([f"== {name}", *(f"  {key:34} {text}" for key, text in lines.items())]))


def finals(seeds: list[Log]) -> dict[str, str]:
    """Every metric's last value, over the seeds."""
    columns = [plots.metrics(log) for log in seeds]
    return {key: spread([c[key][-1] for c in columns if key in c], ".3f") for key in columns[0]}


def speed_up(slow: float, fast: float, budget: int) -> str:
    if fast == 0 or fast == math.inf:
        return "not measured: " + ("it never gets there" if fast else "it starts at the goal")
    return f"{slow / fast:.2f}x" if slow < math.inf else f"over {budget / fast:.2f}x"


def similarity(source: Task, target: Task) -> float:
    """The share of the smaller parent graph's edges that the other graph has too."""
    ours, theirs = (
        {(t, parent) for (_, t), parent in np.ndenumerate(graph_of(task)) if parent >= 0}
        for task in (source, target)
    )
    return len(ours & theirs) / max(1, min(len(ours), len(theirs)))


@dataclass
class Report(Settings):
    """Updates to a goal, final metrics and curves of any runs. Seeds of one run share a line."""

    share: float = flag(0.5, "the goal, as a share of the way from chance to the ideal loss", 0, 1)

    def __call__(self, folders: list[Path]) -> list[list[Panel]]:
        runs = plots.by_name(folders, plots.read_log)
        self.summarise(runs)
        return plots.grid(plots.curves(runs))

    def summarise(self, runs: dict[str, list[Log]]) -> None:
        print(f"== median (each seed); the goal is {self.share:.0%} of the way to the ideal loss")
        for name, seeds in runs.items():
            gaps = [log[-1]["loss"] - log[-1].get("ideal_loss", 0) for log in seeds]
            lines = {"updates to the goal": spread(self.reached(seeds))}
            show(name, lines | {"gap to the ideal loss": spread(gaps, ".3f")} | finals(seeds))

    def reached(self, seeds: list[Log]) -> list[float]:
        return [updates_to(log, self.share) for log in seeds]


@dataclass
class Compare(Report):
    """Figs. 2 and 4: train a target from scratch and from each source. Takes train.py's flags."""

    target: str = flag("", "the hard task's settings, as in n=3")
    seeds: str = flag("0,1,2", "every run is repeated with these seeds")
    runs: str = flag("runs", "where the run folders go")

    def run(self, sources: list[str], flags: list[str]) -> list[Panel]:
        target = Arm(self.target, flags)
        arms = [Arm(source, flags) for source in dict.fromkeys(sources)]
        seeds = [train.Recipe(seed=seed).seed for seed in re.findall(r"[^\s,]+", self.seeds)]
        if not (self.target and arms and seeds):
            raise UserError("compare needs two settings and a seed: --source n=2 --target n=3")
        for arm in arms:
            if change := train.difference(arm.config, target.config):
                raise UserError(f"the source and the target must share one model, but {change}")

        folder = user_path(self.runs)
        pretrained = {arm.name: arm.train(folder, seeds) for arm in arms}
        targets = {"scratch": target.train(folder, seeds)}
        targets |= {f"from {arm.text}": target.train(folder, seeds, arm) for arm in arms}
        self.summarise(pretrained | targets)

        slow, budget = statistics.median(self.reached(targets["scratch"])), target.steps
        points = []  # of each source: its similarity, and the speed-up in every seed
        for arm in arms:
            fast = self.reached(targets[f"from {arm.text}"])
            lines = {"speed-up": speed_up(slow, statistics.median(fast), budget)}
            lines["updates, with the source's"] = spread([arm.steps + n for n in fast])
            if target.task.graph() is not None and min(fast) > 0:
                shared = similarity(arm.task, target.task)
                lines["share of parent edges in common"] = f"{shared:.2f}"
                points.append((shared, [min(slow, budget) / n for n in fast]))
            show(f"from {arm.text}, against scratch", lines)
        ylabel = "speed-up" if slow < math.inf else "least speed-up: scratch never gets there"
        return plots.titled(self.target, plots.curves(targets) + by_similarity(points, ylabel))


class Arm:
    """One side of a comparison: some settings, on top of the flags that all sides share."""

    def __init__(self, text: str, flags: list[str]):
        own = [f"{option(name)}={value}" for name, value in assignments(text).items()]
        self.text, self.flags = text, [*flags, *own]
        if taken := {word.split("=")[0] for word in self.flags} & {"--seed", "--init", "--save"}:
            raise UserError(f"compare sets {min(taken)} itself: drop it, or use --seeds")
        self.task, args = train.plan(self.flags)
        run = train.new_run(self.task, args)
        self.name, self.steps = args.out.name, run.recipe.steps
        self.config = asdict(run.model.config)

    def train(self, folder: Path, seeds: list[int], source: "Arm | None" = None) -> list[Log]:
        """Train every seed that has not finished, from the same seed of the source if any."""
        name, logs = f"{self.name}-from-{source.name}" if source else self.name, []
        for seed in seeds:
            out = folder / f"{name}-seed{seed}"
            init = [f"--init={folder / source.name}-seed{seed}"] if source else []
            train.main([*self.flags, *init, f"--seed={seed}", f"--out={out}", "--resume"])
            logs.append(plots.read_log(out))
        return logs


def by_similarity(points: list[tuple[float, list[float]]], ylabel: str) -> list[Panel]:
    if len({shared for shared, _ in points}) < 2:
        return []
    shares, speed_ups = zip(*sorted(points), strict=True)
    series = {"fine-tuned": [(shares, seed) for seed in zip(*speed_ups, strict=True)]}
    labels = dict(xlabel="share of parent edges in common", ylabel=ylabel)
    return [dict(kind="lines", series=series, levels={"scratch": 1}, **labels)]


# Circuits ----------------------------------------------------------------------------------------


def graph_of(task: Task) -> Any:
    if (graph := task.graph()) is None:
        raise UserError(f"{task} has no true parent graph: give its class a graph()")
    return graph


def position_block(model: Transformer, length: int) -> Tensor:
    """(H, T, S): the first layer's QK circuit between positions, whatever stands at them."""
    position = model.embed.position[:length]
    return position @ model.blocks[0].attn.W_QK @ position.T


@dataclass
class Circuits(Settings):
    """Figs. 1 to 3: the first layer's QK circuits beside the true graph, and the last OV."""

    def __call__(self, paths: list[Path]) -> list[list[Panel]]:
        return list(map(self.row, plots.line_names(paths), paths))

    @torch.no_grad()
    def row(self, name: str, path: Path) -> list[Panel]:
        model, task = train.load(path)
        graph, test = graph_of(task), train.held_out(task, 1000)
        scores = train.parent_attention(model, test.x, graph)
        length = graph.shape[1]
        future = torch.ones(length, length).triu(1).bool()

        def heatmap(title: str, values: Tensor) -> Panel:
            labels = dict(title=title, xlabel="position attended to", ylabel="position attending")
            return dict(kind="heatmap", values=values.masked_fill(future, math.nan), **labels)

        row, lines = [heatmap("true parents", train.causal_matrices(graph).sum(0))], {}
        for head, block in enumerate(position_block(model, length)):
            shares = ", ".join(f"{share:.2f}" for share in scores[head])
            lines[f"head {head} on each parent"] = shares
            row.append(heatmap(f"head {head} QK; on parents: {shares}", block))
        copying = model.embed.table @ model.blocks[-1].attn.W_OV.sum(0) @ model.unembed
        labels = dict(xlabel="output", ylabel="input attended to")
        row.append(dict(kind="heatmap", title="last OV, all heads", values=copying, **labels))
        if metrics := task.metrics(train.predict(model, test.x, test.at), test):
            key, values = metrics.popitem()  # the last one: for Markov, the cosine to Eq. 3.1
            values = values.float().flatten()
            lines[key] = f"mean {values.mean():.3f}, median {values.median():.3f}"
            row.append(dict(kind="histogram", series={key: values}, xlabel=key, ylabel="answers"))
        show(name, lines)
        return plots.titled(name, row)


@torch.no_grad()
def circuits_of(model: Transformer) -> dict[str, Tensor]:
    parts: dict[str, Tensor] = {}
    for i, block in enumerate(model.blocks):
        parts |= {f"layer {i} QK": block.attn.W_QK, f"layer {i} OV": block.attn.W_OV}
        if block.mlp is not None:
            parts[f"layer {i} FFN"] = torch.cat([block.mlp.W1, block.mlp.W2.T])
    return {name: part.flatten() for name, part in parts.items()}


@dataclass
class Drift(Settings):
    """How far each circuit turns during a run, and the FFN norms of Eq. C.3 (Fig. 4)."""

    def __call__(self, folders: list[Path]) -> list[list[Panel]]:
        runs = plots.by_name(folders, self.measure)
        for name, seeds in runs.items():
            show(name, finals(seeds))
        return plots.grid(plots.curves(runs))

    def measure(self, folder: Path) -> Log:
        runs = [train.read(file) for file in sorted(folder.glob("snapshots/*.pt"))]
        if not runs:
            raise UserError(f"{folder} has no snapshots: name a run folder that train.py made")
        torch.manual_seed(runs[0].recipe.seed)
        untrained = circuits_of(Transformer(runs[0].model.config))
        start = circuits_of(runs[0].model)
        log: Log = [{"step": run.step} for run in runs]
        for run, row in zip(runs, log, strict=True):
            for name, now in circuits_of(run.model).items():
                row[f"{name}, cosine to step 0"] = float(F.cosine_similarity(start[name], now, 0))
                if "FFN" in name:
                    norm = now.square().sum() / untrained[name].square().sum()  # Eq. C.3
                    row[f"{name} norm over random"] = float(norm)
        return log


@dataclass
class Graft(Settings):
    """The paper's "probing model": write the true causal matrices into the first layer's QK."""

    target: str = flag("", "the task whose graph to graft, as in n=3,parents=diag; else its own")
    strength: float = flag(10.0, "the attention score of a true parent", 0, 1000)
    reset: str = flag("", "weights to draw afresh first, as in 'blocks.1.*,unembed'")

    def __call__(self, path: Path) -> train.Run:
        run, changes = train.read(path), assignments(self.target)
        model, config = run.model, run.model.config
        if unknown := set(changes) - {f.name for f in run.task.flags()}:
            raise UserError(f"--target: {run.task} has no setting {min(unknown)}")
        task = replace(run.task, **changes)
        train.check_fit(config, task)
        matrices = train.causal_matrices(graph_of(task))
        if config.standard or len(matrices) > config.heads:
            raise UserError(f"a graft needs a onehot model with {len(matrices)} heads or more")

        # The first parent goes to the head that learned the old one, which depends on the seed.
        scores = train.parent_attention(model, train.held_out(run.task, 256).x, graph_of(run.task))
        heads = scores[:, 0].argsort(descending=True).tolist()
        source, weights = train.fingerprint(model), model.state_dict()  # views, not copies
        torch.manual_seed(run.recipe.seed + 1)
        fresh = Transformer(config).state_dict()
        for name in train.matching(self.reset, weights):
            weights[name].copy_(fresh[name])
        positions = slice(config.d_in, config.d_in + matrices.shape[1])
        Q, K = weights["blocks.0.attn.Q"], weights["blocks.0.attn.K"]
        for head, matrix in zip(heads, matrices, strict=False):  # so that Q K^T = strength * matrix
            Q[head], K[head] = 0, math.sqrt(self.strength) * torch.eye(config.d_model)
            Q[head, positions, positions] = math.sqrt(self.strength) * matrix
        return train.Run(model, task, run.recipe, f"{source} {json.dumps(asdict(self))}")


@script
def main(argv: list[str]) -> None:
    parser = Parser(
        "What carries over from an easy task to a hard one?", "COMMAND [MODEL...] [flags]"
    )
    command = parser.read_command(argv, [Compare, Report, Circuits, Drift, Graft])
    if isinstance(command, Graft):  # the one command that makes a model, and not a figure
        parser.add_argument("model", type=user_path, help="a checkpoint or a run folder")
        parser.add_argument("--save", type=user_path, required=True, help="the new checkpoint")
        args = parser.parse_args(argv)
        grafted = command(args.model)
        train.check_save(grafted, args.save)
        train.save(grafted, args.save)
        train.say(f"Saved {args.save}, for train.py --init or any analysis.")
        return

    parser.add_argument("--out", type=plots.figure_path, default=argv[0], help="[COMMAND.png]")
    if isinstance(command, Compare):
        text = "an easy task's settings, as in n=2,parents=free; repeat it for more"
        parser.add_argument("--source", action="append", default=[], help=text)
        args, flags = parser.parse_known_args(argv)
        rows = plots.grid(command.run(args.source, flags))
    else:
        parser.add_argument("paths", nargs="+", type=user_path, help="run folders or checkpoints")
        args = parser.parse_args(argv)
        rows = command(args.paths)
    plots.save(rows, args.out)


if __name__ == "__main__":
    main()
