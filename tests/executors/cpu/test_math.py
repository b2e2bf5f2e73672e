"""The scalar helpers and the CPU prelude, called from loops like the generated ones."""

import ctypes
import math
import platform
import re
import shlex
import subprocess

import numpy as np
import pytest
import torch

from tracefuse.executors.build import toolchain
from tracefuse.executors.cpu import build
from tracefuse.executors.cpu.codegen import strips

pytestmark = pytest.mark.skipif(toolchain.compiler() is None, reason="needs a C++ compiler")

INTS = {"u8": torch.uint8, "i8": torch.int8, "i16": torch.int16, "i32": torch.int32, "i64": torch.int64}
FLOATS = {"f32": torch.float32, "f64": torch.float64}
HALVES = {"bf16": torch.bfloat16, "f16": torch.float16}
DTYPES = {**INTS, **FLOATS, "bool": torch.bool, "u16": torch.uint16}

ULP_BOUNDS = {
    **dict.fromkeys(["floor", "ceil", "trunc", "round"], 0),
    **{"sqrt": 0.5, "rsqrt": 1.5, "exp": 1.5, "exp2": 1.5, "expm1": 2, "tanh": 2.5, "erf": 1.5},
    **{"log": 1.5, "log2": 2, "log10": 2, "log1p": 1.5, "sin": 2, "cos": 2},
    **{"tan": 3, "atanh": 2.5, "asin": 2.5, "acos": 1.5, "atan": 1.5},
    **dict.fromkeys(["sinh", "cosh", "asinh", "acosh", "erfc"], 1),
}
BINARY_ULP_BOUNDS = {"pow": 1, "atan2": 2, "hypot": 1, "fmod": 0}
DOUBLE_ULP_BOUNDS = {
    **dict.fromkeys(["exp", "log", "log1p", "log2", "log10"], 1),
    **dict.fromkeys(["exp2", "expm1", "sin", "cos", "acos", "cosh", "asinh", "atanh"], 2),
    **dict.fromkeys(["tan", "tanh", "asin", "atan", "sinh", "acosh"], 3),
}
BINARY = {
    **{name: getattr(torch, name) for name in ("maximum", "minimum", "remainder", "fmod", "pow")},
    "floor_div": torch.floor_divide,
}
INT_BINARY = {
    **BINARY,
    "trunc_div": lambda a, b: torch.div(a, b, rounding_mode="trunc"),
    "shift_left": torch.bitwise_left_shift,
    "shift_right": torch.bitwise_right_shift,
}
FLOAT_BINARY = {**BINARY, **{n: getattr(torch, n) for n in ("copysign", "atan2", "hypot", "nextafter")}}


def loop(name, expression, source, result):
    return (
        f'extern "C" void {name}(const {source}* xs, const {source}* ys, {result}* out, i64 n) {{\n'
        "#pragma omp simd\n"
        f"for (i64 i = 0; i < n; i++) {{ {source} x = xs[i], y = ys[i]; out[i] = {expression}; }} }}"
    )


class Loops:
    """Elementwise loops over expressions in `x` and `y`, compiled together."""

    def __init__(self, source, expressions, result=None):
        self.dtype = DTYPES[result or source]
        units = [loop(f"run_{name}", text, source, result or source) for name, text in expressions.items()]
        self.library = build.load(["\n".join(units)])[0]

    def __call__(self, name, x, y=None):
        out = torch.empty(len(x), dtype=self.dtype)
        pointers = [ctypes.c_void_p(t.data_ptr()) for t in (x, x if y is None else y, out)]
        self.library[f"run_{name}"](*pointers, ctypes.c_int64(len(x)))
        return out


def unary(source, names, result=None):
    return Loops(source, {name: f"tf::{name}(x)" for name in names}, result)


def edge_values(dtype):
    if dtype.is_floating_point:
        info = torch.finfo(dtype)
        sizes = [
            0,
            info.tiny / 4,
            info.tiny,
            0.1,
            0.5,
            1,
            1.5,
            2.5,
            3,
            7,
            200,
            1e10,
            info.max,
            math.inf,
            math.nan,
        ]
        return torch.tensor([sign * size for size in sizes for sign in (1.0, -1.0)], dtype=dtype)
    info = torch.iinfo(dtype)
    values = [*range(-3, 10), -7, 15, 16, 31, 32, 63, 64, 100, info.min, info.min + 1, info.max]
    return torch.tensor(values).to(dtype)


def pairs(values):
    return values.repeat_interleave(len(values)), values.repeat(len(values))


def any_floats(count=1 << 18):
    """Values of every exponent, and as many again where the functions bend."""
    generator = torch.Generator().manual_seed(0)
    bits = torch.randint(-(2**31), 2**31, (count,), dtype=torch.int32, generator=generator)
    scales = torch.tensor([1.0, 4.0, 60.0]).repeat(count // 3)
    return torch.cat([bits.view(torch.float32), torch.randn(len(scales), generator=generator) * scales])


def ulp_error(actual, exact):
    ulp = torch.exp2(torch.frexp(exact).exponent.double().sub(24).clamp(min=-149))
    ulp[exact == 0] = 2.0**-149
    rounded = exact.float()
    finite = rounded.isfinite()
    assert_same(actual[~finite], rounded[~finite])
    return ((actual.double() - exact).abs() / ulp)[finite].max().item()


def assert_same(actual, expected, signs=True, rtol=0):
    torch.testing.assert_close(actual, expected, rtol=rtol, atol=0, equal_nan=True)
    if signs:
        assert torch.equal(actual.signbit() | actual.isnan(), expected.signbit() | expected.isnan())


@pytest.mark.parametrize("name", ULP_BOUNDS)
def test_error_bound(name):
    near_zeros_of_sin = (torch.arange(1, 20_000, dtype=torch.float64) * (math.pi / 2)).float()
    x = torch.cat([any_floats(), near_zeros_of_sin])
    assert ulp_error(unary("f32", ULP_BOUNDS)(name, x), getattr(torch, name)(x.double())) <= ULP_BOUNDS[name]


@pytest.mark.parametrize("name", BINARY_ULP_BOUNDS)
def test_error_bound_of_two_arguments(name):
    run = Loops("f32", {name: f"tf::{name}(x, y)" for name in BINARY_ULP_BOUNDS})
    x = any_floats()
    for y in (x.roll(1), x.flip(0), x.roll(1).round(), 120 / x.abs().log2()):
        exact = getattr(torch, name)(x.double(), y.double())
        assert ulp_error(run(name, x, y), exact) <= BINARY_ULP_BOUNDS[name]


@pytest.mark.skipif(np.finfo(np.longdouble).nmant < 63, reason="needs a wider type than float64")
@pytest.mark.parametrize("name", DOUBLE_ULP_BOUNDS)
def test_error_bound_in_double_precision(name):
    bits = any_floats()[: 1 << 18].view(torch.float64)
    x = torch.cat([bits, any_floats().double() * (math.pi / 3), torch.linspace(-750, 712, 99_999).double()])
    actual = unary("f64", DOUBLE_ULP_BOUNDS)(name, x).numpy()
    with np.errstate(all="ignore"):
        exact = getattr(np, re.sub("^a", "arc", name))(x.numpy().astype(np.longdouble))
        rounded = exact.astype(np.float64)
        finite = np.isfinite(rounded)
        np.testing.assert_array_equal(actual[~finite], rounded[~finite])
        assert (abs(actual - exact) / np.spacing(abs(rounded)))[finite].max() <= DOUBLE_ULP_BOUNDS[name]


@pytest.mark.parametrize("dtype", FLOATS.values())
def test_a_kernel_takes_the_slow_path_for_rare_arguments(cpu, dtype):
    def f(x, y):
        return (x * 2).sin(), x.cos() + x.tan(), x.sinh(), x.erf(), x.hypot(y), x.atan2(y), y % x, y // x

    x = torch.randn(300, dtype=dtype)
    x[70:76] = torch.tensor([1e30, -3e12, math.inf, math.nan, 0, 705])
    y = torch.randn_like(x) * 9
    for got, want in zip(cpu.jit(f)(x, y), f(x, y)):
        torch.testing.assert_close(got, want, equal_nan=True)


def test_whole_powers_are_exact():
    x, y = pairs(torch.arange(-12.0, 13.0))
    exact = x.double() ** y
    fits = exact.float() == exact
    assert_same(Loops("f32", {"pow": "tf::pow(x, y)"})("pow", x, y)[fits], exact.float()[fits])


@pytest.mark.parametrize("source", FLOATS)
def test_special_values(source):
    x = edge_values(FLOATS[source])
    for names in (ULP_BOUNDS, ["lgamma", "abs"]):
        run = unary(source, names)
        for name in names:
            assert_same(run(name, x), getattr(torch, name)(x), rtol=1e-6)


def test_exact_results_stay_exact():
    run, powers = unary("f32", ULP_BOUNDS), torch.arange(-149.0, 128.0)
    assert_same(run("exp2", powers), torch.exp2(powers.double()).float())
    assert_same(run("log2", torch.exp2(powers.double()).float()), powers)
    assert run("log10", torch.tensor([10.0**n for n in range(11)])).tolist() == list(range(11))
    for name, x in [("exp", 0.0), ("cos", 0.0), ("sin", math.pi / 2), ("tanh", 9.5), ("erf", math.inf)]:
        assert run(name, torch.tensor([x])).item() == 1
    for name in ("sin", "cos", "tanh", "erf"):
        assert not (run(name, any_floats()).abs() > 1).any()


@pytest.mark.parametrize("source", INTS)
def test_integer_operations(source):
    expressions = {name: f"tf::{name}(x, y)" for name in INT_BINARY}
    run = Loops(source, {**expressions, "abs": "tf::abs(x)", "signbit": "tf::signbit(x)"})
    x, y = pairs(edge_values(INTS[source]))
    assert_same(run("abs", x), x.abs())
    assert_same(run("signbit", x).bool(), x.signbit())
    for name, eager in INT_BINARY.items():
        if name in ("trunc_div", "floor_div", "remainder", "fmod"):  # Eager raises on 0 and may trap on -1.
            minus_one = y.long() == -1
            expected = eager(x, y.masked_fill((y == 0) | minus_one, 1))
            expected = torch.where(minus_one, -expected, expected).masked_fill(y == 0, 0)
        else:
            expected = eager(x, y)
        assert torch.equal(run(name, x, y), expected), name


@pytest.mark.parametrize("source", FLOATS)
def test_float_operations(source):
    run = Loops(source, {name: f"tf::{name}(x, y)" for name in FLOAT_BINARY})
    x, y = pairs(edge_values(FLOATS[source]))
    for name, eager in FLOAT_BINARY.items():
        # One element at a time, because eager's vectorised fmod gives NaN where x / y overflows.
        expected = torch.stack([eager(a, b) for a, b in zip(x, y)])
        rtol = 1e-6 if name in ("pow", "atan2", "hypot") else 0
        assert_same(run(name, x, y), expected, signs=name not in ("maximum", "minimum"), rtol=rtol)


def test_bool_operations():
    run = Loops(
        "bool", {"max": "tf::maximum(x, y)", "min": "tf::minimum(x, y)", "pick": "tf::select(x, y, !y)"}
    )
    x, y = pairs(torch.tensor([False, True]))
    for name, expected in {"max": x | y, "min": x & y, "pick": x == y}.items():
        assert torch.equal(run(name, x, y), expected)


@pytest.mark.parametrize("source", FLOATS)
def test_to_int(source):
    run = Loops(source, {name: f"tf::to_int<{name}>(x)" for name in [*INTS, "bool"]}, "i64")
    limits = [
        sign * (2.0**n + step) for n in (7, 8, 15, 31, 32, 63) for step in (-1, 0, 3) for sign in (1, -1)
    ]
    x = torch.cat([edge_values(FLOATS[source]), torch.tensor(limits, dtype=FLOATS[source])])
    for name in [*INTS, "bool"]:
        assert torch.equal(run(name, x), x.to(DTYPES[name]).long()), name


@pytest.mark.parametrize("name", HALVES)
def test_half_conversions(name):
    bits = torch.arange(1 << 16).to(torch.uint16)
    every = bits.view(HALVES[name]).float()
    assert_same(unary("u16", [f"from_{half}" for half in HALVES], "f32")(f"from_{name}", bits), every)
    ties = torch.cat([every[:-1] / 2 + every[1:] / 2, torch.tensor([65520.0])])
    x = torch.cat([every, ties, ties.nextafter(ties * 2), ties.nextafter(ties / 2), any_floats()])
    expected = x.to(HALVES[name])
    assert_same(
        unary("f32", [f"to_{half}" for half in HALVES], "u16")(f"to_{name}", x).view(HALVES[name]), expected
    )
    assert_same(unary("f32", [f"round_{half}" for half in HALVES])(f"round_{name}", x), expected.float())


@pytest.mark.parametrize("source", [*INTS, *FLOATS])
def test_tile_reductions(source):
    eager = {"sum": torch.sum, "prod": torch.prod, "max": torch.max, "min": torch.min}
    calls = "".join(f"*out++ = tf::tile_{name}(tile, n);" for name in eager)
    (library,) = build.load(
        [f'extern "C" void reduce(const {source}* tile, i64 n, {source}* out) {{{calls}}}']
    )
    dtype, random = DTYPES[source], np.random.default_rng(0)

    def check(tile):
        out = torch.empty(4, dtype=dtype)
        library.reduce(
            ctypes.c_void_p(tile.data_ptr()), ctypes.c_int64(len(tile)), ctypes.c_void_p(out.data_ptr())
        )
        assert_same(
            out,
            torch.stack([reduce(tile).to(dtype) for reduce in eager.values()]),
            rtol=1e-4 * (source in FLOATS),
        )

    for n in [*range(1, 70), 127, 128, 255, 257, 1000, 1023, 1024]:
        if source in INTS:
            check(torch.from_numpy(random.integers(-(2**62), 2**62, n) | 1).to(dtype))
            continue
        tile = torch.from_numpy(random.uniform(-1.1, -0.9, n)).to(dtype)
        check(tile)
        for position in (0, random.integers(n), n - 1):
            check(tile.index_fill(0, torch.tensor(position), math.nan))


@pytest.mark.slow
@pytest.mark.skipif(
    toolchain.is_clang()
    or platform.machine() != "x86_64"
    or not torch.backends.cpu.get_cpu_capability().startswith("AVX"),
    reason="reads GCC's report for AVX2 or wider",
)
def test_loops_vectorise():
    def quick(name, dtype):
        return f"quick_{name}" if name in strips._WITH_SLOW_PATH[dtype] else name

    expressions = [
        *(f"tf::{quick(name, torch.float32)}(x)" for name in [*ULP_BOUNDS, "round_bf16", "round_f16"]),
        *(f"tf::{name}(x, y)" for name in ("pow", "atan2", "hypot")),
        *(f"tf::{quick(name, torch.float64)}(f64(x))" for name in DOUBLE_ULP_BOUNDS),
        "tf::from_bf16(tf::to_bf16(x)) + tf::from_f16(tf::to_f16(y))",
        "tf::select(x < 0.5f, tf::maximum(x, y), tf::abs(x))",
        "tf::select(tf::select(x > 0, y > 0, tf::to_int<u8>(y) != 0), tf::exp(x), tf::log(y))",
    ]
    loops = [f"#line {n + 1}000\n{loop(f'run{n}', text, 'f32', 'f32')}" for n, text in enumerate(expressions)]
    command = [
        *shlex.split(toolchain.compiler()),
        *build.flags(),
        "-fopt-info-vec",
        "-xc++",
        "-S",
        "-o-",
        "-",
    ]
    report = subprocess.run(
        command, input="\n".join([build.PRELUDE, *loops]), text=True, capture_output=True, check=True
    )
    vectorised = {
        int(line) // 1000 - 1 for line in re.findall(r":(\d+):\d+: optimized: loop vec", report.stderr)
    }
    assert [text for n, text in enumerate(expressions) if n not in vectorised] == []
