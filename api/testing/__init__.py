"""Helpers for testing programs and executors against eager. The pytest plugin adds the `executor` fixture."""

from .assertions import ExecutorUnderTest, assert_matches_eager
from .program import Input, Program
from .strategies import programs, tensors

__all__ = ["ExecutorUnderTest", "Input", "Program", "assert_matches_eager", "programs", "tensors"]
