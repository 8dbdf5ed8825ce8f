import errno
import json
import os
from pathlib import Path

import pytest
import torch
from numpy.testing import assert_array_equal
from torch import nn

from excavate import InputError, load
from excavate.runs.folder import FILES


def contents(folder):
    return {path.name: path.read_bytes() for path in folder.iterdir() if path.name != ".lock"}


def test_a_saved_run_comes_back_whole(model, train, test, tmp_path):
    metrics = model.evaluate(test.x, test.y, test.concepts, test.bank, train_bank=train.bank)
    first = model.save(tmp_path / "año 1")
    assert sorted(contents(first)) == sorted(FILES)
    assert json.loads((first / "metrics.json").read_text()) == metrics
    loaded = load(first, device="cpu")
    assert loaded.concepts_ == model.concepts_
    assert_array_equal(loaded.predict_concepts(test.x), model.predict_concepts(test.x))
    assert contents(loaded.save(tmp_path / "again")) == contents(first)
    assert loaded.evaluate(test.x, test.y, test.concepts, test.bank, train_bank=train.bank) == metrics


@pytest.mark.parametrize(
    "convert", [lambda y: y.astype(str).astype(object), lambda y: torch.tensor(y).short(), lambda y: y / 2]
)
def test_classes_and_own_backbones_come_back(quick, train, tmp_path, convert):
    model = quick(max_concepts=0, epochs=1, backbone=nn.Linear(24, 9)).fit(train.x, convert(train.y), train.concepts)
    model.save(tmp_path)
    with pytest.raises(InputError, match="backbone=net"):
        load(tmp_path)
    with pytest.raises(InputError, match="do not fit the backbone"):
        load(tmp_path, backbone=nn.Linear(24, 8))
    before, after = (each.predict(train.x) for each in (model, load(tmp_path, backbone=nn.Linear(24, 9))))
    assert (type(after), after.dtype) == (type(before), before.dtype)
    assert_array_equal(after, before)


def test_an_earlier_run_is_replaced_only_on_request_and_only_by_a_whole_one(model, tmp_path, monkeypatch):
    (tmp_path / "notes.txt").write_text("mine")
    model.save(tmp_path)
    (tmp_path / "report.html").write_text("earlier")
    before = contents(tmp_path)
    with pytest.raises(InputError, match="--overwrite"):
        model.save(tmp_path)

    def full_disk(_):
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    with monkeypatch.context() as patch:
        patch.setattr(os, "fsync", full_disk)
        with pytest.raises(InputError, match="No space left"):
            model.save(tmp_path, overwrite=True)
    assert contents(tmp_path) == before
    after = contents(model.save(tmp_path, overwrite=True))
    assert (after["notes.txt"], after["report.html"] == b"earlier") == (b"mine", False)


@pytest.mark.parametrize("name", ["run.json", "model.safetensors", "labels.safetensors"])
def test_a_damaged_file_is_named(model, tmp_path, name):
    path = model.save(tmp_path) / name
    path.write_bytes(path.read_bytes()[:-40])
    with pytest.raises(InputError, match=f"{name} is missing or damaged"):
        load(tmp_path)


def test_a_newer_format_or_another_folder_is_refused(model, tmp_path):
    with pytest.raises(InputError, match="not a run folder"):
        load(tmp_path)
    (model.save(tmp_path) / "run.json").write_text('{"format_version": 99}')
    with pytest.raises(InputError, match="Upgrade"):
        load(tmp_path)


def test_a_changed_byte_is_noticed(model, tmp_path):
    path = model.save(tmp_path) / "model.safetensors"
    content = bytearray(path.read_bytes())
    content[-5] ^= 1
    path.write_bytes(content)
    with pytest.raises(InputError, match="checksum"):
        load(tmp_path)


@pytest.mark.parametrize("moves", [0, 2, len(FILES) - 1])
def test_a_kill_while_one_run_replaces_another_leaves_a_whole_run(model, tmp_path, monkeypatch, moves):
    renamed, replace, done = model.review(drop=["discovered 1"]), Path.replace, []
    model.save(tmp_path)

    def dying(source, target):
        if source.parent.name.startswith(".next"):
            if len(done) == moves:
                raise KeyboardInterrupt
            done.append(source)
        return replace(source, target)

    with monkeypatch.context() as patch:
        patch.setattr(Path, "replace", dying)
        with pytest.raises(KeyboardInterrupt):
            renamed.save(tmp_path, overwrite=True)
    assert load(tmp_path).concepts_ == renamed.concepts_
    (tmp_path / ".writing-7").mkdir()
    for name in (".excavate", ".run.json.1.partial"):
        (tmp_path / ".writing-7" / name).touch()
    assert sorted(contents(model.save(tmp_path, overwrite=True))) == sorted(FILES)
