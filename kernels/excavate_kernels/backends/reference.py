"""The primitives in plain torch: the definition that every other back end is tested against.

Shapes: ``S`` point sets of ``N`` rows and ``D`` features, ``R`` problems on each, ``K`` centres.
"""

from abc import ABC, abstractmethod
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from ..points import PointSets

_BLOCK_VALUES = 1 << 23  # the largest temporary, which keeps memory linear in N


def row_blocks(rows: int, values_per_row: int) -> Iterator[slice]:
    step = max(1, _BLOCK_VALUES // values_per_row)
    return (slice(start, start + step) for start in range(0, rows, step))


def _distances(a: Tensor, b: Tensor) -> Tensor:
    # Differences, because the product form loses small distances.
    return torch.cdist(a, b, compute_mode="donot_use_mm_for_euclid_dist")


def score_rounding(D: int, dtype: torch.dtype) -> float:
    """Rounding moves a squared distance d² that comes from products by less than this share of |x|² + d².

    It grows with ``D`` because, after one large product, all the small ones can be rounded the same way.
    """
    return (6 + D / 4) * torch.finfo(dtype).eps


def _nearest_labels(points: PointSets, centres: Tensor, k: Tensor) -> Tensor:
    """The labels of ``Backend.nearest``. Those of padding rows and skipped problems are arbitrary."""
    S, R, K, D = centres.shape
    unused = torch.arange(K, device=k.device) >= k[..., None]
    offsets = (centres.square().sum(-1) / 2).masked_fill(unused, torch.inf).view(S, 1, R * K)
    labels = []
    for rows in row_blocks(points.x.shape[1], S * R * max(K, D)):
        x = points.centred[:, rows]
        # A score is (|x - c|² - |x|²) / 2. It decides, unless several are within rounding of the lowest.
        scores = torch.baddbmm(offsets, x, centres.view(S, R * K, D).mT, alpha=-1).view(S, -1, R, K)
        lowest, label = scores.min(-1)
        norms = x.square().sum(-1, keepdim=True)
        limit = lowest + score_rounding(D, x.dtype) * (norms + (norms + 2 * lowest).clamp(min=0))
        contenders = scores <= limit[..., None]
        doubtful = (contenders.count_nonzero(-1) > 1) & limit.isfinite() & points.present[:, rows, None]
        s, n, r = doubtful.nonzero(as_tuple=True)
        if len(s):
            label[s, n, r] = _nearest_contender(x[s, n], centres.flatten(0, 1), s * R + r, contenders[s, n, r])
        labels.append(label.mT.int())
    return torch.cat(labels, 2)


def _nearest_contender(x: Tensor, centres: Tensor, problems: Tensor, contenders: Tensor) -> Tensor:
    """For rows ``[M, D]``, the nearest of the ``contenders`` ``[M, K]`` among their problems' centres ``[P, K, D]``."""
    counts = contenders.count_nonzero(1)
    in_turn = (~contenders).byte().argsort(dim=1, stable=True)
    leaders = in_turn[:, 0]
    for turn in range(1, int(counts.max())):
        challengers = in_turn[:, turn]
        a = centres[problems, leaders]
        b = centres[problems, challengers]
        # |x - b|² - |x - a|², in a form that keeps its digits however far x is from zero or from both.
        extra = ((a - b) * ((x - a) + (x - b))).sum(1)
        leaders = challengers.where((extra < 0) & (turn < counts), leaders)
    return leaders


def contributions(rows: Tensor, weights: Tensor) -> Tensor:
    """What rows ``[..., D]`` add to a cluster's sums: weighted features, weight, membership."""
    weights = weights[..., None]
    return torch.cat([rows * weights, weights, (weights > 0).to(rows.dtype)], -1)


def move_to_means(centres: Tensor, k: Tensor, sums: Tensor) -> tuple[Tensor, Tensor]:
    """Move each centre that has members to their mean. Returns as ``lloyd_step`` does."""
    in_use = torch.arange(centres.shape[-2], device=k.device) < k[..., None]
    empty = sums[..., -1] == 0
    means = (sums[..., :-2] / sums[..., -2:-1]).to(centres.dtype)
    moved = torch.where((in_use & ~empty)[..., None], means, centres)
    shifts = (moved - centres).square().sum((-2, -1))
    centres.copy_(moved)
    return shifts, (in_use & empty).any(-1)


class Backend:
    name = "torch"

    def nearest(self, points: PointSets, centres: Tensor, k: Tensor) -> tuple[Tensor, Tensor]:
        """Each row's nearest centre (int32) and squared distance to it, both ``[S, R, N]``.

        ``centres`` is ``[S, R, K, D]`` and problem ``(s, r)`` uses the first ``k[s, r]`` of them. Ties
        go to the lower index. Padding rows, and problems with ``k = 0``, get 0 for both.
        """
        S, R, _, D = centres.shape
        labels = _nearest_labels(points, centres, k)
        distances = []
        for rows in row_blocks(labels.shape[2], S * R * D):
            own = centres.gather(2, labels[..., rows, None].long().expand(-1, -1, -1, D))
            distances.append((points.centred[:, None, rows] - own).square().sum(-1))
        wanted = points.present[:, None] & (k > 0)[..., None]
        return labels * wanted, torch.cat(distances, 2) * wanted

    def lloyd_memory(self, points: PointSets, centres: Tensor) -> Any:
        """Whatever ``lloyd_step`` wants to keep from one step to the next."""
        return None

    def lloyd_step(
        self, points: PointSets, centres: Tensor, k: Tensor, labels: Tensor, sums: Tensor, memory: Any
    ) -> tuple[Tensor, Tensor]:
        """Reassign the rows and move the centres, updating ``centres``, ``labels`` and ``sums`` in place.

        ``sums`` is ``[S, R, K, D + 2]`` and always totals the ``contributions`` of the rows under
        ``labels`` (-1 and 0 at the start), so a back end may touch only the rows that change cluster.
        Between steps, the caller changes only the problems that had an empty cluster.

        Returns:
            The squared distance that each problem's centres moved, and whether it has an empty
            cluster, both ``[S, R]``.
        """
        running = (k > 0)[..., None]
        found = _nearest_labels(points, centres, k)
        labels.copy_(torch.where(running & points.present[:, None], found, labels))
        S, R, K, width = sums.shape
        clusters = torch.arange(K, device=k.device)[:, None]
        totals = torch.zeros_like(sums)
        for rows in row_blocks(labels.shape[2], S * max(R * K, width)):
            members = (labels[:, :, None, rows] == clusters).flatten(1, 2).to(sums.dtype)
            added = contributions(points.centred[:, rows].to(sums.dtype), points.row_weights[:, rows])
            totals += (members @ added).view_as(sums)
        sums.copy_(totals)
        return move_to_means(centres, k, sums)

    def squared_distances(self, points: PointSets, centres: Tensor) -> Tensor:
        """From centres ``[S, K, D]`` to every row, ``[S, K, N]``."""
        S, N, _ = points.x.shape
        out = centres.new_empty(S, centres.shape[1], N)
        for rows in row_blocks(N, centres.numel()):
            out[..., rows] = (centres[:, :, None] - points.centred[:, None, rows]).square().sum(-1)
        return out

    def seeding_memory(self, points: PointSets, restarts: int, candidates: int) -> Any:
        """What ``seed_step`` keeps from step to step, if it will meet this many candidates in each restart."""
        return points.x.new_full((len(points.x), restarts, points.x.shape[1]), torch.inf)

    def seed_step(self, points: PointSets, candidates: Tensor, uniforms: Tensor, memory: Any) -> tuple[Tensor, Tensor]:
        """Add a seed to each restart, and draw the candidates for the next.

        A row's potential is its weight times its squared distance from the nearest seed.

        Returns:
            The one of rows ``candidates`` ``[S, R, M]`` that leaves the least total potential, ``[S, R]``,
            and for each of ``uniforms`` ``[S, R, draws]`` a row drawn in proportion to its potential.
        """
        closest = memory
        if candidates.shape[2] > 1:
            candidates = candidates.gather(2, self.seed_potentials(points, candidates, closest).argmin(2, keepdim=True))
        seeds = candidates[..., 0]
        torch.minimum(closest, self.squared_distances(points, points.take(seeds)), out=closest)
        return seeds, draw_rows(points, closest * points.row_weights[:, None], uniforms)

    def seed_potentials(self, points: PointSets, rows: Tensor, closest: Tensor) -> Tensor:
        """Part of ``seed_step``: the total potential if each of ``rows`` ``[S, R, M]`` were added as a seed."""
        weights = points.row_weights[:, None]
        return torch.stack(
            [
                (closest.minimum(self.squared_distances(points, points.take(trial))) * weights).sum(-1)
                for trial in rows.unbind(-1)
            ],
            -1,
        )

    def distance_sums(self, points: PointSets, labels: Tensor, K: int) -> Tensor:
        """Each row's total distance to each cluster of labellings ``[S, R, N]``, as ``[S, R, K, N]``."""
        S, R, N = labels.shape
        clusters = torch.arange(K, device=labels.device)[:, None]
        members = (labels[:, :, None] == clusters) & points.present[:, None, None]
        members = members.flatten(1, 2).to(points.x.dtype)
        sums = torch.empty_like(members)
        for rows in row_blocks(N, S * N):
            sums[..., rows] = members @ _distances(points.x, points.x[:, rows])
        return sums.view(S, R, K, N)

    def rank(self, x: Tensor, centres: Tensor, top: int) -> tuple[Tensor, bool]:
        """The ``top`` rows of ``x`` nearest each centre, ties to the lower, and whether all distances are finite."""
        # An origin of zero: centring would round the values, and break ties that are exact.
        points = PointSets.about(x, x.new_zeros(1, x.shape[1]))
        distances = self.squared_distances(points, centres[None])[0]
        return distances.argsort(dim=1, stable=True)[:, :top].contiguous(), bool(distances.amax().isfinite())

    def pack_labels(self, labels: Tensor) -> tuple[Tensor, bool]:
        """Labels ``[N, C]`` in the form that ``count_pairs`` takes, and whether any is not 0, 1 or NaN.

        The form has ``2 C`` columns: where each label is on, then where each is known.
        """
        on, known = labels == 1, ~labels.isnan()
        return torch.cat([on, known], 1), bool((known & ~on & (labels != 0)).any())

    def count_pairs(self, a: Tensor, b: Tensor, N: int) -> Tensor:
        """How many of ``N`` rows are marked in both of each pair of packed columns, int64."""
        blocks = row_blocks(N, a.shape[1] + b.shape[1])  # each count is below 2^24, so exact in float32
        counts = torch.zeros(a.shape[1], b.shape[1], dtype=torch.int64, device=a.device)
        for rows in blocks:
            counts += (a[rows].T.float() @ b[rows].float()).long()
        return counts


class WholeFits(ABC):
    """A back end that runs one whole problem at a time in place of our loops."""

    @abstractmethod
    def is_accurate_on(self, points: PointSets) -> bool:
        """Whether its whole fits can be trusted on these rows. If not, our loops run on its primitives."""

    @abstractmethod
    def fit_centres(
        self, x: Tensor, weights: Tensor | None, start: Tensor, *, max_iter: int, tolerance: float
    ) -> tuple[Tensor, int]:
        """Run K-Means on ``x`` from centres ``start``. Returns the centres and the iterations taken."""

    @abstractmethod
    def silhouettes(self, x: Tensor, labels: Tensor) -> Tensor:
        """The silhouette of each row, for labels that number their clusters from 0 with no gaps."""


def draw_rows(points: PointSets, mass: Tensor, uniforms: Tensor) -> Tensor:
    """Turn ``uniforms`` ``[S, R, M]`` into rows drawn in proportion to ``mass`` ``[S, R, N]``."""
    cumulative = mass.cumsum(-1, dtype=uniforms.dtype)
    drawn = torch.searchsorted(cumulative, uniforms * cumulative[..., -1:], right=True)
    return drawn.minimum(points.sizes[:, None, None] - 1)
