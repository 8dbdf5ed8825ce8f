"""What each example adds to each class's logit through a layer, to first order, and what the logit really is.

A push is the inner product of the whole layer's activations with the inputs' mean gradient. It is never pooled:
a transformer's last block may be read at one token only, and a mean over the tokens then points anywhere.
"""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from excavate_cem.capture import Capture
from excavate_cem.readings import Reading

from ..errors import InputError, note
from .gradients import FOLDS, Gradients, class_logits, has_outline

_FLAT = 0.01


@dataclass(frozen=True)
class PushTable:
    """A row for each example, and a column for each of M pairs of a layer and a class. On the CPU."""

    pairs: list[tuple[str, int]]
    pushes: Tensor  # [rows, M], about their mean
    by_fold: Tensor  # [rows, M, folds]: their change if the gradient is that of one fold of the inputs
    n_folds: Tensor  # [M]
    logits: Tensor  # [rows, M]


def _is_saturated(pushes: Tensor, by_fold: Tensor, logits: Tensor) -> bool:
    """Whether the gradient sees next to nothing of how the logits vary, and that little is noise or backwards."""
    signal, noise = pushes.std(), by_fold.var(0).mean().sqrt()
    is_backwards = (pushes - pushes.mean()) @ (logits - logits.mean()) < 0
    return bool(signal + noise < _FLAT * logits.std() and (noise > signal / 2 or is_backwards))


class Pushes:
    """Gathers them batch by batch, in the order in which the examples are read."""

    def __init__(self, capture: Capture, streams: Sequence[Gradients]) -> None:
        self.capture, self.streams = capture, streams
        means = {pair: mean for stream in streams for pair, mean in stream.means.items()}
        self.means = {pair: means[pair] for pair in sorted(means, key=lambda pair: capture.names.index(pair[0]))}
        self.targets = list(dict.fromkeys(target for _, target in self.means))
        self._flat: dict[tuple[str, int], list[Tensor]] = defaultdict(list)
        self._outlines: dict[str, list[Tensor]] = defaultdict(list)
        self._logits: list[Tensor] = []
        self._is_padded = False
        if capture.pool is not None:  # the whole layer is seen only in passing, so its gradient must be ready
            for stream in streams:
                stream.run_ahead()

    def add(self, readings: dict[str, Reading], logits: Tensor) -> None:
        self._logits.append(torch.stack(class_logits(self.targets, logits), 1).float())
        for layer, reading in readings.items():
            if has_outline(reading, self.capture):
                self._outlines[layer].append(reading.outline())
                self._is_padded |= reading.mask is not None and not bool(reading.mask.all())
            if self.capture.pool is not None:
                flat = reading.flat()
                for target in self.targets:
                    if self.means[layer, target].shape == reading.shape:
                        self._flat[layer, target].append(self.means[layer, target].flat_pushes(flat))

    def add_positions(self, layer: str, vectors: Tensor) -> None:
        """Single positions of a layer, which have no logits of their own."""
        self._logits.append(vectors.new_full((len(vectors), len(self.targets)), torch.nan))
        for target in self.targets:
            self._flat[layer, target].append(self.means[layer, target].uniform_pushes(vectors))

    def table(self, vectors: dict[str, list[Tensor]]) -> PushTable:
        """Once the streams have ended. ``vectors`` are the examples' activations as the CAVs see them."""
        logits = torch.cat(self._logits).cpu()[:, [self.targets.index(target) for _, target in self.means]].double()
        columns = []
        for number, ((layer, target), mean) in enumerate(self.means.items()):
            if mean.is_zero:
                raise InputError(
                    f"Class {target} does not depend on layer {layer!r}: its gradient is 0 for every input."
                )
            flat = self._flat[layer, target]
            if self.capture.pool is None:
                flat = [mean.flat_pushes(batch) for batch in vectors[layer]]
            outlined = [own for batch in self._outlines[layer] if (own := mean.outline_pushes(batch)) is not None]
            real = logits[:, number]
            pushes, by_fold = mean.means(self._lined_up(flat, outlined, real, layer))
            if layer in self.capture.bottlenecks and _is_saturated(pushes, by_fold, real):
                note(
                    f"The logit of class {target} is saturated on its inputs, so the gradient at layer {layer!r} says "
                    "nothing. All of the input passes that layer, so the effect given is the real shift of the logit"
                )
                pushes, by_fold = real, torch.zeros_like(by_fold)
            columns.append((pushes, by_fold))
        pushes, by_fold = (torch.stack(each, 1) for each in zip(*columns, strict=True))
        varies = pushes.std(0) > 1e-6 * pushes.mean(0).abs()  # by more than rounding
        n_folds = torch.tensor([min(mean.count, FOLDS) for mean in self.means.values()])
        centred = (pushes - pushes.mean(0)) * varies
        return PushTable(list(self.means), centred, (by_fold - by_fold.mean(0)) * varies[:, None], n_folds, logits)

    def _lined_up(self, flat: list[Tensor], outlined: list[Tensor], logits: Tensor, layer: str) -> Tensor:
        """Position by position where all examples have one shape, and otherwise by their outlines.

        Texts that are padded to one shape may be either: a model that reads each text's last token has its gradient
        at a different position for each. The outline is then taken if it follows the real logits far better.
        """
        by_position, by_outline = (
            torch.cat(batches).cpu().double() if sum(map(len, batches)) == len(logits) else None
            for batches in (flat, outlined)
        )
        if by_position is None:
            if by_outline is None:
                raise InputError(f"Layer {layer!r} has more features for some examples than for others.")
            return by_outline
        if by_outline is None or not self._is_padded:
            return by_position
        correlations = torch.corrcoef(torch.stack([logits, by_position.sum(1), by_outline.sum(1)]))[0, 1:]
        unexplained = 1 - correlations.nan_to_num().clamp(min=0).square()
        return by_outline if unexplained[1] + 0.01 < unexplained[0] / 2 else by_position
