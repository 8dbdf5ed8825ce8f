"""Which encoder and backbone suit the user's rows, and how a saved encoder comes back."""

import os
from collections.abc import Sequence
from importlib import import_module
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from excavate_cem import BACKBONES, build_backbone

from ..data.images import is_image_path, longest_side
from ..data.inputs import needs_float64, read_features
from ..errors import InputError
from .base import Arrays, Encoder
from .pretrained import Pretrained

DEFAULT_IMAGE_MODEL = "resnet18.a1_in1k"
DEFAULT_TEXT_MODEL = "sentence-transformers/all-MiniLM-L6-v2"
_SMALL_IMAGE = 64  # pixels; up to this, images are not photographs and the small CNN is trained on them
# Imported when used, since most need pandas.
_MODULES = {"Arrays": "base", "Columns": "columns", "Pixels": "photos", "Photos": "photos", "Texts": "texts"}
_MODULES["Paths"] = "augmented"
_PAPER_RESNET = "paper-resnet"


def encoder_class(kind: str) -> Any:
    return getattr(import_module(f"{__package__}.{_MODULES[kind]}"), kind)


def restore_encoder(kind: str, arguments: dict[str, Any], weights: dict[str, Tensor], device: torch.device) -> Encoder:
    own = encoder_class(kind)
    encoder: Encoder = own(**arguments, **({"device": device, "tuned": weights} if issubclass(own, Pretrained) else {}))
    return encoder


def named_backbone(name: str, shape: Sequence[int], x: Tensor | None = None, **sizes: int) -> nn.Module:
    """A new backbone to train on ``x``, or without it one to load weights into."""
    if name != _PAPER_RESNET:
        return build_backbone(name, shape, x, **sizes)
    from .augmented import PaperResNet

    return PaperResNet(pretrained=x is not None)


def _first_item(X: Any) -> Any:
    listed = isinstance(X, list | tuple) or getattr(X, "ndim", None) == 1
    return next(iter(X), None) if listed else None


def choose_encoder(
    X: Any, backbone: str | nn.Module | None, schedule: str, device: torch.device, meanings: Any = None
) -> tuple[Encoder, str | nn.Module]:
    """The encoder for ``X``, and the backbone that is trained on its output.

    Args:
        meanings: Those of a data frame's columns, if they are already decided.
    """
    if backbone == _PAPER_RESNET:
        return encoder_class("Paths")(), _PAPER_RESNET
    pretrained = backbone if isinstance(backbone, str) and backbone not in BACKBONES else None
    small_cnn = "paper-cnn" if schedule == "paper" else "cnn"
    first = _first_item(X)
    if isinstance(first, os.PathLike) or (isinstance(first, str) and is_image_path(first)):
        side = 0 if pretrained else longest_side([Path(each) for each in X if isinstance(each, str | os.PathLike)])
        if pretrained or (backbone is None and side > _SMALL_IMAGE):
            return encoder_class("Photos")(pretrained or DEFAULT_IMAGE_MODEL, device), "mlp"
        side = min(side, 224 if isinstance(backbone, nn.Module) else _SMALL_IMAGE)
        return encoder_class("Pixels")(getattr(backbone, "input_shape", (3, side, side))), backbone or small_cnn
    if isinstance(first, str):
        if backbone is not None and not pretrained:
            raise InputError(f"Texts need a Hugging Face encoder as the backbone, such as {DEFAULT_TEXT_MODEL}.")
        name = pretrained or DEFAULT_TEXT_MODEL
        return encoder_class("Texts")(str(Path(name).absolute()) if Path(name).is_dir() else name, device), "mlp"

    scaled = backbone in (None, "mlp") or getattr(backbone, "builtin_name", None) == "mlp"
    if hasattr(X, "columns") and hasattr(X, "iloc"):
        encoder = encoder_class("Columns").of(X, meanings, scaled=scaled)
    else:
        # Token numbers must not become floats.
        tokens = isinstance(backbone, nn.Module) and any(
            isinstance(module, nn.Embedding | nn.EmbeddingBag) for module in backbone.modules()
        )
        encoder = Arrays(read_features(X, keep_integers=True).shape[1:], tokens, scaled and needs_float64(X))
    shape = ["N", *encoder.shape]
    if pretrained and len(shape) == 4:
        return encoder_class("Photos")(pretrained, device), "mlp"
    if backbone is not None or len(shape) == 2:
        return encoder, backbone or "mlp"
    if len(shape) != 4:
        raise InputError(
            f"Each row of X has shape {encoder.shape}. Pass [N, features] or images [N, channels, H, W] (X[:, None] "
            "adds the channel of grey ones), or a backbone that takes this shape."
        )
    if encoder.shape[2] <= 4 and encoder.shape[0] > 16:
        raise InputError(f"Each row of X has shape {encoder.shape}, with channels last. Pass [N, channels, H, W].")
    return encoder, small_cnn
