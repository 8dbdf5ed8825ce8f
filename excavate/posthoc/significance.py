"""One test of a concept's effect, from which its p-value, its interval and its verdict all follow."""

import math
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

TESTS = ("permutation", "t-test")
_FIRST_DRAWS, _MOST_DRAWS, _ENOUGH_AS_LARGE = 1000, 20_000, 10
_KNOTS = 120
_TIE = 1e-7  # statistics this close are equal but for rounding


@dataclass(frozen=True)
class Sample:
    """Rows of a store. Those with the same unit, such as the segments of one image, are not independent."""

    rows: list[int]
    units: list[int]

    def sums(self, values: Tensor) -> tuple[Tensor, Tensor]:
        """Each unit's sum ``[U, ...]`` of ``values`` ``[all rows, ...]``, and its number of rows ``[U]``."""
        numbers = {unit: number for number, unit in enumerate(dict.fromkeys(self.units))}
        units = torch.tensor([numbers[unit] for unit in self.units])
        counts = units.bincount()
        own = values[self.rows].double()
        return own.new_zeros(len(counts), *own.shape[1:]).index_add_(0, units, own), counts.double()


@dataclass(frozen=True)
class Null:
    """How often a random set's statistic is as large as each of some sizes."""

    sizes: np.ndarray  # rising
    log_tails: np.ndarray  # falling

    def p_value(self, size: float) -> float:
        return math.exp(np.interp(size, self.sizes, self.log_tails))

    def critical_size(self, level: float) -> float:
        """Where the p-value falls to ``level``."""
        return float(np.interp(-math.log(level), -self.log_tails, self.sizes, right=math.inf))


@dataclass(frozen=True)
class Estimate:
    """A gap between a concept and its negatives, in standard deviations of the negatives."""

    effect: float
    error: float  # the gap's standard error
    n_negatives: int  # independent ones, from which that standard deviation comes
    null: Null

    @property
    def p_value(self) -> float:
        return self.null.p_value(abs(self.effect) / self.error if self.effect else 0)

    def interval(self, level: float) -> tuple[float, float]:
        """The effects that the test would not reject at ``level``. It holds 0 just where the p-value is above that.

        They solve (effect − e)² ≤ q² (error² + e² / 2n), whose last term is the doubt about the unit.
        """
        if not self.error:
            return self.effect, self.effect
        size, q = abs(self.effect), self.null.critical_size(level)
        stretch = q**2 / (2 * self.n_negatives)
        if math.isinf(q * self.error) or (stretch >= 1 and size < q * self.error):
            return -math.inf, math.inf
        discriminant = size**2 * stretch + (1 - stretch) * (q * self.error) ** 2
        root = size + math.sqrt(max(discriminant, 0))
        near = (size**2 - (q * self.error) ** 2) / root
        far = root / (1 - stretch) if stretch < 1 else math.inf
        return (near, far) if self.effect >= 0 else (-far, -near)


def _moments(sums: Tensor, counts: Tensor) -> Tensor:
    """``[U, 5, M]``: what adds up over units to give a mean and its variance."""
    # Neither depends on the scale of the counts. At a mean of 1, units of both sides can be exchanged.
    sums, counts = sums / counts.mean(), (counts / counts.mean())[:, None].expand_as(sums)
    return torch.stack([sums, counts, sums.square(), sums * counts, counts.square()], 1)


def _mean_and_variance(totals: Tensor, n_units: int) -> tuple[Tensor, Tensor]:
    """A mean over rows, and its variance with units as the independent draws. ``totals`` is ``[..., 5, M]``."""
    sums, counts, squares, products, square_counts = totals.unbind(-2)
    mean = sums / counts
    residual = (squares - 2 * mean * products + mean.square() * square_counts).clamp(min=0)
    return mean, residual / counts.square() * n_units / max(n_units - 1, 1)


def _gap_and_variance(first: Tensor, second: Tensor, sizes: tuple[int, int]) -> tuple[Tensor, Tensor]:
    """Welch's, which stays calibrated where a concept only varies more or less than the others."""
    mean, variance = _mean_and_variance(first, sizes[0])
    other_mean, other_variance = _mean_and_variance(second, sizes[1])
    gap = mean - other_mean
    return gap, (variance + other_variance).maximum(1e-12 * gap.square())


def _size(gap: Tensor, variance: Tensor) -> Tensor:
    return gap.abs() / variance.sqrt().clamp(min=1e-100)


def spread(values: Tensor, inside: Sample, outside: Sample) -> tuple[Tensor, Tensor]:
    """The gap ``[M]`` between the means of ``values`` ``[all rows, M]``, and the unit that it is given in."""
    own, others = values[inside.rows].double(), values[outside.rows].double()
    gap = own.mean(0) - others.mean(0)
    # Where the negatives are all alike, the unit is a small share of how much all rows differ.
    return gap, others.std(0).maximum(1e-6 * values.double().std(0)).clamp(min=1e-30)


def _variance_over_inputs(by_fold: Tensor, n_folds: Tensor, inside: Sample, outside: Sample) -> Tensor:
    """What the choice of inputs adds to the variance of the gap ``[M]``.

    Args:
        by_fold: ``[all rows, M, folds]``: how each push changes if the gradient is that of one fold of the inputs.
    """
    from scipy.special import stdtrit

    own, others = (_moments(*each.sums(by_fold.flatten(1))) for each in (inside, outside))
    gaps, from_examples = _gap_and_variance(own.sum(0), others.sum(0), (len(own), len(others)))
    # The folds' gaps differ by the examples' own scatter too, which is counted already.
    excess = (gaps.square() - from_examples).view(by_fold.shape[1:]).sum(1).clamp(min=0)
    freedom = (n_folds - 1).clamp(min=1)
    for_few_folds = torch.as_tensor(stdtrit(freedom.numpy(), 0.975) / 1.96) ** 2
    return excess / (n_folds * freedom) * for_few_folds


def _permuted_sizes(moments: Tensor, n: int, observed: Tensor, smallest: float) -> np.ndarray:
    """The statistic ``[draws, M]`` of random sets of ``n`` units, sorted.

    More are drawn until a p-value of ``smallest`` could be reached or plainly is not.
    """
    N, total = len(moments), moments.sum(0)
    most = min(_MOST_DRAWS, _ENOUGH_AS_LARGE / smallest, 20_000_000 / len(observed))
    shuffles = max(1, min(-(-_FIRST_DRAWS // (N // n)), 4_000_000 // N))
    batches: list[Tensor] = []
    as_large, draws = torch.zeros_like(observed), 0
    while draws < _FIRST_DRAWS or (draws < most and as_large.min() < _ENOUGH_AS_LARGE):
        sets = torch.rand(shuffles, N).argsort(1)[:, : N // n * n].reshape(-1, n)  # one shuffle deals several
        dealt = functional.embedding_bag(sets, moments.flatten(1), mode="sum").view(len(sets), *total.shape)
        batches.append(_size(*_gap_and_variance(dealt, total - dealt, (n, N - n))))
        as_large += (batches[-1] >= observed).sum(0)
        draws += len(sets)
    return np.sort(torch.cat(batches).numpy(), 0)


def _nulls(drawn: np.ndarray, n: int, N: int) -> list[Null]:
    """Past the largest few draws, each goes on in the shape of Student's t, down to the chance of a single split."""
    from scipy.special import stdtrit

    draws = len(drawn)
    ranks = draws - np.unique(np.geomspace(_ENOUGH_AS_LARGE, draws, _KNOTS).astype(int))
    log_floor = max(math.lgamma(n + 1) + math.lgamma(N - n + 1) - math.lgamma(N + 1), math.log(1e-30))
    nulls = []
    for column in np.ascontiguousarray(drawn.T):
        sizes = np.unique(column[ranks])
        sizes = sizes[sizes > 0]
        # Where few splits differ, many draws tie for the largest, and the tail drops just past them.
        sizes = np.r_[sizes, sizes[-1:] * (1 + 10 * _TIE)]
        as_large = (draws - np.searchsorted(column, sizes * (1 - _TIE))).clip(min=_ENOUGH_AS_LARGE)
        log_tails = np.log((as_large + 1) / (draws + 1)).clip(min=log_floor)
        falls = np.diff(log_tails, prepend=0) < 0
        sizes, log_tails = np.r_[0, sizes[falls] * (1 + _TIE)], np.r_[0, log_tails[falls]]
        if len(sizes) > 1 and log_tails[-1] > log_floor:
            further = np.linspace(log_tails[-1], log_floor, 40)
            quantiles = -stdtrit(max(n - 1, 1), np.exp(further) / 2)
            sizes = np.r_[sizes, sizes[-1] * quantiles[1:] / quantiles[0]]
            log_tails = np.r_[log_tails, further[1:]]
        nulls.append(Null(sizes, log_tails))
    return nulls


def estimates(
    pushes: Tensor, by_fold: Tensor, n_folds: Tensor, inside: Sample, outside: Sample, smallest: float
) -> list[Estimate]:
    """A studentised permutation test of each column of ``pushes`` ``[all rows, M]``.

    Null sets are drawn from the concept's units and the negatives' together, so a concept that is no different
    from them is exactly one of those sets. ``smallest`` is the lowest p-value that could matter.
    """
    own, others = (_moments(*each.sums(pushes)) for each in (inside, outside))
    sizes = len(own), len(others)
    _, variance = _gap_and_variance(own.sum(0), others.sum(0), sizes)
    variance = variance + _variance_over_inputs(by_fold, n_folds, inside, outside)
    variance = variance.maximum(1e-18 * pushes.var(0))  # a gap within rounding is none
    if min(sizes) < 2:
        variance = torch.full_like(variance, math.inf)
    gap, unit = spread(pushes, inside, outside)
    drawn = _permuted_sizes(torch.cat([own, others]), min(sizes), _size(gap, variance), smallest)
    effects, errors = (gap / unit).tolist(), (variance.sqrt() / unit).tolist()
    nulls = _nulls(drawn, min(sizes), sum(sizes))
    return [
        Estimate(effect, error, len(others), null) for effect, error, null in zip(effects, errors, nulls, strict=True)
    ]


def t_test_p(scores: Tensor) -> float:
    """The paper's test: the runs' scores against 0.5. They share their concept examples, so it is not calibrated."""
    from scipy.special import stdtr

    gap, error = abs(float(scores.mean()) - 0.5), float(scores.std()) / math.sqrt(len(scores))
    return 2 * float(stdtr(len(scores) - 1, -gap / error)) if error else float(gap == 0)


def holm(p_values: list[float]) -> list[float]:
    """Corrected so that the chance of any false positive among them is bounded."""
    p = np.array(p_values)
    order = p.argsort(kind="stable")
    p[order] = np.maximum.accumulate(p[order] * np.arange(len(p), 0, -1)).clip(max=1)
    return list(p.tolist())


def holm_level(p_values: list[float], alpha: float) -> float:
    """The level at which Holm's procedure stops: the significant p-values are those at or below it."""
    return alpha / max(sum(each > alpha for each in holm(p_values)), 1)
