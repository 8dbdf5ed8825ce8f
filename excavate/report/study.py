"""The experiments' means and standard deviations over seeds, and their report."""

from collections import defaultdict
from itertools import zip_longest
from statistics import fmean, stdev
from typing import Any

from .templating import render

_PUBLISHED_ROWS = ("Discovered", "No match in bank", "Duplicates rejected", "Duplicates missed", "Seconds")
# Table 3 of Hill, Espinosa Zarlenga and Jamnik (2024), with hours turned into seconds.
_PUBLISHED = {
    "mnist-add": ((10, 0), (0, 0), (18, 2), (2, 1), (0.82 * 3600, 0.2 * 3600)),
    "dsprites": ((10, 0), (0, 0), (41, 1), (3, 1), (3 * 3600, 1.2 * 3600)),
    "cub": ((10, 0), (0, 0), (217, 33), (2, 0), (10 * 3600, 5.4 * 3600)),
    "awa": ((10, 0), (1, 0), (9, 3), (2, 1), (14 * 3600, 11 * 3600)),
}


def _pooled(values: list[Any]) -> Any:
    """The same nesting, with ``{"mean", "sd", "n"}`` for each number. A seed that lacks a value is passed over."""
    values = [value for value in values if value is not None]
    if not values:
        return None
    if isinstance(values[0], dict):
        return {key: _pooled([value[key] for value in values]) for key in values[0]}
    if isinstance(values[0], list):
        return [_pooled(list(column)) for column in zip_longest(*values)]
    return {"mean": fmean(values), "sd": stdev(values) if len(values) > 1 else None, "n": len(values)}


def summarise_study(results: dict[tuple[str, str, int], dict[str, Any]]) -> dict[str, Any]:
    runs: dict[str, dict[str, list[dict[str, Any]]]] = defaultdict(lambda: defaultdict(list))
    for (task, method, _), result in results.items():
        runs[task][method].append(result)
    tasks = {}
    for task, by_method in runs.items():
        methods = {
            method: {
                key: _pooled([run[key] for run in each]) for key in ("statistics", "models", "steps", "interventions")
            }
            | {"first_concept": each[0]["first_concept"], "device": each[0]["metrics"]["device"]}
            for method, each in by_method.items()
        }
        published = zip(_PUBLISHED_ROWS, _PUBLISHED.get(task, ()), strict=False)
        tasks[task] = {
            "notes": next(iter(by_method.values()))[0]["notes"],
            "methods": methods,
            "published": {row: {"mean": mean, "sd": sd, "n": 3} for row, (mean, sd) in published},
        }
    return {"seeds": list(dict.fromkeys(seed for _, _, seed in results)), "tasks": tasks}


def spread(value: dict[str, Any] | None) -> str:
    if value is None:
        return "–"  # noqa: RUF001
    digits = 3 if 0 < value["mean"] < 1 or 0 < (value["sd"] or 0) < 0.01 else 1 if value["mean"] < 100 else 0
    return f"{value['mean']:,.{digits}f}" + ("" if value["sd"] is None else f" ± {value['sd']:,.{digits}f}")


def _line(values: list[dict[str, Any] | None]) -> list[tuple[float, ...]]:
    return [(x, value["mean"], value["sd"] or 0) for x, value in enumerate(values) if value]


def render_study(summary: dict[str, Any]) -> str:
    def by_step(steps: list[dict[str, Any]]) -> dict[str, Any]:
        return {name: line for name in steps[0] if (line := _line([step[name] for step in steps]))}

    def by_count(curves: dict[str, Any]) -> dict[str, Any]:
        return {name: _line(values) for name, values in curves.items()}

    return render("study.html", **summary, spread=spread, by_step=by_step, by_count=by_count)
