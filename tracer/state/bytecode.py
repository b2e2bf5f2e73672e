"""The names that a code object can use."""

import dis
import functools
import itertools
import re
from collections.abc import Iterator
from dataclasses import dataclass
from types import CodeType
from typing import Any

_GLOBAL_OPS = {"LOAD_GLOBAL", "STORE_GLOBAL", "DELETE_GLOBAL", "LOAD_NAME", "LOAD_FROM_DICT_OR_GLOBALS"}
_TEXT_AS_NAME = {"attrgetter", "methodcaller", "__getattribute__", "__setattr__", "__dict__"}
_NATIVE_LOOKUPS = {"attrgetter", "methodcaller", "__getattribute__", "getmembers", "getattr_static"}
_NAME_OPS = frozenset(dis.hasname)
_MATCH_CLASS, _IS_OP = dis.opmap["MATCH_CLASS"], dis.opmap["IS_OP"]
_FILLERS = ("EXTENDED_ARG", "PRECALL", "PUSH_NULL", "TO_BOOL")
_WHOLE_READERS = {"repr", "str", "ascii", "format", "vars", "index", "count", "==", "!=", "%"}
_JUMPS = frozenset((*dis.hasjrel, *dis.hasjabs))


@dataclass(frozen=True)
class Names:
    globals: tuple[str, ...]
    attributes: tuple[str, ...]
    stored: tuple[str, ...]  # the attributes that it assigns or deletes
    stored_globals: tuple[str, ...]
    imports: tuple[str, ...]
    reflects: bool  # it has native code look up attributes, as `reduce(getattr, ...)` and `attrgetter` do


@functools.lru_cache(maxsize=8192)
def names_in(code: CodeType) -> Names:
    """Sort `co_names` by use. This reads the raw bytes because `dis` would double the time of a recording."""
    uses = ("globals", "attributes", "stored", "stored_globals", "imports")
    found: dict[str, dict[str, None]] = {use: {} for use in uses}
    raw, extended, reflects = code.co_code, 0, not _NATIVE_LOOKUPS.isdisjoint(code.co_names)
    for op, byte in zip(raw[::2], raw[1::2]):
        argument, extended = extended | byte, (extended | byte) << 8 if op == dis.EXTENDED_ARG else 0
        if op not in _NAME_OPS:
            continue
        opname = dis.opname[op]
        name = code.co_names[argument >> _flag_bits(opname)]
        if opname in _GLOBAL_OPS:
            found["globals"][name] = None
            if opname in ("STORE_GLOBAL", "DELETE_GLOBAL"):
                found["stored_globals"][name] = None
            reflects |= name == "getattr" and not argument & 1  # the flag says that it is about to be called
        elif opname == "IMPORT_NAME":
            found["imports"][name] = None
            found["attributes"].update(dict.fromkeys(name.split(".")))
        else:
            found["attributes"][name] = None
            if opname in ("STORE_ATTR", "DELETE_ATTR"):
                found["stored"][name] = None
    found["attributes"].update(dict.fromkeys(_names_in_constants(code)))
    return Names(
        **{use: tuple(names) for use, names in found.items()},
        reflects=reflects and code.co_name != "__getattribute__",
    )


def _names_in_constants(code: CodeType) -> Iterator[str]:
    """As in `attrgetter("a.b")` and `case Point(a=0)`."""
    texts = (constant for constant in code.co_consts if isinstance(constant, str))
    if _TEXT_AS_NAME.intersection(code.co_names) - ({"__setattr__"} if code.co_name == "__init__" else set()):
        yield from (part for text in texts for part in text.split("."))
    if _MATCH_CLASS in code.co_code[::2]:
        yield "__match_args__"
        yield from (
            name for names in code.co_consts if type(names) is tuple for name in names if type(name) is str
        )


def _flag_bits(opname: str) -> int:
    """How many low bits of the instruction's argument are flags rather than the index of a name."""
    if opname == "LOAD_ATTR":
        return 1 if "LOAD_SUPER_ATTR" in dis.opmap else 0  # both arrived in Python 3.12
    return {"LOAD_GLOBAL": 1, "LOAD_SUPER_ATTR": 2}.get(opname, 0)


@functools.lru_cache(maxsize=1024)
def _instructions(code: CodeType) -> list[dis.Instruction]:
    return list(dis.get_instructions(code))


@functools.lru_cache(maxsize=4096)
def call_argument(code: CodeType, offset: int, index: int) -> dis.Instruction | None:
    """The last instruction of an argument of the call at `offset`, if there is only one candidate."""
    *earlier, call = [instruction for instruction in _instructions(code) if instruction.offset <= offset]
    if call.opname != "CALL" or call.arg is None or call.is_jump_target:
        return None
    if earlier[-1].opname == "PRECALL" and earlier.pop().is_jump_target:
        return None
    above = call.arg - 1 - index
    for instruction in reversed(earlier):
        if above == 0 and instruction.opname != "EXTENDED_ARG":
            return instruction
        if above < 0 or instruction.is_jump_target:
            return None
        above -= dis.stack_effect(instruction.opcode, instruction.arg)
    return None


@functools.lru_cache(maxsize=1024)
def dict_owners(code: CodeType) -> list[dis.Instruction | None]:
    """For each `x.__dict__` in the code, the last instruction of `x`, if there is only one candidate."""
    pairs = itertools.pairwise(_instructions(code))
    return [None if use.is_jump_target else owner for owner, use in pairs if use.argval == "__dict__"]


@functools.lru_cache(maxsize=1024)
def read_whole(code: CodeType) -> list[dis.Instruction]:
    """The loads whose values may be compared or turned into text, which reads every attribute."""
    found = []
    for _, group in itertools.groupby(_instructions(code), lambda i: i.positions and i.positions.lineno):
        line = list(group)
        reads = (i.opname.startswith(("FORMAT_", "CONTAINS_")) or _word(i) in _WHOLE_READERS for i in line)
        if any(reads):
            pairs = itertools.pairwise(line)
            found += [load for load, use in pairs if use.opname not in ("LOAD_ATTR", "LOAD_METHOD")]
    return [load for load in found if variable_of(load) or load.opname in ("LOAD_ATTR", "LOAD_GLOBAL")]


def _word(instruction: dis.Instruction) -> str:
    """The name or the operator in an instruction."""
    is_named = instruction.opcode in _NAME_OPS or instruction.opname == "COMPARE_OP"
    return instruction.argval if is_named else instruction.argrepr


def variable_of(instruction: dis.Instruction | None) -> str | None:
    """The local or closure variable that the instruction leaves on top of the stack."""
    if instruction is None or not instruction.opname.startswith(("LOAD_FAST", "LOAD_DEREF")):
        return None
    return variables_in(instruction)[-1]


def variables_in(instruction: dis.Instruction) -> tuple[str, ...]:
    """From Python 3.13 on, one instruction may load or store two."""
    return (instruction.argval,) if isinstance(instruction.argval, str) else instruction.argval


@functools.lru_cache(maxsize=1024)
def assigned_variables(code: CodeType) -> set[str]:
    stores = [i for i in _instructions(code) if i.opname.startswith(("STORE_FAST", "STORE_DEREF"))]
    return {name for store in stores for name in variables_in(store)}


def passing_answer(code: CodeType, offset: int) -> bool | None:
    """If the instruction at `offset` tests a condition that leads straight to a `raise`, the other answer."""
    instructions = [i for i in _instructions(code) if i.opname not in _FILLERS]
    test, *rest = [i for i in instructions if i.offset >= offset]
    if test.opname in ("CALL", "COMPARE_OP"):  # `item`, `bool`, and from Python 3.13 on a comparison
        test, *rest = rest
    if not re.fullmatch(r"POP_JUMP_\w*IF_(TRUE|FALSE)", test.opname):
        return None

    jumps_if = test.opname.endswith("TRUE")
    if _ends_in_raise(instructions, rest[0].offset):
        return jumps_if
    return not jumps_if if _ends_in_raise(instructions, test.argval) else None


def _ends_in_raise(instructions: list[dis.Instruction], start: int) -> bool:
    """Whether the code from the offset `start` on reaches a `raise` before any jump or return."""
    later = (i for i in instructions if i.offset >= start)
    ends = (i for i in later if i.opcode in _JUMPS or i.opname.startswith(("RAISE", "RETURN", "RERAISE")))
    return next(ends).opname == "RAISE_VARARGS"


@functools.lru_cache(maxsize=1 << 14)
def catching(code: CodeType, with_blocks: bool = False) -> tuple[range, ...]:
    """The offsets at which an error would reach an `except`, or also the end of a `with` block."""
    if not code.co_exceptiontable:
        return ()
    bytecode: Any = dis.Bytecode(code)
    instructions = list(bytecode)
    positions = {instruction.offset: position for position, instruction in enumerate(instructions)}

    def is_caught(offset: int) -> bool:
        entry = next((e for e in bytecode.exception_entries if e.start <= offset < e.end), None)
        if entry is None:
            return False
        handler = [i.opname for i in instructions[positions[entry.target] :][:12]]
        is_with = handler[1:2] == ["WITH_EXCEPT_START"]
        if (
            with_blocks
            if is_with
            else handler[:2] == ["PUSH_EXC_INFO", "POP_TOP"] or "CHECK_EXC_MATCH" in handler
        ):
            return True
        return entry.target > offset and is_caught(entry.target)  # a `with` or `finally` passes it on

    return tuple(range(e.start, e.end) for e in bytecode.exception_entries if is_caught(e.start))


@functools.lru_cache(maxsize=4096)
def compares_identities(code: CodeType) -> bool:
    """Whether the code may use `is` on two values of which neither is None or a bool."""
    if not {"is_", "is_not"}.isdisjoint(code.co_names):
        return True
    pairs = itertools.pairwise(_instructions(code) if _IS_OP in code.co_code[::2] else ())
    return any(
        use.opcode == _IS_OP
        and (use.is_jump_target or load.opname != "LOAD_CONST" or type(load.argval) not in (bool, type(None)))
        for load, use in pairs
    )


def is_subscript(code: CodeType, offset: int) -> bool:
    """Whether the instruction at `offset` is `a[b]`."""
    instruction = [i for i in _instructions(code) if i.offset <= offset][-1]
    return instruction.opname == "BINARY_SUBSCR" or instruction.argrepr == "[]"


def writes_nonlocal(code: CodeType) -> bool:
    writes = (i for i in _instructions(code) if i.opname in ("STORE_DEREF", "DELETE_DEREF"))
    return any(instruction.argval in code.co_freevars for instruction in writes)


@functools.lru_cache(maxsize=4096)
def called_names(code: CodeType) -> frozenset[str]:
    """The last name in each expression that the code calls, such as `Tensor` for `torch.Tensor(x)`."""
    latest: dict[object, dis.Instruction] = {}  # by where its expression starts, which a call shares with it
    found = set()
    for instruction in _instructions(code):
        start = instruction.positions and (instruction.positions.lineno, instruction.positions.col_offset)
        if instruction.opname in ("CALL", "CALL_KW", "CALL_FUNCTION_EX") and start in latest:
            found.add(latest.pop(start).argval)
        elif instruction.opname.startswith("LOAD_") and instruction.opname != "LOAD_CONST":
            latest[start] = instruction
    return frozenset(name for name in found if isinstance(name, str))


def reads_classes(code: CodeType) -> bool:
    """Whether the code may use the `__class__` of a tensor for more than the message of an error."""
    instructions = _instructions(code) if "__class__" in code.co_names else []
    return any(
        use.argval == "__class__"
        and variable_of(owner) not in ("self", "cls")
        and not _ends_in_raise(instructions, use.offset)
        for owner, use in itertools.pairwise(instructions)
    )


def takes_exact_types(code: CodeType) -> bool:
    """Whether the code may use the `type` of a tensor for more than the message of an error."""
    if "type" not in code.co_names or "type" not in names_in(code).globals:
        return False
    instructions = [i for i in _instructions(code) if i.opname not in _FILLERS]
    for position, load in enumerate(instructions):
        if load.opname != "LOAD_GLOBAL" or load.argval != "type":
            continue
        argument, after = instructions[position + 1], instructions[position + 2 : position + 3]
        is_own = variable_of(argument) in ("self", "cls") and after[0].opname == "CALL"
        is_instance_test = instructions[position - 2].argval in ("isinstance", "issubclass")
        if not (is_own or is_instance_test or _ends_in_raise(instructions, load.offset)):
            return True
    return False
