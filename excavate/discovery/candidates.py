"""Candidate partitions of a set: a K-Means sweep over its views, then the tests that noise fails."""

import math
from collections.abc import Iterator
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from excavate_kernels import kmeans_sweep

from ..data.splits import two_samples
from ..seeding import draw_seed
from .discriminant import Discriminant
from .evidence import Evidence
from .geometry import Axis, Exclusivity, alike_but_for_means, cluster_means, dips_between, is_product, recurrence
from .sets import EmbeddingSet
from .settings import SplitSettings
from .views import root_views, set_views, structureless

MIN_CLUSTER = 10
_SWEEP_ROWS = 1500
_RESTARTS = 5
_SILHOUETTE_ROWS = 800
_MIN_EXCLUSIVITY = 1.5


@dataclass(frozen=True, eq=False)
class Partition:
    set: EmbeddingSet
    labels: Tensor  # [N]: 0 outside the set, 1 to k inside
    k: int
    tightness: float = 0.0  # silhouette, less that of the null
    stability: float = 1.0  # of its least stable cluster
    separated: bool = False  # the density dips between every two clusters
    doubtful: bool = False  # some of its clusters may differ only by a cross-cutting factor
    graded: bool = False  # the two ends of a direction, not clusters
    unsure: Tensor | None = None  # bool [N]: rows of the set that may belong to any cluster, or to none

    @classmethod
    def whole(cls, rows: EmbeddingSet) -> "Partition":
        """The set left unsplit: just the known concept's own state."""
        return cls(rows, rows.inside.long(), 1)

    @property
    def clusters(self) -> Tensor:
        """The cluster of each row of the set, from 0."""
        return self.labels[self.set.rows] - 1

    def with_clusters(self, clusters: Tensor, k: int) -> "Partition | None":
        """The same record with its set's rows divided anew, or ``None`` if that all but empties a cluster."""
        if clusters.bincount(minlength=k).min() < MIN_CLUSTER:
            return None
        return replace(self, labels=torch.zeros_like(self.labels).index_copy_(0, self.set.rows, clusters + 1), k=k)


def subconcept_candidates(
    rows: EmbeddingSet, embeddings: Tensor, latent: Tensor, axis: Axis, evidence: Evidence, settings: SplitSettings
) -> list[Partition]:
    """Partitions of one side of a concept, whose ``embeddings`` are ``[N, E]`` and whose own direction is ``axis``."""
    if len(rows.rows) < settings.min_set_size or len(latent) - len(rows.rows) < 2 * MIN_CLUSTER:
        return []
    E = embeddings.shape[1]
    both = torch.cat([embeddings, latent], 1)
    inside, outside = both[rows.inside], both[~rows.inside]
    real, null = (
        [*set_views(each, outside, E), each[:, E:] @ axis.reading[:, None]] for each in (inside, structureless(inside))
    )
    exclusivity = Exclusivity(inside[:, E:], outside[:, E:])
    found = []
    for partition, means in _recurring(rows, inside[:, E:], real, null, evidence, settings):
        least, most = map(float, exclusivity.of_pairs(means).aminmax())
        if axis.holds(means):
            found.append(partition)
        elif least >= _MIN_EXCLUSIVITY:
            found.append(replace(partition, doubtful=least < most / 6))
    return found


def root_candidates(residual: Tensor, evidence: Evidence, settings: SplitSettings) -> list[Partition]:
    """Partitions of all rows by one factor, from what the known concepts leave of the latent."""
    rows = EmbeddingSet.root(len(residual), residual.device)
    if len(residual) < settings.min_set_size:
        return []
    real, null = root_views(residual), root_views(structureless(residual))
    found = [partition for partition, _ in _recurring(rows, residual, real, null, evidence, settings)]
    # Where there are several factors, a larger partition would mix them. One that is on or off goes first.
    alone = [p for p in found if p.k == 2 and p.separated and alike_but_for_means(real[-1], p.clusters)]
    return alone or found


def _recurring(
    rows: EmbeddingSet,
    latent: Tensor,
    real: list[Tensor],
    null: list[Tensor],
    evidence: Evidence,
    settings: SplitSettings,
) -> Iterator[tuple[Partition, Tensor]]:
    """The clusterings that are tighter than the same view's null and come back on other rows, with their means."""
    n, device = len(rows.rows), latent.device
    ks = range(2, min(settings.max_clusters, n // (2 * MIN_CLUSTER)) + 1)
    half = min(n // 2, _SWEEP_ROWS)
    first, second = two_samples(n, half, device, None if evidence.groups is None else evidence.groups[rows.rows])
    seed = draw_seed(device)
    sweeps = kmeans_sweep(
        [view[first] for view in real + null], ks, n_init=_RESTARTS, silhouette_rows=_SILHOUETTE_ROWS, seed=seed
    )
    repeats = kmeans_sweep([view[second] for view in real], ks, n_init=_RESTARTS, silhouette_rows=0, seed=seed)
    # Two samples' silhouettes differ by chance, by more in smaller samples.
    margin = 0.01 + 0.5 / math.sqrt(min(half, _SILHOUETTE_ROWS))
    checked, discriminant, whole = evidence.trusted[rows.rows], Discriminant(latent), Partition.whole(rows)
    for view, sweep, noise, repeat in zip(real, sweeps, sweeps[len(real) :], repeats, strict=False):
        for entry, (k, tightness) in enumerate(zip(ks, (sweep.silhouette - noise.silhouette).tolist(), strict=True)):
            if tightness <= margin:
                continue
            centres = sweep.centres[entry, :k]
            clusters, again = (torch.cdist(view, c).min(1).indices for c in (centres, repeat.centres[entry, :k]))
            stability = float(recurrence(clusters, again, k).min())
            if stability < settings.min_stability:
                continue
            polished = whole.with_clusters(discriminant.polish(clusters, k), k)
            if polished and not is_product(means := cluster_means(latent, polished.clusters, k)):
                separated = dips_between(view[checked], clusters[checked], centres)
                yield replace(polished, tightness=tightness, stability=stability, separated=separated), means
