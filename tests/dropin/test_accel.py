import pickle
import subprocess
import sys
import textwrap

import numpy as np
import pandas as pd
import pytest
import torch
from numpy.testing import assert_allclose, assert_array_equal
from scipy import sparse
from sklearn.cluster import KMeans, k_means
from sklearn.datasets import make_blobs
from sklearn.metrics import silhouette_samples
from sklearn.metrics import silhouette_score as aliased_score

from excavate.dropin import accel
from excavate_kernels import backend_status, backends

pytestmark = pytest.mark.skipif(not backend_status()["native"].available, reason="the extension is not built")
X = make_blobs(300, 5, centers=4, cluster_std=2, random_state=0)[0]
OURS = "cuda" if torch.cuda.device_count() else "cpu"
FUNCTIONS = (
    "KMeans.fit",
    "KMeans.predict",
    "KMeans.score",
    "KMeans.transform",
    "silhouette_score",
    "silhouette_samples",
)


def job(x):
    model = KMeans(4, n_init=3, random_state=0).fit(x)
    return (
        model.cluster_centers_,
        model.predict(x),
        model.score(x) / len(X),
        model.transform(x),
        aliased_score(x, model.labels_),
        silhouette_samples(x, model.labels_),
    )


@pytest.mark.parametrize(
    ("kind", "served_by"),
    [
        (np.float32, OURS),
        (np.int64, "cpu"),
        (np.ndarray.tolist, "cpu"),
        (torch.from_numpy, "cpu"),
        (lambda x: pd.DataFrame(x, columns=list("abcde")), "cpu"),
        (sparse.csr_matrix, "scikit-learn"),
    ],
)
def test_names_imported_earlier_give_scikit_learns_answers(kind, served_by):
    with accel() as tally:
        found = job(kind(X))
    assert tally.calls == {(name, served_by): 1 for name in FUNCTIONS}
    for ours, theirs in zip(found, job(kind(X)), strict=True):
        assert type(ours) is type(theirs)
        assert np.asarray(ours).dtype == np.asarray(theirs).dtype
        assert_allclose(ours, theirs, atol=1e-4)


def test_everything_is_put_back_after_an_error_and_nesting_counts_in_both(capsys):
    before, finders = dict(vars(KMeans)), list(sys.meta_path)
    with accel(summary=False) as outer:
        with pytest.raises(ZeroDivisionError), accel() as inner:
            k_means(X, 3)[2] / 0
        k_means(X, 3)
    job(X)
    assert (inner.calls.total(), outer.calls.total()) == (1, 2)
    assert (dict(vars(KMeans)), sys.meta_path) == (before, finders)
    assert capsys.readouterr().err.count("KMeans.fit") == 1


def test_a_fitted_model_is_scikit_learns_own():
    with accel():
        model = KMeans(4, random_state=0).fit(X)
        stored = pickle.dumps(model)
    assert b"excavate" not in stored
    assert_array_equal(pickle.loads(stored).predict(X), model.labels_)


@pytest.mark.parametrize("far", [np.s_[-1, 0], np.s_[::2]], ids=["one cell", "half of the rows"])
def test_far_rows_get_the_answers_of_float64(far):
    x = X.astype(np.float32)
    x[far] += 999_999
    with accel():
        model = KMeans(8, n_init=3, random_state=0)
        transformed = model.fit_transform(x)
        predicted, score = model.predict(x), model.score(x)
    distances = np.square(x[:, None].astype(float) - model.cluster_centers_).sum(-1)
    assert_array_equal(model.labels_, distances.argmin(1))
    assert_array_equal(predicted, model.labels_)
    assert_allclose(-score, distances.min(1).sum(), rtol=1e-5)
    assert_allclose(transformed, np.sqrt(distances), rtol=1e-6)


@pytest.mark.filterwarnings("error")
def test_transform_keeps_names_and_the_wider_type():
    frame = pd.DataFrame(X, columns=list("abcde"))
    model = KMeans(4, random_state=0).set_output(transform="pandas").fit(frame)
    with accel():
        found = model.transform(frame.astype(np.float32))
    pd.testing.assert_frame_equal(found, model.transform(frame.astype(np.float32)), atol=1e-4)


def test_a_subclass_keeps_its_own_seeding():
    class FirstRows(KMeans):
        def _init_centroids(self, X, **options):
            return X[: self.n_clusters].copy()

    with accel():
        found = FirstRows(9, max_iter=1).fit(X).cluster_centers_
    assert_allclose(found, KMeans(9, init=X[:9], max_iter=1).fit(X).cluster_centers_)


def test_with_no_fast_back_end_scikit_learn_keeps_the_work(monkeypatch):
    monkeypatch.setattr(backends, "_STATUS", {n: backends.BackendStatus(n == "torch", "") for n in backend_status()})
    with accel() as tally:
        job(X)
    assert tally.calls == {(name, "scikit-learn"): 1 for name in FUNCTIONS}


@pytest.fixture
def command(tmp_path, plain_environment):
    def run(script, *arguments):
        (tmp_path / "job.py").write_text(textwrap.dedent(script))
        line = [sys.executable, "-m", "excavate", "accel", *arguments]
        return subprocess.run(line, cwd=tmp_path, env=plain_environment, capture_output=True, text=True, timeout=300)

    return run


@pytest.mark.parametrize("target", [["job.py"], ["-m", "job"]])
def test_a_program_gets_its_arguments_and_its_exit_status(command, target):
    script = """
        import sys
        print(__name__, *sys.argv[1:], "numpy" in sys.modules)
        import sklearn.cluster
        sklearn.cluster.KMeans(2).fit([[0], [1], [5]])
        sys.exit(7)
    """
    done = command(script, *target, "--help", "-m", "--", "x")
    assert (done.returncode, done.stdout) == (7, "__main__ --help -m -- x False\n")
    assert "KMeans.fit" in done.stderr
    assert "sped up on the" in done.stderr


def test_a_failing_program_shows_its_own_error(command):
    done = command("raise EOFError('mine')", "job.py")
    assert done.returncode == 1
    assert "EOFError: mine" in done.stderr
    assert "sped up nothing" in done.stderr


@pytest.mark.parametrize("target", [["absent.py"], ["-m", "absent"]])
def test_a_missing_program_is_one_message(command, target):
    done = command("", *target)
    assert (done.returncode, done.stderr.count("\n")) == (2, 1)


def test_workers_forked_after_torch_ran_do_not_hang(command):
    script = """
        import multiprocessing, numpy as np, torch
        from sklearn.metrics import silhouette_score
        torch.ones(1 << 22).exp()
        def job(seed):
            return silhouette_score(np.random.rand(4000, 16), np.arange(4000) % 2) < 0.1
        with multiprocessing.get_context("fork").Pool(2) as pool:
            print(pool.map_async(job, range(2)).get(60))
    """
    assert command(script, "job.py").stdout == "[True, True]\n"


@pytest.mark.slow
def test_scikit_learns_own_tests_pass(command, plain_environment):
    plain_environment["SKLEARN_RUN_FLOAT32_TESTS"] = "1"
    modules = [
        "cluster.tests.test_k_means",
        "metrics.cluster.tests.test_unsupervised",
        "metrics.cluster.tests.test_common",
    ]
    # These two look inside scikit-learn's own loop, which does not run: at its private _tol, and at its BLAS threads.
    public = "not test_kmeans_tol_scaled_by_mean_feature_variance and not test_kmeans_blas_limited_in_openmp_loop"
    options = "-q", "-p", "no:cacheprovider", "-k", public
    done = command("", "-m", "pytest", *options, "--pyargs", *(f"sklearn.{name}" for name in modules))
    assert done.returncode == 0, done.stdout[-3000:]
    assert done.stderr.count("sped up on the") == len(FUNCTIONS)


def test_the_notebook_extension(tmp_path, plain_environment):
    cells = [
        "from sklearn.metrics import silhouette_score",
        "%load_ext excavate.dropin",
        "silhouette_score([[0], [1], [5]], [0, 0, 1])",
        "%unload_ext excavate.dropin",
        "silhouette_score([[0], [1], [5]], [0, 0, 1])",
        "%accel",
    ]
    done = subprocess.run(
        [sys.executable, "-m", "IPython", "--ipython-dir", tmp_path, "-c", "\n".join(cells)],
        env=plain_environment,
        capture_output=True,
        text=True,
    )
    assert "silhouette_score 1 call" in " ".join(done.stdout.split())
