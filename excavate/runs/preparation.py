"""Checks what ``fit`` was given, before any training, and lays it out on the device."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Self

import numpy as np
import torch
from torch import Tensor, nn

from excavate_cem import CEM, Schedule, fit_cem, latent_size, place

from ..data.inputs import Classes, read_states, unpack
from ..data.splits import Seen, are_few, groups_of, hold_out, linked, repeats
from ..data.streamed import Streamed
from ..encoders.base import Encoder
from ..encoders.pretrained import Pretrained
from ..errors import InputError, note
from .journal import Journal, Outcome, Report
from .training import TrainingData, fill_slots

_FEWEST_ROWS = 20
_HEAD_RATE, _PRETRAINED_RATE = 2e-3, 5e-5


@dataclass(frozen=True)
class Labelled:
    """Rows as the encoder read them, with their labels."""

    rows: Any
    y: Tensor
    concepts: Tensor
    keys: Tensor  # of their inputs, on the CPU

    def take(self, chosen: Tensor) -> "Labelled":
        return Labelled(self.rows[chosen], self.y[chosen], self.concepts[chosen], self.keys[chosen])

    def followed_by(self, more: "Labelled") -> "Labelled":
        rows = (
            self.rows + more.rows
            if isinstance(self.rows, list)
            else torch.cat([self.rows, more.rows.to(self.rows.device)])
        )
        concepts = torch.cat([self.concepts, more.concepts.to(self.concepts.device)])
        return Labelled(rows, torch.cat([self.y, more.y]), concepts, torch.cat([self.keys, more.keys]))


@dataclass(frozen=True)
class Divided(Labelled):
    """The user's rows, then any validation rows."""

    held_out: Tensor
    unseen: Tensor  # the held-out rows whose inputs the first model is not trained on
    groups: Tensor | None  # equal where rows are related
    n_own: int
    n_classes: int


def read_validation(
    encoder: Encoder, validation: Any, classes: Classes, read_concepts: Callable[[Any, str, int], Tensor]
) -> Labelled:
    parts = validation if isinstance(validation, tuple | list) else (validation,)
    if len(parts) > 3:
        raise InputError("validation must be (X, y), (X, y, concepts) or a Dataset of those.")
    X, y, concepts = unpack(*parts)
    rows = encoder.read(X, "validation X")
    rows = rows[torch.arange(len(rows))] if isinstance(rows, Streamed) else rows
    codes = classes.encode(y, len(rows))
    if (codes < 0).any():
        raise InputError("The validation rows have a class that y does not. Move those rows to the training set.")
    return Labelled(rows, codes, read_concepts(concepts, "validation concepts", len(rows)), encoder.keys(rows))


def _related(groups: Any, own: int, validation: int) -> np.ndarray:
    """Group numbers. They may go on to cover the validation rows, which are otherwise related to none."""
    values = np.asarray(groups.cpu() if isinstance(groups, Tensor) else groups)
    if values.shape not in ((own,), (own + validation,)):
        raise InputError(f"groups must hold one value for each of the {own} rows of X, got shape {list(values.shape)}.")
    numbers = linked(values.astype(str) if values.dtype.kind == "O" else values)
    return np.concatenate([numbers, np.arange(len(numbers), own + validation)])


def divided(
    own: Labelled,
    n_classes: int,
    seed: int,
    *,
    validation: Labelled | None,
    held_out: Any,
    groups: Any,
    sample: Tensor | None,
    earlier: Seen | None,
) -> Divided:
    """Hold out the ``validation`` rows, or those marked ``held_out``, or else a tenth to a fifth of each class.

    Args:
        sample: The only rows of ``own`` to take, if not all.
        earlier: The inputs that the initial model's run has used, if that is known.
    """
    if validation is not None and held_out is not None:
        raise InputError("Pass validation or held_out, not both: each says which rows are held out.")
    count = len(own.y)
    chosen = torch.arange(count) if sample is None else sample
    if sample is not None or isinstance(own.rows, Streamed):
        own = own.take(chosen)
    N = len(chosen)
    if N < _FEWEST_ROWS:
        raise InputError(f"X has {N} rows. Training needs at least {_FEWEST_ROWS}, and discovery some hundreds.")
    rows, related = own, None
    if groups is not None:
        related = _related(groups, count, 0 if validation is None else len(validation.y))
        related = np.concatenate([related[chosen.numpy()], related[count:]])
    if validation is not None:
        rows = own.followed_by(validation)
        marks = torch.arange(len(rows.y)) >= N
    elif held_out is not None:
        marks = read_states(held_out, "held_out", count, 1)[:, 0].cpu()[chosen] == 1
        if not 0 < marks.sum() <= N / 2:
            raise InputError(f"held_out marks {int(marks.sum())} of {N} rows. Mark about a tenth, and at most half.")
    else:
        trained = None if earlier is None else earlier.among(own.keys, earlier.first).numpy()
        random = np.random.default_rng(seed)
        marks = torch.from_numpy(hold_out(own.y.numpy(), groups_of(own.keys, related), random, trained))
    unseen = _unseen(rows.keys, marks, earlier)
    numbers = None if related is None else torch.from_numpy(related)
    return Divided(rows.rows, rows.y, rows.concepts, rows.keys, marks, unseen, numbers, N, n_classes)


def _unseen(keys: Tensor, held_out: Tensor, earlier: Seen | None) -> Tensor:
    unseen = held_out if are_few(keys) else held_out & ~repeats(keys, keys[~held_out])
    if not unseen.any():
        raise InputError("Every validation or held-out row repeats the input of a training row. Hold out other rows.")
    if repeated := int((held_out & ~unseen).sum()):
        note(
            f"{repeated:,} of {int(held_out.sum()):,} held-out rows repeat a training row's input, and confirm nothing"
        )
    return unseen if earlier is None else unseen & ~earlier.among(keys, earlier.first)


def seen_after(given: Divided, all_keys: Tensor, earlier: Seen | None, *, is_initial_given: bool) -> Seen:
    """What the run has used once it ends. A model that was trained elsewhere may know any training row."""
    own, validation = given.keys[: given.n_own], given.keys[given.n_own :]
    if earlier is not None:
        trained, validation = torch.cat([all_keys, earlier.trained]), torch.cat([validation, earlier.validation])
        return Seen(earlier.first, trained.unique(), validation.unique())
    first = own if is_initial_given else given.keys[~given.held_out]
    return Seen(first.unique(), all_keys.unique(), validation.unique())


def training_data(encoder: Encoder, given: Divided, journal: Journal) -> TrainingData:
    if encoder.slow:

        def encode(report: Report) -> Outcome:
            return {"x": journal.shards.gathered(encoder.encode(journal.shards.own(given.rows), report))}, None

        x = journal.stage("Computing features", encode, together=True)[0]["x"]
    else:
        x = encoder.encode(given.rows)
    labels = (each.to(journal.device) for each in (given.y, given.concepts, given.held_out, given.unseen, given.keys))
    y, concepts, held_out, unseen, keys = labels
    x, groups = place(x, journal.device), None if given.groups is None else given.groups.to(journal.device)
    return TrainingData(x, y, concepts, held_out, unseen, keys, groups, given.n_own, given.n_classes)


class _Reading(nn.Module):
    """A pretrained network that takes row numbers, so that prepared images are never all in memory."""

    def __init__(self, encoder: Pretrained, rows: Any) -> None:
        super().__init__()
        self.encoder, self.rows, self.net = encoder, rows, encoder.net

    def train(self, mode: bool = True) -> Self:
        super().train(mode)
        for module in self.modules():
            if isinstance(module, nn.BatchNorm2d):  # a few small batches would spoil the published statistics
                module.eval()
        return self

    def forward(self, numbers: Tensor) -> Tensor:
        return self.net(self.encoder.prepare(self.rows, numbers.tolist()).to(self.encoder.device))


def fine_tune(encoder: Pretrained, given: Divided, epochs: int, journal: Journal) -> None:
    """Train the encoder's network under a CEM, on the rows that are not held out."""

    def run(report: Report) -> Outcome:
        reading, numbers = _Reading(encoder, given.rows), torch.arange(len(given.y), device=journal.device)
        for parameter in reading.parameters():
            vars(parameter)["learning_rate_scale"] = _PRETRAINED_RATE / _HEAD_RATE
        width, slots = latent_size(reading, numbers[:2]), max(given.concepts.shape[1], 1)
        model = CEM(nn.Sequential(reading, nn.BatchNorm1d(width)), width, slots, given.n_classes).to(journal.device)
        fit_cem(
            model,
            numbers,
            given.y,
            fill_slots(given.concepts, model),
            Schedule(epochs, max(32, 8 * journal.shards.size), _HEAD_RATE, weight_decay=0.01, one_cycle=True),
            concept_weight=slots / 2,
            rows=(~given.held_out).nonzero()[:, 0],
            compile=False,
            together=journal.shards.size > 1,
            on_progress=report,
        )
        return encoder.net.state_dict(), None

    encoder.tuned = dict(journal.stage("Fine-tuning the pretrained network", run, together=True)[0])
    encoder.net.load_state_dict(encoder.tuned)
