"""The primitives on CUDA, in Triton. See ``reference.py`` for what each means."""

from torch import Tensor

from ...points import PointSets
from ..reference import Backend, move_to_means
from . import agreement, assign, distances, silhouette


class TritonBackend(Backend):
    # Drawing seeds and sorting stay with torch, whose scan and sort are already tuned CUDA kernels.
    name = "triton"

    def nearest(self, points: PointSets, centres: Tensor, k: Tensor) -> tuple[Tensor, Tensor]:
        return assign.nearest(points, centres, k)

    def lloyd_step(
        self, points: PointSets, centres: Tensor, k: Tensor, labels: Tensor, sums: Tensor, memory: None
    ) -> tuple[Tensor, Tensor]:
        assign.reassign(points, centres, k, labels, sums)
        return move_to_means(centres, k, sums)

    def squared_distances(self, points: PointSets, centres: Tensor) -> Tensor:
        return distances.squared_distances(points, centres)

    def seed_potentials(self, points: PointSets, rows: Tensor, closest: Tensor) -> Tensor:
        return distances.seed_potentials(points, rows, closest)

    def distance_sums(self, points: PointSets, labels: Tensor, K: int) -> Tensor:
        return silhouette.distance_sums(points, labels, K)

    def pack_labels(self, labels: Tensor) -> tuple[Tensor, bool]:
        return agreement.pack_labels(labels)

    def count_pairs(self, a: Tensor, b: Tensor, N: int) -> Tensor:
        return agreement.count_pairs(a, b)


def create() -> TritonBackend:
    return TritonBackend()
