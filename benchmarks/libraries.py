"""Programs of other libraries, as their users would put `jit` on them. Each is `build(jit) -> step`."""

import itertools
from typing import Any

import torch
from programs import Jit, Step, program

SMALL = {
    "vocab_size": 512,
    "hidden_size": 128,
    "intermediate_size": 256,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
}


def generating(jit: Jit, model: Any, prompt: torch.Tensor, tokens: int = 16) -> Step:
    generate = jit(model.eval().generate)
    options = {"do_sample": False, "min_new_tokens": tokens, "max_new_tokens": tokens, "pad_token_id": 0}
    return lambda: generate(input_ids=prompt, attention_mask=torch.ones_like(prompt), **options)


def generating_from(jit: Jit, name: str) -> Step:
    import transformers

    model = transformers.AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
    prompt = transformers.AutoTokenizer.from_pretrained(name)("One, two, three,", return_tensors="pt")
    return generating(jit, model, prompt.input_ids)


@program("libraries")
def generate_smollm2(jit: Jit) -> Step:
    return generating_from(jit, "HuggingFaceTB/SmolLM2-135M-Instruct")


@program("libraries")
def generate_distilgpt2(jit: Jit) -> Step:
    return generating_from(jit, "distilbert/distilgpt2")


@program("libraries")
def generate_tiny_llama(jit: Jit) -> Step:
    import transformers

    model = transformers.LlamaForCausalLM(transformers.LlamaConfig(**SMALL))
    return generating(jit, model, torch.randint(3, 512, (1, 6)))


@program("libraries")
def mixtral_expert_loop(jit: Jit) -> Step:
    import transformers

    config = transformers.MixtralConfig(**SMALL, num_key_value_heads=2, experts_implementation="eager")
    model = jit(transformers.MixtralForCausalLM(config).eval())
    batches = itertools.cycle(torch.randint(512, (100, 4, 32)))
    return torch.no_grad()(lambda: model(next(batches), use_cache=False).logits)


@program("libraries")
def x_transformers_decoder(jit: Jit) -> Step:
    from x_transformers import Decoder, TransformerWrapper

    layers = Decoder(dim=128, depth=2, heads=4, rotary_pos_emb=True)
    model = jit(TransformerWrapper(num_tokens=512, max_seq_len=128, attn_layers=layers).eval())
    batches = itertools.cycle([torch.randint(512, (4, length)) for length in range(48, 80)])
    return torch.no_grad()(lambda: model(next(batches)))


@program("libraries")
def sentence_transformer(jit: Jit) -> Step:
    from sentence_transformers import SentenceTransformer

    encode = jit(SentenceTransformer("sentence-transformers/all-MiniLM-L6-v2", device="cpu").encode)
    words = "the quick brown fox jumps over a lazy dog while seven birds sing in an old tree".split()
    batches = itertools.cycle([[" ".join(words[i : i + n]) for i in range(8)] for n in range(4, 12)])
    return lambda: torch.from_numpy(encode(next(batches)))


@program("libraries")
def unet_with_scheduler(jit: Jit) -> Step:
    import diffusers

    unet = diffusers.UNet2DModel(
        sample_size=16,
        block_out_channels=(32, 64),
        layers_per_block=1,
        down_block_types=("DownBlock2D", "AttnDownBlock2D"),
        up_block_types=("AttnUpBlock2D", "UpBlock2D"),
    ).eval()
    scheduler = diffusers.DDIMScheduler()
    scheduler.set_timesteps(50)
    denoise = jit(lambda x, t: scheduler.step(unet(x, t).sample, t, x).prev_sample)
    x, times = torch.randn(2, 3, 16, 16), itertools.cycle(scheduler.timesteps)
    return torch.no_grad()(lambda: denoise(x, next(times)))
