"""Chooses, for each concept, the pushes that its effect is taken from.

The plain push takes the gradient at the class's inputs, position by position. Two others can stand in:

- Outlines in place of positions, for padded texts. A model may read each text at its own last token.
- The gradient at random examples. At a confident input, a normalisation hides the very direction of the class.

They do where they follow the real logits better.
That is judged on the concept's examples and its negatives together. So the choice neither depends on other concepts,
nor knows which side an example is on, and the permutation test stays valid.
"""

from dataclasses import dataclass
from typing import Self

import torch
from torch import Tensor

from ..errors import note

_FAR_BETTER = 0.6  # the most that outlines may leave unexplained, as a share of what positions do
_FLAT = 0.01


@dataclass(frozen=True)
class Column:
    """One way to push every example towards one class through one layer."""

    pushes: Tensor  # [rows]
    by_fold: Tensor  # [rows, folds]: their change if the gradient is that of one fold of the inputs
    n_folds: int

    @classmethod
    def centred(cls, pushes: Tensor, by_fold: Tensor, n_folds: int) -> Self:
        varies = pushes.std() > 1e-6 * pushes.mean().abs()  # by more than rounding
        return cls((pushes - pushes.mean()) * varies, by_fold * varies, n_folds)

    def unexplained(self, logits: Tensor, rows: Tensor) -> float:
        """The share of the logits' variance that the pushes miss."""
        correlation = torch.corrcoef(torch.stack([logits[rows], self.pushes[rows]]))[0, 1]
        return 1 - float(correlation.nan_to_num().clamp(min=0)) ** 2

    def is_saturated(self, logits: Tensor, rows: Tensor) -> bool:
        """Whether the gradient sees next to nothing of how the logits vary, and that little is noise or backwards."""
        signal, noise = self.pushes[rows].std(), self.by_fold[rows].var(0).mean().sqrt()
        is_flat = signal + noise < _FLAT * logits[rows].std()
        return bool(is_flat and (noise > signal / 2 or self.unexplained(logits, rows) == 1))


@dataclass(frozen=True)
class PushTable:
    """A row for each example, and a column for each of M pairs of a layer and a class. On the CPU."""

    candidates: dict[tuple[str, int], list[list[Column]]]  # for each gradient: by position, by outline
    logits: Tensor  # [rows, M]
    bottlenecks: set[str]

    def chosen(self, rows: list[int]) -> tuple[Tensor, Tensor, Tensor]:
        """What suits these rows: the pushes ``[all rows, M]``, their changes by fold, and the numbers of folds."""
        own = torch.tensor(rows)
        columns = [self._best(pair, logits, own) for pair, logits in zip(self.candidates, self.logits.T, strict=True)]
        return (
            torch.stack([each.pushes for each in columns], 1),
            torch.stack([each.by_fold for each in columns], 1),
            torch.tensor([each.n_folds for each in columns]),
        )

    def _best(self, pair: tuple[str, int], logits: Tensor, rows: Tensor) -> Column:
        (layer, target), by_gradient = pair, self.candidates[pair]

        def missed(column: Column) -> float:
            return column.unexplained(logits, rows)

        def lined_up(columns: list[Column]) -> Column:
            is_far_better = len(columns) > 1 and missed(columns[1]) + 0.01 < _FAR_BETTER * missed(columns[0])
            return columns[1] if is_far_better else columns[0]

        best, *others = map(lined_up, by_gradient)
        if others:
            best = min(best, *others, key=missed)
        if layer in self.bottlenecks and best.is_saturated(logits, rows):
            note(
                f"The logit of class {target} is saturated, so the gradient at layer {layer!r} says nothing. All of "
                "the input passes that layer, so the effect given is the real shift of the logit"
            )
            return Column.centred(logits, torch.zeros_like(best.by_fold), 1)
        return best
