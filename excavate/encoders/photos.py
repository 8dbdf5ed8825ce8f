"""Image files and tensors, as pixels or as a timm model's features."""

import os
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import numpy as np
import torch
from PIL import Image, ImageOps
from torch import Tensor, nn

from excavate_cem import ImageEncoder

from ..data.identity import content_key
from ..data.images import image_keys, read_image
from ..data.inputs import read_features
from ..data.names import close_matches
from ..data.streamed import Streamed
from ..errors import InputError
from .base import Encoder, Exhibit
from .pictures import LONGEST_SIDE, as_address, tensor_picture
from .pretrained import Pretrained


def read_paths(X: Any, name: str) -> list[Path]:
    if isinstance(X, str | os.PathLike) or not len(X) or not all(isinstance(each, str | os.PathLike) for each in X):
        raise InputError(f"{name} must be a list of image paths, as in training.")
    paths = [Path(each) for each in X]
    image_keys(paths)
    return paths


def pixels(paths: Sequence[Path], shape: Sequence[int], crop_share: float | None = 1.0) -> Tensor:
    """The middle ``crop_share`` of each image at this size, from 0 to 1. With ``None`` it is cut out unscaled."""
    channels, height, width = shape

    def one(path: Path) -> np.ndarray:
        if crop_share is None:
            picture = read_image(path, None)
            left, top = round((picture.width - width) / 2), round((picture.height - height) / 2)
            picture = picture.crop((left, top, left + width, top + height))
        else:
            picture = read_image(path, max(height, width))
            picture = ImageOps.fit(picture, (width, height), Image.Resampling.BICUBIC, bleed=(1 - crop_share) / 2)
        return np.atleast_3d(np.asarray(picture.convert("L") if channels == 1 else picture))

    with ThreadPoolExecutor(torch.get_num_threads()) as pool:
        return torch.from_numpy(np.stack(list(pool.map(one, paths)))).permute(0, 3, 1, 2) / 255


class Files(Encoder):
    def identity(self, rows: Any) -> Any:
        return rows if isinstance(rows, Tensor) else [content_key(path.read_bytes()) for path in rows]

    def keys(self, rows: Any) -> Tensor:
        return super().keys(rows) if isinstance(rows, Tensor) else image_keys(rows)

    def exhibit(self, rows: Any, x: Tensor, row: int, signs: Sequence[str]) -> Exhibit:
        if isinstance(rows, Tensor):
            return {"picture": tensor_picture(rows[row])}
        return {"picture": as_address(read_image(rows[row], LONGEST_SIDE // 2)), "file": rows[row].name}


class Pixels(Files):
    """For a backbone that is trained here."""

    def __init__(self, shape: Sequence[int]) -> None:
        self.shape = list(shape)

    def read(self, X: Any, name: str) -> list[Path]:
        return read_paths(X, name)

    def encode(self, rows: Any, report: Callable[[float], None] = lambda share: None) -> Tensor:
        return pixels(rows, self.shape)

    def describe(self) -> dict[str, Any]:
        return {"shape": self.shape}


class Photos(Files, Pretrained):
    """``options`` are those of ``ImageEncoder``."""

    def __init__(
        self,
        name: str,
        device: torch.device,
        tuned: dict[str, Tensor] | None = None,
        options: dict[str, Any] | None = None,
    ) -> None:
        super().__init__(name, device, tuned)
        self.options = options or {}

    def build(self) -> nn.Module:
        import timm

        if ":" not in self.name and not timm.is_model(self.name):
            known = ["cnn", "mlp", "paper-cnn", "paper-resnet", *timm.list_pretrained(), *timm.list_models()]
            raise InputError(f"{self.name!r} is no built-in backbone or timm model. {close_matches(self.name, known)}")
        return ImageEncoder(self.name, pretrained=not self.tuned, **self.options)

    def read(self, X: Any, name: str) -> Any:
        X = X.typed(True)[torch.arange(len(X))] if isinstance(X, Streamed) else X
        if len(X) and isinstance(next(iter(X)), str | os.PathLike):
            return read_paths(X, name)
        x = read_features(X, name, keep_integers=True)
        if x.ndim != 4 or x.shape[1] not in (1, 3):
            raise InputError(f"{self.name} takes image paths, or images [N, 1 or 3, H, W]; {name} is {list(x.shape)}.")
        low, high = map(float, x.aminmax())
        if x.dtype != torch.uint8 and not (x.is_floating_point() and low >= 0 and high <= 1):
            raise InputError(
                f"{name} runs from {low:g} to {high:g}. Pass uint8, or floats from 0 to 1: {self.name} applies its own "
                "normalisation."
            )
        return x

    def prepare(self, rows: Any, chosen: Sequence[int]) -> Tensor:
        if isinstance(rows, Tensor):
            return rows[list(chosen)] / (255 if rows.dtype == torch.uint8 else 1)
        config: Any = self.net.config
        return pixels([rows[i] for i in chosen], config["input_size"], config["crop_pct"])

    def describe(self) -> dict[str, Any]:
        # What was assumed of an imported network has been checked on the run's own rows by now.
        return {"name": self.name, "options": {key: each for key, each in self.options.items() if key != "assumed"}}
