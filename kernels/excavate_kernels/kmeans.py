"""Batched K-Means: seeding, Lloyd's loop, empty clusters and restarts, over any back end.

Shapes: ``S`` point sets, ``R`` problems on each, ``K`` centres at most, ``N`` rows, ``D`` features.
"""

import math
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from .arrays import require_finite, widest_float
from .backends.reference import Backend, WholeFits, contributions, draw_rows, move_to_means
from .points import PointSets, evenly_spaced
from .shards import current_shards

_SAMPLED_ROWS = 64
# The standard deviation over the smallest rows' size. Below it, a float64 sum keeps about 10 digits of every row.
_FAR_RATIO = 1 << 14


@dataclass(frozen=True)
class Fits:
    centres: Tensor  # [S, R, K, D], in the data's own coordinates
    labels: Tensor  # [S, R, N], int32
    inertia: Tensor  # [S, R]
    iterations: Tensor  # [S, R]


@dataclass(frozen=True)
class Spread:
    variance: Tensor  # [S]: each set's mean squared distance from its mean
    has_far_rows: bool  # whether some rows are so much larger than others that a sum of both loses the small ones


def measure_spread(backend: Backend, points: PointSets, name: str = "X") -> Spread:
    """How widely each set is spread. Refuses NaN and infinity."""
    S = points.x.shape[0]
    shards = current_shards()
    distances = backend.squared_distances(points, points.means().unsqueeze(1)).squeeze(1)
    totals = shards.total((distances if S == 1 else distances.where(points.present, 0)).sum(-1))
    require_finite(totals, points.x, name)
    variance = totals / shards.total(points.sizes)

    sample = evenly_spaced(points.x, _SAMPLED_ROWS)
    norms = torch.linalg.vector_norm(sample - points.origin.unsqueeze(1), dim=2)
    smallest = norms.where(norms > 0, torch.inf).amin(1).tolist()  # a row on the origin has no digits to lose
    far = sum(spread**0.5 > _FAR_RATIO * norm for spread, norm in zip(variance.tolist(), smallest, strict=True))
    return Spread(variance, shards.count(far) > 0)


def plus_plus_seeds(
    backend: Backend, points: PointSets, K: int, restarts: int, random: np.random.RandomState
) -> Tensor:
    """Greedy k-means++ centres, ``[S, restarts, K, D]``. Their first ``k`` are a seeding for ``k``.

    Random numbers are used in scikit-learn's order, so one seed picks the same rows in both.
    """
    S, device = len(points.x), points.x.device
    trials = 2 + int(math.log(K))
    drawn = random.random_sample((S, restarts, 1 + (K - 1) * trials))
    by_step = drawn[..., 1:].reshape(S, restarts, K - 1, trials).transpose(2, 0, 1, 3)
    first, later = (
        torch.from_numpy(part.copy()).to(device, widest_float(device)) for part in (drawn[..., :1], by_step)
    )
    if points.weights is None:
        sizes = points.sizes.view(S, 1, 1)
        candidates = (first * sizes).long().minimum(sizes - 1)
    else:
        candidates = draw_rows(points, points.weights[:, None], first.mT).view(S, restarts, 1)
    memory, seeds = backend.seeding_memory(points, restarts, K * (trials + 1)), []
    for uniforms in (*later.unbind(), first.new_empty(S, restarts, 0)):
        seed, candidates = backend.seed_step(points, candidates, uniforms, memory)
        seeds.append(seed)
    return points.take(torch.stack(seeds, -1))


def fit_kmeans(
    backend: Backend,
    points: PointSets,
    starts: Tensor,
    k: Tensor,
    *,
    restarts: int,
    max_iter: int,
    tolerance: Tensor,
    fresh_sums: bool = False,
) -> Fits:
    """Run Lloyd's algorithm from ``starts`` and keep the best of every ``restarts`` adjacent problems.

    Args:
        starts: First centres ``[S, R, K, D]``, relative to the origin. They are overwritten.
        k: Centres in each problem, int32 ``[S, R]``.
        tolerance: A problem stops once its centres' squared shift is no more than this, ``[S]``.
        fresh_sums: Add up each cluster anew at every step. Otherwise only the rows that change cluster are
            added and subtracted, and a far row that passes through a cluster leaves its rounding error there.
    """
    shards = current_shards()
    starts = shards.of_first(starts)
    if isinstance(backend, WholeFits) and backend.is_accurate_on(points):
        iterations = _fit_one_by_one(backend, points, starts, k, max_iter, tolerance)
    else:
        iterations = _iterate(backend, points, starts, k, max_iter, tolerance, fresh_sums)
    # Labels and inertia are those of the centres as the caller gets them, rounded to the data's own coordinates.
    origin = points.origin[:, None, None]
    starts.add_(origin).sub_(origin)
    labels, distances = backend.nearest(points, starts, k)
    if points.weights is not None:
        distances *= points.weights[:, None]
    inertia = shards.total(distances.sum(-1))

    # The first restart within rounding of the best wins, so noise never decides how clusters are numbered.
    S, R = k.shape
    grouped = inertia.view(S, -1, restarts)
    near_best = grouped <= grouped.amin(-1, keepdim=True) * (1 + 8 * torch.finfo(inertia.dtype).eps)
    best = near_best.byte().argmax(-1) + torch.arange(0, R, restarts, device=k.device)
    kept = torch.arange(S, device=k.device)[:, None], best
    return Fits(starts[kept].add_(origin), labels[kept], inertia[kept], iterations[kept])


def _iterate(
    backend: Backend, points: PointSets, centres: Tensor, k: Tensor, max_iter: int, tolerance: Tensor, fresh_sums: bool
) -> Tensor:
    S, R, K, D = centres.shape
    labels = k.new_full((S, R, points.x.shape[1]), -1)
    sums = centres.new_zeros((S, R, K, D + 2), dtype=widest_float(k.device))
    tolerance = tolerance[:, None]
    history = [k]  # the centres in use at each step: 0 once a problem has stopped
    memory = backend.lloyd_memory(points, centres)
    for _ in range(max_iter):
        shifts, emptied = backend.lloyd_step(points, centres, history[-1], labels, sums, memory)
        if emptied.any():
            shifts += _refill_empty_clusters(points, centres, k * emptied, labels, sums)
        history.append(history[-1] * (shifts > tolerance))
        if not history[-1].any():
            break
        if fresh_sums:
            labels.fill_(-1)
            sums.zero_()
            memory = backend.lloyd_memory(points, centres)
    return torch.stack(history[:-1]).count_nonzero(0)


def _refill_empty_clusters(points: PointSets, centres: Tensor, k: Tensor, labels: Tensor, sums: Tensor) -> Tensor:
    """Give each empty cluster one of the rows farthest from their centres. Returns the shifts."""
    shards = current_shards()
    for s, r in k.nonzero().tolist():
        size = int(points.sizes[s])
        x, weights = points.centred[s, :size], points.row_weights[s, :size]
        own = labels[s, r, :size].long()
        gaps = (x - centres[s, r, own]).abs_()
        distances = gaps.square().sum(1)
        # Rows within rounding of their centre are duplicates: moving them would go on for ever.
        rounding = 4 * torch.finfo(x.dtype).eps + size * torch.finfo(sums.dtype).eps
        apart = (gaps.sub_(x.abs(), alpha=rounding).amax(1) > 0) & (weights > 0)
        empty = (sums[s, r, : int(k[s, r]), -1] == 0).nonzero()[:, 0]
        count = min(len(empty), int(apart.sum()))
        rows = (distances * apart).argsort(descending=True, stable=True)[:count]
        offered = distances[rows], own[rows], contributions(x[rows].to(sums.dtype), weights[rows])
        far, homes, moved = map(shards.gathered, offered)
        farthest = far.argsort(descending=True, stable=True)[: len(empty)]
        sums[s, r].index_add_(0, homes[farthest], moved[farthest], alpha=-1)
        sums[s, r, empty[: len(farthest)]] = moved[farthest]
        if shards.size == 1:  # sharded sums are made afresh from each process's own, at the next step
            labels[s, r, rows] = empty[:count].int()
    shifts = move_to_means(centres, k, sums)[0]
    # As in scikit-learn, a cluster that stays empty joins the heaviest, so that no centre is far from all rows.
    heaviest = centres.take_along_dim(sums[..., -2].argmax(-1)[..., None, None], 2)
    centres.copy_(heaviest.where((sums[..., -1:] == 0) & (k > 0)[..., None, None], centres))
    return shifts


def _fit_one_by_one(
    backend: WholeFits, points: PointSets, centres: Tensor, k: Tensor, max_iter: int, tolerance: Tensor
) -> Tensor:
    iterations = torch.zeros_like(k)
    for s, r in k.nonzero().tolist():
        size, start = int(points.sizes[s]), centres[s, r, : int(k[s, r])]
        weights = None if points.weights is None else points.weights[s, :size]
        fitted, steps = backend.fit_centres(
            points.centred[s, :size], weights, start, max_iter=max_iter, tolerance=float(tolerance[s])
        )
        start.copy_(fitted)
        iterations[s, r] = steps
    return iterations
