"""Recognises the calls of a torch function in a trace, and hands their arguments to a user's function."""

import inspect
from collections.abc import Callable, Iterable, Iterator
from functools import cache
from typing import Any

import torch

from tracefuse.tracer import prims, torch_calls
from tracefuse.tracer.record.symbolic import active_symbols
from tracefuse.tracer.torch_private import OpOverload, OpOverloadPacket
from tracefuse.tracer.trace import Op, Symbol, Value, flatten, map_leaves
from tracefuse.tracer.traits import is_torch_call

Arguments = tuple[tuple[Any, ...], dict[str, Any]]

# Written in Python, these take what torch's own function of that name takes.
_FUNCTIONAL_TWINS = {
    "relu",
    "silu",
    "mish",
    "softmax",
    "log_softmax",
    "sigmoid",
    "tanh",
    "hardswish",
    "leaky_relu",
}
_OPERATORS = {"truediv": "div", "floordiv": "floor_divide", "mod": "remainder"}


def plain_name(name: str) -> str:
    """ "mul" for `torch.mul`, `torch.Tensor.__mul__` and `aten.mul.Tensor`."""
    parts = name.split(".")
    last = parts[1] if parts[0] == "aten" else parts[-2] if name.startswith("torch.ops.") else parts[-1]
    return _OPERATORS.get(last.strip("_"), last.strip("_"))


def operator_of(function: Any) -> Any:
    """The operator behind what `torch.library.custom_op` returns; anything else as it is."""
    return getattr(function, "_opoverload", function)


def is_torch_function(function: Any) -> bool:
    function = operator_of(function)
    return isinstance(function, OpOverload | OpOverloadPacket) or torch_calls.function(function) is not None


@cache
def _family(symbol: Symbol) -> Any:
    """A key that the aliases of a function share, if they take their arguments in the same order."""
    home, _, last = symbol.name.rpartition(".")
    name = plain_name(symbol.name)
    if home == "torch.nn.functional":
        return name if name in _FUNCTIONAL_TWINS or inspect.isbuiltin(symbol.run) else symbol
    is_native = home in ("torch", "torch.Tensor") or home.startswith("aten.")
    is_odd = symbol.name == "torch.Tensor.where" or last.startswith("__r") or home.startswith("aten._")
    return name if is_native and not is_odd else symbol


def calls(op: Op, function: Any, operators: bool = False) -> bool:
    """Whether `op` calls a torch function under any alias (`torch.sin`, `x.sin()`), or an operator.

    With `operators`, `aten.sin` counts too, which is all that is left of an in-place `x.sin_()`.
    """
    function, run = operator_of(function), op.symbol.run
    if isinstance(function, OpOverload | OpOverloadPacket):
        return function is run or function is getattr(run, "overloadpacket", None)
    symbol = torch_calls.function(function)
    return symbol is not None and (operators or is_torch_call(op)) and _family(symbol) == _family(op.symbol)


def _signature(function: Any) -> inspect.Signature | None:
    """The signature of a torch function. That of a native one comes from torch's testing overrides."""
    described = (
        function if inspect.isfunction(function) else torch.overrides.get_testing_overrides().get(function)
    )
    return None if described is None else inspect.signature(described)


def _forms(op: Op, names: Iterable[str]) -> Iterator[Arguments]:
    """Ways to write the call's arguments that mean the same."""
    yield op.args, op.kwargs
    if isinstance(op.symbol.run, OpOverload):  # the dispatcher leaves out defaults
        rest = op.symbol.run._schema.arguments[len(op.args) :]
        defaults = [argument.default_value for argument in rest if not argument.kwarg_only]
        yield from (((*op.args, *defaults[:count]), op.kwargs) for count in range(1, len(defaults) + 1))
    declared = _signature(op.symbol.run)
    try:
        bound = declared.bind(*op.args, **op.kwargs) if declared else None
    except TypeError:
        return
    if declared is None or bound is None:
        return

    def is_default(name: str) -> bool:
        given, default = bound.arguments.get(name, ...), getattr(declared.parameters.get(name), "default", ())
        return type(given) is type(default) and given == default

    yield op.args, {key: item for key, item in op.kwargs.items() if key in names or not is_default(key)}
    bound.apply_defaults()
    args, kwargs = bound.args, {key: item for key, item in bound.kwargs.items() if not is_default(key)}
    yield args, kwargs
    while (
        args
        and len(args) <= len(declared.parameters)
        and is_default(list(declared.parameters)[len(args) - 1])
    ):
        args = args[:-1]
        yield args, kwargs


def arguments_for(function: Callable[..., Any], op: Op) -> Arguments | None:
    """The arguments of `op` as `function` takes them; None if the call has an option that it lacks."""
    try:
        taken = inspect.signature(function)
    except ValueError:
        taken = _signature(function) or inspect.signature(lambda *args, **kwargs: None)
    for args, kwargs in _forms(op, taken.parameters):
        try:
            bound = taken.bind(*args, **kwargs)
        except TypeError:
            continue
        if inspect.isfunction(function):
            bound.apply_defaults()
        return bound.args, bound.kwargs
    return None


def holds(condition: Callable[..., Any] | None, args: Any, kwargs: Any) -> bool:
    """Ask a user's condition, with fake tensors for the values. What it learns of a size is guarded."""
    if condition is None:
        return True
    symbols = active_symbols()
    args, kwargs = symbols.for_torch(map_leaves((args, kwargs), Value, lambda x: symbols.fake_of(x.type)))
    return bool(condition(*args, **kwargs))


def detached(ops: Iterable[Op], values: Iterable[Value], results: Iterable[Value]) -> list[Value] | None:
    """Those of `values` from which `ops` let no gradient reach `results`, as under `no_grad`.

    The mark lies among a call's children, so whatever replaces the call must bring its own.
    None if a value is read both with and without a gradient, which nothing else could imitate.
    """
    free = set(results)
    stopped: set[Value] = set()
    for op in reversed(list(flatten(ops, keep=lambda op: not is_torch_call(op)))):
        if not free.isdisjoint(op.outputs):
            (stopped if op.symbol is prims.stop_gradient else free).update(op.inputs)
        if not stopped.isdisjoint(op.outputs):
            stopped.update(op.inputs)
    found = [value for value in dict.fromkeys(values) if value in stopped]
    return found if free.isdisjoint(found) else None
