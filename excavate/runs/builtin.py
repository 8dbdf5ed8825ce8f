"""Runs a built-in task from start to finish."""

import itertools
import time
from pathlib import Path
from typing import Any

from ..data.tasks import load_task
from .excavator import Excavator
from .folder import check_destination

_RUNS = Path("runs")


def _claim_new_folder(task: str) -> Path:
    stem = f"{task}-{time.strftime('%Y%m%d-%H%M%S')}"
    for suffix in itertools.chain([""], (f"-{n}" for n in itertools.count(2))):
        folder = _RUNS / (stem + suffix)
        try:
            folder.mkdir(parents=True)
        except FileExistsError:
            continue
        break
    return folder


def run_task(
    model: Excavator, name: str, data: Path | None, out: Path | None, overwrite: bool
) -> tuple[Path, dict[str, Any]]:
    """Fit, evaluate and save. Returns the run folder and the metrics."""
    if out is None:
        check_destination(_RUNS, overwrite=True)
    else:
        check_destination(out, overwrite)
    task = load_task(name, data, model.seed)
    train, held, test = task.train, task.validation, task.test
    validation = None if held is None else (held.x, held.y, held.concepts)
    model.fit(train.x, train.y, train.concepts, concept_names=task.concept_names, validation=validation)
    metrics = model.evaluate(
        test.x, test.y, test.concepts, test.bank, bank_names=task.bank_names, train_bank=train.bank
    )
    metrics["task"] = name
    return model.save(out or _claim_new_folder(name), overwrite=overwrite), metrics
