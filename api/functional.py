"""`grad`, `value_and_grad`, `vjp`, `jvp` and `vmap`: `torch.func`'s transforms, compiled.

Each is `torch.func`'s own function under `jit`. A recording turns that into transforms of the trace
(`tracer/record/function_transforms.py`), and what cannot be recorded is thereby run by `torch.func`.

`torch.func` runs a function that is not one graph, and also:
- `jvp` of an `autograd.Function`. Under `grad` and `vmap` its own `backward` is used and its `forward` is
  batched, unless it has a `vmap` method: then `torch.func` runs it.
- `jvp` or `vmap` of a collective, and `vmap` over an empty batch.
- `jvp` of a random operator whose result has a derivative, such as `rrelu`.
- An in-place write to an argument of `jvp`, to a detached tensor inside it, or to a result that shares memory
  with an argument.
- `chunk_size` with `randomness="same"`, or with more than 32 chunks under `jit` or another transform, where
  the loop is unrolled. An outermost `vmap` compiles one chunk and loops in Python.
- `grad` and `jvp` in inference mode, and `.data` under two nested transforms.
- A transform of the `pull_back` that `vjp` returned outside `jit`. Put `jit` around both to get one graph.

The results differ from `torch.func`'s in these ways:
- They have memory of their own, without gaps. `vmap` lays the examples out one after the other.
- `vmap` can write a batched value into a tensor that the function made itself, such as `torch.zeros(3)`.
- Where torch's rule is wrong, as for the `grad` of a `jvp` of `layer_norm`, ours gives the true derivative.
  Operators that use torch's rule share its faults, as `linalg.solve` does in that same case.
- A derivative requires a gradient whenever the function's result does, even if it is a constant.

Under `jit(..., transforms=...)`, those that may change results come before `grad` and `vmap`, others after.
"""

import functools
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor

from tracefuse.executors import resolve
from tracefuse.tracer.torch_private import _are_functorch_transforms_active, functorch_vmap, pytree

from .compile import function_of
from .function import JitFunction, is_nested
from .runtime.closures import Closure
from .settings import Settings

Function = Callable[..., Any]
Argnums = int | tuple[int, ...]


def grad(func: Function, argnums: Argnums = 0, has_aux: bool = False) -> Function:
    """A function that gives the gradient of `func`, which returns one number, for the arguments at `argnums`.

    With `has_aux`, `func` returns `(number, aux)` and the new function `(gradient, aux)`.
    """
    return _compiled("grad", func, torch.func.grad(func, argnums, has_aux))


def value_and_grad(func: Function, argnums: Argnums = 0, has_aux: bool = False) -> Function:
    """Like `grad`, but the new function gives `(what func returns, gradient)`, in the order of its name."""
    both = torch.func.grad_and_value(func, argnums, has_aux)
    return _compiled("value_and_grad", func, functools.wraps(both)(lambda *a, **k: both(*a, **k)[::-1]))


def vmap(
    func: Function,
    in_dims: Any = 0,
    out_dims: Any = 0,
    randomness: str = "error",
    *,
    chunk_size: int | None = None,
) -> Function:
    """A function that maps `func` over the dims `in_dims` of its arguments, and stacks along `out_dims`."""
    mapped = _compiled(
        "vmap", func, torch.func.vmap(func, in_dims, out_dims, randomness, chunk_size=chunk_size)
    )
    if chunk_size is None or randomness == "same" or not isinstance(mapped, Transformed):
        return mapped
    return _Chunked(mapped, vmap(func, in_dims, out_dims, randomness), in_dims, out_dims, chunk_size)


def jvp(func: Function, primals: Any, tangents: Any, *, strict: bool = False, has_aux: bool = False) -> Any:
    """`func(*primals)` and its derivative in the direction of `tangents`, then `aux` if it has one."""

    def forward(primals: Any, tangents: Any) -> Any:
        return torch.func.jvp(func, primals, tangents, strict=strict, has_aux=has_aux)

    return _compiled("jvp", func, forward)(primals, tangents)


def vjp(func: Function, *primals: Any, has_aux: bool = False) -> Any:
    """`func(*primals)`, a function from its cotangents to the primals' gradients, and `aux` if it has one."""
    flat, spec = pytree.tree_flatten(primals)
    if _is_nested() or torch.is_inference_mode_enabled() or not all(map(_is_differentiable, flat)):
        return torch.func.vjp(func, *primals, has_aux=has_aux)
    # The function outlives the call, so this is `jit`'s own pair of forward and backward.
    tracking = torch.is_grad_enabled()
    with torch.enable_grad():
        sources = [
            x.view_as(x) if tracking and x.requires_grad else x.detach().requires_grad_() for x in flat
        ]
        result = _compiled("vjp", func, func)(*pytree.tree_unflatten(sources, spec))
    if has_aux and not (isinstance(result, tuple) and len(result) == 2):
        raise RuntimeError("vjp: with has_aux=True, the function must return (output, aux)")
    outputs, output_spec = pytree.tree_flatten(result[0] if has_aux else result)
    if not outputs or not all(map(_is_differentiable, outputs)):
        raise RuntimeError("vjp: the function must return only floating point or complex tensors")
    is_tracked = functools.partial(_is_tracked, own=sources) if tracking else lambda y: False
    tracked = any(map(is_tracked, outputs))

    def pull_back(cotangents: Any, retain_graph: bool = True, create_graph: bool | None = None) -> Any:
        given, given_spec = pytree.tree_flatten(cotangents)
        if given_spec != output_spec:
            raise RuntimeError(f"vjp: the cotangents are {given_spec}, but the outputs were {output_spec}")
        create_graph = torch.is_grad_enabled() if create_graph is None else create_graph
        create_graph = create_graph and (tracked or any(g.requires_grad for g in given))
        ys, gs = ([x for x, y in zip(items, outputs) if y.requires_grad] for items in (outputs, given))
        found = (
            torch.autograd.grad(ys, sources, gs, retain_graph, create_graph, allow_unused=True) if ys else ()
        )
        gradients = [
            torch.zeros_like(x) if g is None else g for x, g in zip(sources, found or [None] * len(flat))
        ]
        return pytree.tree_unflatten(gradients, spec)

    shown = pytree.tree_map_only(Tensor, lambda y: y if is_tracked(y) else y.detach(), result)
    return (shown[0], pull_back, shown[1]) if has_aux else (shown, pull_back)


def _is_differentiable(x: Any) -> bool:
    return isinstance(x, Tensor) and (x.is_floating_point() or x.is_complex())


def _is_tracked(y: Tensor, own: Sequence[Tensor]) -> bool:
    """Whether the graph of `y` leads to a leaf that is not one of `own`."""
    if y.grad_fn is None:
        return y.requires_grad and not any(y is x for x in own)
    seen: set[Any] = set()
    todo, ours = [y.grad_fn], set(map(id, own))
    while todo:
        node = todo.pop()
        if hasattr(node, "variable") and id(node.variable) not in ours:
            return True
        todo += [earlier for earlier, _ in node.next_functions if earlier is not None and earlier not in seen]
        seen.update(earlier for earlier, _ in node.next_functions)
    return False


def _is_nested() -> bool:
    """Whether a recording, Dynamo or a transform of `torch.func` is running, and follows the call itself."""
    return is_nested() or _are_functorch_transforms_active()


def _compiled(name: str, func: Function, transformed: Function) -> Function:
    """Compile a transformed function, with the options of `func` if that is compiled."""
    if not callable(func):
        raise TypeError(f"{name} takes a function or an nn.Module, not {type(func).__name__}")
    if _is_nested():
        return transformed
    inner = function_of(func)
    label = f"{name}({getattr(func, '__qualname__', type(func).__name__)})"
    return Transformed(transformed, inner.settings if inner else Settings(resolve(None)), label)


class Transformed(JitFunction):
    """A transformed function. Closures of one shape share recordings, as new ones are made all the time."""

    def __init__(self, fn: Function, settings: Settings, label: str) -> None:
        super().__init__(fn, settings)
        self.__qualname__ = label

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        return self.__wrapped__(*args, **kwargs) if _is_nested() else self._call(args, kwargs)

    def _call(self, args: Any, kwargs: Any) -> Any:
        closure = Closure(self.__wrapped__, self.settings, self.__qualname__)
        with closure, self._standing_for(closure.shared):
            return closure.shared(*args, **kwargs, **closure.values)

    @contextmanager
    def _standing_for(self, other: JitFunction) -> Iterator[None]:
        """Make `explain` and the other tools report on `other` when given this function."""
        hits, misses = self._hits - other._hits, self._misses - other._misses
        try:
            yield
        finally:
            for name in set(JitFunction.__slots__) - {"__dict__", "__weakref__"}:
                setattr(self, name, getattr(other, name))
            self._hits, self._misses = hits + other._hits, misses + other._misses


class _Chunked(Transformed):
    """One chunk is compiled, and the loop stays in Python. Under `jit` it is unrolled."""

    def __init__(self, whole: Transformed, chunk: Any, in_dims: Any, out_dims: Any, size: int) -> None:
        super().__init__(whole.__wrapped__, whole.settings, whole.__qualname__)
        self._chunking = chunk, in_dims, out_dims, size

    def _call(self, args: Any, kwargs: Any) -> Any:
        chunk, in_dims, out_dims, size = self._chunking
        total, dims, flat, spec = functorch_vmap._process_batched_inputs(in_dims, args, chunk)

        def part(start: int) -> Any:
            parts = [
                x if dim is None else x.narrow(dim, start, min(size, total - start))
                for x, dim in zip(flat, dims)
            ]
            return chunk(*pytree.tree_unflatten(parts, spec), **kwargs)

        with self._standing_for(chunk):
            results, spec = functorch_vmap._flatten_chunks_output(
                list(map(part, range(0, max(total, 1), size)))
            )
        return pytree.tree_unflatten(functorch_vmap._concat_chunked_outputs(out_dims, spec, [*results]), spec)
