"""Rows in order of their distance from each centre."""

from typing import Any

import torch

from .arrays import as_matrix, like, refuse_not_finite
from .backends import entry_point, select_backend

_MOST_DISTANCES = 1 << 25  # held at once


@entry_point
def rank_by_distance(x: Any, centres: Any, top: int | None = None) -> Any:
    """Rank the rows by Euclidean distance from each centre.

    Args:
        x: Points ``[N, D]``. The result is the same kind of array, on the same device.
        centres: ``[K, D]``.
        top: How many rows to keep for each centre, from 1 to ``N``. All by default.

    Returns:
        Row indices, int64 ``[K, N or top]``, nearest first. Ties go to the lower index.
    """
    rows = as_matrix(x, "x")
    targets = as_matrix(centres, "centres", rows.dtype, rows.device)
    (N, D), (K, width) = rows.shape, targets.shape
    if width != D:
        raise ValueError(f"x has {D} features and centres has {width}. Take both from the same space.")
    top = N if top is None else top
    if not hasattr(top, "__index__") or not 1 <= top <= N:
        raise ValueError(f"top must be a whole number from 1 to the number of rows ({N}), got {top!r}.")

    backend = select_backend(rows.device, rows.dtype)
    orders = []
    at_once = max(8, _MOST_DISTANCES // N)
    for group in targets.split(at_once) if at_once < K else [targets]:
        order, finite = backend.rank(rows, group, int(top))
        if not finite:
            refuse_not_finite(x=rows, centres=targets)
        orders.append(order)
    return like(orders[0] if len(orders) == 1 else torch.cat(orders), x)
