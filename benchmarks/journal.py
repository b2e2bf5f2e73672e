"""A record of work that outlives its process, and the pytest plugin that keeps one for the GPU command.

A bad kernel can crash a process or ruin its CUDA context. A new process then skips all that was begun.
"""

import json
import os
import signal
import subprocess
import sys
import threading
import time
import zlib
from contextlib import suppress
from pathlib import Path

import pytest

STOP = threading.Event()  # brings every deadline forward to now


class Journal:
    def __init__(self, path):
        self.path = Path(path)

    def note(self, name, **facts):
        with self.path.open("a") as file:
            file.write(json.dumps([name, facts]) + "\n")

    def read(self):
        """The latest facts about each name."""
        lines = self.path.read_text().split("\n")[:-1] if self.path.exists() else []
        return dict(map(json.loads, lines))

    def plan(self, names):
        """Those of `names` that have not been begun."""
        known = self.read()
        for name in names:
            if name not in known:
                self.note(name, outcome="not reached")
        return [name for name, facts in self.read().items() if facts["outcome"] == "not reached"]

    def begin(self, name):
        self.note(name, outcome="interrupted")

    def is_unfinished(self):
        return any(facts["outcome"] == "not reached" for facts in self.read().values())


def _has_time(deadline):
    return time.monotonic() < deadline and not STOP.is_set()


def _wait(process, deadline):
    while _has_time(deadline):
        with suppress(subprocess.TimeoutExpired):
            return process.wait(0.2)
    return "out of time"


def persist(command, journal, deadline, **where):
    """Run `command`, and again after each crash for as long as it gets further. Return how that went."""
    codes, log = [], journal.path.with_suffix(".log")
    with log.open("w") as output:
        while _has_time(deadline):
            before = journal.read()
            process = subprocess.Popen(command, stdout=output, stderr=output, start_new_session=True, **where)
            try:
                codes.append(_wait(process, deadline))
            finally:
                with suppress(ProcessLookupError):
                    os.killpg(process.pid, signal.SIGKILL)  # compilers leave worker processes behind
                process.wait()
            if not journal.is_unfinished() or journal.read() == before:
                break
    return {"exits": codes, "log": log.read_text(errors="replace")[-3000:], "results": journal.read()}


def leave_if_cuda_is_broken():
    torch = sys.modules.get("torch")
    try:
        if torch is not None and torch.cuda.is_initialized():
            torch.cuda.synchronize()
    except RuntimeError:
        os._exit(1)


def pytest_addoption(parser):
    parser.addoption("--journal")
    parser.addoption("--under", help="run only the tests that have this executor as a parameter")
    parser.addoption("--sample", type=int, help="run only so many tests, over all shards")
    parser.addoption("--shard", default="0/1")


def pytest_configure(config):
    config.pluginmanager.register(_Recorder(config))


def _reason(skip_report):
    return skip_report.longrepr[2].removeprefix("Skipped: ")


class _Recorder:
    def __init__(self, config):
        self.journal, self.executor = Journal(config.getoption("--journal")), config.getoption("--under")
        self.sample = config.getoption("--sample")
        self.shard, self.shards = map(int, config.getoption("--shard").split("/"))
        self.failed = False

    def _is_under_executor(self, item):
        values = item.callspec.params.values() if hasattr(item, "callspec") else ()
        return any(isinstance(value, str) and value == self.executor for value in values)

    def _selected(self, items):
        if self.executor:
            items = list(filter(self._is_under_executor, items))
        if self.sample and self.sample < len(items):
            items = [items[n * len(items) // self.sample] for n in range(self.sample)]
        items = [item for item in items if zlib.crc32(item.nodeid.encode()) % self.shards == self.shard]
        # The tests of the CUDA back end come first, in case time runs out.
        return sorted(items, key=lambda item: "executors/" not in item.nodeid)

    def pytest_collectreport(self, report):
        if report.failed:
            self.journal.note(report.nodeid, outcome="not collected", error=report.longreprtext[-2000:])
        elif report.skipped:
            self.journal.note(report.nodeid, outcome="skipped", reason=_reason(report))

    @pytest.hookimpl(trylast=True)
    def pytest_collection_modifyitems(self, items):
        wanted = self._selected(items)
        pending = set(self.journal.plan([item.nodeid for item in wanted]))
        items[:] = [item for item in wanted if item.nodeid in pending]

    def pytest_runtest_logstart(self, nodeid):
        self.failed = False
        self.journal.begin(nodeid)

    def pytest_runtest_logreport(self, report):
        if report.failed and not self.failed:
            self.failed = True
            self.journal.note(report.nodeid, outcome="failed", error=report.longreprtext[-2000:])
        elif report.skipped and not self.failed:
            reason = (
                f"expected to fail: {report.wasxfail}" if hasattr(report, "wasxfail") else _reason(report)
            )
            self.journal.note(report.nodeid, outcome="skipped", reason=reason)
        elif report.when == "call" and not self.failed:
            self.journal.note(report.nodeid, outcome="passed")

    def pytest_runtest_logfinish(self):
        leave_if_cuda_is_broken()
