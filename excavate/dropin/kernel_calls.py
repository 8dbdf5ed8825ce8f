"""Answers one of scikit-learn's calls with our kernels, in scikit-learn's types."""

from collections.abc import Callable
from typing import Any

import numpy as np
import sklearn
import torch
from sklearn import cluster

import excavate_kernels
from excavate_kernels import KMeans, backend_status, forced_backend, select_backend, use_backend, working_device
from excavate_kernels.backends import is_forked
from excavate_kernels.gpus import gpu_or_notice, notice


def _is_float32(rows: Any) -> bool:
    dtypes = rows.dtypes if hasattr(rows, "columns") else [getattr(rows, "dtype", None)]
    return all(str(dtype).lower().endswith("float32") for dtype in dtypes)


def _gpu_backend(rows: Any) -> str | None:
    # Our GPU kernels are float32 only, and CUDA cannot be used in a forked child.
    if forced_backend() or not _is_float32(rows) or is_forked() or not gpu_or_notice(0):
        return None
    status = backend_status()
    for name in ("cuml", "triton"):
        if status[name].available:
            return name
    notice(f"Using the CPU, because the triton back end is not available: {status['triton'].reason}")
    return None


def _as_scikit_learn_reads(value: Any) -> Any:
    """scikit-learn answers a tensor with NumPy arrays, where our own interface would answer in kind."""
    as_numpy = isinstance(value, torch.Tensor) and not sklearn.get_config()["array_api_dispatch"]
    return np.asarray(value) if as_numpy else value


def _call_method(method: str, hand_back: Callable[..., Any], model: Any, *args: Any, **kwargs: Any) -> Any:
    if type(model)._init_centroids is not cluster.KMeans._init_centroids:  # a subclass with its own seeding
        return hand_back(model, *args, **kwargs)
    twin = KMeans.__new__(KMeans)
    twin.__dict__ = model.__dict__
    result = getattr(twin, method)(*args, **kwargs)
    return model if result is twin else result


def call(name: str, hand_back: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> tuple[Any, str]:
    """The result of function or method ``name``, and the kind of device that our kernels use."""
    owner, _, function = name.rpartition(".")
    given = args[1:] if owner else args
    with use_backend(_gpu_backend(given[0] if given else kwargs.get("X"))):
        device = working_device(torch.device("cpu"))
        if select_backend(device).name == "torch" and not forced_backend():  # no faster than scikit-learn
            return hand_back(*args, **kwargs), device.type
        args = tuple(map(_as_scikit_learn_reads, args))
        kwargs = {key: _as_scikit_learn_reads(value) for key, value in kwargs.items()}
        if owner:
            return _call_method(function, hand_back, *args, **kwargs), device.type
        return getattr(excavate_kernels, function)(*args, **kwargs), device.type
