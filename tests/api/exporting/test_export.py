"""Exported programs give eager's results where tracefuse cannot be imported, and can be edited."""

import ast
import collections
import copy
import re
import runpy
import subprocess
import sys
import tempfile
import types
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import tracefuse
from tests.support import models, stub_driver
from tests.support.harness import assert_same, run
from tracefuse import TracefuseError, TracefuseWarning
from tracefuse.executors import OperatorExecutor
from tracefuse.executors.cuda import nvrtc
from tracefuse.executors.cuda.executor import CudaExecutor

WITHOUT_TRACEFUSE = """
import runpy, sys, torch
sys.modules["tracefuse"] = None
try:
    import tracefuse
except ImportError:
    pass
else:
    sys.exit("tracefuse can be imported")
file, calls, results = sys.argv[1:]
runpy.run_path(file, run_name="__main__")
program, found = runpy.run_path(file), []
for kwargs in torch.load(calls):
    result = program["run"](**kwargs)
    result.loss.backward()
    found.append((result.loss, result["logits"]))
gradients = {name: x.grad for name, x in sorted(program["STATE"].items()) if x.requires_grad}
torch.save((found, gradients), results)
"""


def loaded(file):
    tree = ast.parse(file.read_text())
    imports = [ast.unparse(node) for node in ast.walk(tree) if isinstance(node, ast.Import | ast.ImportFrom)]
    assert not any("tracefuse" in line for line in imports)
    return runpy.run_path(str(file))


@pytest.mark.slow
def test_a_language_model_trains_at_any_length_where_tracefuse_cannot_be_imported(cpu, tmp_path):
    import transformers

    config = transformers.AutoConfig.for_model("llama", **models.FAMILIES["llama"][1])
    model = transformers.AutoModelForCausalLM.from_config(config)
    calls = [dict.fromkeys(("input_ids", "labels"), torch.randint(96, (3, n))) for n in (7, 12)]
    compiled = cpu.jit(model, dynamic=True)
    compiled(**calls[0])
    file = tracefuse.export(compiled, tmp_path / "llama")
    torch.save(calls, tmp_path / "calls.pt")
    command = [sys.executable, "-c", WITHOUT_TRACEFUSE, file, tmp_path / "calls.pt", tmp_path / "results.pt"]
    done = subprocess.run(command, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    wanted = []
    for kwargs in calls:
        result = model(**kwargs)
        result.loss.backward()
        wanted.append((result.loss, result.logits))
    assert_same(
        torch.load(tmp_path / "results.pt"),
        (wanted, {n: x.grad for n, x in sorted(model.named_parameters())}),
    )
    forward = {k.name for k in tracefuse.explain(compiled).kernels if k.phase == "forward"}
    assert forward and forward < {path.stem for path in file.parent.glob("*.cpp")}


Pair = collections.namedtuple("Pair", "first rest")


def busy(x, batch, *more, scale):
    """It changes inputs, returns a view of one, and leaves some ops to torch."""
    batch["total"].add_(x.detach().sum(0))
    y = torch.softmax(x[batch["rows"]] * scale, -1) @ more[0]
    y[0, 1:] = 2.0
    z = torch.linalg.inv(y.T @ y + torch.tensor([[9.0, 0.0], [0.0, 9.0]], device=x.device)).cummax(0)[0]
    return {"pair": Pair(y, [z, None]), "view": batch["total"][1:], "rows": len(y)}


@pytest.mark.real_gpu("CUDA driver")
def test_containers_writes_views_and_other_strides(executor, tmp_path):
    def arguments(x):
        batch = {"rows": torch.tensor([2, 0, 2]), "total": torch.ones(8)[::2]}
        return x.requires_grad_(), batch, torch.randn(4, 2, requires_grad=True)

    def plain(fn):
        def call(*args):
            result = fn(*args, scale=0.5)
            assert result["view"]._base is not None and result["pair"].first is result["pair"][0]
            return {**result, "pair": tuple(result["pair"])}

        return call

    compiled = executor.jit(busy)
    run(plain(compiled), arguments(torch.randn(5, 4)), executor.device)
    program = loaded(tracefuse.export(compiled, tmp_path))
    for args in (arguments(torch.randn(5, 4)), arguments(torch.randn(4, 5).T)):
        assert_same(
            run(plain(program["run"]), args, executor.device), run(plain(busy), args, executor.device)
        )
    suffix = {"cpu": [".cpp"], "torch": []}.get(executor.name, [".cu"])
    assert [*{path.suffix for path in tmp_path.glob("*.c*") if path.stem != "prelude"}] == suffix


def test_writes_to_the_objects_that_it_is_given_are_repeated(cpu, tmp_path):
    def step(x, memory, log):
        memory.old, memory.new = memory.new, {"sum": memory.new["sum"] + x}
        log["seen"].append(x * 2)
        log["a b"] = log.pop("next") + 1
        return memory

    def after(fn):
        memory = types.SimpleNamespace(new={"sum": torch.ones(3)})
        log, new = {"seen": [None, torch.zeros(1)], "next": 4}, memory.new
        assert fn(torch.arange(3.0), memory, log) is memory and memory.old is new
        return vars(memory), log

    compiled = cpu.jit(step)
    after(compiled)
    assert_same(after(loaded(tracefuse.export(compiled, tmp_path))["run"]), after(step))


@pytest.mark.slow
@torch.no_grad()
def test_a_language_model_decodes_with_a_growing_cache(cpu, tmp_path):
    import transformers

    config = transformers.AutoConfig.for_model("llama", **models.FAMILIES["llama"][1])
    model, ids = transformers.AutoModelForCausalLM.from_config(config).eval(), torch.randint(96, (2, 8))
    first = loaded(tracefuse.export(model, tmp_path / "first", ids[:, :5], use_cache=True))["run"]
    fields = model(ids[:, :5], use_cache=True).items()  # the name of the cache depends on the version
    name, real = next(field for field in fields if isinstance(field[1], transformers.Cache))
    file = tracefuse.export(cpu.jit(model, dynamic=True), tmp_path / "next", ids[:, 5:6], **{name: real})
    step, want = loaded(file)["run"], model(ids).logits
    for cache in (real, first(ids[:, :5], use_cache=True)[name]):
        for at in range(5, 8):
            result = step(ids[:, at : at + 1], **{name: cache})
            assert result[name] is cache
            assert_same(result.logits[:, 0], want[:, at])
    assert real.get_seq_length() == 8


def test_a_result_beside_the_loss_contributes_no_gradient(cpu, tmp_path):
    x, unused = torch.zeros(3, requires_grad=True), torch.ones(3, requires_grad=True)
    call = loaded(tracefuse.export(lambda x, y: (x.exp().sum(), x.sqrt() * y), tmp_path, x, unused))["run"]
    call(x, unused)[0].backward()
    assert x.grad.tolist() == [1, 1, 1] and unused.grad is None
    assert torch.autograd.grad(call(x + 4, unused)[1].sum(), x)[0].tolist() == [0.25] * 3


class Tracker(nn.Module):
    def __init__(self):
        super().__init__()
        self.layers = nn.Sequential(nn.Linear(4, 4), nn.BatchNorm1d(4))
        self.average = torch.zeros(4)

    def forward(self, x):
        y = self.layers(x)
        self.average = self.average * 0.5 + y.detach().amax(0)
        return y - self.average


@pytest.mark.parametrize("grad", [True, False])
def test_state_carries_over_between_calls_and_the_model_is_left_alone(cpu, tmp_path, grad):
    model = Tracker()
    twin, x = copy.deepcopy(model), torch.randn(6, 4)
    with torch.set_grad_enabled(grad):
        program = loaded(tracefuse.export(model, tmp_path, x))
        assert_same((model.state_dict(), model.average), (twin.state_dict(), twin.average))
        for _ in range(2):
            assert_same(program["run"](x), twin(x))
    assert_same(
        dict(program["STATE"]), {name: twin.state_dict().get(name, twin.average) for name in program["STATE"]}
    )
    assert program["STATE"].keys() == {*twin.state_dict(), "average"}


def test_without_weights_the_caller_gives_them(cpu, tmp_path):
    model, x = nn.Linear(3, 2), torch.randn(4, 3)
    tracefuse.export(nn.Linear(3, 2), tmp_path, x)  # its weights stay in the folder, and must not be taken
    program = loaded(tracefuse.export(model, tmp_path, x, weights=False))
    with pytest.raises(KeyError, match="STATE lacks"):
        program["run"](x)
    program["STATE"].update(model.state_dict(keep_vars=True))
    program["run"](x).sum().backward()
    assert_same(model.bias.grad, torch.full((2,), 4.0))


@pytest.mark.real_gpu("CUDA driver")
def test_an_edited_kernel_is_built_again_and_never_overwritten(fusing, tmp_path):
    compiled, x = fusing.jit(lambda x: x * 3 + 0.8125), torch.arange(5.0, device=fusing.device)
    compiled(x)
    file = tracefuse.export(compiled, tmp_path)
    assert torch.equal(loaded(file)["run"](x), x * 3 + 0.8125)
    tracefuse.export(compiled, tmp_path)
    (kernel,) = tmp_path.glob("pointwise*")
    edited = kernel.read_text().replace("0.8125", "100.0")
    kernel.write_text(edited)
    assert torch.equal(loaded(file)["run"](x), x * 3 + 100)
    with pytest.raises(FileExistsError, match=kernel.name):
        tracefuse.export(compiled, tmp_path)
    assert kernel.read_text() == edited
    tracefuse.export(compiled, tmp_path, overwrite=True)
    assert torch.equal(loaded(file)["run"](x), x * 3 + 0.8125)


def test_arguments_that_it_was_not_exported_for_are_refused(cpu, tmp_path):
    def fn(x, others, flip):
        return x.add_(sum(others)).flip(0) if flip else x

    x, ones = torch.zeros(3), [torch.ones(3)]
    call = loaded(tracefuse.export(fn, tmp_path, x, ones, True))["run"]
    for args, message in [
        ((torch.zeros(4), ones, True), r"x is torch.float32 \[4\]"),
        ((x.double(), ones, True), "x is torch.float64"),
        ((x, ones * 2, True), r"len\(others\) is 2"),
        ((x, ones, False), "flip is False"),
        ((x, [x[:]], True), "overlaps"),
        ((x, [torch.ones(3, requires_grad=True)], True), "requires a gradient"),
    ]:
        with pytest.raises(ValueError, match=message):
            call(*args)
    assert not x.any() and call(x, ones, True).all()


def test_what_cannot_be_exported_says_why(cpu, tmp_path):
    x, log = torch.ones(3), []
    with pytest.raises(ValueError, match="not been called"):
        tracefuse.export(cpu.jit(torch.sin), tmp_path)
    with pytest.raises(TracefuseError, match=r"(?s)one graph.*test_export\.py"):
        tracefuse.export(lambda x: x.sin() if x.sum() > 0 else x, tmp_path, x)
    with pytest.raises(TracefuseError, match="changes cache, a deque"):
        tracefuse.export(lambda x, cache: cache.append(x * 2), tmp_path, x, collections.deque())
    with pytest.raises(TracefuseError, match="changes seen, a set"):
        tracefuse.export(lambda x, seen: seen.add(len(x * 2)), tmp_path, x, set())
    assert not list(tmp_path.iterdir())
    with pytest.warns(TracefuseWarning, match="does not repeat the writes to log"):
        tracefuse.export(lambda x: log.append(x * 2), tmp_path, x)
    assert not log


def test_the_ops_of_a_users_executor_go_to_the_built_in_ones(cpu, tmp_path):
    mine, x = OperatorExecutor("mine"), torch.randn(5)
    mine.register(torch.tanh)(lambda x: x.sinh() / x.cosh())
    compiled = tracefuse.jit(lambda x: x.tanh() * 3, executors=[mine, "cpu"], on_error="raise")
    with pytest.warns(TracefuseWarning, match="'mine' ran without it"):
        assert_same(loaded(tracefuse.export(compiled, tmp_path, x))["run"](x), x.tanh() * 3)


def test_names_and_keys_stay_text(cpu, tmp_path):
    key = "'] + __import__('sys').exit(3) #\n\"\"\""

    def fn(torch, conform, forward, **kwargs):
        return {key: F.relu(torch + conform[key]) * forward + kwargs["a-b"]}

    fn.__name__ = "x\nraise SystemExit"
    args, kwargs = (torch.randn(3), {key: torch.randn(3)}, torch.randn(3)), {"a-b": torch.randn(3)}
    assert_same(
        loaded(tracefuse.export(fn, tmp_path, *args, **kwargs))["run"](*args, **kwargs), fn(*args, **kwargs)
    )


class OnHost(CudaExecutor):
    def runs_on(self, device):
        return True


def cuda_export(driver):
    torch.cuda.current_device = lambda: 1

    def fn(x, w):
        return F.layer_norm(x.tanh(), w.shape, w).softmax(-1)

    def arguments(rows):
        return torch.randn(rows, 40, requires_grad=True), torch.randn(40, requires_grad=True)

    compiled = tracefuse.jit(fn, executors=[OnHost()], dynamic=True, on_error="raise")
    compiled(*arguments(5))
    nvrtc.compile = driver._compile  # the export copies the real one
    with tempfile.TemporaryDirectory() as folder:
        file = tracefuse.export(compiled, folder)
        program = loaded(file)
        sources = [path.read_text().partition("\n")[2] for path in Path(folder).glob("*.cu")]
        for cubin in Path(folder).glob(
            "build/*.cubin"
        ):  # the stub runs the source that a cubin was made from
            (body,) = (b for b in sources if re.search(r"(\w+)\(const", b)[1].encode() in cubin.read_bytes())
            driver._compiled[str(cubin.resolve())] = body, "sm_80"
        driver.launches.clear()
        args = arguments(33)
        assert_same(run(program["run"], args, "cpu"), run(fn, args, "cpu"))
    assert len({sent.name for sent in driver.launches}) == len(sources) >= 2
    assert {sent.device for sent in driver.launches} == {1}


@pytest.mark.slow
def test_the_cuda_export_compiles_with_nvrtc_and_reaches_the_driver():
    stub_driver.run(cuda_export)


def test_another_models_weights_are_replaced_only_on_request(cpu, tmp_path):
    x, (first, second) = torch.ones(2), (cpu.jit(nn.Linear(2, 2)) for _ in range(2))
    tracefuse.export(first, tmp_path, x)
    tracefuse.export(first, tmp_path, x)
    before = (tmp_path / "state.pt").read_bytes()
    with pytest.raises(FileExistsError, match=r"state\.pt.*overwrite=True"):
        tracefuse.export(second, tmp_path, x)
    assert (tmp_path / "state.pt").read_bytes() == before
    tracefuse.export(second, tmp_path, x, overwrite=True)
    assert (tmp_path / "state.pt").read_bytes() != before


def test_dropout_draws_eagers_masks(cpu, tmp_path):
    fn, x, found = lambda x: F.dropout(x, 0.3) + F.dropout(x[0], 0.5), torch.ones(64, 80), []
    for function in (fn, loaded(tracefuse.export(cpu.jit(fn), tmp_path, x))["run"]):
        torch.manual_seed(1)
        found.append(function(x))
    assert_same(*found)


def test_a_recurrent_layer(cpu, tmp_path):
    layer, x = nn.GRU(3, 4), torch.randn(5, 2, 3, requires_grad=True)
    exported = loaded(tracefuse.export(cpu.jit(lambda x: layer(x)[0]), tmp_path, x))
    assert_same(run(exported["run"], (x,), "cpu"), run(lambda x: layer(x)[0], (x,), "cpu"))


def test_a_recording_that_serves_many_modules_exports_the_last(cpu, tmp_path):
    sigmas = [0.5**i for i in range(8)]

    def f(net, weigh, batch, step):
        return weigh(net(batch["x"])) * sigmas[step], batch["files"]

    g, x = cpu.jit(f), torch.randn(2, 3)
    for step in range(8):
        net, weigh = nn.Linear(3, 3), (lambda w: lambda y: y * w)(torch.randn(3))
        g(net, weigh, {"x": x, "files": [str(step) * 2]}, step)
    assert tracefuse.cache_misses(g) <= 5
    program, batch = loaded(tracefuse.export(g, tmp_path)), {"x": x, "files": ["a", "b"]}
    assert_same(program["run"](batch, 3), f(net, weigh, batch, 3))
