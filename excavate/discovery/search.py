"""The split method's search for partitions: those that the task needs, and those that are plain to see."""

import torch
from torch import Tensor
from torch.nn import functional

from .candidates import Partition, root_candidates, subconcept_candidates
from .description import cells_of, row_costs
from .evidence import Evidence
from .geometry import same_in_every_cell
from .refine import without_each_cluster
from .selection import Selection
from .sets import EmbeddingSet, embedding_sets
from .settings import SplitSettings
from .views import remove_known

_MOST_ROOT_FACTORS = 6


class Search:
    def __init__(self, evidence: Evidence, settings: SplitSettings, n_provided: int | None) -> None:
        self.evidence, self.settings, self.trusted = evidence, settings, evidence.trusted
        y = torch.zeros_like(self.trusted, dtype=torch.long) if evidence.y is None else evidence.y
        self.selection = Selection(y, settings.price)
        self.options: dict[EmbeddingSet, list[Partition]] = {}
        for rows in embedding_sets(evidence.probabilities):
            assert rows.concept is not None
            self.options[rows] = []
            if rows.side or n_provided is None or rows.concept < n_provided:
                embeddings = evidence.embeddings[:, rows.concept]
                self.options[rows] = subconcept_candidates(rows, embeddings, evidence.latent, self.trusted, settings)
        self.wholes = {rows: Partition.whole(rows) for rows in self.options}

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
        self.selection = selection
        for partition in selection.splits:
            self._prune(partition)
        if self.evidence.unseen is not None:
            for partition in [p for p in selection.splits if not selection.confirmed(p, self.trusted)]:
                selection.choose(partition.set, [])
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

    def _select(self, start: tuple[Partition, ...], options: dict[EmbeddingSet, list[Partition]]) -> Selection:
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
            roots = self._cross_cutting(selection.splits) if selection.cost() > self.settings.price else []
            if not roots or not selection.choose(roots[0].set, roots):
                break
            options[roots[0].set] = roots
        selection.settle(options)
        for rows in [p.set for p in selection.splits if p.set.concept is None]:
            selection.drop_if_replaceable([rows], options)
        return selection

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
                add_best(self._not_determined(options, chosen + found))
        for _ in range(_MOST_ROOT_FACTORS):
            if not add_best(self._cross_cutting(chosen + found)):
                break
        return found

    def _cross_cutting(self, known: list[Partition]) -> list[Partition]:
        """Root partitions that are new, and one factor whatever the known concepts' states."""
        on = self.evidence.probabilities >= 0.5
        states = torch.cat([on, *(functional.one_hot(p.labels, p.k + 1) for p in known)], 1).float()
        residual = remove_known(self.evidence.latent, states)
        options = self._not_determined(root_candidates(residual, self.trusted, self.settings), known)
        cells = self._cells(known)
        return [p for p in options if same_in_every_cell(residual, p.clusters, cells)]

    def _cells(self, known: list[Partition]) -> Tensor:
        on = (self.evidence.probabilities >= 0.5).long()
        return cells_of([*on.T, *(p.labels for p in known)], self.selection.y)

    def _not_determined(self, options: list[Partition], known: list[Partition]) -> list[Partition]:
        """The options whose labels keep half of their cost, given the model's concepts and ``known``."""
        cells = self._cells(known)
        return [
            p for p in options if row_costs(cells, p.labels).sum() > row_costs(p.set.inside.long(), p.labels).sum() / 2
        ]
