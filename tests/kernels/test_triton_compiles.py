import json
import subprocess
import sys
from pathlib import Path

import pytest

SMALLEST_SHARED_MEMORY = 99 * 1024  # of the cards below


@pytest.mark.slow
@pytest.mark.parametrize("capability", [80, 90, 100, 120])
def test_kernels_compile_without_spills(capability, plain_environment):
    pytest.importorskip("triton")
    script = Path(__file__).with_name("compile_triton.py")
    usage = json.loads(subprocess.check_output([sys.executable, script, str(capability)], env=plain_environment))
    assert len({name.split()[0] for name in usage}) == 6
    assert {
        name: used for name, used in usage.items() if used["spilled"] or used["shared"] > SMALLEST_SHARED_MEMORY
    } == {}
