"""A program cannot tell fake or pending tensors from real ones: by layout, by errors, or by native code."""

import sys
import time

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils._mode_utils import no_dispatch
from torch.utils._pytree import tree_leaves, tree_map
from torch.utils.dlpack import to_dlpack

import tracefuse

pytestmark = pytest.mark.filterwarnings("ignore::tracefuse.TracefuseWarning")


def jit(fn, executor="cpu", **options):
    return tracefuse.jit(fn, executors=[executor], on_error="raise", **options)


def whole_or_split(fn, split):
    def program(*args):
        time.time()
        return fn(*args)

    return program if split else fn


both_ways = pytest.mark.parametrize("split", [False, True], ids=["whole", "split"])


def raised(fn, *args):
    try:
        fn(*args)
    except Exception as error:
        return type(error)
    return None


def channels_last(*shape):
    return torch.randn(shape).contiguous(memory_format=torch.channels_last)


# Layouts

LAYOUTS = {
    "batch norm": lambda x: F.batch_norm(x.flatten(2).mT, None, None, training=True),
    "roll": lambda x: x.roll(1, 0),
    "fftshift": lambda x: torch.fft.fftshift(x),
    "copysign": lambda x: torch.copysign(x.contiguous(), x),
    "floor division": lambda x: x.contiguous() // x,
    "xlogy": lambda x: torch.xlogy(x.contiguous(), x),
    "channel shuffle": lambda x: F.channel_shuffle(x, 2),
    "reflection": lambda x: F.pad(x, (1, 1, 1, 1), mode="reflect"),
    "group norm": lambda x: F.group_norm(x, 2),
    "pool": lambda x: F.avg_pool2d(x, 2),
    "upsample": lambda x: F.interpolate(x, scale_factor=2),
}


@both_ways
@pytest.mark.parametrize("shape", [(2, 4, 6, 6), (6, 32, 30, 20)], ids=["small", "large"])
def test_results_lie_in_memory_as_eagers_do(shape, split):
    def f(x):
        results = {name: function(x) for name, function in LAYOUTS.items()}
        return results, {name: y.stride() for name, y in results.items()}

    x = channels_last(*shape)
    (got, got_strides), (want, want_strides) = jit(whole_or_split(f, split), "torch")(x), f(x)
    assert got_strides == want_strides == {name: y.stride() for name, y in got.items()}
    torch.testing.assert_close(got, want, equal_nan=True)


def test_a_view_that_eagers_layout_allows(executor):
    norm = nn.BatchNorm1d(4).to(executor.device)
    compiled = executor.jit(lambda x: norm(x.transpose(1, 2)).reshape(len(x), -1).roll(1, 0))
    for batch in (2, 3, 5):
        x = torch.randn(batch, 5, 4, device=executor.device)
        torch.testing.assert_close(compiled(x), norm(x.transpose(1, 2)).reshape(batch, -1).roll(1, 0))
    assert jit(lambda x: F.batch_norm(x.mT, None, None, training=True).view(2, -1), "torch", fullgraph=True)(
        torch.randn(2, 5, 4)
    ).shape == (2, 20)


def test_a_result_keeps_its_gaps(executor):
    def f(x):
        padded = x.new_empty_strided((3, 5), (8, 1))
        padded[:] = x * 2
        return padded, padded[1:].t()

    x = torch.randn(3, 5, device=executor.device, requires_grad=True)
    padded, view = executor.jit(f)(x)
    assert (padded.stride(), view.stride(), view._base is padded) == ((8, 1), (1, 8), True)
    assert torch.equal(padded, x * 2)
    assert torch.autograd.grad(view.sum(), x)[0].sum() == 20


def test_windows_of_one_array_share_memory():
    def f(recent, older):
        recent.mul_(0.5)
        return recent + older

    def run(fn):
        ring = np.arange(12, dtype=np.float32)
        fn(torch.ones(8), torch.ones(8))
        return fn(torch.from_numpy(ring[4:]), torch.from_numpy(ring[:8])).tolist(), ring.tolist()

    assert run(jit(f)) == run(f)


def test_vmap_hands_back_its_argument():
    def f(x):
        same, moved = torch.vmap(torch.Tensor.neg_)(x), torch.vmap(lambda row: row, out_dims=1)(x)
        moved.add_(1)
        return same is x

    x = torch.ones(2, 3)
    assert jit(f, fullgraph=True)(x)
    assert not x.any()


# Errors

NAN, BAD = torch.full((2, 2), float("nan")), torch.tensor([7])
FAILING = {
    "index": lambda x: x[BAD],
    "gather": lambda x: x.gather(0, BAD[None]),
    "embedding": lambda x: F.embedding(BAD, x),
    "loss": lambda x: F.cross_entropy(x[:1], BAD),
    "one_hot above": lambda x: F.one_hot(BAD, 4),
    "one_hot below": lambda x: F.one_hot(-BAD, num_classes=4),
    "division": lambda x: x.long() // (BAD - 7),
    "svd": lambda x: torch.svd(x * NAN).S,
    "cholesky": lambda x: torch.linalg.cholesky(-x),
    "probabilities": lambda x: F.binary_cross_entropy(x * 3, x),
    "multinomial": lambda x: torch.multinomial(-x, 1),
    "bernoulli": lambda x: torch.bernoulli(x * 3),
    "normal": lambda x: torch.normal(x, -x),
    "quantile": lambda x: x.quantile(q=x[0] * 3),
    "half eigenvalues": lambda x: torch.linalg.eigvalsh(x.bfloat16()),
    "argmax of a mask": lambda x: (x > 0).argmax(1),
    "overflow": lambda x: x.half().masked_fill(x > 0, -1e9),
    "write to a leaf": lambda x: LEAF.add_(x),
    "write to a view of a leaf": lambda x: LEAF[0].add_(1),
    "write to an expanded tensor": lambda x: x[:1].expand(2, 2).add_(1),
    "write over the source": lambda x: (y := (x * 2).flatten()).__setitem__(slice(1, None), y[:-1]),
    "write to an inference tensor": lambda x: FROZEN.add_(x),
}
LEAF = torch.ones(2, 2, requires_grad=True)
with torch.inference_mode():
    FROZEN = torch.ones(2, 2)


@both_ways
@pytest.mark.parametrize("name", FAILING)
def test_an_error_comes_before_later_statements_even_if_the_result_is_unused(name, split):
    done = []

    def step(x):
        FAILING[name](x)
        done.append(1)
        return x * 2

    error = raised(step, torch.ones(2, 2))
    assert error is not None
    assert (raised(jit(whole_or_split(step, split)), torch.ones(2, 2)), done) == (error, [])


@both_ways
@pytest.mark.parametrize("name", ["svd", "half eigenvalues", "one_hot above"])
def test_a_handler_gets_an_error_that_only_a_real_kernel_raises(name, split):
    def f(x):
        try:
            FAILING[name](x)
        except RuntimeError:
            return x * 2
        return x

    assert jit(whole_or_split(f, split))(torch.ones(2, 2)).eq(2).all()


REFUSED = {
    "argmax of a mask": lambda x: (x > 0).argmax(1),
    "mixed bmm": lambda x: x[None].half() @ x.T[None],
    "replicated mask": lambda x: F.pad((x > 0)[None], (1, 1), mode="replicate"),
    "softmax of ints": lambda x: x.long().softmax(1),
    "pooled mask": lambda x: F.max_pool2d((x > 0)[None], 2),
    "mixed layer norm": lambda x: F.layer_norm(x, x.shape[1:], x[0].double()),
    "upsampled ints": lambda x: F.interpolate(x.long()[None, None], scale_factor=2),
}


@pytest.mark.parametrize("name", REFUSED)
def test_dtypes_that_eager_refuses_are_refused_at_any_size(name):
    x = torch.randn(300, 300)
    assert raised(jit(REFUSED[name]), x) is raised(REFUSED[name], x) is not None


def test_one_hot_is_still_generated(executor):
    executor.check(lambda labels: F.one_hot(labels, 4).float() * 0.9, torch.tensor([0, 3, 1]))


# What a program can ask of a tensor, or hand it to


class Mask(torch.Tensor):
    @classmethod
    def of(cls, x):
        return cls(x)


def without_torch_function(x):
    y = x * 2
    with torch._C.DisableTorchFunction():
        return y + 1


def without_dispatch(x):
    state, y = torch.get_rng_state(), x.t().softmax(-1)
    with no_dispatch():
        torch.set_rng_state(state)
        return y + 1


def only_without_dispatch(x):
    with no_dispatch():
        return x.t() + 1


NATIVE = {
    "subclass": lambda x: Mask(x.sigmoid()),
    "class method": lambda x: Mask.of(x.sigmoid()),
    "as_subclass": lambda x: x.sigmoid().as_subclass(Mask),
    "constructor": lambda x: torch.Tensor(x * 2) + 1,
    "typed constructor": lambda x: torch.FloatTensor(x * 2) + 1,
    "variable": lambda x: torch.autograd.Variable(x * 2) + 1,
    "dlpack": lambda x: torch.from_dlpack(tree_map(to_dlpack, {"a": x.detach() * 2})["a"]) + 1,
    "no torch function": without_torch_function,
    "no dispatch": without_dispatch,
    "only no dispatch": only_without_dispatch,
    "quantized": lambda x: torch.quantize_per_tensor(
        x.detach(), x.max().detach(), BAD[0], torch.qint8
    ).dequantize(),
}


@both_ways
@pytest.mark.parametrize("name", NATIVE)
def test_native_code_gets_real_tensors(name, split):
    def results(fn):
        x = torch.arange(6.0).view(2, 3).requires_grad_()
        y = fn(x)
        return type(y), y.tolist(), y.requires_grad and torch.autograd.grad(y.sum(), x)[0].tolist()

    got, want = results(jit(whole_or_split(NATIVE[name], split), "torch")), results(NATIVE[name])
    assert got == want
    assert torch._C._is_torch_function_enabled()


def test_a_call_inside_no_dispatch():
    with no_dispatch():
        assert jit(lambda x: x.t() * 2)(torch.ones(2, 3)).eq(2).all()


QUESTIONS = {
    "class": lambda x: (x.__class__ is torch.Tensor, x.__class__.__name__, (x * 2).__class__ is torch.Tensor),
    "type": lambda x: (x.type(), (x > 0).type(), torch.typename(x * 2), isinstance(x * 2, torch.FloatTensor)),
    "inference": lambda x: [y.is_inference() for y in (x, FROZEN, FROZEN[0], FROZEN * 2)],
    "function": lambda x: torch.is_inference(FROZEN),
    "memory": lambda x: (x.is_shared(), x.is_pinned(), (x * 2).nbytes, (x * 2)[1].storage_offset()),
    "parameter": lambda x: [isinstance(y, nn.Parameter) for y in (x, x.detach(), x.data, x * 2, x[0])],
}


@both_ways
@pytest.mark.parametrize("name", QUESTIONS)
def test_a_tensor_answers_as_a_real_one(name, split):
    compiled = jit(whole_or_split(lambda x: (x + 1, QUESTIONS[name](x)), split), "torch")
    for x in (torch.ones(2, 2), torch.ones(2, 2).share_memory_(), nn.Parameter(torch.ones(2, 2)), FROZEN):
        assert compiled(x)[1] == QUESTIONS[name](x)


@pytest.mark.parametrize("obstacle", [lambda x: x.sum().item(), lambda x: time.time() * 0 + 3])
def test_a_loop_that_catches_everything_ends(obstacle):
    def f(x):
        for _ in iter(int, 1):
            try:
                return x * obstacle(x)
            except:  # noqa: E722
                pass

    assert jit(f, "torch")(torch.ones(3)).eq(3).all()


def test_deep_recursion():
    @tracefuse.jit(executors=["torch"], on_error="raise")
    def whole(x, n):
        return x + 1 if n == 0 else whole(x, n - 1)

    @tracefuse.jit(executors=["torch"], on_error="raise")
    def split(x):
        return x if x.item() < 1 else split(x - 1) + 1

    limit = sys.getrecursionlimit()
    assert [whole(torch.ones(()), n).item() for n in (2, 3, 600)] == [2, 2, 2]
    assert split(torch.tensor(600.0)).item() == 600
    assert sys.getrecursionlimit() == limit


@pytest.mark.filterwarnings("ignore:.*nested tensors")
@pytest.mark.parametrize("mask_check", [False, True])
def test_an_encoder_in_inference_zeroes_padded_positions(mask_check):
    layer = nn.TransformerEncoderLayer(8, 2, 16, batch_first=True)
    encoder = nn.TransformerEncoder(layer, 1, mask_check=mask_check).eval()
    x, padding = torch.randn(2, 5, 8), torch.arange(5) >= torch.tensor([[5], [2]])
    with torch.no_grad():
        torch.testing.assert_close(jit(encoder, "torch")(x, None, padding), encoder(x, None, padding))
        assert tree_leaves(jit(encoder, "torch", fullgraph=True)(x))
