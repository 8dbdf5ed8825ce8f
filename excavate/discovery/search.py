"""The split method's search for partitions: those that the task needs, and those that are plain to see."""

import math
from dataclasses import replace

import torch

from .candidates import Partition
from .evidence import Evidence
from .finder import Candidates, Finder
from .geometry import Exclusivity, cluster_means
from .peeling import TANGLED, peel
from .refine import without_each_cluster
from .selection import Selection
from .settings import SplitSettings

_MOST_ROOT_FACTORS = 6
_PLAINLY_EXCLUSIVE = 10


class Search:
    def __init__(self, evidence: Evidence, settings: SplitSettings, n_provided: int | None) -> None:
        self.evidence, self.settings, self.trusted = evidence, settings, evidence.trusted
        y = torch.zeros_like(self.trusted, dtype=torch.long) if evidence.y is None else evidence.y
        self.selection = Selection(y, settings.price)
        self.finder = finder = Finder(evidence, settings, n_provided)
        self.options: Candidates = {rows: [] for rows in finder.sets} | finder.subconcepts(finder.searched, [])
        self.wholes = {rows: Partition.whole(rows) for rows in finder.sets}

    def for_the_task(self) -> list[Partition]:
        """The partitions that explain the task labels, the most telling first."""
        # Swaps cannot leave a state in which one set's extra clusters do another's work, so start from several.
        starts = dict.fromkeys(self._tightest(most) for most in (2, 3, 4, 6, self.settings.max_clusters))
        selection = min((self._select(start, self.options) for start in starts), key=Selection.total)
        self._drop_overlapping_parents(selection)
        if selection.cost() > self.settings.price or any(p.doubtful for p in selection.splits):
            # Splits chosen for the task may have absorbed part of a factor that the root set would find
            # whole, so also look for such factors beside only the tightest splits.
            clean = self._tightest(self.settings.max_clusters, doubtful=False)
            kept = self._select(clean, {p.set: [p] if p.k > 1 else [] for p in clean})
            selection = min(map(self._with_roots, [selection, kept]), key=Selection.total)
        for coarse in (False, True):
            # More than three clusters that cut across could be two factors in one.
            mixed = any(p.doubtful or (p.set.concept is None and p.k > 3) for p in selection.splits)
            tangled = selection.cost() > TANGLED or selection.overlap() > 2 * self.settings.price
            if mixed or tangled or (not coarse and any(p.set.concept is None for p in selection.splits)):
                selection = min(self._peeled(coarse=coarse), selection, key=Selection.total)
        self.selection = selection
        for partition in selection.splits:
            self._prune(partition)
        if self.evidence.unseen is not None:
            for partition in [
                p for p in selection.splits if not selection.confirmed(p, self.trusted, self.evidence.groups)
            ]:
                selection.choose(partition.set, [])
        self._attach_roots(selection)
        return sorted(selection.splits, key=lambda p: -float(selection.savings(p).mean()))

    def _tightest(self, most: int, *, doubtful: bool = True) -> tuple[Partition, ...]:
        """For each set, its tightest partition into at most ``most`` clusters."""
        return tuple(
            max(
                (p for p in options if p.k <= most and (doubtful or not p.doubtful)),
                key=lambda p: p.tightness,
                default=self.wholes[rows],
            )
            for rows, options in self.options.items()
        )

    def _select(self, start: tuple[Partition, ...], options: Candidates) -> Selection:
        selection = Selection(self.selection.y, self.settings.price, {p.set: p for p in start})
        selection.settle(options)
        return selection

    def _drop_overlapping_parents(self, selection: Selection) -> None:
        """Where provided concepts describe one factor twice, keep the splits of only one of them."""
        for concept in dict.fromkeys(rows.concept for rows in reversed(selection.chosen)):
            sides = [rows for rows in self.options if rows.concept == concept]
            if selection.overlap() > self.settings.price and selection.drop_if_replaceable(sides, self.options):
                self.options = {rows: options for rows, options in self.options.items() if rows not in sides}

    def _with_roots(self, selection: Selection) -> Selection:
        options = dict(self.options)
        for _ in range(_MOST_ROOT_FACTORS):
            roots = self.finder.cross_cutting(selection.splits) if selection.cost() > self.settings.price else []
            if not roots or not selection.choose(roots[0].set, roots):
                break
            options[roots[0].set] = roots
        return self._settled(selection, options)

    def _peeled(self, *, coarse: bool) -> Selection:
        known, options = peel(self.finder, self.options, self.selection.y, coarse=coarse)
        wholes = {rows: whole for rows, whole in self.wholes.items() if rows in options}
        # One wrong peel spoils those after it, so also start from each earlier point.
        starts = (wholes | {p.set: p for p in known[:count]} for count in range(len(known), -1, -1))
        selections = (Selection(self.selection.y, self.settings.price, start) for start in starts)
        return min((self._settled(selection, options) for selection in selections), key=Selection.total)

    @staticmethod
    def _settled(selection: Selection, options: Candidates) -> Selection:
        selection.settle(options)
        for rows in [p.set for p in selection.splits if p.set.concept is None]:
            selection.drop_if_replaceable([rows], options)
        return selection

    def _attach_roots(self, selection: Selection) -> None:
        """Cut a factor in two by a concept that has no split of its own, if it is really that concept's detail."""
        latent = self.evidence.latent
        for root in [p for p in selection.splits if p.set.concept is None]:
            split, rivals = {p.set.concept for p in selection.splits}, []
            for concept, axis in enumerate(self.finder.axes):
                sides = [rows for rows in self.finder.searched if rows.concept == concept and concept not in split]
                cuts = [replace(root, set=rows).with_clusters(root.labels[rows.rows] - 1, root.k) for rows in sides]
                halves = [cut for cut in cuts if cut]
                if len(halves) < 2:
                    continue
                means = [cluster_means(latent[p.set.rows], p.clusters, p.k) for p in halves]
                exclusivity = min(
                    float(Exclusivity(latent[p.set.inside], latent[~p.set.inside]).of_pairs(centres).min())
                    for p, centres in zip(halves, means, strict=True)
                )
                rivals.append((math.inf if all(map(axis.holds, means)) else exclusivity, halves))
            strength, halves = max(rivals, key=lambda rival: rival[0], default=(0, []))
            if strength >= _PLAINLY_EXCLUSIVE:
                del selection.chosen[root.set]
                selection.chosen |= {p.set: p for p in halves}

    def _prune(self, partition: Partition | None) -> None:
        """Dissolve, one by one, the clusters that are not worth their price."""
        while partition and partition.k > 2:
            smaller = without_each_cluster(partition, self.evidence.latent)
            if not self.selection.choose(partition.set, [partition, *smaller]):
                break
            partition = self.selection.chosen.get(partition.set)

    def evident(self, chosen: list[Partition]) -> list[Partition]:
        """Further partitions that the task does not need, but whose clusters are plainly apart."""
        taken = {partition.set for partition in chosen}
        found: list[Partition] = []

        def add_best(options: list[Partition]) -> bool:
            apart = [p for p in options if p.separated and not p.doubtful]
            if apart:
                found.append(max(apart, key=lambda p: (p.k, p.tightness)))
            return bool(apart)

        for rows, options in self.options.items():
            if rows not in taken:
                add_best(self.finder.not_determined(options, chosen + found))
        for _ in range(_MOST_ROOT_FACTORS):
            if not add_best(self.finder.cross_cutting(chosen + found)):
                break
        return found
