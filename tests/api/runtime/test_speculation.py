"""A program that reads values out of tensors is one graph while it keeps to one path."""

import copy
import math

import pytest
import torch
from torch import nn

import tracefuse
from tests.support.harness import assert_same, run
from tracefuse.tracer import prims, torch_calls
from tracefuse.tracer.trace import flatten

pytestmark = pytest.mark.filterwarnings("error::tracefuse.TracefuseWarning")

WARM = 4  # calls, of which the last is the first as one graph


def is_one_graph(f):
    report = tracefuse.explain(f)
    return report.graphs == 1 and any("path of its first" in item.reason for item in report.fallbacks)


def busy(x):
    """Enough calls for one graph to pay."""
    for _ in range(12):
        x = (x * 0.9).abs() - x * 0.05
    return x


def newton(a):
    x = a.clone()
    while ((x * x - a).abs() / a).max() > 1e-3:
        x = 0.5 * (x + a / x)
    return x


def newton_by_item(a):
    x, error = a.clone(), math.inf
    while error > 1e-3:
        x = 0.5 * (x + a / x)
        error = ((x * x - a).abs() / a).max().item()
    return x


def until_close(a):
    x, old = a.clone(), a * 0
    while not torch.allclose(x, old, rtol=1e-3):
        x, old = 0.5 * (x + a / x), x
    return busy(x)


def counted(a):
    steps = int((a > 3).sum().clamp(max=1)) + a.max().long().clamp(max=2).item()
    for _ in range(steps):
        a = busy(a)
    return a


def clipped(a):
    norm = math.sqrt(a.square().sum().item())
    scale = min(1.0, 10 / (norm + 1e-6))
    return busy(a).add(a * scale, alpha=-norm / 100) - abs(-norm) ** 0.5, norm


@pytest.mark.parametrize("fn", [newton, newton_by_item, until_close, counted, clipped])
def test_another_path_gives_eagers_result(cpu, fn):
    f = cpu.jit(fn, fullgraph=False)
    for call, top in enumerate([50] * WARM + [50, 1.5, 50]):
        args = (torch.linspace(1, top + call / 100, 16).requires_grad_(),)
        assert_same(run(f, args, "cpu"), run(fn, args, "cpu"))
        assert is_one_graph(f) == (call >= WARM - 1 and (top == 50 or fn is clipped))
    assert tracefuse.cache_misses(f) <= 7


def test_a_failed_check_leaves_no_trace(fusing):
    def step(x, state, bank, log):
        state.mul_(0.5).add_(busy(x))
        bank[3] = x + bank[3]
        log["calls"] += 1
        noise = torch.rand_like(x)
        if x.sum() > 0:
            state.add_(noise)
        return state * 2

    outcomes, f = [], fusing.jit(step, fullgraph=False)
    for fn in (step, f):
        torch.manual_seed(0)
        state, bank = (torch.zeros(shape, device=fusing.device) for shape in ((8,), (2**16, 8)))
        log, signs = {"calls": 0}, [1] * 6 + [-1, 1]
        results = [fn(torch.full_like(state, sign), state, bank, log) for sign in signs]
        outcomes.append((results, state, bank, log, torch.rand(2)))
    assert_same(*outcomes)
    assert is_one_graph(f)


def test_a_branch_still_protects_an_index(cpu):
    def look_up(table, ids):
        return busy(table[ids] if (ids < len(table)).all() else table[:2])

    f, table = cpu.jit(look_up, fullgraph=False), torch.randn(4, 3)
    for ids in [[1, 2]] * WARM + [[1, 10**9], [0, 1]]:
        args = table, torch.tensor(ids)
        assert_same(f(*args), look_up(*args))
    assert is_one_graph(f)


@pytest.mark.parametrize(
    ("formula", "error"),
    [
        (lambda s: 1 / s, ZeroDivisionError),
        (lambda s: math.sqrt(s - 1), ValueError),
        (lambda s: s**-1, ZeroDivisionError),
    ],
)
def test_pythons_errors_are_raised(cpu, formula, error):
    f = cpu.jit(lambda x: busy(x) * formula(x.sum().item()), fullgraph=False)
    for _ in range(WARM):
        f(torch.ones(4))
    assert is_one_graph(f)
    with pytest.raises(error):
        f(torch.zeros(4))


@pytest.mark.parametrize(
    "use",
    [lambda x, s: x.add(x, alpha=s), lambda x, s: x.addcmul(x, x, value=s), lambda x, s: x.lerp(x * 2, s)],
)
def test_a_factor_that_overflows_raises(cpu, use):
    f, x = cpu.jit(lambda x, t: use(busy(x), t.item()), fullgraph=False), torch.ones(4)
    for value in (*range(2, 2 + WARM), math.inf):
        f(x, torch.tensor(value, dtype=torch.float64))
        assert is_one_graph(f) or value < 1 + WARM
    with pytest.raises(RuntimeError, match="overflow"):
        f(x, torch.tensor(1e300, dtype=torch.float64))


USES = {
    "text": lambda x, s: (x, f"{s:.3f}"),
    "float": lambda x, s: x * float(s),
    "round": lambda x, s: x * round(s),
    "log": lambda x, s: x * math.log(s),
    "types": lambda x, s: (x * s, isinstance(s, float), type(s).__name__, torch.is_tensor(s)),
    "0-d": lambda x, s: x.sum() * s,
    "half": lambda x, s: x.half() * (s * 1e-9) * 1e4,
    "integers": lambda x, s: (x * 9).long() * s,
    "filled": lambda x, s: torch.full_like(x, s) + torch.tensor(s),
    "int wins": lambda x, s: (x, type(max(5, s)).__name__),
    "nan": lambda x, s: (x * max(s * math.inf - math.inf, 1.0), x * max(1.0, s * math.inf - math.inf)),
    "truth": lambda x, s: x * (2 if s - 4 else 3),
    "key": lambda x, s: x * {4.0: 2}.get(s, 3),
}


@pytest.mark.parametrize("use", USES.values(), ids=USES)
def test_a_float_is_never_taken_from_an_earlier_call(cpu, use):
    def fn(x):
        s = x.sum().item()
        return use(busy(x), s)

    f = tracefuse.jit(fn, executors=["torch"], on_error="raise")
    for value in [1.0] * WARM + [2.0, 1.0, 0.25]:
        x = torch.full((4,), value)
        assert_same(f(x), fn(x))


def test_a_path_that_keeps_changing_is_given_up(cpu):
    f, counts = cpu.jit(newton, fullgraph=False), []
    for call in range(30):
        a = torch.linspace(1, 50 if call < WARM or call % 2 else 5000, 16)
        assert_same(f(a), newton(a))
        counts.append(tracefuse.cache_misses(f))
    assert not tracefuse.explain(f).kernels and counts[WARM] == counts[-1] <= 5


@pytest.mark.parametrize("options", [{}, {"weight_decay": 0.1, "maximize": True, "foreach": True}])
def test_adafactor_is_one_graph(cpu, options):
    model, outcomes = nn.Sequential(nn.Linear(6, 5), nn.Linear(5, 3)), []
    for jit in (lambda step: step, lambda step: cpu.jit(step, fullgraph=False)):
        torch.manual_seed(0)
        optimizer = torch.optim.Adafactor(weights := [*copy.deepcopy(model).parameters()], **options)
        step = jit(optimizer.step)
        for call in range(8):
            for weight in weights:
                weight.grad = torch.randn_like(weight) * 10.0 ** (call % 3)
            step()
        outcomes.append((weights, optimizer.state_dict()["state"]))
    assert_same(*outcomes)
    assert is_one_graph(step) and tracefuse.cache_misses(step) <= 7


def test_a_training_step_that_returns_its_loss(cpu):
    def step(model, optimizer, x):
        optimizer.zero_grad()
        loss = busy(model(x)).square().mean()
        loss.backward()
        optimizer.step()
        assert math.isfinite(loss.item())
        return loss.item()

    net, batches, outcomes = nn.Linear(4, 4), torch.randn(6, 5, 4), []
    for fn in (step, f := cpu.jit(step, fullgraph=False)):
        model = copy.deepcopy(net)
        optimizer = torch.optim.SGD(model.parameters(), 0.1)
        losses = [fn(model, optimizer, x) for x in batches]
        outcomes.append((torch.tensor(losses), [*map(type, losses)], model.state_dict()))
    assert_same(*outcomes)
    assert is_one_graph(f)


def test_it_is_not_exported(cpu, tmp_path):
    f, a = cpu.jit(newton, fullgraph=False), torch.linspace(1, 50, 16)
    for _ in range(WARM):
        f(a)
    with pytest.raises(tracefuse.TracefuseError, match="path of its first calls"):
        tracefuse.export(f, tmp_path / "newton")


def test_no_kernel_follows_an_index_before_its_check(fusing):
    """On a GPU a bad index is a device-side assert, from which no call recovers."""

    def look_up(table, ids):
        last = (ids * 2).max()
        return last, busy(table[ids].sum() if last < 2 * len(table) else table[0])

    f = fusing.jit(look_up, fullgraph=False)
    for _ in range(WARM):
        f(torch.randn(4, device=fusing.device), torch.tensor([1, 2], device=fusing.device))
    ops = tracefuse.last_traces(f)[-1].ops
    check = next(position for position, op in enumerate(ops) if op.symbol is torch_calls.require)
    assert [prims.take in {op.symbol for op in flatten(part)} for part in (ops[:check], ops[check:])] == [
        False,
        True,
    ]
