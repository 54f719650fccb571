"""The device, threads, compiling, torchrun, slices and stop signals."""

from __future__ import annotations

import atexit
import contextlib
import copy
import ctypes
import math
import os
import signal
import threading
import warnings
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.utils._pytree import tree_leaves

from nanoicl import shortcuts
from nanoicl.flags import Settings, UserError, flag, printable

if TYPE_CHECKING:
    from model import Transformer
    from tasks import Batch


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
    device = device_named(machine.device)
    if device.type == "cuda":
        torch.cuda.set_device(device)
        torch.set_float32_matmul_precision("high")  # TF32 on the GPUs that have it
    try:
        if machine.compile:
            torch.compile(lambda x: x + 1)(torch.ones(1, device=device))
    except Exception as error:
        needs = "--compile needs a C++ compiler, or Triton on a GPU"
        raise UserError(f"{needs} ({reason(error)}): drop it") from error
    return device


def device_named(name: str) -> torch.device:
    name = name.strip().lower()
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
    return one.device


def device_of(model: nn.Module) -> torch.device:
    return next(model.parameters()).device


def add_device_flag(parser: Any) -> None:
    text = "cpu, cuda, cuda:1 or mps; auto is CUDA if there is one [auto]"
    parser.add_argument("--device", default="auto", type=device_named, help=text)


def reason(error: Exception) -> str:
    return " ".join(str(error).split("\n\n")[0].split())[:200]


def flush_denormals(flush: bool) -> None:
    """The setting is each thread's own. So retire OpenMP's workers: new ones inherit ours."""
    torch.set_flush_denormal(flush)
    with contextlib.suppress(AttributeError, OSError):  # not every OpenMP has this call
        ctypes.CDLL(torch._C.__file__).omp_pause_resource_all(1)


@contextlib.contextmanager
def full_precision() -> Iterator[None]:
    """No TF32 for a while. torch has two ways to ask for it, and the caller's is put back."""
    libraries = torch.backends.cuda, torch.backends.mkldnn
    backends: list[Any] = [getattr(library, "matmul", None) for library in libraries]
    newer = [(b, b.fp32_precision) for b in backends if hasattr(b, "fp32_precision")]
    older = "highest"
    with contextlib.suppress(RuntimeError):  # which says that the newer way has been used
        older = torch.get_float32_matmul_precision()
    torch.set_float32_matmul_precision("highest")
    try:
        yield
    finally:
        torch.set_float32_matmul_precision(older)
        for backend, precision in newer:
            backend.fp32_precision = precision


@contextlib.contextmanager
def using(machine: Machine) -> Iterator[torch.device]:
    """Set up the machine, and afterwards leave torch's settings as the caller had them."""
    threads = torch.get_num_threads()
    flushing = bool(torch.tensor(1e-30, dtype=torch.float32) * 1e-10 == 0)
    try:
        with full_precision():
            device = set_up(machine)
            if "TORCHELASTIC_RUN_ID" in os.environ and not in_group():
                nccl = device.type == "cuda" and dist.is_nccl_available()
                dist.init_process_group("cpu:gloo,cuda:nccl" if nccl else "gloo")
                atexit.register(dist.destroy_process_group)
            yield device
    finally:
        flush_denormals(flushing)
        torch.set_num_threads(threads)


def generators() -> list[torch.Generator]:
    return [torch.default_generator, *torch.cuda.default_generators]


@contextlib.contextmanager
def seeded(seed: int) -> Iterator[None]:
    """Seed torch's generators for a while. The caller's own random numbers go on unchanged."""
    states = {generator: generator.get_state() for generator in generators()}
    try:
        for generator in states:
            generator.manual_seed(seed)
        yield
    finally:
        for generator, state in states.items():
            generator.set_state(state)


def seed_dropout(seed: int, step: int) -> None:
    """Make whatever is random inside a model depend on these alone, so that a run can resume."""
    for generator in generators():
        generator.manual_seed(hash((seed, step, world()[0])) % 2**32)


def copy_of(model: Transformer) -> Transformer:
    """copy.deepcopy, but weights that share memory still do, and a cached tensor is no obstacle."""
    held = tree_leaves([vars(module) for module in model.modules()])
    copies: dict = {id(t): t.detach() for t in held if isinstance(t, Tensor) and not t.is_leaf}
    for weight in model.parameters():
        copies[id(weight)] = nn.Parameter(copy.deepcopy(weight.data, copies), weight.requires_grad)
    return copy.deepcopy(model, copies)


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


def slice_size(model: Transformer, x: Tensor) -> int:
    """How many sequences to run at once. A CPU is fastest on slices that fit in its cache."""
    c, T = model.config, x.shape[1]
    widest = max(c.heads * T, c.heads * c.d_head, c.mlp * c.d_model, c.d_out)
    room = 2**18 if device_of(model).type == "cpu" else 2**24
    slices = math.ceil(len(x) * T * max(c.d_model, widest / 4) / room)
    return math.ceil(len(x) / slices)


def has_bfloat16(device: torch.device) -> bool:
    """Only in hardware: where torch emulates it, as on a T4, it is slower than float32."""
    if device.type == "cuda":
        return torch.cuda.is_bf16_supported(including_emulation=False)
    return device.type == "cpu" and torch.cpu._is_avx512_bf16_supported()


class Route(nn.Module):
    """Computes model(x, at). If it is `halved` into bfloat16, the weights stay in float32."""

    def __init__(self, model: Transformer, halved: bool = False):
        super().__init__()
        self.model, self.halved, self.shortcuts = model, halved, False

    def forward(self, x: Tensor, at: Tensor, rounded: bool = False) -> Tensor:
        if self.halved and not rounded:
            copies = {}
            if self.shortcuts:  # rounding all at once is faster, but would freeze a fork's buffers
                named = [*self.named_parameters(), *self.named_buffers()]
                copies = {name: value.bfloat16() for name, value in named}
            with torch.autocast(x.device.type, torch.bfloat16):
                return torch.func.functional_call(self, copies, (x, at, True)).float()
        if self.shortcuts and not self.model.config.standard:
            return shortcuts.forward(self.model, x, at)
        return self.model(x, at)


class Network:
    """What the loop calls: model(x, at), perhaps by shortcuts, compiled or in several processes.

    It trains the model's own weights. Checkpoints hold the bare model, and never a wrapper.
    """

    def __init__(self, model: Transformer, compile: bool = False, mixed_precision: bool = False):
        self.model, self.compile, self.modules = model, compile, list[nn.Module]()
        self.route = Route(model, mixed_precision and has_bfloat16(device_of(model)))
        self.route.shortcuts = self.route.halved or not model.config.standard
        self.shared: Any = self.route
        if in_group():  # under torchrun: average the gradients of all processes
            constants: Any = [name for name, _ in self.shared.named_buffers(remove_duplicate=False)]
            self.shared._ddp_params_and_buffers_to_ignore = constants
            self.shared = nn.parallel.DistributedDataParallel(
                self.shared, find_unused_parameters=not shortcuts.unedited(model)
            )
        self.call = self.shared

    def check_route(self) -> None:
        first, self.modules = not self.modules, self.modules or list(self.model.modules())
        if shortcuts.hooked(self.modules) or (first and not shortcuts.unedited(self.model)):
            self.route.shortcuts = False
            say("The model has been edited or hooked, so it is trained as written: no shortcuts.")

    def __call__(self, x: Tensor, at: Tensor) -> Tensor:
        return self.call(x, at)

    def slices(self, batch: Batch) -> Iterator[Batch]:
        """The batch, in as many parts as it takes to fit."""
        if self.route.shortcuts:
            self.check_route()
        size = slice_size(self.model, batch.x) * (2 if self.route.halved else 1)  # as many bytes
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

    calls = [delayed(fit)(*job) for job in jobs]
    how = "threads" if len(calls) <= 8 else "processes"  # which are faster, once they have started
    with warnings.catch_warnings():  # threads share their filters, so set the fits' own for all
        warnings.simplefilter("ignore")
        return Parallel(min(torch.get_num_threads(), 4), prefer=how, max_nbytes=None)(calls)


def in_group() -> bool:
    return dist.is_available() and dist.is_initialized()


def world() -> tuple[int, int]:
    """This process's rank, and the number of processes."""
    return (dist.get_rank(), dist.get_world_size()) if in_group() else (0, 1)


def wait_for_all() -> None:
    if in_group():
        dist.all_reduce(torch.zeros(1))


@contextlib.contextmanager
def stop_requests() -> Iterator[Callable[[], bool]]:
    """Turn Ctrl-C, and a scheduler's or a terminal's signals, into a question for the loop."""
    received, handlers = [], {}
    if threading.current_thread() is threading.main_thread():
        others = [each for each in signal.Signals if each.name in ("SIGUSR1", "SIGHUP")]
        fatal = [each for each in others if signal.getsignal(each) == signal.SIG_DFL]  # not nohup's
        for number in (signal.SIGINT, signal.SIGTERM, *fatal):
            handlers[number] = signal.signal(number, lambda number, _: received.append(number))

    def asked_to_stop() -> bool:
        if not in_group():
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
