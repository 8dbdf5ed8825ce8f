import itertools

import numpy as np
import pytest
import torch
from torch import nn
from torch.nn import functional

from excavate import InputError
from excavate.posthoc import completeness, concept_shap, discover_concepts
from excavate_cem import CEM


def heads():
    torch.manual_seed(1)
    linear, deep = nn.Linear(10, 4), nn.Sequential(nn.Linear(10, 16), nn.ReLU(), nn.Linear(16, 4))
    return {"linear": linear, "deep": deep, "linear function": lambda x: linear(x), "function": lambda x: deep(x)}


@pytest.fixture(params=list(heads()))
def case(request):
    head, x = heads()[request.param], 10 * torch.randn(300, 10)
    return x, head, head(x).argmax(1)


@torch.no_grad()
def test_the_formulas(case):
    (x, head, y), vectors = case, torch.randn(4, 10)
    projected = x @ torch.linalg.pinv(vectors) @ vectors
    nothing, ours, whole = (float(functional.cross_entropy(head(each), y)) for each in (0 * x, projected, x))
    found = completeness(x, head, y, vectors)
    assert found.score == pytest.approx((nothing - ours) / (nothing - whole), abs=1e-4)
    assert (found.accuracy, found.model_accuracy) == pytest.approx(
        ((head(projected).argmax(1) == y).float().mean().item(), 1)
    )
    left = float(head(x - projected).var(0).sum() / head(x).var(0).sum())
    assert completeness(x.numpy(), head, y.numpy(), vectors.numpy(), "variance").score == pytest.approx(
        1 - left, abs=1e-4
    )
    dependent = torch.cat([vectors, 1e3 * vectors[:1], vectors[1:2] - vectors[2:3], 0 * vectors[:1]])
    assert completeness(x, head, y, dependent).score == pytest.approx(found.score, abs=1e-4)


@pytest.mark.parametrize("kind", ["projection", "variance"])
def test_shapley_values_by_their_definition(case, kind):
    vectors, expected = torch.randn(4, 10), torch.zeros(4, dtype=torch.float64)
    subsets = (members for size in range(1, 5) for members in itertools.combinations(range(4), size))
    value = {frozenset(s): completeness(*case, vectors[list(s)], kind).score for s in subsets} | {frozenset(): 0}
    for order in itertools.permutations(range(4)):
        for place, j in enumerate(order):
            expected[j] += (value[frozenset(order[: place + 1])] - value[frozenset(order[:place])]) / 24
    found = concept_shap(*case, vectors, kind)
    torch.testing.assert_close(found.values, expected, atol=1e-4, rtol=0)
    assert float(found.values.sum()) == pytest.approx(value[frozenset(range(4))], abs=1e-4)
    torch.testing.assert_close(found.by_class.sum(0), found.values)


def test_symmetry_null_player_and_additivity():
    x, first, second = torch.randn(200, 6), nn.Linear(6, 2), nn.Linear(6, 3)
    first.weight.data[:, 5] = second.weight.data[:, 5] = 0
    vectors = functional.pad(torch.randn(2, 5), (0, 1))
    vectors = torch.cat([vectors, -2 * vectors[:1], torch.eye(6)[5:]])

    def unnormalised(head):
        return concept_shap(x, head, None, vectors, "variance").values * head(x).var(0).sum().item()

    values = unnormalised(first)
    assert (float(values[0] - values[2]), float(values[3])) == pytest.approx((0, 0), abs=1e-5)
    both = unnormalised(lambda x: torch.cat([first(x), second(x)], 1))
    torch.testing.assert_close(both, values + unnormalised(second), atol=1e-5, rtol=0)


def test_sampled_values_have_honest_error_bars():
    head, x, vectors = nn.Linear(20, 3), 5 * torch.randn(100, 20), torch.randn(13, 20)
    exact, sampled = (concept_shap(x, head, None, vectors, samples=samples) for samples in (0, None))
    assert (exact.exact, sampled.exact) == (True, False)
    assert sampled.completeness == pytest.approx(exact.completeness, abs=1e-5)
    assert 0.3 < ((sampled.values - exact.values) / sampled.errors).square().mean() < 3


def test_pca_is_best_where_the_head_is_an_isometry():
    x, rotation = torch.randn(2000, 8) * torch.linspace(3, 0.3, 8), torch.linalg.qr(torch.randn(8, 8)).Q
    arguments = x - x.mean(0), lambda z: z @ rotation, None
    pca = discover_concepts(*arguments, 3, method="pca").vectors
    best = completeness(*arguments, pca, "variance").score
    assert all(completeness(*arguments, pca + s * torch.randn(3, 8), "variance").score < best for s in [0.03, 1] * 20)


def test_refitting_recovers_what_a_projection_misses():
    factor, head = torch.randn(900, 1), nn.Linear(3, 2, bias=False)
    head.weight.data = torch.tensor([[-3.0, 0, 0], [3, 0, 0]])
    arguments = torch.cat([factor, factor, torch.randn(900, 1)], 1), head, None
    copy, noise = torch.eye(3)[1:].split(1)
    assert completeness(*arguments, copy).score == pytest.approx(0, abs=1e-5)
    found = completeness(*arguments, copy, "refit")
    assert found.score == pytest.approx(
        (found.accuracy - found.chance) / (found.model_accuracy - found.chance), abs=1e-5
    )
    assert found.score > 0.9
    values = concept_shap(*arguments, torch.cat([copy, noise]), "refit").values
    assert values.tolist() == pytest.approx([1, 0], abs=0.15)


def test_discovery_finds_the_parts_that_matter_and_the_baselines_do_not():
    """Each position holds one of 8 parts. Five are large and irrelevant."""
    parts = torch.linalg.qr(torch.randn(16, 8)).Q.T
    held = torch.multinomial(torch.tensor([1.0] * 3 + [3] * 5), 600 * 6, replacement=True).view(600, 6)
    x = (parts * torch.tensor([1.0] * 3 + [2] * 5)[:, None])[held] + 0.03 * torch.randn(600, 6, 16)
    y = functional.one_hot(held, 8).amax(1)[:, :3]
    found = {
        method: discover_concepts(x, lambda z: 12 * (z @ parts[:3].T).amax(1) - 6, y, 3, method=method)
        for method in ("completeness", "pca", "kmeans")
    }
    ours = found.pop("completeness")
    assert (ours.vectors @ parts[:3].T).amax(0).min() > 0.95
    assert ours.completeness > 0.98 > max(each.completeness for each in found.values())
    assert len(held[ours.nearest[0], ours.positions[0]].unique()) == 1


def test_a_cems_concepts_as_vectors():
    cem, x = CEM(nn.Identity(), 6, 6, 3).eval(), torch.randn(100, 6)
    vectors = cem.concept_vectors(x)
    assert (cem.score(x + 0.1 * vectors[2])[1] - cem.score(x)[1])[:, 2].mean() > 0
    assert completeness(x, lambda z: cem.from_latent(z).task_logits, None, vectors, "variance").score > 0.999


@pytest.mark.parametrize(
    ("position", "value", "message"),
    [
        (3, np.ones((2, 7)), "7 features"),
        (2, np.full(50, 9), "class from 0 to 3"),
        (0, np.full((50, 10), np.nan), "NaN"),
    ],
)
def test_mistakes_are_named(position, value, message):
    arguments = [torch.randn(50, 10), nn.Linear(10, 4), None, torch.randn(2, 10)]
    arguments[position] = value
    with pytest.raises(InputError, match=message):
        completeness(*arguments)
