"""Chooses the layers of a model that are worth reading, where the user names none."""

from typing import Any

from torch import nn

from excavate_cem.capture import Capture
from excavate_cem.layers import find_layers
from excavate_cem.outputs import LogitsSpec
from excavate_cem.readings import Reading

from ..errors import InputError, as_input_error
from .grids import as_grid
from .subject import Subject

_DOMINANT = 0.6  # a child with this share of the model's modules is opened up
_FEWEST_IN_A_BLOCK = 3  # modules


def _opened(module: nn.Module, prefix: str, whole: int) -> list[str]:
    """The children's names, with those of lists and of a dominant child replaced by their own children's."""
    names = []
    kinds = [type(child) for child in module.children()]
    for name, child in module.named_children():
        is_one_of_a_kind = kinds.count(type(child)) == 1 or type(child) is nn.Sequential
        size = len(list(child.modules()))
        is_dominant = is_one_of_a_kind and size > max(_DOMINANT * whole, 1)
        is_a_list = size > 1 and type(child).forward is nn.Module.forward  # it only holds modules
        if is_dominant or is_a_list:
            names += _opened(child, f"{prefix}{name}.", whole)
        else:
            names.append(prefix + name)
    return names


def _in_running_order(capture: Capture, names: list[str], sample: Any) -> list[str]:
    """Those that run once in a pass."""
    if not names:
        return []
    order: list[str] = []
    hooks = [
        layer.module.register_forward_hook(lambda *_, name=layer.name: order.append(name))
        for layer in find_layers(capture.model, names)
    ]
    try:
        capture.logits(sample)
    finally:
        for hook in hooks:
            hook.remove()
    return [name for name in order if order.count(name) == 1]


def _blocks(capture: Capture, sample: Any) -> list[str]:
    """For a model that does not name its stages: its larger parts or, if it has none, its layers."""
    model = capture.model
    names = _in_running_order(capture, _opened(model, "", len(list(model.modules()))), sample)
    names = names[:-1] or names  # the last gives the logits
    blocks = [name for name in names if len(list(model.get_submodule(name).modules())) > _FEWEST_IN_A_BLOCK]
    return blocks if len(blocks) > 1 else names


def _has_places(reading: Reading, sample: Any) -> bool:
    try:
        return as_grid(reading, sample.tensors[0].shape[2:]).shape[1:3].numel() > 1
    except ValueError:
        return False


def _reading(subject: Subject, name: str, sample: Any, logits: LogitsSpec) -> Reading | None:
    try:
        return Capture(subject.net, name, logits=logits).read(sample)[0][name]
    except ValueError:
        return None


def default_layers(
    subject: Subject, examples: Any, logits: LogitsSpec = None, *, most: int = 3, by_place: bool = False
) -> list[str]:
    """The last few stages or blocks, from first to last: those that a real pass shows to be readable.

    Args:
        by_place: Only those with places in the image, and not a transformer's last block, whose patch tokens the
            head may never read.
    """
    with as_input_error():
        whole = Capture(subject.net, "", prepare=subject.prepare, logits=logits)
        sample = next(whole.calls(examples))
        whole.logits(sample)
        names = _in_running_order(whole, subject.stages, sample) or _blocks(whole, sample)
    chosen: list[str] = []
    for name in reversed(names):
        reading = _reading(subject, name, sample, logits)
        if reading is None or (by_place and not _has_places(reading, sample)):
            continue
        if by_place and name == names[-1] and any(reading.parts[0].special) and len(names) > 1:
            continue
        chosen.insert(0, name)
        if len(chosen) == most:
            break
    if not chosen:
        needed = "has a feature map or patch tokens for the fast mode" if by_place else "stands out as one to read"
        raise InputError(f"No stage of this model {needed}. Name a layer with --layer.")
    return chosen
