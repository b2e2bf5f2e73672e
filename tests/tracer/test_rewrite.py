"""The rewrite driver's promises to the passes that use it."""

import torch

from tracefuse.tracer import composites, ops, prims
from tracefuse.tracer.errors import SourceLine
from tracefuse.tracer.rewrite import rewrite
from tracefuse.tracer.trace import Builder, TensorType, Trace, Value, flatten

LINE = SourceLine("model.py", 7)


def traced(fn):
    x = Value(TensorType((2, 3), torch.float32, torch.device("cpu"), (1, 2)))
    with Builder(line=LINE, checkpoint=4) as builder:
        result = fn(x)
    return Trace("f", (x,), tuple(builder.ops), (result,))


def symbols(trace):
    return [op.symbol for op in trace.ops]


def test_a_trace_that_no_rule_changes_is_returned_itself():
    trace = traced(composites.silu)
    assert rewrite(trace, "nothing", lambda op: None, descend=True) is trace


def test_a_replacement_keeps_the_line_the_checkpoint_and_the_strides():
    def rule(op):
        return ops.full((2, 3), 1, torch.float32, op.result.device) if op.symbol is prims.exp else None

    before = traced(lambda x: prims.exp(prims.sin(x)))
    after = rewrite(before, "ones", rule, prune=True)
    assert (after.stage, symbols(after)) == ("ones", [prims.full, prims.copy])
    assert {(op.line, op.checkpoint) for op in after.ops} == {(LINE, 4)}
    assert after.outputs[0].type == before.outputs[0].type


def test_only_the_ops_around_a_changed_child_are_opened():
    before = traced(lambda x: composites.relu(composites.silu(x)))
    rule = lambda op: prims.exp2(*op.args) if op.symbol is prims.exp else None  # noqa: E731
    after = rewrite(before, "base two", rule, descend=True)
    assert symbols(after)[-1] is composites.relu and composites.silu not in symbols(after)
    assert prims.exp not in [op.symbol for op in flatten(after.ops)]
    x = torch.randn(3, 2).T
    torch.testing.assert_close(after.python_callable()(x)[0], (x / (1 + 2**-x)).relu())


def test_added_ops_are_offered_again_on_request():
    steps = {prims.sin: prims.cos, prims.cos: prims.tan}
    rule = lambda op: steps[op.symbol](*op.args) if op.symbol in steps else None  # noqa: E731
    assert symbols(rewrite(traced(prims.sin), "once", rule)) == [prims.cos]
    assert symbols(rewrite(traced(prims.sin), "again", rule, repeat=True)) == [prims.tan]
