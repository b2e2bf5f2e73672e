"""What `explain` returns."""

import re
from dataclasses import dataclass, field

from tracefuse.runtime.recompiles import Recompilation
from tracefuse.tracer.errors import SourceLine

from .advice import advice_for

GRAPH_BREAK, WHOLE_FUNCTION = "graph break", "the function"  # as the `op` of a fallback


def stem(kernel: str) -> str:
    """A kernel's name without the hash of its text. Layers may differ in a constant, as their dropouts do."""
    return re.sub(r"_[0-9a-f]{10}$", "", kernel)


@dataclass(frozen=True)
class KernelReport:
    name: str
    executor: str
    phase: str  # "forward" or "backward"
    source: str = field(repr=False)  # a whole translation unit
    bytes: int  # distinct bytes read plus written; a second pass over memory counts again
    body: str = field(repr=False)  # the end of `source`, without the helpers that all kernels share
    lines: tuple[SourceLine, ...] = field(repr=False)
    schedule: str = ""
    seconds: float | None = None  # of one launch, if it was measured
    bandwidth_share: float | None = None  # 1.0 is as fast as a plain copy that moves as many bytes
    peak_share: float | None = None  # of a contraction; 1.0 keeps all float32 multipliers busy
    loop_ir: str = field(default="", repr=False)  # what `body` was rendered from

    def _repr_html_(self) -> str:
        from .display import kernel_html

        return kernel_html(self)


@dataclass(frozen=True)
class Fallback:
    op: str
    reason: str
    line: SourceLine | None
    phase: str = "forward"
    seconds: float | None = field(default=None, compare=False)


@dataclass(frozen=True)
class Saved:
    """A tensor that lives from the forward until its backward."""

    name: str  # of an input, else of the op that made it
    type: str
    bytes: int
    kind: str  # "input", "output" or "intermediate"; only the last is memory that the caller never sees
    line: SourceLine | None


@dataclass(repr=False)
class Report:
    graphs: int = 0
    kernels: list[KernelReport] = field(default_factory=list)
    fallbacks: list[Fallback] = field(default_factory=list)  # the graph breaks among them
    seconds: dict[str, float] = field(default_factory=dict)  # compile time by stage
    saved: list[Saved] = field(default_factory=list)
    recompilation: Recompilation | None = None  # the last one
    fixed_sizes: list[Recompilation] = field(default_factory=list)  # that vary, but could not stay generic
    name: str = ""
    compilations: int = 0
    notes: list[str] = field(default_factory=list)  # how to read the figures

    @property
    def graph_breaks(self) -> list[Fallback]:
        return [item for item in self.fallbacks if item.op in (GRAPH_BREAK, WHOLE_FUNCTION)]

    @property
    def cause(self) -> Fallback | None:
        """What first kept the function from being one graph. Later breaks may only follow from it."""
        return next(iter(self.graph_breaks), None)

    @property
    def advice(self) -> str | None:
        """What to do about `cause`."""
        return None if self.cause is None else advice_for(self.cause.reason)

    @property
    def saved_bytes(self) -> int:
        return sum(item.bytes for item in self.saved)

    def text(self, full: bool = False) -> str:
        """The report for a terminal. If `full`, no row or line is left out, and kernels have their source."""
        from .display import report_text

        return report_text(self, full)

    def __repr__(self) -> str:
        return self.text()

    def _repr_html_(self) -> str:
        from .display import report_html

        return report_html(self)
