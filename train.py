"""Flags, the training loop, the run folder and checkpoints.

    python train.py --task markov --n 2 --save ckpt.pt
    python train.py --task markov --n 3 --init ckpt.pt

All the learning is in the sections Training and Evaluation. The later ones keep your files safe and
set up the machine. `--preset paper` is Appendix A of Transfer, or Sec. 2.2 of Curricula.
To use a trained model:

    model, task = train.load("ckpt.pt")
"""

import argparse
import atexit
import contextlib
import fnmatch
import hashlib
import io
import json
import math
import os
import re
import signal
import sys
import tempfile
import threading
import time
import zipfile
from collections.abc import Callable, Collection, Iterator
from dataclasses import asdict, dataclass, field, replace
from datetime import timedelta
from pathlib import Path
from typing import Any

import numpy as np
import torch
import torch.distributed as dist
from torch import Tensor, nn

from model import Config, Hook, Positions, Transformer, no_hook
from tasks import TASKS, Batch, Parser, Settings, Task, UserError, flag, script, typed, user_path

FORMAT = 1  # of checkpoints and run folders: see docs/runs.md
RUN_FILES = ("ckpt.pt", "config.json", "log.jsonl", "snapshots")
SAVE_EVERY = 60  # seconds, however far apart the evaluations are
MAX_PARAMETERS = 200_000_000
MAX_NUMBERS = 500_000_000  # in a batch or the evaluation set: sequences x positions x vocabulary


@dataclass
class Architecture(Settings):
    """The model."""

    arch: str = flag("standard", "Transfer's model, or Curricula's", choices="onehot standard")
    layers: int = flag(2, "blocks", 1, 128)
    heads: int = flag(2, "attention heads in a block", 1, 128)
    width: int = flag(64, "residual width of a standard model", 2, 4096)
    mlp: int = flag(4, "MLP width over residual width; 0 for none", 0, 64)
    init_scale: float = flag(1.0, "multiplies the random initial matrices", 1e-6, 100)
    nearby: float = flag(0.0, "starts a standard model's first heads looking nearby", 0, 100)

    def config(self, task: Task) -> Config:
        if self.arch == "standard" and self.width % self.heads:
            raise UserError(f"--width {self.width} must be a multiple of --heads {self.heads}")
        d_in, d_out, positions = task.shape
        config = Config(d_in=d_in, d_out=d_out, positions=positions, **asdict(self))
        D, inner = config.d_model, config.heads * config.d_head
        if self.layers * D * (4 * inner + 2 * self.mlp * D) > MAX_PARAMETERS:
            raise UserError(f"the limit is {MAX_PARAMETERS:,} parameters: choose a smaller model")
        return config


@dataclass
class Recipe(Settings):
    """How it is trained."""

    steps: int = flag(2000, "optimiser updates")
    batch_size: int = flag(64, "sequences in an update", 1, 65_536)
    optimizer: str = flag("adamw", "muon leaves the embeddings to AdamW", choices="adamw muon")
    lr: float = flag(1e-3, "peak learning rate", 1e-12, 1e30)
    schedule: str = flag("cosine", "hold: warm up, hold, decay", choices="cosine hold constant")
    weight_decay: float = flag(0.0, "decoupled, as in AdamW")
    clip: float = flag(0.0, "largest gradient norm; 0 for no clipping")
    labels: str = flag("soft", "soft: the true distribution, if known", choices="soft sampled")
    freeze: str = flag("", "weights not to train, as in 'blocks.1.*,unembed'")
    seed: int = flag(0, "of the initial weights and the training data", 0, 2**32 - 1)
    eval_every: int = flag(250, "updates between evaluations", 1)
    eval_size: int = flag(2000, "sequences in the fixed evaluation set", 1, 1_000_000)

    def rate(self, step: int) -> float:
        """The learning rate of an update, counting from 0."""
        done = step / self.steps
        if self.schedule == "cosine":
            return self.lr * (1 + math.cos(math.pi * done)) / 2
        if self.schedule == "hold":  # up over 50 updates, and down over the last fifth
            return self.lr * min((step + 1) / 50, 1, (1 - done) / 0.2)
        return self.lr


@dataclass
class Machine(Settings):
    """Where it is trained. These change only the speed and the rounding."""

    device: str = flag("auto", "cpu, cuda, cuda:1 or mps; auto is CUDA if there is one")
    threads: int = flag(0, "CPU threads; 0 lets torch choose", 0, 1024)
    compile: bool = flag(False, "use torch.compile, with CUDA graphs on a GPU")


@dataclass
class Run:
    """A model, how it is trained and how far it has come: the contents of a checkpoint."""

    model: Transformer
    task: Task
    recipe: Recipe
    source: str = ""  # the fingerprint of the weights it was fine-tuned from
    step: int = 0
    seconds: float = 0.0
    log: str = ""  # the text of log.jsonl
    moments: list[dict] = field(default_factory=list)  # the optimisers' state

    def settings(self) -> dict[str, Any]:
        """All that decides the result. Two runs with equal settings are the same run."""
        task = {"name": type(self.task).__name__.lower(), **asdict(self.task)}
        model, recipe = asdict(self.model.config), asdict(self.recipe)
        return dict(task=task, model=model, recipe=recipe, source=self.source)

    @property
    def evaluation_due(self) -> bool:
        return self.step % self.recipe.eval_every == 0 or self.step == self.recipe.steps

    @property
    def snapshot_due(self) -> bool:
        return self.step == self.recipe.steps or self.step % math.ceil(self.recipe.steps / 10) == 0


# Training ----------------------------------------------------------------------------------------


def train(run: Run, out: Path, compile: bool = False) -> None:
    """Train from run.step to the end, on the model's device, keeping the folder `out` current."""
    optimizers = make_optimizers(run)
    network = wrap(run.model, compile)  # the same weights, perhaps compiled or in several processes
    test = held_out(run.task, run.recipe.eval_size)
    reference = baselines(run.task, test)
    began, saved = time.monotonic() - run.seconds, run.seconds
    with locked(out), stop_requests() as asked_to_stop:
        if run.log:
            write_copies(run, out)
        else:
            record(run, out, test, reference)
        for batch in batches(run):
            update(run, network, optimizers, batch)
            run.step += 1
            run.seconds = round(time.monotonic() - began, 2)
            stopping = asked_to_stop() and run.step < run.recipe.steps
            overdue = run.seconds > saved + SAVE_EVERY
            if run.evaluation_due or run.snapshot_due or overdue or stopping:
                run.moments = [optimizer.state_dict()["state"] for optimizer in optimizers]
                record(run, out, test, reference)
                saved = run.seconds
            if stopping:
                raise UserError(f"stopped and saved at step {run.step}: add --resume to go on")


def update(run: Run, network: Any, optimizers: list[torch.optim.Optimizer], batch: Batch) -> None:
    """One optimiser step. Nothing here waits for the GPU."""
    run.model.zero_grad()
    size = slice_size(run.model, batch.x)  # the slices' gradients add up to the batch's
    for x, y in zip(batch.x.split(size), batch.y.split(size), strict=True):
        losses = run.task.loss(network(x, batch.at), y)  # (B, A)
        ((losses * batch.weights).sum() / len(batch.x)).backward()
    if run.recipe.clip:
        nn.utils.clip_grad_norm_(run.model.parameters(), run.recipe.clip)
    for optimizer in optimizers:
        for group in optimizer.param_groups:
            group["lr"] = run.recipe.rate(run.step)
        optimizer.step()


def batches(run: Run) -> Iterator[Batch]:
    """This process's share of the remaining batches: a function of the seed and the step alone."""
    size, device = run.recipe.batch_size, run.model.unembed.device
    rank, ranks = world()
    ahead = max(1, 4096 // size)  # sample this many at once, and move them to the device together
    first = run.step
    for step in range(first, run.recipe.steps):
        if step == first or step % ahead == 0:
            rng = np.random.default_rng([run.recipe.seed, step // ahead, 1])  # never held_out's
            many = run.task.sample(rng, ahead * size, "train")
            labels = many.target if run.recipe.labels == "soft" else many.y
            x, y, at, weights = (
                tensor.to(device, non_blocking=device.type == "cuda")
                for tensor in (many.x, labels, many.at, many.weights)
            )
        start = step % ahead * size
        mine = slice(start + rank, start + size, ranks)  # a lone process takes them all
        yield Batch(x[mine], y[mine], at, weights)


def make_optimizers(run: Run) -> list[torch.optim.Optimizer]:
    recipe, weights = run.recipe, dict(run.model.named_parameters())
    for name in matching(recipe.freeze, weights):
        weights[name].requires_grad_(False)
    if not (trained := [weight for weight in weights.values() if weight.requires_grad]):
        raise UserError("--freeze leaves nothing to train")
    for_muon = set(run.model.blocks.parameters() if recipe.optimizer == "muon" else [])
    optimizers = [
        Muon([w for w in trained if w in for_muon], recipe.weight_decay),  # idle if it has none
        torch.optim.AdamW(
            [{"params": [w for w in trained if w not in for_muon]}],
            weight_decay=recipe.weight_decay,
            fused=True,
        ),
    ]
    for optimizer, state in zip(optimizers, run.moments, strict=False):
        optimizer.load_state_dict(optimizer.state_dict() | {"state": state})
    return optimizers


def matching(patterns: str, names: Collection[str]) -> list[str]:
    """The names of the weights that fit any of some patterns, such as "blocks.1.*,unembed"."""
    found = []
    for pattern in patterns.replace(",", " ").split():
        if not (fitting := fnmatch.filter(names, pattern.strip("'"))):
            raise UserError(f"{pattern} matches none of the weights: {' '.join(names)}")
        found += fitting
    return found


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
        for weight in group["params"]:
            average = self.state[weight].setdefault("average", torch.zeros_like(weight))
            average.lerp_(weight.grad, 1 - group["momentum"])
            direction = orthogonalise(weight.grad.lerp(average, group["momentum"]))  # Nesterov
            gain = math.sqrt(max(1, weight.shape[-1] / weight.shape[-2]))
            weight.mul_(1 - lr * group["weight_decay"]).sub_(direction, alpha=lr * gain)


def orthogonalise(matrices: Tensor) -> Tensor:
    """Five Newton-Schulz rounds, s -> 3.4445 s - 4.775 s^3 + 2.0315 s^5 on each singular value."""
    if matrices.shape[-2] > matrices.shape[-1]:
        return orthogonalise(matrices.mT).mT
    g = matrices.reshape(-1, *matrices.shape[-2:])
    g = g / (g.norm(dim=(1, 2), keepdim=True) + 1e-12)
    for _ in range(5):
        gram = g.bmm(g.mT)
        g = g.baddbmm(gram.baddbmm(gram, gram, beta=-4.775, alpha=2.0315), g, beta=3.4445)
    return g.view_as(matrices)


# Evaluation --------------------------------------------------------------------------------------


def held_out(task: Task, size: int, split: str = "test") -> Batch:
    """The evaluation set: the same sequences for every run and every step."""
    if split not in task.splits:
        raise UserError(f"{task} has no split {split!r}: choose from {', '.join(task.splits)}")
    return task.sample(np.random.default_rng(0), size, split)


@torch.no_grad()
def predict(model: Transformer, x: Tensor, at: Positions, hook: Hook = no_hook) -> Tensor:
    """model(x, at) in slices, from the CPU and back to it."""
    slices = x.split(slice_size(model, x))
    return torch.cat([model(part.to(model.unembed.device), at, hook).cpu() for part in slices])


def mean_attention(model: Transformer, x: Tensor) -> Tensor:
    """(layers, H, T, S): every head's attention pattern, averaged over the sequences."""
    total = torch.zeros(model.config.layers, model.config.heads, x.shape[1], x.shape[1])

    def add_up(layer: int, site: str, value: Tensor) -> Tensor:
        if site == "pattern":
            total[layer] += value.sum(0).cpu()
        return value

    predict(model, x, slice(None), add_up)
    return total / len(x)


def causal_matrices(graph: np.ndarray) -> Tensor:
    """(K, T, S): the paper's name for M^k, which is 1 where s is the k-th parent of t."""
    return torch.tensor(graph[..., None] == np.arange(graph.shape[1])).float()


def parent_attention(model: Transformer, x: Tensor, graph: np.ndarray) -> Tensor:
    """(H, K): the share of each first-layer head's attention that lands on each true parent."""
    pattern = mean_attention(model, x)[0]
    matrices = causal_matrices(graph)
    return torch.einsum("hts,kts->hk", pattern, matrices) / matrices.sum((1, 2))


def evaluate(model: Transformer, task: Task, test: Batch, hook: Hook = no_hook) -> dict[str, Any]:
    """The model's part of a log row."""
    output = predict(model, test.x, test.at, hook)
    metrics = {"loss": task.loss(output, test.target), **task.metrics(output, test)}
    metrics = {name: value.float() for name, value in metrics.items()}
    row = {name: value.mean(0) @ test.weights for name, value in metrics.items()}
    row |= task.summary(metrics)
    if len(test.at) > 1:
        row |= {f"{name}_by_shot": value.mean(0) for name, value in metrics.items()}
    if (graph := task.graph()) is not None:
        row["parent_attention"] = parent_attention(model, test.x[:256], graph)
    return {name: value.double().round(decimals=6).tolist() for name, value in row.items()}


def baselines(task: Task, test: Batch) -> dict[str, float]:
    """The loss of a model that outputs zeros, and of the ideal one."""
    outputs = dict(
        chance_loss=torch.zeros(*test.y.shape[:2], task.shape[1]), ideal_loss=task.ideal(test)
    )
    return {
        name: round(float(task.loss(output, test.target).mean(0) @ test.weights), 6)
        for name, output in outputs.items()
        if output is not None
    }


# The run folder and checkpoints ------------------------------------------------------------------


def record(run: Run, out: Path, test: Batch, reference: dict[str, float]) -> None:
    """Evaluate if that is due, save, and report. A model that has diverged is never saved."""
    metrics = evaluate(run.model, run.task, test) if run.evaluation_due else {}
    outputs = predict(run.model, test.x[:64], test.at)  # finite weights can still overflow
    if not (math.isfinite(metrics.get("loss", outputs.sum())) and is_finite(run.model)):
        raise UserError(f"diverged by step {run.step}: lower --lr. {out} has the last good save")
    if metrics:
        clock = dict(step=run.step, sequences=run.step * run.recipe.batch_size, seconds=run.seconds)
        run.log += json.dumps(clock | metrics | reference) + "\n"
    save(run, out / "ckpt.pt", resumable=True)
    write_copies(run, out)
    if metrics or not run.snapshot_due:
        say(progress(run, metrics, reference))


def write_copies(run: Run, out: Path) -> None:
    """ckpt.pt is the run. The other files are copies of its parts, and can be made again."""
    write(out / "config.json", json.dumps({"format": FORMAT} | run.settings()).encode())
    write(out / "log.jsonl", run.log.encode())
    if run.snapshot_due:
        save(run, out / "snapshots" / f"step-{run.step:07}.pt")


def progress(run: Run, metrics: dict[str, Any], reference: dict[str, float]) -> str:
    left = run.seconds * (run.recipe.steps - run.step) / max(run.step, 1)
    eta = timedelta(seconds=round(left)) if run.step else "-:--:--"
    words = [f"{name} {value:.3f}" for name, value in metrics.items() if isinstance(value, float)]
    if words:  # the loss comes first
        bounds = [f"{name.removesuffix('_loss')} {value:.3f}" for name, value in reference.items()]
        words[0] += f" ({', '.join(bounds)})"
    return "  ".join(
        [f"step {run.step:>5}/{run.recipe.steps}", f"ETA {eta}", *(words or ["saved"])]
    )


@contextlib.contextmanager
def locked(folder: Path) -> Iterator[None]:
    """Keep a second process out of the folder, where the file system has locks."""
    folder.mkdir(parents=True, exist_ok=True)
    with open(folder / ".lock", "w") as file:
        try:
            if sys.platform != "win32" and world()[0] == 0:
                import fcntl

                fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            raise UserError(f"{folder} is in use by another run: choose another --out") from None
        except OSError:
            pass
        yield


def write(path: Path, data: bytes) -> None:
    """The one writer. Whatever happens, `path` holds all of the old data or all of the new."""
    if world()[0] > 0:  # under torchrun, the first process writes for all
        return
    partial = path.with_name(f".{path.name}.partial")
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        with open(partial, "wb") as file:
            file.write(data)
            file.flush()
            os.fsync(file.fileno())
        for _ in range(20):  # Windows refuses while another program has the file open
            with contextlib.suppress(PermissionError):
                return os.replace(partial, path)
            time.sleep(0.25)
        os.replace(partial, path)
    except OSError as error:
        with contextlib.suppress(OSError):
            partial.unlink()
        raise UserError(f"cannot write {path} ({error.strerror}): fix that and --resume") from None


def save(run: Run, path: Path, resumable: bool = False) -> None:
    def on_cpu(tensors: dict[str, Tensor]) -> dict[str, Tensor]:
        return {name: tensor.cpu() for name, tensor in tensors.items()}

    weights = on_cpu(run.model.state_dict())
    data = dict(format=FORMAT, model=weights, config=run.settings(), step=run.step)
    if resumable:
        moments = [{i: on_cpu(state) for i, state in states.items()} for states in run.moments]
        data["resume"] = dict(seconds=run.seconds, log=run.log, moments=moments)
    torch.save(data, buffer := io.BytesIO())
    write(path, buffer.getvalue())


def read(path: str | Path) -> Run:
    """The one reader: a checkpoint file or a run folder, opened safely and checked."""
    path = user_path(path)
    path = path / "ckpt.pt" if path.is_dir() else path
    if not path.is_file():
        raise UserError(f"there is no {path}: make one with train.py --save {path}")
    try:
        file = io.BytesIO(path.read_bytes())
        if zipfile.ZipFile(file).testzip():  # torch itself does not verify the checksums
            raise ValueError("checksum")
        file.seek(0)
        data = dict(torch.load(file, map_location="cpu", weights_only=True))
        if data["format"] != FORMAT:
            raise UserError(f"its format is {data['format']} and ours is {FORMAT}: update nanoICL")
        settings = dict(data["config"]["task"])
        if (name := settings.pop("name")) not in TASKS:
            raise UserError(f"its task, {name}, is not defined here: add the class to tasks.py")
        task, config = TASKS[name](**settings), Config(**data["config"]["model"])
        check_fit(config, task)
        sizes = {f.name: getattr(config, f.name) for f in Architecture.flags()}
        Architecture(**sizes).config(task)  # the limits hold for files as for flags
        model = Transformer(config)
        model.load_state_dict(data["model"])  # strict: no weight is missing, extra or misshapen
        if not is_finite(model):
            raise UserError("its weights are not finite")
        recipe, source = Recipe(**data["config"]["recipe"]), data["config"]["source"]
        return Run(model, task, recipe, source, int(data["step"]), **data.get("resume", {}))
    except Exception as error:
        known = isinstance(error, UserError | OSError)
        reason = error if known else "it is damaged, or not a checkpoint written by train.py"
        raise UserError(f"cannot use {path}: {reason}") from error


def load(path: str | Path) -> tuple[Transformer, Task]:
    """The model in a checkpoint file or a run folder, on the CPU, and the task it learned."""
    run = read(path)
    return run.model, run.task


def is_finite(model: Transformer) -> bool:
    return all(weight.isfinite().all() for weight in model.parameters())


def check_fit(config: Config, task: Task) -> None:
    sizes = (config.d_in, config.d_out, config.positions)
    if sizes[:2] != task.shape[:2] or sizes[2] < task.shape[2]:
        raise UserError(f"{task} needs (inputs, outputs, positions) {task.shape}, not {sizes}")


# The machine -------------------------------------------------------------------------------------


def set_up(machine: Machine) -> torch.device:
    """Choose the device, and prove that it and the compiler work before any training."""
    torch.set_flush_denormal(True)  # sharp attention is full of tiny floats, which slow CPUs down
    torch.set_num_threads(machine.threads or torch.get_num_threads())
    name = machine.device.lower()
    if name in ("auto", "cuda") and torch.cuda.is_available():
        name = f"cuda:{os.environ.get('LOCAL_RANK', 0)}"
    try:
        one = torch.ones(1, device="cpu" if name == "auto" else name)
        one.item()
    except Exception:
        raise UserError(f"--device {name} is not available here: try --device cpu") from None
    if one.is_cuda:
        torch.cuda.set_device(one.device)
        torch.set_float32_matmul_precision("high")  # TF32 on the GPUs that have it
    try:
        if machine.compile:
            torch.compile(lambda x: x + 1)(one)
    except Exception:
        raise UserError("--compile needs a C++ compiler, or Triton on a GPU: drop it") from None
    return one.device


def slice_size(model: Transformer, x: Tensor) -> int:
    """How many sequences to run at once. A CPU is fastest on slices that fit in its cache."""
    room = 2**18 if model.unembed.device.type == "cpu" else 2**24
    slices = math.ceil(len(x) * x.shape[1] * model.config.d_model / room)
    return math.ceil(len(x) / slices)


def wrap(model: nn.Module, compile: bool) -> Any:
    """What the loop calls. Checkpoints hold the bare model, so no wrapper ends up in one."""
    if dist.is_initialized():  # under torchrun: average the gradients of all processes
        model = nn.parallel.DistributedDataParallel(model)
    return torch.compile(model, mode="reduce-overhead", dynamic=False) if compile else model


def world() -> tuple[int, int]:
    """This process's rank, and the number of processes."""
    return (dist.get_rank(), dist.get_world_size()) if dist.is_initialized() else (0, 1)


@contextlib.contextmanager
def stop_requests() -> Iterator[Callable[[], bool]]:
    """Turn Ctrl-C and SIGTERM into a question that the loop can ask between two updates."""
    stop, handlers = torch.zeros(1), {}
    if threading.current_thread() is threading.main_thread():
        for number in (signal.SIGINT, signal.SIGTERM):
            handlers[number] = signal.signal(number, lambda *_: stop.fill_(1))

    def asked_to_stop() -> bool:
        votes = stop.clone()
        if dist.is_initialized():  # all processes must stop at the same step
            dist.all_reduce(votes)
        return bool(votes)

    try:
        yield asked_to_stop
    finally:
        for number, handler in handlers.items():
            signal.signal(number, handler)


def say(text: str) -> None:
    """Print from the first process only, whatever the terminal's encoding."""
    if world()[0] == 0:
        encoding = sys.stdout.encoding or "utf-8"
        print(text.encode(encoding, "backslashreplace").decode(encoding), flush=True)


# The command line --------------------------------------------------------------------------------


def new_run(task: Task, args: argparse.Namespace) -> Run:
    """The run that the flags describe, at step 0. A flag that was typed beats the preset."""
    preset, wanted = task.preset(args.preset), typed(Architecture, args)
    sizes = {f.name: preset.pop(f.name, f.default) for f in Architecture.flags()}
    recipe = Recipe(**preset | typed(Recipe, args))
    if max(recipe.batch_size, recipe.eval_size) * task.shape[2] * max(task.shape[:2]) > MAX_NUMBERS:
        raise UserError(f"the limit is {MAX_NUMBERS:,} numbers: lower --eval-size or --batch-size")
    if args.init:
        return fine_tune(read(args.init), task, recipe, wanted)
    architecture = Architecture(**sizes | wanted)
    if architecture.arch == "onehot" and wanted.keys() & {"width", "nearby"}:
        raise UserError("a onehot model has no --width or --nearby: add --arch standard")
    torch.manual_seed(recipe.seed)
    return Run(Transformer(architecture.config(task)), task, recipe)


def fine_tune(source: Run, task: Task, recipe: Recipe, wanted: dict[str, Any]) -> Run:
    """The source's model, with a new task and recipe, and a fresh optimiser."""
    model = source.model
    if type(source.task) is not type(task):
        raise UserError(f"--init learned {source.task}, and cannot go on to {task}")
    check_fit(model.config, task)
    if change := difference(asdict(model.config), asdict(model.config) | wanted):
        raise UserError(f"--init fixes the model ({change}): drop that flag")
    flags = {f.name: getattr(task, f.name) for f in task.flags()}
    task = replace(source.task, **flags)  # keeps what is not a flag: the held-out split
    return Run(model, task, recipe, source=fingerprint(model))


def fingerprint(model: Transformer) -> str:
    weights = b"".join(weight.numpy().tobytes() for weight in model.state_dict().values())
    return hashlib.sha256(weights).hexdigest()[:16]


def default_folder(task: Task, args: argparse.Namespace) -> Path:
    """A name made of the flags that shape the run, such as runs/markov-n3-from-ckpt."""
    flags = typed(type(task), args) | typed(Architecture, args) | typed(Recipe, args)
    words = [value if isinstance(value, str) else f"{key}{value}" for key, value in flags.items()]
    if args.preset != "quick":
        words.append(args.preset)
    if args.init:
        words.append(f"from-{args.init.name.removesuffix('.pt')}")
    return Path("runs", re.sub(r"[^\w.-]", "_", "-".join([args.task, *words]))[:200])


def difference(old: Any, new: Any, name: str = "") -> str:
    """The first setting that differs between two runs, in words, or "" if none does."""
    if isinstance(old, dict):
        return next(filter(None, (difference(old[key], new[key], key) for key in old)), "")
    return "" if old == new else f"{name} is {old!r:.90} there and {new!r:.90} here"


def reopen(run: Run, out: Path, resume: bool) -> Run:
    """Whatever `out` already holds of this run. Nothing else is ever written over."""
    if not (out / "ckpt.pt").exists():
        if any((out / name).exists() for name in RUN_FILES):
            raise UserError(f"{out} has run files but no ckpt.pt: choose another --out")
        return run
    old = read(out)
    if change := difference(old.settings(), run.settings()):
        raise UserError(f"{out} holds another run ({change}): choose another --out")
    if not old.log:
        raise UserError(f"{out / 'ckpt.pt'} holds only weights: use --init, and another --out")
    if old.step < old.recipe.steps and not resume:
        raise UserError(f"{out} holds this run up to step {old.step}: add --resume to go on")
    return old


def check_save(run: Run, path: Path) -> None:
    """Refuse a --save that cannot be written, or would destroy something."""
    if path.is_dir():
        raise UserError(f"--save {path} is a folder: name a file")
    if path.exists():
        old = read(path)
        if old.log:
            raise UserError(f"--save {path} is a run's own checkpoint: name a new file")
        if change := difference(old.settings(), run.settings()):
            raise UserError(f"--save {path} holds another model ({change}): name a new file")
    path.parent.mkdir(parents=True, exist_ok=True)
    tempfile.TemporaryFile(dir=path.parent).close()


def plan(argv: list[str]) -> tuple[Task, argparse.Namespace]:
    """Read the flags: the task, and all the others."""
    parser = Parser("Train a transformer on an in-context learning task. Defaults are in [].")
    task = parser.read_task(argv)
    parser.add_choice("--preset", ["quick", "paper"], "our tuned recipe, or the paper's")
    parser.add_argument("--init", type=user_path, help="fine-tune this checkpoint or run folder")
    parser.add_argument("--out", type=user_path, help="the run folder [runs/, named by the flags]")
    parser.add_argument("--save", type=user_path, help="also write the final model to this file")
    parser.add_argument("--resume", action="store_true", help="go on, if this command was stopped")
    preset = task.preset(parser.peek(argv).preset)
    for settings in (Architecture, Recipe, Machine):
        parser.add_settings(settings, preset)
    args = parser.parse_args(argv)
    args.out = args.out or default_folder(task, args)
    if args.save:
        save, out = args.save.resolve(), args.out.resolve()
        if out.is_relative_to(save) or any(save.is_relative_to(out / name) for name in RUN_FILES):
            raise UserError(f"--save {args.save} is part of the run folder: name another file")
    return task, args


@script
def main(argv: list[str]) -> None:
    task, args = plan(argv)
    machine = Machine(**typed(Machine, args))
    device, out = set_up(machine), args.out
    run = reopen(new_run(task, args), out, args.resume)
    if args.save:
        check_save(run, args.save)
    if dist.is_torchelastic_launched():
        dist.init_process_group("cpu:gloo,cuda:nccl" if device.type == "cuda" else "gloo")
        atexit.register(dist.destroy_process_group)
    if run.recipe.batch_size % world()[1]:
        raise UserError(f"--batch-size must be a multiple of the {world()[1]} processes")

    size = sum(weight.numel() for weight in run.model.parameters())
    say(f"{task} on {device}: {size:,} parameters, run folder {out}")
    if run.log and run.step == run.recipe.steps:
        say("This run has already finished. For a new one, change --seed or --out.")
    else:
        say(f"Starting at step {run.step}. A long plateau before the loss drops is normal.")
    run.model.to(device)
    train(run, out, machine.compile)
    if args.save:
        check_save(run, args.save)  # again, as hours may have passed
        save(run, args.save)
        say(f"Saved the model as {args.save}.")
    plots = "nanoicl-plots" if "nanoicl-" in Path(sys.argv[0]).name else "python plots.py"
    say(f'Next, draw the curves: {plots} "{out}"')


if __name__ == "__main__":
    main()
