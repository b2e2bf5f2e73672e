"""`dataflow`: a flow as SVG. Graphviz places empty boxes, so the user's text never passes through it."""

import os
import re
from collections.abc import Iterator
from dataclasses import dataclass
from html import escape
from typing import Any

from tracefuse.compile import last_entries
from tracefuse.files import place, write_files
from tracefuse.tracer.trace import Trace

from . import markup
from .flow import Box, Flow, Group, flow_of
from .stages import Stage, traces_at

_LETTER, _LINE, _PADDING = 6.7, 14, 7  # pixels, for 11-pixel monospaced type
_COLOURS = "#3b82f6 #f59e0b #10b981 #ec4899 #8b5cf6 #06b6d4 #ef4444 #84cc16 #d946ef #f97316".split()
_SMALLEST = 0.75  # the scale down to which a wide picture shrinks before it scrolls
_GREY = "#888888"
_DASHES = {"again": "5 3", "break": "2 4", "repeat": "6 4", "gap": "3 3"}
_LEGEND = "Coloured: fusion regions. Grey: calls. Views are left out. Point at a box for its source lines."


@dataclass(frozen=True, repr=False)
class Picture:
    svg: str  # takes its text colour from the page around it
    summary: str

    def save(self, path: str | os.PathLike[str], overwrite: bool = False) -> None:
        """Write an SVG file, which follows the light or dark setting of the browser that shows it.

        overwrite: also replace a file that tracefuse did not write, or that was edited since.
        """
        if (path := place(path)).suffix.lower() not in (".svg", ".html"):
            raise ValueError(f"a picture is saved as SVG, so its name must end in .svg or .html: {path}")
        style = 'style="color-scheme:light dark;color:CanvasText;background:Canvas;'
        write_files({path: self.svg.replace('style="', style, 1).encode()}, overwrite)

    def __repr__(self) -> str:
        summary = _printable(self.summary)
        return f"<dataflow of {summary}; a notebook draws it, and .save('flow.svg') writes it>"

    def _repr_html_(self) -> str:
        caption = markup.dim(f"{self.summary}. {_LEGEND}")
        return markup.styled(f'<div>{caption}</div><div class="tf-picture">{self.svg}</div>')


def dataflow(
    subject: Any,
    /,
    stage: Stage = -1,
    *,
    backward: bool = False,
    detail: bool | None = None,
    fold: bool = True,
) -> Picture:
    """A picture of a trace, or of a compiled function's last call, with fusion regions in colour.

    stage: a name or position, as for `diff`; by default the trace that ran.
    backward: draw the backward.
    detail: draw each op within the regions; by default if there are few.
    fold: draw steps that repeat, such as a model's layers, only once.

    A grey box is a call that is left to torch, or an op within a region; views are not drawn. A dashed frame
    holds steps that repeat, and a dotted arrow is a graph break. Pointing at a box shows its source lines. A
    picture has at most 400 boxes. If its arrows would cross more than 3,000 rows in all, the longest are left
    out, and the caption says so.
    """
    if isinstance(subject, Trace) and (stage != -1 or backward):
        raise TypeError(
            "a trace is one stage of one phase already; give the compiled function to choose another"
        )
    traces = [subject] if isinstance(subject, Trace) else traces_at(subject, stage, backward)
    programs = [] if isinstance(subject, Trace) else [entry.program for entry in last_entries(subject)]
    ends = [(p.stages[-1].outputs[: p.outputs], p.stages[-1].outputs[p.outputs :]) for p in programs]
    saved = {value for returned, kept in ends for value in kept if value not in returned}
    flow = flow_of(traces, saved, detail, fold)
    when = "as it runs" if programs and stage == -1 else f"after {traces[0].stage!r}"
    summary = f"{traces[0].name}, {when}"
    summary += f", without its {flow.dropped:,} longest arrows" if flow.dropped else ""
    return Picture(_svg(flow, summary), summary)


def _laid_out(flow: Flow) -> tuple[Any, dict[Group | None, Any]]:
    """A Graphviz graph whose nodes are named by their boxes' positions, and its subgraph for each group."""
    import pygraphviz

    graph = pygraphviz.AGraph(directed=True, strict=False, nodesep=0.22, ranksep=0.3, nslimit=20, mclimit=0.5)
    graph.node_attr.update(shape="box", fixedsize="true", label="")
    graph.edge_attr.update(arrowsize=0.6)
    subgraphs: dict[Group | None, Any] = {None: graph}

    def subgraph(group: Group | None) -> Any:
        if group is not None and group not in subgraphs:
            size = f'width="{len(group.title) * _LETTER:.0f}" height="{_LINE - 4}"'
            blank = f'<<table border="0"><tr><td fixedsize="true" {size}></td></tr></table>>'
            parent, name = subgraph(group.parent), f"cluster{len(subgraphs)}"
            subgraphs[group] = parent.add_subgraph(name=name, label=blank, labeljust="l")
        return subgraphs[group]

    names = {box: at for at, box in enumerate(flow.boxes)}
    for box, name in names.items():
        width, height = _size(box)
        subgraph(box.group).add_node(name, width=width / 72, height=height / 72)
    for (start, end), kind in flow.arrows.items():
        if start is not end or kind == "again":
            graph.add_edge(names[start], names[end], constraint=str(kind != "again").lower())
    graph.layout("dot")
    return graph, subgraphs


def _size(box: Box) -> tuple[float, float]:
    return max(map(len, box.text)) * _LETTER + 2 * _PADDING, len(box.text) * _LINE + _PADDING


def _svg(flow: Flow, title: str) -> str:
    """The picture of `flow`. Graphviz counts upwards, so each y changes its sign."""
    graph, subgraphs = _laid_out(flow)
    parts = []
    for group, subgraph in subgraphs.items():
        if group is not None:
            left, bottom, right, top = _numbers(subgraph.graph_attr["bb"])
            parts.append(_rectangle(group, left, -top, right - left, top - bottom))
            parts.append(_text(group.title, left + _PADDING, _LINE + 1 - top, 'font-weight="bold"'))
    for edge in graph.edges():
        start, end = (flow.boxes[int(name)] for name in edge)
        parts.append(_arrow(_numbers(edge.attr["pos"]), flow.arrows[start, end]))
    for at, box in enumerate(flow.boxes):
        parts.append(f"<g>{''.join(_box(box, *_numbers(graph.get_node(at).attr['pos'])))}</g>")
    left, bottom, right, top = _numbers(graph.graph_attr["bb"])
    width, height = round(right - left) + 8, round(top - bottom) + 8
    return (
        f'<svg xmlns="http://www.w3.org/2000/svg" width="{width}" height="{height}" role="img" '
        f'style="max-width:100%;min-width:{width * _SMALLEST:.0f}px;height:auto" '
        f'aria-label="{_escaped(title)}" viewBox="{left - 4:.0f} {-top - 4:.0f} {width} {height}" '
        f"""font-size="11" font-family="ui-monospace,Menlo,Consolas,'DejaVu Sans Mono',monospace" """
        f'fill="currentColor">{"".join(parts)}</svg>'
    )


def _numbers(text: str) -> list[float]:
    return [float(number) for number in re.findall(r"-?[\d.]+(?:e[-+]\d+)?", text or "")]


def _printable(text: str) -> str:
    return "".join(c if c.isprintable() or c == "\n" else "?" for c in text)


def _escaped(text: str) -> str:
    return escape(_printable(text))


def _dashes(kind: str) -> str:
    return f' stroke-dasharray="{_DASHES[kind]}"' if kind in _DASHES else ""


def _rectangle(item: Box | Group, x: float, y: float, width: float, height: float) -> str:
    colour = _GREY if item.colour is None else _COLOURS[item.colour % len(_COLOURS)]
    opacity = {"region": 0.2, "op": 0.12}.get(item.kind, 0)
    return (
        f'<rect class="{item.kind}" x="{x:.0f}" y="{y:.0f}" width="{width:.0f}" height="{height:.0f}" '
        f'rx="{14 if item.kind in ("input", "output") else 5}" fill="{colour}" fill-opacity="{opacity}" '
        f'stroke="{colour}"{_dashes(item.kind)}/>'
    )


def _text(text: str, x: float, y: float, style: str) -> str:
    return f'<text x="{x:.0f}" y="{y:.0f}" {style}>{_escaped(text)}</text>'


def _box(box: Box, x: float, y: float) -> Iterator[str]:
    width, height = _size(box)
    top = -y - height / 2
    if box.tip:
        yield f"<title>{_escaped(box.tip.strip())}</title>"
    yield _rectangle(box, x - width / 2, top, width, height)
    for number, line in enumerate(box.text, 1):
        style = 'font-weight="bold"' if number == 1 else 'opacity=".75"'
        yield _text(line, x, top + number * _LINE, f'text-anchor="middle" {style}')


def _arrow(numbers: list[float], kind: str) -> str:
    """`numbers` are the tip, then the points of a cubic spline that ends at the base of the head."""
    if not numbers:
        return ""
    tip, *spline = (complex(x, -y) for x, y in zip(numbers[::2], numbers[1::2]))
    side = (tip - spline[-1]) * 0.4j
    first, *rest = (f"{point.real:.0f},{point.imag:.0f}" for point in spline)
    head = (f"{p.real:.1f},{p.imag:.1f}" for p in (tip, spline[-1] + side, spline[-1] - side))
    return (
        f'<path d="M{first}C{" ".join(rest)}" fill="none" stroke="{_GREY}"{_dashes(kind)}/>'
        f'<path d="M{" ".join(head)}z" fill="{_GREY}"/>'
    )
