"""The objects that a drawn program may use. A script holds only those that it names."""

import re
from textwrap import dedent

IMPORTS = """\
import collections, contextlib, functools, math, numbers, random, threading, types
import numpy as np
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint
"""

# In the order of definition: an entry may name earlier ones.
DEFINITIONS = {
    "data": """
        def data(rows, seed):
            return torch.randn(rows, 4, generator=torch.Generator().manual_seed(seed), dtype=DTYPE)""",
    "loss": """
        def loss(t):
            return (t * torch.linspace(0.5, 1.5, t.numel(), dtype=t.dtype).view(t.shape)).sum()""",
    "backward": """
        def backward(*ends, **options):
            ends = [t for t in ends if t is not None and t.requires_grad]
            if ends:
                sum(map(loss, ends)).backward(**options)""",
    "gradients": """
        def gradients(end, *sources, **options):
            sources = [t for t in sources if t.requires_grad]
            if end.requires_grad and sources:
                return torch.autograd.grad(loss(end), sources, allow_unused=True, **options)""",
    "hooked": "hooked = collections.defaultdict(list)",
    "noting": """
        def noting(name, factor=None):
            def hook(g):
                hooked[name].append(g if g is None else g.detach().clone())
                return None if factor is None or g is None else g * factor
            return hook""",
    "watch": """
        def watch(t, name, factor=None):
            if t.requires_grad:
                t.register_hook(noting(name, factor))""",
    "SCALE": "SCALE = 0.5",
    "CALLS": "CALLS = 0",
    "w": "w = nn.Parameter(data(1, 101)[0])",
    "v": "v = nn.Parameter(data(1, 102)[0])",
    "buffer": "buffer = data(1, 103)[0]",
    "array": "array = np.arange(4.0) / 4",
    "config": "config = types.SimpleNamespace(gain=1.5, mode='sin', steps=0, training={'epochs': 2})",
    "Model": """
        class Model:
            shift = 0.25
            last = None

            @property
            def twice(self):
                return 2 * self.shift""",
    "model": "model = Model()",
    "Slotted": """
        class Slotted:
            __slots__ = ('value',)""",
    "slotted": "slotted = Slotted(); slotted.value = 0.5",
    "table": "table = {'gain': 0.5, 'bias': 1}",
    "history": "history = [0.5]",
    "window": "window = collections.deque([1.0], maxlen=2)",
    "seen": "seen = set()",
    "log": "log = []",
    "tick": """
        def counter(count):
            def tick(step=1):
                nonlocal count
                count += step
                return count
            return tick
        tick = counter(0)""",
    "cached": """
        @functools.lru_cache
        def cached():
            return types.SimpleNamespace(gain=SCALE)""",
    "handlers": "handlers = {torch.Tensor: 2, nn.Parameter: 3, int: 4, float: 5, bool: 6}",
    "frozen": "frozen = {id(w)}",
    "lock": "lock = threading.Lock()",
    "source": "source = random.Random(1)",
    "generator": "generator = torch.Generator().manual_seed(1)",
    "net": "net = nn.Sequential(nn.Linear(4, 4), nn.Tanh(), nn.Dropout(0.25)).to(DTYPE)",
    "head": "head = nn.Linear(4, 4).to(DTYPE)",
    "norm": "norm = nn.BatchNorm1d(4).to(DTYPE)",
    "handles": "handles = []",
    "Scaled": """
        class Scaled(torch.autograd.Function):
            @staticmethod
            def forward(ctx, t):
                ctx.save_for_backward(t)
                return t.sin()

            @staticmethod
            def backward(ctx, g):
                return config.gain * g * ctx.saved_tensors[0].cos()""",
    "Counted": """
        class Counted(torch.autograd.Function):
            @staticmethod
            def forward(ctx, t):
                return t * 2

            @staticmethod
            def backward(ctx, g):
                noting('Counted')(g)
                return g * 2""",
    "noisy": """
        def noisy(t):
            return F.dropout(t * w, 0.5).tanh()""",
    "broken": """
        def broken(t):
            t = F.dropout(t.sin(), 0.25)
            return t * v if t.sum() > 0 else t.cos()""",
    "inner": "inner = jit(lambda t: F.dropout((t * v).sin(), 0.5) * SCALE)",
}


def needed_by(text):
    """The source of each definition that `text` needs, by name."""
    found, words = {}, set(re.findall(r"\w+", text))
    for name, source in reversed(DEFINITIONS.items()):
        if name in words:
            found[name] = dedent(source).strip()
            words.update(re.findall(r"\w+", source))
    return dict(reversed(found.items()))
