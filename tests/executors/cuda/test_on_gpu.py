"""What needs a CUDA device: streams, graphs, several devices, timing and device-side asserts."""

import subprocess
import sys

import pytest
import torch
import torch.nn.functional as F

import tracefuse
from tests.support.harness import Executor, assert_same, run


def block(x, weight):
    return F.layer_norm(F.gelu(x @ weight), weight.shape[1:]).softmax(-1)


def arguments(device="cuda", rows=64, grad=False):
    x, weight = torch.randn(rows, 256, device=device), torch.randn(256, 256, device=device) / 16
    return x.requires_grad_(grad), weight.requires_grad_(grad)


@pytest.mark.real_gpu("asynchronous work")
def test_kernels_wait_for_work_on_the_current_stream(cuda):
    compiled, x = cuda.jit(lambda x: x * 2 + 1), torch.zeros(4096, device="cuda")
    compiled(x)
    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.Stream()):
        torch.cuda._sleep(200_000_000)
        result = compiled(x.fill_(3))
    torch.cuda.synchronize()
    assert result.eq(7).all()


def test_training_on_a_side_stream(cuda):
    with torch.cuda.stream(torch.cuda.Stream()):
        cuda.check(block, *arguments(grad=True))


@pytest.mark.real_gpu("torch.cuda.CUDAGraph")
def test_the_callers_graph_records_our_kernels(cuda):
    compiled, (x, weight) = cuda.jit(block), arguments()
    compiled(x, weight)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        result = compiled(x, weight)
    for _ in range(2):
        x.normal_()
        graph.replay()
        assert_same(result, block(x, weight))


def test_our_graphs_keep_earlier_results_valid(cuda):
    compiled, (_, weight) = Executor("cuda-graphs").jit(block), arguments()
    inputs = [arguments()[0] for _ in range(5)]
    assert_same([compiled(x, weight) for x in inputs], [block(x, weight) for x in inputs])
    assert "cuda_graph" in str(tracefuse.last_traces(compiled)[-1])


def test_our_graphs_train(cuda):
    compiled = Executor("cuda-graphs").jit(block)
    for _ in range(5):
        args = arguments(grad=True)
        assert_same(run(compiled, args, "cuda"), run(block, args, "cuda"))


@pytest.mark.real_gpu("meaningful timings")
def test_tuned_kernels_match_eager(cuda):
    args = arguments(rows=8192)
    assert_same(Executor("cuda-tuned").jit(block)(*args), block(*args))


def test_a_device_that_is_not_the_current_one(cuda):
    if torch.cuda.device_count() < 2:
        pytest.skip("needs two GPUs")
    args = arguments("cuda:1", grad=True)
    assert_same(run(cuda.jit(block), args, "cuda:1"), run(block, args, "cuda:1"))
    assert torch.cuda.current_device() == 0


def test_a_cpu_scalar_among_cuda_tensors(cuda):
    def fn(x, scale):
        return (x * scale.exp()).relu() + scale

    x, scale = torch.randn(100, device="cuda"), torch.tensor(0.5)
    assert_same(cuda.jit(fn)(x, scale), fn(x, scale))


@pytest.mark.real_gpu("time for 2**31 elements")
def test_more_elements_than_32_bits_can_count(cuda):
    x = torch.ones(2**31 + 24, dtype=torch.int8, device="cuda")
    doubled, total = cuda.jit(lambda x: (x + x, x.sum()))(x)
    assert total == x.numel() and doubled[-64:].eq(2).all() and doubled.min() == 2


@pytest.mark.real_gpu("device-side asserts")
def test_a_bad_index_is_a_device_side_assert(cuda):
    script = """
import torch, tracefuse
x = torch.ones(4, device="cuda")
tracefuse.jit(lambda x, i: x[i] + 1, executors=["cuda"])(x, torch.tensor([9], device="cuda"))
torch.cuda.synchronize()"""
    result = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert result.returncode != 0 and "tracefuse: index out of range" in result.stdout + result.stderr


def test_a_token_with_a_static_cache_is_one_graph(cuda):
    transformers = pytest.importorskip("transformers")
    sizes = {"hidden_size": 32, "intermediate_size": 64, "num_hidden_layers": 2, "num_attention_heads": 4}
    sizes["num_key_value_heads"] = 2
    model = transformers.LlamaForCausalLM(transformers.LlamaConfig(vocab_size=64, **sizes)).eval().cuda()

    def step(token, position, cache):
        return model(input_ids=token, position_ids=position, past_key_values=cache, use_cache=True).logits

    compiled = Executor("cuda-graphs").jit(step)
    ours, eagers = (transformers.StaticCache(config=model.config, max_cache_len=256) for _ in range(2))
    with torch.no_grad():
        for at in range(5):
            token, position = (torch.tensor([[n]], device="cuda") for n in (at + 7, at))
            logits = (compiled if at else step)(token, position, ours)
            assert_same(logits, step(token, position, eagers))
    assert_same(ours.layers[1].keys, eagers.layers[1].keys)
    (graph,) = (
        op for op in tracefuse.last_traces(compiled)[-1].ops if op.children and op.symbol.name == "cuda_graph"
    )
    assert all(kernel.bytes < ours.layers[0].keys.nbytes for kernel in graph.symbol.kernels)
