"""Names and describes the concepts of a finished excavation, while the user's rows are still at hand."""

from dataclasses import replace
from itertools import count, islice
from typing import Any

import torch
from torch import Tensor

from excavate_cem import run_cem

from ..data.inputs import Classes
from ..data.names import fold
from ..discovery.views import compact, contrast, principal_components
from ..encoders.base import Encoder, Exhibit
from .fitted import Concept, Fitted, Rows, View, set_of
from .stages import Excavation
from .training import TrainingData

PROTOTYPES, NEAR_MISSES = 8, 4
_SIGN_ROWS, _VIEW_ROWS, _VIEW_SAMPLE = 2000, 250, 10_000
_EXPLAINED_RIGHT, _EXPLAINED_WRONG = 4, 2


def _sample(marked: Tensor, most: int) -> Tensor:
    rows = marked.nonzero()[:, 0]
    return rows[torch.randperm(len(rows))[:most]]


def _strongest(logits: Tensor, marked: Tensor, most: int) -> list[int]:
    values, rows = logits.where(marked, -torch.inf).topk(min(8 * most, int(marked.sum())))
    # Equal logits are nearly always copies of one row, which is shown once.
    return list(dict(zip(values.tolist(), rows.tolist(), strict=True)).values())[:most]


def _view(latent: Tensor, inside: Tensor) -> View:
    """``latent`` is of the first rows of ``inside``."""
    inside = inside[: len(latent)]
    vectors = (
        contrast(latent[inside], latent[~inside], 0.1)
        if (~inside).sum() > 20
        else principal_components(latent, 9)[inside]
    )
    chosen = torch.randperm(len(vectors))[:_VIEW_ROWS]
    return View(inside.nonzero()[chosen, 0], vectors[chosen])


def explained_rows(fitted: Fitted, rows: Any, x: Tensor) -> dict[int, Exhibit]:
    """A few of ``fitted.shown`` that the model gets right, and a few that it gets wrong."""
    right = fitted.run(fitted.shown.latent).task_logits.argmax(1) == fitted.shown.y
    fair = fitted.test.scored if fitted.test and fitted.test.scored.any() else torch.ones_like(right)
    chosen = torch.cat([_sample(fair & right, _EXPLAINED_RIGHT), _sample(fair & ~right, _EXPLAINED_WRONG)]).tolist()
    return {row: fitted.encoder.exhibit(rows, x, row, fitted.sign_names) for row in chosen}


def summarise(
    result: Excavation,
    encoder: Encoder,
    rows: Any,
    data: TrainingData,
    classes: Classes,
    provided: list[str],
    record: dict[str, Any],
) -> Fitted:
    N, x, output = data.n_own, data.x, run_cem(result.final, data.x)
    states, logits, latent = result.labels[:N].cpu(), output.concept_logits[:N].cpu(), output.latent.cpu()
    # A column of the same name would be read as corrections.
    source = record.get("source") or {}
    taken = set(map(fold, [*provided, *source.get("columns", []), *getattr(encoder, "meanings", ())]))
    fresh = (name for name in (f"discovered {i}" for i in count(1)) if name not in taken)
    names = [*provided, *islice(fresh, len(result.origins))]
    concepts = [Concept(name, True, None, None, 0, None, []) for name in provided]
    for name, origin in zip(names[len(provided) :], result.origins, strict=True):
        parent, side = (None, None) if origin.parent is None else (names[origin.parent], origin.parent_on)
        concepts.append(Concept(name, False, parent, side, 0, origin.stability, [], graded=origin.graded))

    # Rows may be sorted by class, so the views are of a sample from all over.
    sample = torch.randperm(N)[:_VIEW_SAMPLE]
    first_latent = compact(run_cem(result.initial, x[sample.to(x.device)]).latent.cpu()) if result.origins else None
    views: dict[tuple[str | None, bool | None], View] = {}
    for column, concept in enumerate(concepts):
        inside, key = set_of(concept, concepts, states, logits), (concept.parent, concept.parent_on)
        on, off = states[:, column] == 1, (states[:, column] == 0) & inside
        signs = (
            encoder.signs(rows, x, _sample(on, _SIGN_ROWS), _sample(off, _SIGN_ROWS)) if on.any() and off.any() else []
        )
        if first_latent is not None and not concept.provided and key not in views and inside[sample].sum() >= 10:
            view = _view(first_latent, inside[sample])
            views[key] = replace(view, rows=sample[view.rows])
        concepts[column] = replace(
            concept,
            size=int(on.sum()),
            prototypes=_strongest(logits[:, column], on, PROTOTYPES),
            near_misses=_strongest(logits[:, column], off, NEAR_MISSES),
            signs=signs,
            view=list(views).index(key) if key in views and not concept.provided else None,
        )

    train = Rows(latent[:N], data.y[:N].cpu(), states)
    fitted = Fitted(
        *(result.initial, result.final, encoder, list(x.shape[1:]), classes, concepts),
        *(train, latent[N:], list(views.values()), {}, record, {}),
    )
    shown, signs_shown = dict.fromkeys(row for c in concepts for row in c.prototypes + c.near_misses), fitted.sign_names
    fitted.exhibits = {row: encoder.exhibit(rows, x, row, signs_shown) for row in shown}
    fitted.explained = explained_rows(fitted, rows, x)
    return fitted
