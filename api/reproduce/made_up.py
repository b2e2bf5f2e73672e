"""Made-up inputs that a program accepts: indices in range, masks that leave something, roots of positives."""

import math
import re
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

from tracefuse.tracer import indexing, prims
from tracefuse.tracer.expr import hint
from tracefuse.tracer.torch_private import OpOverload
from tracefuse.tracer.trace import Kind, Op, Value, flatten
from tracefuse.tracer.traits import arguments_by_name, has_gradient, operator_behind

Fill = dict[str, Any]  # the keywords of `example` that decide the values

_FRACTION = {"between": (0.1, 0.9)}
_OF_FRACTIONS = re.compile(r"r?sqrt|log(2|10|1p|it)?|pow|a(sin|cos|tanh)|erfinv|bernoulli|multinomial|lgamma")
_KEEPS_SIGN = {"add", "mul", "div", "clone", "_to_copy", "sum", "mean", "cat", "stack", "addcmul"}
_DIVISIONS = {"div", "floor_divide", "remainder", "fmod"}
_PRODUCTS = re.compile(r"(add|badd)?b?mm|(add)?mv|convolution")


def fills(ops: Sequence[Op]) -> dict[Value, Fill]:
    """What each value must be like, going by what is done with it."""
    wanted: dict[Value, Fill] = {}
    operators = flatten(
        ops, keep=lambda op: isinstance(op.symbol.run, OpOverload) or op.symbol is indexing.copy_with_setitem
    )
    for op in reversed(list(operators)):
        results = [wanted[value] for value in op.outputs if value in wanted]
        for value, fill in (*_needs(op), *(pair for need in results for pair in _passed_back(op, need))):
            if isinstance(value, Value):
                wanted[value] = _both(wanted.get(value, {}), fill)
    return wanted


def _both(a: Fill, b: Fill) -> Fill:
    if "between" not in a or "between" not in b:
        return a | b
    high = min(a["between"][1], b["between"][1])
    low = max(a["between"][0], b["between"][0])
    return a | b | {"between": (low if low < high else 0, high)}


def _below(size: Any) -> Fill:
    return {"between": (0, max(hint(size), 1))}


def _name(op: Op) -> str:
    operator = operator_behind(op)
    if isinstance(operator, OpOverload):
        return operator.overloadpacket.__name__
    return op.symbol.name.split(".")[-1]


def _needs(op: Op) -> Iterator[tuple[Any, Fill]]:
    name, first = _name(op), op.inputs[0] if op.inputs else None
    given = arguments_by_name(op)
    if first is None:
        return
    if op.symbol is indexing.copy_with_setitem:
        yield from _indices(*indexing._split(first, op.args[1])[1:], op.args[2])
    elif op.symbol in (prims.take, prims.put):
        yield from _indices(first.shape, op.args[1], None)
    elif isinstance(given.get("indices"), list | tuple):
        yield from _indices(first.shape, given["indices"], given.get("values"))
    elif "embedding" in name and "weight" in given:
        yield given["indices"], _below(given["weight"].shape[0])
        yield given.get("offsets"), _below(given["indices"].numel) | {"ascending": True}
    elif isinstance(given.get("index"), Value):
        size = first.shape[given["dim"]] if "dim" in given and first.rank else first.numel
        yield given["index"], _below(size)
    elif isinstance(given.get("target"), Value) and not has_gradient(given["target"]):
        yield given["target"], _below(first.shape[min(1, first.rank - 1)])
    elif name in ("binary_cross_entropy", "kl_div"):
        yield from ((x, _FRACTION) for x in op.inputs)
    elif _OF_FRACTIONS.fullmatch(name) and has_gradient(first) and given.get("exponent") not in range(1, 9):
        yield first, _FRACTION
    elif name in _DIVISIONS:
        yield op.args[1], {"between": (0.5, 1.5) if has_gradient(op.args[1]) else (1, 10)}
    elif _PRODUCTS.fullmatch(name):
        weight = op.args[1] if name == "convolution" else op.inputs[-1]
        terms = math.prod(weight.shape[1:]) if name == "convolution" else weight.shape[-min(2, weight.rank)]
        yield weight, {"scale": float(f"{max(hint(terms), 1) ** -0.5:.1g}")}
    elif name == "_to_copy" and not has_gradient(first):
        is_used_as_mask = has_gradient(op.result) or op.result.dtype is torch.bool
        yield first if is_used_as_mask else None, {"mask": True}
    yield given.get("running_var"), _FRACTION
    yield given.get("sorted_sequence", given.get("boundaries")), {"ascending": True}


def _indices(shape: Sequence[Any], indices: Sequence[Any], value: Any) -> Iterator[tuple[Any, Fill]]:
    dim = 0
    for index in indices:
        if not indexing.is_mask(index):
            yield index, _below(shape[dim])
        elif isinstance(value, Value) and value.rank > len(shape) - dim - index.rank:
            count = hint(value.shape[dim + index.rank - len(shape) - 1])
            yield index, {"between": (0, 2)} | ({"count": count} if count != 1 else {})
        dim += index.rank if indexing.is_mask(index) else 1


def _passed_back(op: Op, fill: Fill) -> Iterator[tuple[Value, Fill]]:
    """What the inputs of `op` must be like for its result to be like `fill`."""
    name, result = _name(op), op.outputs[0]
    is_same = op.symbol.kind is Kind.VIEW or name in ("clone", "_to_copy", "copy", "convert")
    sources = [
        x
        for x in op.inputs
        if has_gradient(x) == has_gradient(result) and (is_same or x.dtype is not torch.bool)
    ]
    if is_same:
        yield from ((x, fill) for x in sources)
    elif has_gradient(result):
        is_square = len(set(sources)) < len(sources)
        if name in _KEEPS_SIGN and "between" in fill and (name == "addcmul" or not is_square):
            yield from ((x, fill) for x in sources[: 1 if name == "addcmul" else None])
    elif "between" in fill and result.dtype is not torch.bool and name not in _DIVISIONS:
        low, high = fill["between"]
        number = next((x for x in op.args[1:2] if type(x) is int), None)
        if name in ("add", "sub") and number is not None:
            shift = number if name == "add" else -number
            low, high = max(low - shift, 0), high - shift
        elif name in ("mul", "add"):
            high = -(-high // max(number, 1)) if number else math.isqrt(high)
        elif name in ("cumsum", "sum"):
            low, high = 0, 2
        elif name in ("index", "gather", "index_select", "embedding"):
            sources = sources[:1]
        yield from ((x, {"between": (low, max(high, low + 1))}) for x in sources)


def default_fill(value: Value, wanted: dict[Value, Fill]) -> Fill:
    fill = dict(wanted.get(value, {}))
    is_mask = fill.pop("mask", False) or "mask" in value.name
    if is_mask and not has_gradient(value) and value.dtype is not torch.bool:
        fill["between"] = (0, min(2, fill.get("between", (0, 2))[1]))
    if "between" in fill:
        fill.pop("scale", None)
        if not has_gradient(value) and value.dtype is not torch.bool:
            fill["between"] = fill["between"][0], min(fill["between"][1], torch.iinfo(value.dtype).max)
    return fill


def fill_like(real: Tensor, special: bool) -> Fill:
    """The sign and the power of two of the bounds of `real`. With `special`, also ties and odd numbers."""
    if real.dtype is torch.bool or real.is_complex() or not real.numel():
        return {}
    is_float, real = real.is_floating_point(), real.detach().double()
    least, most = map(float, real.nan_to_num(0, 0, 0).aminmax())
    if not is_float:  # within the real bounds, so that indices stay valid
        low, high = (2 ** int(abs(bound)).bit_length() // 2 for bound in (least, most))
        return {"between": (-low if least < 0 else int(least > 0), (high if most > 0 else 0) + 1)}
    reach = 2.0 ** min(math.frexp(max(-least, most))[1], 126)
    fill: Fill = {"between": (-reach if least < 0 else reach / 16, reach if most > 0 else -reach / 16)}
    if special:
        odd = {0.0: real == 0, math.inf: real.isposinf(), -math.inf: real.isneginf(), math.nan: real.isnan()}
        fill |= {"step": reach / 16, "special": [number for number, places in odd.items() if places.any()]}
    return fill
