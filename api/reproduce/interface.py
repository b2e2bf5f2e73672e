"""How an exported program is called: where its inputs come from, and what becomes of its results."""

import ast
import contextlib
import keyword
import re
from collections.abc import Mapping
from typing import Any

import torch

from tracefuse.tracer.capture import Capture
from tracefuse.tracer.errors import TracefuseError
from tracefuse.tracer.expr import hint
from tracefuse.tracer.state.prologue import Line
from tracefuse.tracer.state.values import Sort, sort_of
from tracefuse.tracer.state.watcher import argument_paths
from tracefuse.tracer.trace import Value

from . import standalone
from .bundle import Bundle, NoSource
from .snapshot import Snapshot

_PATH_NODES = (
    ast.Expression,
    ast.Name,
    ast.Attribute,
    ast.Subscript,
    ast.Constant,
    ast.Load,
    ast.UnaryOp,
    ast.USub,
)


class Interface:
    """Reads the prologue and the epilogue of a recording, and writes them as the function `run`.

    `state` has the inputs that are not reached through the arguments, by names like those of `state_dict`.
    """

    def __init__(self, capture: Capture, fn: Any, bundle: Bundle) -> None:
        self.capture, self.bundle = capture, bundle
        self._lines: list[Line] = capture.prologue._lines
        facts = {line.path: line.old for line in self._lines}
        count, keywords = facts["the number of positional arguments"], facts["the keyword arguments"]
        roots = argument_paths(fn, (None,) * count, dict.fromkeys(keywords))
        # A module or function among the arguments is fixed, and its tensors count as state.
        fixed = {line.path for line in self._lines if line.actual and sort_of(line.old) is Sort.ENTITY}
        roots = [root for root in roots if root not in fixed or not root.isidentifier()]
        self.parameters = list(dict.fromkeys(map(_parameter, roots)))
        self.parameters.sort(key=lambda text: text.startswith("**"))
        self._values: dict[int, str] = {}
        found = self._reachable()
        self._names = {item.path: _state_name(item.path) for item in capture.inputs if item.path in found}
        self.state = {name: found[path] for path, name in self._names.items()}

    def _reachable(self) -> dict[str, Any]:
        """What the prologue can fetch without any arguments, by path."""
        prologue = self.capture.prologue
        scope, found = dict(prologue._scope), {}
        for line in self._lines:
            with contextlib.suppress(Exception):
                if line.target:
                    found[line.path] = scope[line.target] = eval(line.code, scope)
        return found | {t.path: scope[t.variable] for t in prologue._tensors if t.variable in scope}

    def _from_arguments(self, path: str) -> str | None:
        """`path` as an expression, if it is nothing but attributes and constant keys of a parameter."""
        try:
            tree = ast.parse(path, mode="eval")
        except (SyntaxError, ValueError):
            return None
        nodes, parameters = list(ast.walk(tree)), {text.lstrip("*") for text in self.parameters}
        is_plain = all(isinstance(node, _PATH_NODES) for node in nodes) and tree.body.end_col_offset == len(
            path.encode()
        )
        names = {node.id for node in nodes if isinstance(node, ast.Name)}
        return ast.unparse(tree) if is_plain and len(names) == 1 and names <= parameters else None

    def sources(self) -> list[str]:
        """An expression for each input."""
        texts = []
        for item in self.capture.inputs:
            text = (
                f"STATE[{self._names[item.path]!a}]"
                if item.path in self._names
                else self._from_arguments(item.path)
            )
            if text is None:
                raise TracefuseError(
                    f"cannot export: the input {item.path} has no plain path from the arguments"
                )
            texts.append(text)
        return texts

    def guards(self) -> list[str]:
        """Lines that refuse arguments other than the numbers, flags and lengths that are built in."""
        lines = []
        # Torch's settings are read by a call, and their names could be mistaken for those of arguments.
        for line in (line for line in self._lines if line.actual and not line.actual.endswith("()")):
            for pattern, template in (
                (r"len\((.*)\)", "len({})"),
                (r"(.*)\.keys\(\)", "tuple({})"),
                (r"whether (.*) is (.*)", "{} is {}"),
                (r"(.*)", "{}"),
            ):
                match = re.fullmatch(pattern, line.path)
                parts = [self._from_arguments(part) for part in match.groups()] if match else [None]
                olds = line.old if type(line.old) is tuple else [line.old]
                if None not in parts and all(sort_of(old) is Sort.ATOM for old in olds):
                    with contextlib.suppress(NoSource):
                        text = template.format(*parts)
                        expect, old = map(self.bundle.spell, (standalone._expect, line.old))
                        lines.append(f"{expect}({text}, {old}, {text!a})")
        return lines

    def ending(self) -> tuple[list[str], list[str]]:
        """The lines that make the result from `values`, and the writes to Python objects that they leave out.

        To learn them, the epilogue is run on stand-ins, and what it wrote is then undone.
        """
        epilogue = self.capture.epilogue
        if "context[" in str(epilogue):
            raise TracefuseError(
                "cannot export a function that returns or changes a container or object that it was given, "
                "such as a key/value cache: pass and return the tensors themselves"
            )
        stand_ins = [
            torch.empty((), dtype=x.dtype, device=x.device).expand([*map(hint, x.shape)])
            if isinstance(x, Value)
            else object()
            for x in self.capture.effects.outputs
        ]
        self._values = {id(x): f"values[{position}]" for position, x in enumerate(stand_ins)}
        snapshot = Snapshot(_constants(epilogue.run))
        try:
            result = epilogue.run((), stand_ins)
            now = self._reachable()
            rebound = {
                path: self._values[id(now[path])] for path in self._names if id(now.get(path)) in self._values
            }
            lines = [f"STATE[{self._names[path]!a}] = {value}" for path, value in rebound.items()]
            lines.append(f"return {self._spelled(result, ())}")
        finally:
            snapshot.restore()
        return lines, sorted(p for p in epilogue.written - set(rebound) if not p.endswith(")"))

    def _spelled(self, value: Any, outer: tuple[int, ...]) -> str:
        def inner(item: Any) -> str:
            return self._spelled(item, (*outer, id(value)))

        if id(value) in self._values:
            return self._values[id(value)]
        if id(value) in outer or sort_of(value) not in (Sort.ATOM, Sort.TUPLE, Sort.DATA):
            return "None"  # such as a class, or a configuration's logger
        if isinstance(value, list):
            return f"[{', '.join(map(inner, value))}]"
        if isinstance(value, tuple):
            items = "".join(f"{inner(item)}, " for item in value)
            fields = getattr(value, "_fields", None) or getattr(value, "__match_args__", None)
            if fields is None:
                return f"({items.removesuffix(', ' if len(value) > 1 else ' ')})"
            self.bundle.imports.add("collections")
            return f"collections.namedtuple('Result', {list(fields)!a}, rename=True)({items})"
        if sort_of(value) is Sort.ATOM:
            return self.bundle.spell(value.item() if hasattr(value, "item") else value)
        fields = value if isinstance(value, Mapping) else getattr(value, "__dict__", {})
        text = f"{{{', '.join(f'{inner(key)}: {inner(item)}' for key, item in fields.items())}}}"
        return text if type(value) is dict else f"{self.bundle.spell(standalone.Record)}({text})"


def _constants(function: Any) -> list[tuple[str, Any]]:
    return [(name, value) for name, value in function.__globals__.items() if name != "__builtins__"]


def _parameter(root: str) -> str:
    if root.isidentifier() and not keyword.iskeyword(root):
        return root
    return f"*{root.partition('[')[0]}" if re.fullmatch(r"\w+\[\d+\]", root) else "**kwargs"


def _state_name(path: str) -> str:
    return re.sub(r"\[(\d+)\]", r".\1", path).removeprefix("self.")
