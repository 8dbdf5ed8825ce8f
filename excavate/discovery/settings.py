"""The hyperparameters of both methods."""

import difflib
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, fields, replace
from typing import Any, get_args

import numpy as np

from ..errors import InputError


def require(settings: object, condition: bool, expected: str) -> None:
    if not condition:
        raise InputError(f"Expected {expected}, got {settings}.")


def checked_limit(max_concepts: int | None) -> int | None:
    if max_concepts is not None and (not hasattr(max_concepts, "__index__") or max_concepts < 0):
        raise InputError(f"max_concepts must be None or a whole number, at least 0, got {max_concepts!r}.")
    return max_concepts if max_concepts is None else int(max_concepts)


def configured(defaults: Sequence[Any], overrides: Mapping[str, Any]) -> list[Any]:
    """Copies of the settings in ``defaults``, each with the ``overrides`` that name its fields."""
    types = {field.name: get_args(field.type) or (field.type,) for each in defaults for field in fields(each)}
    plain = {name: value.item() if isinstance(value, np.generic) else value for name, value in overrides.items()}
    for name, value in plain.items():
        if name not in types:
            close = difflib.get_close_matches(name, types) or types
            raise InputError(f"This method has no setting {name!r}. Did you mean {', '.join(close)}?")
        if type(value) not in types[name] and not (type(value) is int and float in types[name]):
            raise InputError(f"{name} must be {' or '.join(kind.__name__ for kind in types[name])}, got {value!r}.")
    return [replace(each, **{name: plain[name] for name in plain.keys() & vars(each)}) for each in defaults]


@dataclass(frozen=True)
class SplitSettings:
    subconcepts: bool = True  # χ: a concept is off outside the set that it came from; otherwise unsure
    max_clusters: int = 12  # in one split of one set
    min_set_size: int = 60
    price: float = 0.012  # nats per row that each cluster must save in sending the task labels
    min_stability: float = 0.7
    duplicate_mcc: float = 0.8  # a concept this close to another, or to its complement, is dropped
    max_levels: int = 3  # rounds of discovery, each on a model retrained with what was found

    def __post_init__(self) -> None:
        require(self, self.max_clusters >= 2 and self.max_levels >= 1, "max_clusters ≥ 2 and max_levels ≥ 1")
        require(self, self.min_set_size >= 40 and self.price > 0, "min_set_size ≥ 40 and price > 0")
        shares = (self.min_stability, self.duplicate_mcc)
        require(self, all(0 <= share <= 1 for share in shares), "min_stability and duplicate_mcc from 0 to 1")


@dataclass(frozen=True)
class PaperSettings:
    """Table 1 of Hill, Espinosa Zarlenga and Jamnik (2024)."""

    subconcepts: bool = True  # χ
    clusters: int = 25  # γ
    min_set_size: int = 100  # ν
    unsure_share: float = 0.7  # κ
    min_off_share: float = 0.2  # ψ
    retries: int = 10  # ρ
    label_agreement: float = 0.9  # α
    prediction_agreement: float = 0.8  # β
    n_init: int = 10  # K-Means restarts, as in the paper's code

    def __post_init__(self) -> None:
        require(self, 2 <= self.clusters < self.min_set_size, "2 ≤ clusters < min_set_size")
        require(self, min(self.retries, self.n_init) >= 1, "retries and n_init of at least 1")
        shares = (self.unsure_share, self.min_off_share, self.label_agreement, self.prediction_agreement)
        require(self, all(0 <= share <= 1 for share in shares), "shares and agreements from 0 to 1")
