"""The ways to cut an example into the units that concepts are made of: segments, spans, groups of columns.

Each gives label maps ``[levels, *shape]``, coarsest first, in which a unit is one label of one level.
"""

import re
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import cache
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from ..encoders.base import Exhibit
from ..encoders.pictures import tensor_picture
from ..errors import InputError

NO_UNIT = -1
_COMPACTNESS, _SMALLEST, _SAME = 20, 0.001, 0.5
_CLAUSE_END = re.compile(r"[.,;:!?\u3001\u3002\uff01\uff0c\uff1f]\W*$")
_WORDS = re.compile(r"[\u3000-\u30ff\u3400-\u9fff\uff01-\uff1f]\s*|[^\s\u3000-\u30ff\u3400-\u9fff\uff01-\uff1f]+\s*")
_MOST_WORDS, _PHRASE = 300, 3


class Units:
    def maps(self, examples: Sequence[Any]) -> list[Tensor]:
        raise NotImplementedError

    def only(self, example: Any, keep: Tensor) -> Any:
        """The example with all else blanked out."""
        raise NotImplementedError

    def alone(self, example: Any, mask: Tensor) -> Any:
        """One unit as an input of its own."""
        return self.only(example, mask)

    def exhibit(self, example: Any, mask: Tensor) -> Exhibit:
        raise NotImplementedError


@cache
def _stretch(source: int, size: int, device: torch.device) -> Tensor:
    """Bicubic resizing along one axis, as a matrix: two small products are faster than ``interpolate``."""
    return functional.interpolate(torch.eye(source)[None, None], (size, source), mode="bicubic")[0, 0].to(device)


def box(mask: Tensor) -> tuple[slice, slice]:
    rows, columns = (np.flatnonzero(mask.numpy().any(axis)) for axis in (1, 0))
    return slice(rows[0], rows[-1] + 1), slice(columns[0], columns[-1] + 1)


def without_repeats(maps: np.ndarray) -> np.ndarray:
    """Drops segments that are tiny, or that overlap a coarser one by more than half (Jaccard)."""
    flat = maps.reshape(len(maps), -1).astype(np.int32) + 1
    for level, labels in enumerate(flat):
        sizes = np.bincount(labels)
        dropped = sizes <= _SMALLEST * len(labels)
        for coarser in flat[:level]:
            width = coarser.max() + 1
            shared = np.bincount(labels * width + coarser, minlength=len(sizes) * width).reshape(len(sizes), width)
            dropped |= (shared > _SAME * (sizes[:, None] + shared.sum(0) - shared))[:, 1:].any(1)
        labels[dropped[labels]] = 0
    return (flat - 1).reshape(maps.shape).astype(np.int16)


class Segments(Units):
    """SLIC superpixels of images as the model takes them. With no ``counts``, an image is one unit."""

    def __init__(self, images: Sequence[Tensor], counts: Sequence[int]) -> None:
        self.counts = sorted(counts)
        low, high, mean = (
            torch.stack([f(each, (1, 2), True) for each in images]) for f in (torch.amin, torch.amax, torch.mean)
        )
        # Among many photographs each channel reaches black and white, so this undoes any normalisation.
        plain = (low.min() >= 0) & (high.max() >= 0.5) & (high.max() <= 1)
        self.low, self.span = low.amin(0) * ~plain, (high.amax(0) - low.amin(0)).clamp(min=1e-12).where(~plain, 1)
        self.blank = mean.mean(0)

    def visible(self, image: Tensor) -> Tensor:
        return ((image - self.low) / self.span).clamp(0, 1)

    def maps(self, examples: Sequence[Tensor]) -> list[Tensor]:
        if not self.counts:
            return [torch.zeros(1, *each.shape[1:], dtype=torch.int16) for each in examples]
        with ThreadPoolExecutor(torch.get_num_threads()) as pool:
            return list(pool.map(self._segmented, examples))

    def _segmented(self, image: Tensor) -> Tensor:
        from scipy.ndimage import gaussian_filter
        from skimage.color import rgb2lab
        from skimage.segmentation import slic

        # Converted and smoothed once for all levels. SLIC rescales what it is given, and the compactness follows.
        pixels = self.visible(image).permute(1, 2, 0).cpu().numpy()
        lab = gaussian_filter(rgb2lab(pixels) if len(image) == 3 else 100 * pixels, (1, 1, 0))
        compactness = _COMPACTNESS / max(float(np.ptp(lab)), 1e-3)
        levels = [slic(lab, count, compactness, convert2lab=False, start_label=0) for count in self.counts]
        return torch.from_numpy(without_repeats(np.stack(levels)))

    def only(self, example: Tensor, keep: Tensor) -> Tensor:
        return example.where(keep.to(example.device), self.blank)

    def alone(self, example: Tensor, mask: Tensor) -> Tensor:
        rows, columns = box(mask)
        crop = self.only(example[:, rows, columns], mask[rows, columns])
        down, across = (_stretch(*sizes, crop.device) for sizes in zip(crop.shape[1:], example.shape[1:], strict=True))
        return down @ (crop @ across.T)

    def exhibit(self, example: Tensor, mask: Tensor) -> Exhibit:
        """The unit in its place, with the rest of the image dimmed."""
        picture = self.visible(example).cpu()
        return {"picture": tensor_picture(picture.where(mask, 0.8 + 0.2 * picture), scaled=True)}


class Spans(Units):
    """Clauses, and phrases of a few words within them."""

    def maps(self, examples: Sequence[str]) -> list[Tensor]:
        maps = []
        for text in examples:
            labels, clause, phrase, length = [], 0, 0, 0
            for word in _WORDS.findall(text)[:_MOST_WORDS]:
                labels.append((clause, phrase))
                ended, length = bool(_CLAUSE_END.search(word)), length + 1
                clause, phrase = clause + ended, phrase + (ended or length % _PHRASE == 0)
                length *= not ended
            maps.append(torch.from_numpy(without_repeats(np.array(labels or [(NO_UNIT, NO_UNIT)]).T)))
        return maps

    def only(self, example: str, keep: Tensor) -> str:
        return "".join(word for word, kept in zip(_WORDS.findall(example), keep.tolist(), strict=False) if kept).strip()

    def exhibit(self, example: str, mask: Tensor) -> Exhibit:
        return {"text": self.only(example, mask)}


class ColumnGroups(Units):
    """A unit is a row's values in one group of columns, with the other columns at their typical values."""

    def __init__(self, rows: Tensor, groups: Sequence[Sequence[int]] | None, names: Sequence[str] | None) -> None:
        D = rows.shape[1]
        self.blank, self.names = rows.mean(0), list(names or (f"x[{column}]" for column in range(D)))
        self.labels = torch.full((1, D), NO_UNIT)
        for number, group in enumerate([[column] for column in range(D)] if groups is None else groups):
            if not all(0 <= column < D and self.labels[0, column] == NO_UNIT for column in group):
                raise InputError(f"Groups must hold column numbers below {D}, each in one group; got {list(group)}.")
            self.labels[0, list(group)] = number

    def maps(self, examples: Sequence[Tensor]) -> list[Tensor]:
        return [self.labels] * len(examples)

    def only(self, example: Tensor, keep: Tensor) -> Tensor:
        return example.where(keep.to(example.device), self.blank)

    def exhibit(self, example: Tensor, mask: Tensor) -> Exhibit:
        return {"text": ", ".join(f"{self.names[j]} = {example[j]:.3g}" for j in mask.nonzero()[:6, 0].tolist())}


def own_maps(segments: Callable[[Any], Any], examples: Sequence[Any], like: Tensor) -> list[Tensor]:
    """The user's label maps, checked against the shape of the built-in ones."""
    maps = [torch.as_tensor(np.asarray(segments(example))) for example in examples]
    maps = [each[None] if each.ndim == like.ndim - 1 else each for each in maps]
    for each, example in zip(maps, examples, strict=True):
        if (
            each.is_floating_point()
            or each.ndim != like.ndim
            or (isinstance(example, Tensor) and each.shape[1:] != like.shape[1:])
        ):
            raise InputError(
                f"segments must give whole numbers of shape {list(like.shape[1:])}, or several such levels, with "
                f"negative ones for no segment; got {each.dtype} {list(each.shape)}."
            )
    return [each.int().clamp(min=NO_UNIT) for each in maps]
