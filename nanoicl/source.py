"""A fingerprint of source code, which comments, layout, messages and local names do not change.

It starts from live classes and functions, so that a subclass or a patch in a notebook counts.
"""

import ast
import functools
import hashlib
import inspect
import linecache
import sys
from collections.abc import Iterator
from dataclasses import fields, is_dataclass
from typing import Any

AS_IMPORTED: dict[str, str] = {}  # the lessons' text, since a file can be edited while it runs
LIBRARIES = {*sys.stdlib_module_names, "torch", "numpy", "sklearn", "matplotlib", "nanoicl"}
NO_EFFECT = ("preset", "describe")  # a preset's values are stored among the settings
NOT_CODE = {"ctx", "annotation", "returns", "type_comment", "type_params", "kind", "exc", "name"}


def text_of(file: str) -> str:
    linecache.checkcache(file)
    return "".join(linecache.getlines(file))


def fingerprint(*roots: Any) -> str:
    """Of these classes and functions, and of all that they name outside the libraries."""
    seen: set[int] = set()
    words = [word for root in roots for word in _walk(root, seen)]
    return hashlib.sha256(" ".join(words).encode()).hexdigest()[:16]


def _walk(value: Any, seen: set[int]) -> Iterator[str]:
    value = value.fget if isinstance(value, property) else getattr(value, "__func__", value)
    if _constant(value):
        yield ascii(value)
    elif id(value) in seen:
        return
    elif inspect.isclass(value):
        seen.add(id(value))
        settings = [f.name for f in fields(value)] if is_dataclass(value) else []
        for cls in filter(_ours, value.__mro__):
            written = {"__call__", "__post_init__" if is_dataclass(cls) else "__init__"}
            for name, member in sorted(vars(cls).items()):
                if name in written or not (name[:2] == "__" or name in (*NO_EFFECT, *settings)):
                    yield from (name, *_walk(member, seen))
    elif inspect.isfunction(value):
        seen.add(id(value))
        if _ours(value):
            yield from _function(value, seen)
        if hasattr(value, "__wrapped__"):
            yield from _walk(value.__wrapped__, seen)


def _function(function: Any, seen: set[int]) -> Iterator[str]:
    code = function.__code__
    text = AS_IMPORTED.get(code.co_filename) or text_of(code.co_filename)
    dump, names = _definitions(text).get((code.co_name, code.co_firstlineno)) or _compiled(code)
    yield dump
    cells = [cell.cell_contents for cell in function.__closure__ or ()]
    known = function.__globals__ | dict(zip(code.co_freevars, cells, strict=True))
    for name in names:
        if name in known and not name.startswith("__"):
            yield from _walk(known[name], seen)


@functools.lru_cache(64)
def _definitions(text: str) -> dict[tuple[str, int], tuple[str, list[str]]]:
    """By its name and first line, each function's plain form and the outside names that it uses."""
    found = {}
    try:
        nodes = list(ast.walk(ast.parse(text)))
    except SyntaxError:  # the file is in the middle of an edit
        return {}
    for node in nodes:
        if isinstance(node, ast.FunctionDef | ast.Lambda):
            inside = list(ast.walk(node))
            own = [n.arg for n in inside if isinstance(n, ast.arg)]
            own += [n.id for n in inside if isinstance(n, ast.Name) and type(n.ctx) is ast.Store]
            line = min(each.lineno for each in [node, *getattr(node, "decorator_list", [])])
            used: list[str] = []
            found[getattr(node, "name", "<lambda>"), line] = _dump(node, own, used), used
    return found


def _dump(node: Any, own: list[str], used: list[str]) -> str:
    """Like ast.dump, but the same in every version of Python. Local names become numbers."""
    if isinstance(node, list):
        code = [n for n in node if not (type(n) is ast.Expr and type(n.value) is ast.Constant)]
        return ",".join(_dump(each, own, used) for each in code)
    if isinstance(node, ast.Name | ast.arg):
        name = node.id if isinstance(node, ast.Name) else node.arg
        used += [name] * (name not in own)
        return f"#{own.index(name)}" if name in own else name
    if isinstance(node, ast.JoinedStr):  # versions cut an f-string's text in different places
        parts: list[Any] = [getattr(each, "value", "") for each in node.values]
        return "".join(p if isinstance(p, str) else _dump(p, own, used) for p in parts)
    if not isinstance(node, ast.AST):
        return ascii(node)
    kept = [(k, v) for k, v in ast.iter_fields(node) if k not in NOT_CODE and v not in (None, [])]
    return f"{type(node).__name__}({' '.join(k + '=' + _dump(v, own, used) for k, v in kept)})"


def _compiled(code: Any) -> tuple[str, list[str]]:
    """For a function that was typed at a prompt, and has no text."""
    inner = [_compiled(c) if inspect.iscode(c) else (ascii(c), []) for c in code.co_consts]
    names = [*code.co_names, *code.co_freevars, *(name for _, more in inner for name in more)]
    return ascii([code.co_code, names, [dump for dump, _ in inner]]), names


def _ours(value: Any) -> bool:
    module = value.__module__ if inspect.isclass(value) else value.__globals__.get("__name__", "")
    return module in ("nanoicl.muon", "__main__") or module.partition(".")[0] not in LIBRARIES


def _constant(value: Any) -> bool:
    if type(value) in (list, tuple, dict):
        items = value.items() if isinstance(value, dict) else value
        return bool(value) and all(map(_constant, items))
    return type(value) in (int, float, str, bool)
