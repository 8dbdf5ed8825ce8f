"""Very many rows: concepts are found on a sample, then all rows stream past twice, to be labelled and trained on."""

from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from excavate_cem import run_cem

from ..data.streamed import MOST_BYTES_HELD
from .fitted import Whole
from .journal import Outcome, Report
from .stages import Excavation
from .training import Training

_MOST_ROWS_HELD, _FEWEST_ROWS_HELD = 120_000, 5000
_CHUNK_VALUES = 1 << 24
_BATCH_VALUES, _RATE = 1 << 19, 2e-3


def sample_of(rows: Any) -> Tensor | None:
    """The rows to hold in memory, or ``None`` for all."""
    most = min(_MOST_ROWS_HELD, max(_FEWEST_ROWS_HELD, MOST_BYTES_HELD // (4 * rows.shape[1:].numel())))
    return torch.randperm(len(rows))[:most].sort().values if len(rows) > most else None


def extend(training: Training, result: Excavation, sample: Tensor, x: Any, y: Tensor, concepts: Tensor) -> Whole:
    """Label every row with the sample's final model, then train that model once on them all."""
    model, shards, P, device = result.final, training.journal.shards, concepts.shape[1], result.labels.device
    if model is result.initial:
        return Whole(sample, concepts.new_empty(len(x), 0).cpu())

    def label(report: Report) -> Outcome:
        chunks = shards.own(torch.arange(len(x))).split(max(1, _CHUNK_VALUES // x.shape[1:].numel()))
        on = []
        for done, rows in enumerate(chunks, 1):
            logits = run_cem(model, x[rows.to(x.device)], only="concept_logits").concept_logits
            on.append(logits[:, P : result.labels.shape[1]] >= 0)
            report(done / len(chunks))
        return {"on": shards.gathered(torch.cat(on).byte())}, None

    found = training.journal.stage(f"Labelling all {len(x):,} rows", label, together=True)[0]["on"].to(device).float()
    found[sample] = result.labels[: len(sample), P:]
    concepts, settings = concepts.to(device), training.settings
    none = torch.zeros_like(y, dtype=torch.bool)
    everything = replace(
        training.data, x=x, y=y.to(device), concepts=concepts, held_out=none, unseen=none, n_own=len(x)
    )
    size = settings.batch_size or min(1024, max(64, _BATCH_VALUES // x.shape[1:].numel())) * shards.size
    once = replace(settings, epochs=1, batch_size=size, learning_rate=min(settings.learning_rate or _RATE, _RATE))
    replace(training, data=everything, settings=once).fit(
        model, torch.cat([concepts, found], 1), f"Training on all {len(x):,} rows", final=True
    )
    return Whole(sample, found.cpu())
