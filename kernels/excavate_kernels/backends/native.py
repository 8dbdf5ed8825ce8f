"""The primitives on the CPU, in C++ (``kernels/csrc``). See ``reference.py`` for what each means."""

import importlib
from typing import Any

import numpy as np
import torch
from torch import Tensor, from_numpy, get_num_threads

from ..points import PointSets
from .reference import Backend


def _extension(instruction_set: str) -> Any:
    return importlib.import_module(f"excavate_kernels._native_{instruction_set}")


def instruction_sets() -> list[str]:
    """The builds that this CPU can run, best first; none if the extension was not built."""
    try:
        return list(_extension("portable").instruction_sets())
    except ModuleNotFoundError:
        return []


class NativeBackend(Backend):
    # Outputs come from NumPy, which gets zeroed memory lazily and in huge pages.
    name = "native"

    def __init__(self, extension: Any) -> None:
        self.extension = extension

    def nearest(self, points: PointSets, centres: Tensor, k: Tensor) -> tuple[Tensor, Tensor]:
        arrays = points.host_arrays
        shape = (*k.shape, points.x.shape[1])
        labels, distances = np.zeros(shape, np.int32), np.zeros(shape, arrays[0].dtype)
        self.extension.nearest(get_num_threads(), arrays, centres.numpy(), k.numpy(), labels, distances)
        return from_numpy(labels), from_numpy(distances)

    def lloyd_step(
        self, points: PointSets, centres: Tensor, k: Tensor, labels: Tensor, sums: Tensor
    ) -> tuple[Tensor, Tensor]:
        arrays = points.host_arrays
        shifts, emptied = np.empty(k.shape, arrays[0].dtype), np.empty(k.shape, np.bool_)
        self.extension.lloyd_step(
            get_num_threads(), arrays, centres.numpy(), k.numpy(), labels.numpy(), sums.numpy(), shifts, emptied
        )
        return from_numpy(shifts), from_numpy(emptied)

    def squared_distances(self, points: PointSets, centres: Tensor) -> Tensor:
        arrays = points.host_arrays
        out = np.zeros((*centres.shape[:2], points.x.shape[1]), arrays[0].dtype)
        self.extension.squared_distances(get_num_threads(), arrays, centres.numpy(), out)
        return from_numpy(out)

    def add_seed_and_draw(self, points: PointSets, seeds: Tensor, closest: Tensor, uniforms: Tensor) -> Tensor:
        drawn = np.empty(uniforms.shape, np.int64)
        self.extension.add_seed_and_draw(
            get_num_threads(), points.host_arrays, seeds.numpy(), closest.numpy(), uniforms.numpy(), drawn
        )
        return from_numpy(drawn)

    def seed_potentials(self, points: PointSets, rows: Tensor, closest: Tensor) -> Tensor:
        potentials = np.empty(rows.shape)
        self.extension.seed_potentials(get_num_threads(), points.host_arrays, rows.numpy(), closest.numpy(), potentials)
        return from_numpy(potentials)

    def distance_sums(self, points: PointSets, labels: Tensor, K: int) -> Tensor:
        S, R, N = labels.shape
        block = self.extension.BLOCK
        # An odd number of blocks per row keeps the clusters' rows out of each other's cache sets.
        sums = np.zeros((S, R, K, (-(-N // block) | 1) * block), points.host_arrays[0].dtype)
        self.extension.distance_sums(get_num_threads(), points.host_arrays, labels.numpy(), sums)
        return from_numpy(sums)[..., :N]

    def stable_order(self, values: Tensor, top: int) -> Tensor:
        order = np.empty((len(values), top), np.int64)
        self.extension.stable_order(get_num_threads(), values.numpy(), order)
        return from_numpy(order)

    def pack_labels(self, labels: Tensor) -> tuple[Tensor, bool]:
        N, C = labels.shape
        words = self.extension.CHUNK
        packed = np.empty((-(-N // (32 * words)), 2 * C, words), np.uint32)
        invalid = self.extension.pack_labels(get_num_threads(), labels.numpy(), packed)
        return from_numpy(packed), invalid

    def count_pairs(self, a: Tensor, b: Tensor, N: int) -> Tensor:
        counts = torch.zeros(a.shape[1], b.shape[1], dtype=torch.int64)
        self.extension.count_pairs(get_num_threads(), a.numpy(), b.numpy(), N, counts.numpy())
        return counts


def create(instruction_set: str | None = None) -> NativeBackend:
    return NativeBackend(_extension(instruction_set or instruction_sets()[0]))
