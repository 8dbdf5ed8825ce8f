"""The tables that close the analyses of trained models."""

from pathlib import Path
from typing import Any

from rich import box
from rich.console import Console
from rich.table import Column, Table

from ..posthoc.expectations import Audit
from ..posthoc.extracted import ACEResult

_MOST_ROWS = 40


def print_table(titles: tuple[str, ...], rows: list[tuple[object, ...]], *lines: str) -> None:
    console = Console(markup=False, highlight=False, emoji=False)
    table = Table(*(Column(title, overflow="fold") for title in titles), box=box.SIMPLE_HEAD, padding=(0, 1, 0, 0))
    for row in rows[:_MOST_ROWS]:
        table.add_row(*(f"{cell:.3g}" if isinstance(cell, float) else str(cell) for cell in row))
    console.print(table)
    for line in (f"… and {len(rows) - _MOST_ROWS} more.",) * (len(rows) > _MOST_ROWS) + lines:
        console.print(line, soft_wrap=True)


def print_scan(folder: Path, audit: Audit) -> None:
    strongest = sorted(audit.scan.findings, key=lambda each: -each.effect)
    print_table(
        ("Concept", "Class", "Layer", "Score", "Effect", "Significant", "CAV accuracy"),
        [
            (
                f.concept,
                audit.class_names.get(f.target, f.target),
                f.layer,
                f.score,
                f.effect,
                "yes" * f.significant,
                f.cav_accuracy,
            )
            for f in strongest
        ],
        *(
            f"{each.outcome.upper():12} {each.expectation.text}  (effect {each.evidence.effect:+.2f}, "
            f"from {each.evidence.effect_low:+.2f} to {each.evidence.effect_high:+.2f}, at {each.evidence.layer})"
            for each in audit.verdicts
        ),
        f"Report: {folder / 'report.html'}",
    )


def print_ace(folder: Path, result: ACEResult) -> None:
    scores = result.evaluation
    lines = [
        f"Still right with {how} the top {scores['counts'][-1]} concepts: {scores[measure]['importance'][-1]:.0%}; "
        f"with as many at random: {scores[measure]['random'][-1]:.0%}"
        for measure, how in (("sufficient", "only"), ("destroying", "all but"))
        if scores
    ]
    print_table(
        ("Concept", "Units", "Within", "Score", "Effect", "Significant"),
        [
            (c.name, c.size, c.parent or "", c.finding.score, c.finding.effect, "yes" * c.finding.significant)
            for c in result.concepts
        ],
        *lines,
        f"Report: {folder / 'report.html'}",
    )


def print_completeness(folder: Path, summary: dict[str, Any]) -> None:
    print_table(
        ("Concept", "Share", "Words"),
        [(each["name"], each["share"], " ".join(each["words"][:6])) for each in summary["concepts"]],
        *(f"Completeness by {kind}: {each['score']:.3f}" for kind, each in summary["completeness"].items()),
        *(f"  of {name}, by projection: {score:.3f}" for name, score in summary["baselines"].items()),
        f"Report: {folder / 'report.html'}",
    )
