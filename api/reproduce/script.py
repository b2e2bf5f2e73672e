"""Writes repro scripts."""

import inspect
import io
import os
import platform
import sys
import traceback
from collections.abc import Iterable, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch

from tracefuse.compile import last_called, last_entries
from tracefuse.executors import BUILT_IN, known
from tracefuse.executors.build import cache, toolchain
from tracefuse.files import place, write_files
from tracefuse.function import JitFunction
from tracefuse.integrations import dynamo
from tracefuse.settings import Settings
from tracefuse.subjects import as_last_run, passes_arguments_on
from tracefuse.tracer.record.capture import Capture
from tracefuse.tracer.reference import memory_of
from tracefuse.tracer.trace import Op, with_inner
from tracefuse.transforms.interface import having, name_of
from tracefuse.version import __version__

from .bundle import Bundle
from .case import MODULES, Case, recorded_cases
from .trial import Trial

_USAGE = """\
python {name}                         compares with eager, and exits with 1 if they differ
python {name} --executors cpu torch   the same under each of these
python {name} --benchmark             also times eager and each executor"""


@passes_arguments_on
def save_repro(
    fn: Any,
    /,
    path: str | os.PathLike[str],
    *args: Any,
    with_data: bool = False,
    overwrite: bool = False,
    **kwargs: Any,
) -> Path:
    """Write a script that checks the last call of a compiled function against eager, and can time it.

    It holds the recorded torch calls, and makes up inputs of the same shapes, strides and dtypes.
    Given arguments, it is for that call instead.

    with_data: save the real tensors beside it. This needs the arguments.
    overwrite: also replace a file that tracefuse did not write, or that was edited since.

    The script also has the file name and number of each line, the names of the inputs, the constants that the
    program spells out, the seed, the options and the versions. It has no source, paths or values of tensors,
    no code of custom operators, none of your `torch.Generator`s, and no executor or transform that cannot be
    imported. Without arguments, a size that varies gets the value at which the function was compiled.
    """
    function = last_called(fn)
    (original, settings), path = as_last_run(fn), place(path)
    if not (args or kwargs or with_data) and dynamo.last_call(fn) is not None:
        cases = [Case.of(entry.capture) for entry in last_entries(fn)]
    elif args or kwargs or function is None or (with_data and not _takes_arguments(original)):
        cases = recorded_cases(Trial(original, args, kwargs), settings)
    elif with_data:
        raise ValueError(
            "a compiled function keeps no arguments, so with_data needs them: "
            "save_repro(f, path, *args, with_data=True)"
        )
    else:
        cases = [*map(Case.of, _last_recordings(function))]
    if not cases:
        reason = function._last if function is not None else "it makes no torch call that can be recorded"
        raise ValueError(f"nothing was compiled, so there is nothing to reproduce: {reason}")
    return write_script(cases, settings, [], path, with_data, overwrite)


def _last_recordings(function: JitFunction) -> list[Capture]:
    """Those of the last call, and one that tracefuse failed on, unless that is merely an earlier call's."""
    entries = last_entries(function) if function._last is not None or not function.fallback.failures else []
    captures = [entry.capture for entry in entries]
    compiled = {id(entry.capture) for entry in function.entries} if captures else set()
    failed = [capture for capture in function.fallback.failures if id(capture) not in compiled]
    return list({id(capture): capture for capture in (*captures, *failed)}.values())


def _takes_arguments(fn: Any) -> bool:
    code = getattr(fn, "__code__", None)
    return code is None or code.co_argcount + code.co_kwonlyargcount > 0


def for_recordings(settings: Settings) -> Settings:
    """Without the transforms that a recording has been through already, such as autocast."""
    later = {id(t) for hook in ("__call__", "split", "executed") for t in having(hook, settings.transforms)}
    return replace(settings, transforms=[t for t in settings.transforms if id(t) in later])


def write_failure(capture: Capture, settings: Settings, error: Exception) -> Path:
    """The script for a fault that `on_error="fallback"` has caught."""
    notes = ["tracefuse failed on this program:", *described(error)]
    try:
        return write_script([Case.of(capture)], settings, notes)
    except Exception as obstacle:  # the user's call must still go on
        text = "\n".join(comments([*notes, *str(capture.trace).splitlines()]))
        text += f"\nraise SystemExit({f'no script could be written: {obstacle}'!a})\n"
        return cache.store(f"repro_{cache.key(text)}.py", text.encode())


def comments(lines: Sequence[str]) -> list[str]:
    return [f"# {ascii(line)[1:-1]}".rstrip() for line in lines]


def described(error: BaseException) -> list[str]:
    """Our part of the traceback. It leaves out the user's frames, and so their source."""
    error = error.__cause__ or error
    frames = traceback.extract_tb(error.__traceback__)[-3:]
    places = [f"  in {frame.name}, {os.path.basename(frame.filename)}:{frame.lineno}" for frame in frames]
    return [*f"{type(error).__name__}: {error}".splitlines()[:20], *places]


def write_script(
    cases: Sequence[Case],
    settings: Settings,
    notes: Sequence[str],
    path: str | os.PathLike[str] | None = None,
    with_data: bool = False,
    overwrite: bool = False,
) -> Path:
    """Without a `path`, it goes to the cache folder."""
    data = io.BytesIO()
    if with_data:
        torch.save([[memory_of(case.data[x]).cpu().clone() for x in case.inputs] for case in cases], data)
    if path is None:
        saved = str(cache.store("repro_data.pt", data.getvalue())) if with_data else None
        text = _text(cases, settings, notes, "repro.py", saved and repr(saved))
        return cache.store(f"repro_{cache.key(text)}.py", text.encode())
    path = place(path)
    tensors = path.parent / f"{path.stem}.data.pt"
    saved = f"Path(__file__).with_name({tensors.name!r})" if with_data else None
    files = {path: _text(cases, settings, notes, path.name, saved).encode()}
    write_files(files | ({tensors: data.getvalue()} if with_data else {}), overwrite)
    return path


def versions(devices: set[str]) -> str:
    software = f"tracefuse {__version__}, torch {torch.__version__}, Python {platform.python_version()}"
    compiler = os.path.basename(toolchain.compiler() or "no C++ compiler")
    gpus = (device for device in sorted(devices) if device.startswith("cuda") and torch.cuda.is_available())
    system = f"{platform.system()} {platform.machine()}"
    return ", ".join([software, system, compiler, *map(torch.cuda.get_device_name, gpus)])


def _text(
    cases: Sequence[Case], settings: Settings, notes: Sequence[str], name: str, data: str | None
) -> str:
    bundle = Bundle("example", "main", "Path", "with_history", *MODULES)
    blocks, pairs = [], []
    for case in cases:
        program, inputs = bundle.name("program"), bundle.name("inputs")
        blocks += case.definitions(program, bundle)
        calls = enumerate(f"example({text})" for text in case.example_arguments(bundle))
        lines = [f"        {f'with_history({call})' if at in case.tracked else call}," for at, call in calls]
        blocks.append("\n".join([f"def {inputs}():", "    return [", *lines, "    ]"]))
        pairs.append(f"({program}, {inputs})")
    notes, settings = [*notes], for_recordings(settings)
    lost: list[str] = []
    options = {
        "executors": _references(settings.executors, bundle, lost),
        "transforms": _references(settings.transforms, bundle, lost) if settings.transforms else None,
        "dynamic": any(case.is_generic for case in cases) or None,
        "save_inputs": None if settings.save_inputs else False,
        "seed": 0,
        "data": data,
    }
    chosen = "".join(f", {key}={value}" for key, value in options.items() if value is not None)
    body = "\n\n\n".join([*blocks, *bundle.definitions])
    notes += custom_operator_notes(op for case in cases for op in with_inner(case.ops))
    if not data and any(case.may_not_end for case in cases):
        notes.append("A while loop may not end on made-up numbers. If so, save this again with_data=True.")
    devices = {str(value.device) for case in cases for value in case.inputs}
    header = [f"Written with {versions(devices)}.", *([""] if notes else []), *notes, ""]
    header += _USAGE.format(name=name).splitlines()
    imports = [*(["from pathlib import Path"] if data else []), *bundle.import_lines()]
    helpers = "example, main, with_history" if "with_history(" in body else "example, main"
    imports.append(f"from tracefuse.reproduce import {helpers}")
    imports += [f"from tracefuse.tracer import {module}" for module in MODULES if f"{module}." in body]
    imports += ["", "aten = torch.ops.aten"] if "aten." in body else []
    top = "\n".join([*comments(header), "", *imports])
    advice = (f"The call also used {x}, which cannot be imported: add it on the last line." for x in lost)
    ending = [*(f"print({text!a})" for text in advice), f"main([{', '.join(pairs)}]{chosen})"]
    return "\n    ".join([f'{top}\n\n\n{body}\n\n\nif __name__ == "__main__":', *ending]) + "\n"


def custom_operator_notes(ops: Iterable[Op]) -> list[str]:
    spaces = {op.symbol.name.split(".")[2] for op in ops if op.symbol.name.startswith("torch.ops.")}
    return [f"Import what registers the operators of torch.ops.{space} first." for space in sorted(spaces)]


def _references(items: Sequence[Any], bundle: Bundle, lost: list[str]) -> str:
    """Executors or transforms, by their names or by where they can be imported from."""
    executors = BUILT_IN if all(item in BUILT_IN.values() for item in items) else known()
    texts, named = [], {id(executor): name for name, executor in executors.items()}
    for item in items:
        is_bare = not inspect.isroutine(item) and not getattr(item, "__dict__", True)
        if id(item) in named:
            texts.append(repr(named[id(item)]))
        elif found := _home(item) or (is_bare and _home(type(item), "()")):
            bundle.imports.add(found[0])
            texts.append(".".join(found))
        else:
            lost.append(getattr(item, "name", None) or name_of(item))
    return f"[{', '.join(texts)}]"


def _home(item: Any, suffix: str = "") -> tuple[str, str] | None:
    """A module that holds `item`, and its name there."""
    for module in (getattr(item, "__module__", ""), *list(sys.modules)):
        is_script = sys.modules.get(module) is sys.modules["__main__"]  # which has other names too
        if not is_script and all(part.isidentifier() for part in module.split(".")):
            members = list(getattr(sys.modules.get(module), "__dict__", {}).items())
            if name := next((key for key, x in members if x is item and key.isidentifier()), None):
                return module, name + suffix
    return None
