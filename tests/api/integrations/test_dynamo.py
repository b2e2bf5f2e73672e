"""`explain` and its kin on what `torch.compile(backend="tracefuse")` returns."""

import pytest
import torch
from torch import nn

import tracefuse


@pytest.fixture
def compile(cpu):
    torch.compiler.reset()
    options = {"executors": ["cpu"], "on_error": "raise"}
    yield lambda fn: torch.compile(fn, backend="tracefuse", options=options)
    torch.compiler.reset()


class Branching(nn.Module):
    def __init__(self):
        super().__init__()
        self.linear = nn.Linear(8, 8)

    def forward(self, x, limit):
        h = self.linear(x).tanh() * 2
        if h.abs().sum() > limit:
            return h.exp() + 1
        return h.cos() - 1


def lines(report):
    return {line.text for kernel in report.kernels for line in kernel.lines}


def test_each_model_reports_its_own_last_call_in_the_users_lines(compile):
    first, second, x = compile(Branching()), compile(Branching()), torch.randn(4, 8)
    first(x, torch.tensor(1e9))
    first(x, torch.tensor(0.0)).sum().backward()
    second(x, torch.tensor(1e9))  # on the graphs that the first has compiled
    start = {"h = self.linear(x).tanh() * 2", "if h.abs().sum() > limit:"}
    report = tracefuse.explain(first, profile=True)
    assert lines(report) == {*start, "return h.exp() + 1"}
    assert lines(tracefuse.explain(second)) == {*start, "return h.cos() - 1"}
    assert (report.name, report.graphs) == ("Branching", 2) and report.saved_bytes
    assert "linear.weight" in {item.name for item in report.saved}
    assert [item.line.text for item in report.graph_breaks] == ["if h.abs().sum() > limit:"]
    assert {kernel.phase for kernel in report.kernels} == {"forward", "backward"}
    assert tracefuse.diff(first).lines and "exp" in tracefuse.dataflow(first).svg


def test_functions_methods_and_modules_compiled_in_place(compile):
    def wave(x):
        return x.sin() * 2

    class Owner:
        @compile
        def method(self, x):
            return x.sin() * 2

    module, x = nn.Sequential(Branching()), torch.randn(4, 8)
    module[0].compile(backend="tracefuse")
    module[0](x, torch.tensor(0.0))
    assert tracefuse.explain(module[0]).graphs == 2
    for f in (compile(wave), Owner().method):
        assert lines(tracefuse.explain(f, x)) == {"return x.sin() * 2"}
        f(x)
        assert lines(tracefuse.explain(f)) == {"return x.sin() * 2"}
        assert not tracefuse.explain(f).graph_breaks


def test_one_that_has_run_none_of_our_graphs_is_refused(compile):
    def wave(x):
        return x.sin()

    ours, other = compile(wave), torch.compile(wave, backend="eager")
    with pytest.raises(ValueError, match="call it first"):
        tracefuse.explain(ours)
    ours(torch.ones(2))
    other(torch.ones(2))
    with pytest.raises(ValueError, match='backend="tracefuse"'):
        tracefuse.explain(other)


def test_a_repro_holds_the_graphs_of_the_last_call_and_check_takes_the_original(compile, tmp_path):
    model, x = compile(Branching()), torch.randn(4, 8)
    model(x, torch.tensor(0.0))
    text = tracefuse.save_repro(model, tmp_path / "repro.py").read_text()
    assert "exp(" in text and "cos(" not in text and "executors=['cpu', 'torch']" in text
    with pytest.raises(TypeError, match="give export the arguments"):
        tracefuse.export(model, tmp_path)
    assert tracefuse.check(model, x, torch.tensor(0.0))


def test_dynamo_leaves_our_backward_alone(compile):
    def penalty(x):
        y = (x * 2).tanh().sum()
        (gradient,) = torch.autograd.grad(y, x, create_graph=True)
        gradient.square().sum().backward()

    mine, eagers = (torch.linspace(-1, 1, 4).requires_grad_() for _ in range(2))
    compile(penalty)(mine)
    penalty(eagers)
    torch.testing.assert_close(mine.grad, eagers.grad)


def test_it_says_which_functions_dynamo_skipped(compile):
    def wave(x):
        return x.sin() + 1

    def loop(x, step):
        for _ in range(2):
            x = step(x) if step else x * 2
            print(end="")
        return x

    def caller(x):
        return loop(x.cos() + 1, wave)

    def scaled(x, name):
        return x * len(name)

    outer, skipped, limited, x = compile(caller), compile(loop), compile(scaled), torch.ones(2)
    outer(x), skipped(x, None)
    for f, count in ((outer, 2), (skipped, 0)):
        report = tracefuse.explain(f)
        assert report.graphs == count and "Dynamo skipped loop" in report.cause.reason
        assert report.cause.line.text == 'print(end="")' and "tracefuse.jit" in report.advice
    with torch._dynamo.config.patch(recompile_limit=1):
        limited(x, "a")
        assert tracefuse.explain(limited).cause is None
        limited(x, "ab")
    assert "recompile limit" in tracefuse.explain(limited).cause.reason
