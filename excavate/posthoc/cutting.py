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

from ..errors import InputError
from .grids import as_grid, cell_numbers
from .pushes import Pushes
from .units import NO_UNIT, Segments, Units, own_maps


@dataclass(frozen=True)
class Cut:
    examples: Sequence[Any]
    maps: list[Tensor]  # for each example, [levels, *shape]
    units: Tensor  # [U, 3]: each unit's example, level and label
    vectors: Tensor  # [U, D]
    in_context: Tensor | None = None  # [U, D]: the layer's mean over the unit's place in the whole image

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
    emphasis: Tensor | None = None  # [D]: each feature's weight in clustering, by how much the class reads it

    def calls(self, examples: Iterable[Any]) -> Iterator[Call]:
        remaining = iter(examples)
        while part := list(islice(remaining, 8 if isinstance(self.kind, Segments) and self._on_cpu else 128)):
            yield from self.capture.calls(part)

    @property
    def _on_cpu(self) -> bool:
        return not any(parameter.is_cuda for parameter in self.capture.model.parameters())

    def for_clustering(self, cut: Cut) -> Tensor:
        """Parts of images differ mostly in strength, which would scatter one concept over many clusters.

        So they are compared by direction: as they look alone, and as they look where they are.
        """
        if self.emphasis is None:
            return functional.normalize(cut.vectors, dim=1) if self.fast else cut.vectors
        views = [cut.vectors] if cut.in_context is None else [cut.vectors, cut.in_context]
        return torch.cat([functional.normalize(view * self.emphasis, dim=1) for view in views], 1)

    def logits(self, examples: Iterable[Any]) -> Tensor:
        return torch.cat([self.capture.logits(call).float().cpu() for call in self.calls(examples)])

    def predictions(self, examples: Iterable[Any]) -> Tensor:
        logits = self.logits(examples)
        if logits.shape[1] > 1:
            return logits.argmax(1)
        return (logits[:, 0] > 0).long()

    def cut(self, examples: Sequence[Any], most: int | None = None, pushes: Pushes | None = None) -> Cut:
        """All units, or a sample of at ``most`` so many. They are also added to ``pushes``."""
        capture, (layer,) = self.capture, self.capture.names
        if self.fast:
            grids = self._grids(examples)
            maps = [cell_numbers(grids.shape[1:3], examples[0].shape[1:])[None]] * len(examples)
        elif self.segments:
            maps = own_maps(self.segments, examples, self.kind.maps(examples[:1])[0])
        else:
            maps = self.kind.maps(examples)
        units = units_of(maps)
        if not len(units):
            raise InputError("The examples have no segments at all.")
        units = units if most is None else units[torch.randperm(len(units))[:most].sort().values]
        if self.fast:
            vectors = grids.flatten(1, 2)[units[:, 0], units[:, 2]]
            if pushes:
                pushes.add_positions(layer, vectors)
            return Cut(examples, maps, units, vectors)
        patches = (self.kind.alone(examples[i], maps[i][level] == label) for i, level, label in units.tolist())
        batches = []
        for call in self.calls(patches):
            readings, logits = capture.read(call, whole=pushes is not None)
            batches.append(capture.vectors(readings)[layer])
            if pushes and logits is not None:
                pushes.add(call, readings, logits)
        is_clustered = self.emphasis is not None and most is None
        in_context = self._in_context(examples, maps, units) if is_clustered else None
        return Cut(examples, maps, units, torch.cat(batches), in_context)

    def _grids(self, images: Sequence[Tensor]) -> Tensor:
        readings = (self.capture.read(call)[0][self.capture.names[0]] for call in self.calls(images))
        return torch.cat([as_grid(reading, images[0].shape[1:]) for reading in readings])

    def _in_context(self, images: Sequence[Tensor], maps: list[Tensor], units: Tensor) -> Tensor | None:
        means = []
        for number, (image, levels) in enumerate(zip(images, maps, strict=True)):
            try:
                (grid,) = self._grids([image])
            except InputError:  # the layer has no places
                return None
            n_cells, own = grid.shape[:2].numel(), units[units[:, 0] == number]
            pairs = (levels.long() + 1) * n_cells + cell_numbers(grid.shape[:2], image.shape[1:])
            length = (int(levels.max()) + 2) * n_cells
            overlaps = torch.stack([each.flatten().bincount(minlength=length).view(-1, n_cells) for each in pairs])
            shares = functional.normalize(overlaps[own[:, 1], own[:, 2] + 1].to(grid), p=1, dim=1)
            means.append(shares @ grid.flatten(0, 1))
        return torch.cat(means)
