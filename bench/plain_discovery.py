"""Concept discovery as it is usually written: scikit-learn alone, choosing each set's k by silhouette.

Usage: python bench/plain_discovery.py EMBEDDINGS.npy
"""

import sys

import numpy as np
from sklearn.cluster import KMeans
from sklearn.metrics import silhouette_score

for embeddings in np.split(np.load(sys.argv[1]), 4):
    scores = {}
    for k in range(2, 13):
        scores[k] = silhouette_score(embeddings, KMeans(k, n_init=10, random_state=0).fit_predict(embeddings))
    print(max(scores, key=scores.get))
