"""`copy_with_setitem`: eager's values, and its gradients to target and value, for every form of index."""

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import tracefuse
from tests.support.harness import Executor


@st.composite
def assignments(draw):
    shape = draw(st.lists(st.integers(1, 5), min_size=1, max_size=4))
    generator = torch.Generator().manual_seed(draw(st.integers(0, 1000)))
    count = draw(st.integers(1, 4))  # the common length of the index tensors
    index, dim, has_mask, has_tensor = [], 0, False, False
    while dim < len(shape) and draw(st.integers(0, 5)):
        size = shape[dim]
        form = draw(st.sampled_from(["slice", "int", "none", "ellipsis", "tensor", "list", "mask"]))
        if form == "none":
            index.append(None)
        elif form == "ellipsis" and not any(item is ... for item in index):
            index.append(...)
            dim = draw(st.integers(dim, len(shape)))
            index += [slice(None)] * (len(shape) - dim - 1) + [-1] * (dim < len(shape))
            break
        elif form == "int":
            index.append(draw(st.integers(-size, size - 1)))
        elif form in ("tensor", "list") and not has_mask:
            entries = torch.randint(
                -size, size, draw(st.sampled_from([(count,), (2, 1)])), generator=generator
            )
            index.append(entries if form == "tensor" else entries.tolist())
            has_tensor = True
        elif form == "mask" and not has_mask and not has_tensor:
            width = draw(st.integers(1, len(shape) - dim))
            index.append(torch.rand(shape[dim : dim + width], generator=generator) < 0.6)
            dim, has_mask = dim + width - 1, True
        else:
            bound = st.none() | st.integers(-size - 1, size + 1)
            index.append(slice(draw(bound), draw(bound), draw(st.none() | st.integers(1, 3))))
        dim += form != "none"
    x = torch.randn(shape, generator=generator, dtype=torch.float64)
    picked = list(x[tuple(index)].shape)
    value_shape = [draw(st.sampled_from([size, 1])) for size in picked][draw(st.integers(0, len(picked))) :]
    value = torch.randn(value_shape, generator=generator, dtype=torch.float64, requires_grad=True)
    return x.requires_grad_(), tuple(index), draw(st.sampled_from([value, value, value, 2.5]))


def assign(x, index, value):
    y = x * 2
    y[index] = value
    return y * y


@pytest.mark.slow
@settings(max_examples=200)
@given(assignments())
def test_on_torch(assignment):
    Executor("torch").check(assign, *assignment)


@pytest.mark.slow
@settings(max_examples=25)
@given(assignment=assignments())
def test_in_generated_kernels(fusing, assignment):
    x, index, value = assignment
    if fusing.name == "cuda" and isinstance(value, torch.Tensor):
        value = (
            value.detach().fill_(1.5).requires_grad_()
        )  # there, eager lets any of the repeated indices win
    assert tracefuse.explain(fusing.check(assign, x, index, value, fused=False)).kernels


@pytest.mark.parametrize(
    ("index", "value_shape"),
    [
        ((1, slice(None, None, 2)), (3,)),
        ((None, ..., slice(1, -1)), (4, 1)),
        ((torch.tensor([2, 0, 2, -1]),), (5,)),
        ((slice(1, None), torch.tensor([[0], [4]])), (1, 1, 1)),
        ((torch.arange(20).view(4, 5) % 3 == 0,), ()),
    ],
    ids=["int and step", "none and ellipsis", "repeated tensor", "slice and tensor", "mask"],
)
def test_is_one_op_and_fuses_whole(executor, index, value_shape):
    x, value = (torch.randn(shape, requires_grad=True) for shape in ((4, 5), value_shape))
    compiled = executor.check(assign, x, index, value)
    assert str(tracefuse.last_traces(compiled)[0]).count("copy_with_setitem") == 1


def test_the_last_of_repeated_indices_wins_and_each_gets_a_gradient(executor):
    x = torch.zeros(3, device=executor.device, requires_grad=True)
    value = torch.tensor([1.0, 2.0, 3.0], device=executor.device, requires_grad=True)
    out = executor.jit(assign)(x, (torch.tensor([1, 0, 1], device=executor.device),), value)
    out.sum().backward()
    assert out.tolist() == [4, 9, 0] and value.grad.tolist() == [6, 4, 6]
