"""What carries over from one run to the next: speed-ups, circuits, drift and grafts.

    python transfer.py compare --task markov --source n=2 --target n=3
    python transfer.py circuits ckpt.pt

These are the experiments of Secs. 3 and 4 of Transfer, for any task. train.py does the training.
"""

import json
import math
import re
import statistics
from collections import defaultdict
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

import plots
import train
from model import Transformer
from plots import Panel
from tasks import Parser, Settings, Task, UserError, flag, option, script, user_path

# Speed-ups ---------------------------------------------------------------------------------------


def assignments(text: str) -> dict[str, str]:
    """Flags for train.py, written without their dashes: "n=3,parents=free"."""
    words = re.split(r"[\s,]+(?=[\w-]+=)", text) if text else []
    if not all("=" in word for word in words):
        raise UserError(f"cannot read {text!r}: write settings as in n=3,parents=free")
    pairs = (word.split("=", 1) for word in words)
    return {name.strip("-").replace("-", "_").lower(): value for name, value in pairs}


def updates_to(log: list[dict[str, Any]], share: float) -> float:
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


@dataclass
class Report(Settings):
    """Updates to a goal, and the final metrics, of any runs. Seeds of one run share a line."""

    share: float = flag(0.5, "the goal, as a share of the way from chance to the ideal loss", 0, 1)

    def show(self, logs: dict[str, list]) -> None:
        print(f"Median (each seed). The goal is {self.share:.0%} of the way to the ideal loss.")
        for name, seeds in logs.items():
            train.say(f"== {name}")
            print(f"  {'updates to the goal':22}", spread(self.reached(seeds)))
            finals = defaultdict(list)
            for *_, last in seeds:
                finals["gap to the ideal loss"].append(last["loss"] - last.get("ideal_loss", 0))
                for key, value in last.items():
                    if isinstance(value, float) and key not in plots.NOT_METRICS:
                        finals[key].append(value)
                for k, heads in enumerate(zip(*last.get("parent_attention", []), strict=True)):
                    finals[f"top head on parent {k + 1}"].append(max(heads))
            for key, values in finals.items():
                print(f"  {key:22}", spread(values, ".3f"))

    def reached(self, logs: list) -> list[float]:
        return [updates_to(log, self.share) for log in logs]


@dataclass
class Compare(Report):
    """Train the source, the target, and the target from the source. Other flags go to train.py."""

    source: str = flag("", "the easy task's settings, as in n=2,parents=free")
    target: str = flag("", "the hard task's settings, as in n=3")
    seeds: str = flag("0,1,2", "each of the three runs is repeated with these seeds")

    def __call__(self, out: Path, flags: list[str]) -> None:
        if not (self.source and self.target and (seeds := re.findall(r"[^\s,]+", self.seeds))):
            raise UserError("compare needs two settings and a seed: --source n=2 --target n=3")
        seeds = [train.Recipe(seed=seed).seed for seed in seeds]  # checked before any training
        for word in flags:
            if word.split("=")[0] in ("--seed", "--init", "--save"):
                raise UserError(f"compare sets {word} itself: drop it, or use --seeds")
        source, target = (
            [f"{option(name)}={value}" for name, value in assignments(text).items()]
            for text in (self.source, self.target)
        )
        plans = [train.plan([*flags, *words]) for words in (source, target)]
        first, second = (asdict(train.new_run(*plan).model.config) for plan in plans)
        if change := train.difference(first, second):
            raise UserError(f"the source and the target must share one model, but {change}")
        easy, hard = (args.out.name for _, args in plans)
        arms = {
            "source": (easy, source),
            "scratch": (hard, target),
            "fine-tuned": (f"{hard}-from-{easy}", target),
        }
        logs, targets = defaultdict(list), []
        for seed in seeds:
            folders = {arm: out / f"{name}-seed{seed}" for arm, (name, _) in arms.items()}
            targets += [folders["scratch"], folders["fine-tuned"]]
            for arm, (_, words) in arms.items():
                init = [f"--init={folders['source']}"] if arm == "fine-tuned" else []
                run = [f"--seed={seed}", f"--out={folders[arm]}", "--resume", *init]
                train.main([*flags, *words, *run])
                logs[arm].append(plots.read_log(folders[arm]))
        self.show(logs)
        scratch, tuned = self.reached(logs["scratch"]), self.reached(logs["fine-tuned"])
        total = [log[-1]["step"] + n for log, n in zip(logs["source"], tuned, strict=True)]
        print(f"== fine-tuned against scratch\n  {'with pretraining':22}", spread(total))
        slow, fast = statistics.median(scratch), statistics.median(tuned)
        measurable = 0 < fast < math.inf and slow < math.inf
        print(f"  {'speed-up without':22}", f"{slow / fast:.2f}x" if measurable else "not finite")
        plots.save(plots.curves(targets), out / f"{hard}-from-{easy}.png")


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

    def __call__(self, path: Path) -> list[Panel]:
        model, task = train.load(path)
        graph, test = graph_of(task), train.held_out(task, 1000)
        scores = train.parent_attention(model, test.x, graph)
        length = graph.shape[1]
        future = torch.ones(length, length).triu(1).bool()

        def heatmap(title: str, values: Tensor) -> Panel:
            labels = dict(title=title, xlabel="position attended to", ylabel="position attending")
            return dict(kind="heatmap", values=values.masked_fill(future, math.nan), **labels)

        row = [heatmap("true parents", train.causal_matrices(graph).sum(0))]
        for head, block in enumerate(position_block(model, length)):
            shares = ", ".join(f"{share:.2f}" for share in scores[head])
            print(f"head {head}: attention on each true parent {shares}")
            row.append(heatmap(f"head {head} QK; on parents: {shares}", block))
        copying = model.embed.table @ model.blocks[-1].attn.W_OV.sum(0) @ model.unembed
        labels = dict(
            title="last OV, summed over heads", xlabel="output", ylabel="input attended to"
        )
        row.append(dict(kind="heatmap", values=copying, **labels))
        metrics = task.metrics(train.predict(model, test.x, test.at), test)
        if metrics:
            name, values = metrics.popitem()
            print(f"{name}: mean {values.float().mean():.3f}, median {values.float().median():.3f}")
            labels = dict(title="by sequence", xlabel=name, ylabel="answers")
            row.append(dict(kind="histogram", series={name: values.float().flatten()}, **labels))
        return row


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

    def __call__(self, path: Path) -> list[Panel]:
        runs = [train.read(file) for file in sorted(path.glob("snapshots/*.pt"))]
        if not runs:
            raise UserError(f"{path} has no snapshots: name a run folder that train.py made")
        steps, along = [run.step for run in runs], [circuits_of(run.model) for run in runs]
        torch.manual_seed(runs[0].recipe.seed)
        untrained = circuits_of(Transformer(runs[0].model.config))
        cosines, norms = {}, {}
        for name, first in along[0].items():
            cosine = [float(F.cosine_similarity(first, now[name], 0)) for now in along]
            cosines[name] = [(steps, cosine)]
            print(f"{name:11}  cosine to step 0: {cosine[-1]:.2f}")
            if "FFN" in name:
                norm = [
                    float(now[name].square().sum() / untrained[name].square().sum())
                    for now in along
                ]
                norms[name] = [(steps, norm)]
                print(f"{'':11}  Eq. C.3 over a random FFN's: {norm[0]:.2f} to {norm[-1]:.2f}")
        panels = {"cosine to step 0": cosines, "Eq. C.3, over a random FFN's": norms}
        style = dict(kind="lines", title="drift", xlabel="updates")
        return [dict(style, ylabel=name, series=lines) for name, lines in panels.items() if lines]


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
        weights, source = model.state_dict(), train.fingerprint(model)
        torch.manual_seed(run.recipe.seed + 1)
        fresh = Transformer(config).state_dict()
        for name in train.matching(self.reset, weights):
            weights[name].copy_(fresh[name])
        positions = slice(config.d_in, config.d_in + matrices.shape[1])
        Q, K = weights["blocks.0.attn.Q"], weights["blocks.0.attn.K"]
        for head, matrix in zip(heads, matrices, strict=False):
            Q[head], K[head] = 0, math.sqrt(self.strength) * torch.eye(config.d_model)
            Q[head, positions, positions] = math.sqrt(self.strength) * matrix
        return train.Run(model, task, run.recipe, f"{source} {json.dumps(asdict(self))}")


@script
def main(argv: list[str]) -> None:
    parser = Parser(
        "What carries over from an easy task to a hard one?", "COMMAND [MODEL...] [flags]"
    )
    command = parser.read_command(argv, [Compare, Report, Circuits, Drift, Graft])
    if isinstance(command, Compare):
        parser.add_argument("--out", type=user_path, default="runs", help="for the runs [runs]")
        args, flags = parser.parse_known_args(argv)
        command(args.out, flags)
    elif isinstance(command, Report):
        parser.add_argument("runs", nargs="+", type=user_path, help="run folders")
        command.show(plots.logs_by_name(parser.parse_args(argv).runs))
    elif isinstance(command, Graft):
        parser.add_argument("model", type=user_path, help="a checkpoint or a run folder")
        parser.add_argument("--save", type=user_path, required=True, help="the new checkpoint")
        args = parser.parse_args(argv)
        train.check_save(run := command(args.model), args.save)
        train.save(run, args.save)
        train.say(f"Saved {args.save}, for train.py --init or any analysis.")
    else:
        parser.add_argument("models", nargs="+", type=user_path, help="checkpoints or run folders")
        parser.add_argument("--out", type=plots.figure_path, default=argv[0], help="[COMMAND.png]")
        args, rows = parser.parse_args(argv), []
        for name, path in zip(plots.line_names(args.models), args.models, strict=True):
            train.say(f"== {name}")
            with torch.no_grad():
                rows.append([p | {"title": f"{name}\n{p['title']}"} for p in command(path)])
        plots.save(rows, args.out)


if __name__ == "__main__":
    main()
