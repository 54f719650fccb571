"""The Muon optimiser, an average of the weights, and a way to drive them and AdamW as one."""

from __future__ import annotations

import contextlib
import math
from collections import defaultdict
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor, nn

if TYPE_CHECKING:
    from train import Run


class Muon(torch.optim.Optimizer):
    """Momentum, with each matrix's update orthogonalised: rare directions move as far as common.

    Unlike torch.optim.Muon it takes a matrix per head, and works in float32, which CPUs prefer.
    With `even` it is NorMuon (Li et al., 2025): each neuron's steps are scaled to one size, too.
    Its learning rate is `lr_factor` times the one that it shares with AdamW.
    """

    def __init__(
        self,
        weights: list[nn.Parameter],
        weight_decay: float,
        even: bool = False,
        lr_factor: float = 4,
        momentum: float = 0.92,
    ):
        super().__init__([{"params": weights}], dict(momentum=momentum, weight_decay=weight_decay))
        self.even, self.lr_factor = even, lr_factor

    @torch.no_grad()
    def step(self, closure: Any = None) -> Any:
        (group,) = self.param_groups
        lr = self.lr_factor * group["lr"]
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
            updates = orthogonalise(nesterov)
            if self.even and len(shape) == 2:
                updates = self.evened(weights, updates)
            gain = math.sqrt(max(1, shape[-1] / shape[-2]))
            torch._foreach_mul_(weights, 1 - lr * group["weight_decay"])
            torch._foreach_sub_(weights, updates.unbind(), alpha=lr * gain)

    def evened(self, weights: list[nn.Parameter], updates: Tensor) -> Tensor:
        """Orthogonalising evens out a matrix's short side. This does the long one."""
        squares = updates.square().mean(1 if updates.shape[2] > updates.shape[1] else 2, True)
        for weight, square in zip(weights, squares, strict=True):
            self.state[weight].setdefault("square", square.clone()).lerp_(square, 0.05)
        even = updates / (torch.stack([self.state[w]["square"] for w in weights]).sqrt() + 1e-8)
        before, after = (each.norm(dim=(1, 2), keepdim=True) for each in (updates, even))
        return even * (before / (after + 1e-12))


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
    """Several optimisers, each with weights of its own, that step at one learning rate.

    If the run's recipe has a `weight_average`, that average is the model that is evaluated and
    saved. The model holds one of the two sets of weights at a time, and `other` holds the other.
    """

    def __init__(self, optimizers: list[torch.optim.Optimizer], run: Run | None = None):
        self.optimizers, self.run = optimizers, run
        self.weights = list(run.model.parameters()) if run and run.recipe.weight_average else []
        self.other = [weight.detach().clone() for weight in self.weights]
        for state in run.moments[len(optimizers) :] if run and self.weights else []:
            torch._foreach_copy_(self.other, [each["weight"] for each in state.values()])

    @contextlib.contextmanager
    def swapped(self) -> Iterator[None]:
        """From the average to the weights that the optimisers move, or back, for a while."""

        def swap() -> None:
            for weight, other in zip(self.weights, self.other, strict=True):
                held = other.clone()
                other.copy_(weight.detach())
                weight.detach().copy_(held)

        swap()
        try:
            yield
        finally:
            swap()

    def step(self, lr: float) -> None:
        for optimizer in self.optimizers:
            for group in optimizer.param_groups:
                group["lr"] = lr
            optimizer.step()

    def average_weights(self, share: float) -> None:
        """average = (1 - share) * average + share * weights"""
        torch._foreach_lerp_(self.other, [weight.detach() for weight in self.weights], share)

    def zero_grad(self) -> None:
        for optimizer in self.optimizers:
            optimizer.zero_grad()

    def moments(self) -> list[dict]:
        other = {i: {"weight": weight.clone()} for i, weight in enumerate(self.other)}
        states = [optimizer.state_dict()["state"] for optimizer in self.optimizers]
        return [*states, other] if other else states
