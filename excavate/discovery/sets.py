"""Embedding sets: the rows on one side of a concept, which both methods cluster."""

from dataclasses import dataclass

import torch
from torch import Tensor


@dataclass(frozen=True, eq=False)
class EmbeddingSet:
    concept: int | None  # None for the root set, which holds every row
    side: bool
    inside: Tensor  # bool [N]
    rows: Tensor  # the indices of those rows

    @classmethod
    def of(cls, concept: int | None, side: bool, inside: Tensor) -> "EmbeddingSet":
        return cls(concept, side, inside, inside.nonzero()[:, 0])

    @classmethod
    def root(cls, N: int, device: torch.device) -> "EmbeddingSet":
        return cls.of(None, True, torch.ones(N, dtype=torch.bool, device=device))


def embedding_sets(probabilities: Tensor, min_size: int = 1) -> list[EmbeddingSet]:
    """Each concept's off rows and on rows, where there are at least ``min_size``."""
    on = probabilities >= 0.5
    sets = [EmbeddingSet.of(c, side, on[:, c] == side) for c in range(on.shape[1]) for side in (False, True)]
    return [each for each in sets if len(each.rows) >= min_size]
