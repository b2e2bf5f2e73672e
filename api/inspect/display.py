"""A report as HTML for notebooks, and as plain text."""

import re
from collections.abc import Iterator
from html import escape
from textwrap import indent

from . import markup
from .findings import KernelReport, Report
from .tables import MOST_LINES, NUMBERS, Row, Table, clipped, counted, footer, headline, kernel_table, tables

_MOST_SOURCE = 3 * markup.MOST_LINES  # lines of all kernels together


def report_html(report: Report) -> str:
    parts = [f'<div class="tf-title">{escape(headline(report))}</div>']
    for table in tables(report):
        rows, others = table.heaviest(table.most)
        content = _table_html(table, rows)
        if others:
            content += markup.folded(
                markup.dim(counted(len(others), "smaller row")), _table_html(table, others)
            )
        parts.append(markup.folded(f"<b>{escape(table.title)}</b>", content, is_open=True))
    parts += [f"<div>{markup.dim(line)}</div>" for line in footer(report)]
    return markup.styled(f'<div class="tf-report">{"".join(parts)}</div>')


def kernel_html(kernel: KernelReport) -> str:
    table = kernel_table(Report(kernels=[kernel]))
    return markup.styled(_table_html(table, table.rows, is_open=True))


def _table_html(table: Table, rows: list[Row], is_open: bool = False) -> str:
    columns = table.columns

    def cells(tag: str, texts: dict[str, str]) -> str:
        style = dict.fromkeys(NUMBERS, ' class="tf-number"')
        inner = (f"<{tag}{style.get(name, '')}>{escape(texts[name])}</{tag}>" for name in columns)
        return f"<tr>{''.join(inner)}</tr>"

    parts = [f"<thead>{cells('th', dict(zip(columns, columns)))}</thead>"] if any(columns) else []
    for row in rows:
        quoted = [
            f"<div><code>{markup.dim(str(line))} {''.join(markup.highlighted(line.text))}</code></div>"
            for line in row.lines
        ]
        if len(quoted) > MOST_LINES:
            earlier = markup.dim(f"{len(quoted) - MOST_LINES + 1} earlier lines")
            quoted[: 1 - MOST_LINES] = [markup.folded(earlier, "".join(quoted[: 1 - MOST_LINES]))]
        if row.bodies:
            language = "cuda" if row.schedule else "python"
            source = markup.listing(row.bodies[0], language, _MOST_SOURCE // len(table.rows))
            title = "source" if len(row.bodies) == 1 else f"source of the first of {len(row.bodies)} variants"
            quoted.insert(0, f"<div>{markup.dim(row.schedule)}</div>")
            quoted.append(markup.folded(markup.dim(title), source, is_open))
        below = f'<tr><td class="tf-below" colspan="{len(columns)}">{"".join(quoted)}</td></tr>'
        parts.append(f"<tbody>{cells('td', row.cells)}{below if quoted else ''}</tbody>")
    return f"<table>{''.join(parts)}</table>"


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
