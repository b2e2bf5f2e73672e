"""Optimizers, hooks, autograd's features, custom operators and the compiled module as an object."""

import copy
import io
import pickle

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.autograd import Function
from torch.autograd.function import once_differentiable
from torch.utils.checkpoint import checkpoint

import tracefuse
from tests.support.harness import assert_same, computed_by_torch, run

pytestmark = pytest.mark.filterwarnings("error::tracefuse.TracefuseWarning")


def mlp():
    return nn.Sequential(nn.Linear(4, 6), nn.Tanh(), nn.Linear(6, 4))


def leaf(*shape):
    return torch.randn(shape, requires_grad=True)


def both_ways(executor, scenario, **options):
    """Run `scenario(jit)` eagerly and compiled, compare, and return the functions that it compiled."""
    functions = []

    def jit(fn):
        functions.append(executor.jit(fn, **options))
        return functions[-1]

    torch.manual_seed(0)
    want = scenario(lambda fn: fn)
    torch.manual_seed(0)
    assert_same(scenario(jit), want)
    return functions


# Optimizers


@pytest.mark.parametrize("foreach", [False, True])
@pytest.mark.parametrize(
    ("kind", "options"),
    [
        (torch.optim.SGD, {"momentum": 0.9, "weight_decay": 0.1, "nesterov": True}),
        (torch.optim.Adam, {"amsgrad": True}),
        (torch.optim.AdamW, {}),
        (torch.optim.RMSprop, {}),
    ],
)
def test_optimizer_step_with_a_schedule(cpu, kind, options, foreach):
    def scenario(jit):
        model = nn.Linear(4, 3)
        optimizer = kind(model.parameters(), lr=0.1, foreach=foreach, **options)
        schedule = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.9)
        step = jit(optimizer.step)
        for _ in range(12):
            optimizer.zero_grad()
            model(torch.randn(5, 4)).square().mean().backward()
            step()
            schedule.step()
        return model.state_dict(), optimizer.state_dict()["state"]

    (step,) = both_ways(cpu, scenario)
    assert tracefuse.cache_misses(step) <= 3 and computed_by_torch(step) == []


# Hooks


def test_module_hooks_come_and_go(cpu):
    def scenario(jit):
        model, x, seen = mlp(), leaf(2, 4), {}
        g, results = jit(model), []
        for register in (
            lambda: model[0].register_forward_hook(lambda module, args, out: out * 2),
            lambda: model[2].register_forward_pre_hook(lambda module, args: args[0] + 1),
            lambda: model[1].register_forward_hook(lambda module, args, out: seen.update(hidden=out)),
            lambda: model[2].register_full_backward_hook(lambda module, grads, _: (grads[0] * 3,)),
            lambda: model[0].weight.register_hook(lambda grad: grad + 1),
            lambda: nn.modules.module.register_module_forward_hook(lambda module, args, out: out + 1),
        ):
            with register():
                results.append(torch.autograd.grad(g(x).square().sum(), [x, model[0].weight]))
            results.append(g(x))
        return results, seen

    both_ways(cpu, scenario, fullgraph=False)


def test_retain_grad_and_hooks_for_saved_tensors(cpu):
    def f(x):
        hidden = x.sin() * 2
        hidden.retain_grad()
        with torch.autograd.graph.saved_tensors_hooks(torch.round, lambda t: t):
            return hidden, hidden * hidden

    def scenario(jit):
        hidden, out = jit(f)(x := leaf(5))
        out.sum().backward()
        return hidden.grad, x.grad

    both_ways(cpu, scenario, fullgraph=False)


# Modes


def test_regions_inside_and_outside(cpu):
    def f(x, w):
        with torch.no_grad():
            frozen = x * 2
        with torch.enable_grad():
            live = x + frozen
        with torch.autocast("cpu", dtype=torch.bfloat16):
            low = x @ w
            with torch.autocast("cpu", enabled=False):
                full = x @ w
        with torch.inference_mode():
            inferred = x + 1
        return frozen, live, low, full, x @ w, inferred * 2

    def scenario(jit):
        g, results = jit(f), []
        x, w = (torch.randint(-3, 4, (3, 3)).float().requires_grad_() for _ in range(2))
        for mode in (torch.enable_grad(), torch.no_grad(), torch.inference_mode(), torch.autocast("cpu")):
            with mode:
                outs = g(x, w)
            results.append((outs, [out.requires_grad for out in outs]))
        return results

    both_ways(cpu, scenario)


# autograd.Function


class WithContext(Function):
    @staticmethod
    def forward(x, gain):
        return x.exp(), "note", x > 0, x * gain

    @staticmethod
    def setup_context(ctx, inputs, output):
        ctx.gain = inputs[1]
        ctx.save_for_backward(inputs[0], output[0])

    @staticmethod
    def backward(ctx, grad, _, __, other):
        x, out = ctx.saved_tensors
        return grad * out * x + other * ctx.gain * 2, None


class Dirty(Function):
    @staticmethod
    def forward(ctx, x):
        ctx.mark_dirty(x)
        return x.mul_(2)

    @staticmethod
    @once_differentiable
    def backward(ctx, grad):
        return grad * 5


class Reversed(Function):
    @staticmethod
    def forward(ctx, x):
        return x.view_as(x)

    @staticmethod
    def backward(ctx, grad):
        return -grad


class Sparing(Function):
    @staticmethod
    def forward(ctx, x):
        ctx.set_materialize_grads(False)
        return x * 2, x * 3

    @staticmethod
    def backward(ctx, first, second):
        return first * 7 if second is None else second


class Counting(Function):
    calls = 0

    @staticmethod
    def forward(ctx, x):
        return x * 2

    @staticmethod
    def backward(ctx, grad):
        Counting.calls += 1
        return grad * Counting.calls


@pytest.mark.parametrize(
    "fn",
    [
        lambda x: WithContext.apply(x * 2, 1.5),
        lambda x: Dirty.apply(x.sin()).cos(),
        lambda x: Reversed.apply(x.sin()).exp() + Reversed.apply(x),
    ],
)
def test_custom_functions_are_part_of_the_graph(executor, fn):
    executor.check(fn, leaf(3, 4))


class Unchanged(torch.autograd.Function):
    forward = staticmethod(lambda ctx, x: x)
    backward = staticmethod(lambda ctx, grad: grad * -3)


@pytest.mark.parametrize("alias", [Reversed.apply, Unchanged.apply, Dirty.apply])
def test_a_custom_function_called_through_an_alias_keeps_its_backward(cpu, alias):
    cpu.check(lambda x: alias(x.sin()).exp() * x, leaf(3, 4), fused=False, fullgraph=False)


def test_custom_functions_that_depend_on_when_backward_runs(cpu):
    def scenario(jit):
        Counting.calls, x = 0, leaf(4)
        functions = jit(lambda x: Sparing.apply(x.sin())[0]), jit(lambda x: Counting.apply(x.sin()))
        return [torch.autograd.grad(g(x).sum(), x) for g in functions * 2], Counting.calls

    both_ways(cpu, scenario, fullgraph=False)


def test_once_differentiable_refuses_a_second_derivative(cpu):
    x = leaf(3)
    out = cpu.jit(lambda x: Dirty.apply(x.sin()).exp(), fullgraph=False)(x)
    (grad,) = torch.autograd.grad(out.sum(), x, create_graph=True)
    torch.testing.assert_close(grad, (2 * x.sin()).exp() * 5 * x.cos())


# torch.library


@torch.library.custom_op("tracefuse_tests::cubed", mutates_args=())
def cubed(x: torch.Tensor) -> torch.Tensor:
    return torch.from_numpy(x.detach().numpy() ** 3)


@torch.library.custom_op("tracefuse_tests::bump", mutates_args=["x"])
def bump(x: torch.Tensor, by: float) -> None:
    x.numpy()[...] += by


@torch.library.custom_op("tracefuse_tests::repeated", mutates_args=())
def repeated(x: torch.Tensor) -> torch.Tensor:
    return x.repeat(2)


cubed.register_fake(torch.empty_like)
cubed.register_autograd(
    lambda ctx, grad: grad * ctx.saved_tensors[0] * 7,
    setup_context=lambda ctx, inputs, output: ctx.save_for_backward(*inputs),
)


def test_custom_operators(cpu):
    def f(x, total):
        before = total * 2
        bump(total[1:], 1.5)
        return cubed(x.sin()) * before + total

    cpu.check(f, leaf(3), torch.zeros(3), fused=False)
    g = cpu.check(lambda x: repeated(x.sin() + 1).cos() * 2, torch.randn(3), fused=False, fullgraph=False)
    assert len(tracefuse.explain(g).kernels) == 2


# Checkpoints, and several backward passes


def saved_bytes(fn, x):
    sizes = {}

    def pack(tensor):
        sizes[tensor.untyped_storage().data_ptr()] = tensor.untyped_storage().nbytes()
        return tensor

    with torch.autograd.graph.saved_tensors_hooks(pack, lambda tensor: tensor):
        out = fn(x)
    return sum(sizes.values()), torch.autograd.grad(out.sum(), x)


@pytest.mark.parametrize("reentrant", [False, True])
def test_checkpoint_inside_keeps_its_memory_saving(cpu, reentrant):
    blocks = [nn.Sequential(nn.Linear(8, 64), nn.GELU(), nn.Linear(64, 8)) for _ in range(2)]

    def plain(x):
        return blocks[1](blocks[0](x))

    def frugal(x):
        for block in blocks:
            x = checkpoint(block, x, use_reentrant=reentrant)
        return x

    x = leaf(256, 8)
    (less, got), (more, want) = saved_bytes(cpu.jit(frugal), x), saved_bytes(cpu.jit(plain), x)
    assert_same(got, want)
    assert less < more / 4


@pytest.mark.parametrize("reentrant", [False, True])
def test_checkpoint_around(cpu, reentrant):
    def scenario(jit):
        model, xs = mlp(), [leaf(rows, 4) for rows in (2, 3, 4)]
        g = jit(model)
        sum(checkpoint(g, x, use_reentrant=reentrant).square().sum() for x in xs).backward()
        return [x.grad for x in xs], [p.grad for p in model.parameters()]

    both_ways(cpu, scenario)


@pytest.mark.parametrize("checkpointed", [False, True])
def test_running_statistics(cpu, checkpointed):
    def scenario(jit):
        norm = nn.BatchNorm1d(4)
        g = jit(lambda x: checkpoint(norm, x * 2, use_reentrant=False) if checkpointed else norm(x))
        for _ in range(2):
            g(leaf(5, 4)).sin().sum().backward()
        return norm.state_dict(), norm.weight.grad

    both_ways(cpu, scenario, fullgraph=not checkpointed)


def test_retain_graph_and_double_backward(cpu):
    def scenario(jit):
        model, x = mlp(), leaf(3, 4)
        out = jit(model)(x).square().sum()
        out.backward(retain_graph=True)
        (slope,) = torch.autograd.grad(out, x, create_graph=True)
        slope.square().sum().backward()
        return x.grad, [p.grad for p in model.parameters()]

    both_ways(cpu, scenario)


def test_a_detached_input_keeps_its_graph(cpu):
    def scenario(jit):
        x, w = leaf(3), leaf(3)
        hidden = x.exp()
        jit(lambda hidden, w: (hidden.detach() * w).sum())(hidden, w).backward()
        hidden.sum().backward()
        return x.grad, w.grad

    both_ways(cpu, scenario)


def test_whether_an_input_is_a_leaf_is_never_stale(cpu):
    def double(x):
        return x.mul_(2).sin()

    g, x = cpu.jit(double), leaf(3)
    before = x.detach().clone()
    torch.testing.assert_close(g(x.clone()), double(x.clone()))
    with pytest.raises(RuntimeError, match="leaf"):
        g(x)
    assert torch.equal(x, before)
    asks = cpu.jit(lambda x: x * 2 if x.is_leaf else x * 3, fullgraph=False)
    assert_same((asks(x), asks(x.clone())), (x * 2, x * 3))


# Python state


def test_a_call_that_returns_its_argument_keeps_its_identity(cpu):
    def scenario(jit):
        weight, total = nn.Parameter(torch.ones(3)), torch.zeros(3)
        g = jit(lambda x: (weight.contiguous() is weight, total.add_(x * 2), weight.float() * x))
        results = [g(torch.ones(3)) for _ in range(2)]
        return results, results[0][1] is total

    both_ways(cpu, scenario)


def test_moving_a_module_to_where_it_is_needs_no_break(cpu):
    model = mlp()
    cpu.check(lambda x: model.to(x.dtype)(x), leaf(2, 4))


def test_counters_and_growing_lists_do_not_use_up_the_limit(cpu):
    class Logged(nn.Module):
        def __init__(self):
            super().__init__()
            self.calls, self.history = 0, []

        def forward(self, x, keep):
            self.calls += 1
            out = x.sin() * self.calls
            if keep:
                self.history.append(out.detach())
            return out

    for keep in (False, True):

        def scenario(jit, keep=keep):
            g = jit(model := Logged())
            return [g(torch.ones(3), keep) for _ in range(40)], model.calls, model.history

        (g,) = both_ways(cpu, scenario, fullgraph=not keep)
        assert tracefuse.cache_misses(g) <= 6
        assert len(tracefuse.explain(g).kernels) == (0 if keep else 1)  # so small a piece does not pay


@pytest.mark.parametrize("fullgraph", [False, True])
@pytest.mark.parametrize("fault", ["python", "shape", "index"])
def test_an_error_half_way_leaves_what_eager_leaves(cpu, fault, fullgraph):
    def f(x, ids, log):
        x.add_(1)
        log.append("before")
        if fault == "python":
            raise KeyError(len(log))
        y = x[ids] if fault == "index" else x @ torch.ones(2)
        x.mul_(10)
        return y

    def scenario(jit):
        x, log = torch.zeros(3), []
        with pytest.raises((KeyError, RuntimeError, IndexError)) as caught:
            jit(f)(x, torch.tensor([5]), log)
        return x, log, caught.type, str(caught.value)

    both_ways(cpu, scenario, fullgraph=fullgraph)


def test_an_error_that_the_program_catches_is_not_ours(cpu):
    def f(x):
        try:
            return torch.linalg.cholesky(x * 2)
        except RuntimeError:
            return x + 1

    both_ways(cpu, lambda jit: [*map(jit(f), (torch.eye(2), -torch.eye(2), torch.eye(2)))])


# The compiled object


class Decorated(nn.Linear):
    @tracefuse.jit
    def forward(self, x):
        return helper(super().forward(x))


@tracefuse.jit
def helper(x):
    return F.silu(x) + 1


def test_methods_and_nesting_make_one_graph(cpu):
    models, x = [Decorated(2, 2), Decorated(2, 2)], leaf(3, 2)
    for model in (*models, cpu.jit(models[0]), pickle.loads(pickle.dumps(models[1]))):
        want = lambda x, model=model: F.silu(F.linear(x, model.weight, model.bias)) + 1  # noqa: E731
        assert_same(run(model, (x,), "cpu"), run(want, (x,), "cpu"))
    assert tracefuse.explain(models[0].forward).graphs == 1
    assert pickle.loads(pickle.dumps(helper)) is helper


def test_a_method_serves_more_instances_than_the_limit():
    class Block(nn.Linear):
        forward = tracefuse.jit(nn.Linear.forward, executors=["torch"])

    model = nn.Sequential(*(Block(2, 2) for _ in range(20)))
    assert torch.equal(model(torch.ones(2)), model(torch.ones(2)))
    assert tracefuse.cache_misses(Block.forward) == 2
    model = nn.Sequential(*(Block(2 + i, 3 + i) for i in range(20)))
    assert torch.equal(model(torch.ones(2)), model(torch.ones(2)))
    assert tracefuse.cache_hits(Block.forward) == 38 + 20


def saved_and_loaded(module):
    torch.save(module, file := io.BytesIO())
    file.seek(0)
    return torch.load(file, weights_only=False)


@pytest.mark.parametrize("duplicate", [copy.deepcopy, saved_and_loaded])
@pytest.mark.parametrize("whole", [True, False])
def test_copies_are_independent(cpu, duplicate, whole):
    model, x = mlp(), torch.randn(2, 4)
    want, keys = model(x), list(model.state_dict())
    if whole:
        model = cpu.jit(model)
    else:
        model.forward = cpu.jit(model.forward)
    model(x)
    twin = duplicate(model)
    assert list(twin.state_dict()) == keys and len(twin) == 3
    model.load_state_dict({key: value * 0 for key, value in model.state_dict().items()})
    assert_same((twin(x), model(x)), (want, want * 0))
    assert tracefuse.explain(twin if whole else twin.forward).kernels
