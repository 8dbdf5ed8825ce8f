"""The folder of an analysis, whose files replace earlier ones only once all are written."""

import shutil
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from ..errors import InputError
from .files import LOCK, locked, writing
from .folder import DESCRIPTION, RUNS, check_destination, claim_new_folder

_WRITING = ".writing"


@contextmanager
def results_folder(out: Path | None, name: str, *more: str, overwrite: bool) -> Iterator[tuple[Path, Path]]:
    """Yields the folder, and the place to write in. It is checked and locked before any work.

    Args:
        more: What will be written beside ``report.html`` and ``metrics.json``.
    """
    check_destination(out or RUNS, overwrite or out is None)
    if out and (out / DESCRIPTION).exists():
        raise InputError(f"{out} holds a trained model, which {name} will not write over. Choose another folder.")
    for taken in (out / each for each in more if out and not overwrite and (out / each).exists()):
        raise InputError(f"{taken} exists. Choose another folder, or replace it with --overwrite.")
    folder = out or claim_new_folder(RUNS / f"{name}-{time.strftime('%Y%m%d-%H%M%S')}")
    draft = folder / _WRITING
    try:
        with locked(folder), writing(folder):
            shutil.rmtree(draft, ignore_errors=True)
            draft.mkdir()
            try:
                yield folder, draft
                for path in draft.iterdir():
                    if path.is_dir():
                        shutil.rmtree(folder / path.name, ignore_errors=True)
                    path.replace(folder / path.name)
            finally:
                shutil.rmtree(draft, ignore_errors=True)
    finally:
        with suppress(OSError):
            if [path.name for path in folder.iterdir()] == [LOCK]:
                shutil.rmtree(folder)
