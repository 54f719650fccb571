"""From numbers to verdicts: 95% intervals, and four labels. docs/scorecard.md explains them."""

from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
from scipy import stats

HOLDS = "holds"
SOME = "holds in some models"
FAILS = "does not hold here"
UNDECIDED = "undecided"
LABELS = [FAILS, UNDECIDED, SOME, HOLDS]  # from the weakest


@dataclass
class Estimate:
    """A number, its independent errors as (variance, degrees of freedom), and what it came from."""

    value: float
    errors: list[tuple[float, int]] = field(default_factory=list)
    each: str = ""  # every model's number, to be printed
    runs: int = 0  # in the smallest of the groups that it compares
    values: Any = ()  # every model's own statistic, if it is a plain mean
    null: "Estimate | None" = None  # what the same statistic is without the ability

    def __sub__(self, null: "Estimate") -> "Estimate":
        each = f"{self.each} against {null.each}"
        runs = min(self.runs, null.runs)
        return Estimate(self.value - null.value, self.errors + null.errors, each, runs)

    def see(self, table: str) -> "Estimate":
        """With a link to one of the scorecard's tables, in place of every model's number."""
        return replace(self, each=f"[the table](#{table})")

    def beside(self, null: Any, style: str = ".2f") -> "Estimate":
        """With a null that it has to beat, but that is not subtracted."""
        each = f"{self.each}, where the null has {listed(null, style)}"
        return replace(self, each=each, null=replace(mean(null), runs=self.runs))

    @property
    def interval(self) -> tuple[float, float]:
        """A t interval, with Welch's degrees of freedom if there are several errors."""
        if self.runs < 2:
            return -np.inf, np.inf
        variance = sum(v for v, _ in self.errors)
        margin = 0.0
        if variance:
            freedom = variance**2 / sum(v * v / n for v, n in self.errors)
            margin = float(stats.t.ppf(0.975, freedom)) * variance**0.5
        return self.value - margin, self.value + margin


def listed(values: Any, style: str = ".2f") -> str:
    texts = [format(value, style) for value in values]
    if len(texts) > 3 and len(set(texts)) == 1:
        return f"{texts[0]} in all {len(texts)}"
    return " / ".join(texts)


def mean(values: Any, style: str = ".2f") -> Estimate:
    """Of independent values, such as one for each seed."""
    n = len(values)
    errors = [(float(np.var(values, ddof=1)) / n, n - 1)] if n > 1 else []
    return Estimate(float(np.mean(values)), errors, listed(values, style), n, values)


def paired(ours: Any, null: Any, *, style: str = ".2f") -> Estimate:
    """The difference of two measures, within each model or seed."""
    each = f"{listed(ours, style)} against {listed(null, style)}"
    return replace(mean(np.subtract(ours, null)), each=each)


def ratio(slow: Any, fast: Any) -> Estimate:
    """The same for the base-2 logarithms of two counts of updates."""
    counts = paired(slow, fast, style=",.0f").each
    return replace(paired(np.log2(slow), np.log2(fast)), each=counts)


def slope(groups: dict[float, Any]) -> Estimate:
    """Of the least-squares line through the groups' means, each with its own spread."""
    x = np.array(list(groups))
    means = list(map(mean, groups.values()))
    weights = (x - x.mean()) / (len(x) * x.var())  # The slope is this weighted sum of the means.
    value = 0.0
    errors = []
    for weight, each in zip(weights, means, strict=True):
        value += weight * each.value
        errors += [(weight * weight * variance, freedom) for variance, freedom in each.errors]
    listing = "; ".join(each.each for each in means)
    return Estimate(value, errors, listing, min(each.runs for each in means))


@dataclass
class Check:
    """One statistic, and the rule that decides it."""

    what: str  # the statistic, in words
    rule: str  # "each > 0.9" is about every model, "mean < 0" about a comparison or a trend
    found: Estimate
    changed: str = ""  # how it was changed after its first data had been seen

    def __post_init__(self) -> None:
        self.about, self.side, bound = self.rule.split()
        self.ratio = bound.endswith("x")  # then the statistic is its base-2 logarithm
        self.bound = np.log2(float(bound[:-1])) if self.ratio else float(bound)

    def meets(self, value: float) -> bool:
        return value > self.bound if self.side == ">" else value < self.bound

    @property
    def meeting(self) -> int:
        return sum(map(self.meets, self.found.values))

    @property
    def label(self) -> str:
        return min(self.by_its_rule, self.by_its_null, key=LABELS.index)

    @property
    def by_its_null(self) -> str:
        """A check that does no better than its null does not hold, whatever its bound is."""
        if self.found.null is None or self.found.runs < 3:
            return HOLDS
        lead = self.found - self.found.null
        sign = 1 if self.side == ">" else -1
        if round(sign * lead.value, 9) <= 0:
            return FAILS
        low, high = lead.interval
        return UNDECIDED if low <= 0 <= high else HOLDS

    @property
    def by_its_rule(self) -> str:
        low, high = self.found.interval
        if self.found.runs < 3:
            return UNDECIDED
        if self.about == "each" and 0 < self.meeting < len(self.found.values):
            return SOME
        if low <= self.bound <= high:
            return UNDECIDED
        return HOLDS if self.meets(self.found.value) else FAILS

    def number(self, value: float) -> str:
        shown = 2 ** min(value, 99) if self.ratio else value
        if abs(shown) >= 10:
            text = f"{shown:.0f}"
        elif abs(shown) >= 2:
            text = f"{shown:.1f}"
        elif abs(shown) >= 0.1:
            text = f"{shown:.2f}"
        else:
            text = f"{shown:.3f}"
        return f"{text}x" if self.ratio else text


def weakest(checks: list[Check]) -> str:
    """The label of a finding, which holds only if all its checks do."""
    return min((check.label for check in checks), key=LABELS.index)
