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
from sklearn import cluster, metrics

from excavate_kernels import KMeans, backends, kmeans_sweep, silhouette_samples

pytestmark = pytest.mark.skipif(torch.cuda.device_count() > 0, reason="with a GPU, the other tests run cuML itself")
X = np.random.default_rng(0).normal(size=(90, 3)).astype(np.float32) + np.arange(90, dtype=np.float32)[:, None] % 3 * 9


@pytest.fixture
def calls(monkeypatch):
    """Runs the back end on the CPU, with NumPy for CuPy and scikit-learn for cuML, and records its calls."""
    pytest.importorskip("triton")
    made = []

    class Model:
        def __init__(self, **options):
            made.append(("__init__", (self,), options))
            self.options = {name: value for name, value in options.items() if name != "output_type"}

        def fit(self, x, **options):
            made.append(("fit", (self, x), options))
            return cluster.KMeans(**self.options).fit(x, **options)

    def samples(x, labels, **options):
        made.append(("cython_silhouette_samples", (x, labels), options))
        return metrics.silhouette_samples(x, labels)

    for name, module in {
        "cupy": SimpleNamespace(from_dlpack=np.from_dlpack),
        "cuml.cluster": SimpleNamespace(KMeans=Model),
        "cuml.metrics.cluster": SimpleNamespace(silhouette_samples=samples),
    }.items():
        monkeypatch.setitem(sys.modules, name, module)
    monkeypatch.setattr(torch.cuda, "synchronize", lambda: made.append(("synchronize", (), {})))
    backend = importlib.import_module("excavate_kernels.backends.cuml").create()
    monkeypatch.setattr(backends, "_load", lambda _: backend)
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
