"""The exact silhouette (Rousseeuw, 1987), in O(N·K) memory."""

from typing import Any

import numpy as np
import torch
from torch import Tensor

from .arrays import as_matrix, as_tensor, is_device_array, like, on_host, require_finite
from .backends import entry_point, select_backend
from .backends.reference import Backend, WholeFits
from .points import PointSets
from .shards import current_shards, refuse_sharding

_MOST_SUMS = 1 << 29  # rows × clusters, which is 2 GB in float32


def batched_silhouettes(backend: Backend, points: PointSets, labels: Tensor, K: int) -> Tensor:
    """Silhouettes ``[S, R, N]`` for int32 labellings ``[S, R, N]`` with values below ``K``.

    Padding rows, rows alone in their cluster and labellings with one cluster score 0.
    """
    if isinstance(backend, WholeFits) and backend.is_accurate_on(points):
        return _one_by_one(backend, points, labels)
    own = labels.long()
    present = points.present[:, None].expand_as(own).to(points.x.dtype)
    counts = current_shards().total(present.new_zeros(*own.shape[:2], K).scatter_add_(2, own, present))
    means = backend.distance_sums(points, labels, K).div_(counts[..., None])
    size = counts.gather(2, own)
    within = means.gather(2, own[:, :, None])[:, :, 0] * size / (size - 1)
    if not counts.all():
        means.masked_fill_((counts == 0)[..., None], torch.inf)
    between = means.scatter_(2, own[:, :, None], torch.inf).amin(2)
    values = ((between - within) / between.maximum(within)).nan_to_num(0, 0, 0)
    return values * present * (size > 1)


def _one_by_one(backend: WholeFits, points: PointSets, labels: Tensor) -> Tensor:
    values = points.x.new_zeros(labels.shape)
    for s, size in enumerate(points.sizes.tolist()):
        for r, labelling in enumerate(labels[s, :, :size]):
            clusters, codes = labelling.unique(return_inverse=True)
            if 1 < len(clusters) < size:
                values[s, r, :size] = backend.silhouettes(points.centred[s, :size], codes.int())
    return values


def _is_ours(X: Any, metric: Any, options: dict[str, Any]) -> bool:
    is_sparse = hasattr(X, "tocsr")
    return metric in ("euclidean", "l2") and not is_sparse and not options.keys() - {"n_jobs"}


def _scikit_learn_samples(X: Any, labels: Any, metric: Any, options: dict[str, Any]) -> Tensor:
    from sklearn.metrics import silhouette_samples

    refuse_sharding("sparse input, another metric or this many clusters")
    return torch.from_numpy(silhouette_samples(on_host(X), on_host(labels), metric=metric, **options))


def _number_clusters(labels: Any, rows: int) -> Tensor:
    """Labels of any type as a tensor with one number for each cluster."""
    values: Any = as_tensor(labels, "labels") if is_device_array(labels) else np.asarray(labels)
    if values.shape not in ((rows,), (rows, 1)):
        raise ValueError(f"Expected one label for each of the {rows} rows of X, got shape {list(values.shape)}.")
    if ((values != values) | (values == np.inf) | (values == -np.inf)).any():
        raise ValueError("labels contains NaN or infinity. Drop those rows, or give them a cluster.")
    if isinstance(values, np.ndarray) and values.dtype.kind != "i":
        refuse_sharding("labels that are not signed integers")
        values = np.unique(values, return_inverse=True)[1]
    return as_tensor(values, "labels").flatten()


def _samples(x: Tensor, labels: Any, sample: Tensor | None = None) -> Tensor:
    """The silhouettes among all rows, or among those of ``sample``."""
    codes = _number_clusters(labels, len(x)).to(x.device)
    backend = select_backend(x.device, x.dtype, single=True)
    whole = PointSets.of([x])
    norms = backend.squared_distances(whole, torch.zeros_like(whole.origin)[None])
    require_finite(current_shards().total(norms.sum()), x, "X")
    if sample is not None:
        x, codes = x[sample], codes[sample]
    # In cluster order, each tile of rows adds to only a few clusters' sums.
    ordered, order = codes.sort(stable=True)
    clusters, ordered = ordered.unique_consecutive(return_inverse=True)
    if (shards := current_shards()).size > 1:
        own, clusters = clusters, shards.gathered(clusters).unique()
        ordered = torch.searchsorted(clusters, own)[ordered]
    N, K = shards.count(len(x)), len(clusters)
    if not 1 < K < N:
        raise ValueError(
            f"Number of labels is {K}. Valid values are 2 to n_samples - 1 (inclusive), and n_samples is {N}."
        )
    if len(x) * K > _MOST_SUMS:
        return _scikit_learn_samples(x, codes, "euclidean", {}).to(x.device)
    points = PointSets.about(x.index_select(0, order), whole.origin)
    values = batched_silhouettes(backend, points, ordered.int()[None, None], K)
    return torch.empty_like(values[0, 0]).index_copy_(0, order, values[0, 0])


@entry_point
def silhouette_samples(X: Any, labels: Any, *, metric: Any = "euclidean", **kwds: Any) -> Any:
    """The silhouette of each row, as ``sklearn.metrics.silhouette_samples`` gives it.

    Args:
        X: Points ``[N, D]``. The result is the same kind of array, on the same device.
        labels: A cluster for each row: 2 to ``N - 1`` distinct values of any type.
        metric: Anything but Euclidean distance, like sparse input, is handed to scikit-learn.
    """
    if not _is_ours(X, metric, kwds):
        return like(_scikit_learn_samples(X, labels, metric, kwds), X)
    return like(_samples(as_matrix(X, "X"), labels), X)


@entry_point
def silhouette_score(
    X: Any,
    labels: Any,
    *,
    metric: Any = "euclidean",
    sample_size: int | None = None,
    random_state: Any = None,
    **kwds: Any,
) -> float:
    """The mean of ``silhouette_samples``, over the same random ``sample_size`` rows as scikit-learn's."""
    if sample_size is not None and (not isinstance(sample_size, int | np.integer) or sample_size < 1):
        raise ValueError(f"sample_size must be None or a positive integer, got {sample_size!r}.")
    if not _is_ours(X, metric, kwds):
        from sklearn.metrics import silhouette_score

        refuse_sharding("sparse input or another metric")
        options = {"metric": metric, "sample_size": sample_size, "random_state": random_state}
        return float(silhouette_score(on_host(X), on_host(labels), **options, **kwds))
    x, sample = as_matrix(X, "X"), None
    if sample_size is not None:
        from sklearn.utils import check_random_state

        refuse_sharding("sample_size")
        sample = torch.from_numpy(check_random_state(random_state).permutation(len(x))[:sample_size])
    values, shards = _samples(x, labels, sample), current_shards()
    return float(shards.total(values.mean() * (len(values) / shards.count(len(values)))))
