"""Communication between ranks. Every rank must start the same collectives in the same order.

A trace holds them as torch's functional collectives, each followed by its `wait_tensor`. Passes treat them as
effects: they are never dropped, merged, reordered or computed again in backward.
"""

from collections.abc import Callable, Iterable
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from tracefuse.tracer.errors import Unsupported
from tracefuse.tracer.torch_private import OpOverload, finished_work, pytree
from tracefuse.tracer.trace import Builder, Kind, Op, Symbol, Trace, Value, flatten, leaves

NAMESPACES = ("c10d", "c10d_functional", "_c10d_functional", "_c10d_functional_autograd", "_dtensor")
_PREFIXES = tuple(f"torch.ops.{namespace}." for namespace in NAMESPACES)
_functional = torch.ops._c10d_functional
_DIFFERENTIABLE = ("all_reduce", "all_gather_into_tensor", "reduce_scatter_tensor", "all_to_all_single")

# Its first argument, once the others exist.
_after = Symbol("after", Kind.VIEW, lambda x, *others: x)


def is_collective(op: Op) -> bool:
    return op.symbol.name.startswith(_PREFIXES)


def communicates(trace: Trace) -> bool:
    return any(map(is_collective, flatten(trace.ops)))


def held_back(ops: list[Op], cotangents: Iterable[Value | None]) -> list[Op]:
    """Keep the collectives of a backward formula in backward, even those that read no cotangent."""
    if not any(map(is_collective, ops)):
        return ops
    anchors = tuple(filter(None, cotangents))
    later = set(anchors)
    with Builder() as builder:
        for op in ops:
            if is_collective(op) and later.isdisjoint(op.inputs):
                first, builder.line = op.inputs[0], op.line
                op = op.reading({first: builder.add(_after, (first, *anchors), {}, Value(first.type))})
                later.update(op.inputs)
            if not later.isdisjoint(op.inputs):
                later.update(op.outputs)
            builder.append(op)
    return builder.ops


def overlapped(trace: Trace) -> Trace:
    """Start each collective once its input exists, and wait for it only where its result is first read."""
    ops: list[Op] = []
    started: set[Value] = set()
    delayed: dict[Value, list[Op]] = {}  # a wait and the views of its result, under each of their values

    def release(values: Iterable[Value]) -> None:
        for waiting in filter(None, map(delayed.get, values)):
            ops.extend(waiting)
            waiting.clear()

    for op in trace.ops:
        if op.symbol.name.startswith("torch.ops._c10d_functional.wait_tensor.") and op.inputs[0] in started:
            release(op.inputs)
            delayed[op.inputs[0]] = delayed[op.outputs[0]] = [op]
        elif op.symbol.kind is Kind.VIEW and len(op.inputs) == 1 and (waiting := delayed.get(op.inputs[0])):
            waiting.append(op)
            delayed.update(dict.fromkeys(op.outputs, waiting))
        else:
            release(op.inputs)
            if is_collective(op) and "wait_tensor" not in op.symbol.name:
                started.update(op.outputs)
                _start_early(op, ops)
            else:
                ops.append(op)
    release(delayed)
    return trace.after(trace.stage, ops)


def _is_product(op: Op) -> bool:
    return op.symbol.name in ("aten.mm.default", "aten.bmm.default")


def _start_early(start: Op, ops: list[Op]) -> None:
    """It takes along the views and one matrix product, neither of which writes over a buffer.

    It passes no wait, or all results would be held at once.
    """
    moved, passed, needed = [start], [], set(start.inputs)
    while ops and ops[-1].outputs and not is_collective(ops[-1]):
        if needed.isdisjoint(ops[-1].outputs):
            passed.append(ops.pop())
        elif ops[-1].symbol.kind is Kind.VIEW or (_is_product(ops[-1]) and not any(map(_is_product, moved))):
            moved.append(ops.pop())
            needed.update(moved[-1].inputs)
        else:
            break
    ops += reversed([*passed, *moved])


def forget_constants(arguments: Any) -> None:
    """A fake of `torch.tensor(3)` knows its value, so torch would really communicate, and trust it after."""
    for fake in leaves(arguments, Tensor):
        if fake.constant is not None:
            fake.fake_mode.fake_tensor_converter.invalidate_constant_aliases(fake.constant)


def awaited(arguments: Any) -> Any:
    """`arguments` with the results of eager's collectives as plain tensors; None if it has none."""

    def is_in_flight(item: Any) -> bool:
        return type(item).__name__ == "AsyncCollectiveTensor"

    if not any(map(is_in_flight, leaves(arguments, Tensor))):
        return None
    return pytree.tree_map_only(is_in_flight, _functional.wait_tensor, arguments)


def require_recordable(op: OpOverload, has_gradient: bool) -> None:
    """Refuse the functional operators that write, pair up two ranks, or lack a gradient that is wanted."""
    name = op.overloadpacket.__name__.removesuffix("_coalesced")
    if name not in (*_DIFFERENTIABLE, "wait_tensor") and (name != "broadcast" or has_gradient):
        raise Unsupported(f"{op} communicates in a way that is not recorded")


# `torch.distributed.all_reduce` and its kin write into their arguments. Each rule takes the arguments of such
# an operator, and returns the tensors that it writes and their new contents.

Writes = tuple[list[Tensor], list[Tensor]]


def _group(boxed: Any) -> tuple[int, str]:
    group = dist.ProcessGroup.unbox(boxed)
    return group.size(), group.group_name


def _reduction(boxed: Any) -> str:
    name = dist.ReduceOp.RedOpType(boxed.op()).name.lower()  # type: ignore[call-arg]
    if name == "premul_sum":
        raise Unsupported("a reduction with a factor is not recorded")
    return name


def _all_reduce(tensors: list[Tensor], group: Any, op: Any, *options: Any) -> Writes:
    return tensors, [_functional.all_reduce(x, _reduction(op), _group(group)[1]) for x in tensors]


def _broadcast(tensors: list[Tensor], group: Any, root: int, *options: Any) -> Writes:
    return tensors, [_functional.broadcast(x, root, _group(group)[1]) for x in tensors]


def _all_gather(out: Tensor, x: Tensor, group: Any, *options: Any) -> Writes:
    return [out], [_functional.all_gather_into_tensor(x, *_group(group))]


def _reduce_scatter(out: Tensor, x: Tensor, group: Any, op: Any, *options: Any) -> Writes:
    return [out], [_functional.reduce_scatter_tensor(x, _reduction(op), *_group(group))]


_IN_PLACE: dict[str, Callable[..., Writes]] = {
    "allreduce_": _all_reduce,
    "broadcast_": _broadcast,
    "_allgather_base_": _all_gather,
    "_reduce_scatter_base_": _reduce_scatter,
}


def as_functional(op: OpOverload, args: tuple[Any, ...], write: Callable[[Tensor, Tensor], None]) -> Any:
    """Run an in-place collective on fakes as its functional form, and return what it would."""
    rule = _IN_PLACE.get(op.overloadpacket.__name__)
    if rule is None or not all(x.is_contiguous() for x in leaves(args, Tensor)):
        raise Unsupported(f"{op} communicates in a way that is not recorded")
    for target, new in zip(*rule(*args), strict=True):
        if (target.shape, target.dtype) != (new.shape, new.dtype):
            raise Unsupported(f"the output of {op} has another shape or dtype than its result")
        write(target, _functional.wait_tensor(new))
    return args[0], finished_work()
