from types import SimpleNamespace

import numpy as np
import pytest

from excavate import Excavator


def _table(rows, seed):
    """Features that mix two hidden factors of four values. We are told only whether each is in its upper half."""
    mixing = np.random.default_rng(0).normal(size=(8, 24))
    random = np.random.default_rng(seed)
    values = random.integers(4, size=(rows, 2))
    bank = (values[:, :, None] == np.arange(4)).reshape(rows, 8).astype(float)
    x = bank @ mixing + 0.6 * random.normal(size=(rows, 24))
    return SimpleNamespace(x=x, y=values.sum(1), concepts=(values > 1).astype(float), bank=bank)


@pytest.fixture(scope="session")
def train():
    return _table(1500, 1)


@pytest.fixture(scope="session")
def test():
    return _table(500, 2)


@pytest.fixture(scope="session")
def quick():
    def make(*arguments, **options):
        return Excavator(*arguments, **{"device": "cpu", "progress": False, "epochs": 8} | options)

    return make


@pytest.fixture(scope="session")
def model(quick, train):
    return quick().fit(train.x, train.y, concepts=train.concepts, concept_names=["a > 1", "b > 1"])
