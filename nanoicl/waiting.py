"""A loop that would be silent for long says how far it has come, and how long it still needs."""

import sys
import time
from collections.abc import Collection, Iterator
from datetime import timedelta
from typing import TypeVar

from nanoicl import cli

Item = TypeVar("Item")
PATIENCE = 3.0  # seconds of silence


def progress(items: Collection[Item], what: str) -> Iterator[Item]:
    """The items in turn. A loop speaks only for itself, and only when it moves on."""
    began = then = time.monotonic()
    for done, item in enumerate(items):
        now = time.monotonic()
        # After a slow item we speak even if a loop inside it has, since that knew only its part.
        is_due = now - min(then, cli.last_said) > PATIENCE
        if done and is_due and now - began > 1:  # A short loop is not worth a line.
            left = timedelta(seconds=round((now - began) / done * (len(items) - done)))
            line = f"  ... {done:,} of {len(items):,} {what}, ETA {left}"
            cli.say(line, file=sys.stderr)  # Results can then be piped without it.
        then = now
        yield item
