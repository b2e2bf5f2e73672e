"""CuPy's real launch path, against a stub driver."""

import sys
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

from tests.support import stub_driver
from tracefuse.executors.cuda import launch
from tracefuse.tracer.errors import TracefuseError

AFFINE = """
extern "C" __global__ void __launch_bounds__(128)
affine(const f32* __restrict__ x, f64 scale, i64 n, f64* __restrict__ y, i64 shift) {
  __shared__ f64 staged[128];
  i64 i = blockIdx.x * 128 + threadIdx.x;
  staged[127 - threadIdx.x] = scale;
  __syncthreads();
  if (i < n) y[i] = x[i] * staged[threadIdx.x] + shift;
}"""


def launches(driver):
    x, y = torch.arange(300.0), torch.zeros(300, dtype=torch.float64)
    args = (x.data_ptr(), 0.1, 300, y.data_ptr(), -(2**40) - 1)
    assert launch.missing() is None
    (first,), (second,) = (launch.load([("affine", AFFINE)], device) for device in (0, 1))

    first(3, 128, 0, args)
    assert driver.launches == [stub_driver.Launch("affine", "sm_90", 0, (3, 1, 1), (128, 1, 1), 0, 0, args)]
    assert torch.equal(y, x.double() * 0.1 - (2**40 + 1))

    driver.simulate = False
    driver.streams[:] = 0x7F00_0000_1000, 0x7F00_0000_2000
    first(2**31 - 1, 64, 16, args)
    second(1, 128, 0, args)
    with ThreadPoolExecutor(1) as pool:
        pool.submit(second, 1, 128, 162 * 1024, args).result()
    assert [(x.arch, x.device, x.stream, x.grid[0], x.shared_bytes) for x in driver.launches[1:]] == [
        ("sm_90", 0, driver.streams[0], 2**31 - 1, 16),
        ("sm_80", 1, driver.streams[1], 1, 0),
        ("sm_80", 1, driver.streams[1], 1, 162 * 1024),
    ]
    assert driver.current_device == 0

    driver.launches.clear()
    first(0, 128, 0, args)
    for shape in [(2**31, 128, 0), (-1, 128, 0), (1, 1025, 0), (1, 0, 0), (1, 128, 162 * 1024 + 1)]:
        with pytest.raises(TracefuseError, match="past the limits of cuda:1"):
            second(*shape, args)
    assert driver.launches == []

    driver.simulate = True
    with pytest.raises(RuntimeError, match="STUB_ERROR"):
        first(3, 128, 0, (*args[:2], 301, *args[3:]))
    assert "out-of-bounds" in str(driver.error)


@pytest.mark.slow
def test_arguments_stream_device_and_limits_reach_the_driver():
    stub_driver.run(launches)


@pytest.mark.parametrize(("version", "extra"), [("12.8", "cuda12"), ("13.0", "cuda13"), (None, "cuda13")])
def test_missing_names_the_install_command(monkeypatch, version, extra):
    monkeypatch.setitem(sys.modules, "cupy", None)
    monkeypatch.setattr(torch.version, "cuda", version)
    assert f"pip install cupy-{extra}x" in launch.missing()
