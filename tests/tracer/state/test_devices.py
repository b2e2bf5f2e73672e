"""Waits, streams and the current device, in every call of a compiled function."""

import pytest
import torch

import tracefuse
from tests.support.harness import assert_same


def by_event(make):
    event = make()
    event.record()
    event.synchronize()


WAITS = {
    "cuda": torch.cuda.synchronize,
    "accelerator": torch.accelerator.synchronize,
    "cuda stream": lambda: torch.cuda.current_stream().synchronize(),
    "accelerator stream": lambda: torch.accelerator.current_stream().synchronize(),
    "cuda event": lambda: by_event(torch.cuda.Event),
    "generic event": lambda: by_event(lambda: torch.Event("cuda")),
    "event of a stream": lambda: torch.cuda.current_stream().record_event().synchronize(),
}


@pytest.mark.parametrize("wait", WAITS)
def test_each_call_waits_once_and_after_the_work_before_it(cuda, probes, wait):
    def fn(x):
        host = (x @ x).tanh().to("cpu", non_blocking=True)
        WAITS[wait]()
        return host + 1, x @ x.exp()

    compiled = cuda.jit(fn, fullgraph=False)
    for _ in range(3):
        x, before = torch.randn(4, 4, device="cuda"), probes.host_waits()
        with probes.library_calls() as calls:
            got = compiled(x)
        assert probes.host_waits() == before + 1
        assert [call.waits_before - before for call in calls] == [0, 1]
        assert_same(got, fn(x))
    assert tracefuse.explain(compiled).kernels


def test_a_wait_is_a_graph_break_at_the_users_line(cuda):
    with pytest.raises(tracefuse.GraphBreakError, match=r"(?s)synchronize.*test_devices\.py"):
        cuda.jit(lambda x: (torch.cuda.synchronize(), x + 1))(torch.ones(2, device="cuda"))


@pytest.mark.parametrize("enter", [torch.cuda.stream, lambda stream: stream], ids=["cuda.stream", "itself"])
@pytest.mark.parametrize("joins", [True, False])
def test_work_on_a_side_stream_stays_there(cuda, probes, enter, joins):
    side = torch.cuda.Stream()

    def joined(x):
        y = x @ x
        side.wait_stream(torch.cuda.current_stream())
        with enter(side):
            y = (y @ x).sin()
        torch.cuda.current_stream().wait_stream(side)
        y.record_stream(torch.cuda.current_stream())
        return y @ x

    def alone(x):
        with enter(side):
            return (x @ x).sin()

    def observed(fn):
        before = probes.stream_waits()
        with probes.library_calls() as calls:
            result = fn(x)
        return result, [call.settings["stream"] for call in calls], probes.stream_waits() - before

    fn = joined if joins else alone
    compiled, x = cuda.jit(fn, fullgraph=False), torch.randn(4, 4, device="cuda")
    for _ in range(2):
        assert_same(observed(compiled), observed(fn))


@pytest.fixture
def two_gpus(cuda):
    if torch.cuda.device_count() < 2:
        pytest.skip("needs two GPUs")
    yield cuda
    torch.cuda.set_device(0)


def on_the_other(x):
    with torch.cuda.device(1 - torch.cuda.current_device()):
        return torch.randn(3, device="cuda").sort().values * 0, x.cuda() + 1


def after_a_break(x):
    x = x + x.sum().item()
    return x.cuda() * 2


BARE = {
    "cuda()": lambda x: x.cuda() * 2,
    "to": lambda x: x.to("cuda") * 2,
    "factory": lambda x: torch.arange(3, device="cuda") * 2,
    "asked for": lambda x: x + torch.cuda.current_device(),
    "changed inside": on_the_other,
    "after a break": after_a_break,
}


@pytest.mark.parametrize("name", BARE)
def test_the_current_device_is_that_of_each_call(two_gpus, name):
    compiled = two_gpus.jit(BARE[name], fullgraph=name != "after a break")
    x = torch.ones(3, device="cuda:0")
    for index in (0, 1, 0):
        with torch.cuda.device(index):
            torch.testing.assert_close(compiled(x), BARE[name](x))
    assert tracefuse.last_traces(compiled)


def test_a_function_may_leave_another_device_current(two_gpus):
    def fn(x):
        first = x.cuda() * 2
        torch.cuda.set_device(1)
        return first, x.cuda() * 2

    compiled = two_gpus.jit(fn, fullgraph=False)
    for _ in range(2):
        torch.cuda.set_device(0)
        assert [y.device.index for y in compiled(torch.ones(3))] == [0, 1]
        assert torch.cuda.current_device() == 1


def test_counting_gpus_through_the_driver_is_no_effect(cpu):
    """Optimizers do so in a CUDA build of torch, once Lightning is imported."""

    def program(x):
        return x.sin() + torch.cuda._device_count_nvml()

    x = torch.randn(4)
    torch.testing.assert_close(cpu.jit(program, fullgraph=True)(x), program(x))
