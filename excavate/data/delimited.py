"""Splits CSV and TSV files into a grid of text, once their separator and their use of quotation marks are known."""

import csv
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from itertools import islice, zip_longest
from pathlib import Path
from typing import Any

import pandas as pd
import pyarrow

from ..errors import InputError
from .limits import LONGEST_CELL, require_size
from .names import fold

_SEPARATORS = ",;\t|"
_HEAD_LINES, _HEAD_CHARACTERS = 200, 1_000_000
_CHUNK_CELLS = 1_000_000


def text_lines(path: Path, encoding: str | None) -> Iterator[str]:
    with path.open(encoding=encoding or "utf-8") as file:
        yield file.readline().removeprefix("\N{BYTE ORDER MARK}")
        yield from file


@contextmanager
def _long_cells_allowed() -> Iterator[None]:
    before = csv.field_size_limit(LONGEST_CELL)
    try:
        yield
    finally:
        csv.field_size_limit(before)


def _count(path: Path, *wanted: bytes) -> list[int]:
    counts = [0] * len(wanted)
    with path.open("rb") as file:
        for block in iter(partial(file.read, 1 << 22), b""):
            counts = [count + block.count(byte) for count, byte in zip(counts, wanted, strict=True)]
    return counts


def _separator(head: list[str], wanted: set[str]) -> str:
    """The one that shows most of the wanted names, or else gives most lines the same number of cells."""

    def merit(separator: str) -> tuple[int, int, int]:
        rows = list(csv.reader(head, delimiter=separator, skipinitialspace=True))
        width, count = Counter(map(len, rows)).most_common(1)[0]
        return max(len(wanted & set(map(fold, row))) for row in rows), count * (width > 1), width

    return max(_SEPARATORS, key=merit)


def _ragged(widths: Counter[int]) -> int:
    filled = [count for width, count in widths.items() if width]
    return sum(filled) - max(filled)


def _quoting(reader: Any, separator: str, first_line: str) -> int:
    """Whether quotation marks enclose cells or are just text, as in files that were joined without a CSV library.

    Taken for the former, one such mark would swallow all the rows up to the next.
    """
    quoted = Counter(map(len, reader()))
    plain = Counter(map(len, reader(quoting=csv.QUOTE_NONE)))
    swallowed = plain.total() - quoted.total()
    strict, broken_row = reader(strict=True), None
    try:
        for last_good_row, _ in enumerate(strict, 1):
            broken_row = last_good_row + 1
        broken_row = None
    except csv.Error:
        broken_row = broken_row or 1
    # One line break in a cell is ordinary, even if its two lines happen to look like rows.
    suspect = broken_row or (swallowed > (separator != "\t") and plain.most_common(1)[0][0] > 1)
    if suspect and _ragged(plain) <= _ragged(quoted) and (swallowed or '"' not in first_line):
        return csv.QUOTE_NONE
    if broken_row and swallowed:
        raise InputError(
            f'Row {broken_row} has a quotation mark that does not close its cell. Write it as "" inside a quoted cell.'
        )
    return csv.QUOTE_MINIMAL


def read_delimited(path: Path, wanted: set[str], encoding: str | None) -> tuple[pd.DataFrame, str]:
    """All the records as text, with NaN where one is short of cells, and the separator."""
    filled = (line[:_HEAD_CHARACTERS] for line in text_lines(path, encoding) if line.strip())
    head = list(islice(filled, _HEAD_LINES))
    if not head:
        return pd.DataFrame(), ","
    if any("\0" in line for line in head):
        raise UnicodeError
    with _long_cells_allowed():
        separator = _separator(head, wanted)
        width = max(map(len, csv.reader(head, delimiter=separator)))
        line_feeds, returns, quotes = _count(path, b"\n", b"\r", b'"')
        require_size(max(line_feeds, returns) - 1, width)

        def reader(**style: Any) -> Iterator[list[str]]:
            return csv.reader(text_lines(path, encoding), delimiter=separator, skipinitialspace=True, **style)

        records = reader(quoting=_quoting(reader, separator, head[0]) if quotes else csv.QUOTE_NONE)
        chunks = []
        while chunk := list(islice(records, max(200, _CHUNK_CELLS // width))):
            require_size(max(line_feeds, returns) - 1, max(map(len, chunk)))
            columns = [pyarrow.array(column, pyarrow.large_string()) for column in zip_longest(*chunk)]
            chunks.append(pd.DataFrame({n: pd.array(each, "str") for n, each in enumerate(columns)}, range(len(chunk))))
    return pd.concat(chunks, ignore_index=True), separator
