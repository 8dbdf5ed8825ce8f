"""Runs a script or module as ``python`` would, under ``accel``."""

import atexit
import runpy
import sys
from collections.abc import Callable
from contextlib import ExitStack
from importlib.util import find_spec
from pathlib import Path

from ..errors import InputError
from .patches import accel


def prepare_accelerated(target: str, arguments: list[str], *, as_module: bool) -> Callable[[], None]:
    """Check that ``target`` exists, and return the function that runs it."""
    if not sys.flags.safe_path:
        sys.path[0] = str(Path.cwd() if as_module else Path(target).resolve().parent)
    if as_module and (target.startswith(".") or find_spec(target.partition(".")[0]) is None):
        raise InputError(f"There is no module {target}. To run a file, leave out -m.")
    if not as_module and not Path(target).exists():
        raise InputError(f"There is no script {target}. To run a module, put -m before its name.")

    def run() -> None:
        # Left open until exit, for the program's threads and exit handlers.
        session = ExitStack()
        session.enter_context(accel())
        atexit.register(session.close)
        sys.argv = [target, *arguments]
        if as_module:
            runpy.run_module(target, run_name="__main__", alter_sys=True)
        else:
            runpy.run_path(str(Path(target).absolute()), run_name="__main__")

    return run
