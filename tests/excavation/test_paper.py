"""Worked cases of the paper's Figures 4 and 5."""

from dataclasses import astuple

import numpy as np
import pytest
import torch

from excavate import Excavator
from excavate.discovery import paper
from excavate.discovery.sets import EmbeddingSet
from excavate.discovery.settings import PaperSettings


def as_text(labels):
    return "".join("?" if value != value else str(int(value)) for value in labels.tolist())


@pytest.mark.parametrize(
    ("members", "options", "expected"),
    [
        ([0], {}, "1???????00" + "00"),  # off = 10 - 1 - 7
        ([0], {"unsure_share": 0.3}, "1???000000" + "00"),
        ([0, 1, 2], {}, "111?????00" + "00"),  # line 7: at least ψ of the set is off
        (list(range(9)), {}, "1111111110" + "00"),  # but no more than is left
        (list(range(10)), {}, "1111111111" + "00"),
        ([0, 9], {}, "1??????001" + "00"),  # a member is on, however far from the centre
        ([0], {"subconcepts": False}, "1???????00" + "??"),
    ],
)
def test_labels_around_a_cluster(members, options, expected):
    rows = EmbeddingSet.of(0, True, torch.arange(12) < 10)
    inside = torch.isin(torch.arange(10), torch.tensor(members))
    labels = paper.labels_around(rows, torch.arange(10.0)[:, None], inside, torch.zeros(1), PaperSettings(**options))
    assert as_text(labels) == expected


@pytest.fixture
def two_sets():
    """The on side has two tight clusters of 120 and 80 rows; the off side is one cloud."""
    torch.manual_seed(0)
    index = torch.arange(400)
    on = index < 200
    vectors = torch.where(on[:, None], torch.randn(400, 2) / 10 + 5 * (index >= 120)[:, None], torch.randn(400, 2))
    return vectors[:, None], on[:, None].float(), index < 120


def test_the_best_silhouette_goes_first_and_its_largest_cluster_is_on(two_sets):
    embeddings, probabilities, largest = two_sets
    first, second = paper.proposals(
        embeddings, probabilities, probabilities, PaperSettings(clusters=2, label_agreement=0.95)
    )
    assert torch.equal(first[0] == 1, largest)
    assert (first[1].parent_on, second[1].parent_on) == (True, False)


def test_small_sets_are_skipped(two_sets):
    embeddings, probabilities, _ = two_sets
    assert list(paper.proposals(embeddings, probabilities, probabilities, PaperSettings(min_set_size=201))) == []


def test_a_duplicate_is_retried_and_then_given_up(two_sets, monkeypatch):
    embeddings, probabilities, largest = two_sets
    seeds, sweep = [], paper.kmeans_sweep
    monkeypatch.setattr(
        paper, "kmeans_sweep", lambda *a, **options: seeds.append(options["seed"]) or sweep(*a, **options)
    )
    assert (
        next(paper.proposals(embeddings, probabilities, largest[:, None].float(), PaperSettings(clusters=2, retries=4)))
        is None
    )
    assert len(set(seeds)) == 2 + 4


@pytest.mark.parametrize(("agreeing", "new"), [(7, True), (8, False)])
def test_predictions_must_agree_less_than_beta(agreeing, new):
    probabilities = torch.stack([torch.ones(10), (torch.arange(10) < agreeing).float()], 1)
    assert paper.is_new(probabilities, PaperSettings()) == new


def test_defaults_are_the_published_ones():
    model = Excavator("paper")
    assert astuple(model.discovery_settings)[:8] == (True, 25, 100, 0.7, 0.2, 10, 0.9, 0.8)
    training = model.training_settings
    assert (training.epochs, training.batch_size, training.learning_rate, training.patience) == (300, 2048, 1e-3, 25)
    assert (training.intervention_rate, training.embedding_size) == (0.25, 16)


def test_each_concept_costs_a_retraining(quick, train, test):
    model = quick("paper", 2, batch_size=64, clusters=3).fit(train.x, train.y, train.concepts)
    metrics = model.evaluate(test.x, test.y, test.concepts, test.bank)
    assert model.labels_.shape == (1500, 2)
    assert np.isnan(model.labels_).any()
    assert len(metrics["stages"]) >= 3
    assert metrics["bank_recovered"] >= 1


def test_a_model_whose_new_concept_repeats_another_is_discarded(quick, train):
    model = quick("paper", epochs=2, batch_size=64, clusters=3, prediction_agreement=0.0)
    metrics = model.fit(train.x, train.y, train.concepts).evaluate(train.x, train.y)
    assert (metrics["discovered"], metrics["duplicates_rejected"]) == ([], 4)
    assert metrics["task_accuracy"]["final"] == metrics["task_accuracy"]["initial"]
