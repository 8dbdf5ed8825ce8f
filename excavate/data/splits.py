"""Divides a table's rows into training, held-out, validation and test rows."""

from enum import IntEnum

import numpy as np
import pandas as pd

from ..errors import InputError
from .cells import as_keys, refuse_cell
from .inputs import held_out_count

_TEST_SHARE = 0.2
_TRAIN, _VALIDATION = ("train", "training"), ("val", "valid", "validation", "dev", "development")


class Part(IntEnum):
    UNLABELLED = 0
    TRAIN = 1
    HELD_OUT = 2  # kept from discovery's models, and trained on at the end
    VALIDATION = 3
    TEST = 4


def _named_parts(column: pd.Series) -> np.ndarray:
    names = dict.fromkeys(_TRAIN, Part.TRAIN) | dict.fromkeys(_VALIDATION, Part.VALIDATION)
    parts = as_keys(column).map(names | dict.fromkeys(("test", "testing"), Part.TEST))
    if parts.isna().any():
        refuse_cell(column, parts.isna(), "but a split must be train, validation (or val, dev) or test.")
    return parts.to_numpy(np.int8, copy=True)


def _stratified(classes: np.ndarray, groups: np.ndarray, share: float, random: np.random.Generator) -> np.ndarray:
    """Marks whole groups that make up about ``share`` of each class, and never all the groups of one."""
    _, first, member_of, sizes = np.unique(groups, return_index=True, return_inverse=True, return_counts=True)
    commonest = pd.DataFrame({"group": member_of, "class": classes}).value_counts().reset_index()
    strata = commonest.drop_duplicates("group").sort_values("group")["class"].to_numpy()
    # By first row, so that the result does not depend on how groups are spelled.
    order = first.argsort()[random.permutation(len(first))]
    order = order[strata[order].argsort(kind="stable")]
    chosen, owed = np.zeros(len(order), bool), 0.0
    for members in np.split(order, np.flatnonzero(np.diff(strata[order])) + 1):
        owed += share * sizes[members].sum()
        taken = members[:-1][(sizes[members].cumsum() - sizes[members] / 2 <= owed)[:-1]]
        chosen[taken] = True
        owed -= sizes[taken].sum()
    return chosen[member_of]


def assign_parts(classes: np.ndarray, split: pd.Series | None, group: pd.Series | None, seed: int) -> np.ndarray:
    """A ``Part`` for each row. What ``split`` does not name is drawn by class, keeping each ``group`` together."""
    random = np.random.default_rng(seed)
    parts = np.full(len(classes), Part.TRAIN, np.int8) if split is None else _named_parts(split)
    groups = np.arange(len(classes))
    if group is not None:
        numbers = pd.factorize(as_keys(group))[0]
        groups = np.where(numbers < 0, groups + len(groups), numbers)
        divided = pd.Series(parts).groupby(groups).transform("nunique") > 1
        if divided.any():
            refuse_cell(group, divided, "a group that the split column puts on two sides. Move its rows to one.")
    if not (parts == Part.TRAIN).any():
        raise InputError("The split column marks no row as train.")

    def set_aside(part: Part, share: float) -> None:
        rows = np.flatnonzero(parts == Part.TRAIN)
        parts[rows[_stratified(classes[rows], groups[rows], share, random)]] = part
        if not (parts == part).any():
            kind = "rows" if group is None else f"groups in {group.name!r}"
            raise InputError(f"There are too few {kind} to set some of each class aside. Is the label a class?")

    if not (parts == Part.TEST).any():
        if (parts == Part.VALIDATION).any():  # the user's only unseen rows are kept for the test
            parts[parts == Part.VALIDATION] = Part.TEST
        else:
            set_aside(Part.TEST, _TEST_SHARE)
    if not (parts == Part.VALIDATION).any():
        rows = int((parts == Part.TRAIN).sum())
        set_aside(Part.HELD_OUT, held_out_count(rows) / rows)
    return parts
