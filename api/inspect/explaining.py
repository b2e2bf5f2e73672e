"""`explain`: what a function compiled to, what was left to torch, and why."""

import re
import time
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import torch

from tracefuse.compile import function_of, last_called, last_entries
from tracefuse.executors import BUILT_IN
from tracefuse.executors.cuda.executor import CudaExecutor
from tracefuse.function import recording
from tracefuse.integrations import dynamo
from tracefuse.pipeline import compile_recording
from tracefuse.runtime.entry import Entry
from tracefuse.runtime.fallback import Split
from tracefuse.runtime.progress import progress
from tracefuse.runtime.recompiles import fixed_sizes, has_marks, note_wishes
from tracefuse.settings import Settings
from tracefuse.subjects import compiled_again, original_of, passes_arguments_on, strict_options
from tracefuse.tracer.errors import Unsupported
from tracefuse.tracer.record.capture import capture
from tracefuse.tracer.record.symbolic import Varying

from .findings import GRAPH_BREAK, WHOLE_FUNCTION, Fallback, Report
from .reading import add_entry
from .stopwatch import Stopwatch


@passes_arguments_on
def explain(
    fn: Any, /, *args: Any, target: str | None = None, profile: bool = False, **kwargs: Any
) -> Report:
    """Report on the last call of a compiled function.

    Given arguments, it compiles `fn` for them instead and does not call it; they may be meta or fake tensors.
    With `target`, such as "sm_90", the kernels are those for that GPU, on any machine.
    With `profile`, each kernel and torch operator is also timed by itself, on made-up data.
    """
    original, settings = original_of(fn)
    if target is not None:
        _require_gpu_name(target, profile)
        settings = replace(settings, executors=(_Planned(), BUILT_IN["torch"]))
    report = Report(name=getattr(original, "__name__", type(original).__name__))
    function, given = last_called(fn), bool(args or kwargs)
    refusal: Entry | Unsupported | None = None
    if (call := None if given else dynamo.last_call(fn)) is not None:
        entries = last_entries(fn)
        report.fallbacks += _breaks([*call.skipped(), *call.pieces().breaks])
        report.notes.append("Dynamo found these graphs; TORCH_LOGS=recompiles shows why it compiles again.")
    elif not given and function is not None and (function._last is not None or target is None):
        entries, refusal = last_entries(fn), function._last
        report.name = report.name if function is function_of(fn) else f"{report.name}.{function.__name__}"
        report.compilations, report.recompilation = function._misses, function.last_recompilation()
    else:
        given = True
        try:
            entries = [_compile_only(original, args, kwargs, settings, profile)]
        except Unsupported as error:
            entries, refusal = [], error
            report.notes.append("To see its pieces, call what tracefuse.jit makes of it, and explain that.")
    report.fixed_sizes = list(dict.fromkeys(size for entry in entries for size in fixed_sizes(entry)))
    if target is not None and not given:
        entries = [compiled_again(entry, settings, load=False) for entry in entries]
    report.graphs = len(entries)
    if isinstance(refusal, Split):
        report.fallbacks += _breaks([refusal, *refusal.breaks])
    elif isinstance(refusal, Unsupported):
        report.fallbacks.append(Fallback(WHOLE_FUNCTION, refusal.reason, refusal.at))
    stopwatch = Stopwatch() if profile else None
    for entry in entries:
        add_entry(report, entry, settings.executors, stopwatch)
    if call is not None:
        report.saved = [replace(item, name=dynamo.readable(item.name)) for item in report.saved]
    report.notes = list(dict.fromkeys([*report.notes, *(stopwatch.notes if stopwatch else ())]))
    return report


def _breaks(refusals: Sequence[Unsupported]) -> list[Fallback]:
    """The first graph break on each source line."""
    found: dict[Any, Fallback] = {}
    for item in refusals:
        found.setdefault(item.at, Fallback(GRAPH_BREAK, item.reason, item.at))
    return list(found.values())


class _Planned(CudaExecutor):
    """Generates CUDA for tensors wherever they are."""

    def runs_on(self, device: torch.device) -> bool:
        return True

    def missing(self) -> None:
        return None


def _require_gpu_name(target: Any, profile: bool) -> None:
    if not isinstance(target, str):
        raise TypeError(
            f'target names a GPU, such as "sm_90", and is not a {type(target).__name__}; '
            "pass the function's own `target` by position"
        )
    if profile:
        raise ValueError(
            f"profile=True times kernels on this machine, so it cannot go with target={target!r}"
        )
    if not re.fullmatch(r"sm_(8\d|9\d|1\d\d)[af]?", target):
        raise ValueError(
            f'target must name a GPU architecture from "sm_80" on, such as "sm_90", not {target!r}'
        )


def _compile_only(fn: Any, args: Any, kwargs: Any, settings: Settings, load: bool) -> Entry:
    settings = replace(settings, executors=[e for e in settings.executors if not (load and e.unavailable())])
    varying = Varying(all_arguments=bool(settings.dynamic), marks=has_marks(args, kwargs))
    start = time.perf_counter()
    with settings.context(), progress("compiling"):
        with recording(settings.transforms), progress("record"):
            recorded = capture(fn, args, kwargs, varying, meta_device="cpu")
        entry = compile_recording(recorded, settings, strict_options(load), time.perf_counter() - start)
    note_wishes(entry, varying, None)
    return entry
