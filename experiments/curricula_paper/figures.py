"""The tables and figures of Curricula, from the shipped results. A figure shows one arm."""

from collections.abc import Callable
from typing import Any

import numpy as np

import plots
from experiments.curricula_paper import claims as read
from experiments.curricula_paper.claims import seeds, zero
from experiments.curricula_paper.runs import CURRICULA, TUNING, VANILLA
from experiments.study import NoRuns, Result, available, results
from experiments.verdicts import listed
from plots import Panel
from tasks import Modexp

MODELS = {name: name for name in CURRICULA} | {"vanilla": VANILLA}
COLOURS = dict(zip(MODELS, np.take(plots.COLOURS, [2, 0, 3, 4, 5, 1]).tolist(), strict=True))
SHOTS, BLOCKS = np.arange(24), Modexp.block_names
NAMES = dict(inner="the inner value", b="b", y="the answer")


def made(arm: str) -> dict[str, list[Result]]:
    """The runs of each curriculum that has any."""
    return available(MODELS, lambda curriculum: seeds(arm, curriculum, least=1))


def by_depth() -> dict[str, dict[str, list[Result]]]:
    """Each architecture's runs, without the tuning seeds."""
    earlier = {name: results([f"pretrained-{c}"]) for name, c in MODELS.items()}
    found = {"3, squared ReLU": made(""), "4, old": earlier}
    return found | available({"4": "four-", "8": "deep-"}, made)


# Tables: a row of headings, and then the rows ---------------------------------------------------


def every_model() -> list[list]:
    columns: dict[str, tuple[Callable, str]] = {
        "Updates": (lambda run: run["log"][-1]["step"] if run["log"] else "-", ""),
        "Zero-shot": (lambda run: run["test"]["model"][zero(run) * ("mismatch" in run)], ".3f"),
        "Errors on a = 30": (lambda run: read.hard(run, slice(22, 24)).mean(), ".3f"),
        "Inner probe": (read.decoded, ".2f"),
        "b probe": (lambda run: read.decoded(run, "b"), ".2f"),
        "Swap": (lambda run: read.swap(run)["learned"], ".2f"),
        "After layer": (lambda run: read.swap(run)["layer"], ""),
    }
    groups = dict(reversed(by_depth().items()))
    groups["4, tuning seeds"] = {"10-10-4": results(f"four-10-10-4-seed{s}" for s in TUNING)}
    groups["3, equal length"] = {c: results([f"equal-{MODELS[c]}"]) for c in ("10-10-4", "vanilla")}
    rows = [
        [layers, name, *(listed(map(column, runs), style) for column, style in columns.values())]
        for layers, group in groups.items()
        for name, runs in group.items()
    ]
    return [["Layers", "Model", *columns], *rows]


def nulls() -> list[list]:
    runs = [run for arm in by_depth().values() for c in CURRICULA for run in arm.get(c, [])]

    def span(kind: str, latent: str) -> str:
        found = [r["probes"][latent][kind][r["probes"]["shots"].index(zero(r))] for r in runs]
        return f"{min(found):.2f} to {max(found):.2f}"

    kinds = dict(
        shuffled="Shuffled labels", majority="Commonest label", untrained="Untrained model"
    )
    rows = [[NAMES[v], *(span(kind, v) for kind in kinds)] for v in ("inner", "b")]
    return [["A probe's nulls", *kinds.values()], *rows]


# Figures -----------------------------------------------------------------------------------------


def lines(says: str, xlabel: str, ylabel: str, series: dict, **more: Any) -> Panel:
    more["styles"] = {name: dict(color=COLOURS[name]) for name in series if name in MODELS}
    return dict(kind="lines", says=says, xlabel=xlabel, ylabel=ylabel, series=series, **more)


def curves(arm: str, curve: Callable[[Result], tuple], needs: str = "test") -> dict[str, list]:
    return {name: list(map(curve, runs)) for name, runs in made(arm).items() if needs in runs[0]}


def first(run: Result) -> int:
    """Where the last block starts. Vanilla is drawn for as long as the longest."""
    return zero(run) if "mismatch" in run else 8


def hard_errors(run: Result, start: int = 0, of: str = "errors") -> tuple:
    shots = SHOTS[start or first(run) :]
    return shots, [read.hard(run, slice(s, s + 1), of).mean() for s in shots]


def drawn_on(series: dict[str, list]) -> dict[str, list]:
    """Keep each run at its last value, or the median would jump wherever a seed stops."""

    def to_the_longest(runs: list) -> list:
        end = max(x[-1] for x, _ in runs)
        return [([*x, end], [*y, y[-1]]) for x, y in runs]

    return {name: to_the_longest(runs) for name, runs in series.items()}


def zero_shot(arm: str) -> list[Panel]:
    accuracy = curves(arm, lambda run: (SHOTS, run["test"]["model"]))
    return [lines("The accuracy at each shot", "shot", "accuracy", accuracy, span=2)]


def hard_a(arm: str) -> list[Panel]:
    def others(run: Result) -> tuple:  # some results have only the mean over every a
        right = run["test"].get("other_a", run["test"]["model"])
        return SHOTS[first(run) :], 1 - np.array(right[first(run) :])

    rest = "any other a" if arm else "any a, of which 96% are not 30"
    return [
        lines(
            f"Errors on b^(a^x) for {which}", "shot", "share of answers wrong", curves(arm, curve)
        )
        for which, curve in {"a = 30": hard_errors, rest: others}.items()
    ]


def decode(arm: str) -> list[Panel]:
    def panel(name: str, run: Result, latent: str) -> Panel:
        scores = np.transpose([read.by_layer(run, latent, shot) for shot in range(24)])
        says = f"{name}, seed 1: reading {NAMES[latent]}"
        drawn = plots.matrix(name, scores, says, "shot", "layer", "probe accuracy")
        more: Any = dict(borders=[9.5, 19.5], blocks=BLOCKS) if name != "vanilla" else {}
        return drawn | dict(limits=(0, 1)) | more

    whole = {
        name: runs[0] for name, runs in made(arm).items() if len(runs[0]["probes"]["shots"]) > 20
    }
    return [panel(name, run, latent) for latent in ("inner", "b") for name, run in whole.items()]


def by_layer(arm: str) -> list[Panel]:
    def panel(latent: str, last: bool) -> Panel:
        def curve(run: Result) -> tuple:
            scores = read.by_layer(run, latent, 23 if last else zero(run))
            return range(len(scores)), scores

        says = f"Reading {NAMES[latent]} at the {'last shot' if last else 'zero-shot answer'}"
        return lines(says, "layer", "probe accuracy", curves(arm, curve))

    return [panel(latent, last) for latent in ("inner", "b") for last in (False, True)]


def depth(arm: str) -> list[Panel]:
    """All depths at once, so it is drawn for one arm."""
    if arm:
        raise NoRuns
    groups, nulls = by_depth(), {"x and a alone": seeds("")[0]["probes"]["x_and_a"]}

    def panel(says: str, ylabel: str, measure: Callable, null: dict) -> Panel:
        series = {n: [list(map(measure, g.get(n, []))) for g in groups.values()] for n in MODELS}
        series |= {name: [[level]] * len(groups) for name, level in null.items()}
        panel = lines(says, "layers", ylabel, series, references=list(null), limits=(0, 1.05))
        ticks = [name.removesuffix(", squared ReLU") for name in groups]
        return panel | dict(kind="dots", xticks=ticks, run="")

    random = max(read.swap(r)["random"] for g in groups.values() for c in g.values() for r in c)
    swap = "Does the answer follow it?", "share that follow a swap"
    return [
        panel("Can the inner value be read?", "the best layer's probe", read.decoded, nulls),
        panel(*swap, lambda run: read.swap(run)["learned"], {"random, at most": random}),
    ]


def strategy(arm: str) -> list[Panel]:
    def mismatch(run: Result) -> tuple:
        return SHOTS[: 24 - zero(run)], run["mismatch"]["model"][zero(run) :]

    def probes(title: str, latent: str) -> Panel:
        def curve(run: Result) -> tuple:
            shots = [shot for shot in run["probes"]["shots"] if shot >= first(run)]
            return shots, [read.decoded(run, latent, shot) for shot in shots]

        return lines(title, "shot", "the best layer's probe", curves(arm, curve))

    after = curves(arm, mismatch, "mismatch")
    after["ideal"] = [(SHOTS[:16], seeds("", "4-4-16")[0]["mismatch"]["ideal"][8:])]
    return [
        lines("After mismatched subtasks", "examples of b^(a^x) seen", "accuracy", after),
        probes("Reading the inner value", "inner"),
        probes("Reading b", "b"),
    ]


def order(arm: str) -> list[Panel]:
    def panel(name: str, runs: list[Result]) -> Panel:
        def curve(run: Result, shots: list[int]) -> tuple:
            losses = np.array([row["loss_by_shot"] for row in run["log"]])[:, shots].mean(1)
            return [row["step"] for row in run["log"]], losses

        at = zero(runs[0])
        shots = {"subtasks": [at // 2 - 1, at - 1], "zero-shot": [at], "last shot": [23]}
        series = {key: [curve(run, each) for run in runs] for key, each in shots.items()}
        return lines(f"{name}: what is learned first", "updates", "loss", drawn_on(series))

    return [panel(name, runs) for name, runs in made(arm).items() if "along" in runs[0]]


def stages(arm: str) -> list[Panel]:
    def panel(name: str, runs: list[Result], latent: str) -> Panel:
        series = {
            shot: [np.transpose([(r["step"], r[latent][i]) for r in run["along"]]) for run in runs]
            for i, shot in enumerate(["zero-shot", "last shot"])
        }
        says = f"{name}: reading {NAMES[latent]}"
        return lines(says, "updates", "the best layer's probe", drawn_on(series))

    along = {name: runs for name, runs in made(arm).items() if "along" in runs[0]}
    return [panel(name, runs, latent) for name, runs in along.items() for latent in ("y", "inner")]


def attention(arm: str) -> list[Panel]:
    def panel(name: str, run: Result, block: int) -> Panel:
        shares = np.array(run["attention"]["10-10-4"])[..., block]
        layer, head = np.unravel_index(shares.argmax(), shares.shape)
        says = f"{name}: head {layer}.{head} gives positions {20 * block} to {20 * block + 19}"
        says += f" {shares.max():.0%} of the last 8 positions' attention"
        drawn = plots.matrix(name, run["patterns"][layer][head], says, unit="mean attention")
        blocks: Any = dict(blocks=BLOCKS) if name != "vanilla" else {}
        return drawn | dict(borders=[19.5, 39.5], limits=(0, 0.3)) | blocks

    firsts = {name: runs[0] for name, runs in made(arm).items() if "patterns" in runs[0]}
    return [panel(n, firsts[n], b) for n in ("10-10-4", "vanilla") if n in firsts for b in (0, 1)]


def patch(arm: str) -> list[Panel]:
    def panel(run: Result, value: str) -> Panel:
        seed = run["settings"]["recipe"]["seed"]
        says = f"10-10-4, seed {seed}: does the zero-shot answer follow the donor's {value}?"
        drawn = plots.matrix(value, run["patch"][value], says, "patched block", "after layer")
        return drawn | dict(limits=(0, 1), xticks=BLOCKS, unit="share")

    return [panel(run, value) for value in "ab" for run in seeds(arm, "10-10-4")[:3]]


def primes(arm: str) -> list[Panel]:
    def panel(p: int, where: str) -> Panel:
        ours, vanilla = results(f"{arm}p{p}-{c}" for c in ("10-10-4", VANILLA))
        series = {"10-10-4": [hard_errors(ours, 20)], "vanilla": [hard_errors(vanilla)]}
        series["ideal without subtasks"] = [hard_errors(vanilla, of="ideal_errors")]
        return lines(f"P = {p}: errors when {where}", "shot", "share of answers wrong", series)

    return [panel(83, "a = 42"), panel(37, "x is 0 or 1"), panel(41, "x is 0 or 1")]


TABLES = [every_model, nulls]
FIGURES = [zero_shot, hard_a, decode, depth, strategy, order]
FIGURES += [by_layer, stages, attention, patch, primes]
