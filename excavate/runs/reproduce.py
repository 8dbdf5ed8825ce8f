"""Runs the paper's experiments for several tasks, methods and seeds. Whatever has ended is kept, and not run again."""

import shutil
import sys
from contextlib import ExitStack
from dataclasses import replace
from datetime import timedelta
from itertools import product
from pathlib import Path
from typing import Any

import torch

from ..data.task import Split, Task
from ..data.tasks import definition, load_task
from ..encoders.choice import choose_encoder
from ..errors import InputError
from ..report.study import render_study, summarise_study
from .devices import choose_device
from .experiment import Experiment
from .files import as_json, locked, write_whole
from .folder import STAGES, read_json
from .journal import Journal, digest
from .processes import from_all, from_leader, joined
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
) -> dict[str, Any] | None:
    """Write ``results.json`` and ``report.html`` in ``folder``, and in the leader return the former's contents."""
    if not (tasks and methods and seeds):
        raise InputError("Name at least one task, one method and one seed.")
    plan = {"schedule": schedule, "steps": steps, "max_concepts": max_concepts, "settings": settings or {}}

    cells = {cell: folder / "{}-{}-{}".format(*cell) for cell in product(tasks, methods, seeds)}
    # One process may have far more to do than another, and they meet only at the start and the end.
    with joined(device, timedelta(days=30)) as shards, ExitStack() as lock:
        place = choose_device(device, distributed=shards.size > 1)

        def experiment(name: str, method: str, seed: int, /, **changes: Any) -> Experiment:
            arguments = definition(name).arguments(schedule) | (settings or {}) | changes
            return Experiment(method, max_concepts, place, seed, schedule=schedule, **arguments)

        def unfinished() -> list[tuple[str, str, int]]:
            """Every mistake in the options or the data is found here, before the first training."""
            for cell in cells:
                experiment(*cell)
            pending = [cell for cell, own in cells.items() if not (own / _RESULT).exists()]
            for name in dict.fromkeys(name for name, _, _ in pending):
                for note in load_task(name, data).notes:
                    print(f"{name}: {note}", file=sys.stderr)
            lock.enter_context(locked(folder))
            if (folder / "plan.json").exists() and (earlier := read_json(folder, "plan.json")) != plan:
                raise InputError(
                    f"{folder} holds experiments run with {earlier}. Repeat those, or choose another --out."
                )
            if (folder / "report.html").exists() and not (folder / "plan.json").exists():
                raise InputError(f"{folder} holds other results. Choose another --out.")
            write_whole(folder / "plan.json", as_json(plan))
            return pending

        results = {}
        for cell in from_leader(shards, unfinished)[shards.rank :: shards.size]:
            (name, method, seed), own, changes = cell, cells[cell], {}
            if not (own / _RESULT).exists():
                print(f"\n{name}, {method} method, seed {seed}", file=sys.stderr)
                task = load_task(name, data, seed)
                if definition(name).photos and schedule != "paper":
                    backbone = definition(name).arguments(schedule)["backbone"]
                    task = _with_features(task, backbone, place, folder / f"{name}-features-{shards.rank}")
                    changes = {"backbone": "mlp"}
                result = experiment(*cell, **changes).run(task, own / STAGES, steps=steps)
                write_whole(own / _RESULT, as_json(result | {"notes": task.notes}))
                shutil.rmtree(own / STAGES)
            results[cell] = read_json(own, _RESULT)
        everyone = from_all(shards, results)
        if shards.rank:
            return None
        for cell, result in (pair for each in everyone[1:] for pair in each.items()):
            write_whole(cells[cell] / _RESULT, as_json(result))  # the others may be on other disks
        summary = plan | summarise_study({cell: read_json(own, _RESULT) for cell, own in cells.items()})
        write_whole(folder / "results.json", as_json(summary))
        write_whole(folder / "report.html", render_study(summary).encode())
    return summary
