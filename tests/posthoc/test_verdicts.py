"""One test gives the p-value, the interval and the verdict, and the real logits check it."""

import pytest
import torch
from torch import nn

from excavate import DataWarning
from excavate.posthoc import ace, audit, tcav
from excavate.posthoc.samples import Population


@pytest.mark.parametrize("seed", range(12))
def test_the_interval_excludes_zero_just_where_a_finding_is_significant(seed):
    torch.manual_seed(seed)
    net = nn.Sequential(nn.Linear(6, 12), nn.ReLU(), nn.Linear(12, 12), nn.Tanh(), nn.Linear(12, 2))
    draw = (lambda n: torch.randn(n, 6)) if seed % 2 else (lambda n: torch.randn(n, 6).exp())
    concepts = {str(n): draw(n) + 0.6 * torch.randn(6) for n in (3, 4, 6, 10, 30, 100)}
    frame = tcav(net, ["1", "3"], concepts, draw((5, 40, 300)[seed % 3]), draw(1 + seed), [0, 1], runs=2).to_frame()
    assert frame.significant.tolist() == ((frame.effect_low > 0) | (frame.effect_high < 0)).tolist()
    assert frame.significant.tolist() == (frame.p_corrected <= 0.05).tolist()
    assert ((frame.effect_low <= frame.effect) & (frame.effect <= frame.effect_high)).all()


def test_the_interval_covers_the_true_effect(linear):
    def covers():
        concept = torch.randn(30, 8) + 2 * torch.eye(8)[0]
        (found,) = tcav(linear.net, "0", {"c": concept}, torch.randn(60, 8), linear.inputs, 0, runs=2).findings
        return found.effect_low <= 2 / 2**0.5 <= found.effect_high

    assert 0.9 <= sum(covers() for _ in range(200)) / 200 <= 0.99


class Bent(nn.Module):
    """Rises gently with the first feature near 0, and beyond 3 goes wherever ``far`` takes it."""

    def __init__(self, near, far):
        super().__init__()
        self.layer, self.near, self.far = nn.Identity(), near, far

    def forward(self, x):
        x = self.layer(x)
        logit = self.near * x[:, 0] + self.far * (x[:, 0] - 3).relu() + x[:, 1]
        return torch.stack([logit, -logit], 1)


@pytest.mark.parametrize(
    ("near", "far", "line", "outcome"),
    [
        (1, 0, "up matters for 0", "pass"),
        (1, -4, "up matters for 0", "inconclusive"),
        (0, 0, "up does not matter for 0", "pass"),
        (0, 2, "up does not matter for 0", "inconclusive"),
        (0, 2, "up matters for 0", "inconclusive"),
    ],
)
def test_an_audit_does_not_pass_against_the_real_logits(linear, near, far, line, outcome):
    net, up = Bent(near, far), linear.concepts["up"]
    result = audit(net, "layer", {"up": up}, linear.random, linear.inputs.clamp(max=2), 0, expect=line)
    assert (result.outcome, result.verdicts[0].doubt is None) == (outcome, outcome == "pass")
    inside, outside = net(up)[:, 0], net(linear.random)[:, 0]
    assert result.scan.findings[0].logit_shift == pytest.approx(float((inside.mean() - outside.mean()) / outside.std()))


def test_a_saturated_logit_gives_its_real_shift(linear):
    class Saturated(Bent):
        def forward(self, x):
            x = self.layer(x)
            return 5 * (x[:, :1] - 4).clamp(-2, 2) + 1e-3 * (9 * x[:, 1:2]).sin()

    with pytest.warns(DataWarning, match="saturated"):
        result = tcav(Saturated(0, 0), "layer", {"up": linear.high(0)}, linear.random, linear.high(0, 20) + 4, 1)
    (found,) = result.findings
    assert found.significant
    assert found.effect == pytest.approx(found.logit_shift)


def test_copies_weigh_in_the_effect_but_are_no_new_evidence(by_hooks, linear):
    concept = torch.randn(12, 8)
    once, often = (
        tcav(linear.net, "0", {"c": each}, linear.random, linear.inputs, 0).findings[0]
        for each in (concept, concept.repeat(20, 1))
    )
    assert often.examples == 240
    # Counted as 240 examples, the interval would be a quarter as wide.
    assert often.effect_high - often.effect_low == pytest.approx(once.effect_high - once.effect_low, rel=0.2)
    uneven = torch.cat([concept, concept[:1].repeat(30, 1)])
    (found,) = tcav(linear.net, "0", {"c": uneven}, linear.random, linear.inputs, 0).findings
    assert found.effect == pytest.approx(by_hooks(linear.net, "0", uneven, linear.random, linear.inputs), abs=1e-4)


@pytest.mark.parametrize("columns", [1, 4, 8, 14])
def test_rows_of_yes_and_no_all_count(by_hooks, columns):
    net = nn.Sequential(nn.Linear(columns, 16), nn.Tanh(), nn.Linear(16, 2))
    concept, pool, inputs = (
        (torch.rand(n, columns) < share).float() for n, share in ((500, 0.8), (900, 0.5), (9, 0.5))
    )
    expected = pytest.approx(by_hooks(net, "1", concept, pool, inputs), abs=1e-4)
    assert tcav(net, "1", {"c": concept}, pool, inputs, 0, runs=2).findings[0].effect == expected
    table = Population(torch.cat([pool, concept]))
    assert tcav(net, "1", {"c": concept}, table, inputs, 0, runs=2).findings[0].effect == expected


def test_ace_counts_images_and_not_their_segments():
    """Each image has a tint of its own, and the class's are no different from the random ones."""
    net = nn.Sequential(nn.Conv2d(3, 4, 4, 4), nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(4, 2))

    def p_value(seed):
        torch.manual_seed(seed)
        own, others = (torch.rand(2, 8, 3, 1, 1) + 0.05 * torch.rand(2, 8, 3, 16, 16)).unbind()
        everything = ace(
            net, "0", own, others, 0, mode="fast", clusters=lambda x: torch.zeros(len(x)).long(), members=128
        )
        return everything.concepts[0].finding.p_value

    assert sum(p_value(seed) <= 0.05 for seed in range(100)) <= 11  # three standard errors above 5


@pytest.mark.parametrize("pooling", [None, "mean"])
def test_a_normalisation_does_not_hide_the_class_from_its_own_inputs(by_hooks, pooling):
    net = nn.Sequential(nn.Identity(), nn.LayerNorm(64), nn.Linear(64, 2))
    direction = nn.functional.normalize(net[2].weight[0].detach(), dim=0)
    pool, concept, inputs = (torch.randn(count, 64) + far * direction for count, far in ((300, 0), (200, 2), (30, 60)))
    (found,) = tcav(net, "0", {"c": concept}, pool, inputs, 0, pool=pooling, batch_size=7).findings
    assert found.effect == pytest.approx(found.logit_shift, rel=0.05)
    assert by_hooks(net, "0", concept, pool, inputs) < 0.7 * found.logit_shift
