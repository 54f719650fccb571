"""Names that an earlier release offered, and that the lessons no longer hold. Nothing here is new.

`NAMES` lists them by the lesson in which they are still found. Those that have only moved are
imported. Those that the lessons have no use for are defined here, as they were released.
"""

import argparse
import sys
from collections import defaultdict
from collections.abc import Callable
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any, NoReturn

import torch
from torch import Tensor

import model
import probe
import train
from nanoicl import checks, flags, folder, keeper, logs, machine, muon
from nanoicl.flags import Settings, UserError, assignments, flag, option
from nanoicl.logs import Log
from tasks import Array, Batch, Task
from train import Recipe, Run

# The releases whose checkpoints do not say which defaults they relied on had these, in their quick
# presets. Later checkpoints do say, so this table is complete.
_ALL: dict[str, Any] = dict(preset="quick", layers=2, heads=2, width=64, mlp=4, init_scale=1.0)
_ALL |= dict(nearby=0.0, smear=False, qk_norm=0.0, squared_relu=False, batch_size=64, clip=0.0)
_ALL |= dict(optimizer="adamw", schedule="cosine", weight_decay=0.0, labels="soft", steps=12_000)
_ALL |= dict(eval_every=250, eval_size=2000, zero_init=False, weight_average=0.0, train_goal="")
_ALL |= dict(mixed_precision=False, stop_at_goal=False)
FIRST_MODEXP = _ALL | dict(layers=4, width=96, mlp=2, init_scale=1.7, nearby=2.0, batch_size=48)
FIRST_MODEXP |= dict(optimizer="muon", lr=2e-3, weight_decay=0.02, schedule="hold", eval_every=500)
_MODEXP = _ALL | dict(layers=3, width=96, mlp=3, init_scale=1.7, smear=True, qk_norm=2.0, lr=3e-3)
_MODEXP |= dict(squared_relu=True, optimizer="normuon", weight_decay=0.01, schedule="constant")
_MODEXP |= dict(zero_init=True, weight_average=0.99, mixed_precision=True, eval_size=1000)
_MODEXP |= dict(steps=20_000, train_goal="zero_shot=0.999", stop_at_goal=True)
_MARKOV = _ALL | dict(mlp=0, eval_size=4000, lr=3e-3, weight_decay=0.02, init_scale=2.0)
_QUICK = dict(
    Markov=[_MARKOV | dict(heads=heads) for heads in range(2, 9)],
    Regression=[_ALL | dict(heads=1, mlp=1, eval_size=8000, lr=2e-3, clip=1.0)],
    Modexp=[
        _MODEXP,
        _MODEXP | dict(train_goal="last_shot=0.999", stop_at_goal=False),
        FIRST_MODEXP,
    ],
)


def defaults(run: Run) -> list[dict[str, Any]]:
    """The defaults under which such a release may have begun this run."""
    task: Any = run.task
    base: Any = next((cls for cls in type(task).__mro__ if cls.__name__ in _QUICK), None)
    if base is None:
        return []
    ours, theirs, tables = base.preset(task, "quick"), task.preset("quick"), _QUICK[base.__name__]
    if base.__name__ == "Markov":
        tables = [tables[max(0, task.n - 3)]]
    elif base.__name__ == "Modexp":
        tables = [tables[task.m == 0], FIRST_MODEXP]
    return [{k: v for k, v in table.items() if ours.get(k) == theirs.get(k)} for table in tables]


class Together(muon.Together):
    """Its `step` also moves the average of the weights."""

    def step(self, lr: float) -> None:
        super().step(lr)
        if self.run and self.weights:
            self.average_weights(max(1 - self.run.recipe.weight_average, 1 / (self.run.step + 1)))


def per_head(x: Tensor, weight: Tensor) -> Tensor:
    """(B, T, D) times each head's matrix (H, D, E), to (B, H, T, E)."""
    return torch.einsum("btd,hde->bhte", x, weight)


def typed(cls: type[Settings], args: argparse.Namespace) -> dict[str, Any]:
    """Those of a class's flags that are on the command line."""
    return flags.chosen(vars(args), cls)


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

    def config(self, task: Task) -> model.Config:
        d_in, d_out, positions = task.shape
        config = model.Config(d_in=d_in, d_out=d_out, positions=positions, **asdict(self))
        checks.check_model(config)
        return config


def update(run: Run, network: Any, optimizers: list[torch.optim.Optimizer], batch: Batch) -> None:
    """One optimiser step."""
    run.model.zero_grad()
    size = machine.slice_size(run.model, batch.x)
    for x, y in zip(batch.x.split(size), batch.y.split(size), strict=True):
        losses = run.task.loss(network(x, batch.at), y)
        ((losses * batch.weights).sum() / len(batch.x)).backward()
    if run.recipe.clip:
        torch.nn.utils.clip_grad_norm_(run.model.parameters(), run.recipe.clip)
    muon.Together(optimizers).step(run.recipe.rate(run.step))


def wrap(model: torch.nn.Module, compile: bool) -> Any:
    """The model, perhaps compiled or in several processes."""
    if machine.in_group():
        model = torch.nn.parallel.DistributedDataParallel(model)
    return torch.compile(model, dynamic=False) if compile else model


def record(run: Run, out: Path, test: Batch, reference: dict[str, float]) -> None:
    """Evaluate if that is due, save, and report."""
    metrics = train.evaluate(run.model, run.task, test) if run.evaluation_due else {}
    keeper.check_finite(run, out, test, metrics)
    if metrics:
        run.log += keeper.log_line(run, metrics | reference)
    folder.save(run, out / "ckpt.pt", resumable=True)
    folder.write_copies(run, out)
    if metrics or not run.snapshot_due:
        machine.say(keeper.progress(run, metrics, reference))


def plan(argv: list[str]) -> tuple[Task, argparse.Namespace]:
    """Read the flags: the task, and all the others."""
    task, args = train._parse(argv)
    if args.save:
        folder.check_apart(args.out, args.save)
    return task, args


def new_run(task: Task, args: argparse.Namespace) -> Run:
    """The run that the flags describe, at step 0."""
    given = flags.chosen(vars(args), model.Config, Recipe)
    sizes, recipe = flags.keywords(given, model.Config, Recipe)

    def under(task: Task, kept: dict[str, Any]) -> Run:
        return train._start(
            task, train._defaults(task, args.preset) | kept, args.init, sizes, recipe
        )

    run = train.start(task, args.preset, args.init, **given)
    return keeper.as_begun(run, under, args.out, args.save)


def fine_tune(source: Run, task: Task, recipe: Recipe, wanted: dict[str, Any]) -> Run:
    """The source's model, with a new task and recipe, and a fresh optimiser."""
    run = train.start(task, "quick", source, **asdict(recipe), **wanted)
    run.model, run.recipe = source.model, recipe
    return run


def default_folder(task: Task, args: argparse.Namespace) -> Path:
    """A name made of the flags that shape the run, such as runs/markov-n3-from-ckpt."""
    shaping = flags.chosen(vars(args), type(task), model.Config, Recipe)
    return folder.default_name(task, shaping, args.preset, args.init)


def probe_score(features: Array, labels: Array, guess: bool = False) -> float:
    """Fit on 80% and score on the rest: accuracy for classes, R^2 for real numbers."""
    return float(probe.linear_probe(features, labels, len(labels) * 4 // 5, guess).mean())


class Arm:
    """One side of a comparison: some settings, on top of the flags that all sides share."""

    def __init__(self, text: str, flags: list[str]):
        own = [f"{option(name)}={value}" for name, value in assignments(text).items()]
        self.text, self.flags = text, [*flags, *own]
        if taken := {word.split("=")[0] for word in self.flags} & {"--seed", "--init", "--save"}:
            raise UserError(f"compare sets {min(taken)} itself: drop it, or use --seeds")
        self.task, args = plan(self.flags)
        run = new_run(self.task, args)
        self.name, self.steps = args.out.name, run.recipe.steps
        self.config = asdict(run.model.config)

    def train(self, folder: Path, seeds: list[int], source: "Arm | None" = None) -> list[Log]:
        """Train every seed that has not finished, from the same seed of the source if any."""
        name, found = f"{self.name}-from-{source.name}" if source else self.name, []
        for seed in seeds:
            out = folder / f"{name}-seed{seed}"
            init = [f"--init={folder / source.name}-seed{seed}"] if source else []
            train.main([*self.flags, *init, f"--seed={seed}", f"--out={out}", "--resume"])
            found.append(logs.read_log(out))
        return found


def by_name(paths: list[Path], read: Callable[[Path], Any]) -> dict[str, list]:
    """Read each path, and put together those whose names differ only in "seed3" and so on."""
    groups = defaultdict(list)
    for name, path in zip(logs.line_names(paths), paths, strict=True):
        groups[name].append(read(path))
    return groups


class Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        sys.exit(f"error: {message}")


def _from(module: Any, names: str) -> dict[str, Any]:
    return {name: getattr(module, name) for name in names.split()}


_here = sys.modules[__name__]
NAMES: dict[str, dict[str, Any]] = dict(
    model=_from(_here, "per_head"),
    tasks=_from(flags, "option convert user_path") | _from(_here, "typed"),
    train=_from(flags, "TASKS Parser script")
    | _from(_here, "typed Architecture update wrap record plan new_run fine_tune default_folder")
    | _from(checks, "MAX_PARAMETERS MAX_NUMBERS matching check_fit difference")
    | _from(folder, "FORMAT RUN_FILES write_copies locked write save is_finite fingerprint")
    | _from(folder, "reopen check_save")
    | _from(keeper, "SAVE_EVERY progress")
    | _from(machine, "Machine set_up slice_size world stop_requests say")
    | _from(muon, "Muon orthogonalise")
    | _from(_here, "Together"),
    probe=_from(flags, "Parser script user_path") | _from(_here, "probe_score"),
    transfer=_from(flags, "Parser option script") | _from(_here, "Arm"),
    plots=_from(logs, "NOT_METRICS line_names") | _from(_here, "by_name Parser"),
)
