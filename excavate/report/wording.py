"""Phrases that the report and the command line share."""

from typing import Any

from ..evaluation.bank import RECOVERED_MCC

_ACCURACY_TITLES = {
    "initial": "first model",
    "final": "final model",
    "states_only": "from the concepts' on/off states alone",
    "intervened_recovered": "recovered concepts corrected",
    "intervened_discovered": "discovered concepts corrected",
    "intervened_all": "all concepts corrected",
}


def accuracies(metrics: dict[str, Any]) -> list[tuple[str, float]]:
    """A concept with no match in the bank has no true value, so then only the recovered ones count as corrected."""
    all_matched = all((found["match_mcc"] or 0) >= RECOVERED_MCC for found in metrics["discovered"])
    hidden = ("intervened_recovered",) if all_matched else ("intervened_discovered", "intervened_all")
    scores = metrics["task_accuracy"]
    return [
        (title, scores[key]) for key, title in _ACCURACY_TITLES.items() if scores[key] is not None and key not in hidden
    ]


def describe_origin(parent: str | None, parent_on: bool | None) -> str:
    if parent is None:
        return "all rows"
    return parent if parent_on else f"not ({parent})"


def describe_match(scores: dict[str, Any]) -> str:
    return f"not ({scores['match']})" if scores.get("complement") else str(scores["match"])
