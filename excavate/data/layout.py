"""Finds the table within a sheet: its header, and which of the rows below are data."""

from collections import Counter

import numpy as np
import pandas as pd

from ..errors import InputError
from .cells import ANY_ABSENCE, as_cells, as_text, cell_text, without
from .names import fold, some_of

HEAD = 50  # rows in which the header is looked for
_NUMBER = r"[-+(]?[$€£¥]? ?[\d.,' ]*\d[\d.,]*(?:[eE][-+]?\d+)? ?[$€£¥%)]?"
_SUM = r"(?:grand |sub-? ?)?totals?(?: ?[:(].*| result| \w+)?|(?:sum|summe|gesamt|totale|totaal|somme):?"
_STATISTIC = r"(?:average|mean|median|count|min|max|std|sd):?"
_BRACKETED = r"[(\[].*[)\]]|units?:?|-"


def named(columns: list[pd.Series], names: list[str]) -> pd.DataFrame:
    names = [name or f"Unnamed {position}" for position, name in enumerate(names, 1)]
    repeated = [name for name, count in Counter(names).items() if count > 1]
    if repeated:
        raise InputError(f"Two columns are named {repeated[0]!r}. Rename one.")
    return pd.DataFrame(dict(zip(names, columns, strict=True)))


def skipping(cells: pd.DataFrame, rows: pd.Series, what: str, notes: list[str]) -> pd.DataFrame:
    if not rows.any():
        return cells
    notes.append(f"Skipped {what}: row {some_of(cells.index[rows].tolist())}")
    return cells[~rows]


def _header_row(grid: pd.DataFrame, wanted: set[str]) -> int | None:
    """The row with most of the wanted names, or else the first that is about as wide as the table."""
    head: dict[int, list[str]] = {}
    for start in range(0, len(grid), HEAD):
        block = grid[start : start + HEAD]
        for number, row in zip(block.index, block.to_numpy(object, na_value=""), strict=True):
            if len(head) < HEAD and (filled := [text for cell in row if (text := cell_text(cell).strip())]):
                head[number] = filled
        if len(head) == HEAD:
            break
    widest = max(map(len, head.values()), default=0)

    def merit(number: int) -> tuple[int, bool]:
        return len(wanted & {fold(cell.removeprefix("'")) for cell in head[number]}), 2 * len(head[number]) > widest

    return max(head, key=merit, default=None)


def under_header(grid: pd.DataFrame, wanted: set[str], notes: list[str], *, all_rows: bool) -> pd.DataFrame:
    """The table within a grid that may have a title above it, notes below it, and empty rows and columns.

    Args:
        notes: Gets a line for each kind of row that is skipped or short.
        all_rows: Keep rows of totals and units.
    """
    grid = grid.set_axis(range(1, len(grid) + 1))
    header = _header_row(grid, wanted)
    if header is None:
        return pd.DataFrame()
    names = [" ".join(name.split()) for name in as_text(as_cells(grid.loc[header])).fillna("")]
    body = grid.loc[header + 1 :]
    columns = [as_cells(column) for _, column in body.items()]
    last_named = max(position for position, name in enumerate(names) if name)
    for column in columns[last_named + 1 :]:
        if column.notna().any():
            raise InputError(
                f"Row {column.first_valid_index()} has more cells than the header has names. Name the column, or "
                "quote any text that holds the separator."
            )
    kept = [position for position, name in enumerate(names) if name or columns[position].notna().any()]
    cells = named([columns[position] for position in kept], [names[position] for position in kept])

    filled = cells.notna().any(axis=1)
    between = filled[::-1].cummax()[::-1]
    skipping(cells, ~filled & between & body.iloc[:, 0].notna(), "as empty", notes)  # a blank line is not worth a note
    cells = cells[filled]
    if len(cells) and cells.shape[1] > 1:
        titled = [position for position, place in enumerate(kept) if names[place]]
        cells = skipping(cells, _repeats_header(cells.iloc[:, titled]), "as a repeat of the header", notes)
    if len(cells) and wanted:
        cells = skipping(cells, _notes_below(cells, wanted), "as a note below the table", notes)
    if len(cells) > 1 and not all_rows:
        cells = skipping(cells, _summaries(cells, wanted), "as a total", notes)
        cells = skipping(cells, _units(cells), "as a row of units", notes)
    short = cells.index[body.loc[cells.index].iloc[:, last_named].isna()].tolist()
    if short:
        notes.append(f"Fewer cells than the header has names, so the last count as empty: row {some_of(short)}")
    return cells


def _repeats_header(cells: pd.DataFrame) -> pd.Series:
    candidates = cells[(cells.iloc[:, 0] == cells.columns[0]).fillna(False)]
    repeats = (candidates.astype(object) == list(cells.columns)).all(axis=1)
    return repeats.reindex(cells.index, fill_value=False)


def _notes_below(cells: pd.DataFrame, wanted: set[str]) -> pd.Series:
    """Last rows that fill only the first column, and either stand apart or do not look like the cells above."""
    first = cells.iloc[:, 0]
    only_first = (cells.count(axis=1) == 1) & first.notna()
    last = only_first[::-1].cummin()[::-1]
    if not last.any():
        return last
    steps = cells.index.to_series().diff()
    apart = (last & (steps > steps.median())).cummax()
    if fold(first.name) in wanted or cells.shape[1] == 1:
        return apart & (only_first.mean() < 0.5)
    # "4" and "17" have one shape, and "Source: the lab" another.
    shapes = as_text(first).str.replace(r"[0-9A-Za-z]+", "a", regex=True)
    has_digit = as_text(first).str.contains(r"\d")
    alike = shapes.isin(shapes[~last]) & (has_digit.isin(has_digit[~last]))
    return last & (~alike | (apart & shapes.str.contains(" "))) & ~last.all()


def _summaries(cells: pd.DataFrame, wanted: set[str]) -> pd.Series:
    """Rows that begin with a word such as "Total" and go on with numbers only."""
    found = pd.Series(False, cells.index)
    for name, column in cells.iloc[:, :3].select_dtypes("str").items():
        words = column.str.lower()
        # "Average" is a fair category, so it counts only in a column that is no input.
        pattern = _SUM if fold(name) in wanted else f"{_SUM}|{_STATISTIC}"
        marked = words.str.fullmatch(pattern)
        at_the_end = marked[::-1].cummin()[::-1] & ~words.duplicated(keep=False)
        subtotals = marked & words.str.startswith("sub")
        for number in cells.index[at_the_end | subtotals]:
            others = without(as_text(cells.loc[number].drop(name)), ANY_ABSENCE).dropna()
            found[number] |= len(others) > 0 and bool(others.str.fullmatch(_NUMBER).all())
    return found


def _units(cells: pd.DataFrame) -> pd.Series:
    """The first row, if it has words above all the columns of numbers, and nothing that could be data elsewhere."""
    is_units = pd.Series(False, cells.index)
    first = without(as_text(cells.iloc[0]), ANY_ABSENCE).dropna()
    if first.empty or first.str.fullmatch(_NUMBER).any():
        return is_units
    below = [without(as_text(cells[name].iloc[1:HEAD]), ANY_ABSENCE).dropna() for name in first.index]
    above_numbers = np.array([len(each) > 0 and each.str.fullmatch(_NUMBER).all() for each in below])
    bracketed = first.str.lower().str.fullmatch(_BRACKETED).to_numpy()
    recurs = any((cells[name] == cell).sum() > 1 for name, cell in first[above_numbers].items())
    is_units.iloc[0] = above_numbers.any() and (above_numbers | bracketed).all() and not recurs and cells.shape[1] > 1
    return is_units
