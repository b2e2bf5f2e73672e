"""Our code generator as a fusion executor of Lightning Thunder."""

from __future__ import annotations

from collections.abc import Iterable
from importlib.util import find_spec
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from tracefuse.executors import Executor

    from .executor import TracefuseExecutor


def thunder_executor(executors: Iterable[str | Executor] | None = None, **options: Any) -> TracefuseExecutor:
    """For `thunder.jit(fn, executors=[...])`. Each fusion region goes to `jit` with these arguments."""
    if find_spec("thunder") is None:
        raise ImportError("thunder_executor needs Lightning Thunder: pip install lightning-thunder==0.2.6")
    from .executor import TracefuseExecutor

    return TracefuseExecutor(executors, options)
