"""Run folders that earlier releases wrote. They are never regenerated: every later release must open them."""

import io
import json
import os
import shutil
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

from excavate import InputError, load
from excavate.runs.folder import FILES

STORED = Path(__file__).with_name("stored")
RUNS = ["version-1", "version-2-streamed", "version-2-educe"]


@pytest.fixture(autouse=True)
def _beside_the_word_vectors(monkeypatch):
    monkeypatch.chdir(STORED)


def check(folder, name):
    model, expected = load(folder, device="cpu"), json.loads((STORED / f"{name}.json").read_text())
    assert model.predict(expected["X"]).tolist() == expected["classes"]
    np.testing.assert_allclose(model.predict_concepts(expected["X"]), expected["concepts"], atol=1e-4)
    assert model.metrics_ == json.loads((STORED / name / "metrics.json").read_text())
    return model


@pytest.mark.parametrize("name", RUNS)
def test_it_opens_whole_and_saves_again(name, tmp_path):
    check(check(STORED / name, name).save(tmp_path / "mes données" / "été 2"), name)


def printed(ended):
    assert ended.status == 0, ended.err
    return pd.read_csv(io.StringIO(ended.out))


@pytest.mark.parametrize("run", ["version-1-table", "version-3-table"])
def test_a_run_of_a_table_predicts_and_exports_as_it_did(command, tmp_path, run):
    (tmp_path / "new.csv").write_text("".join(Path("parcels.csv").read_text().splitlines(keepends=True)[:13]))
    for name, table in (("predict", tmp_path / "new.csv"), ("export", "parcels.csv")):
        expected = pd.read_csv(f"{run}-{name}ed.csv")
        pd.testing.assert_frame_equal(printed(command(name, run, "--table", table)), expected, atol=2e-4)


def test_the_rows_that_it_trained_on_are_found_in_its_table(command, tmp_path):
    roles = ("--label", "kind", "--concepts", "size", "--decimal", ",", "--seed", 3, "--epochs", 1)
    assert command("--table", "parcels.csv", *roles, "--initial", "version-1-table", "--out", tmp_path).status == 0
    before, after = pd.read_csv("version-1-table-exported.csv"), printed(command("export", tmp_path))
    assert set(after.id[after["excavate split"] == "test"]) == set(before.id[before["excavate split"] == "test"])


def test_it_can_be_replaced_and_opens_if_it_was_killed_while_moving(tmp_path):
    folder = shutil.copytree(STORED / "version-1", tmp_path / "run")
    model = check(folder, "version-1")
    check(model.save(folder, overwrite=True), "version-1")
    shutil.copytree(STORED / "version-1", tmp_path / "killed" / ".next")
    check(tmp_path / "killed", "version-1")


@pytest.mark.parametrize("name", RUNS[:2])
def test_it_can_be_reviewed(name):
    model = load(STORED / name, device="cpu")
    assert np.array_equal(model.review(drop=["discovered 1"]).labels_, model.labels_[:, 1:])


@pytest.mark.parametrize("name", RUNS)
@pytest.mark.parametrize("file", FILES)
@pytest.mark.parametrize("share", [0, 0.5])
def test_a_truncated_file_is_named_or_not_needed(name, file, share, tmp_path):
    folder = shutil.copytree(STORED / name, tmp_path / "run")
    os.truncate(folder / file, int(share * (folder / file).stat().st_size))
    if file in ("report.html", "settings.toml"):
        check(folder, name)
    else:
        with pytest.raises(InputError, match=f"{file} is missing or damaged"):
            load(folder)


@pytest.mark.skipif(not Path("/proc/self").is_dir(), reason="needs a folder that even root cannot write to")
@pytest.mark.parametrize(
    "arguments", [(), ("reproduce", "--tasks", "digits-add"), ("complete", "--model", "m", "--inputs", ".")]
)
def test_a_read_only_destination_is_refused_before_any_work(command, arguments):
    result = command(*arguments, "--out", "/proc/self/run")
    assert (result.status, result.err.startswith("Error: Cannot write to /proc/self")) == (2, True)
