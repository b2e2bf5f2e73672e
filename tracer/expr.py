"""Integer expressions, for sizes in traces and for index arithmetic in kernels.

A constant is a plain `int`. Anything else is an `Expr`: a polynomial over variables and floor
divisions, kept in one canonical form. `a % b` is stored as `a - b * (a // b)`, so that splitting
an index and putting it together again cancels by itself.

`==` compares forms. `<`, `>` and `same` compare values: what cannot be proved is decided by the
sizes being recorded, and becomes a guard.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable, Iterable, Iterator, Mapping
from functools import lru_cache
from typing import Any, TypeAlias
from weakref import WeakValueDictionary

_creation_order = itertools.count()


class Atom:
    """A factor that is not taken apart further. Atoms are equal only if they are one object."""

    least: int | None = None
    weight = 1  # of its text, in atoms

    def __init__(self) -> None:
        self.order = next(_creation_order)
        self.variables: tuple[Variable, ...] = ()

    @property
    def expr(self) -> Expr:
        return Expr({(self,): 1})

    def bounds(self) -> tuple[Size | None, Size | None]:
        """The smallest and largest value in terms of sizes alone; None where unknown."""
        return self.expr, self.expr


class Variable(Atom):
    """A size or other integer that is known only at run time.

    `hint` is its value in the call being recorded, and `symint` the recorder's name for it.
    """

    def __init__(self, name: str, hint: int, least: int | None = None, symint: Any = None) -> None:
        super().__init__()
        self.name, self.hint, self.least, self.symint = name, hint, least, symint
        self.variables = (self,)


class Index(Variable):
    """A variable that runs from 0 to `extent - 1`."""

    def __init__(self, name: str, extent: Size) -> None:
        super().__init__(name, hint=0, least=0)
        self.extent = extent

    def bounds(self) -> tuple[Size | None, Size | None]:
        return 0, self.extent - 1


class Quotient(Atom):
    """`dividend // divisor`, for a positive divisor."""

    def __init__(self, dividend: Size, divisor: Size) -> None:
        super().__init__()
        self.dividend, self.divisor = dividend, divisor
        self.weight = 1 + weight(dividend) + weight(divisor)
        self.variables = tuple(dict.fromkeys((*variables(dividend), *variables(divisor))))
        least = _least(bounds(dividend)[0])
        if least is not None and least >= 0:
            self.least = least // divisor if isinstance(divisor, int) else 0

    def bounds(self) -> tuple[Size | None, Size | None]:
        if not any(isinstance(v, Index) for v in self.variables):
            return self.expr, self.expr
        low, high = bounds(self.dividend)
        return None if low is None else low // self.divisor, None if high is None else high // self.divisor


Monomial: TypeAlias = tuple[Atom, ...]


class Expr:
    __slots__ = ("_hash", "_variables", "terms")

    def __init__(self, terms: dict[Monomial, int]) -> None:
        self.terms = terms
        self._hash: int | None = None
        self._variables: tuple[Variable, ...] | None = None

    def __hash__(self) -> int:
        if self._hash is None:
            self._hash = hash(frozenset(self.terms.items()))
        return self._hash

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Expr) and self.terms == other.terms

    def __add__(self, other: Size) -> Size:
        if not isinstance(other, int | Expr):
            return NotImplemented
        return self if other == 0 else _collect((*self.terms.items(), *terms(other).items()))

    def __mul__(self, other: Size) -> Size:
        if isinstance(other, int):
            return Expr({m: c * other for m, c in self.terms.items()}) if other else 0
        if not isinstance(other, Expr):
            return NotImplemented
        return _collect(
            (tuple(sorted(m + n, key=lambda atom: atom.order)), c * d)
            for m, c in self.terms.items()
            for n, d in other.terms.items()
        )

    __radd__ = __add__
    __rmul__ = __mul__

    def __neg__(self) -> Size:
        return self * -1

    def __sub__(self, other: Size) -> Size:
        return self + -other

    def __rsub__(self, other: Size) -> Size:
        return -self + other

    def __floordiv__(self, other: Size) -> Size:
        return _floor_divide(self, other)

    def __rfloordiv__(self, other: Size) -> Size:
        return _floor_divide(other, self)

    def __mod__(self, other: Size) -> Size:
        return self - self // other * other

    def __rmod__(self, other: Size) -> Size:
        return other - other // self * self

    def __ge__(self, other: Size) -> bool:
        return _decide_nonnegative(self - other)

    def __gt__(self, other: Size) -> bool:
        return _decide_nonnegative(self - other - 1)

    def __le__(self, other: Size) -> bool:
        return not self > other

    def __lt__(self, other: Size) -> bool:
        return not self >= other

    def __bool__(self) -> bool:
        return not same(self, 0)

    def __repr__(self) -> str:
        return render(self, _python_atom)


Size: TypeAlias = int | Expr


def terms(size: Size) -> dict[Monomial, int]:
    return size.terms if isinstance(size, Expr) else {(): size} if size else {}


def _collect(items: Iterable[tuple[Monomial, int]]) -> Size:
    total: dict[Monomial, int] = {}
    for monomial, coefficient in items:
        total[monomial] = total.get(monomial, 0) + coefficient
    total = {m: c for m, c in total.items() if c}
    return Expr(total) if any(total) else total.get((), 0)


def partition(size: Size, test: Callable[[Monomial, int], bool]) -> tuple[Size, Size]:
    """The sum of the terms that pass `test`, and the sum of the others."""
    passing = _collect(item for item in terms(size).items() if test(*item))
    return passing, size - passing


def atoms(size: Size) -> Iterator[Atom]:
    return (atom for monomial in terms(size) for atom in monomial)


def weight(size: Size) -> int:
    return sum(atom.weight for atom in atoms(size))


def variables(size: Size) -> tuple[Variable, ...]:
    if not isinstance(size, Expr):
        return ()
    if size._variables is None:
        size._variables = tuple(dict.fromkeys([v for m in size.terms for atom in m for v in atom.variables]))
    return size._variables


def evaluate(size: Size, value_of: Callable[[Variable], Any]) -> Any:
    """`size` with each variable replaced: by numbers, SymInts or other expressions."""
    if isinstance(size, int):
        return size

    def atom_value(atom: Any) -> Any:
        if isinstance(atom, Quotient):
            return evaluate(atom.dividend, value_of) // evaluate(atom.divisor, value_of)
        return value_of(atom)

    return sum(math.prod(map(atom_value, monomial), start=c) for monomial, c in size.terms.items())


def substitute(size: Size, values: Mapping[Any, Size]) -> Size:
    return evaluate(size, lambda v: values.get(v, v.expr))


def hint(size: Size) -> int:
    """The value in the recorded call. For choices that affect speed only: it adds no guard."""
    return evaluate(size, lambda v: v.hint)


def to_symint(size: Size) -> Any:
    def symint(variable: Variable) -> Any:
        if variable.symint is None:
            raise ValueError(f"the value of {size} is needed, and nothing can guard {variable.name}")
        return variable.symint

    return evaluate(size, symint)


@lru_cache(maxsize=4096)
def bounds(size: Size) -> tuple[Size | None, Size | None]:
    """The smallest and largest value over all `Index` values; None where unknown."""
    low: Size | None = 0
    high: Size | None = 0
    for monomial, coefficient in terms(size).items():
        ends: list[Size | None] = [None, None]
        if len(monomial) == 1 or all(atom.least is not None and atom.least >= 0 for atom in monomial):
            for side in (0, 1):
                factors: list[Any] = [atom.bounds()[side] for atom in monomial]
                ends[side] = None if None in factors else math.prod(factors, start=coefficient)
        first, last = ends if coefficient > 0 else ends[::-1]
        low = None if low is None or first is None else low + first
        high = None if high is None or last is None else high + last
    return low, high


def _least(size: Size | None) -> int | None:
    if size is None:
        return None
    total = 0
    for monomial, coefficient in terms(size).items():
        factors: list[Any] = [atom.least for atom in monomial]
        if None in factors or (monomial and coefficient < 0):
            return None
        total += math.prod(factors, start=coefficient)
    return total


def is_nonnegative(size: Size) -> bool:
    """Whether `size >= 0` can be proved."""
    least = _least(bounds(size)[0])
    return least is not None and least >= 0


def is_within(size: Size, extent: Size) -> bool:
    """Whether `0 <= size < extent` can be proved."""
    return is_nonnegative(size) and is_nonnegative(extent - 1 - size)


def _decide_nonnegative(size: Size) -> bool:
    return is_nonnegative(size) or (not is_nonnegative(-size - 1) and bool(to_symint(size) >= 0))


def same(a: Size, b: Size) -> bool:
    difference = a - b
    if isinstance(difference, int):
        return difference == 0
    if is_nonnegative(difference - 1) or is_nonnegative(-difference - 1):
        return False
    return bool(to_symint(difference) == 0)


def divide(dividend: Size, divisor: Size) -> tuple[Size, Size]:
    """`(q, r)` with `dividend == q * divisor + r`, where `q` takes every term that it can."""
    if isinstance(dividend, int) and isinstance(divisor, int):
        return divmod(dividend, divisor)
    leading, scale = max(terms(divisor).items(), key=lambda term: len(term[0]))
    quotient: Size = 0
    for _ in range(len(terms(dividend)) + 1):
        step = _collect(_divisible_terms(dividend, leading, scale))
        if step == 0:
            break
        quotient, dividend = quotient + step, dividend - step * divisor
    return quotient, dividend


def _divisible_terms(size: Size, leading: Monomial, scale: int) -> Iterator[tuple[Monomial, int]]:
    for monomial, coefficient in terms(size).items():
        if monomial and coefficient % scale:
            continue
        rest = list(monomial)
        if all(rest.count(atom) >= leading.count(atom) for atom in leading):
            for atom in leading:
                rest.remove(atom)
            yield tuple(rest), coefficient // scale


def exact_quotient(dividend: Size, divisor: Size) -> Size | None:
    quotient, remainder = divide(dividend, divisor)
    return quotient if remainder == 0 else None


def ceil_divide(dividend: Size, divisor: Size) -> Size:
    return (dividend + divisor - 1) // divisor


_quotients: WeakValueDictionary[tuple[Size, Size], Quotient] = WeakValueDictionary()


@lru_cache(maxsize=4096)
def _floor_divide(dividend: Size, divisor: Size) -> Size:
    whole, rest = divide(dividend, divisor)
    if rest == 0 or is_within(rest, divisor):
        return whole
    if isinstance(divisor, int):
        # (g * a + b) // (g * c) is a // c where 0 <= b < g.
        factors = {math.gcd(c, divisor) for monomial, c in terms(rest).items() if monomial}
        for factor in sorted(factors - {1}, reverse=True):
            coarse, fine = divide(rest, factor)
            if is_within(fine, factor):
                return whole + coarse // (divisor // factor)
    for monomial, coefficient in terms(rest).items():
        # (a // b + c) // d is (a + b * c) // (b * d).
        inner = monomial[0] if len(monomial) == 1 else None
        if coefficient == 1 and isinstance(inner, Quotient):
            others = rest - inner.expr
            if not any(isinstance(atom, Quotient) for atom in atoms(others)):
                return whole + (inner.dividend + others * inner.divisor) // (inner.divisor * divisor)
    return whole + _quotients.setdefault((rest, divisor), Quotient(rest, divisor)).expr


def render(size: Size, spell: Callable[[Any], str]) -> str:
    """Text for `size`, in the syntax that Python and C share. `spell` names an atom."""
    text = ""
    for monomial, coefficient in sorted(terms(size).items(), key=lambda term: (not term[0], term[1] < 0)):
        factors = sorted(map(spell, monomial))
        if abs(coefficient) != 1 or not monomial:
            factors.append(str(abs(coefficient)))
        minus, plus = (" - ", " + ") if text else ("-", "")
        text += (minus if coefficient < 0 else plus) + " * ".join(factors)
    return text or "0"


def _python_atom(atom: Any) -> str:
    return f"(({atom.dividend}) // ({atom.divisor}))" if isinstance(atom, Quotient) else atom.name
