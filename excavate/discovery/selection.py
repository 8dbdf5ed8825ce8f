"""Chooses at most one partition of each set: those that make the task labels cheapest to send."""

from collections.abc import Sequence
from dataclasses import dataclass, field

import torch
from torch import Tensor

from .candidates import Partition
from .description import cells_of, row_costs
from .sets import EmbeddingSet

_TIGHTNESS_BONUS = 2.5  # in prices, per unit of silhouette
_SEPARATED_PRICE = -0.25  # in prices: a cluster that the data itself sets apart is worth having


@dataclass
class Selection:
    """The partitions chosen so far."""

    y: Tensor
    price: float
    chosen: dict[EmbeddingSet, Partition] = field(default_factory=dict)

    @property
    def splits(self) -> list[Partition]:
        return [partition for partition in self.chosen.values() if partition.k > 1]

    def cells(self, without: EmbeddingSet | None = None) -> Tensor:
        return cells_of([p.labels for key, p in self.chosen.items() if key is not without], self.y)

    def cost(self) -> float:
        return float(row_costs(self.cells(), self.y).mean())

    def total(self) -> float:
        return self.cost() + self.price * sum(partition.k for partition in self.splits)

    def choose(self, key: EmbeddingSet, options: Sequence[Partition]) -> bool:
        """Give one set its best option, the others staying as they are. Returns whether it changed."""
        whole = Partition.whole(key)
        states = torch.stack([torch.zeros_like(self.y), whole.labels, *(option.labels for option in options)])
        ignored, unsplit, *costs = row_costs(self.cells(key), self.y, states).mean(1).tolist()
        best = whole if unsplit < ignored - self.price / 10 else None
        useful = [
            (cost + self._charge(option), option)
            for option, cost in zip(options, costs, strict=True)
            if cost + self.price * (option.k - 1) < min(ignored, unsplit)
        ]
        if useful:
            best = min(useful, key=lambda pair: pair[0])[1]
        before = self.chosen.pop(key, None)
        if best is not None:
            self.chosen[key] = best
        return (best and best.k) != (before and before.k) or best not in (whole, before)

    def _charge(self, option: Partition) -> float:
        share = _SEPARATED_PRICE if option.separated and not option.doubtful else 1
        return self.price * (share * option.k - _TIGHTNESS_BONUS * option.tightness)

    def settle(self, options: dict[EmbeddingSet, list[Partition]]) -> None:
        """Swap one set's partition at a time until none improves. The least convincing sets go first."""
        order = sorted(options, key=lambda key: max((option.tightness for option in options[key]), default=0))
        for _ in range(4):
            if not any([self.choose(key, options[key]) for key in order]):  # noqa: C419 (every set gets its turn)
                break

    def drop_if_replaceable(self, key: EmbeddingSet, options: dict[EmbeddingSet, list[Partition]]) -> None:
        """Drop a set's partition if the others, chosen anew, can do its work for no more."""
        rival = Selection(self.y, self.price, {k: p for k, p in self.chosen.items() if k is not key})
        rival.settle({k: each for k, each in options.items() if k is not key})
        if rival.total() <= self.total():
            self.chosen = rival.chosen

    def savings(self, partition: Partition) -> Tensor:
        """The nats that the partition saves on each row."""
        states = torch.stack([partition.set.inside.long(), partition.labels])
        unsplit, split = row_costs(self.cells(partition.set), self.y, states)
        return unsplit - split

    def confirmed(self, partition: Partition, rows: Tensor) -> bool:
        """Whether its savings on ``rows`` are two standard errors above nothing."""
        saved = self.savings(partition)[rows & partition.set.inside]
        return len(saved) > 1 and bool(saved.mean() > 2 * saved.std() / len(saved) ** 0.5)
