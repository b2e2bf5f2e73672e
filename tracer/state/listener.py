"""The profile function: it tells the graph what each function about to run can name, and stops effects."""

import contextlib
import gc
import inspect
import logging
import re
import sys
import types
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import torch

from tracefuse.tracer.errors import FirstUse, Unsupported, UnsupportedContext, user_line
from tracefuse.tracer.subclasses import is_wrapper, plain_parts
from tracefuse.tracer.torch_private import (
    DISABLING_CODE,
    SHALLOW_DISABLING_CODE,
    DisableTorchFunction,
    NestedTensor,
)

from . import disabled, effects, reflection
from .ambient import Ambient, not_replayable
from .bytecode import is_subscript, names_in, reads_classes
from .effects import asked_by_user, is_users, module_of
from .leaks import Leaks
from .proxies import TRACED, ModuleTable, Tripwire, hash_of, identity
from .reach import Reach
from .stores import Store, identical, reachable
from .torch_state import default_group
from .values import Origin, file_origin, is_library, package_of

# Dynamo's graphs call these with no `finally`, so a later refusal would leave torch inside the transform.
_LEVELS = {"_enter_dual_level", *(f"_{name}_increment_nesting" for name in ("grad", "jvp", "vmap"))}
# These have their effects only once, in eager too: an import, setting up `vmap`, Hugging Face's hooks.
_RUN_ONCE = {"_find_and_load", "lazy_load_decompositions", "maybe_install_capturing_hooks"}
_LOGGING_EFFECTS = re.compile(r"(\w+\.)?(_log|handle|setLevel|(add|remove)Handler|basicConfig)|disable")
_FUNCTION_FIELDS = {"__defaults__", "__kwdefaults__", "__closure__"}
_LOOKUPS = ("get", "__getitem__", "__contains__")
_MOST_REFUSALS = 20  # more than the handlers that an unwinding program runs
_TEXT_METHODS = ("split", "format", "format_map")
Frame = types.FrameType
Handler = Callable[[Frame], None]


class Listener:
    def __init__(self, graph: Reach) -> None:
        self.refusal: Unsupported | None = None
        self.ambient = Ambient()
        self.stored: set[str] = set()  # the attributes that the user's code assigns
        self.stored_globals: set[str] = set()
        self.inner: set[types.CodeType] = set()  # the code of functions that the run may have made
        self.on_user_call: Handler | None = None
        self.on_class_read: Callable[[], None] | None = None  # before code that reads `x.__class__`
        self.refusals = 0  # that the program has been sent
        self.leaks = Leaks(graph)
        self._graph = graph
        self._handlers: dict[tuple[int, int], Handler | None] = {}
        self._seen: list[Any] = []  # keeps the ids in `_handlers` valid
        self._imports: set[str] = set()
        self._ignored: Frame | None = None
        self._has_shallow_disable = False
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
                if self.on_user_call and is_users(frame):
                    self.on_user_call(frame)
                may_catch = self.leaks.has_symbols and frame.f_code.co_exceptiontable and is_users(frame)
                if may_catch or self._graph.stand_ins.tried:
                    self.leaks.frame_entered(frame)
            elif event == "c_call":
                self._c_call(frame, argument)
                if self._graph.stand_ins.tried and not self.leaks.is_tracing:
                    self.leaks.frame_entered(frame)
            elif event == "return":
                if self._graph.has_namespaces and is_users(frame):
                    reflection.watch_namespaces(self._graph, frame)
                if self._graph.stand_ins.tried:
                    self.leaks.check_exact_types(frame)
        except BaseException as error:
            if isinstance(error, Unsupported):
                self.insist(error, frame)
            self._survive(frame)
            # It must not look like the user's error, which they could catch.
            if isinstance(error, Exception):
                self.refusal = self.refusal or Unsupported(f"the program's state cannot be read: {error!r}")
                raise self.refusal from error
            if isinstance(error, Unsupported):
                self.refusal = self.refusal or error
                raise self.refusal from None
            raise

    def insist(self, refusal: Unsupported, frame: Frame | None) -> None:
        """A loop with a bare `except` would try for ever. In the end the refusal is raised in its handler."""
        self.refusals += 1

        def refuse(frame: Frame, event: str, argument: Any) -> Any:
            if event == "line" and self.refusals:
                raise refusal
            return refuse if self.refusals else None

        if self.refusals > _MOST_REFUSALS:
            while frame is not None:
                if is_users(frame):
                    frame.f_trace = refuse
                frame = frame.f_back
            sys.settrace(lambda *event: None)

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
        if code is DISABLING_CODE or code is SHALLOW_DISABLING_CODE:
            self._take_in(frame)
            return self._disabled_function_called
        if origin is Origin.OURS and code.co_name == "__torch_function__":
            return self._torch_called
        if origin is Origin.OURS:
            return self._ignore if code.co_name == "__torch_dispatch__" else self._proxy_handler(code)
        if origin is Origin.TRACING or code.co_name == "_showwarnmsg":
            return self._ignore
        if code is NestedTensor.__new__.__code__:  # it asks its values for their storage and dispatch keys
            return self._ignore
        if code is torch.SymInt.__index__.__code__:
            return self._index_taken
        if code.co_name in _RUN_ONCE:
            return self._run_once
        if code in self._graph.caches.code:
            return self._cached_code_runs
        return self._take_in(frame)

    def _take_in(self, frame: Frame) -> Handler | None:
        code, origin = frame.f_code, file_origin(frame.f_code.co_filename)
        if origin is Origin.STDLIB:
            return self._meet_standard_library(frame)
        if origin is Origin.LIBRARY and effects.is_library_effect(code):
            return self._library_effect
        if origin is Origin.LIBRARY and effects.counts_devices(code):
            return self._ignore
        if module_of(frame) == "torch.utils._config_module":
            return self.ambient.torch_config_used
        self._name_attributes(code)
        names = names_in(code)
        if origin is Origin.LIBRARY:
            self._name_library_data(frame)
            return self._library_setter if names.stored_globals else None
        self._graph.name_globals(frame.f_globals, names.globals)
        self.stored_globals.update(names.stored_globals)
        if origin is not Origin.USER:
            return _refuse_skipped_padding if code.co_qualname == "TransformerEncoder.forward" else None
        if self.on_class_read is not None and reads_classes(code):
            self.on_class_read()
        if not _LEVELS.isdisjoint(code.co_names):
            raise UnsupportedContext("the program enters a torch.func transform by itself", user_line(frame))
        self._graph.name_builtins(frame, names.globals)
        self.leaks.note_code(code)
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
            return self.ambient.unknown_module_used
        if package_of(module) in effects.INSPECTING_MODULES:
            self._name_attributes(frame.f_code)
        if module in ("argparse", "pprint") and "__dict__" in frame.f_code.co_names:
            return partial(reflection.watch_lookups, self._graph)
        if frame.f_code.co_qualname == "JSONEncoder.iterencode":
            return self.leaks.json_encodes
        if frame.f_code.co_qualname == "ABCMeta.__instancecheck__":
            return self.ambient.abstract_class_tested
        if frame.f_code.co_name == "_signature_from_function":
            return lambda frame: self._graph.watch_defaults(frame.f_locals["func"])
        return {"os": self.ambient.environment_used, "logging": self._log}.get(package_of(module))

    def _name_library_data(self, frame: Frame) -> None:
        """Guard the flags and tables that torch or NumPy keeps in globals."""
        if module_of(frame).startswith("torch.distributed"):
            self.ambient.probe("the default process group", default_group)
        elif not module_of(frame).startswith("torch._dynamo"):
            names = [name for name in names_in(frame.f_code).globals if name in frame.f_globals]
            data = [name for name in names if _is_data(frame.f_globals[name])]
            if data:
                self._graph.name_globals(frame.f_globals, data)

    def _library_setter(self, frame: Frame) -> None:
        """What the user has a library assign is replayed. What it assigns by itself is initialisation."""
        if is_users(frame.f_back):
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

    @contextlib.contextmanager
    def attentive(self) -> Iterator[None]:
        """Listen, although a frame further out is ignored."""
        ignored, self._ignored = self._ignored, None
        try:
            yield
        finally:
            self._ignored = ignored

    def _stop_ignoring(self, result: Any) -> None:
        after, self._ignored, self._after_ignored = self._after_ignored, None, None
        if after is not None:
            after(result)

    def _index_taken(self, frame: Frame) -> None:
        caller = frame.f_back
        if caller is not None and is_users(caller) and is_subscript(caller.f_code, caller.f_lasti):
            names = [*caller.f_code.co_names, *(c for c in caller.f_code.co_consts if type(c) is str)]
            self._graph.stand_ins.offer_tables(self._graph.nodes_of(caller.f_locals.values(), names))

    def _cached_code_runs(self, frame: Frame) -> None:
        """A function that has a cache may also be called without it, and is then like any other."""
        if self._graph.caches.is_filling(frame.f_code):
            self._run_once(frame)
        elif (handler := self._take_in(frame)) is not None:
            handler(frame)

    def _run_once(self, frame: Frame) -> None:
        """An import or the filling of an `lru_cache` happens once in eager too, so its effects stay."""
        code = frame.f_code
        if code in self._graph.caches.code and holds_traced(list(frame.f_locals.values())):
            raise Unsupported(f"{code.co_name} caches its results, and is given a traced value")
        self._graph.caches.require_room(code)
        imported = frame.f_locals["name"] if code.co_name == "_find_and_load" else None
        untouched = [store for store in self._graph.stores if identical(store.current(), store.baseline())]
        self._ignored, self._after_ignored = frame, partial(self._keep_writes, untouched, code, imported)

    def _keep_writes(
        self, stores: list[Store], code: types.CodeType, imported: str | None, result: Any
    ) -> None:
        is_cached = code in self._graph.caches.code
        self._graph.caches.note_fills()
        if is_cached and holds_traced(result):
            raise FirstUse(f"{code.co_name} would cache a traced tensor")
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

    def _log(self, frame: Frame) -> None:
        if frame.f_code is logging.getLogger.__code__ and is_users(frame.f_back):
            self._ignored, self._after_ignored = frame, partial(self._graph.add, path="logging.getLogger()")
        elif not _LOGGING_EFFECTS.fullmatch(frame.f_code.co_qualname):
            self.ambient.logger_used(frame)
        elif asked_by_user(frame):
            raise not_replayable("logging", frame)
        else:
            self._ignore(frame)

    def _disabled_function_called(self, frame: Frame) -> None:
        if disabled.is_disabling(frame):
            raise disabled.refusal(frame)
        self._has_shallow_disable |= frame.f_code is SHALLOW_DISABLING_CODE

    def _torch_called(self, frame: Frame) -> None:
        if self._has_shallow_disable and (wrapper := disabled.shallow_wrapper(frame)) is not None:
            raise disabled.refusal(wrapper)

    def _library_effect(self, frame: Frame) -> None:
        if not effects.is_checkpointing(frame):
            raise not_replayable(f"{package_of(module_of(frame))}.{frame.f_code.co_name}()", frame)
        self._ignore(frame)

    def _proxy_handler(self, code: types.CodeType) -> Handler | None:
        if code is identity.__code__:
            return self._identity_taken
        if code is hash_of.__code__:
            return self._hash_taken
        if code.co_filename != identity.__code__.co_filename:
            return None
        if code.co_qualname.startswith(f"{ModuleTable.__name__}."):
            return self._module_looked_up if code.co_name in _LOOKUPS else self._module_table_used
        return self.ambient.tripwire_used if code.co_qualname.startswith(f"{Tripwire.__name__}.") else None

    def _module_looked_up(self, frame: Frame) -> None:
        if is_users(frame.f_back):
            self._graph.add_module(frame.f_locals["key"])

    def _module_table_used(self, frame: Frame) -> None:
        if is_users(frame.f_back) and frame.f_locals.get("name") not in ("get", "__class__"):
            raise not_replayable("this use of `sys.modules`", frame)

    def _identity_taken(self, frame: Frame) -> None:
        value = frame.f_locals["value"]
        if issubclass(type(value), TRACED):
            raise Unsupported("the program depends on the identity of a traced value", user_line(frame))
        self._graph.pin(value)

    def _hash_taken(self, frame: Frame) -> None:
        for value in reachable([frame.f_locals["value"]]):
            if type(value).__hash__ is object.__hash__:
                self._graph.pin(value)

    def _c_call(self, frame: Frame, function: Any) -> None:
        origin, name = file_origin(frame.f_code.co_filename), function.__name__
        if origin is Origin.OURS:
            return
        if name in reflection.BY_NAME or name in reflection.ALL_ATTRIBUTES:
            if origin is not Origin.STDLIB or package_of(module_of(frame)) in effects.INSPECTING_MODULES:
                names = reflection.watch_call(self._graph, frame, name)
                if name in ("setattr", "delattr") and origin is Origin.USER:
                    self.stored.update(names)
        elif name in _TEXT_METHODS and type(function.__self__) is str and origin is Origin.USER:
            if name != "split":
                self._graph.name(re.findall(r"\.(\w+)(?=[^{}]*})", function.__self__))
            elif names_in(frame.f_code).reflects:
                self._graph.name_texts([function.__self__])
        elif name == "__subclasses__" and origin is Origin.USER and isinstance(function.__self__, type):
            self.ambient.probe(f"the subclasses of {function.__self__.__name__}", function, function.__self__)
            for cls in function():
                self._graph.add(cls, cls.__name__)
        elif name in ("globals", "eval", "exec") and origin is Origin.USER:
            self._graph.open_globals(frame.f_globals)
        else:
            self.ambient.native_call(frame, function)


def _is_data(value: Any) -> bool:
    return not (callable(value) or inspect.ismodule(value))


def _refuse_skipped_padding(frame: Frame) -> None:
    """In inference, torch's encoder packs its batch and gives zeros for the padding, but not under a mode."""
    given = frame.f_locals
    encoder = given["self"]
    may_pack = getattr(encoder, "use_nested_tensor", False) and not encoder.layers[0].training
    if may_pack and given["src_key_padding_mask"] is not None and given["mask"] is None:
        with DisableTorchFunction():
            trains = any(x.requires_grad for x in (given["src"], *encoder.layers[0].parameters()))
        if not (trains and torch.is_grad_enabled()):
            raise Unsupported("nn.TransformerEncoder skips padding in inference", user_line(frame))


def holds_traced(value: Any) -> bool:
    with DisableTorchFunction():
        held = [x for item in reachable([value]) for x in (plain_parts(item) if is_wrapper(item) else [item])]
    return any(issubclass(type(item), TRACED) for item in held)
