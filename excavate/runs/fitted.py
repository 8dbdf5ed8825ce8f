"""Everything that a finished excavation consists of."""

from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from excavate_cem import CEM, CEMOutput, run_cem

from ..data.inputs import Classes
from ..data.splits import Seen
from ..encoders.base import Encoder, Exhibit, Sign
from ..evaluation.bank import Bank


@dataclass(frozen=True)
class Concept:
    name: str
    provided: bool
    parent: str | None  # the concept whose rows this was split from; None if it cuts across all, or was provided
    parent_on: bool | None  # which side of the parent
    size: int  # training rows labelled on
    stability: float | None  # overlap (Dice) with the cluster that another sample or start gave
    prototypes: list[int]  # the training rows that activate it most
    near_misses: list[int] = field(default_factory=list)  # the rows of its set that came closest but are off
    signs: list[Sign] = field(default_factory=list)
    view: int | None = None  # which of the run's views shows its set
    graded: bool = False  # one end of a direction that predicts the label, not a cluster
    suggestion: str | None = None  # a name that a model proposed and nobody has accepted


@dataclass(frozen=True)
class Rows:
    """Rows as the final model's backbone leaves them. All that lies above it can be rerun and refitted from these."""

    latent: Tensor
    y: Tensor
    states: Tensor  # [N, concepts]: 1, 0 or NaN

    def take(self, rows: Tensor) -> "Rows":
        return Rows(self.latent[rows], self.y[rows], self.states[rows])


@dataclass(frozen=True)
class Test:
    rows: Rows  # with the provided concepts' true states
    bank: Bank | None
    initial_accuracy: float | None
    scored: Tensor  # bool [N]: the rows whose inputs the run has not used
    keys: Tensor  # [N]: of their inputs
    notes: list[str]


@dataclass(frozen=True)
class View:
    """A sample of one set, in the few dimensions where it varies most for the first model."""

    rows: Tensor
    vectors: Tensor


@dataclass(frozen=True)
class Whole:
    """All the training rows, where ``Fitted.train`` is only a sample of them."""

    sample: Tensor  # the numbers of the sampled rows
    labels: Tensor  # [N, discovered]


@dataclass
class Fitted:
    initial: CEM
    final: CEM
    encoder: Encoder
    input_shape: list[int]  # of one encoded row
    classes: Classes
    concepts: list[Concept]
    train: Rows  # with all the labels that the final model was trained on
    validation_latent: Tensor
    views: list[View]
    exhibits: dict[int, Exhibit]  # by training row
    record: dict[str, Any]  # how it was run: method, seed, back end, device, timings
    explained: dict[int, Exhibit]  # by row of ``shown``
    test: Test | None = None
    metrics: dict[str, Any] | None = None  # of the last evaluation
    whole: Whole | None = None
    seen: Seen | None = None  # format versions 1 and 2 do not hold it

    @property
    def n_provided(self) -> int:
        return sum(concept.provided for concept in self.concepts)

    @property
    def labels(self) -> Tensor:
        return self.train.states[:, self.n_provided :]

    @property
    def all_labels(self) -> Tensor:
        return self.whole.labels if self.whole else self.labels

    @property
    def taken_names(self) -> list[str]:
        """The columns of its table or frame. A concept of the same name would be set by them in ``predict``."""
        source = self.record.get("source") or {}
        named = [source.get(key) for key in ("label", "image_column", "text_column")]
        return [*filter(None, named), *source.get("columns", []), *getattr(self.encoder, "meanings", ())]

    @property
    def shown(self) -> Rows:
        """The rows whose predictions the report explains."""
        return self.train if self.test is None else self.test.rows

    @property
    def sign_names(self) -> list[str]:
        return list(dict.fromkeys(sign.name for concept in self.concepts for sign in concept.signs))

    def run(self, latent: Tensor, states: Tensor | None = None) -> CEMOutput:
        """The final model's outputs on the CPU, with ``states`` as interventions."""
        slots = states if self.concepts else None
        output = CEMOutput(*(part.cpu() for part in run_cem(self.final, latent, slots, from_latent=True)))
        return output._replace(concept_logits=output.concept_logits[:, : len(self.concepts)])


def set_of(concept: Concept, concepts: list[Concept], states: Tensor, logits: Tensor) -> Tensor:
    """The rows on the concept's side of its parent: by ``states`` where they know, else as predicted."""
    if concept.parent is None:
        return torch.ones_like(logits[:, 0], dtype=torch.bool)
    column = [each.name for each in concepts].index(concept.parent)
    on = logits[:, column] >= 0
    if column < states.shape[1]:
        on = torch.where(states[:, column].isnan(), on, states[:, column] == 1)
    return on if concept.parent_on else ~on
