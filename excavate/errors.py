"""The error for mistakes that the user can put right, and the warning for what they should know."""

import warnings
from collections.abc import Iterator
from contextlib import contextmanager


class InputError(ValueError):
    """Bad data, settings or files. The message says what to do."""


class DataWarning(UserWarning):
    """Rows were skipped, or values were unknown. The command line prints it as a plain line."""


def note(message: str) -> None:
    warnings.warn(message, DataWarning, stacklevel=3)


@contextmanager
def as_input_error() -> Iterator[None]:
    """Mark what the kernel and CEM packages refuse, in the enclosed checks, as the user's to fix."""
    try:
        yield
    except InputError:
        raise
    except ValueError as error:
        raise InputError(str(error)) from error


@contextmanager
def memory_advice(advice: str) -> Iterator[None]:
    """Say what to change when the device's memory runs out."""
    import torch

    try:
        yield
    except (RuntimeError, MemoryError) as error:
        if not isinstance(error, torch.OutOfMemoryError | MemoryError) and "can't allocate memory" not in str(error):
            raise
        raise InputError(f"Out of memory. {advice} ({str(error).partition('. ')[0][:120]})") from error
