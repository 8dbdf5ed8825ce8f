"""The cost, in nats per row, of sending the task labels to someone who knows each row's concept states.

Rows with equal states form a cell. Each label is coded with the frequencies among the other rows of
its cell, so a split that only makes cells smaller costs more.
"""

from collections.abc import Sequence

import torch
from torch import Tensor

_PRIOR_ROWS = 1.0  # how far a cell's frequencies are drawn towards the overall ones


def cells_of(columns: Sequence[Tensor], like: Tensor) -> Tensor:
    """Number the distinct rows of integer ``columns``, each ``[N]``, from 0."""
    cells, count = torch.zeros_like(like), 1
    for column in columns:
        width = int(column.max()) + 1
        if count * width >= 2**62:
            cells, count = cells.unique(return_inverse=True)[1], len(cells)
        cells, count = cells * width + column, count * width
    return cells.unique(return_inverse=True)[1]


def label_probabilities(cells: Tensor, y: Tensor, states: Tensor, asked: Tensor) -> Tensor:
    """The chance of each row's own label, if it were in state ``asked`` within its cell.

    Args:
        states: ``[M, N]``: M ways to divide the cells further, as the other rows have them.
        asked: ``[M, N]``, or any shape that ``states`` expands to.
    """
    width = int(asked.max().maximum(states.max())) + 1

    def others(groups: Tensor) -> Tensor:
        counts = torch.zeros(len(states), (int(groups.max()) + 1) * width, device=y.device)
        counts.scatter_add_(1, groups * width + states, torch.ones_like(states, dtype=counts.dtype))
        return counts.expand(len(asked), -1).gather(1, groups * width + asked) - (asked == states).float()

    overall = y.bincount()[y] / len(y)
    return (others(cells_of([cells, y], y)) + _PRIOR_ROWS * overall) / (others(cells) + _PRIOR_ROWS)


def row_costs(cells: Tensor, y: Tensor, states: Tensor | None = None) -> Tensor:
    """Nats for each row, ``[M, N]``, when the cells are divided further by each of ``states`` ``[M, N]``."""
    states = torch.zeros_like(y)[None] if states is None else states
    return -label_probabilities(cells, y, states, states).log()


def shared_cost(cells: Tensor, rows: Tensor, states: Tensor) -> Tensor:
    """How much cheaper each of ``states`` ``[M, N]`` is to send on ``rows`` when their cells are known, ``[M]``."""
    N, cells, states = len(cells), cells[rows], states[:, rows]
    width = int(states.max()) + 1
    ones = torch.ones_like(states, dtype=torch.float32)
    overall = ones.new_zeros(len(states), width).scatter_add_(1, states, ones).gather(1, states) / len(rows)
    keys = cells * width + states
    alike = ones.new_zeros(len(states), (int(cells.max()) + 1) * width).scatter_add_(1, keys, ones).gather(1, keys)
    given = (alike - 1 + width * overall) / (cells.bincount()[cells] - 1 + width)
    return (given / overall).log().sum(1).clamp(min=0) / N
