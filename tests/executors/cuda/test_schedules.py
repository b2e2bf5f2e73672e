"""Each CUDA schedule against eager, at sizes that force it: in the simulator, and on a GPU if present."""

import math

import pytest
import torch
import torch.nn.functional as F

import tracefuse
from tests.support.harness import Executor
from tracefuse.executors.cuda import nvrtc, passes

BF16, F16, F64 = torch.bfloat16, torch.float16, torch.float64


@pytest.fixture(params=["cuda-sim", "cuda"])
def executor(request):
    executor = Executor(request.param)
    if reason := executor.unavailable():
        pytest.skip(f"executor {executor.name}: {reason}")
    return executor


def launches(compiled):
    traces = (tracefuse.last_traces(compiled), tracefuse.last_backward_traces(compiled))
    return [k for each in traces if each for op in each[-1].ops for k in getattr(op.symbol, "kernels", ())]


def randn(*shape, dtype=torch.float32, grad=False):
    return torch.randn(shape).to(dtype).requires_grad_(grad)


def integers(*shape):
    return torch.randint(-9, 10, shape)


def norm(x, weight):
    return F.layer_norm(x, weight.shape, weight, weight * 2)


def loss(logits, labels):
    return F.cross_entropy(logits.float(), labels, reduction="none")


def scaled_softmax(x, y):
    return (x * y).softmax(-1)


# The function, its arguments, and a family with the features that one of its kernels must have.
CASES = {
    "odd flat length": (lambda x, y: x * y + 1, lambda: (randn(1001), randn(1001)), "pointwise peeled"),
    "odd rows with a bias": (
        lambda x, b: (x + b).relu(),
        lambda: (randn(9, 77, dtype=BF16), randn(77, dtype=BF16)),
        "pointwise peeled",
    ),
    "transpose": (lambda x: x.t().contiguous(), lambda: (randn(72, 136, dtype=BF16),), "pointwise tiled"),
    "odd batched transpose": (
        lambda x, y: x + y.transpose(1, 2),
        lambda: (randn(2, 67, 33), randn(2, 33, 67)),
        "pointwise tiled",
    ),
    "more transposes than tiles": (
        lambda x, *ys: x + sum(y.t() for y in ys),
        lambda: (randn(40, 20, dtype=F64), *(randn(20, 40, dtype=F64) for _ in range(6))),
        "pointwise tiled",
    ),
    "rows that share an operand": (
        lambda x, w: (x[:, None] * w).sum(-1).relu(),
        lambda: (randn(3, 77, grad=True), randn(300, 77, grad=True)),
        "row sharing",
    ),
    "short rows": (lambda x: x.softmax(-1), lambda: (randn(37, 24, grad=True),), "row short registers"),
    "rows in registers": (lambda x: x.log_softmax(-1), lambda: (randn(3, 4096, dtype=F16),), "row registers"),
    "odd rows in registers": (
        lambda x: x.softmax(-1),
        lambda: (randn(5, 1031, dtype=BF16),),
        "row registers peeled",
    ),
    "strided rows in registers": (
        lambda x: F.pad(x[:, ::2], (3, 1)).softmax(-1),
        lambda: (randn(5, 200),),
        "row registers",
    ),
    "rows in shared memory": (lambda x: x.softmax(-1), lambda: (randn(2, 20000),), "row shared"),
    "odd rows in shared memory": (lambda x: x.softmax(-1), lambda: (randn(3, 20001),), "row shared peeled"),
    "rows too long for the chip": (
        scaled_softmax,
        lambda: (randn(2, 30001, dtype=F64), randn(2, 30001, dtype=F64)),
        "row online overflow",
    ),
    "rows that overflow the chip": (
        lambda x: x.softmax(-1),
        lambda: (randn(133, 40001),),
        "row online registers shared overflow peeled",
    ),
    "rows in registers and shared memory": (
        lambda x: F.layer_norm(x, x.shape[1:]),
        lambda: (randn(2, 30000, dtype=F64),),
        "row registers shared",
    ),
    "a total of terms that need their row's statistics": (
        lambda x, y: F.kl_div(x.log_softmax(-1), y.softmax(-1), reduction="batchmean"),
        lambda: (randn(5, 1031, grad=True), randn(5, 1031)),
        "row registers peeled",
    ),
    "rows of 7 x 7 pixels": (
        lambda x, w: F.batch_norm(x, None, None, w, w, True).relu(),
        lambda: (randn(6, 8, 7, 7, dtype=BF16, grad=True), randn(8, grad=True)),
        "row masked",
    ),
    "a bias for 7 x 7 pixels": (
        lambda x, b: x + b[:, None, None],
        lambda: (randn(5, 19, 7, 7, dtype=F16), randn(19, dtype=F16)),
        "pointwise flattened",
    ),
    "cross products": (
        lambda q, p: p + torch.linalg.cross(q, torch.linalg.cross(q, p)),
        lambda: (randn(4100, 3, grad=True), randn(4100, 3, grad=True)),
        "pointwise points",
    ),
    "lengths of an odd number of points": (
        lambda p: (F.normalize(p, dim=-1), p.amax(-1), (p > 0).any(-1), p.argmin(-1)),
        lambda: (randn(4099, 3, grad=True),),
        "pointwise points peeled",
    ),
    "pixels to planes": (
        lambda x: (x.permute(0, 3, 1, 2).float() / 255).contiguous(),
        lambda: (integers(2, 48, 48, 3).to(torch.uint8),),
        "pointwise points",
    ),
    "planes to pairs": (
        lambda x, y: torch.stack([x, y], -1),
        lambda: (randn(70, 64, dtype=BF16), randn(70, 64, dtype=BF16)),
        "pointwise points",
    ),
    "parts of a cat": (
        lambda *parts: torch.cat(parts, 1) * 2,
        lambda: tuple(randn(2, rows, 1030, dtype=F64) for rows in (1, 60, 31, 40)),
        "packed",
    ),
    "loss": (
        loss,
        lambda: (randn(3, 8200, dtype=BF16, grad=True), torch.tensor([5, -100, 8199])),
        "row online",
    ),
    "loss, odd vocabulary": (
        loss,
        lambda: (randn(4, 8201, dtype=BF16, grad=True), torch.tensor([0, 1, -100, 8200])),
        "row online peeled",
    ),
    "few long rows": (lambda x: (x.sum(-1), x.amax(-1)), lambda: (integers(2, 40000).float(),), "row"),
    "one long odd row": (lambda x: x.sum(), lambda: (integers(50257).float(),), "row peeled"),
    "narrow columns": (lambda x: (x.sum(0), x.amin(0)), lambda: (randn(700, 12),), "column layered"),
    "columns in two steps": (
        lambda x: x.sum(0),
        lambda: (integers(9000, 6).to(torch.int8),),
        "column layered",
    ),
    "columns of several types": (
        lambda x: (x.sum(1), x.double().amax(1), (x > 0).any(1)),
        lambda: (randn(3, 50, 40),),
        "column layered",
    ),
    "rows and columns": (
        norm,
        lambda: (randn(70, 384, grad=True), randn(384, grad=True)),
        "row_column registers",
    ),
    "short rows and columns": (
        norm,
        lambda: (randn(1001, 24, grad=True), randn(24, grad=True)),
        "row_column layered",
    ),
    "rows with a transposed operand": (
        lambda x, y: (x * y.t()).softmax(-1),
        lambda: (randn(21, 260), randn(260, 21)),
        "row interleaved",
    ),
    "odd rows with a transposed operand": (
        lambda x, y: (x.float() + y.t()).amax(-1),
        lambda: (randn(19, 2001, dtype=BF16), randn(2001, 19, dtype=BF16)),
        "row interleaved peeled",
    ),
    "shifted, strided and flipped views": (
        lambda x: F.pad(x, (1, -1)) + x.flip(-1) + x[:, 1::2].repeat_interleave(2, -1),
        lambda: (randn(5, 48, grad=True),),
        "pointwise",
    ),
    "scan of long rows": (lambda x: x.cumsum(-1), lambda: (integers(3, 2500).float(),), "scan cooperative"),
    "scan of short rows": (lambda x: (x * 0.1 + 1).cumprod(-1), lambda: (randn(21, 7),), "scan cooperative"),
    "scan of integers": (lambda x: x.flip(-1).cumsum(-1), lambda: (integers(5, 131),), "scan cooperative"),
    "scan of columns": (lambda x: x.cumsum(0), lambda: (randn(9, 40),), "scan"),
    "scatter": (
        lambda x, i, y: x.index_add(0, i, y),
        lambda: (randn(5, 8), integers(30) % 5, randn(30, 8)),
        "scatter",
    ),
    "scatter of vectors": (
        lambda x, i, y: x.index_add(0, i, y),
        lambda: (randn(5, 24), integers(30) % 5, randn(30, 24)),
        "scatter vectorised",
    ),
    "independent kernels": (
        lambda a, b, c, d: (a.exp(), b.exp(), c.sum(0), d.amax(-1)),
        lambda: (randn(300, 8), randn(33), randn(50, 12), randn(7, 20)),
        "packed",
    ),
}


@pytest.mark.parametrize("case", CASES)
def test_schedule_matches_eager(executor, case):
    fn, make, wanted = CASES[case]
    family, *features = wanted.split()
    kernels = launches(executor.check(fn, *make()))
    assert any(k.kernel.family == family and k.features >= set(features) for k in kernels), [
        (k.name, k.features) for k in kernels
    ]
    for arch in ("sm_80", "sm_90") if nvrtc.available() else ():
        cubins = nvrtc.compile_all([nvrtc.PRELUDE + k.body for k in kernels], arch)
        assert [(c.spill_bytes, c.stack_bytes) for c in cubins] == [(0, 0)] * len(kernels)


def test_few_long_rows_are_split_between_blocks(executor):
    first, second = launches(executor.check(lambda x: x.sum(-1), integers(2, 40000).float()))
    assert first.blocks > 2 and second.bytes < 100


@pytest.mark.parametrize("dtype", [torch.float32, F64])
def test_online_softmax_with_infinities_and_nan(executor, dtype):
    x = randn(8, 8195, dtype=dtype) * 30
    x[0] = -math.inf
    x[1, :8000] = -math.inf
    x[2, 77] = math.inf
    x[3, 8194] = math.nan
    x[4] = torch.linspace(-1e4, 1e4, 8195)
    x[5] -= 1e30
    x[6, 1:] = -math.inf
    compiled = executor.check(lambda x: (x.logsumexp(-1), x.log_softmax(-1)[:, 0].clone()), x)
    assert any("online" in k.features for k in launches(compiled))


def test_rows_of_any_length_stay_vectorised_in_one_kernel(executor):
    def fn(x):
        return x.softmax(-1), x.sum(-1)

    compiled = executor.jit(fn, dynamic=True)
    for length in (301, 2, 3, 4, 9, 64, 1001):
        x = randn(5, length).to(executor.device)
        torch.testing.assert_close(compiled(x), fn(x), rtol=1e-4, atol=1e-4)
    assert tracefuse.cache_misses(compiled) == 1
    assert all("peeled" in k.features for k in launches(compiled))


def test_rows_of_any_length_are_held_up_to_their_size_class(executor):
    def fn(x):
        return F.layer_norm(x, x.shape[1:]), x.softmax(-1)

    compiled = executor.jit(fn, dynamic=True)
    for length in (1000, 5, 1024, 1029, 5001):
        x = randn(4, length).to(executor.device)
        torch.testing.assert_close(compiled(x), fn(x), rtol=1e-4, atol=1e-4)
    assert tracefuse.cache_misses(compiled) == 1
    (kernel,) = launches(compiled)
    assert kernel.features >= {"registers", "overflow"} and kernel.bytes == 3 * 4 * 1000 * 4


@pytest.mark.parametrize(
    "index",
    [
        torch.arange(40) * 7,
        torch.full((40,), 3),
        torch.arange(41) // 2,
        torch.arange(42).view(6, 7) ** 2 % 11,
    ],
    ids=["distinct", "equal", "pairs", "mixed"],
)
def test_rows_are_added_to_a_half_table_without_a_wide_copy(executor, index, monkeypatch):
    monkeypatch.setattr(passes, "_SCANNED_ROW", 5)  # more than 40 indices are scanned in rows

    def fn(table, index, rows):
        return F.embedding(index, table, padding_idx=1), table.detach().index_add(0, index.flatten(), rows)

    table, rows = randn(16400, 64, dtype=BF16, grad=True), integers(index.numel(), 64).to(BF16)
    kernels = launches(executor.check(fn, table.detach().round().requires_grad_(), index, rows))
    assert max(x.type.nbytes for k in kernels for x in k.kernel.writes) == table.nbytes


@pytest.mark.parametrize("shape", [(2, 3, 8, 12), (1, 2, 3, 4, 5)])
def test_the_backward_of_upsampling_is_one_kernel(executor, shape):
    compiled = executor.check(lambda x: F.interpolate(x, scale_factor=2.0), randn(*shape, grad=True))
    assert len(launches(compiled)) == 2


@pytest.mark.parametrize("outlier", [0, 1e3])
def test_statistics_of_long_rows_take_one_pass(executor, outlier):
    x = randn(16, 2, 8200) + 1e3
    x[0] += outlier  # the part that the first estimate is taken from
    compiled = executor.jit(lambda x: F.batch_norm(x, None, None, training=True))
    expected = F.batch_norm(x.double(), None, None, training=True)
    torch.testing.assert_close(compiled(x.to(executor.device)).cpu().double(), expected, rtol=1e-5, atol=1e-4)
    assert sum(k.bytes for k in launches(compiled)) < 3.1 * x.nbytes


@pytest.mark.parametrize("start", [1, 2, 4])
def test_misaligned_views(executor, start):
    def fn(x, y):
        y.add_(x)
        return x.softmax(-1), x.t().contiguous()

    executor.check(fn, *(randn(1100, dtype=BF16)[start : start + 1024].view(32, 32) for _ in range(2)))


def test_an_adamw_step_over_many_shapes_is_one_launch(executor):
    def step(params, grads, means, squares):
        for p, g, m, v in zip(params, grads, means, squares):
            m.lerp_(g, 0.1)
            v.mul_(0.999).addcmul_(g, g, value=0.001)
            p.mul_(0.99).addcdiv_(m, v.sqrt() + 1e-8, value=-0.01)

    shapes = [(16, 24), (24,), (7, 11), (3, 4, 5), (1,), (130,)] * 10
    compiled = executor.check(step, *([torch.rand(shape) for shape in shapes] for _ in range(4)))
    (kernel,) = launches(compiled)
    assert kernel.body.count("TF_FN void") < len(kernel.kernel.parts)


@pytest.mark.parametrize("dim", [0, 1])
def test_a_sum_stays_accurate_far_past_its_recorded_length(executor, dim):
    compiled = executor.jit(lambda x: x.mean(dim), dynamic=True)
    for length in (8, 200_000):
        x = torch.full((3, length) if dim else (length, 3), 0.1, device=executor.device)
        torch.testing.assert_close(compiled(x), x.double().mean(dim).float(), rtol=1e-6, atol=0)
    assert tracefuse.cache_misses(compiled) == 1
