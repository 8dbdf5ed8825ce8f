"""The concepts that ACE found, and the paper's ways to evaluate them."""

import io
from collections.abc import Sequence
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

import torch
from PIL import Image
from torch import Tensor

from excavate_cem.running import full_precision

from ..errors import InputError, as_input_error
from ..runs.files import as_npy, write_whole, writing
from ..seeding import seeded
from .cutting import Cut, Cutter
from .findings import SHOWN_COLUMNS, Finding
from .units import Segments, box

_RANDOM_ORDERS, _COLLAGES, _STITCHED_CONCEPTS, _PIECES = 3, 24, 4, 60


@dataclass(frozen=True)
class Extracted:
    name: str
    cluster: int
    members: list[int]  # its units, nearest the centre first
    size: int  # of the whole cluster
    parent: str | None  # the coarser concept that it mostly lies within
    finding: Finding


@dataclass(repr=False)
class ACEResult:
    concepts: list[Extracted]  # the largest effect first
    vectors: Tensor  # [concepts, D]: their CAVs
    target: int
    cutter: Cutter
    cut: Cut
    centres: Tensor
    seed: int
    evaluation: dict[str, Any] = field(default_factory=dict)

    def __repr__(self) -> str:
        return str(self.to_frame()[SHOWN_COLUMNS])

    def to_frame(self) -> Any:
        import pandas as pd

        rows = (asdict(c.finding) | {"parent": c.parent, "size": c.size} for c in self.concepts)
        return pd.DataFrame(rows)

    def patches(self, concept: Extracted) -> list[Any]:
        """Its units, as inputs of the model."""
        return [self.cutter.kind.alone(*self.cut.unit(number)) for number in concept.members]

    @full_precision()
    def evaluate(self, examples: Any, *, counts: Sequence[int] = range(6)) -> dict[str, Any]:
        """On other examples of the class: the share of right predictions that stay right.

        Returns:
            Under ``sufficient`` (SSC) with each of the ``counts`` of concepts kept, and under ``destroying`` (SDC) with
            as many removed, each in the order of ``importance``, its ``reverse`` and at ``random``. For
            images, also the share of random collages of the top concepts that are ``stitched`` into the class.
        """
        from .extraction import listed_examples

        with as_input_error(), seeded(self.seed, torch.device("cpu")):
            given = listed_examples(self.cutter.capture, examples)
            predicted = self.cutter.predictions(given).tolist() if given else []
            right = [example for example, own in zip(given, predicted, strict=True) if own == self.target]
            if not right:
                raise InputError(
                    f"The model gives class {self.target} to none of the {len(given)} examples to evaluate on."
                )
            cut = self.cutter.cut(right)
            painted = list(cut.painted(torch.cdist(self.cutter.for_clustering(cut), self.centres).argmin(1).cpu()))
            ranked, counts = (
                torch.tensor([c.cluster for c in self.concepts]),
                [n for n in counts if 0 <= n <= len(self.concepts)] or [len(self.concepts)],
            )
            orders = {
                "importance": [(i, ranked) for i in range(len(right))],
                "random": [
                    (i, ranked[torch.randperm(len(ranked))]) for i in range(len(right)) for _ in range(_RANDOM_ORDERS)
                ],
                "reverse": [(i, ranked.flip(0)) for i in range(len(right))],
            }

            def accuracy(trials: list[tuple[int, Tensor]], count: int, keep: bool) -> float:
                if not count:  # every order gives the same
                    trials = orders["importance"][: 1 if keep else 0]
                masks = ((i, torch.isin(painted[i], order[:count]).any(0) == keep) for i, order in trials)
                return self._share_right(self.cutter.kind.only(right[i], mask) for i, mask in masks) if trials else 1.0

            self.evaluation = {
                "examples": len(given),
                "right": len(right),
                "counts": counts,
                "stitched": self._stitched(),
            } | {
                measure: {name: [accuracy(trials, count, keep) for count in counts] for name, trials in orders.items()}
                for measure, keep in (("sufficient", True), ("destroying", False))
            }
        return self.evaluation

    def _share_right(self, examples: Any) -> float:
        return float((self.cutter.predictions(examples) == self.target).double().mean())

    def collage(self) -> Tensor:
        """Units of the top concepts, dropped at their own size anywhere on a blank image."""
        assert isinstance(self.cutter.kind, Segments)
        canvas = self.cutter.kind.blank.expand_as(self.cut.examples[0]).clone()
        units = [number for concept in self.concepts[:_STITCHED_CONCEPTS] for number in concept.members]
        for choice in torch.randint(len(units), (_PIECES,)).tolist():
            image, mask = self.cut.unit(units[choice])
            source = box(mask)
            sizes = [part.stop - part.start for part in source]
            starts = [int(torch.randint(whole - size + 1, ())) for whole, size in zip(mask.shape, sizes, strict=True)]
            place = canvas[:, *(slice(start, start + size) for start, size in zip(starts, sizes, strict=True))]
            place.copy_(image[:, *source].where(mask[source].to(image.device), place))
        return canvas

    def _stitched(self) -> float | None:
        kind = self.cutter.kind
        if not isinstance(kind, Segments) or not kind.counts:
            return None
        return self._share_right(self.collage() for _ in range(_COLLAGES))

    def library_files(self) -> dict[str, bytes]:
        """Each concept's units as a set of examples, by their paths in a library."""
        files, kind = {}, self.cutter.kind
        for concept in self.concepts:
            patches = self.patches(concept)
            if isinstance(kind, Segments) and len(patches[0]) in (1, 3):
                for number, patch in enumerate(patches):
                    pixels = (255 * kind.visible(patch)).round().byte().permute(1, 2, 0).squeeze(2).cpu().numpy()
                    content = io.BytesIO()
                    Image.fromarray(pixels).save(content, "png", compress_level=1)
                    files[f"{concept.name}/{number:02}.png"] = content.getvalue()
            elif isinstance(patches[0], str):
                lines = "".join(" ".join(patch.split()) + "\n" for patch in patches)
                files[f"{concept.name}/spans.txt"] = lines.encode(errors="replace")
            else:
                files[f"{concept.name}/rows.npy"] = as_npy(torch.stack(patches))
        return files

    def save_library(self, folder: str | Path) -> Path:
        """Write each concept's units as a set of examples, for ``excavate audit``. The folder must be new or empty."""
        folder = Path(folder)
        with writing(folder):
            if folder.exists() and any(folder.iterdir()):
                raise InputError(f"{folder} is not empty. Choose another folder for the library.")
        for name, content in self.library_files().items():
            write_whole(folder / name, content)
        return folder

    def page(self, class_name: str | None = None) -> str:
        from ..report.extraction import render_ace

        with seeded(self.seed, torch.device("cpu")):
            return render_ace(self, class_name or f"class {self.target}")

    def report(self, path: str | Path, class_name: str | None = None) -> Path:
        """Write one offline HTML page, with the last evaluation and the paper's two quizzes."""
        write_whole(Path(path), self.page(class_name).encode(errors="replace"))
        return Path(path)
