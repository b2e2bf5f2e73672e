"""What CUDA kernels move: close to the least possible at full size, and what their reports say."""

import contextlib

import bound
import instructions
import pytest
import torch
import torch.nn.functional as F
import traffic
import workloads
from torch._subclasses.fake_tensor import FakeTensorMode

import tracefuse
from tracefuse.executors.cuda import nvrtc
from tracefuse.executors.cuda.simulator.executor import SimulatedCudaExecutor

pytestmark = pytest.mark.skipif(SimulatedCudaExecutor().missing() is not None, reason="needs a C++ compiler")
needs_nvrtc = pytest.mark.skipif(not nvrtc.available(), reason="needs NVRTC")


@pytest.mark.slow
@needs_nvrtc
@pytest.mark.parametrize("name", traffic.BACKWARD_ARRAYS)
def test_kernels_at_full_size(name):
    figures = traffic.figures(name)
    # At 6 MB, the small layer norm backward's partial sums weigh more.
    slack = 1.15 if name == "layer_norm_backward" else 1.1
    for phase, least in figures.least.items():
        assert least <= figures.moved[phase] <= slack * least, phase
    assert figures.spilled == 0 and figures.wide and figures.sector_use >= 0.9


@pytest.mark.slow
@needs_nvrtc
@pytest.mark.skipif(instructions.disassembler() is None, reason="needs nvdisasm")
@pytest.mark.parametrize("name", [name for name in bound.PROGRAMS if name != "group_norm"])
def test_neither_bytes_nor_instructions_rule_out_most_of_a_copys_speed(name):
    assert bound.bound(*bound.PROGRAMS[name]).share >= 0.8


@needs_nvrtc
@pytest.mark.skipif(instructions.disassembler() is None, reason="needs nvdisasm")
def test_the_bound_counts_the_turns_of_a_loop():
    (kernel,) = tracefuse.explain(lambda x: x.exp().sum(-1), bound.data(1024, 65536), target="sm_90").kernels
    one_for_each = 1024 * 65536 / (16 * bound.MULTIPROCESSORS * bound.CLOCK)
    assert bound.seconds(kernel)["special functions"] == pytest.approx(one_for_each, rel=0.01)


@needs_nvrtc
@pytest.mark.parametrize("name", ["distillation", "group_norm"])
def test_two_blocks_that_hold_rows_fit_on_a_multiprocessor(name):
    executor, (fn, args) = traffic._Keeping(), bound.PROGRAMS[name]
    tracefuse.explain(tracefuse.jit(fn, executors=[executor], on_error="raise"), *args)
    holding = [kernel for kernel in executor.kernels if "shared" in kernel.features]
    assert len(holding) == 2
    for kernel in holding:
        cubin = nvrtc.compile(nvrtc.PRELUDE + kernel.body, "sm_90")
        assert 2 * (kernel.shared_bytes + cubin.shared_bytes + 1024) <= 228 * 1024
        assert kernel.threads <= 256 and cubin.spill_bytes == 0


def test_rope_backward_is_one_kernel():
    assert len(traffic.planned("rope_backward")[1]) == 1


@pytest.mark.parametrize("name", ["layer_norm_backward", "layer_norm_backward_large"])
def test_layer_norm_backward_reads_each_large_input_once_in_three_kernels(name):
    work, kernels, _ = traffic.planned(name)
    assert len(kernels) <= 3
    large = [x for k in kernels for x in k.kernel.reads if x.type.nbytes >= work.args[-1].nbytes]
    assert len(large) == len(set(large)) == 5
    for kernel in kernels:
        assert kernel.bytes <= sum(x.type.nbytes for x in (*kernel.kernel.reads, *kernel.kernel.writes))


@pytest.mark.slow
@needs_nvrtc
@pytest.mark.parametrize("name", ["setitem_backward", "index_reduce_on_view", "attention_autocast", "llama"])
def test_other_workloads_compile_at_full_size(name):
    if name in workloads.MODELS:
        pytest.importorskip("transformers")
    with torch.device("meta"):
        work = workloads.WORKLOADS[name]("meta", "full")
    sources = [kernel.source for kernel in tracefuse.explain(work.fn, *work.args, target="sm_90").kernels]
    assert sources
    for arch in traffic.ARCHITECTURES:
        for source, cubin in zip(sources, nvrtc.compile_all(sources, arch)):
            # CUDA's sine and cosine keep a small array for huge arguments.
            assert cubin.spill_bytes == 0
            assert cubin.stack_bytes == 0 or "tf::sin(" in source or "tf::cos(" in source


def counted(run):
    executor = SimulatedCudaExecutor()
    executor.traffic = []
    run(lambda fn: tracefuse.jit(fn, executors=[executor], on_error="raise"))
    assert executor.traffic
    return executor.traffic


@pytest.mark.parametrize("name", list(traffic.BACKWARD_ARRAYS)[2:])
def test_reported_bytes_are_those_that_the_simulator_sees(name):
    work = workloads.WORKLOADS[name]("cpu", "tiny")
    for kernel, seen in counted(lambda jit: work.stepper(jit(work.fn))()):
        # Which elements a mask or a gather leaves out is not known in advance.
        estimated = any(node.op == "load" and node.operands for node in kernel.kernel.nodes)
        distinct = seen.distinct_read + seen.distinct_written
        assert distinct <= kernel.bytes <= distinct * (1.25 if estimated else 1), kernel.name


@pytest.mark.parametrize(
    ("fn", "shape", "passes"),
    [
        (lambda x: x.softmax(-1), (2, 2048), 2),  # in registers
        (lambda x: x.softmax(-1), (2, 20000), 2),  # in shared memory
        (lambda x: x.logsumexp(-1), (2, 20000), 1),  # online
        # Of these rows the chip holds 5632 vectors of four elements.
        (lambda x: sum(x).softmax(-1), (3, 2, 32000), 4 / 3 + 1 - 5632 / 8000),  # online, then read again
        (lambda x: F.layer_norm(sum(x), (32000,)), (3, 2, 32000), 4 / 3 + 2 * (1 - 5632 / 8000)),
    ],
)
def test_a_second_pass_over_memory_counts_again(fn, shape, passes):
    x = torch.randn(shape)
    ((kernel, seen),) = counted(lambda jit: jit(fn)(x))
    assert kernel.bytes == seen.bytes_read + seen.bytes_written == pytest.approx(passes * x.nbytes, abs=16)


@pytest.mark.parametrize(
    ("fn", "shape", "dtype"),
    [
        (lambda x: x.t().contiguous(), (128, 192), torch.bfloat16),
        (lambda x: x.sum(0), (256, 64), torch.float32),
        (lambda x: x.softmax(-1), (6, 5027), torch.bfloat16),
        (lambda x: x.softmax(-1), (256, 32), torch.bfloat16),
        (lambda x: x.cumsum(-1), (8, 2048), torch.float32),
        (lambda x: x.float(), (64, 256), torch.bfloat16),
        (lambda x: x.flip(-1), (64, 256), torch.bfloat16),
        (lambda x: (x * x.t()).sum(1), (256, 256), torch.float32),
        (lambda x: (x * x.t()).sum(1), (256, 256), torch.bfloat16),
        (lambda x: (x * x.t()).sum(0), (256, 256), torch.float32),
    ],
)
def test_schedules_use_the_sectors_that_they_fetch(fn, shape, dtype):
    for kernel, seen in counted(lambda jit: jit(fn)(torch.randn(shape).to(dtype))):
        assert seen.sector_bytes_used >= 0.9 * 32 * seen.sectors, kernel.name


def test_interleaved_pairs_are_loaded_in_whole_vectors():
    x = torch.randn(64, 256).bfloat16()
    ((_, seen),) = counted(lambda jit: jit(lambda x: x[:, ::2] * x[:, 1::2])(x))
    assert seen.bytes_read == x.nbytes and seen.sector_bytes_used >= 0.5 * 32 * seen.sectors


def planned(fn, *shapes):
    args = [torch.empty(shape, device="meta", requires_grad=True) for shape in shapes]
    executor = traffic._Keeping()
    tracefuse.explain(tracefuse.jit(fn, executors=[executor], on_error="raise"), *args)
    return executor.kernels


def test_the_backward_of_a_norm_over_heads_fills_the_machine():
    kernels = planned(lambda x, weight: F.rms_norm(x, (64,), weight), (8, 2048, 32, 64), (64,))
    (kernel,) = (k for k in kernels if k.kernel.family == "row_column")
    assert kernel.blocks * kernel.threads >= 132 * 2048


def test_a_scan_of_few_columns_is_spread_over_blocks():
    assert all(kernel.blocks >= 16 for kernel in planned(lambda x: x.cumsum(1), (8, 2048, 256)))


@pytest.mark.parametrize("device", ["cpu", "meta", "cuda"])
def test_explain_takes_real_meta_and_fake_arguments(device):
    with FakeTensorMode() if device == "cuda" else contextlib.nullcontext():
        work = workloads.WORKLOADS["rms_norm"](device, "tiny")
    report = tracefuse.explain(work.fn, *work.args, target="sm_80")
    assert {(k.executor, k.phase) for k in report.kernels} == {("cuda", "forward"), ("cuda", "backward")}
    assert not report.fallbacks
