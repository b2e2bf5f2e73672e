"""Lets a function run several times from the same start: saves all that it can reach, and puts that back."""

import collections
import copy
import random
import sys
import types
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import numpy as np
import torch
from torch import Tensor

from tracefuse.tracer.errors import is_user_file
from tracefuse.tracer.state.stores import ATTRIBUTES, CELL, Access, Contents, Fields, accesses
from tracefuse.tracer.state.values import MISSING, Sort, sort_of
from tracefuse.tracer.torch_private import _unsafe_set_version_counter

_MODULE_TABLES = ("._modules", "._parameters", "._buffers")
# State that a C type hides: how to read it, and how to write it back.
_HIDDEN: dict[type, tuple[Callable[[Any], Any], Callable[[Any, Any], Any]]] = {
    torch.Generator: (torch.Generator.get_state, torch.Generator.set_state),
    random.Random: (lambda r: r.getstate(), lambda r, state: r.setstate(state)),
    np.random.RandomState: (lambda r: r.get_state(), lambda r, state: r.set_state(state)),
    np.random.Generator: (lambda g: g.bit_generator.state, lambda g, s: setattr(g.bit_generator, "state", s)),
    np.ndarray: (copy.copy, lambda array, old: np.copyto(array, old) if array.flags.writeable else None),
}


def paths_in(path: str, access: Access, contents: Contents) -> list[str]:
    """A name for each place in an object. A key that is no plain value goes by its position."""
    if path.endswith(_MODULE_TABLES):
        return [f"{path.rpartition('.')[0]}.{key}" for key in contents]
    if access.by_name or isinstance(access, Fields):
        return [f"{path}.{key}" if path else str(key) for key in contents]
    keys = (repr(key) if sort_of(key) is Sort.ATOM else f"key {i}" for i, key in enumerate(contents))
    return [f"{path}[{key}]" for key in keys]


def has_memory(tensor: Tensor) -> bool:
    plain = type(tensor) in (Tensor, torch.nn.Parameter) and tensor.layout == torch.strided
    return plain and not (tensor.is_meta or tensor.is_nested or tensor.is_quantized)


class _SavedTensor:
    def __init__(self, tensor: Tensor, storages: dict[int, Any]) -> None:
        self.tensor, self.data, self.is_leaf = tensor, tensor.data, tensor.is_leaf
        self.requires_grad, self.grad = tensor.requires_grad, tensor.grad if tensor.is_leaf else None
        self.version = None if tensor.is_inference() else tensor._version
        if has_memory(tensor):
            storage = tensor.untyped_storage()
            if storage._cdata not in storages:
                storages[storage._cdata] = storage, storage.clone()
            place = storages[storage._cdata][1], tensor.storage_offset(), tensor.shape, tensor.stride()
            self.old = self.data.new_empty(0).set_(*place)
        else:
            self.old = self.data.clone()

    def is_written(self, changed: set[int]) -> bool:
        tensor = self.tensor
        if not has_memory(tensor):
            return self.version is not None and tensor._version != self.version
        return tensor.untyped_storage()._cdata in changed or self._has_moved()

    def _has_moved(self) -> bool:
        a, b = self.tensor, self.data
        return (a.data_ptr(), a.shape, a.stride(), a.dtype) != (b.data_ptr(), b.shape, b.stride(), b.dtype)

    def restore(self) -> None:
        tensor = self.tensor
        if self.is_leaf and not tensor.is_leaf and not tensor._is_view():
            tensor.detach_()
        if has_memory(tensor) and self._has_moved():
            tensor.data = self.data
        elif not has_memory(tensor) and self.is_written(set()):
            tensor.data.copy_(self.old)
        if tensor.is_leaf:
            tensor.requires_grad, tensor.grad = self.requires_grad, self.grad
        if self.version is not None and tensor._version != self.version:
            # Or a graph of the caller's that saved this tensor would refuse to run backward.
            _unsafe_set_version_counter((tensor,), (self.version,))


class Snapshot:
    """Tensors, containers, attributes, closures, the globals that the user's code names, and generators.

    It does not look into the globals of installed packages, or into objects such as iterators and files.
    """

    def __init__(self, roots: Iterable[tuple[str, Any]]) -> None:
        self.tensors: dict[str, Tensor] = {}
        self._saved: list[_SavedTensor] = []
        self._storages: dict[int, Any] = {}
        self._stores: list[tuple[str, Any, Access, Contents, Any]] = []  # the last: which keys, or None
        self._hidden: list[tuple[Any, Any, Any]] = []
        generators = [torch.default_generator, *torch.cuda.default_generators]
        generators += [random.random.__self__, np.random.random.__self__]  # type: ignore[attr-defined]
        todo = collections.deque([*roots, *(("", generator) for generator in generators)])
        seen: dict[int, Any] = {id(sys.modules): sys.modules}
        while todo:
            path, value = todo.popleft()
            if id(value) not in seen and sort_of(value) is not Sort.ATOM:
                seen[id(value)] = value
                todo += self._visit(path, value)

    def _visit(self, path: str, value: Any) -> Iterator[tuple[str, Any]]:
        cls = type(value)
        if hidden := next((pair for base, pair in _HIDDEN.items() if issubclass(cls, base)), None):
            if cls is not random.SystemRandom:
                self._hidden.append((value, hidden[1], hidden[0](value)))
        elif issubclass(cls, Tensor):
            if torch.nn.parameter.is_lazy(value):
                raise ValueError(f"{path} is not initialised yet: call its lazy module once first")
            self.tensors[path if path not in self.tensors else f"{path}#{len(self.tensors)}"] = value
            self._saved.append(_SavedTensor(value, self._storages))
            yield f"{path}.grad", self._saved[-1].grad
        elif getattr(cls, "_tracefuse_opaque", False):
            yield path, getattr(value, "__wrapped__", None)
        elif cls is types.FunctionType:
            yield from self._visit_function(value)
        elif issubclass(cls, type):
            if _is_local(sys.modules.get(value.__module__)):
                yield from self._watch(value.__name__, value, ATTRIBUTES)
                yield from (("", base) for base in value.__bases__)
        elif sort_of(value) in (Sort.TUPLE, Sort.DATA, Sort.ENTITY) and not issubclass(cls, types.ModuleType):
            for access in accesses(cls):
                for name, child in self._watch(path, value, access):
                    yield name.removesuffix(".cell_contents").removesuffix(".__self__"), child
            yield "", cls

    def _visit_function(self, function: Any) -> Iterator[tuple[str, Any]]:
        code = function.__code__
        for name, cell in zip(code.co_freevars, function.__closure__ or ()):
            # A wrapper of torch's may lead to the user's objects, but its variables are its own business.
            yield name, cell if is_user_file(code.co_filename) else next(iter(CELL.read(cell).values()), None)
        if _is_local_file(code.co_filename):
            yield f"{function.__name__}.__defaults__", (function.__defaults__, function.__kwdefaults__)
            yield from self._watch(function.__name__, function, ATTRIBUTES)
            names, spaces = _names_in(code), [("", function.__globals__)]
            for path, space in spaces:
                for name, value in self._watch(path, space, ATTRIBUTES, names):
                    if _is_local(value) and all(vars(value) is not other for _, other in spaces):
                        spaces.append((name, vars(value)))
                    yield name, value

    def _watch(self, path: str, owner: Any, access: Access, keys: Any = None) -> list[tuple[str, Any]]:
        contents = _read(owner, access, keys)
        self._stores.append((path, owner, access, contents, keys))
        return list(zip(paths_in(path, access, contents), contents.values()))

    def _changed_storages(self) -> set[int]:
        return {key for key, pair in self._storages.items() if not torch.equal(*map(_as_bytes, pair))}

    def values(self) -> Iterator[tuple[str, Tensor]]:
        """Each tensor as it is now. One that has not changed is the same object on every call."""
        changed = self._changed_storages()
        for path, saved in zip(self.tensors, self._saved):
            yield path, saved.tensor.detach().clone() if saved.is_written(changed) else saved.old

    def writes(self) -> Iterator[tuple[str, Any]]:
        """The places in Python objects that hold another value by now, and that value."""
        for path, saved in zip(self.tensors, self._saved):
            if saved.tensor.is_leaf and saved.tensor.grad is not saved.grad:
                yield f"{path}.grad", saved.tensor.grad
        for path, owner, access, old, keys in self._stores:
            new = _read(owner, access, keys)
            if changes := dict(access.changes(old, new)):
                names = dict(zip(old | new, paths_in(path, access, old | new)))
                yield from ((names[key], "deleted" if x is MISSING else x) for key, x in changes.items())

    def restore(self) -> None:
        for _, owner, access, old, keys in self._stores:
            if changes := access.changes(_read(owner, access, keys), old):
                access.write(owner, changes)
        for value, write, old in self._hidden:
            write(value, old)
        for key in self._changed_storages():
            storage, old = self._storages[key]
            _as_bytes(storage)[: old.nbytes()].copy_(_as_bytes(old))
        for saved in self._saved:
            saved.restore()


def _read(owner: Any, access: Access, keys: Any) -> Contents:
    return access.read(owner) if keys is None else {key: owner[key] for key in keys if key in owner}


def _as_bytes(storage: Any) -> Tensor:
    return torch.empty(0, dtype=torch.uint8, device=storage.device).set_(storage)


def _names_in(code: types.CodeType) -> list[str]:
    inner = (name for item in code.co_consts if isinstance(item, types.CodeType) for name in _names_in(item))
    return [*code.co_names, *inner]


def _is_local_file(file: str) -> bool:
    return is_user_file(file) and "-packages" not in file


def _is_local(module: Any) -> bool:
    """Whether this is a module that the user wrote, or a notebook."""
    if type(module) is not types.ModuleType:
        return False
    file = vars(module).get("__file__")
    return _is_local_file(file) if file else module.__name__ == "__main__"
