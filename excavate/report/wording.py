"""Phrases that the report and the command line share."""

from typing import Any

ACCURACY_TITLES = {
    "initial": "first model",
    "final": "final model",
    "intervened_discovered": "discovered concepts corrected",
    "intervened_all": "all concepts corrected",
}


def describe_origin(parent: str | None, parent_on: bool | None) -> str:
    if parent is None:
        return "all rows"
    return parent if parent_on else f"not ({parent})"


def nothing_found(metrics: dict[str, Any]) -> str:
    if metrics["max_concepts"] == 0:
        return "No concepts were asked for."
    if metrics["method"] == "paper":
        return "No new concepts: every set was too small, or gave only duplicates."
    return "No new concepts: no clusters beat noise, recurred, and either helped the task or stood clearly apart."
