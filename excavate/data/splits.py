"""Every division of rows: into training, held-out, validation and test rows, and into halves or folds.

Rows are divided by *group*. A group holds the rows that have the same input, or that the user says are related,
so that no score is earned by remembering a row's twin.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from enum import IntEnum
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ..errors import InputError

# With fewer distinct inputs than this, as three yes/no columns give, a new row always repeats an old one. Holding
# inputs out would then test something that the model never meets, so rows are divided one by one.
FEWEST_INPUTS = 20
CAV_HELD_OUT = 0.33
_TEST_SHARE = 0.2


class Part(IntEnum):
    UNLABELLED = 0
    TRAIN = 1
    HELD_OUT = 2  # kept from discovery's models, and trained on at the end
    VALIDATION = 3
    TEST = 4


@dataclass(frozen=True)
class Seen:
    """The keys of the inputs that a run has used."""

    first: Tensor  # its first model was trained on them
    trained: Tensor  # any of its models was
    validation: Tensor  # they confirmed its concepts, or stopped its training

    def among(self, keys: Tensor, *parts: Tensor) -> Tensor:
        """Which ``keys`` are in one of these parts of it."""
        return (
            repeats(keys, torch.cat(parts)) if not are_few(self.trained) else torch.zeros_like(keys, dtype=torch.bool)
        )


def are_few(keys: Any) -> bool:
    return len(np.unique(keys[:2000])) < FEWEST_INPUTS and len(np.unique(keys)) < FEWEST_INPUTS


def repeats(keys: Tensor, earlier: Tensor) -> Tensor:
    return torch.from_numpy(np.isin(keys, earlier))


def held_out_share(rows: int) -> float:
    """A fifth of few rows, and a tenth of many."""
    return min(0.2, max(0.1, 400 / rows))


def linked(*labellings: np.ndarray) -> np.ndarray:
    """Group numbers, such that rows that share a value in any labelling share a group."""
    codes = [np.unique(each, return_inverse=True)[1] for each in labellings]
    if len(codes) == 1:
        return codes[0]
    from scipy.sparse import coo_array, csgraph

    # Each row is joined to a node for each of its values.
    N = len(codes[0])
    nodes = np.concatenate([each + N * number for number, each in enumerate(codes, 1)])
    rows, size = np.tile(np.arange(N), len(codes)), N * (len(codes) + 1)
    graph = coo_array((np.ones(len(rows), bool), (rows, nodes)), (size, size))
    return np.unique(csgraph.connected_components(graph, directed=False)[1][:N], return_inverse=True)[1]


def groups_of(keys: Any, related: np.ndarray | None = None) -> np.ndarray:
    """Each row's group, from the key of its input and any value that marks ``related`` rows."""
    inputs = np.arange(len(keys)) if are_few(keys) else np.asarray(keys)
    if related is None:
        return linked(inputs)
    groups = linked(inputs, related)
    # One input that everybody has, such as an empty text, would join them all. It is left out of the scores instead.
    return groups if np.bincount(groups).max() <= len(groups) / 2 else linked(related)


def set_aside(
    groups: np.ndarray,
    share: float,
    random: np.random.Generator,
    classes: np.ndarray | None = None,
    barred: np.ndarray | None = None,
) -> np.ndarray:
    """Marks whole groups that make up about ``share`` of each class, and never all the groups of one.

    Args:
        barred: Rows that must stay, and keep their groups with them.
    """
    _, first, member_of, sizes = np.unique(groups, return_index=True, return_inverse=True, return_counts=True)
    strata = np.zeros(len(first), int) if classes is None else _commonest(classes, member_of)
    free = np.ones(len(first), bool) if barred is None else np.bincount(member_of, barred) == 0
    if barred is not None and barred.any() and sizes[free].sum() <= 1.25 * share * len(groups):
        return np.asarray(free[member_of])
    # By first row, so that the result does not depend on how groups are spelled.
    order = first.argsort()[random.permutation(len(first))]
    # A group that is too large goes last, or it would stop all that come after it.
    too_large = sizes > 2 * share * np.bincount(strata, sizes)[strata]
    order = order[np.lexsort((too_large[order], ~free[order], strata[order]))]
    chosen, owed = np.zeros(len(order), bool), 0.0
    for members in np.split(order, np.flatnonzero(np.diff(strata[order])) + 1):
        owed += share * sizes[members].sum()
        fits = (sizes[members].cumsum() - sizes[members] / 2 <= owed) & free[members]
        taken = members[:-1][fits[:-1]]
        chosen[taken] = True
        owed -= sizes[taken].sum()
    return np.asarray(chosen[member_of])


def _commonest(classes: np.ndarray, groups: np.ndarray) -> np.ndarray:
    """The class of most of each group's rows."""
    count = int(classes.max()) + 1
    pairs, sizes = np.unique(groups * count + classes, return_counts=True)
    pairs = pairs[np.lexsort((-sizes, pairs // count))]
    return np.asarray(pairs[np.unique(pairs // count, return_index=True)[1]] % count)


def hold_out(
    classes: np.ndarray, groups: np.ndarray, random: np.random.Generator, first_trained: np.ndarray | None = None
) -> np.ndarray:
    """The training rows that confirm discoveries: if possible, rows that an initial model was not trained on."""
    share = held_out_share(len(classes))
    marks = set_aside(groups, share, random, classes, first_trained)
    if not marks.any() and first_trained is not None:
        marks = set_aside(groups, share, random, classes)
    return _required(marks, groups)


def _required(marks: np.ndarray, groups: np.ndarray) -> np.ndarray:
    if not marks.any():
        raise InputError(
            f"The {len(groups):,} rows make only {len(np.unique(groups)):,} groups of equal or related rows, which are "
            "too few to set some of each class aside. Is the label a class?"
        )
    return marks


def assign_parts(
    classes: np.ndarray,
    groups: np.ndarray,
    seed: int,
    named: np.ndarray | None = None,
    *,
    used: np.ndarray | None = None,
    first_trained: np.ndarray | None = None,
) -> np.ndarray:
    """A ``Part`` for each row. What the user has not ``named`` is drawn by class.

    Args:
        used, first_trained: The rows that an initial model's run has used, and those that the model was trained on.
    """
    random = np.random.default_rng(seed)
    parts = np.full(len(classes), Part.TRAIN, np.int8) if named is None else named.copy()
    if not (parts == Part.TRAIN).any():
        raise InputError("The split column marks no row as train.")
    if not (parts == Part.TEST).any():
        if (parts == Part.VALIDATION).any():  # the user's only unseen rows are kept for the test
            parts[parts == Part.VALIDATION] = Part.TEST
        else:
            marks = set_aside(groups, _TEST_SHARE, random, classes, used)
            if not marks.any() and used is not None and used.any():
                raise InputError(
                    "The initial run has used all of these rows, so none is left to test on. Add new rows."
                )
            parts[_required(marks, groups)] = Part.TEST
    if not (parts == Part.VALIDATION).any():
        rows = np.flatnonzero(parts == Part.TRAIN)
        marks = hold_out(classes[rows], groups[rows], random, None if first_trained is None else first_trained[rows])
        parts[rows[marks]] = Part.HELD_OUT
    return parts


def divide(keys: Tensor, share: float, seed: int) -> tuple[Tensor, Tensor]:
    """The numbers of the rows that stay, and of about ``share`` of them that are set aside, given their keys."""
    marks = torch.from_numpy(set_aside(groups_of(keys.cpu()), share, np.random.default_rng(seed)))
    return (~marks).nonzero()[:, 0], marks.nonzero()[:, 0]


def shuffled_parts(count: int, ends: Sequence[int], random: np.random.Generator) -> list[np.ndarray]:
    """Row numbers, shuffled and cut at ``ends``, for the tasks whose split is published."""
    return np.split(random.permutation(count), ends)


# Discovery and TCAV keep one row of each input, so they divide those without keys, and without leaving the device.


def originals(keys: Tensor) -> tuple[Tensor, Tensor] | None:
    """The first row of each input, and each row's place among those. ``None`` if all rows count."""
    distinct, numbers = keys.unique(return_inverse=True)
    if len(distinct) == len(keys) or len(distinct) < FEWEST_INPUTS:
        return None
    rows = torch.arange(len(keys), device=keys.device)
    first = torch.zeros_like(distinct).scatter_reduce_(0, numbers, rows, "amin", include_self=False)
    first, places = first[numbers].unique(return_inverse=True)
    return first, places


def _draws(count: int, device: torch.device, groups: Tensor | None) -> Tensor:
    """A uniform number for each row, which the rows of a group share."""
    if groups is None:
        return torch.rand(count, device=device)
    return torch.rand(count, device=device)[groups.unique(return_inverse=True)[1]]


def two_samples(count: int, size: int, device: torch.device, groups: Tensor | None) -> tuple[Tensor, Tensor]:
    """Two samples of ``size`` rows that have no row in common and, but for one at the cut, no group."""
    if groups is None:
        order = torch.randperm(count, device=device)
        return order[:size], order[size : 2 * size]
    halves = _draws(count, device, groups).argsort().tensor_split(2)
    first, second = (half[torch.randperm(len(half), device=device)[:size]] for half in halves)
    return first, second


def random_marks(count: int, share: float, device: torch.device, groups: Tensor | None) -> Tensor:
    return _draws(count, device, groups) < share


def training_mask(problems: int, sizes: list[int], held_out: float = CAV_HELD_OUT) -> Tensor:
    """``[problems, n]``: which examples to train on, of sets laid end to end. Each set holds out its share."""
    kept = [size - min(max(round(size * held_out), held_out > 0), size - 1) for size in sizes]
    marks = [torch.rand(problems, size).argsort(1) < count for size, count in zip(sizes, kept, strict=True)]
    return torch.cat(marks, 1)
