"""Around the loop: open the folder, then evaluate, save, report and stop on request."""

from __future__ import annotations

import contextlib
import importlib
import json
import math
import sys
import time
from collections.abc import Callable, Iterator
from dataclasses import replace
from datetime import timedelta
from pathlib import Path
from typing import TYPE_CHECKING, Any

from nanoicl import behaviour, checks, flags, folder, machine
from nanoicl.flags import UserError
from nanoicl.machine import say

if TYPE_CHECKING:
    from nanoicl.muon import Together
    from tasks import Batch
    from train import Exam, Run

SAVE_EVERY = 60  # seconds, however far apart the evaluations are
UNLESS_STOPPED = "unless stopped"  # the `overwrite` of --overwrite --resume
OPEN: list[Path] = []  # the folders that `opening` has locked


def as_begun(run: Run, start: Callable, out: Path, save: Path | None) -> Run:
    """`run`, unless the same command made another under defaults that have changed since.

    start(task, defaults) is this command's run. A checkpoint keeps the defaults that it relied on.
    """
    path = out if (out / "ckpt.pt").is_file() else save
    if not (path and folder.checkpoint_of(path).is_file()):
        return run
    with folder.reading(path) as data:
        stored = folder.stored_settings(data, run)
    if not checks.difference(stored, run.settings()):
        return run
    known = data.get("defaults")
    for then in [known] if known else importlib.import_module("nanoicl.released").defaults(run):
        kept = {key: then[key] for key, now in run.defaults.items() if then.get(key, now) != now}
        with contextlib.suppress(UserError):  # if this command does not go with those defaults
            task = replace(run.task, **flags.chosen(kept, type(run.task)))
            old = start(task, kept)
            if "preset" not in kept and not checks.difference(stored, old.settings()):
                words = ", ".join(f"{key}={value}" for key, value in kept.items())
                say(f"{path} keeps the defaults that it was begun under: {words}.")
                return replace(old, code=run.code, defaults=run.defaults | then)
    return run


@contextlib.contextmanager
def opening(
    run: Run, start: Callable, out: Path, save: Path | None, init: Any, resume: bool, overwrite: Any
) -> Iterator[Run]:
    """Lock `out`, and give the run to train: this one, or what `out` holds of it. Then save it."""
    if run.recipe.batch_size % machine.world()[1]:
        raise UserError(f"--batch-size must be a multiple of the {machine.world()[1]} processes")
    if save:
        folder.check_apart(out, save)
    with folder.locked(out), contextlib.ExitStack() as stack:
        afresh = bool(overwrite)
        if overwrite == UNLESS_STOPPED:
            with contextlib.suppress(UserError):
                old = folder.reopen(as_begun(run, start, out, None), out, True)
                run, afresh = (old, False) if old.log and not old.finished else (run, True)
        elif not overwrite:
            run = folder.reopen(as_begun(run, start, out, save), out, resume)
        if overwrite:
            folder.check_overwrite(out, save, init)
        # An --overwrite that was stopped may still replace the file of the run that it set aside.
        spare = save and not run.finished and folder.same_weights(save, out / folder.PREVIOUS)
        if save:
            folder.check_save(run, save, out if overwrite or spare else None)
        if afresh and folder.holds_a_run(out):
            behaviour.signature(run)  # if an edit has broken the code, fail while the run stands
            machine.wait_for_all()
            if machine.world()[0] == 0:
                folder.set_aside(out)
            say(f"The earlier run is kept in {out / folder.PREVIOUS}, until the next --overwrite.")
        OPEN.append(out)
        stack.callback(OPEN.remove, out)
        held = save.read_bytes() if save and save.exists() else None
        trainable = {weight: weight.requires_grad for weight in run.model.parameters()}
        yield run
        for weight, before in trainable.items():  # --freeze holds for this run only
            weight.requires_grad_(before)
        run.model.cpu().eval()
        run.path = out
        if save:
            if save.exists() and save.read_bytes() != held:  # hours may have passed
                folder.check_save(run, save)
            folder.save(run, save, log=True)
            say(f"Saved the model as {save}.")


@contextlib.contextmanager
def keeping(run: Run, out: Path, optimizer: Together, exam: Exam) -> Iterator[Callable]:
    """Give the loop one function to call after each update."""
    signature = behaviour.signature(run)
    began, saved = time.monotonic() - run.seconds, run.seconds
    unsaved: list[str] = []  # rows of the log
    asked_to_stop = None

    def record(must_save: bool) -> None:
        nonlocal saved
        row = exam.take(run) if run.evaluation_due else {}
        check_finite(run, out, exam.test, row)
        if row:
            unsaved.append(log_line(run, row))
        # A save costs as much as the log is long, so it waits until the log has grown by 1%.
        if must_save or run.finished or 100 * sum(map(len, unsaved)) >= len(run.log):
            run.log, run.moments = run.log + "".join(unsaved), optimizer.moments()
            unsaved.clear()
            folder.save(run, out / "ckpt.pt", True, signature)
            folder.write_copies(run, out, signature)
            saved = run.seconds
        if row or not run.snapshot_due:
            reference: dict = {
                key: row.pop(key) for key in ("chance_loss", "ideal_loss") if key in row
            }
            say(progress(run, row, reference))

    def after_update() -> None:
        nonlocal asked_to_stop
        # Until the first update is done there is nothing to lose, and Ctrl-C acts at once.
        asked_to_stop = asked_to_stop or stack.enter_context(machine.stop_requests())
        run.seconds = round(time.monotonic() - began, 2)
        stopping = asked_to_stop()
        must_save = stopping or run.snapshot_due or run.seconds > saved + SAVE_EVERY
        if must_save or run.evaluation_due:
            with optimizer.swapped():
                record(must_save)
        if stopping and not run.finished:
            raise UserError(f"stopped and saved at step {run.step}: add --resume to go on")

    with (
        contextlib.nullcontext() if out in OPEN else folder.locked(out),
        machine.in_mode(run.model, training=True),
        machine.seeded(run.recipe.seed),
        contextlib.ExitStack() as stack,
    ):
        if run.log:
            folder.write_copies(run, out, signature)
        else:
            checks.warn_if_not_causal(run.model, exam.test.x)
            record(must_save=True)
        with optimizer.swapped():  # between updates, run.model holds the weights that they move
            yield after_update


def check_finite(run: Run, out: Path, test: Batch, row: dict[str, Any]) -> None:
    """A model that has diverged is never saved. Finite weights can still overflow."""
    few = test.x[: min(64, machine.slice_size(run.model, test.x))]
    value = row["loss"] if row else behaviour.outputs(run.model, few, test.at).sum()
    if not (math.isfinite(value) and folder.is_finite(run.model)):
        if run.step == 0:
            raise UserError("the loss is not finite before any training: check `loss` and model.py")
        raise UserError(f"diverged by step {run.step}: lower --lr. {out} has the last good save")


def log_line(run: Run, row: dict[str, Any]) -> str:
    clock = dict(step=run.step, sequences=run.step * run.recipe.batch_size, seconds=run.seconds)
    return json.dumps(clock | row) + "\n"


def progress(run: Run, metrics: dict[str, Any], reference: dict[str, float]) -> str:
    left = run.seconds * (run.recipe.steps - run.step) / max(run.step, 1)
    eta = timedelta(seconds=round(left)) if run.step else "-:--:--"
    words = [
        f"{name} {value:.3f}"
        for name, value in metrics.items()
        if isinstance(value, float) and not (name == "train_loss" and value == metrics["loss"])
    ]
    if words:  # the loss comes first
        bounds = [f"{name.removesuffix('_loss')} {value:.3f}" for name, value in reference.items()]
        words[0] += f" ({', '.join(bounds)})"
    return "  ".join(
        [f"step {run.step:>5}/{run.recipe.steps}", f"ETA {eta}", *(words or ["saved"])]
    )


def announce(run: Run, out: Path) -> None:
    size = sum(weight.numel() for weight in run.model.parameters())
    say(f"{run.task} on {machine.device_of(run.model)}: {size:,} parameters, run folder {out}")
    if run.log and run.finished:
        if "mixed" not in run.code.values():  # or there has been a warning instead
            say("This run has already finished. For a new one, change --seed or add --overwrite.")
    else:
        say(f"Starting at step {run.step}. A long plateau before the loss drops is normal.")
        if run.recipe.stop_at_goal:
            say(
                f"It stops at {run.recipe.train_goal} on the training split, so the ETA is a bound."
            )


def advise(run: Run, preset: str, typed: dict) -> None:
    """If the last evaluation misses the goal, say how to go on."""
    for name in run.recipe.missed(last := run.rows[-1])[:1]:
        given = {"task": type(run.task).__name__.lower()} | flags.changed(run.task) | typed
        module = sys.modules.get(type(run.task).__module__)
        if module and module.__name__ not in ("tasks", "__main__") and module.__file__:
            given["import"] = Path(module.__file__)
        given |= {"preset": preset} if preset != "quick" else {}
        given |= dict(init=run.path, out=Path(f"{run.path}-more"))
        given.pop("steps", None)
        given["seed"] = (run.recipe.seed + 1) % 2**32  # for new batches
        words = [f"{flags.option(key)} {flags.quoted(value)}" for key, value in given.items()]
        found, wanted = last[f"train_{name}"], run.recipe.goal[name]
        short = f"{name} is {found:.3f} on the training split, and the goal is {wanted:g}"
        say(f"The run has ended short: {short}. To take it further:")
        say(f"  {flags.command('train')} {' '.join(words)}")
