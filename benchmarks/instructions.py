"""Counts the machine instructions that a CUDA kernel issues, without running it. Needs `nvdisasm`.

A few sample threads are followed through the SASS with their integers worked out, so that loops make their
real number of turns. Floats and loaded data are unknown. Sizes must be static.
"""

import operator
import re
import struct
import subprocess
from collections import Counter
from dataclasses import dataclass
from importlib import metadata

WORD = 2**32 - 1
_FIRST_PARAMETER = 0x210  # its place in the constant bank on sm_90
_LONGEST_WALK = 50_000
_LONGEST_SLOW_PATH = 23  # instructions around the call that an IEEE division makes for rare operands
_CONSTANTS = {"RZ": 0, "URZ": 0, "SRZ": 0, "PT": 1, "UPT": 1}
_LINE = re.compile(r"^(\.L_x_\d+):|^\s+/\*\w+\*/\s+(?:@(\S+) )?([\w.]+) ?([^;]*);", re.MULTILINE)
_PREDICATE = re.compile(r"!?U?P[\dT]")


class Uncountable(Exception):
    """A loop ends on a value that is not known."""


@dataclass(frozen=True)
class Instruction:
    """A line of SASS. A label has no opcode."""

    label: str
    guard: str
    opcode: str
    operands: list[str]


def disassembler():
    """The path of `nvdisasm`, or None unless the package nvidia-cuda-nvdisasm is installed."""
    try:
        return next(
            file for file in metadata.files("nvidia-cuda-nvdisasm") if file.name == "nvdisasm"
        ).locate()
    except metadata.PackageNotFoundError:
        return None


def disassemble(cubin):
    text = subprocess.check_output([disassembler(), "-c", cubin], text=True)
    return [
        Instruction(label, guard, opcode, re.sub(r"\.reuse|[`() ]", "", operands).split(","))
        for label, guard, opcode, operands in _LINE.findall(text)
    ]


def counts(code, blocks, threads, samples=5):
    """How often an average thread meets each opcode. One that is predicated off still takes its slot."""
    total = Counter()
    for share in ((sample + 0.5) / samples for sample in range(samples)):
        total += _Thread(int(blocks * share), 32 * int(threads // 32 * share)).walk(code)
    return {opcode: times / samples for opcode, times in total.items()}


def _signed(word):
    return (word & WORD) - 2 * (word & 2**31)


def _next_word(operand, words=1):
    if operand.startswith("c[0x0]"):
        return f"c[0x0][{int(operand[7:-1], 16) + 4 * words:#x}]"
    return re.sub(r"(?<=R)\d+$", lambda number: str(int(number[0]) + words), operand)


class _Thread:
    """`known` has the registers whose values are known. Reading another raises KeyError."""

    def __init__(self, block, thread):
        self.known = {f"c[0x0][{_FIRST_PARAMETER + 4 * at:#x}]": 0 for at in range(1000)}
        self.known |= {f"R{at}": 0 for at in range(255)} | {"SR_CTAID.X": block, "SR_TID.X": thread}

    def read(self, operand):
        if operand[0] == "!":
            return int(not self.read(operand[1:]))
        if operand[0] in "-~":
            return (~self.read(operand[1:]) & WORD) + (operand[0] == "-")
        if operand.startswith("0x"):
            return int(operand, 16)
        return _CONSTANTS[operand] if operand in _CONSTANTS else self.known[operand]

    def holds(self, predicates):
        """True, False, or None if that is not known."""
        try:
            values = [self.read(predicate) for predicate in predicates if predicate]
        except KeyError:
            return None
        return all(values)

    def walk(self, code):
        labels = {instruction.label: at for at, instruction in enumerate(code)}
        met, at = Counter(), 0
        for _ in range(_LONGEST_WALK):
            instruction, at = code[at], at + 1
            if not instruction.opcode:
                continue
            met[instruction.opcode] += 1
            name = instruction.opcode.split(".")[0]
            if name == "BRA":
                *conditions, label = instruction.operands
                taken = self.holds([instruction.guard, *conditions])
                at = (
                    labels[label]
                    if taken or (taken is None and _skips_call(code[at : labels[label]]))
                    else at
                )
            elif name != "EXIT":
                self.execute(instruction)
            elif self.holds([instruction.guard]):
                return met
        raise Uncountable

    def execute(self, instruction):
        runs, operands = self.holds([instruction.guard]), instruction.operands
        if runs is False:
            return
        name, *modes = instruction.opcode.split(".")
        try:
            written = _RULES[name.removeprefix("U")](self, modes, operands) if runs else {}
        except (LookupError, ValueError):
            written = {}
        if name in ("LOP3", "SHFL") and "P" in operands[0]:
            targets = operands[:2]
        else:
            words = 4 if "128" in modes else 2 if "64" in modes or "WIDE" in modes else 1
            targets = [_next_word(operands[0], word) for word in range(words)]
        for target in targets:
            self.known.pop(target, None)
        self.known |= {target: value & WORD for target, value in written.items()}

    def sources(self, operands):
        """The first four numbers that an instruction reads, and the predicates that it names."""
        predicates = [operand for operand in operands[1:] if _PREDICATE.fullmatch(operand)]
        numbers = [self.read(operand) for operand in operands[1:] if operand not in predicates]
        return [*numbers, 0, 0, 0, 0][:4], predicates


def _skips_call(skipped):
    """For a branch on unknown data: it jumps over a slow path, and otherwise falls through."""
    if not skipped:
        raise Uncountable
    return len(skipped) <= _LONGEST_SLOW_PATH and any("CALL" in each.opcode for each in skipped)


# A rule takes the thread, the opcode's modes and the operands, and returns what the instruction writes.


def _as_typed(modes):
    return (lambda word: word & WORD) if "U32" in modes else _signed


def _move(thread, modes, operands):
    target, source = operands[:2]
    written = {target: thread.read(source)}
    return written | {_next_word(target): thread.read(_next_word(source))} if "64" in modes else written


def _two_halves(thread, modes, operands):
    """The assembler writes some constants as a sum of zero and a pair of halves."""
    if operands[1] != "-RZ":
        return {}
    return {operands[0]: int.from_bytes(struct.pack("<2e", float(operands[4]), float(operands[3])), "little")}


def _predicates_to_register(thread, modes, operands):
    chosen = [bit for bit in range(7) if thread.read(operands[3]) >> bit & 1]
    return {operands[0]: sum(thread.read(f"P{bit}") << bit for bit in chosen)}


def _look_up(thread, operands):
    a, b, c, table = map(thread.read, operands[:4])
    rows = (row for row in range(8) if table >> row & 1)
    return sum(
        (a if row & 4 else ~a) & (b if row & 2 else ~b) & (c if row & 1 else ~c) & WORD for row in rows
    )


def _logic(thread, modes, operands):
    if "P" not in operands[0]:
        return {operands[0]: _look_up(thread, operands[1:])}
    value = _look_up(thread, operands[2:])
    return {operands[0]: value != 0, operands[1]: value}


def _compare(thread, modes, operands):
    (a, b, *_), (_, other, *low) = thread.sources(operands)
    if "EX" in modes and a == b:
        result = thread.read(low[0])
    else:
        result = getattr(operator, modes[0].lower())(*map(_as_typed(modes), (a, b)))
    return {operands[0]: (result or thread.read(other)) if "OR" in modes else (result and thread.read(other))}


def _with_carries(thread, modes, operands, total):
    _, predicates = thread.sources(operands)
    if "X" in modes:
        return {operands[0]: total + sum(map(thread.read, predicates))}
    return {operands[0]: total} | dict(zip(predicates, (total >> 32 > 0, total >> 32 > 1)))


def _add(thread, modes, operands):
    return _with_carries(thread, modes, operands, sum(thread.sources(operands)[0][:3]))


def _multiply_add(thread, modes, operands):
    (a, b, c, _), _ = thread.sources(operands)
    if "WIDE" not in modes and "HI" not in modes:
        return _with_carries(thread, modes, operands, a * b + c)
    typed, target = _as_typed(modes), operands[0]
    total = typed(a) * typed(b) + c + (thread.read(_next_word(operands[-1])) << 32)
    return {target: total >> 32} if "HI" in modes else {target: total, _next_word(target): total >> 32}


def _shift_add(thread, modes, operands):
    (a, b, c, d), _ = thread.sources(operands)
    if "HI" in modes:
        shifted = (_signed(a) << c if "SX32" in modes else (c << 32 | a) << d) >> 32
    else:
        shifted = a << c % 32
    return _with_carries(thread, modes, operands, (shifted & WORD) + b)


def _funnel_shift(thread, modes, operands):
    (low, by, high, _), _ = thread.sources(operands)
    pair = (_signed(high) if modes[1].startswith("S") else high) << 32 | low
    shifted = pair << by if modes[0] == "L" else pair >> by
    return {operands[0]: shifted >> 32 if "HI" in modes else shifted}


def _extreme(adds):
    def rule(thread, modes, operands):
        (a, b, c, _), predicates = thread.sources(operands)
        choose = min if thread.read(predicates[-1]) else max
        return {operands[0]: choose(map(_as_typed(modes), (a + b, c) if adds else (a, b)))}

    return rule


def _select(thread, modes, operands):
    (a, b, *_), (condition,) = thread.sources(operands)
    return {operands[0]: a if thread.read(condition) else b}


_RULES = {
    **dict.fromkeys(("MOV", "R2UR", "S2R", "S2UR", "LDC"), _move),
    "CS2R": lambda thread, modes, operands: _move(thread, ["64"], operands),
    "HFMA2": _two_halves,
    "P2R": _predicates_to_register,
    "LOP3": _logic,
    "PLOP3": lambda thread, modes, operands: {operands[0]: _look_up(thread, operands[2:]) & 1},
    "ISETP": _compare,
    "IADD3": _add,
    "VIADD": _add,
    "IMAD": _multiply_add,
    "LEA": _shift_add,
    "SHF": _funnel_shift,
    "VIMNMX": _extreme(adds=False),
    "VIADDMNMX": _extreme(adds=True),
    "SEL": _select,
}
