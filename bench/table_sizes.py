"""Time and peak memory of the whole command, on a CSV file of 100 columns at two sizes.

Usage: python bench/table_sizes.py
"""

import resource
import subprocess
import sys
import tempfile
import time

import numpy as np
import pandas as pd

for rows in (10_000, 100_000):
    random = np.random.default_rng(0)
    values = random.integers(6, size=(rows, 2))
    x = (values[:, :, None] == np.arange(6)).reshape(rows, -1) @ random.normal(size=(12, 100))
    table = pd.DataFrame(x + 1.5 * random.normal(size=x.shape)).add_prefix("m")
    table[["a", "b"]], table[["a high", "b high"]], table["total"] = values, values > 2, values.sum(1)
    with tempfile.TemporaryDirectory() as folder:
        table.to_csv(f"{folder}/table.csv", index=False)
        roles = ["--label", "total", "--concepts", "* high", "--bank", "a,b"]
        start = time.perf_counter()
        subprocess.run([sys.executable, "-m", "excavate", "--table", "table.csv", *roles], cwd=folder, check=True)
        peak = resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss
        print(f"{rows:,} rows: {time.perf_counter() - start:.0f} s, {peak / 2**20:.2f} GB", flush=True)
