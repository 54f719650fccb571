"""Around the loop: open the folder, then evaluate, save, report and stop on request."""

import contextlib
import json
import math
import shlex
import time
from collections.abc import Callable, Iterator
from datetime import timedelta
from pathlib import Path
from typing import Any

from nanoicl import behaviour, checks, flags, folder, machine
from nanoicl.flags import UserError
from nanoicl.machine import say

SAVE_EVERY = 60  # seconds, however far apart the evaluations are


def open_run(
    run: Any, out: Path, save: Path | None, init: Any, resume: bool, overwrite: bool, exam: Any
) -> Any:
    """The run to train: this one, or what `out` holds of it. Refuses before changing anything."""
    if run.recipe.batch_size % machine.world()[1]:
        raise UserError(f"--batch-size must be a multiple of the {machine.world()[1]} processes")
    if save:
        folder.check_apart(out, save)
    if overwrite:
        folder.check_overwrite(out, save, init)
    else:
        run = folder.reopen(run, out, resume)
    last = run.rows[-1] if run.log else {}
    if last.get("step") == run.step and checks.repeatable(run.task):
        row = exam(run.task, run.recipe.eval_size, run.recipe.goal).row(run.model)
        row = {key: value for key, value in row.items() if key in last or key != "train_loss"}
        if not behaviour.same_row(last, row, run.recipe.eval_size):
            changed = f"the task or model.py now behaves otherwise than when {out} was trained"
            raise UserError(f"{changed}: {folder.AGAIN}")
    if save:
        folder.check_save(run, save, out if overwrite else None)
    if overwrite and folder.holds_a_run(out):
        behaviour.signature(run)  # if an edit has broken the code, fail while the old run stands
        machine.wait_for_all()
        folder.clear(out)
    return run


@contextlib.contextmanager
def keeping(run: Any, out: Path, network: Any, optimizer: Any, exam: Any) -> Iterator[Callable]:
    """Lock the folder, and give the loop one function to call after each update."""
    signature, few = (
        behaviour.signature(run),
        exam.test.x[: min(8, machine.slice_size(run.model, exam.test.x))],
    )
    began, saved = time.monotonic() - run.seconds, run.seconds
    unsaved: list[str] = []  # rows of the log
    asked_to_stop = None

    def verify_shortcuts() -> None:
        if not network.shortcuts.verify(few, exam.test.at):
            say(f"From step {run.step}, model.py is trained as written: the shortcuts differ.")

    def record(must_save: bool) -> None:
        nonlocal saved
        row = exam.row(run.model) if run.evaluation_due else {}
        check_finite(run, out, exam.test, row)
        if row:
            verify_shortcuts()
            unsaved.append(log_line(run, row))
            run.reached += bool(run.recipe.goal) and not shortfall(run, row)
        # A save costs as much as the log is long, so it waits until the log has grown by 1%.
        if must_save or run.finished or 100 * sum(map(len, unsaved)) >= len(run.log):
            run.log, run.moments = run.log + "".join(unsaved), optimizer.moments()
            unsaved.clear()
            folder.save(run, out / "ckpt.pt", True, signature)
            folder.write_copies(run, out, signature)
            saved = run.seconds
        if row or not run.snapshot_due:
            reference = {key: row.pop(key) for key in ("chance_loss", "ideal_loss") if key in row}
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
        folder.locked(out),
        machine.in_mode(run.model, training=True),
        contextlib.ExitStack() as stack,
    ):
        stack.enter_context(machine.seeded(run.recipe.seed))
        if run.log:
            verify_shortcuts()
            folder.write_copies(run, out, signature)
        else:
            record(must_save=True)
        with optimizer.swapped():  # between updates, run.model holds the weights that they move
            yield after_update


def shortfall(run: Any, row: dict[str, Any]) -> str:
    """In words, where an evaluation misses the goal. A loss must be low, and all else high."""
    for name, wanted in run.recipe.goal.items():
        value = row[f"train_{name}"]
        if value > wanted if "loss" in name or name == "kl" else value < wanted:
            return f"{name} is {value:.3f} on the training split, and the goal is {wanted:g}"
    return ""


def check_finite(run: Any, out: Path, test: Any, row: dict[str, Any]) -> None:
    """A model that has diverged is never saved. Finite weights can still overflow."""
    few = test.x[: min(64, machine.slice_size(run.model, test.x))]
    value = row["loss"] if row else behaviour.outputs(run.model, few, test.at).sum()
    if not (math.isfinite(value) and folder.is_finite(run.model)):
        if run.step == 0:
            raise UserError("the loss is not finite before any training: check `loss` and model.py")
        raise UserError(f"diverged by step {run.step}: lower --lr. {out} has the last good save")


def log_line(run: Any, row: dict[str, Any]) -> str:
    clock = dict(step=run.step, sequences=run.step * run.recipe.batch_size, seconds=run.seconds)
    return json.dumps(clock | row) + "\n"


def progress(run: Any, metrics: dict[str, Any], reference: dict[str, float]) -> str:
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


def announce(run: Any, out: Path) -> None:
    size = sum(weight.numel() for weight in run.model.parameters())
    say(f"{run.task} on {run.model.unembed.device}: {size:,} parameters, run folder {out}")
    if run.log and run.finished:
        say("This run has already finished. For a new one, change --seed or add --overwrite.")
    else:
        say(f"Starting at step {run.step}. A long plateau before the loss drops is normal.")
        if run.recipe.stop_at_goal:
            say(
                f"It stops at {run.recipe.train_goal} on the training split, so the ETA is a bound."
            )


def finish(run: Any, save: Path | None, overwrite: bool, preset: str, typed: dict) -> None:
    """Write the --save file, and say how to go on if the goal has not been reached."""
    if save:
        if not overwrite:
            folder.check_save(run, save)  # again, as hours may have passed
        folder.save(run, save)
        say(f"Saved the model as {save}.")
    if run.recipe.goal and not run.reached:
        given = {"task": type(run.task).__name__.lower()} | flags.changed(run.task) | typed
        given |= {"preset": preset} if preset != "quick" else {}
        given |= dict(init=run.path, out=f"{run.path}-more")
        given.pop("steps", None)
        given["seed"] = (run.recipe.seed + 1) % 2**32  # for new batches
        words = [str(word) for key, value in given.items() for word in (flags.option(key), value)]
        say(f"The run has ended short: {shortfall(run, run.rows[-1])}. To take it further:")
        say(f"  {flags.command('train')} {shlex.join(words)}")
