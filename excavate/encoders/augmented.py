"""The paper's backbone for photographs: all of ResNet-34, trained on images that are augmented anew in each epoch.

The images would not fit in memory, so a row is a file's path, as bytes, and the backbone reads the file.
"""

import os
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from excavate_cem import ImageEncoder

from ..data.images import read_image
from ..data.tasks import PAPER_PHOTO_MODEL
from .photos import Files, read_paths
from .pretrained import loading

_SIDE, _LONGEST_PATH = 299, 4096


class Paths(Files):
    def read(self, X: Any, name: str) -> list[Path]:
        return read_paths(X, name)

    def encode(self, rows: Any, report: Callable[[float], None] = lambda share: None) -> Tensor:
        padded = bytearray().join(os.fsencode(path.absolute()).ljust(_LONGEST_PATH, b"\0") for path in rows)
        return torch.frombuffer(padded, dtype=torch.uint8).view(len(rows), -1)

    def describe(self) -> dict[str, Any]:
        return {}


class PaperResNet(nn.Module):
    """Appendices C.3 and D. The 1,000 ImageNet logits are the latent."""

    builtin_name = "paper-resnet"

    def __init__(self, *, pretrained: bool) -> None:
        from torchvision.transforms import v2

        super().__init__()
        options = {"num_classes": 1000, "input_size": (3, _SIDE, _SIDE), "mean": (0.5,) * 3, "std": (2.0,) * 3}
        with loading(PAPER_PHOTO_MODEL):
            self.net = ImageEncoder(PAPER_PHOTO_MODEL, pretrained=pretrained, **options)
        jitter = v2.ColorJitter(brightness=32 / 255, saturation=(0.5, 1.5))
        self.augment = v2.Compose([v2.PILToTensor(), jitter, v2.RandomResizedCrop(_SIDE), v2.RandomHorizontalFlip()])
        self.centre = v2.Compose([v2.PILToTensor(), v2.CenterCrop(_SIDE)])

    @torch.compiler.disable
    def images(self, paths: Tensor) -> Tensor:
        files = [Path(os.fsdecode(row.tobytes().rstrip(b"\0"))) for row in paths.cpu().numpy()]
        transform = self.augment if self.training else self.centre
        with ThreadPoolExecutor(torch.get_num_threads()) as pool:
            # Only decoding is threaded, so that the random draws keep their order.
            pictures = pool.map(lambda file: read_image(file, None), files)
            return torch.stack([transform(picture) for picture in pictures]).to(paths.device) / 255

    def forward(self, paths: Tensor) -> Tensor:
        return self.net(self.images(paths))
