"""The transforms that come with tracefuse."""

import copy
import functools
import gc
import pickle
import weakref

import pytest
import torch
import torch.nn.functional as F
from cpu_figures import peak_bytes
from torch import nn

import tracefuse
from tests.support.harness import assert_same, computed_by_torch, run
from tracefuse.tracer.errors import ExtensionError, NonFiniteError
from tracefuse.transforms import autocast, find_nans, int8_weights, lora, profiler_ranges, recompute


def leaf(*shape):
    return torch.randn(*shape).requires_grad_()


def mlp(width=8):
    return nn.Sequential(nn.Linear(width, 2 * width), nn.GELU(), nn.Linear(2 * width, width, bias=False))


def gradients(module, *args):
    loss = module(*args).float().square().mean()
    return loss, torch.autograd.grad(loss, [p for p in module.parameters() if p.requires_grad])


def saved_bytes(module, *args):
    """What backward keeps beyond the module's own tensors and the arguments."""
    seen = {}

    def pack(x):
        if x.dtype != torch.int8:  # the snapshot of a weight, which shares its memory if that is large
            seen[x.untyped_storage().data_ptr()] = x.untyped_storage().nbytes()
        return x

    with torch.autograd.graph.saved_tensors_hooks(pack, lambda x: x):
        module(*args)
    for x in (*module.parameters(), *module.buffers(), *args):
        seen.pop(x.untyped_storage().data_ptr(), None)
    return sum(seen.values())


def tiny(name):
    transformers = pytest.importorskip("transformers")
    sizes = {"hidden_size": 16, "intermediate_size": 32, "num_hidden_layers": 1, "num_attention_heads": 2}
    tokens = {"vocab_size": 40, "bos_token_id": 0, "eos_token_id": 1, "use_cache": False}
    config = transformers.AutoConfig.for_model(name, **sizes, **tokens)
    return transformers.AutoModelForCausalLM.from_config(config).eval()


# Autocast


@pytest.mark.parametrize("breaks", [False, True])
def test_autocast_is_torchs(executor, breaks):
    def fn(x, w):
        y = F.linear(x, w)
        return F.mse_loss(y @ w, x) if not breaks or y.sum() < 1e9 else x, y

    args = leaf(4, 8), leaf(8, 8)
    got = run(executor.jit(fn, transforms=[autocast()], fullgraph=not breaks), args, executor.device)
    assert_same(
        got["results"],
        run(torch.autocast(executor.device, torch.bfloat16)(fn), args, executor.device)["results"],
    )
    assert [x.dtype for x in got["results"]] == [torch.float32, torch.bfloat16]
    assert got["gradients"][1].dtype == torch.float32 and not torch.is_autocast_enabled(executor.device)


# Recomputation


class Blocks(nn.Module):
    def __init__(self, depth=4, dropout=0.0):
        super().__init__()
        self.layers = nn.ModuleList(
            nn.TransformerEncoderLayer(16, 2, 32, dropout, batch_first=True, norm_first=True)
            for _ in range(depth)
        )

    def forward(self, x):
        for layer in self.layers:
            x = layer(x)
        return x


def test_recompute_keeps_to_its_budget_and_to_the_gradients(executor):
    model = nn.Sequential(*(nn.Sequential(mlp(), nn.Tanh()) for _ in range(4))).to(executor.device)
    x = torch.randn(32, 8, device=executor.device)
    usual = saved_bytes(executor.jit(model), x)
    for budget, most in ((0.5, usual // 2), (2500, 2500), (0, 0)):
        compiled = executor.jit(model, transforms=[recompute(budget)])
        assert most // 2 <= saved_bytes(compiled, x) <= most
        assert_same(gradients(compiled, x), gradients(model, x))


def test_recompute_lowers_the_peak_and_not_only_what_is_saved(cpu):
    model, x = nn.Sequential(*(nn.Sequential(mlp(), nn.Tanh()) for _ in range(12))), torch.randn(512, 8)
    peaks = []
    for transforms in ([], [recompute(0.2)]):
        step = functools.partial(gradients, cpu.jit(model, transforms=transforms), x)
        step()
        peaks.append(peak_bytes(step))
    assert peaks[1] < 0.45 * peaks[0]


def test_recompute_covers_attention(cpu):
    model, x = Blocks(depth=2), torch.randn(2, 8, 16)
    compiled = cpu.jit(model, transforms=[recompute(0)])
    assert saved_bytes(compiled, x) == 0
    assert_same(gradients(compiled, x), gradients(model, x))


@pytest.mark.filterwarnings("ignore:.*random draws and collectives")
def test_recompute_draws_no_new_numbers(executor):
    fn = lambda x, w: F.dropout(x @ w, 0.5).sin() @ w  # noqa: E731
    args, found = (leaf(8, 8), leaf(8, 8)), []
    for transforms in ([], [recompute(0)]):
        torch.manual_seed(0)
        found.append(run(executor.jit(fn, transforms=transforms), args, executor.device))
    assert_same(*found)


def test_a_budget_in_bytes_holds_at_every_size(cpu):
    model = nn.Sequential(mlp(), nn.Tanh(), mlp())
    compiled = cpu.jit(model, transforms=[recompute(4000)], dynamic=True)
    for rows in (3, 5, 30, 31, 200):
        assert saved_bytes(compiled, torch.randn(rows, 8)) <= 4000
    assert tracefuse.cache_misses(compiled) == 3
    with pytest.raises(tracefuse.GraphBreakError):
        tracefuse.jit(lambda x: x if x.sum() > 0 else -x, transforms=[recompute(4000)])(leaf(3))


@pytest.mark.parametrize("budget", [-1, 1.5, "1GB", True, float("nan")])
def test_a_bad_budget_is_refused(budget):
    with pytest.raises(ValueError, match="budget"):
        recompute(budget)


# The NaN finder


def risky(x):
    y = x * 2
    z = torch.sqrt(y)
    return (1 / (z - 2)).sum()


@pytest.mark.parametrize(
    ("value", "message"),
    [
        (
            -1.0,
            r"forward: torch.sqrt gives NaN in 1 of 2 elements, first at \[1\], from.*\n.*torch.sqrt\(y\)",
        ),
        (2.0, r"forward: .*div.* gives inf in 1 of 2.*\n.*1 / \(z - 2\)"),
        (0.0, r"backward: the backward of torch.sqrt gives a gradient with inf.*\n.*torch.sqrt\(y\)"),
        (float("inf"), r"forward: torch.Tensor.mul gives inf.*; x .* holds inf"),
        (float("nan"), r"forward: torch.Tensor.mul gives NaN.*; x \(.*f32\[2\]\) holds NaN.*\n.*x \* 2"),
    ],
)
def test_the_first_bad_op_is_named(executor, value, message):
    compiled = executor.jit(risky, transforms=[find_nans()], on_error="fallback")
    good = [torch.tensor([1.0, 3.0], requires_grad=True)]
    assert_same(run(compiled, good, executor.device), run(risky, good, executor.device))
    with pytest.raises(NonFiniteError, match=message):
        run(compiled, [torch.tensor([1.0, value], requires_grad=True)], executor.device)


def test_masks_and_unset_memory_are_no_faults(cpu):
    def fn(x, mask):
        out = torch.empty(2, 4)
        out[0] = (x + mask).softmax(-1)
        out[1] = x.masked_fill(mask < 0, float("-inf")).softmax(-1)
        return out * (mask.exp().log() < 0)

    args = leaf(4), torch.tensor([0, 0, float("-inf"), 0])
    torch.use_deterministic_algorithms(True)  # fills it with NaN
    try:
        assert_same(run(cpu.jit(fn, transforms=[find_nans()]), args, "cpu"), run(fn, args, "cpu"))
    finally:
        torch.use_deterministic_algorithms(False)
    assert cpu.jit(torch.log, transforms=[find_nans(inf=False)])(torch.zeros(1)).isinf()


def test_nans_are_found_after_a_break_and_at_any_size(cpu):
    compiled = cpu.jit(lambda x: x.log() if x.sum() > 0 else x, transforms=[find_nans()], fullgraph=False)
    for size in (2, 3, 4):
        compiled(torch.ones(size))
    with pytest.raises(NonFiniteError, match=r"log gives NaN in 1 of 5.*\n.*x.log\(\)"):
        compiled(torch.tensor([1.0, 1, 1, -1, 1]))


def test_a_bad_gradient_from_outside_is_not_blamed_on_an_op(cpu):
    y = cpu.jit(torch.sin, transforms=[find_nans()])(leaf(2))
    with pytest.raises(NonFiniteError, match=r"the result of torch\.sin is given a gradient with NaN"):
        y.backward(torch.tensor([1, float("nan")]))


def test_a_found_nan_leaves_the_inputs_as_they_were(cpu):
    def step(w, g):
        w -= g.log()

    w = torch.ones(3)
    with pytest.raises(NonFiniteError):
        cpu.jit(step, transforms=[find_nans()])(w, -torch.ones(3))
    assert w.tolist() == [1, 1, 1]


# Profiler ranges


def test_profiler_ranges_name_each_call_and_change_no_kernel(executor):
    fn, args = (lambda x, w: (x.double() @ w.double()).tanh().sum()), (leaf(4, 8), leaf(8, 8))
    plain, compiled = executor.check(fn, *args), executor.check(fn, *args, transforms=[profiler_ranges()])
    assert tracefuse.explain(compiled).kernels == tracefuse.explain(plain).kernels
    with torch.profiler.profile() as profile:
        run(compiled, args, executor.device)
    ranges = {event.name: event for event in profile.events() if "test_shipped_transforms.py" in event.name}
    assert {name.split()[0] for name in ranges} == {"forward", "backward"}
    product = next(event for name, event in ranges.items() if name.startswith("forward aten.mm"))
    assert "aten::mm" in [child.name for child in product.cpu_children]
    assert all(any(k.name in name for name in ranges) for k in tracefuse.explain(compiled).kernels)


# Int8 weights


def test_int8_weights_are_rounded_by_row(executor):
    model = mlp().to(executor.device)
    before, rounded = copy.deepcopy(model.state_dict()), copy.deepcopy(model)
    for layer in rounded[::2]:
        scale = layer.weight.detach().abs().amax(1, keepdim=True) / 127
        layer.weight.data = (layer.weight / scale).round() * scale
    compiled = executor.jit(model, transforms=[int8_weights()])
    for args in ([leaf(4, 8)], [leaf(2, 3, 8)]):
        assert_same(run(compiled, args, executor.device), run(rounded, args, executor.device))
    assert_same(dict(model.state_dict()), dict(before))
    assert not executor.fuses or computed_by_torch(compiled) == []


def test_int8_weights_save_memory_in_training_too(executor):
    model = mlp(64).to(executor.device)
    weight, size = weakref.ref(model[0].weight), sum(p.nbytes for p in model.parameters())
    compiled = executor.jit(model, transforms=[int8_weights()])
    del model
    gc.collect()
    assert weight() is None and sum(x.nbytes for x in compiled.state_dict().values()) < 0.28 * size
    assert saved_bytes(compiled, torch.randn(2, 64, device=executor.device, requires_grad=True)) < 0.3 * size


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, torch.float64])
def test_int8_weights_of_any_size_keep_their_precision(dtype):
    layer = nn.Linear(16, 4, dtype=dtype)
    layer.weight.data *= torch.tensor([[0], [1e-4], [1], [1e4]], dtype=dtype)
    error = (int8_weights().module(layer).weight - layer.weight).abs().amax(1)
    assert (error <= layer.weight.abs().amax(1) / 100).all()


# LoRA


def test_lora_trains_its_adapters_alone(executor):
    model = mlp().to(executor.device)
    before = copy.deepcopy(model.state_dict())
    compiled = executor.jit(model, transforms=[lora(rank=2, alpha=6, targets="0")])
    assert [name for name, p in compiled.named_parameters() if p.requires_grad] == ["0.lora_A", "0.lora_B"]
    optimizer = torch.optim.SGD(compiled.parameters(), lr=0.5)
    for shape in ((4, 8), (2, 3, 8), (4, 8)):
        x, layer = torch.randn(shape, device=executor.device), compiled[0]
        expected = model[1:](model[0](x) + 3 * x @ layer.lora_A.T @ layer.lora_B.T).square().mean()
        optimizer.zero_grad()
        compiled(x).square().mean().backward()
        assert_same(
            (layer.lora_A.grad, layer.lora_B.grad),
            torch.autograd.grad(expected, (layer.lora_A, layer.lora_B)),
        )
        optimizer.step()
    assert compiled[0].lora_B.any() and all(p.requires_grad for p in model.parameters())
    assert_same(dict(model.state_dict()), dict(before))

    fresh = executor.jit(model, transforms=[lora(rank=2, alpha=6, targets="0")])
    fresh.load_state_dict(compiled.state_dict())
    for twin in (fresh, pickle.loads(pickle.dumps(compiled)), merged := lora.merged(compiled)):
        assert_same(twin(x).detach(), compiled(x).detach())
    assert merged.state_dict().keys() == before.keys()


@pytest.mark.parametrize("name", ["llama", "gpt2"])
def test_lora_on_int8_weights_of_a_language_model(cpu, name):
    model, ids = tiny(name), torch.randint(40, (2, 6))
    compiled = cpu.jit(model, transforms=[int8_weights(), lora(rank=2, skip="lm_head")])
    torch.testing.assert_close(compiled(ids).logits, model(ids).logits, atol=0.01, rtol=0)
    trained = [p for p in compiled.parameters() if p.requires_grad]
    assert len(trained) == {"llama": 14, "gpt2": 8}[name]
    for p in trained:
        nn.init.normal_(p)
    assert_same(
        *(
            torch.autograd.grad(f(ids).logits.square().mean(), trained)
            for f in (compiled, compiled.__wrapped__)
        )
    )
    assert (compiled.lm_head.weight is compiled.get_input_embeddings().weight) == (name == "gpt2")


def test_lora_is_not_bypassed_by_torchs_fast_transformer():
    adapted, x = lora(rank=2).module(Blocks(depth=1)).eval(), torch.randn(2, 3, 16)
    assert not hasattr(adapted.layers[0].self_attn.out_proj, "lora_A")
    nn.init.normal_(adapted.layers[0].linear1.lora_B)
    expected = adapted(x)
    with torch.no_grad():
        assert_same(adapted(x), expected)


@pytest.mark.parametrize("kind", [lora, int8_weights])
def test_layers_that_are_not_there_are_refused(kind):
    with pytest.raises(ExtensionError, match="no linear layer is named 'q_proj'; their names end in 0, 2"):
        tracefuse.jit(mlp(), transforms=[kind(targets=["0", "q_proj"])])
    with pytest.raises(TypeError, match="changes a module"):
        tracefuse.jit(mlp().forward, transforms=[kind()])


def test_autocast_sees_a_weight_that_the_program_has_updated(executor):
    weight = torch.ones(2, 2, device=executor.device, requires_grad=True)

    def twice(x):
        before = x @ weight
        with torch.no_grad():
            weight.mul_(2)
        return before.detach(), (x @ weight).detach()

    before, after = executor.jit(twice, transforms=[autocast()])(torch.ones(2, 2, device=executor.device))
    assert torch.equal(after, before * 2)
