"""Calls under a non-reentrant checkpoint, whose recomputation must save the same tensors as its first run.

The recomputation repeats only some of the first run's writes. So a function that changes state there, or is
not one graph, runs eagerly.
"""

import weakref
from collections import Counter, defaultdict
from collections.abc import Hashable
from dataclasses import dataclass, field
from typing import Any

from tracefuse.tracer.errors import Unsupported
from tracefuse.tracer.torch_private import checkpoint_run, saved_tensor_hooks

from .entry import Entry

Route = Entry | Unsupported | None  # how a call ran


@dataclass
class _Log:
    routes: defaultdict[Hashable, list[Route]] = field(default_factory=lambda: defaultdict(list))
    repeated: Counter[Hashable] = field(default_factory=Counter)  # calls of a function in a recomputation


_logs: weakref.WeakKeyDictionary[Any, _Log] = weakref.WeakKeyDictionary()


def _current() -> tuple[Any, Any] | None:
    hooks = saved_tensor_hooks(True)
    return None if hooks is None else checkpoint_run(hooks[0])


def is_active() -> bool:
    return _current() is not None


def earlier_route(function: Hashable) -> Route:
    """In a recomputation, how the call of `function` that is being repeated ran."""
    checkpoint, recomputation = _current() or (None, None)
    if recomputation is None or checkpoint not in _logs:
        return None
    log = _logs[checkpoint]
    position, routes = log.repeated[function, recomputation], log.routes[function]
    log.repeated[function, recomputation] += 1
    return routes[position] if position < len(routes) else None


def note_route(function: Hashable, route: Route) -> None:
    checkpoint, recomputation = _current() or (None, None)
    if checkpoint is not None and recomputation is None:
        _logs.setdefault(checkpoint, _Log()).routes[function].append(route)
