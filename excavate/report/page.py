"""Fills the report's template. Everything is escaped, and nothing is fetched."""

from typing import Any

import jinja2

from ..evaluation.bank import RECOVERED_MCC
from ..evaluation.metrics import blank_metrics
from ..runs.fitted import Fitted
from .prototypes import as_pictures, as_table
from .wording import ACCURACY_TITLES, describe_origin, nothing_found


def render_report(fitted: Fitted) -> str:
    metrics = fitted.metrics or blank_metrics(fitted)
    examples = (
        fitted.examples.split([len(concept.prototypes) for concept in fitted.concepts]) if fitted.concepts else ()
    )
    scores = metrics["provided"] + metrics["discovered"]
    cards: list[dict[str, Any]] = [
        {
            "concept": concept,
            "origin": describe_origin(concept.parent, concept.parent_on),
            "scores": scored,
            "pictures": as_pictures(rows) if rows.ndim == 4 and len(rows) else None,
            "table": as_table(rows, fitted.feature_means, fitted.feature_spreads)
            if rows.ndim != 4 and len(rows)
            else None,
        }
        for concept, rows, scored in zip(fitted.concepts, examples, scores, strict=True)
    ]
    templates = jinja2.Environment(
        loader=jinja2.PackageLoader(__package__, "templates"), autoescape=True, trim_blocks=True, lstrip_blocks=True
    )
    return templates.get_template("report.html").render(
        metrics=metrics,
        accuracies=[(title, metrics["task_accuracy"][key]) for key, title in ACCURACY_TITLES.items()],
        provided=cards[: fitted.n_provided],
        discovered=cards[fitted.n_provided :],
        rows=len(fitted.labels),
        recovered_mcc=RECOVERED_MCC,
        nothing_found=nothing_found(metrics),
    )
