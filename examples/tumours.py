"""scikit-learn's Wisconsin breast cancer measurements as a table. Provided: whether the cell nuclei are large.

Usage: python examples/tumours.py tumours.csv
"""

import sys

from sklearn.datasets import load_breast_cancer

data = load_breast_cancer(as_frame=True)
large = data.data["mean radius"] > data.data["mean radius"].median()
data.data.assign(large=large, diagnosis=data.target_names[data.target]).to_csv(sys.argv[1], index_label="id")
