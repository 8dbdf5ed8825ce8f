"""Where a layer keeps its examples, positions and features, and the vectors that are read from it."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from .dataflow import Origin

POOLS = (None, "mean", "channels-first", "channels-last")


@dataclass(frozen=True)
class Part:
    """One of a layer's tensors. Most layers have one; an LSTM has three, of which a model may read any."""

    index: int  # among the layer's floating-point tensors
    batch_axis: int = 0
    is_folded: bool = False  # whether that axis has several entries for each example, as windows or frames do
    is_interleaved: bool = False  # whether those come position by position, and not example by example
    feature_axis: int | None = None  # once the batch is first
    special: tuple[int, int] = (0, 0)  # tokens before and after the input's own

    def by_example(self, tensor: Tensor, size: int) -> Tensor:
        tensor = tensor.movedim(self.batch_axis, 0)
        if self.is_interleaved:
            return tensor.unflatten(0, (-1, size)).transpose(0, 1)
        return tensor.unflatten(0, (size, -1)) if self.is_folded else tensor

    def with_features(self, origin: Origin | None, pool: str | None) -> "Part":
        """With the feature axis that ``pool`` names or, failing that, the one that was traced."""
        axes = [] if origin is None else [axis for n, axis in enumerate(origin.axes) if n != self.batch_axis]
        traced = None if origin is None else origin.feature_axis
        if traced is not None:
            traced = None if traced == self.batch_axis else traced + (traced < self.batch_axis) + self.is_folded
        named = {"channels-first": 1 + self.is_folded, "channels-last": -1}.get(pool or "", traced)
        special = next((axis.special for axis in axes if any(axis.special)), (0, 0))
        return replace(self, feature_axis=named, special=special)


def find_batch_axis(index: int, shape: Sequence[int], size: int, probe: Tensor, probe_size: int) -> Part | None:
    """The axis that grows with the batch. ``probe`` is the tensor for a batch whose last two examples are equal."""
    if len(shape) != probe.ndim:
        return None
    growing = [n for n, length in enumerate(shape) if length and length * probe_size == probe.shape[n] * size]
    if len(growing) != 1 or shape[growing[0]] % size:
        return None
    (axis,) = growing
    if shape[axis] == size:
        return Part(index, axis)

    def mismatch(part: Part) -> float:
        examples = part.by_example(probe, probe_size).float()
        return float((examples[-1] - examples[-2]).norm() / examples.norm().clamp(min=1e-30))

    best = min((Part(index, axis, True, is_interleaved) for is_interleaved in (False, True)), key=mismatch)
    return best if mismatch(best) < 1e-2 else None


@dataclass(frozen=True)
class Reading:
    """A layer's activations or gradients for one batch."""

    name: str
    parts: Sequence[Part]
    tensors: Sequence[Tensor]  # for each part, with the batch first
    mask: Tensor | None  # [N, tokens]: which are no padding
    is_gradient: bool = False

    @property
    def shape(self) -> list[int]:
        """That of one example, part after part."""
        return [length for tensor in self.tensors for length in tensor.shape[1:]]

    @property
    def has_positions(self) -> bool:
        """Whether it is known which axes hold them, and there are any."""
        pairs = [(part, tensor) for part, tensor in zip(self.parts, self.tensors, strict=True) if tensor.ndim > 2]
        return bool(pairs) and all(part.feature_axis is not None for part, _ in pairs)

    def flat(self) -> Tensor:
        """``[N, everything]``."""
        return _joined([tensor.reshape(len(tensor), -1).float() for tensor in self.tensors])

    def features_last(self) -> list[Tensor]:
        """``[N, *positions, D]`` for each part."""
        moved = []
        for part, tensor in zip(self.parts, self.tensors, strict=True):
            long_axes = [axis for axis in range(1, tensor.ndim) if tensor.shape[axis] > 1] or [-1]
            if part.feature_axis is None and len(long_axes) > 1:
                raise ValueError(
                    f"Layer {self.name!r} has shape {list(tensor.shape)}, and nothing shows which axis holds its "
                    "features. Say so with pool='channels-first' or 'channels-last' (--pool), or choose another layer."
                )
            moved.append(tensor.movedim(part.feature_axis or long_axes[0], -1).float())
        return moved

    def _by_position(self) -> list[tuple[Tensor, Tensor | None]]:
        """For each part, ``[N, positions, D]`` and the mask of those positions, if they have one."""
        flattened = [each.reshape(len(each), -1, each.shape[-1]) for each in self.features_last()]
        mask = self.mask
        return [(x, mask.to(x) if mask is not None and mask.shape == x.shape[:2] else None) for x in flattened]

    def _weighted(self, x: Tensor, weights: Tensor) -> Tensor:
        """``[N, K, D]`` from weights ``[N, K, positions]``. A gradient is summed, as if those all moved alike."""
        sums = weights @ x
        return sums if self.is_gradient else sums / weights.sum(2, keepdim=True).clamp(min=1)

    def pooled(self) -> Tensor:
        """``[N, D]``: the mean over the positions that are no padding."""
        vectors = []
        for x, mask in self._by_position():
            if mask is None:
                vectors.append(x.sum(1) if self.is_gradient else x.mean(1))
            else:
                vectors.append(self._weighted(x, mask[:, None])[:, 0])
        return _joined(vectors)

    def outline(self) -> Tensor:
        """``[N, 3 D]``: the first position, the mean of the inner ones, and the last.

        This lines up texts of any length. Models gather a text at its first token, at its last, or by averaging.
        """
        vectors = []
        for x, mask in self._by_position():
            mask = x.new_ones(x.shape[:2]) if mask is None else mask
            counts = mask.cumsum(1)
            first = mask * (counts == 1)
            last = mask * (counts == counts[:, -1:])
            inner = (mask - first - last).clamp(min=0)
            if self.is_gradient:
                last = last * (1 - first)  # a text of one token has one gradient
            vectors.append(self._weighted(x, torch.stack([first, inner, last], 1)).flatten(1))
        return _joined(vectors)


def _joined(vectors: list[Tensor]) -> Tensor:
    return vectors[0] if len(vectors) == 1 else torch.cat(vectors, 1)
