"""Outliers, sentinels, offsets and units change nothing that they would not change for a tree."""

import numpy as np
import pandas as pd
import pytest
import torch
from numpy.testing import assert_allclose

from excavate import load
from excavate_cem import build_backbone


def test_one_sentinel(fit, tables):
    assert fit(tables / "sentinel.csv", "--concepts", "big", "--split-column", "split").accuracy == 1


def with_cells(x, value, share):
    changed = x.copy()
    changed[np.random.default_rng(0).random(len(x)) < share, :2] = value
    changed[7, :2] = value
    return changed


CHANGES = {
    "one outlier": lambda x: with_cells(x, 1e12, 0),
    "a third are sentinels": lambda x: with_cells(x, -999, 0.3),
    "most are sentinels": lambda x: with_cells(x, -999, 0.6),
    "timestamps": lambda x: x + 1.7e9,
    "an offset of 1e12": lambda x: x + 1e12,
    "huge units": lambda x: x * 1e20,
    "tiny units": lambda x: x * 1e-25,
    "long tails": lambda x: np.exp(3 * x),
}


@pytest.mark.parametrize("change", CHANGES)
def test_accuracy_is_that_of_a_tree(quick, change):
    from sklearn.ensemble import HistGradientBoostingClassifier

    x = np.random.default_rng(1).normal(size=(2000, 4))
    y, x = 2 * (x[:, 0] > 0) + (x[:, 1] > 0), CHANGES[change](x)
    y[x[:, 0] == -999] = 4  # that a value is missing says something too
    tree = HistGradientBoostingClassifier(max_iter=20).fit(x[:1500], y[:1500]).score(x[1500:], y[1500:])
    model = quick(max_concepts=0, epochs=None).fit(x[:1500], y[:1500])
    assert (model.predict(x[1500:]) == y[1500:]).mean() > tree - 0.05


@pytest.mark.parametrize("change", ["one outlier", "an offset of 1e12", "huge units"])
def test_the_same_concepts_are_found_and_stored(quick, factors, tmp_path, change):
    x, y, concepts, bank = factors(2000, 1)
    x = pd.DataFrame(CHANGES[change](x)).add_prefix("m")
    model = load(quick().fit(x[:1500], y[:1500], concepts[:1500]).save(tmp_path))
    metrics = model.evaluate(x[1500:], y[1500:], bank=bank[1500:], train_bank=bank[:1500])
    assert (metrics["bank_recovered"], metrics["task_accuracy"]["final"] > 0.97) == (8, True)


def test_an_outlier_in_a_new_row_leaves_the_other_columns_their_say(model, factors):
    x, y, *_ = factors(300, 2)
    x[:, 3] = 1e9
    assert np.isfinite(model.predict_proba(x)).all()
    assert (model.predict(x) == y).mean() > 0.5


@pytest.mark.parametrize("seed", range(5))
def test_scaling_keeps_order_and_ignores_offsets_and_units(seed):
    random = np.random.default_rng(seed)
    x = np.column_stack([random.standard_cauchy(500), random.integers(2, size=500), random.normal(size=500)])
    x[seed, 1:] = -999
    moved = (x + 10.0 ** random.integers(9, size=3)) * 10.0 ** random.integers(-20, 20, size=3)
    plain, scaled = (build_backbone("mlp", [3], each)[0](each) for each in map(torch.from_numpy, (x, moved)))
    assert_allclose(scaled, plain, atol=1e-4)
    assert (np.diff(np.take_along_axis(plain.numpy(), x.argsort(0), 0), axis=0) >= 0).all()
    assert plain.abs().max() < 15
