"""The small classes of ``captum.concept``, and its default classifier trained for many sets at once."""

from __future__ import annotations

import io
from abc import ABC, abstractmethod
from collections import defaultdict
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from functools import cache
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.utils.data import DataLoader, Dataset, IterableDataset

from ..data.identity import row_keys
from ..data.splits import CAV_HELD_OUT, training_mask
from ..posthoc.cav import separate
from ..runs.files import write_whole
from ..seeding import seeded

_MOST_EXAMPLES = 1000  # of one concept; a kernel's cost grows with their cube
_FEWEST_KINDS = 20


class Concept:
    def __init__(self, id: int, name: str, data_iter: Any) -> None:
        self.id, self.name, self.data_iter = id, name, data_iter

    @property
    def identifier(self) -> str:
        return f"{self.name}-{self.id}"

    def __repr__(self) -> str:
        return f"Concept({self.id!r}, {self.name!r})"


class ConceptInterpreter:
    def __init__(self, model: nn.Module) -> None:
        self.model = model


def concepts_to_str(concepts: Sequence[Concept]) -> str:
    return "-".join(str(concept.id) for concept in concepts)


class CustomIterableDataset(IterableDataset[Any]):
    """What ``transform_filename_to_tensor`` makes of one file, or of each file in a folder."""

    def __init__(self, transform_filename_to_tensor: Callable[[str], Any], path: str) -> None:
        self.transform_filename_to_tensor, self.path = transform_filename_to_tensor, path

    def __iter__(self) -> Iterator[Any]:
        if not Path(self.path).is_dir():
            return iter(self.transform_filename_to_tensor(self.path))
        return (self.transform_filename_to_tensor(str(file)) for file in sorted(Path(self.path).glob("[!.]*")))


def dataset_to_dataloader(dataset: Dataset[Any], batch_size: int = 64) -> DataLoader[Any]:
    return DataLoader(dataset, batch_size=batch_size)


def _plain(value: Any) -> Any:
    """Without NumPy's types, which safe loading refuses."""
    if isinstance(value, dict):
        return {key: _plain(each) for key, each in value.items()}
    if isinstance(value, list | tuple):
        return [_plain(each) for each in value]
    return value.tolist() if isinstance(value, np.ndarray | np.generic) else value


class CAV:
    def __init__(
        self,
        concepts: Sequence[Concept],
        layer: str,
        stats: Any = None,
        save_path: str = "./cav/",
        model_id: str = "default_model_id",
    ) -> None:
        self.concepts, self.layer, self.stats = concepts, layer, stats
        self.save_path, self.model_id = save_path, model_id
        self.made_from: list[str] = []  # digests: of the weights and settings, then of each concept's data

    @staticmethod
    def assemble_save_path(path: str, model_id: str, concepts: Sequence[Concept], layer: str) -> str:
        return str(Path(path, model_id, f"{concepts_to_str(concepts)}-{layer}.pkl"))

    @staticmethod
    def create_cav_dir_if_missing(save_path: str, model_id: str) -> None:
        Path(save_path, model_id).mkdir(parents=True, exist_ok=True)

    def save(self) -> None:
        saved = {"concept_ids": [c.id for c in self.concepts], "concept_names": [c.name for c in self.concepts]}
        content = io.BytesIO()
        torch.save(_plain(saved | {"layer": self.layer, "stats": self.stats, "made_from": self.made_from}), content)
        self.create_cav_dir_if_missing(self.save_path, self.model_id)
        path = self.assemble_save_path(self.save_path, self.model_id, self.concepts, self.layer)
        write_whole(Path(path), content.getvalue())

    @staticmethod
    def load(cavs_path: str, model_id: str, concepts: Sequence[Concept], layer: str) -> CAV | None:
        path = Path(CAV.assemble_save_path(cavs_path, model_id, concepts, layer))
        if not path.exists():
            return None
        saved = torch.load(path, map_location="cpu", weights_only=True)
        named = [Concept(*each, None) for each in zip(saved["concept_ids"], saved["concept_names"], strict=True)]
        cav = CAV(named, saved["layer"], saved["stats"], cavs_path, model_id)
        cav.made_from = saved.get("made_from", [])
        return cav


class Classifier(ABC):
    @abstractmethod
    def train_and_eval(self, dataloader: Any, **kwargs: Any) -> dict[str, Any] | None: ...

    @abstractmethod
    def weights(self) -> Tensor: ...

    @abstractmethod
    def classes(self) -> list[int]: ...


class DefaultClassifier(Classifier):
    def train_and_eval(self, dataloader: Any, test_split_ratio: float = CAV_HELD_OUT, **kwargs: Any) -> dict[str, Any]:
        x, ids = (torch.cat(part) for part in zip(*dataloader, strict=True))
        self._classes: list[int] = ids.unique().tolist()
        by_class = {each: x[ids == each].float() for each in self._classes}
        (stats,) = train_sets([self._classes], by_class, test_split_ratio, kwargs.get("seed", 0))
        self._weights: Tensor = stats.pop("weights")
        return stats

    def weights(self) -> Tensor:
        return self._weights

    def classes(self) -> list[int]:
        return self._classes


def _first_copies(rows: Tensor) -> Tensor:
    """For each row, the first that equals it, whose side of the split it shares. Very few kinds go row by row."""
    positions = torch.arange(len(rows), device=rows.device)
    kinds, inverse = row_keys(rows).to(rows.device).unique(return_inverse=True)
    if len(kinds) < _FEWEST_KINDS:
        return positions
    return positions.scatter_reduce(0, inverse, positions, "amin", include_self=False)[inverse]


def train_sets(
    sets: Sequence[Sequence[Any]], activations: Mapping[Any, Tensor], held_out: float, seed: int
) -> list[dict[str, Any]]:
    """For each set, the ``weights`` of one linear SVM for each member against the rest, and their accuracy."""

    def thinned(rows: Tensor) -> Tensor:
        return rows[:: -(-len(rows) // _MOST_EXAMPLES)]

    centre = next(iter(activations.values())).mean(0)  # keeps float32 products exact enough
    x = {member: thinned(rows) - centre for member, rows in activations.items()}
    order = {member: number for number, member in enumerate(x)}
    first_copies = {member: _first_copies(rows) for member, rows in x.items()}

    @cache
    def products(a: Hashable, b: Hashable) -> Tensor:
        return x[a] @ x[b].T if order[a] <= order[b] else products(b, a).T

    by_sizes = defaultdict(list)
    for number, members in enumerate(sets):
        by_sizes[tuple(len(x[member]) for member in members)].append(number)
    results: dict[int, dict[str, Any]] = {}
    for sizes, numbers in by_sizes.items():
        truth = torch.arange(len(sizes)).repeat_interleave(torch.tensor(sizes)).to(centre.device)
        # Of two members, the first's problem is the second's mirrored.
        on = truth == torch.arange(len(sizes) == 2, len(sizes), device=centre.device)[:, None]
        with seeded(seed, torch.device("cpu")):  # the same split, whichever other sets are trained
            train = training_mask(1, list(sizes), held_out)[0].to(centre.device)
        for part in torch.tensor(numbers).split(max(1, 20_000_000 // (len(on) * len(truth) ** 2))):
            grams = torch.stack(
                [torch.cat([torch.cat([products(a, b) for b in sets[i]], 1) for a in sets[i]]) for i in part.tolist()]
            )
            starts = np.cumsum([0, *sizes[:-1]]).tolist()
            trains = torch.stack(
                [
                    torch.cat(
                        [train[start + first_copies[member]] for start, member in zip(starts, sets[i], strict=True)]
                    )
                    for i in part.tolist()
                ]
            )
            fit = separate(
                grams.repeat_interleave(len(on), 0), on.repeat(len(part), 1), trains.repeat_interleave(len(on), 0)
            )
            for i, trained, shares, decisions in zip(
                part.tolist(), trains, fit.weights.split(len(on)), fit.decisions.split(len(on)), strict=True
            ):
                weights = torch.stack(
                    [own @ x[member] for own, member in zip(shares.split(sizes, 1), sets[i], strict=True)]
                ).sum(0)
                if len(sizes) == 2:
                    weights, decisions = torch.cat([-weights, weights]), torch.cat([-decisions, decisions])
                results[i] = {"weights": weights, "accs": (decisions.argmax(0) == truth)[~trained].float().mean().cpu()}
    return [results[number] for number in range(len(sets))]
