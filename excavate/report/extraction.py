"""The reports of ACE and of completeness."""

from typing import Any

import torch

from ..encoders.base import Exhibit
from ..encoders.pictures import tensor_picture
from ..posthoc.extracted import ACEResult
from ..posthoc.units import Segments
from .posthoc import effect_rows
from .templating import render

_SHOWN, _QUESTIONS, _ALIKE = 8, 5, 4


def _drawn(items: list[Any], count: int) -> list[Any]:
    return [items[i] for i in torch.randperm(len(items))[:count].tolist()]


def _patch(result: ACEResult, number: int) -> Exhibit:
    kind, unit = result.cutter.kind, result.cut.unit(number)
    if not isinstance(kind, Segments):
        return kind.exhibit(*unit)
    return {"picture": tensor_picture(kind.visible(kind.alone(*unit)), scaled=True)}


def _quizzes(result: ACEResult) -> dict[str, list[dict[str, Any]]]:
    """Each question has options, which are lists of units, and the number of the right one."""
    everything, intruders, meanings = list(range(len(result.cut.units))), [], []

    def question(right: list[int], wrong: list[list[int]]) -> dict[str, Any]:
        options = _drawn([right, *wrong], len(wrong) + 1)
        shown = [{number: _patch(result, number) for number in option} for option in options]
        return {"options": shown, "answer": options.index(right)}

    for concept in result.concepts[:_QUESTIONS]:
        others = [number for other in result.concepts if other is not concept for number in other.members]
        if others:
            intruders.append(question(_drawn(others, 1), [[number] for number in _drawn(concept.members, 5)]))
        meanings.append(question(_drawn(concept.members, _ALIKE), [_drawn(everything, _ALIKE)]))
    return {"Which one does not belong?": intruders, "Which group has more of one meaning?": meanings}


def render_ace(result: ACEResult, class_name: str) -> str:
    kind, evaluation = result.cutter.kind, result.evaluation
    pictures = isinstance(kind, Segments) and bool(kind.counts)
    cards = []
    for concept in result.concepts:
        # Different examples show more than one example's neighbouring units.
        firsts = {int(result.cut.units[number, 0]): number for number in reversed(concept.members)}
        shown = sorted(firsts.values(), key=concept.members.index)[:_SHOWN]
        places = {number: kind.exhibit(*result.cut.unit(number)) for number in shown[:4]} if pictures else {}
        cards.append((concept, {number: _patch(result, number) for number in shown}, places))
    curves = {
        measure: {
            order: list(zip(evaluation["counts"], line, strict=True)) for order, line in evaluation[measure].items()
        }
        for measure in ("sufficient", "destroying")
        if evaluation
    }
    collages = {}
    if isinstance(kind, Segments) and evaluation.get("stitched") is not None:
        collages = {i: {"picture": tensor_picture(kind.visible(result.collage()), scaled=True)} for i in range(4)}
    return render(
        "ace.html",
        result=result,
        class_name=class_name,
        cards=cards,
        effects_shown=effect_rows([concept.finding for concept in result.concepts]),
        curves=curves,
        collages=collages,
        quizzes=_quizzes(result),
    )
