"""Names a model's layers, and taps the tensors that pass through them."""

import copy
import difflib
from collections import Counter
from collections.abc import Callable, Iterator, MutableMapping, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field, is_dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.utils.rnn import PackedSequence, pack_padded_sequence, pad_packed_sequence

from .outputs import entries
from .running import unwrapped

LayerSpec = str | nn.Module


@dataclass(frozen=True)
class Layer:
    name: str
    module: nn.Module
    call: int | None  # which of its calls in one pass, from 0; None if it must be called only once


def _modules_by_name(model: nn.Module) -> dict[str, nn.Module]:
    """Under their names with and without the prefixes of wrappers."""
    inner = dict(unwrapped(model).named_modules(remove_duplicate=False))
    plain = {name.replace("._orig_mod", ""): module for name, module in inner.items()}
    outer = dict(model.named_modules(remove_duplicate=False))
    return {name: unwrapped(module) for name, module in (plain | inner | outer).items()}


def find_layers(model: nn.Module, layers: LayerSpec | Sequence[LayerSpec]) -> list[Layer]:
    """By dotted name or by object. ``"relu@2"`` is the second call of a module that runs several times."""
    modules = _modules_by_name(model)
    found: dict[str, Layer] = {}
    for spec in [layers] if isinstance(layers, str | nn.Module) else layers:
        if isinstance(spec, nn.Module):
            wanted = unwrapped(spec)
            name = next((name for name, module in modules.items() if module is wanted), None)
            if name is None:
                raise ValueError(f"That {type(spec).__name__} is not a layer of this model.")
            spec = name
        name, _, call = str(spec).partition("@")
        if name not in modules or not (call or "1").isdecimal() or call == "0":
            close = difflib.get_close_matches(name, modules, 5, 0.4) or [each for each in modules if each][:12]
            raise ValueError(f"The model has no layer {spec!r}. Did you mean {', '.join(close)}?")
        if isinstance(modules[name], torch.jit.ScriptModule):
            raise ValueError(f"Layer {name!r} is TorchScript, which cannot be watched. Pass the original module.")
        found[str(spec)] = Layer(str(spec), modules[name], int(call) - 1 if call else None)
    if not found:
        raise ValueError("Name at least one layer.")
    return list(found.values())


def _floats(value: Any) -> list[Tensor | PackedSequence]:
    """The distinct floating-point tensors in nested containers."""
    if isinstance(value, Tensor):
        return [value] if value.is_floating_point() else []
    if isinstance(value, PackedSequence):
        return [value]
    return list({id(each): each for part in entries(value).values() for each in _floats(part)}.values())


def _replaced(value: Any, new: dict[int, Any]) -> Any:
    """``value`` with some objects exchanged, by their ids, in containers of the same kind."""
    if id(value) in new or isinstance(value, Tensor):
        return new.get(id(value), value)
    old = entries(value)
    parts = {key: _replaced(part, new) for key, part in old.items()}
    changed = {key: part for key, part in parts.items() if part is not old[key]}
    if not changed:
        return value
    if isinstance(value, list | tuple):
        make: Callable[[list[Any]], Any] = getattr(value, "_make", type(value))
        return make(list(parts.values()))
    value = copy.copy(value)
    for key, part in changed.items():
        if isinstance(value, MutableMapping):
            value[key] = part
        elif is_dataclass(value):
            object.__setattr__(value, key, part)
    return value


def _repacked(padded: Tensor, lengths: Tensor, like: PackedSequence) -> PackedSequence:
    if like.sorted_indices is not None:
        padded, lengths = padded[like.sorted_indices], lengths[like.sorted_indices.cpu()]
    return like._replace(data=pack_padded_sequence(padded, lengths, batch_first=True).data)


Change = Callable[[Layer, list[Tensor]], list[Tensor]]


@dataclass
class Tap:
    calls: Counter[str] = field(default_factory=Counter)  # of each layer; clear it between passes
    lengths: dict[str, Tensor] = field(default_factory=dict)  # of the sequences that a layer gave packed


@contextmanager
def tapped(layers: Sequence[Layer], change: Change, *, at_input: bool = False) -> Iterator[Tap]:
    """Pass each layer's floating-point tensors through ``change``. A packed sequence is padded for it."""
    tap = Tap()

    def hook(layer: Layer, _: nn.Module, *values: Any) -> Any:
        value = values if at_input else values[-1]
        tap.calls[layer.name] += 1
        if layer.call is None and tap.calls[layer.name] > 1:
            raise ValueError(
                f"Layer {layer.name!r} runs more than once in a pass. Choose a call, as in '{layer.name}@1'."
            )
        if tap.calls[layer.name] - 1 != (layer.call or 0):
            return None
        held, tensors = _floats(value), []
        if not held:
            raise ValueError(f"Layer {layer.name!r} has no floating-point {'input' if at_input else 'output'}.")
        for each in held:
            if isinstance(each, PackedSequence):
                each, tap.lengths[layer.name] = pad_packed_sequence(each, batch_first=True)
            tensors.append(each)
        new = {
            id(old): _repacked(tensor, tap.lengths[layer.name], old) if isinstance(old, PackedSequence) else tensor
            for old, tensor in zip(held, change(layer, tensors), strict=True)
        }
        return _replaced(value, new)

    with ExitStack() as hooks:
        for layer in layers:
            register = layer.module.register_forward_pre_hook if at_input else layer.module.register_forward_hook
            hooks.enter_context(register(partial(hook, layer), with_kwargs=at_input))
        yield tap
