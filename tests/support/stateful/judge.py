"""Runs a program's steps in eager and compiled, and says at which one the two first differ."""

import collections
import itertools
import linecache
import random
import re
import types
from dataclasses import dataclass, field, replace

import numpy as np
import torch

import tracefuse
from tracefuse.compile import last_entries
from tracefuse.reproduce.compare import differences
from tracefuse.runtime.fallback import Split

_CALLERS = ("x0", "y0", "x", "y", "out", "got")
_UNCOMPARED = ("frozen", "handles", "handlers", "inner")
# For the differences that docs/differences.md and api/runtime/__init__.py list.
_ONLY_EAGER_RAISES = re.compile("When use_reentrant=True|of CheckpointFunction is a view")
_ONLY_WE_RAISE = re.compile("with create_graph=True, one of the variables")
_UNTRACKED_WRITE = re.compile(r".*(no_grad\(\):|\.data\.|\.detach\(\)\.|buffer\.add_)")
_files = itertools.count()


@dataclass(frozen=True)
class Fault:
    step: int
    kind: str  # what a smaller program must share
    text: str


def _flattened(path, value, tensors):
    """What a caller can see of `value`. `tensors` has the first path to each tensor and storage."""
    if not isinstance(value, types.FunctionType | type):
        yield f"type of {path}", type(value).__name__
    if isinstance(value, torch.Tensor):
        if not path.startswith("got"):  # whether gradients share memory is open
            yield f"identity of {path}", tensors.setdefault(id(value), path)
            yield f"memory of {path}", tensors.setdefault(value.untyped_storage(), path)
        is_leaf = _is_leaf(value)
        yield f"flags of {path}", (value.requires_grad, is_leaf)
        yield f"value of {path}", value.detach().clone()
        if is_leaf or value.retains_grad:
            yield f"grad of {path}", None if value.grad is None else value.grad.detach().clone()
    elif isinstance(value, np.ndarray):
        yield f"value of {path}", value.tolist()
    elif isinstance(value, torch.Generator):
        yield f"state of {path}", hash(value.get_state().numpy().tobytes())
    elif isinstance(value, random.Random):
        yield f"state of {path}", hash(value.getstate())
    elif isinstance(value, int | float | str | None | set):
        yield f"value of {path}", set(value) if isinstance(value, set) else value
    else:
        for key, item in _contents(value):
            yield from _flattened(f"{path}[{key!r}]", item, tensors)


def _is_leaf(tensor):
    try:
        return tensor.is_leaf
    except RuntimeError:  # a view that autograd gave up on when its base was written to
        return None


def _contents(value):
    if isinstance(value, torch.nn.Module):
        return [("training", value.training), *value.state_dict(keep_vars=True).items()]
    if isinstance(value, collections.defaultdict):  # the order of hooks on different tensors is open
        return sorted(value.items())
    if isinstance(value, dict):
        return [("keys", tuple(value)), *value.items()]
    if isinstance(value, tuple | list | collections.deque):
        return enumerate(value)
    if isinstance(value, types.FunctionType):
        return enumerate(cell.cell_contents for cell in value.__closure__ or ())
    if hasattr(value, "locked"):
        return [("locked", value.locked())]
    names = ("shift", "last", "value", "gain", "mode", "steps", "training", "extra")
    return [(name, getattr(value, name)) for name in names if hasattr(value, name)]


def _execute(text, scope):
    file = f"<stateful program {next(_files) % 4096}>"
    linecache.cache[file] = len(text), None, text.splitlines(True), file
    exec(compile(text, file, "exec"), scope)


def observed(program, jit):
    """After each step: its error or None, the facts, and the script's globals."""
    scope = {"__name__": "stateful_program", "jit": jit}
    _execute(program.setup(), scope)
    names = [*_CALLERS, *(name for name in program.definitions() if name not in _UNCOMPARED)]
    for step in program.steps:
        error = None
        try:
            _execute(step, scope)
        except Exception as raised:
            error = raised
            if "out = " in step:
                scope.pop("out", None)
        roots = {name: scope[name] for name in names if name in scope}
        roots |= {"torch's generator": torch.default_generator, "random": random.random.__self__}
        tensors = {}
        facts = dict(fact for name, value in roots.items() for fact in _flattened(name, value, tensors))
        yield error, facts | {"grad mode": torch.is_grad_enabled()}, scope


@dataclass
class Judge:
    executor: str = "torch"
    tally: collections.Counter = field(default_factory=collections.Counter)

    def jit(self, fn):
        return tracefuse.jit(fn, executors=[self.executor], on_error="raise")

    def fault(self, program):
        """The first difference from eager, or None."""
        wanted = [(error, facts) for error, facts, _ in observed(program, lambda fn: fn)]
        runs = zip(program.steps, wanted, observed(program, self.jit))
        for at, (step, (expected, want), (error, got, scope)) in enumerate(runs):
            is_backward = step.startswith(("backward", "got"))
            if error is None and _ONLY_EAGER_RAISES.search(str(expected)):
                return self._end("only eager's reentrant checkpoint refuses")
            if expected is None and _ONLY_WE_RAISE.search(str(error)):
                return self._end("create_graph needs an input that has changed")
            if expected is None and "modified by an inplace" in str(error) and _recomputes(program):
                return self._end("a checkpoint needs a weight that has changed")
            if error is None and "modified by an inplace" in str(expected) and _recomputes(program):
                return self._end("only eager's checkpoint refuses an argument that has changed")
            if type(error) is not type(expected):
                kind = f"{type(error).__name__} for {type(expected).__name__}"
                return Fault(at, kind, f"raises {error!r:.300}, in eager {expected!r:.300}")
            if is_backward and error is not None and not isinstance(error, NameError):
                return self._end("both refuse a backward")  # how far it got is open
            unequal = [name for name in got | want if not _is_equal(got.get(name, ...), want.get(name, ...))]
            got, want = ({name: facts[name] for name in unequal if name in facts} for facts in (got, want))
            for name, text in differences(got, want).items():
                if name.startswith("flags") and name in want and want[name][1] is None:
                    return self._end("only eager's reentrant checkpoint refuses")
                if name.startswith("type of hooked") and _writes_to_hooked_view(program, at):
                    return self._end("eager drops the hook of a view that is written to")
                if is_backward and _follows_untracked_writes(program, at, name, want.get(name)):
                    return self._end("eager's backward reads a tensor that has changed")
                return Fault(at, re.sub(r"\[.*", "", name), f"{name}: {text}")
            if "out = " in step:
                self.tally[f"calls that {'raise' if error else _manner(scope['f'])}"] += 1
            self.tally["backward passes"] += is_backward and error is None
        return None

    def _end(self, reason):
        self.tally[f"ended where {reason}"] += 1

    def shrunk(self, program, fault, tries=100):
        """A part of `program` that still has this kind of fault, and that fault."""
        scratch, position = Judge(self.executor), 0
        program = replace(program, steps=program.steps[: fault.step + 1])
        for _ in range(tries):
            candidate = next(itertools.islice(program.smaller(), position, None), None)
            if candidate is None:
                break
            found = scratch.fault(candidate)
            if found and found.kind == fault.kind:
                program, fault = replace(candidate, steps=candidate.steps[: found.step + 1]), found
            else:
                position += 1
        return program, fault


def _recomputes(program):
    return "checkpoint(" in program.function()


def _writes_to_hooked_view(program, at):
    steps = "\n".join(program.steps[:at]).rpartition("out = ")[2]
    written = re.findall(r"watch\(out\[(\d)\].*out\[\1\]\.(?:mul_|detach)", steps, re.DOTALL)
    return any(program.outputs[int(position)].endswith("[0]") for position in written)


def _follows_untracked_writes(program, at, name, value):
    """Whether eager's own gradient is another without the writes that autograd did not see since the call."""
    call = max((n for n, step in enumerate(program.steps[:at]) if "out = " in step), default=at)
    kept = (step for step in program.steps[call + 1 : at + 1] if not _UNTRACKED_WRITE.match(step))
    *_, (_, facts, _) = observed(replace(program, steps=(*program.steps[: call + 1], *kept)), lambda fn: fn)
    is_gradient = name.startswith(("grad of", "value of got", "value of hooked"))
    return is_gradient and not _is_equal(facts.get(name), value)


def _is_equal(a, b):
    """Most facts are equal to the bit, and this is the cheap way to tell."""
    if isinstance(a, torch.Tensor) and isinstance(b, torch.Tensor):
        return a.dtype == b.dtype and torch.equal(a, b)
    return type(a) is type(b) and a == b


def _manner(compiled):
    if isinstance(compiled._last, Split):
        return "run in pieces"
    return "run as one graph" if last_entries(compiled) else "run eagerly"
