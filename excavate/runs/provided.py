"""Matches the concept columns that a user gives to a model's own concepts, by name."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from torch import Tensor

from ..data.inputs import read_named_states, read_states
from ..data.names import by_name, frame_names
from ..errors import InputError
from .initial import Initial


def states_by_name(names: list[str], renamed: dict[str, str], values: Any, what: str, rows: int) -> Tensor:
    """Of the concepts ``names``. A frame may also call them what ``fit``'s frame did before they were ``renamed``."""
    if renamed and set(frame_names(values) or ()) & renamed.keys():
        values = values.rename(columns=lambda name: renamed.get(str(name), name))
    return read_states(by_name(values, names, what), what, rows, len(names))


def provided_concepts(
    concepts: Any, given: Sequence[str] | None, rows: int, initial: Initial | None
) -> tuple[Tensor, list[str], dict[str, str]]:
    """The provided concepts' states and names, and the names that those replace in a data frame."""
    known = None if initial is None else initial.concept_names
    if concepts is None and initial is not None:
        concepts = read_states(None, "concepts", rows, initial.model.n_concepts if known is None else len(known))
    states, names = read_named_states(concepts, "concepts", rows, given, "concept")
    own = frame_names(concepts)
    renamed = dict(zip(own, names, strict=True)) if own and set(own) != set(names) else {}
    if known is None or names == known:
        return states, names, renamed
    if given is None and own is None and len(known) == len(names):
        return states, known, renamed
    if set(names) != set(known):
        raise InputError(f"The initial run was given the concepts {known}, not {names}. Pass the same.")
    return states[:, [names.index(name) for name in known]], known, renamed
