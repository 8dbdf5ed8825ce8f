"""The table that closes a run."""

from pathlib import Path
from typing import Any

from ..evaluation.bank import RECOVERED_MCC
from ..report.study import spread
from ..report.wording import accuracies, describe_match, describe_origin
from .terminal import print_table, say


def print_summary(folder: Path, metrics: dict[str, Any]) -> None:
    has_bank, rows = bool(metrics["bank_size"]), []
    for found in metrics["discovered"]:
        name = found["name"] + " (just a class)" * (found["same_as_class"] is not None)
        scores = [_number(found["stability"], 2)]
        if has_bank:
            match = describe_match(found) if (found["match_mcc"] or 0) >= RECOVERED_MCC else "no match"
            scores = [match, _number(found["match_mcc"], 2), _number(found["test_auc"], 3)]
        rows.append([name, describe_origin(found["parent"], found["parent_on"]), f"{found['size']:,}", *scores])
    if rows:
        print_table(("Concept", "Split from", "Rows", *(("Match", "MCC", "AUC") if has_bank else ("Stability",))), rows)
    else:
        say(f"No new concepts. {metrics['nothing_found']}")
    if has_bank:
        say(f"Recovered {metrics['bank_recovered']} of {metrics['bank_size']} held-out concepts.")
    if metrics["test_rows"]:
        say(f"Accuracy on {metrics['test_rows']:,} test rows:")
    say(*(f"  {accuracy:.3f}  {title}" for title, accuracy in accuracies(metrics)))
    say(f"Report: {folder / 'report.html'}")


def print_study(folder: Path, summary: dict[str, Any]) -> None:
    for name, task in summary["tasks"].items():
        results = task["methods"].values()
        rows = [
            [row, *(spread(each["statistics"][row]) for each in results), spread(task["published"].get(row))]
            for row in next(iter(results))["statistics"]
        ]
        for model in ("CEM", "CBM", "black box"):
            scores = (spread(each["models"][model]["task accuracy"]) for each in results)
            rows.append([f"Accuracy of the {model}", *scores])
        print_table((name, *task["methods"], "published"), rows)
        say(*task["notes"])
    say(f"On the {summary['schedule']} schedule. Report: {folder / 'report.html'}")


def _number(value: float | None, digits: int) -> str:
    return "" if value is None else f"{value:.{digits}f}"
