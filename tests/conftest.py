import io
import os
import sys
from pathlib import Path
from typing import NamedTuple

import pytest
import torch

# With no GPU, Triton kernels run on CPU tensors. This must be set before anything imports triton.
if not torch.cuda.device_count():
    os.environ["TRITON_INTERPRET"] = "1"


@pytest.fixture(scope="session")
def data_folder():
    folder = Path(os.environ.get("EXCAVATE_DATA", "data"))
    if not (folder / "MNIST").is_dir():
        pytest.skip("set EXCAVATE_DATA to a folder that holds MNIST/raw")
    return folder


@pytest.fixture
def plain_environment():
    """For child processes, which should see the machine as a user would."""
    return {name: value for name, value in os.environ.items() if name != "TRITON_INTERPRET"}


class Ended(NamedTuple):
    status: int
    out: str
    err: str


@pytest.fixture(scope="session")
def command():
    """Runs the command line in this process."""
    from excavate.cli import main

    def run(*arguments):
        out, errors = io.StringIO(), io.StringIO()
        changes = {"argv": ["excavate", *map(str, arguments)], "path": list(sys.path), "stdout": out, "stderr": errors}
        with pytest.MonkeyPatch.context() as patch:
            for name, value in changes.items():
                patch.setattr(sys, name, value)
            with pytest.raises(SystemExit) as ended:
                main()
        return Ended(ended.value.code, out.getvalue(), errors.getvalue())

    return run
