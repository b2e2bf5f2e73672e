"""The gradient of an op that has no rule of ours: torch's own formula, recorded or else run in backward."""

from collections.abc import Callable, Iterable, Sequence
from functools import cache
from typing import Any

import torch
from torch import Tensor

from tracefuse.tracer import prims, recurrence
from tracefuse.tracer.decompositions import decompose, record_call
from tracefuse.tracer.errors import Unsupported
from tracefuse.tracer.printing import identifier
from tracefuse.tracer.record.dispatch_mode import OperatorRecorder
from tracefuse.tracer.record.symbolic import active_symbols
from tracefuse.tracer.rewrite import dce
from tracefuse.tracer.torch_calls import aten
from tracefuse.tracer.torch_private import TorchDispatchMode
from tracefuse.tracer.trace import (
    Kind,
    Op,
    Symbol,
    Trace,
    Value,
    builder,
    inline,
    leaves,
    map_leaves,
    signature,
)
from tracefuse.tracer.traits import arguments_by_name, draws, has_gradient

# Unable to look for zeros in a fake tensor, the first takes time quadratic in the length of a row.
# The others loop over a sequence, whose length may vary.
_SLOW_ON_FAKES = {aten.cumprod.default, recurrence.forward.run, recurrence.backward.run}
# Torch has whole formulas for these in place, but not for the pure forms that stand for them in a trace.
_IN_PLACE: dict[Any, Callable[..., Tensor]] = {
    aten.copy.default: lambda x, *rest: x.clone().copy_(*rest),
    aten.zero.default: lambda x: x.clone().zero_(),
}


def torch_formula(
    op: Op, wanted: Sequence[bool], cotangents: Sequence[Value | None], create_graph: bool
) -> Sequence[Value | None]:
    """A gradient for each input of `op`, given a cotangent or None for each of its outputs.

    Without `create_graph` torch takes short cuts whose own derivatives are wrong, as through a saved LU.
    """
    known = active_symbols().recorded
    key = op.symbol, signature((op.args, op.kwargs, op.outputs, wanted, cotangents, create_graph))
    if op.symbol.run in _SLOW_ON_FAKES:
        return at_run_time(op, wanted, cotangents)
    if key not in known:
        try:
            known[key] = _record(op, wanted, cotangents, create_graph)
        except (Exception, Unsupported) as error:  # it reads values, has no fake kernel, or does not exist
            if draws(op) or _has_sparse_gradient(op):
                raise Unsupported(f"the gradient of {op.symbol} cannot be recorded", op.line) from error
            return at_run_time(op, wanted, cotangents)
    return inline(known[key], (*op.inputs, *filter(None, cotangents), *op.outputs))


def recorded(
    function: Callable[..., Any], args: Any, kwargs: Any = None, as_autograd_would: bool = False
) -> Sequence[Value]:
    """Add what the torch code `function` does with these arguments to the trace being built.

    `as_autograd_would` stops gradients at the results that torch takes to have none.
    """
    symbols, arguments = active_symbols(), (args, kwargs or {})
    values, key = list(leaves(arguments, Value)), (function, signature(arguments))

    def call(recorder: OperatorRecorder, given: Any, options: Any) -> list[Tensor]:
        recorder.follows_autograd = as_autograd_would
        with torch.enable_grad(), _AddingToZero(recorder):
            return list(leaves(function(*given, **options), Tensor))

    if key not in symbols.recorded:
        flags = [as_autograd_would and has_gradient(x) for x in values]
        trace = record_call(call, arguments, flags)
        symbols.recorded[key] = decompose(dce(trace.after("formula", map(_with_memory, trace.ops))))
    return inline(symbols.recorded[key], values)


class _AddingToZero(TorchDispatchMode):
    """Torch adds to an absent tangent below autograd, in steps whose results seem to need no gradient."""

    steps = (aten.expand.default, aten._to_copy.default, aten.mul.Scalar)

    def __init__(self, recorder: OperatorRecorder) -> None:
        super().__init__()
        self.recorder = recorder

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result, passing = func(*args, **(kwargs or {})), self.recorder.resolved
        if (
            func in self.steps
            and torch.is_grad_enabled()
            and (args[0].requires_grad or id(args[0]) in passing)
        ):
            passing.add(id(result))
        return result


def require_logical(op: Op) -> None:
    """Refuse control flow, and ops that depend on strides: tangents and batches have others than torch's."""
    if op.bodies:
        raise Unsupported("jvp or vmap meets a branch or a loop", op.line)
    if "as_strided" in op.symbol.name:
        raise Unsupported(f"jvp or vmap meets {op.symbol}, which reads memory as it lies", op.line)


def _with_memory(op: Op) -> Op:
    """Replace torch's placeholder for an absent tangent, which has no memory that a kernel could read."""
    if op.symbol.run is not aten._efficientzerotensor.default:
        return op
    return Op(prims.full, (op.result.shape, 0, op.result.dtype, op.result.device), {}, op.result)


def differentiable(symbol: Symbol) -> Callable[..., Any]:
    return _IN_PLACE.get(symbol.run, symbol.run)


def _has_sparse_gradient(op: Op) -> bool:
    given = arguments_by_name(op)
    return any(given.get(name) for name in ("sparse", "sparse_grad"))


def at_run_time(op: Op, wanted: Sequence[bool], cotangents: Sequence[Value | None]) -> list[Value | None]:
    results = tuple(Value(x.type.dense()) for x, flag in zip(op.inputs, wanted) if flag)
    symbol = _autograd_of(op.symbol, tuple(wanted))
    found = iter(builder().add(symbol, (tuple(cotangents), *op.args), op.kwargs, results))
    return [next(found) if flag else None for flag in wanted]


@cache
def _autograd_of(symbol: Symbol, wanted: tuple[bool, ...]) -> Symbol:
    """An op that runs `symbol` again under torch's autograd. It can be differentiated in the same way."""

    def run(cotangents: tuple[Tensor | None, ...], *args: Any, **kwargs: Any) -> tuple[Tensor, ...]:
        given = leaves((cotangents, args, kwargs), Tensor)
        nested = torch.is_grad_enabled() and any(x.requires_grad for x in given)
        flags, sources = iter(wanted), []

        def source(x: Tensor) -> Tensor:
            if next(flags):
                x = x.view_as(x) if nested and x.requires_grad else x.detach().requires_grad_()
                sources.append(x)
                return x
            return x if nested else x.detach()

        with torch.enable_grad():
            args, kwargs = map_leaves((args, kwargs), Tensor, source)
            found = _gradients(
                leaves(differentiable(symbol)(*args, **kwargs), Tensor), cotangents, sources, nested
            )
        return tuple(torch.zeros_like(x) if g is None else g.clone() for x, g in zip(sources, found))

    return Symbol(identifier(f"gradient_of_{symbol.name}"), Kind.OPAQUE, run)


def _gradients(outputs: Iterable[Tensor], cotangents: Any, sources: list[Tensor], graph: bool) -> Any:
    pairs = [(y, g) for y, g in zip(outputs, cotangents) if g is not None and y.requires_grad]
    if not pairs:
        return [None] * len(sources)
    with torch.autograd.set_multithreading_enabled(False), torch.autograd.set_detect_anomaly(False):
        ys, gs = zip(*pairs)
        return torch.autograd.grad(ys, sources, gs, allow_unused=True, create_graph=graph)


def _record(op: Op, wanted: Sequence[bool], cotangents: Sequence[Value | None], create_graph: bool) -> Trace:
    """The trace `(*inputs, *cotangents, *outputs) -> gradients`."""
    stand_ins = [Value(output.type) for output in op.outputs]

    def differentiate(recorder: OperatorRecorder, args: Any, kwargs: Any, arriving: Any) -> list[Any]:
        with torch.enable_grad():
            outputs = list(leaves(differentiable(op.symbol)(*args, **kwargs), Tensor))
        # From here on the formula reads the outputs that the op already made, and does not make them again.
        for output, stand_in in zip(outputs, stand_ins, strict=True):
            alias = recorder.alias(output)
            if alias.parent is None and alias.type == stand_in.type:
                with recorder.builder:
                    alias.storage.value = stand_in if output.requires_grad else prims.stop_gradient(stand_in)
                alias.storage.version += 1
        sources = [fake for fake, flag in zip(leaves((args, kwargs), Tensor), wanted) if flag]
        gradients = iter(_gradients(outputs, arriving, sources, create_graph))
        return [next(gradients) if flag else None for flag in wanted]

    trace = record_call(differentiate, (op.args, op.kwargs, cotangents), wanted)
    return decompose(
        dce(trace.after("formula", trace.ops, inputs=(*trace.inputs, *stand_ins)), keep_effects=False)
    )
