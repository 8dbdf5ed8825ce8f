"""Finds concept vectors that are complete and each of one kind (Yeh et al., 2019), and two baselines."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from excavate_cem import Batches, Schedule, train
from excavate_kernels import KMeans
from excavate_kernels.arrays import like

from ..discovery.geometry import cluster_means
from ..errors import InputError
from ..seeding import seeded
from .game import Game, Split, split_model

METHODS = ("completeness", "pca", "kmeans")
_SAMPLE, _STARTS, _STEPS, _BATCH = 20_000, 32, 1000, 128


@dataclass(frozen=True)
class Directions:
    vectors: Any  # [M, D], at unit length
    completeness: float  # by projection, on the given rows
    nearest: list[list[int]]  # for each concept, the rows that have most of it
    positions: list[list[int]]  # and where in each of those rows


def sparsity(vectors: Tensor, means: Tensor) -> Tensor:
    """Cluster-sparsity plus concept-sparsity: a concept should mark few clusters, and a cluster one concept."""
    saliency = means @ functional.normalize(vectors, dim=-1).mT
    # About the median. About the mean, as in the authors' code, the difference of two concepts is sparser than either.
    rho = functional.normalize(saliency - saliency.median(-2, keepdim=True).values, dim=-2).abs()
    overlaps = rho.sum(-1).square().sum(-1) - rho.square().sum((-2, -1))
    return rho.mean((-2, -1)) + overlaps / vectors.shape[-2] ** 2


def _principal(sample: Tensor, count: int) -> Tensor:
    """About the origin, since a projection keeps no mean."""
    return torch.svd_lowrank(sample, min(count + 10, *sample.shape), niter=3)[2][:, :count].T


def _centres(sample: Tensor, count: int, seed: int) -> Tensor:
    return torch.as_tensor(
        KMeans(min(count, len(sample)), n_init=3, random_state=seed % 2**32).fit(sample).cluster_centers_
    )


def _sparsest_basis(vectors: Tensor, means: Tensor) -> Tensor:
    """Of their span. A projection depends on the span alone, so this costs no completeness."""
    basis, M = torch.linalg.qr(vectors.T).Q.T, len(vectors)
    mixes, within = nn.ParameterList([torch.randn(_STARTS, M, M).to(vectors)]), means @ basis.T

    def costs() -> Tensor:
        # The last term only keeps the vectors from falling onto each other.
        volume = torch.linalg.slogdet(functional.normalize(mixes[0], dim=2)).logabsdet
        return sparsity(mixes[0], within) - 0.02 * volume / M

    train(mixes, [[]] * 300, lambda _: costs().sum(), Schedule(1, 2, 0.1, one_cycle=True))
    return mixes[0][costs().argmin()].detach() @ basis


def _read_by_head(split: Split, count: int) -> Tensor:
    """A start: the directions to which the logits respond most. The widest ones are often of no use to the head."""
    with torch.enable_grad():
        x = split.features[torch.randperm(len(split.y))[: max(count, _SAMPLE // 10 // split.features.shape[1])]]
        logits = split.head(x.requires_grad_())
        if not logits.requires_grad:
            raise InputError("The head must be differentiable, so that concepts can be learnt through it.")
        slopes = torch.autograd.grad(logits, x, torch.randn_like(logits))[0].flatten(0, 1)
    # The features themselves fill in where the head reads fewer directions than there are concepts.
    rows = x.detach().flatten(0, 1)
    return _principal(torch.cat([slopes / slopes.norm().clamp(min=1e-30), 0.03 * rows / rows.norm()]), count)


def _learnt(split: Split, start: Tensor, means: Tensor, weight: float) -> Tensor:
    holder, identity = nn.ParameterList([start.clone()]), torch.eye(len(start), device=start.device)

    def loss(_: nn.Module, x: Tensor, y: Tensor) -> Tensor:
        with torch.autocast(x.device.type, enabled=False):
            vectors = functional.normalize(holder[0], dim=1)
            projected = x @ vectors.T @ torch.linalg.solve_ex(vectors @ vectors.T + 1e-5 * identity, vectors).result
        return split.losses(split.head(projected), y).mean() + weight * sparsity(vectors, means)

    batches = Batches([split.features, split.y], _BATCH, start.device, shuffle=True)
    rate = 0.25 / start.shape[1] ** 0.5
    train(holder, batches, loss, Schedule(-(-_STEPS // len(batches)), _BATCH, rate, one_cycle=True))
    return holder[0].detach()


def discover_concepts(
    features: Any,
    head: Any,
    y: Any,
    n_concepts: int = 5,
    *,
    method: str = "completeness",
    clusters: Any = None,
    sparsity_weight: float = 0.1,
    seed: int = 0,
) -> Directions:
    """Concept vectors for a model, given as for ``completeness``.

    Args:
        method: ``"completeness"`` minimises the head's loss on the projected features, plus the two sparsity
            terms. ``"pca"`` and ``"kmeans"`` are the baselines.
        clusters: How many K-Means clusters the sparsity terms look at, or the cluster of each row and position.
    """
    with split_model(features, head, y) as split, seeded(seed, split.y.device):
        x = split.features.flatten(0, 1)
        if method not in METHODS or not 1 <= n_concepts <= min(x.shape):
            raise InputError(f"Expected method among {METHODS} and n_concepts from 1 to {min(x.shape)}.")
        present = x.any(1).nonzero()[:, 0]  # padding is all zeros
        sample = x[present[torch.randperm(len(present))[:_SAMPLE]]]
        if method != "completeness":
            vectors = _centres(sample, n_concepts, seed) if method == "kmeans" else _principal(sample, n_concepts)
        else:
            if clusters is None or isinstance(clusters, int):
                means = _centres(sample, clusters or max(20, 3 * n_concepts), seed)
            else:
                numbers, own = torch.as_tensor(clusters).flatten().to(x.device).unique(return_inverse=True)
                if len(own) != len(x) or len(numbers) < 2:
                    raise InputError(f"clusters must name two or more clusters, for all {len(x)} rows and positions.")
                means = cluster_means(x, own, len(numbers))
            vectors = _sparsest_basis(_learnt(split, _read_by_head(split, n_concepts), means, sparsity_weight), means)
        vectors = functional.normalize(vectors, dim=1)
        # A concept is the rare end of its direction.
        along = (sample - sample.mean(0)) @ vectors.T
        vectors = vectors if method == "kmeans" else vectors * (1 - 2 * (along.pow(3).sum(0) < 0))[:, None]
        score = float(Game(split, vectors, "projection")(torch.ones(1, len(vectors), dtype=torch.bool)).sum())
        return Directions(like(vectors, features), score, *nearest_examples(split.features, vectors))


def nearest_examples(features: Tensor, vectors: Tensor, count: int = 8) -> tuple[list[list[int]], list[list[int]]]:
    """The rows of ``features`` ``[N, positions, D]`` that go furthest along each vector, and at which positions."""
    best = (features @ vectors.T).masked_fill(~features.any(2, keepdim=True), -torch.inf).max(1)
    rows = best.values.topk(min(count, len(features)), 0).indices
    return rows.T.tolist(), best.indices.gather(0, rows).T.tolist()
