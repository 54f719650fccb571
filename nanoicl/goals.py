"""What it means for a run to get there, as its log says. No torch.

A task's `ability` sets the goal. Every row of a log repeats it under "ability", with the scores
that chance, each simpler algorithm and the ideal get on the same sequences.
"""

from dataclasses import dataclass, field

from nanoicl import logs, older
from nanoicl.cli import UserError
from nanoicl.logs import Log, Row


def reaches(metric: str, value: float, level: float) -> bool:
    """A loss or a divergence must fall to its level, and any other metric must rise."""
    if "loss" in metric or metric == "kl":
        return value <= level
    return value >= level


@dataclass(frozen=True)
class Goal:
    """Two goals are the same if their metrics and levels are."""

    metric: str
    level: float | None  # None if it would need an ideal, and the task has none
    why: str = field(default="", compare=False)  # where the level comes from, in words
    obstacle: str = field(default="", compare=False)  # why no run can be timed by it, if none can
    ideal_is_known: bool = field(default=False, compare=False)  # or else it may be out of reach

    def is_met_by(self, row: Row) -> bool:
        if self.level is None or self.obstacle:
            return False
        return reaches(self.metric, row[self.metric], self.level)

    def __str__(self) -> str:
        if self.level is None:
            return "none"
        bound = "at least" if reaches(self.metric, self.level + 1, self.level) else "at most"
        return f"{logs.in_words(self.metric)} is {bound} {self.level:.3f}{self.why}"


def goal_of(log: Log, share: float | None = None) -> Goal:
    """The task's own goal, or else the loss that is a share of the way from chance to the ideal."""
    if share is not None:
        levels = logs.levels(log)
        chance = levels["chance"]
        level = chance - share * (chance - levels.get("ideal", 0))
        why = way(level, {"chance": chance}, levels.get("ideal"))
        return Goal("loss", level, why, ideal_is_known="ideal" in levels)

    ability = older.ability(log[-1])
    if ability is None:
        cause = "this log is too old to say what the simpler algorithms score"
        raise UserError(f"{cause}: use transfer.py report, or give the goal as a share or a loss")
    metric = ability["metric"]
    level = ability["level"]
    if level is None:
        return Goal(metric, None, obstacle="the task has no known ideal to set a goal by")
    rivals = dict(ability["scores"])
    ideal = rivals.pop("ideal", None)
    why = way(level, rivals, ideal) if metric == "loss" else ""
    return Goal(metric, level, why, obstacle(metric, level, rivals, ideal), ideal is not None)


def way(level: float, rivals: dict[str, float], ideal: float | None) -> str:
    """In words, where a loss lies between the best of some rivals and the ideal."""
    best = min(rivals, key=rivals.__getitem__)
    distance = rivals[best] - (ideal or 0)
    if distance <= 0:
        return ""
    share = (rivals[best] - level) / distance
    end = "0, since the ideal is unknown" if ideal is None else f"the ideal ({ideal:.3f})"
    return f", which is {share:.0%} of the way from {best} ({rivals[best]:.3f}) to {end}"


def obstacle(metric: str, level: float, rivals: dict[str, float], ideal: float | None) -> str:
    """A goal shows an ability only if the ideal meets it, and nothing simpler does."""
    if ideal is not None and not reaches(metric, ideal, level):
        return f"even the ideal scores only {ideal:.3f}"
    for name, score in rivals.items():
        if reaches(metric, score, level):
            return f"even {name} meets it, with {score:.3f}"
    return ""
