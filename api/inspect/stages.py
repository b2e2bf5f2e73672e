"""From a compiled function and the name of a stage to its traces."""

from typing import Any, TypeAlias

from tracefuse.compile import last_entries
from tracefuse.pipeline import backward_stages
from tracefuse.tracer.trace import Trace

Stage: TypeAlias = str | int


def traces_at(compiled: Any, stage: Trace | Stage, backward: bool, preceding: bool = False) -> list[Trace]:
    """For each graph of the last call, the trace after `stage`, or the one `preceding` it."""
    if not isinstance(stage, Trace | str | int):
        raise TypeError(f"a stage is a name, a position or a trace, not a {type(stage).__name__}")
    entries = last_entries(compiled)
    if not entries:
        raise ValueError("the last call ran eagerly, so it has no trace; explain() says why")
    programs = [entry.program for entry in entries if entry.program.trains]
    if backward and not programs:
        raise ValueError("the last call has no backward, as none of its outputs requires a gradient")
    if backward:
        graphs = [stages for program in reversed(programs) for stages in backward_stages(program)]
    else:
        graphs = [entry.stages for entry in entries]
    found = [[at for at, trace in enumerate(stages) if _is(stage, at, stages)] for stages in graphs]
    if not any(found):
        names = ", ".join(repr(name) for name in dict.fromkeys(t.stage for stages in graphs for t in stages))
        wanted = f"such trace as this {stage.stage!r}" if isinstance(stage, Trace) else f"stage {stage!r}"
        raise ValueError(f"the last call has no {wanted}; its stages are {names}")
    # A pass that changes nothing leaves no stage. Such a graph is as the stages of the others left it.
    model, (position, *_) = next(pair for pair in zip(graphs, found) if pair[1])
    earlier = {trace.stage for trace in model[:position]}
    return [
        stages[max(0, at[0] - preceding)] if at else [t for t in stages if t.stage in earlier][-1]
        for stages, at in zip(graphs, found)
    ]


def _is(stage: Trace | Stage, at: int, stages: list[Trace]) -> bool:
    return stage in (at, at - len(stages), stages[at].stage, stages[at])
