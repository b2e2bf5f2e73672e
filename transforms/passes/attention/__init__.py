"""Passes for attention: written by hand it becomes one op, and torch's own keeps its fastest kernels."""

from .fusion import fuse_attention
from .library import fold_attention

__all__ = ["fold_attention", "fuse_attention"]
