"""`diff`: what the passes between two stages changed."""

import difflib
from dataclasses import dataclass
from html import escape
from typing import Any

from tracefuse.tracer.printing import Printer
from tracefuse.tracer.trace import Trace, flatten

from . import markup
from .stages import Stage, traces_at

_CLASSES = {"+": "tf-added", "-": "tf-removed"}


@dataclass(frozen=True, repr=False)
class Diff:
    """`lines` are a unified diff. There are none if the stages are the same."""

    before: str
    after: str
    lines: tuple[str, ...]

    def __repr__(self) -> str:
        return "\n".join([f"--- {self.before}", f"+++ {self.after}", *(self.lines or ["no difference"])])

    def _repr_html_(self) -> str:
        shown = self.lines[: markup.MOST_LINES]
        rows = []
        for line, code in zip(shown, markup.highlighted("\n".join(line[1:] for line in shown))):
            if line[0] in _CLASSES:
                rows.append(f'<span class="{_CLASSES[line[0]]}">{line[0]}{code}</span>')
            else:
                rows.append(markup.dim(line) if line[0] == "@" else f" {code}")
        removed, added = (sum(line[0] == mark for line in self.lines) for mark in "-+")
        summary = f"{removed:,} lines removed, {added:,} added" if self.lines else "no difference"
        title = f'<div class="tf-title">{escape(self.before)} &rarr; {escape(self.after)}: {summary}</div>'
        return markup.styled(title + markup.box(rows, len(self.lines) - len(shown)) if rows else title)


def diff(subject: Any, /, *stages: Trace | Stage, backward: bool = False, context: int = 3) -> Diff:
    """`diff(before, after)` compares two traces, and `diff(f, before, after)` two stages of the last call.

    A stage is a name or a position in `last_traces(f)`, or with `backward` in `last_backward_traces(f)`.
    `diff(f, stage)` shows what that one pass did, and `diff(f)` compares the first stage with the last.
    """
    if context < 0:
        raise ValueError(f"context is a number of lines, not {context}")
    if isinstance(subject, Trace):
        if len(stages) != 1 or not isinstance(stages[0], Trace):
            raise TypeError("diff takes two traces, or a compiled function and the names of its stages")
        pairs = [(subject, stages[0])]
    elif len(stages) > 2:
        raise TypeError(f"diff compares two stages, not {len(stages)}")
    else:
        first, last = (stages[0], stages[-1]) if stages else (0, -1)
        befores = traces_at(subject, first, backward, preceding=len(stages) == 1)
        pairs = list(zip(befores, traces_at(subject, last, backward)))
    texts = [_texts(*pair) for pair in pairs]
    old, new = ([line for text in side for line in text] for side in zip(*texts))
    lines = list(difflib.unified_diff(old, new, n=context, lineterm=""))[2:]
    return Diff(pairs[0][0].stage, pairs[0][1].stage, tuple(lines))


def _texts(before: Trace, after: Trace) -> tuple[list[str], list[str]]:
    """The lines of both traces. A value in both has one name, or a new op would renumber all after it."""
    printer = Printer(before)
    old = printer.definition()
    known = {*before.inputs, *(value for op in flatten(before.ops) for value in op.outputs)}
    related = not known.isdisjoint(after.inputs)
    return old, (printer.continued(after) if related else Printer(after)).definition()
