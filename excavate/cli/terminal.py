"""Printing of users' names and values, which must neither steer the terminal nor be cut short."""

import re
import sys
import warnings
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import Any

from ..errors import DataWarning

# Control characters other than the line feed, and those that reverse the direction of text.
_CONTROLS = re.compile("[\x00-\x09\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069]")
_PIPED_WIDTH = 10_000


def printable(text: object) -> str:
    return _CONTROLS.sub(lambda found: found[0].encode("unicode_escape").decode(), str(text))


def say(*lines: str) -> None:
    for line in lines:
        print(printable(line))


def tell(line: str) -> None:
    """On standard error."""
    print(printable(line), file=sys.stderr)


def print_table(titles: Iterable[str], rows: Iterable[Iterable[object]]) -> None:
    """A cell that is too wide for the terminal goes on in the next line. In a pipe or a file, none is too wide."""
    from rich import box
    from rich.console import Console
    from rich.table import Column, Table

    columns = (Column(printable(title), overflow="fold") for title in titles)
    table = Table(*columns, box=box.SIMPLE_HEAD, padding=(0, 1, 0, 0))
    for row in rows:
        table.add_row(*map(printable, row))
    width = None if sys.stdout.isatty() else _PIPED_WIDTH
    Console(markup=False, highlight=False, emoji=False, width=width).print(table)


@contextmanager
def notes_as_lines() -> Iterator[None]:
    """Print each ``DataWarning`` once, as a plain line."""
    said, show_others = set(), warnings.showwarning

    def show(message: Any, category: type[Warning], *where: Any, **options: Any) -> None:
        if not issubclass(category, DataWarning):
            show_others(message, category, *where, **options)
        elif str(message) not in said:
            said.add(str(message))
            tell(str(message))

    with warnings.catch_warnings(action="always", category=DataWarning):
        warnings.showwarning = show
        yield
