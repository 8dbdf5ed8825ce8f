"""Whole K-Means fits and silhouettes by cuML, handed over through CuPy. All else stays on Triton."""

import math
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import cupy
import torch
from cuml.cluster import KMeans
from cuml.metrics.cluster import silhouette_samples
from torch import Tensor

from ..points import PointSets, evenly_spaced
from .reference import WholeFits
from .triton import TritonBackend

_SILHOUETTE_CHUNK = 8192  # 256 MB of distances; cuML's default takes 6.4 GB
_FLOAT32 = torch.finfo(torch.float32)
_SAMPLED_ROWS = 256
# The largest squared norm over the squared gap between neighbours. Up to here, products keep two digits of the gap.
_WIDEST_RANGE = 1 << 16


@contextmanager
def _ordered_with_torch() -> Iterator[None]:
    # cuML works on a stream of its own and may return before it has finished.
    torch.cuda.synchronize()
    yield
    torch.cuda.synchronize()


def _to_cupy(values: Tensor | None) -> Any:
    return None if values is None else cupy.from_dlpack(values.contiguous())


class CumlBackend(TritonBackend, WholeFits):
    name = "cuml"

    def is_accurate_on(self, points: PointSets) -> bool:
        # cuML takes distances from products, adds up clusters in float32, and checks neither.
        for rows, size in zip(points.centred, points.sizes.tolist(), strict=True):
            sample = evenly_spaced(rows[:size], _SAMPLED_ROWS)
            gaps = torch.cdist(sample, sample, compute_mode="donot_use_mm_for_euclid_dist")
            usual_gap = gaps.where(gaps > 0, torch.inf).amin(1).median()
            if rows[:size].norm(dim=1).amax().square() > _WIDEST_RANGE * usual_gap.square():
                return False
        return True

    def fit_centres(
        self, x: Tensor, weights: Tensor | None, start: Tensor, *, max_iter: int, tolerance: float
    ) -> tuple[Tensor, int]:
        # cuML reads its one tolerance twice: as the centres' squared shift, and as the share by which the cost must
        # fall. So shrink the data until the first is too small to matter as the second. A power of two rounds nothing.
        scale = 2.0 ** -math.ceil(math.log(max(tolerance / _FLOAT32.eps, 1), 4))
        x = x * scale
        start = start * scale
        with _ordered_with_torch():
            model = KMeans(
                n_clusters=len(start),
                init=_to_cupy(start),
                n_init=1,
                max_iter=max_iter,
                tol=max(tolerance * scale**2, _FLOAT32.tiny),  # cuML refuses 0
                output_type="cupy",
            ).fit(_to_cupy(x), sample_weight=_to_cupy(weights))
        return torch.from_dlpack(model.cluster_centers_) / scale, int(model.n_iter_)

    def silhouettes(self, x: Tensor, labels: Tensor) -> Tensor:
        with _ordered_with_torch():
            values = silhouette_samples(
                _to_cupy(x), _to_cupy(labels), metric="euclidean", chunksize=min(len(x), _SILHOUETTE_CHUNK)
            )
        return torch.from_dlpack(values)


def create() -> CumlBackend:
    return CumlBackend()
