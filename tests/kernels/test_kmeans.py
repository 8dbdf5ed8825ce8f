import pickle

import numpy as np
import pytest
import torch
from numpy.testing import assert_allclose, assert_array_equal
from scipy import sparse
from sklearn import cluster, metrics
from sklearn.base import clone
from sklearn.datasets import make_blobs
from sklearn.exceptions import ConvergenceWarning
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler
from sklearn.utils.estimator_checks import parametrize_with_checks

from excavate_kernels import KMeans, kmeans_sweep


def blobs(n=200, features=5, centres=4, dtype=np.float32, spread=2.0):
    return make_blobs(n, features, centers=centres, cluster_std=spread, random_state=0)[0].astype(dtype)


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@pytest.mark.parametrize("init", ["k-means++", "random", "array"])
@pytest.mark.parametrize("weighted", [False, True])
def test_one_seed_gives_scikit_learns_clustering(backend, dtype, init, weighted):
    x = blobs(dtype=dtype)
    weights = np.random.default_rng(0).integers(0, 4, len(x)) if weighted else None
    options = {"init": x[:4], "n_init": 1} if init == "array" else {"init": init, "n_init": 2}
    ours, theirs = (
        kind(4, random_state=3, **options).fit(x, sample_weight=weights) for kind in (KMeans, cluster.KMeans)
    )
    assert_array_equal(ours.labels_, theirs.labels_)
    assert_allclose(ours.cluster_centers_, theirs.cluster_centers_, atol=1e-4)
    assert ours.cluster_centers_.dtype == dtype
    assert ours.inertia_ == pytest.approx(theirs.inertia_, rel=1e-4)
    assert backend.name == "cuml" or ours.n_iter_ == theirs.n_iter_
    assert_array_equal(ours.predict(x), ours.labels_)
    assert_allclose(ours.transform(x), theirs.transform(x), atol=1e-3)
    assert ours.score(x, sample_weight=weights) == pytest.approx(-ours.inertia_, rel=1e-4)


@pytest.mark.parametrize("seed", range(6))
def test_result_is_a_fixed_point_on_random_shapes(backend, seed):
    random = np.random.default_rng(seed)
    N, D = random.choice([1, 2, 63, 65, 129]), random.choice([1, 3, 8, 9, 33])
    # Few distinct values, for ties and duplicates, far from zero.
    x = (random.integers(0, 4, (N, D)) + random.choice([0, 4096])).astype(np.float32)
    K = random.integers(1, min(len(np.unique(x, axis=0)), 6) + 1)
    model = KMeans(K, tol=0, random_state=seed).fit(x)
    distances = ((x[:, None].astype(float) - model.cluster_centers_) ** 2).sum(-1)
    own = distances[np.arange(N), model.labels_]
    assert_allclose(own, distances.min(1), atol=0.02)  # centres near 4096 are rounded to 0.0005
    assert model.inertia_ == pytest.approx(own.sum(), rel=1e-3, abs=1e-3)
    assert_allclose([x[model.labels_ == j].mean(0, dtype=float) for j in range(K)], model.cluster_centers_, atol=1e-3)


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_more_clusters_than_distinct_points_stops_and_says_so(backend, dtype):
    x = blobs(9, dtype=dtype)[np.arange(17) % 9]
    with pytest.warns(ConvergenceWarning, match=r"distinct clusters \(9\)"):
        model = KMeans(10, tol=0, random_state=0).fit(x)
    assert model.n_iter_ < 10
    assert np.isfinite(model.cluster_centers_).all()
    assert model.inertia_ < 1e-8


def test_an_empty_cluster_takes_the_farthest_row(backend):
    x = np.array([[0], [1], [2], [30]], np.float32)
    model = KMeans(2, init=np.array([[1], [900]])).fit(x)
    assert_allclose(sorted(model.cluster_centers_[:, 0]), [1, 30], atol=1e-5)


def test_a_constant_shift_changes_nothing(backend):
    x = np.round(blobs() * 16) / 16  # so that the shifted values are exact
    near, far = (KMeans(4, random_state=0).fit(x + shift) for shift in (0, 65536))
    assert_array_equal(near.labels_, far.labels_)
    assert far.inertia_ == pytest.approx(near.inertia_, rel=1e-4)


def test_threads_change_no_bit():
    x, threads, fits = blobs(30_000, 20, spread=8), torch.get_num_threads(), []
    try:
        for count in (1, 2, 5):
            torch.set_num_threads(count)
            fits.append(KMeans(7, n_init=3, random_state=0).fit(x))
    finally:
        torch.set_num_threads(threads)
    for fit in fits[1:]:
        assert_array_equal(fit.labels_, fits[0].labels_)
        assert_array_equal(fit.cluster_centers_, fits[0].cluster_centers_)


@pytest.mark.filterwarnings("ignore::RuntimeWarning")  # the interpreter's NumPy
@pytest.mark.parametrize("bad", [np.nan, np.inf, -np.inf])
def test_nan_and_infinity_are_named(backend, bad):
    x = blobs()
    model = KMeans(2, random_state=0).fit(x)
    x[150, 3] = bad
    for call in (KMeans(2).fit, model.predict, model.transform):
        with pytest.raises(ValueError, match="NaN or infinity, first at row 150, column 3"):
            call(x)


@pytest.mark.parametrize(
    ("change", "message"),
    [({"n_clusters": 3.0}, "n_clusters"), ({"random_state": -1}, "random_state"), ({"copy_x": 1}, "copy_x")],
)
def test_an_earlier_valid_fit_lets_no_bad_parameter_through(change, message):
    model = KMeans(3, random_state=0).fit(blobs())
    with pytest.raises(ValueError, match="n_samples=2 should be >= n_clusters=3"):
        model.fit(blobs()[:2])
    with pytest.raises(ValueError, match=message):
        model.set_params(**change).fit(blobs())


def test_long_fits_follow_scikit_learn_through_empty_clusters():
    x = np.random.default_rng(0).normal(size=(4000, 24))
    start = np.vstack([x[:19], np.full((1, 24), 50)])
    ours, theirs = (kind(20, init=start, tol=0).fit(x) for kind in (KMeans, cluster.KMeans))
    assert theirs.n_iter_ > 30
    assert_array_equal(ours.labels_, theirs.labels_)


def test_tensors_in_give_tensors_out(device):
    x = torch.from_numpy(blobs()).to(device).requires_grad_()
    with torch.autocast(device.type):
        model = KMeans(3, random_state=0).fit(x)
    for result in (model.labels_, model.cluster_centers_, model.predict(x), model.transform(x)):
        assert result.device == x.device
    assert model.cluster_centers_.dtype == torch.float32


def test_pipelines_clone_and_pickle():
    x = blobs()
    ours, theirs = (make_pipeline(StandardScaler(), kind(3, random_state=1)) for kind in (KMeans, cluster.KMeans))
    restored = pickle.loads(pickle.dumps(clone(ours).fit(x)))
    assert_array_equal(restored.predict(x), theirs.fit(x).predict(x))


def test_sparse_input_gets_scikit_learns_answer():
    x = sparse.csr_matrix(blobs())
    ours, theirs = (kind(3, random_state=1).fit(x) for kind in (KMeans, cluster.KMeans))
    assert_array_equal(ours.cluster_centers_, theirs.cluster_centers_)
    assert_array_equal(ours.fit(x.toarray()).predict(x), ours.labels_)


def _fails_in_scikit_learn_too(_):
    reason = "weighted rows and repeated rows draw different seeds"
    return {f"check_sample_weight_equivalence_on_{kind}_data": reason for kind in ("dense", "sparse")}


@parametrize_with_checks([KMeans(2, n_init=2)], expected_failed_checks=_fails_in_scikit_learn_too)
def test_estimator_conventions(estimator, check):
    check(estimator)


def test_sweep_scores_ragged_sets(backend):
    sets = [blobs(90, 3, 3, spread=0.3), blobs(140, 3, 2, spread=0.3), blobs(70, 18, 4, spread=0.3)]
    ks = [2, 3, 4]
    for x, sweep, truth in zip(sets, kmeans_sweep(sets, ks, n_init=1), (3, 2, 4), strict=True):
        assert ks[sweep.silhouette.argmax()] == truth
        for k, centres, labels, inertia, score in zip(ks, *vars(sweep).values(), strict=True):
            assert len(set(labels)) == k
            assert inertia == pytest.approx(((x - centres[labels]) ** 2).sum(), rel=1e-4)
            assert score == pytest.approx(metrics.silhouette_score(x, labels), abs=1e-5)


def test_sweep_samples_silhouettes_and_scores_one_cluster_as_zero():
    x = blobs(3000)
    sampled, small, collapsed = kmeans_sweep([x, x[:800], np.ones((900, 5), np.float32)], [1, 4])
    assert sampled.silhouette == pytest.approx([0, metrics.silhouette_score(x, sampled.labels[1])], abs=0.02)
    assert small.silhouette[1] == pytest.approx(metrics.silhouette_score(x[:800], small.labels[1]), abs=1e-5)
    assert collapsed.silhouette.tolist() == [0, 0]
