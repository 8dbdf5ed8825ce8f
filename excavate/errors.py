"""The error for mistakes that the user can put right."""

from collections.abc import Iterator
from contextlib import contextmanager


class InputError(ValueError):
    """Bad data, settings or files. The message says what to do."""


@contextmanager
def as_input_error() -> Iterator[None]:
    """Mark what the kernel and CEM packages refuse, in the enclosed checks, as the user's to fix."""
    try:
        yield
    except InputError:
        raise
    except ValueError as error:
        raise InputError(str(error)) from error
