"""Reads a table file, as spreadsheets and scripts save it, into named columns of cells."""

from __future__ import annotations

import csv
import difflib
import io
import itertools
import json
import unicodedata
import zipfile
import zlib
from collections import Counter
from collections.abc import Collection, Iterable
from dataclasses import dataclass
from fnmatch import fnmatchcase
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
from python_calamine import CalamineError

from ..errors import InputError

MOST_CELLS = 500_000_000
_HEAD = 50  # rows in which the header is looked for
_SEPARATORS = ",;\t|"


def fold(text: str) -> str:
    """The form in which names and categories are compared: letter case and spacing do not count."""
    return " ".join(unicodedata.normalize("NFKC", text).casefold().split())


def close_matches(name: str, known: Iterable[str]) -> str:
    spelled = {fold(each): each for each in known}
    close = [spelled[each] for each in difflib.get_close_matches(fold(name), spelled, cutoff=0.55)]
    if close:
        return f"Did you mean {' or '.join(map(repr, close))}?"
    return f"There are {', '.join(map(repr, list(spelled.values())[:12]))}{'…' if len(spelled) > 12 else '.'}"


@dataclass(frozen=True)
class Table:
    """Columns hold numbers or stripped text, with NaN for an empty cell. The index is the row number that users see."""

    cells: pd.DataFrame
    path: Path

    def find(self, name: str) -> str | None:
        if name in self.cells:
            return name
        matches = [column for column in self.cells if fold(column) == fold(name)]
        if len(matches) > 1:
            raise InputError(f"{name!r} could be column {matches[0]!r} or {matches[1]!r}. Spell it exactly.")
        return matches[0] if matches else None

    def column(self, name: str) -> str:
        found = self.find(name)
        if found is None:
            raise InputError(f"{self.path.name} has no column {name!r}. {close_matches(name, self.cells)}")
        return found

    def fingerprint(self, columns: list[str]) -> int:
        """Changes if these columns' cells, or the order of the rows, do."""
        return zlib.crc32(
            pd.util.hash_pandas_object(self.cells[self.columns(columns)], index=False).to_numpy().tobytes()
        )

    def columns(self, names: Iterable[str], taken: Collection[str] = ()) -> list[str]:
        """A name may also be a pattern such as ``has_*``, or an ``.npz`` array. Those pass over ``taken``."""
        found: list[str] = []
        for name in names:
            patterns = (fold(name), fold(name) + "[[]*]")
            several = (
                c for c in self.cells if c not in taken and any(fnmatchcase(fold(c), pattern) for pattern in patterns)
            )
            found += ([] if self.find(name) else list(several)) or [self.column(name)]
        return list(dict.fromkeys(found))


def read_table(
    path: Path, wanted: Collection[str] = (), *, sheet: str | None = None, encoding: str | None = None
) -> Table:
    """``wanted`` names some columns, which tell the header from any title above it."""
    names, suffix = {fold(name) for name in wanted}, path.suffix.lower()
    if not path.is_file():
        raise InputError(f"There is no file {path}.")
    try:
        if suffix in (".csv", ".tsv", ".txt", ".tab"):
            cells = _under_header(_split_text(_decoded(path, encoding), names), names)
        elif suffix in (".xlsx", ".xlsm", ".xls", ".ods"):
            cells = _under_header(_read_sheet(path, sheet, names), names)
        elif suffix in (".json", ".jsonl", ".ndjson"):
            cells = _numbered(_read_records(_decoded(path, encoding).read()))
        elif suffix in (".parquet", ".pq"):
            frame = pd.read_parquet(path)
            cells = _numbered(frame.reset_index(drop=frame.index.names == [None]))
        elif suffix == ".npz":
            cells = _numbered(_read_arrays(path))
        else:
            raise InputError(f"Cannot read {path.name}: expected .csv, .tsv, .json, .jsonl, .parquet, .xlsx or .npz.")
    except InputError:
        raise
    except UnicodeError as error:
        raise InputError(
            f"{path.name} is not {encoding or 'UTF-8'} text. Save it as UTF-8, or name its encoding, as in "
            "--encoding cp1252 or --encoding utf-16."
        ) from error
    except (OSError, ValueError, LookupError, EOFError, csv.Error, zipfile.BadZipFile, CalamineError) as error:
        raise InputError(f"Cannot read {path.name}: {str(error).strip()}") from error
    if cells.empty:
        raise InputError(f"{path.name} has no rows of data.")
    return Table(cells, path)


def _decoded(path: Path, encoding: str | None) -> io.StringIO:
    return io.StringIO(path.read_bytes().decode(encoding or "utf-8").removeprefix("\N{BYTE ORDER MARK}"), newline=None)


def _require_size(rows: int, columns: int) -> None:
    if rows * columns > MOST_CELLS:
        raise InputError(
            f"The table has {rows:,} × {columns:,} cells, and the limit is {MOST_CELLS:,}. Use fewer rows."
        )


def _split_text(text: io.StringIO, wanted: set[str]) -> pd.DataFrame:
    head = list(itertools.islice((line for line in text if line.strip()), 4 * _HEAD))
    if "\0" in "".join(head):
        raise UnicodeError

    def records(separator: str) -> list[list[str]]:
        return list(csv.reader((line[:100_000] for line in head), delimiter=separator, skipinitialspace=True))

    def merit(separator: str) -> tuple[int, int, int]:
        rows = records(separator)
        width, count = Counter(map(len, rows)).most_common(1)[0]
        return max(len(wanted & set(map(fold, row))) for row in rows), count * (width > 1), width

    if not head:
        return pd.DataFrame()
    separator = max(_SEPARATORS, key=merit)
    width = max(line.count(separator) + 1 if len(line) > 100_000 else 0 for line in head)
    width = max(width, *map(len, records(separator)))
    _require_size(len(head) + sum(1 for _ in text), width)
    text.seek(0)
    return pd.read_csv(
        text,
        sep=separator,
        names=range(width),
        dtype=str,
        na_filter=False,
        skip_blank_lines=False,
        skipinitialspace=True,
    )


def _read_sheet(path: Path, sheet: str | None, wanted: set[str]) -> pd.DataFrame:
    with pd.ExcelFile(path, engine="calamine") as book:
        names = [str(name) for name in book.sheet_names]
        if sheet is not None and sheet not in names:
            raise InputError(f"{path.name} has no sheet {sheet!r}. {close_matches(sheet, names)}")
        grids = {
            name: pd.read_excel(book, name, header=None, dtype=object, na_filter=False)
            for name in ([sheet] if sheet else names)
        }
    fitting = [
        name for name, grid in grids.items() if wanted & {fold(str(cell)) for cell in grid[:_HEAD].to_numpy().flat}
    ]
    if len(fitting) > 1:
        raise InputError(f"Sheets {fitting[0]!r} and {fitting[1]!r} of {path.name} both fit. Choose one with --sheet.")
    return grids[fitting[0]] if fitting else max(grids.values(), key=len)


def _read_records(text: str) -> pd.DataFrame:
    try:
        content = json.loads(text)
    except json.JSONDecodeError as error:
        if error.msg != "Extra data":
            raise
        content = []
        for number, line in enumerate(text.split("\n"), 1):
            try:
                content += [json.loads(line)] if line.strip() else []
            except json.JSONDecodeError as error:
                raise ValueError(f"line {number} is not JSON: {error.msg}") from error
    if isinstance(content, dict):
        if {"columns", "data"} <= content.keys():
            return pd.DataFrame(content["data"], columns=content["columns"])
        lists = [
            value for value in content.values() if isinstance(value, list) and value and isinstance(value[0], dict)
        ]
        if not lists and all(isinstance(value, list | dict) for value in content.values()):
            return pd.DataFrame(content)
        content = lists[0] if len(lists) == 1 else [content]
    if not isinstance(content, list) or not all(isinstance(record, dict) for record in content):
        raise ValueError("expected a list of objects, one for each row")
    return pd.DataFrame(content)


def _read_arrays(path: Path) -> pd.DataFrame:
    if not zipfile.is_zipfile(path):
        raise ValueError("it is not an archive written by numpy.savez")
    with np.load(path, allow_pickle=False) as archive:
        arrays = dict(archive)
    shapes = {name: list(array.shape) for name, array in arrays.items()}
    if len({tuple(shape[:1]) for shape in shapes.values()}) != 1 or any(len(s) not in (1, 2) for s in shapes.values()):
        raise ValueError(f"each array must be [N] or [N, columns] with the same N, got {shapes}")
    return pd.concat(
        [
            pd.DataFrame(array, columns=[f"{name}[{j}]" for j in range(array.shape[1])] if array.ndim == 2 else [name])
            for name, array in arrays.items()
        ],
        axis=1,
    )


def _cell_text(value: Any) -> str:
    if isinstance(value, bytes):
        return value.decode()
    return str(int(value)) if isinstance(value, float) and value.is_integer() else str(value)


def as_cells(column: pd.Series) -> pd.Series:
    """Numbers where the file says that all are, else text. An empty cell is NaN."""
    if not isinstance(column.dtype, pd.StringDtype):
        column = column.astype(object) if column.dtype == "category" else column
        column = (
            column.mask(column.map(lambda cell: isinstance(cell, str) and not cell))
            if column.dtype == object
            else column
        )
        column = column.infer_objects()
        if column.dtype.kind in "iuf":
            return column if isinstance(column.dtype, np.dtype) else column.astype("float64")
        column = column.astype(object).map(_cell_text, na_action="ignore")
    text = column.astype("str").str.strip()
    return text.mask(text == "")


def _named(columns: list[pd.Series], names: list[str]) -> pd.DataFrame:
    names = [name or f"Unnamed {position}" for position, name in enumerate(names, 1)]
    repeated = [name for name, count in Counter(names).items() if count > 1]
    if repeated:
        raise InputError(f"Two columns are named {repeated[0]!r}. Rename one.")
    return pd.DataFrame(dict(zip(names, columns, strict=True))).dropna(how="all")


def _numbered(frame: pd.DataFrame) -> pd.DataFrame:
    _require_size(*frame.shape)
    frame = frame.set_axis(range(1, len(frame) + 1))
    return _named([as_cells(column) for _, column in frame.items()], [str(name).strip() for name in frame])


def _under_header(grid: pd.DataFrame, wanted: set[str]) -> pd.DataFrame:
    """The table within a grid that may have a title above it, notes below it, and empty rows and columns."""
    grid = grid.set_axis(range(1, len(grid) + 1))
    rows = ((number, [_cell_text(cell).strip() for cell in row]) for number, *row in grid.itertuples(name=None))
    head = dict(itertools.islice(((number, row) for number, row in rows if any(row)), _HEAD))
    if not head:
        return pd.DataFrame()
    widest = max(sum(map(bool, row)) for row in head.values())
    header = max(head, key=lambda n: (len(wanted & set(map(fold, head[n]))), 2 * sum(map(bool, head[n])) > widest, -n))
    names, columns = head[header], [as_cells(column) for _, column in grid.loc[header + 1 :].items()]
    last_named = max(position for position, name in enumerate(names) if name)
    for column in columns[last_named + 1 :]:
        if column.notna().any():
            raise InputError(
                f"Row {column.first_valid_index()} has more cells than the header has names. Name the column, or "
                "quote any text that holds the separator."
            )
    kept = [position for position, name in enumerate(names) if name or columns[position].notna().any()]
    names = [" ".join(names[position].split()) for position in kept]
    cells = _named([columns[position] for position in kept], names)
    repeats_header = np.all([column == name for (_, column), name in zip(cells.items(), names, strict=True) if name], 0)
    cells = cells[~repeats_header]
    # Notes below the table fill only the first column. If that column is an input, they must also stand apart.
    only_first = (cells.notna().sum(axis=1) == 1) & cells.iloc[:, 0].notna()
    notes = only_first[::-1].cummin()[::-1]
    if fold(names[0]) in wanted or len(names) == 1:
        notes &= (notes & (cells.index.diff() > 1)).cummax() & (only_first.mean() < 0.5)
    return cells[~notes] if wanted else cells
