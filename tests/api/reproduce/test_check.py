"""`check` finds planted faults and shrinks them, raises no false alarms, and leaves no trace."""

import ast
import random
import re
import runpy
import sys
from unittest import mock

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint

import tracefuse
from tracefuse.executors import OperatorExecutor
from tracefuse.executors.fusion import writer
from tracefuse.reproduce import CheckError
from tracefuse.tracer import ops, prims
from tracefuse.tracer.decompositions import table
from tracefuse.transforms import autocast
from tracefuse.transforms.autodiff import vjp_rules
from tracefuse.transforms.passes import rewrites

pytestmark = pytest.mark.usefixtures("cpu")
aten = torch.ops.aten


def long_program(x, w, ids):
    for layer in range(40):
        h = torch.tanh(x @ w)
        if layer == 9:
            h = F.softsign(h)[ids]
        if layer == 17:
            h = F.hardswish(h)  # decomposition
        if layer == 23:
            h = h.t()  # rewrite
            x = x * 1.01
            h = h.t()  # rewrite
        if layer == 28:
            h = torch.atan(h)  # gradient
        if layer == 31:
            h = torch.erfc(h)  # crash
        if layer == 35:
            h = h * ((h > 0) ^ (x > 0))  # kernel
        x = x * 0.9 + h * 0.2
    return x


def long_arguments():
    return torch.randn(8, 8, requires_grad=True), torch.randn(8, 8) / 3, torch.randperm(8)


def crash(*args):
    raise ZeroDivisionError("planted")


def wrong_decomposition(out, x):
    return x * (x + 3.0) / 5.0


def merge_permutes_wrongly(x, dims):
    return inner[0] * 2.0 if (inner := rewrites.made_by(prims.permute, x)) else None


# What to plant, and how the report must name the stage.
FAULTS = {
    "decomposition": (
        table._table,
        aten.hardswish.default,
        table.Decomposition(wrong_decomposition),
        "decompose",
    ),
    "gradient": (vjp_rules.RULES, prims.atan, lambda g, y, x: [g / (x * x + 2.0)], "vjp"),
    "rewrite": (rewrites.REWRITES, prims.permute, [merge_permutes_wrongly], "simplify"),
    "kernel": (writer._INFIX, "bitwise_xor", "|", "the code of the executor 'cpu'"),
    "crash": (vjp_rules.RULES, prims.erfc, crash, ""),
}


def planted(name):
    rules, key, rule, _ = FAULTS[name]
    return mock.patch.dict(rules, {key: rule})


def exit_code(script, *arguments):
    with mock.patch.object(sys, "argv", [str(script), *arguments]), pytest.raises(SystemExit) as end:
        runpy.run_path(str(script), run_name="__main__")
    return end.value.code


def ops_in(script):
    program = next(n for n in ast.parse(script.read_text()).body if getattr(n, "name", "") == "program")
    return sum(isinstance(node, ast.Call) for node in ast.walk(program))


@pytest.mark.slow
@pytest.mark.parametrize("name", FAULTS)
def test_a_fault_planted_in_200_ops_is_shrunk_to_a_script_of_five_or_fewer(name, tmp_path):
    with planted(name):
        with pytest.raises(CheckError) as caught:
            tracefuse.check(long_program, *long_arguments(), save_to=tmp_path / "small.py")
        report = caught.value.report
        assert int(report.region.split()[-1]) >= 200 and FAULTS[name][3] in report.stage
        assert report.lines[-1].text.endswith(f"# {name}")
        assert 1 <= ops_in(report.script) <= 3 and "example((4, 4)," in report.script.read_text()
        assert exit_code(report.script) == 1
    assert exit_code(report.script) == 0
    assert [path.name for path in tmp_path.iterdir()] == ["small.py"]


def test_of_two_faults_the_first_is_named():
    def fn(x):
        y = F.hardswish(x.sin())  # decomposition
        return torch.atan(y.cos() * 2).exp()

    with planted("decomposition"), planted("gradient"):
        report = tracefuse.check(fn, torch.randn(9, requires_grad=True), raise_exception=False)
    assert not report and report.ops == ["torch.nn.functional.hardswish"]


def test_a_fault_is_found_behind_a_graph_break_and_inside_a_training_step():
    def branching(x):
        y = x.sin() + 1
        return F.hardswish(y * 2).cos() if y.sum() > 0 else y

    model = nn.Linear(3, 3)
    optimizer = torch.optim.SGD(model.parameters(), 0.5)

    def step(x):
        torch.atan(model(x)).square().sum().backward()
        optimizer.step()
        optimizer.zero_grad()

    for fault, fn, op in (("decomposition", branching, "hardswish"), ("gradient", step, "atan")):
        with planted(fault):
            report = tracefuse.check(fn, torch.randn(4, 3), raise_exception=False)
        assert [name.split(".")[-1] for name in report.ops] == [op], report


def test_a_crash_inside_a_training_step_gives_a_script_by_fallback_and_by_check(tmp_path):
    def step(x):
        torch.erfc(x.sin()).sum().backward()

    x, mine = torch.randn(4, requires_grad=True), tmp_path / "mine.py"
    mine.write_text("my work")
    with planted("crash"):
        with pytest.warns(tracefuse.TracefuseWarning, match="To reproduce") as caught:
            tracefuse.jit(step)(x)
        assert exit_code(re.search(r"python (\S+\.py)", str(caught[0].message))[1]) == 1
        report = tracefuse.check(step, x, save_to=mine, raise_exception=False)
        assert report.ops == ["torch.erfc"] and exit_code(report.script) == 1
    assert mine.read_text() == "my work" and "is not at" in str(report)


def test_a_fault_that_needs_the_users_numbers_says_so_and_saves_them_only_if_asked(tmp_path):
    def at_one_number(out, x):
        return ops.where(ops.eq(x, 1.2345), 0, x * ops.minimum(ops.maximum(x + 3.0, 0), 6) / 6.0)

    x = torch.tensor([0.5, 1.2345, -2.0])
    options = {"save_to": tmp_path / "small.py", "raise_exception": False}
    with mock.patch.dict(table._table, {aten.hardswish.default: table.Decomposition(at_one_number)}):
        report = tracefuse.check(F.hardswish, x, **options)
        assert "with_data=True" in str(report) and "2345" not in report.script.read_text()
        assert exit_code(tracefuse.check(F.hardswish, x, with_data=True, **options).script) == 1


def test_a_wrong_write_to_a_buffer_is_a_difference():
    state = torch.ones(4)
    with planted("decomposition"), pytest.raises(CheckError, match="state after the call"):
        tracefuse.check(lambda x: state.add_(F.hardswish(x)).numel(), torch.randn(4))
    assert state.tolist() == [1] * 4


def test_an_error_in_a_tiny_gradient_is_seen():
    with planted("gradient"), pytest.raises(CheckError, match="gradient of x"):
        tracefuse.check(lambda x: torch.atan(x).mean() * 1e-6, torch.randn(50, requires_grad=True))


def test_a_stale_compilation_is_seen():
    compiled, x = tracefuse.jit(lambda x: F.hardswish(x)), torch.randn(5)
    with planted("decomposition"):
        compiled(x)
    with pytest.raises(CheckError, match="stale"):
        tracefuse.check(compiled, x)
    assert (tracefuse.cache_hits(compiled), tracefuse.cache_misses(compiled)) == (0, 1)


def test_rounding_that_a_program_magnifies_is_no_alarm():
    def cancels(x):
        return (x - x.mean(1, keepdim=True)).sum(1), (x * x).mean(1) - x.mean(1).square()

    report = tracefuse.check(cancels, torch.randn(4, 3000) + 100)
    assert report and "when it rounds otherwise" in str(report)
    assert tracefuse.check(lambda x: torch.empty(999).index_fill_(0, x, 2), torch.arange(5))
    layer = nn.TransformerEncoderLayer(16, 2, 32, batch_first=True, dropout=0.3)
    with torch.autocast("cpu", torch.bfloat16):
        assert tracefuse.check(layer, torch.randn(2, 5, 16))


def dropped(x):
    y = F.dropout(x.T.sin(), 0.3) + torch.rand(x.T.shape)
    return torch.native_dropout(y, 0.4, True)[0] * torch.bernoulli(y.detach(), 0.6)


def test_dropout_masks_are_compared_too():
    def in_two_graphs(x):
        return dropped(y) if (y := dropped(x)).sum() < 1e6 else x

    def drawn_again(x):
        return checkpoint(lambda x: F.dropout(x).sin(), x, use_reentrant=False)

    x = torch.randn(6, 9, requires_grad=True)
    assert tracefuse.check(in_two_graphs, x)
    assert tracefuse.check(tracefuse.jit(dropped, dynamic=True), x)
    assert tracefuse.check(drawn_again, x)
    rule = table.Decomposition(
        lambda out, x, p: ~prims.bernoulli(x.shape, x.type.strides, x.dtype, x.device, p)
    )
    with mock.patch.dict(table._table, {table.on_copies(aten.bernoulli_.float): rule}):
        assert tracefuse.check(dropped, x, raise_exception=False).ops == ["torch.nn.functional.dropout"]


def test_sizes_are_cut_as_far_as_the_fault_allows(tmp_path):
    def fn(table, ids):
        return F.layer_norm(table[ids].view(300, 96), (96,)).sin()

    hasty = OperatorExecutor("hasty")
    hasty.register(F.layer_norm)(lambda x, shape, *_, **k: torch.layer_norm(x, shape) + (shape[0] > 32))
    args = torch.randn(500, 96), torch.randint(500, (300,))
    report = tracefuse.check(fn, *args, executors=[hasty], save_to=tmp_path / "a.py", raise_exception=False)
    assert "example((4, 96)," in report.script.read_text() and "4 for 300." in str(report)
    assert f"test_check.py:{report.lines[0].number}" in report.script.read_text()


CALLS = 0


def test_all_state_is_left_as_it_was():
    model, history = nn.Sequential(nn.Linear(4, 4), nn.BatchNorm1d(4), nn.Dropout()), []
    model[0].bias.grad = torch.ones(4)

    def fn(x, total, cache):
        global CALLS
        CALLS += 1
        y = model(x.mul_(2))
        history.append(y.detach())
        cache["last"] = total.add_(y.sum(0))
        return y * random.random()

    source = torch.randn(3, 4, requires_grad=True)
    x, total, cache = source.exp(), torch.zeros(8)[::2], {}

    def state():
        tensors = [x, total, *model.state_dict().values(), model[0].bias.grad, torch.get_rng_state()]
        flags = [(t.requires_grad, t._version) for t in tensors]
        return [t.tolist() for t in tensors], flags, random.getstate(), CALLS, len(history), len(cache)

    before = state()
    assert tracefuse.check(fn, x, total, cache=cache, executors=["torch"])
    assert state() == before and model[0].weight.grad is None and source.grad is None
    x.sum().backward()


def test_a_custom_operator_and_a_generator_of_the_users(tmp_path):
    @torch.library.custom_op("test_check::twice", mutates_args=())
    def twice(x: torch.Tensor) -> torch.Tensor:
        return x * 2

    def noisy(x):
        return F.hardswish(twice(x) + torch.randn(8, generator=generator))

    twice.register_fake(torch.empty_like)
    generator, x = torch.Generator(), torch.randn(8)
    assert tracefuse.check(noisy, x)
    assert exit_code(tracefuse.save_repro(noisy, tmp_path / "a.py", x)) == 0
    with planted("decomposition"):
        assert tracefuse.check(noisy, x, raise_exception=False).ops == ["torch.nn.functional.hardswish"]


def test_the_users_own_error_comes_out_as_in_eager():
    with pytest.raises(IndexError):
        tracefuse.check(lambda x: x[torch.tensor([7])], torch.ones(3))
    with pytest.raises(TypeError, match="not Tensor"):
        tracefuse.check(torch.ones(3))


def test_methods_and_transforms_that_act_around_the_call(tmp_path):
    class Model(nn.Linear):
        @tracefuse.jit(executors=["torch"], transforms=[autocast()])
        def scores(self, x):
            return F.hardswish(self(x))

    assert tracefuse.check(Model(4, 4).scores, torch.randn(3, 4))
    bound = tracefuse.jit(nn.Linear(4, 4).forward, executors=["torch"], transforms=[lambda trace: 1 / 0])
    report = tracefuse.check(bound, torch.randn(3, 4), save_to=tmp_path / "a.py", raise_exception=False)
    assert "ZeroDivisionError" in str(report) and "cannot be imported" in report.script.read_text()
