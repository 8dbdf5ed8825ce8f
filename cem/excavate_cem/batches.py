"""Batches of rows, cut on the device wherever the data fit there."""

from collections.abc import Iterator, Sequence

import torch
from torch import Tensor

_SHARE_OF_FREE_MEMORY = 0.5  # the rest is for activations and embeddings


def place(data: Tensor, device: torch.device) -> Tensor:
    """Move ``data`` to ``device`` if it fits there comfortably, else leave it where it is."""
    if device.type == "cuda" and data.device.type == "cpu":
        free, _ = torch.cuda.mem_get_info(device)
        if data.nbytes > _SHARE_OF_FREE_MEMORY * free:
            return data
    return data.to(device)


class Batches:
    """Each pass yields batches of matching rows from ``tensors``, on ``device``.

    Shuffled passes drop the few rows that would make a short last batch: it would need a compiled
    step of its own, and give batch normalisation poor statistics.

    Args:
        rows: Use only these rows.
        part: ``(rank, processes)``: yield only this process's part of each batch. All must share a random state.
    """

    def __init__(
        self,
        tensors: Sequence[Tensor],
        size: int,
        device: torch.device,
        *,
        shuffle: bool,
        rows: Tensor | None = None,
        part: tuple[int, int] = (0, 1),
    ) -> None:
        self.tensors = [place(tensor, device) for tensor in tensors]
        self.device, self.shuffle, self.part = device, shuffle, part
        all_placed = all(tensor.device.type == device.type for tensor in self.tensors)
        self.index_device = device if all_placed else torch.device("cpu")
        self.rows = torch.arange(len(tensors[0]), device=device) if rows is None else rows.to(device)
        self.count = -(-len(self.rows) // size)
        self.size = len(self.rows) // self.count if shuffle else size

    def __len__(self) -> int:
        return self.count

    def __iter__(self) -> Iterator[list[Tensor]]:
        rows = self.rows
        if self.shuffle:  # on the model's device wherever the data lie, so that the order does not depend on memory
            rows = rows[torch.randperm(len(rows), device=rows.device)[: self.count * self.size]]
        rank, processes = self.part
        for batch in rows.to(self.index_device).split(self.size):
            # Equal parts, so that every process draws as many random numbers.
            batch = batch if processes == 1 else batch[rank::processes][: len(batch) // processes]
            yield [self._take(tensor, batch) for tensor in self.tensors]

    def _take(self, tensor: Tensor, rows: Tensor) -> Tensor:
        taken = tensor.index_select(0, rows.to(tensor.device, non_blocking=True))
        if taken.device.type == "cpu" and self.device.type == "cuda":
            taken = taken.pin_memory()  # a copy from pageable memory would wait for the GPU
        return taken.to(self.device, non_blocking=True)


class Jittered:
    """Shifts each batch's images by up to a pixel in the first ``passes`` passes, and leaves later ones true."""

    def __init__(self, batches: Batches, passes: int) -> None:
        self.batches, self.passes = batches, passes

    def __len__(self) -> int:
        return len(self.batches)

    def __iter__(self) -> Iterator[list[Tensor]]:
        self.passes -= 1
        shifts = torch.randint(-1, 2, (len(self), 2), device="cpu").tolist()
        for (images, *rest), shift in zip(self.batches, shifts, strict=True):
            yield [images.roll(shift, (2, 3)) if self.passes >= 0 else images, *rest]
