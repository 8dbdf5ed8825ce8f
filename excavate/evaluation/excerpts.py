"""Scores an EDUCE model and its excerpts, with the keys of an excavation's ``metrics.json``."""

from dataclasses import dataclass
from itertools import pairwise
from typing import Any

import torch
from torch import Tensor

from excavate_cem import EDUCE
from excavate_cem.educe import EDUCEOutput
from excavate_cem.model import intervene

from ..data.identity import text_keys
from ..data.splits import divide
from ..encoders.words import Worded, word_spans
from .bank import Bank
from .metrics import States, empty_metrics, empty_scores, match_bank
from .scores import share_right

_EXCERPTS_SHOWN, _TEXTS_SHOWN, _CHARACTERS_SHOWN, _MOST_NAMED = 8, 24, 1500, 10_000


@dataclass(frozen=True)
class Read:
    """Texts, and what the model made of them."""

    texts: list[str]
    worded: Worded
    output: EDUCEOutput
    y: Tensor

    @property
    def present(self) -> Tensor:
        return self.output.concept_logits > 0

    def characters(self, row: int, concept: int) -> tuple[int, int]:
        words, (first, end) = word_spans(self.texts[row]), self.output.excerpts[row, concept].tolist()
        return words[first][0], words[end - 1][1]


def blank_metrics(record: dict[str, Any], model: EDUCE, present: Tensor, classes: list[Any]) -> dict[str, Any]:
    weights = model.predictor.weight.detach().cpu()
    described = {"parent": None, "parent_on": None, "stability": None, "graded": False, "same_as_class": None}
    return empty_metrics(record) | {
        "excerpt_accuracy": None,
        "concepts_per_text": float(present.sum(1).float().mean()),
        "discovered": [
            {"name": f"concept {j + 1}", "size": int(present[:, j].sum())}
            | described
            | empty_scores()
            | {"class_weights": dict(zip(map(str, classes), own.tolist(), strict=True))}
            for j, own in enumerate((weights - weights.mean(0)).T)
        ],
    }


def excerpt_accuracy(read: Read) -> float | None:
    """How often a fresh classifier, trained on the excerpts of half of the texts, names the others' concepts."""
    from sklearn.linear_model import LogisticRegression

    found = read.present.nonzero()
    rows, concepts = found[torch.randperm(len(found))[:_MOST_NAMED]].T
    fit = torch.isin(rows, divide(text_keys(read.texts), 0.5, seed=0)[0])
    if len(concepts[fit].unique()) < 2 or fit.all():
        return None
    table = read.worded.vectors.cpu()
    ranges = zip(rows.tolist(), read.output.excerpts[rows, concepts].tolist(), strict=True)
    x = torch.stack([table[read.worded.rows[row][first:end]].mean(0) for row, (first, end) in ranges])
    return float(LogisticRegression(max_iter=1000).fit(x[fit], concepts[fit]).score(x[~fit], concepts[~fit]))


@torch.no_grad()
def evaluate_excerpts(metrics: dict[str, Any], model: EDUCE, test: Read, on_train: Tensor, bank: Bank | None) -> None:
    def accuracy(states: Tensor | None) -> float:
        bits = intervene(test.present.float(), states).to(model.thresholds.device)
        return share_right(model.predictor(bits).argmax(1), test.y)

    metrics["excerpt_accuracy"] = excerpt_accuracy(test)
    metrics["task_accuracy"] |= dict.fromkeys(("final", "states_only"), accuracy(None))
    if bank is not None:
        informative = bank.informative(test.y.new_empty(len(test.y), 0))
        logits, keys = test.output.concept_logits, text_keys(test.texts)
        truth, recovered = match_bank(metrics, informative, States(on_train, None), logits, None, keys)
        metrics["task_accuracy"] |= dict.fromkeys(("intervened_discovered", "intervened_all"), accuracy(truth))
        metrics["task_accuracy"]["intervened_recovered"] = accuracy(truth.where(recovered, torch.nan))


def examples_shown(read: Read, classes: list[Any]) -> dict[str, Any]:
    """For the report: each concept's excerpts, and some texts cut into pieces by the concepts that cover them."""
    order, excerpts, texts = torch.randperm(len(read.y), generator=torch.Generator().manual_seed(0)), [], []
    for concept, present in enumerate(read.present.T):
        rows = order[present[order]][: 5 * _EXCERPTS_SHOWN].tolist()
        found = (read.texts[row][slice(*read.characters(row, concept))][:200] for row in rows)
        excerpts.append(list(dict.fromkeys(found))[:_EXCERPTS_SHOWN])
    for row in order[:_TEXTS_SHOWN].tolist():
        text, ranges = read.texts[row], {c: read.characters(row, c) for c in read.present[row].nonzero()[:, 0].tolist()}
        pieces = []
        for start, end in pairwise(sorted({0, len(text), *(edge for each in ranges.values() for edge in each)})):
            part, room = text[start:end], _CHARACTERS_SHOWN // (len(ranges) + 2)
            covering = [concept for concept, (first, last) in ranges.items() if first <= start and end <= last]
            pieces.append([part if len(part) <= 2 * room else f"{part[:room]} … {part[-room:]}", covering])
        predicted, truth = int(read.output.task_logits[row].argmax()), int(read.y[row])
        texts.append(
            {"pieces": pieces, "predicted": classes[predicted], "truth": classes[truth] if truth >= 0 else None}
        )
    return {"excerpts": excerpts, "texts": texts}
