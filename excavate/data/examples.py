"""Sets of examples on disk: folders of images or texts, tables, and libraries of concepts made of those."""

from dataclasses import dataclass, field, replace
from graphlib import CycleError, TopologicalSorter
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from ..errors import InputError, note
from .categories import ConceptColumn, classes_of
from .images import IMAGE_SUFFIXES
from .names import close_matches, fold
from .numbers import Notation, Numbers
from .own import image_paths, texts
from .tables import Table, read_table

_ROWS = (".csv", ".tsv", ".xlsx", ".parquet", ".json", ".jsonl", ".npy")


def entries(folder: Path) -> list[Path]:
    """In order, without what operating systems leave behind."""
    try:
        return sorted(path for path in folder.iterdir() if not path.name.startswith((".", "__MACOSX")))
    except OSError as error:
        raise InputError(f"Cannot read the folder {folder}: {error.strerror}.") from error


def _files(folder: Path) -> list[Path]:
    return [file for path in entries(folder) for file in (_files(path) if path.is_dir() else [path])]


def read_text(path: Path) -> str:
    try:
        return path.read_text(encoding="utf-8-sig")
    except (OSError, UnicodeError) as error:
        raise InputError(f"Cannot read {path} as UTF-8 text: {error}") from error


def _noted_table(path: Path, wanted: list[str]) -> Table:
    table = read_table(path, wanted)
    for line in table.notes:
        note(f"{path.name}: {line}")
    return table


def joined(parts: list[Any]) -> Any:
    if all(isinstance(part, list) for part in parts):
        return [item for part in parts for item in part]
    try:
        return np.concatenate(parts)
    except ValueError as error:
        raise InputError(f"These sets of examples are not of one kind and shape: {error}") from error


@dataclass
class ExampleReader:
    """Gives lists of image paths, lists of texts, or arrays. All tables get the first one's ``features``."""

    image_column: str | None = None
    text_column: str | None = None
    features: list[str] = field(default_factory=list)
    decimal: str | None = None
    _guessed: bool = False
    _has_read_a_table: bool = False

    def __post_init__(self) -> None:
        if sum(map(bool, (self.image_column, self.text_column, self.features or self.decimal))) > 1:
            raise InputError("Pass only one of --image-column, --text-column and --features (with its --decimal).")

    def refuse_unused_options(self) -> None:
        """To be called once all the examples are read."""
        if not self._has_read_a_table and (self.image_column or self.text_column or self.features or self.decimal):
            raise InputError(
                "An option describes a table's columns, but none of the examples is a table. Leave it out."
            )

    def read(self, path: Path) -> Any:
        """A folder with its subfolders, where a text file is one example; or one file, where a line is."""
        if not path.exists():
            raise InputError(f"There is no folder or file {path}.")
        files = _files(path) if path.is_dir() else [path]
        images, written, tables = (
            [file for file in files if file.suffix.lower() in suffixes]
            for suffixes in (IMAGE_SUFFIXES, (".txt",), _ROWS)
        )
        if images:
            return images
        if tables:
            return joined([self._rows(file) for file in tables])
        found = [read_text(file) for file in written]
        found = [text.strip() for text in (found[0].splitlines() if len(found) == 1 else found) if text.strip()]
        if not found:
            raise InputError(f"{path} holds no examples: no images, texts (.txt), tables or arrays (.npy).")
        return found

    def _table(self, path: Path, *more: str) -> Table:
        self._has_read_a_table = True
        return _noted_table(
            path, [name for name in (self.image_column, self.text_column, *self.features, *more) if name]
        )

    def _rows(self, path: Path) -> Any:
        if path.suffix.lower() != ".npy":
            return self._of_table(self._table(path), [])
        try:
            return np.load(path, mmap_mode="r")
        except (OSError, ValueError, EOFError) as error:
            raise InputError(f"Cannot read {path} as an array: {error}") from error

    def _of_table(self, table: Table, taken: list[str]) -> Any:
        if self.image_column:
            return image_paths(table, table.column(self.image_column))
        if self.text_column:
            return texts(table, table.column(self.text_column))
        self._guessed = self._guessed or not self.features
        self.features = table.columns(self.features or ["*"], taken)
        if self._guessed and self.features != [name for name in table.cells if name in self.features]:
            raise InputError(f"{table.path.name} has its columns in another order. Give the model's with --features.")
        notation = Notation(table.cells[self.features], self.decimal, table.separator)
        columns = {name: Numbers().values(column, notation) for name, column in notation.cells.items()}
        values = pd.DataFrame(columns, table.cells.index)
        if values.isna().any(axis=None):
            row, column = np.argwhere(values.isna().to_numpy())[0]
            raise InputError(f"{table.path.name}, row {values.index[row]}: {self.features[column]!r} is empty.")
        return values.to_numpy("float32")

    def sets(self, folder: Path) -> dict[str, Path]:
        """The named sets in a folder: its subfolders, and its files of texts or rows."""
        paths = entries(folder)
        folders = {path.name: path for path in paths if path.is_dir()}
        files = [path for path in paths if path.suffix.lower() in (".txt", *_ROWS) and fold(path.stem) != "readme"]
        return folders | {path.stem: path for path in files}

    def library(self, folder: Path) -> dict[str, Any]:
        """Each set is a concept. A nested one is named ``parent/child``, and its examples are its parent's too."""
        library = {}

        def add(name: str, path: Path) -> None:
            library[name] = self.read(path)
            for child in filter(Path.is_dir, entries(path) if path.is_dir() else []):
                add(f"{name}/{child.name}", child)

        for name, path in self.sets(folder).items():
            add(name, path)
        if not library:
            raise InputError(f"{folder} holds no concepts. Give each a subfolder of examples.")
        return library

    def labelled(self, path: Path, label: str) -> tuple[Any, list[str]]:
        """A table's rows that have a class, and the class of each."""
        whole = self._table(path, label)
        label = whole.column(label)
        classes = classes_of(whole.cells[label], as_written=False)
        if classes.hasnans:
            note(f"{path.name}: left out {classes.isna().sum():,} row(s) with no label")
        return self._of_table(replace(whole, cells=whole.cells[classes.notna()]), [label]), classes.dropna().tolist()

    def groups(self, text: str) -> list[list[int]]:
        """The features' numbers, from names as in ``a,b;c,d``."""
        numbers = {fold(name): number for number, name in enumerate(self.features)}
        groups = [[fold(name) for name in group.split(",")] for group in text.split(";")]
        for name in (name for group in groups for name in group if name not in numbers):
            raise InputError(f"--groups names {name!r}, which is no feature. {close_matches(name, self.features)}")
        return [[numbers[name] for name in group] for group in groups]

    def labelled_library(
        self, path: Path, columns: list[str], hierarchy: Path | None = None
    ) -> tuple[dict[str, Any], Any]:
        """A concept for each yes/no column and for each value of the other ``columns``, and all of the rows."""
        table = self._table(path, *columns)
        names = table.columns(columns)
        rows, numbers = self._of_table(table, names), {}
        for column in (ConceptColumn.of(table.cells[name], both_of_two=True) for name in names):
            for name, states in zip(column.concept_names, column.states(table.cells[column.name]).T, strict=True):
                numbers[name] = np.flatnonzero(states == 1)
        library = {}
        for name, own in (with_hierarchy(numbers, hierarchy) if hierarchy else numbers).items():
            chosen = np.unique(own)  # a row that is in two children is in their parent once
            library[name] = [rows[row] for row in chosen] if isinstance(rows, list) else rows[chosen]
        return library, rows


def concept_called(name: str, names: list[str]) -> str | None:
    """By its full name or, where that is unambiguous, by its last part: ``red`` for ``colour/red``."""
    exact = [each for each in names if fold(each) == fold(name)]
    found = exact or [each for each in names if fold(each).endswith((f"/{fold(name)}", f" = {fold(name)}"))]
    if len(found) > 1 and name not in found:
        raise InputError(f"{name!r} could be the concept {found[0]!r} or {found[1]!r}. Give its full name.")
    return name if name in found else next(iter(found), None)


def with_hierarchy(library: dict[str, Any], path: Path) -> dict[str, Any]:
    """Nest the concepts as a table with the columns ``parent`` and ``child`` says. A parent may be a new name."""
    table = _noted_table(path, ["parent", "child"])
    pairs = table.cells[[table.column("parent"), table.column("child")]].dropna().astype(str)
    if pairs.empty:
        raise InputError(f"{path.name} has no row with both a parent and a child.")
    spelled: dict[str, str] = {}
    children: dict[str, list[str]] = {}
    for pair in pairs.itertuples(index=False):
        parent, child = (concept_called(name, list(library)) or spelled.setdefault(fold(name), name) for name in pair)
        children.setdefault(parent, []).append(child)
    try:
        order = list(TopologicalSorter(children).static_order())
    except CycleError as error:
        raise InputError(f"{path.name} makes a concept its own ancestor: {' → '.join(error.args[1])}.") from error
    examples = dict(library)
    below: dict[str, list[str]] = {}
    for name in order:
        if name not in library and name not in children:
            raise InputError(f"{path.name} names {name!r}, which has no examples. {close_matches(name, library)}")
        below[name] = [name, *(each for child in children.get(name, ()) for each in below[child])]
        # Each set once, though it may be reached by two paths, or lie in a folder that is reached too.
        sets = [each for each in dict.fromkeys(below[name]) if each in library]
        examples[name] = joined([library[each] for each in sets if not any(each.startswith(f"{s}/") for s in sets)])
    parents = {child: parent for parent, each in children.items() for child in each}

    def full_name(name: str) -> str:
        return f"{full_name(parents[name])}/{name}" if name in parents else name

    return dict(sorted(((full_name(name), each) for name, each in examples.items()), key=lambda pair: pair[0]))
