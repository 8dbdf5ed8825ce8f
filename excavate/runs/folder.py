"""The run folder's files, and how one run replaces another without a moment in which neither is whole.

A new run is written in full to ``.writing``, which one rename turns into ``.next``. From then on it
is the folder's run: readers prefer ``.next`` while its files are moved out, ``run.json`` last.
"""

import itertools
import json
import shutil
import tempfile
from contextlib import suppress
from pathlib import Path
from typing import Any

from ..errors import InputError
from .files import as_json, checksum, locked, write_whole, writing

FORMAT_VERSION = 2  # the newest that can be read; each run states the oldest that holds it
RUNS = Path("runs")
DESCRIPTION, SETTINGS, STAGES = "run.json", "settings.toml", ".stages"
FILES = ("model.safetensors", "labels.safetensors", "metrics.json", "report.html", SETTINGS, DESCRIPTION)
_NEXT, _WRITING = ".next", ".writing"


def claim_new_folder(stem: Path) -> Path:
    with writing(stem.parent):
        for suffix in itertools.chain([""], (f"-{n}" for n in itertools.count(2))):
            folder = stem.with_name(stem.name + suffix)
            with suppress(FileExistsError):
                folder.mkdir(parents=True)
                break
    return folder


def file_of(folder: Path, name: str) -> Path:
    return folder / _NEXT / name if (folder / _NEXT / name).exists() else folder / name


def check_destination(folder: Path, overwrite: bool) -> None:
    """Refuse a folder that cannot be written to, or whose earlier run would be lost."""
    present = [name for name in FILES if file_of(folder, name).exists()]
    if present and not overwrite:
        raise InputError(
            f"{folder} already holds a run ({present[0]}). Choose another folder, or replace it with "
            "--overwrite (overwrite=True in Python)."
        )
    existing = next(path for path in (folder, *folder.absolute().parents) if path.exists())
    with writing(existing):
        tempfile.TemporaryFile(dir=existing).close()


def _move_out(folder: Path) -> None:
    for name in FILES:
        file_of(folder, name).replace(folder / name)
    (folder / _NEXT).rmdir()


def write_folder(folder: Path, description: dict[str, Any], files: dict[str, bytes], *, overwrite: bool) -> None:
    check_destination(folder, overwrite)
    sums = {name: checksum(content) for name, content in files.items() if name.endswith(".safetensors")}
    files = files | {DESCRIPTION: as_json(description | {"checksums": sums})}
    with locked(folder), writing(folder):
        check_destination(folder, overwrite)  # another run may have ended in the meantime
        if (folder / _NEXT).exists():
            _move_out(folder)
        shutil.rmtree(folder / _WRITING, ignore_errors=True)  # left by a run that was killed
        try:
            for name in FILES:
                write_whole(folder / _WRITING / name, files[name])
            (folder / _WRITING).rename(folder / _NEXT)
        finally:
            shutil.rmtree(folder / _WRITING, ignore_errors=True)
        _move_out(folder)


def damaged(path: Path, cause: object) -> InputError:
    return InputError(f"{path} is missing or damaged: {cause}")


def read_json(folder: Path, name: str) -> Any:
    try:
        return json.loads(file_of(folder, name).read_bytes())
    except (OSError, ValueError) as error:
        raise damaged(folder / name, error) from error


def read_description(folder: Path) -> dict[str, Any]:
    if not file_of(folder, DESCRIPTION).is_file():
        hint = f" It was cut short: finish it with --resume --out {folder}." if (folder / STAGES).exists() else ""
        raise InputError(f"{folder} is not a run folder: it has no {DESCRIPTION}.{hint}")
    description: dict[str, Any] = read_json(folder, DESCRIPTION)
    version = description.get("format_version") if isinstance(description, dict) else None
    if not isinstance(version, int):
        raise damaged(folder / DESCRIPTION, "it has no format version")
    if version > FORMAT_VERSION:
        raise InputError(
            f"{folder} has format version {version}, and this release reads up to {FORMAT_VERSION}. "
            "Upgrade concept-excavate."
        )
    return description


def read_checked(folder: Path, name: str, description: dict[str, Any]) -> bytes:
    try:
        content = file_of(folder, name).read_bytes()
    except OSError as error:
        raise damaged(folder / name, error.strerror) from error
    if checksum(content) != description["checksums"][name]:
        raise damaged(folder / name, f"it does not have the checksum that {DESCRIPTION} records")
    return content
