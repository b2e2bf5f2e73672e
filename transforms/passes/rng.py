"""Makes random numbers a pure function of one seed, so that they fuse and can be recomputed."""

import itertools
from collections.abc import Callable

import torch

from tracefuse.tracer import ops, prims
from tracefuse.tracer.rewrite import rewrite
from tracefuse.tracer.trace import Op, Trace, Value
from tracefuse.tracer.traits import has_effect


def seed_once(trace: Trace, is_fused: Callable[[Op], bool]) -> Trace:
    """Turn each `uniform` into its own Philox stream of a seed drawn from torch's generator."""
    seeds: dict[torch.device, Value] = {}
    streams = itertools.count()

    def rule(op: Op) -> Value | None:
        if op.symbol is not prims.uniform or not is_fused(op):
            return None
        shape, device = op.args
        if device not in seeds:
            seeds[device] = prims.seed(device)
        return prims.philox(ops.expand(seeds[device], shape), next(streams), ops.numbered(shape, device))

    return rewrite(trace, "seed once", rule, descend=True) if any(map(has_effect, trace.ops)) else trace
