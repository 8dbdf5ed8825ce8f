"""Agreement between binary labels, some of which are unknown."""

from typing import Any

import torch
from torch import Tensor

from .arrays import as_matrix, like, widest_float
from .backends import entry_point, select_backend
from .backends.reference import Backend


@entry_point
def agreement_matrix(a: Any, b: Any, statistic: str = "mcc") -> Any:
    """Compare each column of ``a`` with each of ``b``, on the rows where both are known.

    Args:
        a: Labels ``[N, A]`` of 1, 0 or NaN. The result is the same kind of array, on the same device.
        b: Labels ``[N, B]``.
        statistic: ``"mcc"`` for the Matthews correlation, or ``"raw"`` for the share of equal labels.

    Returns:
        float32 ``[A, B]``. It is 0 where it is undefined: no rows in common or, for MCC, a constant column.
    """
    if statistic not in ("mcc", "raw"):
        raise ValueError(f"statistic must be 'mcc' or 'raw', got {statistic!r}.")
    left = as_matrix(a, "a", torch.float32)
    right = left if b is a else as_matrix(b, "b", torch.float32, left.device)
    if len(left) != len(right):
        raise ValueError(f"a has {len(left)} rows and b has {len(right)}. Both must label the same rows.")
    backend = select_backend(left.device)
    packed = _pack(backend, left, "a")
    counts = backend.count_pairs(packed, packed if right is left else _pack(backend, right, "b"), len(left))

    A, B = left.shape[1], right.shape[1]
    both, a_on, b_on, rows = counts[:A, :B], counts[:A, B:], counts[A:, :B], counts[A:, B:]
    wide = widest_float(counts.device)
    if statistic == "raw":
        result = (rows - a_on - b_on + 2 * both).to(wide) / rows
    else:
        spread = (a_on * (rows - a_on)).to(wide).sqrt() * (b_on * (rows - b_on)).to(wide).sqrt()
        result = (rows * both - a_on * b_on) / spread
    return like(result.nan_to_num(0).float(), a)


def _pack(backend: Backend, labels: Tensor, name: str) -> Tensor:
    packed, invalid = backend.pack_labels(labels)
    if invalid:
        row, column = ((labels != 0) & (labels != 1) & ~labels.isnan()).nonzero()[0].tolist()
        raise ValueError(
            f"{name} must hold only 1, 0 and NaN (unknown), but has {float(labels[row, column])} at row {row}, "
            f"column {column}. Threshold probabilities first."
        )
    return packed
