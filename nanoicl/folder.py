"""Checkpoints and run folders: whole-file writes, safe reads, locks, and no silent overwriting.

A `run` here is a train.Run. docs/runs.md gives the formats.
"""

import contextlib
import copy
import hashlib
import io
import json
import os
import re
import sys
import tempfile
import time
import zipfile
from collections.abc import Iterator, Mapping
from dataclasses import fields, replace
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from nanoicl import behaviour, logs
from nanoicl.checks import difference
from nanoicl.flags import UserError, user_path, warn
from nanoicl.machine import world

FORMAT = 1
RUN_FILES = ("ckpt.pt", "config.json", "log.jsonl", "snapshots")
AGAIN = "add --overwrite to start it again, or choose another --out"


# Writing -----------------------------------------------------------------------------------------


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


def save(run: Any, path: Path, resumable: bool = False, signature: dict | None = None) -> None:
    """Write a run's model and settings, and if it is to be `resumable` its log and moments."""

    def on_cpu(tensors: dict[str, Tensor]) -> dict[str, Tensor]:
        return {name: tensor.cpu() for name, tensor in tensors.items()}

    data = dict(format=FORMAT, model=on_cpu(run.model.state_dict()), config=run.settings())
    data |= dict(step=run.step, origin=run.origin, reached=run.reached)
    data["witness"] = behaviour.witness(run, signature or behaviour.signature(run))
    if resumable:
        moments = [{i: on_cpu(state) for i, state in states.items()} for states in run.moments]
        data["resume"] = dict(seconds=run.seconds, log=run.log, moments=moments)
    torch.save(data, buffer := io.BytesIO())
    write(user_path(path), buffer.getvalue())


def write_copies(run: Any, out: Path, signature: dict | None = None) -> None:
    """ckpt.pt is the run. The other files are copies of its parts, and can be made again."""
    signature = signature or behaviour.signature(run)
    config = {"format": FORMAT} | run.settings() | dict(origin=run.origin, signature=signature)
    config["finished"] = run.finished
    write(out / "config.json", json.dumps(config).encode())
    write(out / "log.jsonl", run.log.encode())
    if run.snapshot_due:
        save(run, out / "snapshots" / f"step-{run.step:07}.pt", signature=signature)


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


# Reading -----------------------------------------------------------------------------------------


def checkpoint_of(path: str | os.PathLike) -> Path:
    path = user_path(path)
    return path / "ckpt.pt" if path.is_dir() else path


@contextlib.contextmanager
def reading(path: str | os.PathLike) -> Iterator[dict[str, Any]]:
    """The one reader. Whatever goes wrong with the contents becomes one line about the file."""
    path = checkpoint_of(path)
    if not path.is_file():
        make = f"python train.py --task markov --n 2 --save {path}"
        raise UserError(
            f"there is no {path}: make one, as in `{make}`, or use pretrained/markov-n2.pt"
        )
    try:
        file = io.BytesIO(path.read_bytes())
        if zipfile.ZipFile(file).testzip():  # torch itself does not verify the checksums
            raise ValueError("checksum")
        file.seek(0)
        data = dict(torch.load(file, map_location="cpu", weights_only=True))
        if data["format"] != FORMAT:
            raise UserError(f"its format is {data['format']} and ours is {FORMAT}: update nanoICL")
        yield data
    except Exception as error:
        known = isinstance(error, UserError | OSError)
        reason = error if known else "it is damaged, or not a checkpoint written by train.py"
        raise UserError(f"cannot use {path}: {reason}") from error


def restore(run: Any, data: dict[str, Any]) -> None:
    """Give a run the weights and the progress in a checkpoint."""
    ours, theirs = (
        {k: v.shape for k, v in w.items()} for w in (run.model.state_dict(), data["model"])
    )
    if odd := [name for name in ours | theirs if ours.get(name) != theirs.get(name)]:
        raise UserError(f"{odd[0]} does not fit: model.py has changed, or the file is damaged")
    run.model.load_state_dict(data["model"])
    if not is_finite(run.model):
        raise UserError("its weights are not finite")
    run.step, run.origin = int(data["step"]), run.origin or data.get("origin", {})
    run.reached = data.get("reached", 0)
    if resume := data.get("resume"):
        run.seconds, run.log, run.moments = resume["seconds"], resume["log"], resume["moments"]


def warn_if_changed(run: Any, data: dict[str, Any]) -> None:
    if code := behaviour.what_changed(run, data):
        warn(f"{code} now behaves otherwise than when {run.path} was trained")


def is_finite(model: Any) -> bool:
    return all(weight.isfinite().all() for weight in model.parameters())


def fingerprint(model: Any) -> str:
    weights = b"".join(weight.cpu().numpy().tobytes() for weight in model.state_dict().values())
    return hashlib.sha256(weights).hexdigest()[:16]


def card(run: Any) -> dict[str, Any]:
    """What logs.group needs to know of a run."""
    ended = dict(finished=run.finished, result=fingerprint(run.model))
    return run.settings() | dict(origin=run.origin, step=run.step) | ended


def lineage(source: Any) -> dict[str, Any]:
    """The `origin` of a run that starts from this one: the same for all its seeds."""
    stopped = {} if source.finished else {"step": source.step}
    return logs.settings_of(card(source)) | stopped


# Opening a folder to train in --------------------------------------------------------------------


def default_name(task: Any, flags: Mapping[str, Any], preset: str, init: Any = None) -> Path:
    """A name made of the flags that shape the run, such as runs/markov-n3-from-ckpt."""
    words = [value if isinstance(value, str) else f"{key}{value}" for key, value in flags.items()]
    words += [preset] * (preset != "quick")
    if init:
        words.append(f"from-{Path(init).name.removesuffix('.pt')}")
    return Path(
        "runs", re.sub(r"[^\w.-]", "_", "-".join([type(task).__name__.lower(), *words]))[:200]
    )


def stored_settings(data: dict[str, Any], run: Any) -> dict[str, Any]:
    """A checkpoint's settings. A field that is newer than the file had its default then."""
    stored = dict(data["config"])
    for part, now in dict(task=run.task, model=run.model.config, recipe=run.recipe).items():
        newer = [f for f in fields(now) if f.name not in stored[part]]
        made = {f.name: f.default_factory() for f in newer if callable(f.default_factory)}
        stored[part] = stored[part] | {f.name: f.default for f in newer} | made
    return stored


def reopen(run: Any, out: Path, resume: bool) -> Any:
    """Whatever `out` already holds of this run. Nothing else is ever written over."""
    if not holds_a_run(out):
        return run
    with reading(out) as data:
        change = difference(stored_settings(data, run), run.settings())
    if change:
        raise UserError(f"{out} holds another run ({change}): {AGAIN}")
    old = replace(run, model=copy.deepcopy(run.model))
    try:
        restore(old, data)
    except UserError as error:
        raise UserError(f"cannot go on with {out} ({error}): {AGAIN}") from None
    if code := behaviour.what_changed(old, data):
        raise UserError(f"{code} now behaves otherwise than when {out} was trained: {AGAIN}")
    if not (old.finished or resume):
        raise UserError(f"{out} holds this run up to step {old.step}: add --resume to go on")
    return old


def holds_a_run(out: Path) -> bool:
    """Refuses a folder whose files only share their names with a run's."""
    if not (out / "ckpt.pt").exists():
        if any((out / name).exists() for name in RUN_FILES):
            raise UserError(f"{out} has run files but no ckpt.pt: choose another --out")
        return False
    with reading(out) as data:
        resumable = "resume" in data
    if not resumable:
        raise UserError(f"{out / 'ckpt.pt'} holds only weights: use --init, and another --out")
    return True


def own_files(out: Path) -> list[Path]:
    """What --overwrite removes. ckpt.pt is last, so that an interrupted removal leaves a run."""
    snapshots = sorted(out.glob("snapshots/step-" + "[0-9]" * 7 + "*.pt"))
    return [*snapshots, out / "log.jsonl", out / "config.json", out / "ckpt.pt"]


def check_overwrite(out: Path, path: Path | None, init: Any) -> None:
    doomed = [file.resolve() for file in [*own_files(out), *([path] if path else [])]]
    if init and checkpoint_of(init).resolve() in doomed:
        raise UserError(
            f"--overwrite would remove the --init source {init}: choose another --out or --save"
        )


def clear(out: Path) -> None:
    with locked(out):
        for file in own_files(out) if world()[0] == 0 else []:
            if file.name == "ckpt.pt":
                with contextlib.suppress(OSError):
                    (out / "snapshots").rmdir()
            file.unlink(missing_ok=True)


def check_save(run: Any, path: Path, replacing: Path | None = None) -> None:
    """Refuse a --save that cannot be written, or would destroy something.

    With --overwrite, it may hold the model of the folder that this run is `replacing`.
    """
    if path.is_dir():
        raise UserError(f"--save {path} is a folder: name a file")
    if path.exists():
        with reading(path) as data:
            change = difference(stored_settings(data, run), run.settings())
        if "resume" in data:
            raise UserError(f"--save {path} is a run's own checkpoint: name a new file")
        if replacing and change and holds_a_run(replacing):
            with reading(replacing) as replaced:
                change = difference(*(stored_settings(d, run) for d in (data, replaced))) and change
        elif not (replacing or change):
            restore(old := replace(run, model=copy.deepcopy(run.model)), data)
            if code := behaviour.what_changed(old, data):
                change = f"{code} has changed since"
        if change:
            raise UserError(f"--save {path} holds another model ({change}): name a new file")
    path.parent.mkdir(parents=True, exist_ok=True)
    tempfile.TemporaryFile(dir=path.parent).close()


def check_apart(out: Path, path: Path) -> None:
    file, folder = path.resolve(), out.resolve()
    if folder.is_relative_to(file) or any(file.is_relative_to(folder / name) for name in RUN_FILES):
        raise UserError(f"--save {path} is part of the run folder: name another file")
