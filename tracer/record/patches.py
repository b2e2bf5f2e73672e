"""Every temporary change that tracefuse makes to Python or torch.

A patch is in place while some thread is inside `patched`. All other threads get the original through it.
"""

import builtins
import functools
import math
import os
import sys
import threading
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any, NamedTuple

import torch
from torch.nn.attention import flex_attention as torch_flex_attention

from tracefuse.tracer import torch_private as private
from tracefuse.tracer.state.stores import namespace
from tracefuse.tracer.state.values import Patched

from . import (
    control_flow,
    custom_functions,
    dtensor,
    flex_attention,
    function_transforms,
    jagged,
    numbers,
    readings,
)


class Patch(NamedTuple):
    owner: Any  # a module or a class
    name: str
    make: Callable[[Any, Any], Any]  # the replacement, from the subject of `patched` and the original


def _instead(function: Callable[..., Any]) -> Callable[[Any, Any], Any]:
    return lambda subject, original: functools.partial(function, subject)


def _method(function: Callable[..., Any]) -> Callable[[Any, Any], Any]:
    """`_instead` for a method, whose instance `function` does not need."""
    return lambda subject, original: staticmethod(functools.partial(function, subject))


def _around(function: Callable[..., Any]) -> Callable[[Any, Any], Any]:
    return lambda subject, original: functools.partial(function, original)


def _removed_method(name: str, subject: None, original: None) -> Callable[..., Any]:
    def method(*args: Any, **kwargs: Any) -> Any:
        raise NotImplementedError(f"torch {torch.__version__} has no named tensors")

    method.__name__ = name  # Thunder looks the method up again by it
    return method


class _Diverted(NamedTuple):
    """A method for which `diverter` may give each instance another."""

    name: str
    diverter: Any
    method: Any

    def __get__(self, instance: Any, cls: type | None = None) -> Any:
        return self.method if instance is None else self.diverter.bind(instance, self.name, self.method)


@functools.cache
def diverted(owner: type, name: str) -> Patch:
    """For a `Diverter`."""
    return Patch(owner, name, functools.partial(_Diverted, name))


# For a `Recorder`: neither of its modes sees an `autograd.Function`, or the entry points of `torch.func`.
FUNCTIONS = [Patch(custom_functions.OWNER_OF_APPLY, "apply", custom_functions.recorded_apply)]
TRANSFORMS = [
    Patch(private.functorch_vmap, "_chunked_vmap", function_transforms.with_few_chunks),
    Patch(private.functorch_vmap, "_flat_vmap", _instead(function_transforms.vmap)),
    Patch(private.eager_transforms, "grad_and_value_impl", _instead(function_transforms.grad_and_value)),
    Patch(private.eager_transforms, "_vjp_with_argnums", _instead(function_transforms.vjp)),
    Patch(private.eager_transforms, "_jvp_with_argnums", _instead(function_transforms.jvp)),
]
# For a `Recorder` too: `flex_attention` would start `torch.compile`.
FLEX_ATTENTION = [
    Patch(torch_flex_attention, "flex_attention_hop", lambda *_: flex_attention.attend),
    Patch(torch_flex_attention, "setup_compilation_env", lambda *_: flex_attention.environment),
    Patch(torch_flex_attention, "_warn_once", _around(flex_attention.warn_unless_of_speed)),
    # From torch 2.14 on it asks this, which reads offsets. No recorded size depends on data.
    Patch(torch_flex_attention, "has_free_unbacked_symbols", lambda *_: lambda value: False),
    Patch(torch, "compile", _around(flex_attention.compile_unless_inline)),
    Patch(private.dynamo, "is_dynamo_supported", lambda *_: lambda: True),
]
# So would `torch.cond` and its kin.
CONTROL_FLOW = [
    Patch(private.higher_order_utils, "setup_compilation_env", lambda *_: flex_attention.environment),
    Patch(private.associative_scans, "generic_associative_scan", _around(control_flow.skipping_empty_rows)),
    *(
        Patch(type(getattr(torch.ops.higher_order, name)), "__call__", _method(record))
        for name, record in control_flow.RECORDERS.items()
    ),
]
JAGGED = [
    Patch(private.nested_tensor, "_nt_view_dummy", _instead(jagged.dummy)),
    Patch(private.jagged_ops, "jagged_scaled_dot_product_attention", _around(jagged.attention)),
]
RECORDING = [*JAGGED, *FUNCTIONS, *TRANSFORMS, *FLEX_ATTENTION, *CONTROL_FLOW]


def for_dtensor() -> list[Patch]:
    """For a `Recorder` too, once the program has imported it."""
    if dtensor.loaded() is None:
        return []
    propagator, mask = private.dtensor_internals()
    names = ("propagate_op_sharding_non_cached", "_propagate_tensor_meta_non_cached")
    muted = [Patch(propagator, name, dtensor.unrecorded) for name in names]
    return [*muted, Patch(mask, "materialize_mask", dtensor.released_afterwards)]


# For `Symbols`: symbolic numbers compute, and answer `isinstance`, `math` and NumPy, as plain ones do.
NUMBERS = [
    Patch(builtins, "len", numbers.generic_length),
    *(Patch(math, name, numbers.generic_function) for name in numbers.MATH),
    *(Patch(cls, *member) for cls in (torch.SymInt, torch.SymFloat) for member in numbers.DISGUISES.items()),
]
# For `Readings`, on top of those.
READINGS = [Patch(builtins, name, readings.choosing) for name in ("max", "min")]
# Only for programs that read it, as every `isinstance` that fails does too.
FAKE_CLASS = [Patch(private.FakeTensor, "__class__", lambda *_: property(numbers.class_of))]
# For a `Splitter`: neither a mode nor a profile function is told of a call into TorchScript.
TORCHSCRIPT = [
    Patch(cls, "__call__", lambda splitter, call: splitter.as_barrier(call, "TorchScript is called"))
    for cls in (private.ScriptFunction, private.ScriptMethod)
]
MODULE_CALLS = [diverted(torch.nn.Module, "_call_impl")]
# For the import of `thunder.torch`, which lists methods that torch no longer has.
NAMED_TENSORS = [
    Patch(torch.Tensor, name, functools.partial(_removed_method, name))
    for name in ("align_as", "align_to", "has_names", "refine_names", "rename")
    if not hasattr(torch.Tensor, name)
]
PATCHES = [
    *RECORDING,
    *NUMBERS,
    *READINGS,
    *FAKE_CLASS,
    *TORCHSCRIPT,
    *MODULE_CALLS,
    *NAMED_TENSORS,
]


class _Thread(threading.local):
    def __init__(self) -> None:
        self.replacements: dict[Patch, Any] = {}


_thread, _lock = _Thread(), threading.RLock()
_users: Counter[Patch] = Counter()
_saved: dict[Patch, tuple[Any, Any]] = {}  # the owner's own member, and the one that it resolved to
if hasattr(os, "register_at_fork"):
    os.register_at_fork(before=_lock.acquire, after_in_parent=_lock.release, after_in_child=_lock.release)


@contextmanager
def patched(patches: Sequence[Patch], subject: Any = None) -> Iterator[None]:
    """Give this thread the replacements in `patches`, made for `subject`."""
    outer, applied = _thread.replacements, []
    try:
        with _lock:
            for patch in patches:
                if not _users[patch]:
                    _install(patch)
                _users[patch] += 1
                applied.append(patch)
        _thread.replacements = outer | {patch: patch.make(subject, _saved[patch][1]) for patch in patches}
        yield
    finally:
        _thread.replacements = outer
        with _lock:
            for patch in applied:
                _users[patch] -= 1
                if not _users[patch]:
                    _remove(patch)


_EXTRA_FRAMES = 3000
_limits: list[int] = []  # Python's recursion limit, as each block in `deep_recursion` found it


@contextmanager
def deep_recursion() -> Iterator[None]:
    """Each level of a recursive program costs frames of ours too, and a compiler may start at the deepest."""
    with _lock:
        _limits.append(sys.getrecursionlimit())
        if len(_limits) == 1:
            sys.setrecursionlimit(_limits[0] + _EXTRA_FRAMES)
    try:
        yield
    finally:
        with _lock:
            limit = _limits.pop()
            if not _limits and sys.getrecursionlimit() == limit + _EXTRA_FRAMES:
                sys.setrecursionlimit(limit)


class _Member(Patched):
    """A member of a class that is the replacement or the original, by the thread that looks it up."""

    def __init__(self, patch: Patch, original: Any) -> None:
        self.patch, self.original = patch, original

    def __get__(self, instance: Any, cls: type | None = None) -> Any:
        if torch.compiler.is_dynamo_compiling():  # it could not follow a replacement
            return self.original if instance is None else functools.partial(self.original, instance)
        member = _thread.replacements.get(self.patch, self.original)
        if member is None:
            raise AttributeError(self.patch.name)
        return member.__get__(instance, cls)


_members: dict[Patch, _Member] = {}  # kept, or a recording that has met one would expire


def _install(patch: Patch) -> None:
    owner, name, _ = patch
    original: Any = next((vars(x)[name] for x in getattr(owner, "__mro__", [owner]) if name in vars(x)), None)
    _saved[patch] = vars(owner).get(name), original

    @functools.wraps(original)
    def function(*args: Any, **kwargs: Any) -> Any:
        return _thread.replacements.get(patch, original)(*args, **kwargs)

    member = _members.setdefault(patch, _Member(patch, original))
    member.original = original
    _assign(patch, member if isinstance(owner, type) else function)


def _remove(patch: Patch) -> None:
    own, _ = _saved.pop(patch)
    is_replaced = isinstance(patch.owner, type) and vars(patch.owner).get(patch.name) is not _members[patch]
    if not is_replaced:  # by the program, meanwhile
        _assign(patch, own)


def _assign(patch: Patch, member: Any) -> None:
    owner, name, _ = patch
    if name == "__class__":  # `setattr` would set the metaclass
        namespace(owner).pop(name, None)
        namespace(owner).update({} if member is None else {name: member})
        owner.__doc__ = owner.__doc__  # any assignment refreshes Python's cache of the type's members
    elif member is None:
        delattr(owner, name)
    else:
        setattr(owner, name, member)
