"""The Concept Embedding Model of Espinosa Zarlenga et al. (2022)."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from itertools import pairwise
from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional

_ACTIVATIONS: dict[str, Callable[[Tensor], Tensor]] = {
    "leakyrelu": functional.leaky_relu,
    "relu": functional.relu,
    "sigmoid": torch.sigmoid,
    "none": lambda x: x,
}


@dataclass(frozen=True)
class Layout:
    """The ways in which published CEMs differ above the backbone."""

    activation: str = "leakyrelu"  # of the embeddings
    sigmoid_after: bool = False
    shared_scorer: bool = True
    append_probability: bool = False  # to each embedding that the label predictor sees
    hidden: Sequence[int] = (128, 128)
    single_logit: bool = False  # for two classes; the first class's logit is then 0

    def __post_init__(self) -> None:
        if self.activation not in _ACTIVATIONS:
            raise ValueError(f"Unknown activation {self.activation!r}. Choose {', '.join(_ACTIVATIONS)}.")


class CEMOutput(NamedTuple):
    task_logits: Tensor  # [N, classes]
    concept_logits: Tensor  # [N, C], always the model's own, before any intervention
    embeddings: Tensor  # [N, C, E], mixed
    latent: Tensor  # [N, L]


def intervene(p: Tensor, interventions: Tensor | None) -> Tensor:
    return p if interventions is None else torch.where(interventions.isnan(), p, interventions.to(p.dtype))


def label_predictor(widths: Sequence[int]) -> nn.Sequential:
    layers = [layer for sizes in pairwise(widths) for layer in (nn.Linear(*sizes), nn.LeakyReLU())]
    return nn.Sequential(*layers[:-1])


class ConceptModel(nn.Module):
    """A backbone, concepts that can be intervened on, and a label predictor."""

    in_use: Tensor

    def __init__(self, backbone: nn.Module, latent_size: int, n_concepts: int, n_classes: int) -> None:
        super().__init__()
        if min(latent_size, n_concepts, n_classes) < 1:
            raise ValueError("The model needs at least one latent feature, concept and class.")
        self.latent_size, self.n_concepts, self.n_classes = latent_size, n_concepts, n_classes
        self.backbone = backbone
        self.register_buffer("in_use", torch.ones(n_concepts), persistent=False)

    @property
    def device(self) -> torch.device:
        return self.in_use.device

    def forward(self, x: Tensor, interventions: Tensor | None = None) -> CEMOutput:
        """``interventions`` ``[N, C]`` sets a concept to 1 or 0, or leaves it alone with NaN."""
        return self.from_latent(self.backbone(x).flatten(1), interventions)

    def from_latent(self, latent: Tensor, interventions: Tensor | None = None) -> CEMOutput:
        """The part above the backbone, which is all that another intervention needs."""
        raise NotImplementedError


class CEM(ConceptModel):
    """Predicts concepts from a backbone's latent, and the class from the concepts' embeddings.

    Each concept has an on and an off embedding. One shared scorer reads the pair and gives the
    probability ``p``; the label predictor sees ``p · on + (1 − p) · off``.

    Args:
        backbone: Maps a batch of inputs to ``[N, latent_size]``.
    """

    def __init__(
        self,
        backbone: nn.Module,
        latent_size: int,
        n_concepts: int,
        n_classes: int,
        *,
        embedding_size: int = 16,
        layout: Layout | None = None,
    ) -> None:
        super().__init__(backbone, latent_size, n_concepts, n_classes)
        if embedding_size < 1:
            raise ValueError("A CEM needs at least one embedding feature.")
        self.embedding_size, self.layout = embedding_size, layout or Layout()
        self.generators = nn.Linear(latent_size, n_concepts * 2 * embedding_size)
        self.scorer = nn.Linear(2 * embedding_size, 1 if self.layout.shared_scorer else n_concepts)
        inputs = n_concepts * (embedding_size + self.layout.append_probability)
        widths = [inputs, *self.layout.hidden, 1 if self.layout.single_logit else n_classes]
        self.predictor = label_predictor(widths)

    def from_latent(self, latent: Tensor, interventions: Tensor | None = None) -> CEMOutput:
        pairs, concept_logits = self.score(latent)
        task_logits, embeddings = self.classify(pairs, intervene(concept_logits.sigmoid(), interventions))
        return CEMOutput(task_logits, concept_logits, embeddings, latent)

    def score(self, latent: Tensor) -> tuple[Tensor, Tensor]:
        """Each concept's on and off embeddings ``[N, C, 2 E]``, and its logit."""
        pairs = _ACTIVATIONS[self.layout.activation](self.generators(latent)).unflatten(
            1, (-1, 2 * self.embedding_size)
        )
        pairs = pairs.sigmoid() if self.layout.sigmoid_after else pairs
        if self.layout.shared_scorer:
            return pairs, self.scorer(pairs).squeeze(-1)
        return pairs, (pairs * self.scorer.weight).sum(-1) + self.scorer.bias

    def classify(self, pairs: Tensor, p: Tensor) -> tuple[Tensor, Tensor]:
        """The task logits and the mixed embeddings, if the concepts have probabilities ``p``."""
        on, off = pairs.chunk(2, -1)
        embeddings = (off + p[..., None] * (on - off)) * self.in_use[:, None]
        seen = torch.cat([embeddings, p[..., None]], -1) if self.layout.append_probability else embeddings
        logits = self.predictor(seen.flatten(1))
        return functional.pad(logits, (1, 0)) if self.layout.single_logit else logits, embeddings

    def concept_vectors(self, latent: Tensor) -> Tensor:
        """``[C, L]``: the direction in the latent that raises each concept's logit, averaged over these rows."""
        with torch.enable_grad():
            shift = torch.zeros_like(latent[0])
            slopes: Tensor = torch.autograd.functional.jacobian(lambda by: self.score(latent + by)[1].mean(0), shift)
        return slopes

    def with_concepts(self, columns: Sequence[int], backbone: nn.Module) -> CEM:
        """A copy that has only these concepts, on another backbone. It needs the default layout."""
        state = {name: t for name, t in self.state_dict().items() if not name.startswith("backbone.")}
        for name, axis in (("generators.weight", 0), ("generators.bias", 0), ("predictor.0.weight", 1)):
            by_concept = state[name].unflatten(axis, (self.n_concepts, -1))
            state[name] = by_concept.index_select(axis, torch.tensor(columns, device=self.device)).flatten(
                axis, axis + 1
            )
        fewer = CEM(nn.Identity(), self.latent_size, len(columns), self.n_classes, embedding_size=self.embedding_size)
        fewer.load_state_dict(state)
        fewer.backbone = backbone
        return fewer.to(self.device)

    def padded(self, slots: int) -> CEM:
        """The same function with unused concepts added, so that many sizes share one compiled step."""
        if self.layout != Layout():
            return self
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
