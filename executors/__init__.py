"""Executors claim the ops of a trace and run them."""

from .base import Executor, Options, claim, claimant, execute
from .custom.operators import OperatorExecutor
from .custom.raw import launcher
from .custom.regions import RegionExecutor
from .registry import BUILT_IN, DEFAULT, known, resolve

__all__ = [
    "BUILT_IN",
    "DEFAULT",
    "Executor",
    "OperatorExecutor",
    "Options",
    "RegionExecutor",
    "claim",
    "claimant",
    "execute",
    "known",
    "launcher",
    "resolve",
]
