"""Discovery for people who have their own training loop."""

from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from excavate_kernels.arrays import like

from ..data.identity import row_keys
from ..data.inputs import Classes, read_features, read_numbers, read_states
from ..errors import InputError
from ..seeding import seeded
from .evidence import Evidence
from .result import Discovery
from .settings import SplitSettings, checked_limit, configured
from .split import split_concepts


@torch.no_grad()
def discover(
    embeddings: Any,
    probabilities: Any,
    y: Any = None,
    latent: Any = None,
    *,
    held_out: Any = None,
    max_concepts: int | None = None,
    seed: int = 0,
    **settings: Any,
) -> Discovery:
    """Find new concepts in a trained CEM's outputs, by the split method, on their device.

    Args:
        embeddings: Mixed concept embeddings ``[N, C, E]``. The labels are the same kind of array.
        probabilities: ``[N, C]``. Where a concept's true value is known, that serves even better.
        y: The task's class labels. Without them, only clusters that are plainly apart are found.
        latent: The backbone's output ``[N, L]``; by default, all the embeddings side by side.
        held_out: Marks ``[N]`` the rows that the model was not trained on, where concepts are then confirmed.
        settings: Fields of ``SplitSettings``.

    Returns:
        ``labels`` ``[N, discovered]``, and the origin of each column.
    """
    (method,) = configured([SplitSettings()], settings)
    mixed = read_numbers(embeddings, "embeddings")
    if mixed.ndim != 3 or (latent is None and mixed.shape[1] == 0):
        raise InputError(f"embeddings must be [N, C, E], with C ≥ 1 unless latent is given, got {list(mixed.shape)}.")
    N, device = len(mixed), mixed.device
    if mixed.shape[1]:
        read_features(mixed, "embeddings")
    chances = read_numbers(probabilities, "probabilities").to(device)
    if chances.shape != mixed.shape[:2]:
        raise InputError(
            f"probabilities must be {list(mixed.shape[:2])} to match embeddings, got {list(chances.shape)}."
        )
    if not ((chances >= 0) & (chances <= 1)).all():
        raise InputError("probabilities must be from 0 to 1, with no NaN. Apply a sigmoid to logits.")
    features = (mixed if latent is None else read_features(latent, "latent")).flatten(1).to(device)
    if len(features) != N:
        raise InputError(f"latent has {len(features)} rows and embeddings has {N}. Both must be of the same rows.")
    classes = None if y is None else Classes.of(y, N).encode(y, N).to(device)
    unseen: Tensor | None = None if held_out is None else read_states(held_out, "held_out", N, 1)[:, 0].to(device) == 1
    if unseen is not None and not unseen.any():
        raise InputError("held_out marks no rows. Leave it out, or mark about a tenth of them.")
    with seeded(seed, device), torch.autocast(device.type, enabled=False):
        evidence = Evidence(mixed, chances, features, classes, unseen, keys=row_keys(features))
        found = split_concepts(evidence, method, max_concepts=checked_limit(max_concepts))
    return replace(found, labels=like(found.labels, embeddings))
