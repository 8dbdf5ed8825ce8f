"""Checks what ``fit`` was given, before any training, and lays it out on the device."""

from dataclasses import dataclass
from typing import Any, Self

import torch
from torch import Tensor, nn

from excavate_cem import CEM, Schedule, fit_cem, latent_size, place

from ..data.inputs import Classes, held_out_count, read_states, unpack
from ..data.streamed import Streamed
from ..encoders.base import Encoder
from ..encoders.pretrained import Pretrained
from ..errors import InputError
from .journal import Journal, Outcome, Report
from .training import TrainingData, fill_slots

_FEWEST_ROWS = 20
_HEAD_RATE, _PRETRAINED_RATE = 2e-3, 5e-5


@dataclass(frozen=True)
class Labelled:
    """The user's rows, then any validation rows, as the encoder read them."""

    rows: Any
    y: Tensor
    concepts: Tensor
    held_out: Tensor
    n_own: int
    n_classes: int


def labelled_rows(
    encoder: Encoder,
    rows: Any,
    y: Tensor,
    concepts: Tensor,
    classes: Classes,
    validation: Any,
    held_out: Any,
    sample: Tensor | None,
) -> Labelled:
    """Hold out the ``validation`` rows, or those marked ``held_out``, or else a random tenth to fifth.

    Of the user's rows, only those of ``sample`` are taken, if there is one.
    """
    if sample is not None or isinstance(rows, Streamed):
        chosen = torch.arange(len(rows)) if sample is None else sample
        held_out = None if held_out is None else read_states(held_out, "held_out", len(rows), 1)[chosen]
        rows, y, concepts = rows[chosen], y[chosen], concepts[chosen]
    N, concepts = len(rows), concepts.to(y.device)
    if N < _FEWEST_ROWS:
        raise InputError(f"X has {N} rows. Training needs at least {_FEWEST_ROWS}, and discovery some hundreds.")
    if validation is None:
        marks = (
            torch.randperm(N) < held_out_count(N) if held_out is None else read_states(held_out, "held_out", N, 1) == 1
        )
        if not 0 < marks.sum() <= N / 2:
            raise InputError(f"held_out marks {int(marks.sum())} of {N} rows. Mark about a tenth, and at most half.")
        return Labelled(rows, y, concepts, marks.flatten().to(y.device), N, len(classes.values))
    parts = validation if isinstance(validation, tuple | list) else (validation,)
    if len(parts) > 3 or held_out is not None:
        raise InputError("validation must be (X, y), (X, y, concepts) or a Dataset of those, and replaces held_out.")
    more_x, more_y, more_concepts = unpack(*parts)
    more = encoder.read(more_x, "validation X")
    more = more[torch.arange(len(more))] if isinstance(more, Streamed) else more
    more_y = classes.encode(more_y, len(more))
    if (more_y < 0).any():
        raise InputError("The validation rows have a class that y does not. Move those rows to the training set.")
    more_concepts = read_states(more_concepts, "validation concepts", len(more), concepts.shape[1])
    y, concepts = (torch.cat([a, b.to(a.device)]) for a, b in ((y, more_y), (concepts, more_concepts)))
    rows = torch.cat([rows, more.to(rows.device)]) if isinstance(rows, Tensor) else rows + more
    return Labelled(rows, y, concepts, torch.arange(len(rows), device=y.device) >= N, N, len(classes.values))


def training_data(encoder: Encoder, given: Labelled, journal: Journal) -> TrainingData:
    if encoder.slow:

        def encode(report: Report) -> Outcome:
            return {"x": journal.shards.gathered(encoder.encode(journal.shards.own(given.rows), report))}, None

        x = journal.stage("Computing features", encode, together=True)[0]["x"]
    else:
        x = encoder.encode(given.rows)
    y, concepts, held_out = (each.to(journal.device) for each in (given.y, given.concepts, given.held_out))
    return TrainingData(place(x, journal.device), y, concepts, held_out, given.n_own, given.n_classes)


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


def fine_tune(encoder: Pretrained, given: Labelled, epochs: int, journal: Journal) -> None:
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
