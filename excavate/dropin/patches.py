"""Puts our kernels behind scikit-learn's ``KMeans`` and silhouette functions, and our TCAV behind Captum's.

Their bodies are swapped and their identities kept. So every earlier import, subclass and pipeline
follows, and a fitted ``KMeans`` is scikit-learn's own, whose pickle opens without this package.
"""

import sys
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from contextvars import ContextVar
from functools import partial, wraps
from types import ModuleType
from typing import Any

from .on_import import ImportWatcher
from .tally import SCIKIT_LEARN, Tally

_tallies: list[Tally] = []  # one for each open ``accel``
_patches = ExitStack()
_switching = threading.Lock()
# Set while one of our calls runs. It hands what it does not speed up back to scikit-learn, and lands here again.
_served_by: ContextVar[list[str] | None] = ContextVar("excavate_accel", default=None)


def _stand_in(name: str, original: Callable[..., Any]) -> Callable[..., Any]:
    @wraps(original)
    def stand_in(*args: Any, **kwargs: Any) -> Any:
        served_by = _served_by.get()
        if served_by is not None:
            served_by.append(SCIKIT_LEARN)
            return original(*args, **kwargs)
        from . import kernel_calls  # loads torch, so not before it is needed

        served_by = []
        start, token = time.perf_counter(), _served_by.set(served_by)
        try:
            result, device = kernel_calls.call(name, stand_in, args, kwargs)
        finally:
            _served_by.reset(token)
        for tally in _tallies:
            tally.add(name.replace("._", "."), (*served_by, device)[0], time.perf_counter() - start)
        return result

    return stand_in


def _replace(owner: type, name: str, method: Callable[..., Any]) -> None:
    own = vars(owner).get(name)
    _patches.callback(partial(setattr, owner, name, own) if own else partial(delattr, owner, name))
    setattr(owner, name, method)


def _patch_kmeans(module: ModuleType) -> None:
    kmeans = module.KMeans
    # ``_transform`` is the work of both ``transform`` and ``fit_transform``, inside their checks and output wrappers.
    for method in ("fit", "predict", "score", "_transform"):
        _replace(kmeans, method, _stand_in(f"KMeans.{method}", getattr(kmeans, method)))


def _patch_tcav(module: ModuleType) -> None:
    from .captum import TCAV

    @wraps(TCAV.interpret)
    def interpret(self: Any, *args: Any, **kwargs: Any) -> Any:
        start, result = time.perf_counter(), TCAV.interpret(self, *args, **kwargs)
        for tally in _tallies:
            tally.add(
                "TCAV.interpret",
                "cuda" if any(p.is_cuda for p in self.model.parameters()) else "cpu",
                time.perf_counter() - start,
            )
        return result

    for name, method in (vars(TCAV) | {"interpret": interpret}).items():
        if callable(method):
            _replace(module.TCAV, name, method)


def _patch_silhouettes(module: ModuleType) -> None:
    for name in ("silhouette_score", "silhouette_samples"):
        # The public function checks its parameters, then calls the body that it holds in a closure.
        public = getattr(module, name)
        (cell,) = (cell for cell in public.__closure__ if cell.cell_contents is public.__wrapped__)
        _patches.callback(setattr, cell, "cell_contents", public.__wrapped__)
        cell.cell_contents = _stand_in(name, public.__wrapped__)


@contextmanager
def accel(*, summary: bool = True) -> Iterator[Tally]:
    """Run scikit-learn's ``KMeans``, ``silhouette_score`` and ``silhouette_samples``, and Captum's ``TCAV``, on ours.

    It applies to all threads. On leaving, it says on standard error what it sped up, if ``summary``.
    """
    tally = Tally()
    with _switching:
        if not _tallies:
            watcher = ImportWatcher(
                {
                    "sklearn.cluster._kmeans": _patch_kmeans,
                    "sklearn.metrics.cluster._unsupervised": _patch_silhouettes,
                    "captum.concept._core.tcav": _patch_tcav,
                }
            )
            _patches.callback(watcher.stop)
            watcher.start()
        _tallies.append(tally)
    try:
        yield tally
    finally:
        with _switching:
            _tallies.remove(tally)
            if not _tallies:
                _patches.close()
        if summary:
            print(tally, file=sys.stderr)


_notebook = ExitStack()


def load_ipython_extension(shell: Any) -> None:
    """``%load_ext excavate.dropin`` starts ``accel``, and ``%accel`` then shows its summary so far."""
    tally = _notebook.enter_context(accel())
    shell.register_magic_function(lambda line: print(tally), magic_name="accel")


def unload_ipython_extension(shell: Any) -> None:
    _notebook.close()
