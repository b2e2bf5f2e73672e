"""How large a program may be. Past these sizes a recording would take minutes, so the call runs eagerly."""

from collections import Counter
from types import FrameType

from torch.overrides import handle_torch_function

from tracefuse.tracer.errors import UnsupportedContext

MOST_CALLS = 20_000  # recorded torch calls
MOST_OPERATIONS = 20_000  # on numbers that vary
MOST_REPEATS = 4_000  # recorded torch calls from one place in the code
MOST_ELEMENTS = 100_000  # of all the containers that are guarded
MOST_DEPTH = 2_000  # objects that hold one another
MOST_TUPLE_DEPTH = 100  # tuples, which are followed by recursion


class TooLarge(UnsupportedContext):
    def __init__(self, what: str, limit: int, unit: str) -> None:
        super().__init__(f"{what} the limit of {limit:,} {unit}")


class CallCount:
    """Counts the torch calls that a run records."""

    def __init__(self, most_repeats: int | None) -> None:
        self._total, self._most_repeats = 0, min(most_repeats or MOST_REPEATS, MOST_REPEATS)
        self._by_place: Counter[tuple[int, int]] = Counter()

    def add(self, caller: FrameType) -> None:
        if caller.f_code is handle_torch_function.__code__:  # all that torch has in Python comes through it
            caller = (caller.f_back and caller.f_back.f_back) or caller
        place = id(caller.f_code), caller.f_lasti
        self._total += 1
        self._by_place[place] += 1
        if self._total > MOST_CALLS:
            raise TooLarge("it exceeds", MOST_CALLS, "torch calls")
        if self._by_place[place] > self._most_repeats:
            raise TooLarge("a loop exceeds", self._most_repeats, "repeats of one torch call")
