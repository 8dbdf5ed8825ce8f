"""Names, merges and drops discovered concepts, then refits what lies above the backbone."""

import json
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from itertools import zip_longest
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from excavate_cem import Schedule, build_backbone, fit_cem

from ..data.names import close_matches, fold
from ..errors import InputError
from .fitted import Concept, Fitted, Rows
from .journal import digest
from .summary import NEAR_MISSES, PROTOTYPES
from .training import fill_slots

EXAMPLE = (
    '{"rename": {"discovered 1": "striped"}, "merge": [["discovered 2", "discovered 3"]], "drop": ["discovered 4"]}'
)
_STEPS, _BATCH = 600, 128


def run_mark(fitted: Fitted) -> str:
    """Ties a saved review to the concepts that it was written about."""
    return digest(fitted.labels)


def read_review(path: Path, fitted: Fitted) -> dict[str, Any]:
    try:
        review = json.loads(path.read_bytes())
    except OSError as error:
        raise InputError(
            f"Cannot read {path}: {error.strerror}. Save one from the report, or write: {EXAMPLE}"
        ) from error
    except ValueError as error:
        raise InputError(f"{path} is not JSON: {error}") from error
    if not isinstance(review, dict) or review.keys() - {"run", "rename", "merge", "drop"}:
        raise InputError(f"{path} must have this form: {EXAMPLE}")
    if review.pop("run", run_mark(fitted)) != run_mark(fitted):
        raise InputError(f"{path} was saved from the report of another run, whose concepts are not these.")
    return review


def _is_names(names: Any) -> bool:
    return isinstance(names, list | tuple | set) and all(isinstance(name, str) for name in names)


def _groups(fitted: Fitted, rename: Any, merge: Any, drop: Any) -> list[list[int]]:
    """The columns that make up each concept after the review."""
    well_formed = isinstance(rename, Mapping) and _is_names([*rename, *rename.values()]) and _is_names(drop)
    if not (well_formed and isinstance(merge, list | tuple) and all(_is_names(g) and len(g) > 1 for g in merge)):
        raise InputError(f"A review has this form, with two or more names in each merge: {EXAMPLE}")
    columns = {concept.name: column for column, concept in enumerate(fitted.concepts) if not concept.provided}
    changed = [*drop, *(name for group in merge for name in group)]
    for name in [*changed, *rename]:
        if name not in columns:
            raise InputError(f"{name!r} is not a discovered concept of this run. {close_matches(name, columns)}")
    for name, count in Counter(changed).items():
        if count > 1:
            raise InputError(f"{name!r} is merged or dropped more than once. Name it in one place.")
    merged = [[columns[name] for name in group] for group in merge]
    alone = [[column] for column, concept in enumerate(fitted.concepts) if concept.name not in changed]
    return sorted(alone + merged)


def _in_turns[T](lists: Iterable[Sequence[T]]) -> list[T]:
    return list(dict.fromkeys(item for turn in zip_longest(*lists) for item in turn if item is not None))


def _names(fitted: Fitted, groups: list[list[int]], rename: Mapping[str, str]) -> list[str]:
    names = []
    for group in groups:
        old = [fitted.concepts[column].name for column in group]
        new = list(dict.fromkeys(" ".join(rename[name].split()) for name in old if name in rename))
        if len(new) > 1 or "" in new:
            raise InputError(f"{' + '.join(old)} needs one name that is not empty, got {new}.")
        names.append((new or old)[0])
    for name, count in Counter(name.casefold() for name in names).items():
        if count > 1 and name in {each.casefold().strip() for each in rename.values()}:
            raise InputError(f"Two concepts would be named {name!r}. Merge them, or rename one.")
    columns = {fold(name): name for name in (*fitted.taken_names, "excavate split")}
    for old_name, name in rename.items():
        if fold(name) in columns and fold(name) != fold(old_name):
            raise InputError(
                f"The table has a column {columns[fold(name)]!r}, whose cells predict would take for corrections of "
                f"a concept of that name. Give {old_name!r} another."
            )
    return names


def _merged(states: Tensor, groups: list[list[int]]) -> Tensor:
    """On where any member is on, and unsure only where all are."""
    known = states.nan_to_num(-1)
    merged = torch.cat([known[:, :0], *(known[:, group].amax(1, keepdim=True) for group in groups)], 1)
    return merged.where(merged >= 0, torch.nan)


def reviewed(fitted: Fitted, rename: Mapping[str, str], merge: Sequence[Sequence[str]], drop: Sequence[str]) -> Fitted:
    """A changed copy, not yet evaluated. Random choices come from torch's global generator."""
    groups = _groups(fitted, rename, merge, drop)
    names, old = _names(fitted, groups, rename), {concept.name: concept for concept in fitted.concepts}
    new_name = {
        fitted.concepts[column].name: name for name, group in zip(names, groups, strict=True) for column in group
    }
    states, P = _merged(fitted.train.states, groups), fitted.n_provided

    def origin(concept: Concept, name: str) -> tuple[str | None, bool | None]:
        while concept.parent is not None and new_name.get(concept.parent, name) == name:
            concept = old[concept.parent]  # its parent was dropped, or merged with it
        return concept.parent and new_name[concept.parent], concept.parent_on

    concepts = []
    for column, (name, group) in enumerate(zip(names, groups, strict=True)):
        members = [fitted.concepts[each] for each in group]
        origins, first = {origin(member, name) for member in members}, members[0]
        parent, side = origins.pop() if len(origins) == 1 else (None, None)
        near = [row for row in _in_turns(member.near_misses for member in members) if states[row, column] == 0]
        concepts.append(
            replace(
                first,
                name=name,
                parent=parent,
                parent_on=side,
                size=int((states[:, column] == 1).sum()),
                stability=None if first.provided else min(member.stability or 0 for member in members),
                prototypes=_in_turns(member.prototypes for member in members)[:PROTOTYPES],
                near_misses=near[:NEAR_MISSES],
                signs=first.signs if len(members) == 1 else [],  # they were measured on the parts
                view=first.view if len({member.view for member in members}) == 1 else None,
                suggestion=first.suggestion if name == first.name and len(members) == 1 else None,
            )
        )
    review = {"rename": dict(rename), "merge": [list(group) for group in merge], "drop": list(drop)}
    record = fitted.record | {
        "reviews": [*fitted.record.get("reviews", []), review],
        "why_none": "A review dropped them all.",
    }
    result = replace(fitted, concepts=concepts, train=Rows(fitted.train.latent, fitted.train.y, states), record=record)
    if fitted.whole:
        found = [[column - P for column in group] for group in groups[P:]]
        result.whole = replace(fitted.whole, labels=_merged(fitted.whole.labels, found))
    if merge or drop:
        _refit(result, [group[0] for group in groups])
    return result


def _refit(fitted: Fitted, columns: list[int]) -> None:
    train, backbone = fitted.train, fitted.final.backbone
    model = fitted.final.with_concepts(columns or [0], build_backbone("identity", train.latent.shape[1:]))
    rows = torch.randperm(len(train.y))[: _STEPS * _BATCH]
    schedule = Schedule(min(60, max(1, _STEPS * _BATCH // len(rows))), _BATCH, 3e-3, weight_decay=0.2, one_cycle=True)
    labels = fill_slots(train.states, model)
    fit_cem(
        model,
        train.latent,
        train.y,
        labels,
        schedule,
        concept_weight=1.5 * model.n_concepts,
        intervention_rate=None,
        swap_weight=fitted.record["settings"]["swap_weight"] if columns else 0,
        rows=rows,
    )
    model.backbone = backbone
    fitted.final = model
