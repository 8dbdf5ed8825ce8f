"""A CEM that is already trained, in place of the first training."""

import copy
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path

import torch
from torch import Tensor

from excavate_cem import CEM, ImageEncoder, Preprocessing, build_backbone, import_cem, latent_size, run_cem
from excavate_kernels import agreement_matrix

from ..data.splits import Seen
from ..encoders.base import Encoder
from ..encoders.choice import encoder_class
from ..errors import InputError, as_input_error, note
from .preparation import Divided
from .storage import read_run
from .training import TrainingData

_FEWEST_TO_CHECK, _MOST_TO_CHECK = 100, 2000  # rows


@dataclass(frozen=True)
class Initial:
    model: CEM
    encoder: Encoder | None = None  # if it brings one
    concept_names: list[str] | None = None
    seen: Seen | None = None
    imported: bool = True  # it was trained elsewhere, on rows that we do not know
    activation_unknown: bool = False


def import_described(initial: Path, activation: str | None = None, preprocessing: str | None = None) -> CEM:
    """A checkpoint with what the options of the same names say of it."""
    with as_input_error():
        photos = None if preprocessing is None else _preprocessing(preprocessing)
        return import_cem(initial, activation=activation or "leakyrelu", preprocessing=photos)


def _preprocessing(text: str) -> Preprocessing:
    """From ``size,mean,std``, with one mean and std or three of each, and ``,crop`` to cut out the middle."""
    size, *numbers = text.removesuffix(",crop").split(",")
    half = len(numbers) // 2
    with suppress(ValueError):
        values = list(map(float, numbers))
        if len(values) in (2, 6):
            return Preprocessing(int(size), values[:half], values[half:], crop=text.endswith(",crop"))
    raise InputError(f"--preprocessing takes a size, a mean and a std, as in 64,0.5,0.5; got {text!r}.")


def open_initial(initial: CEM | str | Path, device: torch.device) -> Initial:
    if isinstance(initial, str | Path):
        if Path(initial).is_dir():
            return _of_run(Path(initial), device)
        with as_input_error():
            model = import_cem(initial)
        # The first release's files show that they have no activation, and no others show theirs.
        return replace(open_initial(model, device), activation_unknown=model.layout.activation != "none")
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


def placed_initial(initial: Initial, data: TrainingData, names: list[str]) -> CEM:
    """A copy of the user's trained model, on the run's device. What its file does not record is checked on the rows."""
    model = copy.deepcopy(initial.model).to(data.y.device)
    with as_input_error():
        width = latent_size(model.backbone, data.x[:2].to(model.device))
    if width != model.latent_size:
        raise InputError(f"The initial model expects {model.latent_size} features, but these rows give {width}.")
    if initial.imported and data.n_own >= _FEWEST_TO_CHECK:
        rows = slice(0, data.n_own, max(1, data.n_own // _MOST_TO_CHECK))
        latent, y, concepts = run_cem(model, data.x[rows], only="latent").latent, data.y[rows], data.concepts[rows]
        if initial.activation_unknown:
            _choose_activation(model, latent, y, concepts)
        output = run_cem(model, latent, from_latent=True)
        _check_order(output.concept_logits >= 0, concepts, "concept", names)
        classes = torch.arange(data.n_classes, device=y.device)
        if data.n_classes <= _MOST_TO_CHECK:
            predicted, numbers = output.task_logits.argmax(1, keepdim=True), list(map(str, range(1, len(classes) + 1)))
            _check_order(predicted == classes, (y[:, None] == classes).float(), "class, in sorted order,", numbers)
    return model


def _choose_activation(model: CEM, latent: Tensor, y: Tensor, concepts: Tensor) -> None:
    """Keep the usual one, unless the weights make plainly fewer errors with another."""
    usual, errors, known = model.layout, {}, ~concepts.isnan()
    for activation in ("leakyrelu", "relu", "sigmoid", "none"):
        model.layout = replace(usual, activation=activation)
        output = run_cem(model, latent, from_latent=True)
        wrong_concepts = (((output.concept_logits >= 0) != concepts) & known).sum() / known.sum().clamp(min=1)
        errors[activation] = float((output.task_logits.argmax(1) != y).float().mean() + wrong_concepts)
    best = min(errors, key=errors.__getitem__)
    model.layout = replace(usual, activation=best) if errors[best] < 0.8 * errors[usual.activation] - 0.005 else usual
    if model.layout != usual:
        note(f"Using the activation {best}, with which the checkpoint fits these rows best. --activation sets another")


def _check_order(predicted: Tensor, truth: Tensor, kind: str, names: list[str]) -> None:
    """Refuse a model whose outputs stand for other columns of ``truth`` than their own."""
    if truth.shape[1] < 2:
        return
    mccs = agreement_matrix(predicted, truth)
    best, own = mccs.max(1), mccs.diagonal()
    # Both must fit better elsewhere, or a poor output would be refused for resembling a good one.
    misplaced = (best.values > 0.6) & (best.values > own + 0.3) & (best.values > own[best.indices] + 0.3)
    if misplaced.any():
        output = int(misplaced.byte().argmax())
        raise InputError(
            f"The initial model's output for {kind} {names[output]} predicts {names[int(best.indices[output])]} "
            "instead. Give them in the order that it was trained with."
        )
