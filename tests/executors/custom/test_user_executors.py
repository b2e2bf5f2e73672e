"""Executors that users write: for operators, for regions, with CUDA by hand, and found by entry point."""

import warnings

import numpy
import pytest
import torch
import torch.nn.functional as F

import tracefuse
from tests.support import stub_driver
from tests.support.harness import assert_same, computed_by_torch, run
from tracefuse.executors import Executor, OperatorExecutor, RegionExecutor, known, launcher
from tracefuse.executors.build import toolchain
from tracefuse.executors.cuda import nvrtc
from tracefuse.executors.cuda.simulator.simulator import SimulatorError
from tracefuse.executors.custom import raw
from tracefuse.tracer import prims
from tracefuse.tracer.errors import ExtensionError
from tracefuse.tracer.trace import Kind, Op, Symbol, Value


def leaf(*shape):
    return torch.randn(*shape).requires_grad_()


def jit(fn, *executors, **options):
    return tracefuse.jit(fn, executors=executors, **{"on_error": "raise", "fullgraph": True, **options})


def agrees(compiled, *args, device="cpu"):
    assert_same(run(compiled, args, device), run(compiled.__wrapped__, args, device))


def only(target, forward, **options):
    mine = OperatorExecutor("mine")
    mine.register(target, forward, **options)
    return mine


def counted(log, name, function):
    return lambda *args, **kwargs: (log.append(name), function(*args, **kwargs))[1]


def silu_backward(grad, x):
    return grad * x.sigmoid() * (1 + x * (1 - x.sigmoid()))


@pytest.mark.parametrize("own_backward", [False, True])
def test_an_operator_runs_between_fused_kernels(executor, own_backward):
    mine, log = OperatorExecutor("mine"), []
    backward = counted(log, "backward", silu_backward) if own_backward else None

    @mine.register(F.silu, when=lambda x: x.ndim == 2, backward=backward)
    def my_silu(x):
        log.append("forward")
        return (x * x.sigmoid()).contiguous()

    compiled = jit(lambda x: F.silu(x.T * 2)[1:].sin() + F.silu(x[:, 0]), mine, executor.name)
    agrees(compiled, leaf(3, 5), device=executor.device)
    assert log == ["forward", "backward"][: 1 + own_backward]
    ours = [kernel for kernel in tracefuse.explain(compiled).kernels if kernel.executor == "mine"]
    assert [kernel.name for kernel in ours] == ["my_silu", "my_silu_backward"][: 1 + own_backward]
    assert "def my_silu" in ours[0].body and (not executor.fuses or computed_by_torch(compiled) == [])


@pytest.mark.parametrize(
    ("target", "forward", "fn", "claimed"),
    [
        (F.linear, lambda x, w, b: x @ w.T + (0 if b is None else b), lambda x, y: F.linear(x, y), True),
        (F.linear, lambda x, w: x @ w.T, lambda x, y: F.linear(x, y, y[0]), False),
        (F.gelu, lambda x: F.gelu(x), lambda x, y: F.gelu(x, approximate="tanh"), False),
        (F.softmax, lambda x, dim: x.softmax(dim), lambda x, y: F.softmax(x, dim=0) * y, True),
        (
            F.layer_norm,
            lambda x, s, w, b, e: F.layer_norm(x, s, w, b, e),
            lambda x, y: F.layer_norm(x, [4], y[0]),
            True,
        ),
        (torch.matmul, lambda a, b: a @ b, lambda x, y: x @ x, True),
        (torch.cat, lambda xs, dim: torch.cat(xs, dim), lambda x, y: torch.cat([x, y], dim=1), True),
        (torch.sort, lambda x: x.sort(), lambda x, y: tuple(x.sort()), True),
        (torch.clone, lambda x: x, lambda x, y: x.clone().add_(1) * x.clone(), True),
        (torch.relu, lambda x: x.clamp(min=0), lambda x, y: (x * y).relu_(), True),
        (F.leaky_relu, lambda x, s: F.leaky_relu(x, s), lambda x, y: F.leaky_relu(x * y, inplace=True), True),
        (torch.ops.aten.mm, lambda a, b: a @ b, lambda x, y: x @ y.detach(), True),
        (F.dropout, lambda x, p: x, lambda x, y: F.dropout(x, 0.5) * 0, False),
        (
            F.scaled_dot_product_attention,
            lambda q, k, v: (q @ k.mT / 2).softmax(-1) @ v,
            lambda x, y: F.scaled_dot_product_attention(x[None, None], y[None, None], y[None, None]),
            True,
        ),
    ],
)
def test_calls_are_claimed_if_the_implementation_takes_their_arguments(target, forward, fn, claimed):
    compiled = jit(fn, only(target, forward))
    agrees(compiled, leaf(4, 4), leaf(4, 4))
    assert any(kernel.executor == "mine" for kernel in tracefuse.explain(compiled).kernels) == claimed


def test_the_order_of_executors_is_their_priority(cpu):
    for executors, sign in (
        (["cpu", only(torch.sin, torch.cos)], 0.0),
        ([only(torch.sin, torch.cos), "cpu"], 1.0),
    ):
        assert jit(torch.sin, *executors)(torch.zeros(1)).item() == sign


def test_a_backward_gets_the_result_and_gives_gradients_by_position(cpu):
    def backward(grad, a, b, result):
        return grad / b, -(grad * result / b).sum(0)

    def fn(x, y):
        with torch.no_grad():
            frozen = x / y
        return x / y + frozen * x + x.detach() / y

    agrees(jit(fn, only(torch.div, lambda a, b: a / b, backward=backward), "cpu"), leaf(3, 4), leaf(4))


@pytest.mark.parametrize("own_backward", [False, True])
def test_second_derivatives_are_those_of_the_torch_function(cpu, own_backward):
    through_numpy = lambda f: lambda *xs: torch.from_numpy(f(*(x.detach().numpy() for x in xs)))  # noqa: E731
    backward = through_numpy(lambda g, x: g * numpy.cos(x)) if own_backward else None
    compiled = jit(
        lambda x: (x * x).sin().sum(), only(torch.sin, through_numpy(numpy.sin), backward=backward), "cpu"
    )
    x = leaf(4)
    second = lambda f: torch.autograd.grad(torch.autograd.grad(f(x), x, create_graph=True)[0].sum(), x)  # noqa: E731
    assert_same(second(compiled), second(compiled.__wrapped__))


def test_an_operator_with_varying_sizes_numbers_and_graph_breaks(cpu):
    log = []

    def fn(x, slope):
        y = F.leaky_relu(x, slope)
        return F.leaky_relu(y - 1, slope) if y.sum() < 1e9 else y

    forward = lambda x, slope: counted(log, len(x), torch.where)(x > 0, x, x * slope)  # noqa: E731
    mine = only(F.leaky_relu, forward, when=lambda x, slope: x.shape[0] < 6)
    compiled = jit(fn, mine, "cpu", fullgraph=False)
    for size in (2, 3, 4, 7, 5):
        agrees(compiled, leaf(size), size / 10)
    assert log == [2, 2, 3, 3, 4, 4, 5, 5]


def test_a_custom_op_gets_an_implementation(cpu):
    @torch.library.custom_op("tracefuse_tests::tripled", mutates_args=())
    def tripled(x: torch.Tensor) -> torch.Tensor:
        raise NotImplementedError

    tripled.register_fake(torch.empty_like)
    tripled.register_autograd(lambda ctx, g: tripled(g))
    compiled = jit(lambda x: tripled(x.sin()), only(tripled, lambda x: x * 3), "cpu")
    args = [leaf(4)]
    assert_same(run(compiled, args, "cpu"), run(lambda x: x.sin() * 3, args, "cpu"))


# Regions


class Numpy(RegionExecutor):
    name = "numpy"
    functions = {prims.add: numpy.add, prims.mul: numpy.multiply, prims.sin: numpy.sin, prims.cos: numpy.cos}  # noqa: RUF012

    def claims(self, op):
        return op.symbol in self.functions and all(isinstance(x, Value | int | float) for x in op.args)

    def fuse(self, region):
        def compute(*tensors):
            values = {
                x: tensor.detach().cpu().numpy() for x, tensor in zip(region.inputs, tensors, strict=True)
            }
            for op in region.ops:
                values[op.result] = self.functions[op.symbol](*(values.get(x, x) for x in op.args))
            return [torch.as_tensor(values[y]).to(y.device) for y in region.outputs]

        return compute


def test_regions_run_forward_and_backward_at_any_size(executor):
    def fn(x, w):
        y = (x * 2).sin() + x
        return (y.T @ w).exp().cos() * y.sum() + 1, y

    compiled = jit(fn, Numpy(), executor.name, dynamic=True)
    for rows in (3, 5):
        agrees(compiled, leaf(rows, 4), leaf(rows, 2) / 8, device=executor.device)
    ours = [kernel for kernel in tracefuse.explain(compiled).kernels if kernel.executor == "numpy"]
    assert ours[0].name == "numpy_mul_sin_add" and {kernel.phase for kernel in ours} == {
        "forward",
        "backward",
    }
    assert tracefuse.cache_misses(compiled) == 1


def test_a_region_may_hold_views_and_return_its_input(cpu):
    class Everything(RegionExecutor):
        name = "everything"
        claims = staticmethod(lambda op: op.symbol.infer is not None)
        fuse = staticmethod(lambda region: region.python_callable())

    fn = lambda x, w: ((x.T[1:].expand(2, -1, -1) @ w).softmax(-1) + x.shape[0], x * 1)  # noqa: E731
    compiled = jit(fn, Everything(), "cpu", dynamic=True)
    for rows in (3, 5):
        agrees(compiled, leaf(rows, 4), leaf(rows, 6))


# Failures


def boom(*args):
    raise ValueError("boom")


def region(**methods):
    return type("Region", (Numpy,), {"name": "mine", **methods})()


class ByHand(Executor):
    name = "mine"

    def __init__(self, function):
        self.symbol = Symbol("by_hand", Kind.OPAQUE, function)

    def claims(self, op):
        return op.symbol is prims.sin

    def compile(self, trace, claimed, options):
        ops = [Op(self.symbol, op.args, {}, op.result, op.line) if op in claimed else op for op in trace.ops]
        return trace.after(self.name, ops)


FAILING = {
    "to claim torch.Tensor.sin .ValueError: boom": lambda: only(torch.sin, torch.sin, when=boom),
    "to run boom .ValueError: boom": lambda: only(torch.sin, boom),
    r"to run sin .* shape \[2\], where the op gives \[4\]": lambda: only(torch.sin, lambda x: x[:2]),
    "to run sin .*float64, where the op gives torch.float32": lambda: only(torch.sin, lambda x: x.double()),
    "to run sin .*returned ndarray": lambda: only(torch.sin, lambda x: x.detach().numpy()),
    "to run sin_backward .ValueError": lambda: only(torch.sin, lambda x: x.sin(), backward=boom),
    "to run sin_backward .*no gradient for argument 0": lambda: only(
        torch.sin, lambda x: x.sin(), backward=lambda g, x: None
    ),
    "to claim .*boom": lambda: region(claims=boom),
    "to compile mine_mul_sin .ValueError": lambda: region(fuse=boom),
    "to compile .*fuse returned NoneType": lambda: region(fuse=lambda self, region: None),
    "to run mine_mul_sin .ValueError": lambda: region(fuse=lambda self, region: boom),
    "to compile .*returned NoneType": lambda: region(compile=lambda *args: None),
    "to run by_hand .ValueError": lambda: ByHand(boom),
    r"to run by_hand .*shape \[2\]": lambda: ByHand(lambda x: x[:2]),
}


@pytest.mark.parametrize("message", FAILING)
def test_a_failing_executor_is_named_and_torch_takes_over(cpu, message):
    fn, x = (lambda x: (x * 2).sin()), leaf(4)
    named = f"executor 'mine' failed {message}.*\n.*test_user_executors.py"
    with pytest.raises(ExtensionError, match=named):
        run(jit(fn, FAILING[message](), "cpu"), [x], "cpu")
    compiled = jit(fn, FAILING[message](), "cpu", on_error="fallback")
    with pytest.warns(tracefuse.TracefuseWarning, match=named) as caught:
        agrees(compiled, x)
        agrees(compiled, x)
    assert len(caught) == 1


def test_an_executor_is_not_blamed_for_the_programs_error():
    compiled = jit(lambda i, w: F.embedding(i, w), only(F.embedding, lambda i, w: w[i]), on_error="fallback")
    with (
        warnings.catch_warnings(action="error"),
        pytest.raises(IndexError, match="index out of range in self"),
    ):
        compiled(torch.tensor([9]), torch.ones(3, 2))


def test_an_implementation_may_not_change_its_arguments():
    with pytest.raises(ExtensionError, match="changed an argument in place"):
        jit(torch.sin, only(torch.sin, lambda x: x.sin_()), on_error="fallback")(torch.ones(2))


def test_only_torch_functions_can_be_registered():
    with pytest.raises(TypeError, match="boom is not a torch function"):
        only(boom, boom)


def test_executors_are_found_by_entry_point(tmp_path, monkeypatch):
    (tmp_path / "their_executors.py").write_text(
        "import torch\nfrom tracefuse.executors import OperatorExecutor\n"
        "odd = OperatorExecutor('odd')\nodd.register(torch.sin, torch.cos)\n"
    )
    (info := tmp_path / "theirs-1.0.dist-info").mkdir()
    (info / "METADATA").write_text("Name: theirs\nVersion: 1.0\n")
    points = "odd = their_executors:odd\nlost = their_executors:lost\ncpu = their_executors:odd\n"
    (info / "entry_points.txt").write_text(f"[tracefuse.executors]\n{points}")
    monkeypatch.syspath_prepend(tmp_path)
    assert jit(torch.sin, "odd")(torch.zeros(1)).item() == 1
    listed = known()
    assert (listed["odd"].unavailable(), listed["odd"].testing_device(), listed["cpu"].name) == (
        None,
        "cpu",
        "cpu",
    )
    assert "their_executors:lost failed to load" in listed["lost"].missing()
    with pytest.raises(ValueError, match=r"'lost' cannot be used.*AttributeError"):
        jit(torch.sin, "lost")
    with pytest.raises(ValueError, match=r"unknown executor 'even'.*'odd'"):
        jit(torch.sin, "even")


# CUDA by hand

LEAKY = r"""
extern "C" __global__ void leaky(const float* __restrict__ x, float* y, float slope, int rows, int columns) {
  int row = blockIdx.y * blockDim.y + threadIdx.y, column = blockIdx.x * blockDim.x + threadIdx.x;
  int i = row * columns + column;
  if (row < rows && column < columns) y[i] = fmaxf(x[i], 0.f) + slope * fminf(x[i], 0.f);
}"""


@pytest.fixture
def leaky():
    if not toolchain.compiler():
        pytest.skip("needs a C++ compiler")
    return launcher(pytest.importorskip("cupy").RawKernel(LEAKY, "leaky"))


def leaky_executor(launch):
    def forward(x, slope):
        x = x.contiguous()
        launch((2, 3), (4, 2), x, y := torch.empty_like(x), slope, *x.shape)
        return y

    return only(F.leaky_relu, forward)


@pytest.mark.real_gpu("CUDA driver")
def test_a_raw_kernel_is_an_operator(executor, leaky):
    compiled = jit(lambda x: F.leaky_relu(x.T + 1, 0.3) * 2, leaky_executor(leaky), executor.name)
    agrees(compiled, leaf(7, 5), device=executor.device)


def test_a_raw_kernels_arguments_and_accesses_are_checked(leaky):
    x = torch.ones(5, 7)
    for args, error, message in [
        ((x, x.clone(), 0.5, 5), TypeError, "takes 5 arguments"),
        ((x.double(), x, 0.5, 5, 7), TypeError, "x of leaky must be a tensor of torch.float32"),
        ((x, x.clone(), 0.5, 5.0, 7), TypeError, "rows of leaky"),
        ((x, x.clone(), 0.5, 2**31, 7), OverflowError, "rows of leaky"),
        ((x, x.clone(), 0.5, 6, 7), SimulatorError, "out-of-bounds"),
    ]:
        with pytest.raises(error, match=message):
            leaky((2, 3), (4, 2), *args)


def raw_launches(driver):
    import cupy

    assert nvrtc.available()  # loads it for CuPy too
    kernel = cupy.RawKernel(LEAKY, "leaky")
    driver.expect("leaky", "PPfii")
    driver.streams[1] = 0x7F00_0000_2000
    raw._in_simulator = lambda *given: raw._on_gpu(*given[:-1], device=1)  # CPU tensors stand for a GPU's
    x, y = torch.ones(5, 7), torch.ones(5, 7)
    launcher(kernel)((2, 3), (4, 2), x, y, 1, 5, 7, shared_mem=16)
    args = (x.data_ptr(), y.data_ptr(), 1.0, 5, 7)
    assert driver.launches == [
        stub_driver.Launch("leaky", None, 1, (2, 3, 1), (4, 2, 1), 16, driver.streams[1], args)
    ]


@pytest.mark.slow
def test_a_raw_kernel_reaches_the_driver_with_c_types_and_torchs_stream():
    stub_driver.run(raw_launches)


@pytest.mark.parametrize("memory", ["torch", "view", "numpy"])
@pytest.mark.parametrize("kind", ["operator", "by hand"])
def test_an_executor_may_return_its_workspace(cpu, kind, memory):
    workspace = {"torch": torch.empty(4), "view": torch.empty(9), "numpy": numpy.empty(4, "f")}[memory]

    def sin(x):
        return torch.sin(x.detach(), out=workspace if memory == "torch" else torch.as_tensor(workspace)[-4:])

    def f(x):
        return x.sin(), (x * 2).sin() * (x * 3).sin()

    mine = only(torch.sin, sin) if kind == "operator" else ByHand(sin)
    compiled, xs = tracefuse.jit(f, executors=[mine, "cpu"], on_error="raise"), torch.randn(2, 4)
    assert_same([compiled(x) for x in xs], [f(x) for x in xs])


def test_a_new_result_is_not_copied_and_one_that_is_returned_twice_is():
    addresses = []

    def aminmax(x, dim):
        addresses.append((y := x.sum(dim)).data_ptr())
        return (y, y) if len(addresses) > 1 else (y, y.clone())

    f = tracefuse.jit(lambda x: torch.aminmax(x, dim=0), executors=[only(torch.aminmax, aminmax)])
    assert f(torch.ones(1, 4))[0].data_ptr() == addresses[0]
    low, high = f(torch.ones(1, 4))
    assert low.data_ptr() != high.data_ptr() and len(addresses) == 2


@pytest.mark.parametrize("how", ["backward", "grad", "second"])
def test_an_operator_serves_the_derivatives_that_the_program_takes(cpu, how):
    mine = only(F.silu, lambda x: F.silu(x), backward=lambda g, x: torch.ops.aten.silu_backward(g, x))

    def loss(x):
        return F.silu(x * 2).square().sum()

    def step(x):
        loss(x := x.detach().requires_grad_()).backward()
        return x.grad

    first = torch.func.grad(loss)
    f = {"backward": step, "grad": first, "second": torch.func.grad(lambda x: first(x).sin().sum())}[how]
    compiled = tracefuse.jit(f, executors=[mine, "cpu"], on_error="raise", fullgraph=True)
    for size in (4, 5, 6):
        assert_same(compiled(x := torch.randn(size)), f(x))
    names = {kernel.name for kernel in tracefuse.explain(compiled).kernels if kernel.executor == "mine"}
    assert names == {"silu", "silu_backward"}


def test_a_region_executor_keeps_the_library_calls_that_the_next_one_would_generate(cpu):
    calls = []

    class Library(RegionExecutor):
        name = "library"

        def claims(self, op):
            return op.symbol.run in (torch.ops.aten.convolution.default, torch.ops.aten.mm.default)

        def fuse(self, region):
            (op,) = region.ops
            return lambda a, b: calls.append(op.symbol.name) or (op.symbol.run(a, b, *op.args[2:]),)

    def fn(x, w, m):
        return torch.conv2d(x, w).relu().flatten(1) @ m

    args = torch.randn(2, 8, 5, 5), torch.randn(8, 8, 3, 3), torch.randn(72, 16)
    assert_same(cpu.jit(fn, executors=[Library(), "cpu"])(*args), fn(*args))
    assert {*calls} == {"aten.convolution.default", "aten.mm.default"}
