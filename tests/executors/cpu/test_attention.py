"""Attention, written by hand or called as torch's operator, runs as one kernel and gives eager's results."""

import itertools
import runpy

import pytest
import torch
import torch.nn.functional as F

import tracefuse
from tests.support.harness import assert_same, run
from tracefuse.reproduce.compare import by_dtype

INF, NAN = float("inf"), float("nan")
sdpa = F.scaled_dot_product_attention


def leaf(*shape, **options):
    return torch.randn(shape, **options).requires_grad_()


def heads(batch=2, count=3, queries=101, keys=None, depth=20, groups=None, width=None, **options):
    shared = (batch, groups or count, queries if keys is None else keys)
    shapes = (batch, count, queries, depth), (*shared, depth), (*shared, width or depth)
    return [leaf(*shape, **options) for shape in shapes]


def distance(q, k):
    return torch.arange(q.shape[-2])[:, None] - torch.arange(k.shape[-2])


def kernels(compiled, family="attention"):
    names = [k for k in tracefuse.explain(compiled).kernels if k.name.startswith(family)]
    return [k for k in names if k.phase == "forward"], [k for k in names if k.phase == "backward"]


def largest_buffer(compiled):
    traces = tracefuse.last_traces(compiled)[-1:] + tracefuse.last_backward_traces(compiled)[-1:]
    regions = [op.symbol for trace in traces for op in trace.ops if hasattr(op.symbol, "kernels")]
    return max(x.numel for region in regions for k in region.kernels for x in k.kernel.writes)


def check_together(cpu, cases, tolerance=None):
    """All cases in one function, so that the main loops are compiled once."""

    def together(arguments):
        return {name: cases[name][0](*args) for name, args in arguments.items()}

    def joined(arguments):  # one node of autograd's graph, and so one backward
        return torch.cat([y.flatten().float() for y in together(arguments).values()])

    compiled, arguments = cpu.jit(joined), [{name: case[1:] for name, case in cases.items()}]
    results = []
    for function in (compiled, joined):
        torch.manual_seed(0)
        results.append(run(function, arguments, "cpu"))
    assert_same(*results, *filter(None, [tolerance]))
    assert [len(found) for found in kernels(compiled)] == [len(cases)] * 2
    assert not kernels(compiled, "product")[0]
    return compiled


def capped_window(q, k, v):
    scores = 30 * (q @ k.mT / 8 / 30).tanh()
    return scores.masked_fill((distance(q, k) < 0) | (distance(q, k) >= 40), -INF).softmax(-1) @ v


def sloped(q, k, v, slopes):
    scores = torch.einsum("bhid,bhjd->bhij", q, k) / 8 - slopes * distance(q, k)
    return torch.where(distance(q, k) >= 0, scores, -1e30).softmax(-1) @ v


def relative(q, k, v, table):
    scores = q @ k.mT * 0.2 + table[:, distance(q, k) + k.shape[2] - 1]
    return scores.masked_fill(distance(q, k) < 0, -INF).softmax(-1) @ v


def documents(q, k, v, numbers, temperature):
    same = (numbers[:, :, None] == numbers[:, None])[:, None]
    scores = (q @ k.mT * temperature).clamp(-2, 2)
    return torch.where(same, scores, torch.finfo(q.dtype).min).softmax(-1) @ v


def biased(q, k, v, bias):
    return F.softmax(q @ k.mT * 0.2 + bias, -1, dtype=torch.float32).to(q.dtype) @ v


def test_scores_are_never_stored_and_masked_keys_are_skipped(cpu):
    length = 301
    cases = {
        "window": (capped_window, *heads(1, 1, length)),
        "slopes": (sloped, *heads(queries=length), (torch.rand(3, 1, 1) / 9).requires_grad_()),
        "relative": (relative, *heads(queries=length), leaf(3, 2 * length - 1)),
        "documents": (documents, *heads(queries=length), torch.randint(4, (2, length)).sort()[0], leaf()),
    }
    compiled = check_together(cpu, cases, by_dtype)
    assert all("auto survey" in k.body for k in itertools.chain(*kernels(compiled)))
    assert largest_buffer(compiled) < 2 * length * length  # the joined results


def test_layouts_and_groups(cpu):
    def repeated(q, k, v):
        k, v = (x.repeat_interleave(3, 1) for x in (k, v))
        return (q @ k.mT * 0.2).softmax(-1) @ v

    def by_groups(q, k, v):
        return torch.einsum("bghij,bjgd->bighd", torch.einsum("bighd,bjgd->bghij", q, k).softmax(-1), v)

    def keys_first(q, k, v):
        return torch.einsum("bdjh,bjih->bihd", v, torch.einsum("bjhd,bihd->bjih", k, q).softmax(1))

    def added(q, k, v, bias):
        scores = torch.baddbmm(bias, q, k.mT, alpha=0.3, beta=0.5)
        return scores.view(2, 3, 30, 40).softmax(-1).view(6, 30, 40).bmm(v)

    def plain(q, k, v):
        return (q @ k.mT * 0.3).softmax(-1) @ v

    cases = {
        "repeated": (repeated, *heads(count=6, groups=2, keys=77, width=33)),
        "grouped": (by_groups, leaf(2, 50, 2, 3, 7), leaf(2, 60, 2, 7), leaf(2, 60, 2, 16)),
        "keys first": (keys_first, leaf(2, 50, 3, 5), leaf(2, 60, 3, 5), leaf(2, 9, 60, 3)),
        "added": (added, leaf(6, 30, 8), leaf(6, 40, 8), leaf(6, 40, 5), leaf(6, 1, 40)),
        "matrices": (plain, leaf(30, 1), leaf(2, 1), leaf(2, 1)),
        "shared queries": (plain, leaf(5, 8), leaf(3, 40, 8), leaf(3, 40, 8)),
        "one query": (plain, *heads(count=3, groups=1, queries=1, keys=70)),
    }
    check_together(cpu, cases)


def test_softmaxes_that_are_spelled_out(cpu):
    def stabilised(q, k, v):
        scores = q @ k.mT / 4
        return (scores - scores.amax(-1, keepdim=True).detach()).softmax(-1) @ v

    def spelled(q, k, v):
        scores = q @ k.mT / 4
        weights = (scores - scores.max(-1, keepdim=True).values).exp()
        return weights / weights.sum(-1, keepdim=True) @ v

    check_together(cpu, {f.__name__: (f, *heads(queries=20)) for f in (stabilised, spelled)})


def test_heads_are_split_and_joined_without_copies(cpu):
    def attend(q, k, v):
        q, k, v = (x.unflatten(-1, (3, 8)).transpose(1, 2) for x in (q, k, v))
        return capped_window(q, k, v).transpose(1, 2).reshape(2, 50, 24)

    compiled = cpu.check(attend, *torch.randn(3, 2, 50, 24))
    assert len(tracefuse.explain(compiled).kernels) == 1


def test_learned_biases_and_dropout(cpu):
    def bucketed(q, k, v, table):
        buckets = (distance(q, k).abs().float().log1p() * 5).long().clamp(max=31)
        return biased(q, k, v, F.embedding(buckets, table).permute(2, 0, 1))

    cases = {
        "small": (biased, *heads(), leaf(3, 101, 101)),
        "large": (biased, *heads(count=4, queries=140), leaf(4, 140, 140)),
        "for each query": (biased, *heads(), leaf(2, 3, 101, 101).mT),
        "two": (lambda q, k, v, *two: biased(q, k, v, sum(two)), *heads(), leaf(101, 101), leaf(101, 101)),
        "bucketed": (bucketed, *heads(), leaf(32, 3)),
        "dropout": (lambda *qkv: sdpa(*qkv, dropout_p=0.2, is_causal=True), *heads()),
    }
    check_together(cpu, cases)


def grouped(q, k, v, mask=None):
    return sdpa(q, k, v, mask, enable_gqa=True, is_causal=mask is None)


def test_few_queries_read_the_cache_as_it_lies(cpu):
    def decode(plain, half, odd):
        q, k, v, mask = plain
        by_hand = biased(q.unflatten(1, (2, 3)), k[:, :, None], v[:, :, None], mask[:, None].log())
        return grouped(q, k[:, :, 3:], v[:, :, 3:], mask[..., 3:]), grouped(*half), grouped(*odd), by_hand

    with torch.no_grad():
        plain = *heads(count=6, groups=2, queries=1, keys=70, depth=32), torch.rand(2, 1, 1, 70) > 0.3
        half = *heads(count=6, groups=3, queries=1, keys=300, dtype=torch.bfloat16), torch.rand(1, 300) > 0.3
        odd = heads(1, 5, groups=1, queries=3, keys=33, depth=7)
        found, _ = kernels(cpu.check(decode, plain, half, odd))
    assert len(found) == 4 and all("few_queries" in k.body for k in found)


def test_few_queries_ignore_what_lies_between_the_rows_of_a_cache(cpu):
    def decode(q, cache, mask):
        k, v = cache[..., :5], cache[..., 8:13]
        return ((q @ k.mT + mask).softmax(-1) @ v, sdpa(q, k, v))

    cache, mask = torch.full((1, 2, 100, 16), NAN), torch.zeros(100)
    cache[..., :5], cache[..., 8:13] = torch.randn(2, 1, 2, 100, 5)
    found, _ = kernels(cpu.check(decode, torch.randn(1, 2, 1, 5), cache, mask))
    assert found and all("few_queries" in k.body for k in found)


def test_torchs_operator(cpu):
    cases = {
        "causal": (grouped, *heads(1, 6, 300, groups=2)),
        "cache": (
            grouped,
            *heads(count=6, groups=2, queries=1, keys=70, depth=32),
            torch.rand(2, 1, 1, 70) > 0.3,
        ),
        "few": (grouped, *heads(count=6, groups=3, queries=3, keys=70), torch.randn(3, 70)),
        "across": (lambda *qkv: sdpa(*(x.transpose(1, 2) for x in qkv), scale=0.1), *heads(3, 16, 12)),
    }
    check_together(cpu, cases)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_half_types_are_no_further_from_the_truth_than_eager(cpu, dtype):
    def attend(q, k, v, mask):
        return biased(q, k, v, mask) + sdpa(q[:, :, :2], k, v, mask).sum(2, keepdim=True)

    mask = torch.zeros(2, 1, 1, 101, dtype=dtype).masked_fill(torch.arange(101) > 40, torch.finfo(dtype).min)
    args, compiled = (*heads(depth=37, dtype=dtype), mask), cpu.jit(attend)
    wide = [x.detach().float().requires_grad_(x.requires_grad) for x in args]
    found = [run(f, given, "cpu") for f, given in ((compiled, args), (attend, args), (attend, wide))]
    for ours, eager, true in zip(*([each["results"], *each["gradients"]] for each in found)):
        assert (ours - true).norm() <= 1.2 * (eager - true).norm()
    assert [len(each) for each in kernels(compiled)] == [2, 2]


def masked(q, k, v, visible, fill):
    return torch.where(visible, q @ k.mT, fill).softmax(-1) @ v


def additive(q, k, v, visible, fill):
    return (q @ k.mT + torch.where(visible, 0, fill)).softmax(-1) @ v


@pytest.mark.parametrize(
    "attend",
    [
        masked,
        additive,
        lambda q, k, v, visible, fill: sdpa(q, k, v, torch.where(visible, 0, fill)),
        lambda q, k, v, visible, fill: sdpa(q, k, v, is_causal=True),
    ],
    ids=["where", "added", "sdpa", "causal sdpa"],
)
def test_nan_and_infinity_reach_the_same_places(cpu, attend):
    """Also from keys that are masked, and in rows that have no others."""

    def with_cotangent(q, k, v, g, visible, fill):
        result = attend(q, k, v, visible, fill)
        with torch.no_grad():
            few = attend(q[:, :, 19:21], k, v, visible[59:61], fill)
        return result * g, few

    compiled = cpu.jit(with_cotangent)
    causal = torch.ones(200, 200, dtype=torch.bool).tril()
    with_empty_rows = causal & (torch.arange(200) > 60)
    spoilt = [None, *itertools.product(range(4), (NAN, INF, -INF), (20, 190))]
    for visible, fill, where in itertools.product((causal, with_empty_rows), (-INF, -1e30), spoilt):
        tensors = [torch.randn(1, 2, 200, 4) for _ in range(4)]
        if where is not None:
            tensors[where[0]][0, 0, where[2], 1] = where[1]
        args = (*(x.requires_grad_() for x in tensors[:3]), tensors[3], visible, torch.tensor(fill))
        try:
            assert_same(run(compiled, args, "cpu"), run(with_cotangent, args, "cpu"), by_dtype)
        except AssertionError as error:
            pytest.fail(f"{where}, {fill}, {visible is causal}: {error}")
    assert all(kernels(compiled))


def test_a_mask_that_large_scores_overcome_is_not_skipped(cpu):
    q, k, v = heads(1, 1, 100, depth=4)
    visible, compiled = torch.ones(100, 100, dtype=torch.bool).tril(), cpu.jit(additive)
    for scale, fill in ((1e3, -2e3), (1e5, -1e9)):
        args = (q.detach() * scale, k.detach() * scale, v.detach(), visible, torch.tensor(fill))
        assert_same(compiled(*args), additive(*args))
        assert not torch.allclose(additive(*args), masked(*args[:4], -INF))


def test_a_gradient_that_is_nan_under_the_mask_stays_so(cpu):
    def decaying(q, k, v):
        scores = q @ k.mT * (-2.0 * distance(q, k)).exp()  # overflows above the diagonal
        return scores.masked_fill(distance(q, k) < 0, -INF).softmax(-1) @ v

    args = heads(1, 1, 150)
    assert run(decaying, args, "cpu")["gradients"][0].isnan().any()
    assert all(kernels(cpu.check(decaying, *args)))


def test_a_bad_index_under_the_mask_raises(cpu):
    def looked_up(q, k, v, table, index):
        return (q @ k.mT + table[index]).masked_fill(distance(q, k) < 0, -INF).softmax(-1) @ v

    compiled, index = cpu.jit(looked_up), torch.zeros(101, 101, dtype=torch.long)
    args = [x.detach() for x in (*heads(), leaf(5))]
    assert_same(compiled(*args, index), looked_up(*args, index))
    index[0, 100] = 5
    with pytest.raises(IndexError):
        compiled(*args, index)


def test_generic_and_empty_sizes(cpu):
    def attend(q, k, v, slopes):
        return sloped(q, k.repeat_interleave(2, 1), v.repeat_interleave(2, 1), slopes) + sdpa(
            q, k, v, enable_gqa=True
        )

    compiled = cpu.jit(attend, dynamic=True)
    for batch, queries, keys in ((3, 50, 61), (2, 2, 333), (5, 129, 7), (2, 0, 5), (2, 5, 0)):
        args = (
            *heads(batch, 4, queries, keys, groups=2, depth=8),
            (torch.rand(4, 1, 1) / 9).requires_grad_(),
        )
        assert_same(run(compiled, args, "cpu"), run(attend, args, "cpu"), by_dtype)
        if queries and keys:
            assert tracefuse.cache_misses(compiled) == 1
            assert len(kernels(compiled)[0]) == len(kernels(compiled)[1]) >= 1


def test_the_bits_do_not_depend_on_the_threads(cpu):
    def attend(q, k, v, slopes):
        few = sdpa(q[:, :, :1], k[:, :1], v[:, :1], enable_gqa=True)
        return capped_window(q, k, v) + sloped(q, k, v, slopes) + sdpa(q, k, v, is_causal=True) + few

    compiled, args = cpu.jit(attend), (*heads(1, 3, 700, depth=64), leaf(3, 1, 1))
    before, results = torch.get_num_threads(), []
    try:
        for threads in (1, 2, 3, 7):
            torch.set_num_threads(threads)
            results.append(run(compiled, args, "cpu"))
    finally:
        torch.set_num_threads(before)
    for result in results[1:]:
        assert_same(result, results[0], lambda *_: (0, 0))


def test_second_derivatives_batched_cotangents_and_vmap(cpu):
    args = (*heads(queries=9, depth=4), leaf(3, 1, 1))

    def derivatives(f):
        y = f(*args)
        batched = torch.autograd.grad(
            y, args, torch.ones(2, *y.shape), is_grads_batched=True, retain_graph=True
        )
        first = torch.autograd.grad(y.square().sum(), args, create_graph=True)
        return batched, torch.autograd.grad(sum(g.square().sum() for g in first), args)

    assert_same(derivatives(cpu.jit(sloped)), derivatives(sloped), by_dtype)
    assert all(kernels(cpu.check(torch.vmap(capped_window), *heads(queries=9))))


def test_weights_or_scores_that_are_used_otherwise_are_left_alone(cpu):
    def attend(q, k, v):
        weights, dots, gate = (q @ k.mT).softmax(-1), (2 * q) @ k.mT, ((3 * q) @ k.mT).softmax(-1)
        other = (4 * q) @ k.mT
        by_columns = (other - other.amax(-2, keepdim=True)).softmax(-1) @ v
        compared = ((5 * q) @ k.mT > 0).float().softmax(-1) @ v
        return (
            weights @ v,
            weights,
            by_columns,
            compared,
            (dots + dots.mT).softmax(-1) @ v,
            (gate * q[..., :1]) @ v,
        )

    assert not any(kernels(cpu.check(attend, *heads(queries=9, depth=4), fused=False)))


def test_a_whole_step_is_exported_and_reproduced(cpu, tmp_path):
    def step(q, k, v):
        return torch.autograd.grad(capped_window(q, k, v).square().sum(), (q, k, v))

    compiled, args = cpu.jit(step), heads(queries=60)
    assert_same(compiled(*args), step(*args))
    assert len(kernels(compiled)[0]) == 2
    assert all(k.seconds for k in tracefuse.explain(compiled, profile=True).kernels)
    tracefuse.export(compiled, tmp_path / "out")
    assert_same(runpy.run_path(str(tmp_path / "out" / "program.py"))["run"](*args), step(*args))
    tracefuse.save_repro(compiled, tmp_path / "repro.py")
    runpy.run_path(str(tmp_path / "repro.py"))
