"""A seeded slice of the fuzzer for what surrounds the tensors, and proof that it can fail."""

import functools
import random
from dataclasses import replace

import pytest
import torch

from tests.support.stateful.grammar import draw
from tests.support.stateful.judge import Judge
from tests.support.stateful.sweep import sweep
from tracefuse.function import JitFunction
from tracefuse.runtime import autograd, backward
from tracefuse.runtime.entry import Entry

pytestmark = pytest.mark.slow


@pytest.mark.parametrize("first", range(0, 100, 25))
def test_seeded_programs_match_eager(first):
    judge = Judge()
    assert [report for _, report in sweep(range(first, first + 25), judge)] == []
    assert judge.tally["calls that run as one graph"] > 20 and judge.tally["calls that run in pieces"] > 10
    assert judge.tally["backward passes"] > 50


@pytest.mark.usefixtures("cpu")
def test_seeded_programs_match_eager_with_kernels():
    assert [report for _, report in sweep(range(6), Judge("cpu"))] == []


def _after(owner, name, change):
    """A patch that passes the result and the arguments of a function through `change`."""
    original = getattr(owner, name)

    @functools.wraps(original)
    def changed(*args):
        return change(original(*args), args)

    return owner, name, changed


def _drawing_once_more(result, args):
    torch.rand(1)
    return result


def _with_edges_to_all_inputs(outputs, args):
    zero = sum(x.sum() * 0 for x in args[1] if isinstance(x, torch.Tensor) and x.requires_grad)
    return tuple(y + zero if y.requires_grad else y for y in outputs)


def _forgetting_lists(result, args):
    for name in ("log", "history"):
        del args[0].__wrapped__.__globals__.get(name, [])[1:]
    return result


def _copying_results(result, args):
    return tuple(x.clone() if isinstance(x, torch.Tensor) else x for x in result)


PLANTED = {
    "state": _after(JitFunction, "_run", _forgetting_lists),
    "generator": _after(autograd, "compute", _drawing_once_more),
    "identity": _after(Entry, "finish", _copying_results),
    "gradient": _after(autograd, "run_backward", lambda gs, _: [g if g is None else g * 1.01 for g in gs]),
    "zeros": _after(autograd, "compute", _with_edges_to_all_inputs),
    "error": (backward, "_release", lambda state, is_last: setattr(state, "saved", None)),
}


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("name", PLANTED)
def test_a_planted_fault_is_found_and_made_small(monkeypatch, name):
    monkeypatch.setattr(*PLANTED[name])
    judge, drawn = Judge(), (draw(random.Random(seed)) for seed in range(100))
    program, fault = next((program, fault) for program in drawn if (fault := judge.fault(program)))
    small, _ = judge.shrunk(program, fault, tries=10)
    assert len(str(small)) < len(str(program)) and judge.fault(small).kind == fault.kind
    monkeypatch.undo()
    assert judge.fault(small) is None


@pytest.mark.filterwarnings("ignore")
def test_a_program_prints_as_a_script():
    program, scope = draw(random.Random(2)), {}
    exec(str(replace(program, steps=program.steps[:3])), scope)
    assert scope["f"]._misses and len(scope["out"]) == 4
