"""Fine-tunes pretrained SmolLM2-135M-Instruct on a GPU and has it answer, eagerly and under `tracefuse.jit`.

    pip install transformers && python examples/smollm2_on_cuda.py

It exits with 0 if the losses agree within 1e-3 and both give the same tokens. The text is Python's own
language reference, as `help()` shows it. The model is downloaded on first use. Without a GPU:

    python -m tests.support.hostgpu examples/smollm2_on_cuda.py --layers 2 --steps 3 --length 16
"""

import argparse
import copy
import sys
from pydoc_data.topics import topics

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

import tracefuse

NAME, BATCH, QUESTION = "HuggingFaceTB/SmolLM2-135M-Instruct", 2, "What is an object in Python?"


def parse_options():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--layers", type=int, help="keep only the first LAYERS of the model's 30")
    parser.add_argument("--steps", type=int, default=10, help="of fine-tuning")
    parser.add_argument("--length", type=int, default=64, help="tokens in each training sequence")
    parser.add_argument("--new-tokens", type=int, default=24, help="in the answer")
    options = parser.parse_args()
    for name in ("layers", "steps", "length", "new_tokens"):
        least = 2 if name == "length" else 1
        if getattr(options, name) is not None and getattr(options, name) < least:
            parser.error(f"--{name.replace('_', '-')} must be at least {least}")
    if not torch.cuda.is_available():
        parser.error("no GPU is present; --help shows how to run on the stand-in for one")
    return options


def load_model(options):
    # Otherwise transformers may download kernels of its own in place of the model's torch code.
    model = AutoModelForCausalLM.from_pretrained(NAME, dtype=torch.float32, use_kernels=False)
    model.model.layers = model.model.layers[: options.layers]
    model.config.num_hidden_layers = len(model.model.layers)
    return model.cuda()


def make_batches(tokenizer, options):
    text = " ".join(" ".join(topics[name] for name in ("objects", "execmodel", "exceptions")).split())
    tokens = tokenizer(text, return_tensors="pt", verbose=False).input_ids[0]
    positions = torch.arange(options.steps * BATCH * options.length) % len(tokens)
    return tokens[positions].view(options.steps, BATCH, options.length).cuda()


def fine_tune(model, batches):
    optimizer = torch.optim.AdamW(model.train().parameters(), lr=5e-5)
    for tokens in batches:
        loss = model(input_ids=tokens, labels=tokens, use_cache=False).loss
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        yield loss.item()


def answer(model, tokenizer, count):
    chat = [{"role": "user", "content": QUESTION}]
    prompt = tokenizer.apply_chat_template(
        chat, add_generation_prompt=True, return_tensors="pt", return_dict=True
    )
    tokens = model.eval().generate(**prompt.to("cuda"), do_sample=False, max_new_tokens=count)
    return tokens[0, prompt.input_ids.shape[1] :].tolist()


def describe(compiled):
    """Also makes sure that the last call ran generated CUDA kernels."""
    kernels = [kernel for kernel in tracefuse.explain(compiled).kernels if kernel.executor == "cuda"]
    if not kernels:
        sys.exit("the cuda executor ran nothing")
    return f"{len(kernels)} CUDA kernels, {tracefuse.cache_misses(compiled)} compilations so far"


def main():
    options = parse_options()
    tokenizer, eager = AutoTokenizer.from_pretrained(NAME), load_model(options)
    compiled = copy.deepcopy(eager)
    # `generate` calls `forward`, so that is what is compiled.
    compiled.forward = tracefuse.jit(compiled.forward, executors=["cuda"], fullgraph=True, on_error="raise")

    batches, gaps = make_batches(tokenizer, options), []
    for step, (want, got) in enumerate(zip(fine_tune(eager, batches), fine_tune(compiled, batches))):
        print(f"step {step}: eager {want:.6f}, jit {got:.6f}")
        gaps.append(abs(want - got))
    print(f"largest gap {max(gaps):.1e}; {describe(compiled.forward)}")

    want, got = (answer(model, tokenizer, options.new_tokens) for model in (eager, compiled))
    print(f"eager: {tokenizer.decode(want)!r}\njit:   {tokenizer.decode(got)!r}")
    print(f"{'the same' if got == want else 'other'} {len(got)} tokens; {describe(compiled.forward)}")
    return int(got != want or not all(gap <= 1e-3 for gap in gaps))


if __name__ == "__main__":
    sys.exit(main())
