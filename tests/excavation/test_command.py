import json
import shutil
import subprocess
import sys
import sysconfig
import zipfile
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]


@pytest.fixture
def command(tmp_path, plain_environment):
    def run(*arguments, python=(), **environment):
        return subprocess.run(
            [sys.executable, *python, "-m", "excavate", *map(str, arguments)],
            cwd=tmp_path,
            env=plain_environment | environment,
            capture_output=True,
            text=True,
        )

    return run


def metrics_of(done, folder):
    assert done.returncode == 0, done.stderr
    (path,) = folder.glob("**/metrics.json")
    return json.loads(path.read_text())


def test_help_does_not_load_torch(command):
    done = command("--help", python=["-X", "importtime"])
    assert "--max-concepts" in done.stdout
    assert "torch" not in done.stderr


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["--task", "mnist-add", "--data", "nowhere"], "is missing. Download"),
        (["--task", "cifar"], "Unknown task"),
        (["--device", "cuda"], "Use --device cpu"),
        (["--backend", "cuml"], "not available"),
        (["--set", "price"], "NAME=VALUE"),
        (["--seed", "-1"], "at least 0"),
        (["--out", "earlier"], "--overwrite"),
        (["--out", "earlier/metrics.json/below"], "Cannot write"),
    ],
)
def test_a_mistake_is_one_message_and_status_2(command, tmp_path, arguments, message):
    (tmp_path / "earlier").mkdir()
    (tmp_path / "earlier" / "metrics.json").write_text("kept")
    done = command(*arguments, CUDA_VISIBLE_DEVICES="")
    assert (done.returncode, done.stdout, done.stderr.count("\n")) == (2, "", 1)
    assert message in done.stderr
    assert [path.name for path in sorted(tmp_path.rglob("*"))] == ["earlier", "metrics.json"]


@pytest.mark.slow
def test_no_arguments_excavates_the_digits(command, tmp_path):
    done = command()
    metrics = metrics_of(done, tmp_path / "runs")
    assert metrics["bank_size"] == metrics["bank_recovered"] == len(metrics["discovered"]) == 14
    assert "second digit is 6" in done.stdout
    assert f"{metrics['backend']} back end" in done.stderr


@pytest.mark.slow
def test_mnist_add_meets_its_targets(command, tmp_path, data_folder):
    metrics = metrics_of(command("--task", "mnist-add", "--data", data_folder.resolve(), "--seed", 5), tmp_path)
    accuracy = metrics["task_accuracy"]
    assert metrics["bank_recovered"] == 14
    assert len(metrics["discovered"]) <= 16
    assert metrics["mean_test_auc"] >= 0.995
    assert accuracy["final"] >= max(0.97, accuracy["initial"])
    assert accuracy["intervened_discovered"] >= 0.99


@pytest.mark.slow
def test_the_papers_method_runs_with_overrides(command, tmp_path):
    done = command(
        "--method", "paper", "--max-concepts", 1, "--epochs", 2, "--set", "batch_size=64", "--set", "clusters=5"
    )
    assert len(metrics_of(done, tmp_path)["discovered"]) == 1


@pytest.mark.slow
@pytest.mark.parametrize("backend", ["native", "torch"])
def test_a_wheel_runs_outside_the_checkout_with_or_without_a_compiler(command, tmp_path, plain_environment, backend):
    if backend == "native" and not shutil.which("c++"):
        pytest.skip("needs a C++ compiler")
    compiler = {"CXX": "/bin/false"} if backend == "torch" else {}
    build = [sys.executable, "-m", "pip", "wheel", "-q", "--no-deps", "--no-build-isolation", "-w", tmp_path, ROOT]
    subprocess.run(build, env=plain_environment | compiler, check=True)
    with zipfile.ZipFile(next(tmp_path.glob("*.whl"))) as wheel:
        assert {name.split("/")[0] for name in wheel.namelist() if "dist-info" not in name} == {
            "excavate",
            "excavate_cem",
            "excavate_kernels",
        }
        wheel.extractall(tmp_path / "site")
    # -S skips the editable install's hook, so only the wheel can supply our packages.
    paths = f"{tmp_path / 'site'}:{sysconfig.get_path('purelib')}"
    metrics = metrics_of(
        command(
            "--epochs",
            4,
            "--set",
            "max_clusters=4",
            "--set",
            "max_levels=1",
            "--device",
            "cpu",
            python=["-S"],
            PYTHONPATH=paths,
        ),
        tmp_path / "runs",
    )
    assert metrics["backend"] == backend
    assert metrics["bank_recovered"] >= 12
