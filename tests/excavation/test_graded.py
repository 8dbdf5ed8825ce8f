"""Features with no clusters, and a label that varies smoothly with them."""

import numpy as np
import pytest
from sklearn.metrics import roc_auc_score


def smooth_task(seed, own_direction):
    random = np.random.default_rng(seed)
    x, concept = random.normal(size=(6000, 40)), random.integers(2, size=6000)
    score = x[:, 1] * (concept if own_direction else 1) + 0.4 * x[:, 2] + 0.8 * random.normal(size=6000)
    x[:, 0] += 6 * concept
    return x, np.digitize(score, [-0.5, 0.5]), concept


@pytest.mark.parametrize("seed", range(2))
def test_a_direction_that_matters_only_inside_a_concept_splits_it(quick, seed):
    x, y, concept = smooth_task(seed, own_direction=True)
    model = quick(seed=seed, epochs=4).fit(x, y, concept)
    graded = [column for column, each in enumerate(model.concepts_) if each.graded]
    assert [(model.concepts_[column].parent, model.concepts_[column].parent_on) for column in graded] == [
        ("concept 1", True)
    ] * 2
    inside = model.predict_concepts(x[concept == 1])[:, graded]
    low, high = sorted(roc_auc_score(x[concept == 1, 1] > 0, scores) for scores in inside.T)
    assert (low < 0.08, high > 0.92) == (True, True)


@pytest.mark.parametrize("seed", range(2))
def test_a_direction_that_matters_everywhere_is_no_sub_concept(quick, seed):
    model = quick(seed=seed, epochs=4).fit(*smooth_task(seed, own_direction=False))
    assert not any(concept.graded for concept in model.concepts_)
