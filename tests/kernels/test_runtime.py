"""Choosing a back end, and how calls behave among other arrays, threads and processes."""

import subprocess
import sys
import textwrap
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch

from excavate_kernels import (
    BackendError,
    KMeans,
    backend_status,
    backends,
    rank_by_distance,
    select_backend,
    silhouette_score,
    use_backend,
)
from excavate_kernels.arrays import as_matrix

CPU, CUDA = torch.device("cpu"), torch.device("cuda", 0)
needs_native = pytest.mark.skipif(not backend_status()["native"].available, reason="the extension is not built")


def run(script, environment):
    done = subprocess.run(
        [sys.executable, "-c", textwrap.dedent(script)], env=environment, capture_output=True, text=True, timeout=120
    )
    assert done.returncode == 0, done.stderr
    return done.stdout.split()


@pytest.mark.parametrize(
    ("absent", "device", "dtype", "single", "expected"),
    [
        ((), CPU, torch.float32, True, "native"),
        (("native",), CPU, torch.float32, True, "torch"),
        ((), CUDA, torch.float32, True, "cuml"),
        ((), CUDA, torch.float32, False, "triton"),
        ((), torch.device("cuda", 1), torch.float32, True, "triton"),
        (("cuml",), CUDA, torch.float32, True, "triton"),
        (("cuml", "triton"), CUDA, torch.float32, True, "torch"),
        ((), CUDA, torch.float64, False, "torch"),
        ((), torch.device("mps"), torch.float32, True, "torch"),
    ],
)
def test_which_back_end_serves(monkeypatch, absent, device, dtype, single, expected):
    monkeypatch.setattr(backends, "_STATUS", {n: backends.BackendStatus(n not in absent, "") for n in backend_status()})
    monkeypatch.setattr(backends, "_load", lambda name: name)
    assert select_backend(device, dtype, single=single) == expected


def test_an_absent_back_end_is_an_error(monkeypatch):
    monkeypatch.setitem(backends._STATUS, "cuml", backends.BackendStatus(False, "no GPU"))
    with pytest.raises(BackendError, match="not available: no GPU"), use_backend("cuml"):
        pass
    monkeypatch.setenv("EXCAVATE_BACKEND", "tpu")
    with pytest.raises(BackendError, match="Unknown back end 'tpu'"):
        rank_by_distance(np.eye(2), np.eye(2))
    monkeypatch.setenv("EXCAVATE_BACKEND", "torch")
    assert select_backend(CPU).name == "torch"


def test_import_is_light(plain_environment):
    script = """
        import sys, torch, excavate_kernels
        print(torch.cuda.is_initialized())
        print(*(name in sys.modules for name in ("cuml", "sklearn", "excavate", "excavate_cem")))
    """
    assert run(script, plain_environment) == ["False"] * 5


@pytest.mark.filterwarnings("error")
def test_arrays_are_shared_and_any_layout_works():
    x = np.random.default_rng(0).normal(size=(40, 6)).astype(np.float32)
    expected = rank_by_distance(x, x[:2])
    x.flags.writeable = False
    assert as_matrix(x, "x").data_ptr() == x.ctypes.data
    for same in (
        x,
        np.asfortranarray(x),
        np.repeat(x, 2, 1)[:, ::2],
        x[::-1].copy()[::-1],
        x.astype(">f4"),
        x.tolist(),
    ):
        assert np.array_equal(rank_by_distance(same, x[:2]), expected)


@pytest.mark.skipif(not torch.cuda.device_count(), reason="needs a GPU")
def test_cupy_in_gives_cupy_out():
    cupy = pytest.importorskip("cupy")
    x = cupy.random.rand(100, 4, dtype=cupy.float32)
    assert as_matrix(x, "x").data_ptr() == x.data.ptr
    assert isinstance(rank_by_distance(x, x[:2]), cupy.ndarray)
    assert isinstance(KMeans(3).fit(x).labels_, cupy.ndarray)


def test_calls_from_threads_agree():
    x = np.random.default_rng(0).normal(size=(3000, 16)).astype(np.float32)

    def job(_):
        return silhouette_score(x, KMeans(5, n_init=2, random_state=0).fit_predict(x))

    with ThreadPoolExecutor(4) as pool:
        assert set(pool.map(job, range(8))) == {job(0)}


@needs_native
def test_a_long_call_releases_the_gil():
    x = np.random.default_rng(0).normal(size=(40_000, 32)).astype(np.float32)
    worker = threading.Thread(target=silhouette_score, args=(x, np.arange(len(x)) % 2))
    ticks = [time.perf_counter()]
    worker.start()
    while worker.is_alive():
        time.sleep(0.001)
        ticks.append(time.perf_counter())
    assert np.diff(ticks).max() < (ticks[-1] - ticks[0]) / 2


@needs_native
def test_ctrl_c_stops_a_long_call_that_holds_no_square_matrix(plain_environment):
    # Left alone, this would take minutes, and 4 TB if it stored the distances.
    script = """
        import os, signal, threading, numpy as np, excavate_kernels
        signal.signal(signal.SIGINT, signal.default_int_handler)
        x = np.random.rand(1_000_000, 64).astype("f")
        threading.Timer(2, os.kill, (os.getpid(), signal.SIGINT)).start()
        try:
            excavate_kernels.silhouette_score(x, np.arange(len(x)) % 2)
        except KeyboardInterrupt:
            print("stopped")
    """
    assert run(script, plain_environment) == ["stopped"]


def test_calls_work_after_a_fork(plain_environment):
    script = """
        import multiprocessing, numpy as np
        from excavate_kernels import KMeans, silhouette_score
        x = np.random.rand(5000, 32).astype("f")
        def job(_):
            return round(silhouette_score(x, KMeans(4, random_state=0).fit_predict(x)), 5)
        before = job(0)
        with multiprocessing.get_context("fork").Pool(2) as pool:
            print(pool.map(job, range(2)) == [before, before])
    """
    assert run(script, plain_environment) == ["True"]
