"""What each paper says, and the checks that decide it. A function's docstring is the finding."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import partial

import numpy as np

from experiments import curricula as C
from experiments import task_transfer as T
from experiments.curricula import CURRICULA, LONG, SHORT, VANILLA, decoded, hard, learned, zero
from experiments.study import Result, result
from experiments.verdicts import Check, Estimate, mean, paired, ratio, slope

Checks = Iterator[Check]


@dataclass
class Finding:
    paper: str
    where: str  # in the paper, and then the runs that test it, if they are not the usual ones
    checks: Callable[[], Checks]


FINDINGS: dict[str, Finding] = {}


def finding(paper: str, where: str) -> Callable:
    def add(checks: Callable[[], Checks]) -> None:
        FINDINGS[checks.__name__.replace("_", "-")] = Finding(paper, where, checks)

    return add


# Transfer: Markov chains -------------------------------------------------------------------------

TUNED = ("three-from-diag", "three-from-free")
WHOLE = T.QUICK[:5]  # these seeds never stop early
OWN_TUNED = [f"own-{kind}" for kind in TUNED]


def column(runs: list[Result], *keys: str) -> list:
    """Each run's value under these keys, one inside the other."""
    values: list = runs
    for key in keys:
        values = [each[key] for each in values]
    return values


def sooner(kind: str, than: str) -> Estimate:
    """The speed-up in each seed of `kind`. If it has later seeds, they alone decide."""
    if T.KINDS[kind].seeds == T.FIRST:
        return ratio(T.updates(than, T.FIRST), T.updates(kind, T.FIRST))
    return ratio(T.updates(than, T.LATER), T.updates(kind, T.LATER)).see("every-3-gram")


def less(kind: str, null: str, measure: Callable, among: range = T.FIRST) -> Estimate:
    ours, theirs = (list(map(measure, T.seeds(each, among=among))) for each in (kind, null))
    return paired(ours, theirs, style=".3f")


@finding("Transfer", "Fig. 1")
def parent_head() -> Checks:
    """In (2, free), a head of the first layer looks at each token's parent."""
    found = mean([T.on_parent(run) for run in T.seeds("own-free")])
    yield Check("The best head's attention on it; uniform gives 0.08", "each > 0.5", found)


@finding("Transfer", "Fig. 1, which says only that its QK circuit is a dummy; our test")
def dummy_head() -> Checks:
    """The other head is idle."""
    rises = [min(run["silenced"], run["averaged"]) for run in T.seeds("own-free")]
    what = "The loss added by silencing it or holding it at its mean, whichever is less"
    yield Check(what, "each < 0.02", mean(rises, ".3f"))


@finding("Transfer", "Fig. 1")
def graft_counts() -> Checks:
    """With the true parents grafted in, the output is the counts of Eq. 3.1."""
    runs = T.seeds("own-free")
    true = column(runs, "true_graft", "median")
    wrong = column(runs, "wrong_graft", "median")
    what = "Their median cosine; the null has the wrong parents grafted in"
    yield Check(what, "each > 0.98", mean(true, ".3f").beside(wrong))


@finding("Transfer", "Fig. 2")
def right_parent_helps() -> Checks:
    """Starting from (2, diag) shortens the 3-gram's plateau."""
    found = sooner("own-three-from-diag", "own-three")
    yield Check("Scratch's updates over the fine-tune's", "mean > 1x", found)


@finding("Transfer", "Fig. 2")
def wrong_parent_helps() -> Checks:
    """So does starting from (2, free)."""
    found = sooner("own-three-from-free", "own-three")
    yield Check("Scratch's updates over the fine-tune's", "mean > 1x", found)


@finding("Transfer", "Takeaway 2, which says twice as fast; our rule asks for less")
def diag_twice() -> Checks:
    """The fine-tune from (2, diag) is much faster than that from (2, free)."""
    found = sooner("own-three-from-diag", "own-three-from-free")
    yield Check("The updates from (2, free) over those from (2, diag)", "mean > 1.5x", found)


@finding("Transfer", "Takeaway 2; long quick recipe")
def diag_ends_better() -> Checks:
    """It also ends better."""
    kl = less(*TUNED, lambda run: run["final"]["kl"], WHOLE)
    yield Check("Its KL divergence from Eq. 3.1, less that from (2, free)", "mean < 0", kl)
    second = less(*TUNED, lambda run: T.on_parent(run, 1), WHOLE)
    yield Check("The same for the attention on the second parent", "mean > 0", second)


@finding("Transfer", "Fig. 2 and Takeaway 1; long quick recipe")
def fine_tunes_end_well() -> Checks:
    """Both fine-tunes end about as well as scratch, and find both parents."""
    runs = T.seeds(*TUNED, among=WHOLE)
    null = list(map(T.gap, T.seeds("three", among=WHOLE)))
    above = mean([T.gap(run) - np.mean(null) for run in runs], ".3f")
    yield Check("The final loss less scratch's mean", "each < 0.034", above)
    found = mean([min(T.on_parent(run), T.on_parent(run, 1)) for run in runs])
    what = "The best head's attention on the parent that gets less; uniform gives 0.07"
    yield Check(what, "each > 0.25", found)


@finding("Transfer", "Takeaway 1")
def graft_is_fast() -> Checks:
    """With the new parents grafted in, (2, free) learns the 3-gram 10 times sooner."""
    found = sooner("own-graft", "own-three-from-free")
    yield Check("The plain fine-tune's updates over the graft's", "mean > 5x", found)


@finding("Transfer", "Takeaway 1; our test")
def second_layer_helps() -> Checks:
    """The 2-gram's second layer is of use to the 3-gram."""
    what = "A graft's updates under a random second layer and unembedding, over its own"
    yield Check(what, "mean > 1x", sooner("own-graft", "own-graft-random"))
    what = "The loss under that layer frozen, less that under a frozen random one"
    yield Check(what, "mean < 0", less("own-frozen", "own-frozen-random", T.gap))


@finding("Transfer", "Takeaway 1; our tests, which are stricter than the paper's graft")
def circuit_unchanged() -> Checks:
    """The second layer stays unchanged in a fine-tune."""
    changed = "it was extended to the paper's settings after most of those runs"
    for key, rule, what in [
        ("match_cosine", "each > 0.9", "The cosine of its match on the first parent to the start"),
        ("undone", "each < 0.034", "The loss added by putting it and the unembedding back"),
    ]:
        tuned = column(T.seeds(*OWN_TUNED), key)
        null = column(T.seeds("own-three"), key)
        yield Check(f"{what}; the null is scratch", rule, mean(tuned).beside(null), changed)
    what = "A graft's loss under that layer frozen, less that when everything trains"
    yield Check(what, "mean < 0.034", less("own-frozen", "own-unfrozen", T.gap))


def heads_sooner(start: str, than: str) -> Estimate:
    return ratio(T.updates(f"heads-{than}"), T.updates(f"heads-{start}")).see("every-start")


FIXED_FIRST = "quick recipe, with rules fixed first"


@finding("Transfer", f"Fig. 2; {FIXED_FIRST}")
def quick_fine_tune_helps() -> Checks:
    """With our default recipe too, starting from (2, diag) shortens the 3-gram's plateau."""
    found = heads_sooner("plain", than="scratch")
    yield Check("Scratch's updates over the fine-tune's", "mean > 1x", found)


@finding("Transfer", f"not in the paper; {FIXED_FIRST}")
def freeing_the_spare_head_helps() -> Checks:
    """The fine-tune is faster still if its spare head forgets where to look."""
    found = heads_sooner("spare", than="plain")
    yield Check("The plain fine-tune's updates over this one's", "mean > 1x", found)


def costs_some(start: str) -> Checks:
    found = heads_sooner("plain", than=start)
    yield Check("This one's updates over the plain fine-tune's", "mean > 1x", found)


def costs_nearly_all(start: str) -> Checks:
    found = heads_sooner(start, than="scratch")
    yield Check("Scratch's updates over this one's", "mean < 1.2x", found)


@finding("Transfer", f"Takeaway 2; our test; {FIXED_FIRST}")
def parent_head_helps() -> Checks:
    """If the parent head forgets where to look, some of the gain is lost."""
    yield from costs_some("parent")


@finding("Transfer", f"Takeaway 2; our test; {FIXED_FIRST}")
def parent_head_is_needed() -> Checks:
    """If the parent head forgets where to look, nearly all of the gain is lost."""
    yield from costs_nearly_all("parent")


@finding("Transfer", f"Takeaway 1; our test; {FIXED_FIRST}")
def match_helps() -> Checks:
    """If the second layer forgets where to look, some of the gain is lost."""
    yield from costs_some("match")


@finding("Transfer", f"Takeaway 1; our test; {FIXED_FIRST}")
def match_is_needed() -> Checks:
    """If the second layer forgets where to look, nearly all of the gain is lost."""
    yield from costs_nearly_all("match")


@finding("Transfer", "not in the paper; with rules fixed first")
def freeing_helps_the_slowest() -> Checks:
    """On the paper's settings, the four slowest fine-tunes are faster with the spare head freed."""
    plain = T.by_source(T.updates("again-plain"))
    freed = T.by_source(T.updates("again-spare"))
    what = "On new data, the plain fine-tune's updates over the freed one's"
    yield Check(what, "mean > 1x", ratio(plain, freed).see("the-slowest-fine-tunes"))


def layers_sooner(kept: str, than: str) -> Estimate:
    return ratio(T.updates(f"layers-{than}"), T.updates(f"layers-{kept}"))


@finding("Transfer", "Takeaway 1; our test; long quick recipe, with rules fixed first")
def second_layer_alone_helps() -> Checks:
    """A 2-gram's second layer alone shortens the 3-gram's plateau."""
    found = layers_sooner("second", than="none")
    yield Check("Scratch's updates over those from that layer", "mean > 1x", found)


@finding("Transfer", "not in the paper; long quick recipe, with rules fixed first")
def first_layer_alone_helps() -> Checks:
    """Its first layer alone does."""
    found = layers_sooner("first", than="none")
    yield Check("Scratch's updates over those from that layer", "mean > 1x", found)


@finding("Transfer", "not in the paper; long quick recipe, with rules fixed first")
def first_layer_helps_more() -> Checks:
    """The first layer alone helps more than the second alone."""
    found = layers_sooner("first", than="second")
    yield Check("The updates from the second over those from the first", "mean > 1x", found)


@finding("Transfer", "Sec. 1; our measure; long quick recipe")
def similar_sources_help() -> Checks:
    """A more similar source transfers sooner."""
    shared = {0.25: "three-from-free", 0.57: "three-from-half", 0.97: "three-from-diag"}
    found = slope({share: np.log2(T.updates(kind)) for share, kind in shared.items()})
    what = "The slope of log2(updates) against the share of parents in common: 0.25, 0.57 and 0.97"
    yield Check(what, "mean < 0", found, "each group got its own variance")


@finding("Transfer", 'Sec. 1, which says "may be"; our test; long quick recipe')
def mixing_is_worse() -> Checks:
    """Training on the easy and the hard task together is worse than in order."""
    found = less("mixed-markov", "three-from-diag", T.gap, T.QUICK[:3])
    yield Check("The 3-gram's final loss, less that in order", "mean > 0", found)
    found = less("mixed-regression", "quad-from-lin", T.relative_loss, T.QUICK[:3])
    yield Check("The same for quad, whose loss may drown out lin's in a mix", "mean > 0", found)


# Transfer: regression ----------------------------------------------------------------------------

SCRATCH = ["own-quad", "own-cube"]
FROM_LIN = ["own-quad-from-lin", "own-cube-from-lin"]


def relative_loss(kind: str) -> Estimate:
    """With an interval that covers the test sequences as well as the seeds."""
    runs = T.seeds(kind)
    found = mean(list(map(T.relative_loss, runs)), ".3f")
    sizes = np.array(runs[0]["sizes"])
    errors = np.mean([run["errors"] for run in runs], 0)
    by_set = mean((errors - found.value * sizes) / sizes.mean())
    return replace(found, errors=found.errors + by_set.errors)


def budget_to(kind: str, factor: float) -> list[float]:
    """The share of its updates until the fine-tune's loss is this much of scratch's last."""
    pairs = zip(T.seeds(f"{kind}-from-lin"), T.seeds(kind), strict=True)
    return [T.updates_to(run, factor * old["log"]["loss"][-1]) / run["step"] for run, old in pairs]


def norm_changes(*kinds: str) -> np.ndarray:
    return np.array([abs(run["norm"][1][-1] - 1) for run in T.seeds(*kinds)])


@finding("Transfer", "Fig. 3")
def lin_copies() -> Checks:
    """Lin learns the copying head, and its fine-tunes on quad and cube keep it."""
    found = mean([T.on_parent(run) for run in T.seeds("own-lin", *FROM_LIN)])
    yield Check("A y's attention on its x; uniform gives 0.09", "each > 0.9", found)


@finding("Transfer", "Fig. 3")
def scratch_cannot_copy() -> Checks:
    """Quad and cube do not learn it from scratch."""
    yield Check("The same", "each < 0.25", mean([T.on_parent(run) for run in T.seeds(*SCRATCH)]))


@finding("Transfer", "Fig. 3")
def copying_entries() -> Checks:
    """The copying entries of lin's QK circuit approach 40."""
    entries = [run["copying_entry"] for run in T.seeds("own-lin")]
    yield Check("Their mean", "each > 20", mean(entries, ".1f"))


@finding("Transfer", "Mechanism 2; our test")
def second_layer_gathers() -> Checks:
    """Lin's second layer gathers the examples into the query's position."""
    runs = T.seeds("own-lin")
    read = paired(column(runs, "read", "gathered"), column(runs, "read", "before"))
    what = "The relative loss of a linear reading of what it gathers, less that of its input"
    yield Check(what, "each < -0.1", read)
    alike, null = np.abs([run["scores_follow"] for run in runs]).T
    what = "The size of the correlation of its scores with x_i . x; the null is that with y_i"
    yield Check(what, "each > 0.5", mean(alike).beside(null))


@finding("Transfer", "Fig. 4")
def lin_unlocks() -> Checks:
    """After lin, quad and cube end far better than from scratch."""
    for link in ("quad", "cube"):
        found = relative_loss(f"own-{link}-from-lin") - relative_loss(f"own-{link}")
        yield Check(f"The relative loss on {link}, less scratch's", "mean < -0.1", found)


def quad_from(kept: str) -> Estimate:
    return relative_loss(f"own-quad-from-{kept}")


@finding("Transfer", "Takeaway 3; our test")
def copying_head_is_needed() -> Checks:
    """With all of lin's weights but the copying head, quad loses the gain."""
    what = "Its relative loss, less the plain fine-tune's"
    yield Check(what, "mean > 0.1", quad_from("rest") - quad_from("lin"))
    found = quad_from("rest") - relative_loss("own-quad")
    yield Check("The same, less scratch's", "mean > -0.1", found)


def beats_both_nulls(kept: str) -> Checks:
    found = quad_from(kept) - relative_loss("own-quad")
    yield Check("Its relative loss, less scratch's", "mean < -0.1", found)
    what = "The same, less that from the whole head with its entries shuffled"
    yield Check(what, "mean < -0.1", quad_from(kept) - quad_from("shuffled"))


@finding("Transfer", "Takeaway 3; our test")
def copying_head_is_enough() -> Checks:
    """With that head alone, quad ends far better than from scratch."""
    yield from beats_both_nulls("head")


@finding("Transfer", "Takeaway 3; our test")
def its_qk_is_enough() -> Checks:
    """So it does with only that head's Q and K."""
    yield from beats_both_nulls("qk")


@finding("Transfer", "Sec. 1")
def fewer_examples() -> Checks:
    """After lin, quad needs 90% fewer examples."""
    what = "The share of the budget until it has scratch's last loss; 0.004 is the first evaluation"
    yield Check(what, "each < 0.1", mean(budget_to("own-quad", 1), ".3f"))


@finding("Transfer", "Fig. 4")
def losses_drop_early() -> Checks:
    """The losses of both fine-tunes drop within 5% of the budget."""
    shares = budget_to("own-quad", 0.9) + budget_to("own-cube", 0.9)
    what = "The share until one evaluation is a tenth below scratch's last, for quad and then cube"
    yield Check(what, "each < 0.05", mean(shares, ".3f"))


@finding("Transfer", "not in the paper")
def plateau_is_a_formula() -> Checks:
    """Quad from scratch answers c mean(y) |x|^2, which never pairs an x with its y."""
    fits = [run["formula"] for run in T.seeds("own-quad")]
    found = mean([fit["apart"] for fit in fits], ".3f").beside([fits[0]["loss"]])
    what = "Their squared distance over E[y^2]; the null is the formula's distance from y"
    yield Check(what, "each < 0.1", found, "the formula was found by looking at the models")


@finding("Transfer", "Fig. 4")
def scratch_mlp_stays() -> Checks:
    """From scratch, the norm of the second MLP stays within 17% of its random start."""
    what = "The change in Eq. C.3 as a share of that start, for quad and then cube"
    yield Check(what, "each < 0.17", mean(norm_changes(*SCRATCH)))


@finding("Transfer", "Fig. 4")
def fine_tuned_mlp_moves() -> Checks:
    """In the fine-tunes it ends over 50% away."""
    found = mean(norm_changes(*FROM_LIN)).beside(norm_changes("own-lin"))
    yield Check("The same; the null is lin, from which they start", "each > 0.5", found)


@finding("Transfer", "Takeaway 3; our test")
def tuning_moves_it_more() -> Checks:
    """The fine-tuning itself moves that norm more than training from scratch does."""
    for link in ("quad", "cube"):
        own = norm_changes(f"own-{link}-from-lin") - norm_changes("own-lin")
        what = f"On {link}, the fine-tune's change beyond lin's, less scratch's change"
        yield Check(what, "mean > 0", paired(own, norm_changes(f"own-{link}")), "it was added")


# Curricula: behaviour ----------------------------------------------------------------------------

MODELS = "every-modexp-model"  # a table
ADDED = "seeds 4 and 5 of 4-4-16 were added"


def two(runs: list[Result], measure: Callable, compare: Callable = paired) -> Estimate:
    """Compare the two numbers that `measure` gives for each model."""
    return compare(*zip(*map(measure, runs), strict=True))


def less_vanilla(ours: list[Result], measure: Callable) -> Estimate:
    """measure(run, like) reads a run at the shots of the curriculum model `like`."""
    found = np.array([measure(run, run) for run in ours])
    of_vanilla = []
    for run in C.seeds(VANILLA):
        of_vanilla.append(np.mean([measure(run, like) for like in ours], 0))
    null = np.array(of_vanilla)
    if found.ndim == 1:
        return mean(found) - mean(null)
    difference = mean(found.mean(1), ".3f") - mean(null.mean(1), ".3f")  # a column for each pair
    return replace(difference, errors=difference.errors + mean(found.mean(0) - null.mean(0)).errors)


def trend(curricula: list[str], measure: Callable) -> Estimate:
    """The slope against the length of the last block."""
    return slope({int(c.split("-")[2]): list(map(measure, C.seeds(c))) for c in curricula})


@finding("Curricula", "Fig. 2")
def zero_shot() -> Checks:
    """A curriculum model's first answer to b^(a^x) is right."""
    found = mean([run["test"]["model"][zero(run)] for run in C.seeds()], ".3f")
    yield Check("Its accuracy; a guess gives 0.02", "each > 0.95", found.see(MODELS))


@finding("Curricula", "Fig. 3")
def other_a_is_easy() -> Checks:
    """All models, vanilla too, answer well when a is not 30."""
    found = mean([run["test"]["other_a"][-1] for run in C.seeds(*CURRICULA, VANILLA)], ".3f")
    yield Check("The last shot's accuracy", "each > 0.95", found, "it was first scored on every a")


@finding("Curricula", "Figs. 1b, 3 and 9")
def fewer_hard_errors() -> Checks:
    """Curricula make fewer errors than vanilla when a = 30."""
    found = less_vanilla(C.seeds(), lambda run, like: hard(run, zero(like)))
    yield Check("The last block's error rate, less vanilla's at the same shots", "mean < 0", found)


@finding("Curricula", "Fig. 3")
def vanilla_levels_off() -> Checks:
    """Vanilla's errors on a = 30 level off early in the context, clearly above zero."""
    runs = C.seeds(VANILLA)
    found = two(runs, lambda run: (hard(run, 20).mean(), max(hard(run, 8, 12).mean() / 2, 0.02)))
    what = "The rate in shots 20 to 23, less the larger of 0.02 and half the rate in shots 8 to 11"
    yield Check(what, "each > 0", found, "the 0.02 was added after one seed, and before the others")


@finding("Curricula", "Fig. 3")
def long_block_errors_rise() -> Checks:
    """The errors of 4-4-16 on a = 30 rise along its last block."""
    found = two(C.seeds("4-4-16"), lambda run: (hard(run, 20).mean(), hard(run, 8, 12).mean()))
    yield Check("The rate in its last four shots, less that in its first four", "mean > 0", found)


@finding("Curricula", "Appendices A.2, B.3 and B.4; three layers and one seed")
def other_hard_cases() -> Checks:
    """10-10-4 also beats vanilla on the hard cases of other primes, and of another split."""
    for prefixes, case, changed in [
        (["p83"], "a = 42 at P = 83", ""),
        (["p37", "p41"], "x = 0 and 1 at P = 37 and 41", "vanilla's updates were cut to 8,000"),
        (["pairs16"], "a = 30, with 16 such pairs in training", ""),
    ]:
        ours = [result(f"{each}-10-10-4") for each in prefixes]
        null = [result(f"{each}-{VANILLA}") for each in prefixes]
        our_errors = [hard(run, 20).mean() for run in ours]
        null_errors = [hard(run, 20).mean() for run in null]
        found = paired(our_errors, null_errors, style=".3f")
        ideal = [hard(run, 20, of="ideal_errors").mean() for run in null]
        what = f"The error rate less vanilla's on {case}; the null is the ideal without subtasks"
        yield Check(what, "mean < 0", found.beside(ideal, ".3f"), changed)


@finding("Curricula", "Fig. 5")
def mismatch_breaks() -> Checks:
    """Subtasks of another (a, b) break a model with a short last block."""
    wrong = [run["mismatch"]["model"][-1] for run in C.seeds(*SHORT)]
    right = [run["test"]["model"][-1] for run in C.seeds(*SHORT)]
    what = "The last shot's accuracy; the null has the right subtasks"
    yield Check(what, "each < 0.2", mean(wrong).beside(right))


def regained(shot: int) -> Estimate:
    """A model that cannot compose has one strategy and not two, so it scores 0."""
    runs = C.seeds("4-4-16")
    composes = np.array([[run["test"]["model"][8] > 0.95] for run in runs])
    after = np.array([run["mismatch"]["model"] for run in runs]) * composes
    return paired(after[:, shot], after[:, 8])


BOTH = f"composing was made a condition before these runs, and later {ADDED}"


@finding("Curricula", "Fig. 5")
def long_block_recovers() -> Checks:
    """4-4-16 composes, and also recovers from subtasks of another (a, b)."""
    what = "Its accuracy at the last shot, less that at the zero-shot answer"
    yield Check(what, "each > 0.1", regained(23), BOTH)
    found = trend(CURRICULA, lambda run: run["mismatch"]["follows"][-1])
    what = "The slope, over all curricula, of the share of last answers that follow those subtasks"
    yield Check(what, "mean < 0", found, "each group got its own variance")


@finding("Curricula", "Sec. 3.3")
def recovery_starts_at_once() -> Checks:
    """It begins to recover after one example."""
    yield Check("That gain in accuracy, at the next shot", "mean > 0", regained(9), BOTH)


# Curricula: inside the model ---------------------------------------------------------------------

LATENTS = {"inner": "the inner value", "b": "b"}
SEEN = "after three 10-10-4 models were seen"


def beats_vanilla(runs: list[Result], latent: str, shot: int = 0) -> Estimate:
    return less_vanilla(runs, lambda run, like: decoded(run, latent, shot or zero(like)))


@finding("Curricula", "Figs. 4, 6 and 15")
def values_are_readable() -> Checks:
    """At the zero-shot answer, probes read the inner value and b well."""
    runs = C.seeds()
    found = mean(list(map(decoded, runs))).see(MODELS).beside([runs[0]["probes"]["x_and_a"]])
    what = "The best layer's probe for the inner value; the null is a probe on x and a"
    yield Check(what, "each > 0.6", found, "the null was added")
    found = mean([decoded(run, "b") for run in runs]).see(MODELS)
    yield Check("The same for b", "each > 0.6", found, f"it was added {SEEN}")


@finding("Curricula", "Figs. 1c and 4")
def probes_beat_vanilla() -> Checks:
    """They read them better than in vanilla."""
    for latent, name in LATENTS.items():
        found = beats_vanilla(C.seeds(), latent).see(MODELS)
        yield Check(f"The best layer's probe for {name}, less vanilla's", "mean > 0", found)


@finding("Curricula", "Fig. 4")
def values_peak_early() -> Checks:
    """They read them best before the last layer."""

    def peak(runs: list[Result], latent: str) -> Estimate:
        scores = np.array([C.by_layer(run, latent) for run in runs])
        return paired(scores[:, :-1].max(1), scores[:, -1])

    for latent, name in LATENTS.items():
        found = peak(C.seeds(), latent).beside(peak(C.seeds(VANILLA), latent).values)
        what = f"The best earlier probe for {name}, less the last layer's; the null is vanilla"
        yield Check(what, "each > 0.05", found, f"its bound was raised from 0 {SEEN}")


@finding("Curricula", "Sec. 3.2; our test")
def swap_redirects() -> Checks:
    """The zero-shot answer follows an inner value that is swapped in before the last layer."""
    found = two(C.seeds(), lambda run: (run["swap"]["learned"], run["swap"]["random"]))
    found = found.beside([run["swap"]["learned"] for run in C.seeds(VANILLA)])
    what = "The share that do, less that for random directions; the null is the share in vanilla"
    changed = "it was narrowed to the layers before the last, and later given a choice of layer"
    yield Check(what, "each > 0.1", found, changed)


def before_the_last_layer(run: Result) -> float:
    """The effect of a^x's block on the zero-shot answer, in the stream that enters that layer."""
    return run["arrival"]["a"][-2]


@finding("Curricula", "not in the paper")
def a_arrives_early() -> Checks:
    """In 10-10-4, the a^x block decides the zero-shot answer before the last layer."""
    effects = [before_the_last_layer(run) for run in C.seeds("10-10-4", arm="traced")]
    what = "The effect of its block in the stream before that layer"
    yield Check(what, "each > 0.5", mean(effects))


@finding("Curricula", "not in the paper")
def a_arrives_late() -> Checks:
    """In 4-4-16, it does so only in the last layer."""
    effects = [before_the_last_layer(run) for run in C.seeds("4-4-16", arm="traced")]
    yield Check("The same", "each < 0.5", mean(effects))


@finding("Curricula", "not in the paper")
def arrival_predicts() -> Checks:
    """The probe reads a^x, and the swap works, in just the models in which a decides early."""
    runs = C.seeds("10-10-4", "4-4-16", arm="traced")
    is_early = np.array([before_the_last_layer(run) > 0.5 for run in runs])
    outcomes = {
        "the probe is over 0.6": [decoded(run) > 0.6 for run in runs],
        "the swap beats its wrong donor by 0.1": [swap_margin(run) > 0.1 for run in runs],
    }
    for name, outcome in outcomes.items():
        agrees = (is_early == outcome).astype(float)
        commonest = max(np.mean(outcome), 1 - np.mean(outcome))
        what = f"1 if an early a tells whether {name}; the null always says the commoner"
        changed = "a check must now beat its null, and without that this one held in some models"
        yield Check(what, "each > 0.5", mean(agrees, ".0f").beside([commonest]), changed)


def swap_margin(run: Result) -> float:
    return run["swap"]["learned"] - run["swap"]["wrong donor"]


@finding("Curricula", "Fig. 16")
def heads_fetch_subtasks() -> Checks:
    """Some heads attend from the last block to each subtask."""

    def top(run: Result, like: Result) -> float:
        return np.max(run["attention"][C.curriculum(like)], (0, 1))[:2].min()

    what = "The best head's attention on the subtask that gets less, less vanilla's"
    yield Check(what, "mean > 0", less_vanilla(C.seeds(), top))


@finding("Curricula", "Figs. 6 and 17")
def long_block_fades() -> Checks:
    """In a long last block, both values fade to vanilla's level after the zero-shot answer."""
    runs = C.seeds(*LONG)
    for latent, name in LATENTS.items():
        first = [decoded(run, latent) for run in runs]
        last = [decoded(run, latent, 23) for run in runs]
        what = f"The probe for {name} at that answer, less that at the last shot"
        yield Check(what, "mean > 0", paired(first, last))
        found = beats_vanilla(runs, latent, 23)
        changed = "it no longer asks for a fall"
        yield Check("That at the last shot, less vanilla's", "mean < 0.1", found, changed)


@finding("Curricula", "Fig. 6")
def graded_strategy() -> Checks:
    """The shorter the last block, the better both values read, by degrees."""
    for latent, name in LATENTS.items():
        last = partial(decoded, latent=latent, shot=23)
        what = f"The slope of the last shot's probe for {name}, against the block's length"
        yield Check(what, "mean < 0", trend(CURRICULA, last), "each group got its own variance")
        what = "The same among the three short blocks"
        yield Check(what, "mean < 0", trend(SHORT, last), "it was split from the check before")


# Curricula: the order of learning ----------------------------------------------------------------


@finding("Curricula", "Figs. 7a and 18")
def subtasks_first() -> Checks:
    """10-10-4 learns its subtasks first, and then its whole last block at once."""
    runs = C.seeds("10-10-4")
    found = two(runs, lambda run: (learned(run, 23), learned(run)), ratio)
    yield Check("The last shot's updates over the subtasks'", "mean > 1x", found)
    found = two(runs, lambda run: sorted([learned(run, 20), learned(run, 23)])[::-1], ratio)
    what = "Of the zero-shot answer and the last shot, the later one's updates over the other's"
    yield Check(what, "each < 1.25x", found)


@finding("Curricula", "Figs. 7a and 18")
def long_block_first() -> Checks:
    """4-4-16 learns its last shot first, then its subtasks, and then its zero-shot answer."""
    runs = C.seeds("4-4-16")
    last = [learned(run, 23) for run in runs]
    subtasks = [learned(run) for run in runs]
    first = [learned(run, 8) for run in runs]
    yield Check("The last shot's updates over the subtasks'", "mean < 1x", ratio(last, subtasks))
    yield Check("The zero-shot answer's over the subtasks'", "mean > 1x", ratio(first, subtasks))


@finding("Curricula", "Figs. 7b and 19 to 21")
def probes_follow_the_order() -> Checks:
    """Probes along training show the same order."""

    def early(run: Result) -> Result:
        return [row for row in run["along"] if row["step"] < learned(run)][-1]

    long = mean([early(run)["y"][1] for run in C.seeds("4-4-16")])
    short = mean([early(run)["y"][1] for run in C.seeds("10-10-4")])
    what = "Before the subtasks are learned, 4-4-16's probe for its last answer, less 10-10-4's"
    yield Check(what, "mean > 0", long - short)
    runs = C.seeds("10-10-4", "4-4-16")
    found = two(runs, lambda run: (run["along"][-1]["inner"][0], early(run)["inner"][0]))
    what = "In both, the rise from then on of the zero-shot probe for the inner value"
    yield Check(what, "each > 0.1", found, f'it said "appears", and was reworded {SEEN}')


@finding("Curricula", "Fig. 8")
def later_shots_sooner() -> Checks:
    """Later shots are learned sooner."""
    found = two(C.seeds(VANILLA), lambda run: (learned(run, 8), learned(run, 23)), ratio)
    what = "In vanilla, the updates for shot 8 over those for shot 23"
    yield Check(what, "mean > 1x", found, "it took shot 2, which three layers never learned")
