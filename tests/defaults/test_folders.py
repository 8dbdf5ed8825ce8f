"""Only what a run's own record lists is ever deleted or replaced."""

import json
import os
from pathlib import Path

import numpy as np
import pytest

NET = """
import torch
def build():
    torch.manual_seed(0)
    return torch.nn.Sequential(torch.nn.Linear(4, 8), torch.nn.ReLU(), torch.nn.Linear(8, 2))
def missing():
    return torch.load("my weights.pt", weights_only=True)
"""


@pytest.fixture
def lines(tmp_path, tables, monkeypatch):
    """Each command that writes a folder, less its --out."""
    monkeypatch.chdir(tmp_path)
    Path("net.py").write_text(NET)
    Path("concepts").mkdir()
    for number, name in enumerate(("rows.npy", "concepts/a.npy", "concepts/b.npy")):
        np.save(name, np.random.default_rng(number).normal(number, size=(60, 4)).astype(np.float32))
    model = ["--model", "net.py:build", "--inputs", "rows.npy", "--device", "cpu"]
    return {
        "run": ["--table", tables / "noise.csv", "--label", "kind", "--epochs", 1, "--max-concepts", 0],
        "tcav": ["tcav", *model, "--concepts", "concepts", "--target", 0],
        "ace": ["ace", *model, "--target", 0, "--clusters", 3, "--no-evaluate"],
        "complete": ["complete", *model, "--concepts", 1, "--method", "pca"],
        "reproduce": ["reproduce", "--tasks", "digits-add", "--seeds", 0, "--epochs", 1],
    }


def planted(*names):
    for name in names:
        Path(name).parent.mkdir(parents=True, exist_ok=True)
        Path(name).write_text("mine")
    return lambda: all(Path(name).read_text() == "mine" for name in names)


@pytest.mark.parametrize("name", ["run", "tcav", "ace"])
def test_other_peoples_files_are_left_alone(command, lines, name):
    hidden = (
        ".stages/a",
        ".stages/settings.toml",
        ".writing/a",
        ".writing-1/a",
        ".next/run.json",
        ".next-2/a",
        ".lock",
    )
    intact = planted(*(f"out/{each}" for each in (*hidden, "notes.txt")))
    for flags in ([], ["--overwrite"]):
        ended = command(*lines[name], "--out", "out", *flags)
        assert (ended.status, intact()) == (0, True), ended.err
    record = json.loads(Path("out", "run.json" if name == "run" else "metrics.json").read_text())
    visible = {path.relative_to("out").as_posix() for path in Path("out").glob("**/*") if path.is_file()}
    assert {each for each in visible if not each.startswith(".")} == {*record["written"], "notes.txt"}


@pytest.mark.parametrize(
    ("name", "file"),
    [
        ("run", "model.safetensors"),
        ("run", "settings.toml"),
        ("run", "run.json"),
        ("tcav", "tcav.csv"),
        ("tcav", "metrics.json"),
        ("ace", "library/zebra/1.png"),
        ("complete", "vectors.npy"),
        ("reproduce", "results.json"),
        ("reproduce", "digits-add-split-0/result.json"),
    ],
)
def test_not_even_overwrite_replaces_a_file_that_we_did_not_write(command, lines, name, file):
    intact = planted(f"out/{file}")
    ended = command(*lines[name], "--out", "out", *(["--overwrite"] if name != "reproduce" else []))
    assert (ended.status, file in ended.err, "Training" in ended.err, intact()) == (2, True, False, True)
    assert [path for path in Path("out").glob("**/*") if path.is_file()] == [Path("out", file)]


def test_a_library_is_replaced_whole_but_never_while_it_is_read(command, lines):
    assert command(*lines["ace"], "--out", "out").status == 0
    assert command(*lines["ace"], "--clusters", 2, "--out", "out", "--overwrite").status == 0
    assert len(list(Path("out/library").iterdir())) == 2
    ended = command(*lines["ace"], "--inputs", "out/library/concept 1", "--out", "out", "--overwrite")
    assert (ended.status, "would write over it" in ended.err) == (2, True)
    assert command(*lines["tcav"], "--concepts", "out/library", "--out", "out", "--overwrite").status == 0
    assert len(list(Path("out/library").iterdir())) == 2
    assert command(*lines["ace"], "--out", "out", "--overwrite").status == 0


def test_results_without_a_list_of_their_files_can_be_replaced(command, lines):
    assert command(*lines["ace"], "--out", "out").status == 0
    record = json.loads(Path("out/metrics.json").read_text())
    record.pop("written", None)
    Path("out/metrics.json").write_text(json.dumps(record))
    assert command(*lines["ace"], "--out", "out", "--overwrite").status == 0


@pytest.mark.parametrize(("name", "mistake"), [("run", ["--backbone", "cnn"]), ("tcav", ["--layers", "nine"])])
def test_an_error_removes_only_a_folder_that_was_made_for_the_run(command, lines, name, mistake):
    Path("empty").mkdir()
    for out in ("empty", "new/below"):
        assert command(*lines[name], *mistake, "--out", out).status == 2
    assert (list(Path("empty").iterdir()), Path("new").exists()) == ([], False)


def test_the_users_own_missing_file_is_not_blamed_on_the_output(command, lines):
    ended = command(*lines["tcav"], "--model", "net.py:missing", "--out", "out")
    assert (ended.status, "my weights.pt" in ended.err, "Cannot write" in ended.err) == (2, True, False)


@pytest.mark.parametrize(("file", "share"), [("settings.toml", 0), ("model.safetensors", 0.5), ("report.html", 0)])
def test_resuming_a_damaged_run_names_the_file(command, lines, file, share):
    assert command(*lines["run"], "--out", "out").status == 0
    os.truncate(f"out/{file}", int(share * Path("out", file).stat().st_size))
    ended = command("--resume", "--out", "out")
    assert (ended.status, f"{file} is missing or damaged" in ended.err) == (2, True)
    assert command(*lines["run"], "--out", "out", "--overwrite").status == 0
