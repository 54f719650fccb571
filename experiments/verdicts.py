"""From numbers to verdicts: 95% intervals, and four labels. docs/scorecard.md explains them."""

from collections.abc import Callable, Collection
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from experiments.study import NoRuns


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
    each: str = ""  # every model's number, to be printed
    runs: int = 0  # in the smallest of the groups that it compares
    values: Any = ()  # every model's own statistic, if it is a plain mean

    def __sub__(self, null: "Estimate") -> "Estimate":
        each, runs = f"{self.each} against {null.each}", min(self.runs, null.runs)
        return Estimate(self.value - null.value, self.errors + null.errors, each, runs)

    def beside(self, null: Any, style: str = ".2f") -> "Estimate":
        """With a null that is printed, but not subtracted."""
        return replace(self, each=f"{self.each}, where the null has {listed(null, style)}")

    @property
    def interval(self) -> tuple[float, float]:
        """A t interval, with Welch's degrees of freedom if there are several errors."""
        if self.runs < 2:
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
    return Estimate(float(np.mean(values)), errors, listed(values, style), n, values)


def paired(ours: Any, null: Any, *, style: str = ".2f") -> Estimate:
    """The difference of two measures, within each model or seed that both have."""
    count = min(len(ours), len(null))
    ours, null = ours[:count], null[:count]
    return replace(mean(np.subtract(ours, null)), each=(mean(ours, style) - mean(null, style)).each)


def ratio(slow: Any, fast: Any) -> Estimate:
    """The same for the base-2 logarithms of two counts of updates."""
    return replace(paired(np.log2(slow), np.log2(fast)), each=paired(slow, fast, style=",.0f").each)


def slope(groups: dict[float, Any]) -> Estimate:
    """Of the least-squares line through the groups' means, each with its own spread."""
    if len(groups) < 2:
        raise NoRuns
    x, means = np.array(list(groups)), list(map(mean, groups.values()))
    pairs = list(zip((x - x.mean()) / (len(x) * x.var()), means, strict=True))
    errors = [(w * w * variance, n) for w, each in pairs for variance, n in each.errors]
    listing, runs = "; ".join(each.each for each in means), min(each.runs for each in means)
    return Estimate(sum(w * each.value for w, each in pairs), errors, listing, runs)


@dataclass
class Claim:
    """One thing that a paper says, and the one statistic that decides it."""

    measure: Callable[[str], Estimate]  # of an arm. Its docstring has the claim, then the method.
    where: str  # in the paper
    rule: str  # "each > 0.9" is about every model, "mean < 0" about a comparison or a trend
    paper: str = ""  # the paper's own number
    unit: str = ""  # what our number is, in a few words
    changed: str = ""  # how it was changed after its first data had been seen
    arms: tuple[str, ...] = ()  # if only these have the runs that it needs

    def __post_init__(self) -> None:
        self.name = self.measure.__name__.replace("_", "-")
        says, _, method = (self.measure.__doc__ or "").partition("\n")
        self.says, self.method = says, " ".join(method.split())
        self.about, self.side, bound = self.rule.split()
        self.ratio = bound.endswith("x")  # then the statistic is its base-2 logarithm
        self.bound = np.log2(float(bound[:-1])) if self.ratio else float(bound)

    def estimate(self, arm: str) -> Estimate:
        try:
            return self.measure(arm)
        except NoRuns:
            return Estimate(np.nan)

    def meets(self, value: float) -> bool:
        return value > self.bound if self.side == ">" else value < self.bound

    def verdict(self, found: Estimate) -> str:
        if found.runs < 3:
            return "too few runs"
        if self.about == "each":
            count = sum(map(self.meets, found.values))
            if 0 < count < len(found.values):
                return f"in some models ({count} of {len(found.values)})"
        low, high = found.interval
        if low <= self.bound <= high:
            return "too few runs"
        return "replicates" if self.meets(found.value) else "does not replicate here"

    def number(self, value: float) -> str:
        shown = 2 ** min(value, 99) if self.ratio else value
        digits = ".0f" if abs(shown) >= 10 else ".1f" if abs(shown) >= 2 else ".2f"
        return format(shown, ".3f" if abs(shown) < 0.1 else digits) + "x" * self.ratio


@dataclass
class Paper:
    arms: dict[str, str]  # the prefix of an arm's runs, and its name. The first arm decides.
    questions: dict[str, list[str]]  # each with the names of its claims, of which the first leads
    runs: Collection[str]  # all that are planned
    claims: dict[str, Claim] = field(default_factory=dict)

    def claim(self, *words: Any, **more: Any) -> Callable:
        def add(measure: Callable) -> Callable:
            claim = Claim(measure, *words, **more)
            self.claims[claim.name] = claim
            return measure

        return add
