"""Per-cluster distance sums: each tile of distances is multiplied by the clusters' memberships."""

import triton
import triton.language as tl
from torch import Tensor

from ...points import PointSets
from .tiles import exact_tile, launch, load_centred, tile_size

BLOCK_I = 64
BLOCK_J = 32


@triton.jit(do_not_specialize=["N", "R", "K"])
def distance_sums_kernel(
    x_ptr: tl.tensor,  # [S, N, D]
    sizes_ptr: tl.tensor,  # [S]
    origin_ptr: tl.tensor,  # [S, D]
    labels_ptr: tl.tensor,  # [S, R, N]
    sums_ptr: tl.tensor,  # [S, R × K, N]
    N: tl.tensor,
    R: tl.tensor,
    K: tl.tensor,
    D: tl.constexpr,
    BLOCK_I: tl.constexpr,
    BLOCK_J: tl.constexpr,
    BLOCK_D: tl.constexpr,
    BLOCK_C: tl.constexpr,
) -> None:
    program = tl.program_id(0).to(tl.int64)
    groups, tiles = tl.cdiv(R * K, BLOCK_C), tl.cdiv(N, BLOCK_I)
    s = program // groups // tiles
    size = tl.load(sizes_ptr + s)
    mine = program // groups % tiles * BLOCK_I + tl.arange(0, BLOCK_I)
    columns = (program % groups).to(tl.int32) * BLOCK_C + tl.arange(0, BLOCK_C)  # one per labelling and cluster
    x_ptr += s * N * D
    origin_ptr += s * D
    labellings = labels_ptr + (s * R + columns // K) * N
    clusters = tl.where(columns < R * K, columns % K, -2)

    sums = tl.zeros((BLOCK_I, BLOCK_C), tl.float32)
    lost = tl.zeros((BLOCK_I, BLOCK_C), tl.float32)
    for first in range(0, size, BLOCK_J):
        others = first + tl.arange(0, BLOCK_J)
        products = tl.zeros((BLOCK_I, BLOCK_J), tl.float32)
        my_norms = tl.zeros((BLOCK_I,), tl.float32)
        other_norms = tl.zeros((BLOCK_J,), tl.float32)
        for d in range(0, D, BLOCK_D):
            features = d + tl.arange(0, BLOCK_D)
            a = load_centred(x_ptr, origin_ptr, mine, mine < size, features, D)
            b = load_centred(x_ptr, origin_ptr, others, others < size, features, D)
            products += tl.dot(a, tl.trans(b), input_precision="tf32x3")
            my_norms += tl.sum(a * a, 1)
            other_norms += tl.sum(b * b, 1)
        norms = my_norms[:, None] + other_norms[None, :]
        squared = norms - 2 * products
        # Products lose their leading bits between close points: take such a tile from differences.
        if tl.min(squared - norms / 512) < 0:
            squared = exact_tile(x_ptr, mine, mine < size, x_ptr, others, others < size, None, D)
        known = (others < size)[:, None] & (clusters >= 0)[None, :]
        members = tl.load(labellings[None, :] + others[:, None], known, other=-1) == clusters[None, :]
        # Kahan's sum, because a million rows are tens of thousands of tiles.
        term = tl.dot(tl.sqrt(squared), members.to(tl.float32), input_precision="tf32x3") - lost
        total = sums + term
        lost = (total - sums) - term
        sums = total
    out = sums_ptr + (s * R * K + columns)[None, :] * N + mine[:, None]
    tl.store(out, sums, (mine < N)[:, None] & (clusters >= 0)[None, :])


def distance_sums(points: PointSets, labels: Tensor, K: int) -> Tensor:
    S, R, N = labels.shape
    D = points.x.shape[2]
    sums = points.x.new_empty(S, R, K, N)
    columns = tile_size(R * K, 32 if D % 4 == 0 else 16)  # unaligned loads leave no registers for 32
    launch(
        distance_sums_kernel,
        S * triton.cdiv(N, BLOCK_I) * triton.cdiv(R * K, columns),
        *(points.x, points.sizes, points.origin, labels, sums, N, R, K),
        D=D,
        BLOCK_I=BLOCK_I,
        BLOCK_J=BLOCK_J,
        BLOCK_D=16,
        BLOCK_C=columns,
        num_warps=4 if D % 4 == 0 else 8,
        num_stages=1,
        maxnreg=255,  # without it, ptxas spills on sm_100 though it has registers to spare
    )
    return sums
