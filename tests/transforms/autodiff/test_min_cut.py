"""What is saved for backward, and what the caller may do to its tensors meanwhile."""

import torch
import torch.nn.functional as F

import tracefuse
from tests.support.harness import assert_same


def saved_bytes(fn, *args):
    seen = {}
    with torch.autograd.graph.saved_tensors_hooks(lambda x: seen.setdefault(x.data_ptr(), x), lambda x: x):
        fn(*args)
    return sum(x.nbytes for x in seen.values())


def test_cheap_work_is_recomputed(fusing):
    fn = lambda x: x.float().sin().cos().exp().tanh().sum()  # noqa: E731
    x = torch.randn(64, 64, dtype=torch.bfloat16, device=fusing.device, requires_grad=True)
    compiled = fusing.check(fn, x)
    (saved,) = tracefuse.last_traces(compiled)[-1].outputs[1:]
    assert saved.type.nbytes == x.nbytes < saved_bytes(fn, x) / 4


def test_a_residual_stream_is_not_recomputed_from_the_first_layer(cpu):
    def layers(x, w):
        for _ in range(6):
            x = x + F.layer_norm(x, (16,)) @ w
        return x

    compiled = cpu.check(
        layers, torch.randn(32, 16, requires_grad=True), torch.randn(16, 16, requires_grad=True) / 4
    )
    kernels = [kernel for kernel in tracefuse.explain(compiled).kernels if kernel.phase == "backward"]
    assert max(kernel.loop_ir.splitlines()[0].count("f32[32, 16]") for kernel in kernels) in (3, 4)


def test_inputs_and_outputs_that_eager_does_not_save_may_be_changed(executor):
    def gradient(fn):
        x = torch.linspace(0, 1, 9, device=executor.device, requires_grad=True)
        hidden = x * 1.0
        out = fn(hidden)
        hidden.add_(1)
        out.mul_(2)
        return torch.autograd.grad(out.sum(), x)

    fn = lambda x: (x + 1).sin() * 2  # noqa: E731
    assert_same(gradient(executor.jit(fn)), gradient(fn))


def test_backward_is_specialised_on_the_cotangents_that_arrive(executor):
    x = torch.tensor([0.0, 4.0], device=executor.device, requires_grad=True)
    first, _ = executor.jit(lambda x: (x * 3, x.sqrt()))(x)
    first.sum().backward()
    assert x.grad.tolist() == [3, 3]


def test_dropout_is_reproducible_and_backward_uses_its_mask(executor):
    compiled = executor.jit(lambda x: F.dropout(x, 0.25) + 10 * F.dropout(x, 0.25))
    x = torch.ones(64, 64, device=executor.device, requires_grad=True)
    torch.manual_seed(3)
    first, second = compiled(x), compiled(x)
    torch.manual_seed(3)
    assert torch.equal(compiled(x), first) and not torch.equal(first, second)
    torch.testing.assert_close(torch.autograd.grad(first.sum(), x, create_graph=True)[0], first)
    torch.testing.assert_close(torch.autograd.grad(first.sum(), x)[0], first)
    shares = first.mul(0.75).round().unique(return_counts=True)[1] / x.numel()
    torch.testing.assert_close(shares.cpu(), torch.tensor([1, 3, 3, 9]) / 16, atol=0.03, rtol=0)


def test_a_large_input_that_is_cloned_or_an_inference_tensor_is_not_borrowed(cpu):
    w, queue = torch.ones(1, 512, requires_grad=True), torch.ones(512, 512)
    out = cpu.jit(lambda w, queue: w @ queue.clone())(w, queue)
    queue.data.mul_(0.5)
    with torch.inference_mode():
        frozen = torch.ones(512, 512)
    (out.sum() + cpu.jit(lambda w, x: x.double() * w)(w, frozen).sum()).backward()
    assert w.grad.eq(1024).all()


def test_a_small_slice_is_copied(fusing):
    w, buffer = (
        torch.ones(4, device=fusing.device, requires_grad=True),
        torch.ones(4, 8, device=fusing.device),
    )
    out = fusing.jit(lambda x, w: x.double() * w)(buffer[:, :4], w)
    buffer.zero_()
    out.sum().backward()
    assert w.grad.eq(4).all()
