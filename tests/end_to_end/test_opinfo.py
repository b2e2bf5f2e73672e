"""A seeded slice of the OpInfo sweep. `python -m tests.support.opinfo` runs all of it."""

import random

import pytest

pytest.importorskip("expecttest")  # which torch's OpInfo imports

from tests.support.opinfo.cases import DTYPES, OPERATORS
from tests.support.opinfo.compare import check
from tests.support.opinfo.modules import check_module, check_optimizer

# One operator of each family must be generated in full; the others are drawn from all that the dtype has.
FUSED = ["div.no_rounding_mode", "std", "argmax", "cummin", "scatter_reduce.amax", "nn.functional.huber_loss"]
DRAWN = [
    (name, dtype)
    for dtype, count in {"fp32": 8, "bf16": 4, "int64": 3, "bool": 2}.items()
    for name in random.Random(dtype).sample(
        sorted(name for name, info in OPERATORS.items() if DTYPES[dtype] in info.supported_dtypes("cpu")),
        count,
    )
]


@pytest.mark.slow
@pytest.mark.parametrize("name", FUSED)
def test_an_operator_matches_eager_and_is_generated(executor, name):
    verdict = check(name, "fp32", executor.name, samples=1)
    assert (verdict.faults, verdict.unrecorded) == ([], "")
    assert bool(verdict.left) != executor.fuses


@pytest.mark.slow
@pytest.mark.parametrize("name", ["div.no_rounding_mode", "sgn"])
def test_a_complex_operator_matches_eager_and_is_generated(cpu, name):
    verdict = check(name, "c64", samples=1)
    assert (verdict.faults, verdict.unrecorded, verdict.left) == ([], "", [])


@pytest.mark.slow
@pytest.mark.parametrize(("name", "dtype"), DRAWN)
def test_a_drawn_operator_matches_eager(executor, name, dtype):
    verdict = check(name, dtype, executor.name, samples=1)
    assert verdict.cases > 0
    assert verdict.faults == []


@pytest.mark.parametrize("name", ["native_batch_norm", "xlogy", "fft.fftshift", "nn.functional.dropout2d"])
def test_permuted_inputs_give_eagers_strides(name):
    verdict = check(name, "fp32", "torch", only="reversed|channels")
    assert (verdict.cases, verdict.faults) == (3, [])


@pytest.mark.parametrize(
    ("name", "mode"), [("nn.BatchNorm2d", "train"), ("nn.GroupNorm", "eval"), ("nn.GRUCell", "no_grad")]
)
def test_a_module_matches_eager(name, mode):
    verdict = check_module(name, mode, samples=1)
    assert (verdict.cases, verdict.faults, verdict.unrecorded) == (2, [], "")


@pytest.mark.parametrize(("name", "mode"), [("AdamW", "step"), ("SGD", "train"), ("RMSprop", "no_grad")])
def test_an_optimizer_matches_eager(name, mode):
    verdict = check_optimizer(name, mode, samples=1)
    assert (verdict.cases, verdict.faults, verdict.unrecorded) == (1, [], "")
