"""The CUB-200-2011 photographs on disk as a table, with each species' attributes.

Provided: six attributes of the whole bird. Held out: the colours of its parts.

Usage: python examples/birds.py CUB_200_2011 birds.csv
"""

import os
import sys
from pathlib import Path

import numpy as np
import pandas as pd

folder, out = map(Path, sys.argv[1:])


def column(path):
    return pd.read_csv(path, sep=" ", header=None)[1]


table = pd.DataFrame({"photo": column(folder / "images.txt"), "species": column(folder / "image_class_labels.txt")})
table["split"] = column(folder / "train_test_split.txt").map({1: "train", 0: "test"})
table = table[[(folder / "images" / photo).exists() for photo in table.photo]]
shares = np.loadtxt(folder / "attributes" / "class_attribute_labels_continuous.txt")
attributes = pd.DataFrame(shares[table.species - 1] >= 50, table.index, column(folder.parent / "attributes.txt"))
common = attributes.loc[:, attributes.mean().between(0.08, 0.92)].rename(columns=lambda name: name.removeprefix("has_"))
provided = common.filter(regex="^(primary_color|size)").iloc[:, :6].add_prefix("known ")
table["species"] = table.photo.str.extract(r"\.(\w+)/", expand=False).str.replace("_", " ")
table["photo"] = [os.path.relpath(folder / "images" / photo, out.parent) for photo in table.photo]
pd.concat([table, provided, common.filter(regex="^(?!primary).*_color")], axis=1).to_csv(out, index=False)
