"""The activity analysis, at the places where it could be read in more than one way."""

import pytest
import torch
import torch.nn.functional as F

import tracefuse
from tests.support.harness import assert_same
from tracefuse.tracer.analysis import ancestors, descendants
from tracefuse.tracer.trace import flatten
from tracefuse.transforms.passes import chunked_loss


class OnlyFirst(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, y):
        return x * y

    @staticmethod
    def backward(ctx, g):
        return g, None


def recorded(cpu, fn):
    """The recorded trace of `fn(x, y)`, then its two inputs and its result."""
    compiled = cpu.jit(fn)
    compiled(torch.ones(3, requires_grad=True), torch.ones(3, requires_grad=True))
    trace = tracefuse.last_traces(compiled)[0]
    return trace, *trace.inputs, trace.outputs[0]


@pytest.mark.parametrize(
    "unrelated",
    [torch.rand_like, torch.ones_like, lambda y: y.new_ones(3), torch.detach, lambda y: (y > 0).float()],
)
def test_no_gradient_passes_through_a_type_a_detach_or_a_comparison(cpu, unrelated):
    trace, x, y, result = recorded(cpu, lambda x, y: x * unrelated(y))
    assert result in descendants(trace.ops, [x])
    assert result not in descendants(trace.ops, [y])
    assert {x, y} & ancestors(trace.ops, [result], through_none=True) == {x}


def test_a_write_under_no_grad_keeps_the_old_history(cpu):
    def fn(x, y):
        h = x * 2
        with torch.no_grad():
            h.add_(y)
        return h + 1

    trace, x, y, result = recorded(cpu, fn)
    assert result not in descendants(trace.ops, [y])
    assert {x, y} & ancestors(trace.ops, [result]) == {x}


def test_autograd_visits_an_argument_whose_custom_gradient_is_none(cpu):
    trace, x, y, result = recorded(cpu, lambda x, y: OnlyFirst.apply(x, y))
    assert result in descendants(trace.ops, [y])
    assert {x, y} & ancestors(trace.ops, [result]) == {x}
    assert {x, y} <= ancestors(trace.ops, [result], through_none=True)


def test_backward_leaves_the_graph_of_a_template_tensor_alone(cpu):
    w, x = torch.ones(3, requires_grad=True), torch.ones(3, requires_grad=True)
    template = w.exp()
    cpu.jit(lambda x, y: x * torch.rand_like(y))(x, template).sum().backward()
    template.sum().backward()
    assert_same(w.grad, template.detach())


def test_the_chunked_loss_makes_no_gradient_for_a_template_tensor(cpu, monkeypatch):
    monkeypatch.setattr(chunked_loss, "SMALLEST_LOGITS", 1)

    def products(make):
        compiled = cpu.jit(lambda h, w, labels: F.cross_entropy(F.linear(h, make(w)), labels))
        h, w = torch.randn(64, 8, requires_grad=True), torch.randn(16, 8, requires_grad=True)
        compiled(h, w, torch.zeros(64, dtype=torch.int64))
        (trace,) = (t for t in tracefuse.last_traces(compiled) if t.stage == "chunk the loss")
        return sum("mm" in op.symbol.name for op in flatten(trace.ops))

    assert products(torch.ones_like) == products(torch.detach) < products(torch.clone)
