"""Nearest centres, and the cluster sums of a Lloyd step. The ``[N, K]`` distances are never stored."""

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from ...points import PointSets
from .tiles import launch, load_centred, load_rows, tile_size

BLOCK_N = 64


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
        scores = tl.where(scores == scores, scores, float("inf"))  # a NaN row gets label 0, never a wild one
        score, where = tl.min(scores, 1, return_indices=True, return_indices_tie_break_left=True)
        labels = tl.where(score < least, first + where, labels)
        least = tl.minimum(least, score)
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
) -> None:
    problem, s, first_row, left, k = _locate(sizes_ptr, k_ptr, R, P, BLOCK_N)
    if (k == 0) | (left <= 0):
        return
    rows = tl.arange(0, BLOCK_N)
    valid = rows < left
    x_ptr += (s * N + first_row) * D
    origin_ptr += s * D
    centres_ptr += problem * K * D
    labels = _argmin_over_centres(x_ptr, origin_ptr, centres_ptr, rows, valid, k, D, BLOCK_K, BLOCK_D)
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
    """Total the tile's moves for each cluster on chip, so that there is one atomic add per cluster."""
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
            change = signs * weights[None, :]
            sums = sums_ptr + clusters * (D + 2)
            tl.atomic_add(sums + D, tl.sum(change, 1).to(tl.float64), touched, sem="relaxed")
            tl.atomic_add(sums + D + 1, tl.sum(signs, 1).to(tl.float64), touched, sem="relaxed")
            for d in range(0, D, BLOCK_D):
                features = d + tl.arange(0, BLOCK_D)
                x = load_centred(x_ptr, origin_ptr + s * D, rows, weights > 0, features, D)
                total = tl.dot(change, x, input_precision="tf32x3").to(tl.float64)
                wanted = touched[:, None] & (features < D)[None, :]
                tl.atomic_add(sums[:, None] + features[None, :], total, wanted, sem="relaxed")


def _launch(kernel: Any, points: PointSets, k: Tensor, K: int, block_k: int, *tensors: Tensor | None) -> None:
    (S, N, D), R = points.x.shape, k.shape[1]
    launch(
        kernel,
        S * R * triton.cdiv(N, BLOCK_N),
        points.x,
        *(points.sizes, points.origin, k, *tensors, N, R, K, S * R),
        D=D,
        BLOCK_N=BLOCK_N,
        BLOCK_K=block_k,
        BLOCK_D=16,  # 32 spills registers where D is odd
        num_warps=4,
        num_stages=2,
    )


def nearest(points: PointSets, centres: Tensor, k: Tensor) -> tuple[Tensor, Tensor]:
    K = centres.shape[2]
    labels = k.new_zeros((*k.shape, points.x.shape[1]))
    distances = torch.zeros_like(labels, dtype=torch.float32)
    _launch(assign_kernel, points, k, K, tile_size(K, 32), centres, labels, distances)
    return labels, distances


def reassign(points: PointSets, centres: Tensor, k: Tensor, labels: Tensor, sums: Tensor) -> None:
    K, old = centres.shape[2], labels.clone()
    _launch(assign_kernel, points, k, K, tile_size(K, 32), centres, labels, None)
    _launch(accumulate_kernel, points, k, K, 16, points.row_weights, old, labels, sums)
