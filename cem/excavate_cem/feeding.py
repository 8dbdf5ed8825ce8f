"""Turns examples, in any of the forms that PyTorch users keep them, into calls of a model."""

import inspect
import warnings
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from itertools import chain, islice
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.utils.data import Dataset, default_collate


@dataclass(frozen=True)
class Call:
    """A batch, as a model's arguments. Tensors as long as the first one have one entry for each example."""

    args: tuple[Any, ...]
    kwargs: dict[str, Any] = field(default_factory=dict)

    @property
    def tensors(self) -> list[Tensor]:
        found = [each for each in (*self.args, *self.kwargs.values()) if isinstance(each, Tensor) and each.ndim]
        if not found:
            raise ValueError("Examples must be tensors or arrays. For paths or texts, also pass prepare=.")
        return [each for each in found if len(each) == len(found[0])]

    def __len__(self) -> int:
        return len(self.tensors[0])

    def changed(self, change: Callable[[Any], Any]) -> "Call":
        return Call(tuple(map(change, self.args)), {name: change(each) for name, each in self.kwargs.items()})

    def take(self, rows: Any) -> "Call":
        batched = self.tensors
        return self.changed(lambda each: each[rows] if any(each is tensor for tensor in batched) else each)

    def placed(self, model: nn.Module) -> "Call":
        """On the model's device and at its precision. Copied, since a model may work in place."""
        weights = (each for each in chain(model.parameters(), model.buffers()) if each.is_floating_point())
        like = next(weights, torch.zeros(()).to(self.tensors[0].device))

        def place(each: Any) -> Any:
            if not isinstance(each, Tensor):
                return each
            return each.detach().to(like.device, like.dtype if each.is_floating_point() else None, copy=True)

        return self.changed(place)


def _as_tensor(value: Any) -> Any:
    if hasattr(value, "to_numpy"):
        value = value.to_numpy("float64")
    if isinstance(value, np.ndarray) and value.dtype.kind in "biuf":
        with warnings.catch_warnings(action="ignore"):  # of a read-only array, which is copied before any use
            return torch.from_numpy(value if min(value.strides, default=0) >= 0 else value.copy())
    return value


def _required_arguments(model: nn.Module) -> int:
    parameters = inspect.signature(model.forward).parameters.values()
    return max(1, sum(p.default is p.empty and p.kind <= p.POSITIONAL_OR_KEYWORD for p in parameters))


def as_call(batch: Any, most: int | None = None) -> Call:
    """A mapping gives keyword arguments and a sequence positional ones, of which ``most`` are kept."""
    if isinstance(batch, Call):
        return batch
    if isinstance(batch, list | tuple) and most == 1 and isinstance(batch[0], Mapping):
        batch = batch[0]
    if isinstance(batch, Mapping):
        return Call((), dict(batch)).changed(_as_tensor)
    return Call(tuple(batch[:most]) if isinstance(batch, list | tuple) else (batch,)).changed(_as_tensor)


def _in_lists(items: Iterable[Any], size: int) -> Iterator[list[Any]]:
    iterator = iter(items)
    while part := list(islice(iterator, size)):
        yield part


def calls(
    examples: Any, model: nn.Module, size: int, prepare: Callable[[list[Any]], Any] | None = None
) -> Iterator[Call]:
    """Batches of at most ``size``.

    Args:
        examples: A tensor, array or data frame; a tuple or mapping of those, for a model with several
            inputs; a list or Dataset of single examples; or a loader of batches. What a Dataset or loader
            gives beyond the model's required arguments is taken to be a label, and is dropped.
        prepare: Makes a batch from a list of items that are not tensors, such as paths or texts.
    """
    most: int | None = _required_arguments(model)
    if isinstance(examples, Call | Tensor | np.ndarray | Mapping | tuple) or hasattr(examples, "to_numpy"):
        batches, most = iter([examples]), None
    elif isinstance(examples, list | Dataset):
        indexed = isinstance(examples, Dataset) and not isinstance(examples, Iterable)
        items = (examples[i] for i in range(len(examples))) if indexed else examples  # type: ignore[arg-type]
        batches = (_collated(part, prepare) for part in _in_lists(items, size))  # type: ignore[arg-type]
    elif isinstance(examples, Iterable) and not isinstance(examples, str):
        batches = iter(examples)
    else:
        raise ValueError(f"Expected a tensor, an array, a list, a Dataset or a loader, got {type(examples).__name__}.")
    for batch in batches:
        call = as_call(batch, most)
        yield from (call.take(slice(start, start + size)) for start in range(0, len(call), size))


def _collated(items: list[Any], prepare: Callable[[list[Any]], Any] | None) -> Any:
    if prepare and not isinstance(items[0], Tensor | np.ndarray):
        return prepare(items)
    try:
        return default_collate(items)
    except (TypeError, RuntimeError) as error:
        raise ValueError(
            f"Examples must be tensors of one shape. For paths or texts, also pass prepare=: {error}"
        ) from error
