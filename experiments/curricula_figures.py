"""The tables and figures of docs/curricula.md, from the shipped results."""

from collections.abc import Callable
from typing import Any

import numpy as np

import plots
from experiments import curricula_claims as read
from experiments.curricula import CURRICULA, SEEDS, VANILLA
from experiments.curricula_claims import LATENTS, seeds, zero
from experiments.study import Result, result
from experiments.verdicts import listed
from plots import Panel
from tasks import Modexp

MODELS = {name: name for name in CURRICULA} | {"vanilla": VANILLA}
SHOTS, BLOCKS = np.arange(24), Modexp.block_names
NAMES = dict(inner="the inner value", b="b", y="the answer")


# Tables: a row of headings, and then the rows ---------------------------------------------------


def by_model(
    columns: dict[str, Callable[[Result, int], Any]], style: str, deeper: bool = False
) -> list[list]:
    """Each column is a function of a run and its zero-shot answer, which is shot 20 in vanilla."""
    groups = {name: (seeds(c), zero(c) or 20) for name, c in MODELS.items()}
    for name in ("10-10-4", "vanilla"):
        groups[f"{name}, 10,000 updates"] = [result(f"equal-{MODELS[name]}")], 20
    if deeper:
        groups |= {
            f"{name}, four layers": ([result(f"pretrained-{c}")], zero(c) or 20)
            for name, c in MODELS.items()
        }

    def cell(column: Callable, runs: list[Result], shot: int) -> str:
        values = [column(run, shot) for run in runs]
        return listed(values, "," if isinstance(values[0], int) else style)

    rows = [[name, *(cell(f, *group) for f in columns.values())] for name, group in groups.items()]
    return [["Model", *columns], *rows]


def behaviour() -> list[list]:
    columns: dict[str, Callable] = {
        "Updates": lambda run, _: run["log"][-1]["step"],
        "Zero-shot accuracy": lambda run, shot: run["test"]["model"][shot],
        "Last shot": lambda run, _: run["test"]["model"][-1],
        "Errors on a = 30, last two shots": lambda run, _: read.error_rates(
            [run], slice(22, 24)
        ).mean(),
    }
    return by_model(columns, ".3f")


def inside() -> list[list]:
    columns: dict[str, Callable] = {
        "Inner probe": lambda run, shot: max(read.by_layer(run, "inner", shot)),
        "b probe": lambda run, shot: max(read.by_layer(run, "b", shot)),
        "Inner probe, last shot": lambda run, _: max(read.by_layer(run, "inner", 23)),
        "Follows a swapped inner value": lambda run, _: run["interchange"]["learned"],
    }
    return by_model(columns, ".2f", deeper=True)


def nulls() -> list[list]:
    runs = [(run, run["probes"]["shots"].index(zero(c))) for c in CURRICULA for run in seeds(c)]
    kinds = dict(
        shuffled="shuffled labels", majority="the commonest label", untrained="an untrained model"
    )
    found = {
        f"Probe on {words}": [[run["probes"][v][kind][i] for run, i in runs] for v in LATENTS]
        for kind, words in kinds.items()
    }
    found["Probe on one-hot x and a"] = [[run["probes"]["x_and_a"] for run, _ in runs], []]
    found["Swap of random directions"] = [[run["interchange"]["random"] for run, _ in runs], []]
    rows = [
        [
            name,
            *(" to ".join(sorted({f"{min(v):.2f}", f"{max(v):.2f}"})) if v else "" for v in values),
        ]
        for name, values in found.items()
    ]
    return [["Null, over the curriculum models", "Inner value", "b"], *rows]


def recovery() -> list[list]:
    def examples(run: Result, of: str, first: int) -> str:
        half = [accuracy >= 0.5 for accuracy in run["mismatch"][of][first:]]
        return str(half.index(True)) if any(half) else "never"

    rows = [
        [
            c,
            listed(read.accuracies(c, 23, "mismatch")),
            f"{seeds(c)[0]['mismatch']['ideal'][-1]:.2f}",
            listed(read.accuracies(c, 23, "mismatch", "follows")),
            listed([examples(run, "model", zero(c)) for run in seeds(c)], ""),
        ]
        for c in CURRICULA
    ]
    return [["Model", "Last shot", "The ideal's", "Follows the subtasks", "Examples to 0.5"], *rows]


# Figures -----------------------------------------------------------------------------------------


def lines(says: str, xlabel: str, ylabel: str, series: dict, **more: Any) -> Panel:
    return dict(kind="lines", says=says, xlabel=xlabel, ylabel=ylabel, series=series, **more)


def every_model(curve: Callable[[Result, str], tuple], vanilla: bool = True) -> dict[str, list]:
    models = MODELS if vanilla else {name: name for name in CURRICULA}
    return {name: [curve(run, c) for run in seeds(c)] for name, c in models.items()}


def hard_errors(run: Result, first: int, of: str = "errors") -> tuple:
    errors, answers = (np.sum(run["hard"][key], 0)[first:] for key in (of, "answers"))
    return SHOTS[first:], errors / answers


def drawn_on(series: dict[str, list]) -> dict[str, list]:
    """Keep each run at its last value, or the median would jump wherever a seed stops."""

    def to_the_longest(runs: list) -> list:
        end = max(x[-1] for x, _ in runs)
        return [([*x, end], [*y, y[-1]]) for x, y in runs]

    return {name: to_the_longest(runs) for name, runs in series.items()}


def zero_shot() -> list[list[Panel]]:
    accuracy = every_model(lambda run, _: (SHOTS, run["test"]["model"]))
    errors = every_model(lambda run, c: hard_errors(run, zero(c) or 8))
    return [
        [
            lines("The accuracy at each shot", "shot", "accuracy", accuracy),
            lines("Errors on b^(a^x) when a = 30", "shot", "share of answers wrong", errors),
        ]
    ]


def decode() -> list[list[Panel]]:
    def panel(name: str, latent: str) -> Panel:
        found = seeds(MODELS[name])[0]["probes"][latent]
        series = {key: [(SHOTS, scores)] for key, scores in found.items()}
        more: Any = dict(borders=[9.5, 19.5], blocks=BLOCKS) if name != "vanilla" else {}
        return lines(f"{name}: reading {NAMES[latent]}", "shot", "probe accuracy", series, **more)

    return [[panel(name, latent) for name in ("10-10-4", "vanilla")] for latent in LATENTS]


def graded() -> list[list[Panel]]:
    def panel(latent: str) -> Panel:
        def curve(run: Result, c: str) -> tuple:
            shots = [shot for shot in run["probes"]["shots"] if shot >= (zero(c) or 8)]
            return shots, [max(read.by_layer(run, latent, shot)) for shot in shots]

        says = f"Reading {NAMES[latent]} along the last block"
        return lines(says, "shot", "the best layer's probe accuracy", every_model(curve))

    return [list(map(panel, LATENTS))]


def mismatch() -> list[list[Panel]]:
    def panel(of: str, says: str) -> Panel:
        def curve(run: Result, c: str) -> tuple:
            return SHOTS[: 24 - zero(c)], run["mismatch"][of][zero(c) :]

        series = every_model(curve, vanilla=False)
        if of == "model":
            series["ideal"] = [(SHOTS[:16], seeds("4-4-16")[0]["mismatch"]["ideal"][8:])]
        says = f"After mismatched subtasks: {says}"
        return lines(says, "examples of b^(a^x) seen", "share of answers", series)

    return [[panel("model", "right answers"), panel("follows", "answers that follow them")]]


def order() -> list[list[Panel]]:
    def panel(c: str) -> Panel:
        shots = {"subtasks": read.subtasks(c), "zero-shot": (zero(c),), "last shot": (23,)}
        series = {
            name: [
                (
                    [row["step"] for row in run["log"]],
                    np.array([row["loss_by_shot"] for row in run["log"]])[:, each].mean(1),
                )
                for run in seeds(c)
            ]
            for name, each in shots.items()
        }
        return lines(f"{c}: what is learned first", "updates", "loss", drawn_on(series))

    logs = {
        f"{name}, seed {SEEDS[0]}": seeds(MODELS[name])[0]["log"] for name in ("8-8-8", "vanilla")
    }
    return [
        [panel("10-10-4"), panel("4-4-16")],
        list(map(plots.order_of_learning, logs, logs.values())),
    ]


def stages() -> list[list[Panel]]:
    def panel(c: str, latent: str) -> Panel:
        series = {
            name: [
                tuple(zip(*((row["step"], row[latent][i]) for row in run["along"]), strict=True))
                for run in seeds(c)
            ]
            for i, name in enumerate(["zero-shot", "last shot"])
        }
        says = f"{c}: reading {NAMES[latent]}"
        return lines(says, "updates", "the best layer's probe accuracy", drawn_on(series))

    return [[panel(c, latent) for latent in ("y", *LATENTS)] for c in ("10-10-4", "4-4-16")]


def attention() -> list[list[Panel]]:
    def panel(name: str, block: int) -> Panel:
        run = seeds(MODELS[name])[0]
        shares = np.array(run["attention"]["10-10-4"])[..., block]
        layer, head = np.unravel_index(shares.argmax(), shares.shape)
        says = f"{name}: head {layer}.{head} gives positions {20 * block} to {20 * block + 19}"
        says += f" {shares.max():.0%} of the last 8 positions' attention"
        drawn = plots.matrix(name, run["patterns"][layer][head], says, unit="mean attention")
        blocks: Any = dict(blocks=BLOCKS) if name != "vanilla" else {}
        return drawn | dict(borders=[19.5, 39.5], limits=(0, 0.3)) | blocks

    return [[panel(name, block) for name in ("10-10-4", "vanilla")] for block in (0, 1)]


def patch() -> list[list[Panel]]:
    def panel(value: str, seed: int) -> Panel:
        says = f"10-10-4, seed {seed}: does the zero-shot answer follow the donor's {value}?"
        follows = result(f"10-10-4-seed{seed}")["patch"][value]
        drawn = plots.matrix(value, follows, says, "patched block", "after layer", "share")
        return drawn | dict(limits=(0, 1), xticks=BLOCKS)

    return [[panel(value, seed) for seed in SEEDS] for value in "ab"]


def primes() -> list[list[Panel]]:
    def panel(p: int, where: str) -> Panel:
        ours, vanilla = (result(f"p{p}-{c}") for c in ("10-10-4", VANILLA))
        series = {
            "10-10-4": [hard_errors(ours, 20)],
            "vanilla": [hard_errors(vanilla, 8)],
            "ideal without subtasks": [hard_errors(vanilla, 8, "ideal_errors")],
        }
        return lines(f"P = {p}: errors when {where}", "shot", "share of answers wrong", series)

    return [[panel(83, "a = 42"), panel(37, "x is 0 or 1"), panel(41, "x is 0 or 1")]]


TABLES = [behaviour, inside, nulls, recovery]
FIGURES = [zero_shot, decode, graded, mismatch, order, stages, attention, patch, primes]
