"""Executors by name: the built-in ones, and those that installed packages declare by entry point."""

from collections.abc import Iterable, Sequence
from functools import cache
from importlib.metadata import EntryPoint, entry_points

from tracefuse.tracer.errors import warn
from tracefuse.tracer.trace import Trace

from .base import BUILT_IN, Executor, Options
from .cpu.executor import CpuExecutor
from .cuda.executor import CudaExecutor
from .cuda.graphs import GraphedCudaExecutor
from .cuda.simulator.executor import SimulatedCudaExecutor
from .cuda.tuning import TunedCudaExecutor
from .custom.supervision import Supervised
from .torch_executor import TorchExecutor

_CLASSES = CudaExecutor, CpuExecutor, SimulatedCudaExecutor, TunedCudaExecutor, GraphedCudaExecutor
BUILT_IN.update({cls.name: cls() for cls in (*_CLASSES, TorchExecutor)})
DEFAULT = ("cuda", "cpu", "torch")
GROUP = "tracefuse.executors"


class _Unloadable(Executor):
    def __init__(self, point: EntryPoint, error: Exception) -> None:
        self.name, self.error, self._target = point.name, error, point.value

    def missing(self) -> str:
        return f"its entry point {self._target} failed to load ({type(self.error).__name__}: {self.error})"


@cache
def _load(point: EntryPoint) -> Executor:
    try:
        found = point.load()
        executor = found if isinstance(found, Executor) or not callable(found) else found()
        if not isinstance(executor, Executor):
            raise TypeError(f"expected an Executor, not {type(executor).__name__}")
    except Exception as error:
        return _Unloadable(point, error)
    executor.name = getattr(executor, "name", point.name)
    return executor


def _declared() -> dict[str, EntryPoint]:
    return {point.name: point for point in entry_points(group=GROUP) if point.name not in BUILT_IN}


def known() -> dict[str, Executor]:
    """Every executor that has a name. For one whose entry point fails to load, `missing()` says why."""
    return BUILT_IN | {name: _load(point) for name, point in sorted(_declared().items())}


def _named(name: object) -> Executor:
    if not isinstance(name, str):
        raise ValueError(f"unknown executor {name!r}; pass a name, or an instance of Executor")
    if name in BUILT_IN:
        return BUILT_IN[name]
    declared = _declared()
    if name not in declared:
        names = ", ".join(map(repr, [*BUILT_IN, *declared]))
        raise ValueError(f"unknown executor {name!r}; the built-in and installed ones are {names}")
    executor = _load(declared[name])
    if isinstance(executor, _Unloadable):
        raise ValueError(f"executor {name!r} cannot be used: {executor.missing()}") from executor.error
    return executor


def resolve(executors: Iterable[str | Executor] | None) -> tuple[Executor, ...]:
    """Executors in priority order, from names or objects. Torch is always the last."""
    if isinstance(executors, str | Executor):
        executors = [executors]
    items = DEFAULT if executors is None else executors
    chosen = [item if isinstance(item, Executor) else _named(item) for item in items]
    last = BUILT_IN["torch"]
    return (*dict.fromkeys(chosen[: chosen.index(last)] if last in chosen else chosen), last)


_missing_warned: set[Executor] = set()


def usable(executors: Sequence[Executor], trace: Trace, options: Options) -> list[Executor]:
    """The executors that `trace` can use, with users' ones supervised. A missing one warns once."""
    devices = {value.device for op in trace.ops for value in (*op.inputs, *op.outputs)}
    found = []
    for given in executors:
        executor = given if given in BUILT_IN.values() else Supervised(given, options, trace)
        if options.load and given is not executors[-1] and not any(map(executor.runs_on, devices)):
            continue
        advice = executor.missing() if options.load else None
        if advice is None:
            found.append(executor)
        elif given not in _missing_warned:
            _missing_warned.add(given)
            warn(f"torch runs what the {executor.name!r} executor would fuse, because {advice}")
    return found
