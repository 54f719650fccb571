"""From a dataclass's fields to the command line, and from bad input to a one-line error."""

import argparse
import builtins
import contextlib
import functools
import glob
import inspect
import io
import itertools
import math
import os
import re
import runpy
import shlex
import subprocess
import sys
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import Field, dataclass, field, fields
from pathlib import Path
from typing import Any, NoReturn, TextIO

NOT_FLAGS = ("d_in", "d_out", "positions")  # a model takes these from its task
RANK = int(os.environ.get("RANK", 0)) if "TORCHELASTIC_RUN_ID" in os.environ else 0  # of torchrun
last_said = 0.0  # when `say` last printed


class UserError(ValueError, argparse.ArgumentTypeError):
    """Bad input, as opposed to a bug: scripts show it as one line, without a traceback."""


@contextlib.contextmanager
def advice(text: str, kind: Any = Exception) -> Iterator[None]:
    """Turn an error inside into a UserError that begins with this text."""
    try:
        yield
    except kind as error:
        reason = " ".join(str(error).split())[:300]
        raise UserError(f"{text} ({reason})" if text else reason) from error


def say(*words: Any, end: str = "\n", file: TextIO | None = None) -> None:
    """Print from the first process only. A terminal or a pipe that has gone does not end a run."""
    global last_said
    last_said = time.monotonic()
    with contextlib.suppress(OSError):
        try:
            if RANK == 0:
                print(*words, end=end, file=file, flush=True)
        except BrokenPipeError:  # Python would try to write those words again when it exits.
            os.dup2(os.open(os.devnull, os.O_WRONLY), (file or sys.stdout).fileno())


# Settings ----------------------------------------------------------------------------------------


def flag(
    default: Any, help: str, low: float = 0, high: float = 1e9, choices: str = "", **more: Any
) -> Any:
    """A dataclass field with a line of help, and a range or a list of choices.

    With many=True it is a list with commas, and counts every time that it is given.
    """
    about = dict(help=help, low=low, high=high, choices=choices, many=more.pop("many", False))
    return field(default=default, metadata=about, **more)


@dataclass
class Settings:
    """A dataclass whose fields are flags, checked wherever their values came from."""

    def __post_init__(self) -> None:
        for f in flags_of(type(self)):
            setattr(self, f.name, convert(f, getattr(self, f.name)))


def flags_of(cls: type) -> list[Field]:
    """The fields made by `flag`, and those whose default is an int, a float, a str or a bool."""
    if forgot_dataclass(cls):
        raise UserError(f"the fields of {cls.__name__} are ignored: put @dataclass above the class")
    flags = [f for f in fields(cls) if f.metadata or type(f.default) in (int, float, str, bool)]
    return [f for f in flags if f.name not in NOT_FLAGS]


def forgot_dataclass(cls: type) -> bool:
    own = vars(cls)
    if "__dataclass_fields__" in own:
        return False
    adds_a_field = any(isinstance(value, Field) for value in own.values())
    return adds_a_field or any(f.name in own for f in fields(cls))


def option(name: str) -> str:
    return "--" + name.replace("_", "-")


def convert(f: Field, value: Any) -> Any:
    """A typed word or a Python value, as the field's type and within its range."""
    if value is None and f.default is None:
        return None
    kind = kind_of(f)
    if kind is bool:
        return one_of(f, value, ["true", "false"]) == "true"
    if f.metadata.get("choices"):
        return one_of(f, value, f.metadata["choices"].split())
    if kind is str:
        return as_text(value)
    return in_range(f, value, kind)


def as_text(value: Any) -> str:
    """As it would be typed: a list gets commas."""
    return ",".join(map(str, value)) if isinstance(value, list | tuple) else str(value).strip()


def kind_of(f: Field) -> type:
    if "float" in str(f.type):  # Its default may be written as a whole number.
        return float
    if f.default is None:
        return str if "str" in str(f.type) else int
    return type(f.default)


def one_of(f: Field, value: Any, choices: list[str]) -> str:
    for word in choices:
        if word.lower() == str(value).strip().lower():
            return word
    raise UserError(f"{option(f.name)} must be {' or '.join(choices)}, not {value!r}")


def in_range(f: Field, value: Any, kind: type) -> Any:
    low = f.metadata.get("low", -1e9)
    high = f.metadata.get("high", 1e9)
    with contextlib.suppress(TypeError, ValueError):
        number = float(value)  # So 1e4 is a whole number too.
        if low <= number <= high and number == kind(number):
            return kind(number)
    wanted = "a whole number" if kind is int else "a number"
    wanted += f" from {low:,.10g} to {high:,.10g}"
    raise UserError(f"{option(f.name)} must be {wanted}, not {value!r}")


def all_flags(classes: Sequence[type]) -> list[Field]:
    return list(itertools.chain(*map(flags_of, classes)))


def pick(given: Mapping[str, Any], *classes: type) -> dict[str, Any]:
    """Those of the given values that are flags of these classes, converted and checked."""
    return {f.name: convert(f, given[f.name]) for f in all_flags(classes) if f.name in given}


def pick_all(given: Mapping[str, Any], *classes: type) -> dict[str, Any]:
    """The same, but none may be left over."""
    names = [f.name for f in all_flags(classes)]
    unknown = given.keys() - names
    if unknown:
        raise UserError(f"there is no {option(min(unknown))} here: choose from {', '.join(names)}")
    return pick(given, *classes)


def changed(settings: Any) -> list[str]:
    """The flags that are not at their defaults."""
    return [f.name for f in flags_of(type(settings)) if getattr(settings, f.name) != f.default]


def items(text: str) -> list[str]:
    """A list with commas or spaces between its items."""
    return text.replace(",", " ").split()


def assignments(text: str) -> dict[str, str]:
    """Flags written without their dashes: "n=3,parents=free"."""
    if not text:
        return {}
    words = re.split(r"[\s,]+(?=[\w-]+ *=)", text.strip(", "))  # before each `name=`
    if not all("=" in word for word in words):
        raise UserError(f"cannot read {text!r}: write settings as in n=3,parents=free")
    pairs = [word.split("=", 1) for word in words]
    found = {key.strip().replace("-", "_"): value.strip() for key, value in pairs}
    if len(found) < len(pairs):
        raise UserError(f"{text} sets one thing twice: keep one of its values")
    return found


def goal(text: str) -> dict[str, float]:
    """A --train-goal, such as "accuracy=0.9"."""
    with contextlib.suppress(ValueError):
        wanted = {name: float(level) for name, level in assignments(text).items()}
        if all(map(math.isfinite, wanted.values())):
            return wanted
    raise UserError(f"cannot read --train-goal {text}: write it as in accuracy=0.9")


def user_path(text: str | os.PathLike) -> Path:
    """Not every shell expands a ~, and an unset $VARIABLE must not mean the current folder."""
    if not text:
        raise UserError("a path is empty: name a file or a folder")
    return Path(os.path.expanduser(text))


def quoted(path: str | Path) -> str:
    """A path as it must be pasted into this system's shell."""
    if sys.platform == "win32":
        return subprocess.list2cmdline([str(path)])
    return shlex.quote(str(path))


def expanded(paths: Sequence[Path]) -> list[Path]:
    """Windows leaves a pattern such as runs/* to the program."""
    found = []
    for path in paths:
        matches = [] if path.exists() else sorted(glob.glob(str(path)))
        found += [Path(match) for match in matches] or [path]
    return found


# The command line --------------------------------------------------------------------------------


class Parser(argparse.ArgumentParser):
    """argparse, with one-line errors, no guessing at abbreviations, and flags made from fields."""

    def __init__(self, description: str, argv: list[str], usage: str = "[flags]"):
        layout = functools.partial(argparse.HelpFormatter, max_help_position=30, width=110)
        usage = f"%(prog)s {usage}"
        self.argv = argv
        super().__init__(None, usage, description, formatter_class=layout, allow_abbrev=False)
        text = "a Python file with tasks of your own"
        self.add_argument("--import", dest="files", metavar="FILE", action="append", help=text)
        for path in map(user_path, self.peek().files or []):
            sys.path.append(str(path.resolve().parent))
            runpy.run_path(str(path.with_suffix(".py")))

    def error(self, message: str) -> NoReturn:
        raise UserError(f"{message} (add --help to see the flags)")

    def peek(self) -> argparse.Namespace:
        """The flags known so far. --help waits until all have been added."""
        return self.parse_known_args([w for w in self.argv if w not in ("-h", "--help")])[0]

    def add_flags(self, cls: type, defaults: Mapping[str, Any] | None = None) -> None:
        """Only the flags that are typed reach the result, so that a preset can fill in the rest."""
        group = self.add_argument_group((cls.__doc__ or "").partition("\n")[0].rstrip("."))
        for f in flags_of(cls):
            default = (defaults or {}).get(f.name, f.default)
            text = f.metadata.get("help") or comments_in(cls).get(f.name, "")
            if default not in ("", None):
                text += f" [{default}]"
            how: Any = dict(dest=f.name, default=argparse.SUPPRESS, help=text.replace("%", "%%"))
            how["metavar"] = f.metadata.get("choices", "").replace(" ", "|") or "X"
            if isinstance(f.default, bool):  # --smear is short for --smear true.
                how.update(nargs="?", const=True)
            if f.metadata.get("many"):
                how["action"] = "append"
            with advice(f"rename {cls.__name__}.{f.name}", argparse.ArgumentError):
                group.add_argument(option(f.name).lower(), **how)

    def typed(self, cls: type, defaults: Mapping[str, Any] | None = None) -> dict[str, Any]:
        """Add a class's flags, and give those of them that were typed."""
        self.add_flags(cls, defaults)
        return pick(vars(self.peek()), cls)

    def command(self, classes: Sequence[type]) -> Any:
        """The class that the first word names, built from its own flags."""
        known = {cls.__name__.lower(): cls for cls in classes}
        self.add_argument("command", type=str.lower, choices=known, help="each has its own --help")
        cls = known[self.parse_known_args(self.argv[:1])[0].command]
        return cls(**self.typed(cls))


@functools.cache
def comments_in(cls: type) -> dict[str, str]:
    """The help of a plain field, such as those of model.Config, is the comment beside it."""
    with contextlib.suppress(OSError, TypeError):  # a class from a notebook has no source
        return dict(re.findall(r"^ +(\w+):.*# (.*)", inspect.getsource(cls), re.MULTILINE))
    return {}


def plainly_spelled(word: str) -> str:
    """--Batch_size is --batch-size. A value, even after an =, stays as it is."""
    return re.sub(r"^--[\w-]+", lambda name: name[0].lower().replace("_", "-"), word)


def script(main: Callable[[list[str]], None]) -> Callable[..., None]:
    """Make main(argv) a script. This is the one place where an error becomes a message."""

    def run(argv: Sequence[Any] | None = None) -> None:
        if isinstance(sys.stdout, io.TextIOWrapper):
            sys.stdout.reconfigure(errors="backslashreplace")  # a path may have any letters
        words = map(str, sys.argv[1:] if argv is None else argv)
        try:
            main([plainly_spelled(word) for word in words])
        except (UserError, OSError) as error:
            sys.exit("error: " + " ".join(str(error).split()))
        except KeyboardInterrupt as interrupt:
            sys.exit(str(interrupt) or "interrupted")
        finally:
            say(end="")  # This flushes what `print` has left, even into a closed pipe.

    return run


def run_example(main: Callable[[int], Any]) -> None:
    """Call main(seed) with the command line's --seed, and show bad input as one line.

    A notebook's command line is its kernel's, so there the seed is 0.
    """

    @script
    def run(argv: list[str]) -> None:
        parser = Parser("Train a model, print a few numbers and draw a figure.", argv)
        parser.add_argument("--seed", default=0, type=int, help="of the weights and the data [0]")
        main(parser.parse_args(argv).seed)

    if hasattr(builtins, "display"):  # A notebook puts it there.
        main(0)
    else:
        run()
