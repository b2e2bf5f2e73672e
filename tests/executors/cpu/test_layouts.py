import pytest
import torch
import torch.nn.functional as F

import tracefuse

# A program of an image and a weight, the weight's shape, and whether forward and backward turn an image.
PROGRAMS = {
    "max pool": (lambda x, w: F.max_pool2d(x * w, 3, 2, 1, return_indices=True), (1,), True, False),
    "thin groups": (lambda x, w: F.conv2d(x.relu(), w, w[:, 0, 0, 0], groups=8), (32, 4, 3, 3), True, True),
    "wide depthwise": (lambda x, w: F.conv2d(x, w, None, 2, 2, groups=32).tanh(), (32, 1, 5, 5), False, True),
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
    assert not turns(tracefuse.last_traces(cpu.check(lambda x: F.max_pool2d(x.relu(), 2), x)))


def test_a_turned_pool_follows_changing_sizes(cpu):
    fn = lambda x: F.max_pool2d(x.relu(), 2)  # noqa: E731
    compiled = cpu.jit(fn, dynamic=True)
    for shape in ((5, 32, 27, 26), (4, 19, 41, 36)):
        x = torch.randn(shape)
        torch.testing.assert_close(compiled(x), fn(x), check_stride=True)
    assert turns(tracefuse.last_traces(compiled))
