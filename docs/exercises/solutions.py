"""One solution to each exercise. Try work.py first."""

from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch
from numpy.random import Generator
from torch import Tensor, einsum

import probe
import train
from model import Attention, Config, Hook, HookAt, Positions, Transformer
from tasks import Batch, Regression, Task


def count_followers(context: list[int], query: int) -> list[float]:
    followers = [context[t] for t in range(1, len(context)) if context[t - 1] == query]
    return [(followers.count(symbol) + 0.1) / (len(followers) + 0.3) for symbol in range(3)]


def count_symbols(context: list[int], query: int) -> list[float]:
    if query not in context:
        return [1 / 3] * 3
    return [(context.count(symbol) + 1) / (len(context) + 3) for symbol in range(3)]


@dataclass
class Repeats(Task):
    """Predict the next token, in random tokens that repeat with a period of 5 to 12."""

    @property
    def shape(self) -> tuple[int, int, int]:
        return 20, 20, 24

    def sample(self, rng: Generator, batch_size: int, split: str = "train") -> Batch:
        tokens = rng.random((batch_size, 20)).argsort(1)  # each row is the 20 in a random order
        period = rng.integers(5, 13, size=(batch_size, 1))
        x = torch.tensor(np.take_along_axis(tokens, np.arange(25) % period, 1))
        return Batch(x[:, :-1], x[:, 1:], torch.arange(24), torch.ones(24) / 24)

    def graph(self) -> np.ndarray:
        return np.arange(-1, 23)[None]


def blindfold(layer: int, head: int) -> Hook:
    def change(pattern: Tensor) -> Tensor:
        pattern, visible = pattern.clone(), torch.ones(pattern.shape[2:]).tril()
        pattern[:, head] = visible / visible.sum(1, keepdim=True)
        return pattern

    return HookAt(layer, "pattern", change)


def logit_lens(model: Transformer, x: Tensor) -> Tensor:
    streams = torch.stack(list(probe.activations(model, x, ["resid"]).values()))
    return model.norm(streams) @ model.unembed


def keep_the_copier(source: train.Run, steps: int) -> train.Run:
    return train.fit(Regression(link="quad"), init=source, steps=steps, freeze="blocks.0.attn.*")


def strategy(output: Tensor, batch: Batch) -> tuple[float, float]:
    answer = output[:, -1].argmax(-1).numpy()
    subtasks, examples = batch.latents["composed"][:, -1], batch.latents["y"][:, -1]
    telling = subtasks != examples
    return (answer == subtasks)[telling].mean(), (answer == examples)[telling].mean()


def rotate(vectors: Tensor, positions: Tensor) -> Tensor:
    half = vectors.shape[-1] // 2
    angle = positions.cpu()[:, None] * 100 ** -(torch.arange(half) / half)  # in float32
    a, b, odd_one = vectors[..., :half], vectors[..., half : 2 * half], vectors[..., 2 * half :]
    cos, sin = angle.cos().to(vectors), angle.sin().to(vectors)
    return torch.cat([a * cos - b * sin, a * sin + b * cos, odd_one], -1)


class LinearAttention(Attention):
    def forward(self, x: Tensor, at: Positions, hook: Hook) -> Tensor:
        q, k, v = (einsum("btd,hde->bhte", x, weight) for weight in (self.Q, self.K, self.V))
        pattern = (q @ k.mT * self.scale).tril() / x.shape[1]
        pattern = hook(self.layer, "pattern", pattern[:, :, at])
        return einsum("bhte,hed->btd", hook(self.layer, "z", pattern @ v), self.O)


def gradient_step(x: Tensor, y: Tensor, query: Tensor, rate: float) -> Tensor:
    beta = rate * einsum("bnd,bn->bd", x, y) / x.shape[1]
    return (beta * query).sum(-1)


def least_squares(x: Tensor, y: Tensor, query: Tensor) -> Tensor:
    return (torch.linalg.lstsq(x, y[..., None]).solution[..., 0] * query).sum(-1)


@torch.no_grad()
def induction_by_hand() -> Transformer:
    model = Transformer(Config("onehot", d_in=3, d_out=3, positions=44, layers=2, heads=1))
    for weight in model.parameters():
        weight.zero_()
    first, second = (block.attn for block in model.blocks)
    token, position, parent = slice(0, 3), slice(3, 47), slice(3, 6)
    for matrix in (first.K, first.V, second.K, second.V):
        matrix[0] = torch.eye(47)
    first.Q[0, position, position] = 20 * torch.ones(43).diag(-1)  # look one position back
    # No three coordinates are free, so shout the parent over those of positions 0 to 2.
    first.O[0, token, parent] = 100 * torch.eye(3)
    second.Q[0, token, parent] = 0.1 * torch.eye(3)  # match the query with each copied parent
    second.Q[0, token, 3 + 41] = -20  # and the query is no example
    second.O[0, token, token] = 100 * torch.eye(3)  # vote, far louder than the query's own token
    model.unembed[token] = 0.02 * torch.eye(3)
    return model


@dataclass
class Together(Regression):
    """Linear and quadratic sequences in training, and only quadratic ones in the test."""

    def sample(self, rng: Generator, batch_size: int, split: str = "train") -> Batch:
        batch = Regression("lin", self.d, self.examples).sample(rng, batch_size)
        power = torch.tensor(rng.integers(1 if split == "train" else 2, 3, (batch_size, 1, 1)))
        batch.x[:, 1::2] **= power
        return replace(batch, y=batch.y**power)


def pool_ideal(x: Tensor, tables: Tensor) -> Tensor:
    steps = tables.clamp(min=1e-30).log()[:, x[:, :-1], x[:, 1:]]  # (N, B, T - 1)
    so_far = torch.nn.functional.pad(steps.cumsum(-1), (1, 0))  # each table's log-likelihood
    return einsum("nbt,nbtv->btv", so_far.softmax(0), tables[:, x])


def silence_at(layer: int, head: int, position: int) -> Hook:
    def change(z: Tensor) -> Tensor:
        z = z.clone()
        z[:, head, position] = 0
        return z

    return HookAt(layer, "z", change)


def inner_without(model: Transformer, fit: Batch, test: Batch, layer: int, head: int) -> float:
    streams: list[Tensor] = []
    hooks: list[Hook] = [silence_at(layer, head, 44), HookAt(2, "resid", streams.append)]
    train.predict(model, torch.cat([fit.x, test.x])[:, :45], slice(None), hooks)
    labels = np.concatenate([fit.latents["inner"], test.latents["inner"]])[:, 22]
    return probe.linear_probe(streams[0][:, 44].numpy(), labels, len(fit.x)).mean()


@torch.no_grad()
def ask(lm: Any, tokenizer: Any, x: Tensor) -> Tensor:
    letters = torch.tensor(tokenizer.encode(" A B C"))
    start = torch.full((len(x), 1), tokenizer.bos_token_id)
    stream = lm.transformer(torch.cat([start, letters[x]], 1)).last_hidden_state
    return (stream[:, 1:] @ lm.lm_head.weight[letters].T).log_softmax(-1)


@torch.no_grad()
def induction_scores(lm: Any, twice: Tensor) -> Tensor:
    patterns = torch.stack(lm.transformer(twice, output_attentions=True).attentions)
    half = twice.shape[1] // 2
    later = torch.arange(half, 2 * half)
    return patterns[..., later, later - half + 1].mean((1, 3))


def silence(lm: Any, layer: int, head: int) -> None:
    lm.transformer.h[layer].attn.c_proj.weight.data[64 * head : 64 * (head + 1)] = 0
