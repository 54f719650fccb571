"""The tasks: sequences, losses, ideal predictors, hidden variables and true parent graphs.

    python tasks.py --task markov --answers all

That prints one annotated sequence. Every task is "read a sequence, answer at these positions".
To add your own, subclass Task: its fields become flags. The letters in shapes count sequences (B),
positions (T), answers (A), parents (K) and symbols (V).

Markov and Regression are Tasks 2.2 and 2.3 of "Mechanistic Interpretability of In-Context
Learning Generalization through Structured Task Curriculum" (Transfer). Modexp is Sec. 2.1 of
"Distinct Computations Emerge from Compositional Curricula In-Context" (Curricula). Compose is our
own small relative of it.
"""

import hashlib
import itertools
import math
import re
from collections import defaultdict
from collections.abc import Callable, Mapping
from dataclasses import asdict, dataclass, field, replace
from functools import cached_property
from typing import Any, ClassVar

import numpy as np
import torch
import torch.nn.functional as F
from numpy.random import Generator
from torch import Tensor

from nanoicl import cli
from nanoicl.checks import check_numbers, checked_sample, for_classes, in_random_order
from nanoicl.cli import Parser, Settings, UserError, flag, script

Array = np.ndarray
Pair = tuple[int, int]  # a composition's (a, b)
TASKS: dict[str, Any] = {}  # every task's class, by its name in lower case


# The idea: a new hidden rule for every sequence --------------------------------------------------


def two_gram(rng: Generator, length: int) -> list[int]:
    """One sequence of the simplest task. The class Markov, below, draws many of them at once.

    Row i of the table says how likely each symbol is to follow symbol i. The table is thrown away,
    so a model cannot memorise it, and must work it out from the tokens: it must learn in context.
    """
    table = rng.dirichlet([0.1, 0.1, 0.1], size=3)  # (V, V): each row has a clear favourite
    tokens = [rng.choice(3, p=[1 / 3, 1 / 3, 1 / 3])]
    while len(tokens) < length:
        parent = tokens[-1]
        tokens.append(rng.choice(3, p=table[parent]))
    return tokens


@dataclass
class Batch:
    """Some sequences, and the answers that a model should give in them."""

    x: Tensor  # (B, T) tokens, or (B, T, d_in) vectors
    y: Tensor  # (B, A) classes, or (B, A, d_out) vectors
    at: Tensor  # (A,) the positions whose outputs answer
    weights: Tensor  # (A,) each answer's share of the loss
    latents: dict[str, Array] = field(default_factory=dict)  # (B, A) each, hidden from the model
    soft_y: Tensor | None = None  # (B, A, d_out) the distribution y was drawn from, if known

    @property
    def target(self) -> Tensor:
        """soft_y if there is one: it gives the same gradient as y on average, with less noise."""
        return self.y if self.soft_y is None else self.soft_y

    def take(self, rows: slice | list[int] | Array | Tensor) -> "Batch":
        """Some of the sequences: a slice, or an array of row numbers."""
        latents = dict(self.latents)
        for name, values in self.latents.items():
            has_a_row_for_each_sequence = np.shape(values)[:1] == (len(self.x),)
            if has_a_row_for_each_sequence:
                latents[name] = values[rows]
        soft_y = None if self.soft_y is None else self.soft_y[rows]
        return replace(self, x=self.x[rows], y=self.y[rows], latents=latents, soft_y=soft_y)


@dataclass
class Task(Settings):
    """A subclass needs `shape` and `sample`. Its name, in lower case, becomes a --task."""

    @property
    def shape(self) -> tuple[int, int, int]:
        """What a model must take: d_in, d_out and the number of positions."""
        raise NotImplementedError

    def sample(self, rng: Generator, batch_size: int, split: str = "train") -> Batch:
        """Draw `batch_size` new sequences, with all the randomness from `rng`."""
        raise NotImplementedError

    @for_classes  # This has the trainer refuse answers of any other kind.
    def loss(self, output: Tensor, target: Tensor) -> Tensor:
        """(B, A): the cross-entropy of every answer, given the logits (B, A, d_out)."""
        losses = F.cross_entropy(output.flatten(0, 1), target.flatten(0, 1), reduction="none")
        return losses.view(len(target), -1)

    def ideal(self, batch: Batch) -> Tensor | None:
        """(B, A, d_out): the outputs of the best possible model, if they are known."""
        return None

    # The rest of this class is optional. On a first reading, skip to Markov. ---------------------

    splits: ClassVar[tuple[str, ...]] = ("train", "test")
    block_names: ClassVar[tuple[str, ...]] = ()  # for figures, if a latent is called "block"
    ingredients: ClassVar[dict[str, tuple]] = {}  # the latents that a latent is worked out from

    def preset(self, name: str) -> dict[str, Any]:
        """Where this task's "quick" or "paper" settings differ from the Recipe's defaults."""
        return {}

    def metrics(self, output: Tensor, batch: Batch) -> dict[str, Tensor]:
        """What to log beside the loss, (B, A) each."""
        if batch.y.is_floating_point():
            return {}
        return {"accuracy": output.argmax(-1) == batch.y}

    def summary(self, metrics: dict[str, Tensor]) -> dict[str, Tensor]:
        """Single numbers to log, where a metric's mean does not tell the story."""
        return {}

    def simpler(self, batch: Batch) -> dict[str, Tensor]:
        """The outputs of weaker algorithms, which a model may pass through on its way there."""
        return {}

    def ability(self, simpler: float, ideal: float) -> tuple[str, float]:
        """The goal of a run: a metric, and a level of it. That says nothing of how a model works.

        The arguments are the losses of the best simpler algorithm, or else of chance, and of the
        ideal. An unknown ideal is NaN, and a level that is worked out from it is then no goal.
        """
        return "loss", simpler - 0.9 * (simpler - ideal)

    def graph(self) -> Array | None:
        """(K, T): the k-th position that each position should attend to, or -1 for none."""
        return None

    def counterfactual(self, latents: dict[str, Array]) -> Array | None:
        """The answers that would follow from these latents, even if no sequence has them all."""
        return None

    def describe(self, batch: Batch) -> str:
        """The batch's first sequence, for a human."""
        return f"input   {batch.x[0].tolist()}\nanswers {batch.y[0].tolist()}"

    def __init_subclass__(cls) -> None:
        TASKS[cls.__name__.lower()] = cls


# Markov chains -----------------------------------------------------------------------------------
# Each token is drawn from one row of a hidden table. The row is chosen by K = n - 1 earlier tokens,
# its parents. The first K tokens have no parents, and are called roots.
#   answers="all"    The model predicts every token but the roots. With n = 2, this is two_gram.
#   answers="last"   After the context come K random tokens, the query. The model answers only what
#                    would follow them. This is the paper's task.


def draw(rng: Generator, chances: Array) -> Array:
    """(B,): one symbol from each row of (B, V), as rng.choice would draw them one by one."""
    running_totals = chances[:, :-1].cumsum(1)  # (B, V - 1): these cut [0, 1] into V parts
    darts = rng.random((len(chances), 1))
    return (darts > running_totals).sum(1)  # the number of the part that each dart hits


@dataclass
class Markov(Task):
    """Predict the next token of a Markov chain whose transition table is new in every sequence."""

    # Each field is flag(default, help, lowest, highest), and becomes a flag such as --n.
    n: int = flag(2, "order: each token depends on n - 1 parents", 2, 9)
    parents: str = flag("diag", "the previous tokens, or a random graph", choices="diag free")
    keep: float = flag(0.0, "share of a free graph's positions that keep diag's parents", 0, 1)
    vocab: int = flag(3, "number of symbols", 2, 64)
    alpha: float = flag(0.1, "Dirichlet concentration of the table's rows", 1e-3, 1e3)
    context: int = flag(41, "tokens before the query, the paper's L", 2, 2000)
    answers: str = flag(
        "last", "after a query, or after every token", choices="last all", kw_only=True
    )
    pool: int = flag(
        0, "train on this many fixed tables; 0 for ever new ones", 0, 65_536, kw_only=True
    )

    def tables(self, rng: Generator, count: int) -> Array:
        """(count, rows, V): each row says how likely each symbol is to come next."""
        return rng.dirichlet([self.alpha] * self.vocab, (count, self.rows))

    @in_random_order  # This tells the trainer that the sequences need no shuffling.
    def sample(self, rng: Generator, batch_size: int, split: str = "train") -> Batch:
        if self.pool:
            table = self.rules.pick(rng, batch_size, split)
        else:
            table = self.tables(rng, batch_size)  # (B, rows, V)
        tokens = self.chains(rng, table)  # (B, T + 1): the model reads all but the last

        at = np.arange(self.n - 2, self.context + self.n - 1)  # (A,): from the last root on
        if self.answers == "last":
            at = at[-1:]
        predicted = at + 1  # The output at position t predicts token t + 1.
        parents = self.parent_positions()
        rows = [self.row(tokens, parents[:, t]) for t in predicted]
        answer_rows = np.stack(rows, axis=1)  # (B, A): the table row that each answer comes from
        sequences = np.arange(batch_size)
        # The next line is table[b, answer_rows[b, a]], for every sequence b and answer a.
        answer_chances = table[sequences[:, None], answer_rows]  # (B, A, V)
        return Batch(
            x=torch.tensor(tokens[:, :-1]),
            y=torch.tensor(tokens[:, predicted]).contiguous(),
            at=torch.tensor(at),
            weights=torch.ones(len(at)) / len(at),
            latents={"query": answer_rows},  # Probes know the row's number by this name.
            soft_y=torch.tensor(answer_chances).float(),
        )

    def chains(self, rng: Generator, table: Array) -> Array:
        """(B, T + 1): the loop of two_gram, for B tables at once."""
        B = len(table)
        sequences = np.arange(B)
        parents = self.parent_positions()  # (K, T + 1)
        root_chances = np.full((B, self.vocab), 1 / self.vocab)
        if self.answers == "last":  # The paper's roots look like any later token.
            root_chances = self.stationary(table)

        tokens = np.empty((B, parents.shape[1]), dtype=np.int64)
        for t in range(parents.shape[1]):
            if t < self.n - 1:
                tokens[:, t] = draw(rng, root_chances)
            elif self.in_query(t):
                tokens[:, t] = rng.integers(self.vocab, size=B)
            else:
                row = self.row(tokens, parents[:, t])  # (B,)
                tokens[:, t] = draw(rng, table[sequences, row])  # each from its own table
        return tokens

    def in_query(self, t: int) -> bool:
        return self.answers == "last" and self.context <= t < self.context + self.n - 1

    def graph(self) -> Array:
        """(K, T): the positions of each token's parents, nearest first, or -1 for none."""
        K = self.n - 1
        positions = np.arange(self.context + K)
        parents = np.stack([positions - 1 - k for k in range(K)])  # diag: t - 1, t - 2, ...
        if self.parents == "free":
            for t, drawn in self.free_parents().items():
                parents[:, t] = drawn
        parents[:, :K] = -1  # the roots
        if self.answers == "last":
            # The query is random, so no token of the context is its parent. Its own tokens keep
            # their links, because a model has to gather them at the last position.
            in_context = parents < self.context
            parents[in_context & (positions >= self.context)] = -1
        return parents

    def parent_positions(self) -> Array:
        """(K, T + 1): the graph, and for the last answer the K tokens before it."""
        graph = self.graph()
        K, T = graph.shape
        before_the_last_answer = T - 1 - np.arange(K)
        return np.column_stack([graph, before_the_last_answer])

    def row(self, tokens: Array, parents: Array) -> Array:
        """(B,): the table row that the tokens (B, T) at the K positions `parents` choose.

        With one parent, its token is the row. With more, they are the digits of the row's number:
        if there are 3 symbols, the nearer parent is a 2 and the farther a 1, the row is 2 + 1 * 3.
        """
        row = np.zeros(len(tokens), dtype=np.int64)
        for k, position in enumerate(parents):
            row += tokens[:, position] * self.vocab**k
        return row

    def counts(self, batch: Batch, nearest: int | None = None) -> Tensor:
        """(B, A, V): how often, so far, each symbol has followed parents like the answer's.

        With `nearest`, only that many of the parents have to be alike.
        """
        tokens = batch.x.numpy()
        B, T = tokens.shape
        parents = self.parent_positions()[:nearest]
        sequences = np.arange(B)

        tally = np.zeros((B, self.rows, self.vocab), dtype=int)  # our own version of each table
        counts = []
        for t in range(self.n - 1, T + 1):
            row = self.row(tokens, parents[:, t])  # (B,)
            if self.answers == "all" or t == T:  # The tally is read before token t enters it.
                counts.append(tally[sequences, row])
            if t < T and not self.in_query(t):
                tally[sequences, row, tokens[:, t]] += 1
        return torch.tensor(np.stack(counts, axis=1))

    def ideal(self, batch: Batch) -> Tensor:
        """Eq. 3.1: predict in proportion to the counts. The result is log-probabilities.

        Adding alpha to each count makes this the best guess at the hidden row, and avoids 0 / 0.
        """
        smoothed = self.counts(batch) + self.alpha  # (B, A, V)
        logits = smoothed.log()  # A softmax undoes this log, and divides each count by their sum.
        return logits.log_softmax(-1)

    # A first reading can stop here. What follows is for the chain's options, and other tasks. ----

    def simpler(self, batch: Batch) -> dict[str, Tensor]:
        """The counters of every lower order, which are the stages that a model passes through."""
        occurred = F.one_hot(batch.x, self.vocab).cumsum(1)  # (B, T, V)
        symbols = occurred[:, self.n - 2 :]  # (B, A, V): from the last root on
        informed = torch.tensor(True)
        if self.answers == "last":
            symbols = occurred[:, [self.context - 1]]
            # The context says nothing of a random query that it lacks, and a guess is then best.
            informed = self.counts(batch).any(-1, keepdim=True)  # (B, 1, 1)

        counters = {"counting symbols": (symbols * informed + 1.0).log()}
        for order in range(2, self.n):
            counts = self.counts(batch, nearest=order - 1)
            merged_rows = self.vocab ** (self.n - order)  # Each of them brings its own alpha.
            smoothed = counts * informed + merged_rows * self.alpha
            counters[f"counting {order}-grams"] = smoothed.log()
        return counters

    def ability(self, simpler: float, ideal: float) -> tuple[str, float]:
        """Halfway, but not for 2-grams with all answers, where even one layer gets that far."""
        if self.n == 2 and self.answers == "all":
            return super().ability(simpler, ideal)
        return "loss", (simpler + ideal) / 2

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.rows > 256:
            raise UserError(f"the limit is 256 table rows, not {self.rows}: lower --n or --vocab")
        if self.context < self.n:
            raise UserError(f"--context {self.context} holds no {self.n}-gram: raise it")
        if self.keep and self.parents == "diag":
            raise UserError("--keep changes a free graph: add --parents free")

    @property
    def rows(self) -> int:
        """A table has a row for each way to fill the K parents with symbols."""
        return self.vocab ** (self.n - 1)

    @property
    def shape(self) -> tuple[int, int, int]:
        # There is always room for a 4-gram's query, so that orders 2, 3 and 4 can share one model.
        query = max(self.n - 1, 3)
        return self.vocab, self.vocab, self.context + query

    @cached_property
    def rules(self) -> "Pool":
        return Pool(self.tables, self.pool)

    def free_parents(self) -> dict[int, list[int]]:
        """Random parents by position, the same in every sequence. --keep leaves some out."""
        K = self.n - 1
        positions = range(K, self.context)
        rng = np.random.default_rng(0)
        drawn = {t: sorted(rng.choice(t, K, replace=False), reverse=True) for t in positions}
        if self.n == 2 and self.context == 41:  # the one free graph that the paper prints
            drawn = {t: [parent - 1] for t, parent in zip(positions, EQ_D1, strict=True)}
        lots = rng.permutation(len(positions))  # The positions with the lowest lots stay as diag.
        for t, lot in zip(positions, lots, strict=True):
            if lot < self.keep * len(positions):
                del drawn[t]
        return drawn

    def stationary(self, table: Array) -> Array:
        """(B, V): how often each symbol occurs in the long run of a table (B, rows, V)."""
        B = len(table)
        if B > 1 and B * self.rows**2 > 2**21:  # Working in halves bounds the memory.
            return np.concatenate([self.stationary(half) for half in np.array_split(table, 2)])
        # A state is a row's K tokens. The next state adds a symbol and drops the oldest.
        chain = np.full((self.rows, self.rows, B), 1e-100)  # (from, to, B), never quite 0
        for state, symbol in np.ndindex(self.rows, self.vocab):
            following = (state * self.vocab + symbol) % self.rows
            chain[state, following] += table[:, state, symbol]
        by_state = long_run_shares(chain)  # (rows, B)
        by_newest_token = by_state.reshape(-1, self.vocab, B).sum(0)  # (V, B)
        return by_newest_token.T

    def metrics(self, output: Tensor, batch: Batch) -> dict[str, Tensor]:
        """Eq. C.1. Its accuracy is the chance that a *sampled* prediction is right."""
        log_p = output.log_softmax(-1)  # (B, A, V)
        log_ideal = self.ideal(batch)
        p = log_p.exp()
        return {
            "accuracy": (p * batch.target).sum(-1),
            "kl": (p * (log_p - log_ideal)).sum(-1),
            "cosine": F.cosine_similarity(p, log_ideal.exp(), dim=-1),
        }

    def preset(self, name: str) -> dict[str, Any]:
        model = dict(arch="onehot", layers=2, heads=max(2, self.n - 1), mlp=0, eval_size=4000)
        if name == "paper":
            return model | transfer_paper(1024 if self.n == 2 else 2048)
        quick = model | dict(weight_decay=0.02, init_scale=2.0)
        if self == Markov(n=2):
            return quick | dict(steps=3500, lr=5e-3)
        if self == Markov(n=3):  # Under a cosine, the rate can fall before the plateau has ended.
            return quick | dict(steps=6500, lr=5e-3, schedule="hold")
        if self.answers == "last":  # Another chain, such as a free graph's, may need longer.
            return quick | dict(steps=12_000, lr=3e-3)
        # The 42 answers of a sequence teach far more than one, so these runs are shorter.
        if self.n == 2:
            return quick | dict(steps=1200, lr=1e-2, eval_size=500, eval_every=30)
        return quick | dict(steps=3000, lr=6e-3, eval_size=500, eval_every=100)

    def describe(self, batch: Batch) -> str:
        tokens = batch.x[0].tolist()
        query = tokens[-(self.n - 1) :]
        shown = self.context if self.answers == "last" else len(tokens)
        lines = {"position": range(shown), "token": tokens[:shown]}
        for k, parents in enumerate(self.graph()):
            lines[f"parent {k + 1}"] = parents[:shown]
        return (
            f"{columns(lines)}\n"
            f"A hidden table draws each token from the tokens at its parents (-1: none).\n"
            f"What follows the query {query}? For each symbol:\n"
            f"  times it did in the context  {self.counts(batch)[0, -1].numpy()}\n"
            f"  ideal prediction (Eq. 3.1)   {self.ideal(batch)[0, -1].exp().numpy()}\n"
            f"  the hidden table's row       {batch.target[0, -1].numpy()}"
        )


# Eq. D.1: the free graph's parents of positions 2 to 41, counting from 1.
EQ_D1 = (1, 2, 3, 1, 4, 4, 7, 8, 2, 4, 10, 3, 4, 6, 14, 9, 4, 1, 19, 14,
         21, 4, 17, 15, 25, 10, 8, 18, 5, 1, 21, 21, 9, 17, 11, 34, 30, 20, 18, 9)  # fmt: skip


def long_run_shares(chain: Array) -> Array:
    """(states, B): the share of its time that each chain (from, to, B) spends in each state.

    This is the stationary distribution. Our chains are nearly deterministic, which defeats the
    usual solvers. Grassmann, Taksar and Heyman's method never subtracts, and so loses no digits.
    It is numerical analysis, which you can take on trust. It overwrites `chain`.
    """
    states, _, B = chain.shape
    # Take the states away one by one, from the last. Imagine watching the chain only while it is
    # in one of the states 0 to k. Any detour through the later states then looks like one step.
    for k in range(states - 1, 0, -1):
        gone = slice(k + 1, None)
        # Add those detours to the steps between k and each earlier state e. Earlier rounds have
        # done so for every gone state g, so one sum over g covers detours of any length.
        chain[k, :k] += np.einsum("gb,geb->eb", chain[k, gone], chain[gone, :k])
        chain[:k, k] += np.einsum("egb,gb->eb", chain[:k, gone], chain[gone, k])
        # Once in k, the chain stays for 1 / chance_of_leaving steps. So from here on, chain[e, k]
        # is no longer a chance. It is the time spent in k for each step that is spent in e.
        chance_of_leaving = chain[k, :k].sum(0)
        chain[:k, k] /= chance_of_leaving
    # Put the states back, from the first. The time in k follows from that in the earlier states.
    shares = np.ones((states, B))
    for k in range(1, states):
        shares[k] = (shares[:k] * chain[:k, k]).sum(0)
        shares[: k + 1] /= shares[: k + 1].sum(0)
    return shares


def transfer_paper(steps: int) -> dict[str, Any]:
    """The recipe of Transfer's Appendix A. Each of its "steps" is 128 batches."""
    return dict(steps=128 * steps, lr=5e-4, weight_decay=0.01, labels="sampled", eval_every=1024)


class Pool:
    """A few fixed rules, to which training keeps. new(rng, n) draws n fresh ones.

    A model can then memorise them, and need not learn in context. The test split, which has only
    other rules, finds it out.
    """

    def __init__(self, new: Callable[[Generator, int], Array], size: int):
        one_rule = new(np.random.default_rng(0), 1)
        check_numbers(size * one_rule.size, "--pool")
        self.new = new
        self.fixed = new(np.random.default_rng([0, 0, 2]), size)  # the same for every --seed
        self.hashes = {hash(rule.tobytes()) for rule in self.fixed}

    def pick(self, rng: Generator, count: int, split: str) -> Array:
        if split == "train":
            return self.fixed[rng.integers(len(self.fixed), size=count)]
        rules = self.new(rng, count)
        while True:  # A table of only 0s and 1s can come up twice, so redraw any of the pool's.
            in_pool = [i for i, rule in enumerate(rules) if hash(rule.tobytes()) in self.hashes]
            if not in_pool:
                return rules
            rules[in_pool] = self.new(rng, len(in_pool))


# Regression --------------------------------------------------------------------------------------
# A sequence is x y x y ... x, with N examples and then a query. Each y is predicted at its x.


@dataclass
class Regression(Task):
    """Predict y = link(beta . x) from examples, for a beta that is new in every sequence."""

    link: str = flag("lin", "raise beta . x to the power 1, 2 or 3", choices="lin quad cube")
    d: int = flag(3, "dimension of x", 1, 256)
    examples: int = flag(20, "(x, y) pairs before the query, the paper's N", 1, 1000)
    answers: str = flag("last", "at the query, or at every x", choices="last all", kw_only=True)
    pool: int = flag(
        0, "train on this many fixed betas; 0 for ever new ones", 0, 65_536, kw_only=True
    )
    noise: float = flag(0.0, "standard deviation of the noise on every y", 0, 1000, kw_only=True)

    @property
    def shape(self) -> tuple[int, int, int]:
        return self.d, 1, 2 * self.examples + 1

    def _betas(self, rng: Generator, count: int) -> Array:
        return rng.standard_normal((count, self.d, 1), dtype=np.float32)

    @cached_property
    def rules(self) -> Pool:
        return Pool(self._betas, self.pool)

    @in_random_order
    def sample(self, rng: Generator, batch_size: int, split: str = "train") -> Batch:
        N = self.examples
        if self.pool:
            beta = self.rules.pick(rng, batch_size, split)
        else:
            beta = self._betas(rng, batch_size)  # (B, d, 1)
        x = rng.standard_normal((batch_size, N + 1, self.d), dtype=np.float32)
        projection = x @ beta  # (B, N + 1, 1)
        y = projection ** POWERS[self.link]
        if self.noise:
            y += self.noise * rng.standard_normal(y.shape, dtype=np.float32)

        sequence = np.zeros((batch_size, 2 * N + 1, self.d), dtype=np.float32)
        sequence[:, 0::2] = x
        sequence[:, 1::2, :1] = y[:, :-1]  # Each y is padded with zeros to the size of an x.
        asked = np.arange(N + 1) if self.answers == "all" else np.array([N])  # (A,)
        return Batch(
            x=torch.tensor(sequence),
            y=torch.tensor(y[:, asked]),
            at=torch.tensor(2 * asked),
            weights=torch.ones(len(asked)) / len(asked),
            latents={"projection": projection[:, asked, 0]},
        )

    def loss(self, output: Tensor, target: Tensor) -> Tensor:
        return (output - target).square().sum(-1)  # Eq. C.2

    def graph(self) -> Array:
        """The copying head of Mechanism 2: each y looks at its x."""
        t = np.arange(2 * self.examples + 1)
        holds_a_y = t % 2 == 1
        return np.where(holds_a_y, t - 1, -1)[None]

    def simpler(self, batch: Batch) -> dict[str, Tensor]:
        if self.link == "quad":  # A straight line is of no use for a square.
            return {"averaging the y's": self._average(batch)}
        return {"one gradient step": self._gradient_step(batch)}

    def _gradient_step(self, batch: Batch) -> Tensor:
        """(B, A, 1): one step from beta = 0, of the best size for its number of examples."""
        d = self.d
        x = batch.x[:, 0::2]  # (B, N + 1, d)
        y = batch.x[:, 1::2, :1]  # (B, N, 1)
        seen = batch.at // 2  # (A,): how many examples each answer has
        downhill = x[:, :-1] * y  # (B, N, d): the negative gradient of each example, at beta = 0
        # The variance of one such gradient, over the square of its mean, sets the best size.
        if self.link == "lin":
            scatter = d + 1 + self.noise**2
        else:
            scatter = 5 * d / 3 + 9 + self.noise**2 / (9 * (d + 2) * (d + 4))
        beta = running_totals(downhill)[:, seen] / (seen[:, None] + scatter)  # (B, A, d)
        return (beta * x[:, seen]).sum(-1, keepdim=True)

    def _average(self, batch: Batch) -> Tensor:
        """(B, A, 1): the mean y tells how long beta is. This never pairs an x with its own y."""
        d = self.d
        x = batch.x[:, 0::2]  # (B, N + 1, d)
        y = batch.x[:, 1::2, :1]  # (B, N, 1)
        seen = batch.at // 2  # (A,)
        prior = d + 2 + self.noise**2 / (2 * d)  # Knowing that y averages d is worth this many y's.
        mean_y = (running_totals(y)[:, seen] + prior * d) / (seen[:, None] + prior)  # (B, A, 1)
        return mean_y * x[:, seen].square().mean(-1, keepdim=True)

    def ability(self, simpler: float, ideal: float) -> tuple[str, float]:
        """Two layers never come near least squares, so a quarter of the way is clearly past."""
        return "loss", simpler - (simpler - ideal) / 4

    def ideal(self, batch: Batch) -> Tensor | None:
        """The mean of y given the examples. It is not known for a power with noise."""
        seen = (batch.at // 2).tolist()  # how many examples each answer has
        if self.noise and self.link != "lin":
            return None
        if self.link == "quad" and any(8 < k <= self.d for k in seen):  # too many signs to try
            return None
        ideal = batch.y.clone()  # Without noise, more examples than dimensions give y away.
        for shot, k in enumerate(seen):
            if self.noise:
                ideal[:, shot] = ridge(*first_examples(batch, k), penalty=self.noise**2)
            elif k <= self.d:
                ideal[:, shot] = expected_y(*first_examples(batch, k), POWERS[self.link])
        return ideal

    def metrics(self, output: Tensor, batch: Batch) -> dict[str, Tensor]:
        """The loss over E[y^2], so that always answering 0 scores 1."""
        return {"relative_loss": self.loss(output, batch.y) / batch.y.square().mean()}

    def summary(self, metrics: dict[str, Tensor]) -> dict[str, Tensor]:
        return {"median_loss": metrics["loss"].median()}  # A few huge y's rule the cube's mean.

    def preset(self, name: str) -> dict[str, Any]:
        model = dict(arch="onehot", layers=2, heads=1, mlp=1, eval_size=8000)
        if name == "paper":
            return model | transfer_paper(1024)
        if self.answers == "all":
            return model | dict(steps=5000, lr=8e-3, clip=1.0, eval_size=2000)
        return model | dict(steps=12_000, lr=2e-3, clip=1.0)

    def describe(self, batch: Batch) -> str:
        sequence = batch.x[0].numpy()
        examples = zip(sequence[:-1:2], sequence[1::2, 0], strict=True)
        lines = [f"x = {x}   y = {y: .2f}" for x, y in examples]
        lines.append(f"x = {sequence[-1]}   y = ?   (the answer is {batch.y[0, -1, 0]:.2f})")
        return "\n".join(lines)


POWERS = {"lin": 1, "quad": 2, "cube": 3}


def running_totals(values: Tensor) -> Tensor:
    """(B, N, d) to (B, N + 1, d), whose row k sums the first k rows."""
    return F.pad(values, (0, 0, 1, 0)).cumsum(1)


def first_examples(batch: Batch, k: int) -> tuple[Tensor, Tensor, Tensor]:
    """The first k examples, x (B, k, d) and y (B, k, 1), and the x that follows, (B, 1, d)."""
    x = batch.x[:, 0 : 2 * k : 2]
    y = batch.x[:, 1 : 2 * k : 2, :1]
    query = batch.x[:, [2 * k]]
    return x.double(), y.double(), query.double()


def ridge(x: Tensor, y: Tensor, query: Tensor, penalty: float) -> Tensor:
    """(B, 1): ridge regression, which is the best guess if the penalty is the noise's variance."""
    _, k, d = x.shape
    # The two forms give the same beta (B, d, 1). Each solves the smaller of two systems.
    if k < d:
        beta = x.mT @ torch.linalg.solve(x @ x.mT + penalty * torch.eye(k), y)
    else:
        beta = torch.linalg.solve(x.mT @ x + penalty * torch.eye(d), x.mT @ y)
    return (query @ beta)[:, 0]


def expected_y(x: Tensor, y: Tensor, query: Tensor, power: int) -> Tensor:
    """(B, 1): the mean of (beta . query)^power, over all the betas that fit the examples exactly.

    With power 1 this is least squares.
    """
    # Undo the power, to get each beta . x. A square hides the signs, so try all C choices of them.
    k = x.shape[1]
    choices = list(itertools.product([1, -1] if power == 2 else [1], repeat=k))
    signs = torch.tensor(choices).T  # (k, C)
    projections = signs * y.sign() * y.abs() ** (1 / power)  # (B, k, C)

    # For each choice, find the shortest beta that fits. A shorter one is likelier under N(0, I).
    inverse = torch.linalg.pinv(x)  # (B, d, k)
    betas = inverse @ projections  # (B, d, C)
    chances = (-betas.square().sum(1) / 2).softmax(-1)  # (B, C)

    # The examples say nothing of beta in directions where no x has been. So beta . query is
    # normal, and its variance comes from the part of the query that lies in those directions.
    mean = (query @ betas)[:, 0]  # (B, C)
    unexplored = query - query @ inverse @ x  # (B, 1, d)
    variance = unexplored.square().sum(-1)  # (B, 1)
    mean_of_power = {1: mean, 2: mean**2 + variance, 3: mean**3 + 3 * mean * variance}[power]
    return (chances * mean_of_power).sum(-1, keepdim=True)


# Compositions ------------------------------------------------------------------------------------
# A shot is one (x, y) pair. An m-m-n curriculum has three blocks of shots: m of f(x) and m of g(x),
# the subtasks, then n of the composite g(f(x)). With m = 0 it is called vanilla.

F_BLOCK, G_BLOCK, COMPOSITE = range(3)

# A recipe for a standard model whose loss would otherwise sit on a plateau for long. Use it in a
# preset, as in `return SHORT_PLATEAUS | dict(layers=4)`. docs/departures.md explains each part.
SHORT_PLATEAUS: dict[str, Any] = dict(
    mlp=3,
    init_scale=1.7,
    smear=True,
    qk_norm=2.0,
    zero_init=True,
    optimizer="normuon",
    lr=3e-3,
    schedule="constant",
    weight_average=0.99,
)


class Composition(Task):
    """What Compose and Modexp share. A sequence hides a pair: a chooses its f, and b its g."""

    curriculum: str
    test_pairs: list[Pair]  # those that no training sequence has

    # A mismatch split is the test split, but its subtask blocks show another a, b, or both.
    splits = ("train", "test", "mismatch", "mismatch-a", "mismatch-b")
    block_names: ClassVar[tuple[str, ...]] = ("f(x)", "g(x)", "g(f(x))")
    ingredients: ClassVar[dict[str, tuple]] = {"inner": ("a", "x")}

    def tables(self) -> tuple[Array, Array, Array]:
        """f[a, x], g[b, x], and inner[a, x], which is the value that the composite gives to g.

        They are kept as self.f, self.g and self.inner. The third is usually f again.
        """
        raise NotImplementedError

    def answer(self, block: Array | int, a: Array | int, b: Array | int, x: Array | int) -> Array:
        """f(x), g(x) or g(inner), according to the block. The arguments broadcast."""
        given_to_g = np.where(block == COMPOSITE, self.inner[a, x], x)
        return np.where(block == F_BLOCK, self.f[a, x], self.g[b, given_to_g])

    @in_random_order
    def sample(self, rng: Generator, batch_size: int, split: str = "train") -> Batch:
        if self.m == 0 and "mismatch" in split:
            raise UserError(f"--split {split} changes the subtasks, and {self.curriculum} has none")
        pairs = rng.choice(self.train_pairs if split == "train" else self.test_pairs, batch_size)
        x = self._inputs(rng, batch_size)  # (B, A)
        block = self.blocks  # (A,)
        if self.m == 0 and split == "train":  # A vanilla sequence keeps to one rule of the three.
            block = rng.integers(3, size=(batch_size, 1))

        # The subtasks show the same pair as the composite, except in a mismatch split.
        composite_a = subtask_a = pairs[:, [0]]  # (B, 1)
        composite_b = subtask_b = pairs[:, [1]]
        if split in ("mismatch", "mismatch-a"):
            subtask_a = another(rng, composite_a, self.every_a)
        if split in ("mismatch", "mismatch-b"):
            subtask_b = another(rng, composite_b, self.every_b)
        a = np.where(block == COMPOSITE, composite_a, subtask_a)  # the a behind each shot
        b = np.where(block == COMPOSITE, composite_b, subtask_b)
        y = self.answer(block, a, b, x)  # (B, A)

        latents = dict(a=a, b=b, x=x, y=y, block=block)
        latents["inner"] = np.where(block == F_BLOCK, y, self.inner[a, x])
        # A model that trusts the subtasks would answer this. Only a mismatch makes it wrong.
        latents["composed"] = self.answer(block, subtask_a, subtask_b, x)
        block_lengths = np.bincount(self.blocks)
        weights = 1 / block_lengths[self.blocks]  # (A,): each block counts the same in the loss
        sequence = np.stack([x, y], -1).reshape(batch_size, -1)  # (B, 2 A): x y x y ...
        return Batch(
            x=torch.tensor(sequence),
            y=torch.tensor(y),
            at=torch.arange(0, sequence.shape[1], 2),
            weights=torch.tensor(weights / weights.sum()).float(),
            latents={name: np.broadcast_to(value, x.shape) for name, value in latents.items()},
        )

    def _inputs(self, rng: Generator, batch_size: int) -> Array:
        """(B, A): a block goes through the symbols in a random order, then through another one."""
        rounds = math.ceil(max(self.m, self.n) / self.size)
        shuffles = rng.random((3, batch_size, rounds, self.size)).argsort(-1)
        for_f, for_g, for_composite = shuffles.reshape(3, batch_size, rounds * self.size)
        return np.hstack([for_f[:, : self.m], for_g[:, : self.m], for_composite[:, : self.n]])

    @property
    def blocks(self) -> Array:
        """(A,): the block of each shot."""
        return np.repeat([F_BLOCK, G_BLOCK, COMPOSITE], [self.m, self.m, self.n])

    @property
    def shape(self) -> tuple[int, int, int]:
        return self.size, self.size, 2 * len(self.blocks)

    def ideal(self, batch: Batch) -> Tensor:
        """At each shot, all the pairs that agree with the examples so far vote on the answer."""
        return self._vote(batch.x, batch.latents["block"])

    def simpler(self, batch: Batch) -> dict[str, Tensor]:
        """What a model can do without composing. A loss below this needs the composite."""
        if not self._shows_only_the_tables(batch):  # A subclass may add noise, or other tokens.
            return {}
        if self.m == 0:
            return {"copying": self._copy(batch)}
        # The same vote, but the last block starts afresh, as if it had not seen the subtasks.
        blocks = batch.latents["block"]
        cut = 2 * self.m  # the first composite shot
        subtasks = self._vote(batch.x[:, : 2 * cut], blocks[:, :cut])
        composite = self._vote(batch.x[:, 2 * cut :], blocks[:, cut:])
        return {"ignoring the subtasks": torch.cat([subtasks, composite], 1)}

    def _shows_only_the_tables(self, batch: Batch) -> bool:
        block, a, b, x = (batch.latents[name] for name in ("block", "a", "b", "x"))
        y = self.answer(block, a, b, x)
        sequence = np.stack([x, y], -1).reshape(len(x), -1)
        return np.array_equal(batch.x, sequence) and np.array_equal(batch.y, y)

    def ability(self, simpler: float, ideal: float) -> tuple[str, float]:
        """A model composes if it needs no example of the composite, whatever its curriculum."""
        return "zero_shot", 0.9

    def _copy(self, batch: Batch) -> Tensor:
        """(B, A, V): repeat the y of an x that has come before, and otherwise guess."""
        chances = torch.full((*batch.y.shape, self.size), 1 / self.size)
        for i, sequence in enumerate(batch.x.tolist()):
            shown: dict[int, int] = {}
            for shot, x in enumerate(sequence[0::2]):
                if x in shown:
                    chances[i, shot] = 0
                    chances[i, shot, shown[x]] = 1
                shown[x] = sequence[2 * shot + 1]
        return chances.log()

    def _vote(self, sequences: Tensor, blocks: Array) -> Tensor:
        """(B, A, V): the log of each symbol's share of the votes, in sequences x y x y ..."""
        a, b = np.array(self.pairs).T  # (pairs,) each
        everyone = np.arange(len(self.pairs))
        votes = np.zeros((*blocks.shape, self.size), dtype=np.float32)
        for i, sequence in enumerate(sequences.tolist()):
            voters = everyone
            for shot, block in enumerate(blocks[i]):
                x, y = sequence[2 * shot : 2 * shot + 2]
                guesses = self.answer(block, a[voters], b[voters], x)
                votes[i, shot] = np.bincount(guesses, minlength=self.size) / len(voters)
                voters = voters[guesses == y]
                if len(voters) == 0:  # The subtasks were mismatched: start again from this example.
                    voters = everyone[self.answer(block, a, b, x) == y]
                if len(voters) == 0:  # No pair at all gives this example.
                    voters = everyone
        return torch.from_numpy(votes).log_()

    def counterfactual(self, latents: dict[str, Array]) -> Array:
        """Our guess at the model's last step: g(inner), whatever a and x are."""
        block = latents["block"]
        given_to_g = np.where(block == COMPOSITE, latents["inner"], latents["x"])
        return np.where(block == F_BLOCK, latents["inner"], self.g[latents["b"], given_to_g])

    def summary(self, metrics: dict[str, Tensor]) -> dict[str, Tensor]:
        accuracy = metrics["accuracy"].mean(0)  # (A,)
        return {"zero_shot": accuracy[2 * self.m], "last_shot": accuracy[-1]}

    def describe(self, batch: Batch) -> str:
        lines: dict[str, Any] = {"shot": range(len(self.blocks))}
        for name in ("x", "y", "block", "a", "b", "inner"):
            lines[name] = batch.latents[name][0]
        f, g, both = self.block_names
        return (
            f"{columns(lines)}\n"
            f"The model reads only x y x y ..., and predicts each y at its x.\n"
            f"y is {f} in block 0, {g} in block 1, and {both} in block 2.\n"
            f"a and b are the rows of the two tables. In block 2, the second is given `inner`."
        )

    # Setting up, and holding out pairs. You can skip to Compose. ---------------------------------

    def __post_init__(self) -> None:
        super().__post_init__()
        self.m, self.n = block_sizes(self.curriculum)
        self.curriculum = f"{self.m}-{self.m}-{self.n}"

        self.f, self.g, self.inner = (np.array(table) for table in self.tables())
        self.size = self.f.shape[-1]  # the number of symbols, V
        for table in (self.f, self.g, self.inner):
            if table.shape[1:] != (self.size,) or not 0 <= table.min() <= table.max() < self.size:
                raise UserError("each of the tables must be (functions, symbols), and hold symbols")

        self.every_a, self.every_b = self.choices()
        self.pairs = list(itertools.product(self.every_a.tolist(), self.every_b.tolist()))
        # A checkpoint brings its own test pairs. A new task has none yet.
        held_out = {(a, b) for a, b in self.test_pairs or self.hold_out()}
        self.test_pairs = sorted(held_out)
        self.train_pairs = [pair for pair in self.pairs if pair not in held_out]
        if not (held_out and self.train_pairs and held_out.issubset(self.pairs)):
            raise UserError(f"{self} must hold out some of its pairs: give it more functions")

    def choices(self) -> tuple[Array, Array]:
        """The values that a and b can take."""
        return np.arange(len(self.f)), np.arange(len(self.g))

    def hold_out(self) -> list[Pair]:
        """A fixed 20% of the pairs. If tables repeat, pairs with the same ones go together."""
        twins = defaultdict(list)
        for pair in self.pairs:
            twins[self.tables_of(pair)].append(pair)
        dispensable = self.dispensable()
        available = set(dispensable)
        held_out: list[Pair] = []
        for pair in dispensable:
            together = twins[self.tables_of(pair)]
            if len(held_out) < round(0.2 * len(self.pairs)) and available.issuperset(together):
                held_out += together
                available.difference_update(together)
        return held_out

    def tables_of(self, pair: Pair) -> tuple[bytes, bytes, bytes]:
        """What a pair stands for, whatever its numbers are."""
        a, b = pair
        return self._rows["f"][a], self._rows["inner"][a], self._rows["g"][b]

    @cached_property
    def _rows(self) -> dict[str, list[bytes]]:
        """The tables' rows, as bytes that are the same on every machine and can go in a set."""
        rows = {}
        for name, table in dict(f=self.f, g=self.g, inner=self.inner).items():
            rows[name] = [row.tobytes() for row in table.astype("<i8")]
        return rows

    def fingerprint(self) -> str:
        """A hash of the tables, by which a checkpoint notices that they have been edited."""
        return hashlib.sha256(repr(self._rows).encode()).hexdigest()[:16]

    def after(self, source: "Composition") -> "Composition":
        """This task, for a model that has learned `source`. Its test split must stay unseen."""
        if source.size != self.size:
            return self
        task = self
        if name_of(source) == name_of(self):
            if (len(source.f), len(source.g)) != (len(self.f), len(self.g)):
                cause = "the model's held-out pairs would mean other tables"
                raise UserError(f"{cause}: keep its number of functions, or train a new model")
            task = replace(self, test_pairs=source.test_pairs)  # type: ignore[call-arg]
        seen = {source.tables_of(pair) for pair in source.train_pairs}
        if any(task.tables_of(pair) in seen for pair in task.test_pairs):
            cause = f"the model has trained on tables that {self} holds out"
            raise UserError(f"{cause}: train a new model on this task")
        return task

    def dispensable(self) -> list[Pair]:
        """The pairs that may be held out, in a fixed random order.

        Training must see every a and every b. So each gets a partner, and those pairs are spared.
        """
        rng = np.random.default_rng(0)
        shuffled_b = rng.permutation(self.every_b)
        spared = set()
        for i in range(max(len(self.every_a), len(self.every_b))):  # The shorter list wraps round.
            a = self.every_a[i % len(self.every_a)]
            b = shuffled_b[i % len(shuffled_b)]
            spared.add((a, b))
        others = [pair for pair in self.pairs if pair not in spared]
        return [others[i] for i in rng.permutation(len(others))]


del TASKS["composition"]  # It has no tables, so it is no task by itself.


def block_sizes(curriculum: str) -> tuple[int, int]:
    """The m and n of "m-m-n". Commas or spaces may stand for the hyphens."""
    match = re.fullmatch(r"(\d+)\D+(\d+)\D+(\d+)", curriculum)
    if not match or int(match[1]) != int(match[2]) or int(match[3]) == 0:
        raise UserError(f"--curriculum {curriculum}: use m-m-n with n > 0, as in 10-10-4")
    m = int(match[1])
    n = int(match[3])
    if 2 * m + n > 1000:
        raise UserError(f"--curriculum {curriculum}: the limit is 1,000 shots")
    return m, n


def another(rng: Generator, values: Array, among: Array) -> Array:
    """For each of the values, a random other entry of the sorted array `among`."""
    places = np.searchsorted(among, values)
    shifts = rng.integers(1, len(among), size=values.shape)  # never 0, and never a full turn
    return among[(places + shifts) % len(among)]


@dataclass
class Compose(Composition):
    """Predict f(x), g(x) and then g(f(x)), for an f and a g that are new in every sequence."""

    symbols: int = flag(6, "values of x and y", 2, 1000, repr=False)
    functions: int = flag(12, "random tables for f, and as many others for g", 2, 300, repr=False)
    curriculum: str = flag("4-4-4", "examples of f(x), g(x) and g(f(x)); vanilla is 0-0-12")
    test_pairs: list[Pair] = field(default_factory=list, repr=False)

    def tables(self) -> tuple[Array, Array, Array]:
        rng = np.random.RandomState(0)  # It draws the same numbers in every version of numpy.
        f, g = rng.randint(self.symbols, size=(2, self.functions, self.symbols))
        return f, g, f

    def preset(self, name: str) -> dict[str, Any]:
        if name == "paper":
            raise UserError("compose is in neither paper: drop --preset paper")
        model = dict(layers=6, width=32, qk_norm=1.0)  # deep and narrow: each step gets a layer
        recipe = dict(steps=1200, lr=1e-2, weight_decay=0.1, weight_average=0.98, eval_size=400)
        return SHORT_PLATEAUS | model | recipe

    def __post_init__(self) -> None:
        """A subclass inherits --symbols and --functions. Refuse one that its tables ignore."""
        super().__post_init__()
        for name in ("symbols", "functions"):
            default = getattr(type(self), name)
            if getattr(self, name) != default:
                usual = replace(self, test_pairs=[], **{name: default})
                if np.array_equal(usual.f, self.f) and np.array_equal(usual.g, self.g):
                    raise UserError(f"--{name} does not change this task's tables(): edit those")


@dataclass
class Modexp(Composition):
    """Predict a^x, b^x and then b^(a^x) mod P, for an (a, b) that is new in every sequence."""

    p: int = flag(59, "the prime modulus", 5, 1000)
    curriculum: str = flag("10-10-4", "examples of a^x, b^x and b^(a^x); vanilla is 0-0-24")
    hard_pairs: int = flag(0, "training pairs with the hard a = (P + 1) / 2; 0 for the usual 80%")
    test_pairs: list[Pair] = field(default_factory=list, repr=False)

    block_names = ("a^x", "b^x", "b^(a^x)")

    def tables(self) -> tuple[Array, Array, Array]:
        if any(self.p % k == 0 for k in range(2, self.p)):
            raise UserError(f"--p {self.p} is not prime: try 23, 37 or 59")
        power = self._powers(self.p)
        # b^e mod P depends only on e mod P - 1, so that is all the composite needs of a^x.
        inner = self._powers(self.p - 1)
        return power, power, inner

    def _powers(self, modulus: int) -> Array:
        """(P, P): base^exponent, with a row for each base."""
        rows = []
        for base in range(self.p):
            rows.append([pow(base, exponent, modulus) for exponent in range(self.p)])
        return np.array(rows)

    def choices(self) -> tuple[Array, Array]:
        """As in the paper, the primitive roots: the bases whose powers take every value but 0.

        The powers of any other base come back to 1 early, and then repeat.
        """
        visits_to_one = (self.f[:, 1:] == 1).sum(1)  # (P,): over the exponents 1 to P - 1
        roots = np.flatnonzero(visits_to_one == 1)
        return roots, roots

    def preset(self, name: str) -> dict[str, Any]:
        if name == "paper":  # 2e8 sequences
            model: dict[str, Any] = dict(layers=8, heads=8, width=128, mlp=4)
            return model | dict(steps=390_625, batch_size=512, lr=7.5e-4, schedule="constant")
        model = dict(layers=4, width=96)
        recipe = dict(steps=20_000, weight_decay=0.01, mixed_precision=True, eval_size=1000)
        goal = dict(train_goal="zero_shot=0.999", stop_at_goal=True)
        if self.m == 0:  # Vanilla fits its training pairs long before new ones, so it trains on.
            goal = dict(train_goal="last_shot=0.999", stop_at_goal=False)
        return SHORT_PLATEAUS | model | recipe | goal

    @property
    def hard_a(self) -> int:
        """The one a whose inner value hardly depends on x, so that no other a prepares for it.

        For P = 59 it is 30, and 30^x mod 58 is 30 for every x but 0 (Curricula, Appendix A.2).
        """
        return (self.p + 1) // 2

    def hold_out(self) -> list[Pair]:
        """The usual pairs, but with only --hard-pairs of the hard a's left in training."""
        usual = super().hold_out()
        if not self.hard_pairs:
            return usual
        hard = [(a, b) for a, b in self.dispensable() if a == self.hard_a]
        others = [pair for pair in usual if pair not in hard]
        hard_to_hold_out = max(0, len(self.every_b) - self.hard_pairs)
        return others + hard[:hard_to_hold_out]

    def __post_init__(self) -> None:
        super().__post_init__()
        in_training = sum(a == self.hard_a for a, _ in self.train_pairs)
        if self.hard_pairs and self.hard_pairs != in_training:
            cause = f"this split trains on {in_training} pairs with a = {self.hard_a}"
            raise UserError(f"{cause}, and cannot have {self.hard_pairs}: drop --hard-pairs")

    def describe(self, batch: Batch) -> str:
        return f"{super().describe(batch)}\nAs an exponent, `inner` is a^x mod {self.p - 1}."


# Making a task from a command line, and printing it. You can skip this. --------------------------


def columns(lines: Mapping[str, Any]) -> str:
    """Named rows of numbers, as text that lines up."""
    texts = []
    for name, numbers in lines.items():
        cells = " ".join(f"{number:2.4g}" for number in numbers)
        texts.append(f"{name:9}{cells}")
    return "\n".join(texts)


def name_of(task: Task) -> str:
    """What --task calls it."""
    return type(task).__name__.lower()


def task_class(name: str) -> Any:
    if name.lower() not in TASKS:
        advice = "add its class to tasks.py, or name its file with --import"
        raise UserError(f"the task {name} is none of {', '.join(TASKS)}: {advice}")
    return TASKS[name.lower()]


def task_from(parser: Parser, source: Task | None = None) -> tuple[Task, list[str]]:
    """The task that --task names, or else the source's, and which of its flags were typed."""
    parser.add_argument("--task", help=f"{', '.join(TASKS)} [that of --init, or else markov]")
    name = parser.peek().task
    if source and not name:
        cls = type(source)
        settings = own_fields(source)
    else:
        cls = task_class(name or "markov")
        settings = {}
    typed = parser.typed(cls, settings)
    task = cls(**settings | typed)
    return task, ["task", *typed] if name else list(typed)


def varied(task: Task, text: str) -> Task:
    """The task with some flags changed, as in "n=3", or another, as in "task=caesar,letters=3"."""
    words = cli.assignments(text)
    name = words.pop("task", name_of(task)).lower()
    cls = task_class(name)
    kept = own_fields(task) if name == name_of(task) else {}
    return cls(**kept | cli.pick_all(words, cls))


def own_fields(task: Task) -> dict[str, Any]:
    """All but a composition's held-out pairs, which nobody types."""
    return {key: value for key, value in asdict(task).items() if key != "test_pairs"}


@script
def main(argv: list[str]) -> None:
    parser = Parser("Print one annotated sequence of a task.", argv)
    task, _ = task_from(parser)
    parser.add_argument("--split", default="train", choices=task.splits, help="[train]")
    parser.add_argument("--seed", default=0, type=int, help="which sequence [0]")
    args = parser.parse_args(argv)
    if args.seed < 0:
        raise UserError("--seed must be 0 or more")
    batch = checked_sample(task, np.random.default_rng(args.seed), 1, args.split)
    with np.printoptions(formatter={"float": "{:5.2f}".format}):
        cli.say(f"{task.__doc__}\n\n{task.describe(batch)}")


if __name__ == "__main__":
    import tasks  # As a module, so that a file under --import adds to the same TASKS.

    tasks.main()
