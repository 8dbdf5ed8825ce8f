"""Writes that a crash cannot leave half done."""

import io
import json
import os
import zlib
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np
import safetensors.torch
import torch
from torch import Tensor

from ..errors import InputError


def as_json(value: Any) -> bytes:
    """JSON has no infinity or NaN, so they become null."""
    finite = json.loads(json.dumps(value), parse_constant=lambda _: None)
    return json.dumps(finite, indent=2).encode() + b"\n"


def as_safetensors(tensors: Mapping[str, Tensor]) -> bytes:
    # Copies, because safetensors refuses shared and strided memory.
    layout = torch.contiguous_format
    return safetensors.torch.save({name: t.to("cpu", copy=True, memory_format=layout) for name, t in tensors.items()})


def as_npy(values: Tensor) -> bytes:
    content = io.BytesIO()
    np.save(content, values.cpu().numpy())
    return content.getvalue()


def checksum(content: bytes) -> int:
    return zlib.crc32(content)


@contextmanager
def writing(path: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise InputError(f"Cannot write to {path}: {error.strerror}.") from error


def write_whole(path: Path, content: bytes) -> None:
    """Afterwards ``path`` has all of ``content``, or else whatever it had before."""
    partial = path.with_name(f".{path.name}.{os.getpid()}.partial")
    with writing(path):
        try:
            path.parent.mkdir(parents=True, exist_ok=True)
            with partial.open("wb") as file:
                file.write(content)
                file.flush()
                os.fsync(file.fileno())
            partial.replace(path)
        finally:
            partial.unlink(missing_ok=True)
