"""Data frames of numbers and categories."""

from __future__ import annotations

from typing import Any

import numpy as np
import pandas as pd
import torch
from torch import Tensor

from ..data.cells import as_keys, as_numbers, category_key, spellings
from ..data.inputs import read_features
from ..data.tables import as_cells, close_matches
from ..errors import InputError
from .base import Arrays

_MOST_CATEGORIES = 100  # in one column; rarer values get no feature


def _cells(frame: pd.DataFrame) -> dict[str, pd.Series]:
    cells = {str(name): as_cells(column) for name, column in frame.items()}
    if len(cells) != frame.shape[1] or frame.empty:
        raise InputError(f"A data frame needs rows, and columns with distinct names. This one has {list(frame)[:8]}.")
    return cells


class Columns(Arrays):
    """A number is one feature, with another that marks an empty cell if training had any. A category is one each."""

    def __init__(self, columns: list[dict[str, Any]]) -> None:
        self.columns = columns
        self.names: list[str] = []
        for column in columns:
            if "categories" in column:
                self.names += [f"{column['name']} = {category}" for category in column["categories"]]
            else:
                self.names += [column["name"], f"{column['name']} is empty"][: 1 + column["has_gaps"]]
        super().__init__([len(self.names)])
        self._numbers = {name: number for number, name in enumerate(self.names)}

    @classmethod
    def of(cls, frame: pd.DataFrame) -> Columns:
        columns: list[dict[str, Any]] = []
        for name, cells in _cells(frame).items():
            if cells.dtype.kind in "iuf" or cells.isin(["True", "False", np.nan]).all():
                values = pd.Series(as_numbers(cells, "."))
                median = float(values.median()) if values.notna().any() else 0.0
                columns.append({"name": name, "median": median, "has_gaps": bool(values.isna().any())})
            else:
                counts = as_keys(cells).value_counts()
                common = set(counts[counts > 1].sort_index().nlargest(_MOST_CATEGORIES).index)
                columns.append(
                    {"name": name, "categories": [s for key, s in spellings(cells).items() if key in common]}
                )
        encoder = cls(columns)
        if not encoder.names:
            raise InputError("No column of X holds numbers or repeated categories. For texts, pass a list of them.")
        return encoder

    @property
    def numeric(self) -> set[str]:
        return {column["name"] for column in self.columns if "median" in column}

    def read(self, X: Any, name: str) -> Tensor:
        if not isinstance(X, pd.DataFrame):
            return super().read(X, name)
        cells = _cells(X)
        x, filled = np.zeros((len(self.names), len(X)), np.float32), 0
        for column in self.columns:
            if column["name"] not in cells:
                raise InputError(f"{name} has no column {column['name']!r}. {close_matches(column['name'], cells)}")
            if "categories" in column:
                keys = as_keys(cells[column["name"]])
                features = [keys == category_key(category) for category in column["categories"]]
            else:
                values: Any = as_numbers(cells[column["name"]], ".", required=True)
                features = [np.nan_to_num(values, nan=column["median"]), np.isnan(values)][: 1 + column["has_gaps"]]
            for feature in features:
                x[filled] = feature
                filled += 1
        return read_features(torch.from_numpy(x).T.contiguous(), name)

    def describe(self) -> dict[str, Any]:
        return {"columns": self.columns}

    def feature_name(self, column: int) -> str:
        return self.names[column]

    def feature_number(self, name: str) -> int:
        return self._numbers[name]
