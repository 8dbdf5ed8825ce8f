"""Every operation on every back end against float64 differences, on data with far rows."""

import numpy as np
import pytest
import torch
from numpy.testing import assert_allclose, assert_array_equal
from sklearn import metrics

from excavate_kernels import KMeans, kmeans_sweep, rank_by_distance, silhouette_samples
from excavate_kernels.arrays import as_matrix
from excavate_kernels.backends.reference import Backend
from excavate_kernels.kmeans import plus_plus_seeds
from excavate_kernels.points import PointSets

# Which cells get what added, and how many clusters the data then have.
KINDS = {
    "one cell of 999999": (np.s_[-1, 0], 999_999, 5),
    "one cell of 1e9": (np.s_[0, 1], 1e9, 5),
    "one cell of 1e12": (np.s_[70, 2], 1e12, 5),
    "one cell of -1e15": (np.s_[-1, 0], -1e15, 5),
    "sentinel rows": (np.s_[::25], 1e12, 5),
    "sentinels in one column": (np.s_[::25, 0], -999_999, 8),
    "two groups": (np.s_[::2], 1e6, 8),
    "a small group near zero": (np.s_[20:], 1e6, 8),
    "an offset": (np.s_[:], 1e6, 4),
}


def far_data(kind, dtype, N=128, D=5):
    cells, added, K = KINDS[kind]
    random = np.random.default_rng(0)
    x = random.normal(size=(N, D)) + 5 * random.integers(4, size=(N, 1))
    x[cells] += added
    return x.astype(dtype), K


def squared_distances(x, centres):
    return np.square(x[:, None].astype(np.float64) - centres).sum(-1)


def exact_silhouettes(x, labels):
    return metrics.silhouette_samples(np.sqrt(squared_distances(x, x)), labels, metric="precomputed")


def assert_are_means(centres, x, labels):
    for cluster, centre in enumerate(centres):
        members = x[labels == cluster].astype(np.float64)
        mean = members[0] + (members - members[0]).mean(0)
        # A float64 sum of many rows is a few digits short; a float32 centre is rounded once.
        assert_allclose(centre, mean, rtol=max(np.finfo(x.dtype).eps, 1e-14), atol=1e-6)


@pytest.fixture(params=[np.float32, np.float64])
def dtype(request, backend):
    if request.param == np.float64 and backend.name in ("triton", "cuml"):
        pytest.skip("float64 goes to the torch back end")
    return request.param


@pytest.mark.parametrize("kind", KINDS)
def test_a_fit_and_all_that_follows(backend, dtype, kind):
    x, K = far_data(kind, dtype)
    model = KMeans(K, tol=0, random_state=0).fit(x)
    distances = squared_distances(x, model.cluster_centers_)
    assert_array_equal(model.labels_, distances.argmin(1))
    assert_array_equal(model.predict(x), model.labels_)
    assert_are_means(model.cluster_centers_, x, model.labels_)
    assert_allclose([model.inertia_, -model.score(x)], distances.min(1).sum(), rtol=1e-5)
    assert_allclose(model.transform(x), np.sqrt(distances), rtol=1e-6)
    assert_allclose(silhouette_samples(x, model.labels_), exact_silhouettes(x, model.labels_), atol=1e-4)
    ranked = np.take_along_axis(distances.T, rank_by_distance(x, model.cluster_centers_), 1)
    assert_allclose(ranked, np.sort(distances.T), rtol=1e-6)


@pytest.mark.parametrize("kind", ["one cell of 1e12", "two groups"])
def test_seeds_are_those_of_float64_differences(backend, dtype, kind):

    x, K = far_data(kind, dtype, D=12)
    points = PointSets.of([as_matrix(x, "x")])
    found = plus_plus_seeds(backend, points, K, 1, np.random.RandomState(0)) + points.origin
    plain = PointSets.about(torch.from_numpy(x).double(), torch.zeros(1, 12, dtype=torch.float64))
    assert_array_equal(found.cpu(), plus_plus_seeds(Backend(), plain, K, 1, np.random.RandomState(0)))


def test_a_sweep_over_sets_of_each_kind(backend, dtype):
    kinds = {"one cell of -1e15": 64, "two groups": 50, "an offset": 40}
    sets = [far_data(kind, dtype, N)[0] for kind, N in kinds.items()]
    for x, sweep in zip(sets, kmeans_sweep(sets, [5], n_init=1), strict=True):
        distances = squared_distances(x, sweep.centres[0])
        assert_array_equal(sweep.labels[0], distances.argmin(1))
        assert_allclose(sweep.inertia, distances.min(1).sum(), rtol=1e-5)
        assert_allclose(sweep.silhouette, exact_silhouettes(x, sweep.labels[0]).mean(), atol=1e-5)


@pytest.mark.parametrize("far", [999_999, 1e9, -1e15])
def test_a_new_far_row_gets_its_nearest_centre(backend, dtype, far):
    # The centres agree in the far column, so the other one decides.
    centres = np.array([[3, 0], [3, 1], [3, 2]], dtype)
    model = KMeans(3, init=centres).fit(centres)
    assert model.predict(np.array([[far, 1.9], [far, 0.6], [far, 0.1]], dtype)).tolist() == [2, 1, 0]


def test_a_far_row_leaves_nothing_behind_in_a_cluster(backend, dtype):
    # The far row starts among the others, and is then taken out of their sum to fill the empty cluster.
    x, _ = far_data("one cell of -1e15", dtype)
    model = KMeans(3, init=np.vstack([x[:2], np.full((1, 5), 900)]), tol=0).fit(x)
    assert_are_means(model.cluster_centers_, x, model.labels_)


def test_an_empty_cluster_takes_the_farthest_row_of_a_far_group(backend, dtype):
    x = np.array([[0], [1], [1e6], [1e6 + 1], [1e6 + 2], [1e6 + 30]], dtype)
    model = KMeans(3, init=np.array([[0], [1e6], [-900]])).fit(x)
    assert_array_equal(model.cluster_centers_[:, 0], [0.5, 1e6 + 1, 1e6 + 30])


@pytest.mark.parametrize("far", [30, 1e3, 1e6])
def test_bounded_steps_give_the_nearest_centres(backend, dtype, far):
    if backend.name != "native":
        pytest.skip("only the native back end skips distances")
    # No clusters within each of two groups, so that centres creep for many steps.
    random = np.random.default_rng(0)
    x = random.normal(size=(1500, 3)) @ random.normal(size=(3, 24))
    x[::2] += far
    points = PointSets.of([torch.from_numpy(x.astype(dtype))])
    centres = points.take(torch.arange(12).view(1, 1, 12))
    k = torch.tensor([[12]], dtype=torch.int32)
    labels = k.new_full((1, 1, 1500), -1)
    sums = torch.zeros(1, 1, 12, 26, dtype=torch.float64)
    memory = backend.lloyd_memory(points, centres)
    for _ in range(25):
        distances = squared_distances(x.astype(dtype), (centres[0, 0].double() + points.origin).numpy())
        backend.lloyd_step(points, centres, k, labels, sums, memory)
        assert_allclose(distances[np.arange(1500), labels[0, 0]], distances.min(1), rtol=1e-6)


def test_the_origin_rounds_no_row():
    random = np.random.default_rng(0)
    for _ in range(100):
        offsets = random.choice([-1, 0, 1], 6) * 10 ** random.uniform(-3, 7, 6)
        x = (offsets + random.normal(size=(200, 6)) * 10 ** random.uniform(-3, 3, 6)).astype(np.float32)
        x[random.integers(200), random.integers(6)] *= random.choice([0, -1, 3, 1e3, 1e7])
        rows = torch.from_numpy(x)
        for points in (PointSets.of([rows]), PointSets.of([rows, rows[:150]])):
            assert torch.equal(points.centred[0].double(), rows.double() - points.origin[0].double())
