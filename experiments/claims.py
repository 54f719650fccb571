"""Compute the verdicts from results/, rewrite the docs' labels and tables, and redraw every figure.

    python experiments/claims.py

It trains nothing. A page marks the place of a table with <!-- NAME --> and <!-- end -->, and a
verdict is a link in bold to its finding, as in [**holds**](scorecard.md#zero-shot).
"""

import re
import sys
from functools import partial
from pathlib import Path

sys.path.insert(0, str(Path(__file__).parent.parent))

import plots
from experiments.figures import FIGURES
from experiments.findings import FINDINGS
from experiments.study import ROOT
from experiments.tables import TABLES
from experiments.verdicts import SOME, Check, weakest
from nanoicl import files
from nanoicl.cli import Parser, script
from nanoicl.waiting import progress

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


MARKED = TABLES | {paper: partial(scorecard, paper) for paper in ("Transfer", "Curricula")}


def rewritten(page: str) -> str:
    """A page's text, with every verdict and every marked table computed afresh."""
    text = (ROOT / page).read_text("utf-8")
    verdict = r"\[\*\*[\w ]+\*\*\](\(\S*scorecard.md#([\w-]+)\))"
    text = re.sub(verdict, lambda link: f"[**{label(link[2])}**]{link[1]}", text)
    marked = r"(?s)<!-- (\w+) -->.*?<!-- end -->"
    return re.sub(marked, lambda m: f"<!-- {m[1]} -->\n{MARKED[m[1]]()}\n<!-- end -->", text)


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
