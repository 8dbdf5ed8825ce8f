"""Which examples stand for a concept, which for its negatives, and which of them are independent.

No row is dropped for being a repeat. But a photograph that is filed twice is one piece of evidence, and two people
with the same answers to four questions are two.
"""

from collections import Counter
from dataclasses import dataclass
from functools import reduce
from itertools import chain
from operator import or_
from typing import Any

import torch

from .cav import require_examples
from .significance import Sample


@dataclass(frozen=True)
class Population:
    """A random pool that holds the concepts' own rows too, as a labelled table does."""

    examples: Any


@dataclass(frozen=True)
class Contrast:
    """A concept against its negatives."""

    inside: Sample
    outside: Sample
    training_rows: tuple[list[int], list[int]]  # of each side, shuffled


def shuffled(rows: list[int]) -> list[int]:
    return [rows[i] for i in torch.randperm(len(rows)).tolist()]


def _without(rows: list[int], taken: Counter[int]) -> list[int]:
    """Less one copy of a row for each that is taken."""
    left, kept = taken.copy(), []
    for row in rows:
        left[row] -= 1
        if left[row] < 0:
            kept.append(row)
    return kept


def contrasts_of(
    concepts: dict[str, list[int]], pool: list[int] | None, *, is_coarse: bool, holds_concepts: bool = False
) -> list[Contrast]:
    """With no ``pool``, each concept is set against the others.

    Args:
        is_coarse: Whether the rows take so few values that different examples can be equal.
    """
    backgrounds = concepts.values() if pool is None else [pool]
    repeats_by_chance = is_coarse and any(len(set(rows)) < len(rows) for rows in backgrounds)
    others_name = "the other concepts" if pool is None else "the random pool"
    if pool is None:
        # Unless equal rows are different examples, one that several concepts share counts once.
        union = reduce(or_, map(Counter, concepts.values())).elements()
        pool, holds_concepts = list(chain(*concepts.values()) if repeats_by_chance else union), True
    pool, contrasts = shuffled(pool), []
    for name, own in concepts.items():
        own = shuffled(own)
        if repeats_by_chance:
            others = _without(pool, Counter(own)) if holds_concepts else pool
            samples = [Sample(rows, list(range(len(rows)))) for rows in (own, others)]
            training_rows = own, others
        else:
            taken = set(own)  # an example of a concept is never also its negative
            others = [row for row in pool if row not in taken]
            samples = [Sample(rows, rows) for rows in (own, others)]
            training_rows = list(dict.fromkeys(own)), list(dict.fromkeys(others))
        require_examples(len(training_rows[0]), f"Concept {name!r}")
        require_examples(len(training_rows[1]), f"Beside {name!r}, {others_name}")
        contrasts.append(Contrast(samples[0], samples[1], training_rows))
    return contrasts
