"""Patterns that users have reported against other compilers."""

import pytest
import torch

import tracefuse
from tests.support import reported
from tests.support.harness import assert_same

CASES = {
    name.removeprefix("case_"): case for name, case in vars(reported).items() if name.startswith("case_")
}
IN_PIECES = {
    "hook_on_intermediate_changes_gradient",
    "branch_and_loop_on_tensor_values",
    "input_returned_after_a_graph_break",
}
ENDS_EAGERLY = {"overlapping_inputs_see_each_others_writes"}


@pytest.mark.filterwarnings("ignore:.*overlaps another")
@pytest.mark.parametrize("name", CASES)
def test_case(executor, name):
    functions = []

    def jit(fn):
        functions.append(executor.jit(fn, fullgraph=name not in IN_PIECES | ENDS_EAGERLY))
        return functions[-1]

    torch.manual_seed(0)
    want = CASES[name](lambda fn: fn, executor.device)
    torch.manual_seed(0)
    assert_same(CASES[name](jit, executor.device), want)
    report = tracefuse.explain(functions[-1])
    assert report.graphs == 0 if name in ENDS_EAGERLY else (report.graphs > 1) == (name in IN_PIECES)
    on_its_device = executor.name != "cuda" or name != "out_of_range_lookup_raises"
    if executor.fuses and on_its_device and name not in ENDS_EAGERLY:
        assert report.kernels
