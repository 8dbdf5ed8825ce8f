"""The CEM's training loss, with unsure labels and RandInt."""

from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn import functional

from .model import CEM, ConceptModel, intervene

_WRONG_CORRECTIONS = 0.1  # the largest share of an example's concepts


@dataclass(frozen=True)
class ConceptLoss:
    """Cross-entropy on the task plus weighted binary cross-entropy on the concepts.

    An unsure (NaN) concept label adds nothing and is never intervened on. All fields are tensors on
    the model's device, so that other values reuse the same compiled step.
    """

    on_weights: Tensor  # [C]: weight of a concept's term where it is on
    off_weights: Tensor  # [C]
    class_weights: Tensor  # [classes]
    rates: Tensor  # [2]: RandInt draws each example's intervention rate uniformly from this range
    swap_weight: Tensor | None = None  # of the task loss on a row's true concepts with another row's embeddings

    def __call__(self, model: ConceptModel, x: Tensor, y: Tensor, concepts: Tensor) -> Tensor:
        interventions, told = None, concepts
        if model.training:
            rate = torch.lerp(self.rates[0], self.rates[1], torch.rand_like(concepts[:, :1]))
            if self.swap_weight is not None:
                # A person's idea of a concept is never quite the model's. Where the other concepts or the
                # input say otherwise, one wrong correction should not decide.
                wrong = torch.rand_like(concepts) < _WRONG_CORRECTIONS * (self.swap_weight > 0) * torch.rand_like(rate)
                told = torch.where(wrong, 1 - concepts, concepts)
            interventions = told.where(torch.rand_like(concepts) < rate, torch.nan)
        output = model(x, interventions)
        weights = (concepts == 1) * self.on_weights + (concepts == 0) * self.off_weights
        errors = functional.binary_cross_entropy_with_logits(
            output.concept_logits.float(), concepts.nan_to_num(), weights, reduction="sum"
        )
        loss = functional.cross_entropy(output.task_logits.float(), y, self.class_weights) + errors / len(y)
        if self.swap_weight is None or not model.training or not isinstance(model, CEM):
            return loss
        # On training rows the model is soon right about every concept, so RandInt alone never shows it a
        # correction that contradicts the input. Detached, so that the backbone stays as accurate.
        pairs, logits = model.score(output.latent.detach())
        swapped = model.classify(pairs.roll(1, 0), intervene(logits.sigmoid().detach(), told))[0]
        return loss + self.swap_weight * functional.cross_entropy(swapped.float(), y, self.class_weights)
