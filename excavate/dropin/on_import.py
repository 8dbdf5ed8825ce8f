"""Runs a callback on a module once it has been imported, without importing it."""

import sys
from collections.abc import Callable, Mapping
from importlib.abc import MetaPathFinder
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any


class ImportWatcher(MetaPathFinder):
    """Lets a script set thread counts and paths before NumPy and scikit-learn load, as it would alone."""

    def __init__(self, callbacks: Mapping[str, Callable[[ModuleType], None]]) -> None:
        self._callbacks = callbacks

    def start(self) -> None:
        sys.meta_path.insert(0, self)
        for name, callback in self._callbacks.items():
            if name in sys.modules:
                callback(sys.modules[name])

    def stop(self) -> None:
        sys.meta_path.remove(self)

    def find_spec(self, name: str, path: Any, target: ModuleType | None = None) -> ModuleSpec | None:
        if name not in self._callbacks:
            return None
        others = (finder.find_spec(name, path, target) for finder in sys.meta_path if finder is not self)
        spec = next(filter(None, others), None)
        if spec is not None:
            loader: Any = spec.loader
            execute = loader.exec_module

            def execute_then_call(module: ModuleType) -> None:
                del loader.exec_module
                execute(module)
                self._callbacks[name](module)

            loader.exec_module = execute_then_call
        return spec
