"""A record of work that outlives its process, and the pytest plugin that keeps one for the GPU command.

A bad kernel can crash a process or ruin its CUDA context. A new process then skips all that was begun.
"""

import json
import os
import sys
import zlib
from pathlib import Path

import pytest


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
    parser.addoption("--shard", default="0/1")


def pytest_configure(config):
    config.pluginmanager.register(_Recorder(config))


class _Recorder:
    def __init__(self, config):
        self.journal, self.executor = Journal(config.getoption("--journal")), config.getoption("--under")
        self.shard, self.shards = map(int, config.getoption("--shard").split("/"))
        self.failed = False

    def _wants(self, item):
        values = item.callspec.params.values() if hasattr(item, "callspec") else ()
        is_under = any(isinstance(value, str) and value == self.executor for value in values)
        return is_under and zlib.crc32(item.nodeid.encode()) % self.shards == self.shard

    def pytest_collectreport(self, report):
        if report.failed:
            self.journal.note(report.nodeid, outcome="not collected", error=report.longreprtext[-300:])

    @pytest.hookimpl(trylast=True)
    def pytest_collection_modifyitems(self, items):
        # The tests of the CUDA back end come first, in case time runs out.
        wanted = sorted(filter(self._wants, items), key=lambda item: "executors/" not in item.nodeid)
        pending = set(self.journal.plan([item.nodeid for item in wanted]))
        items[:] = [item for item in wanted if item.nodeid in pending]

    def pytest_runtest_logstart(self, nodeid):
        self.failed = False
        self.journal.begin(nodeid)

    def pytest_runtest_logreport(self, report):
        if report.failed and not self.failed:
            self.failed = True
            self.journal.note(report.nodeid, outcome="failed", error=report.longreprtext[-2000:])
        elif not self.failed and (report.when == "call" or report.skipped):
            self.journal.note(report.nodeid, outcome=report.outcome)

    def pytest_runtest_logfinish(self):
        leave_if_cuda_is_broken()
