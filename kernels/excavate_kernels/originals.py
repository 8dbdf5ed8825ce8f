"""scikit-learn's own versions, bound once so that they stay reachable while ours stand in for them."""

from sklearn.cluster import KMeans
from sklearn.metrics import silhouette_samples, silhouette_score

__all__ = ["KMeans", "silhouette_samples", "silhouette_score"]
