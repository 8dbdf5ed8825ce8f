"""The split method on embeddings with planted structure."""

import numpy as np
import pytest
import torch

from excavate import InputError, discover
from excavate.discovery import split
from excavate.discovery.geometry import dips_between, is_product
from excavate_kernels import agreement_matrix


def planted(seed, rows=3000, values=6, mark=0.0):
    """One provided concept that hides ``values`` values and, with ``mark``, a factor that cuts across it."""
    random = np.random.default_rng(seed)
    value, marked = random.integers(values, size=rows), random.random(rows) < mark
    bank = np.column_stack([value[:, None] == np.arange(values), marked]).astype(float)
    latent = bank @ random.normal(size=(values + 1, 32)) * 1.5 + random.normal(size=(rows, 32))
    embeddings = (latent @ random.normal(size=(32, 8)))[:, None]
    return embeddings, (value >= values // 2)[:, None].astype(float), value + 2 * marked, latent, bank


def recovered(labels, bank):
    return int((agreement_matrix(labels, bank).max(0) > 0.95).sum())


@pytest.mark.parametrize("seed", range(3))
@pytest.mark.parametrize("with_labels", [True, False])
def test_subconcepts_are_found_with_their_parent(seed, with_labels):
    embeddings, probabilities, y, latent, bank = planted(seed)
    found = discover(embeddings, probabilities, y if with_labels else None, latent, seed=seed)
    assert found.labels.shape[1] == recovered(found.labels, bank) == 6
    for column, origin in zip(found.labels.T, found.origins, strict=True):
        assert origin.parent == 0
        assert set(probabilities[column == 1, 0]) == {origin.parent_on}


@pytest.mark.parametrize("seed", range(3))
@pytest.mark.parametrize("with_labels", [True, False])
def test_a_cross_cutting_factor_comes_out_once(seed, with_labels):
    embeddings, probabilities, y, latent, bank = planted(seed, mark=0.3)
    found = discover(embeddings, probabilities, y if with_labels else None, latent, seed=seed)
    assert found.labels.shape[1] == recovered(found.labels, bank) == 7
    assert [origin.parent for origin in found.origins].count(None) == 1


@pytest.mark.parametrize("rows", [30, 150, 2000])
@pytest.mark.parametrize("shape", ["normal", "uniform", "exponential", "standard_cauchy"])
def test_noise_gives_no_concepts(rows, shape):
    random = np.random.default_rng(rows)
    embeddings = getattr(random, shape)(size=(rows, 3, 16)) * np.geomspace(5, 0.1, 16)
    probabilities = random.random((rows, 3))
    for y in (None, random.integers(4, size=rows), (probabilities[:, 0] > 0.5)):
        assert discover(embeddings, probabilities, y).labels.shape == (rows, 0)


def test_collapsed_embeddings_give_no_concepts():
    probabilities = (np.arange(400) % 2)[:, None]
    for embeddings in (np.zeros((400, 1, 4)), probabilities[..., None] * np.ones(4)):
        assert discover(embeddings, probabilities, np.arange(400) % 3).labels.shape == (400, 0)


def test_clusters_that_only_trained_rows_have_are_not_confirmed():
    embeddings, probabilities, y, latent, _ = planted(0)
    held_out = np.arange(len(y)) < 400
    random = np.random.default_rng(0)
    for side in (0, 1):  # as memorised noise looks: rows that the model never saw lie anywhere
        mine = probabilities[:, 0] == side
        latent[held_out & mine] = random.multivariate_normal(
            latent[mine].mean(0), np.cov(latent[mine].T), (held_out & mine).sum()
        )
    embeddings = latent[:, None, :8]
    assert discover(embeddings, probabilities, y, latent).labels.shape[1] > 0
    assert discover(embeddings, probabilities, y, latent, held_out=held_out).labels.shape[1] == 0


def test_a_search_on_a_sample_labels_every_row(monkeypatch):
    monkeypatch.setattr(split, "_SEARCH_ROWS", 1000)
    embeddings, probabilities, y, latent, bank = planted(0, mark=0.3)
    assert recovered(discover(embeddings, probabilities, y, latent).labels, bank) == 7


def test_limits_unsure_labels_and_tensors():
    embeddings, probabilities, y, _, _ = map(torch.from_numpy, planted(0))
    found = discover(embeddings, probabilities, y, max_concepts=2, subconcepts=False)
    assert found.labels.shape == (3000, 2)
    assert torch.equal(found.labels[:, 0].isnan(), probabilities[:, 0] != found.origins[0].parent_on)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"embeddings": np.zeros((50, 4))}, r"\[N, C, E\]"),
        ({"embeddings": np.full((50, 2, 4), np.nan)}, "embeddings has NaN"),
        ({"probabilities": np.zeros((50, 3))}, r"must be \[50, 2\]"),
        ({"probabilities": np.full((50, 2), 3.0)}, "sigmoid"),
        ({"latent": np.zeros((49, 2))}, "latent has 49 rows"),
        ({"max_cluster": 3}, "Did you mean max_clusters"),
    ],
)
def test_bad_input_is_named(change, message):
    with pytest.raises(InputError, match=message):
        discover(**{"embeddings": np.zeros((50, 2, 4)), "probabilities": np.zeros((50, 2))} | change)


def test_only_two_modes_have_a_dip():
    torch.manual_seed(0)
    flat, apart = torch.rand(2000, 1) * 2 - 1, torch.randn(2000, 1) / 8 + torch.randint(2, (2000, 1)) - 0.5
    centres = torch.tensor([[-0.5], [0.5]])
    assert [dips_between(x, (x[:, 0] > 0).long(), centres) for x in (flat, apart)] == [False, True]


def test_only_a_parallelogram_is_a_product():
    square, line = torch.tensor([[0.0, 0], [3, 0], [0, 1], [3, 1]]), torch.arange(4.0)[:, None]
    assert [is_product(means) for means in (square, line, torch.eye(4))] == [True, False, False]
