"""The Muon optimiser, and a way to drive it and AdamW as one."""

import math
from collections import defaultdict
from typing import Any

import torch
from torch import Tensor, nn


class Muon(torch.optim.Optimizer):
    """Momentum, with each matrix's update orthogonalised: rare directions move as far as common.

    Unlike torch.optim.Muon it takes a matrix per head, and works in float32, which CPUs prefer.
    """

    def __init__(self, weights: list[nn.Parameter], weight_decay: float):
        super().__init__([{"params": weights}], dict(momentum=0.92, weight_decay=weight_decay))

    @torch.no_grad()
    def step(self, closure: Any = None) -> Any:
        (group,) = self.param_groups
        lr = 4 * group["lr"]  # an orthogonal matrix has small entries, beside a step of Adam's
        alike = defaultdict(list)  # weights of one shape go together, so that a GPU waits less
        for weight in group["params"]:
            if weight.grad is not None:
                alike[weight.shape].append(weight)
                if "average" not in self.state[weight]:
                    self.state[weight]["average"] = torch.zeros_like(weight)
        for shape, weights in alike.items():
            gradients = [weight.grad for weight in weights]
            averages = [self.state[weight]["average"] for weight in weights]
            torch._foreach_lerp_(averages, gradients, 1 - group["momentum"])
            nesterov = torch.stack(gradients).lerp_(torch.stack(averages), group["momentum"])
            gain = math.sqrt(max(1, shape[-1] / shape[-2]))
            torch._foreach_mul_(weights, 1 - lr * group["weight_decay"])
            torch._foreach_sub_(weights, orthogonalise(nesterov).unbind(), alpha=lr * gain)


def orthogonalise(matrices: Tensor) -> Tensor:
    """Five Newton-Schulz rounds, s -> 3.4445 s - 4.775 s^3 + 2.0315 s^5 on each singular value."""
    if matrices.shape[-2] > matrices.shape[-1]:
        return orthogonalise(matrices.mT).mT.contiguous()
    g = matrices.reshape(-1, *matrices.shape[-2:])
    g = g / (g.norm(dim=(1, 2), keepdim=True) + 1e-12)
    for _ in range(5):
        gram = g.bmm(g.mT)
        g = g.baddbmm(gram.baddbmm(gram, gram, beta=-4.775, alpha=2.0315), g, beta=3.4445)
    return g.view_as(matrices)


class Together:
    """Several optimisers, each with weights of its own, that step at one learning rate."""

    def __init__(self, optimizers: list[torch.optim.Optimizer]):
        self.optimizers = optimizers

    def step(self, lr: float) -> None:
        for optimizer in self.optimizers:
            for group in optimizer.param_groups:
                group["lr"] = lr
            optimizer.step()

    def zero_grad(self) -> None:
        for optimizer in self.optimizers:
            optimizer.zero_grad()

    def moments(self) -> list[dict]:
        return [optimizer.state_dict()["state"] for optimizer in self.optimizers]
