import random
import time
from random import choice

import pytest
import torch
from torch import nn

import tracefuse
from tracefuse.executors import BUILT_IN, OperatorExecutor, registry
from tracefuse.executors.build import toolchain
from tracefuse.inspect import stopwatch


def norm(x, weight):
    h = x.tanh()
    scale = h.pow(2).mean(-1, keepdim=True).rsqrt()
    return (h * scale) @ weight


def operands(rows=8):
    return torch.randn(rows, 16, requires_grad=True), torch.randn(16, 4, requires_grad=True)


def test_a_kernel_has_its_lines_schedule_bytes_and_source(fusing):
    compiled = fusing.check(norm, *operands())
    report = tracefuse.explain(compiled)
    kernel = report.kernels[0]
    assert [line.text.split()[0] for line in kernel.lines] == ["h", "scale", "return"]
    assert kernel.schedule.startswith("row reduction in 2 passes; loops: 8 parallel, 16 inner")
    assert ("threads" in kernel.schedule) == (fusing.name != "cpu")
    assert kernel.seconds is None and list(report.seconds)[:2] == ["record", "decompose"]
    for part in (kernel.name, kernel.schedule, "h = x.tanh()", "a library call", "Saved", "Compile time"):
        assert part in str(report) and part in report.text(full=True)
    signature = next(line for line in kernel.body.splitlines() if "extern" in line)
    assert signature in report.text(full=True) and signature not in str(report)
    assert "extern" in report._repr_html_() and "extern" in kernel._repr_html_()


def test_saved_is_what_autograd_is_given(cpu):
    compiled, packed = cpu.jit(norm), {}

    def pack(x):
        packed[x.untyped_storage().data_ptr()] = x.untyped_storage().nbytes()
        return x

    with torch.autograd.graph.saved_tensors_hooks(pack, lambda x: x):
        result = compiled(*operands())
    report = tracefuse.explain(compiled)
    assert result.requires_grad and report.saved_bytes == sum(packed.values())
    assert {item.name for item in report.saved if item.kind == "input"} == {"x", "weight"}
    assert all(item.line.file == __file__ for item in report.saved if item.kind == "intermediate")
    with torch.no_grad():
        compiled(*operands())
    assert tracefuse.explain(compiled).saved == []


def test_the_last_recompilation_has_its_cause(cpu):
    model = nn.Sequential(nn.Linear(4, 4), nn.ReLU())
    compiled = tracefuse.jit(model, executors=["torch"])

    def cause_after(x):
        compiled(x)
        return tracefuse.explain(compiled).recompilation

    assert cause_after(torch.randn(3, 4)) is None
    cause = cause_after(torch.randn(5, 4))
    assert "from (3, 4) to (5, 4)" in cause.reason and cause.line.text == "compiled(x)"
    assert cause_after(torch.randn(7, 4)) == cause
    assert "(1, 4)" in cause_after(torch.randn(1, 4)).reason
    model[1].inplace = True
    reason = cause_after(torch.randn(3, 4)).reason
    assert "inplace changed from False to True" in reason and "shape" not in reason
    assert reason in str(tracefuse.explain(compiled))


def test_another_module_is_a_cause():
    compiled = tracefuse.jit(lambda module, x: module(x), executors=["torch"])
    for module in (nn.Tanh(), nn.Tanh()):
        compiled(module, torch.ones(2))
    assert "another module" in tracefuse.explain(compiled).recompilation.reason


def test_breaks_and_the_recompilations_of_pieces():
    def branchy(x):
        y = x * 2
        if y.sum() > 0:
            return y.sin()
        return y.cos()

    compiled = tracefuse.jit(branchy, executors=["torch"])
    compiled(torch.ones(3))
    report = tracefuse.explain(compiled)
    assert [item.line.text for item in report.graph_breaks] == ["if y.sum() > 0:"]
    assert report.recompilation is None and "Graph breaks" in str(report)
    compiled(-torch.ones(3))
    assert "new path" in tracefuse.explain(compiled).recompilation.reason
    compiled(torch.ones(5))
    assert "(3) to (5)" in tracefuse.explain(compiled).recompilation.reason
    assert "if y.sum() > 0:" in str(tracefuse.explain(branchy, torch.ones(3)))


def test_reasons_name_the_obstacle(cpu, monkeypatch):
    def reason(x, **options):
        compiled = tracefuse.jit(lambda x: x * 3, **options)
        compiled(x)
        return tracefuse.explain(compiled).fallbacks[0].reason

    assert "uint16" in reason(torch.ones(2, dtype=torch.uint16))
    assert "makes kernels for cpu tensors" in reason(torch.ones(2), executors=["torch"])
    monkeypatch.setenv("CXX", "false")
    with pytest.warns(tracefuse.TracefuseWarning):
        assert reason(torch.ones(2)) == "its kernel failed to compile"
    monkeypatch.setattr(toolchain, "compiler", lambda: None)
    monkeypatch.setattr(registry, "_missing_warned", set())
    with pytest.warns(tracefuse.TracefuseWarning):
        assert "install g++" in reason(torch.ones(2))


def test_twelve_layers_read_like_three(cpu):
    def report(layers):
        blocks = [m for _ in range(layers) for m in (nn.Linear(8, 8), nn.Dropout(), nn.LayerNorm(8))]
        return tracefuse.explain(nn.Sequential(*blocks), torch.randn(4, 8))

    few, many = report(3), report(12)
    assert len(many.kernels) >= 24
    assert len(str(many).splitlines()) <= len(str(few).splitlines()) + 2 < 80


def test_a_profile_changes_nothing(cpu):
    class Model(nn.Module):
        def __init__(self):
            super().__init__()
            self.table, self.norm, self.out = nn.Embedding(50, 8), nn.BatchNorm1d(8), nn.Linear(8, 8)

        def forward(self, tokens, counts):
            counts.add_(1)
            return self.out(nn.functional.dropout(self.norm(self.table(tokens)))) * (100 // counts)

    model, tokens, counts = Model(), torch.randint(50, (6,)), torch.zeros(8, dtype=torch.int64)
    compiled = cpu.jit(model)
    loss = compiled(tokens, counts).sum()
    loss.backward(retain_graph=True)

    def state():
        tensors = [tokens, counts, *model.state_dict().values(), *(p.grad for p in model.parameters())]
        return [x.clone() for x in (*tensors, torch.get_rng_state())], [x._version for x in tensors]

    before = state()
    reports = [tracefuse.explain(compiled, *given, profile=True) for given in ((), (tokens, counts))]
    torch.testing.assert_close(state(), before, rtol=0, atol=0)
    assert (tracefuse.cache_hits(compiled), tracefuse.cache_misses(compiled)) == (0, 1)
    loss.backward()
    for report in reports:
        assert {k.phase for k in report.kernels} == {"forward", "backward"}
        assert all(k.seconds > 0 and k.bandwidth_share > 0 for k in report.kernels)
        assert all(f.seconds > 0 for f in report.fallbacks if f.reason == "a library call")
        assert "of copy" in str(report) and "of copy" not in str(tracefuse.explain(compiled))


def test_the_share_compares_with_a_copy_of_as_many_bytes(cpu, monkeypatch):
    copied = []

    def seconds(run, device):
        result = run()
        copied.extend([] if result is None else [2 * result.nbytes])
        return 4e-3 if result is None else 1e-3

    monkeypatch.setattr(stopwatch.timing, "seconds", seconds)
    compiled = cpu.jit(lambda x, scale: x.exp() * scale, dynamic=True)
    compiled(torch.randn(30, 7), 0.3)
    report = tracefuse.explain(compiled, profile=True)
    (kernel,) = report.kernels
    assert (kernel.seconds, kernel.bandwidth_share, [kernel.bytes]) == (4e-3, 0.25, copied)
    assert "4.00 ms" in str(report) and "25%" in str(report) and "= 30" in str(report)


def test_a_profile_runs_no_operator_of_the_users(cpu):
    calls = []

    @torch.library.custom_op("explained::noted", mutates_args=())
    def noted(x: torch.Tensor) -> torch.Tensor:
        calls.append(x)
        return x + 1

    noted.register_fake(torch.empty_like)
    compiled = cpu.jit(lambda x: torch.linalg.cholesky(noted(x)))
    compiled(torch.eye(40))
    report = tracefuse.explain(compiled, profile=True)
    assert len(calls) == 1 and [f.seconds for f in report.fallbacks if "noted" in f.op] == [None]


def test_the_simulator_gives_no_times(cpu):
    compiled = tracefuse.jit(torch.exp, executors=["cuda-sim"])
    report = tracefuse.explain(compiled, torch.ones(8), profile=True)
    assert [(k.seconds, k.bandwidth_share) for k in report.kernels] == [(None, None)]
    assert "Simulated kernels are not timed" in str(report)


def test_cuda_kernels_launch_within_the_made_up_buffers(cpu, monkeypatch):
    """On a GPU a bad index or access would be fatal. The times are thrown away."""
    simulator = BUILT_IN["cuda-sim"]
    monkeypatch.setattr(stopwatch, "SimulatedCudaExecutor", type(None))
    monkeypatch.setattr(stopwatch.timing, "seconds", lambda run, device: (run(), 1.0)[1])
    monkeypatch.setattr(simulator, "traffic", launched := [], raising=False)
    compiled = tracefuse.jit(
        lambda table, rows: nn.functional.dropout(table[rows + 3]).sum(0), executors=[simulator], dynamic=True
    )
    report = tracefuse.explain(
        compiled, torch.randn(9, 16, requires_grad=True), torch.arange(5), profile=True
    )
    assert {kernel.name for kernel, _ in launched} == {kernel.name for kernel in report.kernels} != set()


def test_a_users_executor_and_transforms_are_reported(cpu):
    mine = OperatorExecutor("mine")
    mine.register(torch.tanh, lambda x: x.sinh() / x.cosh())
    compiled = tracefuse.jit(norm, executors=[mine, "cpu"], transforms=[tracefuse.transforms.autocast()])
    compiled(*operands())
    for given in ((), operands()):
        report = tracefuse.explain(compiled, *given, profile=True)
        (kernel,) = (kernel for kernel in report.kernels if kernel.executor == "mine")
        assert (
            kernel.seconds > 0 and kernel.lines[0].text == "h = x.tanh()" and "sinh" in report._repr_html_()
        )
        assert any(item.type.startswith("bf16") for item in report.saved)


def test_mistakes():
    with pytest.raises(ValueError, match="target='sm_90'"):
        tracefuse.explain(torch.exp, torch.ones(8), target="sm_90", profile=True)
    with pytest.raises(TypeError, match="not Tensor"):
        tracefuse.explain(torch.ones(8))
    with pytest.raises(TypeError, match="Give explain the arguments"):
        tracefuse.explain(norm)
    with pytest.raises(ValueError, match="not been called"):
        tracefuse.explain(tracefuse.jit(torch.exp))


def test_methods_are_explained_however_they_were_compiled():
    class Scaler:
        def plain(self, x):
            return x * 2

        decorated = tracefuse.jit(plain)

    for method in (tracefuse.jit(Scaler().plain), Scaler().decorated):
        method(torch.ones(2))
        assert tracefuse.explain(method).graphs == tracefuse.explain(method, torch.ones(3)).graphs == 1


@pytest.mark.parametrize(
    ("obstacle", "advice"),
    [
        (lambda x: x * random.randrange(1, 3), "Draw the number outside"),
        (lambda x: x * choice([1, 2]), "Draw the number outside"),
        (lambda x: x * (print(end="") or 1), "print or log it outside"),
        (lambda x: x * time.time(), "Move this call out"),
        (lambda x: x if x.sum() > 0 else -x, "torch.where, torch.cond or torch.while_loop"),
        (lambda x: x[x > 0], "Keep sizes independent"),
    ],
)
def test_it_starts_with_the_cause_and_what_to_do(obstacle, advice):
    def f(x):
        y = obstacle(x * 2) + 1
        return torch.tensor(y.tolist()).exp()

    compiled = tracefuse.jit(f, executors=["torch"])
    compiled(torch.ones(3))
    report = tracefuse.explain(compiled)
    assert report.cause.line.text.startswith("(lambda x:") and advice in report.advice
    assert "needs real tensors" not in report.cause.reason and "tolist" in report.graph_breaks[1].line.text
    assert str(report).index(report.cause.reason) < str(report).index(advice) < str(report).index("tolist")
    assert advice in report._repr_html_()


def test_it_says_why_a_size_is_not_generic():
    def fixed_sizes(fn):
        compiled = tracefuse.jit(fn, executors=["torch"])
        for rows in (3, 4):
            compiled(torch.ones(rows, 2))
        report = tracefuse.explain(compiled)
        assert all(size.reason in str(report) for size in report.fixed_sizes)
        return report.fixed_sizes

    assert fixed_sizes(lambda x: x.sum(0) / len(x)) == []
    (size,) = fixed_sizes(lambda x: sum(x[i] for i in range(len(x))))
    assert "x.shape[0] is fixed at 4" in size.reason and "range(len(x))" in size.line.text
    (size,) = fixed_sizes(lambda x: x * {3: 1, 4: 2}[len(x)])
    assert "used as a key" in size.reason and "{3: 1" in size.line.text
