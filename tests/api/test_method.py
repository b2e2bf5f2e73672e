"""A compiled module's other methods reach compiled code."""

import copy
import gc
import inspect
import pickle
import threading
import weakref
from collections import UserDict
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

import tracefuse
from tests.support.harness import assert_same, run
from tracefuse.tracer import prims
from tracefuse.tracer.trace import Op, flatten
from tracefuse.transforms import autocast, int8_weights, lora

pytestmark = pytest.mark.filterwarnings("error::tracefuse.TracefuseWarning")


class Wave(nn.Module):
    def __init__(self):
        super().__init__()
        self.linear = nn.Linear(4, 4)

    def forward(self, x):
        return self.linear(x).sin() * 2


class Coder(nn.Module):
    def __init__(self):
        super().__init__()
        self.encoder, self.decoder, self.head = Wave(), Wave(), nn.Linear(4, 4)

    def forward(self, x):
        return self.decoder(self.encoder(x))

    def encode(self, x):
        return self.head(self.encoder(x)).sin()

    def scale(self, x):
        return x * 2 + 1

    def step(self, x):
        code = self.encoder(x)
        print(end="")
        return self.decoder(code.sin())

    @torch.no_grad()
    def sample(self, count, on_the_way=lambda: None):
        on_the_way()
        return self.head(self.forward(torch.ones(count, 4, device=self.head.weight.device)))

    def repeat(self, x, steps):
        for _ in range(steps):
            x = self.decoder(x) + 1
        return x

    def fit(self, x, steps):
        optimizer = torch.optim.SGD(self.head.parameters(), lr=0.01)
        for _ in range(steps):
            optimizer.zero_grad()
            self.head(x).square().mean().backward()
            optimizer.step()
        return self.decoder(self.head(x))

    async def serve(self, x):
        return self(x)

    def stream(self, x):
        while x is not None:
            x = yield self(x)
        return "done"

    def apply_to(self, module, x):
        print(end="")
        return module(x)

    def load(self, weight):
        self.head.weight.data.copy_(weight * 2)
        return self

    def describe(self):
        return len(self.state_dict())


def graphs(compiled):
    return [trace.name for trace in tracefuse.last_traces(compiled) if trace.stage == "record"]


def sin_to_cos(trace):
    ops = flatten(trace.ops)
    return trace.after(
        "", [Op(prims.cos, op.args, {}, op.result) if op.symbol is prims.sin else op for op in ops]
    )


@pytest.mark.parametrize(
    ("name", "names"), [("encode", ["encode"]), ("step", ["Wave", "Wave"]), ("sample", ["forward"])]
)
def test_a_method_is_one_graph_or_else_its_modules_are(executor, name, names):
    model = Coder().to(executor.device)
    compiled, args = executor.jit(model), (3 if name == "sample" else torch.randn(3, 4, requires_grad=True),)
    for _ in range(2):
        assert_same(*(run(getattr(m, name), args, executor.device) for m in (compiled, model)))
    assert graphs(compiled) == graphs(getattr(compiled, name)) == names
    assert bool(tracefuse.explain(compiled).kernels) == executor.fuses
    assert tracefuse.cache_hits(compiled) == 1  # and the original's calls are not among them


def test_a_loop_over_a_module_is_not_unrolled(cpu):
    compiled, x = cpu.jit(model := Coder()), torch.randn(3, 4)
    for steps in (5, 6, 7):
        assert_same(compiled.repeat(x, steps), model.repeat(x, steps))
        assert set(graphs(compiled)) == {"Wave"}
    assert "Wave is called in a loop" in tracefuse.explain(compiled).cause.reason
    assert tracefuse.cache_hits(compiled) == 2


def test_a_long_loop_over_one_layer_is_not_unrolled(cpu):
    model, x = Coder(), torch.randn(3, 4)
    compiled = cpu.jit(copy.deepcopy(model))
    assert_same(compiled.fit(x, 60), model.fit(x, 60))
    assert graphs(compiled) == ["Wave"] and "a loop exceeds" in tracefuse.explain(compiled).cause.reason


def test_many_calls_of_torchs_python_functions_are_no_loop(cpu):
    class Flat(nn.Module):
        def score(self, x, steps=8):
            for _ in range(steps):
                x = nn.functional.softmax(nn.functional.relu(1 - x**2), -1)
            return x

    compiled, x = cpu.jit(model := Flat()), torch.randn(3, 4)
    assert_same(compiled.score(x), model.score(x))
    assert graphs(compiled) == ["score"]
    assert_same(compiled.score(x, 50), model.score(x, 50))
    assert "a loop exceeds" in tracefuse.explain(compiled).cause.reason


def test_a_method_may_call_what_dynamo_compiles(cpu):
    compiled, x = cpu.jit(model := Coder()), torch.randn(3, 4)
    by_dynamo = torch.compile(lambda x: model.encoder(x) + model.forward(x), backend="eager", fullgraph=True)
    for _ in range(2):
        assert_same([compiled.apply_to(by_dynamo, x), by_dynamo(x)], [model.encoder(x) + model(x)] * 2)


def test_tools_look_at_what_last_computed_but_call_the_module(cpu):
    compiled, x = cpu.jit(Coder()), torch.randn(3, 4)
    compiled.step(x)
    compiled.describe()
    report = tracefuse.explain(compiled)
    assert report.cause.line.text == 'print(end="")' and "around its compiled modules" in report.cause.reason
    assert tracefuse.explain(compiled, x).name == "Coder" and tracefuse.check(compiled.encode, x)
    compiled(x)
    assert graphs(compiled) == ["Coder"]


def test_a_mapping_is_searched_for_tensors_without_reading_it(cpu):
    class Archive(UserDict):
        def __getitem__(self, key):
            raise AssertionError("it is read")

    class Reader(Wave):
        def count(self, archive):
            return len(archive)

        def embed(self, batch):
            return self(batch["x"])

    compiled, batch = cpu.jit(model := Reader()), UserDict(x=torch.randn(3, 4))
    assert compiled.count(Archive(a=1)) == 1
    assert_same(compiled.embed(batch), model.embed(batch))
    assert graphs(compiled) == ["embed"]


def test_a_method_that_keeps_books_compiles_nothing(cpu):
    model = Coder()
    compiled, weight = cpu.jit(model), torch.randn(4, 4)
    for _ in range(20):
        assert compiled.describe() == 6 and compiled.load(weight) is compiled
    assert_same(model.head.weight.data, weight * 2)
    assert graphs(compiled.load) == graphs(compiled.describe) == []
    with pytest.raises(ValueError, match="not been called"):
        tracefuse.explain(compiled)


def test_a_method_that_was_idle_is_compiled_once_it_computes(cpu):
    compiled, x = cpu.jit(model := Coder()), torch.randn(3, 4)
    for module in [Wave()] * 20:
        compiled.apply_to(module, x)
    assert graphs(compiled.apply_to) == []  # that module is not a part of this one
    for _ in range(70):
        assert_same(compiled.apply_to(model.encoder, x), model.encoder(x))
    assert tracefuse.cache_hits(compiled)


@pytest.mark.parametrize(
    ("name", "names"), [("step", ["Wave", "Wave"]), ("stream", ["Coder"]), ("scale", ["scale"])]
)
def test_graphs_that_gain_too_little_are_given_up_until_they_pay(cpu, name, names):
    compiled = cpu.jit(Coder(), dynamic=True, fullgraph=False)
    method, finish = getattr(compiled, name), next if name == "stream" else id
    x, large = torch.randn(3, 4), torch.randn(400_000, 4)
    with torch.no_grad():
        for _ in range(700):
            finish(method(x))
        assert graphs(compiled) == [] and "gain less" in tracefuse.explain(compiled).cause.reason
        method.__func__._tracefuse._calls_to_skip = 0
        for _ in range(3):
            finish(method(large))
            assert graphs(compiled) == names


def test_a_generator_stays_compiled_between_idle_steps(cpu):
    class Speller(Wave):
        def spell(self, x):
            for _ in range(5):
                yield self(x)
                yield from "letters"

    compiled = cpu.jit(Speller())
    assert len(list(compiled.spell(torch.randn(3, 4)))) == 40
    assert tracefuse.cache_hits(compiled) == 4


def test_putting_forward_back_leaves_the_original_as_it_was(cpu):
    compiled, x = cpu.jit(model := Coder()), torch.randn(3, 4)
    for _ in range(3):  # as a wrapper for distributed training does in each step
        forward = compiled.forward
        compiled.forward = compiled.encode
        compiled.forward = forward
    assert model.forward.__func__ is Coder.forward and compiled.forward is forward
    assert_same(compiled(x), model(x))


def test_a_method_looks_like_the_originals(cpu):
    compiled = cpu.jit(model := Coder())
    assert compiled.encode == compiled.encode and inspect.ismethod(compiled.encode)
    for name in ("encode", "sample"):
        ours, theirs = getattr(compiled, name), getattr(model, name)
        assert inspect.signature(ours) == inspect.signature(theirs) and ours.__name__ == name
        assert ours.__wrapped__.__code__ is getattr(theirs, "__wrapped__", theirs).__code__
        assert inspect.getfullargspec(ours) == inspect.getfullargspec(theirs)
    assert inspect.isgeneratorfunction(compiled.stream) and inspect.iscoroutinefunction(compiled.serve)
    for twin in (copy.copy(compiled), copy.deepcopy(compiled), pickle.loads(pickle.dumps(compiled))):
        assert_same(twin.sample(2), model.sample(2))
        assert twin.eval() is twin and model.training
        assert graphs(twin) == ["forward"]


def test_hooks_run_once_and_errors_are_eagers(cpu):
    compiled, seen = cpu.jit(model := Coder()), []
    model.encoder.register_forward_hook(lambda *_: seen.append(1))
    with pytest.raises(RuntimeError, match="shapes cannot be multiplied"):
        compiled.step(torch.ones(3, 5))
    compiled.step(torch.ones(3, 4))
    assert seen == [1] and inspect.isfunction(vars(nn.Module)["_call_impl"])
    assert inspect.isfunction(vars(Coder)["forward"])


def test_a_method_that_yields(cpu):
    compiled, x = cpu.jit(model := Coder()), torch.randn(3, 4)
    stream = compiled.stream(x)
    assert_same([next(stream), stream.send(x * 2)], [model(x), model(x * 2)])
    with pytest.raises(StopIteration, match="done"):
        next(stream)
    assert graphs(compiled) == ["Coder"]
    next(stream := compiled.stream(x))
    with pytest.raises(KeyError):
        stream.throw(KeyError())


def test_inside_another_compiled_function_a_method_is_part_of_its_graph(cpu):
    compiled, x = cpu.jit(model := Coder()), torch.randn(3, 4)
    held = compiled.encode
    outer = cpu.jit(lambda x: held(x) + compiled.encode(x))
    for _ in range(2):
        assert_same(outer(x), model.encode(x) * 2)
        model.head = nn.Linear(4, 4)
    assert_same(torch.compile(lambda x: compiled.encode(x), backend="eager")(x), model.encode(x))


@pytest.mark.parametrize("name", ["encode", "step"])
def test_under_a_checkpoint(cpu, name):
    compiled, x = cpu.jit(model := Coder()), torch.randn(3, 4, requires_grad=True)
    repeated = lambda x: checkpoint(getattr(compiled, name), x, use_reentrant=False)  # noqa: E731
    assert_same(run(repeated, (x,), "cpu"), run(getattr(model, name), (x,), "cpu"))
    assert graphs(compiled)


def test_other_threads_stay_eager_or_compiled_as_they_ask(cpu):
    compiled, x = cpu.jit(model := Coder(), transforms=[sin_to_cos]), torch.randn(3, 4)
    want, want_compiled, together = model(x), compiled.sample(2), threading.Barrier(3, timeout=60)

    def eagerly():
        together.wait()
        result = model(x)
        together.wait()
        return result

    def meet():
        together.wait(), together.wait()

    with ThreadPoolExecutor(3) as pool:
        jobs = [pool.submit(eagerly), *(pool.submit(compiled.sample, 2, meet) for _ in range(2))]
    assert_same([job.result() for job in jobs], [want, want_compiled, want_compiled])


def test_a_dropped_submodule_is_not_kept(cpu):
    compiled = cpu.jit(model := Coder())
    compiled.step(torch.randn(3, 4))
    alive, model.encoder = weakref.ref(model.encoder.linear.weight), Wave()
    gc.collect()
    assert alive() is None
    assert_same(compiled.step(torch.ones(3, 4)), model.step(torch.ones(3, 4)))


def test_a_transform_of_traces_reaches_every_method(cpu, monkeypatch):
    model, x = Coder(), torch.randn(3, 4)
    compiled = cpu.jit(model, transforms=[sin_to_cos], fullgraph=False)

    def results(m):
        return [m.encode(x), m.step(x), m.sample(3), next(m.stream(x)), m.describe()]

    got = results(compiled)
    inside_another = cpu.jit(lambda x: compiled.encode(x) + 0, fullgraph=False)(x)
    monkeypatch.setattr(torch.Tensor, "sin", torch.Tensor.cos)
    assert_same([got, inside_another], [results(model), model.encode(x)])


@pytest.mark.parametrize("transform", [lora(), int8_weights()], ids=["lora", "int8"])
def test_a_rebuilt_module_has_its_methods(cpu, transform):
    compiled, x = cpu.jit(model := Coder(), transforms=[transform]), torch.randn(3, 4)
    for name, parameter in compiled.named_parameters():
        if name.endswith("lora_B"):
            nn.init.normal_(parameter)
    assert_same(compiled.step(x), compiled.__wrapped__.step(x))
    assert graphs(compiled) and not torch.equal(compiled.step(x), model.step(x))


def test_a_context_is_around_computations_only(cpu):
    compiled, x, seen = cpu.jit(Coder(), transforms=[autocast()]), torch.randn(3, 4), []
    results = compiled.encode(x), compiled.step(x)
    results += (compiled.sample(2, lambda: seen.append(torch.is_autocast_enabled("cpu"))),)
    assert {y.dtype for y in results} == {torch.bfloat16} and seen == [False]


def test_a_forward_that_a_method_has_wrapped_goes_on_working(cpu):
    class Wrapping(Coder):
        def wrap(self):
            self.inner = self.forward
            self.forward = lambda x: self.inner(x) * 2

    compiled, x = cpu.jit(model := Wrapping()), torch.randn(3, 4)
    want = model(x) * 2
    compiled.wrap()
    assert_same([model(x), compiled(x)], [want, want])
