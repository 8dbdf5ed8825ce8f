"""The primitives on the CPU, in C++ (``kernels/csrc``). See ``reference.py`` for what each means."""

import importlib
from typing import Any

import numpy as np
import torch
from torch import Tensor, from_numpy, get_num_threads

from ..points import PointSets
from .reference import Backend

_MOST_PAIRS = 1 << 26  # in a table of distances between rows: 256 MB in float32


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

    def _whole_blocks(self, rows: int) -> int:
        return rows + -rows % int(self.extension.BLOCK)

    def lloyd_memory(self, points: PointSets, centres: Tensor) -> tuple[np.ndarray, np.ndarray]:
        (S, R, K, _), x = centres.shape, points.host_arrays[0]
        return np.empty((S, R, 2, self._whole_blocks(x.shape[1])), x.dtype), np.full((S, R, K + 1), np.inf, x.dtype)

    def lloyd_step(
        self, points: PointSets, centres: Tensor, k: Tensor, labels: Tensor, sums: Tensor, memory: Any
    ) -> tuple[Tensor, Tensor]:
        arrays, in_use = points.host_arrays, k.numpy()
        shifts, emptied = np.empty(in_use.shape, arrays[0].dtype), np.empty(in_use.shape, np.bool_)
        self.extension.lloyd_step(
            get_num_threads(), arrays, centres.numpy(), in_use, labels.numpy(), sums.numpy(), *memory, shifts, emptied
        )
        return from_numpy(shifts), from_numpy(emptied)

    def squared_distances(self, points: PointSets, centres: Tensor) -> Tensor:
        arrays = points.host_arrays
        out = np.zeros((*centres.shape[:2], points.x.shape[1]), arrays[0].dtype)
        self.extension.squared_distances(get_num_threads(), arrays, centres.numpy(), out)
        return from_numpy(out)

    def seeding_memory(self, points: PointSets, restarts: int, candidates: int) -> tuple[np.ndarray, np.ndarray]:
        x, sizes = points.host_arrays[:2]
        S, N, D = x.shape
        closest = np.zeros((S, restarts, self._whole_blocks(N)), x.dtype)
        for rows, size in zip(closest, sizes, strict=True):
            rows[:, :size] = np.inf
        # Where candidates outnumber rows, the same distances would be computed again and again.
        repeats = restarts * candidates * D > N * (D + 24) and S * N * N <= _MOST_PAIRS
        table = np.empty((S, N * repeats, closest.shape[2]), x.dtype)
        if repeats:
            self.extension.pairwise_distances(get_num_threads(), points.host_arrays, table)
        return closest, table

    def seed_step(self, points: PointSets, candidates: Tensor, uniforms: Tensor, memory: Any) -> tuple[Tensor, Tensor]:
        chances = uniforms.numpy()
        seeds, drawn = np.empty(chances.shape[:2], np.int64), np.empty(chances.shape, np.int64)
        self.extension.seed_step(
            get_num_threads(), points.host_arrays, candidates.numpy(), chances, *memory, seeds, drawn
        )
        return from_numpy(seeds), from_numpy(drawn)

    def distance_sums(self, points: PointSets, labels: Tensor, K: int) -> Tensor:
        S, R, N = labels.shape
        # An odd number of blocks per row keeps the clusters' rows out of each other's cache sets.
        sums = np.zeros((S, R, K, self._whole_blocks(N) | self.extension.BLOCK), points.host_arrays[0].dtype)
        self.extension.distance_sums(get_num_threads(), points.host_arrays, labels.numpy(), sums)
        return from_numpy(sums)[..., :N]

    def rank(self, x: Tensor, centres: Tensor, top: int) -> tuple[Tensor, bool]:
        rows, targets = x.numpy(), centres.numpy()
        distances, order = np.empty((len(targets), len(rows)), rows.dtype), np.empty((len(targets), top), np.int64)
        finite = self.extension.rank(get_num_threads(), rows, targets, distances, order)
        return from_numpy(order), finite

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
