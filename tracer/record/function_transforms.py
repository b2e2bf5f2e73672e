"""`torch.func` inside a recording.

All of its transforms end in a few functions, which are replaced while a run is recorded. The inner function
runs on fakes of its own, between markers that `expand.py` expands. After a mistake of the caller's,
`torch.func` itself is run, and raises its own error.
"""

import warnings
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from tracefuse.tracer import ops, prims
from tracefuse.tracer import torch_private as private
from tracefuse.tracer.errors import Unsupported, user_line
from tracefuse.tracer.torch_private import pytree
from tracefuse.tracer.trace import Value, flatten, leaves, map_leaves
from tracefuse.tracer.traits import draws, has_gradient

from .function_mode import Recorder
from .functionalize import Storage

MOST_CHUNKS = 32
_SHARED = "a tensor that shares memory across a function transform is changed in place"


class _Scope:
    """One call of a transformed function."""

    def __init__(self, recorder: Recorder, name: str) -> None:
        recorder.autograd.require_main_line(name)
        self.recorder, self.operators, self.autograd = recorder, recorder.operators, recorder.autograd
        self.tracking = torch.is_grad_enabled()
        self.line = user_line()
        self.entered: dict[Storage, Tensor] = {}  # the storage of each inner argument, and its outer tensor
        self._versions = {
            alias.storage: alias.storage.version for _, alias in self.operators.aliases.values()
        }

    @contextmanager
    def building(self) -> Iterator[None]:
        with self.recorder.quietly(), self.recorder.builder as builder:
            builder.line, builder.checkpoint = self.line, None
            yield

    def read(self, tensors: Sequence[Any], with_gradient: bool = True) -> tuple[Value, ...]:
        if not all(isinstance(x, Tensor) for x in tensors):
            raise RuntimeError("a function transform needs tensors here")
        return tuple(self.operators.read(x, with_gradient) for x in self.recorder.swapped(list(tensors)))

    def enter(self, outer: Tensor, value: Value, requires_grad: bool, writable: bool = False) -> Tensor:
        inner = self.autograd.tensor(value, requires_grad)
        storage = self.operators.alias(inner).storage
        storage.sealed = None if writable else "a differentiated argument is changed in place"
        self.entered[storage] = self.recorder.swapped(outer)
        return inner

    def call(self, func: Callable[..., Any], args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        self.operators.transforms_running += 1
        try:
            result = func(*args, **kwargs)
        finally:
            self.operators.transforms_running -= 1
        for outer in self.entered.values():
            storage = self.operators.alias(outer).storage
            if storage.version != self._versions.get(storage, 0):
                raise Unsupported(_SHARED)
        return result

    def leave(self, inner: Sequence[Tensor], outer: Sequence[Tensor]) -> None:
        """Each of `outer` has memory of its own. Where torch's would share some, it must not change."""
        seen: dict[Storage, Storage] = {}
        for old, new in zip(self.recorder.swapped(list(inner)), outer):
            storage, fresh = self.operators.alias(old).storage, self.operators.alias(new).storage
            if storage in self.entered:
                storage = self.operators.alias(self.entered[storage]).storage
            twin = (
                storage if storage.is_input or storage in self._versions else seen.setdefault(storage, fresh)
            )
            if twin is not fresh:
                twin.sealed = fresh.sealed = _SHARED

    def unwrapped(self, tree: Any) -> Any:
        """`tree` as the caller sees it, to whom the differentiated arguments are no leaves."""
        flat, spec = pytree.tree_flatten(tree)
        with self.building():
            inner = {
                id(x): x for x in flat if isinstance(x, Tensor) and self._is_inner(self.recorder.swapped(x))
            }
            tensors = list(inner.values())
            outer = self.autograd.results(self.read(tensors), self.tracking)
            self.leave(tensors, outer)
        replaced = dict(zip(inner, outer))
        return pytree.tree_unflatten([replaced.get(id(x), x) for x in flat], spec)

    def _is_inner(self, fake: Tensor) -> bool:
        storage = self.operators.alias(fake).storage
        is_outer = storage.is_input or storage in self._versions
        return storage in self.entered or (fake.requires_grad and not is_outer)


def _chosen(args: Sequence[Any], argnums: Any) -> tuple[Any, Callable[[Any], list[Any]]]:
    """The arguments at `argnums`, and a function that gives all the arguments with others in their place."""
    if argnums is None:
        return tuple(args), list
    chosen = private.eager_transforms._slice_argnums(tuple(args), argnums, as_tuple=False)

    def replaced(new: Any) -> list[Any]:
        result = list(pytree.tree_map(lambda x: x, tuple(args)))  # torch passes copies of the containers
        for position, item in [(argnums, new)] if isinstance(argnums, int) else zip(argnums, new):
            result[position] = item
        return result

    return chosen, replaced


def _with_aux(result: Any, has_aux: bool) -> tuple[Any, Any]:
    if has_aux and not (isinstance(result, tuple) and len(result) == 2):
        raise RuntimeError("with has_aux=True, the function must return (output, aux)")
    return result if has_aux else (result, None)


def _reverse(
    recorder: Recorder, func: Any, args: Any, kwargs: Any, argnums: Any, has_aux: bool
) -> tuple[Any, Callable[..., Any], Any]:
    """The output, the function from its cotangents to the gradients, and `aux`."""
    scope, own = _Scope(recorder, "grad"), recorder.operators.leaves
    chosen, replaced = _chosen(args, argnums)
    primals, primal_spec = pytree.tree_flatten(chosen)
    with scope.building():
        sources = tuple(map(prims.watch, scope.read(primals, scope.tracking)))
        if not all(map(has_gradient, sources)):
            raise RuntimeError("only floating point and complex tensors can be differentiated")
        inner = [scope.enter(x, value, True) for x, value in zip(primals, sources)]
    own.update(zip(map(id, inner), sources))
    try:
        with torch.enable_grad():
            result = scope.call(func, replaced(pytree.tree_unflatten(inner, primal_spec)), kwargs)
    finally:
        for fake in inner:
            del own[id(fake)]
    output, aux = _with_aux(result, has_aux)
    outputs, output_spec = pytree.tree_flatten(output)
    if not all(isinstance(x, Tensor) for x in pytree.tree_leaves(aux) if has_aux):
        raise RuntimeError("aux may hold only tensors")
    with scope.building():
        roots = scope.read(outputs)
    if not roots or not all(map(has_gradient, roots)):
        raise Unsupported("the differentiated function returns no floating point tensors")

    def pull_back(cotangents: Any, retain_graph: bool = True, create_graph: bool | None = None) -> Any:
        recorder.autograd.require_main_line("grad")
        tracking = torch.is_grad_enabled() if create_graph is None else create_graph
        flat, spec = pytree.tree_flatten(cotangents)
        with scope.building():
            given = scope.read(flat, tracking)
            if spec != output_spec or any(g.shape != y.shape for g, y in zip(given, roots)):
                raise RuntimeError("the cotangents do not fit the outputs")
            recorder.watcher.libraries.require_unchanged()
            found = prims.pull_back(roots, sources, given, (False,) * len(sources))
            gradients = recorder.autograd.results(found, tracking and scope.tracking)
        return pytree.tree_unflatten(gradients, primal_spec)

    output, aux = scope.unwrapped((output, aux))
    return output, pull_back, aux


def vjp(recorder: Recorder, func: Any, *primals: Any, argnums: Any = None, has_aux: bool = False) -> Any:
    return _reverse(recorder, func, primals, {}, argnums, has_aux)[: 2 + has_aux]


def grad_and_value(recorder: Recorder, func: Any, argnums: Any, has_aux: bool, args: Any, kwargs: Any) -> Any:
    output, pull_back, aux = _reverse(recorder, func, args, kwargs, argnums, has_aux)
    if not isinstance(output, Tensor) or output.dim() or output.is_complex():
        raise RuntimeError("grad needs a function that returns one real number")
    return pull_back(torch.ones_like(output)), (output, aux) if has_aux else output


def jvp(
    recorder: Recorder,
    func: Any,
    primals: Any,
    tangents: Any,
    argnums: Any,
    *,
    strict: bool = False,
    has_aux: bool,
) -> Any:
    scope = _Scope(recorder, "jvp")
    argnums = (argnums,) if isinstance(argnums, int) else argnums
    chosen, replaced = _chosen(primals, argnums)
    (flat, spec), (directions, direction_spec) = pytree.tree_flatten(chosen), pytree.tree_flatten(tangents)
    if not isinstance(primals, tuple) or spec != direction_spec or not flat:
        raise RuntimeError("primals and tangents must be tuples of the same structure")
    with scope.building():
        values, given = scope.read(flat), scope.read(directions)
        if any(x.shape != t.shape or not has_gradient(x) for x, t in zip(values, given)):
            raise RuntimeError("a tangent does not fit its primal")
        if any((x.dtype, x.device) != (t.dtype, t.device) for x, t in zip(values, given)):
            raise Unsupported("a tangent has another dtype or device than its primal")
        sources = tuple(map(prims.watch, values))
        inner = [scope.enter(x, value, x.requires_grad) for x, value in zip(flat, sources)]
    recorder.operators.forward_levels += 1
    try:
        output, aux = _with_aux(scope.call(func, replaced(pytree.tree_unflatten(inner, spec)), {}), has_aux)
    finally:
        recorder.operators.forward_levels -= 1
    outputs, output_spec = pytree.tree_flatten(output)
    if not outputs or not all(isinstance(x, Tensor) for x in pytree.tree_leaves(aux) if has_aux):
        raise RuntimeError("the function must return tensors")
    with scope.building():
        found = prims.push_forward(scope.read(outputs), sources, given, strict)
        found = recorder.autograd.results(found, scope.tracking)
    output, aux = scope.unwrapped((output, aux))
    return (output, pytree.tree_unflatten(found, output_spec), aux)[: 2 + has_aux]


class _AutocastAsBatched(TorchFunctionMode):
    """Torch's `vmap` takes a call apart before autocast sees it, so that `linear` adds its bias in float32.

    Where that gives other dtypes, the call is recorded as torch runs it for a batch of one.
    """

    def __init__(self, recorder: Recorder, examples: Sequence[Value]) -> None:
        super().__init__()
        self.recorder, self.depth = recorder, private._len_torch_dispatch_stack()
        self.batched, self.tape, self.seen = set(examples), recorder.builder.ops, len(recorder.builder.ops)

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs, name = kwargs or {}, getattr(func, "__name__", "")
        is_casting = private._is_any_autocast_enabled() and private._len_torch_dispatch_stack() >= self.depth
        is_pure = (name == "__matmul__" or not name.endswith("_")) and "out" not in kwargs
        if is_casting and is_pure:
            with self.recorder.quietly():
                args, kwargs = self.recorder.swapped((args, kwargs))
                as_batched = self._as_batched(func, args, kwargs)
            if as_batched is not None:
                return torch.overrides.handle_torch_function(as_batched, (), *args, **kwargs)
        return func(*args, **kwargs)

    def _as_batched(self, func: Any, args: Any, kwargs: Any) -> Callable[..., Any] | None:
        for op in flatten(self.tape[self.seen :]):
            self.batched.update(() if self.batched.isdisjoint(op.inputs) else op.outputs)
        self.seen, operators = len(self.tape), self.recorder.operators
        flags = [operators.alias(x).storage.value in self.batched for x in leaves((args, kwargs), Tensor)]

        def as_batched(*args: Any, **kwargs: Any) -> Any:
            remaining = iter(flags)
            with private.functorch_vmap.vmap_increment_nesting(1, "same") as level:
                add = lambda x: private._add_batch_dim(x[None], 0, level) if next(remaining) else x  # noqa: E731
                args, kwargs = map_leaves((args, kwargs), Tensor, add)
                result = map_leaves(
                    func(*args, **kwargs), Tensor, lambda y: private._remove_batch_dim(y, level, 1, 0)
                )
            return map_leaves(result, Tensor, lambda y: y.squeeze(0))

        def dtypes(call: Any) -> list[torch.dtype]:
            return [y.dtype for y in leaves(call(*args, **kwargs), Tensor)]

        caches = torch.is_autocast_cache_enabled()
        torch.set_autocast_cache_enabled(False)  # or it would keep a cast that is not recorded
        try:
            with operators.muting(), torch.no_grad(), warnings.catch_warnings(action="ignore"):
                return as_batched if any(flags) and dtypes(as_batched) != dtypes(func) else None
        except Exception:
            return None
        finally:
            torch.set_autocast_cache_enabled(caches)


def vmap(
    recorder: Recorder,
    func: Any,
    size: Any,
    in_dims: list[int | None],
    flat: list[Any],
    spec: Any,
    out_dims: Any,
    randomness: str,
    /,
    **kwargs: Any,
) -> Any:
    scope, operators = _Scope(recorder, "vmap"), recorder.operators
    if size == 0:
        raise Unsupported("vmap is given an empty batch")
    mapped = [(position, dim) for position, dim in enumerate(in_dims) if dim is not None]
    inner = list(flat)
    with scope.building():
        wholes = [ops.move_dim(scope.read([flat[position]])[0], dim, 0) for position, dim in mapped]
        examples = tuple(map(prims.example, wholes))
        for (position, _), value in zip(mapped, examples):
            inner[position] = scope.enter(flat[position], value, flat[position].requires_grad, writable=True)
    body = len(recorder.builder.ops)  # where the function's own ops begin
    with _AutocastAsBatched(recorder, examples):
        result = scope.call(func, pytree.tree_unflatten(inner, spec), kwargs)
    outputs, output_spec = pytree.tree_flatten(result)
    if output_spec.is_leaf() and isinstance(out_dims, tuple) and len(out_dims) == 1:
        out_dims = out_dims[0]
    dims = pytree._broadcast_to_and_flatten(out_dims, output_spec)
    if dims is None or any(dim is not None and not isinstance(y, Tensor) for y, dim in zip(outputs, dims)):
        raise ValueError("out_dims does not fit the outputs")
    with scope.building():
        if randomness == "error" and any(map(draws, flatten(recorder.builder.ops[body:]))):
            raise RuntimeError("vmap: called random operation while in randomness error mode")
        returned = [(position, dim) for position, dim in enumerate(dims) if dim is not None]
        written = [
            (position, dim) for position, dim in mapped if operators.alias(inner[position]).storage.version
        ]
        fakes = [
            *(outputs[position] for position, _ in returned),
            *(inner[position] for position, _ in written),
        ]
        results = []
        stacks = prims.stack_examples(scope.read(fakes), examples, wholes[0].shape[0], randomness)
        for fake, stack, (_, dim) in zip(fakes, stacks, (*returned, *written)):
            if not -stack.rank <= dim < stack.rank:
                raise IndexError("out_dims is out of range")
            results.append(recorder.autograd.tensor(ops.move_dim(stack, 0, dim), fake.requires_grad))
    for (position, _), new in zip(written, results[len(returned) :]):
        _write_back(scope, flat[position], new, body)
    # An argument that is handed back is the caller's tensor again.
    arguments = {id(inner[position]): (flat[position], dim) for position, dim in mapped}
    made = [(fake, new) for fake, new in zip(fakes[: len(returned)], results) if id(fake) not in arguments]
    with scope.building():
        scope.leave([fake for fake, _ in made], [new for _, new in made])
    for (position, dim), fake, new in zip(returned, fakes, results):
        whole, source = arguments.get(id(fake), (new, dim))
        outputs[position] = whole if (source - dim) % whole.ndim == 0 else whole.movedim(source, dim)
    return pytree.tree_unflatten(outputs, output_spec)


def _write_back(scope: _Scope, outer: Tensor, new: Tensor, body: int) -> None:
    """Change an argument of `vmap` as its examples were, unless it was also read under another name."""
    with scope.building():
        storage = scope.operators.alias(scope.recorder.swapped(outer)).storage
        aliases = (alias for _, alias in scope.operators.aliases.values() if alias.storage is storage)
        values = {storage.value, *(alias.value for alias in aliases)}
        later = flatten(scope.recorder.builder.ops[body:])
        read = {value for op in later for value in op.inputs}
        twins = [x for x in scope.entered.values() if scope.operators.alias(x).storage is storage]
        if len(twins) > 1 or not read.isdisjoint(values):
            raise Unsupported(_SHARED)
    outer.copy_(new)


def with_few_chunks(recorder: Recorder, unroll: Callable[..., Any]) -> Callable[..., Any]:
    def chunked_vmap(func: Any, in_dims: Any, chunks: Any, /, *args: Any, **kwargs: Any) -> Any:
        chunks = list(chunks)
        if len(chunks) > MOST_CHUNKS + 1:  # torch adds an empty one
            raise Unsupported(f"vmap has more than {MOST_CHUNKS} chunks, each of which would be compiled")
        return unroll(func, in_dims, chunks, *args, **kwargs)

    return chunked_vmap
