"""Texts as words, each with a vector that depends on that word alone."""

import csv
import re
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

import torch
from torch import Tensor
from torch.nn import functional

from ..errors import InputError
from ..runs.journal import digest
from .texts import Texts

_CJK, _PUNCTUATION = r"\u3000-\u30ff\u3400-\u9fff\uff00-\uffef", r"!-/:-@\[-`{-~\u2010-\u2027"
_WORD = re.compile(rf"[^\s{_CJK}{_PUNCTUATION}]+(?:['\u2019]\w+)?|\S")
MOST_WORDS = 100_000  # in one text
_BATCH_WORDS = 4000


def word_spans(text: str) -> list[tuple[int, int]]:
    return [word.span() for word in _WORD.finditer(text)]


@dataclass(frozen=True)
class Worded:
    rows: list[Tensor]  # each text's word numbers, from 1
    vectors: Tensor  # [words + 1, D]; the first is the zero that pads

    def batch(self, chosen: list[int]) -> tuple[Tensor, Tensor]:
        """Word vectors ``[N, T, D]``, and lengths."""
        rows = [self.rows[row] for row in chosen]
        numbers = torch.nn.utils.rnn.pad_sequence([*rows, rows[0].new_zeros(1)], batch_first=True)[:-1]
        device = self.vectors.device
        return functional.embedding(numbers.to(device), self.vectors), torch.tensor(list(map(len, rows)), device=device)

    def batches(self, size: int, order: list[int] | None = None) -> Iterator[list[int]]:
        """Texts of like length, and fewer of them where they are long."""
        batch: list[int] = []
        for row in sorted(range(len(self.rows)) if order is None else order, key=lambda row: len(self.rows[row])):
            if batch and (len(batch) == size or len(batch) * len(self.rows[row]) > _BATCH_WORDS):
                yield batch
                batch = []
            batch.append(row)
        yield batch


class Words:
    """``source`` is a Hugging Face encoder, which is run on each word by itself, or a text file of word vectors."""

    def __init__(self, source: str, device: torch.device, checksum: str | None = None) -> None:
        self.is_file = checksum is not None or Path(source).is_file()
        self.source = str(Path(source).absolute()) if Path(source).exists() else source
        self.device, self.checksum, self.encoder = device, checksum, Texts(self.source, device)

    @cached_property
    def _listed(self) -> tuple[dict[str, int], Tensor]:
        """As GloVe, fastText and word2vec write them: a word and its numbers on each line."""
        import pandas as pd

        try:
            with Path(self.source).open(encoding="utf-8-sig") as file:
                has_header = re.fullmatch(r"\d+ \d+\s*", file.readline()) is not None
            frame = pd.read_csv(
                self.source, sep=r"\s+", header=None, skiprows=int(has_header), index_col=0, dtype={0: str},
                quoting=csv.QUOTE_NONE, na_filter=False,
            )  # fmt: skip
            vectors = torch.tensor(frame.to_numpy("float32"))
            if not vectors.numel() or not vectors.isfinite().all():
                raise ValueError("each line needs a word, then finite numbers")
        except (OSError, ValueError) as error:
            raise InputError(f"Cannot read {self.source} as word vectors: {error}") from error
        if self.checksum not in (None, checksum := digest(vectors)):
            raise InputError(f"{self.source} no longer holds the word vectors that this run was trained on.")
        self.checksum = checksum
        numbers = {str(word).lower(): number for number, word in reversed(list(enumerate(frame.index, 1)))}
        return numbers, functional.pad(vectors, (0, 0, 1, 0))

    def encode(self, texts: list[str], report: Callable[[float], None] = lambda share: None) -> Worded:
        numbers: dict[str, int] = {}
        rows = []
        for row, text in enumerate(texts):
            words = [word.lower() for word in _WORD.findall(text)]
            if len(words) > MOST_WORDS:
                raise InputError(f"Text {row} has {len(words):,} words, and the limit is {MOST_WORDS:,}. Split it up.")
            rows.append(torch.tensor([numbers.setdefault(word, len(numbers) + 1) for word in words], dtype=torch.long))
        distinct = list(numbers) or ["."]
        if self.is_file:
            known, table = self._listed
            vectors = table[[known.get(word, 0) for word in distinct]].to(self.device)
        else:
            vectors = self.encoder.encode(distinct, report)
        return Worded(
            rows, functional.pad(functional.normalize(vectors, dim=1) * vectors.shape[1] ** 0.5, (0, 0, 1, 0))
        )
