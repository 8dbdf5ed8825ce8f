"""Finds candidate partitions in the evidence, beside those that are already known."""

import torch
from torch import Tensor
from torch.nn import functional

from .candidates import Partition, root_candidates, subconcept_candidates
from .description import cells_of, row_costs
from .evidence import Evidence
from .geometry import Axis, same_in_every_cell
from .sets import EmbeddingSet, embedding_sets
from .settings import SplitSettings
from .views import centred_in_cells, remove_known

Candidates = dict[EmbeddingSet, list[Partition]]


class Finder:
    """Columns after the first ``n_provided`` were discovered earlier, so only their on sides are searched."""

    def __init__(self, evidence: Evidence, settings: SplitSettings, n_provided: int | None) -> None:
        self.evidence, self.settings, self.on = evidence, settings, evidence.probabilities >= 0.5
        self.sets = embedding_sets(evidence.probabilities)
        self.searched = [s for s in self.sets if s.side or n_provided is None or (s.concept or 0) < n_provided]
        self.axes = [Axis(evidence.latent, on) for on in self.on.T]

    def cells(self, known: list[Partition]) -> Tensor:
        return cells_of([*self.on.long().T, *(p.labels for p in known)], self.evidence.trusted.long())

    def _less(self, x: Tensor, known: list[Partition], *, by_cell: bool) -> Tensor:
        """``x`` without the effect of each concept and, ``by_cell``, of each combination of them."""
        states = torch.cat([self.on, *(functional.one_hot(p.labels, p.k + 1) for p in known)], 1).float()
        residual = remove_known(x, states)
        return centred_in_cells(residual, self.cells(known)) if by_cell else residual

    def subconcepts(self, sets: list[EmbeddingSet], known: list[Partition]) -> Candidates:
        def cleaned(x: Tensor) -> Tensor:
            return self._less(x, known, by_cell=True) if known else x

        latent, found = cleaned(self.evidence.latent), {}
        for rows in sets:
            assert rows.concept is not None
            embeddings, axis = cleaned(self.evidence.embeddings[:, rows.concept]), self.axes[rows.concept]
            found[rows] = subconcept_candidates(rows, embeddings, latent, axis, self.evidence, self.settings)
        return found

    def cross_cutting(self, known: list[Partition], *, by_cell: bool = False) -> list[Partition]:
        """Root partitions that are new, and one factor whatever the known concepts' states."""
        residual, cells = self._less(self.evidence.latent, known, by_cell=by_cell), self.cells(known)
        # A peel comes before the sets' own splits are known, so it asks more: one branch of a hierarchy, or
        # unrelated splits of two cells, could pass for a factor.
        new, same = (0.8, 0.8) if by_cell else (0.5, 0.6)
        options = self.not_determined(root_candidates(residual, self.evidence, self.settings), known, new)
        return [p for p in options if same_in_every_cell(residual, p.clusters, cells, same)]

    def not_determined(self, options: list[Partition], known: list[Partition], share: float = 0.5) -> list[Partition]:
        """The options whose labels keep this share of their cost, given the model's concepts and ``known``."""
        cells = self.cells(known)
        return [
            p
            for p in options
            if row_costs(cells, p.labels).sum() > row_costs(p.set.inside.long(), p.labels).sum() * share
        ]
