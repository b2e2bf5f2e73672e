"""ATen operators in terms of primitives. An operator that has no rule here is left to torch."""

# These fill the table.
from . import arithmetic, borrowed, dropout, gathers, layers, reductions, searches, shapes, special, windows  # noqa: F401
from .driver import decompose, record_call
from .table import Decomposition, decomposes, rule_for

__all__ = ["Decomposition", "decompose", "decomposes", "record_call", "rule_for"]
