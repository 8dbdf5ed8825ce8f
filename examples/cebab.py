"""CEBaB's restaurant reviews as a table. Provided: which aspects a review mentions. Held out: what it says of them.

Usage: python examples/cebab.py CEBaB-v1.1 cebab.csv
"""

import sys
from pathlib import Path

import pandas as pd

folder, out = map(Path, sys.argv[1:])
files = {"train": "train_inclusive", "dev": "dev", "test": "test"}
reviews = pd.concat(
    pd.read_json(folder / f"{name}.json", dtype=False).assign(split=split) for split, name in files.items()
)
table = reviews[["description", "review_majority", "split"]].copy()
table["sentiment"] = reviews["review_majority"].map(
    {"1": "negative", "2": "negative", "4": "positive", "5": "positive"}
)
for aspect in ("food", "service", "ambiance", "noise"):
    verdict = reviews[f"{aspect}_aspect_majority"]
    table[f"mentions {aspect}"] = verdict.map({"Positive": "yes", "Negative": "yes", "unknown": "no"})
    table[f"{aspect} is good"] = verdict.map({"Positive": "yes", "Negative": "no", "unknown": "no"})
    table[f"{aspect} is bad"] = verdict.map({"Positive": "no", "Negative": "yes", "unknown": "no"})
table.to_csv(out, index=False)
