"""What is particular to the generated C++."""

import shlex
import subprocess

import pytest
import torch
import workloads

import tracefuse
from tracefuse.executors.build import toolchain
from tracefuse.executors.cpu import build, passes


@pytest.mark.slow
@pytest.mark.parametrize(
    "name", ["loss_phi3", "rope_backward", "setitem_backward", "layer_norm", "bias_gelu"]
)
def test_the_large_loops_are_vectorised_and_threaded(cpu, name):
    if toolchain.is_clang():
        pytest.skip("reads GCC's report")
    work = workloads.WORKLOADS[name]("meta", "cpu")
    kernels = [k for k in tracefuse.explain(work.fn, *work.args).kernels if k.bytes > 2**22]
    assert kernels
    for kernel in kernels:
        command = [
            *shlex.split(toolchain.compiler()),
            *build.flags(),
            "-fopt-info-vec",
            "-S",
            "-o-",
            "-xc++",
            "-",
        ]
        report = subprocess.run(
            command, input=kernel.source, text=True, capture_output=True, check=True
        ).stderr
        assert report.count("loop vectorized") >= kernel.body.count("omp simd") > 0, kernel.body
        assert "omp parallel" in kernel.body


def test_results_do_not_depend_on_the_thread_count(cpu):
    compiled = cpu.jit(lambda x: (x.sum(), x.sum(0), x.exp().sum(1)))
    x, before, results = torch.randn(3000, 700), torch.get_num_threads(), []
    try:
        for threads in (1, 2, 3):
            torch.set_num_threads(threads)
            results.append(torch.cat([part.flatten() for part in compiled(x)]))
    finally:
        torch.set_num_threads(before)
    assert all(torch.equal(result, results[0]) for result in results)


@pytest.mark.parametrize("shape", [(1, 4_000_000), (500_000, 8)])
def test_long_sums_are_as_accurate_as_eagers(cpu, shape):
    x, dim = torch.rand(shape) + 100, shape.index(max(shape))
    exact = x.double().sum(dim)
    error, eagers = (
        (total - exact).abs().max() / exact.max() for total in (cpu.jit(torch.sum)(x, dim), x.sum(dim))
    )
    assert error <= max(2 * eagers, 2**-22)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_every_half_rounds_as_in_eager(cpu, dtype):
    def fn(x, wide):
        return x * 1.7 + x, (x.float() * wide).to(dtype)

    x = torch.arange(2**16, dtype=torch.int32).to(torch.int16).view(dtype)
    wide = torch.full((2**16,), -1, dtype=torch.int32).view(torch.float32)  # a NaN with every bit set
    torch.testing.assert_close(cpu.jit(fn)(x, wide), fn(x, wide), rtol=0, atol=0, equal_nan=True)


def test_a_large_product_writes_into_our_buffer(cpu, monkeypatch):
    monkeypatch.setattr(passes, "ALWAYS_FRESH", 1024)
    x, w, b = (
        torch.randn(shape, dtype=torch.float64, requires_grad=True) for shape in ((32, 24), (16, 24), (16,))
    )
    compiled = cpu.check(lambda *args: torch.nn.functional.linear(*args).tanh(), x, w, b)
    assert "aten.addmm.out(" in str(tracefuse.last_traces(compiled)[-1])


def test_a_sum_that_was_compiled_for_short_columns_is_accurate_on_long_ones(cpu):
    compiled = cpu.jit(lambda x: x.mean(0), dynamic=True)
    compiled(torch.rand(8, 3))
    torch.testing.assert_close(compiled(torch.full((2_000_000, 3), 0.1)), torch.full((3,), 0.1))
    assert tracefuse.cache_misses(compiled) == 1


def test_disjoint_slices_of_a_value_compute_it_in_place(fusing):
    def halves(x, y, z):
        return [half.clone() for half in (x * y + z).chunk(2, 1)]

    compiled = fusing.check(halves, *(torch.randn(9, 64) for _ in range(3)))
    assert sum(kernel.bytes for kernel in tracefuse.explain(compiled).kernels) == 4 * 9 * 64 * 4


def test_a_gathered_table_that_every_batch_repeats_is_made_once(fusing):
    def fn(scores, table, index):
        return (scores + table[index]).softmax(-1)

    compiled = fusing.check(fn, torch.randn(16, 7, 7), torch.randn(13), torch.randint(13, (7, 7)))
    assert [kernel.name.split("_")[0] for kernel in tracefuse.explain(compiled).kernels] == [
        "pointwise",
        "row",
    ]


def test_unrelated_results_do_not_shorten_each_others_loops(cpu):
    def fn(x, y, row):
        return x.sum(0), y * row

    compiled = cpu.check(fn, torch.randn(8, 16384), torch.randn(16384, 8), torch.randn(8))
    assert len(tracefuse.explain(compiled).kernels) == 2
