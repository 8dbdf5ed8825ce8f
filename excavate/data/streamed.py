"""Rows that stay on disk or in a Dataset, and are fetched a batch at a time."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace

import torch
from torch import Tensor

MOST_BYTES_HELD = 1 << 30  # of inputs, as float32


def as_floats(x: Tensor, *, keep_integers: bool, precise: bool) -> Tensor:
    return x if keep_integers and not x.is_floating_point() else x.to(torch.float64 if precise else torch.float32)


@dataclass(frozen=True)
class Streamed:
    """As much of a CPU tensor's interface as batching needs."""

    fetch: Callable[[Tensor], Tensor]
    shape: torch.Size
    keep_integers: bool = False
    precise: bool = False
    device = torch.device("cpu")

    def __len__(self) -> int:
        return self.shape[0]

    @property
    def nbytes(self) -> int:
        return 4 * self.shape.numel()

    def __getitem__(self, rows: Tensor) -> Tensor:
        return as_floats(self.fetch(rows.cpu()), keep_integers=self.keep_integers, precise=self.precise)

    def index_select(self, _: int, rows: Tensor) -> Tensor:
        return self[rows]

    def split(self, size: int) -> Iterator[Tensor]:
        return (self[rows] for rows in torch.arange(len(self)).split(size))

    def to(self, _: torch.device) -> "Streamed":
        return self

    def typed(self, keep_integers: bool, precise: bool = False) -> "Streamed":
        return replace(self, keep_integers=keep_integers, precise=precise)
