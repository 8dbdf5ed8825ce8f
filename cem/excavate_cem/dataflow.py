"""Follows one pass of a model, operation by operation, to learn what its tensors hold.

A shape says little: ``[N, 7, 7, 768]`` and ``[N, 768, 7, 7]`` are both feature maps. But the convolution or linear
map that wrote the features is known, and its axis can be followed through every reshape to any layer.
"""

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from enum import IntEnum
from typing import Any

from torch import Tensor
from torch.overrides import TorchFunctionMode
from torch.utils.weak import WeakIdKeyDictionary


class Evidence(IntEnum):
    """Why an axis is taken to hold features."""

    NONE = 0
    READ = 1  # a later operation's weights read along it
    WRITTEN = 2  # an earlier operation's weights wrote it


@dataclass(eq=False)
class Axis:
    """Shared by all tensors that have this axis, so that what is learnt of it late holds for the earlier ones too."""

    evidence: Evidence = Evidence.NONE
    special: tuple[int, int] = (0, 0)  # tokens that were put before and after the input's own


@dataclass(frozen=True)
class Origin:
    """What is known of a tensor that depends on the model's input."""

    axes: tuple[Axis, ...]
    weights: int = 0  # a bit for each operation with weights that lies behind it
    marks: int = 0  # a bit for each marked tensor that lies behind it
    gates: int = 0  # and for each that all paths from the input to it pass
    normalised: int = 0  # and for each that has been normalised, example by example, on the way
    step: int = 0  # when it was computed
    is_learnt: bool = False  # whether a linear map, convolution or embedding lies behind it

    @property
    def feature_axis(self) -> int | None:
        """The one axis with the strongest evidence."""
        strongest = max((axis.evidence for axis in self.axes), default=Evidence.NONE)
        found = [number for number, axis in enumerate(self.axes) if axis.evidence == strongest]
        return found[0] if strongest and len(found) == 1 else None


_CONVOLUTIONS = {f"conv{kind}{n}d" for kind in ("", "_transpose") for n in (1, 2, 3)}
_SEQUENCE_MODELS = {"lstm", "gru", "rnn_tanh", "rnn_relu", "multi_head_attention_forward"}
_CHANNEL_NORMS = {"batch_norm", "group_norm", "instance_norm"}
_EXAMPLE_NORMS = {"layer_norm", "rms_norm", "group_norm", "normalize", "rsqrt"}  # the last in hand-written ones
_PRODUCTS = {"matmul", "bmm", "mm"}
_RESHAPES = {"view", "reshape", "view_as", "reshape_as", "flatten", "unflatten", "squeeze", "unsqueeze"}
_REDUCTIONS = {"mean", "sum", "max", "min", "amax", "amin", "std", "var", "logsumexp", "median", "prod"}
_JOINS = {"cat", "concat", "concatenate"}
_BY_SIZE = {"einsum", "tensordot"}


def _address(tensor: Tensor) -> int | None:
    """Where its memory is. Sparse and nested tensors, and those inside ``vmap``, have none and are not followed."""
    try:
        return None if tensor.is_nested else tensor.untyped_storage().data_ptr()
    except RuntimeError:
        return None


def _tensors(value: Any) -> Iterator[Tensor]:
    if isinstance(value, Tensor):
        if _address(value) is not None:
            yield value
    elif isinstance(value, list | tuple):
        for part in value:
            yield from _tensors(part)


@dataclass(frozen=True)
class _Operation:
    name: str
    args: Sequence[Any]
    kwargs: dict[str, Any]

    def argument(self, position: int, name: str, default: Any = None) -> Any:
        return self.args[position] if position < len(self.args) else self.kwargs.get(name, default)

    @property
    def operands(self) -> list[Tensor]:
        """The tensors whose values it uses, not those that only lend their shape or type."""
        if self.name.startswith("new_") or self.name.endswith("_like"):
            return []
        if self.name == "to" or self.name.endswith("_as"):
            return list(_tensors(self.args[:1]))
        return list(_tensors([*self.args, *self.kwargs.values()]))


class Dataflow(TorchFunctionMode):
    """While entered, keeps the origin of every tensor that is computed from ``inputs``."""

    def __init__(self, inputs: Sequence[Tensor], masks: Sequence[Tensor] = ()) -> None:
        super().__init__()
        self._origins = WeakIdKeyDictionary()
        self._steps = self._marks = 0
        for tensor in inputs:
            self._origins[tensor] = Origin(tuple(Axis() for _ in tensor.shape))
        for mask in masks:  # it is given to every block, and opens no path around one
            self._origins[mask] = Origin(tuple(Axis() for _ in mask.shape), gates=-1)

    def origin(self, tensor: Tensor) -> Origin | None:
        """None for a constant, and for what was computed out of sight, as in TorchScript."""
        found: Origin | None = self._origins.get(tensor)
        return found

    def mark(self, tensor: Tensor) -> int:
        """A new bit, which will be among the ``marks`` of whatever is computed from this tensor."""
        bit = 1 << self._marks
        self._marks += 1
        origin = self.origin(tensor) or Origin(tuple(Axis() for _ in tensor.shape))
        self._origins[tensor] = replace(origin, marks=origin.marks | bit, gates=origin.gates | bit)
        return bit

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Sequence[Any] = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        value = func(*args, **(kwargs or {}))
        name = getattr(func, "__name__", "").strip("_")
        results = list(_tensors(args[0] if name == "setitem" else value))
        if results:
            self._record(_Operation(name, args, kwargs or {}), results)
        return value

    def _record(self, operation: _Operation, results: list[Tensor]) -> None:
        operands = operation.operands
        sources = [(tensor, origin) for tensor in operands if (origin := self.origin(tensor))]
        if not sources:
            return
        self._steps += 1
        has_weights = any(each.ndim and each.is_floating_point() and each not in self._origins for each in operands)
        weights = has_weights << self._steps
        marks, gates, normalised = 0, -1, 0
        for _, origin in sources:
            weights |= origin.weights
            marks |= origin.marks
            gates &= origin.gates
            normalised |= origin.marks if operation.name in _EXAMPLE_NORMS else origin.normalised
        for result in results:
            axes = self._axes(operation, sources, result)
            is_learnt = _written(axes) or any(origin.is_learnt for _, origin in sources)
            self._origins[result] = Origin(tuple(axes), weights, marks, gates, normalised, self._steps, is_learnt)

    def _axes(self, operation: _Operation, sources: list[tuple[Tensor, Origin]], result: Tensor) -> list[Axis]:
        name, (first, origin) = operation.name, sources[0]
        if name in _PRODUCTS and len(sources) == 2 and first.ndim == sources[1][0].ndim == result.ndim >= 2:
            return [*origin.axes[:-1], sources[1][1].axes[-1]]
        if name in ("embedding", "embedding_bag") and result.ndim > 1:
            return [*(Axis() for _ in result.shape[1:]), Axis(Evidence.WRITTEN)]
        if first.ndim == result.ndim > 1:
            if axes := _through_weights(operation, first, list(origin.axes)):
                return axes
        elif name in _SEQUENCE_MODELS and result.ndim > 1:  # the state of a packed sequence
            return [*(Axis() for _ in result.shape[1:]), Axis(Evidence.WRITTEN)]
        candidates = [_carried(operation, tensor, own.axes, result) for tensor, own in sources]
        axes = max(candidates, key=lambda each: (_written(each), any(any(axis.special) for axis in each)))
        if name in _JOINS:
            self._note_special_tokens(operation, axes)
        return axes

    def _note_special_tokens(self, operation: _Operation, axes: list[Axis]) -> None:
        """Constants or single tokens that are joined to a longer sequence, such as a class token."""
        parts = list(_tensors(operation.argument(0, "tensors")))
        dim = operation.argument(1, "dim", operation.kwargs.get("axis", 0))
        if any(part.ndim != len(axes) for part in parts) or axes[dim].evidence:
            return
        sizes = [part.shape[dim] for part in parts]
        long = [number for number, part in enumerate(parts) if sizes[number] > 1 and part in self._origins]
        if len(long) == 1:
            (body,) = long
            before, after = self._origins[parts[body]].axes[dim].special
            axes[dim] = Axis(special=(before + sum(sizes[:body]), after + sum(sizes[body + 1 :])))


def _written(axes: Sequence[Axis]) -> bool:
    return any(axis.evidence == Evidence.WRITTEN for axis in axes)


def _through_weights(operation: _Operation, source: Tensor, axes: list[Axis]) -> list[Axis] | None:
    """The result's axes, if this is an operation whose weights run along one axis of ``source``."""
    name = operation.name
    may_mix_positions = True
    if name in ("linear", "addmm"):
        along = -1
    elif name in _PRODUCTS:
        along = -1 if source is operation.argument(0, "input") else -2
    elif name in _CONVOLUTIONS:
        along = 1
        may_mix_positions = operation.argument(1, "weight").shape[2:].numel() == 1
    elif name in _CHANNEL_NORMS and not _written(axes):
        along = 1
    elif name in _SEQUENCE_MODELS or (
        name in ("layer_norm", "rms_norm") and len(operation.argument(1, "normalized_shape")) == 1
    ):
        along, may_mix_positions = -1, False
    else:
        return None
    along %= len(axes)
    others = [axis for number, axis in enumerate(axes) if number != along and source.shape[number] > 1]
    if may_mix_positions and _written(others):  # as in MLP-Mixer: the features stay where they are
        axes[along] = Axis()
        return axes
    if not _written(axes):
        axes[along].evidence = Evidence.READ
    axes = [Axis() if axis.evidence else axis for axis in axes]
    if name in _CONVOLUTIONS:
        axes[2:] = [Axis() for _ in axes[2:]]
    axes[along] = Axis(Evidence.WRITTEN)
    return axes


def _carried(operation: _Operation, source: Tensor, axes: Sequence[Axis], result: Tensor) -> list[Axis]:
    """The axes of ``source`` where they are found again in ``result``, and new ones elsewhere."""
    found = []
    for size, place in zip(result.shape, _places(operation, source, result), strict=True):
        if place is None:
            found.append(Axis())
        else:
            found.append(axes[place] if source.shape[place] == size else Axis(axes[place].evidence))
    return found


def _places(operation: _Operation, source: Tensor, result: Tensor) -> Sequence[int | None]:
    """For each axis of ``result``, the axis of ``source`` that it was."""

    def matched(key: Callable[[Tensor, int], Any]) -> list[int | None]:
        old, new = ([key(t, i) if t.shape[i] > 1 else None for i in range(t.ndim)] for t in (source, result))
        return [
            old.index(each) if each is not None and old.count(each) == new.count(each) == 1 else None for each in new
        ]

    kept: list[int | None] = list(range(source.ndim))
    if operation.name in _RESHAPES:
        return matched(lambda tensor, i: (tensor.shape[i], math.prod(tensor.shape[i + 1 :])))
    if result is not source and _address(result) == _address(source):
        same = source.shape == result.shape and source.stride() == result.stride()
        return kept if same else matched(Tensor.stride)
    if operation.name == "stack":
        kept.insert(operation.argument(1, "dim", 0) % result.ndim, None)
        return kept
    if operation.name in _REDUCTIONS and 0 < result.ndim < source.ndim:
        dims = operation.argument(1, "dim", operation.kwargs.get("axis"))
        dims = [dims] if isinstance(dims, int) else dims if isinstance(dims, list | tuple) else []
        gone = {dim % source.ndim for dim in dims}
        if len(gone) == source.ndim - result.ndim:
            return [place for place in kept if place not in gone]
    if result.ndim < source.ndim or operation.name in _BY_SIZE:
        return matched(Tensor.size)
    return [None] * (result.ndim - source.ndim) + kept  # broadcasting lines axes up from the right
