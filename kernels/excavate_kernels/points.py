"""A batch of point sets, as every distance primitive takes it."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import torch
from torch import Tensor

from .shards import ALONE, Shards, current_shards

_SEEDING_ROWS = 100_000
_SAMPLED_ROWS = 64


@dataclass(frozen=True)
class PointSets:
    """``S`` sets, padded with zeros to ``N`` rows of ``D`` features.

    Centres are held relative to ``origin``, so that a constant shift costs no precision. Subtracting it
    from a row must round nothing: see ``exact_origin``.
    """

    x: Tensor  # [S, N, D], contiguous
    sizes: Tensor  # [S], int64
    origin: Tensor  # [S, D]
    weights: Tensor | None = None  # [S, N]

    @classmethod
    def of(cls, sets: Sequence[Tensor], weights: Tensor | None = None) -> PointSets:
        """Batch matrices of one width, dtype and device. One is not copied."""
        if len(sets) == 1:
            return cls.about(sets[0], exact_origin(sets[0].unsqueeze(0), current_shards()), weights)
        x = sets[0].new_zeros(len(sets), max(map(len, sets)), sets[0].shape[1])
        for padded, rows in zip(x, sets, strict=True):
            padded[: len(rows)] = rows
        sizes = torch.tensor([len(rows) for rows in sets], device=x.device)
        present = torch.arange(x.shape[1], device=x.device) < sizes[:, None]
        origin = exact_origin(x.where(present[..., None], x[:, :1]))  # copies of a row do not widen its set's range
        return cls(x, sizes, origin, weights)

    @classmethod
    def about(cls, x: Tensor, origin: Tensor, weights: Tensor | None = None) -> PointSets:
        """One set, with an origin ``[1, D]`` of the caller's choice."""
        return cls(x.unsqueeze(0), torch.full((1,), x.shape[0], device=x.device), origin, weights)

    def for_seeding(self) -> PointSets:
        """Itself or, if its rows are sharded, a sample of every process's. Few enough rows are all taken."""
        shards = current_shards()
        if shards.size == 1:
            return self
        rows = torch.rand(self.x.shape[1], generator=torch.Generator().manual_seed(shards.rank))
        rows = rows < _SEEDING_ROWS / shards.count(len(rows))
        weights = None if self.weights is None else shards.gathered(self.weights[0, rows])[None]
        return PointSets.about(shards.gathered(self.x[0, rows]), self.origin, weights)

    @cached_property
    def present(self) -> Tensor:
        """Which rows are not padding, ``[S, N]``."""
        return torch.arange(self.x.shape[1], device=self.x.device) < self.sizes[:, None]

    @cached_property
    def row_weights(self) -> Tensor:
        """The weight of each row, 0 for padding, ``[S, N]``."""
        return self.present.to(self.x.dtype) if self.weights is None else self.weights

    @cached_property
    def centred(self) -> Tensor:
        return self.x - self.origin[:, None]

    def means(self) -> Tensor:
        """Each set's mean, relative to its origin, ``[S, D]``."""
        shards = current_shards()
        totals = shards.total(_over_rows(torch.sum, self.x))
        return totals.div_(shards.total(self.sizes).unsqueeze(1)).sub_(self.origin)

    @cached_property
    def host_arrays(self) -> tuple[Any, ...]:
        """NumPy views of a batch that lives on the CPU."""
        weights = None if self.weights is None else self.weights.numpy()
        return self.x.numpy(), self.sizes.numpy(), self.origin.numpy(), weights

    def take(self, rows: Tensor) -> Tensor:
        """Rows ``[S, ...]`` of each set, relative to its origin, as ``[S, ..., D]``."""
        S, N, D = self.x.shape
        flat = rows.flatten(1)
        if S > 1:
            flat = flat + torch.arange(0, S * N, N, device=rows.device)[:, None]
        taken = self.x.view(-1, D).index_select(0, flat.flatten()).view(S, -1, D)
        return taken.sub_(self.origin[:, None]).view(*rows.shape, D)


def exact_origin(x: Tensor, shards: Shards = ALONE) -> Tensor:
    """For each set of ``x`` ``[S, N, D]``, a point as near its rows as can be subtracted from them without rounding.

    The mean would not do: one far row drags it away from the others, which then lose their digits to it.
    """
    low, high = _column_ranges(evenly_spaced(x, _SAMPLED_ROWS), shards)
    middle = low.lerp(high, 0.5)
    # Zero is always exact, and for most data it is near enough, which saves two passes over the rows.
    if (torch.linalg.vector_norm(middle, dim=1) <= torch.linalg.vector_norm(high - low, dim=1)).all():
        return middle.zero_()
    return _exact_to_subtract(middle, *_column_ranges(x, shards))


def evenly_spaced(x: Tensor, most: int) -> Tensor:
    """A view of at most this many of the rows of ``x`` ``[..., N, D]``."""
    N = x.shape[-2]
    return x if most >= N else x[..., :: -(-N // most), :]


def _column_ranges(x: Tensor, shards: Shards) -> tuple[Tensor, Tensor]:
    low = _over_rows(torch.amin, x)
    high = _over_rows(torch.amax, x)
    if shards.size == 1:
        return low, high
    return shards.gathered(low).amin(0, keepdim=True), shards.gathered(high).amax(0, keepdim=True)


def _exact_to_subtract(wanted: Tensor, low: Tensor, high: Tensor) -> Tensor:
    """The values nearest ``wanted`` whose difference from any float between ``low`` and ``high`` is a float too.

    That holds if the difference is no larger than the float, and has no digit below the float's last.
    """
    nearest_zero = low.clamp(min=0) + high.clamp(max=0)
    reach = 1.5 * nearest_zero.abs()  # up to 2 would do; the rest is for new rows just outside the range
    origin = wanted.clamp(-reach, reach)
    farthest = high.maximum(-low)
    last_digit = farthest.nextafter(2 * farthest) - farthest
    return (origin - origin.fmod(last_digit)).nan_to_num(0, 0, 0)


def _over_rows(reduce: Callable[[Tensor, int], Tensor], x: Tensor) -> Tensor:
    """``reduce(x, 1)``. torch takes narrow columns one value at a time, so fold 64 rows into one wide row first."""
    S, N, D = x.shape
    if N < 4096 or D >= 128:
        return reduce(x, 1)
    whole = N - N % 64
    folded = reduce(x[:, :whole].reshape(S, -1, 64 * D), 1).view(S, 64, D)
    return reduce(torch.cat([folded, x[:, whole:]], 1), 1)
