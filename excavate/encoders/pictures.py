"""Small pictures as data addresses, for the report."""

import base64
import io

import torch
from PIL import Image
from torch import Tensor
from torch.nn import functional

LONGEST_SIDE = 160
_MOST_CHANNELS = 4


def as_address(picture: Image.Image) -> str:
    picture.thumbnail((LONGEST_SIDE, LONGEST_SIDE))
    file, kind = io.BytesIO(), "png" if max(picture.size) <= 100 else "jpeg"
    picture.save(file, kind)
    return f"data:image/{kind};base64,{base64.b64encode(file.getvalue()).decode()}"


def from_address(address: str) -> Image.Image:
    return Image.open(io.BytesIO(base64.b64decode(address.partition(",")[2]))).convert("RGB")


def tensor_picture(image: Tensor, *, scaled: bool = False) -> str:
    """``[channels, H, W]``, maybe ``scaled`` to 0 to 1. Three channels are colour; others lie side by side."""
    low, high = image.float().aminmax()
    shown = (
        (image if scaled or (low >= 0 and 0.5 <= high <= 1) else (image - low) / (high - low).clamp(min=1e-12))
        .float()
        .cpu()
    )
    if len(image) == 3:
        pixels = shown.permute(1, 2, 0)
    else:
        pixels = torch.cat(functional.pad(shown[:_MOST_CHANNELS], (0, 1), value=0.5).unbind(), 1)[:, :-1]
    return as_address(Image.fromarray((pixels * 255).round().byte().contiguous().numpy()))
