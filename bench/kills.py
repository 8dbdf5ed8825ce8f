"""Kills a run at random moments, resumes it each time, and compares the end with a run that was left alone.

Usage: python bench/kills.py FOLDER [KILLS]
"""

import random
import shutil
import subprocess
import sys
import time
from pathlib import Path

folder, wanted = Path(sys.argv[1]), int((sys.argv[2:] or [20])[0])


def start(out):
    command = [sys.executable, "-m", "excavate", "--epochs", "2", "--seed", "1", "--out", out, "--resume"]
    return subprocess.Popen(command, stdout=subprocess.DEVNULL, stderr=subprocess.PIPE, text=True)


def stored(out):
    return [(out / name).read_bytes() for name in ("model.safetensors", "labels.safetensors")]


began = time.perf_counter()
start(folder / "whole").communicate()
seconds, kills, runs = time.perf_counter() - began, 0, 0
random.seed(0)
while kills < wanted:
    out, status = folder / "tué à moitié", None
    shutil.rmtree(out, ignore_errors=True)
    while status is None:
        process = start(out)
        try:
            error = process.communicate(timeout=random.uniform(0.2, 0.7) * seconds if kills < wanted else None)[1]
            status = process.returncode
        except subprocess.TimeoutExpired:
            process.kill()
            process.communicate()
            kills += 1
    if status or stored(out) != stored(folder / "whole"):
        sys.exit(f"After {kills} kills, the run {'failed' if status else 'differs'}:\n{error}")
    runs += 1
print(f"{kills} kills over {runs} runs: each run ended with the same weights and labels as one that was not killed.")
