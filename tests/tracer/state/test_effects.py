"""A call or an object is replayed only if it is known to be pure, or is guarded."""

import abc
import builtins
import collections
import contextvars
import decimal
import enum
import functools
import gc
import importlib
import inspect
import io
import itertools
import json
import logging
import os
import pathlib
import random
import sys
import time
import types
import uuid
import warnings

import numpy as np
import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.nn.utils import parametrize
from torch.testing._internal.distributed.fake_pg import FakeStore

import tracefuse

pytestmark = pytest.mark.filterwarnings("ignore::tracefuse.TracefuseWarning")
X = torch.ones(3)


def jit(fn, **options):
    return tracefuse.jit(fn, executors=["torch"], on_error="raise", **options)


def follows(read, *changes, fullgraph=True):
    """A compiled function that multiplies by `read()` sees each change. Returns that function."""
    g, seen = jit(lambda x: x * read(), fullgraph=fullgraph), []
    for change in (lambda: None, *changes):
        change()
        seen.append(g(X)[0].item())
        assert seen[-1] == g(X)[0].item() == (X * read())[0].item()
    assert len(set(seen)) > 1
    return g


# Files, clocks and random numbers

READERS = {
    "load": (np.save, lambda path: torch.from_numpy(np.load(path))),
    "mapped": (np.save, lambda path: float(np.load(path, mmap_mode="r")[0])),
    "loadtxt": (np.savetxt, lambda path: float(np.loadtxt(path)[0])),
    "fromfile": (lambda path, a: a.tofile(path), lambda path: float(np.fromfile(path)[0])),
    "memmap": (lambda path, a: a.tofile(path), lambda path: float(np.memmap(path, np.float64)[0])),
    "torch": (lambda path, a: torch.save(torch.tensor(a), path), torch.load),
    "FileIO": (np.savetxt, lambda path: float(next(io.FileIO(path)))),
    "mapped open": (np.savetxt, lambda path: float(next(next(map(open, [path]))))),
    "pathlib": (np.savetxt, lambda path: float(pathlib.Path(path).read_text().split()[0])),
    "size": (lambda path, a: pathlib.Path(path).write_bytes(bytes(int(a[0]))), os.path.getsize),
}


@pytest.mark.filterwarnings("ignore::ResourceWarning")
@pytest.mark.parametrize("name", READERS)
def test_a_file_is_read_on_every_call(name, tmp_path):
    (write, read), path = READERS[name], str(tmp_path / "values.npy")
    write(path, np.full(3, 2.0))
    follows(lambda: read(path), lambda: write(path, np.full(3, 3.0)), fullgraph=False)


def test_a_file_that_an_extension_reads(tmp_path):
    safetensors, path = pytest.importorskip("safetensors.numpy"), str(tmp_path / "values")

    def write(name):
        safetensors.save_file({name: np.ones(1)}, path)

    write("a")
    follows(lambda: len(safetensors.safe_open(path, "np").keys()[0]), lambda: write("bb"), fullgraph=False)


DRAW, CLOCKS = random.random, {"wall": time.perf_counter_ns}


@pytest.mark.parametrize(
    "draw",
    [
        lambda: functools.partial(random.random)(),
        lambda: collections.defaultdict(random.random)["key"],
        lambda: next(iter(DRAW, None)),
        lambda: next(iter(CLOCKS["wall"], None)),
        lambda: next(map(os.urandom, [8])),
        lambda: functools.partial(np.random.rand)(),
        lambda: np.random.default_rng().random(),
        lambda: random.Random().random(),
        lambda: uuid.uuid4().hex,
        lambda: torch.Generator().seed(),
    ],
)
def test_numbers_are_drawn_on_every_call(draw):
    g = jit(lambda x: (x + 1, draw()))
    assert len({g(X)[1] for _ in range(3)}) == 3


def test_an_effect_through_a_native_caller_happens_once_for_each_call(capsys):
    g = jit(lambda x: (list(map(print, "ab")), x + 1))
    g(X), g(X)
    assert capsys.readouterr().out == "a\nb\n" * 2


def test_an_effect_that_is_only_named_needs_no_break():
    def f(x, debug=False):
        if debug or isinstance(x, io.BytesIO | np.random.Generator):
            print(time.time(), DRAW(), np.random.rand(), sys.modules.keys(), file=sys.stderr)
        return x + 1, time.time

    assert jit(f, fullgraph=True)(X)[1] is time.time and "print" not in globals()
    assert isinstance(time.time, types.BuiltinFunctionType) and type(sys.modules) is dict


def test_the_collector_runs_on_every_call():
    g, runs = jit(lambda x: (x + 1, gc.collect(0))), []
    g(X)
    gc.callbacks.append(lambda phase, info: runs.append(phase))
    try:
        g(X)
    finally:
        gc.callbacks.pop()
    assert runs


# NumPy's memory


def filled_later(x):
    array = np.zeros(3, np.float32)
    mask = torch.from_numpy(array)
    array[:2] = 1
    return x * mask


def read_back(x):
    array = np.zeros(3, np.float32)
    torch.as_tensor(array).add_(2)
    return x * float(array.sum())


@pytest.mark.parametrize("f", [filled_later, read_back])
def test_a_tensor_shares_the_memory_of_its_array(f):
    assert jit(f)(X).tolist() == f(X).tolist()


def test_a_table_made_by_numpy_needs_no_break():
    def f(x):
        return x * torch.from_numpy(np.log(np.linspace(-1, 1, 3).clip(1e-3))[::1]).float()

    assert jit(f, fullgraph=True)(X).tolist() == f(X).tolist()


# Caches


@pytest.mark.parametrize("size", [None, 1, 8])
def test_a_cache_is_guarded(size):
    source = types.SimpleNamespace(gain=2)
    cached = functools.lru_cache(size)(lambda name: types.SimpleNamespace(gain=source.gain, table=X * 1))
    cached("a")

    def refill():
        source.gain = 5
        cached.cache_clear()
        cached("a")

    follows(
        lambda: cached("a").gain * cached("a").table,
        lambda: setattr(cached("a"), "gain", 3),
        lambda: cached("a").table.mul_(2),
        refill,
    )


def test_a_cleared_cache_is_filled_again_once():
    fills = []

    class Model:
        @staticmethod
        @functools.cache
        def gain():
            fills.append(None)
            return len(fills)

    follows(Model.gain, Model.gain.cache_clear, Model.gain.cache_clear)
    assert len(fills) == 3


def test_other_entries_of_a_cache_do_not_matter():
    square = functools.lru_cache(4)(lambda n: [n * n])
    g = jit(lambda x: x * square(2)[0], fullgraph=True)
    for n in range(3, 12):
        square(n)[0] = 0
        assert g(X)[0] == square(2)[0] == 4
    assert tracefuse.cache_misses(g) == 1


@pytest.mark.parametrize("size", [0, 1])
def test_a_cache_that_is_too_small_is_filled_on_every_call(size):
    fills = []
    cached = functools.lru_cache(size)(lambda n: fills.append(n) or n)
    g = jit(lambda x: x * cached(2) * cached(3))
    g(X), g(X), g(X)
    assert fills == [2, 3] * 3


def test_a_write_to_a_cached_object_is_repeated():
    totals = functools.cache(lambda: {"sum": X * 0})

    def f(x):
        totals()["sum"] = totals()["sum"] + x

    totals()
    g = jit(f, fullgraph=True)
    g(X), g(X), g(X)
    assert totals()["sum"].tolist() == [3, 3, 3]


def test_a_tensor_that_the_first_call_caches_is_an_input_from_then_on():
    positions = functools.cache(lambda n: torch.arange(n))
    g = follows(lambda: positions(3), lambda: positions(3).add_(1), fullgraph=False)
    assert tracefuse.last_prologue_traces(g)[0].arguments == ["x"]


def test_a_cached_class_is_a_singleton():
    class Settings:
        def __init__(self):
            self.gain = torch.ones(())

    settings = functools.cache(Settings)
    follows(lambda: settings().gain, lambda: settings().gain.add_(1), fullgraph=False)


def test_a_cached_property_needs_no_break():
    class Model:
        gain = functools.cached_property(lambda self: 2)

    model = Model()
    follows(lambda: model.gain, lambda: setattr(model, "gain", 3))


def test_parametrize_caches_real_tensors():
    layer = nn.utils.parametrizations.weight_norm(nn.Linear(3, 3))
    g = jit(layer)
    for _ in range(2):
        with parametrize.cached():
            torch.testing.assert_close(g(X), X @ layer.weight.T + layer.bias)
            assert layer.weight is layer.weight and type(layer.weight) is torch.Tensor

    def twice(x):
        with parametrize.cached():
            return layer(layer(x))

    h = jit(twice, fullgraph=True)
    torch.testing.assert_close([h(X) for _ in range(4)], [twice(X)] * 4)
    assert tracefuse.cache_misses(h) == 1


# Modules and libraries


def imported():
    import made_up_settings

    return made_up_settings.GAIN


@pytest.mark.parametrize(
    "read",
    [
        imported,
        lambda: sys.modules["made_up_settings"].GAIN,
        lambda: sys.modules.get("made_up_" + "settings".lower()).GAIN,
        lambda: importlib.import_module("made_up_settings").GAIN,
    ],
)
def test_sys_modules_is_guarded(read, monkeypatch):
    first, second = types.ModuleType("made_up_settings"), types.ModuleType("made_up_settings")
    first.GAIN, second.GAIN = 2, 4
    monkeypatch.setitem(sys.modules, "made_up_settings", first)
    follows(read, lambda: setattr(first, "GAIN", 3), lambda: sys.modules.update(made_up_settings=second))


def test_a_module_that_appears_is_noticed(monkeypatch):
    g = follows(
        lambda: 1 + ("made_up_plugin" in sys.modules),
        lambda: monkeypatch.setitem(sys.modules, "made_up_other", types.ModuleType("other")),
        lambda: monkeypatch.setitem(sys.modules, "made_up_plugin", types.ModuleType("plugin")),
    )
    assert tracefuse.cache_misses(g) == 2


def test_data_and_flags_of_libraries_are_guarded(monkeypatch):
    logger = logging.getLogger("test_effects")
    monkeypatch.setattr(sys, "argv", ["train"])
    monkeypatch.setattr(np, "made_up", {"gain": 1}, raising=False)
    monkeypatch.setattr(logger, "level", logging.INFO)
    follows(lambda: len(sys.argv), lambda: sys.argv.append("--fast"))
    follows(lambda: np.made_up["gain"], lambda: np.made_up.update(gain=2))
    follows(lambda: round(2.5), lambda: monkeypatch.setattr(builtins, "round", lambda x, *digits: 3))
    monkeypatch.setattr(builtins, "round", ROUND)
    follows(lambda: logger.level, lambda: logger.setLevel(logging.ERROR))
    follows(lambda: logger.getEffectiveLevel(), lambda: logger.setLevel(logging.DEBUG))


ROUND = round


@pytest.mark.parametrize(
    ("get", "put", "other"),
    [
        (torch.backends.mha.get_fastpath_enabled, torch.backends.mha.set_fastpath_enabled, False),
        (torch.get_float32_matmul_precision, torch.set_float32_matmul_precision, "medium"),
        (torch.is_warn_always_enabled, torch.set_warn_always, True),
        (torch.is_autocast_cache_enabled, torch.set_autocast_cache_enabled, False),
        (torch.is_anomaly_check_nan_enabled, lambda flag: torch.set_anomaly_enabled(False, flag), False),
        (lambda: np.geterr()["divide"], lambda how: np.seterr(divide=how), "ignore"),
        (lambda: decimal.getcontext().prec, lambda n: setattr(decimal.getcontext(), "prec", n), 5),
    ],
)
def test_a_library_flag_is_read_and_set_on_every_call(get, put, other):
    old = get()
    try:
        follows(lambda: 1 + (get() == other), lambda: put(other), fullgraph=False)
        g = jit(lambda x: (put(other), x + 1))
        for _ in range(3):
            put(old)
            g(X)
            assert get() == other
    finally:
        put(old)


def test_warn_only_determinism_survives():
    def f(x):
        only_warns = torch.is_deterministic_algorithms_warn_only_enabled()
        torch.use_deterministic_algorithms(False, warn_only=only_warns)
        return x + 1

    torch.use_deterministic_algorithms(True, warn_only=True)
    try:
        jit(f)(X)
        assert torch.is_deterministic_algorithms_warn_only_enabled()
    finally:
        torch.use_deterministic_algorithms(False)


def test_a_warning_that_becomes_an_error_is_raised():
    def f(x):
        warnings.warn("old", DeprecationWarning, stacklevel=1)
        return x + 1

    g = jit(f)
    with warnings.catch_warnings(action="ignore"):
        g(X)
    with warnings.catch_warnings(action="error"), pytest.raises(DeprecationWarning):
        g(X)


def test_the_rank_and_size_follow_the_process_group():
    def remake(rank=None, size=None):
        if dist.is_initialized():
            dist.destroy_process_group()
        if size:
            dist.init_process_group("fake", store=FakeStore(), rank=rank, world_size=size)

    try:
        follows(
            lambda: 10 * dist.get_world_size() + dist.get_rank() if dist.is_initialized() else 1,
            *(functools.partial(remake, *group) for group in [(0, 4), (1, 4), (1, 2), ()]),
        )
    finally:
        remake()


# Objects


def test_what_immutable_objects_hold_is_guarded():
    class Preset(enum.Enum):
        FAST = {"gain": 2}  # noqa: RUF012

    class Options:
        gain = 2

    def helper(a=1, *, b=1):
        pass

    options = Options()
    members = frozenset([options])
    follows(lambda: Preset.FAST.value["gain"], lambda: Preset.FAST.value.update(gain=3))
    follows(lambda: sum(member.gain for member in members), lambda: setattr(options, "gain", 3))
    follows(lambda: helper.__kwdefaults__["b"], lambda: helper.__kwdefaults__.update(b=2))
    follows(
        lambda: inspect.signature(helper).parameters["a"].default,
        lambda: setattr(helper, "__defaults__", (2,)),
    )


@pytest.mark.parametrize(
    "read",
    [
        lambda a, b: 1 + (a == b),
        lambda a, b: 1 + (a in [b]),
        lambda a, b: len(repr(a)),
        lambda a, b: len(f"{a}"),
        lambda a, b: len(str([a])),
        lambda a, b: len(json.dumps(a, default=vars)),
    ],
)
def test_a_namespace_that_is_compared_or_shown_is_guarded_whole(read):
    a, b = types.SimpleNamespace(unnamed=1), types.SimpleNamespace(unnamed=1)
    follows(lambda: read(a, b), lambda: vars(a).update(unnamed=100), fullgraph=False)


def test_attributes_of_a_compiled_function():
    @functools.partial(jit, fullgraph=True)
    def f(x):
        f.calls += 1
        return x * f.scale

    f.calls = 0
    for f.scale in (2.0, 3.0, 4.0):
        assert f(X)[0] == f.scale
    assert f.calls == 3


def test_attributes_of_a_tuple():
    class Batch(collections.namedtuple("Batch", "tokens")):
        pass

    def f(batch):
        batch.total = batch.tokens.sum() * batch.gain
        return batch

    g, constant = jit(f, fullgraph=True), Batch(1)
    for gain in (1, 2):
        batch = Batch(X)
        batch.gain = gain
        assert g(batch) is batch and batch.total == 3 * gain
    constant.gain = 1
    follows(lambda: constant.gain, lambda: setattr(constant, "gain", 2))


def test_an_argument_is_not_asked_whether_it_is_training():
    class Config:
        def __getattr__(self, name):
            raise KeyError(name)

    g = jit(lambda x, config: x + 1, fullgraph=True)
    for config in (types.SimpleNamespace(training={"epochs": 3}), Config()):
        assert g(X, config)[0] == 2


def test_a_bound_native_method_guards_its_object():
    items, counter = [1], itertools.count().__next__
    length = items.__len__
    follows(lambda: length(), lambda: items.append(2))
    g = jit(lambda x: x * counter())
    assert [g(X)[0] for _ in range(3)] == [0, 1, 2]


def test_registries_of_classes_and_loggers_are_guarded():
    class Base(abc.ABC):  # noqa: B024
        pass

    class Other:
        pass

    other, kept = Other(), []
    follows(lambda: 1 + isinstance(other, Base), lambda: Base.register(Other))
    follows(
        lambda: len(Other.__subclasses__()), lambda: kept.append(type("Sub", (Other,), {})), fullgraph=False
    )
    follows(
        lambda: logging.getLogger("test_registry").level,
        lambda: logging.getLogger("test_registry").setLevel(5),
    )


def test_an_unset_context_variable_stays_unset():
    variable = contextvars.ContextVar("variable")

    def f(x):
        gain, token = variable.get(5), variable.set(2)
        total = x.sum().item()
        variable.reset(token)
        return x * total * gain

    assert jit(f)(X)[0] == 15 and variable.get(None) is None and variable not in contextvars.copy_context()


# Types and identity


@pytest.mark.parametrize("is_split", [False, True])
@pytest.mark.parametrize(
    "ask",
    [
        lambda value: {torch.Tensor: 1, nn.Parameter: 2, int: 3, float: 4}.get(type(value)),
        lambda value: type(value * 2).__name__,
        lambda value: list(map(type, [value, value + 1])),
        lambda value: (type(type(value)) is type, isinstance(value, type), isinstance(int, type)),
    ],
)
def test_the_type_of_a_value_is_eagers(ask, is_split):
    def f(x, value):
        if is_split:
            time.time()
        return x + 1, ask(value), ask(x.sin())

    g = jit(f, fullgraph=not is_split)
    for value in (X * 2, nn.Parameter(X * 2), 2, 3, 4, 0.5, 0.25, 0.125):
        assert g(X, value)[1:] == f(X, value)[1:]
    assert "type" not in globals()


def test_identity_is_eagers():
    weights = [nn.Parameter(X * n) for n in (1, 2)]
    left_out = {id(weights[1])}
    assert jit(lambda ws: sum(w.sum() for w in ws if id(w) not in left_out))(weights) == 3
    follows(
        lambda: sum(w.sum() for w in weights if id(w) not in left_out).detach(),
        weights.reverse,
        lambda: weights.__setitem__(0, nn.Parameter(X * 5)),
    )
    first, second = [1], [1]
    gains = {id(first): 2, id(second): 3}
    g = jit(lambda x, key: x * gains[id(key)])
    assert (g(X, first)[0], g(X, second)[0]) == (2, 3)


class Plain:
    pass


@pytest.mark.filterwarnings("ignore::tracefuse.TracefuseWarning")
@pytest.mark.parametrize("is_made", [False, True])
@pytest.mark.parametrize("show", [repr, "at {}".format, object.__hash__, builtins.id])
def test_the_address_of_a_fresh_object_is_its_own(show, is_made):
    def fn(x, given):
        value = Plain() if is_made else given
        return x * 2, value, (show(value),)

    compiled = tracefuse.jit(fn, executors=["torch"], on_error="raise")
    for _, value, shown in [compiled(X, Plain()) for _ in range(3)]:
        assert shown == (show(value),)


# Profilers


def test_a_profiler_that_records_stacks_sees_every_kind_of_call():
    def branch(x):
        return x * 2 if x.sum() > 0 else x

    split, whole, cold = jit(branch), jit(torch.sin), jit(torch.cos)
    split(X), whole(X)
    with torch.profiler.profile(with_stack=True):
        results = split(X), whole(X), cold(X)
    torch.testing.assert_close(results, (X * 2, X.sin(), X.cos()))
    assert tracefuse.cache_hits(whole) == 1
    cold(X)
    assert tracefuse.explain(cold).graphs == 1
