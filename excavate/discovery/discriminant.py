"""Linear discriminants on the whole latent, which see what one narrow view cannot."""

import torch
from torch import Tensor

from .geometry import cluster_means
from .views import covariance, whitener


class Discriminant:
    """Gaussian clusters of equal covariance, for any clustering of one fixed set of ``rows``."""

    def __init__(self, rows: Tensor) -> None:
        spread = covariance(rows)
        self.mean = rows.mean(0)
        self.whiten = whitener(spread, (0.003 + rows.shape[1] / len(rows) / 4) * spread.diagonal().mean())
        self.white = (rows - self.mean) @ self.whiten

    def log_odds(self, clusters: Tensor, k: int, of: Tensor | None = None) -> Tensor:
        """Each cluster's log-odds ``[N, k]``, for the set's own rows or those of ``of``."""
        means = cluster_means(self.white, clusters, k)
        shares = clusters.bincount(minlength=k) / len(clusters)
        # After whitening, the covariance within clusters is the identity less a matrix of rank k,
        # so its inverse takes only a k × k solve.
        within = 1.001 * torch.eye(k, device=means.device) - (means @ means.T) * shares
        weights = torch.linalg.solve_ex(within, means).result
        biases = shares.log() - (weights * means).sum(1) / 2
        if of is None:
            return self.white @ weights.T + biases
        return (of - self.mean) @ (self.whiten @ weights.T) + biases

    def polish(self, clusters: Tensor, k: int) -> Tensor:
        for _ in range(3):
            clusters = self.log_odds(clusters, k).max(1).indices
        return clusters
