"""What the parts of a program that is not one graph gain over eager, and what finding them costs.

Both are estimated in seconds from counts of calls and bytes. The clock is never read, so equal runs decide
alike and give equal bits.

Queueing a call costs several times what eager's dispatch does. The first few parts of a short program are
compiled whatever they gain, and later ones must promise a price. Once pieces have lost for long enough, calls
with arguments of about that size run eagerly, but for the modules and methods that pay.
"""

import math
from collections.abc import Hashable, Iterable
from dataclasses import dataclass, field
from typing import Any
from weakref import WeakKeyDictionary

from torch import Tensor

from tracefuse.executors.fusion.executor import is_region
from tracefuse.tracer.lazy.infer import Layout
from tracefuse.tracer.record.capture import Capture
from tracefuse.tracer.torch_calls import aten, require
from tracefuse.tracer.trace import Kind, Op, flatten, leaves
from tracefuse.tracer.traits import is_library_call, is_torch_call

from .entry import Entry

SPLIT = 100e-6  # to begin and end a call in pieces
METHOD = 200e-6  # to divert a method's modules, with the caches of Python's that this empties
SEEN_CALL = 8e-6  # any torch call of a split program, with its share of watching the Python around it
QUEUED_CALL = 35e-6  # on top of that
BREAK = 100e-6  # to run a queue, with caches that its kernels then empty
PREDICTION = 500e-6  # of a call's result on fake tensors
LOOK_UP = 40e-6  # to find and enter a recording
_NODE = 60e-6  # to make its node in autograd's graph, and to run that
_EAGER_CALL = 2e-6
_OUR_CALL = 3e-6  # of a kernel or a library, with its share of allocations and views
PYTHON_IN_MODULES = 7e-6  # around each torch call, which a module's recording saves
_BYTE = {"cpu": 1e-10, "cuda": 1.5e-12}  # written, and read again
_WITH_BACKWARD = 2
_CALLS_IN_CONTROL_FLOW = 100  # that take as long as eager's way into a branch or a loop

MOST_LOSS = 15e-3  # that pieces may run up before the program's calls are no longer queued
MOST_LOSS_IN_A_CALL = 0.1  # before the rest of that very call is not
FIRST_CALLS = 3  # whose predictions are not held against pieces
TRIAL_CALLS = 10  # that pieces may lose in a row, and in which further submodules are tried
_FREE_COMPILATIONS = 4  # a short program is compiled whatever it gains, so that it can be inspected
_FREE_FOR_NEW_SIZES = 6
_LITTLE_LOSS = 2e-3  # in one call
_CHEAP_COMPILATIONS = 7
_LOW_PRICE, _PRICE = 100e-6, 700e-6
_SIZE_RATIO = 4  # by which the calls of one account may differ from its first

_traffic: WeakKeyDictionary[Entry, tuple[int, int, float, int]] = WeakKeyDictionary()


def price(compilations: int, loss: float) -> float:
    """What a part must promise to gain in each call of the program, if it is to be compiled after so many.

    `loss` is that of queueing in one call, which is little for a short program.
    """
    if compilations < _FREE_COMPILATIONS and loss < _LITTLE_LOSS:
        return -math.inf
    return _LOW_PRICE if compilations < _CHEAP_COMPILATIONS else _PRICE


def _seconds_in_memory(ops: Iterable[Op]) -> float:
    made = (y for op in ops if op.symbol.kind is not Kind.VIEW for y in op.outputs)
    return sum(y.type.nbytes * _BYTE.get(y.device.type, 0) for y in made)


def _eager_operators(recorded: Capture) -> list[Op]:
    return [*flatten(recorded.trace.ops, keep=lambda op: not is_torch_call(op))]


def _eager_calls(recorded: Capture) -> int:
    return sum(_CALLS_IN_CONTROL_FLOW if op.bodies else 1 for op in recorded.trace.ops)


def computes(recorded: Capture) -> bool:
    """Whether a recording does more than take views of tensors and move them."""
    operators = (op for op in _eager_operators(recorded) if op.symbol.kind is not Kind.VIEW)
    return any(op.symbol.run is not aten._to_copy.default for op in operators)


def _net(eager_calls: int, our_calls: int, in_memory: float, trains: bool, python: float) -> float:
    one_way = eager_calls * _EAGER_CALL - our_calls * _OUR_CALL + in_memory
    both_ways = one_way * _WITH_BACKWARD - _NODE if trains else one_way
    return both_ways + eager_calls * python - LOOK_UP


def promise_of_piece(calls: int, temporaries: Iterable[Layout]) -> float:
    """The gain of queued calls if they become one kernel, which stores none of their `temporaries`."""
    in_memory, trains = 0.0, False
    for x in temporaries:
        in_memory += math.prod(x.shape) * x.dtype.itemsize * _BYTE.get(x.device.type, 0)
        trains |= x.requires_grad
    return _net(calls, 1, in_memory, trains, 0)


def promise_of_recording(recorded: Capture) -> float:
    """The gain of a recording if a kernel between each two library calls does all its other work."""
    operators = _eager_operators(recorded)
    fusible = [op for op in operators if not is_library_call(op)]
    calls, kernels = _eager_calls(recorded), min(len(fusible), len(operators) - len(fusible) + 1)
    in_memory = _seconds_in_memory(fusible) * (1 - kernels / max(len(fusible), 1))
    left = len(operators) - len(fusible) + kernels
    return _net(calls, min(calls, left), in_memory, any(recorded.differentiable), PYTHON_IN_MODULES)


def _counts(entry: Entry) -> tuple[int, int, float, int]:
    """Eager's calls and ours, the time in memory that fusion saves, and the arguments' recorded elements."""
    final = entry.stages[-1].ops
    ours = [
        op
        for op in final
        if op.symbol is require or (op.outputs and (is_region(op) or op.symbol.kind is not Kind.VIEW))
    ]
    kernels = list(flatten(ours, keep=lambda op: not op.symbol.is_group))
    saved = _seconds_in_memory(_eager_operators(entry.capture)) - _seconds_in_memory(kernels)
    shapes = (
        item.shape for item in entry.capture.inputs if item.is_argument and isinstance(item.fake, Tensor)
    )
    return _eager_calls(entry.capture), len(ours), saved, sum(map(math.prod, shapes))


def gain(entry: Entry, arguments: Any, python: float = 0.0, calls: int | None = None) -> float:
    """Of one run of `entry` over eager, which makes `calls` torch calls with `python` seconds around each."""
    if entry not in _traffic:
        _traffic[entry] = _counts(entry)
    eager_calls, our_calls, in_memory, elements = _traffic[entry]
    if entry.scalars is not None and elements:
        in_memory *= sum(x.numel() for x in leaves(arguments, Tensor)) / elements
    return _net(calls or eager_calls, our_calls, in_memory, entry.program.trains, python)


@dataclass(eq=False)
class Account:
    """How a function has fared on the calls of one kind whose tensors have about so many `elements`."""

    elements: int
    sizes_vary: bool = False
    calls: int = 0
    balance: float = 0.0  # what pieces gained in the last call, less the cost of queueing
    loss: float = 0.0  # of the calls since they last broke even
    losing_calls: int = 0
    modules: dict[Hashable, float] = field(default_factory=dict)  # what each submodule or method has gained

    @property
    def queues(self) -> bool:
        return self.loss <= MOST_LOSS and self.losing_calls < TRIAL_CALLS

    def renews(self, compilations: int) -> bool:
        """Whether a piece that has been compiled is compiled for other sizes too, whatever it gains."""
        return self.calls > 1 and compilations < _FREE_FOR_NEW_SIZES and self.balance > -_LITTLE_LOSS

    def enter(self, balance: float) -> None:
        self.balance, self.loss = balance, max(0.0, self.loss - balance)
        self.losing_calls = self.losing_calls + 1 if self.loss else 0

    def enter_module(self, key: Hashable, gained: float) -> None:
        total = min(self.modules.pop(key, 0.0) + gained, MOST_LOSS)
        if total > 0:
            self.modules[key] = total


def account_for(accounts: list[Account], args: Any, kwargs: Any) -> Account:
    """The one of `accounts` for these arguments. It is added if there is none."""
    elements = 1
    try:
        for item in (*args, *kwargs.values()):
            elements += item.numel() if type(item) is Tensor else sum(x.numel() for x in leaves(item, Tensor))
    except RecursionError:  # a list holds itself
        pass
    for account in accounts:
        if account.elements <= elements * _SIZE_RATIO and elements <= account.elements * _SIZE_RATIO:
            account.sizes_vary |= elements != account.elements
            return account
    is_hopeless = any(other.elements > elements and not other.queues for other in accounts)
    accounts.append(Account(elements, loss=math.inf if is_hopeless else 0.0))
    return accounts[-1]
