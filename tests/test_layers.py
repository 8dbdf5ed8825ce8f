"""Imports go one way."""

import ast
from importlib.util import resolve_name
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]
FORBIDDEN = {
    "kernels/excavate_kernels": ("excavate", "excavate_cem"),
    "cem/excavate_cem": ("excavate", "excavate_kernels"),
    # The bank is held-out truth, so discovery can reach neither it nor the tasks that hold it.
    "excavate/discovery": (
        *(f"excavate.{part}" for part in ("evaluation", "runs", "report", "posthoc", "encoders", "dropin", "cli")),
        "excavate.data.task",
        "excavate.data.tasks",
    ),
    "excavate/data": tuple(
        f"excavate.{part}" for part in ("discovery", "encoders", "evaluation", "runs", "report", "posthoc", "cli")
    ),
    **{
        f"excavate/{part}": ("excavate.cli", "excavate.dropin")
        for part in ("encoders", "evaluation", "runs", "report", "posthoc")
    },
}


def imports(path):
    package = ".".join(part for part in path.relative_to(ROOT).parent.parts if part not in ("kernels", "cem"))
    for node in ast.walk(ast.parse(path.read_text(encoding="utf-8"))):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            module = resolve_name("." * node.level + (node.module or ""), package)
            yield from (f"{module}.{alias.name}" for alias in node.names)


@pytest.mark.parametrize("folder", FORBIDDEN)
def test_import_directions(folder):
    found = [(path.name, name) for path in (ROOT / folder).rglob("*.py") for name in imports(path)]
    assert found
    assert [pair for pair in found if f"{pair[1]}.".startswith(tuple(f"{each}." for each in FORBIDDEN[folder]))] == []
