"""Sizes and numbers that vary compute as Python's do, and kernels treat them as eager treats constants."""

import copy
import datetime
import json
import math
import numbers
import pickle
import random
from fractions import Fraction

import numpy as np
import pytest
import torch
import torch.nn.functional as F

import tracefuse
from tests.support.harness import assert_same

SIZES = (12, 17, 24, 10, 25, 20)


def jit(fn, **options):
    return tracefuse.jit(fn, **{"executors": ["torch"], "on_error": "raise", "fullgraph": True, **options})


def outcome(fn, *args):
    try:
        return fn(*args)
    except (ArithmeticError, RuntimeError, ValueError, TypeError) as error:
        return type(error)


def safe_ratio(n):
    try:
        return 1 / (n - 24)
    except ZeroDivisionError:
        return -1.0


GENERIC = {
    "round to tens": lambda n: round(n, -1),
    "ceiling division": lambda n: -(n // 2 // -4),
    "negative modulus": lambda n: n % -7,
    "nine tenths": lambda n: n - 0.9 * n,
    "ceil": lambda n: math.ceil(n / 4),
    "round half": lambda n: round(n / 2),
    "bits": lambda n: (~n ^ 5, n << 2, -n >> 1, n & 6, 1 | n),
    "powers": lambda n: (n**-1, n**0.5, 2 ** (n % 5), pow(n, 2, 7), n**2),
    "divmod": lambda n: (*divmod(n, 5), *divmod(100, -n), *divmod(n, 2.5)),
    "abs": lambda n: abs(15 - n) + True,
}
FIXED = {
    "int": lambda n: int(n - 0.9 * n),
    "methods": lambda n: (n.bit_count(), n.to_bytes(2, "big"), n.real, n.denominator, (n / 4).is_integer()),
    "bool": lambda n: ((n > 15) is True, (n > 15) + (n > 20), isinstance(n == 17, bool)),
    "kinds": lambda n: (np.isscalar(n), np.ndim(n), isinstance(n, numbers.Integral), hasattr(n, "imag")),
    "numpy": lambda n: (str(np.array([n]).dtype), int(np.prod([n, 2])), float(np.clip(n, 11, 20))),
    "other numbers": lambda n: (str(Fraction(n, 4) + n), n * 1j, 10**n),
    "copies": lambda n: (copy.deepcopy(n), copy.copy(n / 2)),
    "keys": lambda n: {17: "a", 24: "b"}.get(n),
    "caught": safe_ratio,
    "text": lambda n: f"{n:03d} {n / 8!r} {(n,)}",
}


@pytest.mark.parametrize("name", [*GENERIC, *FIXED])
@pytest.mark.parametrize("source", ["size", "argument"])
def test_arithmetic_is_pythons(name, source):
    formula = (GENERIC | FIXED)[name]
    compiled = jit(lambda x, n: (x + 1, formula(len(x) if source == "size" else n)))
    for n in SIZES:
        got = compiled(torch.ones(n), None) if source == "size" else compiled(torch.ones(2), n)
        assert repr(got[1]) == repr(formula(n))
    assert name in FIXED or len(compiled.entries) <= 3


def test_a_varying_float_passes_for_one():
    def f(x, sigma):
        facts = np.isscalar(sigma), isinstance(sigma, numbers.Real), sigma.__class__ is float
        return x * sigma if all(facts) else x

    compiled = jit(f)
    for sigma in (0.5, 0.25, 0.125):
        assert_same(compiled(torch.ones(2), sigma), torch.full((2,), sigma))
    assert len(compiled.entries) == 2


def test_a_varying_number_can_be_pickled():
    compiled = tracefuse.jit(lambda x, n: (x + 1, pickle.loads(pickle.dumps(n))), executors=["torch"])
    assert [compiled(torch.ones(2), n)[1] for n in (2, 3, 4)] == [2, 3, 4]


def random_formula(chooser, depth):
    if depth == 0:
        return chooser.choice(["n", "n", "m", "2", "3", "-4", "7", "0.3"])
    left, right = random_formula(chooser, depth - 1), random_formula(chooser, chooser.randrange(depth))
    binary = [f"({left} {sign} {right})" for sign in ("+", "-", "*", "//", "//", "%", "/")]
    return chooser.choice([*binary, f"-{left}", f"round({left})", f"max({left}, {right})"])


def test_random_formulas_reach_kernels_with_pythons_values(executor):
    chooser = random.Random(0)
    texts = [random_formula(chooser, 3) for _ in range(40)]
    pairs = [(5, 3), (12, -7), (17, 9), (31, -2)]
    formulas = [eval(f"lambda n, m: {text}") for text in texts]
    formulas = [f for f in formulas if not any(isinstance(outcome(f, *pair), type) for pair in pairs)]

    def f(x, m):
        return torch.stack([x[0] * formula(len(x), m) for formula in formulas])

    compiled = executor.jit(f)
    for n, m in pairs:
        x = torch.ones(n, dtype=torch.float64, device=executor.device)
        assert compiled(x, m).tolist() == f(x, m).tolist()


STORES = {
    "masked_fill": lambda x, v: x.masked_fill(x > 0, v),
    "fill_": lambda x, v: x.clone().fill_(v),
    "full_like": lambda x, v: torch.full_like(x, v),
    "where": lambda x, v: torch.where(x > 1, x, v),
    "clamp": lambda x, v: x.clamp(min=v),
    "pad": lambda x, v: F.pad(x, (1, 1), value=v),
    "alpha": lambda x, v: x.add(x, alpha=v),
    "index_fill": lambda x, v: x.index_fill(0, torch.arange(1), v),
    "setitem": lambda x, v: (y := x.clone(), y.__setitem__(0, v))[0],
    "compare": lambda x, v: x > v,
    "add": lambda x, v: x + v,
}


@pytest.mark.filterwarnings("ignore::tracefuse.TracefuseWarning")
@pytest.mark.parametrize("name", STORES)
@pytest.mark.parametrize(
    ("dtype", "values"), [(torch.float16, (-1.0, -2.0, -1e9, -3.0)), (torch.int8, (4, 5, 300, 6))]
)
def test_a_number_that_the_dtype_cannot_hold(name, dtype, values):
    compiled, x = jit(STORES[name], executors=["cpu"], fullgraph=False), torch.ones(3, dtype=dtype)
    for value in values:
        got, want = outcome(compiled, x, value), outcome(STORES[name], x, value)
        assert got is want if isinstance(want, type) else torch.equal(got, want)


@pytest.mark.parametrize("power", [lambda x, p: x**p, lambda x, p: p**x], ids=["exponent", "base"])
def test_a_power_that_passes_through_special_values(power):
    compiled = jit(power, executors=["cpu"])
    for p in (1.5, 2.5, 0.0, 1.0, 0.5, -0.5):
        x = torch.tensor([-math.inf, -2.0, -0.0, 0.0, 0.3, math.inf], requires_grad=True)
        got, want = ([y := f(x, p), *torch.autograd.grad(y.sum(), x)] for f in (compiled, power))
        torch.testing.assert_close(got, want, equal_nan=True)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_a_scalar_is_rounded_to_a_half_type_where_eager_rounds_it(dtype):
    def f(x, wide, number):
        return x - wide, x - number, number - x, x + 0.3, x * number, x / wide, wide * x, wide / x

    compiled, x = jit(f, executors=["cpu"]), (torch.rand(64) + 0.1).to(dtype)
    for value in (0.3, 0.7, 1.1):
        arguments = x, torch.tensor(value, dtype=torch.float64), value
        torch.testing.assert_close(compiled(*arguments), f(*arguments), rtol=0, atol=0)


def caught(read):
    def call(number):
        try:
            return read(number)
        except Exception:
            return None

    return call


NATIVE_READS = {
    "json with a default": lambda number: json.dumps({"step": [number]}, default=str),
    "caught json": caught(json.dumps),
    "caught timedelta": caught(lambda number: datetime.timedelta(seconds=number)),
}


@pytest.mark.parametrize("read", NATIVE_READS)
@pytest.mark.parametrize("kind", [int, float])
def test_native_code_is_given_the_number_itself(read, kind):
    f = jit(lambda x, number: (x + 1, NATIVE_READS[read](number)))
    for number in map(kind, range(2, 6)):
        assert f(torch.ones(2), number)[1] == NATIVE_READS[read](number)


@pytest.mark.parametrize(
    "make",
    [
        torch.tensor,
        torch.as_tensor,
        torch.asarray,
        lambda s: torch.tensor(data=s),
        lambda s: torch.tensor([s, 1.0]),
        lambda s: torch.tensor([s] * 200),
    ],
)
def test_a_numpy_float_makes_a_float64_tensor(make):
    f = jit(lambda x, sigma: x * make(sigma), fullgraph=False)
    for sigma in np.linspace(0.1, 0.9, 4):
        assert_same(f(torch.ones(()), sigma), torch.ones(()) * make(sigma))


def test_a_float_has_no_attributes_of_ours():
    f = jit(lambda x, scale: x * getattr(scale, "value", scale) + hasattr(scale, "name"))
    for scale in (0.5, 1.5, 2.5, 3.5):
        assert torch.equal(f(torch.ones(2), scale), torch.full((2,), scale))
    assert tracefuse.cache_misses(f) == 2


@pytest.mark.parametrize("idle", [lambda x: F.dropout(x, 0.5, False), lambda x: torch.dropout(x, 0.0, True)])
def test_dropout_that_drops_nothing_returns_its_input_whatever_the_sizes(idle):
    compiled = jit(lambda x: idle(x).mul_(2), dynamic=True)
    for size in SIZES[:2]:
        x = torch.ones(size)
        assert compiled(x) is x and x.eq(2).all()


@pytest.mark.parametrize("read", [torch.Tensor.item, lambda t: 2.0 if t > 1 else 3.0], ids=["item", "if"])
@pytest.mark.parametrize(
    "make",
    [torch.tensor, lambda s: torch.tensor(2.0) * s, lambda s: torch.tensor(0.5).add_(s)],
    ids=["tensor", "product", "in place"],
)
def test_a_value_is_read_from_a_tensor_that_was_made_of_a_float_that_varies(make, read):
    def fn(x, scale):
        return x * read(make(scale))

    compiled = jit(fn)
    for scale in (0.3, 0.7, 1.3, 0.1):
        assert_same(compiled(torch.ones(2), scale), fn(torch.ones(2), scale))
