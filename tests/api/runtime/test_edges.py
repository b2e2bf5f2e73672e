"""Autograd sees eager's dependencies between the inputs and outputs of a compiled call."""

import contextlib
import gc
import itertools
import weakref

import numpy
import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint

import tracefuse
from tests.support.harness import assert_same

grad = torch.autograd.grad


def leaf(*shape, device="cpu", dtype=torch.float32):
    return torch.randn(*shape).to(device, dtype).requires_grad_()


def outcome(fn, *args, **kwargs):
    """The result, or the start of the error."""
    try:
        return fn(*args, **kwargs)
    except RuntimeError as error:
        return str(error)[:28]


def agree(executor, scenario, **options):
    """`scenario(jit, device)` gives the same with and without compiling, and what it compiled has kernels."""
    compiled = []

    def jit(fn):
        compiled.append(executor.jit(fn, **options))
        return compiled[-1]

    results = []
    for wrap in (jit, lambda fn: fn):
        torch.manual_seed(0)
        results.append(scenario(wrap, executor.device))
    assert_same(*results)
    if executor.fuses and options.get("fullgraph", True):
        assert tracefuse.explain(compiled[0]).kernels


def unused_head(jit, device):
    heads, calls = nn.ModuleList([nn.Linear(3, 1), nn.Linear(3, 1)]).to(device), []
    for name, p in heads.named_parameters():
        p.register_hook(lambda g, name=name: calls.append(name) or g.clamp(-1, 1))
    used, _ = jit(lambda x: [head(x.sin()) for head in heads])(leaf(4, 3, device=device))
    used.sum().backward()
    return [p.grad for p in heads.parameters()], sorted(calls)


def losses_in_turn(jit, device):
    a, b = leaf(3, device=device), leaf(3, device=device)
    first, second = jit(lambda x, y: (x.logsumexp(0), y.square().mean()))(a.exp(), b.exp())
    return outcome(first.backward), outcome(second.backward), outcome(second.backward), a.grad, b.grad


def shared_trunk_is_freed(jit, device):
    x = leaf(3, device=device)
    first, second = jit(lambda x: ((h := x.exp()).sum(), h.square().sum()))(x)
    return grad(first, x), outcome(grad, second, x)


def activation_and_weight(jit, device):
    w = leaf(4, device=device)
    hidden, loss = jit(lambda x: ((h := (x * w).tanh()), h.square().sum() + w.sum()))(leaf(4, device=device))
    return grad(loss, [hidden, w])


def weights_in_turn(jit, device):
    a, b = leaf(3, device=device), leaf(3, device=device)
    loss = jit(lambda a, b: a.sin().sum() + b.cos().sum())(a, b)
    first = grad(loss, a)
    with torch.no_grad():
        a.zero_()
    return first, grad(loss, b), outcome(grad, loss, b)


def every_state_of_a_recurrence(jit, device):
    def unroll(h):
        return [h := h.tanh() for _ in range(66)]

    states = jit(unroll)(leaf(3, device=device))
    states[10].retain_grad()
    states[64].register_hook(lambda g: g * 2)
    sum(state.sum() for state in states).backward()
    return states[10].grad


def views_that_feed_the_loss(jit, device):
    def f(x):
        row, hidden = x[1], x.exp()
        top = hidden[:2]
        corner = top[:, 1]
        return hidden, top, corner, row, (corner.sin() * top.sum()).sum() + row.square().sum()

    x = leaf(3, 3, device=device)
    *parts, loss = jit(f)(x * 1)
    parts[1].register_hook(lambda g: g * 3)
    return grad(loss, [*parts, x]), parts[2]._base is parts[0]


def changed_input_that_feeds_the_loss(jit, device):
    x = leaf(4, device=device)
    hidden = x * 1
    loss = jit(lambda h: h.mul_(2).add(1).sin().sum())(hidden)
    hidden.register_hook(lambda g: -g)
    return grad(loss, [hidden, x])


def equal_outputs(jit, device):
    x = leaf(3, device=device)
    a, b, c = jit(lambda x: (x.sin(), x.sin(), x.clone()))(x)
    return grad(a.sum() + 2 * c.sum(), [a, b, c, x], allow_unused=True)


def second_derivative_at_an_output(jit, device):
    x = leaf(3, device=device)
    hidden, loss = jit(lambda x: ((h := x.tanh()), (h**3).sum()))(x)
    hidden.register_hook(lambda g: g * 2)
    (slope,) = grad(loss, x, create_graph=True)
    return grad(slope.square().sum(), [hidden, x])


def second_derivative_after_a_write(jit, device):
    w, batch = leaf(4, device=device), torch.randn(4).to(device)
    hidden = w * 2
    loss = jit(lambda x, h: (x + h).tanh().sum())(batch, hidden)
    batch.zero_()
    hidden.mul_(5)
    (slope,) = grad(loss, w, create_graph=True)
    return slope, grad(slope.sum(), w)


def writes_that_eager_refuses(jit, device):
    x, found = leaf(3, device=device), []
    for f in (lambda h: h.exp(), lambda h: h.exp().add_(1), lambda h: h.sin(), lambda h: (h + 1).sin()):
        for changed in ("input", "output", "neither"):
            hidden = x * 1
            y = jit(f)(hidden)
            {"input": hidden, "output": y, "neither": x * 1}[changed].mul_(2)
            found.append(outcome(grad, y.sum(), x))
    return found


def what_only_another_output_saves(jit, device):
    x = leaf(3, device=device)
    hidden = x * 1
    first, second = jit(lambda h: (h.sin().sum(), (h + 1).cos().sum()))(hidden)
    hidden.zero_()
    return grad(second, x), outcome(grad, first, x)


def write_to_a_chunk(jit, device):
    first, second = jit(lambda x: x.sin().chunk(2))(leaf(4, device=device))
    return outcome(first.add_, 1.0).startswith("Output 0 of"), second


SCENARIOS = [
    unused_head,
    losses_in_turn,
    shared_trunk_is_freed,
    activation_and_weight,
    weights_in_turn,
    views_that_feed_the_loss,
    changed_input_that_feeds_the_loss,
    equal_outputs,
    second_derivative_at_an_output,
    second_derivative_after_a_write,
    writes_that_eager_refuses,
    what_only_another_output_saves,
    write_to_a_chunk,
]


@pytest.mark.parametrize("scenario", SCENARIOS)
@pytest.mark.parametrize("dynamic", [False, True])
def test_edges(executor, scenario, dynamic):
    agree(executor, scenario, dynamic=dynamic)


def test_many_outputs(cpu):
    agree(cpu, every_state_of_a_recurrence)


def test_a_loss_alone_is_one_node(cpu):
    x, w = leaf(4, 4), leaf(4, 4)
    loss = cpu.jit(lambda x, w: (x @ w).tanh().sum())(x, w)
    assert [edge.variable for edge, _ in loss.grad_fn.next_functions] == [x, w]


@pytest.mark.parametrize(
    "activation", [F.relu, F.relu6, torch.abs, lambda h: h.clamp(min=0), lambda h: F.max_pool1d(h, 2)]
)
def test_a_second_derivative_is_zero_or_none_as_in_eager(cpu, activation):
    def scenario(jit, device):
        x, w, bias = leaf(3, 4), leaf(4, 4), leaf(4)
        (slope,) = grad(jit(lambda x: activation(x @ w + bias).sum())(x), x, create_graph=True)
        return grad(slope.square().sum(), [x, w, bias], allow_unused=True)

    agree(cpu, scenario)


WRITES = {
    "in place": lambda x: x.add_(1),
    "data": lambda x: x.data.add_(1),
    "view": lambda x: x[0].zero_(),
}


@pytest.mark.parametrize("write", WRITES)
@pytest.mark.parametrize("hooks", [contextlib.nullcontext, torch.autograd.graph.save_on_cpu])
def test_a_large_input_may_be_written_before_backward(fusing, write, hooks):
    def scenario(jit, device):
        x = leaf(1024, 512, device=device, dtype=torch.bfloat16)
        logits = x * 1
        with hooks():
            loss = jit(lambda logits: logits.float().logsumexp(-1).sum())(logits)
        WRITES[write](logits)
        return grad(loss, x)

    agree(fusing, scenario)


@pytest.mark.parametrize("source", ["from_numpy", "numpy", "shared", "expanded", "part"])
def test_memory_that_is_written_out_of_autograds_sight(cpu, source):
    def scenario(jit, device):
        gain, whole = leaf(1024), torch.ones(4096 if source == "part" else 1024, 1024, dtype=torch.uint8)
        whole = whole.share_memory_() if source == "shared" else whole
        whole = torch.from_numpy(numpy.ones((1024, 1024), numpy.uint8)) if source == "from_numpy" else whole
        memory = whole.numpy() if "numpy" in source else whole.data
        frame = whole[0].expand(1024, 1024) if source == "expanded" else whole[:1024]
        loss = jit(lambda frame: (frame.float() / 255 * gain).mean(0).sum())(frame)
        memory[:] = 200
        return grad(loss, gain)

    agree(cpu, scenario)


@pytest.mark.skipif(not hasattr(torch.Tensor, "const_data_ptr"), reason="needs read-only addresses")
def test_a_borrowed_input_that_stays_as_it_is_is_not_copied(cpu):
    x = leaf(1024, 512, dtype=torch.bfloat16)
    address, f = x.data_ptr(), cpu.jit(lambda logits: logits.float().logsumexp(-1).sum())
    first, second = f(x), f(x)
    assert [kept.const_data_ptr() for kept in first.grad_fn.state.saved if kept.shape == x.shape] == [address]
    (first + second).backward()
    assert x.data_ptr() == address


def test_outputs_keep_no_cycle_alive(cpu):
    f = cpu.jit(lambda x: ((h := x.exp()), h.tanh()))
    f(leaf(3))
    gc.disable()
    try:
        x = leaf(3)
        references = [weakref.ref(y) for y in (x, *f(x))]
        del x
        assert [reference() for reference in references] == [None] * 3
    finally:
        gc.enable()


# Programs that only eager or a graph break can follow


class Reversed(torch.autograd.Function):
    strength = 1.0

    @staticmethod
    def forward(ctx, x, options):
        ctx.options = options
        return x * 2

    @staticmethod
    def backward(ctx, g):
        return -g * ctx.options["strength"] if ctx.options else None, None


class ByClass(Reversed):
    @staticmethod
    def backward(ctx, g):
        return strength_of(g), None


def strength_of(g):
    return g * Reversed.strength


def state_on_ctx(jit, device):
    x, options = leaf(3), {"strength": 1.0}
    f = jit(lambda x: Reversed.apply(x, options).tanh().sum() + x.sum())
    first, second = f(x), f(x)
    options["strength"] = 0.25
    found = grad(first, x)
    options.clear()
    return found, grad(second, x)


def state_on_a_class(jit, device):
    x, Reversed.strength = leaf(3), 1.0
    loss = jit(lambda x: ByClass.apply(x, None).tanh().sum())(x)
    Reversed.strength = 3.0
    return grad(loss, x)


def detached_in_place(jit, device):
    def f(state, w):
        state.detach_()
        frozen = (state * w).sigmoid()
        before = frozen + 1
        return (frozen.detach_() * w + before).sum()

    w = leaf(3)
    state = w * 2
    return grad(jit(f)(state, w), w), state.requires_grad


def statistics_under_a_checkpoint(jit, device):
    norm, calls = nn.BatchNorm1d(3), []

    def block(x):
        calls.append("before")
        y = norm(x).tanh()
        calls.append("after")
        return y

    x = leaf(8, 3)
    return grad(checkpoint(jit(block), x, use_reentrant=False).square().sum(), x), norm.state_dict(), calls


def evaluated_and_then_trained(jit, device):
    norm, x = nn.BatchNorm1d(3), leaf(8, 3)
    return grad(jit(lambda x: norm.eval()(x).sum() + norm.train()(x * 3).square().sum())(x), x)


def recompiled_before_the_recomputation(jit, device):
    f, xs = jit(lambda x: x.sin()[: len(x) // 2].exp()), [leaf(n, 2) for n in (4, 6, 8, 4)]
    return grad(sum(checkpoint(f, x, use_reentrant=False).sum() for x in xs), xs)


def draws_before_a_failed_assumption(jit, device):
    def f(x):
        noise = torch.rand(3)
        assert x.min() > 0
        return x + noise

    g, raised = jit(f), False
    try:
        g(-torch.ones(3))
    except AssertionError:
        raised = True
    return raised, torch.rand(2)


@pytest.mark.filterwarnings("ignore::tracefuse.TracefuseWarning")
@pytest.mark.parametrize(
    "scenario",
    [
        state_on_ctx,
        state_on_a_class,
        detached_in_place,
        statistics_under_a_checkpoint,
        evaluated_and_then_trained,
        recompiled_before_the_recomputation,
        draws_before_a_failed_assumption,
    ],
)
def test_what_happens_between_forward_and_backward(cpu, scenario):
    agree(cpu, scenario, fullgraph=False)


def test_the_backward_of_a_library_operator_may_be_registered_again(cpu):
    @torch.library.custom_op("test_edges::twice", mutates_args=())
    def twice(x: torch.Tensor) -> torch.Tensor:
        return x * 2

    twice.register_fake(torch.empty_like)
    f, x = cpu.jit(lambda x: twice(x).sum()), leaf(3)
    twice.register_autograd(lambda ctx, g: g * 2)
    assert grad(f(x), x)[0].tolist() == [2] * 3
    twice.register_autograd(lambda ctx, g: g * 5)
    assert grad(f(x), x)[0].tolist() == [5] * 3


def test_an_output_keeps_the_history_that_an_input_had_before_it_was_changed(cpu):
    def f(x):
        before = x * 2
        x *= x.clone()
        return before, x / 2

    leaf = torch.tensor(-0.5, requires_grad=True)
    outputs = cpu.jit(f)(leaf * 1)
    assert [torch.autograd.grad(y, leaf, retain_graph=True)[0].item() for y in outputs] == [2, -0.5]


@pytest.mark.filterwarnings("ignore:.*overlaps another")
def test_overlap_is_noticed_whichever_input_moves(cpu):
    def step(a, b, c):
        a.add_(1)
        b.mul_(2)
        return a + b + c

    compiled, ours, eagers = cpu.jit(step, fullgraph=False), torch.arange(40.0), torch.arange(40.0)
    apart = 8, 20, 0
    for starts in [(8, 20, 4), (8, 20, 5), (8, 20, 11), (8, 20, 12), (8, 20, 23), (8, 11, 0), (3, 20, 0)]:
        for places in (apart, starts):
            got, want = (f(*(x[at : at + 4] for at in places)) for f, x in ((compiled, ours), (step, eagers)))
            assert_same((got, ours), (want, eagers))
            overlaps = any(abs(p - q) < 4 for p, q in itertools.combinations(places, 2))
            assert tracefuse.explain(compiled).graphs == (not overlaps)


@pytest.mark.filterwarnings("ignore:.*under a checkpoint")
def test_a_checkpoint_draws_from_the_programs_own_generator_as_often_as_in_eager(cpu):
    def run(jit):
        generator, x = torch.Generator().manual_seed(1), torch.ones(4, requires_grad=True)
        fn = jit(lambda x: (x.sin().exp(), x + torch.randn(4, generator=generator)))
        y, _ = checkpoint(fn, x, use_reentrant=False)
        torch.autograd.grad(y.sum(), x, create_graph=True)[0].sum().backward()
        return x.grad, generator.get_state()

    assert_same(run(lambda fn: cpu.jit(fn, fullgraph=False)), run(lambda fn: fn))
