"""Scales a backbone's input so that units, offsets and outliers do not matter."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn

_FENCE = 4  # widths of the bulk; for a Gaussian, that is 6 standard deviations from the mean
_SAMPLE = 1024  # values of each feature
_CHUNK_VALUES = 1 << 20


def _bulk(values: Tensor) -> tuple[Tensor, Tensor]:
    """The ends of the shortest interval that holds over half of the distinct values, in each row of ``values``.

    A sentinel such as -999 counts once, so it stays outside however many cells have it.
    """
    ordered = values.sort(1).values
    ranks = torch.cat([torch.zeros_like(ordered[:, :1], dtype=torch.long), ordered.diff(dim=1) > 0], 1).cumsum(1)
    distinct = torch.full_like(ordered, torch.inf).scatter_(1, ranks, ordered)
    count = ranks[:, -1:] + 1
    last = torch.arange(ordered.shape[1], device=ordered.device) + count // 2
    ends = distinct.gather(1, last.clamp(max=ordered.shape[1] - 1))
    start = (ends - distinct).where(last < count, torch.inf).argmin(1, keepdim=True)
    return distinct.gather(1, start)[:, 0], ends.gather(1, start)[:, 0]


class Standardise(nn.Module):
    """Centres and scales each column, or each channel of an image. It takes float32 or float64, and gives float32.

    Between the fences ``low`` and ``high`` it is linear. Beyond them it grows as the logarithm of a logarithm, so
    that far values keep their order, as they do for a tree, but crowd nothing out.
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
        for name in ("low", "high", "width"):  # models of format versions 1 and 2 have no fences
            state.setdefault(prefix + name, getattr(self, name))
        super()._load_from_state_dict(state, prefix, *arguments)

    def adapt(self, x: Tensor) -> None:
        home = self.mean.device
        self.to(x.device)
        over = [0, *range(2, x.ndim)]
        least, most = (extreme.double().view_as(self.mean) for extreme in (x.amin(over), x.amax(over)))
        self._set_fences(x, least, most)
        self.has_outliers = bool(((least < self.low) | (most > self.high)).any())

        count = x.numel() // x.shape[1]
        parts = x.split(max(1, _CHUNK_VALUES // x[0].numel()))
        # About a value of the feature's own, so that one pass loses no digits.
        origin = least.clamp(self.low, self.high)
        mean, squares = torch.zeros(2, *self.mean.shape, dtype=torch.float64, device=x.device)
        for part in parts:
            offsets = (self._tamed(part.double()) if self.has_outliers else part) - origin
            mean += offsets.sum(over).view_as(mean) / count
            squares += offsets.square().sum(over).view_as(mean) / count
        self.mean.copy_(origin + mean)
        # A column that is nearly always the same would otherwise turn its rare values into huge ones.
        span = most.clamp(self.low, self.high) - origin
        self.scale.copy_(
            (squares - mean.square()).clamp(min=0).sqrt().maximum(span / 8).where(most > least, self.width)
        )
        self.to(home)

    def _set_fences(self, x: Tensor, least: Tensor, most: Tensor) -> None:
        values = x[:: max(1, len(x) // _SAMPLE)].transpose(0, 1).flatten(1)
        values = values[:, :: max(1, values.shape[1] // (16 * _SAMPLE)) | 1]
        bulks = [_bulk(part.double()) for part in values.split(max(1, _CHUNK_VALUES // values.shape[1]))]
        start, end = (torch.cat(side).view_as(self.mean) for side in zip(*bulks, strict=True))
        # Where the sample has one value only, the rarer ones set the width. A constant has none of its own.
        start, end = start.where(end > start, least), end.where(end > start, most)
        self.width.copy_((end - start).where(end > start, start.abs().clamp(min=1)))
        self.low.copy_(start - _FENCE * self.width)
        self.high.copy_(end + _FENCE * self.width)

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
