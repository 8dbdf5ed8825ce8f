"""Reads MNIST's idx files, compressed or not."""

import gzip
import math
import zlib
from pathlib import Path

import numpy as np

from ..errors import InputError

_MNIST_ADDRESS = "https://ossci-datasets.s3.amazonaws.com/mnist/"


def read_mnist(data: Path | None, part: str) -> tuple[np.ndarray, np.ndarray]:
    images, digits = (_read_idx(data, f"{part}-images-idx3-ubyte", 3), _read_idx(data, f"{part}-labels-idx1-ubyte", 1))
    if len(images) != len(digits):
        raise InputError(
            f"MNIST's {part} files hold {len(images)} images but {len(digits)} labels. Download them again."
        )
    return images, digits


def _read_idx(data: Path | None, name: str, dimensions: int) -> np.ndarray:
    advice = f"Download MNIST's four .gz files from {_MNIST_ADDRESS} into DIR/MNIST/raw, and pass --data DIR."
    if data is None:
        raise InputError(f"mnist-add needs --data or EXCAVATE_DATA. {advice}")
    places = [data / folder / file for folder in ("MNIST/raw", "MNIST", "raw", ".") for file in (f"{name}.gz", name)]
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
