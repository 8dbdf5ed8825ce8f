"""The split method: one round of discovery on a trained model's embeddings."""

from collections.abc import Iterable
from dataclasses import replace

import torch
from torch import Tensor

from excavate_kernels import agreement_matrix

from ..data.splits import originals
from .candidates import Partition
from .description import cells_of, row_costs
from .evidence import Evidence
from .graded import graded_splits
from .kinship import class_groups, follows_class, most_groups
from .refine import log_odds, reconcile
from .result import Discovery, Origin
from .search import Search
from .sets import EmbeddingSet, embedding_sets
from .settings import SplitSettings
from .views import compact

EXPLAINED = 0.1  # nats per row; less than this left in the task labels is mostly the model's own errors
_SETTLED = 0.1
_SEARCH_ROWS = 12_000


def split_concepts(
    evidence: Evidence, settings: SplitSettings, *, max_concepts: int | None = None, n_provided: int | None = None
) -> Discovery:
    """Find new concepts. Random choices come from torch's global generator.

    Args:
        n_provided: Columns after these were discovered earlier, so only their on sides are searched.
    """
    copies = None if evidence.keys is None else originals(evidence.keys)
    if copies is None:
        return _split_distinct(evidence, settings, max_concepts, n_provided)
    # A row's copies would make any cluster look tight, stable and confirmed, so each input counts once.
    first, places = copies
    distinct = evidence.take(first)
    if evidence.unseen is not None:  # only if none of its copies was trained on
        trained = torch.zeros_like(first).index_add_(0, places, (~evidence.unseen).long())
        distinct = replace(distinct, unseen=trained == 0)
    found = _split_distinct(distinct, settings, max_concepts, n_provided)
    labels, on = found.labels[places], evidence.probabilities >= 0.5
    for column, origin in zip(labels.unbind(1), found.origins, strict=True):
        if origin.parent is not None:
            column.masked_fill_(on[:, origin.parent] != on[first[places], origin.parent], torch.nan)
    return replace(found, labels=labels)


def _split_distinct(
    evidence: Evidence, settings: SplitSettings, max_concepts: int | None, n_provided: int | None
) -> Discovery:
    evidence = replace(evidence, latent=compact(evidence.latent))
    N, device = len(evidence.latent), evidence.latent.device
    sample = evidence.take(torch.randperm(N, device=device)[:_SEARCH_ROWS]) if N > _SEARCH_ROWS else evidence
    search = Search(sample, settings, n_provided)
    first_level = n_provided in (None, evidence.probabilities.shape[1])
    by_class = first_level and follows_class(evidence)
    # What little of the class such concepts leave open, one or two species would settle: no concept at all.
    settled = by_class and _share_left(evidence) < _SETTLED
    partitions = search.for_the_task() if sample.y is not None and not settled else []
    context = [p for p in search.selection.chosen.values() if p.k == 1]
    extras = search.evident(partitions)
    if sample is not evidence:
        partitions, context, extras = (
            [_extended(p, sample, evidence) for p in group] for group in (partitions, context, extras)
        )

    unexplained = None
    if evidence.y is not None and not settled:
        known = [p.labels for p in context]
        for _ in range(2 if partitions else 0):
            partitions = reconcile(partitions, known, evidence.latent, evidence.y)
        cells = cells_of([*known, *(p.labels for p in partitions)], evidence.y)
        costs = row_costs(cells, evidence.y)[0]
        unexplained = float(costs.mean())
        if first_level and costs[evidence.trusted].mean() > row_costs(torch.zeros_like(cells), evidence.y).mean() / 2:
            partitions = _with_graded(partitions, extras, evidence, settings)
    concepts = _Concepts(evidence, settings, max_concepts)
    concepts.add(partitions)
    if by_class and evidence.y is not None:
        concepts.add(class_groups(evidence, settings), most_groups(int(evidence.y.max()) + 1))
    concepts.add(extras)
    labels, origins = concepts.labels, concepts.origins
    return Discovery(labels, origins, unexplained, None if origins else _why_none(search, unexplained))


def _share_left(evidence: Evidence) -> float:
    """Of the label's entropy, once the concepts' states are known."""
    y = evidence.y
    assert y is not None
    cells = cells_of(list((evidence.probabilities >= 0.5).long().T), y)
    return float(row_costs(cells, y).mean() / row_costs(torch.zeros_like(y), y).mean())


def _with_graded(
    partitions: list[Partition],
    extras: list[Partition],
    evidence: Evidence,
    settings: SplitSettings,
) -> list[Partition]:
    """Where clusters leave most of the label unexplained, graded splits replace those that only slice a continuum."""
    apart = [p for p in partitions if p.separated]
    taken = {p.set.concept for p in apart + extras if p.set.side}
    sets = [rows for rows in embedding_sets(evidence.probabilities) if rows.side and rows.concept not in taken]
    graded = graded_splits(evidence, sets, settings) if sets else []
    return apart + graded if graded else partitions


def _why_none(search: Search, unexplained: float | None) -> str:
    rows, candidates = len(search.trusted), sum(map(len, search.options.values()))
    if rows < 3 * search.settings.min_set_size:
        least = search.settings.min_set_size
        return f"{rows} distinct rows are too few: a set needs {least} to be split, and more to be sure."
    if unexplained is not None and unexplained < EXPLAINED:
        return "The provided concepts already explain the label, and no other clusters stand plainly apart."
    if candidates:
        return (
            f"{candidates} clusterings were tighter than noise, but none was new and either helped to predict the "
            "label on held-out rows or stood plainly apart."
        )
    return (
        "No clustering was tighter than noise, came back on other rows, and helped to predict the label. More rows "
        "or a stronger backbone may change that."
    )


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
        if not (about_even and magnitude is not None and magnitude[masks[0]].mean() > magnitude[masks[1]].mean()):
            masks.reverse()
    return masks


class _Concepts:
    """One concept for each cluster that repeats no earlier concept, nor its complement."""

    def __init__(self, evidence: Evidence, settings: SplitSettings, limit: int | None) -> None:
        self.magnitude, self.settings, self.limit = evidence.magnitude, settings, limit
        self.columns = (evidence.probabilities >= 0.5).float()
        self.labels = self.columns[:, :0]
        self.origins: list[Origin] = []

    def add(self, partitions: Iterable[Partition], most: int | None = None) -> None:
        ends = (self.limit, None if most is None else len(self.origins) + most)
        for partition in partitions:
            rows = partition.set
            for mask in _in_order(partition, self.magnitude):
                if len(self.origins) in ends:
                    return
                label = mask.float().where(rows.inside, 0.0 if self.settings.subconcepts else torch.nan)[:, None]
                taught = label if partition.unsure is None else label.masked_fill(partition.unsure[:, None], torch.nan)
                alike = agreement_matrix(label, self.columns).abs().max() if self.columns.shape[1] else 0
                if not alike >= self.settings.duplicate_mcc:
                    self.columns = torch.cat([self.columns, label], 1)
                    self.labels = torch.cat([self.labels, taught], 1)
                    self.origins.append(Origin(rows.concept, rows.side, partition.stability, partition.graded))
