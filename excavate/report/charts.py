"""The numbers behind the report's charts, which the templates draw as SVG."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

_CURVE_BOX = (46, 10, 340, 160)  # left, top, right, bottom


def map_points(vectors: Tensor) -> list[tuple[int, int]]:
    """t-SNE of the rows, scaled into a square from 4 to 196."""
    from sklearn.manifold import TSNE

    rows = vectors.double().numpy()
    if not np.ptp(rows, axis=0).any():
        return [(100, 100)] * len(rows)
    start = np.pad(rows, ((0, 0), (0, 2)))[:, :2]  # the view's first directions are its widest
    start = 1e-4 * (start / start.std() + np.random.default_rng(0).normal(size=start.shape) / 100)
    xy = TSNE(perplexity=min(25, len(rows) / 4), max_iter=350, init=start, angle=0.8).fit_transform(rows)
    xy = 100 + 192 * (xy - (xy.max(0) + xy.min(0)) / 2) / np.ptp(xy, axis=0).max()
    return [(round(x), round(y)) for x, y in xy.tolist()]


def dots(points: list[tuple[int, int]], chosen: Tensor) -> str:
    """A path of zero-length strokes, which round caps turn into dots."""
    return "".join(f"M{x} {y}h0" for (x, y), wanted in zip(points, chosen.tolist(), strict=True) if wanted)


def bars(names: list[Any], values: Tensor, most: int) -> list[dict[str, Any]]:
    """The ``most`` largest in size, from highest to lowest. A width of 50 is half of the track."""
    largest = values.abs().argsort(descending=True, stable=True)[:most]
    kept = largest[values[largest].argsort(descending=True, stable=True)].tolist()
    full = max(float(values.abs().max()), 1.0)  # so that small effects look small
    return [{"name": names[i], "value": float(values[i]), "width": 50 * abs(float(values[i])) / full} for i in kept]


def laid_out(lines: dict[str, Sequence[Sequence[float]]]) -> dict[str, Any]:
    """Lines of ``(count, share)`` or ``(count, share, spread)``, in the coordinates of the drawing."""
    left, top, right, bottom = _CURVE_BOX
    points = {name: [(*point, 0.0)[:3] for point in line] for name, line in lines.items()}
    counts, shares, spreads = torch.tensor([point for line in points.values() for point in line]).T
    most = max(int(counts.max()), 1)
    low, high = (
        int(100 * (shares - spreads).min().clamp(min=0)),
        int((100 * (shares + spreads).max().clamp(max=1)).ceil()),
    )
    low, high = (low, high) if high > low else (low - 1, high) if low else (0, 1)

    def x(count: float) -> float:
        return round(left + (right - left) * count / most, 1)

    def y(percent: float) -> float:
        return round(bottom - (bottom - top) * (min(max(percent, low), high) - low) / (high - low), 1)

    def placed(count: float, share: float, spread: float) -> dict[str, float]:
        heights = {"y": share, "top": share + spread, "bottom": share - spread}
        return {"x": x(count), "count": count, "share": share} | {key: y(100 * at) for key, at in heights.items()}

    return {
        "lines": {name: [placed(*point) for point in line] for name, line in points.items()},
        "across": [(x(count), count) for count in range(0, most + 1, -(-most // 8))],
        "up": [(y(percent), percent) for percent in range(low, high + 1, -(-(high - low) // 4))],
    }
