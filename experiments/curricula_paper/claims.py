"""The claims of Curricula. Each function's docstring is the claim, and then its method."""

from collections.abc import Callable
from dataclasses import replace

import numpy as np

from experiments.curricula_paper.runs import CURRICULA, RUNS, VANILLA
from experiments.study import Result, available, results
from experiments.verdicts import Estimate, Paper, listed, mean, paired, ratio, slope

PAPER = Paper(
    {"deep-": "Eight layers", "": "Three layers"},
    {
        "Does a model compose a^x and b^x zero-shot?": ["zero-shot", "other-a-is-easy"],
        "Does a curriculum help with the hardest a?": ["fewer-hard-errors", "vanilla-levels-off"],
        "Can a^x be read from the model?": [
            "inner-is-readable",
            "inner-beats-vanilla",
            "b-is-readable",
        ],
        "Does the answer follow that a^x?": ["swap-redirects", "mismatch-breaks"],
        "Does a long last block teach a second strategy?": [
            "long-block-recovers",
            "graded-strategy",
            "b-like-vanilla",
        ],
        "In 10-10-4, is the whole learned after its parts?": ["subtasks-first", "long-block-first"],
    },
    RUNS,
)
claim, SHORT, LONG, QUICK = PAPER.claim, CURRICULA[:3], CURRICULA[3:], ("",)


# Reading the results -----------------------------------------------------------------------------


def seeds(arm: str, *curricula: str, least: int = 3) -> list[Result]:
    """The runs of these curricula, or of all five."""
    names = (f"{arm}{c}-seed{seed}" for c in curricula or CURRICULA for seed in range(1, 6))
    return results([name for name in names if name in RUNS], least)


def zero(run: Result) -> int:
    """The shot of the zero-shot answer. Vanilla has none, and is read where 10-10-4 is."""
    return 2 * int(run["settings"]["task"]["curriculum"].split("-")[0]) or 20


def by_layer(run: Result, latent: str, shot: int) -> list[float]:
    found, column = run["probes"][latent], run["probes"]["shots"].index(shot)
    return [scores[column] for name, scores in found.items() if name.startswith("layer")]


def decoded(run: Result, latent: str = "inner", shot: int = 0) -> float:
    return max(by_layer(run, latent, shot or zero(run)))


def swap(run: Result) -> dict[str, float]:
    """At the layer that training pairs chose. Some results have only the last layer but one."""
    if "swaps" not in run:
        return dict(layer=run["settings"]["model"]["layers"] - 2) | run["interchange"]
    layer = int(np.argmax(run["swaps"]["choose"]))
    return {kind: shares[layer] for kind, shares in run["swaps"].items()} | dict(layer=layer)


def hard(run: Result, shots: slice, of: str = "errors") -> np.ndarray:
    """(pairs,): the share of the hard answers at these shots that are wrong."""
    errors, answers = (np.array(run["hard"][key])[:, shots].sum(1) for key in (of, "answers"))
    return errors / answers


def learned(run: Result, *shots: int) -> int:
    """The first evaluation at which these shots, or both subtasks, are half right. Or the last."""
    shots = shots or (zero(run) // 2 - 1, zero(run) - 1)
    met = (row for row in run["log"] if min(row["accuracy_by_shot"][s] for s in shots) >= 0.5)
    return next(met, run["log"][-1])["step"]


def early(run: Result) -> dict:
    """The probes of the last snapshot before the subtasks are learned."""
    return [row for row in run["along"] if row["step"] < learned(run)][-1]


def two(runs: list[Result], measure: Callable, compare: Callable = paired) -> Estimate:
    """Compare the two numbers that `measure` gives for each model."""
    return compare(*zip(*map(measure, runs), strict=True))


def less_vanilla(ours: list[Result], vanilla: list[Result], measure: Callable) -> Estimate:
    """measure(run, like) reads a run at the shots of the curriculum model `like`."""
    found = np.array([measure(run, run) for run in ours])
    null = np.array([np.mean([measure(run, like) for like in ours], 0) for run in vanilla])
    if found.ndim == 1:
        return mean(found) - mean(null)
    difference = mean(found.mean(1), ".3f") - mean(null.mean(1), ".3f")  # a column for each pair
    return replace(difference, errors=difference.errors + mean(found.mean(0) - null.mean(0)).errors)


def last_block(run: Result, like: Result) -> np.ndarray:
    return hard(run, slice(zero(like), None))


def trend(arm: str, curricula: list[str], measure: Callable) -> Estimate:
    by_length = {int(c.split("-")[2]): c for c in curricula}
    return slope(available(by_length, lambda c: list(map(measure, seeds(arm, c)))))


# Behaviour ---------------------------------------------------------------------------------------


@claim("Fig. 2", "each > 0.95", "nearly 1", "accuracy")
def zero_shot(arm: str) -> Estimate:
    """A curriculum model's first composite answer is right.
    Its accuracy on held-out pairs. The null is a guess, which scores 0.02."""
    return mean([run["test"]["model"][zero(run)] for run in seeds(arm)], ".3f")


@claim("Fig. 3, bottom", "each > 0.95", "few errors", "accuracy", "it was first scored on every a")
def other_a_is_easy(arm: str) -> Estimate:
    """All models, vanilla too, answer well when a is not 30.
    The last shot's accuracy. The three-layer results include the 4% of pairs that have a = 30."""
    tests = [run["test"] for run in seeds(arm) + seeds(arm, VANILLA)]
    return mean([test.get("other_a", test["model"])[-1] for test in tests], ".3f")


@claim("Figs. 1b, 3, 9", "mean < 0", "fewer", "error rate less vanilla's")
def fewer_hard_errors(arm: str) -> Estimate:
    """Curricula make fewer errors than vanilla when a = 30.
    The error rate in the last block, less vanilla's at the same shots. Only 7 held-out pairs have
    a = 30, so the interval covers the choice of pairs as well as of seeds."""
    return less_vanilla(seeds(arm), seeds(arm, VANILLA), last_block)


FLOOR = "the 0.02 was added after one eight-layer seed, and before the others"


@claim("Fig. 3", "each > 0", "levels off", "late error rate less its bound", changed=FLOOR)
def vanilla_levels_off(arm: str) -> Estimate:
    """Vanilla's errors on a = 30 level off early in the context, clearly above zero.
    The error rate in shots 20 to 23, less half of that in shots 8 to 11, or 0.02 if it is more."""

    def rates(run: Result) -> tuple:
        return hard(run, slice(20, 24)).mean(), max(hard(run, slice(8, 12)).mean() / 2, 0.02)

    return two(seeds(arm, VANILLA), rates)


@claim("Fig. 3", "mean > 0")
def long_block_errors_rise(arm: str) -> Estimate:
    """The errors of 4-4-16 on a = 30 rise along its last block.
    The error rate in the block's last four shots, less that in its first four."""
    ends = slice(20, 24), slice(8, 12)
    return two(seeds(arm, "4-4-16"), lambda run: [hard(run, shots).mean() for shots in ends])


@claim("Fig. 5", "each < 0.2", "they fail", "accuracy")
def mismatch_breaks(arm: str) -> Estimate:
    """Subtasks of another (a, b) break a curriculum with a short last block.
    The accuracy at the last shot, for last blocks of up to eight. The null is the same model after
    matching subtasks."""
    runs = seeds(arm, *SHORT)
    after = {split: [run[split]["model"][-1] for run in runs] for split in ("mismatch", "test")}
    return mean(after["mismatch"]).beside(after["test"])


BOTH = "composing was made a condition, before any eight-layer 4-4-16 ran"


@claim("Fig. 5", "each > 0.1", "it recovers", "accuracy regained after wrong subtasks", BOTH)
def long_block_recovers(arm: str, shot: int = 23) -> Estimate:
    """4-4-16 composes, and also recovers from subtasks of another (a, b).
    Its accuracy at the last shot, less that of the zero-shot answer, which can only be a guess.
    A model that fails the claim zero-shot lacks the first strategy, and scores 0 at both."""

    def ends(run: Result) -> np.ndarray:
        composes = PAPER.claims["zero-shot"].meets(run["test"]["model"][8])
        return np.take(run["mismatch"]["model"], [shot, 8]) * composes

    return two(seeds(arm, "4-4-16"), ends)


@claim("Sec. 3.3", "mean > 0", changed=BOTH)
def recovery_starts_at_once(arm: str) -> Estimate:
    """It begins to recover after one example.
    The same, at the shot after the zero-shot answer."""
    return long_block_recovers(arm, 9)


@claim("our test", "mean < 0", changed="each group of a slope was given its own variance")
def long_block_follows_less(arm: str) -> Estimate:
    """The longer the last block, the less the last answer follows mismatched subtasks.
    The slope of the share of last answers that compose them, against the last block's length."""
    return trend(arm, CURRICULA, lambda run: run["mismatch"]["follows"][-1])


# Representations ---------------------------------------------------------------------------------


@claim(
    "Figs. 4, 15", "each > 0.6", "high", "probe accuracy", changed="the null of x and a was added"
)
def inner_is_readable(arm: str) -> Estimate:
    """At the zero-shot answer, a probe reads the inner value, and not only its ingredients.
    The best layer's accuracy on unseen pairs. The null is a probe on one-hot x and a."""
    runs = seeds(arm)
    return mean(list(map(decoded, runs))).beside([runs[0]["probes"]["x_and_a"]])


SEEN = "after three eight-layer 10-10-4 models were seen"


@claim("Figs. 4, 15", "each > 0.6", "high", "probe accuracy", changed=f"it was added {SEEN}")
def b_is_readable(arm: str) -> Estimate:
    """A probe reads b there too.
    The best layer's accuracy, with the same bound. Its nulls are in the table of nulls."""
    return mean([decoded(run, "b") for run in seeds(arm)])


def beats_vanilla(arm: str, latent: str, shot: int = 0, among: list = CURRICULA) -> Estimate:
    def read(run: Result, like: Result) -> float:
        return decoded(run, latent, shot or zero(like))

    return less_vanilla(seeds(arm, *among), seeds(arm, VANILLA), read)


@claim("Figs. 1c, 4", "mean > 0", "higher", "probe accuracy less vanilla's")
def inner_beats_vanilla(arm: str) -> Estimate:
    """It reads the inner value better than in vanilla.
    The best layer's accuracy, less vanilla's at the same shot."""
    return beats_vanilla(arm, "inner")


@claim("Figs. 1c, 4", "mean > 0", "higher")
def b_beats_vanilla(arm: str) -> Estimate:
    """It reads b better than in vanilla.
    The same, for b."""
    return beats_vanilla(arm, "b")


MARGIN = f"its bound of 0, which noise could meet, was raised {SEEN}"


@claim("Fig. 4", "each > 0.05", "layers 5 and 6 of 8", changed=MARGIN)
def inner_peaks_early(arm: str, latent: str = "inner") -> Estimate:
    """The inner value is read best before the last layer.
    At the zero-shot answer, the best earlier layer's accuracy less the last layer's. A model that
    hardly holds the value can meet this, so the null is the same difference in vanilla. Most
    vanilla models meet the rule too, so the verdict alone does not set a curriculum apart."""

    def peak(run: Result) -> tuple:
        *earlier, last = by_layer(run, latent, zero(run))
        return max(earlier), last

    return two(seeds(arm), peak).beside(two(seeds(arm, VANILLA), peak).values)


FALL = 'it said that they "fall" to that level'
REWORDED = "it was narrowed to the stream before the last layer, and later given a choice of layer"


@claim(
    "Sec. 3.2; our test",
    "each > 0.1",
    "no such test",
    "share that a swap redirects, less a random swap's",
    changed=REWORDED,
)
def swap_redirects(arm: str) -> Estimate:
    """Before the last layer, the stream holds an inner value that the zero-shot answer follows.
    The share of answers that follow a donor's inner value when 32 learned directions are swapped
    in, less the share for 32 random ones. Training pairs choose the layer, and held-out pairs
    score it. The three-layer models were measured after layer 1 alone. A stricter null is the
    learned share in vanilla. Directions that carry a and x uncombined would pass too, so only the
    probe shows that they are combined."""
    found = two(seeds(arm), lambda run: (swap(run)["learned"], swap(run)["random"]))
    return found.beside([swap(run)["learned"] for run in seeds(arm, VANILLA)])


@claim("Fig. 16", "mean > 0")
def heads_fetch_subtasks(arm: str) -> Estimate:
    """Some heads attend from the last block to each subtask.
    The largest share that any head gives to a subtask, for the subtask that gets less. The null is
    the same for vanilla, at the same positions."""

    def top(run: Result, like: Result) -> float:
        shares = run["attention"][like["settings"]["task"]["curriculum"]]
        return np.max(shares, (0, 1))[:2].min()

    return less_vanilla(seeds(arm), seeds(arm, VANILLA), top)


@claim("Figs. 6, 17", "mean > 0")
def long_block_fades(arm: str) -> Estimate:
    """In a long last block, the inner value fades after the zero-shot answer.
    The best layer's probe accuracy there, less that at the last shot. Long means 12 or 16 shots.
    A probe that began low can meet this with a small fall."""
    return two(seeds(arm, *LONG), lambda run: (decoded(run), decoded(run, shot=23)))


@claim("Fig. 6", "mean < 0.1", changed=FALL)
def long_block_like_vanilla(arm: str) -> Estimate:
    """At its last shot, it reads no better than in vanilla.
    The best layer's probe accuracy, less vanilla's. This is no sign of a fall if it began low, or
    if the model never learned to compose."""
    return beats_vanilla(arm, "inner", 23, LONG)


@claim("Fig. 6", "mean < 0", changed="each group of a slope was given its own variance")
def short_block_reads_more(arm: str) -> Estimate:
    """Probes read more of the inner value in a short last block than in a long one.
    The slope of the best layer's accuracy at the last shot, against the last block's length."""
    return trend(arm, CURRICULA, lambda run: decoded(run, shot=23))


@claim(
    "Fig. 6",
    "mean < 0",
    "more, by degrees",
    "slope of the probe",
    changed="it was split from the claim before",
)
def graded_strategy(arm: str) -> Estimate:
    """Even among the three short last blocks, a shorter one holds more of the inner value.
    The same slope among those three. It cannot tell the paper's steady change from one step."""
    return trend(arm, SHORT, lambda run: decoded(run, shot=23))


@claim("Fig. 4", "each > 0.05", changed=MARGIN)
def b_peaks_early(arm: str) -> Estimate:
    """b too is read best before the last layer.
    As for the inner value."""
    return inner_peaks_early(arm, "b")


@claim("Figs. 6, 17", "mean > 0")
def b_fades(arm: str) -> Estimate:
    """In a long last block, b too fades after the zero-shot answer.
    As for the inner value."""
    return two(seeds(arm, *LONG), lambda run: (decoded(run, "b"), decoded(run, "b", 23)))


@claim("Fig. 6", "mean < 0.1", "like vanilla", "probe accuracy less vanilla's", changed=FALL)
def b_like_vanilla(arm: str) -> Estimate:
    """At the last shot of a long last block, b reads no better than in vanilla.
    As for the inner value."""
    return beats_vanilla(arm, "b", 23, LONG)


@claim("Fig. 6", "mean < 0", changed="each group of a slope was given its own variance")
def short_block_reads_more_b(arm: str) -> Estimate:
    """Probes read more of b too in a short last block.
    As for the inner value."""
    return trend(arm, CURRICULA, lambda run: decoded(run, "b", 23))


@claim("Fig. 6", "mean < 0", changed="it was split from the claim before")
def graded_b(arm: str) -> Estimate:
    """That holds among the three short last blocks too.
    As for the inner value."""
    return trend(arm, SHORT, lambda run: decoded(run, "b", 23))


# The order of learning ---------------------------------------------------------------------------


@claim("Figs. 7a, 18", "mean > 1x", "later", "its updates over theirs")
def subtasks_first(arm: str) -> Estimate:
    """10-10-4 learns its last shot after its subtasks.
    The updates until that shot is half right, over those until both subtasks' last shots are."""
    return two(seeds(arm, "10-10-4"), lambda run: (learned(run, 23), learned(run)), ratio)


@claim("Fig. 7a", "each < 1.25x")
def zero_shot_comes_with_it(arm: str) -> Estimate:
    """10-10-4 learns its zero-shot answer and its last shot together.
    The later one's updates, over the earlier one's."""

    def both(run: Result) -> list[int]:
        return sorted([learned(run, 20), learned(run, 23)], reverse=True)

    return two(seeds(arm, "10-10-4"), both, ratio)


@claim("Figs. 7a, 18", "mean < 1x", "sooner", "its updates over theirs")
def long_block_first(arm: str) -> Estimate:
    """4-4-16 learns its last shot before its subtasks.
    The last shot's updates, over the subtasks'."""
    return two(seeds(arm, "4-4-16"), lambda run: (learned(run, 23), learned(run)), ratio)


@claim("Fig. 7a", "mean > 1x")
def zero_shot_last(arm: str) -> Estimate:
    """4-4-16 does not learn its zero-shot answer until after its subtasks.
    That answer's updates, over the subtasks'. A model that never learns it meets this too."""
    return two(seeds(arm, "4-4-16"), lambda run: (learned(run, 8), learned(run)), ratio)


@claim("Figs. 7b, 19", "mean > 0")
def answer_before_subtasks(arm: str) -> Estimate:
    """Before the subtasks are learned, 4-4-16 holds its last answer better than 10-10-4.
    The best layer's probe for y in the last snapshot before them, less that of 10-10-4. That
    snapshot can be about 1,000 updates too early, and catch a model still learning the answer."""
    long, short = ([early(run)["y"][1] for run in seeds(arm, c)] for c in ("4-4-16", "10-10-4"))
    return mean(long) - mean(short)


@claim("Figs. 7b, 20, 21", "each > 0.1", changed=f'it said "appears", and was reworded {SEEN}')
def inner_after_subtasks(arm: str) -> Estimate:
    """The inner value's probe rises after the subtasks are learned.
    At the zero-shot answer, the final model's less the same early snapshot's. It may have begun to
    rise before, and may end no higher than the null of inner-is-readable."""
    runs = seeds(arm, "10-10-4", "4-4-16")
    return two(runs, lambda run: (run["along"][-1]["inner"][0], early(run)["inner"][0]))


SHOT_2 = "it took shot 2, which with three layers vanilla never learns and 8-8-8 ties"


@claim("Fig. 8", "mean > 1x", changed=SHOT_2)
def later_shots_sooner(arm: str) -> Estimate:
    """Vanilla learns its later shots sooner.
    The updates for shot 8, over those for shot 23. Shot 2 comes far later, if at all. The paper
    says this of the losses of 8-8-8, but ours get their composite shots half right together."""
    second, eighth, last = ([learned(run, s) for run in seeds(arm, VANILLA)] for s in (2, 8, 23))
    found = ratio(eighth, last)
    return replace(found, each=f"{found.each}, where shot 2 has {listed(second, ',')}")


# Other splits and primes, with one seed ----------------------------------------------------------


def one_seed(*prefixes: str) -> Estimate:
    ours, null = (results(f"{prefix}-{c}" for prefix in prefixes) for c in ("10-10-4", VANILLA))
    rates = [[hard(run, slice(20, None)).mean() for run in runs] for runs in (ours, null)]
    return paired(*rates, style=".3f")


SMALL = "vanilla's budget at these primes was cut from 20,000 updates to 8,000"


@claim("Appendix A.2", "mean < 0", arms=QUICK)
def prime_83(arm: str) -> Estimate:
    """At P = 83, 10-10-4 makes fewer errors on a = 42.
    Its error rate in the last block, less vanilla's, with one seed."""
    return one_seed("p83")


@claim("Figs. 11, 12", "mean < 0", changed=SMALL, arms=QUICK)
def primes_37_and_41(arm: str) -> Estimate:
    """At P = 37 and 41, it makes fewer at x = 0 and 1.
    The same, with one seed at each prime."""
    return one_seed("p37", "p41")


@claim("Fig. 10", "mean < 0", arms=QUICK)
def sixteen_hard_pairs(arm: str) -> Estimate:
    """With 16 training pairs that have a = 30, it makes fewer on the other 12.
    The same, with one seed."""
    return one_seed("pairs16")
