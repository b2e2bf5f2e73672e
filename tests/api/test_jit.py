import subprocess
import sys

import pytest
import torch
from torch import nn

import tracefuse
from tests.support.harness import assert_same
from tracefuse.cli import main


def swish(x, scale=2.0):
    return x * torch.sigmoid(x * scale)


def test_decorates_functions_and_methods():
    class Model(nn.Module):
        @tracefuse.jit(on_error="raise", fullgraph=True)
        def forward(self, x):
            return swish(x)

    x, model, function = torch.randn(5), Model(), tracefuse.jit(swish)
    assert_same([model(x), function(x, scale=3.0)], [swish(x), swish(x, 3.0)])
    assert function.__name__ == "swish" and len(tracefuse.explain(model.forward).kernels) == 1


def test_a_compiled_module_is_the_original_in_all_but_speed(cpu):
    model = nn.Sequential(nn.Linear(3, 4), nn.GELU())
    model.note = "kept"
    compiled = cpu.jit(model)
    assert compiled.state_dict().keys() == model.state_dict().keys()
    assert next(compiled.parameters()) is model[0].weight and compiled.note == "kept"
    compiled(torch.randn(2, 3)).sum().backward()
    assert model[0].weight.grad is not None


def test_counts_hits_and_misses(cpu):
    compiled = cpu.jit(swish)
    for x in (torch.randn(4), torch.randn(4), torch.randn(4).double(), torch.randn(4)):
        compiled(x)
    assert (tracefuse.cache_hits(compiled), tracefuse.cache_misses(compiled)) == (2, 2)


def test_every_stage_prints_as_python_that_runs(executor):
    x = torch.randn(3, 4, device=executor.device)
    compiled = executor.check(swish, x)
    traces = tracefuse.last_traces(compiled)
    assert "torch.sigmoid(" in str(traces[0]) and "test_jit.py" in str(traces[0])
    for trace in traces:
        namespace = {}
        exec(str(trace), namespace)
        assert_same(namespace["swish"](x)[0], swish(x))
    assert tracefuse.last_backward_traces(compiled) == []
    assert "def " in str(tracefuse.last_prologue_traces(compiled)[0])


def test_explain_names_kernels_and_what_was_left_to_torch(cpu):
    compiled = cpu.check(lambda x: torch.linalg.matrix_exp(x @ x / 9).tanh(), torch.randn(4, 4), fused=False)
    report = tracefuse.explain(compiled)
    _, kernel = report.kernels
    assert (kernel.executor, kernel.phase, kernel.bytes) == ("cpu", "forward", 2 * 16 * 4)
    assert kernel.name in kernel.source
    reasons = {fallback.op: fallback.reason for fallback in report.fallbacks}
    assert reasons == {
        "aten.mm.default": "a library call",
        "aten.linalg_matrix_exp.default": "no decomposition applies",
    }
    assert {fallback.line.file for fallback in report.fallbacks} == {__file__}


def test_a_user_transform_changes_the_trace_that_is_differentiated(cpu):
    from tracefuse.tracer import prims
    from tracefuse.tracer.trace import Op, flatten

    def sin_to_cos(trace):
        ops = flatten(trace.ops)
        return trace.after(
            "", [Op(prims.cos, op.args, {}, op.result) if op.symbol is prims.sin else op for op in ops]
        )

    x = torch.randn(4, requires_grad=True)
    out = cpu.jit(torch.sin, transforms=[sin_to_cos])(x)
    assert_same([out, *torch.autograd.grad(out.sum(), x)], [x.cos(), -x.sin()])


@pytest.mark.parametrize(
    ("options", "error"),
    [
        ({"executors": ["gpu"]}, ValueError),
        ({"on_error": "ignore"}, ValueError),
        ({"executers": []}, TypeError),
    ],
)
def test_a_bad_option_is_refused(options, error):
    with pytest.raises(error):
        tracefuse.jit(swish, **options)


@pytest.mark.slow
def test_the_demo_matches_eager(capsys):
    assert main(["demo"]) == 0
    output = capsys.readouterr().out
    assert "match eager" in output and "speed-up" in output and "def Transformer(" in output


def test_importing_the_package_does_not_import_torch():
    code = "import sys, tracefuse; sys.exit('torch' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", code]).returncode == 0


def test_a_compiled_function_keeps_the_attributes_that_it_is_given():
    @tracefuse.jit(executors=["torch"], on_error="raise", fullgraph=True)
    def f(x):
        f.hits += 1
        f.last = x * 2
        return f.last + f.misses

    f.hits, f.misses, f.last = 0, 10, None
    for i in range(5):
        assert torch.equal(f(torch.full((2,), i)), torch.full((2,), 2 * i + 10))
    assert (f.hits, f.misses, f.last.tolist()) == (5, 10, [8, 8])
    assert tracefuse.cache_misses(f) + tracefuse.cache_hits(f) == 5 and tracefuse.cache_hits(f) >= 2
