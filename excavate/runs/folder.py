"""A run folder's files, and how they are checked when they are read."""

import json
from pathlib import Path
from typing import Any

from ..errors import InputError
from .files import checksum
from .outputs import RUN_FILES, file_of, publish, stages_of

FORMAT_VERSION = 3
DESCRIPTION, SETTINGS = "run.json", "settings.toml"
FILES = RUN_FILES


def write_folder(folder: Path, description: dict[str, Any], files: dict[str, bytes], *, overwrite: bool) -> None:
    sums = {name: checksum(content) for name, content in files.items() if name.endswith(".safetensors")}
    description = {"format_version": FORMAT_VERSION} | description | {"checksums": sums}
    publish(folder, files, DESCRIPTION, description, overwrite=overwrite)


def damaged(path: Path, cause: object) -> InputError:
    return InputError(f"{path} is missing or damaged: {cause}")


def read_json(folder: Path, name: str) -> Any:
    try:
        return json.loads(file_of(folder, name).read_bytes())
    except (OSError, ValueError) as error:
        raise damaged(folder / name, error) from error


def read_description(folder: Path) -> dict[str, Any]:
    if not file_of(folder, DESCRIPTION).is_file():
        hint = f" It was cut short: finish it with --resume --out {folder}." if stages_of(folder) else ""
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
    if not isinstance(description.get("record"), dict):
        raise damaged(folder / DESCRIPTION, "it has no record of the run")
    return description


def read_checked(folder: Path, name: str, description: dict[str, Any]) -> bytes:
    try:
        content = file_of(folder, name).read_bytes()
    except OSError as error:
        raise damaged(folder / name, error.strerror) from error
    if checksum(content) != description.get("checksums", {}).get(name):
        raise damaged(folder / name, f"it does not have the checksum that {DESCRIPTION} records")
    return content
