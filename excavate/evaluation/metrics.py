"""The contents of ``metrics.json``."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from excavate_kernels import agreement_matrix

from ..data.splits import divide
from ..runs.fitted import Fitted, Rows, set_of
from .bank import RECOVERED_MCC, Bank
from .effects import classes_from_states
from .scores import auc, mean_auc, share_right

_ACCURACIES = ("initial", "final", "states_only", "intervened_discovered", "intervened_recovered", "intervened_all")
_SCORES = ("match", "complement", "match_mcc", "chance_mcc", "test_mcc", "test_auc", "test_auc_within_parent")
_RECORDED = (
    "task",
    "processes",
    "method",
    "seed",
    "backend",
    "device",
    "max_concepts",
    "duplicates_rejected",
    "stages",
    "seconds",
)
_CLASS_MCC = 0.8
_CURVE_POINTS, _CURVE_ROWS = 8, 10_000


@dataclass(frozen=True)
class States:
    """Of some rows: where the discovered concepts are predicted to be on, and the classes."""

    on: Tensor
    y: Tensor | None


def _mirrored_classes(fitted: Fitted, logits: Tensor) -> list[Any]:
    """For each discovered concept, the class that it merely repeats, on all rows or within its set."""
    y, labels, found = fitted.train.y, fitted.labels, fitted.concepts[fitted.n_provided :]
    if not found:
        return []
    inside = torch.stack([set_of(concept, fitted.concepts, fitted.train.states, logits) for concept in found], 1)
    rows = torch.randperm(len(y), generator=torch.Generator())[:20_000]
    both = torch.cat([labels[rows], labels.where(inside, torch.nan)[rows]], 1)
    mccs = agreement_matrix(both, y[rows, None] == torch.arange(len(fitted.classes.values)))
    best = mccs.view(2, len(found), -1).amax(0).max(1)
    names = fitted.classes.values.tolist()
    return [names[j] if mcc >= _CLASS_MCC else None for mcc, j in zip(best.values, best.indices, strict=True)]


def empty_scores() -> dict[str, Any]:
    return dict.fromkeys(_SCORES)


def empty_metrics(record: dict[str, Any]) -> dict[str, Any]:
    scores = ("nothing_found", "bank_size", "bank_recovered", "matched_on", "mean_match_mcc", "mean_chance_mcc")
    return (
        {key: record.get(key) for key in _RECORDED}
        | dict.fromkeys((*scores, "mean_test_auc", "test_rows"))
        | {"notes": record.get("notes", []), "task_accuracy": dict.fromkeys(_ACCURACIES)}
        | {"intervention_curves": {}, "provided": []}
    )


def blank_metrics(fitted: Fitted, train_logits: Tensor | None = None) -> dict[str, Any]:
    """What is known before any evaluation, with ``None`` for the rest."""
    logits = fitted.run(fitted.train.latent).concept_logits if train_logits is None else train_logits
    described = ("name", "parent", "parent_on", "size", "stability", "graded")
    found = fitted.concepts[fitted.n_provided :]
    return empty_metrics(fitted.record) | {
        "nothing_found": None if found else fitted.record["why_none"],
        "provided": [{"name": c.name, "test_auc": None} for c in fitted.concepts if c.provided],
        "discovered": [
            {key: getattr(c, key) for key in described} | {"same_as_class": mirrored} | empty_scores()
            for c, mirrored in zip(found, _mirrored_classes(fitted, logits), strict=True)
        ],
    }


def _accuracy(fitted: Fitted, rows: Rows, states: Tensor | None) -> float:
    return share_right(fitted.run(rows.latent, states).task_logits.argmax(1), rows.y)


def _curve(fitted: Fitted, rows: Rows, truth: Tensor) -> list[list[float]]:
    """Accuracy against how many of the concepts with a known ``truth`` are corrected, in random order."""
    columns = (~truth.isnan()).any(0).nonzero()[:, 0]
    chosen = torch.randperm(len(truth))[:_CURVE_ROWS]
    rows, truth = Rows(rows.latent[chosen], rows.y[chosen], truth[chosen]), truth[chosen]
    # Each row has its own order, so one pass averages over many.
    turns = torch.full_like(truth, torch.inf).index_copy_(
        1, columns, torch.rand(len(truth), len(columns)).argsort(1).float()
    )
    counts = torch.linspace(0, len(columns), _CURVE_POINTS).round().unique().long().tolist()
    return [[count, _accuracy(fitted, rows, truth.where(turns < count, torch.nan))] for count in counts]


def evaluate(fitted: Fitted) -> dict[str, Any]:
    assert fitted.test is not None
    test, P = fitted.test, fitted.n_provided
    train_logits = fitted.run(fitted.train.latent).concept_logits
    metrics = blank_metrics(fitted, train_logits)
    metrics |= {"test_rows": int(test.scored.sum()), "notes": [*metrics["notes"], *test.notes]}
    trained = States(train_logits[:, P:] >= 0, fitted.train.y)
    if not test.scored.any():
        if test.bank is not None:
            given = States(fitted.run(test.rows.latent).concept_logits[:, P:] >= 0, test.rows.y)
            match_unscored(metrics, test.bank.informative(test.rows.states), trained, given)
        return metrics
    rows = test.rows.take(test.scored)
    output = fitted.run(rows.latent)
    logits, provided = output.concept_logits, rows.states
    accuracy = metrics["task_accuracy"]
    accuracy |= {"initial": fitted.test.initial_accuracy, "final": share_right(output.task_logits.argmax(1), rows.y)}
    if fitted.concepts:
        guesses = classes_from_states(train_logits >= 0, fitted.train.y, fitted.final.n_classes, logits >= 0)
        accuracy["states_only"] = share_right(guesses, rows.y)
    for entry, scores, known in zip(metrics["provided"], logits.T, provided.T, strict=False):
        entry["test_auc"] = auc(scores, known)

    unknown = torch.full_like(logits, torch.nan)
    truths = {"provided": torch.cat([provided, unknown[:, P:]], 1)}
    if fitted.test.bank is not None:
        bank = fitted.test.bank.take(test.scored).informative(provided)
        sets = [set_of(concept, fitted.concepts, provided, logits) for concept in fitted.concepts[P:]]
        matched, recovered = match_bank(metrics, bank, trained, logits[:, P:], rows.y, test.keys[test.scored], sets)
        truths["discovered"] = torch.cat([unknown[:, :P], matched], 1)
        truths["all"] = torch.cat([provided, matched], 1)
        sure = torch.cat([unknown[:, :P], matched.where(recovered, torch.nan)], 1)
        for name, states in (("discovered", truths["discovered"]), ("recovered", sure), ("all", truths["all"])):
            accuracy[f"intervened_{name}"] = _accuracy(fitted, rows, states)
    if truths["provided"].isnan().all() or truths.get("discovered", unknown).isnan().all():
        truths.pop("all", None)
    metrics["intervention_curves"] = {
        name: _curve(fitted, rows, truth) for name, truth in truths.items() if not truth.isnan().all()
    }
    return metrics


def _record_matches(
    metrics: dict[str, Any], bank: Bank, mccs: Tensor, columns: Tensor, complements: Tensor, chance: Tensor
) -> None:
    for j, entry in enumerate(metrics["discovered"]):
        entry |= {"match": bank.names[int(columns[j])], "complement": bool(complements[j])}
        entry |= {"match_mcc": float(mccs[j]), "chance_mcc": float(chance[j])}
    metrics["bank_recovered"] = len(columns[mccs >= RECOVERED_MCC].unique())
    metrics["mean_match_mcc"], metrics["mean_chance_mcc"] = float(mccs.mean()), float(chance.mean())


def match_unscored(metrics: dict[str, Any], bank: Bank, trained: States, given: States) -> None:
    """Where all the rows that were ``given`` are training rows: the matches, and no score."""
    metrics |= {"bank_size": len(bank.names), "bank_recovered": 0, "matched_on": "train"}
    states = given if bank.train is None else trained
    if bank.names and states.on.shape[1]:
        mccs, columns = bank.match(states.on)
        _record_matches(
            metrics,
            bank,
            mccs.where(mccs > -RECOVERED_MCC, -mccs),
            columns,
            mccs <= -RECOVERED_MCC,
            bank.chance(states.on, states.y),
        )


def _true_states(bank: Bank, mccs: Tensor, columns: Tensor) -> Tensor:
    values = bank.test[:, columns]
    return torch.where(mccs <= -RECOVERED_MCC, 1 - values, values)


def match_bank(
    metrics: dict[str, Any],
    bank: Bank,
    trained: States,
    found: Tensor,
    y: Tensor | None,
    keys: Tensor,
    sets: list[Tensor] | None = None,
) -> tuple[Tensor, Tensor]:
    """Fill in each discovered concept's match. Returns the matches' true states, and which count as recovered.

    Matches are chosen on the training rows if the bank is known there, and else for each half of the test rows on the
    other half.

    Args:
        found, y, keys, sets: Of the test rows: the concepts' logits, the classes, the inputs' keys, the parents' rows.
    """
    matched_on = "other test rows" if bank.train is None else "train"
    metrics |= {"bank_size": len(bank.names), "bank_recovered": 0, "matched_on": matched_on}
    halves = list(divide(keys, 0.5, seed=0)) if bank.train is None else []
    if not bank.names or not found.shape[1] or not all(map(len, halves)):
        return torch.full_like(found, torch.nan), torch.zeros(found.shape[1], dtype=torch.bool)
    on = found >= 0
    if bank.train is None:
        mccs, columns = bank.match(on, halves[0])
        truth = _true_states(bank, mccs, columns)
        truth[halves[0]] = _true_states(bank, *bank.match(on, halves[1]))[halves[0]]
        chance = bank.chance(on, y)
    else:
        mccs, columns = bank.match(trained.on)
        truth, chance = _true_states(bank, mccs, columns), bank.chance(trained.on, trained.y)
    test_mccs, complements = agreement_matrix(on, truth).diagonal(), mccs <= -RECOVERED_MCC
    strengths = test_mccs if bank.train is None else mccs.where(~complements, -mccs)
    _record_matches(metrics, bank, strengths, columns, complements, chance)
    for j, entry in enumerate(metrics["discovered"]):
        within = sets[j] if sets else slice(None)
        entry |= {
            "test_mcc": float(test_mccs[j]),
            "test_auc": auc(found[:, j], truth[:, j]),
            "test_auc_within_parent": auc(found[within, j], truth[within, j]),
        }
    metrics["mean_test_auc"] = mean_auc(found, truth)
    return truth, strengths >= RECOVERED_MCC
