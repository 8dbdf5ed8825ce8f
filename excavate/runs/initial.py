"""A CEM that is already trained, in place of the first training."""

import copy
from pathlib import Path
from typing import Any

import torch

from excavate_cem import CEM, ImageEncoder, build_backbone, import_cem, latent_size

from ..encoders.base import Encoder
from ..encoders.choice import encoder_class
from ..errors import InputError, as_input_error
from .preparation import Labelled
from .storage import read_run
from .training import TrainingData


def open_initial(
    initial: CEM | str | Path | None, names: Any, device: torch.device
) -> tuple[CEM | None, Encoder | None]:
    """The model, and the encoder in front of it if it brings one. ``names`` are the provided concepts', if known."""
    if isinstance(initial, str | Path):
        if Path(initial).is_dir():
            run = read_run(Path(initial), None, device)
            own = [concept.name for concept in run.concepts if concept.provided]
            if names is not None and list(map(str, names)) != own:
                raise InputError(f"The run in {initial} was given the concepts {own}. Pass the same, in that order.")
            return run.initial, run.encoder
        with as_input_error():
            initial = import_cem(initial)
    if initial is None or not isinstance(initial.backbone, ImageEncoder):
        return initial, None
    # A ResNet stays frozen, so that each photograph passes through it once.
    net, head = initial.backbone, copy.deepcopy(initial)
    head.backbone = build_backbone("identity", [head.latent_size])
    return head, encoder_class("Photos")(net.name, device, net.state_dict(), net.options)


def check_sizes(initial: CEM, given: Labelled) -> None:
    expected = max(given.concepts.shape[1], 1), given.n_classes
    if (initial.n_concepts, initial.n_classes) != expected:
        raise InputError(
            f"The initial model has {initial.n_concepts} concepts and {initial.n_classes} classes, but the data have "
            f"{given.concepts.shape[1]} and {expected[1]}. Pass the concepts and classes that it was trained on."
        )


def placed_initial(initial: CEM, data: TrainingData) -> CEM:
    """A copy of the user's trained model, on the run's device."""
    model = copy.deepcopy(initial).to(data.y.device)
    with as_input_error():
        width = latent_size(model.backbone, data.x[:2].to(model.device))
    if width != model.latent_size:
        raise InputError(f"The initial model expects {model.latent_size} features, but these rows give {width}.")
    return model
