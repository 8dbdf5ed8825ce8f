"""Every set, view and k of one round of discovery: K-Means with restarts, then a sampled silhouette."""

import pytest
from sklearn import cluster, metrics

from excavate_kernels import kmeans_sweep
from points import Case, points

KS = range(2, 13)
RESTARTS, SILHOUETTE_ROWS = 5, 800


def ours(views):
    return sum(each.inertia.sum() for each in kmeans_sweep(views, KS, n_init=RESTARTS, silhouette_rows=SILHOUETTE_ROWS))


def loop(views):
    inertia = 0.0
    for view in views:
        for k in KS:
            model = cluster.KMeans(k, n_init=RESTARTS, random_state=0).fit(view)
            metrics.silhouette_score(view, model.labels_, sample_size=SILHOUETTE_ROWS, random_state=0)
            inertia += model.inertia_
    return inertia


CONTENDERS = {"ours": ours, "scikit-learn loop": loop}


@pytest.mark.parametrize("contender", CONTENDERS)
@pytest.mark.parametrize(("source", "N"), [("cem", 500), ("cem", 1_500), ("blobs", 1_500), ("cem", 5_000)])
def test_sweep(race, source, N, contender):
    sets = [points(Case(source, N - 37 * seed, 16, 4), seed) for seed in range(4)]
    views = [rows[:, :width].copy() for rows in sets for width in (2, 4, 9, 16)]
    timing = race("Discovery sweep", f"{source}, 16 views of {N} rows", contender, lambda: CONTENDERS[contender](views))
    timing.inertia = timing.result
