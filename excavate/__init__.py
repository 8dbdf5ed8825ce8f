"""Find the concepts that nobody labelled, and get a model that explains itself in them."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from .errors import DataWarning, InputError

if TYPE_CHECKING:
    from .discovery.api import discover
    from .runs.educer import Educer
    from .runs.excavator import Excavator, load

__all__ = ["DataWarning", "Educer", "Excavator", "InputError", "discover", "load"]

# Imported on first use, so that the command line answers --help without loading torch.
_HOMES = {
    "Educer": ".runs.educer",
    "Excavator": ".runs.excavator",
    "load": ".runs.excavator",
    "discover": ".discovery.api",
}


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module(_HOMES[name], __name__), name)
