"""How an exported program is called: its parameters, where its inputs come from, and what it refuses."""

import ast
import contextlib
import keyword
import re

from tracefuse.reproduce.bundle import Bundle, NoSource
from tracefuse.tracer.errors import TracefuseError
from tracefuse.tracer.record.capture import Capture
from tracefuse.tracer.state.values import Sort, sort_of

from . import standalone

_PATH_NODES = ast.Name | ast.Attribute | ast.Subscript | ast.Constant | ast.Load | ast.UnaryOp | ast.USub


class Arguments:
    """The prologue of a recording, as the first lines of the function `run`.

    `state` has the inputs that are not reached through the arguments, by names like those of `state_dict`.
    """

    def __init__(self, capture: Capture, bundle: Bundle) -> None:
        self._capture, self._bundle, prologue = capture, bundle, capture.prologue
        # A module or function among the arguments is fixed, and its tensors count as state.
        fixed = {line.path for line in prologue.lines if line.phrase and sort_of(line.old) is Sort.ENTITY}
        fixed.update(prologue.replaced_arguments)
        roots = (root for root in prologue.arguments if root not in fixed or not root.isidentifier())
        self.parameters = sorted(dict.fromkeys(map(_parameter, roots)), key=lambda text: "**" in text)
        found = prologue.state()
        self.state_names = {x.path: _state_name(x.path) for x in capture.inputs if x.path in found}
        self.state = {name: found[path] for path, name in self.state_names.items()}

    def _plain(self, path: str) -> str | None:
        """`path` as an expression, if it is nothing but attributes and constant keys of a parameter."""
        try:
            tree = ast.parse(path, mode="eval").body
        except (SyntaxError, ValueError):
            return None
        nodes, parameters = list(ast.walk(tree)), {text.lstrip("*") for text in self.parameters}
        is_whole = tree.end_col_offset == len(path.encode())
        is_plain = is_whole and all(isinstance(node, _PATH_NODES) for node in nodes)
        names = {node.id for node in nodes if isinstance(node, ast.Name)}
        return ast.unparse(tree) if is_plain and len(names) == 1 and names <= parameters else None

    def expression(self, path: str) -> str:
        if path in self.state_names:
            return f"STATE[{self.state_names[path]!a}]"
        if (text := self._plain(path)) is None:
            raise TracefuseError(f"cannot export: {path} has no plain path from the arguments")
        return text

    def guards(self) -> list[str]:
        """Lines that refuse arguments other than the numbers, flags and lengths that are built in."""
        lines, spell = [], self._bundle.spell
        for line in self._capture.prologue.lines:
            parts = [*map(self._plain, line.phrase[1:])]
            olds = line.old if type(line.old) is tuple else [line.old]
            if parts and None not in parts and all(sort_of(old) is Sort.ATOM for old in olds):
                with contextlib.suppress(NoSource):
                    text = line.phrase[0].format(*parts)
                    lines.append(f"{spell(standalone._expect)}({text}, {spell(line.old)}, {text!a})")
        return lines


def _parameter(root: str) -> str:
    if is_name(root):
        return root
    return f"*{root.partition('[')[0]}" if re.fullmatch(r"\w+\[\d+\]", root) else "**kwargs"


def is_name(text: str) -> bool:
    return text.isidentifier() and not keyword.iskeyword(text)


def _state_name(path: str) -> str:
    return re.sub(r"\[(\d+)\]", r".\1", path).removeprefix("self.")
