"""From a dataclass's fields to the command line, and from bad input to a one-line error."""

from __future__ import annotations

import argparse
import functools
import glob
import importlib
import math
import os
import re
import shlex
import sys
from collections.abc import Callable, Mapping, Sequence
from dataclasses import MISSING, Field, dataclass, field, fields, replace
from pathlib import Path
from typing import TYPE_CHECKING, Any, NoReturn

if TYPE_CHECKING:
    from tasks import Task

# Every task's class, by its name in lower case. It lives here so that it outlasts reload(tasks).
TASKS: dict[str, Any] = {}
KINDS: dict[str, type] = {kind.__name__: kind for kind in (int, float, str, bool)}


class UserError(ValueError, argparse.ArgumentTypeError):
    """Bad input, as opposed to a bug: scripts show it as one line, without a traceback."""


def flag(default: Any, help: str, low: float = 0, high: float = 1e9, choices: str = "") -> Any:
    """A dataclass field with a line of help, and a range or a list of choices."""
    return field(default=default, metadata=dict(help=help, low=low, high=high, choices=choices))


def keyword_flag(default: Any, *details: Any, **named: Any) -> Any:
    """A flag that takes no place in a call, so that a subclass's own fields keep theirs."""
    return field(default=default, metadata=flag(default, *details, **named).metadata, kw_only=True)


def list_flag(default: str, help: str) -> Any:
    """A flag that holds a list with commas. Given twice, both count."""
    return field(default=default, metadata=dict(help=help, many=True))


def not_a_flag(default: Any) -> Any:
    return field(default=default, metadata=dict(hidden=True))


class Noting:
    """Notes which fields of a dataclass were given, and not left to their defaults."""

    _given: set[str]

    def __new__(cls: Any, *values: Any, **named: Any) -> Any:
        self, places = object.__new__(cls), [f.name for f in fields(cls) if not f.kw_only]
        self._given = {*places[: len(values)], *named}
        return self


@dataclass
class Settings(Noting):
    """A dataclass whose fields are command-line flags, checked wherever their values came from."""

    def __post_init__(self) -> None:
        for name, value in chosen(vars(self), type(self)).items():
            setattr(self, name, value)

    @classmethod
    def flags(cls) -> list[Field]:
        return flags_of(cls)


def flags_of(cls: type) -> list[Field]:
    """The fields that have a default, and a type that can be typed: int, float, str or bool."""
    known, own = fields(cls), vars(cls)
    missed = "__dataclass_fields__" not in own and any(f.name in own for f in known)
    if missed or any(isinstance(value, Field) for value in own.values()):
        raise UserError(f"the fields of {cls.__name__} are ignored: put @dataclass above the class")
    simple = [f for f in known if f.init and f.default is not MISSING and kind_of(f)]
    return [f for f in simple if not f.metadata.get("hidden")]


def kind_of(f: Field) -> type | None:
    declared = f.type.__name__ if isinstance(f.type, type) else str(f.type)
    declared = re.sub(r"(typing\.)?Optional|None|[\[\]| ]", "", declared)
    return KINDS.get(declared) or KINDS.get(type(f.default).__name__)


def option(name: str) -> str:
    return "--" + name.lower().replace("_", "-")


def convert(f: Field, value: Any) -> Any:
    """The value as the field's type, however it was typed: 1e4, 10_000, Diag."""
    kind, text, choices = kind_of(f) or str, str(value).strip(), f.metadata.get("choices", "")
    if text.lower() == "none" and (f.default is None or re.search("None|Optional", str(f.type))):
        return None
    if kind in (int, float):
        low, high = f.metadata.get("low", -1e9), f.metadata.get("high", 1e9)
        try:
            number = float(re.sub(r",(?=\d{3}\b)", "", text) if kind is int else text)
        except ValueError:
            number = math.nan
        if low <= number <= high and number == kind(number):
            return kind(number)
        wanted = f"{'a whole' if kind is int else 'a'} number from {low:,.10g} to {high:,.10g}"
    elif kind is bool or choices:
        known = {"true": True, "false": False} if kind is bool else {c: c for c in choices.split()}
        if found := [known[word] for word in known if word.lower() == text.lower()]:
            return found[0]
        wanted = " or ".join(known)
    else:
        many = f.metadata.get("many") and isinstance(value, list | tuple)
        return ",".join(map(str, value)) if many else text
    raise UserError(f"{option(f.name)} must be {wanted}, not {text!r}")


def chosen(given: Mapping[str, Any], *classes: type) -> dict[str, Any]:
    """Those of the given values that are flags of these classes, converted and checked."""
    known = [f for cls in classes for f in flags_of(cls)]
    return {f.name: convert(f, given[f.name]) for f in known if f.name in given}


def changed(settings: Any) -> dict[str, Any]:
    """The flags that are not at their defaults."""
    values = [(f, getattr(settings, f.name)) for f in flags_of(type(settings))]
    return {f.name: value for f, value in values if value != f.default}


def defaults_of(*classes: type) -> dict[str, Any]:
    return {f.name: f.default for cls in classes for f in flags_of(cls)}


def left_out(defaults: Mapping[str, Any], task: Task, given: Mapping[str, Any]) -> dict[str, Any]:
    """The defaults that neither the task's own arguments nor the `given` settings override."""
    return {key: value for key, value in defaults.items() if key not in {*task._given, *given}}


def filled_in(task: Task) -> list[str]:
    """The fields with a default_factory that the user left for the task to fill in."""
    made = {
        f.name: f.default_factory for f in fields(task) if f.init and callable(f.default_factory)
    }
    plain = replace(task, **{name: make() for name, make in made.items()})
    return [name for name in made if getattr(plain, name) == getattr(task, name)]


def varied(task: Task, text: str) -> Task:
    """A task with some flags changed, as in "n=3". What it had filled in, it fills in again."""
    [changes], again = keywords(assignments(text), type(task)), filled_in(task)
    kept = {f.name: getattr(task, f.name) for f in fields(task) if f.init and f.name not in again}
    return type(task)(**kept | changes)


def keywords(given: Mapping[str, Any], *classes: type) -> list[dict[str, Any]]:
    """Share out some settings among the classes that they belong to. None may be left over."""
    names = {f.name.lower(): f.name for cls in classes for f in flags_of(cls)}
    if unknown := [name for name in given if name.lower() not in names]:
        raise UserError(f"there is no {option(unknown[0])} here: choose from {', '.join(names)}")
    return [chosen({names[k.lower()]: v for k, v in given.items()}, cls) for cls in classes]


def assignments(text: str) -> dict[str, str]:
    """Flags written without their dashes: "n=3,parents=free"."""
    words = re.split(r"[\s,]+(?=[\w-]+=)", text) if text else []
    if not all("=" in word for word in words):
        raise UserError(f"cannot read {text!r}: write settings as in n=3,parents=free")
    pairs = (word.split("=", 1) for word in words)
    found = {name.strip("-").replace("-", "_").lower(): value for name, value in pairs}
    if len(found) < len(words):
        raise UserError(f"{text} sets one thing twice: keep one of its values")
    return found


def loose(words: Sequence[str], cls: type) -> dict[str, str]:
    """Flags and their values, before it is known whose they are. `cls` may have list flags."""
    lists, found = [f.name for f in fields(cls) if f.metadata.get("many")], dict[str, str]()
    for word, after in zip(words, [*words[1:], "--"], strict=False):
        if word.startswith("--"):
            name, equals, value = word[2:].partition("=")
            name = name.replace("-", "_").lower()
            value = value if equals else "true" if after.startswith("--") else after
            found[name] = f"{found[name]},{value}" if name in lists and name in found else value
    befores = zip(["", *words], words, strict=False)
    if stray := [w for b, w in befores if not (w.startswith("--") or re.fullmatch("--[^=]+", b))]:
        raise UserError(f"{stray[0]} belongs to no flag: write settings as in n=3,parents=free")
    return found


def task_class(name: str) -> Any:
    if name.lower() not in TASKS:
        advice = "add its class to tasks.py, or name its file with --import"
        raise UserError(f"the task {name} is none of {', '.join(TASKS)}: {advice}")
    return TASKS[name.lower()]


def stored_task(stored: Mapping[str, Any]) -> Task:
    """The task that a checkpoint describes."""
    cls = task_class(stored["name"])
    known = {f.name: f for f in fields(cls)}
    if gone := [name for name in stored if name not in (*known, "name")]:
        raise UserError(f"{cls.__name__} no longer has the field {gone[0]}: put it back")
    return cls(**{name: stored[name] for name, f in known.items() if f.init and name in stored})


def user_path(text: str | os.PathLike) -> Path:
    """Not every shell expands a ~, and an unset $VARIABLE must not mean the current folder."""
    if not text:
        raise UserError("a path is empty: name a file or a folder")
    return Path(os.path.expanduser(text))


def expanded(paths: Sequence[Path]) -> list[Path]:
    """Windows leaves a pattern such as runs/* to the program."""
    found = [[] if path.exists() else sorted(glob.glob(str(path))) for path in paths]
    return [
        Path(one) for path, many in zip(paths, found, strict=True) for one in many or [str(path)]
    ]


def quoted(word: Any) -> str:
    """For a command that a user will paste. Double quotes work in every shell."""
    text = word.as_posix() if isinstance(word, Path) else str(word)
    return (
        shlex.quote(text)
        if re.search('[$`"!]', text)
        else re.sub(r".*[^\w,./=-].*", r'"\g<0>"', text)
    )


def import_file(text: str) -> None:
    """Import a user's file, so that the tasks in it are known."""
    path = user_path(text).with_suffix(".py").resolve()
    if not path.is_file():
        raise UserError(f"there is no {path}")
    sys.path.append(str(path.parent))
    try:
        importlib.import_module(path.stem)
    except (TypeError, ValueError) as error:  # argparse would hide these, and where they are from
        raise ImportError(f"{path} fails: see above") from error


def command(script: str) -> str:
    """How to start one of the scripts, in the way that the user has started this one."""
    return f"nanoicl-{script}" if "nanoicl-" in Path(sys.argv[0]).name else f"python {script}.py"


def printable(text: str) -> str:
    encoding = sys.stdout.encoding or "utf-8"
    return text.encode(encoding, "backslashreplace").decode(encoding)


def warn(text: str) -> None:
    print(f"warning: {text}", file=sys.stderr, flush=True)


class Parser(argparse.ArgumentParser):
    """argparse, with one-line errors, no guessing at abbreviations, and flags made from fields."""

    def __init__(self, description: str, usage: str = "[flags]"):
        layout = functools.partial(argparse.HelpFormatter, max_help_position=30, width=110)
        usage = f"%(prog)s {usage}"
        super().__init__(None, usage, description, formatter_class=layout, allow_abbrev=False)
        text = "a Python file that defines tasks of your own"
        self.add_argument("--import", metavar="FILE", type=import_file, help=text)

    def error(self, message: str) -> NoReturn:
        raise UserError(f"{message} (add --help to see the flags)")

    def add_choice(self, name: str, choices: Sequence[str], help: str) -> None:
        """A flag that takes one of these words, by default the first."""
        text = f"{help} [{choices[0]}]"
        self.add_argument(name, default=choices[0], type=str.lower, choices=choices, help=text)

    def add_settings(self, cls: type, defaults: Mapping[str, Any]) -> None:
        summary = (cls.__doc__ or "").partition("\n")[0].replace("%", "%%")
        group = self.add_argument_group(f"{cls.__name__.lower()}: {summary}".rstrip("."))
        for f in flags_of(cls):
            default = defaults.get(f.name, f.default)
            text = f"{f.metadata.get('help', '')} [{default}]".replace("%", "%%")
            how: Any = dict(metavar=f.metadata.get("choices", "").replace(" ", "|") or "X")
            how |= dict(nargs="?", const=True) if kind_of(f) is bool else {}
            how |= dict(action="append") if f.metadata.get("many") else {}
            try:
                group.add_argument(
                    option(f.name), dest=f.name, default=argparse.SUPPRESS, help=text, **how
                )
            except argparse.ArgumentError:
                raise UserError(f"{option(f.name)} is taken: rename that field") from None

    def read_command(self, argv: list[str], commands: Sequence[type]) -> Any:
        """The command that the first word names, built from its own flags."""
        known = {cls.__name__.lower(): cls for cls in commands}
        self.add_argument("command", type=str.lower, choices=known, help="each has its own --help")
        return self.build(argv, known[self.parse_known_args(argv[:1])[0].command])

    def read_task(self, argv: list[str]) -> Any:
        """The task that --task names, built from its own flags."""
        default = next(iter(TASKS))
        text = f"{', '.join(TASKS)} [{default}]"
        self.add_argument("--task", default=default, type=str.lower, help=text)
        return self.build(argv, task_class(self.peek(argv).task))

    def build(self, argv: list[str], cls: type) -> Any:
        self.add_settings(cls, {})
        return cls(**chosen(vars(self.peek(argv)), cls))

    def peek(self, argv: list[str]) -> argparse.Namespace:
        """The flags known so far. --help waits until all have been added."""
        return self.parse_known_args([word for word in argv if word not in ("-h", "--help")])[0]


def script(main: Callable[[list[str]], None]) -> Callable[..., None]:
    """Make main(argv) a script. This is the one place where an error becomes a message."""

    def run(argv: Sequence[Any] | str | None = None) -> None:
        if isinstance(argv, str):  # a backslash escapes only a space or a quote, for Windows' sake
            argv = shlex.split(re.sub(r"""('[^']*')|\\(?![ "'])""", lambda m: m[1] or r"\\", argv))
        words = sys.argv[1:] if argv is None else map(str, argv)
        words = [re.sub(r"^'(.*)'$", r"\1", word) for word in words]  # which Windows leaves on
        try:
            main([re.sub(r"^--[\w-]+", lambda m: m[0].lower().replace("_", "-"), w) for w in words])
            sys.stdout.flush()
        except BrokenPipeError:  # the reader, such as `head`, has seen enough
            os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
            sys.exit(1)
        except (argparse.ArgumentTypeError, argparse.ArgumentError, OSError) as error:
            sys.exit("error: " + " ".join(str(error).split()))
        except (MemoryError, RuntimeError) as error:
            wordings = (
                "MemoryError|(allocate|out of|enough) memory|bad.alloc|ALLOC_FAILED|buffer size"
            )
            if not re.search(wordings, repr(type(error)) + str(error)):
                raise
            sys.exit("error: out of memory: lower --batch-size, --eval-size, --size or the model")
        except KeyboardInterrupt:
            sys.exit("interrupted")

    return run
