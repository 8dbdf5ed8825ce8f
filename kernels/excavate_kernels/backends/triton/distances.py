"""Distances from a few centres to every row, stored or reduced to k-means++ potentials."""

import triton
import triton.language as tl
from torch import Tensor

from ...points import PointSets
from .tiles import exact_tile, launch

BLOCK_N = 128
BLOCK_K = 16


@triton.jit(do_not_specialize=["N", "K", "TRIALS"])
def distances_kernel(
    x_ptr: tl.tensor,  # [S, N, D]
    origin_ptr: tl.tensor,  # [S, D]
    centres_ptr: tl.tensor,  # [S, K, D]
    closest_ptr: tl.tensor,  # [S, K / TRIALS, N], or None
    weights_ptr: tl.tensor,  # [S, N], or None without closest
    out_ptr: tl.tensor,  # distances [S, K, N], or with closest each tile's potentials [S, K, tiles]
    N: tl.tensor,
    K: tl.tensor,
    TRIALS: tl.tensor,
    D: tl.constexpr,
    BLOCK_N: tl.constexpr,
    BLOCK_K: tl.constexpr,
) -> None:
    program = tl.program_id(0).to(tl.int64)
    groups, tiles = tl.cdiv(K, BLOCK_K), tl.cdiv(N, BLOCK_N)
    tile = program // groups % tiles
    s = program // groups // tiles
    centres = program % groups * BLOCK_K + tl.arange(0, BLOCK_K)
    rows = tile * BLOCK_N + tl.arange(0, BLOCK_N)
    valid = (centres < K)[:, None] & (rows < N)[None, :]
    ids = s * K + centres
    distances = exact_tile(centres_ptr, ids, centres < K, x_ptr + s * N * D, rows, rows < N, origin_ptr + s * D, D)
    if closest_ptr is None:
        tl.store(out_ptr + ids[:, None] * N + rows[None, :], distances, valid)
    else:
        closest = tl.load(closest_ptr + (ids // TRIALS)[:, None] * N + rows[None, :], valid, other=0.0)
        weights = tl.load(weights_ptr + s * N + rows, rows < N, other=0.0)
        potentials = tl.sum(tl.minimum(closest, distances) * weights[None, :], 1)
        tl.store(out_ptr + ids * tiles + tile, potentials, centres < K)


def _measure(points: PointSets, centres: Tensor, closest: Tensor | None, trials: int) -> Tensor:
    S, N, D = points.x.shape
    K, tiles = centres.shape[1], triton.cdiv(N, BLOCK_N)
    out = centres.new_empty(S, K, N if closest is None else tiles)
    weights = None if closest is None else points.row_weights
    launch(
        distances_kernel,
        S * tiles * triton.cdiv(K, BLOCK_K),
        *(points.x, points.origin, centres, closest, weights, out, N, K, trials),
        D=D,
        BLOCK_N=BLOCK_N,
        BLOCK_K=BLOCK_K,
        num_warps=4,
    )
    return out


def squared_distances(points: PointSets, centres: Tensor) -> Tensor:
    return _measure(points, centres, None, 1)


def seed_potentials(points: PointSets, rows: Tensor, closest: Tensor) -> Tensor:
    return _measure(points, points.take(rows.flatten(1)), closest, rows.shape[2]).sum(-1).view(rows.shape)
