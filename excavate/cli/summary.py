"""The table that closes a run."""

from pathlib import Path
from typing import Any

from rich import box
from rich.console import Console
from rich.table import Table

from ..evaluation.bank import RECOVERED_MCC
from ..report.wording import ACCURACY_TITLES, describe_origin, nothing_found


def print_summary(folder: Path, metrics: dict[str, Any]) -> None:
    console = Console(markup=False, highlight=False)
    table = Table("Concept", "Split from", "Rows", "Match", "MCC", "AUC", box=box.SIMPLE_HEAD, padding=(0, 1, 0, 0))
    for found in metrics["discovered"]:
        table.add_row(
            found["name"],
            describe_origin(found["parent"], found["parent_on"]),
            f"{found['size']:,}",
            found["match"] if found["match_mcc"] >= RECOVERED_MCC else "no match",
            f"{found['match_mcc']:.2f}",
            f"{found['test_auc']:.3f}",
        )
    console.print(table if metrics["discovered"] else nothing_found(metrics))
    console.print(f"Recovered {metrics['bank_recovered']} of {metrics['bank_size']} held-out concepts. Test accuracy:")
    for key, title in ACCURACY_TITLES.items():
        console.print(f"  {metrics['task_accuracy'][key]:.3f}  {title}")
    console.print(f"Report: {folder / 'report.html'}", soft_wrap=True)
