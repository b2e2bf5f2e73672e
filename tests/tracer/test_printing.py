"""Printed traces run as they stand, and no text of the user's becomes code or clashes with ours."""

import collections
import types

import pytest
import torch
import torch.nn.functional as F

import tracefuse
from tests.support.harness import assert_same, like
from tracefuse.tracer.torch_calls import aten, operator
from tracefuse.tracer.trace import Builder, TensorType, Trace, Value

CLASHING = [
    "torch",
    "aten",
    "prims",
    "s0",
    "t0",
    "t",
    "f0",
    "inputs",
    "bound",
    "float",
    "slice",
    "in0",
    "args",
    "größe",
]
NOT_NAMES = ["class", "None", "", "0", "a b", "a'b", 'a"b', "a\\", "{x}", "#", "\0", "\ud800", "__builtins__"]
CODE = ["\nraise SystemExit\n", "\rraise SystemExit", "'] or 1 / 0 or ['", '"""; 1 / 0; """', "*/ } error /*"]


def defined(trace, **options):
    namespace = {}
    exec(trace.python(**options), namespace)
    return [item for item in namespace.values() if getattr(item, "__globals__", None) is namespace][-1]


def assert_stages_agree(traces, inputs, scalars=(), want=None):
    """Each stage gives the same results, and perhaps saved values after them."""
    ran = 0
    for trace in traces:
        given = [
            *(like(x, x.device) for x in inputs),
            *(torch.ones_like(want[0]) for _ in trace.inputs[len(inputs) :]),
        ]
        with torch.no_grad():
            got = defined(trace, depth=3)(*([given] if trace.boxed else given), *scalars)
        want = want or got
        assert_same(got[: len(want)], want)
        ran += 1
    assert ran > 2
    return got


def mixed(x, index):
    y = F.layer_norm(x, x.shape[-1:]) * torch.tensor([1.0, 2.0, 3.0, 4.0], device=x.device)
    y[1:, ::2] += x[index][:2, :2].clamp(min=float("-inf"))
    y.diagonal().mul_(-0.5)
    return F.gelu(y @ y.T).masked_fill(index > 1, float("-inf")).softmax(-1) * x[:, :3]


@pytest.mark.parametrize("trains", [False, True])
def test_every_stage_runs_and_gives_eagers_result(executor, trains):
    x = torch.randn(3, 4, device=executor.device, requires_grad=trains)
    index = torch.tensor([2, 0, 1], device=executor.device)
    compiled, want = executor.jit(mixed), mixed(x, index)
    compiled(x, index)
    _, *saved = assert_stages_agree(tracefuse.last_traces(compiled), [x, index], want=(want.detach(),))
    if trains:
        gradients = torch.autograd.grad(want.sum(), x)
        backward = tracefuse.last_backward_traces(compiled)
        assert_stages_agree(backward, [*saved, torch.ones_like(want)], want=gradients)


def test_every_stage_runs_at_other_sizes(executor):
    def fn(x):
        return (x[1:] * x.shape[0]).flatten().softmax(0)

    compiled, x = executor.jit(fn, dynamic=True), torch.randn(7, 5, device=executor.device)
    compiled(x[:4, :3].clone())
    traces = tracefuse.last_traces(compiled)
    sizes = [{4: 7, 3: 5}[scalar.hint] for scalar in traces[0].scalars]
    assert_stages_agree(traces, [x], sizes, (fn(x),))


def test_a_standalone_trace_binds_no_object(cpu):
    def fn(x, mean, variance):
        return F.batch_norm(x * torch.tensor([1.0, 2.0]), mean, variance, training=True)

    compiled, x = cpu.jit(fn), torch.randn(3, 2)
    want = compiled(x, torch.zeros(2), torch.ones(2))
    trace = tracefuse.last_traces(compiled)[0]
    assert "bound" in str(trace) and "bound" not in trace.python(standalone=True)
    assert_same(defined(trace, standalone=True)(x, torch.zeros(2), torch.ones(2))[-1], want)


def test_an_argument_that_is_named_by_a_keyword():
    x = Value(TensorType((3,), torch.float32, torch.device("cpu"), (1,)))
    with Builder() as builder:
        y = builder.add(operator(aten.uniform.default), (x,), {"from": 2.0, "to": 2.0}, Value(x.type))
    assert Trace("f", (x,), tuple(builder.ops), (y,)).python_callable()(torch.zeros(3))[0].tolist() == [2] * 3


def assert_compiles(cpu, fn, *args, **kwargs):
    compiled = cpu.jit(fn, dynamic=True)
    for _ in range(2):
        assert_same(compiled(*args, **kwargs), fn(*args, **kwargs))
    assert tracefuse.cache_hits(compiled) == 1 and tracefuse.explain(compiled).kernels
    for trace in (*tracefuse.last_traces(compiled), *tracefuse.last_prologue_traces(compiled)):
        exec(str(trace), {})


@pytest.mark.parametrize("name", CLASHING)
def test_function_argument_and_global_names(cpu, name):
    namespace = {f"{name}_": torch.ones(3)}
    exec(
        f"def {name}({name}, {name}_0):\n    return {name}[1:].exp() * {name}_0.shape[0] + {name}_", namespace
    )
    assert_compiles(cpu, namespace[name], torch.randn(4, 3), torch.randn(5))


@pytest.mark.parametrize("name", CLASHING[:4] + NOT_NAMES + CODE, ids=ascii)
def test_keys_attributes_and_file_names(cpu, name):
    holder, module = types.SimpleNamespace(**{name: torch.ones(3)}), torch.nn.Module()
    module._buffers[name] = torch.ones(3)

    def fn(table, text, **keywords):
        total = table[text].exp() + keywords[text] + getattr(holder, text) + module._buffers[text]
        return collections.OrderedDict({text: total, "text": text})

    label = name.replace("\0", "").replace("\ud800", "")
    fn.__code__ = fn.__code__.replace(co_filename=f"{label}.py", co_name=label)
    fn.__name__ = fn.__qualname__ = label
    assert_compiles(cpu, fn, {name: torch.randn(3)}, name, **{name: torch.randn(3)})
