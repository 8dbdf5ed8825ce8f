"""Whether a concept's effect could be that of a random set."""

import math

import numpy as np
import torch
from torch import Tensor

TESTS = ("permutation", "t-test")
_FIRST_DRAWS, _MOST_DRAWS, _ENOUGH_AS_LARGE = 1000, 200_000, 10


def permutation_p(own: Tensor, others: Tensor, smallest: float) -> Tensor:
    """Two-sided p-values ``[M]`` for the gaps between the means of ``own`` ``[n, M]`` and ``others`` ``[N, M]``.

    Null sets of size n are drawn from both together, so a concept that is no different from the
    others is exactly one of them. More are drawn until ``smallest`` could be reached or plainly is not.
    """
    values = torch.cat([own, others]).cpu().double()
    values -= values.mean(0)
    n, N, all_squares = len(own), len(values), values.square().sum(0)

    def studentised(sums: Tensor, sums_of_squares: Tensor) -> Tensor:
        # Welch's t, which stays calibrated where a concept only varies more or less than the others.
        inside = (sums_of_squares - sums**2 / n) / (n * (n - 1))
        outside = (all_squares - sums_of_squares - sums**2 / (N - n)) / ((N - n) * (N - n - 1))
        return (sums / n + sums / (N - n)).abs() / (inside + outside).clamp(min=1e-300).sqrt()

    observed = studentised(values[:n].sum(0), values[:n].square().sum(0)) * (1 - 1e-9)
    as_large, draws, most = torch.zeros_like(observed), 0, min(_MOST_DRAWS, max(_FIRST_DRAWS, 5 / smallest))
    while draws < _FIRST_DRAWS or (draws < most and as_large.min() < _ENOUGH_AS_LARGE):
        # One shuffle deals several null sets.
        shuffles = max(1, min(-(-_FIRST_DRAWS // (N // n)), 4_000_000 // values.numel()))
        dealt = values[torch.rand(shuffles, N).argsort(1)[:, : N // n * n].reshape(-1, n)]
        as_large += (studentised(dealt.sum(1), dealt.square().sum(1)) >= observed).sum(0)
        draws += len(dealt)
    return (as_large + 1) / (draws + 1)


def t_test_p(scores: Tensor) -> float:
    """The paper's test: the runs' scores against 0.5. They share their concept examples, so it is not calibrated."""
    from scipy.special import stdtr

    gap, error = abs(float(scores.mean()) - 0.5), float(scores.std()) / math.sqrt(len(scores))
    return 2 * float(stdtr(len(scores) - 1, -gap / error)) if error else float(gap == 0)


def margin(variance: float, fewest: int) -> float:
    """Half of a 95 % interval, for an estimate whose smallest sample has ``fewest`` members."""
    from scipy.special import stdtrit

    return float(stdtrit(fewest - 1, 0.975)) * math.sqrt(variance) if fewest > 1 else math.inf


def holm(p_values: list[float]) -> list[float]:
    """Corrected so that the chance of any false positive among them is bounded."""
    p = np.array(p_values)
    order = p.argsort(kind="stable")
    p[order] = np.maximum.accumulate(p[order] * np.arange(len(p), 0, -1)).clip(max=1)
    return list(p.tolist())
