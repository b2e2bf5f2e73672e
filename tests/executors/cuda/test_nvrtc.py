"""The prelude under NVRTC. These tests compile and inspect; they run nothing."""

import re

import pytest

from tracefuse.executors.cuda import nvrtc
from tracefuse.tracer.errors import CompileError

pytestmark = pytest.mark.skipif(not nvrtc.available(), reason="needs NVRTC")
archs = pytest.mark.parametrize("arch", ["sm_80", "sm_90"])

UNARY = """exp exp2 expm1 log log2 log10 log1p sqrt rsqrt sin cos tan asin acos atan sinh cosh tanh asinh
acosh atanh erf erfc lgamma floor ceil trunc round"""
BINARY = "pow atan2 hypot nextafter fmod"


def source(parameters, body):
    return nvrtc.PRELUDE + f'extern "C" __global__ void __launch_bounds__(256) k({parameters}) {{ {body} }}'


@archs
def test_the_whole_prelude_compiles(arch):
    lines = ["h[0] = tf::to_bf16(tf::round_f16(tf::from_bf16(h[1]))) + tf::to_f16(tf::round_bf16(f[0]));"]
    for name in "E4M3FN E5M2 E4M3FNUZ E5M2FNUZ E8M0FNU".split():
        lines.append(f"h[2] += tf::{name}::encode(tf::{name}::decode(h[3]) * f[0]);")
    for p in "fd":
        lines += [f"{p}[{i}] = tf::{name}({p}[{i}]);" for i, name in enumerate(UNARY.split())]
        lines += [f"{p}[{i}] = tf::{name}({p}[{i}], {p}[9]);" for i, name in enumerate(BINARY.split())]
    for p, element in zip("fdil", ["f32", "f64", "i32", "i64"]):
        lines.append(f"__shared__ {element} {p}s[8];")
        for op in ["tf::Sum", "tf::Prod", "tf::Max", "tf::Min"]:
            lines.append(f"tf::atomic<{op}>({p}, tf::reduce_row<128, {op}>({p}[threadIdx.x], {p}s));")
    cubin = nvrtc.compile(source("f32* f, f64* d, i32* i, i64* l, u16* h", "\n".join(lines)), arch)
    assert cubin.path.read_bytes().startswith(b"\x7fELF")
    assert f".target {arch}" in cubin.ptx
    assert cubin.shared_bytes == 8 * 24
    assert 0 < cubin.registers <= 255


@archs
def test_packs_move_in_the_widest_accesses(arch):
    sizes = {"u8": 1, "u16": 2, "f32": 4, "f64": 8, "i64": 8}
    cases = [(element, total // size) for element, size in sizes.items() for total in (8, 16, 32)]
    body = """i64 i = threadIdx.x * {n}; auto p = tf::load<{n}>(x + i);
        for (int j = 0; j < {n}; j++) p.v[j] = {update};
        tf::store<{n}>(y + i, p);"""
    sources = [
        source(
            f"const {t}* __restrict__ x, {t}* __restrict__ y",
            body.format(n=n, update="tf::to_bf16(tf::from_bf16(p.v[j]) * 3)" if t == "u16" else "p.v[j] * 3"),
        )
        for t, n in cases
    ]
    for (element, n), cubin in zip(cases, nvrtc.compile_all(sources, arch)):
        total = sizes[element] * n
        for op in ("ld", "st"):
            found = re.findall(rf"{op}\.global(?:\.nc)?(?:\.v(\d))?\.[a-z](\d+)", cubin.ptx)
            bits = [int(lanes or 1) * int(width) for lanes, width in found]
            assert bits == [min(total, 16) * 8] * max(total // 16, 1), (op, element, n)
        assert (cubin.stack_bytes, cubin.spill_bytes) == (0, 0)


def test_arithmetic_keeps_denormals_and_is_not_contracted():
    ptx = nvrtc.compile(source("f32* x", "x[0] = x[1] * x[2] + x[3];"), "sm_90").ptx
    assert "mul.rn.f32" in ptx
    assert "fma" not in ptx
    assert ".ftz" not in ptx


def test_a_fault_is_a_device_assert():
    cubin = nvrtc.compile(source("i64* x", "if (x[0] < 0) tf::fault();"), "sm_90")
    assert "__assertfail" in cubin.ptx
    assert cubin.stack_bytes == 0


def test_a_stack_frame_is_reported():
    body = "i32 a[64]; for (int i = 0; i < 64; i++) a[x[i]] = i; x[0] = a[x[64]];"
    assert nvrtc.compile(source("i32* x", body), "sm_90").stack_bytes == 256


def test_a_warm_cache_compiles_nothing(monkeypatch, tmp_path):
    monkeypatch.setenv("TRACEFUSE_CACHE_DIR", str(tmp_path))
    text = source("f32* x", "x[0] = 1;")
    cold = nvrtc.compile(text, "sm_90")
    monkeypatch.delattr(nvrtc, "_run")
    assert nvrtc.compile_all([text, text], "sm_90") == [cold, cold]


def test_errors_carry_the_log():
    with pytest.raises(CompileError, match='"nonsense" is undefined'):
        nvrtc.compile(source("", "nonsense();"), "sm_90")
    with pytest.raises(CompileError, match="sm_1"):
        nvrtc.compile(source("", ""), "sm_1")
