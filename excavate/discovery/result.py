"""What a discovery method returns."""

from dataclasses import dataclass
from typing import Any


@dataclass(frozen=True)
class Origin:
    """Where a discovered concept came from."""

    parent: int | None  # the column of the concept whose rows were split; None if it cuts across them all
    parent_on: bool  # which side of the parent
    stability: float  # overlap (Dice) with the cluster found from other rows, or from another start
    graded: bool = False  # one end of a direction that predicts the label, not a cluster


@dataclass(frozen=True)
class Discovery:
    labels: Any  # [N, discovered]: 1, 0, or NaN for unsure
    origins: list[Origin]  # one for each column
    unexplained: float | None = None  # nats per row that the task label still costs, given all concept states
    why_none: str | None = None  # if nothing was found
