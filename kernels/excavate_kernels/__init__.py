"""K-Means, silhouette, distance ranking and label agreement for NumPy, torch and CuPy arrays."""

from typing import TYPE_CHECKING, Any

from .agreement import agreement_matrix
from .backends import BackendError, backend_status, forced_backend, select_backend, use_backend, working_device
from .ranking import rank_by_distance
from .shards import sharded_rows
from .silhouette import silhouette_samples, silhouette_score
from .sweep import Sweep, kmeans_sweep

if TYPE_CHECKING:
    from .estimator import KMeans

__all__ = [
    "BackendError",
    "KMeans",
    "Sweep",
    "agreement_matrix",
    "backend_status",
    "forced_backend",
    "kmeans_sweep",
    "rank_by_distance",
    "select_backend",
    "sharded_rows",
    "silhouette_samples",
    "silhouette_score",
    "use_backend",
    "working_device",
]


def __getattr__(name: str) -> Any:
    # The estimator imports scikit-learn, which takes a second.
    if name == "KMeans":
        from .estimator import KMeans

        return KMeans
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
