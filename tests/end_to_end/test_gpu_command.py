"""The GPU command and the benchmark, without a GPU. `.ci/run` also makes a dry run over the real tests."""

import json
import os
import subprocess
import sys
import time

import accuracy
import gpu
import gpu_report
import pytest
import timing
import torch
import workloads
from journal import Journal, persist

import tracefuse
from tests.support.harness import assert_same
from tracefuse.executors import BUILT_IN

pytestmark = pytest.mark.skipif(BUILT_IN["cuda-sim"].missing() is not None, reason="needs a C++ compiler")

SAMPLE = """
import os, pytest, torch, tracefuse
pytestmark = pytest.mark.parametrize("name", ["cpu", "cuda-sim"])
def test_fails(name): assert name == "something else"
def test_crashes(name): os._exit(3)
def test_needs_more(name): pytest.importorskip("absent_package")
def test_has_our_entry_points(name, request):
    assert "site-packages" not in tracefuse.__file__ and request.config.pluginmanager.has_plugin("tracefuse")
    assert "tracefuse" in torch.compiler.list_backends()
"""


@pytest.mark.slow
def test_a_dry_run_carries_on_past_failures_and_crashes(tmp_path, monkeypatch):
    sample, sanitizer = tmp_path / "test_sample.py", tmp_path / "sanitizer"
    sample.write_text(SAMPLE)
    sanitizer.write_text('#!/bin/sh\nshift 3\nexec "$@"\n')
    sanitizer.chmod(0o755)
    monkeypatch.setattr(gpu, "dry_run_target", lambda: gpu.SIMULATOR)
    monkeypatch.setattr(gpu, "SANITIZED", (str(sample), "-k", "crashes or needs_more"))
    arguments = f"--dry-run --jobs 2 --out {tmp_path} --sanitizer {sanitizer} --tests {sample}"
    assert gpu.main(f"{arguments} --workloads swiglu --contestants eager tracefuse".split()) == 1

    report, page = json.loads((tmp_path / "gpu.json").read_text()), (tmp_path / "gpu.md").read_text()
    assert "Tests: 1 failed, 1 interrupted, 1 passed, 1 skipped." in page
    assert "memcheck: 1 interrupted, 1 skipped." in page and "memcheck: exit statuses [3, 0]" in page
    assert "test_needs_more[cuda-sim]`: could not import 'absent_package'" in page
    assert "something else" in page and "these times mean nothing" in page
    figures = report["benchmark"]["results"]["swiglu tracefuse"]
    assert figures.keys() >= {"forward_seconds", "backward_seconds", "share_of_copy", "first_seconds"}


def test_a_process_that_hangs_is_stopped_at_the_deadline(tmp_path):
    command = [sys.executable, "-c", "import time; time.sleep(600)"]
    assert persist(command, Journal(tmp_path / "hang.jsonl"), time.monotonic() + 0.2)["exits"] == [
        "out of time"
    ]


def run_with(outcomes, status=0):
    results = {name: {"outcome": outcome} for name, outcome in outcomes.items()}
    return {"exits": [status], "log": "", "results": results}


@pytest.mark.parametrize(
    ("tests", "timed", "problem"),
    [
        (run_with({"a": "passed"}), {"swiglu torch.compile": "differs"}, None),
        (run_with({"a": "passed"}), {"swiglu tracefuse": "differs"}, "swiglu tracefuse: differs"),
        (run_with({"a": "passed"}), {"swiglu eager": "not reached"}, "swiglu eager: not reached"),
        (run_with({"a": "passed"}, 86), {}, "Tests: exit statuses [86]"),
        (run_with({"a": "skipped"}), {}, "Tests: nothing passed"),
        (run_with({}, gpu_report.NO_TESTS), {}, "Tests: nothing passed"),
    ],
)
def test_the_verdict(tests, timed, problem):
    report = {"tests": [tests], "sanitizer": {}, "benchmark": run_with({"machine": "passed", **timed})}
    assert [title for title, _ in gpu_report.problems(report)] == ([problem] if problem else [])


@pytest.mark.parametrize("arguments", ["--tests nowhere", "--sanitizer nowhere", "--sample 0", "--jobs 0"])
def test_bad_arguments_are_named(arguments, capsys):
    with pytest.raises(SystemExit):
        gpu.parse(arguments.split())
    assert all(word in capsys.readouterr().err.splitlines()[-1] for word in arguments.split()[1:])


@pytest.mark.parametrize("factor", [1.01, torch.nan])
def test_wrong_results_are_named_and_still_timed(monkeypatch, factor):
    monkeypatch.setattr(timing, "compiled", lambda name, fn, **options: lambda *args: fn(*args) * factor)
    figures = timing.Case("swiglu", "wrong", "cpu", "tiny").measure(1)
    assert figures["mismatch"].startswith("result 0: its error's norm") and "step_seconds" in figures


def test_bfloat16_results_are_judged_by_eagers_own_error():
    def cancelling(x):
        return (x + 30) - 30

    def build():
        return workloads.Workload(cancelling, (torch.linspace(-1, 1, 99).bfloat16(),))

    wanted, (x,) = accuracy.Expected(build), build().args
    assert (x - cancelling(x)).norm() > 0.05 * x.norm()
    assert wanted.mismatch(x) is None and wanted.mismatch(cancelling(x)) is None
    assert wanted.mismatch(x * 1.5) and wanted.mismatch(x.index_fill(0, torch.tensor(7), 0))
    assert "dtype" in wanted.mismatch(x.float())


def test_a_timed_step_draws_no_cotangents(monkeypatch):
    timing.expected("swiglu", "cpu", "tiny")
    monkeypatch.delattr(torch, "rand")
    assert timing.Case("swiglu", "eager", "cpu", "tiny").measure(1)["mismatch"] is None


def test_generation_decodes_through_its_cache_with_one_graph(executor):
    pytest.importorskip("transformers")
    work = timing.build("generation", executor.device, "tiny")
    compiled = executor.jit(work.fn)
    step, want = work.stepper(compiled), work.fn.model(*work.args).logits
    for _ in range(2):
        assert_same(step(), want.detach())
    assert tracefuse.cache_misses(compiled) == 1


@pytest.mark.slow
def test_the_benchmark_reports_each_phase(tmp_path):
    pytest.importorskip("pytest_benchmark")
    selection = ["benchmarks", "--size=tiny", "-k", "cpu-swiglu-tracefuse"]
    command = [sys.executable, "-m", "pytest", *selection, f"--benchmark-json={tmp_path}/out.json"]
    # pytest-benchmark switches itself off in what it takes for a worker of pytest-xdist.
    environment = {name: value for name, value in os.environ.items() if not name.startswith("PYTEST_XDIST")}
    result = subprocess.run(command, cwd=gpu.ROOT, env=environment, capture_output=True, text=True)
    assert result.returncode == 0, result.stdout + result.stderr
    step, *phases = json.loads((tmp_path / "out.json").read_text())["benchmarks"]
    assert step["extra_info"].keys() == {"first_seconds", "mismatch", "share_of_copy"}
    assert [entry["params"]["phase"] for entry in phases if entry["stats"]["min"] > 0] == [
        "forward",
        "backward",
    ]
