"""`flex_attention` is recorded as plain calls, which become one kernel."""

import pytest
import torch
from torch.nn.attention import flex_attention as module
from torch.nn.attention.flex_attention import AuxRequest, create_block_mask, flex_attention

import tracefuse
from tests.support.harness import assert_same
from tracefuse.reproduce.compare import by_dtype

pytestmark = pytest.mark.filterwarnings("ignore:flex_attention called without")


@pytest.fixture(autouse=True)
def _without_dynamo(monkeypatch):
    """Eager then runs the same operator, without the seconds that it takes to trace it."""
    monkeypatch.setattr(module, "_FLEX_ATTENTION_DISABLE_COMPILE_DEBUG", True)


def heads(count, length, **options):
    return torch.randn(2, length, count, 16, **options).transpose(1, 2)


def families(compiled):
    return [k.name.partition("_")[0] for k in tracefuse.explain(compiled).kernels]


def test_captured_tensors_are_read_on_each_call(cpu, monkeypatch):
    documents, table = torch.randint(4, (2, 140)).sort()[0], torch.randn(4, 280, 2)

    def visible(b, h, i, j):
        return (documents[b, i] == documents[b, j]) & (j < i)  # the first of each has no keys

    def attend(q, k, v, mask):
        def score(s, b, h, i, j):
            return 20 * (s / 20).tanh() + table[h, i - j + 140, 1]

        return flex_attention(q, k, v, score, mask, enable_gqa=True)

    compiled = cpu.jit(attend)
    for _ in range(2):
        table.normal_(), documents.copy_(documents.flip(0))
        args = (
            heads(4, 140),
            heads(2, 140),
            heads(2, 140),
            create_block_mask(visible, 2, None, 140, 140, "cpu"),
        )
        with monkeypatch.context() as as_shipped:
            as_shipped.setattr(module, "_FLEX_ATTENTION_DISABLE_COMPILE_DEBUG", False)
            got = compiled(*args)
        assert_same((got, got.stride()), (want := attend(*args), want.stride()))
    assert tracefuse.cache_misses(compiled) == 1
    assert families(compiled) == ["pointwise", "attention"] and not tracefuse.explain(compiled).fallbacks


def test_defaults_autocast_and_the_sums_of_rows(cpu):
    def attend(q, k, v):
        with torch.autocast("cpu"):
            plain = flex_attention(q, k, v, scale=0.1)
        result, extra = flex_attention(q, k, v, lambda s, b, h, i, j: s * h, return_aux=AuxRequest(lse=True))
        return plain, result, extra.lse

    args, compiled = (heads(3, 5), heads(3, 33), heads(3, 33)), cpu.jit(attend)
    assert_same(compiled(*args), attend(*args), by_dtype)
    assert "attention" in families(compiled)


def test_bad_arguments_raise_torchs_errors():
    with pytest.raises(ValueError, match="enable_gqa"):
        tracefuse.jit(flex_attention)(heads(4, 8), heads(2, 8), heads(2, 8))
    with pytest.raises(NotImplementedError, match="backward on CPU"):
        tracefuse.jit(flex_attention)(*[heads(2, 8, requires_grad=True)] * 3)
