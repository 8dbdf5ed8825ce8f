"""The tables that close the analyses of trained models."""

from pathlib import Path
from typing import Any

from ..posthoc.expectations import Audit
from ..posthoc.extracted import ACEResult
from .terminal import print_table, say

_MOST_ROWS = 40


def _print(titles: tuple[str, ...], rows: list[tuple[object, ...]], *lines: str) -> None:
    print_table(
        titles, ([f"{cell:.3g}" if isinstance(cell, float) else cell for cell in row] for row in rows[:_MOST_ROWS])
    )
    if len(rows) > _MOST_ROWS:
        say(f"… and {len(rows) - _MOST_ROWS} more.")
    say(*lines)


def print_scan(folder: Path, audit: Audit) -> None:
    strongest = sorted(audit.scan.findings, key=lambda each: -each.effect)
    _print(
        ("Concept", "Class", "Layer", "Score", "Effect", "Logit shift", "Significant", "CAV accuracy"),
        [
            (
                f.concept,
                audit.class_names.get(f.target, f.target),
                f.layer,
                f.score,
                f.effect,
                f.logit_shift,
                "yes" * f.significant,
                f.cav_accuracy,
            )
            for f in strongest
        ],
        *(
            f"{each.outcome.upper():12} {each.expectation.text}  (effect {each.evidence.effect:+.2f}, "
            f"from {each.evidence.effect_low:+.2f} to {each.evidence.effect_high:+.2f}, at {each.evidence.layer}; "
            f"logit shift {each.evidence.logit_shift:+.2f}){f': {each.doubt}' if each.doubt else ''}"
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
    _print(
        ("Concept", "Units", "Within", "Score", "Effect", "Significant"),
        [
            (c.name, c.size, c.parent or "", c.finding.score, c.finding.effect, "yes" * c.finding.significant)
            for c in result.concepts
        ],
        *lines,
        f"Report: {folder / 'report.html'}",
    )


def print_completeness(folder: Path, summary: dict[str, Any]) -> None:
    _print(
        ("Concept", "Share", "Words"),
        [(each["name"], each["share"], " ".join(each["words"][:6])) for each in summary["concepts"]],
        *(f"Completeness by {kind}: {each['score']:.3f}" for kind, each in summary["completeness"].items()),
        *(f"  of {name}, by projection: {score:.3f}" for name, score in summary["baselines"].items()),
        f"Report: {folder / 'report.html'}",
    )
