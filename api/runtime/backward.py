"""Runs the backward of one node, and raises where eager's would."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor

from tracefuse.pipeline import compile_backward, compile_gradients, compile_unfused
from tracefuse.tracer import expr, philox, prims, reference, torch_private
from tracefuse.tracer.analysis import union
from tracefuse.tracer.errors import TracefuseError
from tracefuse.tracer.layout import Shape, dense_strides, memory_order
from tracefuse.tracer.record.subclass_gradients import is_subclass_node
from tracefuse.tracer.subclasses import awaited
from tracefuse.tracer.tensors import is_wrapped, versions_of
from tracefuse.tracer.trace import TensorType, Trace, flatten, with_inner
from tracefuse.tracer.traits import communicates

from .keeping import Packed
from .program import Node, Program

_MOST_VARIANTS = 8  # of a node's backward; further layouts of cotangents are copied into the usual one
_FREED = (
    "Trying to backward through the graph a second time (or directly access saved tensors after they have "
    "already been freed). Specify retain_graph=True if you need to backward through the graph a second time."
)
_MODIFIED = "one of the variables needed for gradient computation has been modified by an inplace operation"

Gradients = Sequence[Tensor | None]


@dataclass(slots=True, eq=False)
class Call:
    """What the nodes of one call share."""

    program: Program
    scalars: tuple[Any, ...]
    run: Callable[..., tuple[Tensor, ...]]  # runs the program of a second derivative
    versions: list[int]  # of what a second derivative starts from
    outputs: Sequence[Callable[[], Tensor | None]] = ()  # weak references


@dataclass(slots=True, eq=False)
class NodeState:
    call: Call
    node: Node
    saved: list[Tensor] | Packed | None  # None once freed
    second_order: list[Tensor] | Packed | None
    watched: list[Tensor] | None
    versions: list[int]
    spent: int = 0  # a bit for each saver that eager would have freed


def sizes(call: Call, shape: Shape) -> tuple[int, ...]:
    if not call.scalars:
        return shape  # type: ignore[return-value]
    values = dict(zip(call.program.stages[-1].scalars, call.scalars))
    return tuple(expr.evaluate(size, values.__getitem__) for size in shape)


def run_backward(ctx: Any, cotangents: Gradients) -> Gradients:
    state: NodeState = ctx.state
    node = state.node
    cotangents = [g if type(g) is Tensor else awaited(g) for g in cotangents]
    present = tuple([g is not None for g in cotangents])
    if not (node.inputs and any(present)):
        return [None] * len(node.inputs)
    wanted = None if torch_private._is_checkpoint_valid() or _runs_for_its_input(state) else _wanted(ctx)
    everything = (1 << len(node.savers)) - 1
    savers = everything if wanted is None else _savers_on_the_way(state, wanted)
    if state.saved is None or savers & state.spent:
        raise RuntimeError(_FREED)
    if state.watched is not None and (node.is_overwritten or versions_of(state.watched) != state.versions):
        _require_intact(state, savers, present, wanted)
    elif wanted is not None and len(node.variants) >= _MOST_VARIANTS and not communicates(node.backward):
        wanted = None
    is_last = False
    if not torch_private._get_current_graph_task_keep_graph():
        state.spent |= savers
        is_last = state.spent == everything
    if not torch.is_grad_enabled():
        return _first_order(state, cotangents, present, wanted, is_last)
    gradients = _differentiable(state, cotangents, wanted)
    _release(state, is_last)
    return gradients


def _release(state: NodeState, is_last: bool) -> None:
    """As in eager, a node that keeps nothing can run any number of times."""
    if is_last:
        state.saved = None if state.node.saved or state.node.savers else []
        state.second_order = state.watched = None


def _runs_for_its_input(state: NodeState) -> bool:
    """A node runs only if a gradient is wanted of it, or else one of its outputs is to keep its own."""
    outputs = (output() for output in state.call.outputs)
    return len(state.node.inputs) == 1 and not any(y is not None and y.retains_grad for y in outputs)


def _wanted(ctx: Any) -> tuple[bool, ...] | None:
    """Which gradients `autograd.grad` or `backward(inputs=...)` needs of this node; None if all."""

    def is_wanted(edge: Any) -> bool:
        try:
            return edge is not None and torch_private._will_engine_execute_node(edge)
        except RuntimeError:  # it is asked about a leaf whose gradient `autograd.grad` is to return
            return True

    wanted = tuple([is_wanted(edge) for edge, _ in ctx.next_functions])
    return None if all(wanted) else wanted


def _savers_on_the_way(state: NodeState, wanted: Sequence[bool]) -> int:
    """A bit for each saver that eager would run. A gradient for another node may need any of them."""
    count = len(state.call.program.trace.inputs)
    inputs = union(1 << slot if slot < count else -1 for slot, flag in zip(state.node.inputs, wanted) if flag)
    return union(1 << at for at, saver in enumerate(state.node.savers) if saver.inputs & inputs)


def _require_intact(
    state: NodeState, savers: int, present: tuple[bool, ...], wanted: tuple[bool, ...] | None
) -> None:
    """A tensor has been written to. That is an error if eager or our backward needs it."""
    program, node = state.call.program, state.node
    run = [saver for at, saver in enumerate(node.savers) if savers >> at & 1]
    if any(saver.is_overwritten for saver in run):
        raise RuntimeError(f"{_MODIFIED} in {program.trace.name}")
    read = {
        slot for slot, flag in zip(node.saved, compile_unfused(program, node, present, wanted)[1]) if flag
    }
    for slot, now, then in zip(node.watched, versions_of(state.watched or ()), state.versions):
        origin, inputs = program.tape.origins[slot], program.trace.inputs
        if now != then and (slot in read or any(origin in saver.tensors for saver in run)):
            name = f"the input {inputs[origin].name}" if origin < len(inputs) else "a result"
            raise RuntimeError(f"{_MODIFIED}: {name} of {program.trace.name} is at version {now}, not {then}")


def _laid_out(call: Call, x: Tensor, type: TensorType) -> Tensor:
    """As the kernels expect it: a hook or `.data =` may have changed that."""
    x = x if x.device == type.device else x.to(type.device)
    if type.shape == (philox.LENGTH,) and philox.has_mask(x):
        return x
    return reference.conform(x, sizes(call, type.shape), sizes(call, type.strides), type.dtype)


def _plain(cotangent: Tensor) -> Tensor:
    """Kernels read memory as it lies."""
    if cotangent.layout != torch.strided:
        return cotangent.to_dense()
    return cotangent.clone() if cotangent._is_zerotensor() else cotangent.resolve_conj().resolve_neg()


def _cotangent_type(state: NodeState, cotangent: Tensor, usual: TensorType) -> TensorType:
    """The usual one, unless a library call would notice. With sizes that vary, the order of dims is kept."""
    if not state.node.layouts_matter or is_wrapped(cotangent) or cotangent.layout != torch.strided:
        return usual
    strides: Shape = cotangent.stride()
    if state.call.scalars and any(strides):
        strides = dense_strides(usual.shape, memory_order(tuple(cotangent.shape), strides))
    return replace(usual, strides=strides)


def _first_order(
    state: NodeState,
    cotangents: Gradients,
    present: tuple[bool, ...],
    wanted: tuple[bool, ...] | None,
    is_last: bool,
) -> Gradients:
    call, node, saved = state.call, state.node, state.saved
    is_hooked = isinstance(saved, Packed)
    inputs = saved.unpack() if isinstance(saved, Packed) else list(saved or ())
    del saved
    for position in range(len(inputs)) if is_hooked else node.exposed:
        type = node.backward.inputs[position].type
        if position in node.exposed or inputs[position].device == type.device:  # not attention's seeds
            inputs[position] = _laid_out(call, inputs[position], type)
    if any(map(is_wrapped, cotangents)):
        by_torch, _ = compile_unfused(call.program, node, present, wanted)
        _release(state, is_last)
        return by_torch(*inputs, *[g for g in cotangents if g is not None], *call.scalars)
    strides: list[Shape | None] = []
    may_specialize = not call.scalars and len(node.variants) < _MOST_VARIANTS
    for cotangent, type in zip(cotangents, node.cotangents):
        if cotangent is None:
            strides.append(None)
            continue
        cotangent = _plain(cotangent)
        actual = cotangent.stride()
        if may_specialize or actual == type.strides or not any(actual):
            strides.append(actual)
            inputs.append(cotangent)
        else:
            type = _cotangent_type(state, cotangent, type)
            strides.append(type.strides)
            inputs.append(_laid_out(call, cotangent, type))
    run = compile_backward(call.program, node, tuple(strides), wanted, is_last and not is_hooked).run
    _release(state, is_last)
    return run(inputs, *call.scalars)


def _differentiable(state: NodeState, cotangents: Gradients, wanted: tuple[bool, ...] | None) -> Gradients:
    """Gradients that have a graph, for `create_graph=True`. They are computed again from the inputs."""
    call, node = state.call, state.node
    if any(map(is_subclass_node, node.segment.ops)):
        raise TracefuseError(
            f"create_graph=True is not supported through the tensor subclasses in {call.program.trace.name}: "
            "call it without jit"
        )
    outputs = [output() for output in call.outputs]
    linked = tuple(y is not None and _is_output_of(y, call) for y in outputs)
    tracked = tuple(g.requires_grad for g in cotangents if g is not None)
    types = zip(cotangents, node.cotangents)
    strides = tuple(None if g is None else _cotangent_type(state, g, type).strides for g, type in types)
    program, exists, read = compile_gradients(call.program, node, strides, wanted, linked, tracked)
    held = state.second_order
    given: list[Any] = held.unpack(again=True) if isinstance(held, Packed) else list(held or ())
    if held is None and any(position < len(call.versions) for position in read):
        raise RuntimeError(_FREED)
    if isinstance(held, list):
        now = versions_of(held)
        for position, x in zip(read, program.trace.inputs):
            if position < len(now) and now[position] != call.versions[position]:
                raise TracefuseError(f"with create_graph=True, {_MODIFIED}: {x.name} of {program.trace.name}")
    given = given or [None] * len(call.versions)
    given += [y for y, flag in zip(outputs, linked) if flag]
    given += [g if is_wrapped(g) else _plain(g) for g in cotangents if g is not None]
    draws = range(len(call.program.tape.held), len(call.versions))  # attention's seeds are on the host
    inputs = [
        given[p] if p in draws or is_wrapped(given[p]) else _laid_out(call, given[p], x.type)
        for p, x in zip(read, program.trace.inputs)
    ]
    if any(map(is_wrapped, cotangents)):
        found = iter(_by_torch(program.trace)(*inputs, *call.scalars))
    else:
        found = iter(call.run(program, inputs, call.scalars))
    return [next(found) if flag else None for flag in exists]


def _is_output_of(y: Tensor, call: Call) -> bool:
    """A write in place or `detach_` gives a tensor another history."""
    state = getattr(y.grad_fn, "state", None)
    return isinstance(state, NodeState) and state.call is call


def _by_torch(trace: Trace) -> Callable[..., Any]:
    """`trace` as torch calls, which torch's autograd follows. It would not follow a gradient marker."""
    if any(
        op.symbol in (prims.custom_gradient, prims.keep_gradient) for op in with_inner(trace.ops, flatten)
    ):
        raise TracefuseError(
            "with create_graph=True, a compiled function that has a custom gradient takes no batched or "
            "subclassed gradient"
        )
    return trace.python_callable()
