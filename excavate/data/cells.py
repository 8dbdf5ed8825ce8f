"""A column's cells as text, and the words in them that mean yes, no or nothing."""

import re
from typing import Any, NoReturn

import numpy as np
import pandas as pd

from ..errors import InputError

NO_VALUE = frozenset({"nan", "n/a", "#n/a", "?", "<na>"})
# These may mean that a cell has no value, or be a value: "-" beside "+", or "none" beside "mild".
DASHES_AND_NULL = frozenset({"-", "--", "\N{EN DASH}", "\N{EM DASH}", "null"})
ANY_ABSENCE = NO_VALUE | DASHES_AND_NULL | {"na", "none", "unknown", "missing", "."}
TRUTH = dict.fromkeys(("1", "yes", "y", "true", "t"), 1.0) | dict.fromkeys(("0", "no", "n", "false", "f"), 0.0)
_PAIRS = ({"y", "n", "yes", "no"}, {"t", "f", "true", "false"})

# What a spreadsheet would run, with any apostrophes that already stand before it.
_FORMULA = r"(?='*(?![-+]?[\d.,]+(?:[eE][-+]?\d+)?%?$)(?:\s*[=+\-@]|[\t\r]))"
_EXACT_AS_FLOAT = 2**53


def refuse_cell(column: pd.Series, bad: Any, problem: str) -> NoReturn:
    """Name the first of the cells that are ``bad``."""
    position = int(np.argmax(bad))
    cell = column.iloc[position]
    shown = "empty" if pd.isna(cell) else repr(str(cell)[:60])
    raise InputError(f"Row {column.index[position]}, column {column.name!r} is {shown}, {problem}")


def inert(text: str) -> str:
    """With an apostrophe in front if a spreadsheet would run it as a formula. ``as_cells`` takes that off again."""
    return "'" + text if re.match(_FORMULA, text) else text


def _without_apostrophe(text: str) -> str:
    return text[1:].strip() if re.match("'" + _FORMULA, text) else text


def cell_text(value: Any) -> str:
    if isinstance(value, bytes):
        return value.decode()
    is_whole = isinstance(value, float) and value.is_integer() and abs(value) <= _EXACT_AS_FLOAT
    return str(int(value)) if is_whole else str(value)


def is_numeric(column: pd.Series) -> bool:
    return column.dtype.kind in "iuf"


def as_text(column: pd.Series) -> pd.Series:
    if isinstance(column.dtype, pd.StringDtype):
        return column.astype("str")
    return column.astype(object).map(cell_text, na_action="ignore").astype("str")


def as_cells(column: pd.Series) -> pd.Series:
    """Numbers where the file says that all are, else stripped text. Whole numbers keep all their digits."""
    if column.dtype in (object, "category"):
        cells = [None if isinstance(cell, str) and not cell else cell for cell in column.astype(object)]
        column = pd.Series(cells, column.index, object, column.name)
        kind = pd.api.types.infer_dtype(column)
        if kind in ("floating", "mixed-integer-float") or (kind == "integer" and column.dropna().abs().max() < 2**63):
            column = column.astype("Int64" if kind == "integer" else "float64")
    if is_numeric(column):
        if column.dtype.kind != "f" and column.hasnans:
            return column
        return column.astype(getattr(column.dtype, "numpy_dtype", column.dtype))
    text = as_text(column).str.strip()
    if text.str.startswith("'").any():
        text = text.map(_without_apostrophe, na_action="ignore")
    return text.mask(text == "")


def without(text: pd.Series, words: frozenset[str]) -> pd.Series:
    """With the cells that are among ``words`` emptied."""
    return text.mask(text.str.lower().isin(words))


def is_yes_or_no(words: set[str]) -> bool:
    """Whether all these lower-case words mean yes or no. A letter does only beside its own kind: N and F are codes."""
    letters_belong = all(len(words & pair) > 1 for pair in _PAIRS if any(len(word) == 1 for word in words & pair))
    both_kinds_of_letter = all(any(len(word) == 1 for word in words & pair) for pair in _PAIRS)
    return words <= TRUTH.keys() and (len(words) == 1 or (letters_belong and not both_kinds_of_letter))
