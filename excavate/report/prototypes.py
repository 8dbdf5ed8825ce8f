"""Shows a concept's prototypes: as pictures, or as the columns in which they stand out."""

import base64
import io
from dataclasses import dataclass

import torch
from PIL import Image
from torch import Tensor
from torch.nn import functional

_LONGEST_SIDE = 192
_MOST_CHANNELS = 4
_COLUMNS = 6


def as_pictures(images: Tensor) -> list[str]:
    """PNG data addresses for images ``[M, channels, H, W]``. Three channels are colour; others lie side by side."""
    low, high = images.float().aminmax()
    scaled = (images - low) / (high - low).clamp(min=1e-12)
    if images.shape[1] == 3:
        pixels = scaled.permute(0, 2, 3, 1)
    else:
        pixels = torch.cat(functional.pad(scaled[:, :_MOST_CHANNELS], (0, 1), value=0.5).unbind(1), 2)[..., :-1]
    addresses = []
    for each in (pixels * 255).round().byte().contiguous().numpy():
        picture, file = Image.fromarray(each), io.BytesIO()
        picture.thumbnail((_LONGEST_SIDE, _LONGEST_SIDE))
        picture.save(file, "PNG")
        addresses.append("data:image/png;base64," + base64.b64encode(file.getvalue()).decode())
    return addresses


@dataclass(frozen=True)
class Table:
    columns: list[int]
    means: list[float]  # over all training rows
    rows: list[list[float]]


def as_table(rows: Tensor, means: Tensor, spreads: Tensor) -> Table:
    """The columns in which the prototypes are farthest from the average row."""
    rows, means, spreads = rows.flatten(1).float(), means.flatten(), spreads.flatten()
    distance = ((rows.mean(0) - means).abs() / spreads).nan_to_num(0, 0)
    columns = distance.argsort(descending=True, stable=True)[:_COLUMNS]
    return Table(columns.tolist(), means[columns].tolist(), rows[:, columns].tolist())
