"""The claims of Transfer. Each function's docstring is the claim, and then its method."""

from collections.abc import Callable
from dataclasses import replace

import numpy as np

import transfer
from experiments.study import Result, results
from experiments.transfer_paper.runs import ARMS, OWN_SEEDS, RUNS, SEEDS, SHARES
from experiments.verdicts import Estimate, Paper, mean, paired, ratio, slope

PAPER = Paper(
    {"own-": "The paper's settings", "": "Our quick recipe"},
    {
        "Does a 2-gram model build an induction circuit?": ["parent-head", "graft-counts"],
        "Do 2-grams speed up 3-grams?": ["right-parent-helps", "wrong-parent-helps", "diag-twice"],
        "Is the circuit reused, by the paper's test?": [
            "graft-is-fast",
            "second-layer-helps",
            "circuit-unchanged",
        ],
        "Does linear regression build a copying head?": ["lin-copies", "scratch-cannot-copy"],
        "Does linear regression unlock quadratic regression?": [
            "lin-unlocks-quad",
            "lin-unlocks-cube",
        ],
        "From scratch, does the MLP stay put?": ["scratch-mlp-stays", "fine-tuned-mlp-moves"],
    },
    RUNS,
)
claim, QUICK, HARD = PAPER.claim, ("",), ("quad", "cube")
TUNED_3, TUNED_LIN = ("three-from-diag", "three-from-free"), ("quad-from-lin", "cube-from-lin")


# Reading the results -----------------------------------------------------------------------------


def seeds(name: str, whole: bool = False) -> list[Result]:
    """The runs of one kind. `whole` keeps those that take all their updates, if there are any."""
    arm = ARMS[name]
    count = min(arm.seeds, arm.whole) if whole and arm.whole else arm.seeds
    return results(f"{name}-seed{s}" for s in (OWN_SEEDS if "own-" in name else SEEDS)[:count])


def each(arm: str, names: str | tuple, measure: Callable) -> list:
    """A measure of each run of one kind, or of several. Whole runs are preferred, as in `seeds`."""
    kinds = [names] if isinstance(names, str) else names
    return [measure(run) for name in kinds for run in seeds(arm + name, whole=True)]


def updates_to(run: Result, goal: float) -> float:
    """If it never reaches this loss, it counts as getting there at its end."""
    log = [
        dict(step=n, loss=v) for n, v in zip(run["log"]["step"], run["log"]["loss"], strict=True)
    ]
    return min(max(transfer.updates_to(log, loss=goal), 1), log[-1]["step"])


def updates(name: str, shares: tuple = SHARES) -> np.ndarray:
    """To some shares of the way from chance to the ideal loss, as a geometric mean."""
    chance, ideal = seeds(name)[0]["levels"].values()
    goals = [chance - share * (chance - ideal) for share in shares]
    return np.exp(
        np.log([[updates_to(run, goal) for goal in goals] for run in seeds(name)]).mean(1)
    )


def sooner(arm: str, name: str, than: str = "three") -> Estimate:
    return ratio(updates(arm + than), updates(arm + name))


def less(arm: str, name: str, null: str, measure: Callable) -> Estimate:
    return paired(each(arm, name, measure), each(arm, null, measure), style=".3f")


def gap(run: Result) -> float:
    return run["final"]["loss"] - run["final"]["ideal_loss"]


def on_parent(run: Result, k: int = 0) -> float:
    """The share of the first layer's attention that a parent gets, from its best head."""
    return max(head[k] for head in run["final"]["parent_attention"])


def relative_loss(run: Result) -> float:
    return sum(run["errors"]) / sum(run["sizes"])


def with_the_test_set(name: str) -> Estimate:
    """The relative loss, with an interval that covers the test sequences as well as the seeds."""
    found, sizes = mean(each("", name, relative_loss), ".3f"), np.array(seeds(name)[0]["sizes"])
    errors = np.mean(each("", name, lambda run: run["errors"]), 0)
    by_set = mean((errors - found.value * sizes) / sizes.mean())
    return replace(found, errors=found.errors + by_set.errors)


def budget_to(arm: str, link: str, factor: float) -> list[float]:
    """The share of its updates until a fine-tune's loss is this much of scratch's last."""
    pairs = zip(seeds(f"{arm}{link}-from-lin"), seeds(arm + link), strict=False)
    return [updates_to(run, factor * null["log"]["loss"][-1]) / run["step"] for run, null in pairs]


def norm_change(run: Result) -> float:
    return abs(run["norm"][1][-1] - 1)


# Markov chains -----------------------------------------------------------------------------------


@claim("Fig. 1", "each > 0.5", "one head", "attention on the parent")
def parent_head(arm: str) -> Estimate:
    """In (2, free), one head of the first layer holds the causal matrix.
    The share of the best head's attention on the true parent. Equal attention would give 0.08."""
    return mean(each(arm, "free", on_parent))


@claim("Fig. 1; our test", "each < 0.02")
def dummy_head(arm: str) -> Estimate:
    """The other head can be removed.
    The rise in the loss when it is silenced or held at its mean, whichever is less. The whole way
    from chance to the ideal loss is 0.5. The paper says only that its QK circuit is a dummy."""
    return mean(each(arm, "free", lambda run: min(run["silenced"], run["averaged"])), ".3f")


@claim("Fig. 1", "each > 0.98", "near 1", "median cosine")
def graft_counts(arm: str) -> Estimate:
    """With the true causal matrix grafted in, the output is Eq. 3.1.
    Their median cosine on 2,000 sequences. The null has the wrong graph, (2, diag), grafted in."""
    true = each(arm, "free", lambda run: run["true_graft"]["median"])
    return mean(true, ".3f").beside(each(arm, "free", lambda run: run["wrong_graft"]["median"]))


@claim("Fig. 2", "mean > 1x", "sooner", "speed-up from the right parent")
def right_parent_helps(arm: str) -> Estimate:
    """Starting from (2, diag) shortens the plateau of (3, diag).
    Scratch's updates over the fine-tune's. Each is the geometric mean of the updates to 40%, 50%
    and 70% of the way from chance to the ideal loss."""
    return sooner(arm, "three-from-diag")


@claim("Fig. 2", "mean > 1x", "sooner", "speed-up")
def wrong_parent_helps(arm: str) -> Estimate:
    """So does starting from (2, free).
    The same."""
    return sooner(arm, "three-from-free")


@claim("our setting", "mean > 1x", arms=QUICK)
def small_init_helps(arm: str) -> Estimate:
    """(2, diag) also helps when the initial weights are small.
    The same, with `--init-scale 0.25`."""
    return sooner("scale0.25-", "three-from-diag")


@claim("Takeaway 2", "mean > 1.5x", "2x", "speed-up")
def diag_twice(arm: str) -> Estimate:
    """(2, diag) gets there well before (2, free).
    The updates from (2, free), over those from (2, diag)."""
    return sooner(arm, "three-from-diag", "three-from-free")


@claim("Takeaway 2", "mean < 0", arms=QUICK)
def diag_ends_closer(arm: str) -> Estimate:
    """It also ends with a lower KL divergence from Eq. 3.1.
    The fine-tune from (2, diag), less that from (2, free)."""
    return less(arm, *TUNED_3, lambda run: run["final"]["kl"])


@claim("Takeaway 2", "mean > 0", arms=QUICK)
def diag_ends_cleaner(arm: str) -> Estimate:
    """It also ends with a cleaner second causal matrix.
    The same, for the best head's attention on the second parent."""
    return less(arm, *TUNED_3, lambda run: on_parent(run, 1))


@claim("Fig. 2", "each < 0.034", arms=QUICK)
def fine_tunes_end_well(arm: str) -> Estimate:
    """The fine-tunes from (2, diag), and then from (2, free), end about as well as scratch.
    The final loss less scratch's. The bound is a tenth of the way from chance to the ideal."""
    null = np.mean(each(arm, "three", gap))
    return mean(np.array(each(arm, TUNED_3, gap)) - null, ".3f")


@claim("Takeaway 1", "each > 0.25", arms=QUICK)
def both_parents(arm: str) -> Estimate:
    """Both come to hold the two causal matrices of (3, diag).
    The best head's attention on the parent that gets less. Equal attention would give 0.07."""
    return mean(each(arm, TUNED_3, lambda run: min(on_parent(run), on_parent(run, 1))))


@claim("Takeaway 1", "mean > 5x", "10x", "speed-up from grafting in the new parents")
def graft_is_fast(arm: str) -> Estimate:
    """A graft adapts far sooner than (2, free) alone.
    The ungrafted model's updates over the grafted one's. We ask for half of the paper's factor."""
    return sooner(arm, "graft", "three-from-free")


@claim("Takeaway 1; our test", "mean > 1x", "it helps", "speed-up")
def second_layer_helps(arm: str) -> Estimate:
    """The 2-gram's second layer is of use to the 3-gram.
    The updates of a graft under a random second layer and unembedding, over the graft's."""
    return sooner(arm, "graft", "graft-random")


@claim("Takeaway 1; our test", "mean < 0")
def frozen_layer_helps(arm: str) -> Estimate:
    """It is of use even when it is frozen.
    The loss above the ideal, less a random second layer's, when only the first layer's OV trains
    above a graft. That takes 400 quick updates, or 50 of the paper's steps."""
    return less(arm, "frozen", "frozen-random", gap)


@claim("Takeaway 1; our test", "mean < 0.034")
def freezing_is_free(arm: str) -> Estimate:
    """Freezing it costs little.
    That loss, less the loss when everything trains for as long, the grafted QK included."""
    return less(arm, "frozen", "unfrozen", gap)


STOPPED = "it was extended to the paper's settings after most of those runs, measured at their stop"


@claim("Takeaway 1", "each > 0.9", changed=STOPPED)
def match_keeps_direction(arm: str) -> Estimate:
    """In both fine-tunes, the composed match on the first parent keeps its direction.
    Its cosine to the start. The null is scratch, against its own random start. Any working
    induction circuit has about this direction, so the cosine cannot tell reuse from relearning."""
    tuned, null = (each(arm, k, lambda run: run["match_cosine"]) for k in (TUNED_3, "three"))
    return mean(tuned).beside(null)


@claim(
    "Takeaway 1; our test", "each < 0.034", "unchanged", "loss added by putting it back", STOPPED
)
def circuit_unchanged(arm: str) -> Estimate:
    """The second layer stays unchanged in both fine-tunes.
    The rise in the loss when the source's second layer and unembedding are put back. This is
    stricter than the paper's test, which is the graft. The null is scratch."""
    tuned, null = (each(arm, k, lambda run: run["undone"]) for k in (TUNED_3, "three"))
    return mean(tuned).beside(null)


SIMILAR = {0.25: "three-from-free", 0.57: "three-from-half", 0.97: "three-from-diag"}


@claim("Sec. 1; our measure", "mean < 0", changed="each group got its own variance", arms=QUICK)
def similar_sources_help(arm: str) -> Estimate:
    """A more similar source transfers sooner.
    The slope of log2(updates) against the share of parent edges in common, over three sources. The
    outer two are (2, free) and (2, diag), so this is not separate evidence."""
    return slope({shared: np.log2(updates(name)) for shared, name in SIMILAR.items()})


@claim("Sec. 1; our test", "mean > 0", arms=QUICK)
def mixing_grams_is_worse(arm: str) -> Estimate:
    """Training on 2-grams and 3-grams together is worse than in order.
    The loss above the ideal after 24,000 updates on an even mix, less that after 12,000 of each."""
    return less(arm, "mixed-markov", "three-from-diag", gap)


# Regression --------------------------------------------------------------------------------------


@claim("Fig. 3", "each > 0.9", "it does", "attention from a y to its x")
def lin_copies(arm: str) -> Estimate:
    """Lin learns the copying head, and its fine-tunes on quad and cube keep it.
    The share of a y's attention that lands on its x. Equal attention would give 0.09."""
    return mean(each(arm, ("lin", *TUNED_LIN), on_parent))


@claim("Fig. 3", "each < 0.25", "they do not", "the same attention")
def scratch_cannot_copy(arm: str) -> Estimate:
    """Quad and cube do not learn it from scratch, within the budget.
    The same share."""
    return mean(each(arm, HARD, on_parent))


@claim("Fig. 3", "each > 20", "40")
def copying_entries(arm: str) -> Estimate:
    """The copying entries of lin's QK circuit approach 40.
    Their mean. We ask for half of the paper's value."""
    return mean(each(arm, "lin", lambda run: run["copying_entry"]), ".1f")


@claim("Mechanism 2", "each < -0.1")
def second_layer_gathers(arm: str) -> Estimate:
    """Lin's second layer gathers the context into the query's position.
    The relative loss of the best linear reading of what its head gathers, less that of the query's
    stream before it."""
    return paired(*np.transpose(each(arm, "lin", lambda run: list(run["read"].values()))))


@claim("our test", "each > 0.5")
def kernel_regression(arm: str) -> Estimate:
    """That head weighs each y by the likeness x_i . x of its example to the query.
    The size of the correlation with its scores. The null is the correlation with y_i."""
    follow = each(arm, "lin", lambda run: run["scores_follow"])
    return mean([abs(f["x_i . x"]) for f in follow]).beside([abs(f["y_i"]) for f in follow])


@claim("our test", "each < 0")
def beats_one_step(arm: str) -> Estimate:
    """Lin does better than one step of gradient descent, though least squares makes no error.
    Its relative loss, less that of one step of the best size."""
    step = each(arm, "lin", lambda run: run["formulas"]["one gradient step"]["loss"])
    return paired(each(arm, "lin", relative_loss), step, style=".3f")


@claim("our test", "each < 0.1", changed="the formula was found by looking at the models")
def plateau_is_a_formula(arm: str) -> Estimate:
    """Quad from scratch answers c mean(y) |x|^2, which never pairs an x with its y.
    Their mean squared distance, over E[y^2]. The null is the formula's distance from y."""
    found = each(arm, "quad", lambda run: run["formulas"]["mean(y) |x|^2"])
    return mean([f["apart"] for f in found], ".3f").beside([found[0]["loss"]])


@claim("Fig. 4", "mean < -0.1", "far lower", "relative loss less scratch's")
def lin_unlocks_quad(arm: str) -> Estimate:
    """After lin, quad ends far below quad from scratch.
    The relative loss less scratch's, on 40,000 sequences. The interval covers their choice too."""
    return with_the_test_set(f"{arm}quad-from-lin") - with_the_test_set(f"{arm}quad")


@claim("Fig. 4", "mean < -0.1", "far lower", "the same")
def lin_unlocks_cube(arm: str) -> Estimate:
    """So does cube.
    The same, on 200,000 sequences."""
    return with_the_test_set(f"{arm}cube-from-lin") - with_the_test_set(f"{arm}cube")


@claim("Sec. 1", "each < 0.1", "0.1")
def fewer_examples(arm: str) -> Estimate:
    """After lin, quad needs 90% fewer examples.
    The share of the budget after which the fine-tune has the loss that scratch ends with. As in
    the paper, the source's own examples are not counted. On its settings, the first evaluation
    after the start is at 0.004 of the budget, so a share that small is a bound."""
    return mean(budget_to(arm, "quad", 1), ".3f")


@claim("Fig. 4", "each < 0.05", "0.05")
def losses_drop_early(arm: str) -> Estimate:
    """The losses of both fine-tunes drop within 5% of the budget.
    The share of it after which the loss is a tenth below scratch's last, for quad and then cube.
    A single noisy evaluation can meet this."""
    return mean([share for link in HARD for share in budget_to(arm, link, 0.9)], ".3f")


@claim("Fig. 4", "each < 0.17", "under 0.17", "change in its norm, over quad and cube")
def scratch_mlp_stays(arm: str) -> Estimate:
    """From scratch, the norm of the second MLP stays near its random start.
    The change in Eq. C.3 as a share of that start, for quad and then cube."""
    return mean(each(arm, HARD, norm_change))


@claim("Fig. 4", "each > 0.5", "over 0.5", "change in the norm")
def fine_tuned_mlp_moves(arm: str) -> Estimate:
    """In the fine-tunes it moves far.
    The same change. They inherit lin's, so lin is the null."""
    return mean(each(arm, TUNED_LIN, norm_change)).beside(each(arm, "lin", norm_change))


@claim("our test", "mean > 0", changed="it was added")
def tuning_cube_adds_more(arm: str, link: str = "cube") -> Estimate:
    """Fine-tuning on cube itself moves that norm more than training from scratch does.
    The fine-tune's change less lin's, against scratch's."""
    own = less(arm, f"{link}-from-lin", "lin", norm_change).values
    return paired(own, each(arm, link, norm_change))


@claim("our test", "mean > 0", changed="it was added")
def tuning_quad_adds_more(arm: str) -> Estimate:
    """So does fine-tuning on quad.
    The same."""
    return tuning_cube_adds_more(arm, "quad")


@claim("Sec. 1; our test", "mean > 0", arms=QUICK)
def mixing_links_is_worse(arm: str) -> Estimate:
    """Training on lin and quad together is worse than in order.
    Quad's relative loss, as above. The losses were not weighed, so quad's may drown out lin's."""
    return less(arm, "mixed-regression", "quad-from-lin", relative_loss)
