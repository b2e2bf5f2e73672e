"""Makes a compiled program one node of torch's autograd graph."""

import weakref
from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from tracefuse.pipeline import compile_backward, compile_gradients, compile_unfused
from tracefuse.tracer import expr, prims, reference, torch_private
from tracefuse.tracer.errors import TracefuseError
from tracefuse.tracer.layout import Shape, dense_strides, memory_order
from tracefuse.tracer.tensors import is_wrapped, versions_of
from tracefuse.tracer.trace import TensorType, Trace, flatten

from .entry import Entry
from .output_edges import Link, linked
from .program import Program

_MAX_BACKWARDS = 8  # specialised on the cotangents' strides; further ones are copied into the usual layout


def compute(entry: Entry, inputs: list[Any], scalars: tuple[Any, ...]) -> tuple[Tensor, ...]:
    """The pure part of a call: if it raises, nothing has changed."""
    tensors = inputs if entry.scalars is None else inputs[: len(entry.capture.trace.inputs)]
    if entry.unrelated:
        tensors = [x.detach() if i in entry.unrelated else x for i, x in enumerate(tensors)]
    if not (entry.under_autocast or entry.needs_grad_mode):
        return run(entry.program, tensors, scalars)
    with torch_private._DisableAutocast(), torch.set_grad_enabled(entry.program.trains):
        return run(entry.program, tensors, scalars)


def run(program: Program, inputs: list[Tensor], scalars: tuple[Any, ...]) -> tuple[Tensor, ...]:
    """Call it with autocast off, and for a program that trains with gradients on."""
    if program.trains:
        for position in program.tape.held_as_copies:
            inputs = [*inputs[:position], inputs[position].clone(), *inputs[position + 1 :]]
        outputs = _apply(program, scalars, *inputs)
        if program.tape.feeders and outputs[next(iter(program.tape.feeders))].requires_grad:
            return linked(outputs, program.tape.feeders, _up_to_outputs)
        return outputs
    if not torch.is_grad_enabled() or not any(program.signature.requires_grad):
        return _fresh(program, program.forward(*inputs, *scalars))
    with torch.no_grad():
        return _fresh(program, program.forward(*inputs, *scalars))


def _fresh(program: Program, outputs: tuple[Tensor, ...]) -> tuple[Tensor, ...]:
    """Autograd restricts writes to a view made out of its sight; to the caller these are fresh tensors."""
    if not program.maybe_views:
        return outputs
    return tuple([x.detach() if x._is_view() else x for x in outputs])


class CompiledFunction(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, program: Program, scalars: tuple[Any, ...], *inputs: Tensor) -> tuple[Tensor, ...]:
        results = program.forward(*inputs, *scalars)
        kept = program.outputs + len(program.tape.draws)
        outputs = _fresh(program, results[: program.outputs])
        held = [*[inputs[position] for position in program.tape.held], *results[program.outputs : kept]]
        ctx.program, ctx.scalars, ctx.saved_count = program, scalars, len(results) - kept
        saved = list(results[kept:])
        for position in program.tape.borrowed:
            if saved[position].is_inference():
                saved[position] = saved[position].clone()
        ctx.hooked = torch_private.saved_tensor_hooks(True) is not None
        if not ctx.hooked:
            # Only a second derivative needs these, so a write to one must not make the first fail.
            ctx.held, ctx.borrowed = (held, versions_of(held)), ()
            ctx.save_for_backward(*saved)
            if len(program.tape.cotangents) > 1:
                ctx.versions = versions_of([saved[position] for position in program.tape.exposed])
        else:  # checkpointing or offloading: keep nothing that the hooks do not see, and check versions
            ctx.held, ctx.originals = None, _watching(held)
            ctx.borrowed = _watching(saved[position] for position in program.tape.borrowed)
            ctx.devices = [x.device for x in (*saved, *held)]  # a hook may move them
            ctx.save_for_backward(*saved, *held)
        ctx.rest, ctx.unpacked, ctx.bypassed = None, None, []
        ctx.set_materialize_grads(False)
        if not all(program.signature.differentiable):
            ctx.mark_non_differentiable(
                *[x for x, flag in zip(outputs, program.signature.differentiable) if not flag]
            )
        return outputs

    @staticmethod
    def backward(ctx: Any, *arriving: Tensor | None) -> tuple[Tensor | None, ...]:
        program: Program = ctx.program
        cotangents = [g for g, flag in zip(arriving, program.signature.differentiable) if flag]
        with torch_private._DisableAutocast():
            gradients = (
                _from_inputs(ctx, arriving) if torch.is_grad_enabled() else _first_order(ctx, cotangents)
            )
        ctx.unpacked = None
        while ctx.bypassed:
            task, more = ctx.bypassed.pop()
            if task == torch_private._current_graph_task_id():
                gradients = [a if b is None else b if a is None else a + b for a, b in zip(gradients, more)]
        found = iter(gradients)
        return None, None, *[next(found) if flag else None for flag in program.signature.requires_grad]


# A function under `torch.compile` may call `backward()`, and Dynamo is then still watching for new frames.
torch_private.hide_from_dynamo(CompiledFunction.backward.__code__)
torch_private.hide_from_dynamo(Link.backward.__code__)
# `Function.apply` only adds support for torch.func, under which nothing is compiled.
_apply = super(torch.autograd.Function, CompiledFunction).apply  # type: ignore[misc]


def _saved(ctx: Any, wanted: Sequence[bool] | None = None) -> list[Tensor]:
    """The saved tensors, laid out as the kernels expect: a hook or `.data =` may have changed that."""
    program: Program = ctx.program
    task = torch_private._current_graph_task_id()
    if ctx.unpacked is not None and ctx.unpacked[0] == task:  # a checkpoint unpacks only once
        return list(ctx.unpacked[1])
    try:
        saved = list(ctx.saved_tensors) if wanted is None or ctx.hooked else _unpack_some(ctx, wanted)
        if _has_changed(ctx.borrowed):
            raise RuntimeError("it has been modified by an inplace operation")
    except RuntimeError as error:
        if "inplace operation" not in str(error) or not program.tape.borrowed:
            raise
        raise TracefuseError(
            f"a tensor that backward needs was changed in place. To save memory, tracefuse kept the input "
            f"{', '.join(program.tape.borrowed.values())} where eager keeps a larger result of it. "
            f"Change it after backward, or pass save_inputs=False to jit. Torch said: {error}"
        ) from None
    for position in range(len(saved)) if ctx.hooked else program.tape.exposed:
        if saved[position] is not None:
            device = ctx.devices[position] if ctx.hooked else None
            saved[position] = _laid_out(ctx, saved[position], program.tape.saved[position], device)
    ctx.unpacked = (task, tuple(saved)) if ctx.hooked else None
    return saved


def _unpack_some(ctx: Any, wanted: Sequence[bool]) -> list[Any]:
    """As in eager, what only an absent cotangent needs may have been changed in place."""
    saved = [x.data if flag else None for x, flag in zip(ctx._raw_saved_tensors, wanted)]
    now = versions_of([saved[position] for position in ctx.program.tape.exposed])
    if any(wanted[p] and a != b for p, a, b in zip(ctx.program.tape.exposed, now, ctx.versions)):
        return list(ctx.saved_tensors)  # raises torch's own error
    return saved


def _sizes(ctx: Any, shape: Shape) -> tuple[int, ...]:
    if not ctx.scalars:
        return shape  # type: ignore[return-value]
    values = dict(zip(ctx.program.stages[-1].scalars, ctx.scalars))
    return tuple(expr.evaluate(size, values.__getitem__) for size in shape)


def _laid_out(ctx: Any, x: Tensor, type: TensorType, device: torch.device | None = None) -> Tensor:
    device = device or type.device
    x = x if x.device == device else x.to(device)
    return reference.conform(x, _sizes(ctx, type.shape), _sizes(ctx, type.strides), type.dtype)


def _cotangent_type(ctx: Any, cotangent: Tensor, usual: TensorType) -> TensorType:
    """The usual one, unless a library call would notice. With sizes that vary, the order of dims is kept."""
    if not ctx.program.tape.layouts_matter or is_wrapped(cotangent) or cotangent.layout != torch.strided:
        return usual
    strides: Shape = cotangent.stride()
    if ctx.scalars and any(strides):
        strides = dense_strides(usual.shape, memory_order(tuple(cotangent.shape), strides))
    return replace(usual, strides=strides)


def _first_order(ctx: Any, cotangents: list[Tensor | None]) -> Sequence[Tensor | None]:
    program: Program = ctx.program
    present = tuple([g is not None for g in cotangents])
    is_last = not torch_private._get_current_graph_task_keep_graph()
    if ctx.rest is not None:
        inputs = _from_rest(ctx, present)
    elif all(present) or not any(present):
        inputs = _saved(ctx)[: ctx.saved_count]
    else:
        wanted = tuple(flag or (is_last and waits) for flag, waits in zip(present, _waiting(ctx, present)))
        inputs = _saved(ctx, compile_unfused(program, wanted)[1])[: ctx.saved_count]
    if is_last and (ctx.rest is not None or not all(present)):
        is_last = not _keep_rest(ctx, present, inputs)
    if any(map(is_wrapped, cotangents)):
        by_torch, _ = compile_unfused(program, present)
        return by_torch(*inputs, *[g for g in cotangents if g is not None], *ctx.scalars)
    strides: list[Shape | None] = []
    for cotangent, type in zip(cotangents, program.tape.cotangents):
        if cotangent is None:
            strides.append(None)
            continue
        cotangent = _plain(cotangent)
        actual = cotangent.stride()
        if (
            actual == type.strides
            or not any(actual)
            or (not ctx.scalars and program.backward_count < _MAX_BACKWARDS)
        ):
            strides.append(actual)
            inputs.append(cotangent)
        else:
            type = _cotangent_type(ctx, cotangent, type)
            strides.append(type.strides)
            inputs.append(_laid_out(ctx, cotangent, type))
    run = compile_backward(program, tuple(strides), is_last and not ctx.hooked).run
    if is_last:
        ctx.maybe_clear_saved_tensors()
        ctx.held = ctx.rest = None
    return run(inputs, *ctx.scalars)


def _watching(tensors: Iterable[Tensor]) -> list[tuple[Any, int]]:
    return [(weakref.ref(x), x._version) for x in tensors if not x.is_inference()]


def _has_changed(watched: list[tuple[Any, int]]) -> bool:
    return any((x := ref()) is not None and x._version != version for ref, version in watched)


def _waiting(ctx: Any, present: tuple[bool, ...]) -> tuple[bool, ...]:
    """For each cotangent, whether no backward has touched its part of the graph."""
    groups = ctx.program.tape.groups
    done = {group for group, flag in zip(groups, present) if flag}
    return tuple(
        group not in done and (ctx.rest is None or ctx.rest[0][at]) for at, group in enumerate(groups)
    )


def _keep_rest(ctx: Any, present: tuple[bool, ...], saved: list[Tensor]) -> bool:
    """Autograd is about to free the saved tensors. Keep those of independent outputs still to come."""
    waiting = _waiting(ctx, present)
    if any(waiting):
        # Detached, or a saved output would keep its own graph alive.
        kept = [
            x.detach() if flag else None for x, flag in zip(saved, compile_unfused(ctx.program, waiting)[1])
        ]
        ctx.rest = waiting, kept, versions_of(kept)
    return any(waiting)


def _from_rest(ctx: Any, present: tuple[bool, ...]) -> list[Tensor]:
    _, kept, versions = ctx.rest
    for x, now, then, needed in zip(
        kept, versions_of(kept), versions, compile_unfused(ctx.program, present)[1]
    ):
        if needed and x is None:
            raise RuntimeError(
                "Trying to backward through the graph a second time, without retain_graph=True"
            )
        if needed and now != then:
            raise RuntimeError(
                "a variable needed for gradient computation has been modified by an inplace operation"
            )
    return list(kept)


def _plain(cotangent: Tensor) -> Tensor:
    """Kernels read memory as it lies."""
    if cotangent.layout != torch.strided:
        return cotangent.to_dense()
    return cotangent.clone() if cotangent._is_zerotensor() else cotangent.resolve_conj().resolve_neg()


def _from_inputs(
    ctx: Any, arriving: Sequence[Tensor | None], stops: tuple[int, ...] = ()
) -> list[Tensor | None]:
    """Gradients that have a graph, for `create_graph=True`, or that stop at some outputs.

    Saved values serve for neither, so this starts again from the inputs.
    """
    program: Program = ctx.program
    held, versions = ctx.held or (_saved(ctx)[ctx.saved_count :], ())
    if _has_changed(ctx.originals) if ctx.hooked else versions and versions_of(held) != versions:
        raise TracefuseError(
            "this gradient needs the inputs of a compiled function, and one was changed in place"
        )
    tracked = any(g is not None and g.requires_grad for g in arriving)
    cotangents = (g for g, flag in zip(arriving, program.signature.differentiable) if flag)
    given = [
        (g, _cotangent_type(ctx, g, t)) for g, t in zip(cotangents, program.tape.cotangents) if g is not None
    ]
    present, strides = tuple(g is not None for g in arriving), tuple(type.strides for _, type in given)
    gradients, exists = compile_gradients(program, present, strides, stops, tracked)
    # The draws stay where they are: attention's seeds are on the device only during a graph's capture.
    count = len(program.tape.held)
    devices = [None] * count + [x.device for x in held[count:]]
    held = [_laid_out(ctx, *item) for item in zip(held, program.tape.saved[ctx.saved_count :], devices)]
    if any(map(is_wrapped, arriving)):
        found = iter(_by_torch(gradients.trace)(*held, *[g for g, _ in given], *ctx.scalars))
    else:
        found = iter(run(gradients, [*held, *[_laid_out(ctx, _plain(g), t) for g, t in given]], ctx.scalars))
    return [next(found) if flag else None for flag in exists]


def _by_torch(trace: Trace) -> Callable[..., Any]:
    """`trace` as torch calls, which torch's autograd follows. It would not follow a gradient marker."""
    if any(op.symbol in (prims.custom_gradient, prims.keep_gradient) for op in flatten(trace.ops)):
        raise TracefuseError(
            "with create_graph=True, a compiled function that has a custom gradient takes no batched or "
            "subclassed gradient"
        )
    return trace.python_callable()


def _up_to_outputs(ctx: Any, position: int, cotangent: Tensor, stops: tuple[int, ...]) -> list[Tensor | None]:
    """The gradients of the outputs at `stops`. What bypasses them is left for the call's own backward."""
    arriving = [cotangent if p == position else None for p in range(ctx.program.outputs)]
    with torch_private._DisableAutocast():
        found = _from_inputs(ctx, arriving, stops)
    ctx.bypassed.append((torch_private._current_graph_task_id(), found[: -len(stops)]))
    return found[-len(stops) :]
