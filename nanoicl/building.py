"""Make a model from a Config and a seed, or make a model and a task fit each other."""

from dataclasses import replace
from typing import Any

from model import Config, Transformer
from nanoicl import checks, cli, machine
from nanoicl.cli import UserError
from tasks import Task, name_of, own_fields


def untrained(config: Config, seed: int = 0) -> Transformer:
    checks.check_size(config)
    with machine.seeded(seed):
        return Transformer(config)


def fitted(model: Transformer, task: Task, learned: Task | None = None) -> Transformer:
    """The model, if it can read this task. `learned` is its own task, for the sake of advice."""
    config = model.config
    d_in, d_out, positions = task.shape
    if config.d_in == d_in and config.d_out == d_out:
        if config.positions >= positions:
            return model
        if config.standard:
            return lengthened(model, positions)
    needs = f"{task} needs (inputs, outputs, positions) {task.shape}"
    has = f"the model has {config.d_in, config.d_out, config.positions}"
    if learned is not None and name_of(learned) == name_of(task):
        for key, value in own_fields(learned).items():
            if value != getattr(task, key):
                has += f", and had {cli.option(key)} {value}"
    raise UserError(f"{needs}, but {has}: keep its sizes, or train a model on this task")


def following(task: Any, learned: Any) -> Task:
    """The task, for a model that has learned another. If both hold out pairs, those must agree."""
    if hasattr(task, "after") and hasattr(learned, "after"):
        return task.after(learned)
    return task


def lengthened(model: Transformer, positions: int) -> Transformer:
    """Sinusoids go on for ever, so the same weights can read a longer sequence."""
    longer = untrained(replace(model.config, positions=positions))
    longer.load_state_dict(model.state_dict())
    longer.train(model.training)
    return longer.to(machine.device_of(model))
