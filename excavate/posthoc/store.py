"""Keeps activations, so that each example passes through the network once, however many sets hold it."""

import hashlib
from typing import Any

import torch
from torch import Tensor

from excavate_cem.capture import Capture
from excavate_cem.feeding import Call

from ..errors import InputError
from .pushes import Pushes

_MOST_COARSE_COLUMNS, _FEW_VALUES = 256, 10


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


class Store(Activations):
    """With ``pushes``, every new example is also added to those."""

    def __init__(self, capture: Capture, pushes: Pushes | None = None) -> None:
        super().__init__({name: [] for name in capture.names})
        self.capture, self.pushes = capture, pushes
        self.rows: dict[bytes, int] = {}
        self._small_inputs: list[Tensor] = []

    def add(self, examples: Any, name: str) -> list[bytes]:
        """The examples' keys, in order, once their activations are kept."""
        keys: list[bytes] = []
        try:
            for call in self.capture.calls(examples):
                own = example_keys(call)
                new = {key: position for position, key in enumerate(own) if key not in self.rows}
                if new:
                    self._keep(list(new), call if len(new) == len(call) else call.take(list(new.values())))
                keys += own
        except InputError:
            raise
        except ValueError as error:
            raise InputError(f"{name}: {error}") from error
        return keys

    def _keep(self, keys: list[bytes], call: Call) -> None:
        readings, logits = self.capture.read(call, whole=self.pushes is not None)
        for layer, vectors in self.capture.vectors(readings).items():
            self.parts[layer].append(vectors)
        if self.pushes is not None and logits is not None:
            self.pushes.add(call, readings, logits)
            if sum(each[0].numel() for each in call.tensors) <= _MOST_COARSE_COLUMNS:
                self._small_inputs.append(
                    torch.cat([each.cpu().double().reshape(len(call), -1) for each in call.tensors], 1)
                )
        self.rows |= {key: len(self.rows) + place for place, key in enumerate(keys)}

    def rows_of(self, keys: list[bytes]) -> list[int]:
        return [self.rows[key] for key in keys]

    @property
    def is_coarse(self) -> bool:
        """Whether the examples are short rows in which no column tells most of them apart, as with yes/no answers."""
        batches = self._small_inputs
        if sum(map(len, batches)) < max(len(self.rows), 1) or len({each.shape[1] for each in batches}) > 1:
            return False
        steps = torch.cat(batches).sort(0).values.diff(dim=0)
        return int((steps != 0).sum(0).max()) + 1 <= max(len(self.rows) / 2, _FEW_VALUES)
