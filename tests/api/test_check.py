"""`check` finds planted faults and shrinks them, raises no false alarms, and leaves no trace."""

import ast
import runpy
import sys
from unittest import mock

import pytest
import torch
import torch.nn.functional as F

import tracefuse
from tracefuse.executors.fusion import writer
from tracefuse.reproduce import CheckError
from tracefuse.tracer import prims
from tracefuse.tracer.decompositions import table
from tracefuse.transforms import rewrites, vjp_rules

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


@pytest.mark.parametrize("name", FAULTS)
def test_a_fault_planted_in_200_ops_is_shrunk_to_a_script_of_five_or_fewer(name, tmp_path):
    with planted(name):
        with pytest.raises(CheckError) as caught:
            tracefuse.check(long_program, *long_arguments(), save_to=tmp_path / "small.py")
        report = caught.value.report
        assert int(report.region.split()[-1]) >= 200 and FAULTS[name][3] in report.stage
        assert report.lines[-1].text.endswith(f"# {name}")
        assert 1 <= ops_in(report.script) <= 5
        assert exit_code(report.script) == 1
    assert exit_code(report.script) == 0
    assert [path.name for path in tmp_path.iterdir()] == ["small.py"]
