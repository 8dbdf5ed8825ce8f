import os
import sys
from pathlib import Path
from types import SimpleNamespace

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


@pytest.fixture
def command(monkeypatch, capsys):
    """Runs the command line in this process, and gives its status and output."""
    from excavate.cli import main

    def run(*arguments):
        monkeypatch.setattr(sys, "argv", ["excavate", *map(str, arguments)])
        monkeypatch.setattr(sys, "path", list(sys.path))
        with pytest.raises(SystemExit) as ended:
            main()
        return SimpleNamespace(status=ended.value.code, **capsys.readouterr()._asdict())

    return run
