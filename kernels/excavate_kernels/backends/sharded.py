"""The primitives that sum over rows, for rows that are sharded: another back end's work, then a sum over processes."""

from typing import Any

import torch
from torch import Tensor

from ..points import PointSets
from ..shards import Shards
from .reference import Backend, contributions, move_to_means, row_blocks


class ShardedBackend(Backend):
    def __init__(self, local: Backend, shards: Shards) -> None:
        self.local, self.shards, self.name = local, shards, local.name
        for primitive in ("nearest", "squared_distances", "seeding_memory", "seed_step", "rank", "pack_labels"):
            setattr(self, primitive, getattr(local, primitive))

    def lloyd_step(
        self, points: PointSets, centres: Tensor, k: Tensor, labels: Tensor, sums: Tensor, memory: Any
    ) -> tuple[Tensor, Tensor]:
        # There is one set. Each process keeps the sums of its own rows in ``memory``, and moves only those that change.
        found = self.local.nearest(points, centres, k)[0].where((k > 0)[..., None], labels)
        problems, rows = (found != labels)[0].nonzero(as_tuple=True)
        for block in row_blocks(len(rows), sums.shape[-1]):
            problem, row = problems[block], rows[block]
            moved = contributions(points.take(row[None])[0].to(sums.dtype), points.row_weights[0, row])
            for clusters, sign in ((labels, -1), (found, 1)):
                memory.flatten(0, 1).index_add_(
                    0, problem * memory.shape[1] + clusters[0, problem, row] + 1, moved, alpha=sign
                )
        labels.copy_(found)
        sums[0] = self.shards.total(memory[:, 1:])
        return move_to_means(centres, k, sums)

    def lloyd_memory(self, points: PointSets, centres: Tensor) -> Tensor:
        _, R, K, D = centres.shape
        return centres.new_zeros((R, K + 1, D + 2), dtype=torch.float64)  # the first is for rows not yet assigned

    def distance_sums(self, points: PointSets, labels: Tensor, K: int) -> Tensor:
        _, R, N = labels.shape
        sums, clusters = points.x.new_zeros(R * K, N), torch.arange(K, device=labels.device)[:, None]
        for x, theirs in zip(self.shards.in_turn(points.centred[0]), self.shards.in_turn(labels[0].T), strict=True):
            for block in row_blocks(len(x), N):
                members = (theirs[block].T[:, None] == clusters).flatten(0, 1).to(x.dtype)
                sums.addmm_(members, self.local.squared_distances(points, x[None, block].contiguous())[0].sqrt_())
        return sums.view(1, R, K, N)

    def count_pairs(self, a: Tensor, b: Tensor, N: int) -> Tensor:
        return self.shards.total(self.local.count_pairs(a, b, N))
