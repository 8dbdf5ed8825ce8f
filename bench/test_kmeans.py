"""K-Means against scikit-learn and FAISS. Every contender uses all rows and returns their labels."""

import faiss
import numpy as np
import pytest
from sklearn import cluster

from excavate_kernels import KMeans
from points import Case, centres_of, points

ESTIMATORS = {"ours": KMeans, "scikit-learn": cluster.KMeans}
CONTENDERS = [*ESTIMATORS, "FAISS"]
RESTART_CASES = [
    Case("blobs", 500, 6, 2),
    Case("cem", 500, 16, 25),
    Case("blobs", 1_001, 31, 256),
    Case("cem", 5_000, 16, 7),
    Case("blobs", 5_003, 6, 64),
    Case("blobs", 20_000, 16, 256),
    Case("cem", 100_000, 16, 25),
    Case("blobs", 1_000_000, 6, 2),
    Case("blobs", 1_000_000, 16, 8),
    Case("blobs", 500, 2048, 256),
    Case("resnet", 1_000, 512, 20),
    Case("blobs", 5_000, 128, 64),
    Case("resnet-map", 5_000, 512, 256),
    Case("resnet-map", 20_000, 512, 25),
    Case("blobs", 100_003, 129, 13),
    Case("blobs", 20_000, 2048, 2),
]
STEP_CASES = [
    Case("cem", 5_000, 16, 25),
    Case("blobs", 1_000_000, 16, 256),
    Case("blobs", 780_000, 128, 25),
    Case("resnet-map", 49_000, 512, 256),
    Case("blobs", 48_000, 2048, 25),
]


def faiss_fit(x, K, start=None, **options):
    # By default FAISS would train on 256 rows per centre.
    model = faiss.Kmeans(x.shape[1], K, min_points_per_centroid=1, max_points_per_centroid=len(x), **options)
    model.train(x, init_centroids=start)
    return model.centroids, model.assign(x)[1]


def fit(contender, x, K, **options):
    model = ESTIMATORS[contender](K, **options).fit(x)
    return model.cluster_centers_, model.labels_


def record_inertia(timing, x):
    centres, labels = timing.result
    timing.inertia = float(np.square(x - centres[labels]).sum(dtype=np.float64))


@pytest.mark.parametrize("contender", CONTENDERS)
@pytest.mark.parametrize("case", RESTART_CASES, ids=str)
def test_ten_restarts(race, case, contender):
    """Each library's own defaults: FAISS starts from random rows and stops after 25 iterations at most."""
    x = points(case)

    def call():
        if contender == "FAISS":
            return faiss_fit(x, case.K, nredo=10)
        return fit(contender, x, case.K, n_init=10, random_state=0)

    record_inertia(race("K-Means, 10 restarts", case, contender, call), x)


@pytest.mark.parametrize("contender", CONTENDERS)
@pytest.mark.parametrize("case", STEP_CASES, ids=str)
def test_equal_starts_and_iterations(race, case, contender):
    x, start = points(case), centres_of(case)

    def call():
        if contender == "FAISS":
            return faiss_fit(x, case.K, start, niter=10)
        return fit(contender, x, case.K, init=start, max_iter=10, tol=0)

    record_inertia(race("K-Means, one start, 10 iterations", case, contender, call), x)


@pytest.mark.parametrize("contender", CONTENDERS)
@pytest.mark.parametrize("case", STEP_CASES, ids=str)
def test_nearest_centre(race, case, contender):
    x, centres = points(case), centres_of(case)
    if contender == "FAISS":
        race("Nearest centre", case, contender, lambda: faiss.knn(x, centres, 1))
    else:
        model = ESTIMATORS[contender](case.K, init=centres).fit(centres)
        race("Nearest centre", case, contender, lambda: model.predict(x), flops=2 * x.size * case.K, traffic=x.nbytes)
