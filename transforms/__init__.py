"""Passes from trace to trace. These are the ones for `jit(fn, transforms=[...])`, and tools to write more."""

from ..tracer.emitting import call
from ..tracer.trace import Op, Trace, Value
from .checker import InvalidTrace, check
from .editing import edit, watch, watch_gradient
from .interface import Transform, autocast
from .layers import int8_weights, lora
from .observers import find_nans, profiler_ranges
from .patterns import replace
from .recomputation import recompute
from .spellings import calls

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
