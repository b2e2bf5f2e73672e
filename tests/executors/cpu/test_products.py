"""Matrix products as generated kernels."""

import itertools

import pytest
import torch
import torch.nn.functional as F

import tracefuse
from tests.support.harness import assert_same
from tracefuse.executors.cpu.contractions import products

DTYPES = torch.float32, torch.bfloat16, torch.float16


@pytest.fixture(autouse=True)
def no_matrix_unit(monkeypatch):
    monkeypatch.setattr(products, "has_matrix_unit", lambda dtype: False)


def matrix(rows, columns, transposed=False, dtype=torch.float32):
    x = torch.randn(columns, rows).T if transposed else torch.randn(rows, columns)
    return x.to(dtype)


def families(compiled):
    report = tracefuse.explain(compiled)
    assert report.fallbacks == []
    return [kernel.name.split("_")[0] for kernel in report.kernels]


def exactly(a, b):
    return (a.double() @ b.double()).to(a.dtype)


# Rows, columns and depth: streamed, turned, and in several steps and blocks, all with ragged edges.
SIZES = [
    (1, 37, 70),
    (3, 1101, 4203),
    (8, 9, 3),
    (7, 13, 401),
    (17, 530, 601),
    (701, 299, 33),
    (301, 67, 1103),
    (2, 1, 2),
]


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("layout", list(itertools.product([False, True], repeat=2)), ids=str)
def test_any_size_and_layout_gives_the_same_bits_with_any_number_of_threads(cpu, dtype, layout):
    pairs = [(matrix(m, k, layout[0], dtype), matrix(k, n, layout[1], dtype)) for m, n, k in SIZES]
    compiled = cpu.jit(lambda pairs: [a @ b for a, b in pairs])
    results, threads = compiled(pairs), torch.get_num_threads()
    assert_same(results, [exactly(*pair) for pair in pairs])
    assert set(families(compiled)) == {"product"}
    kernels = tracefuse.last_traces(compiled)[-1].python_callable()
    try:
        for count in (1, 3, 7):
            torch.set_num_threads(count)
            assert all(map(torch.equal, kernels(*itertools.chain(*pairs)), results))
    finally:
        torch.set_num_threads(threads)


def test_blocks_whose_sums_fill_the_scratch(cpu):
    """These heights fit a task only just, and are no whole number of register tiles."""
    sizes = (341, 128, 3), (256, 256, 1), (170, 128, 3), (256, 128, 2), (512, 128, 1)
    groups = [(matrix(m, 513, True), [matrix(513, n) for _ in range(count)]) for m, n, count in sizes]
    fn = lambda groups: [[x @ w for w in weights] for x, weights in groups]  # noqa: E731
    threads = torch.get_num_threads()
    try:
        for count in (1, 2):
            torch.set_num_threads(count)
            assert_same(cpu.jit(fn)(groups), fn(groups))
    finally:
        torch.set_num_threads(threads)


@pytest.mark.parametrize("rows", [1, 40])
def test_views_with_gaps_offsets_and_repeats_are_read_where_they_lie(cpu, rows):
    def fn(x, w):
        return x[0, 1:, 3:39:2] @ w[5:23], x[:, 1:, :20] @ w[:20].expand(3, -1, -1), x[1, :, :2] @ w[:2, ::2]

    compiled = cpu.check(fn, torch.randn(3, rows + 1, 40), torch.randn(30, 50))
    assert set(families(compiled)) == {"product"}


@pytest.mark.parametrize("dtype", DTYPES[:2])
@pytest.mark.parametrize("rows", [2, 50])
def test_a_gated_layer_is_two_kernels(cpu, rows, dtype):
    def fn(x, gate, up, down, bias):
        return x + F.linear(F.silu(F.linear(x, gate)) * F.linear(x, up), down, bias)

    shapes = (2, rows, 24), (40, 24), (40, 24), (24, 40), (24,)
    compiled = cpu.check(fn, *(torch.randn(shape, dtype=dtype) / 3 for shape in shapes))
    assert families(compiled) == ["product", "product"]


def test_queries_keys_and_values_are_one_kernel(cpu):
    def fn(x, *weights):
        return [F.linear(x, w).view(2, 9, 4, 8).transpose(1, 2) * 2 for w in weights]

    compiled = cpu.check(fn, torch.randn(2, 9, 24), *(torch.randn(32, 24) for _ in range(3)))
    assert families(compiled) == ["product"]


def test_backward_products_are_generated_too(cpu):
    args = (torch.randn(shape, requires_grad=True) for shape in ((70, 24), (40, 24), (40,)))
    compiled = cpu.check(lambda *args: F.linear(*args).tanh(), *args)
    assert families(compiled).count("product") == 3


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("rows", [1, 3, 40])
@pytest.mark.parametrize("transposed", [False, True])
def test_int8_weights_are_dequantised_as_they_are_read(cpu, rows, dtype, transposed):
    weight = matrix(200, 190, transposed).mul(40).to(torch.int8)
    x, scale = matrix(rows, 190, dtype=dtype), (torch.rand(200, 1) / 100).to(dtype)
    compiled = cpu.check(lambda x, w, scale: F.linear(x, w.to(scale.dtype) * scale), x, weight, scale)
    assert families(compiled) == ["product"]
    assert tracefuse.explain(compiled).kernels[0].bytes < 2 * weight.nbytes + 2 * x.nbytes + rows * 800


def dequantized(weight, scale, zero):
    groups = weight.view(*scale.shape, -1).to(scale.dtype)
    return ((groups - zero[..., None].to(scale.dtype)) * scale[..., None]).view(weight.shape)


def quantized(lines, depth, group, dtype=torch.float32):
    weight, zero = (torch.randint(-128, 128, (lines, n), dtype=torch.int8) for n in (depth, depth // group))
    return weight, (torch.rand(zero.shape) / 100).to(dtype), zero


def sources(compiled):
    return [kernel.source for kernel in tracefuse.explain(compiled).kernels]


@pytest.mark.parametrize("dtype", DTYPES[:2])
@pytest.mark.parametrize("rows", [1, 3, 40])
def test_groups_with_a_scale_and_a_zero_point_are_dequantised_as_they_are_read(cpu, rows, dtype):
    # Depth and group: in registers, also over two steps and with one group; then too short, and uneven.
    sizes = (192, 32), (4416, 192), (256, 256), (208, 16), (600, 100)
    layers = [(matrix(rows, k, dtype=dtype), *quantized(37, k, group, dtype)) for k, group in sizes]
    compiled = cpu.check(lambda layers: [F.linear(x, dequantized(*w)) for x, *w in layers], layers)
    assert families(compiled) == ["product"] * len(sizes)
    assert sum("tf::Grouped" in source for source in sources(compiled)) == (3 if rows < 8 else 0)


@pytest.mark.parametrize("rows", [2, 30])
def test_products_with_different_groups_share_a_kernel_and_have_gradients(cpu, rows):
    def fn(x, gate, up):
        return F.silu(F.linear(x, dequantized(*gate))) * F.linear(x, dequantized(*up))

    x = matrix(rows, 128).div(9).requires_grad_()
    compiled = cpu.check(fn, x, quantized(50, 128, 32), quantized(50, 128, 64))
    assert families(compiled)[0] == "product"


@pytest.mark.parametrize("rows", [1, 20])
def test_products_of_integers_stay_exact(cpu, rows):
    for depth, is_generated in (1024, True), (1100, False):
        a, b = (torch.randint(-128, -124, (n, depth), dtype=torch.int8) for n in (rows, 24))
        compiled = cpu.jit(lambda a, b: torch._int_mm(a, b.T))
        assert torch.equal(compiled(a, b), a.int() @ b.int().T)
        assert bool(sources(compiled)) == is_generated
    assert families(cpu.check(lambda a, b: torch._int_mm(a, b.T).float() / 7, a, b)) == ["product"]


@pytest.mark.parametrize(
    ("rows", "dtype"), [(1, DTYPES[0]), (11, DTYPES[0]), (60, DTYPES[1]), (3, DTYPES[2])]
)
@pytest.mark.parametrize("columns", [320, 48])
def test_torchs_packed_int4_is_unpacked_as_it_is_read(cpu, rows, dtype, columns):
    levels = torch.randint(16, (columns, 640), dtype=torch.int32)
    packed = torch.ops.aten._convert_weight_to_int4pack_for_cpu(levels, 1)
    fn = lambda x, w, scales: torch.ops.aten._weight_int4pack_mm_for_cpu(x, w, 64, scales)  # noqa: E731
    args = matrix(rows, 640, dtype=dtype), packed, torch.randn(10, columns, 2).div(50).to(dtype)
    compiled = cpu.check(fn, *args, fused=False)
    is_known = columns == 320 and torch.backends.cpu.get_cpu_capability().startswith("AVX")
    assert len(sources(compiled)) == is_known


def test_float8_weights_are_scaled_as_they_are_read(cpu):
    weight = matrix(40, 70).to(torch.float8_e4m3fn)
    compiled = cpu.check(lambda x, w, s: x @ (w.T.float() * s), matrix(2, 70), weight, torch.rand(40))
    assert families(compiled) == ["product"]


@pytest.mark.parametrize("rows", [1, 20])
def test_packed_weights_with_a_scale_for_each_group(cpu, rows):
    def fn(x, packed, scales):
        nibbles = torch.stack([packed & 15, packed >> 4], -1).view(48, 4, 16)
        return F.linear(x, ((nibbles.float() - 8) * scales).view(48, 64))

    packed = torch.randint(256, (48, 32), dtype=torch.uint8)
    assert families(cpu.check(fn, torch.randn(rows, 64), packed, torch.rand(48, 4, 1))) == ["product"]


@pytest.mark.parametrize("first", [2, 30])
def test_one_kernel_serves_any_number_of_rows(cpu, first):
    compiled, w = cpu.jit(lambda x, w: (x @ w.T).relu(), dynamic=True), torch.randn(33, 121)
    for rows in (first, 3, 8, 9, 250):
        x = torch.randn(rows, 121)
        assert_same(compiled(x, w), (x @ w.T).relu())
    assert (tracefuse.cache_misses(compiled), families(compiled)) == (1, ["product"])


@pytest.mark.parametrize("rows", [3, 20])
def test_nans_and_infinities_land_where_eager_has_them(cpu, rows):
    x, w, bias = torch.randn(rows, 19), torch.randn(19, 21), torch.randn(21)
    x[0, 18], x[1, 3], w[18, 20], w[2, 2], bias[5] = torch.inf, torch.nan, 0, -torch.inf, torch.nan
    cpu.check(
        lambda *xs: [torch.addmm(*xs, beta=b, alpha=a) for a, b in ((1, 1), (2, -3), (1, 0))], bias, x, w
    )


def test_empty_products_are_left_to_torch(cpu):
    pairs = [(torch.randn(m, k), torch.randn(k, n)) for m, n, k in ((0, 9, 9), (9, 0, 9), (9, 9, 0))]
    cpu.check(lambda pairs: [a @ b + 1 for a, b in pairs], pairs, fused=False)


def test_a_write_through_data_is_seen_by_the_next_call(cpu):
    layer, x = torch.nn.Linear(40, 40), torch.randn(30, 40)
    compiled = cpu.jit(layer)
    compiled(x)
    layer.weight.data.mul_(2)
    assert_same(compiled(x), layer(x))


def test_a_bad_index_in_the_epilogue_raises_as_in_eager(cpu):
    compiled = cpu.jit(lambda x, w, table, ids: x @ w + table[ids])
    args = torch.randn(12, 16), torch.randn(16, 16), torch.randn(5, 16)
    compiled(*args, torch.zeros(12, dtype=torch.int64))
    assert families(compiled) == ["product"]
    with pytest.raises(IndexError):
        compiled(*args, torch.arange(12))


def test_the_library_keeps_large_squares(cpu):
    report = tracefuse.explain(cpu.jit(lambda x: x @ x), torch.randn(1030, 1030))
    assert [call.op for call in report.fallbacks] == ["aten.mm.default"]


def test_a_profile_shows_the_share_of_peak(cpu):
    compiled = cpu.jit(lambda x: (x @ x).softmax(-1))
    compiled(torch.randn(64, 64))
    report = tracefuse.explain(compiled, profile=True)
    assert [kernel.peak_share is None for kernel in report.kernels] == [False, True]
    assert "of peak" in str(report)
