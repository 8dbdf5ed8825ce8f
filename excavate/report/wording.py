"""Phrases that the report and the command line share."""

from typing import Any

_ACCURACY_TITLES = {
    "initial": "first model",
    "final": "final model",
    "states_only": "from the concepts' on/off states alone",
    "intervened_discovered": "discovered concepts corrected",
    "intervened_all": "all concepts corrected",
}


def accuracies(metrics: dict[str, Any]) -> list[tuple[str, float]]:
    scores = metrics["task_accuracy"]
    return [(title, scores[key]) for key, title in _ACCURACY_TITLES.items() if scores[key] is not None]


def describe_origin(parent: str | None, parent_on: bool | None) -> str:
    if parent is None:
        return "all rows"
    return parent if parent_on else f"not ({parent})"
