"""The built-in tasks: data, provided concepts, and a bank of concepts that discovery should find."""

import gzip
import math
import os
import zlib
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from ..errors import InputError

_MNIST_ADDRESS = "https://ossci-datasets.s3.amazonaws.com/mnist/"
_DIGITS = 7  # MNIST-ADD uses 0 to 6


@dataclass(frozen=True)
class Split:
    x: np.ndarray
    y: np.ndarray
    concepts: np.ndarray
    bank: np.ndarray


@dataclass(frozen=True)
class Task:
    train: Split
    validation: Split | None
    test: Split
    concept_names: list[str]
    bank_names: list[str]


def _pairs(
    images: np.ndarray, digits: np.ndarray, count: int, brightest: int, random: np.random.Generator
) -> Split:
    """Two digits, one in each channel, drawn with replacement. The label is their sum."""
    rows = random.choice(np.flatnonzero(digits < _DIGITS), (count, 2))
    values = digits[rows].astype(np.int64)
    bank = (values[:, :, None] == np.arange(_DIGITS)).reshape(count, -1)
    x = np.divide(images[rows], brightest, dtype=np.float32)
    return Split(x, values.sum(1), (values > 3).astype(np.float32), bank.astype(np.float32))


def _addition(train: Split, validation: Split | None, test: Split) -> Task:
    places = ("first digit", "second digit")
    bank = [f"{place} is {digit}" for place in places for digit in range(_DIGITS)]
    return Task(train, validation, test, [f"{place} > 3" for place in places], bank)


def digits_add(_: Path | None, random: np.random.Generator) -> Task:
    from sklearn.datasets import load_digits

    data = load_digits()
    parts = np.split(random.permutation(len(data.target)), [1300])
    train, test = (_pairs(data.images[rows], data.target[rows], 5000, 16, random) for rows in parts)
    return _addition(train, None, test)


def mnist_add(data: Path | None, random: np.random.Generator) -> Task:
    """As in Appendix C.1 of the paper."""
    (images, digits), test = (_read_mnist(data, part) for part in ("train", "t10k"))
    fit, held = np.split(random.permutation(len(digits)), [len(digits) * 4 // 5])
    return _addition(
        _pairs(images[fit], digits[fit], 10_000, 255, random),
        _pairs(images[held], digits[held], 2_000, 255, random),
        _pairs(*test, 10_000, 255, random),
    )


def _read_mnist(data: Path | None, part: str) -> tuple[np.ndarray, np.ndarray]:
    images, digits = (
        _read_idx(data, f"{part}-images-idx3-ubyte", 3),
        _read_idx(data, f"{part}-labels-idx1-ubyte", 1),
    )
    if len(images) != len(digits):
        raise InputError(
            f"MNIST's {part} files hold {len(images)} images but {len(digits)} labels. Download them again."
        )
    return images, digits


def _read_idx(data: Path | None, name: str, dimensions: int) -> np.ndarray:
    advice = f"Download MNIST's four .gz files from {_MNIST_ADDRESS} into DIR/MNIST/raw, and pass --data DIR."
    if data is None:
        raise InputError(f"mnist-add needs --data or EXCAVATE_DATA. {advice}")
    places = [
        data / folder / file for folder in ("MNIST/raw", "MNIST", "raw", ".") for file in (f"{name}.gz", name)
    ]
    path = next((place for place in places if place.is_file()), None)
    if path is None:
        raise InputError(f"{places[0]} is missing. {advice}")
    try:
        content = gzip.decompress(path.read_bytes()) if path.suffix == ".gz" else path.read_bytes()
        magic, *shape = np.frombuffer(content, ">u4", 1 + dimensions).tolist()
        values = np.frombuffer(content, np.uint8, offset=4 * (1 + dimensions))
        if magic != 0x800 + dimensions or len(values) != math.prod(shape):
            raise ValueError("it is not a whole idx file")
    except (OSError, EOFError, ValueError, zlib.error) as error:
        raise InputError(f"{path} cannot be read: {error}. {advice}") from error
    return values.reshape(shape)


TASKS: dict[str, Callable[[Path | None, np.random.Generator], Task]] = {
    "digits-add": digits_add,
    "mnist-add": mnist_add,
}


def load_task(name: str, data: str | Path | None = None, seed: int = 0) -> Task:
    """Draw a built-in task's examples. ``data`` defaults to ``EXCAVATE_DATA``."""
    if name not in TASKS:
        raise InputError(f"Unknown task {name!r}. Choose {' or '.join(TASKS)}.")
    data = data or os.environ.get("EXCAVATE_DATA")
    return TASKS[name](Path(data).expanduser() if data else None, np.random.default_rng(seed))
