"""--compile on a GPU: record the forward and backward passes as a CUDA graph, and replay it.

Our models are so small that a GPU spends most of its time waiting for Python to launch the next
operation. A replay launches them all at once. They are the same operations, so no number changes.
"""

from collections.abc import Callable

import torch
from torch import Tensor, nn

from nanoicl.cli import advice


class Replay:
    """It stands in for backward(*batch), which leaves a gradient in each of the model's weights."""

    def __init__(self, backward: Callable[..., None], model: nn.Module):
        self.backward = backward
        self.weights = list(model.parameters())
        self.stream = torch.cuda.Stream(self.weights[0].device)  # for warming up and recording
        self.shapes: list[torch.Size] = []  # of the last batch
        self.graph: torch.cuda.CUDAGraph | None = None

    def __call__(self, *batch: Tensor) -> None:
        shapes = [tensor.shape for tensor in batch]
        if shapes != self.shapes:  # A graph has fixed shapes, and needs one plain pass to warm up.
            self.shapes = shapes
            self.graph = None
            return self.warm_up(batch)
        if self.graph is None:
            self.graph = self.record(batch)
        for place, tensor in zip(self.inputs, batch, strict=True):
            place.copy_(tensor)
        self.graph.replay()
        for weight, gradient in zip(self.weights, self.gradients, strict=True):
            weight.grad = gradient

    def warm_up(self, batch: tuple[Tensor, ...]) -> None:
        self.stream.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(self.stream):
            self.backward(*batch)
        torch.cuda.current_stream().wait_stream(self.stream)

    def record(self, batch: tuple[Tensor, ...]) -> torch.cuda.CUDAGraph:
        """This computes nothing. Every replay reads and writes the tensors that it keeps."""
        graph = torch.cuda.CUDAGraph()
        self.inputs = [tensor.clone() for tensor in batch]
        with (
            advice("--compile cannot record Python that reads values back: drop it", RuntimeError),
            advice("out of memory: lower --batch-size or drop --compile", torch.OutOfMemoryError),
            # torchrun has threads too, whose calls must not count as errors.
            torch.cuda.graph(graph, stream=self.stream, capture_error_mode="thread_local"),
        ):
            self.backward(*self.inputs)
        self.gradients = [weight.grad for weight in self.weights]
        return graph
