"""Executors claim the ops of a trace and run them."""

from collections.abc import Iterable

from .base import Executor, Options, claim, claimant, execute
from .cpu.executor import CpuExecutor
from .cuda.executor import CudaExecutor, SimulatedCudaExecutor
from .cuda.graphs import GraphedCudaExecutor
from .cuda.tuning import TunedCudaExecutor
from .torch_executor import TorchExecutor

BUILT_IN: dict[str, Executor] = {
    executor.name: executor
    for executor in (
        CudaExecutor(),
        CpuExecutor(),
        SimulatedCudaExecutor(),
        TunedCudaExecutor(),
        GraphedCudaExecutor(),
        TorchExecutor(),
    )
}
DEFAULT = ("cuda", "cpu", "torch")


def resolve(executors: Iterable[str | Executor] | None) -> tuple[Executor, ...]:
    """Executors in priority order, from names or objects. Torch is always the last."""
    chosen = []
    for item in DEFAULT if executors is None else [executors] if isinstance(executors, str) else executors:
        if not isinstance(item, Executor) and item not in BUILT_IN:
            raise ValueError(
                f"unknown executor {item!r}; the built-in ones are {', '.join(map(repr, BUILT_IN))}"
            )
        chosen.append(item if isinstance(item, Executor) else BUILT_IN[item])
    last = BUILT_IN["torch"]
    return (*dict.fromkeys(chosen[: chosen.index(last)] if last in chosen else chosen), last)


__all__ = ["BUILT_IN", "Executor", "Options", "claim", "claimant", "execute", "resolve"]
