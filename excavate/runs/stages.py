"""Each method's stages in order: train, embed, cluster, label, retrain."""

from dataclasses import asdict, dataclass, field

import torch
from torch import Tensor

from excavate_cem import CEM, CEMOutput

from ..discovery import paper
from ..discovery.evidence import Evidence
from ..discovery.result import Discovery, Origin
from ..discovery.settings import PaperSettings, SplitSettings
from ..discovery.split import EXPLAINED, split_concepts
from .journal import Outcome, Report
from .training import Training

_PAPER_LIMIT = 10
_GOOD_ACCURACY = 0.9
_MOST_CYCLES = 3


@dataclass
class Excavation:
    initial: CEM
    final: CEM
    labels: Tensor  # [N, provided + discovered]
    origins: list[Origin] = field(default_factory=list)
    rejected: int | None = None  # proposals that the paper's checks called duplicates
    why_none: str | None = None
    steps: list[CEM] = field(default_factory=list)  # the paper's model after each new concept


def _first_model(training: Training) -> tuple[CEM, CEMOutput]:
    """Train in short cycles until the model is good or stops improving, since a poor one hides concepts."""
    data = training.data
    model, error = training.new_model(data.concepts.shape[1]), 1.0
    for cycle in range(1 if training.settings.epochs else _MOST_CYCLES):
        training.fit(model, data.concepts, "Training further" if cycle else "Training on the provided concepts")
        output = training.embed(model)
        before, error = error, float((output.task_logits.argmax(1) != data.y)[data.held_out].float().mean())
        if error < 1 - _GOOD_ACCURACY or (cycle and error > 0.85 * before):
            break
    return model, output


def _discover(
    training: Training, title: str, evidence: Evidence, settings: SplitSettings, limit: int | None
) -> Discovery:
    def search(_: Report) -> Outcome:
        found = split_concepts(evidence, settings, max_concepts=limit, n_provided=training.data.concepts.shape[1])
        return {"labels": found.labels}, [[asdict(each) for each in found.origins], found.unexplained, found.why_none]

    tensors, (origins, *rest) = training.journal.stage(title, search)
    return Discovery(tensors["labels"].to(evidence.latent.device), [Origin(**each) for each in origins], *rest)


def excavate_by_splitting(
    training: Training, settings: SplitSettings, limit: int | None, initial: CEM | None
) -> Excavation:
    data = training.data
    model, output = _first_model(training) if initial is None else (initial, training.embed(initial))
    result, jitter = Excavation(model, model, data.concepts), training.bears_jitter(model)
    if initial is not None and data.concepts.shape[1]:
        # A concept with no labels at all would be forgotten in retraining, so the model's own view stands in.
        result.labels = data.concepts.where(~data.concepts.isnan().all(0), (output.concept_logits >= 0).float())
    magnitude = torch.linalg.vector_norm(data.x.flatten(1).float(), dim=1).to(data.y.device)
    inputs = data.x if data.x.ndim == 2 and data.x.is_floating_point() and data.x.device == data.y.device else None
    # A model that the user trained may have seen every row but the validation rows.
    unseen = data.held_out if initial is None or data.n_own < len(data.y) else None
    for level in range(settings.max_levels):
        if len(result.origins) == limit:
            break
        if level:
            model = training.new_model(result.labels.shape[1], start=model)
            training.fit(model, result.labels, "Retraining, to look deeper", jitter=jitter)
            output = training.embed(model)
        C = result.labels.shape[1]
        states = result.labels.where(~result.labels.isnan(), output.concept_logits[:, :C].sigmoid())
        found = _discover(
            training,
            "Discovering deeper concepts" if level else "Discovering concepts",
            Evidence(output.embeddings[:, :C], states, output.latent, data.y, unseen, magnitude, inputs),
            settings,
            None if limit is None else limit - len(result.origins),
        )
        result.why_none = found.why_none
        result.labels = torch.cat([result.labels, found.labels], 1)
        result.origins += found.origins
        if not found.origins or any(each.graded for each in found.origins) or (found.unexplained or 0) < EXPLAINED:
            break
    if result.origins or initial is None:
        result.final = training.new_model(result.labels.shape[1], start=model)
        training.fit(
            result.final,
            result.labels,
            f"Retraining with {len(result.origins)} new concepts",
            final=True,
            jitter=jitter,
        )
    return result


def excavate_as_published(
    training: Training, settings: PaperSettings, limit: int | None, initial: CEM | None
) -> Excavation:
    """Figure 4, repeated until the limit is reached or no set gives a new concept."""
    data, shards = training.data, training.journal.shards
    if initial is None:
        initial = training.new_model(data.concepts.shape[1])
        training.fit(initial, data.concepts, "Training on the provided concepts")
    result, rejected = Excavation(initial, initial, data.concepts), 0
    rows = (~data.held_out).nonzero()[:, 0]
    output = training.embed(initial)
    while len(result.origins) < (_PAPER_LIMIT if limit is None else limit):
        probabilities = output.concept_logits[rows].sigmoid()
        for proposal in paper.proposals(output.embeddings[rows], probabilities, result.labels[rows], settings, shards):
            if proposal is not None:
                column = torch.full_like(data.concepts[:, 0], torch.nan).index_copy_(0, rows, proposal[0])
                labels = torch.cat([result.labels, column[:, None]], 1)
                model = training.new_model(labels.shape[1])
                training.fit(model, labels, f"Retraining with new concept {len(result.origins) + 1}")
                output = training.embed(model)
                if paper.is_new(output.concept_logits[rows].sigmoid(), settings, shards):
                    result.final, result.labels = model, labels
                    result.origins.append(proposal[1])
                    result.steps.append(model)
                    break
            rejected += 1
        else:
            break
    result.rejected = rejected
    result.why_none = f"Every set had fewer than {settings.min_set_size} rows, or gave only duplicates."
    return result
