"""The GPU path, on ``simulated_cuda``. One process does all the work, since it must start before any import of ours."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

HERE = Path(__file__).parent


@pytest.fixture(scope="module")
def report(tmp_path_factory):
    pytest.importorskip("triton")
    folder = tmp_path_factory.mktemp("simulated")
    environment = os.environ | {"TRITON_INTERPRET": "0", "PYTHONPATH": str(HERE.parent), "CUDA_VISIBLE_DEVICES": ""}
    line = [sys.executable, HERE / "on_simulated_gpu.py", folder]
    done = subprocess.run(line, env=environment, capture_output=True, text=True, timeout=300)
    assert done.returncode == 0, done.stderr[-3000:]
    return json.loads((folder / "report.json").read_text())


def test_fit_evaluate_save_and_predict(report):
    run = report["excavation"]
    assert (run["device"], run["backend"]) == ("cuda:0", "triton")
    assert run["launches"] > 0
    assert run["recovered"] == 8
    assert run["accuracy"] > 0.9
    assert run["same on the CPU"] > 0.99


def test_memory_never_changes_the_method(report):
    assert report["little memory"] == {"concepts": 2, "same": True}


def test_accel_sends_only_float32_to_the_gpu(report):
    assert report["accel"] == {
        "float32": ["cuda"],
        "float32 frame": ["cuda"],
        "float64": ["cpu"],
        "integers": ["cpu"],
        "list": ["cpu"],
    }


def test_verbose_and_a_callable_init_take_cuda_tensors(report):
    assert report["handed to scikit-learn"] == [True, True]


def test_a_bare_process_group_works_on_the_processs_own_gpu(report):
    assert report["distributed"] == {"current": ["cuda:0"], "sent_from_gpu": [True, True]}
