"""How names are compared, and how a data frame's columns are matched to them."""

import difflib
import unicodedata
from collections.abc import Iterable, Sequence
from typing import Any

from ..errors import InputError


def tidy(text: str) -> str:
    """With plain characters and single spaces."""
    return " ".join(unicodedata.normalize("NFKC", text).split())


def fold(text: str) -> str:
    """The form in which names and categories are compared: letter case and spacing do not count."""
    return tidy(text).casefold()


def close_matches(name: str, known: Iterable[str]) -> str:
    spelled = {fold(each): each for each in known}
    close = [spelled[each] for each in difflib.get_close_matches(fold(name), spelled, cutoff=0.55)]
    if close:
        return f"Did you mean {' or '.join(map(repr, close))}?"
    return f"There are {', '.join(map(repr, list(spelled.values())[:12]))}{'…' if len(spelled) > 12 else '.'}"


def find_name(name: str, known: Iterable[str]) -> str | None:
    """The known name that is spelled exactly so, or else the one that differs only in case and spacing."""
    known = list(known)
    if name in known:
        return name
    matches = [each for each in known if fold(each) == fold(name)]
    if len(matches) > 1:
        raise InputError(f"{name!r} could be column {matches[0]!r} or {matches[1]!r}. Spell it exactly.")
    return matches[0] if matches else None


def some_of(values: Sequence[Any], most: int = 5) -> str:
    """The first few, for a message."""
    more = f" and {len(values) - most:,} more" if len(values) > most else ""
    return ", ".join(map(str, values[:most])) + more


def numbered_names(prefix: str, count: int) -> list[str]:
    """What columns are called if nobody names them."""
    return [f"{prefix} {number + 1}" for number in range(count)]


def frame_names(values: Any) -> list[str] | None:
    """A data frame's column names. An array has none, and neither has a frame whose columns are just 0, 1, 2…"""
    columns = list(getattr(values, "columns", ()))
    return None if columns == list(range(len(columns))) else [str(name) for name in columns]


def by_name(values: Any, names: Sequence[str] | None, what: str) -> Any:
    """A data frame with its columns in the order of ``names``, and an empty one for each that it lacks.

    Anything that has no column names is returned as it is, to be read by position. So is a frame that meets columns
    which were never named.
    """
    if hasattr(values, "to_frame") and names is not None and getattr(values, "name", None) in names:
        values = values.to_frame()
    own = frame_names(values)
    if own is None or names is None or own == list(names):
        return values
    found = [find_name(name, names) for name in own]
    if not any(found) and list(names) == numbered_names("concept", len(names)):
        return values
    for name, match in zip(own, found, strict=True):
        if match is None:
            raise InputError(
                f"{what} has a column {name!r}, which is not one of its names. {close_matches(name, names)} "
                "Columns are matched by name: rename it, or pass an array to go by position."
            )
    if len(set(found)) < len(found):
        raise InputError(f"{what} has two columns named {max(found, key=found.count)!r}. Keep one.")
    if not hasattr(values, "reindex"):  # another library's frame
        values = values.to_pandas()
    return values.set_axis(found, axis=1).reindex(columns=names)
