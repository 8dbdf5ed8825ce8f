"""What ``doctor`` prints."""

import platform
from importlib.metadata import version

import torch

from excavate_kernels import backend_status, forced_backend, select_backend
from excavate_kernels.gpus import gpu_problem

from ..errors import as_input_error
from ..runs.devices import choose_device


def print_machine() -> None:
    print(f"Excavate {version('concept-excavate')}, Python {platform.python_version()}, torch {torch.__version__}")
    print(f"CPU: {platform.machine()}, {torch.get_num_threads()} threads")
    for index in range(torch.cuda.device_count()):
        if problem := gpu_problem(index):
            print(problem)
            continue
        gpu = torch.cuda.get_device_properties(index)
        print(f"GPU {index}: {gpu.name}, {gpu.total_memory / 2**30:.0f} GiB, sm_{gpu.major}{gpu.minor}")
    if not torch.cuda.device_count():
        cause = (
            "check the driver and CUDA_VISIBLE_DEVICES" if torch.version.cuda else "this torch is built without CUDA"
        )
        print(f"GPU: none (if there is one, {cause})")
    print("\nBack ends:")
    for name, status in backend_status().items():
        print(f"  {name:<7} {'available' if status.available else 'absent':<10} {status.reason}")
    with as_input_error():
        device, forced = choose_device("auto"), forced_backend()
    batched, single = (select_backend(device, single=each).name for each in (False, True))
    print(
        f"\nRuns use {device} and the {batched} back end"
        + (f", with {single} for single fits" if single != batched else "")
        + (", as EXCAVATE_BACKEND asks." if forced else ".")
    )


def print_checks() -> bool:
    """Print each check as it ends. Returns whether all passed."""
    from ..runs.doctor import check_backend

    findings = []
    for name, status in backend_status().items():
        if not status.available:
            continue
        if name == "triton" and gpu_problem(0):
            print("\ntriton: not checked, because the interpreter would take hours")
            continue
        print(f"\n{name}:")
        for finding in check_backend(name):
            findings.append(finding)
            took = "" if finding.seconds is None else f"{finding.seconds * 1e3:,.1f} ms"
            print(
                f"  {'ok' if finding.passed else 'FAILED':<7}{finding.check:<30}{took:>12}  {finding.detail}",
                flush=True,
            )
    passed = sum(finding.passed for finding in findings)
    print(f"\n{passed} of {len(findings)} checks passed.")
    return passed == len(findings)
