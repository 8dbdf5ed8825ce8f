"""Tests on the shape of a clustering."""

import torch
from torch import Tensor
from torch.nn import functional

from .views import covariance, whitener


def cluster_means(rows: Tensor, clusters: Tensor, k: int) -> Tensor:
    members = functional.one_hot(clusters, k).float()
    return members.T @ rows / members.sum(0).clamp(min=1)[:, None]


def recurrence(clusters: Tensor, repeat: Tensor, k: int) -> Tensor:
    """Each cluster's overlap (Dice) with its best match in another clustering of the same rows, ``[k]``."""
    shared = (clusters.long() * k + repeat).bincount(minlength=k * k).view(k, k)
    return (2 * shared / (shared.sum(1, keepdim=True) + shared.sum(0)).clamp(min=1)).amax(1)


def dips_between(view: Tensor, clusters: Tensor, centres: Tensor) -> bool:
    """Whether, on the line through any two centres, clearly fewer of their rows lie midway than at either.

    A silhouette is also high for a skewed or flat cloud, but no cloud with one mode has such a dip.
    """
    offsets = view - centres[clusters]
    along = offsets @ centres.T - (offsets * centres[clusters]).sum(1, keepdim=True)
    position = along / torch.cdist(centres, centres).square()[clusters].clamp(min=1e-20)  # 1 at the other centre
    members = functional.one_hot(clusters, len(centres)).T.float()
    at_centre = members @ (position.abs() < 1 / 6).float()
    midway = members @ ((position - 0.5).abs() < 1 / 6).float()
    peak, valley = at_centre.minimum(at_centre.T), midway + midway.T
    dips = (valley < peak / 2) & (peak - valley > 2.5 * (peak + valley).sqrt())
    return bool(dips.fill_diagonal_(True).all())


class Exclusivity:
    """How much more a set varies along the line between two of its clusters than the other rows do.

    It is about 1 where the same direction also divides the other side of the parent. That
    difference cuts across the parent, and is left for the root set to find once, whole.
    """

    def __init__(self, inside: Tensor, outside: Tensor) -> None:
        ours, theirs = covariance(inside), covariance(outside)
        ridge = 0.1 * (ours + theirs).diagonal().mean() / 2
        self.whiteners = whitener(theirs, ridge), whitener(ours, ridge)

    def of_pairs(self, means: Tensor) -> Tensor:
        against_outside, against_inside = (torch.pdist(means @ whiten) for whiten in self.whiteners)
        return (against_outside / against_inside.clamp(min=1e-12)).square()


class Axis:
    """The line from a concept's off rows to its on rows.

    If the concept is a threshold on a scale ("big"), the scale's other steps lie on that line too, on both sides.
    """

    def __init__(self, latent: Tensor, on: Tensor) -> None:
        means = cluster_means(latent, on.long(), 2)
        self.direction = functional.normalize(means[1] - means[0], dim=0)
        within = covariance(latent - means[on.long()])
        whiten = whitener(within, 0.03 * within.diagonal().mean())
        # Reads the position on the line with the least noise from other factors.
        self.reading = functional.normalize(whiten @ (whiten.T @ self.direction), dim=0)

    def holds(self, means: Tensor) -> bool:
        """Whether these cluster centres differ along the line and in little else."""
        offsets = means - means.mean(0)
        return bool((offsets @ self.direction).square().sum() > 0.6 * offsets.square().sum())


def alike_but_for_means(rows: Tensor, clusters: Tensor) -> bool:
    """Whether two clusters have the same shape, as they do on either side of an independent factor."""
    first, second = (covariance(rows[clusters == j]) for j in (0, 1))
    total = first + second
    return bool((first - second).norm() < 0.3 * total.norm())


def same_in_every_cell(rows: Tensor, clusters: Tensor, cells: Tensor, share: float) -> bool:
    """Whether this share of the clusters' differences is the same within each cell, as those of one factor are."""

    def between(groups: Tensor) -> tuple[float, int]:
        numbers, groups, sizes = groups.unique(return_inverse=True, return_counts=True)
        sums = rows.new_zeros(len(numbers), rows.shape[1]).index_add_(0, groups, rows)
        return float((sums.square().sum(1) / sizes).sum()), len(numbers)

    (overall, _), (by_cell, n_cells), (by_both, n_both) = map(between, (clusters, cells, cells * len(rows) + clusters))
    noise = (float(rows.square().sum()) - by_both) / max(len(rows) - n_both, 1)
    return overall > share * (by_both - by_cell - noise * (n_both - n_cells))


def is_product(means: Tensor) -> bool:
    """Whether four of the clusters form a parallelogram, as the combinations of two factors do."""
    k = len(means)
    steps = (means[:, None] - means).flatten(0, 1)
    lengths = steps.norm(dim=1)
    parallel = torch.cdist(steps, steps) < 0.25 * lengths.minimum(lengths[:, None])
    # Steps a→b and c→d, with c off the line through a and b: even steps along one scale are one factor.
    directions = functional.normalize(steps, dim=1).view(k, k, -1)
    sideways = (directions @ directions.mT).abs() < 0.8
    distinct = lengths.view(k, 1, k) > 0
    return bool((parallel.view(k, k, k, k).any(3) & sideways & distinct).any())
