"""A task: data, provided concepts, and a bank of concepts that discovery should find."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from .splits import shuffled_parts


@dataclass(frozen=True)
class Split:
    x: Any  # an array, a data frame, paths or texts
    y: np.ndarray
    concepts: np.ndarray
    bank: np.ndarray | None

    def take(self, rows: np.ndarray) -> "Split":
        x = [self.x[row] for row in rows] if isinstance(self.x, list) else self.x[rows]
        return Split(x, self.y[rows], self.concepts[rows], None if self.bank is None else self.bank[rows])

    def cut(self, ends: Sequence[float], random: np.random.Generator) -> list["Split"]:
        """Shuffled, and cut at these shares of the rows."""
        count = len(self.y)
        return [self.take(rows) for rows in shuffled_parts(count, [int(end * count) for end in ends], random)]


@dataclass(frozen=True)
class Task:
    train: Split
    validation: Split | None
    test: Split
    concept_names: list[str]
    bank_names: list[str]
    held_out: np.ndarray | None = None  # which training rows confirm discoveries, where there is no validation split
    source: dict[str, Any] | None = None  # how a table was read, for reading more like it
    notes: list[str] = field(default_factory=list)
    meanings: dict[str, Any] | None = None  # of a table's features, as decided on all its rows
    groups: np.ndarray | None = None  # equal for related rows: of the training rows, then of any validation rows


def one_hot(values: np.ndarray, count: int) -> np.ndarray:
    return np.eye(count, dtype=np.float32)[values]
