"""Rows that are shared out among the processes of ``torch.distributed``, and how algorithms see them whole."""

from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
from contextvars import ContextVar
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, distributed


@dataclass(frozen=True)
class Shards:
    """One process's place among them. Alone, every method gives back what it was given."""

    rank: int = 0
    size: int = 1

    @classmethod
    def of_world(cls) -> "Shards":
        if not (distributed.is_available() and distributed.is_initialized()):
            raise ValueError("torch.distributed has not been started. Call init_process_group first, under torchrun.")
        return cls(distributed.get_rank(), distributed.get_world_size())

    def own(self, rows: Any) -> Any:
        """This process's part of rows that all of them hold."""
        return (
            rows
            if self.size == 1
            else rows[len(rows) * self.rank // self.size : len(rows) * (self.rank + 1) // self.size]
        )

    def total(self, values: Tensor) -> Tensor:
        if self.size == 1:
            return values
        summed = values.to(_carrier(), copy=True, memory_format=torch.contiguous_format)
        distributed.all_reduce(summed)
        return summed.to(values.device)

    def count(self, rows: int) -> int:
        return rows if self.size == 1 else int(self.total(torch.tensor(rows)))

    def in_turn(self, rows: Tensor) -> Iterator[Tensor]:
        """Each process's ``rows``, one at a time. Their lengths may differ."""
        lengths = self.total(len(rows) * (torch.arange(self.size) == self.rank)).tolist()
        for rank, length in enumerate(lengths):
            part = rows.contiguous() if rank == self.rank else rows.new_empty(length, *rows.shape[1:])
            if self.size > 1 and part.numel():
                part = part.to(_carrier())
                distributed.broadcast(part, rank)
            yield part.to(rows.device)

    def gathered(self, rows: Tensor) -> Tensor:
        return rows if self.size == 1 else torch.cat(list(self.in_turn(rows)))

    def of_first(self, values: Tensor) -> Tensor:
        """The first process's values, where each has drawn or rounded its own."""
        return values if self.size == 1 else self.gathered(values[None][: self.rank == 0])[0]

    @contextmanager
    def rows(self) -> Iterator[None]:
        """In the enclosed calls of the kernels, each process passes its own rows."""
        token = _current.set(self)
        try:
            yield
        finally:
            _current.reset(token)


def _carrier() -> torch.device:
    # Not get_backend: after a bare init_process_group() it says "undefined", though the group may be NCCL alone.
    if "nccl" in distributed.get_backend_config():
        return torch.device("cuda", torch.cuda.current_device())
    return torch.device("cpu")


ALONE = Shards()
_current: ContextVar[Shards] = ContextVar("excavate_shards", default=ALONE)


def current_shards() -> Shards:
    return _current.get()


def refuse_sharding(what: str) -> None:
    if current_shards().size > 1:
        raise ValueError(f"Sharded rows cannot be used with {what}.")


def sharded_rows() -> AbstractContextManager[None]:
    """K-Means, the silhouette and agreement treat their rows as this process's part of all processes' rows.

    Every process must make the same calls. Centres and scores are of the whole, and labels are of its own rows.
    """
    return Shards.of_world().rows()
