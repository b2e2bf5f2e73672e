"""Unmodified Hugging Face models. `python -m tests.support.models` runs more families."""

import copy
import math

import pytest
import torch

import tracefuse
from tracefuse.runtime import payoff

transformers = pytest.importorskip("transformers")
models = pytest.importorskip("tests.support.models")
pytestmark = pytest.mark.filterwarnings("error::tracefuse.TracefuseWarning")


@pytest.mark.slow
@pytest.mark.parametrize("family", ["gpt2", "llama"])
def test_fifty_lengths(family):
    compiled, _, _ = models.train(family, range(4, 54), executors=["torch"], fullgraph=True)
    assert tracefuse.cache_misses(compiled) <= 3


@pytest.mark.slow
@pytest.mark.parametrize(("family", "lengths"), [("llama", [7, 9, 12]), ("bert", [7]), ("mixtral", [7])])
def test_training_is_fused(cpu, family, lengths):
    compiled, eager, inputs = models.train(family, lengths, executors=["cpu"], fullgraph=True)
    assert models.torch_ops(compiled, inputs) <= models.torch_ops(eager, inputs) / 4


@pytest.mark.slow
def test_experts_chosen_by_a_python_loop(cpu, monkeypatch):
    monkeypatch.setattr(payoff, "price", lambda *_: -math.inf)  # at this size few parts would pay
    eager, inputs = models.build("mixtral"), models.batch("mixtral", 7)
    eager.set_experts_implementation("eager")
    compiled = cpu.jit(copy.deepcopy(eager), fullgraph=False)
    torch.testing.assert_close(models.step(compiled, inputs), models.step(eager, inputs))
    assert models.torch_ops(compiled, inputs) <= models.torch_ops(eager, inputs) / 2


@pytest.mark.parametrize("family", ["gpt2", "llama"])
def test_generation_does_not_compile_per_token(family):
    model, prompt = models.build(family).eval(), torch.randint(3, models.VOCABULARY, (1, 5))
    options = {"do_sample": False, "min_new_tokens": 20, "max_new_tokens": 20}
    want = model.generate(prompt, **options)
    model.forward = tracefuse.jit(model.forward, executors=["torch"], on_error="raise", fullgraph=True)
    assert torch.equal(model.generate(prompt, **options), want)
    assert tracefuse.cache_misses(model.forward) <= 3
