"""The gradients of the classes' logits, on the inputs that are scored."""

from collections.abc import Iterator, Sequence
from functools import partial
from itertools import chain
from typing import Any

import torch
from torch import Tensor

from excavate_cem.capture import Capture
from excavate_cem.feeding import Call
from excavate_cem.readings import Reading

from ..errors import InputError

FOLDS = 8


def class_logits(targets: Sequence[int], logits: Tensor) -> list[Tensor]:
    """Each class's logit ``[N]``. A single output is that of class 1, and its negative that of class 0."""
    if logits.ndim != 2:
        raise InputError(
            f"The model must return logits [N, classes], but gives {list(logits.shape)}. Pass logits=, a function "
            "that makes them from its output."
        )
    if logits.shape[1] == 1:
        logits = torch.cat([-logits, logits], 1)
    for target in targets:
        if not 0 <= target < logits.shape[1]:
            raise InputError(f"There is no class {target}: the model's are numbered 0 to {logits.shape[1] - 1}.")
    return [logits[:, target] for target in targets]


def has_outline(reading: Reading, capture: Capture) -> bool:
    """Whether examples may differ in length, and so need lining up by ``Reading.outline``."""
    return reading.has_positions and (capture.pool is not None or reading.mask is not None)


class MeanGradient:
    """One class's gradient at one layer, summed over each fold of the inputs. The folds show how much it varies."""

    def __init__(self) -> None:
        self.count = 0
        self.shape: list[int] | None = None  # None once the inputs have differed in it
        self._flat: Tensor | None = None
        self._outline: Tensor | None = None

    def add(self, reading: Reading, *, outline: bool) -> None:
        rows = len(reading.tensors[0])
        folds = torch.arange(self.count, self.count + rows, device=reading.tensors[0].device) % FOLDS

        def added(sums: Tensor | None, values: Tensor) -> Tensor:
            sums = values.new_zeros(FOLDS, values.shape[1]) if sums is None else sums
            return sums.index_add_(0, folds, values)

        is_first = not self.count
        self.shape = reading.shape if is_first or self.shape == reading.shape else None
        self._flat = None if self.shape is None else added(self._flat, reading.flat())
        keeps_outline = outline and (is_first or self._outline is not None)
        self._outline = added(self._outline, reading.outline()) if keeps_outline else None
        self.count += rows

    @property
    def is_zero(self) -> bool:
        return not any(sums is not None and sums.any() for sums in (self._flat, self._outline))

    def flat_pushes(self, activations: Tensor) -> Tensor:
        """``[N, folds]``: the inner products of flattened activations with each fold's sum."""
        assert self._flat is not None
        return activations @ self._flat.T

    def outline_pushes(self, outlines: Tensor) -> Tensor | None:
        return None if self._outline is None else outlines @ self._outline.T

    def uniform_pushes(self, vectors: Tensor) -> Tensor:
        """For a layer that held one of these vectors at every position."""
        assert self._outline is not None
        return vectors @ self._outline.view(FOLDS, 3, -1).sum(1).T

    def means(self, pushes: Tensor, n_own_rows: int = 0) -> tuple[Tensor, Tensor]:
        """From pushes by each fold's sum: those by the mean gradient ``[N]``, and how each fold's differ from them.

        Args:
            n_own_rows: So many of the first rows gave the gradient. Each goes without its own fold, which suits it
                better than any other example's would.
        """
        sizes = (torch.arange(self.count) % FOLDS).bincount(minlength=FOLDS).repeat(len(pushes), 1)
        own = torch.arange(n_own_rows)
        sizes[own, own % FOLDS] = 0
        overall = (pushes * (sizes > 0)).sum(1) / sizes.sum(1)
        by_fold = pushes / sizes.clamp(min=1) - overall[:, None]
        # A fold's gradient also shifts all pushes alike, which must not count as scatter between examples.
        offsets = (by_fold * (sizes > 0)).sum(0) / (sizes > 0).sum(0).clamp(min=1)
        by_fold = (by_fold - offsets) * (sizes > 0)
        overall[own] += offsets[own % FOLDS] / (FOLDS - 1)
        return overall, by_fold


class Gradients:
    """Streams the inputs' gradients. The first batch is run at once, so that a mistake shows before slow work.

    Args:
        targets: None for a model with one output and no classes, which is then scored as class 1.
    """

    def __init__(self, capture: Capture, inputs: Any, targets: list[int] | None) -> None:
        self.capture, self.targets = capture, [1] if targets is None else targets
        self._needs_one_output = targets is None
        self.has_one_output = False
        self._logits: list[Tensor] = []
        self.means = {(layer, target): MeanGradient() for layer in capture.names for target in self.targets}
        self._calls = capture.calls(inputs)
        first = next(self._calls, None)
        if first is None:
            raise InputError(f"There are no inputs for class {self.targets[0]}.")
        self._done = [self._of(first)]

    def _chosen(self, logits: Tensor) -> list[Tensor]:
        self.has_one_output = logits.shape[1:] == (1,)
        if self._needs_one_output and not self.has_one_output:
            raise InputError("Pass target, a class number or several, or inputs as {class number: examples}.")
        chosen = class_logits(self.targets, logits)
        self._logits.append(torch.stack(chosen, 1).detach().float())
        return chosen

    def mean_logits(self) -> dict[int, float]:
        """Of each class, over the inputs so far."""
        return dict(zip(self.targets, torch.cat(self._logits).mean(0).tolist(), strict=True))

    def _of(self, call: Call) -> dict[tuple[str, int], Tensor]:
        vectors: dict[tuple[str, int], Tensor] = {}
        self.capture.differentiate(call, self._chosen, partial(self._keep, vectors))
        return vectors

    def _keep(self, vectors: dict[tuple[str, int], Tensor], number: int, readings: dict[str, Reading]) -> None:
        target = self.targets[number]
        for layer, vector in self.capture.vectors(readings).items():
            vectors[layer, target] = vector
            self.means[layer, target].add(readings[layer], outline=has_outline(readings[layer], self.capture))

    def run_ahead(self, *, keep: bool = True) -> None:
        """Complete ``means`` now. To ``keep`` every input's vector is cheap only for a pooled layer."""
        for vectors in map(self._of, self._calls):
            if keep:
                self._done.append(vectors)

    def __iter__(self) -> Iterator[dict[tuple[str, int], Tensor]]:
        """Batches of gradients ``[N, D]``, by layer and class."""
        return chain(self._done, map(self._of, self._calls))
