"""Checks what ``fit`` was given, before any training, and lays it out on the device."""

import copy
from typing import Any

import torch
from torch import Tensor, nn

from excavate_cem import CEM, latent_size, place

from ..data.inputs import Classes, read_features, read_states, unpack
from ..errors import InputError, as_input_error
from .training import TrainingData

_FEWEST_ROWS = 20


def takes_integers(backbone: str | nn.Module | None) -> bool:
    """Whether integer inputs are token numbers, and so must not become floats."""
    return isinstance(backbone, nn.Module) and any(
        isinstance(m, nn.Embedding | nn.EmbeddingBag) for m in backbone.modules()
    )


def read_like(X: Any, shape: torch.Size, backbone: str | nn.Module | None, name: str = "X") -> Tensor:
    """More rows for a model whose training rows had ``shape``."""
    x = read_features(X, name, keep_integers=takes_integers(backbone))
    if x.shape[1:] != shape:
        raise InputError(f"Each row of {name} must have shape {list(shape)}, as in training, got {list(x.shape[1:])}.")
    return x


def default_backbone(x: Tensor, method: str) -> str:
    if x.ndim == 2:
        return "mlp"
    if x.ndim != 4:
        raise InputError(
            f"X has shape {list(x.shape)}. Pass [N, features] or images [N, channels, H, W] (X[:, None] adds the "
            "channel of grey ones), or a backbone that takes this shape."
        )
    if x.shape[3] <= 4 and x.shape[1] > 16:
        raise InputError(f"X has shape {list(x.shape)}, with channels last. Pass [N, channels, H, W].")
    return "paper-cnn" if method == "paper" else "cnn"


def training_data(
    x: Tensor,
    y: Tensor,
    concepts: Tensor,
    classes: Classes,
    validation: Any,
    backbone: str | nn.Module,
    device: torch.device,
) -> TrainingData:
    """Hold out the ``validation`` rows, or else a random tenth to fifth of the user's own."""
    N = len(x)
    if N < _FEWEST_ROWS:
        raise InputError(f"X has {N} rows. Training needs at least {_FEWEST_ROWS}, and discovery some hundreds.")
    y, concepts = y.to(device), concepts.to(device)
    if validation is None:
        held_out = torch.randperm(N, device=device) < min(N // 5, max(N // 10, 400))
    else:
        parts = validation if isinstance(validation, tuple | list) else (validation,)
        if len(parts) > 3:
            raise InputError("validation must be (X, y), (X, y, concepts) or a Dataset of those.")
        more_x, more_y, more_concepts = unpack(*parts)
        more_x = read_like(more_x, x.shape[1:], backbone, "validation X")
        more_y = classes.encode(more_y, len(more_x))
        if (more_y < 0).any():
            raise InputError("The validation rows have a class that y does not. Move those rows to the training set.")
        more_concepts = read_states(more_concepts, "validation concepts", len(more_x), concepts.shape[1])
        x, y, concepts = (
            torch.cat([a, b.to(a.device)]) for a, b in ((x, more_x), (y, more_y), (concepts, more_concepts))
        )
        held_out = torch.arange(len(x), device=device) >= N
    return TrainingData(place(x, device), y, concepts, held_out, N, len(classes.values))


def checked_initial(initial: CEM, data: TrainingData) -> CEM:
    """A copy of the user's trained model, on the run's device."""
    expected = data.concepts.shape[1], data.n_classes
    if (initial.n_concepts, initial.n_classes) != expected:
        raise InputError(
            f"The initial model has {initial.n_concepts} concepts and {initial.n_classes} classes, but the data have "
            f"{expected[0]} and {expected[1]}. Pass the concepts and classes that it was trained on."
        )
    model = copy.deepcopy(initial).to(data.y.device)
    with as_input_error():
        latent_size(model.backbone, data.x[:2].to(model.device))
    return model
