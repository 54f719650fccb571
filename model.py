"""The transformers of both papers, from one set of classes.

    model = Transformer(Config("onehot", d_in=3, d_out=3, positions=44, layers=2, heads=2))

                 "onehot": Transfer, Def. 2.1          "standard": Curricula, Sec. 2.2
    embedding    input beside a one-hot position       learned, plus a sinusoid
    head width   the whole stream                      width / heads
    scores       not scaled                            over sqrt(head width)
    norm         none                                  LayerNorm before each layer and the output

Neither has biases or dropout. Vectors are rows, as in the papers: a layer computes x @ W.

Shape letters, here and in every other file:
    B sequences    T, S positions (attending, attended to)    A answers in a sequence
    H heads        D width of the residual stream             E width of a head
    K parents of a token (but the key matrix, inside Attention)
"""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

# A hook is called as hook(layer, site, value) and returns the value to go on with, so the same
# few lines can record, ablate or patch. The sites of a layer, in order:
#     "pattern"  (B, H, T, S)     where each head attends
#     "z"        (B, H, T, E)     what each head has gathered
#     "mlp"      (B, T, hidden)   the neurons, after the ReLU
#     "resid"    (B, T, D)        the residual stream as it leaves the layer
Hook = Callable[[int, str, Tensor], Tensor]
Positions = Tensor | slice
EVERYWHERE = slice(None)


def no_hook(layer: int, site: str, value: Tensor) -> Tensor:
    return value


@dataclass(frozen=True)
class Config:
    arch: str  # "onehot" or "standard"
    d_in: int  # size of the vocabulary, or of an input vector
    d_out: int
    positions: int  # the longest input
    layers: int
    heads: int
    width: int = 0  # of a standard model; a onehot model's follows from its input
    mlp: int = 0  # hidden neurons, as a multiple of the width; 0 is attention-only
    init_scale: float = 1.0  # multiplies the random initial matrices
    nearby: float = 0.0  # how strongly a standard model's first heads start out looking nearby

    @property
    def standard(self) -> bool:
        return self.arch == "standard"

    @property
    def d_model(self) -> int:
        return self.width if self.standard else self.d_in + self.positions

    @property
    def d_head(self) -> int:
        return self.d_model // self.heads if self.standard else self.d_model


class Transformer(nn.Module):
    """Eq. 2.1: embed, apply the blocks in turn, unembed."""

    blocks: Any  # of Block, which a ModuleList cannot tell the type checker

    def __init__(self, config: Config):
        super().__init__()
        self.config = config
        self.embed = Embedding(config)
        self.blocks = nn.ModuleList(Block(config, layer) for layer in range(config.layers))
        self.norm = norm(config)
        self.unembed = matrix(config.d_model, config.d_out)
        self.adjust_init()

    def forward(self, x: Tensor, at: Positions = EVERYWHERE, hook: Hook = no_hook) -> Tensor:
        """Tokens (B, T) or vectors (B, T, d_in) to outputs (B, T, d_out).

        model(x, at) equals model(x)[:, at], but the last block skips the rows nobody reads,
        so its hooks see only those A rows.
        """
        h = self.embed(x)  # (B, T, D)
        for block in self.blocks:
            h = block(h, at if block is self.blocks[-1] else EVERYWHERE, hook)
        return self.norm(h) @ self.unembed

    @torch.no_grad()
    def adjust_init(self) -> None:
        """Two ways to shorten a plateau. Neither is in the papers: see docs/departures.md."""
        config = self.config
        for weight in (*self.blocks.parameters(), self.unembed):
            weight.mul_(config.init_scale)
        if config.standard and config.nearby:
            # The fastest sinusoids agree only between neighbours. Keep the inputs off those
            # coordinates, and let the first layer's queries and keys compare them.
            fast = config.width // 4
            self.embed.table[:, :fast] = 0
            for weight in (self.blocks[0].attn.Q, self.blocks[0].attn.K):
                weight[:, :fast] += config.nearby * torch.eye(fast, config.d_head)


class Embedding(nn.Module):
    """Say what stands at each position, and which position it is."""

    position: Tensor

    def __init__(self, config: Config):
        super().__init__()
        if config.standard:
            self.table = nn.Parameter(torch.randn(config.d_in, config.width))
            position = sinusoid(config.positions, config.width)
        else:  # fixed: the first d_in coordinates hold the input, the others its position
            identity = torch.eye(config.d_model)
            self.register_buffer("table", identity[: config.d_in], persistent=False)
            position = identity[config.d_in :]
        self.register_buffer("position", position, persistent=False)

    def forward(self, x: Tensor) -> Tensor:
        if x.shape[1] > len(self.position):
            raise ValueError(f"the model has {len(self.position)} positions, not {x.shape[1]}")
        content = x @ self.table if x.is_floating_point() else F.embedding(x, self.table)
        return content + self.position[: x.shape[1]]


class Block(nn.Module):
    """Attention, then an MLP if there is one. Each adds its result to the residual stream."""

    def __init__(self, config: Config, layer: int):
        super().__init__()
        self.norm = norm(config)
        self.attn = Attention(config, layer)
        self.mlp = MLP(config, layer) if config.mlp else None
        self.layer = layer

    def forward(self, h: Tensor, at: Positions, hook: Hook) -> Tensor:
        h = h[:, at] + self.attn(self.norm(h), at, hook)
        if self.mlp is not None:
            h = h + self.mlp(self.norm(h), hook)
        return hook(self.layer, "resid", h)


class Attention(nn.Module):
    """Eq. B.1: the sum over heads of softmax(mask(x Q (x K)^T)) x V O.

    Q and K matter only through their product, as do V and O. These two products are a head's
    circuits: where it looks, and what it writes.
    """

    mask: Tensor

    def __init__(self, config: Config, layer: int):
        super().__init__()
        H, D, E = config.heads, config.d_model, config.d_head
        self.Q, self.K, self.V = matrix(H, D, E), matrix(H, D, E), matrix(H, D, E)
        self.O = matrix(H, E, D)
        self.scale = 1 / math.sqrt(E) if config.standard else 1.0
        self.layer, self.config = layer, config
        future = torch.full((config.positions, config.positions), -math.inf).triu(1)
        self.register_buffer("mask", future, persistent=False)

    @property
    def W_QK(self) -> Tensor:
        """(H, D, D): position t scores position s by x[t] @ W_QK @ x[s]."""
        return self.Q @ self.K.mT * self.scale

    @property
    def W_OV(self) -> Tensor:
        """(H, D, D): attending to position s writes x[s] @ W_OV."""
        return self.V @ self.O

    def forward(self, x: Tensor, at: Positions, hook: Hook) -> Tensor:
        mask = self.mask[: x.shape[1], : x.shape[1]][at]  # (T, S): -inf on the future
        if hook is no_hook and not self.config.standard:
            shortcut = self.on_embeddings if self.layer == 0 else self.through_circuits
            return shortcut(x, at, mask)
        q, k, v = per_head(x[:, at], self.Q), per_head(x, self.K), per_head(x, self.V)
        scores = q @ k.mT * self.scale + mask  # (B, H, T, S)
        pattern = hook(self.layer, "pattern", scores.softmax(-1))
        z = hook(self.layer, "z", pattern @ v)  # (B, H, T, E)
        return z.transpose(1, 2).flatten(2) @ self.O.flatten(0, 1)  # (B, T, H E) @ (H E, D)

    # Two shortcuts to the same result, which make a onehot model faster. Skip them at first.

    def through_circuits(self, x: Tensor, at: Positions, mask: Tensor) -> Tensor:
        """From W_QK and W_OV: half the work, for heads as wide as the stream."""
        B, (H, D, _) = len(x), self.Q.shape
        q = (x[:, at] @ self.W_QK.transpose(0, 1).flatten(1)).view(B, -1, D)  # (B, T H, D)
        scores = torch.baddbmm(mask.repeat_interleave(H, 0), q, x.mT)  # mask + q @ x.mT
        return (scores.softmax(-1) @ x).view(B, -1, H * D) @ self.W_OV.flatten(0, 1)

    def on_embeddings(self, x: Tensor, at: Positions, mask: Tensor) -> Tensor:
        """Less still when x[s] = [input, one-hot s], for q . x[s] = q[:d] . input + q[d + s]."""
        B, H, d = len(x), self.config.heads, self.config.d_in
        inputs, used = x[..., :d].contiguous(), d + x.shape[1]  # later positions play no part
        W = self.W_QK[:, :used, :used].transpose(0, 1).flatten(1)  # (used, H used)
        q = (inputs @ W[:d] + W[d:])[:, at].view(B, -1, used)  # (B, T H, used)
        scores = torch.baddbmm(mask.repeat_interleave(H, 0) + q[..., d:], q[..., :d], inputs.mT)
        pattern = scores.softmax(-1)  # (B, T H, S): also the positions that were gathered
        gathered = torch.cat([pattern @ inputs, pattern], -1).view(B, -1, H * used)
        return gathered @ self.W_OV[:, :used].flatten(0, 1)


class MLP(nn.Module):
    """Eq. B.2, the paper's FFN: relu(x W1) W2."""

    def __init__(self, config: Config, layer: int):
        super().__init__()
        D = config.d_model
        self.W1, self.W2 = matrix(D, config.mlp * D), matrix(config.mlp * D, D)
        self.layer = layer

    def forward(self, x: Tensor, hook: Hook) -> Tensor:
        return hook(self.layer, "mlp", (x @ self.W1).relu_()) @ self.W2


def per_head(x: Tensor, weight: Tensor) -> Tensor:
    """(B, T, D) times each head's matrix (H, D, E), to (B, H, T, E)."""
    return (x @ weight.transpose(0, 1).flatten(1)).unflatten(2, (len(weight), -1)).transpose(1, 2)


def matrix(*shape: int) -> nn.Parameter:
    """Random weights with the variance of torch's own Linear layer, 1 / (3 inputs)."""
    return nn.Parameter(torch.randn(shape) / math.sqrt(3 * shape[-2]))


def norm(config: Config) -> nn.Module:
    """No learned gain: the matrix that follows can do its job, and the circuits stay exact."""
    layer_norm = nn.LayerNorm(config.width, elementwise_affine=False)
    return layer_norm if config.standard else nn.Identity()


def sinusoid(positions: int, width: int, time_constant: float = 120.0) -> Tensor:
    """(T, D): sine and cosine of the position, at rates from 1 down to 1 / time_constant."""
    angle = torch.arange(positions)[:, None] * time_constant ** -(torch.arange(0, width, 2) / width)
    return torch.stack([angle.sin(), angle.cos()], dim=2).flatten(1)[:, :width]
