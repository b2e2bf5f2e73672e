"""A program while it is being drawn, and the choices that its statements are made of."""

import math
from collections.abc import Callable, Sequence
from dataclasses import replace
from random import Random
from typing import Any

import torch
from torch import Tensor

from .program import HALVES, Input, Rehearsal, Statement, Unfair, storage

FLOATS = (torch.float32,) * 6 + (torch.float64,)
OTHERS = (torch.int64, torch.int64, torch.int32, torch.int16, torch.int8, torch.uint8, torch.bool)
SMALL = (1, 2, 2, 3, 3, 4, 4, 5, 6, 7, 8)
MEDIUM = (9, 12, 16, 17, 24, 32, 33, 40, 64, 67)
LARGE = (128, 130, 257, 512, 1000, 1025, 2052, 4100)
MAKERS: list[tuple[int, Callable[..., str], str, bool]] = []  # weight, maker, manner, whether it writes


class Drawing:
    def __init__(self, random: Random) -> None:
        self.random = random
        self.pick: Callable[[Any], Any] = random.choice
        self.inputs: dict[str, Input] = {}
        self.statements: list[Statement] = []
        self.rehearsal = Rehearsal()
        self.count = 0
        self.trains = self.chance(0.7)
        self.special = not self.trains and self.chance(0.2)
        self.floats = FLOATS + HALVES * 4 if self.chance(0.25) else FLOATS

    def chance(self, share: float) -> bool:
        return self.random.random() < share

    def name(self) -> str:
        self.count += 1
        return f"v{self.count - 1}"

    def shape(self) -> tuple[int, ...]:
        shape = [self.pick(SMALL) for _ in range(self.pick((0, 1, 1, 2, 2, 2, 2, 2, 3, 3, 3, 3, 4)))]
        for sizes, share in ((MEDIUM, 0.5), (MEDIUM, 0.3), (LARGE, 0.08), ((0,), 0.04)):
            if shape and self.chance(share):
                shape[self.random.randrange(len(shape))] = self.pick(sizes)
        return tuple(shape) if math.prod(shape) < 100_000 else self.shape()

    def dtype(self) -> torch.dtype:
        return self.pick(self.floats if self.chance(0.8) else OTHERS)

    def input(self, shape: Sequence[int], dtype: torch.dtype, **given: Any) -> str:
        name, rank = self.name(), len(shape)
        spec = Input(tuple(shape), dtype, self.random.randrange(1000), **given)
        if spec.fill != "distinct":
            spec = replace(
                spec,
                order=tuple(self.random.sample(range(rank), rank)) if self.chance(0.3) else (),
                steps=tuple(self.pick((0, 1, 1, 2)) for _ in shape) if self.chance(0.2) else (),
                offset=self.pick((0, 0, 0, 1, 3)),
            )
        if dtype.is_floating_point:
            grad = self.pick(("leaf", "leaf", "inner", "")) if self.trains else ""
            spec = replace(spec, grad=grad, fill="special" if self.special else "dyadic")
        self.inputs[name] = spec
        self.rehearsal.give(name, spec)
        return name

    def __getitem__(self, name: str) -> Tensor:
        return self.rehearsal.tensors[name]

    def operand(self) -> str:
        """Mostly a recent tensor, so that programs are deep, else any, so that they branch."""
        defined = [s.defines or s.names[0] for s in self.statements]
        return self.pick(defined[-2:] if defined and self.chance(0.6) else [*self.rehearsal.tensors])

    def partner(
        self, shape: Sequence[int], dtype: torch.dtype | None = None, within: bool = True, apart: Any = None
    ) -> str:
        """A tensor that broadcasts to `shape` (with it, unless `within`), and is no view of `apart`."""

        def fits(other: Tensor) -> bool:
            pairs = zip(reversed(other.shape), reversed(shape))
            agree = all(a in (1, b) or (b == 1 and not within) for a, b in pairs)
            return agree and (other.ndim <= len(shape) or not within) and dtype in (None, other.dtype)

        found = [name for name, other in self.rehearsal.tensors.items() if fits(other)]
        if found and self.chance(0.7):
            name = self.pick(found)
            return f"{name}.clone()" if apart and storage(self[name]) == storage(self[apart]) else name
        shape = [1 if self.chance(0.2) else size for size in shape][self.pick((0, 0, 0, 1, 2)) :]
        return self.input(shape, dtype or self.dtype())

    def filling(self, shape: Sequence[int], x: str) -> str:
        """A tensor of exactly `shape`, with the dtype of `x`."""
        return f"{self.partner(shape, self[x].dtype, apart=x)}.expand({tuple(shape)})"

    def dim(self, x: str, extra: int = 0) -> int:
        rank = max(self[x].ndim + extra, 1)
        return self.random.randrange(-rank, rank)

    def sized_dim(self, x: str) -> tuple[int, int]:
        dim = self.dim(x)
        return dim, self[x].shape[dim]

    def dims(self, x: str) -> tuple[int, ...]:
        rank = max(self[x].ndim, 1)
        return tuple(self.random.sample(range(rank), min(rank, self.pick((1, 1, 1, 2, 2, 3, 4)))))

    def number(self) -> float:
        return self.pick((2, 3, -1, 1, 0, 0.5, -1.5, 2.0))

    def slice(self, size: int) -> str:
        start, stop = sorted(self.random.sample(range(size + 2), 2))
        start = self.pick(("", start, start - size if start < size else start))
        stop = self.pick(("", stop, stop - size if stop < size else stop))
        return f"{start}:{stop}{self.pick(('', '', '', ':2', ':3'))}"

    def indices(self, shape: Sequence[int], size: int, negative: bool = False, distinct: bool = False) -> str:
        between = (-size if negative and not distinct else 0, max(size, 1))
        return self.input(shape, torch.int64, between=between, fill="distinct" if distinct else "dyadic")

    def index(self, x: str, tensors: bool = False, distinct: bool = False) -> str:
        """The text between brackets. With `distinct` it names no element twice."""
        shape, items = self[x].shape, []
        length = self.random.randint(1, max(1, min([*shape, 6])))
        for size in shape:
            if tensors and size and self.chance(0.5):
                sizes = (
                    (length,) if distinct else self.pick(((length,), (length,), (2, 1), (3, length), (1,)))
                )
                spelled = str(self.random.sample(range(size), length))
                items.append(spelled if self.chance(0.15) else self.indices(sizes, size, True, distinct))
            elif size and self.chance(0.25):
                items.append(str(self.random.randrange(-size, size)))
            else:
                items.append(self.pick((":", self.slice(size), self.slice(size))))
        cut = self.random.randint(0, len(items))
        items = self.pick((items, items, items[: cut + 1], ["...", *items[cut:]]))
        if self.chance(0.15):
            items.insert(self.random.randint(0, len(items)), "None")
        return ", ".join(items) or "..."

    def step(self) -> None:
        _, maker, manner, writes = self.random.choices(MAKERS, [weight for weight, *_ in MAKERS])[0]
        x, inputs = self.operand(), dict(self.inputs)
        if writes and self.statements and not self.statements[-1].defines and self.chance(0.3):
            x = self.statements[-1].names[0]
        if writes and not self.rehearsal.is_writable(x):
            return
        try:
            statement = Statement(maker(self, x), manner, None if writes else self.name())
            self.rehearsal.run(statement)
            self.statements.append(statement)
        except (Unfair, IndexError, ValueError):
            self.inputs = inputs
            self.rehearsal = Rehearsal(inputs, self.statements)
