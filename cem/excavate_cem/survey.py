"""What one traced pass shows of a model: which output is its logits, and how each tapped layer is laid out."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cache
from typing import Any

import torch
from torch import Tensor, nn

from .dataflow import Dataflow, Origin
from .feeding import Call, mask_argument
from .layers import Layer
from .outputs import LogitsSpec, find_logits
from .readings import Part, find_batch_axis

Probe = Callable[[Call], dict[str, list[Tensor]]]  # gives every layer's tensors for another batch


@dataclass(frozen=True)
class Survey:
    pick_logits: Callable[[Any], Tensor] | ValueError  # activations can be read without logits, so this error waits
    parts: dict[str, list[Part]]
    bottlenecks: set[str]  # the layers that all of the input passes on its way to the logits
    normalised: set[str]  # the layers that a layer norm or the like follows
    input_feature_axis: int | None  # of the first input


@dataclass(frozen=True)
class _Seen:
    """One of a layer's tensors."""

    shape: torch.Size
    origin: Origin | None
    mark: int


def no_batch_axis(name: str, shape: Sequence[int], rows: int) -> ValueError:
    return ValueError(
        f"Layer {name!r} gives shape {list(shape)} for a batch of {rows}, and no axis of it follows the examples. "
        "Choose another layer."
    )


class Surveyor:
    """Run the model on ``call`` inside ``flow``, and show each layer's tensors to ``watch``."""

    def __init__(self, model: nn.Module, call: Call) -> None:
        mask = mask_argument(call, model)
        self.call, self.flow = call, Dataflow(call.tensors, mask[1:] if mask else ())
        self._start = self.flow.origin(call.tensors[0])
        self._seen: dict[str, list[_Seen]] = {}

    def watch(self, layer: Layer, tensors: list[Tensor]) -> list[Tensor]:
        marks = [self.flow.mark(tensor) for tensor in tensors]
        pairs = zip(tensors, marks, strict=True)
        self._seen[layer.name] = [_Seen(tensor.shape, self.flow.origin(tensor), mark) for tensor, mark in pairs]
        return tensors

    def survey(self, output: Any, logits: LogitsSpec, pool: str | None, probe: Probe) -> Survey:
        pick_logits: Callable[[Any], Tensor] | ValueError
        try:
            pick_logits = find_logits(output, self.flow, logits)
            with self.flow:
                end = self.flow.origin(pick_logits(output))
        except ValueError as error:
            pick_logits, end = error, None
        rows = len(self.call)
        probe_rows = [0] + [rows - 1] * (3 if rows == 3 else 2)
        probed = cache(lambda: probe(self.call.take(probe_rows)))

        def part_of(name: str, index: int) -> Part:
            seen = self._seen[name][index]
            part: Part | None = Part(index)
            if not _is_plainly_batch_first(seen.shape, rows):
                part = find_batch_axis(index, seen.shape, rows, probed()[name][index], len(probe_rows))
            if part is None:
                raise no_batch_axis(name, seen.shape, rows)
            return part.with_features(seen.origin, pool)

        parts = {name: [part_of(name, index) for index in _read(seen, end)] for name, seen in self._seen.items()}
        marks = {name: sum(self._seen[name][part.index].mark for part in own) for name, own in parts.items()}
        return Survey(
            pick_logits,
            parts,
            bottlenecks={name for name, own in marks.items() if end and end.gates & own},
            normalised={name for name, own in marks.items() if end and end.normalised & own},
            input_feature_axis=self._start.feature_axis if self._start else None,
        )


def _read(tensors: list[_Seen], end: Origin | None) -> list[int]:
    """The numbers of those that lead to the logits, less the masks and position tables that travel with them."""
    used = [index for index, each in enumerate(tensors) if end and end.marks & each.mark] or [0]
    return [index for index in used if (origin := tensors[index].origin) and origin.is_learnt] or used[:1]


def _is_plainly_batch_first(shape: torch.Size, rows: int) -> bool:
    return shape[:1] == (rows,) and rows not in shape[1:-1] and (rows > 1 or len(shape) == 2)
