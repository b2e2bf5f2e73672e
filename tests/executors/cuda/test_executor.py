"""Generated kernels through the real executor's launch lines, and its tuning and graph variants."""

import sys
import warnings
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

import tracefuse
from tests.support import stub_driver
from tests.support.harness import assert_same, run
from tracefuse.executors.cuda import launch, replay
from tracefuse.executors.cuda.executor import CudaExecutor
from tracefuse.executors.cuda.graphs import GraphedCudaExecutor
from tracefuse.executors.cuda.simulator.executor import SimulatedCudaExecutor
from tracefuse.executors.cuda.tuning import TunedCudaExecutor
from tracefuse.executors.fusion.executor import is_region

pytestmark = pytest.mark.skipif(SimulatedCudaExecutor().missing() is not None, reason="needs a C++ compiler")


class OnHost(CudaExecutor):
    """The real executor, taking CPU memory for that of the current GPU."""

    def runs_on(self, device):
        return True


def jit(fn, executor, **options):
    return tracefuse.jit(fn, executors=[executor], on_error="raise", fullgraph=True, **options)


def generated_kernels(driver):
    torch.cuda.current_device = lambda: 1

    def affine(x, y, scale):
        return x * scale + y

    compiled = jit(affine, OnHost(), dynamic=True)
    driver.streams[1] = 0x7F00_0000_2000
    for length, scale, device in ((3000, 0.5, 0), (5001, -2.25, 1), (77, 1e-3, 1), (1025, 3.5, 1)):
        x, y = torch.randn(length), torch.randn(length)
        with driver.device(device):
            result = compiled(x, y, scale)
        assert torch.equal(result, affine(x, y, scale))
        sent = driver.launches[-1]
        assert (sent.arch, sent.device, sent.stream) == ("sm_80", 1, driver.streams[1])
        assert (sent.grid, sent.block) == ((-(-length // 1024), 1, 1), (256, 1, 1))
        assert sent.args[:4] == (x.data_ptr(), y.data_ptr(), result.data_ptr(), length)
    assert sent.args[4:] == (3.5,) and len(driver.launches) == 4

    with ThreadPoolExecutor(1) as pool:
        assert torch.equal(pool.submit(compiled, y, x, 3.5).result(), affine(y, x, 3.5))

    view = torch.randn(1026)[1:]
    assert torch.equal(compiled(view, y, 3.5), affine(view, y, 3.5))
    assert view.data_ptr() % 16 and driver.launches[-1].args[0] % 16 == 0

    driver.launches.clear()
    assert compiled(torch.ones(0), torch.ones(0), 3.5).shape == (0,)
    assert driver.launches == []

    def softmax(x):
        return x.softmax(-1)

    rows = torch.randn(2, 20000, requires_grad=True)
    assert_same(run(jit(softmax, OnHost()), (rows,), "cpu"), run(softmax, (rows,), "cpu"))
    assert driver.launches[0].shared_bytes == 80000

    def chain(x, scale):
        for _ in range(3):
            x = (x * scale).softmax(0).softmax(1)
        return x

    compiled = jit(chain, OnHost(), dynamic=True)
    for rows, device in ((40, 1), (700, 0), (9, 0)):
        x = torch.randn(rows, 64)
        driver.launches.clear()
        with driver.device(device):
            assert_same(compiled(x, rows / 9), chain(x, rows / 9))
            assert driver.current_device == device
        (joined,) = [op for op in tracefuse.last_traces(compiled)[-1].ops if is_region(op)]
        sent = [(each.name, each.device, each.stream) for each in driver.launches]
        assert joined.symbol.name == "kernels"
        assert sent == [(kernel.name, 1, driver.streams[1]) for kernel in joined.symbol.kernels]


@pytest.mark.slow
def test_generated_kernels_reach_the_driver():
    stub_driver.run(generated_kernels)


def test_without_cupy_one_warning_names_the_install_command(monkeypatch):
    monkeypatch.setitem(sys.modules, "cupy", None)
    executor, x = OnHost(), torch.randn(5)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        results = [tracefuse.jit(fn, executors=[executor])(x) for fn in (lambda x: x + 1, lambda x: x * 2)]
    assert_same(results, [x + 1, x * 2])
    assert [launch.missing() in str(w.message) and "pip install" in str(w.message) for w in caught] == [True]


class Tuned(TunedCudaExecutor, SimulatedCudaExecutor):
    least_bytes = 0

    def __init__(self, best):
        self.best, self.timed = best, []

    def card(self, device):
        return f"likes {self.best}"

    def seconds(self, variant, run, device):
        run()
        self.timed.append(variant.name)
        return 1.0 if variant.threads == self.best else 2.0


def test_tuning_keeps_the_fastest_shape_on_disk_for_each_card(tmp_path, monkeypatch):
    monkeypatch.setenv("TRACEFUSE_CACHE_DIR", str(tmp_path))

    def fn(x, index):
        return x[index - 100].exp()  # a buffer of zeros is no valid index here

    x, index = torch.randn(9, 64), torch.randint(100, 109, (40,))
    for best, threads, is_known in ((128, 128, False), (128, 128, True), (None, 256, False)):
        executor = Tuned(best)
        compiled = jit(fn, executor)
        assert_same(compiled(x, index), fn(x, index))
        assert f"__launch_bounds__({threads})" in tracefuse.explain(compiled).kernels[0].body
        assert len(executor.timed) == len(set(executor.timed)) == (0 if is_known else 3)


class Graphed(GraphedCudaExecutor, SimulatedCudaExecutor):
    """Like a graph, a replay reads and writes the memory of its recording, and recording computes nothing."""

    current_stream, recordings, replays = 0, 0, 0
    is_recording = False

    def stream(self, device):
        return self.current_stream

    def _simulate(self, *launch):
        if not self.is_recording:
            super()._simulate(*launch)

    def record(self, run, device):
        self.recordings += 1
        self.is_recording = True
        results, self.is_recording = run(), False

        def again():
            self.replays += 1
            for result, value in zip(results, run()):
                result.copy_(value)

        return again, results


def layer(x, weight):
    y = (x @ weight).tanh()
    return y, y.t(), x[0]


def test_graph_results_stay_valid_while_inputs_change_and_move():
    executor, weight = Graphed(), torch.randn(8, 8)
    compiled, kept = jit(layer, executor), []
    for call in range(9):
        weight = weight.clone() if call >= 4 else weight.add_(0.1)
        x = torch.randn(4, 8)
        kept.append((compiled(x, weight), layer(x, weight), weight))
        assert (executor.recordings, executor.replays) == ((call > 0) + (call >= 4), call)
    for got, want, _ in kept:
        assert_same(got, want)
        assert got[0].data_ptr() == got[1].data_ptr()


def test_graphs_train_and_update_inputs():
    def step(x, weight, count):
        count.add_(1)
        return layer(x, weight)[0].square().sum()

    executor = Graphed()
    compiled = jit(step, executor)
    for _ in range(3):
        args = torch.randn(4, 8, requires_grad=True), torch.randn(8, 8, requires_grad=True), torch.randn(3)
        assert_same(run(compiled, args, "cpu"), run(step, args, "cpu"))
    assert executor.replays == 4


def test_what_a_graph_cannot_hold_runs_plainly():
    executor, x, weight = Graphed(), torch.randn(4, 8), torch.randn(8, 8)
    compiled = jit(layer, executor)
    for executor.current_stream in (0, None, 7, 7):
        assert_same(compiled(x, weight), layer(x, weight))
    noisy = jit(lambda x: x + torch.rand_like(x), executor)
    for _ in range(2):
        assert not torch.equal(noisy(x), noisy(x))
    assert executor.recordings == 0


def test_sizes_that_come_again_get_graphs_while_there_is_room(monkeypatch):
    monkeypatch.setattr(replay, "SIZED_BYTES", 2**26)
    executor, weight = Graphed(), torch.randn(8, 8)
    compiled = jit(layer, executor, dynamic=True)
    for rows in (3, 4, 5, 6) * 3:
        x = torch.randn(rows, 8)
        assert_same(compiled(x, weight), layer(x, weight))
    assert (executor.recordings, executor.replays) == (2, 4)


def append(cache, length, x):
    cache.index_add_(0, length, x * 2)
    length.add_(1)
    return (x @ cache.t()).softmax(-1)


def decode(compiled, tokens, caches):
    """`tokens` steps on a new cache, beside eager."""
    ours, eagers = ((torch.ones(64, 8), torch.zeros(1, dtype=torch.int64)) for _ in range(2))
    caches.append(ours)  # so that the next lies elsewhere
    xs = torch.randn(tokens, 1, 8)
    assert_same([compiled(*ours, x.clone()) for x in xs], [append(*eagers, x) for x in xs])
    assert_same(ours, eagers)
    assert ours[0]._version > 0


def test_a_graph_writes_into_a_cache_and_follows_it_to_a_new_one():
    executor, caches = Graphed(), []
    compiled, executor.traffic = jit(append, executor), []
    for _ in range(2):
        decode(compiled, 20, caches)
    assert executor.replays == 38 and executor.recordings <= 4
    assert max(seen.bytes_written for _, seen in executor.traffic) < caches[0][0].nbytes / 4


def test_caches_that_keep_moving_are_not_worth_a_recording_each():
    executor, caches = Graphed(), []
    compiled = jit(append, executor)
    for _ in range(8):
        decode(compiled, 2, caches)
    assert executor.recordings == 1
