"""The claims of Curricula. Their rules were fixed before measuring, except where one says not."""

from collections.abc import Callable
from functools import partial

import numpy as np

from experiments.curricula import CURRICULA, SEEDS, VANILLA
from experiments.study import Result, result
from experiments.verdicts import Estimate, Part, Scorecard, mean, paired, slope

CLAIMS = Scorecard("C")
claim = CLAIMS.claim
SHORT, LONG, LATENTS = CURRICULA[:3], CURRICULA[3:], ("inner", "b")


# Reading the results -----------------------------------------------------------------------------


def seeds(curriculum: str) -> list[Result]:
    return [result(f"{curriculum}-seed{seed}") for seed in SEEDS]


def zero(curriculum: str) -> int:
    """The zero-shot answer's shot."""
    return 2 * int(curriculum.split("-")[0])


def accuracies(curriculum: str, shot: int, split: str = "test", of: str = "model") -> list[float]:
    return [run[split][of][shot] for run in seeds(curriculum)]


def by_layer(run: Result, latent: str, shot: int) -> list[float]:
    found, column = run["probes"][latent], run["probes"]["shots"].index(shot)
    return [scores[column] for name, scores in found.items() if name.startswith("layer")]


def decoded(curriculum: str, latent: str, shot: int) -> list[float]:
    """For each seed, the best layer's probe."""
    return [max(by_layer(run, latent, shot)) for run in seeds(curriculum)]


def error_rates(runs: list[Result], shots: slice, of: str = "errors") -> np.ndarray:
    """(seeds, pairs): the share of the hard answers at these shots that are wrong."""
    counts = np.array([[run["hard"][of], run["hard"]["answers"]] for run in runs])
    errors, answers = counts[..., shots].sum(-1).transpose(1, 0, 2)
    return errors / answers


def over_pairs(ours: np.ndarray, null: np.ndarray, compare: Callable) -> Estimate:
    """A difference of error rates, whose interval covers the held-out pairs and the seeds."""
    found = compare(ours.mean(1), null.mean(1))
    return Estimate(found.value, found.errors + mean((ours - null).mean(0)).errors, found.each)


def fewer_errors(what: str, ours: list[Result], vanilla: list[Result], last: int) -> Part:
    rates = [error_rates(runs, slice(-last, None)) for runs in (ours, vanilla)]
    found = over_pairs(rates[0], rates[1], lambda a, b: mean(a, ".3f") - mean(b, ".3f"))
    return Part(what, found, "below", 0)


def learned(run: Result, *shots: int) -> int:
    """The first evaluation at which all these shots are half right, or else the last."""
    met = (row for row in run["log"] if min(row["accuracy_by_shot"][s] for s in shots) >= 0.5)
    return next(met, run["log"][-1])["step"]


def subtasks(curriculum: str) -> tuple[int, int]:
    """The last shot of each subtask."""
    return zero(curriculum) // 2 - 1, zero(curriculum) - 1


def later(curriculum: str, shots: tuple[int, ...], than: tuple[int, ...]) -> Estimate:
    """How much later some shots are learned than others, in doublings of the updates."""
    ours, null = ([learned(run, *each) for run in seeds(curriculum)] for each in (shots, than))
    found = paired(np.log2(ours), np.log2(null))
    return Estimate(found.value, found.errors, paired(ours, null, style=",").each)


def before_subtasks(curriculum: str) -> list[dict]:
    """For each seed, the probes of the last snapshot before the subtasks are learned."""
    return [
        [row for row in run["along"] if row["step"] < learned(run, *subtasks(curriculum))][-1]
        for run in seeds(curriculum)
    ]


def trend(curricula: list[str], measure: Callable[[str], list[float]]) -> Estimate:
    return slope({24 - zero(curriculum): measure(curriculum) for curriculum in curricula})


# Behaviour ---------------------------------------------------------------------------------------


@claim(
    "Sec. 3.1, Fig. 2",
    "With a curriculum, the zero-shot answer is nearly always right. Vanilla's first is a guess.",
    "Shown a^x and b^x, a model answers b^(a^x) zero-shot.",
)
def _() -> list[Part]:
    """The accuracy of the first composite answer, on held-out pairs. Vanilla is the null."""
    parts = [Part(c, mean(accuracies(c, zero(c)), ".3f"), "above", 0.95) for c in CURRICULA]
    return [*parts, Part("vanilla", mean(accuracies(VANILLA, 0), ".3f"), "below", 0.1)]


@claim(
    "Sec. 3.1, Figs. 1b, 3, 9",
    "Every curriculum makes fewer errors than vanilla when a = 30.",
    "Curricula make fewer errors than the baseline on the hardest a.",
)
def _() -> list[Part]:
    """The error rate in the last block, less vanilla's at the same shots. Only 7 held-out pairs
    have a = 30, so the interval covers the choice of pairs as well as of seeds."""
    return [fewer_errors(c, seeds(c), seeds(VANILLA), 24 - zero(c)) for c in CURRICULA]


@claim("Sec. 3.1, Fig. 3", "The errors of 4-4-16 on a = 30 rise along its last block.")
def _() -> list[Part]:
    """The error rate in the block's last four shots, less that in its first four."""
    late, early = (error_rates(seeds("4-4-16"), shots) for shots in (slice(20, 24), slice(8, 12)))
    return [
        Part("4-4-16", over_pairs(late, early, lambda a, b: paired(a, b, style=".3f")), "above", 0)
    ]


@claim(
    "Sec. 3.2, Fig. 5",
    "Subtasks of another (a, b) break the curricula with a short last block.",
    "Misleading subtasks break a model whose last block is short.",
)
def _() -> list[Part]:
    """The accuracy at the last shot, after mismatched subtasks. The null is the same model after
    matching ones, which the first claim measures."""
    return [Part(c, mean(accuracies(c, 23, "mismatch")), "below", 0.2) for c in SHORT]


@claim("Sec. 3.3, Fig. 5", "4-4-16 recovers from such subtasks, and begins to after one example.")
def _() -> list[Part]:
    """The accuracy after mismatched subtasks, less that of the zero-shot answer, which can only be
    right by chance."""
    first, second, last = (accuracies("4-4-16", shot, "mismatch") for shot in (8, 9, 23))
    return [
        Part("at the last shot", paired(last, first), "above", 0.1),
        Part("after one example", paired(second, first, style=".3f"), "above", 0),
    ]


# Representations ---------------------------------------------------------------------------------


@claim(
    "Sec. 3.2, Figs. 1c, 4, 14, 15",
    "At the zero-shot answer, probes read the inner value and b better than in vanilla.",
    "Probes read a^x and b better than in the baseline (mostly shown for b).",
)
def _() -> list[Part]:
    """The best layer's probe accuracy on unseen pairs, less vanilla's at the same shot."""
    return [
        Part(
            f"{c}, {v}",
            mean(decoded(c, v, zero(c))) - mean(decoded(VANILLA, v, zero(c))),
            "above",
            0,
        )
        for v in LATENTS
        for c in CURRICULA
    ]


@claim(
    "our test, added later",
    "The inner value is read better than it can be from x and a alone.",
    "Probes find a^x itself, and not only its ingredients (our test).",
)
def _() -> list[Part]:
    """At the zero-shot answer, the best layer's probe accuracy less that of a probe on one-hot x
    and a. This claim was added after the first seed had been measured."""
    nulls = {c: [run["probes"]["x_and_a"] for run in seeds(c)] for c in CURRICULA}
    return [Part(c, paired(decoded(c, "inner", zero(c)), nulls[c]), "above", 0) for c in CURRICULA]


@claim("Sec. 3.2, Fig. 4", "Both values are read best before the last layer.")
def _() -> list[Part]:
    """At the zero-shot answer, the best earlier layer's probe accuracy less the last layer's, over
    all the curriculum models."""
    scores = {
        v: np.array([by_layer(run, v, zero(c)) for c in CURRICULA for run in seeds(c)])
        for v in LATENTS
    }
    return [Part(v, paired(s[:, :-1].max(1), s[:, -1]), "above", 0) for v, s in scores.items()]


@claim(
    "Sec. 3.2; our test",
    "Before the last layer, the stream holds an inner value that the zero-shot answer follows.",
    "Swapping a^x before the last layer redirects the answer (our test). It fails for the two"
    " long last blocks at three layers, and is undecided for the others.",
)
def _() -> list[Part]:
    """The share of answers that follow a donor's inner value, when 32 learned directions are
    swapped in before the last layer, less the share for 32 random directions."""
    found = {
        c: [[run["interchange"][k] for run in seeds(c)] for k in ("learned", "random")]
        for c in CURRICULA
    }
    return [Part(c, paired(*shares), "above", 0.1) for c, shares in found.items()]


@claim("Appendix D, Fig. 16", "Some heads attend from the last block to each subtask.")
def _() -> list[Part]:
    """The largest share of the last block's attention that any head gives to a subtask's block,
    less the largest that a head of vanilla gives to the same positions."""

    def top(model: str, blocks_of: str, block: int) -> Estimate:
        return mean(
            [np.array(run["attention"][blocks_of])[..., block].max() for run in seeds(model)]
        )

    return [
        Part(f"{c}, {name}", top(c, c, block) - top(VANILLA, c, block), "above", 0)
        for block, name in enumerate(["a^x", "b^x"])
        for c in CURRICULA
    ]


@claim("Sec. 3.3, Figs. 6, 17", "In a long last block, the probes fall after the zero-shot answer.")
def _() -> list[Part]:
    """The best layer's probe accuracy at the zero-shot answer, less that at the last shot."""
    return [
        Part(f"{c}, {v}", paired(decoded(c, v, zero(c)), decoded(c, v, 23)), "above", 0)
        for v in LATENTS
        for c in LONG
    ]


@claim("Sec. 3.3, Fig. 6", "At its last shot, they read no better than in vanilla.")
def _() -> list[Part]:
    """The best layer's probe accuracy at the last shot, less vanilla's."""
    return [
        Part(f"{c}, {v}", mean(decoded(c, v, 23)) - mean(decoded(VANILLA, v, 23)), "below", 0.1)
        for v in LATENTS
        for c in LONG
    ]


def probe_trends(curricula: list[str]) -> list[Part]:
    return [
        Part(v, trend(curricula, partial(decoded, latent=v, shot=23)), "below", 0) for v in LATENTS
    ]


@claim("Sec. 3.3, Fig. 6", "Probes read more in a short last block than in a long one.")
def _() -> list[Part]:
    """The slope of the best layer's probe accuracy at the last shot, against the length of the last
    block, over all five curricula."""
    return probe_trends(CURRICULA)


@claim(
    "Sec. 3.3, Fig. 6",
    "The strategy is graded: that holds among the three short blocks too.",
    "The strategy changes by degrees as the last block gets shorter.",
)
def _() -> list[Part]:
    """A single jump would give the slope of the previous claim too. So this is the slope within the
    three short blocks, where the paper sees a steady change. The two were one claim at first."""
    return probe_trends(SHORT)


@claim("our measure", "The longer the last block, the less the last answer follows the subtasks.")
def _() -> list[Part]:
    """After mismatched subtasks, the share of last answers that compose those subtasks. Its slope
    is taken against the length of the last block."""
    found = trend(CURRICULA, lambda c: accuracies(c, 23, "mismatch", "follows"))
    return [Part("all five", found, "below", 0)]


# The order of learning ---------------------------------------------------------------------------


@claim(
    "Sec. 3.4, Figs. 7a, 18",
    "10-10-4 learns its subtasks first. 4-4-16 learns its last shot first, and zero-shot last.",
    "The curriculum decides what is learned first.",
)
def _() -> list[Part]:
    """A shot is learned when its accuracy reaches 0.5. The statistic is the base-2 logarithm of its
    updates over those of the two subtasks' last shots."""
    short, long = subtasks("10-10-4"), subtasks("4-4-16")
    return [
        Part("10-10-4, last shot", later("10-10-4", (23,), short), "above", 0),
        Part("4-4-16, last shot", later("4-4-16", (23,), long), "below", 0),
        Part("4-4-16, zero-shot", later("4-4-16", (8,), long), "above", 0),
    ]


@claim("Sec. 3.4, Fig. 7a", "10-10-4 learns its zero-shot answer and its last shot together.")
def _() -> list[Part]:
    """The same logarithm, of the zero-shot answer's updates over the last shot's. The bounds are a
    factor of 1.25 either way, and the previous claim's 4-4-16 is the control."""
    found = later("10-10-4", (20,), (23,))
    return [Part("not much later", found, "below", 0.32), Part("nor sooner", found, "above", -0.32)]


@claim(
    "Sec. 3.4, Figs. 7b, 19 to 21",
    "Before the subtasks, only 4-4-16 holds its last answer. The inner value comes after them.",
)
def _() -> list[Part]:
    """The best layer's probe accuracy in the last snapshot before the subtasks are learned. For the
    inner value, the final model's at the zero-shot answer less that snapshot's."""
    parts = []
    for c, side in {"4-4-16": "above", "10-10-4": "below"}.items():
        early, late = before_subtasks(c), [run["along"][-1] for run in seeds(c)]
        parts.append(Part(f"{c}, last y", mean([row["y"][1] for row in early]), side, 0.5))
        gain = paired(*([row["inner"][0] for row in rows] for rows in (late, early)))
        parts.append(Part(f"{c}, inner", gain, "above", 0.1))
    return parts


@claim(
    "Appendix B.1, Fig. 8",
    "Within a block, later shots are learned sooner (seen in vanilla, at a shot chosen later).",
)
def _() -> list[Part]:
    """The base-2 logarithm of the updates, for an early shot of a block over its last.
    That is shot 2 in 8-8-8. Vanilla never learns that shot, so after measuring we took its 8."""
    return [
        Part("8-8-8, a^x", later("8-8-8", (2,), (7,)), "above", 0),
        Part("vanilla", later(VANILLA, (8,), (23,)), "above", 0),
    ]


# Other splits and primes, with one seed ----------------------------------------------------------


def one_seed(prefix: str, last: int) -> Part:
    ours, vanilla = ([result(f"{prefix}-{c}")] for c in ("10-10-4", VANILLA))
    return fewer_errors(prefix, ours, vanilla, last)


@claim("Appendix A.2", "At P = 83, a curriculum makes fewer errors on a = 42 (one seed).")
def _() -> list[Part]:
    """The error rate of 10-10-4 in its last block, less vanilla's. The interval covers only the
    choice of held-out pairs."""
    return [one_seed("p83", 4)]


@claim("Appendix B.4, Figs. 11, 12", "At P = 37 and 41, it makes fewer at x = 0 and 1 (one seed).")
def _() -> list[Part]:
    """The same, for the answers at x = 0 and 1."""
    return [one_seed("p37", 4), one_seed("p41", 4)]


@claim(
    "Appendix B.3, Fig. 10",
    "16 training pairs with a = 30 are enough for a curriculum, and vanilla does worse (one seed).",
)
def _() -> list[Part]:
    """The error rate of 10-10-4 at the last shot, alone and less vanilla's. The first row lists
    the held-out pairs, and not seeds."""
    [rates] = error_rates([result("pairs16-10-10-4")], slice(-1, None))
    return [Part("10-10-4", mean(rates), "below", 0.05), one_seed("pairs16", 1)]
