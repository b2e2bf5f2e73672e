"""Source text for the objects that a trace calls, so that it runs where tracefuse is not installed.

A helper of ours is copied from its own source, with all that it uses. So a copy cannot fall behind.
"""

import ast
import builtins
import copy
import functools
import importlib.util
import inspect
import linecache
import sys
import types
from collections.abc import Iterable, Iterator
from typing import Any

import torch

from tracefuse.tracer.errors import TracefuseError
from tracefuse.tracer.printing import Printer, identifier
from tracefuse.tracer.state.values import is_library, package_of
from tracefuse.tracer.torch_private import OpOverload, OpOverloadPacket
from tracefuse.tracer.trace import Symbol, Trace, with_inner

_ATOMS = (bool, int, float, complex, str, type(None), type(...), slice)
_TORCH_ATOMS = (torch.dtype, torch.device, torch.layout, torch.memory_format)


class NoSource(TracefuseError):
    """An object cannot be written as Python."""


class Bundle:
    """`spell(item)` is an expression for `item`, valid after `imports` and `definitions`."""

    def __init__(self, *reserved: str) -> None:
        self.imports = {"torch"}
        self.definitions: list[str] = []
        self.taken = {"torch", "aten", *vars(builtins), *reserved}
        self._texts: dict[Any, str] = {}
        self._swaps: dict[int, Any] = {}
        self._alive: list[Any] = []  # or their ids could be used again

    def import_lines(self) -> list[str]:
        return [f"import {module}" for module in sorted(self.imports)]

    def swap(self, item: Any, other: Any) -> None:
        """Wherever `item` is used, use `other`: a function, or the text of an expression."""
        self._swaps[id(item)] = other
        self._alive.append(item)

    def name(self, wish: str) -> str:
        stem = name = f"_{identifier(wish)}" if wish.startswith("_") else identifier(wish)
        count = 1
        while name in self.taken:
            count += 1
            name = f"{stem}_{count}"
        self.taken.add(name)
        return name

    def spell(self, item: Any, wish: str = "") -> str:
        kind = type(item)
        if id(item) in self._swaps:
            other = self._swaps[id(item)]
            return other if isinstance(other, str) else self.spell(other)
        if kind in _ATOMS + _TORCH_ATOMS:
            return Printer(Trace("", (), (), ())).text(item)
        if kind in (tuple, list, torch.Size):
            inner = ", ".join(map(self.spell, item))
            return f"[{inner}]" if kind is list else f"({inner}{',' if len(item) == 1 else ''})"
        if kind is dict:
            pairs = (f"{self.spell(key)}: {self.spell(value)}" for key, value in item.items())
            return f"{{{', '.join(pairs)}}}"
        if isinstance(item, Symbol):
            return self.spell(item.run, item.name.rpartition(".")[2])
        if isinstance(item, OpOverload | OpOverloadPacket):
            return f"torch.ops.{item}"
        if kind is functools.partial:
            self.imports.add("functools")
            return f"functools.partial({self.arguments((item.func, *item.args), item.keywords)})"
        if (key := _identity(item)) not in self._texts:
            self._alive.append(item)
            self._texts[key] = self._imported(item) or self._defined(item, wish)
        return self._texts[key]

    def arguments(self, args: Iterable[Any], kwargs: dict[str, Any]) -> str:
        return ", ".join([*map(self.spell, args), *(f"{key}={self.spell(x)}" for key, x in kwargs.items())])

    def _imported(self, item: Any) -> str | None:
        """A name in torch, numpy or the standard library."""
        if isinstance(item, types.ModuleType):
            if _is_ours(item.__name__):
                return None
            if not item.__name__.startswith("torch.ops"):
                self.imports.add(item.__name__)
            return item.__name__
        if isinstance(item, torch.Tensor):
            return None
        name = getattr(item, "__name__", "")
        for home in (torch, torch.Tensor, torch.nn.functional):
            if getattr(home, name, None) is item:
                return f"{'torch.Tensor' if home is torch.Tensor else home.__name__}.{name}"
        module: Any = getattr(item, "__module__", None)
        if is_library(module) and not _is_ours(module) and getattr(sys.modules[module], name, None) is item:
            self.imports.add(module)
            return f"{module}.{name}"
        return None

    def _defined(self, item: Any, wish: str) -> str:
        if isinstance(item, torch.Tensor):
            name, values = self.name(wish or "constant"), self.spell(item.flatten().tolist())
            place = f"dtype={item.dtype}, device={str(item.device)!r}"
            self.definitions.append(f"{name} = torch.tensor({values}, {place}).reshape({list(item.shape)})")
            return name
        inner = inspect.unwrap(item) if callable(item) else item
        if isinstance(inner, types.FunctionType):
            node, scope = _function_node(inner.__code__), inner.__globals__
            cells = dict(zip(inner.__code__.co_freevars, (c.cell_contents for c in inner.__closure__ or ())))
            node.decorator_list = [] if inner is item else node.decorator_list
        elif isinstance(item, type) and item.__name__ in _statements(item.__module__):
            node = copy.deepcopy(_statements(item.__module__)[item.__name__])
            scope, cells = vars(sys.modules[item.__module__]), {}
        else:
            raise NoSource(f"{item!r} cannot be written as Python source")
        is_named = node.name not in ("run", "region", "<lambda>")
        name = self.name(node.name if is_named else wish or "function")
        self._texts[_identity(item)] = node.name = name
        self.definitions.append(self.relinked(node, scope, cells))
        return name

    def relinked(self, node: ast.AST, scope: dict[str, Any], cells: dict[str, Any]) -> str:
        """The text of `node`, whose names meant something in `scope` and `cells`, for use in this bundle."""
        return ast.unparse(ast.fix_missing_locations(_Relinker(self, node, scope, cells).visit(node)))

    def spell_global(self, scope: dict[str, Any], name: str) -> str:
        """Data is made by the statement that made it in its module, so that caches start empty."""
        value, home = scope[name], scope.get("__name__")
        statement: Any = _statements(home).get(name) if id(value) not in self._swaps else None
        if isinstance(statement, ast.ImportFrom):
            relative = "." * statement.level + (statement.module or "")
            module = importlib.util.resolve_name(relative, scope["__package__"])
            original = next(a.name for a in statement.names if (a.asname or a.name) == name)
            if _is_ours(module):
                return self.spell_global(vars(sys.modules[module]), original)
            self.imports.add(module)
            return f"{module}.{original}"
        is_data = not isinstance(value, Symbol | types.ModuleType)
        if not (is_data and isinstance(statement, ast.Assign | ast.AnnAssign)):
            return self.spell(value, name)
        if (home, name) not in self._texts:
            own = self._texts[home, name] = self.name(name)
            made: Any = copy.deepcopy(statement.value)
            self.definitions.append(f"{own} = {self.relinked(made, scope, {})}")
        return self._texts[home, name]


class _Relinker(ast.NodeTransformer):
    """Replaces the free names of a definition, and drops the annotations, which would drag in more."""

    def __init__(self, bundle: Bundle, root: ast.AST, scope: dict[str, Any], cells: dict[str, Any]) -> None:
        self.bundle, self.scope, self.cells = bundle, scope, cells
        self.fields = root.body if isinstance(root, ast.ClassDef) else []
        shared = {name for node in ast.walk(root) if isinstance(node, ast.Global) for name in node.names}
        self.own = set(_bound_names(root)) - shared

    def _unshadowed(self, text: str) -> ast.expr:
        """`toolchain.compiler` becomes `compiler`, which may be a local variable here."""
        tree = ast.parse(text, mode="eval").body
        for node in ast.walk(tree):
            if isinstance(node, ast.Name) and node.id in self.own:
                self.bundle.taken |= self.own
                shadowed, node.id = node.id, self.bundle.name(node.id)
                self.bundle.definitions.append(f"{node.id} = {shadowed}")
        return tree

    def visit_Name(self, node: ast.Name) -> ast.AST:
        if node.id in self.own or node.id == "__file__":
            return node
        if node.id in self.cells:
            return self._unshadowed(self.bundle.spell(self.cells[node.id], node.id))
        if node.id in self.scope:
            return self._unshadowed(self.bundle.spell_global(self.scope, node.id))
        return node

    def visit_Attribute(self, node: ast.Attribute) -> ast.AST:
        is_global = isinstance(node.value, ast.Name) and node.value.id not in self.own
        module = self.scope.get(node.value.id) if is_global else None  # type: ignore[attr-defined]
        if isinstance(module, types.ModuleType) and _is_ours(module.__name__):
            return self._unshadowed(self.bundle.spell_global(vars(module), node.attr))
        return self.generic_visit(node)

    def visit_Global(self, node: ast.Global) -> ast.AST:
        return ast.Global([self.bundle.spell_global(self.scope, name) for name in node.names])

    def visit_ImportFrom(self, node: ast.ImportFrom) -> ast.AST:
        if node.level or _is_ours(node.module):
            raise NoSource(f"a function in {self.scope.get('__name__')} imports from tracefuse as it runs")
        return node

    def visit_FunctionDef(self, node: ast.FunctionDef) -> ast.AST:
        node.returns = None
        return self.generic_visit(node)

    def visit_arg(self, node: ast.arg) -> ast.AST:
        return ast.arg(node.arg)

    def visit_AnnAssign(self, node: ast.AnnAssign) -> ast.AST:
        if node.value is not None and node not in self.fields:
            return self.generic_visit(ast.Assign([node.target], node.value))
        node.annotation = ast.Name("object")  # a dataclass needs one
        return self.generic_visit(node)


class BundledPrinter(Printer):
    """Prints a trace as one function of a bundle. Symbols of the `kept` modules keep their dotted names."""

    def __init__(self, trace: Trace, bundle: Bundle, kept: tuple[str, ...] = ("torch", "aten")) -> None:
        super().__init__(trace)
        self.bundle, self.kept = bundle, kept
        for op in with_inner(trace.ops):  # before any value takes a name that a helper needs
            self._callee(op.symbol)
        self._taken |= bundle.taken | {*map(package_of, bundle.imports)}
        self._names[trace] = trace.name

    def _bind(self, item: Any, wish: str) -> str:
        return item.name if isinstance(item, Trace) else self.bundle.spell(item)

    def _callee(self, symbol: Symbol) -> str:
        module, dot, _ = symbol.name.partition(".")
        return symbol.name if (dot and module in self.kept) or module == "del" else self.bundle.spell(symbol)


def _identity(item: Any) -> int:
    is_bare = isinstance(item, types.FunctionType) and not (item.__closure__ or item.__defaults__)
    return id(item.__code__ if is_bare else item)


def _is_ours(module: str | None) -> bool:
    return package_of(module) == "tracefuse"


def _bound_names(root: ast.AST) -> Iterator[str]:
    methods = set(map(id, root.body)) if isinstance(root, ast.ClassDef) else set()
    for node in ast.walk(root):
        if isinstance(node, ast.Name) and not isinstance(node.ctx, ast.Load):
            yield node.id
        elif isinstance(node, ast.arg):
            yield node.arg
        elif isinstance(node, ast.alias):
            yield package_of(node.asname or node.name)
        elif isinstance(node, ast.FunctionDef | ast.ClassDef | ast.ExceptHandler) and node is not root:
            yield from [node.name] if node.name and id(node) not in methods else ()


@functools.lru_cache(maxsize=64)
def _tree(source: str) -> ast.Module:
    return ast.parse(source)


def _statements(module: str | None) -> dict[str, Any]:
    """The statement at the top level of a module that gives each name its meaning."""
    file = getattr(sys.modules.get(module or ""), "__file__", None)
    found: dict[str, Any] = {}
    for node in _tree("".join(linecache.getlines(file))).body if file else ():
        if isinstance(node, ast.ImportFrom):
            found |= {alias.asname or alias.name: node for alias in node.names}
        elif isinstance(node, ast.ClassDef):
            found[node.name] = node
        elif isinstance(node, ast.Assign | ast.AnnAssign):
            target = node.targets[0] if isinstance(node, ast.Assign) else node.target
            found |= {target.id: node} if isinstance(target, ast.Name) else {}
    return found


def _function_node(code: types.CodeType) -> Any:
    places = {(line, column) for line, _, column, end in code.co_positions() if end}
    for node in ast.walk(_tree("".join(linecache.getlines(code.co_filename)))):
        if isinstance(node, ast.FunctionDef) and node.name == code.co_name:
            if min([node.lineno, *(part.lineno for part in node.decorator_list)]) == code.co_firstlineno:
                return copy.deepcopy(node)
        elif isinstance(node, ast.Lambda) and (code.co_name, code.co_firstlineno) == (
            "<lambda>",
            node.lineno,
        ):
            parts = (part for part in ast.walk(node.body) if isinstance(part, ast.expr))
            if not places.isdisjoint((part.lineno, part.col_offset) for part in parts):
                function: Any = ast.parse("def function(): pass").body[0]
                function.name, function.args, function.body = "<lambda>", node.args, [ast.Return(node.body)]
                return copy.deepcopy(function)
    raise NoSource(f"the source of {code.co_qualname} in {code.co_filename} cannot be found")
