"""The profile function: it tells the graph what each function about to run can name, and stops effects."""

import gc
import inspect
import logging
import os
import re
import sys
import types
import warnings
from collections.abc import Callable
from functools import partial
from typing import Any

from tracefuse.tracer.errors import Unsupported, UnsupportedContext, user_line

from . import effects, reflection
from .bytecode import names_in
from .effects import asked_by_program, asked_by_user, module_of
from .graph import Graph
from .libraries import Libraries, is_accessor
from .proxies import TRACED, ModuleTable, Tripwire, identity, target_of
from .stores import Store, identical, reachable
from .torch_state import Setting, default_group
from .values import LOCKS, Origin, Sort, file_origin, is_library, package_of, sort_of

_DEPRECATIONS = {"DeprecationWarning", "FutureWarning", "PendingDeprecationWarning"}
# Dynamo's graphs call these with no `finally`, so a later refusal would leave torch inside the transform.
_LEVELS = {"_enter_dual_level", *(f"_{name}_increment_nesting" for name in ("grad", "jvp", "vmap"))}
# These have their effects only once, in eager too: an import, and installing Hugging Face's hooks.
_RUN_ONCE = {"_find_and_load", "maybe_install_capturing_hooks"}
_LOGGING_EFFECTS = re.compile(r"(\w+\.)?(_log|handle|setLevel|(add|remove)Handler|basicConfig)|disable")
_FUNCTION_FIELDS = {"__defaults__", "__kwdefaults__", "__closure__"}
_GETTER = re.compile(r"_?(\w+_)?(get|is)_?\w+")
_BACKEND_FLAG = re.compile(r"_get_\w+_(enabled|tf32|benchmark|deterministic|precision)")
_ENVIRON: Any = os.environ
Frame = types.FrameType
Handler = Callable[[Frame], None]


class Listener:
    def __init__(self, graph: Graph) -> None:
        self.refusal: Unsupported | None = None
        self.probes: dict[str, Setting] = {}  # what the run read from outside the graph
        self.libraries = Libraries()
        self.stored: set[str] = set()  # the attributes that the user's code assigns
        self.stored_globals: set[str] = set()
        self.inner: set[types.CodeType] = set()  # the code of functions that the run may have made
        self.on_user_call: Handler | None = None
        self._graph = graph
        self._handlers: dict[tuple[int, int], Handler | None] = {}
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
                handler = self._handlers[key]
                if handler is not None:
                    handler(frame)
                if self.on_user_call and _is_users(frame):
                    self.on_user_call(frame)
            elif event == "c_call":
                self._c_call(frame, argument)
            elif event == "return" and self._graph.has_namespaces and _is_users(frame):
                reflection.watch_namespaces(self._graph, frame)
        except BaseException as error:
            self._survive(frame)
            # It must not look like the user's error, which they could catch.
            if isinstance(error, Exception):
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

    def _meet(self, frame: Frame) -> Handler | None:
        """Take in code that runs for the first time. Returns what to do on each of its calls."""
        code, origin = frame.f_code, file_origin(frame.f_code.co_filename)
        if origin is Origin.OURS:
            return partial(_PROXY_HANDLERS[code], self) if code in _PROXY_HANDLERS else None
        if origin is Origin.TRACING or code.co_name == "_showwarnmsg":
            return self._ignore
        if code.co_name in _RUN_ONCE or code in self._graph.cached_code:
            return self._run_once
        if origin is Origin.STDLIB:
            return self._meet_standard_library(frame)
        if origin is Origin.LIBRARY and effects.is_library_effect(code):
            return self._library_effect
        self._name_attributes(code)
        names = names_in(code)
        if origin is Origin.LIBRARY:
            self._name_library_data(frame)
            return self._library_setter if names.stored_globals else None
        self._graph.name_globals(frame.f_globals, names.globals)
        self.stored_globals.update(names.stored_globals)
        if origin is not Origin.USER:
            return None
        if not _LEVELS.isdisjoint(code.co_names):
            raise UnsupportedContext("the program enters a torch.func transform by itself", user_line(frame))
        self._graph.name_builtins(frame, names.globals)
        self.stored.update(names.stored)
        self._find_function(code)
        self._note_imports(names.imports, frame.f_globals.get("__package__") or "")
        if not _FUNCTION_FIELDS.isdisjoint(names.attributes):
            self._graph.watch_all_defaults()
        if names.reflects or "__dict__" in names.attributes:
            return partial(reflection.watch_lookups, self._graph)
        return None

    def _meet_standard_library(self, frame: Frame) -> Handler | None:
        module = frame.f_globals.get("__name__")
        if not effects.is_known_module(module):
            return self._unknown_module
        if package_of(module) in effects.INSPECTING_MODULES:
            self._name_attributes(frame.f_code)
        if frame.f_code.co_name == "_signature_from_function":
            return lambda frame: self._graph.watch_defaults(frame.f_locals["func"])
        return {"os": self._read_environment, "logging": self._log}.get(package_of(module))

    def _name_library_data(self, frame: Frame) -> None:
        """Guard the flags and tables that torch or NumPy keeps in globals."""
        if module_of(frame).startswith("torch.distributed"):
            self._probe("the default process group", default_group)
        elif not module_of(frame).startswith("torch._dynamo"):
            names = [name for name in names_in(frame.f_code).globals if name in frame.f_globals]
            data = [name for name in names if _is_data(frame.f_globals[name])]
            if data:
                self._graph.name_globals(frame.f_globals, data)

    def _library_setter(self, frame: Frame) -> None:
        """What the user has a library assign is replayed. What it assigns by itself is initialisation."""
        if _is_users(frame.f_back):
            self.stored_globals.update(names_in(frame.f_code).stored_globals)
            self._graph.name_globals(frame.f_globals, names_in(frame.f_code).stored_globals)

    def _name_attributes(self, code: types.CodeType) -> None:
        self.inner.update(constant for constant in code.co_consts if isinstance(constant, types.CodeType))
        self._graph.run(code)
        self._graph.name(names_in(code).attributes, by_user=file_origin(code.co_filename) is Origin.USER)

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
            if is_library(name):
                self._graph.add(sys.modules[name], name)
            else:
                self._graph.add_module(name)

    def _ignore(self, frame: Frame) -> None:
        self._ignored = frame

    def _stop_ignoring(self, result: Any) -> None:
        after, self._ignored, self._after_ignored = self._after_ignored, None, None
        if after is not None:
            after(result)

    def _run_once(self, frame: Frame) -> None:
        """An import or the filling of an `lru_cache` happens once in eager too, so its effects stay."""
        code = frame.f_code
        if code in self._graph.cached_code and holds_traced(list(frame.f_locals.values())):
            raise Unsupported(f"{code.co_name} caches its results, and is given a traced value")
        self._graph.require_room(code)
        imported = frame.f_locals["name"] if code.co_name == "_find_and_load" else None
        untouched = [store for store in self._graph.stores if identical(store.current(), store.baseline())]
        self._ignored, self._after_ignored = frame, partial(self._keep_writes, untouched, code, imported)

    def _keep_writes(
        self, stores: list[Store], code: types.CodeType, imported: str | None, result: Any
    ) -> None:
        is_cached = code in self._graph.cached_code
        if is_cached and holds_traced(result):
            raise Unsupported(f"{code.co_name} would cache a traced tensor")
        for store in stores:
            current = store.current()
            if not identical(current, store.baseline()):
                changes = store.access.changes(store.baseline(), current)
                if not holds_traced([value for _, value in changes]):
                    self._graph.adopt(store, dict(changes), current)
        if is_cached and file_origin(code.co_filename) is Origin.USER:
            self._graph.add_cached_result(result, code.co_name)
        if imported is not None:
            self._graph.add_module(imported)
        self._watch_imports()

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
        elif frame.f_code is logging.Logger.getEffectiveLevel.__code__:
            if _is_users(frame.f_back):
                logger = frame.f_locals["self"]
                self._probe(f"the level of the logger {logger.name}", logger.getEffectiveLevel)
        elif _LOGGING_EFFECTS.fullmatch(frame.f_code.co_qualname):
            if asked_by_user(frame):
                raise Unsupported("logging cannot be replayed", user_line(frame))
            self._ignore(frame)

    def _unknown_module(self, frame: Frame) -> None:
        if asked_by_program(frame):
            name = f"{module_of(frame)}.{frame.f_code.co_qualname}()"
            raise Unsupported(f"{name} cannot be replayed", user_line(frame))

    def _library_effect(self, frame: Frame) -> None:
        if effects.is_checkpointing(frame):
            self._ignore(frame)
        else:
            name = f"{package_of(module_of(frame))}.{frame.f_code.co_name}()"
            raise Unsupported(f"{name} cannot be replayed", user_line(frame))

    def _probe(self, name: str, get: Callable[[], Any]) -> None:
        self.probes[name] = Setting(name, get)

    # Proxies

    def _tripped(self, frame: Frame) -> None:
        target, caller = target_of(frame.f_locals["self"]), frame.f_back
        if caller is not None and asked_by_program(caller) and not effects.keeps_own_books(caller):
            name = "a lock" if isinstance(target, LOCKS) else effects.effect_of(target)
            raise Unsupported(f"{name or target.__name__ + '()'} cannot be replayed", user_line(frame))

    def _module_looked_up(self, frame: Frame) -> None:
        if _is_users(frame.f_back):
            self._graph.add_module(frame.f_locals["key"])

    def _module_table_used(self, frame: Frame) -> None:
        if _is_users(frame.f_back) and frame.f_locals.get("name") not in ("get", "__class__"):
            raise Unsupported("this use of `sys.modules` cannot be replayed", user_line(frame))

    def _identity_taken(self, frame: Frame) -> None:
        value = frame.f_locals["value"]
        if issubclass(type(value), TRACED):
            raise Unsupported("the program depends on the identity of a traced value", user_line(frame))
        self._graph.pin(value)

    # Native functions

    def _c_call(self, frame: Frame, function: Any) -> None:
        origin, name = file_origin(frame.f_code.co_filename), function.__name__
        if origin is Origin.OURS:
            return
        if name in reflection.BY_NAME or name in reflection.ALL_ATTRIBUTES:
            if origin is not Origin.STDLIB or package_of(module_of(frame)) in effects.INSPECTING_MODULES:
                names = reflection.watch_call(self._graph, frame, name)
                if name in ("setattr", "delattr") and origin is Origin.USER:
                    self.stored.update(names)
        elif name in ("split", "format") and type(function.__self__) is str and origin is Origin.USER:
            if name == "format":
                self._graph.name(re.findall(r"\.(\w+)(?=[^{}]*})", function.__self__))
            elif names_in(frame.f_code).reflects:
                self._graph.name_texts([function.__self__])
        elif name in ("globals", "eval", "exec") and origin is Origin.USER:
            self._graph.open_globals(frame.f_globals)
        elif function is sys._getframe and (origin is Origin.USER or module_of(frame) == "inspect"):
            raise Unsupported("the program looks at its callers' frames", user_line(frame))
        elif function is warnings.warn and (_warns_of_deprecation(frame.f_code) or not asked_by_user(frame)):
            # Said once, while recording, which is as often as Python's default filter shows it.
            self._probe("the warnings that are errors", _error_filters)
        elif effects.effect_of(function) is not None:
            self._impure_call(frame, function)
        elif effects.package_of_builtin(function) == "torch":
            self._torch_call(frame, function)

    def _impure_call(self, frame: Frame, function: Any) -> None:
        is_threading = effects.package_of_builtin(function) == "thread"
        if function.__name__ == "__import__" and not _is_users(frame):  # importlib is at work
            return
        if not asked_by_program(frame) or (is_threading and effects.keeps_own_books(frame)):
            return
        refusal = Unsupported(f"{effects.effect_of(function)} cannot be replayed", user_line(frame))
        if not (is_threading and function.__name__ == "__exit__"):
            raise refusal
        # A lock without a tripwire is held by now, and must be released.
        self.refusal = self.refusal or refusal

    def _torch_call(self, frame: Frame, function: Any) -> None:
        """Of torch's native functions that no mode sees, a flag is guarded and an unknown one is refused."""
        name = function.__name__
        self.libraries.note_call(name)
        if effects.orders_device_work(function):
            raise Unsupported(f"{name}() on a device, stream or event cannot be replayed", user_line(frame))
        if effects.is_known_to_torch(function) or is_accessor(name):
            return
        if effects.only_computes(frame) and not _BACKEND_FLAG.fullmatch(name):
            return
        if name in self.probes or (_GETTER.fullmatch(name) and _gives_a_flag(function)):
            self._probe(name, function)
        elif not effects.only_computes(frame):
            raise Unsupported(f"torch's {name}() cannot be replayed", user_line(frame))


_PROXY_HANDLERS = {
    method.__code__: handler
    for handler, methods in {
        Listener._tripped: (Tripwire.__call__, Tripwire.__enter__, Tripwire.__exit__),
        Listener._module_looked_up: (ModuleTable.get, ModuleTable.__getitem__, ModuleTable.__contains__),
        Listener._module_table_used: (
            *(ModuleTable.__getattribute__, ModuleTable.__setitem__, ModuleTable.__delitem__),
            *(ModuleTable.__iter__, ModuleTable.__len__),
        ),
        Listener._identity_taken: (identity,),
    }.items()
    for method in methods
}


def _is_data(value: Any) -> bool:
    return not (callable(value) or inspect.ismodule(value))


def _is_users(frame: Frame | None) -> bool:
    return frame is not None and file_origin(frame.f_code.co_filename) is Origin.USER


def _gives_a_flag(getter: Any) -> bool:
    if not isinstance(getter.__self__, types.ModuleType | None) and getter.__module__ is None:
        return False  # a method of a stream or an event
    try:
        return sort_of(getter()) is Sort.ATOM
    except (TypeError, RuntimeError):  # It takes arguments.
        return False


def _warns_of_deprecation(code: types.CodeType) -> bool:
    return code.co_qualname.startswith("deprecated.") or not _DEPRECATIONS.isdisjoint(code.co_names)


def _error_filters() -> str:
    """The filters up to the last one that turns a warning into an error."""
    errors = [position for position, (action, *_) in enumerate(warnings.filters) if action == "error"]
    return repr(warnings.filters[: errors[-1] + 1]) if errors else ""


def holds_traced(value: Any) -> bool:
    return any(issubclass(type(item), TRACED) for item in reachable([value]))
