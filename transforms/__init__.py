"""Passes from trace to trace. These are the ones for `jit(fn, transforms=[...])`, and tools to write more."""

from tracefuse.tracer.trace import Op, Trace, Value
from tracefuse.tracer.verify import InvalidTrace, check

from .authoring.aliases import calls
from .authoring.editing import edit, watch, watch_gradient
from .authoring.emitting import call
from .authoring.patterns import replace
from .interface import Transform, autocast
from .layers import int8_weights, lora
from .observers import find_nans, profiler_ranges
from .recomputation import recompute

__all__ = [
    "InvalidTrace",
    "Op",
    "Trace",
    "Transform",
    "Value",
    "autocast",
    "call",
    "calls",
    "check",
    "edit",
    "find_nans",
    "int8_weights",
    "lora",
    "profiler_ranges",
    "recompute",
    "replace",
    "watch",
    "watch_gradient",
]
