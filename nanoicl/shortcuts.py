"""Faster routes through a onehot model, for training only, and only while they match model.py."""

from typing import Any

import torch
from torch import Tensor, nn

from nanoicl.checks import noise


class Shortcuts(nn.Module):
    """Computes model(x, at). It takes the shortcuts once `verify` has found them right."""

    def __init__(self, model: Any):
        super().__init__()
        self.model, self.trusted, self.worth_trying = model, False, not model.config.standard

    def forward(self, x: Tensor, at: Tensor) -> Tensor:
        return forward(self.model, x, at) if self.trusted else self.model(x, at)

    def verify(self, x: Tensor, at: Tensor) -> bool:
        """Compare both routes on these inputs. False if that has just ended the shortcuts."""
        if not self.worth_trying:
            return True
        try:
            self.trusted = False
            wanted = self.results(x, at)
            self.trusted = True
            pairs = zip(self.results(x, at), wanted, strict=True)
            same = all(a.shape == b.shape and (a - b).norm() <= 1e-7 * b.norm() for a, b in pairs)
        except Exception:  # an edit can break either route. If it is model.py's, training will say.
            same = False
        self.trusted = self.worth_trying = same
        return same

    def results(self, x: Tensor, at: Tensor) -> list[Tensor]:
        """Outputs and gradients, in float64 on the CPU so that rounding can hide no edit."""

        def exact(tensor: Tensor) -> Tensor:
            return tensor.detach().cpu().double() if tensor.is_floating_point() else tensor.cpu()

        weights = {name: exact(w).requires_grad_() for name, w in self.named_parameters()}
        constants = {name: exact(constant) for name, constant in self.named_buffers()}
        output = torch.func.functional_call(self, (weights, constants), (exact(x), at))
        wanted, mix = list(weights.values()), noise(output.shape)
        gradients = torch.autograd.grad(output, wanted, mix, materialize_grads=True)
        return [output.detach(), torch.cat([gradient.flatten() for gradient in gradients])]


def forward(model: Any, x: Tensor, at: Tensor) -> Tensor:
    h = model.embed(x)
    for layer, block in enumerate(model.blocks):
        rows = at if block is model.blocks[-1] else slice(None)
        mask = block.attn.mask[: x.shape[1], : x.shape[1]][rows]
        attention = through_circuits if layer else on_embeddings
        h = h[:, rows] + attention(block.attn, h, rows, mask)
        if block.mlp is not None:
            h = h + block.mlp(h, lambda layer, site, value: value)
    return h @ model.unembed


def through_circuits(attn: Any, x: Tensor, at: Tensor | slice, mask: Tensor) -> Tensor:
    """From W_QK and W_OV: half the work, for heads as wide as the stream."""
    B, (H, D, _) = len(x), attn.Q.shape
    q = (x[:, at] @ attn.W_QK.transpose(0, 1).flatten(1)).view(B, -1, D)  # (B, T H, D)
    scores = torch.baddbmm(mask.repeat_interleave(H, 0), q, x.mT)  # mask + q @ x.mT
    return (scores.softmax(-1) @ x).view(B, -1, H * D) @ attn.W_OV.flatten(0, 1)


def on_embeddings(attn: Any, x: Tensor, at: Tensor | slice, mask: Tensor) -> Tensor:
    """Less still when x[s] = [input, one-hot s], for q . x[s] = q[:d] . input + q[d + s]."""
    B, H, d = len(x), attn.config.heads, attn.config.d_in
    inputs, used = x[..., :d].contiguous(), d + x.shape[1]  # later positions play no part
    W = attn.W_QK[:, :used, :used].transpose(0, 1).flatten(1)  # (used, H used)
    q = (inputs @ W[:d] + W[d:])[:, at].view(B, -1, used)  # (B, T H, used)
    scores = torch.baddbmm(mask.repeat_interleave(H, 0) + q[..., d:], q[..., :d], inputs.mT)
    pattern = scores.softmax(-1)  # (B, T H, S): also the positions that were gathered
    gathered = torch.cat([pattern @ inputs, pattern], -1).view(B, -1, H * used)
    return gathered @ attn.W_OV[:, :used].flatten(0, 1)
