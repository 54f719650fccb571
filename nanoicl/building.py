"""Make a model from a Config and a seed, or make a model and a task fit each other."""

from dataclasses import asdict, replace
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
    cures = [*flags_to_restore(task, learned), "train a model on this task"]
    raise UserError(f"{needs}, but {has}: {', or '.join(cures)}")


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


def flags_to_restore(task: Task, learned: Task | None) -> list[str]:
    """Advice: those flags of the learned task that would change the new task's shape."""
    if learned is None or name_of(learned) != name_of(task):
        return []
    advice = []
    for key, value in cli.pick(asdict(learned), type(task)).items():
        settings = own_fields(task) | {key: value}
        try:
            restored = type(task)(**settings)
        except UserError:  # That value does not go with the other flags.
            continue
        if restored.shape != task.shape:
            advice.append(f"use its {cli.option(key)} {value}")
    return advice
