"""A report as tables, for a terminal and for a notebook. Equal rows, as equal layers give, become one."""

import re
from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from html import escape
from statistics import mean
from textwrap import indent
from typing import TypeVar

from humanize import metric, naturalsize

from tracefuse.tracer import markup
from tracefuse.tracer.errors import SourceLine

from .findings import WHOLE_FUNCTION, Kernel, Report, stem

_Item = TypeVar("_Item")
_MOST_LINES = 4  # of the user's, under one row
_MOST_SOURCE = 3 * markup.MOST_LINES  # lines of all kernels together, in a notebook
_NUMBERS = ("calls", "count", "bytes", "time", "of copy")  # the columns that align to the right


@dataclass
class _Row:
    cells: dict[str, str]
    lines: Sequence[SourceLine] = ()
    weight: float = 0.0  # the lightest rows are the first to be left out
    schedule: str = ""
    bodies: Sequence[str] = ()  # of its kernels


@dataclass
class _Table:
    title: str
    rows: list[_Row]
    most: int = 12  # rows in a terminal; a notebook folds the rest

    @property
    def columns(self) -> list[str]:
        return [name for name in self.rows[0].cells if any(row.cells[name] for row in self.rows)]

    def heaviest(self, most: int) -> tuple[list[_Row], list[_Row]]:
        """Those rows and the others: the slowest first if they were timed, else in their order."""
        ranked = sorted(self.rows, key=lambda row: -row.weight)
        if "time" in self.columns:
            return ranked[:most], ranked[most:]
        chosen = set(map(id, ranked[:most]))
        return [r for r in self.rows if id(r) in chosen], [r for r in self.rows if id(r) not in chosen]


def counted(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'s' * (number != 1)}"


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


# What the tables say


def _headline(report: Report) -> str:
    breaks = len(report.graph_breaks)
    counts = [counted(report.graphs, "graph"), counted(len(report.kernels), "kernel")]
    text = (
        f"{report.name}: {', '.join(counts)}, {counted(len(report.fallbacks) - breaks, 'call')} left to torch"
    )
    in_kernels, in_torch = (_total(x.seconds for x in items) for items in (report.kernels, report.fallbacks))
    measured = [f"{_time(t)} in {where}" for t, where in ((in_kernels, "kernels"), (in_torch, "torch")) if t]
    return f"{text}; {', '.join(measured)}" if measured else text


def _breaks(report: Report) -> _Table:
    is_eager = any(item.op == WHOLE_FUNCTION for item in report.graph_breaks)
    rows = [_Row({"": item.reason}, _lines([item.line])) for item in report.graph_breaks]
    return _Table("Not compiled as one graph" if is_eager else "Graph breaks", rows)


def _recompilation(report: Report) -> _Table:
    last = report.recompilation
    rows = [_Row({"": last.reason}, _lines([last.line]))] if last else []
    return _Table(f"Last recompilation ({counted(report.compilations, 'compilation')} in all)", rows)


def _kernels(report: Report) -> _Table:
    rows, copies = [], _groups(report.kernels, lambda k: (k.phase, k.name, k.bytes))
    is_timed = any(k.seconds for k in report.kernels)
    lines = {id(same[0]): tuple(_lines(line for k in same for line in k.lines)) for same in copies}
    for variants in _groups(copies, lambda g: (g[0].phase, stem(g[0].name), g[0].bytes, lines[id(g[0])])):
        group = [k for same in variants for k in same]
        k, seconds, moved = group[0], _total(k.seconds for k in group), sum(k.bytes for k in group)
        shares = [k.bandwidth_share for k in group if k.bandwidth_share]
        cells = {
            "phase": f"{k.phase:8} {k.executor}",
            "kernel": k.name if all(other.name == k.name for other in group) else f"{stem(k.name)}_*",
            "calls": str(len(group)),
            "bytes": _size(moved),
            "time": _time(seconds),
            "of copy": f"{mean(shares):.0%}" if shares else "",
        }
        rows.append(
            _Row(
                cells,
                lines[id(k)],
                seconds if is_timed else moved,
                k.schedule,
                [*dict.fromkeys(k.body for k in group)],
            )
        )
    return _Table(f"Kernels ({_size(sum(k.bytes for k in report.kernels))} read and written)", rows, most=16)


def _fallbacks(report: Report) -> _Table:
    rows, breaks = [], report.graph_breaks
    calls = (item for item in report.fallbacks if item not in breaks)
    for group in _groups(
        calls, lambda f: (f.phase, f.op, f.reason.partition(" value of ")[0], f.seconds and f.line)
    ):
        first, seconds, others = (
            group[0],
            _total(f.seconds for f in group),
            len({f.reason for f in group}) - 1,
        )
        cells = {
            "phase": first.phase,
            "op": first.op,
            "calls": str(len(group)),
            "time": _time(seconds),
            "why": first.reason + f", and those of {others} more" * (others > 0),
        }
        # Unless times say otherwise, what could have been fused matters more than what never is.
        weight = seconds or len(group) * 1e-12 + (first.reason != "a library call") * 1e-8
        rows.append(_Row(cells, _lines(f.line for f in group), weight))
    return _Table("Left to torch", rows)


def _saved(report: Report) -> _Table:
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
        rows.append(_Row(cells, _lines([first.line]), size))
    own = sum(s.bytes for s in report.saved if s.kind == "intermediate")
    title = (
        f"Saved for backward ({_size(report.saved_bytes)}, of which {_size(own)} is not an input or output)"
    )
    return _Table(title, sorted(rows, key=lambda row: -row.weight), most=8)


def _tables(report: Report) -> list[_Table]:
    tables = (make(report) for make in (_breaks, _recompilation, _kernels, _fallbacks, _saved))
    return [table for table in tables if table.rows]


def _footer(report: Report) -> list[str]:
    stages = ", ".join(f"{stage} {seconds:.2f}" for stage, seconds in report.seconds.items())
    return [f"Compile time {sum(report.seconds.values()):.2f} s: {stages}"] * bool(stages) + report.notes


# For a terminal


def report_text(report: Report, full: bool) -> str:
    parts = [_headline(report), *("\n".join(_table_text(table, full)) for table in _tables(report))]
    text = "\n\n".join([*parts, "\n".join(_footer(report))]).rstrip()
    return re.sub(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]", "?", text)  # a name must not steer the terminal


def _table_text(table: _Table, full: bool) -> Iterator[str]:
    columns, (rows, others) = table.columns, table.heaviest(len(table.rows) if full else table.most)
    widths = {name: max(len(name), *(len(row.cells[name]) for row in rows)) for name in columns}

    def aligned(cells: dict[str, str]) -> str:
        texts = (f"{cells[name]:{'>' if name in _NUMBERS else '<'}{widths[name]}}" for name in columns)
        return f"  {'  '.join(texts)}".rstrip()

    yield table.title
    if any(columns):
        yield aligned(dict(zip(columns, columns)))
    for row in rows:
        yield aligned(row.cells)
        if row.schedule:
            yield f"      {row.schedule}"
        # The last lines of a region are those of its result; the first are often shared with others.
        shown = row.lines if full or len(row.lines) <= _MOST_LINES else row.lines[1 - _MOST_LINES :]
        if len(shown) < len(row.lines):
            yield f"      ... {len(row.lines) - len(shown)} earlier lines"
        for line in shown:
            yield f"      {line}  {line.text if full else clipped(line.text, 80)}".rstrip()
        if full:
            yield from ("\n" + indent(body, " " * 8) for body in row.bodies)
    if others:
        yield f"  ... and {counted(len(others), 'smaller row')}, which .text(full=True) shows"


# For a notebook


def report_html(report: Report) -> str:
    parts = [f'<div class="tf-title">{escape(_headline(report))}</div>']
    for table in _tables(report):
        rows, others = table.heaviest(table.most)
        rest = markup.folded(markup.dim(counted(len(others), "smaller row")), _table_html(table, others))
        content = _table_html(table, rows) + rest * bool(others)
        parts.append(markup.folded(f"<b>{escape(table.title)}</b>", content, is_open=True))
    parts += [f"<div>{markup.dim(line)}</div>" for line in _footer(report)]
    return markup.styled(f'<div class="tf-report">{"".join(parts)}</div>')


def kernel_html(kernel: Kernel) -> str:
    table = _kernels(Report(kernels=[kernel]))
    return markup.styled(_table_html(table, table.rows, is_open=True))


def _table_html(table: _Table, rows: list[_Row], is_open: bool = False) -> str:
    columns = table.columns

    def cells(tag: str, texts: dict[str, str]) -> str:
        number = ' class="tf-number"'
        inner = (f"<{tag}{number * (name in _NUMBERS)}>{escape(texts[name])}</{tag}>" for name in columns)
        return f"<tr>{''.join(inner)}</tr>"

    parts = [f"<thead>{cells('th', dict(zip(columns, columns)))}</thead>"] * any(columns)
    for row in rows:
        quoted = [
            f"<div><code>{markup.dim(str(line))} {''.join(markup.highlighted(line.text))}</code></div>"
            for line in row.lines
        ]
        if len(quoted) > _MOST_LINES:
            earlier = markup.dim(f"{len(quoted) - _MOST_LINES + 1} earlier lines")
            quoted[: 1 - _MOST_LINES] = [markup.folded(earlier, "".join(quoted[: 1 - _MOST_LINES]))]
        if row.bodies:
            source = markup.listing(
                row.bodies[0], "cuda" if row.schedule else "python", _MOST_SOURCE // len(table.rows)
            )
            title = "source" if len(row.bodies) == 1 else f"source of the first of {len(row.bodies)} variants"
            quoted.insert(0, f"<div>{markup.dim(row.schedule)}</div>")
            quoted.append(markup.folded(markup.dim(title), source, is_open))
        below = f'<tr><td class="tf-below" colspan="{len(columns)}">{"".join(quoted)}</td></tr>'
        parts.append(f"<tbody>{cells('td', row.cells)}{below * bool(quoted)}</tbody>")
    return f"<table>{''.join(parts)}</table>"
