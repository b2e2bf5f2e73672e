"""The guard that decides whether a recording fits a call, fetches its inputs, and explains a miss."""

import contextlib
import functools
import sys
import weakref
from collections.abc import Callable
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import torch

from .bulk import FETCHED, Bulk, Miss
from .lifetime import resolved
from .source import comment
from .stores import (
    Access,
)
from .torch_state import BASIC, metadata
from .values import describe, same

if TYPE_CHECKING:
    from .guards import PrologueWriter


@dataclass(frozen=True)
class Line:
    """An assignment if `target` is set; otherwise a condition that `actual` is still `old`."""

    code: str
    path: str
    target: str = ""
    actual: str = ""
    old: Any = None
    subject: str = ""  # the variable that later lines must not trust if the condition fails
    may_be_number: bool = False
    phrase: tuple[str, ...] = ()  # `actual` as the user would write it: a template, and the paths to fill it
    is_implied: bool = False  # by a later line, so it is run only to explain a miss

    def __str__(self) -> str:
        statement = f"{self.target} = {self.code}" if self.target else f"if not ({self.code}): return None"
        return statement + comment(self.path)


@dataclass(frozen=True)
class TensorFacts:
    variable: str
    path: str
    facts: dict[str, Any]
    dynamic: bool

    def miss(self, tensor: torch.Tensor) -> Miss | None:
        now = metadata(tensor)
        for name, old in self.facts.items():
            if now.get(name) != old and not (self.dynamic and name in ("shape", "stride()")):
                if name in ("ndim", "shape") and "shape" in now:
                    return Miss(self.path, "shape", self.facts["shape"], now["shape"])
                return Miss(f"{self.path}.{name}", "other", old, now.get(name))
        return None


@dataclass(frozen=True)
class Given:
    """An object among the arguments that the epilogue changes or returns, and the keys that it had."""

    path: str
    cls: type
    keys: dict[Access, tuple[Any, ...]]


class Prologue:
    """`check(args, kwargs)` gives the inputs of the trace and the epilogue's context, or None on a miss."""

    def __init__(self, writer: "PrologueWriter", result: str, context: list[Given]) -> None:
        self.lines, self.arguments, self.context = writer.lines, writer.argument_paths, context
        self._tensors, self._bulk = writer.tensors, writer.bulk
        self.replaced_arguments = [node.path for node in writer.replaced_arguments]
        self._scope, self._last_given = writer.constant.scope, writer.last_given
        self._basic = {setting: setting.get() for setting in BASIC}
        body = "".join(f"        {line}\n" for line in self.lines if not line.is_implied)
        self._source = (
            f"def prologue(args, kwargs):\n    try:\n{body}        return {result}\n"
            "    except Exception:\n        return None\n"
        )
        self.check: Callable[[tuple, dict], tuple[list[Any], Any] | None]
        self.check = writer.constant.define("prologue", self._source)
        self._lost: list[str] = []  # the paths of the guarded objects that have died
        self._finalizers = [
            weakref.ref(node.value, functools.partial(_expire, weakref.ref(self), node.path))
            for node in writer.refs
        ]

    def expire(self, path: str) -> None:
        """The object at `path` has died. `check` fails from now on, for want of its constants."""
        self._lost.append(path)
        self.lines, self._bulk = [], Bulk([], {})
        self._scope.clear()

    def misses(self, args: tuple, kwargs: dict) -> list[Miss]:
        """Why `check` fails."""
        if self._lost:
            return [Miss(path, "other", None, None) for path in sorted(self._lost, key=len)]
        if self.check(args, kwargs) is not None:
            return []
        found = [Miss(s.name, "other", old, s.get()) for s, old in self._basic.items() if s.get() != old]
        found += self._bulk.misses()
        scope: dict[str, Any] = self._scope | {"args": args, "kwargs": kwargs}
        unexplained = []
        for line in self.lines:
            # A line fails to run when one that it depends on has missed, and that one is reported.
            with contextlib.suppress(Exception):
                value = eval(line.code, scope)
                if line.target:
                    scope[line.target] = value
                elif not value and not line.actual:
                    unexplained.append(Miss(line.path, "other", "as recorded", "something else"))
                elif not value:
                    new = eval(line.actual, scope)
                    scope.pop(line.subject, None)
                    old = resolved(line.old)
                    miss = Miss(line.path, "other", old, new)
                    found.append(Miss.of(line.path, old, new) if line.may_be_number else miss)
        found = [part for miss in found for part in _by_element(miss)]
        for tensor in self._tensors:
            difference = tensor.miss(scope[tensor.variable]) if tensor.variable in scope else None
            if difference is not None:
                found.append(difference)
        return (
            found or unexplained or [Miss("the structure of the inputs", "other", "as recorded", "another")]
        )

    def state(self) -> dict[str, Any]:
        """What it fetches now, by path, with no arguments but the modules and functions of the last call."""
        scope, found = self._scope | {variable: ref() for variable, ref in self._last_given.items()}, {}
        for line in self.lines:
            with contextlib.suppress(Exception):
                if line.target:
                    found[line.path] = scope[line.target] = eval(line.code, scope)
        found |= {
            path: scope.get(variable) for path, variable in zip(self.replaced_arguments, self._last_given)
        }
        return found | {t.path: scope[t.variable] for t in self._tensors if t.variable in scope}

    def __repr__(self) -> str:
        notes = [
            f"{t.path}: {t.facts['dtype']} {list(t.facts['shape'])}{' (dynamic)' if t.dynamic else ''}"
            for t in self._tensors
        ]
        for entry in self._bulk.expected:
            values = [(key, value) for key, value in entry.values.items() if value is not FETCHED]
            notes += [f"{entry.paths[key]} is {describe(resolved(value))}" for key, value in values[:50]]
        return self._source + "".join(comment(note).lstrip() + "\n" for note in notes)


def _expire(
    guard: weakref.ref[Prologue], path: str, dead: object, is_ending: Any = sys.is_finalizing
) -> None:
    prologue = guard()
    if prologue is not None and not is_ending():  # by then the globals of modules may be gone
        prologue.expire(path)


def _by_element(miss: Miss) -> list[Miss]:
    """A tuple that differs only in numbers, as Adam's `betas` does under a schedule, misses in those."""
    if type(miss.old) is type(miss.new) is tuple and len(miss.old) == len(miss.new):
        pairs = enumerate(zip(miss.old, miss.new))
        parts = [Miss.of(f"{miss.path}[{i}]", old, new) for i, (old, new) in pairs if not same(old, new)]
        if parts and miss.kind == "other" and all(part.kind == "number" for part in parts):
            return parts
    return [miss]
