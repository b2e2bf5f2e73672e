"""Records through tensor subclasses, so that a trace holds only the plain tensors inside them.

The run sees wrappers of the real classes around fakes. Their own `__torch_function__` and
`__torch_dispatch__` run as in eager, and the operators that these call on the fakes are recorded.
`subclass_gradients.py` adds the gradients.
"""

from __future__ import annotations

import functools
import operator
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from tracefuse.tracer import torch_private as private
from tracefuse.tracer.errors import UnsupportedContext
from tracefuse.tracer.state.stores import reachable
from tracefuse.tracer.state.values import is_library
from tracefuse.tracer.subclasses import (
    GradientForm,
    Structure,
    Wrap,
    geometries,
    is_jagged,
    is_wrapper,
    plain_parts,
    ragged_geometry,
    rebuilt,
    take_apart,
)
from tracefuse.tracer.trace import Kind, Symbol, Value, leaves

from . import dtensor, jagged
from .autograd import with_freed_graph
from .flows import Flow
from .function_mode import Recorder
from .numbers import SYMBOLIC
from .subclass_gradients import Gradients


class _WithHistory(torch.autograd.Function):
    """For the stand-in of an input that is no leaf."""

    @staticmethod
    def forward(ctx: Any, anchor: Tensor, box: list[Tensor]) -> Tensor:
        return box[0]


@dataclass(frozen=True)
class _Given:
    """The stand-in of an input, and how it was before the run."""

    fake: Tensor
    path: str
    structure: Structure
    parts: list[Tensor]
    attributes: dict[str, Any]

    @property
    def is_remade(self) -> bool:
        return not (
            self.structure.fits(self.fake) and all(map(operator.is_, plain_parts(self.fake), self.parts))
        )

    @property
    def changed_attributes(self) -> list[str]:
        return [
            name for name, value in vars(self.fake).items() if value is not self.attributes.get(name, self)
        ]


@dataclass
class Result:
    """A wrapper that outlives the call. The effect `wrap` makes it of its parts, sizes and carriers."""

    wrap: Symbol
    parts: list[Tensor]
    sizes: Any
    carriers: Sequence[Value]


def _wrap(structure: Structure, link: Callable[..., Tensor], parts: Any, sizes: Any, carriers: Any) -> Tensor:
    return link(rebuilt(structure, parts, sizes, False), *carriers)


def _linked(form: GradientForm, is_saved: bool, wrapper: Tensor, *carriers: Tensor) -> Tensor:
    return Wrap.apply([wrapper], form, is_saved, *carriers)


class Subclasses:
    def __init__(self, recorder: Recorder) -> None:
        self.recorder, self.operators = recorder, recorder.operators
        self.gradients = Gradients(recorder)
        self.given: dict[int, _Given] = {}  # by the id of the stand-in
        self.classes: set[type] = set()  # whose operators have run
        self.depth = 0  # of the calls of a `__torch_dispatch__` that are running
        self._main_line = recorder.builder.ops
        self._passes_on = False  # the operator that comes next has been seen, and is for the subclass
        self._twins: dict[int, tuple[Tensor, Tensor]] = {}
        recorder.cleanups.callback(self._twins.clear)  # it holds real tensors

    @property
    def are_met(self) -> bool:
        return bool(self.given or self.classes or self.gradients.has_exits)

    # Inputs

    def stand_in(self, real: Tensor, path: str, geometry: Any) -> Tensor:
        tensors, others, context = take_apart(real)
        parts = {name: self.recorder.swapped(part) for name, part in tensors.items()}
        if is_jagged(real):
            with self.recorder.symbols.mode:
                geometry = ragged_geometry(parts, context)
        with self.operators.muting(), torch.no_grad():
            fake = type(real).__tensor_unflatten__(  # type: ignore[attr-defined]
                parts | others, context, torch.Size(geometry[0]), tuple(geometry[1])
            )
        if type(fake) is not type(real) or not self.is_traced(fake):
            raise UnsupportedContext(
                f"{path} is a {type(real).__name__}, which cannot be rebuilt from its parts"
            )
        fake.requires_grad_(real.requires_grad and real.is_leaf)
        if real.requires_grad and not real.is_leaf:
            with torch.enable_grad():
                fake = private.native_apply(_WithHistory)(torch.empty(0, requires_grad=True), [fake])
        if not is_jagged(real):  # whose attributes are caches of real tensors
            vars(fake).update(vars(real) | vars(fake))
        self.given[id(fake)] = _Given(fake, path, _structure(fake, path), plain_parts(fake), dict(vars(fake)))
        return fake

    def is_traced(self, x: Any) -> bool:
        """Whether `x` is a wrapper around fakes."""
        if id(x) in self.given:
            return True
        with private.DisableTorchFunction():
            parts = plain_parts(x) if is_wrapper(x) else []
        return bool(parts) and all(isinstance(part, private.FakeTensor) for part in parts)

    def twin(self, x: Tensor) -> Tensor:
        """For a wrapper that the run has made around real tensors, such as weights."""
        if id(x) not in self._twins:
            with private.DisableTorchFunction():
                if x.requires_grad:
                    raise UnsupportedContext(f"the function makes a {type(x).__name__} that is a new leaf")
                parts = self.recorder.swapped(plain_parts(x))
                self._twins[id(x)] = x, rebuilt(_structure(x, "a tensor"), parts, geometries(x), False)
        return self._twins[id(x)][1]

    def written_inputs(self) -> list[str]:
        """The paths of those that are written in place. Their parts are updated like other inputs."""
        for item in self.given.values():
            if item.is_remade or self.recorder.watcher.assigned(item.changed_attributes):
                raise UnsupportedContext(f"the function changes what {item.path} is made of")
        written = [
            item for item in self.given.values() if not item.fake.is_inference() and item.fake._version
        ]
        for item in written:
            if item.fake.requires_grad and not self.gradients.has_own_history(item.fake):
                raise UnsupportedContext(f"{item.path} is a tensor subclass, and gets a history in place")
        return [item.path for item in written]

    # Operators

    def dispatch(self, func: Any, args: Any, kwargs: Any) -> Any:
        """Let the subclass run an operator. Autograd is above it, and sees nothing of what it does."""
        if self._passes_on:
            self._passes_on = False
            return NotImplemented
        wrappers = [x for x in leaves((args, kwargs), Tensor) if is_wrapper(x)]
        if not all(map(self.is_traced, wrappers)):
            raise UnsupportedContext("a tensor subclass comes from a place that the recorder cannot see")
        dtensor.require_plain_draws(func, wrappers)
        jagged.require_same_device(args, kwargs)
        for cls in set(map(type, wrappers)) - self.classes:
            self.classes.add(cls)
            dtensor.guard_settings(cls, self.recorder.watcher)
        is_tracked = not self.depth and self.gradients.note_arguments((args, kwargs), has_node=True)
        self.require_main_line(is_tracked)
        is_users = not all(is_library(type(x).__module__) for x in wrappers)
        with self._inside(is_users):
            self._passes_on = True
            result = func(*args, **kwargs)
        if is_tracked:
            self.gradients.note_results(leaves(result, Tensor), (args, kwargs))
        return result

    def require_main_line(self, is_tracked: bool) -> None:
        is_nested = is_tracked and self.recorder.builder.ops is not self._main_line
        if self.operators.transforms_running or is_nested:
            raise UnsupportedContext("a tensor subclass is used in a function transform, a branch or a loop")

    @contextmanager
    def _inside(self, is_users: bool) -> Iterator[None]:
        self.depth += 1
        try:
            with torch.no_grad(), self.operators, self.recorder.watcher.hearing(is_users):
                yield
        finally:
            self.depth -= 1
            self._passes_on = False

    # Results

    def results(self, returned: list[Any]) -> dict[int, Result]:
        """Take apart the wrappers among `returned`, by their ids, and record the gradients of all."""
        made = [*leaves(returned, Tensor)]
        tensors = self.recorder.swapped(made)
        for x in filter(is_wrapper, tensors):
            self._require_rebuildable(x, tensors)
        flows = self.gradients.of_results(
            [x for x in tensors if x.requires_grad and not self.gradients.is_spent(x)]
        )
        return {id(key): self._result(x, flows.get(id(x))) for key, x in zip(made, tensors) if is_wrapper(x)}

    def _require_rebuildable(self, x: Tensor, results: list[Tensor]) -> None:
        name, base = type(x).__name__, _base_of(x)
        if self.recorder.autograd.has_grad(x):
            raise UnsupportedContext("a tensor that the function made outlives it with a `grad`")
        is_input = id(base) in self.given and not (base.requires_grad and base.is_leaf)
        is_shared = is_input or sum(_base_of(y) is base for y in results) > 1
        if is_shared and (x.requires_grad or torch.is_grad_enabled()):
            # A later write to one would have to reach the other's history and version.
            raise UnsupportedContext(f"a {name} is returned as a view of another, and gradients are enabled")
        twin = rebuilt(_structure(x, "a result"), plain_parts(x), geometries(x), False)
        if added := self.recorder.watcher.assigned(vars(x).keys() - vars(twin).keys()):
            raise UnsupportedContext(f"the attribute {added[0]!r} of a {name} is not among its parts")

    def _result(self, x: Tensor, flow: Flow | None) -> Result:
        link: Callable[..., Tensor] = with_freed_graph if self.gradients.is_spent(x) else lambda y: y
        if flow is not None:
            link = functools.partial(_linked, flow.form(x), self.is_saved(x))
        run = functools.partial(_wrap, _structure(x, "a result"), link)
        parts = [part.detach() if part.requires_grad and x.requires_grad else part for part in plain_parts(x)]
        sizes = self.recorder.symbols.for_trace(geometries(x))
        return Result(
            Symbol(f"wrap_{type(x).__name__}", Kind.OPAQUE, run), parts, sizes, flow.carriers if flow else ()
        )

    def is_saved(self, x: Tensor) -> bool:
        """Whether eager's backward would keep this wrapper, or a view of it."""
        return id(_base_of(x)) in self._saved

    @functools.cached_property
    def _saved(self) -> set[int]:
        return {id(_base_of(item.fake)) for item in self.recorder.saved if is_wrapper(item.fake)}


def _base_of(x: Tensor) -> Any:
    return x._base if x._is_view() else x


def _structure(wrapper: Tensor, subject: str) -> Structure:
    """Contexts are constants of the compiled code."""
    structure = Structure.of(wrapper)
    assert structure is not None
    if any(map(dtensor.has_mask, structure.constants())):
        raise UnsupportedContext(f"{subject} comes from a row-wise embedding that has not been reduced")
    held = reachable(structure.constants())
    if any(isinstance(item, (private.FakeTensor, *SYMBOLIC)) for item in held):
        raise UnsupportedContext(
            f"{subject} is a {type(wrapper).__name__} whose context holds a traced value"
        )
    return structure
