"""Guards cover what a run read: values that it ignores or passes on may change freely."""

import copy
import dataclasses
import datetime
import json
import operator
import pathlib
import random
import re
import struct
import sys
import types
import uuid
from collections.abc import Iterable, Mapping

import numpy as np
import pytest
import torch
from torch.utils._pytree import tree_leaves, tree_map_only

import tracefuse

X = torch.arange(3.0)
DEFAULT = "default"


def jit(fn, **options):
    return tracefuse.jit(fn, **{"executors": ["torch"], "on_error": "raise", "fullgraph": True, **options})


@dataclasses.dataclass
class Batch:
    x: torch.Tensor
    extra: object


EXTRAS = {
    "name": lambda i: f"{i}.png",
    "id": lambda i: 1000 + i,
    "names": lambda i: [f"{i}-{j}.png" for j in range(1 + i)],
    "ids": lambda i: tuple(range(i, 2 * i + 1)),
    "records": lambda i: [{f"key{i}": (str(i), None if i % 2 else 1.5)}],
    "boxes": lambda i: [torch.ones(j, 4) for j in range(i)],
    "targets": lambda i: [{"boxes": torch.ones((i + j) % 3, 4)} for j in range(4)],
    "array": lambda i: np.arange(i),
    "numpy id": lambda i: np.int64(i),
    "path": lambda i: pathlib.Path(f"{i}.png"),
    "time": lambda i: datetime.datetime(2000 + i, 1, 1),
    "uuid": lambda i: uuid.UUID(int=i),
}
HOLDERS = {
    "dict": (lambda extra: {"x": X, "extra": extra}, lambda b: (b["x"] * 2, b["extra"])),
    "tuple": (lambda extra: (X, extra), lambda b: (b[0] * 2, b[1])),
    "dataclass": (lambda extra: Batch(X, extra), lambda b: (b.x * 2, b.extra)),
    "namespace": (lambda extra: types.SimpleNamespace(x=X, extra=extra), lambda b: (b.x * 2, b.extra)),
    "moved": (
        lambda extra: {"x": X, "extra": extra},
        lambda b: [v * 2 if torch.is_tensor(v) or hasattr(v, "to") else v for v in dict(**b).values()],
    ),
}


@pytest.mark.parametrize(
    ("holder", "extra"),
    [*(("dict", extra) for extra in EXTRAS), *((h, "names") for h in list(HOLDERS)[1:]), ("moved", "array")],
)
def test_a_value_that_is_only_passed_on_may_change(holder, extra):
    make, f = HOLDERS[holder]
    g = jit(f)
    for i in range(6):
        value = EXTRAS[extra](i)
        batch = make(value)
        y, returned = g(batch)
        assert torch.equal(y, X * 2) and (returned == value if extra == "id" else returned is value)
        assert f(batch)[1] is value
    assert tracefuse.cache_misses(g) <= 2


def number_or(text):
    try:
        return int(text)
    except (TypeError, ValueError):
        return -1


def joined(names):
    try:
        return len("".join(names))
    except Exception:
        return -1


def matched(names):
    match names:
        case [_, _]:
            return 2
        case str():
            return 1
    return 0


READS = {
    "len": len,
    "iteration": lambda v: sum(len(name) for name in v),
    "equality": lambda v: v == ["3", "3", "3"],
    "membership": lambda v: "2" in v,
    "substring": lambda v: v[0] in "345",
    "repr": lambda v: len(repr(v)),
    "format": lambda v: len(f"{v[0]:>3}{v}"),
    "percent": lambda v: ("%s" % v[0]) == "3",  # noqa: UP031
    "truth": lambda v: bool(v[2:]),
    "key": lambda v: {"3": 5}.get(v[0], 0),
    "caught": lambda v: number_or(v[0]),
    "caught in C": joined,
    "match": matched,
    "copy": lambda v: len(copy.copy(v)),
    "deepcopy": lambda v: copy.deepcopy(v)[0] == "3",
    "json": lambda v: len(json.dumps(v)),
    "regex": lambda v: re.match("[34]", v[0]) is None,
    "pytree": lambda v: len(tree_leaves({"v": v})),
    "concatenation": lambda v: len(["a"] + v) + len("a" + v[0]),  # noqa: RUF005
    "unpacking": lambda v: (lambda *names: len(names))(*v),
}


@pytest.mark.parametrize("read", READS)
def test_a_value_that_is_read_stays_guarded(read):
    def f(batch):
        return batch["x"] + READS[read](batch["names"])

    g = jit(f)
    for names in (["1"], ["2"], ["3"], ["2", "2"], ["3", "3", "3"], ["44", "2"], ["1"]):
        assert torch.equal(g({"x": X, "names": names}), f({"x": X, "names": names}))


def test_types_are_seen_and_guarded():
    def f(x, v):
        tests = (
            isinstance(v, str),
            type(v) is list,
            isinstance(v, Iterable),
            isinstance(v, Mapping),
            callable(v),
        )
        return x + 1, tests, hasattr(v, "to"), v is None

    g = jit(f)
    for value in ("a1", "b1", "c1", ["a"], ["b", "c"], None, {"k": 1}, {"l": 2}, "d1"):
        assert g(X, value)[1:] == f(X, value)[1:]
    assert tracefuse.cache_misses(g) == 5


@pytest.mark.parametrize("same", [lambda a, b: a is b, operator.is_])
def test_identity_is_seen(same):
    def f(x, a, b):
        return x + (a is DEFAULT) + 2 * same(a, b)

    g, shared = jit(f), ["s"]
    pairs = [("p1", "q1"), ("p2", "q2"), (DEFAULT, "q3"), ("r1", "r1"), ("p4", "q4"), ("p5", "q5")]
    for a, b in [*pairs, (["a"], ["b"]), (["c"], ["d"]), (shared, shared)]:
        assert torch.equal(g(X, a, b), f(X, a, b))


def test_only_the_part_that_is_read_is_guarded():
    def f(batch):
        return batch["x"] * len(batch["meta"]["files"]) + (batch["meta"]["split"] == "train")

    g = jit(f)
    for i in range(12):
        batch = {"x": X, "meta": {"files": [f"{i}a", f"{i}b"], "split": "train" if i < 8 else "test"}}
        assert torch.equal(g(batch), f(batch))
    assert tracefuse.cache_misses(g) == 3


def test_a_value_is_stored_and_a_written_list_is_written():
    state = types.SimpleNamespace(last=None)

    def f(x, names, log):
        state.last = names
        log.append("seen")
        return x + 1

    g = jit(f)
    for i in range(6):
        names, log = [str(i)] * i, [f"log{i}"]
        g(X, names, log)
        assert state.last is names and log == [f"log{i}", "seen"]
    assert tracefuse.cache_misses(g) <= 3


def test_a_tensor_that_turns_up_in_a_list_is_found():
    def f(batch):
        return tree_map_only(torch.Tensor, torch.neg, batch)

    g = jit(f)
    for extra in (["a1"], ["b1"], ["c1", "d1"], [X]):
        result = g({"x": X, "extra": extra})
    assert torch.equal(result["extra"][0], -X)


def test_ints_are_unread_when_they_may_not_vary():
    g = jit(lambda batch: batch["x"] * batch["k"], dynamic=False)
    for i in range(6):
        assert torch.equal(g({"x": X, "id": 100 + i, "k": 2 + i // 5}), X * (2 + i // 5))
    assert tracefuse.cache_misses(g) == 3


def test_a_batch_in_a_variable_of_the_script():
    batch = None
    g = jit(lambda: batch["x"] + 1)
    for i in range(6):
        batch = {"x": X + i, "files": [f"{i}.png"]}
        assert torch.equal(g(), X + i + 1)
    assert tracefuse.cache_misses(g) == 2


@pytest.mark.parametrize("kind", [list, tuple])
def test_a_table_is_indexed_on_each_call(cpu, kind):
    schedule = types.SimpleNamespace(sigmas=kind(0.9**i for i in range(30)))
    widths = [1 + i % 3 for i in range(30)]

    def f(x, step):
        sigmas = schedule.sigmas
        return x * (sigmas[step + 1] - sigmas[step]) / max(sigmas) + widths[-step] / len(sigmas) + sigmas[0]

    g = cpu.jit(f)
    for step in range(29):
        torch.testing.assert_close(g(X, step), f(X, step))
    assert tracefuse.cache_misses(g) == 2
    with pytest.raises(IndexError):
        g(X, 29)
    widths[-5] = 7
    schedule.sigmas = kind(0.5**i for i in range(30))
    for step in range(29):
        torch.testing.assert_close(g(X, step), f(X, step))
    assert tracefuse.cache_misses(g) <= 4


def test_a_table_that_is_written_is_no_table():
    def f(x, table, step):
        table[0] = 9.0
        return x * table[step]

    g = jit(f)
    for step in (1, 2, 3, 0):
        table = [0.5, 1.5, 2.5, 3.5]
        assert torch.equal(g(X, table, step), X * table[step]) and table[0] == 9.0


def test_a_slice_moves(cpu):
    g, x = cpu.jit(lambda x, window: x[window].exp()), torch.randn(40, 3)
    for i in range(2, 20):
        torch.testing.assert_close(g(x, slice(i, 2 * i)), x[i : 2 * i].exp())
    assert tracefuse.cache_misses(g) == 2


def test_native_state_in_a_branch_that_is_not_taken():
    weights, randrange = np.arange(3.0), random.randrange

    def f(x, training):
        return x * weights[1] + randrange(1) if training else x + 1

    assert torch.equal(jit(f)(X, False), X + 1)
    with pytest.raises(tracefuse.GraphBreakError):
        jit(f)(X, True)


def test_an_unread_object_may_be_a_librarys():
    def f(x, file):
        return x + (file is sys.__stdout__)

    g = jit(f, fullgraph=False)
    with open(__file__) as other:
        for file in (other, sys.__stdout__, other):
            assert torch.equal(g(X, file), f(X, file))


def test_subclasses_are_guarded():
    class Plugin:
        weight = 1

    g = jit(lambda x: x * sum(cls.weight for cls in Plugin.__subclasses__()))
    first = type("First", (Plugin,), {"weight": 2})
    assert torch.equal(g(X), X * 2)
    first.weight = 3
    assert torch.equal(g(X), X * 3)
    second = type("Second", (Plugin,), {})
    assert torch.equal(g(X), X * (3 + second.weight))


def packed(name):
    try:
        return struct.pack("2s", name)
    except struct.error:
        return None


@pytest.mark.parametrize(
    ("read", "kind"), [(lambda name: json.dumps([name], default=lambda _: "?"), str), (packed, str.encode)]
)
def test_native_code_that_forgives_another_type_gets_the_value(read, kind):
    g = jit(lambda x, name: (x + 1, read(name)))
    for name in map(kind, ("a1", "b1", "c1", "d1")):
        assert g(X, name)[1] == read(name)


def test_the_identity_of_an_unread_tuple_is_seen():
    usual = (1, 2)
    g = jit(lambda x, shape: x + (shape is usual))
    for shape in ((3,), (4, 5), (6, 7), (8, 9), usual, (5, 5)):
        assert torch.equal(g(X, shape), X + (shape is usual))
