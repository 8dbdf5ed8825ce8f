"""The contents of ``metrics.json``."""

from typing import Any

import torch
from torch import Tensor

from excavate_cem import CEMOutput, run_cem
from excavate_kernels import agreement_matrix

from ..runs.fitted import Concept, Fitted
from .bank import RECOVERED_MCC, Bank

_ACCURACIES = ("initial", "final", "intervened_discovered", "intervened_recovered", "intervened_all")
_SCORES = ("match", "match_mcc", "test_mcc", "test_auc", "test_auc_within_parent")


def auc(scores: Tensor, truth: Tensor) -> float | None:
    """The area under the ROC curve, ties counting half. ``None`` unless both 1 and 0 occur."""
    on, off = scores[truth == 1], scores[truth == 0].sort().values
    if not len(on) or not len(off):
        return None
    below = torch.searchsorted(off, on) + torch.searchsorted(off, on, right=True)
    return int(below.sum()) / (2 * len(on) * len(off))


def blank_metrics(fitted: Fitted) -> dict[str, Any]:
    """What is known before any evaluation, with ``None`` for the rest."""
    described = ("name", "parent", "parent_on", "size", "stability")
    return {key: value for key, value in fitted.record.items() if key != "settings"} | {
        "bank_size": None,
        "bank_recovered": None,
        "matched_on": None,
        "mean_test_auc": None,
        "task_accuracy": dict.fromkeys(_ACCURACIES),
        "provided": [{"name": c.name, "test_auc": None} for c in fitted.concepts if c.provided],
        "discovered": [
            {key: getattr(c, key) for key in described} | dict.fromkeys(_SCORES)
            for c in fitted.concepts
            if not c.provided
        ],
    }


@torch.no_grad()
def evaluate(fitted: Fitted, x: Tensor, y: Tensor, provided: Tensor, bank: Bank | None) -> dict[str, Any]:
    output = run_cem(fitted.final, x)
    logits, provided = output.concept_logits.cpu(), provided.cpu()

    def accuracy(of: CEMOutput) -> float:
        return int((of.task_logits.argmax(1).cpu() == y).sum()) / len(y)

    def intervened(*states: Tensor) -> float:
        if not fitted.concepts:
            return accuracy(output)
        return accuracy(fitted.final.from_latent(output.latent, torch.cat(states, 1).to(fitted.final.device)))

    metrics = blank_metrics(fitted)
    metrics["task_accuracy"] |= {"initial": accuracy(run_cem(fitted.initial, x)), "final": accuracy(output)}
    for entry, scores, truth in zip(metrics["provided"], logits.T, provided.T, strict=False):
        entry["test_auc"] = auc(scores, truth)
    if bank is None:
        return metrics

    bank = bank.informative(provided)
    found = logits[:, fitted.n_provided : len(fitted.concepts)]
    truth, recovered = (torch.full_like(found, torch.nan), torch.zeros(found.shape[1], dtype=torch.bool, device="cpu"))
    metrics |= {
        "bank_size": len(bank.names),
        "bank_recovered": 0,
        "matched_on": "test" if bank.train is None else "train",
    }
    if bank.names and found.shape[1]:
        mccs, columns = bank.match(fitted.predictions, found >= 0)
        truth, recovered = bank.test[:, columns], mccs >= RECOVERED_MCC
        test_mccs = agreement_matrix(found >= 0, truth).diagonal()
        for j, entry in enumerate(metrics["discovered"]):
            within = _parent_rows(fitted.concepts, fitted.concepts[fitted.n_provided + j], logits, provided)
            entry |= {
                "match": bank.names[int(columns[j])],
                "match_mcc": float(mccs[j]),
                "test_mcc": float(test_mccs[j]),
                "test_auc": auc(found[:, j], truth[:, j]),
                "test_auc_within_parent": auc(found[within, j], truth[within, j]),
            }
        aucs = [entry["test_auc"] for entry in metrics["discovered"] if entry["test_auc"] is not None]
        metrics["bank_recovered"] = len(columns[recovered].unique())
        metrics["mean_test_auc"] = sum(aucs) / len(aucs) if aucs else None
    untouched = torch.full_like(provided, torch.nan)
    metrics["task_accuracy"] |= {
        "intervened_discovered": intervened(untouched, truth),
        "intervened_recovered": intervened(untouched, truth.where(recovered, torch.nan)),
        "intervened_all": intervened(provided, truth),
    }
    return metrics


def _parent_rows(concepts: list[Concept], child: Concept, logits: Tensor, provided: Tensor) -> Tensor:
    """The rows on the child's side of its parent: by the truth where that is known, else as predicted."""
    if child.parent is None:
        return torch.ones_like(logits[:, 0], dtype=torch.bool)
    column = [concept.name for concept in concepts].index(child.parent)
    on = logits[:, column] >= 0
    if column < provided.shape[1]:
        on = torch.where(provided[:, column].isnan(), on, provided[:, column] == 1)
    return on if child.parent_on else ~on
