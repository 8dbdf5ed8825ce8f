"""How every command writes its folder.

A folder's *record* (``run.json``, or else ``metrics.json`` or ``plan.json``) lists the files that we wrote there, and
nothing else is ever deleted or replaced. New files are written in full to a draft folder, which one rename commits.
From then on they are the results: readers prefer the draft while its files are moved out, the record last.
"""

import itertools
import json
import shutil
import tempfile
import time
from collections.abc import Collection, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

import filelock

from ..errors import InputError
from .files import as_json, write_whole, writing

RUNS = Path("runs")
WRITTEN = "written"  # the record's key for its list
RUN_FILES = ("model.safetensors", "labels.safetensors", "metrics.json", "report.html", "settings.toml", "run.json")
_RECORDS = ("plan.json", "metrics.json", "run.json")
_MARK = ".excavate"  # in each working folder of ours, to tell it from a user's of the same name
_DRAFT, _COMMITTED, _STAGES = ".writing-", ".next-", ".stages"


def _marked(folder: Path, prefix: str) -> list[Path]:
    return sorted(mark.parent for mark in folder.glob(f"{prefix}*/{_MARK}") if not mark.parent.is_symlink())


def _new_draft(folder: Path) -> Path:
    for number in itertools.count(1):
        draft = folder / f"{_DRAFT}{number}"
        if not draft.exists() and not (folder / f"{_COMMITTED}{number}").exists():
            break
    draft.mkdir(parents=True)
    (draft / _MARK).touch()
    return draft


def _json_object(path: Path) -> dict[str, Any]:
    with suppress(OSError, ValueError):
        content = json.loads(path.read_bytes())
        if isinstance(content, dict):
            return content
    return {}


def _listed(folder: Path, record: dict[str, Any]) -> list[str]:
    """The files that a record claims. Those of format versions 1 and 2 have no list, but fixed contents."""
    if isinstance(record.get(WRITTEN), list):
        return [name for name in record[WRITTEN] if isinstance(name, str)]
    patterns: tuple[str, ...] = ()
    if record.keys() >= {"format_version", "checksums"}:
        patterns = RUN_FILES
    elif record.keys() >= {"schedule", "steps", "max_concepts", "settings"}:
        patterns = ("plan.json", "results.json", "report.html", "*-*-[0-9]*/result.json")
    elif record.keys() >= {"model", "device", "seconds"}:
        library = (f"library/concept */{name}" for name in ("[0-9][0-9].png", "spans.txt", "rows.npy"))
        kinds = {"findings": ["tcav.csv"], "completeness": ["vectors.npy"]}
        kinds["evaluation"] = ["concepts.csv", "vectors.npy", *library]
        patterns = next((("metrics.json", "report.html", *own) for key, own in kinds.items() if key in record), ())
    return [path.relative_to(folder).as_posix() for pattern in patterns for path in folder.glob(pattern)]


def _recorded(folder: Path) -> set[str]:
    return {name for record in _RECORDS for name in _listed(folder, _json_object(folder / record))}


def recorded(folder: Path) -> set[str]:
    """The paths in ``folder``, relative to it, that its records say we wrote."""
    return _recorded(folder).union(*map(_recorded, _marked(folder, _COMMITTED)))


def file_of(folder: Path, name: str) -> Path:
    """Where to read one of the folder's results."""
    drafts = _marked(folder, _COMMITTED)
    if (folder / ".next" / "run.json").exists() and WRITTEN not in _json_object(folder / "run.json"):
        # A run of format version 1 or 2 that was killed while its files were moved out.
        drafts += [folder / ".next"] if "checksums" in _json_object(folder / ".next" / "run.json") else []
    return next((draft / name for draft in drafts if (draft / name).exists()), folder / name)


def _files_under(folder: Path, names: Collection[str]) -> list[str]:
    """Relative paths. A link counts as a file, so that nothing is reached through one."""
    found = []
    for name in names:
        path = folder / name
        if path.is_dir() and not path.is_symlink():
            found += _files_under(folder, [f"{name}/{each.name}" for each in sorted(path.iterdir())])
        elif path.exists() or path.is_symlink():
            found.append(name)
    return found


def check_destination(folder: Path, names: Collection[str], overwrite: bool) -> None:
    """Refuse a folder that cannot be written to, or in which writing ``names`` would lose something."""
    existing = next(path for path in (folder, *folder.absolute().parents) if path.exists())
    with writing(existing):
        tempfile.TemporaryFile(dir=existing).close()
        present = [name for name in _files_under(folder, names) if "/." not in name]  # such as .DS_Store
    ours = recorded(folder)
    in_the_way = [name for name in present if name not in ours]
    in_the_way += [name for name in names if Path(name).suffix and (folder / name).is_dir()]
    if in_the_way:
        raise InputError(
            f"{folder / in_the_way[0]} is in the way. No record of an earlier run lists it, so not even --overwrite "
            "replaces it. Move it, or choose another folder."
        )
    present += [name for name in names if file_of(folder, name) != folder / name]
    if present and not overwrite:
        raise InputError(
            f"{folder} already holds a run ({present[0]}). Choose another folder, or replace it with "
            "--overwrite (overwrite=True in Python)."
        )


def _move_out(draft: Path, folder: Path) -> None:
    """It can be repeated after a kill at any point."""
    if kept := _recorded(draft):
        tops = {name.partition("/")[0] for name in kept}
        for name in (
            set(_files_under(folder, tops & {each.name for each in folder.iterdir()})) & _recorded(folder) - kept
        ):
            (folder / name).unlink()
            for parent in Path(name).parents[:-1]:
                with suppress(OSError):
                    (folder / parent).rmdir()
    names = _files_under(draft, [path.name for path in draft.iterdir() if path.name != _MARK])
    for name in sorted(names, key=lambda name: _RECORDS.index(name) if name in _RECORDS else -1):
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (draft / name).replace(folder / name)
    shutil.rmtree(draft)


def publish(folder: Path, files: dict[str, bytes], record: str, contents: dict[str, Any], *, overwrite: bool) -> None:
    """Write ``files``, by their relative paths, and the ``record`` with these ``contents``: all of them or none."""
    tops = list(dict.fromkeys(name.partition("/")[0] for name in (*files, record)))
    check_destination(folder, tops, overwrite)
    with locked(folder), writing(folder):
        for draft in _marked(folder, _COMMITTED):  # left by a run that was killed, as are the next
            _move_out(draft, folder)
        for draft in _marked(folder, _DRAFT):
            shutil.rmtree(draft)
        check_destination(folder, tops, overwrite)  # another run may have ended in the meantime
        untouched = {
            name for name in recorded(folder) if name.partition("/")[0] not in tops and (folder / name).exists()
        }
        files = files | {record: as_json(contents | {WRITTEN: sorted({*files, record, *untouched})})}
        draft = _new_draft(folder)
        try:
            for name, content in files.items():
                write_whole(draft / name, content)
            committed = draft.rename(folder / draft.name.replace(_DRAFT, _COMMITTED))
        finally:
            shutil.rmtree(draft, ignore_errors=True)
        _move_out(committed, folder)


def _lock_of(folder: Path) -> Path:
    """Locking may empty the file, so a user's own of that name is passed over."""
    usual = folder.resolve() / ".lock"
    is_free = not usual.is_symlink() and (not usual.exists() or (usual.is_file() and not usual.stat().st_size))
    return usual if is_free else usual.with_name(f"{_MARK}.lock")


@contextmanager
def locked(folder: Path, *, is_new: bool = False) -> Iterator[Path]:
    """Keep other processes out of ``folder``. The system frees the lock if this one dies.

    A folder that was made for this, here or just before if it ``is_new``, is removed again if nothing came of it.
    """
    made = [path for path in (folder, *folder.parents) if not path.exists()] or [folder] * is_new
    with writing(folder):
        folder.mkdir(parents=True, exist_ok=True)
        path, before = _lock_of(folder), set(folder.resolve().iterdir())
        lock = filelock.FileLock(path, timeout=0, is_singleton=True)
        try:
            lock.acquire()
        except filelock.Timeout:
            raise InputError(f"Another run is using {folder}. Wait for it, or choose another folder.") from None
    try:
        yield folder
    finally:
        with suppress(OSError):
            if set(folder.resolve().iterdir()) - before == {path}:
                path.unlink()
                for each in made:
                    each.rmdir()
        lock.release()


def claim_new_folder(stem: Path) -> Path:
    with writing(stem.parent):
        for suffix in itertools.chain([""], (f"-{n}" for n in itertools.count(2))):
            folder = stem.with_name(stem.name + suffix)
            with suppress(FileExistsError):
                folder.mkdir(parents=True)
                break
    return folder


def check_out(out: Path | None, names: Collection[str], overwrite: bool) -> None:
    """For ``--out`` and ``--overwrite``, before any work."""
    if overwrite and out is None:
        raise InputError("--overwrite replaces the results in --out FOLDER. Pass that too, or leave it out.")
    check_destination(out or RUNS, names if out else (), overwrite)


@contextmanager
def working_in(out: Path | None, name: str) -> Iterator[Path]:
    """Lock ``out``, or else a new folder under ``runs/``."""
    with locked(out or claim_new_folder(RUNS / f"{name}-{time.strftime('%Y%m%d-%H%M%S')}"), is_new=not out) as folder:
        yield folder


def stages_of(folder: Path) -> Path | None:
    """Where an unfinished run keeps its stages, if there is one."""
    return next(iter(_marked(folder, _STAGES)), None)


def open_stages(folder: Path) -> Path:
    names = (folder / f"{_STAGES}{f'-{number}' if number > 1 else ''}" for number in itertools.count(1))
    with writing(folder):
        return stages_of(folder) or _new_draft(folder).rename(next(path for path in names if not path.exists()))


def clear_stages(folder: Path) -> None:
    stages = stages_of(folder)
    if stages is None:
        return
    with writing(stages):
        # The settings go first: without them, the run no longer counts as cut short.
        for pattern in ("settings.toml", "stage-[0-9]*.json", "stage-[0-9]*.safetensors", ".*.partial", _MARK):
            for path in list(stages.glob(pattern)):
                path.unlink()
    with suppress(OSError):  # it has other people's files in it
        stages.rmdir()
