"""A library call runs under the settings that held where the program made it, in forward and in backward."""

import contextlib

import pytest
import torch
import torch.nn.functional as F
from torch import backends

import tracefuse
from tests.support.harness import Executor, assert_same
from tracefuse.tracer.state.libraries import Libraries


@pytest.fixture(autouse=True)
def _restored():
    libraries = Libraries()
    with backends.__allow_nonbracketed_mutation():  # importing torch's OpInfo freezes the flags
        backends.cuda.matmul.fp32_precision = "none"  # an earlier `allow_tf32 = False` ends its inheriting
        yield
    libraries.restore()


@contextlib.contextmanager
def changed(get, put, value):
    before = get()
    put(value)
    yield  # no `finally`, as in many programs: a graph break must not leave the setting changed
    put(before)


def flag(owner, name, value):
    return lambda: changed(lambda: getattr(owner, name), lambda new: setattr(owner, name, new), value)


CHANGES = {
    "allow_tf32": flag(backends.cuda.matmul, "allow_tf32", True),
    "matmul fp32_precision": flag(backends.cuda.matmul, "fp32_precision", "tf32"),
    "global fp32_precision": flag(backends, "fp32_precision", "tf32"),
    "matmul precision": lambda: changed(
        torch.get_float32_matmul_precision, torch.set_float32_matmul_precision, "high"
    ),
    "bf16 reductions": flag(backends.cuda.matmul, "allow_bf16_reduced_precision_reduction", False),
    "fp16 accumulation": flag(backends.cuda.matmul, "allow_fp16_accumulation", True),
    "cudnn allow_tf32": flag(backends.cudnn, "allow_tf32", False),
    "conv fp32_precision": flag(backends.cudnn.conv, "fp32_precision", "ieee"),
    "cudnn.flags": lambda: backends.cudnn.flags(enabled=True, benchmark=True, deterministic=True),
    "deterministic": lambda: changed(
        torch.are_deterministic_algorithms_enabled, torch.use_deterministic_algorithms, True
    ),
}


def layers(x):
    return F.conv1d((x @ x)[None], x[..., None])[0].tanh()


def settings_seen(probes, fn):
    x = torch.linspace(-1, 1, 16, device="cuda").view(4, 4).requires_grad_()
    with probes.library_calls() as calls:
        fn(x).sum().backward()
    return sorted(repr((call.name, call.settings)) for call in calls)


def assert_eagers_settings(probes, fn, compiled):
    settings_seen(probes, fn)  # putting a flag back may turn an inherited precision into an explicit one
    want = settings_seen(probes, fn)
    assert want and [settings_seen(probes, compiled) for _ in range(2)] == [want, want]


@pytest.mark.parametrize("change", CHANGES)
def test_a_setting_holds_where_the_function_makes_it(cuda, probes, change):
    def fn(x):
        x = layers(x)
        with CHANGES[change]():
            x = layers(x)
        return layers(x)

    compiled = cuda.jit(fn, fullgraph=False)
    assert_eagers_settings(probes, fn, compiled)
    assert settings_seen(probes, fn) != settings_seen(probes, lambda x: layers(layers(layers(x))))
    assert tracefuse.explain(compiled).kernels


class Exact(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return x.sin()

    @staticmethod
    def backward(ctx, g):
        with flag(backends.cuda.matmul, "allow_tf32", False)():
            return g @ g


def backward_inside(x):
    loss = layers(x).sum()
    with CHANGES["allow_tf32"]():
        return torch.autograd.grad(loss, x)[0] * x


def test_a_setting_holds_for_a_backward_that_the_function_runs(cuda, probes):
    assert_eagers_settings(probes, backward_inside, cuda.jit(backward_inside, fullgraph=False))


def test_a_setting_holds_in_a_custom_backward_whatever_held_in_forward(cuda, probes):
    backends.cuda.matmul.allow_tf32 = False
    x = torch.ones(4, 4, device="cuda", requires_grad=True)
    y = cuda.jit(lambda x: Exact.apply(x * 2), fullgraph=False)(x)
    with CHANGES["allow_tf32"](), probes.library_calls() as calls:
        y.sum().backward()
    assert [call.settings["matmul precision"] for call in calls] == ["ieee"]


def test_setting_what_holds_already_is_one_graph_while_it_holds(cuda, probes):
    def fn(x):
        with flag(backends.cudnn, "benchmark", False)():
            return layers(x)

    whole = cuda.jit(fn)
    assert_eagers_settings(probes, fn, whole)
    assert tracefuse.cache_hits(whole) == 1
    compiled = cuda.jit(fn, fullgraph=False)
    for backends.cudnn.benchmark in (False, True):
        assert_eagers_settings(probes, fn, compiled)


def test_a_graph_is_replayed_only_under_the_settings_of_its_capture(cuda, probes):
    compiled, x = Executor("cuda-graphs").jit(layers), torch.randn(4, 4, device="cuda")
    replayed = []
    for backends.cudnn.benchmark in (False, False, False, True):
        with probes.library_calls() as calls:
            compiled(x)
        replayed.append(calls[-1].is_captured)
    assert replayed == [False, True, True, False]


def test_a_backward_uses_no_atomics_once_algorithms_must_be_deterministic(cuda):
    compiled = cuda.jit(lambda x, index: x[index].sin())
    x, index = torch.randn(4, device="cuda", requires_grad=True), torch.tensor([1, 1, 3], device="cuda")
    for deterministic in (False, True):
        loss = compiled(x, index).sum()
        with changed(
            torch.get_deterministic_debug_mode, torch.set_deterministic_debug_mode, 2 * deterministic
        ):
            loss.backward()
        assert ("prims.put(" in str(tracefuse.last_backward_traces(compiled)[-1])) == deterministic


def test_mkldnn_switched_off_in_the_function_stays_off(cpu):
    def fn(x, kernel):
        with flag(backends.mkldnn, "enabled", False)():
            return F.conv2d(x.sin(), kernel).relu()

    args, compiled = (torch.randn(2, 4, 8, 8), torch.randn(4, 4, 3, 3)), cpu.jit(fn, fullgraph=False)
    assert_same(compiled(*args), fn(*args))
    with torch.profiler.profile() as profile:
        compiled(*args)
    names = {event.name for event in profile.events()}
    assert "aten::convolution" in names and "aten::mkldnn_convolution" not in names
    assert backends.mkldnn.enabled


def test_settings_that_no_operator_reads_break_no_graph(cpu):
    def fn(x):
        with backends.cudnn.flags(enabled=False):
            x = x @ x
        with flag(backends.mkldnn, "enabled", False)():
            return x.sin()

    cpu.check(fn, torch.randn(4, 4))
