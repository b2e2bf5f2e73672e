import io
import sys
import threading

import pytest
import torch

import tracefuse
from tracefuse.runtime import progress


class Stream(io.StringIO):
    def __init__(self, is_terminal):
        super().__init__()
        self.isatty, self.was_written = lambda: is_terminal, threading.Event()

    def write(self, text):
        if "compiling" in text and "decompose" in text:
            self.was_written.set()
        return super().write(text)


@pytest.mark.parametrize("is_terminal", [True, False])
def test_a_long_compilation_shows_its_stage_on_a_terminal_only(monkeypatch, is_terminal):
    def slow(trace):
        stream.was_written.wait(60 if is_terminal else 0.5)
        return trace

    def swish(x):
        return x * x.sigmoid()

    monkeypatch.setattr(progress, "DELAY", 0.0)
    monkeypatch.setattr(sys, "stderr", stream := Stream(is_terminal))
    compiled = tracefuse.jit(swish, executors=["torch"], transforms=[slow], fullgraph=True)
    compiled(torch.ones(2))
    shown = stream.getvalue()
    compiled(torch.ones(2))
    assert stream.getvalue() == shown and tracefuse.cache_hits(compiled) == 1
    if is_terminal:
        assert "swish, decompose" in shown and shown.endswith(" \r")
    else:
        assert shown == ""


def test_a_short_or_failed_one_leaves_nothing(monkeypatch):
    monkeypatch.setattr(progress, "DELAY", 1e4)
    monkeypatch.setattr(sys, "stderr", stream := Stream(True))
    with pytest.raises(KeyboardInterrupt), progress.progress("compiling"):
        raise KeyboardInterrupt
    assert stream.getvalue() == "" and not any("progress" in t.name for t in threading.enumerate())
