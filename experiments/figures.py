"""The figures of docs/figures, from the shipped results and models. Each is one row of panels."""

import contextlib
import io
from collections.abc import Callable
from statistics import geometric_mean
from typing import Any, cast

import numpy as np

import plots
import probe
import train
from experiments import curricula as C
from experiments import task_transfer as T
from experiments.curricula import CURRICULA, LONG, SHORT, VANILLA
from experiments.study import ROOT, Result, result
from plots import Panel

FIGURES: dict[str, Callable[[], list[Panel]]] = {}


def figure(make: Callable[[], list[Panel]]) -> None:
    FIGURES[make.__name__.replace("_", "-")] = make


def lines(says: str, xlabel: str, ylabel: str, series: dict, **more: Any) -> Panel:
    panel = Panel(kind="lines", says=says, xlabel=xlabel, ylabel=ylabel, series=series)
    return panel | cast(Panel, more)


def dots(says: str, xlabel: str, ylabel: str, xticks: list, series: dict, **more: Any) -> Panel:
    return lines(says, xlabel, ylabel, series, xticks=xticks, span=2, **more) | dict(kind="dots")


# The shipped models ------------------------------------------------------------------------------


@figure
def in_context() -> list[Panel]:
    run = train.read(ROOT / "pretrained/markov-n2-all.pt")
    [panel] = plots.in_context({"the model": [run.rows]})
    says = "The more examples it has seen, the better the model predicts"
    return [panel | Panel(says=says, span=2)]


@figure
def induction() -> list[Panel]:
    model, task = train.load(ROOT / "pretrained/markov-n2-all.pt")
    batch = train.held_out(task, 256)
    circuit = probe.induction(model, task, batch)
    return plots.induction(train.mean_attention(model, batch.x), circuit)[0]


@figure
def compose() -> list[Panel]:
    accuracy = {}
    read = {}
    follows = {}
    for name, file in dict(curriculum="compose", vanilla="compose-0-0-12").items():
        model, task = train.load(ROOT / f"pretrained/{file}.pt")
        test = train.held_out(task, 1000)
        fit = probe.fitting_set(task, 4000, test)
        by_shot = train.evaluate(model, task, test)["accuracy_by_shot"]
        accuracy[name] = by_shot[probe.block_starts(test)[-1] :]
        both = probe.at_shots(fit, [8]), probe.at_shots(test, [8])
        scores = probe.decode(model, *both, ["inner"], task.ingredients)["inner"]
        read[name] = [each.mean() for key, each in scores.items() if key.startswith("layer")]
        swapped = probe.interchange(model, task, fit, test, "inner", shot=8)
        follows[name] = [each.mean() for each in swapped.values()]
    read["ingredients (which f, and x)"] = [scores["ingredients"].mean()] * len(read[name])

    def curves(says: str, xlabel: str, ylabel: str, values: dict) -> Panel:
        series = {name: [(range(len(y)), y)] for name, y in values.items()}
        return lines(says, xlabel, ylabel, series, limits=(0, 1.1))

    says = "Does the answer follow a swapped f(x)?"
    swap = plots.chart("", follows, says, "", "share of answers")
    ticks = ["the swap", "from the\nwrong donor", "in random\ndirections"]
    return [
        curves("Can it answer with no example?", "examples of g(f(x)) seen", "accuracy", accuracy),
        curves("Can a probe read f(x) at shot 8?", "after layer", "probe accuracy", read),
        swap | dict(xticks=ticks, limits=(0, 1.1)),
    ]


def of_compose(analysis: probe.Analysis) -> list[Panel]:
    model, task = train.load(ROOT / "pretrained/compose.pt")
    with contextlib.redirect_stdout(io.StringIO()):
        [panels] = analysis(model, task, train.held_out(task, analysis.size))
    return panels


@figure
def patch() -> list[Panel]:
    return of_compose(probe.Patch())[:2]


@figure
def trace() -> list[Panel]:
    return of_compose(probe.Trace())[:3]


# Transfer ----------------------------------------------------------------------------------------

STARTS = {"scratch": "three", "from (2, diag)": "three-from-diag"}
STARTS |= {"from (2, free)": "three-from-free"}
TIMED = "updates to leave the plateau"


def triangle(values: Any, says: str, unit: str = "attention score") -> Panel:
    return plots.matrix("", np.where(np.tri(len(values)), values, np.nan), says, unit=unit)


def loss(run: Result, over: float) -> tuple:
    return run["log"]["step"], np.divide(run["log"]["loss"], over)


@figure
def parent_head() -> list[Panel]:
    run = result("own-free-seed21")
    true = train.causal_matrices(T.FREE.graph())[0]
    head = run["QK"][np.argmax(run["final"]["parent_attention"])]
    return [
        triangle(true, "The true parents of (2, free)", "1 for a parent"),
        triangle(head, "A trained head scores those same positions highest (seed 21)"),
    ]


@figure
def three_grams() -> list[Panel]:
    series = {"a seed": [T.updates(f"own-{kind}") for kind in STARTS.values()]}
    says = "After either 2-gram, most seeds leave the 3-gram's plateau sooner than scratch"
    levels = {"scratch's median": float(np.median(series["a seed"][0]))}
    return [dots(says, "", TIMED, list(STARTS), series, levels=levels, log=True)]


@figure
def five_starts() -> list[Panel]:
    kept = {
        "scratch": "random weights\n(scratch)",
        "plain": "a 2-gram model\n(the fine-tune)",
        "spare": "the same, but the\nspare head forgets\nwhere to look",
        "parent": "the parent head\nforgets where\nto look",
        "match": "the second layer\nforgets where\nto look",
    }
    series = {"a seed": [T.updates(f"heads-{start}") for start in kept]}
    says = "3-grams are learned sooner after 2-grams, and sooner still if some heads forget"
    levels = {"scratch's geometric mean": geometric_mean(series["a seed"][0])}
    xlabel = "what the model starts from (each dot is a seed)"
    panel = dots(says, xlabel, "updates until the loss drops", list(kept.values()), series)
    return [panel | Panel(levels=levels, limits=(0, None))]


@figure
def copying_head() -> list[Panel]:
    says = {"lin": "Lin learns the copying head", "quad": "Quad from scratch does not"}
    says |= {"quad-from-lin": "Quad from lin keeps it"}
    return [triangle(result(f"own-{kind}-seed21")["QK"][0], says[kind]) for kind in says]


@figure
def regression() -> list[Panel]:
    def panel(link: str, name: str) -> Panel:
        chance = T.seeds(f"own-{link}")[0]["levels"]["chance_loss"]
        kinds = {"from scratch": f"own-{link}", "after linear": f"own-{link}-from-lin"}
        series = {}
        for key, kind in kinds.items():
            series[key] = [loss(run, chance) for run in T.seeds(kind)]
        says = f"{name} regression goes far better after linear regression"
        return lines(says, "updates", "relative loss (1 for answering 0)", series, limits=(0, 1.2))

    return [panel("quad", "Quadratic"), panel("cube", "Cubic")]


@figure
def transplants() -> list[Panel]:
    kept = {
        "quad": "nothing",
        "quad-from-rest": "all but\nthe head",
        "quad-from-shuffled": "head,\nshuffled",
        "quad-from-qk": "its Q\nand K",
        "quad-from-head": "the\nhead",
        "quad-from-lin": "all",
    }
    losses = {"a seed": [list(map(T.relative_loss, T.seeds(f"own-{kind}"))) for kind in kept]}
    says = "Quad gains nothing from lin without the copying head"
    quad = dots(says, "what is kept of lin", "final relative loss", [*kept.values()], losses)
    return [quad | Panel(limits=(0, 0.55))]


@figure
def mlp_norm() -> list[Panel]:
    kinds = {"quad from scratch": "quad", "cube from scratch": "cube"}
    kinds |= {"quad from lin": "quad-from-lin", "cube from lin": "cube-from-lin"}
    norms = {}
    for name, kind in kinds.items():
        norms[name] = [run["norm"] for run in T.seeds(f"own-{kind}")]
    says = "From scratch, the second MLP's norm stays put for cube, but not for quad"
    return [lines(says, "updates", "norm over a random MLP's", norms, span=2)]


# Curricula ---------------------------------------------------------------------------------------

GROUPS = {"short last block": SHORT, "vanilla": [VANILLA], "long last block": LONG}
ALL = [*CURRICULA, VANILLA]
NAMES = [*CURRICULA, "vanilla"]


def by_curriculum(measure: Callable) -> dict[str, list]:
    return {"a model": [list(map(measure, C.seeds(c))) for c in ALL]}


@figure
def zero_shot() -> list[Panel]:
    def curves(c: str) -> list[tuple]:
        return [(range(4), run["test"]["model"][C.first(run) :][:4]) for run in C.seeds(c)]

    says = "After the subtasks, a model needs no example of b^(a^x)"
    series = {"10-10-4": curves("10-10-4"), "vanilla": curves(VANILLA)}
    return [lines(says, "examples of b^(a^x) seen", "accuracy", series, span=2)]


@figure
def hard_a() -> list[Panel]:
    series = by_curriculum(lambda run: C.hard(run, 22).mean())
    says = "When a = 30, vanilla makes few errors, and some curriculum models make more"
    return [dots(says, "curriculum", "share wrong, in the last two shots", NAMES, series)]


@figure
def probes() -> list[Panel]:
    def curves(curricula: list[str]) -> list[tuple]:
        return [(range(8), C.by_layer(run)) for run in C.seeds(*curricula)]

    series = {name: curves(group) for name, group in GROUPS.items()}
    series["ingredients (x and a alone)"] = [([0, 7], [C.seeds()[0]["probes"]["x_and_a"]] * 2)]
    says = "With a short last block, a probe reads a^x inside the model"
    return [lines(says, "after layer", "probe accuracy", series, limits=(0, 1.05), span=2)]


@figure
def swaps() -> list[Panel]:
    series = by_curriculum(lambda run: run["swap"]["learned"])
    series["random directions"] = by_curriculum(lambda run: run["swap"]["random"])["a model"]
    says = "With a short last block, the answer follows a swapped a^x"
    more = dict(references=["random directions"], limits=(-0.05, 1.05))
    return [dots(says, "curriculum", "share of answers that follow", NAMES, series, **more)]


@figure
def mismatch() -> list[Panel]:
    def curves(c: str) -> list[tuple]:
        after = [run["mismatch"]["model"][C.zero(run) :] for run in C.seeds(c)]
        return [(range(len(each)), each) for each in after]

    says = "After the wrong subtasks, 4-4-16 partly learns from the examples"
    series = {c: curves(c) for c in ("4-4-16", "6-6-12", "8-8-8")}
    return [lines(says, "examples of b^(a^x) seen", "accuracy", series, span=2)]


@figure
def order() -> list[Panel]:
    def panel(c: str, says: str) -> Panel:
        def curve(run: Result, shots: list[int]) -> tuple:
            return run["log"]["step"], np.array(run["log"]["accuracy_by_shot"])[:, shots].min(1)

        at = C.zero(C.seeds(c)[0])
        parts = {"subtasks": [at // 2 - 1, at - 1], "zero-shot answer": [at], "last answer": [23]}
        series = {}
        for name, shots in parts.items():
            series[name] = [curve(run, shots) for run in C.seeds(c)]
        return lines(f"{c} learns {says} first", "updates", "accuracy", series)

    return [panel("10-10-4", "the subtasks"), panel("4-4-16", "its last answer")]


@figure
def arrival() -> list[Panel]:
    def panel(says: str, ylabel: str, measure: Callable) -> Panel:
        series = {}
        for c in ("10-10-4", "4-4-16"):
            series[c] = [(range(8), measure(run)) for run in C.seeds(c, arm="traced")]
        return lines(says, "after layer", ylabel, series, limits=(-0.05, 1.05))

    when = panel(
        "In 4-4-16, a decides the answer later",
        "effect of its block",
        lambda run: run["arrival"]["a"],
    )
    read = panel("and a probe reads a^x less well", "probe accuracy", C.by_layer)
    null = C.seeds("10-10-4", arm="traced")[0]["probes"]["x_and_a"]
    read["series"]["ingredients (x and a alone)"] = [([0, 7], [null, null])]
    return [when, read]


@figure
def depth() -> list[Panel]:
    series = {}
    for name, group in GROUPS.items():
        by_depth = [C.seeds(*group, arm=arm) for arm in ("shallow", "four", "deep")]
        series[name] = [list(map(C.decoded, runs)) for runs in by_depth]
    says = "With three layers, a probe reads a^x well in few models"
    more = dict(levels={"x and a alone": C.seeds()[0]["probes"]["x_and_a"]}, limits=(0, 1.05))
    ticks = ["3", "4 (the default)", "8 (the paper's depth)"]
    return [dots(says, "layers", "the best layer's probe accuracy", ticks, series, **more)]
