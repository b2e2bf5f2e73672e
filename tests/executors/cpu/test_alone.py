import pytest
import torch
import torch.nn.functional as F

import tracefuse


def image():
    return torch.randn(2, 32, 32, 40).permute(0, 3, 1, 2)


def rows(dtype=torch.float32):
    return torch.rand(300, 512, dtype=dtype) * 3


PROGRAMS = {
    "group norm": (lambda x: F.group_norm(x, 8), lambda: [image()]),
    "float64 power": (lambda x: x**1.7, lambda: [rows(torch.float64)]),
    "long": (lambda x: x.long(), lambda: [rows()]),
    "index_add": (lambda x, i: x.index_add(0, i, x), lambda: [rows(), torch.randint(300, (300,))]),
    "scatter_add": (lambda x, i: x.scatter_add(1, i, x), lambda: [rows(), torch.randint(512, (300, 512))]),
}


@pytest.mark.parametrize("name", PROGRAMS)
def test_an_operator_is_left_to_torch_only_if_it_stands_alone(cpu, name):
    fn, arguments = PROGRAMS[name]
    report = tracefuse.explain(cpu.check(fn, *arguments()))
    assert not report.kernels and "torch's own kernel is faster" in report.fallbacks[0].reason
    for fused in (lambda *args: fn(*args) * 2, lambda x, *rest: fn(x * 2, *rest)):
        report = tracefuse.explain(cpu.check(fused, *arguments()))
        assert report.kernels and not report.fallbacks


def test_a_square_and_a_write_in_place_stay_kernels(cpu):
    assert tracefuse.explain(cpu.check(lambda x: x**2, rows(torch.float64))).kernels
    compiled = cpu.check(lambda x, i, y: x.index_add_(0, i, y), rows(), torch.randint(300, (300,)), rows())
    assert tracefuse.explain(compiled).kernels


def test_a_lone_operator_takes_sizes_that_vary(cpu):
    compiled = cpu.jit(lambda x: F.group_norm(x, 8))
    for height in (32, 40, 48, 3):
        x = torch.randn(2, height, 32, 40).permute(0, 3, 1, 2)
        result, expected = compiled(x), F.group_norm(x, 8)
        torch.testing.assert_close(result, expected, check_stride=True)
