"""Scores of predictions."""

import torch
from torch import Tensor


def auc(scores: Tensor, truth: Tensor) -> float | None:
    """The area under the ROC curve, ties counting half. ``None`` unless both 1 and 0 occur."""
    on, off = scores[truth == 1], scores[truth == 0].sort().values
    if not len(on) or not len(off):
        return None
    below = torch.searchsorted(off, on) + torch.searchsorted(off, on, right=True)
    return int(below.sum()) / (2 * len(on) * len(off))


def mean_auc(scores: Tensor, truth: Tensor) -> float | None:
    """Over the columns that have one."""
    values = [value for columns in zip(scores.T, truth.T, strict=True) if (value := auc(*columns)) is not None]
    return sum(values) / len(values) if values else None


def share_right(predicted: Tensor, y: Tensor) -> float:
    return int((predicted.cpu() == y).sum()) / len(y)
