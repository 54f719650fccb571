"""The tables that claims.py writes into the docs, from the shipped results."""

from collections.abc import Callable
from statistics import geometric_mean, median

import numpy as np
from scipy import stats

from experiments import curricula, task_transfer
from experiments.verdicts import listed, ratio
from tasks import Array

TABLES: dict[str, Callable[[], str]] = {}


def marked(make: Callable[[], str]) -> None:
    """A page marks this table's place with the function's name."""
    TABLES[make.__name__] = make


def table(heading: list[str], rows: list[list]) -> str:
    first, *body = (f"| {' | '.join(map(str, row))} |" for row in [heading, *rows])
    return "\n".join([first, "|---" * len(heading) + "|", *body])


def times_sooner(slow: Array, fast: Array) -> str:
    gain = ratio(slow, fast)
    low, high = gain.interval
    return f"{2**gain.value:.1f} ({2**low:.1f} to {2**high:.1f})"


@marked
def every_3_gram() -> str:
    kinds = ["own-three", "own-three-from-diag", "own-three-from-free"]
    columns = [task_transfer.updates(kind) for kind in kinds]
    each = zip(task_transfer.TWENTY, *columns, strict=True)
    rows = []
    for seed, *updates in each:
        rows.append([seed, *(f"{n:,.0f}" for n in updates)])
    rows.append(["Geometric mean", *(f"{geometric_mean(column):,.0f}" for column in columns)])
    rows.append(["Times sooner", "", *(times_sooner(columns[0], each) for each in columns[1:])])
    return table(["Seed", "Scratch", "From (2, diag)", "From (2, free)"], rows)


@marked
def long_recipe() -> str:
    scratch = task_transfer.updates("three")
    diag = task_transfer.updates("three-from-diag")
    free = task_transfer.updates("three-from-free")
    heading = ["(2, diag) than scratch", "(2, free) than scratch", "(2, diag) than (2, free)"]
    pairs = [(scratch, diag), (scratch, free), (free, diag)]
    return table(["", *heading], [["Times sooner", *(times_sooner(*pair) for pair in pairs)]])


STARTS = {
    "scratch": "Scratch",
    "plain": "The fine-tune",
    "spare": "Spare head's Q and K redrawn",
    "parent": "Parent head's Q and K redrawn",
    "match": "Second layer's Q and K redrawn",
}


def by_both_measures(kind: str) -> tuple[Array, Array]:
    return task_transfer.updates(kind), task_transfer.updates_to_goal(kind)


@marked
def five_starts() -> str:
    scratch, scratch_to_goal = by_both_measures("heads-scratch")
    rows = [["Scratch", f"{geometric_mean(scratch):,.0f}", "", "", ""]]
    for start, name in list(STARTS.items())[1:]:
        updates, to_goal = by_both_measures(f"heads-{start}")
        row = [name, f"{geometric_mean(updates):,.0f}", times_sooner(scratch, updates)]
        row.append(f"{sum(updates < scratch)} of {len(scratch)}")
        rows.append([*row, times_sooner(scratch_to_goal, to_goal)])
    heading = ["Start", "Updates to leave the plateau", "Times sooner than scratch"]
    return table([*heading, "Seeds that beat scratch", "Times sooner to the goal"], rows)


@marked
def every_start() -> str:
    columns = [by_both_measures(f"heads-{start}") for start in STARTS]
    rows = []
    for i, seed in enumerate(task_transfer.BY_HEAD):
        rows.append([seed, *(f"{left[i]:.0f}/{goal[i]:.0f}" for left, goal in columns)])
    plain = by_both_measures("heads-plain")
    for measure, name in enumerate(["off the plateau", "to the goal"]):
        gains = [times_sooner(plain[measure], each[measure]) for each in columns[2:]]
        rows.append([f"Times sooner than the fine-tune, {name}", "", "", *gains])
    return table(["Seed", *STARTS.values()], rows)


@marked
def final_losses() -> str:
    rows = []
    for kind, name in dict(diag="The 2-gram", plain="The fine-tune", scratch="Scratch").items():
        runs = task_transfer.seeds(f"heads-{kind}")
        gaps = sorted(map(task_transfer.logged_gap, runs))
        at_the_goal = sum(map(task_transfer.ends_at_the_goal, runs))
        rows.append([name, f"{median(gaps):.3f}", listed(gaps[-3:], ".3f"), at_the_goal])
    return table(["Run", "Median", "The three worst", "Seeds that end at the goal"], rows)


def for_each_source(on_new_data: Array, style: str) -> list[str]:
    return [listed(row, style) for row in task_transfer.of_each_source(on_new_data)]


@marked
def slowest() -> str:
    sources = task_transfer.SLOWEST
    rows = []
    for name, kind in {"at first": "own-diag", "trained again": "again-diag"}.items():
        shares = map(task_transfer.spare_on_parent, task_transfer.seeds(kind, among=sources))
        rows.append([f"The spare head on the parent, {name}", *(f"{n:.2f}" for n in shares), ""])
    first = task_transfer.updates("own-three-from-diag", sources)
    rows.append(["Updates to leave the plateau, at first", *(f"{n:,.0f}" for n in first), ""])
    on_new_data = {
        "The same on new data": task_transfer.updates,
        "Updates to the goal on new data": task_transfer.updates_to_goal,
    }
    for name, measure in on_new_data.items():
        plain = measure("again-plain")
        freed = measure("again-spare")
        gain = times_sooner(task_transfer.by_source(plain), task_transfer.by_source(freed))
        rows.append([name, *for_each_source(plain, ",.0f"), ""])
        rows.append(["with the spare head redrawn", *for_each_source(freed, ",.0f"), gain])
    found = [task_transfer.on_parent(run, 1) for run in task_transfer.seeds("again-plain")]
    name = "The plain fine-tune's last attention on the second parent"
    rows.append([name, *for_each_source(np.array(found), ".2f"), ""])
    return table(["Seed", *map(str, sources), "Times sooner"], rows)


@marked
def spare_heads() -> str:
    """Found after the fact: does a spare head on the parent go with a slow fine-tune?"""
    recipes = {
        "the paper's": ("own-diag", "own-three-from-diag"),
        "quick": ("heads-diag", "heads-plain"),
    }
    rows = []
    for name, (source, tuned) in recipes.items():
        shares = list(map(task_transfer.spare_on_parent, task_transfer.seeds(source)))
        correlation = stats.spearmanr(shares, task_transfer.updates(tuned)).statistic
        spread = f"{median(shares):.2f} ({min(shares):.2f} to {max(shares):.2f})"
        rows.append([name, len(shares), spread, f"{correlation:.2f}"])
    heading = ["Settings", "Seeds", "The spare head on the parent: median and range"]
    return table([*heading, "Its rank correlation with the fine-tune's updates"], rows)


@marked
def at_the_papers_size() -> str:
    rows = []
    for name in ("10-10-4", "4-4-16", curricula.VANILLA):
        [run] = curricula.seeds(name, arm="paper")
        accuracy = run["test"]["model"]
        found = [accuracy[curricula.first(run)], accuracy[-1], curricula.decoded(run)]
        found += [run["probes"]["x_and_a"], run["swap"]["learned"], run["swap"]["wrong donor"]]
        rows.append([name, *(f"{value:.2f}" for value in found)])
    heading = ["Curriculum", "Zero-shot", "Last answer", "Probe for a^x", "Its null"]
    return table([*heading, "Swap", "Its null"], rows)


@marked
def every_modexp_model() -> str:
    columns: dict[str, tuple[Callable, str]] = {
        "Updates": (lambda run: run["step"], ","),
        "Zero-shot": (lambda run: run["test"]["model"][curricula.first(run)], ".3f"),
        "Inner probe": (curricula.decoded, ".2f"),
        "b probe": (lambda run: curricula.decoded(run, "b"), ".2f"),
        "Swap": (lambda run: run["swap"]["learned"], ".2f"),
    }
    rows = []
    for arm, layers in dict(deep=8, four=4, tuning="4, tuning seeds", shallow=3).items():
        for curriculum in [*curricula.CURRICULA, curricula.VANILLA]:
            runs = curricula.seeds(curriculum, arm=arm)
            if runs:
                cells = [listed(map(column, runs), style) for column, style in columns.values()]
                rows.append([layers, curriculum, *cells])
    return table(["Layers", "Curriculum", *columns], rows)


@marked
def nulls() -> str:
    def span(latent: str, null: str) -> str:
        found = [run["probes"][latent][null][0] for run in curricula.seeds()]
        return f"{min(found):.2f} to {max(found):.2f}"

    names = dict(
        shuffled="Shuffled labels", majority="Commonest label", untrained="Untrained model"
    )
    rows = []
    for latent in ("inner", "b"):
        rows.append([latent, *(span(latent, null) for null in names)])
    return table(["Probe", *names.values()], rows)
