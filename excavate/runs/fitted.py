"""Everything that a finished excavation consists of."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from excavate_cem import CEM, run_cem

from ..data.inputs import Classes
from .stages import Excavation

_PROTOTYPES = 8


@dataclass(frozen=True)
class Concept:
    name: str
    provided: bool
    parent: str | None  # the concept whose rows this was split from; None if it cuts across all, or was provided
    parent_on: bool | None  # which side of the parent
    size: int  # training rows labelled on
    stability: float | None  # overlap (Dice) with the cluster that another sample or start gave
    prototypes: list[int]  # the training rows that activate it most


@dataclass
class Fitted:
    initial: CEM
    final: CEM
    classes: Classes
    concepts: list[Concept]
    labels: Tensor  # [N, discovered]: what the final model was trained on
    predictions: Tensor  # bool [N, discovered]: what it makes of those rows, for matching with a bank
    examples: Tensor  # the prototypes' inputs, concept after concept
    feature_means: Tensor  # over the training rows, and the shape of one row
    feature_spreads: Tensor
    record: dict[str, Any]  # how it was run: method, seed, back end, device, timings
    metrics: dict[str, Any] | None = None  # of the last evaluation

    @property
    def n_provided(self) -> int:
        return len(self.concepts) - self.labels.shape[1]


def summarise(
    result: Excavation, x: Tensor, classes: Classes, provided_names: list[str], record: dict[str, Any]
) -> Fitted:
    """Name and describe the concepts, from the user's own rows ``x``."""
    labels, n_provided = result.labels[: len(x)], len(provided_names)
    logits = run_cem(result.final, x).concept_logits[:, : labels.shape[1]]
    fresh = (f"discovered {i}" for i in range(1, labels.shape[1] + 1))
    names = [*provided_names, *(name for name in fresh if name not in provided_names)][: labels.shape[1]]
    strongest = logits.where(labels == 1, -torch.inf).topk(min(_PROTOTYPES, len(x)), dim=0).indices.T.tolist()
    sizes = (labels == 1).sum(0).tolist()
    concepts = []
    for name, origin, size, rows in zip(
        names, [None] * n_provided + list(result.origins), sizes, strongest, strict=True
    ):
        parent, side = (
            (names[origin.parent], origin.parent_on) if origin and origin.parent is not None else (None, None)
        )
        concepts.append(
            Concept(name, origin is None, parent, side, size, origin.stability if origin else None, rows[:size])
        )
    examples = x[[row for concept in concepts for row in concept.prototypes]]
    spreads, means = torch.std_mean(x[:: max(1, len(x) // 2000)].float(), 0)
    found = slice(n_provided, None)
    tensors = (labels[:, found], logits[:, found] >= 0, examples, means, spreads)
    labels, predictions, examples, means, spreads = (tensor.cpu().contiguous() for tensor in tensors)
    return Fitted(
        result.initial, result.final, classes, concepts, labels, predictions, examples, means, spreads, record
    )
