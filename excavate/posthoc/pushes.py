"""What each example adds to each class's logit through a layer, to first order, and what the logit really is.

A push is the inner product of the whole layer's activations with a mean gradient. It is never pooled: a transformer's
last block may be read at one token only, and a mean over the tokens then points anywhere.
"""

from collections import defaultdict
from collections.abc import Sequence

import torch
from torch import Tensor

from excavate_cem.capture import Capture
from excavate_cem.feeding import Call
from excavate_cem.readings import Reading

from ..errors import InputError
from .gradients import FOLDS, Gradients, MeanGradient, class_logits, has_outline
from .push_table import Column, PushTable

BACKGROUND_ROWS = 32
_CONFIDENT = 3.0  # standard deviations of the random examples' logit, by which the inputs' lies above it


class Pushes:
    """Gathers them batch by batch, in the order in which the examples are read.

    With ``has_background``, the examples up to ``end_background`` are random ones.
    """

    def __init__(self, capture: Capture, streams: Sequence[Gradients], *, has_background: bool = False) -> None:
        self.capture, self.streams = capture, streams
        means = {pair: mean for stream in streams for pair, mean in stream.means.items()}
        self.means = {pair: means[pair] for pair in sorted(means, key=lambda pair: capture.names.index(pair[0]))}
        self.targets = list(dict.fromkeys(target for _, target in self.means))
        self._at_background: dict[tuple[str, int], MeanGradient] = {}
        self._background: list[Call] = []
        self._waiting: list[dict[str, Reading]] | None = [] if has_background else None
        self._flat: dict[MeanGradient, list[Tensor]] = defaultdict(list)
        self._outlines: dict[str, list[Tensor]] = defaultdict(list)
        self._logits: list[Tensor] = []
        self._is_padded = False
        # A pooled layer is seen whole only in passing, so its gradients must be ready by then.
        self._in_passing = capture.pool is not None
        for stream in streams if self._in_passing else ():
            stream.run_ahead()

    def add(self, call: Call, readings: dict[str, Reading], logits: Tensor) -> None:
        self._logits.append(torch.stack(class_logits(self.targets, logits), 1).float())
        if self._waiting is None:
            self._push(readings)
        else:
            self._background.append(call.take(slice(BACKGROUND_ROWS - sum(map(len, self._background)))))
            self._waiting.append(readings)

    def end_background(self) -> None:
        waiting, self._waiting = self._waiting or [], None
        if self._in_passing:
            self._differentiate_background()
        for readings in waiting:
            self._push(readings)

    def add_positions(self, layer: str, vectors: Tensor) -> None:
        """Single positions of a layer, which have no logits of their own."""
        self._logits.append(vectors.new_full((len(vectors), len(self.targets)), torch.nan))
        for target in self.targets:
            mean = self.means[layer, target]
            self._flat[mean].append(mean.uniform_pushes(vectors))

    def _differentiate_background(self) -> None:
        """For the classes on whose inputs the model is confident, and the layers that a normalisation follows."""
        count = sum(map(len, self._background))
        if count < 2 * FOLDS or not self.capture.survey.normalised:
            return
        logits = torch.cat(self._logits)[:count]
        limits = dict(zip(self.targets, (logits.mean(0) + _CONFIDENT * logits.std(0)).tolist(), strict=True))
        targets = [
            target
            for stream in self.streams
            for target, logit in stream.mean_logits().items()
            if logit > limits[target]
        ]
        if targets:
            gradients = Gradients(self.capture, iter(self._background), targets)
            gradients.run_ahead(keep=False)
            self._at_background = {
                pair: mean for pair, mean in gradients.means.items() if pair[0] in self.capture.survey.normalised
            }

    def _push(self, readings: dict[str, Reading]) -> None:
        for layer, reading in readings.items():
            if has_outline(reading, self.capture):
                self._outlines[layer].append(reading.outline())
                self._is_padded |= reading.mask is not None and not bool(reading.mask.all())
            if self._in_passing:
                flat = reading.flat()
                for (own, _), mean in (*self.means.items(), *self._at_background.items()):
                    if own == layer and mean.shape == reading.shape:
                        self._flat[mean].append(mean.flat_pushes(flat))

    def table(self, vectors: dict[str, list[Tensor]]) -> PushTable:
        """Once the streams have ended. ``vectors`` are the examples' activations as the CAVs see them."""
        if not self._in_passing:
            self._differentiate_background()
        candidates = {}
        for (layer, target), mean in self.means.items():
            if mean.is_zero:
                raise InputError(
                    f"Class {target} does not depend on layer {layer!r}: its gradient is 0 for every input."
                )
            columns = self._columns(mean, layer, vectors[layer])
            if not columns:
                raise InputError(f"Layer {layer!r} has more features for some examples than for others.")
            candidates[layer, target] = [columns]
            other = self._at_background.get((layer, target))
            if other and (columns := self._columns(other, layer, vectors[layer], n_own_rows=other.count)):
                candidates[layer, target].append(columns)
        logits = torch.cat(self._logits).cpu()[:, [self.targets.index(target) for _, target in self.means]].double()
        return PushTable(candidates, logits, self.capture.survey.bottlenecks)

    def _columns(self, mean: MeanGradient, layer: str, vectors: list[Tensor], n_own_rows: int = 0) -> list[Column]:
        """Position by position if all examples have one shape, and by outlines if their lengths may differ."""
        flat = self._flat[mean] if self._in_passing else [mean.flat_pushes(batch) for batch in vectors]
        outlined = [own for batch in self._outlines[layer] if (own := mean.outline_pushes(batch)) is not None]
        complete = [each for each in (flat, outlined) if sum(map(len, each)) == sum(map(len, vectors))]
        return [
            Column.centred(*mean.means(torch.cat(batches).cpu().double(), n_own_rows), min(mean.count, FOLDS))
            for batches in (complete if self._is_padded else complete[:1])
        ]
