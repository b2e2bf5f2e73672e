"""Executors, and how they share out a trace: each op goes to the first that claims it."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch

from ..tracer.trace import Op, Trace, flatten


@dataclass(frozen=True)
class Options:
    """`failed(error, trace)` hears of a part that could not be compiled. If it returns, torch runs that part."""

    failed: Callable[[Exception, Trace], None]
    load: bool = True  # False to generate code without compiling it


class Executor:
    name: str

    def missing(self) -> str | None:
        """What must be installed before this executor can run anything; None if nothing."""
        return None

    def runs_on(self, device: torch.device) -> bool:
        return True

    def claims(self, op: Op) -> bool:
        """Whether this executor will run `op` whole. If not, it is asked about the op's children."""
        raise NotImplementedError

    def fuses(self, op: Op) -> bool:
        """Whether a claimed op costs no pass over memory of its own."""
        return False

    def compile(self, trace: Trace, claimed: set[Op], options: Options) -> Trace:
        """Replace the `claimed` ops by calls that run them."""
        raise NotImplementedError

    def __reduce_ex__(self, protocol: Any) -> Any:
        from . import BUILT_IN

        return (
            (_built_in, (self.name,)) if BUILT_IN.get(self.name) is self else super().__reduce_ex__(protocol)
        )

    def __repr__(self) -> str:
        return f"<executor {self.name}>"


def _built_in(name: str) -> Executor:
    from . import BUILT_IN

    return BUILT_IN[name]


def claimant(op: Op, executors: Sequence[Executor]) -> Executor | None:
    """The first executor to claim `op`; None if an earlier one wants some of its parts instead."""
    for executor in executors:
        if executor.claims(op):
            return executor
        if any(map(executor.claims, flatten(op.children, executor.claims))):
            return None
    return None


def claim(trace: Trace, executors: Sequence[Executor]) -> Trace:
    """Take each op apart until an executor claims the pieces."""
    return trace.after("claim", flatten(trace.ops, keep=lambda op: claimant(op, executors) is not None))


def execute(trace: Trace, executors: Sequence[Executor], options: Options) -> list[Trace]:
    """The trace after each executor that claimed some of it. The last one is what runs."""
    owners = {op: claimant(op, executors) for op in trace.ops}
    stages = [trace]
    for executor in executors:
        claimed = {op for op, owner in owners.items() if owner is executor}
        if claimed or executor is executors[-1]:
            stages.append(executor.compile(stages[-1], claimed, options))
    return stages[1:]
