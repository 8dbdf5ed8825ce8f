"""Which device a run uses."""

import torch

from excavate_kernels import forced_backend, working_device
from excavate_kernels.gpus import compiler_problem, gpu_or_notice, gpu_problem, local_rank, notice

from ..errors import InputError, as_input_error

_CPU = torch.device("cpu")


def choose_device(name: str | torch.device, *, distributed: bool = False) -> torch.device:
    """Resolve ``"auto"``, and refuse a device that is absent, does not work, or that the forced back end cannot use.

    With ``distributed``, each process takes a GPU of its own and makes it current, which is where NCCL works.
    """
    with as_input_error():
        backend = forced_backend()
    own_gpu = local_rank() if distributed else 0
    device = _automatic(own_gpu, backend) if name == "auto" else _named(str(name), own_gpu)
    if device.type == "cuda":
        _require_working(device)
    if working_device(device) != device:
        raise InputError(f"The {backend} back end does not run on {device}. Leave one of the two on auto.")
    if device.type == "cuda" and distributed:
        torch.cuda.set_device(device)
    if device.type == "cuda" and (problem := compiler_problem()):
        _do_without_triton(problem)
    return device


def _automatic(gpu: int, backend: str | None) -> torch.device:
    if backend == "native":
        return _CPU
    # With more processes than GPUs, the extra ones are refused: on the CPU they could not join the others.
    if 0 < torch.cuda.device_count() <= gpu or gpu_or_notice(gpu):
        return torch.device("cuda", gpu)
    return _CPU


def _named(name: str, default_gpu: int) -> torch.device:
    kind, _, index = name.partition(":")
    if kind not in ("cpu", "cuda") or not (index or "0").isdecimal():
        raise InputError(f"Unknown device {name!r}. Choose auto, cpu, cuda or cuda:N.")
    return torch.device("cuda", int(index or default_gpu)) if kind == "cuda" else _CPU


def _require_working(device: torch.device) -> None:
    gpus = torch.cuda.device_count()
    if device.index >= gpus:
        problem: str | None = f"torch {torch.__version__} sees {gpus or 'no'} CUDA GPU(s)"
    else:
        problem = gpu_problem(device.index)
    if problem:
        raise InputError(
            f"Device {device} was asked for, but {problem}. "
            "Use --device cpu (device='cpu' in Python), or check the driver and CUDA_VISIBLE_DEVICES."
        )


def _do_without_triton(problem: str) -> None:
    notice(f"Using the GPU without Triton, which is slower. {problem}.")
    # Newer versions of torch run a few of their own operations in Triton, and would fail on the first.
    if own_kernels := getattr(torch.backends, "python_native", None):
        own_kernels.triton.enabled = False
