"""A command that was begun under an earlier release's defaults goes on under them."""

from collections.abc import Callable
from dataclasses import asdict
from pathlib import Path
from typing import Any

from nanoicl import folder
from nanoicl.checks import difference
from nanoicl.flags import UserError
from nanoicl.machine import say

# Modexp's quick preset in release 0f7871e, in today's flags. No other preset has changed.
PRESET: dict[str, Any] = dict(layers=4, heads=2, width=96, mlp=2, init_scale=1.7, nearby=2.0)
PRESET |= dict(optimizer="muon", lr=2e-3, weight_decay=0.02, schedule="hold", steps=12_000)
PRESET |= dict(batch_size=48, eval_every=500, eval_size=2000, train_goal="", stop_at_goal=False)
PRESET |= dict(smear=False, qk_norm=0.0, squared_relu=False)
PRESET |= dict(zero_init=False, weight_average=0.0, mixed_precision=False)


def as_begun(
    run: Any, start: Callable, preset: str, init: Any, typed: dict, out: Path, save: Path | None
) -> Any:
    """`run`, unless its files hold just what the same command made under the old preset."""
    modexp: Any = next((cls for cls in type(run.task).__mro__ if cls.__name__ == "Modexp"), None)
    path = out if (out / "ckpt.pt").is_file() else save
    if not (modexp and preset.lower() == "quick" and path and folder.checkpoint_of(path).is_file()):
        return run
    with folder.reading(path) as data:
        stored = folder.stored_settings(data, run)
    if not difference(stored, run.settings()):
        return run

    ours, theirs = modexp.preset(run.task, "quick"), run.task.preset("quick")
    config = run.model.config
    old = {key: value for key, value in PRESET.items() if ours.get(key) == theirs.get(key)}
    try:
        recipe = {key: value for key, value in (old | typed).items() if hasattr(run.recipe, key)}
        sizes = {key: value for key, value in (old | typed).items() if hasattr(config, key)}
        model = init if run.source else type(config)(**asdict(config) | sizes)
        then = start(run.task, preset, model, **recipe)
    except UserError:  # these flags did not go with the old preset
        return run
    if difference(stored, then.settings()):
        return run
    say(f"{path} was begun under an earlier release's recipe, and keeps it. --overwrite does not.")
    return then
