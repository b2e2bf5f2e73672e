"""Runs a function that is not one graph, and compiles those of its parts that promise a gain."""

from __future__ import annotations

import functools
import math
from collections import Counter, defaultdict
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor, nn

from tracefuse.tracer.decompositions import decompose
from tracefuse.tracer.errors import Disabled, ReadsValue, Unsupported, located, user_line
from tracefuse.tracer.lazy import predictions
from tracefuse.tracer.lazy.infer import Layout
from tracefuse.tracer.lazy.mode import Splitter
from tracefuse.tracer.lazy.modules import Diverter
from tracefuse.tracer.lazy.queue import Piece
from tracefuse.tracer.record.capture import capture, recording_lock
from tracefuse.tracer.record.symbolic import Varying
from tracefuse.tracer.trace import leaves
from tracefuse.transforms.interface import checked, inexact

from . import payoff
from .entry import Entry
from .fallback import Split, kind_of_call
from .speculation import Speculation
from .submodules import Submodules

if TYPE_CHECKING:
    from tracefuse.function import JitFunction

TOTAL_LIMIT = 256  # of a function's recordings, and of its pieces


class Parts:
    """The compiled pieces and submodules of a function that is not one graph."""

    def __init__(self, whole: JitFunction) -> None:
        self.whole = whole
        self.pieces: dict[Piece, JitFunction] = {}
        self.modules = Submodules(self)
        self.calls: dict[Any, JitFunction] = {}
        self.untouched: set[Hashable] = set()  # calls that no transform changes
        self.compilations = 0
        self._fields = vars(whole.__wrapped__) if isinstance(whole.__wrapped__, nn.Module) else {}
        self.loss = 0.0  # of queueing, in the latest call so far or in the one before
        self._accounts: defaultdict[Hashable, list[payoff.Account]] = defaultdict(list)
        self._settled: dict[Hashable, Callable[[Any, Any], Any]] = {}  # by `_signature`
        self._speculations: dict[payoff.Account, Speculation] = {}

    def functions(self) -> list[JitFunction]:
        guesses = (speculation.function for speculation in self._speculations.values())
        return [*self.pieces.values(), *self.modules.functions.values(), *filter(None, guesses)]

    @property
    def price(self) -> float:
        """What the next part must promise. Transforms must see all parts."""
        return -math.inf if self.whole.settings.transforms else payoff.price(self.compilations, self.loss)

    def run(self, kind: Hashable, refusal: Unsupported, args: Any, kwargs: Any) -> Any:
        """Call the function, which `refusal` keeps from being one graph."""
        whole, account = self.whole, payoff.account_for(self._accounts[kind], args, kwargs)
        if not account.calls and type(refusal) is ReadsValue and not whole.settings.transforms:
            self._speculations.setdefault(account, Speculation(whole, refusal))
        speculation = self._speculations.get(account)
        if speculation is not None and speculation.is_running:
            route = functools.partial(self._speculate, speculation)
        elif account.queues or whole.settings.transforms or (speculation and speculation.is_watching):
            return self._in_pieces(account, kind, refusal, args, kwargs)
        else:
            reason = Unsupported(f"{refusal.reason}; its pieces gain less than queueing costs", refusal.at)
            route = functools.partial(self._unqueued, account, reason)
        if not any(isinstance(item, tuple | list | dict) for item in (*args, *kwargs.values())):
            self._settled[self._signature(args, kwargs)] = route
        return route(args, kwargs)

    def settled(self, args: Any, kwargs: Any) -> Callable[[Any, Any], Any] | None:
        """How calls like this one have come to run. Asking costs a fraction of working it out again."""
        return self._settled.get(self._signature(args, kwargs)) if self._settled else None

    def _signature(self, args: Any, kwargs: Any) -> Hashable:
        signature: list[Any] = [torch.is_grad_enabled(), self._fields.get("training") is True, *kwargs]
        for item in (*args, *kwargs.values()) if kwargs else args:
            if type(item) is Tensor:
                signature += item.dtype, item.ndim, item.numel().bit_length()
            elif isinstance(item, nn.Module):
                signature += type(item), vars(item).get("training") is True
            else:
                signature.append(item if item is True or item is False else type(item))
        return tuple(signature)

    def _speculate(self, speculation: Speculation, args: Any, kwargs: Any) -> Any:
        whole, misses = self.whole, self.whole._misses
        result = speculation.run(args, kwargs)
        if not speculation.is_running:
            self._settled = {}
        whole._hits += whole._misses == misses
        return whole.__wrapped__(*args, **kwargs) if result is NotImplemented else result

    def _in_pieces(
        self, account: payoff.Account, kind: Hashable, refusal: Unsupported, args: Any, kwargs: Any
    ) -> Any:
        whole, split, misses = self.whole, Split(refusal), self.whole._misses
        account.calls += 1
        host = SplitCall(self, split, account)
        splitter, before = Splitter(host), predictions.this_thread.slow_predictions
        try:
            result = splitter.run(whole.__wrapped__, args, kwargs)
        finally:
            whole._last = split
            split.breaks += [Unsupported(reason, at) for reason, at in splitter.breaks]
        predicted = (
            predictions.this_thread.slow_predictions - before if account.calls > payoff.FIRST_CALLS else 0
        )
        account.enter(host.balance - splitter.calls * payoff.SEEN_CALL - predicted * payoff.PREDICTION)
        self.modules.add_methods(splitter.methods.found)
        if account in self._speculations:
            self._speculations[account].note(splitter.readings, host.queued_calls, host.calls_in_modules)
        whole._hits += whole._misses == misses
        whole._auto_dynamic.note_stops(kind, refusal, splitter.stops)
        is_meant = whole.may_compute_nothing or type(refusal) is Disabled
        if not (split.entries or self.pieces or host.queued_calls or is_meant):
            whole.fallback.require_no_transform(refusal)
            whole.fallback.warn_once("eager", f"{whole.fallback.name} runs eagerly: {refusal}")
        return result

    def _unqueued(self, account: payoff.Account, reason: Unsupported, args: Any, kwargs: Any) -> Any:
        """Run it eagerly, but for the submodules that pay."""
        whole = self.whole
        account.calls += 1
        if not account.modules and account.calls > payoff.TRIAL_CALLS:
            whole._last, whole._hits = reason, whole._hits + 1
            return whole.__wrapped__(*args, **kwargs)
        split, misses = Split(reason), whole._misses
        is_trial, known = account.calls <= payoff.TRIAL_CALLS, self.modules.methods
        methods = [known[key] for key in known if is_trial or key in account.modules]
        try:
            with Diverter(SplitCall(self, split, account)).active(
                methods, is_trial or len(methods) < len(account.modules)
            ):
                return whole.__wrapped__(*args, **kwargs)
        finally:
            whole._last = split if split.entries else reason
            whole._hits += whole._misses == misses


@dataclass
class SplitCall:
    """The `Host` of one call."""

    parts: Parts
    split: Split
    account: payoff.Account
    balance: float = -payoff.SPLIT  # estimated seconds that pieces have gained over eager
    queued_calls: int = 0
    calls_in_modules: int = 0
    forgone: defaultdict[Piece, float] = field(default_factory=lambda: defaultdict(float))

    def __post_init__(self) -> None:
        self.parts.modules.runs = Counter()
        self.parts.loss = -self.account.balance

    def is_losing(self, calls: int) -> bool:
        loss = calls * payoff.SEEN_CALL - self.balance
        return loss > payoff.MOST_LOSS_IN_A_CALL and not self.parts.whole.settings.transforms

    def is_running(self, function: object) -> bool:
        return function is self.parts.whole

    def note(self, last: Entry | Unsupported | None) -> None:
        self.split.note(last)

    @property
    def hears_all_calls(self) -> bool:
        return bool(self.parts.whole.settings.inexact)

    def note_eager(self, reason: str) -> None:
        """Where a transform must know, `note_call` hears of each of the module's calls."""

    def note_call(self, func: Any, args: Any, kwargs: Any, reason: str) -> None:
        whole = self.parts.whole
        if not whole.settings.inexact:
            return
        key = func, kind_of_call(func, args, kwargs), *(x.shape for x in leaves((args, kwargs), Tensor))
        if key not in self.parts.untouched:
            changer = _changer_of(whole.settings.transforms, func, args, kwargs)
            if changer is not None:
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

    def run_piece(
        self, piece: Piece, lines: Any, arguments: list[Any], temporaries: list[Layout]
    ) -> list[Tensor]:
        whole, pieces = self.parts.whole, self.parts.pieces
        self.queued_calls += len(piece.steps)
        self.balance -= payoff.BREAK + len(piece.steps) * payoff.QUEUED_CALL
        self.parts.loss = -min(self.balance, self.account.balance)
        function = pieces.get(piece)
        promise = payoff.promise_of_piece(len(piece.steps), temporaries)
        with torch.set_grad_enabled(any(step.grad_enabled for step in piece.steps)):
            if not self._may_compile(piece, promise) and not (function and function.fits(arguments)):
                # If the call ends with a gain, the next compiles what was worth its price in this one.
                self.balance += max(promise, 0) if self.forgone[piece] > self.parts.price else 0
                self.note(Unsupported("torch runs a piece that gains too little from compiling", lines[-1]))
                return piece.function(whole.fallback.name, lines)(*arguments)
            if function is None:
                fn = piece.function(whole.fallback.name, lines)
                if len(pieces) >= TOTAL_LIMIT:
                    whole.fallback.require_no_transform(f"it has more than {TOTAL_LIMIT} pieces")
                    message = f"{whole.fallback.name} has {TOTAL_LIMIT} pieces, and runs further ones eagerly"
                    whole.fallback.warn_once("pieces", message)
                    return fn(*arguments)
                function = pieces[piece] = whole._piece(fn)
            result = self._run(function, arguments, {})
        if isinstance(function._last, Entry):
            self.balance += payoff.gain(function._last, arguments)
        return result

    def _may_compile(self, piece: Piece, promise: float) -> bool:
        """Whether the runs of a piece in this call are worth a compilation, and the call one in pieces."""
        self.forgone[piece] += promise
        if piece in self.parts.pieces and self.account.renews(self.parts.compilations):
            return True
        return min(self.forgone[piece], max(self.balance + promise, self.account.balance)) > self.parts.price

    def is_worth_recording(self, module: nn.Module, function: Any) -> bool:
        parts, account = self.parts, self.account
        key = parts.modules.key(module, function)
        if key in account.modules and key in parts.modules.functions:
            return True
        is_open = (
            account.calls <= payoff.TRIAL_CALLS or account.queues or bool(parts.whole.settings.transforms)
        )
        return is_open and parts.modules.is_worth_a_try(module, function, account.sizes_vary)

    def run_module(self, module: nn.Module, function: Any, args: Any, kwargs: Any) -> Any:
        modules = self.parts.modules
        key = modules.key(module, function)
        compiled = modules.functions.get(key)
        if compiled is None:
            return NotImplemented
        modules.runs[key] += 1
        result = self._run(compiled, (module, *args), kwargs)
        if isinstance(last := compiled._last, Entry):
            self.calls_in_modules += len(last.capture.trace.ops)
            self.account.enter_module(key, payoff.gain(last, (args, kwargs), payoff.PYTHON_IN_MODULES))
        else:
            self.account.enter_module(key, -payoff.LOOK_UP)
        return result

    def _run(self, function: JitFunction, args: Any, kwargs: Any) -> Any:
        entries = function.entries
        result = function(*args, **kwargs)
        compiled = len(function.entries) - len(entries)
        self.parts.whole._misses += compiled
        self.parts.compilations += compiled
        if result is not NotImplemented:
            self.note(function._last)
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
