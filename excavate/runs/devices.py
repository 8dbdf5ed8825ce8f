"""Which device a run uses."""

import os

import torch

from excavate_kernels import forced_backend, working_device

from ..errors import InputError, as_input_error


def choose_device(name: str | torch.device, *, distributed: bool = False) -> torch.device:
    """Resolve ``"auto"``, and refuse a device that is absent or that the forced back end cannot use."""
    gpus = torch.cuda.device_count()
    if distributed and (name == "cuda" or (name == "auto" and gpus)):
        name = f"cuda:{os.environ.get('LOCAL_RANK', 0)}"
    with as_input_error():
        backend = forced_backend()
    if name == "auto":
        return working_device(torch.device("cuda", 0) if gpus else torch.device("cpu"))
    kind, _, index = str(name).partition(":")
    if kind not in ("cpu", "cuda") or not (index or "0").isdecimal():
        raise InputError(f"Unknown device {str(name)!r}. Choose auto, cpu, cuda or cuda:N.")
    device = torch.device("cuda", int(index or 0)) if kind == "cuda" else torch.device("cpu")
    if kind == "cuda" and device.index >= gpus:
        raise InputError(
            f"Device {name} was asked for, but torch {torch.__version__} sees {gpus or 'no'} CUDA GPU(s). "
            "Use --device cpu (device='cpu' in Python), or check the driver and CUDA_VISIBLE_DEVICES."
        )
    if working_device(device) != device:
        raise InputError(f"The {backend} back end does not run on {device}. Leave one of the two on auto.")
    return device
