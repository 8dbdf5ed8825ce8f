import numpy as np
import pytest
from numpy.testing import assert_allclose
from sklearn.metrics import accuracy_score, matthews_corrcoef

from excavate_kernels import agreement_matrix


@pytest.mark.parametrize(("statistic", "oracle"), [("mcc", matthews_corrcoef), ("raw", accuracy_score)])
@pytest.mark.parametrize("N", [31, 257])
def test_against_scikit_learn_on_the_known_rows(backend, statistic, oracle, N):
    random = np.random.default_rng(N)
    a, b = (random.choice([0, 1, np.nan], (N, C), p=[0.5, 0.3, 0.2]) for C in (3, 4))
    for left, right in ((a, b), (b, b)):
        expected = [[oracle(u[known], v[known]) for v in right.T for known in [~np.isnan(u + v)]] for u in left.T]
        assert_allclose(agreement_matrix(left, right, statistic), expected, atol=1e-6)


def test_undefined_agreement_is_zero(backend):
    a = np.array([[1, 1], [1, np.nan], [1, np.nan]])
    b = np.array([[np.nan], [0], [1]])
    assert agreement_matrix(a, b).tolist() == [[0], [0]]
    assert agreement_matrix(a, b, "raw").tolist() == [[0.5], [0]]


def test_counts_stay_exact_past_float32():
    a = np.zeros((2**24 + 3, 1), np.float32)
    a[:2] = 1
    b = np.roll(a, 1)
    assert agreement_matrix(a, b)[0, 0] == pytest.approx(0.5, abs=1e-6)


def test_bad_input_is_named(backend):
    with pytest.raises(ValueError, match=r"b must hold only 1, 0 and NaN .* 0.25 at row 1, column 0"):
        agreement_matrix([[1], [0]], [[1], [0.25]])
    with pytest.raises(ValueError, match="a has 2 rows and b has 1"):
        agreement_matrix([[1], [0]], [[1]])
    with pytest.raises(ValueError, match="'mcc' or 'raw'"):
        agreement_matrix([[1]], [[1]], "kappa")
