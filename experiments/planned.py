"""Make the later seeds of Transfer with the code of ac19a78, which made the first five.

    mkdir /tmp/release && git archive ac19a78 | tar -x -C /tmp/release
    OMP_NUM_THREADS=1 python experiments/planned.py /tmp/release 26 27 28

The seeds and the rules were fixed before any of these runs began. Seeds 26 to 40 alone decide
whether 2-grams speed up 3-grams, by the unchanged rules of right-parent-helps, wrong-parent-helps
and diag-twice. They count only once all fifteen are made. All twenty seeds are reported, and no
more are made, whatever the answer. This script can go once it has made them.

One function of ac19a78 is replaced, so that the runs fit into their budget: the route by which
training computes the model. planned.cpp multiplies the same matrices in a cheaper order. Before
and after each run, its gradient is compared with that of model.py in double precision.
"""

import copy
import ctypes
import json
import os
import subprocess
import sys
from importlib import import_module
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

RESULTS = Path(__file__).resolve().parent / "results"
KINDS = ["own-diag", "own-free", "own-three", "own-three-from-diag", "own-three-from-free"]


def quicker(library: Path) -> Any:
    flags = ["-O3", "-march=native", "-mprefer-vector-width=512", "-ffast-math", "-shared", "-fPIC"]
    subprocess.run(["g++", *flags, Path(__file__).with_suffix(".cpp"), "-o", library], check=True)
    compiled = ctypes.CDLL(str(library))

    def pointer(tensor: Tensor) -> ctypes.c_void_p:
        return ctypes.c_void_p(tensor.data_ptr())

    def pointers(tensors: Any) -> ctypes.Array:
        return (ctypes.c_void_p * 8)(*[each.data_ptr() for each in tensors])

    class Stream(torch.autograd.Function):
        @staticmethod
        def forward(ctx: Any, x: Tensor, *weights: Tensor) -> Tensor:
            assert len(x) == 64 and x.is_contiguous() and weights[0].shape == (2, 47, 47)
            ctx.weights, out = pointers(weights), torch.empty(47, 64)
            compiled.forward(x.shape[1], pointer(x), pointer(out), ctx.weights)
            return out.T

        @staticmethod
        def backward(ctx: Any, *grad: Tensor) -> tuple:
            given, found = grad[0].T.contiguous(), torch.empty(8, 2, 47, 47).unbind()
            compiled.backward(pointer(given), ctx.weights, pointers(found))
            return None, *found

    def forward(model: Any, x: Tensor, at: Tensor) -> Tensor:
        a, b = (block.attn for block in model.blocks)
        return (Stream.apply(x, a.Q, a.K, a.V, a.O, b.Q, b.K, b.V, b.O) @ model.unembed)[:, None]

    return forward


def compare(forward: Any, model: Any, task: Any) -> None:
    batch = task.sample(np.random.default_rng(0), 64)
    exact = copy.deepcopy(model).double()
    outputs = forward(model, batch.x, batch.at), exact(batch.x, batch.at)
    grads = [
        torch.autograd.grad(task.loss(output, batch.y).mean(), list(each.parameters()))
        for output, each in zip(outputs, (model, exact), strict=True)
    ]
    error = max(float((a - b).norm() / b.norm()) for a, b in zip(*grads, strict=True))
    print(f"The largest relative error of a gradient is {error:.1e}.")
    assert error < 1e-3


def main(release: str, *seeds: str) -> None:
    sys.path.insert(0, release)
    shortcuts: Any = import_module("nanoicl.shortcuts")
    shortcuts.forward = forward = quicker(Path(release, f"planned{os.getpid()}.so"))
    rounded = import_module("experiments.study").rounded
    runs: Any = import_module("experiments.transfer_paper.runs")
    runs.OWN_SEEDS += range(26, 41)
    for source in KINDS[:2]:
        runs.ARMS[source].whole = len(runs.OWN_SEEDS)  # each takes all its 131,072 updates
    for seed in map(int, seeds):
        for kind in KINDS:
            if not (path := RESULTS / f"{kind}-seed{seed}.json").exists():
                runs.RUNS[path.stem] = kind, seed
                task = runs.ARMS[kind].task
                compare(forward, runs.train.start(task, "paper", seed=seed).model, task)
                found = runs.make(path.stem, Path(release, "runs"))
                compare(forward, *runs.train.load(Path(release, "runs", path.stem)))
                found = dict(torch=torch.__version__) | found
                found["log"] = {key: found["log"][key] for key in ("step", "loss")}
                for key in found.keys() & {"true_graft", "wrong_graft"}:
                    found[key] = dict(median=found[key]["median"])
                path.write_text(json.dumps(found, default=rounded, separators=(",", ":")))


if __name__ == "__main__":
    main(*sys.argv[1:])
