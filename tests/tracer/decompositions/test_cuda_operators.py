"""What only CUDA tensors meet while they are recorded. The meta device stands in for the GPU."""

import pytest
import torch

import tracefuse
from tracefuse.tracer.trace import flatten

aten = torch.ops.aten


def meta(*shape):
    return torch.empty(shape, device="meta", requires_grad=True)


@pytest.mark.parametrize("kernel", ["efficient", "cudnn"])
@pytest.mark.parametrize("dropout", [0.0, 0.1])
def test_cuda_attention_trains(kernel, dropout):
    attend = getattr(aten, f"_scaled_dot_product_{kernel}_attention")
    compiled = tracefuse.jit(lambda q: attend(q, q, q, None, True, dropout)[0], on_error="raise")
    query = meta(2, 2, 32, 8)
    compiled(query).sum().backward()
    assert query.grad.shape == query.shape
    assert f"{kernel}_attention_backward" in str(tracefuse.last_backward_traces(compiled)[-1])


def test_constants_made_on_the_cpu_do_not_break_fusion():
    def fn(x):
        hidden = torch.ones(8, 8).tril().to(x.device) == 0
        return (x / torch.tensor(8.0).sqrt()).masked_fill(hidden, torch.tensor(-1e4))

    compiled = tracefuse.jit(fn, on_error="raise")
    compiled(meta(8, 8))
    (decomposed,) = (trace for trace in tracefuse.last_traces(compiled) if trace.stage == "decompose")
    assert all(op.symbol.name.startswith("prims.") for op in flatten(decomposed.ops))


def test_log_sigmoid_backward_fuses_without_its_buffer():
    x, g = torch.randn(2, 9)
    compiled = tracefuse.jit(lambda *args: aten.log_sigmoid_backward(*args), on_error="raise")
    torch.testing.assert_close(compiled(g, x, torch.empty(0)), g * (-x).sigmoid())
