"""When the machine fails, a call gives eager's result or a clear error, and no input is half changed."""

import contextlib
import errno
import gc
import multiprocessing
import os
import re
import signal
import subprocess
import sys
import threading
import time
import tracemalloc
import warnings
import weakref
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import torch

import tracefuse
from tests.support.harness import assert_same, run
from tracefuse.executors.build import cache, toolchain
from tracefuse.executors.cpu.executor import CpuExecutor
from tracefuse.tracer.errors import CompileError, TracefuseWarning

pytestmark = pytest.mark.filterwarnings("ignore:.*fork.*:DeprecationWarning")


def step(x, total):
    total += 1
    y = (x * torch.tensor([1.0, 2.0, 3.0]) + total).softmax(-1)
    total *= 2
    return y


def arguments(trains=True):
    return torch.linspace(-1, 1, 12).reshape(4, 3).requires_grad_(trains), torch.ones(3)


def assert_forward_like_eager(cpu):
    """For tests that fork: once torch has started its autograd threads, it refuses a backward in a child."""
    assert_like_eager(cpu.jit(step), trains=False)


def assert_like_eager(compiled, fused=True, trains=True):
    assert_same(run(compiled, arguments(trains), "cpu"), run(step, arguments(trains), "cpu"))
    assert bool(tracefuse.explain(compiled).kernels) == fused


@pytest.fixture
def folder(cpu, tmp_path, monkeypatch):
    """An empty cache, in a process that has loaded no kernel."""
    monkeypatch.setenv("TRACEFUSE_CACHE_DIR", str(tmp_path / "cache"))
    monkeypatch.setattr(toolchain, "_loaded", {})
    return tmp_path / "cache"


@contextlib.contextmanager
def one_warning(pattern):
    messages = []
    with pytest.warns(TracefuseWarning, match=pattern) as caught:
        yield messages
    messages += [str(warning.message) for warning in caught if warning.category is TracefuseWarning]
    assert len(messages) == 1


def use_compiler(script, path, monkeypatch):
    path.write_text(f"#!/bin/sh\n{script}\n")
    path.chmod(0o755)
    monkeypatch.setenv("CXX", str(path))


def in_children(count, work):
    """The exit codes of forked processes that run `work`; None for one that hangs."""

    def child_main():
        torch.set_num_threads(1)  # OpenMP's threads do not survive a fork, in eager either
        work()

    children = [multiprocessing.get_context("fork").Process(target=child_main) for _ in range(count)]
    for child in children:
        child.start()
    deadline = time.monotonic() + 120
    for child in children:
        child.join(max(0, deadline - time.monotonic()))
    codes = [child.exitcode for child in children]
    for child in children:
        child.kill()
    return codes


# The compiler


def test_missing_compiler_warns_once_and_torch_runs(folder, monkeypatch):
    monkeypatch.setenv("CXX", "no-such-compiler")
    unwarned = CpuExecutor()
    with one_warning(r"no C\+\+ compiler"):
        for _ in range(2):
            assert_like_eager(tracefuse.jit(step, executors=[unwarned]), fused=False)


@pytest.mark.parametrize(
    ("script", "pattern"),
    [
        ("echo broken toolchain; exit 1", "broken toolchain"),
        ("kill -9 $$", "failed with status -9"),
        ("exit 0", "wrote no library"),
        ('for last; do :; done; echo junk > "$last"', "cannot load"),
    ],
)
def test_failing_compiler_warns_once_and_torch_runs(folder, tmp_path, monkeypatch, script, pattern):
    use_compiler(script, tmp_path / "c++", monkeypatch)
    compiled = tracefuse.jit(step)
    with one_warning(pattern):
        for _ in range(2):
            assert_like_eager(compiled, fused=False)
    x, total = arguments()
    with pytest.raises(CompileError, match=pattern):
        tracefuse.jit(step, on_error="raise")(x, total)
    assert total.tolist() == [1, 1, 1]


@pytest.mark.slow
def test_repro_script_fails_the_same_way_and_runs_once_the_fault_is_gone(folder, tmp_path, monkeypatch):
    working = {**os.environ}
    use_compiler("echo broken toolchain; exit 1", tmp_path / "c++", monkeypatch)
    with one_warning("To reproduce") as messages:
        tracefuse.jit(step)(*arguments())
    command = [sys.executable, re.search(r"python (\S+\.py)", messages[0])[1]]
    assert "broken toolchain" in subprocess.run(command, capture_output=True, text=True).stderr
    subprocess.run(command, env=working, check=True)


def test_ctrl_c_during_a_compile(folder, tmp_path, monkeypatch):
    once = tmp_path / "interrupted"
    script = (
        f"mkdir '{once}' && kill -INT {os.getpid()} && exec sleep 100\nexec {toolchain.compiler()} \"$@\""
    )
    use_compiler(script, tmp_path / Path(toolchain.compiler().split()[-1]).name, monkeypatch)
    compiled, (x, total) = tracefuse.jit(step, on_error="raise"), arguments()
    handler = signal.signal(signal.SIGINT, signal.default_int_handler)
    try:
        with pytest.raises(KeyboardInterrupt):
            compiled(x, total)
    finally:
        signal.signal(signal.SIGINT, handler)
    assert total.tolist() == [1, 1, 1]
    assert_like_eager(compiled)


def test_ctrl_c_during_a_recording(cpu):
    interrupts, log = [KeyboardInterrupt], []

    def fn(x):
        x += 1
        log.append(1)
        if interrupts:
            raise interrupts[0]
        return x * 2

    compiled, x = cpu.jit(fn), torch.zeros(3)
    with pytest.raises(KeyboardInterrupt):
        compiled(x)
    assert not x.any() and not log and type(torch.ones(1)) is torch.Tensor
    interrupts.clear()
    assert compiled(x).tolist() == [2, 2, 2] and log == [1]


# The cache


@pytest.mark.parametrize(
    "damage", [lambda data: b"", lambda data: data[: len(data) // 2], lambda data: data[::-1]]
)
def test_corrupt_cache(cpu, folder, damage):
    assert in_children(1, lambda: assert_forward_like_eager(cpu)) == [0]
    for path in filter(Path.is_file, folder.rglob("*")):
        path.write_bytes(damage(path.read_bytes()))
    assert_forward_like_eager(cpu)


@pytest.mark.parametrize("code", [errno.EROFS, errno.ENOSPC])
def test_read_only_or_full_cache(cpu, folder, monkeypatch, code):
    write = Path.write_bytes

    def refuse(path, data):
        if folder in path.parents:
            raise OSError(code, os.strerror(code))
        return write(path, data)

    monkeypatch.setattr(Path, "write_bytes", refuse)  # permissions would not stop root
    with one_warning("cannot write to the kernel cache"):
        assert_like_eager(cpu.jit(step))


def test_no_room_anywhere(folder, monkeypatch):
    def refuse(*args, **kwargs):
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    monkeypatch.setattr(Path, "write_bytes", refuse)
    monkeypatch.setattr(Path, "write_text", refuse)
    with pytest.warns(TracefuseWarning, match="No space left"):
        assert_like_eager(tracefuse.jit(step), fused=False)


@pytest.mark.slow
def test_eight_processes_on_one_cache(cpu, folder, monkeypatch):
    barrier = multiprocessing.get_context("fork").Barrier(8)

    def work():
        warnings.simplefilter("error", TracefuseWarning)
        barrier.wait()
        assert_forward_like_eager(cpu)

    assert in_children(8, work) == [0] * 8
    assert all(cache.lookup(entry.name) for entry in (folder / "names").iterdir())
    monkeypatch.setattr(toolchain, "_start", None)
    assert_forward_like_eager(cpu)


# Threads and forks


def test_threads_share_one_compiled_function(executor):
    def fn(x, total):
        total += x.detach().sum(0)
        return (x * total).softmax(-1)

    compiled, barrier = executor.jit(fn, dynamic=False), threading.Barrier(6)

    def work(number):
        barrier.wait()
        for call in range(20):
            args = (
                (
                    torch.arange(3.0 + 3 * (number % 2 + 1)).reshape(-1, 3) / (call + number + 1)
                ).requires_grad_(),
                torch.ones(3),
            )
            assert_same(run(compiled, args, executor.device), run(fn, args, executor.device))

    with ThreadPoolExecutor(6) as pool:
        list(pool.map(work, range(6)))
    assert tracefuse.cache_misses(compiled) == 2


def test_fork_after_threads_have_run(cpu):
    """OpenMP's threads do not survive a fork, so a child sets the thread count to 1, as in eager."""

    def fn(x):
        return (x.sin() * 2).sum(1)

    def work():
        torch.set_num_threads(1)
        torch.testing.assert_close(compiled(x), want)
        torch.testing.assert_close(cpu.jit(lambda x: fn(x) + 1)(x), want + 1)

    compiled, x, threads = cpu.jit(fn), torch.rand(512, 512), torch.get_num_threads()
    torch.set_num_threads(2)
    try:
        want = compiled(x)
        assert "omp parallel" in tracefuse.explain(compiled).kernels[0].body
        assert in_children(1, work) == [0]
    finally:
        torch.set_num_threads(threads)


def test_fork_while_another_thread_compiles(cpu):
    inside, done = threading.Event(), threading.Event()

    def wait(trace):
        inside.set()
        done.wait(2)
        return trace

    with ThreadPoolExecutor(1) as pool:
        result = pool.submit(cpu.jit(lambda x: x + 1, transforms=[wait]), torch.zeros(2))
        inside.wait()
        codes = in_children(1, lambda: assert_forward_like_eager(cpu))
        done.set()
    assert codes == [0] and result.result().tolist() == [1, 1]


# Leaks


@pytest.mark.slow
def test_no_leak_over_1000_steps(executor):
    model = torch.nn.Sequential(
        torch.nn.Linear(4, 4), torch.nn.BatchNorm1d(4), torch.nn.Dropout(), torch.nn.Tanh()
    )
    compiled = executor.jit(model.to(executor.device))

    def train(steps):
        for number in range(steps):
            x = torch.randn(3, 4, device=executor.device)
            y = compiled(x)
            if number % 4:  # a graph that is dropped must be freed too
                y.sum().backward()
        return weakref.ref(x), weakref.ref(y)

    train(20)
    gc.collect()
    gc.disable()  # tensors must go at once, not when the collector next runs
    tracemalloc.start()
    try:
        held = []
        for _ in range(4):
            assert [ref() for ref in train(250)] == [None, None]
            gc.collect()
            getattr(sys, "_clear_internal_caches", sys._clear_type_cache)()
            held.append(tracemalloc.get_traced_memory()[0])
        assert held[-1] - held[0] < 6000, held  # one pointer for each step would be this much
    finally:
        tracemalloc.stop()
        gc.enable()
    assert tracefuse.cache_misses(compiled) == 1


def test_a_dropped_function_frees_its_model(cpu):
    model = torch.nn.Linear(4, 4)
    cpu.jit(model)(torch.ones(2, 4)).relu().sum().backward()
    weight, model = weakref.ref(model.weight), None
    gc.collect()
    assert weight() is None


@pytest.mark.parametrize("broken", ["function_mode.Recorder.checkpoint_number", "capture._Ending._result"])
def test_a_fault_of_the_recorder_is_reported(monkeypatch, broken):
    def f(x):
        return x + 1

    monkeypatch.setattr(f"tracefuse.tracer.record.{broken}", lambda *args: {}["missing"])
    with pytest.raises(tracefuse.CompileError, match=r"failed to record .*KeyError"):
        tracefuse.jit(f, on_error="raise")(torch.ones(2))
    with pytest.warns(tracefuse.TracefuseWarning) as caught:
        assert torch.equal(tracefuse.jit(f)(torch.ones(2)), torch.full((2,), 2.0))
    assert any("failed to record" in str(warning.message) for warning in caught)
