"""The tables and figures of docs/transfer.md, from the shipped results."""

from collections.abc import Callable
from typing import Any

import numpy as np

import plots
import train
from experiments import transfer_claims as read
from experiments.curricula_figures import drawn_on, lines
from experiments.study import Result, result
from experiments.task_transfer import FREE, SCALES, SHARES
from experiments.transfer_claims import each, seeds
from experiments.verdicts import Estimate, listed, mean
from plots import Panel

STARTS = {
    "scratch": "three",
    "from (2, diag)": "three-from-diag",
    "from (2, free)": "three-from-free",
    "from (2, free), grafted": "graft",
}
MODELS = ["lin", "quad", "cube", "quad-from-lin", "cube-from-lin"]


def words(arm: str) -> str:
    return arm.replace("-", " ")


# Tables: a row of headings, and then the rows ---------------------------------------------------


def with_interval(found: Estimate, style: str = ".2f", then: Callable = float) -> str:
    value, low, high = (format(then(v), style) for v in (found.value, *found.interval))
    return f"{value} ({low} to {high})" if found.errors else value


def times(found: Estimate) -> str:
    return with_interval(found, ".1f" if found.value > 2 else ".2f", np.exp2)


def speed_ups() -> list[list]:
    arms = STARTS | {"the graft, under a random second layer": "graft-random"}
    rows: list[list] = [
        ["(3, diag)", "Updates to 50%", *(f"Times sooner to {s:.0%}" for s in SHARES)]
    ]
    for name, arm in arms.items():
        sooner = [times(read.sooner(arm, "three", s)) if arm != "three" else "" for s in SHARES]
        rows.append(
            [name, with_interval(mean(np.log2(read.updates(arm))), ",.0f", np.exp2), *sooner]
        )
    return rows


def paper_budget() -> list[list]:
    rows = [
        [name, *(listed(read.updates(f"paper-{arm}", share), ",.0f") for share in SHARES)]
        for name, arm in STARTS.items()
    ]
    return [["(3, diag), one seed", *(f"Updates to {share:.0%}" for share in SHARES)], *rows]


def frozen() -> list[list]:
    arms = {
        "frozen": "the 2-gram's, frozen",
        "frozen-random": "random, frozen",
        "unfrozen": "the 2-gram's, and everything trains",
    }
    rows = [
        [name, with_interval(mean(each(arm, lambda run: run["final"]["loss"])), ".3f")]
        for arm, name in arms.items()
    ]
    return [["The second layer", "Loss after 400 updates"], *rows]


def regressions() -> list[list]:
    rows: list[list] = [
        [
            "Model",
            "Loss over E[y^2]",
            "Median error",
            "From a y to its x",
            "Copying entry",
            "FFN norm",
        ]
    ]
    for arm in [*MODELS, "paper-lin"]:
        values = [
            each(arm, lambda run: run["median_error"]),
            read.on_parent(arm),
            each(arm, lambda run: run["copying_entry"]),
            each(arm, lambda run: run["norm"][1][-1]),
        ]
        cells = [
            with_interval(mean(v), style)
            for v, style in zip(values, [".2f", ".2f", ".1f", ".1f"], strict=True)
        ]
        rows.append([words(arm), with_interval(read.with_the_test_set(arm), ".3f"), *cells])
    return rows


def formulas() -> list[list]:
    pairs = [("lin", "least squares"), ("lin", "one gradient step"), ("quad", "mean(y) |x|^2")]
    rows = [
        [
            arm,
            name.replace("|", r"\|"),
            f"{read.formula(arm, name, 'loss')[0]:.3f}",
            with_interval(mean(read.formula(arm, name, "apart")), ".3f"),
        ]
        for arm, name in pairs
    ]
    return [["Model", "Formula", "The formula's loss", "Its distance from the model"], *rows]


def gathering() -> list[list]:
    found = {
        f"Correlation of its scores with {name}": [
            run["scores_follow"][name] for run in seeds("lin")
        ]
        for name in seeds("lin")[0]["scores_follow"]
    }
    found["Its attention on the y's"] = each("lin", lambda run: run["on_the_ys"])
    for key, name in dict(gathered="what it gathers", before="the stream before it").items():
        found[f"Loss of a linear reading of {name}"] = [run["read"][key] for run in seeds("lin")]
    return [["Lin's second head", "Each seed"], *([k, listed(v)] for k, v in found.items())]


def together() -> list[list]:
    def row(name: str, measure: Callable, *arms: str) -> list[str]:
        return [name, *(listed(measure(arm)[:3], ".3f") for arm in arms)]

    return [
        ["The hard task", "Together, 24,000", "In order, 12,000 each", "Scratch, 12,000"],
        row("3-grams: loss above the ideal", read.gap, "mixed-markov", "three-from-diag", "three"),
        row(
            "quad: loss over E[y^2]",
            read.relative_loss,
            "mixed-regression",
            "quad-from-lin",
            "quad",
        ),
    ]


# Figures -----------------------------------------------------------------------------------------


def triangle(values: Any, says: str, unit: str = "attention score") -> Panel:
    return plots.matrix("", np.where(np.tri(len(values)), values, np.nan), says, unit=unit)


def curve(run: Result, key: str = "loss", over: float = 1) -> tuple:
    return run["log"]["step"], np.divide(run["log"][key], over)


def fig1() -> list[list[Panel]]:
    def heads(seed: int) -> list[Panel]:
        found = enumerate(result(f"free-seed{seed}")["QK"])
        return [triangle(QK, f"(2, free), seed {seed}: head {head}'s QK") for head, QK in found]

    series = {
        f"{graph} graph": np.concatenate([run[f"{graph}_graft"]["some"] for run in seeds("free")])
        for graph in ("true", "wrong")
    }
    labels = dict(xlabel="cosine to Eq. 3.1", ylabel="answers", says="After a graft, in all seeds")
    true = triangle(train.causal_matrices(FREE.graph())[0], "The true parents", "1 for a parent")
    return [[true, *heads(13)], [dict(kind="histogram", series=series, **labels), *heads(11)]]


def fig2_curves() -> list[list[Panel]]:
    def panel(key: str, ylabel: str, **more: Any) -> Panel:
        series = {
            name: [curve(run, key) for run in seeds(arm, whole=True) or seeds(arm)]
            for name, arm in STARTS.items()
        }
        return lines(f"(3, diag): the {ylabel}", "updates", ylabel, drawn_on(series), **more)

    chance, ideal = seeds("three")[0]["levels"].values()
    loss = panel("loss", "loss", levels=dict(chance=chance, ideal=ideal), limits=(0.72, 1.15))
    return [[loss, panel("accuracy", "accuracy"), panel("kl", "KL to Eq. 3.1", limits=(0, 0.8))]]


def fig2_circuits() -> list[list[Panel]]:
    def panel(name: str, k: int) -> Panel:
        run = result(f"{STARTS[name]}-seed13")
        head = np.argmax(run["final"]["parent_attention"], 0)[k]
        return triangle(run["QK"][head], f"{name}: the head on parent {k + 1}")

    return [[panel(name, k) for name in list(STARTS)[:3]] for k in (0, 1)]


def across(arms: dict[float, str], measure: Callable[[str], list[float]]) -> list[tuple]:
    """A line through these arms, for each seed that all of them have."""
    return [(list(arms), seed) for seed in zip(*map(measure, arms.values()), strict=False)]


def init_scale() -> list[list[Panel]]:
    prefixes = {scale: f"scale{scale:g}-" for scale in SCALES} | {2: ""}

    def panel(share: float) -> Panel:
        series = {
            name: across(
                {scale: prefix + STARTS[name] for scale, prefix in prefixes.items()},
                lambda arm: read.updates(arm, share),
            )
            for name in list(STARTS)[:2]
        }
        says = f"(3, diag): updates to {share:.0%} of the way"
        return lines(says, "--init-scale", "updates", series, limits=(0, None))

    return [list(map(panel, SHARES))]


def similarity() -> list[list[Panel]]:
    def panel(measure: Callable, ylabel: str) -> Panel:
        series = {"fine-tuned": across(read.SIMILAR, measure)}
        levels = dict(scratch=np.median(measure("three")[:3]))
        says, xlabel = f"(3, diag): the {ylabel}", "share of parent edges in common"
        return lines(says, xlabel, ylabel, series, levels=levels)

    return [[panel(read.updates, "updates to 50%"), panel(read.gap, "final loss above the ideal")]]


def fig3() -> list[list[Panel]]:
    return plots.grid([triangle(seeds(arm)[0]["QK"][0], words(arm)) for arm in MODELS])


def fig4() -> list[list[Panel]]:
    def losses(link: str, **levels: float) -> Panel:
        chance = seeds(link)[0]["levels"]["chance_loss"]
        series = {
            words(arm): [curve(run, over=chance) for run in seeds(arm)]
            for arm in (link, f"{link}-from-lin")
        }
        more = dict(levels=levels, limits=(0, 1.2))
        return lines(f"{link}: the loss", "updates", "loss over E[y^2]", series, **more)

    norms = {words(arm): [run["norm"] for run in seeds(arm)] for arm in MODELS}
    plateau = {"c mean(y) |x|^2": seeds("quad")[0]["plateau"]}
    norm = lines("The second FFN's norm (Eq. C.3)", "updates", "over a random one's", norms)
    return [[losses("quad", **plateau), losses("cube"), norm]]


TABLES = [speed_ups, paper_budget, frozen, regressions, formulas, gathering, together]
FIGURES = [fig1, fig2_curves, fig2_circuits, init_scale, similarity, fig3, fig4]
