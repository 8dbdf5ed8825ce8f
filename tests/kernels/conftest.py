import importlib
import os
import sys

import pytest
import torch

from excavate_kernels import backend_status, backends, use_backend
from excavate_kernels.backends import native

SANITIZED = os.environ.get("EXCAVATE_SANITIZED")  # a folder of builds; see test_sanitizers.py
BUILDS = ["narrow", "wide"] if SANITIZED else ["portable", "avx2", "avx512"]


def native_build(name):
    if SANITIZED:
        sys.path.append(SANITIZED)
        return native.NativeBackend(importlib.import_module(f"_native_{name}"))
    if name not in native.instruction_sets():
        pytest.skip(f"this CPU cannot run the {name} build")
    return native.create(name)


@pytest.fixture(params=BUILDS if SANITIZED else ["torch", *BUILDS, "triton", "cuml"])
def backend(request, monkeypatch):
    """Each back end in turn, forced for the whole test."""
    name = "native" if request.param in BUILDS else request.param
    if not backend_status()[name].available:
        pytest.skip(backend_status()[name].reason)
    if name == "native":
        build, load = native_build(request.param), backends._load
        monkeypatch.setattr(backends, "_load", lambda wanted: build if wanted == "native" else load(wanted))
    with use_backend(name):
        yield backends.select_backend(backends.working_device(torch.device("cpu")))


@pytest.fixture
def device(backend):
    return backends.working_device(torch.device("cpu"))
