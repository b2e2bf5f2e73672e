"""Draws random programs. Each maker gets the drawing and a tensor's name, and gives a statement's text."""

from collections.abc import Callable
from functools import partial
from random import Random
from typing import Any

import torch

from .drawing import MAKERS, MEDIUM, SMALL, Drawing
from .program import Program


def draw_program(random: Random) -> Program:
    drawing = Drawing(random)
    drawing.input(drawing.shape(), drawing.dtype())
    length = random.randint(2, 12)
    for _ in range(4 * length):
        if len(drawing.statements) < length:
            drawing.step()
    used = {name for statement in drawing.statements for name in statement.names}
    shares = {name: 0.15 if name in used else 0.9 for name in drawing.rehearsal.tensors}
    outputs = [name for name, share in shares.items() if drawing.chance(share)] or [*shares][-1:]
    return Program(drawing.inputs, tuple(drawing.statements), tuple(outputs))


def maker(weight: int, manner: str = "linear", writes: bool = False) -> Callable[[Any], Any]:
    return lambda make: MAKERS.append((weight, make, manner, writes))


def templates(weight: int, manner: str, writes: bool = False) -> Callable[[str], None]:
    """Makes one maker of several texts, which `;` separates."""
    return lambda texts: maker(weight, manner, writes)(partial(_filled, texts.split(";"), writes))


def _filled(texts: list[str], writes: bool, draw: Drawing, x: str) -> str:
    """`x` is the tensor, `y` and `m` a partner and a mask, `d` a dim, `ds` some dims, `c` a number."""
    shape = draw[x].shape
    fields: dict[str, Callable[[], Any]] = {
        "x": lambda: x,
        "y": lambda: draw.partner(shape, within=writes, apart=writes and x),
        "m": lambda: draw.partner(shape, torch.bool, apart=writes and x),
        "d": lambda: draw.dim(x),
        "e": lambda: draw.dim(x),
        "new": lambda: draw.dim(x, 1),
        "ds": lambda: draw.dims(x),
        "keep": lambda: draw.chance(0.5),
        "c": draw.number,
        "k": lambda: draw.pick((1, 2, 3, -1, -2)),
        "dtype": draw.dtype,
    }
    text = draw.pick(texts).strip()
    return text.format(**{key: value() for key, value in fields.items() if f"{{{key}}}" in text})


# Views and movement

templates(10, "linear")("""
    {x}.transpose({d}, {e}); {x}.mT; {x}.movedim({d}, {e}); {x}.unsqueeze({new}); {x}.squeeze();
    {x}.flatten(); {x}.flatten({d}); {x}.diagonal({k}, {d}, {e}); {x}.diagonal(0, {d}, {e});
    {x}.contiguous(); {x}.clone(); {x}.clone(); {x}.detach(); {x}.unbind({d})[{k}]; {x}.chunk({k}, {d})[-1];
    {x}.split({k}, {d})[1]; {x}.tensor_split(3, {d})[{k}]
""")
templates(5, "linear")("""
    {x}.flip({ds}); {x}.flip({ds}); {x}.roll({k}, {d}); {x}.tril({k}); {x}.triu({k});
    {x}.repeat_interleave({k}, {d}); {x}.tile(({k}, 2)); torch.stack([{x}, {x} + {x}], {new});
    torch.zeros_like({x}); torch.full_like({x}, {c}); {x} + torch.arange({x}.shape[-1], device={x}.device);
    torch.ones({x}.shape, device={x}.device); {x}.new_zeros({x}.shape)
""")


@maker(9)
def basic_index(draw: Drawing, x: str) -> str:
    return f"{x}[{draw.index(x)}]"


@maker(2)
def permute(draw: Drawing, x: str) -> str:
    return f"{x}.permute({draw.random.sample(range(draw[x].ndim), draw[x].ndim)})"


@maker(5)
def reshape(draw: Drawing, x: str) -> str:
    left, shape = draw[x].numel(), []
    for _ in range(draw.random.randint(1, 3)):
        shape.append(draw.pick([n for n in range(1, 70) if left % n == 0]))
        left //= shape[-1]
    shape.insert(draw.random.randint(0, len(shape)), -1)
    return f"{x}.{draw.pick(('reshape', 'reshape', 'view'))}({shape})"


@maker(2)
def expand(draw: Drawing, x: str) -> str:
    sizes = [draw.pick(SMALL) if size == 1 else -1 for size in draw[x].shape]
    leading = draw.pick(SMALL)
    return f"{x}.expand({[leading, *sizes] if draw.chance(0.6) else sizes})"


@maker(2)
def unfold(draw: Drawing, x: str) -> str:
    dim, size = draw.sized_dim(x)
    return f"{x}.unfold({dim}, {draw.random.randint(1, min(size, 4))}, {draw.random.randint(1, 4)})"


@maker(4)
def cat(draw: Drawing, x: str) -> str:
    dim, shape, parts = draw.dim(x), list(draw[x].shape), [x]
    for _ in range(draw.pick((1, 1, 2, 3))):
        shape[dim] = draw.pick((0, *SMALL))
        parts.append(draw.pick((x, f"{x}.flip({dim})")) if draw.chance(0.4) else draw.filling(shape, x))
    return f"torch.cat([{', '.join(draw.random.sample(parts, len(parts)))}], {dim})"


@maker(4)
def pad(draw: Drawing, x: str) -> str:
    if draw.chance(0.3):
        widths = [draw.pick((0, 1, 2)) for _ in range(2 * draw[x].ndim - 2)]
        return f"F.pad({x}, {widths}, {draw.pick(('reflect', 'replicate', 'circular'))!r})"
    widths = [draw.pick((0, 0, 1, 2, 4, -1)) for _ in range(2 * draw.random.randint(1, draw[x].ndim))]
    return f"F.pad({x}, {widths}, value={draw.pick((0, 1))})"


# Arithmetic

templates(16, "linear")("""
    {x} + {y}; {x} + {y}; {x} - {y}; {y} * {x}; {x} * {y}; {x} * {c}; {c} - {x}; {x} / 2; -{x};
    torch.where({m}, {x}, {y}); {x}.masked_fill({m}, {c}); torch.add({x}, {y}, alpha={k}); {x} * {x}
""")
templates(7, "sharp")("""
    {x}.relu(); {x}.abs(); {x}.sign(); {x}.floor(); {x}.round(); {x}.clamp(-1, 2); {x} > {c};
    torch.maximum({x}, {y}); torch.minimum({x}, {y}); {x} <= {y}; {x} == {y}; {x} % {k}; ~{x};
    {x}.div({k}, rounding_mode='floor'); {x}.div({k}, rounding_mode='trunc'); {x} & {y}; {x} ^ {y};
    torch.where({x} > 0, {x}, {y}); torch.logical_or({x}, {y})
""")
templates(4, "smooth")("""
    {x}.tanh(); {x}.sigmoid(); {x}.sin(); {x}.cos().exp(); F.silu({x}); F.gelu({x});
    ({x} * 1.0).square().add(1).rsqrt(); {y} / ({x}.cos() + 2)
""")


@maker(4, "sharp")
def cast(draw: Drawing, x: str) -> str:
    dtype, source = draw.dtype(), draw[x]
    if source.is_floating_point() and not dtype.is_floating_point and dtype != torch.bool:
        return f"{x}.nan_to_num(0, 0, 0).clamp(0, 100).to({dtype})"  # out of range, a cast is undefined
    return f"{x}.to({dtype})"


# Reductions and scans

templates(10, "linear")("""
    {x}.sum({ds}, {keep}); {x}.sum({ds}, {keep}); {x}.sum({ds}, {keep}); {x}.sum({ds}, {keep}); {x}.sum();
    {x} - {x}.sum({ds}, True); {x}.cumsum({d}); {x}.cumsum({d}); {x}.mean({ds}, {keep});
    ({x} * {y}).sum({ds}); {x}.sum(-1).sum() + {x}.sum(0); ({x} - {x}.sum(-1, True)).sum(0)
""")
templates(5, "sharp")("""
    {x}.amax({ds}, {keep}); {x}.amin({ds}, {keep}); {x}.max({d}, {keep})[0]; {x}.min({d})[1];
    {x}.argmax({d}, {keep}); {x}.argmin(); {x}.max(); {x}.any({d}); {x}.all({ds}, {keep});
    {x} - {x}.amax({ds}, True); {x}.sign().prod({d}, {keep}); {x}.sign().cumprod({d}); {x}.cummax({d})[0];
    {x}.sort(dim={d}, stable=True)[0]; {x}.count_nonzero({d})
""")
templates(5, "smooth")("""
    {x}.softmax({d}); {x}.log_softmax({d}); {x}.logsumexp({ds}, {keep});
    {x}.var({ds}, correction=0, keepdim={keep}); F.rms_norm({x}, {x}.shape[-1:], eps=0.5);
    F.layer_norm({x}, {x}.shape[{d}:], eps=0.5); F.layer_norm({x}, {x}.shape[-1:], eps=0.5) * {y}
""")


@maker(1)
def matmul(draw: Drawing, x: str) -> str:
    return f"{x} @ {draw.filling((draw[x].shape[-1], draw.pick(SMALL)), x)}"


@maker(3)
def layer(draw: Drawing, x: str) -> str:
    """Products with a prologue, an epilogue, or one input for two."""
    depth, outputs = draw[x].shape[-1], draw.pick((0, *SMALL, *MEDIUM, 130))

    def linear() -> str:
        is_turned = draw.chance(0.4)
        shape, dtype = (depth, outputs) if is_turned else (outputs, depth), draw[x].dtype
        weight = draw.input(shape, torch.int8) if draw.chance(0.2) else None
        weight = f"{weight}.to({dtype})" if weight else draw.input(shape, dtype)
        bias = draw.input((outputs,), dtype) if draw.chance(0.5) else None
        return f"F.linear({x}, {weight}{'.T' if is_turned else ''}, {bias})"

    return f"{linear()} - {linear()}" if draw.chance(0.3) else linear()


@maker(3, "smooth")
def attention(draw: Drawing, x: str) -> str:
    if not draw[x].is_floating_point():  # eager lets such a product pass if it is empty
        raise ValueError(x)
    *batch, queries, depth = draw[x].shape
    keys = draw.pick((0, *SMALL, *MEDIUM))
    shared = [draw.pick((size, size, 1)) for size in batch]
    k, v = (draw.filling((*shared, keys, width), x) for width in (depth, draw.pick((depth, *SMALL))))
    shape = (*batch, queries, keys)
    if draw.chance(0.3):
        mask = draw.pick(("is_causal=True", "None", draw.filling(shape, x)))
        return f"F.scaled_dot_product_attention({x}, {k}, {v}, {mask})"
    scores = f"({x} @ {k}.mT / {draw.pick((4, 7))})"
    for _ in range(draw.random.randint(0, 2)):
        fill, bias = draw.pick((-1e30, "-torch.inf")), draw.partner(shape, draw[x].dtype)
        later = f"{x}.new_ones({queries}, {keys}).triu({draw.pick(SMALL)}).bool()"
        scores += draw.pick((".tanh()", f".add({bias})", f".mul({bias})", f".masked_fill({later}, {fill})"))
    return f"{scores}.softmax(-1) @ {v}"


@maker(2)
def convolution(draw: Drawing, x: str) -> str:
    rank = min(draw[x].ndim - 1, 2)
    channels, sizes = draw[x].shape[-rank - 1], draw[x].shape[-rank:]
    groups = draw.pick([1, *(n for n in range(1, channels + 1) if channels % n == 0)])
    filters = groups * draw.pick((1, 1, 4, 5, 9, 19))
    taps = [draw.pick((1, 2, 3, 3, 5)) for _ in sizes]
    stride, dilation = ([draw.pick((1, 1, 1, 2, 3)) for _ in sizes] for _ in range(2))
    least = [max(0, -((size - 1 - (n - 1) * gap) // 2)) for size, n, gap in zip(sizes, taps, dilation)]
    padding = [n + draw.pick((0, 0, 1, 2)) for n in least]
    weight = draw.input((filters, channels // groups, *taps), draw[x].dtype)
    if draw.special:  # whether torch multiplies the padding by an infinite weight depends on its kernel
        weight += ".nan_to_num(1, 1, 1)"
    bias = draw.input((filters,), draw[x].dtype) if draw.chance(0.5) else None
    return f"F.conv{max(rank, 1)}d({x}, {weight}, {bias}, {stride}, {padding}, {dilation}, {groups})"


@maker(1, "sharp")
def max_pool(draw: Drawing, x: str) -> str:
    width = draw.pick((2, 3))
    return f"F.max_pool2d({x}, {width}, {draw.pick((1, 2))}, {draw.pick((0, 1))}, 1, {draw.chance(0.3)})"


# Gathers and scatters


@maker(4)
def advanced_index(draw: Drawing, x: str) -> str:
    return f"{x}[{draw.index(x, tensors=True)}]"


def _along(draw: Drawing, x: str) -> tuple[int, str, list[int]]:
    dim, size = draw.sized_dim(x)
    shape = [draw.pick((n, n, max(n - 1, 0))) for n in draw[x].shape]
    shape[dim] = draw.pick(SMALL)
    return dim, draw.indices(shape, size), shape


def _rows(draw: Drawing, x: str, distinct: bool = False) -> tuple[int, str, list[int]]:
    (dim, size), shape = draw.sized_dim(x), list(draw[x].shape)
    shape[dim] = draw.random.randint(1, size) if distinct else draw.pick(SMALL + MEDIUM)
    return dim, draw.indices((shape[dim],), size, distinct=distinct), shape


@maker(3)
def gather(draw: Drawing, x: str) -> str:
    method, (dim, index, _) = (
        ("gather", _along(draw, x)) if draw.chance(0.5) else ("index_select", _rows(draw, x))
    )
    return f"{x}.{method}({dim}, {index})"


def _scatter(draw: Drawing, x: str, suffix: str = "") -> str:
    method = draw.pick(("scatter_add", "scatter", "index_add", "index_copy", "index_fill"))
    dim, index, shape = _along(draw, x) if "scatter" in method else _rows(draw, x, method == "index_copy")
    source = draw.number() if method in ("scatter", "index_fill") else draw.filling(shape, x)
    return f"{x}.{method}{suffix}({dim}, {index}, {source})"


maker(3)(_scatter)
maker(2, writes=True)(lambda draw, x: _scatter(draw, x, "_"))


@maker(1, "sharp")
def scatter_reduce(draw: Drawing, x: str) -> str:
    dim, index, shape = _along(draw, x)
    how = f"{draw.pick(('amax', 'amin', 'sum'))!r}, include_self={draw.chance(0.5)}"
    return f"{x}.scatter_reduce({dim}, {index}, {draw.filling(shape, x)}, {how})"


# Writes

templates(10, "linear", writes=True)("""
    {x}.add_({y}); {x}.sub_({y}); {x}.mul_({y}); {x}.mul_({c}); {x}.add_({c}); {x}.copy_({y}); {x}.zero_();
    {x}.fill_({c}); {x}.neg_(); {x}.masked_fill_({m}, {c}); {x}.cumsum_({d}); {x}.tril_();
    with torch.no_grad(): {x}.mul_({c}); {x}.detach().add_({c}); {x}.diagonal({k}, {d}, {e}).add_({c});
    {x}.mT.mul_({c}); {x}.select({d}, {k}).neg_()
""")
templates(1, "sharp", writes=True)("""
    {x}.relu_(); {x}.clamp_(-1, 1); {x}.abs_()
""")


@maker(10, writes=True)
def setitem(draw: Drawing, x: str) -> str:
    index = draw.index(x, tensors=draw.chance(0.35), distinct=True)
    shape = eval(f"{x}[{index}].shape", {}, draw.rehearsal.tensors)
    value = draw.number() if draw.chance(0.25) else draw.partner(shape, apart=x)
    return f"{x}[{index}] {draw.pick(('=', '=', '=', '+=', '*='))} {value}"


@maker(1, writes=True)
def masked_setitem(draw: Drawing, x: str) -> str:
    shape = draw[x].shape[: draw.random.randint(1, draw[x].ndim)]
    value = draw.partner(draw[x].shape[len(shape) :], draw[x].dtype, apart=x)
    return f"{x}[{draw.input(shape, torch.bool)}] = {draw.pick((value, draw.number()))}"


@maker(1, writes=True)
def accumulate(draw: Drawing, x: str) -> str:
    length, named = draw.pick(SMALL), draw.random.randint(1, draw[x].ndim)
    indices = ", ".join(draw.indices((length,), size, True) for size in draw[x].shape[:named])
    value = draw.partner((length, *draw[x].shape[named:]), draw[x].dtype, apart=x)
    return f"{x}.index_put_([{indices}], {value}, accumulate=True)"
