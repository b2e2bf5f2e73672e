"""Decode with a static cache. One native call launches a token's kernels, which write the cache in place.

python examples/static_cache.py
"""

import torch
import transformers

import tracefuse

sizes = {"hidden_size": 32, "intermediate_size": 64, "num_hidden_layers": 2, "num_attention_heads": 4}
config = transformers.LlamaConfig(vocab_size=64, **sizes)
model = transformers.LlamaForCausalLM(config).eval()


def step(tokens, cache):
    return model(input_ids=tokens, past_key_values=cache, use_cache=True).logits[:, -1]


fast = tracefuse.jit(step)
ours, eagers = (transformers.StaticCache(config=config, max_cache_len=256) for _ in range(2))
with torch.no_grad():
    prompt = torch.tensor([[3, 1, 4]])
    step(prompt, eagers)
    logits = step(prompt, ours)  # the prompt runs once, so it is not worth compiling
    for _ in range(8):
        token = logits.argmax(-1, keepdim=True)
        logits = fast(token, ours)
        torch.testing.assert_close(logits, step(token, eagers))

launches = [op.symbol for op in tracefuse.last_traces(fast)[-1].ops if hasattr(op.symbol, "kernels")]
print(f"{sum(len(launch.kernels) for launch in launches)} kernels in {len(launches)} native call(s) a token")
