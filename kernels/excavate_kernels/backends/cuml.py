"""Whole K-Means fits and silhouettes by cuML, zero-copy through CuPy. All else stays on Triton."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import cupy
import torch
from cuml.cluster import KMeans
from cuml.metrics.cluster import silhouette_samples
from torch import Tensor

from .reference import WholeFits
from .triton import TritonBackend

_SILHOUETTE_CHUNK = 8192  # 256 MB of distances; cuML's default takes 6.4 GB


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

    def fit_centres(
        self, x: Tensor, weights: Tensor | None, start: Tensor, *, max_iter: int, tolerance: float
    ) -> tuple[Tensor, int]:
        with _ordered_with_torch():
            model = KMeans(
                n_clusters=len(start),
                init=_to_cupy(start),
                n_init=1,
                max_iter=max_iter,
                tol=max(tolerance, torch.finfo(x.dtype).tiny),  # cuML refuses 0
                output_type="cupy",
            ).fit(_to_cupy(x), sample_weight=_to_cupy(weights))
        return torch.from_dlpack(model.cluster_centers_), int(model.n_iter_)

    def silhouettes(self, x: Tensor, labels: Tensor) -> Tensor:
        with _ordered_with_torch():
            values = silhouette_samples(
                _to_cupy(x), _to_cupy(labels), metric="euclidean", chunksize=min(len(x), _SILHOUETTE_CHUNK)
            )
        return torch.from_dlpack(values)


def create() -> CumlBackend:
    return CumlBackend()
