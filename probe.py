"""What one model computes: attention, circuits, probes and interventions.

    python probe.py induction pretrained/markov-n2.pt
    python probe.py shots pretrained/markov-n2-all.pt --target alpha=1
    python probe.py decode pretrained/modexp-10-10-4.pt --latents inner --shot 20
    python probe.py patch pretrained/compose.pt
    python probe.py trace pretrained/compose.pt

Each analysis is a function from a model and some sequences to arrays, and works on any task that
has what it needs. The commands, in the last section, print those arrays and have them drawn.
`induction` is Mechanism 1 of Transfer. `decode` is Sec. 3.2 and Appendix C of Curricula, and the
interventions are the causal tests that its Sec. 5 leaves to future work.

A latent is a value behind a sequence that the model is not told. A shot is one answer. A null is
what a measure scores when there is nothing to find. The shape letters are explained in model.py.
"""

import itertools
import math
import re
import textwrap
import warnings
from collections import defaultdict
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, TypedDict, cast

import numpy as np
import torch
from torch import Tensor

import plots
import train
from model import EVERYWHERE, Hook, HookAt, Transformer, no_hook
from nanoicl import checks, cli, logs, machine, stats
from nanoicl.building import fitted, following, untrained
from nanoicl.cli import Settings, UserError, flag, say, user_path
from nanoicl.waiting import progress
from plots import Panel
from tasks import Array, Batch, Task, columns, varied

Head = tuple[int, int]  # a layer, and the number of a head in it
Place = tuple[int, str, Any]  # a layer, one of its sites, and an index into that site's value
LAST_POSITION = slice(-1, None)
LEAST_DISTANCE = 0.01  # by which a part of a prompt must move the answer, to be followed


# The induction circuit ---------------------------------------------------------------------------
# Given "... A B ... A", how does a model predict B? In three steps:
#   Copy    At B, a head looks at its parent, and writes the message "my parent is A".
#   Match   At the last A, a later head looks for positions that say "my parent is A". It finds B.
#   Vote    That head raises the logit of the token that it has found.
# Attention shows which heads do this, and products of their weights show how. In a 2-gram, K is 1.


class Circuit(TypedDict):
    """What `induction` finds. A share is of a head's attention, and its null is uniform's."""

    # Copy. Each of these has an entry for every parent, (K,).
    copy_layers: Tensor  # the layer of the head that copies that parent
    copiers: Tensor  # its number in that layer
    on_parents: Tensor  # its share on the parent
    uniform_on_parents: Tensor
    has_copy: Tensor  # whether that share is enough to call it a copy
    embedded: Tensor  # whether the embedding copies that parent, so that no head needs to
    # Match.
    match_layer: int
    matchers: Tensor  # (H,) True for that layer's heads that match, or for all if none does
    found: Tensor  # (H,) their shares on the matches
    uniform: Tensor
    match: Tensor  # (K, H, V, V) as `match_scores` gives them
    has_match: bool
    # Vote.
    votes: Tensor  # (H, V, V) as `vote_scores` gives them
    voters: Tensor  # the tokens that stand at matches and are answers too, unlike a look-up's keys
    has_vote: bool  # whether each of those raises its own logit most, among theirs


@torch.no_grad()
def induction(model: Transformer, task: Task, batch: Batch) -> Circuit:
    """Find the three steps. The products of weights leave out LayerNorm, MLPs and positions."""
    graph = task.graph()  # (K, T): where each position's parents are, or -1 if it has none
    if graph is None or batch.x.is_floating_point():
        raise UserError("an induction circuit needs a task with tokens and a parent graph()")
    voters = answers_at_matches(batch, graph)
    batch = batch.take(slice(train.sequences_to_watch(model, batch.x)))
    patterns = activations(model, batch.x, ["pattern"]).values()  # (B, H, T, S) for each layer
    shares = train.head_scores(torch.stack(list(patterns)), batch, graph)  # as the log has them

    on_parents = shares["on_parents"]  # (layers, H, K)
    uniform_on_parents = shares["uniform_on_parents"]  # (K,): the null
    enough_to_copy = uniform_on_parents + (1 - uniform_on_parents) / 4  # a quarter of the way to 1
    copiers = []  # for each parent, the head that copies it
    copy_shares = torch.zeros(len(graph))  # and the share of its attention that lands there
    for k in range(len(graph)):
        layer, head = copying_head(on_parents[:, :, k], enough_to_copy[k])
        copiers.append((layer, head))
        copy_shares[k] = on_parents[layer, head, k]

    on_matches = shares["on_matches"]  # (layers, H)
    can_match = on_matches > (shares["uniform_on_matches"] + 1) / 2  # halfway to 1
    match_layer, is_matcher = matching_heads(on_matches, can_match)
    messages = parent_messages(model, graph, copiers, match_layer)

    votes = vote_scores(model, match_layer)  # (H, V, V)
    joint_votes = votes[is_matcher].sum(0)  # (V, V): of all the heads that match
    favourites = [voters[row.argmax()] for row in joint_votes[voters][:, voters]]

    return Circuit(
        copy_layers=torch.tensor([layer for layer, _ in copiers]),
        copiers=torch.tensor([head for _, head in copiers]),
        on_parents=copy_shares,
        uniform_on_parents=uniform_on_parents,
        has_copy=copy_shares > enough_to_copy,
        embedded=torch.tensor([embedding_copies(model, parents) for parents in graph]),
        match_layer=match_layer,
        matchers=is_matcher,
        found=on_matches[match_layer],
        uniform=shares["uniform_on_matches"],
        match=match_scores(model, match_layer, messages),
        has_match=bool(can_match.any()),
        votes=votes,
        voters=voters,
        has_vote=len(voters) > 1 and favourites == voters.tolist(),
    )


def copying_head(shares: Tensor, enough: Tensor) -> Head:
    """From each head's attention on a parent (layers, H): the head that copies it.

    That is the best head of the first layer in which some head gives the parent enough.
    """
    if len(shares) > 1:
        shares = shares[:-1]  # No later layer would read the last layer's copy.
    for layer, heads in enumerate(shares):
        if heads.max() >= enough:
            return layer, int(heads.argmax())
    layer = int(shares.amax(1).argmax())  # None does, so take the best there is.
    return layer, int(shares[layer].argmax())


def matching_heads(shares: Tensor, can_match: Tensor) -> tuple[int, Tensor]:
    """The layer of the head that matches best, and a mask (H,) of that layer's heads that match."""
    layers, heads = shares.shape
    if not can_match.any():  # Then show the whole of the last layer.
        return layers - 1, torch.ones(heads, dtype=torch.bool)
    layer = int(shares.amax(1).argmax())
    return layer, can_match[layer]


def parent_messages(model: Transformer, graph: Array, copiers: list[Head], reader: int) -> Tensor:
    """(K, V, D): what layer `reader` finds at a position whose k-th parent is the token v."""
    table = model.embed.table  # (V, D): each token's embedding
    messages = table.new_zeros(len(graph), *table.shape)
    for k, (layer, head) in enumerate(copiers):
        if layer < reader:  # Otherwise the message comes too late.
            messages[k] = table @ model.blocks[layer].attn.W_OV[head]
        if embedding_copies(model, graph[k]):
            messages[k] += cast(Tensor, model.embed.previous)
    return messages


def match_scores(model: Transformer, layer: int, messages: Tensor) -> Tensor:
    """(K, H, V, V): a head's score for a position, by the query's token (row) and its parent's.

    A head that matches has its highest scores on the diagonal, where the two are the same token.
    """
    W_QK = model.blocks[layer].attn.W_QK  # (H, D, D)
    # A 2-gram that ends in A looks for "my parent is A". It has that A in its own embedding.
    scores = [model.embed.table @ W_QK @ messages[0].T]
    # Now take the 3-gram "C A B ... C A". B has two messages, of which the second is about C.
    # So the last A must also ask for C. It knows C from its own first message, since its parent
    # is C. In general, the last token's message k - 1 is matched with the others' message k.
    for k in range(1, len(messages)):
        scores.append(messages[k - 1] @ W_QK @ messages[k].T)
    return torch.stack(scores).cpu()


def vote_scores(model: Transformer, layer: int) -> Tensor:
    """(H, V, V): what a head adds to each logit (column) when it attends to each token (row)."""
    W_OV = model.blocks[layer].attn.W_OV  # (H, D, D)
    return (model.embed.table @ W_OV @ model.unembed).cpu()


# Probes: is a latent there? ----------------------------------------------------------------------


def linear_probe(features: Array, labels: Array, cut: int, guess: bool = False) -> Array:
    """Can a linear model read the labels (B,) from the features (B, D)?

    The probe is fitted on the rows before `cut`, and each later row gets a score. Their mean is
    the accuracy or, if the labels are floats, R^2. With `guess`, it ignores the features, which
    gives a null. This asks whether layer 0's stream holds a latent at the last answer:

        streams = residuals(model, batch)  # (layers, B, A, D)
        linear_probe(streams[0, :, -1], batch.latents["query"][:, -1], cut=800).mean()
    """
    from sklearn import dummy, linear_model, preprocessing  # These are slow to import.

    checks.check_labels(labels, cut, "the label")
    are_floats = labels.dtype.kind == "f"
    if are_floats:
        probe = dummy.DummyRegressor() if guess else linear_model.Ridge()
    elif guess or len(set(labels[:cut])) == 1:
        probe = dummy.DummyClassifier()  # It always answers the commonest class.
    else:
        probe = linear_model.LogisticRegression(max_iter=50)

    scaler = preprocessing.StandardScaler().fit(features[:cut])
    features = scaler.transform(features)  # In those rows, each now has mean 0 and variance 1.
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", UserWarning)  # It would ask for more than 50 iterations.
        probe.fit(features[:cut], labels[:cut])

    predicted = probe.predict(features[cut:])
    truth = labels[cut:]
    if are_floats:
        squared_errors = (predicted - truth) ** 2
        return 1 - squared_errors / truth.var()  # The mean of these is 1 - MSE / variance, or R^2.
    return predicted == truth


# A first reading can stop here. Next come probes for every layer, and then interventions. --------


def decode(
    model: Transformer, fit: Batch, test: Batch, names: list[str], ingredients: Mapping = {}
) -> dict[str, dict[str, Array]]:
    """For each latent, the scores (B, A) on `test` of a probe on each layer, and of its nulls."""
    if len(fit.at) != len(test.at):
        raise UserError("the splits have different numbers of answers: use --protocol paper")
    cut = len(fit.x)  # In every array below, the rows of `fit` come before those of `test`.
    labels = {name: joined_latent(fit, test, name) for name in names}  # (B, A) each
    for name, shot in itertools.product(names, range(len(test.at))):
        checks.check_labels(labels[name][:, shot], cut, f"{name} at position {test.at[shot]}")
    # Streams are large, so ours are probed and dropped before the untrained model's are made.
    results = probe_each_layer(residuals(model, fit, test), labels, cut)
    random_model = untrained(model.config).to(machine.device_of(model))
    random_streams = residuals(random_model, fit, test)  # (layers, B, A, D)

    for name, scores in results.items():
        by_layer = [scores[f"layer {i}"] for i in range(model.config.layers)]  # (B, A) each
        # What does a probe score on an untrained model, in our best layer for each shot?
        means = np.stack([each.mean(0) for each in by_layer])  # (layers, A)
        best_layers = means.argmax(0)  # (A,)
        at_the_best = [random_streams[layer, :, shot] for shot, layer in enumerate(best_layers)]
        random_features = np.stack(at_the_best, axis=1)  # (B, A, D)
        scores["untrained"] = probe_each_shot(random_features, labels[name], cut)

        # And on a stream that held the latent's ingredients, but had not combined them?
        if name in ingredients:
            parts = [one_hot(joined_latent(fit, test, part)) for part in ingredients[name]]
            scores["ingredients"] = probe_each_shot(np.concatenate(parts, -1), labels[name], cut)
    return results


def probe_each_layer(streams: Array, labels: dict[str, Array], cut: int) -> dict[str, dict]:
    """For each latent (B, A), the scores on each stream of (layers, B, A, D), and two nulls."""
    results = {}
    for name, values in labels.items():
        scores = {}
        for layer, stream in enumerate(progress(streams, f"layers probed for {name}")):
            scores[f"layer {layer}"] = probe_each_shot(stream, values, cut)

        # What does a probe score if it is fitted to labels that mean nothing, or has no features?
        shuffled = values.copy()
        shuffled[:cut] = np.random.default_rng(0).permutation(shuffled[:cut])
        scores["shuffled"] = probe_each_shot(streams[-1], shuffled, cut)
        scores["majority"] = probe_each_shot(streams[-1], values, cut, guess=True)
        results[name] = scores
    return results


def probe_each_shot(features: Array, labels: Array, cut: int, guess: bool = False) -> Array:
    """(B - cut, A): the scores of a probe of its own for each shot, on features (B, A, D)."""
    jobs = [(features[:, shot], labels[:, shot], cut, guess) for shot in range(labels.shape[1])]
    return np.stack(machine.on_all_cores(linear_probe, jobs, "shots probed"), axis=1)


def joined_latent(fit: Batch, test: Batch, name: str) -> Array:
    return np.concatenate([latent(fit, name), latent(test, name)])


def one_hot(values: Array) -> Array:
    """(B, A) to (B, A, the number of different values)."""
    return (values[..., None] == np.unique(values)).astype("float32")


def fitting_set(task: Task, size: int, test: Batch) -> Batch:
    """Fresh training sequences, with the same blocks as the test sequences."""
    fresh = checks.checked_sample(task, np.random.default_rng(1), size, "train")
    if "block" not in test.latents:
        return fresh
    blocks = test.latents["block"][0]  # (A,)
    tests_are_alike = (test.latents["block"] == blocks).all()
    if not tests_are_alike or (fresh.latents["block"] == blocks).all():
        return fresh
    # Vanilla trains on three kinds of sequence, and is tested on one. Draw more, and keep that one.
    many = checks.checked_sample(task, np.random.default_rng(1), 4 * size, "train")
    alike = np.flatnonzero((many.latents["block"] == blocks).all(1))
    if len(alike) == 0:
        return many.take(slice(size))
    return many.take(alike[:size])


def at_shots(batch: Batch, shots: list[int]) -> Batch:
    """Only these answers, and the positions that lead up to them."""
    at = batch.at[shots]
    latents = {name: latent(batch, name)[:, shots] for name in batch.latents}
    return Batch(batch.x[:, : at.max() + 1], batch.y[:, shots], at, batch.weights[shots], latents)


# Looking at activations, latents and blocks ------------------------------------------------------
# A block is a stretch of a sequence whose shots follow one rule.


def activations(
    model: Transformer, x: Tensor, sites: Collection[str] = (), at: Any = EVERYWHERE
) -> dict[tuple[int, str], Tensor]:
    """Every activation, by (layer, site). To save memory, name some sites or positions."""
    x = checks.as_tensor(x)
    if isinstance(sites, str):
        sites = [sites]
    recorded: dict[tuple[int, str], Tensor] = {}
    latest = {}  # the same, for one slice of the batch

    def record(layer: int, site: str, value: Tensor) -> None:
        if site in sites or not sites:
            latest[layer, site] = value[..., at, :].to("cpu", copy=True)

    for rows in progress(machine.slices(model, x), "parts of the sequences"):
        train.predict(model, x[rows], EVERYWHERE, record)
        numbers_per_sequence = sum(value[0].numel() for value in latest.values())
        checks.check_numbers(numbers_per_sequence * len(x), "--size or --fit, or keep fewer sites")
        for key, value in latest.items():
            if key not in recorded:  # Filling one tensor takes far less memory than joining many.
                recorded[key] = value.new_empty(len(x), *value.shape[1:])
            recorded[key][rows] = value
    for site in sites:
        if any((layer, site) not in recorded for layer in range(model.config.layers)):
            raise UserError(f'the model does not call the hook "{site}" in every layer')
    return recorded


def residuals(model: Transformer, batch: Batch, *more: Batch) -> Array:
    """(layers, B, A, D): the stream after each layer, at the answers. More batches add rows."""
    parts = []
    for each in (batch, *more):
        parts += [each.take(rows) for rows in machine.slices(model, each.x)]
    B = sum(len(part.x) for part in parts)
    shape = (model.config.layers, B, len(batch.at), model.config.d_model)
    checks.check_numbers(math.prod(shape), "--size or --fit")

    streams = np.empty(shape, dtype=np.float32)  # Filling this needs half the memory of joining.
    start = 0
    for part in progress(parts, "parts of the sequences"):
        by_layer = activations(model, part.x, ["resid"], part.at).values()
        streams[:, start : start + len(part.x)] = torch.stack(list(by_layer))
        start += len(part.x)
    return streams


def latent(batch: Batch, name: str) -> Array:
    """(B, A): a hidden variable, or "y" for the answers themselves."""
    known = {"y": first_number(batch.y)} | batch.latents
    if name not in known:
        raise UserError(f"this task has no latent {name!r}: choose from {', '.join(known)}")
    return np.broadcast_to(known[name], batch.y.shape[:2])


def first_number(answers: Tensor) -> Array:
    """(B, A): classes as they are, and of each vector its first coordinate."""
    B, A = answers.shape[:2]
    return answers.reshape(B, A, -1)[..., 0].numpy()


def block_starts(batch: Batch) -> list[int]:
    """The first shot of each block, as marked by a latent called "block"."""
    if "block" not in batch.latents:
        return [0]
    blocks = latent(batch, "block")[0].tolist()
    return sorted(blocks.index(block) for block in set(blocks))


def block_positions(batch: Batch) -> list[Array]:
    """The positions of each block. A task without blocks is cut before its last answer."""
    starts = block_starts(batch)
    last_shot = len(batch.at) - 1
    cut_before = starts[1:] if len(starts) > 1 else [last_shot]  # These are shots.
    cuts = batch.at[cut_before].numpy()  # And these are their positions.
    return np.split(np.arange(batch.x.shape[1]), cuts)


def key_shot(batch: Batch) -> int:
    """The most telling answer: the first of the last block, or without blocks the last of all."""
    starts = block_starts(batch)
    return starts[-1] if len(starts) > 1 else len(batch.at) - 1


def attention_by_block(patterns: Tensor, batch: Batch) -> Array:
    """(..., blocks): how much of the last block's attention (..., T, S) goes to each block."""
    blocks = block_positions(batch)
    received = patterns.numpy()[..., blocks[-1], :].mean(-2)  # (..., S)
    return np.stack([received[..., block].sum(-1) for block in blocks], -1)


def embedding_copies(model: Transformer, parents: Array) -> bool:
    """Under --smear it brings along the token one position back. Is that each parent (T,)?"""
    children = np.flatnonzero(parents >= 0)
    return model.embed.previous is not None and bool((parents[children] == children - 1).all())


def answers_at_matches(batch: Batch, graph: Array) -> Tensor:
    """The different tokens that a matching head can find, and that are ever an answer."""
    matches = train.find_matches(batch.x, graph, int(batch.at[-1]))  # (B, S)
    found = batch.x[matches].unique()
    answers = batch.y.argmax(-1) if batch.y.is_floating_point() else batch.y
    return found[torch.isin(found, answers)]


@torch.no_grad()
def qk_caveat(model: Transformer, x: Tensor) -> str:
    """For a figure of W_QK. Under rotary positions or --qk-norm it is not the whole story."""
    x = x[:4]
    T = x.shape[1]
    seen = activations(model, x, ["pattern", "resid"])
    h = model.embed(x)
    for layer, block in enumerate(model.blocks):
        inputs = block.norm(h)[:, None]  # (B, 1, T, D), for all heads
        scores = inputs @ block.attn.W_QK @ inputs.mT + block.attn.mask[:T, :T]
        if not scores.softmax(-1).cpu().allclose(seen[layer, "pattern"], rtol=0.01, atol=1e-3):
            return "\n(W_QK alone does not give this model's scores)"
        h = seen[layer, "resid"].to(h.device)
    return ""


# Interventions: is a head needed? ----------------------------------------------------------------


def without_head(layer: int, head: int, mean: bool = False) -> HookAt:
    """A hook that silences one head, or holds it at its mean over the sequences."""

    def change(z: Tensor) -> Tensor:
        checks.index("head", head, z.shape[1])
        z = z.clone()  # (B, H, T, E)
        z[:, head] = z[:, head].mean(0) if mean else 0
        return z

    return HookAt(layer, "z", change)


def ablate(model: Transformer, task: Task, batch: Batch, mean: bool = False) -> dict[str, Array]:
    """Each of the task's metrics, (layers, H), with one head silenced at a time.

    Silence also takes away a constant that later layers expect. Holding it at its mean does not.
    """
    shape = (model.config.layers, model.config.heads)
    grids: dict[str, Array] = defaultdict(lambda: np.zeros(shape))
    for layer, head in progress(list(np.ndindex(shape)), "heads"):
        scores = train.evaluate(model, task, batch, without_head(layer, head, mean))
        for metric, value in scores.items():
            if isinstance(value, float) and "uniform" not in metric:  # no lists, and no nulls
                grids[metric][layer, head] = value
    return dict(grids)


# Interventions: follow each part of a prompt to the answer ---------------------------------------
# A twin is our sequence with one part, such as a block, taken from an unrelated sequence. So it has
# another answer. We run our own sequence, but patch in the twin's value at one place in the model.
# The further our answer moves towards the twin's, the more that part acts through that place.


def effects(model: Transformer, batch: Batch, part: Array, places: list[Place]) -> Tensor:
    """(places,): the effect on the last answer, which is 0 if it stays and 1 if it is the twin's.

    `part` has the positions that a twin changes. If that hardly moves the answer, an effect would
    be a ratio of noise, and so all are NaN.
    """
    order = np.random.default_rng(0).permutation(len(batch.x))  # Neighbouring rows may be alike.
    x = batch.x[order]
    twins = x.clone()
    twins[:, part] = x.roll(1, dims=0)[:, part]

    def answer(x: Tensor, *hooks: Hook) -> Tensor:
        """(B, d_out): the chance of each class, or else the numbers themselves."""
        output = train.predict(model, x, LAST_POSITION, list(hooks))[:, 0]
        return output if batch.y.is_floating_point() else output.softmax(-1)

    ours = answer(x)
    whole_way = answer(twins) - ours
    distance = whole_way.square().sum(-1).mean()
    if distance < LEAST_DISTANCE * unrelated_distance(batch.y[order]):
        return torch.full((len(places),), math.nan)
    donated = activations(model, twins, {site for _, site, _ in places})
    found = []
    for layer, site, where in progress(places, "places"):
        moved = answer(x, paste(donated[layer, site], layer, site, where)) - ours
        found.append((moved * whole_way).sum() / whole_way.square().sum())
    return torch.stack(found)


def paste(donated: Tensor, layer: int, site: str, where: Any) -> HookAt:
    """A hook under which a site's value[where] is the donor's."""

    def change(value: Tensor) -> None:
        value[where] = donated[where].to(value.device)

    return HookAt(layer, site, change)


def unrelated_distance(y: Tensor) -> float:
    """The squared distance between the last true answers of two sequences that share nothing."""
    if not y.is_floating_point():
        return 2.0  # Each is sure of another class.
    last = y[:, -1].reshape(len(y), -1)
    return float((last - last.roll(1, dims=0)).square().sum(-1).mean()) or 1.0


def prompts(batch: Batch, shot: int | None, cuts: Sequence) -> tuple[Batch, list[Array]]:
    """The sequences up to one answer, by default the key shot, and the positions of each part."""
    shot = checks.index("shot", key_shot(batch) if shot is None else shot, len(batch.at))
    batch = at_shots(batch, list(range(shot + 1)))
    if len(cuts) == 0:
        return batch, block_positions(batch)
    positions = np.arange(batch.x.shape[1])
    return batch, np.split(positions, checks.cuts(cuts, len(positions)))


def patch(model: Transformer, batch: Batch, shot: int | None = None, cuts: Sequence = ()) -> Tensor:
    """Where does each part act? (changed part, layer, patched part): the stream's effect there."""
    batch, parts = prompts(batch, shot, cuts)
    grid = itertools.product(range(model.config.layers), parts)
    places = [(layer, "resid", np.s_[:, positions]) for layer, positions in grid]
    by_part = [effects(model, batch, part, places) for part in progress(parts, "parts")]
    return torch.stack(by_part).view(len(parts), -1, len(parts))


@dataclass
class Route:
    """The effects that `trace` finds for one part of a prompt."""

    streams: Tensor  # (layers,) of the stream after each layer, at the answer's position
    writers: Tensor  # (layers, writers) of each head of a layer and then any MLP, at all positions
    writer_names: list[str]

    @property
    def moves_the_answer(self) -> bool:
        return not self.streams.isnan().all()


def trace(
    model: Transformer, batch: Batch, shot: int | None = None, cuts: Sequence = ()
) -> list[Route]:
    """Who carries each part, and from which layer on does it decide the answer?"""
    batch, parts = prompts(batch, shot, cuts)
    config = model.config
    writers: dict = {f"head {head}": ("z", np.s_[:, head]) for head in range(config.heads)}
    if config.mlp:
        writers["MLP"] = ("mlp", EVERYWHERE)
    places: list[Place] = []
    for layer in range(config.layers):
        places += [(layer, site, where) for site, where in writers.values()]
        places.append((layer, "resid", np.s_[:, -1]))

    routes = []
    for part in progress(parts, "parts"):
        found = effects(model, batch, part, places).view(config.layers, -1)
        routes.append(Route(found[:, -1], found[:, :-1], list(writers)))
    return routes


# Interventions: swap one latent, and nothing else ------------------------------------------------
# This is distributed alignment search, after Geiger et al. Suppose that some directions of the
# stream hold a latent. If we copy only those from a donor, the answer should become the one that
# follows from the donor's latent and the receiver's other latents. So we search for directions of
# which that is true, and then try them on new sequences. A row's donor is the row before it.


@dataclass
class Swap:
    name: str  # of the latent
    layer: int  # after which the stream is changed
    shot: int  # the answer at whose position it is changed
    directions: Tensor  # (D, rank)


def interchange(
    model: Transformer,
    task: Task,
    fit: Batch,
    test: Batch,
    name: str,
    layer: int | None = None,
    shot: int | None = None,
    rank: int | None = None,
    steps: int = 300,
) -> dict[str, Array]:
    """Does the model use a latent? Learn a swap on `fit`, and try it on `test`."""
    swap = learn_swap(model, task, fit, name, layer, shot, rank, steps)
    return try_swap(model, task, test, swap)


def swapped(ours: Tensor, theirs: Tensor, directions: Tensor) -> Tensor:
    """A stream that is the donor's along these directions, and else our own."""
    # The basis (D, rank) spans the directions, and is orthonormal. Not every device has QR.
    basis = torch.linalg.qr(directions.cpu()).Q.to(ours.device)
    difference = theirs - ours
    return ours + difference @ basis @ basis.T


def hits(output: Tensor, wanted: Array) -> Array:
    """(B, A): the top class is the wanted one, or a number is within 30% of the wanted one."""
    if wanted.dtype.kind == "f":
        return abs(output[..., 0].numpy() - wanted) <= 0.3 * abs(wanted)
    return output.argmax(-1).numpy() == wanted


def pairs(task: Task, batch: Batch, name: str, shot: int) -> tuple[Tensor, Tensor, Array]:
    """The inputs up to a shot, what each row should answer after a swap, and the rows to use."""
    wanted = wanted_answers(task, batch, name, back=1)[:, [shot]]  # (B, 1)
    if (first_number(wanted) == latent(batch, "y")[:, [shot]]).all():
        raise UserError(f"counterfactual() does not use {name} at shot {shot}: choose another")
    usable = usable_rows(task, batch, name, shot, back=1)
    if len(usable) == 0:
        raise UserError("no two sequences differ in all their latents: raise --size")
    return batch.x[:, : batch.at[shot] + 1], wanted, usable


def wanted_answers(task: Task, batch: Batch, name: str, back: int) -> Tensor:
    """(B, A): the answers, if each row i took one latent from row i - back."""
    donated = np.roll(latent(batch, name), back, axis=0)
    answers = task.counterfactual(batch.latents | {name: donated})
    if answers is None:
        raise UserError(f"{task} does not say what a swap should give: add counterfactual()")
    return checks.as_tensor(answers)


def usable_rows(task: Task, batch: Batch, name: str, shot: int, back: int) -> Array:
    """The rows i for which a swap from row i - back is a fair test."""
    wanted = first_number(wanted_answers(task, batch, name, back))[:, shot]  # (B,)
    # If the wanted answer is the row's own, a swap that copies nothing would pass.
    usable = wanted != latent(batch, "y")[:, shot]
    # If a row shares a latent with its donor, a swap that copies too much could pass.
    for key in batch.latents:
        values = latent(batch, key)[:, shot]
        varies = len(set(values)) > 1
        if varies:
            usable &= values != np.roll(values, back)
    return np.flatnonzero(usable)


def learn_swap(
    model: Transformer,
    task: Task,
    fit: Batch,
    name: str,
    layer: int | None = None,
    shot: int | None = None,
    rank: int | None = None,
    steps: int = 300,
) -> Swap:
    """Search for `rank` directions, a third of the width by default, and for their layer."""
    layers = model.config.layers
    width = model.config.d_model
    shot = checks.index("shot", key_shot(fit) if shot is None else shot, len(fit.at))
    rank = rank or max(1, width // 3)
    if rank > width:
        raise UserError(f"--rank {rank} is more than the stream's width, {width}")
    search = SwapSearch(model, task, fit, name, shot)
    with machine.evaluating(model):
        if layer is None:  # After the last layer, a swap would only be editing the output.
            candidates = progress(range(max(1, layers - 1)), "layers tried")
            shares = [search.trial(candidate, rank, steps // 4) for candidate in candidates]
            layer = int(np.argmax(shares))
        layer = checks.index("layer", layer, layers)
        return Swap(name, layer, shot, search.directions(layer, rank, steps))


class SwapSearch:
    """Gradient descent on the directions. The model's weights never change."""

    def __init__(self, model: Transformer, task: Task, fit: Batch, name: str, shot: int):
        self.model = model
        self.task = task
        self.x, self.wanted, self.usable = pairs(task, fit, name, shot)
        streams = activations(model, self.x, ["resid"]).values()
        self.streams = [each.to(machine.device_of(model)) for each in streams]  # (B, T, D) each

    def directions(self, layer: int, rank: int, steps: int) -> Tensor:
        """(D, rank): start at random, and turn them until swaps give the wanted answers."""
        self.check_the_shortcut(layer)
        directions = random_directions(self.model.config.d_model, rank).requires_grad_()
        optimizer = torch.optim.Adam([directions], lr=0.1)
        minibatches = np.random.default_rng(0).choice(self.usable, (steps, 64))
        for rows in progress(minibatches, "updates"):
            with torch.enable_grad():
                output = self.answer(layer, rows, directions)
                loss = self.task.loss(output, self.wanted[rows]).mean()
                loss.backward(inputs=[directions])
            optimizer.step()
            optimizer.zero_grad()
        return directions.detach()

    def answer(self, layer: int, rows: Array, directions: Tensor) -> Tensor:
        """(rows, 1, d_out): the output after a swap. This shortcut reruns only what can change."""
        ours = self.streams[layer][rows, -1:]
        theirs = self.streams[layer][rows - 1, -1:]
        last = swapped(ours, theirs, directions)  # (rows, 1, D)
        for later in range(layer + 1, len(self.streams)):
            entering = torch.cat([self.streams[later - 1][rows, :-1], last], 1)  # (rows, T, D)
            last = self.model.blocks[later](entering, LAST_POSITION, no_hook)
        return (self.model.norm(last) @ self.model.unembed).cpu()

    def check_the_shortcut(self, layer: int) -> None:
        """With no directions to swap, it must give what the model itself gives."""
        rows = self.usable[:16]
        shortcut = self.answer(layer, rows, torch.zeros(self.model.config.d_model, 0))
        real = train.predict(self.model, self.x[rows], LAST_POSITION)
        if (shortcut - real).norm() > 0.001 * real.norm():
            cure = "make the same edit in SwapSearch.answer, or use patch and trace"
            raise UserError(f"interchange's search would not follow this model's forward: {cure}")

    def trial(self, layer: int, rank: int, steps: int) -> float:
        """The share of answers that follow a swap in this layer, after a short search."""
        rows = self.usable[:500]
        output = self.answer(layer, rows, self.directions(layer, rank, steps))
        return hits(output, first_number(self.wanted[rows])).mean()


def random_directions(width: int, rank: int) -> Tensor:
    return torch.tensor(np.random.RandomState(0).randn(width, rank)).float()


def try_swap(model: Transformer, task: Task, test: Batch, swap: Swap) -> dict[str, Array]:
    """Whether each answer follows the swap, (pairs, 1), beside two nulls.

    Random directions seldom change the answer at all. A swap can also change it in a useless way,
    and hit the wanted answer by luck. A swap from the wrong donor shows how often that happens.
    """
    x, wanted, receivers = pairs(task, test, swap.name, swap.shot)
    streams = activations(model, x, ["resid"], LAST_POSITION)[swap.layer, "resid"]  # (B, 1, D)

    def follows(donors: Array, directions: Tensor) -> Array:
        changed = swapped(streams[receivers], streams[donors], directions)  # (pairs, 1, D)
        outputs = []
        for part in progress(machine.slices(model, x[receivers]), "parts of the sequences"):
            hook = paste(changed[part], swap.layer, "resid", np.s_[:, -1:])
            outputs.append(train.predict(model, x[receivers[part]], LAST_POSITION, hook))
        return hits(torch.cat(outputs), first_number(wanted[receivers]))

    donors = receivers - 1
    return {
        "learned": follows(donors, swap.directions),
        "wrong donor": follows(other_donors(task, test, swap)[receivers], swap.directions),
        "random": follows(donors, random_directions(*swap.directions.shape)),
    }


def other_donors(task: Task, test: Batch, swap: Swap) -> Array:
    """(B,): for each row, some earlier row than its donor that would have been as fair a test."""
    donors = np.arange(len(test.x)) - 2  # A row keeps this one if the search finds none.
    for back in range(2, min(len(test.x), 32)):
        rows = usable_rows(task, test, swap.name, swap.shot, back)
        donors[rows] = rows - back
    return donors


# The commands. You can skip these: each prints an analysis's numbers, and returns its panels. ----


@dataclass
class Analysis(Settings):
    """A subclass becomes a command, and its fields become the command's flags."""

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
        candidates = train.held_out(task, 100, self.split)
        if self.input:
            if self.size > 1:
                raise UserError("--input is one sequence: drop --size")
            return self.typed_rows(model, task, candidates.take(slice(8)))
        chosen = clearest(task, candidates)[: self.size]
        return [self.sampled_row(model, task, candidates.take([i])) for i in chosen]

    def sampled_row(self, model: Transformer, task: Task, one: Batch) -> list[Panel]:
        output = train.predict(model, one.x, one.at)[0].numpy()  # (A, d_out)
        truth = latent(one, "y")[0]
        guess = output[:, 0] if truth.dtype.kind == "f" else output.argmax(-1)
        with np.printoptions(precision=2, suppress=True):
            say(task.describe(one))
        say(columns({"truth": truth, "model": guess}))
        return self.row(model, task, one, key_shot(one), task.ideal(one))

    def typed_rows(self, model: Transformer, task: Task, sampled: Batch) -> list[list[Panel]]:
        several, shot = typed_in(task, sampled, self.input)
        ideal = task.ideal(several)
        # The rows now begin alike. An ideal that still differs reads latents that nobody has typed.
        if ideal is not None and not (ideal[:, shot] == ideal[0, shot]).all():
            ideal = None
        if ideal is not None and rules_out(ideal[0, :shot], several.x[0], sampled):
            say("  These tokens cannot occur in this task, so there is no ideal answer to them.")
            ideal = None
        row = self.row(model, task, several.take([0]), shot, ideal)

        x = several.x[:1, : several.at[shot] + 1]
        patterns = torch.cat(list(activations(model, x, ["pattern"]).values()))  # (layers, H, T, S)
        return [row, *plots.grid(plots.details(plots.whole_patterns(x[0], patterns)))]

    def row(
        self, model: Transformer, task: Task, one: Batch, shot: int, ideal: Tensor | None
    ) -> list[Panel]:
        position = int(one.at[shot])
        x = one.x[:, : position + 1]
        outputs = {"model": train.predict(model, x, EVERYWHERE)[0, -1]}  # (d_out,)
        if ideal is not None:
            outputs[name_of_the_ideal(task, self.split)] = ideal[0, shot]
        unit = "value"
        if not one.y.is_floating_point():
            unit = "probability"
            outputs = {name: logits.softmax(-1) for name, logits in outputs.items()}
        answers = {name: output.numpy() for name, output in outputs.items()}

        likeliest = np.argsort(-sum(answers.values()))[:5]
        shown = {"answer": np.sort(likeliest)}
        for name, values in answers.items():
            shown[name] = values[shown["answer"]]
        table(f"the prediction at position {position}", shown)
        patterns = activations(model, x, ["pattern"], position)  # (1, H, S) for each layer
        return plots.look(x[0].numpy(), torch.cat(list(patterns.values())).numpy(), answers, unit)


def rules_out(ideal: Tensor, tokens: Tensor, sampled: Batch) -> bool:
    """Has the ideal (shots, V) given no chance at all to one of the answers among these tokens?"""
    shots = len(ideal)
    following = sampled.at[:shots] + 1  # In most tasks, each answer is the next token.
    if not torch.equal(sampled.x[:, following], sampled.y[:, :shots]):
        return False
    return bool(ideal[range(shots), tokens[following]].isneginf().any())


def name_of_the_ideal(task: Task, split: str) -> str:
    """It is the best on the test split. On another, such as a pool's, a model can beat it."""
    if split == "test":
        return "ideal"
    is_the_same = torch.equal(train.held_out(task, 20, split).x, train.held_out(task, 20).x)
    return "ideal" if is_the_same else "the test split's method"


def clearest(task: Task, batch: Batch) -> Array:
    """The row numbers, sorted so that the best sequences to show come first.

    In those, the ideal predictor is sure of the answer, and no single token swamps the others.
    """
    rows = np.arange(len(batch.x))
    ideal = None if batch.y.is_floating_point() else task.ideal(batch)
    if ideal is None:
        return rows
    shot = key_shot(batch)
    chance_of_the_truth = ideal.softmax(-1)[rows, shot, batch.y[:, shot]]
    doubt = [0 if chance > 0.9 else 1 for chance in chance_of_the_truth]
    commonest_count = [int(x.unique(return_counts=True)[1].max()) for x in batch.x]
    return np.array(sorted(rows, key=lambda i: (doubt[i], commonest_count[i])))


def typed_in(task: Task, batch: Batch, text: str) -> tuple[Batch, int]:
    """Write a user's tokens over the start of every row. Also give the shot at their last token.

    With several rows, the caller can see whether a result depends on anything but those tokens.
    """
    if batch.x.is_floating_point():
        raise UserError(f"--input takes tokens, and {task} reads real numbers")
    words = cli.items(text)
    vocab = task.shape[0]
    if not all(word.isdecimal() and int(word) < vocab for word in words):
        raise UserError(f"--input takes tokens from 0 to {vocab - 1}")
    lengths = (batch.at + 1).tolist()
    if len(words) not in lengths:
        shown = lengths if len(lengths) < 5 else [*lengths[:3], "...", lengths[-1]]
        known = f"this model has only answered after {', '.join(map(str, shown))} tokens"
        cure = "give that many"
        if len(lengths) == 1:
            cure += ", or use a model trained with --answers all"
        raise UserError(f"{known}, not {len(words)}: {cure}")
    x = batch.x.clone()
    x[:, : len(words)] = torch.tensor([int(word) for word in words])
    return replace(batch, x=x), lengths.index(len(words))


def table(title: str, rows: dict[str, Any]) -> None:
    """Print named rows of numbers or words, in columns that line up."""
    cells = {name: [cell(value) for value in np.asarray(row)] for name, row in rows.items()}
    widths = [max(4, *map(len, column)) for column in zip(*cells.values(), strict=True)]
    name_width = max(9, *map(len, rows))
    say(f"  {title}")
    for name, row in cells.items():
        say("   ", name.ljust(name_width), *map(str.rjust, row, widths))


def cell(value: Any) -> str:
    if value.dtype.kind != "f":
        return str(value)
    return "-" if np.isnan(value) else plots.two_digits(value)


@dataclass
class Shots(Analysis):
    """The loss or accuracy after each number of examples, beside the ideal."""

    where: str = flag("", "set apart the answers with these latents, as in a=30,x=0-1", many=True)
    against: str = flag("y", "the latent that counts as the right answer")
    last: int = flag(0, "also count the errors in this many final shots")

    def __call__(self, model: Transformer, task: Task, batch: Batch) -> list[list[Panel]]:
        output = train.predict(model, batch.x, batch.at)
        curve = self.curve(task, batch, output)
        if self.by_loss(batch) and len(batch.at) == 1:
            return [[self.as_bars(curve)]]
        if self.by_loss(batch) and not self.last:
            return [[plots.by_examples(curve)]]
        if self.where or self.last:
            return [[curve, *self.errors(batch, output)]]
        return [[curve]]

    def by_loss(self, batch: Batch) -> bool:
        """Where the answer is a real number or a random draw, only the loss can rank two models."""
        is_real = latent(batch, "y").dtype.kind == "f"
        is_drawn = batch.soft_y is not None
        return self.against == "y" and (is_real or is_drawn)

    def groups(self, batch: Batch) -> dict[str, Array]:
        """Masks (B, A) of the answers: all of them, or those of --where and then the others."""
        if not self.where:
            return {"model": np.ones(batch.y.shape[:2], dtype=bool)}
        chosen = meets(batch, self.where)
        return {self.where: chosen, "others": ~chosen}

    def scores(self, task: Task, batch: Batch, output: Tensor) -> Array:
        """(B, A): each answer's loss, or whether it is right."""
        if self.by_loss(batch):
            return task.loss(output, batch.target).numpy()
        return hits(output, latent(batch, self.against))

    def curve(self, task: Task, batch: Batch, output: Tensor) -> Panel:
        groups = self.groups(batch)
        ours = self.scores(task, batch, output)
        series = {name: share(ours, among) for name, among in groups.items()}

        best = name_of_the_ideal(task, self.split) if self.against == "y" else "best guess at y"
        references = {f"{best} {self.where}".strip(): task.ideal(batch)} | task.simpler(batch)
        measure = f"share of answers equal to {self.against}"
        if self.by_loss(batch):
            references["chance"] = torch.zeros_like(output)
            measure = "loss"
        first_group = next(iter(groups.values()))
        for name, reference in references.items():
            if reference is not None:
                series[name] = share(self.scores(task, batch, reference), first_group)

        panel = by_shot(self.split, measure, batch, series)
        says = "How good is each answer?"
        return panel | Panel(says=says, blocks=task.block_names, references=list(references))

    def as_bars(self, curve: Panel) -> Panel:
        """With one answer in a sequence, each curve is a single point."""
        losses = [values[0] for [(_, values)] in curve["series"].values()]
        panel = plots.chart(self.split, {"loss": losses}, "How good is the answer?", "", "loss")
        names = [textwrap.fill(name, 10) for name in curve["series"]]
        return panel | Panel(xticks=names)

    def errors(self, batch: Batch, output: Tensor) -> list[Panel]:
        """At each of the last shots: the errors, and the sequences that make their last one."""
        wanted = latent(batch, self.against)
        wrong = ~hits(output, wanted)  # (B, A)
        rule = rule_for(wanted)
        first = max(0, len(batch.at) - self.last) if self.last else block_starts(batch)[-1]
        errors = {}
        last_errors = {}
        for name, among in self.groups(batch).items():
            counted = (wrong & among)[:, first:]
            none_to_come = counted.cumsum(1) == counted.sum(1, keepdims=True)
            errors[name] = counted.sum(0)
            last_errors[name] = (counted & none_to_come).sum(0)
            total = f"{counted.sum()} errors in {among[:, first:].sum()} from shot {first}"
            say(f"  {name}: {total}" + rule.replace("\n", " "))
        left = by_shot(self.split, f"errors in {self.size} sequences", batch, errors, first)
        right = by_shot(self.split, "sequences with their last error", batch, last_errors, first)
        left["says"] = f"Where are the errors?{rule}"
        right["says"] = f"Where do they end?{rule}"
        return [left, right]


def meets(batch: Batch, conditions: str) -> Array:
    """(B, A): the answers whose latents meet all of some conditions, such as "a=30,x=0-1"."""
    met = np.ones(batch.y.shape[:2], dtype=bool)
    for condition in conditions.split(","):
        match = re.fullmatch(r" *(?P<name>\w+) *=+ *(?P<low>\d+)(-(?P<high>\d+))? *", condition)
        if not match:
            raise UserError(f"--where {conditions}: write latents and values, as in a=30,x=0-1")
        values = latent(batch, match["name"])
        low = int(match["low"])
        high = int(match["high"] or low)
        met &= (low <= values) & (values <= high)
    if not met.any():
        raise UserError(f"--where {conditions} holds in none of the {len(met)} sequences")
    return met


def share(scores: Array, among: Array) -> Array:
    """(A,): the mean over some of the answers at each shot, or NaN where there are none."""
    return np.ma.array(scores, mask=~among).mean(0).filled(np.nan)


def by_shot(title: str, ylabel: str, batch: Batch, series: dict[str, Any], first: int = 0) -> Panel:
    """Print a table with a column for each shot from `first` on, and return it as a panel."""
    shots = np.arange(first, len(batch.at))
    table(f"{title}: {ylabel}, by shot", {"shot": shots} | series)
    return Panel(
        kind="lines",
        series={name: [(shots, values)] for name, values in series.items()},
        borders=[start - 0.5 for start in block_starts(batch) if start > first],
        title=title,
        xlabel="shot",
        ylabel=ylabel,
    )


def by_layer(
    title: str, xlabel: str, values: Array, says: str = "", unit: str = "", names: Sequence = ()
) -> Panel:
    """Print a table with a row for each layer, under these `names`, and return it as a panel."""
    heads = {xlabel: names or range(values.shape[1])}
    table(title, heads | {f"layer {i}": row for i, row in enumerate(values)})
    panel = plots.matrix(title, values, says or title, xlabel, "layer", unit)
    return panel | Panel(xticks=names)


def block_names(task: Task, batch: Batch) -> list[str]:
    """A name for each of the batch's `block_positions`."""
    blocks = len(block_starts(batch))
    if blocks == 1:
        return ["the context", "the last token"]
    named = [f"the {name} block" for name in task.block_names[:blocks]]
    return named or [f"block {i}" for i in range(blocks)]


def rule_for(wanted: Array) -> str:
    """For a title: what `hits` means, if the answers are real numbers."""
    return "\n(a number is right if it is within 30%)" if wanted.dtype.kind == "f" else ""


@dataclass
class Attention(Analysis):
    """Each head's mean attention, and how much of the last block's goes to each block."""

    def __call__(self, model: Transformer, task: Task, batch: Batch) -> list[list[Panel]]:
        patterns = train.mean_attention(model, batch.x)  # (layers, H, T, S)
        borders = [int(batch.at[start]) - 0.5 for start in block_starts(batch)[1:]]
        panels = []
        names = block_names(task, batch)
        shares: dict[str, Any] = {"attention on": names}
        for layer, head in np.ndindex(patterns.shape[:2]):
            name = f"head {layer}.{head}"
            pattern = patterns[layer, head]
            shares[name] = attention_by_block(pattern, batch)
            panel = plots.matrix(name, pattern, f"Where {name} looks", unit="mean attention")
            panels.append(panel | Panel(borders=borders, blocks=task.block_names))
        shares["uniform"] = attention_by_block(train.uniform_attention(batch.x.shape[1]), batch)
        table(f"each head's share of attention, from {names[-1]}", shares)
        return plots.grid(panels, max(4, model.config.heads))


@dataclass
class Induction(Analysis):
    """The induction circuit: copy each parent, match it with the query, and vote."""

    size: int = flag(256, "number of sequences, of which 256 at most score the heads", 10, 100_000)

    def __call__(self, model: Transformer, task: Task, batch: Batch) -> list[list[Panel]]:
        circuit = induction(model, task, batch)
        scores = train.evaluate(model, task, batch)
        parents = [f"parent {k + 1}" for k in range(len(circuit["copiers"]))]
        shares: dict[str, list] = {"attention on": [*parents, "the matches"]}
        for layer, head in np.ndindex(model.config.layers, model.config.heads):
            on_parents = scores["on_parents"][layer][head]
            shares[f"head {layer}.{head}"] = [*on_parents, scores["on_matches"][layer][head]]
        shares["uniform"] = [*scores["uniform_on_parents"], scores["uniform_on_matches"]]
        table("each head's share of attention", shares)

        rows = plots.induction(train.mean_attention(model, batch.x), circuit)
        caveat = qk_caveat(model, batch.x)
        for panels in rows:
            match_panel = panels[1]
            match_panel["says"] += caveat
            for panel in panels:
                say("  ", *panel["says"].split())
        return rows


@dataclass
class Decode(Analysis):
    """Linear probes for each latent, layer and shot, beside their nulls."""

    size: int = flag(1000, "sequences that score the probe", 10, 100_000)
    latents: str = flag("y", "what to decode, as in y,inner,b", many=True)
    fit: int | None = flag(None, "training sequences that fit it [8000]", 10, 100_000)
    protocol: str = flag("unseen", "paper: fit on 80% of the --size", choices="unseen paper")
    shot: int | None = flag(None, "probe only this answer; -1 is the last", -1e9)

    def __call__(self, model: Transformer, task: Task, batch: Batch) -> list[list[Panel]]:
        shot = key_shot(batch) if self.shot is None else self.shot
        shot = checks.index("shot", shot, len(batch.at))
        fit, test = self.sequences(task, batch)
        column = shot  # where that shot stands among those that are probed
        if self.shot is not None and len(fit.at) == len(test.at):
            fit = at_shots(fit, [shot])
            test = at_shots(test, [shot])
            column = 0

        row = []
        results = decode(model, fit, test, cli.items(self.latents), task.ingredients)
        for name, scores in results.items():
            labels = latent(test, name)
            unit = "probe R^2" if labels.dtype.kind == "f" else "probe accuracy"
            title = f"{unit} for {name} at shot {shot}"
            means, intervals = summarise(title, scores, labels, column)
            if len(test.at) == 1:
                says = f"Can a probe read {name} at shot {shot}?"
                row.append(plots.by_depth(name, means, intervals, says, unit))
            else:
                panel = by_shot(name, unit, test, means)
                panel |= Panel(says=f"Can a probe read {name}?", span=2)
                row.append(panel | Panel(intervals=intervals, blocks=task.block_names))
        say("  A layer must beat the nulls: a probe fitted to shuffled labels, the majority label,")
        say("  a probe on an untrained model, and any on the latent's ingredients, uncombined.")
        return [row]

    def sequences(self, task: Task, batch: Batch) -> tuple[Batch, Batch]:
        """Those that fit the probes, and those that score them."""
        if self.protocol == "paper":  # Nearly every scored (a, b) is then among the fitted ones.
            if self.fit is not None:
                raise UserError("--protocol paper fits on 80% of the --size: drop --fit")
            cut = len(batch.x) * 4 // 5
            return batch.take(slice(cut)), batch.take(slice(cut, None))
        return fitting_set(task, self.fit or 8000, batch), batch


def summarise(
    title: str, scores: dict[str, Array], labels: Array | None = None, shot: int = 0
) -> tuple[dict[str, Array], dict[str, Array]]:
    """The means (A,) of some scores (B, A), and their 95% intervals (2, A). It prints one shot."""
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
        silenced = ablate(model, task, batch)
        grids = {"silenced": silenced, "held at its mean": ablate(model, task, batch, mean=True)}
        intact = train.evaluate(model, task, batch)
        has_blocks = len(block_starts(batch)) > 1
        main = "zero_shot" if has_blocks and "zero_shot" in silenced else "loss"

        rows = defaultdict(list)  # a row of two panels for each metric
        for metric in silenced:
            unit = metric.replace("_", " ")
            for how, grid in grids.items():
                title = f"{metric}, {how}"
                says = f"{plots.named(metric)} with one head {how}"
                says += f" ({intact[metric]:.2f} in the intact model)"
                if metric == main:
                    panel = by_layer(says, "head", grid[metric], says, unit)
                else:
                    panel = plots.matrix(title, grid[metric], says, "head", "layer", unit)
                rows[metric].append(panel | Panel(title=title))
        main_row = rows.pop(main)
        if rows:
            say(f"  plots.py --all draws the same for {', '.join(rows)}, from the saved numbers.")
        return [main_row, *map(plots.details, rows.values())]


@dataclass
class FollowsParts(Settings):
    """The flags and the opening words that `patch` and `trace` share."""

    size: int = flag(128, "number of sequences", 10, 100_000)
    shot: int | None = flag(None, "which answer [the first of the last block, or the last]", -1e9)
    cuts: str = flag("", "cut the prompt before these positions, as in 8,16", many=True)

    def introduce(self, model: Transformer, task: Task, batch: Batch) -> tuple[int, list[str]]:
        """Say what an effect is. Return the number of the shot, and a name for each part."""
        batch, parts = prompts(batch, self.shot, cli.items(self.cuts))
        shot = len(batch.at) - 1
        names = block_names(task, batch)
        if cli.items(self.cuts):
            names = list(map(plots.name_of_positions, parts))
        if len(parts[-1]) == 1:
            names[-1] = "the last token"
        say("  A twin takes one part of its prompt from another sequence. We patch in its values.")
        say(f"  The effect on shot {shot} is 0 if the answer stays, and 1 if it is the twin's.")
        if model.config.smear:
            say("  Under --smear, a part's last token also stands in the next part, with no head.")
        return shot, names


@dataclass
class Patch(FollowsParts, Analysis):
    """Where does each part of a prompt act on the answer, after each layer?"""

    def __call__(self, model: Transformer, task: Task, batch: Batch) -> list[list[Panel]]:
        shot, names = self.introduce(model, task, batch)
        say("  Each cell patches the stream after one layer, in one part of the prompt.")
        found = patch(model, batch, shot, cli.items(self.cuts))
        row = plots.patch(dict(zip(names, found.numpy(), strict=True)), shot)
        for panel in row:
            title = panel["says"].replace("\n", " ")
            by_layer(title, "patched at", panel["values"], names=[f"| {name}" for name in names])
        return [row]


@dataclass
class Trace(FollowsParts, Analysis):
    """Which heads carry each part of a prompt, and from which layer does it decide the answer?"""

    def __call__(self, model: Transformer, task: Task, batch: Batch) -> list[list[Panel]]:
        shot, names = self.introduce(model, task, batch)
        say("  A head or an MLP is patched at all positions. Effects need not add up.")
        routes = dict(zip(names, trace(model, batch, shot, cli.items(self.cuts)), strict=True))
        for name, route in routes.items():
            if route.moves_the_answer:
                values = np.column_stack([route.writers, route.streams])
                heads = [*route.writer_names, "the stream at the answer"]
                by_layer(self.in_words(model, name, route), "effect of", values, names=heads)
            else:
                say(f"  Changing {name} does not move the answer.")
        return [plots.trace(routes, shot)]

    def in_words(self, model: Transformer, name: str, route: Route) -> str:
        """A part decides the answer once the stream there keeps at least half of its effect."""
        deciding = [i for i in range(len(route.streams)) if route.streams[i:].min() >= 0.5]
        when = f"from layer {deciding[0]} on" if deciding else "in no layer's stream"
        heads = route.writers[:, : model.config.heads]  # Only a head can move it along the prompt.
        effect = {f"{i}.{head}": heads[i, head] for i, head in np.ndindex(heads.shape)}
        strongest, *others = sorted(effect, key=lambda head: -effect[head])
        strong = [strongest, *(head for head in others if effect[head] >= 0.1)]
        listed = ", ".join(f"{head} ({effect[head]:.2f})" for head in strong)
        return f"{name}: decides the answer {when}. Its strongest heads: {listed}"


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
        if self.split.startswith("mismatch"):
            cause = f"the latents of --split {self.split} are not those that its prompts show"
            raise UserError(f"{cause}, so no swap could follow them: drop --split")
        fit = fitting_set(task, self.fit, batch)
        rule = rule_for(latent(batch, "y"))
        row = []
        for name in cli.items(self.latents):
            swap = learn_swap(model, task, fit, name, self.layer, self.shot, self.rank, self.steps)
            width, rank = swap.directions.shape
            where = f"after layer {swap.layer} at shot {swap.shot}, with rank {rank} of {width}"
            follows = try_swap(model, task, batch, swap)
            means, intervals = summarise(f"answers that follow a swap of {name} {where}", follows)
            says = f"Does the answer follow {name}?\n(swapped {where}){rule}"
            panel = plots.chart(name, means, says, "", "share of answers")
            row.append(panel | Panel(intervals=intervals, limits=(0, 1.1)))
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
    args = parser.parse_args(argv)
    target = ",".join(args.target or [])

    rows = []
    for path, name in logs.names(cli.expanded(args.models)).items():
        run = train.read(path, args.anyway)
        model, task = shifted(run, target)
        batch = train.held_out(task, analysis.size, analysis.split)
        name += run.caveat
        if target:
            name += f" on {target}"
        name += untrained_positions(run.task, batch)
        say(f"== {name}")
        for row in analysis(model.to(args.device), task, batch):
            rows.append(plots.titled(name, row))
    if any(rows):
        plots.save(rows, args.out)


def shifted(run: train.Run, target: str) -> tuple[Transformer, Task]:
    """The run's model and task, under other settings such as "alpha=1"."""
    task = run.task
    if target:
        task = following(varied(run.task, target), run.task)
    model = fitted(run.model, task, run.task)
    checks.check_layouts(task)
    checks.check_ideal(task, train.held_out(task, 100))
    return model, task


def untrained_positions(learned: Task, batch: Batch) -> str:
    """For a title: a model is only ever taught to answer at some positions."""
    taught = train.held_out(learned, 1, "train").at.tolist()
    new = sorted(set(batch.at.tolist()) - set(taught))
    if not new:
        return ""
    more = f" and {len(new) - 1} more" if len(new) > 1 else ""
    return f" (in training it never answered at position {new[0]}{more})"


if __name__ == "__main__":
    main()
