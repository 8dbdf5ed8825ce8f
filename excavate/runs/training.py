"""Builds and trains the CEMs of one excavation."""

import copy
from dataclasses import dataclass

import torch
from torch import Tensor, nn

from excavate_cem import CEM, CEMOutput, ConceptModel, Schedule, fit_cem, latent_size, run_cem
from excavate_kernels import agreement_matrix

from ..discovery.settings import require
from ..encoders.choice import named_backbone
from ..errors import as_input_error
from .journal import Journal, Outcome, Report

_STEPS = 800  # in one short training
_MOST_EPOCHS = 40
_FEW_CONCEPTS = 24


@dataclass(frozen=True)
class TrainingSettings:
    """The split method's defaults. ``None`` follows the size of the data."""

    epochs: int | None = None
    batch_size: int | None = None
    learning_rate: float | None = None
    weight_decay: float = 0.2
    one_cycle: bool = True
    patience: int | None = None
    concept_weight: float | None = None
    intervention_rate: float | None = None
    swap_weight: float = 0.15  # in the last training
    rarity_weights: bool = False
    jitter: bool = True  # when retraining on images that bear it
    embedding_size: int = 16
    fine_tuning_epochs: int = 2

    def __post_init__(self) -> None:
        positive = (self.epochs, self.learning_rate, self.patience, self.embedding_size, self.fine_tuning_epochs)
        require(
            self,
            all(value is None or value > 0 for value in positive),
            "epochs, learning_rate, patience, embedding_size and fine_tuning_epochs above 0",
        )
        require(self, self.batch_size is None or self.batch_size >= 4, "batch_size ≥ 4")
        require(
            self,
            min(self.weight_decay, self.concept_weight or 0, self.swap_weight) >= 0,
            "weights and decay of at least 0",
        )
        require(self, 0 <= (self.intervention_rate or 0) <= 1, "intervention_rate from 0 to 1")


PAPER_TRAINING = TrainingSettings(
    epochs=300,
    batch_size=2048,
    learning_rate=1e-3,
    weight_decay=0.0,
    one_cycle=False,
    patience=25,
    concept_weight=10.0,
    intervention_rate=0.25,
    swap_weight=0.0,
    rarity_weights=True,
    jitter=False,
)


@dataclass(frozen=True)
class TrainingData:
    """The user's rows, followed by any validation rows. All but ``x`` are on the model's device."""

    x: Tensor
    y: Tensor
    concepts: Tensor
    held_out: Tensor  # bool [N]: kept from every model that discovery looks at
    unseen: Tensor  # bool [N]: those of them that repeat no input that the first model was trained on
    keys: Tensor  # [N]: equal where the inputs are
    groups: Tensor | None  # [N]: equal where rows are related
    n_own: int  # rows before the validation rows, which no model trains on
    n_classes: int

    @property
    def checking(self) -> Tensor:
        """The rows that say when to stop training. An initial model may have seen all that are held out."""
        return self.unseen if self.unseen.any() else self.held_out


@dataclass(frozen=True)
class Training:
    data: TrainingData
    backbone: str | nn.Module
    settings: TrainingSettings
    compile: bool | None
    journal: Journal

    def new_backbone(self, start: CEM | None = None) -> tuple[nn.Module, int]:
        """A copy of the backbone of ``start`` or a new one, and the size of its latent."""
        x, device = self.data.x, self.data.y.device
        source = self.backbone if start is None else start.backbone
        with as_input_error():
            if isinstance(source, str):
                backbone = named_backbone(source, x.shape[1:], x[: self.data.n_own])
            else:
                backbone = copy.deepcopy(source)
            return backbone, latent_size(backbone.to(device), x[:2].to(device))

    def new_model(self, n_concepts: int, start: CEM | None = None) -> CEM:
        """A CEM with fresh concept layers."""
        # With no concepts at all, one unlabelled embedding carries the task.
        sizes, size = (max(n_concepts, 1), self.data.n_classes), self.settings.embedding_size
        return CEM(*self.new_backbone(start), *sizes, embedding_size=size).to(self.data.y.device)

    def fit(
        self, model: ConceptModel, labels: Tensor, title: str, *, final: bool = False, jitter: bool = False
    ) -> None:
        """Train on the rows that are not held out or, if ``final``, on all the user's rows for longer."""
        data, settings = self.data, self.settings
        rows = torch.arange(data.n_own, device=labels.device) if final else (~data.held_out).nonzero()[:, 0]
        weight = settings.concept_weight
        if weight is None:
            # Low at first, so that the model learns the task's own distinctions, which are what we look for.
            weight = model.n_concepts * (1.5 if labels.shape[1] > data.concepts.shape[1] else 0.5)
            if model.n_concepts > _FEW_CONCEPTS:  # many that say the same would drown the task
                weight = min(weight, 2 * _distinct_count(labels))

        embeds = isinstance(model, CEM)  # RandInt and swapping are not for the baselines

        def run(report: Report) -> Outcome:
            fit_cem(
                model,
                data.x,
                data.y,
                fill_slots(labels, model),
                self._schedule(model, len(rows), final),
                concept_weight=weight,
                intervention_rate=settings.intervention_rate if embeds else 0,
                swap_weight=settings.swap_weight if final and embeds and labels.shape[1] else 0,
                paper_weights=settings.rarity_weights,
                jitter=jitter,
                rows=rows,
                validation_rows=None if final else data.checking.nonzero()[:, 0],
                compile=self.compile,
                together=self.journal.shards.size > 1,
                on_progress=report,
            )
            return model.state_dict(), None

        model.eval().load_state_dict(self.journal.stage(title, run, together=True)[0])

    def embed(self, model: ConceptModel, x: Tensor | None = None) -> CEMOutput:
        """The model's outputs on ``x``, by default all rows. Each process runs its own share of them."""
        shards = self.journal.shards
        return CEMOutput(*map(shards.gathered, run_cem(model, shards.own(self.data.x if x is None else x))))

    def _schedule(self, model: ConceptModel, rows: int, final: bool) -> Schedule:
        settings = self.settings
        batch_size = max(64, 32 * self.journal.shards.size, min(512, rows // 256))
        epochs = min(_MOST_EPOCHS, max(2, round(_STEPS * batch_size / rows)))
        if final:
            epochs, batch_size = 2 * epochs, batch_size * 3 // 2
        # These backbones are normalised throughout. Others may not be, or may be pretrained.
        rate = 1e-2 if getattr(model.backbone, "builtin_name", None) in ("mlp", "cnn") else 2e-3
        return Schedule(
            settings.epochs or epochs,
            max(settings.batch_size or batch_size, 4 * self.journal.shards.size),
            settings.learning_rate or rate,
            settings.weight_decay,
            settings.one_cycle,
            settings.patience,
        )

    def bears_jitter(self, model: ConceptModel) -> bool:
        """Whether the rows are images whose class, as ``model`` sees it, survives a shift by one pixel."""
        x = self.data.x
        if not self.settings.jitter or x.ndim != 4 or min(x.shape[2:]) < 16:
            return False
        sample = x[:: max(1, len(x) // 500)]
        true, *shifted = (
            self.embed(model, each).task_logits.argmax(1) for each in (sample, sample.roll(1, 2), sample.roll(1, 3))
        )
        return all((each == true).float().mean() > 0.85 for each in shifted)


def _distinct_count(labels: Tensor) -> float:
    """How many unrelated concepts would be as varied as these: the participation ratio of their correlations."""
    sample = labels[:: max(1, len(labels) // 10_000)]
    correlations = agreement_matrix(sample, sample)
    return max(1.0, float(correlations.trace().square() / correlations.square().sum().clamp(min=1)))


def fill_slots(states: Tensor, model: ConceptModel) -> Tensor:
    """``states`` with an unknown column for the unlabelled embedding of a model that has no concepts."""
    return states if states.shape[1] else states.new_full((len(states), model.n_concepts), torch.nan)
