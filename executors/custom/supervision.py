"""Runs the code of a user's executor, checks what comes of it, and names the executor when it fails.

It fails if it raises, or returns a wrong number of tensors, shape, dtype or device. If torch fails on the
same arguments, torch's error comes out and the executor is not blamed. Two failures raise whatever `on_error`
is, since nothing is left to fall back on: changing an argument in place, and a failure in backward of an op
that a plain `Executor` made in `compile`.

A result is copied if its memory is an argument's, another result's, NumPy's, CuPy's, or a workspace that the
executor keeps.
"""

import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor

from tracefuse.executors.base import Executor, Options
from tracefuse.executors.fusion.executor import Fusion
from tracefuse.tracer import expr, reference
from tracefuse.tracer.errors import ExtensionError, SourceLine, deliberate, is_deliberate, located
from tracefuse.tracer.expr import Expr, Variable
from tracefuse.tracer.printing import identifier
from tracefuse.tracer.tensors import is_wrapped, versions_of
from tracefuse.tracer.torch_private import _storage_Use_Count
from tracefuse.tracer.trace import Float, Kind, Op, Trace, Value, leaves, map_leaves
from tracefuse.tracer.verify import check


def failure(executor: Executor, doing: str, error: Exception, at: SourceLine | None) -> ExtensionError:
    message = f"the executor {executor.name!r} failed {doing} ({type(error).__name__}: {error})"
    named = ExtensionError(located(message, at))
    named.__cause__ = error
    return named


class Supervised(Executor):
    """An executor for one compilation. Once it has failed, it claims nothing more."""

    def __init__(self, supervised: Executor, options: Options, trace: Trace) -> None:
        self.supervised, self.name = supervised, getattr(supervised, "name", type(supervised).__name__)
        self._failed, self._trace, self._is_broken = options.failed, trace, False

    def _ask(self, method: str, doing: str, otherwise: Any, *args: Any) -> Any:
        if self._is_broken:
            return otherwise
        try:
            answer = getattr(self.supervised, method)(*args)
            if isinstance(otherwise, Trace) and answer is not otherwise:
                _check_result(answer, otherwise)
            return answer
        except Exception as error:
            if is_deliberate(error):
                raise
            self._is_broken = True
            ops = (op for x in args for op in (x if isinstance(x, set) else [x]) if isinstance(op, Op))
            lines = (op.line for op in ops if op.line)
            self._failed(failure(self, doing, error, min(lines, key=str, default=None)), self._trace)
            return otherwise

    def missing(self) -> str | None:
        return self._ask("missing", "to start", None)

    def runs_on(self, device: torch.device) -> bool:
        return self._ask("runs_on", "to start", False, device)

    def claims(self, op: Op) -> bool:
        return bool(self._ask("claims", f"to claim {op.symbol}", False, op))

    def declines(self, op: Op) -> bool:
        return self._ask("declines", f"to claim {op.symbol}", False, op)

    def declines_alone(self, op: Op) -> bool:
        return self._ask("declines_alone", f"to claim {op.symbol}", False, op)

    def fuses(self, op: Op) -> bool:
        return self._ask("fuses", f"to claim {op.symbol}", False, op)

    def adopt(self, trace: Trace, claimed: set[Op], active: set[Value], options: Options) -> Trace:
        return self._ask("adopt", "to compile", trace, trace, claimed, active, options)

    def redraw(self, trace: Trace, masks: set[Value]) -> Trace:
        return self._ask("redraw", "to compile", trace, trace, masks)

    def optimize(self, trace: Trace, claimed: set[Op]) -> Trace:
        return self._ask("optimize", "to compile", trace, trace, claimed)

    def prepare(self, trace: Trace) -> Trace:
        return self._ask("prepare", "to compile", trace, trace)

    def compile(self, trace: Trace, claimed: set[Op], options: Options) -> Trace:
        compiled, old = self._ask("compile", "to compile", trace, trace, claimed, options), set(trace.ops)
        # Its own callables are bound by name, and only those can be wrapped.
        is_own = lambda op: op not in old and "." not in op.symbol.name and not isinstance(op.symbol, Fusion)  # noqa: E731
        return compiled.after(compiled.stage, (self._named(op) if is_own(op) else op for op in compiled.ops))

    def _named(self, op: Op) -> Op:
        types = [
            (tuple(size if type(size) is int else None for size in x.shape), x.dtype) for x in op.outputs
        ]

        @functools.wraps(op.symbol.run)
        def run(*args: Any, **kwargs: Any) -> Any:
            try:
                result = map_leaves(op.symbol.run(*args, **kwargs), Tensor, Tensor.detach)
                _tensors(result if types else (), types)
            except Exception as error:
                raise failure(self, f"to run {op.symbol}", error, op.line) from error
            return result if op.symbol.kind is Kind.VIEW else map_leaves(result, Tensor, _unshared)

        return replace(op, symbol=replace(op.symbol, run=run))


def _check_result(trace: Any, before: Trace) -> None:
    if not isinstance(trace, Trace):
        raise TypeError(f"it returned {type(trace).__name__}, not a Trace")
    if len(trace.outputs) != len(before.outputs):
        raise TypeError(f"its trace has {len(trace.outputs)} outputs in place of {len(before.outputs)}")
    check(trace, nested=False)


def _tensors(result: Any, types: Sequence[Sequence[Any]]) -> list[Tensor]:
    """The tensors in `result`, which must have these shapes and dtypes. A size of None is any."""
    tensors = list(leaves(result, Tensor))
    if len(tensors) != len(types):
        given = f"{len(tensors)} tensors" if tensors else type(result).__name__
        raise TypeError(f"it returned {given}, where the op gives {len(types)}")
    for x, (shape, dtype, *_) in zip(tensors, types):
        if x.ndim != len(shape) or any(wanted not in (size, None) for size, wanted in zip(x.shape, shape)):
            raise TypeError(f"it returned the shape {list(x.shape)}, where the op gives {list(shape)}")
        if x.dtype != dtype:
            raise TypeError(f"it returned {x.dtype}, where the op gives {dtype}")
    return tensors


@dataclass(frozen=True)
class Described:
    """What a report shows of a user's kernel."""

    name: str
    body: str
    bytes: int


def scalars_in(tree: Any) -> tuple[Variable | Float, ...]:
    found = (expr.variables(x) if isinstance(x, Expr) else [x] for x in leaves(tree, Expr | Float))
    return tuple(dict.fromkeys(scalar for scalars in found for scalar in scalars))


def region_of(name: str, ops: Sequence[Op], inputs: Sequence[Value], outputs: Sequence[Any]) -> Trace:
    scalars = scalars_in([(op.args, op.kwargs) for op in ops] + list(outputs))
    return Trace(name, tuple(inputs), tuple(ops), tuple(outputs), scalars, "claim")


def supervised_op(
    executor: Executor, region: Trace, function: Callable[..., Any], text: str, options: Options
) -> Op:
    """An op that computes `region` by `function(*inputs, *scalars)`, and by torch once that has failed."""
    types = [(x.shape, x.dtype, x.type.strides, x.device) for x in region.outputs]
    scalars = tuple(dict.fromkeys((*region.scalars, *scalars_in(types))))
    types_now = Trace("types", (), (), tuple(types), scalars).python_callable() if scalars else lambda: types
    by_torch = functools.cache(region.python_callable)
    count, taken, line = len(region.inputs), len(region.inputs) + len(region.scalars), region.ops[-1].line
    failures: list[str] = []

    def run(*args: Any) -> Any:
        tensors, tracks = args[:count], torch.is_grad_enabled()
        # Torch's formulas differentiate this op by calling it, on fake tensors or under autograd.
        if any(is_wrapped(x) or (tracks and x.requires_grad) for x in tensors):
            return by_torch()(*args[:taken])
        expected = types_now(*args[count:])
        if not failures:
            versions = versions_of(tensors)
            try:
                return tuple(map(_unshared, _fitted(function(*args[:taken]), expected)))
            except torch.OutOfMemoryError:
                raise
            except Exception as error:
                fault = failure(executor, f"to run {region.name}", error, line)
            finally:
                if versions != versions_of(tensors):
                    # There is no falling back from this: the values that torch would need are gone.
                    changed = ValueError("it changed an argument in place")
                    raise deliberate(failure(executor, f"to run {region.name}", changed, line))
        # If the fault is the program's, this raises its own error.
        results = _fitted(by_torch()(*args[:taken]), expected)
        if not failures:
            options.failed(fault, region)
            failures.append(str(fault))
        return tuple(map(_unshared, results))

    run.namespace = "user"  # type: ignore[attr-defined]  # it may keep its arguments and results
    name = identifier(region.name)
    kernel: Any = Described(name, text, sum(x.type.nbytes for x in (*region.inputs, *region.outputs)))
    symbol = Fusion(name, Kind.OPAQUE, run, executor=executor, kernels=(kernel,))
    args = (*region.inputs, *(x if isinstance(x, Float) else x.expr for x in scalars))
    return Op(symbol, args, {}, region.outputs, line, checkpoint=region.ops[-1].checkpoint)


def _fitted(result: Any, types: Sequence[Any]) -> list[Tensor]:
    """The tensors in `result` with the strides of their types, as objects that nobody else holds."""
    fitted = []
    for x, (shape, dtype, strides, device) in zip(_tensors(result, types), types):
        if x.device != device:
            raise TypeError(f"it returned a tensor on {x.device}, where the op gives one on {device}")
        fitted.append(reference.conform(x, shape, strides, dtype).detach())
    return fitted


def _unshared(x: Tensor) -> Tensor:
    """A copy, if anything else holds the memory: an argument, another result, or the executor's workspace."""
    storage = x.untyped_storage()
    # The two users are `x` and `storage`. Torch cannot count those of NumPy's or CuPy's memory.
    if _storage_Use_Count(storage._cdata) <= 2 and storage.resizable():
        return x
    return reference.conform(x.clone(), x.shape, x.stride(), x.dtype)
