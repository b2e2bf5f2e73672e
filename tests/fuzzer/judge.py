"""Runs a program compiled and in eager, says where they differ, and makes a failing program small."""

import traceback
from collections import Counter
from dataclasses import dataclass, field, replace

import torch

import tracefuse
from tracefuse.executors import BUILT_IN

from .program import HALVES, Input, Program, Rehearsal, Statement, Unfair, storage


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


def _cotangent(name, tensor):
    """Some results get no gradient, and the others get theirs in various layouts."""
    seed, rank = int(name[1:]) % 1000 + tensor.numel(), tensor.ndim
    order = tuple(reversed(range(rank))) if seed % 5 == 1 else ()
    spec = Input(tensor.shape, tensor.dtype, seed, order, (0,) * rank if seed % 5 == 2 else ())
    return None if seed % 7 == 3 else spec.make()[0].to(tensor.device)


def observe(program, function, device="cpu"):
    """All that a caller can see of one call and its backward."""
    made = {name: spec.make(device) for name, spec in program.inputs.items()}
    inputs = {name: tensor for name, (tensor, _, _) in made.items()}
    seen = {**inputs, **dict(zip(program.outputs, function(*inputs.values())))}
    facts, firsts = {}, {}
    for name, x in seen.items():
        facts["value", name] = made[name][1].detach() if name in made else x.detach()
        facts["type", name] = x.shape, x.dtype, x.requires_grad
        if x.numel():
            first, start = firsts.setdefault(storage(x), (name, x.storage_offset()))
            facts["strides", name] = [stride for stride, size in zip(x.stride(), x.shape) if size > 1]
            facts["alias", name] = first, x.storage_offset() - start
    ends = [(x, _cotangent(name, x)) for name, x in seen.items() if x.grad_fn is not None]
    ends = [(x, cotangent) for x, cotangent in ends if cotangent is not None]
    leaves = {name: leaf for name, (_, _, leaf) in made.items() if program.inputs[name].grad}
    if ends and leaves:
        results, cotangents = zip(*ends)
        gradients = torch.autograd.grad(results, [*leaves.values()], cotangents, materialize_grads=True)
        facts |= {("gradient", name): gradient for name, gradient in zip(leaves, gradients)}
    return facts


def is_fair(program):
    try:
        Rehearsal(program.inputs, program.statements)
        observe(program, program.function())
    except (Unfair, RuntimeError, NameError):
        return False
    return True


def _tolerance(kind, name, rehearsal, want):
    if not want.is_floating_point() or (kind == "value" and rehearsal.is_exact(name)):
        return 0
    own = [x for other, x in rehearsal.tensors.items() if int(other[1:]) // 1000 == int(name[1:]) // 1000]
    peak = max(1.0, float(want.nan_to_num(0, 0, 0).abs().max())) if want.numel() else 1.0
    if kind == "gradient" and any(x.dtype in HALVES for x in own):
        return peak / 32  # a gradient that passes through a half type rounds there
    return peak * 1e-4


def _difference(program, got, want):
    rehearsal = None
    for key, expected in want.items():
        found = got.get(key)
        if not isinstance(expected, torch.Tensor) or found is None:
            if found is None or found != expected:
                return f"{key[0]}: of {key[1]} is {found}, in eager {expected}"
        elif found.shape != expected.shape or found.dtype != expected.dtype:
            return f"type: of {key} is {found.shape, found.dtype}, in eager {expected.shape, expected.dtype}"
        elif not torch.equal(found, expected):
            rehearsal = rehearsal or Rehearsal(program.inputs, program.statements)
            wrong = ~torch.isclose(found, expected, 0, _tolerance(*key, rehearsal, expected), equal_nan=True)
            if wrong.any():
                values = f"{found[wrong][:4].tolist()}, in eager {expected[wrong][:4].tolist()}"
                return f"{key[0]}: of {key[1]} differs at {int(wrong.sum())} of {wrong.numel()}: {values}"
    return None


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
            if difference := _difference(each, got, want):
                return difference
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
