"""Runs a program compiled and in eager, says where they differ, and makes a failing program small."""

import traceback
from collections import Counter
from dataclasses import dataclass, field, replace

import tracefuse
from tracefuse.executors import BUILT_IN
from tracefuse.testing.fuzzing import is_fair, observe, program_differences
from tracefuse.testing.program import Program, Statement


@dataclass(frozen=True)
class Setup:
    executor: str
    tiny: bool = False  # plan for a machine so small that every schedule is reached at small sizes
    dynamic: bool = False

    def jit(self, function, fullgraph=True):
        executor = BUILT_IN[self.executor]
        if self.tiny and self.executor != "torch":
            executor = type(executor)()
            executor.machine = replace(executor.machine, task_elements=5, longest_column=3, accumulators=64)
        options = {"on_error": "raise", "fullgraph": fullgraph, "dynamic": self.dynamic}
        return tracefuse.jit(function, executors=[executor], **options)

    @property
    def device(self):
        return "cuda" if self.executor == "cuda" else "cpu"


def _features(compiled):
    for traces in (tracefuse.last_traces(compiled), tracefuse.last_backward_traces(compiled)):
        for op in traces[-1].ops if traces else ():
            for rendered in getattr(op.symbol, "kernels", ()):
                kernel = rendered.kernel
                # Several kernels may share one CUDA grid.
                for part in [writer.kernel for writer in getattr(kernel, "parts", ())] or [kernel]:
                    yield part.family
                    if any(buffer.name == "parts" for buffer in part.writes):
                        yield f"{part.family} in two steps{', with a limit' * (part.limit is not None)}"
                yield "vectorised" if getattr(rendered, "aligned", kernel.inner) else "not vectorised"
                if kernel.scalars:
                    yield "size-generic"


@dataclass
class Judge:
    setup: Setup
    reached: Counter = field(default_factory=Counter)  # kernels by schedule

    def fault(self, program, resized=None, fullgraph=True):
        """What goes wrong, starting with its kind and a colon, or None. `resized` is called next."""
        compiled, device = self.setup.jit(program.function(), fullgraph), self.setup.device
        for each in filter(None, (program, resized)):
            want = observe(each, each.function(), device)
            try:
                got = observe(each, compiled, device)
            except Exception as error:
                if fullgraph and isinstance(error, tracefuse.GraphBreakError):
                    self.reached["not one graph"] += 1
                    return self.fault(program, resized, fullgraph=False)
                cause = error.__cause__ or error
                frames = traceback.extract_tb(cause.__traceback__)[-4:]
                where = " > ".join(f"{frame.name}:{frame.lineno}" for frame in frames)
                return f"{type(cause).__name__} in {frames[-1].name}: {str(cause)[:500]} ({where})"
            for name, text in program_differences(each, got, want).items():
                return f"{name.replace(' of ', ': of ')}: {text}"
        if fullgraph and not tracefuse.last_traces(compiled):
            return f"eager: {tracefuse.explain(compiled)}"
        self.reached.update(_features(compiled))
        return None

    def other_sizes(self, program):
        """Under `dynamic`, the program on larger inputs if it still makes sense there, else as it is."""
        if not self.setup.dynamic:
            return None
        return next(filter(is_fair, map(program.resized, (lambda n: n + 1, lambda n: 2 * n))), program)

    def shrunk(self, program, fault, tries=60):
        """A part of `program` that still has this kind of fault, and that fault."""
        scratch, position = Judge(self.setup), 0
        while tries and position < len(smaller := list(_smaller(program))):
            candidate, position = smaller[position], position + 1
            if is_fair(candidate):
                tries -= 1
                found = scratch.fault(candidate, self.other_sizes(candidate))
                if found and found.partition(":")[0] == fault.partition(":")[0]:
                    program, fault, position = candidate, found, 0
        return program, fault


def _pruned(program, statements, outputs):
    needed, kept = set(outputs), []
    for statement in reversed(statements):
        if statement.defines in (None, *needed):
            kept.insert(0, statement)
            needed.update(statement.names)
    inputs = {name: spec for name, spec in program.inputs.items() if name in needed}
    known = {*inputs, *(statement.defines for statement in kept)}
    return Program(inputs, tuple(kept), tuple(name for name in outputs if name in known))


def _smaller(program):
    statements, outputs = program.statements, program.outputs
    for group in {int(name[1:]) // 1000 for name in program.inputs} if len(statements) > 12 else ():

        def other(name, group=group):
            return int(name[1:]) // 1000 != group

        yield _pruned(program, [s for s in statements if other(s.names[0])], [*filter(other, outputs)])
    for end, last in enumerate(statements[:-1], 1):
        if end in (len(statements) // 2, len(statements) - 1):
            yield _pruned(program, statements[:end], [last.defines or last.names[0]])
    for name in outputs if len(outputs) > 1 else ():
        yield _pruned(program, statements, [other for other in outputs if other != name])
    for position, gone in enumerate(statements):
        before, after = statements[:position], statements[position + 1 :]
        if gone.defines is None:
            yield _pruned(program, before + after, outputs)
        elif gone.text != gone.names[0]:
            yield _pruned(
                program, (*before, Statement(gone.names[0], "linear", gone.defines), *after), outputs
            )
