"""Texts, as a Hugging Face encoder's features."""

import math
import re
from collections import Counter
from collections.abc import Sequence
from typing import Any

from torch import Tensor, nn

from excavate_cem import TextEncoder

from ..data.identity import text_keys
from ..errors import InputError
from .base import Exhibit, Sign
from .pretrained import Pretrained

_SHOWN = 400  # characters of a text in the report
_TELLING = 10
_BATCH_CHARACTERS = 8000
# Scripts written without spaces count one character as a word.
WORD = re.compile(r"[\u3040-\u30ff\u3400-\u9fff]|[^\W\u3040-\u30ff\u3400-\u9fff]+(?:'\w+)?")


class Texts(Pretrained):
    def build(self) -> nn.Module:
        return TextEncoder(self.name)

    def read(self, X: Any, name: str) -> list[str]:
        texts = [] if isinstance(X, str) or hasattr(X, "columns") else list(X)
        strays = [row for row, text in enumerate(texts) if not isinstance(text, str)]
        if strays or not texts:
            found = f" Row {strays[0]} is a {type(texts[strays[0]]).__name__}." if strays else ""
            raise InputError(f"{name} must be a list of texts.{found}")
        return [str(text) for text in texts]

    def batches(self, rows: list[str]) -> list[list[int]]:
        """Texts of like length, so that little work goes on padding."""
        budget = _BATCH_CHARACTERS * (1 if self.device.type == "cpu" else 8)
        batches: list[list[int]] = [[]]
        for row in sorted(range(len(rows)), key=lambda row: len(rows[row])):
            if len(batches[-1]) * min(len(rows[row]) + 20, 2000) > budget:
                batches.append([])
            batches[-1].append(row)
        return batches

    def prepare(self, rows: list[str], chosen: Sequence[int]) -> Tensor:
        assert isinstance(self.net, TextEncoder)
        return self.net.tokenise([rows[i] for i in chosen])

    def identity(self, rows: list[str]) -> str:
        return repr(rows)

    def keys(self, rows: list[str]) -> Tensor:
        return text_keys(rows)

    def describe(self) -> dict[str, Any]:
        return {"name": self.name}

    def exhibit(self, rows: list[str], x: Tensor, row: int, signs: Sequence[str]) -> Exhibit:
        return {"text": rows[row][:_SHOWN] + "…" * (len(rows[row]) > _SHOWN)}

    def signs(self, rows: list[str], x: Tensor, on: Tensor, off: Tensor) -> list[Sign]:
        return telling_words(*([rows[row] for row in part.tolist()] for part in (on, off)))


def telling_words(on: list[str], off: list[str]) -> list[Sign]:
    """The words whose log-odds of being in a text are the most standard errors higher."""
    inside, outside = (
        Counter(word for text in part for word in set(WORD.findall(text[:2000].lower()))) for part in (on, off)
    )

    def evidence(word: str) -> float:
        a, b, c, d = (n + 1 for n in (inside[word], len(on) - inside[word], outside[word], len(off) - outside[word]))
        return math.log(a * d / (b * c)) / math.sqrt(1 / a + 1 / b + 1 / c + 1 / d)

    # A word must be twice as common, or "was" and "the" would lead wherever texts differ in length.
    likely = [w for w in sorted(inside) if inside[w] / len(on) > 2 * outside[w] / len(off) and evidence(w) > 2]
    best = sorted(likely, key=evidence, reverse=True)[:_TELLING]
    return [Sign(word, inside[word] / len(on), outside[word] / len(off)) for word in best]
