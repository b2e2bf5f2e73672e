"""Watch one run of the user's function, undo its writes, and hand out its prologue and epilogue."""

import contextlib
import gc
import inspect
import sys
import types
from collections.abc import Callable, Container, Iterable, Iterator, Sequence
from typing import Any

import torch

from tracefuse.tracer.errors import Unsupported, UnsupportedContext, user_line
from tracefuse.tracer.subclasses import is_wrapper
from tracefuse.tracer.torch_private import DisableTorchFunction, _is_any_autocast_enabled

from . import torch_state
from .bytecode import writes_nonlocal
from .epilogue import Epilogue, EpilogueWriter
from .guards import Derived, PrologueWriter
from .lifetime import settle
from .listener import Listener, holds_traced
from .prologue import Prologue
from .proxies import TRACED
from .reach import Reach
from .stand_ins import StandIns
from .stores import Access, Contents, Fields, Node, Store, accesses, identical, reachable
from .values import MISSING, Sort, sort_of

_AUTOCAST_GETTERS = ("get_autocast_dtype", "get_autocast_cpu_dtype", "get_autocast_gpu_dtype")
_FAKE_TENSOR_ATTRIBUTES = {"constant", "fake_device", "fake_mode", "real_tensor", "pytype", "dispatch_keys"}


def argument_paths(fn: Any, args: tuple, kwargs: dict) -> list[str]:
    try:
        signature = inspect.signature(fn.forward if isinstance(fn, torch.nn.Module) else fn)
        parameters = list(signature.parameters.values())
    except (TypeError, ValueError):
        parameters = []
    names = [p.name for p in parameters if p.kind in (p.POSITIONAL_ONLY, p.POSITIONAL_OR_KEYWORD)]
    rest = next((p.name for p in parameters if p.kind is p.VAR_POSITIONAL), "args")
    paths = names[: len(args)] + [f"{rest}[{i}]" for i in range(len(args) - len(names))]
    return paths + [key if key.isidentifier() and key not in paths else f"kwargs[{key!r}]" for key in kwargs]


def has_native_profiler() -> bool:
    """Python cannot put back a native profile function, such as that of `torch.profiler` with stacks."""
    profiler = sys.getprofile()
    return not (profiler is None or callable(profiler) or hasattr(profiler, "enable"))


def restore_profiler(profiler: Any) -> None:
    if hasattr(profiler, "enable"):  # cProfile
        profiler.enable()
    else:
        sys.setprofile(profiler)


class Watcher:
    """Call `fn(*watcher.args, **watcher.kwargs)` inside `with watcher:`, then ask for the results.

    Create the watcher and call `prologue` outside the recorder's modes: both read torch's ambient state.
    """

    def __init__(self, fn: Any, args: tuple, kwargs: dict, stand_ins: StandIns) -> None:
        torch_state.require_no_modes()
        if has_native_profiler():
            raise UnsupportedContext("a native profiler is recording Python's calls")
        self._graph = Reach(stand_ins)
        self._listener = Listener(self._graph)
        self.libraries = self._listener.ambient.libraries
        self._used: set[Node] = set()
        self._fields: dict[tuple[str, str], Store] = {}
        self._context: list[Node] = []
        self._epilogue_scope: dict[str, Any] | None = None
        self._pauses = 1
        self._count, self._keywords = len(args), list(kwargs)
        paths = argument_paths(fn, args, kwargs)
        self._root = self._graph.add_arguments(dict(zip(paths, [*args, *kwargs.values()])))
        if isinstance(fn, types.MethodType):
            self._graph.add(fn.__self__, "self")
        self._graph.add(fn, fn.__name__ if inspect.isroutine(fn) else "self")
        given = list(self._root.baseline().values())
        self.args = tuple(given[: len(args)])
        self.kwargs = dict(zip(kwargs, given[len(args) :]))

    def __enter__(self) -> "Watcher":
        try:
            self._graph.place_stand_ins()
        except BaseException:
            self._undo()
            raise
        self._settings = torch_state.read_settings()
        self._devices = torch_state.default_devices()
        self._outer_profiler: Any = sys.getprofile()
        self._outer_tracer = sys.gettrace()
        # A collection would run other objects' finalizers as if the user had called them.
        self._was_collecting = gc.isenabled()
        gc.disable()
        self.resume()
        return self

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        sys.setprofile(None)
        self._pauses = sys.maxsize
        if self._listener.refusals or self._listener.leaks.is_tracing:
            self._listener.refusals = 0
            sys.settrace(self._outer_tracer)
        try:
            with DisableTorchFunction():
                self._undo()
                if error is None:
                    self._graph.guard_caches()
                settle(self._graph.paths.values())
        finally:
            changed = self.libraries.restore() + torch_state.restore_settings(self._settings)
            if self._was_collecting:
                gc.enable()
            restore_profiler(self._outer_profiler)
        if torch_state.default_devices() != self._devices:
            changed.append("default device")
        if error is not None and not isinstance(error, Exception):
            return
        self._graph.stand_ins.require_tables_unchanged()
        self._listener.leaks.require_one_route()
        late_refusal = self._listener.ambient.late_refusal or self._listener.leaks.refusal
        refusal = self._graph.stand_ins.retry or self._listener.refusal or late_refusal
        if refusal is not None:
            raise refusal
        if changed and error is None:
            raise Unsupported(f"the function leaves torch's {changed[0]} changed")

    @contextlib.contextmanager
    def again(self) -> Iterator[None]:
        """For a backward that is recorded after the run. It finds the objects as the run left them.

        Only what it runs under `hearing` is followed.
        """
        self._pauses, fields = 2, {*map(id, self._fields.values())}
        self._graph.unguard_caches()
        with self:
            with DisableTorchFunction():
                for store in self._graph.stores:
                    if store.written and id(store) not in fields:
                        store.access.write(store.owner.value, store.written)
            yield

    def insist(self, refusal: Unsupported) -> None:
        """The recorder is about to raise this in the program."""
        self._listener.insist(refusal, sys._getframe())

    def expect_symbols(self) -> None:
        self._listener.leaks.has_symbols = True

    def before_class_reads(self, prepare: Callable[[], Any]) -> None:
        self._listener.on_class_read = prepare

    def pause(self) -> None:
        self._pauses += 1
        if self._pauses == 1:
            sys.setprofile(None)

    def resume(self) -> None:
        self._pauses -= 1
        if self._pauses == 0:
            sys.setprofile(self._listener)

    def path_of(self, tensor: torch.Tensor) -> str:
        """The path of a real tensor that the run has used. Its metadata will be guarded."""
        node = self._graph.nodes.get(id(tensor))
        if node is None:
            raise self._refuse(
                "a tensor is used that cannot be reached through the arguments or guarded state"
            )
        with self._paused():
            torch_state.require_traceable(node.value, node.path)
        self._used.add(node)
        return node.path

    def can_reach(self, value: Any) -> bool:
        """Whether this object was there before the run, or stands in for one that was."""
        return id(value) in self._graph.nodes

    def add_stand_in(self, path: str, stand_in: Any) -> None:
        """Where the run keeps or returns `stand_in`, the caller gets the object at `path`."""
        self._graph.nodes[id(stand_in)] = self._graph.paths[path]

    @contextlib.contextmanager
    def hearing(self, is_wanted: bool) -> Iterator[None]:
        """For the user's code that runs inside a torch call, such as a `__torch_dispatch__`."""
        if not is_wanted:
            yield
            return
        pauses, profiler = self._pauses, sys.getprofile()
        with self._listener.attentive():
            self._pauses = 0
            sys.setprofile(self._listener)
            try:
                yield
            finally:
                sys.setprofile(None)
                self._pauses = pauses
        sys.setprofile(profiler)

    def assigned(self, names: Iterable[str]) -> list[str]:
        """Those of these attributes that the user's code assigns."""
        return sorted(self._listener.stored.intersection(names))

    def has_named(self, attribute: str) -> bool:
        """Whether code that has run so far uses an attribute of this name."""
        return attribute in self._graph.names

    def release(self) -> None:
        """Let go of the call's real objects now: the graph has cycles, and fakes' autograd nodes hold it."""
        for store in self._graph.stores:
            store.before, store.watched, store.swapped, store.written = {}, {}, {}, []
            store.owner.value = None
        for node in self._graph.paths.values():
            node.value = node.stand_in = None
        self.args, self.kwargs, self._graph.stand_ins.retry = (), {}, None

    def value_at(self, path: str) -> Any:
        return self._graph.paths[path].value

    def setting(self, name: str, get: Callable[[], Any]) -> Any:
        """One of torch's settings that only some recordings depend on. It is guarded from now on."""
        self._listener.ambient.probe(name, get)
        return get()

    def field_of(self, path: str, name: str, access: Access | None = None) -> Any:
        """What torch keeps for the tensor at `path`, by default in an attribute. It is read on each call."""
        return self._field(path, name, access).before[name]

    def grad_of(self, path: str) -> tuple[torch.Tensor | None, str]:
        """The `.grad` of the input at `path`, and its own path."""
        grad = self.field_of(path, "grad")
        return (None, f"{path}.grad") if grad is None else (grad, self.path_of(grad))

    def set_grad(self, path: str, grad: torch.Tensor | None) -> None:
        """Have the epilogue assign to the `.grad` of the input at `path`."""
        store = self._field(path, "grad")
        store.written = [] if grad is None and store.before["grad"] is None else [("grad", grad)]

    def _field(self, path: str, name: str, access: Access | None = None) -> Store:
        if (path, name) not in self._fields:
            with self._paused():
                self._fields[path, name] = self._graph.add_field(
                    self._graph.paths[path], access or Fields(name)
                )
        return self._fields[path, name]

    @contextlib.contextmanager
    def sealed(self, what: str = "a backward or hook") -> Iterator[None]:
        """Refuse any write to existing Python state by code that is recorded ahead of its time."""
        with self._paused():
            known = {store: store.current() for store in self._graph.stores if not store.library}
        unwatched: list[tuple[Any, Access, Contents]] = []
        entry: types.FrameType | None = None

        def snapshot_closure(frame: types.FrameType) -> None:
            """The graph leaves out what the run itself has made, which this code may close over."""
            nonlocal entry
            caller = frame.f_back
            while caller is not None and caller is not entry:
                caller = caller.f_back
            if caller is not None:
                return
            entry = frame
            if writes_nonlocal(frame.f_code):
                raise Unsupported(f"{what} assigns to a nonlocal variable", user_line(frame))
            for value in reachable(list(frame.f_locals.values()), self._graph.nodes, skip=TRACED):
                if sort_of(value) is Sort.DATA:
                    unwatched.extend((value, access, access.read(value)) for access in accesses(type(value)))

        accesses_before = self.libraries.accesses
        outer, self._listener.on_user_call = self._listener.on_user_call, snapshot_closure
        try:
            yield
        finally:
            self._listener.on_user_call = outer
        if self.libraries.accesses != accesses_before:  # by the time that it runs, they may be others
            raise self._refuse(f"{what} uses the settings of torch's libraries")
        with self._paused():
            for store in self._graph.stores:
                if not store.library and not _holds(store, known.get(store, store.before)):
                    raise self._refuse(f"{what} writes to {store.owner.path}")
            for value, access, contents in unwatched:
                if not identical(access.read(value), contents):
                    raise self._refuse(f"{what} writes to a {type(value).__name__}")

    def finish(
        self, result: Any, is_traced: Callable[[Any], bool], written: Sequence[str] = ()
    ) -> tuple[list[Any], Epilogue]:
        """The traced leaves in the result and in the written state, and the code that puts them there.

        `written` are the paths of tensors whose versions the epilogue is to count up.
        """
        for node in self._graph.paths.values():
            if node.structure and any(key != "grad" for store in node.stores for key, _ in store.written):
                raise UnsupportedContext(f"the function changes what {node.path} is made of")
        writer = EpilogueWriter(self._graph, is_traced, self._listener.inner)
        epilogue = writer.write(result, [self._graph.paths[path] for path in written])
        self._context, self._epilogue_scope = writer.context, epilogue.scope
        stand_ins = [node.stand_in for node in self._graph.paths.values()]
        for tensor in (*writer.leaves, *stand_ins):
            if isinstance(tensor, torch.Tensor):
                self._require_no_new_attributes(tensor)
        return writer.leaves, epilogue

    def prologue(
        self, inputs: Sequence[str], dynamic: Container[str] = (), derived: Sequence[Derived] = ()
    ) -> Prologue:
        """The guard. `inputs` are the paths of what the trace takes; `dynamic` tensors may have any sizes."""
        settings = [*torch_state.MODES, *torch_state.OTHER, *self._listener.ambient.probes.values()]
        if _is_any_autocast_enabled() or not self._graph.names.isdisjoint(_AUTOCAST_GETTERS):
            settings += torch_state.AUTOCAST
        settings += self.libraries.guards()
        if torch.cuda.is_initialized() and torch.cuda.device_count() > 1:
            settings.append(torch_state.CURRENT_DEVICE)
        if torch_state.default_devices():
            settings.append(torch_state.DEFAULT_DEVICE)
        for store in self._graph.stores:
            if store.library:  # The recorder patches torch for the length of a run.
                patched = store.access.changes(store.before, store.current())
                store.unguarded = {*store.unguarded, *(key for key, _ in patched)}
        nodes = [self._graph.paths[path] for path in inputs if path in self._graph.paths]
        writer = PrologueWriter(self._graph, self._listener.leaks.identical_atoms())
        writer.settings(settings)
        writer.arguments(self._root, self._count, self._keywords)
        writer.state()
        return writer.finish(
            inputs, self._context, self._used.union(nodes), dynamic, self._epilogue_scope, derived
        )

    @contextlib.contextmanager
    def _paused(self) -> Iterator[None]:
        self.pause()
        try:
            with DisableTorchFunction():
                yield
        finally:
            self.resume()

    def _refuse(self, reason: str) -> Unsupported:
        self._listener.refusal = self._listener.refusal or Unsupported(reason)
        return self._listener.refusal

    def _require_no_new_attributes(self, fake: torch.Tensor) -> None:
        node = self._graph.nodes.get(id(fake))
        old = vars(node.value) if node else {}
        for name in (self._listener.stored & vars(fake).keys()) - _FAKE_TENSOR_ATTRIBUTES:
            if vars(fake)[name] is not old.get(name, MISSING) and not is_wrapper(fake):
                raise Unsupported(f"setting the attribute {name!r} on a traced tensor cannot be replayed")

    def _undo(self) -> None:
        """Note what the run wrote, and put back what was there, real leaves included."""
        for store in self._graph.stores:
            if store.is_immutable:
                continue
            current = store.current()
            if not store.swapped and identical(current, store.before):
                continue
            changes = store.access.changes(store.baseline(), current)
            kept = {key for key, value in changes if self._is_bookkeeping(store, key, value)}
            store.written = [(key, value) for key, value in changes if key not in kept]
            undo = store.access.changes(current, store.before)
            store.access.write(store.owner.value, [(key, value) for key, value in undo if key not in kept])
            if kept:
                store.unguarded = kept

    def _is_bookkeeping(self, store: Store, key: Any, value: Any) -> bool:
        """Whether a write is Python's or a library's own, to be neither undone nor replayed."""
        if store.library and not store.owner.library:  # a module or class
            is_assigned = key in self._listener.stored or key in self._listener.stored_globals
            return not (is_assigned or key in store.swapped or holds_traced(value))
        if not store.access.by_name:
            return False
        is_submodule = isinstance(value, types.ModuleType) and value.__name__.endswith(f".{key}")
        return is_submodule or key in ("__warningregistry__", "__slotnames__", "__annotations__")


def _holds(store: Store, contents: Contents) -> bool:
    """Whether the store holds `contents`, but for stand-ins that have been put in since."""
    current = store.current()
    if identical(current, contents):
        return True
    changes = store.access.changes(contents, current)
    return all(store.swapped.get(key, store) is value for key, value in changes)
