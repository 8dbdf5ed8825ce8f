"""A 64-bit key for each input, equal where the inputs are. Runs store these keys, so they must never change."""

import hashlib
from collections.abc import Iterable
from typing import Any

import numpy as np
import torch
from torch import Tensor

from .names import fold

_CHUNK_VALUES = 1 << 20


def content_key(content: bytes) -> int:
    return int.from_bytes(hashlib.sha1(content, usedforsecurity=False).digest()[:8], "little", signed=True)


def text_keys(texts: Iterable[str]) -> Tensor:
    """Texts that differ only in letter case or spacing are one input to most encoders."""
    return torch.from_numpy(np.fromiter((content_key(fold(text).encode(errors="replace")) for text in texts), np.int64))


def _multipliers(count: int) -> Tensor:
    """Odd and well mixed. They come from a hash, since a random generator's stream may change between releases."""
    stream = hashlib.shake_128(b"row keys").digest(8 * count)
    return torch.from_numpy(np.frombuffer(stream, "<i8") | 1)


def _words(rows: Tensor) -> Tensor:
    rows = rows.flatten(1)
    if rows.is_floating_point():
        rows = (rows + 0.0).contiguous().view(torch.int32)  # adding zero turns -0.0 into 0.0
    words = rows.long()
    return words.bitwise_xor(words >> 19)  # round numbers end in many zero bits, which would waste those of the key


def row_keys(x: Any) -> Tensor:
    """For the rows of a tensor or of a stream, on its device."""
    keys, multipliers = [], None
    for chunk in x.split(max(1, _CHUNK_VALUES // x.shape[1:].numel())):
        words = _words(chunk)
        multipliers = _multipliers(words.shape[1]).to(words.device) if multipliers is None else multipliers
        keys.append(words.mul_(multipliers).sum(1))
    return torch.cat(keys)
