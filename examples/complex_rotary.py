"""Llama's complex rotary embedding, and its result quantised to float8, each in one kernel."""

import torch
from torch import Tensor

import tracefuse


def rotary(x: Tensor, freqs_cis: Tensor) -> Tensor:
    pairs = torch.view_as_complex(x.float().reshape(*x.shape[:-1], -1, 2))
    return torch.view_as_real(pairs * freqs_cis[:, None]).flatten(3).type_as(x)


def quantize(keys: Tensor) -> tuple[Tensor, Tensor]:
    scale = keys.abs().amax(-1, keepdim=True).float().clamp(min=1e-12) / 448
    return (keys / scale).clamp(-448, 448).to(torch.float8_e4m3fn), scale


torch.manual_seed(0)
angles = torch.outer(torch.arange(256.0), 10000 ** -torch.arange(0, 1, 1 / 32))
freqs_cis = torch.polar(torch.ones_like(angles), angles)
x = torch.randn(2, 256, 8, 64, dtype=torch.bfloat16, requires_grad=True)
cotangent = torch.randn_like(x)

fast_rotary = tracefuse.jit(rotary, fullgraph=True)
keys, expected = fast_rotary(x, freqs_cis), rotary(x, freqs_cis)
torch.testing.assert_close(keys, expected)
torch.testing.assert_close(
    torch.autograd.grad(keys, x, cotangent), torch.autograd.grad(expected, x, cotangent)
)
print(tracefuse.explain(fast_rotary))  # one kernel forward, and one backward

fast_quantize = tracefuse.jit(quantize, fullgraph=True)
torch.testing.assert_close(fast_quantize(keys.detach()), quantize(keys.detach()), rtol=0, atol=0)
print(tracefuse.explain(fast_quantize))
