"""Each method's stages in order: train, embed, cluster, label, retrain."""

from dataclasses import asdict, dataclass, field

import torch
from torch import Tensor

from excavate_cem import CEM, CEMOutput, ConceptModel
from excavate_cem.scaling import Standardise

from ..discovery import paper
from ..discovery.evidence import MOST_FEATURES, Evidence
from ..discovery.result import Discovery, Origin
from ..discovery.settings import PaperSettings, SplitSettings
from ..discovery.split import EXPLAINED, split_concepts
from .journal import Outcome, Report
from .training import Training

_PAPER_LIMIT = 10
_GOOD_ACCURACY = 0.9
_MOST_CYCLES = 3
_CHUNK_ROWS = 4096


@dataclass
class Excavation:
    initial: CEM
    final: CEM
    labels: Tensor  # [N, provided + discovered]
    origins: list[Origin] = field(default_factory=list)
    rejected: int | None = None  # proposals that the paper's checks called duplicates
    why_none: str | None = None
    steps: list[CEM] = field(default_factory=list)  # the paper's model after each new concept


def train_in_cycles(training: Training, model: ConceptModel, labels: Tensor, title: str) -> CEMOutput:
    """Train in short cycles until the model is good or stops improving, since a poor one hides concepts."""
    data, error = training.data, 1.0
    for cycle in range(1 if training.settings.epochs else _MOST_CYCLES):
        training.fit(model, labels, "Training further" if cycle else title)
        output = training.embed(model)
        before, error = error, float((output.task_logits.argmax(1) != data.y)[data.checking].float().mean())
        if error < 1 - _GOOD_ACCURACY or (cycle and error > 0.85 * before):
            break
    return output


def _first_model(training: Training) -> tuple[CEM, CEMOutput]:
    model = training.new_model(training.data.concepts.shape[1])
    return model, train_in_cycles(training, model, training.data.concepts, "Training on the provided concepts")


@torch.no_grad()
def _as_evidence(x: Tensor) -> tuple[Tensor, Tensor | None]:
    """The size of each input, and the inputs themselves if they are vectors, free of their units and outliers."""
    if x.ndim != 2 or not x.is_floating_point():
        return torch.linalg.vector_norm(x.flatten(1).float(), dim=1), None
    scaling = Standardise(x.shape[1:]).to(x.device)
    scaling.adapt(x)
    scaled = torch.empty_like(x, dtype=torch.float32)
    for rows, out in zip(x.split(_CHUNK_ROWS), scaled.split(_CHUNK_ROWS), strict=True):
        out.copy_(scaling(rows))
    floor = scaled.amin(0)
    return torch.cat([(rows - floor).norm(dim=1) for rows in scaled.split(_CHUNK_ROWS)]), scaled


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
    magnitude, inputs = _as_evidence(data.x)
    magnitude = magnitude.to(data.y.device)
    inputs = inputs if inputs is not None and inputs.shape[1] <= MOST_FEATURES else None
    unseen = data.unseen if data.unseen.any() else None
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
            Evidence(
                output.embeddings[:, :C],
                states,
                output.latent,
                data.y,
                unseen,
                magnitude,
                inputs,
                data.keys,
                data.groups,
            ),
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
