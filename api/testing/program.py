"""A program as data: its inputs, statements and outputs, and a rehearsal that says whether it is a fair test.

False alarms are ruled out by construction. Inputs are small dyadic numbers, and a value counts as *exact*
only while float64 gives the same bits, so it cannot depend on the order of a sum. Exact values must match
eager bit for bit, and only they may reach a comparison, a rounding or a half type.
"""

import re
from collections.abc import Callable, Iterable
from dataclasses import dataclass, replace
from functools import lru_cache
from typing import Any

import torch
from torch import Tensor

NAME = re.compile(r"\bv(\d+)\b")
HALVES = (torch.float16, torch.bfloat16)
GLOBALS: dict[str, Any] = {"torch": torch, "F": torch.nn.functional}


@dataclass(frozen=True)
class Input:
    shape: tuple[int, ...]
    dtype: torch.dtype
    seed: int
    order: tuple[int, ...] = ()  # of the dims in memory
    steps: tuple[int, ...] = ()  # for each dim: 0 is expanded, 1 dense, 2 leaves gaps
    offset: int = 0
    between: tuple[int, int] = (-4, 5)
    fill: str = "dyadic"  # or "distinct", or "special" for infinities and NaN too
    grad: str = ""  # "leaf", or "inner" for a tensor with a history

    def make(self, device: str = "cpu") -> tuple[Tensor, Tensor, Tensor]:
        """The tensor, the whole buffer that it lies in, and the leaf that gets its gradient."""
        strides, span = [0] * len(self.shape), 1
        for dim in reversed(self.order or range(len(self.shape))):
            strides[dim] = span * (self.steps[dim] if self.steps else 1)
            span = strides[dim] * max(self.shape[dim], 1) or span
        generator, (low, high) = torch.Generator().manual_seed(self.seed), self.between
        if self.fill == "distinct":
            data = torch.randperm(high - low, generator=generator)[:span] + low
        else:
            data = torch.randint(low, high, (span + self.offset,), generator=generator)
        data = data / 2 if self.dtype.is_floating_point else data > 0 if self.dtype == torch.bool else data
        if self.fill == "special":
            for number in (torch.inf, -torch.inf, torch.nan):
                data[torch.rand(data.shape, generator=generator) < 0.04] = number
        leaf = data.to(device, self.dtype).requires_grad_(self.grad == "inner")
        buffer = leaf.clone()
        tensor = buffer.as_strided(self.shape, strides, self.offset)
        if self.grad != "inner":
            leaf = tensor = tensor.detach().requires_grad_(self.grad == "leaf")
        return tensor, buffer, leaf

    def __repr__(self) -> str:
        plain = vars(Input((), None, None))  # type: ignore[arg-type]
        given = (f"{k}={v!r}" for k, v in vars(self).items() if k == "shape" or v != plain[k])
        return f"Input({', '.join(given)})"


@dataclass(frozen=True)
class Statement:
    """`text` defines `defines`, or else writes to the first name in it.

    Its `manner` is "linear" if exact operands give an exact result and others do no harm, "smooth" if it
    rounds, and "sharp" if a rounding error in an operand could change its result or gradient by a lot.
    """

    text: str
    manner: str = "linear"
    defines: str | None = None

    @property
    def names(self) -> list[str]:
        return [match[0] for match in NAME.finditer(self.text)]

    def __str__(self) -> str:
        return f"{self.defines} = {self.text}" if self.defines else self.text


@dataclass(frozen=True, repr=False)
class Program:
    """`function()` is its Python function, and `arguments(device)` makes its inputs. It prints as Python."""

    inputs: dict[str, Input]
    statements: tuple[Statement, ...]
    outputs: tuple[str, ...]

    def source(self) -> str:
        lines = [*map(str, self.statements), f"return ({''.join(f'{name}, ' for name in self.outputs)})"]
        return "\n    ".join([f"def program({', '.join(self.inputs)}):", *lines]) + "\n"

    def function(self) -> Callable[..., Any]:
        namespace = dict(GLOBALS)
        exec(self.source(), namespace)
        return namespace["program"]

    def arguments(self, device: str = "cpu") -> list[Tensor]:
        return [spec.make(device)[0] for spec in self.inputs.values()]

    def __repr__(self) -> str:
        inputs = "".join(f"{name} = {spec}.make()[0]\n" for name, spec in self.inputs.items())
        return f"{self.source()}{inputs}"

    def _repr_pretty_(self, printer: Any, cycle: bool) -> None:
        printer.text(f"\n{self!r}")

    def resized(self, grow: Callable[[int], int]) -> "Program":
        """The same text on inputs whose sizes above 1 went through `grow`."""
        inputs = {
            name: replace(spec, shape=tuple(grow(n) if n > 1 else n for n in spec.shape))
            for name, spec in self.inputs.items()
        }
        return replace(self, inputs=inputs)


def joined(programs: Iterable[Program]) -> Program:
    """One program that does all of these, so that they share the start of a C++ compiler."""
    inputs: dict[str, Input] = {}
    statements: list[Statement] = []
    outputs: list[str] = []
    for position, program in enumerate(programs):

        def renamed(text: Any, position: int = position) -> Any:
            return text and NAME.sub(lambda match: f"v{int(match[1]) + 1000 * position}", text)

        inputs |= {renamed(name): spec for name, spec in program.inputs.items()}
        statements += [Statement(renamed(s.text), s.manner, renamed(s.defines)) for s in program.statements]
        outputs += map(renamed, program.outputs)
    return Program(inputs, tuple(statements), tuple(outputs))


class Unfair(Exception):
    """Eager rejects a statement, or does not define its result."""


def storage(tensor: Tensor) -> int:
    return tensor.untyped_storage()._cdata


def overlaps_itself(tensor: Tensor) -> bool:
    reach = 0
    for stride, size in sorted(zip(tensor.stride(), tensor.shape)):
        if size > 1 and stride <= reach:
            return True
        reach += stride * max(size - 1, 0)
    return False


@lru_cache(maxsize=4096)
def _compiled(text: Any) -> Any:
    return compile(text, "<statement>", "exec")


class Rehearsal:
    """Runs statements one by one in eager, and keeps track of which storages hold exact values."""

    def __init__(self, inputs: dict[str, Input] | None = None, statements: Iterable[Statement] = ()) -> None:
        self.tensors: dict[str, Tensor] = {}
        self.rounded: set[int] = set()
        self.expanded: set[int] = set()
        for name, spec in (inputs or {}).items():
            self.give(name, spec)
        for statement in statements:
            self.run(statement)

    def give(self, name: str, spec: Input) -> None:
        try:
            self.tensors[name] = spec.make()[0]
        except RuntimeError as error:
            raise Unfair from error
        if overlaps_itself(self.tensors[name]):
            self.expanded.add(storage(self.tensors[name]))

    def is_writable(self, name: str) -> bool:
        """Whether eager defines a write to it, and jit records one: it leaves expanded inputs to eager."""
        tensor = self.tensors[name]
        try:
            fixed = tensor.is_leaf and tensor.requires_grad
        except RuntimeError:  # a view that autograd gave up on when its base was written to
            return False
        return not (fixed or overlaps_itself(tensor) or storage(tensor) in self.expanded)

    def is_exact(self, name: str) -> bool:
        return storage(self.tensors[name]) not in self.rounded

    def run(self, statement: Statement) -> None:
        names = statement.names
        if not all(name in self.tensors for name in names):
            raise Unfair
        operands = {name: self.tensors[name] for name in names}
        target = statement.defines or names[0]
        exact = all(map(self.is_exact, names))
        if statement.manner == "sharp" and not exact:
            raise Unfair
        if not statement.defines:
            written = operands[target]
            shared = any(storage(x) == storage(written) for name, x in operands.items() if name != target)
            if (shared or names.count(target) > 1) and "clone" not in statement.text:
                raise Unfair
            # Autograd rejects this too, except where eager takes a 0-d tensor for a number.
            truncates = not written.is_floating_point() and any(x.requires_grad for x in operands.values())
            if truncates or not self.is_writable(target):
                raise Unfair
        wide = {
            n: x.detach().to(torch.float64 if x.is_floating_point() else x.dtype, copy=True)
            for n, x in operands.items()
        }
        try:
            exec(_compiled(str(statement)), GLOBALS, operands)
            result = operands[target]
            is_view = statement.defines and any(storage(result) == storage(self.tensors[n]) for n in names)
            if result.is_floating_point() and not is_view:
                exec(_compiled(str(statement)), GLOBALS, wide)
        except (RuntimeError, IndexError, ValueError, TypeError) as error:
            raise Unfair from error
        if result.numel() > 400_000 or result.ndim > 5:
            raise Unfair
        if result.is_floating_point() and not is_view:
            self._judge(result, wide[target], exact and statement.manner != "smooth", operands.values())
        elif not (exact or is_view):
            raise Unfair
        self.tensors[target] = result

    def _judge(self, result: Tensor, wide: Tensor, exact: bool, operands: Iterable[Tensor]) -> None:
        values = result.detach().double().nan_to_num(0, 0, 0)
        dyadic = torch.equal(values * 64, (values * 64).round())
        exact = exact and dyadic and torch.equal(values, wide.double().nan_to_num(0, 0, 0))
        if values.numel() and values.abs().max() > (2048 if exact else 64):
            raise Unfair
        if not exact:
            # Where infinities meet rounding, even the order of a formula's terms decides between inf and NaN.
            if any(x.dtype in HALVES or not x.isfinite().all() for x in (result, *operands)):
                raise Unfair
            self.rounded.add(storage(result))
