"""A report as HTML."""

from html import escape

from . import markup
from .findings import KernelReport, Report
from .tables import MOST_LINES, NUMBERS, Row, Table, counted, footer, headline, kernel_table, tables

_MOST_SOURCE = 3 * markup.MOST_LINES  # lines of all kernels together


def report_html(report: Report) -> str:
    parts = [f'<div class="tf-title">{escape(headline(report))}</div>']
    for table in tables(report):
        rows, others = table.heaviest(table.most)
        rest = markup.folded(markup.dim(counted(len(others), "smaller row")), _table_html(table, others))
        content = _table_html(table, rows) + rest * bool(others)
        parts.append(markup.folded(f"<b>{escape(table.title)}</b>", content, is_open=True))
    parts += [f"<div>{markup.dim(line)}</div>" for line in footer(report)]
    return markup.styled(f'<div class="tf-report">{"".join(parts)}</div>')


def kernel_html(kernel: KernelReport) -> str:
    table = kernel_table(Report(kernels=[kernel]))
    return markup.styled(_table_html(table, table.rows, is_open=True))


def _table_html(table: Table, rows: list[Row], is_open: bool = False) -> str:
    columns = table.columns

    def cells(tag: str, texts: dict[str, str]) -> str:
        number = ' class="tf-number"'
        inner = (f"<{tag}{number * (name in NUMBERS)}>{escape(texts[name])}</{tag}>" for name in columns)
        return f"<tr>{''.join(inner)}</tr>"

    parts = [f"<thead>{cells('th', dict(zip(columns, columns)))}</thead>"] * any(columns)
    for row in rows:
        quoted = [
            f"<div><code>{markup.dim(str(line))} {''.join(markup.highlighted(line.text))}</code></div>"
            for line in row.lines
        ]
        if len(quoted) > MOST_LINES:
            earlier = markup.dim(f"{len(quoted) - MOST_LINES + 1} earlier lines")
            quoted[: 1 - MOST_LINES] = [markup.folded(earlier, "".join(quoted[: 1 - MOST_LINES]))]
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
