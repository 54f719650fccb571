"""Compute the verdicts from results/, rewrite the docs' tables, and redraw their figures.

    python experiments/claims.py

It trains nothing. A page marks the place of a table with <!-- NAME --> and <!-- end -->.
"""

import re
import sys
from collections import Counter
from pathlib import Path

sys.path.insert(0, str(Path(__file__).parent.parent))

import plots
from experiments import curricula_claims, curricula_figures, transfer_claims, transfer_figures
from experiments.study import ROOT
from experiments.verdicts import Claim
from nanoicl.flags import Parser, script

PAGES = ["README.md", "docs/transfer.md", "docs/curricula.md", "docs/scorecard.md"]
PAPERS = dict(transfer=transfer_claims.CLAIMS.claims, curricula=curricula_claims.CLAIMS.claims)
TABLES = {make.__name__: make for make in transfer_figures.TABLES + curricula_figures.TABLES}
FIGURES = transfer_figures.FIGURES + curricula_figures.FIGURES


def table(rows: list[list]) -> str:
    heading, *body = (f"| {' | '.join(map(str, row))} |" for row in rows)
    return "\n".join([heading, "|---" * len(rows[0]) + "|", *body])


def scorecard(claims: dict[str, Claim]) -> str:
    rows: list[list] = [["", "The claim", "Where", "Verdict", "Its parts"]]
    for name, claim in claims.items():
        counts = sorted(Counter(part.outcome for part in claim.parts).items(), reverse=True)
        parts = ", ".join(f"{count} {outcome}" for outcome, count in counts)
        link = f"[{name}](scorecard.md#{name.lower()})"
        rows.append([link, claim.says, claim.where, f"**{claim.verdict}**", parts])
    return table(rows)


def headlines(claims: dict[str, Claim]) -> str:
    return "\n".join(
        f"- *{kind.capitalize()}:* {claim.headline}"
        for kind in ("holds", "in part", "not shown", "fails")
        for claim in claims.values()
        if claim.headline and claim.verdict == kind
    )


def details(claims: dict[str, Claim]) -> str:
    sections = []
    for name, claim in claims.items():
        rows: list[list] = [["Part", "Each seed", "Estimate (95% interval)", "Must be", "Outcome"]]
        for part in claim.parts:
            found = "{:.3f} ({:.3f} to {:.3f})".format(part.estimate.value, *part.estimate.interval)
            bound = f"{part.side} {part.bound:g}"
            rows.append([part.what, part.estimate.each, found, bound, part.outcome])
        sections += [f"### {name}", f"{claim.says} **{claim.verdict.capitalize()}.**", claim.method]
        sections += [table(rows)] if rows[1:] else []
    return "\n\n".join(sections)


def rewritten(page: str) -> str:
    """A page's text, with every marked table computed afresh."""
    texts = {make.__name__: make for make in (scorecard, headlines, details)}

    def fill(match: re.Match) -> str:
        name, _, paper = match[1].partition(" of ")
        text = texts[name](PAPERS[paper]) if paper else table(TABLES[name]())
        return f"<!-- {match[1]} -->\n\n{text}\n\n<!-- end -->"

    return re.sub(r"(?s)<!-- ([\w ]+) -->.*?<!-- end -->", fill, (ROOT / page).read_text("utf-8"))


@script
def main(argv: list[str]) -> None:
    Parser("Compute the verdicts, and rewrite the docs' tables and figures.").parse_args(argv)
    for claims in PAPERS.values():
        for name, claim in claims.items():
            print(f"{name:3} {claim.verdict:9} {claim.says}")
    for page in PAGES:
        (ROOT / page).write_text(rewritten(page), "utf-8")
    for figure in FIGURES:
        plots.draw(figure(), ROOT / "docs/figures" / f"{figure.__name__.replace('_', '-')}.png")


if __name__ == "__main__":
    main()
