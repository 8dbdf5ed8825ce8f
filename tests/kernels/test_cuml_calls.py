"""The cuML back end's calls, made to stand-ins and checked against the signatures in cuML's own wheel."""

import importlib
import inspect
import os
import re
import sys
import zipfile
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from numpy.testing import assert_allclose, assert_array_equal
from scipy.spatial.distance import cdist
from sklearn import cluster, metrics

from excavate.runs import doctor
from excavate_kernels import KMeans, backends, kmeans_sweep, silhouette_samples

pytestmark = pytest.mark.skipif(torch.cuda.device_count() > 0, reason="with a GPU, the other tests run cuML itself")
X = np.random.default_rng(0).normal(size=(90, 3)).astype(np.float32) + np.arange(90, dtype=np.float32)[:, None] % 3 * 9


def distances_from_products(a, b):
    return np.maximum(np.square(a).sum(1)[:, None] + np.square(b).sum(1) - 2 * a @ b.T, 0)


def lloyd_as_in_cuvs(x, *, init, max_iter, tol, sample_weight, **_):
    """In float32, and it stops once either the centres' shift or the relative fall in cost is under ``tol``."""
    centres, last_cost, steps = init.copy(), np.inf, 0
    while steps < max_iter:
        steps += 1
        distances, before = distances_from_products(x, centres), centres.copy()
        labels, cost = distances.argmin(1), distances.min(1).sum()
        for label in np.unique(labels):
            weights = None if sample_weight is None else sample_weight[labels == label]
            centres[label] = np.average(x[labels == label], 0, weights)
        if cost / last_cost > 1 - tol or np.square(centres - before).sum() < tol:
            break
        last_cost = cost
    return SimpleNamespace(cluster_centers_=centres, n_iter_=steps)


@pytest.fixture
def calls(monkeypatch):
    """Runs the back end on the CPU, with NumPy for CuPy and cuML, and records its calls."""
    pytest.importorskip("triton")
    made = []

    class Model:
        def __init__(self, **options):
            made.append(("__init__", (self,), options))
            self.options = options

        def fit(self, x, **options):
            made.append(("fit", (self, x), options))
            return lloyd_as_in_cuvs(x, **self.options, **options)

    def samples(x, labels, **options):
        made.append(("cython_silhouette_samples", (x, labels), options))
        distances = np.sqrt(distances_from_products(x, x)) * (1 - np.eye(len(x), dtype=x.dtype))
        return metrics.silhouette_samples(distances, labels, metric="precomputed")

    for name, module in {
        "cupy": SimpleNamespace(from_dlpack=np.from_dlpack),
        "cuml.cluster": SimpleNamespace(KMeans=Model),
        "cuml.metrics.cluster": SimpleNamespace(silhouette_samples=samples),
    }.items():
        monkeypatch.setitem(sys.modules, name, module)
    monkeypatch.setattr(torch.cuda, "synchronize", lambda: made.append(("synchronize", (), {})))
    backend = importlib.import_module("excavate_kernels.backends.cuml").create()
    monkeypatch.setattr(backends, "_load", lambda name: backends.Backend() if name == "torch" else backend)
    yield made
    del sys.modules["excavate_kernels.backends.cuml"]


def test_whole_fits_go_to_cuml_between_synchronisations(calls):
    model = KMeans(3, random_state=0).fit(X)
    assert_array_equal(model.labels_, cluster.KMeans(3, random_state=0).fit_predict(X))
    assert_allclose(silhouette_samples(X, model.labels_ * 5), metrics.silhouette_samples(X, model.labels_), atol=1e-5)
    assert [name for name, *_ in calls] == [
        *("synchronize", "__init__", "fit", "synchronize"),
        *("synchronize", "cython_silhouette_samples", "synchronize"),
    ]
    assert calls[1][2]["output_type"] == "cupy"
    assert calls[5][2]["chunksize"] < 40_000


def test_a_sweep_fits_each_problem(calls):
    for x, sweep in zip((X, X[:50]), kmeans_sweep([X, X[:50]], [2, 3], n_init=1), strict=True):
        assert_allclose(sweep.silhouette, [metrics.silhouette_score(x, labels) for labels in sweep.labels], atol=1e-5)
    assert sum(name == "fit" for name, *_ in calls) == 4


@pytest.mark.parametrize("scale", [1 / 255, 1, 256])
def test_the_tolerance_means_what_it_does_in_scikit_learn(calls, scale):
    x = (np.random.default_rng(0).uniform(0, 255, (600, 3)) * scale).astype(np.float32)
    ours, theirs = (kind(8, init=x[:8], tol=1e-3).fit(x) for kind in (KMeans, cluster.KMeans))
    assert "fit" in [name for name, *_ in calls]
    assert theirs.n_iter_ > 5
    assert_array_equal(ours.labels_, theirs.labels_)


@pytest.mark.parametrize("far", [np.s_[-1, 0], np.s_[::30], np.s_[::2]], ids=["one cell", "sentinels", "two groups"])
def test_far_rows_stay_on_our_kernels(calls, far):
    x = X.copy()
    x[far] += 1e6
    model = KMeans(6, tol=0, random_state=0).fit(x)
    means = [x[model.labels_ == label].mean(0, dtype=float) for label in range(6)]
    assert_allclose(model.cluster_centers_, means, rtol=2e-7, atol=1e-6)
    expected = metrics.silhouette_samples(cdist(x, x), model.labels_, metric="precomputed")
    assert_allclose(silhouette_samples(x, model.labels_), expected, atol=1e-5)
    assert calls == []


def test_the_doctor_notices_a_misread_tolerance(calls, monkeypatch):
    cuml, cpu = backends._load("cuml"), torch.device("cpu")
    # Our own primitives are not what is checked here, and the interpreter would take long over them.
    for primitive in ("nearest", "squared_distances"):
        monkeypatch.setattr(cuml, primitive, getattr(backends.Backend(), primitive))
    assert doctor._slow_convergence(cpu)[0]

    def unscaled(x, weights, start, *, max_iter, tolerance):
        fit = lloyd_as_in_cuvs(x.numpy(), init=start.numpy(), max_iter=max_iter, tol=tolerance, sample_weight=None)
        return torch.from_numpy(fit.cluster_centers_), fit.n_iter_

    monkeypatch.setattr(cuml, "fit_centres", unscaled)
    assert not doctor._slow_convergence(cpu)[0]


def test_calls_fit_the_real_signatures(calls):
    wheel = next(Path(os.environ.get("EXCAVATE_CUML_WHEELS", "none")).glob("cuml*.whl"), None)
    if wheel is None:
        pytest.skip("set EXCAVATE_CUML_WHEELS to a folder filled by: pip download --no-deps cuml-cu13")
    with zipfile.ZipFile(wheel) as archive:
        source = archive.read("cuml/cluster/kmeans.pyx").decode().partition("\nclass KMeans")[2]
        source += archive.read("cuml/metrics/cluster/silhouette_score.pyx").decode()
        assert b"cython_silhouette_samples as silhouette_samples" in archive.read("cuml/metrics/cluster/__init__.py")
    silhouette_samples(X, KMeans(3).fit_predict(X, sample_weight=np.ones(len(X))))
    checked = [call for call in calls if call[0] != "synchronize"]
    assert len(checked) == 3
    for name, arguments, options in checked:
        parameters = re.search(rf"def {name}\((.*?)\)( -> \S+)?:", source, re.DOTALL)[1]
        inspect.signature(eval(f"(lambda {parameters}: None)")).bind(*arguments, **options)
