"""Turns the arrays that users pass into tensors, refusing what cannot be trained on."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any, cast

import numpy as np
import torch
from torch import Tensor
from torch.utils.data import DataLoader, Dataset, IterableDataset, Subset

from excavate_kernels.arrays import as_tensor, is_device_array

from ..errors import InputError
from .names import by_name, frame_names, numbered_names
from .streamed import MOST_BYTES_HELD, Streamed, as_floats

MOST_CONCEPTS, MOST_CLASSES = 2000, 50_000
_PRECISION_ROWS = 200


def read_numbers(values: Any, name: str, *, keep_integers: bool = False, precise: bool = False) -> Tensor:
    """As float32, or as float64 if ``precise``."""
    if hasattr(values, "toarray"):
        raise InputError(f"{name} is sparse. Pass {name}.toarray(), after reducing its width if need be.")
    try:
        if hasattr(values, "astype") and hasattr(values, "to_numpy"):  # pandas, whose own missing value is not NaN
            values = values.astype("float64")
        numbers = as_tensor(values, name)
    except (TypeError, ValueError) as error:
        raise InputError(f"{name} must be a rectangular array of numbers: {error}") from error
    return as_floats(numbers, keep_integers=keep_integers, precise=precise)


def needs_float64(X: Any) -> bool:
    """Whether float32 would blur some feature, as it does to timestamps, whose offset is far above their spread."""
    if isinstance(X, Streamed):
        sample = X.fetch(torch.arange(0, len(X), max(1, len(X) // _PRECISION_ROWS)))
    else:
        sample = as_tensor(X, "X")
        sample = sample[:: max(1, len(sample) // _PRECISION_ROWS)]
    if sample.dtype not in (torch.float64, torch.int64, torch.int32) or sample.ndim != 2:
        return False
    # Medians, so that neither a sentinel nor an outlier hides the spread.
    values = sample.double()
    steps = (values - values.median(0).values).abs()
    spread = steps.where(steps > 0, torch.nan).nanquantile(0.1, 0, interpolation="lower")
    rounding = (values - values.float()).abs()
    return bool((rounding.where(rounding > 0, torch.nan).nanmedian(0).values > 1e-3 * spread).any())


def read_features(
    X: Any, name: str = "X", *, keep_integers: bool = False, precise: bool = False, first_row: int = 0
) -> Tensor:
    if isinstance(X, Streamed):  # it was checked when it was made
        return cast(Tensor, X.typed(keep_integers, precise))
    x = read_numbers(X, name, keep_integers=keep_integers, precise=precise)
    if x.ndim < 2 or x.numel() == 0:
        raise InputError(f"{name} must be [N, features] or [N, channels, H, W] and not empty, got {list(x.shape)}.")
    if not all(extreme.isfinite() for extreme in x.aminmax()):
        bad = first_row + (~torch.stack(x.flatten(1).aminmax(dim=1)).isfinite()).any(0).nonzero()[:, 0]
        raise InputError(
            f"{name} has NaN or infinity (as float32) in {len(bad)} row(s), the first being row {int(bad[0])}. "
            "Fill or drop those rows."
        )
    return x


def read_states(values: Any, name: str, rows: int, columns: int | None = None) -> Tensor:
    """Concept states ``[rows, columns]`` of 1, 0 or NaN. ``None`` means no concepts, or all unknown."""
    if values is None:
        return torch.full((rows, columns or 0), torch.nan, device="cpu")
    states = read_numbers(values, name)
    states = states[:, None] if states.ndim == 1 else states
    if states.ndim != 2 or len(states) != rows or columns not in (None, states.shape[1]):
        raise InputError(
            f"{name} must have shape [{rows}, {'concepts' if columns is None else columns}], one row for each row "
            f"of X, got {list(states.shape)}."
        )
    if columns is None and states.shape[1] > MOST_CONCEPTS:
        raise InputError(f"{name} has {states.shape[1]:,} columns, and the limit is {MOST_CONCEPTS:,}. Choose fewer.")
    bad = ((states != 0) & (states != 1) & ~states.isnan()).nonzero()
    if len(bad):
        row, column = bad[0].tolist()
        raise InputError(
            f"{name} must hold 1, 0 or NaN (unknown), but row {row}, column {column} is "
            f"{float(states[row, column]):g}. Threshold scores, and give each category a column of its own."
        )
    return states


def read_named_states(
    values: Any, name: str, rows: int, given: Sequence[str] | None, prefix: str
) -> tuple[Tensor, list[str]]:
    """States, and their names: those ``given``, else a data frame's own, else numbered ones.

    Names that are given pick a frame's columns if it has them all, and otherwise replace its own.
    """
    own = frame_names(values)
    if own and given is not None and set(own) & set(given):
        if set(given) != set(own):
            raise InputError(f"{name} has the columns {own}, but the names given are {list(given)}. Give one or other.")
        values = by_name(values, list(given), name)
    states = read_states(values, name, rows)
    count = states.shape[1]
    names = (own or numbered_names(prefix, count)) if given is None else [str(each) for each in given]
    if len(names) != count or len(set(names)) != count:
        raise InputError(f"Expected {count} distinct names for the {prefix} columns, got {names}.")
    return states, names


def are_measurements(values: np.ndarray, counts: np.ndarray) -> bool:
    """Whether distinct numbers, each on ``counts`` rows, are prices or the like and not the numbers of classes."""
    values = values[~np.isnan(values)]
    if (values % 1).any():
        return len(values) > 20
    if len(values) <= 50:
        return False
    scattered = np.ptp(values) > 1.5 * len(values)
    thinly_filled = (counts <= 2).mean() > 0.1
    return bool((thinly_filled and (scattered or counts.mean() < 10)) or (scattered and counts.mean() < 10))


def _label_values(y: Any, rows: int) -> np.ndarray:
    if y is None:
        raise InputError("y is missing. Pass the class of each row, or a Dataset of (x, y) pairs.")
    values = as_tensor(y, "y").cpu().numpy() if is_device_array(y) else np.asarray(y)
    if values.shape not in ((rows,), (rows, 1)):
        raise InputError(f"y must hold one class for each of the {rows} rows of X, got shape {list(values.shape)}.")
    values = values.ravel()
    if values.dtype.kind == "O":
        if not all(isinstance(value, str) for value in values):
            if not all(isinstance(value, int | float | np.number) for value in values):
                raise InputError("y has missing values, or mixes text with numbers. Give every row a class.")
            values = np.array(values.tolist())
    elif values.dtype.kind not in "biufU":
        raise InputError(f"y must hold numbers or text, got dtype {values.dtype}. Convert it with astype(str).")
    if values.dtype.kind == "f" and not np.isfinite(values).all():
        raise InputError(f"y has NaN or infinity, first at row {np.argmin(np.isfinite(values))}. Drop those rows.")
    return values


@dataclass(frozen=True)
class Classes:
    """The task's classes, in the order of the model's outputs."""

    values: np.ndarray
    as_tensors: bool

    @classmethod
    def of(cls, y: Any, rows: int) -> Classes:
        values, counts = np.unique(_label_values(y, rows), return_counts=True)
        if len(values) < 2:
            raise InputError(f"y has only one class ({values[0]}). A task needs at least two.")
        if len(values) > rows / 2:
            raise InputError(
                f"y has {len(values)} distinct values in {rows} rows, so it is not a class label. Bin it first."
            )
        if len(values) > MOST_CLASSES:
            raise InputError(f"y has {len(values):,} classes, and the limit is {MOST_CLASSES:,}. Group them.")
        is_declared = str(getattr(y, "dtype", "")) == "category"
        if values.dtype.kind in "iuf" and not is_declared and are_measurements(values.astype(float), counts):
            raise InputError(
                f"y has {len(values):,} different numbers in {rows:,} rows, so it is a measurement and not a class "
                "label. Put it into a few bins first. If they are classes, pass them as text."
            )
        return cls(values, isinstance(y, Tensor))

    def describe(self) -> dict[str, Any]:
        return {"values": self.values.tolist(), "dtype": self.values.dtype.str, "as_tensors": self.as_tensors}

    @classmethod
    def described(cls, description: dict[str, Any]) -> Classes:
        return cls(np.array(description["values"], description["dtype"]), description["as_tensors"])

    def encode(self, y: Any, rows: int) -> Tensor:
        """Class numbers, with -1 for a class that training did not have."""
        distinct, positions = np.unique(_label_values(y, rows), return_inverse=True)
        numbers = {value: number for number, value in enumerate(self.values.tolist())}
        codes = np.array([numbers.get(value, -1) for value in distinct.tolist()])
        if (codes < 0).all():
            raise InputError(
                f"y has none of the model's classes {self.values[:5].tolist()}: it has {distinct[:5].tolist()}."
            )
        return torch.from_numpy(codes[positions])

    def decode(self, codes: Tensor, device: torch.device) -> Any:
        values = self.values[codes.cpu().numpy()]
        return torch.from_numpy(values).to(device) if self.as_tensors else values


def unpack(X: Any, y: Any = None, concepts: Any = None) -> tuple[Any, Any, Any]:
    """Take apart a Dataset of ``x``, ``(x, y)`` or ``(x, y, concepts)``. Arguments win over its items.

    Inputs that are too large to hold are left where they are, if their rows can be fetched by number.
    """
    if isinstance(X, np.memmap) and X.dtype != np.float32 and 4 * X.size > MOST_BYTES_HELD:
        rows = as_tensor(X, "X")
        step = max(1, (1 << 24) // rows[0].numel())
        for start in range(0, len(rows), step):
            read_features(rows[start : start + step], first_row=start)
        return Streamed(rows.__getitem__, rows.shape), y, concepts
    if not isinstance(X, Dataset):
        return X, y, concepts
    batches, shape, done = [], None, 0
    for x, *rest in _batches_of(X):
        if isinstance(x, Tensor) and hasattr(X, "__len__") and not isinstance(X, IterableDataset):
            shape = torch.Size([len(X), *x.shape[1:]]) if 4 * len(X) * x[0].numel() > MOST_BYTES_HELD else None
        if shape:
            x, done = read_features(x, first_row=done)[:0].clone(), done + len(x)
        batches.append([x, *rest])
    if not batches:
        raise InputError("The Dataset is empty.")
    x, own_y, own_concepts, *_ = [*map(_joined, zip(*batches, strict=True)), None, None]
    if shape:
        x = Streamed(lambda rows: torch.cat([each[0] for each in _batches_of(Subset(X, rows.tolist()))]), shape)
    return x, own_y if y is None else y, own_concepts if concepts is None else concepts


def _batches_of(dataset: Dataset[Any]) -> Iterator[Sequence[Any]]:
    try:
        for batch in DataLoader(dataset, batch_size=256, generator=torch.Generator()):
            if isinstance(batch, dict):
                raise InputError("The Dataset must have items of the form x, (x, y) or (x, y, concepts).")
            yield [batch] if isinstance(batch, Tensor) else batch
    except (RuntimeError, TypeError) as error:
        raise InputError(f"The Dataset's items must be tensors or arrays of one shape: {error}") from error


def _joined(batches: Sequence[Any]) -> Any:
    if isinstance(batches[0], Tensor):
        return torch.cat(list(batches))
    if isinstance(batches[0][0], Tensor):  # each item held a list, which arrives as one tensor per position
        return torch.cat([torch.stack(batch, 1) for batch in batches])
    return np.concatenate(batches)
