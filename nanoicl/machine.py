"""The device, threads, compiling, torchrun, slices and stop signals."""

import atexit
import contextlib
import ctypes
import math
import os
import signal
import threading
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn

from nanoicl.flags import Settings, UserError, flag, printable
from nanoicl.shortcuts import Shortcuts


@dataclass
class Machine(Settings):
    """Where it is trained. These change only the speed and the rounding."""

    device: str = flag("auto", "cpu, cuda, cuda:1 or mps; auto is CUDA if there is one")
    threads: int = flag(0, "CPU threads; 0 lets torch choose", 0, 1024)
    compile: bool = flag(False, "use torch.compile, with CUDA graphs on a GPU")


def set_up(machine: Machine) -> torch.device:
    """Choose the device, and prove that it and the compiler work before any training."""
    flush_denormals(True)  # sharp attention is full of tiny floats, which slow CPUs down
    torch.set_num_threads(machine.threads or torch.get_num_threads())
    name = machine.device.lower()
    if name in ("auto", "cuda") and torch.cuda.is_available():
        name = f"cuda:{os.environ.get('LOCAL_RANK', 0)}"
    try:
        one = torch.ones(1, device="cpu" if name == "auto" else name)
        one.item()
    except Exception as error:
        advice = "try --device cpu"
        if name.startswith("cuda") and not torch.backends.cuda.is_built():
            advice += ", or a CUDA build from pytorch.org (on Windows, pip's own torch has no CUDA)"
        raise UserError(f"--device {name} is not available ({reason(error)}): {advice}") from error
    if one.is_cuda:
        torch.cuda.set_device(one.device)
        torch.set_float32_matmul_precision("high")  # TF32 on the GPUs that have it
    try:
        if machine.compile:
            torch.compile(lambda x: x + 1)(one)
    except Exception as error:
        needs = "--compile needs a C++ compiler, or Triton on a GPU"
        raise UserError(f"{needs} ({reason(error)}): drop it") from error
    return one.device


def reason(error: Exception) -> str:
    return " ".join(str(error).split("\n\n")[0].split())[:200]


def flush_denormals(flush: bool) -> None:
    """The setting is each thread's own. So retire OpenMP's workers: new ones inherit ours."""
    torch.set_flush_denormal(flush)
    with contextlib.suppress(AttributeError, OSError):  # not every OpenMP has this call
        ctypes.CDLL(torch._C.__file__).omp_pause_resource_all(1)


@contextlib.contextmanager
def using(machine: Machine) -> Iterator[torch.device]:
    """Set up the machine, and afterwards leave torch's settings as the caller had them."""
    threads, precision = torch.get_num_threads(), torch.get_float32_matmul_precision()
    flushing = bool(torch.tensor(1e-30, dtype=torch.float32) * 1e-10 == 0)
    try:
        device = set_up(machine)
        if dist.is_torchelastic_launched() and not dist.is_initialized():
            dist.init_process_group("cpu:gloo,cuda:nccl" if device.type == "cuda" else "gloo")
            atexit.register(dist.destroy_process_group)
        yield device
    finally:
        flush_denormals(flushing)
        torch.set_num_threads(threads)
        torch.set_float32_matmul_precision(precision)


@contextlib.contextmanager
def seeded(seed: int) -> Iterator[None]:
    """Seed torch's CPU generator for a while. The caller's own random numbers go on unchanged."""
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(seed)
        yield


@contextlib.contextmanager
def in_mode(model: nn.Module, training: bool) -> Iterator[None]:
    """Gradients, and any dropout that a fork has added, are on for training and off otherwise."""
    before = model.training
    try:
        with torch.set_grad_enabled(training):
            model.train(training)
            yield
    finally:
        model.train(before)


def slice_size(model: Any, x: Tensor) -> int:
    """How many sequences to run at once. A CPU is fastest on slices that fit in its cache."""
    c, T = model.config, x.shape[1]
    widest = max(c.heads * T, c.heads * c.d_head, c.mlp * c.d_model, c.d_out)
    room = 2**18 if model.unembed.device.type == "cpu" else 2**24
    slices = math.ceil(len(x) * T * max(c.d_model, widest / 4) / room)
    return math.ceil(len(x) / slices)


def has_bfloat16(device: torch.device) -> bool:
    """Only in hardware: where torch emulates it, as on a T4, it is slower than float32."""
    if device.type == "cuda":
        return torch.cuda.is_bf16_supported(including_emulation=False)
    return device.type == "cpu" and torch.cpu._is_avx512_bf16_supported()


class InBfloat16(nn.Module):
    """Computes with rounded copies of the weights. They and their gradients stay in float32."""

    def __init__(self, inner: nn.Module):
        super().__init__()
        self.inner = inner

    def forward(self, x: Tensor, at: Tensor) -> Tensor:
        named = [*self.inner.named_parameters(), *self.inner.named_buffers()]
        rounded = {name: value.bfloat16() for name, value in named if value.is_floating_point()}
        with torch.autocast(x.device.type, torch.bfloat16):  # for any float32 that a fork adds
            return torch.func.functional_call(self.inner, rounded, (x, at)).float()


class Network:
    """What the loop calls: model(x, at), perhaps by shortcuts, compiled or in several processes.

    It trains the model's own weights. Checkpoints hold the bare model, and never a wrapper.
    """

    def __init__(self, model: Any, compile: bool = False, mixed_precision: bool = False):
        self.model, self.compile = model, compile
        self.shortcuts = Shortcuts(model)
        self.halved = mixed_precision and has_bfloat16(model.unembed.device)
        self.shared: Any = InBfloat16(self.shortcuts) if self.halved else self.shortcuts
        if dist.is_initialized():  # under torchrun: average the gradients of all processes
            constants: Any = [name for name, _ in self.shared.named_buffers(remove_duplicate=False)]
            self.shared._ddp_params_and_buffers_to_ignore = constants
            self.shared = nn.parallel.DistributedDataParallel(self.shared)
        self.call = self.shared

    def __call__(self, x: Tensor, at: Tensor) -> Tensor:
        return self.call(x, at)

    def slices(self, batch: Any) -> Iterator[Any]:
        """The batch, in as many parts as it takes to fit."""
        size = slice_size(self.model, batch.x) * (2 if self.halved else 1)  # as many bytes
        *earlier, last = range(0, len(batch.x), size)
        if self.compile and self.call is self.shared:
            # CUDA graphs reuse their memory, and would overwrite a gradient that is being added to.
            mode = "default" if earlier else "reduce-overhead"
            self.call = torch.compile(self.shared, mode=mode, dynamic=False)
        for start in earlier:  # processes exchange their gradients only after the last slice
            with getattr(self.shared, "no_sync", contextlib.nullcontext)():
                yield batch.take(slice(start, start + size))
        yield batch.take(slice(last, None))


def on_all_cores(fit: Callable, jobs: Iterable[tuple]) -> list:
    """[fit(*job) for job in jobs], for many small fits: a core for each beats threads in each."""
    os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")
    from sklearn.utils.parallel import Parallel, delayed

    return Parallel(min(torch.get_num_threads(), 4), max_nbytes=None)(
        delayed(fit)(*job) for job in jobs
    )


def world() -> tuple[int, int]:
    """This process's rank, and the number of processes."""
    return (dist.get_rank(), dist.get_world_size()) if dist.is_initialized() else (0, 1)


def wait_for_all() -> None:
    if dist.is_initialized():
        dist.all_reduce(torch.zeros(1))


@contextlib.contextmanager
def stop_requests() -> Iterator[Callable[[], bool]]:
    """Turn Ctrl-C and SIGTERM into a question that the loop can ask between two updates."""
    received, handlers = [], {}
    if threading.current_thread() is threading.main_thread():
        for number in (signal.SIGINT, signal.SIGTERM):
            handlers[number] = signal.signal(number, lambda number, _: received.append(number))

    def asked_to_stop() -> bool:
        if not dist.is_initialized():
            return bool(received)
        dist.all_reduce(votes := torch.tensor(len(received)))  # all must stop at the same step
        return bool(votes)

    try:
        yield asked_to_stop
    finally:
        for number, handler in handlers.items():
            signal.signal(number, handler)


def say(text: str) -> None:
    """Print from the first process only, whatever the terminal's encoding."""
    if world()[0] == 0:
        print(printable(text), flush=True)
