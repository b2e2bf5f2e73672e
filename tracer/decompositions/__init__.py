"""ATen operators in terms of primitives. An operator that has no rule here is left to torch."""

# These fill the table.
from . import (  # noqa: F401
    arithmetic,
    borrowed,
    complex_numbers,
    dropout,
    gathers,
    jagged,
    layers,
    reductions,
    searches,
    shapes,
    special,
    windows,
)
from .driver import decompose, record_call
from .table import Decomposition, decomposes, rule_for

__all__ = ["Decomposition", "decompose", "decomposes", "record_call", "rule_for"]
