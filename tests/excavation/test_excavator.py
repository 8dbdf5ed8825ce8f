import copy

import numpy as np
import pytest
import torch
from numpy.testing import assert_array_equal
from sklearn.metrics import matthews_corrcoef, roc_auc_score
from torch import nn
from torch.utils.data import TensorDataset

from excavate import Excavator, InputError
from excavate.evaluation.scores import auc
from excavate.runs import stages, training
from excavate_cem import CEM, Schedule, fit_cem


def test_hidden_values_become_concepts(model, train, test):
    assert [concept.provided for concept in model.concepts_] == [True] * 2 + [False] * 8
    for concept, labels in zip(model.concepts_[2:], model.labels_.T, strict=True):
        assert concept.parent in ("a > 1", "b > 1")
        assert concept.size == labels.sum()
        assert labels[concept.prototypes].tolist() == [1] * 8
    metrics = model.evaluate(test.x, test.y, concepts=test.concepts, bank=test.bank, train_bank=train.bank)
    assert (metrics["bank_size"], metrics["bank_recovered"]) == (8, 8)
    assert metrics["task_accuracy"]["final"] == (model.predict(test.x) == test.y).mean() > 0.97


def test_corrections_win_over_the_input(quick, train, test):
    model = quick(epochs=20).fit(train.x, train.y, train.concepts)
    matches = [int(found["match"][5:]) - 1 for found in model.evaluate(test.x, test.y, bank=test.bank)["discovered"]]
    states = np.hstack([test.concepts, test.bank[:, matches]])
    assert (model.predict(np.roll(test.x, 1, 0), states) == test.y).mean() > 0.9


def test_metrics_are_what_scikit_learn_computes(model, test):
    x = test.x + np.random.default_rng(0).normal(size=test.x.shape) * 2  # so that scores are not all 1
    logits = model.model_(torch.tensor(x, dtype=torch.float32)).concept_logits[:, 2:].detach().numpy()
    metrics = model.evaluate(x, test.y, test.concepts, test.bank, bank_names=list("01234567"))
    interventions = np.full((len(x), 10), np.nan)
    for j, (found, scores) in enumerate(zip(metrics["discovered"], logits.T, strict=True)):
        truth = interventions[:, 2 + j] = test.bank[:, int(found["match"])]
        within = test.concepts[:, int(found["parent"][0] == "b")] == found["parent_on"]
        assert found["test_mcc"] == pytest.approx(matthews_corrcoef(truth, scores >= 0), abs=1e-6)
        assert found["test_auc"] == pytest.approx(roc_auc_score(truth, scores), abs=1e-3)
        assert found["test_auc_within_parent"] == pytest.approx(roc_auc_score(truth[within], scores[within]), abs=1e-3)
    accuracy = metrics["task_accuracy"]
    assert accuracy["intervened_discovered"] == (model.predict(x, interventions) == test.y).mean() > accuracy["final"]


def test_tied_scores_count_half():
    assert auc(torch.tensor([1.0, 1, 0, 2]), torch.tensor([1, 0, 0, torch.nan])) == 0.75
    assert auc(torch.ones(2), torch.ones(2)) is None


def test_constant_repeated_and_provided_columns_leave_the_bank(model, test):
    padded = np.column_stack([np.ones(500), test.concepts[:, 0], test.bank, test.bank[:, 3]])
    assert model.evaluate(test.x, test.y, test.concepts, padded)["bank_size"] == 8
    without = model.evaluate(test.x, test.y)
    assert (
        without["bank_size"] is without["task_accuracy"]["intervened_all"] is without["discovered"][0]["match"] is None
    )


def test_one_seed_gives_one_result_and_leaves_the_generator_alone(model, quick, train):
    state = torch.get_rng_state()
    same, other = (quick(seed=seed).fit(train.x, train.y, train.concepts) for seed in (0, 1))
    assert torch.equal(torch.get_rng_state(), state)
    assert_array_equal(same.predict_concepts(train.x), model.predict_concepts(train.x))
    assert not np.array_equal(other.predict_concepts(train.x), model.predict_concepts(train.x))


@pytest.mark.parametrize(
    "convert", [lambda y: np.array(list("gfedcba"))[y], lambda y: torch.tensor(y * 10 - 5), lambda y: y > 3]
)
def test_predictions_are_of_the_kind_that_y_was(quick, train, convert):
    y = convert(train.y)
    predicted = quick(max_concepts=0, epochs=4).fit(train.x, y, train.concepts).predict(train.x)
    assert (type(predicted), predicted.dtype) == (type(y), y.dtype)
    assert np.mean(np.asarray(predicted == y)) > 0.9


def test_a_dataset_gives_the_same_model(model, quick, train):
    dataset = TensorDataset(*map(torch.from_numpy, (train.x, train.y, train.concepts)))
    assert_array_equal(quick().fit(dataset).predict_concepts(dataset), model.predict_concepts(train.x))


def test_most_concept_labels_may_be_unknown(quick, train, test):
    concepts = np.where(np.random.default_rng(0).random(train.concepts.shape) < 0.8, np.nan, train.concepts)
    model = quick(epochs=15).fit(train.x, train.y, concepts)
    assert model.evaluate(test.x, test.y, bank=test.bank)["bank_recovered"] == 8


def test_no_provided_concepts(quick, train):
    factor = train.bank[:, :4]
    x = factor @ np.random.default_rng(0).normal(size=(4, 24)) + np.random.default_rng(1).normal(size=(1500, 24)) / 2
    metrics = quick().fit(x, factor.argmax(1)).evaluate(x, factor.argmax(1), bank=factor)
    assert metrics["bank_recovered"] == len(metrics["discovered"]) == 4
    assert quick(max_concepts=0, epochs=1).fit(x, train.y).predict_concepts(x).shape == (1500, 0)


@pytest.mark.parametrize("label", ["random", "provided"])
def test_a_model_of_noise_yields_no_concepts(quick, label):
    random = np.random.default_rng(0)
    x = random.normal(size=(1500, 60))
    concepts = x[:, :2] > 0
    y = random.integers(3, size=1500) if label == "random" else concepts.sum(1)
    assert len(quick(epochs=25).fit(x, y, concepts).concepts_) == 2


@pytest.mark.parametrize("seed", [0, 1])
def test_deeper_levels_split_discovered_concepts(quick, seed):
    random = np.random.default_rng(0)
    value = random.integers(8, size=3000)
    steps = [np.eye(2**depth)[value >> (3 - depth)] @ random.normal(size=(2**depth, 24)) for depth in (1, 2, 3)]
    x = 3 * steps[0] + 2 * steps[1] + steps[2] + random.normal(size=(3000, 24)) / 2
    model = quick(seed=seed, max_clusters=2).fit(x, value, value > 3)
    assert any(concept.parent and concept.parent.startswith("discovered") for concept in model.concepts_)
    assert model.evaluate(x, value, bank=np.eye(8)[value])["bank_recovered"] == 8


def test_the_users_backbone_and_model_are_used_but_not_changed(quick, train, test, monkeypatch):
    torch.manual_seed(0)
    initial = CEM(nn.Sequential(nn.Linear(24, 64), nn.ReLU(), nn.Linear(64, 32)), 32, 2, 7)
    x, concepts = (torch.tensor(values, dtype=torch.float32) for values in (train.x, train.concepts))
    fit_cem(initial, x, torch.tensor(train.y), concepts, Schedule(10, 64, 3e-3), concept_weight=1)
    before = copy.deepcopy(initial.state_dict())
    from_backbone = quick(backbone=initial.backbone).fit(train.x, train.y, train.concepts)
    monkeypatch.delattr(stages, "_first_model")
    for model in (from_backbone, quick(initial=initial).fit(train.x, train.y, train.concepts)):
        assert model.evaluate(test.x, test.y, bank=test.bank)["bank_recovered"] == 8
    torch.testing.assert_close(initial.state_dict(), before, rtol=0, atol=0)


def test_validation_rows_are_never_trained_on(quick, train, test, monkeypatch):
    used, fit = [], training.fit_cem
    monkeypatch.setattr(training, "fit_cem", lambda *a, **options: used.append(options["rows"]) or fit(*a, **options))
    model = quick().fit(train.x, train.y, train.concepts, validation=(test.x, test.y))
    assert [rows.tolist() for rows in used] == [list(range(1500))] * 2
    assert model.labels_.shape == (1500, 8)


@pytest.mark.parametrize("position_matters", [True, False])
def test_images_are_jittered_only_where_position_does_not_matter(quick, monkeypatch, position_matters):
    random = np.random.default_rng(0)
    y = random.integers(2, size=400)
    x = random.normal(size=(400, 1, 16, 16)) / 10
    x[np.arange(400), 0, 6 + y * position_matters] += 1 + 2 * y[:, None] * (not position_matters)
    used, fit = [], training.fit_cem
    monkeypatch.setattr(training, "fit_cem", lambda *a, **options: used.append(options["jitter"]) or fit(*a, **options))
    if not position_matters:
        x += y[:, None, None, None]
    quick(max_concepts=0).fit(x, y)
    assert used == [False, not position_matters]


def with_value(array, value):
    changed = array.astype(float)
    changed[(7, 1)[: array.ndim]] = value
    return changed


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda t: {"X": with_value(t.x, np.nan)}, r"NaN or infinity .* row 7"),
        (lambda t: {"X": t.x[:, 0]}, r"\[N, features\]"),
        (lambda t: {"X": t.x.astype(str)}, "array of numbers"),
        (lambda t: {"X": t.x.reshape(-1, 4, 6)}, r"X\[:, None\]"),
        (lambda t: {"X": np.zeros((1500, 20, 20, 3))}, "channels last"),
        (lambda t: {"y": t.y[1:]}, "each of the 1500 rows"),
        (lambda t: {"y": None}, "y is missing"),
        (lambda t: {"y": t.y * 0}, "only one class"),
        (lambda t: {"y": with_value(t.y, np.nan)}, "y has NaN or infinity, first at row 7"),
        (lambda t: {"y": t.x[:, 0]}, "not a class label"),
        (lambda t: {"y": np.array(["a", None] * 750)}, "missing values"),
        (lambda t: {"y": np.array(["a", "b", np.nan] * 500, object)}, "missing values"),
        (lambda t: {"concepts": with_value(t.concepts, 0.5)}, "row 7, column 1 is 0.5"),
        (lambda t: {"concepts": t.concepts.T}, r"shape \[1500, concepts\]"),
        (lambda t: {"concept_names": ["a", "a"]}, "2 distinct names"),
        (lambda t: {"validation": (t.x[:, 1:], t.y)}, r"validation X must have shape \[24\]"),
    ],
)
def test_bad_data_is_refused_before_training(quick, train, monkeypatch, change, message):
    monkeypatch.delattr(training, "fit_cem")
    with pytest.raises(InputError, match=message):
        quick().fit(**{"X": train.x, "y": train.y, "concepts": train.concepts} | change(train))


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"method": "ace"}, "split or paper"),
        ({"device": "cuda:99"}, "Use --device cpu"),
        ({"device": "gpu"}, "Unknown device"),
        ({"backend": "jax"}, "Unknown back end"),
        ({"max_concepts": -1}, "at least 0"),
        ({"seed": 0.5}, "whole number"),
        ({"epochs": 0}, "above 0"),
        ({"epochs": "5"}, "epochs must be int"),
        ({"method": "paper", "price": 1}, "no setting 'price'"),
        ({"backbone": "resnet"}, "Unknown backbone"),
        ({"backbone": "cnn"}, "takes images"),
        ({"backbone": nn.Linear(3, 3)}, r"cannot take a batch of shape \[2, 24\]"),
        ({"initial": CEM(nn.Linear(24, 3), 3, 2, 5)}, "2 concepts and 5 classes"),
    ],
)
def test_bad_options_are_refused_before_training(train, monkeypatch, options, message):
    monkeypatch.delattr(training, "fit_cem")
    with pytest.raises(InputError, match=message):
        Excavator(**options).fit(train.x, train.y, train.concepts)


def test_bad_calls_after_fitting(model, test):
    with pytest.raises(InputError, match=r"shape \[500, 10\]"):
        model.predict(test.x, interventions=test.concepts)
    with pytest.raises(InputError, match="as in training"):
        model.predict(test.x[:, 1:])
    with pytest.raises(InputError, match="none of the model's classes"):
        model.evaluate(test.x, test.y.astype(str))
    with pytest.raises(InputError, match="not been fitted"):
        Excavator().predict(test.x)
