"""Nearest centres, and the cluster sums of a Lloyd step. The ``[N, K]`` distances are never stored."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from ...points import PointSets
from .tiles import launch, load_centred, load_rows, tile_size

BLOCK_N = 128


@triton.jit
def _argmin_over_centres(
    x_ptr: tl.tensor,
    origin_ptr: tl.tensor,
    centres_ptr: tl.tensor,
    rows: tl.tensor,
    valid: tl.tensor,
    k: tl.tensor,
    D: tl.constexpr,
    BLOCK_K: tl.constexpr,
    BLOCK_D: tl.constexpr,
) -> tl.tensor:
    least = tl.full(rows.shape, float("inf"), tl.float32)
    labels = tl.zeros(rows.shape, tl.int32)
    for first in range(0, k, BLOCK_K):
        clusters = first + tl.arange(0, BLOCK_K)
        products = tl.zeros((rows.shape[0], BLOCK_K), tl.float32)
        norms = tl.zeros((BLOCK_K,), tl.float32)
        for d in range(0, D, BLOCK_D):
            features = d + tl.arange(0, BLOCK_D)
            x = load_centred(x_ptr, origin_ptr, rows, valid, features, D)
            centres = load_rows(centres_ptr, clusters, clusters < k, features, D)
            products += tl.dot(x, tl.trans(centres), input_precision="tf32x3")
            norms += tl.sum(centres * centres, 1)
        scores = tl.where(clusters < k, norms / 2, float("inf"))[None, :] - products
        score, where = tl.min(scores, 1, return_indices=True, return_indices_tie_break_left=True)
        labels = tl.where(score < least, first + where, labels)
        least = tl.minimum(least, score)
    return labels


@triton.jit(do_not_specialize=["N", "R", "K", "P"])
def assign_kernel(
    x_ptr: tl.tensor,  # [S, N, D]
    sizes_ptr: tl.tensor,  # [S]
    origin_ptr: tl.tensor,  # [S, D]
    centres_ptr: tl.tensor,  # [P, K, D], for P = S × R problems
    k_ptr: tl.tensor,  # [P]
    labels_ptr: tl.tensor,  # [P, N]
    distances_ptr: tl.tensor,  # [P, N], or None
    weights_ptr: tl.tensor,  # [S, N], or None without sums
    sums_ptr: tl.tensor,  # float64 [P, K, D + 2], or None
    N: tl.tensor,
    R: tl.tensor,
    K: tl.tensor,
    P: tl.tensor,
    D: tl.constexpr,
    BLOCK_N: tl.constexpr,
    BLOCK_K: tl.constexpr,
    BLOCK_D: tl.constexpr,
) -> None:
    # Neighbouring programs take the same rows for different problems, so the rows stay in cache.
    program = tl.program_id(0).to(tl.int64)
    problem = program % P
    s = problem // R
    first_row = program // P * BLOCK_N
    size = tl.load(sizes_ptr + s)
    k = tl.load(k_ptr + problem)
    if (k == 0) | (first_row >= size):
        return
    rows = tl.arange(0, BLOCK_N)
    valid = rows < size - first_row
    x_ptr += (s * N + first_row) * D
    origin_ptr += s * D
    centres_ptr += problem * K * D
    slots = problem * N + first_row + rows
    labels = _argmin_over_centres(x_ptr, origin_ptr, centres_ptr, rows, valid, k, D, BLOCK_K, BLOCK_D)

    if distances_ptr is not None:
        tl.store(labels_ptr + slots, labels, valid)
        distances = tl.zeros((BLOCK_N,), tl.float32)
        for d in range(0, D, BLOCK_D):
            features = d + tl.arange(0, BLOCK_D)
            gap = load_centred(x_ptr, origin_ptr, rows, valid, features, D)
            gap -= load_rows(centres_ptr, labels, valid, features, D)
            distances += tl.sum(gap * gap, 1)
        tl.store(distances_ptr + slots, distances, valid)
    else:
        old = tl.load(labels_ptr + slots, valid, other=-1)
        moved = valid & (old != labels)
        if tl.max(moved.to(tl.int32)) > 0:
            weights = tl.load(weights_ptr + s * N + first_row + rows, moved, other=0.0)
            _move_rows(
                x_ptr,
                origin_ptr,
                sums_ptr + problem * K * (D + 2),
                moved,
                weights,
                old,
                labels,
                k,
                D,
                BLOCK_D,
            )
            tl.debug_barrier()  # several warps may hold copies of one old label: all must have read it
            tl.store(labels_ptr + slots, labels, moved)


@triton.jit
def _move_rows(
    x_ptr: tl.tensor,
    origin_ptr: tl.tensor,
    sums_ptr: tl.tensor,
    moved: tl.tensor,
    weights: tl.tensor,
    old: tl.tensor,
    new: tl.tensor,
    k: tl.tensor,
    D: tl.constexpr,
    BLOCK_D: tl.constexpr,
) -> None:
    """Total the tile's moves for each cluster on chip, so that there is one atomic add per cluster."""
    rows = tl.arange(0, moved.shape[0])
    for first in range(0, k, 16):
        clusters = first + tl.arange(0, 16)
        signs = (clusters[:, None] == new[None, :]).to(tl.float32) - (clusters[:, None] == old[None, :]).to(
            tl.float32
        )
        signs = tl.where((weights > 0)[None, :], signs, 0.0)
        touched = tl.max(tl.abs(signs), 1) > 0
        if tl.max(touched.to(tl.int32)) > 0:
            change = signs * weights[None, :]
            sums = sums_ptr + clusters * (D + 2)
            tl.atomic_add(sums + D, tl.sum(change, 1).to(tl.float64), touched, sem="relaxed")
            tl.atomic_add(sums + D + 1, tl.sum(signs, 1).to(tl.float64), touched, sem="relaxed")
            for d in range(0, D, BLOCK_D):
                features = d + tl.arange(0, BLOCK_D)
                x = load_centred(x_ptr, origin_ptr, rows, moved, features, D)
                total = tl.dot(change, x, input_precision="tf32x3").to(tl.float64)
                wanted = touched[:, None] & (features < D)[None, :]
                tl.atomic_add(sums[:, None] + features[None, :], total, wanted, sem="relaxed")


def _assign(points: PointSets, centres: Tensor, k: Tensor, labels: Tensor, *outputs: Tensor | None) -> None:
    S, R, K, D = centres.shape
    N = points.x.shape[1]
    launch(
        assign_kernel,
        S * R * triton.cdiv(N, BLOCK_N),
        *(points.x, points.sizes, points.origin, centres, k, labels, *outputs, N, R, K, S * R),
        D=D,
        BLOCK_N=BLOCK_N,
        BLOCK_K=tile_size(K, 32),
        BLOCK_D=16,  # 32 spills registers where D is odd
        num_warps=8,
        num_stages=2,
    )


def nearest(points: PointSets, centres: Tensor, k: Tensor) -> tuple[Tensor, Tensor]:
    labels = k.new_zeros((*k.shape, points.x.shape[1]))
    distances = torch.zeros_like(labels, dtype=torch.float32)
    _assign(points, centres, k, labels, distances, None, None)
    return labels, distances


def reassign(points: PointSets, centres: Tensor, k: Tensor, labels: Tensor, sums: Tensor) -> None:
    _assign(points, centres, k, labels, None, points.row_weights, sums)
