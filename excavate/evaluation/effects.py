"""What each concept does to a prediction, and how much the concepts' states alone say."""

import torch
from torch import Tensor, nn
from torch.nn import functional

from excavate_cem import CEM, Batches, Schedule, train
from excavate_cem.model import intervene

_BATCH = 2048


def _with_state(model: CEM, pairs: Tensor, p: Tensor, column: int, state: Tensor | float) -> Tensor:
    changed = p.clone()
    changed[:, column] = state
    return model.classify(pairs, changed)[0]


@torch.no_grad()
def contributions(model: CEM, latent: Tensor, interventions: Tensor | None = None) -> Tensor:
    """The predicted class's logit, less what it would be with each concept flipped, ``[N, C]``."""
    result = torch.empty(len(latent), model.n_concepts)
    for start in range(0, len(latent), _BATCH):
        rows = slice(start, start + _BATCH)
        pairs, logits = model.score(latent[rows].to(model.device))
        p = intervene(logits.sigmoid(), None if interventions is None else interventions[rows].to(model.device))
        best = model.classify(pairs, p)[0].max(1, keepdim=True)
        for column in range(model.n_concepts):
            flipped = _with_state(model, pairs, p, column, (p[:, column] < 0.5).float())
            result[rows, column] = (best.values - flipped.gather(1, best.indices))[:, 0]
    return result


@torch.no_grad()
def class_effects(model: CEM, latent: Tensor, column: int) -> Tensor:
    """Each class's mean logit on these rows with the concept on, less that with it off, about their mean."""
    pairs, logits = model.score(latent.to(model.device))
    on, off = (_with_state(model, pairs, logits.sigmoid(), column, state).mean(0) for state in (1.0, 0.0))
    return (on - off - (on - off).mean()).cpu()


def classes_from_states(states: Tensor, y: Tensor, n_classes: int, new_states: Tensor) -> Tensor:
    """The classes that a fresh network gives ``new_states``, having learnt from on/off ``states`` alone."""
    net = nn.Sequential(nn.Linear(states.shape[1], 128), nn.ReLU(), nn.Linear(128, n_classes))
    rows = torch.randperm(len(y))[:50_000]
    batches = Batches([states.float(), y], 256, torch.device("cpu"), shuffle=True, rows=rows)
    schedule = Schedule(-(-400 // len(batches)), 256, 2e-2, weight_decay=0.05, one_cycle=True)
    train(net, batches, lambda model, x, y: functional.cross_entropy(model(x), y), schedule)
    with torch.no_grad():
        return net(new_states.float()).argmax(1)
