"""Runs a program that is not one graph.

Its Python runs on every call, so it needs no guards, and its side effects are its own. Its torch calls are
queued, and run as one compiled piece whenever something needs a value or could notice the delay.
"""

from __future__ import annotations

import functools
import sys
import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from types import FrameType
from typing import Any, Protocol

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from tracefuse.tracer import torch_private as private
from tracefuse.tracer.errors import SourceLine, user_line
from tracefuse.tracer.record import patches, readings
from tracefuse.tracer.state import disabled, torch_state
from tracefuse.tracer.state.bytecode import catching
from tracefuse.tracer.state.watcher import restore_profiler
from tracefuse.tracer.trace import leaves

from .barriers import Role, code_facts, is_barrier
from .infer import Layout, NoForm, name_of, take_apart
from .modules import UNDER_A_MODE, Diverter, MethodFinder, ModuleHost, diverting, modes
from .predictions import predict
from .queue import Pending, Piece, Queue, wait_for

# A pending tensor answers these as the real one will.
_METADATA = {
    *("shape", "size", "dim", "ndim", "ndimension", "numel", "nelement", "__len__", "stride", "dtype"),
    *("device", "layout", "requires_grad", "is_contiguous", "is_floating_point", "is_complex", "is_cuda"),
    *("is_cpu", "is_meta", "is_mps", "is_xpu", "is_xla", "is_sparse", "is_nested", "is_quantized"),
    *("element_size", "itemsize", "get_device", "__hash__", "_set_grad_enabled", "result_type"),
    *("_record_function_enter_new", "_record_function_exit._RecordFunction", "promote_types"),
}
# These only read their arguments, so they may go ahead of queued calls that do not touch them.
_READERS = {"item", "tolist", "__bool__", "__int__", "__float__", "__index__", "tensor", "as_tensor"}
_COUNTERS = {"add_", "__iadd__", "_foreach_add_"}
_GRAPH_QUERIES = {"backward", "grad", "register_hook", "retain_grad"}


class _Thread(threading.local):
    splitter: Splitter | None = None


current = _Thread()


class Host(ModuleHost, Protocol):
    """What compiles for a `Splitter`."""

    def run_piece(
        self,
        piece: Piece,
        lines: Sequence[SourceLine | None],
        arguments: list[Any],
        temporaries: list[Layout],
    ) -> list[Tensor]: ...

    def is_losing(self, calls: int) -> bool:
        """Whether queueing is to stop for the rest of this call, now that so many torch calls were seen."""

    def run_call(self, func: Any, args: Any, kwargs: Any) -> Any:
        """Make a call at once that could be queued, but for its tensors or a `try` around it."""

    def is_running(self, function: object) -> bool:
        """Whether the program that is being split is this compiled function's."""

    @property
    def hears_all_calls(self) -> bool:
        """Whether `note_call` must be told even of the calls in a function that is disabled."""

    def note_call(self, func: Any, args: Any, kwargs: Any, reason: str) -> None:
        """This call is about to run as it comes."""

    def note(self, last: Any) -> None:
        """What a compiled function that the program called has run."""


class Splitter(TorchFunctionMode):
    """One call."""

    def __init__(self, host: Host) -> None:
        super().__init__()
        self.host = host
        self.breaks: dict[tuple[str, SourceLine | None], None] = {}
        self.stops: set[SourceLine | None] = set()  # the breaks' lines, and those where nothing was queued
        self.readings: readings.Log = {}
        self.methods = MethodFinder()
        self.calls = 0  # that the function mode has seen
        self._queue = self._new_queue()
        self._context: Any = None  # torch's settings, which are the same for all queued calls
        self._catchers: dict[FrameType, tuple[range, ...]] = {}
        self._real_frames: dict[FrameType, Role] = {}  # those that need real tensors
        self._disabling: list[FrameType] = []  # the wrappers of disabled functions that are being listened to
        self._uncaught: Exception | None = None  # an error that would have ended the program in eager
        self._has_exported = False  # whether the program has made a NumPy array of a tensor
        self._has_retired = False  # whether the rest of the call runs as it comes
        self._ambient = modes()

    def run(self, fn: Callable[..., Any], args: Any, kwargs: Any) -> Any:
        outer: Any = sys.getprofile()
        scripts, modules = patches.patched(patches.TORCHSCRIPT, self), Diverter(self.host, self._beside)
        try:
            with scripts, modules.active(), patches.deep_recursion():
                private._push_on_torch_function_stack(self)
                current.splitter = self
                sys.setprofile(self._listen)
                try:
                    return fn(*args, **kwargs)
                finally:
                    sys.setprofile(None)
                    self._leave()
        finally:
            restore_profiler(outer)
            self._flush(None)

    def _leave(self) -> None:
        self._has_retired, current.splitter = True, None
        self.methods.stop()
        _push([mode for mode in _pop_modes() if mode is not self])

    def _retire(self, frame: FrameType, event: str, argument: Any) -> None:
        """The profile function once queueing is to stop. It waits until the mode is back on torch's stack."""
        stack = map(private._get_function_stack_at, range(private._len_torch_function_stack()))
        if frame.f_globals is not globals() and self in stack:
            sys.setprofile(None)
            self._leave()

    def _beside(self, reason: str) -> AbstractContextManager:
        self.methods.stop()  # the module is tried by itself
        return nullcontext() if self._has_retired else self.aside(reason)

    @contextmanager
    def aside(self, reason: str) -> Iterator[None]:
        """Run the queue, and then the block as if the program were not being split."""
        listener = sys.getprofile()
        sys.setprofile(None)
        stack = _pop_modes()
        position = stack.index(self) if self in stack else len(stack)
        _push(stack[:position])
        current.splitter = None
        try:
            with diverting(None):
                self._flush(reason)
                _push(stack[position + 1 :])
                yield
        finally:
            current.splitter = self
            _pop_modes()
            _push(stack)
            sys.setprofile(listener)

    def as_barrier(self, method: Any, reason: str) -> Callable[..., Any]:
        """A native `method` that runs after the queue, and unseen."""

        def call(instance: Any, /, *args: Any, **kwargs: Any) -> Any:
            with self.aside(reason) if current.splitter is self else nullcontext():
                return method.__get__(instance)(*args, **kwargs)

        return call

    def _new_queue(self) -> Queue:
        return Queue(functools.partial(self._barrier, "native code needs real tensors"))

    def _flush(self, reason: str | None) -> None:
        if self._uncaught is not None:  # it came late, and so met a handler that was not meant for it
            raise self._uncaught
        queue, self._queue = self._queue, self._new_queue()
        if queue.steps:
            if reason is not None:
                self.breaks[reason, user_line()] = None
            try:
                queue.run(self.host.run_piece)
            except Exception as error:
                if queue.may_fail and not isinstance(error, torch.OutOfMemoryError):
                    self._uncaught = error  # such calls are queued only where nothing would catch it
                raise

    # What the function mode sees

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        sys.setprofile(None)
        current.splitter = None
        self.calls += 1
        try:
            with diverting(None):
                result = self._call(func, types, args, kwargs or {})
            if type(result) in (bool, int, float) and name_of(func) in readings.READERS:
                self.readings.setdefault(readings.site(sys._getframe(1)), []).append(result)
            return result
        finally:
            current.splitter = self
            is_done = not self._queue.steps and self._uncaught is None and self.host.is_losing(self.calls)
            sys.setprofile(self._retire if is_done else self._listen)

    def _call(self, func: Any, types: Any, args: Any, kwargs: Any) -> Any:
        name = name_of(func)
        if self._uncaught is not None and name not in _METADATA:
            raise self._uncaught
        is_grad_field = name == "grad" and func.__name__ == "__get__"
        if name in _METADATA or (is_grad_field and type(args[0]) is not Pending):
            if Pending not in types:
                return func(*args, **kwargs)
            with private.DisableTorchFunctionSubclass():
                return func(*args, **kwargs)
        if kwargs.get("requires_grad"):  # a new leaf, which no piece can make
            self._flush(f"{name} makes a tensor that requires a gradient")
            return func(*args, **kwargs)
        if self._disabling and (wrapper := self._disabler(sys._getframe(1))) is not None:
            reason = self._stop_at(wrapper)
            self._flush(reason)
            self.host.note_call(func, args, kwargs, reason)
            return func(*args, **kwargs)
        tensors: list[Tensor] = []
        numbers: list[Any] = []
        form = result = layouts = None
        try:
            form = take_apart((args, kwargs), tensors, numbers)
            layouts = tuple(map(self._layout, tensors))
        except NoForm:
            pass
        else:
            counts = name in _COUNTERS and all(not x.shape and x.device.type == "cpu" for x in layouts)
            if (name in _READERS or counts) and not self._queue.touches(tensors):
                self.stops.add(user_line())
                if name in readings.READERS:
                    self.methods.stop()
                return func(*args, **kwargs)
            if not self._queue.steps:
                self._context = self._settings()
            context = self._context, torch.is_grad_enabled()
            result = self._context and predict(func, form, layouts, numbers, context)
            self.methods.calls += bool(result)
            role = self._real_frames.get(sys._getframe(2)) if self._real_frames else None
            needs_real = role is Role.REAL or (role is not None and any(x.requires_grad for x in layouts))
            if result and not (needs_real or (result.may_fail and self._is_catching())):
                may_raise = result.checks_values or self._queue.may_refuse_write(tensors, result)
                value = self._queue.add(func, form, tensors, layouts, numbers, result)
                if result.changes_requires_grad:
                    self._flush(f"{name} gives a tensor a gradient history in place")
                elif may_raise:
                    self._flush(f"{name} may raise an error")
                elif result.is_custom:
                    self._flush(f"{name} may depend on Python's state")
                return value
        self.stops.add(user_line())
        if not result:
            self.methods.stop()
        self._has_exported |= name in ("numpy", "__array__")
        self._flush(f"{name} needs real tensors")
        wait_for((args, kwargs))
        for tensor in leaves((args, kwargs), Pending):
            raise tensor._promise.queue.error  # the call that was to make it failed
        if result or (form is not None and layouts is None and name not in _GRAPH_QUERIES):
            return self.host.run_call(func, args, kwargs)
        if layouts is not None and self._context is None:
            self.host.note_call(func, args, kwargs, UNDER_A_MODE)
        return func(*args, **kwargs)

    def _disabler(self, frame: FrameType) -> FrameType | None:
        """The wrapper that keeps the torch call in `frame` from being compiled."""
        deep = (wrapper for wrapper in self._disabling if wrapper.f_code is private.DISABLING_CODE)
        return next(deep, None) or disabled.shallow_wrapper(frame)

    def _stop_at(self, wrapper: FrameType) -> str:
        refusal = disabled.refusal(wrapper)
        self.stops.add(refusal.at)
        self.breaks[refusal.reason, refusal.at] = None
        self.methods.stop()
        return refusal.reason

    def _layout(self, tensor: Tensor) -> Layout:
        cls = type(tensor)
        promise = vars(tensor).get("_promise") if cls is Pending else None  # another thread may be taking it
        if promise is not None and promise.queue is self._queue:
            return promise.layout
        if (cls is not Tensor and cls is not torch.nn.Parameter) or not private._has_storage(tensor):
            raise NoForm
        layout = Layout.of(tensor)
        # NumPy may read or write it unseen. A parameter's memory is more likely to be a checkpoint's file.
        if (cls is Tensor or self._has_exported) and not tensor.untyped_storage().resizable():
            raise NoForm
        return layout

    def _settings(self) -> Any:
        """None where the program has entered a mode, under which calls run as they come."""
        if modes() != self._ambient:
            return None
        return *torch_state.read_settings().values(), *torch_state.default_devices()

    def _is_catching(self) -> bool:
        """Whether an error would be caught here, and perhaps not where the queue will run."""
        return any(frame.f_lasti in offsets for frame, ranges in self._catchers.items() for offsets in ranges)

    # What it does not see

    def _listen(self, frame: FrameType, event: str, argument: Any) -> None:
        if event == "c_call":
            if is_barrier(argument) and frame.f_globals is not globals():
                self.stops.add(user_line(frame))
                if self._queue.steps:
                    sys.call_tracing(self._barrier, (f"{argument.__name__}() may have an effect",))
        elif event == "call":
            facts = code_facts(frame.f_code)
            if facts is not None:
                if facts.is_method:
                    self.methods.enter(frame)
                if facts.catching:
                    self._catchers[frame] = facts.catching
                if facts.enters and frame.f_back is not None:
                    self._catchers[frame.f_back] = catching(frame.f_back.f_code, with_blocks=True)
                if facts.role in (Role.REAL, Role.REAL_IF_TRACKED):
                    self._real_frames[frame] = facts.role
                if facts.role is Role.DISABLING:
                    sys.call_tracing(self._enter_disabled, (frame,))
                elif facts.role is Role.SEALED or (
                    facts.role is Role.SEALED_IN_INFERENCE and not frame.f_locals["self"].training
                ):
                    sys.call_tracing(self._stand_aside, (frame, f"{frame.f_code.co_qualname} is called"))
                elif facts.role is not None and self._queue.steps:
                    sys.call_tracing(self._barrier, (f"{frame.f_code.co_qualname} is called",))
        elif event == "return":
            if frame in self.methods.running:
                self.methods.leave(frame)
            if self._disabling and frame is self._disabling[-1]:
                self._disabling.pop()
            if not (self._catchers or self._real_frames):
                return
            self._catchers.pop(frame, None)
            self._real_frames.pop(frame, None)
            if frame.f_back in self._real_frames and self._queue.steps:
                sys.call_tracing(self._barrier, (f"{frame.f_back.f_code.co_qualname} needs real tensors",))

    def _enter_disabled(self, wrapper: FrameType) -> None:
        if wrapper.f_code is private.SHALLOW_DISABLING_CODE:
            self._disabling.append(wrapper)
        elif disabled.is_disabling(wrapper):
            if self.host.hears_all_calls:
                self._disabling.append(wrapper)
            else:
                self._stand_aside(wrapper, self._stop_at(wrapper))

    def _stand_aside(self, sealed: FrameType, reason: str) -> None:
        def wait(frame: FrameType, event: str, argument: Any) -> None:
            if frame is sealed and event == "return":
                stack.close()

        stack = ExitStack()
        stack.enter_context(self.aside(reason))
        private.skip_code(wait.__code__)  # or Dynamo, called from there, would compile it
        sys.setprofile(wait)

    def _barrier(self, reason: str) -> None:
        with self.aside(reason):
            pass


def _pop_modes() -> list[Any]:
    return [private._pop_torch_function_stack() for _ in range(private._len_torch_function_stack())][::-1]


def _push(stack: list[Any]) -> None:
    for mode in stack:
        private._push_on_torch_function_stack(mode)
