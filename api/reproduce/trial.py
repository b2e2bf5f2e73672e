"""Runs a function in eager and compiled, from the same state, and says how the two differ."""

import inspect
from collections.abc import Callable, Iterator, Sequence
from contextlib import nullcontext
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
import torch
from torch import Tensor

from tracefuse.compile import function_of
from tracefuse.function import JitFunction, recording
from tracefuse.settings import Settings
from tracefuse.tracer.state.stores import accesses
from tracefuse.tracer.state.values import Sort, describe, sort_of
from tracefuse.tracer.state.watcher import argument_paths
from tracefuse.tracer.subclasses import (
    Structure,
    awaited,
    can_have_gradient,
    geometries,
    is_wrapper,
    plain_parts,
    rebuilt,
    usual_gradient,
)
from tracefuse.tracer.torch_private import pytree

from .compare import Facts, Tolerance, by_magnitude, differences
from .rounding import Jitter, beyond_rounding
from .snapshot import Snapshot, has_memory, paths_in


@dataclass
class Verdict:
    differences: dict[str, str] = field(default_factory=dict)
    error: Exception | None = None  # what the compiled function raised, where eager did not
    notes: list[str] = field(default_factory=list)
    compiled: Any = None

    @property
    def kind(self) -> Any:
        """What a smaller program must share to count as having the same fault. None if there is none."""
        if self.error is not None:
            return type(self.error.__cause__ or self.error)
        if any(not name.startswith(("strides", "memory")) for name in self.differences):
            return "values"
        return "layout" if self.differences else None


class _History(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, leaf: Tensor) -> Tensor:
        return leaf.data

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> Tensor:
        return gradient


def with_history(leaf: Tensor) -> Tensor:
    """The memory of `leaf`, as a tensor that passes its gradient on and may be changed in place."""
    with torch.enable_grad():
        return _History.apply(leaf)


class Trial:
    """A call that can be made again and again. Each time it leaves all that it reached as it was."""

    def __init__(self, fn: Callable[..., Any], args: Sequence[Any], kwargs: dict[str, Any]) -> None:
        self.fn, self._arguments = fn, (tuple(args), kwargs)
        # The caller's autograd graph cannot be put back, so it is left out: such arguments get stand-ins.
        self._stand_ins = {
            id(x): x.data.requires_grad_(x.requires_grad)
            for x in pytree.tree_leaves(self._arguments)
            if isinstance(x, Tensor)
            and has_memory(x)
            and (not x.is_leaf or (x._is_view() and not x.requires_grad))
        }
        args, kwargs = self._replaced(self._stand_ins)
        roots = zip(argument_paths(fn, tuple(args), kwargs), [*args, *kwargs.values()])
        self.snapshot = Snapshot([*roots, (fn.__name__ if inspect.isfunction(fn) else "self", fn)])
        self._backward = torch.is_grad_enabled()
        self.notes: list[str] = []

    def _replaced(self, tensors: dict[int, Tensor]) -> Any:
        def within(argument: Any) -> Any:
            holds_one = any(id(leaf) in tensors for leaf in pytree.tree_leaves(argument))
            return pytree.tree_map(lambda x: tensors.get(id(x), x), argument) if holds_one else argument

        args, kwargs = self._arguments
        return tuple(map(within, args)), {key: within(value) for key, value in kwargs.items()}

    def arguments(self) -> Any:
        return self._replaced(
            {key: with_history(x) if x.requires_grad else x for key, x in self._stand_ins.items()}
        )

    def call(self, fn: Callable[..., Any]) -> None:
        args, kwargs = self.arguments()
        try:
            fn(*args, **kwargs)
        finally:
            self.snapshot.restore()

    def observe(self, fn: Callable[..., Any], is_reference: bool = False) -> Facts:
        """All that a caller can see of one call of `fn` and of its backward."""
        snapshot, (args, kwargs) = self.snapshot, self.arguments()
        given = [
            *snapshot.tensors.values(),
            *(x for x in pytree.tree_leaves((args, kwargs)) if isinstance(x, Tensor)),
        ]
        histories = [x.grad_fn for x in given]
        try:
            result = fn(*args, **kwargs)
            made = dict(self._flattened("result", result, set()))
            for path, value in snapshot.writes():
                made |= self._flattened(f"{path} after the call", value, set())
            facts = {name: _settled(value) for name, value in made.items()}
            for path, x in snapshot.values():
                facts.setdefault(f"{path} after the call", x)
            tensors = {name: x for name, x in made.items() if isinstance(x, Tensor)}
            facts |= _layouts({name: x for name, x in tensors.items() if name.startswith("result")}, snapshot)
            ends = [x for x in tensors.values() if x.grad_fn is not None]
            ends += {id(x): x for x, old in zip(given, histories) if x.grad_fn is not old}.values()
            if ends and self._backward:
                try:
                    facts |= self._gradients(ends)
                except RuntimeError as error:
                    if not is_reference:
                        raise
                    self._backward = False
                    reason = str(error).partition(". ")[0]
                    self.notes.append(f"no backward is run after the call, as eager's raises: {reason}")
            return _taken_apart(facts)
        finally:
            snapshot.restore()

    def _flattened(self, path: str, value: Any, seen: set[int]) -> Iterator[tuple[str, Any]]:
        sort = sort_of(value)
        if sort in (Sort.ATOM, Sort.TENSOR):
            yield path, value
        elif sort in (Sort.TUPLE, Sort.DATA) and id(value) not in seen:
            yield f"type of {path}", type(value).__name__
            for access in accesses(type(value)):
                contents = access.read(value)
                if access.by_name and isinstance(value, dict):  # a `ModelOutput` has each field twice
                    contents = {k: x for k, x in contents.items() if dict.get(value, k) is not x}
                for name, child in zip(paths_in(path, access, contents), contents.values()):
                    yield from self._flattened(name, child, seen | {id(value)})
        elif isinstance(value, np.ndarray) and value.dtype.kind in "biufc":
            yield path, torch.tensor(value.copy())
        else:
            yield path, describe(value)

    def _gradients(self, ends: list[Tensor]) -> Facts:
        sources = {path: x for path, x in self.snapshot.tensors.items() if x.requires_grad}
        if not sources:
            return {}
        if all(x.is_leaf for x in sources.values()):  # a reentrant checkpoint allows no `autograd.grad`
            for x in sources.values():
                x.grad = None
            torch.autograd.backward(ends, cotangents_for(ends))
            found: Any = [x.grad for x in sources.values()]
        else:  # part of the graph is the caller's
            found = torch.autograd.grad(
                ends, [*sources.values()], cotangents_for(ends), True, allow_unused=True
            )
        return {f"gradient of {path}": _settled(gradient) for path, gradient in zip(sources, found)}

    def eager(self, context: Callable[[], Any] = nullcontext, is_reference: bool = False) -> Facts:
        def call(*args: Any, **kwargs: Any) -> Any:
            with context():
                return self.fn(*args, **kwargs)

        with recording():  # compiled functions that it calls run in eager too
            return self.observe(call, is_reference)

    def judge(self, settings: Settings) -> Verdict:
        """Compile with these settings, and compare."""
        return self.compare(JitFunction(self.fn, replace(settings, on_error="raise")))

    def _run(self, compiled: Any) -> tuple[Facts, Exception | None]:
        try:
            return self.observe(compiled), None
        except torch.OutOfMemoryError:
            raise
        except Exception as error:
            return {}, error

    def compare(self, compiled: Any, tolerance: Tolerance | None = None) -> Verdict:
        """An error of eager's own is raised. Without a `tolerance`, what rounding could do is excused."""
        function: Any = function_of(compiled)
        context = function.settings.context
        want = self.eager(context, is_reference=True)
        got, error = self._run(compiled)
        notes = list(self.notes)

        def rounded_otherwise(seed: int) -> Facts:
            with Jitter(seed):
                return self.eager(context)

        found = {} if error else differences(got, want, tolerance or by_magnitude)
        if found and tolerance is None:
            left = beyond_rounding(list(found), got, want, rounded_otherwise)
            if excused := [name for name in found if name not in left]:
                some = ", ".join(excused[:3]) + (f" and {len(excused) - 3} more" if excused[3:] else "")
                notes.append(f"no further apart than eager is from itself when it rounds otherwise: {some}")
            found = {name: found[name] for name in left}
        return Verdict(found, error, notes, compiled)


def cotangents_for(ends: Sequence[Tensor]) -> list[Tensor]:
    generator = torch.Generator().manual_seed(1)

    def like(x: Tensor) -> Tensor:
        if not is_wrapper(x):
            return (torch.rand(x.shape, generator=generator, device="cpu") + 0.5).to(x.device, x.dtype)
        x = usual_gradient(x)
        parts = [like(part) if can_have_gradient(part) else part for part in plain_parts(x)]
        return rebuilt(Structure.of(x), parts, geometries(x), False)  # type: ignore[arg-type]

    return [*map(like, ends)]


def _taken_apart(facts: Facts) -> Facts:
    """Each tensor subclass as its structure and its plain tensors."""
    found: Facts = {}
    for name, value in facts.items():
        if is_wrapper(value):
            found[f"structure of {name}"] = repr(Structure.of(value))
            found |= {f"{name}, part {at}": x for at, x in enumerate(plain_parts(value))}
        else:
            found[name] = value
    return found


def _settled(value: Any) -> Any:
    """A copy that outlasts the putting back of state."""
    if not isinstance(value, Tensor):
        return value
    is_sparse = value.layout != torch.strided and not value.is_nested
    return value.detach().to_dense() if is_sparse else awaited(value.detach()).clone()


def _layouts(results: dict[str, Tensor], snapshot: Snapshot) -> Facts:
    facts: Facts = {f"requires_grad of {name}": x.requires_grad for name, x in results.items()}
    owners: dict[int, str] = {}
    for name, x in (*snapshot.tensors.items(), *results.items()):
        if has_memory(x) and x.numel():
            owner = owners.setdefault(x.untyped_storage()._cdata, name)
            if name in results:
                facts[f"strides of {name}"] = [step for step, size in zip(x.stride(), x.shape) if size > 1]
                facts[f"memory of {name}"] = "its own" if owner == name else f"shared with {owner}"
    return facts
