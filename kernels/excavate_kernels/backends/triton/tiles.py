"""Tile loads and distances that the kernels share, and how kernels are launched."""

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

OPTIONS = {"enable_fp_fusion": True}  # stated, since Triton's default depends on its version


def launch(kernel: Any, programs: int, first: Tensor, *arguments: Any, **constants: Any) -> None:
    """Run ``kernel`` on the device of its first argument, on a flat grid: only axis 0 passes 65,535."""
    with torch.cuda.device_of(first):
        kernel[(programs,)](first, *arguments, **OPTIONS, **constants)


def tile_size(length: int, largest: int) -> int:
    """The power of two that covers ``length``, from the 16 that ``tl.dot`` needs up to ``largest``."""
    return min(largest, max(16, triton.next_power_of_2(length)))


@triton.jit
def load_rows(x_ptr: tl.tensor, rows: tl.tensor, valid: tl.tensor, features: tl.tensor, D: tl.constexpr) -> tl.tensor:
    """``[rows, features]``, zero outside the data."""
    return tl.load(x_ptr + rows[:, None] * D + features[None, :], valid[:, None] & (features < D)[None, :], other=0.0)


@triton.jit
def load_centred(
    x_ptr: tl.tensor, origin_ptr: tl.tensor, rows: tl.tensor, valid: tl.tensor, features: tl.tensor, D: tl.constexpr
) -> tl.tensor:
    origin = tl.load(origin_ptr + features, features < D, other=0.0)
    return load_rows(x_ptr, rows, valid, features, D) - origin[None, :]


@triton.jit
def exact_tile(
    a_ptr: tl.tensor,
    a_rows: tl.tensor,
    a_valid: tl.tensor,
    b_ptr: tl.tensor,
    b_rows: tl.tensor,
    b_valid: tl.tensor,
    b_origin_ptr: tl.tensor,
    D: tl.constexpr,
) -> tl.tensor:
    """Squared distances ``[a_rows, b_rows]`` from differences. ``b_origin_ptr`` may be ``None``."""
    total = tl.zeros((a_rows.shape[0], b_rows.shape[0]), tl.float32)
    for d in range(D):
        a = tl.load(a_ptr + a_rows * D + d, a_valid, other=0.0)
        b = tl.load(b_ptr + b_rows * D + d, b_valid, other=0.0)
        if b_origin_ptr is not None:
            b -= tl.load(b_origin_ptr + d)
        gap = a[:, None] - b[None, :]
        total += gap * gap
    return total
