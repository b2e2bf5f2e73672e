"""Token generation with a static cache: a Llama decodes one token at a time, at batch size 1."""

from dataclasses import dataclass

import torch
from workloads import Workload, causal_lm, pick


class NextTokenLogits(torch.nn.Module):
    def __init__(self, model):
        super().__init__()
        self.model = model

    def forward(self, token, position, cache):
        outputs = self.model(input_ids=token, position_ids=position, past_key_values=cache, use_cache=True)
        return outputs.logits


@dataclass
class Generation(Workload):
    """A step decodes a given text, so that rounding cannot lead contestants to different tokens."""

    def stepper(self, fn):
        import transformers

        (text,) = self.args
        positions = torch.arange(text.shape[1], device=text.device)[None]
        inputs = [(x.clone(), at.clone()) for x, at in zip(text.split(1, 1), positions.split(1, 1))]
        cache = transformers.StaticCache(config=self.fn.model.config, max_cache_len=4 * len(inputs))
        with torch.no_grad():
            self.fn(*inputs[0], cache)  # allocates the cache, which `generate` too does outside any graph

        @torch.no_grad()
        def step():
            cache.reset()
            # torch.compile's next replay overwrites a result.
            return torch.cat([fn(token, position, cache).clone() for token, position in inputs], 1)

        return step


def generation(device, size):
    model = causal_lm("llama", device, size).eval()
    text = torch.randint(model.config.vocab_size, (1, pick(size, full=128, cpu=32, tiny=4)), device=device)
    return Generation(NextTokenLogits(model), (text,), precision=model.dtype, graphs=True)
