"""A line that says what a long compilation is doing, on a terminal or in a notebook."""

import sys
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

DELAY = 2.0  # seconds of compiling before the line appears
_TICK = 0.25


class _Thread(threading.local):
    def __init__(self) -> None:
        self.steps: list[str] = []  # outermost first
        self.start = self.end = -DELAY


_thread = _Thread()


@contextmanager
def progress(step: str) -> Iterator[None]:
    """Name what the block does. Blocks nest, and the outermost one owns the line."""
    _thread.steps.append(step)
    try:
        in_notebook = type(sys.stderr).__module__.startswith("ipykernel.")
        if len(_thread.steps) == 1 and (in_notebook or _is_terminal(sys.stderr)):
            with _line(_thread.steps, in_notebook):
                yield
        else:
            yield
    finally:
        _thread.steps.pop()


def _is_terminal(stream: Any) -> bool:
    return hasattr(stream, "isatty") and not getattr(stream, "closed", False) and stream.isatty()


@contextmanager
def _line(steps: list[str], in_notebook: bool) -> Iterator[None]:
    """Another thread draws it, as a C++ compiler may keep this one waiting for a long time."""
    from tqdm import tqdm

    began, done, left, stream = time.monotonic(), threading.Event(), threading.Event(), sys.stderr
    if began - _thread.end > _TICK:  # the pieces of a split program count as one compilation
        _thread.start = began
    start = _thread.start

    def text(doing: list[str]) -> str:
        return f"tracefuse: {', '.join(doing)} ({time.monotonic() - start:.0f} s)"

    def draw() -> None:
        if done.wait(max(start + DELAY - began, _TICK / 4)):
            return
        # In a notebook the line stays, as erasing it would leave an empty box.
        with tqdm(desc=text(steps), bar_format="{desc}", file=stream, leave=in_notebook) as bar:
            while not done.wait(_TICK):
                bar.set_description_str(text(steps))
            bar.set_description_str(text([*steps[:1], "done"]), refresh=False)
        if in_notebook:
            left.set()

    drawer = threading.Thread(target=draw, name="tracefuse progress", daemon=True)
    drawer.start()
    try:
        yield
    finally:
        done.set()
        drawer.join()
        _thread.end = -DELAY if left.is_set() else time.monotonic()
