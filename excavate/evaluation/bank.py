"""The concept bank: held-out truth that gives discovered concepts a meaning."""

from __future__ import annotations

from dataclasses import dataclass

import torch
from torch import Tensor

from excavate_kernels import agreement_matrix

RECOVERED_MCC = 0.7
_DEALS, _CHANCE_ROWS = 50, 10_000
_SAME = 1 - 1e-6


@dataclass(frozen=True)
class Bank:
    names: list[str]
    test: Tensor  # [N, B]
    train: Tensor | None

    def informative(self, provided: Tensor) -> Bank:
        """Without the columns that are constant, repeat an earlier one, or are among ``provided`` ``[N, C]``."""
        if not self.names:
            return self
        test = self.test.cpu()
        rows = test if self.train is None else torch.cat([test, self.train.cpu()])
        alike = agreement_matrix(rows, rows) > _SAME  # a constant column is not even like itself
        keep = alike.diagonal() & ~alike.tril(-1).any(1)
        if provided.shape[1]:
            keep &= ~(agreement_matrix(test, provided.cpu()) > _SAME).any(1)
        names = [name for name, kept in zip(self.names, keep.tolist(), strict=True) if kept]
        return Bank(names, test[:, keep], None if self.train is None else self.train.cpu()[:, keep])

    @property
    def matched_on(self) -> Tensor:
        """The training rows, if the bank is known there."""
        return self.test if self.train is None else self.train

    def match(self, on: Tensor) -> tuple[Tensor, Tensor]:
        """Each concept's best MCC and its column, from its predicted states on the rows of ``matched_on``."""
        best = agreement_matrix(on, self.matched_on).max(1)
        return best.values, best.indices

    def chance(self, on: Tensor, y: Tensor | None) -> Tensor:
        """The best MCC of a random group of each concept's size.

        Where the class fixes the bank, almost any group of classes matches some column, so classes are dealt out anew.
        """
        y = torch.arange(len(on)) if y is None else y
        generator = torch.Generator().manual_seed(0)
        rows = torch.randperm(len(y), generator=generator)[:_CHANCE_ROWS]
        on, truth, classes = on[rows], self.matched_on[rows], y[rows].unique(return_inverse=True)[1]
        typical = truth.new_zeros(int(classes.max()) + 1, truth.shape[1]).index_put_((classes,), truth)
        source, index = (typical, classes) if (typical[classes] == truth).all() else (truth, torch.arange(len(rows)))
        dealt = (source[torch.randperm(len(source), generator=generator)][index] for _ in range(_DEALS))
        return torch.stack([agreement_matrix(on, each).amax(1) for each in dealt]).mean(0)
