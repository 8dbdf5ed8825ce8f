"""scikit-learn's ``KMeans``, fitted by our kernels."""

import threading
import warnings
from typing import Any

import numpy as np
import torch
from scipy.sparse import issparse
from sklearn import cluster
from sklearn.exceptions import ConvergenceWarning
from sklearn.utils import check_random_state
from sklearn.utils.validation import _check_sample_weight, check_is_fitted, validate_data
from torch import Tensor

from .arrays import as_matrix, as_tensor, is_device_array, like, on_host, require_finite, widest_float
from .backends import entry_point, select_backend
from .backends.reference import Backend
from .kmeans import fit_kmeans, measure_spread, plus_plus_seeds
from .points import PointSets, exact_origin
from .shards import current_shards, refuse_sharding

_SCALARS = (int, float, str, bool, type(None))
_restarts_for: dict[tuple[Any, ...] | None, int] = {}  # parameters that have passed the checks
_generators = threading.local()


class KMeans(cluster.KMeans):
    """K-Means with the parameters, attributes and random seeding of ``sklearn.cluster.KMeans``.

    It also takes torch and CuPy arrays, and then answers with the same kind on the same device. All
    restarts run as one batch. Sparse input, a callable ``init`` and ``verbose`` go to scikit-learn.
    """

    init: Any
    cluster_centers_: Any
    labels_: Any

    @entry_point
    def fit(self, X: Any, y: Any = None, sample_weight: Any = None) -> "KMeans":
        if issparse(X) or callable(self.init) or self.verbose:
            refuse_sharding("sparse input, a callable init or verbose")
            self._fit_in_scikit_learn(X, sample_weight)
            return self
        x = self._read(X, reset=True)
        shards = current_shards()
        self._check_parameters(shards.count(len(x)))
        points = PointSets.of([x], _read_weights(sample_weight, x))
        backend = select_backend(x.device, x.dtype, single=True)
        spread = measure_spread(backend, points)
        starts = self._starts(backend, points.for_seeding())
        k = torch.full(starts.shape[:2], self.n_clusters, dtype=torch.int32, device=x.device)
        fits = fit_kmeans(
            backend,
            points,
            starts,
            k,
            restarts=self._n_init,
            max_iter=self.max_iter,
            tolerance=spread.variance * (self.tol / x.shape[1]),
            fresh_sums=spread.has_far_rows,
        )

        self.cluster_centers_ = like(fits.centres[0, 0], X)
        self.labels_ = like(fits.labels[0, 0], X)
        self.inertia_ = float(fits.inertia)
        self.n_iter_ = int(fits.iterations)
        self._n_features_out = self.n_clusters
        self._n_threads = torch.get_num_threads()  # scikit-learn's methods read this for sparse input
        found = int(shards.total(fits.labels.flatten().bincount(minlength=self.n_clusters)).count_nonzero())
        if found < self.n_clusters:
            warnings.warn(
                f"Number of distinct clusters ({found}) found smaller than n_clusters ({self.n_clusters}). "
                "Possibly due to duplicate points in X.",
                ConvergenceWarning,
                stacklevel=3,
            )
        return self

    @entry_point
    def predict(self, X: Any) -> Any:
        """The nearest centre of each row."""
        return super().predict(X) if issparse(X) else like(self._nearest(X)[0], X)

    @entry_point
    def score(self, X: Any, y: Any = None, sample_weight: Any = None) -> float:
        """Minus the inertia of ``X``."""
        if issparse(X):
            return float(super().score(X, y, sample_weight=sample_weight))
        distances = self._nearest(X)[1]
        weights = _read_weights(sample_weight, distances)
        return -float(current_shards().total((distances if weights is None else distances * weights[0]).sum()))

    @entry_point
    def transform(self, X: Any) -> Any:
        """The distance from each row to each centre."""
        if issparse(X):
            return super().transform(X)
        check_is_fitted(self)
        return like(self._distances(self._read(X, reset=False)), X)

    def _transform(self, X: Any) -> Any:
        """What scikit-learn's ``transform`` and ``fit_transform`` call, once they have checked ``X``."""
        return super()._transform(X) if issparse(X) else like(self._distances(as_matrix(X, "X")), X)

    def fit_transform(self, X: Any, y: Any = None, sample_weight: Any = None) -> Any:
        return self.fit(X, sample_weight=sample_weight).transform(X)

    def _fit_in_scikit_learn(self, X: Any, sample_weight: Any) -> None:
        """It reads arrays on the host only, so they go there, and its results come back."""
        init = self.init
        self.init = (lambda *args, **kwargs: on_host(init(*args, **kwargs))) if callable(init) else on_host(init)
        try:
            super().fit(on_host(X), sample_weight=on_host(sample_weight))
        finally:
            self.init = init
        if is_device_array(X):
            self.cluster_centers_ = like(torch.from_numpy(self.cluster_centers_), X)
            self.labels_ = like(torch.from_numpy(self.labels_), X)

    # scikit-learn's own checks take longer than a small fit, so the plain cases pass them by.

    def _check_parameters(self, rows: int) -> None:
        values = {name: getattr(self, name) for name in self._parameter_constraints}
        if type(self.random_state) is int and 0 <= self.random_state < 1 << 32:
            values["random_state"] = None
        plain = self.algorithm == "lloyd" and all(type(value) in _SCALARS for value in values.values())
        key = (*values.values(), *map(type, values.values())) if plain else None
        if key in _restarts_for and rows >= self.n_clusters:
            self._n_init, self._algorithm = _restarts_for[key], self.algorithm
            return
        self._validate_params()
        self._check_params_vs_input(np.zeros((min(rows, self.n_clusters), 1)))  # also settles n_init="auto"
        if key and len(_restarts_for) < 4096:
            _restarts_for[key] = self._n_init

    def _read(self, X: Any, *, reset: bool) -> Tensor:
        plain = type(X) is np.ndarray and X.ndim == 2 and X.size > 0 and X.dtype in (np.float32, np.float64)
        if not plain and not is_device_array(X):
            dtypes = [np.float64, np.float32]
            return as_matrix(validate_data(self, X, reset=reset, dtype=dtypes, ensure_all_finite=False), "X")
        x = as_matrix(X, "X")
        if hasattr(self, "feature_names_in_") or not (reset or x.shape[1] == getattr(self, "n_features_in_", None)):
            validate_data(self, np.broadcast_to(np.float32(0), x.shape), reset=reset, skip_check_array=True)
        elif reset:
            self.n_features_in_ = x.shape[1]
        return x

    def _random_state(self) -> np.random.RandomState:
        if type(self.random_state) is not int:
            return check_random_state(self.random_state)
        # Reseeding a generator is ten times quicker than making one.
        if not hasattr(_generators, "own"):
            _generators.own = np.random.RandomState()
        _generators.own.seed(self.random_state)
        return _generators.own

    def _starts(self, backend: Backend, points: PointSets) -> Tensor:
        x = points.x[0]
        random = self._random_state()
        if not isinstance(self.init, str):
            centres = as_matrix(self.init, "init", x.dtype, x.device)
            self._validate_center_shape(x, centres)
            require_finite(centres.sum(), centres, "init")
            return (centres - points.origin)[None, None]
        if self.init == "k-means++":
            return plus_plus_seeds(backend, points, self.n_clusters, self._n_init, random)
        weights = points.row_weights[0].cpu().numpy()
        chances = weights / weights.sum()
        rows = [random.choice(len(x), self.n_clusters, replace=False, p=chances) for _ in range(self._n_init)]
        return points.take(torch.from_numpy(np.stack(rows)).to(x.device)[None])

    def _against_centres(self, x: Tensor) -> tuple[PointSets, Tensor]:
        centres = as_matrix(self.cluster_centers_, "cluster_centers_", x.dtype, x.device).unsqueeze(0)
        # A row that this origin rounds is far from all centres, so its distances lose nothing.
        origin = exact_origin(centres)
        return PointSets.about(x, origin), centres - origin

    def _distances(self, x: Tensor) -> Tensor:
        if as_tensor(self.cluster_centers_, "cluster_centers_").dtype == torch.float64:
            x = x.to(widest_float(x.device))  # as in scikit-learn, the wider of the two types
        points, centres = self._against_centres(x)
        distances = select_backend(centres.device, centres.dtype).squared_distances(points, centres)[0]
        require_finite(distances.amax(), points.x, "X")
        return distances.sqrt_().T.contiguous()

    def _nearest(self, X: Any) -> tuple[Tensor, Tensor]:
        check_is_fitted(self)
        points, centres = self._against_centres(self._read(X, reset=False))
        k = torch.full((1, 1), centres.shape[1], dtype=torch.int32, device=centres.device)
        labels, distances = select_backend(centres.device, centres.dtype).nearest(points, centres[None], k)
        require_finite(distances.amax(), points.x, "X")
        return labels[0, 0], distances[0, 0]


def _read_weights(sample_weight: Any, rows: Tensor) -> Tensor | None:
    if sample_weight is None:
        return None
    weights = _check_sample_weight(on_host(sample_weight), np.empty((len(rows), 0)), ensure_non_negative=True)
    if not weights.any():
        raise ValueError("Sample weights must contain at least one non-zero number.")
    return as_tensor(weights, "sample_weight").to(rows.device, rows.dtype).contiguous()[None]
