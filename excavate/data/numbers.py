"""Columns of numbers as people write them: with decimal commas, thousands marks and units, or as dates."""

from __future__ import annotations

import re
import warnings
from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import cached_property

import numpy as np
import pandas as pd
from pandas.tseries.api import guess_datetime_format

from ..errors import InputError, note
from .cells import ANY_ABSENCE, TRUTH, is_numeric, refuse_cell, without

YES_OR_NO = "yes or no"  # the unit of a column whose words count as 1 and 0
_SPACES = "' \N{NO-BREAK SPACE}\N{NARROW NO-BREAK SPACE}\N{RIGHT SINGLE QUOTATION MARK}"
_CURRENCY = "[A-Z]{0,2}[$€£¥₹]|USD|EUR|GBP|CHF|JPY"
_UNIT = rf"[^\d{_SPACES}.,<>=+\-_:#()/][^\d,]{{0,11}}[23]?"
# The groups: a sign, a currency, the digits, a unit.
QUANTITY = (
    rf"^([-+]?)({_CURRENCY})?[{_SPACES}]?([-+]?(?:[\d.,{_SPACES}]*\d[.,]?)(?:[eE][-+]?\d+)?)[{_SPACES}]?({_UNIT})?$"
)
_MONTH = "(?i:jan|feb|mar|apr|may|jun|jul|aug|sep|oct|nov|dec)[a-zA-Z]*"
_NUMERIC_DATE = r"\d{1,4}[-/.]\d{1,2}[-/.]\d{2,4}(?:$|[ T])|\d{4}[-/.]\d\d?[-/.]\d$|\d{4}-\d\d$"
DATE = rf"(?:{_NUMERIC_DATE}|\d\d?:\d\d|(?:\d\d?[ -])?{_MONTH}\.?[ -](?:\d\d?,? )?\d{{4}})"  # how one begins
_TIMES = ("%H:%M", "%H:%M:%S", "%I:%M %p")
_SHORT_YEARS = [order.replace("/", mark) for order in ("%d/%m/%y", "%m/%d/%y") for mark in "/.-"]
_SAMPLE = 500


def _pattern(decimal: str) -> str:
    grouped = rf"[1-9]\d{{0,2}}(?:[{_other(decimal)}{_SPACES}]\d{{3}})+"
    return rf"[-+]?(?:(?:\d+|{grouped})(?:[{decimal}]\d*)?|[{decimal}]\d+)(?:[eE][-+]?\d+)?"


def _other(decimal: str) -> str:
    return "," if decimal == "." else "."


def plain_numbers(text: pd.Series) -> np.ndarray | None:
    """The values if all are written as a program would, which is the quick and usual case."""
    try:
        values: np.ndarray = text.astype("double[pyarrow]").to_numpy(np.float64, na_value=np.nan)
    except ValueError:
        return None
    return values


def _shows_decimal_point(cell: str) -> bool:
    return "." in cell and not re.fullmatch(_pattern(","), cell)


def _digits_and_units(text: pd.Series) -> tuple[pd.Series, pd.Series]:
    text = text.str.replace("\N{MINUS SIGN}", "-")
    text = text.str.replace(r"^\((.*)\)$|^(.+)-$", r"-\1\2", regex=True)  # as accountants write a loss
    units = text.str.replace(QUANTITY, r"\2\4", regex=True).where(text.str.fullmatch(QUANTITY), "")
    singular = units.str.lower().str.replace(r"(..)s$|\.$", r"\1", regex=True)
    return text.str.replace(QUANTITY, r"\1\3", regex=True), singular


def _fitting_marks(digits: pd.Series) -> list[str]:
    return [mark for mark in ".," if digits.str.fullmatch(_pattern(mark)).all()]


@dataclass(frozen=True)
class Notation:
    """What settles a decimal mark where a column's own cells leave it open, as ``1.234`` does."""

    cells: pd.DataFrame
    decimal: str | None = None  # as the user gave it
    separator: str | None = None
    expected: Mapping[str, str | None] = field(default_factory=dict)  # each column's mark when the run was made

    def __post_init__(self) -> None:
        if self.decimal not in (None, ".", ","):
            raise InputError(f"--decimal must be . or , but is {self.decimal!r}.")

    @cached_property
    def _shown(self) -> dict[str, str]:
        """The marks of the columns that show theirs beyond doubt."""
        samples = {name: column.dropna()[:_SAMPLE] for name, column in self.cells.select_dtypes("str").items()}
        digits = {name: _digits_and_units(without(each, ANY_ABSENCE).dropna())[0] for name, each in samples.items()}
        marks = {name: _fitting_marks(each) for name, each in digits.items()}
        return {name: fitting[0] for name, fitting in marks.items() if len(fitting) == 1}

    def mark(self, column: pd.Series, digits: pd.Series) -> str | None:
        """For ``digits`` that can be read either way. ``None`` if it makes no difference and is not known."""
        expected, marked = self.expected.get(str(column.name)), digits.str.contains("[.,]")
        if self.decimal or not marked.any():
            return self.decimal or expected
        shown = set(self._shown.values())
        written_otherwise = any(self.expected.get(name) not in (None, mark) for name, mark in self._shown.items())
        if expected and not written_otherwise:
            if expected == self.separator == "," and not shown and digits.str.contains(".", regex=False).any():
                note(
                    f"In column {column.name!r}, a point marks thousands, as in the table that the run was made from. "
                    "If it marks decimals here, pass --decimal ."
                )
            return expected
        if not expected and len(shown) == 1:
            return shown.pop()
        # No program writes both 12.000 and 950 for decimals.
        looks_grouped = digits.str.contains(r"\.\d\d0$").any() and not marked.all()
        if expected or shown or self.separator == ";" or looks_grouped or digits.str.contains(",").any():
            advice = "where the mark may stand for decimals or thousands. Pass --decimal , or --decimal ."
            refuse_cell(column.loc[digits.index], marked, advice)
        return "."


class NotNumbersError(InputError):
    """A column has a cell that is no number."""


@dataclass(frozen=True)
class Numbers:
    """How a column's numbers are written. ``None`` stands for what its cells did not show."""

    decimal: str | None = None
    unit: str | None = None
    date_format: str | None = None

    def values(self, column: pd.Series, notation: Notation) -> np.ndarray:
        """float64, with NaN for absent. A date is a number of days."""
        return self.read(column, notation)[0]

    def read(self, column: pd.Series, notation: Notation, *, any_unit: bool = False) -> tuple[np.ndarray, Numbers]:
        """The values, and how these cells are written."""
        if self.date_format:
            return _days(column, self.date_format), self
        if is_numeric(column):
            values, written = column.to_numpy(np.float64, na_value=np.nan), self
        else:
            values, written = self._parsed(column, notation, any_unit)
        too_large = np.abs(values) > np.finfo(np.float32).max
        if too_large.any():
            refuse_cell(column, too_large, "which is infinite or too large. Empty that cell.")
        return values, written

    def _parsed(self, column: pd.Series, notation: Notation, any_unit: bool) -> tuple[np.ndarray, Numbers]:
        values = plain_numbers(column) if self.unit != "%" else None
        if values is not None and any(map(_shows_decimal_point, column.array[:20].dropna())):
            return values, Numbers(".", "")
        if values is not None and not column.str.contains(".", regex=False).any():
            return values, Numbers(notation.decimal or notation.expected.get(str(column.name)), "")
        text = without(column.drop_duplicates(), ANY_ABSENCE).dropna()
        digits, units = (text, text.str[:0]) if values is not None else _digits_and_units(text)
        if self.unit == YES_OR_NO or (self.unit is None and not any_unit):
            states = text.str.lower().map(TRUTH)
            digits = digits.mask(states == 1, "1").mask(states == 0, "0")
        marks = _fitting_marks(digits)
        if not marks and values is not None:  # such as inf
            return values, Numbers(".", "")
        if not marks:
            fitting = max((digits.str.fullmatch(_pattern(mark)) for mark in ".,"), key=np.sum)
            _refuse(text, ~fitting, "but the column holds numbers.")
        unit = self._checked_unit(text, digits, units, any_unit)
        mark = marks[0] if len(marks) == 1 else notation.mark(column, digits)
        plain = digits.str.replace(f"[{_other(mark or '.')}{_SPACES}+]", "", regex=True).str.replace(",", ".")
        numbers = plain.astype("double[pyarrow]").astype("float64") / np.where(units == "%", 100, 1)
        return np.append(numbers, np.nan)[pd.Index(text).get_indexer(column)], Numbers(mark, unit)

    def _checked_unit(self, text: pd.Series, digits: pd.Series, units: pd.Series, any_unit: bool) -> str:
        """The column's one unit. A cell may leave it out, and a spreadsheet may add a currency sign."""
        unit = str(units.mode().iloc[0]) if any_unit and len(units) else self.unit
        signs = units.str.upper().str.fullmatch(_CURRENCY) | ((units == "%") & (unit is None))
        if not unit and signs.any():
            unit = str(units[signs].mode().iloc[0])
        strays = (units != "") & (units != unit)
        if unit == "%":  # 12 could be 12 % or 1,200 %
            strays |= (units == "") & ~digits.str.fullmatch(r"[-+]?(?:0?(?:[.,]\d*)?|1(?:[.,]0*)?)")
        if strays.any():
            _refuse(
                text, strays, f"but the column's numbers are in {unit}." if unit else "but the column holds numbers."
            )
        return unit or ""


def _refuse(column: pd.Series, bad: pd.Series, problem: str) -> None:
    try:
        refuse_cell(column, bad, f"{problem} Correct or empty that cell.")
    except InputError as error:
        raise NotNumbersError(*error.args) from None


def _as_dates(text: pd.Series, date_format: str) -> pd.Series:
    return pd.to_datetime(text, format=date_format, errors="coerce", utc=True)


def _days(column: pd.Series, date_format: str) -> np.ndarray:
    text = without(column.astype("str"), ANY_ABSENCE)
    dates = _as_dates(text, date_format)
    # A typed file, or another program, gives the same dates in the standard form.
    standard = dates.isna() & text.str.match(r"\d{4}-\d\d-\d\d")
    epoch, day = pd.Timestamp(0, tz="UTC"), pd.Timedelta(days=1)
    days = ((dates - epoch) / day).fillna((_as_dates(text.where(standard), "ISO8601") - epoch) / day)
    strays = text.notna() & (days.isna() | is_numeric(column))
    if strays.any():
        refuse_cell(
            column, strays, f"but the column holds dates in the form {date_format}. Correct or empty that cell."
        )
    return np.asarray(days, np.float64)


def date_format_of(text: pd.Series) -> str | None:
    """The one form in which all of these cells are dates or times, if there is any."""
    if text.empty or not text[:20].str.match(DATE).all():
        return None
    text = text.drop_duplicates()
    if _as_dates(text, "ISO8601").notna().all():
        return "ISO8601"
    with warnings.catch_warnings(action="ignore"):  # that the day cannot come first after all
        guesses = [guess_datetime_format(cell, dayfirst=first) for cell in text[:20] for first in (False, True)]
    forms = [
        form for form in dict.fromkeys([*guesses, *_TIMES, *_SHORT_YEARS]) if form and not form.startswith("%Y/%d")
    ]
    readings = {form: dates for form in forms if (dates := _as_dates(text, form)).notna().all()}
    for first, other in zip(readings.values(), list(readings.values())[1:], strict=False):
        if (first != other).any():
            advice = "Write the dates as 2024-12-31, or leave the column out with --ignore."
            refuse_cell(text, first != other, f"where the day or the month may come first. {advice}")
    return next(iter(readings), None)
