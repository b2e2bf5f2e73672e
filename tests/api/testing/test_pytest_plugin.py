"""The plugin in a user's suite, and `tracefuse.testing`."""

import os
import subprocess
import sys
from unittest import mock

import pytest
import torch
from hypothesis import find, given, settings

from tracefuse.executors.fusion import writer
from tracefuse.testing import assert_matches_eager, tensors

OWN_FIXTURE = """
import sys
import pytest

@pytest.fixture
def executor():
    return "a thread pool"

def test_own(executor):
    assert executor == "a thread pool" and "torch" not in sys.modules
"""

BY_HAND = """
import sys
import pytest

@pytest.mark.parametrize("executor", [1, 2])
def test_by_hand(executor):
    assert executor in (1, 2) and "torch" not in sys.modules
"""

USERS_EXECUTORS = """
from dataclasses import replace
import torch
from tracefuse.executors import Executor

class Tanh(Executor):
    name, run = "tanh", staticmethod(lambda x: 2 * torch.sigmoid(2 * x.double()).sub(0.5).to(x.dtype))

    def claims(self, op):
        return op.symbol.name == "prims.tanh"

    def compile(self, trace, claimed, options):
        ours = lambda op: replace(op, symbol=replace(op.symbol, name="own_tanh", run=self.run))
        return trace.after(self.name, [ours(op) if op in claimed else op for op in trace.ops])

class Wrong(Tanh):
    name, run = "wrong", staticmethod(lambda x: x.clamp(-1, 1))

class Absent(Tanh):
    def missing(self):
        return "pip install absent"
"""

USERS_TESTS = """
import pytest, torch
from hypothesis import given, settings
from tracefuse.testing import assert_matches_eager, programs, tensors

def test_fixture(executor):
    assert_matches_eager(executor.jit(torch.tanh), torch.randn(9, device=executor.device))

@pytest.mark.parametrize("executor", ["torch"], indirect=True)
@settings(max_examples=3, deadline=None, database=None, derandomize=True)
@given(program=programs(), x=tensors(requires_grad=True))
def test_drawn(executor, program, x):
    assert_matches_eager(program, executor=executor)
    assert_matches_eager(torch.sin, x, executor=executor)
"""


def run_pytest(folder, files, *arguments):
    for name, text in files.items():
        (folder / name).write_text(text)
    env = {name: value for name, value in os.environ.items() if not name.startswith("PYTEST")}
    command = [sys.executable, "-m", "pytest", "-p", "no:cacheprovider", "-rA", "--tb=line", *arguments]
    return subprocess.run(command, cwd=folder, env=env, capture_output=True, text=True).stdout


@pytest.mark.slow
def test_a_suite_that_does_not_use_it_keeps_its_fixture_and_imports_no_torch(tmp_path):
    output = run_pytest(tmp_path, {"test_own.py": OWN_FIXTURE, "test_by_hand.py": BY_HAND})
    assert "tracefuse" in output and "= 3 passed in" in output, output


@pytest.mark.slow
def test_a_users_executors_in_their_suite_and_in_the_conformance_tests(tmp_path):
    files = {"mine.py": USERS_EXECUTORS, "test_mine.py": USERS_TESTS}
    option = "--tracefuse-executors=mine:Tanh,mine:Wrong,mine:Absent"
    chosen = "test_mine or Tanh or (Wrong and unary)"
    output = run_pytest(
        tmp_path, files, option, "-k", chosen, "--pyargs", "test_mine.py", "tracefuse.testing.conformance"
    )
    failed = [line.split("::")[1].split()[0] for line in output.splitlines() if line.startswith("FAILED")]
    assert failed == ["test_fixture[mine:Wrong]", "test_values_and_gradients[mine:Wrong-unary]"], output
    assert "executor mine:Absent: pip install absent" in output and "test_drawn[torch]" in output
    assert "1 skipped" in output and "test_random_programs[mine:Tanh-30]" in output


def test_assert_matches_eager_names_what_differs_and_takes_tolerances(cpu):
    def fn(x, *, shift):
        return {"out": x - shift}

    x = torch.ones(3)
    with mock.patch.dict(writer._INFIX, sub="+"):
        with pytest.raises(AssertionError, match=r"result\['out'\]: 3 of 3 elements differ"):
            assert_matches_eager(fn, x, shift=0.01, executor=cpu)
        assert_matches_eager(fn, x, shift=0.01, executor="cpu", atol=0.03)


@settings(max_examples=20)
@given(x=tensors((2, 3), torch.bfloat16, requires_grad=True, contiguous=True))
def test_tensors_are_as_asked(x):
    assert x.shape == (2, 3) and x.dtype is torch.bfloat16 and x.requires_grad and x.is_contiguous()


def test_tensors_reach_odd_layouts_and_numbers():
    quickly = settings(phases=["generate"], max_examples=500)
    for wanted in (
        lambda x: not x.numel(),
        lambda x: x.numel() > 1 and 0 in x.stride(),
        lambda x: x.ndim == 2 and x.T.is_contiguous() and not x.is_contiguous(),
        lambda x: x.data_ptr() % 16 > 0,
        lambda x: bool(x.isnan().any()),
    ):
        assert wanted(find(tensors(special=True), wanted, settings=quickly))
