"""Runs the paper's experiments for several tasks, methods and seeds. Whatever has ended is kept, and not run again."""

import shutil
import sys
from dataclasses import replace
from itertools import product
from pathlib import Path
from typing import Any

import torch

from ..data.task import Split, Task
from ..data.tasks import definition, load_task
from ..encoders.choice import choose_encoder
from ..errors import InputError
from ..report.study import render_study, summarise_study
from .experiment import Experiment
from .files import as_json, locked, write_whole
from .folder import STAGES, read_json
from .journal import Journal, digest
from .progress import Progress

_RESULT = "result.json"


def _with_features(task: Task, backbone: str, device: torch.device, folder: Path) -> Task:
    """A frozen network's features are the same for every seed and method, so they are computed once."""
    splits = [split for split in (task.train, task.validation, task.test) if split]
    paths = sorted(path for split in splits for path in split.x)
    encoder, _ = choose_encoder(paths, backbone, "split", device)
    journal = Journal(Progress(True), device, folder, {"data": digest(encoder.identity(paths), backbone)})
    tensors, _ = journal.stage(
        "Computing features", lambda report: ({"x": encoder.encode(encoder.read(paths, "X"), report)}, None)
    )
    numbers = {path: number for number, path in enumerate(paths)}

    def encoded(split: Split) -> Split:
        return replace(split, x=tensors["x"][[numbers[path] for path in split.x]])

    validation = task.validation and encoded(task.validation)
    return replace(task, train=encoded(task.train), validation=validation, test=encoded(task.test))


def reproduce(
    folder: Path,
    tasks: list[str],
    methods: list[str],
    seeds: list[int],
    *,
    schedule: str = "quick",
    data: Path | None = None,
    steps: bool = True,
    device: str = "auto",
    max_concepts: int | None = None,
    settings: dict[str, Any] | None = None,
) -> dict[str, Any]:
    """Write ``results.json`` and ``report.html`` in ``folder``, and return the former's contents."""
    if not (tasks and methods and seeds):
        raise InputError("Name at least one task, one method and one seed.")
    plan = {"schedule": schedule, "steps": steps, "max_concepts": max_concepts, "settings": settings or {}}

    def experiment(name: str, method: str, seed: int, **changes: Any) -> Experiment:
        arguments = definition(name).arguments(schedule) | (settings or {}) | changes
        return Experiment(method, max_concepts, device, seed, schedule=schedule, **arguments)

    cells = {cell: folder / "{}-{}-{}".format(*cell) for cell in product(tasks, methods, seeds)}
    # Every mistake in the options or the data is found before the first training.
    where = [experiment(*cell).device for cell in cells]
    pending = [cell for cell, own in cells.items() if not (own / _RESULT).exists()]
    for name in dict.fromkeys(name for name, _, _ in pending):
        for note in load_task(name, data).notes:
            print(f"{name}: {note}", file=sys.stderr)

    with locked(folder):
        if (folder / "plan.json").exists() and (earlier := read_json(folder, "plan.json")) != plan:
            raise InputError(f"{folder} holds experiments run with {earlier}. Repeat those, or choose another --out.")
        write_whole(folder / "plan.json", as_json(plan))
        for name, method, seed in pending:
            print(f"\n{name}, {method} method, seed {seed}", file=sys.stderr)
            task, own, changes = load_task(name, data, seed), cells[name, method, seed], {}
            if definition(name).photos and schedule != "paper":
                backbone = definition(name).arguments(schedule)["backbone"]
                task, changes = (
                    _with_features(task, backbone, where[0], folder / f"{name}-features"),
                    {"backbone": "mlp"},
                )
            result = experiment(name, method, seed, **changes).run(task, own / STAGES, steps=steps)
            write_whole(own / _RESULT, as_json(result | {"notes": task.notes}))
            shutil.rmtree(own / STAGES)
        summary = plan | summarise_study({cell: read_json(own, _RESULT) for cell, own in cells.items()})
        write_whole(folder / "results.json", as_json(summary))
        write_whole(folder / "report.html", render_study(summary).encode())
    return summary
