"""Displays for notebooks. Each also prints as text, and can be saved as a file."""

from .comparison import Diff, diff
from .picture import Picture, dataflow

__all__ = ["Diff", "Picture", "dataflow", "diff"]
