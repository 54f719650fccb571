"""The claims of Transfer. Their rules were fixed before measuring, except where one says not."""

from collections.abc import Callable
from math import log2
from typing import Any

import numpy as np

from experiments.study import Result, result
from experiments.task_transfer import ARMS, SEEDS, SHARES
from experiments.verdicts import Estimate, Part, Scorecard, mean, paired, slope

CLAIMS = Scorecard("T")
claim = CLAIMS.claim
HARD = ("quad", "cube")


# Reading the results -----------------------------------------------------------------------------


def seeds(arm: str, whole: bool = False) -> list[Result]:
    """An arm's runs, or only those that took all their updates."""
    count = min(ARMS[arm].seeds, ARMS[arm].whole) if whole else ARMS[arm].seeds
    return [result(f"{arm}-seed{seed}") for seed in SEEDS[:count]]


def each(arm: str, measure: Callable[[Result], Any], whole: bool = False) -> list:
    return list(map(measure, seeds(arm, whole)))


def updates_to(run: Result, goal: float) -> float:
    """Where the line between two evaluations first crosses a loss. If it never does, the end."""
    steps, losses = run["log"]["step"], run["log"]["loss"]
    i = next((i for i, loss in enumerate(losses) if loss <= goal), None)
    if not i:
        return steps[-1] if i is None else 1
    return float(np.interp(goal, [losses[i], losses[i - 1]], [steps[i], steps[i - 1]]))


def updates(arm: str, share: float = 0.5) -> list[float]:
    chance, ideal = seeds(arm)[0]["levels"].values()
    return [updates_to(run, chance - share * (chance - ideal)) for run in seeds(arm)]


def side_by_side(ours: Any, null: Any, style: str = ".3f") -> Estimate:
    """The difference within each of the seeds that both have."""
    count = min(len(ours), len(null))
    return paired(ours[:count], null[:count], style=style)


def doublings(slow: Any, fast: Any) -> Estimate:
    found = side_by_side(np.log2(slow), np.log2(fast))
    return Estimate(found.value, found.errors, side_by_side(slow, fast, ",.0f").each)


def sooner(arm: str, than: str, share: float = 0.5) -> Estimate:
    return doublings(updates(than, share), updates(arm, share))


def at_each_share(arm: str, than: str, times: float = 1) -> list[Part]:
    what = f", {times:g} times sooner" if times > 1 else ""
    return [
        Part(f"to {share:.0%}{what}", sooner(arm, than, share), "above", round(log2(times), 2))
        for share in SHARES
    ]


def gap(arm: str) -> list[float]:
    return each(arm, lambda run: run["final"]["loss"] - run["final"]["ideal_loss"], whole=True)


def kl(arm: str) -> list[float]:
    return each(arm, lambda run: run["final"]["kl"], whole=True)


def on_parent(arm: str, k: int = 0, which: Callable = max) -> list[float]:
    """The share of the first layer's attention that a parent gets, from its best head."""
    return each(arm, lambda run: which(h[k] for h in run["final"]["parent_attention"]), whole=True)


def relative_loss(arm: str) -> list[float]:
    return each(arm, lambda run: sum(run["errors"]) / sum(run["sizes"]))


def with_the_test_set(arm: str) -> Estimate:
    """The relative loss, with an interval that covers the test sequences as well as the seeds."""
    found, sizes = mean(relative_loss(arm), ".3f"), np.array(seeds(arm)[0]["sizes"])
    errors = np.mean(each(arm, lambda run: run["errors"]), 0)
    by_set = mean((errors - found.value * sizes) / sizes.mean())
    return Estimate(found.value, found.errors + by_set.errors, found.each)


def below_scratch(link: str, factor: float) -> list[float]:
    """The updates until a fine-tune's loss is this much of the last that scratch reaches."""
    pairs = zip(seeds(f"{link}-from-lin"), seeds(link), strict=True)
    return [updates_to(run, factor * scratch["log"]["loss"][-1]) for run, scratch in pairs]


def norm_change(arm: str) -> list[float]:
    return each(arm, lambda run: abs(run["norm"][1][-1] - 1))


def formula(arm: str, name: str, of: str) -> list[float]:
    return each(arm, lambda run: run["formulas"][name][of])


# Markov chains -----------------------------------------------------------------------------------


@claim("Sec. 3.1, Fig. 1", "In (2, free), one head of the first layer holds the causal matrix.")
def _() -> list[Part]:
    """The share of the best head's attention that lands on the true parent. Equal attention to all
    earlier positions would give 0.08."""
    return [Part("the best head", mean(on_parent("free")), "above", 0.5)]


@claim("Sec. 3.1, Fig. 1", "The other head is a dummy.")
def _() -> list[Part]:
    """Its attention on the parent, and how much the loss rises without it. Silencing a head also
    takes away whatever constant it adds, so we hold it at its mean output too. The whole way from
    chance to the ideal loss is 0.5."""
    rises = {name: [run[name] for run in seeds("free")] for name in ("silenced", "averaged")}
    idle = [Part(name, mean(rise, ".3f"), "below", 0.02) for name, rise in rises.items()]
    return [Part("on the parent", mean(on_parent("free", which=min)), "below", 0.25), *idle]


@claim("Sec. 3.1, Fig. 1", "With the true causal matrix grafted in, the output is Eq. 3.1.")
def _() -> list[Part]:
    """The cosine of the two distributions, on 2,000 sequences. The null is the same model with the
    wrong graph, that of (2, diag), grafted in."""

    def cosine(graph: str, of: str) -> list[float]:
        return each("free", lambda run: run[f"{graph}_graft"][of])

    over = {of: side_by_side(cosine("true", of), cosine("wrong", of)) for of in ("median", "mean")}
    parts = [Part(f"{of}, less the null's", found, "above", 0) for of, found in over.items()]
    return [Part("median", mean(cosine("true", "median"), ".3f"), "above", 0.98), *parts]


@claim(
    "Sec. 3.2, Fig. 2",
    "Starting from (2, diag) shortens the plateau of (3, diag), against a tuned baseline.",
    "A 2-gram model with the right first parent shortens the 3-gram plateau.",
)
def _() -> list[Part]:
    """The base-2 logarithm of scratch's updates over the fine-tune's, to three shares of the way
    from chance to the ideal loss. Both have the initial scale that was best for scratch."""
    return at_each_share("three-from-diag", "three")


@claim(
    "Sec. 3.2, Fig. 2",
    "So does starting from (2, free), against the same baseline.",
    "A 2-gram model with the wrong parents shortens the plateau of a tuned baseline. (It fails"
    " narrowly. With the paper's settings, one seed gains 5 times.)",
)
def _() -> list[Part]:
    """The same."""
    return at_each_share("three-from-free", "three")


@claim(
    "Sec. 3.2, Fig. 2; our setting",
    "From small initial weights, (2, diag) shortens the plateau.",
    "The right parent also helps when the initial weights are small.",
)
def _() -> list[Part]:
    """The same, with an initial scale of 0.25. The paper does not state its own."""
    return at_each_share("scale0.25-three-from-diag", "scale0.25-three")


@claim("Sec. 3.2, Fig. 2", "The fine-tunes end about as well as scratch.")
def _() -> list[Part]:
    """The final loss less scratch's. The bound is a tenth of the way from chance to the ideal."""
    return [
        Part(source, side_by_side(gap(f"three-from-{source}"), gap("three")), "below", 0.034)
        for source in ("diag", "free")
    ]


@claim("Takeaway 1, Fig. 2", "Both fine-tunes come to hold the two causal matrices of (3, diag).")
def _() -> list[Part]:
    """The best head's share of attention on each parent. Equal attention would give 0.07."""
    return [
        Part(f"{source}, parent {k + 1}", mean(on_parent(f"three-from-{source}", k)), "above", 0.25)
        for source in ("diag", "free")
        for k in (0, 1)
    ]


@claim("Takeaway 1, Fig. 2", "A graft adapts 10 times faster than (2, free) alone (tested at 5).")
def _() -> list[Part]:
    """The base-2 logarithm of the ungrafted model's updates over the grafted one's. We ask that it
    is faster, and then for half of the paper's factor."""
    pair = "graft", "three-from-free"
    return at_each_share(*pair) + at_each_share(*pair, times=5)


@claim(
    "Takeaway 1",
    "The 2-gram's second layer is of use to the 3-gram.",
    "The 2-gram's induction circuit is of use to the 3-gram.",
)
def _() -> list[Part]:
    """The null is a random second layer and unembedding, above the same graft. First the speed-up
    over it, in doublings. Then the loss less the null's, when only the first layer's OV trains, for
    400 updates."""
    frozen = Part("frozen", side_by_side(gap("frozen"), gap("frozen-random")), "below", 0)
    return [*at_each_share("graft", "graft-random"), frozen]


@claim(
    "Takeaway 1",
    "The second layer's induction circuit stays unchanged.",
    "The induction circuit stays unchanged. (It mostly keeps its direction, but does change.)",
)
def _() -> list[Part]:
    """Three tests of function. The composed match on the first parent should keep its direction:
    we give its cosine to the start, and that less scratch's. Freezing should cost little: we give
    the loss of the previous claim's frozen model, less that of one in which everything trains. And
    putting the source's second layer and unembedding back into the fine-tune should cost little.
    "Little" is a tenth of the way from chance to the ideal loss."""

    def of(arm: str, key: str) -> list[float]:
        return each(arm, lambda run: run[key], whole=True)

    parts = [Part("freezing", side_by_side(gap("frozen"), gap("unfrozen")), "below", 0.034)]
    for source in ("diag", "free"):
        cosine, undone = (of(f"three-from-{source}", key) for key in ("match_cosine", "undone"))
        over = side_by_side(cosine, of("three", "match_cosine"), ".2f")
        parts.append(Part(f"{source}, match", mean(cosine), "above", 0.9))
        parts.append(Part(f"{source}, match less scratch's", over, "above", 0))
        parts.append(Part(f"{source}, putting it back", mean(undone), "below", 0.034))
    return parts


@claim("Takeaway 2, Fig. 2", "(2, diag) gets there 2 times sooner than (2, free) (tested at 1.5).")
def _() -> list[Part]:
    """The speed-up of one fine-tune over the other, in doublings. We ask that it is faster, and
    then for 1.5 times."""
    pair = "three-from-diag", "three-from-free"
    return at_each_share(*pair) + at_each_share(*pair, times=1.5)


@claim("Takeaway 2, Fig. 2", "It also ends with a lower KL, and a cleaner second causal matrix.")
def _() -> list[Part]:
    """The fine-tune from (2, diag), less that from (2, free)."""
    diag, free = "three-from-diag", "three-from-free"
    return [
        Part("KL", side_by_side(kl(diag), kl(free)), "below", 0),
        Part("on parent 2", side_by_side(on_parent(diag, 1), on_parent(free, 1)), "above", 0),
    ]


SIMILAR = {0.25: "three-from-free", 0.57: "three-from-half", 0.97: "three-from-diag"}


@claim("Sec. 1; our measure", "A more similar source transfers better.")
def _() -> list[Part]:
    """The slope against the share of parent edges in common, over three sources. The outer two are
    those of the last two claims, so this is not separate evidence."""
    times = {shared: np.log2(updates(arm)) for shared, arm in SIMILAR.items()}
    return [
        Part("log2 of the updates to 50%", slope(times), "below", 0),
        Part(
            "final loss", slope({shared: gap(arm) for shared, arm in SIMILAR.items()}), "below", 0
        ),
    ]


# Regression --------------------------------------------------------------------------------------


@claim(
    "Secs. 4.1 and 4.2, Fig. 3",
    "Lin learns the copying head, quad and cube do not, and the fine-tunes keep it.",
    "Linear regression builds a copying head. The harder tasks keep it, and do not find it alone in"
    " 12,000 updates.",
)
def _() -> list[Part]:
    """The share of a y's attention that lands on its x. Equal attention would give 0.09."""
    have = ["lin", *(f"{link}-from-lin" for link in HARD)]
    lack = [Part(link, mean(on_parent(link)), "below", 0.25) for link in HARD]
    return [Part(arm, mean(on_parent(arm)), "above", 0.9) for arm in have] + lack


@claim("Sec. 4.1, Fig. 3", "The copying entries of lin's QK circuit approach 40.")
def _() -> list[Part]:
    """Their mean. We ask for half of the paper's value."""
    return [Part("lin", mean(each("lin", lambda run: run["copying_entry"]), ".1f"), "above", 20)]


@claim("Mechanism 2", "Lin's second layer gathers the context into the query's position.")
def _() -> list[Part]:
    """The relative loss of the best linear reading of what that head gathers, less that of the
    query's stream before it. Then its attention on the y's, where equal attention gives 0.49."""
    gathered, before = ([run["read"][k] for run in seeds("lin")] for k in ("gathered", "before"))
    return [
        Part("reading the answer", side_by_side(gathered, before), "below", 0),
        Part("on the y's", mean(each("lin", lambda run: run["on_the_ys"])), "above", 0.49),
    ]


@claim("our test", "Lin does better than one gradient step, and worse than least squares.")
def _() -> list[Part]:
    """Its relative loss, less each formula's. The step has its best size."""
    ours = relative_loss("lin")
    return [
        Part(name, side_by_side(ours, formula("lin", name, "loss")), side, 0)
        for name, side in {"one gradient step": "below", "least squares": "above"}.items()
    ]


@claim(
    "Sec. 4.2, Fig. 4",
    "The fine-tunes end far below quad and cube from scratch.",
    "Quadratic and cubic regression end far better after linear regression (12,000 updates).",
)
def _() -> list[Part]:
    """The relative loss less scratch's, on 40,000 sequences for quad and 200,000 for cube. The
    interval covers the choice of sequences as well as of seeds."""
    return [
        Part(link, with_the_test_set(f"{link}-from-lin") - with_the_test_set(link), "below", -0.1)
        for link in HARD
    ]


@claim("Sec. 1", "After lin, quad needs 90% fewer examples.")
def _() -> list[Part]:
    """The share of the budget after which the fine-tune has the loss that scratch ends with. As in
    the paper, the source's own examples are not counted."""
    return [Part("quad", mean(np.divide(below_scratch("quad", 1), 12_000), ".3f"), "below", 0.1)]


@claim("Sec. 4.2, Fig. 4", "The fine-tunes' losses drop within 50 steps, or 5% of the budget.")
def _() -> list[Part]:
    """The updates until the loss is a tenth below scratch's last. The paper's 50 steps are 6,400
    updates. Our runs are shorter and have a higher learning rate, and 5% of them is 600."""
    return [
        Part(f"{link}, {name}", mean(below_scratch(link, 0.9), ",.0f"), "below", bound)
        for link in HARD
        for name, bound in {"50 steps": 6400, "5%": 600}.items()
    ]


@claim("Takeaway 3, Fig. 4", "Fine-tunes move the second FFN's norm by over 50%, unlike scratch.")
def _() -> list[Part]:
    """The change in Eq. C.3, as a share of its random start. The fine-tunes inherit lin's change,
    so the null is lin. We added the last part of each link after measuring: what fine-tuning
    itself adds, less what scratch does."""
    parts = []
    for link in HARD:
        change = norm_change(f"{link}-from-lin")
        parts.append(Part(link, mean(change), "above", 0.5))
        over = side_by_side(change, norm_change("lin"), ".2f")
        parts.append(Part(f"{link}, less lin's", over, "above", 0))
        own = side_by_side(np.subtract(change, norm_change("lin")), norm_change(link), ".2f")
        parts.append(Part(f"{link}, its own less scratch's", own, "above", 0))
    return parts


@claim(
    "Takeaway 3, Fig. 4",
    "From scratch, it moves by under 17% (at our learning rate).",
    "From scratch, the second MLP's norm stays put (at four times the paper's learning rate).",
)
def _() -> list[Part]:
    """The same change."""
    return [Part(link, mean(norm_change(link)), "below", 0.17) for link in HARD]


@claim(
    "Sec. 1; our test",
    "Training on both tasks together is worse than training on them in order.",
    "Training on both tasks together is worse than in order (in regression, losses unweighted).",
)
def _() -> list[Part]:
    """The final loss on the hard task after 24,000 updates on an even mix, less that after 12,000
    on the easy task and 12,000 on the hard one."""
    markov = side_by_side(gap("mixed-markov"), gap("three-from-diag"))
    quad = side_by_side(relative_loss("mixed-regression"), relative_loss("quad-from-lin"))
    return [Part("2-grams and 3-grams", markov, "above", 0), Part("lin and quad", quad, "above", 0)]
