"""No score is earned by remembering a row, its twin or its label."""

import json

import numpy as np
import pandas as pd
import pytest
import torch
from PIL import Image

from excavate import Educer, Excavator
from excavate_cem import CEM, build_backbone

CHANCE = 0.68  # with two classes, 80 test rows are right this often in one run of 2,000


def sides(exported, columns):
    """The most sides of the split that rows with the same values are on."""
    return exported.groupby(columns)["excavate split"].nunique().max()


def test_noise_with_each_row_twice_scores_as_noise(fit, tables):
    run = fit(tables / "doubled.csv", search=True)
    assert (run.accuracy < CHANCE, run.metrics["discovered"]) == (True, [])
    assert sides(run.export(), ["x0", "x1", "x2"]) == 1


@pytest.mark.parametrize("seed", range(4))
def test_repeating_shuffling_offsetting_and_renaming_never_raise_a_score_on_noise(fit, noise, seed):
    random, frame = np.random.default_rng(seed), noise(seed=seed)
    frame = frame.sort_values("kind").assign(number=np.arange(400) * (1 + seed) + 10**seed)
    frame.iloc[:, :5] += 10.0 ** random.integers(12, size=5)
    frame = frame.loc[frame.index.repeat(random.integers(1, 6, 400))].sample(frac=1, random_state=seed)
    frame = frame.rename(columns=lambda name: name if name == "kind" else f"c{random.integers(10**6)}")
    run = fit(frame.sample(frac=1, axis=1, random_state=seed), "--seed", seed)
    assert run.accuracy < CHANCE


def test_copies_in_python_are_not_confirmed_as_concepts_nor_scored(quick, noise):
    frame = noise(250)
    x, y = np.repeat(frame.iloc[:, :30].to_numpy(), 4, 0), np.repeat(frame.kind.to_numpy(), 4)
    order = np.random.default_rng(0).permutation(1000)
    model = quick(epochs=25).fit(x[order[:600]], y[order[:600]])
    assert model.concepts_ == []
    new = noise(100, seed=1)
    with pytest.warns(UserWarning, match="300 of the 400 test rows repeat"):
        metrics = model.evaluate(np.vstack([x[order[:300]], new.iloc[:, :30]]), np.r_[y[order[:300]], new.kind])
    assert metrics["test_rows"] == 100
    assert metrics["task_accuracy"]["final"] == (model.predict(new.iloc[:, :30].to_numpy()) == new.kind).mean()
    with pytest.warns(UserWarning, match="no test scores"):
        assert model.evaluate(x[order[:600]], y[order[:600]])["task_accuracy"]["final"] is None


def test_the_users_own_split_is_scored_without_the_inputs_that_it_shares(fit, refusal, noise):
    frame = noise().assign(split=["train"] * 300 + ["test"] * 100)
    leaky = pd.concat([frame, frame[:250].assign(split="test")])
    run = fit(leaky, "--split-column", "split")
    assert (run.metrics["test_rows"], run.accuracy < CHANCE) == (100, True)
    assert "250 of the 350 test rows" in run.said
    assert len(run.export()) == 650
    assert "Every test row repeats" in refusal(leaky.drop(index=range(300, 400)), "--split-column", "split")


def test_equal_pictures_stay_together_whatever_their_names_and_formats(fit, tmp_path):
    random, rows = np.random.default_rng(0), []
    for number in range(60):
        picture = Image.fromarray(random.integers(256, size=(8, 8, 3), dtype=np.uint8))
        for name in (f"a{number}.png", f"b{number}.bmp"):
            picture.save(tmp_path / name)
            rows.append({"file": name, "picture": number, "kind": number % 2})
    assert sides(fit(pd.DataFrame(rows), "--image-column", "file", "--epochs", 1).export(), "picture") == 1


def test_equal_texts_are_not_scored(tmp_path):
    words, random = [f"w{i}" for i in range(30)], np.random.default_rng(0)
    (tmp_path / "vectors.txt").write_text("\n".join(f"{w} {i % 5 + 1} {i % 7} {i % 3}" for i, w in enumerate(words)))
    texts, y = [" ".join(random.choice(words, 6)) for _ in range(150)], np.arange(150) % 2
    model = Educer(2, "cpu", backbone=tmp_path / "vectors.txt", progress=False, epochs=1).fit(texts[:100], y[:100])
    with pytest.warns(UserWarning, match="50 of the 100"):
        assert model.evaluate([f" {text.upper()}" for text in texts[50:]], y[50:])["test_rows"] == 50


def test_a_table_of_few_different_inputs_is_still_learnt(fit):
    bits = np.random.default_rng(0).integers(2, size=(600, 3))
    run = fit(pd.DataFrame(bits, columns=list("abc")).assign(kind=bits.sum(1)))
    assert (run.accuracy, "only 8 different inputs" in run.said) == (1, True)


@pytest.mark.parametrize(("name", "spelling"), [("patient_id", "{}"), ("Subject", "{}"), ("from", "S-{:03}")])
def test_rows_of_one_person_stay_together_unasked(fit, noise, name, spelling):
    people = noise(100).assign(**{name: [spelling.format(number) for number in range(100)]})
    frame = people.loc[people.index.repeat(5)].reset_index(drop=True)
    frame.iloc[:, :30] += noise(500, seed=1).iloc[:, :30] / 10
    run = fit(frame)
    assert (name in run.said, name in run.features, sides(run.export(), name)) == (True, False, 1)
    assert sides(fit(frame, "--ignore", name, "--epochs", 1).export(), name) == 2


def test_groups_in_python_are_held_out_whole(quick, noise, monkeypatch):
    from excavate.runs import training

    used, fit = [], training.fit_cem
    monkeypatch.setattr(training, "fit_cem", lambda *a, **options: used.append(options["rows"]) or fit(*a, **options))
    frame, people = noise(750), np.random.default_rng(0).permutation(750) // 5
    quick(epochs=1, max_concepts=0).fit(frame.iloc[:, :30], frame.kind, groups=[f"p{each}" for each in people])
    assert set(np.bincount(people[used[0]])) == {0, 5}


def test_related_rows_count_as_few_when_a_concept_is_confirmed():
    from excavate.discovery.evidence import independent_rows

    values, groups = torch.randn(500, generator=torch.Generator().manual_seed(0)), torch.arange(500) // 5
    assert independent_rows(values[groups], groups) == pytest.approx(99)
    assert independent_rows(values, groups) > 400


def test_rows_that_the_initial_run_trained_on_are_never_test_rows(fit, refusal, tables, saved):
    frame = pd.read_csv(tables / "noise.csv").rename_axis("id").reset_index()
    first = fit(frame, "--concepts", "big", "--seed", 1)
    second = fit(frame.sample(frac=1, random_state=0).iloc[:, ::-1], "--concepts", "big", "--initial", first.folder)
    before, after = first.export(), second.export()
    trained = before.id[before["excavate split"] == "train"]
    assert not set(trained) & set(after.id[after["excavate split"] == "test"])
    assert max(second.accuracy, second.metrics["task_accuracy"]["initial"]) < CHANCE
    only_those = frame[frame.id.astype(str).isin(trained)]
    assert "none is left to test on" in refusal(only_those, "--concepts", "big", "--initial", second.folder)


def test_a_model_that_was_trained_elsewhere_needs_the_users_split(fit, refusal, noise, tmp_path):
    frame, initial = noise(), CEM(build_backbone("mlp", [30]), 128, 1, 2)
    Excavator(initial=initial, max_concepts=0, progress=False).fit(frame.iloc[:50, :30], frame.kind[:50]).save(
        tmp_path / "a"
    )
    assert "--split-column" in refusal(frame, "--initial", tmp_path / "a")


def test_a_built_in_task_keeps_the_split_of_its_initial_run(command, tmp_path):
    quick = ("--epochs", 1, "--max-concepts", 0, "--device", "cpu")
    assert command(*quick, "--seed", 1, "--out", tmp_path / "a").status == 0
    assert command(*quick, "--initial", tmp_path / "a", "--out", tmp_path / "b").status == 0
    first, second = (json.loads((tmp_path / name / "metrics.json").read_text()) for name in "ab")
    assert second["task_accuracy"]["initial"] == first["task_accuracy"]["initial"]


def test_columns_that_give_the_label_away_are_left_out_and_listed(fit, noise):
    random, frame = np.random.default_rng(0), noise().sort_values("kind")
    is_cat = frame.kind == "cat"
    leaks = {
        "tube": random.integers(1, 12, 400).cumsum(),
        "batch": np.arange(400) + 90_000 * ~is_cat,
        "sample": np.sort(random.choice(10**7, 400, replace=False)),
        "level_0": np.arange(400) // 2,
        "target": is_cat * 1,
        "tier": np.where(is_cat, "Katze", "Hund"),
    }
    frame = frame.assign(**leaks, income=random.choice(10**6, 400, replace=False)).sample(frac=1, random_state=0)
    run = fit(frame)
    assert run.features == [*(f"x{j}" for j in range(30)), "income"]
    assert all(name in run.said for name in leaks)
    assert run.accuracy < CHANCE
    assert fit(frame, "--features", "x0,target").accuracy == 1


def test_a_column_for_each_class_is_left_out_but_one_attribute_is_not(fit, noise):
    frame = noise(columns=2).assign(kind=np.arange(400) % 4)
    assert fit(frame.join(pd.get_dummies(frame.kind, prefix="is") * 1), "--epochs", 1).features == ["x0", "x1"]
    assert "feathers" in fit(frame.assign(feathers=frame.kind == 2), "--epochs", 1).features


def test_without_the_banks_training_rows_a_match_is_chosen_on_other_rows_than_it_is_scored_on(model, factors):
    x, y, *_ = factors(60, 2)
    metrics = model.evaluate(x, y, bank=np.random.default_rng(0).random((60, 1000)) < 0.25)
    assert abs(np.mean([found["test_mcc"] for found in metrics["discovered"]])) < 0.15
    assert abs(metrics["mean_test_auc"] - 0.5) < 0.1


def test_the_baselines_get_as_many_cycles_as_the_model(command, monkeypatch, tmp_path):
    from excavate.runs import stages, training

    monkeypatch.setattr(training, "_STEPS", 1)  # so that no model is good after one cycle
    monkeypatch.setattr(stages, "_GOOD_ACCURACY", 1.0)
    options = ("--tasks", "digits-add", "--methods", "split", "--seeds", 0, "--max-concepts", 0, "--no-steps")
    said = command("reproduce", *options, "--device", "cpu", "--out", tmp_path).err
    for name in ("CBM", "black box"):
        assert "Training further" in said.partition(f"Training the {name}")[2].partition(f"Retraining the {name}")[0]
