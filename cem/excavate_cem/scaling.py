"""Scales a backbone's input so that units, offsets and outliers do not matter."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn

_FENCE = 4  # an outlier is this many widths outside the bulk: for a Gaussian, 6 standard deviations out
_LITTLE_ROOM = 0.15
_SAMPLE = 1024  # values of each feature
_CHUNK_VALUES = 1 << 20


def _bulk(values: Tensor) -> Tensor:
    """For each row: the ends of the shortest interval with over half of its distinct values, and how many are outliers.

    A sentinel such as -999 counts once, so it stays outside however many cells have it.
    """
    ordered = values.sort(1).values
    ranks = torch.cat([torch.zeros_like(ordered[:, :1], dtype=torch.long), ordered.diff(dim=1) > 0], 1).cumsum(1)
    distinct = torch.full_like(ordered, torch.inf).scatter_(1, ranks, ordered)
    count = ranks[:, -1:] + 1
    last = torch.arange(ordered.shape[1], device=ordered.device) + count // 2
    ends = distinct.gather(1, last.clamp(max=ordered.shape[1] - 1))
    shortest = (ends - distinct).where(last < count, torch.inf).argmin(1, keepdim=True)
    start, end = distinct.gather(1, shortest), ends.gather(1, shortest)
    reach = _FENCE * (end - start)
    outliers = count - ((distinct >= start - reach) & (distinct <= end + reach)).sum(1, keepdim=True)
    return torch.cat([start, end, outliers], 1).T


def _bulks(x: Tensor) -> Tensor:
    """``[3, features]``: each feature's ``_bulk``, on a sample."""
    values = x[:: max(1, len(x) // _SAMPLE)].transpose(0, 1).flatten(1)
    values = values[:, :: max(1, values.shape[1] // (16 * _SAMPLE)) | 1]  # of an image's pixels; odd, to meet all
    return torch.cat([_bulk(part.double()) for part in values.split(max(1, _CHUNK_VALUES // values.shape[1]))], 1)


class Standardise(nn.Module):
    """Centres and scales each column, or each channel of an image. It takes float32 or float64, and gives float32.

    From ``low`` to ``high``, the range of the training values other than outliers, it is linear. Beyond, it grows as
    the logarithm of a logarithm, so that far values keep their order, as they do for a tree, but crowd nothing out.
    """

    mean: Tensor
    scale: Tensor
    low: Tensor
    high: Tensor
    width: Tensor

    def __init__(self, shape: Sequence[int]) -> None:
        super().__init__()
        broadcast = (shape[0],) + (1,) * (len(shape) - 1)
        for name, value in {"mean": 0, "scale": 1, "low": -torch.inf, "high": torch.inf, "width": 1}.items():
            self.register_buffer(name, torch.full(broadcast, value, dtype=torch.float64))
        self.has_outliers = True  # among the training rows

    def _load_from_state_dict(self, state: dict[str, Tensor], prefix: str, *arguments: Any) -> None:
        for name in ("low", "high", "width"):  # models of format versions 1 and 2 are linear throughout
            state.setdefault(prefix + name, getattr(self, name))
        super()._load_from_state_dict(state, prefix, *arguments)

    def adapt(self, x: Tensor) -> None:
        home = self.mean.device
        self.to(x.device)
        over, parts = [0, *range(2, x.ndim)], x.split(max(1, _CHUNK_VALUES // x[0].numel()))
        least, most = (extreme.double().view_as(self.mean) for extreme in (x.amin(over), x.amax(over)))
        start, end, outliers = _bulks(x).view(3, *self.mean.shape)
        # Where the sample has one value only, the rarer ones set the width. A constant has none of its own.
        start, end = start.where(end > start, least), end.where(end > start, most)
        width = (end - start).where(end > start, start.abs().clamp(min=1))

        low, high = start - _FENCE * width, end + _FENCE * width
        self.has_outliers = bool(((least < low) | (most > high)).any())
        if self.has_outliers:
            least = torch.stack([part.where(part >= low, start).amin(over) for part in parts]).amin(0).view_as(low)
            most = torch.stack([part.where(part <= high, end).amax(over) for part in parts]).amax(0).view_as(low)
        self.low.copy_(least)
        self.high.copy_(most)
        # A long tail needs room to keep its values apart. One sentinel, or a new row's outlier, does not.
        self.width.copy_(width.where(outliers > 1, width * _LITTLE_ROOM))

        count = x.numel() // x.shape[1]
        mean, squares = torch.zeros(2, *self.mean.shape, dtype=torch.float64, device=x.device)
        for part in parts:  # about a value of the feature's own, so that one pass loses no digits
            offsets = (self._tamed(part.double()) if self.has_outliers else part) - least
            mean += offsets.sum(over).view_as(mean) / count
            squares += offsets.square().sum(over).view_as(mean) / count
        self.mean.copy_(least + mean)
        # A column that is nearly always the same would otherwise turn its rare values into huge ones.
        scale = (squares - mean.square()).clamp(min=0).sqrt().maximum((most - least) / 8)
        self.scale.copy_(scale.where(most > least, width))
        self.to(home)

    def _tamed(self, x: Tensor) -> Tensor:
        low, high, width = (each.to(x.dtype) for each in (self.low, self.high, self.width))
        inside = x.clamp(low, high)
        beyond = ((x - inside) / width).clamp(-1e30, 1e30)
        return inside + width * beyond.abs().log1p().log1p().copysign(beyond)

    def forward(self, x: Tensor) -> Tensor:
        x = x if x.dtype == torch.float64 else x.float()
        if self.has_outliers or not self.training:
            x = self._tamed(x)
        return ((x - self.mean.to(x.dtype)) / self.scale.to(x.dtype)).float()
