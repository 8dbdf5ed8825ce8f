"""Columns go by their names, and what is asked for is either done or refused."""

import json
import shutil

import numpy as np
import pandas as pd
import pytest
import torch
from numpy.testing import assert_array_equal
from torch import nn

from excavate import InputError, discover
from excavate.posthoc import tcav


@pytest.mark.parametrize("seed", range(3))
def test_interventions_are_matched_by_name(model, factors, seed):
    random, x, names = np.random.default_rng(seed), factors(700, 2)[0], [c.name for c in model.concepts_]
    states = pd.DataFrame(random.choice([0, 1, np.nan], (700, len(names))), columns=names)
    shuffled = states.sample(frac=1, axis=1, random_state=seed)
    assert_array_equal(model.predict_proba(x, shuffled), model.predict_proba(x, states.to_numpy()))
    only_one = np.where(states.columns == names[3], states, np.nan)
    assert_array_equal(model.contributions(x, states[[names[3]]]), model.contributions(x, only_one))
    with pytest.raises(InputError, match="Did you mean 'first high'"):
        model.predict(x, states.rename(columns={"first high": "frist high"}))


def test_concepts_and_banks_are_matched_by_name(model, quick, factors):
    (x, y, concepts, bank), train = factors(500, 2), factors(1500, 1)
    expected = model.evaluate(x, y, concepts, bank, train_bank=train[3])
    assert model.evaluate(x, y, concepts.iloc[:, ::-1], bank, train_bank=train[3].iloc[:, ::-1]) == expected
    assert model.evaluate(x, y, concepts, bank.iloc[:, ::-1], bank_names=list(bank), train_bank=train[3]) == expected

    def fitted(given, validation):
        options = {"concept_names": list(concepts), "validation": (x, y, validation)}
        return quick(epochs=2, max_concepts=0, patience=1).fit(*train[:2], given, **options).predict_concepts(x)

    assert_array_equal(fitted(train[2].iloc[:, ::-1], concepts.iloc[:, ::-1]), fitted(train[2], concepts))


def test_the_examples_of_tcav_are_matched_by_name():
    torch.manual_seed(0)
    net, rows = nn.Sequential(nn.Linear(3, 8), nn.ReLU(), nn.Linear(8, 2)), torch.randn(150, 3).numpy()
    pool, inputs, high = (pd.DataFrame(part, columns=list("abc")) for part in np.split(rows, 3))
    high["a"] += 2
    first, second = (tcav(net, "1", {"high": each}, pool, inputs, 0).findings for each in (high, high.iloc[:, ::-1]))
    assert first == second


@pytest.fixture
def run(fit, factors):
    x, y, concepts, _ = factors(600, 1)
    constant = pd.DataFrame(1, range(600), [f"c{j}" for j in range(8)])
    frame = constant.join(pd.DataFrame(x).add_prefix("m")).join(concepts).assign(kind=y).sort_values("kind")
    run = fit(frame, "--concepts", "* high", "--max-concepts", 1)
    run.frame = frame
    return run


@pytest.mark.parametrize("name", ["kind", " KIND", "m3"])
def test_a_concept_cannot_take_the_name_of_a_column(run, command, tmp_path, name):
    (tmp_path / "review.json").write_text(json.dumps({"rename": {"discovered 1": name}}))
    ended = command("review", run.folder, tmp_path / "review.json")
    assert (ended.status, "has a column" in ended.err) == (2, True)


def test_export_is_refused_after_sorting(run, command, saved):
    ended = command("export", run.folder, "--table", saved(run.frame.sort_values(["kind", "m0"])))
    assert (ended.status, "no longer has the rows" in ended.err) == (2, True)


def test_export_is_right_after_the_model_was_evaluated_on_other_rows(run):
    from excavate import load

    expected, model = run.export(), load(run.folder)
    other = run.frame[:120].assign(m0=0.0)
    model.evaluate(other, other.kind)
    model.save(run.folder, overwrite=True)
    pd.testing.assert_frame_equal(run.export(), expected)


@pytest.mark.parametrize(
    ("line", "named"),
    [
        ("--data photos", "--data"),
        ("--task digits-add --data photos", "--data"),
        ("--table TABLE --label kind --data photos", "--data"),
        ("--table TABLE --label kind --sheet one", "--sheet"),
        ("--table TABLE --label kind --text-column x0 --decimal ,", "--decimal"),
        ("--table TABLE --label kind --features x0 --ignore x0", "x0"),
        ("--table TABLE --label kind --set fine_tuning_epochs=5", "--fine-tune"),
        ("--overwrite", "--out"),
        ("reproduce --resume --tasks digits-add", "--resume"),
        ("reproduce --tasks digits-add --data photos", "--data"),
        ("review RUN --suggest-with model", "--suggest"),
        ("predict RUN --table PARCELS --column id", "--column"),
        ("ace --model m --images . --fast --mode whole", "--fast"),
        ("ace --model m --images . --no-evaluate --evaluate-on .", "--no-evaluate"),
        ("tcav --model m --concepts . --inputs . --text-column a --features b", "only one of"),
        ("complete --model m --inputs . --vectors v.npy --method pca", "--method"),
    ],
)
def test_an_option_that_would_be_ignored_is_an_error(command, tables, tmp_path, monkeypatch, line, named):
    from excavate.runs import training

    monkeypatch.delattr(training, "fit_cem")
    monkeypatch.chdir(tmp_path)
    stored = tables.parents[1] / "stored"
    paths = {"TABLE": tables / "noise.csv", "RUN": stored / "version-1-table", "PARCELS": stored / "parcels.csv"}
    ended = command(*(paths.get(word, word) for word in line.split()))
    assert (ended.status, named in ended.err) == (2, True), ended.err


def test_resuming_notices_pictures_that_changed_but_kept_their_names_and_sizes(quick, tmp_path):
    from PIL import Image

    paths, y = [tmp_path / f"{number}.bmp" for number in range(40)], np.arange(40) % 2
    for number, path in enumerate(paths):
        Image.new("RGB", (8, 8), (number, 0, 0)).save(path)
    quick(epochs=1, max_concepts=0).fit(paths, y, checkpoints=tmp_path / "stages")
    shutil.copy(paths[0], paths[1])
    with pytest.raises(InputError, match="other data"):
        quick(epochs=1, max_concepts=0).fit(paths, y, checkpoints=tmp_path / "stages")


def test_a_cap_never_adds_concepts():
    torch.manual_seed(0)
    y = torch.arange(1800) % 36
    kin = torch.randn(18, 100).repeat_interleave(2, 0) + torch.randn(9, 100).repeat_interleave(4, 0)
    latent = (0.7 * torch.randn(36, 100) + kin)[y] + torch.randn(1800, 100)
    arguments = torch.randn(1800, 6, 3), (y[:, None] * 7 % 64 >> torch.arange(6) & 1).float(), y, latent
    found = discover(*arguments).labels.shape[1]
    assert found > 5
    assert [discover(*arguments, max_concepts=cap).labels.shape[1] for cap in (100, 5)] == [found, 5]


def test_a_complement_is_matched_and_marked(model, factors):
    (x, y, concepts, bank), train_bank = factors(500, 2), factors(1500, 1)[3]
    plain = model.evaluate(x, y, concepts, bank, train_bank=train_bank)
    for given in (1 - train_bank, None):
        flipped = model.evaluate(x, y, concepts, 1 - bank, train_bank=given)
        assert (flipped["bank_recovered"], flipped["task_accuracy"]) == (8, plain["task_accuracy"])
        for one, other in zip(plain["discovered"], flipped["discovered"], strict=True):
            assert (other["match"], other["test_auc"]) == (one["match"], one["test_auc"])
            assert (one["complement"], other["complement"]) == (False, True)
