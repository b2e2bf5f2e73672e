"""Attention and its gradients in float32 on the CPU, for the three kernels of `attention.py`."""

import math

import torch


class Attention:
    """One call. Operands are (batch, heads, length, features); keys and values may have fewer heads."""

    def __init__(self, query, key, value, bias, dropout, seed, causal, scale):
        self.group = query.shape[1] // key.shape[1]
        self.query = _on_host(query)
        self.key, self.value = (_on_host(x).repeat_interleave(self.group, 1) for x in (key, value))
        self.scale = query.shape[-1] ** -0.5 if scale is None else scale
        self.scores = self.query @ self.key.mT * self.scale
        if bias is not None:
            self.scores += _on_host(bias)
        if causal:
            self.scores.masked_fill_(torch.ones(self.scores.shape[-2:], dtype=torch.bool).triu(1), -math.inf)
        self.kept = 1.0
        if dropout:
            generator = torch.Generator().manual_seed(int(seed.cpu()))
            self.kept = (torch.rand(self.scores.shape, generator=generator) >= dropout) / (1 - dropout)

    def forward(self):
        """The output, and the logsumexp of each row of scores."""
        logsumexp = self.scores.logsumexp(-1)
        return (self._weights(logsumexp) * self.kept) @ self.value, logsumexp

    def backward(self, grad, out, logsumexp):
        """The gradients of query, key, value and bias. As on a GPU, they rely on what the forward saved."""
        grad, weights = _on_host(grad), self._weights(_on_host(logsumexp))
        row_totals = (grad * _on_host(out)).sum(-1, keepdim=True)
        d_scores = weights * (grad @ self.value.mT * self.kept - row_totals)
        d_key = self._summed_over_group(d_scores.mT @ self.query * self.scale)
        d_value = self._summed_over_group((weights * self.kept).mT @ grad)
        return d_scores @ self.key * self.scale, d_key, d_value, d_scores

    def _weights(self, logsumexp):
        return (self.scores - logsumexp[..., None]).exp().masked_fill(self.scores == -math.inf, 0)

    def _summed_over_group(self, x):
        return x.unflatten(1, (-1, self.group)).sum(2)


def draw_seed(dropout):
    return torch.randint(2**31, ()) if dropout else torch.tensor(0)


def _on_host(x):
    return x.to("cpu", torch.float32)
