"""The switches that users of `torch.compile` already have in their programs, and `TRACEFUSE_DISABLE`."""

import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

import tracefuse
from tests.api.test_method import Coder, Wave, graphs, sin_to_cos
from tests.support.harness import assert_same, run
from tracefuse.transforms import autocast

pytestmark = pytest.mark.filterwarnings("error::tracefuse.TracefuseWarning")


def wave(x):
    return x.sin() * 2


def recorded(compiled):
    return "".join(str(trace) for trace in tracefuse.last_traces(compiled) if trace.stage == "record")


@pytest.fixture(params=["stance", "variable"])
def switch_off(request, monkeypatch):
    if request.param == "variable":
        yield lambda: monkeypatch.setenv("TRACEFUSE_DISABLE", "1")
    else:
        yield lambda: torch.compiler.set_stance("force_eager")
        torch.compiler.set_stance("default")


@pytest.mark.parametrize("recursive", [True, False])
def test_a_disabled_function_runs_eagerly_between_compiled_pieces(executor, recursive):
    @torch.compiler.disable(recursive=recursive)
    def left_alone(x):
        return wave(torch.cat([part.tanh() for part in x.split(2)])).exp()

    def f(x):
        return left_alone(x.cos() + 1).sigmoid() * 3

    compiled = executor.check(f, torch.randn(4, requires_grad=True), fused=False, fullgraph=False)
    text, cause = recorded(compiled), tracefuse.explain(compiled).cause
    assert "cos(" in text and "sigmoid(" in text and "tanh(" not in text and "exp(" not in text
    assert ("sin(" in text) != recursive
    assert "left_alone is under torch.compiler.disable" in cause.reason and "left_alone(x" in cause.line.text
    with pytest.raises(tracefuse.GraphBreakError, match="left_alone"):
        executor.jit(f)(torch.randn(4, device=executor.device))


@pytest.mark.parametrize("form", ["instance", "class", "forward"])
def test_nothing_in_a_disabled_module_is_compiled(cpu, form):
    class Block(nn.Sequential):
        pass

    block = Block(nn.Sequential(*(Wave() for _ in range(8))))
    if form == "instance":
        block = torch.compiler.disable(block)
    elif form == "class":
        torch.compiler.disable(Block)
    else:
        block.forward = torch.compiler.disable(block.forward)
    model, x = Coder(), torch.randn(3, 4)
    model.encoder, model.decoder = block, nn.Sequential(nn.Tanh(), nn.Sigmoid())
    compiled = cpu.jit(model, fullgraph=False)
    for call in [compiled] * 12 + [compiled.encode]:  # also once its calls are no longer queued
        result = call(x)
        assert "sin(" not in recorded(compiled)
        assert "torch.compiler.disable" in tracefuse.explain(compiled).cause.reason
    assert_same(result, model.encode(x))


def test_what_is_not_the_users_torch_call_stays_one_graph(cpu):
    @torch.compiler.disable(recursive=False)
    def choose(layers, x):
        return layers[0](x)

    layers = nn.ModuleList([nn.Linear(4, 4)])
    cpu.check(
        lambda x: checkpoint(wave, choose(layers, x), use_reentrant=False),
        torch.randn(3, 4, requires_grad=True),
    )


def test_an_optimizer_stays_one_graph_once_dynamo_has_disabled_its_methods(cpu):
    torch.compile(wave, backend="eager")(torch.ones(2))
    (weight := nn.Parameter(torch.ones(2))).grad = torch.ones(2)
    step = cpu.jit(torch.optim.SGD([weight], lr=0.5).step)
    step()
    assert_same(weight.data, torch.full((2,), 0.5))
    assert graphs(step) == ["step"]


@pytest.mark.parametrize("recursive", [True, False])
def test_disabling_must_not_lose_a_transform(cpu, recursive):
    x, disable = torch.randn(4), torch.compiler.disable(recursive=recursive)

    def around(inner):
        return cpu.jit(lambda x: inner(x.sin()), transforms=[sin_to_cos], fullgraph=False)

    assert_same(around(disable(lambda x: x + 1))(x), x.cos() + 1)
    with pytest.raises(
        tracefuse.ExtensionError, match=r"sin_to_cos.* wave is under torch\.compiler\.disable"
    ):
        around(disable(wave))(x)


def test_switched_off_nothing_runs_compiled(cpu, switch_off):
    f, model, x = cpu.jit(wave), Coder(), torch.randn(3, 4)
    compiled = cpu.jit(model)
    f(x), compiled.step(x)
    switch_off()
    assert_same(
        [f(x), f(x[0]), compiled.step(x), compiled.sample(2)],
        [wave(x), wave(x[0]), model.step(x), model.sample(2)],
    )
    assert graphs(f) == graphs(compiled) == [] and tracefuse.cache_misses(f) == 1
    assert any(name in tracefuse.explain(f).cause.reason for name in ("TRACEFUSE_DISABLE", "force_eager"))
    assert_same(tracefuse.grad(lambda x: wave(x).sum())(x), x.cos() * 2)


def test_switching_off_must_not_lose_a_transform(cpu, switch_off):
    compiled, x = cpu.jit(Coder(), transforms=[sin_to_cos]), torch.randn(3, 4)
    switch_off()
    for call in (lambda: compiled(x), lambda: compiled.encode(x), lambda: compiled.sample(2)):
        with pytest.raises(tracefuse.ExtensionError, match=r"'sin_to_cos' cannot .*(DISABLE|force_eager)"):
            call()
    assert compiled.describe() == 6
    cast = cpu.jit(Coder(), transforms=[autocast()])
    assert cast.encode(x).dtype == cast.sample(2).dtype == torch.bfloat16


def test_a_checkpoint_is_recomputed_as_it_ran(cpu, switch_off):
    f, x = cpu.jit(lambda x: wave(x).exp().tanh()), torch.randn(4, requires_grad=True)
    y = checkpoint(f, x, use_reentrant=False)
    switch_off()
    assert_same(torch.autograd.grad(y.sum(), x), torch.autograd.grad(f(x).sum(), x))


def test_the_variable_is_0_or_1(cpu, monkeypatch):
    monkeypatch.setenv("TRACEFUSE_DISABLE", "0")
    f = cpu.check(wave, torch.randn(4))
    monkeypatch.setenv("TRACEFUSE_DISABLE", "no")
    with pytest.raises(ValueError, match="must be 0 or 1, not 'no'"):
        f(torch.randn(4))


def test_stances_on_recompiling(cpu):
    f, x = cpu.check(wave, torch.randn(4)), torch.randn(5)
    with torch.compiler.set_stance("eager_on_recompile"):
        assert_same(f(x), wave(x))
        assert graphs(f) == [] and "from (4) to (5)" in tracefuse.explain(f).cause.reason
        f(x[:4])
        assert graphs(f) == ["wave"]
    with torch.compiler.set_stance("fail_on_recompile"):
        f(x[:4])
        with pytest.raises(tracefuse.TracefuseError, match=r"fail_on_recompile.*from \(4\) to \(5\)"):
            f(x)
    f(x)
    assert graphs(f) == ["wave"] and tracefuse.cache_misses(f) == 2


def test_a_warm_program_with_breaks_passes_fail_on_recompile(cpu):
    f = cpu.jit(lambda x: wave(x) if wave(x).sum() > 0 else x, fullgraph=False)
    compiled, x = cpu.jit(Coder()), torch.ones(3, 4)
    f(x), compiled.step(x)
    with torch.compiler.set_stance("fail_on_recompile"):
        for _ in range(6):
            f(x), compiled.step(x), compiled.load(torch.ones(4, 4))
        assert graphs(compiled) == ["Wave", "Wave"]
        with pytest.raises(tracefuse.TracefuseError, match="Wave needs a compilation"):
            compiled.step(x[:2])


@pytest.mark.parametrize("dynamic", [None, False])
@pytest.mark.parametrize("mark", ["mark_dynamic", "maybe_mark_dynamic"])
def test_a_marked_size_is_generic_at_once(executor, mark, dynamic):
    f, x = executor.jit(lambda batch: wave(batch["x"]).sum(1), dynamic=dynamic), torch.randn(3, 8)
    getattr(torch._dynamo, mark)(x := x.to(executor.device), -2)
    f({"x": x})
    for dtype in (torch.float32, torch.float64):  # the mark also holds for the next compilation
        for rows in (5, 6):
            args = ({"x": torch.randn(rows, 8, dtype=dtype)},)
            assert_same(run(f, args, executor.device), run(f.__wrapped__, args, executor.device))
    assert tracefuse.cache_misses(f) == 2


def test_a_static_size_stays_fixed(cpu):
    f = cpu.jit(wave, dynamic=True)
    for shape in ((3, 4), (5, 4), (5, 6), (5, 7)):
        torch._dynamo.mark_static(x := torch.randn(shape), 1)
        assert_same(f(x), wave(x))
    assert tracefuse.cache_misses(f) == 3 and not tracefuse.explain(f).fixed_sizes


def test_a_fused_optimizer_is_one_graph_after_torch_compile(cpu):
    """Its first use disables the fused updates, for Dynamo's own sake."""
    torch.compile(torch.sin, backend="eager")(torch.ones(1))
    weight = torch.ones(3, requires_grad=True)
    weight.grad = torch.ones(3)
    cpu.jit(torch.optim.SGD([weight], lr=0.5, fused=True).step)()
    assert weight.tolist() == [0.5] * 3
