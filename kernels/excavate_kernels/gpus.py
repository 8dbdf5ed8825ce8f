"""Whether a GPU that torch counts can be used, and whether Triton can build its kernels."""

import os
import shutil
import sys
import sysconfig
from functools import cache
from pathlib import Path

import torch


def gpu_problem(index: int | None = None) -> str | None:
    """Why a GPU cannot be used, or ``None`` if it can. By default it is GPU 0, or under ``torchrun`` the process's own.

    torch counts GPUs through the driver's management library, which also lists one whose driver is too old, or that
    is taken. Only work on it tells. That starts CUDA, so ask when the GPU is wanted, never at import.
    """
    count = torch.cuda.device_count()
    if not count:
        return "torch sees no CUDA GPU"
    return _try_gpu(local_rank() % count if index is None else index, os.getpid())


def local_rank() -> int:
    """This process's number on its machine, under ``torchrun``."""
    return int(os.environ.get("LOCAL_RANK", 0))


def gpu_or_notice(index: int) -> bool:
    """Whether work can go to this GPU. If it is there but cannot be used, say why on standard error, once."""
    problem = gpu_problem(index)
    if problem and torch.cuda.device_count():
        notice(f"Using the CPU, because {problem}")
    return problem is None


@cache
def notice(message: str) -> None:
    print(message, file=sys.stderr)


@cache
def _try_gpu(index: int, process: int) -> str | None:
    # Each process has its own answer: a forked child cannot use the CUDA that its parent started.
    try:
        torch.ones(1, device=torch.device("cuda", index)).item()
    except Exception as error:  # torch raises RuntimeError, AssertionError and a class of its own
        cause = str(error).strip().partition("\n")[0].rstrip(".")
        return f"GPU {index} cannot be used ({cause})"
    return None


def compiler_problem() -> str | None:
    """What Triton lacks to build a kernel's launcher, which it does in C at the first call, or ``None``."""
    compilers = [os.environ["CC"]] if "CC" in os.environ else ["gcc", "clang"]
    if not any(map(shutil.which, compilers)):
        return f"Triton needs a C compiler, and there is no {' or '.join(compilers)}; install one, or set CC"
    # The default scheme of Debian's own Python points at /usr/local, where the headers are not.
    if not Path(sysconfig.get_path("include", "venv"), "Python.h").exists():
        return "Triton needs Python's C headers, and there is no Python.h; install them (python3-dev on Debian)"
    return None
