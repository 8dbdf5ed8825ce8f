"""Predictions and discovered labels, as tables beside the user's own rows."""

from pathlib import Path
from typing import Any, TextIO

import numpy as np
import pandas as pd
import torch
from torch import Tensor

from excavate_cem import run_cem

from ..data.cells import ConceptColumn
from ..data.own import image_paths, is_id_like, numbers_parsed, texts
from ..data.splits import Part
from ..data.tables import Table, read_table
from ..encoders.base import Arrays
from ..encoders.columns import Columns
from ..encoders.texts import Texts
from ..errors import InputError
from ..evaluation.effects import contributions
from .fitted import Fitted
from .training import fill_slots

_FORMULA = r"^(?![-+]?[\d.,]+(?:[eE][-+]?\d+)?%?$)(?=\s*[=+\-@]|[\t\r])"


def write_csv(frame: pd.DataFrame, file: TextIO) -> None:
    """Text that a spreadsheet would run as a formula gets a leading apostrophe."""

    def inert(text: Any) -> Any:
        return text.astype(object).str.replace(_FORMULA, "'", regex=True)

    safe = pd.concat([c if c.dtype.kind in "iufb" else inert(c.astype("str")) for _, c in frame.items()], axis=1)
    safe.to_csv(file, index=False, header=list(inert(frame.columns.astype(str))), lineterminator="\n")


def _concept_columns(fitted: Fitted) -> list[ConceptColumn]:
    """The columns that can set concepts, in the order of the concepts."""
    source = fitted.record.get("source")
    provided = [ConceptColumn(**each) for each in source["concept_columns"]] if source else []
    return provided + [ConceptColumn(c.name, [], []) for c in fitted.concepts if not (source and c.provided)]


def _inputs(fitted: Fitted, table: Table, column: str | None, decimal: str | None) -> Any:
    encoder = fitted.encoder
    if isinstance(encoder, Columns):
        names = [each["name"] for each in encoder.columns]
        frame = table.cells[[table.column(name) for name in names]].set_axis(names, axis=1)
        return numbers_parsed(frame, decimal, encoder.numeric)
    if isinstance(encoder, Arrays):
        concepts = {table.find(each.name) for each in _concept_columns(fitted)}
        names = table.columns([column]) if column else [name for name in table.cells if name not in concepts]
        if [len(names)] != encoder.shape:
            raise InputError(
                f"This run was fitted on arrays with rows of shape {encoder.shape}, and the table offers {len(names)} "
                "columns. Choose them with --column, or call predict in Python."
            )
        return numbers_parsed(table.cells[names], decimal, set(names)).to_numpy()
    if column is None:
        raise InputError("Name the column of texts or image paths with --column.")
    return (texts if isinstance(encoder, Texts) else image_paths)(table, table.column(column))


def _interventions(table: Table, columns: list[ConceptColumn], inputs: list[str], intervene: bool) -> np.ndarray:
    blocks = [np.empty((len(table.cells), 0), np.float32)]
    for each in columns:
        found = table.find(each.name) if intervene else None
        unknown = np.full((len(table.cells), len(each.concept_names)), np.nan, np.float32)
        blocks.append(each.states(table.cells[found]) if found and found not in inputs else unknown)
    return np.hstack(blocks)


def _beside(
    table: Table,
    shown: str | None,
    inputs: list[str],
    classes: np.ndarray,
    logits: Tensor,
    states: pd.DataFrame,
    **values: Any,
) -> pd.DataFrame:
    """The predictions beside the table's ids. Each of ``values`` has a column for each concept."""
    best, names = logits.softmax(1).cpu().max(1), list(states)
    ids = [
        name
        for name in table.cells
        if name == table.find(shown or "") or (name not in inputs and is_id_like(table.cells[name]))
    ]
    result = {
        "row": table.cells.index,
        "prediction": classes[best.indices.numpy()],
        "probability": best.values.numpy().round(4),
        "interventions": [
            "; ".join(f"{n}: {'on' if s else 'off'}" for n, s in zip(names, row, strict=True) if s == s)
            for row in states.to_numpy().tolist()
        ],
    }
    for title, each in values.items():
        columns = each.cpu().numpy().round(4).T + 0.0 if isinstance(each, Tensor) else each.T
        result |= {f"{title}: {name}": column for name, column in zip(names, columns, strict=False)}
    return pd.concat(
        [table.cells[ids].drop(columns=result, errors="ignore"), pd.DataFrame(result, table.cells.index)], axis=1
    )


def predictions(
    fitted: Fitted, path: Path, *, column: str | None, intervene: bool, decimal: str | None, **reading: str | None
) -> pd.DataFrame:
    source, encoder = fitted.record.get("source") or {}, fitted.encoder
    column = column or source.get("image_column") or source.get("text_column")
    wanted = [each["name"] for each in encoder.columns] if isinstance(encoder, Columns) else [column] if column else []
    table = read_table(path, wanted, **reading)
    states = _interventions(table, _concept_columns(fitted), wanted, intervene)
    x = encoder.encode(encoder.read(_inputs(fitted, table, column, decimal), table.path.name))
    interventions = fill_slots(torch.from_numpy(states), fitted.final)
    output = run_cem(fitted.final, x, interventions)
    named = pd.DataFrame(states, columns=[concept.name for concept in fitted.concepts])
    return _beside(
        *(table, column, wanted, fitted.classes.values, output.task_logits, named),
        probability=output.concept_logits.sigmoid(),
        contribution=contributions(fitted.final, output.latent, interventions),
    )


def excerpt_predictions(
    model: Any, path: Path, *, column: str | None, intervene: bool, decimal: str | None, **reading: str | None
) -> pd.DataFrame:
    """Of an ``Educer``. An excerpt is shown where its concept is present."""
    column = column or (model.record_.get("source") or {}).get("text_column")
    if column is None:
        raise InputError("Name the column of texts with --column.")
    table, names = read_table(path, [column], **reading), [each["name"] for each in model.metrics_["discovered"]]
    states = _interventions(table, [ConceptColumn(name, [], []) for name in names], [column], intervene)
    output, excerpts = model.explain(texts(table, table.column(column)), states)
    return _beside(
        *(table, column, [column], model.classes_, output.task_logits, pd.DataFrame(states, columns=names)),
        probability=output.concept_logits.sigmoid(),
        excerpt=np.where(output.concept_logits > 0, np.array(excerpts, object), ""),
    )


def labelled_table(fitted: Fitted, path: Path | None) -> pd.DataFrame:
    """The run's table, with each row's split and discovered concepts: as labelled for training, else as predicted."""
    source, names = fitted.record.get("source"), [concept.name for concept in fitted.concepts[fitted.n_provided :]]
    if source is None:
        if path is not None:
            raise InputError("This run was not made from a table. Leave out --table to get its training rows' labels.")
        return pd.DataFrame(fitted.all_labels.numpy(), columns=names).astype("Int8").reset_index(names="training row")
    table = read_table(
        path or Path(source["table"]), [source["label"]], sheet=source["sheet"], encoding=source["encoding"]
    )
    if table.fingerprint(source["fingerprinted"]) != source["fingerprint"]:
        raise InputError(f"{table.path} no longer has the rows that this run saw. For other rows, use predict.")
    assert fitted.test is not None
    index, parts = table.cells.index, np.array(list(source["parts"]), int)
    labels = np.full((len(index), len(names)), np.nan)
    labels[np.isin(parts, (Part.TRAIN, Part.HELD_OUT))] = fitted.all_labels.numpy()
    for part, latent in ((Part.VALIDATION, fitted.validation_latent), (Part.TEST, fitted.test.rows.latent)):
        if len(latent):
            labels[parts == part] = (fitted.run(latent).concept_logits[:, fitted.n_provided :] >= 0).numpy()
    added = pd.DataFrame(labels, index, names).astype("Int8")
    added.insert(
        0, "excavate split", np.array(["", "train", "train", "validation", "test"])[parts], allow_duplicates=True
    )
    return pd.concat(
        [table.cells, added.rename(columns=lambda n: f"{n} (discovered)" if n in table.cells else n)], axis=1
    )
