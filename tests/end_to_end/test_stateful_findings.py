"""The smallest program for each kind of fault that `tests.support.stateful` has found."""

import pytest

from tests.support.stateful.judge import Judge
from tests.support.stateful.program import Program

CALL = "out = f(x, y, p)"


def call(text=CALL, rows=3, arguments="x0, y0, 0.5"):
    leaves = f"x0, y0 = data({rows}, 0).requires_grad_(), data({rows}, 1).requires_grad_()"
    return f"{leaves}\nx, y, p = {arguments}\n{text}"


# The lines of the function, which returns `a, b, c, k`, and the steps of its caller.
FINDINGS = {
    "a whole slice of an input is returned and used": (
        ["b = a[:]", "a = b + torch.rand_like(b)"],
        [call(), "watch(out[1], 'slice')", "backward(out[0])"],
    ),
    "an alias of a result is returned and used": (
        ["c = c.sin()", "b = c[...]", "a = b * 2"],
        [call(), "watch(out[1], 'alias')", "backward(out[0], out[2])"],
    ),
    "a view of an input is made under no_grad": (
        ["with torch.no_grad():", "    a, b = c[...], y[0]", "c = c * 2"],
        [call(), "backward(*out[:3])"],
    ),
    "a whole slice is returned and its base is used": (
        ["c = c.sin()", "b = c[:].view_as(x)", "c = c * buffer"],
        [call(), "watch(out[1], 'slice')", "backward(out[2])"],
    ),
    "a view of a view that was made under no_grad": (
        ["with torch.no_grad():", "    a = b[...]", "a = a[0] + c"],
        [call(), "backward(out[0])"],
    ),
    "a second derivative wants only the type of a draw": (
        ["a = c + torch.randn(4, generator=generator)", "c = F.dropout(a, 0.25)"],
        [call(), "got = gradients(out[2], x, create_graph=True)"],
    ),
    "a detached result gets no history when its original does": (
        ["b = c.relu()", "model.last = b.detach()"],
        [call("out = checkpoint(f, x, y, p, use_reentrant=True)")],
    ),
    "a weight is used in and after a reentrant checkpoint": (
        ["b = checkpoint(noisy, c, use_reentrant=True)", "a = a * w"],
        ["watch(w, 'weight')", call(), "backward(*out[:3])"],
    ),
    "a weight is used in two reentrant checkpoints": (
        ["b = checkpoint(head, b, use_reentrant=True)"] * 2,
        ["watch(head.weight, 'weight')", call(), "backward(out[1])"],
    ),
}


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("executor", ["torch", "cpu"])
@pytest.mark.parametrize("name", FINDINGS)
def test_it_matches_eager(name, executor):
    body, steps = FINDINGS[name]
    judge = Judge(executor)
    assert judge.fault(Program(tuple(body), tuple("abc"), tuple(steps))) is None
    assert not [outcome for outcome in judge.tally if outcome.startswith("ended")]


@pytest.mark.parametrize("body", [["a = a * 0.5"], ["a = a / 2"], ["a = a.clone()", "a[0] = w"]], ids=str)
def test_a_node_that_keeps_no_tensor_is_freed_as_in_eager(body):
    judge, steps = Judge(), (call(), "backward(out[0])", "backward(out[1])")
    assert judge.fault(Program((*body, "b = a + 1"), tuple("abc"), steps)) is None
    assert judge.tally["ended where both refuse a backward"] == 1
