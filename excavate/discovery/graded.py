"""Splits for entangled features, where a sub-concept is a direction and not a cluster.

The task label steers: a concept's rows are cut in two along the direction that predicts the label
among them, if that direction is the set's own and not just the one that predicts it everywhere.
"""

from statistics import NormalDist

import torch
from torch import Tensor
from torch.nn import functional

from ..data.splits import random_marks
from .candidates import Partition
from .evidence import Evidence, independent_rows
from .geometry import recurrence
from .sets import EmbeddingSet
from .settings import SplitSettings
from .views import standardised

_RIDGE = 8  # in rows for each feature
_CHANCE = 0.01  # that any set is split for nothing


def _ridge(x: Tensor, targets: Tensor, rows: Tensor, strength: float) -> Tensor:
    """What a linear fit on ``rows`` predicts for every row."""
    mean, level = x[rows].mean(0), targets[rows].mean(0)
    own = x[rows] - mean
    gram = own.T @ own + strength * torch.eye(x.shape[1], device=x.device)
    weights = torch.linalg.solve_ex(gram, own.T @ (targets[rows] - level)).result
    return x @ weights + (level - mean @ weights)


def graded_splits(evidence: Evidence, sets: list[EmbeddingSet], settings: SplitSettings) -> list[Partition]:
    assert evidence.y is not None
    x = standardised(evidence.features)
    classes, strength = functional.one_hot(evidence.y).float(), _RIDGE * x.shape[1]
    unseen = evidence.unseen if evidence.unseen is not None else random_marks(len(x), 0.2, x.device, evidence.groups)
    everywhere = _ridge(x, classes, ~unseen, strength)
    splits = []
    for rows in sets:
        fitting, checking, outside = rows.inside & ~unseen, rows.inside & unseen, ~rows.inside & ~unseen
        if min(fitting.sum(), checking.sum(), outside.sum()) < settings.min_set_size:
            continue
        # The one mixture of classes that the features predict best in this set.
        predicted = _ridge(x, classes, fitting, strength)[fitting]
        mixture = torch.linalg.svd(predicted - predicted.mean(0), full_matrices=False).Vh[0]
        target = classes @ mixture[:, None]
        left = target - _ridge(everywhere, target, fitting, 1e-3)
        # What the set's own fit adds must not be something that the other rows would teach as well.
        own, others = (_ridge(x, left, part, strength) for part in (fitting, outside))
        pairs = torch.cat([left, own], 1)
        pairs = (pairs - _ridge(others, pairs, checking, 1e-6))[checking]
        worth = independent_rows(pairs.prod(1), None if evidence.groups is None else evidence.groups[checking])
        if not torch.corrcoef(pairs.T)[0, 1] * worth**0.5 > NormalDist().inv_cdf(1 - _CHANCE / len(sets)):
            continue
        half = random_marks(len(x), 0.5, x.device, evidence.groups)
        scores = (
            _ridge(x, target, part, strength)[rows.rows, 0] for part in (rows.inside, fitting & half, fitting & ~half)
        )
        sides, first, second = ((score > score.mean()).long() for score in scores)
        split = Partition.whole(rows).with_clusters(sides, 2)
        stability = float(recurrence(first, second, 2).min())
        if split and stability >= settings.min_stability:
            splits.append(Partition(rows, split.labels, 2, stability=stability, graded=True))
    return splits
