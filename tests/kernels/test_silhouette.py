import numpy as np
import pytest
import torch
from numpy.testing import assert_allclose
from scipy import sparse
from scipy.spatial.distance import cdist
from sklearn import metrics

from excavate_kernels import silhouette_samples, silhouette_score


def exact(x, labels):
    return metrics.silhouette_samples(cdist(x, x), labels, metric="precomputed")


@pytest.mark.parametrize("seed", range(6))
@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_random_shapes(backend, seed, dtype):
    random = np.random.default_rng(seed)
    N, D = random.choice([3, 64, 65, 129, 200]), random.choice([1, 6, 9, 16, 40])
    labels = random.permutation(N) % random.integers(2, min(N, 40))
    x = (random.normal(size=(N, D)) + labels[:, None] % 3 + random.choice([0, 1000])).astype(dtype)
    x[-1] = x[0]
    values = silhouette_samples(x, labels)
    assert values.dtype == dtype
    assert_allclose(values, exact(x, labels), atol=2e-5 if dtype == np.float32 else 1e-12)


@pytest.mark.parametrize("N", [256, 300, 2500, 2900])
def test_sets_of_many_bands(backend, N):
    if backend.name == "triton" and not torch.cuda.is_available():
        pytest.skip("too slow in the interpreter")
    random = np.random.default_rng(0)
    labels = random.integers(5, size=N)
    x = (random.normal(size=(N, 20)) + labels[:, None]).astype(np.float32)
    assert_allclose(silhouette_samples(x, labels), metrics.silhouette_samples(x, labels), atol=1e-5)


def test_a_singleton_scores_zero(backend):
    values = silhouette_samples(np.array([[0], [0.1], [1]], np.float32), [0, 0, 1])
    assert_allclose(values, [0.9, 8 / 9, 0], atol=1e-6)


def test_close_points_far_from_the_mean_keep_their_distance(backend):
    random = np.random.default_rng(0)
    labels = np.arange(160) % 4
    x = random.normal(size=(160, 16)) * 0.01 + (labels[:, None] % 2) * 0.02 + (labels[:, None] // 2) * 50
    x = x.astype(np.float32)
    assert_allclose(silhouette_samples(x, labels), exact(x, labels), atol=1e-4)


@pytest.mark.parametrize("labels", [[0, 0, 0, 0], [0, 1, 2, 3]])
def test_one_cluster_or_one_per_row_is_refused(labels):
    with pytest.raises(ValueError, match="Valid values are 2 to n_samples - 1"):
        silhouette_score(np.eye(4), labels)


@pytest.mark.parametrize("names", [["b", "a", "c"], [-1, 10**12, 3], [0.5, 0.25, 2.0], np.array([1, 2, 200], np.uint8)])
def test_any_label_values(names):
    x, codes = np.random.default_rng(0).normal(size=(30, 2)), np.arange(30) % 3
    assert silhouette_score(x, np.asarray(names)[codes]) == pytest.approx(metrics.silhouette_score(x, codes))


@pytest.mark.parametrize(
    "options", [{"sample_size": 20, "random_state": 4}, {"metric": "cosine"}, {"metric": "minkowski", "p": 3}]
)
@pytest.mark.parametrize("kind", [np.asarray, torch.from_numpy])
def test_scikit_learns_arguments(options, kind):
    x, labels = np.random.default_rng(0).normal(size=(50, 3)), np.arange(50) % 3
    assert silhouette_score(kind(x), kind(labels), **options) == pytest.approx(
        metrics.silhouette_score(x, labels, **options)
    )


def test_sparse_input():
    x, labels = np.random.default_rng(0).normal(size=(50, 3)), np.arange(50) % 3
    assert_allclose(silhouette_samples(sparse.csr_matrix(x), labels), metrics.silhouette_samples(x, labels))


def test_bad_input_is_named():
    x = np.ones((5, 2))
    with pytest.raises(ValueError, match="one label for each of the 5 rows"):
        silhouette_score(x, [0, 1])
    with pytest.raises(ValueError, match="labels contains NaN"):
        silhouette_score(x, [0, 1, 1, 0, np.nan])
    x[1, 0] = np.inf
    with pytest.raises(ValueError, match="first at row 1, column 0"):
        silhouette_score(x, [1, 1, 1, 0, 0])
