"""Faster routes for training, which are taken only by the very code that they were written for.

Comparing outputs could never show that an edit is absent, since it may act only later, or only
now and then. So any edit, subclass, patch or torch hook has the model trained as it is written.
"""

from __future__ import annotations

from typing import TYPE_CHECKING

import torch
from torch import Tensor, nn

from nanoicl import source

if TYPE_CHECKING:
    from model import Attention, Transformer

# After a change to model.py that these routes still match, test_all.py says what to put here.
WRITTEN_FOR = "f4a530878dfd65f2"
HOOKS = ("_forward_hooks", "_forward_pre_hooks", "_backward_hooks", "_backward_pre_hooks")


def unedited(model: Transformer) -> bool:
    """Are its classes model.py's as shipped, and has nothing in it been replaced since?"""
    if source.fingerprint(type(model), type(model.config)) != WRITTEN_FOR:
        return False
    with torch.random.fork_rng(devices=[]):
        fresh = type(model)(model.config)

    def outline(model: nn.Module) -> list:
        return [(type(m), vars(m).keys(), list(m._parameters)) for m in model.modules()]

    if outline(model) != outline(fresh):
        return False
    constants = zip(model.buffers(), fresh.buffers(), strict=False)
    return all(
        ours.is_meta or torch.equal(ours.cpu(), new.to(ours.dtype)) for ours, new in constants
    )


def hooked(modules: list[nn.Module]) -> bool:
    """Quick enough to ask before every update."""
    if any(getattr(nn.modules.module, f"_global{kind}") for kind in HOOKS):
        return True
    return any(any(map(vars(module).get, (*HOOKS, "forward"))) for module in modules)


def forward(model: Transformer, x: Tensor, at: Tensor) -> Tensor:
    h = model.embed(x)
    for layer, block in enumerate(model.blocks):
        rows = at if block is model.blocks[-1] else slice(None)
        mask = block.attn.mask[: x.shape[1], : x.shape[1]][rows]
        attention = through_circuits if layer else on_embeddings
        h = h[:, rows] + attention(block.attn, h, rows, mask)
        if block.mlp is not None:
            h = h + block.mlp(h, lambda layer, site, value: value)
    return h @ model.unembed


def through_circuits(attn: Attention, x: Tensor, at: Tensor | slice, mask: Tensor) -> Tensor:
    """From W_QK and W_OV: half the work, for heads as wide as the stream."""
    B, (H, D, _) = len(x), attn.Q.shape
    q = (x[:, at] @ attn.W_QK.transpose(0, 1).flatten(1)).view(B, -1, D)  # (B, T H, D)
    scores = torch.baddbmm(mask.repeat_interleave(H, 0), q, x.mT)  # mask + q @ x.mT
    return (scores.softmax(-1) @ x).view(B, -1, H * D) @ attn.W_OV.flatten(0, 1)


def on_embeddings(attn: Attention, x: Tensor, at: Tensor | slice, mask: Tensor) -> Tensor:
    """Less still when x[s] = [input, one-hot s], for q . x[s] = q[:d] . input + q[d + s]."""
    B, H, d = len(x), attn.config.heads, attn.config.d_in
    inputs, used = x[..., :d].contiguous(), d + x.shape[1]  # later positions play no part
    W = attn.W_QK[:, :used, :used].transpose(0, 1).flatten(1)  # (used, H used)
    q = (inputs @ W[:d] + W[d:])[:, at].view(B, -1, used)  # (B, T H, used)
    scores = torch.baddbmm(mask.repeat_interleave(H, 0) + q[..., d:], q[..., :d], inputs.mT)
    pattern = scores.softmax(-1)  # (B, T H, S): also the positions that were gathered
    gathered = torch.cat([pattern @ inputs, pattern], -1).view(B, -1, H * used)
    return gathered @ attn.W_OV[:, :used].flatten(0, 1)
