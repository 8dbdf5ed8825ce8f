"""The input of the split method."""

from dataclasses import dataclass

import torch
from torch import Tensor

MOST_FEATURES = 2048  # of inputs that discovery looks at


@dataclass(frozen=True)
class Evidence:
    """All that discovery is shown. All but the inputs are on one device."""

    embeddings: Tensor  # [N, C, E]
    probabilities: Tensor  # [N, C]
    latent: Tensor  # [N, L]
    y: Tensor | None = None  # class numbers [N]
    # Rows that the model was not trained on. A network can memorise noise into tidy clusters, but not there.
    unseen: Tensor | None = None
    magnitude: Tensor | None = None  # [N]: the size of each input, which tells a mark from its absence
    inputs: Tensor | None = None  # [N, D]: what the model was given, if that is a vector
    keys: Tensor | None = None  # [N]: equal where the inputs are
    groups: Tensor | None = None  # [N]: equal where rows are related, as one patient's are

    def take(self, rows: Tensor) -> "Evidence":
        return Evidence(*(None if part is None else part[rows.to(part.device)] for part in vars(self).values()))  # type: ignore[arg-type]

    @property
    def features(self) -> Tensor:
        """A trained latent has partly memorised the labels, so the inputs serve better where they are vectors."""
        return self.latent if self.inputs is None else self.inputs.to(self.latent.device)

    @property
    def trusted(self) -> Tensor:
        return torch.ones_like(self.latent[:, 0], dtype=torch.bool) if self.unseen is None else self.unseen


def independent_rows(values: Tensor, groups: Tensor | None) -> float:
    """How many unrelated rows would give the mean of ``values`` as precisely as these do."""
    if groups is None or len(values) < 2:
        return len(values)
    distinct, numbers = groups.unique(return_inverse=True)
    if len(distinct) < 2:  # one group cannot show how groups differ
        return len(values)
    deviations = values - values.mean()
    by_group = deviations.new_zeros(len(distinct)).index_add_(0, numbers, deviations)
    inflation = by_group.square().sum() / deviations.square().sum().clamp(min=1e-30) / (1 - 1 / len(distinct))
    return len(values) / max(1.0, float(inflation))
