"""These tests use the commands and the public classes only, as a user with ordinary, untidy data would."""

import io
import itertools
import json
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

from excavate import Excavator


class Run:
    def __init__(self, command, folder, ended):
        self.command, self.folder, self.said = command, folder, ended.err
        self.printed = ended.out
        self.metrics = json.loads((folder / "metrics.json").read_text())
        self.accuracy = self.metrics["task_accuracy"]["final"]

    @property
    def features(self):
        return [each["name"] for each in self.columns]

    @property
    def columns(self):
        return json.loads((self.folder / "run.json").read_text())["encoder"]["arguments"]["columns"]

    def _table(self, *arguments):
        ended = self.command(*arguments)
        assert ended.status == 0, ended.err
        self.said, self.printed = ended.err, ended.out
        return pd.read_csv(io.StringIO(ended.out), dtype=str, keep_default_na=False)

    def export(self):
        return self._table("export", self.folder)

    def predict(self, table, *options):
        return self._table("predict", self.folder, "--table", table, *options)


@pytest.fixture
def tables():
    return Path(__file__).with_name("tables")


@pytest.fixture
def saved(tmp_path):
    """Saves a frame, or some text, as a new CSV file."""
    numbers = itertools.count()

    def save(table, suffix="csv", **options):
        path = tmp_path / f"table {next(numbers)}.{suffix}"
        path.write_text(table if isinstance(table, str) else table.to_csv(index=False, **options), encoding="utf-8")
        return path

    return save


@pytest.fixture
def attempt(command, saved, tmp_path):
    """Runs a table whose label is ``kind``. Unless concepts are to be found, it does not search."""
    numbers = itertools.count()

    def run(table, *options, search=False):
        path, folder = table if isinstance(table, Path) else saved(table), tmp_path / f"run {next(numbers)}"
        quick = () if search else ("--max-concepts", 0, "--epochs", 15)
        return folder, command("--table", path, "--label", "kind", *quick, *options, "--device", "cpu", "--out", folder)

    return run


@pytest.fixture
def fit(command, attempt):
    def run(*arguments, **options):
        folder, ended = attempt(*arguments, **options)
        assert ended.status == 0, ended.err
        return Run(command, folder, ended)

    return run


@pytest.fixture
def refusal(attempt):
    def run(*arguments):
        folder, ended = attempt(*arguments)
        assert (ended.status, "Training" in ended.err, folder.exists()) == (2, False, False), ended.err
        return ended.err

    return run


@pytest.fixture
def noise():
    def make(rows=400, seed=0, columns=30):
        random = np.random.default_rng(seed)
        frame = pd.DataFrame(random.normal(size=(rows, columns)).round(2)).add_prefix("x")
        return frame.assign(kind=random.choice(["cat", "dog"], rows))

    return make


@pytest.fixture(scope="session")
def factors():
    """Two hidden factors of four values, of which we are told whether each is high. The label is their sum."""

    def make(rows, seed):
        random = np.random.default_rng(seed)
        values = random.integers(4, size=(rows, 2))
        bank = pd.DataFrame((values[:, :, None] == np.arange(4)).reshape(rows, 8), columns=list("abcdefgh")) * 1.0
        x = bank.to_numpy() @ np.random.default_rng(0).normal(size=(8, 16)) + 0.5 * random.normal(size=(rows, 16))
        return x, values.sum(1), pd.DataFrame(values > 1, columns=["first high", "second high"]) * 1.0, bank

    return make


@pytest.fixture(scope="session")
def quick():
    return lambda **options: Excavator(**{"device": "cpu", "progress": False, "epochs": 8} | options)


@pytest.fixture(scope="session")
def model(quick, factors):
    return quick().fit(*factors(1500, 1)[:3])
