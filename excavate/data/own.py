"""Turns a user's table into a task: which column plays which part, and which rows are for testing."""

import math
from collections import Counter
from collections.abc import Callable
from dataclasses import asdict, dataclass, field, replace
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
from torch import Tensor

from ..errors import InputError
from . import roles
from .categories import WAY_TO_CATEGORIES, ConceptColumn, as_keys, classes_of
from .cells import as_text, refuse_cell
from .identity import text_keys
from .images import image_keys
from .inputs import are_measurements
from .meanings import Meaning, as_numbers, decide_meanings, parsed
from .names import by_name, some_of
from .numbers import Notation, Numbers
from .splits import Part, Seen, are_few, assign_parts, groups_of
from .tables import Table, check_reading_options, read_table
from .task import Split, Task

_PART_NAMES = {
    **dict.fromkeys(("train", "training"), Part.TRAIN),
    **dict.fromkeys(("val", "valid", "validation", "dev", "development"), Part.VALIDATION),
    **dict.fromkeys(("test", "testing"), Part.TEST),
}


@dataclass(frozen=True, kw_only=True)
class TableOptions:
    """Where a table is, how it is written, and what its columns are for."""

    table: Path
    label: str
    concepts: list[str] = field(default_factory=list)
    bank: list[str] = field(default_factory=list)
    features: list[str] = field(default_factory=list)
    ignore: list[str] = field(default_factory=list)
    categories: list[str] = field(default_factory=list)
    numbers: list[str] = field(default_factory=list)
    image_column: str | None = None
    text_column: str | None = None
    split_column: str | None = None
    group_column: str | None = None
    sheet: str | None = None
    encoding: str | None = None
    decimal: str | None = None


@dataclass(frozen=True)
class EarlierRun:
    """What the run that supplies the first model has already settled."""

    concept_names: list[str]
    meanings: dict[str, Meaning] | None  # of its features, if it had a table of them
    keys_of: Callable[[Any], Tensor]
    seen: Seen | None


@dataclass(frozen=True)
class _Columns:
    """The columns that the options name, as the table spells them."""

    label: str
    image: str | None
    text: str | None
    split: str | None
    group: str | None
    provided: list[str]
    bank: list[str]
    features: list[str]
    categories: list[str]
    numbers: list[str]
    free: list[str]  # those with no part to play, which are not ignored either


@dataclass(frozen=True)
class _Inputs:
    x: Any
    keys: Any
    columns: list[str]
    meanings: dict[str, Meaning] | None = None


def image_paths(table: Table, column: str) -> list[Path]:
    """Checked paths, relative to the table."""
    cells = table.cells[column]
    if cells.isna().any():
        refuse_cell(cells, cells.isna(), "but each row needs the path of an image.")
    paths = [table.path.parent / Path(str(cell).replace("\\", "/")).expanduser() for cell in cells]
    image_keys(paths, cells.index.tolist())
    return paths


def texts(table: Table, column: str) -> list[str]:
    return as_text(table.cells[column]).fillna("").tolist()


def read_as(table: Table, meanings: dict[str, Meaning], decimal: str | None) -> pd.DataFrame:
    """The columns of a run's features, under the run's names and read in the run's way."""
    cells = table.cells[[table.column(name) for name in meanings]].set_axis(list(meanings), axis=1)
    return parsed(Notation(cells, decimal, table.separator), meanings)


def _named_columns(table: Table, options: TableOptions) -> _Columns:
    if sum(map(bool, (options.image_column, options.text_column, options.features))) > 1:
        raise InputError("Pass only one of --image-column, --text-column and --features.")
    if (options.image_column or options.text_column) and (options.decimal or options.numbers):
        raise InputError("--decimal and --numbers describe columns of features, not images or texts. Leave them out.")
    label = table.column(options.label)
    single = (options.image_column, options.text_column, options.split_column, options.group_column)
    image, text, split, group = (table.column(name) if name else None for name in single)
    taken = [name for name in (label, image, text, split, group) if name]
    provided = table.columns(options.concepts, taken)
    bank = table.columns(options.bank, taken + provided)
    taken += provided + bank
    ignored = table.columns(options.ignore)
    features = table.columns(options.features, taken + ignored)
    categories, numbers = (table.columns(names) for names in (options.categories, options.numbers))
    spelled_out = [name for name in options.ignore if table.find(name)]
    uses = Counter(taken + features + table.columns(spelled_out))
    twice = [name for name, count in uses.items() if count > 1] + [name for name in categories if name in numbers]
    if twice:
        raise InputError(f"Column {twice[0]!r} was given two parts to play. Name it once.")
    free = [name for name in table.cells if name not in {*taken, *features, *ignored}]
    return _Columns(label, image, text, split, group, provided, bank, features, categories, numbers, free)


def _class_values(names: pd.Series, columns: _Columns) -> np.ndarray:
    """Whole numbers where all the names are, else the names."""
    if columns.label in columns.categories:
        return names.to_numpy(str)
    distinct = pd.Series(names.value_counts().index, dtype="str", name=names.name)
    try:
        values = Numbers().read(distinct, Notation(distinct.to_frame(), "."), any_unit=True)[0]
    except InputError:
        return names.to_numpy(str)
    if are_measurements(values, names.value_counts().to_numpy()):
        raise InputError(
            f"The label {columns.label!r} has {len(distinct):,} different numbers in {len(names):,} rows, so it is a "
            f"measurement and not a class. Put it into a few bins first. If they are classes, {WAY_TO_CATEGORIES}."
        )
    return (
        names.astype("int64").to_numpy() if distinct.str.fullmatch(r"0|-?[1-9]\d{0,17}").all() else names.to_numpy(str)
    )


def _concepts(table: Table, names: list[str], columns: _Columns, *, bank: bool) -> tuple[list[Any], pd.DataFrame]:
    """How each column is read, and the states of all their concepts."""
    read = [
        ConceptColumn.of(table.cells[name], both_of_two=bank, as_written=name in columns.categories) for name in names
    ]
    states = [np.empty((len(table.cells), 0), np.float32), *(each.states(table.cells[each.name]) for each in read)]
    return read, pd.DataFrame(np.hstack(states), columns=[name for each in read for name in each.concept_names])


def _row_hashes(values: pd.DataFrame) -> np.ndarray:
    return np.asarray(pd.util.hash_pandas_object(values + 0.0, index=False))


def _naming_rows(cells: pd.DataFrame, values: pd.DataFrame) -> list[str]:
    """The columns of free text or serial numbers. Copies of a row do not hide that a number was given out once."""
    varied = sorted(values[:1000].nunique())[:-1]
    if sum(math.log(max(count, 1)) for count in varied) > math.log(100):
        cells = cells[~pd.Series(_row_hashes(values)).duplicated().to_numpy()]
    return [name for name, column in cells.items() if roles.is_serial_number(column)]


def _features(
    table: Table, columns: _Columns, grouping: list[str], classes: np.ndarray, decimal: str | None
) -> _Inputs:
    """Those that were named, or else all the free columns that can be trusted. The table's notes list the others."""
    names = columns.features
    free = [name for name in columns.free if name not in grouping]
    if not names:
        order = list(table.cells)
        exported = order[order.index(roles.EXPORTED_SPLIT) :] if roles.EXPORTED_SPLIT in order else []
        names = [name for name in free if not (roles.has_id_name(name) or roles.is_split(table.cells[name]))]
        names = [name for name in names if name not in exported]
    notation = Notation(table.cells[names], decimal, table.separator)
    meanings = decide_meanings(notation, categories=columns.categories, numbers=columns.numbers)
    x = parsed(notation, meanings)
    values = as_numbers(x, meanings)
    if not columns.features:
        settled = {*columns.categories, *columns.numbers}
        wordy = [name for name in names if not isinstance(meanings[name], Numbers) and roles.is_free_text(x[name])]
        copies = roles.copies_of_label(values, classes)
        unused = {*wordy, *_naming_rows(notation.cells, values)} - settled | {*copies}
        names = [name for name in names if name not in unused]
        others = [name for name in free if name not in names and name not in copies]
        if others:
            table.notes.append(f"Not features, since they look like ids, free text or a split: {', '.join(others)}")
        if copies:
            table.notes.append(f"Not features, since they are copies of the label: {', '.join(copies)}")
        if not names:
            raise InputError(
                f"No column is left as a feature{f', without {some_of(others + copies)}' if others + copies else ''}. "
                "Name one with --image-column, --text-column or --features."
            )
    return _Inputs(x[names], _row_hashes(values[names]), names, {name: meanings[name] for name in names})


def _inputs(
    table: Table,
    columns: _Columns,
    grouping: list[str],
    classes: np.ndarray,
    decimal: str | None,
    earlier: EarlierRun | None,
) -> _Inputs:
    if columns.image:
        paths = image_paths(table, columns.image)
        return _Inputs(np.array(paths, object), image_keys(paths), [columns.image])
    if columns.text:
        written = texts(table, columns.text)
        return _Inputs(np.array(written, object), text_keys(written), [columns.text])
    if earlier is None or earlier.meanings is None:
        return _features(table, columns, grouping, classes, decimal)
    names = [table.column(name) for name in earlier.meanings]
    if set(columns.features or names) != set(names) or set(names) - {*columns.features, *columns.free}:
        raise InputError(f"The initial run takes the features {some_of(names, 20)}. Give those, and no others.")
    x = read_as(table, earlier.meanings, decimal)
    return _Inputs(x, earlier.keys_of(x), names, earlier.meanings)


def _named_parts(column: pd.Series) -> np.ndarray:
    parts = as_keys(column).map(_PART_NAMES)
    if parts.isna().any():
        refuse_cell(column, parts.isna(), "but a split must be train, validation (or val, dev) or test.")
    return np.array(parts, np.int8)


def _related(
    table: Table, columns: _Columns, classes: np.ndarray, named: np.ndarray | None
) -> tuple[list[str], np.ndarray | None]:
    """The columns that tie rows together, and their groups."""
    groups: np.ndarray | None
    if columns.group:
        names, groups = [columns.group], roles.related_rows(table.cells[columns.group])
    else:
        unsettled = [name for name in columns.free if name not in {*columns.categories, *columns.numbers}]
        names, groups = roles.guess_groups(table.cells[unsettled], classes)
        if names:
            table.notes.append(
                f"Rows that share a value of {' or '.join(names)} are related, and stay on one side of each split "
                "that is drawn here. --ignore or --features says otherwise"
            )
    if groups is not None and named is not None:
        divided = pd.Series(named).groupby(groups).transform("nunique") > 1
        if divided.any() and columns.group:
            problem = "a group that the split column puts on two sides. Move its rows to one."
            refuse_cell(table.cells[columns.group], divided, problem)
        if divided.any():
            table.notes.append(f"The split column itself parts related rows, in {divided.sum():,} of them")
    return names, groups


def _labelled_rows(whole: Table, names: pd.Series) -> np.ndarray:
    labelled = np.asarray(names.notna() & (whole.cells.count(axis=1) > 1))
    if not labelled.any():
        raise InputError(f"The label column {names.name!r} is empty, or the only one.")
    if not labelled.all():
        rows = whole.cells.index[~labelled].tolist()
        whole.notes.append(f"Left out {len(rows):,} row(s) with no label or nothing else: row {some_of(rows)}")
    return labelled


def _drawn_parts(
    inputs: _Inputs,
    classes: np.ndarray,
    related: np.ndarray | None,
    named: np.ndarray | None,
    seed: int,
    earlier: EarlierRun | None,
) -> np.ndarray:
    groups = groups_of(inputs.keys, related)
    if named is not None and not are_few(inputs.keys):
        own, last = np.asarray(inputs.keys), named.max()
        if last > Part.TRAIN and np.isin(own[named == last], own[named == Part.TRAIN]).all():
            raise InputError("Every test row repeats the input of a training row, so there is nothing to score on.")
    if earlier is None or earlier.seen is None:
        return assign_parts(classes, groups, seed, named)
    seen, keys = earlier.seen, earlier.keys_of(inputs.x)
    used = seen.among(keys, seen.trained, seen.validation).numpy()
    return assign_parts(classes, groups, seed, named, used=used, first_trained=seen.among(keys, seen.first).numpy())


def load_table_task(options: TableOptions, seed: int, earlier: EarlierRun | None = None) -> Task:
    check_reading_options(options.table, options.sheet, options.encoding)
    whole = read_table(options.table, [options.label], sheet=options.sheet, encoding=options.encoding)
    columns = _named_columns(whole, options)
    names = classes_of(whole.cells[columns.label], as_written=columns.label in columns.categories).rename(columns.label)
    labelled = _labelled_rows(whole, names)
    table = whole if labelled.all() else replace(whole, cells=whole.cells[labelled])

    y = _class_values(names[labelled], columns)
    classes = pd.factorize(y)[0]
    concept_columns, states = _concepts(table, columns.provided, columns, bank=False)
    truth = _concepts(table, columns.bank, columns, bank=True)[1]
    if earlier is not None and columns.provided:
        states = by_name(states, earlier.concept_names, "The table, beside the initial run,")
    named = _named_parts(table.cells[columns.split]) if columns.split else None
    grouping, related = _related(table, columns, classes, named)
    inputs = _inputs(table, columns, grouping, classes, options.decimal, earlier)
    read = {columns.label, *columns.provided, *columns.bank, *inputs.columns}
    unread = [name for name in (*options.categories, *options.numbers) if not read & set(whole.columns([name]))]
    if unread:
        raise InputError(f"{unread[0]!r} is no feature, label or concept, so --categories and --numbers do not apply.")
    parts = _drawn_parts(inputs, classes, related, named, seed, earlier)

    def rows(*wanted: Part) -> Split:
        chosen = np.isin(parts, wanted)
        bank = truth.to_numpy(np.float32)[chosen] if columns.bank else None
        return Split(inputs.x[chosen], y[chosen], states.to_numpy(np.float32)[chosen], bank)

    all_parts = np.full(len(labelled), Part.UNLABELLED, np.int8)
    all_parts[labelled] = parts
    held_out = parts[parts <= Part.HELD_OUT] == Part.HELD_OUT
    used = [name for name in whole.cells if name in {*read, columns.split, *grouping}]
    source = {
        "table": str(options.table.absolute()),
        "label": columns.label,
        "image_column": columns.image,
        "text_column": columns.text,
        "concept_columns": [asdict(each) for each in concept_columns],
        "columns": list(whole.cells),
        "id_columns": [name for name in whole.cells if name not in read and _is_id(whole, name, grouping)],
        "sheet": options.sheet,
        "encoding": options.encoding,
        "fingerprinted": used,
        "fingerprint": whole.fingerprint(used),
        "parts": "".join(map(str, all_parts)),
    }
    return Task(
        rows(Part.TRAIN, Part.HELD_OUT),
        None if held_out.any() else rows(Part.VALIDATION),
        rows(Part.TEST),
        list(states),
        list(truth),
        held_out if held_out.any() else None,
        source,
        table.notes,
        inputs.meanings,
        None if related is None else np.r_[related[parts <= Part.HELD_OUT], related[parts == Part.VALIDATION]],
    )


def _is_id(table: Table, name: str, grouping: list[str]) -> bool:
    return name in grouping or roles.is_id_like(table.cells[name])
