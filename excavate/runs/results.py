"""The folder of an analysis of a trained model."""

from collections.abc import Collection, Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from ..errors import InputError
from .folder import DESCRIPTION
from .outputs import check_out, publish, working_in


@contextmanager
def results_folder(
    out: Path | None, name: str, more: Collection[str], inputs: Iterable[Path | None], *, overwrite: bool
) -> Iterator[Path]:
    """The folder, checked and locked before any work.

    Args:
        more: What will be written beside ``report.html`` and ``metrics.json``.
        inputs: The files and folders that the analysis reads.
    """
    names = ["report.html", "metrics.json", *more]
    if out and (out / DESCRIPTION).exists():
        raise InputError(f"{out} holds a trained model, which {name} will not write over. Choose another folder.")
    for path in filter(None, inputs):
        if out and any(path.resolve().is_relative_to((out / each).resolve()) for each in names):
            raise InputError(f"{name} reads {path}, and would write over it. Choose another folder for --out.")
    check_out(out, names, overwrite)
    with working_in(out, name) as folder:
        yield folder


def write_results(folder: Path, page: str, metrics: dict[str, Any], more: dict[str, bytes], *, overwrite: bool) -> None:
    publish(folder, more | {"report.html": page.encode(errors="replace")}, "metrics.json", metrics, overwrite=overwrite)
