"""The tables and figures of Transfer, from the shipped results. A figure shows one arm."""

from collections.abc import Callable
from contextlib import suppress
from typing import Any

import numpy as np

import plots
import train
from experiments.curricula_paper.figures import drawn_on, lines
from experiments.study import NoRuns, Result, available
from experiments.transfer_paper import claims as read
from experiments.transfer_paper.claims import each, seeds
from experiments.transfer_paper.runs import ARMS, FREE, SCALES, SHARES
from experiments.verdicts import listed
from plots import Panel

STARTS = {
    "scratch": "three",
    "from (2, diag)": "three-from-diag",
    "from (2, free)": "three-from-free",
    "from (2, free), grafted": "graft",
}
MODELS = {k.replace("-", " "): k for k in ("lin", "quad", "cube", "quad-from-lin", "cube-from-lin")}
RECIPES = {"own-": "the paper's", "paper-": "the paper's, pilot", "": "quick"}
RECIPES |= {f"scale{scale:g}-": f"quick, initial size {scale:g}" for scale in SCALES}


# Tables: a row of headings, and then the rows ---------------------------------------------------


def by_recipe(kinds: dict[str, str]) -> list[tuple[str, str, str]]:
    """A row's recipe, label and kind of run, for those of the kinds that each recipe has."""
    return [
        (recipe, name, arm + kind)
        for arm, recipe in RECIPES.items()
        for name, kind in kinds.items()
        if arm + kind in ARMS
    ]


def timings() -> list[list]:
    rows: list[list] = [["Recipe", "(3, diag)", "Seeds", *(f"Updates to {s:.0%}" for s in SHARES)]]
    for recipe, name, kind in by_recipe(STARTS):
        with suppress(NoRuns):
            means = [np.exp(np.log(read.updates(kind, (s,))).mean()) for s in SHARES]
            rows.append([recipe, name, len(seeds(kind)), *(f"{n:,.0f}" for n in means)])
    return rows


def regressions() -> list[list]:
    columns: dict[str, tuple[Callable, str]] = {
        "Relative loss": (read.relative_loss, ".2f"),
        "Median error": (lambda run: run["median_error"], ".2f"),
        "Copying entry": (lambda run: run["copying_entry"], ".0f"),
        "MLP norm over random": (lambda run: run["norm"][1][-1], ".1f"),
    }
    rows: list[list] = [["Recipe", "Model", *columns]]
    for recipe, name, kind in by_recipe(MODELS):
        with suppress(NoRuns):
            cells = [listed(map(f, seeds(kind)), style) for f, style in columns.values()]
            rows.append([recipe, name, *cells])
    return rows


# Figures -----------------------------------------------------------------------------------------


def triangle(values: Any, says: str, unit: str = "attention score") -> Panel:
    return plots.matrix("", np.where(np.tri(len(values)), values, np.nan), says, unit=unit)


def curve(run: Result, key: str = "loss", over: float = 1, until: float = np.inf) -> tuple:
    steps = np.array(run["log"]["step"])
    return steps[steps <= until], np.divide(run["log"][key], over)[steps <= until]


def drawn(name: str) -> list[Result]:
    """The runs whose QK circuits are kept."""
    if not (runs := [run for run in seeds(name) if "QK" in run]):
        raise NoRuns
    return runs


def fig1(arm: str) -> list[Panel]:
    def head(run: Result) -> Panel:
        best, seed = np.argmax(run["final"]["parent_attention"]), run["settings"]["recipe"]["seed"]
        return triangle(run["QK"][best], f"(2, free), seed {seed}: its best head's QK")

    series = {
        f"{graph} graph": np.concatenate([r[f"{graph}_graft"]["some"] for r in seeds(arm + "free")])
        for graph in ("true", "wrong")
    }
    labels = dict(xlabel="cosine to Eq. 3.1", ylabel="answers", says="After a graft, in all seeds")
    true = triangle(train.causal_matrices(FREE.graph())[0], "The true parents", "1 for a parent")
    heads = map(head, reversed(drawn(arm + "free")))
    return [true, *heads, dict(kind="histogram", series=series, **labels)]


def fig2_curves(arm: str) -> list[Panel]:
    starts = available(STARTS, lambda kind: seeds(arm + kind, whole=True))

    def panel(key: str, ylabel: str, **more: Any) -> Panel:
        series = {
            name: [curve(r, key, until=80_000) for r in runs] for name, runs in starts.items()
        }
        return lines(f"(3, diag): the {ylabel}", "updates", ylabel, drawn_on(series), **more)

    chance, ideal = seeds(arm + "three")[0]["levels"].values()
    levels = {"chance": chance, "last timing": chance - SHARES[-1] * (chance - ideal)}
    loss = panel("loss", "loss", levels=levels | {"ideal": ideal}, limits=(0.72, 1.15))
    return [loss, panel("accuracy", "accuracy"), panel("kl", "KL to Eq. 3.1", limits=(0, 0.8))]


def fig2_circuits(arm: str) -> list[Panel]:
    def panel(name: str, k: int) -> Panel:
        run = drawn(arm + STARTS[name])[0]
        head = np.argmax(run["final"]["parent_attention"], 0)[k]
        return triangle(run["QK"][head], f"{name}: the head on parent {k + 1}")

    return [panel(name, k) for k in (0, 1) for name in list(STARTS)[:3]]


def fig3(arm: str) -> list[Panel]:
    circuits = available(MODELS, lambda kind: drawn(arm + kind)[0]["QK"][0])
    return [triangle(circuit, name) for name, circuit in circuits.items()]


def fig4(arm: str) -> list[Panel]:
    def losses(link: str, **levels: float) -> Panel:
        chance = seeds(arm + link)[0]["levels"]["chance_loss"]
        kinds = {"scratch": link, "from lin": f"{link}-from-lin"}
        series = available(kinds, lambda kind: [curve(r, over=chance) for r in seeds(arm + kind)])
        more = dict(levels=levels, limits=(0, 1.2))
        return lines(f"{link}: the loss", "updates", "loss over E[y^2]", series, **more)

    plateau = {"c mean(y) |x|^2": seeds(arm + "quad")[0]["plateau"]}
    return [losses("quad", **plateau), losses("cube")]


def mlp_norm(arm: str) -> list[Panel]:
    norms = available(MODELS, lambda kind: each(arm, kind, lambda run: run["norm"]))
    says = "The second MLP's norm (Eq. C.3)"
    return [lines(says, "updates", "over a random one's", norms, span=2)]


def sources(arm: str) -> list[Panel]:
    """Two studies of our own, which only the quick arm has."""
    if arm:
        raise NoRuns

    def panel(xlabel: str, ticks: list, kinds: dict[str, list[str]]) -> Panel:
        series = {name: list(map(read.updates, names)) for name, names in kinds.items()}
        says = f"(3, diag): the plateau, by the {xlabel}"
        return lines(says, xlabel, "updates", series, xticks=ticks) | {"kind": "dots"}

    prefixes = [*(f"scale{scale:g}-" for scale in SCALES), ""]
    scaled = {name: [prefix + STARTS[name] for prefix in prefixes] for name in list(STARTS)[:2]}
    similar = {"fine-tuned": list(read.SIMILAR.values())}
    return [
        panel("size of the initial weights", [*SCALES, 2], scaled),
        panel("share of parent edges in common", list(read.SIMILAR), similar),
    ]


TABLES = [timings, regressions]
FIGURES = [fig1, fig2_curves, fig2_circuits, fig3, fig4, mlp_norm, sources]
