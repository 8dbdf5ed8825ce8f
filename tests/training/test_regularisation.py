import copy
import runpy
from pathlib import Path

import pytest
import torch
from sklearn.linear_model import LogisticRegression
from torch import nn
from torch.nn import functional

from excavate_cem import ConceptHeads, Schedule, fit_with_concepts

EXAMPLES = Path(__file__).parents[2] / "examples"


@pytest.fixture
def case():
    """Feature 0 is the class, and feature 1 a concept that has nothing to do with it."""
    torch.manual_seed(0)
    y, concept = torch.randint(2, (2, 2000))
    x = torch.randn(2000, 20) + 4 * functional.pad(torch.stack([y, concept], 1), (0, 18))
    return nn.Sequential(nn.Linear(20, 4), nn.LeakyReLU(0.5, inplace=True), nn.Linear(4, 2)), x, y, concept.float()


@pytest.mark.parametrize(("aim", "low", "high"), [("encourage", 0.93, 1), ("suppress", 0.4, 0.75)])
def test_a_layer_gains_or_loses_a_partly_labelled_concept(case, aim, low, high):
    """The input gives the concept away 98 % of the time. Suppression leaves a gap of about 0.5 SD."""
    net, x, y, concept = case
    net[0].weight.data[:, 1] = aim == "suppress"
    keys, partial = list(net.state_dict()), concept.where(torch.rand(2000) < 0.3, torch.nan)
    fit_with_concepts(net, x, y, partial, Schedule(25, 128, 1e-2, one_cycle=True), **{aim: {net[0]: 0}})
    hidden = net[0](x).detach()
    assert low < LogisticRegression().fit(hidden, concept).score(hidden, concept) <= high
    assert (net(x).argmax(1) == y).float().mean() > 0.95
    assert list(copy.deepcopy(net).state_dict()) == keys
    assert not any(module._forward_hooks or module._forward_pre_hooks for module in net.modules())


def test_in_a_loop_of_ones_own(case):
    net, x, y, concept = case
    with ConceptHeads(net, x[:2], encourage={"0": [0]}, suppress={"0": [1]}) as heads:
        net(x[:5])  # a pass with no loss, as in validation
        net(x)
        assert heads.loss(torch.full((2000, 2), torch.nan), y) == 0
        with pytest.raises(ValueError, match="once after each forward pass"):
            heads.loss(concept)
        net(x)
        with pytest.raises(ValueError, match="needs column 1"):
            heads.loss(concept)
    with pytest.raises(ValueError, match="both to encourage and to suppress"):
        ConceptHeads(net, x[:2], encourage={"0": 0}, suppress={net[0]: 0})


@pytest.mark.slow
def test_audit_fix_audit(data_folder):
    clean, misled, fixed = runpy.run_path(EXAMPLES / "shortcut.py")["main"](data_folder, seed=5).values()
    assert (clean[2], misled[2], fixed[2]) == ("pass", "fail", "pass")
    assert fixed[0] - misled[0] > (clean[0] - misled[0]) / 2


def test_effects_follow_what_a_captioned_model_uses(data_folder):
    trusting, ignoring = runpy.run_path(EXAMPLES / "captions.py")["main"](data_folder, noises=(0, 1)).values()
    assert trusting[0] < ignoring[0] - 0.2
    assert trusting[2] > trusting[1]
    assert ignoring[1] > 4 * abs(ignoring[2])
