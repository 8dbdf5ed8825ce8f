"""Cuts examples into units and embeds them. A unit's patch exists only while its batch runs."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from itertools import islice
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from excavate_cem.capture import Capture
from excavate_cem.feeding import Call
from excavate_cem.layers import by_position

from ..errors import InputError
from .units import NO_UNIT, Segments, Units, own_maps


@dataclass(frozen=True)
class Cut:
    examples: Sequence[Any]
    maps: list[Tensor]  # for each example, [levels, *shape]
    units: Tensor  # [U, 3]: each unit's example, level and label
    vectors: Tensor  # [U, D]

    def unit(self, number: int) -> tuple[Any, Tensor]:
        """Its example, and its mask there."""
        example, level, label = self.units[number].tolist()
        return self.examples[example], self.maps[example][level] == label

    def painted(self, values: Tensor) -> Iterator[Tensor]:
        """Each example's maps, with a value ``[U]`` of each unit in place of its label."""
        counts = self.units[:, 0].bincount(minlength=len(self.maps)).tolist()
        for maps, units, own in zip(self.maps, self.units.split(counts), values.split(counts), strict=True):
            lookup = torch.full((len(maps), int(maps.max()) + 2), NO_UNIT)
            lookup[units[:, 1], units[:, 2] + 1] = own
            yield lookup.gather(1, maps.flatten(1).long() + 1).view(maps.shape)


def units_of(maps: list[Tensor]) -> Tensor:
    found = [
        (example, level, label)
        for example, levels in enumerate(maps)
        for level, labels in enumerate(levels)
        for label in (labels.flatten().long() + 1).bincount()[1:].nonzero()[:, 0].tolist()
    ]
    return torch.tensor(found, dtype=torch.long).view(-1, 3)


@dataclass(frozen=True)
class Cutter:
    """With ``fast``, the units are the positions of the layer's feature map, and need no pass of their own."""

    capture: Capture
    kind: Units
    fast: bool
    segments: Callable[[Any], Any] | None

    def calls(self, examples: Iterable[Any]) -> Iterator[Call]:
        remaining = iter(examples)
        while part := list(islice(remaining, 8 if isinstance(self.kind, Segments) and self._on_cpu else 128)):
            yield from self.capture.calls(part)

    @property
    def _on_cpu(self) -> bool:
        return not any(parameter.is_cuda for parameter in self.capture.model.parameters())

    def for_clustering(self, cut: Cut) -> Tensor:
        """Positions differ mostly in strength, which would leave each strong one in a cluster of its own."""
        return functional.normalize(cut.vectors, dim=1) if self.fast else cut.vectors

    def predictions(self, examples: Iterable[Any]) -> Tensor:
        with torch.no_grad():
            return torch.cat([self.capture.logits(call).argmax(1).cpu() for call in self.calls(examples)])

    def cut(self, examples: Sequence[Any], most: int | None = None) -> Cut:
        """All units, or a sample of at ``most`` so many."""
        capture, (layer,) = self.capture, self.capture.layers
        if self.fast:
            tensors = torch.cat([capture.tensors(call)[0][layer.name] for call in self.calls(examples)]).float()
            maps = [self._grid(tensors, examples[0])] * len(examples)
        elif self.segments:
            maps = own_maps(self.segments, examples, self.kind.maps(examples[:1])[0])
        else:
            maps = self.kind.maps(examples)
        units = units_of(maps)
        if not len(units):
            raise InputError("The examples have no segments at all.")
        units = units if most is None else units[torch.randperm(len(units))[:most].sort().values]
        if self.fast:
            return Cut(examples, maps, units, by_position(layer, tensors, "mean")[units[:, 0], units[:, 2]])
        patches = (self.kind.alone(examples[i], maps[i][level] == label) for i, level, label in units.tolist())
        vectors = [capture.vectors(capture.tensors(call)[0], call)[layer.name] for call in self.calls(patches)]
        return Cut(examples, maps, units, torch.cat(vectors))

    def _grid(self, tensors: Tensor, image: Tensor) -> Tensor:
        if tensors.ndim != 4 or any(own > size for own, size in zip(tensors.shape[2:], image.shape[1:], strict=True)):
            raise InputError(
                f"The fast mode needs a feature map [N, channels, H, W], but the layer gives {list(tensors.shape)}."
            )
        numbers = torch.arange(tensors[0, 0].numel()).view(1, 1, *tensors.shape[2:])
        return functional.interpolate(numbers.float(), image.shape[1:], mode="nearest-exact")[0].int()
