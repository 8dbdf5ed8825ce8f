"""Groups of classes, for tasks whose concepts are attributes of the class: every cardinal is red.

A concept that is missing there is also true of whole classes, so it is sought among the classes' mean
features, which are far less noisy than single rows. Only the ``[classes, classes]`` distances leave the device.
"""

from collections import defaultdict
from collections.abc import Iterator

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from ..data.splits import random_marks
from .candidates import Partition
from .evidence import Evidence
from .geometry import cluster_means
from .sets import EmbeddingSet
from .settings import SplitSettings
from .views import standardised

_FEWEST_CLASSES, _FEWEST_GROUPS = 6, 10
_RESAMPLES = 10
_UNSURE_SHARE = 0.2  # of the classes
Group = frozenset[int]


def follows_class(evidence: Evidence) -> bool:
    """Whether the class all but fixes every concept."""
    if evidence.y is None or not evidence.probabilities.shape[1] or int(evidence.y.max()) + 1 < _FEWEST_CLASSES:
        return False
    on = (evidence.probabilities >= 0.5).float()
    typical = cluster_means(on, evidence.y, int(evidence.y.max()) + 1)[evidence.y].round()
    return bool(((typical != on).float().mean(0) <= 0.1 * on.mean(0).minimum(1 - on.mean(0))).all())


def _distances(means: Tensor) -> np.ndarray:
    unit = functional.normalize(means - means.mean(0), dim=1)
    return (1 - unit @ unit.T).clamp(min=0).cpu().double().numpy()


def _branches(distances: np.ndarray, classes: list[int]) -> dict[Group, float]:
    """The groups in the average-linkage tree of these classes, each with the length of its branch."""
    from scipy.cluster.hierarchy import linkage

    merges = linkage(distances[np.ix_(classes, classes)][np.triu_indices(len(classes), 1)], "average")
    nodes = [(frozenset([number]), 0.0) for number in classes]
    lengths: dict[Group, float] = {}
    for *children, height, _ in merges:
        parts = [nodes[int(child)] for child in children]
        lengths |= {group: height - formed for group, formed in parts if len(group) > 1}
        nodes.append((parts[0][0] | parts[1][0], height))
    return lengths


def _cohesion(distances: np.ndarray, group: Group) -> float:
    return 1 - distances[np.ix_(list(group), list(group))].sum() / (len(group) * (len(group) - 1))


def class_groups(evidence: Evidence, settings: SplitSettings) -> Iterator[Partition]:
    """Classes that look alike, among all and among those that share a concept. The most often found come first."""
    y = evidence.y
    assert y is not None
    x, K = standardised(evidence.features), int(y.max()) + 1
    means = cluster_means(x, y, K)
    whole = _distances(means)
    halves = (random_marks(len(x), 0.5, x.device, evidence.groups) for _ in range(_RESAMPLES))
    resampled = [_distances(cluster_means(x[half], y[half], K)) for half in halves]
    # Dealing each feature out afresh leaves classes as distinct as before, but unrelated.
    unrelated = [_distances(means.gather(0, torch.rand_like(means).argsort(0))) for _ in range(2 * _RESAMPLES)]
    by_chance = max(1 - each[np.triu_indices(K, 1)].min() for each in unrelated)

    support: dict[Group, float] = defaultdict(float)
    stabilities: dict[Group, float] = defaultdict(float)
    on = cluster_means((evidence.probabilities >= 0.5).float(), y, K).T > 0.5
    for classes in [*(each.nonzero()[:, 0].tolist() for each in on if each.sum() > 2), list(range(K))]:
        repeats = [_branches(each, classes) for each in resampled]
        for group, length in _branches(whole, classes).items():
            overlaps = [max(2 * len(group & other) / (len(group) + len(other)) for other in each) for each in repeats]
            stability = sum(overlaps) / _RESAMPLES
            if stability >= settings.min_stability and _cohesion(whole, group) > by_chance / (len(group) - 1) ** 0.5:
                support[group] += length
                stabilities[group] = max(stabilities[group], stability)

    everything = EmbeddingSet.root(len(y), y.device)
    for group in sorted(support, key=lambda group: -support[group]):
        # What the group has in common may well extend to its neighbours, so they are not taught to be off.
        others = [number for number in whole[list(group)].mean(0).argsort().tolist() if number not in group]
        neighbours = others[: min(int(_UNSURE_SHARE * K), len(others) // 2)]
        members, unsure = (torch.isin(y, y.new_tensor(list(part))) for part in (group, neighbours))
        yield Partition(everything, members.long(), 1, stability=stabilities[group], unsure=unsure)


def most_groups(n_classes: int) -> int:
    return max(_FEWEST_GROUPS, n_classes // 2)
