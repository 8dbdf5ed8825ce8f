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
from excavate_cem.heads import last_linear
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
    stages: list[str]  # those that the model itself names, from first to last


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
    stages = stages if set(stages) <= set(dict(net.named_modules())) else []
    prepare = partial(_images, timm.data.resolve_model_data_config(net))
    return Subject(net.to(memory_format=torch.channels_last), prepare, names, stages)


def _pictures(paths: list[Any], name: str) -> list[Any]:
    from ..data.images import read_image

    if not isinstance(paths[0], Path):
        raise InputError(f"{name} takes images, but was given texts.")
    return [read_image(path, None) for path in paths]


def _torchvision(name: str, state: dict[str, Tensor] | None) -> Subject:
    """``resnet50``, or with the name of its weights, ``resnet50.IMAGENET1K_V1``."""
    from torchvision import models

    architecture, _, version = name.partition(".")
    known = models.list_models(models)
    if architecture not in known:
        raise InputError(f"torchvision has no classifier {architecture!r}. {close_matches(architecture, known)}")
    versions = models.get_model_weights(architecture).__members__
    weights = versions.get(version.upper() or "DEFAULT")
    if weights is None:
        raise InputError(f"{architecture} has no weights {version!r}. It has {', '.join(versions)}.")
    names = weights.meta["categories"]
    with loading(f"torchvision/{name}"):
        net = models.get_model(architecture, weights=None if state else weights)
        head = state and state.get(f"{last_linear(net)}.weight") if nn.Linear in map(type, net.modules()) else None
        if isinstance(head, Tensor) and len(head) != len(names):
            net = models.get_model(architecture, num_classes=len(head))
    transform = weights.transforms()

    def prepare(paths: list[Any]) -> Tensor:
        return torch.stack([transform(picture) for picture in _pictures(paths, name)])

    return Subject(net, prepare, {} if state else dict(enumerate(names)), [])


def _hugging_face(name: str) -> Subject:
    """A classifier of images or of texts, by what its configuration says."""
    with loading(name):
        from transformers import MODEL_FOR_IMAGE_CLASSIFICATION_MAPPING

        takes_images = type(load_processor(name, "AutoConfig")) in MODEL_FOR_IMAGE_CLASSIFICATION_MAPPING
        task = "Image" if takes_images else "Sequence"
        processor = load_processor(name, "AutoImageProcessor" if takes_images else "AutoTokenizer")
        net, report = load_transformer(
            name, f"AutoModelFor{task}Classification", dtype=torch.float32, output_loading_info=True
        )
    if report["missing_keys"]:
        raise InputError(f"{name} has no trained classifier head. Name a model for {task.lower()} classification.")

    def prepare_images(paths: list[Any]) -> Any:
        return processor(_pictures(paths, name), return_tensors="pt")["pixel_values"]

    def prepare_texts(texts: list[Any]) -> Any:
        if not isinstance(texts[0], str):
            raise InputError(f"{name} takes texts, but was given {texts[0]}.")
        most = min(512, processor.model_max_length)
        heads = [text[: 100 * most] for text in texts]
        return dict(processor(heads, padding=True, truncation=True, max_length=most, return_tensors="pt"))

    if not takes_images and processor.pad_token is None:  # as with GPT-2
        processor.pad_token = processor.eos_token
    if not takes_images and getattr(net.config, "pad_token_id", None) is None:
        net.config.pad_token_id = processor.pad_token_id
    return Subject(net, prepare_images if takes_images else prepare_texts, _class_names(net.config.id2label), [])


def _class_names(names: Mapping[int, str]) -> dict[int, str]:
    """A single name is that of a single output, which is class 1."""
    return {1: names[0]} if list(names) == [0] else dict(names)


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
    return Subject(net, prepare, _class_names(dict(enumerate(map(str, getattr(net, "class_names", ()))))), [])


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
    """A timm or Hugging Face classifier, ``torchvision/NAME`` or ``file.py:function``. ``weights`` is a state dict."""
    place = choose_device(device)
    with as_input_error():
        state = None if weights is None else read_state(weights)
    name = name.replace("torchvision:", "torchvision/")
    if ":" in name and not name.startswith(("hf-hub:", "hf_hub:", "local-dir:")) and not Path(name).exists():
        subject = _own(name)
    elif name.startswith("torchvision/") and not Path(name).is_dir():
        subject = _torchvision(name.removeprefix("torchvision/"), state)
    else:
        import timm

        name = name.removeprefix("timm/")
        if ":" in name or timm.is_model(name):
            subject = _timm(name, state)
        elif "/" in name or Path(name).is_dir():
            subject = _hugging_face(name)
        else:
            raise InputError(
                f"{name!r} is no timm model, Hugging Face owner/name, torchvision/NAME or file.py:function. "
                + close_matches(name, timm.list_pretrained())
            )
    if state is not None:
        try:
            subject.net.load_state_dict(state)
        except RuntimeError as error:
            raise InputError(f"The weights in {weights} do not fit {name}: {error}") from error
    subject.net.eval().to(place)
    return subject
