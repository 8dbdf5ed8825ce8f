"""Runs a built-in task or a user's table from start to finish, or on from where it was cut short."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from excavate_kernels.shards import Shards

from ..data.task import Task
from ..data.tasks import data_folder, definition, load_task
from ..errors import InputError, note
from .excavator import Excavator, schedule_of
from .files import write_whole
from .folder import DESCRIPTION, FILES, SETTINGS, damaged, read_checked, read_description, read_json
from .initial import import_described
from .options import MODEL, TABLE, as_toml, combined, read_options
from .outputs import check_destination, check_out, clear_stages, file_of, locked, open_stages, stages_of, working_in
from .processes import from_leader, joined


def _data_seed(options: dict[str, Any], seed: int) -> int:
    """A built-in task draws its split from the seed, so it keeps that of the run that its first model comes from."""
    if not Path(options.get("initial", "")).joinpath(DESCRIPTION).is_file() or "initial" not in options:
        return seed
    record = read_description(Path(options["initial"]))["record"]
    return int(record.get("data_seed", record["seed"]))


def _load(options: dict[str, Any], model: Any) -> Task:
    about_table = {name: options[name] for name in TABLE if name in options}
    if "table" not in options:
        if about_table:
            raise InputError(f"--{min(about_table).replace('_', '-')} describes a table. Pass --table FILE too.")
        return load_task(options["task"], options.get("data"), _data_seed(options, model.seed))
    if "task" in options or "data" in options or "label" not in options:
        raise InputError("--table needs --label COLUMN, and takes the place of --task and --data.")
    from ..data.own import TableOptions, load_table_task
    from .earlier import earlier_run

    table = TableOptions(table=Path(about_table.pop("table")), **about_table)
    earlier = earlier_run(Path(options["initial"]), table, model.device) if "initial" in options else None
    return load_table_task(table, model.seed, earlier)


def _model(options: dict[str, Any], shards: Shards) -> Any:
    taken = options["settings"].keys() & {*MODEL, "progress", "distributed"}
    if taken:
        raise InputError(f"{min(taken)} is not set through --set or [settings]. See --help.")
    arguments = {name: options[name] for name in MODEL if name in options}
    if options.get("method") == "educe":
        if shards.size > 1:
            raise InputError("educe runs in one process. Start it without torchrun.")
        return _educer(options, arguments)
    if described := sorted(options.keys() & {"activation", "preprocessing"}):
        if not Path(options.get("initial", "")).is_file():
            raise InputError(f"--{described[0]} describes the checkpoint file of --initial. Pass that too.")
        arguments["initial"] = import_described(**{name: options[name] for name in ("initial", *described)})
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
    strays = given & (
        {*MODEL, "concepts", "activation", "preprocessing"} - {"method", "max_concepts", "seed", "device", "backbone"}
    )
    if strays or not {"table", "text_column"} <= given:
        raise InputError(f"educe takes no --{min(strays)}." if strays else "educe needs --table and --text-column.")
    shared = {name: arguments[name] for name in ("seed", "device", "backbone") if name in arguments}
    return Educer(arguments.get("max_concepts", 10), **shared, **options["settings"])


def _unfinished(folder: Path) -> Path | None:
    """The settings file of the run that was cut short in ``folder``, if one was."""
    stages = stages_of(folder)
    return stages / SETTINGS if stages and (stages / SETTINGS).exists() else None


def _check_finished(folder: Path) -> None:
    """A run counts as ended only if it is whole, and if its table is still the one that it saw."""
    description = read_description(folder)
    for name in FILES:
        if name.endswith(".safetensors"):
            read_checked(folder, name, description)
        elif not file_of(folder, name).is_file() or not file_of(folder, name).stat().st_size:
            raise damaged(folder / name, "it is empty")
    source = description["record"].get("source")
    if source and Path(source["table"]).is_file():
        from .earlier import original_table

        original_table(source, None, "Start again with --overwrite.")


def _resumed(options: dict[str, Any], folder: Path) -> dict[str, Any] | None:
    """The options that the run in ``folder`` began with, or ``None`` if it has ended."""
    unfinished = _unfinished(folder)
    if not unfinished and not file_of(folder, DESCRIPTION).exists():
        check_destination(folder, FILES, overwrite=False)
        if options.keys() <= {"out", "settings"}:
            raise InputError(f"{folder} holds no run to resume. Repeat the first command, with --resume added.")
        return options
    if not unfinished:
        _check_finished(folder)
    path = unfinished or file_of(folder, SETTINGS)
    earlier = combined(read_options(path))
    if not earlier.keys() >= {"method", "seed"}:
        raise damaged(path, "it lacks the run's settings. Start again with --overwrite.")
    flat, flat_earlier = (each | each["settings"] for each in (options, earlier))
    for name in sorted(flat.keys() - {"out", "settings"}):
        if flat[name] != flat_earlier.get(name):
            raise InputError(
                f"The run in {folder} has {name} = {flat_earlier.get(name)!r}, not {flat[name]!r}. Resume it as it "
                "was, or start again with --overwrite."
            )
    return earlier if unfinished else None


@contextmanager
def _keeping_stages(folder: Path, options: dict[str, Any], *, afresh: bool) -> Iterator[Path]:
    """Yields where stages are kept. A mistake found before any has ended leaves nothing behind."""
    if afresh:
        clear_stages(folder)
    stages = open_stages(folder)
    try:
        write_whole(stages / SETTINGS, as_toml(options))
        yield stages
    except InputError:
        if not any(stages.glob("stage-*.json")):
            clear_stages(folder)
        raise
    clear_stages(folder)


def run_job(options: dict[str, Any], *, resume: bool, overwrite: bool) -> tuple[Path, dict[str, Any]] | None:
    """Fit, evaluate and save. Returns the run folder and the metrics, or ``None`` in a process that only helped."""
    with joined(options.get("device", "auto")) as shards:
        if shards.rank == 0:
            return _lead(options, shards, resume=resume, overwrite=overwrite)
        if orders := from_leader(shards, dict[str, Any]):
            # Where the data lie may differ from machine to machine.
            orders |= {name: options[name] for name in ("data", "table", "device", "initial") if name in options}
            model = _model(orders, shards)
            model.fit_task(_load(orders, model))
        return None


def _with_task(options: dict[str, Any]) -> dict[str, Any]:
    """With the built-in task and its folder filled in, where there is no table."""
    if "table" in options:
        return options
    if "data" in options and "task" not in options:
        raise InputError("--data is the folder of a built-in --task. For your own data, pass --table FILE.")
    options = {"task": "digits-add"} | options
    data = data_folder(options.get("data")) if definition(options["task"]).needs_files else None
    return options | ({"data": str(data.absolute())} if data else {})


def _lead(options: dict[str, Any], shards: Shards, *, resume: bool, overwrite: bool) -> tuple[Path, dict[str, Any]]:
    out, options = Path(options["out"]) if "out" in options else None, combined(options)
    if resume and (overwrite or out is None):
        raise InputError("--resume needs --out FOLDER, and cannot go with --overwrite.")
    if out and stages_of(out):
        with locked(out):
            unfinished = _unfinished(out)
        if unfinished and not (resume or overwrite):
            raise InputError(f"{out} holds a run that was cut short. Pass --resume, or --overwrite to start again.")
    if out and resume:
        earlier = _resumed(options, out)
        if earlier is None:
            from_leader(shards, dict)
            return out, read_json(out, "metrics.json")
        options = earlier
    check_out(out, FILES, overwrite or resume)
    options = _with_task(options)
    model = _model(options, shards)
    from_leader(shards, lambda: options)
    task = _load(options, model)
    for line in task.notes:
        note(line)

    name = Path(options["table"]).stem if "table" in options else options["task"]
    options = {"method": model.method, "seed": model.seed, "device": "auto", "backend": "auto"} | options
    drawn = {} if "table" in options else {"data_seed": _data_seed(options, model.seed)}
    with working_in(out, name) as folder:
        check_destination(folder, FILES, overwrite or resume)  # another run may have ended while the data were read
        with _keeping_stages(folder, options, afresh=not resume) as stages:
            metrics = model.fit_task(task, stages, task=name, options=options, **drawn)
            return model.save(folder, overwrite=overwrite or resume), metrics
