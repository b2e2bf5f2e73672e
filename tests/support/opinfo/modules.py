"""Runs torch's databases of modules and of optimizers under `jit` and in eager, and says how they differ."""

import copy
import random
import warnings
import zlib

import torch
from torch.testing._internal.common_modules import module_db
from torch.testing._internal.common_optimizers import optim_db
from torch.utils._pytree import tree_leaves

import tracefuse
from tracefuse.compile import function_of
from tracefuse.tracer.errors import Unsupported

from .cases import Case, channels_last
from .compare import Verdict, cotangent, difference, differentiable, fresh, summary

MODULES = {info.name: info for info in module_db}
OPTIMIZERS = {info.name: info for info in optim_db}
MODULE_MODES = ("train", "eval", "no_grad")
# How a step is compiled: by itself, with its forward and backward, or by itself under `no_grad`.
OPTIMIZER_MODES = ("step", "train", "no_grad")


def _chosen(name, samples, count, seed):
    samples = list(enumerate(samples))
    random.Random(zlib.crc32(name.encode()) + seed).shuffle(samples)
    return samples[:count]


def _compare(verdict, label, run, executor):
    """`run(wrap, dtype)` gives lists of values by their parts, with `wrap` around what is to be compiled."""
    compiled = []

    def jit(fn):
        compiled.append(tracefuse.jit(fn, executors=[executor], on_error="raise"))
        return compiled[-1]

    def outcome(wrap, dtype=None):
        torch.manual_seed(0)
        try:
            return run(wrap, dtype)
        except Exception as error:
            return error

    got, want = outcome(jit), outcome(lambda fn: fn)
    verdict.cases += 1
    if isinstance(got, Exception) or isinstance(want, Exception):
        if type(got) is not type(want):
            told = [summary(x) if isinstance(x, Exception) else "no error" for x in (got, want)]
            verdict.faults.append(f"{label}: {told[0]}, where eager gives {told[1]}")
        return
    last = function_of(compiled[0])._last
    verdict.unrecorded = last.reason if isinstance(last, Unsupported) else verdict.unrecorded
    for part in want:
        if len(got[part]) != len(want[part]):
            verdict.faults.append(f"{label}: {len(got[part])} {part}s, not {len(want[part])}")
        for position, pair in enumerate(zip(got[part], want[part])):

            def exact(part=part, position=position):
                wide = outcome(lambda fn: fn, torch.float64)
                return None if isinstance(wide, Exception) else wide[part][position]

            if found := difference(*pair, part, "finite", exact):
                verdict.faults.append(f"{label}: {part} {position} {found}")


def _module_run(module, case, mode):
    def run(wrap, dtype):
        own = copy.deepcopy(module).train(mode == "train")
        call = wrap(own if dtype is None else own.to(dtype))
        found = {"result": [], "gradient": []}
        for _ in range(2):  # the second call meets the state that the first has left
            given, sources = fresh(case, "cpu", dtype)
            with torch.set_grad_enabled(mode != "no_grad"):
                result = call(*given.args, **given.kwargs)
            outputs, sources = differentiable(result), [*sources, *own.parameters()]
            found["result"] += tree_leaves(result)
            if outputs:
                cotangents = [*map(cotangent, outputs)]
                found["gradient"] += torch.autograd.grad(outputs, sources, cotangents, allow_unused=True)
        return found | {"buffer": list(own.buffers())}

    return run


def check_module(name, mode, executor="cpu", samples=3, seed=0):
    """`samples` of the module's inputs, and the one with the most dims made channels-last."""
    info, verdict = MODULES[name], Verdict(name, mode)
    with warnings.catch_warnings(action="ignore"):
        torch.manual_seed(seed)
        inputs = info.module_inputs_func(
            info, device="cpu", dtype=torch.float32, requires_grad=mode != "no_grad", training=mode == "train"
        )
        calls = []
        for number, sample in _chosen(name, [x for x in inputs if x.forward_input], None, seed):
            given = sample.forward_input
            calls.append((sample.constructor_input, Case(f"sample {number}", None, given.args, given.kwargs)))
        made, deepest = max(calls, key=lambda call: max((x.ndim for x in call[1].tensors()), default=0))
        permuted = made, deepest.mapped(channels_last, label=f"{deepest.label}, channels last")
        for made, case in (*calls[:samples], permuted):
            module = info.module_cls(*made.args, **made.kwargs)
            _compare(verdict, str(case), _module_run(module, case, mode), executor)
    return verdict


def _optimizer_run(info, options, mode):
    def run(wrap, dtype):
        weights = [torch.nn.Parameter(torch.randn(shape).to(dtype)) for shape in ((4, 3), (3, 2))]
        optimizer = info.optim_cls(weights, **copy.deepcopy(options))

        def closure():
            optimizer.zero_grad()
            loss = (weights[0] @ weights[1]).sin().sum()
            loss.backward()
            for weight in weights if info.only_supports_sparse_grads else ():
                weight.grad = weight.grad.to_sparse()
            return loss

        arguments = [closure] if info.step_requires_closure else []
        step = wrap((lambda: (closure(), optimizer.step(*arguments))) if mode == "train" else optimizer.step)
        for _ in range(3):
            if mode == "train":
                step()
            else:
                closure()
                with torch.set_grad_enabled(mode != "no_grad"):
                    step(*arguments)
        state = [x for x in tree_leaves(optimizer.state_dict()["state"]) if isinstance(x, torch.Tensor)]
        return {"weight": weights, "state": state}

    return run


def check_optimizer(name, mode, executor="cpu", samples=3, seed=0):
    """Three steps with each of `samples` choices of options and implementation."""
    info, verdict = OPTIMIZERS[name], Verdict(name, mode)
    flavours = [{}, *({flag: True} for flag in ("foreach", "fused") if flag in info.supported_impls)]
    choices = [x.kwargs | flavour for x in info.optim_inputs_func(device="cpu") for flavour in flavours]
    with warnings.catch_warnings(action="ignore"):
        for _, options in _chosen(name + mode, choices, samples, seed):
            _compare(verdict, str(options), _optimizer_run(info, options, mode), executor)
    return verdict
