"""Library calls on CUDA get what they get in eager: the same layouts, and seeds where they were left."""

import copy

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils.checkpoint import checkpoint

import tracefuse
from tests.support.harness import Executor, assert_same
from tracefuse.reproduce.compare import by_dtype
from tracefuse.tracer.traits import is_fused_attention

BATCH, LENGTH, HEADS, WIDTH = 2, 6, 3, 8


@pytest.fixture
def jit(cuda):
    """Eager has eager's layouts too, so each function must turn out to have run compiled."""
    made = []
    yield lambda fn, **options: made.append(cuda.jit(fn, **options)) or made[-1]
    assert made and all(tracefuse.last_traces(compiled) for compiled in made)


def operand(length=LENGTH, dtype=torch.bfloat16):
    return torch.randn(BATCH, length, HEADS, WIDTH, device="cuda", dtype=dtype, requires_grad=True)


def attend(x, **options):
    x = x.transpose(1, 2)
    return F.scaled_dot_product_attention(x, x, x, **options)


def laid_out(y, order):
    """Values for a cotangent of `y`, with its dims in this order in memory."""
    values = torch.linspace(-1, 1, y.numel()).view(y.shape)
    order = order if y.ndim == len(order) else range(y.ndim)
    return torch.empty_permuted(y.shape, tuple(order), dtype=y.dtype, device=y.device).copy_(values)


def layouts(probes, step, fn, word="attention"):
    with probes.library_calls() as calls:
        step(fn)
    found = [(call.name, call.strides) for call in calls if word in call.name]
    assert found
    return found


def projected(y):
    return y.transpose(1, 2).flatten(2) @ y.new_ones(HEADS * WIDTH, 4)


def assigned(y, index):
    y = y.clone()
    y[:, index] = 0
    return y.mul_(2)


class Dense(torch.autograd.Function):
    @staticmethod
    def forward(ctx, y):
        return y * 2

    @staticmethod
    def backward(ctx, g):
        return g.contiguous() * 2


TAILS = {
    "assigned to": lambda y: assigned(y, 0),
    "assigned by a tensor": lambda y: assigned(y, torch.arange(2, device="cuda")),
    "custom function": Dense.apply,
    "nothing": lambda y: y,
    "scaled": lambda y: y * 2,
    "heads merged": lambda y: y.transpose(1, 2).flatten(2),
    "made contiguous": lambda y: y.contiguous().sin(),
    "projected": projected,
    "each head projected": lambda y: y @ y.new_ones(WIDTH, 4),
    "summed": lambda y: y.sum(),
    "mean of heads": lambda y: y.mean(1),
    "concatenated": lambda y: torch.cat([y, y.new_ones(y.shape)], 2),
    "sliced": lambda y: y[:, :, 1:].float(),
    "normalized": lambda y: F.layer_norm(y, (WIDTH,)),
    "used twice": lambda y: projected(y).sum() + y.square().sum(),
    "attended again": lambda y: F.scaled_dot_product_attention(y, y, y),
}


@pytest.mark.parametrize("tail", TAILS)
def test_attention_gets_eagers_cotangent_layout(jit, probes, tail):
    def fn(x):
        return TAILS[tail](attend(x))

    def step(fn):
        for order in ((0, 1, 2, 3), (0, 2, 1, 3)):
            probes.forget_plans()
            y = fn(x)
            torch.autograd.grad(y, x, laid_out(y, order))

    x = operand()
    assert layouts(probes, step, jit(fn)) == layouts(probes, step, fn)


def backward_with(fn, x, **options):
    y = fn(x)
    return torch.autograd.grad(y, x, laid_out(y, (0, 1, 2, 3)), **options)


def retaining(fn, x):
    def both(x):
        return (hidden := x * 2), attend(hidden)

    hidden, y = fn(both)(x)
    hidden.retain_grad()
    y.backward(laid_out(y, (0, 1, 2, 3)))


def whole_step(x):
    y = attend(x)
    return torch.autograd.grad((y.new_ones(y.shape) * y).square().sum(), x)


def broken(x):
    y = attend(x * 2)
    torch.cuda.synchronize()
    return y * 3


ROUTES = {
    "graph break": lambda jit, x: backward_with(jit(broken, fullgraph=False), x),
    "eager attention": lambda jit, x: backward_with(lambda x: jit(torch.sin)(attend(x)), x),
    "create_graph": lambda jit, x: backward_with(jit(attend), x, create_graph=True),
    "retain_grad": retaining,
    "checkpoint": lambda jit, x: backward_with(jit(lambda x: checkpoint(attend, x, use_reentrant=False)), x),
    "backward in the function": lambda jit, x: jit(whole_step)(x),
    "sizes that vary": lambda jit, x: backward_with(jit(attend, dynamic=True), x),
}


@pytest.mark.parametrize("route", ROUTES)
def test_every_route_to_a_gradient_keeps_the_layout(jit, probes, route):
    def step(jit):
        probes.forget_plans()
        ROUTES[route](jit, operand())

    got, want = (layouts(probes, step, how, "attention_backward") for how in (jit, lambda fn, **_: fn))
    assert got and all(call == want[0] for call in got)


def test_attention_gradients_are_right_after_eager_has_made_the_plan(jit):
    x = operand(length=10)
    want = backward_with(attend, x)
    assert_same(backward_with(jit(attend), x), want)


def test_products_convolutions_and_slices_of_one_projection_get_eagers_operands(jit, probes):
    def fn(image, kernel, weight):
        tokens = F.conv2d(image.relu(), kernel).flatten(2).mT
        query, key, value = (tokens.sin() @ weight.T).unflatten(2, (3, 2, 8)).permute(2, 0, 3, 1, 4)
        return F.scaled_dot_product_attention(query.cos(), key.cos(), value)

    image = torch.randn(2, 4, 3, 3, device="cuda").contiguous(memory_format=torch.channels_last)
    args = image, *(torch.randn(s, device="cuda", requires_grad=True) for s in ((5, 4, 1, 1), (48, 5)))
    got, want = (layouts(probes, lambda fn: fn(*args), f, "") for f in (jit(fn), fn))
    assert got == want and len(got) == 3


def test_a_kernel_that_the_function_pins_is_the_one_that_runs(jit, probes):
    def fn(x):
        causal = torch.ones(LENGTH, LENGTH, dtype=torch.bool, device="cuda").tril()
        with sdpa_kernel(SDPBackend.EFFICIENT_ATTENTION):
            return attend(x, attn_mask=causal)

    compiled = jit(fn)
    names = [name for name, _ in layouts(probes, lambda fn: fn(operand()).sum().backward(), compiled)]
    assert names == [f"_scaled_dot_product_efficient_attention{end}" for end in ("", "_backward")]


def test_the_order_of_attention_kernels_is_guarded(jit, probes):
    compiled, x = jit(attend), operand()
    attend(x)  # torch sets the order at its first choice
    kernels = {"flash": SDPBackend.FLASH_ATTENTION, "cudnn": SDPBackend.CUDNN_ATTENTION}
    for first, second in (("flash", "cudnn"), ("cudnn", "flash")):
        with sdpa_kernel([kernels[first], kernels[second]], set_priority=True):
            assert layouts(probes, lambda fn: fn(x), compiled, first)


def with_dropout(x):
    hidden = x * 2
    return hidden, attend(hidden, dropout_p=0.25).square().sum()


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("route", ["create_graph", "retain_grad", "save_on_cpu"])
def test_attention_with_dropout_finds_its_seed(jit, route, dtype):
    def gradient(fn):
        torch.manual_seed(1)
        if route == "save_on_cpu":
            with torch.autograd.graph.save_on_cpu():
                _, loss = fn(x)
            return torch.autograd.grad(loss, x)
        hidden, loss = fn(x)
        if route == "create_graph":
            return torch.autograd.grad(loss, x, create_graph=True)[0].detach()
        hidden.retain_grad()
        loss.backward()
        return hidden.grad

    x = operand(dtype=dtype)
    assert_same(gradient(jit(with_dropout)), gradient(with_dropout))


@pytest.mark.parametrize("dropout", [0.0, 0.1])
def test_graphs_hold_attention_unless_it_reads_a_seed_on_the_host(cuda, dropout):
    layer = nn.TransformerEncoderLayer(8, 2, 8, dropout=0.0, batch_first=True, device="cuda")
    layer.self_attn.dropout = dropout
    compiled = Executor("cuda-graphs").jit(copy.deepcopy(layer))

    def gradient(model, seed):
        torch.manual_seed(seed)
        x = torch.randn(2, 4, 8, device="cuda", requires_grad=True)
        return torch.autograd.grad(model(x).sin().sum(), x)

    for seed in range(3):
        assert_same(gradient(compiled, seed), gradient(layer, seed))
    for traces in (tracefuse.last_traces(compiled), tracefuse.last_backward_traces(compiled)):
        assert ("cuda_graph" in str(traces[-1])) == (dropout == 0)


def by_hand(q, k, v, diagonal=None, fill=-torch.inf):
    scores = q @ k.repeat_interleave(2, 1).mT / 4
    if diagonal is not None:
        hidden = torch.ones(scores.shape[-2:], dtype=torch.bool, device=q.device).triu(diagonal)
        scores = scores.masked_fill(hidden, fill)
    return scores.softmax(-1) @ v.repeat_interleave(2, 1)


@pytest.mark.parametrize(
    ("options", "trains", "fuses"),
    [
        ((), False, True),
        ((1,), False, True),
        ((2,), False, False),
        ((1, -3.0), False, False),
        ((1,), True, False),
    ],
    ids=["plain", "causal", "shifted", "soft", "training"],
)
def test_attention_by_hand_moves_to_torchs_kernel_where_that_is_the_same(jit, options, trains, fuses):
    q, k, v = (torch.randn(2, heads, 16, 8, device="cuda", dtype=torch.float16) for heads in (4, 2, 2))
    v[0, 0, 9, 3] = torch.nan
    compiled = jit(by_hand)
    args = q.requires_grad_(trains), k, v, *options
    assert_same(compiled(*args), by_hand(*args), by_dtype)
    assert any(map(is_fused_attention, tracefuse.last_traces(compiled)[-1].ops)) == fuses
