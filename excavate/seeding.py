"""Reproducible randomness that leaves the caller's generators as they were."""

from collections.abc import Iterator
from contextlib import contextmanager

import torch

from .errors import InputError


def checked_seed(seed: int) -> int:
    if not hasattr(seed, "__index__") or not 0 <= seed < 2**63:
        raise InputError(f"seed must be a whole number, at least 0, got {seed!r}.")
    return int(seed)


@contextmanager
def seeded(seed: int, device: torch.device) -> Iterator[None]:
    on_gpu = device.type == "cuda"
    with torch.random.fork_rng([device] if on_gpu else [], device_type="cuda"):
        torch.default_generator.manual_seed(checked_seed(seed))
        if on_gpu:
            with torch.cuda.device(device):
                torch.cuda.manual_seed(seed)
        yield


def draw_seed(device: torch.device) -> int:
    return int(torch.randint(2**31, (), device=device))
