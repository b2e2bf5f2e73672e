"""A program as text: a function, and the steps of its caller. It prints as a script, and shrinks."""

import re
from dataclasses import dataclass, replace
from textwrap import indent

from .world import IMPORTS, needed_by


@dataclass(frozen=True)
class Program:
    body: tuple[str, ...]  # lines
    outputs: tuple[str, ...]
    steps: tuple[str, ...]  # the state is compared after each
    dtype: str = "float64"

    def function(self):
        assigned = [name for name in ("CALLS", "SCALE") if re.search(rf"{name} \+?=", "\n".join(self.body))]
        lines = [f"global {name}" for name in assigned]
        lines += ["a, b, c, k = x, y, x, 1", *self.body, f"return {', '.join(self.outputs)}, k"]
        return "def program(x, y, p):\n" + indent("\n".join(lines), "    ")

    def definitions(self):
        return needed_by("\n".join([self.function(), *self.steps]))

    def setup(self):
        """All that comes before the first step. It needs the name `jit`."""
        start = f"{IMPORTS}\nDTYPE = torch.{self.dtype}\ntorch.manual_seed(0), random.seed(0)"
        return "\n".join([start, *self.definitions().values(), self.function(), "f = jit(program)", ""])

    def __str__(self):
        return "\n".join(["from tracefuse import jit", self.setup(), *self.steps])

    def smaller(self):
        """Programs with one thing less, the largest cuts first."""
        calls = [at for at, step in enumerate(self.steps) if "out = " in step]
        for start, end in zip(calls, [*calls[1:], len(self.steps)]):
            yield replace(self, steps=self.steps[:start] + self.steps[end:])
        for at in range(len(self.body)):
            yield from (replace(self, body=body) for body in _without_line(self.body, at) if _parses(body))
        for at, step in enumerate(self.steps):
            plainer = [[]] if at not in calls else [[text] for text in _plainer_calls(step) if text != step]
            yield from (replace(self, steps=(*self.steps[:at], *x, *self.steps[at + 1 :])) for x in plainer)
        for at, (output, name) in enumerate(zip(self.outputs, "abc")):
            if output != name:
                yield replace(self, outputs=(*self.outputs[:at], name, *self.outputs[at + 1 :]))


def _without_line(body, at):
    """Without the line and what it encloses, then with that in its place."""

    def depth(line):
        return len(line) - len(line.lstrip())

    end = next((n for n in range(at + 1, len(body)) if depth(body[n]) <= depth(body[at])), len(body))
    enclosed = tuple(line[4:] for line in body[at + 1 : end])
    if end < len(body) and body[end].lstrip().startswith(("else", "except")):
        end = next((n for n in range(end + 1, len(body)) if depth(body[n]) <= depth(body[at])), len(body))
    yield body[:at] + body[end:]
    if enclosed:
        yield body[:at] + enclosed + body[end:]


def _parses(body):
    try:
        compile("\n".join(body), "<body>", "exec")
    except SyntaxError:
        return False
    return True


def _plainer_calls(step):
    leaves, arguments, call = step.split("\n", 2)
    yield "\n".join([leaves, arguments, "out = f(x, y, p)"])
    yield "\n".join([leaves, f"x, y, p = x0, y0, {arguments.rpartition(', ')[2]}", call])
