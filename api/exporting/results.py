"""What an exported program does with its tensors: its result, and its writes to the objects it was given."""

import re
from collections import deque
from collections.abc import Iterator, Mapping
from typing import Any

import torch

from tracefuse.reproduce.bundle import Bundle
from tracefuse.reproduce.snapshot import Snapshot
from tracefuse.tracer.errors import TracefuseError
from tracefuse.tracer.expr import hint
from tracefuse.tracer.record.capture import Capture
from tracefuse.tracer.state.prologue import Given
from tracefuse.tracer.state.stores import ELEMENTS, ITEMS, Access, Contents
from tracefuse.tracer.state.values import MISSING, Sort, sort_of
from tracefuse.tracer.trace import Value

from . import standalone
from .arguments import Arguments, is_name

_SPELLED = (Sort.ATOM, Sort.TUPLE, Sort.DATA)
_LAST_STEP = re.compile(r"(\.\w+|\[[^\[]*\])$")  # of a path: an attribute or a key


class Results:
    """The epilogue of a recording as lines of `run`: those `before` it computes `values`, and those `after`.

    To learn them, the epilogue is run on stand-ins, and what it wrote is then undone.
    `left_out` are the paths of the writes that the lines do not repeat.
    """

    def __init__(self, capture: Capture, arguments: Arguments, bundle: Bundle) -> None:
        self._bundle, prologue, epilogue = bundle, capture.prologue, capture.epilogue
        state = prologue.state()  # the objects in it are written for real
        context = [state[given.path] if given.path in state else _blank(given) for given in prologue.context]
        blanks = [
            (given, blank) for given, blank in zip(prologue.context, context) if given.path not in state
        ]
        values = [*map(_stand_in, capture.effects.outputs)]
        self._texts = {id(x): f"values[{position}]" for position, x in enumerate(values)}
        self.before: list[str] = []
        self.after: list[str] = []
        for given, blank in blanks:
            self._texts[id(blank)] = name = bundle.name(f"_{given.path}")
            self.before.append(f"{name} = {arguments.expression(given.path)}")
        olds = [{a: a.read(blank) for a in given.keys} for given, blank in blanks]
        constants = [item for item in epilogue.run.__globals__.items() if item[0] != "__builtins__"]
        snapshot = Snapshot(
            [*constants, *((x.path, state[x.path]) for x in prologue.context if x.path in state)]
        )
        try:
            result = epilogue.run(context, values)
            for (given, blank), old in zip(blanks, olds):
                for access in old:
                    self.after += self._writes(given, blank, access, old[access])
            state = prologue.state()
            rebound = [path for path in arguments.state_names if id(state.get(path)) in self._texts]
            self.after += [f"{arguments.expression(path)} = {self._spelled(state[path])}" for path in rebound]
            self.after.append(f"return {self._spelled(result)}")
        finally:
            snapshot.restore()
        given_paths = {given.path for given, _ in blanks}
        places = (path for path in epilogue.written.difference(rebound) if not path.endswith(")"))
        self.left_out = sorted(path for path in places if _LAST_STEP.sub("", path) not in given_paths)

    def _writes(self, given: Given, blank: Any, access: Access, old: Contents) -> Iterator[str]:
        name, changes = self._texts[id(blank)], access.changes(old, access.read(blank))
        for item in (x for change in changes for x in change if x is not MISSING):
            if id(item) not in self._texts and sort_of(item) not in _SPELLED:
                raise TracefuseError(f"cannot export: it puts a {type(item).__name__} into {given.path}")
        if changes and access is ELEMENTS:
            if not issubclass(given.cls, list):
                raise TracefuseError(f"cannot export: it changes {given.path}, a {given.cls.__name__}")
            self._texts |= {id(item): f"{name}[{position}]" for position, item in old.items()}
            yield f"{name}[:] = {self._spelled(list(blank))}"
            return
        for key, value in changes:
            if access is ITEMS:
                place = f"{name}[{self._spelled(key)}]"
            else:
                place = f"{name}.{key}" if is_name(key) else f"vars({name})[{key!a}]"
            yield f"del {place}" if value is MISSING else f"{place} = {self._spelled(value)}"

    def _spelled(self, value: Any, outer: tuple[int, ...] = ()) -> str:
        def inner(item: Any) -> str:
            return self._spelled(item, (*outer, id(value)))

        if id(value) in self._texts:
            return self._texts[id(value)]
        if id(value) in outer or sort_of(value) not in _SPELLED:
            return "None"  # such as a class, or a configuration's logger
        if isinstance(value, list):
            return f"[{', '.join(map(inner, value))}]"
        if isinstance(value, tuple):
            items = ", ".join(map(inner, value))
            fields = getattr(value, "_fields", None) or getattr(value, "__match_args__", None)
            if fields is None:
                return f"({items},)" if len(value) == 1 else f"({items})"
            self._bundle.imports.add("collections")
            return f"collections.namedtuple('Result', {list(fields)!a}, rename=True)({items})"
        if sort_of(value) is Sort.ATOM:
            return self._bundle.spell(value.item() if hasattr(value, "item") else value)
        fields = value if isinstance(value, Mapping) else getattr(value, "__dict__", {})
        text = f"{{{', '.join(f'{inner(key)}: {inner(item)}' for key, item in fields.items())}}}"
        return text if type(value) is dict else f"{self._bundle.spell(standalone.Record)}({text})"


def _stand_in(item: Any) -> Any:
    if not isinstance(item, Value):  # a number that varies
        return object()
    return torch.empty((), dtype=item.dtype, device=item.device).expand([*map(hint, item.shape)])


def _blank(given: Given) -> Any:
    """An object with the keys that `given` had, and none of its code."""
    if issubclass(given.cls, torch.Tensor):
        raise TracefuseError(f"cannot export: it sets an attribute of {given.path}, such as its grad")
    base = dict if ITEMS in given.keys else list if ELEMENTS in given.keys else object
    base = next((other for other in (deque, set) if issubclass(given.cls, other)), base)
    blank = type("Blank", (base,), {"maxlen": None})()  # a deque's own is read-only
    for access, keys in given.keys.items():
        access.write(blank, [(key, object()) for key in keys])
    return blank
