"""Columns of categories: which cells are one value, and what that makes of a label or a concept."""

from __future__ import annotations

import re
from collections import Counter, defaultdict
from dataclasses import dataclass

import numpy as np
import pandas as pd

from ..errors import InputError
from .cells import ANY_ABSENCE, DASHES_AND_NULL, NO_VALUE, TRUTH, as_text, is_yes_or_no, refuse_cell, without
from .names import close_matches, fold, tidy

WAY_TO_CATEGORIES = "name the column in --categories (dtype 'category' in Python)"
_MOST_CONCEPT_CATEGORIES = 100
_WHOLE = re.compile(r"(-?\d+)[.,]0{1,2}")
_RARE = 0.02  # of a column's cells
_SHORT_WORDS = {"no", "on", "off", "ok", "1", "0"}


def category_key(cell: str) -> str:
    """Equal for cells that differ only in letter case, spacing, a final full stop, or as ``3`` and ``3.0`` do."""
    text = fold(cell)
    return whole[1] if (whole := _WHOLE.fullmatch(text)) else text.removesuffix(".") or text


def as_keys(column: pd.Series) -> pd.Series:
    """Each cell's ``category_key``, and NaN where it has no value."""
    text = without(as_text(column), NO_VALUE)
    return text.map({cell: category_key(cell) for cell in text.dropna().unique()}).astype("str")


def _spellings(text: pd.Series) -> dict[str, list[str]]:
    """Each key's spellings, the commonest first."""
    counts: Counter[str] = Counter()
    for cell, count in text.value_counts().items():
        counts[tidy(cell)] += count
    found = defaultdict(list)
    for cell in sorted(counts, key=lambda cell: (-counts[cell], cell)):
        found[category_key(cell)].append(cell)
    return dict(sorted(found.items()))


def _is_word(key: str, spellings: list[str]) -> bool:
    as_people_type = all(each in (each.lower(), each.upper(), each.title(), each.capitalize()) for each in spellings)
    return as_people_type and (len(set(filter(str.isalpha, key))) >= 3 or key in _SHORT_WORDS)


def _clashing_codes(spellings: dict[str, list[str]]) -> list[str]:
    """Cells such as AA and Aa, or 250 and 250.0, unless the column shows that it is just typed carelessly."""
    several = {key: each for key, each in spellings.items() if len(each) > 1}
    if is_yes_or_no(set(spellings)) or any(_is_word(key, each) for key, each in several.items()):
        return []
    return next(iter(several.values()), [])


@dataclass(frozen=True)
class Categories:
    values: list[str]

    @classmethod
    def of(cls, column: pd.Series, *, as_written: bool = False) -> Categories:
        """``Yes`` and ``yes`` are one value, but codes that differ only so are two."""
        spellings = _spellings(as_text(column) if as_written else without(as_text(column), NO_VALUE))
        if as_written or _clashing_codes(spellings):
            return cls([cell for each in spellings.values() for cell in sorted(each)])
        return cls([key if _WHOLE.fullmatch(each[0]) else each[0] for key, each in spellings.items()])

    def codes(self, column: pd.Series) -> np.ndarray:
        """Each cell's place among the values, or -1: of the one that it equals, or else of the only one like it."""
        exact = {tidy(value): place for place, value in enumerate(self.values)}
        keys = [category_key(value) for value in self.values]
        counts = Counter(keys)
        alike = {key: place for place, key in enumerate(keys) if counts[key] == 1}
        numbers, cells = pd.factorize(as_text(column))
        places = [exact.get(tidy(cell), alike.get(category_key(cell), -1)) for cell in cells]
        return np.array([*places, -1])[numbers]


def _unambiguous(column: pd.Series) -> Categories:
    """For a label or a concept, where it is as wrong to part one value as to merge two."""
    clash = _clashing_codes(_spellings(without(as_text(column), NO_VALUE)))
    if clash:
        raise InputError(
            f"Column {column.name!r} has both {clash[0]!r} and {clash[1]!r}. If they are one value, spell it one "
            f"way. If they are two, {WAY_TO_CATEGORIES}."
        )
    return Categories.of(column)


def classes_of(column: pd.Series, *, as_written: bool) -> pd.Series:
    """Each row's class, or NaN. ``-`` and ``null`` are classes unless they are rare, or stand among numbers."""
    text = as_text(column)
    if not as_written:
        keys = as_keys(text)
        plain = set(without(keys, ANY_ABSENCE).dropna().unique())
        coded = len(plain) > 1 and (is_yes_or_no(plain) or all(re.fullmatch(r"-?[\d.,]+", key) for key in plain))
        shares = keys.value_counts(normalize=True)
        rare = {key for key in DASHES_AND_NULL if shares.get(key, 0) < _RARE and len(shares) > 2}
        text = without(text, DASHES_AND_NULL | {"na", "."} if coded else frozenset(rare))
    categories = Categories.of(text, as_written=True) if as_written else _unambiguous(text)
    return pd.Series(np.array([*categories.values, None], object)[categories.codes(text)], text.index, "str")


@dataclass(frozen=True)
class ConceptColumn:
    """A yes/no column, which is one concept, or a column of categories."""

    name: str
    categories: list[str]  # empty for yes/no
    used: list[str]  # the categories that are concepts

    @classmethod
    def of(cls, column: pd.Series, *, both_of_two: bool, as_written: bool = False) -> ConceptColumn:
        keys = as_keys(column)
        if keys.isna().all():
            raise InputError(f"Concept column {column.name!r} is empty. Label some rows, or leave it out.")
        if as_written:
            categories = Categories.of(column, as_written=True).values
        else:
            plain = set(without(keys, ANY_ABSENCE).dropna().unique())
            # Beside just one value, "-" and "none" are the other. Beside several, they are more likely unknown.
            has_other_side = len(plain) == 1 and keys.isin(DASHES_AND_NULL | {"none"}).any()
            if is_yes_or_no(plain) and not has_other_side:
                return cls(str(column.name), [], [])
            _refuse_strays(column, without(keys, ANY_ABSENCE))
            if has_other_side:
                unknown = ANY_ABSENCE - DASHES_AND_NULL - {"none"}
            else:
                unknown = frozenset() if "+" in plain else DASHES_AND_NULL
            categories = _unambiguous(without(as_text(column), unknown)).values
            if has_other_side:  # the side that is on comes last
                categories.sort(key=lambda value: category_key(value) in plain)
        if len(categories) > _MOST_CONCEPT_CATEGORIES:
            raise InputError(
                f"Concept column {column.name!r} has {len(categories):,} different values, and the limit is "
                f"{_MOST_CONCEPT_CATEGORIES}. Group them first."
            )
        used = categories[1:] if len(categories) == 2 and not both_of_two else categories
        return cls(str(column.name), categories, used)

    @property
    def concept_names(self) -> list[str]:
        return [f"{self.name} = {category}" for category in self.used] or [self.name]

    def states(self, column: pd.Series) -> np.ndarray:
        """float32 ``[N, concepts]`` of 1, 0 or NaN."""
        allowed = self.categories or list(TRUTH)
        codes = Categories(allowed).codes(column)
        strays = (codes < 0) & without(as_text(column), ANY_ABSENCE).notna()
        if strays.any():
            hint = close_matches(as_text(column)[strays].iloc[0], self.categories or ["yes", "no"])
            refuse_cell(column, strays, f"which is not a value of this concept. {hint}")
        if self.categories:
            table = [[category == each for each in self.used] for category in self.categories]
        else:
            table = [[bool(state)] for state in TRUTH.values()]
        return np.array([*table, [np.nan] * len(table[0])], np.float32)[codes]


def _refuse_strays(column: pd.Series, keys: pd.Series) -> None:
    """Scores, and slips of the hand among yes and no, would otherwise become categories."""
    fractions = keys.str.fullmatch(r"-?\d*[.,]\d+(?:e-?\d+)?")
    if fractions.any():
        advice = f"Threshold scores first, or if they are codes, {WAY_TO_CATEGORIES}."
        refuse_cell(column, fractions, f"but a concept is 0/1, yes/no or a category. {advice}")
    strays = keys.notna() & ~keys.isin(TRUTH)
    rare = strays.sum() < _RARE * keys.count() or strays.sum() == 1 < keys.count() / 10
    is_a_count = set(keys.dropna().unique()) <= {"0", "1", "2", "3"} and keys.eq("2").any()
    if strays.any() and rare and not is_a_count:
        advice = f"Correct that cell, or empty it for unknown. If it is a third value, {WAY_TO_CATEGORIES}."
        refuse_cell(column, strays, f"but the column holds yes or no. {advice}")
