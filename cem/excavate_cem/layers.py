"""Names a model's layers, and reads one vector for each example from what they return."""

import difflib
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from torch import Tensor, nn

LayerSpec = str | nn.Module
POOLS = (None, "mean", "channels-first", "channels-last")
_CHANNELS_FIRST = (nn.Conv1d, nn.BatchNorm1d, nn.MaxPool1d, nn.AvgPool1d)


@dataclass(frozen=True)
class Layer:
    name: str
    module: nn.Module
    call: int | None  # which of its calls in one pass, from 0; None if it must be called only once


def find_layers(model: nn.Module, layers: LayerSpec | Sequence[LayerSpec]) -> list[Layer]:
    """By dotted name or by object. ``"relu@2"`` is the second call of a module that runs several times."""
    modules = dict(model.named_modules(remove_duplicate=False))
    found: dict[str, Layer] = {}
    for spec in [layers] if isinstance(layers, str | nn.Module) else layers:
        if isinstance(spec, nn.Module):
            name = next((name for name, module in modules.items() if module is spec), None)
            if name is None:
                raise ValueError(f"That {type(spec).__name__} is not a layer of this model.")
            spec = name
        name, _, call = str(spec).partition("@")
        if name not in modules or not (call or "1").isdecimal() or call == "0":
            close = difflib.get_close_matches(name, modules, 5, 0.4) or [each for each in modules if each][:12]
            raise ValueError(f"The model has no layer {spec!r}. Did you mean {', '.join(close)}?")
        found[str(spec)] = Layer(str(spec), modules[name], int(call) - 1 if call else None)
    if not found:
        raise ValueError("Name at least one layer.")
    return list(found.values())


def first_tensor(value: Any) -> Tensor | None:
    """The first floating-point tensor in nested tuples, lists and mappings."""
    if isinstance(value, Tensor):
        return value if value.is_floating_point() else None
    parts = value.values() if isinstance(value, Mapping) else value if isinstance(value, list | tuple) else ()
    return next((tensor for part in parts if (tensor := first_tensor(part)) is not None), None)


def replaced(value: Any, old: Tensor, new: Tensor) -> Any:
    """``value`` with one tensor exchanged, in containers of the same kind."""
    if value is old:
        return new
    if isinstance(value, dict):
        for key, part in value.items():
            value[key] = replaced(part, old, new)
    elif isinstance(value, list | tuple):
        parts = [replaced(part, old, new) for part in value]
        make: Callable[[list[Any]], Any] = getattr(value, "_make", type(value))
        return make(parts)
    return value


def batch_first(layer: Layer, tensor: Tensor, size: int) -> Tensor:
    owner = getattr(layer.module, "self_attn", layer.module)
    if tensor.ndim == 3 and getattr(owner, "batch_first", True) is False:
        tensor = tensor.transpose(0, 1)
    if not tensor.ndim or len(tensor) != size:
        raise ValueError(
            f"Layer {layer.name!r} gives shape {list(tensor.shape)} for a batch of {size}. Choose a layer whose first "
            "axis is the batch."
        )
    return tensor


def by_position(layer: Layer, tensor: Tensor, pool: str | None) -> Tensor:
    """``[N, positions, features]``. With no ``pool``, all of the layer is one position."""
    if pool is None or tensor.ndim <= 2:
        return tensor.reshape(len(tensor), 1, -1)
    if pool == "mean":
        pool = "channels-first" if tensor.ndim > 3 or isinstance(layer.module, _CHANNELS_FIRST) else "channels-last"
    return tensor.flatten(2).mT if pool == "channels-first" else tensor.flatten(1, -2)
