"""The tasks: sequences, losses, ideal predictors, hidden variables and true parent graphs.

    python tasks.py --task markov --n 3     # prints one annotated sequence

Every task is "read a sequence, answer at these positions". To add your own, subclass Task: its
fields become flags. The shape letters (B, T, A and so on) are explained in model.py.

Markov and Regression are Tasks 2.2 and 2.3 of "Mechanistic Interpretability of In-Context
Learning Generalization through Structured Task Curriculum" (Transfer). Modexp is Sec. 2.1 of
"Distinct Computations Emerge from Compositional Curricula In-Context" (Curricula).
"""

import re
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Any, ClassVar

import numpy as np
import torch
import torch.nn.functional as F
from numpy.random import Generator
from torch import Tensor

from nanoicl import keep_released_names
from nanoicl.checks import checked_sample, in_random_order
from nanoicl.flags import TASKS, Parser, Settings, UserError, flag, script

Array = np.ndarray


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

    def take(self, rows: Any) -> "Batch":
        """Some of the sequences: a slice, or an array of row numbers."""
        B, soft_y = len(self.x), None if self.soft_y is None else self.soft_y[rows]
        latents = {k: v[rows] if np.shape(v)[:1] == (B,) else v for k, v in self.latents.items()}
        return replace(self, x=self.x[rows], y=self.y[rows], latents=latents, soft_y=soft_y)


@dataclass
class Task(Settings):
    """A subclass needs `shape` and `sample`. Its name, in lower case, becomes a --task."""

    splits: ClassVar[tuple[str, ...]] = ("train", "test")
    block_names: ClassVar[tuple[str, ...]] = ()  # for figures, if a latent is called "block"

    def __init_subclass__(cls) -> None:
        TASKS[cls.__name__.lower()] = cls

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

    def graph(self) -> Array | None:
        """(K, T): the k-th position that each position should attend to, or -1 for none."""
        return None

    def counterfactual(self, latents: dict[str, Array]) -> Array | None:
        """The answers that would follow from these latents, even if no sequence has them all."""
        return None

    def describe(self, batch: Batch) -> str:
        """The batch's first sequence, for a human."""
        return f"input   {batch.x[0].tolist()}\nanswers {batch.y[0].tolist()}"


# Markov chains -----------------------------------------------------------------------------------
# Each token is drawn from one row of a hidden table. The row is chosen by n - 1 earlier tokens, its
# parents; the first tokens have none, and are called roots. After this context come n - 1 random
# tokens, the query. What would follow them? Only counting in the context can tell.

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
        return model | dict(steps=12_000, lr=3e-3, weight_decay=0.02, init_scale=2.0)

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
        parents[:, L:][parents[:, L:] < L] = -1  # the query is read with itself, not the context
        return parents

    def row(self, tokens: Array) -> Array:
        """The table row for parent tokens (K, ...), nearest first. (2, 1) is 2 + 1 * vocab."""
        return np.sum([token * self.vocab**k for k, token in enumerate(tokens)], axis=0)

    def stationary(self, table: Array) -> Array:
        """(B, vocab): how often each symbol occurs in the long run of a table (B, rows, vocab)."""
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

    @in_random_order
    def sample(self, rng: Generator, batch_size: int, split: str = "train") -> Batch:
        K, L, each = self.n - 1, self.context, np.arange(batch_size)
        table = rng.dirichlet([self.alpha] * self.vocab, (batch_size, self.rows))
        parts = np.array_split(table, 1 + batch_size * self.rows**2 // 2**21)  # to bound memory
        roots = np.concatenate([self.stationary(part) for part in parts])
        x = np.empty((L + K, batch_size), dtype=np.int64)  # (T, B)
        for t, parents in enumerate(self.graph().T[:L]):
            x[t] = draw(rng, roots if t < K else table[each, self.row(x[parents])])
        x[L:] = rng.integers(self.vocab, size=(K, batch_size))
        query = self.row(x[L:][::-1])
        truth = table[each, query]
        return Batch(
            x=torch.tensor(x.T.copy()),
            y=torch.tensor(draw(rng, truth)[:, None]),
            at=torch.tensor([L + K - 1]),
            weights=torch.ones(1),
            latents={"query": query[:, None]},
            soft_y=torch.tensor(truth[:, None]).float(),
        )

    def counts(self, batch: Batch) -> Tensor:
        """(B, 1, vocab): how often each symbol followed parents that equal the query."""
        K, L, x = self.n - 1, self.context, batch.x.numpy().T
        match = self.row(x[self.graph()[:, K:L]]) == self.row(x[L:][::-1])  # (L - K, B)
        counts = [(match & (x[K:L] == symbol)).sum(0) for symbol in range(self.vocab)]
        return torch.tensor(np.stack(counts, -1)[:, None])

    def ideal(self, batch: Batch) -> Tensor:
        """Eq. 3.1 with alpha added to each count: the posterior mean, and never 0 / 0."""
        return (self.counts(batch) + self.alpha).log().log_softmax(-1)

    def metrics(self, output: Tensor, batch: Batch) -> dict[str, Tensor]:
        """Eq. C.1. Its accuracy is the chance that a *sampled* prediction is right."""
        log_p, log_ideal = output.log_softmax(-1), self.ideal(batch)
        return {
            "accuracy": (log_p.exp() * batch.target).sum(-1),
            "kl": (log_p.exp() * (log_p - log_ideal)).sum(-1),
            "cosine": F.cosine_similarity(log_p.exp(), log_ideal.exp(), dim=-1),
        }

    def describe(self, batch: Batch) -> str:
        L, x = self.context, batch.x[0].tolist()
        lines = {"position": range(L), "token": x[:L]}
        lines |= {f"parent {k + 1}": row[:L] for k, row in enumerate(self.graph())}
        return (
            f"{columns(lines)}\n"
            f"A hidden table draws each token from the tokens at its parents (-1: none).\n"
            f"What follows the query {x[L:]}? For each symbol:\n"
            f"  times it did in the context  {self.counts(batch)[0, 0].numpy()}\n"
            f"  ideal prediction (Eq. 3.1)   {self.ideal(batch)[0, 0].exp().numpy()}\n"
            f"  the hidden table's row       {batch.target[0, 0].numpy()}"
        )


def draw(rng: Generator, probabilities: Array) -> Array:
    """One symbol from each row of (B, vocab): how many running totals a random number passes."""
    return (rng.random(len(probabilities)) > probabilities.T[:-1].cumsum(0)).sum(0)


def transfer_paper(steps: int) -> dict[str, Any]:
    """Transfer, Appendix A. Each of its "steps" is 128 batches."""
    return dict(steps=128 * steps, lr=5e-4, weight_decay=0.01, labels="sampled", eval_every=1024)


# Regression --------------------------------------------------------------------------------------


@dataclass
class Regression(Task):
    """Predict y = link(beta . x) from examples, for a beta that is new in every sequence."""

    link: str = flag("lin", "raise beta . x to the power 1, 2 or 3", choices="lin quad cube")
    d: int = flag(3, "dimension of x", 1, 256)
    examples: int = flag(20, "(x, y) pairs before the query, the paper's N", 1, 1000)

    @property
    def shape(self) -> tuple[int, int, int]:
        return self.d, 1, 2 * self.examples + 1

    def preset(self, name: str) -> dict[str, Any]:
        model = dict(arch="onehot", layers=2, heads=1, mlp=1, eval_size=8000)
        if name == "paper":
            return model | transfer_paper(1024)
        return model | dict(steps=12_000, lr=2e-3, clip=1.0)

    def graph(self) -> Array:
        """The copying head of Mechanism 2: each y looks at its x."""
        t = np.arange(2 * self.examples + 1)
        return np.where(t % 2 == 1, t - 1, -1)[None]

    @in_random_order
    def sample(self, rng: Generator, batch_size: int, split: str = "train") -> Batch:
        beta = rng.standard_normal((batch_size, self.d, 1), dtype=np.float32)
        x = rng.standard_normal((batch_size, self.examples + 1, self.d), dtype=np.float32)
        projection = x @ beta  # (B, N + 1, 1)
        y = projection ** {"lin": 1, "quad": 2, "cube": 3}[self.link]
        sequence = np.zeros((batch_size, 2 * self.examples + 1, self.d), dtype=np.float32)
        sequence[:, 0::2] = x
        sequence[:, 1::2, :1] = y[:, :-1]  # each y is padded with zeros to the size of an x
        return Batch(
            x=torch.tensor(sequence),
            y=torch.tensor(y[:, -1:]),
            at=torch.tensor([2 * self.examples]),
            weights=torch.ones(1),
            latents={"projection": projection[:, -1]},
        )

    def loss(self, output: Tensor, target: Tensor) -> Tensor:
        return (output - target).square().sum(-1)  # Eq. C.2

    def ideal(self, batch: Batch) -> Tensor | None:
        """There is no noise, so more examples than dimensions give y away."""
        return batch.y if self.examples > self.d else None

    def metrics(self, output: Tensor, batch: Batch) -> dict[str, Tensor]:
        """The loss over E[y^2], so that always answering 0 scores 1."""
        return {"relative_loss": self.loss(output, batch.y) / batch.y.square().mean()}

    def summary(self, metrics: dict[str, Tensor]) -> dict[str, Tensor]:
        return {"median_loss": metrics["loss"].median()}  # a few huge y's rule the cube's mean

    def describe(self, batch: Batch) -> str:
        x = batch.x[0].numpy()
        lines = [f"x = {x[t]}   y = {x[t + 1, 0]: .2f}" for t in range(0, len(x) - 1, 2)]
        return "\n".join([*lines, f"x = {x[-1]}   y = ?   (the answer is {batch.y[0, 0, 0]:.2f})"])


# Modular exponentials ----------------------------------------------------------------------------
# A shot is one (x, y) pair. An m-m-n curriculum has three blocks of shots: m of a^x and m of b^x,
# the subtasks, then n of the composite b^(a^x). With m = 0 it is called vanilla.


@dataclass
class Modexp(Task):
    """Predict a^x, b^x and then b^(a^x) mod P, for an (a, b) that is new in every sequence."""

    p: int = flag(59, "the prime modulus", 5, 1000)
    curriculum: str = flag("10-10-4", "examples of a^x, b^x and b^(a^x); vanilla is 0-0-24")
    hard_pairs: int = flag(0, "training pairs with the hard a = (P + 1) / 2; 0 for the usual 80%")
    test_pairs: list[tuple[int, int]] = field(default_factory=list, repr=False)

    # A mismatch split is the test split, but its subtask blocks show another a, b, or both.
    splits = ("train", "test", "mismatch", "mismatch-a", "mismatch-b")
    block_names = ("a^x", "b^x", "b^(a^x)")

    def __post_init__(self) -> None:
        super().__post_init__()
        p = self.p
        if any(p % k == 0 for k in range(2, p)):
            raise UserError(f"--p {p} is not prime: try 23, 37 or 59")
        if not (match := re.fullmatch(r"(\d+)\D+\1\D+0*([1-9]\d*)", self.curriculum)):
            raise UserError(f"--curriculum {self.curriculum}: use m-m-n with n > 0, as in 10-10-4")
        self.m, self.n = m, n = int(match[1]), int(match[2])
        self.curriculum = f"{m}-{m}-{n}"
        if max(m, n) > p:
            raise UserError(f"--curriculum {m}-{m}-{n}: a block has at most --p {p} distinct x's")
        self.power = np.array([[pow(g, e, p) for e in range(p)] for g in range(p)], np.int64)
        # b^e mod P depends only on e mod P - 1, so that is all the composite needs of a^x.
        self.inner = np.array([[pow(g, e, p - 1) for e in range(p)] for g in range(p)], np.int64)
        # a and b are primitive roots: their powers visit all of 1 to P - 1, and so 1 only once.
        self.roots = np.flatnonzero((self.power[:, 1:] == 1).sum(1) == 1)
        self.pairs = [(a, b) for a in self.roots.tolist() for b in self.roots.tolist()]
        held_out = {(a, b) for a, b in self.test_pairs or self.hold_out()}
        if not held_out < set(self.pairs):
            raise UserError(f"the test pairs must be some of the pairs of primitive roots of {p}")
        self.test_pairs = sorted(held_out)
        self.train_pairs = [pair for pair in self.pairs if pair not in held_out]
        hard = sum(2 * a == p + 1 for a, _ in self.train_pairs)
        if self.hard_pairs not in (0, hard):
            raise UserError(f"--hard-pairs: this split has {hard} with a = {(p + 1) // 2}: drop it")

    def hold_out(self) -> list[tuple[int, int]]:
        """A fixed 20% of the pairs. Sparing one per root leaves every a and b in training."""
        rng = np.random.default_rng(0)
        spared = set(zip(self.roots, rng.permutation(self.roots), strict=True))
        others = [pair for pair in self.pairs if pair not in spared]
        others = [others[i] for i in rng.permutation(len(others))]
        test = others[: round(0.2 * len(self.pairs))]
        if self.hard_pairs:  # Appendix B.3. 30^x mod 58 is always 30, but for x = 0.
            hard = [(a, b) for a, b in others if 2 * a == self.p + 1]
            test = [pair for pair in test if pair not in hard]
            test += hard[: max(0, len(self.roots) - self.hard_pairs)]
        return test

    @property
    def blocks(self) -> Array:
        """(A,): the block of each shot, 0 for a^x, 1 for b^x and 2 for b^(a^x)."""
        return np.repeat([0, 1, 2], [self.m, self.m, self.n])

    @property
    def shape(self) -> tuple[int, int, int]:
        return self.p, self.p, 2 * len(self.blocks)

    def preset(self, name: str) -> dict[str, Any]:
        if name == "paper":  # 2e8 sequences
            model: dict[str, Any] = dict(layers=8, heads=8, width=128, mlp=4)
            return model | dict(steps=390_625, batch_size=512, lr=7.5e-4, schedule="constant")
        model = dict(layers=3, heads=2, width=96, mlp=3, init_scale=1.7)
        model |= dict(smear=True, qk_norm=2.0, squared_relu=True)
        recipe = dict(optimizer="normuon", lr=3e-3, weight_decay=0.01, schedule="constant")
        recipe |= dict(zero_init=True, weight_average=0.99, mixed_precision=True, eval_size=1000)
        # Vanilla takes all its steps: it fits its training pairs long before it handles new ones.
        goal = "zero_shot=0.999" if self.m else "last_shot=0.999"
        return model | recipe | dict(steps=20_000, train_goal=goal, stop_at_goal=self.m > 0)

    def answer(self, block: Any, a: Any, b: Any, x: Any) -> Array:
        """a^x, b^x or b^(a^x) mod P, according to the block. The arguments broadcast."""
        base = np.where(block == 0, a, b)
        exponent = np.where(block == 2, self.inner[a, x], x)
        return self.power[base, exponent]

    @in_random_order
    def sample(self, rng: Generator, batch_size: int, split: str = "train") -> Batch:
        if self.m == 0 and "mismatch" in split:
            raise UserError(f"--split {split} changes the subtasks, and {self.curriculum} has none")
        pairs = self.train_pairs if split == "train" else self.test_pairs
        a, b = rng.choice(pairs, batch_size).T[:, :, None]  # (B, 1) each
        order = rng.random((3, batch_size, self.p)).argsort(-1)  # x's are distinct within a block
        x = np.hstack([order[0, :, : self.m], order[1, :, : self.m], order[2, :, : self.n]])
        block = self.blocks
        if self.m == 0 and split == "train":  # vanilla: two single exponentials to one double
            block = rng.integers(3, size=(batch_size, 1))
        shown_a = self.other_root(rng, a) if split in ("mismatch", "mismatch-a") else a
        shown_b = self.other_root(rng, b) if split in ("mismatch", "mismatch-b") else b
        a, b = np.where(block == 2, a, shown_a), np.where(block == 2, b, shown_b)  # (B, A) each
        y = self.answer(block, a, b, x)
        latents = dict(a=a, b=b, x=x, y=y, block=block)
        latents["inner"] = np.where(block == 0, y, self.inner[a, x])  # a^x, as its block needs it
        latents["composed"] = self.answer(block, shown_a, shown_b, x)  # y, going by the subtasks
        weights = 1 / np.bincount(self.blocks)[self.blocks]  # each block counts the same
        return Batch(
            x=torch.tensor(np.stack([x, y], -1).reshape(batch_size, -1)),
            y=torch.tensor(y),
            at=torch.arange(0, 2 * x.shape[1], 2),
            weights=torch.tensor(weights / weights.sum()).float(),
            latents={name: np.broadcast_to(value, x.shape) for name, value in latents.items()},
        )

    def other_root(self, rng: Generator, root: Array) -> Array:
        shift = rng.integers(1, len(self.roots), size=root.shape)
        return self.roots[(np.searchsorted(self.roots, root) + shift) % len(self.roots)]

    def ideal(self, batch: Batch) -> Tensor:
        """The pairs that agree with every example so far vote. If none does, all vote again."""
        every_pair, blocks = np.array(self.pairs).T, batch.latents["block"]
        votes = np.zeros((*batch.y.shape, self.p), dtype=np.float32)
        for i, sequence in enumerate(batch.x.view(len(votes), -1, 2).tolist()):
            voters = every_pair
            for shot, (x, y) in enumerate(sequence):
                guess = self.answer(blocks[i, shot], voters[0], voters[1], x)
                votes[i, shot] = np.bincount(guess, minlength=self.p) / len(guess)
                voters = voters[:, guess == y] if votes[i, shot, y] else every_pair
        return torch.from_numpy(votes).log_()

    def counterfactual(self, latents: dict[str, Array]) -> Array:
        """Our guess at the model's last step: b^inner, whatever a and x are."""
        block, inner = latents["block"], latents["inner"]
        exponent = np.where(block == 2, inner, latents["x"])
        return np.where(block == 0, inner, self.power[latents["b"], exponent])

    def summary(self, metrics: dict[str, Tensor]) -> dict[str, Tensor]:
        accuracy = metrics["accuracy"].mean(0)
        return {"zero_shot": accuracy[2 * self.m], "last_shot": accuracy[-1]}

    def describe(self, batch: Batch) -> str:
        first = {name: value[0] for name, value in batch.latents.items()}
        lines = {"shot": range(len(self.blocks)), "x": first["x"], "y": first["y"]}
        lines |= {name: first[name] for name in ("block", "a", "b", "inner")}
        return (
            f"{columns(lines)}\n"
            f"The model reads only x y x y ..., and predicts each y at its x. Mod {self.p}, y is\n"
            f"a^x in block 0, b^x in block 1, and b^inner in block 2.\n"
            f"inner is a^x mod {self.p - 1}, except in block 0, where it is y itself."
        )


def columns(lines: Mapping[str, Any]) -> str:
    return "\n".join(f"{k:9}" + " ".join(f"{v:2.4g}" for v in row) for k, row in lines.items())


@script
def main(argv: list[str]) -> None:
    parser = Parser("Print one annotated sequence of a task.")
    task = parser.read_task(argv)
    parser.add_choice("--split", task.splits, "which sequences")
    parser.add_argument("--seed", default=0, type=int, help="which sequence [0]")
    args = parser.parse_args(argv)
    if args.seed < 0:
        raise UserError("--seed must be 0 or more")
    batch = checked_sample(task, np.random.default_rng(args.seed), 1, args.split)
    with np.printoptions(formatter={"float": "{:5.2f}".format}):
        print(task.__doc__, task.describe(batch), sep="\n\n")


keep_released_names(globals(), "tasks")  # so that older programs go on working
if __name__ == "__main__":
    main()
