"""The GPU command and the benchmark, on the simulator and the CPU."""

import json
import os
import subprocess
import sys
import time

import gpu
import pytest
import timing
import torch
from journal import Journal

from tracefuse.executors import BUILT_IN

pytestmark = pytest.mark.skipif(BUILT_IN["cuda-sim"].missing() is not None, reason="needs a C++ compiler")

SAMPLE = """
import os, pytest
pytestmark = pytest.mark.parametrize("executor", ["cpu", "cuda-sim"])
def test_fails(executor): assert executor == "something else"
def test_crashes(executor): os._exit(3)
def test_passes(executor): pass
"""


def test_a_dry_run_carries_on_past_failures_and_crashes(tmp_path, monkeypatch):
    (tmp_path / "test_sample.py").write_text(SAMPLE)
    sanitizer = tmp_path / "sanitizer"
    sanitizer.write_text('#!/bin/sh\nshift 3\nexec "$@"\n')
    sanitizer.chmod(0o755)
    for absent in ("platformdirs", "expecttest", "xdist", "pytest_benchmark"):
        (tmp_path / f"{absent}.py").write_text("raise ImportError")
    monkeypatch.setenv(
        "PYTHONPATH", str(tmp_path), prepend=os.pathsep if "PYTHONPATH" in os.environ else None
    )
    arguments = f"--dry-run --jobs 2 --rounds 1 --seconds 900 --out {tmp_path} --sanitizer {sanitizer}"
    arguments += (
        f" --tests {tmp_path}/test_sample.py --workloads unknown swiglu --contestants eager tracefuse"
    )
    assert gpu.main(arguments.split()) == 1

    report, table = json.loads((tmp_path / "gpu.json").read_text()), (tmp_path / "gpu.md").read_text()
    assert "Tests: 1 failed, 1 interrupted, 1 passed." in table
    assert "memcheck: 1 failed, 1 interrupted, 1 passed; exit statuses [3, 0]" in table
    assert "| unknown | eager | failed |" in table and "these times mean nothing" in table
    figures = report["benchmark"]["results"]["swiglu tracefuse"]
    assert figures.keys() >= {"forward_seconds", "backward_seconds", "share_of_copy", "first_seconds"}, (
        figures
    )


def test_a_process_that_hangs_is_stopped_at_the_deadline(tmp_path):
    command = [sys.executable, "-c", "import time; time.sleep(600)"]
    run = gpu.persist(command, Journal(tmp_path / "hang.jsonl"), dict(os.environ), time.monotonic() + 0.5)
    assert run["exits"] == ["out of time"] and not gpu.is_clean(run)


def test_wrong_results_are_not_timed(monkeypatch):
    monkeypatch.setattr(timing, "compiled", lambda name, fn, executors: lambda *args: fn(*args) * 1.01)
    with pytest.raises(AssertionError, match="result 0 is off"):
        timing.Case("swiglu", "wrong", "cpu", "tiny")
    with pytest.raises(AssertionError, match="off by nan"):
        timing.check([torch.tensor([torch.nan])], [torch.ones(1)], None)


def test_the_benchmark_reports_each_phase(tmp_path):
    pytest.importorskip("pytest_benchmark")
    selection = ["benchmarks", "--size=tiny", "-k", "cpu-swiglu-tracefuse"]
    command = [sys.executable, "-m", "pytest", *selection, f"--benchmark-json={tmp_path}/out.json"]
    # pytest-benchmark switches itself off in what it takes for a worker of pytest-xdist.
    environment = {name: value for name, value in os.environ.items() if not name.startswith("PYTEST_XDIST")}
    result = subprocess.run(command, cwd=gpu.ROOT, env=environment, capture_output=True, text=True)
    assert result.returncode == 0, result.stdout + result.stderr
    step, *phases = json.loads((tmp_path / "out.json").read_text())["benchmarks"]
    assert step["extra_info"].keys() == {"first_seconds", "share_of_copy"}
    assert [entry["params"]["phase"] for entry in phases if entry["stats"]["min"] > 0] == [
        "forward",
        "backward",
    ]
