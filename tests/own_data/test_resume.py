import errno
import json
import os
import subprocess
import sys
import time

import pytest

from excavate import Excavator, InputError
from excavate.runs import journal

RESULTS = ("model.safetensors", "labels.safetensors")


def same_result(one, other):
    return all((one / name).read_bytes() == (other / name).read_bytes() for name in RESULTS)


@pytest.fixture
def line(run, roles, tmp_path):
    return ["--table", run.parent / "table.csv", *roles, "--out", tmp_path / "run"]


@pytest.fixture
def cut_short(command, line, monkeypatch):
    """Runs until the disk fills, after this many writes of the journal."""

    def run(writes):
        write, left = journal.write_whole, iter(range(writes))

        def full(_):
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

        def failing(path, content):
            if next(left, None) is None:
                patch.setattr(os, "fsync", full)
            write(path, content)

        with monkeypatch.context() as patch:
            patch.setattr(journal, "write_whole", failing)
            status, _, errors = command(*line)
        assert (status, "No space left" in errors) == (2, True)

    return run


@pytest.mark.parametrize("writes", [1, 2, 3, 4])
def test_a_run_resumes_to_the_same_bytes(run, command, line, cut_short, tmp_path, writes):
    cut_short(writes)
    status, _, errors = command(*line, "--resume")
    assert (status, errors.count("done earlier")) == (0, writes // 2)
    assert same_result(tmp_path / "run", run)
    assert not (tmp_path / "run" / ".stages").exists()


def test_what_a_resume_refuses_loses_nothing(run, command, line, cut_short, tmp_path):
    cut_short(4)
    assert "Pass --resume" in command(*line)[2]
    assert "seed = 0, not 5" in command(*line, "--resume", "--seed", 5)[2]
    assert "finish it with --resume" in command("export", tmp_path / "run")[2]
    stage = tmp_path / "run" / ".stages" / "stage-002.safetensors"
    stage.write_bytes(stage.read_bytes()[:-9])
    assert "stage-002.* is damaged" in command(*line, "--resume")[2]
    stage.with_suffix(".json").unlink()
    assert command("--resume", "--out", tmp_path / "run")[2].count("done earlier") == 1
    assert same_result(tmp_path / "run", run)
    status, out, errors = command(*line, "--resume")
    assert (status, "Recovered 8 of 8" in out, errors) == (0, True, "")


@pytest.mark.parametrize("method", ["split", "paper"])
def test_checkpoints_in_python_notice_other_data(frame, tmp_path, method):
    x, concepts = frame.filter(regex=r"m\d"), frame[["b high"]] == "yes"

    def fit(x):
        return Excavator(method, 1, epochs=2, progress=False).fit(x, frame.total, concepts, checkpoints=tmp_path)

    first, again = fit(x), fit(x)
    assert first.record_["stages"] == again.record_["stages"]
    assert (first.predict_proba(x) == again.predict_proba(x)).all()
    with pytest.raises(InputError, match="other data"):
        fit(x + 1)


def test_a_second_run_is_kept_out_and_a_killed_one_resumes(run, command, line, tmp_path, plain_environment):
    first = subprocess.Popen(
        [sys.executable, "-m", "excavate", *line], env=plain_environment, stderr=subprocess.DEVNULL
    )
    while first.poll() is None and not (tmp_path / "run" / ".stages" / "stage-001.json").exists():
        time.sleep(0.01)
    refusals = [command(*line, flag)[2] for flag in ("--resume", "--overwrite")]
    first.kill()
    first.wait()
    assert all("Another run is using" in refusal for refusal in refusals)
    assert command(*line, "--resume")[0] == 0
    assert same_result(tmp_path / "run", run)


def test_a_runs_own_settings_repeat_it(run, command, tmp_path):
    assert command("--config", run / "settings.toml", "--out", tmp_path)[0] == 0
    assert same_result(tmp_path, run)


def test_flags_win_over_a_settings_file_whose_paths_are_its_own(run, command, tmp_path):
    config = run.parent / "job.toml"
    config.write_text('table = "table.csv"\nlabel = "total"\nmax-concepts = 3\nepochs = 1\n[settings]\nprice = 0.5')
    assert command("--config", config, "--max-concepts", 0, "--set", "jitter=false", "--out", tmp_path)[0] == 0
    record = json.loads((tmp_path / "run.json").read_text())["record"]
    assert (record["max_concepts"], *map(record["settings"].get, ("epochs", "price", "jitter"))) == (0, 1, 0.5, False)


@pytest.mark.parametrize(
    ("text", "message"), [("lable = 'x'", "Did you mean"), ("seed = 'one'", "must be int"), ("seed =", "line 1")]
)
def test_a_bad_settings_file(command, tmp_path, text, message):
    (tmp_path / "job.toml").write_text(text + "\n")
    status, _, errors = command("--config", tmp_path / "job.toml")
    assert (status, message in errors) == (2, True)
