"""Kernels run on torch's own OpenMP threads, whichever compiler builds them."""

import ctypes
import re
import shutil
import sys
from pathlib import Path

import pytest
import torch

import tracefuse
from tests.support.harness import assert_same
from tracefuse.executors.cpu import build, openmp

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")

THREADS = 3
RECORDING = """
extern "C" int gettid();
extern "C" void record(int threads, i64 rows, i64* thread_of, i64* order) {
#pragma omp parallel for collapse(2) num_threads(threads) if(rows > 1)
  for (i64 i = 0; i < rows; ++i)
    for (i64 j = 0; j < 2; ++j) thread_of[2 * i + j] += gettid();
  i64 next = 0;
#pragma omp parallel for num_threads(threads) ordered schedule(static, 1) if(rows > 1)
  for (i64 i = 0; i < rows; ++i) {
#pragma omp ordered
    order[next++] = i;
  }
}
"""


@pytest.fixture(params=["g++", "clang++"], autouse=True)
def _compiler(request, monkeypatch):
    if not shutil.which(request.param):
        pytest.skip(f"{request.param} is not installed")
    monkeypatch.setenv("CXX", request.param)
    before = torch.get_num_threads()
    torch.set_num_threads(THREADS)
    yield
    torch.set_num_threads(before)


def runtimes():
    return set(re.findall(r"/\S*/lib[gi]?omp[^/\s]*$", Path("/proc/self/maps").read_text(), re.MULTILINE))


def threads():
    return {int(task.name) for task in Path("/proc/self/task").iterdir()}


@pytest.mark.parametrize(("rows", "used"), [(1, 1), (2, THREADS), (50, THREADS)])
def test_loops_run_once_on_the_threads_that_torch_started(rows, used):
    torch.ones(2**20).sin()
    started = threads()
    thread_of, order = torch.zeros(2 * rows, dtype=torch.int64), torch.full((rows,), -1)
    pointers = [ctypes.c_void_p(x.data_ptr()) for x in (thread_of, order)]
    build.load([RECORDING])[0].record(THREADS, ctypes.c_int64(rows), *pointers)
    assert len(thread_of.unique()) == used and set(thread_of.tolist()) <= started
    assert order.tolist() == list(range(rows))
    assert runtimes() == {str(Path(openmp._runtime_of_torch()).resolve())}


def test_each_form_of_threaded_loop_matches_eager(cpu):
    def fn(x, index, *rows):
        centred = x - x.mean(1, keepdim=True)
        return x[index] * sum(rows), centred, centred.sum(0)

    compiled = cpu.jit(fn, dynamic=True)
    for length in (3000, 5):  # the second stays on one thread
        args = torch.randn(length, 768), torch.randint(length, (length,)), *torch.randn(20, 768).clone()
        assert_same(compiled(*args), fn(*args))
    args = torch.randn(3000, 768), torch.arange(3000), *args[2:]
    static = cpu.jit(fn, dynamic=False)
    assert_same(static(*args), fn(*args))
    text = "".join(kernel.body for f in (compiled, static) for kernel in tracefuse.explain(f).kernels)
    for clause in (r" if\(", r"reduction\(\|:fault\)", "ordered"):
        assert re.search(f"omp parallel for .*{clause}", text)
    args[1][-1] = 3000  # seen by the last thread alone
    with pytest.raises(IndexError):
        static(*args)
