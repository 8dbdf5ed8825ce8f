"""Nearest centres, and the cluster sums of a Lloyd step. The ``[N, K]`` distances are never stored."""

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from ...points import PointSets
from ..reference import score_rounding
from .tiles import launch, load_centred, load_rows, tile_size

BLOCK_N = 64


@triton.jit
def _scores(
    x_ptr: tl.tensor,
    origin_ptr: tl.tensor,
    centres_ptr: tl.tensor,
    rows: tl.tensor,
    valid: tl.tensor,
    clusters: tl.tensor,
    k: tl.tensor,
    D: tl.constexpr,
    BLOCK_D: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor]:
    """``(|x - c|² - |x|²) / 2`` as ``[rows, clusters]``, and each row's ``|x|²``."""
    products = tl.zeros((rows.shape[0], clusters.shape[0]), tl.float32)
    centre_norms = tl.zeros(clusters.shape, tl.float32)
    row_norms = tl.zeros(rows.shape, tl.float32)
    for d in range(0, D, BLOCK_D):
        features = d + tl.arange(0, BLOCK_D)
        x = load_centred(x_ptr, origin_ptr, rows, valid, features, D)
        centres = load_rows(centres_ptr, clusters, clusters < k, features, D)
        products += tl.dot(x, tl.trans(centres), input_precision="tf32x3")
        centre_norms += tl.sum(centres * centres, 1)
        row_norms += tl.sum(x * x, 1)
    scores = tl.where(clusters < k, centre_norms / 2, float("inf"))[None, :] - products
    return tl.where(scores == scores, scores, float("inf")), row_norms  # a NaN row gets label 0, never a wild one


@triton.jit
def _nearer_of(
    x_ptr: tl.tensor,
    origin_ptr: tl.tensor,
    centres_ptr: tl.tensor,
    rows: tl.tensor,
    contested: tl.tensor,
    leaders: tl.tensor,
    challengers: tl.tensor,
    D: tl.constexpr,
    BLOCK_D: tl.constexpr,
) -> tl.tensor:
    """For each row, the nearer of two centres, from differences. Ties go to the lower index."""
    extra = tl.zeros(rows.shape, tl.float32)
    for d in range(0, D, BLOCK_D):
        features = d + tl.arange(0, BLOCK_D)
        x = load_centred(x_ptr, origin_ptr, rows, contested, features, D)
        a = load_rows(centres_ptr, leaders, contested, features, D)
        b = load_rows(centres_ptr, challengers, contested, features, D)
        extra += tl.sum((a - b) * ((x - a) + (x - b)), 1)
    wins = (extra < 0) | ((extra == 0) & (challengers < leaders))
    return tl.where(contested & wins, challengers, leaders)


@triton.jit
def _argmin_over_centres(
    x_ptr: tl.tensor,
    origin_ptr: tl.tensor,
    centres_ptr: tl.tensor,
    rows: tl.tensor,
    valid: tl.tensor,
    k: tl.tensor,
    D: tl.constexpr,
    ROUNDING: tl.constexpr,
    BLOCK_K: tl.constexpr,
    BLOCK_D: tl.constexpr,
) -> tl.tensor:
    """The scores decide, unless several are within rounding of the lowest."""
    columns = tl.arange(0, BLOCK_K)
    least = tl.full(rows.shape, float("inf"), tl.float32)
    second = tl.full(rows.shape, float("inf"), tl.float32)
    norms = tl.zeros(rows.shape, tl.float32)
    labels = tl.zeros(rows.shape, tl.int32)
    for first in range(0, k, BLOCK_K):
        scores, norms = _scores(x_ptr, origin_ptr, centres_ptr, rows, valid, first + columns, k, D, BLOCK_D)
        score, where = tl.min(scores, 1, return_indices=True, return_indices_tie_break_left=True)
        runner_up = tl.min(tl.where(columns[None, :] == where[:, None], float("inf"), scores), 1)
        second = tl.minimum(tl.minimum(second, runner_up), tl.maximum(least, score))
        labels = tl.where(score < least, first + where, labels)
        least = tl.minimum(least, score)

    limit = least + ROUNDING * (norms + tl.maximum(norms + 2 * least, 0.0))
    doubtful = valid & (second <= limit) & (limit < float("inf"))
    if tl.max(doubtful.to(tl.int32)) > 0:
        for first in range(0, k, BLOCK_K):
            scores, _ = _scores(x_ptr, origin_ptr, centres_ptr, rows, valid, first + columns, k, D, BLOCK_D)
            # Each row's contenders in this tile are the bits of one integer, and challenge its leader in turn.
            contends = doubtful[:, None] & (scores <= limit[:, None]) & ((first + columns)[None, :] != labels[:, None])
            waiting = tl.sum(contends.to(tl.uint32) << columns[None, :].to(tl.uint32), 1)
            for column in range(BLOCK_K):
                contested = ((waiting >> column) & 1) != 0
                if tl.max(contested.to(tl.int32)) > 0:
                    challengers = tl.zeros_like(labels) + first + column
                    labels = _nearer_of(
                        x_ptr, origin_ptr, centres_ptr, rows, contested, labels, challengers, D, BLOCK_D
                    )
    return labels


@triton.jit
def _locate(
    sizes_ptr: tl.tensor, k_ptr: tl.tensor, R: tl.tensor, P: tl.tensor, BLOCK_N: tl.constexpr
) -> tuple[tl.tensor, ...]:
    """This program's problem, set and first row, how many rows the set has from there on, and its k."""
    # Neighbouring programs take the same rows for different problems, so the rows stay in cache.
    program = tl.program_id(0).to(tl.int64)
    problem, first_row = program % P, program // P * BLOCK_N
    s = problem // R
    return problem, s, first_row, (tl.load(sizes_ptr + s) - first_row).to(tl.int32), tl.load(k_ptr + problem)


@triton.jit(do_not_specialize=["N", "R", "K", "P"])
def assign_kernel(
    x_ptr: tl.tensor,  # [S, N, D]
    sizes_ptr: tl.tensor,  # [S]
    origin_ptr: tl.tensor,  # [S, D]
    k_ptr: tl.tensor,  # [P], for P = S × R problems
    centres_ptr: tl.tensor,  # [P, K, D]
    labels_ptr: tl.tensor,  # [P, N]
    distances_ptr: tl.tensor,  # [P, N], or None
    N: tl.tensor,
    R: tl.tensor,
    K: tl.tensor,
    P: tl.tensor,
    D: tl.constexpr,
    BLOCK_N: tl.constexpr,
    BLOCK_K: tl.constexpr,
    BLOCK_D: tl.constexpr,
    ROUNDING: tl.constexpr,
) -> None:
    problem, s, first_row, left, k = _locate(sizes_ptr, k_ptr, R, P, BLOCK_N)
    if (k == 0) | (left <= 0):
        return
    rows = tl.arange(0, BLOCK_N)
    valid = rows < left
    x_ptr += (s * N + first_row) * D
    origin_ptr += s * D
    centres_ptr += problem * K * D
    labels = _argmin_over_centres(x_ptr, origin_ptr, centres_ptr, rows, valid, k, D, ROUNDING, BLOCK_K, BLOCK_D)
    tl.store(labels_ptr + problem * N + first_row + rows, labels, valid)
    if distances_ptr is not None:
        distances = tl.zeros((BLOCK_N,), tl.float32)
        for d in range(0, D, BLOCK_D):
            features = d + tl.arange(0, BLOCK_D)
            gap = load_centred(x_ptr, origin_ptr, rows, valid, features, D)
            gap -= load_rows(centres_ptr, labels, valid, features, D)
            distances += tl.sum(gap * gap, 1)
        tl.store(distances_ptr + problem * N + first_row + rows, distances, valid)


@triton.jit(do_not_specialize=["N", "R", "K", "P"])
def accumulate_kernel(
    x_ptr: tl.tensor,
    sizes_ptr: tl.tensor,
    origin_ptr: tl.tensor,
    k_ptr: tl.tensor,
    weights_ptr: tl.tensor,  # [S, N]
    old_ptr: tl.tensor,  # labels [P, N]
    new_ptr: tl.tensor,
    sums_ptr: tl.tensor,  # float64 [P, K, D + 2]
    N: tl.tensor,
    R: tl.tensor,
    K: tl.tensor,
    P: tl.tensor,
    D: tl.constexpr,
    BLOCK_N: tl.constexpr,
    BLOCK_K: tl.constexpr,
    BLOCK_D: tl.constexpr,
) -> None:
    """Total the tile's moves for each cluster on chip, so that there is one atomic add per cluster.

    The totals are in float64: in float32, the mean of equal rows far from zero would not be their value.
    """
    problem, s, first_row, left, k = _locate(sizes_ptr, k_ptr, R, P, BLOCK_N)
    rows = tl.arange(0, BLOCK_N)
    old = tl.load(old_ptr + problem * N + first_row + rows, rows < left, other=0)
    new = tl.load(new_ptr + problem * N + first_row + rows, rows < left, other=0)
    weights = tl.load(weights_ptr + s * N + first_row + rows, old != new, other=0.0)
    if tl.max(weights) == 0:
        return
    x_ptr += (s * N + first_row) * D
    sums_ptr += problem * K * (D + 2)
    for first in range(0, k, BLOCK_K):
        clusters = first + tl.arange(0, BLOCK_K)
        joined, gone = clusters[:, None] == new[None, :], clusters[:, None] == old[None, :]
        signs = tl.where((weights > 0)[None, :], joined.to(tl.float32) - gone.to(tl.float32), 0.0)
        touched = tl.max(tl.abs(signs), 1) > 0
        if tl.max(touched.to(tl.int32)) > 0:
            change = (signs * weights[None, :]).to(tl.float64)
            sums = sums_ptr + clusters * (D + 2)
            tl.atomic_add(sums + D, tl.sum(change, 1), touched, sem="relaxed")
            tl.atomic_add(sums + D + 1, tl.sum(signs, 1).to(tl.float64), touched, sem="relaxed")
            for d in range(0, D, BLOCK_D):
                features = d + tl.arange(0, BLOCK_D)
                x = load_centred(x_ptr, origin_ptr + s * D, rows, weights > 0, features, D)
                total = tl.dot(change, x.to(tl.float64), out_dtype=tl.float64)
                wanted = touched[:, None] & (features < D)[None, :]
                tl.atomic_add(sums[:, None] + features[None, :], total, wanted, sem="relaxed")


def _launch(kernel: Any, points: PointSets, k: Tensor, K: int, *tensors: Tensor | None, **constants: float) -> None:
    (S, N, D), R = points.x.shape, k.shape[1]
    launch(
        kernel,
        S * R * triton.cdiv(N, BLOCK_N),
        points.x,
        *(points.sizes, points.origin, k, *tensors, N, R, K, S * R),
        D=D,
        BLOCK_N=BLOCK_N,
        BLOCK_D=16,  # 32 spills registers where D is odd
        num_stages=2,
        **constants,
    )


def _assign(points: PointSets, centres: Tensor, k: Tensor, labels: Tensor, distances: Tensor | None) -> None:
    K, D = centres.shape[2:]
    rounding = 4 * score_rounding(D, torch.float32)  # three TF32 products are two bits short of one float32 product
    # Without maxnreg, ptxas spills a few registers on sm_100 and sm_120 though it has more to spare.
    options = {"num_warps": 4, "maxnreg": 255}
    tensors = centres, labels, distances
    _launch(assign_kernel, points, k, K, *tensors, BLOCK_K=tile_size(K, 32), ROUNDING=rounding, **options)


def nearest(points: PointSets, centres: Tensor, k: Tensor) -> tuple[Tensor, Tensor]:
    labels = k.new_zeros((*k.shape, points.x.shape[1]))
    distances = torch.zeros_like(labels, dtype=torch.float32)
    _assign(points, centres, k, labels, distances)
    return labels, distances


def reassign(points: PointSets, centres: Tensor, k: Tensor, labels: Tensor, sums: Tensor) -> None:
    old = labels.clone()
    _assign(points, centres, k, labels, None)
    # With four warps, the float64 product spills registers on sm_120.
    _launch(
        accumulate_kernel, points, k, centres.shape[2], points.row_weights, old, labels, sums, BLOCK_K=16, num_warps=8
    )
