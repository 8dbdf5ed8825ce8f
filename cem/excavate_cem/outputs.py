"""Finds the logits among whatever a model returns."""

import dataclasses
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from .dataflow import Dataflow

LogitsSpec = int | str | Callable[[Any], Tensor] | None
Path = tuple[int | str, ...]


def entries(value: Any) -> dict[Any, Any]:
    """What a container holds, by key, field name or position."""
    if isinstance(value, Mapping):
        return dict(value)
    if dataclasses.is_dataclass(value):
        return {field.name: getattr(value, field.name) for field in dataclasses.fields(value)}
    if isinstance(value, list | tuple):
        return dict(zip(getattr(value, "_fields", range(len(value))), value, strict=True))
    return {"logits": value.logits} if isinstance(getattr(value, "logits", None), Tensor) else {}


def _float_tensors(value: Any, path: Path = ()) -> Iterator[tuple[Path, Tensor]]:
    if not isinstance(value, Tensor):
        for key, part in entries(value).items():
            yield from _float_tensors(part, (*path, key))
    elif value.is_floating_point() and value.ndim:
        yield path, value


def _named(output: Any, spec: int | str) -> Any:
    held = entries(output)
    if spec in held:
        return held[spec]
    if isinstance(spec, int) and -len(held) <= spec < len(held):
        return list(held.values())[spec]
    raise ValueError(f"The model has no output {spec!r}. It returns {list(held) or 'a single tensor'}.")


def _at(path: Path) -> Callable[[Any], Any]:
    def pick(output: Any) -> Any:
        for key in path:
            output = entries(output)[key]
        return output

    return pick


def find_logits(output: Any, flow: Dataflow, spec: LogitsSpec = None) -> Callable[[Any], Tensor]:
    """A function that takes the logits from outputs like this one, whose pass ``flow`` followed."""
    if spec is not None:
        pick = spec if callable(spec) else lambda each: _named(each, spec)
        if not isinstance(pick(output), Tensor):
            raise ValueError(f"logits= must choose a tensor, but chooses a {type(pick(output)).__name__}.")
        return pick
    if isinstance(output, Tensor):
        return _at(())
    found = dict(_float_tensors(output))
    if ("logits",) in found:
        return _at(("logits",))
    if ("last_hidden_state",) in found:
        raise ValueError(
            "The model returns hidden states and no logits. Load it with its head, or choose an output with logits=."
        )
    if not found:
        raise ValueError(f"The model must return logits, but returned {type(output).__name__}.")
    found = {path: tensor for path, tensor in found.items() if tensor.ndim <= 2} or found
    path = _most_processed(found, flow)
    if path is None:
        shapes = ", ".join(f"{'.'.join(map(str, key))}: {list(each.shape)}" for key, each in found.items())
        raise ValueError(
            f"Several of the model's outputs could be its logits ({shapes}). Choose one with logits= (--logits)."
        )
    return _at(path)


def _most_processed(found: dict[Path, Tensor], flow: Dataflow) -> Path | None:
    """The output that has passed all the weights that any other has: logits come after features.

    Of logits and their probabilities, which have passed the same weights, it is the one computed first.
    """
    if len({id(tensor) for tensor in found.values()}) == 1:
        return next(iter(found))
    origins = {path: origin for path, tensor in found.items() if (origin := flow.origin(tensor))}
    every_weight = 0
    for origin in origins.values():
        every_weight |= origin.weights
    last = [path for path, origin in origins.items() if origin.weights == every_weight]
    if not last:
        return None
    first = min(last, key=lambda path: origins[path].step)
    # Besides probabilities there may be a confidence for each row, but not another table of scores.
    same_scores = all(found[path].shape == found[first].shape or found[path].ndim < found[first].ndim for path in last)
    return first if same_scores else None


class Squash(TorchFunctionMode):
    """While entered, keeps what went into the last softmax or sigmoid: the logits behind probabilities."""

    def __init__(self) -> None:
        super().__init__()
        self._last: tuple[Tensor, Tensor] | None = None

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Sequence[Any] = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        result = func(*args, **(kwargs or {}))
        if getattr(func, "__name__", "") in ("softmax", "sigmoid") and args:
            self._last = args[0], result
        return result

    def gave(self, output: Tensor) -> bool:
        return self._last is not None and torch.equal(self._last[1].flatten().to(output), output.flatten())

    def undone(self, output: Tensor) -> Tensor:
        """The logits of an ``output`` that it gave."""
        assert self._last is not None
        (logits, _), self._last = self._last, None
        return logits.reshape(output.shape)


def as_columns(logits: Tensor, rows: int) -> Tensor:
    """One output for each example gets an axis of its own, even if ``squeeze`` took the batch's too."""
    if logits.ndim < 2 and rows == 1:
        return logits.reshape(1, -1)
    return logits[:, None] if logits.ndim == 1 else logits
