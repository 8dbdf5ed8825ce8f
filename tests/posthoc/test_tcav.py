import json
import threading

import pandas as pd
import pytest
import torch
from sklearn.svm import SVC
from torch import nn
from torch.utils.data import DataLoader

from excavate import InputError
from excavate.data.examples import ExampleReader, with_hierarchy
from excavate.posthoc import audit, tcav
from excavate.posthoc.cav import separate
from excavate.posthoc.significance import holm


def scan(case, **changes):
    arguments = {"concepts": case.concepts, "random": case.random, "inputs": case.inputs, "target": 0} | changes
    return tcav(case.net, "0", **arguments)


@pytest.mark.parametrize("classifier", ["svm", "ridge", "mean"])
def test_signs_and_sizes_on_a_linear_model(linear, classifier):
    frame = scan(linear, classifier=classifier, inputs=linear.inputs[:1]).to_frame().set_index("concept")
    assert frame.index.tolist() == ["up", "idle", "down"]
    assert frame.score[["up", "down"]].tolist() == [1, 0]
    assert frame.significant.tolist() == [True, False, True]
    assert frame.cav_accuracy.min() > 0.99
    assert frame.effect["up"] == pytest.approx(8 / 2**0.5, rel=0.1)  # the logit's spread on the pool is √2
    assert frame.magnitude["up"] == pytest.approx(1, abs=0.2)


@pytest.mark.parametrize(("width", "gap"), [(3, 1.0), (20, 0.7), (2000, 0.1)])
def test_the_batched_svm_is_scikit_learns(width, gap):
    on = torch.arange(60) < 30
    x = torch.randn(60, width) + gap * on[:, None] + 5
    ours = separate((x @ x.T)[None], on[None], torch.ones(1, 60, dtype=torch.bool)).weights[0] @ x
    centred = x - x.mean(0)
    theirs = SVC(C=10, kernel="linear", tol=1e-5).fit(centred / centred.square().sum(1).mean().sqrt(), on).coef_[0]
    # Ours also shrinks the bias a little.
    assert torch.cosine_similarity(ours, torch.tensor(theirs), 0) > 0.995


def test_the_default_test_is_calibrated_and_the_t_test_is_not():
    net, pool = nn.Sequential(nn.Linear(20, 30), nn.Tanh(), nn.Linear(30, 2)), torch.randn(300, 20)
    concepts = {str(i): pool[torch.randperm(300)[:20]] for i in range(400)}
    ours, theirs = (
        tcav(net, "0", concepts, pool, torch.randn(20, 20), 0, test=test, classifier="mean").to_frame()
        for test in ("permutation", "t-test")
    )
    assert 0.02 < (ours.p_value <= 0.05).mean() < 0.08
    assert not ours.significant.any()
    assert (theirs.p_value <= 0.05).mean() > 0.3


def test_holm():
    assert holm([0.04, 0.01, 0.03, 0.5]) == pytest.approx([0.09, 0.04, 0.09, 0.5])


def test_one_seed_governs_all_and_each_example_runs_once(linear):
    rows, threads = [], threading.active_count()
    linear.net[0].register_forward_hook(lambda _, x, __: rows.append(len(x[0])))
    concepts = linear.concepts | {"both": torch.cat([linear.concepts["up"], linear.random[:50]])}
    first = scan(linear, concepts=concepts).to_frame()
    assert sum(rows) == 600 + 400 + 20
    again = scan(linear, concepts=concepts, batch_size=7, random=DataLoader(linear.random, 9)).to_frame()
    pd.testing.assert_frame_equal(first, again, atol=1e-4)
    assert not first.equals(scan(linear, concepts=concepts, seed=1).to_frame())
    assert threading.active_count() <= threads


def test_relative_tcav_sorting_and_dreaming(linear):
    result = scan(linear, random=None, concepts={name: linear.concepts[name] for name in ("up", "idle")})
    assert [(each.concept, each.score) for each in result.findings] == [("up", 1), ("idle", 0)]
    examples = torch.cat([linear.high(2, 1), linear.high(0, 1), linear.high(5, 1)])
    assert result.sort(examples, "up").tolist() == [1, 2, 0]
    assert result.dream("up").argmax() == 0


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"concepts": {"none": torch.zeros(0, 8)}}, "'none' has 0 distinct examples"),
        ({"concepts": {"same": torch.zeros(9, 8)}}, "'same' has 1 distinct example\\."),
        ({"concepts": {"bad": torch.full((9, 8), torch.nan)}}, "'bad'.*NaN"),
        ({"target": 2}, "no class 2"),
        ({"target": None}, "Pass target"),
        ({"inputs": torch.zeros(0, 8)}, "no inputs"),
        ({"test": "z"}, "test among"),
    ],
)
def test_mistakes_are_named(linear, changes, message):
    with pytest.raises(InputError, match=message):
        scan(linear, **changes)


@pytest.mark.parametrize(
    ("line", "outcome"),
    [
        ("up matters for first", "pass"),
        ("down matters for first", "fail"),
        ("The idle matters for nothing  # a comment", "pass"),
        ("down matters for nothing", "fail"),
        ("up doesn't matter for 1 at 0", "pass"),
        ("idle matters for first", "fail"),
        ("few matters for nothing", "inconclusive"),
        ("up matters for nothing (bound 9)", "pass"),
    ],
)
def test_expectations(linear, line, outcome):
    concepts = linear.concepts | {"few": linear.high(2, 4)}
    result = audit(
        linear.net, "0", concepts, linear.random, linear.inputs, [0, 1], expect=line, class_names={0: "first"}
    )
    assert result.outcome == outcome


def test_the_audit_command(squares, command, tmp_path):
    (tmp_path / "net.py").write_text(squares.source)
    squares.write(tmp_path / "library/<i>colour/red", squares.draw(20, 0))
    squares.write(tmp_path / "library/<i>colour/blue", squares.draw(60, 2))
    squares.write(tmp_path / "random", torch.cat([squares.draw(5, 0), squares.draw(95, 1)]))
    squares.write(tmp_path / "inputs/Red", squares.draw(10, 0))

    def run(expectation, *more):
        (tmp_path / "expect.txt").write_text(expectation)
        folders = (each for name in ("library", "random", "inputs") for each in (f"--{name}", tmp_path / name))
        return command(
            "audit",
            "--model",
            f"{tmp_path}/net.py:build",
            *folders,
            "--layers",
            "1",
            "--expect",
            tmp_path / "expect.txt",
            "--out",
            tmp_path / "out",
            *more,
        )

    mistaken = run("reed matters for red")
    assert (mistaken.status, (tmp_path / "out").exists()) == (2, False)
    assert "Expectation 1" in mistaken.err
    assert run("red matters for red\nblue matters for nothing", "--dream").status == 0
    findings = json.loads((tmp_path / "out/metrics.json").read_text())["findings"]
    assert {each["concept"]: each["examples"] for each in findings}["<i>colour"] == 80
    assert "<i>colour" not in (tmp_path / "out/report.html").read_text()
    assert run("red matters for nothing").status == 2
    assert run("red matters for nothing", "--overwrite").status == 1
    assert run("blue matters for nothing (bound 0.001)", "--overwrite").status in (1, 3)


def test_a_library_from_a_table_and_a_hierarchy(tmp_path):
    (tmp_path / "t.csv").write_text("Birds\n\nx;colour;big;y\n1;red;yes;2\n3;Blue;no;4\n5;red;;6\n")
    (tmp_path / "other.csv").write_text("Y,X\n8,7\n")
    (tmp_path / "h.csv").write_text("Parent,Child\nwarm,red\nany,warm\nany,blue\n")
    reader = ExampleReader()
    library, _ = reader.labelled_library(tmp_path / "t.csv", ["colour", "big"])
    with pytest.raises(InputError, match="another order"):
        reader.read(tmp_path / "other.csv")
    assert ExampleReader(features=["x", "y"]).read(tmp_path / "other.csv").tolist() == [[7, 8]]
    nested = {name: rows[:, 0].tolist() for name, rows in with_hierarchy(library, tmp_path / "h.csv").items()}
    assert nested == {
        "any": [1, 5, 3], "any/colour = Blue": [3], "any/warm": [1, 5], "any/warm/colour = red": [1, 5], "big": [1],
    }  # fmt: skip
    (tmp_path / "h.csv").write_text("parent,child\na,b\nb,a\n")
    with pytest.raises(InputError, match="its own ancestor"):
        with_hierarchy(library, tmp_path / "h.csv")


@pytest.mark.skipif(not torch.cuda.device_count(), reason="needs a GPU")
def test_examples_follow_the_model_to_a_gpu(linear):
    expected = scan(linear).to_frame()
    linear.net.cuda()
    pd.testing.assert_frame_equal(scan(linear).to_frame(), expected, atol=1e-2)
