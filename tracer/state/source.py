"""Generated Python. Values, and so the user's strings, enter it only as bound constants."""

import re
from typing import Any


def comment(text: str) -> str:
    return "  # " + text[:120].encode("unicode_escape").decode()


class Constants:
    def __init__(self) -> None:
        self.scope: dict[str, Any] = {}
        self._names: dict[int, str] = {}

    def __call__(self, value: Any, hint: str = "") -> str:
        """An expression for `value`."""
        if value is None or type(value) is bool or (type(value) is int and abs(value) < 2**63):
            return repr(value)
        return self.name(value, hint)

    def name(self, value: Any, hint: str = "") -> str:
        """A variable that holds this very object."""
        if id(value) not in self._names:
            hint = hint or (value if type(value) is str else type(value).__name__)
            hint = value.__name__ if isinstance(value, type) else hint
            name = f"c{len(self._names)}_{re.sub(r'[^A-Za-z0-9]+', '_', hint[-32:]).strip('_')}"
            self._names[id(value)] = name
            self.scope[name] = value
        return self._names[id(value)]

    def define(self, name: str, source: str) -> Any:
        exec(compile(source, f"<tracefuse {name}>", "exec"), self.scope)
        return self.scope.pop(name)
