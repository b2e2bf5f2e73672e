"""A compiled call starts as many collectives as eager's does. One rank is enough to count them."""

import contextlib
import socket

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.utils.checkpoint import checkpoint

import tracefuse
from tests.support.harness import assert_same

if not dist.is_available():
    pytest.skip("this torch has no distributed package", allow_module_level=True)

import torch.distributed._functional_collectives as collectives

pytestmark = pytest.mark.filterwarnings("ignore::tracefuse.TracefuseWarning")


@pytest.fixture(scope="module", autouse=True)
def group():
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("GLOO_SOCKET_IFNAME", socket.if_nameindex()[0][1])
        dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
    yield
    dist.destroy_process_group()


def summed(x):
    return collectives.wait_tensor(collectives.all_reduce(x, "sum", dist.group.WORLD))


def in_place(x):
    dist.all_reduce(total := x.detach().clone())
    return total


def objects(x):
    found = [None]
    dist.all_gather_object(found, len(x))
    dist.broadcast_object_list(found)
    return x * found[0]


def then_raises(x):
    in_place(x)
    raise KeyError


def checked(x):
    y = summed(x)
    assert (y.abs() < 0).all()
    return y


def caught(x):
    y = summed(x)
    try:
        return y[torch.tensor([len(x)]) + (x[0] > 9)]
    except IndexError:
        return summed(y * 2)


def gradient_inside(x):
    return torch.autograd.grad(summed(x.sin()).square().sum(), x, create_graph=True)[0]


def own_group(x):
    group = dist.new_group([0])
    dist.all_reduce(total := x.detach().clone(), group=group)
    dist.destroy_process_group(group)
    return total * x * in_place(x)


class Block(nn.Sequential):
    def __init__(self):
        super().__init__(*(nn.Tanh() for _ in range(4)))

    def forward(self, x):
        y = summed(super().forward(x))
        return y if y.sum() > 0 else -y


BLOCK = Block()
PROGRAMS = {
    "unused": lambda x: (summed(x), in_place(x), x.sin())[-1],
    "empty": lambda x: x.sin() + summed(x[:0]).sum() + in_place(x[:0]).sum(),
    "times_zero": lambda x: x + summed(torch.zeros(1)) * 0,
    "only_its_size": lambda x: x * len(summed(x.detach())),
    "then_a_break": lambda x: summed(x) * in_place(x).sum().item(),
    "barrier": lambda x: (in_place(x), dist.barrier(), x.sin())[-1],
    "block_with_a_break": lambda x: BLOCK(x * x.sum().item()),
    "checkpointed": lambda x: checkpoint(lambda x: summed(x.sin()).exp(), x, use_reentrant=False),
    "reentrant": lambda x: checkpoint(lambda x: summed(x.sin()).exp(), x, use_reentrant=True),
    **{fn.__name__: fn for fn in (objects, then_raises, checked, caught, gradient_inside, own_group)},
}
WHOLE = ("unused", "times_zero", "only_its_size", "empty", "gradient_inside")


def started():
    return dist.group.WORLD._get_sequence_number_for_group()


def outcomes(fn):
    found = []
    for size in (3, 4, 5):
        x, before, result = torch.arange(1.0, size + 1).requires_grad_(), started(), None
        with contextlib.suppress(KeyError, AssertionError):
            y = fn(x)
            in_forward = started() - before
            y.sum().backward()
            result = y, in_forward, x.grad
        found.append((result, started() - before))
    return found


def jit(fn, fullgraph=True):
    return tracefuse.jit(fn, executors=["torch"], on_error="raise", fullgraph=fullgraph)


@pytest.mark.parametrize("name", PROGRAMS)
def test_the_number_of_collectives_is_eagers(name):
    compiled = jit(PROGRAMS[name], fullgraph=name in WHOLE)
    assert_same(outcomes(compiled), outcomes(PROGRAMS[name]))


def test_backward_communicates_only_for_the_gradients_that_are_asked_for():
    def f(x, y):
        hidden = summed(x.sin())
        return hidden, hidden.exp() * summed(y.cos())

    counts = []
    for fn in (f, jit(f)):
        x, y = (torch.ones(3, requires_grad=True) for _ in range(2))
        hidden, out = fn(x, y)
        hidden.register_hook(lambda grad: grad * 2)
        before = started()
        counts.append((torch.autograd.grad(out.sum(), x), started() - before))
    assert_same(*counts)
