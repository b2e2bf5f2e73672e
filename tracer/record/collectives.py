"""Communication between ranks. Every rank must start the same collectives in the same order.

A trace holds them as torch's functional collectives, each followed by its `wait_tensor`. Passes treat them as
effects: they are never dropped, merged, reordered or computed again in backward.
"""

import sys
import traceback
from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from tracefuse.tracer.errors import Unsupported, is_user_file
from tracefuse.tracer.state.bytecode import catching
from tracefuse.tracer.subclasses import is_in_flight
from tracefuse.tracer.torch_private import OpOverload, finished_work, pytree
from tracefuse.tracer.trace import leaves

_functional = torch.ops._c10d_functional
_DIFFERENTIABLE = ("all_reduce", "all_gather_into_tensor", "reduce_scatter_tensor", "all_to_all_single")


def would_catch_an_error() -> bool:
    """Whether the program that is being recorded, if it may communicate, is inside a `try` with an `except`.

    Only an eager run can reach that handler, and a call that has communicated is not run again.
    """
    if not (dist.is_available() and dist.is_initialized()):
        return False
    for frame, _ in traceback.walk_stack(sys._getframe()):
        if frame.f_globals.get("__name__") == f"{__package__}.capture":
            break
        if is_user_file(frame.f_code.co_filename) and any(frame.f_lasti in r for r in catching(frame.f_code)):
            return True
    return False


def awaited(arguments: Any) -> Any:
    """`arguments` with the results of eager's collectives as plain tensors; None if it has none."""
    try:
        if not any(map(is_in_flight, leaves(arguments, Tensor))):
            return None
    except RecursionError:  # nested too deeply to be recorded, or in a cycle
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
