"""The built-in tasks, with what the paper's Appendices B and D fix for each."""

import os
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from ..errors import InputError
from .animals import awa_task, cub_task
from .digits import addition_task, mnist_pools, small_digit_pools
from .dsprites import dsprites_task
from .task import Task

PAPER_PHOTO_MODEL = "resnet34.tv_in1k"


@dataclass(frozen=True)
class Definition:
    load: Callable[[Path | None, np.random.Generator], Task]
    batch_size: int = 2048
    epochs: int = 300
    subconcepts: bool = True
    photos: bool = False
    needs_files: bool = True

    def arguments(self, schedule: str) -> dict[str, Any]:
        """What ``Excavator`` takes for this task, unless the user says otherwise."""
        arguments: dict[str, Any] = {"subconcepts": self.subconcepts}
        if schedule == "paper":
            arguments |= {"batch_size": self.batch_size, "epochs": self.epochs}
        if self.photos:
            arguments["backbone"] = "paper-resnet" if schedule == "paper" else PAPER_PHOTO_MODEL
        return arguments


TASKS = {
    "digits-add": Definition(partial(addition_task, small_digit_pools), needs_files=False),
    "mnist-add": Definition(partial(addition_task, mnist_pools)),
    "dsprites": Definition(dsprites_task, batch_size=256),
    "cub": Definition(cub_task, batch_size=128, epochs=150, photos=True),
    "awa": Definition(awa_task, batch_size=128, epochs=150, subconcepts=False, photos=True),
}


def data_folder(data: str | Path | None = None) -> Path | None:
    data = data or os.environ.get("EXCAVATE_DATA")
    return Path(data).expanduser() if data else None


def definition(name: str) -> Definition:
    if name not in TASKS:
        raise InputError(f"Unknown task {name!r}. Choose {', '.join(TASKS)}.")
    return TASKS[name]


def load_task(name: str, data: str | Path | None = None, seed: int = 0) -> Task:
    """Draw a built-in task's examples. ``data`` defaults to ``EXCAVATE_DATA``."""
    return definition(name).load(data_folder(data), np.random.default_rng(seed))
