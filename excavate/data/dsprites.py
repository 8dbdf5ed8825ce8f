"""The paper's task on the unrotated images of dSprites (Appendix C.2)."""

import zipfile
import zlib
from pathlib import Path

import numpy as np

from ..errors import InputError
from .task import Split, Task, one_hot

_FILE = "dsprites_ndarray_co1sh3sc6or40x32y32_64x64.npz"
_ADVICE = (
    f"Download {_FILE} from https://github.com/google-deepmind/dsprites-dataset into DIR/dsprites, and pass --data DIR."
)
_SIDE, _CHUNK = 64, 4096
_UNROTATED = 18_432  # in the whole data set
_SHAPES, _QUADRANTS = ("square", "ellipse", "heart"), ("top left", "bottom left", "top right", "bottom right")


def dsprites_task(data: Path | None, random: np.random.Generator) -> Task:
    """The label is the sum of the numbers of the quadrant, the shape and the scale."""
    images, factors = read_dsprites(data)
    shape, scale, x, y = factors.T
    quadrant = 2 * (x > 15) + (y > 15)
    provided = np.stack([quadrant > 1, shape == 0, scale > 2], 1).astype(np.float32)
    bank = np.hstack([one_hot(scale, 6), one_hot(shape, 3), one_hot(quadrant, 4)])
    whole = Split(images[:, None].astype(np.float32), quadrant + shape + scale, provided, bank)
    train, validation, test = whole.cut((0.6, 0.75), random)
    subset = f"A subset: {len(images):,} of the {_UNROTATED:,} unrotated images are on disk."
    names = [*(f"scale {number}" for number in range(6)), *_SHAPES, *_QUADRANTS]
    notes = [subset] if len(images) < _UNROTATED else []
    return Task(train, validation, test, ["right half", "square", "big"], names, notes=notes)


def read_dsprites(data: Path | None) -> tuple[np.ndarray, np.ndarray]:
    """Images ``[N, 64, 64]`` of 0 or 1, and the index of each one's shape, scale, x and y."""
    if data is None:
        raise InputError(f"dsprites needs --data or EXCAVATE_DATA. {_ADVICE}")
    places = [data / folder / _FILE for folder in ("dsprites", "dSprites", "dsprites-dataset", ".")]
    path = next((place for place in places if place.is_file()), None)
    if path is None:
        raise InputError(f"{places[0]} is missing. {_ADVICE}")
    try:
        with np.load(path) as archive:
            factors = archive["latents_classes"]
            wanted = factors[:, 3] == 0
            return _chosen_images(archive.zip, wanted), factors[wanted][:, [1, 2, 4, 5]]
    except (OSError, EOFError, ValueError, LookupError, zipfile.BadZipFile, zlib.error) as error:
        raise InputError(f"{path} cannot be read: {error}. {_ADVICE}") from error


def _chosen_images(archive: zipfile.ZipFile, wanted: np.ndarray) -> np.ndarray:
    """Streamed, since all the images take 3 GB and one in forty is wanted."""
    with archive.open("imgs.npy") as file:
        np.lib.format.read_magic(file)
        shape, by_column, dtype = np.lib.format.read_array_header_1_0(file)
        if shape != (len(wanted), _SIDE, _SIDE) or by_column:
            raise ValueError(f"its images have shape {list(shape)}")
        parts = np.split(wanted, range(_CHUNK, len(wanted), _CHUNK))
        size = _SIDE * _SIDE * dtype.itemsize
        return np.concatenate(
            [np.frombuffer(file.read(len(part) * size), dtype).reshape(-1, _SIDE, _SIDE)[part] for part in parts]
        )
