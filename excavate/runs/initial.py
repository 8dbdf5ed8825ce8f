"""A CEM that is already trained, in place of the first training."""

import copy
from dataclasses import dataclass
from pathlib import Path

import torch

from excavate_cem import CEM, ImageEncoder, build_backbone, import_cem, latent_size

from ..data.splits import Seen
from ..encoders.base import Encoder
from ..encoders.choice import encoder_class
from ..errors import InputError, as_input_error
from .preparation import Divided
from .storage import read_run
from .training import TrainingData


@dataclass(frozen=True)
class Initial:
    model: CEM
    encoder: Encoder | None = None  # if it brings one
    concept_names: list[str] | None = None
    seen: Seen | None = None
    imported: bool = True  # it was trained elsewhere, on rows that we do not know


def open_initial(initial: CEM | str | Path, device: torch.device) -> Initial:
    if isinstance(initial, str | Path):
        if Path(initial).is_dir():
            return _of_run(Path(initial), device)
        with as_input_error():
            initial = import_cem(initial)
    if not isinstance(initial.backbone, ImageEncoder):
        return Initial(initial)
    # A ResNet stays frozen, so that each photograph passes through it once.
    net, head = initial.backbone, copy.deepcopy(initial)
    head.backbone = build_backbone("identity", [head.latent_size])
    return Initial(head, encoder_class("Photos")(net.name, device, net.state_dict(), net.options))


def _of_run(folder: Path, device: torch.device) -> Initial:
    from .earlier import is_imported, seen_by  # it loads pandas

    run = read_run(folder, None, device)
    names, seen = [concept.name for concept in run.concepts if concept.provided], seen_by(run)
    return Initial(run.initial, run.encoder, names, seen, seen is None or is_imported(run))


def check_sizes(initial: CEM, given: Divided) -> None:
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
