"""How large a table may be. Each limit is checked before the cells are read."""

from ..errors import InputError

MOST_CELLS = 500_000_000
LONGEST_CELL = 100_000_000  # characters
# JSON and workbooks are parsed whole, which takes several times their size.
MOST_BYTES_PARSED = 2 << 30


def require_size(rows: int, columns: int) -> None:
    if rows * columns > MOST_CELLS:
        raise InputError(
            f"The table has {rows:,} × {columns:,} cells, and the limit is {MOST_CELLS:,}. Use fewer rows."
        )


def require_parsable(size: int) -> None:
    if size > MOST_BYTES_PARSED:
        raise InputError(
            f"The table takes {size / 2**30:.1f} GB, and the limit for JSON and workbooks is "
            f"{MOST_BYTES_PARSED >> 30} GB. Save it as Parquet or CSV."
        )
