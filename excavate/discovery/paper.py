"""The published rule: Figures 4 and 5 of Hill, Espinosa Zarlenga and Jamnik (2024), less the training."""

import math
from collections.abc import Iterator
from dataclasses import replace

import torch
from torch import Tensor

from excavate_kernels import Sweep, agreement_matrix, kmeans_sweep, rank_by_distance
from excavate_kernels.shards import ALONE, Shards

from ..seeding import draw_seed
from .geometry import recurrence
from .result import Origin
from .sets import EmbeddingSet, embedding_sets
from .settings import PaperSettings


def proposals(
    embeddings: Tensor, probabilities: Tensor, labels: Tensor, settings: PaperSettings, shards: Shards = ALONE
) -> Iterator[tuple[Tensor, Origin] | None]:
    """New concept labels ``[N]`` from each set in turn, best silhouette first (Figure 4, lines 1 to 7).

    Yields ``None`` for a set that gives only duplicates of the existing ``labels`` ``[N, C]``.
    """
    ranked = []
    for rows in embedding_sets(probabilities, settings.min_set_size):
        assert rows.concept is not None
        vectors = embeddings[rows.rows, rows.concept]
        ranked.append((rows, vectors, _cluster(vectors, settings, shards, silhouette=True)))
    for rows, vectors, first in sorted(ranked, key=lambda entry: -float(entry[2].silhouette)):
        yield _label(rows, vectors, first.labels[0], labels, settings, shards)


def _cluster(vectors: Tensor, settings: PaperSettings, shards: Shards, *, silhouette: bool) -> Sweep:
    sample, seed = None if silhouette else 0, draw_seed(vectors.device)
    with shards.rows():
        (fit,) = kmeans_sweep(
            [shards.own(vectors)], [settings.clusters], n_init=settings.n_init, silhouette_rows=sample, seed=seed
        )
    return replace(fit, labels=shards.gathered(fit.labels[0])[None])


def _agreement(a: Tensor, b: Tensor, shards: Shards) -> Tensor:
    with shards.rows():
        return torch.as_tensor(agreement_matrix(shards.own(a), shards.own(b), "raw").max())


def _label(
    rows: EmbeddingSet, vectors: Tensor, earlier: Tensor, existing: Tensor, settings: PaperSettings, shards: Shards
) -> tuple[Tensor, Origin] | None:
    """Figure 5."""
    for _ in range(settings.retries):
        fit = _cluster(vectors, settings, shards, silhouette=False)
        largest = fit.labels[0].bincount().argmax()
        labels = shards.of_first(
            labels_around(rows, vectors, fit.labels[0] == largest, fit.centres[0, largest], settings)
        )
        if _agreement(labels[:, None], existing, shards) < settings.label_agreement:
            stability = float(recurrence(fit.labels[0], earlier, settings.clusters)[largest])
            return labels, Origin(rows.concept, rows.side, stability)
    return None


def labels_around(
    rows: EmbeddingSet, vectors: Tensor, members: Tensor, centre: Tensor, settings: PaperSettings
) -> Tensor:
    """On for a cluster's ``members``, off for the rows farthest from it, unsure between (lines 4 to 15)."""
    size, on = len(vectors), int(members.sum())
    off = size - on - math.floor(size * settings.unsure_share)
    if off < size * settings.min_off_share:
        off = min(math.floor(size * settings.min_off_share), size - on)
    order = rank_by_distance(vectors, centre[None])[0]
    others = order[~members[order]]
    labels = vectors.new_full(rows.inside.shape, 0.0 if settings.subconcepts else torch.nan)
    labels[rows.rows] = torch.where(members, 1.0, torch.nan)
    labels[rows.rows[others[len(others) - off :]]] = 0
    return labels


def is_new(probabilities: Tensor, settings: PaperSettings, shards: Shards = ALONE) -> bool:
    """Whether a retrained model's last concept differs from all its others (Figure 4, lines 10 to 12)."""
    on = (probabilities >= 0.5).float()
    return bool(_agreement(on[:, -1:], on[:, :-1], shards) < settings.prediction_agreement)
