"""Compute the verdicts from results/, rewrite the docs' labels and tables, and redraw every figure.

    python experiments/claims.py

It trains nothing. A page marks the place of a table with <!-- NAME --> and <!-- end -->, and a
verdict is a link in bold to its finding, as in [**holds**](scorecard.md#zero-shot).
"""

import re
import sys
from collections.abc import Callable
from functools import partial
from pathlib import Path
from statistics import geometric_mean, median

sys.path.insert(0, str(Path(__file__).parent.parent))

from scipy import stats

import plots
from experiments import curricula, task_transfer
from experiments.figures import FIGURES
from experiments.findings import FINDINGS
from experiments.study import ROOT
from experiments.verdicts import SOME, Check, listed, ratio, weakest
from nanoicl import files
from nanoicl.cli import Parser, script
from nanoicl.waiting import progress
from tasks import Array

PAGES = ["README.md", "docs/transfer.md", "docs/curricula.md", "docs/scorecard.md"]


def label(name: str) -> str:
    return weakest(list(FINDINGS[name].checks()))


def evidence(check: Check) -> str:
    found = check.found
    text = f"{check.what}. We find {check.number(found.value)}"
    if found.runs > 1:
        low, high = found.interval
        text += f" ({check.number(low)} to {check.number(high)})"
    text += f", from {found.each}. Rule `{check.rule}`: {check.label}"
    if check.label == SOME:
        text += f" ({check.meeting} of {len(found.values)})"
    text += "."
    if check.changed:
        text += f" *Changed: {check.changed}.*"
    return text


def scorecard(paper: str) -> str:
    lines = []
    for name, finding in FINDINGS.items():
        if finding.paper == paper:
            says = f"{finding.checks.__doc__} ({finding.where})"
            lines.append(f'- <a id="{name}"></a>**{label(name).capitalize()}:** {says}')
            lines += [f"  - {evidence(check)}" for check in finding.checks()]
    return "\n".join(lines)


def table(heading: list[str], rows: list[list]) -> str:
    first, *body = (f"| {' | '.join(map(str, row))} |" for row in [heading, *rows])
    return "\n".join([first, "|---" * len(heading) + "|", *body])


def times_sooner(slow: Array, fast: Array) -> str:
    gain = ratio(slow, fast)
    low, high = gain.interval
    return f"{2**gain.value:.1f} ({2**low:.1f} to {2**high:.1f})"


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


def long_recipe() -> str:
    scratch, diag, free = map(
        task_transfer.updates, ["three", "three-from-diag", "three-from-free"]
    )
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


def final_losses() -> str:
    rows = []
    for kind, name in dict(diag="The 2-gram", plain="The fine-tune", scratch="Scratch").items():
        runs = task_transfer.seeds(f"heads-{kind}")
        gaps = sorted(map(task_transfer.logged_gap, runs))
        at_the_goal = sum(map(task_transfer.ends_at_the_goal, runs))
        rows.append([name, f"{median(gaps):.3f}", listed(gaps[-3:], ".3f"), at_the_goal])
    return table(["Run", "Median", "The three worst", "Seeds that end at the goal"], rows)


def slowest() -> str:
    sources = task_transfer.SLOWEST
    rows = []
    for name, kind in {"at first": "own-diag", "trained again": "again-diag"}.items():
        shares = map(task_transfer.spare_on_parent, task_transfer.seeds(kind, among=sources))
        rows.append([f"The spare head on the parent, {name}", *(f"{n:.2f}" for n in shares), ""])
    first = task_transfer.updates("own-three-from-diag", sources)
    rows.append(["Updates to leave the plateau, at first", *(f"{n:,.0f}" for n in first), ""])
    for measure, name in enumerate(["The same on new data", "Updates to the goal on new data"]):
        plain, freed = (by_both_measures(f"again-{start}")[measure] for start in ("plain", "spare"))
        gain = times_sooner(task_transfer.by_source(plain), task_transfer.by_source(freed))
        for label, updates, last in [
            (name, plain, ""),
            ("with the spare head redrawn", freed, gain),
        ]:
            by_seed = updates.reshape(-1, len(sources)).T
            rows.append([label, *(listed(each, ",.0f") for each in by_seed), last])
    return table(["Seed", *map(str, sources), "Times sooner"], rows)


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


TABLES: dict[str, Callable] = {}
OF_TRANSFER = [
    every_3_gram,
    long_recipe,
    five_starts,
    every_start,
    final_losses,
    slowest,
    spare_heads,
]
for make in (*OF_TRANSFER, at_the_papers_size, every_modexp_model, nulls):
    TABLES[make.__name__] = make
TABLES |= {paper: partial(scorecard, paper) for paper in ("Transfer", "Curricula")}


def rewritten(page: str) -> str:
    """A page's text, with every verdict and every marked table computed afresh."""
    text = (ROOT / page).read_text("utf-8")
    verdict = r"\[\*\*[\w ]+\*\*\](\(\S*scorecard.md#([\w-]+)\))"
    text = re.sub(verdict, lambda link: f"[**{label(link[2])}**]{link[1]}", text)
    marked = r"(?s)<!-- (\w+) -->.*?<!-- end -->"
    return re.sub(marked, lambda m: f"<!-- {m[1]} -->\n{TABLES[m[1]]()}\n<!-- end -->", text)


@script
def main(argv: list[str]) -> None:
    Parser("Compute the verdicts, and rewrite the docs' tables and figures.", argv).parse_args(argv)
    # Everything is computed first, so that a damaged result stops us before a page is written.
    pages = {page: rewritten(page) for page in PAGES}
    drawn = {name: make() for name, make in FIGURES.items()}
    for name in FINDINGS:
        print(f"{name:26}{label(name)}")
    for page, text in pages.items():
        (ROOT / page).write_text(text, "utf-8")
    for name, panels in progress(drawn.items(), "figures"):
        files.write(ROOT / "docs/figures" / f"{name}.png", plots.draw([panels]))


if __name__ == "__main__":
    main()
