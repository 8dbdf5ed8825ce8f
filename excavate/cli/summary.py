"""The table that closes a run."""

from pathlib import Path
from typing import Any

from rich import box
from rich.console import Console
from rich.table import Table

from ..evaluation.bank import RECOVERED_MCC
from ..report.study import spread
from ..report.wording import accuracies, describe_origin


def print_summary(folder: Path, metrics: dict[str, Any]) -> None:
    console = Console(markup=False, highlight=False, emoji=False)
    has_bank = bool(metrics["bank_size"])
    titles = ("Concept", "Split from", "Rows", *(("Match", "MCC", "AUC") if has_bank else ("Stability",)))
    table = Table(*titles, box=box.SIMPLE_HEAD, padding=(0, 1, 0, 0))
    for found in metrics["discovered"]:
        name = found["name"] + " (just a class)" * (found["same_as_class"] is not None)
        scores = [_number(found["stability"], 2)]
        if has_bank:
            match = found["match"] if found["match_mcc"] >= RECOVERED_MCC else "no match"
            scores = [match, _number(found["match_mcc"], 2), _number(found["test_auc"], 3)]
        table.add_row(name, describe_origin(found["parent"], found["parent_on"]), f"{found['size']:,}", *scores)
    console.print(table if metrics["discovered"] else f"No new concepts. {metrics['nothing_found']}")
    if has_bank:
        console.print(f"Recovered {metrics['bank_recovered']} of {metrics['bank_size']} held-out concepts.")
    if metrics["test_rows"]:
        console.print(f"Accuracy on {metrics['test_rows']:,} test rows:")
    for title, accuracy in accuracies(metrics):
        console.print(f"  {accuracy:.3f}  {title}")
    console.print(f"Report: {folder / 'report.html'}", soft_wrap=True)


def print_study(folder: Path, summary: dict[str, Any]) -> None:
    console = Console(markup=False, highlight=False, emoji=False)
    for name, task in summary["tasks"].items():
        results = task["methods"].values()
        table = Table(name, *task["methods"], "published", box=box.SIMPLE_HEAD, caption=" ".join(task["notes"]))
        for row in next(iter(results))["statistics"]:
            table.add_row(
                row, *(spread(each["statistics"][row]) for each in results), spread(task["published"].get(row))
            )
        for model in ("CEM", "CBM", "black box"):
            table.add_row(
                f"Accuracy of the {model}", *(spread(each["models"][model]["task accuracy"]) for each in results)
            )
        console.print(table)
    console.print(f"On the {summary['schedule']} schedule. Report: {folder / 'report.html'}", soft_wrap=True)


def _number(value: float | None, digits: int) -> str:
    return "" if value is None else f"{value:.{digits}f}"
