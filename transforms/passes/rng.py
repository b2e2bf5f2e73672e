"""Makes random numbers a pure function of one seed, so that they fuse and can be recomputed."""

from collections.abc import Callable

import torch

from tracefuse.tracer import ops, prims
from tracefuse.tracer.trace import Builder, Op, Trace, Value, flatten, substituted


def seed_once(trace: Trace, is_fused: Callable[[Op], bool]) -> Trace:
    """Turn each `uniform` into its own Philox stream of a seed drawn from torch's generator."""

    def draws(op: Op) -> bool:
        return op.symbol is prims.uniform and is_fused(op)

    seeds: dict[torch.device, Value] = {}
    values: dict[Value, Value] = {}
    with Builder() as builder:
        for op in flatten(trace.ops, keep=lambda op: not any(map(draws, flatten([op])))):
            if not draws(op):
                builder.append(op.reading(values))
                continue
            builder.line = op.line
            shape, device = op.args
            if device not in seeds:
                seeds[device] = prims.seed(device)
            values[op.result] = prims.philox(
                ops.expand(seeds[device], shape), len(values), ops.numbered(shape, device)
            )
    return (
        trace.after("seed once", builder.ops, outputs=substituted(trace.outputs, values)) if values else trace
    )
