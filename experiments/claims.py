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
from experiments.curricula_claims import CLAIMS
from experiments.curricula_figures import FIGURES, TABLES
from experiments.verdicts import Claim, verdict
from nanoicl.flags import Parser, script

ROOT = Path(__file__).parent.parent
PAGES = ["README.md", "docs/curricula.md", "docs/scorecard.md"]


def table(rows: list[list]) -> str:
    heading, *body = (f"| {' | '.join(map(str, row))} |" for row in rows)
    return "\n".join([heading, "|---" * len(rows[0]) + "|", *body])


def outcomes(claim: Claim) -> list[str]:
    return [part.outcome for part in claim.parts()]


def scorecard() -> str:
    rows: list[list] = [["", "The claim", "Where", "Verdict", "Its parts"]]
    for number, claim in enumerate(CLAIMS, 1):
        counts = sorted(Counter(found := outcomes(claim)).items(), reverse=True)
        parts = ", ".join(f"{count} {outcome}" for outcome, count in counts)
        link = f"[C{number}](scorecard.md#c{number})"
        rows.append([link, claim.says, claim.where, f"**{verdict(found)}**", parts])
    return table(rows)


def headlines() -> str:
    found = {claim.headline: verdict(outcomes(claim)) for claim in CLAIMS if claim.headline}
    return "\n".join(
        f"- *{kind.capitalize()}:* {says}"
        for kind in ("holds", "in part", "not shown", "fails")
        for says in found
        if found[says] == kind
    )


def details() -> str:
    sections = []
    for number, claim in enumerate(CLAIMS, 1):
        rows: list[list] = [["Part", "Each seed", "Estimate (95% interval)", "Must be", "Outcome"]]
        for part in claim.parts():
            found = "{:.3f} ({:.3f} to {:.3f})".format(part.estimate.value, *part.estimate.interval)
            bound = f"{part.side} {part.bound:g}"
            rows.append([part.what, part.estimate.each, found, bound, part.outcome])
        sections += [f"### C{number}", f"{claim.says} **{verdict(outcomes(claim)).capitalize()}.**"]
        sections += [claim.method, table(rows)] if rows[1:] else [claim.method]
    return "\n\n".join(sections)


def rewritten(page: str) -> str:
    """A page's text, with every marked table computed afresh."""
    texts = {make.__name__: make for make in (scorecard, headlines, details)}
    tables = {make.__name__: make for make in TABLES}

    def fill(match: re.Match) -> str:
        text = texts[match[1]]() if match[1] in texts else table(tables[match[1]]())
        return f"<!-- {match[1]} -->\n\n{text}\n\n<!-- end -->"

    return re.sub(r"(?s)<!-- (\w+) -->.*?<!-- end -->", fill, (ROOT / page).read_text("utf-8"))


@script
def main(argv: list[str]) -> None:
    Parser("Compute the verdicts, and rewrite the docs' tables and figures.").parse_args(argv)
    for number, claim in enumerate(CLAIMS, 1):
        print(f"C{number:<2} {verdict(outcomes(claim)):9} {claim.says}")
    for page in PAGES:
        (ROOT / page).write_text(rewritten(page), "utf-8")
    for figure in FIGURES:
        plots.draw(figure(), ROOT / "docs/figures" / f"{figure.__name__.replace('_', '-')}.png")


if __name__ == "__main__":
    main()
