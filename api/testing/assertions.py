"""An executor to test with, and the assertion that a compiled call does what eager does."""

from dataclasses import dataclass
from functools import cached_property
from pkgutil import resolve_name
from typing import Any

from tracefuse.compile import function_of, jit
from tracefuse.executors import BUILT_IN, Executor, known, resolve
from tracefuse.reproduce.compare import listed, within
from tracefuse.reproduce.trial import Trial
from tracefuse.subjects import original_of

from .fuzzing import observe, program_differences
from .program import Program


@dataclass(frozen=True)
class ExecutorUnderTest:
    """What the `executor` fixture gives. `name` is one that `jit` knows, or `module:attribute`."""

    name: str

    @cached_property
    def executor(self) -> Executor:
        if ":" not in self.name:
            return BUILT_IN.get(self.name) or known().get(self.name) or resolve([self.name])[0]
        found = resolve_name(self.name)
        return resolve([found if isinstance(found, Executor) or not callable(found) else found()])[0]

    @property
    def device(self) -> str:
        """Where the test's tensors belong."""
        return self.executor.testing_device()

    def unavailable(self) -> str | None:
        return self.executor.unavailable()

    def jit(self, fn: Any, **options: Any) -> Any:
        """`tracefuse.jit` with this executor. A fault of the compiler raises, where it would fall back."""
        return jit(fn, **{"executors": [self.executor], "on_error": "raise", **options})  # type: ignore[arg-type]


def assert_matches_eager(
    fn: Any,
    /,
    *args: Any,
    executor: ExecutorUnderTest | Executor | str | None = None,
    rtol: float | None = None,
    atol: float | None = None,
    **kwargs: Any,
) -> Any:
    """Compare results, strides, aliasing, gradients and side effects with eager's; return what was compiled.

    `fn` is a function or module, compiled or not, or a program from `programs()`. State is left as it was.
    Without `rtol` and `atol`, differences pass that eager's own rounding could make.
    """
    __tracebackhide__ = True
    if isinstance(fn, Program):
        compiled, device = _compiled(fn.function(), executor), _device(executor)
        found = program_differences(fn, observe(fn, compiled, device), observe(fn, fn.function(), device))
    else:
        compiled, tolerance = _compiled(fn, executor), None if rtol is atol is None else within(rtol, atol)
        verdict = Trial(original_of(compiled)[0], args, kwargs).compare(compiled, tolerance)
        if verdict.error is not None:
            raise verdict.error
        found = verdict.differences
    if found:
        raise AssertionError(
            f"the compiled call differs from eager (tracefuse.check finds where):\n{listed(found)}"
        )
    return compiled


def _compiled(fn: Any, executor: Any) -> Any:
    if executor is None:
        return fn if function_of(fn) is not None else jit(fn, on_error="raise")
    original = original_of(fn)[0]
    if isinstance(executor, ExecutorUnderTest):
        return executor.jit(original)
    return jit(original, executors=[executor], on_error="raise")


def _device(executor: Any) -> str:
    if isinstance(executor, ExecutorUnderTest):
        return executor.device
    return "cpu" if executor is None else resolve([executor])[0].testing_device()
