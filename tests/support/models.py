"""Tiny random Hugging Face models, trained compiled and eagerly side by side.

`python -m tests.support.models [FAMILY ...]` runs every family; `tests/end_to_end/test_models.py` runs a few.
"""

import argparse
import copy
import re
import time

import torch
import transformers

import tracefuse

VOCABULARY = 96
_TEXT = {
    "vocab_size": VOCABULARY,
    "hidden_size": 32,
    "intermediate_size": 48,
    "num_hidden_layers": 1,
    "num_attention_heads": 4,
    "pad_token_id": 0,
    "bos_token_id": 1,
    "eos_token_id": 2,
}
_LLAMA = _TEXT | {"num_key_value_heads": 2, "head_dim": 8}
_EXPERTS = _LLAMA | {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 16}
_TWO_STACKS = {"vocab_size": VOCABULARY, "d_model": 32, "pad_token_id": 0, "decoder_start_token_id": 1}
_BART = _TWO_STACKS | {
    f"{stack}_{name}": value
    for stack in ("encoder", "decoder")
    for name, value in {"layers": 1, "attention_heads": 4, "ffn_dim": 48}.items()
}
_IMAGE = {"image_size": 16, "patch_size": 4}

# family: (the suffix of its auto class, its configuration)
FAMILIES = {
    "gpt2": ("CausalLM", _TEXT),
    "llama": ("CausalLM", _LLAMA),
    "qwen2": ("CausalLM", _LLAMA),
    "phi3": ("CausalLM", _LLAMA),
    "mistral": ("CausalLM", _LLAMA | {"sliding_window": 128}),
    "bert": ("MaskedLM", _TEXT),
    "t5": ("Seq2SeqLM", _TWO_STACKS | {"d_kv": 8, "d_ff": 48, "num_layers": 1, "num_heads": 4}),
    "vit": ("ImageClassification", _TEXT | _IMAGE),
    "resnet": ("ImageClassification", {"embedding_size": 8, "hidden_sizes": [8, 16], "depths": [1, 1]}),
    "mixtral": ("CausalLM", _LLAMA | {"num_local_experts": 4}),
    "qwen2_moe": ("CausalLM", _EXPERTS | {"shared_expert_intermediate_size": 16}),
    "qwen3_moe": ("CausalLM", _EXPERTS),
    "mamba": ("CausalLM", _TEXT | {"state_size": 4}),
    "mamba2": ("CausalLM", _TEXT | {"num_heads": 4, "head_dim": 16, "n_groups": 1, "chunk_size": 4}),
    "gemma": ("CausalLM", _LLAMA),
    "gemma2": ("CausalLM", _LLAMA),
    "opt": ("CausalLM", _TEXT | {"ffn_dim": 48, "word_embed_proj_dim": 32}),
    "gpt_neox": ("CausalLM", _TEXT),
    "bloom": ("CausalLM", _TEXT),
    "falcon": ("CausalLM", _TEXT),
    "roberta": ("MaskedLM", _TEXT),
    "deberta-v2": ("MaskedLM", _TEXT | {"relative_attention": True, "pos_att_type": ["p2c", "c2p"]}),
    "bart": ("Seq2SeqLM", _BART),
    "whisper": ("SpeechSeq2Seq", _BART | {"num_mel_bins": 8, "max_source_positions": 8}),
    "convnext": ("ImageClassification", {"hidden_sizes": [8, 16], "depths": [1, 1], "num_stages": 2}),
    "swin": (
        "ImageClassification",
        _IMAGE | {"embed_dim": 8, "depths": [2], "num_heads": [2], "window_size": 2},
    ),
}
_NOT_COUNTED = re.compile(
    r"(add|badd)?b?mm|_grouped_mm|convolution\w*|_scaled_dot_product\w*|empty\w*|detach|_unsafe_view|lift_fresh"
)


def build(family):
    """In training mode, but without dropout, so that two runs agree without a seed."""
    task, options = FAMILIES[family]
    config = transformers.AutoConfig.for_model(family, **options)
    for name, value in config.to_dict().items():
        if "drop" in name and isinstance(value, float):
            setattr(config, name, 0.0)
    return getattr(transformers, f"AutoModelFor{task}").from_config(config).train()


def batch(family, length):
    task = FAMILIES[family][0]
    if task == "ImageClassification":
        return {"pixel_values": torch.randn(length, 3, 16, 16), "labels": torch.randint(2, (length,))}
    tokens, mask = torch.randint(3, VOCABULARY, (2, length)), torch.ones(2, length, dtype=torch.long)
    mask[1, -2:] = 0
    labels = tokens.masked_fill(mask == 0, -100)
    if task == "SpeechSeq2Seq":
        return {"input_features": torch.randn(2, 8, 16), "labels": labels}
    return {"input_ids": tokens, "attention_mask": mask, "labels": labels}


def step(model, inputs):
    model.zero_grad()
    loss = model(**inputs).loss
    loss.backward()
    return loss, {name: p.grad for name, p in model.named_parameters()}, dict(model.named_buffers())


def torch_ops(model, inputs):
    """How many computing operators of torch's one training step calls, library calls aside."""

    def count(event):
        name = event.name.removeprefix("aten::")
        if name == event.name or not hasattr(torch.ops.aten, name):
            return sum(map(count, event.cpu_children))
        packet = getattr(torch.ops.aten, name)
        overloads = [getattr(packet, overload) for overload in packet.overloads()]
        if any(op.is_view or op._can_decompose() for op in overloads[:1]):
            return sum(map(count, event.cpu_children))
        return not _NOT_COUNTED.fullmatch(name)

    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
        step(model, inputs)
    return sum(count(event) for event in profile.events() if event.cpu_parent is None)


def train(family, lengths, **options):
    """Check each step against eager's. Returns the compiled model, the eager one and the last batch."""
    torch.manual_seed(0)
    eager = build(family)
    compiled = tracefuse.jit(copy.deepcopy(eager), on_error="raise", **options)
    for length in lengths:
        inputs = batch(family, length)
        torch.testing.assert_close(step(compiled, inputs), step(eager, inputs), rtol=1e-3, atol=1e-4)
    return compiled, eager, inputs


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("families", nargs="*", default=list(FAMILIES))
    parser.add_argument("--executor", default="cpu")
    parser.add_argument("--lengths", type=int, nargs="+", default=[7, 9, 12, 5])
    options = parser.parse_args()
    transformers.logging.set_verbosity_error()
    failures = 0
    for family in options.families:
        start = time.process_time()
        try:
            compiled, eager, inputs = train(family, options.lengths, executors=[options.executor])
            left, before = torch_ops(compiled, inputs), torch_ops(eager, inputs)
        except Exception as error:
            failures += 1
            print(f"{family:12} FAILED {type(error).__name__}: {error}"[:600], flush=True)
            continue
        graphs, misses = tracefuse.explain(compiled).graphs, tracefuse.cache_misses(compiled)
        print(
            f"{family:12} {graphs} graph(s), {misses} compilations, {left} of {before} torch ops left, "
            f"{time.process_time() - start:.0f} s",
            flush=True,
        )
    return failures > 0


if __name__ == "__main__":
    raise SystemExit(main())
