import json
import os
import shutil
import socket
import subprocess
import sys
import time
from pathlib import Path

import pytest

pytestmark = pytest.mark.slow
JOB = ["-m", "excavate", "--device", "cpu", "--epochs", "5"]


@pytest.fixture
def start(plain_environment):
    """Starts two ranks as torchrun does, but with no supervisor to stop one when the other dies."""
    started = []

    def ranks(arguments, address="127.0.0.1", prefixes=((), ()), device="lo"):
        with socket.socket() as free:
            free.bind(("127.0.0.1", 0))
            shared = {"MASTER_ADDR": address, "MASTER_PORT": str(free.getsockname()[1]), "WORLD_SIZE": "2"}
        for rank, prefix in enumerate(prefixes):
            own = {"RANK": str(rank), "LOCAL_RANK": "0", "OMP_NUM_THREADS": "1", "GLOO_SOCKET_IFNAME": device}
            command = [*prefix, sys.executable, *map(str, arguments)]
            started.append(
                subprocess.Popen(command, env=plain_environment | shared | own, stderr=subprocess.PIPE, text=True)
            )
        return started[-2:]

    yield ranks
    for process in started:
        process.kill()
        process.communicate()


def succeed(processes):
    errors = [process.communicate(timeout=300)[1] for process in processes]
    assert [process.returncode for process in processes] == [0, 0], errors
    return errors[0]


def test_two_processes_give_the_answers_of_one(plain_environment):
    script = Path(__file__).with_name("two_processes.py")
    command = [
        sys.executable,
        "-m",
        "torch.distributed.run",
        "--standalone",
        "--local-addr=127.0.0.1",
        "--nproc-per-node=2",
        script,
    ]
    result = subprocess.run(command, env=plain_environment, capture_output=True, text=True, timeout=300)
    assert result.returncode == 0, result.stderr


def test_a_killed_rank_ends_the_job_and_it_resumes(start, tmp_path):
    leader, helper = start([*JOB, "--out", tmp_path])
    deadline = time.monotonic() + 200
    while not (tmp_path / ".stages/stage-001.json").exists() and leader.poll() is None and time.monotonic() < deadline:
        time.sleep(0.05)
    helper.kill()
    error = leader.communicate(timeout=120)[1]
    assert (leader.returncode, "Traceback" in error) == (2, False)
    assert "--resume" in error
    assert "done earlier" in succeed(start([*JOB, "--out", tmp_path, "--resume"]))
    metrics = json.loads((tmp_path / "metrics.json").read_text())
    assert (metrics["bank_recovered"], metrics["processes"]) == (14, 2)


@pytest.fixture
def namespaces():
    """Two network namespaces with one virtual cable between them, and no way out."""
    names = [f"excavate{os.getpid()}{side}" for side in "ab"]
    steps = [f"netns add {name}" for name in names]
    steps.append(f"-n {names[0]} link add cable type veth peer name cable netns {names[1]}")
    for number, name in enumerate(names, 1):
        steps += [
            f"-n {name} {step}"
            for step in (f"addr add 10.0.0.{number}/24 dev cable", "link set cable up", "link set lo up")
        ]
    if not shutil.which("ip"):
        pytest.skip("needs iproute2")
    try:
        for step in steps:
            if (result := subprocess.run(["ip", *step.split()], capture_output=True, text=True)).returncode:
                pytest.skip(f"cannot make network namespaces here: {result.stderr.strip()}")
        yield [("ip", "netns", "exec", name) for name in names]
    finally:
        for name in names:
            subprocess.run(["ip", "netns", "delete", name], capture_output=True)


def test_reproduce_is_spread_over_two_network_namespaces(namespaces, start, tmp_path):
    options = ["--tasks", "digits-add", "--methods", "paper", "--seeds", "0,1", "--epochs", 1, "--max-concepts", 1]
    log = succeed(
        start(
            ["-m", "excavate", "reproduce", *options, "--device", "cpu", "--out", tmp_path],
            "10.0.0.1",
            namespaces,
            "cable",
        )
    )
    assert ("seed 0" in log, "seed 1" in log) == (True, False)
    results = json.loads((tmp_path / "results.json").read_text())
    assert results["tasks"]["digits-add"]["methods"]["paper"]["statistics"]["Discovered"]["n"] == 2


def test_the_kernels_and_the_job_across_two_network_namespaces(namespaces, start):
    succeed(start([Path(__file__).with_name("two_processes.py")], "10.0.0.1", namespaces, "cable"))
