"""Where a layer's positions lie in the image."""

import math

import torch
from torch import Tensor
from torch.nn import functional

from excavate_cem.capture import Capture
from excavate_cem.feeding import Call
from excavate_cem.readings import Reading

from ..errors import InputError

_LOCAL = 1.15  # how much more a changed quarter of the image must move its own tokens than any other quarter's


def _refusal(reading: Reading, reason: str) -> InputError:
    return InputError(
        f"The fast mode needs a feature map or patch tokens, but layer {reading.name!r} gives shape {reading.shape} "
        f"for each image, and {reason}. Choose another layer, or mode='segments'."
    )


def as_grid(reading: Reading, image_size: torch.Size) -> Tensor:
    """``[N, rows, columns, D]``, without class and register tokens."""
    if len(reading.parts) > 1 or reading.parts[0].is_folded:
        raise _refusal(reading, "that is not one map")
    (x,), (height, width) = reading.features_last(), image_size
    if x.ndim == 3:
        before, after = reading.parts[0].special
        x = x[:, before : x.shape[1] - after]
        count = x.shape[1]
        ideal = math.sqrt(count * height / width)
        rows = min((n for n in range(1, count + 1) if count % n == 0), key=lambda n: abs(n - ideal))
        if abs(rows - ideal) >= 1:
            raise _refusal(reading, f"{count} tokens do not tile the image")
        x = x.unflatten(1, (rows, -1))
    if x.ndim != 4 or x.shape[1] > height or x.shape[2] > width:
        raise _refusal(reading, "those are no places in it")
    return x


def cell_numbers(grid: torch.Size, image_size: torch.Size) -> Tensor:
    """``[H, W]``: the position of the grid that each pixel lies in."""
    numbers = torch.arange(grid.numel()).view(1, 1, *grid)
    return functional.interpolate(numbers.float(), image_size, mode="nearest-exact")[0, 0].int()


def require_reading_order(capture: Capture, images: Tensor) -> None:
    """Check that tokens run row by row, as ``as_grid`` takes them. Some models keep them window by window."""
    height, width = images.shape[2:]
    changed = images.clone()
    corner = changed[:, :, : height // 2, width // 2 :]
    corner.copy_(images.amin() + (images.amax() - images.amin()) * torch.rand(corner.shape).to(images))
    before, after = (capture.read(Call((each,)))[0][capture.names[0]] for each in (images, changed))
    moved = (as_grid(after, images.shape[2:]) - as_grid(before, images.shape[2:])).norm(dim=3)
    if len(before.shape) > 2 or min(moved.shape[1:]) < 2:
        return
    # Medians, since a few tokens of a trained transformer are far larger than the rest.
    quarters = [half.median() for side in moved.tensor_split(2, 1) for half in side.tensor_split(2, 2)]
    top_right = quarters.pop(1)
    if top_right <= _LOCAL * max(quarters):
        raise _refusal(before, "its tokens do not follow the image row by row")
