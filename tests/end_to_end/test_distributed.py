"""Two gloo processes on the loopback interface run the checks in `ranks.py`, and the torchrun example."""

import json
import os
import socket
import subprocess
import sys
from pathlib import Path

import pytest
import torch

from tests.support.harness import EXECUTORS, Executor

if not torch.distributed.is_available():
    pytest.skip("this torch has no distributed package", allow_module_level=True)

from tests.support import ranks

ROOT = Path(__file__).parents[2]
ENVIRONMENT = os.environ | {"GLOO_SOCKET_IFNAME": socket.if_nameindex()[0][1], "OMP_NUM_THREADS": "1"}


@pytest.mark.slow
def test_every_check_passes_on_both_ranks(cpu, tmp_path):
    """One test, since each start of the two processes costs more than all of the checks."""
    executors = [name for name in EXECUTORS if name != "cuda" and not Executor(name).unavailable()]
    commands = [[sys.executable, "-m", ranks.__name__, str(rank), tmp_path, *executors] for rank in range(2)]
    processes = [subprocess.Popen(command, cwd=ROOT, env=ENVIRONMENT) for command in commands]
    try:
        codes = [process.wait(timeout=900) for process in processes]
    finally:
        for process in processes:
            process.kill()
    verdicts = [json.loads((tmp_path / f"{rank}.json").read_text()) for rank in range(2)]
    failures = [f"{name}: {text}" for found in verdicts for name, text in found.items() if text != "passed"]
    assert not failures, "\n".join(failures)
    runs = sum(1 if only else len(executors) for _, _, only in ranks.CHECKS.values())
    assert codes == [0, 0] and list(map(len, verdicts)) == [runs, runs]


@pytest.mark.slow
def test_the_torchrun_example(cpu):
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    options = ["--nproc-per-node=2", "--master-addr=127.0.0.1", f"--master-port={port}"]
    command = [sys.executable, "-m", "torch.distributed.run", *options, ROOT / "examples" / "distributed.py"]
    done = subprocess.run(command, env=ENVIRONMENT, capture_output=True, text=True, timeout=900)
    assert done.returncode == 0, done.stdout + done.stderr
    assert [line.split(":")[0] for line in done.stdout.splitlines()] == ["DDP", "FSDP2", "tensor parallel"]
