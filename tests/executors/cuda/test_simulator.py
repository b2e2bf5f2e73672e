"""Hand-written kernels in the simulator: right ones against torch, and planted bugs that it must catch."""

import hashlib
import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from functools import cache

import pytest
import torch

from tracefuse.executors.build import toolchain
from tracefuse.executors.cuda.simulator import simulator
from tracefuse.executors.cuda.simulator.simulator import SimulatorError, Traffic
from tracefuse.tracer.errors import KernelFault

pytestmark = pytest.mark.skipif(toolchain.compiler() is None, reason="needs a C++ compiler")

TYPES = {torch.float32: "f32", torch.float64: "f64", torch.int32: "i32", torch.int64: "i64"}
OPS = {"Sum": torch.sum, "Prod": torch.prod, "Max": torch.amax, "Min": torch.amin}


@pytest.fixture(autouse=True)
def seed():
    torch.manual_seed(0)


def build(parameters, *bodies, bound=1024):
    kernels = []
    for body in bodies:
        name = "k_" + hashlib.sha1(repr((parameters, body, bound)).encode()).hexdigest()[:8]
        head = f'extern "C" __global__ void __launch_bounds__({bound}) {name}({parameters})'
        kernels.append(
            (name, f"{head} {{\nint t = threadIdx.x, i = blockIdx.x * blockDim.x + t;\n{body}\n}}")
        )
    return simulator.load(kernels)


def run(kernel, blocks, threads, inputs, outputs, *scalars, shared=0, **options):
    args = (*(x.data_ptr() for x in (*inputs, *outputs)), *scalars)
    reads, writes = ([(x.data_ptr(), x.nbytes) for x in group] for group in (inputs, outputs))
    return kernel(blocks, threads, shared, args, reads, writes, **options)


def assert_same(actual, expected):
    torch.testing.assert_close(actual, expected, rtol=0, atol=0, equal_nan=True)


def check_softmax():
    (kernel,) = build(
        "const f32* __restrict__ x, f32* __restrict__ y, f64 scale",
        """__shared__ f32 partial[4];
        auto p = tf::load<8>(x + i * 8);
        f32 top = -tf::inf<f32>(), sum = 0;
        for (int j = 0; j < 8; j++) top = tf::Max()(top, p.v[j] *= f32(scale));
        top = tf::reduce_row<64, tf::Max>(top, partial);
        for (int j = 0; j < 8; j++) sum += p.v[j] = tf::exp(p.v[j] - top);
        sum = tf::reduce_row<64, tf::Sum>(sum, partial);
        for (int j = 0; j < 8; j++) p.v[j] /= sum;
        tf::store<8>(y + i * 8, p);""",
    )
    x, y = torch.randn(6, 512), torch.empty(6, 512)
    assert run(kernel, 3, 128, [x], [y], 0.5) == Traffic(*[x.nbytes] * 4)
    torch.testing.assert_close(y, (x * 0.5).softmax(1))


def test_softmax_from_several_python_threads():
    check_softmax()
    with ThreadPoolExecutor(4) as pool:
        for future in [pool.submit(check_softmax) for _ in range(8)]:
            future.result()


def test_portable_fibers(monkeypatch):
    monkeypatch.setattr(simulator, "_RUNTIME_FLAGS", (*simulator._RUNTIME_FLAGS, "-DTF_SIM_PORTABLE"))
    check_softmax()


@pytest.mark.parametrize("dtype", TYPES)
def test_row_reductions_and_atomics(dtype):
    element, groups = TYPES[dtype], [1, 2, 16, 32, 64, 256, 1024]
    cases = [(op, group) for op in OPS for group in groups]
    rows = [f"y[{k} * 2048 + i] = tf::reduce_row<{n}, tf::{op}>(x[i], s);" for k, (op, n) in enumerate(cases)]
    atomics = [f"tf::atomic<tf::{op}>(y + {k} * 4 + i % 4, x[i]);" for k, op in enumerate(OPS)]
    bodies = f"__shared__ {element} s[32];" + "".join(rows), "".join(atomics)
    reduce, atomic = build(f"const {element}* x, {element}* y", *bodies)
    x = (torch.randint(2, (2048,)) * 2 - 1).to(dtype)
    x[5::200] *= 2
    if dtype.is_floating_point:
        x[1501] = torch.nan

    y = torch.empty(len(cases), 2048, dtype=dtype)
    run(reduce, 2, 1024, [x], [y])
    for row, (op, n) in zip(y, cases):
        assert_same(row, OPS[op](x.view(-1, n), 1).repeat_interleave(n).to(dtype))

    y = torch.tensor([[0], [1], [-9], [9]], dtype=dtype).repeat(1, 4)
    run(atomic, 16, 128, [x], [y], any_order=dtype.is_floating_point)
    assert_same(y, torch.stack([op(x.view(-1, 4), 0).to(dtype) for op in OPS.values()]))


def test_every_thread_of_a_partial_warp_gets_the_same_zero():
    (kernel,) = build("f32* y", "y[i] = tf::reduce_row<8, tf::Max>(t % 2 ? 0.f : -0.f, (f32*)0);")
    y = torch.empty(40)
    run(kernel, 1, 40, [], [y])
    assert y.signbit().unique().numel() == 1


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_mathematics(dtype):
    unary = """exp exp2 expm1 log log2 log10 log1p sqrt rsqrt sin cos tan asin acos atan sinh cosh tanh asinh
    acosh atanh erf erfc lgamma floor ceil trunc round"""
    names = {
        **dict.fromkeys(unary.split(), 1),
        **dict.fromkeys(["pow", "atan2", "hypot", "nextafter", "fmod"], 2),
    }
    calls = [f"tf::{name}({'x[i]' if arity == 1 else 'x[i], x[63 - i]'})" for name, arity in names.items()]
    body = "".join(f"y[{k} * 64 + i] = {call};" for k, call in enumerate(calls))
    (kernel,) = build(f"const {TYPES[dtype]}* x, {TYPES[dtype]}* y", body)
    x, y = torch.randn(64, dtype=dtype) * 2, torch.empty(len(names), 64, dtype=dtype)
    x[:8] = torch.tensor([0.5, 1.5, -2.5, 0, -0.0, torch.inf, -torch.inf, torch.nan])
    run(kernel, 1, 64, [x], [y])
    for row, (name, arity) in zip(y, names.items()):
        torch.testing.assert_close(
            row, getattr(torch, name)(*(x, x.flip(0))[:arity]), equal_nan=True, msg=name
        )


@pytest.mark.parametrize(("dtype", "name"), [(torch.bfloat16, "bf16"), (torch.float16, "f16")])
def test_half_conversions_on_every_value_and_tie(dtype, name):
    (widen,) = build("const u16* x, f32* y", f"y[i] = tf::from_{name}(x[i]);")
    (narrow,) = build("const f32* x, u16* y", f"y[i] = tf::to_{name}(x[i]);")
    halves, wide = torch.arange(65536).to(torch.int16).view(dtype), torch.empty(65536)
    run(widen, 256, 256, [halves], [wide])
    assert_same(wide, halves.float())

    ties = ((wide.double() + wide.roll(1)) / 2).float()
    noise = torch.randint(2**32, (65536,)).int().view(torch.float32)
    noise[:2] = torch.tensor([65519.996, 65520])
    x = torch.cat([wide, ties, ties.nextafter(wide), ties.nextafter(wide.roll(1)), noise])
    y = torch.empty_like(x, dtype=dtype)
    run(narrow, len(x) // 256, 256, [x], [y])
    assert_same(y, x.to(dtype))
    assert torch.equal(y.signbit() | x.isnan(), x.signbit() | x.isnan())


def test_shared_declarations():
    (kernel,) = build(
        "const f32* x, f32* y",
        """extern __shared__ __align__(16) f32 dynamic[];
        __shared__ alignas(16) f32 tile[8][8], last;
        alignas(16) __shared__ tf::Pack<f32, 4> packs[16];
        dynamic[t] = tile[t / 8][t % 8] = packs[t / 4].v[t % 4] = x[i];
        if (t == 63) last = x[i];
        __syncthreads();
        y[i] = dynamic[63 - t] + tile[t % 8][t / 8] + last + tf::load<4>(tile[1]).v[1] + packs[0].v[2];""",
    )
    x, y = torch.randn(64), torch.empty(64)
    run(kernel, 1, 64, [x], [y], shared=256)
    assert_same(y, x.flip(0) + x.view(8, 8).T.flatten() + x[63] + x[9] + x[2])


def test_traffic():
    bodies = "y[i] = x[i];", "y[i] = x[i * 8];", "for (int j = 0; j < 2; j++) y[i] += x[j];"
    x, y = torch.randn(512), torch.zeros(64)
    assert [run(k, 2, 32, [x], [y], count_sectors=True) for k in build("const f32* x, f32* y", *bodies)] == [
        Traffic(256, 256, 256, 256, sectors=8 + 8, sector_bytes_used=512),
        Traffic(256, 256, 256, 256, sectors=64 + 8, sector_bytes_used=512),
        Traffic(1024, 512, 264, 256, sectors=4 + 16 + 16, sector_bytes_used=16 + 1024),
    ]


BUGS = {
    "y[i] = x[i + 1];": "block 1, thread 63: out-of-bounds read of 4 bytes in global memory, at offset 512",
    "y[i - 1] = 0;": "block 0, thread 0: out-of-bounds write",
    "y[i] = tf::load<8>(x + 124).v[0];": "out-of-bounds read of 16 bytes",
    "y[i] = tf::load<4>(x + 2).v[0];": "misaligned read of 16 bytes",
    "y[i] = ((tf::Pack<f32, 4>*)(x + 1))->v[0];": "misaligned",
    "x[i] += 1;": "write to a read-only range",
    "tf::atomic<tf::Sum>(x, 1.f);": "write to a read-only range",
    "f32 a[4] = {}; y[i] = a[t % 5];": "out-of-bounds index 4",
    "__shared__ f32 s[63]; s[t] = 0;": "thread 63: out-of-bounds",
    "__shared__ f32 s[1], u[1]; tf::reduce_row<64, tf::Sum>(1.f, s);": "out-of-bounds write .* shared memory",
    "extern __shared__ f32 s[]; s[t] = 0;": "out-of-bounds write .* shared memory",
    "__shared__ f32 s[64]; tf::load<4>(s);": "misaligned read",
    "__shared__ f32 s[12289]; s[0] = 0;": "shared memory are past the limit",
    "if (t < 40) __syncthreads();": "divergent barrier: thread 40 has exited",
    "if (t < 32) __syncthreads(); else __syncthreads();": "divergent barrier: thread 32 is at another",
    "if (t != 7) y[i] = __shfl_xor_sync(~0u, 1.f, 1);": "missing lane: lane 7 has exited",
    "if (t != 7) __shfl_xor_sync(~0u, 1, 1); __syncthreads();": "missing lane: lane 7 is at a barrier",
    "if (t < 16) y[i] = __shfl_down_sync(0xffff, 1.f, 1);": "thread 15: shuffle with a missing lane",
    "__shared__ f32 s; if (t == 0) s = 1; y[i] = s;": "block 0, thread 1: .* depends on the order",
    "y[t] = blockIdx.x;": "block 1, thread 0: .* depends on the order",
    "tf::atomic<tf::Sum>(y, x[i]);": "depends on the order",
    "y[i] = 1 / t;": "thread 0: integer division by zero",
}


@cache
def planted():
    return dict(zip(BUGS, build("f32* x, f32* y", *BUGS)))


@pytest.mark.parametrize("body", BUGS)
def test_planted_bug(body):
    kernel, memory = planted()[body], torch.randn(4, 128)
    with pytest.raises(SimulatorError, match=f"{kernel.name}, .*{BUGS[body]}"):
        run(kernel, 2, 64, [memory[0]], [memory[2]])


def test_a_fault_leaves_the_simulator_usable():
    (kernel,) = build("f32* y, i64 bad", "__syncthreads(); if (i == bad) tf::fault(); y[i] = 1;")
    y = torch.zeros(128)
    with pytest.raises(KernelFault, match="block 1, thread 6: index out of range"):
        run(kernel, 2, 64, [], [y], 70)
    run(kernel, 2, 64, [], [y], -1)
    assert y.eq(1).all()


def test_launches_are_checked_against_limits_and_the_signature():
    (kernel,) = build("i64 n, f64 s", "", bound=128)
    assert kernel(0, 128, 0, (1, 1.0), [], []) == Traffic()
    for shape in [(2**31, 1, 0), (-1, 1, 0), (1, 129, 0), (1, 0, 0), (1, 1, 228 * 1024)]:
        with pytest.raises(SimulatorError, match="outside the limits"):
            kernel(*shape, (1, 1.0), [], [])
    for args in [(1,), (1, 1), (1.0, 1.0), (True, 1.0), (2**63, 1.0)]:
        with pytest.raises(SimulatorError, match="argument"):
            kernel(1, 1, 0, args, [], [])
    with pytest.raises(SimulatorError, match="parameter 1 is not a pointer, i64 or f64"):
        build("f32* x, f32 s", "")


@pytest.mark.slow
def test_kernels_are_built_after_the_cache_folder_has_gone(tmp_path):
    script = """if True:
        import os, shutil, torch, tracefuse
        x, options = torch.ones(4), dict(executors=["cuda-sim"], on_error="raise")
        first = tracefuse.jit(lambda x: x * 2, **options)
        first(x)
        shutil.rmtree(os.environ["TRACEFUSE_CACHE_DIR"])
        os.environ["TRACEFUSE_CACHE_DIR"] += "2"
        assert (tracefuse.jit(lambda x: x * 3, **options)(x) + first(x)).sum() == 20
    """
    environment = {**os.environ, "TRACEFUSE_CACHE_DIR": str(tmp_path / "cache")}
    subprocess.run([sys.executable, "-c", script], env=environment, check=True)
