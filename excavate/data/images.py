"""Reads image files as they are meant to be seen."""

import os
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from pathlib import Path

import numpy as np
import torch
from PIL import Image, ImageOps

from ..errors import InputError

IMAGE_SUFFIXES = (".jpg", ".jpeg", ".png", ".tif", ".tiff", ".bmp", ".webp", ".gif")


@contextmanager
def _opened(path: Path, where: str = "") -> Iterator[Image.Image]:
    try:
        with Image.open(path) as picture:
            yield picture
    except FileNotFoundError:
        raise InputError(f"{where}There is no image {path}.") from None
    except (OSError, ValueError, SyntaxError, Image.DecompressionBombError) as error:
        raise InputError(f"{where}Cannot read the image {path}: {error}") from error


def read_image(path: Path, side: int | None) -> Image.Image:
    """Upright 8-bit RGB, with transparency over white. A large JPEG is decoded at no more than needed for ``side``."""
    with _opened(path) as stored:
        if side:
            stored.draft(None, (2 * side, 2 * side))
        picture = ImageOps.exif_transpose(stored)
        if picture.mode.startswith("I") or picture.mode == "F":  # Pillow's own conversion clips these at 255
            values = np.asarray(picture, np.float32)
            white = 65535 if picture.mode != "F" or values.max() > 255 else 255 if values.max() > 1 else 1
            picture = Image.fromarray(np.nan_to_num(values * (255 / white)).round().clip(0, 255).astype(np.uint8))
        if picture.has_transparency_data:
            picture = Image.alpha_composite(Image.new("RGBA", picture.size, "white"), picture.convert("RGBA"))
        return picture.convert("RGB")


def check_images(paths: Sequence[Path], row_numbers: Sequence[int]) -> None:
    """Decode every file, coarsely where the format allows, and name the first that fails."""

    def check(path: Path, row: int) -> None:
        with _opened(path, f"Row {row}: ") as picture:
            picture.draft(None, (1, 1))
            picture.load()

    pool = ThreadPoolExecutor(torch.get_num_threads())
    try:
        list(pool.map(check, paths, row_numbers))
    finally:
        pool.shutdown(cancel_futures=True)


def longest_side(paths: Sequence[Path]) -> int:
    """Among a sample of the files."""

    def side(path: Path) -> int:
        with _opened(path) as picture:
            return max(picture.size)

    return max(map(side, paths[:: max(1, len(paths) // 50)]))


def is_image_path(text: str) -> bool:
    return text.lower().endswith(IMAGE_SUFFIXES) and (" " not in text or os.path.exists(text))  # noqa: PTH110
