"""The profile function: it tells the graph what each function about to run can name, and stops effects."""

import dis
import gc
import logging
import os
import re
import sys
import types
from collections.abc import Callable
from functools import partial
from typing import Any

import torch

from tracefuse.tracer.errors import Unsupported, UnsupportedContext, user_line
from tracefuse.tracer.torch_private import FakeTensor, native_function

from .bytecode import assigned_variables, call_argument, dict_owners, exact_type_tests, names_in, variable_of
from .effects import asked_by_user, effect_of, is_checkpointing, is_torch_effect, orders_device_work
from .graph import Graph
from .libraries import Libraries
from .stores import Store, identical, reachable
from .torch_state import Setting
from .values import PLAIN_MODULES, TENSOR_TYPES, Origin, file_origin, package_of

_BY_NAME = {"getattr", "hasattr", "setattr", "delattr"}
_WHOLESALE = {"vars", "dir", "__reduce_ex__", "__getstate__"}
_NAMED_LOADS = ("LOAD_ATTR", "LOAD_GLOBAL")
_TRACED = (FakeTensor, torch.SymInt, torch.SymFloat, torch.SymBool)
_DEPRECATIONS = {"DeprecationWarning", "FutureWarning", "PendingDeprecationWarning"}
# Dynamo's graphs call these with no `finally`, so a later refusal would leave torch inside the transform.
_LEVELS = {"_enter_dual_level", *(f"_{name}_increment_nesting" for name in ("grad", "jvp", "vmap"))}
_FLAG_ENDINGS = ("_enabled", "_tf32", "_benchmark", "_deterministic", "_precision")
_ENVIRON: Any = os.environ
Frame = types.FrameType


class Listener:
    def __init__(self, graph: Graph) -> None:
        self.refusal: Unsupported | None = None
        self.probes: dict[str, Setting] = {}  # what the run read from outside the graph
        self.libraries = Libraries()
        self.stored: set[str] = set()  # the attributes that the user's code assigns
        self.inner: set[types.CodeType] = set()  # the code of functions that the run may have made
        self.on_user_call: Callable[[Frame], None] | None = None
        self._graph = graph
        self._handlers: dict[tuple[int, int], Callable[[Frame], None] | None] = {}
        self._seen: list[Any] = []  # keeps the ids in `_handlers` valid
        self._imports: set[str] = set()
        self._ignored: Frame | None = None
        self._after_ignored: Callable[[Any], None] | None = None

    def __call__(self, frame: Frame, event: str, argument: Any) -> None:
        try:
            if self._ignored is not None:
                if frame is self._ignored and event == "return":
                    self._stop_ignoring(argument)
            elif event == "call":
                key = id(frame.f_code), id(frame.f_globals)
                if key not in self._handlers:
                    self._seen.append((frame.f_code, frame.f_globals))
                    self._handlers[key] = self._meet(frame)
                if handler := self._handlers[key]:
                    handler(frame)
                if self.on_user_call and file_origin(frame.f_code.co_filename) is Origin.USER:
                    self.on_user_call(frame)
            elif event == "c_call":
                self._c_call(frame, argument)
        except BaseException as error:
            self._survive(frame)
            if isinstance(
                error, Exception
            ):  # It must not look like the user's error, which they could catch.
                self.refusal = self.refusal or Unsupported(f"the program's state cannot be read: {error!r}")
                raise self.refusal from error
            if isinstance(error, Unsupported):
                self.refusal = self.refusal or error
                raise self.refusal from None
            raise

    def _survive(self, frame: Frame) -> None:
        """Python drops a profile function that raises, yet `finally` blocks and `__exit__` are still to run.

        A trace function puts it back at the very next event, and then removes itself.
        """
        frames = [(f, f.f_trace) for f in (frame, frame.f_back) if f is not None]
        outer = sys.gettrace()

        def reinstall(*event: Any) -> None:
            sys.settrace(outer)
            for unwinding, trace in frames:
                unwinding.f_trace = trace
            sys.setprofile(self)

        for unwinding, _ in frames:
            unwinding.f_trace = reinstall
        sys.settrace(reinstall)

    def _meet(self, frame: Frame) -> Callable[[Frame], None] | None:
        """Take in code that runs for the first time. Returns what to do on each of its calls."""
        code, origin = frame.f_code, file_origin(frame.f_code.co_filename)
        module = frame.f_globals.get("__name__")
        if origin is Origin.OURS:
            return None
        if origin is Origin.TRACING or code.co_name == "_showwarnmsg":
            return self._ignore
        if code.co_name == "_find_and_load" or code in self._graph.cached:
            return self._run_once
        if origin is Origin.STDLIB and package_of(module) not in PLAIN_MODULES:
            return {"os": self._read_environment, "logging": self._log}.get(package_of(module))
        if origin is Origin.LIBRARY and is_torch_effect(code):
            return self._torch_effect
        names = names_in(code)
        self.inner.update(constant for constant in code.co_consts if isinstance(constant, types.CodeType))
        self._graph.run(code)
        self._graph.name(names.attributes)
        if origin in (Origin.USER, Origin.LAYERS):
            self._graph.name_globals(frame.f_globals, names.globals)
        if origin is not Origin.USER:
            return None
        if not _LEVELS.isdisjoint(code.co_names):
            raise UnsupportedContext("the program enters a torch.func transform by itself", user_line(frame))
        tested = exact_type_tests(code)
        if tested & TENSOR_TYPES or (tested & {"int", "float"} and self._graph.has_symbolic_numbers):
            raise Unsupported("the program tests the exact type of a value", user_line(frame))
        self.stored.update(names.stored)
        self._find_function(code)
        self._note_imports(names.imports, frame.f_globals.get("__package__") or "")
        return self._look_up if names.reflects or "__dict__" in names.attributes else None

    def _find_function(self, code: types.CodeType) -> None:
        """Watch a closure that was called from somewhere unwatched, such as a library's registry."""
        if (
            set(code.co_freevars) - {"__class__"}
            and code not in self.inner
            and code not in self._graph.functions
            and id(code) not in self._graph.nodes  # the run was handed the code, and has made the function
        ):
            for function in gc.get_referrers(code):
                if isinstance(function, types.FunctionType):
                    self._graph.add(function, code.co_qualname)

    def _note_imports(self, names: tuple[str, ...], package: str) -> None:
        parts = package.split(".")
        for name in names:
            relative = [".".join([*parts[: n + 1], name]).strip(".") for n in range(len(parts))]
            self._imports.update([name, package_of(name), *relative])
        if names:
            self._watch_imports()

    def _watch_imports(self) -> None:
        for name in sorted(name for name in self._imports if name in sys.modules):
            self._graph.add(sys.modules[name], name)

    def _ignore(self, frame: Frame) -> None:
        self._ignored = frame

    def _stop_ignoring(self, result: Any) -> None:
        after, self._ignored, self._after_ignored = self._after_ignored, None, None
        if after is not None:
            after(result)

    def _run_once(self, frame: Frame) -> None:
        """An import or the filling of an `lru_cache` happens once in eager too, so its effects stay."""
        cache = self._graph.cached.get(frame.f_code)
        if cache is not None and _holds_traced(list(frame.f_locals.values())):
            raise Unsupported(f"{frame.f_code.co_name} caches its results, and is given a traced value")
        untouched = [store for store in self._graph.stores if identical(store.current(), store.baseline())]
        self._ignored, self._after_ignored = frame, partial(self._keep_writes, untouched, cache)

    def _keep_writes(self, stores: list[Store], cache: Any, result: Any) -> None:
        if cache is not None and _holds_traced(result):
            raise Unsupported(f"{cache.__name__} would cache a traced tensor")
        for store in stores:
            current = store.current()
            if not identical(current, store.baseline()):
                changes = store.access.changes(store.baseline(), current)
                if not _holds_traced([value for _, value in changes]):
                    self._graph.adopt(store, dict(changes), current)
        self._watch_imports()

    def _open(self, frame: Frame, source: dis.Instruction | None) -> None:
        """Watch every attribute of the object that `source` loads, or else of all that the frame can name."""
        if variable := variable_of(source):
            self._graph.open([frame.f_locals.get(variable)], ())
        elif source is not None and source.opname in _NAMED_LOADS:
            self._graph.open((), [source.argval])
        else:
            self._graph.open(list(frame.f_locals.values()), frame.f_code.co_names)

    def _name_texts(self, frame: Frame) -> None:
        constants = [text for text in frame.f_code.co_consts if type(text) is str]
        self._graph.name_texts(
            [*constants, *(v for v in frame.f_locals.values() if type(v) is str)], constants
        )

    def _look_up(self, frame: Frame) -> None:
        if names_in(frame.f_code).reflects:
            self._name_texts(frame)
        for source in dict_owners(frame.f_code):
            # The frame is only starting, so a variable that it assigns does not have its value yet.
            self._open(frame, None if variable_of(source) in assigned_variables(frame.f_code) else source)

    def _read_environment(self, frame: Frame) -> None:
        if frame.f_code.co_qualname == "_Environ.__getitem__":
            key = frame.f_locals["key"]
            if isinstance(key, str):
                self._probe(f"os.environ[{key!r}]", partial(_ENVIRON._data.get, _ENVIRON.encodekey(key)))
        elif frame.f_code.co_qualname in ("_Environ.__iter__", "_Environ.__len__"):
            self._probe("os.environ", lambda: tuple(_ENVIRON._data))

    def _log(self, frame: Frame) -> None:
        if frame.f_code is logging.Logger.isEnabledFor.__code__ and asked_by_user(frame):
            logger, level = frame.f_locals["self"], frame.f_locals["level"]
            self._probe(f"level {level} of the logger {logger.name}", partial(logger.isEnabledFor, level))
        elif frame.f_code.co_name in ("_log", "setLevel", "addHandler"):
            if asked_by_user(frame):
                raise Unsupported("logging cannot be replayed", user_line(frame))
            self._ignore(frame)

    def _torch_effect(self, frame: Frame) -> None:
        if not is_checkpointing(frame):
            raise Unsupported(f"torch.{frame.f_code.co_name}() cannot be replayed", user_line(frame))

    def _probe(self, name: str, get: Callable[[], Any]) -> None:
        self.probes[name] = Setting(name, get)

    def _c_call(self, frame: Frame, function: Any) -> None:
        origin, name = file_origin(frame.f_code.co_filename), function.__name__
        if origin is Origin.OURS:
            return
        if name in _BY_NAME or name in _WHOLESALE:
            if origin is not Origin.STDLIB or package_of(frame.f_globals.get("__name__")) in PLAIN_MODULES:
                self._reflect(frame, name)
        elif name in ("split", "format") and type(function.__self__) is str and origin is Origin.USER:
            if name == "format":
                self._graph.name(re.findall(r"\.(\w+)(?=[^{}]*})", function.__self__))
            elif names_in(frame.f_code).reflects:
                self._graph.name_texts([function.__self__])
        elif name in ("globals", "eval", "exec") and origin is Origin.USER:
            self._graph.open_globals(frame.f_globals)
        elif name == "warn" and _warns_of_deprecation(frame.f_code):
            return  # Said once, while recording, which is as often as Python's default filter shows it.
        elif name.startswith(("_get_", "_set_")) and function is native_function(name):
            self.libraries.note_call(name)
            self._probe_torch_flag(function)
        elif orders_device_work(function):
            raise Unsupported(f"{name}() on a device, stream or event cannot be replayed", user_line(frame))
        elif (
            origin in (Origin.USER, Origin.STDLIB)
            and (effect := effect_of(function))
            and asked_by_user(frame)
        ):
            raise Unsupported(f"{effect} cannot be replayed", user_line(frame))

    def _probe_torch_flag(self, function: Any) -> None:
        """Guard a flag behind `torch.backends` that the program reads."""
        name = function.__name__
        if name.startswith("_get_") and name.endswith(_FLAG_ENDINGS) and name not in self.probes:
            try:
                function()
            except (TypeError, RuntimeError):  # It takes arguments.
                return
            self._probe(name, function)

    def _reflect(self, frame: Frame, function: str) -> None:
        """`getattr` and its kin: name the attribute if the bytecode shows it, or else all of them."""
        code, offset = frame.f_code, frame.f_lasti
        argument = call_argument(code, offset, 1) if function in _BY_NAME else None
        if argument is not None and argument.opname == "LOAD_CONST":
            names = [argument.argval]
        elif variable := variable_of(argument):
            names = [frame.f_locals.get(variable)]
        else:
            owner = None if function.startswith("__") else call_argument(code, offset, 0)
            self._open(frame, owner)
            is_unknown = not variable_of(owner) and (owner is None or owner.opname not in _NAMED_LOADS)
            if is_unknown and function in _BY_NAME and file_origin(code.co_filename) is Origin.USER:
                self._name_texts(frame)
            return
        names = [name for name in names if isinstance(name, str)]
        self._graph.name(names)
        if function in ("setattr", "delattr") and file_origin(frame.f_code.co_filename) is Origin.USER:
            self.stored.update(names)


def _warns_of_deprecation(code: types.CodeType) -> bool:
    return code.co_qualname.startswith("deprecated.") or not _DEPRECATIONS.isdisjoint(code.co_names)


def _holds_traced(value: Any) -> bool:
    return any(isinstance(item, _TRACED) for item in reachable([value]))
