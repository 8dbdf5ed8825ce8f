"""Predictions and discovered labels, as tables beside the user's own rows."""

from pathlib import Path
from typing import Any, TextIO

import numpy as np
import pandas as pd
import torch
from torch import Tensor

from excavate_cem import run_cem

from ..data.categories import ConceptColumn
from ..data.cells import inert
from ..data.numbers import Numbers
from ..data.own import image_paths, read_as, texts
from ..data.roles import EXPORTED_SPLIT, is_id_like
from ..data.splits import Part
from ..data.tables import Table, check_reading_options, read_table
from ..encoders.base import Arrays
from ..encoders.columns import Columns
from ..encoders.texts import Texts
from ..errors import InputError, note
from ..evaluation.effects import contributions
from .earlier import given_decimal, original_table, parts_of, rows_read
from .fitted import Fitted
from .training import fill_slots

_FOR_OTHER_ROWS = "For other rows, use predict."


def write_csv(frame: pd.DataFrame, file: TextIO) -> None:
    """Text that a spreadsheet would run as a formula gets a leading apostrophe."""
    columns = [
        column if column.dtype.kind in "iufb" else column.astype("str").map(inert, na_action="ignore")
        for _, column in frame.items()
    ]
    header = [inert(str(name)) for name in frame]
    pd.concat(columns, axis=1).to_csv(file, index=False, header=header, lineterminator="\n")


def _concept_columns(fitted: Fitted) -> list[ConceptColumn]:
    """The columns that can set concepts."""
    source = fitted.record.get("source")
    provided = [ConceptColumn(**each) for each in source["concept_columns"]] if source else []
    return provided + [ConceptColumn(c.name, [], []) for c in fitted.concepts if not (source and c.provided)]


def _new_table(path: Path, wanted: list[str], sheet: str | None, encoding: str | None) -> Table:
    check_reading_options(path, sheet, encoding)
    table = read_table(path, wanted, sheet=sheet, encoding=encoding)
    for line in table.notes:
        note(line)
    return table


def _inputs(fitted: Fitted, table: Table, column: str | None, decimal: str | None) -> Any:
    encoder = fitted.encoder
    if isinstance(encoder, Columns):
        if column:
            raise InputError("This run takes its own columns of features, by name. Leave out --column.")
        return read_as(table, encoder.meanings, decimal or given_decimal(fitted))
    if isinstance(encoder, Arrays):
        concepts = {table.find(each.name) for each in _concept_columns(fitted)}
        names = table.columns([column]) if column else [name for name in table.cells if name not in concepts]
        if [len(names)] != encoder.shape:
            raise InputError(
                f"This run was fitted on arrays with rows of shape {encoder.shape}, and the table offers {len(names)} "
                "columns. Choose them with --column, or call predict in Python."
            )
        return read_as(table, dict.fromkeys(names, Numbers()), decimal).to_numpy()
    _refuse_decimal(decimal)
    if column is None:
        raise InputError("Name the column of texts or image paths with --column.")
    return (texts if isinstance(encoder, Texts) else image_paths)(table, table.column(column))


def _refuse_decimal(decimal: str | None) -> None:
    if decimal:
        raise InputError("--decimal describes columns of features, and this run has none. Leave it out.")


def _interventions(table: Table, columns: list[ConceptColumn], others: list[str], intervene: bool) -> pd.DataFrame:
    """Each concept's state by the table's cells. The ``others`` columns set nothing, whatever they are called."""
    states: dict[str, np.ndarray] = {}
    taken = {table.find(name) for name in others}
    for each in columns:
        found = table.find(each.name) if intervene else None
        unknown = np.full((len(table.cells), len(each.concept_names)), np.nan, np.float32)
        own = each.states(table.cells[found]) if found and found not in taken else unknown
        states |= dict(zip(each.concept_names, own.T, strict=True))
    return pd.DataFrame(states, table.cells.index, dtype="float32")


def _beside(
    table: Table,
    shown: list[str],
    inputs: list[str],
    classes: np.ndarray,
    logits: Tensor,
    states: pd.DataFrame,
    **values: Any,
) -> pd.DataFrame:
    """The predictions beside the ``shown`` columns and the table's ids. ``values`` have a column for each concept."""
    best, names = logits.softmax(1).cpu().max(1), list(states)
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
    wanted, features = ({table.find(name) for name in each} for each in (shown, inputs))
    ids = [
        name for name, column in table.cells.items() if name in wanted or (name not in features and is_id_like(column))
    ]
    ids = [name for name in ids if name == "row" or name not in result]
    copied = table.cells[ids].rename(columns={"row": "row (in the table)"})
    return pd.concat([copied, pd.DataFrame(result, table.cells.index)], axis=1)


def predictions(
    fitted: Fitted, path: Path, *, column: str | None, intervene: bool, decimal: str | None, **reading: str | None
) -> pd.DataFrame:
    source, encoder = fitted.record.get("source") or {}, fitted.encoder
    column = column or source.get("image_column") or source.get("text_column")
    wanted = list(encoder.meanings) if isinstance(encoder, Columns) else [column] if column else []
    table = _new_table(path, wanted, **reading)
    others = [*wanted, *([source["label"]] if source else [])]
    states = _interventions(table, _concept_columns(fitted), others, intervene)
    states = states.reindex(columns=[concept.name for concept in fitted.concepts]).astype("float32")
    X = _inputs(fitted, table, column, decimal)
    x = encoder.encode(encoder.read(X, table.path.name))
    for line in encoder.unknowns(X):
        note(line)
    interventions = fill_slots(torch.tensor(states.to_numpy(np.float32)), fitted.final)
    output = run_cem(fitted.final, x, interventions)
    return _beside(
        table,
        [*source.get("id_columns", []), *([column] if column else [])],
        wanted,
        fitted.classes.values,
        output.task_logits,
        states,
        probability=output.concept_logits.sigmoid(),
        contribution=contributions(fitted.final, output.latent, interventions),
    )


def excerpt_predictions(
    model: Any, path: Path, *, column: str | None, intervene: bool, decimal: str | None, **reading: str | None
) -> pd.DataFrame:
    """Of an ``Educer``. An excerpt is shown where its concept is present."""
    source = model.record_.get("source") or {}
    column = column or source.get("text_column")
    _refuse_decimal(decimal)
    if column is None:
        raise InputError("Name the column of texts with --column.")
    table = _new_table(path, [column], **reading)
    concepts = [ConceptColumn(each["name"], [], []) for each in model.metrics_["discovered"]]
    states = _interventions(table, concepts, [column, *([source["label"]] if source else [])], intervene)
    output, excerpts = model.explain(texts(table, table.column(column)), states)
    return _beside(
        table,
        [*source.get("id_columns", []), column],
        [column],
        model.classes_,
        output.task_logits,
        states,
        probability=output.concept_logits.sigmoid(),
        excerpt=np.where(output.concept_logits > 0, np.array(excerpts, object), ""),
    )


def _check_features(fitted: Fitted, table: Table, parts: np.ndarray) -> None:
    """Fingerprints of format versions 1 and 2 cover eight columns, so there the stored latents show the row order."""
    if "columns" in fitted.record["source"] or not isinstance(fitted.encoder, Columns):
        return
    x = rows_read(fitted, table, np.isin(parts, (Part.TRAIN, Part.HELD_OUT)))
    latent = run_cem(fitted.final, x[fitted.whole.sample] if fitted.whole else x, only="latent").latent.cpu()
    if not torch.allclose(latent, fitted.train.latent, 0.01, 0.01):
        raise InputError(f"{table.path} no longer has the rows that this run saw. {_FOR_OTHER_ROWS}")


def labelled_table(fitted: Fitted, path: Path | None) -> pd.DataFrame:
    """The run's table, with each row's split and discovered concepts: as labelled for training, else as predicted."""
    source, names = fitted.record.get("source"), [concept.name for concept in fitted.concepts[fitted.n_provided :]]
    if source is None:
        if path is not None:
            raise InputError("This run was not made from a table. Leave out --table to get its training rows' labels.")
        return pd.DataFrame(fitted.all_labels.numpy(), columns=names).astype("Int8").reset_index(names="training row")
    table, parts = original_table(source, path, _FOR_OTHER_ROWS), parts_of(source)
    _check_features(fitted, table, parts)
    labels = np.full((len(parts), len(names)), np.nan)
    labels[np.isin(parts, (Part.TRAIN, Part.HELD_OUT))] = fitted.all_labels.numpy()
    for part, latent in ((Part.VALIDATION, fitted.validation_latent), (Part.TEST, _test_latent(fitted, table, parts))):
        if len(latent):
            labels[parts == part] = (fitted.run(latent).concept_logits[:, fitted.n_provided :] >= 0).numpy()
    added = pd.DataFrame(labels, table.cells.index, names).astype("Int8")
    splits = np.array(["", "train", "train", "validation", "test"])[parts]
    added.insert(0, EXPORTED_SPLIT, splits, allow_duplicates=True)
    return pd.concat([table.cells, added.rename(columns=lambda name: _free_name(name, table))], axis=1)


def _free_name(name: str, table: Table) -> str:
    while name in table.cells:
        name += " (discovered)"
    return name


def _test_latent(fitted: Fitted, table: Table, parts: np.ndarray) -> Tensor:
    """As stored, unless the model has since been evaluated on other rows."""
    if fitted.test is not None and not fitted.record.get("evaluated_again"):
        return fitted.test.rows.latent
    x = fitted.encoder.encode(rows_read(fitted, table, parts == Part.TEST))
    return run_cem(fitted.final, x, only="latent").latent.cpu()
