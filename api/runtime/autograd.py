"""Runs a compiled program, and gives its outputs the edges in autograd's graph that eager's would have."""

import weakref
from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor

from tracefuse.executors.fusion.in_place import undone_on_error
from tracefuse.tracer import reference, torch_private
from tracefuse.tracer.tensors import versions_of

from .backward import Call, NodeState, run_backward, sizes
from .entry import Entry
from .keeping import ANCHOR, Packed
from .program import Program

Effects = Mapping[int, Callable[..., Any]]  # the early ones of `split_effects`


def compute(entry: Entry, inputs: list[Any], scalars: tuple[Any, ...]) -> tuple[Tensor, ...]:
    """The pure part of a call: if it raises, nothing has changed."""
    capture = entry.capture
    tensors = inputs if entry.scalars is None and not capture.owners else inputs[: len(capture.trace.inputs)]
    owners = {part: inputs[owner] for part, owner in capture.owners.items()} if capture.owners else None
    if not (entry.under_autocast or entry.needs_grad_mode or entry.program.is_journaled):
        return run(entry.program, tensors, scalars, entry.early_effects, owners)
    with torch_private._DisableAutocast(), torch.set_grad_enabled(entry.program.trains), undone_on_error():
        return run(entry.program, tensors, scalars, entry.early_effects, owners)


def run(
    program: Program,
    inputs: list[Tensor],
    scalars: tuple[Any, ...],
    effects: Effects | None = None,
    owners: Mapping[int, Tensor] | None = None,
) -> tuple[Tensor, ...]:
    """Call it with autocast off, and for a program that trains with gradients on.

    `owners` are the tensor subclasses that some inputs are parts of. Only their versions show a write.
    """
    given = _for_writing(program, inputs) if program.overwritten else inputs
    if torch.is_grad_enabled() and any(program.signature.requires_grad):
        torch_private._set_grad_enabled(False)
        try:
            results = program.forward(*given, *scalars)
        finally:
            torch_private._set_grad_enabled(True)
    else:
        results = program.forward(*given, *scalars)
    if program.maybe_views:
        # Autograd restricts writes to a view made out of its sight; to the caller these are fresh tensors.
        fresh = list(results)
        for at in program.maybe_views:
            fresh[at] = fresh[at].detach() if fresh[at]._is_view() else fresh[at]
        results = tuple(fresh)
    return _connect(program, inputs, results, scalars, effects, owners) if program.trains else results


def _for_writing(program: Program, inputs: list[Tensor]) -> list[Tensor]:
    """Aliases, as new values may get a history. Under hooks for saved tensors, which may raise, copies."""
    given, is_hooked = list(inputs), torch_private.saved_tensor_hooks(True) is not None
    for position in program.overwritten:
        x = inputs[position].data
        given[position] = reference.copy(x, x.stride()) if is_hooked else x
    return given


def _connect(
    program: Program,
    inputs: list[Tensor],
    results: tuple[Tensor, ...],
    scalars: tuple[Any, ...],
    effects: Effects | None,
    owners: Mapping[int, Tensor] | None,
) -> tuple[Tensor, ...]:
    tape, slots = program.tape, [*inputs, *results]
    slots += [copy(slots[slot]) for copy, slot in tape.copies]
    # Hooks get all that is kept, and under them autograd checks no versions.
    is_hooked = torch_private.saved_tensor_hooks(True) is not None
    held = [slots[slot] for slot in tape.second_order]
    call = Call(program, scalars, run, versions_of(held))
    second_order = Packed(held) if is_hooked and held else held
    before: dict[int, Tensor] = {}  # the history that inputs had before an effect wrote to them
    for position, node in enumerate(tape.nodes):
        saved = [slots[slot] for slot in node.saved]
        if is_hooked:
            state = NodeState(call, node, Packed(saved), second_order, None, [])
        else:
            watched = [owners.get(slot, slots[slot]) if owners else slots[slot] for slot in node.watched]
            state = NodeState(call, node, saved, second_order, watched, versions_of(watched))
        for type in node.hidden:
            shape = sizes(call, type.shape)
            slots.append(torch.empty_strided(shape, [0] * len(shape), dtype=type.dtype, device=type.device))
        edges = [before.get(slot, slots[slot]) for slot in node.inputs] or [ANCHOR]
        made = _apply(state, [slots[slot] for slot in node.outputs], *edges)
        for slot, tensor in zip(node.outputs, made):
            slots[slot] = tensor
            if effects and slot in effects:
                later = {read for other in tape.nodes[position + 1 :] for read in other.inputs}
                for read in later.intersection(program.signature.mutated).difference(before):
                    before[read] = inputs[read] if inputs[read].is_leaf else inputs[read].clone()
                (slots[slot],) = effects[slot](*slots[: len(inputs) + program.outputs], *scalars)
    outputs = tuple(slots[len(inputs) : len(inputs) + program.outputs])
    call.outputs = [*map(weakref.ref, outputs)]
    return outputs


class CompiledFunction(torch.autograd.Function):
    """A node. The kernels of the whole forward have run already."""

    @staticmethod
    def forward(ctx: Any, state: NodeState, outputs: list[Tensor], *inputs: Tensor) -> tuple[Tensor, ...]:
        ctx.state = state
        ctx.set_materialize_grads(False)
        return tuple(outputs)

    @staticmethod
    def backward(ctx: Any, *cotangents: Tensor | None) -> tuple[Tensor | None, ...]:
        with torch_private._DisableAutocast():
            return None, None, *(run_backward(ctx, cotangents) or [None])


# A function under `torch.compile` may call `backward()`, and Dynamo is then still watching for new frames.
torch_private.hide_from_dynamo(CompiledFunction.backward.__code__)
# `Function.apply` only adds support for torch.func, under which nothing is compiled.
_apply = super(torch.autograd.Function, CompiledFunction).apply  # type: ignore[misc]
