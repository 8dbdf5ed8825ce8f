"""Turns examples, in any of the forms that PyTorch users keep them, into calls of a model."""

import inspect
import warnings
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from itertools import chain, islice
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.utils.data import Dataset, default_collate

from .outputs import entries
from .running import borrowed, callers_precision

_LABEL_NAMES = {"y", "label", "labels", "target", "targets"}
_ROWS_TRIED = 7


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


def _positional_parameters(model: nn.Module) -> list[inspect.Parameter]:
    parameters = inspect.signature(model.forward).parameters.values()
    return [each for each in parameters if each.kind <= each.VAR_POSITIONAL]


def mask_argument(call: Call, model: nn.Module) -> tuple[str, Tensor] | None:
    """The argument that marks padding, if one has a standard name for that."""
    named = dict(call.kwargs)
    if len(call.args) > 1:
        named |= {each.name: value for each, value in zip(_positional_parameters(model), call.args, strict=False)}
    for name, value in named.items():
        is_standard = name == "attention_mask" or name.endswith("key_padding_mask")
        if is_standard and isinstance(value, Tensor) and value.ndim == 2:
            return name, value
    return None


def padding_mask(call: Call, model: nn.Module) -> Tensor | None:
    """``[N, tokens]``, true for those that are no padding."""
    if (found := mask_argument(call, model)) is None:
        return None
    name, mask = found
    return mask != 0 if name == "attention_mask" else mask == 0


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


class Feeder:
    """Batches examples for one model. The arguments are those of ``Capture``."""

    def __init__(
        self,
        model: nn.Module,
        batch_size: int | None,
        prepare: Callable[[list[Any]], Any] | None,
        n_inputs: int | None,
    ) -> None:
        self.model, self.batch_size, self.prepare, self.n_inputs = model, batch_size, prepare, n_inputs
        self._columns: list[Any] | None = None  # of the first data frame

    def calls(self, examples: Any) -> Iterator[Call]:
        """From a tensor, array or data frame; a tuple or mapping of those; a list or Dataset; or a loader."""
        on_cpu = next(self.model.parameters(), torch.zeros(())).device.type == "cpu"
        most = self.batch_size or (32 if self.prepare else 256)
        for call in self._batches(self._by_name(examples), most):
            if not len(call):
                continue
            # On a CPU, activations that outgrow the caches cost more than large batches save.
            values = sum(each[0].numel() * (1 if each.is_floating_point() else 512) for each in call.tensors)
            size = self.batch_size or max(1, min(most, (1_300_000 if on_cpu else 10_000_000) // max(values, 1)))
            yield from (call.take(slice(start, start + size)) for start in range(0, len(call), size))

    def _by_name(self, examples: Any) -> Any:
        """A data frame with its columns in the order of the first one that was given."""
        if not hasattr(examples, "columns") or list(examples.columns) == list(range(len(examples.columns))):
            return examples
        self._columns = self._columns or list(examples.columns)
        if set(examples.columns) != set(self._columns):
            odd = sorted(map(str, set(examples.columns) ^ set(self._columns)))
            raise ValueError(f"The data frames differ in their columns: only some have {odd[:8]}.")
        return examples[self._columns]

    def _batches(self, examples: Any, size: int) -> Iterator[Call]:
        if isinstance(examples, Call | Tensor | np.ndarray | Mapping | tuple) or hasattr(examples, "to_numpy"):
            yield as_call(examples)
            return
        if isinstance(examples, list | Dataset):
            indexed = isinstance(examples, Dataset) and not isinstance(examples, Iterable)
            items: Any = (examples[i] for i in range(len(examples))) if indexed else examples  # type: ignore[arg-type]
            batches: Iterable[Any] = (_collated(part, self.prepare) for part in _in_lists(items, size))
        elif isinstance(examples, Iterable) and not isinstance(examples, str):
            batches = examples
        else:
            kind = type(examples).__name__
            raise ValueError(f"Expected a tensor, an array, a list, a Dataset or a loader, got {kind}.")
        count = self.n_inputs
        names = set(inspect.signature(self.model.forward).parameters)
        for batch in batches:
            if count is None and isinstance(batch, list | tuple):
                count = _count_inputs(self.model, batch)
            yield _without_labels(as_call(batch, count), names)


def _without_labels(call: Call, names: set[str]) -> Call:
    """For a batch that is a mapping, and a model whose arguments have these names."""
    inputs = {name: each for name, each in call.kwargs.items() if name in names or name not in _LABEL_NAMES}
    if len(inputs) == len(names) == 1 and not call.args and inputs.keys() != names and "kwargs" not in names:
        return Call(tuple(inputs.values()))  # one input for one argument, whatever they are called
    return Call(call.args, inputs)


def _count_inputs(model: nn.Module, batch: Sequence[Any]) -> int:
    """How many of a loader's tensors are inputs. One that could fill an optional argument is tried on the model."""
    if isinstance(batch[0], Mapping):
        return 1
    parameters = _positional_parameters(model)
    count = max(1, sum(each.default is each.empty and each.kind < each.VAR_POSITIONAL for each in parameters))
    takes_any = bool(parameters) and parameters[-1].kind == inspect.Parameter.VAR_POSITIONAL
    taken, needed = count, None
    for position in range(count, len(batch) if takes_any else min(len(batch), len(parameters))):
        parameter, extra = parameters[min(position, len(parameters) - 1)], _as_tensor(batch[position])
        if parameter.name in _LABEL_NAMES or isinstance(parameter.default, bool) or not isinstance(extra, Tensor):
            break
        is_like_a_label = extra.numel() == len(extra)
        without = _tried(model, batch, taken) if needed is None else needed
        needed = _tried(model, batch, position + 1)
        if needed is None:
            if without is not None:
                break  # the model runs without it, and not with it
        elif without is None or not _alike(without, needed):
            if is_like_a_label and without is not None:
                raise ValueError(
                    f"Tensor {position + 1} of each batch could be a label, or the model's argument "
                    f"{parameter.name!r}. Pass n_inputs={position} if it is a label, or n_inputs={position + 1}."
                )
            taken = position + 1
        elif not is_like_a_label:  # such as a mask that hides nothing in these rows
            taken = position + 1
    return taken


def _tried(model: nn.Module, batch: Sequence[Any], count: int) -> list[Tensor] | None:
    """The model's outputs for so many of the batch's tensors, or None if it cannot take them."""

    def tensors(value: Any) -> list[Tensor]:
        return [value] if isinstance(value, Tensor) else [t for part in entries(value).values() for t in tensors(part)]

    call = as_call(batch, count).take(slice(_ROWS_TRIED)).placed(model)
    try:
        with torch.no_grad(), borrowed(model), callers_precision():
            return tensors(model(*call.args))
    except Exception:  # the model's own code, given what may be no input at all
        return None


def _alike(first: list[Tensor], second: list[Tensor]) -> bool:
    return len(first) == len(second) and all(map(torch.equal, first, second))


def _collated(items: list[Any], prepare: Callable[[list[Any]], Any] | None) -> Any:
    if prepare and not isinstance(items[0], Tensor | np.ndarray):
        return prepare(items)
    try:
        return default_collate(items)
    except (TypeError, RuntimeError) as error:
        raise ValueError(
            f"Examples must be tensors of one shape. For paths or texts, also pass prepare=: {error}"
        ) from error
