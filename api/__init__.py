"""tracefuse: a tracing, fusing compiler for PyTorch."""

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from .compile import (
        cache_hits,
        cache_misses,
        jit,
        last_backward_traces,
        last_prologue_traces,
        last_traces,
    )
    from .report import explain
    from .tracer.errors import CompileError, GraphBreakError, TracefuseError, TracefuseWarning

__version__ = "0.1.0"
__all__ = [
    "CompileError",
    "GraphBreakError",
    "TracefuseError",
    "TracefuseWarning",
    "cache_hits",
    "cache_misses",
    "explain",
    "jit",
    "last_backward_traces",
    "last_prologue_traces",
    "last_traces",
]


def __getattr__(name: str) -> Any:
    """Torch is imported on first use, so that `tracefuse --help` need not wait for it."""
    for home in (".compile", ".report", ".tracer.errors") if name in __all__ else ():
        if hasattr(module := importlib.import_module(home, __name__), name):
            globals()[name] = getattr(module, name)
            return globals()[name]
    raise AttributeError(f"module 'tracefuse' has no attribute {name!r}")
