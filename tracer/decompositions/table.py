"""The table of decompositions."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch

from tracefuse.tracer.ops import FLOAT8
from tracefuse.tracer.torch_calls import aten
from tracefuse.tracer.torch_private import OpOverloadPacket
from tracefuse.tracer.trace import Kind, Op, Symbol
from tracefuse.tracer.traits import has_complex, has_empty

COMPUTED_DTYPES = frozenset(
    [torch.bool, torch.uint8, torch.int8, torch.int16, torch.int32, torch.int64,
     torch.float16, torch.bfloat16, torch.float32, torch.float64]
)  # fmt: skip
# Kernels move and cast these. Arithmetic is in other dtypes: for complex numbers, in that of their parts.
ENCODED_DTYPES = frozenset([*FLOAT8, torch.complex64, torch.complex128])
FUSIBLE_DTYPES = COMPUTED_DTYPES | ENCODED_DTYPES

# The operators whose rules only move, cast and add up elements, and so are right for the encoded dtypes too.
_MOVES = """clone _to_copy copy zero fill stack constant_pad_nd flip roll repeat tril triu where masked_fill
    slice_scatter select_scatter slice_backward select_backward
    embedding index index_select gather index_put sum"""
MOVES = frozenset(getattr(aten, name) for name in _MOVES.split())


def has_encoded(op: Op) -> bool:
    return any(x.dtype in ENCODED_DTYPES for x in (*op.inputs, *op.outputs))


@dataclass(frozen=True)
class Decomposition:
    """`rule(out, *args, **kwargs)` builds an operator's result from primitives, or returns NotImplemented.

    `out` is the type that eager gives the result (a tuple of them for several). The driver casts,
    broadcasts and lays out what the rule returns to match it, so a rule works in the precision it likes.
    """

    rule: Callable[..., Any]
    torch_gradient: bool = False  # differentiate by torch's formula: the rule's own would differ at edges
    any_tensor: bool = False  # the rule is right for empty tensors, and for dtypes that no kernel knows
    in_torch: bool = False  # the rule takes no `out`: it is torch code, which is recorded on fake tensors


_table: dict[Any, Decomposition] = {}


def decomposes(*operators: Any, **options: bool) -> Callable[[Callable[..., Any]], Callable[..., Any]]:
    """Register a rule for some overloads, or for all overloads of an operator."""

    def register(rule: Callable[..., Any]) -> Callable[..., Any]:
        _table.update(dict.fromkeys(operators, Decomposition(rule, **options)))
        return rule

    return register


def decomposes_in_torch(*operators: Any) -> Callable[[Callable[..., Any]], Callable[..., Any]]:
    """Register torch code that computes these operators. It is used if all that it calls can be fused."""
    return decomposes(*operators, in_torch=True, torch_gradient=True)


def rule_for(symbol: Symbol) -> Decomposition | None:
    # The pure form of a mutating operator is listed under that operator.
    operator = getattr(symbol.run, "operator", symbol.run)
    if operator is not symbol.run:
        return _table.get(("on copies", operator))
    packet = getattr(operator, "overloadpacket", None)
    return _table.get(operator) or (_table.get(packet) if isinstance(packet, OpOverloadPacket) else None)


def complex_rule_for(op: Op) -> Decomposition | None:
    """The rule that takes the place of the usual one, if `op` has complex tensors."""
    keys = map(on_complex, (op.symbol.run, getattr(op.symbol.run, "overloadpacket", None)))
    return next((_table[key] for key in keys if key in _table), None) if has_complex(op) else None


def takes_torch_gradient(op: Op) -> bool:
    """Whether `op` has a rule, and is still differentiated by torch's formula and not through its parts."""
    decomposition = complex_rule_for(op) or rule_for(op.symbol)
    if decomposition is None:
        return False
    return decomposition.torch_gradient or (
        op.symbol.kind is not Kind.VIEW and (has_empty(op) or has_encoded(op))
    )


def on_copies(operator: Any) -> tuple[str, Any]:
    """The key for a mutating operator's rule, which returns what `torch_calls.on_copies` does."""
    return "on copies", operator


def on_complex(operator: Any) -> tuple[str, Any]:
    """The key for the rule of an operator that reads or makes complex tensors."""
    return "on complex", operator
