"""The Concept Embedding Model of Espinosa Zarlenga et al. (2022)."""

from __future__ import annotations

from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional

_HIDDEN = 128


class CEMOutput(NamedTuple):
    task_logits: Tensor  # [N, classes]
    concept_logits: Tensor  # [N, C], always the model's own, before any intervention
    embeddings: Tensor  # [N, C, E], mixed
    latent: Tensor  # [N, L]


class CEM(nn.Module):
    """Predicts concepts from a backbone's latent, and the class from the concepts' embeddings.

    Each concept has an on and an off embedding. One shared scorer reads the pair and gives the
    probability ``p``; the label predictor sees ``p · on + (1 − p) · off``.

    Args:
        backbone: Maps a batch of inputs to ``[N, latent_size]``.
    """

    in_use: Tensor

    def __init__(
        self, backbone: nn.Module, latent_size: int, n_concepts: int, n_classes: int, *, embedding_size: int = 16
    ) -> None:
        super().__init__()
        if min(latent_size, n_concepts, n_classes, embedding_size) < 1:
            raise ValueError("A CEM needs at least one latent feature, concept, class and embedding feature.")
        self.latent_size, self.n_concepts, self.n_classes = latent_size, n_concepts, n_classes
        self.embedding_size = embedding_size
        self.backbone = backbone
        self.generators = nn.Linear(latent_size, n_concepts * 2 * embedding_size)
        self.scorer = nn.Linear(2 * embedding_size, 1)
        self.predictor = nn.Sequential(
            nn.Linear(n_concepts * embedding_size, _HIDDEN),
            nn.LeakyReLU(),
            nn.Linear(_HIDDEN, _HIDDEN),
            nn.LeakyReLU(),
            nn.Linear(_HIDDEN, n_classes),
        )
        self.register_buffer("in_use", torch.ones(n_concepts), persistent=False)

    def forward(self, x: Tensor, interventions: Tensor | None = None) -> CEMOutput:
        """``interventions`` ``[N, C]`` sets a concept to 1 or 0, or leaves it alone with NaN."""
        return self.from_latent(self.backbone(x).flatten(1), interventions)

    def from_latent(self, latent: Tensor, interventions: Tensor | None = None) -> CEMOutput:
        """The part above the backbone, which is all that another intervention needs."""
        pairs = functional.leaky_relu(self.generators(latent)).unflatten(1, (-1, 2 * self.embedding_size))
        concept_logits = self.scorer(pairs).squeeze(-1)
        p = concept_logits.sigmoid()
        if interventions is not None:
            p = torch.where(interventions.isnan(), p, interventions.to(p.dtype))
        on, off = pairs.chunk(2, -1)
        embeddings = (off + p[..., None] * (on - off)) * self.in_use[:, None]
        return CEMOutput(self.predictor(embeddings.flatten(1)), concept_logits, embeddings, latent)

    @property
    def device(self) -> torch.device:
        return self.in_use.device

    def padded(self, slots: int) -> CEM:
        """The same function with unused concepts added, so that many sizes share one compiled step."""
        wider = CEM(self.backbone, self.latent_size, slots, self.n_classes, embedding_size=self.embedding_size)
        wider.to(self.device).in_use[self.n_concepts :] = 0
        wider.copy_common_weights(self)
        return wider

    @torch.no_grad()
    def copy_common_weights(self, source: CEM) -> None:
        """Take the weights above the backbone from ``source``, as far as both models have them."""
        for part in ("generators", "scorer", "predictor"):
            for mine, theirs in zip(getattr(self, part).parameters(), getattr(source, part).parameters(), strict=True):
                common = tuple(slice(min(sizes)) for sizes in zip(mine.shape, theirs.shape, strict=True))
                mine[common] = theirs[common]
