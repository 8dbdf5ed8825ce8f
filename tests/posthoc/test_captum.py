import pytest
import torch
from torch import nn

from excavate import InputError
from excavate.dropin import accel
from excavate.dropin import captum as ours

theirs = pytest.importorskip("captum.concept")


class Means(theirs.Classifier):
    """Deterministic, so that both libraries must give the same numbers."""

    def __init__(self):
        pass

    def train_and_eval(self, dataloader, **kwargs):
        x, ids = (torch.cat(part) for part in zip(*dataloader, strict=True))
        self.ids = ids.unique().flip(0).tolist()
        self.means = torch.stack([x[ids == each].mean(0) - x.mean(0) for each in self.ids])

    def weights(self):
        return self.means

    def classes(self):
        return torch.tensor(self.ids, dtype=torch.int32)


class Scaled(nn.Module):
    def __init__(self):
        super().__init__()
        self.a, self.b, self.c = nn.Linear(8, 12), nn.Tanh(), nn.Linear(12, 3)

    def forward(self, x, scale=1):
        return self.c(self.b(self.a(x))) * scale


def sets_of(library, case, data=True):
    sets = enumerate((*case.concepts.values(), case.random))
    a, b, c, d = (library.Concept(3 - i, f"set{i}", x[:60].split(25) if data else None) for i, x in sets)
    return [[a, d], [d, b], [c, a, b]]


@pytest.mark.parametrize("variant", ["plain", "input", "integrated", "targets"])
def test_scores_are_captums(linear, tmp_path, variant):
    from captum.attr import LayerIntegratedGradients

    net, scores = Scaled().eval(), []
    options, call = {
        "plain": ({}, {"target": 1}),
        "input": ({"attribute_to_layer_input": True}, {"target": torch.tensor(2), "additional_forward_args": -2}),
        "integrated": ({"layer_attr_method": LayerIntegratedGradients(net, None)}, {"target": 0, "n_steps": 5}),
        "targets": ({}, {"target": [0, 1] * 10, "additional_forward_args": (torch.randn(20, 1),)}),
    }[variant]
    for library in (ours, theirs):
        path = str(tmp_path / library.__name__)
        explainer = library.TCAV(net, ["a", "b"], classifier=Means(), save_path=path, **options)
        found = explainer.interpret(linear.inputs, sets_of(library, linear), **call)
        scores.append({key: dict(each) for key, each in found.items()})
    torch.testing.assert_close(*scores, atol=1e-4, rtol=1e-4)


def test_the_default_classifier_separates_what_is_separable(linear, tmp_path):
    explainer = ours.TCAV(linear.net, "0", save_path=str(tmp_path))
    scores = explainer.interpret(linear.inputs, sets_of(ours, linear), 0)
    assert scores["3-0"]["0"]["sign_count"].tolist() == [1, 0]
    assert scores["1-3-2"]["0"]["sign_count"].tolist()[1:] == [1, 0]
    assert [float(each["0"].stats["accs"]) for each in explainer.cavs.values()] == [1, 1, 1]
    assert theirs.CAV.load(str(tmp_path), "default_model_id", sets_of(ours, linear)[0], "0").stats["classes"] == [3, 0]


def test_no_cache_is_stale(linear, tmp_path):
    net, rows = Scaled(), []
    net.a.register_forward_hook(lambda _, x, __: rows.append(len(x[0])))

    def cav(explainer=None, data=True, **options):
        rows.clear()
        explainer = explainer or ours.TCAV(net, "b", save_path=str(tmp_path), **options)
        return explainer.compute_cavs(sets_of(ours, linear, data))["3-0"]["b"].stats["weights"]

    first = cav()
    assert sum(rows) == 240
    assert torch.equal(cav(), first)
    assert torch.equal(cav(data=False), first)
    assert not rows
    assert not torch.equal(cav(test_split_ratio=0.5), first)

    kept = ours.TCAV(net, "b", save_path=str(tmp_path))
    assert torch.equal(cav(kept), first)
    linear.concepts["up"] += 1
    second = cav(kept)
    assert (sum(rows), torch.equal(second, first)) == (60, False)
    net.a.weight.data *= 2
    with pytest.raises(InputError, match="has no data"):
        cav(data=False)
    assert not torch.equal(cav(kept), second)
    (tmp_path / "default_model_id/3-0-b.pkl").write_bytes(b"junk")
    assert torch.equal(cav(), cav(kept))


def test_ids_clash_only_within_one_call(linear, tmp_path):
    a, b = (ours.Concept(0, name, linear.random.split(100)) for name in "ab")
    other, explainer = ours.Concept(1, "c", [linear.inputs]), ours.TCAV(linear.net, "0", save_path=str(tmp_path))
    for each in (a, b):
        assert explainer.compute_cavs([[each, other]])["0-1"]["0"].concepts[0].name == each.name
    with pytest.raises(AssertionError, match=r"Concept\(0, 'a'\) and Concept\(0, 'b'\)"):
        explainer.compute_cavs([[a, other], [b, other]])


def test_accel_serves_unchanged_captum_code(linear, tmp_path):
    original = theirs.TCAV.interpret
    with accel(summary=False) as tally:
        scores = theirs.TCAV(linear.net, "0", save_path=str(tmp_path)).interpret(
            linear.inputs, sets_of(theirs, linear), 0
        )
    assert scores["3-0"]["0"]["sign_count"].tolist() == [1, 0]
    assert tally.calls["TCAV.interpret", "cpu"] == 1
    assert theirs.TCAV.interpret is original


@pytest.mark.parametrize("at_input", [False, True])
def test_repeated_examples_all_count_as_in_captum(tmp_path, at_input):
    """Captum's own tests make each concept of one image, a hundred times over."""
    net, scores = Scaled().eval(), []
    kinds, inputs = torch.randn(4, 8), torch.randn(5, 8)
    examples = [kinds[:1].repeat(100, 1), kinds[1:2].repeat(100, 1), kinds[torch.randint(4, (70,))]]
    for library in (ours, theirs):
        a, b, c = (library.Concept(i, f"set{i}", x.split(64)) for i, x in enumerate(examples))
        path = str(tmp_path / library.__name__)
        explainer = library.TCAV(net, "b", classifier=Means(), save_path=path, attribute_to_layer_input=at_input)
        scores.append({key: dict(each) for key, each in explainer.interpret(inputs, [[a, b], [c, a, b]], 0).items()})
    torch.testing.assert_close(*scores, atol=1e-4, rtol=1e-4)


def test_concepts_that_cannot_be_told_apart_give_finite_scores_in_any_company(tmp_path):
    a, b, c = (ours.Concept(i, f"set{i}", torch.ones(100, 8).split(64)) for i in range(3))
    explainer, inputs = ours.TCAV(Scaled(), ["a", "c"], save_path=str(tmp_path)), torch.randn(5, 8)
    together = explainer.interpret(inputs, [[a, b], [c, a, b]], 0)
    torch.testing.assert_close(explainer.interpret(inputs, [[c, a, b]], 0)["2-0-1"], together["2-0-1"])


def test_copies_do_not_raise_a_cavs_accuracy_on_noise(tmp_path):
    concepts = [ours.Concept(i, f"set{i}", [torch.randn(40, 200).repeat(4, 1)]) for i in range(12)]
    explainer = ours.TCAV(nn.Sequential(nn.Identity(), nn.Linear(200, 2)), "0", save_path=str(tmp_path))
    cavs = explainer.compute_cavs([concepts[i : i + 2] for i in range(0, 12, 2)])
    assert sum(float(each["0"].stats["accs"]) for each in cavs.values()) / 6 < 0.65
