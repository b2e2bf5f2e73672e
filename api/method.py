"""The other methods of a compiled module, such as `generate` or `training_step`.

One that is given tensors is compiled whole if it is one graph. Otherwise its Python runs as it is, and each
outermost call of the module or of a submodule is compiled like a function.
"""

import dataclasses
import dis
import inspect
import itertools
import sys
import weakref
from collections import Counter
from collections.abc import Callable, Generator, Mapping
from functools import cached_property
from types import FunctionType, MethodType
from typing import Any

from torch import Tensor, nn

from tracefuse.tracer.errors import SourceLine, Unsupported, located, user_line
from tracefuse.tracer.lazy.mode import current
from tracefuse.tracer.lazy.modules import Diverter, Method
from tracefuse.tracer.record import patches
from tracefuse.tracer.record.capture import Capture
from tracefuse.tracer.record.symbolic import Symbols, Varying, active_symbols, is_compiling
from tracefuse.tracer.state.disabled import callers
from tracefuse.tracer.state.limits import TooLarge
from tracefuse.tracer.state.values import Origin, file_origin, is_library, unpatched
from tracefuse.tracer.torch_private import saved_tensor_hooks

from .function import JitFunction, WithTransforms, is_nested
from .runtime import payoff
from .runtime.entry import Entry
from .runtime.fallback import NothingToCompile, Split
from .runtime.submodules import as_function
from .runtime.switches import switched_off
from .settings import Settings

# To watch a call costs `payoff.METHOD`. After n in a row that gained nothing, so many go unwatched.
_SKIPPED = (0, 0, 0, 0, 4, 16, 64, 256, 1024)
_IDLE_OPCODES = ("RESUME", "NOP", "LOAD_CONST", "LOAD_FAST", "RETURN_VALUE", "RETURN_CONST")
_MOST_REPEATS = 3  # of one module, in a method that is to be one graph
_MOST_STEPS = 24  # of any other loop in it
_DEEPEST, _WIDEST = 4, 64  # of the containers that are searched for a tensor


def is_compilable(method: MethodType) -> bool:
    """Whether it is a method that a module has from outside torch, and no hook that is left empty."""
    function = method.__func__
    if type(function) is not FunctionType or not isinstance(method.__self__, nn.Module):
        return False
    code = getattr(inspect.unwrap(function), "__code__", function.__code__)
    is_empty = all(step.opname.startswith(_IDLE_OPCODES) for step in dis.get_instructions(function))
    return file_origin(code.co_filename) is Origin.USER and not is_empty


class _TooLittle(Unsupported):
    """A method computes, but in no part that gains from compiling."""


class ModuleFunctions:
    """The compiled submodules that all methods of one compiled module share. They keep no module alive."""

    def __init__(self, settings: Settings) -> None:
        self.settings = settings
        self.functions: dict[tuple[int, Any], JitFunction] = {}  # by the module's id, and its method

    def add(self, module: nn.Module, function: Any) -> None:
        key = id(module), function
        compiled = JitFunction(as_function(module, function), self.settings)
        compiled._auto_dynamic.place = type(module).__name__
        self.functions.setdefault(key, compiled)
        weakref.finalize(module, _forget, weakref.ref(self), key).atexit = False


def _forget(owner: weakref.ref[ModuleFunctions], key: tuple[int, Any]) -> None:
    if (modules := owner()) is not None:
        modules.functions.pop(key, None)


class _LoopFinder:
    """Ends the recording of a method that calls one module again and again, as in generation.

    One graph would hold a copy of the module for each step, and serve only that number of steps.
    """

    def __init__(self) -> None:
        self.refusal: tuple[str, SourceLine | None] | None = None
        self._calls: Counter[tuple[Symbols, int]] = Counter()  # by the recording and the module's id

    def bind(self, module: nn.Module, name: str, function: Any) -> MethodType:
        if module._modules and is_compiling():
            key = active_symbols(), id(module)
            self._calls[key] += 1
            if self._calls[key] > _MOST_REPEATS:
                self.refusal = f"{type(module).__name__} is called in a loop", user_line()
                raise Unsupported(*self.refusal)
        return MethodType(function, module)


class MethodFunction(WithTransforms):
    """It takes the module as its first argument."""

    __slots__ = ("_calls_to_skip", "_idle_calls", "_loops", "_loss", "_submodules")
    may_compute_nothing = True

    def __init__(self, function: FunctionType, name: str, submodules: ModuleFunctions) -> None:
        super().__init__(function, submodules.settings)
        self.__name__ = name  # a decorator may have lost it
        self._submodules = submodules
        self._idle_calls = self._calls_to_skip = 0
        self._loss = 0.0  # estimated seconds, of the calls since one last gained

    def is_bypassed(self) -> bool:
        """Whether this call is left to the compiled code around it, or is unlikely to compile anything."""
        if self.settings.changes_calls:
            return False
        if is_nested() or current.splitter is not None:
            return True
        may_be_repeated = saved_tensor_hooks(True) is not None  # by a checkpoint, whose runs must be alike
        if self._calls_to_skip <= 0 or may_be_repeated:
            return False
        self._calls_to_skip -= 1
        if self._loss > payoff.MOST_LOSS and type(self._last) is not _TooLittle:
            self._last = _TooLittle("its graphs gain less than reaching them costs, so it runs eagerly")
        return True

    def note_call(self, arguments: Any, is_step: bool) -> bool:
        """Whether the call that has just ended computed anything. A generator's next step still may."""
        last = self._last
        if isinstance(last, Entry) and not self.settings.fullgraph:
            self._note_gain(payoff.gain(last, arguments, payoff.PYTHON_IN_MODULES))
        is_empty = last is None or type(last) is NothingToCompile
        is_empty |= type(last) is Split and not (last.entries or last.breaks)
        self._loss = 0.0 if is_empty and not is_step else self._loss
        is_idle = ((is_empty or type(last) is _TooLittle) and not is_step) or self._loss > payoff.MOST_LOSS
        self._idle_calls = self._idle_calls + 1 if is_idle else 0
        self._calls_to_skip = _SKIPPED[min(self._idle_calls, len(_SKIPPED) - 1)]
        return not is_empty

    def _note_gain(self, seconds: float) -> None:
        self._loss = 0.0 if seconds > 0 else self._loss - seconds

    def parts(self) -> list[JitFunction]:
        return [*super().parts(), *self._submodules.functions.values()]

    def _takes_tensors(self, args: Any, kwargs: Any) -> bool:
        return _holds_tensor((*args[1:], *kwargs.values()), _DEEPEST)

    def _needs_context(self, args: Any, kwargs: Any) -> bool:
        return super()._needs_context(args, kwargs) and self._takes_tensors(args, kwargs)

    def _look_up(self, entries: Any, args: Any, kwargs: Any) -> Any:
        if self._takes_tensors(args, kwargs):
            return super()._look_up(entries, args, kwargs)
        return self.through_modules(args[0], None, self.__wrapped__, args, kwargs)

    def _compile_for(self, varying: Varying, args: Any, kwargs: Any) -> Entry:
        self._loops = _LoopFinder()
        try:
            with patches.patched([] if self.settings.trace_transforms else patches.MODULE_CALLS, self._loops):
                return super()._compile_for(varying, args, kwargs)
        finally:
            del self._loops

    def _most_repeats(self, args: Any) -> int | None:
        """A loop over layers is unrolled. One over steps, as in fitting, would take far longer to compile."""
        if self.settings.trace_transforms:
            return None
        return _MOST_STEPS + _MOST_REPEATS * sum(1 for _ in args[0].modules())

    def _admit(self, recorded: Capture, args: Any, kwargs: Any) -> None:
        """A method that only moves or stores tensors, as in loading weights, is not worth a compilation."""
        if self._loops.refusal is not None:  # the program has caught it
            raise Unsupported(*self._loops.refusal)
        is_used = recorded.effects.outputs or self.settings.trace_transforms
        if not (is_used and payoff.computes(recorded)):
            raise NothingToCompile("it computes no result")
        super()._admit(recorded, args, kwargs)

    @property
    def _may_split(self) -> bool:
        return not self.settings.trace_transforms or super()._may_split

    def _unrecorded(self, refusal: Unsupported, args: Any, kwargs: Any, kind: Any = None) -> Any:
        if self.settings.changes_calls and not self._takes_tensors(args, kwargs):
            is_function = False  # its modules apply the transforms, or say that they cannot
        elif self.settings.trace_transforms:  # they must also see what lies between the modules
            is_function = type(refusal) is not NothingToCompile
        else:
            is_function = switched_off() is not None
        if is_function:
            return super()._unrecorded(refusal, args, kwargs, kind)
        return self.through_modules(args[0], refusal, self.__wrapped__, args, kwargs)

    def _in_pieces(self, refusal: Unsupported, args: Any, kwargs: Any, kind: Any = None) -> Any:
        if self.settings.trace_transforms:
            return super()._in_pieces(refusal, args, kwargs, kind)
        return self.through_modules(args[0], refusal, self.__wrapped__, args, kwargs)

    def through_modules(
        self, module: nn.Module, refusal: Unsupported | None, fn: Callable[..., Any], args: Any, kwargs: Any
    ) -> Any:
        """Call `fn`, with the calls of `module` and its submodules compiled."""
        call = _MethodCall(self, module, id(sys._getframe()))
        try:
            with Diverter(call).active(_forward_of(type(module))):
                return fn(*args, **kwargs)
        finally:
            self._last = call.outcome(refusal)
            self._note_gain(call.balance)
            self._misses += call.compilations
            self._hits += bool(call.runs) and not call.compilations


def resumed(
    function: MethodFunction, module: nn.Module, generator: Generator, after: Callable[[], None]
) -> Generator:
    """What a method that yields has returned, with each of its steps run as a call of `function`."""
    step: Callable[[Any], Any] = generator.send
    given: Any = None

    def watched() -> Any:
        last = function._last
        try:
            return function.through_modules(module, None, step, (given,), {})
        finally:
            after()
            if type(function._last) is NothingToCompile:  # an earlier step says more
                function._last = last

    while True:
        try:
            item = step(given) if function.is_bypassed() else watched()
        except StopIteration as end:
            return end.value
        try:
            step, given = generator.send, (yield item)
        except GeneratorExit:
            generator.close()
            raise
        except BaseException as error:
            step, given = generator.throw, error


@dataclasses.dataclass
class _MethodCall:
    """The `ModuleHost` of one call."""

    method: MethodFunction
    root: nn.Module
    frame: int  # the id of the one that makes the call
    runs: dict[Entry | Unsupported | None, None] = dataclasses.field(default_factory=dict)  # of the modules
    compilations: int = 0
    balance: float = -payoff.METHOD  # estimated seconds gained over eager, counted until there are some
    has_skipped_layers: bool = False

    def outcome(self, refusal: Unsupported | None) -> Unsupported:
        """`refusal` kept the method from being one graph. A break within a module matters more."""
        if not self.runs and type(refusal) is TooLarge:
            return _TooLittle(refusal.reason, refusal.at)
        if not self.runs:
            reason = "it calls single layers of torch.nn, which gain nothing alone"
            return _TooLittle(reason) if self.has_skipped_layers else NothingToCompile("it calls no module")
        refusal = refusal or Unsupported("it is given no tensors")
        around = f"{refusal.reason}; {self.method.__name__} runs as Python around its compiled modules"
        own = Unsupported(around, refusal.at)
        split = Split(own)
        for run in self.runs:
            split.note(run)
        split.breaks.append(own)
        split.reason, split.at = split.breaks[0].reason, split.breaks[0].at
        return split

    @cached_property
    def _members(self) -> set[int]:
        return set(map(id, self.root.modules()))

    def is_worth_recording(self, module: nn.Module, function: Any) -> bool:
        submodules = self.method._submodules
        if (id(module), function) in submodules.functions:
            return True
        is_one_call = not module._modules and is_library(type(module).__module__)
        if is_one_call and not submodules.settings.changes_calls:
            self.has_skipped_layers = True
            return False
        if id(module) not in self._members:
            return False
        submodules.add(module, function)
        return True

    def run_module(self, module: nn.Module, function: Any, args: Any, kwargs: Any) -> Any:
        if any(
            caller.f_code is JitFunction.__call__.__code__ for caller in callers(sys._getframe(), self.frame)
        ):
            return NotImplemented  # another compiled function has chosen to run it eagerly
        compiled = self.method._submodules.functions[id(module), function]
        misses = compiled._misses
        try:
            return compiled(module, *args, **kwargs)
        finally:
            self.compilations += compiled._misses - misses
            self._note(compiled._last, (args, kwargs))

    def _note(self, last: Entry | Unsupported | None, arguments: Any) -> None:
        self.runs[last] = None
        if self.balance <= 0:
            entries = last.entries if isinstance(last, Split) else [last] if isinstance(last, Entry) else []
            self.balance += sum(payoff.gain(entry, arguments, payoff.PYTHON_IN_MODULES) for entry in entries)

    def note_eager(self, reason: str) -> None:
        self.runs[Unsupported(reason)] = None
        self.method.fallback.require_no_transform(located(reason, user_line()))


def _forward_of(cls: type) -> list[Method]:
    """Methods may also call `self.forward(x)`."""
    owner = next(base for base in cls.__mro__ if "forward" in vars(base))
    forward = unpatched(vars(owner)["forward"])
    return (
        [Method(owner, "forward", forward)]
        if type(forward) is FunctionType and owner is not nn.Module
        else []
    )


def _holds_tensor(item: Any, depth: int) -> bool:
    if isinstance(item, Tensor):
        return True
    if isinstance(item, dict):
        item = dict.values(item)
    elif isinstance(item, Mapping) or dataclasses.is_dataclass(item):  # reading an entry might load a file
        item = getattr(item, "__dict__", {}).values()
    elif not isinstance(item, tuple | list):
        return False
    return depth > 0 and any(_holds_tensor(part, depth - 1) for part in itertools.islice(item, _WIDEST))
