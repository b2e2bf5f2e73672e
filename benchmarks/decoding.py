"""What a call costs the host: one token of a Llama so narrow that its arithmetic takes next to no time.

python benchmarks/decoding.py [--layers N] [--need SHARE]
"""

import argparse
import statistics
import sys
import time

import torch
import transformers
from generation import NextTokenLogits

import tracefuse

TOKENS, ROUNDS = 32, 9


def decoder(step, config):
    """A function that decodes `TOKENS` tokens, and gives their logits and the median time of one."""
    cache = transformers.StaticCache(config=config, max_cache_len=512)
    inputs = [(torch.tensor([[7 * at]]), torch.tensor([[at]])) for at in range(TOKENS)]

    @torch.no_grad()
    def decode():
        cache.reset()
        logits, times = [], []
        for token, position in inputs:
            start = time.perf_counter()
            logits.append(step(token, position, cache))
            times.append(time.perf_counter() - start)
        return torch.cat(logits), statistics.median(times)

    return decode


def contestants(layers):
    """The decoders of tracefuse and of eager, warmed up and compared."""
    sizes = {"hidden_size": 32, "intermediate_size": 64, "num_attention_heads": 4, "num_key_value_heads": 2}
    config = transformers.LlamaConfig(vocab_size=512, num_hidden_layers=layers, **sizes)
    model = NextTokenLogits(transformers.LlamaForCausalLM(config).eval())
    ours, eager = decoder(tracefuse.jit(model), config), decoder(model, config)
    torch.testing.assert_close(ours()[0], eager()[0])
    return ours, eager


def seconds(decoders):
    rounds = [[decode()[1] for decode in decoders] for _ in range(ROUNDS)]
    return [statistics.median(times) for times in zip(*rounds)]


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--layers", type=int, default=16)
    parser.add_argument("--need", type=float, default=1, help="fail if a token takes more of eager's time")
    options = parser.parse_args()
    ours, eager = seconds(contestants(options.layers))
    print(f"a token takes {ours * 1e3:.2f} ms, {ours / eager:.1%} of eager's {eager * 1e3:.2f} ms")
    return ours / eager > options.need


if __name__ == "__main__":
    sys.exit(main())
