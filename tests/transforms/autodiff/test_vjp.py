"""Our gradient rules against autograd in float64, on random shapes."""

import pytest
import torch
import torch.nn.functional as F
from hypothesis import given, settings
from hypothesis import strategies as st

import tracefuse
from tests.support.harness import Executor, assert_same
from tracefuse.tracer import recurrence
from tracefuse.tracer.trace import flatten
from tracefuse.transforms.autodiff.vjp import vjp
from tracefuse.transforms.autodiff.vjp_rules import RULES
from tracefuse.transforms.passes.attention.operators import attention

UNARY = """neg abs exp exp2 expm1 log log2 log10 log1p sqrt rsqrt sin cos tan asin acos atan sinh cosh tanh
    asinh atanh erf erfc sigmoid relu floor ceil trunc round""".split()
BINARY = "add sub mul div pow remainder fmod hypot copysign atan2 maximum minimum".split()


def custom(x, y):
    class Double(torch.autograd.Function):
        forward = staticmethod(lambda ctx, x: x + 1)
        backward = staticmethod(lambda ctx, g: g * 2)

    return Double.apply(x)


def unseen_write(x, y):
    z = x * y
    with torch.no_grad():
        z.mul_(2)
    return z


def rows(x):
    return torch.arange(x.shape[0]) // 2


def masked_assign(x, y):
    z = x.clone()
    z[rows(x) >= 0] = (x * y).flip(0)
    return z


# Each takes x, and y that broadcasts against it, both in (0.1, 0.9).
PROGRAMS = {
    **{name: lambda x, y, name=name: getattr(torch, name)(x) for name in UNARY},
    **{name: lambda x, y, name=name: getattr(torch, name)(x, y) for name in BINARY},
    "acosh": lambda x, y: (x + 1).acosh(),
    "negative": lambda x, y: (x - 0.5).abs() + (y - 0.5).relu(),
    "floor_divide": lambda x, y: torch.div(x, y, rounding_mode="floor") * x,
    "powers": lambda x, y: x**2 + x**-0.5 + y**1.5 + y**-2 + x**0,
    "silu": lambda x, y: F.silu(x * 9 - 4),
    "gelu": lambda x, y: F.gelu(x * 9 - 4) + F.gelu(y * 9 - 4, approximate="tanh"),
    "where": lambda x, y: torch.where(x > y, x, y * 2),
    "tied maximum": lambda x, y: torch.maximum(x, x * 1.0) + torch.minimum(y, y * 1.0),
    "convert": lambda x, y: x.float().double() * y,
    "reshape": lambda x, y: x.transpose(0, -1).reshape(-1),
    "slice": lambda x, y: x[..., ::2].flip(0),
    "cat": lambda x, y: torch.cat([x, x * y], -1),
    "split": lambda x, y: x.unbind(0)[-1],
    "pad": lambda x, y: F.pad(x, (2, 1), value=3.0),
    "take": lambda x, y: x[rows(x)],
    "put": lambda x, y: x.index_add(0, rows(x), x * y),
    "sum": lambda x, y: (x * y).sum(0),
    "extremes": lambda x, y: torch.cat([x, x]).amax(0) + x.amin(-1, keepdim=True),
    "cumsum": lambda x, y: x.cumsum(0),
    "softmax": lambda x, y: x.softmax(0) + x.log_softmax(-1),
    "layer_norm": lambda x, y: F.layer_norm(x, x.shape[-1:]) * y,
    "nll_loss": lambda x, y: F.cross_entropy(x.reshape(len(x), -1), rows(x) * 0),
    "std": lambda x, y: torch.cat([x, x * y]).std(0) + x.var(correction=0),
    "truncated quotient": lambda x, y: torch.div(x, y, rounding_mode="trunc") * x,
    "slice assign": lambda x, y: x.slice_scatter(x[:1] * y.sum(), end=1),
    "custom": custom,
    "unseen write": unseen_write,
    "masked assign": masked_assign,
}


@st.composite
def operands(draw):
    shape = draw(st.lists(st.integers(1, 4), min_size=1, max_size=3))
    other = [draw(st.sampled_from([size, 1])) for size in shape][draw(st.integers(0, len(shape))) :]
    generator = torch.Generator().manual_seed(draw(st.integers(0, 1000)))
    return [
        (torch.rand(s, generator=generator, dtype=torch.float64) * 0.8 + 0.1).requires_grad_()
        for s in (shape, other)
    ]


@pytest.mark.slow
@pytest.mark.parametrize("name", PROGRAMS)
@settings(max_examples=6)
@given(operands())
def test_rule_matches_autograd(name, tensors):
    Executor("torch").check(PROGRAMS[name], *tensors)


def everything(x, y):
    return [program(x, y) for program in PROGRAMS.values()]


def example():
    return [(torch.rand(shape, dtype=torch.float64) * 0.8 + 0.1).requires_grad_() for shape in ((4, 3), (3,))]


def test_the_rules_hold_in_generated_kernels(fusing):
    with torch.device(fusing.device):
        tensors = example()
    if fusing.device == "cpu":
        assert tracefuse.explain(fusing.check(everything, *tensors, fused=False)).kernels
    else:
        fusing.check(lambda x, y: [PROGRAMS[name](x, y) for name in (*UNARY, *BINARY)], *tensors)


def test_the_programs_reach_the_rules():
    decomposed = tracefuse.last_traces(Executor("torch").check(everything, *example()))[1]
    reached = {op.symbol for op in flatten(decomposed.ops, keep=lambda op: op.symbol in RULES)}
    rules = RULES.keys() - {attention, recurrence.forward}  # these have test files of their own
    assert len(reached & rules) >= 0.9 * len(rules)


def test_the_output_of_a_vjp_is_differentiated_again():
    def fn(x, y):
        z = (x * y).tanh().softmax(-1) @ x.t()
        z[1:, ::2] = (z[:3, :2] * 2).sin()
        return F.layer_norm(z, (4,))

    x, y = example()
    g, h = torch.randn(4, 4, dtype=torch.float64, requires_grad=True), torch.randn_like(x)
    compiled = Executor("torch").jit(fn)
    compiled(x, y)
    once = vjp(tracefuse.last_traces(compiled)[1])  # (x, y, g) -> (out, dx, dy)
    twice = vjp(
        once, outputs=[False, True, False]
    )  # (x, y, g, h) -> (out, dx, dy, and the gradients of h . dx)
    (dx,) = torch.autograd.grad(fn(x, y), x, g, create_graph=True)
    assert_same(twice.python_callable()(x, y, g, h)[3:], torch.autograd.grad(dx, (x, y, g), h))


def test_third_derivative_through_autograd(executor):
    def derivatives(fn):
        x = torch.linspace(-1, 1, 5, dtype=torch.float64, device=executor.device, requires_grad=True)
        results = [fn(x)]
        for _ in range(3):
            results += torch.autograd.grad(results[-1].square().sum(), x, create_graph=True)
        return results

    fn = lambda x: (x.sin() * x.flip(0)).exp()  # noqa: E731
    assert_same(derivatives(executor.jit(fn)), derivatives(fn))
