"""Compiles the parts of a function that is not one graph, as its `Splitter` asks for them."""

from __future__ import annotations

import itertools
from collections.abc import Hashable, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor, nn

from tracefuse.tracer.decompositions import decompose
from tracefuse.tracer.errors import Unsupported, located, user_line
from tracefuse.tracer.lazy.mode import diverted_part
from tracefuse.tracer.lazy.queue import Piece
from tracefuse.tracer.record.capture import capture, recording_lock
from tracefuse.tracer.record.symbolic import Varying
from tracefuse.tracer.trace import leaves
from tracefuse.transforms.interface import checked, inexact

from . import payoff
from .entry import Entry
from .fallback import Split, kind_of_call

if TYPE_CHECKING:
    from tracefuse.function import JitFunction

TOTAL_LIMIT = 256  # of a function's recordings, and of its pieces
_SUBMODULES = 4  # that a module must have for a recording of its own


class Parts:
    """The compiled pieces and submodules of a function that is not one graph."""

    def __init__(self, whole: JitFunction) -> None:
        self.whole = whole
        self.pieces: dict[Piece, JitFunction] = {}
        self.modules: dict[int, JitFunction] = {}  # by id; each keeps its module alive
        self.calls: dict[Any, JitFunction] = {}
        self.untouched: set[Hashable] = set()  # calls that no transform changes
        self.ledger = payoff.Ledger()


@dataclass
class SplitCall:
    """The `Host` of one call."""

    parts: Parts
    split: Split
    balance: float = 0.0  # estimated seconds gained over eager

    def is_running(self, function: object) -> bool:
        return function is self.parts.whole

    def note(self, last: Entry | Unsupported | None) -> None:
        self.split.note(last)

    def note_mode(self, func: Any, args: Any, kwargs: Any) -> None:
        """This call is about to run as it comes, under a mode that the program has entered."""
        whole = self.parts.whole
        if not whole.settings.inexact:
            return
        key = func, kind_of_call(func, args, kwargs), *(x.shape for x in leaves((args, kwargs), Tensor))
        if key not in self.parts.untouched:
            changer = _changer_of(whole.settings.transforms, func, args, kwargs)
            if changer is not None:
                reason = (
                    "after a graph break, calls in a checkpoint, an autograd.Function or a mode run eagerly"
                )
                raise whole.fallback.inapplicable(changer, located(reason, user_line()))
            self.parts.untouched.add(key)

    def run_call(self, func: Any, args: Any, kwargs: Any) -> Any:
        """A call that cannot be put off. It is compiled by itself, if transforms must see it."""
        whole, calls = self.parts.whole, self.parts.calls
        if not whole.settings.inexact:
            return func(*args, **kwargs)
        if func not in calls:
            calls[func] = whole._piece(func, optional=True)
        result = self._run(calls[func], args, kwargs)
        return func(*args, **kwargs) if result is NotImplemented else result

    def run_piece(self, piece: Piece, lines: Any, arguments: list[Any]) -> list[Tensor]:
        whole, pieces = self.parts.whole, self.parts.pieces
        self.balance -= len(piece.steps) * payoff.QUEUED_CALL
        function = pieces.get(piece)
        if function is None:
            fn = piece.function(whole.fallback.name, lines)
            if len(pieces) >= TOTAL_LIMIT:
                whole.fallback.require_no_transform(f"it has more than {TOTAL_LIMIT} pieces")
                whole.fallback.warn_once(
                    "pieces", f"{whole.fallback.name} has {TOTAL_LIMIT} pieces, and runs further ones eagerly"
                )
                return fn(*arguments)
            function = pieces[piece] = whole._piece(fn)
        with torch.set_grad_enabled(any(step.grad_enabled for step in piece.steps)):
            return self._run(function, arguments, {})

    def is_worth_recording(self, module: nn.Module) -> bool:
        whole, modules = self.parts.whole, self.parts.modules
        if id(module) in modules or not module._modules:
            return id(module) in modules
        is_large = any(True for _ in itertools.islice(module.modules(), _SUBMODULES, None))
        if is_large and module is not whole.__wrapped__ and len(modules) < TOTAL_LIMIT:
            modules[id(module)] = whole._piece(diverted_part(module), optional=True)
        return id(module) in modules

    def run_module(self, module: nn.Module, args: Any, kwargs: Any) -> Any:
        return self._run(self.parts.modules[id(module)], args, kwargs, is_module=True)

    def _run(self, function: JitFunction, args: Any, kwargs: Any, is_module: bool = False) -> Any:
        compiled = len(function.entries)
        result = function(*args, **kwargs)
        self.parts.whole.misses += len(function.entries) - compiled
        if result is not NotImplemented:
            self.note(function.last)
            if isinstance(function.last, Entry):
                self.balance += payoff.gain(function.last, (args, kwargs), is_module)
        return result


def _changer_of(transforms: Sequence[Any], func: Any, args: Any, kwargs: Any) -> Any:
    """A transform that would change this torch call, or might together with its neighbours."""
    changers: set[int] = set()
    try:
        recorded = capture(func, args, kwargs, Varying())
    except (Unsupported, Exception):  # a graph break, or the real call will raise the real error
        return None
    with recording_lock, recorded.symbols.active():
        trace = decompose(recorded.trace)
        for transform in inexact(transforms):
            checked(transform, changers)(trace)
    return next((t for t in transforms if id(t) in changers or getattr(t, "spans_calls", False)), None)
