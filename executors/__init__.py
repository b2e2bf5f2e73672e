"""Executors claim the ops of a trace and run them."""

from .base import Executor, Options, claim, claimant, execute
from .registry import BUILT_IN, DEFAULT, known, resolve

__all__ = ["BUILT_IN", "DEFAULT", "Executor", "Options", "claim", "claimant", "execute", "known", "resolve"]
