"""What a dataflow picture shows: boxes, the groups that they lie in, and arrows. Repeats are shown once."""

import math
from collections import Counter
from collections.abc import Callable, Container, Hashable, Iterator, Sequence
from dataclasses import dataclass, field
from textwrap import shorten

from tracefuse.executors.cpu.passes import allocation
from tracefuse.executors.fusion.executor import is_region
from tracefuse.tracer import prims
from tracefuse.tracer.printing import type_text
from tracefuse.tracer.trace import Kind, Op, Trace, Value, leaves

from .findings import stem
from .reading import lines_of, short_name, steps
from .tables import clipped, counted

MOST_BOXES = 400  # after repeats are folded; the layout takes more than linear time
_MOST_ARROW = 3000  # the rows that arrows cross, in all
_WORTH_FOLDING = 4  # steps
_MOST_DETAILED = 40  # ops up to which regions are drawn op by op, unless the caller says
_MOST_ENDS = 10  # inputs, or outputs, that get boxes of their own
_CANDIDATES = 48  # later steps like this one, that are tried as the start of the next repeat
_PLUMBING = prims.conform, prims.stop_gradient, allocation
_WIDEST = 48  # characters
_COMMON = set("add sub mul div neg convert copy where lt le eq ne".split())  # these say least about a region


@dataclass(eq=False)
class Group:
    kind: str  # "region", "repeat" or "graph"
    title: str
    parent: "Group | None" = None
    colour: int | None = None


@dataclass(eq=False)
class Box:
    kind: str  # "op", "region", "input", "output" or "gap"
    text: list[str]  # a title, then lesser lines
    group: Group | None
    tip: str = ""
    colour: int | None = None


@dataclass
class Flow:
    boxes: list[Box] = field(default_factory=list)
    arrows: dict[tuple[Box, Box], str] = field(default_factory=dict)  # "data", "again" or "break"
    colours: dict[Hashable, int] = field(default_factory=dict)  # by kernel
    dropped: int = 0  # arrows

    def add(self, box: Box) -> Box:
        box.text = [clipped(line, _WIDEST) for line in box.text]
        self.boxes.append(box)
        return box

    def thin(self) -> None:
        """Drop the longest arrows where there is too much arrow to lay out, or to follow."""
        order = {box: at for at, box in enumerate(self.boxes)}
        rows = dict.fromkeys(self.boxes, 0)
        arrows = sorted(self.arrows, key=lambda arrow: order[arrow[1]])
        for start, end in arrows:
            if order[start] < order[end]:
                rows[end] = max(rows[end], rows[start] + 1)
        length = 0
        for start, end in sorted(arrows, key=lambda arrow: abs(rows[arrow[1]] - rows[arrow[0]])):
            if (length := length + abs(rows[end] - rows[start])) > _MOST_ARROW:
                del self.arrows[start, end]
                self.dropped += 1


def repeats(keys: Sequence[Hashable], least: float) -> Iterator[tuple[int, int, int]]:
    """Cut `keys` into runs `(start, period, end)`. A repeat must spare `least` keys to count as one.

    Its last round may stop short, as the last layer of a model does when its end is fused with what follows.
    """
    numbers: dict[Hashable, int] = {}
    codes = [numbers.setdefault(key, len(numbers)) for key in keys]
    following, seen = [len(codes)] * len(codes), dict[int, int]()
    for at in reversed(range(len(codes))):
        following[at], seen[codes[at]] = seen.get(codes[at], len(codes)), at
    start = 0
    while start < len(codes):
        spared, best, other = 0, 1, start
        for _ in range(_CANDIDATES):
            other = following[other]
            if other >= len(codes) - spared or least > len(codes):
                break
            period, end = other - start, other
            while end < len(codes) and codes[end] == codes[end - period]:
                end += 1
            rest = (end - start) % period
            end -= rest if 2 * rest <= period else 0
            if end - other >= max(least, period, spared + 1):
                spared, best = end - other, period
        yield start, best, start + best + spared
        start += best + spared


def flow_of(traces: Sequence[Trace], saved: Container[Value], detail: bool | None, fold: bool) -> Flow:
    """`saved` are the values that go from the forward to the backward."""
    graphs = [[op for op in steps(trace) if not _is_free(op)] for trace in traces]
    alike: dict[Hashable, list[int]] = {}
    for at, ops in enumerate(graphs):
        alike.setdefault(tuple(map(_key, ops)) if fold else at, []).append(at)
    if detail is None:
        drawn = (op.children if is_region(op) else [op] for at, *_ in alike.values() for op in graphs[at])
        detail = sum(not _is_free(op) for ops in drawn for op in ops) <= _MOST_DETAILED
    flow, last = Flow(), None
    for position, (at, *twins) in enumerate(alike.values()):
        first = len(flow.boxes)
        if is_full := first >= MOST_BOXES:
            flow.add(Box("gap", [f"{len(alike) - position:,} more graphs"], None))
        else:
            title = f"graph {at + 1}" + (f", and {len(twins)} more like it" if twins else "")
            group = Group("graph", title) if len(traces) > 1 else None
            _Drawing(flow, traces[at], saved, group, detail).draw(graphs[at], fold)
        if boxes := flow.boxes[first:]:
            if last is not None:
                flow.arrows[last, next((box for box in boxes if box.kind == "input"), boxes[0])] = "break"
            last = next(box for box in reversed(boxes) if box.text[0] != "saved" or box is boxes[0])
        if is_full:
            break
    flow.thin()
    return flow


def _is_free(op: Op) -> bool:
    """Whether it computes nothing, so that arrows pass through it."""
    if op.children and not is_region(op):
        return all(map(_is_free, op.children))
    return op.symbol.kind is Kind.VIEW or op.symbol in _PLUMBING


def _key(op: Op) -> Hashable:
    return stem(op.symbol.name), op.line, tuple(value.type for value in op.outputs)


def _type(value: Value) -> str:
    return type_text(value.type).partition(" strides")[0]


def _tip(ops: Sequence[Op]) -> str:
    return "\n".join(f"{line}  {line.text}" for line in lines_of(ops)[-12:])


class _Drawing:
    """Adds one trace to a flow."""

    def __init__(
        self, flow: Flow, trace: Trace, saved: Container[Value], group: Group | None, detail: bool
    ) -> None:
        self.flow, self.trace, self.saved, self.group, self.detail = flow, trace, saved, group, detail
        self.boxes: dict[Value, Box] = {}  # that stands for the op which makes each value
        self.laps: dict[Value, tuple[Group, int]] = {}  # in which round of which repeat
        self.readers: dict[Value, list[Box]] = {}  # of the inputs
        self.sources: dict[Value, Value] = {}  # what each view shows
        for op in steps(trace):
            self._see_through(op)

    def _see_through(self, op: Op) -> None:
        if _is_free(op) and op.inputs:
            self.sources.update(dict.fromkeys(op.outputs, self._source(op.inputs[0])))

    def _source(self, value: Value) -> Value:
        return self.sources.get(value, value)

    def draw(self, ops: list[Op], fold: bool) -> None:
        for start, period, end in repeats([*map(_key, ops)], _WORTH_FOLDING if fold else math.inf):
            times, short = -((start - end) // period), (start - end) % period
            lack = f", the last without {counted(short, 'step')}" if short else ""
            repeat = Group("repeat", f"repeated {times} times{lack}", self.group) if times > 1 else None
            for at in range(start, start + period):
                if len(self.flow.boxes) >= MOST_BOXES:
                    gap = Box("gap", [f"{counted(len(ops) - at, 'more step')}"], self.group)
                    self._connect(ops[at:], self.flow.add(gap))
                    return self._ends()
                self._step(ops[at], repeat or self.group)
            if repeat:
                self._laps(ops[start:end], period, repeat)
        return self._ends()

    def _laps(self, ops: list[Op], period: int, group: Group) -> None:
        """Let the boxes of the first round stand for all, with an arrow for what one hands to the next."""
        for at, op in enumerate(ops):
            for value, twin in zip(op.outputs, ops[at % period].outputs):
                self.laps[value] = group, at // period
                if twin in self.boxes:
                    self.boxes[value] = self.boxes[twin]
        for op in ops[period : 2 * period]:
            reader = next((self.boxes[value] for value in op.outputs if value in self.boxes), None)
            for value in map(self._source, op.inputs):
                if reader and value in self.boxes and self.laps.get(value) == (group, 0):
                    self.flow.arrows.setdefault((self.boxes[value], reader), "again")

    def _step(self, op: Op, group: Group | None) -> None:
        if not is_region(op):
            return self._op(op, group)
        colour = self.flow.colours.setdefault(_key(op), len(self.flow.colours))
        inner = [child for child in op.children if not _is_free(child)]
        if self.detail and 0 < len(inner) <= MOST_BOXES - len(self.flow.boxes):
            region = Group("region", op.symbol.name, group, colour)
            for child in op.children:
                if not _is_free(child) or child.outputs[0] in op.outputs:
                    self._op(child, region)
                else:
                    self._see_through(child)
            return None
        telling = sorted(inner, key=lambda op: (op.symbol.kind is Kind.MOVEMENT, short_name(op) in _COMMON))
        names = ", ".join(dict.fromkeys(map(short_name, telling)))
        work = shorten(f"{counted(len(inner), 'op')}: {names}", _WIDEST, placeholder=" ...") if inner else ""
        text = [op.symbol.name, *filter(None, [work, " ".join(self._facts(op))])]
        self._connect([op], self.flow.add(Box("region", text, group, _tip(op.children), colour)))

    def _op(self, op: Op, group: Group | None) -> None:
        text = [short_name(op), *self._facts(op)]
        self._connect([op], self.flow.add(Box("op", text, group, _tip([op]))))

    def _facts(self, op: Op) -> list[str]:
        more = f" +{len(op.outputs) - 1}" if len(op.outputs) > 1 else ""
        facts = [_type(max(op.outputs, key=lambda x: x.type.nbytes)) + more] if op.outputs else []
        lines = Counter(part.line for part in op.children or [op] if part.line and not _is_free(part))
        return facts + [str(line) for line, _ in lines.most_common(1)]

    def _connect(self, ops: Sequence[Op], box: Box) -> None:
        for value in (self._source(value) for op in ops for value in op.inputs):
            if value in self.boxes:
                self.flow.arrows[self.boxes[value], box] = "data"
            elif value not in self.laps:
                self.readers.setdefault(value, []).append(box)
        self.boxes.update((value, box) for op in ops for value in op.outputs)

    def _ends(self) -> None:
        """Draw the inputs and outputs. Where there are many, as a model's weights are, tips name them."""
        inputs = [(x, x.name or "saved") for x in self.trace.inputs]
        inputs = [(x, name) for x, name in inputs if x in self.readers]
        drawn = self._few(inputs, lambda name: "." in name or name == "saved")
        for value, name in inputs:
            box = value in drawn and self.flow.add(Box("input", [name, _type(value)], self.group))
            for reader in dict.fromkeys(self.readers[value]):
                if box:
                    self.flow.arrows[box, reader] = "data"
                elif reader.kind != "gap":
                    reader.tip += f"\nreads {name}: {_type(value)}"
        results = dict.fromkeys(leaves(self.trace.outputs, Value))
        outputs = [(x, "saved" if x in self.saved else f"output {at}") for at, x in enumerate(results)]
        outputs = [(x, name) for x, name in outputs if self._source(x) in self.boxes]
        drawn = self._few(outputs, lambda name: name == "saved")
        for value, name in outputs:
            maker = self.boxes[source := self._source(value)]
            if value in drawn:
                box = self.flow.add(Box("output", [name, _type(value)], self.group))
                self.flow.arrows[maker, box] = "data"
            elif maker.kind != "gap" and not self.laps.get(source, (None, 0))[1]:
                maker.tip += f"\nmakes {name}: {_type(value)}"

    def _few(self, ends: list[tuple[Value, str]], is_minor: Callable[[str], bool]) -> set[Value]:
        major = [end for end in ends if not is_minor(end[1])]
        return {value for value, _ in next(few for few in (ends, major, []) if len(few) <= _MOST_ENDS)}
