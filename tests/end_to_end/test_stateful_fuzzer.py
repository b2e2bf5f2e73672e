"""A seeded slice of the fuzzer for what surrounds the tensors, and proof that it can fail."""

import functools
import random

import pytest
import torch

from tests.support.stateful.grammar import draw
from tests.support.stateful.judge import Judge
from tests.support.stateful.sweep import sweep
from tracefuse.runtime import autograd, backward
from tracefuse.runtime.entry import Entry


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
        return change(original(*args), original, args)

    return owner, name, changed


def _drawing_once_more(result, original, args):
    torch.rand(1)
    return result


def _zeros_for_none(gradients, original, args):
    edges = (getattr(edge, "variable", None) for edge, _ in args[0].next_functions)
    return [torch.zeros_like(x) if g is None and x is not None else g for g, x in zip(gradients, edges)]


def _copying_results(result, original, args):
    return tuple(x.clone() if isinstance(x, torch.Tensor) else x for x in result)


PLANTED = {
    "state": _after(Entry, "finish", lambda result, finish, args: finish(*args)),
    "generator": _after(autograd, "compute", _drawing_once_more),
    "identity": _after(Entry, "finish", _copying_results),
    "gradient": _after(autograd, "run_backward", lambda gs, *_: [g if g is None else g * 1.01 for g in gs]),
    "zeros": _after(autograd, "run_backward", _zeros_for_none),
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
    scope = {}
    exec(str(draw(random.Random(0))), scope)
    assert scope["f"].misses and len(scope["out"]) == 4
