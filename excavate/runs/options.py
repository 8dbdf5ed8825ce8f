"""A run's options, as flags and TOML files give them."""

import difflib
import tomllib
from pathlib import Path
from typing import Any

import tomli_w

from ..errors import InputError

# Those of the model, those of a table, and the rest.
MODEL = {"method": str, "max_concepts": int, "seed": int, "device": str, "backend": str, "backbone": str}
MODEL |= {"schedule": str, "fine_tune": bool, "compile": bool, "initial": Path}
TABLE = {"table": Path, "label": str, "concepts": list, "bank": list, "features": list, "ignore": list}
TABLE |= {"categories": list, "numbers": list}
TABLE |= dict.fromkeys(
    ("image_column", "text_column", "split_column", "group_column", "sheet", "encoding", "decimal"), str
)
KINDS: dict[str, type] = (
    MODEL | TABLE | {"task": str, "data": Path, "out": Path, "activation": str, "preprocessing": str, "settings": dict}
)


def combined(*layers: dict[str, Any]) -> dict[str, Any]:
    """Later layers win, setting by setting."""
    options = {name: value for layer in layers for name, value in layer.items()}
    return options | {
        "settings": {name: value for layer in layers for name, value in layer.get("settings", {}).items()}
    }


def checked(given: dict[str, Any], folder: Path) -> dict[str, Any]:
    """Typed options, without those that are ``None``. Paths become absolute, from ``folder``."""
    options: dict[str, Any] = {}
    for spelled, value in given.items():
        name = spelled.replace("-", "_")
        if value is None:
            continue
        if name == "epochs":
            options = combined(options, {"settings": {name: value}})
            continue
        if name not in KINDS:
            close = " or ".join(difflib.get_close_matches(name, KINDS))
            raise InputError(
                f"There is no option {spelled!r}. "
                + (f"Did you mean {close}?" if close else "A method's settings go under [settings].")
            )
        kind: Any = KINDS[name]
        if kind is list and isinstance(value, str):
            value = [part.strip() for part in value.split(",") if part.strip()]
        if kind is Path and isinstance(value, str | Path):
            value = str(folder.absolute() / Path(value).expanduser())
        elif type(value) is not kind or (kind is list and not all(isinstance(part, str) for part in value)):
            raise InputError(
                f"{spelled} must be {'a list of names' if kind is list else kind.__name__}, got {value!r}."
            )
        if kind is dict:
            value = {key.replace("-", "_"): None if each == "none" else each for key, each in value.items()}
        options = combined(options, {name: value})
    return options


def read_options(path: Path) -> dict[str, Any]:
    try:
        return checked(tomllib.loads(path.read_text(encoding="utf-8-sig")), path.parent)
    except OSError as error:
        raise InputError(f"Cannot read {path}: {error.strerror}.") from error
    except ValueError as error:
        raise InputError(f"{path}: {error}") from error


def as_toml(options: dict[str, Any]) -> bytes:
    # TOML has no null.
    settings = {name: "none" if value is None else value for name, value in options.get("settings", {}).items()}
    given = {name: value for name, value in options.items() if value is not None and name != "out"}
    return tomli_w.dumps(given | {"settings": settings}).encode()
