"""Low-dimensional views of a set's rows, in which its clusters stand out."""

import torch
from torch import Tensor

_MOST_FEATURES = 128
_WIDTHS = (2, 4, 9)  # k clusters show best in about k - 1 dimensions


def covariance(x: Tensor) -> Tensor:
    centred = x - x.mean(0)
    return centred.T @ centred / max(len(x) - 1, 1)


def standardised(x: Tensor) -> Tensor:
    return ((x - x.mean(0)) / x.std(0)).nan_to_num(0, 0, 0)


def _eigen(symmetric: Tensor) -> tuple[Tensor, Tensor]:
    """Eigenvalues and eigenvectors, largest first."""
    if symmetric.device.type == "mps":  # it has neither eigh nor float64
        values, vectors = _eigen(symmetric.cpu())
        return values.to("mps"), vectors.to("mps")
    values, vectors = torch.linalg.eigh(symmetric.double())
    return values.flip(0).clamp(min=0).float(), vectors.flip(1).float()


def principal_components(x: Tensor, count: int) -> Tensor:
    return (x - x.mean(0)) @ _eigen(covariance(x))[1][:, :count]


def compact(latent: Tensor) -> Tensor:
    """The latent, centred, at unit scale, and narrow enough that its covariances can be estimated."""
    latent = latent - latent.mean(0)
    latent = latent / latent.abs().amax().clamp(min=torch.finfo(latent.dtype).tiny)
    if latent.shape[1] <= _MOST_FEATURES:
        return latent
    sample = latent[:: max(1, len(latent) // 10_000)]
    return latent @ torch.svd_lowrank(sample, _MOST_FEATURES + 16, niter=4)[2][:, :_MOST_FEATURES]


def whitener(spread: Tensor, ridge: Tensor) -> Tensor:
    values, vectors = _eigen(spread)
    return vectors * (values + ridge + 1e-12).rsqrt()


def contrast(inside: Tensor, outside: Tensor, ridge: float) -> Tensor:
    """Project ``inside`` on the directions that vary most there relative to ``outside``.

    A sub-concept is variation that exists only inside its parent, so this removes what varies on both sides.
    """
    ours, theirs = covariance(inside), covariance(outside)
    whiten = whitener(theirs, ridge * (ours + theirs).diagonal().mean() / 2)
    return (inside - inside.mean(0)) @ (whiten @ _eigen(whiten.T @ ours @ whiten)[1][:, : max(_WIDTHS)])


def set_views(inside: Tensor, outside: Tensor, embedding_size: int) -> list[Tensor]:
    """Views of a set, from rows that hold the concept's embedding and then the latent."""
    E = embedding_size
    latent = contrast(inside[:, E:], outside[:, E:], 0.1)
    embedding = contrast(inside[:, :E], outside[:, :E], 1.0)[:, :3]
    together = torch.cat([view / view.norm().clamp(min=1e-12) for view in (latent[:, :6], embedding)], 1)
    return [inside[:, :E], together, *(latent[:, :width] for width in _WIDTHS)]


def root_views(residual: Tensor) -> list[Tensor]:
    components = principal_components(residual, max(_WIDTHS))
    return [*components[:, :3].split(1, dim=1), *(components[:, :width] for width in _WIDTHS)]


def remove_known(latent: Tensor, states: Tensor) -> Tensor:
    """What a linear fit on ``states`` ``[N, M]`` leaves of the latent."""
    latent = latent - latent.mean(0)
    if states.shape[1] == 0:
        return latent
    basis = (states - states.mean(0)) @ whitener(covariance(states), latent.new_tensor(1e-5))
    return latent - basis @ (basis.T @ latent) / len(latent)


def centred_in_cells(x: Tensor, cells: Tensor) -> Tensor:
    """Each row less its cell's mean. A small cell's mean is mostly its own rows' noise, and is trusted less."""
    sizes = cells.bincount()
    return x - (x.new_zeros(len(sizes), x.shape[1]).index_add_(0, cells, x) / (sizes[:, None] + 5))[cells]


def structureless(x: Tensor) -> Tensor:
    """Gaussian rows with the covariance of ``x``."""
    values, vectors = _eigen(covariance(x))
    return torch.randn_like(x) @ (vectors * values.sqrt()).T
