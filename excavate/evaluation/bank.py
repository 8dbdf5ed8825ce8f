"""The concept bank: held-out truth that gives discovered concepts a meaning."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from excavate_kernels import agreement_matrix

from ..data.inputs import read_named_states, read_states
from ..data.names import by_name, frame_names
from ..errors import InputError

RECOVERED_MCC = 0.7
_DEALS, _CHANCE_ROWS = 50, 10_000
_ROUNDING = 1e-6
_SAME = 1 - _ROUNDING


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

    def take(self, rows: Tensor) -> Bank:
        """With only these test rows."""
        return Bank(self.names, self.test[rows], self.train)

    @property
    def matched_on(self) -> Tensor:
        """The training rows, if the bank is known there."""
        return self.test if self.train is None else self.train

    def match(self, on: Tensor, rows: Tensor | None = None) -> tuple[Tensor, Tensor]:
        """Each concept's match and its MCC, from its predicted states on ``matched_on``, or on some ``rows`` of that.

        The MCC is negative where the concept is the complement of its match.
        """
        truth = self.matched_on
        return _best(agreement_matrix(on, truth) if rows is None else agreement_matrix(on[rows], truth[rows]))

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
        return torch.stack([_best(agreement_matrix(on, each))[0].abs() for each in dealt]).mean(0)


def _best(mccs: Tensor) -> tuple[Tensor, Tensor]:
    """The highest MCC in each row and its column, or the lowest where only a complement is recovered."""
    highest, lowest = mccs.max(1), mccs.min(1)
    is_complement = (-lowest.values >= RECOVERED_MCC) & (-lowest.values > highest.values + _ROUNDING)
    return lowest.values.where(is_complement, highest.values), lowest.indices.where(is_complement, highest.indices)


def read_bank(bank: Any, names: Sequence[str] | None, train_bank: Any, rows: int, training_rows: int) -> Bank | None:
    """From the arguments of ``evaluate``."""
    if bank is None:
        if (names is not None and len(names)) or train_bank is not None:
            raise InputError("bank_names and train_bank describe a bank. Pass that too, for the test rows.")
        return None
    if names is None and frame_names(bank) is None:
        names = frame_names(train_bank)
    values, names = read_named_states(bank, "bank", rows, names, "bank")
    if train_bank is None:
        return Bank(names, values.cpu(), None)
    own = frame_names(bank)
    order = own if own and not set(own) & set(names) else names  # where the names replace a frame's own
    if set(frame_names(train_bank) or ()) & set(order) or own:
        if set(order) - set(frame_names(train_bank) or order):
            raise InputError(f"train_bank must have the bank's columns, {order}.")
        train_bank = by_name(train_bank, order, "train_bank")
    return Bank(names, values.cpu(), read_states(train_bank, "train_bank", training_rows, len(names)).cpu())
