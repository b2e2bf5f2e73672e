"""What every executor must do: `pytest --pyargs tracefuse.testing.conformance --tracefuse-executors=NAME`.

Torch runs whatever an executor does not claim, so one that claims little passes most of these.

They cover families of operators, dtypes, infinities and NaN, layouts, changing sizes, writes, modules, second
derivatives, threads, bad indices and random programs. If it claims nothing in them, `test_it_takes_part` is
skipped.
"""

import random
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import pytest
import torch
import torch.nn.functional as F
from torch import Tensor, nn

import tracefuse
from tracefuse.reproduce.compare import assert_same, within

from . import ExecutorUnderTest, assert_matches_eager
from .fuzzing import fair_program
from .program import joined

_UNARY = "neg abs exp expm1 sin cos tanh sigmoid relu erf floor round sign reciprocal square".split()
_BINARY = "add sub mul div maximum minimum atan2 lt eq".split()
_REDUCTIONS = "sum mean amax amin argmax var logsumexp softmax log_softmax cumsum".split()

# Each takes `x` and `y`, of one shape with two dims, and `w`, which is like a row of them.
PROGRAMS: dict[str, Callable[[Tensor, Tensor, Tensor], Any]] = {
    "unary": lambda x, y, w: [getattr(torch, name)(x) for name in _UNARY],
    "roots": lambda x, y, w: [
        getattr(torch, name)(x.abs() + 1) for name in ("log", "log1p", "sqrt", "rsqrt")
    ],
    "binary": lambda x, y, w: [getattr(torch, name)(x, other) for name in _BINARY for other in (y, w)],
    "activations": lambda x, y, w: (F.gelu(x), F.gelu(x, approximate="tanh"), F.silu(x) * y, F.softplus(x)),
    "choices": lambda x, y, w: (
        torch.where(x > 0, y, w),
        x.clamp(-0.5, 0.5),
        x.masked_fill(y < 0, 2),
        x.tril(),
    ),
    "reductions": lambda x, y, w: [getattr(torch, name)(x, dim) for name in _REDUCTIONS for dim in (0, 1)],
    "norms": lambda x, y, w: (F.layer_norm(x + y, w.shape, w, w), F.rms_norm(x, w.shape, w)),
    "products": lambda x, y, w: (F.linear(x, y, x[:, 0]).relu(), x @ w, torch.bmm(x[None], y.T[None])),
    "attention": lambda x, y, w: F.scaled_dot_product_attention(
        x[None, None], y[None, None], x[None, None], is_causal=True
    ),
    "convolution": lambda x, y, w: F.max_pool2d(F.conv2d(x[None, None], y[None, None, :2, :2]), 2),
    "movement": lambda x, y, w: (
        torch.cat([x, y.flip(0)]).T * 2,
        F.pad(x, (1, 2))[::2],
        x.roll(1, 1).flatten(),
    ),
    "indices": lambda x, y, w: (x[y.argmax(0)], F.embedding(y.argmax(0), x), x.gather(1, y.argmax(1, True))),
    "loss": lambda x, y, w: (F.cross_entropy(x, y.argmax(1)), F.mse_loss(x, y)),
    "writes": lambda x, y, w: (y.mul_(0.5)[1:].add_(1), x.clone().index_add_(0, y.argmax(0)[:2], y[:2])),
}
LAYOUTS: dict[str, Callable[[Tensor], Tensor]] = {
    "transposed": lambda x: x.T.contiguous().T,
    "gaps": lambda x: x.repeat(2, 2)[1::2, ::2],
    "misaligned": lambda x: x.flatten().repeat(2)[1 : 1 + x.numel()].view(x.shape),
    "expanded": lambda x: x[:1].expand(x.shape),
    "empty": lambda x: x[:0],
}


@pytest.fixture
def tested(tracefuse_executor: ExecutorUnderTest) -> ExecutorUnderTest:
    torch.manual_seed(0)
    return tracefuse_executor


def arguments(
    device: str, dtype: torch.dtype = torch.float32, shape: tuple[int, int] = (6, 35)
) -> list[Tensor]:
    x, y, w = (torch.randn(size).to(device, dtype) for size in (shape, shape, shape[1:]))
    return [x.requires_grad_(), y, w.requires_grad_()]


def mixture(x: Tensor, y: Tensor, w: Tensor) -> Any:
    h = F.gelu(x * w + y)
    return h.softmax(-1), (h - x.tanh()).sum(0), h @ y.T


def test_it_takes_part(tested: ExecutorUnderTest) -> None:
    """Otherwise the tests here would test only torch."""
    assert tested.executor.runs_on(torch.device(tested.device))
    for dtype in (torch.float32, torch.bfloat16):
        for program in PROGRAMS.values():
            compiled = tested.jit(program)
            compiled(*arguments(tested.device, dtype))
            if any(trace.stage == tested.executor.name for trace in tracefuse.last_traces(compiled)):
                return
    pytest.skip(f"executor {tested.name} claims no op here: test it on yours, with assert_matches_eager")


@pytest.mark.parametrize("name", PROGRAMS)
def test_values_and_gradients(tested: ExecutorUnderTest, name: str) -> None:
    assert_matches_eager(PROGRAMS[name], *arguments(tested.device), executor=tested)


@pytest.mark.parametrize("dtype", [torch.float64, torch.bfloat16, torch.float16], ids=str)
def test_float_dtypes(tested: ExecutorUnderTest, dtype: torch.dtype) -> None:
    assert_matches_eager(mixture, *arguments(tested.device, dtype), executor=tested)


def test_integers_and_promotion(tested: ExecutorUnderTest) -> None:
    def program(a: Tensor, b: Tensor) -> Any:
        return a // b, a % b, a.div(b, rounding_mode="trunc"), a / b, b * 100, (a > 0).sum(), a & b, a * 0.5

    a = torch.arange(-6, 6, device=tested.device)
    assert_matches_eager(program, a, (a % 5 * 2 - 3).to(torch.int8), executor=tested)


def test_infinities_and_nan(tested: ExecutorUnderTest) -> None:
    def program(x: Tensor) -> Any:
        return x.relu(), x.exp(), x.tanh(), x.sigmoid(), x.maximum(x.T), x.amax(1), x.softmax(1), x * 0, 1 / x

    rows = [[0.0, -0.0, 1.0], [-torch.inf, 200.0, -200.0], [torch.nan, torch.inf, 2.0]]
    assert_matches_eager(program, torch.tensor(rows, device=tested.device), executor=tested)


@pytest.mark.parametrize("layout", LAYOUTS)
def test_layouts(tested: ExecutorUnderTest, layout: str) -> None:
    x, y, w = arguments(tested.device)
    x, y = (LAYOUTS[layout](t.detach()).detach() for t in (x, y))
    assert_matches_eager(mixture, x.requires_grad_(), y, w, executor=tested)


def test_sizes_that_change(tested: ExecutorUnderTest) -> None:
    compiled = tested.jit(mixture, dynamic=True)
    for shape in ((6, 35), (17, 4), (3, 130)):
        assert_matches_eager(compiled, *arguments(tested.device, shape=shape))


def test_a_module_with_state_and_dropout(tested: ExecutorUnderTest) -> None:
    model = nn.Sequential(nn.Linear(35, 8), nn.BatchNorm1d(8), nn.GELU(), nn.Dropout(0.25), nn.Linear(8, 3))
    assert_matches_eager(model.to(tested.device), arguments(tested.device)[0], executor=tested)


def test_results_outlive_later_calls(tested: ExecutorUnderTest) -> None:
    compiled, first, second = tested.jit(mixture), arguments(tested.device), arguments(tested.device)
    got, want = compiled(*first), mixture(*first)
    compiled(*second)
    assert_same(got, want, within(1e-4, 1e-4))
    for keep in (True, False):
        ours, eagers = (torch.autograd.grad(r[2].sum(), first[::2], retain_graph=keep) for r in (got, want))
        assert_same(ours, eagers, within(1e-3, 1e-3))


def test_second_derivatives(tested: ExecutorUnderTest) -> None:
    def curvature(fn: Any) -> Any:
        (slope,) = torch.autograd.grad(fn(x).sum(), x, create_graph=True)
        return torch.autograd.grad(slope.square().sum(), x)

    def program(x: Tensor) -> Tensor:
        return F.gelu(x) * x.tanh()

    x = arguments(tested.device)[0]
    assert_same(curvature(tested.jit(program)), curvature(program), within(1e-3, 1e-4))


def test_threads(tested: ExecutorUnderTest) -> None:
    compiled, calls = tested.jit(mixture), [arguments(tested.device) for _ in range(8)]
    with ThreadPoolExecutor(4) as pool:
        results = list(pool.map(lambda args: compiled(*args), calls))
    assert_same(results, [mixture(*args) for args in calls], within(1e-4, 1e-4))


def test_a_bad_index_raises(tested: ExecutorUnderTest) -> None:
    if tested.device != "cpu":
        pytest.skip("on a GPU it fails a device assertion, which ends the process's use of it")
    with pytest.raises(IndexError):
        tested.jit(lambda x, index: x[index] * 2)(torch.ones(3), torch.tensor([0, 3]))


@pytest.mark.parametrize("first", range(0, 40, 10))
def test_random_programs(tested: ExecutorUnderTest, first: int) -> None:
    drawn = [p for seed in range(first, first + 10) if (p := fair_program(random.Random(seed))[0])]
    try:
        assert_matches_eager(joined(drawn), executor=tested)  # ten share the start of a compiler
    except Exception:
        for program in drawn:
            print(program)
            assert_matches_eager(program, executor=tested)
        raise
