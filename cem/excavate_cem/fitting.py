"""Trains and runs a CEM on tensors."""

from collections.abc import Callable, Iterator

import torch
from torch import Tensor, distributed
from torch.nn import functional

from .batches import Batches, Jittered
from .loss import ConceptLoss
from .model import CEM, CEMOutput, ConceptModel
from .trainer import Schedule, train, worth_compiling

_SMALLEST_BUCKET = 32
_INFERENCE_BATCH = {"cpu": 256, "cuda": 1024}


def bucket(n_concepts: int) -> int:
    """The number of slots that a compiled model with this many concepts has."""
    return max(_SMALLEST_BUCKET, 1 << (n_concepts - 1).bit_length())


def _weights(y: Tensor, concepts: Tensor, n_classes: int, paper: bool) -> tuple[Tensor, Tensor, Tensor]:
    """The weights of concepts that are on, of concepts that are off, and of classes."""
    on, off = (concepts == 1).sum(0).clamp(min=1), (concepts == 0).sum(0)
    if paper:
        rarity = len(y) / on - 1
        class_sizes = concepts.new_zeros(n_classes).index_add_(0, y, concepts.new_ones(len(y)))
        return rarity, rarity, len(y) / class_sizes.clamp(min=1) - 1
    # Full balancing would push rare concepts' probabilities far above their frequency.
    return (off / on).sqrt().clamp(1, 10), concepts.new_ones(len(on)), concepts.new_ones(n_classes)


def fit_cem(
    model: ConceptModel,
    x: Tensor,
    y: Tensor,
    concepts: Tensor,
    schedule: Schedule,
    *,
    concept_weight: float = 10.0,
    intervention_rate: float | None = 0.25,
    swap_weight: float = 0.0,
    paper_weights: bool = False,
    jitter: bool = False,
    rows: Tensor | None = None,
    validation_rows: Tensor | None = None,
    compile: bool | None = None,
    together: bool = False,
    on_progress: Callable[[float], None] | None = None,
) -> int:
    """Train ``model`` in place, on its own device. Returns the number of epochs run.

    Args:
        y: Class numbers ``[N]``.
        concepts: ``[N, C]`` of 1, 0, or NaN for unsure.
        concept_weight: Weight of the mean concept loss against the task loss.
        intervention_rate: RandInt's chance of showing the model a concept's true value. ``None``
            draws a chance for each example, which prepares the model for any number of corrections.
        swap_weight: Weight of a loss that teaches the model to follow corrections even against its input.
        paper_weights: Weigh classes and concepts by their rarity, as the paper's code does.
        jitter: Shift images by up to a pixel, in all but the last epoch.
        rows: Train on only these rows.
        validation_rows: Rows whose loss decides when to stop early.
        compile: Whether to use ``torch.compile``. By default, on CUDA where the run is long enough.
        together: Share each batch among the processes of ``torch.distributed``. They must all hold the same
            rows and random state.
    """
    device = model.device
    y, concepts = y.to(device), concepts.to(device)
    if compile is None:
        compile = worth_compiling(device, schedule.epochs * len(x if rows is None else rows) // schedule.batch_size)
    trained = model.padded(bucket(model.n_concepts)) if compile and isinstance(model, CEM) else model
    spare = (0, trained.n_concepts - model.n_concepts)
    on, off, classes = _weights(y, concepts, model.n_classes, paper_weights)
    rates = torch.tensor([0.0, 1.0] if intervention_rate is None else [float(intervention_rate)] * 2, device=device)
    on, off = (functional.pad(w * concept_weight / model.n_concepts, spare) for w in (on, off))
    # A compiled step always has the term, so that all of a run's trainings share it.
    swap = torch.tensor(float(swap_weight), device=device) if swap_weight or compile else None
    loss = ConceptLoss(on, off, classes, rates, swap)

    data = [x, y, functional.pad(concepts, spare, value=torch.nan)]
    part = (distributed.get_rank(), distributed.get_world_size()) if together else (0, 1)
    batches = Batches(data, schedule.batch_size, device, shuffle=True, rows=rows, part=part)
    validation = None
    if validation_rows is not None:
        validation = Batches(batches.tensors, schedule.batch_size, device, shuffle=False, rows=validation_rows)
    source = Jittered(batches, schedule.epochs - 1) if jitter else batches
    epochs = train(
        trained,
        source,
        loss,
        schedule,
        validation=validation,
        compile=compile,
        together=together,
        on_progress=on_progress,
    )
    if isinstance(model, CEM) and isinstance(trained, CEM) and trained is not model:
        model.copy_common_weights(trained)
    model.eval()
    return epochs


@torch.no_grad()
def run_cem(
    model: ConceptModel,
    x: Tensor,
    interventions: Tensor | None = None,
    *,
    from_latent: bool = False,
    only: str | None = None,
) -> CEMOutput:
    """The model's outputs for all rows, in evaluation mode and full precision, on its device.

    Args:
        from_latent: ``x`` is the backbone's output.
        only: The one field to keep. The others are left with no columns.
    """
    device = model.device
    model.eval()
    forward = model.from_latent if from_latent else model

    def outputs(batch: Tensor, states: Tensor | None) -> Iterator[CEMOutput]:
        try:
            output = forward(batch.to(device), None if states is None else states.to(device))
        except torch.OutOfMemoryError:
            if len(batch) == 1:
                raise
        else:
            yield CEMOutput(*(part if only in (None, name) else part[:, :0] for name, part in output._asdict().items()))
            return
        for half in (slice(len(batch) // 2), slice(len(batch) // 2, None)):
            yield from outputs(batch[half], None if states is None else states[half])

    whole, start = None, 0
    for batch in x.split(_INFERENCE_BATCH.get(device.type, 256)):
        for output in outputs(batch, None if interventions is None else interventions[start : start + len(batch)]):
            whole = whole or CEMOutput(*(part.new_empty(len(x), *part.shape[1:]) for part in output))
            for all_rows, part in zip(whole, output, strict=True):
                all_rows[start : start + len(part)] = part
            start += len(output.latent)
    assert whole is not None
    return whole
