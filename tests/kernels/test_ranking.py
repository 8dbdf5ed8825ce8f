import numpy as np
import pytest
from numpy.testing import assert_array_equal
from scipy.spatial.distance import cdist

from excavate_kernels import rank_by_distance


@pytest.mark.parametrize("seed", range(6))
@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_order_and_ties_on_random_shapes(backend, seed, dtype):
    random = np.random.default_rng(seed)
    N, D, K = random.choice([1, 65, 129, 700]), random.choice([1, 6, 17]), random.choice([1, 7, 70])
    x, centres = ((random.integers(0, 5, (n, D)) + 10_000).astype(dtype) for n in (N, K))
    expected = cdist(centres, x, "sqeuclidean").argsort(1, kind="stable")
    assert_array_equal(rank_by_distance(x, centres), expected)
    assert_array_equal(rank_by_distance(x, centres, top=min(N, 3)), expected[:, :3])


@pytest.mark.parametrize(
    ("x", "centres", "top", "message"),
    [
        (np.ones((4, 2)), np.ones((1, 3)), None, "x has 2 features and centres has 3"),
        (np.ones((4, 2)), np.ones((1, 2)), 5, "top must be"),
        (np.ones(4), np.ones((1, 2)), None, "2D array"),
        (np.array([[0, np.nan]]), np.ones((1, 2)), None, "x contains NaN"),
        (np.ones((4, 2)), np.array([[0, np.inf]]), None, "centres contains NaN or infinity"),
        (np.full((4, 2), 1e30, np.float32), np.ones((1, 2)), None, "too large"),
    ],
)
def test_bad_input_is_named(x, centres, top, message):
    with pytest.raises(ValueError, match=message):
        rank_by_distance(x, centres, top)
