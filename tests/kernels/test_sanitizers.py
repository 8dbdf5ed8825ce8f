import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

HERE = Path(__file__).parent


@pytest.mark.slow
@pytest.mark.skipif(not (shutil.which("g++") and shutil.which("cmake")), reason="needs g++ and cmake")
def test_native_code_under_address_and_undefined_behaviour_sanitizers(tmp_path, plain_environment):
    nanobind = pytest.importorskip("nanobind")
    runtimes = [
        subprocess.check_output(["g++", f"-print-file-name={name}.so"], text=True).strip()
        for name in ("libasan", "libstdc++")
    ]
    if not Path(runtimes[0]).is_absolute():
        pytest.skip("libasan is not installed")
    options = [
        "EXCAVATE_SANITIZE=ON",
        "CMAKE_CXX_COMPILER=g++",
        f"nanobind_DIR={nanobind.cmake_dir()}",
        f"Python_EXECUTABLE={sys.executable}",
    ]
    subprocess.run(["cmake", "-S", HERE.parents[1], "-B", tmp_path, *(f"-D{option}" for option in options)], check=True)
    subprocess.run(["cmake", "--build", tmp_path, "--parallel", str(os.cpu_count())], check=True)
    sanitized = {
        "EXCAVATE_SANITIZED": str(tmp_path),
        "LD_PRELOAD": " ".join(runtimes),
        "ASAN_OPTIONS": "detect_leaks=0",
    }
    done = subprocess.run(
        [sys.executable, "-m", "pytest", "-q", "-s", "-p", "no:cacheprovider", "-k", "narrow or wide", HERE],
        env=plain_environment | sanitized,
        capture_output=True,
        text=True,
    )
    assert done.returncode == 0, done.stdout[-3000:] + done.stderr[:3000]
