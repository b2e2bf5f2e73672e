"""A report as plain text."""

import re
from collections.abc import Iterator
from textwrap import indent

from .findings import Report
from .tables import MOST_LINES, NUMBERS, Table, clipped, counted, footer, headline, tables


def report_text(report: Report, full: bool) -> str:
    parts = [headline(report), *("\n".join(_table_text(table, full)) for table in tables(report))]
    text = "\n\n".join([*parts, "\n".join(footer(report))]).rstrip()
    return re.sub(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]", "?", text)  # a name must not steer the terminal


def _table_text(table: Table, full: bool) -> Iterator[str]:
    columns, (rows, others) = table.columns, table.heaviest(len(table.rows) if full else table.most)
    widths = {name: max(len(name), *(len(row.cells[name]) for row in rows)) for name in columns}

    def aligned(cells: dict[str, str]) -> str:
        texts = (f"{cells[name]:{'>' if name in NUMBERS else '<'}{widths[name]}}" for name in columns)
        return f"  {'  '.join(texts)}".rstrip()

    yield table.title
    if any(columns):
        yield aligned(dict(zip(columns, columns)))
    for row in rows:
        yield aligned(row.cells)
        if row.schedule:
            yield f"      {row.schedule}"
        # The last lines of a region are those of its result; the first are often shared with others.
        shown = row.lines if full or len(row.lines) <= MOST_LINES else row.lines[1 - MOST_LINES :]
        if len(shown) < len(row.lines):
            yield f"      ... {len(row.lines) - len(shown)} earlier lines"
        for line in shown:
            yield f"      {line}  {line.text if full else clipped(line.text, 80)}".rstrip()
        if full:
            yield from ("\n" + indent(body, " " * 8) for body in row.bodies)
    if others:
        yield f"  ... and {counted(len(others), 'smaller row')}, which .text(full=True) shows"
