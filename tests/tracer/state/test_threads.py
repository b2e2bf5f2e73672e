"""Other threads keep their writes, see no stand-ins, and are still kept out by locks."""

import collections
import contextlib
import queue
import sys
import threading
import time
import types

import pytest
import torch

import tracefuse
from tracefuse.tracer.state import other_threads_paused, threads

pytestmark = pytest.mark.filterwarnings("ignore::tracefuse.TracefuseWarning")
X = torch.ones(3)
TICKS = 0


def jit(fn, **options):
    return tracefuse.jit(fn, executors=["torch"], on_error="raise", **options)


def busy(x):
    for _ in range(8):
        x = torch.tanh(x)
    return x


@contextlib.contextmanager
def repeating(action):
    """Another thread calls `action` over and over. Gives the list of its results, or of its errors."""
    stop, started, results = threading.Event(), threading.Event(), []

    def loop():
        while not stop.wait(0.0005):
            try:
                results.append(action())
            except Exception as error:
                results.append(error)
            started.set()

    thread = threading.Thread(target=loop)
    thread.start()
    started.wait()
    try:
        yield results
    finally:
        stop.set()
        thread.join()


def test_writes_of_another_thread_are_neither_undone_nor_repeated():
    state, stats, log, seen, ticks = types.SimpleNamespace(n=0), {"n": 0, "gain": 2}, [], set(), 0
    waiting, before = collections.deque(), TICKS

    def load():
        global TICKS
        nonlocal ticks
        state.n += 1
        stats["n"] += 1
        ticks += 1
        TICKS += 1
        log.append(ticks), seen.add(ticks), waiting.append(ticks)

    def step(x):
        reachable = state, log, seen, waiting, ticks, TICKS
        return busy(x) * stats["gain"] * len(reachable)

    g = jit(step)
    with repeating(load) as results:
        g(X)
    g(X), g(X)
    counts = state.n, stats["n"], ticks, TICKS - before, len(log), len(seen), len(waiting)
    assert counts == (len(results),) * 7


@pytest.mark.parametrize("is_split", [False, True])
def test_another_thread_sees_only_real_values(is_split):
    state = types.SimpleNamespace(loss=torch.zeros(()), rate=0.5)
    batch = {"x": X}

    def watch():
        return state.loss.tolist(), repr(state.loss)[:6], type(state.rate), type(batch["x"])

    def step(batch):
        if is_split:
            time.time()
        state.loss = batch["x"].sum() * state.rate
        return busy(batch["x"])

    g = jit(step)
    with repeating(watch) as results:
        for state.rate in (1.0, 2.0, 3.0):
            g(batch)
    assert set(results) <= {(loss, "tensor", float, torch.Tensor) for loss in (0, 3, 6, 9)}


@pytest.mark.parametrize("is_split", [False, True])
def test_a_pending_tensor_makes_another_thread_wait(is_split):
    shared, results = [], []

    def read():
        while not shared:
            time.sleep(0.001)
        shared.append(time.time())
        results.append((shared[0] + 1).tolist())

    def f(x):
        time.time()
        shared.append(x * 2)
        while len(shared) < 2:
            pass

    reader = threading.Thread(target=jit(read) if is_split else read)
    reader.start()
    jit(f)(X)
    reader.join()
    assert results == [[3, 3, 3]]


def test_the_pause_holds_from_the_next_instruction_and_then_ends():
    gate, state = threading.Lock(), types.SimpleNamespace(value=None)

    def wait_and_write():
        state.value = gate.acquire()
        state.trace = sys.gettrace()

    gate.acquire()
    thread = threading.Thread(target=wait_and_write)
    thread.start()
    with other_threads_paused():
        gate.release()
        thread.join(0.05)
        assert state.value is None
    thread.join()
    assert state.value and state.trace is threading.gettrace()


def test_a_paused_thread_goes_on_if_the_recording_waits_for_it(monkeypatch):
    monkeypatch.setattr(threads, "PATIENCE", 0.02)
    gate = threading.Event()
    thread = threading.Thread(target=gate.wait)
    thread.start()
    with other_threads_paused():
        gate.set()
        thread.join()
    assert not thread.is_alive()


def entered(lock, body):
    with lock:
        return body()


def acquired(lock, body):
    assert lock.acquire(timeout=5)
    try:
        return body()
    finally:
        lock.release()


def stacked(lock, body):
    with contextlib.ExitStack() as stack:
        stack.enter_context(lock)
        return body()


@pytest.mark.parametrize("hold", [entered, acquired, stacked])
@pytest.mark.parametrize("kind", [threading.Lock, threading.RLock, threading.Condition, threading.Semaphore])
def test_a_lock_is_held_on_every_call(kind, hold):
    lock, outcomes = kind(), []

    def try_it():
        outcomes.append(lock.acquire(blocking=False))
        if outcomes[-1]:
            lock.release()

    def in_another_thread():
        thread = threading.Thread(target=try_it)
        thread.start()
        thread.join()

    with pytest.raises(tracefuse.GraphBreakError):
        jit(lambda x: hold(lock, lambda: x + 1), fullgraph=True)(X)
    g = jit(lambda x: hold(lock, lambda: in_another_thread() or x + 1))
    g(X), g(X)
    try_it()
    assert outcomes == [False, False, True]


def test_a_lock_that_is_a_default_is_released():
    def f(x, lock=threading.Lock()):  # noqa: B008
        with lock:
            return x + 1

    with pytest.raises(tracefuse.GraphBreakError):
        jit(f, fullgraph=True)(X)
    assert not f.__defaults__[0].locked()


def test_a_lock_that_is_not_taken_needs_no_break():
    state = types.SimpleNamespace(lock=threading.Lock(), is_ready=True)

    def f(x):
        if not state.is_ready:
            with state.lock:
                state.is_ready = True
        return x + 1, state.lock

    assert jit(f, fullgraph=True)(X)[1] is state.lock and not state.lock.locked()


def test_a_lock_protects_a_total_from_the_first_call_on():
    lock, state = threading.Lock(), types.SimpleNamespace(total=torch.zeros(3))

    def add(x):
        with lock:
            state.total = state.total + x

    g = jit(add)
    with repeating(lambda: add(X)) as eager, repeating(lambda: g(X)) as compiled:
        for _ in range(20):
            g(X)
    assert state.total[0] == len(eager) + len(compiled) + 20


def test_queues_events_and_the_current_thread():
    items, ready = queue.Queue(), threading.Event()
    g = jit(lambda x: (x * items.get(), ready.is_set()))
    name = jit(lambda x: (x + 1, threading.current_thread().name, threading.get_ident()))
    for n in (1, 2):
        items.put(n)
        assert g(X)[0][0] == n and name(X)[1] == threading.current_thread().name
    ready.set(), items.put(3)
    assert g(X)[1]
    with repeating(lambda: name(X)[2] == threading.get_ident()) as results:
        pass
    assert set(results) == {True}


def test_what_is_added_while_the_kernels_run_stays():
    log, seen = [], {1}

    @torch.library.custom_op("test_threads::meanwhile", mutates_args=())
    def meanwhile(x: torch.Tensor) -> torch.Tensor:
        log.append("other"), seen.add(0)
        return x.clone()

    meanwhile.register_fake(torch.empty_like)
    jit(lambda x: (log.append("own"), seen.discard(1), seen.add(2), meanwhile(x)), fullgraph=True)(X)
    assert (log, seen) == (["other", "own"], {0, 2})
