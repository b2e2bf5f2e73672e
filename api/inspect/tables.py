"""What the tables of a report say. Equal rows, as equal layers give, become one."""

import re
from collections.abc import Callable, Hashable, Iterable, Sequence
from dataclasses import dataclass
from statistics import mean
from typing import TypeVar

from humanize import metric, naturalsize

from tracefuse.tracer.errors import SourceLine

from .findings import WHOLE_FUNCTION, Fallback, Report, stem

_Item = TypeVar("_Item")
MOST_LINES = 4  # of the user's, under one row
NUMBERS = ("calls", "count", "bytes", "time", "of copy", "of peak")  # the columns that align to the right


@dataclass
class Row:
    cells: dict[str, str]
    lines: Sequence[SourceLine] = ()
    weight: float = 0.0  # the lightest rows are the first to be left out
    schedule: str = ""
    bodies: Sequence[str] = ()  # of its kernels


@dataclass
class Table:
    title: str
    rows: list[Row]
    most: int = 12  # rows in a terminal; a notebook folds the rest

    @property
    def columns(self) -> list[str]:
        return [name for name in self.rows[0].cells if any(row.cells[name] for row in self.rows)]

    def heaviest(self, most: int) -> tuple[list[Row], list[Row]]:
        """Those rows and the others: the slowest first if they were timed, else in their order."""
        ranked = sorted(self.rows, key=lambda row: -row.weight)
        if "time" in self.columns:
            return ranked[:most], ranked[most:]
        chosen = set(map(id, ranked[:most]))
        return [r for r in self.rows if id(r) in chosen], [r for r in self.rows if id(r) not in chosen]


def counted(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'' if number == 1 else 's'}"


def clipped(text: str, width: int) -> str:
    return text if len(text) <= width else f"{text[: width - 3]}..."


def _size(bytes: int) -> str:
    return naturalsize(bytes, binary=True).replace("Bytes", "B")


def _time(seconds: float | None) -> str:
    return metric(seconds, "s").replace("μ", "u") if seconds else ""


def _total(seconds: Iterable[float | None]) -> float:
    return sum(filter(None, seconds))


def _groups(items: Iterable[_Item], key: Callable[[_Item], Hashable]) -> list[list[_Item]]:
    groups: dict[Hashable, list[_Item]] = {}
    for item in items:
        groups.setdefault(key(item), []).append(item)
    return list(groups.values())


def _lines(lines: Iterable[SourceLine | None]) -> list[SourceLine]:
    return list(dict.fromkeys(filter(None, lines)))


def headline(report: Report) -> str:
    calls = len(report.fallbacks) - len(report.graph_breaks)
    counts = counted(report.graphs, "graph"), counted(len(report.kernels), "kernel"), counted(calls, "call")
    text = f"{report.name}: {', '.join(counts)} left to torch"
    in_kernels, in_torch = (_total(x.seconds for x in items) for items in (report.kernels, report.fallbacks))
    measured = [f"{_time(t)} in {where}" for t, where in ((in_kernels, "kernels"), (in_torch, "torch")) if t]
    return f"{text}; {', '.join(measured)}" if measured else text


def _cause(report: Report) -> Table:
    is_eager = any(item.op == WHOLE_FUNCTION for item in report.graph_breaks)
    cause, advice = report.cause, Row({"": f"What to do: {report.advice}"})
    rows = [Row({"": cause.reason}, _lines([cause.line])), advice] if cause else []
    return Table("Not compiled as one graph" if is_eager else "Graph breaks: the cause", rows)


def _further_breaks(report: Report) -> Table:
    rows = [Row({"": item.reason}, _lines([item.line])) for item in report.graph_breaks[1:]]
    return Table("Further breaks, which may follow from it", rows, most=6)


def _fixed_sizes(report: Report) -> Table:
    rows = [Row({"": item.reason}, _lines([item.line])) for item in report.fixed_sizes]
    return Table("Not generic, so each new value compiles again", rows, most=4)


def _recompilation(report: Report) -> Table:
    last = report.recompilation
    rows = [Row({"": last.reason}, _lines([last.line]))] if last else []
    return Table(f"Last recompilation ({counted(report.compilations, 'compilation')} in all)", rows)


def kernel_table(report: Report) -> Table:
    rows, copies = [], _groups(report.kernels, lambda k: (k.phase, k.name, k.bytes))
    is_timed = any(k.seconds for k in report.kernels)
    lines = {id(same[0]): tuple(_lines(line for k in same for line in k.lines)) for same in copies}
    for variants in _groups(copies, lambda g: (g[0].phase, stem(g[0].name), g[0].bytes, lines[id(g[0])])):
        group = [k for same in variants for k in same]
        k, seconds, moved = group[0], _total(k.seconds for k in group), sum(k.bytes for k in group)
        shares = [k.bandwidth_share for k in group if k.bandwidth_share]
        peaks = [k.peak_share for k in group if k.peak_share]
        cells = {
            "phase": f"{k.phase:8} {k.executor}",
            "kernel": k.name if all(other.name == k.name for other in group) else f"{stem(k.name)}_*",
            "calls": str(len(group)),
            "bytes": _size(moved),
            "time": _time(seconds),
            "of copy": f"{mean(shares):.0%}" if shares else "",
            "of peak": f"{mean(peaks):.0%}" if peaks else "",
        }
        bodies = [*dict.fromkeys(k.body for k in group)]
        rows.append(Row(cells, lines[id(k)], seconds if is_timed else moved, k.schedule, bodies))
    return Table(f"Kernels ({_size(sum(k.bytes for k in report.kernels))} read and written)", rows, most=16)


def _fallbacks(report: Report) -> Table:
    def likeness(call: Fallback) -> Hashable:
        return call.phase, call.op, call.reason.partition(" value of ")[0], call.seconds and call.line

    rows, breaks = [], report.graph_breaks
    for group in _groups((item for item in report.fallbacks if item not in breaks), likeness):
        first, seconds = group[0], _total(f.seconds for f in group)
        others = len({f.reason for f in group}) - 1
        cells = {
            "phase": first.phase,
            "op": first.op,
            "calls": str(len(group)),
            "time": _time(seconds),
            "why": first.reason + (f", and those of {others} more" if others else ""),
        }
        # Unless times say otherwise, what could have been fused matters more than what never is.
        weight = seconds or len(group) * 1e-12 + (0 if first.reason == "a library call" else 1e-8)
        rows.append(Row(cells, _lines(f.line for f in group), weight))
    return Table("Left to torch", rows)


def _saved(report: Report) -> Table:
    rows = []
    for group in _groups(report.saved, lambda s: (s.kind, s.type, s.line, re.sub(r"\d+", "", s.name))):
        first, size = group[0], sum(s.bytes for s in group)
        cells = {
            "kind": first.kind,
            "tensor": first.name if group[-1].name == first.name else re.sub(r"\d+", "*", first.name),
            "type": first.type,
            "count": str(len(group)),
            "bytes": _size(size),
        }
        rows.append(Row(cells, _lines([first.line]), size))
    own = _size(sum(s.bytes for s in report.saved if s.kind == "intermediate"))
    title = f"Saved for backward ({_size(report.saved_bytes)}, of which {own} is not an input or output)"
    return Table(title, sorted(rows, key=lambda row: -row.weight), most=8)


def tables(report: Report) -> list[Table]:
    makers = _cause, _further_breaks, _fixed_sizes, _recompilation, kernel_table, _fallbacks, _saved
    made = (make(report) for make in makers)
    return [table for table in made if table.rows]


def footer(report: Report) -> list[str]:
    stages = ", ".join(f"{stage} {seconds:.2f}" for stage, seconds in report.seconds.items())
    timed = f"Compile time {sum(report.seconds.values()):.2f} s: {stages}"
    return [timed, *report.notes] if stages else report.notes
