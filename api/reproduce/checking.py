"""`check`: compares a compiled call with eager, and finds and shrinks what is at fault."""

import os
from collections.abc import Iterable
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from tracefuse.compile import function_of, last_entries
from tracefuse.executors import Executor, resolve
from tracefuse.files import place
from tracefuse.function import JitFunction
from tracefuse.runtime.progress import progress
from tracefuse.settings import Settings
from tracefuse.subjects import as_last_run, passes_arguments_on
from tracefuse.tracer.errors import SourceLine, TracefuseError

from .blame import first_bad_stage, kernels_of
from .case import Case, recorded_cases
from .compare import listed
from .script import described, for_recordings, write_script
from .shrink import Shrinker
from .trial import Trial, Verdict


@dataclass
class CheckReport:
    """True if the compiled call matched eager. The fields from `ops` on describe the shrunk program."""

    differences: dict[str, str]  # by what differs, such as "gradient of x"
    error: Exception | None  # what the compiled call raised
    notes: list[str]
    ops: list[str] = field(default_factory=list)
    lines: list[SourceLine] = field(default_factory=list)  # the user's
    region: str = ""  # where in the recording those ops are
    stage: str = ""  # the first after which the result is wrong
    kernels: list[str] = field(default_factory=list)  # of the whole program, that hold those lines
    script: Path | None = None

    def __bool__(self) -> bool:
        return not self.differences and self.error is None

    def __repr__(self) -> str:
        if self:
            return "\n  ".join(["The compiled call matches eager.", *self.notes])
        found = listed(self.differences).splitlines() if self.error is None else described(self.error)
        lines = [f"The compiled call {'differs from eager' if self.error is None else 'fails'}:"]
        lines += [f"  {line}" for line in found]
        if self.ops:
            ops = ", ".join(self.ops[:12]) + (", ..." if len(self.ops) > 12 else "")
            lines.append(f"The first bad region is {self.region}: {ops}")
            lines += [f"  {line}  {line.text}" for line in self.lines[:12]]
        lines += [f"It goes wrong in {self.stage}."] if self.stage else []
        lines += [f"Kernels with those lines: {', '.join(self.kernels[:4])}"] if self.kernels else []
        ending = [f"To reproduce: python {self.script}"] if self.script else []
        return "\n".join([*lines, *self.notes, *ending])


class CheckError(TracefuseError, AssertionError):
    """A compiled call differs from eager, or fails where eager does not."""

    def __init__(self, report: CheckReport) -> None:
        super().__init__(report)
        self.report = report


@passes_arguments_on
def check(
    fn: Any,
    /,
    *args: Any,
    executors: Iterable[str | Executor] | None = None,
    save_to: str | os.PathLike[str] | None = None,
    with_data: bool = False,
    raise_exception: bool = True,
    **kwargs: Any,
) -> CheckReport:
    """Compare the results, gradients and side effects of `fn(*args, **kwargs)`, compiled and in eager.

    `fn` is a function or a module, compiled or not. All state is left as it was.
    If they differ, or tracefuse fails, the first bad region is shrunk to a few ops and written as a script.

    executors: in place of those that `fn` was compiled with.
    save_to: the script's path; by default it goes to the cache folder.
    with_data: save the real inputs of those ops beside the script, where it otherwise makes some up.
    raise_exception: raise `CheckError` on a fault; if False, return the report, which is then false.

    It keeps a copy of every tensor that `fn` reaches, and while shrinking of every intermediate value. It
    cannot put back files, iterators or the globals of installed packages; if two eager runs differ for such a
    reason, a difference of that size passes as rounding does. A fault in the recording itself, or between the
    graphs of a split program, is reported but not shrunk. A kernel that kills the process ends the check too.
    """
    __tracebackhide__ = True
    (original, settings), save_to = as_last_run(fn), None if save_to is None else place(save_to)
    settings = settings if executors is None else replace(settings, executors=resolve(executors))
    trial = Trial(original, args, kwargs)
    verdict = trial.judge(replace(settings, fullgraph=False))
    report = CheckReport(verdict.differences, verdict.error, verdict.notes)
    function = function_of(fn)
    if not report:
        try:
            with progress("shrinking"):
                _locate(report, trial, verdict, settings, save_to, with_data)
        except Exception as error:  # what was found must not be lost
            report.notes.append(f"Shrinking stopped at {described(error)[0]}")
    elif not last_entries(verdict.compiled):
        report.notes.append(f"nothing was compiled, so both runs were eager: {verdict.compiled._last}")
    elif executors is None and function is not None and function.entries:
        report = _check_cached(trial, fn, function)
    if not report and raise_exception:
        raise CheckError(report) from report.error
    return report


def _check_cached(trial: Trial, fn: Any, function: JitFunction) -> CheckReport:
    """Check the compilation that earlier calls left in the cache, whose guards may have missed a change."""
    before = {name: getattr(function, name) for name in ("entries", "_last", "_hits", "_misses")}
    try:
        verdict = trial.compare(fn)
    finally:
        for name, value in before.items():
            setattr(function, name, value)
    note = "A fresh compilation matches, so the one that is cached from an earlier call is stale."
    return CheckReport(verdict.differences, verdict.error, [note] if verdict.kind else verdict.notes)


def _locate(
    report: CheckReport, trial: Trial, verdict: Verdict, settings: Settings, path: Any, with_data: bool
) -> None:
    cases = recorded_cases(trial, settings, with_forwards=True)
    settings = for_recordings(settings)
    for number, case in enumerate(cases, 1):
        shrinker = Shrinker(case, settings, verdict.kind)
        if (small := shrinker.smallest()) is not None:
            report.region = _region(small, case) + (f" in graph {number}" if len(cases) > 1 else "")
            break
    else:
        report.notes.append(
            "No recorded graph has this fault by itself, so it lies in the recording, in Python state or "
            "in how the graphs join. The script holds them whole."
        )
        if cases:
            _write(report, cases, settings, [], path, with_data)
        return
    report.ops = [op.symbol.name for op in small.ops]
    report.lines = list(dict.fromkeys(op.line for op in small.ops if op.line))
    report.kernels = kernels_of(verdict.compiled, report.lines)
    report.stage = first_bad_stage(small, shrinker.settings) if report.error is None else ""
    if (shown := small if with_data else shrinker.made_up(small)) is None:
        report.notes.append(
            "The script's made-up numbers do not show the fault. with_data=True saves the real ones."
        )
    else:
        small, cuts = shrinker.smallest_sizes(shown, made_up=not with_data)
        if sizes := ", ".join(f"{new} for {old}" for old, new in cuts.items()):
            report.notes.append(f"The script has smaller sizes: {sizes}.")
    notes = [f"Shrunk from {report.region}."]
    notes += [f"It went wrong in {report.stage}."] if report.stage else []
    notes += described(report.error) if report.error is not None else []
    _write(report, [small], settings, notes, path, with_data)


def _write(
    report: CheckReport, cases: list[Case], settings: Settings, notes: list[str], path: Any, with_data: bool
) -> None:
    try:
        report.script = write_script(cases, settings, notes, path, with_data)
    except OSError as error:
        report.notes.append(f"The script is not at {path}: {str(error).partition('. ')[0]}.")
        report.script = write_script(cases, settings, notes, None, with_data)


def _region(small: Case, whole: Case) -> str:
    first, last = (whole.ops.index(op) + 1 for op in (small.ops[0], small.ops[-1]))
    return f"{f'op {first}' if first == last else f'ops {first} to {last}'} of {len(whole.ops)}"
