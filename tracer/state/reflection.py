"""Attributes that a run looks up by names that are not in its bytecode: `getattr`, `vars`, `__dict__`."""

import dis
from types import FrameType

from .bytecode import (
    assigned_variables,
    call_argument,
    dict_owners,
    names_in,
    read_whole,
    variable_of,
    variables_in,
)
from .reach import Reach
from .values import Origin, file_origin

BY_NAME = {"getattr", "hasattr", "setattr", "delattr"}
ALL_ATTRIBUTES = {"vars", "dir", "__reduce_ex__", "__getstate__"}
_NAMED_LOADS = ("LOAD_ATTR", "LOAD_GLOBAL")


def watch_lookups(graph: Reach, frame: FrameType) -> None:
    """Watch what a frame that is starting may get from `attrgetter`, its kin, or a `__dict__`."""
    if names_in(frame.f_code).reflects:
        _name_strings(graph, frame)
    for source in dict_owners(frame.f_code):
        # A variable that the frame assigns does not have its value yet.
        is_assigned = variable_of(source) in assigned_variables(frame.f_code)
        _watch_all_attributes(graph, frame, None if is_assigned else source)


def watch_call(graph: Reach, frame: FrameType, function: str) -> list[str]:
    """Watch the attribute that `getattr` or its kin is about to use, and return its name.

    If the bytecode does not show the name, watch all attributes.
    """
    code, offset = frame.f_code, frame.f_lasti
    argument = call_argument(code, offset, 1) if function in BY_NAME else None
    variable = variable_of(argument)
    if argument is not None and argument.opname == "LOAD_CONST":
        name = argument.argval
    elif variable:
        name = frame.f_locals.get(variable)
    else:
        owner = None if function.startswith("__") else call_argument(code, offset, 0)
        _watch_all_attributes(graph, frame, owner)
        is_unknown = not variable_of(owner) and (owner is None or owner.opname not in _NAMED_LOADS)
        if is_unknown and function in BY_NAME and file_origin(code.co_filename) is Origin.USER:
            _name_strings(graph, frame)
        return []
    names = [name] if isinstance(name, str) else []
    graph.name(names, by_user=file_origin(code.co_filename) is Origin.USER)
    return names


def watch_namespaces(graph: Reach, frame: FrameType) -> None:
    """`repr` and `==` of a `SimpleNamespace` are native. Watch those that a frame may have given them."""
    loads = read_whole(frame.f_code)
    if loads:
        variables = [name for load in loads if variable_of(load) for name in variables_in(load)]
        values = [*map(frame.f_locals.get, variables)]
        graph.open_namespaces(values, [load.argval for load in loads if load.opname in _NAMED_LOADS])


def _watch_all_attributes(graph: Reach, frame: FrameType, source: dis.Instruction | None) -> None:
    """Of the object that `source` loads, or else of all that the frame can name."""
    variable = variable_of(source)
    if variable:
        graph.open([frame.f_locals.get(variable)], ())
    elif source is not None and source.opname in _NAMED_LOADS:
        graph.open((), [source.argval])
    else:
        graph.open(list(frame.f_locals.values()), frame.f_code.co_names)


def _name_strings(graph: Reach, frame: FrameType) -> None:
    constants = [text for text in frame.f_code.co_consts if type(text) is str]
    variables = [text for text in frame.f_locals.values() if type(text) is str]
    graph.name_texts([*constants, *variables], constants)
