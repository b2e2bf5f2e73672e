"""Models whose weights torchao has quantised."""

import pytest
import torch
from torch import nn

import tracefuse
from tests.support.harness import assert_same

ao = pytest.importorskip("torchao.quantization")


def packed_int4():
    return pytest.importorskip("torchao.prototype.quantization.int4").PrototypeInt4WeightOnlyConfig(32)


WEIGHT_ONLY = {
    "int8": ao.Int8WeightOnlyConfig,
    "int8 groups": lambda: ao.Int8WeightOnlyConfig(granularity=ao.PerGroup(32)),
    "int4 groups": lambda: ao.IntxWeightOnlyConfig(torch.int4, ao.PerGroup(32), ao.MappingType.ASYMMETRIC),
    "float8": ao.Float8WeightOnlyConfig,
}
CONFIGS = WEIGHT_ONLY | {
    "int8 activations": ao.Int8DynamicActivationInt8WeightConfig,
    "int8 activations, int4": lambda: ao.Int8DynamicActivationIntxWeightConfig(torch.int4, ao.PerGroup(32)),
    "packed int4": packed_int4,
}
WEIGHT_BYTES = 4 * 256 * 192


def quantized(model, name):
    ao.quantize_(model, CONFIGS[name]())
    return model


def layer(name, dtype=torch.float32):
    return quantized(nn.Sequential(nn.Linear(256, 192, dtype=dtype), nn.GELU()), name)


def largest_result(traces):
    regions = [op for op in traces[-1].ops if hasattr(op.symbol, "kernels")]
    return max(y.type.nbytes for op in regions for y in op.outputs)


def llama():
    transformers = pytest.importorskip("transformers")
    sizes = {"hidden_size": 64, "intermediate_size": 128, "num_attention_heads": 2, "vocab_size": 128}
    return transformers.LlamaForCausalLM(transformers.LlamaConfig(num_hidden_layers=1, **sizes)).eval()


@pytest.mark.parametrize("name", CONFIGS)
def test_a_quantised_layer_is_one_graph(executor, name):
    if executor.device != "cpu" and name == "packed int4":
        pytest.skip("this format is the CPU's")
    model, x = layer(name).to(executor.device), torch.randn(2, 10, 256, device=executor.device)
    # For its integer product on a GPU, torchao reads the `repr` of a tensor, which breaks the graph.
    is_split = executor.device != "cpu" and name == "int8 activations"
    with torch.no_grad():
        assert_same(executor.jit(model, fullgraph=not is_split)(x), model(x))


@pytest.mark.parametrize(("name", "rows"), [*((name, 20) for name in WEIGHT_ONLY), ("int4 groups", 1)])
def test_no_dequantised_weight_is_stored(cpu, name, rows):
    model, x = layer(name), torch.randn(rows, 256, requires_grad=True)
    compiled = cpu.jit(model)
    found, expected = (torch.autograd.grad(f(x).square().sum(), x) for f in (compiled, model))
    assert_same(found, expected)
    assert largest_result(tracefuse.last_traces(compiled)) < WEIGHT_BYTES / 2
    assert largest_result(tracefuse.last_backward_traces(compiled)) < WEIGHT_BYTES / 2


@pytest.mark.parametrize("name", ["int8", "int4 groups"])
def test_bfloat16(cpu, name):
    model, x = layer(name, torch.bfloat16), torch.randn(1, 256, dtype=torch.bfloat16)
    with torch.inference_mode():
        assert_same(cpu.jit(model)(x), model(x))


def test_a_jagged_input(cpu):
    model = layer("int8")
    x = torch.nested.nested_tensor([torch.randn(n, 256) for n in (2, 3)], layout=torch.jagged)
    with torch.no_grad():
        assert_same(cpu.jit(model)(x).values(), model(x).values())


def test_new_weights_are_seen(cpu):
    model, x = nn.Sequential(nn.Linear(256, 192), nn.GELU()).requires_grad_(False), torch.randn(3, 256)
    compiled = cpu.jit(model)
    for change in (
        lambda: None,
        lambda: quantized(model, "int8"),
        lambda: model.load_state_dict(layer("int8").state_dict()),
        lambda: model[0].weight.scale.mul_(2),
        lambda: model.load_state_dict(layer("int8 groups").state_dict(), assign=True),
        lambda: model.load_state_dict(layer("int8 activations").state_dict(), assign=True),
    ):
        change()
        assert_same(compiled(x), model(x))


@pytest.mark.filterwarnings("ignore:TorchaoLoraLinear")
def test_lora_trains_through_frozen_weights(cpu):
    peft = pytest.importorskip("peft")
    options = peft.LoraConfig(r=4, target_modules=["q_proj", "down_proj"], init_lora_weights=False)
    model, tokens = peft.get_peft_model(quantized(llama(), "int8"), options), torch.randint(128, (2, 9))
    trained = [p for p in model.parameters() if p.requires_grad]
    losses = [f(input_ids=tokens, labels=tokens, use_cache=False).loss for f in (cpu.jit(model), model)]
    assert len(trained) == 4
    assert_same(*((loss, torch.autograd.grad(loss, trained)) for loss in losses))


def test_generate(cpu):
    model, prompt = quantized(llama(), "int4 groups"), torch.randint(3, 128, (1, 5))
    options = {"max_new_tokens": 4, "min_new_tokens": 4, "do_sample": False}
    expected = model.generate(prompt, **options)
    model.forward = cpu.jit(model.forward)
    assert torch.equal(model.generate(prompt, **options), expected)
    assert any("tf::Grouped" in kernel.source for kernel in tracefuse.explain(model.forward).kernels)
