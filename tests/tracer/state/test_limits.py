"""Past a stated size, a function runs eagerly with one warning that names the limit."""

import warnings

import pytest
import torch

import tracefuse
from tracefuse.tracer.state import limits

X = torch.ones(3)


def runs_eagerly(f, *args, naming):
    g = tracefuse.jit(f, executors=["torch"], on_error="raise")
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        for _ in range(3):
            assert torch.equal(g(*args), f(*args))
    (warning,) = caught
    assert "runs eagerly" in str(warning.message) and f"the limit of {naming}" in str(warning.message)
    assert tracefuse.cache_misses(g) == 1 and tracefuse.last_traces(g) == []


def loop(x, steps):
    for _ in range(steps):
        x = x * 0.5 + 1
    return x


@pytest.mark.parametrize(("limit", "unit"), [("MOST_REPEATS", "repeats"), ("MOST_CALLS", "torch calls")])
def test_a_long_loop(monkeypatch, limit, unit):
    monkeypatch.setattr(limits, limit, 50)
    runs_eagerly(loop, X, 1000, naming=f"50 {unit}")


def test_a_long_list():
    numbers = list(range(500_000))
    runs_eagerly(lambda x, numbers: x + sum(numbers), X, numbers, naming="100,000 elements")
    runs_eagerly(lambda x: x + numbers[-1], X, naming="100,000 elements")


def test_a_long_list_that_is_not_read_is_no_obstacle():
    g = tracefuse.jit(lambda batch: batch["x"] + 1, executors=["torch"], fullgraph=True)
    assert torch.equal(g({"x": X, "ids": list(range(500_000))}), X + 1)


def test_a_list_below_the_limit_is_guarded_in_every_element():
    g, numbers = tracefuse.jit(lambda x, v: x * sum(v), executors=["torch"], fullgraph=True), [1] * 2_000
    assert [g(X, numbers)[0].item() for numbers[1_234] in (1, 1, 2, 3, 0.5)] == [
        1_999 + n for n in (1, 1, 2, 3, 0.5)
    ]


@pytest.mark.parametrize(
    ("wrap", "limit"), [(lambda v: [v], "2,000"), (lambda v: {0: v}, "2,000"), (lambda v: (v,), "100")]
)
def test_deep_nesting(wrap, limit):
    def innermost(nested):
        while not isinstance(nested, torch.Tensor):
            nested = nested[0]
        return nested + 1

    nested = X
    for _ in range(3000):
        nested = wrap(nested)
    runs_eagerly(innermost, nested, naming=f"{limit} levels")


@pytest.mark.parametrize("start", [2, 2.5])
def test_a_long_loop_over_a_number_that_varies(monkeypatch, start):
    def f(x, count):
        for _ in range(1000):
            count += 1
        return x * count

    monkeypatch.setattr("tracefuse.tracer.record.symbolic.MOST_OPERATIONS", 50)
    g = tracefuse.jit(f, executors=["torch"], on_error="raise")
    g(X, start)
    with pytest.warns(tracefuse.TracefuseWarning, match="the limit of 50 operations"):
        assert torch.equal(g(X, start + 1), f(X, start + 1))
