"""The programs that broke other compilers, common layers and whole models, under every executor."""

import pytest
import torch
import workloads
from torch.utils._pytree import tree_leaves

import tracefuse
from tests.support.harness import TOLERANCE, computed_by_torch
from tracefuse.executors.fusion.executor import is_region

LOSSES = [name for name in workloads.REPORTED if name.startswith("loss_")]


def build(name, device, size="tiny"):
    if name in workloads.MODELS:
        pytest.importorskip("transformers")
    torch.manual_seed(0)
    return workloads.WORKLOADS[name](device, size)


def kernels(report, phase):
    return [kernel for kernel in report.kernels if kernel.phase == phase]


def planned(name, target):
    """The report at full size. Nothing is allocated or run."""
    work = build(name, "meta", "full")
    return tracefuse.explain(work.fn, *work.args, target=target)


@pytest.mark.parametrize("name", [name for name in workloads.WORKLOADS if name not in LOSSES[1:]])
@pytest.mark.slow
def test_matches_eager_as_one_fused_graph(executor, name):
    eager, work = build(name, executor.device), build(name, executor.device)
    compiled = executor.jit(work.fn)
    wants, gots = tree_leaves(eager.stepper(eager.fn)()), tree_leaves(work.stepper(compiled)())
    for got, want in zip(gots, wants, strict=True):
        assert (got.dtype, got.shape) == (want.dtype, want.shape)
        tolerance = TOLERANCE[work.precision or want.dtype]
        assert (got.float() - want.float()).norm() <= tolerance * want.float().norm() + 1e-7
    report = tracefuse.explain(compiled)
    assert report.graphs == 1 and bool(report.kernels) == executor.fuses
    if executor.fuses:
        assert computed_by_torch(compiled) == []


@pytest.mark.parametrize("target", [None, "sm_90"])
@pytest.mark.parametrize(
    ("name", "forward", "backward"),
    [
        *((name, 3, 2) for name in LOSSES),
        ("rope_backward", 1, 0),
        ("layer_norm_backward", 5, 0),
        ("layer_norm_backward_large", 5, 0),
    ],
)
def test_kernel_counts_at_full_size(name, forward, backward, target):
    report = planned(name, target)
    assert 1 <= len(kernels(report, "forward")) <= forward and len(kernels(report, "backward")) <= backward
    assert report.fallbacks == []


def test_the_loss_never_stores_float32_logits(fusing):
    work = build("loss_phi3", fusing.device)
    # Large enough that backward keeps the logits themselves.
    logits = torch.randn(
        1, 600, work.args[0].shape[-1], dtype=torch.bfloat16, device=fusing.device, requires_grad=True
    )
    compiled = fusing.jit(work.fn)
    compiled(logits, torch.randint(100, (1, 600), device=fusing.device))
    forward, backward = tracefuse.last_traces(compiled)[-1], tracefuse.last_backward_traces(compiled)[-1]
    ops = [op for op in (*forward.ops, *backward.ops) if is_region(op)]
    written = [buffer for op in ops for k in op.symbol.kernels for buffer in k.kernel.writes]
    assert [buffer.dtype for buffer in written if buffer.numel >= logits.numel()] == [torch.bfloat16]


def test_rope_outputs_alias_in_pairs(executor):
    work = build("rope_backward", executor.device)
    gots, wants = executor.jit(work.fn)(*work.args), work.fn(*work.args)
    assert [x.stride() for x in gots] == [x.stride() for x in wants]
    addresses = [x.data_ptr() for x in gots]
    assert addresses[:3] == addresses[3:] and len(set(addresses)) == 3


def test_index_reduce_returns_its_mutated_input(executor):
    work, eager = (build("index_reduce_on_view", executor.device) for _ in range(2))
    assert executor.jit(work.fn)(*work.args) is work.args[0]
    eager.fn(*eager.args)
    torch.testing.assert_close(work.args[0]._base, eager.args[0]._base)
