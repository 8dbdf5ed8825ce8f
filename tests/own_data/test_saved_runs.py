import io
import json
import shutil

import numpy as np
import pandas as pd
import pytest
import torch
from numpy.testing import assert_allclose, assert_array_equal
from torch import nn

from excavate import Excavator, InputError, load
from excavate.runs.sheets import write_csv


def metrics(folder):
    return json.loads((folder / "metrics.json").read_text())


def as_frame(text):
    return pd.read_csv(io.StringIO(text))


def test_a_table_run_recovers_the_hidden_values(run):
    found = metrics(run)
    assert found["bank_recovered"] == found["bank_size"] == 8
    assert found["task_accuracy"]["states_only"] > 0.95
    assert [each["same_as_class"] for each in found["discovered"]] == [None] * 8
    assert found["intervention_curves"]["all"][-1] == [10, found["task_accuracy"]["intervened_all"]]


def test_predict_uses_filled_cells_and_says_which(run, command, frame, tmp_path):
    new = frame[:4].drop(columns=["total", "b high"]).iloc[:, ::-1]
    new["a high"], new["Discovered 2"], new["site"] = [None, "YES", "0", None], [None, None, "true", None], "Mars"
    new.loc[0, "id"] = "@sum"
    new.to_excel(tmp_path / "new.xlsx", index=False)
    status, out, errors = command("predict", run, "--table", tmp_path / "new.xlsx")
    found, model = as_frame(out), load(run)
    assert (status, "2 row(s)" in errors) == (0, True)
    assert found.interventions.fillna("").tolist() == ["", "a high: on", "a high: off; discovered 2: on", ""]
    assert found.id.tolist() == ["'@sum", "s1", "s2", "s3"]
    states = np.full((4, 10), np.nan)
    states[1, 0], states[2, 0], states[2, 3] = 1, 0, 1
    assert_array_equal(found.prediction, model.predict(new, states))
    assert_allclose(found.filter(like="probability: "), model.predict_concepts(new), atol=1e-4)

    x, flipped = model._fitted.encoder.read(new, "X"), states.copy()
    flipped[:, 3] = np.where(np.isnan(states[:, 3]), model.predict_concepts(new)[:, 3] < 0.5, 1 - states[:, 3])
    before, after = (model.model_(x, torch.tensor(each).float()).task_logits.detach() for each in (states, flipped))
    assert_allclose(found["contribution: discovered 2"], (before - after)[range(4), before.argmax(1)], atol=1e-3)


def test_predict_names_a_missing_column(run, command, frame, tmp_path):
    frame.rename(columns={"site": "sites"}).to_csv(tmp_path / "new.csv")
    assert command("predict", run, "--table", tmp_path / "new.csv") == (
        2,
        "",
        "Error: new.csv has no column 'site'. Did you mean 'sites'?\n",
    )


def test_only_formulas_get_an_apostrophe():
    out = io.StringIO()
    write_csv(pd.DataFrame({"=a": ["-1.5", "-x", "@b", " =c", "+4", None, "a=b"], "n": -1}), out)
    assert [line.split(",")[0] for line in out.getvalue().splitlines()] == [
        *("'=a", "-1.5", "'-x", "'@b", "' =c", "+4", "", "a=b")
    ]


def test_export_puts_labels_beside_the_right_rows(run, command, frame, tmp_path):
    found = as_frame(command("export", run)[1])
    pd.testing.assert_frame_equal(found[frame.columns], frame)
    assert (found["excavate split"] == "test").sum() == 240
    for concept in metrics(run)["discovered"]:
        factor, value = concept["match"].split(" = ")
        assert (found[concept["name"]] == (frame[factor] == value)).mean() > 0.98
    frame[::-1].to_csv(tmp_path / "sorted.csv", index=False)
    assert "no longer has the rows" in command("export", run, "--table", tmp_path / "sorted.csv")[2]


def test_a_review_refits_without_the_table_and_leaves_the_run(run, command, frame, tmp_path):
    copy = shutil.copytree(run, tmp_path / "run")
    review = {"rename": {"discovered 3": "pair"}, "merge": [["discovered 1", "discovered 3"]], "drop": ["discovered 2"]}
    (copy / "review.json").write_text(json.dumps(review))
    assert command("review", copy)[0] == 0
    before, after = load(copy), load(tmp_path / "run-reviewed")
    assert before.concepts_ == load(run).concepts_
    assert [c.name for c in after.concepts_[2:4]] == ["pair", "discovered 4"]
    assert_array_equal(after.labels_[:, 0], before.labels_[:, [0, 2]].max(1))
    either = (before.predict_concepts(frame)[:, [2, 4]] > 0.5).any(1)
    assert ((after.predict_concepts(frame)[:, 2] > 0.5) == either).mean() > 0.98
    assert len(after.metrics_["discovered"]) == 6
    assert after.metrics_["task_accuracy"]["final"] > 0.95


def test_renaming_changes_no_prediction_and_dropping_all_leaves_a_model(run, frame):
    model = load(run)
    swapped = model.review(rename={"discovered 1": "discovered 2", "discovered 2": "discovered 1"})
    assert_array_equal(swapped.predict_proba(frame), model.predict_proba(frame))
    bare = model.review(drop=[c.name for c in model.concepts_[2:]])
    assert bare.predict_concepts(frame).shape == (1200, 2)
    assert "review" in bare.metrics_["nothing_found"]


@pytest.mark.parametrize(
    ("review", "message"),
    [
        ({"drop": ["discoverd 1"]}, "Did you mean 'discovered 1'"),
        ({"drop": ["a high"]}, "not a discovered concept"),
        ({"drop": "discovered 1"}, "has this form"),
        ({"remove": []}, "must have this form"),
        ({"drop": ["discovered 1"], "merge": [["discovered 1", "discovered 2"]]}, "more than once"),
        ({"rename": {"discovered 1": "A High"}}, "Two concepts would be named"),
        ({"run": "another"}, "another run"),
    ],
)
def test_a_bad_review_writes_nothing(run, command, tmp_path, review, message):
    (tmp_path / "review.json").write_text(json.dumps(review))
    status, _, errors = command("review", run, tmp_path / "review.json", "--out", tmp_path / "out")
    assert (status, message in errors, (tmp_path / "out").exists()) == (2, True, False)


def test_a_run_with_the_users_backbone_is_reviewed_without_it(command, frame, tmp_path):
    x, net = frame.filter(regex=r"m\d"), nn.Sequential(nn.Linear(13, 16), nn.BatchNorm1d(16))
    model = Excavator(backbone=net, epochs=20, progress=False).fit(x, frame.total, frame[["b high"]] == "yes")
    model.save(tmp_path)
    (tmp_path / "review.json").write_text('{"drop": ["discovered 1"]}')
    assert command("review", tmp_path, "--overwrite")[0] == 0
    after = load(tmp_path, backbone=net)
    assert len(after.concepts_) == len(model.concepts_) - 1
    assert (after.predict(x) == model.predict(x)).mean() > 0.9


def test_a_run_serves_as_the_first_model_of_another(run, command, roles, frame, tmp_path):
    assert command("--table", run.parent / "table.csv", *roles, "--initial", run, "--out", tmp_path)[0] == 0
    found = metrics(tmp_path)
    assert found["stages"][0]["stage"] == "Discovering concepts"
    assert found["task_accuracy"]["initial"] == metrics(run)["task_accuracy"]["initial"]
    assert found["bank_recovered"] == 8
    given = frame[["b high", "a high"]] == "yes"
    model = Excavator(initial=run, max_concepts=0, progress=False).fit(frame, frame.total, given)
    assert [(c.name, c.size) for c in model.concepts_] == [(name, given[name].sum()) for name in ("a high", "b high")]
    with pytest.raises(InputError, match="was given the concepts"):
        Excavator(initial=run).fit(frame, frame.total, given.rename(columns={"a high": "c high"}))
