"""What a stored run knows of its table, for the commands that meet that table again."""

from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ..data.own import EarlierRun, TableOptions, image_paths, read_as, texts
from ..data.splits import Part, Seen
from ..data.tables import Table, read_table
from ..encoders.columns import Columns
from ..errors import InputError
from .fitted import Fitted
from .storage import read_run


def original_table(source: dict[str, Any], path: Path | None, advice: str) -> Table:
    """The run's table, from ``path`` if it has moved. It is refused unless it has the same rows in the same order."""
    table = read_table(
        path or Path(source["table"]),
        [source["label"]],
        sheet=source["sheet"],
        encoding=source["encoding"],
        all_rows="columns" not in source,  # runs of format versions 1 and 2 counted totals among their rows
    )
    if table.fingerprint(source["fingerprinted"]) != source["fingerprint"]:
        raise InputError(f"{table.path} no longer has the rows that this run saw. {advice}")
    return table


def parts_of(source: dict[str, Any]) -> np.ndarray:
    return np.array(list(source["parts"]), int)


def given_decimal(fitted: Fitted) -> str | None:
    """The run's ``--decimal``, if its columns do not hold their own marks, as in format versions 1 and 2."""
    columns = getattr(fitted.encoder, "columns", [])
    return None if any("written" in each for each in columns) else fitted.record.get("options", {}).get("decimal")


def rows_read(fitted: Fitted, table: Table, chosen: np.ndarray) -> Any:
    """Some rows of the run's own table, as its encoder reads them."""
    source, encoder = fitted.record["source"], fitted.encoder
    table = replace(table, cells=table.cells[chosen])
    x: Any
    if isinstance(encoder, Columns):
        x = read_as(table, encoder.meanings, fitted.record.get("options", {}).get("decimal"))
    elif source["text_column"]:
        x = texts(table, source["text_column"])
    else:
        x = image_paths(table, source["image_column"])
    return encoder.read(x, table.path.name)


def _seen_in_its_table(fitted: Fitted, path: Path | None) -> Seen:
    """For a run of format version 1 or 2, which has no keys of its rows."""
    source = fitted.record["source"]
    table, parts = original_table(source, path, ""), parts_of(source)
    labelled = parts != Part.UNLABELLED
    keys, parts = fitted.encoder.keys(rows_read(fitted, table, labelled)), parts[labelled]
    return Seen(keys[parts == Part.TRAIN], keys[parts <= Part.HELD_OUT], keys[parts == Part.VALIDATION])


def seen_by(fitted: Fitted, *moved_to: Path) -> Seen | None:
    """The inputs that a run has used, or ``None`` if that cannot be told."""
    if fitted.seen is not None or not fitted.record.get("source"):
        return fitted.seen
    for path in (None, *moved_to):
        try:
            return _seen_in_its_table(fitted, path)
        except InputError:
            continue
    return None


def earlier_run(initial: Path, options: TableOptions, device: torch.device) -> EarlierRun | None:
    """What ``--initial`` settles for a table. It is refused where a test row could be one that it was trained on."""
    fitted = read_run(initial, None, device) if initial.is_dir() else None
    seen = None if fitted is None else seen_by(fitted, options.table)
    if initial.exists() and options.split_column is None and (fitted is None or seen is None or is_imported(fitted)):
        raise InputError(
            f"{initial} does not record which rows its model was trained on, so test rows cannot be drawn here. Mark "
            "rows that it has never seen as test, in a --split-column."
        )
    if fitted is None:
        return None
    encoder = fitted.encoder

    def keys_of(x: Any) -> Tensor:
        return encoder.keys(encoder.read(x, options.table.name))

    names = [concept.name for concept in fitted.concepts if concept.provided]
    return EarlierRun(names, encoder.meanings if isinstance(encoder, Columns) else None, keys_of, seen)


def is_imported(fitted: Fitted) -> bool:
    """Whether the run's first model was trained elsewhere."""
    return bool(fitted.record.get("imported", "initial" in fitted.record.get("options", {})))
