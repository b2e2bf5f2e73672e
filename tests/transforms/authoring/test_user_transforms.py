"""The interface for transforms: editing, patterns, the checker, and that no transform is silently lost."""

import copy
import dataclasses
import math
import pickle

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint

import tracefuse
from tests.support.harness import assert_same, computed_by_torch, run
from tracefuse.tracer import prims, torch_calls
from tracefuse.tracer.errors import ExtensionError
from tracefuse.tracer.trace import flatten
from tracefuse.transforms import Op, Transform, Value, call, calls, edit, replace, watch, watch_gradient


def leaf(*shape, dtype=torch.float32):
    return torch.randn(*shape, dtype=dtype).requires_grad_()


def acts_like(executor, fn, transforms, expected, *args, **options):
    compiled = executor.jit(fn, transforms=transforms, **options)
    assert_same(run(compiled, args, executor.device), run(expected, args, executor.device))
    return compiled


@edit
def sin_to_cos(op):
    return call(torch.cos, op.args[0]) if calls(op, torch.sin) else None


def test_an_edit_changes_values_and_gradients_and_is_fused(executor):
    fn, expected = (
        (lambda x: (torch.sin(x.T) * x.sin().T)[1:] + 1),
        (lambda x: (x.T.cos() * x.cos().T)[1:] + 1),
    )
    compiled = acts_like(executor, fn, [sin_to_cos], expected, leaf(3, 5))
    assert "sin_to_cos" in [trace.stage for trace in tracefuse.last_traces(compiled)]
    assert not executor.fuses or computed_by_torch(compiled) == []


def test_an_edit_reaches_the_primitives_of_a_call(cpu):
    rule = edit(lambda op: prims.exp2(op.args[0]) if op.symbol is prims.exp else None)
    acts_like(cpu, lambda x: x.exp().sum(), [rule], lambda x: x.exp2().sum(), leaf(4))


@pytest.mark.parametrize(
    "transform", [sin_to_cos, replace(torch.sin, torch.cos), replace(lambda x: x.sin(), torch.cos)]
)
def test_a_replacement_stays_cut_off_from_gradients(cpu, transform):
    def program(f):
        def fn(x):
            with torch.no_grad():
                frozen = f(x)
            return f(x.detach()) * x + frozen * x + f(x)

        return fn

    acts_like(cpu, program(torch.sin), [transform], program(torch.cos), leaf(4))


def test_a_replacement_may_hold_a_custom_gradient_and_a_constant(executor):
    class StraightThrough(torch.autograd.Function):
        forward = staticmethod(lambda ctx, x: x.round())
        backward = staticmethod(lambda ctx, g: g)

    table = torch.arange(4.0, device=executor.device)
    new = lambda x: StraightThrough.apply(x * table) + x.detach()  # noqa: E731
    acts_like(executor, lambda x: x.round() * x, [replace(torch.round, new)], lambda x: new(x) * x, leaf(4))


def test_a_function_is_replaced_in_each_spelling(executor):
    def fn(x):
        return F.relu(x) + x.relu() + torch.relu(x) + nn.ReLU(inplace=True)(x * 1)

    swap = replace(F.relu, lambda x: F.gelu(x))
    acts_like(executor, fn, [swap], lambda x: 4 * F.gelu(x), leaf(6))
    assert swap.matches == 4


def rms(x, weight, eps):
    wide = x.to(torch.float32)
    return weight * (wide * torch.rsqrt(wide.pow(2).mean(-1, keepdim=True) + eps)).to(x.dtype)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_a_pattern_matches_other_spellings_and_binds_numbers(executor, dtype):
    def fn(x, w):
        h = x.float()
        return torch.mul((1e-3 + torch.mean(h**2, dim=2, keepdim=True)).rsqrt(), h).type_as(x) * w

    swap = replace(rms, lambda x, weight, eps: x * weight + eps * 1000)
    acts_like(executor, fn, [swap], lambda x, w: x * w + 1, leaf(2, 3, 8, dtype=dtype), leaf(8, dtype=dtype))


@pytest.mark.parametrize(
    ("pattern", "fn", "matches"),
    [
        (lambda x: x * torch.sigmoid(x), lambda x, y: x.sigmoid() * x + y.sigmoid() * y, 2),
        (lambda x: x * torch.sigmoid(x), lambda x, y: y * x.sigmoid(), 0),
        (lambda x: (x * 2).sin(), lambda x, y: (2 * x).sin() + (y * 3).sin(), 1),
        (lambda x: x - x.mean(-1, keepdim=True), lambda x, y: x - x.mean(0, keepdim=True), 0),
        (lambda x: x - x.mean(-1, keepdim=True), lambda x, y: x.mean(1, keepdim=True) - x, 0),
        (lambda x: x.softmax(-1) / x.shape[-1], lambda x, y: F.softmax(x, dim=1) / 4 + y.softmax(1) / 5, 1),
        (lambda x: x.sin().float().cos(), lambda x, y: x.sin().double().cos(), 0),
        (lambda x: x.sin().sin(), lambda x, y: x.sin().sin().sin().sin(), 2),
        (lambda x, w, b: F.linear(x, w, b).relu(), lambda x, y: F.relu(F.linear(x, y)), 1),
        (
            lambda x: torch.cat([-x[:, 2:], x[:, :2]], -1),
            lambda x, y: torch.cat((-y[:, 2:], y[:, :2]), dim=1),
            1,
        ),
        (lambda x, a, b: x.transpose(a, b) + 1, lambda x, y: (x.transpose(0, 1) + 1).contiguous(), 1),
    ],
)
def test_a_pattern_matches_only_what_computes_the_same(pattern, fn, matches):
    swap, args = replace(pattern, pattern), (leaf(4, 4), leaf(4, 4))
    compiled = tracefuse.jit(fn, executors=["torch"], transforms=[swap], on_error="raise", fullgraph=True)
    assert_same(run(compiled, args, "cpu"), run(fn, args, "cpu"))
    assert swap.matches == matches


def test_a_pattern_takes_results_apart_and_leaves_shared_values(cpu):
    def swiglu(x):
        a, b = x.chunk(2, -1)
        return F.silu(a) * b

    def fn(x):
        gate, up = x.chunk(2, dim=-1)
        active = F.silu(gate)
        return active * up, active

    expected = lambda x: (x[:, :4] + x[:, 4:], F.silu(x[:, :4]))  # noqa: E731
    acts_like(cpu, fn, [replace(swiglu, lambda x: x[:, :4] + x[:, 4:])], expected, leaf(3, 8))


def test_written_out_attention_becomes_one_call(cpu):
    def attention(q, k, v, p):
        return F.dropout((q @ k.transpose(-2, -1) / math.sqrt(q.shape[-1])).softmax(-1), p) @ v

    swap = replace(attention, lambda q, k, v, p: F.scaled_dot_product_attention(q, k, v))
    args = [leaf(1, 2, 5, 8) for _ in range(3)]
    acts_like(cpu, lambda *xs: attention(*xs, 0.5), [swap], F.scaled_dot_product_attention, *args)


def test_a_condition_on_sizes_is_guarded(cpu):
    swap = replace(lambda x: x.sin() * 2, lambda x: x / x.shape[0], when=lambda x: x.shape[0] > 4)
    compiled = cpu.jit(lambda x: x.sin() * 2, transforms=[swap], dynamic=True)
    for size in (2, 3, 7, 9, 4):
        expected = (lambda x: x / len(x)) if size > 4 else (lambda x: x.sin() * 2)
        args = [leaf(size, 6)]
        assert_same(run(compiled, args, "cpu"), run(expected, args, "cpu"))
    assert tracefuse.cache_misses(compiled) == 2


@pytest.mark.parametrize(
    "pattern", [lambda x: x, lambda x, y: x.sin(), lambda x: (x.sin(), x.cos()), lambda x: x if x > 0 else -x]
)
def test_a_bad_pattern_is_refused_at_once(pattern):
    with pytest.raises(TypeError, match="the pattern"):
        replace(pattern, torch.cos)


def test_values_and_gradients_can_be_watched(executor):
    seen = []

    @edit
    def spy(op):
        if calls(op, torch.exp):
            watch(seen.append, op.args[0])
            return watch_gradient(seen.append, call(torch.exp, op.args[0]))

    x = leaf(4)
    acts_like(executor, lambda x: ((x + 1).exp() * 3).sum(), [spy], lambda x: ((x + 1).exp() * 3).sum(), x)
    assert_same(seen[0].cpu(), x.detach() + 1)
    assert len(seen) == 2 and seen[1].shape == (4,) and seen[1].unique().numel() == 1


# The checker


def each_op(change):
    return lambda trace: trace.after("", [change(op) for op in trace.ops])


def resized(op):
    return Value(op.result.type.dense((9,)))


BROKEN = {
    "returned NoneType": lambda trace: None,
    "no earlier op defines": lambda trace: trace.after("", trace.ops[1:]),
    "no op defines": lambda trace: trace.after("", trace.ops[:1]),
    "defined already": lambda trace: trace.after("", trace.ops * 2),
    "0 outputs in place of 1": lambda trace: trace.after("", trace.ops, outputs=()),
    "inputs have changed": lambda trace: trace.after("", trace.ops, inputs=trace.inputs * 2),
    "stale decomposition of torch.sin": each_op(
        lambda op: (
            dataclasses.replace(op, symbol=torch_calls.function(torch.cos)) if calls(op, torch.sin) else op
        )
    ),
    "stale decomposition of torch.Tensor.add": each_op(
        lambda op: dataclasses.replace(op, args=(op.args[0], 7)) if calls(op, torch.add) else op
    ),
    "is said to be f32.9.": lambda trace: trace.after(
        "", [*trace.ops, Op(prims.neg, trace.inputs, {}, resized(trace.ops[0]))]
    ),
    "what replaces it gives f64": replace(torch.sin, lambda x: x.double()),
    "changes an argument in place": replace(torch.sin, lambda x: x.detach().zero_()),
    "ZeroDivisionError.*\n.*test_user_transforms": lambda trace: 1 / 0,
}


@pytest.mark.parametrize("message", BROKEN)
def test_a_broken_transform_is_named(message):
    def culprit(trace):
        return BROKEN[message](trace)

    compiled = tracefuse.jit(lambda x: torch.sin(x) + 1, transforms=[lambda trace: trace, culprit])
    with pytest.raises(ExtensionError, match=f"transform 'culprit' failed .*{message}"):
        compiled(leaf(4))


def test_changed_children_are_not_hidden_by_their_parent(executor):
    def swapped(op):
        if op.symbol is prims.sin:
            return dataclasses.replace(op, symbol=prims.cos)
        return dataclasses.replace(op, children=tuple(map(swapped, op.children)))

    acts_like(executor, torch.sin, [each_op(swapped)], torch.cos, leaf(4))


def test_an_op_of_torch_may_be_written_by_hand(executor):
    def by_hand(trace):
        cos = torch_calls.operator(torch.ops.aten.cos.default)
        return trace.after("", [Op(cos, op.args, {}, op.result) for op in flatten(trace.ops)])

    acts_like(executor, torch.sin, [by_hand], torch.cos, leaf(4))


@pytest.mark.parametrize("transforms", [[3], [Transform], "autocast"])
def test_what_is_no_transform_is_refused(transforms):
    with pytest.raises(TypeError, match="transform"):
        tracefuse.jit(torch.sin, transforms=transforms)


# No transform is lost


def with_a_break(f):
    return lambda x: f(f(x) * 2) if f(x).sum() > -100 else x


def test_transforms_apply_to_each_piece_and_size(executor):
    compiled = executor.jit(with_a_break(torch.sin), transforms=[sin_to_cos], fullgraph=False)
    for size in (3, 4, 5):
        args = [leaf(size)]
        assert_same(run(compiled, args, executor.device), run(with_a_break(torch.cos), args, executor.device))
    assert tracefuse.explain(compiled).graphs == 2


def test_transforms_apply_to_calls_that_cannot_be_put_off(cpu):
    def fn(x):
        return x.sin() + float(x.sum()) * 0

    x = torch.from_numpy(torch.randn(4).numpy())  # NumPy could change it at any time
    assert_same(cpu.jit(fn, transforms=[sin_to_cos], fullgraph=False)(x), x.cos())


def test_a_compiled_function_keeps_its_transforms_inside_another(cpu):
    inner, x = cpu.jit(lambda x: x.sin(), transforms=[sin_to_cos]), leaf(4)
    outer = lambda x: inner(x * 2).sin()  # noqa: E731
    assert_same(cpu.jit(outer, fullgraph=False)(x), (x * 2).cos().sin())
    assert_same(torch.compile(outer, backend="eager")(x), (x * 2).cos().sin())
    assert_same(cpu.jit(outer, transforms=[sin_to_cos])(x), (x * 2).cos().cos())
    assert_same(cpu.jit(inner, transforms=[replace(torch.cos, torch.exp)])(x), x.exp())
    with pytest.raises(tracefuse.GraphBreakError, match="sin_to_cos"):
        cpu.jit(outer)(x)


def test_derivatives_that_the_program_takes_are_those_of_the_transformed_one(executor):
    def step(w):
        (w * 2).sin().sum().backward()

    w = torch.randn(3, 4, device=executor.device, requires_grad=True)
    executor.jit(step, transforms=[sin_to_cos])(w)
    assert_same(w.grad, -2 * (w * 2).sin())
    inner = executor.jit(lambda x: x.sin().sum(), transforms=[sin_to_cos])
    assert_same(tracefuse.vmap(tracefuse.grad(inner))(w.detach()), -w.sin())


def test_eager_never_stands_in_for_a_transform():
    compiled = tracefuse.jit(lambda x: x.sin(), executors=["torch"], transforms=[sin_to_cos], dynamic=False)
    with pytest.raises(ExtensionError, match=r"'sin_to_cos' cannot be applied .* 16 compilations"):
        for size in range(2, 20):
            assert_same(compiled(torch.zeros(size)), torch.ones(size))
    with pytest.raises(ExtensionError, match="'sin_to_cos' cannot be applied"):
        tracefuse.jit(lambda x: x.sin(), transforms=[sin_to_cos])(torch.eye(2).to_sparse())
    with pytest.warns(tracefuse.TracefuseWarning) as caught:  # it has changed nothing yet
        tracefuse.jit(lambda x: x.sin(), transforms=[lambda trace: trace])(torch.eye(2).to_sparse())
    assert "'<lambda>' cannot be applied" in str(caught[0].message)


@pytest.mark.filterwarnings("error::tracefuse.TracefuseWarning")
def test_calls_that_run_eagerly_after_a_break_are_refused_if_they_would_change():
    fn = lambda x: checkpoint(torch.sin, x, use_reentrant=False).exp() if x.sum() > -100 else x  # noqa: E731
    compiled, args = (
        tracefuse.jit(fn, executors=["torch"], transforms=[replace(torch.exp, torch.cos)]),
        [leaf(3)],
    )
    assert_same(run(compiled, args, "cpu"), run(lambda x: x.sin().cos(), args, "cpu"))
    with pytest.raises(ExtensionError, match=r"'sin_to_cos' cannot be applied.*checkpoint"):
        tracefuse.jit(fn, executors=["torch"], transforms=[sin_to_cos])(leaf(3))


@pytest.mark.parametrize("fullgraph", [False, True])
def test_the_programs_own_errors_come_out_as_in_eager(cpu, fullgraph):
    compiled = cpu.jit(lambda x, i: x.sin()[i] @ x, transforms=[sin_to_cos], fullgraph=fullgraph)
    with pytest.raises(RuntimeError, match="inconsistent tensor size"):
        compiled(torch.ones(3), torch.tensor([0, 1]))
    with pytest.raises(IndexError):
        compiled(torch.ones(3), torch.tensor([0, 1, 5]))


def test_copies_of_a_compiled_module_keep_its_transforms(cpu):
    compiled, x = cpu.jit(nn.Sequential(nn.ReLU()), transforms=[replace(F.relu, halved)]), leaf(3)
    for twin in (copy.deepcopy(compiled), pickle.loads(pickle.dumps(compiled))):
        assert_same(twin(x), x / 2)


def halved(x):
    return x / 2
