"""Programs that are not one graph run in pieces, and the pieces are fused."""

import contextlib
import copy
import logging
import os
import random
import threading
import warnings

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint

import tracefuse
from tests.support.harness import assert_same, run

pytestmark = pytest.mark.filterwarnings("error::tracefuse.TracefuseWarning")


def split(executor, fn, **options):
    return executor.jit(fn, fullgraph=False, **options)


def branch(x):
    y = x.tanh() * 2
    return y.exp() + 1 if y.sum() > 0 else y.cos() - 1


def item(x):
    return (x.sin() / x.square().sum().item()).exp()


def nonzero(x):
    y = x.sin() * 2
    return (y[(y > 0).nonzero(as_tuple=True)].exp() + y[y < 0].sum()).tanh()


def loop(x):
    y = x.abs() * 9
    while y.max() > 1:
        y = (y / 2).tanh() * y.sqrt()
    return y + 1


def views_and_writes(x):
    y = x * 2
    row = y[1]
    count = int((y > 0).sum())
    row.mul_(count)
    print(end="")
    y[0, :2] = 0.5
    return y.sin(), row, y.t()


def through_numpy(x):
    y = x.sin() + 1
    array = y.detach().clone().numpy()
    shared = torch.from_numpy(array)
    before = shared * 2
    array[:] = np.arange(3)
    return (before + shared) * y.cos()


def gradient_inside(x):
    hidden = x.sin() * 2
    energy = hidden.square().sum()
    (force,) = torch.autograd.grad(energy, hidden, create_graph=True)
    return (force * x).tanh()


def late_hook(x):
    hidden = x.exp() + 1
    out = hidden.square() * 2
    hidden.register_hook(lambda grad: grad * 3)
    return out


def modes(x):
    y = x.sin() * 2
    y.tolist()
    with torch.no_grad():
        peak = y.abs().amax()
    with torch.autocast("cpu", dtype=torch.bfloat16):
        product = y.round() @ y.round().T
    with torch.inference_mode():
        frozen = y + 1
    return y / peak, product, frozen, frozen.is_inference(), y @ y.T


class Doubled(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return x + x.max().item()

    @staticmethod
    def backward(ctx, grad):
        return grad * 2


def custom_function(x):
    return Doubled.apply(x.sin() + 1).cos() * 2


def checkpointed(x):
    y = x.sin() * x.max().item()
    return checkpoint(branch, y, use_reentrant=False).square() + 1


def transformed(x):
    return torch.vmap(torch.dot)(x.sin() + 1, x).tanh() * 2


def legacy_constructors(x):
    y = x.sin() * x.max().item()
    return torch.Tensor(y.detach() + 1).cos() * torch.autograd.Variable(y * 2).exp() * y


class Tagged(torch.Tensor):
    pass


def subclassed(x):
    return ((x.sin() * 2).as_subclass(Tagged) + x.cos()).as_subclass(torch.Tensor).exp() * 2


def cond(x):
    y = x.detach().sin() + 1
    return torch.cond(y.sum() > 0, torch.sin, torch.cos, (y,)).exp() * x


@pytest.mark.parametrize("fn", [branch, item, nonzero, loop, views_and_writes])
def test_pieces_are_fused(executor, fn):
    g = split(executor, fn)
    for sign in (1, -1, 1):
        args = (((torch.rand(4, 3) - 0.2) * sign).requires_grad_(),)
        assert_same(run(g, args, executor.device), run(fn, args, executor.device))
        report = tracefuse.explain(g)
        assert report.graphs >= 2 and (len(report.kernels) >= 2 or not executor.fuses)
    assert any(fallback.line and fallback.line.file == __file__ for fallback in report.fallbacks)
    assert all(line.file == __file__ for kernel in report.kernels for line in kernel.lines)
    assert len({id(trace) for trace in tracefuse.last_traces(g) if trace.stage == "record"}) == report.graphs


@pytest.mark.parametrize(
    "fn",
    [
        legacy_constructors,
        subclassed,
        through_numpy,
        gradient_inside,
        late_hook,
        modes,
        custom_function,
        checkpointed,
        transformed,
        cond,
    ],
)
def test_what_could_notice_the_delay(cpu, fn):
    g = split(cpu, fn)
    for _ in range(2):
        args = (torch.randn(4, 3, requires_grad=True),)
        assert_same(run(g, args, "cpu"), run(fn, args, "cpu"))
    assert tracefuse.explain(g).kernels


def test_values_that_differ_on_every_call_stop_compiling(cpu):
    for fn in (item, nonzero):
        g = split(cpu, fn)
        for _ in range(30):
            x = torch.randn(9, 7)
            torch.testing.assert_close(g(x), fn(x))
        assert tracefuse.cache_misses(g) <= 10 and tracefuse.cache_hits(g) >= 24


def test_side_effects_happen_once_per_call(cpu, capsys, caplog):
    seen = []

    def f(x):
        seen.append(y := x.sin() * 2)
        print("sum", y.sum())
        logging.getLogger("program").warning("halfway")
        return y.cos() + random.random()

    g, x = split(cpu, f), torch.zeros(3)
    random.seed(0)
    results = [g(x) for _ in range(3)]
    random.seed(0)
    assert_same(results, [torch.ones(3) + random.random() for _ in range(3)])
    assert capsys.readouterr().out == "sum tensor(0.)\n" * 3 and caplog.messages.count("halfway") == 3
    assert [type(y) for y in seen] == [torch.Tensor] * 3 and not vars(seen[0])


def test_nothing_goes_stale(cpu, monkeypatch):
    class Net(nn.Linear):
        def forward(self, x):
            return branch(super().forward(x)) * int(os.environ.get("TRACEFUSE_TEST_GAIN", "1"))

    model, x = nn.Sequential(Net(3, 3)), torch.randn(2, 3)
    g = split(cpu, model)
    changes = [
        lambda: model[0].register_forward_hook(lambda module, args, out: out + 1),
        lambda: monkeypatch.setenv("TRACEFUSE_TEST_GAIN", "3"),
        lambda: monkeypatch.setattr(Net, "forward", lambda self, x: item(x)),
    ]
    for change in [lambda: None, *changes]:
        change()
        torch.testing.assert_close(g(x), model(x))


def test_blocks_without_a_break_skip_their_python(cpu):
    class Block(nn.Sequential):
        def __init__(self):
            super().__init__(nn.Linear(3, 3), nn.Tanh(), nn.Linear(3, 3), nn.GELU())

    class Choosing(Block):
        def forward(self, x):
            return branch(super().forward(x))

    model, kept = nn.Sequential(Block(), Choosing(), Block()), []
    g = split(cpu, model)
    for _ in range(2):
        args = (torch.randn(2, 3, requires_grad=True),)
        assert_same(run(g, args, "cpu"), run(model, args, "cpu"))
    assert [trace.name for trace in tracefuse.last_traces(g) if trace.stage == "record"].count("Block") == 2

    def saliency(x):
        return torch.autograd.grad(model(x).sum(), kept.pop())

    model[0][1].register_forward_hook(lambda module, args, out: kept.append(out))
    assert_same(split(cpu, saliency)(*args), saliency(*args))


def test_seeding_inside(cpu):
    def f(x):
        first = torch.rand_like(x) * 2
        torch.manual_seed(5)
        second = torch.rand_like(x) * 2
        torch.manual_seed(5)
        return first, second, torch.rand_like(x) * 2

    first, second, third = split(cpu, f)(torch.ones(8))
    assert torch.equal(second, third) and not torch.equal(first, second)


def test_errors_are_raised_where_eager_raises_them(cpu):
    def f(x, ids, log):
        x.add_(1)
        log.append(x * 2)
        try:
            y = x[ids] * 2
        except IndexError:
            y = x.sum().item() * x
        log.append(y + 1)
        return F.embedding(ids, y[:, None].expand(-1, 2))

    g = split(cpu, f)
    for index in (0, 7, 0):
        outcomes = []
        for fn in (g, f):
            x, log, result = torch.zeros(3), [], None
            with pytest.raises(IndexError) if index else contextlib.nullcontext():
                result = fn(x, torch.tensor([index]), log)
            outcomes.append((x, log, result))
        assert_same(*outcomes)


def suppressed(x, ids):
    y = x.sin() * x.max().item()
    with contextlib.suppress(IndexError):
        y = y[ids]
    return y * 2


def refused_write(x, ids):
    y = (x.sin() * x.max().item()).expand(2, -1)
    try:
        y.add_(1)
    except RuntimeError:
        y = y - 1
    return y * 2


@pytest.mark.parametrize("fn", [suppressed, refused_write])
def test_a_handler_gets_the_errors_of_its_block(cpu, fn):
    args = torch.randn(3), torch.tensor([7])
    assert_same(split(cpu, fn)(*args), fn(*args))


def test_a_handler_does_not_swallow_an_earlier_error(cpu):
    def f(x, ids, weight):
        x.sum().item()
        x[ids] * 2
        try:
            scale = x.max().item()
        except IndexError:
            scale = 0
        weight.sub_(scale + 1)

    weight = torch.zeros(2)
    with pytest.raises(IndexError):
        split(cpu, f)(torch.ones(3), torch.tensor([7]), weight)
    assert not weight.any()


def test_running_out_of_memory_reaches_the_handler(cpu):
    def huge(y):
        return y.new_ones(2**50).cumsum(0)

    def f(x):
        y = item(x)
        try:
            z = huge(y)
        except (torch.OutOfMemoryError, RuntimeError):
            z = y
        return z * 2

    x = torch.randn(3)
    assert_same(split(cpu, f)(x), f(x))


def rewritten_then_asked(x):
    hidden = x.sin() * 2
    hidden.relu_()
    hidden[0].mul_(3)
    return torch.autograd.grad((hidden.square() * x).sum(), hidden)


def storage_written(x):
    y = x.detach().clone()
    storage = y.untyped_storage()
    before = y * 2 + 1
    storage.fill_(0)
    return before, y + 1


def swapped(x):
    a, b = x.detach() + 1, x.detach() * x.max().item()
    a.tolist(), b.tolist()
    before = a * 2 - b
    torch._C._swap_tensor_impl(a, b)
    return before, a * 2 - b


def parameter_through_numpy(x):
    weight = nn.Parameter(x.detach().clone(), requires_grad=False)
    array = weight.numpy()
    before = weight * 2
    array[:] = 0
    return before + x.sin() * 2


gain = [1.0]


@torch.library.custom_op("graph_breaks::amplified", mutates_args=())
def amplified(x: torch.Tensor) -> torch.Tensor:
    return x * gain[0]


amplified.register_fake(torch.empty_like)


def operator_with_state(x):
    gain[0] = x.max().item()
    y = amplified(x.detach().sin())
    gain[0] = 0.0
    return y + 1


@pytest.mark.parametrize(
    "fn", [rewritten_then_asked, storage_written, swapped, parameter_through_numpy, operator_with_state]
)
def test_writes_keep_their_place(cpu, fn):
    x = torch.randn(4, 3, requires_grad=True)
    assert_same(split(cpu, fn)(x), fn(x))


def test_an_operator_on_a_list_keeps_its_gradient(cpu):
    warnings.filterwarnings("ignore", ".*autograd.Function that runs unseen")  # from torch 2.14 on

    @torch.library.custom_op("graph_breaks::doubled", mutates_args=())
    def doubled(xs: list[torch.Tensor]) -> list[torch.Tensor]:
        return [x * 2 for x in xs]

    doubled.register_fake(lambda xs: [torch.empty_like(x) for x in xs])
    doubled.register_autograd(lambda ctx, grads: ([grad * 3 for grad in grads],))
    x = torch.randn(3, requires_grad=True)
    cpu.check(lambda x: doubled([x.sin()])[0] * 2 + x, x, fused=False, fullgraph=False)


def test_a_blocks_own_call_runs_once(cpu):
    class Doubling(nn.Sequential):
        def __call__(self, x):
            return super().__call__(x * 2)

    block = Doubling(nn.Linear(3, 3), nn.Tanh(), nn.Linear(3, 3), nn.GELU())
    cpu.check(lambda x: block(branch(x)), torch.randn(2, 3, requires_grad=True), fused=False, fullgraph=False)


def test_a_whole_adversarial_step(cpu):
    def step(generator, critic, optimizers, noise):
        fake = generator(noise).tanh()
        losses = []
        for optimizer, sign in zip(optimizers, (1, -1)):
            optimizer.zero_grad()
            loss = F.softplus(sign * critic(fake.detach() if sign > 0 else fake)).mean()
            loss.backward()
            optimizer.step()
            losses.append(loss.item())
        return losses

    models, noise, results = (nn.Linear(3, 4), nn.Linear(4, 1)), torch.randn(5, 3), []
    for fn in (step, split(cpu, step)):
        generator, critic = copy.deepcopy(models)
        optimizers = [torch.optim.Adam(model.parameters()) for model in (critic, generator)]
        losses = [fn(generator, critic, optimizers, noise) for _ in range(4)]
        results.append((losses, generator.state_dict(), critic.state_dict()))
    assert_same(results[1], results[0])


@pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::FutureWarning")
def test_torchscript_threads_and_nested_functions(cpu):
    scripted, inner = torch.jit.trace(torch.tanh, torch.ones(1)), cpu.jit(lambda x: x.exp() + 1)

    def f(x):
        y, box = inner(scripted(x.sin() * 2) + 1) * 2, []
        worker = threading.Thread(target=lambda: box.append(y.cos()))
        worker.start()
        worker.join()
        return box[0] * y

    args = (torch.randn(3, requires_grad=True),)
    assert_same(run(split(cpu, f), args, "cpu"), run(f, args, "cpu"))


def test_exact_type_tests(cpu):
    def scale(x):
        return x * 2 if type(x) is torch.Tensor else x * 3

    def f(x, n):
        weight = nn.Parameter(x.cos() + 1)
        return scale(x.sin() + 1).exp() * n, type(weight).__name__

    def count(x, n):
        return x * n if type(n) is int else x

    for fn in (f, count):
        g, x = split(cpu, fn), torch.randn(3)
        assert_same([g(x, n) for n in (2, 3, 4)], [fn(x, n) for n in (2, 3, 4)])


@pytest.mark.filterwarnings("ignore:.*(nested tensors|LSTM with projections)")
def test_library_layers_that_the_recorder_leaves_alone(cpu):
    lstm, padding = nn.LSTM(8, 9, proj_size=8), torch.tensor([[False, False, True]])
    encoder = nn.TransformerEncoder(nn.TransformerEncoderLayer(8, 2, 8, batch_first=True), 1).eval()

    def f(x):
        hidden = lstm(x.sin() * 2)[0].tanh() + 1
        with torch.no_grad():
            return hidden, encoder(hidden, src_key_padding_mask=padding)

    cpu.check(f, torch.randn(1, 3, 8, requires_grad=True), fused=False, fullgraph=False)


def test_a_break_on_the_first_call_alone_is_forgotten(cpu):
    class Calibrated(nn.Module):
        scale = None

        def forward(self, x):
            self.scale = self.scale or x.std().item()
            return x / self.scale

    for model in (Calibrated(), nn.LazyLinear(2)):
        g, x = split(cpu, model), torch.randn(3)
        with warnings.catch_warnings(action="ignore"):
            first = g(x)
        assert_same([first, g(x), g(x)], [model(x)] * 3)
        report = tracefuse.explain(g)
        assert report.graphs == 1 and all(f.reason == "a library call" for f in report.fallbacks)


def test_fullgraph_names_the_line(cpu):
    with pytest.raises(tracefuse.GraphBreakError, match=r"y\.sum\(\) > 0"):
        cpu.jit(branch)(torch.ones(3))


def test_what_is_wholly_eager_warns_once(cpu):
    def listed(x):
        return x.tolist()

    g, x = split(cpu, branch), torch.ones(2)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        assert [type(g(x.as_subclass(Tagged))) for _ in range(2)] == [Tagged] * 2
        h = split(cpu, listed)
        assert h(x) == h(x) == [1, 1]
        torch.testing.assert_close(torch.func.grad(split(cpu, torch.sum))(x), x)
    assert len(caught) == 3 and "x.tolist()" in str(caught[1].message)


@pytest.fixture
def dynamo(cpu):
    """`torch.compile` by the backend's name, and the functions that the backend has made."""
    torch.compiler.reset()
    stages = []

    def note(trace):
        stages.append(trace)
        return trace

    options = {"executors": ["cpu"], "on_error": "raise", "transforms": [note]}
    yield (lambda fn, **more: torch.compile(fn, backend="tracefuse", options=options, **more)), stages
    torch.compiler.reset()


def test_backend_resumes_with_an_input_as_output(dynamo):
    compile, traces = dynamo

    def f(x):
        hidden = branch(x)
        torch._dynamo.graph_break()
        return hidden, x, hidden.square().mean()

    g = compile(f)
    for rows in (3, 4, 5):
        args = (torch.rand(rows, 2, requires_grad=True),)
        assert_same(run(g, args, "cpu"), run(f, args, "cpu"))
    assert len(traces) >= 3


def test_backend_with_higher_order_operators(dynamo):
    compile, traces = dynamo

    class Through(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            return x.round()

        @staticmethod
        def backward(ctx, grad):
            return grad * 2

    def f(x, scale):
        y = Through.apply(x * scale).sin()
        y.register_hook(lambda grad: grad + 1)
        return checkpoint(torch.cos, y, use_reentrant=False) * 2

    g = compile(f)
    for scale in (1.5, 2.5, 3.5):
        args = (torch.randn(5, requires_grad=True), scale)
        assert_same(run(g, args, "cpu"), run(f, args, "cpu"))
    assert traces


def test_backend_accepts_a_mode_and_jit_inside(dynamo):
    model, x = nn.Sequential(tracefuse.jit(nn.Linear(2, 2)), nn.GELU()), torch.randn(3, 2)
    torch.testing.assert_close(torch.compile(model, backend="tracefuse", mode="max-autotune")(x), model(x))
