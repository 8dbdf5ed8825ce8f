"""K-Means and silhouette for many point sets and many values of k, in one batched call."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch

from .arrays import as_matrix, like
from .backends import entry_point, select_backend
from .kmeans import fit_kmeans, measure_spread, plus_plus_seeds
from .points import PointSets
from .shards import current_shards
from .silhouette import batched_silhouettes

_MOST_VALUES = 1 << 24  # rows × problems in one batch


@dataclass(frozen=True)
class Sweep:
    """The best restart on one set for each ``k``. Arrays are of the kind that went in."""

    centres: Any  # [len(ks), max(ks), D]; entry i uses its first ks[i] rows
    labels: Any  # [len(ks), N], int32
    inertia: Any  # [len(ks)]
    silhouette: Any  # [len(ks)]; 0 where only one cluster was found, None if not asked for


@entry_point
def kmeans_sweep(
    sets: Sequence[Any],
    ks: Sequence[int],
    *,
    n_init: int = 3,
    silhouette_rows: int | None = 1000,
    max_iter: int = 300,
    tol: float = 1e-4,
    seed: int = 0,
) -> list[Sweep]:
    """Cluster each set for each number of clusters, and score each clustering.

    Args:
        sets: Matrices ``[N, D]``. Both sizes may differ from set to set.
        ks: Numbers of clusters, none above the size of the smallest set.
        n_init: k-means++ restarts for each set and ``k``.
        silhouette_rows: The silhouette is taken on a random sample of this many rows of each set.
            ``None`` uses all rows, and 0 skips it.
        tol: As in scikit-learn: relative to the mean variance of the features.
    """
    if len(sets) == 0:
        return []
    first = as_matrix(sets[0], "sets[0]")
    matrices = [as_matrix(rows, f"sets[{i}]", first.dtype, first.device) for i, rows in enumerate(sets)]
    shards = current_shards()
    smallest = min(shards.count(len(matrix)) for matrix in matrices)
    if len(ks) == 0 or min(ks) < 1 or max(ks) > smallest:
        raise ValueError(f"Each k must be from 1 to the size of the smallest set ({smallest}), got {list(ks)}.")
    if n_init < 1 or max_iter < 1 or tol < 0 or (silhouette_rows or 0) < 0:
        raise ValueError("n_init and max_iter must be at least 1, and tol and silhouette_rows at least 0.")

    backend = select_backend(first.device, first.dtype, single=len(sets) == len(ks) == 1)
    random = np.random.RandomState(seed)
    K = max(ks)
    k = torch.tensor(list(ks), dtype=torch.int32, device=first.device).repeat_interleave(n_init)
    results: dict[int, Sweep] = {}
    batches = _batches(matrices, len(ks) * max(n_init, K)) if shards.size == 1 else [[i] for i in range(len(sets))]
    for batch in batches:
        points = PointSets.of([matrices[i] for i in batch])
        spread = measure_spread(backend, points, "A set")
        starts = plus_plus_seeds(backend, points.for_seeding(), K, n_init, random).repeat(1, len(ks), 1, 1)
        fits = fit_kmeans(
            backend,
            points,
            starts,
            k.repeat(len(batch), 1),
            restarts=n_init,
            max_iter=max_iter,
            tolerance=spread.variance * (tol / points.x.shape[2]),
            fresh_sums=spread.has_far_rows,
        )
        scores = None
        if silhouette_rows != 0:
            sample, labels = _sample(
                points, fits.labels, silhouette_rows and -(-silhouette_rows // shards.size), random
            )
            scores = (
                shards.total(batched_silhouettes(backend, sample, labels, K).sum(-1))
                / shards.total(sample.sizes)[:, None]
            )
        for s, i in enumerate(batch):
            results[i] = Sweep(
                like(fits.centres[s], sets[i]),
                like(fits.labels[s, :, : len(matrices[i])], sets[i]),
                like(fits.inertia[s], sets[i]),
                None if scores is None else like(scores[s], sets[i]),
            )
    return [results[i] for i in range(len(sets))]


def _batches(matrices: list[torch.Tensor], values_per_row: int) -> list[list[int]]:
    """Group sets of one width and like length, so that little work and memory goes on padding."""
    batches: list[list[int]] = []
    for i in sorted(range(len(matrices)), key=lambda i: (matrices[i].shape[1], -len(matrices[i]))):
        if batches:
            N, D = matrices[batches[-1][0]].shape
            fits = (len(batches[-1]) + 1) * N * max(values_per_row, D) <= _MOST_VALUES
            if fits and matrices[i].shape[1] == D and 4 * len(matrices[i]) >= N:
                batches[-1].append(i)
                continue
        batches.append([i])
    return batches


def _sample(
    points: PointSets, labels: torch.Tensor, rows: int | None, random: np.random.RandomState
) -> tuple[PointSets, torch.Tensor]:
    S, R, N = labels.shape
    if rows is None or rows >= N:
        return points, labels
    chosen = np.zeros((S, rows), np.int64)
    for s, size in enumerate(points.sizes.tolist()):
        chosen[s, :size] = random.permutation(size)[:rows]
    index = torch.from_numpy(chosen).to(labels.device)
    sample = PointSets(points.take(index), points.sizes.clamp(max=rows), torch.zeros_like(points.origin))
    return sample, labels.gather(2, index[:, None].expand(S, R, rows))
