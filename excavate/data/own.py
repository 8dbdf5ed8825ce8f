"""Turns a user's table into a task: which column plays which part, and which rows are for testing."""

import re
from collections import Counter
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from ..errors import InputError
from .cells import ConceptColumn, as_keys, as_numbers, decimal_mark, refuse_cell, spellings
from .images import check_images
from .splits import Part, assign_parts
from .tables import Table, read_table
from .task import Split, Task

_ID_NAME = re.compile(r"(?i:(^|[\W_])(id|uuid|guid)$|^id[\W_]|^(index|idx|row|key|#|unnamed.*)$)|[a-z](Id|ID)$")
_SPLIT_NAME = re.compile(r"train(ing)?|test(ing)?|val(id(ation)?)?|dev")


@dataclass(frozen=True, kw_only=True)
class TableOptions:
    """Where a table is, how it is written, and what its columns are for."""

    table: Path
    label: str
    concepts: list[str] = field(default_factory=list)
    bank: list[str] = field(default_factory=list)
    features: list[str] = field(default_factory=list)
    ignore: list[str] = field(default_factory=list)
    image_column: str | None = None
    text_column: str | None = None
    split_column: str | None = None
    group_column: str | None = None
    sheet: str | None = None
    encoding: str | None = None
    decimal: str | None = None


def is_id_like(column: pd.Series) -> bool:
    """Whether a column names rows instead of describing them."""
    if _ID_NAME.search(str(column.name)):
        return True
    known = column.dropna()
    if known.dtype.kind not in "iuf":
        return bool(known.nunique() > max(20, len(known) / 2))
    if len(known) < 20 or (known[:200] % 1 != 0).any() or not known.is_unique:
        return False
    return bool(known.is_monotonic_increasing or known.max() - known.min() < 2 * len(known))


def image_paths(table: Table, column: str) -> list[Path]:
    """Checked paths, relative to the table."""
    cells = table.cells[column]
    if cells.isna().any():
        refuse_cell(cells, cells.isna(), "but each row needs the path of an image.")
    paths = [table.path.parent / Path(str(cell).replace("\\", "/")).expanduser() for cell in cells]
    check_images(paths, cells.index.tolist())
    return paths


def texts(table: Table, column: str) -> list[str]:
    return table.cells[column].astype("str").fillna("").tolist()


def numbers_parsed(frame: pd.DataFrame, decimal: str | None, numeric: set[str] | None = None) -> pd.DataFrame:
    """Feature columns with numbers as numbers: those of ``numeric``, or by default all that look it."""
    if decimal not in (None, ".", ","):
        raise InputError(f"--decimal must be . or , but is {decimal!r}.")
    decimal = decimal or decimal_mark(column for _, column in frame.items())

    def parsed(name: str) -> Any:
        wanted = numeric is None or name in numeric
        values = as_numbers(frame[name], decimal, required=numeric is not None) if wanted else None
        return frame[name] if values is None else values

    return pd.DataFrame({name: parsed(name) for name in frame}, index=frame.index)


def _classes(column: pd.Series) -> np.ndarray:
    keys = as_keys(column)
    if keys.str.fullmatch(r"0|-?[1-9]\d{0,17}").all():
        return keys.astype("int64").to_numpy()
    return keys.map(spellings(column)).to_numpy(str)


def _concepts(table: Table, names: list[str], *, bank: bool) -> tuple[list[ConceptColumn], np.ndarray, list[str]]:
    columns = [ConceptColumn.of(table.cells[name], both_of_two=bank) for name in names]
    states = [np.empty((len(table.cells), 0), np.float32), *(each.states(table.cells[each.name]) for each in columns)]
    return columns, np.hstack(states), [name for each in columns for name in each.concept_names]


def _features(table: Table, options: TableOptions, taken: list[str], notes: list[str]) -> pd.DataFrame:
    if options.features:
        return numbers_parsed(table.cells[table.columns(options.features, taken)], options.decimal)
    free = [name for name in table.cells if name not in taken]

    def is_split(column: pd.Series) -> bool:
        sample = column.dropna()[:200]
        return len(sample) > 0 and all(_SPLIT_NAME.fullmatch(str(cell).lower()) for cell in sample)

    frame = numbers_parsed(table.cells[[name for name in free if not _ID_NAME.search(name)]], options.decimal)
    unused = [name for name in free if name not in frame or is_id_like(frame[name]) or is_split(frame[name])]
    if unused:
        notes.append(f"Not features, since they look like ids, free text or a split: {', '.join(unused)}")
    if len(unused) == len(free):
        raise InputError("No column is left as a feature. Name one with --image-column, --text-column or --features.")
    return frame.drop(columns=unused, errors="ignore")


def load_table_task(options: TableOptions, seed: int) -> Task:
    whole = read_table(options.table, [options.label], sheet=options.sheet, encoding=options.encoding)
    if sum(map(bool, (options.image_column, options.text_column, options.features))) > 1:
        raise InputError("Pass only one of --image-column, --text-column and --features.")
    single = (options.label, options.image_column, options.text_column, options.split_column, options.group_column)
    label = whole.column(options.label)
    image, text, split, group = (name and whole.column(name) for name in single[1:])
    taken = list(filter(None, (label, image, text, split, group)))
    provided = whole.columns(options.concepts, taken)
    bank, ignored = whole.columns(options.bank, taken + provided), whole.columns(options.ignore)
    taken += provided + bank
    twice = [name for name, count in Counter(taken + whole.columns(options.features, taken)).items() if count > 1]
    if twice:
        raise InputError(f"Column {twice[0]!r} was given two parts to play. Name it once.")

    labelled = (as_keys(whole.cells[label]).notna() & (whole.cells.count(axis=1) > 1)).to_numpy()
    table, notes = Table(whole.cells[labelled], whole.path), []
    if not labelled.any():
        raise InputError(f"The label column {label!r} is empty, or the only one.")
    if not labelled.all():
        first = whole.cells.index[~labelled][0]
        notes.append(
            f"Left out {(~labelled).sum():,} row(s) with no label or nothing else, the first being row {first}"
        )
    y = _classes(table.cells[label])
    columns, states, concept_names = _concepts(table, provided, bank=False)
    _, truth, bank_names = _concepts(table, bank, bank=True)
    x: Any
    if image or text:
        x = np.array(image_paths(table, image) if image else texts(table, str(text)), object)
    else:
        x = _features(table, options, taken + ignored, notes)
    split_cells, group_cells = (table.cells[name] if name else None for name in (split, group))
    parts = assign_parts(pd.factorize(y)[0], split_cells, group_cells, seed)

    def rows(*wanted: Part) -> Split:
        chosen = np.isin(parts, wanted)
        return Split(x[chosen], y[chosen], states[chosen], truth[chosen] if bank else None)

    all_parts = np.full(len(labelled), Part.UNLABELLED, np.int8)
    all_parts[labelled] = parts
    held_out = parts[parts <= Part.HELD_OUT] == Part.HELD_OUT
    marks = list(dict.fromkeys([*filter(None, (label, image, text)), *whole.cells.columns[:8]]))
    source = {
        "table": str(options.table.absolute()),
        "label": label,
        "image_column": image,
        "text_column": text,
        "concept_columns": [asdict(each) for each in columns],
        "sheet": options.sheet,
        "encoding": options.encoding,
        "fingerprinted": marks,
        "fingerprint": whole.fingerprint(marks),
        "parts": "".join(map(str, all_parts)),
    }
    return Task(
        rows(Part.TRAIN, Part.HELD_OUT),
        None if held_out.any() else rows(Part.VALIDATION),
        rows(Part.TEST),
        concept_names,
        bank_names,
        held_out if held_out.any() else None,
        source,
        notes,
    )
