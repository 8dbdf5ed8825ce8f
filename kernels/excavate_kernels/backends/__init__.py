"""Which back ends this machine has, and which one serves a call."""

from __future__ import annotations

import importlib
import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass
from functools import cache, wraps
from importlib.util import find_spec
from pathlib import Path

import torch

from ..gpus import compiler_problem, gpu_problem
from ..shards import current_shards
from . import native
from .reference import Backend
from .sharded import ShardedBackend


class BackendError(ValueError):
    """The back end that was asked for cannot run here."""


@dataclass(frozen=True)
class BackendStatus:
    available: bool
    reason: str


_INTERPRETED = os.environ.get("TRITON_INTERPRET") == "1"


def _detect() -> dict[str, BackendStatus]:
    # device_count asks the driver's management library, so it does not start CUDA. See _status.
    gpus = torch.cuda.device_count()

    def on_gpu(*packages: str, hint: str) -> BackendStatus:
        if not gpus:
            return BackendStatus(False, "torch sees no CUDA GPU")
        missing = [name for name in packages if find_spec(name) is None]
        if missing:
            return BackendStatus(False, f"{' and '.join(missing)} not installed; {hint}")
        if problem := compiler_problem():
            return BackendStatus(False, problem)
        return BackendStatus(True, f"{gpus} CUDA GPU(s), with {' and '.join(packages)}")

    triton = on_gpu("triton", hint="it comes with torch's CUDA builds on Linux")
    if _INTERPRETED and find_spec("triton"):
        triton = BackendStatus(True, "interpreted on the CPU, because TRITON_INTERPRET=1")
    built = native.instruction_sets()
    return {
        "cuml": on_gpu("cuml", "cupy", "triton", hint="install the 'rapids' extra"),
        "triton": triton,
        "native": BackendStatus(True, f"C++ extension, {built[0]}")
        if built
        else BackendStatus(False, "the C++ extension was not built; reinstall with GCC or Clang present"),
        "torch": BackendStatus(True, f"torch {torch.__version__}"),
    }


_STATUS = _detect()
_override: ContextVar[str | None] = ContextVar("excavate_backend", default=None)


def _status(name: str) -> BackendStatus:
    """What was detected at import, unless the back end needs a GPU that turns out not to work."""
    needs_gpu = name == "cuml" or (name == "triton" and not _INTERPRETED)
    if needs_gpu and _STATUS[name].available and torch.cuda.device_count() and (problem := gpu_problem()):
        return BackendStatus(False, problem)
    return _STATUS[name]


def backend_status() -> dict[str, BackendStatus]:
    """Each back end's name, whether it can run here, and why. If there is a GPU, this starts CUDA to try it."""
    return {name: _status(name) for name in _STATUS}


def _checked(name: str | None) -> str | None:
    if name in (None, "", "auto"):
        return None
    if name not in _STATUS:
        raise BackendError(f"Unknown back end {name!r}. Choose auto, {', '.join(_STATUS)}.")
    if not _status(name).available:
        usable = ", ".join(other for other, status in backend_status().items() if status.available)
        raise BackendError(f"The {name} back end is not available: {_status(name).reason}. Use {usable}.")
    return name


def forced_backend() -> str | None:
    """The back end named by ``use_backend`` or ``EXCAVATE_BACKEND``, if any."""
    return _checked(_override.get() or os.environ.get("EXCAVATE_BACKEND"))


@contextmanager
def use_backend(name: str | None) -> Iterator[None]:
    """Run the enclosed calls on one back end. ``None`` or ``"auto"`` changes nothing."""
    token = _override.set(_checked(name) or _override.get())
    try:
        yield
    finally:
        _override.reset(token)


def working_device(device: torch.device) -> torch.device:
    """Where data that is on ``device`` gets processed: it moves only for a back end that was forced."""
    name = forced_backend()
    if name == "native":
        return torch.device("cpu")
    if name == "cuml" or (name == "triton" and device.type != "cuda" and not _INTERPRETED):
        return torch.device("cuda", 0)
    return device


def select_backend(device: torch.device, dtype: torch.dtype = torch.float32, *, single: bool = False) -> Backend:
    """The back end for data on ``device``. ``single`` marks one K-Means fit or one silhouette."""
    name = forced_backend()
    if name is None:
        if device.type == "cpu" and _STATUS["native"].available:
            name = "native"
        elif device.type == "cuda" and single and not device.index and _STATUS["cuml"].available:
            name = "cuml"
        elif device.type == "cuda" and _STATUS["triton"].available:
            name = "triton"
        else:
            name = "torch"
    if name in ("triton", "cuml") and dtype != torch.float32:
        name = "torch"  # the Triton kernels are float32 only
    shards = current_shards()
    return _load(name) if shards.size == 1 else ShardedBackend(_load("triton" if name == "cuml" else name), shards)


@cache
def _load(name: str) -> Backend:
    if name == "torch":
        return Backend()
    backend: Backend = importlib.import_module(f"{__name__}.{name}").create()
    return backend


def _started_by_fork() -> bool:
    """Whether Linux marks this process as forked with no exec since (PF_FORKNOEXEC)."""
    status = Path("/proc/self/stat")
    return status.exists() and bool(int(status.read_bytes().rpartition(b")")[2].split()[6]) & 0x40)


_FRESH_PROCESS = None if _started_by_fork() else os.getpid()


def is_forked() -> bool:
    """Whether this is a forked child, in which its parent's threads and CUDA context are unusable."""
    return os.getpid() != _FRESH_PROCESS


def entry_point[**P, R](function: Callable[P, R]) -> Callable[P, R]:
    """Shield a public function from its caller's autocast, and from a fork.

    A forked child inherits OpenMP's record of threads that it does not have, and would wait for
    them for ever, so there the call runs on one thread.
    """

    @wraps(function)
    def shielded(*args: P.args, **kwargs: P.kwargs) -> R:
        for device_type in ("cpu", "cuda"):
            if torch.is_autocast_enabled(device_type):
                with torch.autocast(device_type, enabled=False):
                    return shielded(*args, **kwargs)
        if not is_forked():
            return function(*args, **kwargs)
        threads = torch.get_num_threads()
        torch.set_num_threads(1)
        try:
            return function(*args, **kwargs)
        finally:
            torch.set_num_threads(threads)

    return shielded
