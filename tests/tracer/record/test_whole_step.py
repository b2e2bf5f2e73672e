"""`backward` and `autograd.grad` inside a compiled function."""

import copy
import gc
import warnings
import weakref

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint

import tracefuse
from tests.support.harness import assert_same, computed_by_torch


def network():
    model = nn.Sequential(nn.Linear(6, 8), nn.BatchNorm1d(8), nn.GELU(), nn.Linear(8, 3)).double()
    model.unused = nn.Parameter(torch.ones(2, dtype=torch.float64))
    model[0].bias.requires_grad_(False)
    return model


def batch(size=5, device="cpu"):
    return torch.randn(size, 6, dtype=torch.float64, device=device), torch.randint(3, (size,), device=device)


def train_both(executor, make_step, sizes=(5,) * 4, **options):
    """Train a model eagerly and its copy compiled, and compare everything after each step."""
    models = [network().to(executor.device)]
    models.append(copy.deepcopy(models[0]))
    eager, compiled = make_step(models[0]), executor.jit(make_step(models[1]), **options)
    for size in sizes:
        data = batch(size, executor.device)
        want, got = eager(*data), compiled(*data)
        states = [(m.state_dict(), [p.grad for p in m.parameters()]) for m in models]
        assert_same((got, got.requires_grad, states[1]), (want, want.requires_grad, states[0]))
    return compiled


def by_hand(model):
    def step(x, y):
        loss = F.cross_entropy(model(x), y)
        loss.backward()
        with torch.no_grad():
            for p in model.parameters():
                if p.grad is not None:
                    p -= 0.1 * p.grad
                    p.grad = None
        return loss

    return step


def with_optimizer(make, set_to_none=True, zero_first=False):
    def make_step(model):
        optimizer = make(model.parameters())

        def step(x, y):
            if zero_first:
                optimizer.zero_grad(set_to_none)
            loss = F.cross_entropy(model(x), y)
            loss.backward()
            nn.utils.clip_grad_norm_(model.parameters(), 0.5)
            optimizer.step()
            if not zero_first:
                optimizer.zero_grad(set_to_none)
            return loss.detach()

        return step

    return make_step


STEPS = {
    "by hand": (by_hand, 1),
    "SGD": (with_optimizer(lambda ps: torch.optim.SGD(ps, 0.1, momentum=0.9), zero_first=True), 2),
    "AdamW": (with_optimizer(lambda ps: torch.optim.AdamW(ps, 0.01)), 2),
    "foreach": (with_optimizer(lambda ps: torch.optim.AdamW(ps, 0.01, foreach=True), set_to_none=False), 2),
}


@pytest.mark.parametrize("name", STEPS)
def test_a_training_step_is_one_graph(executor, name):
    make_step, compilations = STEPS[name]
    compiled = train_both(executor, make_step)
    assert tracefuse.cache_misses(compiled) == compilations
    assert tracefuse.last_backward_traces(compiled) == []
    assert not executor.fuses or computed_by_torch(compiled) == []


def test_the_update_fuses_with_the_gradient(fusing):
    w = torch.randn(1000, device=fusing.device, requires_grad=True)
    x, want = torch.randn_like(w), w.detach().clone()

    @fusing.jit
    def step():
        (w * x).sin().sum().backward()
        w.data -= 0.1 * w.grad
        w.grad = None

    step()
    assert_same(w.detach(), want - 0.1 * (want * x).cos() * x)
    assert [kernel.bytes for kernel in tracefuse.explain(step).kernels] == [3 * w.nbytes]


def test_the_batch_size_may_vary(cpu):
    assert tracefuse.cache_misses(train_both(cpu, by_hand, sizes=(5, 7, 9, 4))) == 2


def test_gradients_accumulate_in_place(executor):
    w = torch.randn(3, 4, device=executor.device).T.requires_grad_()
    step = executor.jit(lambda: w.square().sum().backward())
    step()
    first = w.grad
    step(), step()
    assert w.grad is first and first.stride() == w.stride()
    assert_same(first, 6 * w.detach())


def two_players(model):
    def step(x, y):
        hidden = model[:3](x)
        model[3](hidden.detach()).square().mean().backward()
        with torch.no_grad():
            model[3].weight -= model[3].weight.grad
        model[3].bias.requires_grad_(False)
        loss = F.cross_entropy(model[3](hidden), y)
        model[3].bias.requires_grad_(True)
        loss.backward(retain_graph=True, inputs=[model[0].weight])
        torch.autograd.backward([loss, hidden], [None, hidden.detach()])
        return loss

    return step


def penalised(model):
    def step(x, y):
        x = x.clone().requires_grad_()
        hidden = model[:3](x)
        loss = F.cross_entropy(model[3](hidden.clone()), y) + hidden.sin().sum()
        slopes = torch.autograd.grad(loss, (x, hidden, model.unused), create_graph=True, allow_unused=True)
        assert slopes[2] is None
        (loss + slopes[0].square().sum() + slopes[1].sum()).backward()
        return x.grad

    return step


@pytest.mark.parametrize("make_step", [two_players, penalised])
def test_several_derivatives_in_one_step(executor, make_step):
    train_both(executor, make_step, sizes=(5, 5))


def test_autograd_grad_with_a_graph_that_the_caller_differentiates(executor):
    def f(x, w):
        y = x.clone()
        z = (y * w).tanh().sum() + x.exp().sum()
        return torch.autograd.grad(z, y, create_graph=True)

    executor.check(f, torch.randn(4, requires_grad=True), torch.randn(4, requires_grad=True))


def test_a_freed_graph_raises_as_in_eager(cpu):
    w = torch.randn(3, requires_grad=True)

    def f(again, keep):
        loss = w.sin().sum()
        loss.backward(retain_graph=keep)
        if again:
            loss.backward()
        return loss

    cpu.jit(f)(False, True).backward()
    assert_same(w.grad, 2 * w.detach().cos())
    for call in (lambda: cpu.jit(f)(False, False).backward(), lambda: cpu.jit(f)(True, False)):
        with pytest.raises(RuntimeError, match="second time"):
            call()


def test_mistakes_raise_eagers_errors(cpu):
    w = torch.randn(3, requires_grad=True)
    with pytest.raises(RuntimeError, match="only for scalar outputs"):
        cpu.jit(lambda: (w * 2).backward())()
    with pytest.raises(RuntimeError, match="does not require grad"):
        cpu.jit(lambda: w.detach().sum().backward())()


@pytest.mark.parametrize("register", ["register_hook", "register_prehook"])
@pytest.mark.parametrize("warm", [0, 2])
def test_a_hook_on_an_accumulator_node_is_called(cpu, register, warm):
    (w, other), calls = (torch.randn(3, requires_grad=True) for _ in "ab"), []
    step = cpu.jit(lambda w: w.square().sum().backward(), fullgraph=False)
    node = torch.autograd.graph.get_gradient_edge(w).node
    for _ in range(warm):
        step(w)
    assert step.entries or not warm  # a node that is merely held breaks nothing
    getattr(node, register)(lambda *_: calls.append(1))
    step(other), step(w), step(w)
    assert calls == [1, 1] and "accumulator" in str(tracefuse.explain(step))
    assert_same(w.grad, 2 * (warm + 2) * w.detach())


@pytest.mark.parametrize("register", ["register_hook", "register_post_accumulate_grad_hook"])
def test_a_hook_added_later_is_called(cpu, register):
    w, calls = torch.randn(3, requires_grad=True), []
    step = cpu.jit(lambda: w.square().sum().backward(), fullgraph=False)
    step(), step()
    getattr(w, register)(lambda _: calls.append(1))
    step()
    assert calls == [1] and "has a hook" in str(tracefuse.explain(step))
    assert_same(w.grad, 6 * w.detach())


def test_a_parameter_that_stays_frozen_is_a_break(cpu):
    w = torch.randn(3, requires_grad=True)
    with pytest.raises(tracefuse.GraphBreakError, match="leaves `requires_grad` of an input off"):
        cpu.jit(lambda: w.requires_grad_(False).sin())()
    assert w.requires_grad


def test_a_gradient_that_leaves_the_call_is_a_break(cpu):
    with pytest.raises(tracefuse.GraphBreakError, match="through x, whose graph is outside the call"):
        cpu.jit(lambda x: x.sin().sum().backward())(torch.randn(3, requires_grad=True) * 2)


@pytest.mark.parametrize("reentrant", [False, True])
def test_a_checkpointed_call_is_computed_again_with_the_same_mask(executor, reentrant):
    a, b = (torch.randn(8, 8, dtype=torch.float64, device=executor.device, requires_grad=True) for _ in "ab")

    def block(a):
        return F.dropout((a @ a).tanh(), 0.5) @ b

    def step(wrap):
        a.grad = b.grad = None
        y = wrap(block, a)
        y.sin().sum().backward()
        return y.detach(), a.grad, b.grad

    results, products = [], []
    for wrap in (lambda f, x: f(x), lambda f, x: checkpoint(f, x, use_reentrant=reentrant)):
        torch.manual_seed(0)
        results.append((compiled := executor.jit(step))(wrap))
        products.append(str(tracefuse.last_traces(compiled)[-1]).count("aten.mm."))
    assert_same(*results)
    assert products == [6, 7]


def test_a_step_that_fails_changes_what_eager_changes(cpu):
    models = [network()]
    models.append(copy.deepcopy(models[0]))
    make_step, (x, y) = STEPS["AdamW"][0], batch()
    for step in (make_step(models[0]), cpu.jit(make_step(models[1]))):
        step(x, y), step(x, y)
        with pytest.raises(IndexError, match="out of bounds"):
            step(x, y + 3)
        step(x, y)
    assert_same(models[1].state_dict(), models[0].state_dict())


def test_a_scheduler_may_step_inside(cpu):
    def make_step(model):
        optimizer = torch.optim.SGD(model.parameters(), 0.1)
        scheduler = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, 20)
        step = with_optimizer(lambda _: optimizer)(model)
        return lambda x, y: (step(x, y), scheduler.step())[0]

    assert tracefuse.cache_misses(train_both(cpu, make_step, sizes=(5,) * 6)) == 2


def test_an_input_that_stops_being_a_leaf_passes_its_gradient_on(cpu):
    w = torch.randn(3, requires_grad=True)
    step = cpu.jit(lambda x: x.sum().backward(), fullgraph=False)
    step(w)
    with warnings.catch_warnings(action="error"):
        step(w * 2)
    assert w.grad.tolist() == [3.0] * 3


@pytest.mark.parametrize("inside", [True, False])
def test_backward_reads_what_data_has_put_into_a_saved_tensor(executor, inside):
    def step(x, w):
        y = (x * w).sigmoid()
        y.data.round_()
        w.data[0] = 3.0
        loss = (y + x * w.detach()).sum() + (x * x * w).sum()
        w.data.mul_(2)
        return loss.backward() if inside else loss

    def gradients(step):
        x, w = (torch.linspace(-1, n, 4, device=executor.device, requires_grad=True) for n in (1, 2))
        if (loss := step(x, w)) is not None:
            loss.backward()
        return x.grad, w.grad

    with warnings.catch_warnings(action="ignore", category=tracefuse.TracefuseWarning):
        assert_same(gradients(executor.jit(step, fullgraph=False)), gradients(step))


@pytest.mark.filterwarnings("ignore:tracefuse", "ignore:Anomaly", "ignore:Error detected")
def test_anomaly_detection_sees_a_backward_that_was_compiled_before(cpu):
    step = cpu.jit(lambda x: x.sqrt().mul(0).sum().backward(), fullgraph=False)
    step(torch.zeros(2, requires_grad=True))
    with torch.autograd.detect_anomaly(), pytest.raises(RuntimeError, match="SqrtBackward0"):
        step(torch.zeros(2, requires_grad=True))


def test_no_recording_keeps_the_batch_or_the_gradients_of_its_call(cpu):
    model = nn.Sequential(nn.Linear(6, 3), nn.Tanh()).double()
    optimizer = torch.optim.Adam(model.parameters())
    step, seen = cpu.jit(lambda x: (model(x).sum().backward(), optimizer.step())), []
    for _ in range(2):
        step(x := batch()[0])
        seen += [weakref.ref(x), weakref.ref(model[0].weight.grad)]
    del x
    optimizer.zero_grad()
    gc.collect()
    assert [reference() for reference in seen] == [None] * 4
