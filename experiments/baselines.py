"""What the benchmark compares us with: two plain models, and the loop of every tutorial."""

import contextlib
import functools
from collections.abc import Callable, Iterator

import torch
from torch import Tensor, nn
from torch.nn.attention import SDPBackend, sdpa_kernel

import train
from model import Config, Transformer
from nanoicl import machine


class Literal(nn.Module):
    """Eqs. 2.1, B.1 and B.2 as printed: four matrices a head, and every row of every layer."""

    def __init__(self, model: Transformer):
        super().__init__()
        self.model = model

    def forward(self, x: Tensor) -> Tensor:
        h = self.model.embed(x)
        T = x.shape[1]
        for block in self.model.blocks:
            attn = block.attn
            mask = block.attn.mask[:T, :T]
            h = h + sum(
                ((h @ Q) @ (h @ K).mT + mask).softmax(-1) @ (h @ V) @ O
                for Q, K, V, O in zip(attn.Q, attn.K, attn.V, attn.O, strict=True)
            )
            if block.mlp is not None:
                h = h + (h @ block.mlp.W1).relu() @ block.mlp.W2
        return h @ self.model.unembed


class Stock(nn.Module):
    """A plain GPT from torch's own layers: learned positions, LayerNorm first, and GELU."""

    mask: Tensor

    def __init__(self, config: Config):
        super().__init__()
        D = config.d_model
        self.embed = nn.Embedding(config.d_in, D)
        self.position = nn.Embedding(config.positions, D)
        for table in (self.embed, self.position):
            nn.init.normal_(table.weight, std=config.init_scale)
        self.layers = nn.ModuleList()
        for _ in range(config.layers):
            layer = nn.TransformerEncoderLayer(
                D, config.heads, config.mlp * D, 0, "gelu", batch_first=True, norm_first=True
            )
            self.layers.append(layer)
        self.norm = nn.LayerNorm(D)
        self.unembed = nn.Linear(D, config.d_out)
        future = nn.Transformer.generate_square_subsequent_mask(config.positions)
        self.register_buffer("mask", future)

    def forward(self, x: Tensor) -> Tensor:
        T = x.shape[1]
        h = self.embed(x) + self.position.weight[:T]
        for layer in self.layers:
            h = layer(h, self.mask[:T, :T], is_causal=True)
        return self.unembed(self.norm(h))


def updates(model: nn.Module, run: train.Run, batches: Callable) -> Iterator[int]:
    """Train with AdamW on the run's batches and Recipe, and give the count after each update."""
    recipe = run.recipe
    device = machine.device_of(model)
    in_bfloat16 = recipe.mixed_precision and machine.has_bfloat16(device)
    optimizer = torch.optim.AdamW(
        model.parameters(), betas=(0.9, 0.95), weight_decay=recipe.weight_decay, fused=True
    )
    attention: Callable = contextlib.nullcontext
    if in_bfloat16 and device.type == "cpu":  # There torch's default kernel is far slower.
        attention = functools.partial(sdpa_kernel, SDPBackend.MATH)
    for step, (x, y, at, shares) in enumerate(batches(run)):
        with torch.autocast(device.type, torch.bfloat16, enabled=in_bfloat16), attention():
            output = model(x)[:, at]
        loss = (run.task.loss(output.float(), y) @ shares).mean()
        loss.backward()
        if recipe.clip:
            nn.utils.clip_grad_norm_(model.parameters(), recipe.clip)
        optimizer.param_groups[0]["lr"] = train.learning_rate(recipe, step)
        optimizer.step()
        optimizer.zero_grad()
        yield step + 1
