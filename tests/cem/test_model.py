import pytest
import torch
from torch import nn
from torch.nn import functional
from torch.testing import assert_close

from excavate_cem import CEM, ConceptLoss, build_backbone, latent_size

NAN = torch.nan


@pytest.fixture
def model():
    torch.manual_seed(0)
    return CEM(nn.Linear(5, 7), 7, 3, 4, embedding_size=2).eval()


def loss_with(rates):
    return ConceptLoss(torch.full((3,), 2.0), torch.ones(3), torch.ones(4), torch.tensor(rates))


def test_embeddings_mix_by_probability_and_interventions_pick_a_side(model):
    x = torch.randn(6, 5)
    own, on, off = (model(x, None if state is None else torch.full((6, 3), state)) for state in (None, 1.0, 0.0))
    p = own.concept_logits.sigmoid()[..., None]
    assert_close(own.embeddings, p * on.embeddings + (1 - p) * off.embeddings)
    assert_close(model.scorer(torch.cat([on.embeddings, off.embeddings], -1))[..., 0], own.concept_logits)
    partly = model(x, torch.tensor([1, NAN, 0]).expand(6, 3))
    assert_close(partly.embeddings, torch.stack([on.embeddings[:, 0], own.embeddings[:, 1], off.embeddings[:, 2]], 1))
    assert_close(partly.concept_logits, own.concept_logits)


def test_unsure_labels_add_no_loss_and_are_never_intervened_on(model):
    x, y = torch.randn(2, 5), torch.tensor([0, 3])
    concepts = torch.tensor([[1, NAN, 0], [NAN, NAN, NAN]])
    value = loss_with([1.0, 1.0])(model.train(), x, y, concepts)
    output = model(x, concepts)
    logits = output.concept_logits[0]
    concept_loss = (2 * functional.softplus(-logits[0]) + functional.softplus(logits[2])) / 2
    assert_close(value, functional.cross_entropy(output.task_logits, y) + concept_loss)
    value.backward()
    assert all(parameter.grad.isfinite().all() for parameter in model.parameters())


@pytest.mark.parametrize(("rates", "spread"), [([0.25, 0.25], 0.25), ([0.0, 1.0], 0.373)])
def test_randint_rates(model, rates, spread):
    seen = []
    model.train().register_forward_pre_hook(lambda _, inputs: seen.append(inputs[1]))
    loss_with(rates)(model, torch.randn(20_000, 5), torch.zeros(20_000, dtype=torch.long), torch.ones(20_000, 3))
    shares = (seen[0] == 1).float().mean(1)
    assert shares.mean() == pytest.approx(sum(rates) / 2, abs=0.01)
    assert shares.std() == pytest.approx(spread, abs=0.01)  # binomial, or uniform over 0 to 3 of 3


def test_padding_changes_no_output(model):
    x = torch.randn(6, 5)
    assert_close(model.padded(32)(x).task_logits, model(x).task_logits)


@pytest.mark.parametrize(
    ("name", "shape"),
    [("mlp", (1,)), ("mlp", (2, 3, 4)), ("cnn", (1, 1, 1)), ("cnn", (3, 37, 90)), ("paper-cnn", (2, 9, 8))],
)
def test_backbones_take_any_shape(name, shape):
    x = torch.randn(4, *shape)
    assert latent_size(build_backbone(name, shape, x), x) == 128


def test_the_papers_backbone_has_its_published_size():
    convolutions = (2 + 3 * 16) * 16 * 9 + 4 * 16 * 3
    assert (
        sum(p.numel() for p in build_backbone("paper-cnn", (2, 28, 28)).parameters())
        == convolutions + (16 * 28 * 28 + 1) * 128
    )


def test_units_do_not_matter():
    x = torch.randn(50, 3)
    other = x * torch.tensor([1e-4, 1, 1e5]) + torch.tensor([0, 50, 0])
    assert_close(*(build_backbone("mlp", (3,), each)[0](each) for each in (x, other)), atol=1e-4, rtol=1e-4)
