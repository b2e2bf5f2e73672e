"""What `jit(fn, transforms=[...])` takes, and how it is applied.

A rewrite is never dropped in silence:
- Where sizes vary, a transform gets symbolic sizes. If it fails on those, each size is compiled by itself.
- A function with graph breaks stays in pieces, and each is compiled and transformed. No pattern spans a
  break, and the call at the break runs as written.
- A checkpoint or an `autograd.Function` after a break runs eagerly. That is an `ExtensionError` if the
  transform would change one of its calls, or is a pattern of several.
- Other compiled code that calls the function breaks its graph there, unless it has the same transforms.
- If the whole program would run eagerly, that is an `ExtensionError` unless the transform is `exact`, and a
  warning for a plain function that has changed no trace yet.

A view that the function returns is taken after the trace, so a change to that op does not reach the caller.
"""

import contextlib
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

import torch
from torch import nn

from tracefuse.tracer.errors import ExtensionError, line_of, located
from tracefuse.tracer.rewrite import inline_escaping
from tracefuse.tracer.trace import Trace, flatten
from tracefuse.tracer.verify import check

from .authoring.validation import check_rewrite, opened_where_stale


class Transform:
    """A transform that needs more than a function from trace to trace. Override the hooks that you need.

    `exact` says that `__call__` changes no result, so that eager may stand in for the transformed program.
    `fullgraph` asks for what that option of `jit` does.
    """

    exact = False
    fullgraph = False

    def module(self, module: nn.Module) -> nn.Module:
        """The module to compile in place of the given one. It runs once, in `jit`."""
        return module

    def context(self) -> contextlib.AbstractContextManager[Any]:
        """Entered around every call."""
        return contextlib.nullcontext()

    def __call__(self, trace: Trace) -> Trace:
        """Rewrite a recording, before it is differentiated."""
        return trace

    def split(self, forward: Trace, backward: Trace) -> tuple[Trace, Trace]:
        """Change what is saved: the last outputs of `forward`, which are the first inputs of `backward`."""
        return forward, backward

    def executed(self, trace: Trace, phase: str) -> Trace:
        """Rewrite what is about to run, whose ops call kernels. `phase` is "forward" or "backward"."""
        return trace


class autocast(Transform):
    """Compile the program as it runs under `torch.autocast`, by default on the CPU and on any GPU.

    Torch's weight cache is off, so a weight that the program updates is cast again.
    """

    def __init__(self, dtype: torch.dtype = torch.bfloat16, device_type: str | None = None) -> None:
        if dtype not in (torch.bfloat16, torch.float16):
            raise ValueError(f"autocast takes torch.bfloat16 or torch.float16, not {dtype!r}")
        self.dtype = dtype
        present = ["cpu", "cuda"] if torch.cuda.is_available() else ["cpu"]
        self.device_types = [device_type] if device_type else present

    @contextlib.contextmanager
    def context(self) -> Iterator[None]:
        with contextlib.ExitStack() as stack:
            for device_type in self.device_types:
                # Its cache would give the weights as they were before an update that the program makes.
                stack.enter_context(torch.autocast(device_type, self.dtype, cache_enabled=False))
            yield


def name_of(transform: Any) -> str:
    inner = getattr(transform, "func", transform)  # of a `functools.partial`
    return getattr(inner, "__name__", type(inner).__name__)


def having(hook: str, transforms: Iterable[Any]) -> list[Any]:
    """The transforms that use a hook. A plain function has only `__call__`."""
    return [
        transform
        for transform in transforms
        if (
            getattr(type(transform), hook) is not getattr(Transform, hook)
            if isinstance(transform, Transform)
            else hook == "__call__"
        )
    ]


def inexact(transforms: Iterable[Any]) -> list[Any]:
    """The transforms without which a program may give another result."""
    return [t for t in having("__call__", transforms) if not getattr(t, "exact", False)]


@contextlib.contextmanager
def blaming(transform: Any) -> Iterator[None]:
    try:
        yield
    except Exception as error:
        summary, newline, rest = str(error).partition("\n")
        message = f"the transform {name_of(transform)!r} failed ({type(error).__name__}: {summary})"
        at = line_of(error)
        raise ExtensionError(located(message + newline + rest, None if ".py:" in rest else at)) from error


def checked(transform: Callable[[Trace], Trace], changers: set[int]) -> Callable[[Trace], Trace]:
    """`transform`, checked, and named in any error. If it changes an op, its id is added to `changers`."""

    def apply(before: Trace) -> Trace:
        with blaming(transform):
            trace = transform(before)
            if not isinstance(trace, Trace):
                raise TypeError(f"it returned {type(trace).__name__}, not a Trace")
            ops = inline_escaping(opened_where_stale(trace, before), trace.outputs)
            trace = trace.after(name_of(transform), ops)
            check_rewrite(trace, before)
        if trace.outputs != before.outputs or [*flatten(trace.ops)] != [*flatten(before.ops)]:
            changers.add(id(transform))
        return trace

    return apply


def apply_split(
    transforms: Sequence[Any], forward: Trace, backward: Trace, results: int
) -> tuple[Trace, Trace]:
    """`results` counts the outputs of `forward` that are not saved values."""
    for transform in having("split", transforms):
        cotangents = backward.inputs[len(forward.outputs) - results :]
        with blaming(transform):
            first, second = transform.split(forward, backward)
            check(first)
            check(second)
            saved = [value.type for value in (*first.outputs[results:], *cotangents)]
            if first.inputs != forward.inputs or saved != [value.type for value in second.inputs]:
                raise ValueError(
                    "backward must take what forward saves, and both the other inputs that they took"
                )
        forward, backward = first, second
    return forward, backward


def apply_executed(transforms: Sequence[Any], trace: Trace, phase: str) -> list[Trace]:
    stages = []
    for transform in having("executed", transforms):
        with blaming(transform):
            trace = transform.executed(trace, phase)
            check(trace, nested=False)
        stages.append(trace := trace.after(name_of(transform), trace.ops))
    return stages
