"""What a dataflow picture shows: boxes, the groups that they lie in, and arrows. Repeats are shown once."""

from collections import Counter
from collections.abc import Hashable, Iterator, Sequence
from dataclasses import dataclass, field
from textwrap import shorten

from tracefuse.executors.cpu.products import allocation
from tracefuse.executors.fusion.region import is_region
from tracefuse.tracer import prims
from tracefuse.tracer.printing import type_text
from tracefuse.tracer.trace import Kind, Op, Trace, Value, leaves

from ..report import short_name, steps

MOST_STEPS = 150  # that are drawn, after repeats are folded; the layout takes more than linear time
_MOST_DETAILED = 40  # ops up to which regions are drawn op by op, unless the caller says
_MOST_ENDS = 10  # inputs, or outputs, that get boxes of their own
_CANDIDATES = 48  # later steps like this one, that are tried as the start of the next repeat
_WIDEST = 44  # characters


@dataclass(eq=False)
class Group:
    kind: str  # "region", "repeat" or "graph"
    title: str
    parent: "Group | None" = None
    colour: int | None = None


@dataclass(eq=False)
class Box:
    kind: str  # "op", "region", "end" or "gap"
    text: list[str]  # a title, then lesser lines
    group: Group | None
    tip: str = ""
    colour: int | None = None


@dataclass
class Flow:
    boxes: list[Box] = field(default_factory=list)
    arrows: dict[tuple[Box, Box], str] = field(default_factory=dict)  # "data", "again" or "break"
    colours: dict[str, int] = field(default_factory=dict)  # by kernel

    def add(self, box: Box) -> Box:
        box.text = [line if len(line) <= _WIDEST else f"{line[: _WIDEST - 3]}..." for line in box.text]
        self.boxes.append(box)
        return box


def repeats(keys: Sequence[Hashable], least: int = 1) -> Iterator[tuple[int, int, int]]:
    """Cut `keys` into runs `(start, period, times)`. A repeat must spare `least` keys to count as one."""
    numbers: dict[Hashable, int] = {}
    codes = [numbers.setdefault(key, len(numbers)) for key in keys]
    following, seen = [len(codes)] * len(codes), {}
    for at in reversed(range(len(codes))):
        following[at], seen[codes[at]] = seen.get(codes[at], len(codes)), at
    start = 0
    while start < len(codes):
        best, other = (1, 1), start
        for _ in range(_CANDIDATES):
            if 2 * (other := following[other]) - start > len(codes):
                break
            period, end = other - start, other
            while end < len(codes) and codes[end] == codes[end - period]:
                end += 1
            times = (end - start) // period
            if period * (times - 1) >= least and period * (times - 1) > best[0] * (best[1] - 1):
                best = period, times
        yield start, *best
        start += best[0] * best[1]


def flow_of(traces: Sequence[Trace], detail: bool | None, fold: bool) -> Flow:
    flow, graphs = Flow(), [[op for op in steps(trace) if not _is_free(op)] for trace in traces]
    keys = [tuple(map(_key, ops)) for ops in graphs]
    shown = [
        (at, times)
        for start, period, times in (repeats(keys) if fold else ((at, 1, 1) for at in range(len(keys))))
        for at in range(start, start + period)
    ]
    if detail is None:
        drawn = (op.children if is_region(op) else [op] for at, _ in shown for op in graphs[at])
        detail = sum(not _is_free(op) for ops in drawn for op in ops) <= _MOST_DETAILED
    room, last = MOST_STEPS, None
    for position, (at, times) in enumerate(shown):
        title = f"graph {at + 1}" + f", and {times - 1} more like it" * (times > 1)
        count = len(flow.boxes)
        if room > 0:
            drawing = _Drawing(flow, traces[at], Group("graph", title) if len(traces) > 1 else None, detail)
            room -= drawing.draw(graphs[at], keys[at], fold, room)
        else:
            flow.add(Box("gap", [f"{len(shown) - position:,} more graphs"], None))
        if last is not None and flow.boxes[count:]:
            flow.arrows[last, flow.boxes[count]] = "break"
        if (last := flow.boxes[-1] if flow.boxes else None) and last.kind == "gap" and last.group is None:
            break
    return flow


def _is_free(op: Op) -> bool:
    """Whether it computes nothing, so that arrows pass through it."""
    if op.children and not is_region(op):
        return all(map(_is_free, op.children))
    return op.symbol.kind is Kind.VIEW or op.symbol in (prims.conform, prims.stop_gradient, allocation)


def _key(op: Op) -> Hashable:
    return op.symbol.name, op.line, tuple(value.type for value in op.outputs)


def _type(value: Value) -> str:
    return type_text(value.type).partition(" strides")[0]


def _tip(ops: Sequence[Op]) -> str:
    lines = dict.fromkeys(op.line for op in ops if op.line)
    return "\n".join(f"{line}  {line.text}" for line in list(lines)[-12:])


class _Drawing:
    """Adds one trace to a flow."""

    def __init__(self, flow: Flow, trace: Trace, group: Group | None, detail: bool) -> None:
        self.flow, self.trace, self.group, self.detail = flow, trace, group, detail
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

    def draw(self, ops: list[Op], keys: Sequence[Hashable], fold: bool, room: int) -> int:
        """Returns how many of the `ops` it drew."""
        drawn = 0
        for start, period, times in repeats(keys, least=4) if fold else ((i, 1, 1) for i in range(len(ops))):
            group = Group("repeat", f"repeated {times} times", self.group) if times > 1 else self.group
            for at in range(start, start + period):
                if drawn == room:
                    self._connect(ops[at:], self.flow.add(Box("gap", [f"{len(ops) - at:,} more steps"], self.group)))
                    self._ends()
                    return drawn
                self._step(ops[at], group)
                drawn += 1
            if times > 1:
                assert group is not None
                self._laps(ops[start : start + period * times], period, group)
        self._ends()
        return drawn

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
        colour = self.flow.colours.setdefault(op.symbol.name, len(self.flow.colours))
        inner = [child for child in op.children if not _is_free(child)]
        if self.detail and 0 < len(inner) <= MOST_STEPS:
            region = Group("region", op.symbol.name, group, colour)
            for child in op.children:
                if not _is_free(child) or child.outputs[0] in op.outputs:
                    self._op(child, region)
                else:
                    self._see_through(child)
            return None
        names = Counter(map(short_name, inner))
        work = shorten(", ".join(f"{n} {name}".removeprefix("1 ") for name, n in names.items()), _WIDEST, placeholder=" ...")
        text = [op.symbol.name, *filter(None, [work]), *self._facts(op)]
        self._connect([op], self.flow.add(Box("region", text, group, _tip(op.children), colour)))

    def _op(self, op: Op, group: Group | None) -> None:
        self._connect([op], self.flow.add(Box("op", [short_name(op), *self._facts(op)], group, _tip([op]))))

    def _facts(self, op: Op) -> list[str]:
        more = f" +{len(op.outputs) - 1}" * (len(op.outputs) > 1)
        facts = [_type(op.outputs[0]) + more] * bool(op.outputs) + [str(op.line)] * bool(op.line)
        return ["  ".join(facts)] if len("  ".join(facts)) <= _WIDEST and not self.detail else facts

    def _connect(self, ops: Sequence[Op], box: Box) -> None:
        for value in (self._source(value) for op in ops for value in op.inputs):
            if value in self.boxes:
                self.flow.arrows[self.boxes[value], box] = "data"
            elif value not in self.laps:
                self.readers.setdefault(value, []).append(box)
        self.boxes.update((value, box) for op in ops for value in op.outputs)

    def _ends(self) -> None:
        """Where there are many inputs and outputs, as a model's weights are, the boxes name them instead."""
        inputs = [value for value in self.trace.inputs if value in self.readers]
        for value in inputs:
            if len(inputs) <= _MOST_ENDS:
                box = self.flow.add(Box("end", [value.name or "input", _type(value)], self.group))
                self.flow.arrows.update(((box, reader), "data") for reader in self.readers[value])
            else:
                for reader in dict.fromkeys(self.readers[value]):
                    reader.tip += f"\nreads {value.name or 'an input'}: {_type(value)}"
        outputs = list(leaves(self.trace.outputs, Value))
        for position, value in enumerate(outputs):
            if (maker := self.boxes.get(self._source(value))) and len(outputs) <= _MOST_ENDS:
                box = self.flow.add(Box("end", [f"output {position}", _type(value)], self.group))
                self.flow.arrows[maker, box] = "data"
            elif maker and self.laps.get(self._source(value), (None, 0))[1] == 0 and maker.kind != "gap":
                maker.tip += f"\nmakes output {position}: {_type(value)}"
