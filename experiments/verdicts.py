"""From numbers to verdicts: 95% intervals, and one rule for every claim."""

from collections.abc import Callable
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

import numpy as np


def t_quantile(freedom: float, level: float = 0.975) -> float:
    """Of Student's t. As sqrt(freedom) tan(angle), its density is cos(angle)^(freedom - 1)."""
    edges = np.linspace(0, np.pi / 2, 100_001)
    mass = np.append(0, (np.cos((edges[1:] + edges[:-1]) / 2) ** (freedom - 1)).cumsum())
    return float(np.sqrt(freedom) * np.tan(np.interp(2 * level - 1, mass / mass[-1], edges)))


@dataclass
class Estimate:
    """A number, its independent errors as (variance, degrees of freedom), and what it came from."""

    value: float
    errors: list[tuple[float, int]] = field(default_factory=list)
    each: str = ""

    def __sub__(self, null: "Estimate") -> "Estimate":
        each = f"{self.each} against {null.each}"
        return Estimate(self.value - null.value, self.errors + null.errors, each)

    @property
    def interval(self) -> tuple[float, float]:
        """A t interval, with Welch's degrees of freedom if there are several errors."""
        if not self.errors:
            return -np.inf, np.inf
        variance, margin = sum(v for v, _ in self.errors), 0.0
        if variance:
            freedom = variance**2 / sum(v * v / n for v, n in self.errors)
            margin = t_quantile(freedom) * variance**0.5
        return self.value - margin, self.value + margin


def listed(values: Any, style: str = ".2f") -> str:
    return " / ".join(format(value, style) for value in values)


def mean(values: Any, style: str = ".2f") -> Estimate:
    """Of independent values, such as one for each seed."""
    n = len(values)
    errors = [(float(np.var(values, ddof=1)) / n, n - 1)] if n > 1 else []
    return Estimate(float(np.mean(values)), errors, listed(values, style))


def paired(ours: Any, null: Any, *, style: str = ".2f") -> Estimate:
    """The difference of two measures that were taken on the same models."""
    found = mean(np.subtract(ours, null))
    return Estimate(found.value, found.errors, (mean(ours, style) - mean(null, style)).each)


def slope(groups: dict[float, Any]) -> Estimate:
    """Of the least-squares line through the groups' means, each with its own spread."""
    x, means = np.array(list(groups)), list(map(mean, groups.values()))
    pairs = list(zip((x - x.mean()) / (len(x) * x.var()), means, strict=True))
    errors = [(w * w * variance, n) for w, each in pairs for variance, n in each.errors]
    return Estimate(
        sum(w * each.value for w, each in pairs), errors, "; ".join(m.each for m in means)
    )


@dataclass
class Part:
    """One thing that a claim needs: that an estimate is above a bound, or below it."""

    what: str
    estimate: Estimate
    side: str
    bound: float

    @property
    def outcome(self) -> str:
        low, high = self.estimate.interval
        if low <= self.bound <= high:
            return "undecided"
        return "shown" if (low > self.bound) == (self.side == "above") else "contradicted"


def verdict(outcomes: list[str]) -> str:
    if not outcomes:
        return "not run"
    if "shown" in outcomes:
        return "holds" if set(outcomes) == {"shown"} else "in part"
    return "fails" if "contradicted" in outcomes else "not shown"


@dataclass
class Claim:
    where: str  # in the paper
    says: str
    method: str  # the statistic and its null, in words
    measure: Callable[[], list[Part]]
    headline: str = ""  # a few words for the README, if it belongs there

    @cached_property
    def parts(self) -> list[Part]:
        try:
            return self.measure()
        except FileNotFoundError:  # one of its runs has no results
            return []

    @property
    def verdict(self) -> str:
        return verdict([part.outcome for part in self.parts])


@dataclass
class Scorecard:
    """One paper's claims, which are numbered as they come: T1, T2 and so on."""

    letter: str
    claims: dict[str, Claim] = field(default_factory=dict)

    def claim(self, where: str, says: str, headline: str = "") -> Callable:
        """Adds a claim. The function's docstring is printed as its method."""

        def add(measure: Callable[[], list[Part]]) -> None:
            method = " ".join((measure.__doc__ or "").split())
            name = f"{self.letter}{len(self.claims) + 1}"
            self.claims[name] = Claim(where, says, method, measure, headline)

        return add
