"""Draws a program from a grammar. `<name>` stands for any text of that rule; `<name=>` repeats one choice.

The tensors `a`, `b` and `c` always have the arguments' shape and `k` is always a number, so any statement
may follow any other, and any may be left out.
"""

import re
from textwrap import indent

from .program import Program


def _lines(text):
    return [line.strip().replace("\\n", "\n") for line in text.strip().splitlines()]


RULES = {
    "t": ["a", "b", "c"],
    "i": ["0", "1", "2"],
    "bool": ["True", "False"],
    "small": ["1", "2", "3", "5"],
    "weight": ["w", "v"],
    "module": ["net", "head", "net", "head", "norm"],
    "float": ["0.25", "0.5", "-1.5", "2.0", "0.75"],
    "piece": ["noisy", "noisy", "net", "head", "broken", "inner", "norm", "torch.tanh"],
    "tensor": _lines("""
        <t>.sin()
        <t>.tanh()
        <t>.sigmoid()
        <t>.relu()
        <t> * <weight>
        <t> * <weight>
        <t> + <weight>
        (<t> * <t>).tanh()
        <t> + <t>
        <t> + buffer
        <t> * buffer
        <t>.softmax(-1)
        <t> - <t>.mean(0)
        <t>.detach()
        <t>.clone()
        <t>[:]
        <t>[...]
        <t>.view_as(x)
        <t>.flip(0)
        <t>
        <module>(<t>)
        <module>(<t>)"""),
    "size": _lines("""
        len(x)
        x.shape[0]
        <t>.size(0)
        <t>.numel()
        (len(x) - 4)
        (3 - len(<t>))"""),
    "integer": _lines("""
        <size> // <small>
        <size> // -<small>
        <size> % <small>
        <size> % -<small>
        round(<size> * 3, -1)
        round(<size> / 2)
        int(<size> / <small>)
        math.ceil(<size> / <small>)
        math.floor(<size> * 0.3)
        math.isqrt(len(x))
        math.gcd(<size>, 6)
        divmod(<size>, <small>)[1]
        max(<size>, 4)
        min(<size>, <small>)
        abs(<size>)
        <size> ** 2
        pow(<size>, 2, 5)
        <size> << 1
        <size> >> 1
        <size> & 3
        <size> | 1
        <size> ^ 5
        ~<size>
        (<size>).bit_length()
        len(str(<size>))
        int(f'{<size>:03d}'[-1])
        hash(<size>) % 7
        sum(range(<size>))
        [1, 2, 3][<size> % 3]
        (<size> > 4) + 1
        12 // (len(x) - 3)
        <size> / <small>
        len(x) ** -0.5
        math.log2(len(x))
        round(p * 3)
        round(p, 1)
        p // 0.5
        p % 0.4
        int(p * len(x))"""),
    "state": _lines("""
        SCALE
        CALLS
        p
        config.gain
        config.steps
        config.training['epochs']
        getattr(config, 'extra', 1)
        model.shift
        model.twice
        slotted.value
        table['gain']
        table.get('extra', 2)
        len(table)
        len(history)
        history[0]
        sum(window)
        len(seen)
        tick()
        tick(0)
        cached().gain
        float(array[1])
        source.random()
        random.random()"""),
    "identity": _lines("""
        <t> is <t>
        x is y
        <t> is x
        id(<t>) == id(<t>)
        id(<weight>) in frozen
        <t> is model.last
        len({a, b, c}) == 2
        <t>.contiguous() is <t>
        <t>.to(DTYPE) is x
        <t>.data_ptr() == <t>.data_ptr()
        type(<t>) is torch.Tensor
        type(<weight>) is nn.Parameter
        <t>.__class__ is torch.Tensor
        type(<t>).__name__ == 'Tensor'
        isinstance(<weight>, nn.Parameter)
        isinstance(<t>, nn.Parameter)
        handlers.get(type(<t>)) == 2
        handlers.get(type(p)) == 5
        handlers.get(type(<size>)) == 4
        isinstance(p, float)
        isinstance(p, int)
        isinstance(k, numbers.Integral)
        type(k) is int
        type(<size>) is int
        type(p) is float
        np.isscalar(p)
        np.isscalar(<size>)
        torch.is_tensor(k)
        <t>.requires_grad
        <t>.is_leaf
        <t>.grad_fn is None
        <t>.is_contiguous()
        <t>._base is None
        <weight>.grad is None
        torch.is_grad_enabled()"""),
    "test": _lines("""
        <identity>
        <identity>
        <identity>
        <integer> > 2
        <size> % 2
        <size> in (2, 5)
        <state> > 0.6
        config.mode == 'sin'
        hasattr(config, 'extra')
        'extra' in table
        len(x) in seen
        net.training
        <t>.sum() > 0"""),
    "number": ["<state>", "<state>", "<integer>", "<integer>", "k"],
    "compute": ["<t> = <tensor>"],
    "read": _lines("""
        <t> = <t> * math.cos(<number>)
        <t> = <t> + <number> / 8
        <t> = (<t> * (<number>)).sin()
        k = <number>
        k = <identity>
        <t> = getattr(torch, config.mode)(<t>)
        <t> = <t> + torch.from_numpy(array).to(DTYPE)
        <t> = <t> + <t>[: len(x) // 2].sum(0)
        <t> = <t> + <t>[len(x) % 2 - 1]
        <t> = <t>.roll(len(x) // 2, 0)
        <t> = <t> + torch.arange(len(x))[:, None] / len(x)
        <t> = <t> + (0 if model.last is None else model.last.detach().mean(0))"""),
    "write": _lines("""
        CALLS += 1
        SCALE = -SCALE
        config.steps += 1
        config.extra = <number>
        model.shift = <number> / 8
        Model.shift = <float>
        model.last = <t>
        model.last = <t>.detach()
        slotted.value = <number>
        table['extra'] = <number>
        table.pop('extra', None)
        table.setdefault(len(x), k)
        history.append(<number>)
        log.append(<t>.sum())
        log.append((<identity>, <size>))
        log.append(f"{<number>}")
        window.append(<number>)
        seen.add(len(x))
        array[2] += 0.25
        buffer.mul_(0.5)
        buffer.copy_(<t>.detach().mean(0))
        net.train(<bool>)
        <t>.mul_(0.5)
        <t=> = <t=> * 1\\n<t=> += <t>.cos()
        <t=> = <t=>.clone()\\n<t=>[0] = <weight>
        with torch.no_grad():\\n    <weight>.mul_(0.9)"""),
    "break": _lines("""
        k = <t>.sum().item()
        k = int((<t> > 0).sum())
        log.append(<t>[0].tolist())
        <t> = <t> + <t=>[<t=> > 0].sum()
        <t> = <t> + torch.tensor(<t>.detach().numpy().max())
        print(end='')"""),
    "hook": _lines("""
        watch(<t>, '<label>')
        watch(<t>, '<label>', <float>)
        if <t=>.requires_grad:\\n    <t=>.register_hook(lambda g: g * <float>)
        if <t=>.requires_grad:\\n    <t=>.retain_grad()
        <t> = Scaled.apply(<t>)
        <t> = Counted.apply(<t>)"""),
    "random": _lines("""
        <t> = F.dropout(<t>, 0.5)
        <t> = F.dropout(<t>, 0.25, net.training)
        <t> = <t> + torch.rand_like(<t>)
        <t> = <t> + torch.randn(4, generator=generator)
        <t> = <piece>(<t>)
        <t> = checkpoint(<piece>, <t>, use_reentrant=<bool>)
        <t> = checkpoint(<piece>, <t>, use_reentrant=<bool>)
        <t> = checkpoint(<piece>, <t>, use_reentrant=<bool>)"""),
    "block": _lines("""
        if <test>:\\n    <simple>
        if <test>:\\n    <simple>
        if <test>:\\n    <simple>\\nelse:\\n    <simple>
        for _ in range(len(x) % 3):\\n    <simple>
        with torch.no_grad():\\n    <simple>
        with lock:\\n    <simple>
        if <test>:\\n    raise ValueError(k)
        try:\\n    <simple>\\n    k = table['extra']\\nexcept KeyError:\\n    <simple>"""),
    "simple": [*["<compute>"] * 8, *["<read>"] * 4, *["<write>"] * 3, *["<random>"] * 3, "<hook>", "<break>"],
    "statement": [*["<simple>"] * 4, "<block>"],
    "output": [*["<t>"] * 4, "<t>.sum()", "<t>.square().mean()", "<t>[0]", "<t> * <weight>"],
    # The caller's side.
    "argument": _lines("""
        <leaf>
        <leaf>
        <leaf>.exp()
        <leaf> * 1
        <leaf>.detach()
        <leaf>.T.contiguous().T
        Counted.apply(<leaf>)
        torch.from_numpy(<leaf>.detach().numpy().copy())"""),
    "p": ["0.5", "0.25", "1.5", "2", "3", "0.0", "-0.75", "True"],
    "change": _lines("""
        SCALE = <float>
        config.gain = <float>
        config.mode = 'cos'
        config.extra = <small>
        config.training['epochs'] += 1
        Model.shift = <float>
        model.shift = <float>
        model.last = None
        slotted.value = <float>
        table['gain'] = <float>
        table['extra'] = <small>
        history.insert(0, <float>)
        window.append(<float>)
        seen.clear()
        tick(<small>)
        cached().gain = <float>
        cached.cache_clear()
        array[1] += 1
        buffer = buffer + 1
        buffer.add_(1)
        <module>.train(<bool>)
        <module>.requires_grad_(<bool>)
        <module>.zero_grad()
        net[2].p = 0.5
        <weight>.requires_grad_(<bool>)
        <weight>.grad = None
        <weight>.data.mul_(0.5)
        <weight=> = nn.Parameter(<weight=>.detach() + 1)
        torch.manual_seed(<small>)
        watch(<weight>, '<label>')
        watch(<weight>, '<label>', <float>)
        watch(head.weight, '<label>')
        w.requires_grad and w.register_post_accumulate_grad_hook(lambda t: noting('<label>')(t.grad))
        handles.append(<module>.register_forward_hook(lambda m, args, out: out * <float>))
        handles.append(<module>.register_forward_hook(lambda m, args, out: log.append(out.detach())))
        handles.append(<module>.register_forward_pre_hook(lambda m, args: args[0] + SCALE))
        handles.append(<module>.register_full_backward_hook(lambda m, _, gs: noting('<label>')(gs[0])))
        handles and handles.pop().remove()"""),
    "call": [
        *["out = f(x, y, p)"] * 8,
        "with torch.no_grad():\n    out = f(x, y, p)",
        "out = f(x, x, p)",
        "out = checkpoint(f, x, y, p, use_reentrant=False)",
        "out = checkpoint(f, x, y, p, use_reentrant=True)",
    ],
    "between": _lines("""
        watch(out[<i>], '<label>')
        watch(out[<i>], '<label>', <float>)
        watch(x, '<label>')
        out[<i=>].requires_grad and out[<i=>].retain_grad()
        with torch.no_grad():\\n    x.add_(1)
        with torch.no_grad():\\n    y.mul_(2)
        with torch.no_grad():\\n    <weight>.add_(1)
        x.data.add_(1)
        y.detach().numpy()[0] = 3
        buffer.add_(1)
        out[<i>].mul_(2)
        out[<i>].detach().add_(1)
        config.gain = <float>
        torch.rand(3)"""),
    "backward": _lines("""
        backward(out[<i>])
        backward(out[<i>], out[<i>])
        backward(*out[:3])
        backward(out[<i>], retain_graph=True)\\nbackward(out[<i>])
        backward(out[0])\\nbackward(out[1])\\nbackward(out[2])
        backward(out[2], retain_graph=True)\\nbackward(out[1], retain_graph=True)\\nbackward(out[0])
        got = gradients(out[<i>], out[<i>])
        got = gradients(out[<i>], out[<i>], x, <weight>, retain_graph=True)\\nbackward(out[<i>])
        got = gradients(out[<i>], x, y, <weight>)
        got = gradients(out[<i>], x, w, create_graph=True)\\nbackward(*got or ())
        pass"""),
}
_SYMBOL = re.compile(r"<(\w+)(=?)>")
_SIZES = (2, 3, 4, 5, 7, 8, 13, 1)


class _Drawing:
    def __init__(self, random):
        self.random, self.labels = random, 0

    def text(self, template, **given):
        repeated = {}

        def expanded(match):
            name, is_repeated = match.groups()
            if name == "label":
                self.labels += 1
                return f"hook {self.labels}"
            text = given.get(name) or self.text(self.random.choice(RULES[name]), **given)
            if is_repeated:
                text = repeated.setdefault(name, text)
            is_nested = template[: match.start()].endswith("\n    ")
            return indent(text, "    ").lstrip() if is_nested else text

        return _SYMBOL.sub(expanded, template)

    def some(self, rule, counts, about=None):
        """With `about`, mostly statements that touch one of these objects."""
        found = []
        for _ in range(self.random.choice(counts)):
            candidates = [self.text(f"<{rule}>") for _ in range(1 if about is None else 8)]
            found.append(next((text for text in candidates if _touches(text, about)), candidates[0]))
        return [step for text in found for step in re.split(r"\n(?=backward)", text)]


def _touches(text, about):
    return about is not None and any(word in about for word in re.findall(r"\w+", text))


def draw(random):
    """A function and the steps of a caller who calls it three or four times."""
    drawing = _Drawing(random)
    body = [line for text in drawing.some("statement", range(2, 8)) for line in text.splitlines()]
    outputs = tuple(drawing.text("<output>", t=name) for name in "abc")
    about = Program(tuple(body), outputs, ()).definitions()
    steps, rows, p = [], random.choice(_SIZES), drawing.text("<p>")
    arguments, call = [drawing.text("<argument>", leaf=leaf) for leaf in ("x0", "y0")], drawing.text("<call>")
    for number in range(random.choice((3, 3, 4))):
        rows = random.choice(_SIZES) if random.random() < 0.4 else rows
        p = drawing.text("<p>") if random.random() < 0.3 else p
        call = drawing.text("<call>") if random.random() < 0.15 else call
        steps += drawing.some("change", (0, 0, 1, 1, 2), about)
        leaves = ", ".join(f"data({rows}, {2 * number + at}).requires_grad_()" for at in (0, 1))
        steps += [f"x0, y0 = {leaves}\nx, y, p = {', '.join(arguments)}, {p}\n{call}"]
        steps += drawing.some("between", (0, 0, 0, 1, 1, 2)) + drawing.some("backward", (1,))
    return Program(tuple(body), outputs, tuple(steps), random.choice(("float64", "float64", "float32")))
