"""Trains many concept activation vectors at once, from the inner products of their examples.

A layer has far more features than a concept has examples, so each problem is solved in its dual form.
"""

from dataclasses import dataclass

import torch
from torch import Tensor

from ..errors import InputError

CLASSIFIERS = ("svm", "ridge", "mean")
FEWEST_EXAMPLES = 3
_COST = 10.0  # the SVM's C, for activations at unit scale
_MOST_STEPS = 400
_ROUNDING = 1e-6  # of float32 inner products


@dataclass(frozen=True)
class Separators:
    """A CAV is the sum of its examples' activations, each times its weight."""

    weights: Tensor  # [P, n]
    decisions: Tensor  # [P, n]: above 0 on the concept's side, also for the examples that were held out


def require_examples(count: int, name: str) -> None:
    if count < FEWEST_EXAMPLES:
        raise InputError(
            f"{name} has {count} distinct example{'s' * (count != 1)}. Training and checking a CAV needs at least "
            f"{FEWEST_EXAMPLES}, and some tens to be of use."
        )


def separate(gram: Tensor, on: Tensor, train: Tensor, classifier: str = "svm") -> Separators:
    """Separate the examples that are ``on`` from the others, in each of P problems.

    Args:
        gram: ``[P, n, n]`` inner products.
        on, train: bool ``[P, n]``.
    """
    gram, y = gram.to(torch.float32 if gram.is_mps else torch.float64), 2.0 * on - 1
    sides = torch.stack([on & train, ~on & train]).to(gram.dtype)
    shares = sides / sides.sum(2, keepdim=True)
    # About the midpoint of the two means and at unit scale, so that neither a shift nor the units matter.
    middle = shares.mean(0)
    to_middle = (gram @ middle[..., None])[..., 0]
    centred = gram - to_middle[..., None] - to_middle[:, None] + (to_middle * middle).sum(1)[:, None, None]
    scale = (centred.diagonal(dim1=1, dim2=2) * middle).sum(1, keepdim=True)
    uncentred_scale = (gram.diagonal(dim1=1, dim2=2) * middle).sum(1, keepdim=True)
    # Examples that are all alike have no direction between them, whatever rounding suggests.
    scale = scale.where(scale > _ROUNDING * uncentred_scale + 1e-30, torch.inf)
    kernel = centred / scale[..., None] + 1  # the constant gives the bias
    if classifier == "mean":
        signed = shares[0] - shares[1]
    else:
        signs = (y * train).to(gram.dtype)
        dual = _ridge if classifier == "ridge" else _svm
        signed = signs * dual(kernel * signs[..., None] * signs[:, None], signs.abs())
    decisions = (kernel @ signed[..., None])[..., 0]
    return Separators(((signed - signed.sum(1, keepdim=True) * middle) / scale).float(), decisions.float())


def _plus_diagonal(matrices: Tensor, amount: float) -> Tensor:
    return matrices + amount * torch.eye(matrices.shape[1], dtype=matrices.dtype, device=matrices.device)


def _ridge(q: Tensor, used: Tensor, strength: float = 1 / _COST) -> Tensor:
    return torch.cholesky_solve(used[..., None], torch.linalg.cholesky_ex(_plus_diagonal(q, strength)).L)[..., 0]


def _svm(q: Tensor, used: Tensor) -> Tensor:
    """The hinge loss's dual: minimise a'Qa / 2 − sum(a) for 0 ≤ a ≤ C, by ADMM.

    It starts from least squares. Where every example is a support vector, as is usual in wide
    layers, that is already the answer.
    """
    stiffness = 0.3
    inverse = torch.cholesky_inverse(torch.linalg.cholesky_ex(_plus_diagonal(q, stiffness)).L).float()
    boxed, used = _ridge(q, used, 1e-4).clamp(0, _COST).float(), used.float()
    excess = torch.zeros_like(boxed)
    for step in range(_MOST_STEPS):
        free = ((used + stiffness * (boxed - excess))[:, None] @ inverse)[:, 0]
        free = 1.6 * free - 0.6 * boxed + excess  # over-relaxed
        before, boxed = boxed, free.clamp(0, _COST)
        change, excess = (free - boxed - excess).abs() + (boxed - before).abs(), free - boxed
        if step % 10 == 0 and change.max() < 1e-3:
            break
    return boxed.to(q.dtype)


def held_out_accuracy(right: Tensor, on: Tensor, train: Tensor) -> Tensor:
    """The mean of both sides' accuracies, so that chance is 0.5 whatever their sizes."""
    sides = torch.stack([on & ~train, ~on & ~train])
    return ((sides & right).sum(2) / sides.sum(2)).mean(0)
