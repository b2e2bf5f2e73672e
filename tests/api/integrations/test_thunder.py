"""Thunder with our kernels gives eager's results wherever Thunder alone does."""

import pytest
import timing
import torch
import torch.nn.functional as F
from torch import nn

import tracefuse
from tests.support import reported
from tests.support.harness import assert_same, computed_by_torch, run
from tracefuse.tracer.record import patches

thunder = pytest.importorskip("thunder")
pytestmark = pytest.mark.filterwarnings("error::tracefuse.TracefuseWarning", "ignore:.*autocast.*deprecated")

# The others are those that Thunder 0.2.6 cannot trace, or gets wrong with its own executors.
CASES = """indexed_write_then_update_from_other_rows neutral_arithmetic_returns_a_new_tensor
    later_calls_leave_earlier_results_alone slice_assignment_backward custom_function_backward_is_used
    tied_weights_train_as_one autocast_mixed_operands_and_toggling explicit_downcast_rounds
    nan_wins_max_and_argmax uint8_intermediates_wrap_around same_shape_with_different_strides
    arg_reductions_use_logical_order reductions_across_a_reshape python_float_changes_every_call
    switching_between_train_and_eval shape_change_alters_branch_and_broadcast dataclass_in_and_out
    out_of_range_lookup_raises in_place_on_a_leaf_raises""".split()
WORKLOADS = [
    "loss_phi3",
    "rope_backward",
    "setitem_backward",
    "layer_norm_backward",
    "rms_norm",
    "scaled_softmax",
]


def ours(executor):
    return tracefuse.thunder_executor([executor.name], on_error="raise", fullgraph=True)


def kernels(adapter, compiled):
    return [kernel for region in adapter.regions(compiled) for kernel in tracefuse.explain(region).kernels]


def calls(compiled):
    return [call.sym.name for call in thunder.last_traces(compiled)[-1].bound_symbols]


@pytest.mark.slow
@pytest.mark.parametrize("name", CASES)
def test_reported_case(executor, name):
    adapter, functions, case = ours(executor), [], getattr(reported, f"case_{name}")

    def jit(fn):
        functions.append(thunder.jit(fn, executors=[adapter]))
        return functions[-1]

    want = case(lambda fn: fn, executor.device)
    torch.manual_seed(0)
    assert_same(case(jit, executor.device), want)
    assert adapter.regions(functions[-1]) or executor.name == "cuda"  # one case stays on the CPU


@pytest.mark.slow
@pytest.mark.parametrize("name", WORKLOADS)
def test_workload(fusing, name):
    adapter = ours(fusing)
    work = timing.build(name, fusing.device, "tiny")
    compiled = thunder.jit(work.fn, executors=[adapter])
    assert timing.expected(name, fusing.device, "tiny").mismatch(work.stepper(compiled)()) is None
    assert {kernel.executor for kernel in kernels(adapter, compiled)} == {fusing.name}
    regions = adapter.regions(compiled)
    assert [op for region in regions for op in computed_by_torch(region)] == []
    assert len(regions) == 1 + work.trains or name == "setitem_backward"  # its writes are Thunder's


def test_the_collector_that_hugging_face_models_set(cpu):
    """A whole model would take Thunder's interpreter most of a minute."""
    collector = pytest.importorskip("transformers.utils.output_capturing")._active_collector

    def f(x, wanted):
        token = collector.set({name: [] for name in wanted})
        y = x.sin() * 2
        collector.reset(token)
        return y

    compiled, x = thunder.jit(f, executors=[ours(cpu)]), torch.randn(3)
    assert_same(compiled(x, ()), f(x, ()))
    with pytest.raises(Exception, match="cannot collect a model's hidden_states"):
        thunder.jit(f, executors=[ours(cpu)])(x, ("hidden_states",))


def mixed(x, weight, ids):
    hidden = F.gelu(F.linear(F.embedding(ids, x), weight))
    return torch.cat([hidden[:, ::2].exp(), hidden.softmax(0)], 1).t(), hidden.var(1), (hidden > 0).sum()


@pytest.mark.parametrize("options", [{}, {"fusion_type": "dataflow"}], ids=["consecutive", "dataflow"])
def test_against_thunder_alone(executor, options):
    adapter = ours(executor)
    alone, fused = (thunder.jit(mixed, executors=chosen, **options) for chosen in ([], [adapter]))
    x, weight = torch.randn(5, 7).t().requires_grad_(), torch.randn(6, 5, requires_grad=True)
    args = x, weight, torch.tensor([3, 0, 3, 6])
    want, theirs, got = (run(fn, args, executor.device) for fn in (mixed, alone, fused))
    for key in ("results", "gradients"):  # Thunder promises no strides
        assert_same(theirs[key], want[key])
        assert_same(got[key], want[key])
    assert "linear" in calls(fused) and (kernels(adapter, fused) or not executor.fuses)


def test_backward_does_not_recompute_from_a_changed_input(cpu):
    def f(x, state):
        y = (x * (state + 1).exp()).sin()
        state.mul_(3)
        return y

    args = torch.randn(4, requires_grad=True), torch.randn(4)
    assert_same(run(thunder.jit(f, executors=[ours(cpu)]), args, "cpu"), run(f, args, "cpu"))


def test_dropout_has_one_mask(cpu):
    x = torch.ones(500, requires_grad=True)
    y = thunder.jit(lambda x: F.dropout(x * 2, 0.5) * 3, executors=[ours(cpu)])(x)
    y.sum().backward()
    assert torch.equal(x.grad, y) and 150 < (y == 12).sum() < 350


def test_an_earlier_executor_keeps_what_it_claims(cpu):
    first = thunder.extend.OperatorExecutor("first")
    halved = first.register_operator("halved_sin", like=thunder.torch.sin, fn=lambda x: x.sin() / 2)
    first.register_implementation(thunder.torch.sin, halved)
    f, x = thunder.jit(lambda x: (x * 2).sin() + 1, executors=[first, ours(cpu)]), torch.randn(3)
    torch.testing.assert_close(f(x), (x * 2).sin() / 2 + 1)


def test_by_name_with_symbolic_values_and_under_dynamo(cpu):
    from thunder.dynamo import thunderfx

    def f(x, scale):
        return (x * scale).tanh().sum(1)

    adapter = tracefuse.thunder_executor()
    symbolic = thunder.jit(f, executors=["tracefuse"], cache="symbolic values")
    model = nn.Sequential(nn.Linear(3, 3), nn.GELU())
    through_dynamo = thunderfx(model, executors=[adapter])
    for rows in (2, 4, 5):
        x = torch.randn(rows, 3)
        assert_same((symbolic(x, rows / 2), through_dynamo(x[:2])), (f(x, rows / 2), model(x[:2])))
    assert kernels(adapter, symbolic) and "Tracefuse" in str(through_dynamo.last_traces[-1])


def test_mistakes_are_named():
    with pytest.raises(ValueError, match="unknown executor 'gpu'"):
        tracefuse.thunder_executor(["gpu"])
    with pytest.raises(TypeError, match="on_eror"):
        tracefuse.thunder_executor(on_eror="raise")


def test_the_shim_leaves_torch_as_it_was():
    for owner in (torch.Tensor, torch.autograd.Function):
        assert not any(isinstance(member, patches._Member) for member in vars(owner).values())
