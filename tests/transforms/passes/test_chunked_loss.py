import pytest
import torch
import torch.nn.functional as F
from cpu_figures import peak_bytes

import tracefuse
from tests.support.harness import assert_same
from tracefuse.transforms.passes import chunked_loss


@pytest.fixture
def small_logits_too(monkeypatch):
    monkeypatch.setattr(chunked_loss, "SMALLEST_LOGITS", 0)


def is_chunked(compiled):
    return any(trace.stage == "chunk the loss" for trace in tracefuse.last_traces(compiled))


def operands(tokens=70, vocabulary=37, width=8, dtype=torch.float32):
    labels = torch.randint(vocabulary, (2, tokens // 2))
    labels[0, :3] = -100
    shapes = ((2, tokens // 2, width), (vocabulary, width), (vocabulary,))
    return *((torch.randn(shape) * 0.3).to(dtype).requires_grad_() for shape in shapes), labels


def loss(hidden, weight, bias, labels, reduction="mean"):
    return F.cross_entropy(
        F.linear(hidden, weight, bias).float().flatten(0, 1), labels.view(-1), reduction=reduction
    )


@pytest.mark.parametrize(("dtype", "reduction"), [(torch.float32, "sum"), (torch.bfloat16, "mean")])
def test_matches_eager(fusing, small_logits_too, dtype, reduction):
    assert is_chunked(fusing.check(lambda *args: 3 * loss(*args, reduction), *operands(101 + 1, dtype=dtype)))


def test_frozen_weight_no_bias_and_no_gradients(cpu, small_logits_too):
    hidden, weight, _, labels = operands()
    assert is_chunked(cpu.check(loss, hidden, weight.detach(), None, labels))
    assert is_chunked(cpu.check(loss, hidden.detach(), weight.detach(), None, labels))


def test_all_labels_ignored(cpu, small_logits_too):
    *tensors, labels = operands()
    assert is_chunked(cpu.check(loss, *tensors, torch.full_like(labels, -100)))


def test_second_derivative(cpu, small_logits_too):
    hidden, weight, bias, labels = operands()

    def penalty(fn):
        (slope,) = torch.autograd.grad(fn(hidden, weight, bias, labels), hidden, create_graph=True)
        return torch.autograd.grad(slope.square().sum() * 1e3, (hidden, weight, bias))

    assert_same(penalty(cpu.jit(loss)), penalty(loss))


def test_logits_that_are_used_elsewhere_stay_whole(cpu, small_logits_too):
    def with_logits(hidden, weight, bias, labels):
        logits = F.linear(hidden, weight, bias)
        return F.cross_entropy(logits.flatten(0, 1), labels.view(-1)), logits

    assert not is_chunked(cpu.check(with_logits, *operands()))


def test_a_large_vocabulary_takes_a_quarter_of_the_memory_at_most(cpu):
    hidden, weight, _, labels = operands(tokens=256, vocabulary=152064, width=32)
    steps = [
        lambda fn=fn: torch.autograd.grad(fn(hidden, weight, None, labels), (hidden, weight))
        for fn in (cpu.jit(loss), loss)
    ]
    assert_same(steps[0](), steps[1]())
    assert 4 * peak_bytes(steps[0]) <= peak_bytes(steps[1])


def test_the_weights_gradient_is_added_up_in_float32(cpu, small_logits_too):
    """Each chunk after the first adds less than half a unit in bfloat16's last place."""
    hidden = torch.full((512, 8), 2.0**-9, dtype=torch.bfloat16)
    hidden[:32] = 1
    weight = torch.zeros(4, 8, dtype=torch.bfloat16, requires_grad=True)
    compiled, labels = cpu.jit(loss), torch.zeros(512, dtype=torch.int64)
    got, want = (torch.autograd.grad(f(hidden[None], weight, None, labels), weight) for f in (compiled, loss))
    assert is_chunked(compiled)
    torch.testing.assert_close(got, want, rtol=2**-8, atol=0)


def test_one_float32_total_serves_all_chunks(cpu, small_logits_too):
    hidden, weight, _, labels = operands(tokens=512, vocabulary=4096, width=64, dtype=torch.bfloat16)
    compiled = cpu.jit(loss)
    compiled(hidden, weight, None, labels)
    kernels = (
        k.kernel for op in tracefuse.last_traces(compiled)[-1].ops for k in getattr(op.symbol, "kernels", ())
    )
    stores = [store for kernel in kernels for store in kernel.stores if store.buffer.shape == weight.shape]
    assert sum(store.reuses is not None and store.value.op == "add" for store in stores) == 512 // 32 - 2


def test_chunks_follow_a_gpus_free_memory_in_coarse_steps(cuda, monkeypatch):
    device, total = torch.device("cuda"), torch.cuda.get_device_properties(0).total_memory
    monkeypatch.setattr(torch.cuda, "memory_allocated", torch.cuda.memory_reserved)

    def smallest(free):
        monkeypatch.setattr(torch.cuda, "mem_get_info", lambda device: (int(free * total), total))
        return chunked_loss._smallest_logits(device)

    assert smallest(1) == smallest(0.55) > smallest(0.45) == smallest(0.3) >= smallest(0.1)
    assert smallest(0) == chunked_loss.SMALLEST_LOGITS
    monkeypatch.setattr(torch, "are_deterministic_algorithms_enabled", lambda: True)
    assert smallest(0.1) == smallest(1)


def test_a_chunks_gradient_is_stored_over_its_logits(cpu, small_logits_too):
    compiled = cpu.check(loss, *operands(tokens=64, vocabulary=4096))
    args, chunk = operands(tokens=64, vocabulary=4096), 32 * 4096 * 4
    assert is_chunked(compiled) and peak_bytes(lambda: compiled(*args)) < 2 * chunk
