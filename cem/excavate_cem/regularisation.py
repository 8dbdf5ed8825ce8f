"""Concept heads on any model's layers, to encourage or suppress concepts while it trains."""

from collections.abc import Mapping, Sequence
from contextlib import ExitStack
from typing import Any, Self

import torch
from torch import Tensor, nn
from torch.nn import functional

from .batches import Batches
from .capture import Capture
from .layers import Layer, LayerSpec, find_layers, tapped
from .trainer import Schedule, train

Columns = Mapping[LayerSpec, int | Sequence[int]]
_MEMORY = 30  # examples in each running mean
_NOISE_GAP = 4  # squared standard errors
# Times the root of the width. That removes a planted mark from 1,568 features, and spares the task in a layer of 4.
_STRENGTH = 200 / 1568**0.5


class _Encouraging(nn.Module):
    def __init__(self, width: int, count: int) -> None:
        super().__init__()
        self.linear = nn.Linear(width, count)

    def forward(self, x: Tensor, concepts: Tensor, _: Tensor) -> Tensor:
        sides = torch.stack([concepts == 1, concepts == 0])
        weights = (sides / sides.sum(1, keepdim=True).clamp(min=1)).sum(0) / (2 * concepts.shape[1])
        return functional.binary_cross_entropy_with_logits(
            self.linear(x), concepts.nan_to_num(), weights, reduction="sum"
        )


class _Suppressing(nn.Module):
    """The head is the gap between the running means of a concept's on and off examples, within each class.

    An adversary that is trained by gradients lags behind, and is fooled without anything being removed.
    Going class by class leaves the model free to tell the classes apart, however closely the concept follows them.
    """

    means: Tensor  # [classes, C, 2, D]
    counts: Tensor  # [classes, C, 2]

    def __init__(self, width: int, count: int, n_classes: int) -> None:
        super().__init__()
        self.strength = _STRENGTH * width**0.5
        self.register_buffer("means", torch.zeros(n_classes, count, 2, width))
        self.register_buffer("counts", torch.zeros(n_classes, count, 2))

    def forward(self, x: Tensor, concepts: Tensor, y: Tensor) -> Tensor:
        value, gradient = self._penalty(x.detach(), concepts, y)
        slope = x.flatten() @ gradient.flatten()
        return value + slope - slope.detach()

    @torch.no_grad()
    def _penalty(self, x: Tensor, concepts: Tensor, y: Tensor) -> tuple[Tensor, Tensor]:
        """The squared gaps, as a share of the layer's variance so that shrinking gains nothing; and their slope."""
        (N, C), x = concepts.shape, x - x.mean(0)
        variances = torch.linalg.vecdot(x, x, dim=0) / N
        scale = (variances.sum() + 1e-12).rsqrt()
        sides = torch.stack([concepts == 0, concepts == 1], 2)
        members = (functional.one_hot(y, len(self.counts))[:, :, None, None] * sides[:, None]).float()
        new, sums = members.sum(0)[..., None], (scale * members.flatten(1).T @ x).view_as(self.means)
        self.counts += new[..., 0]
        remembered = self.counts.clamp(1, _MEMORY)[..., None]
        self.means.lerp_(sums / new.clamp(min=1), (new / remembered).clamp(max=1))
        gaps = (self.means[:, :, 1] - self.means[:, :, 0]) * (self.counts > 1).all(2, keepdim=True)
        # Chasing a gap that is within sampling noise would only disturb the other features.
        noise = variances * scale**2 * remembered.reciprocal().sum(2)
        gaps *= (1 - _NOISE_GAP * noise / (gaps.square() + 1e-30)).clamp(min=0)
        # Each example moves towards the other side. Weighting up a rare side would have it learnt by heart.
        signs, step = (members[..., 1] - members[..., 0]).flatten(1), 2 * self.strength * scale / (N * C)
        along = ((sums[:, :, 1] - sums[:, :, 0]) * gaps).sum() * scale / N
        gradient = x.mul_(-step * along).addmm_(step * (signs - signs.mean(0)), gaps.flatten(0, 1))
        return self.strength * gaps.square().sum(2).mean(1)[y].mean(), gradient


class ConceptHeads(nn.Module):
    """While entered as a context, it watches the model's layers. The model itself is never changed.

    Add ``parameters()`` to your optimiser, and after each forward pass add ``loss(concepts, y)`` to your own.

    Args:
        example: A batch of inputs, from which the layers' sizes are read.
        encourage, suppress: For each layer, the columns of ``concepts`` that it should hold, or should not.
        pool: As for ``Capture``.
    """

    def __init__(
        self,
        model: nn.Module,
        example: Any,
        *,
        encourage: Columns | None = None,
        suppress: Columns | None = None,
        weight: float = 1.0,
        pool: str | None = None,
    ) -> None:
        super().__init__()
        wanted = [
            (layer, each, sign) for sign, by in ((1, encourage), (-1, suppress)) for layer, each in (by or {}).items()
        ]
        if not wanted or not weight >= 0:
            raise ValueError("Pass encourage or suppress as {layer: concept columns}, and a weight of at least 0.")
        self.weight, self.capture = weight, Capture(model, [layer for layer, _, _ in wanted], pool=pool)
        call = next(self.capture.calls(example))
        readings, logits = self.capture.read(call, whole=True)
        assert logits is not None
        vectors, self.n_classes = self.capture.vectors(readings), max(logits.shape[1], 2)
        self.heads = nn.ModuleList()
        self.reads: list[tuple[Layer, list[int]]] = []
        for spec, columns, sign in wanted:
            (layer,), columns = find_layers(model, spec), [columns] if isinstance(columns, int) else list(columns)
            if not columns or any(layer == other and set(columns) & set(taken) for other, taken in self.reads):
                raise ValueError(
                    f"Give layer {layer.name!r} some concepts, and none both to encourage and to suppress."
                )
            x = vectors[layer.name]
            sizes = x.shape[1], len(columns)
            self.heads.append((_Encouraging(*sizes) if sign > 0 else _Suppressing(*sizes, self.n_classes)).to(x.device))
            self.reads.append((layer, columns))
        self._seen: dict[str, list[Tensor]] = {}
        self._hooks = ExitStack()

    def __enter__(self) -> Self:
        def keep(layer: Layer, tensors: list[Tensor]) -> list[Tensor]:
            self._seen[layer.name] = [each.clone() for each in tensors]  # the next layer may work in place
            return tensors

        tap = self._hooks.enter_context(tapped(self.capture.layers, keep))
        self._hooks.enter_context(self.capture.model.register_forward_pre_hook(lambda *_: tap.calls.clear()))
        return self

    def __exit__(self, *_: object) -> None:
        self._hooks.close()
        self._seen.clear()

    def loss(self, concepts: Tensor, y: Tensor | None = None) -> Tensor:
        """For the batch that the model has just seen.

        Args:
            concepts: ``[N, C]`` of 1, 0, or NaN for unknown.
            y: Class numbers. Without them, suppressing a concept also removes whatever of the class goes with it.
        """
        seen, self._seen = self._seen, {}
        if len(seen) < len(self.capture.layers):
            raise ValueError("Call loss once after each forward pass, inside `with heads:`.")
        concepts = concepts.view(len(concepts), -1).float()
        classes = torch.zeros_like(concepts[:, 0], dtype=torch.long) if y is None else y.flatten().long()
        total = []
        for head, (layer, columns) in zip(self.heads, self.reads, strict=True):
            if max(columns) >= concepts.shape[1]:
                raise ValueError(
                    f"Layer {layer.name!r} needs column {max(columns)}, but concepts has {concepts.shape[1]}."
                )
            reading = self.capture.reading(layer.name, seen[layer.name], len(concepts))
            x = reading.flat() if self.capture.pool is None else reading.pooled()
            with torch.autocast(x.device.type, enabled=False):
                total.append(head(x, concepts[:, columns].to(x.device), classes.to(x.device)))
        return self.weight * torch.stack(total).sum()


def fit_with_concepts(
    model: nn.Module, x: Tensor, y: Tensor, concepts: Tensor, schedule: Schedule, **heads: Any
) -> None:
    """Train any classifier in place, with ``ConceptHeads`` made from ``heads``. They are gone afterwards."""
    if not len(x) == len(y) == len(concepts) or not ((concepts == 0) | (concepts == 1) | concepts.isnan()).all():
        raise ValueError("x, y and concepts must have the same rows, and concepts must be 1, 0 or NaN.")
    batches = Batches([x, y, concepts], schedule.batch_size, next(model.parameters()).device, shuffle=True)
    with ConceptHeads(model, x[:2], **heads) as attached:

        def loss(_: nn.Module, x: Tensor, y: Tensor, concepts: Tensor) -> Tensor:
            logits = attached.capture.logits_of(model(x), len(x))
            return functional.cross_entropy(logits.float(), y) + attached.loss(concepts, y)

        train(nn.ModuleList([model, attached]), batches, loss, schedule)
