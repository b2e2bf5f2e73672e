"""Idioms of real programs that need no graph break, no recompilation, and must not go stale."""

import dataclasses
import functools
import numbers
import operator
import types

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn

import tracefuse
from tests.support.harness import assert_same, run


def compiled(fn, **options):
    return tracefuse.jit(fn, **{"executors": ["torch"], "on_error": "raise", "fullgraph": True, **options})


def agree(g, f, *args):
    assert_same(run(g, args, "cpu"), run(f, args, "cpu"))


def test_a_distribution_is_one_graph_and_still_checks_its_arguments(executor):
    def f(mean, scale):
        # Using torch.compile turns the default off for the whole process.
        return torch.distributions.Normal(mean, scale, validate_args=True).log_prob(mean * 2)

    g = executor.check(f, torch.randn(3, requires_grad=True), torch.rand(3) + 1, fused=False)
    with pytest.raises(ValueError, match="Expected parameter scale"):
        g(torch.randn(3, device=executor.device, requires_grad=True), -torch.ones(3, device=executor.device))
    assert tracefuse.cache_misses(g) == 1


def test_a_failed_check_leaves_only_the_writes_before_it(executor):
    def f(x, count):
        count.add_(1)
        if not (x > 0).all().item():
            raise ValueError(f"{x.min():.0f} is too small")
        count.mul_(10)

    g, count = executor.jit(f), torch.zeros(2, device=executor.device)
    g(torch.ones_like(count), count)
    with pytest.raises(ValueError, match="-1 is too small"):
        g(-torch.ones_like(count), count)
    assert count.tolist() == [11, 11]


def test_a_failed_check_that_the_program_catches_is_no_fault():
    def f(x):
        try:
            if x.isnan().any() or x.sum() < 0:
                raise ValueError
        except ValueError:
            return x * 3
        return x * 2

    g = compiled(f)
    assert [g(torch.tensor([v])).item() for v in (1.0, -1.0, 2.0)] == [2, -3, 4]


@pytest.mark.filterwarnings("ignore::tracefuse.TracefuseWarning")
def test_a_quantile_out_of_range_raises():
    with pytest.raises(RuntimeError, match="range"):
        compiled(torch.nanquantile, fullgraph=False)(torch.randn(5), torch.tensor([0.5, 1.5]))


def test_a_position_in_a_tensor(executor):
    def f(x, t):
        y = x * x[None, 1, ..., t, None] + x[t]
        y[t, 1:] = x[t, t].sum()
        return y

    g = executor.check(f, torch.randn(3, 4, 5, requires_grad=True), torch.tensor(-2))
    assert tracefuse.explain(g).graphs == 1


@pytest.mark.filterwarnings("ignore::tracefuse.TracefuseWarning")
@pytest.mark.parametrize("f", [lambda x, t: x[t], lambda x, t: x[t].add_(1) * 2])
def test_the_view_at_such_a_position_still_shares_memory(f):
    mine, eagers = torch.zeros(3, 2), torch.zeros(3, 2)
    compiled(f, fullgraph=False)(mine, torch.tensor(1)).add_(5)
    f(eagers, torch.tensor(1)).add_(5)
    assert mine.any() and torch.equal(mine, eagers)


@pytest.mark.parametrize(
    "f",
    [
        lambda x, step, rate: x[torch.arange(len(x)), 0] / len(x),
        lambda x, step, rate: (x * torch.tensor([step, 1, step / 2]), torch.tensor(step), x.new_tensor(rate)),
        lambda x, step, rate: x * rate + np.exp(-step / 10) / np.sqrt(x.shape[0]),
        lambda x, step, rate: x + torch.full((3,), step / 7),
        lambda x, step, rate: x * isinstance(step, numbers.Integral) * isinstance(rate, numbers.Real),
    ],
)
def test_numbers_stay_generic(f):
    g = compiled(f)
    for n in (4, 5, 6, 7):
        agree(g, f, torch.randn(n, 3, requires_grad=True), 3 * n, np.float64(n / 7))
    assert tracefuse.cache_misses(g) == 2 and isinstance(len, types.BuiltinFunctionType)


def test_sizes_become_generic_although_the_first_call_sets_state():
    state = types.SimpleNamespace(mode=None)

    def f(x):
        state.mode = state.mode or "chosen"
        return x * 2

    g = compiled(f)
    for n in (4, 5, 6):
        g(torch.ones(n))
    assert tracefuse.cache_misses(g) == 2


@dataclasses.dataclass
class Options:
    scale: int


def by_position(x, options):
    match options:
        case Options(value):
            return x * value


def by_keyword(x, options):
    match options:
        case Options(scale=value):
            return x * value


FIELD, TEMPLATE = "scale", "{0.scale}"
LOOKUPS = [
    lambda x, options: x * int(TEMPLATE.format(options)),
    lambda x, options: x * functools.reduce(getattr, f"{FIELD}.real".split("."), options),
    lambda x, options: x * operator.attrgetter(FIELD)(options),
    lambda x, options: x * options.__getattribute__(FIELD),
]


@pytest.mark.parametrize("f", [by_position, by_keyword, *LOOKUPS])
def test_an_attribute_that_no_instruction_names_is_guarded(f):
    options = Options(2)
    g = compiled(lambda x: f(x, options))
    for options.scale in (2, 3):
        assert g(torch.ones(1)).item() == options.scale


def test_a_computed_name_of_a_computed_object_is_guarded():
    layers = [types.SimpleNamespace()]
    g = compiled(lambda x, i: x * getattr(layers[0], f"scale{i}"))
    for layers[0].scale1 in (2, 3):
        assert g(torch.ones(1), 1).item() == layers[0].scale1


def test_a_number_kept_on_an_argument():
    g, x = compiled(lambda x: x * getattr(x, "weight", 1)), torch.ones(1)
    for x.weight in (2, 3):
        assert g(x).item() == x.weight


def test_a_graph_module_is_one_graph():
    module, x = (
        torch.fx.symbolic_trace(nn.Sequential(nn.Linear(3, 3), nn.ReLU())),
        torch.randn(2, 3, requires_grad=True),
    )
    agree(compiled(module), module, x)


@pytest.mark.filterwarnings("ignore::tracefuse.TracefuseWarning")
def test_an_observer_that_sizes_its_statistics():
    def f(x, low, high, scale, zero):
        on = torch.ones(1, dtype=torch.long)
        return torch.fused_moving_avg_obs_fake_quant(
            x * 2, on, on, low, high, scale, zero, 0.1, -128, 127, 0, True
        )

    def arguments():
        return (
            torch.arange(6.0).view(3, 2),
            torch.empty(0),
            torch.empty(0),
            torch.ones(1),
            torch.zeros(1).int(),
        )

    mine, eagers = arguments(), arguments()
    assert_same((compiled(f, fullgraph=False)(*mine), mine), (f(*eagers), eagers))


def test_strides_that_fake_kernels_get_wrong():
    def f(x, index):
        return F.pad(x[0].mT, (-1, 0)), F.rrelu(x.permute(0, 3, 1, 2)), x[0, 0].T[None][:, index, ::2]

    agree(compiled(f), f, torch.randn(2, 3, 6, 5), torch.tensor([[1], [0], [2]]))


@pytest.mark.parametrize("by_keyword", [True, False])
def test_a_default_that_keeps_changing_is_followed(cpu, by_keyword):
    def scale(a=1.0, *, b=1.0):
        return a * b

    g = cpu.jit(lambda x: x * scale())
    for n in (1.0, 2.0, 3.0, 4.0):
        if by_keyword:
            scale.__kwdefaults__["b"] = n
        else:
            scale.__defaults__ = (n,)
        assert g(torch.ones(2)).tolist() == [n, n]
