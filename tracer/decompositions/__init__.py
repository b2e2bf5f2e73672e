"""ATen operators in terms of primitives. An operator that has no rule here is left to torch."""

from . import arithmetic, gathers, layers, reductions, shapes  # noqa: F401 (they fill the table)
from .driver import decompose, record_call, signature
from .table import Decomposition, decomposes, rule_for

__all__ = ["Decomposition", "decompose", "decomposes", "record_call", "rule_for", "signature"]
