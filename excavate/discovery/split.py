"""The split method: one round of discovery on a trained model's embeddings."""

from dataclasses import dataclass, replace

import torch
from torch import Tensor
from torch.nn import functional

from excavate_kernels import agreement_matrix

from .candidates import Partition, root_candidates, subconcept_candidates
from .description import cells_of, row_costs
from .refine import log_odds, reconcile, without_each_cluster
from .result import Discovery, Origin
from .selection import Selection
from .sets import EmbeddingSet, embedding_sets
from .settings import SplitSettings
from .views import compact, remove_known

_SEARCH_ROWS = 12_000
_MOST_ROOT_FACTORS = 6


@dataclass(frozen=True)
class Evidence:
    """All that discovery is shown, on one device."""

    embeddings: Tensor  # [N, C, E]
    probabilities: Tensor  # [N, C]
    latent: Tensor  # [N, L]
    y: Tensor | None = None  # class numbers [N]
    # Rows that the model was not trained on. A network can memorise noise into tidy clusters, but not there.
    unseen: Tensor | None = None
    magnitude: Tensor | None = None  # [N]: the size of each input, which tells a mark from its absence

    def take(self, rows: Tensor) -> "Evidence":
        return Evidence(*(None if part is None else part[rows] for part in vars(self).values()))  # type: ignore[arg-type]

    @property
    def trusted(self) -> Tensor:
        return torch.ones_like(self.latent[:, 0], dtype=torch.bool) if self.unseen is None else self.unseen


def split_concepts(
    evidence: Evidence,
    settings: SplitSettings,
    *,
    max_concepts: int | None = None,
    n_provided: int | None = None,
) -> Discovery:
    """Find new concepts. Random choices come from torch's global generator.

    Args:
        n_provided: Columns after these were discovered earlier, so only their on sides are searched.
    """
    evidence = replace(evidence, latent=compact(evidence.latent))
    N, device = len(evidence.latent), evidence.latent.device
    sample = evidence.take(torch.randperm(N, device=device)[:_SEARCH_ROWS]) if N > _SEARCH_ROWS else evidence
    search = _Search(sample, settings, n_provided)
    partitions = search.for_the_task() if sample.y is not None else []
    context = [p for p in search.selection.chosen.values() if p.k == 1]
    extras = search.evident(partitions)
    if sample is not evidence:
        partitions, context, extras = (
            [_extended(p, sample, evidence) for p in group] for group in (partitions, context, extras)
        )

    unexplained = None
    if evidence.y is not None:
        known = [p.labels for p in context]
        for _ in range(2 if partitions else 0):
            partitions = reconcile(partitions, known, evidence.latent, evidence.y)
        cells = cells_of([*known, *(p.labels for p in partitions)], evidence.y)
        unexplained = float(row_costs(cells, evidence.y).mean())
    labels, origins = _distinct_concepts(partitions + extras, evidence, settings, max_concepts)
    return Discovery(labels, origins, unexplained)


class _Search:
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
                self.options[rows] = subconcept_candidates(
                    rows, embeddings, evidence.latent, self.trusted, settings
                )

    def for_the_task(self) -> list[Partition]:
        """The partitions that explain the task labels, the most telling first."""
        selection = self._select(self.options)
        if selection.cost() > self.settings.price or any(p.doubtful for p in selection.splits):
            # Splits chosen for the task may have absorbed part of a factor that the root set would find
            # whole, so also look for such factors beside only the tightest splits.
            clean = {rows: [p for p in options if not p.doubtful] for rows, options in self.options.items()}
            tightest = {
                rows: sorted(options, key=lambda p: p.tightness)[-1:] for rows, options in clean.items()
            }
            selection = min(map(self._with_roots, [selection, self._select(tightest)]), key=Selection.total)
        self.selection = selection
        for partition in selection.splits:
            self._prune(partition)
        if self.evidence.unseen is not None:
            for partition in [p for p in selection.splits if not selection.confirmed(p, self.trusted)]:
                selection.choose(partition.set, [])
        return sorted(selection.splits, key=lambda p: -float(selection.savings(p).mean()))

    def _select(self, start: dict[EmbeddingSet, list[Partition]]) -> Selection:
        selection = Selection(self.selection.y, self.settings.price)
        for rows, each in start.items():
            selection.chosen[rows] = max(each, key=lambda p: p.tightness, default=Partition.whole(rows))
        selection.settle(start)
        return selection

    def _with_roots(self, selection: Selection) -> Selection:
        options = dict(self.options)
        for _ in range(_MOST_ROOT_FACTORS):
            roots = self._cross_cutting(selection.splits) if selection.cost() > self.settings.price else []
            if not roots or not selection.choose(roots[0].set, roots):
                break
            options[roots[0].set] = roots
        selection.settle(options)
        for rows in [p.set for p in selection.splits if p.set.concept is None]:
            selection.drop_if_replaceable(rows, options)
        return selection

    def _prune(self, partition: Partition | None) -> None:
        """Dissolve clusters that only collected another's doubtful rows."""
        while partition and partition.k > 2 and (partition.doubtful or not partition.separated):
            smaller = without_each_cluster(partition, self.evidence.latent)
            if not self.selection.choose(partition.set, [partition, *smaller]):
                break
            partition = self.selection.chosen.get(partition.set)

    def evident(self, chosen: list[Partition]) -> list[Partition]:
        """Further partitions that the task does not need, but whose clusters are plainly apart."""
        taken = {partition.set for partition in chosen}
        roots = [partition for partition in chosen if partition.set.concept is None]
        found: list[Partition] = []

        def add_best(options: list[Partition]) -> bool:
            apart = [p for p in options if p.separated and not p.doubtful]
            if apart:
                found.append(max(apart, key=lambda p: (p.k, p.tightness)))
            return bool(apart)

        for rows, options in self.options.items():
            if rows not in taken:
                add_best(self._not_determined(options, roots, 0.2))
        for _ in range(_MOST_ROOT_FACTORS):
            if not add_best(self._cross_cutting(chosen + found)):
                break
        return found

    def _cross_cutting(self, known: list[Partition]) -> list[Partition]:
        """Root partitions that the known concepts do not already determine."""
        on = self.evidence.probabilities >= 0.5
        states = torch.cat([on, *(functional.one_hot(p.labels, p.k + 1) for p in known)], 1).float()
        options = root_candidates(remove_known(self.evidence.latent, states), self.trusted, self.settings)
        return self._not_determined(options, known, 0.5)

    def _not_determined(
        self, options: list[Partition], known: list[Partition], share: float
    ) -> list[Partition]:
        """The options whose labels keep ``share`` of their cost, given the model's concepts and ``known``."""
        on = (self.evidence.probabilities >= 0.5).long()
        cells = cells_of([*on.T, *(p.labels for p in known)], self.selection.y)
        return [
            p
            for p in options
            if row_costs(cells, p.labels).sum() > share * row_costs(p.set.inside.long(), p.labels).sum()
        ]


def _extended(partition: Partition, sample: Evidence, evidence: Evidence) -> Partition:
    """A partition of the sample, carried to all rows."""
    concept, side = partition.set.concept, partition.set.side
    if concept is None:
        rows = EmbeddingSet.root(len(evidence.latent), evidence.latent.device)
    else:
        rows = EmbeddingSet.of(concept, side, (evidence.probabilities[:, concept] >= 0.5) == side)
    clusters = log_odds(partition, sample.latent, of=evidence.latent).argmax(1)
    return replace(partition, set=rows, labels=(clusters + 1) * rows.inside)


def _in_order(partition: Partition, magnitude: Tensor | None) -> list[Tensor]:
    """The clusters' masks, largest first. Of a root's two, the one that names the factor comes first."""
    masks = sorted((partition.labels == j + 1 for j in range(partition.k)), key=lambda mask: -int(mask.sum()))
    if partition.set.concept is None and partition.k == 2:
        about_even = masks[1].float().mean() > 0.35
        if not (
            about_even and magnitude is not None and magnitude[masks[0]].mean() > magnitude[masks[1]].mean()
        ):
            masks.reverse()
    return masks


def _distinct_concepts(
    partitions: list[Partition], evidence: Evidence, settings: SplitSettings, limit: int | None
) -> tuple[Tensor, list[Origin]]:
    """One concept for each cluster that repeats no earlier concept, nor its complement."""
    columns, origins = (evidence.probabilities >= 0.5).float(), []
    for partition in partitions:
        for mask in _in_order(partition, evidence.magnitude):
            label = mask.float().where(partition.set.inside, 0.0 if settings.subconcepts else torch.nan)[
                :, None
            ]
            repeats = (
                columns.shape[1] and agreement_matrix(label, columns).abs().max() >= settings.duplicate_mcc
            )
            if not repeats and len(origins) != limit:
                columns = torch.cat([columns, label], 1)
                origins.append(Origin(partition.set.concept, partition.set.side, partition.stability))
    return columns[:, evidence.probabilities.shape[1] :], origins
