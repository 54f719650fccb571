"""Time our updates beside plain implementations of the same models. See docs/speed.md.

    python experiments/speed.py
    python experiments/speed.py --curricula 10-10-4 --seeds 1,2,3   # time whole runs, to 0.99

Each contender has a process of its own, so that its peak memory is its own, and they take turns,
so that a busy machine slows both.
"""

import contextlib
import itertools
import multiprocessing
import statistics
import sys
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ProcessPoolExecutor
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import Any
from unittest import mock

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils.flop_counter import FlopCounterMode

sys.path.insert(0, str(Path(__file__).parent.parent))

import train
from model import Transformer, sinusoid
from nanoicl import released
from nanoicl.flags import TASKS, Parser, flag, list_flag, script
from nanoicl.machine import Machine, Network, seed_dropout, set_up
from nanoicl.muon import Together
from tasks import Batch, Modexp

EARLIER = {key: value for key, value in released.FIRST_MODEXP.items() if key != "preset"}
CASES = [  # task, preset, updates in a turn, baselines
    ("markov", "quick", 64, "literal"),
    ("regression", "quick", 64, "literal"),
    ("modexp", "quick", 16, "float32 earlier"),
    ("modexp", "paper", 1, "stock"),
]


@dataclass
class Benchmark(Machine):
    """What to time, and where."""

    turns: int = flag(5, "timed turns for each contender", 1)
    only: str = flag("", "run only the cases with this word, such as markov or paper")
    curricula: str = list_flag("", "instead, train these and time them to 0.99, as in 10-10-4")
    seeds: str = list_flag("1,2,3", "of those runs")
    runs: str = flag("runs", "where their folders go")


class Literal(nn.Module):
    """Eqs. 2.1, B.1 and B.2 as printed: four matrices a head, and every row of every layer."""

    def __init__(self, model: Transformer):
        super().__init__()
        self.model = model

    def forward(self, x: Tensor) -> Tensor:
        h, T = self.model.embed(x), x.shape[1]
        for block in self.model.blocks:
            attn, mask = block.attn, block.attn.mask[:T, :T]
            h = h + sum(
                ((h @ Q) @ (h @ K).mT + mask).softmax(-1) @ (h @ V) @ O
                for Q, K, V, O in zip(attn.Q, attn.K, attn.V, attn.O, strict=True)
            )
            if block.mlp is not None:
                h = h + (h @ block.mlp.W1).relu() @ block.mlp.W2
        return h @ self.model.unembed


class Stock(nn.Module):
    """torch.nn.TransformerEncoder at the size of a standard model."""

    def __init__(self, model: Transformer):
        super().__init__()
        c = model.config
        layer = nn.TransformerEncoderLayer(
            c.width, c.heads, c.mlp * c.width, dropout=0, batch_first=True, norm_first=True
        )
        self.embed = nn.Embedding(c.d_in, c.width)
        self.position = nn.Buffer(sinusoid(c.positions, c.width))
        self.mask = nn.Buffer(nn.Transformer.generate_square_subsequent_mask(c.positions))
        self.encoder = nn.TransformerEncoder(layer, c.layers, nn.LayerNorm(c.width), False)
        self.unembed = nn.Linear(c.width, c.d_out)

    def forward(self, x: Tensor) -> Tensor:
        return self.unembed(self.encoder(self.embed(x) + self.position, self.mask, is_causal=True))


@cache
def contender(task: str, preset: str, kind: str, machine: tuple) -> tuple[train.Run, Callable]:
    """A run, and a function that samples a batch and makes one update."""
    settings = Machine(*machine)
    device = set_up(settings)
    changes: Any = {"float32": {"mixed_precision": False}, "earlier": EARLIER}.get(kind, {})
    run = train.start(TASKS[task](), preset, **changes | {"steps": 10**9})
    run.model.to(device)
    batches = train.batches(run)
    if kind == "ours" or changes:
        return run, our_update(run, batches, settings.compile)

    baseline = {"literal": Literal, "stock": Stock}[kind](run.model).to(device)
    optimizer = torch.optim.AdamW(baseline.parameters(), run.recipe.lr)

    def update() -> None:
        batch = next(batches)
        optimizer.zero_grad()
        (run.task.loss(baseline(batch.x)[:, batch.at], batch.y) @ batch.weights).mean().backward()
        if run.recipe.clip:
            nn.utils.clip_grad_norm_(baseline.parameters(), run.recipe.clip)
        optimizer.step()

    return run, update


def our_update(run: train.Run, batches: Iterator[Batch], compile: bool) -> Callable:
    """One turn of the loop in train.train, without its evaluating and saving."""
    network = Network(run.model, compile, run.recipe.mixed_precision)
    optimizer = Together(train.make_optimizers(run), run)

    def update() -> None:
        batch = next(batches)
        seed_dropout(0, 0)
        for part in network.slices(batch):
            losses = run.task.loss(network(part.x, part.at), part.y) @ part.weights
            (losses.sum() / len(batch.x)).backward()
        if run.recipe.clip:
            nn.utils.clip_grad_norm_(run.model.parameters(), run.recipe.clip)
        optimizer.step(run.recipe.lr)
        optimizer.zero_grad()
        if run.recipe.weight_average:
            optimizer.average_weights(1 - run.recipe.weight_average)

    return update


def clock(work: Callable, repeats: int, device: torch.device) -> float:
    """Seconds for one call. Reading a value back waits for the device to finish."""
    torch.ones(1, device=device).item()
    start = time.perf_counter()
    for _ in range(repeats):
        work()
    torch.ones(1, device=device).item()
    return (time.perf_counter() - start) / repeats


def take_turn(case: tuple, updates: int) -> float:
    run, update = contender(*case)
    return clock(update, updates, run.model.unembed.device)


def costs(case: tuple) -> tuple[float, float, float]:
    """Peak memory in GB, and for one update its matmul FLOPs and its seconds of sampling."""
    run, _ = contender(*case)
    device = run.model.unembed.device
    peak = float("nan")
    with contextlib.suppress(ImportError):  # Windows has no such module
        import resource

        unit = 1e9 if sys.platform == "darwin" else 1e6
        peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / unit
    if device.type == "cuda":
        peak = torch.cuda.max_memory_allocated() / 1e9
    _, eager = contender(*case[:3], (*case[3][:2], False))
    # The counter's own hooks would end the shortcuts, whose FLOPs are the ones that we want.
    unhooked = mock.patch("nanoicl.shortcuts.hooked", return_value=False)
    with unhooked, sdpa_kernel(SDPBackend.MATH), FlopCounterMode(display=False) as counter:
        eager()
    sampling = clock(lambda: run.task.sample(np.random.default_rng(0), 4096), 5, device)
    return peak, counter.get_total_flops(), sampling * run.recipe.batch_size / 4096


def time_to_goal(options: Benchmark) -> None:
    """Train with the default recipe, and read off when the held-out accuracy first passes 0.99."""
    lines = [
        "| curriculum | seed | updates to 0.99 | seconds | ends after | at |",
        "|---" * 6 + "|",
    ]
    where: Any = {key: getattr(options, key) for key in ("device", "threads", "compile")}
    for curriculum, seed in itertools.product(
        options.curricula.split(","), options.seeds.split(",")
    ):
        task = Modexp(curriculum=curriculum)
        out = Path(options.runs, f"modexp-{task.curriculum}-seed{seed}")
        rows, key = (
            train.fit(task, seed=seed, out=out, **where).rows,
            "zero_shot" if task.m else "last_shot",
        )
        passed = (f"{row['step']:,} | {row['seconds']:.0f}" for row in rows if row[key] >= 0.99)
        end = f"{rows[-1]['step']:,} | {rows[-1][key]:.3f}"
        lines.append(f"| {task.curriculum} | {seed} | {next(passed, 'never | never')} | {end} |")
    print(*lines, sep="\n")


@script
def main(argv: list[str]) -> None:
    parser = Parser("Time our updates beside plain implementations of the same models.")
    options = parser.build(argv, Benchmark)
    parser.parse_args(argv)
    if options.curricula:
        return time_to_goal(options)
    device, machine = set_up(options), (options.device, options.threads, options.compile)
    n = 1024 if device.type == "cpu" else 8192
    square = torch.randn(n, n, device=device)
    rate = 2 * n**3 / min(clock(lambda: square @ square, 5, device) for _ in range(40))
    print(f"torch {torch.__version__} on {device}, {torch.get_num_threads()} threads: ", end="")
    print(f"{rate / 1e9:.0f} GFLOP/s in a large matmul. Medians of {options.turns} turns.\n")
    print("| task | preset | code | ms (range) | over ours | matmul rate | sampling | peak GB |")
    print("|---" * 8 + "|")

    spawn = multiprocessing.get_context("spawn")
    for task, preset, updates, baselines in CASES:
        if options.only not in f"{task} {preset}":
            continue
        cases = [(task, preset, kind, machine) for kind in ["ours", *baselines.split()]]
        pools = {case: ProcessPoolExecutor(1, spawn) for case in cases}
        turns = [
            [pool.submit(take_turn, case, updates).result() for case, pool in pools.items()]
            for _ in range(1 + options.turns)
        ]
        times = np.array(turns[1:]).T  # the first turn is a warm-up
        for (case, pool), seconds in zip(pools.items(), times, strict=True):
            with pool:
                peak, flops, sampling = pool.submit(costs, case).result()
            typical, ratio = statistics.median(seconds), statistics.median(seconds / times[0])
            print(
                f"| {task} | {preset} | {case[2]} "
                f"| {1e3 * typical:.1f} ({1e3 * seconds.min():.1f} to {1e3 * seconds.max():.1f}) "
                f"| {ratio:.2f} | {flops / typical / rate:.0%} | {sampling / typical:.1%} "
                f"| {peak:.2f} |",
                flush=True,
            )


if __name__ == "__main__":
    main()
