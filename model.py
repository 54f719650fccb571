"""The transformers of the README's two papers, Transfer and Curricula, from one set of classes.

    model = Transformer(Config("onehot", d_in=3, d_out=3, positions=44, layers=2, heads=2))
    logits = model([[0, 1, 2, 0]])  # an ordinary torch module, which any training loop can train

                 "onehot": Transfer, Def. 2.1          "standard": Curricula, Sec. 2.2
    embedding    input beside a one-hot position       learned, plus a sinusoid
    head width   the whole stream                      width / heads
    scores       not scaled                            over sqrt(head width)
    norm         none                                  LayerNorm before each layer and the output

Neither has biases or dropout. Equation numbers are Transfer's, and vectors are rows: a layer
computes x @ W. What this file computes is what is trained, what is evaluated and what hooks see.

Shape letters, here and in every other file:
    B sequences    T, S positions (attending, attended to)    A positions that are scored
    H heads        D width of the residual stream             E width of a head
    K earlier tokens, its parents, that a token depends on        V symbols in the vocabulary
In Attention alone, K and V are the key and value matrices.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, einsum, nn

# A hook is called as hook(layer, site, value) and may return another value to go on with, so the
# same few lines can record, silence or patch. The sites of a layer, in order:
#     "pattern"  (B, H, T, S)     where each head attends
#     "z"        (B, H, T, E)     what each head has gathered. In a onehot model, the stream itself.
#     "mlp"      (B, T, hidden)   the neurons, after the ReLU
#     "resid"    (B, T, D)        the residual stream as it leaves the layer
Hook = Callable[[int, str, Tensor], Any]
Hooks = Hook | list[Hook]  # several are applied in turn
Positions = Tensor | slice
EVERYWHERE = slice(None)


def no_hook(layer: int, site: str, value: Tensor) -> Tensor:
    return value


@dataclass
class HookAt:
    """A hook for one layer and site, as in HookAt(0, "z", lambda z: z / 2). It must be reached."""

    layer: int
    site: str
    change: Callable[[Tensor], Any]

    def __call__(self, layer: int, site: str, value: Tensor) -> Any:
        return self.change(value) if (layer, site) == (self.layer, self.site) else value


class Misfit(ValueError):
    """A setting, an input or a hook does not fit the model."""


@dataclass(frozen=True)
class Config:
    """The model. A field that you add here becomes a flag of train.py."""

    arch: str = "standard"  # onehot, as in Transfer, or standard, as in Curricula
    d_in: int = 3  # size of the vocabulary, or of an input vector
    d_out: int = 3
    positions: int = 44  # the longest input. These three are a task's `shape`.
    layers: int = 2  # blocks
    heads: int = 2  # attention heads in a block
    width: int = 0  # residual width of a standard model; 0 for 32 a head
    mlp: int = 0  # MLP width over residual width; 0 for none
    init_scale: float = 1.0  # multiplies the random initial matrices
    # The next three shorten a standard model's plateaus. Neither paper has them.
    smear: bool = False  # also embeds the token before each position
    qk_norm: float = 0.0  # normalises queries and keys, and scales scores by this
    squared_relu: bool = False  # squares the MLP's neurons

    def __post_init__(self) -> None:
        if self.arch not in ("onehot", "standard"):
            raise Misfit(f"arch must be onehot or standard, not {self.arch!r}")

    @property
    def standard(self) -> bool:
        return self.arch == "standard"

    @property
    def d_model(self) -> int:
        return (self.width or 32 * self.heads) if self.standard else self.d_in + self.positions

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
        for name, weight in self.named_parameters():
            if weight.ndim > 1 and not name.startswith("embed."):  # every matrix but the embedding
                weight.data *= config.init_scale

    def forward(self, x: Tensor, at: Positions = EVERYWHERE, hook: Hooks = no_hook) -> Tensor:
        """Tokens (B, T) or vectors (B, T, d_in) to outputs (B, T, d_out).

        model(x, at) is model(x)[:, at], the outputs at the A positions `at`. The last block then
        drops the other rows, which nobody reads, and so its hooks see only A rows.
        """
        hooks, visited = hook if isinstance(hook, list) else [hook], []

        def visit(layer: int, site: str, value: Tensor) -> Tensor:
            visited.append((layer, site))
            for each in hooks:
                changed = each(layer, site, value)
                value = value if changed is None else changed
            return value

        h = self.embed(x)  # (B, T, D)
        *earlier, last = self.blocks
        for block in earlier:
            h = block(h, EVERYWHERE, visit)
        h = last(h, at, visit)  # (B, A, D)
        for each in hooks:  # a hook that misses would look like one that has no effect
            if isinstance(each, HookAt) and (each.layer, each.site) not in visited:
                sites = ", ".join(site for layer, site in visited if layer == 0)
                has = f"layers 0 to {len(earlier)}, with the sites {sites}"
                raise Misfit(f'there is no "{each.site}" in layer {each.layer}: it has {has}')
        return self.norm(h) @ self.unembed


class Embedding(nn.Module):
    """Say what stands at each position, and which position it is."""

    position: Tensor

    def __init__(self, config: Config):
        super().__init__()
        if config.standard:
            self.table = nn.Parameter(torch.randn(config.d_in, config.d_model))
            position = sinusoid(config.positions, config.d_model)
        else:  # fixed: the first d_in coordinates hold the input, the others its position
            identity = torch.eye(config.d_model)
            self.register_buffer("table", identity[: config.d_in], persistent=False)
            position = identity[config.d_in :]
        self.register_buffer("position", position, persistent=False)
        smear = config.standard and config.smear  # then a y arrives together with its x
        self.previous = nn.Parameter(torch.randn_like(self.table)) if smear else None

    def forward(self, x: Tensor) -> Tensor:
        x = torch.as_tensor(x, device=self.table.device)
        if x.ndim != 2 + x.is_floating_point() or x.shape[1] > len(self.position):
            wanted = f"(B, T) tokens or (B, T, d_in) floats, with T up to {len(self.position)}"
            raise Misfit(f"x has shape {tuple(x.shape)}, but the model reads {wanted}")
        look_up = torch.matmul if x.is_floating_point() else F.embedding
        h = look_up(x, self.table) + self.position[: x.shape[1]]
        if self.previous is not None:
            h[:, 1:] += look_up(x[:, :-1], self.previous)
        return h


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
        self.scale = (config.qk_norm or 1) / math.sqrt(E) if config.standard else 1.0
        self.norm = norm(config, E) if config.qk_norm else nn.Identity()
        self.layer, self.standard = layer, config.standard
        future = torch.full((config.positions, config.positions), -math.inf).triu(1)
        self.register_buffer("mask", future, persistent=False)

    @property
    def W_QK(self) -> Tensor:
        """(H, D, D): position t scores position s by x[t] @ W_QK @ x[s], without --qk-norm."""
        return self.Q @ self.K.mT * self.scale

    @property
    def W_OV(self) -> Tensor:
        """(H, D, D): attending to position s writes x[s] @ W_OV."""
        return self.V @ self.O

    def forward(self, x: Tensor, at: Positions, hook: Hook) -> Tensor:
        # q is what a position looks for, k what it can be found by, and v what it then gives.
        # Only the positions `at` ask, so q may have fewer rows than k and v.
        if self.standard:
            q = self.norm(einsum("btd,hde->bhte", x[:, at], self.Q)) * self.scale
            k = self.norm(einsum("bsd,hde->bhse", x, self.K))
            v = einsum("bsd,hde->bhse", x, self.V)
            out: Tensor = self.O
        else:  # A head as wide as the stream needs only its two circuits, which halves the work.
            q = einsum("btd,hde->bhte", x[:, at], self.W_QK)
            k = v = x[:, None]  # the same for every head
            out = self.W_OV
        T = x.shape[1]
        scores = einsum("bhte,bhse->bhts", q, k) + self.mask[:T, :T][at]  # -inf on the future
        pattern = hook(self.layer, "pattern", scores.softmax(-1))
        z = hook(self.layer, "z", einsum("bhts,bhse->bhte", pattern, v))
        # With the heads side by side, (B, T, H * E), one product also sums over them.
        return z.transpose(1, 2).flatten(2) @ out.flatten(0, 1)


class MLP(nn.Module):
    """Eq. B.2, the paper's FFN: relu(x W1) W2."""

    def __init__(self, config: Config, layer: int):
        super().__init__()
        D = config.d_model
        self.W1, self.W2 = matrix(D, config.mlp * D), matrix(config.mlp * D, D)
        self.layer, self.squared = layer, config.squared_relu

    def forward(self, x: Tensor, hook: Hook) -> Tensor:
        neurons = F.relu(x @ self.W1)
        return hook(self.layer, "mlp", neurons * neurons if self.squared else neurons) @ self.W2


def matrix(*shape: int) -> nn.Parameter:
    """Random weights with the variance of torch's own Linear layer, 1 / (3 * fan-in)."""
    return nn.Parameter(torch.randn(shape) / math.sqrt(3 * shape[-2]))


def norm(config: Config, width: int = 0) -> nn.Module:
    """No learned gain: the matrix that follows can do its job, so W_QK and W_OV tell it all."""
    layer_norm = nn.LayerNorm(width or config.d_model, elementwise_affine=False)
    return layer_norm if config.standard else nn.Identity()


def sinusoid(positions: int, width: int, time_constant: float = 120.0) -> Tensor:
    """(T, D): sine and cosine of the position, at rates from 1 down to Curricula's 1 / 120."""
    angle = torch.arange(positions)[:, None] * time_constant ** -(torch.arange(0, width, 2) / width)
    return torch.stack([angle.sin(), angle.cos()], dim=2).flatten(1)[:, :width]
