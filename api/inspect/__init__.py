"""`explain`, and the report that it returns."""

from tracefuse.misses import Recompilation

from .explaining import explain
from .findings import Fallback, Kernel, Report, Saved

__all__ = ["Fallback", "Kernel", "Recompilation", "Report", "Saved", "explain"]
