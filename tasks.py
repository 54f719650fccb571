"""The tasks: sequences, losses, ideal predictors, hidden variables and true parent graphs.

    python tasks.py --task markov --n 3     # prints one annotated sequence
    batch = Markov(answers="all").sample(np.random.default_rng(0), 64)

Every task is "read a sequence, answer at these positions". To add your own, subclass Task: its
fields become flags. The shape letters (B, T, A and so on) are explained in model.py.

Markov and Regression are Tasks 2.2 and 2.3 of "Mechanistic Interpretability of In-Context
Learning Generalization through Structured Task Curriculum" (Transfer). Modexp is Sec. 2.1 of
"Distinct Computations Emerge from Compositional Curricula In-Context" (Curricula). Compose is our
own small relative of it.
"""

import itertools
import math
import re
from collections.abc import Callable, Mapping
from dataclasses import asdict, dataclass, field, replace
from functools import cached_property
from typing import Any, ClassVar, cast

import numpy as np
import torch
import torch.nn.functional as F
from numpy.random import Generator
from torch import Tensor

from nanoicl import cli
from nanoicl.checks import check_numbers, checked_sample, in_random_order
from nanoicl.cli import Parser, Settings, UserError, flag, script

Array = np.ndarray
TASKS: dict[str, Any] = {}  # every task's class, by its name in lower case


@dataclass
class Batch:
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
        B, soft_y = len(self.x), None if self.soft_y is None else self.soft_y[rows]
        latents = {k: v[rows] if np.shape(v)[:1] == (B,) else v for k, v in self.latents.items()}
        return replace(self, x=self.x[rows], y=self.y[rows], latents=latents, soft_y=soft_y)


@dataclass
class Task(Settings):
    """A subclass needs `shape` and `sample`. Its name, in lower case, becomes a --task."""

    splits: ClassVar[tuple[str, ...]] = ("train", "test")
    block_names: ClassVar[tuple[str, ...]] = ()  # for figures, if a latent is called "block"
    ingredients: ClassVar[dict[str, tuple]] = {}  # the latents that a latent is worked out from
    inherited: ClassVar[tuple[str, ...]] = ()  # the fields that a fine-tune keeps from its source
    typed = cast(list[str] | None, None)  # the flags given, if a command line made this task

    def __init_subclass__(cls) -> None:
        TASKS[cls.__name__.lower()] = cls

    def flat(self) -> dict[str, Any]:
        """Its settings, by the names of their flags."""
        return {"task": type(self).__name__.lower()} | asdict(self)

    @property
    def shape(self) -> tuple[int, int, int]:
        """What a model must take: d_in, d_out and the number of positions."""
        raise NotImplementedError

    def sample(self, rng: Generator, batch_size: int, split: str = "train") -> Batch:
        """Draw `batch_size` new sequences, with all the randomness from `rng`."""
        raise NotImplementedError

    def preset(self, name: str) -> dict[str, Any]:
        """Where this task's "quick" or "paper" settings differ from train.Recipe's defaults."""
        return {}

    def loss(self, output: Tensor, target: Tensor) -> Tensor:
        """(B, A): the loss of every answer, given the outputs (B, A, d_out). Eq. C.1's L_CE."""
        labels = target.flatten(0, 1)
        return F.cross_entropy(output.flatten(0, 1), labels, reduction="none").view(len(target), -1)

    def metrics(self, output: Tensor, batch: Batch) -> dict[str, Tensor]:
        """What to log beside the loss, (B, A) each."""
        return {} if batch.y.is_floating_point() else {"accuracy": output.argmax(-1) == batch.y}

    def summary(self, metrics: dict[str, Tensor]) -> dict[str, Tensor]:
        """Single numbers to log, where a metric's mean does not tell the story."""
        return {}

    def ideal(self, batch: Batch) -> Tensor | None:
        """(B, A, d_out): the outputs of the best possible model, if they are known."""
        return None

    def simpler(self, batch: Batch) -> dict[str, Tensor]:
        """The outputs of weaker algorithms, which a model may pass through on its way there."""
        return {}

    def graph(self) -> Array | None:
        """(K, T): the k-th position that each position should attend to, or -1 for none."""
        return None

    def counterfactual(self, latents: dict[str, Array]) -> Array | None:
        """The answers that would follow from these latents, even if no sequence has them all."""
        return None

    def describe(self, batch: Batch) -> str:
        """The batch's first sequence, for a human."""
        return f"input   {batch.x[0].tolist()}\nanswers {batch.y[0].tolist()}"


# A recipe for a standard model whose loss would otherwise sit on a plateau for long. Use it in a
# preset, as in `return SHORT_PLATEAUS | dict(layers=4)`. docs/departures.md explains each part.
SHORT_PLATEAUS: dict[str, Any] = dict(
    mlp=3, init_scale=1.7, smear=True, qk_norm=2.0, zero_init=True
)
SHORT_PLATEAUS |= dict(optimizer="normuon", lr=3e-3, schedule="constant", weight_average=0.99)


class Pool:
    """Where a task's hidden rules come from. new(rng, n) draws n of them from the prior.

    With a `size`, training keeps to the same few rules. A model can then memorise them, and need
    not learn in context. The test split finds it out.
    """

    def __init__(self, new: Callable[[Generator, int], Array], size: int):
        check_numbers(size * new(np.random.default_rng(0), 1).size, "--pool")
        self.new, self.fixed = new, new(np.random.default_rng([0, 0, 2]), size)  # for every seed
        self.known = {hash(rule.tobytes()) for rule in self.fixed}

    def draw(self, rng: Generator, count: int, split: str) -> Array:
        if not self.known:
            return self.new(rng, count)
        if split == "train":
            return self.fixed[rng.integers(len(self.fixed), size=count)]
        rules = self.new(rng, count)
        while again := [i for i, rule in enumerate(rules) if hash(rule.tobytes()) in self.known]:
            rules[again] = self.new(rng, len(again))  # tables of only 0s and 1s can come up twice
        return rules


# Markov chains -----------------------------------------------------------------------------------
# Each token is drawn from one row of a hidden table. The row is chosen by n - 1 earlier tokens, its
# parents; the first tokens have none, and are called roots. After this context come n - 1 random
# tokens, the query. What would follow them? Only counting in the context can tell.
# With answers="all" the chain just runs on, and the model predicts every token but the roots.

# Eq. D.1: the free graph's parents of positions 2 to 41, counting from 1.
EQ_D1 = (1, 2, 3, 1, 4, 4, 7, 8, 2, 4, 10, 3, 4, 6, 14, 9, 4, 1, 19, 14,
         21, 4, 17, 15, 25, 10, 8, 18, 5, 1, 21, 21, 9, 17, 11, 34, 30, 20, 18, 9)  # fmt: skip


@dataclass
class Markov(Task):
    """Predict the next token of a Markov chain whose transition table is new in every sequence."""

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
        return self.vocab ** (self.n - 1)

    @property
    def shape(self) -> tuple[int, int, int]:
        # Room for a 4-gram's query, so that orders 2, 3 and 4 share one model.
        return self.vocab, self.vocab, self.context + max(self.n - 1, 3)

    def preset(self, name: str) -> dict[str, Any]:
        model = dict(arch="onehot", layers=2, heads=max(2, self.n - 1), mlp=0, eval_size=4000)
        if name == "paper":
            return model | transfer_paper(1024 if self.n == 2 else 2048)
        recipe = dict(steps=12_000, lr=3e-3, weight_decay=0.02, init_scale=2.0)
        if self.answers == "all":  # 42 answers in a sequence teach far more than one
            recipe |= dict(steps=1200, lr=1e-2) if self.n == 2 else dict(steps=3000, lr=6e-3)
            recipe |= dict(eval_size=500, eval_every=30 if self.n == 2 else 100)
        return model | recipe

    @in_random_order
    def sample(self, rng: Generator, batch_size: int, split: str = "train") -> Batch:
        K, parents, at, each = self.n - 1, self._parents(), self._at(), np.arange(batch_size)
        table = self.rules.draw(rng, batch_size, split)  # (B, rows, vocab)
        uniform = np.full((batch_size, self.vocab), 1 / self.vocab)
        roots = self.stationary(table) if self.answers == "last" else uniform
        x = np.empty((parents.shape[1], batch_size), dtype=np.int64)  # (T + 1, B): to the last y
        for t in range(len(x)):
            if t < K:
                x[t] = draw(rng, roots)
            elif self._in_query(t):
                x[t] = rng.integers(self.vocab, size=batch_size)
            else:
                x[t] = draw(rng, table[each, self.row(x[parents[:, t]])])
        query = self.row(x[parents[:, at + 1]]).T  # (B, A): the row that each answer comes from
        return Batch(
            x=torch.tensor(x[:-1].T.copy()),
            y=torch.tensor(x[at + 1].T.copy()),
            at=torch.tensor(at),
            weights=torch.ones(len(at)) / len(at),
            latents={"query": query},
            soft_y=torch.tensor(table[each[:, None], query]).float(),
        )

    @cached_property
    def rules(self) -> Pool:
        return Pool(self.tables, self.pool)

    def tables(self, rng: Generator, count: int) -> Array:
        """(count, rows, vocab): each row says how likely each symbol is to come next."""
        return rng.dirichlet([self.alpha] * self.vocab, (count, self.rows))

    def row(self, tokens: Array) -> Array:
        """The table row for parent tokens (K, ...), nearest first. (2, 1) is 2 + 1 * vocab."""
        return np.sum([token * self.vocab**k for k, token in enumerate(tokens)], axis=0)

    def _at(self) -> Array:
        """The positions that answer. With answers="all", answer k comes after k examples."""
        positions = np.arange(self.n - 2, self.context + self.n - 1)
        return positions if self.answers == "all" else positions[-1:]

    def _in_query(self, t: int) -> bool:
        return self.answers == "last" and self.context <= t < self.context + self.n - 1

    def _parents(self) -> Array:
        """(K, T + 1): the graph, and for the last answer the K tokens before it."""
        graph = self.graph()
        return np.column_stack([graph, graph.shape[1] - np.arange(1, self.n)])

    def graph(self) -> Array:
        K, L = self.n - 1, self.context
        parents = np.arange(L + K) - np.arange(1, K + 1)[:, None]  # diag: t - 1, t - 2, ...
        if self.parents == "free":
            rng = np.random.default_rng(0)
            drawn = [np.sort(rng.choice(t, K, replace=False))[::-1] for t in range(K, L)]
            kept = rng.permutation(L - K) < self.keep * (L - K)
            if (self.n, L) == (2, 41):  # the one free graph that the paper prints
                drawn = [np.array([parent - 1]) for parent in EQ_D1]
            parents[:, K:L] = np.where(kept, parents[:, K:L], np.transpose(drawn))
        parents[:, :K] = -1  # the roots
        if self.answers == "last":  # the query is read with itself, and not with the context
            parents[:, L:][parents[:, L:] < L] = -1
        return parents

    def counts(self, batch: Batch) -> Tensor:
        """(B, A, vocab): how often, so far, each symbol has followed parents like the answer's."""
        x, parents, each = batch.x.numpy().T, self._parents(), np.arange(len(batch.x))
        tally, counts, asked = np.zeros((len(each), self.rows, self.vocab), int), [], self._at() + 1
        for t in range(self.n - 1, len(x) + 1):
            row = self.row(x[parents[:, t]])
            if t in asked:
                counts.append(tally[each, row])
            if t < len(x) and not self._in_query(t):
                tally[each, row, x[t]] += 1
        return torch.tensor(np.stack(counts, 1))

    def ideal(self, batch: Batch) -> Tensor:
        """Eq. 3.1 with alpha added to each count: the posterior mean, and never 0 / 0."""
        return (self.counts(batch) + self.alpha).log().log_softmax(-1)

    def simpler(self, batch: Batch) -> dict[str, Tensor]:
        """Ignore the order: predict each symbol by how often it has occurred, plus 1."""
        occurred = F.one_hot(batch.x, self.vocab).cumsum(1)[:, batch.at]
        return {"counting symbols": (occurred + 1.0).log()} if self.answers == "all" else {}

    def metrics(self, output: Tensor, batch: Batch) -> dict[str, Tensor]:
        """Eq. C.1. Its accuracy is the chance that a *sampled* prediction is right."""
        log_p, log_ideal = output.log_softmax(-1), self.ideal(batch)
        return {
            "accuracy": (log_p.exp() * batch.target).sum(-1),
            "kl": (log_p.exp() * (log_p - log_ideal)).sum(-1),
            "cosine": F.cosine_similarity(log_p.exp(), log_ideal.exp(), dim=-1),
        }

    def describe(self, batch: Batch) -> str:
        x, K = batch.x[0].tolist(), self.n - 1
        shown = slice(self.context if self.answers == "last" else None)
        lines = {"position": range(len(x))[shown], "token": x[shown]}
        lines |= {f"parent {k + 1}": row[shown] for k, row in enumerate(self.graph())}
        return (
            f"{columns(lines)}\n"
            f"A hidden table draws each token from the tokens at its parents (-1: none).\n"
            f"What follows the query {x[-K:]}? For each symbol:\n"
            f"  times it did in the context  {self.counts(batch)[0, -1].numpy()}\n"
            f"  ideal prediction (Eq. 3.1)   {self.ideal(batch)[0, -1].exp().numpy()}\n"
            f"  the hidden table's row       {batch.target[0, -1].numpy()}"
        )

    def stationary(self, table: Array) -> Array:
        """(B, vocab): how often each symbol occurs in the long run of a table (B, rows, vocab)."""
        if len(table) > 1 and len(table) * self.rows**2 > 2**21:  # in halves, to bound the memory
            return np.concatenate([self.stationary(half) for half in np.array_split(table, 2)])
        # A state is a row's n - 1 tokens. The next state adds a symbol and drops the oldest.
        state, symbol = np.arange(self.rows)[:, None], np.arange(self.vocab)
        chain = np.full((self.rows, self.rows, len(table)), 1e-100)  # (from, to, B), never quite 0
        chain[state, (state * self.vocab + symbol) % self.rows] += table.transpose(1, 2, 0)
        # These chains are nearly deterministic, which defeats solvers and matrix powers. The
        # Grassmann-Taksar-Heyman elimination never subtracts, and so loses no digits.
        for k in range(self.rows - 1, 0, -1):  # remove the states one by one
            gone = slice(k + 1, None)  # add the detours through those removed so far
            chain[k, :k] += np.einsum("gb,gsb->sb", chain[k, gone], chain[gone, :k])
            chain[:k, k] += np.einsum("sgb,gb->sb", chain[:k, gone], chain[gone, k])
            chain[:k, k] /= chain[k, :k].sum(0)
        mass = np.ones((self.rows, len(table)))
        for k in range(1, self.rows):  # put them back, each with the mass that flows into it
            mass[k] = (mass[:k] * chain[:k, k]).sum(0)
            mass[: k + 1] /= mass[: k + 1].sum(0)
        return mass.reshape(-1, self.vocab, len(table)).sum(0).T


def draw(rng: Generator, probabilities: Array) -> Array:
    """One symbol from each row of (B, vocab): how many running totals a random number passes."""
    return (rng.random(len(probabilities)) > probabilities.T[:-1].cumsum(0)).sum(0)


def transfer_paper(steps: int) -> dict[str, Any]:
    """Transfer, Appendix A. Each of its "steps" is 128 batches."""
    return dict(steps=128 * steps, lr=5e-4, weight_decay=0.01, labels="sampled", eval_every=1024)


# Regression --------------------------------------------------------------------------------------

_POWERS = {"lin": 1, "quad": 2, "cube": 3}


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

    def preset(self, name: str) -> dict[str, Any]:
        model = dict(arch="onehot", layers=2, heads=1, mlp=1, eval_size=8000)
        if name == "paper":
            return model | transfer_paper(1024)
        if self.answers == "all":
            return model | dict(steps=5000, lr=8e-3, clip=1.0, eval_size=2000)
        return model | dict(steps=12_000, lr=2e-3, clip=1.0)

    def graph(self) -> Array:
        """The copying head of Mechanism 2: each y looks at its x."""
        t = np.arange(2 * self.examples + 1)
        return np.where(t % 2 == 1, t - 1, -1)[None]

    @in_random_order
    def sample(self, rng: Generator, batch_size: int, split: str = "train") -> Batch:
        beta = self.rules.draw(rng, batch_size, split)  # (B, d, 1)
        x = rng.standard_normal((batch_size, self.examples + 1, self.d), dtype=np.float32)
        projection = x @ beta  # (B, N + 1, 1)
        y = projection ** _POWERS[self.link]
        if self.noise:
            y += self.noise * rng.standard_normal(y.shape, dtype=np.float32)
        sequence = np.zeros((batch_size, 2 * self.examples + 1, self.d), dtype=np.float32)
        sequence[:, 0::2] = x
        sequence[:, 1::2, :1] = y[:, :-1]  # each y is padded with zeros to the size of an x
        asked = np.arange(0 if self.answers == "all" else self.examples, self.examples + 1)
        return Batch(
            x=torch.tensor(sequence),
            y=torch.tensor(y[:, asked]),
            at=torch.tensor(2 * asked),
            weights=torch.ones(len(asked)) / len(asked),
            latents={"projection": projection[:, asked, 0]},
        )

    @cached_property
    def rules(self) -> Pool:
        return Pool(self._betas, self.pool)

    def _betas(self, rng: Generator, count: int) -> Array:
        return rng.standard_normal((count, self.d, 1), dtype=np.float32)

    def loss(self, output: Tensor, target: Tensor) -> Tensor:
        return (output - target).square().sum(-1)  # Eq. C.2

    def ideal(self, batch: Batch) -> Tensor | None:
        """The mean of y given the examples. It is not known for a power with noise."""
        seen = (batch.at // 2).tolist()  # how many examples each answer has
        if self.noise:
            return self._ridge(batch, seen) if self.link == "lin" else None
        if self.link == "quad" and any(8 < k <= self.d for k in seen):  # too many signs to try
            return None
        ideal = batch.y.clone()  # more examples than dimensions give y away
        for shot, k in enumerate(seen):
            if k <= self.d:
                ideal[:, shot] = self._expected_y(batch, k)
        return ideal

    def _ridge(self, batch: Batch, seen: list[int]) -> Tensor:
        """With beta ~ N(0, I), the best guess is ridge regression, with a penalty of noise^2."""
        x, y, guesses = batch.x[:, 0::2].double(), batch.x[:, 1::2, :1].double(), []
        for k in seen:
            gram = x[:, :k].mT @ x[:, :k] + self.noise**2 * torch.eye(self.d)
            guesses.append(x[:, [k]] @ torch.linalg.solve(gram, x[:, :k].mT @ y[:, :k]))
        return torch.cat(guesses, 1).float()

    def _expected_y(self, batch: Batch, k: int) -> Tensor:
        """(B, 1): the mean of y over the betas that fit k examples. For lin it is least squares."""
        sequence, power = batch.x.double(), _POWERS[self.link]
        x, y, query = sequence[:, : 2 * k : 2], sequence[:, 1 : 2 * k : 2, :1], sequence[:, [2 * k]]
        signs = torch.tensor(list(itertools.product([1, -1] if power == 2 else [1], repeat=k))).T
        inverse = torch.linalg.pinv(x)
        betas = inverse @ (signs * y.sign() * y.abs() ** (1 / power))  # a square hides the signs
        likely = (-betas.square().sum(1) / 2).softmax(-1)  # (B, signs), by the prior
        mean = (query @ betas)[:, 0]  # of beta . query, whose variance lies where no x has been
        variance = (query - query @ inverse @ x).square().sum(-1)
        moments = {1: mean, 2: mean**2 + variance, 3: mean**3 + 3 * mean * variance}
        return (likely * moments[power]).sum(-1, keepdim=True)

    def simpler(self, batch: Batch) -> dict[str, Tensor]:
        """One step of gradient descent from beta = 0, of the best size for k examples."""
        if (self.link, self.answers) != ("lin", "all"):
            return {}
        x, y, k = batch.x[:, 0::2], batch.x[:, 1::2, :1], batch.at // 2
        gradients = F.pad(x[:, :-1] * y, (0, 0, 1, 0)).cumsum(1)  # summed over the examples so far
        beta = gradients[:, k] / (k[:, None] + self.d + 1 + self.noise**2)
        return {"one gradient step": (beta * x[:, k]).sum(-1, keepdim=True)}

    def metrics(self, output: Tensor, batch: Batch) -> dict[str, Tensor]:
        """The loss over E[y^2], so that always answering 0 scores 1."""
        return {"relative_loss": self.loss(output, batch.y) / batch.y.square().mean()}

    def summary(self, metrics: dict[str, Tensor]) -> dict[str, Tensor]:
        return {"median_loss": metrics["loss"].median()}  # a few huge y's rule the cube's mean

    def describe(self, batch: Batch) -> str:
        x = batch.x[0].numpy()
        lines = [f"x = {x[t]}   y = {x[t + 1, 0]: .2f}" for t in range(0, len(x) - 1, 2)]
        return "\n".join([*lines, f"x = {x[-1]}   y = ?   (the answer is {batch.y[0, -1, 0]:.2f})"])


# Compositions ------------------------------------------------------------------------------------
# A shot is one (x, y) pair. An m-m-n curriculum has three blocks of shots: m of f(x) and m of g(x),
# the subtasks, then n of the composite g(f(x)). With m = 0 it is called vanilla.


class Composition(Task):
    """What Compose and Modexp share. A sequence hides a pair: a chooses its f, and b its g."""

    curriculum: str
    test_pairs: list[tuple[int, int]]

    # A mismatch split is the test split, but its subtask blocks show another a, b, or both.
    splits = ("train", "test", "mismatch", "mismatch-a", "mismatch-b")
    block_names: ClassVar[tuple[str, ...]] = ("f(x)", "g(x)", "g(f(x))")
    ingredients: ClassVar[dict[str, tuple]] = {"inner": ("a", "x")}
    inherited = ("test_pairs",)

    def tables(self) -> tuple[Array, Array, Array]:
        """f[a, x], g[b, x], and inner[a, x], which is the value that the composite gives to g."""
        raise NotImplementedError

    def choices(self) -> tuple[Array, Array]:
        """The values that a and b can take."""
        return np.arange(len(self.f)), np.arange(len(self.g))

    def __post_init__(self) -> None:
        super().__post_init__()
        if not (match := re.fullmatch(r"(\d+)\D+\1\D+0*([1-9]\d*)", self.curriculum)):
            raise UserError(f"--curriculum {self.curriculum}: use m-m-n with n > 0, as in 10-10-4")
        self.m, self.n = m, n = int(match[1]), int(match[2])
        self.curriculum = f"{m}-{m}-{n}"
        if 2 * m + n > 1000:
            raise UserError(f"--curriculum {self.curriculum}: the limit is 1,000 shots")
        self.f, self.g, self.inner = tables = list(map(np.array, self.tables()))
        self.size = self.f.shape[-1]  # of the alphabet
        if not all(
            t.shape[1:] == (self.size,) and 0 <= t.min() <= t.max() < self.size for t in tables
        ):
            raise UserError("each of the tables must be (functions, symbols), and hold symbols")
        self.every_a, self.every_b = self.choices()
        self.pairs = list(itertools.product(self.every_a.tolist(), self.every_b.tolist()))
        held_out = {(a, b) for a, b in self.test_pairs or self.hold_out()}
        if not set() < held_out < set(self.pairs):
            raise UserError(f"{self} must hold out some of its pairs: give it more functions")
        self.test_pairs = sorted(held_out)
        self.train_pairs = [pair for pair in self.pairs if pair not in held_out]

    def hold_out(self) -> list[tuple[int, int]]:
        """A fixed 20% of the pairs."""
        return self.dispensable()[: round(0.2 * len(self.pairs))]

    def dispensable(self) -> list[tuple[int, int]]:
        """The pairs in a fixed random order, but for some that keep every a and b in training."""
        rng, most = np.random.default_rng(0), max(len(self.every_a), len(self.every_b))
        partners = np.resize(self.every_a, most), np.resize(rng.permutation(self.every_b), most)
        spared = set(zip(*partners, strict=True))
        others = [pair for pair in self.pairs if pair not in spared]
        return [others[i] for i in rng.permutation(len(others))]

    @property
    def blocks(self) -> Array:
        """(A,): the block of each shot, 0 for f, 1 for g and 2 for the composite."""
        return np.repeat([0, 1, 2], [self.m, self.m, self.n])

    @property
    def shape(self) -> tuple[int, int, int]:
        return self.size, self.size, 2 * len(self.blocks)

    def answer(self, block: Array | int, a: Array | int, b: Array | int, x: Array | int) -> Array:
        """f(x), g(x) or g(inner), according to the block. The arguments broadcast."""
        given_to_g = np.where(block == 2, self.inner[a, x], x)
        return np.where(block == 0, self.f[a, x], self.g[b, given_to_g])

    @in_random_order
    def sample(self, rng: Generator, batch_size: int, split: str = "train") -> Batch:
        if self.m == 0 and "mismatch" in split:
            raise UserError(f"--split {split} changes the subtasks, and {self.curriculum} has none")
        pairs = self.train_pairs if split == "train" else self.test_pairs
        a, b = rng.choice(pairs, batch_size).T[:, :, None]  # (B, 1) each
        # A block goes through the alphabet in a random order, and if it is longer, through another.
        rounds = math.ceil(max(self.m, self.n) / self.size)
        order = (
            rng.random((3, batch_size, rounds, self.size)).argsort(-1).reshape(3, batch_size, -1)
        )
        x = np.hstack([order[0, :, : self.m], order[1, :, : self.m], order[2, :, : self.n]])
        block = self.blocks
        if self.m == 0 and split == "train":  # vanilla: f, g or the composite, all the way
            block = rng.integers(3, size=(batch_size, 1))
        shown_a = another(rng, a, self.every_a) if split in ("mismatch", "mismatch-a") else a
        shown_b = another(rng, b, self.every_b) if split in ("mismatch", "mismatch-b") else b
        # From here on, a and b are (B, A): the pair behind each shot. Only a mismatch has two.
        a, b = np.where(block == 2, a, shown_a), np.where(block == 2, b, shown_b)
        y = self.answer(block, a, b, x)
        latents = dict(a=a, b=b, x=x, y=y, block=block)
        latents["inner"] = np.where(block == 0, y, self.inner[a, x])  # f(x), as its block needs it
        latents["composed"] = self.answer(block, shown_a, shown_b, x)  # y, going by the subtasks
        weights = 1 / np.bincount(self.blocks)[self.blocks]  # each block counts the same
        return Batch(
            x=torch.tensor(np.stack([x, y], -1).reshape(batch_size, -1)),
            y=torch.tensor(y),
            at=torch.arange(0, 2 * x.shape[1], 2),
            weights=torch.tensor(weights / weights.sum()).float(),
            latents={name: np.broadcast_to(value, x.shape) for name, value in latents.items()},
        )

    def ideal(self, batch: Batch) -> Tensor:
        """The pairs that agree with every example so far vote, or else with the latest one."""
        (a, b), blocks = np.array(self.pairs).T, batch.latents["block"]
        votes = np.zeros((*batch.y.shape, self.size), dtype=np.float32)
        for i, sequence in enumerate(batch.x.view(len(votes), -1, 2).tolist()):
            voters = everyone = np.arange(len(a))
            for shot, (x, y) in enumerate(sequence):
                guess = self.answer(blocks[i, shot], a[voters], b[voters], x)
                votes[i, shot] = np.bincount(guess, minlength=self.size) / len(guess)
                voters = voters[guess == y]
                if not len(voters):  # as after mismatched subtasks: start again from this example
                    agreeing = self.answer(blocks[i, shot], a, b, x) == y
                    voters = everyone[agreeing] if agreeing.any() else everyone
        return torch.from_numpy(votes).log_()

    def counterfactual(self, latents: dict[str, Array]) -> Array:
        """Our guess at the model's last step: g(inner), whatever a and x are."""
        block, inner = latents["block"], latents["inner"]
        given_to_g = np.where(block == 2, inner, latents["x"])
        return np.where(block == 0, inner, self.g[latents["b"], given_to_g])

    def summary(self, metrics: dict[str, Tensor]) -> dict[str, Tensor]:
        accuracy = metrics["accuracy"].mean(0)
        return {"zero_shot": accuracy[2 * self.m], "last_shot": accuracy[-1]}

    def describe(self, batch: Batch) -> str:
        first = {name: value[0] for name, value in batch.latents.items()}
        lines = {"shot": range(len(self.blocks)), "x": first["x"], "y": first["y"]}
        lines |= {name: first[name] for name in ("block", "a", "b", "inner")}
        f, g, both = self.block_names
        return (
            f"{columns(lines)}\n"
            f"The model reads only x y x y ..., and predicts each y at its x.\n"
            f"y is {f} in block 0, {g} in block 1, and {both} in block 2.\n"
            f"a and b are the rows of the two tables. In block 2, the second is given `inner`."
        )


del TASKS["composition"]  # which has no tables


def another(rng: Generator, value: Array, among: Array) -> Array:
    shift = rng.integers(1, len(among), size=value.shape)
    return among[(np.searchsorted(among, value) + shift) % len(among)]


@dataclass
class Compose(Composition):
    """Predict f(x), g(x) and then g(f(x)), for an f and a g that are new in every sequence."""

    symbols: int = flag(6, "values of x and y", 2, 1000, repr=False)
    functions: int = flag(12, "random tables for f, and as many others for g", 2, 300, repr=False)
    curriculum: str = flag("4-4-4", "examples of f(x), g(x) and g(f(x)); vanilla is 0-0-12")
    test_pairs: list[tuple[int, int]] = field(default_factory=list, repr=False)

    def __post_init__(self) -> None:
        super().__post_init__()
        for name in cli.changed(self).keys() & {
            "symbols",
            "functions",
        }:  # a subclass may not use it
            usual = replace(self, test_pairs=[], **{name: getattr(type(self), name)})
            if np.array_equal(usual.f, self.f) and np.array_equal(usual.g, self.g):
                raise UserError(f"--{name} does not change this task's tables(): edit those")

    def tables(self) -> tuple[Array, Array, Array]:
        # RandomState draws the same numbers in every version of numpy.
        f, g = np.random.RandomState(0).randint(
            self.symbols, size=(2, self.functions, self.symbols)
        )
        return f, g, f

    def preset(self, name: str) -> dict[str, Any]:
        if name == "paper":
            raise UserError("compose is in neither paper: drop --preset paper")
        model = dict(layers=6, width=32, qk_norm=1.0)  # deep and narrow: each step gets a layer
        recipe = dict(steps=1200, lr=1e-2, weight_decay=0.1, weight_average=0.98, eval_size=400)
        return SHORT_PLATEAUS | model | recipe


@dataclass
class Modexp(Composition):
    """Predict a^x, b^x and then b^(a^x) mod P, for an (a, b) that is new in every sequence."""

    p: int = flag(59, "the prime modulus", 5, 1000)
    curriculum: str = flag("10-10-4", "examples of a^x, b^x and b^(a^x); vanilla is 0-0-24")
    hard_pairs: int = flag(0, "training pairs with the hard a = (P + 1) / 2; 0 for the usual 80%")
    test_pairs: list[tuple[int, int]] = field(default_factory=list, repr=False)

    block_names = ("a^x", "b^x", "b^(a^x)")

    def __post_init__(self) -> None:
        super().__post_init__()
        hard = sum(2 * a == self.p + 1 for a, _ in self.train_pairs)
        if self.hard_pairs not in (0, hard):
            raise UserError(f"--hard-pairs: this split has {hard} with the hard a: drop it")

    def tables(self) -> tuple[Array, Array, Array]:
        p = self.p
        if any(p % k == 0 for k in range(2, p)):
            raise UserError(f"--p {p} is not prime: try 23, 37 or 59")
        power = np.array([[pow(g, e, p) for e in range(p)] for g in range(p)])
        # b^e mod P depends only on e mod P - 1, so that is all the composite needs of a^x.
        return power, power, np.array([[pow(g, e, p - 1) for e in range(p)] for g in range(p)])

    def choices(self) -> tuple[Array, Array]:
        """The primitive roots: their powers visit all of 1 to P - 1, and so 1 only once."""
        roots = np.flatnonzero((self.f[:, 1:] == 1).sum(1) == 1)
        return roots, roots

    def hold_out(self) -> list[tuple[int, int]]:
        test = super().hold_out()
        if self.hard_pairs:  # Appendix B.3. 30^x mod 58 is always 30, but for x = 0.
            hard = [(a, b) for a, b in self.dispensable() if 2 * a == self.p + 1]
            test = [pair for pair in test if pair not in hard]
            test += hard[: max(0, len(self.every_b) - self.hard_pairs)]
        return test

    def describe(self, batch: Batch) -> str:
        return f"{super().describe(batch)}\nAs an exponent, `inner` is a^x mod {self.p - 1}."

    def preset(self, name: str) -> dict[str, Any]:
        if name == "paper":  # 2e8 sequences
            model: dict[str, Any] = dict(layers=8, heads=8, width=128, mlp=4)
            return model | dict(steps=390_625, batch_size=512, lr=7.5e-4, schedule="constant")
        recipe = dict(steps=20_000, weight_decay=0.01, mixed_precision=True, eval_size=1000)
        # Vanilla takes all its steps: it fits its training pairs long before it handles new ones.
        goal = dict(train_goal="zero_shot=0.999" if self.m else "last_shot=0.999")
        return SHORT_PLATEAUS | dict(layers=4, width=96, stop_at_goal=self.m > 0) | recipe | goal


# Making a task from a command line, and printing it ----------------------------------------------


def columns(lines: Mapping[str, Any]) -> str:
    return "\n".join(f"{k:9}" + " ".join(f"{v:2.4g}" for v in row) for k, row in lines.items())


def task_class(name: str) -> Any:
    if name.lower() not in TASKS:
        advice = "add its class to tasks.py, or name its file with --import"
        raise UserError(f"the task {name} is none of {', '.join(TASKS)}: {advice}")
    return TASKS[name.lower()]


def task_from(parser: Parser) -> Task:
    """The task that --task names, built from its own flags."""
    parser.add_argument("--task", help=f"{', '.join(TASKS)} [markov]")
    cls = task_class((name := parser.peek().task) or "markov")
    task = cls(**(typed := parser.typed(cls)))
    task.typed = ["task", *typed] if name else [*typed]
    return task


def varied(task: Task, text: str) -> Task:
    """The task with some flags changed, as in "n=3", or another, as in "task=caesar,letters=3"."""
    changes = cli.assignments(text)
    cls = task_class(changes.pop("task", type(task).__name__))
    kept = chosen(task) if cls is type(task) else {}
    other = cls(**(typed := kept | cli.pick_all(changes, cls)))
    other.typed = [*typed]
    return other


def chosen(task: Task) -> dict[str, Any]:
    """The flags that were typed or, in Python, those that are not at their defaults."""
    if task.typed is None:
        return cli.changed(task)
    return {key: value for key, value in asdict(task).items() if key in task.typed}


@script
def main(argv: list[str]) -> None:
    parser = Parser("Print one annotated sequence of a task.", argv)
    task = task_from(parser)
    parser.add_argument("--split", default="train", choices=task.splits, help="[train]")
    parser.add_argument("--seed", default=0, type=int, help="which sequence [0]")
    args = parser.parse_args(argv)
    if args.seed < 0:
        raise UserError("--seed must be 0 or more")
    batch = checked_sample(task, np.random.default_rng(args.seed), 1, args.split)
    with np.printoptions(formatter={"float": "{:5.2f}".format}):
        print(task.__doc__, task.describe(batch), sep="\n\n")


if __name__ == "__main__":
    import tasks  # as a module, so that a file under --import adds to the same TASKS

    tasks.main()
