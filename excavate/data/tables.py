"""Reads a table file, as spreadsheets and scripts save it, into named columns of cells."""

from __future__ import annotations

import csv
import json
import math
import re
import zipfile
import zlib
from collections.abc import Collection, Iterable
from dataclasses import dataclass, field
from fnmatch import fnmatchcase
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
from pyarrow import ArrowException, parquet
from python_calamine import CalamineError

from ..errors import InputError
from .cells import as_cells
from .delimited import read_delimited, text_lines
from .layout import HEAD, named, skipping, under_header
from .limits import require_parsable, require_size
from .names import close_matches, find_name, fold

_DELIMITED, _RECORDS = (".csv", ".tsv", ".txt", ".tab"), (".json", ".jsonl", ".ndjson")
_WORKBOOKS = (".xlsx", ".xlsm", ".xls", ".ods")
_DAMAGE = (OSError, ValueError, LookupError, EOFError, csv.Error, zipfile.BadZipFile, zlib.error)


@dataclass(frozen=True)
class Table:
    """Columns hold numbers or stripped text, with NaN for an empty cell. The index is the row number that users see."""

    cells: pd.DataFrame
    path: Path
    notes: list[str] = field(default_factory=list)  # of the rows that were skipped, or short
    separator: str | None = None

    def find(self, name: str) -> str | None:
        return name if name in self.cells else find_name(name, self.cells)

    def column(self, name: str) -> str:
        found = self.find(name)
        if found is None:
            raise InputError(f"{self.path.name} has no column {name!r}. {close_matches(name, self.cells)}")
        return found

    def fingerprint(self, columns: list[str]) -> int:
        """Changes if these columns' cells, or the order of the rows, do."""
        cells = self.cells[self.columns(columns)]
        # Stored fingerprints are of whole numbers with gaps as floats.
        with_gaps = [name for name, kind in cells.dtypes.items() if kind.kind in "iu" and cells[name].hasnans]
        hashes = pd.util.hash_pandas_object(cells.astype(dict.fromkeys(with_gaps, "float64")), index=False)
        return zlib.crc32(hashes.to_numpy().tobytes())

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


def check_reading_options(path: Path, sheet: str | None, encoding: str | None) -> None:
    """Refuse those that mean nothing for this kind of file."""
    if sheet is not None and path.suffix.lower() not in _WORKBOOKS:
        raise InputError(f"--sheet is for workbooks, and {path.name} is none. Leave it out.")
    if encoding is not None and path.suffix.lower() not in _DELIMITED + _RECORDS:
        raise InputError(f"--encoding is for text files, and {path.name} is none. Leave it out.")


def read_table(
    path: Path,
    wanted: Collection[str] = (),
    *,
    sheet: str | None = None,
    encoding: str | None = None,
    all_rows: bool = False,
) -> Table:
    """Read any kind of table file.

    Args:
        wanted: The names of some columns, which tell the header from any title above it.
        all_rows: Keep rows of totals and units.
    """
    names, suffix = {fold(name) for name in wanted}, path.suffix.lower()
    notes: list[str] = []
    separator = None
    if not path.is_file():
        raise InputError(f"There is no file {path}.")
    try:
        if suffix in _DELIMITED:
            grid, separator = read_delimited(path, names, encoding)
            cells = under_header(grid, names, notes, all_rows=all_rows)
        elif suffix in _WORKBOOKS:
            cells = under_header(_read_sheet(path, sheet, names), names, notes, all_rows=all_rows)
        elif suffix in _RECORDS:
            cells = _numbered(_read_records(path, encoding), notes)
        elif suffix in (".parquet", ".pq"):
            cells = _numbered(_read_parquet(path), notes)
        elif suffix == ".npz":
            cells = _numbered(_read_arrays(path), notes)
        else:
            raise InputError(f"Cannot read {path.name}: expected .csv, .tsv, .json, .jsonl, .parquet, .xlsx or .npz.")
    except InputError:
        raise
    except UnicodeError as error:
        raise InputError(
            f"{path.name} is not {encoding or 'UTF-8'} text. Save it as UTF-8, or name its encoding, as in "
            "--encoding cp1252 or --encoding utf-16."
        ) from error
    except MemoryError as error:
        raise InputError(f"{path.name} does not fit in memory. Use fewer rows or columns.") from error
    except (*_DAMAGE, ArrowException, CalamineError) as error:
        raise InputError(f"Cannot read {path.name}: {str(error).strip()}") from error
    if cells.empty:
        raise InputError(f"{path.name} has no rows of data.")
    return Table(cells, path, notes, separator)


def _numbered(frame: pd.DataFrame, notes: list[str]) -> pd.DataFrame:
    frame = frame.set_axis(range(1, len(frame) + 1))
    cells = named([as_cells(column) for _, column in frame.items()], [str(name).strip() for name in frame])
    return skipping(cells, cells.isna().all(axis=1), "as empty", notes)


def _check_workbook(path: Path) -> None:
    """A small file can unpack to a huge one, and one stray cell far away makes a sheet of billions."""
    if not zipfile.is_zipfile(path):
        return require_parsable(path.stat().st_size)
    with zipfile.ZipFile(path) as archive:
        require_parsable(sum(member.file_size for member in archive.infolist()))
        for name in (name for name in archive.namelist() if name.startswith("xl/worksheets/sheet")):
            with archive.open(name) as sheet:
                corner = re.search(rb'dimension ref="\w+:([A-Z]+)(\d+)"', sheet.read(4096))
            if corner:
                columns = sum((letter - ord("@")) * 26**place for place, letter in enumerate(corner[1][::-1]))
                require_size(int(corner[2]), columns)


def _read_sheet(path: Path, sheet: str | None, wanted: set[str]) -> pd.DataFrame:
    _check_workbook(path)
    with pd.ExcelFile(path, engine="calamine") as book:
        names = [str(name) for name in book.sheet_names]
        if sheet is not None and sheet not in names:
            raise InputError(f"{path.name} has no sheet {sheet!r}. {close_matches(sheet, names)}")
        grids = {
            name: pd.read_excel(book, name, header=None, dtype=object, na_filter=False)
            for name in ([sheet] if sheet else names)
        }
    fitting = [
        name for name, grid in grids.items() if wanted & {fold(str(cell)) for cell in grid[:HEAD].to_numpy().flat}
    ]
    if len(fitting) > 1:
        raise InputError(f"Sheets {fitting[0]!r} and {fitting[1]!r} of {path.name} both fit. Choose one with --sheet.")
    return grids[fitting[0]] if fitting else max(grids.values(), key=len)


def _read_json(text: str) -> Any:
    """One document, or a list of those on each line."""
    try:
        return json.loads(text)
    except json.JSONDecodeError as error:
        if error.msg != "Extra data":
            raise
    content = []
    for number, line in enumerate(text.split("\n"), 1):
        try:
            content += [json.loads(line)] if line.strip() else []
        except json.JSONDecodeError as error:
            raise ValueError(f"line {number} is not JSON: {error.msg}") from error
    return content


def _read_records(path: Path, encoding: str | None) -> pd.DataFrame:
    """As objects, since pandas would turn whole numbers with a gap among them into floats."""
    require_parsable(path.stat().st_size)
    content = _read_json("".join(text_lines(path, encoding)))
    if isinstance(content, dict):
        if {"columns", "data"} <= content.keys():
            return pd.DataFrame(content["data"], columns=content["columns"], dtype=object)
        lists = [
            value for value in content.values() if isinstance(value, list) and value and isinstance(value[0], dict)
        ]
        if not lists and all(isinstance(value, list | dict) for value in content.values()):
            require_size(max(map(len, content.values()), default=0), len(content))
            return pd.DataFrame(content, dtype=object)
        content = lists[0] if len(lists) == 1 else [content]
    if not isinstance(content, list) or not all(isinstance(record, dict) for record in content):
        raise ValueError("expected a list of objects, one for each row")
    require_size(len(content), len(set().union(*content)))
    return pd.DataFrame(content, dtype=object)


def _read_parquet(path: Path) -> pd.DataFrame:
    metadata = parquet.read_metadata(path)
    groups = map(metadata.row_group, range(metadata.num_row_groups))
    values = sum(group.column(number).num_values for group in groups for number in range(group.num_columns))
    require_size(metadata.num_rows, math.ceil(values / max(metadata.num_rows, 1)))  # each item of a list is a cell
    frame = pd.read_parquet(path, dtype_backend="numpy_nullable")
    return frame.reset_index(drop=frame.index.names == [None])


def _array_shapes(archive: zipfile.ZipFile) -> dict[str, list[int]]:
    shapes = {}
    for name in archive.namelist():
        with archive.open(name) as file:
            is_first_version = np.lib.format.read_magic(file) == (1, 0)
            read = np.lib.format.read_array_header_1_0 if is_first_version else np.lib.format.read_array_header_2_0
            shapes[name.removesuffix(".npy")] = list(read(file)[0])
    return shapes


def _read_arrays(path: Path) -> pd.DataFrame:
    if not zipfile.is_zipfile(path):
        raise ValueError("it is not an archive written by numpy.savez")
    with np.load(path, allow_pickle=False) as archive:
        shapes = _array_shapes(archive.zip)
        lengths = {shape[0] if len(shape) in (1, 2) else None for shape in shapes.values()}
        rows = lengths.pop() if len(lengths) == 1 else None
        if rows is None:
            raise ValueError(f"each array must be [N] or [N, columns] with the same N, got {shapes}")
        require_size(rows, sum(math.prod(shape[1:]) for shape in shapes.values()))
        arrays = dict(archive)
    return pd.concat(
        [
            pd.DataFrame(array, columns=[f"{name}[{j}]" for j in range(array.shape[1])] if array.ndim == 2 else [name])
            for name, array in arrays.items()
        ],
        axis=1,
    )
