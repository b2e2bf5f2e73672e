"""The training loops that people have, and a compiled module as an object."""

import copy
import inspect
import io
import pickle

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import tracefuse
from tests.support.harness import assert_same, computed_by_torch

pytestmark = pytest.mark.filterwarnings("error::tracefuse.TracefuseWarning")


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.norm, self.last = nn.Linear(4, 6, bias=False), nn.BatchNorm1d(6), nn.Linear(6, 3)

    def forward(self, x, labels=None):
        logits = self.last(F.gelu(self.norm(self.first(x))))
        return logits if labels is None else F.cross_entropy(logits, labels)


def batches(count, device):
    return [(torch.randn(5, 4).to(device), torch.randint(3, (5,)).to(device)) for _ in range(count)]


def eager(fn, **options):
    return fn


def compare(executor, loop):
    """`loop(jit, model, data)` must give the same results and weights with `executor` as without."""
    model, data = Net().to(executor.device), batches(8, executor.device)
    results = [
        (loop(jit, twin := copy.deepcopy(model), data), twin.state_dict()) for jit in (executor.jit, eager)
    ]
    assert_same(*results)


OPTIMIZERS = {
    "sgd": lambda p: torch.optim.SGD(p, lr=0.1, momentum=0.9, nesterov=True, weight_decay=0.01),
    "adam": lambda p: torch.optim.Adam(p, lr=0.01, amsgrad=True),
    "adamw": lambda p: torch.optim.AdamW(
        [{"params": p[:2], "weight_decay": 0.0}, {"params": p[2:]}], lr=0.01
    ),
    "adamw-foreach": lambda p: torch.optim.AdamW(p, lr=0.01, foreach=True),
    "adamw-fused": lambda p: torch.optim.AdamW(p, lr=0.01, fused=True),
    "adamw-tensor-lr": lambda p: torch.optim.AdamW(p, lr=torch.tensor(0.01)),
}


@pytest.mark.slow
@pytest.mark.parametrize("name", OPTIMIZERS)
@pytest.mark.filterwarnings("error::UserWarning")  # the scheduler's, that it has not seen a step
def test_a_compiled_optimizer_step_follows_its_schedule(executor, name):
    def loop(jit, model, data):
        optimizer = OPTIMIZERS[name](list(model.parameters()))
        schedule = torch.optim.lr_scheduler.OneCycleLR(optimizer, 0.05, total_steps=10)  # momentum varies too
        step = jit(optimizer.step)
        for x, labels in data:
            optimizer.zero_grad()
            model(x, labels).backward()
            step()
            schedule.step()
        if jit is not eager:
            assert tracefuse.cache_misses(step) <= 3
            mixes_devices = executor.device == "cuda" and name == "adamw-tensor-lr"
            assert not executor.fuses or mixes_devices or set(computed_by_torch(step)) == set()
        return optimizer.state_dict()["state"]

    compare(executor, loop)


@pytest.mark.parametrize(
    ("kind", "dtype", "options"),
    [
        (torch.optim.Adam, torch.float64, {"amsgrad": True, "maximize": True, "weight_decay": 0.1}),
        (torch.optim.AdamW, torch.bfloat16, {}),
        (torch.optim.SGD, torch.float32, {"momentum": 0.9, "nesterov": True, "weight_decay": 0.1}),
    ],
)
def test_a_fused_optimizer_unscales_and_skips_by_itself(cpu, kind, dtype, options):
    start, gradients, results = torch.randn(5, 3).to(dtype), torch.randn(4, 5, 3).to(dtype), []
    gradients[2, 0, 0] = torch.inf
    for jit in (cpu.jit, eager):
        weight = nn.Parameter(start.clone())
        optimizer = kind([weight], lr=0.1, fused=True, **options)
        optimizer.step, seen = jit(optimizer.step), []
        optimizer.grad_scale = torch.tensor(4.0)  # as a `GradScaler` sets them
        for gradient in gradients:
            weight.grad, optimizer.found_inf = gradient.clone(), gradient.isinf().any().float()
            optimizer.step()
            seen.append((weight.detach().clone(), weight.grad))
        results.append((seen, optimizer.state_dict()["state"]))
    assert_same(*results)


def test_an_optimizer_resumes_from_a_checkpoint(cpu):
    def loop(jit, model, data):
        optimizer = torch.optim.AdamW(model.parameters(), lr=0.01)
        optimizer.step = jit(optimizer.step)
        schedule = torch.optim.lr_scheduler.LambdaLR(optimizer, lambda step: step / 4)  # it starts at 0
        for number, (x, labels) in enumerate(data):
            optimizer.zero_grad()
            model(x, labels).backward()
            if number == 6:
                model.last.bias.grad = None
            optimizer.step()
            schedule.step()
            if number == 2:
                saved = copy.deepcopy(optimizer.state_dict())
            if number == 4:
                optimizer.load_state_dict(saved)
        return optimizer.state_dict()["state"]

    compare(cpu, loop)


@pytest.mark.parametrize("compiled_part", ["model", "step"])
def test_a_gradient_scaler_with_accumulation_and_clipping(executor, compiled_part):
    def loop(jit, model, data):
        optimizer = torch.optim.SGD(model.parameters(), lr=0.1, momentum=0.9)
        scaler = torch.amp.GradScaler(executor.device, init_scale=2.0**10, growth_interval=2)
        forward = jit(model) if compiled_part == "model" else model

        def step(micro_batches, blow_up):
            for x, labels in micro_batches:
                scaler.scale(forward(x, labels) * blow_up / 2).backward()
            scaler.unscale_(optimizer)
            nn.utils.clip_grad_norm_(model.parameters(), 0.5)
            scaler.step(optimizer)
            scaler.update()
            optimizer.zero_grad()
            return scaler.get_scale()

        step = jit(step, fullgraph=False) if compiled_part == "step" else step
        scales = [step(data[2 * i : 2 * i + 2], factor) for i, factor in enumerate((1.0, 1e38, 1.0, 1.0))]
        assert scales == [1024, 512, 512, 1024]  # the step that overflows is skipped
        if jit is not eager and executor.fuses:
            assert tracefuse.explain(forward if compiled_part == "model" else step).kernels

    compare(executor, loop)


def test_half_precision_gradients_overflow_where_eagers_do(executor):
    def loop(jit, model, data):
        optimizer, forward, scales = torch.optim.SGD(model.parameters(), lr=0.0), jit(model.eval()), []
        scaler = torch.amp.GradScaler(executor.device, init_scale=2.0**30, backoff_factor=2.0**-20)
        for x, labels in data[:3]:
            with torch.autocast(executor.device, dtype=torch.float16):
                loss = forward(x, labels)
            scaler.scale(loss).backward()
            scaler.step(optimizer)
            scaler.update()
            scales.append(scaler.get_scale())
            gradients = [p.grad.half() for p in model.parameters()]
            optimizer.zero_grad()
        assert scales == [1024] * 3
        return gradients

    compare(executor, loop)


def saved_and_loaded(module):
    torch.save(module, buffer := io.BytesIO())
    return torch.load(io.BytesIO(buffer.getvalue()), weights_only=False)


@pytest.mark.parametrize(
    "duplicate", [copy.deepcopy, lambda m: pickle.loads(pickle.dumps(m)), saved_and_loaded]
)
def test_a_copy_is_compiled_and_has_its_own_weights(executor, duplicate):
    model, (x, _) = Net().to(executor.device).eval(), batches(1, executor.device)[0]
    compiled = executor.jit(model)
    want = compiled(x).detach()
    twin, holder = duplicate(compiled), duplicate(nn.Sequential(compiled, nn.Identity()))
    model.last.bias.data += 1
    assert_same((twin(x), holder(x), compiled(x)), (want, want, want + 1))
    for copied in (twin, holder[0]):
        assert {kernel.executor for kernel in tracefuse.explain(copied).kernels} <= {executor.name}
        assert tracefuse.cache_misses(copied) == 1 and copied != compiled


def test_state_dicts_go_both_ways(executor):
    model, other, (x, _) = (
        Net().to(executor.device),
        Net().to(executor.device),
        batches(1, executor.device)[0],
    )
    holder = nn.Sequential(compiled := executor.jit(model))
    compiled(x)
    other.load_state_dict(compiled.state_dict())
    assert_same(other.state_dict(), model.state_dict())
    for assign in (False, True):
        fresh = nn.Sequential(Net().to(executor.device))
        holder.load_state_dict(copy.deepcopy(fresh.state_dict()), assign=assign)
        assert_same((holder(x), holder.state_dict()), (fresh(x), fresh.state_dict()))
    assert tracefuse.cache_misses(compiled) == 1


def test_a_moving_average_of_a_parametrized_module(cpu):
    model, x = nn.utils.parametrizations.weight_norm(nn.Linear(4, 3)), torch.randn(2, 4)
    average = torch.optim.swa_utils.AveragedModel(compiled := cpu.jit(model))
    average.update_parameters(compiled)
    assert_same(average(x), model(x))
    assert tracefuse.explain(average.module).kernels


def test_forward_is_the_originals_and_can_be_wrapped(cpu):
    model, (x, _) = Net().eval(), batches(1, "cpu")[0]
    want, compiled = model(x), cpu.jit(model)
    assert isinstance(compiled, Net) and inspect.signature(compiled.forward) == inspect.signature(
        model.forward
    )
    compiled.register_forward_hook(lambda module, args, result: result + 1)
    assert_same(compiled.forward(x), want)
    assert tracefuse.explain(compiled).kernels
    inner = compiled.forward
    compiled.forward = lambda x: inner(x) * 2  # as Accelerate adds autocast
    assert_same((compiled(x), compiled.forward(x), model(x)), (want * 2 + 1, want * 2, want * 2 + 1))
    compiled.forward(x)
    assert (tracefuse.cache_misses(compiled), tracefuse.cache_hits(compiled)) == (1, 1)


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:.*pin_memory")
def test_the_hugging_face_trainer(fusing, tmp_path, monkeypatch):
    transformers = pytest.importorskip("transformers")
    pytest.importorskip("accelerate")
    config = transformers.LlamaConfig(
        vocab_size=32, hidden_size=16, intermediate_size=32, num_hidden_layers=1, num_attention_heads=2
    )
    original = transformers.LlamaForCausalLM(config)
    data = [{"input_ids": row, "labels": row, "unused": 0} for row in torch.randint(32, (12, 6))]

    def train(model, name, **options):
        arguments = transformers.TrainingArguments(
            tmp_path / name, per_device_train_batch_size=2, gradient_accumulation_steps=2, max_steps=3,
            learning_rate=0.1, optim="sgd", logging_steps=1, use_cpu=fusing.device == "cpu", report_to=[],
            disable_tqdm=True, **options,
        )  # fmt: skip
        arguments._n_gpu = min(arguments.n_gpu, 1)  # with more, it would wrap the model in DataParallel
        trainer = transformers.Trainer(model, arguments, train_dataset=data)
        torch.backends.cuda.matmul.allow_tf32 = False  # Accelerate allows it along with any Dynamo backend
        trainer.train()
        saved = transformers.LlamaForCausalLM.from_pretrained(tmp_path / name / "checkpoint-3")
        return [entry["loss"] for entry in trainer.state.log_history[:3]], saved.state_dict()

    want = train(copy.deepcopy(original), "eager")
    compiled = fusing.jit(copy.deepcopy(original))
    assert_same(train(compiled, "jit"), want)
    assert tracefuse.cache_hits(compiled) == 5 and tracefuse.explain(compiled).kernels

    graphs = []
    torch.compiler.reset()
    monkeypatch.setattr(
        "tracefuse.integrations.backend.jit", lambda fn: graphs.append(fusing.jit(fn)) or graphs[-1]
    )
    assert_same(train(copy.deepcopy(original), "backend", torch_compile_backend="tracefuse"), want)
    assert any(tracefuse.explain(graph).kernels for graph in graphs)


def test_forward_of_a_compiled_module_can_be_inspected_by_itself(cpu):
    model = cpu.jit(nn.Tanh())
    model.forward(torch.ones(3))
    assert len(tracefuse.explain(model.forward).kernels) == 1


def test_a_compiled_container_is_changed_like_the_original(cpu):
    original, x = nn.Sequential(nn.Linear(3, 3), nn.Tanh(), nn.ReLU()), torch.randn(2, 3)
    compiled = before = cpu.jit(original)
    compiled(x)
    compiled[1] = nn.Sigmoid()
    del compiled[2]
    compiled += nn.Sequential(nn.Softplus())
    assert compiled is before and list(map(type, compiled)) == [nn.Linear, nn.Sigmoid, nn.Softplus]
    torch.testing.assert_close(compiled(x), original(x))
