"""The plumbing: what any training script needs. The lessons can be read without it."""

import importlib
from typing import Any

from nanoicl import source


def keep_released_names(namespace: dict[str, Any], lesson: str) -> None:
    """Let a lesson answer to the names it once had. released.py loads only if one is used."""

    def find(name: str) -> Any:
        if name == "__all__" or not name.startswith("_"):
            moved = importlib.import_module("nanoicl.released").NAMES[lesson]
            if name == "__all__":
                return [key for key in namespace | moved if not key.startswith("_")]
            if name in moved:
                return moved[name]
        raise AttributeError(f"module {lesson!r} has no attribute {name!r}")

    namespace["__getattr__"] = find
    if file := namespace.get("__file__"):  # this call ends each lesson, so note its text here
        source.AS_IMPORTED[file] = source.text_of(file)
    if lesson == "model":
        shortcuts = importlib.import_module("nanoicl.shortcuts")
        for method in (shortcuts.through_circuits, shortcuts.on_embeddings):
            setattr(namespace["Attention"], method.__name__, method)
