"""scikit-learn's 8 × 8 digits as a table of 64 numeric columns.

The label is the digit's remainder by 3. Provided: whether it is above 4. Held out: the digit itself.

Usage: python examples/digits.py digits.csv
"""

import sys

from sklearn.datasets import load_digits

table = load_digits(as_frame=True).frame.rename(columns={"target": "digit"})
table.assign(remainder=table.digit % 3, large=table.digit > 4).to_csv(sys.argv[1], index_label="id")
