import itertools
import math
import runpy

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import tracefuse
from tests.support.harness import assert_same

# The shapes of an image and of a weight, and the stride, padding, dilation and groups.
LAYERS = {
    "stem": ((2, 3, 29, 47), (19, 3, 7, 7), 2, 3, 1, 1),
    "patches": ((2, 3, 16, 56), (40, 3, 8, 8), 8, 0, 1, 1),
    "pointwise": ((3, 21, 5, 7), (531, 21, 1, 1), 1, 0, 1, 1),
    "strided pointwise": ((2, 8, 9, 31), (12, 8, 1, 1), 2, 0, 1, 1),
    "one pixel": ((1, 33, 1, 1), (7, 33, 1, 1), 1, 0, 1, 1),
    "one filter": ((2, 9, 6, 20), (1, 9, 2, 3), 1, (0, 2), 1, 1),
    "deep": ((2, 520, 3, 3), (37, 520, 3, 3), 1, 1, 1, 1),
    "dilated": ((2, 5, 13, 30), (9, 5, 3, 2), (1, 2), (2, 1), (2, 3), 1),
    "grouped": ((2, 12, 9, 17), (15, 4, 3, 3), 1, 0, 1, 3),
    "wide groups": ((2, 32, 9, 17), (32, 16, 3, 3), 1, 1, 1, 2),
    "depthwise": ((2, 43, 11, 23), (43, 1, 3, 3), 1, 1, 1, 43),
    "wide depthwise": ((2, 523, 6, 5), (523, 1, 5, 5), 2, 2, 1, 523),
    "multiplier": ((2, 3, 9, 9), (12, 1, 3, 3), 1, 0, 1, 3),
    "winograd": ((2, 19, 15, 21), (77, 19, 3, 3), 1, (1, 2), 1, 1),
    "deep winograd": ((2, 150, 12, 12), (130, 150, 3, 3), 1, 1, 1, 1),
    "sequence": ((2, 10, 61), (18, 10, 3), 2, 1, 1, 1),
    "depthwise sequence": ((2, 24, 40), (24, 1, 4), 1, 3, 2, 24),
}


def convolve(x, w, *options):
    return (F.conv2d if x.ndim == 4 else F.conv1d)(x, w, None, *options)


def all_layers(tensors):
    return [convolve(x, w, *layer[2:]) for (x, w), layer in zip(tensors, LAYERS.values())]


def draw(make):
    return [(make(x), make(w)) for x, w, *_ in LAYERS.values()]


def whole_numbers(shape):
    return torch.randint(-3, 4, shape).float()


def left_to_torch(compiled):
    names = (op.symbol.name for op in tracefuse.last_traces(compiled)[-1].ops)
    return [name for name in names if name.startswith(("aten.convolution", "prims.convolution"))]


def assert_equal(got, want):
    for name, a, b in zip(LAYERS, got, want):
        torch.testing.assert_close(a, b, rtol=0, atol=0, equal_nan=True, msg=lambda m, n=name: f"{n}: {m}")


def test_every_kind_of_layer_is_generated(cpu):
    compiled = cpu.check(all_layers, draw(lambda shape: torch.randn(shape) / 8))
    assert left_to_torch(compiled) == []
    tensors = draw(whole_numbers)
    assert_equal(compiled(tensors), all_layers(tensors))


@pytest.mark.parametrize("operand", [0, 1], ids=["image", "weight"])
def test_nan_and_infinity_land_where_they_do_in_eager(cpu, operand):
    compiled = cpu.jit(all_layers)
    for numbers in ([math.inf], [math.nan], [math.inf, -math.inf, math.inf]):
        tensors = draw(whole_numbers)
        for pair, number in itertools.product(tensors, numbers):
            pair[operand].view(-1)[torch.randint(pair[operand].numel(), ())] = number
        assert_equal(compiled(tensors), all_layers(tensors))


def test_any_number_of_threads_gives_the_same_bits(cpu):
    compiled, tensors, before = cpu.jit(all_layers), draw(torch.randn), torch.get_num_threads()
    for x, _ in tensors:
        x.view(-1)[5] = math.inf
    results = []
    try:
        for threads in (1, 2, 5):
            torch.set_num_threads(threads)
            results.append(compiled(tensors))
    finally:
        torch.set_num_threads(before)
    for result in results[1:]:
        assert_equal(result, results[0])


def test_a_write_through_data_reaches_the_next_call(cpu):
    compiled, tensors = cpu.jit(all_layers), draw(whole_numbers)
    compiled(tensors)
    for _, w in tensors:
        w.data.copy_(whole_numbers(w.shape))
    assert_equal(compiled(tensors), all_layers(tensors))


def test_operands_may_lie_in_memory_in_any_way(cpu):
    def fn(x, w):
        turned = w.contiguous(memory_format=torch.channels_last)
        images = x, x[:, 2:10, 1::2, 2:], x.mT, x[:1].expand(3, -1, -1, -1), x.contiguous(), x[0]
        weights = w, turned, w.mT, w.transpose(0, 1), w[:1].expand(5, -1, -1, -1), turned
        return [F.conv2d(a, b[:, : a.shape[-3]], padding=1) for a, b in zip(images, weights)]

    x = torch.randn(2, 16, 12, 19).contiguous(memory_format=torch.channels_last)
    assert left_to_torch(cpu.check(fn, x, torch.randn(16, 16, 3, 3))) == []


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        shapes = (3, 16, 3, 2, 1), (16, 48, 1), (48, 48, 3, 1, 0, 1, 48), (48, 16, 1)
        self.convolutions = nn.ModuleList(nn.Conv2d(*shape) for shape in shapes)
        self.norms = nn.ModuleList(nn.BatchNorm2d(shape[1]) for shape in shapes)
        for norm in self.norms:
            for statistic in (norm.running_mean, norm.running_var, norm.weight.data, norm.bias.data):
                statistic.uniform_(0.5, 1.5)

    def forward(self, x):
        stem, expand, depthwise, project = map(nn.Sequential, self.convolutions, self.norms)
        x = F.relu(stem(x))
        return x + project(F.silu(depthwise(F.pad(F.relu6(expand(x)), (0, 2, 2, 0)))))


def test_norms_activations_pads_and_residuals_fuse_with_their_convolutions(cpu):
    with torch.no_grad():
        compiled = cpu.check(Block().eval(), torch.randn(2, 3, 31, 28))
    families = [op.symbol.name.split("_")[0] for op in tracefuse.last_traces(compiled)[-1].ops if op.outputs]
    assert families == ["pointwise", *["convolution"] * 4, "pointwise"]  # input and output are turned


def test_a_network_is_explained_and_exported(cpu, tmp_path):
    model, x = Block().eval().requires_grad_(False), torch.randn(2, 3, 31, 28)
    compiled = cpu.check(model, x)
    assert str(tracefuse.explain(compiled, profile=True)).count("convolution in register tiles") == 4
    exported = runpy.run_path(str(tracefuse.export(compiled, tmp_path)))["run"]
    assert torch.equal(exported(x), compiled(x))


def test_a_network_follows_changing_sizes(cpu):
    model = Block().eval()
    compiled = cpu.jit(model, dynamic=True)
    with torch.no_grad():
        for shape in ((2, 3, 31, 28), (5, 3, 9, 64), (4, 3, 40, 7)):
            x = torch.randn(shape)
            torch.testing.assert_close(compiled(x), model(x), check_stride=True, rtol=1e-4, atol=1e-4)
    assert left_to_torch(compiled) == [] and tracefuse.cache_misses(compiled) == 1


def test_training_generates_the_forward(cpu):
    def fn(x, w, b, v):
        y = F.batch_norm(F.conv2d(x, w, padding=1), None, None, bias=b, training=True).tanh()
        return F.conv2d(F.max_pool2d(y, 2), v, b, groups=16)

    shapes = (2, 16, 12, 14), (16, 16, 3, 3), (16,), (16, 1, 3, 3)
    compiled = cpu.check(fn, *(torch.randn(shape, requires_grad=True) for shape in shapes), fused=False)
    assert left_to_torch(compiled) == []


def test_torch_keeps_a_light_convolution_that_would_be_turned_on_both_sides(cpu):
    def fn(x, w):
        return F.conv2d(x, w), F.conv2d(F.conv2d(x.relu(), w).relu(), w)

    compiled = cpu.check(fn, torch.randn(2, 16, 64, 64), torch.randn(16, 16, 1, 1))
    assert left_to_torch(compiled) == ["aten.convolution.default"]


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_half_types_round_once(cpu, dtype):
    x, w, b = (torch.randn(shape).to(dtype) for shape in ((2, 9, 7, 8), (11, 9, 3, 3), (11,)))
    compiled = cpu.check(lambda x, w, b: F.conv2d(x, w, b, padding=1).relu(), x, w, b)
    exact = F.conv2d(x.double(), w.double(), b.double(), padding=1).relu()
    torch.testing.assert_close(compiled(x, w, b), exact.to(dtype))


@pytest.mark.parametrize("shapes", [((0, 8, 5, 5), (8, 8, 3, 3)), ((2, 0, 5, 5), (8, 0, 3, 3))])
def test_empty_tensors(cpu, shapes):
    x, w = map(torch.randn, shapes)
    assert_same(cpu.jit(lambda x, w: F.conv2d(x, w).relu())(x, w), F.conv2d(x, w).relu())


@pytest.mark.parametrize(
    "bias, dtype, options",
    [(7, torch.float32, {}), (8, torch.bfloat16, {}), (8, torch.float32, {"padding": -1})],
)
def test_what_eager_refuses_raises_its_error(cpu, bias, dtype, options):
    def fn(x, w, b):
        return F.conv2d(x, w, b, **options).relu()

    args = torch.randn(2, 8, 9, 9), torch.randn(8, 8, 3, 3, dtype=dtype), torch.randn(bias)
    with pytest.raises(RuntimeError) as eagers:
        fn(*args)
    with pytest.raises(RuntimeError) as ours:
        cpu.jit(fn)(*args)
    assert str(eagers.value) in str(ours.value)
