"""Runs a built-in task or a user's table from start to finish, or on from where it was cut short."""

import shutil
import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from excavate_cem import import_cem
from excavate_kernels.shards import Shards

from ..data.task import Task
from ..data.tasks import data_folder, definition, load_task
from ..errors import InputError, as_input_error
from .excavator import Excavator, schedule_of
from .files import LOCK, locked, write_whole
from .folder import (
    DESCRIPTION,
    RUNS,
    SETTINGS,
    STAGES,
    check_destination,
    claim_new_folder,
    file_of,
    read_description,
    read_json,
)
from .options import MODEL, TABLE, as_toml, combined, read_options
from .processes import from_leader, joined


def _load(options: dict[str, Any], seed: int) -> Task:
    about_table = {name: options[name] for name in TABLE if name in options}
    if "table" not in options:
        if about_table:
            raise InputError(f"--{min(about_table).replace('_', '-')} describes a table. Pass --table FILE too.")
        return load_task(options["task"], options.get("data"), seed)
    if "task" in options or "label" not in options:
        raise InputError("--table needs --label COLUMN, and takes the place of --task.")
    from ..data.own import TableOptions, load_table_task

    return load_table_task(TableOptions(table=Path(about_table.pop("table")), **about_table), seed)


def _model(options: dict[str, Any], shards: Shards) -> Any:
    taken = options["settings"].keys() & {*MODEL, "progress", "distributed"}
    if taken:
        raise InputError(f"{min(taken)} is not set through --set or [settings]. See --help.")
    arguments = {name: options[name] for name in MODEL if name in options}
    if options.get("method") == "educe":
        if shards.size > 1:
            raise InputError("educe runs in one process. Start it without torchrun.")
        return _educer(options, arguments)
    if "activation" in options:
        if not Path(options.get("initial", "")).is_file():
            raise InputError("--activation describes the checkpoint file of --initial. Pass that too.")
        with as_input_error():
            arguments["initial"] = import_cem(options["initial"], activation=options["activation"])
    published: dict[str, Any] = {}
    if "table" not in options:
        schedule = schedule_of(options.get("method", "split"), options.get("schedule"))
        published = definition(options["task"]).arguments(schedule)
        if "initial" in options:
            published.pop("backbone", None)
    return Excavator(**published | arguments | options["settings"], distributed=shards.size > 1)


def _educer(options: dict[str, Any], arguments: dict[str, Any]) -> Any:
    from .educer import Educer

    given = {name for name, value in options.items() if value != "auto"}
    strays = given & ({*MODEL, "concepts", "activation"} - {"method", "max_concepts", "seed", "device", "backbone"})
    if strays or not {"table", "text_column"} <= given:
        raise InputError(f"educe takes no --{min(strays)}." if strays else "educe needs --table and --text-column.")
    shared = {name: arguments[name] for name in ("seed", "device", "backbone") if name in arguments}
    return Educer(arguments.get("max_concepts", 10), **shared, **options["settings"])


def _resumed(options: dict[str, Any], folder: Path) -> dict[str, Any] | None:
    """The options that the run in ``folder`` began with, or ``None`` if it has ended."""
    unfinished = (folder / STAGES / SETTINGS).exists()
    if not unfinished and not file_of(folder, DESCRIPTION).exists():
        check_destination(folder, overwrite=False)
        if options.keys() <= {"out", "settings"}:
            raise InputError(f"{folder} holds no run to resume. Repeat the first command, with --resume added.")
        return options
    if not unfinished:
        read_description(folder)
    earlier = read_options(folder / STAGES / SETTINGS if unfinished else file_of(folder, SETTINGS))
    flat, flat_earlier = (each | each["settings"] for each in (options, earlier))
    for name in sorted(flat.keys() - {"out", "settings"}):
        if flat[name] != flat_earlier.get(name):
            raise InputError(
                f"The run in {folder} has {name} = {flat_earlier.get(name)!r}, not {flat[name]!r}. Resume it as it "
                "was, or start again with --overwrite."
            )
    return earlier if unfinished else None


@contextmanager
def _working_in(folder: Path, options: dict[str, Any], *, afresh: bool) -> Iterator[Path]:
    """Yields where stages are kept. A mistake found before any has ended leaves nothing behind."""
    stages = folder / STAGES
    with locked(folder):
        if afresh:
            shutil.rmtree(stages, ignore_errors=True)
        write_whole(stages / SETTINGS, as_toml(options))
        try:
            yield stages
        except InputError:
            if not any(stages.glob("stage-*.json")):
                shutil.rmtree(stages)
                if not any(path.name != LOCK for path in folder.iterdir()):
                    shutil.rmtree(folder)
            raise
        (stages / SETTINGS).unlink()
        shutil.rmtree(stages)


def run_job(options: dict[str, Any], *, resume: bool, overwrite: bool) -> tuple[Path, dict[str, Any]] | None:
    """Fit, evaluate and save. Returns the run folder and the metrics, or ``None`` in a process that only helped."""
    with joined(options.get("device", "auto")) as shards:
        if shards.rank == 0:
            return _lead(options, shards, resume=resume, overwrite=overwrite)
        if orders := from_leader(shards, dict[str, Any]):
            # Where the data lie may differ from machine to machine.
            orders |= {name: options[name] for name in ("data", "table", "device", "initial") if name in options}
            model = _model(orders, shards)
            model.fit_task(_load(orders, model.seed))
        return None


def _lead(options: dict[str, Any], shards: Shards, *, resume: bool, overwrite: bool) -> tuple[Path, dict[str, Any]]:
    out, options = Path(options["out"]) if "out" in options else None, combined(options)
    if resume and (overwrite or out is None):
        raise InputError("--resume needs --out FOLDER, and cannot go with --overwrite.")
    if out and (out / STAGES).is_dir():
        with locked(out):
            unfinished = (out / STAGES / SETTINGS).exists()
        if unfinished and not (resume or overwrite):
            raise InputError(f"{out} holds a run that was cut short. Pass --resume, or --overwrite to start again.")
    if out and resume:
        earlier = _resumed(options, out)
        if earlier is None:
            from_leader(shards, dict)
            return out, read_json(out, "metrics.json")
        options = earlier
    check_destination(out or RUNS, overwrite or resume or out is None)
    if "table" not in options:
        data = data_folder(options.get("data"))
        options = {"task": "digits-add"} | options | ({"data": str(data.absolute())} if data else {})
    model = _model(options, shards)
    from_leader(shards, lambda: options)
    task = _load(options, model.seed)
    for note in task.notes:
        print(note, file=sys.stderr)

    name = Path(options["table"]).stem if "table" in options else options["task"]
    folder = out or claim_new_folder(RUNS / f"{name}-{time.strftime('%Y%m%d-%H%M%S')}")
    options = {"method": model.method, "seed": model.seed, "device": "auto", "backend": "auto"} | options
    with _working_in(folder, options, afresh=not resume) as stages:
        check_destination(folder, overwrite or resume)  # another run may have ended while the data were read
        metrics = model.fit_task(task, stages, task=name, options=options)
        return model.save(folder, overwrite=overwrite or resume), metrics
