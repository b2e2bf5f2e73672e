"""The stand-in for a GPU: how it starts, and that it punishes what a GPU would."""

import contextlib
import subprocess
import sys
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F
from torch.nn.attention import SDPBackend, sdpa_kernel

from tests.support.harness import assert_same
from tests.support.hostgpu import build

ROOT = Path(__file__).parents[2]
KERNELS = {
    "flash": SDPBackend.FLASH_ATTENTION,
    "efficient": SDPBackend.EFFICIENT_ATTENTION,
    "cudnn": SDPBackend.CUDNN_ATTENTION,
}


@pytest.mark.slow
def test_a_script_gets_its_arguments_and_two_devices_and_so_do_its_children(tmp_path):
    if reason := build.unavailable():
        pytest.skip(reason)
    script = tmp_path / "script.py"
    script.write_text("""
import subprocess, sys, torch
print(sys.argv[1:], torch.ones(1, device="cuda:1").device, flush=True)
subprocess.run([sys.executable, "-c", "import torch; print(torch.cuda.device_count())"])
sys.exit(3)""")
    command = [sys.executable, "-m", "tests.support.hostgpu", script, "-x", "a b"]
    result = subprocess.run(command, cwd=ROOT, capture_output=True, text=True)
    assert (result.returncode, result.stdout) == (3, "['-x', 'a b'] cuda:1\n2\n"), result.stderr


@pytest.mark.skipif(sys.platform != "linux", reason="the stand-in for a GPU needs Linux")
def test_it_refuses_a_cuda_build_of_torch(tmp_path):
    (tmp_path / "torch").mkdir()
    (tmp_path / "torch/__init__.py").touch()
    (tmp_path / "torch/version.py").write_text("__version__, cuda = '2.13.0+cu130', '13.0'")
    command = [sys.executable, "-m", "tests.support.hostgpu", "script.py"]
    result = subprocess.run(
        command, cwd=ROOT, env={"PYTHONPATH": str(tmp_path)}, capture_output=True, text=True
    )
    assert (
        result.returncode == 1 and "needs the CPU build of torch, and this is 2.13.0+cu130" in result.stderr
    )


@pytest.mark.parametrize("kernel", KERNELS)
def test_each_attention_kernel_computes_what_the_math_kernel_does(probes, kernel):
    def run(backend):
        with sdpa_kernel(backend):
            out = F.scaled_dot_product_attention(*operands, is_causal=True, scale=0.3)
        return out, torch.autograd.grad(out, operands, cotangent)

    *operands, cotangent = (torch.randn(2, 3, 7, 8, device="cuda").half().requires_grad_() for _ in range(4))
    with probes.library_calls() as calls:
        got = run(KERNELS[kernel])
    assert [kernel in call.name for call in calls] == [True, True]
    assert_same(got, run(SDPBackend.MATH))


def test_cudnns_backward_keeps_the_first_cotangents_strides(probes):
    x = torch.randn(1, 4, 4, 8, device="cuda").bfloat16().requires_grad_()
    out, cotangent = F.scaled_dot_product_attention(x, x, x), torch.randn_like(x)
    turned = cotangent.transpose(1, 2).contiguous().transpose(1, 2)
    first, second = (torch.autograd.grad(out, x, g, retain_graph=True)[0] for g in (cotangent, turned))
    probes.forget_plans()
    assert not torch.allclose(first, second, atol=0.1)


@pytest.mark.parametrize(("device", "error"), [("cuda", "segmentation fault"), ("cpu", "illegal address")])
def test_efficient_attention_must_find_its_seed_in_the_right_memory(probes, device, error):
    aten, x = torch.ops.aten, torch.randn(1, 1, 4, 8, device="cuda")
    out, logsumexp, *seeds = aten._scaled_dot_product_efficient_attention(x, x, x, None, True, 0.5)
    arguments = x, x, x, x, None, out, logsumexp, *(seed.to(device) for seed in seeds), 0.5, [True] * 4
    capture = probes.capturing() if device == "cpu" else contextlib.nullcontext()
    with pytest.raises(RuntimeError, match=error), capture:
        aten._scaled_dot_product_efficient_attention_backward(*arguments)


def test_tensors_of_two_devices_do_not_mix(probes):
    x = torch.ones(2, device="cuda:0")
    for other in (torch.ones(2), torch.ones(2, device="cuda:1")):
        with pytest.raises(RuntimeError, match="same device"):
            x + other
    assert (x + torch.tensor(1.0)).device == x.device


def test_tf32_costs_a_product_its_last_bits(probes):
    x = torch.full((1, 1), 1 + 2**-12, device="cuda")
    torch.backends.cuda.matmul.allow_tf32 = True
    try:
        assert (x @ x).item() == 1
    finally:
        torch.backends.cuda.matmul.allow_tf32 = False
    assert (x @ x).item() > 1
