"""The CEM literature's scores of concept representations (Espinosa Zarlenga et al., 2022 and 2023).

Each takes ``representations`` ``[N, C, E]`` and ``truth`` ``[N, C]`` of 1 or 0. A CBM's probabilities have
E = 1. A model with no concepts is scored on its one latent, repeated for each concept.
"""

import torch
from torch import Tensor, nn
from torch.nn import functional

from excavate_cem import Batches, Schedule, train

from ..data.identity import row_keys
from ..data.splits import divide
from ..discovery.views import standardised
from ..seeding import draw_seed
from .scores import auc

_CAS_ROWS, _CAS_COUNTS = 500, 50
_PROBE_ROWS, _PROBE_STEPS, _PROBE_UNITS = 2500, 150, 32


def _medoid_clusters(distances: Tensor, k: int) -> Tensor:
    n = len(distances)
    medoids = torch.randperm(n)[:k]
    for _ in range(20):
        clusters = distances[medoids].argmin(0)
        spread = (distances * (clusters[:, None] == clusters)).sum(1)
        central = (
            spread == spread.new_zeros(k).scatter_reduce(0, clusters, spread, "amin", include_self=False)[clusters]
        )
        moved = medoids.scatter_reduce(0, clusters[central], central.nonzero()[:, 0], "amin", include_self=False)
        if torch.equal(moved, medoids):
            break
        medoids = moved
    return clusters


def _homogeneity(labels: Tensor, clusters: Tensor) -> float:
    def entropy(values: Tensor) -> float:
        return float(torch.special.entr(values.bincount() / len(values)).sum())

    return 1 - (entropy(2 * clusters + labels) - entropy(clusters)) / entropy(labels) if entropy(labels) else 1.0


def concept_alignment(representations: Tensor, truth: Tensor) -> float:
    """CAS: how pure each concept's k-medoids clusters are in that concept, for k from 2 to N. Noise gets over 0.5."""
    rows = torch.randperm(len(truth))[:_CAS_ROWS]
    counts, scores = torch.linspace(2, len(rows), _CAS_COUNTS).long().tolist(), []
    for vectors, labels in zip(representations[rows].unbind(1), truth[rows].long().T, strict=True):
        distances = torch.cdist(vectors, vectors, compute_mode="donot_use_mm_for_euclid_dist")
        scores.append([_homogeneity(labels, _medoid_clusters(distances, k)) for k in counts])
    return float(torch.trapezoid(torch.tensor(scores)).mean()) / (_CAS_COUNTS - 1)


class _Probes(nn.Module):
    """One small network for each pair of a representation and a concept, all run at once. Gives ``[N, C, C]``."""

    def __init__(self, C: int, E: int) -> None:
        super().__init__()
        self.first = nn.Parameter(torch.randn(C, E + 1, C * _PROBE_UNITS) / (E + 1) ** 0.5)
        self.second = nn.Parameter(torch.zeros(C, C, _PROBE_UNITS))
        self.bias = nn.Parameter(torch.zeros(C, C))

    def forward(self, x: Tensor) -> Tensor:
        hidden = (functional.pad(x, (0, 1), value=1).transpose(0, 1) @ self.first).relu()
        return (hidden.unflatten(2, (-1, _PROBE_UNITS)) * self.second[:, None]).sum(3).transpose(0, 1) + self.bias


def _fit(net: nn.Module, x: Tensor, targets: Tensor, rows: Tensor) -> None:
    batches = Batches([x, targets], 64, x.device, shuffle=True, rows=rows)
    schedule = Schedule(-(-_PROBE_STEPS // len(batches)), 64, 1e-2, one_cycle=True)
    train(net, batches, lambda net, x, y: functional.binary_cross_entropy_with_logits(net(x), y), schedule)


def _fit_and_test_rows(representations: Tensor) -> list[Tensor]:
    rows = torch.randperm(len(representations))[:_PROBE_ROWS]
    return [rows[part] for part in divide(row_keys(representations[rows]), 0.2, draw_seed(rows.device))]


def _aucs(scores: Tensor, truth: Tensor) -> Tensor:
    values = (auc(*columns) for columns in zip(scores.T, truth.T, strict=True))
    return torch.tensor([0.5 if value is None else value for value in values])


@torch.no_grad()
def oracle_impurity(representations: Tensor, truth: Tensor) -> float:
    """OIS: how differently from the true concepts the representations predict each other concept. 0 is best."""
    (fit, test), C = _fit_and_test_rows(representations), truth.shape[1]

    def purity(x: Tensor) -> Tensor:
        probes, x = _Probes(C, x.shape[2]), standardised(x)
        _fit(probes, x, truth[:, None].expand(-1, C, -1), fit)
        return torch.stack([_aucs(scores, truth[test]) for scores in probes(x[test]).unbind(1)])

    return 2 * float((purity(representations) - purity(truth[..., None]).fill_diagonal_(1)).norm()) / C


@torch.no_grad()
def niche_impurity(representations: Tensor, truth: Tensor) -> float:
    """NIS: how well each concept is still predicted without the representations that correlate with it.

    It is integrated over correlation thresholds from 0 to 0.95, so chance is 0.475. Lower is better.
    """
    (fit, test), (_, C, E) = _fit_and_test_rows(representations), representations.shape
    x = standardised(representations)
    net = nn.Sequential(nn.Flatten(), nn.Linear(C * E, 20), nn.ReLU(), nn.Linear(20, 20), nn.ReLU(), nn.Linear(20, C))
    _fit(net, x, truth, fit)
    correlations = torch.einsum("nie,nj->jie", x, standardised(truth)).abs().amax(2) / len(x)
    thresholds = torch.arange(20) / 20
    left = (
        torch.stack([net(x[test] * (correlations[j, :, None] <= beta))[:, j] for j in range(C)], 1)
        for beta in thresholds
    )
    return float(torch.trapezoid(torch.stack([_aucs(scores, truth[test]).mean() for scores in left]), thresholds))
