"""Keeps activations, so that each example passes through the network once, however many sets hold it."""

import hashlib
from typing import Any

import torch
from torch import Tensor

from excavate_cem.capture import Capture
from excavate_cem.feeding import Call

from ..errors import InputError


def example_keys(call: Call) -> list[bytes]:
    """A digest of each example's contents."""
    hashes = [hashlib.sha1(usedforsecurity=False) for _ in range(len(call))]
    for tensor in call.tensors:
        kind = repr((tensor.dtype, tensor.shape[1:])).encode()
        rows = tensor.detach().cpu().reshape(len(tensor), -1).clone(memory_format=torch.contiguous_format)
        for hashed, row in zip(hashes, rows.view(-1).view(torch.uint8).view(len(rows), -1).numpy(), strict=True):
            hashed.update(kind)
            hashed.update(row)
    return [hashed.digest() for hashed in hashes]


class Activations:
    """Each layer's rows, in the batches that they came in: joining those would double the memory."""

    def __init__(self, parts: dict[str, list[Tensor]]) -> None:
        self.parts = parts

    def take(self, layer: str, rows: list[int]) -> Tensor:
        """A copy of these rows, ``[rows, D]``."""
        parts, wanted = self.parts[layer], torch.tensor(rows)
        starts = torch.tensor([0, *map(len, parts)]).cumsum(0)
        homes = torch.bucketize(wanted, starts, right=True) - 1
        taken = parts[0].new_empty(len(rows), parts[0].shape[1])
        for home in homes.unique().tolist():
            own = (homes == home).nonzero()[:, 0]
            taken[own] = parts[home][wanted[own] - starts[home]]
        return taken

    def project(self, layer: str, direction: Tensor) -> Tensor:
        """Every row's inner product with ``direction``, on the CPU."""
        return torch.cat([part @ direction for part in self.parts[layer]]).cpu()


class Store(Activations):
    def __init__(self, capture: Capture) -> None:
        super().__init__({name: [] for name in capture.names})
        self.capture = capture
        self.rows: dict[bytes, int] = {}

    def add(self, examples: Any, name: str) -> list[bytes]:
        """The examples' keys, in order, once their activations are kept."""
        keys: list[bytes] = []
        try:
            for call in self.capture.calls(examples):
                own = example_keys(call)
                new = {key: position for position, key in enumerate(own) if key not in self.rows}
                if new:
                    call = call if len(new) == len(call) else call.take(list(new.values()))
                    self._keep(list(new), self.capture.vectors(self.capture.tensors(call)[0], call))
                keys += own
        except InputError:
            raise
        except ValueError as error:
            raise InputError(f"{name}: {error}") from error
        return keys

    def _keep(self, keys: list[bytes], vectors: dict[str, Tensor]) -> None:
        for layer, parts in self.parts.items():
            parts.append(vectors[layer])
        self.rows |= {key: len(self.rows) + place for place, key in enumerate(keys)}

    def distinct(self, keys: list[bytes]) -> list[int]:
        return [self.rows[key] for key in dict.fromkeys(keys)]
