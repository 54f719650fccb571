"""From a task and some settings to a run at step 0, or to a refusal."""

import copy
import json
import math
import os
from dataclasses import asdict, dataclass, fields, replace
from typing import Any

from model import Config, Misfit, Transformer, zero_block_outputs
from nanoicl import checks, cli, logs, machine, store
from nanoicl.building import fitted, following, untrained
from nanoicl.checkpoint import read
from nanoicl.cli import UserError
from nanoicl.machine import Machine
from nanoicl.recipe import Recipe
from nanoicl.run import Run, held_out
from tasks import Task, name_of, own_fields

Source = Run | Transformer | str | os.PathLike  # weights to fine-tune
Init = Source | Config | None  # A Config or None means random weights.


@dataclass
class Request:
    """The run that a command or a call of fit asks for."""

    task: Task
    typed: dict[str, Any]  # the settings that it gave, as typed_settings returns them
    init: Init = None
    anyway: bool = False
    task_flags: list[str] | None = None  # those that a command line typed, of the task's settings

    def start(self) -> Run:
        return start(self.task, init=self.init, anyway=self.anyway, **self.typed)

    def folder_name(self) -> str:
        named = cli.changed(self.task) if self.task_flags is None else self.task_flags
        flags = {key: value for key, value in own_fields(self.task).items() if key in named}
        flags |= self.typed
        if flags.get("preset") == "quick":
            del flags["preset"]
        source = self.init.path if isinstance(self.init, Run) else self.init
        return store.folder_name(name_of(self.task), flags, source)


def typed_settings(settings: dict[str, Any]) -> dict[str, Any]:
    """Those of fit's keywords that shape a run, checked."""
    flags = {key: value for key, value in settings.items() if key != "preset"}
    flags = cli.pick_all(flags, Config, Recipe, Machine)
    typed = cli.pick(flags, Config, Recipe)
    for key in ("arch", "preset"):
        if key in settings:
            typed[key] = str(settings[key]).lower()
    return typed


def start(
    task: Task, preset: str = "quick", init: Init = None, anyway: bool = False, **typed: Any
) -> Run:
    """A run at step 0. What is typed beats the task's preset, which beats the defaults."""
    other_flags = fields(Config) + fields(Recipe) + fields(Machine)
    checks.check_task(task, taken=[flag.name for flag in other_flags])
    settings = defaults(task, preset)
    if "steps" in typed:  # Whoever names a number of updates wants them all.
        settings["stop_at_goal"] = False
    settings = cli.pick_all(settings | typed, Config, Recipe)
    if preset == "paper" and task.preset("paper") == task.preset("quick"):
        raise UserError(f"{type(task).__name__} has no paper preset: drop --preset paper")
    recipe = Recipe(**cli.pick(settings, Recipe))

    if init is None:
        config = new_config(task, settings)
        if "width" not in typed:
            config = with_whole_heads(config)
        run = from_scratch(config, task, recipe)
    elif isinstance(init, Config):
        run = from_scratch(init, task, recipe)
    else:
        run = fine_tune(init, task, recipe, anyway)
    run.preset = preset
    checks.check_storable("Config", run.settings()["model"])
    check_flags(run, typed)
    check_numbers_are_sound(run, anyway)
    return run


def defaults(task: Task, preset: str) -> dict[str, Any]:
    if preset not in ("quick", "paper"):
        raise UserError(f"--preset must be quick or paper, not {preset!r}")
    return dict(width=64, mlp=4) | task.preset(preset)


def new_config(task: Task, settings: dict[str, Any]) -> Config:
    d_in, d_out, positions = map(int, task.shape)
    sizes = cli.pick(settings, Config)
    with cli.advice("", Misfit):
        return Config(d_in=d_in, d_out=d_out, positions=positions, **sizes)


def with_whole_heads(config: Config) -> Config:
    """Widen a standard model, if need be, until its heads divide its width."""
    if not config.standard or config.heads < 1:
        return config
    return replace(config, width=math.ceil(config.width / config.heads) * config.heads)


def from_scratch(config: Config, task: Task, recipe: Recipe) -> Run:
    model = untrained(config, recipe.seed)
    if recipe.zero_init:
        zero_block_outputs(model)
    return Run(fitted(model, task), task, recipe)


def fine_tune(init: Source, task: Task, recipe: Recipe, anyway: bool) -> Run:
    """The source's weights, with a new task and recipe and a fresh optimiser."""
    model, old = source_of(init, anyway)
    source = store.weights_hash(model.state_dict())
    if old is None:
        return Run(fitted(model, task), task, recipe, source)
    model = fitted(model, task, old.task)
    return Run(model, following(task, old.task), recipe, source, lineage(old))


def source_of(init: Source, anyway: bool) -> tuple[Transformer, Run | None]:
    """A copy of the model to fine-tune, and its run if it has one."""
    if isinstance(init, str | os.PathLike):
        init = read(init, anyway)
    if isinstance(init, Run):
        return copy.deepcopy(init.model).cpu(), init
    return copy.deepcopy(init).cpu(), None


def made_from(run: Run, model: Transformer, task: Task, **how: Any) -> Run:
    """A model that was put together from a run's weights, with no training. `how` says how."""
    source = store.weights_hash(run.model.state_dict())
    return Run(model, task, run.recipe, source, lineage(run) | how)


def lineage(source: Run) -> dict[str, Any]:
    """The `origin` of a run that starts from this one."""
    origin = source.flat()
    del origin["seed"]
    for key, value in source.origin.items():
        if key != logs.EARLIER:
            origin[f"from {key}"] = value
    origin[logs.EARLIER] = None if math.isnan(source.updates) else source.updates
    if not source.finished:
        origin["step"] = source.step
    return json.loads(json.dumps(origin))  # Tuples become lists, as they will in config.json.


# Refusals ----------------------------------------------------------------------------------------


def check_flags(run: Run, typed: dict[str, Any]) -> None:
    """Refuse a run that would ignore a flag."""
    config = run.model.config
    with cli.advice("--init fixes the model, so drop that flag", UserError):
        require_same(asdict(config), cli.pick(typed, Config))
    for name in ("qk_norm", "smear", "width"):
        if name in typed and not config.standard:
            raise UserError(f"a onehot model has no {cli.option(name)}: add --arch standard")
    if typed.get("squared_relu") and not config.mlp:
        raise UserError("--squared-relu changes the MLP, and this model has none: add --mlp 4")
    weights = dict(run.model.named_parameters())
    frozen = checks.matching(run.recipe.freeze, weights)
    if all(name in frozen or not weight.requires_grad for name, weight in weights.items()):
        raise UserError("--freeze leaves nothing to train")
    _, processes = machine.world()
    if run.recipe.batch_size % processes:
        raise UserError(f"--batch-size must be a multiple of the {processes} processes")


def check_numbers_are_sound(run: Run, anyway: bool) -> None:
    """Refuse a run that is too large, or whose numbers would mean nothing."""
    d_in, d_out, positions = run.task.shape
    per_sequence = positions * max(d_in, d_out)
    checks.check_numbers(run.recipe.batch_size * per_sequence, "--batch-size")
    checks.check_numbers(run.recipe.eval_size * per_sequence, "--eval-size")
    checks.check_ideal(run.task, held_out(run.task, max(run.recipe.eval_size, 100)))
    if not anyway:
        few = held_out(run.task, 4, "train")
        checks.check_answers(run.model, few.x, few.at)


def require_same(stored: dict[str, Any], asked: dict[str, Any]) -> None:
    for key, value in asked.items():
        there = stored.get(key)
        if there == value:
            continue
        if key == "init":
            raise UserError("it began from other weights than --init gives")
        raise UserError(f"{cli.option(key)} is {there!r:.60} there, and {value!r:.60} here")
