"""The gradient of an op that has no rule of ours: torch's own formula, recorded."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from ..tracer.decompositions import decompose, record_call, signature
from ..tracer.operators import OperatorRecorder
from ..tracer.symbolic import active_symbols
from ..tracer.trace import Op, Trace, Value, inline, leaves, map_leaves
from .simplify import dce


def torch_formula(
    op: Op, wanted: Sequence[bool], cotangents: Sequence[Value | None]
) -> Sequence[Value | None]:
    """A gradient for each input of `op`, given a cotangent or None for each of its outputs."""
    recorded = active_symbols().recorded
    key = op.symbol, signature((op.args, op.kwargs, op.outputs, wanted, cotangents))
    if key not in recorded:
        recorded[key] = _record(op, wanted, cotangents)
    return inline(recorded[key], (*op.inputs, *filter(None, cotangents), *op.outputs))


def _record(op: Op, wanted: Sequence[bool], cotangents: Sequence[Value | None]) -> Trace:
    """The trace `(*inputs, *cotangents, *outputs) -> gradients`."""
    given = [*op.inputs, *filter(None, cotangents)]
    stand_ins = [Value(output.type) for output in op.outputs]

    def differentiate(recorder: OperatorRecorder, *fakes: Tensor) -> list[Tensor | None]:
        remaining = iter(fakes)
        args, kwargs = active_symbols().for_torch(
            map_leaves((op.args, op.kwargs), Value, lambda _: next(remaining))
        )
        with torch.enable_grad():
            outputs = list(leaves(op.symbol.run(*args, **kwargs), Tensor))
        # From here on the formula reads the outputs that the op already made, and does not make them again.
        for output, stand_in in zip(outputs, stand_ins, strict=True):
            alias = recorder.alias(output)
            if alias.parent is None and alias.type == stand_in.type:
                alias.storage.value = stand_in
                alias.storage.version += 1
        arriving = [output for output, cotangent in zip(outputs, cotangents) if cotangent is not None]
        pairs = [pair for pair in zip(arriving, remaining) if pair[0].requires_grad]
        sources = [fake for fake, flag in zip(fakes, wanted) if flag]
        found: Any = [None] * len(sources)
        if pairs:
            with torch.autograd.set_multithreading_enabled(False), torch.autograd.set_detect_anomaly(False):
                found = torch.autograd.grad(
                    [p[0] for p in pairs], sources, [p[1] for p in pairs], allow_unused=True
                )
        gradients = iter(found)
        return [next(gradients) if flag else None for flag in wanted]

    flags = [*wanted, *[False] * (len(given) - len(wanted))]
    trace = record_call(differentiate, [value.type for value in given], flags)
    return decompose(
        dce(trace.after("formula", trace.ops, inputs=(*trace.inputs, *stand_ins)), keep_effects=False)
    )
