"""Fine-tunes pretrained distilgpt2 for ten steps, eagerly and under `tracefuse.jit`, and compares the losses.

    pip install transformers && python examples/finetune_distilgpt2.py

The text is Python's own language reference, as `help()` shows it. The model is downloaded on first use.
"""

import copy
import sys
import time
from pydoc_data.topics import topics

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

import tracefuse

NAME, STEPS, BATCH, LENGTH = "distilbert/distilgpt2", 10, 2, 64


def train(model, batches):
    optimizer = torch.optim.AdamW(model.parameters(), lr=5e-5)
    for tokens in batches:
        start = time.perf_counter()
        loss = model(input_ids=tokens, labels=tokens, use_cache=False).loss
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        yield loss.item(), time.perf_counter() - start


def main():
    device = "cuda" if torch.cuda.is_available() else "cpu"
    text = " ".join(" ".join(topics[name] for name in ("objects", "execmodel", "exceptions")).split())
    tokens = AutoTokenizer.from_pretrained(NAME)(text, return_tensors="pt", verbose=False).input_ids[0]
    batches = tokens[: STEPS * BATCH * LENGTH].view(STEPS, BATCH, LENGTH).to(device)
    # Dropout is off, so that the two models can take turns without setting the seed for each step.
    model = AutoModelForCausalLM.from_pretrained(NAME, attn_pdrop=0.0, embd_pdrop=0.0, resid_pdrop=0.0)
    model = model.to(device).train()
    compiled = tracefuse.jit(copy.deepcopy(model), fullgraph=True, on_error="raise")

    gaps = []
    for step, (eager, fused) in enumerate(zip(train(model, batches), train(compiled, batches))):
        print(f"{step}: eager {eager[0]:.5f} ({eager[1]:.2f} s), jit {fused[0]:.5f} ({fused[1]:.2f} s)")
        gaps.append(abs(eager[0] - fused[0]))
    print(f"largest gap {max(gaps):.1e}, compilations {tracefuse.cache_misses(compiled)}")
    return int(not max(gaps) <= 1e-3)


if __name__ == "__main__":
    sys.exit(main())
