"""The ways in which a run can tell a stand-in or a symbol from its value without calling a method of it."""

import re
import struct
import sys
from types import CodeType, FrameType
from typing import Any

import torch

from tracefuse.tracer.errors import Unsupported, user_line

from .bytecode import compares_identities, names_in
from .effects import asked_by_program, is_users
from .graph import Graph
from .stores import Node, reachable
from .unread import StandIn, Unhashable
from .values import Origin, Sort, file_origin, sort_of

_SYMBOLS = (torch.SymInt, torch.SymFloat, torch.SymBool)
_NAMES_A_SYMBOL = re.compile(r"\b(Sym(Int|Float|Bool)|Number|Reading)\b")


class Leaks:
    def __init__(self, graph: Graph) -> None:
        self.is_tracing = False  # whether it has set Python's trace function
        self.has_symbols = False  # whether the run may hold numbers that vary
        self.refusal: Unsupported | None = None
        self._graph, self._stand_ins = graph, graph.stand_ins
        self._code: list[CodeType] = []

    def frame_entered(self, frame: FrameType) -> None:
        """Native code refuses a stand-in with an error, so hear of those that the program may catch."""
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
        if event == "exception" and issubclass(argument[0], Exception) and argument[0] is not Unhashable:
            self._error_raised(frame, argument[1])
        return self._trace

    def _error_raised(self, frame: FrameType, error: Exception) -> None:
        tried = self._stand_ins.tried
        message = " ".join(text for text in error.args if type(text) is str)
        if self.has_symbols and is_users(frame) and _NAMES_A_SYMBOL.search(message):
            self.refusal = self.refusal or _needs_number(frame)
        named = [node for node in tried if type(node.value).__name__ in message]
        suspects = named or ([*tried] if isinstance(error, TypeError | struct.error) else [])
        if suspects and self._stand_ins.retry is None:
            self._stand_ins.doubt(*suspects)

    def json_encodes(self, frame: FrameType) -> None:
        """The encoder tests exact types, and hands all others to the program's `default`."""
        for value in reachable([frame.f_locals["o"]]):
            if issubclass(type(value), StandIn):
                self._stand_ins.reject(self._graph.nodes[id(value)])
            if issubclass(type(value), _SYMBOLS):
                raise _needs_number(frame)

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


def _needs_number(frame: FrameType) -> Unsupported:
    return Unsupported("native code needs the value of a number that varies", user_line(frame))


def _no_events(*event: Any) -> None:
    return None


def _starts_recording(frame: FrameType) -> bool:
    return frame.f_code.co_name == "_capture" and file_origin(frame.f_code.co_filename) is Origin.OURS
