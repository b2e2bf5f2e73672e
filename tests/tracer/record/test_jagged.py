"""Jagged nested tensors."""

import copy

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.nested import as_nested_tensor, nested_tensor, nested_tensor_from_jagged
from torch.utils._pytree import tree_leaves, tree_map

import tracefuse
from tests.support.harness import assert_same, computed_by_torch

pytestmark = pytest.mark.filterwarnings("ignore:The PyTorch API of nested tensors")

LENGTHS = [3, 3], [4, 4, 9, 2, 7], [1, 6], [0, 3, 2]


def jagged(lengths, grad=False, device="cpu"):
    rows = [torch.randn(length, 8) for length in lengths]
    return nested_tensor(rows, layout=torch.jagged, requires_grad=grad, device=device)


def from_offsets(lengths, grad=False):
    """It does not know its longest sequence, and is no leaf."""
    values = torch.randn(sum(lengths), 8, requires_grad=grad)
    return nested_tensor_from_jagged(values, torch.tensor([0, *lengths]).cumsum(0))


def values(x):
    return x.values() if isinstance(x, torch.Tensor) and x.is_nested else x


def opened(tree):
    """A ragged size prints as the identity of its offsets."""

    def parts(x):
        if not (isinstance(x, torch.Tensor) and x.is_nested):
            return x
        return x.values(), x.offsets(), x.lengths(), str(x.shape), sorted(x._metadata_cache), x.requires_grad

    return tree_map(parts, tree)


def outcome(fn, args, parameters=()):
    results = fn(*args)
    losses = [values(y).sin().sum() for y in tree_leaves(results) if getattr(y, "requires_grad", False)]
    sources = [x for x in (*args, *parameters) if x.requires_grad]
    gradients = torch.autograd.grad(sum(losses), sources, allow_unused=True) if losses else ()
    return opened(results), [(values(g), str(getattr(g, "shape", None))) for g in gradients]


def check(compiled, fn, *args, parameters=()):
    assert_same(outcome(compiled, args, parameters), outcome(fn, args, parameters))


def heads(x):
    return x.unflatten(-1, (2, 4)).transpose(1, 2)


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.norm, self.up, self.down = nn.LayerNorm(8), nn.Linear(8, 16), nn.Linear(8, 8)
        self.gain = nn.Parameter(torch.randn(8))

    def forward(self, x):
        gate, up = self.up(self.norm(x)).chunk(2, -1)
        return x + F.rms_norm(self.down(F.silu(gate) * up), (8,)) * self.gain


def test_one_compilation_serves_all_lengths_and_batches(executor):
    model = Block().to(executor.device)
    compiled = executor.jit(model)
    for lengths in LENGTHS:
        check(compiled, model, jagged(lengths, True, executor.device), parameters=[*model.parameters()])
    assert tracefuse.cache_misses(compiled) == 1
    assert not executor.fuses or computed_by_torch(compiled) == []


WITH_GRADIENTS = {
    "softmax": lambda x: x.softmax(1),
    "amax": lambda x: x - x.amax(1, keepdim=True),
    "padded": lambda x: x.sin().to_padded_tensor(0.5),
    "values": lambda x: nested_tensor_from_jagged(x.values().cos(), x.offsets()) * x,
    "views": lambda x: heads(x.view(*x.shape[:2], -1).bfloat16().float() * 2),
    "attention": lambda x: F.scaled_dot_product_attention(heads(x.sin()), heads(x), heads(x * 2), scale=0.3),
}
WITHOUT_GRADIENTS = {"sum": lambda x: x.sin().sum(1), "mean": lambda x: (x.mean(1), x.shape[0])}


@pytest.mark.parametrize("name", WITH_GRADIENTS | WITHOUT_GRADIENTS)
def test_calls_along_the_ragged_dimension(cpu, name):
    fn = (WITH_GRADIENTS | WITHOUT_GRADIENTS)[name]
    compiled = cpu.jit(fn)
    for lengths in LENGTHS:
        check(compiled, fn, jagged(lengths, name in WITH_GRADIENTS))
    assert tracefuse.cache_misses(compiled) == 1
    assert name == "attention" or set(computed_by_torch(compiled)) <= {
        "prims.full"
    }  # a length is an empty tensor


def test_attention_to_other_sequences(cpu):
    fn = lambda x, memory: F.scaled_dot_product_attention(heads(x), heads(memory), heads(memory))  # noqa: E731
    compiled = cpu.jit(fn)
    for lengths in LENGTHS[1:3]:
        check(compiled, fn, from_offsets(lengths, True), from_offsets([5, 2, 1, 2, 3][: len(lengths)], True))


def test_attention_that_eager_refuses_raises(cpu):
    fn = lambda x: F.scaled_dot_product_attention(*[heads(x)] * 3, attn_mask=torch.ones(1))  # noqa: E731
    with pytest.raises(ValueError, match="Masks are not yet supported"):
        cpu.jit(fn, fullgraph=False)(jagged([2, 3]))


def test_made_inside_from_plain_tensors(cpu):
    def fn(rows, offsets):
        return nested_tensor_from_jagged(rows, offsets).softmax(-1)

    compiled = cpu.jit(fn)
    for lengths in LENGTHS:
        x = from_offsets(lengths)
        check(compiled, fn, x.values().requires_grad_(), x.offsets())
    assert tracefuse.cache_misses(compiled) == 2


def test_new_offsets_give_a_new_ragged_size(cpu):
    def fn(a, b):
        x = as_nested_tensor([a, b], layout=torch.jagged)
        return x.sin(), x.cos()

    compiled, args = cpu.jit(fn), [torch.randn(n, 8, requires_grad=True) for n in (2, 5)]
    first, second, expected = compiled(*args), compiled(*args), fn(*args)
    assert first[0].shape == first[1].shape != second[0].shape
    found = [(x * y).values() for x, y in (first, expected)]
    assert_same(*((y, torch.autograd.grad(y.sum(), args)) for y in found))


def test_offsets_are_told_apart_by_identity(cpu):
    fn = lambda x, y: x + y if x.shape == y.shape else x * 2  # noqa: E731
    compiled, x = cpu.jit(fn), jagged([2, 3])
    for y in x.sin(), jagged([2, 3]), x.cos():
        check(compiled, fn, x, y)
    with pytest.raises(RuntimeError, match="cannot call binary pointwise"):
        cpu.jit(torch.add, fullgraph=False)(x, jagged([2, 3]))


def test_one_that_is_held_by_an_object(cpu):
    holder = nn.Module()
    fn = lambda: (holder.x * holder.x.shape[0], holder.x.offsets() + 1)  # noqa: E731
    compiled = cpu.jit(fn)
    for lengths in LENGTHS:
        holder.x = jagged(lengths)
        check(compiled, fn)


@pytest.mark.parametrize("kind", ["holes", "transposed", "tokens", "one sequence", "inference", "dynamic"])
def test_other_kinds_of_argument(cpu, kind):
    table = torch.randn(9, 8)
    fn = (lambda x: F.embedding(x, table) * 2) if kind == "tokens" else (lambda x: x.sin() * x)
    make = {
        "holes": lambda n: torch.nested.narrow(
            torch.randn(len(n), 11, 8), 1, 1, torch.tensor(n), torch.jagged
        ),
        "transposed": lambda n: heads(jagged(n, True)),
        "tokens": lambda n: nested_tensor([torch.randint(9, (k,)) for k in n], layout=torch.jagged),
        "one sequence": lambda n: jagged(n[-1:], True),
    }.get(kind, jagged)
    compiled = cpu.jit(fn, dynamic=True if kind == "dynamic" else None)
    with torch.inference_mode(kind == "inference"):
        for lengths in LENGTHS:
            check(compiled, fn, make(lengths))
    assert tracefuse.cache_misses(compiled) <= 2


def test_a_write_to_an_argument(cpu):
    fn = lambda x: x.mul_(2).sin()  # noqa: E731
    x = jagged([2, 3])
    twin = x.clone()
    assert_same(opened((cpu.jit(fn)(x), x)), opened((fn(twin), twin)))


def test_a_whole_training_step(cpu):
    def step(model, x):
        loss = model(x).values().square().mean()
        loss.backward()
        return loss.detach()

    model = Block()
    twin, compiled = copy.deepcopy(model), cpu.jit(step)
    for x in map(jagged, LENGTHS):
        assert_same(compiled(model, x), step(twin, x))
    assert_same(*([p.grad for p in m.parameters()] for m in (model, twin)))


@pytest.mark.filterwarnings("ignore::tracefuse.TracefuseWarning")
def test_on_another_device_it_keeps_its_ragged_size(cpu):
    x = jagged([2, 3])
    assert cpu.jit(lambda x: x.sin().to("meta"), fullgraph=False)(x).shape == x.shape


BREAKS = {
    "unbind": lambda x: torch.cat((x * 2).unbind()[::-1]),
    "ragged size": lambda x: (x * 2, str(x.size(1))),
    "returned shape": lambda x: x.sin().shape,
    "unknown longest": lambda x: x.softmax(1).to_padded_tensor(0.0),
    "matmul": lambda x: x @ x.values()[:2].T,
}


@pytest.mark.filterwarnings("ignore::tracefuse.TracefuseWarning")
@pytest.mark.parametrize("name", BREAKS)
def test_what_cannot_be_recorded_gives_eagers_result(cpu, name):
    compiled = cpu.jit(BREAKS[name], fullgraph=False)
    for lengths in LENGTHS[:3]:
        x = from_offsets(lengths, True)
        twin = nested_tensor_from_jagged(x.values(), x.offsets())
        assert_same(outcome(compiled, [x]), outcome(BREAKS[name], [twin]))
    with pytest.raises(tracefuse.GraphBreakError):
        cpu.jit(BREAKS[name])(from_offsets([2, 3], True))
