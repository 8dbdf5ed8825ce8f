"""Changes to partitions that are already chosen."""

from collections.abc import Sequence

import torch
from torch import Tensor

from .candidates import Partition
from .description import cells_of, label_probabilities
from .discriminant import Discriminant

_TEMPERATURES = (1, 2, 4, 8, 16, 32)


def log_odds(partition: Partition, latent: Tensor, of: Tensor) -> Tensor:
    """Each cluster's log-odds ``[N, k]`` for the rows ``of``, learned on the partition's rows of ``latent``."""
    return Discriminant(latent[partition.set.rows]).log_odds(partition.clusters, partition.k, of)


def without_each_cluster(partition: Partition, latent: Tensor) -> list[Partition]:
    """The partition with one cluster dissolved into the others, for each cluster in turn."""
    discriminant, k = Discriminant(latent[partition.set.rows]), partition.k
    odds = discriminant.log_odds(partition.clusters, k)
    rest = (torch.cat([odds[:, :j], odds[:, j + 1 :]], 1).argmax(1) for j in range(k))
    smaller = (partition.with_clusters(discriminant.polish(clusters, k - 1), k - 1) for clusters in rest)
    return [each for each in smaller if each]


def _relabelled(partition: Partition, clusters: Tensor) -> Partition:
    return partition.with_clusters(clusters[partition.set.rows], partition.k) or partition


def reconcile(partitions: Sequence[Partition], context: Sequence[Tensor], latent: Tensor, y: Tensor) -> list[Partition]:
    """Move a row to another cluster where its task label makes that the likelier one.

    Each row may change one partition. How far the latent is believed over the label is set by
    the temperature at which the labels are most probable, so noisy labels move few rows.
    """
    partitions = list(partitions)
    odds = [log_odds(partition, latent, latent) for partition in partitions]
    partitions = [_relabelled(p, each.argmax(1)) for p, each in zip(partitions, odds, strict=True)]
    doubts, fits = ([], [])  # for each way to change a row: its log-odds against staying, and its label's chance
    for partition, each in zip(partitions, odds, strict=True):
        cells = cells_of([*context, *(p.labels for p in partitions if p is not partition)], y)
        states = torch.arange(1, partition.k + 1, device=y.device)[:, None].expand(-1, len(y))
        fits.append(label_probabilities(cells, y, partition.labels[None], states))
        own = each.T.gather(0, (partition.labels[None] - 1).clamp(min=0))
        doubts.append((each.T - own).masked_fill((states == partition.labels) | ~partition.set.inside, -torch.inf))
    everything = cells_of([*context, *(p.labels for p in partitions)], y)
    zeros = torch.zeros_like(y)[None]
    doubt = torch.cat([zeros.float(), *doubts])
    fit = torch.cat([label_probabilities(everything, y, zeros, zeros), *fits]).log()
    posteriors = (((doubt / temperature).log_softmax(0) + fit) for temperature in _TEMPERATURES)
    change = max(posteriors, key=lambda posterior: float(posterior.logsumexp(0).sum())).max(0).indices - 1

    reconciled = []
    for partition in partitions:
        mine = (change >= 0) & (change < partition.k)
        reconciled.append(_relabelled(partition, change.where(mine, partition.labels - 1)))
        change = change - partition.k
    return reconciled
