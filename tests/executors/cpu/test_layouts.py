import pytest
import torch
import torch.nn.functional as F

import tracefuse

# A program of an image and a weight, the weight's shape, and whether forward and backward turn an image.
PROGRAMS = {
    "max pool": (lambda x, w: F.max_pool2d(x * w, 3, 2, 1, return_indices=True), (1,), True, False),
    "thin groups": (lambda x, w: F.conv2d(x.relu(), w, w[:, 0, 0, 0], groups=8), (32, 4, 3, 3), True, True),
    "wide depthwise": (lambda x, w: F.conv2d(x, w, None, 2, 2, groups=32).tanh(), (32, 1, 5, 5), True, True),
    "small depthwise": (lambda x, w: F.conv2d(x, w, groups=32).tanh(), (32, 1, 3, 3), False, False),
    "dense": (lambda x, w: F.conv2d(x, w).tanh(), (8, 32, 1, 1), False, False),
}


def turns(stages):
    return any(trace.stage == "channels last" for trace in stages)


@pytest.mark.parametrize("name", PROGRAMS)
def test_images_are_turned_where_torch_is_faster_so(cpu, name):
    fn, weight, forward, backward = PROGRAMS[name]
    x = torch.randn(3, 32, 27, 26).round()  # with ties for the pool
    compiled = cpu.check(fn, x.requires_grad_(), torch.randn(weight, requires_grad=True))
    assert turns(tracefuse.last_traces(compiled)) == forward
    assert turns(tracefuse.last_backward_traces(compiled)) == backward


def test_an_image_that_is_channels_last_stays_so(cpu):
    x = torch.randn(3, 32, 27, 26).contiguous(memory_format=torch.channels_last)
    assert not turns(tracefuse.last_traces(cpu.check(lambda x: F.max_pool2d_with_indices(x.relu(), 2), x)))


def test_a_turned_pool_follows_changing_sizes(cpu):
    fn = lambda x: F.max_pool2d(x.relu(), 2)  # noqa: E731
    compiled = cpu.jit(fn, dynamic=True)
    for shape in ((5, 32, 27, 26), (4, 19, 41, 36)):
        x = torch.randn(shape)
        torch.testing.assert_close(compiled(x), fn(x), check_stride=True)
    assert turns(tracefuse.last_traces(compiled))


# What may lie between two convolutions without a change of layout.
BETWEEN = {
    "max pool": lambda x: F.max_pool2d(x, 3, 2, 1, ceil_mode=True),
    "average pool": lambda x: F.avg_pool2d(x, 3, 2, 1),
    "nearest": lambda x: F.interpolate(x, scale_factor=2),
    "bilinear": lambda x: F.interpolate(x, (13, 17), mode="bilinear"),
    "reflection": lambda x: F.pad(x, (1, 2, 0, 1), "reflect"),
    "padding with ones": lambda x: F.pad(x, (1, 2, -1, 1), value=1),
    "cat": lambda x: torch.cat([x[:, :5].relu(), x[:, 5:].flip(2)], 1),
    "squeeze and excitation": lambda x: x * x.mean((2, 3), True).sigmoid(),
    "layer norm": lambda x: F.layer_norm(x.permute(0, 2, 3, 1), (16,)).permute(0, 3, 1, 2),
    "instance norm": lambda x: (x - x.mean((2, 3), True)) * x.var((2, 3), keepdim=True).rsqrt(),
}


def test_images_stay_channels_last_between_convolutions(cpu):
    def fn(x, w):
        y = F.conv2d(x, w)
        return [F.conv2d(between(y), w).sum((2, 3)) for between in BETWEEN.values()]

    compiled = cpu.check(fn, torch.randn(2, 16, 11, 12), torch.randn(16, 16, 3, 3) / 12)
    kernels = [
        k.kernel for op in tracefuse.last_traces(compiled)[-1].ops for k in getattr(op.symbol, "kernels", ())
    ]
    stored = [y for kernel in kernels for y in kernel.writes]
    images = [y for y in stored if y.rank == 4 and y.shape[1] == 16 != y.shape[3]]
    assert len(images) >= len(BETWEEN) and [y.type for y in images if y.type.strides[1] != 1] == []


def test_outputs_keep_the_strides_and_the_aliases_of_eager(cpu):
    def fn(x, w):
        y = F.conv2d(x, w)
        shuffled = y.view(2, 4, 4, 9, 10).transpose(1, 2).reshape(y.shape)
        others = F.group_norm(y, 4), y.cumsum(3), F.conv_transpose2d(y, w, stride=2), F.conv2d(shuffled, w)
        return y, y[:, 1:3], y.flatten(2).mT, y.clone(), y.permute(0, 2, 3, 1).contiguous(), *others

    x, w = torch.randn(2, 16, 11, 12), torch.randn(16, 16, 3, 3) / 12
    results = cpu.check(fn, x, w)(x, w)
    storages = [y.untyped_storage().data_ptr() for y in results]
    assert len(set(storages[:3])) == 1 and len(set(storages)) == len(results) - 2


def test_a_max_pool_without_indices_is_a_kernel_that_passes_nan_on(cpu):
    x = torch.randn(3, 32, 27, 26)
    x[x > 2], x[x < -0.3] = torch.nan, -torch.inf
    cpu.check(lambda x: F.max_pool2d(x, 3, 2, 1), x)


def test_the_scale_of_a_norm_over_the_fastest_dim_is_computed_once(cpu):
    def fn(x, mean, variance):
        return F.batch_norm(x, mean, variance, mean, variance).clamp(0, 2)

    x = torch.randn(3, 21, 5, 6).contiguous(memory_format=torch.channels_last)
    x[x > 2] = torch.nan
    compiled = cpu.check(fn, x, torch.randn(21), torch.rand(21) + 0.1)
    (kernel,) = tracefuse.last_traces(compiled)[-1].ops[0].symbol.kernels
    assert kernel.body.rindex("rsqrt(") < kernel.body.index(" < 90;")  # before the loop over the pixels
