import pytest
import torch
from typer.testing import CliRunner

from excavate.cli import app
from excavate.runs import doctor
from excavate_kernels import backend_status, points
from excavate_kernels.backends.native import NativeBackend


def test_doctor_gives_each_back_ends_reason():
    done = CliRunner().invoke(app, ["doctor"])
    assert done.exit_code == 0
    assert all(status.reason in done.stdout for status in backend_status().values())


@pytest.mark.skipif(not backend_status()["native"].available, reason="the extension is not built")
def test_the_check_fails_just_the_kernels_that_are_broken(monkeypatch):
    sums = NativeBackend.distance_sums
    monkeypatch.setattr(NativeBackend, "distance_sums", lambda *arguments: sums(*arguments) + 10)
    monkeypatch.setattr(NativeBackend, "rank", lambda *arguments: 1 / 0)
    monkeypatch.setattr(doctor, "_SHAPES", doctor._SHAPES[1:2])
    monkeypatch.setattr(doctor, "_excavate", lambda device, **options: (True, "left out", 0.0))
    done = CliRunner().invoke(app, ["doctor", "--check"])
    assert done.exit_code == 1
    failed = [line.split()[1] for line in done.stdout.splitlines() if "FAILED" in line]
    assert failed == ["silhouette", "ranking", "outliers"]
    assert "ZeroDivisionError" in done.stdout


def test_the_check_notices_an_origin_that_rounds_rows(monkeypatch):
    assert doctor._outliers(torch.device("cpu"))[0]
    monkeypatch.setattr(points, "exact_origin", lambda x, shards: x.mean(1))
    assert not doctor._outliers(torch.device("cpu"))[0]


@pytest.mark.slow
def test_the_check_passes_on_this_machine():
    done = CliRunner().invoke(app, ["doctor", "--check"])
    assert done.exit_code == 0, done.stdout
    assert "of 14 concepts" in done.stdout
