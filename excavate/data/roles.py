"""Finds the columns that must not be features, since they name rows, tie rows together or give the label away."""

import re

import numpy as np
import pandas as pd

from .categories import as_keys
from .cells import ANY_ABSENCE, as_text, cell_text, is_numeric, without
from .numbers import DATE, QUANTITY, plain_numbers
from .splits import linked

EXPORTED_SPLIT = "excavate split"  # export writes it, and then the discovered concepts
_ID_NAME = re.compile(
    r"(?i:(^|[\W_])(id|uuid|guid)$|^id[\W_]|^(index|idx|row|key|#|unnamed.*|level_\d+|__index_level_\d+__)$)|[a-z](Id|ID)$"
)
_SERIAL_NAME = re.compile(
    r"(?i)(^|[\W_])(sample|specimen|serial|record|case|accession|barcode|code|number|num|no|nr)\.?$|^(sample|case)[\W_]?n"
)
_SOMEBODY = "patient|subject|subj|participant|person|user|customer|client|speaker|author|writer|donor|student|pid|mrn"
_SOMEBODY_NAME = re.compile(rf"(?i)({_SOMEBODY})[\W_]?(id|no|nr|num|number|name|code)?\.?")
_SPLIT_NAME = r"train(ing)?|test(ing)?|val(id(ation)?)?|dev"
_FEWEST_IDS = 20
_AGREEMENT = 0.99  # with the label, from which a column is a copy of it


def has_id_name(name: str) -> bool:
    return _ID_NAME.search(name) is not None


def is_split(column: pd.Series) -> bool:
    sample = column.array.dropna()[:200]
    return len(sample) > 0 and all(re.fullmatch(_SPLIT_NAME, str(cell).lower()) for cell in sample)


def is_free_text(column: pd.Series) -> bool:
    """Whether most cells are unlike any other, as names and comments are."""
    return not is_numeric(column) and column.nunique() > max(_FEWEST_IDS, column.count() / 2)


def is_serial_number(column: pd.Series) -> bool:
    """Whether a column's whole numbers were given out, one to a row. Measurements as dense as these would repeat."""
    known = column.dropna()
    head = [cell_text(cell) for cell in known.array[:_FEWEST_IDS]]
    if len(set(head)) < _FEWEST_IDS or not all(map(str.isdecimal, head)):
        return False
    numbers = known.to_numpy(np.float64) if is_numeric(known) else plain_numbers(without(known, ANY_ABSENCE).dropna())
    if numbers is None or (numbers % 1).any() or not known.is_unique:
        return False
    gaps = np.diff(np.sort(numbers)).clip(1, 2**62).astype(np.int64)
    too_dense = len(numbers) >= _FEWEST_IDS * np.median(gaps) / np.gcd.reduce(gaps)
    return bool(too_dense or (np.diff(numbers) > 0).all() or _SERIAL_NAME.search(str(column.name)))


def is_id_like(column: pd.Series) -> bool:
    """Whether a column names rows instead of describing them."""
    return has_id_name(str(column.name)) or is_free_text(column) or is_serial_number(column)


def _purity(values: np.ndarray, given: np.ndarray) -> float:
    """The share of rows whose value is the commonest among those with the same ``given``."""
    counts = pd.DataFrame({"given": given, "value": values}).value_counts()
    return float(counts.groupby(level="given").max().sum() / len(values))


def copies_of_label(values: pd.DataFrame, classes: np.ndarray) -> list[str]:
    """The columns that are the label in another spelling, alone or as one yes/no column for each class."""
    n_classes = classes.max() + 1
    sizes = np.bincount(classes)
    copies, markers = [], {}
    for name, column in values.items():
        known = column.notna().to_numpy()
        if known.sum() < _FEWEST_IDS or column[:200].nunique() > n_classes:
            continue
        codes, distinct = pd.factorize(column[known])
        if len(distinct) not in (2, n_classes) or len(np.unique(classes[known])) < n_classes:
            continue
        counts = np.zeros((len(distinct), n_classes))
        np.add.at(counts, (codes, classes[known]), 1)
        # Class by class, or a column that is nearly constant would pass for a label that nearly is.
        typical = counts.argmax(0)
        if (counts.max(0) / counts.sum(0)).mean() < _AGREEMENT:
            continue
        if len(set(typical)) == n_classes:
            copies.append(name)
        elif 1 in (alone := np.bincount(typical)) and len(distinct) == 2:
            markers[name] = int(np.argmax(typical == np.argmax(alone == 1)))
    return copies + (list(markers) if len(set(markers.values())) >= len(sizes) - 1 else [])


def related_rows(column: pd.Series) -> np.ndarray:
    """A number that rows share if they have the same value. An empty cell relates its row to no other."""
    numbers = pd.factorize(without(as_keys(column), ANY_ABSENCE))[0]
    return np.where(numbers < 0, len(numbers) + np.arange(len(numbers)), numbers)


def _relates_rows(column: pd.Series, classes: np.ndarray) -> bool:
    """Whether a column says whose rows these are: by its name, or as many codes that each fix the label do."""
    name, is_text = str(column.name), not is_numeric(column) and plain_numbers(column[:200]) is None
    somebody = _SOMEBODY_NAME.fullmatch(name)
    if not (somebody or has_id_name(name) or is_text):
        return False
    known = column.notna().to_numpy()
    values = as_text(column[known])
    count = values.nunique()
    if not 5 <= count < len(values):
        return False
    if somebody or has_id_name(name):
        return bool(count >= _FEWEST_IDS or (somebody and values.str.contains(r"\d").all()))
    if not 30 <= count <= len(values) / 1.5:
        return False
    numbered = values.str.fullmatch(r"[A-Za-z]+[-_ ]?\d+").all()
    is_amount = (values.str.fullmatch(QUANTITY) | values.str.match(DATE) | values.str.match(r"[<>(]\D?\d")).mean() > 0.5
    is_code = not is_amount and (numbered or len(values) <= 10 * count)
    return bool(is_code and _purity(classes[known], values.to_numpy()) >= _AGREEMENT)


def guess_groups(cells: pd.DataFrame, classes: np.ndarray) -> tuple[list[str], np.ndarray | None]:
    """The columns that tie rows together, such as a patient's id, and the groups that they make."""
    names, groups = [], None
    candidates = [name for name, column in cells.items() if _relates_rows(column, classes)]
    for name in sorted(candidates, key=lambda name: (not _SOMEBODY_NAME.fullmatch(name), -cells[name].nunique())):
        joined = linked(related_rows(cells[name]), *([] if groups is None else [groups]))
        sizes = np.bincount(joined)
        # Users and products together would join all rows, and an id of the class leaves nothing to set aside.
        if len(sizes) >= max(5, 2 * (classes.max() + 1)) and sizes.max() <= len(joined) / 2:
            names.append(name)
            groups = joined
    return names, groups
