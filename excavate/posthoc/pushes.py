"""What each example adds to each class's logit through a layer, to first order, and what the logit really is.

A push is the inner product of the whole layer's activations with a mean gradient. It is never pooled: a transformer's
last block may be read at one token only, and a mean over the tokens then points anywhere.

The plain push takes the gradient at the class's inputs, position by position. Two others stand in where they follow
the real logits far better, which is judged without knowing which example belongs to which concept:

- Outlines in place of positions, for padded texts. A model may read each text at its own last token.
- The gradient at random examples. At a confident input, a final normalisation hides the very direction of the class.
"""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from excavate_cem.capture import Capture
from excavate_cem.feeding import Call
from excavate_cem.readings import Reading

from ..errors import InputError, note
from .gradients import FOLDS, Gradients, MeanGradient, class_logits, has_outline

BACKGROUND_ROWS = 32
_CONFIDENT = 3.0  # standard deviations of the random examples' logit, by which the inputs' lies above it
_FAR_BETTER = 0.6  # the most that a stand-in may leave unexplained, as a share of what the plain push does
_FLAT = 0.01


@dataclass(frozen=True)
class PushTable:
    """A row for each example, and a column for each of M pairs of a layer and a class. On the CPU."""

    pairs: list[tuple[str, int]]
    pushes: Tensor  # [rows, M], about their mean
    by_fold: Tensor  # [rows, M, folds]: their change if the gradient is that of one fold of the inputs
    n_folds: Tensor  # [M]
    logits: Tensor  # [rows, M]


@dataclass(frozen=True)
class _Column:
    pushes: Tensor  # [rows]
    by_fold: Tensor  # [rows, folds]
    n_folds: int

    def unexplained(self, logits: Tensor) -> float:
        """The share of the logits' variance that the pushes miss."""
        correlation = torch.corrcoef(torch.stack([logits, self.pushes]))[0, 1]
        return 1 - float(correlation.nan_to_num().clamp(min=0)) ** 2

    def is_saturated(self, logits: Tensor) -> bool:
        """Whether the gradient sees next to nothing of how the logits vary, and that little is noise or backwards."""
        signal, noise = self.pushes.std(), self.by_fold.var(0).mean().sqrt()
        return bool(signal + noise < _FLAT * logits.std() and (noise > signal / 2 or self.unexplained(logits) == 1))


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
        """For the classes on whose inputs the model is confident."""
        count = sum(map(len, self._background))
        if count < 2 * FOLDS:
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
            self._at_background = gradients.means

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
        logits = torch.cat(self._logits).cpu()[:, [self.targets.index(target) for _, target in self.means]].double()
        columns = [self._best(*pair, real, vectors) for pair, real in zip(self.means, logits.T, strict=True)]
        pushes = torch.stack([each.pushes for each in columns], 1)
        by_fold = torch.stack([each.by_fold for each in columns], 1)
        varies = pushes.std(0) > 1e-6 * pushes.mean(0).abs()  # by more than rounding
        return PushTable(
            list(self.means),
            (pushes - pushes.mean(0)) * varies,
            (by_fold - by_fold.mean(0)) * varies[:, None],
            torch.tensor([each.n_folds for each in columns]),
            logits,
        )

    def _best(self, layer: str, target: int, logits: Tensor, vectors: dict[str, list[Tensor]]) -> _Column:
        if self.means[layer, target].is_zero:
            raise InputError(f"Class {target} does not depend on layer {layer!r}: its gradient is 0 for every input.")
        candidates = self._columns(self.means[layer, target], layer, vectors[layer])
        if not candidates:
            raise InputError(f"Layer {layer!r} has more features for some examples than for others.")
        if mean := self._at_background.get((layer, target)):
            candidates += self._columns(mean, layer, vectors[layer], n_own_rows=mean.count)
        plain, best = candidates[0], min(candidates, key=lambda each: each.unexplained(logits))
        chosen = best if best.unexplained(logits) + 0.01 < _FAR_BETTER * plain.unexplained(logits) else plain
        if layer in self.capture.bottlenecks and chosen.is_saturated(logits):
            note(
                f"The logit of class {target} is saturated, so the gradient at layer {layer!r} says nothing. All of "
                "the input passes that layer, so the effect given is the real shift of the logit"
            )
            return _Column(logits, torch.zeros_like(chosen.by_fold), 1)
        return chosen

    def _columns(self, mean: MeanGradient, layer: str, vectors: list[Tensor], n_own_rows: int = 0) -> list[_Column]:
        """Position by position if all examples have one shape, and by outlines if their lengths may differ."""
        flat = self._flat[mean] if self._in_passing else [mean.flat_pushes(batch) for batch in vectors]
        outlined = [own for batch in self._outlines[layer] if (own := mean.outline_pushes(batch)) is not None]
        complete = [each for each in (flat, outlined) if sum(map(len, each)) == sum(map(len, vectors))]
        return [
            _Column(*mean.means(torch.cat(batches).cpu().double(), n_own_rows), min(mean.count, FOLDS))
            for batches in (complete if self._is_padded else complete[:1])
        ]
