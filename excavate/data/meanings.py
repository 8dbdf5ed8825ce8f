"""Decides, once, whether each input column holds numbers or categories. The run stores what was decided."""

from collections.abc import Collection, Mapping
from dataclasses import replace

import numpy as np
import pandas as pd

from ..errors import InputError
from .categories import WAY_TO_CATEGORIES, Categories
from .cells import ANY_ABSENCE, NO_VALUE, is_numeric, is_yes_or_no, without
from .numbers import DATE, QUANTITY, YES_OR_NO, Notation, NotNumbersError, Numbers, date_format_of, plain_numbers

Meaning = Numbers | Categories

_SAMPLE = 5000
_MOST_CODES = 30  # distinct values; with more, numbers that have some text among them are measurements
_HYPHENATED = "\\d+(?:[-\N{EN DASH}]\\d+)+"  # postcodes, telephone numbers and ranges
_BOUND = r"(?:[<>≤≥~]=? ?)"


def decide_meanings(
    notation: Notation, *, categories: Collection[str] = (), numbers: Collection[str] = ()
) -> dict[str, Meaning]:
    """The meaning of each of the notation's columns. The user has settled those in ``categories`` and ``numbers``."""
    meanings: dict[str, Meaning] = {}
    for name, column in notation.cells.items():
        if name in categories:
            meanings[name] = Categories.of(column, as_written=True)
        elif name in numbers or is_numeric(column):
            meanings[name] = Numbers().read(column, notation, any_unit=True)[1]
        else:
            meanings[name] = _meaning_of_text(column, notation)
    # A column of whole numbers is written in the way of the others, which matters once a new row has 1.250.
    marks = {each.decimal for each in meanings.values() if isinstance(each, Numbers)} - {None}
    if len(marks) == 1:
        for name, meaning in meanings.items():
            if isinstance(meaning, Numbers) and meaning.unit is not None:
                meanings[name] = replace(meaning, decimal=min(filter(None, marks)))
    return meanings


def _meaning_of_text(column: pd.Series, notation: Notation) -> Meaning:
    plain = plain_numbers(column)
    if plain is None or np.isin(plain[~np.isnan(plain)], (0, 1)).all():
        distinct = column.dropna().drop_duplicates()
        words = set(distinct[:_SAMPLE].str.lower()) - NO_VALUE
        if plain is not None or is_yes_or_no(words - ANY_ABSENCE):
            # Two ways to have no value, such as "none" and "unknown", are two values.
            return Numbers(unit=YES_OR_NO) if len(words & ANY_ABSENCE) <= 1 else Categories.of(column)
        if date_format := date_format_of(without(distinct, ANY_ABSENCE).dropna()):
            return Numbers(date_format=date_format)
    try:
        values, meaning = Numbers().read(column, notation, any_unit=True)
    except NotNumbersError as error:
        if _holds_measurements(without(column, ANY_ABSENCE).dropna()):
            raise InputError(f"{error} If its values are codes, {WAY_TO_CATEGORIES}; --ignore leaves it out.") from None
        return Categories.of(column)
    step = max(1, len(column) // _SAMPLE)
    _refuse_codes_of_one_value(column[::step], values[::step])
    return meaning


def _holds_measurements(text: pd.Series) -> bool:
    """Whether a column that is not all numbers is meant to be. Chromosomes 1 to 22, X and Y are not."""
    counts = text.value_counts()
    cells = counts.index.to_series()
    is_date = cells.str.match(DATE)
    is_number = cells.str.replace(f"^{_BOUND}", "", regex=True).str.fullmatch(QUANTITY) | is_date
    if (cells.str.fullmatch(_HYPHENATED) & ~is_date).any() and not cells.str.contains(r"[.,]").any():
        return False
    if max(is_number.mean(), counts[is_number].sum() / len(text)) < 0.8:
        return False
    has_a_slip = (counts[~cells.str.fullmatch(r"-?\d+")] == 1).sum() == 1 and len(text) > 5 * len(counts)
    has_fractions = cells.str.fullmatch(rf"{_BOUND}?-?\d*[.,]\d+.*").mean() > 0.5
    has_bounds = cells.str.match(_BOUND).any() and len(counts) > _MOST_CODES / 3
    return bool(len(counts) > _MOST_CODES or has_a_slip or has_fractions or has_bounds)


def _refuse_codes_of_one_value(text: pd.Series, values: np.ndarray) -> None:
    """As numbers, the diagnoses 250, 250.0 and 250.00 would be one."""
    known = ~np.isnan(values)
    if text.nunique() == len(np.unique(values[known])) or np.isin(values[known], (0, 1)).all():
        return
    pairs = pd.DataFrame({"value": values, "cell": text.to_numpy()})[known & text.str.fullmatch(r"[\d.]+").to_numpy()]
    counts = pairs.value_counts()
    counts = counts[counts >= 3].reset_index()
    respelled = counts[counts.duplicated("value")]
    if respelled["count"].sum() > 0.02 * known.sum():
        first, second = counts["cell"][counts["value"] == respelled["value"].iloc[0]].iloc[:2]
        raise InputError(
            f"Column {text.name!r} has both {first!r} and {second!r}. If they are one number, name the column in "
            f"--numbers (a numeric dtype in Python). If they are two codes, {WAY_TO_CATEGORIES}."
        )


def parsed(notation: Notation, meanings: Mapping[str, Meaning]) -> pd.DataFrame:
    """The notation's cells, with numbers as numbers. Dates and categories stay as they are written."""
    numbers = {name: each for name, each in meanings.items() if isinstance(each, Numbers) and not each.date_format}
    notation = replace(notation, expected={name: each.decimal for name, each in numbers.items()})
    cells = notation.cells
    columns = {
        name: numbers[name].values(cells[name], notation) if name in numbers else cells[name] for name in meanings
    }
    return pd.DataFrame(columns, cells.index)


def as_numbers(frame: pd.DataFrame, meanings: Mapping[str, Meaning]) -> pd.DataFrame:
    """A ``parsed`` frame as floats: days for a date, its place for a category, and NaN for no value."""

    def values(name: str, meaning: Meaning) -> np.ndarray:
        if isinstance(meaning, Numbers):
            return meaning.values(frame[name], Notation(frame))
        codes = meaning.codes(frame[name])
        return np.where(codes < 0, np.nan, codes)

    return pd.DataFrame({name: values(name, meaning) for name, meaning in meanings.items()}, frame.index)
