"""A seeded slice of the fuzzer, and proof that it can tell right from wrong."""

import random

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.support.fuzzer.judge import Judge, Setup
from tests.support.fuzzer.sweep import sweep
from tracefuse.executors.fusion import writer
from tracefuse.testing import programs
from tracefuse.testing.fuzzing import fair_program

SCHEDULES = {
    *("pointwise", "row", "column", "row_column", "scan", "scatter", "vectorised", "not vectorised"),
    *(f"{family} in two steps{end}" for family in ("row", "column") for end in ("", ", with a limit")),
    "size-generic",
}


@pytest.mark.slow
def test_seeded_programs_match_eager_and_reach_every_schedule(executor):
    tally = sweep([*range(120), 135], executor.name)  # the last splits a column
    assert not tally.failures, "\n".join(tally.failures.values())
    assert "not one graph" not in tally.kernels
    assert tally.programs["skipped"] < 3 and tally.programs["with gradients"] > 40
    # On CUDA few of these sizes split a column; tests/executors/cuda/test_fuzz.py forces that.
    wanted = {name for name in SCHEDULES if executor.name == "cpu" or not name.startswith("column in two")}
    assert not executor.fuses or tally.kernels.keys() >= wanted


@pytest.mark.slow
@settings(max_examples=12)
@given(program=programs(), tiny=st.booleans())
def test_programs_that_hypothesis_draws(executor, program, tiny):
    assert Judge(Setup(executor.name, tiny)).fault(program) is None


@pytest.mark.usefixtures("cpu")
def test_a_planted_fault_is_found_and_made_small(monkeypatch):
    monkeypatch.setitem(writer._INFIX, "sub", "+")
    judge, drawn = Judge(Setup("cpu")), (fair_program(random.Random(seed))[0] for seed in range(100))
    suspects = (p for p in drawn if p and len(p.statements) > 6 and " - " in p.source())
    program, fault = next((p, fault) for p in suspects if (fault := judge.fault(p)))
    small, _ = judge.shrunk(program, fault, tries=12)
    assert len(small.statements) < len(program.statements) and "def program(" in str(small)
    monkeypatch.undo()
    assert judge.fault(small) is None
