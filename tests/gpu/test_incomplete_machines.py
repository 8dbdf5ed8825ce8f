"""Machines whose GPU is counted but does not work, or that have no C compiler."""

import multiprocessing
import subprocess
import sys

import numpy as np
import pytest
import torch
from sklearn.cluster import KMeans

from excavate import Excavator
from excavate.dropin import accel
from excavate.errors import InputError
from excavate.runs.devices import choose_device
from excavate_cem import Schedule, train, trainer
from excavate_kernels import BackendError, backend_status, backends, gpus, use_backend

pytestmark = pytest.mark.skipif(torch.cuda.device_count() > 0, reason="pretends to have a GPU")
X = np.random.default_rng(0).normal(size=(50, 3)).astype(np.float32)
CPU, CUDA = torch.device("cpu"), torch.device("cuda", 0)
TOO_OLD = "The NVIDIA driver on your system is too old"


@pytest.fixture
def machine(monkeypatch):
    """Returns a function that detects the back ends again, with a GPU that raises ``error`` when it is used."""
    pytest.importorskip("triton")
    ones = torch.ones

    def detect(error):
        def ones_on_gpu(*size, **options):
            if options.pop("device", CPU) == CUDA and error:
                raise error
            return ones(*size, **options)

        monkeypatch.setattr(torch, "ones", ones_on_gpu)
        monkeypatch.setattr(torch.cuda, "device_count", lambda: 1)
        monkeypatch.setattr(backends, "_INTERPRETED", False)
        monkeypatch.setattr(backends, "_STATUS", backends._detect())

    yield detect
    gpus._try_gpu.cache_clear()
    gpus.notice.cache_clear()


@pytest.fixture
def old_driver(machine):
    machine(RuntimeError(f"{TOO_OLD} (found version 12020).\nMore lines."))


def test_auto_uses_the_cpu_and_says_why_once(old_driver, capsys):
    assert Excavator().device == choose_device("auto", distributed=True) == CPU
    assert capsys.readouterr().err == f"Using the CPU, because GPU 0 cannot be used ({TOO_OLD} (found version 12020))\n"


def test_asking_for_the_gpu_is_an_error_that_says_why(old_driver):
    with pytest.raises(InputError, match=TOO_OLD):
        choose_device("cuda")
    with pytest.raises(BackendError, match=TOO_OLD), use_backend("triton"):
        pass


def test_accel_uses_the_cpu_and_says_why(old_driver, capsys):
    with accel(summary=False) as tally:
        KMeans(3).fit(X)
    assert ("KMeans.fit", "cuda") not in tally.calls
    assert TOO_OLD in capsys.readouterr().err


def test_the_doctor_says_why(old_driver, command):
    done = command("doctor")
    assert done.status == 0
    assert f"triton  absent     GPU 0 cannot be used ({TOO_OLD}" in done.out
    assert "Runs use cpu" in done.out


def test_a_forked_child_tries_the_gpu_for_itself(machine):
    machine(None)
    assert choose_device("auto") == CUDA
    machine(RuntimeError("Cannot re-initialize CUDA in forked subprocess"))
    with multiprocessing.get_context("fork").Pool(1) as pool:
        assert pool.apply_async(choose_device, ["auto"]).get(60) == CPU
    assert choose_device("auto") == CUDA


def test_importing_and_work_on_the_cpu_do_not_start_cuda(plain_environment):
    script = """if True:
        import os, torch
        torch.cuda.device_count = lambda: 1
        torch.cuda._lazy_init = lambda: os._exit(3)
        import excavate_kernels
        from excavate.runs.devices import choose_device
        excavate_kernels.rank_by_distance(torch.eye(2), torch.eye(2))
        print(choose_device("cpu"))
    """
    assert subprocess.check_output([sys.executable, "-c", script], env=plain_environment, text=True) == "cpu\n"


@pytest.fixture(params=["none on the path", "CC names none"])
def no_compiler(request, monkeypatch, tmp_path):
    for variable in ("CC", "CXX"):
        monkeypatch.delenv(variable, raising=False)
        if request.param == "CC names none":
            monkeypatch.setenv(variable, "absent-compiler")
    if request.param == "none on the path":
        monkeypatch.setenv("PATH", str(tmp_path))


def test_without_a_compiler_triton_is_absent_before_any_training(no_compiler, machine, capsys, monkeypatch):
    own_kernels = type("Switch", (), {"enabled": True})
    monkeypatch.setattr(torch.backends, "python_native", type("Native", (), {"triton": own_kernels}), raising=False)
    machine(None)
    assert not backend_status()["triton"].available
    assert "needs a C compiler" in backend_status()["triton"].reason
    model = Excavator()
    assert (model.device, model.backend_name) == (CUDA, "torch")
    assert "needs a C compiler" in capsys.readouterr().err
    assert not own_kernels.enabled
    with pytest.raises(InputError, match="needs a C compiler"):
        Excavator(backend="triton")


def test_without_a_compiler_nothing_is_compiled(no_compiler):
    assert not trainer.worth_compiling(CUDA, 10**6)
    with pytest.raises(ValueError, match="needs a compiler"):
        train(torch.nn.Linear(3, 1), [[torch.eye(3)]], lambda net, x: net(x).sum(), Schedule(1, 3, 0.1), compile=True)
