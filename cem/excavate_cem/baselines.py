"""The models that a CEM is compared with. On the same backbone they have its capacity (the paper's Appendix D)."""

from torch import Tensor, nn

from .model import CEMOutput, ConceptModel, Layout, intervene, label_predictor


class CBM(ConceptModel):
    """A Concept Bottleneck Model (Koh et al., 2020): the label predictor sees only the concepts' probabilities."""

    def __init__(self, backbone: nn.Module, latent_size: int, n_concepts: int, n_classes: int) -> None:
        super().__init__(backbone, latent_size, n_concepts, n_classes)
        self.scorer = nn.Linear(latent_size, n_concepts)
        self.predictor = label_predictor([n_concepts, *Layout.hidden, n_classes])

    def from_latent(self, latent: Tensor, interventions: Tensor | None = None) -> CEMOutput:
        logits = self.scorer(latent)
        p = intervene(logits.sigmoid(), interventions)
        return CEMOutput(self.predictor(p), logits, p[..., None], latent)


class BlackBox(ConceptModel):
    """The label predictor reads the latent. Its one concept is a blank, to be trained with unsure labels."""

    def __init__(self, backbone: nn.Module, latent_size: int, n_classes: int) -> None:
        super().__init__(backbone, latent_size, 1, n_classes)
        self.predictor = label_predictor([latent_size, *Layout.hidden, n_classes])

    def from_latent(self, latent: Tensor, interventions: Tensor | None = None) -> CEMOutput:
        return CEMOutput(self.predictor(latent), latent.new_zeros(len(latent), 1), latent[:, None], latent)
