"""The concept bank: held-out truth that gives discovered concepts a meaning."""

from __future__ import annotations

from dataclasses import dataclass

import torch
from torch import Tensor

from excavate_kernels import agreement_matrix

RECOVERED_MCC = 0.7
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

    def match(self, train_predictions: Tensor, test_predictions: Tensor) -> tuple[Tensor, Tensor]:
        """Each concept's best MCC and its column: on the training rows, if the bank is known there."""
        predicted, truth = (test_predictions, self.test) if self.train is None else (train_predictions, self.train)
        best = agreement_matrix(predicted, truth).max(1)
        return best.values, best.indices
