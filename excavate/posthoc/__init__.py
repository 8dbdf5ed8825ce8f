"""Explains and audits models that are already trained."""

from importlib import import_module
from typing import Any

_HOMES = {
    "tcav": ".sensitivity",
    "audit": ".expectations",
    "ace": ".extraction",
    "completeness": ".shares",
    "concept_shap": ".shares",
    "discover_concepts": ".directions",
}
__all__ = list(_HOMES)


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module(_HOMES[name], __name__), name)
