"""Checkpoints and run folders: whole-file writes, safe reads, locks, and no silent overwriting.

docs/runs.md gives the formats.
"""

from __future__ import annotations

import contextlib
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
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from nanoicl import behaviour, flags, logs
from nanoicl.checks import difference
from nanoicl.flags import UserError, user_path, warn
from nanoicl.machine import copy_of, world

if TYPE_CHECKING:
    from model import Transformer
    from tasks import Task
    from train import Run

FORMAT = 1
RUN_FILES = ("ckpt.pt", "config.json", "log.jsonl", "snapshots")
PREVIOUS = ".previous"  # inside a run folder: the run that --overwrite has set aside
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


def save(
    run: Run, path: Path, resumable: bool = False, signature: dict | None = None, log: bool = False
) -> None:
    """Write a run's model and settings, and if it is to be `resumable` its log and moments."""

    def on_cpu(tensors: dict[str, Tensor]) -> dict[str, Tensor]:
        return {name: tensor.cpu() for name, tensor in tensors.items()}

    data = dict(format=FORMAT, model=on_cpu(run.model.state_dict()), config=run.settings())
    data |= dict(step=run.step, origin=run.origin, reached=run.reached)
    data |= json.loads(json.dumps(dict(code=run.code, defaults=run.defaults)))  # the same bytes
    data |= {"log": run.log} if log else {}
    data["witness"] = behaviour.witness(run, signature or behaviour.signature(run))
    if resumable:
        moments = [{i: on_cpu(state) for i, state in states.items()} for states in run.moments]
        data["resume"] = dict(seconds=run.seconds, log=run.log, moments=moments)
    torch.save(data, buffer := io.BytesIO())
    write(user_path(path), buffer.getvalue())


def write_copies(run: Run, out: Path, signature: dict | None = None) -> None:
    """ckpt.pt is the run. The other files are copies of its parts, and can be made again."""
    signature = signature or behaviour.signature(run)
    config = {"format": FORMAT} | run.settings() | dict(origin=run.origin, signature=signature)
    config |= dict(finished=run.finished, absent=absent(run), defaults=run.defaults)
    write(out / "config.json", json.dumps(config).encode())
    write(out / "log.jsonl", run.log.encode())
    if run.snapshot_due:
        save(run, out / "snapshots" / f"step-{run.step:07}.pt", signature=signature)


@contextlib.contextmanager
def locked(folder: Path) -> Iterator[None]:
    """Keep a second process out of the folder, where the file system has locks."""
    if sys.platform == "win32" or world()[0] > 0:
        yield
        return
    import fcntl

    lock, made = folder / ".lock", [path for path in (folder, *folder.parents) if not path.exists()]
    folder.mkdir(parents=True, exist_ok=True)
    with open(lock, "w") as file:
        try:
            fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
            if not os.path.samestat(os.fstat(file.fileno()), lock.stat()):
                raise BlockingIOError  # its last holder has just removed this file
        except (BlockingIOError, FileNotFoundError):
            raise UserError(f"{folder} is in use by another run: choose another --out") from None
        except OSError:
            pass
        try:
            yield
        finally:
            with contextlib.suppress(OSError):  # a refused command leaves nothing behind
                lock.unlink()
                for path in made:
                    path.rmdir()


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


def restore(run: Run, data: dict[str, Any]) -> None:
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
    run.reached, run.log = data.get("reached", 0), data.get("log", "")
    run.code, run.defaults = data.get("code") or run.code, data.get("defaults", run.defaults)
    if resume := data.get("resume"):
        run.seconds, run.log, run.moments = resume["seconds"], resume["log"], resume["moments"]


def warn_if_changed(run: Run, data: dict[str, Any]) -> None:
    if code := behaviour.what_changed(run, data):
        warn(f"{code} now behaves otherwise than when {run.path} was trained")


def is_finite(model: Transformer) -> bool:
    return all(weight.isfinite().all() for weight in model.parameters())


def fingerprint(model: Transformer) -> str:
    weights = b"".join(weight.cpu().numpy().tobytes() for weight in model.state_dict().values())
    return hashlib.sha256(weights).hexdigest()[:16]


def absent(run: Run) -> dict[str, Any]:
    """What each setting counts as, in an older run that lacks it."""
    return flags.defaults_of(type(run.task), type(run.model.config), type(run.recipe))


def card(run: Run) -> dict[str, Any]:
    """What logs.group needs to know of a run."""
    ended = dict(finished=run.finished, result=fingerprint(run.model), absent=absent(run))
    return run.settings() | dict(origin=run.origin, step=run.step) | ended


def lineage(source: Run) -> dict[str, Any]:
    """The `origin` of a run that starts from this one: the same for all its seeds."""
    stopped = {} if source.finished else {"step": source.step}
    return logs.settings_of(card(source)) | stopped


# Opening a folder to train in --------------------------------------------------------------------


def default_name(task: Task, flags: Mapping[str, Any], preset: str, init: Any = None) -> Path:
    """A name made of the flags that shape the run, such as runs/markov-n3-from-ckpt."""
    words = [value if isinstance(value, str) else f"{key}{value}" for key, value in flags.items()]
    words += [preset] * (preset != "quick")
    if init:
        words.append(f"from-{Path(init).name.removesuffix('.pt')}")
    name = re.sub(r"[^\w.-]", "_", "-".join([type(task).__name__.lower(), *words]))
    cut = Path("runs", name[:200])  # as earlier releases shortened it
    return cut if os.path.exists(cut) else Path("runs", shortened(name, 200))


def shortened(name: str, limit: int) -> str:
    """A name that a file system will take, and that no other name gives."""
    code = hashlib.sha256(name.encode()).hexdigest()[:10]
    return name if len(name.encode()) <= limit else f"{name[:50]}-{code}"


def stored_settings(data: dict[str, Any], run: Run) -> dict[str, Any]:
    """A checkpoint's settings. A field that is newer than the file had its default then."""
    stored = dict(data["config"])
    parts: dict[str, Any] = dict(task=run.task, model=run.model.config, recipe=run.recipe)
    for part, now in parts.items():
        newer = [f for f in fields(now) if f.name not in stored[part]]
        made = {f.name: f.default_factory() for f in newer if callable(f.default_factory)}
        stored[part] = stored[part] | {f.name: f.default for f in newer} | made
    return stored


def reopen(run: Run, out: Path, resume: bool) -> Run:
    """Whatever `out` already holds of this run. Nothing else is ever written over."""
    if not holds_a_run(out):
        return run
    with reading(out) as data:
        change = difference(stored_settings(data, run), run.settings())
    if change:
        raise UserError(f"{out} holds another run ({change}): {AGAIN}")
    old = replace(run, model=copy_of(run.model))
    try:
        restore(old, data)
    except UserError as error:
        raise UserError(f"cannot go on with {out} ({error}): {AGAIN}") from None
    code = behaviour.what_changed(old, data)
    if code or not ("witness" in data or behaviour.same_loss(old)):
        code = code or "the task or model.py"
        raise UserError(f"{code} now behaves otherwise than when {out} was trained: {AGAIN}")
    if not (old.finished or resume):
        raise UserError(f"{out} holds this run up to step {old.step}: add --resume to go on")
    if parts := behaviour.edited(run, data):
        warn(f"the code has changed since {out} was trained, in {parts[0]}: {AGAIN}")
        old.code = old.code | dict.fromkeys(parts, "mixed")  # from here on, no one code made it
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
    """What --overwrite moves. ckpt.pt is last, so that the run is whole in one place or other."""
    snapshots = sorted(out.glob("snapshots/step-" + "[0-9]" * 7 + "*.pt"))
    return [*snapshots, out / "log.jsonl", out / "config.json", out / "ckpt.pt"]


def check_overwrite(out: Path, path: Path | None, init: Any) -> None:
    doomed = [file.resolve() for file in [*own_files(out), *own_files(out / PREVIOUS), path or out]]
    if init and checkpoint_of(init).resolve() in doomed:
        raise UserError(
            f"--overwrite would remove the --init source {init}: choose another --out or --save"
        )


def set_aside(out: Path) -> None:
    """Move the folder's run into its PREVIOUS folder, in the place of the one before."""
    previous = out / PREVIOUS
    with reading(out) as data:
        untrained = data["step"] == 0 < data["config"]["recipe"]["steps"]
    if (previous / "ckpt.pt").exists():  # without one, it has the first files of this same move
        for file in own_files(out if untrained else previous):  # a false start displaces nothing
            remove(file)
    for file in filter(Path.exists, own_files(out)):
        os.renames(file, previous / file.relative_to(out))


def remove(file: Path) -> None:
    if file.name == "ckpt.pt":
        with contextlib.suppress(OSError):
            file.with_name("snapshots").rmdir()
    file.unlink(missing_ok=True)


def check_save(run: Run, path: Path, replacing: Path | None = None) -> None:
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
        if replacing:
            for older in [replacing, replacing / PREVIOUS]:
                with contextlib.suppress(UserError), reading(older) as other:
                    if not difference(stored_settings(data, run), stored_settings(other, run)):
                        change = ""
        elif not change:
            restore(old := replace(run, model=copy_of(run.model)), data)
            codes = [behaviour.what_changed(old, data), *behaviour.edited(run, data)]
            if any(codes) and fingerprint(old.model) != fingerprint(run.model):
                change = f"{next(filter(None, codes))} has changed since"
        if change:
            raise UserError(f"--save {path} holds another model ({change}): name a new file")
    path.parent.mkdir(parents=True, exist_ok=True)
    tempfile.TemporaryFile(dir=path.parent).close()


def same_weights(a: Path, b: Path) -> bool:
    with contextlib.suppress(UserError), reading(a) as ours, reading(b) as theirs:
        return all(torch.equal(w, theirs["model"][name]) for name, w in ours["model"].items())
    return False


def check_apart(out: Path, path: Path) -> None:
    file, folder = path.resolve(), out.resolve()
    parts = [folder / name for name in (*RUN_FILES, PREVIOUS)]
    if folder.is_relative_to(file) or any(map(file.is_relative_to, parts)):
        raise UserError(f"--save {path} is part of the run folder: name another file")
