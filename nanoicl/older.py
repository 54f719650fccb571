"""What the files of earlier releases lack. Each is made up here, as a file is opened. No torch.

So the rest of the code knows only today's files. Nothing on the disk is changed by opening it.
"""

import re
from pathlib import Path
from typing import Any

import numpy as np

# Checkpoints -------------------------------------------------------------------------------------


def checkpoint(data: dict[str, Any]) -> dict[str, Any]:
    """With every key of today's but the witness, which cannot be made up."""
    config = data["config"]
    sizes = dict(config["model"])
    origin = with_earlier_updates(data.get("origin", {}))
    nearby = sizes.pop("nearby", 0)  # This setting shaped only the initial weights.
    if nearby:
        origin["nearby"] = nearby
    preset = data.get("preset") or data.get("defaults", {}).get("preset", "")
    made_up = dict(config=config | {"model": sizes}, origin=origin, preset=preset)
    return {"reached": 0} | data | made_up


def same_tables(task: Any, then: np.ndarray, now: np.ndarray) -> bool:
    """For a composition's witness with no hash of the tables: go by its training sequences."""
    shows_only_the_tables = now.shape[1] == 2 * len(task.blocks) and could_draw(task, now)
    return not shows_only_the_tables or could_draw(task, then)


def could_draw(task: Any, x: np.ndarray) -> bool:
    """Does some pair give each of the sequences?"""
    a, b = np.transpose(task.pairs)[:, :, None]  # (pairs, 1) each
    shots = x.shape[1] // 2
    layouts = [task.blocks[:shots]] if task.m else [0, 1, 2]  # Vanilla keeps to any one block.
    for sequence in x:
        answers = [task.answer(block, a, b, sequence[0::2]) for block in layouts]
        if not (np.array(answers) == sequence[1::2]).all(-1).any():
            return False
    return True


def with_earlier_updates(origin: dict[str, Any]) -> dict[str, Any]:
    """Add up the sources' updates, unless a source stopped at its goal, after an unknown number."""
    # A transplant that kept nothing was charged with its source's updates, so that sum is redone.
    if "steps" not in origin or ("earlier updates" in origin and "nothing" not in origin.values()):
        return dict(origin)
    total = 0
    prefix = ""
    while f"{prefix}steps" in origin and origin.get(f"{prefix}transplant") != "nothing":
        if origin.get(f"{prefix}stop_at_goal") and f"{prefix}step" not in origin:
            return dict(origin)
        total += origin.get(f"{prefix}step", origin[f"{prefix}steps"])
        prefix += "from "
    return origin | {"earlier updates": total}


# Run folders and logs ----------------------------------------------------------------------------


def card(card: dict[str, Any], folder: Path, logged: int) -> dict[str, Any]:
    """A config.json, whose log reaches step `logged`. The last snapshot says how far a run came."""
    snapshots = folder.glob("snapshots/step-" + "[0-9]" * 7 + ".pt")
    steps = [int(each.stem.removeprefix("step-")) for each in snapshots]
    made_up = dict(step=max(steps, default=logged), finished=False, source="")
    return made_up | card | {"origin": with_earlier_updates(card.get("origin", {}))}


def row(row: dict[str, Any]) -> dict[str, Any]:
    made_up: dict[str, Any] = {}
    if "parent_attention" in row:  # Only the first layer's heads were scored.
        made_up["on_parents"] = [row["parent_attention"]]
    curves = [values for key, values in row.items() if re.match("loss_by_shot_of_(?!ideal)", key)]
    if curves:
        made_up["simpler_loss"] = float(min(map(np.mean, curves)))
    return made_up | row


def lacks_rivals(row: dict[str, Any]) -> bool:
    """Markov chains and regression have gained simpler algorithms. Only a task can score them."""
    return "ability" not in row and ("kl" in row or "relative_loss" in row)


def ability(last: dict[str, Any]) -> dict[str, Any] | None:
    """Today's goal, from a log's last row, if that is enough to tell."""
    if "ability" in last:
        goal = last["ability"]
        return default_goal(goal["scores"]) if is_outdated(goal, last) else goal
    if lacks_rivals(last):
        return None
    if "zero_shot" in last and "last_shot" in last:
        return dict(metric="zero_shot", level=0.9, scores={})
    names = dict(chance_loss="chance", simpler_loss="a simpler algorithm", ideal_loss="ideal")
    known = row(last)
    return default_goal({name: known[key] for key, name in names.items() if key in known})


def is_outdated(goal: dict[str, Any], last: dict[str, Any]) -> bool:
    """With no version, the default lay halfway, and an unknown ideal counted as 0."""
    scores = goal["scores"]
    if "version" in goal or goal["metric"] != "loss":
        return False
    simpler = min(loss for name, loss in scores.items() if name != "ideal")
    if "ideal" not in scores:
        return goal["level"] in (simpler / 2, simpler - simpler / 4)  # The second is regression's.
    is_2_gram_with_all_answers = "loss_by_shot" in last and "counting 2-grams" not in scores
    still_halfway = "counting symbols" in scores and not is_2_gram_with_all_answers
    return goal["level"] == (simpler + scores["ideal"]) / 2 and not still_halfway


def default_goal(scores: dict[str, float]) -> dict[str, Any]:
    """What Task.ability makes of these losses."""
    simpler = min(loss for name, loss in scores.items() if name != "ideal")
    level = simpler - 0.9 * (simpler - scores["ideal"]) if "ideal" in scores else None
    return dict(metric="loss", level=level, scores=scores)


# Saved figures -----------------------------------------------------------------------------------


def panel(panel: dict[str, Any]) -> Any:
    panel = dict(panel)
    run, newline, _ = panel.get("title", "").partition("\n")
    if newline:  # The run was named only in the title.
        panel.setdefault("run", run)
    for name, margin in panel.pop("margins", {}).items():  # one distance to both sides
        values = panel["series"][name]
        if panel["kind"] == "lines":
            [(_, values)] = values
        ends = [np.subtract(values, margin), np.add(values, margin)]
        panel.setdefault("intervals", {})[name] = np.array(ends).tolist()
    return panel
