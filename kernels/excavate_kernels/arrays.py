"""Hands NumPy, torch and CuPy arrays to torch and back, sharing memory wherever torch can."""

import math
from typing import Any, NoReturn

import numpy as np
import torch
from torch import Tensor

from .backends import working_device


def is_cupy(array: Any) -> bool:
    return type(array).__module__.split(".")[0] == "cupy"


def is_device_array(array: Any) -> bool:
    """Whether this is a kind of array that scikit-learn does not read."""
    return isinstance(array, Tensor) or is_cupy(array)


def as_tensor(array: Any, name: str) -> Tensor:
    """View any array as a tensor that we will only read."""
    if isinstance(array, Tensor):
        return array.detach() if array.requires_grad else array
    if is_cupy(array):
        return torch.from_dlpack(array)
    values = np.asarray(array)
    if values.dtype.kind == "O":
        values = values.astype(np.float64)
    if values.dtype.kind not in "biuf":
        raise ValueError(f"{name} must hold real numbers, got dtype {values.dtype}.")
    if not values.dtype.isnative or min(values.strides, default=0) < 0:
        values = values.astype(values.dtype.newbyteorder("="), order="C")
    if not values.flags.writeable:
        # torch has no read-only tensors and warns about such arrays, so present the memory as writable.
        values = np.asarray(_WritableView(values))
    return torch.from_numpy(values)


class _WritableView:
    def __init__(self, array: np.ndarray) -> None:
        self.base = array
        self.__array_interface__ = array.__array_interface__ | {"data": (array.ctypes.data, False)}


def as_matrix(array: Any, name: str, dtype: torch.dtype | None = None, device: torch.device | None = None) -> Tensor:
    """A contiguous float ``[N, D]`` tensor on ``device``, or else where the work will run.

    Half precision widens to float32 and integers to float64, unless ``dtype`` is given.
    """
    matrix = as_tensor(array, name)
    if matrix.ndim != 2 or 0 in matrix.shape or matrix.is_complex():
        raise ValueError(
            f"Expected {name} as a real 2D array with at least one row and one column, got shape "
            f"{list(matrix.shape)} of {matrix.dtype}. Flatten or pool it to one row per sample."
        )
    home, kind = matrix.device, matrix.dtype
    if dtype is None:
        dtype = widest_float(home) if kind == torch.float64 or not kind.is_floating_point else torch.float32
    device = device or working_device(home)
    return (matrix if (device, dtype) == (home, kind) else matrix.to(device, dtype)).contiguous()


def like(result: Tensor, original: Any) -> Any:
    """Return ``result`` as the same kind of array as ``original``, on the same device."""
    if isinstance(original, Tensor):
        return result if result.is_cpu and original.is_cpu else result.to(original.device)
    if is_cupy(original):
        import cupy

        # CuPy takes only GPU memory through DLPack.
        values = result.numpy(force=True) if result.is_cpu else cupy.from_dlpack(result.detach())
        with original.device:
            return cupy.asarray(values)
    return result.cpu().numpy()


def on_host(array: Any) -> Any:
    """A torch or CuPy array as NumPy, which scikit-learn reads. Anything else is left as it is."""
    return as_tensor(array, "array").cpu().numpy() if is_device_array(array) else array


def widest_float(device: torch.device) -> torch.dtype:
    return torch.float32 if device.type == "mps" else torch.float64


def require_finite(summary: Tensor, values: Tensor, name: str) -> None:
    """Raise if ``summary``, sums over ``values`` that were needed anyway, are not all finite."""
    if not math.isfinite(summary if summary.numel() == 1 else summary.amax()):
        refuse_not_finite(**{name: values})


def refuse_not_finite(**arrays: Tensor) -> NoReturn:
    """Name the value in ``arrays`` that made a result NaN or infinite."""
    for name, values in arrays.items():
        bad = (~values.isfinite()).nonzero()
        if len(bad):
            row, column = bad[0, -2:].tolist()
            raise ValueError(
                f"{name} contains NaN or infinity, first at row {row}, column {column}. Drop or fill those rows."
            )
    raise ValueError(f"{' or '.join(arrays)} has values too large to square in {values.dtype}. Rescale it.")
