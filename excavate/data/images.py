"""Reads image files as they are meant to be seen."""

import os
import threading
import warnings
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, nullcontext
from functools import lru_cache
from pathlib import Path

import numpy as np
import torch
from PIL import Image, ImageOps
from torch import Tensor

from ..errors import InputError
from .identity import content_key

IMAGE_SUFFIXES = (".jpg", ".jpeg", ".png", ".tif", ".tiff", ".bmp", ".webp", ".gif")
MOST_PIXELS = 80_000_000  # as decoded; a JPEG is decoded at an eighth of its width where that is enough
_MANY_PIXELS = 20_000_000  # such images are decoded one at a time, however many threads there are
_KEY_SIDE = 32
_opening, _decoding_many = threading.Lock(), threading.Lock()


@contextmanager
def _opened(path: Path, side: int | None) -> Iterator[Image.Image]:
    """Not yet decoded, and set to give no more pixels than ``side`` needs where the format allows that."""
    too_large = InputError(f"The image {path} is too large: the limit is {MOST_PIXELS:,} pixels. Scale it down.")
    try:
        # Our own limit takes the place of Pillow's warning. The filters are global, hence the lock.
        with _opening, warnings.catch_warnings(action="ignore", category=Image.DecompressionBombWarning):
            picture = Image.open(path)
        with picture:
            if side:
                picture.draft(None, (2 * side, 2 * side))
            if picture.width * picture.height > MOST_PIXELS:
                raise too_large
            yield picture
    except InputError:
        raise
    except Image.DecompressionBombError:
        raise too_large from None
    except FileNotFoundError:
        raise InputError(f"There is no image {path}.") from None
    except (OSError, ValueError, SyntaxError) as error:
        raise InputError(f"Cannot read the image {path}: {error}") from error


def _as_rgb(picture: Image.Image) -> Image.Image:
    if picture.mode.startswith("I") or picture.mode == "F":  # Pillow's own conversion clips these at 255
        values = np.array(picture, np.float32)
        white = 65535 if picture.mode != "F" or values.max() > 255 else 255 if values.max() > 1 else 1
        values *= 255 / white
        np.nan_to_num(values, copy=False).round(out=values).clip(0, 255, out=values)
        picture = Image.fromarray(values.astype(np.uint8))
    if picture.has_transparency_data:
        picture = Image.alpha_composite(Image.new("RGBA", picture.size, "white"), picture.convert("RGBA"))
    return picture.convert("RGB")


def read_image(path: Path, side: int | None) -> Image.Image:
    """Upright 8-bit RGB, with transparency over white. A large image comes at no more than needed for ``side``."""
    with _opened(path, side) as picture:
        is_large = picture.width * picture.height > _MANY_PIXELS
        with _decoding_many if is_large else nullcontext():
            ImageOps.exif_transpose(picture, in_place=True)
            rgb = _as_rgb(picture)
            return rgb.reduce(max(1, min(rgb.size) // (4 * side))) if is_large and side else rgb


@lru_cache(maxsize=1 << 18)
def _key(path: Path, *version: int) -> int:
    picture = read_image(path, _KEY_SIDE)
    return content_key(repr(picture.size).encode() + picture.tobytes())


def image_keys(paths: Sequence[Path], row_numbers: Sequence[int] | None = None) -> Tensor:
    """Keys of what the files show, whatever their names. All are decoded, and the first that fails is named."""
    rows = range(len(paths)) if row_numbers is None else row_numbers

    @contextmanager
    def naming(row: int) -> Iterator[None]:
        try:
            yield
        except InputError as error:
            raise InputError(f"Row {row}: {error}") from error

    def key(path: Path, row: int) -> int:
        with naming(row):
            status = path.stat()
            return _key(path.absolute(), status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns)

    for path, row in zip(paths, rows, strict=True):  # headers first, so that most mistakes show at once
        with naming(row), _opened(path, _KEY_SIDE):
            pass
    pool = ThreadPoolExecutor(torch.get_num_threads())
    try:
        return torch.from_numpy(np.fromiter(pool.map(key, paths, rows), np.int64))
    finally:
        pool.shutdown(cancel_futures=True)


def longest_side(paths: Sequence[Path]) -> int:
    """Among a sample of the files. A large JPEG counts as no less than 448 pixels."""

    def side(path: Path) -> int:
        with _opened(path, 224) as picture:
            return max(picture.size)

    return max(map(side, paths[:: max(1, len(paths) // 50)]))


def is_image_path(text: str) -> bool:
    return text.lower().endswith(IMAGE_SUFFIXES) and (" " not in text or os.path.exists(text))  # noqa: PTH110
