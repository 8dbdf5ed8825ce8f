"""Excavates a memory-mapped file of 512 float32 features, and reports the time and the peak anonymous memory (Linux).

Usage: python bench/streaming.py FILE.npy ROWS [ROWS ...]
"""

import re
import sys
import threading
import time
from pathlib import Path

import numpy as np

from excavate import Excavator

path, sizes, WIDTH = Path(sys.argv[1]), list(map(int, sys.argv[2:])), 512
random = np.random.default_rng(0)
values, codes = random.integers(6, size=(max(sizes) + 10_000, 2)), 0.3 * random.normal(size=(2, 6, WIDTH))
file = np.lib.format.open_memmap(path, "w+", np.float32, (len(values), WIDTH))
for start in range(0, len(values), 20_000):
    own = values[start : start + 20_000]
    file[start : start + 20_000] = random.standard_normal((len(own), WIDTH), np.float32) + codes[[0, 1], own].sum(1)
del file
x, y, concepts = np.load(path, mmap_mode="r"), values.sum(1), values > 2
bank, peak = (values[:, :, None] == np.arange(6)).reshape(len(values), -1), 0


def watch():
    global peak
    while True:
        peak = max(peak, int(re.search(r"RssAnon:\s+(\d+)", Path("/proc/self/status").read_text())[1]))
        time.sleep(0.02)


threading.Thread(target=watch, daemon=True).start()
for rows in sizes:
    start = time.perf_counter()
    model = Excavator(progress=False).fit(x[:rows], y[:rows], concepts[:rows])
    metrics = model.evaluate(*(each[-10_000:] for each in (x, y, concepts, bank)), train_bank=bank[:rows])
    model.save(path.with_suffix(".run"), overwrite=True)
    print(
        f"{rows:,} rows: {time.perf_counter() - start:.0f} s, {peak / 1e6:.2f} GB, {metrics['bank_recovered']} of 12 "
        f"recovered, accuracy {metrics['task_accuracy']['final']:.3f}",
        metrics["stages"],
        flush=True,
    )
path.unlink()
