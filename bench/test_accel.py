"""A whole scikit-learn script, start-up included, with and without ``accel``."""

import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

from points import Case, points

LAUNCHERS = {"ours": ["-m", "excavate", "accel"], "plain Python": []}


@pytest.mark.parametrize("contender", LAUNCHERS)
@pytest.mark.parametrize("N", [500, 10_000])
def test_script(race, tmp_path, N, contender):
    np.save(tmp_path / "sets.npy", points(Case("cem", 4 * N, 16, 0)))
    line = [
        sys.executable,
        *LAUNCHERS[contender],
        Path(__file__).with_name("plain_discovery.py"),
        tmp_path / "sets.npy",
    ]
    race(
        "A script under accel", f"4 sets of {N} rows, k from 2 to 12", contender, lambda: subprocess.check_output(line)
    )
