"""How a notebook shows traces and guards."""

from html import escape
from typing import Any

from tracefuse.tracer.state import Prologue
from tracefuse.tracer.trace import Trace

from . import markup


class Stages(list[Trace]):
    """A list of traces, which a notebook shows folded, each under the name of its stage."""

    def _repr_pretty_(self, printer: Any, cycle: bool) -> None:
        printer.text(
            "\n".join([f"# stages: {', '.join(trace.stage for trace in self)}", *map(str, self[-1:])])
        )

    def _repr_html_(self) -> str:
        most = max(20, markup.MOST_LINES // max(1, len(self)))
        parts = (
            markup.folded(
                markup.dim(f"[{at}] ") + escape(trace.stage) + markup.dim(f", {len(trace.ops):,} ops"),
                markup.listing(trace.python(), most=most),
                is_open=at == len(self) - 1,
            )
            for at, trace in enumerate(self)
        )
        return markup.styled("".join(parts) or "no traces")


def _highlighted(code: Trace | Prologue) -> str:
    return markup.styled(markup.listing(str(code)))


Trace._repr_html_ = Prologue._repr_html_ = _highlighted  # type: ignore[attr-defined]
