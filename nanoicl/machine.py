"""The device, precision, threads, random state, torchrun and stop signals."""

import atexit
import contextlib
import ctypes
import importlib
import math
import multiprocessing
import os
import signal
import sys
import threading
import warnings
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from typing import Any, NoReturn

import torch
import torch.distributed as dist
from threadpoolctl import threadpool_limits
from torch import Tensor, nn

from nanoicl import sharing
from nanoicl.cli import Settings, advice, flag, say
from nanoicl.replay import Replay
from nanoicl.waiting import progress

# All of Python's threads share torch's seed and settings, so those that set them take turns.
ONE_THREAD_AT_A_TIME = threading.RLock()


@dataclass
class Machine(Settings):
    """Where it is computed. These change only the speed and the rounding."""

    device: str = flag("auto", "cpu, cuda, cuda:1 or mps; auto is CUDA if there is one")
    threads: int = flag(0, "CPU threads; 0 lets torch choose", 0, 1024)
    compile: bool = flag(False, "replay a CUDA graph on a GPU, or else use torch.compile")

    @contextlib.contextmanager
    def in_use(self) -> Iterator[torch.device]:
        """Set up the device, and afterwards leave torch's settings as the caller had them."""
        device = device_named(self.device)
        with ONE_THREAD_AT_A_TIME, contextlib.ExitStack() as undo:
            undo.callback(torch.set_num_threads, torch.get_num_threads())
            was_flushing = bool(torch.tensor(1e-30) * 1e-10 == 0)
            undo.callback(flush_denormals, was_flushing)
            torch.set_num_threads(self.threads or torch.get_num_threads())
            flush_denormals(True)  # sharp attention is full of tiny floats, which slow CPUs down
            if device.type == "cuda":
                torch.cuda.set_device(device)
                undo.enter_context(matmul_precision("high"))  # TF32 on the GPUs that have it
            elif self.compile:
                undo.enter_context(compiling())
                with advice("--compile needs a C++ compiler: drop it"):
                    torch.compile(lambda x: x + 1)(torch.ones(1, device=device))
            if "TORCHELASTIC_RUN_ID" in os.environ and not dist.is_initialized():
                # Optimisers import this. If they did so later, it would hold on to the group, whose
                # threads would then outlive Python and could abort the process at its very end.
                importlib.import_module("torch._dynamo")
                nccl = device.type == "cuda" and dist.is_nccl_available()
                dist.init_process_group("cpu:gloo,cuda:nccl" if nccl else "gloo")
                atexit.register(dist.destroy_process_group)
            yield device


def device_named(name: str) -> torch.device:
    name = name.strip().lower()
    if name in ("auto", "cuda") and torch.cuda.is_available():
        name = f"cuda:{os.environ.get('LOCAL_RANK', 0)}"
    with advice(f"--device {name} is not available: try --device cpu"):
        one = torch.ones(1, device="cpu" if name == "auto" else name)
        one.item()
    return one.device


def device_of(model: nn.Module) -> torch.device:
    return next(model.parameters()).device


# Speed -------------------------------------------------------------------------------------------


def largest(model: nn.Module, x: Tensor) -> int:
    """How many numbers the model's largest activation has, for one of the sequences x."""
    c: Any = model.config
    T = x.shape[1]
    patterns = c.heads * T  # This and the next three are the numbers at one position.
    return T * max(patterns, c.heads * c.d_head, c.mlp * c.d_model, c.d_out)


def slices(model: nn.Module, x: Tensor) -> list[slice]:
    """The rows of x, in as many parts as it takes. A CPU is fastest on parts that fit its cache."""
    room = 2**26
    if device_of(model).type == "cpu":
        room = 2**20 if model.training else 2**19
    count = math.ceil(len(x) * largest(model, x) / room)
    size = math.ceil(len(x) / count)
    return [slice(start, start + size) for start in range(0, len(x), size)]


@contextlib.contextmanager
def compiling() -> Iterator[None]:
    """What torch's docs ask of a process that compiles many models, or uses autocast."""
    from torch._functorch import config

    torch.compiler.reset()  # Otherwise torch compiles one function for only eight shapes.
    with contextlib.ExitStack() as undo:
        if hasattr(config, "backward_pass_autocast"):  # Our backward pass is outside autocast.
            undo.enter_context(config.patch(backward_pass_autocast="off"))
        yield


def compiled(backward: Callable[..., None], model: nn.Module) -> Callable[..., None]:
    """A faster form of a function that computes the model's gradients."""
    if device_of(model).type == "cuda":
        return Replay(backward, model)
    model.compile(dynamic=False)
    return backward


def on_all_cores(fit: Callable, jobs: list[tuple], what: str) -> list:
    """[fit(*job) for job in jobs], for small fits: a core for each beats threads in each."""
    importlib.import_module("scipy.linalg")  # Its threads can be limited only once it is loaded.
    cores = min(torch.get_num_threads(), 4)
    with threadpool_limits(1, "blas"), warnings.catch_warnings(), ThreadPoolExecutor(cores) as pool:
        # The threads share their filters, so one that finishes must not lift the others' filter.
        warnings.simplefilter("ignore", UserWarning)
        results = pool.map(lambda job: fit(*job), jobs)
        return [next(results) for _ in progress(jobs, what)]


def has_bfloat16(device: torch.device) -> bool:
    """Only in hardware: where torch emulates it, as on a T4, it is slower than float32."""
    if device.type == "cuda":
        return torch.cuda.is_bf16_supported(including_emulation=False)
    return device.type == "cpu" and torch.cpu._is_avx512_bf16_supported()


@contextlib.contextmanager
def matmul_precision(level: str) -> Iterator[None]:
    """Set it for a while. torch has two ways to ask for it, and the caller's is put back."""
    newer = []
    for library in (torch.backends.cuda, torch.backends.mkldnn):
        backend: Any = getattr(library, "matmul", None)
        if hasattr(backend, "fp32_precision"):
            newer.append((backend, backend.fp32_precision))
    older = "highest"
    with contextlib.suppress(RuntimeError):  # which says that the newer way has been used
        older = torch.get_float32_matmul_precision()
    torch.set_float32_matmul_precision(level)
    try:
        yield
    finally:
        torch.set_float32_matmul_precision(older)
        for backend, precision in newer:
            backend.fp32_precision = precision


def flush_denormals(flush: bool) -> None:
    """The setting is each thread's own. OpenMP's workers take ours when they start."""
    torch.set_flush_denormal(flush)
    if torch.get_num_threads() > 1:
        retire_workers()


def retire_workers() -> None:
    """End OpenMP's threads. It starts new ones when it next needs them."""
    with contextlib.suppress(AttributeError, OSError):  # not every OpenMP has this call
        ctypes.CDLL(torch._C.__file__).omp_pause_resource_all(1)


sharing.start()
if sys.platform != "win32":  # A forked child has no threads, and would wait for ours for ever.
    os.register_at_fork(before=retire_workers, after_in_child=sharing.start)


# Leaving things as they were ---------------------------------------------------------------------


def seed_torch(number: int) -> None:
    """torch.manual_seed, but quick enough for every update."""
    for generator in (torch.default_generator, *torch.cuda.default_generators):
        generator.manual_seed(number)
    if torch.backends.mps.is_available():
        torch.mps.manual_seed(number)


@contextlib.contextmanager
def seeded(number: int) -> Iterator[None]:
    """Seed torch for a while. The caller's own random numbers go on unchanged."""
    with ONE_THREAD_AT_A_TIME, contextlib.ExitStack() as undo:
        undo.enter_context(torch.random.fork_rng(range(len(torch.cuda.default_generators))))
        if torch.backends.mps.is_available():
            undo.callback(torch.mps.set_rng_state, torch.mps.get_rng_state())
        seed_torch(number)
        yield


@contextlib.contextmanager
def evaluating(model: nn.Module) -> Iterator[None]:
    """No gradients for a while, and none of any dropout that a fork has added."""
    with ONE_THREAD_AT_A_TIME, torch.no_grad(), contextlib.ExitStack() as undo:
        undo.callback(model.train, model.training)
        model.eval()
        yield


# Several processes, and being stopped ------------------------------------------------------------


def world() -> tuple[int, int]:
    """This process's rank, and the number of processes."""
    return (dist.get_rank(), dist.get_world_size()) if dist.is_initialized() else (0, 1)


def highest(mine: int) -> int:
    """The highest of all the processes' numbers. All of them wait for the answer."""
    if world()[1] == 1:
        return mine
    number = torch.tensor(mine)
    dist.all_reduce(number, dist.ReduceOp.MAX)
    return int(number)


def wait_for_all() -> None:
    highest(0)


def average_gradients(model: nn.Module) -> None:
    """Under torchrun, each process has seen its own share of the batch."""
    _, processes = world()
    if processes == 1:
        return
    gradients = [weight.grad for weight in model.parameters() if weight.grad is not None]
    flat = torch.cat([each.flatten() for each in gradients]) / processes
    dist.all_reduce(flat)  # It now holds the sum over the processes.
    means = flat.split([each.numel() for each in gradients])
    for gradient, mean in zip(gradients, means, strict=True):
        gradient.copy_(mean.view_as(gradient))


@contextlib.contextmanager
def stop_requests() -> Iterator[Callable[[], int]]:
    """Turn Ctrl-C and other signals into a question for the loop: which has come? 0 is none."""
    received = [0]
    handlers = {}
    for number in stop_signals():
        handlers[number] = signal.signal(number, lambda number, _: received.append(number))
    try:
        yield lambda: highest(max(received))
    finally:
        for number, handler in handlers.items():
            signal.signal(number, handler)


def stop(signal_number: int, message: str) -> NoReturn:
    """Do what the signal would have done, now that the run is saved."""
    if multiprocessing.parent_process():  # A pool's worker may catch any exception, and live on.
        say(message, file=sys.stderr)
        os._exit(1)
    if signal_number == signal.SIGINT:
        raise KeyboardInterrupt(message)
    sys.exit(message)  # This is no error, so an `except Exception` does not go on to the next run.


def stop_signals() -> list[signal.Signals]:
    """Those that this system has, and that we may take over."""
    if threading.current_thread() is not threading.main_thread():
        return []
    names = ["SIGINT", "SIGTERM", "SIGUSR1"]
    if hasattr(signal, "SIGHUP") and signal.getsignal(signal.SIGHUP) != signal.SIG_IGN:
        names.append("SIGHUP")  # Under nohup it stays ignored.
    return [number for number in signal.Signals if number.name in names]
