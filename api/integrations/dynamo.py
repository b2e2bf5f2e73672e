"""Lets `explain` and its kin see through `torch.compile`: which graphs a call ran, and from which lines."""

import ast
import inspect
import re
import sys
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any
from weakref import WeakKeyDictionary

from torch.fx import GraphModule, Node

from tracefuse.executors import resolve
from tracefuse.function import JitFunction
from tracefuse.runtime.entry import Entry
from tracefuse.runtime.fallback import Split
from tracefuse.settings import Settings
from tracefuse.tracer.errors import ORIGINAL_LINES, SourceLine, Unsupported, is_user_file
from tracefuse.tracer.torch_private import get_compilation_metrics

Place = tuple[str, str]  # a function's file and name
_WRAPPER = "compile_wrapper"  # the function that `torch.compile` puts around the user's


@dataclass
class DynamoCall:
    """One call of what `torch.compile` returned."""

    settings: Settings
    # How each graph ran, with the graph break that ended it. One that ran again is there once.
    runs: dict[Entry | Unsupported | None, Unsupported | None] = field(default_factory=dict)
    functions: set[Place] = field(default_factory=set)  # that it is known to have entered

    def skipped(self) -> list[Unsupported]:
        """Why Dynamo left some of these functions to eager, without a word to its backend."""
        _note_skips()
        entered = {_place(*place) for place in self.functions}
        return [refusal for place, refusal in _skips.items() if _place(*place) in entered]

    def pieces(self) -> Split:
        whole = Split(Unsupported("Dynamo found the graphs"))
        for last, ending in self.runs.items():
            whole.note(last)
            whole.note(ending)
        return whole


_last_calls: WeakKeyDictionary[Any, DynamoCall] = WeakKeyDictionary()  # by the `self` of a wrapper
_skips: dict[Place, Unsupported] = {}


def observed(function: JitFunction, graph: GraphModule) -> Callable[..., Any]:
    """`function`, which is `graph` compiled, so that each run is noted for the call that it is part of."""
    for module in graph.modules():
        if isinstance(module, GraphModule):
            module.forward.__globals__[ORIGINAL_LINES] = _original_lines(module)
    ending, inlined = _graph_break(graph), {_place(f.filename, f.name) for f in _stack_at_break(graph)}
    _note_skips()  # Dynamo remembers only its last few compilations

    def run(*args: Any) -> Any:
        try:
            return function(*args)
        finally:
            # Dynamo shares graphs among wrappers and has no hook for a call, so only the stack tells.
            frame: Any = sys._getframe(1)
            callers = []
            while frame is not None and frame.f_code.co_name != _WRAPPER:
                callers.append((frame.f_code.co_filename, frame.f_code.co_name))
                frame = frame.f_back
            scope = frame.f_locals if frame is not None else {}
            if hasattr(scope.get("self"), "compiler_config"):
                if "tracefuse call" not in scope:
                    scope["tracefuse call"] = _last_calls[scope["self"]] = DynamoCall(function.settings)
                scope["tracefuse call"].runs[function._last] = ending
                scope["tracefuse call"].functions.update(callers, inlined)

    return run


def last_call(compiled: Any) -> DynamoCall | None:
    """The last call that ran a graph; None if `compiled` is not from `torch.compile`."""
    if (context := _context(compiled)) is None:
        return None
    call = _last_calls.get(context) or DynamoCall(Settings(resolve(None)))
    original = unwrapped(compiled)
    code = getattr(inspect.unwrap(getattr(original, "forward", original)), "__code__", None)
    call.functions.update([(code.co_filename, code.co_name)] if code else [])
    if not (call.runs or call.skipped()):
        raise ValueError(
            "what torch.compile returned has run no graph of tracefuse's: "
            'give it backend="tracefuse", and call it first'
        )
    return call


def settings_of(compiled: Any) -> Settings | None:
    context = _context(compiled)
    return _last_calls[context].settings if context is not None and context in _last_calls else None


def unwrapped(compiled: Any) -> Any:
    """What `torch.compile` was given; anything else as it is."""
    if inspect.ismethod(compiled) and unwrapped(compiled.__func__) is not compiled.__func__:
        return unwrapped(compiled.__func__).__get__(compiled.__self__)
    if _context(compiled) is None:
        return compiled
    return getattr(compiled, "_orig_mod", getattr(compiled, "_torchdynamo_orig_callable", compiled))


def readable(name: str) -> str:
    """Such as `mlp.weight` for the input that Dynamo calls `L_self_modules_mlp_parameters_weight_`."""
    path = re.sub(r"_(modules|parameters|buffers)_", ".", re.sub(r"\bL_(\w+)_$", r"\1", name))
    return re.sub(r"^(self|fn|args_0)\.", "", path)


def _context(compiled: Any) -> Any:
    if "dynamo_ctx" in getattr(compiled, "__dict__", ()):
        return compiled.dynamo_ctx
    wrapper = getattr(compiled, "_compiled_call_impl", None) or getattr(compiled, "__func__", compiled)
    if inspect.isfunction(wrapper) and wrapper.__code__.co_name == _WRAPPER:
        return inspect.getclosurevars(wrapper).nonlocals.get("self")
    return None


def _original_lines(graph: GraphModule) -> dict[int, SourceLine | None]:
    """For each line of the graph's code, the user's line that it was made from."""
    nodes = {node.name: node for node in graph.graph.nodes}
    return {
        statement.lineno: _line_of(nodes[target.id])
        for statement in ast.walk(ast.parse(graph.code))
        if isinstance(statement, ast.Assign) and not isinstance(statement.value, ast.Constant)
        for target in statement.targets
        if isinstance(target, ast.Name) and target.id in nodes
    }


def _line_of(node: Node) -> SourceLine | None:
    frames = re.findall(r'^ *File "(.*)", line (\d+)', node.stack_trace or "", re.MULTILINE)
    return next((SourceLine(file, int(n)) for file, n in reversed(frames) if is_user_file(file)), None)


def _place(file: str, name: str) -> Place:
    """The rest of a function after a graph break counts as that function."""
    return file, re.sub(r"^torch_dynamo_resume_in_(.*?)(_at_\d+)+$", r"\1", name)


def _note_skips() -> None:
    """Go through Dynamo's record of its compilations. One past its limit has no name there, but a number."""
    places: dict[str, tuple[Any, ...]] = {}
    for metrics in get_compilation_metrics():
        number = str(metrics.compile_id).partition("/")[0]
        if metrics.co_name is not None:
            places[number] = metrics.co_filename, metrics.co_name, metrics.co_firstlineno
        if number not in places:
            continue
        file, name, first_line = places[number]
        if metrics.fail_reason is None:
            _skips.pop((file, name), None)
            continue
        line = metrics.fail_user_frame_filename or file, metrics.fail_user_frame_lineno or first_line
        summary = metrics.fail_reason.strip().partition("\n")[0]
        reason = f"Dynamo skipped {_place(file, name)[1]}, so tracefuse never saw it: {summary}"
        _skips[file, name] = Unsupported(reason, SourceLine(*line))


def _stack_at_break(graph: GraphModule) -> list[Any]:
    cause: Any = getattr(graph, "compile_subgraph_reason", None)
    return cause.user_stack if cause is not None and cause.graph_break else []


def _graph_break(graph: GraphModule) -> Unsupported | None:
    cause: Any = getattr(graph, "compile_subgraph_reason", None)
    if cause is None or not cause.graph_break:
        return None
    lines = [SourceLine(f.filename, f.lineno) for f in cause.user_stack if is_user_file(f.filename)]
    summary = cause.reason.strip().partition("\n")[0]
    return Unsupported(f"Dynamo: {summary}", lines[-1] if lines else None)
