"""Remembers what torch calls return. One that comes with ever new sizes is worked out once for them all."""

import functools
import math
import re
import threading
from collections.abc import Callable, Hashable
from dataclasses import dataclass, field
from typing import Any

import sympy
import torch

from tracefuse.tracer import torch_private as private
from tracefuse.tracer.layout import may_overlap
from tracefuse.tracer.printing import define
from tracefuse.tracer.record.symbolic import Symbols

from .infer import Form, Layout, Prediction, infer, name_of

# The values of the floats given to these do not bear on the type of the result.
_ANY_FLOAT = re.compile(
    r"_foreach_.*|_*[ir]?(add|sub|mul|div|truediv|pow|lerp|addcmul|addcdiv|clamp\w*|[lg][te]|eq|ne|where"
    r"|(masked_)?fill|full\w*|setitem)_*"
)
_EXAMPLES = 3  # of a call with other sizes, before it is worked out for any
_MOST_RULES = 8  # for one family; they differ in such things as which sizes are 1
_LAST_DIM = 4  # a smaller int may well name a dim, and is left as it is

# From the sizes, strides and numbers of a call, its prediction; None if the rule does not hold for them.
Rule = Callable[[list[Any]], Prediction | None]


class _Thread(threading.local):
    slow_predictions = 0  # made on fake tensors though their family has had its chance of a rule


this_thread = _Thread()


@dataclass
class _Family:
    """The calls that differ only in sizes, strides and ints."""

    first_numbers: tuple[Any, ...] | None = None
    examples: int = 0
    predicted: int = 0  # of those
    attempts: int = 0  # at a rule
    rules: list[Rule] = field(default_factory=list)


def predict(func: Any, form: Form, layouts: tuple[Layout, ...], numbers: list[Any], context: Any) -> Any:
    """The `Prediction` for a call, or None if it has to run now. `context` stands for torch's settings."""
    if numbers and _takes_any_float(func):
        # Every dtype can hold a small one.
        numbers = [math.copysign(1.5, n) if type(n) is float and abs(n) < 100 else n for n in numbers]
    return _predict(func, form, layouts, tuple(numbers), context)


@functools.lru_cache(maxsize=4096)
def _takes_any_float(func: Any) -> bool:
    return _ANY_FLOAT.fullmatch(name_of(func)) is not None


@functools.lru_cache(maxsize=4096)
def _family(*key: Hashable) -> _Family:
    return _Family()


@functools.lru_cache(maxsize=1 << 15)
def _predict(func: Any, form: Form, layouts: tuple[Layout, ...], numbers: Any, context: Any) -> Any:
    types = [(len(x.shape), *x[2:]) for x in layouts]
    family = _family(func, form, context, *types, *[n for n in numbers if type(n) is float])
    given = _flat(layouts, numbers)
    for rule in family.rules:
        found = rule(given)
        if found and not any(may_overlap(tuple(layouts[p].shape), layouts[p].strides) for p in found.written):
            return found
    if family.examples >= _EXAMPLES and not family.predicted:
        return None  # as for `nonzero`, the sizes are not the cause
    symbols = Symbols()
    found = infer(func, form, symbols, layouts, numbers, layouts)
    family.first_numbers = family.first_numbers or numbers
    family.examples += 1
    family.predicted += found is not None
    if found and family.examples >= _EXAMPLES and family.attempts < _MOST_RULES:
        family.attempts += 1
        varies = [n != first and abs(n) > _LAST_DIM for n, first in zip(numbers, family.first_numbers)]
        new = _rule(func, form, layouts, numbers, varies)
        made = new and new(given)
        if new and made and made.results == found.results:
            family.rules = [new, *family.rules]
    elif family.examples > _EXAMPLES:
        this_thread.slow_predictions += 1
    return found


def _flat(layouts: Any, numbers: Any) -> list[Any]:
    sizes = [n for x in layouts for n in (*x.shape, *x.strides)]
    return sizes + [n for n in numbers if type(n) is not float]


def _rule(
    func: Any, form: Form, layouts: tuple[Layout, ...], numbers: Any, varies: list[bool]
) -> Rule | None:
    """Work the call out with a symbol for each size, and for the ints that vary."""
    symbols = Symbols(varying=True)

    def generic(x: Layout) -> Layout:
        meta = torch.empty_strided(x.shape, x.strides, device="meta")
        shape, strides = symbols.geometry(meta, range(meta.ndim))
        return x._replace(shape=tuple(shape), strides=tuple(strides))

    operands = tuple(map(generic, layouts))
    numbers = [symbols.number(n) if flag and type(n) is int else n for n, flag in zip(numbers, varies)]
    given = [sympy.Integer(n) if type(n) is int else n.node._expr for n in _flat(operands, numbers)]
    with private.enable_python_dispatcher():
        found = infer(func, form, symbols, operands, numbers, layouts)
    if found is None:
        return None
    found = found._replace(may_fail=found.may_fail or any(varies))  # an int may be too large for a dtype
    geometries = [None if isinstance(y, int) else symbols.for_trace(y[:2]) for y in found.results]
    scalars = symbols.scalars_function([(None, [formula], "") for formula in given])
    names = ", ".join(scalar.name for scalar in symbols.parameters)
    evaluate = define(f"def geometries({names}):\n    return {geometries}\n", "geometries", {})

    def rule(values: list[Any]) -> Prediction | None:
        arguments = scalars(*values)
        if arguments is None:
            return None
        pairs = zip(found.results, evaluate(*arguments))
        return found._replace(results=tuple([Layout(*new, *y[2:]) if new else y for y, new in pairs]))  # type: ignore[index]

    return rule
