"""What every encoder does, and the one for plain arrays."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from ..data.identity import row_keys
from ..data.inputs import read_features
from ..errors import InputError
from .pictures import tensor_picture

Exhibit = dict[str, Any]  # one row as the report shows it: a "picture", a "text" or some "cells"
_TELLING = 6


@dataclass(frozen=True)
class Sign:
    """A column or word that tells a concept's rows from the others of its set."""

    name: str
    on: float  # its mean, or the share of texts with the word
    off: float


class Encoder:
    """``rows`` are always what ``read`` returned, and ``x`` what ``encode`` made of them."""

    slow = False  # whether encoding is a stage of its own

    def read(self, X: Any, name: str) -> Any:
        """Check the user's input, cheaply."""
        raise NotImplementedError

    def encode(self, rows: Any, report: Callable[[float], None] = lambda share: None) -> Tensor:
        encoded: Tensor = rows
        return encoded

    def identity(self, rows: Any) -> Any:
        """A tensor or text that changes when the rows do."""
        return rows

    def keys(self, rows: Any) -> Tensor:
        """On the CPU: a number for each row, which is the same for equal inputs."""
        return row_keys(rows).cpu()

    def unknowns(self, X: Any) -> list[str]:
        """A note on each thing in ``X`` that training has not prepared the model for."""
        return []

    def describe(self) -> dict[str, Any]:
        """The constructor's arguments, as JSON."""
        raise NotImplementedError

    def weights(self) -> dict[str, Tensor]:
        return {}

    def exhibit(self, rows: Any, x: Tensor, row: int, signs: Sequence[str]) -> Exhibit:
        raise NotImplementedError

    def signs(self, rows: Any, x: Tensor, on: Tensor, off: Tensor) -> list[Sign]:
        """What tells the rows numbered ``on`` from those numbered ``off``."""
        return []


class Arrays(Encoder):
    """Rows stay in float64 if ``precise``, until the backbone has taken their offset away."""

    def __init__(self, shape: Sequence[int], keep_integers: bool = False, precise: bool = False) -> None:
        self.shape, self.keep_integers, self.precise = list(shape), keep_integers, precise

    def read(self, X: Any, name: str) -> Tensor:
        x = read_features(X, name, keep_integers=self.keep_integers, precise=self.precise)
        if list(x.shape[1:]) != self.shape:
            raise InputError(
                f"Each row of {name} must have shape {self.shape}, as in training, got {list(x.shape[1:])}."
            )
        return x

    def describe(self) -> dict[str, Any]:
        return {"shape": self.shape, "keep_integers": self.keep_integers, "precise": self.precise}

    def feature_name(self, column: int) -> str:
        return f"x[{column}]"

    def feature_number(self, name: str) -> int:
        return int(name[2:-1])

    def exhibit(self, rows: Any, x: Tensor, row: int, signs: Sequence[str]) -> Exhibit:
        if len(x.shape) == 4:
            return {"picture": tensor_picture(x[torch.tensor([row])][0])}
        values = x[torch.tensor([row])].flatten()[[self.feature_number(name) for name in signs]]
        return {"cells": dict(zip(signs, values.tolist(), strict=True))}

    def signs(self, rows: Any, x: Tensor, on: Tensor, off: Tensor) -> list[Sign]:
        if x.ndim == 4:
            return []
        (on_variance, on_mean), (off_variance, off_mean) = (
            torch.var_mean(x[part.to(x.device)].flatten(1).double(), 0, correction=0) for part in (on, off)
        )
        gap = (on_mean - off_mean).abs()
        apart = (gap / (on_variance + off_variance + 1e-6 * gap**2).sqrt()).nan_to_num(0)
        best = [j for j in apart.argsort(descending=True, stable=True)[:_TELLING].tolist() if apart[j] > 0]
        return [Sign(self.feature_name(j), float(on_mean[j]), float(off_mean[j])) for j in best]
