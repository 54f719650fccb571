"""Compute the verdicts from results/, rewrite the docs' tables, and redraw every figure.

    python experiments/claims.py

It trains nothing. A page marks the place of a table with <!-- NAME --> and <!-- end -->.
"""

import re
import sys
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

sys.path.insert(0, str(Path(__file__).parent.parent))

import plots
import probe
import train
from experiments import study
from experiments.curricula_paper import claims as curricula
from experiments.curricula_paper import figures as curricula_figures
from experiments.study import ROOT, NoRuns
from experiments.transfer_paper import claims as transfer
from experiments.transfer_paper import figures as transfer_figures
from experiments.verdicts import Claim, Paper
from nanoicl.cli import Parser, script
from plots import Panel

PAGES = ["README.md", "docs/transfer.md", "docs/curricula.md", "docs/scorecard.md"]
PAPERS = dict(transfer=transfer.PAPER, curricula=curricula.PAPER)
TABLES = {make.__name__: make for make in transfer_figures.TABLES + curricula_figures.TABLES}


def table(rows: list[list]) -> str:
    heading, *body = (f"| {' | '.join(map(str, row))} |" for row in rows)
    return "\n".join([heading, "|---" * len(rows[0]) + "|", *body])


def outcome(claim: Claim, arm: str, whole: bool = False) -> str:
    if claim.arms and arm not in claim.arms:
        return "not tested"
    found = claim.estimate(arm)
    if not found.runs:
        return "too few runs (under three seeds)"
    text = f"**{claim.verdict(found)}**: {claim.number(found.value)}"
    if whole and found.runs > 1:
        text += " ({} to {})".format(*map(claim.number, found.interval))
    return f"{text}, from {found.each}" if whole else text


def cells(paper: Paper, name: str) -> list[str]:
    claim = paper.claims[name]
    return [claim.paper, *(outcome(claim, arm) for arm in paper.arms)]


def headings(paper: Paper) -> list[str]:
    (arm, name), *others = paper.arms.items()
    planned = [run for run in paper.runs if run.startswith(arm)]
    made = len({*planned} & {*study.finished()})
    progress = f" ({made} of {len(planned)} runs made)" * (made < len(planned))
    return ["Paper", name + progress, *(name for _, name in others)]


def answers(paper: Paper) -> str:
    rows = [
        [f"{question} ({paper.claims[lead].unit})", *cells(paper, lead)]
        for question, (lead, *_) in paper.questions.items()
    ]
    return table([["Question (and our measure)", *headings(paper)], *rows])


def question(paper: Paper, number: int) -> str:
    text, names = list(paper.questions.items())[number - 1]
    rows = [
        [f"[{claim.says}](scorecard.md#{name}) ({claim.unit})", *cells(paper, name)]
        for name in names
        for claim in [paper.claims[name]]
    ]
    return f"## {number}. {text}\n\n" + table([["Claim", *headings(paper)], *rows])


def scorecard(paper: Paper) -> str:
    lines = []
    for name, claim in paper.claims.items():
        text = f"({claim.where}). {claim.says} {claim.method} Rule: `{claim.rule}`."
        text += f" *Changed after its first data were seen: {claim.changed}.*" * bool(claim.changed)
        lines.append(f'- <a id="{name}"></a>**{name}** {text}')
        for arm in claim.arms or paper.arms:
            lines.append(f"  - {paper.arms[arm]}: {outcome(claim, arm, whole=True)}")
    return "\n".join(lines)


def rewritten(page: str) -> str:
    """A page's text, with every marked table computed afresh."""
    texts: dict[str, Callable] = {make.__name__: make for make in (answers, question, scorecard)}

    def fill(match: re.Match) -> str:
        words, _, paper = match[1].partition(" of ")
        name, *number = words.split()
        text = texts[name](PAPERS[paper], *map(int, number)) if paper else table(TABLES[name]())
        return f"<!-- {match[1]} -->\n{text}\n<!-- end -->"

    return re.sub(r"(?s)<!-- ([\w ]+) -->.*?<!-- end -->", fill, (ROOT / page).read_text("utf-8"))


def compose() -> list[Panel]:
    """The README's figure of our own task: the two shipped models at the zero-shot answer."""
    accuracy, read, follows = {}, {}, {}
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

    def lines(says: str, xlabel: str, ylabel: str, curves: dict) -> Panel:
        series = {name: [(range(len(y)), y)] for name, y in curves.items()}
        return curricula_figures.lines(says, xlabel, ylabel, series, limits=(0, 1.1))

    swap = plots.chart(
        "", follows, "Does the answer follow a swapped f(x)?", "", "share of answers"
    )
    return [
        lines("Can it answer with no example?", "examples of g(f(x)) seen", "accuracy", accuracy),
        lines("Can a probe read f(x) at shot 8?", "after layer", "probe accuracy", read),
        swap | dict(xticks=["learned directions", "random ones"], limits=(0, 1.1)),
    ]


def figures() -> dict[str, list[list[Panel]]]:
    """Every figure of docs/figures. A paper's has rows for each arm that has the runs for it."""
    run = train.read(ROOT / "pretrained/markov-n2-all.pt")
    found = {"in-context": plots.story(plots.curves({"the model": [run.rows]}))[:1]}
    batch = train.held_out(run.task, 256)
    circuit = probe.induction(run.model, run.task, batch)
    found["induction"] = plots.induction(train.mean_attention(run.model, batch.x), circuit)
    found["compose"] = [compose()]
    for paper, module in zip(PAPERS.values(), (transfer_figures, curricula_figures), strict=True):
        for make in module.FIGURES:
            rows = found[make.__name__.replace("_", "-")] = []
            for arm, name in paper.arms.items():
                with suppress(NoRuns):
                    panels = [{"run": name} | panel for panel in make(arm)]
                    rows += plots.grid(panels, 3 if len(panels) > 4 else 4)
    return found


@script
def main(argv: list[str]) -> None:
    Parser("Compute the verdicts, and rewrite the docs' tables and figures.", argv).parse_args(argv)
    for name in study.finished():  # a damaged result stops us before any page is written
        study.result(name)
    pages, drawn = {page: rewritten(page) for page in PAGES}, figures()
    for paper in PAPERS.values():
        for name, claim in paper.claims.items():
            verdicts = [claim.verdict(claim.estimate(arm)) for arm in claim.arms or paper.arms]
            print(f"{name:26}", "; ".join(verdicts))
    for page, text in pages.items():
        (ROOT / page).write_text(text, "utf-8")
    for name, rows in drawn.items():
        plots.draw(rows, ROOT / "docs/figures" / f"{name}.png")


if __name__ == "__main__":
    main()
