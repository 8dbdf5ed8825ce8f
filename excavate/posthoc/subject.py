"""A classifier named on the command line, with the way to feed it and the names of its classes."""

import importlib
import runpy
import sys
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from excavate_cem.checkpoints import read_state
from excavate_cem.pretrained import load_processor, load_transformer

from ..data.names import close_matches, fold
from ..encoders.pretrained import loading
from ..errors import InputError, as_input_error
from ..runs.devices import choose_device


@dataclass(frozen=True)
class Subject:
    net: nn.Module
    prepare: Callable[[list[Any]], Any]  # from paths or texts to a batch
    class_names: dict[int, str]
    stages: list[str]  # the layers worth reading, from first to last


def class_called(name: str, class_names: Mapping[int, str]) -> int:
    """From a number, a name, or one of a name's comma-separated synonyms."""
    wanted = fold(name.replace("_", " "))
    found = [
        number
        for number, names in class_names.items()
        if wanted in (fold(each.replace("_", " ")) for each in (names, *names.split(",")))
    ]
    if len(found) > 1:
        raise InputError(f"{name!r} could be class {found[0]} or {found[1]}. Use the number.")
    if not found and not name.isdecimal():
        known = [names.split(",")[0] for names in class_names.values()]
        hint = close_matches(name, known) if known else "Its classes have no names, so use their numbers."
        raise InputError(f"The model has no class {name!r}. {hint}")
    return found[0] if found else int(name)


def _images(config: dict[str, Any], paths: list[Any]) -> Tensor:
    from ..encoders.photos import pixels

    if not isinstance(paths[0], Path):
        raise InputError("This model takes images, but was given texts.")
    mean, std = (torch.tensor(config[key])[:, None, None] for key in ("mean", "std"))
    return (pixels(paths, config["input_size"], config["crop_pct"]) - mean) / std


def _timm(name: str, state: dict[str, Tensor] | None) -> Subject:
    import timm

    with loading(name):
        net = timm.create_model(name, pretrained=state is None)
        head = state and state.get(f"{net.pretrained_cfg.get('classifier')}.weight")
        if isinstance(head, Tensor) and len(head) != net.num_classes:
            net.reset_classifier(len(head))
    subset = None if state else timm.data.infer_imagenet_subset(net)
    describe = subset and timm.data.ImageNetInfo(subset).index_to_description
    names = {number: describe(number) for number in range(net.num_classes)} if describe else {}
    stages = [stage["module"] for stage in getattr(net, "feature_info", [])]
    prepare = partial(_images, timm.data.resolve_model_data_config(net))
    return Subject(net.to(memory_format=torch.channels_last), prepare, names, stages or _stages(net))


def _text_classifier(name: str) -> Subject:
    with loading(name):
        tokeniser = load_processor(name)
        net, report = load_transformer(
            name, "AutoModelForSequenceClassification", dtype=torch.float32, output_loading_info=True
        )
    if report["missing_keys"]:
        raise InputError(f"{name} has no trained classifier head. Name a model for sequence classification.")

    def prepare(texts: list[Any]) -> Any:
        if not isinstance(texts[0], str):
            raise InputError(f"{name} takes texts, but was given {texts[0]}.")
        most = min(512, tokeniser.model_max_length)
        heads = [text[: 100 * most] for text in texts]
        return dict(tokeniser(heads, padding=True, truncation=True, max_length=most, return_tensors="pt"))

    stack, blocks = max(
        ((name, module) for name, module in net.named_modules() if isinstance(module, nn.ModuleList)),
        key=lambda pair: len(pair[1]),
    )
    return Subject(net, prepare, dict(net.config.id2label), [f"{stack}.{i}" for i in range(len(blocks))])


def _stages(net: nn.Module) -> list[str]:
    children = [name for name, child in net.named_children() if not isinstance(child, nn.ModuleList | nn.ModuleDict)]
    return children[:-1] or children


def _own(spec: str) -> Subject:
    """``file.py:name`` or ``module:name``: the user's own code, which gives a model or ``(model, prepare)``."""
    where, _, name = spec.rpartition(":")
    is_file = where.endswith(".py")
    if is_file and not Path(where).is_file():
        raise InputError(f"There is no file {where}.")
    sys.path.insert(0, str(Path(where).absolute().parent if is_file else Path.cwd()))
    try:
        names = runpy.run_path(where) if is_file else vars(importlib.import_module(where))
    except ModuleNotFoundError as error:
        raise InputError(f"Cannot import {where}: {error}.") from error
    if name not in names:
        raise InputError(f"{where} has nothing called {name!r}.")
    made = names[name]() if callable(names[name]) and not isinstance(names[name], nn.Module) else names[name]
    net, prepare = made if isinstance(made, tuple) else (made, partial(_plain_images, made))
    if not isinstance(net, nn.Module):
        raise InputError(f"{spec} must give an nn.Module, or (module, prepare), but gives {type(net).__name__}.")
    return Subject(net, prepare, dict(enumerate(map(str, getattr(net, "class_names", ())))), _stages(net))


def _plain_images(net: nn.Module, paths: list[Any]) -> Tensor:
    """From 0 to 1 at their own size, with as many channels as the first convolution takes."""
    from ..data.images import read_image
    from ..encoders.photos import pixels

    if not isinstance(paths[0], Path):
        raise InputError("For texts, the model's function must return (module, prepare).")
    channels = next((module.in_channels for module in net.modules() if isinstance(module, nn.Conv2d)), 3)
    sizes = {read_image(path, None).size for path in paths}
    if len(sizes) > 1:
        raise InputError(
            "The images differ in size. Let the model's function return (module, prepare), to resize them."
        )
    return pixels(paths, (channels, *sizes.pop()[::-1]))


def load_subject(name: str, weights: Path | None = None, device: str = "auto") -> Subject:
    """A timm model, a Hugging Face text classifier, or ``file.py:function``. ``weights`` is a state dict for it."""
    place = choose_device(device)
    with as_input_error():
        state = None if weights is None else read_state(weights)
    if ":" in name and not name.startswith(("hf-hub:", "hf_hub:", "local-dir:")) and not Path(name).exists():
        subject = _own(name)
    else:
        import timm

        name = name.removeprefix("timm/")
        if ":" in name or timm.is_model(name):
            subject = _timm(name, state)
        elif "/" in name or Path(name).is_dir():
            subject = _text_classifier(name)
        else:
            raise InputError(
                f"{name!r} is no timm model, Hugging Face owner/name or file.py:function. "
                + close_matches(name, timm.list_pretrained())
            )
    if state is not None:
        try:
            subject.net.load_state_dict(state)
        except RuntimeError as error:
            raise InputError(f"The weights in {weights} do not fit {name}: {error}") from error
    subject.net.eval().to(place)
    return subject
