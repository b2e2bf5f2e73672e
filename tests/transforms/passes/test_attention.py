import pytest
import torch
import torch.nn.functional as F

import tracefuse
from tracefuse.tracer.traits import is_fused_attention


def attention_call(compiled):
    claimed = next(trace for trace in tracefuse.last_traces(compiled) if trace.stage == "claim")
    (call,) = filter(is_fused_attention, claimed.ops)
    names = (argument.name for argument in call.symbol.run._schema.arguments)
    return dict(zip(names, call.args)) | call.kwargs


def mask_of(call):
    return call.get("attn_mask") or call.get("attn_bias")


def heads(count=4):
    return torch.randn(2, count, 16, 8, requires_grad=True)


def repeat(x, times):
    batch, count, length, width = x.shape
    return x[:, :, None].expand(batch, count, times, length, width).reshape(batch, -1, length, width)


def positions(q):
    steps = torch.arange(q.shape[2], device=q.device)
    return steps[:, None], steps[None, :]


def test_constant_causal_mask_becomes_a_flag(fusing):
    def attend(q, k, v):
        row, column = positions(q)
        return F.scaled_dot_product_attention(q, k, v, attn_mask=(column <= row).expand(2, 1, -1, -1))

    call = attention_call(fusing.check(attend, heads(), heads(), heads()))
    assert call["is_causal"] and mask_of(call) is None


@pytest.mark.parametrize(
    "visible",
    [
        lambda row, column: column <= row + 1,
        lambda row, column: (column <= row) & (column > row - 4),
        lambda row, column: torch.where(column <= row, 0.0, -5.0),
        lambda row, column: torch.where(column <= row, column * 0.1, -torch.inf),
    ],
    ids=["shifted", "window", "soft", "biased"],
)
def test_other_constant_masks_stay(cpu, visible):
    def attend(q, k, v):
        return F.scaled_dot_product_attention(q, k, v, attn_mask=visible(*positions(q)))

    assert mask_of(attention_call(cpu.check(attend, heads(), heads(), heads()))) is not None


def test_a_mask_that_is_an_input_stays_although_it_is_causal_now(cpu):
    mask = torch.ones(16, 16, dtype=torch.bool).tril()
    compiled = cpu.check(F.scaled_dot_product_attention, heads(), heads(), heads(), mask)
    assert mask_of(attention_call(compiled)) is not None


@pytest.mark.parametrize("count", [1, 2])
def test_repeated_heads_are_passed_once(cpu, count):
    def attend(q, k, v):
        return F.scaled_dot_product_attention(q, repeat(k, 4 // count), repeat(v, 4 // count), is_causal=True)

    assert attention_call(cpu.check(attend, heads(), heads(count), heads(count)))["key"].shape[1] == count


def test_tiled_heads_are_not_taken_for_repeated_ones(cpu):
    def attend(q, k, v):
        return F.scaled_dot_product_attention(q, k.repeat(1, 2, 1, 1), v.repeat(1, 2, 1, 1))

    assert attention_call(cpu.check(attend, heads(), heads(2), heads(2)))["key"].shape[1] == 4


def test_hugging_face_attention_keeps_both_fast_paths(cpu):
    transformers = pytest.importorskip("transformers")
    config = transformers.LlamaConfig(
        vocab_size=50, hidden_size=32, intermediate_size=48, num_hidden_layers=1,
        num_attention_heads=4, num_key_value_heads=2,
    )  # fmt: skip
    model = transformers.LlamaForCausalLM(config)
    compiled = cpu.check(lambda ids: model(ids, use_cache=False).logits.detach(), torch.randint(50, (2, 9)))
    call = attention_call(compiled)
    assert call["is_causal"] and mask_of(call) is None and call["key"].shape[1] == 2


def test_a_slice_of_a_fused_projection_does_not_keep_the_rest_alive(fusing):
    def attend(x, weight):
        q, k, v = (x @ weight).view(2, 16, 3, 4, 8).permute(2, 0, 3, 1, 4)
        return F.scaled_dot_product_attention(q * 2, k * 3, v)

    x, weight = (torch.randn(shape, requires_grad=True) for shape in ((2, 16, 5), (5, 96)))
    forward = tracefuse.last_traces(fusing.check(attend, x * 0.1, weight))[-1]
    kept = 96 if fusing.device == "cuda" else 32  # on a GPU, attention gets eager's layouts
    assert max(value.numel for value in forward.outputs) == 2 * 16 * kept
