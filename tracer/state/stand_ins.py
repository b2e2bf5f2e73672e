"""Choose the values that a run sees only through stand-ins, and take back those that would not do."""

import datetime
import functools
import operator
import os
import types
from collections.abc import Callable, Container, Iterable
from typing import Any, NoReturn

import numpy as np

from .stores import ELEMENTS, Node, identical, reachable
from .unread import History, Retry, table, unread
from .values import NUMBERS, Sort, sort_of

_CONTAINERS = (list, tuple, dict, set, frozenset)
_VALUES = (str, bytes, int, np.number, os.PathLike, datetime.date, datetime.timedelta)
_LARGE = 10_000  # elements, from which a container is first taken to be unread
_SHORTEST_TABLE = 4


class StandIns:
    """`fake` gives the stand-in for a tensor, or for a number whose path is in `symbolic`.

    `derive` applies a function to such numbers. Only while `is_trying` are there other stand-ins.
    """

    def __init__(
        self,
        fake: Callable[[Any, str], Any],
        symbolic: Container[str] = (),
        history: History | None = None,
        derive: Callable[..., Any] = operator.call,
        is_trying: bool = False,
    ) -> None:
        self.fake, self.symbolic, self.history = fake, symbolic, history or History()
        self.may_take_atoms = bool(symbolic or self.history.values)
        self.given: Container[int] = ()  # the ids of all that the arguments hold
        self.tried: dict[Node, str] = {}  # the paths at which an `Unread` or a `Table` was put
        self.retry: Retry | None = None  # kept, since native code may swallow it
        self._is_trying, self._derive = is_trying, derive

    def may_be_unread(self, value: Any, path: str) -> bool:
        cls = type(value)
        if sort_of(value) is Sort.FOREIGN:
            is_likely = id(value) in self.given or cls is np.ndarray or callable(value)
        elif cls is types.MethodType:  # as a generator's `randrange`, named in a branch that is not taken
            is_likely = sort_of(value.__self__) is Sort.FOREIGN
        elif cls in _CONTAINERS:
            is_likely = (path in self.history.values or len(value) >= _LARGE) and _is_plain_data(value)
            is_likely |= (
                path in self.history.resized and id(value) in self.given and (cls is not tuple or bool(value))
            )
        else:
            is_likely = path in self.history.values and _is_value(value)
        is_taken = path in self.history.tables
        return is_likely and self._is_trying and not is_taken and not self.history.is_used(path)

    def put_unread(self, node: Node, path: str) -> None:
        node.stand_in = unread(node.value, functools.partial(self.reject, node))
        self.tried[node] = path

    def put_table(self, node: Node, path: str) -> bool:
        """Give the node a `Table`, if it is to have one."""
        if not (self._is_trying and path in self.history.tables and _is_table(node.value)):
            return False
        node.stand_in = table(node.value, functools.partial(self._derive, operator.getitem, (*node.value,)))
        self.tried[node] = path
        return True

    def offer_tables(self, nodes: Iterable[Node]) -> None:
        """An int that varies is about to be fixed by its use as an index, perhaps into one of these."""
        paths = {node.path for node in nodes if _is_table(node.value)} - self.history.tables
        paths = {path for path in paths if not self.history.is_used(f"{path} as a table")}
        if paths and self._is_trying:
            self.history.tables |= paths
            self._raise("a list is indexed by an int that varies")

    def doubt(self, *nodes: Node) -> None:
        """The run needs the values themselves. It may go on, but is not kept."""
        for node in nodes:
            path = self.tried[node]
            self.history.tables.discard(path)
            self.history.note_used(path if node.sort is Sort.UNREAD else f"{path} as a table")
        self.retry = self.retry or Retry(f"{nodes[0].path} is read")

    def reject(self, node: Node) -> NoReturn:
        self.doubt(node)
        self._raise(f"{node.path} is read")

    def refuse_for_now(self, node: Node) -> NoReturn:
        """Only this call's value cannot do with a stand-in. A later miss tries again."""
        self.history.values.discard(self.tried[node])
        self._raise(f"{node.path} may be compared by identity")

    def require_tables_unchanged(self) -> None:
        for node in self.tried:
            if node.sort is not Sort.UNREAD and not identical(
                ELEMENTS.read(node.stand_in), node.stores[0].before
            ):
                self.reject(node)

    def _raise(self, reason: str) -> NoReturn:
        self.retry = self.retry or Retry(reason)
        raise self.retry


def _is_value(value: Any) -> bool:
    """Not a bool or an enum's member, which programs test with `is`."""
    cls = type(value)
    return cls is np.str_ or (
        issubclass(cls, _VALUES) and cls is not bool and not hasattr(cls, "__members__")
    )


def _is_plain_data(container: Any) -> bool:
    """Without tensors, modules or functions, which a run is likely to use. There is only one empty tuple."""
    held = (sort_of(item) for item in reachable([container]) if not _is_value(item))
    is_shared = type(container) is tuple and not container
    return not is_shared and not any(sort in (Sort.TENSOR, Sort.ENTITY) for sort in held)


def _is_table(value: Any) -> bool:
    is_sequence = type(value) in (list, tuple) and len(value) >= _SHORTEST_TABLE
    return is_sequence and all(type(item) in NUMBERS for item in value)
