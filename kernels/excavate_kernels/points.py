"""A batch of point sets, as every distance primitive takes it."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import torch
from torch import Tensor

from .shards import current_shards

_SEEDING_ROWS = 100_000


@dataclass(frozen=True)
class PointSets:
    """``S`` sets, padded with zeros to ``N`` rows of ``D`` features.

    Centres are held relative to ``origin``, so that a constant shift costs no precision.
    """

    x: Tensor  # [S, N, D], contiguous
    sizes: Tensor  # [S], int64
    origin: Tensor  # [S, D]
    weights: Tensor | None = None  # [S, N]

    @classmethod
    def of(cls, sets: Sequence[Tensor], weights: Tensor | None = None) -> PointSets:
        """Batch matrices of one dtype and device, each with its mean as origin. One is not copied."""
        if len(sets) == 1:
            origin, shards = _column_means(sets[0][None]), current_shards()
            if shards.size > 1:
                origin = shards.total(origin * (len(sets[0]) / shards.count(len(sets[0]))))
            return cls.about(sets[0], origin, weights)
        x = sets[0].new_zeros(len(sets), max(map(len, sets)), max(s.shape[1] for s in sets))
        for padded, rows in zip(x, sets, strict=True):
            padded[: len(rows), : rows.shape[1]] = rows
        sizes = torch.tensor([len(s) for s in sets], device=x.device)
        return cls(x, sizes, _column_means(x) * x.shape[1] / sizes[:, None], weights)

    @classmethod
    def about(cls, x: Tensor, origin: Tensor, weights: Tensor | None = None) -> PointSets:
        """One set, with an origin ``[1, D]`` of the caller's choice."""
        return cls(x[None], torch.full((1,), x.shape[0], device=x.device), origin, weights)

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


def _column_means(x: Tensor) -> Tensor:
    # torch sums narrow columns one value at a time, so fold 64 rows into one wide row first.
    S, N, D = x.shape
    if N < 4096 or D >= 128:
        return x.mean(1)
    whole = N - N % 64
    return (x[:, :whole].reshape(S, -1, 64 * D).sum(1).view(S, 64, D).sum(1) + x[:, whole:].sum(1)) / N
