"""The ways in which a run can tell an `Unread` or a `Table` from its value without calling a method of it."""

import sys
from types import CodeType, FrameType
from typing import Any

from .bytecode import compares_identities, names_in
from .effects import asked_by_program, is_users
from .graph import Graph
from .stores import Node
from .unread import StandIn, Unhashable
from .values import Origin, Sort, file_origin, sort_of


class Leaks:
    def __init__(self, graph: Graph) -> None:
        self.is_tracing = False  # whether it has set Python's trace function
        self._graph, self._stand_ins = graph, graph.stand_ins
        self._code: list[CodeType] = []

    def frame_entered(self, frame: FrameType) -> None:
        """Native code refuses an `Unread` with a `TypeError`, so hear of those that the program may catch."""
        frames = [frame]
        if not self.is_tracing:
            self.is_tracing = True
            sys.settrace(_no_events)
            while frames[-1].f_back is not None and not _starts_recording(frames[-1].f_back):
                frames.append(frames[-1].f_back)
        for running in frames:
            if running.f_code.co_exceptiontable and asked_by_program(running):
                running.f_trace, running.f_trace_lines = self._trace, False
        self.check_exact_types(frame)

    def _trace(self, frame: FrameType, event: str, argument: Any) -> Any:
        is_suspect = (
            event == "exception" and issubclass(argument[0], TypeError) and argument[0] is not Unhashable
        )
        if is_suspect and self._stand_ins.retry is None:
            named = [node for node in self._stand_ins.tried if type(node.value).__name__ in str(argument[1])]
            self._stand_ins.doubt(*(named or self._stand_ins.tried))
        return self._trace

    def check_exact_types(self, frame: FrameType) -> None:
        """Only in the user's code does `type` give the class that a stand-in passes for."""
        code = frame.f_code
        if "type" not in code.co_names or file_origin(code.co_filename) is Origin.OURS or is_users(frame):
            return
        for value in frame.f_locals.values() if "type" in names_in(code).globals else ():
            if issubclass(type(value), StandIn):
                self._stand_ins.reject(self._graph.nodes[id(value)])

    def note_code(self, code: CodeType) -> None:
        """The user's `code` is about to run."""
        self._code.append(code)

    def require_one_route(self) -> None:
        """After the run: a library's globals may have shown it a value that it also had a stand-in for."""
        for store in self._graph.stores if self._stand_ins.tried else ():
            for value in store.watched.values() if store.library else ():
                node = self._graph.nodes.get(id(value))
                if node in self._stand_ins.tried and sort_of(value) is not Sort.ATOM:
                    self._stand_ins.reject(node)

    def identical_atoms(self) -> frozenset[Any] | None:
        """The atoms that the run may have compared with an unread one by `is`. None if it used no `is`."""
        unread: list[Node] = [node for node in self._stand_ins.tried if sort_of(node.value) is Sort.ATOM]
        if not unread or not any(map(compares_identities, self._code)):
            return None
        classes = {type(node.value) for node in unread}
        constants = [value for code in self._code for value in code.co_consts]
        guarded = [value for store in self._graph.stores for value in store.watched.values()]
        atoms = frozenset(value for value in (*constants, *guarded) if type(value) in classes)
        for node in unread:
            if node.value in atoms:
                self._stand_ins.refuse_for_now(node)
        return atoms


def _no_events(*event: Any) -> None:
    return None


def _starts_recording(frame: FrameType) -> bool:
    return frame.f_code.co_name == "_capture" and file_origin(frame.f_code.co_filename) is Origin.OURS
