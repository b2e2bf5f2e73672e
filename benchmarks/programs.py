"""Whole programs as users write them, in groups. Each is `build(jit) -> step`; `speed.py` times them."""

import itertools
from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import nn
from workloads import BF16, Workload

Step = Callable[[], Any]
Jit = Callable[[Any], Any]
PROGRAMS: dict[str, tuple[str, Callable[[Jit], Step]]] = {}
TOKENS = 32


def program(group: str) -> Callable[[Any], Any]:
    def register(build: Callable[[Jit], Step]) -> Any:
        PROGRAMS[build.__name__] = group, build
        return build

    return register


def leaf(*shape: int, **options: Any) -> torch.Tensor:
    return torch.randn(*shape, **options).requires_grad_()


def trained(jit: Jit, fn: Any, *args: Any) -> Step:
    return Workload(fn, args, trains=True).stepper(jit(fn))


def called(jit: Jit, fn: Any, *args: Any) -> Step:
    return Workload(fn, args).stepper(jit(fn))


def in_turn(f: Any, batches: list[tuple[Any, ...]]) -> Step:
    """Call `f` on the next batch each time, and start over after the last."""
    upcoming = itertools.cycle(batches)
    return lambda: f(*next(upcoming))


class FirstOutput(nn.Module):
    def __init__(self, model: nn.Module) -> None:
        super().__init__()
        self.model = model

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return self.model(x)[0]


def network(family: str, **config: Any) -> nn.Module:
    import transformers

    config = transformers.AutoConfig.for_model(family, **config)
    return FirstOutput(transformers.AutoModel.from_config(config)).eval()


def served(jit: Jit, model: nn.Module, x: torch.Tensor) -> Step:
    for norm in (m for m in model.modules() if isinstance(m, nn.BatchNorm2d)):
        norm.train().momentum = 1.0  # with random weights and no real statistics, activations fade to nothing
    with torch.no_grad():
        model(x)
    return torch.no_grad()(called(jit, model.eval(), x))


def generating(jit: Any, name: str, dtype: torch.dtype, batch: int = 1, **options: Any) -> Step:
    import transformers

    model = transformers.AutoModelForCausalLM.from_pretrained(name, dtype=dtype).eval()
    if jit is None:  # the limit: each weight is read once for each token
        weights = torch.ones(sum(p.nbytes for p in model.parameters()) // 4)
        return lambda: [weights.sum() for _ in range(TOKENS)]
    prompt = transformers.AutoTokenizer.from_pretrained(name)(
        ["One, two, three,"] * batch, return_tensors="pt"
    )
    model.forward = jit(model.forward)
    options |= {"do_sample": False, "min_new_tokens": TOKENS, "max_new_tokens": TOKENS, "pad_token_id": 0}
    return lambda: model.generate(**prompt, **options)[:, :12]  # later ones may differ by rounding


MINILM = {"hidden_size": 384, "num_hidden_layers": 6, "num_attention_heads": 12, "intermediate_size": 1536}
SMOLLM = "HuggingFaceTB/SmolLM2-135M-Instruct"


@program("inference")
def resnet(jit: Jit) -> Step:
    model = network("resnet", depths=[2, 2, 2, 2], hidden_sizes=[64, 128, 256, 512], layer_type="basic")
    return served(jit, model, torch.randn(4, 3, 224, 224))


@program("inference")
def mobilenet(jit: Jit) -> Step:
    return served(jit, network("mobilenet_v2"), torch.randn(4, 3, 224, 224))


@program("inference")
def bert_query(jit: Jit) -> Step:
    return served(jit, network("bert", **MINILM), torch.randint(999, (1, 16)))


@program("inference")
def bert_batch(jit: Jit) -> Step:
    return served(jit, network("bert", **MINILM), torch.randint(999, (8, 128)))


@program("decode")
def generate_float32(jit: Jit) -> Step:
    return generating(jit, SMOLLM, torch.float32)


@program("decode")
def generate_bfloat16_static(jit: Jit) -> Step:
    return generating(jit, SMOLLM, BF16, cache_implementation="static", disable_compile=True)


@program("attention")
def capped_window(jit: Jit) -> Step:
    def attend(q: Any, k: Any, v: Any) -> Any:
        i = torch.arange(q.shape[2])
        scores = 30 * (q @ k.mT / 8 / 30).tanh()
        seen = (i[:, None] >= i) & (i[:, None] - i < 256)
        return scores.masked_fill(~seen, float("-inf")).softmax(-1) @ v

    return trained(jit, attend, *(leaf(1, 6, 1536, 64) for _ in range(3)))


@program("attention")
def causal_with_slopes(jit: Jit) -> Step:
    def attend(q: Any, k: Any, v: Any, slopes: Any) -> Any:
        i = torch.arange(q.shape[2])
        scores = torch.einsum("bhid,bhjd->bhij", q, k) / 8 + slopes * (i - i[:, None])
        return torch.where(i <= i[:, None], scores, -1e30).softmax(-1) @ v

    return trained(jit, attend, *(leaf(1, 8, 1024, 64) for _ in range(3)), torch.rand(8, 1, 1) / 50)


@program("everyday")
def cache_row_then_attention(jit: Jit) -> Step:
    keys, values = torch.zeros(2, 2, 8, 8192, 64)

    def step(x: Any, position: Any) -> Any:
        keys.index_copy_(2, position, x * 2)
        values[:, :, position] = x * 3
        return F.scaled_dot_product_attention(x, keys, values)

    return in_turn(jit(step), [(torch.randn(2, 8, 1, 64), torch.tensor([i])) for i in range(50)])


@program("everyday")
def slots_of_a_flat_pool(jit: Jit) -> Step:
    def write(pool: Any, slots: Any, x: Any) -> Any:
        pool.view(-1)[slots] = x.tanh() * 2 + 1
        return pool[0, :8] + 1

    return called(jit, write, torch.zeros(2048, 2048), torch.arange(4096) * 1000, torch.randn(4096))


@program("everyday")
def memory_bank(jit: Jit) -> Step:
    bank, rows = torch.zeros(65536, 64), torch.arange(64) * 64

    def step(x: Any, w: Any) -> Any:
        bank[rows] = (y := (x @ w).tanh()).detach()
        return y.square().sum(1)

    return trained(jit, step, torch.randn(64, 512), leaf(512, 64))


@program("everyday")
def long_static_cache(jit: Jit) -> Step:
    import transformers

    sizes = {"hidden_size": 256, "intermediate_size": 512, "num_hidden_layers": 2, "num_attention_heads": 4}
    config = transformers.LlamaConfig(vocab_size=512, **sizes)
    model, cache = transformers.LlamaForCausalLM(config).eval(), transformers.StaticCache(config, 4096)
    f = jit(lambda token: model(input_ids=token, past_key_values=cache).logits)
    return torch.no_grad()(in_turn(f, [(token,) for token in torch.randint(512, (50, 1, 1))]))


@program("everyday")
def newton_until_converged(jit: Jit) -> Step:
    def root(a: Any) -> Any:
        x = a.clone()
        while ((x * x - a).abs() / a).max() > 1e-5:
            x = 0.5 * (x + a / x)
        return x

    return called(jit, root, torch.rand(1024) * 100 + 1)


@program("everyday")
def ode_solver(jit: Jit) -> Step:
    from torchdiffeq import odeint

    field, times = nn.Sequential(nn.Linear(8, 32), nn.Tanh(), nn.Linear(32, 8)), torch.linspace(0, 1, 8)
    return trained(jit, lambda y: odeint(lambda t, y: field(y), y, times, method="rk4"), leaf(64, 8))


@program("everyday")
def new_graph_each_batch(jit: Jit) -> Step:
    from torch_geometric.nn import GCN

    sizes = torch.randint(300, 900, (400,)).tolist()
    graphs = [(torch.randn(n, 32), torch.randint(n, (2, 5 * n + i))) for i, n in enumerate(sizes)]
    return in_turn(jit(GCN(32, 32, 3)), graphs)


@program("everyday")
def loop_over_experts(jit: Jit) -> Step:
    experts = [nn.Sequential(nn.Linear(64, 128), nn.SiLU(), nn.Linear(128, 64)) for _ in range(8)]
    router = nn.Linear(64, 8)

    def mix(x: Any) -> Any:
        weights, chosen = router(x).softmax(-1).topk(2)
        out = torch.zeros_like(x)
        for number, expert in enumerate(experts):
            rows, rank = torch.where(chosen == number)
            out.index_add_(0, rows, expert(x[rows]) * weights[rows, rank, None])
        return out

    return in_turn(jit(mix), [(x,) for x in torch.randn(200, 256, 64)])


@program("everyday")
def adafactor_step(jit: Jit) -> Step:
    weights = [nn.Parameter(torch.randn(shape)) for shape in [(64, 128), (128, 64), (64,)] * 4]
    for weight in weights:
        weight.grad = torch.randn_like(weight)
    step = jit(torch.optim.Adafactor(weights).step)
    return lambda: (step(), weights[0])[1]


@program("everyday")
def gru_on_changing_lengths(jit: Jit) -> Step:
    return in_turn(jit(nn.GRU(32, 64)), [(torch.randn(n, 8, 32),) for n in range(8, 40)])


@program("everyday")
def einops_on_changing_lengths(jit: Jit) -> Step:
    from einops import rearrange

    f = jit(lambda x: F.gelu(rearrange(x, "b n (h d) -> b h n d", h=4) * 2).softmax(-1))
    return in_turn(f, [(torch.randn(4, n, 256),) for n in range(60, 120)])


@program("everyday")
def batches_that_carry_names(jit: Jit) -> Step:
    f, x = jit(lambda batch: F.gelu(batch["x"] * 2 + 1).sum(1)), torch.randn(128, 512)
    return in_turn(f, [({"x": x, "files": [f"{i}.png"]},) for i in range(5000)])


@program("everyday")
def new_closure_each_call(jit: Jit) -> Step:
    f, x = jit(lambda x, weigh: weigh(x.sigmoid()).square().sum(1)), torch.randn(128, 512)
    return lambda: f(x, lambda y: y * 3 + 1)


@program("everyday")
def lone_operators(jit: Jit) -> Step:
    x = torch.randn(512, 1024)
    f = lambda a, b, c, rows: (a.sin(), b * 2, c.tan(), c.gather(1, rows))  # noqa: E731
    return called(jit, f, x.double(), x.half(), x, torch.randint(1024, x.shape))
