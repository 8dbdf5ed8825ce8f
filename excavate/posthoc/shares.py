"""Completeness, and each concept's share of it (ConceptSHAP)."""

import math
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from excavate_kernels.arrays import like

from ..data.inputs import read_features
from ..data.names import by_name, frame_names
from ..errors import InputError
from ..seeding import seeded
from .game import Game, split_model

MOST_EXACT = 12
_LIMIT_OF_EXACT = 20


@dataclass(frozen=True)
class Completeness:
    score: float
    kind: str
    accuracy: float  # from the concepts alone
    model_accuracy: float
    chance: float  # the accuracy of always giving the commonest answer


@dataclass(frozen=True)
class ConceptSHAP:
    values: Any  # [M], summing to the completeness
    by_class: Any  # [classes, M], summing to the values
    errors: Any  # [M]: standard errors, 0 if exact
    completeness: float
    exact: bool


@contextmanager
def _game(features: Any, head: Any, y: Any, vectors: Any, kind: str, seed: int) -> Iterator[Game]:
    directions = read_features(by_name(vectors, frame_names(features), "vectors"), "vectors").detach().flatten(1)
    with split_model(features, head, y, directions.shape[1]) as split, seeded(seed, split.y.device):
        yield Game(split, directions, kind)


def completeness(
    features: Any, head: Any, y: Any, vectors: Any, kind: str = "projection", *, seed: int = 0
) -> Completeness:
    """How much of what ``head`` makes of ``features`` the concept ``vectors`` ``[M, D]`` account for.

    Args:
        features: ``[N, D]``; or maps ``[N, D, H, W]`` or sequences ``[N, T, D]``, treated position by position.
        head: A module or function from features to logits.
        y: Class numbers, or ``[N, K]`` of 1 and 0. ``None`` takes the model's own predictions.
        kind: ``"projection"`` (η¹) is the fall in loss that the projected features keep. ``"variance"`` (η²) is
            the logits' variance that goes with them. ``"refit"`` is the accuracy above chance, on held-out rows,
            of a network that rebuilds the features from the concepts' scores.
    """
    with _game(features, head, y, vectors, kind, seed) as game:
        return Completeness(
            float(game(torch.ones(1, len(game.vectors), dtype=torch.bool)).sum()), kind, *game.accuracies()
        )


def _exact(game: Game, M: int) -> Tensor:
    members = (torch.arange(2**M)[:, None] >> torch.arange(M) & 1).bool()
    # A coalition of s counts for each member with the weight of joining s − 1, and against the others with that of s.
    weights = torch.tensor([1 / (M * math.comb(M - 1, size)) for size in range(M)] + [0], dtype=torch.float64)
    sizes = members.sum(1, keepdim=True)
    return game(members).T @ torch.where(members, weights[sizes - 1], -weights[sizes])


def _sampled(game: Game, M: int, samples: int) -> Tensor:
    """``[pairs, classes, M]``: what each concept adds in a random order and in its reverse."""
    turns = torch.rand(-(-samples // 2), M).argsort(1)
    turns = torch.cat([turns, M - 1 - turns])
    values = game((turns[:, None] <= torch.arange(M)[:, None]).flatten(0, 1)).view(len(turns), M, -1).mT
    gains = values.diff(prepend=torch.zeros_like(values[..., :1])).gather(2, turns[:, None].expand_as(values))
    return gains.unflatten(0, (2, -1)).mean(0)


def concept_shap(
    features: Any,
    head: Any,
    y: Any,
    vectors: Any,
    kind: str = "projection",
    *,
    samples: int | None = None,
    seed: int = 0,
) -> ConceptSHAP:
    """Each concept's Shapley value in the game of ``completeness``, which takes the same arguments.

    Args:
        samples: Random orders of the concepts. By default it is exact for up to 12, and takes 128 beyond.
            0 forces exact values.
    """
    with _game(features, head, y, vectors, kind, seed) as game:
        M = len(game.vectors)
        samples = (0 if M <= MOST_EXACT else 128) if samples is None else samples
        if (samples == 0 and M > _LIMIT_OF_EXACT) or (samples and samples < 4):
            raise InputError(f"samples must be at least 4, or 0 for exact values of up to {_LIMIT_OF_EXACT} concepts.")
        draws = _sampled(game, M, samples) if samples else _exact(game, M)[None]
    by_class = draws.mean(0)
    errors = draws.sum(1).std(0) / len(draws) ** 0.5 if samples else torch.zeros_like(by_class[0])
    values, by_class, errors, total = (
        *(like(t, vectors) for t in (by_class.sum(0), by_class, errors)),
        float(by_class.sum()),
    )
    return ConceptSHAP(values, by_class, errors, total, not samples)
