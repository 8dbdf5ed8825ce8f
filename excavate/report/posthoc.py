"""The report of TCAV and of audits."""

import math
from collections import defaultdict
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
import torch

from ..data.images import read_image
from ..encoders.base import Exhibit
from ..encoders.pictures import LONGEST_SIDE, as_address, tensor_picture
from ..posthoc.findings import Finding, TCAVResult
from .templating import render

_SHOWN, _MOST_CARDS = 4, 60


def exhibit(example: Any) -> Exhibit | None:
    """One example as the reports show it, if it is a picture or a text."""
    if isinstance(example, Path):
        return {"picture": as_address(read_image(example, LONGEST_SIDE // 2)), "file": example.name}
    if isinstance(example, str):
        return {"text": example[:400]}
    if isinstance(example, torch.Tensor | np.ndarray) and example.ndim == 3:
        return {"picture": tensor_picture(torch.as_tensor(example))}
    return None


def exhibits(examples: Any, rows: Any) -> dict[int, Exhibit]:
    if not isinstance(examples, list | torch.Tensor | np.ndarray):
        return {}
    return {row: shown for row in rows if row < len(examples) and (shown := exhibit(examples[row]))}


def effect_rows(findings: list[Finding]) -> list[dict[str, Any]]:
    """Each finding with its bar and interval, in percent of a track that has 0 in the middle."""
    reach = max(
        1.0, *(abs(end) for f in findings for end in (f.effect, f.effect_low, f.effect_high) if math.isfinite(end))
    )

    def at(value: float) -> float:
        return round(50 + 50 * max(-1, min(1, value / reach)), 1)

    return [{"finding": f, "end": at(f.effect), "low": at(f.effect_low), "high": at(f.effect_high)} for f in findings]


def render_tcav(result: TCAVResult, class_names: Mapping[int, str], **sections: Any) -> str:
    panels: dict[int, dict[str, list[Finding]]] = defaultdict(lambda: defaultdict(list))
    accuracies: dict[str, dict[str, float]] = defaultdict(dict)
    for each in result.findings:
        panels[each.target][each.layer].append(each)
        accuracies[each.concept][each.layer] = each.cav_accuracy
    cards = {name: exhibits(examples, range(_SHOWN)) for name, examples in list(result.concepts.items())[:_MOST_CARDS]}
    return render(
        "tcav.html",
        result=result,
        panels=panels,
        effect_rows=effect_rows,
        accuracies={name: accuracies[name] for name in result.concepts},
        cards=cards,
        class_name=lambda number: class_names.get(number, f"class {number}"),
        **sections,
    )
