"""Chooses at most one partition of each set: those that make the task labels cheapest to send.

Every cluster has a price. A partition also pays for what it has in common with the other concepts,
because a network mixes its factors on the way to the label, and such a mixture would otherwise look cheap.
"""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field

import torch
from torch import Tensor

from .candidates import Partition
from .description import cells_of, row_costs, shared_cost
from .evidence import independent_rows
from .sets import EmbeddingSet

Options = Mapping[EmbeddingSet, Sequence[Partition]]

_TIGHTNESS_BONUS = 2.5  # in prices, for each unit of silhouette
_GROWTH = 1.2  # above 1, so that two small factors are cheaper than the clusters of their sum


@dataclass
class Selection:
    """The partitions chosen so far. Costs are in nats per row."""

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

    def overlap(self) -> float:
        # Halved, since what two partitions share is counted from both.
        return sum(float(shared_cost(self.cells(p.set), p.set.rows, p.labels[None])) for p in self.splits) / 2

    def total(self) -> float:
        """The cost with all that is chosen paid for, by which whole selections are compared."""
        return self.cost() + self.overlap() + self.price * sum(p.k**_GROWTH for p in self.chosen.values())

    def choose(self, key: EmbeddingSet, options: Sequence[Partition]) -> bool:
        """Give one set its best option, the others staying as they are. Returns whether it changed."""
        whole, cells = Partition.whole(key), self.cells(key)
        states = torch.stack([torch.zeros_like(self.y), whole.labels, *(option.labels for option in options)])
        ignored, unsplit, *costs = row_costs(cells, self.y, states).mean(1).tolist()
        best = whole if unsplit + self.price < ignored else None
        useful = {
            option: cost + self.price * (option.k - _TIGHTNESS_BONUS * option.tightness)
            for option, cost in zip(options, costs, strict=True)
            if cost + self.price * (option.k - 1) < min(ignored, unsplit)
        }
        if useful:
            shared = shared_cost(cells, key.rows, torch.stack([option.labels for option in useful])).tolist()
            best = min(zip(useful, shared, strict=True), key=lambda pair: useful[pair[0]] + pair[1])[0]
        before = self.chosen.pop(key, None)
        if best is not None:
            self.chosen[key] = best
        both_whole = best is whole and before is not None and before.k == 1
        return best is not before and not both_whole

    def settle(self, options: Options) -> None:
        """Swap one set's partition at a time until none improves. The least convincing sets go first."""
        order = sorted(options, key=lambda key: max((option.tightness for option in options[key]), default=0))
        for _ in range(4):
            changes = [self.choose(key, options[key]) for key in order]
            if not any(changes):
                break

    def drop_if_replaceable(self, keys: Collection[EmbeddingSet], options: Options) -> bool:
        """Drop these sets if the others, chosen anew, can do their work for no more."""
        rival = Selection(self.y, self.price, {key: p for key, p in self.chosen.items() if key not in keys})
        rival.settle({key: each for key, each in options.items() if key not in keys})
        dropped = rival.total() <= self.total()
        if dropped:
            self.chosen = rival.chosen
        return dropped

    def savings(self, partition: Partition) -> Tensor:
        """The nats that the partition saves on each row."""
        states = torch.stack([partition.set.inside.long(), partition.labels])
        unsplit, split = row_costs(self.cells(partition.set), self.y, states)
        return unsplit - split

    def confirmed(self, partition: Partition, rows: Tensor, groups: Tensor | None) -> bool:
        """Whether its savings on ``rows`` are two standard errors above nothing."""
        rows = rows & partition.set.inside
        saved = self.savings(partition)[rows]
        worth = independent_rows(saved, None if groups is None else groups[rows])
        return len(saved) > 1 and bool(saved.mean() > 2 * saved.std() / worth**0.5)
