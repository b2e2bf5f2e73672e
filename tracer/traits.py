"""Facts about a single op. Passes ask here, and do not look at names or schemas themselves."""

import math
import re
from collections.abc import Callable
from typing import Any

import torch

from . import prims
from .expr import Size
from .torch_private import OpOverload
from .trace import Kind, Op, Trace, Value, flatten, with_inner

aten = torch.ops.aten

COLLECTIVE_NAMESPACES = (
    "c10d",
    "c10d_functional",
    "_c10d_functional",
    "_c10d_functional_autograd",
    "_dtensor",
)
_COLLECTIVES = tuple(f"torch.ops.{namespace}." for namespace in COLLECTIVE_NAMESPACES)
_MATMULS = {aten.mm.default, aten.addmm.default, aten.bmm.default, aten.baddbmm.default}
_FUSED_ATTENTION = re.compile(r"aten\._scaled_dot_product_(flash|efficient|cudnn)_attention(_for_cpu)?\.")
_LIBRARY_CALLS = re.compile(
    r"aten\.((add|badd)?b?mm_?|(add)?mv|dot|_?convolution\w*|_scaled_dot_product\w*)\.|recurrence[._]"
)
_SHAPE_ONLY = re.compile(r"aten\.(new_\w+|\w+_like)\.")


def has_gradient(value: object) -> bool:
    return isinstance(value, Value) and (value.dtype.is_floating_point or value.dtype.is_complex)


def has_complex(op: Op) -> bool:
    return any(x.dtype.is_complex for x in (*op.inputs, *op.outputs))


def operator_behind(op: Op) -> Any:
    """What `op` runs, and for the pure form of a mutating operator, that operator."""
    return getattr(op.symbol.run, "operator", op.symbol.run)


def arguments_by_name(op: Op) -> dict[str, Any]:
    """The arguments under the names of the operator's schema, with its defaults for those left out."""
    operator = operator_behind(op)
    declared = operator._schema.arguments if isinstance(operator, OpOverload) else ()
    defaults = {argument.name: argument.default_value for argument in declared}
    return defaults | dict(zip(defaults, op.args)) | op.kwargs


def is_torch_call(op: Op) -> bool:
    """Whether `op` is a call as the user wrote it, and not one of the operators that ran for such a call."""
    return op.symbol.name.startswith("torch.") and not isinstance(op.symbol.run, OpOverload)


def _in_bodies(holds: Callable[[Op], bool], op: Op) -> bool:
    return any(holds(part) for body in op.bodies for part in flatten(body.ops))


def is_custom(op: Op) -> bool:
    """Whether `op` runs code from outside ATen, which may keep its arguments and results."""
    return getattr(operator_behind(op), "namespace", "aten") != "aten" or _in_bodies(is_custom, op)


def is_matmul(op: Op) -> bool:
    return op.symbol.run in _MATMULS


def has_product(op: Op) -> bool:
    """Whether `op` is a matrix product, or a region that one anchors."""
    return is_matmul(op) or any(child.symbol is prims.product for child in op.children)


def is_fused_attention(op: Op) -> bool:
    return _FUSED_ATTENTION.match(op.symbol.name) is not None


def is_attention_backward(op: Op) -> bool:
    return op.symbol.name.startswith("aten._scaled_dot_product") and "_backward" in op.symbol.name


def may_read_settings(op: Op) -> bool:
    """Whether torch's kernel for `op` may depend on settings such as TF32 or deterministic algorithms."""
    operator = operator_behind(op)
    is_operator = isinstance(operator, OpOverload)
    return is_operator and op.symbol.kind is not Kind.VIEW and torch.Tag.pointwise not in operator.tags


def is_fft(op: Op) -> bool:
    return op.symbol.run in (aten._fft_r2c.default, aten._fft_c2c.default, aten._fft_c2r.default)


def is_library_call(op: Op) -> bool:
    """Whether `op` is bound by arithmetic, where torch's tuned kernels are the fastest there are."""
    return is_library_operator(op.symbol.name)


def is_library_operator(name: str) -> bool:
    return _LIBRARY_CALLS.match(name) is not None


def contraction_length(op: Op) -> Size:
    """The multiplications for each element of a product, a convolution or attention; 0 for other ops."""
    if is_matmul(op) or op.symbol is prims.product:
        return op.inputs[-1].shape[-2]
    if op.symbol.run is aten.convolution.default or op.symbol is prims.convolution:
        return math.prod(op.inputs[1].shape[1:])
    is_attention = is_fused_attention(op) or op.symbol.name == "attention"
    return 2 * op.inputs[1].shape[-2] if is_attention else 0


def is_shape_only(op: Op) -> bool:
    """Whether `op` takes no more from its argument than its type."""
    return _SHAPE_ONLY.match(op.symbol.name) is not None


def has_empty(op: Op) -> bool:
    """Only the first result counts: some operators return empty placeholders beside it."""
    return any(0 in x.shape for x in (*op.inputs, *op.outputs[:1]))


def draws(op: Op) -> bool:
    """Whether `op` takes random numbers. Torch tags attention as random even where it has no dropout."""
    if not op.symbol.random:
        return _in_bodies(draws, op)
    given = arguments_by_name(op)
    return all(given.get(name) != 0 for name in ("dropout_p", "train", "training"))


def is_collective(op: Op) -> bool:
    return op.symbol.name.startswith(_COLLECTIVES)


def is_wait(op: Op) -> bool:
    return is_collective(op) and ".wait_tensor." in op.symbol.name


def communicates(trace: Trace) -> bool:
    return any(map(is_collective, flatten(trace.ops)))


def has_effect(op: Op) -> bool:
    """Whether `op` draws random numbers, communicates, or runs only to raise."""
    parts = with_inner([op], flatten)
    return any(
        not leaf.outputs or is_collective(leaf) or (leaf.symbol.random and draws(leaf)) for leaf in parts
    )
