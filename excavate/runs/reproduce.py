"""Runs the paper's experiments for several tasks, methods and seeds. Whatever has ended is kept, and not run again."""

import sys
from collections.abc import Iterable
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
from ..errors import InputError, note
from ..report.study import render_study, summarise_study
from .devices import choose_device
from .experiment import Experiment
from .files import as_json, write_whole
from .folder import read_json
from .journal import Journal, digest
from .outputs import WRITTEN, check_destination, clear_stages, locked, open_stages, recorded
from .processes import from_all, from_leader, joined
from .progress import Progress

_RESULT, _PLAN = "result.json", "plan.json"


def _with_features(task: Task, backbone: str, device: torch.device, folder: Path) -> Task:
    """A frozen network's features are the same for every seed and method, so they are computed once."""
    splits = [split for split in (task.train, task.validation, task.test) if split]
    paths = sorted(path for split in splits for path in split.x)
    encoder, _ = choose_encoder(paths, backbone, "split", device)
    journal = Journal(Progress(True), device, open_stages(folder), {"data": digest(encoder.identity(paths), backbone)})
    tensors, _ = journal.stage(
        "Computing features", lambda report: ({"x": encoder.encode(encoder.read(paths, "X"), report)}, None)
    )
    numbers = {path: number for number, path in enumerate(paths)}

    def encoded(split: Split) -> Split:
        return replace(split, x=tensors["x"][[numbers[path] for path in split.x]])

    validation = task.validation and encoded(task.validation)
    return replace(task, train=encoded(task.train), validation=validation, test=encoded(task.test))


def planned(folder: Path) -> dict[str, Any]:
    """The arguments of the last ``reproduce`` in ``folder``."""
    plan = read_json(folder, _PLAN) if _PLAN in recorded(folder) else {}
    if "last" not in plan:
        raise InputError(f"{folder} holds no experiments to resume. Give the whole command, without --resume.")
    return {name: plan[name] for name in ("schedule", "steps", "max_concepts", "settings")} | dict(plan["last"])


def _record_plan(folder: Path, plan: dict[str, Any], last: dict[str, Any], cells: Iterable[Path]) -> None:
    """Claim the files that are to come, unless they are somebody else's."""
    names = [_PLAN, "results.json", "report.html", *(f"{own.name}/{_RESULT}" for own in cells)]
    ours = recorded(folder)
    if ours and _PLAN not in ours:
        raise InputError(f"{folder} holds other results. Choose another --out.")
    check_destination(folder, names, overwrite=True)
    earlier = {name: read_json(folder, _PLAN).get(name) for name in plan} if _PLAN in ours else plan
    if earlier != plan:
        raise InputError(f"{folder} holds experiments run with {earlier}. Repeat those, or choose another --out.")
    write_whole(folder / _PLAN, as_json(plan | {"last": last, WRITTEN: sorted({*ours, *names})}))


def reproduce(
    folder: Path,
    tasks: list[str],
    methods: list[str],
    seeds: list[int],
    *,
    schedule: str = "quick",
    data: str | Path | None = None,
    steps: bool = True,
    device: str = "auto",
    max_concepts: int | None = None,
    settings: dict[str, Any] | None = None,
) -> dict[str, Any] | None:
    """Write ``results.json`` and ``report.html`` in ``folder``, and in the leader return the former's contents."""
    if not (tasks and methods and seeds):
        raise InputError("Name at least one task, one method and one seed.")
    if data and not any(definition(name).needs_files for name in tasks):
        raise InputError("digits-add needs no files. Leave out --data.")
    last = {"tasks": tasks, "methods": methods, "seeds": seeds, "data": data and str(Path(data).absolute())}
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
                for line in load_task(name, data).notes:
                    note(f"{name}: {line}")
            lock.enter_context(locked(folder))
            _record_plan(folder, plan, last, cells.values())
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
                result = experiment(*cell, **changes).run(task, open_stages(own), steps=steps)
                write_whole(own / _RESULT, as_json(result | {"notes": task.notes}))
                clear_stages(own)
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
