"""What one model computes: attention, circuits, probes and interventions.

    python probe.py induction pretrained/markov-n2.pt
    python probe.py shots pretrained/markov-n2-all.pt --target alpha=1
    python probe.py decode pretrained/modexp-10-10-4.pt --latents inner --shot 20

Each analysis is a function from a model and some sequences to arrays, and works on any task that
has what it needs. The commands, in the last section, print those arrays and have them drawn.
`induction` is Mechanism 1 of Transfer. `decode` is Sec. 3.2 and Appendix C of Curricula, and the
interventions are the causal tests that its Sec. 5 leaves to future work.
"""

import re
import warnings
from collections import defaultdict
from collections.abc import Collection, Mapping
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch
from torch import Tensor, einsum

import plots
import train
from model import EVERYWHERE, HookAt, Transformer, no_hook
from nanoicl import checks, cli, logs, machine, stats
from nanoicl.cli import Settings, UserError, flag, say, user_path
from plots import Panel
from tasks import Array, Batch, Task, columns, varied

# Looking: activations, and the induction circuit -------------------------------------------------


def activations(
    model: Transformer, x: Tensor, sites: Collection[str] = (), at: Any = EVERYWHERE
) -> dict[tuple[int, str], Tensor]:
    """Every activation, by (layer, site). To save memory, name some sites or positions."""
    x, sites = checks.as_tensor(x), [sites] if isinstance(sites, str) else sites
    parts = defaultdict(list)

    def record(layer: int, site: str, value: Tensor) -> None:
        if site in sites or not sites:
            parts[layer, site].append(value[..., at, :].to("cpu", copy=True))

    for rows in machine.slices(model, x):
        train.predict(model, x[rows], EVERYWHERE, record)
        each = sum(slices[0][0].numel() for slices in parts.values())  # for one sequence
        checks.check_numbers(each * len(x), "--size or --fit, or keep fewer sites")
    for site in sites:
        if sum(here == site for _, here in parts) < model.config.layers:
            raise UserError(f'the model does not call the hook "{site}" in every layer')
    return {key: torch.cat(parts.pop(key)) for key in list(parts)}


def residuals(model: Transformer, batch: Batch) -> Array:
    """(layers, B, A, D): the residual stream after each layer, at the answer positions."""
    return torch.stack(list(activations(model, batch.x, ["resid"], batch.at).values())).numpy()


@torch.no_grad()
def induction(model: Transformer, task: Task, batch: Batch) -> dict[str, Tensor]:
    """Given "... A B ... A", how does a model predict B? It copies, matches and votes.

    The products of weights below leave out LayerNorm, the MLPs and the positions.
    """
    if (graph := task.graph()) is None or batch.x.is_floating_point():
        raise UserError("an induction circuit needs a task with tokens and a parent graph()")
    if "on_parents" not in (row := train.evaluate(model, task, batch)):
        raise UserError('the model does not call the hook "pattern" in every layer')
    # Every head has been scored: on each parent (layers, H, K), and on the matches (layers, H).
    on_parents, on_matches = torch.tensor(row["on_parents"]), torch.tensor(row["on_matches"])
    uniform_on_parents, uniform = (
        torch.tensor(row[f"uniform_on_{k}"]) for k in ("parents", "matches")
    )
    table, attention = model.embed.table, [block.attn for block in model.blocks]

    # 1. Copy. At B, a head looks at the parent and writes "my parent is A", through its OV circuit.
    # For each parent, take the first layer with a head that looks there enough, or else the best.
    enough = uniform_on_parents + (1 - uniform_on_parents) / 4
    in_time = on_parents[: max(1, len(on_parents) - 1)]  # nothing would read the last layer's copy
    copy_layers = in_time.amax(1).minimum(enough).argmax(0)  # (K,)
    shares, copiers = on_parents[copy_layers, :, range(len(graph))].max(1)  # (K,) each
    messages = [table @ attention[i].W_OV[h] for i, h in zip(copy_layers, copiers, strict=True)]

    # 2. Match. At the last A, a head looks for the positions that say "my parent is A". Through its
    # QK circuit, a token should give its highest score to the message about that same token.
    good = on_matches > (uniform + 1) / 2  # (layers, H): over halfway from uniform to all
    layer = int(on_matches.amax(1).argmax()) if good.any() else model.config.layers - 1
    matchers = good[layer] if good.any() else torch.ones(model.config.heads, dtype=torch.bool)
    keys = torch.stack(messages)  # (K, V, D): what a position holds about each of its parents
    for k, parents in enumerate(graph):
        if copy_layers[k] >= layer:  # that message comes too late
            keys[k] = 0
        one_back = all(parent in (-1, t - 1) for t, parent in enumerate(parents))
        if one_back and model.embed.previous is not None:
            keys[k] += model.embed.previous  # under --smear, the embedding copies the token before
    # In a 3-gram the query is the last token and the one before, which is that token's own parent.
    queries = torch.cat([table[None], keys[:-1]])
    match = einsum("kqd,hdc,kpc->khqp", queries, attention[layer].W_QK, keys).cpu()

    # 3. Vote. That head now attends to B. Through its OV circuit, B should raise the logit of B.
    votes = (table @ attention[layer].W_OV @ model.unembed).cpu()
    for_itself = votes[matchers].sum(0).argmax(-1) == torch.arange(len(table))

    return {
        "copy_layers": copy_layers,  # (K,) the layer of the head that copies each parent
        "copiers": copiers,  # (K,) and its number
        "on_parents": shares,  # (K,) the share of its attention that lands there
        "uniform_on_parents": uniform_on_parents,  # (K,) the null of that
        "match_layer": torch.tensor(layer),
        "matchers": matchers,  # (H,) which of its heads match, or all of them if none does
        "found": on_matches[layer],  # (H,) their shares of attention on the matches
        "uniform": uniform,  # the null of that
        "match": match,  # (K, H, V, V) their scores: [query's token, position's parent token]
        "votes": votes,  # (H, V, V) what they add to the logits: [token attended to, logit]
        "has_copy": shares > enough,
        "has_match": good.any(),
        "has_vote": for_itself.all(),
    }


@torch.no_grad()
def qk_caveat(model: Transformer, x: Tensor) -> str:
    """For a figure of W_QK. Under rotary positions or --qk-norm it is not the whole story."""
    seen, h, T = activations(model, x[:4], ["pattern", "resid"]), model.embed(x[:4]), x.shape[1]
    for layer, block in enumerate(model.blocks):
        inputs = block.norm(h)[:, None]
        pattern = (inputs @ block.attn.W_QK @ inputs.mT + block.attn.mask[:T, :T]).softmax(-1)
        if not pattern.cpu().allclose(seen[layer, "pattern"], rtol=0.01, atol=1e-3):
            return "\n(W_QK alone does not give this model's scores)"
        h = seen[layer, "resid"].to(h.device)
    return ""


def attention_by_block(patterns: Tensor, batch: Batch) -> Array:
    """(..., blocks): how much of the last block's attention (..., T, S) goes to each block."""
    blocks = block_positions(batch)
    received = patterns.numpy()[..., blocks[-1], :].mean(-2)
    return np.stack([received[..., block].sum(-1) for block in blocks], -1)


def block_positions(batch: Batch) -> list[Array]:
    """The positions of each block. A task without blocks is cut before its last answer."""
    cuts = batch.at[block_starts(batch)[1:] or [-1]]
    return np.split(np.arange(batch.x.shape[1]), cuts.numpy())


def block_starts(batch: Batch) -> list[int]:
    """The first shot of each block, as marked by a latent called "block"."""
    blocks = latent(batch, "block")[0] if "block" in batch.latents else np.zeros(1)
    return sorted(np.unique(blocks, return_index=True)[1].tolist())


def latent(batch: Batch, name: str) -> Array:
    """(B, A): a hidden variable, or "y" for the answers themselves."""
    known = {"y": first_number(batch.y)} | batch.latents
    if name not in known:
        raise UserError(f"this task has no latent {name!r}: choose from {', '.join(known)}")
    return np.broadcast_to(known[name], batch.y.shape[:2])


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


def decode(
    model: Transformer, fit: Batch, test: Batch, names: list[str], ingredients: Mapping = {}
) -> dict[str, dict[str, Array]]:
    """For each latent, the scores (B, A) on `test` of a probe on each layer, and of its nulls."""
    if len(fit.at) != len(test.at):
        raise UserError("the splits have different numbers of answers: use --protocol paper")
    shots, cut = range(len(test.at)), len(fit.x)

    def both(name: str) -> Array:
        """(B, A): the rows that fit a probe, and from `cut` on those that score it."""
        return np.concatenate([latent(fit, name), latent(test, name)])

    def probes(features: Array, labels: Array, guess: bool = False) -> Array:
        """(B, A): the scores of a probe of its own for each shot, on features (B, A, D)."""
        jobs = [(features[:, shot], labels[:, shot], cut, guess) for shot in shots]
        return np.transpose(machine.on_all_cores(linear_probe, jobs))

    wanted = {name: both(name) for name in names}
    trained, untrained = (
        np.concatenate([residuals(each, fit), residuals(each, test)], axis=1)
        for each in (model, train.untrained(model.config).to(machine.device_of(model)))
    )
    results = {}
    for name, labels in wanted.items():
        scores = {f"layer {i}": probes(stream, labels) for i, stream in enumerate(trained)}
        best = np.mean(list(scores.values()), 1).argmax(0)  # (A,): the best layer at each shot
        # The nulls: what a probe scores when it is fitted to labels that mean nothing, with no
        # features at all, and on a model that has learned nothing, at that same layer.
        shuffled = np.concatenate(
            [np.random.default_rng(0).permutation(labels[:cut]), labels[cut:]]
        )
        scores["shuffled"] = probes(trained[-1], shuffled)
        scores["majority"] = probes(trained[-1], labels, guess=True)
        scores["untrained"] = probes(np.stack([untrained[best[s], :, s] for s in shots], 1), labels)
        if name in ingredients:  # and on a stream that held these, and had not combined them
            one_hot = [both(part)[..., None] == np.unique(both(part)) for part in ingredients[name]]
            scores["ingredients"] = probes(np.concatenate(one_hot, -1).astype("float32"), labels)
        results[name] = scores
    return results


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


def at_shots(batch: Batch, shots: list[int]) -> Batch:
    """Only these answers, and the positions that lead up to them."""
    at, latents = batch.at[shots], {name: latent(batch, name)[:, shots] for name in batch.latents}
    return Batch(batch.x[:, : at.max() + 1], batch.y[:, shots], at, batch.weights[shots], latents)


# Interventions: is it used? ----------------------------------------------------------------------


def without_head(layer: int, head: int, mean: bool = False) -> HookAt:
    """A hook that silences one head, or holds it at its mean over the sequences."""

    def change(z: Tensor) -> Tensor:
        z, h = z.clone(), checks.index("head", head, z.shape[1])
        z[:, h] = z[:, h].mean(0) if mean else 0
        return z

    return HookAt(layer, "z", change)


def ablate(model: Transformer, task: Task, batch: Batch, mean: bool = False) -> dict[str, Array]:
    """Each of the task's metrics, (layers, H), with one head silenced at a time.

    Silence also takes away a constant that later layers expect. Holding it at its mean does not.
    """
    shape = model.config.layers, model.config.heads
    hooks = [without_head(layer, head, mean) for layer, head in np.ndindex(shape)]
    rows = [train.evaluate(model, task, batch, hook) for hook in hooks]
    keys = [key for key in rows[0] if isinstance(rows[0][key], float) and "uniform" not in key]
    return {key: np.reshape([row[key] for row in rows], shape) for key in keys}


def patch(model: Transformer, batch: Batch, donor: Tensor, wanted: Array) -> Array:
    """(layers, blocks, A): the share of answers that become `wanted`, after one block is patched.

    Patching the last layer at an answer just copies the donor's output, so those cells are NaN.
    """
    blocks = block_positions(batch)
    follows = np.zeros((model.config.layers, len(blocks), len(batch.at)))
    for rows in machine.slices(model, batch.x):
        for (layer, _), stream in activations(model, donor[rows], ["resid"]).items():
            for block, where in enumerate(blocks):
                output = train.predict(model, batch.x[rows], batch.at, paste(stream, layer, where))
                follows[layer, block] += hits(output, wanted[rows]).sum(0) / len(wanted)
    for block, where in enumerate(blocks):
        follows[-1, block, np.isin(batch.at, where)] = np.nan
    return follows


def paste(donated: Tensor, layer: int, where: Array) -> HookAt:
    """A hook under which the stream that leaves a layer is the donor's, at these positions."""

    def change(stream: Tensor) -> None:
        stream[:, where] = donated[:, where].to(stream.device)

    return HookAt(layer, "resid", change)


def hits(output: Tensor, wanted: Array) -> Array:
    """(B, A): the top class is the wanted one, or a number is within 30% of the wanted one."""
    if wanted.dtype.kind == "f":
        return abs(output[..., 0].numpy() - wanted) <= 0.3 * abs(wanted)
    return output.argmax(-1).numpy() == wanted


def interchange(
    model: Transformer, task: Task, fit: Batch, test: Batch, name: str, layer: int | None = None,
    shot: int | None = None, rank: int | None = None, steps: int = 300,
) -> dict[str, Array]:  # fmt: skip
    """Does the model use a latent? Distributed alignment search, after Geiger et al.

    Learn some directions of one layer's stream at one answer, such that swapping them in from a
    donor gives the answer that follows from the donor's latent and the receiver's other latents.
    Returns whether that happens, (pairs, 1), for the learned directions and for random ones.
    """
    swap = learn_swap(model, task, fit, name, layer, shot, rank, steps)
    return try_swap(model, task, test, swap)


@dataclass
class Swap:
    name: str  # of the latent
    layer: int
    shot: int
    directions: Tensor  # (D, rank)


def learn_swap(
    model: Transformer, task: Task, fit: Batch, name: str, layer: int | None = None,
    shot: int | None = None, rank: int | None = None, steps: int = 300,
) -> Swap:  # fmt: skip
    """The directions and, unless it is given, the layer. The rank is a third of the width."""
    layers, width, device = model.config.layers, model.config.d_model, machine.device_of(model)
    shot = checks.index("shot", key_shot(fit) if shot is None else shot, len(fit.at))
    if (rank := rank or max(1, width // 3)) > width:
        raise UserError(f"--rank {rank} is more than the stream's width, {width}")
    x, wanted, usable = pairs(task, fit, name, shot)
    streams = [stream.to(device) for stream in activations(model, x, ["resid"]).values()]

    def answer(layer: int, rows: Array, directions: Tensor) -> Tensor:
        """A swap changes only the last position, so only that one is computed again."""
        ours, theirs = (streams[layer][r, -1:] for r in (rows, rows - 1))
        h = swapped(ours, theirs, directions)
        for block, before in zip(model.blocks[layer + 1 :], streams[layer:], strict=False):
            h = block(torch.cat([before[rows, :-1], h], 1), slice(-1, None), no_hook)
        return (model.norm(h) @ model.unembed).cpu()

    def search(layer: int, steps: int) -> Tensor:
        """Turn the directions until swaps give the wanted answers. The model does not change."""
        directions = random_directions(width, rank).to(device).requires_grad_()
        optimizer = torch.optim.Adam([directions], lr=0.1)
        for rows in np.random.default_rng(0).choice(usable, (steps, 64)):
            with torch.enable_grad():
                loss = task.loss(answer(layer, rows, directions), wanted[rows]).mean()
                loss.backward(inputs=[directions])
            optimizer.step()
            optimizer.zero_grad()
        return directions.detach()

    def trial(layer: int) -> float:
        output = answer(layer, some := usable[:500], search(layer, steps // 4))
        return hits(output, first_number(wanted[some])).mean()

    with machine.evaluating(model):
        if layer is None:  # after the last layer, a swap would only be editing the output
            layer = max(range(max(1, layers - 1)), key=trial)
        layer = checks.index("layer", layer, layers)
        return Swap(name, layer, shot, search(layer, steps))


def try_swap(model: Transformer, task: Task, test: Batch, swap: Swap) -> dict[str, Array]:
    """Whether each answer follows the swap. The null is the directions that it started from."""
    x, wanted, usable = pairs(task, test, swap.name, swap.shot)
    donated = activations(model, x, ["resid"], [-1])[swap.layer, "resid"]

    def follows(directions: Tensor, rows: Array) -> Array:
        def change(stream: Tensor) -> None:
            stream[:, -1:] = swapped(stream[:, -1:], donated[rows - 1], directions)

        output = train.predict(model, x[rows], slice(-1, None), HookAt(swap.layer, "resid", change))
        return hits(output, first_number(wanted[rows]))

    kinds = dict(learned=swap.directions, random=random_directions(*swap.directions.shape))
    parts = [usable[rows] for rows in machine.slices(model, x[usable])]
    return {kind: np.concatenate([follows(d, rows) for rows in parts]) for kind, d in kinds.items()}


def swapped(ours: Tensor, theirs: Tensor, directions: Tensor) -> Tensor:
    """A stream that is the donor's along these directions, and else our own."""
    basis = torch.linalg.qr(directions.to(ours.device)).Q  # (D, rank), orthonormal
    return ours + (theirs.to(ours.device) - ours) @ basis @ basis.T


def random_directions(width: int, rank: int) -> Tensor:
    return torch.tensor(np.random.RandomState(0).randn(width, rank)).float()


def pairs(task: Task, batch: Batch, name: str, shot: int) -> tuple[Tensor, Tensor, Array]:
    """The inputs, what a swap should answer, and the rows to use. A donor is the row before.

    A row is left out if it shares a latent with its donor, where copying too much could pass, or if
    the swap would not change its answer, where copying nothing would.
    """
    donated = np.roll(latent(batch, name), 1, axis=0)
    if (answers := task.counterfactual(batch.latents | {name: donated})) is None:
        raise UserError(f"{task} does not say what a swap should give: add counterfactual()")
    wanted = checks.as_tensor(answers)[:, [shot]]
    usable = (first_number(wanted) != latent(batch, "y")[:, [shot]])[:, 0]
    if not usable.any():
        raise UserError(f"counterfactual() does not use {name} at shot {shot}: choose another")
    for values in (latent(batch, key)[:, shot] for key in batch.latents):
        if len(set(values)) > 1:
            usable &= values != np.roll(values, 1)
    if not usable.any():
        raise UserError("no two sequences differ in all their latents: raise --size")
    return batch.x[:, : batch.at[shot] + 1], wanted, np.flatnonzero(usable)


def first_number(answers: Tensor) -> Array:
    """(B, A): classes as they are, and of each vector its first coordinate."""
    return answers.reshape(*answers.shape[:2], -1)[..., 0].numpy()


def key_shot(batch: Batch) -> int:
    """The most telling answer: the first of the last block, or without blocks the last of all."""
    return block_starts(batch)[-1] or len(batch.at) - 1


# The commands: each prints an analysis's numbers, and returns rows of panels to draw -------------


@dataclass
class Analysis(Settings):
    split: str = flag("test", "which sequences: train, test, or a task's own such as mismatch")
    size: int = flag(2000, "number of sequences", 10, 100_000)

    def __call__(self, model: Transformer, task: Task, batch: Batch) -> list[list[Panel]]:
        raise NotImplementedError


@dataclass
class Look(Analysis):
    """Single sequences: where each head looks from an answer, the prediction and the truth."""

    size: int = flag(1, "number of sequences", 1, 100)
    input: str = flag("", "your own tokens, with spaces or commas")

    def __call__(self, model: Transformer, task: Task, batch: Batch) -> list[list[Panel]]:
        many = train.held_out(task, 100, self.split)
        if self.input:
            many, shot = typed_in(task, many.take(slice(8)), self.input)
            ideal = task.ideal(many)  # if it varies, it reads latents that the user has not given
            known = ideal is not None and (ideal[:, shot] == ideal[0, shot]).all()
            return [self.row(model, many.take([0]), shot, ideal if known else None)]
        rows = []
        for one in (many.take([i]) for i in clearest(task, many)[: self.size]):
            output, truth = train.predict(model, one.x, one.at)[0].numpy(), latent(one, "y")[0]
            guess = output[:, 0] if truth.dtype.kind == "f" else output.argmax(-1)
            with np.printoptions(precision=2, suppress=True):
                say(task.describe(one), columns({"truth": truth, "model": guess}), sep="\n")
            rows.append(self.row(model, one, key_shot(one), task.ideal(one)))
        return rows

    def row(self, model: Transformer, one: Batch, shot: int, ideal: Tensor | None) -> list[Panel]:
        x, classes = one.x[:, : one.at[shot] + 1], not one.y.is_floating_point()
        outputs = {"model": train.predict(model, x, EVERYWHERE)[0, -1]}
        outputs |= {} if ideal is None else {"ideal": ideal[0, shot]}
        answers = {name: (v.softmax(-1) if classes else v).numpy() for name, v in outputs.items()}
        top = np.sort(np.argsort(-sum(answers.values()))[:5])
        shown = {"answer": top} | {name: values[top] for name, values in answers.items()}
        table(f"the prediction at position {x.shape[1] - 1}", shown)
        patterns = torch.cat(list(activations(model, x, ["pattern"], -1).values())).numpy()
        return plots.look(x[0].numpy(), patterns, answers, "probability" if classes else "value")


def clearest(task: Task, batch: Batch) -> Array:
    """The rows, first those whose context settles the answer and is not swamped by one token."""
    rows, shot = np.arange(len(batch.x)), key_shot(batch)
    if batch.y.is_floating_point() or (ideal := task.ideal(batch)) is None:
        return rows
    settled = ideal.softmax(-1)[rows, shot, batch.y[:, shot]] > 0.9
    return np.lexsort(([x.unique(return_counts=True)[1].max() for x in batch.x], ~settled))


def typed_in(task: Task, batch: Batch, text: str) -> tuple[Batch, int]:
    """The batch with a user's tokens written over the start of each row, and the shot they ask."""
    words, lengths, x = text.replace(",", " ").split(), (batch.at + 1).tolist(), batch.x.clone()
    if x.is_floating_point():
        raise UserError(f"--input takes tokens, and {task} reads real numbers")
    if not all(word.isdecimal() and int(word) < task.shape[0] for word in words):
        raise UserError(f"--input takes tokens from 0 to {task.shape[0] - 1}")
    if len(words) not in lengths:
        some = ", ".join(
            map(str, lengths if len(lengths) < 5 else [*lengths[:3], "...", lengths[-1]])
        )
        cure = "give that many" + ", or use a model trained with --answers all" * (
            len(lengths) == 1
        )
        raise UserError(
            f"this model has only answered after {some} tokens, not {len(words)}: {cure}"
        )
    x[:, : len(words)] = torch.tensor(list(map(int, words)))
    return replace(batch, x=x), lengths.index(len(words))


def table(title: str, rows: dict[str, Any]) -> None:
    say(f"  {title}")
    for name, row in rows.items():
        cells = [f"{v:4.2f}" if v.dtype.kind == "f" else f"{v:4}" for v in np.asarray(row)]
        say("   ", name.ljust(max(9, *map(len, rows))), *cells)


@dataclass
class Shots(Analysis):
    """The loss or accuracy after each number of examples, beside the ideal."""

    where: str = flag("", "set apart the answers with these latents, as in a=30,x=0-1", many=True)
    against: str = flag("y", "the latent that counts as the right answer")
    last: int = flag(0, "also count the errors in this many final shots")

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
        curve = by_shot(self.split, measure, batch, scores, says="How good is each answer?")
        curve |= dict(blocks=task.block_names, references=list(references))
        if by_loss and len(batch.at) == 1:
            bars = {"loss": np.concatenate(list(scores.values()))}
            panel = plots.chart(self.split, bars, "How good is the answer?", "", "loss")
            return [[panel | dict(xticks=list(scores))]]
        if by_loss and not self.last:
            return [[plots.by_examples(curve)]]
        if not (self.where or self.last):
            return [[curve]]
        return [[curve, *self.errors(batch, ~hits(output, wanted), groups, rule_for(wanted))]]

    def errors(self, batch: Batch, wrong: Array, groups: dict, rule: str) -> list[Panel]:
        """At each of the last shots: the errors, and the sequences that make their last one."""
        first = max(0, len(batch.at) - self.last) if self.last else block_starts(batch)[-1]
        errors, endings = {}, {}
        for name, among in groups.items():
            counted = (wrong & among)[:, first:]
            so_far, in_all = counted.cumsum(1), counted.sum(1, keepdims=True)
            errors[name] = counted.sum(0)
            endings[name] = (counted & (so_far == in_all)).sum(0)
            total = f"{counted.sum()} errors in {among[:, first:].sum()} from shot {first}"
            say(f"  {name}: {total}", *rule.splitlines()[1:])
        count, last = f"errors in {self.size} sequences", "sequences with their last error"
        return [
            by_shot(self.split, count, batch, errors, first, says=f"Where are the errors?{rule}"),
            by_shot(self.split, last, batch, endings, first, says=f"Where do they end?{rule}"),
        ]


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


def share(right: Array, among: Array) -> Array:
    """(A,): the mean over some of the answers at each shot, or NaN where there are none."""
    return np.ma.array(right, mask=~among).mean(0).filled(np.nan)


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


def rule_for(wanted: Array) -> str:
    return "\n(a number is right if it is within 30%)" if wanted.dtype.kind == "f" else ""


@dataclass
class Attention(Analysis):
    """Each head's mean attention, and how much of the last block's goes to each block."""

    def __call__(self, model: Transformer, task: Task, batch: Batch) -> list[list[Panel]]:
        patterns, panels, shares = train.mean_attention(model, batch.x), [], {}
        borders = [int(block[0]) - 0.5 for block in block_positions(batch)[1:]]
        for layer, head in np.ndindex(patterns.shape[:2]):
            name, pattern = f"head {layer}.{head}", patterns[layer, head]
            shares[name] = attention_by_block(pattern, batch)
            panel = plots.matrix(name, pattern, f"Where {name} looks", unit="mean attention")
            panel |= dict(borders=borders * (len(block_starts(batch)) > 1))
            panels.append(panel | dict(blocks=task.block_names))
        shares["uniform"] = attention_by_block(train.uniform_attention(batch.x.shape[1]), batch)
        table("attention from the last block, by block", shares)
        return plots.grid(panels, max(4, model.config.heads))


@dataclass
class Induction(Analysis):
    """The induction circuit: copy each parent, match it with the query, and vote."""

    size: int = flag(256, "number of sequences, of which 256 at most score the heads", 10, 100_000)

    def __call__(self, model: Transformer, task: Task, batch: Batch) -> list[list[Panel]]:
        circuit, row = induction(model, task, batch), train.evaluate(model, task, batch)
        shares = {
            f"head {layer}.{head}": [
                *row["on_parents"][layer][head],
                row["on_matches"][layer][head],
            ]
            for layer, head in np.ndindex(model.config.layers, model.config.heads)
        }
        shares["uniform"] = [*row["uniform_on_parents"], row["uniform_on_matches"]]
        table("share of attention on each parent, and then on the matches", shares)
        rows = plots.induction(train.mean_attention(model, batch.x), circuit)
        for panels in rows:
            panels[1]["says"] += qk_caveat(model, batch.x)
            say(*(" ".join(["  ", *panel["says"].split()]) for panel in panels), sep="\n")
        return rows


@dataclass
class Decode(Analysis):
    """Linear probes for each latent, layer and shot, beside their nulls."""

    size: int = flag(1000, "sequences that score the probe", 10, 100_000)
    latents: str = flag("y", "what to decode, as in y,inner,b", many=True)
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
        if one:
            fit, batch = at_shots(fit, [shot]), at_shots(batch, [shot])
        row, names, column = [], self.latents.replace(",", " ").split(), 0 if one else shot
        for name, scores in decode(model, fit, batch, names, task.ingredients).items():
            labels, says = latent(batch, name), f"Can a probe read {name}"
            unit = "probe R^2" if labels.dtype.kind == "f" else "probe accuracy"
            means, intervals = summarise(
                f"{unit} for {name} at shot {shot}", scores, labels, column
            )
            if len(batch.at) == 1:
                row.append(plots.by_depth(name, means, intervals, f"{says} at shot {shot}?", unit))
            else:
                panel = by_shot(name, unit, batch, means, says=f"{says}?", span=2)
                row.append(panel | dict(intervals=intervals, blocks=task.block_names))
        return [row]


def summarise(title: str, scores: dict[str, Array], labels: Any = None, shot: int = 0) -> tuple:
    """The means of some scores (B, A), and their 95% intervals (2, A). It prints one shot."""
    means = {name: each.mean(0) for name, each in scores.items()}
    intervals = {name: stats.interval(each, labels) for name, each in scores.items()}
    say(f"  {title}, with a 95% interval")
    for name, (low, high) in intervals.items():
        say(f"    {name:11} {means[name][shot]:.3f} ({low[shot]:.3f} to {high[shot]:.3f})")
    return means, intervals


@dataclass
class Ablate(Analysis):
    """The task's metrics with one head at a time silenced, or held at its mean."""

    size: int = flag(500, "number of sequences", 10, 100_000)

    def __call__(self, model: Transformer, task: Task, batch: Batch) -> list[list[Panel]]:
        intact, rows = train.evaluate(model, task, batch), defaultdict(list)
        for how, mean in {"silenced": False, "held at its mean": True}.items():
            for key, grid in ablate(model, task, batch, mean).items():
                title, unit = f"{key}, {how} ({intact[key]:.2f} intact)", key.replace("_", " ")
                says = f"{plots.named(unit)} with one head {how} ({intact[key]:.2f} with none)"
                rows[key].append(by_layer(title, "head", grid, says, unit))
        main = rows.pop(
            "zero_shot" if len(block_starts(batch)) > 1 and "zero_shot" in rows else "loss"
        )
        return [main, *map(plots.details, rows.values())]


def by_layer(title: str, xlabel: str, values: Array, says: str = "", unit: str = "") -> Panel:
    table(f"{title}, by {xlabel}", {f"layer {i}": row for i, row in enumerate(values)})
    return plots.matrix(title, values, says or title, xlabel, "layer", unit)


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
        wanted = latent(batch, self.against)
        follows, row = patch(model, clean, batch.x, wanted), []
        none, whole = (
            hits(train.predict(model, b.x, b.at), wanted).mean(0) for b in (clean, batch)
        )
        names = task.block_names if len(block_starts(clean)) > 1 else ("context", "last answer")
        for shot in sorted({key_shot(clean), len(clean.at) - 1}):
            nulls = f"{none[shot]:.2f} with no patch, and {whole[shot]:.2f} for the donor itself"
            title = f"follows the donor at shot {shot} ({nulls})"
            says = f"Does shot {shot} follow the donor?\n({nulls}){rule_for(wanted)}"
            panel = by_layer(title, "patched block", follows[..., shot], says, "share of answers")
            row.append(panel | dict(limits=(0, 1), xticks=names, ylabel="after layer"))
        return [row]


@dataclass
class Interchange(Analysis):
    """Swap one latent's learned directions between two sequences: does the answer follow it?"""

    latents: str = flag("inner", "what to swap, as in inner,b", many=True)
    layer: int | None = flag(None, "after which layer [the best on the fitting pairs]", -128, 127)
    shot: int | None = flag(None, "at which answer [the first of the last block]", -1e9)
    rank: int | None = flag(None, "how many directions [a third of the width]", 1, 4096)
    fit: int = flag(4000, "training pairs that the directions are learned on", 10, 100_000)
    steps: int = flag(300, "updates of the directions")

    def __call__(self, model: Transformer, task: Task, batch: Batch) -> list[list[Panel]]:
        fit, row = fitting_set(task, self.fit, batch), []
        for name in self.latents.replace(",", " ").split():
            swap = learn_swap(model, task, fit, name, self.layer, self.shot, self.rank, self.steps)
            width, rank = swap.directions.shape
            where = f"after layer {swap.layer} at shot {swap.shot}, with rank {rank} of {width}"
            found = try_swap(model, task, batch, swap)
            means, intervals = summarise(f"answers that follow a swap of {name} {where}", found)
            says = (
                f"Does the answer follow {name}?\n(swapped {where}){rule_for(latent(batch, 'y'))}"
            )
            panel = plots.chart(name, means, says, "directions", "share of answers")
            row.append(panel | dict(intervals=intervals, limits=(0, 1.1)))
        return [row]


@cli.script
def main(argv: list[str]) -> None:
    text = "Look inside models: print the numbers and draw them."
    parser = cli.Parser(text, argv, "COMMAND MODEL... [flags]")
    analysis = parser.command(Analysis.__subclasses__())
    parser.add_argument("models", nargs="+", type=user_path, help="checkpoints or run folders")
    parser.add_argument("--out", type=plots.figure_path, default=argv[0], help="[COMMAND.png]")
    parser.add_argument("--target", action="append", help="other task settings, as in alpha=1")
    parser.add_argument("--device", default="auto", type=machine.device_named, help="[auto]")
    parser.add_argument("--anyway", action="store_true", help="use weights after an edit")
    args, rows = parser.parse_args(argv), []
    target = ",".join(args.target or [])
    for path, name in logs.names(cli.expanded(args.models)).items():
        run = train.read(path, args.anyway)
        model, task = shifted(run, target)
        batch = train.held_out(task, analysis.size, analysis.split)
        name += f" on {target}" * bool(target) + untrained_positions(run.task, batch)
        say(f"== {name}")
        rows += [plots.titled(name, row) for row in analysis(model.to(args.device), task, batch)]
    if any(rows):
        plots.save(rows, args.out)


def shifted(run: train.Run, target: str) -> tuple[Transformer, Task]:
    """The run's model and task, under other settings such as "alpha=1"."""
    task = train.inherit(run.task, varied(run.task, target)) if target else run.task
    model = train.fitted(run.model, task, run.task)
    checks.check_ideal(task, train.held_out(task, 100))
    return model, task


def untrained_positions(learned: Task, batch: Batch) -> str:
    """A model is only ever taught to answer at some positions."""
    new = sorted({*batch.at.tolist()} - {*train.held_out(learned, 1, "train").at.tolist()})
    more = f" and {len(new) - 1} more" * (len(new) > 1)
    return f" (in training it never answered at position {new[0]}{more})" if new else ""


if __name__ == "__main__":
    main()
