"""The report of one excavation."""

from typing import Any

import torch

from ..evaluation.bank import RECOVERED_MCC
from ..evaluation.effects import class_effects, contributions
from ..runs.fitted import Concept, Fitted, set_of
from ..runs.review import run_mark
from . import charts
from .templating import render
from .wording import accuracies, describe_origin

_EFFECT_ROWS, _EFFECTS_SHOWN, _REASONS_SHOWN = 500, 6, 6


def _cards(fitted: Fitted, metrics: dict[str, Any]) -> list[dict[str, Any]]:
    train, classes = fitted.train, fitted.classes.values.tolist()
    rows = torch.randperm(len(train.y), generator=torch.Generator())[: 20 * _EFFECT_ROWS]
    logits = fitted.run(train.latent[rows]).concept_logits
    used = {concept.view for concept in fitted.concepts}
    maps = [charts.map_points(view.vectors) if number in used else [] for number, view in enumerate(fitted.views)]
    cards = []
    for column, (concept, scores) in enumerate(
        zip(fitted.concepts, metrics["provided"] + metrics["discovered"], strict=True)
    ):
        inside = rows[set_of(concept, fitted.concepts, train.states[rows], logits)]
        effects = class_effects(fitted.final, train.latent[(inside if len(inside) else rows)[:_EFFECT_ROWS]], column)
        everything = charts.bars(classes, effects, len(classes))
        largest = charts.bars(classes, effects, _EFFECTS_SHOWN)
        card = {
            "column": column,
            "concept": concept,
            "origin": describe_origin(concept.parent, concept.parent_on),
            "scores": scores,
            "prototypes": {row: fitted.exhibits[row] for row in concept.prototypes},
            "near_misses": {row: fitted.exhibits[row] for row in concept.near_misses},
            "signs": [sign.name for sign in concept.signs],
            "effects": largest,
            "other_effects": [bar for bar in everything if bar not in largest],
        }
        if concept.view is not None:
            on = train.states[fitted.views[concept.view].rows, column] == 1
            card["map"] = charts.dots(maps[concept.view], ~on), charts.dots(maps[concept.view], on)
        cards.append(card)
    return cards


def _hierarchy(concepts: list[Concept], parent: str | None = None) -> list[dict[str, Any]]:
    children = [(column, concept) for column, concept in enumerate(concepts) if concept.parent == parent]
    return [
        {"column": column, "concept": concept, "children": _hierarchy(concepts, concept.name)}
        for column, concept in sorted(children, key=lambda child: not child[1].parent_on)
    ]


def _explanations(fitted: Fitted) -> list[dict[str, Any]]:
    rows, classes = list(fitted.explained), fitted.classes.values.tolist()
    if not fitted.concepts:
        return []
    latent = fitted.shown.latent[rows]
    output, shares = fitted.run(latent), contributions(fitted.final, latent)
    best, explanations = output.task_logits.softmax(1).max(1), []
    for i, (row, truth) in enumerate(zip(rows, fitted.shown.y[rows].tolist(), strict=True)):
        on = (output.concept_logits[i] >= 0).tolist()
        # Flipping on any one of many absent concepts misleads the model, so those that are present come first.
        ranked = sorted(range(len(on)), key=lambda c: (not on[c], -abs(float(shares[i, c]))))[:_REASONS_SHOWN]
        names = [f"{fitted.concepts[c].name}: {'on' if on[c] else 'off'}" for c in ranked]
        bars = charts.bars(names, shares[i, ranked], _REASONS_SHOWN)
        explanations.append(
            {
                "example": {row: fitted.explained[row]},
                "signs": list(dict.fromkeys(s.name for c in ranked for s in fitted.concepts[c].signs[:2]))[:6],
                "predicted": classes[int(best.indices[i])],
                "probability": float(best.values[i]),
                "right": truth == best.indices[i],
                "truth": classes[truth] if truth >= 0 else "one that training did not have",
                "reasons": sorted(bars, key=lambda bar: bar["name"].endswith("off")),
            }
        )
    return explanations


def render_report(fitted: Fitted, metrics: dict[str, Any]) -> str:
    cards, curves = _cards(fitted, metrics), metrics["intervention_curves"]
    return render(
        "report.html",
        metrics=metrics,
        accuracies=accuracies(metrics),
        provided=cards[: fitted.n_provided],
        discovered=cards[fitted.n_provided :],
        hierarchy=_hierarchy(fitted.concepts),
        curves={f"{name} concepts": line for name, line in curves.items()},
        explanations=_explanations(fitted),
        rows=len(fitted.labels),
        all_rows=len(fitted.all_labels),
        recovered_mcc=RECOVERED_MCC,
        run_mark=run_mark(fitted),
    )
