"""The watcher, driven by a minimal recorder that replays torch calls one by one."""

import collections
import contextvars
import copy
import dataclasses
import functools
import logging
import os
import random
import sys
import threading
import time
import types
import warnings

import numpy as np
import pytest
import torch
from torch import nn
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.overrides import TorchFunctionMode
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

from tracefuse.tracer.errors import Unsupported
from tracefuse.tracer.state import StandIns, Watcher
from tracefuse.tracer.torch_private import FakeTensor, FakeTensorMode, pytree


class Recording(TorchFunctionMode):
    def __init__(self, fn, args, kwargs, symbolic=(), dynamic=()):
        super().__init__()
        self.fake_mode, self.inputs, self.calls = FakeTensorMode(), {}, []
        self.watcher = Watcher(fn, args, kwargs, StandIns(self.stand_in, symbolic))
        with self.fake_mode, self, self.watcher:
            result = fn(*self.watcher.args, **self.watcher.kwargs)
        self.leaves, self.epilogue = self.watcher.finish(result, lambda v: isinstance(v, FakeTensor))
        self.prologue = self.watcher.prologue(list(self.inputs), dynamic)

    def stand_in(self, leaf, path):
        if path not in self.inputs:
            with torch._C.DisableTorchFunction():
                self.inputs[path] = self.fake_mode.from_tensor(torch.as_tensor(leaf))
        return self.inputs[path]

    def swap(self, tensor):
        return (
            tensor if isinstance(tensor, FakeTensor) else self.stand_in(tensor, self.watcher.path_of(tensor))
        )

    def __torch_function__(self, func, types, args=(), kwargs=None):
        self.watcher.pause()
        try:
            args, kwargs = pytree.tree_map_only(torch.Tensor, self.swap, (args, kwargs or {}))
            if func == torch.Tensor.grad.__get__:
                path = next(path for path, fake in self.inputs.items() if fake is args[0])
                grad, path = self.watcher.grad_of(path)
                return grad if grad is None else self.stand_in(grad, path)
            out = func(*args, **kwargs)
            self.calls.append((func, args, kwargs, out))
            return out
        finally:
            self.watcher.resume()

    def replay(self, inputs, context):
        real = {id(fake): value for fake, value in zip(self.inputs.values(), inputs)}
        for func, args, kwargs, out in self.calls:
            args, kwargs = pytree.tree_map_only(FakeTensor, lambda t: real[id(t)], (args, kwargs))
            real.update(zip(map(id, pytree.tree_leaves(out)), pytree.tree_leaves(func(*args, **kwargs))))
        return self.epilogue.run(context, [real[id(leaf)] for leaf in self.leaves])


class Jit:
    def __init__(self, fn, **options):
        self.fn, self.options, self.recordings = fn, options, []

    def __call__(self, *args, **kwargs):
        for recording in self.recordings:
            if found := recording.prologue.check(args, kwargs):
                return recording.replay(*found)
        recording = Recording(self.fn, args, kwargs, **self.options)
        self.recordings.append(recording)
        assert recording.prologue.misses(args, kwargs) == []
        return recording.replay(*recording.prologue.check(args, kwargs))


X = torch.arange(3.0)
GAIN, STEP = 2.0, 0
SCALE = contextvars.ContextVar("scale", default=1.0)


def misses(fn, first, second, **options):
    found = Recording(fn, first, {}, **options).prologue.misses(second, {})
    return [(miss.path, miss.kind) for miss in found]


@pytest.mark.parametrize(
    ("first", "second", "expected"),
    [
        (X, X + 1, []),
        (X, torch.ones(4), [("a", "shape")]),
        (X, X.double(), [("a.dtype", "other")]),
        (X, torch.ones(6)[::2], [("a.stride()", "other")]),
        (X, X.clone().requires_grad_(), [("a.requires_grad", "other")]),
        (X, X.to("meta"), [("a.device", "other")]),
        (X.cfloat(), X.cfloat().conj(), [("a.is_conj()", "other")]),
        (X, None, [("type(a)", "other")]),
        (1, 2, [("a", "number")]),
        (1, 1.0, [("a", "other")]),
        (1, True, [("a", "other")]),
        (0.0, -0.0, [("a", "number")]),
        (float("nan"), float("nan"), []),
        ({"k": [X, 1]}, {"k": [X + 1, 1]}, []),
        ({"k": [X, 1]}, {"k": [X, 2]}, [("a['k'][1]", "number")]),
        ([X], [X, X], [("len(a)", "other")]),
        ((X, X), (X, X + 1), [("whether a[1] is a[0]", "other")]),
        ((X, X + 1), (X, X), [("the metadata and aliasing of the tensors", "other")]),
    ],
)
def test_arguments_are_guarded_by_structure(first, second, expected):
    assert misses(lambda a: a, (first,), (second,)) == expected


def test_dynamic_tensors_keep_only_their_rank():
    assert misses(lambda a: a, (X,), (torch.ones(9)[::2],), dynamic={"a"}) == []
    assert misses(lambda a: a, (X,), (torch.ones(3, 1),), dynamic={"a"}) == [("a", "shape")]


def test_only_named_globals_matter(monkeypatch):
    f = Jit(lambda x: x * GAIN)
    f(X)
    monkeypatch.setitem(globals(), "STEP", 5)
    f(X)
    assert len(f.recordings) == 1
    monkeypatch.setitem(globals(), "GAIN", 3.0)
    assert_close(f(X), X * 3)


class Slotted:
    __slots__ = ("factor",)


def test_every_kind_of_state_is_guarded(monkeypatch):
    class Model(nn.Module):
        shared = 1

        def helper(self, x, by=1):
            return x * by

        def forward(self, x):
            x = (
                self.helper(self.linear(x))
                * self.shared
                * self.slotted.factor
                * config.x
                * cell
                * SCALE.get()
            )
            x = x * sum(self.numbers) * len(self.tags) * next(iter(self.order.values()))
            x = x * getattr(self, "late", 1) * getattr(self, f"level{len(self.numbers)}", 1)
            return x * int(os.environ.get("TRACEFUSE_TEST", "1")) * getattr(self.linear.weight, "boost", 1)

    model, config, cell = Model(), types.ModuleType("config"), 1
    model.linear, model.slotted, model.numbers, model.tags = nn.Linear(3, 3), Slotted(), [1], {"a"}
    model.slotted.factor, config.x, model.order = 1, 1, collections.OrderedDict(a=1, b=2)

    def rebind():
        nonlocal cell
        cell = 2

    changes = [
        rebind,
        lambda: setattr(Model, "shared", 2),
        lambda: setattr(model.slotted, "factor", 2),
        lambda: setattr(config, "x", 2),
        lambda: setattr(model, "late", 2),
        lambda: setattr(model, "level1", 3),
        lambda: model.numbers.append(1),
        lambda: model.tags.add("b"),
        lambda: model.order.move_to_end("a"),
        lambda: setattr(Model.helper, "__defaults__", (2,)),
        lambda: setattr(Model, "helper", lambda self, x: -x),
        lambda: model.linear.register_forward_hook(lambda module, args, out: out + 1),
        lambda: setattr(model.linear.weight, "boost", 2),
        lambda: monkeypatch.setenv("TRACEFUSE_TEST", "2"),
        lambda: monkeypatch.setattr(nn.functional, "linear", lambda x, w, b: x + b),
        lambda: SCALE.set(2.0),
    ]

    def check():
        f = Jit(model)
        f(X)
        for count, change in enumerate(changes, 2):
            change()
            assert_close(f(X), model(X))
            assert_close(f(X), model(X))
            assert len(f.recordings) == count

    contextvars.copy_context().run(check)


def test_global_module_hooks_are_guarded():
    f = Jit(nn.Identity())
    f(X)
    with nn.modules.module.register_module_forward_hook(lambda module, args, out: out + 1):
        assert_close(f(X), X + 1)


@pytest.mark.parametrize(
    "context",
    [
        torch.no_grad,
        torch.inference_mode,
        lambda: torch.autocast("cpu"),
        lambda: sdpa_kernel(SDPBackend.MATH),
        lambda: torch.device("meta"),
        torch.autograd.forward_ad.dual_level,
        FakeTensorMode,
    ],
)
def test_torch_settings_are_guarded(context):
    prologue = Recording(lambda x: x + 1, (X,), {}).prologue
    with context():
        assert prologue.check((X,), {}) is None
    assert prologue.check((X,), {}) is not None


def test_context_managers_and_local_classes_are_recorded_once():
    def f(x):
        @dataclasses.dataclass
        class Pair:
            left: torch.Tensor

        with torch.no_grad(), torch.autocast("cpu"), sdpa_kernel(SDPBackend.MATH):
            x = Pair(x + 1).left
        logging.getLogger("quiet").debug("not emitted")
        return checkpoint(torch.sin, x, use_reentrant=False)

    assert Recording(f, (X,), {}).prologue.check((X,), {}) is not None


def test_state_tensors_are_fetched_on_each_call():
    model = nn.Sequential(nn.Linear(3, 2))
    f = Jit(model)
    f(X)
    model[0].weight = nn.Parameter(torch.ones(2, 3))
    assert_close(f(X), model(X))
    assert [list(r.inputs) for r in f.recordings] == [["input", "self[0].weight", "self[0].bias"]]
    model[0].bias.data = torch.ones(1)
    assert [str(m) for m in f.recordings[0].prologue.misses((X,), {})] == [
        "the shape of self[0].bias changed from (2) to (1)"
    ]


def test_recurrent_state_hits_the_cache():
    state = types.SimpleNamespace(h=X, pair=[X + 1, (X + 2,)])

    def step(x):
        state.h = state.h + x
        state.pair = [state.pair[1][0] * 1, (state.pair[0] * 1,)]

    f = Jit(step)
    for _ in range(3):
        f(torch.ones(3))
    assert_close((state.h, state.pair), (X + 3, [X + 2, (X + 1,)]))
    assert len(f.recordings) == 1


def test_writes_happen_once_per_call():
    log, counts, seen, calls = [], {"n": 0, "old": 1}, set(), 0

    def step(x):
        nonlocal calls
        calls += 1
        log.append(x + calls)
        counts["n"] += 1
        counts.pop("old", None)
        seen.add(calls)

    f = Jit(step)
    for _ in range(3):
        f(X)
    assert_close(log, [X + 1, X + 2, X + 3])
    assert (counts, seen, calls) == ({"n": 3}, {1, 2, 3}, 3)


@pytest.mark.parametrize("error", [ValueError, KeyboardInterrupt])
def test_an_error_leaves_no_trace(error):
    batch, log = {"x": [X]}, []

    def f(batch):
        log.append(batch.pop("x")[0] + 1)
        torch.set_grad_enabled(False)
        raise error

    with pytest.raises(error):
        Recording(f, (batch,), {})
    assert batch["x"][0] is X and log == [] and torch.is_grad_enabled()


def test_results_are_rebuilt_with_sharing_and_cycles():
    Pair, existing = collections.namedtuple("Pair", "a b"), [1]

    def f(x, given):
        shared = [x + 1]
        shared.append(shared)
        box = Slotted()
        box.factor = x.max(0)
        return Pair(shared, shared), box, x.shape, existing, given, collections.deque([x], 2)

    g = Jit(f)
    first, given = g(X, {}), {}
    pair, box, shape, old, passed, queue = g(X + 1, given)
    assert pair.a is pair.b is pair.a[1] and pair.a is not first[0].a
    assert box.factor.values == 3 and type(shape) is torch.Size and queue.maxlen == 2
    assert old is existing and passed is given and len(g.recordings) == 1


def test_symbolic_numbers_are_inputs():
    group = {"betas": (0.5, 2.0)}
    f = Jit(lambda x, k: x * group["betas"][0] + k, symbolic={"k", "group['betas'][0]"})
    f(X, 1)
    assert group == {"betas": (0.5, 2.0)}
    group["betas"] = (3.0, 2.0)
    assert_close(f(X, 5), X * 3 + 5)
    assert len(f.recordings) == 1


def test_optimizer_step_reads_fresh_gradients():
    weight = nn.Parameter(torch.zeros(3))
    f = Jit(torch.optim.SGD([weight], lr=1.0, momentum=0.5).step)
    for _ in range(3):
        weight.grad = torch.ones(3)
        f()
    assert_close(weight.data, torch.full((3,), -4.25))
    assert len(f.recordings) == 2
    weight.grad = None
    assert f.recordings[1].prologue.check((), {}) is None


ARRAY, ITERATOR = np.ones(3), iter(range(9))


def swallow(x):
    try:
        print("lost")
    except BaseException:
        return x


@pytest.mark.parametrize(
    "fn",
    [
        swallow,
        lambda x: x * random.random(),
        lambda x: x * random.randint(0, 9),
        lambda x: x * time.time(),
        lambda x: x * np.random.rand(),
        lambda x: x * ARRAY[0],
        lambda x: x * next(ITERATOR),
        lambda x: torch.manual_seed(0),
        lambda x: torch.default_generator.manual_seed(0),
        lambda x: warnings.warn("careful", stacklevel=1),
        lambda x: logging.getLogger("loud").error("emitted"),
        lambda x: os.environ.update(TRACEFUSE_TEST="1"),
        lambda x: torch.set_default_dtype(torch.float64),
        lambda x: lambda: x,
        lambda x: (v for v in [x]),
        lambda x: setattr(x, "tag", 1),
    ],
)
def test_what_cannot_be_replayed_is_refused(fn, capsys):
    with pytest.raises(Unsupported) as refusal:
        Recording(fn, (X,), {})
    assert refusal.value.at.file == __file__
    assert capsys.readouterr().out == "" and torch.get_default_dtype() is torch.float32


def test_cleanup_after_a_refusal_is_still_watched(capsys):
    events = []

    class Span:
        def __enter__(self):
            pass

        def __exit__(self, *error):
            events.append("closed")

    def f(x):
        try:
            with Span():
                time.time()
        finally:
            print("done")

    with pytest.raises(Unsupported, match="time"):
        Recording(f, (X,), {})
    assert events == [] and capsys.readouterr().out == ""


def test_state_reached_indirectly_is_guarded():
    @dataclasses.dataclass
    class Options:
        gain: float = 1.0

    class Opaque:
        _tracefuse_opaque = True

    options, wrapper = Options(), Opaque()
    wrapper.__wrapped__, wrapper.samples = options, ARRAY
    readers = [
        lambda x: x * next(iter(vars(options).values())),
        lambda x: x * next(iter(options.__dict__.values())),
        lambda x: x * dataclasses.astuple(options)[0],
        lambda x: x * next(iter(vars(copy.copy(options)).values())),
        lambda x: x * wrapper.__wrapped__.gain,
    ]
    for f in map(Jit, readers):
        for options.gain in (2.0, 3.0):
            assert_close(f(X), X * options.gain)


def test_a_first_import_stays_done(tmp_path, monkeypatch):
    (tmp_path / "late_settings.py").write_text("GAIN = 2")
    monkeypatch.syspath_prepend(tmp_path)

    def scale(x):
        import late_settings

        return x * late_settings.GAIN

    f = Jit(scale)
    f(X), f(X)
    assert len(f.recordings) == 1
    sys.modules.pop("late_settings").GAIN = 3
    assert f.recordings[0].prologue.check((X,), {}) is None


def test_unnamed_attributes_are_left_alone():
    model = nn.Linear(3, 3)
    model.mutex, model.samples, model.epoch = threading.Event(), np.ones(3), 0
    f = Jit(model)
    f(X)
    model.epoch = 1
    f(X)
    assert len(f.recordings) == 1


def test_cached_functions_run_once_and_keep_no_fakes(capsys):
    warn_once, table = functools.cache(lambda: print("once")), functools.cache(lambda: torch.ones(3))
    f = Jit(lambda x: warn_once() or x + 1)
    f(X), f(X)
    assert capsys.readouterr().out == "once\n" and len(f.recordings) == 1
    with pytest.raises(Unsupported):
        Recording(lambda x: x + table(), (X,), {})
    assert type(table()) is torch.Tensor


@pytest.mark.parametrize("target", ["outer", "inner", None])
def test_sealed_code_may_write_only_its_own_objects(target):
    outer = []

    def f(seal):
        inner = []

        def hook():
            {"outer": outer, "inner": inner, None: []}[target].append(1)

        with seal():
            hook()

    watcher = Watcher(f, (), {}, StandIns(None))
    try:
        with watcher:
            f(watcher.sealed)
    except Unsupported:
        assert target is not None and outer == []
    else:
        assert target is None


def test_deep_state_needs_no_recursion():
    chain = [X]
    for _ in range(1500):
        chain = [chain]
    assert Jit(lambda deep: deep)(chain) is chain


def test_strings_never_become_code():
    key = "'\nraise SystemExit #"
    assert_close(Jit(lambda batch: {key: batch[key] + 1})({key: X}), {key: X + 1})


def test_a_language_model_decodes_with_its_cache():
    transformers = pytest.importorskip("transformers")
    sizes = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 2, "num_attention_heads": 2}
    model = transformers.LlamaForCausalLM(transformers.LlamaConfig(vocab_size=20, **sizes)).eval()
    f, ids = Jit(model), torch.tensor([[1, 2, 3]])
    with torch.no_grad():
        expected = model(ids[:, :1], past_key_values=model(ids).past_key_values)
        for _ in range(2):
            cache = f(ids).past_key_values
            out = f(ids[:, :1], past_key_values=cache)
            assert out.past_key_values is cache and cache.get_seq_length() == 4
            assert_close(out.logits, expected.logits)
    assert len(f.recordings) == 2
