"""What one model computes: accuracy by shot, attention, circuits, probes and interventions.

    python probe.py induction pretrained/markov-n2.pt
    python probe.py shots pretrained/markov-n2-all.pt --target alpha=1
    python probe.py decode pretrained/modexp-10-10-4.pt --latents inner --shot 20

Each analysis is a function from a model and some sequences to arrays, and works on any task that
has what it needs. The commands, in the last section, print those arrays and have them drawn.
`induction` is Mechanism 1 of Transfer. `decode` is Sec. 3.2 and Appendix C of Curricula, and the
interventions are the causal tests that its Sec. 5 leaves to future work.
"""

import itertools
import re
import warnings
from collections import defaultdict
from collections.abc import Collection
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch
from torch import Tensor, einsum

import plots
import train
from model import EVERYWHERE, Hook, Transformer
from nanoicl import checks, flags, folder, keep_released_names, logs, machine
from nanoicl.flags import Settings, UserError, flag, list_flag, user_path
from nanoicl.logs import Log
from plots import Panel
from tasks import Array, Batch, Task, columns

# Reading a batch ---------------------------------------------------------------------------------


def latent(batch: Batch, name: str) -> Array:
    """(B, A): a hidden variable, or "y" for the answers themselves."""
    known = {"y": batch.y.numpy().reshape(*batch.y.shape[:2], -1)[..., 0]} | batch.latents
    known = {key: value for key, value in known.items() if np.shape(value) == batch.y.shape[:2]}
    if name not in known:
        raise UserError(f"this task has no (B, A) latent {name!r}: choose from {', '.join(known)}")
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
    """(B, A): the top class is the wanted one, or a number is within 30% of the wanted one."""
    if wanted.dtype.kind == "f":
        return abs(output[..., 0].numpy() - wanted) <= 0.3 * abs(wanted)
    return output.argmax(-1).numpy() == wanted


def share(right: Array, among: Array) -> Array:
    """(A,): the mean over some of the answers at each shot, or NaN where there are none."""
    return np.ma.array(right, mask=~among).mean(0).filled(np.nan)


def block_starts(batch: Batch) -> list[int]:
    """The first shot of each block, as marked by a latent called "block"."""
    blocks = batch.latents["block"][0] if "block" in batch.latents else np.zeros(1)
    return np.unique(blocks, return_index=True)[1].tolist()


def block_positions(batch: Batch) -> list[Array]:
    """The positions of each block. A task without blocks is cut before its last answer."""
    cuts = batch.at[block_starts(batch)[1:] or [-1]]
    return np.split(np.arange(batch.x.shape[1]), cuts.numpy())


def key_shot(batch: Batch) -> int:
    """The most telling answer: the first of the last block, or without blocks the last of all."""
    return block_starts(batch)[-1] or len(batch.at) - 1


def _at_shots(batch: Batch, shots: list[int]) -> Batch:
    """Only these answers, and the positions that lead up to them."""
    shape, at = batch.y.shape[:2], batch.at[shots]
    latents = {k: v[:, shots] if np.shape(v) == shape else v for k, v in batch.latents.items()}
    return Batch(batch.x[:, : at.max() + 1], batch.y[:, shots], at, batch.weights[shots], latents)


def fitting_set(task: Task, size: int, test: Batch) -> Batch:
    """Fresh training sequences, with the blocks that the test sequences have."""
    many = checks.checked_sample(task, np.random.default_rng(1), size, "train")
    blocks = test.latents.get("block")
    if blocks is None or (blocks != blocks[0]).any() or (many.latents["block"] == blocks[0]).all():
        return many
    # Vanilla trains on three kinds of sequence, and is tested on one.
    many = checks.checked_sample(task, np.random.default_rng(1), 4 * size, "train")
    alike = np.flatnonzero((many.latents["block"] == blocks[0]).all(1))
    return many.take(alike[:size] if len(alike) else slice(size))


# Looking: activations, attention and circuits ----------------------------------------------------


def activations(
    model: Transformer, x: Tensor, sites: Collection[str] = (), at: Any = EVERYWHERE
) -> dict[tuple[int, str], Tensor]:
    """Every activation, by (layer, site). To save memory, name some sites or positions."""
    parts, sites = defaultdict(list), [sites] if isinstance(sites, str) else sites

    @checks.needs(*sites)
    def record(layer: int, site: str, value: Tensor) -> None:
        if site in sites or not sites:
            parts[layer, site].append(value[..., at, :].to("cpu", copy=True))
            each = sum(slices[0][0].numel() for slices in parts.values())  # for one sequence
            checks.check_numbers(each * len(x), "--size or --fit, or keep fewer sites")

    train.predict(model, x, EVERYWHERE, record)
    return {key: torch.cat(parts.pop(key)) for key in list(parts)}


def residuals(model: Transformer, batch: Batch) -> Array:
    """(layers, B, A, D): the residual stream after each layer, at the answer positions."""
    return torch.stack(list(activations(model, batch.x, ["resid"], batch.at).values())).numpy()


def attention_by_block(patterns: Tensor, batch: Batch) -> Array:
    """(..., blocks): how much of the last block's attention (..., T, S) goes to each block."""
    blocks = block_positions(batch)
    received = patterns.numpy()[..., blocks[-1], :].mean(-2)
    return np.stack([received[..., block].sum(-1) for block in blocks], -1)


def has_induction(model: Transformer, task: Task, batch: Batch) -> bool:
    return model.config.layers > 1 and task.graph() is not None and not batch.x.is_floating_point()


@torch.no_grad()
@checks.reading_weights()
def induction(model: Transformer, task: Task, batch: Batch) -> dict[str, Tensor]:
    """The two-layer circuit that finds the query among the context's parents.

    copiers    (K,)          the first-layer head that looks most at each parent
    on_parents (K,)          the share of its attention that lands there
    match      (K, H, V, V)  a second-layer head's scores: [query token, position's parent token]
    votes      (H, V, V)     what that head adds to the logits: [token attended to, logit]
    found      (H,)          its share of attention on positions whose parents are the query
    uniform    ()            the share that equal attention to all positions would give
    stages     (K,)          how many of copy, match and vote are there, for each parent
    """
    if (graph := task.graph()) is None or not has_induction(model, task, batch):
        raise UserError("an induction circuit needs two layers, and tokens with a parent graph()")
    table, first, second = model.embed.table, model.blocks[0].attn, model.blocks[1].attn
    on_parents, copiers = train.parent_attention(model, batch.x[:256], graph).max(0)
    keys = table @ first.W_OV[copiers]  # (K, V, D): each parent's token, as its head copies it
    queries = torch.cat([table[None], keys[:-1]])  # the query's earlier tokens are copied too
    match = einsum("kqd,hde,kpe->khqp", queries, second.W_QK, keys).cpu()
    votes = (table @ second.W_OV @ model.unembed).cpu()

    x, last = batch.x.numpy(), int(batch.at[-1])
    query = x[:, last - np.arange(len(graph)), None]  # (B, K, 1), nearest first
    matching = ((x[:, graph] == query) & (graph >= 0)).all(1)[:, : last + 1]  # (B, S)
    targets = torch.tensor(matching).float()[matching.any(1)]  # where there is something to find
    pattern = activations(model, batch.x, ["pattern"], [last])[1, "pattern"][:, :, 0, : last + 1]
    found = einsum("bhs,bs->h", pattern[matching.any(1)], targets) / len(targets)
    uniform = targets.mean()

    copies = on_parents > 0.3  # equal attention to all earlier positions gives under 0.1
    matches = copies & (found.max() > uniform + (1 - uniform) / 4)
    for_itself = (votes.sum(0).argmax(-1) == torch.arange(len(table))).all()
    stages = copies.int() + matches.int() + (matches & for_itself).int()
    circuit = dict(copiers=copiers, on_parents=on_parents, match=match, votes=votes)
    return circuit | dict(found=found, uniform=uniform, stages=stages)


@torch.no_grad()
@checks.reading_weights()
def _caveat(model: Transformer, x: Tensor) -> str:
    """For a figure of W_QK. Under rotary positions or --qk-norm it is not the whole story."""
    seen, h, T = activations(model, x[:4], ["pattern", "resid"]), model.embed(x[:4]), x.shape[1]
    for layer, block in enumerate(model.blocks[:2]):
        inputs = block.norm(h)[:, None]
        pattern = (inputs @ block.attn.W_QK @ inputs.mT + block.attn.mask[:T, :T]).softmax(-1)
        if not pattern.cpu().allclose(seen[layer, "pattern"], rtol=0.01, atol=1e-4):
            return "\n(W_QK alone does not give this model's scores)"
        h = seen[layer, "resid"].to(h.device)
    return ""


# Probes: is a latent there? ----------------------------------------------------------------------


def linear_probe(features: Array, labels: Array, cut: int, guess: bool = False) -> Array:
    """Fit on the rows before `cut`, and score each later one. The mean is the accuracy, or R^2.

    With `guess`, ignore the features and answer the commonest class, or the mean.
    """
    from sklearn import dummy, linear_model, preprocessing  # here, since it is slow to import

    if real := labels.dtype.kind == "f":
        probe = dummy.DummyRegressor() if guess else linear_model.Ridge()
    elif guess or len(set(labels[:cut])) == 1:
        probe = dummy.DummyClassifier()
    else:
        probe = linear_model.LogisticRegression(C=1, max_iter=50)
    features = preprocessing.StandardScaler().fit(features[:cut]).transform(features)
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # that it has stopped after 50 iterations
        read, truth = probe.fit(features[:cut], labels[:cut]).predict(features[cut:]), labels[cut:]
    return 1 - (read - truth) ** 2 / (truth.var() or 1) if real else read == truth


def decode(model: Transformer, fit: Batch, test: Batch, names: list[str]) -> dict[str, Any]:
    """For each latent, the scores (B, A) on `test` of a probe on each layer, and of three nulls."""
    if len(fit.at) != len(test.at):
        raise UserError("the splits have different numbers of answers: use --protocol paper")
    wanted = {name: np.concatenate([latent(fit, name), latent(test, name)]) for name in names}
    shots, cut = np.arange(len(test.at)), len(fit.x)

    def streams(model: Transformer) -> Array:
        """(layers, B, A, D): the rows that fit a probe, and from `cut` on those that score it."""
        return np.concatenate([residuals(model, fit), residuals(model, test)], axis=1)

    def probes(layers: Collection[Array], labels: Array, guess: bool = False) -> Array:
        """(layers, B, A): the scores of a probe of its own, for each layer and shot."""
        jobs = [(h[:, shot], labels[:, shot], cut, guess) for h in layers for shot in shots]
        scores = machine.on_all_cores(linear_probe, jobs)
        return np.reshape(scores, (len(layers), len(shots), -1)).transpose(0, 2, 1)

    trained = streams(model)
    found = {name: probes(trained, labels) for name, labels in wanted.items()}
    best_layers = {name: scores.mean(1).argmax(0) for name, scores in found.items()}  # (A,) each
    depth = 1 + max(int(best.max()) for best in best_layers.values())  # no later layer is read
    null_model = train.untrained(replace(model.config, layers=depth))  # every weight is random
    untrained = streams(null_model.to(machine.device_of(model)))
    results = {}
    for name, labels in wanted.items():
        scores = {f"layer {i}": each for i, each in enumerate(found[name])}
        # The nulls: what a probe scores on labels that mean nothing, with no features at all, and
        # on a model that has learned nothing, at the layer where the trained one does best.
        shuffled = np.random.default_rng(0).permutation(labels)
        scores["shuffled"] = probes([trained[-1]], shuffled)[0]
        scores["majority"] = probes([trained[-1]], labels, guess=True)[0]
        same_layer = np.stack([untrained[best_layers[name][shot], :, shot] for shot in shots], 1)
        scores["untrained"] = probes([same_layer], labels)[0]
        results[name] = scores
    return results


# Interventions: is it used? ----------------------------------------------------------------------


def without_head(layer: int, head: int) -> Hook:
    """A hook that silences one head. As in Python, -1 is the last layer or head."""

    @checks.needs("z")
    def hook(here: int, site: str, value: Tensor) -> Tensor:
        if site == "z" and here == checks.index("layer", layer, checks.depth.get()):
            value = value.clone()
            value[:, checks.index("head", head, value.shape[1])] = 0
        return value

    return hook


def ablate(model: Transformer, task: Task, batch: Batch) -> dict[str, Array]:
    """Each of the task's metrics, (layers, H), with one head silenced at a time."""
    shape = model.config.layers, model.config.heads
    rows = [train.evaluate(model, task, batch, without_head(*head)) for head in np.ndindex(shape)]
    keys = [key for key, value in rows[0].items() if isinstance(value, float)]
    return {key: np.reshape([row[key] for row in rows], shape) for key in keys}


def patched(model: Transformer, x: Tensor, donor: Tensor, layer: int, where: Array) -> Tensor:
    """model(x), but the stream that leaves `layer` is the donor's at the positions `where`."""
    layer = checks.index("layer", layer, model.config.layers)

    @checks.needs("resid")
    def swap(here: int, site: str, value: Tensor) -> None:
        if (here, site) == (layer, "resid"):
            ours, theirs = value.chunk(2)
            ours[:, where] = theirs[:, where]

    checks.require_sites(model, x, swap)
    size, device = machine.slice_size(model, x), machine.device_of(model)
    pairs = zip(x.to(device).split(size), donor.to(device).split(size), strict=True)
    with machine.in_mode(model, training=False):  # a slice and its donors run as one batch
        return torch.cat([model(torch.cat(pair), hook=swap).chunk(2)[0].cpu() for pair in pairs])


def patch(model: Transformer, batch: Batch, donor: Tensor, wanted: Array) -> Array:
    """(layers, blocks, A): the share of answers that become `wanted`, after one block is patched.

    Patching the last layer at an answer just copies the donor's output, so those cells are NaN.
    """
    blocks, layers = block_positions(batch), range(model.config.layers)
    follows = np.zeros((len(layers), len(blocks), len(batch.at)))
    for layer, (block, where) in itertools.product(layers, enumerate(blocks)):
        output = patched(model, batch.x, donor, layer, where)[:, batch.at]
        follows[layer, block] = hits(output, wanted).mean(0)
        if layer == layers[-1]:
            follows[layer, block, np.isin(batch.at, where)] = np.nan
    return follows


def interchange(
    model: Transformer, task: Task, fit: Batch, test: Batch, name: str, layer: int = -2,
    shot: int | None = None, rank: int = 32, steps: int = 300,
) -> dict[str, Array]:  # fmt: skip
    """Does the model use a latent? Distributed alignment search, after Geiger et al.

    Learn a subspace of one layer's stream at one answer, such that swapping it in from a donor
    gives the answer that follows from the donor's latent and the receiver's other latents.
    Returns whether that happens, (pairs, 1), for the learned subspace and for a random one.
    """
    shot = checks.index("shot", key_shot(test) if shot is None else shot, len(test.at))
    layer, at = checks.index("layer", layer, model.config.layers), test.at[[shot]]
    if rank > model.config.d_model:
        raise UserError(f"--rank {rank} is more than the stream's width, {model.config.d_model}")
    device = machine.device_of(model)

    def pair_up(batch: Batch) -> tuple[Tensor, Tensor, Tensor]:
        """The receivers' inputs, their donors' streams, and the answers that a swap should give."""
        wanted, usable = _swapped_answers(task, batch, name, shot)
        x = batch.x[:, : at + 1]
        stream = activations(model, x, ["resid"], at)[layer, "resid"]  # (B, 1, D)
        donated = stream.roll(1, 0)  # a row's donor is the row before it
        return x[usable].to(device), donated[usable].to(device), wanted[usable]

    def answer(x: Tensor, donated: Tensor, directions: Tensor) -> Tensor:
        """The output when the stream is the donor's along these directions, and else its own."""
        basis = torch.linalg.qr(directions).Q  # (D, rank), orthonormal

        def swap(here: int, site: str, stream: Tensor) -> Tensor:
            if (here, site) == (layer, "resid"):
                stream = stream.detach().clone()
                difference = donated - stream[:, -1:]
                stream[:, -1:] += difference @ basis @ basis.T  # its part inside the subspace
            return stream

        return model(x, at, swap).cpu()

    training, testing = pair_up(fit), pair_up(test)
    random = checks.noise((model.config.d_model, rank)).float().to(device)
    learned = random.clone().requires_grad_()
    optimizer = torch.optim.Adam([learned], lr=0.1)
    with machine.in_mode(model, training=False):
        # Turn the subspace until swaps among the `fit` pairs give the wanted answers.
        x, donated, wanted = training
        for rows in np.random.default_rng(0).integers(len(x), size=(steps, 64)):
            with torch.enable_grad():
                loss = task.loss(answer(x[rows], donated[rows], learned), wanted[rows]).mean()
                loss.backward(inputs=[learned])  # the model does not change
            optimizer.step()
            optimizer.zero_grad()

        # Score it on the `test` pairs. The null is the subspace that it started from.
        x, donated, wanted = testing
        follows = {}
        for kind, directions in dict(learned=learned, random=random).items():
            slices = zip(x.split(64), donated.split(64), strict=True)
            output = torch.cat([answer(*each, directions) for each in slices])
            follows[kind] = hits(output, wanted.reshape(len(x), 1, -1)[..., 0].numpy())
    return follows


def _swapped_answers(task: Task, batch: Batch, name: str, shot: int) -> tuple[Tensor, Array]:
    """Each row's answer if its latent `name` were that of the row before, and which rows to use.

    A row that shares any latent with its donor is left out: copying too much could pass there.
    """
    donated = np.roll(latent(batch, name), 1, axis=0)
    if (wanted := task.counterfactual(batch.latents | {name: donated})) is None:
        raise UserError(f"{task} does not say what a swap should give: add counterfactual()")
    if np.array_equal(wanted[:, shot], batch.y[:, shot]):
        raise UserError(f"counterfactual() does not use {name} at shot {shot}: choose another")
    latents = [v[:, shot] for v in batch.latents.values() if np.shape(v) == batch.y.shape[:2]]
    varying = [values for values in latents if len(set(values)) > 1]  # in modexp, y is among them
    differs = [values != np.roll(values, 1) for values in varying]
    if not (usable := np.all(differs, axis=0)).any():
        raise UserError("no two sequences differ in all their latents: raise --size")
    return checks.as_tensor(wanted[:, [shot]]), usable


# The commands: each prints an analysis's numbers, and returns rows of panels to draw -------------


def table(title: str, rows: dict[str, Any]) -> None:
    print(f"  {title}")
    for name, row in rows.items():
        cells = [f"{v:4.2f}" if v.dtype.kind == "f" else f"{v:4}" for v in np.asarray(row)]
        print("   ", name.ljust(max(9, *map(len, rows))), *cells)


def by_shot(
    title: str, ylabel: str, batch: Batch, series: dict[str, Any], first: int = 0, **more: Any
) -> Panel:
    """Print a table with a column for each shot from `first` on, and return it as a panel."""
    shots = np.arange(first, len(batch.at))
    table(f"{title}: {ylabel}, by shot", {"": shots} | series)
    lines = {name: [(shots, values)] for name, values in series.items()}
    borders = [start - 0.5 for start in block_starts(batch) if start > first]
    labels = dict(title=title, xlabel="shot", ylabel=ylabel)
    return dict(kind="lines", series=lines, borders=borders, **labels, **more)


def by_layer(title: str, xlabel: str, values: Array, says: str = "", unit: str = "") -> Panel:
    table(f"{title}, by {xlabel}", {f"layer {i}": row for i, row in enumerate(values)})
    return plots.matrix(title, values, says or title, xlabel, "layer", unit)


def _summarise(scores: dict[str, Array], title: str, shot: int = 0) -> tuple[dict, dict]:
    """The means of some scores (B, A), and the margins of their 95% intervals. Prints one shot."""
    means = {name: each.mean(0) for name, each in scores.items()}
    margins = {name: 1.96 * each.std(0) / len(each) ** 0.5 for name, each in scores.items()}
    print(f"  {title}, with a 95% interval")
    for name in scores:
        print(f"    {name:9} {means[name][shot]:.3f} +- {margins[name][shot]:.3f}")
    return means, margins


def _rule(wanted: Array) -> str:
    return "\n(a number is right if it is within 30%)" if wanted.dtype.kind == "f" else ""


@dataclass
class Analysis(Settings):
    split: str = flag("test", "which sequences: train, test, or a task's own such as mismatch")
    size: int = flag(2000, "number of sequences", 10, 100_000)

    def __call__(self, model: Transformer, task: Task, batch: Batch) -> list[list[Panel]]:
        raise NotImplementedError

    def _in_training(self, log: Log) -> list[Panel]:
        """Panels to add from the run's log."""
        return []


@dataclass
class Shots(Analysis):
    """The loss or accuracy after each number of examples, beside the ideal, and the errors."""

    where: str = list_flag("", "set apart the answers with these latents, as in a=30 or a=30,x=0-1")
    against: str = flag("y", "the latent that counts as the right answer")
    last: int = flag(0, "count errors in this many final shots; 0 for the last block")

    def __call__(self, model: Transformer, task: Task, batch: Batch) -> list[list[Panel]]:
        wanted, output = latent(batch, self.against), train.predict(model, batch.x, batch.at)
        chosen = meets(batch, self.where) if self.where else np.ones(wanted.shape, dtype=bool)
        groups = {self.where: chosen, "others": ~chosen} if self.where else {"model": chosen}
        # Where the answer is a real number or a random draw, only the loss can rank two models.
        by_loss = self.against == "y" and (wanted.dtype.kind == "f" or batch.soft_y is not None)

        def score(output: Tensor, among: Array) -> Array:
            each = task.loss(output, batch.target).numpy() if by_loss else hits(output, wanted)
            return share(each, among)

        references = {f"ideal {self.where}".strip(): task.ideal(batch)} | task.simpler(batch)
        references |= {"chance": torch.zeros_like(output)} if by_loss else {}
        scores = {name: score(output, among) for name, among in groups.items()}
        scores |= {name: score(r, chosen) for name, r in references.items() if r is not None}
        measure = "loss" if by_loss else f"share of answers equal to {self.against}"
        curve = by_shot(self.split, measure, batch, scores, says="How good each answer is")
        curve |= dict(blocks=task.block_names, references=list(references))
        if by_loss and len(batch.at) > 1 and not self.last:
            return [[plots.by_examples(curve)]]
        return [[curve, *self._errors(batch, ~hits(output, wanted), groups, _rule(wanted))]]

    def _errors(self, batch: Batch, wrong: Array, groups: dict, rule: str) -> list[Panel]:
        """At each of the last shots: the errors, and the sequences that make their last one."""
        first = max(0, len(batch.at) - self.last) if self.last else block_starts(batch)[-1]
        errors, endings = {}, {}
        for name, among in groups.items():
            counted = (wrong & among)[:, first:]
            so_far, in_all = counted.cumsum(1), counted.sum(1, keepdims=True)
            errors[name] = counted.sum(0)
            endings[name] = (counted & (so_far == in_all)).sum(0)
            total = f"{counted.sum()} errors in {among[:, first:].sum()} from shot {first}"
            print(f"  {name}: {total}", *rule.splitlines()[1:])
        count, last = f"errors in {self.size} sequences", "sequences with their last error"
        return [
            by_shot(self.split, count, batch, errors, first, says=f"Where the errors are{rule}"),
            by_shot(self.split, last, batch, endings, first, says=f"Where the errors end{rule}"),
        ]

    def _in_training(self, log: Log) -> list[Panel]:
        return plots.while_training(log) if (self.split, self.where) == ("test", "") else []


@dataclass
class Decode(Analysis):
    """Linear probes for each latent, layer and shot, with three nulls."""

    size: int = flag(1000, "sequences that score the probe", 10, 100_000)
    latents: str = list_flag("y", "what to decode, as in y,inner,b")
    fit: int = flag(8000, "training sequences that fit it", 10, 100_000)
    protocol: str = flag("unseen", "paper: fit on 80% of the --size", choices="unseen paper")
    shot: int | None = flag(None, "probe only this answer; -1 is the last", -1e9)

    def __call__(self, model: Transformer, task: Task, batch: Batch) -> list[list[Panel]]:
        shot = key_shot(batch) if self.shot is None else self.shot
        shot = checks.index("shot", shot, len(batch.at))
        if self.protocol == "paper":  # nearly every scored (a, b) is then among the fitted ones
            cut = len(batch.x) * 4 // 5
            fit, batch = batch.take(slice(cut)), batch.take(slice(cut, None))
        else:
            fit = fitting_set(task, self.fit, batch)
        one = self.shot is not None and len(fit.at) == len(batch.at)
        if one:  # then that answer is the only one left, at index 0
            fit, batch = _at_shots(fit, [shot]), _at_shots(batch, [shot])
        row, names = [], self.latents.replace(",", " ").split()
        for name, scores in decode(model, fit, batch, names).items():
            unit = "probe R^2" if latent(batch, name).dtype.kind == "f" else "probe accuracy"
            says = f"Reading {name} from the stream"
            means, margins = _summarise(scores, f"{name} at shot {shot}", 0 if one else shot)
            if one:
                row.append(plots.by_depth(name, means, f"{says} at shot {shot}", unit))
            else:
                panel = by_shot(name, unit, batch, means, says=says)
                row.append(panel | dict(margins=margins, blocks=task.block_names))
        return [row]


@dataclass
class Attention(Analysis):
    """Each head's mean attention, and how much of the last block's goes to each block."""

    def __call__(self, model: Transformer, task: Task, batch: Batch) -> list[list[Panel]]:
        patterns, panels, shares = train.mean_attention(model, batch.x), [], {}
        borders = [int(block[0]) - 0.5 for block in block_positions(batch)[1:]]
        for layer, head in np.ndindex(patterns.shape[:2]):
            name, pattern = f"head {layer}.{head}", patterns[layer, head]
            shares[name] = attention_by_block(pattern, batch)
            axes = "attended to", "attending", "mean attention"
            panel = plots.matrix(name, pattern, f"Which positions {name} looks at", *axes)
            panels.append(panel | dict(borders=borders, blocks=task.block_names))
        table("attention from the last block, by block", shares)
        return plots.grid(panels, model.config.heads)


@dataclass
class Ablate(Analysis):
    """The task's metrics with one head silenced at a time."""

    size: int = flag(500, "number of sequences", 10, 100_000)

    def __call__(self, model: Transformer, task: Task, batch: Batch) -> list[list[Panel]]:
        intact, row = train.evaluate(model, task, batch), []
        for key, grid in ablate(model, task, batch).items():
            title, unit = f"{key} ({intact[key]:.2f} intact)", key.replace("_", " ")
            says = f"{unit.capitalize()} with one head silenced\n({intact[key]:.2f} with none)"
            row.append(by_layer(title, "silenced head", grid, says, unit))
        return [row]


@dataclass
class Patch(Analysis):
    """Swap in a donor's stream at one layer and block: does the answer become the donor's?"""

    split: str = flag("train", "the donors, each paired with a test sequence; try mismatch-a")
    size: int = flag(500, "number of pairs", 10, 100_000)
    against: str = flag("y", "the donor's latent that the answer should become; try composed")

    def __call__(self, model: Transformer, task: Task, batch: Batch) -> list[list[Panel]]:
        clean = train.held_out(task, self.size)
        if torch.equal(batch.x, clean.x):  # no sequence should be its own donor
            batch = batch.take(np.roll(np.arange(self.size), 1))
        follows, row = patch(model, clean, batch.x, latent(batch, self.against)), []
        for shot in sorted({block_starts(clean)[-1], len(clean.at) - 1}):
            title = f"follows the donor at shot {shot}"
            says = f"Does shot {shot} follow the donor?\n(blank: the patch is the answer itself)"
            says += _rule(latent(batch, self.against))
            panel = by_layer(title, "patched block", follows[..., shot], says, "share of answers")
            row.append(panel | dict(limits=(0, 1), xticks=task.block_names))
        return [row]


@dataclass
class Interchange(Analysis):
    """Swap one latent's learned subspace between two sequences: does the answer follow it?"""

    latents: str = list_flag("inner", "what to swap, as in inner,b")
    layer: int = flag(-2, "whose output is changed; -1 is the last", -128, 127)
    shot: int | None = flag(None, "at which answer; None for the first of the last block", -1e9)
    rank: int = flag(32, "dimensions of the subspace", 1, 4096)
    fit: int = flag(4000, "training pairs that the subspace is learned on", 10, 100_000)
    steps: int = flag(300, "updates of the subspace")

    def __call__(self, model: Transformer, task: Task, batch: Batch) -> list[list[Panel]]:
        fit, row = fitting_set(task, self.fit, batch), []
        how = self.layer, self.shot, self.rank, self.steps
        for name in self.latents.replace(",", " ").split():
            found = interchange(model, task, fit, batch, name, *how)
            means, margins = _summarise(found, f"answers that follow a swap of {name}")
            layer = self.layer % model.config.layers
            says = f"Does the answer follow {name}, swapped after layer {layer}?"
            says += _rule(latent(batch, "y"))
            panel = plots.chart(name, means, says, f"subspace of rank {self.rank}", "share")
            row.append(panel | dict(margins=margins, limits=(0, 1.1)))
        return [row]


@dataclass
class Induction(Analysis):
    """The induction circuit: copy each parent, match it with the query, and vote."""

    def __call__(self, model: Transformer, task: Task, batch: Batch) -> list[list[Panel]]:
        circuit = induction(model, task, batch)
        shares = {f"head 1.{head}": share[None] for head, share in enumerate(circuit["found"])}
        shares["uniform"] = circuit["uniform"][None]
        print(f"  first-layer head on each parent: {circuit['copiers'].tolist()}")
        table("share of attention on the positions that match the query", shares)
        rows = plots.induction(train.mean_attention(model, batch.x[:256])[0], circuit)
        caveat = _caveat(model, batch.x)
        for _, match, *_ in rows:
            match["says"] += caveat
        return rows


@dataclass
class Look(Analysis):
    """Single sequences: where each head looks from an answer, the prediction and the truth."""

    size: int = flag(1, "number of sequences", 1, 1000)
    input: str = flag("", "your own tokens, with spaces or commas")

    def __call__(self, model: Transformer, task: Task, batch: Batch) -> list[list[Panel]]:
        many = train.held_out(task, max(100, self.size), self.split)
        if self.input:
            many, shot = typed_in(task, many.take(slice(8)), self.input)
            ideal = task.ideal(many)  # if it varies, it reads latents that the user has not given
            known = ideal is not None and (ideal[:, shot] == ideal[0, shot]).all()
            return [_look(model, many.take([0]), shot, ideal if known else None)]
        rows = []
        for one in (many.take([i]) for i in clearest(task, many)[: self.size]):
            output, truth = train.predict(model, one.x, one.at)[0].numpy(), latent(one, "y")[0]
            guess = output[:, 0] if truth.dtype.kind == "f" else output.argmax(-1)
            with np.printoptions(precision=2, suppress=True):
                print(task.describe(one), columns({"truth": truth, "model": guess}), sep="\n")
            rows.append(_look(model, one, key_shot(one), task.ideal(one)))
        return rows


def _look(model: Transformer, one: Batch, shot: int, ideal: Tensor | None) -> list[Panel]:
    x, classes = one.x[:, : one.at[shot] + 1], not one.y.is_floating_point()
    outputs = {"model": train.predict(model, x, EVERYWHERE)[0, -1]}
    outputs |= {} if ideal is None else {"ideal": ideal[0, shot]}
    answers = {name: (v.softmax(-1) if classes else v).numpy() for name, v in outputs.items()}
    top = np.sort(np.argsort(-sum(answers.values()))[:5])
    shown = {"answer": top} | {name: values[top] for name, values in answers.items()}
    table(f"the prediction at position {x.shape[1] - 1}", shown)
    patterns = torch.cat(list(activations(model, x, ["pattern"], -1).values()))
    return plots.look(
        x[0].numpy(), patterns.numpy(), answers, "probability" if classes else "value"
    )


def clearest(task: Task, batch: Batch) -> Array:
    """The rows, first those whose context settles the answer and is not swamped by one token."""
    rows, shot = np.arange(len(batch.x)), key_shot(batch)
    if batch.y.is_floating_point() or (ideal := task.ideal(batch)) is None:
        return rows
    settled = ideal.softmax(-1)[rows, shot, batch.y[:, shot]] > 0.9
    return np.lexsort(([x.unique(return_counts=True)[1].max() for x in batch.x], ~settled))


def typed_in(task: Task, batch: Batch, text: str) -> tuple[Batch, int]:
    """The batch with a user's tokens written over the start of each row, and the shot they ask."""
    words, (vocab, _, _), end = text.replace(",", " ").split(), task.shape, int(batch.at[-1]) + 1
    if batch.x.is_floating_point():
        raise UserError(f"--input takes tokens, and {task} reads real numbers")
    if not 0 < len(words) <= end or not all(w.isdecimal() and int(w) < vocab for w in words):
        raise UserError(f"--input takes 1 to {end} tokens, each from 0 to {vocab - 1}")
    tokens, x = list(map(int, words)), batch.x.clone()
    if len(batch.at) == 1 and len(tokens) < end:  # this model has only ever answered at the end
        K = 1 if (graph := task.graph()) is None else len(graph)
        context, query = tokens[:-K], tokens[-K:]
        if not context:
            raise UserError(f"--input needs a context before its query of {K}: give more tokens")
        print(f"  The model answers only at position {end - 1}, so {context} is repeated to fill")
        print(f"  the context before the query {query}.")
        tokens = [*(context * end)[K - end :], *query]
    if len(tokens) - 1 not in batch.at:
        lengths = f"{(batch.at[:6] + 1).tolist()}" + " and so on" * (len(batch.at) > 6)
        raise UserError(f"--input must end at an answer: give {lengths} tokens")
    x[:, : len(tokens)] = torch.tensor(tokens)
    return replace(batch, x=x), batch.at.tolist().index(len(tokens) - 1)


@flags.script
def main(argv: list[str]) -> None:
    text = "Look inside models: print the numbers and draw them."
    parser = flags.Parser(text, "COMMAND MODEL... [flags]")
    analysis = parser.read_command(argv, Analysis.__subclasses__())
    parser.add_argument("models", nargs="+", type=user_path, help="checkpoints or run folders")
    parser.add_argument("--out", type=plots.figure_path, default=argv[0], help="[COMMAND.png]")
    text = "other settings of the model's task, as in alpha=1,parents=free"
    parser.add_argument("--target", action="append", default=[], help=text)
    machine.add_device_flag(parser)
    args = parser.parse_args(argv)
    runs, target = {path: train.read(path) for path in flags.expanded(args.models)}, args.target
    tasks = {path: _shifted(run, ",".join(target)) for path, run in runs.items()}
    rows = []
    for path, label in logs.labels(list(runs), lambda path: folder.card(runs[path])).items():
        machine.say(" on ".join([f"== {path}", *target]))
        model, task = runs[path].model.to(args.device), tasks[path]
        found = analysis(model, task, train.held_out(task, analysis.size, analysis.split))
        if found and not target:
            found[0] += analysis._in_training(runs[path].rows)
        label |= {key: " on ".join([label[key], *target]) for key in ("name", "run")}
        rows += [plots.titled(panels=row, **label) for row in found]
    if any(rows):
        plots.save(rows, args.out)


def _shifted(run: train.Run, target: str) -> Task:
    """The run's task under other settings, such as "alpha=1", if its model can read that."""
    task = train.inherit(run.task, flags.varied(run.task, target)) if target else run.task
    checks.check_fit(run.model.config, task)
    return task


keep_released_names(globals(), "probe")  # so that older programs go on working
if __name__ == "__main__":
    main()
