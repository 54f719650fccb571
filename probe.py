"""What one model computes: accuracy by shot, linear probes, attention, ablation and patching.

    python probe.py decode runs/modexp-10-10-4 --latents inner,b

Every analysis works on any task, through its splits and latents. A latent called "block" cuts the
sequence into blocks. Shots, Decode and Attention are Secs. 3.1 and 3.2 and Appendices C and D of
Curricula; Ablate and Patch are the causal tests that its Sec. 5 leaves to future work.
"""

import itertools
import os
import re
import warnings
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor

import plots
import train
from model import Hook, Transformer
from plots import Panel
from tasks import Array, Batch, Parser, Settings, Task, UserError, columns, flag, script, user_path

# Reading and changing a model's activations ------------------------------------------------------


def residuals(model: Transformer, batch: Batch) -> Array:
    """(layers, B, A, D): the residual stream after each layer, at the answer positions."""
    parts: list[list[Tensor]] = [[] for _ in model.blocks]

    def record(layer: int, site: str, value: Tensor) -> Tensor:
        if site == "resid":
            parts[layer].append(value[:, batch.at])
        return value

    train.predict(model, batch.x, slice(None), record)
    return torch.stack([torch.cat(part) for part in parts]).numpy()


def without_head(layer: int, head: int) -> Hook:
    def hook(here: int, site: str, value: Tensor) -> Tensor:
        if (here, site) == (layer, "z"):
            value[:, head] = 0
        return value

    return hook


@torch.no_grad()
def patched(model: Transformer, x: Tensor, donor: Tensor, layer: int, where: Array) -> Tensor:
    """model(x), but the stream that leaves `layer` is the donor's at the positions `where`."""

    def swap(here: int, site: str, value: Tensor) -> Tensor:
        if (here, site) == (layer, "resid"):
            ours, theirs = value.chunk(2)
            ours[:, where] = theirs[:, where]
        return value

    pairs = zip(x.split(32), donor.split(32), strict=True)  # each pair runs as one batch
    return torch.cat([model(torch.cat(pair), hook=swap).chunk(2)[0] for pair in pairs])


def probe_score(features: Array, labels: Array, guess: bool = False) -> float:
    """Fit on 80% and score on the rest: accuracy for classes, R^2 for real numbers.

    With `guess`, ignore the features and answer the commonest class, or the mean.
    """
    # Threads make these small fits several times slower. Say so before scikit-learn loads.
    os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")
    from sklearn.dummy import DummyClassifier, DummyRegressor
    from sklearn.exceptions import ConvergenceWarning
    from sklearn.linear_model import LogisticRegression, Ridge
    from sklearn.preprocessing import StandardScaler

    cut = len(labels) * 4 // 5
    if labels.dtype.kind == "f":
        probe = DummyRegressor() if guess else Ridge()
    else:
        guess = guess or len(set(labels[:cut])) == 1
        probe = DummyClassifier() if guess else LogisticRegression(C=1, max_iter=50)
    features = StandardScaler().fit(features[:cut]).transform(features)
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", ConvergenceWarning)
        warnings.filterwarnings("ignore", "The number of unique classes|Unknown solver options")
        return probe.fit(features[:cut], labels[:cut]).score(features[cut:], labels[cut:])


# Reading a batch ---------------------------------------------------------------------------------


def latent(batch: Batch, name: str) -> Array:
    """(B, A): a hidden variable, or "y" for the answers themselves."""
    known = {"y": batch.y.numpy().reshape(*batch.y.shape[:2], -1)[..., 0]} | batch.latents
    if name not in known:
        raise UserError(f"this task has no latent {name!r}: choose from {', '.join(known)}")
    return known[name]


def meets(batch: Batch, conditions: str) -> Array:
    """(B, A): the answers whose latents meet all of some conditions, such as "a=30,x=0-1"."""
    met = np.ones(batch.y.shape[:2], dtype=bool)
    for condition in conditions.split(","):
        if not (match := re.fullmatch(r" *(\w+) *=+ *(\d+)(?:-(\d+))? *", condition)):
            raise UserError(f"--where {conditions}: write latents and values, as in a=30,x=0-1")
        values = latent(batch, match[1])
        met &= (int(match[2]) <= values) & (values <= int(match[3] or match[2]))
    if not met.any():
        raise UserError(f"--where {conditions} holds in none of the {len(met)} sequences")
    return met


def hits(output: Tensor, wanted: Array) -> Array:
    """(B, A): the top class is the wanted one, or a number is within 0.3 standard deviations."""
    if wanted.dtype.kind == "f":
        return abs(output[..., 0].numpy() - wanted) < 0.3 * wanted.std()
    return output.argmax(-1).numpy() == wanted


def share(right: Array, among: Array) -> Array:
    """(A,): the accuracy of some of the answers at each shot, or NaN where there are none."""
    return np.ma.array(right, mask=~among).mean(0).filled(np.nan)


def block_starts(batch: Batch) -> list[int]:
    """The first shot of each block."""
    blocks = batch.latents["block"][0] if "block" in batch.latents else np.zeros(1)
    return np.unique(blocks, return_index=True)[1].tolist()


def block_positions(batch: Batch) -> list[Array]:
    """The positions of each block. A task without blocks is cut before its last answer."""
    cuts = batch.at[block_starts(batch)[1:] or [-1]]
    return np.split(np.arange(batch.x.shape[1]), cuts.numpy())


def by_shot(title: str, ylabel: str, batch: Batch, series: dict[str, Any], first: int = 0) -> Panel:
    """Print a table with a column for each shot from `first` on, and return it as a panel."""
    shots = np.arange(first, len(batch.at))
    table(f"{title}: {ylabel}, by shot", {"": shots} | series)
    lines = {name: [(shots, values)] for name, values in series.items()}
    borders = [start - 0.5 for start in block_starts(batch) if start > first]
    labels = dict(title=title, xlabel="shot", ylabel=ylabel)
    return dict(kind="lines", series=lines, borders=borders, **labels)


def by_layer(title: str, xlabel: str, values: Array) -> Panel:
    table(f"{title}, by {xlabel}", {f"layer {i}": row for i, row in enumerate(values)})
    return dict(kind="heatmap", values=values, title=title, xlabel=xlabel, ylabel="layer")


def table(title: str, rows: dict[str, Any]) -> None:
    print(f"  {title}")
    for name, row in rows.items():
        cells = [f"{v:4.2f}" if v.dtype.kind == "f" else f"{v:4}" for v in row]
        print("   ", name.ljust(max(9, *map(len, rows))), *cells)


# The analyses: each prints its numbers, and returns rows of panels -------------------------------


@dataclass
class Analysis(Settings):
    split: str = flag("test", "which sequences: train, test, or a task's own such as mismatch")
    size: int = flag(2000, "number of sequences", 10, 100_000)

    def __call__(self, model: Transformer, task: Task, batch: Batch) -> list[list[Panel]]:
        raise NotImplementedError


@dataclass
class Shots(Analysis):
    """Accuracy at each shot, beside the ideal predictor, and errors in the last block."""

    where: str = flag("", "set apart the answers with these latents, as in a=30 or a=30,x=0-1")
    against: str = flag("y", "the latent that counts as the right answer")
    last: int = flag(0, "count errors in this many final shots; 0 for the last block")

    def __call__(self, model: Transformer, task: Task, batch: Batch) -> list[list[Panel]]:
        wanted = latent(batch, self.against)
        chosen = meets(batch, self.where) if self.where else np.ones(wanted.shape, dtype=bool)
        slices = {self.where: chosen, "others": ~chosen} if self.where else {"model": chosen}
        right = hits(train.predict(model, batch.x, batch.at), wanted)
        first = max(0, len(batch.at) - self.last) if self.last else block_starts(batch)[-1]

        accuracy, errors, last_errors = {}, {}, {}
        for name, among in slices.items():
            accuracy[name] = share(right, among)
            wrong = (among & ~right)[:, first:]
            is_last = wrong.cumsum(1) == wrong.sum(1, keepdims=True)  # no error comes later
            errors[name], last_errors[name] = wrong.sum(0), (wrong & is_last).sum(0)
            print(f"  {name}: {wrong.sum()} errors in {among[:, first:].sum()} from shot {first}")
        if (ideal := task.ideal(batch)) is not None:
            accuracy[f"ideal {self.where}".strip()] = share(hits(ideal, wanted), chosen)
        return [
            [
                by_shot(self.split, f"share of answers equal to {self.against}", batch, accuracy),
                by_shot(self.split, f"errors in {self.size} sequences", batch, errors, first),
                by_shot(self.split, "sequences with their last error", batch, last_errors, first),
            ]
        ]


@dataclass
class Decode(Analysis):
    """Linear probes for each latent, layer and shot, with two controls."""

    size: int = flag(1000, "number of sequences, of which 80% fit the probe", 10, 100_000)
    latents: str = flag("y", "what to decode, as in y,inner,b")

    def __call__(self, model: Transformer, task: Task, batch: Batch) -> list[list[Panel]]:
        latents = {name: latent(batch, name) for name in self.latents.replace(",", " ").split()}
        stream = residuals(model, batch).swapaxes(1, 2)  # (layers, A, B, D)

        def scores(layer: Array, labels: Array, guess: bool = False) -> Array:
            return np.array([probe_score(*s, guess) for s in zip(layer, labels.T, strict=True)])

        row = []
        for name, labels in latents.items():
            series = {f"layer {i}": scores(layer, labels) for i, layer in enumerate(stream)}
            series["shuffled"] = scores(stream[-1], np.random.default_rng(0).permutation(labels))
            series["majority"] = scores(stream[-1], labels, guess=True)
            score = "probe R^2" if labels.dtype.kind == "f" else "probe accuracy"
            row.append(by_shot(name, score, batch, series))
        return [row]


@dataclass
class Attention(Analysis):
    """Each head's mean attention, and how much of the last block's goes to each block."""

    def __call__(self, model: Transformer, task: Task, batch: Batch) -> list[list[Panel]]:
        patterns, blocks = train.mean_attention(model, batch.x), block_positions(batch)
        style = dict(kind="heatmap", xlabel="attended to", ylabel="attending")
        borders = [int(block[0]) - 0.5 for block in blocks[1:]]
        rows, shares = [], {}
        for layer, heads in enumerate(patterns.numpy()):
            named = {f"head {layer}.{head}": pattern for head, pattern in enumerate(heads)}
            rows.append([dict(style, title=k, values=v, borders=borders) for k, v in named.items()])
            for name, pattern in named.items():
                received = pattern[blocks[-1]].mean(0)  # (S,)
                shares[name] = [received[block].sum() for block in blocks]
        table("attention from the last block, by block", shares)
        return rows


@dataclass
class Ablate(Analysis):
    """The task's metrics with one head silenced at a time."""

    size: int = flag(500, "number of sequences", 10, 100_000)

    def __call__(self, model: Transformer, task: Task, batch: Batch) -> list[list[Panel]]:
        layers, heads = range(model.config.layers), range(model.config.heads)
        intact = train.evaluate(model, task, batch)
        rows = [
            [train.evaluate(model, task, batch, without_head(i, j)) for j in heads] for i in layers
        ]
        panels = []
        for key, value in intact.items():
            if isinstance(value, float):
                grid = np.array([[row[key] for row in layer] for layer in rows])
                panels.append(by_layer(f"{key} ({value:.2f} intact)", "silenced head", grid))
        return [panels]


@dataclass
class Patch(Analysis):
    """Swap in a donor's stream at one layer and block: does the answer become the donor's?"""

    split: str = flag("train", "the donors, each paired with a test sequence; try mismatch-a")
    size: int = flag(500, "number of pairs", 10, 100_000)
    against: str = flag("y", "the donor's latent that the answer should become; try composed")

    def __call__(self, model: Transformer, task: Task, batch: Batch) -> list[list[Panel]]:
        clean = train.held_out(task, self.size)
        donor, wanted = batch.x, latent(batch, self.against)
        if torch.equal(donor, clean.x):  # no sequence should be its own donor
            donor, wanted = donor.roll(1, 0), np.roll(wanted, 1, 0)
        blocks, layers = block_positions(clean), range(model.config.layers)
        follows = np.zeros((len(layers), len(blocks), len(clean.at)))
        for layer, (block, where) in itertools.product(layers, enumerate(blocks)):
            output = patched(model, clean.x, donor, layer, where)[:, clean.at]
            follows[layer, block] = hits(output, wanted).mean(0)
        shots = sorted({block_starts(clean)[-1], len(clean.at) - 1})
        panels = [
            by_layer(f"follows the donor at shot {shot}", "patched block", follows[..., shot])
            for shot in shots
        ]
        return [[panel | {"limits": (0, 1)} for panel in panels]]


@dataclass
class Look(Analysis):
    """Single sequences: context, prediction and truth."""

    size: int = flag(1, "number of sequences", 1, 1000)

    def __call__(self, model: Transformer, task: Task, batch: Batch) -> list[list[Panel]]:
        for seed in range(self.size):
            one = task.sample(np.random.default_rng(seed), 1, self.split)
            output, truth = train.predict(model, one.x, one.at)[0].numpy(), latent(one, "y")[0]
            guess = output[:, 0] if truth.dtype.kind == "f" else output.argmax(-1)
            print(task.describe(one), columns({"truth": truth, "model": guess}), "", sep="\n")
        return []


@script
def main(argv: list[str]) -> None:
    parser = Parser(
        "Look inside models: print the numbers and draw them.", "COMMAND MODEL... [flags]"
    )
    analysis = parser.read_command(argv, Analysis.__subclasses__())
    parser.add_argument("models", nargs="+", type=user_path, help="checkpoints or run folders")
    parser.add_argument("--out", type=plots.figure_path, default=argv[0], help="[COMMAND.png]")
    args = parser.parse_args(argv)
    loaded, rows = [train.load(path) for path in args.models], []
    names = plots.line_names(args.models)
    for path, name, (model, task) in zip(args.models, names, loaded, strict=True):
        train.say(f"== {path}")
        for row in analysis(model, task, train.held_out(task, analysis.size, analysis.split)):
            rows.append(plots.titled(name, row))
    if any(rows):
        plots.save(rows, args.out)


if __name__ == "__main__":
    main()
