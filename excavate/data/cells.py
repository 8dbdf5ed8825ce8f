"""What a column's cells mean: numbers, categories, or concept states."""

from __future__ import annotations

import re
from collections.abc import Iterable
from dataclasses import dataclass
from typing import NoReturn

import numpy as np
import pandas as pd

from ..errors import InputError
from .tables import close_matches, fold

_TRUTH = {"1": 1.0, "yes": 1.0, "y": 1.0, "true": 1.0, "t": 1.0, "0": 0.0, "no": 0.0, "n": 0.0, "false": 0.0, "f": 0.0}
_ABSENT = {"nan", "n/a", "#n/a", "null", "?", "-", "--", "\N{EN DASH}", "\N{EM DASH}"}
_ABSENT_UNLESS_A_CATEGORY = _ABSENT | {"na", "none", "unknown", "missing", "."}
_MOST_CONCEPT_CATEGORIES = 100
_GROUP_MARKS = "' \N{NO-BREAK SPACE}\N{NARROW NO-BREAK SPACE}\N{RIGHT SINGLE QUOTATION MARK}"
_WHOLE = re.compile(r"(-?\d+)[.,]0{1,2}")


def _number_pattern(decimal: str) -> str:
    grouped = rf"[1-9]\d{{0,2}}(?:[{_other(decimal)}{_GROUP_MARKS}]\d{{3}})+"
    return rf"[-+]?(?:(?:\d+|{grouped})(?:[{decimal}]\d*)?|[{decimal}]\d+)(?:[eE][-+]?\d+)?"


def _other(decimal: str) -> str:
    return "," if decimal == "." else "."


def refuse_cell(column: pd.Series, bad: pd.Series, problem: str) -> NoReturn:
    position = int(np.argmax(bad))
    cell = column.iloc[position]
    shown = "empty" if pd.isna(cell) else repr(str(cell)[:60])
    raise InputError(f"Row {column.index[position]}, column {column.name!r} is {shown}, {problem}")


def _bare(text: pd.Series) -> pd.Series:
    """Without the signs that spreadsheets put around numbers."""
    text = text.str.replace("\N{MINUS SIGN}", "-").str.replace(
        f"[{_GROUP_MARKS}]?[$€£¥%][{_GROUP_MARKS}]?", "", regex=True
    )
    return text.str.replace(r"^\((.*)\)$", r"-\1", regex=True).str.replace(r"^(.+)-$", r"-\1", regex=True)


def _fitting_marks(text: pd.Series) -> list[str]:
    return [mark for mark in ".," if text.str.fullmatch(_number_pattern(mark)).all()]


def decimal_mark(columns: Iterable[pd.Series]) -> str | None:
    """The decimal mark, if some columns show it beyond doubt and none shows the other."""
    samples = (column[:500].dropna() for column in columns if column.dtype.kind not in "iuf")
    text = (_bare(sample[~sample.str.lower().isin(_ABSENT_UNLESS_A_CATEGORY)]) for sample in samples)
    shown = {marks[0] for marks in map(_fitting_marks, text) if len(marks) == 1}
    return shown.pop() if len(shown) == 1 else None


def as_numbers(column: pd.Series, decimal: str | None, *, required: bool = False) -> np.ndarray | None:
    """float64, with NaN for absent. ``None`` if the column is not numeric. Yes and no count as 1 and 0."""
    values = _parse_numbers(column, decimal, required)
    if values is not None and (np.abs(values) > np.finfo(np.float32).max).any():
        refuse_cell(
            column, np.abs(values) > np.finfo(np.float32).max, "which is infinite or too large. Empty that cell."
        )
    return values


def _parse_numbers(column: pd.Series, decimal: str | None, required: bool) -> np.ndarray | None:
    if column.dtype.kind in "iuf":
        return column.to_numpy(np.float64)
    if decimal != ",":
        try:
            return column.astype("double[pyarrow]").to_numpy(np.float64, na_value=np.nan)
        except ValueError:
            pass
    lower = column.str.lower()
    known = column.notna() & ~lower.isin(_ABSENT_UNLESS_A_CATEGORY)
    if lower[known].isin(_TRUTH).all():
        return lower.map(_TRUTH).to_numpy(np.float64)
    text = _bare(column.where(known))
    marks = _fitting_marks(text[known])
    if not marks:
        numeric = max((text.str.fullmatch(_number_pattern(mark)) & known for mark in ".,"), key=np.sum)
        if required or numeric.sum() >= 0.8 * known.sum():
            refuse_cell(column, known & ~numeric, "but the column holds numbers. Correct or empty that cell.")
        return None
    if len(marks) == 2 and decimal is None and text.str.contains(",").any():
        refuse_cell(
            column, text.str.contains(","), "where the comma may mark decimals or thousands. Pass --decimal , or ."
        )
    mark = decimal if decimal in marks else marks[0]
    plain = text.str.replace(f"[{_other(mark)}{_GROUP_MARKS}+]", "", regex=True).str.replace(",", ".")
    values = plain.astype("double[pyarrow]").to_numpy(np.float64, na_value=np.nan)
    return np.where(column.str.contains("%"), values / 100, values)


def category_key(cell: object) -> str:
    """Equal for cells that differ only in letter case, spacing, a final full stop, or as ``3`` and ``3.0`` do."""
    text = fold(str(cell))
    return whole[1] if (whole := _WHOLE.fullmatch(text)) else text.removesuffix(".") or text


def as_keys(column: pd.Series) -> pd.Series:
    """Each cell's ``category_key``, and NaN where it is absent."""
    keys = {cell: category_key(cell) for cell in column.dropna().unique()}
    return column.map({cell: key for cell, key in keys.items() if key not in _ABSENT}).astype("str")


def spellings(column: pd.Series) -> dict[str, str]:
    """The commonest spelling of each category, in the order of the keys."""
    found: dict[str, str] = {}
    for cell in column.value_counts().index:
        key = category_key(cell)
        found.setdefault(key, key if _WHOLE.fullmatch(str(cell)) else str(cell))
    return {key: found[key] for key in sorted(found.keys() - _ABSENT)}


@dataclass(frozen=True)
class ConceptColumn:
    """A yes/no column, which is one concept, or a column of categories."""

    name: str
    categories: list[str]  # empty for yes/no
    used: list[str]  # the categories that are concepts

    @classmethod
    def of(cls, column: pd.Series, *, both_of_two: bool) -> ConceptColumn:
        keys = as_keys(column)
        known = keys.notna() & ~keys.isin(_ABSENT_UNLESS_A_CATEGORY)
        strays = known & ~keys.isin(_TRUTH)
        if not keys.notna().any():
            raise InputError(f"Concept column {column.name!r} is empty. Label some rows, or leave it out.")
        if not strays.any():
            return cls(str(column.name), [], [])
        if strays.sum() < 0.02 * known.sum() or strays.sum() == 1 < known.sum() / 10:
            refuse_cell(column, strays, "but the column holds yes or no. Correct that cell, or empty it for unknown.")
        fractions = keys.str.fullmatch(r"-?\d*[.,]\d+(?:e-?\d+)?")
        if fractions.any():
            refuse_cell(column, fractions, "but a concept is 0/1, yes/no or a category. Threshold scores first.")
        categories = list(spellings(column).values())
        if len(categories) > _MOST_CONCEPT_CATEGORIES:
            raise InputError(
                f"Concept column {column.name!r} has {len(categories):,} different values, and the limit is "
                f"{_MOST_CONCEPT_CATEGORIES}. Group them first."
            )
        return cls(
            str(column.name), categories, categories[1:] if len(categories) == 2 and not both_of_two else categories
        )

    @property
    def concept_names(self) -> list[str]:
        return [f"{self.name} = {category}" for category in self.used] or [self.name]

    def states(self, column: pd.Series) -> np.ndarray:
        """float32 ``[N, concepts]`` of 1, 0 or NaN."""
        keys = as_keys(column)
        allowed = [category_key(category) for category in self.categories] or list(_TRUTH)
        known = keys.isin(allowed)
        strays = ~known & keys.notna() & ~keys.isin(_ABSENT_UNLESS_A_CATEGORY)
        if strays.any():
            hint = close_matches(keys[strays].iloc[0], self.categories or ["yes", "no"])
            refuse_cell(column, strays, f"which is not a value of this concept. {hint}")
        if not self.categories:
            return keys.map(_TRUTH).to_numpy(np.float32)[:, None]
        return np.stack(
            [np.where(known, keys == category_key(each), np.nan) for each in self.used], 1, dtype=np.float32
        )
