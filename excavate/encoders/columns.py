"""Data frames of numbers and categories."""

from __future__ import annotations

from dataclasses import asdict
from typing import Any

import numpy as np
import pandas as pd
import torch
from torch import Tensor

from ..data.categories import Categories
from ..data.cells import NO_VALUE, as_cells, as_text, is_numeric, without
from ..data.inputs import needs_float64, read_features
from ..data.meanings import Meaning, as_numbers, decide_meanings, parsed
from ..data.names import close_matches, find_name, some_of
from ..data.numbers import Notation, Numbers
from ..errors import InputError
from .base import Arrays

# A category gets a feature if it is among the commonest of its column, or else fills this share of it.
_COMMONEST, _COMMON_SHARE = 100, 0.001
_MOST_CODES = 20


def _cells(frame: pd.DataFrame, names: list[str] | None = None, what: str = "X") -> pd.DataFrame:
    own = [str(name) for name in frame]
    if len(set(own)) != len(own) or frame.empty:
        raise InputError(f"A data frame needs rows, and columns with distinct names. This one has {own[:8]}.")
    columns = {name: column.rename(name) for name, (_, column) in zip(own, frame.items(), strict=True)}
    cells = {}
    for name in own if names is None else names:
        found = name if name in columns else find_name(name, own)
        if found is None:
            raise InputError(f"{what} has no column {name!r}. {close_matches(name, own)}")
        cells[name] = as_cells(columns[found]).array
    return pd.DataFrame(cells, frame.index if frame.index.is_unique else None)


def _decided(frame: pd.DataFrame) -> dict[str, Meaning]:
    """In a frame, the type shows what was meant: numbers that are kept as a category, or as a few texts, are codes."""
    cells, codes = _cells(frame), []
    for (name, column), kind in zip(cells.items(), frame.dtypes, strict=True):
        few_digits = not is_numeric(column) and column.nunique() <= _MOST_CODES and column.dropna().str.isdigit().all()
        if kind == "category" or (few_digits and column.count()):
            codes.append(name)
    return decide_meanings(Notation(cells), categories=codes)


def _common(categories: Categories, column: pd.Series) -> list[str]:
    counts = np.bincount(categories.codes(column) + 1, minlength=len(categories.values) + 1)[1:]
    ranks = (-counts).argsort(kind="stable").argsort()
    kept = (counts > 1) & ((ranks < _COMMONEST) | (counts >= max(3, _COMMON_SHARE * len(column))))
    return [value for value, keep in zip(categories.values, kept, strict=True) if keep]


class Columns(Arrays):
    """A number is one feature, with another that marks an empty cell if training had any. A category is one each."""

    def __init__(self, columns: list[dict[str, Any]], precise: bool = False) -> None:
        self.columns = columns
        self.names: list[str] = []
        self.meanings: dict[str, Meaning] = {}
        for column in columns:
            if "categories" in column:
                self.names += [f"{column['name']} = {category}" for category in column["categories"]]
                self.meanings[column["name"]] = Categories(column["categories"])
            else:
                self.names += [column["name"], f"{column['name']} is empty"][: 1 + column["has_gaps"]]
                self.meanings[column["name"]] = Numbers(**column.get("written", {}))
        super().__init__([len(self.names)], precise=precise)
        self._numbers = {name: number for number, name in enumerate(self.names)}

    @classmethod
    def of(cls, frame: pd.DataFrame, meanings: dict[str, Meaning] | None = None, *, scaled: bool = True) -> Columns:
        """For these training rows. ``scaled`` says that the backbone scales its own input, and takes float64."""
        meanings = meanings or _decided(frame)
        cells = parsed(Notation(_cells(frame, list(meanings))), meanings)
        numbers = as_numbers(cells, {name: each for name, each in meanings.items() if isinstance(each, Numbers)})
        medians, gaps = numbers.median().fillna(0.0), numbers.isna().any()
        columns: list[dict[str, Any]] = []
        for name, meaning in meanings.items():
            if isinstance(meaning, Numbers):
                facts = {"median": float(medians[name]), "has_gaps": bool(gaps[name]), "written": asdict(meaning)}
                columns.append({"name": name} | facts)
            else:
                columns.append({"name": name, "categories": _common(meaning, cells[name])})
        precise = scaled and numbers.shape[1] > 0 and needs_float64(numbers.fillna(medians).to_numpy())
        encoder = cls(columns, precise)
        if not encoder.names:
            raise InputError("No column of X holds numbers or repeated categories. For texts, pass a list of them.")
        return encoder

    def read(self, X: Any, name: str) -> Tensor:
        if not isinstance(X, pd.DataFrame):
            return super().read(X, name)
        values = as_numbers(parsed(Notation(_cells(X, list(self.meanings), name)), self.meanings), self.meanings)
        x, filled = np.zeros((len(self.names), len(X)), np.float64 if self.precise else np.float32), 0
        for column in self.columns:
            own = values[column["name"]].to_numpy()
            if "categories" in column:
                features = [own == place for place in range(len(column["categories"]))]
            else:
                features = [np.nan_to_num(own, nan=column["median"]), np.isnan(own)][: 1 + column["has_gaps"]]
            for feature in features:
                x[filled] = feature
                filled += 1
        return read_features(torch.from_numpy(x).T.contiguous(), name, precise=self.precise)

    def unknowns(self, X: Any) -> list[str]:
        categories = {
            name: each for name, each in self.meanings.items() if isinstance(each, Categories) and each.values
        }
        if not (categories and isinstance(X, pd.DataFrame)):
            return []
        notes = []
        for name, column in _cells(X, list(categories)).items():
            text = without(as_text(column), NO_VALUE)
            unknown = text[text.notna() & (categories[name].codes(column) < 0)]
            if len(unknown):
                values = some_of([repr(cell[:40]) for cell in unknown.unique()])
                notes.append(
                    f"Column {name!r} has values that are new, or were too rare in training, and count as empty: "
                    f"{values}, in row {some_of(unknown.index.tolist())}"
                )
        return notes

    def describe(self) -> dict[str, Any]:
        return {"columns": self.columns, "precise": self.precise}

    def feature_name(self, column: int) -> str:
        return self.names[column]

    def feature_number(self, name: str) -> int:
        return self._numbers[name]
