"""`torch.cond`, `while_loop`, `scan` and `map` as ops of one graph.

Most are compared with the same function on Python's own `if` and loops. Torch's operators take seconds to
start, and some of their gradients are wrong.
"""

import runpy
import warnings
from functools import partial
from types import SimpleNamespace

import pytest
import torch
from torch._higher_order_ops import associative_scan
from torch._higher_order_ops import map as torch_map
from torch._higher_order_ops import scan as torch_scan
from torch.utils._pytree import tree_leaves, tree_map
from torch.utils.checkpoint import checkpoint

import tracefuse
from tests.support.harness import Executor, assert_same, computed_by_torch, run
from tracefuse import transforms
from tracefuse.executors import OperatorExecutor
from tracefuse.executors.fusion.executor import overwritten
from tracefuse.tracer.trace import flatten, with_inner


def python_while(test, body, carries):
    while test(*carries):
        carries = body(*carries)
    return tree_map(torch.clone, carries)


def python_scan(step, carry, xs, dim=0, reverse=False):
    ys, positions = {}, range(tree_leaves(xs)[0].shape[dim])
    for at in reversed(positions) if reverse else positions:
        carry, ys[at] = step(carry, tree_map(partial(torch.select, dim=dim, index=at), xs))
    return carry, tree_map(lambda *rows: torch.stack(rows).movedim(0, dim), *map(ys.get, positions))


TORCH = SimpleNamespace(cond=torch.cond, while_loop=torch.while_loop, scan=torch_scan, map=torch_map)
PYTHON = SimpleNamespace(
    cond=lambda pred, true, false, operands=(): (true if pred else false)(*operands),
    while_loop=python_while,
    scan=python_scan,
    map=lambda f, xs, *args: python_scan(lambda _, x: ((), f(x, *args)), (), xs)[1],
)


def randn(*shape):
    return torch.randn(shape, requires_grad=True)


def zero(like):
    return torch.zeros((), dtype=torch.int64, device=like.device)


def numbers(found):
    """Torch's operators give zeros where Python gives None, and link every result to every argument."""
    sources = [x for x in tree_leaves(found["inputs"]) if getattr(x, "requires_grad", False)]
    gradients = [torch.zeros_like(x) if g is None else g for x, g in zip(sources, found["gradients"])]
    return {"results": found["results"], "gradients": gradients}


def compare(executor, program, *calls, fused=True, **options):
    compiled = executor.jit(partial(program, TORCH), **options)
    for args in calls:
        found = []
        for fn in (compiled, partial(program, PYTHON)):
            torch.manual_seed(1)
            found.append({**numbers(run(fn, args, executor.device)), "next": torch.rand(1)})
        assert_same(*found)
    assert any(op.bodies for op in tracefuse.last_traces(compiled)[-1].ops)
    if fused and executor.fuses:
        assert computed_by_torch(compiled) == []
    return compiled


@pytest.fixture
def plain():
    """For what does not depend on kernels."""
    return Executor("torch")


def branches(flow, x, w):
    def near(pair, scale):
        return {"y": (pair[0] @ w).tanh() * scale, "total": pair[1].sum()}

    def far(pair, scale):
        return {"y": (-pair[0]).log() * 2.5, "total": (pair[1] * scale).sum()}

    return flow.cond(x.sum() > 0, near, far, ([x, x.sin()], w.sum()))


def recurrent(flow, xs, h, w):
    def cell(h, x):
        h = (x + h @ w).tanh()
        return h, h.clone()

    return flow.scan(cell, h, xs)


def iterated(flow, x, w, times):
    step = lambda i, x: (i + 1, (x @ w).sin())  # noqa: E731
    return flow.while_loop(lambda i, x: i < times, step, (zero(x), x))


def nested(flow, xs, w):
    def cell(h, x):
        h = flow.cond(x.sum() > 0, lambda: iterated(flow, h + x, w, 2)[1], lambda: h * w[0])
        return h, flow.scan(lambda total, row: (total * row.cos(), []), h[0] + 1, h)[0]

    return flow.scan(cell, xs.new_ones(xs.shape[1:]), xs)


def test_a_branch_that_is_not_taken_leaks_no_nan(executor):
    x, w = torch.rand(3, 4) + 0.1, randn(4, 4)
    compiled = compare(executor, branches, (x.clone().requires_grad_(), w), ((-x).requires_grad_(), w))
    assert len(compiled.entries) == 1


def test_one_compilation_scans_any_length(executor):
    calls = [(randn(length, 2, 4), randn(2, 4), randn(4, 4)) for length in (5, 9, 3)]
    assert len(compare(executor, recurrent, *calls, dynamic=True).entries) == 1


def test_a_while_loop_runs_any_number_of_times(executor):
    calls = [(randn(2, 4), randn(4, 4), torch.tensor(times)) for times in (3, 0, 1)]
    assert len(compare(executor, iterated, *calls).entries) == 1


def test_nesting(executor):
    compare(executor, nested, (randn(4, 2, 4), randn(4, 4)))


def test_nesting_with_generic_sizes(plain):
    calls = [(randn(length, rows, 4), randn(4, 4)) for length, rows in ((3, 2), (6, 5))]
    assert len(compare(plain, nested, *calls, dynamic=True).entries) == 1


def trees(flow, xs, w):
    def step(state, row):
        mean = state["mean"] * 0.9 + row[0] * w[0]
        return {"count": state["count"] + 1, "mean": mean}, (mean * row[1], {"sign": row[0] > 0})

    return flow.scan(step, {"count": zero(w), "mean": xs.new_zeros(4)}, (xs[0], xs[1].flip(0)))


def backwards(flow, xs, w):
    return flow.scan(lambda c, x: (c * x + w[0], (c @ w).t() + 1), xs[:, 0] * 1, xs, dim=1, reverse=True)


def mapped(flow, xs, w):
    return flow.map(lambda x, w: (x @ w).softmax(-1), xs, w)


def closes_over_views(flow, xs, w):
    row, same = w[1], w.t()
    w = w * 2
    first, rest = w[0], w[1:]
    w.mul_(3)
    y = flow.cond(xs.sum() > 0, lambda: xs * first + row, lambda: xs @ same + rest[0])
    return y + first + rest.sum()


def stops_gradients(flow, xs, w):
    def step(c, x):
        with torch.no_grad():
            scale = (x @ w).abs()
        return c * scale + x.detach() * w[0], c + x

    with torch.no_grad():
        constant = flow.scan(step, xs[0] * 1, xs)[0]
    return flow.scan(step, constant, xs)


def converges(flow, xs, w):
    """The last error is 0, where its root has no gradient."""

    def step(x, error):
        new = (x * 0.5).floor() + x - x.detach() * 1
        return new, (new - x).square().sum().sqrt()

    return flow.while_loop(lambda x, error: error > 0, step, (xs.abs() * 9, xs.new_ones(())))[0] * w[0]


def reads_only_a_type(flow, xs, w):
    return flow.scan(lambda c, x: (x * torch.ones_like(c) * w[0], []), xs[0] * 1, xs)


def writes_its_own(flow, xs, w):
    def step(cache, x):
        cache = cache.clone()
        cache[0] += x[0] @ w
        return cache, x.clone().mul_(2)

    return flow.scan(step, xs[0] * 1, xs)


def draws(flow, xs, w):
    def noisy(c, x):
        c = torch.nn.functional.dropout(c @ w, 0.3) + x * torch.rand_like(x)
        return c, flow.cond(c.sum() > 0, lambda: c * torch.randn_like(c), lambda: c + 1)

    before = torch.rand_like(w)
    torch_while = flow.while_loop(lambda x: x < 3, lambda x: (x + torch.rand_like(x),), (xs.new_zeros(()),))
    return before, torch_while, flow.scan(noisy, xs[0] * 1, xs), torch.rand_like(w)


class Reversed(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return x * 2

    @staticmethod
    def backward(ctx, g):
        return -g


def has_own_gradient(flow, xs, w):
    return flow.scan(lambda c, x: (Reversed.apply(c @ w).sin() + x, []), xs[0] * 1, xs)[0]


def checkpointed(flow, xs, w):
    return checkpoint(recurrent, flow, xs, xs[0] * 1, w, use_reentrant=False)


def attends(flow, xs, w):
    def step(c, x):
        q = (c @ w)[None, None]
        return torch.nn.functional.scaled_dot_product_attention(q, x[None, None], q)[0, 0] + 1, []

    return flow.scan(step, xs[0] * 1, xs)[0]


def in_half_precision(flow, xs, w):
    with torch.autocast(xs.device.type, torch.bfloat16):
        y = flow.cond(xs.sum() > 0, lambda: xs @ w, lambda: (xs @ w).neg())
        return y, (xs[0] @ w).detach()


def differentiates_itself(flow, xs, w):
    y = recurrent(flow, xs, xs[0] * 1, w)[1].sum()
    return torch.autograd.grad(y, w, create_graph=True)[0].square()


@pytest.mark.parametrize(
    "program",
    [
        *(trees, backwards, mapped, closes_over_views, stops_gradients, converges, writes_its_own),
        reads_only_a_type,
        *(has_own_gradient, checkpointed, attends, in_half_precision, differentiates_itself),
    ],
)
def test_programs(plain, program):
    compare(plain, program, (randn(3, 2, 4), randn(4, 4)))


def test_random_numbers_are_drawn_once_and_in_order(executor):
    compare(executor, draws, (randn(3, 2, 4), randn(4, 4)), fused=False)


@pytest.mark.parametrize("program", [branches, recurrent, iterated, mapped])
def test_it_is_as_with_torchs_own_operators(plain, program):
    shapes = {branches: [(3, 4)], recurrent: [(3, 2, 4), (2, 4)]}.get(program, [(3, 2, 4)])
    args = *(randn(*shape) for shape in shapes), randn(4, 4), *([2] if program is iterated else [])
    plain.check(partial(program, TORCH), *args)


def test_an_operand_that_no_branch_reads_gets_no_gradient(plain):
    plain.check(
        lambda a, b: torch.cond(a.sum() > 0, lambda a, b: a * 2, lambda a, b: -a, (a, b)), randn(2), randn(2)
    )


@pytest.mark.parametrize("mode", ["generic", *(["pointwise"] if torch.__version__ >= "2.14" else [])])
def test_associative_scan(plain, mode):
    def combine(early, late):
        return early[0] * late[0], early[1] * late[0] + late[1]

    def f(mode, *xs):
        return associative_scan(combine, xs, 1, True, mode)

    args = randn(3, 5), randn(3, 5)  # torch's pointwise gradient leaves out what passes between the two
    assert_same(run(plain.jit(partial(f, mode)), args, "cpu"), run(partial(f, "generic"), args, "cpu"))


def test_a_module_and_numbers_that_change(plain):
    model = torch.nn.Linear(4, 4)

    def program(flow, xs, scale):
        return flow.scan(lambda h, x: (model(h) * scale + x, []), xs[0] * 1, xs)[0]

    xs, compiled = torch.randn(3, 2, 4), plain.jit(partial(program, TORCH))
    for scale in (0.5, 0.25, 0.125, 3.0):
        results = compiled(xs, scale), program(PYTHON, xs, scale)
        torch.testing.assert_close(
            *[(y, *torch.autograd.grad(y.sum(), [*model.parameters()])) for y in results]
        )
    assert len(compiled.entries) == 2


def test_a_predicate_that_python_knows_picks_the_branch(plain):
    def f(x, flag):
        return torch.cond(
            x.shape[0] > 4, torch.sin, torch.cos, (torch.cond(flag, torch.exp, torch.abs, (x,)),)
        )

    compiled = plain.jit(f, dynamic=True)
    for rows, flag in ((3, True), (6, True), (7, False)):
        x = torch.randn(rows)
        torch.testing.assert_close(compiled(x, flag), f(x, flag))
        assert not any(op.bodies for op in tracefuse.last_traces(compiled)[0].ops)


@pytest.mark.parametrize("context", [torch.no_grad, torch.inference_mode])
def test_without_gradients(plain, context):
    args = randn(4, 2, 4), randn(4, 4)
    with context():
        got, want = plain.jit(partial(nested, TORCH))(*args), nested(PYTHON, *args)
    assert_same(got, want)
    assert not got[0].requires_grad


def test_a_branch_that_is_not_taken_does_not_raise(executor):
    def f(x, at):
        return torch.cond(at.max() < 4, lambda: x[at] * 2, lambda: x[:1] + 1)

    x, compiled = torch.randn(4, device=executor.device), executor.jit(f)
    assert torch.equal(compiled(x, torch.tensor([9], device=x.device)), x[:1] + 1)
    assert tracefuse.last_traces(compiled)


def test_a_loop_writes_over_its_carries_and_not_over_its_arguments(fusing):
    def program(flow, cache, rows):
        def step(at, cache):
            return at + 1, cache.index_copy(0, at[None], rows.index_select(0, at[None]))

        first = flow.scan(lambda c, x: (lambda c: (c, c.clone()))(c * 2 + x), rows[0] * 1, rows)
        return flow.while_loop(lambda at, _: at < 3, step, (zero(rows), cache)), cache * 1, first

    final = tracefuse.last_traces(compare(fusing, program, (torch.randn(600, 8), torch.randn(3, 8))))[-1]
    (body,) = (op.bodies[1] for op in final.ops if len(op.bodies) == 2)
    assert body.inputs[1] in overwritten(body.ops)


def test_what_every_step_shares_is_computed_once(cpu):
    def program(flow, xs, w):
        h = flow.scan(lambda h, x: (h * w.t().exp()[0] + x, []), xs[0] * 1, xs)[0]
        return flow.while_loop(lambda i, h: i < 2, lambda i, h: (i + 1, h * w[1].exp()), (zero(h), h))

    compiled = compare(cpu, program, (randn(3, 2, 4), randn(4, 4)))
    for trace in (tracefuse.last_traces(compiled)[-1], tracefuse.last_backward_traces(compiled)[-1]):
        inner = [part for op in trace.ops for body in op.bodies for part in flatten(body.ops)]
        assert inner and all(part.symbol.name != "prims.exp" for part in inner)


def test_the_first_carry_may_be_changed_before_backward(plain):
    def program(flow, xs, state, w):
        h, ys = recurrent(flow, xs, state if flow is TORCH else state.clone(), w)
        state.copy_(h.detach())
        return ys, state.clone()

    compare(plain, program, (randn(3, 2, 4), torch.randn(2, 4), randn(4, 4)))


def test_a_loop_that_never_runs_gives_copies(plain):
    x = torch.randn(2, 4)
    y = plain.jit(partial(iterated, TORCH))(x, torch.randn(4, 4), 0)[1]
    assert torch.equal(x, y) and x.data_ptr() != y.data_ptr()


@pytest.mark.skipif(torch.__version__ < "2.14", reason="torch refuses it")
def test_an_empty_scan(plain):
    plain.check(partial(recurrent, TORCH), torch.randn(0, 2, 4), torch.randn(2, 4), torch.randn(4, 4))


@pytest.mark.parametrize("program", [branches, mapped, backwards])
def test_second_derivatives(plain, program):
    def second(fn, *args):
        total = sum(y.square().sum() for y in tree_leaves(fn(*args)))
        first = torch.autograd.grad(total, args, create_graph=True)
        return torch.autograd.grad(sum(g.square().sum() for g in first), args)

    args = (torch.rand(3, 2, 4).double().requires_grad_(), randn(4, 4).double())
    assert_same(second(plain.jit(partial(program, TORCH)), *args), second(partial(program, PYTHON), *args))


def test_a_second_derivative_that_would_draw_again_raises(plain):
    xs, w = randn(3, 2, 4), randn(4, 4)
    y = plain.jit(partial(draws, TORCH))(xs, w)[2][0]
    with pytest.raises(tracefuse.TracefuseError, match="cannot be differentiated again"):
        torch.autograd.grad(y.sum(), w, create_graph=True)


def test_a_while_loop_has_no_second_derivative(plain):
    x, w = randn(2, 4), randn(4, 4)
    y = plain.jit(partial(iterated, TORCH))(x, w, 2)[1]
    with pytest.raises(tracefuse.TracefuseError, match="no second derivative"):
        torch.autograd.grad(torch.autograd.grad(y.sum(), w, create_graph=True)[0].sum(), w)


seen = []
REFUSED = {
    "share memory with": lambda x: torch.cond(x.sum() > 0, lambda a: a[:], lambda a: a + 1, (x,)),
    "or each other": lambda x: torch_scan(lambda c, a: (c + a,) * 2, x[0] * 1, x),
    "operands that share": lambda x: torch.cond(x.sum() > 0, torch.add, torch.sub, (x, x[:])),
    "in place": lambda x: torch.cond(x.sum() > 0, lambda a: a.add_(1) * 2, torch.sin, (x * 2,)),
    "results differ": lambda x: torch.cond(x.sum() > 0, torch.sum, torch.sin, (x,)),
    "carries' types": lambda x: torch.while_loop(lambda a: a.sum() < 0, lambda a: (a.double(),), (x,)),
    "not one bool": lambda x: torch.while_loop(lambda a: a.sum(), lambda a: (a + 1,), (x,)),
    "writes to": lambda x: torch.cond(x.sum() > 0, lambda: seen.append(1) or x + 1, lambda: x + 2),
    "raises": lambda x: torch.cond(x.sum() > 9, lambda: x.view(5), lambda: x + 2),
}


@pytest.mark.parametrize("reason", REFUSED)
def test_what_torch_refuses_raises_its_error(plain, reason):
    f, x = REFUSED[reason], torch.randn(3, 2)
    with pytest.raises(tracefuse.GraphBreakError, match=reason):
        plain.jit(f)(x)
    with pytest.raises(Exception) as eager:
        f(x)
    with pytest.raises(eager.type), warnings.catch_warnings(action="ignore"):
        plain.jit(f, fullgraph=False)(x)
    assert not seen


UNRECORDED = {
    "Python number": lambda x: torch.while_loop(lambda i, a: i < 2, lambda i, a: (i + 1, a * 2), (0, x)),
    "results differ": lambda x: torch.cond(x.sum() > 0, lambda: x.repeat(2, 1), lambda: x + 1),
    "differ in structure": lambda x: torch.cond(x.sum() > 0, lambda: [x + 1], lambda: x + 2),
    "vmap meets": torch.vmap(lambda x: torch.cond(x.sum() > 0, torch.sin, torch.cos, (x,))),
}


@pytest.mark.parametrize("reason", UNRECORDED)
def test_a_graph_break_names_its_cause_and_not_torch_compile(plain, reason):
    def f(x):
        return UNRECORDED[reason](x.sin() * 2)

    x, compiled = torch.randn(3, 2), plain.jit(f, fullgraph=False)
    with warnings.catch_warnings(record=True, action="always") as caught:
        for _ in range(2):
            assert_same(compiled(x), f(x))
    text = "\n".join([*(str(w.message) for w in caught), str(tracefuse.explain(compiled))])
    assert reason in text and "torch.compile" not in text and "compile_wrapper" not in text


def test_every_stage_prints_nested_functions_and_runs(cpu):
    args = torch.randn(4, 2, 4), torch.randn(4, 4)
    compiled = cpu.jit(partial(nested, TORCH))
    want = compiled(*args)
    for trace in tracefuse.last_traces(compiled):
        assert "\n        def if_true(" in str(trace)
        assert_same(trace.python_callable()(*args), want)


def test_cuda_graphs_hold_bodies_and_no_predicate(cuda):
    calls = [(randn(4, 2, 4), randn(4, 4)) for _ in range(4)]
    final = tracefuse.last_traces(compare(Executor("cuda-graphs"), nested, *calls))[-1]
    assert "cuda_graph" in str(final) and all(op.symbol.name != "cuda_graph" for op in final.ops)


def test_explain_lists_the_kernels_of_bodies(cpu):
    report = tracefuse.explain(compare(cpu, recurrent, (randn(5, 2, 4), randn(2, 4), randn(4, 4))))
    assert any("tanh" in kernel.name for kernel in report.kernels)


def test_transforms_reach_into_bodies(plain):
    args = randn(3, 2, 4), randn(2, 4), randn(4, 4)
    swap = transforms.replace(torch.Tensor.tanh, torch.sin)
    compiled = plain.jit(partial(recurrent, TORCH), transforms=[swap, transforms.recompute(0)])
    want = lambda xs, h, w: python_scan(lambda h, x: ((x + h @ w).sin(),) * 2, h, xs)  # noqa: E731
    assert_same(numbers(run(compiled, args, "cpu")), numbers(run(want, args, "cpu")))
    f = plain.jit(
        lambda x: torch.cond(x.sum() < 0, torch.log, torch.sin, (x,)), transforms=[transforms.find_nans()]
    )
    f(torch.ones(2))
    with pytest.raises(tracefuse.NonFiniteError, match="log gives NaN"):
        f(-torch.ones(2))


def test_a_users_executor_runs_calls_in_bodies(plain):
    mine = OperatorExecutor("mine")
    mine.register(torch.tanh, backward=lambda grad, x: grad * (1 - x.tanh() ** 2))(lambda x: x.tanh())
    args = randn(3, 2, 4), randn(2, 4), randn(4, 4)
    report = tracefuse.explain(compare(plain, recurrent, args, executors=[mine]))
    assert {k.phase for k in report.kernels if k.executor == "mine"} == {"forward", "backward"}


def everything(xs, h, w):
    h, ys = recurrent(TORCH, xs, h, w)
    return torch.cond(h.sum() > 0, lambda: iterated(TORCH, h, w, 2)[1], lambda: h * xs.shape[0]) + ys.sum(0)


@pytest.mark.slow
def test_export(cpu, tmp_path):
    compiled = cpu.jit(everything, dynamic=True)
    compiled(randn(5, 2, 3), randn(2, 3), randn(3, 3))
    file = tracefuse.export(compiled, tmp_path)
    assert (
        "import tracefuse" not in file.read_text()
        and "from tracefuse." not in file.read_text().partition("# Helpers")[0]
    )
    exported = runpy.run_path(str(file))["run"]
    for sign in (1, -1):
        args = (torch.full((7, 2, 3), sign * 9.0, requires_grad=True), randn(2, 3), randn(3, 3))
        assert_same(run(exported, args, "cpu"), run(compiled, args, "cpu"))


@pytest.mark.slow
def test_check_and_save_repro(plain, tmp_path):
    args, compiled = (randn(5, 2, 3), randn(2, 3), randn(3, 3)), plain.jit(everything)
    assert tracefuse.check(compiled, *args)
    script = runpy.run_path(str(tracefuse.save_repro(compiled, tmp_path / "repro.py", *args)))
    again = plain.check(script["program"], *script["inputs"]())
    assert sum(bool(op.bodies) for op in with_inner(tracefuse.last_traces(again)[0].ops)) == 3
